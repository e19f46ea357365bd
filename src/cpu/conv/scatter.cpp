// Backward-data from the side of y. Each output is multiplied by each tap, and the products are
// added where they fall:
//
//   columns[output, (channel, tap)] = sum over filters f of  y[output, f] * w[f, channel, tap]
//   sums[channel, source(output, tap)] += columns[output, (channel, tap)]
//
// The other algorithms give each target all its taps, and multiply zeros for those that miss y.
// This one adds no such term, so it needs no repair when a weight is not finite.
//
// Layout   any mixture of orders. A vector holds neighbouring channels or, in planes, taps.
// Threads  share out (group, box of targets, band of phases). Each sum belongs to one item.
// Limits   backward-data only. No scratch: an item packs the weights that it needs.
// Wins     when y is much smaller than x because the kernel nearly spans it, and at long strides.
#include "cpu/conv/scatter.h"

#include <numeric>

#include "cpu/conv/costs.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/load.h"
#include "cpu/conv/long_sums.h"
#include "cpu/kernels.h"
#include "cpu/strided.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// The positions whose remainders by the stride are `count` neighbours from `first` on. With no
// dilation, such taps reach only such targets. So with its gaps closed, a band is a convolution of
// stride `count`, and shares neither weights nor sums with the others.
struct Band {
  int64_t stride, first, count;

  // Where a position, or else the next one in the band, is once the gaps are closed.
  int64_t closed(int64_t position) const {
    const int64_t cell = floor_div(position, stride);
    return cell * count + std::clamp<int64_t>(position - cell * stride - first, 0, count);
  }
  // Calls visit(offset from `begin`, true position, length) for each piece with no gap inside.
  template <class Visit>
  void for_each_piece(int64_t begin, int64_t size, Visit visit) const {
    for (int64_t at = 0, length; at < size; at += length) {
      const int64_t cell = floor_div(begin + at, count), within = begin + at - cell * count;
      length = count == stride ? size : std::min(count - within, size - at);
      visit(at, cell * stride + first + within, length);
    }
  }
};

// The outputs that may reach the input with some taps.
Range<int64_t> reaching_outputs(const Axis& a, int64_t first_tap, int64_t taps) {
  return steps_inside(a.source(0, first_tap + taps - 1), a.stride, a.output,
                      a.input + (taps - 1) * a.dilation);
}

template <class W>
class Scatter {
 public:
  Scatter(const ConvProblem& p, const ConvData& data)
      : p_(p),
        limits_(Limits::of(p)),
        operands_(p, data),
        results_(p, operands_),
        stencil_(p),
        planar_(scatter::is_planar(p)),
        boxes_(operands_.x.part(kChannel, 0, p.groups).size),
        bands_(with(kOnes, kWidth, p.window.width().stride)) {
    choose_items();
  }

  void run() const {
    const Index counts{1, 1, p_.groups, boxes_.count(), bands_.count()};
    parallel_items(volume(counts), nanoseconds_each(), [&](int64_t item, std::byte* tile) {
      Arena arena(tile);
      const Index at = unflatten(item, counts);
      const Box phases = bands_[at[4]];
      make(at[2], boxes_[at[3]], {bands_.total[kWidth], phases.begin[kWidth], phases.size[kWidth]},
           Memory(limits_, arena));
    });
  }

 private:
  static constexpr int64_t kPanel = kPanelWidth<W>, kFilters = kRun + kRun / 8;
  static constexpr int64_t kSlack = 128 / sizeof(W);  // the most that spread() adds

  // Of an item's sums, and of the three sides of its products.
  struct Limits {
    int64_t sums = (512 << 10) / sizeof(W), rows = 128, columns = 2048 / sizeof(W),
            filters = kFilters;

    // They shrink until the memory fits the tile.
    static Limits of(const ConvProblem& p) {
      for (Limits l;; l = {l.sums / 4, l.rows / 2, l.columns / 2, l.filters / 2}) {
        Arena arena;
        const Memory unused(l, arena);
        if (int64_t(arena.size()) <= tile_size(p)) return l;
      }
    }
  };

  struct Memory {
    Memory(const Limits& l, Arena& arena)
        : sums(arena.take<W>(l.sums)),
          totals(arena.take<W>(l.sums)),
          stage(arena.take<W>((l.rows + kSlack) * (l.filters + kSlack))),
          weights(arena.take<W>(l.filters * (l.columns + kSlack))),
          panels(arena.take<W>(l.filters * l.columns)),
          columns(arena.take<W>(l.rows * (l.columns + kSlack))),
          rows(arena.take<int32_t>(l.rows)),
          column_rows(arena.take<int32_t>(l.rows)),
          terms(arena.take<int32_t>(l.filters)) {}

    W *sums, *totals, *stage, *weights, *panels, *columns;
    int32_t *rows, *column_rows, *terms;
  };

  // ---- Planning ----

  // The strides of some sums, and how many numbers they take up.
  std::pair<Index, int64_t> sum_layout(const Index& size) const {
    const int64_t pitch = round_up(planar_ ? positions(size) : size[kChannel], kLanes<W>);
    if (planar_) return {planar_strides(size, pitch), pitch * size[kChannel]};
    return {interleaved_strides(size, pitch), pitch * positions(size)};
  }
  int64_t items() const { return p_.groups * boxes_.count() * bands_.count(); }
  double nanoseconds_each() const {
    return nanoseconds<W>((p_.group_filters() + 8.0) * p_.channels * p_.window.taps() * p_.batch *
                          p_.window.outputs() / items());
  }

  void choose_items() {
    const int64_t &channels = boxes_.size[kChannel], &phases = bands_.size[kWidth];
    const auto fewer_channels = [&](int64_t columns_above) {
      const int64_t granule = planar_ ? 1 : 16;
      return channels > granule && channels * p_.window.taps() > columns_above &&
             (boxes_.halve(kChannel, granule), true);
    };
    const auto fewer_phases = [&] {
      return stencil_[kWidth].dilation == 1 && phases >= 128 && (bands_.halve(kWidth, 16), true);
    };
    // Where the outputs travel little, each half of a box needs only half of the taps.
    const auto fewer_taps = [&] {
      for (int axis : kSpatial) {
        const int64_t travel = (stencil_[axis].output - 1) * stencil_[axis].stride;
        if (boxes_.size[axis] > 8 * travel + (axis == kWidth ? 128 : 1)) {
          return boxes_.halve(axis), true;
        }
      }
      return false;
    };
    // Any other cut has both halves pack the same weights.
    const auto fewer_outputs = [&](int64_t above) {
      Index outputs = stencil_.cells_in(boxes_.size);
      for (int axis : kSpatial) outputs[axis] = std::min(outputs[axis], stencil_[axis].output);
      return positions(outputs) > above && stencil_.halve_positions(boxes_, kOnes);
    };
    const auto sums = [&] {
      const int64_t width = boxes_.size[kWidth], cells = ceil_div(width, bands_.total[kWidth]);
      return sum_layout(with(boxes_.size, kWidth, std::min(width, cells * phases))).second;
    };
    while (fewer_channels(limits_.columns));
    while (sums() > limits_.sums &&
           (fewer_phases() || fewer_outputs(4 * limits_.rows) || fewer_channels(128) ||
            fewer_taps() || fewer_outputs(0) || fewer_channels(0)));
    while (items() < kEnoughItems && nanoseconds_each() > 50e3 &&
           (fewer_outputs(4 * limits_.rows) || fewer_phases() || fewer_channels(128) ||
            fewer_taps() || fewer_outputs(limits_.rows / 2)));
  }

  // Cuts an item's weights into blocks. Returns what each adds to a sum, in runs (long_sums.h).
  int64_t choose_blocks(Grid& blocks, const Window& window) const {
    const auto overlap_along = [&](int axis) {
      const Axis& a = window.axes[axis - kDepth];
      const int64_t period = a.stride / std::gcd(a.stride, a.dilation);
      return std::min(a.output, ceil_div(blocks.size[axis], period));
    };
    while (blocks.size[kOuter] > limits_.filters) blocks.halve(kOuter);
    // A short sum over the filters leaves more of the roundings to the additions that follow it.
    const int64_t per_run = 1 + (kFilters - blocks.size[kOuter]) / kMaxRuns;
    const auto runs = [&] {
      return ceil_div(overlap_along(kDepth) * overlap_along(kHeight) * overlap_along(kWidth),
                      per_run);
    };
    for (int axis : kSpatial) {
      while (blocks.size[axis] > 1 && (volume(with(blocks.size, kOuter, 1)) > limits_.columns ||
                                       (runs() > kMaxRuns && overlap_along(axis) > 1))) {
        blocks.halve(axis, axis == kWidth ? kLanes<W> : 1);
      }
    }
    return runs();
  }

  // ---- One item ----

  void make(int64_t group, const Box& box, const Band& band, const Memory& memory) const {
    // The item as a problem of its own, whose input is the sums.
    Window window = p_.window;
    Index size = box.size;
    Box taps{with({}, kChannel, box.begin[kChannel]), with(size, kOuter, p_.group_filters())};
    for (int axis : kSpatial) {
      Axis& a = window.axes[axis - kDepth];
      a.before += box.begin[axis], a.input = box.size[axis];
      if (axis == kWidth) {
        a.input = size[axis] = band.closed(a.before + a.input) - band.closed(a.before);
        a.before = band.closed(a.before), a.kernel = band.closed(a.kernel), a.stride = band.count;
      }
      const Range<int64_t> reaching = scatter::reaching_taps(a);
      taps = taps.along(axis, reaching.begin, reaching.size());
    }
    if (size[kWidth] == 0) return;
    const auto [stride, count] = sum_layout(size);
    const View sums = view_of(memory.sums, size, stride);
    std::fill_n(memory.sums, count, W{});
    if (volume(taps.size) > 0) {
      LongSums long_sums(memory.sums, memory.totals, count);
      Grid blocks(taps.size);
      const int64_t runs = choose_blocks(blocks, window);
      for (int64_t b = 0; b < blocks.count(); ++b) {
        if (should_stop()) return;
        long_sums.expect(runs);
        add_block(group, box, band, window, taps[blocks[b]], sums, memory);
      }
      long_sums.finish();
    }

    const Results results = results_.part(group, p_.groups);
    if (band.count == band.stride) return results.store(box, sums);
    band.for_each_piece(window.width().before, size[kWidth], [&](auto at, auto first, auto length) {
      // A copy, because the epilogue spoils what lies beside a piece.
      const Box piece = box.along(kWidth, first - p_.window.width().before, length);
      const View own = view_of(memory.totals, piece.size, sum_layout(piece.size).first);
      copy(sums[{with({}, kWidth, at), piece.size}], own);
      results.store(piece, own);
    });
  }

  void add_block(int64_t group, const Box& box, const Band& band, const Window& window,
                 const Box& block, const View& sums, const Memory& memory) const {
    const int64_t filters = block.size[kOuter];
    Box outputs = box.along(kChannel, group * p_.group_filters() + block.begin[kOuter], filters);
    for (int axis : kSpatial) {
      const Range<int64_t> reaching =
          reaching_outputs(window.axes[axis - kDepth], block.begin[axis], block.size[axis]);
      outputs = outputs.along(axis, reaching.begin, reaching.size());
    }
    if (volume(outputs.size) == 0) return;

    const Index row = with(block.size, kOuter, 1);
    const int64_t width = round_up(volume(row), kLanes<W>), pitch = spread(width, sizeof(W));
    const Index tap_stride =
        planar_ ? planar_strides(row, positions(row)) : interleaved_strides(row, row[kChannel]);
    pack(group, band, block, view_of(memory.weights, block.size, with(tap_stride, kOuter, pitch)),
         memory.panels);

    Grid parts(outputs.size);
    for (int axis : {kOuter, kDepth, kHeight, kWidth}) {
      while (positions(parts.size) > limits_.rows && parts.size[axis] > 1) parts.halve(axis);
    }
    for (int64_t i = 0, count = parts.count(); i < count && !should_stop(); ++i) {
      const Box part = outputs[parts[i]], rows{{}, with(part.size, kChannel, 1)};
      const Index stride = operands_.y.stride[kChannel] == 1
                               ? interleaved_strides(part.size, spread(filters, sizeof(W)))
                               : planar_strides(part.size, spread(volume(rows.size), sizeof(W)));
      copy(operands_.y[part], view_of(memory.stage, part.size, stride));
      const Index output_stride = interleaved_strides(part.size, pitch);
      PanelProduct<W> product{
          .stage = memory.stage,
          .rows = offsets_of(rows, stride, memory.rows),
          .terms = offsets_of({{}, with(kOnes, kChannel, filters)}, stride, memory.terms),
          .sum_rows = offsets_of(rows, output_stride, memory.column_rows).data(),
          .overwrite = true};
      for (int64_t j = 0; j < width; j += kPanel) {
        product.panel = memory.panels + j * filters;
        product.width = std::min(kPanel, width - j);
        product.sums = memory.columns + j;
        multiply(product);
      }
      const Box samples{with({}, kOuter, part.begin[kOuter] - box.begin[kOuter]),
                        with(sums.size, kOuter, part.size[kOuter])};
      const View columns = view_of(memory.columns, samples.size,
                                   with(output_stride, kChannel, tap_stride[kChannel]));
      add_columns({window, part, block, output_stride, tap_stride}, kDepth, columns, sums[samples]);
    }
  }

  // Copies a block of weights to `matrix`, which has a row for each filter, and that into panels.
  void pack(int64_t group, const Band& band, const Box& block, const View& matrix,
            W* panels) const {
    const int64_t filters = block.size[kOuter], pitch = matrix.stride[kOuter];
    const int64_t columns = volume(block.size) / filters, whole = columns / kPanel * kPanel;
    const int64_t rest = round_up(columns, kLanes<W>) - whole;
    W* const data = static_cast<W*>(matrix.data);
    // Stale bits in idle lanes could be subnormal, and so slow.
    copy_strided(&kZero<W>, data + columns, {{filters, 0, pitch}, {whole + rest - columns, 0, 1}});
    const View weights = operands_.w.part(kOuter, group, p_.groups);
    band.for_each_piece(block.begin[kWidth], block.size[kWidth], [&](auto at, auto first, auto n) {
      const Box piece = block.along(kWidth, first, n);
      copy(weights[piece], matrix[{with({}, kWidth, at), piece.size}]);
    });
    copy_strided(
        data, panels,
        {{whole / kPanel, kPanel, filters * kPanel}, {filters, pitch, kPanel}, {kPanel, 1, 1}});
    copy_strided(data + whole, panels + whole * filters, {{filters, pitch, rest}, {rest, 1, 1}});
  }

  // What the columns hold: a box of outputs by a box of taps.
  struct Pairs {
    const Window& window;
    const Box &outputs, &taps;
    const Index &output_stride, &tap_stride;
  };

  // Adds the columns to the sums. Along each axis it takes one output at a time with all its taps,
  // or one tap with all its outputs, as far as they fall inside the sums.
  void add_columns(const Pairs& pairs, int axis, const View& columns, const View& sums) const {
    if (axis == kAxes) return add(columns, sums);
    struct Side {
      int64_t count, in_columns, in_sums;
    };
    const Axis& a = pairs.window.axes[axis - kDepth];
    Side one{pairs.outputs.size[axis], pairs.output_stride[axis], a.stride};
    Side all{pairs.taps.size[axis], pairs.tap_stride[axis], a.dilation};
    const bool taps_fill_vectors = planar_ && axis == kWidth && all.count >= kLanes<W>;
    if (one.count > all.count && !taps_fill_vectors) std::swap(one, all);
    for (int64_t i = 0; i < one.count; ++i) {
      const int64_t first =
          a.source(pairs.outputs.begin[axis], pairs.taps.begin[axis]) + i * one.in_sums;
      const Range<int64_t> kept = steps_inside(first, all.in_sums, all.count, a.input);
      if (kept.size() == 0) continue;
      const auto line = [&](const View& view, int64_t offset, int64_t step) {
        return view_of(static_cast<W*>(view.data) + offset, with(view.size, axis, kept.size()),
                       with(view.stride, axis, kept.size() > 1 ? step : 0));
      };
      const int64_t stride = sums.stride[axis];
      add_columns(pairs, axis + 1,
                  line(columns, i * one.in_columns + kept.begin * all.in_columns, all.in_columns),
                  line(sums, (first + kept.begin * all.in_sums) * stride,
                       std::min(all.in_sums, a.input) * stride));
    }
  }

  const ConvProblem& p_;
  const Limits limits_;
  const Operands operands_;
  const Results results_;
  const Stencil stencil_;
  const bool planar_;
  Grid boxes_;  // of one group's targets
  Grid bands_;  // of the phases along the width
};

const char* refusal(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData
             ? nullptr
             : "it makes only the input gradient of conv, and the result of conv_transpose";
}

void run(const ConvProblem& p, const ConvData& data, const Context&) {
  with_wide_type(p.dtype, [&]<class W>() { Scatter<W>(p, data).run(); });
}

}  // namespace

const ConvAlgorithm kScatter{.name = "scatter",
                             .refusal = refusal,
                             .reluctance = by_cost<Method::kScatter>,
                             .run = run,
                             .mixes_orders = true,
                             .fuses_input = reads_x,
                             .fuses_epilogue = always,
                             .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
