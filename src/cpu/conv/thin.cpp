// The algorithm for few channels, with vectors along the width. Its weight gradient is in
// weight_gradient.cpp. Forward and backward-data are:
//
//   sums[phase, channel, cell] = sum over (source channel, tap) of  weight * stage[term + cell]
//
// Layout   any mixture of orders. The stage and the sums are planes of the same pitch, so a whole
//          plane is one line, and what it computes in the halo's columns is never stored. Phases
//          that read the same source elements are multiplied together, as more channels would be.
// Threads  share out (bundle of groups, box of cells, range of channels). Each sum belongs to one
//          item. A bundle is loaded and stored as one.
// Limits   kMaxPhases; with fewer, but too many for a small tile, `implicit_gemm` does the work.
//          No scratch: an item copies the weights that it needs.
// Wins     when a group makes too few channels to fill a vector.
#include <cmath>
#include <utility>

#include "cpu/conv/absent_terms.h"
#include "cpu/conv/costs.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/load.h"
#include "cpu/conv/long_sums.h"
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"
#include "cpu/masks.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kMaxPhases = 512;

double phases_of(const ConvProblem& p) {
  double phases = 1;
  for (const Axis& axis : p.window.axes) phases *= p.pass == Pass::kBackwardData ? axis.stride : 1;
  return phases;
}

// How many lines of sums the tile holds: each phase of each channel has one, with its slack.
int64_t most_lines(const TileLimits& limits) { return limits.sum_bytes / 896; }

bool fits_tile(const ConvProblem& p) { return phases_of(p) <= most_lines(TileLimits(p)); }

template <class W>
class Lines {
 public:
  Lines(const ConvProblem& p, const ConvData& data)
      : p_(p),
        limits_(p),
        operands_(p, data),
        results_(p, operands_),
        stencil_(p),
        cells_(stencil_.cells_of({{}, operands_.target().part(kChannel, 0, p.groups).size})),
        boxes_(cells_.size),
        blocks_(with(operands_.weights(0, p.groups).size, kOuter, 1)) {
    choose_sizes();
  }

  void run() {
    balance([&] { return items(); }, [&] { return nanoseconds<W>(products()); },
            [&] {
              return positions(boxes_.size) > kPanelWidth<W> &&
                     stencil_.halve_positions(boxes_, kOnes);
            });
    const int64_t count = boxes_.count(), bundles = items() / count;
    // Neighbouring groups share cache lines if channels come last.
    const bool last = operands_.target().stride[kChannel] == 1;
    parallel_items(items(), nanoseconds<W>(products()), [&](int64_t i, std::byte* tile) {
      Memory memory(limits_, Arena(tile));
      Box cells = boxes_[last ? i / bundles : i % count];
      for (int axis : kSpatial) cells.begin[axis] += cells_.begin[axis];
      const int64_t first = (last ? i % bundles : i / count) * bundle_;
      make({first, std::min(first + bundle_, p_.groups)}, cells, memory);
    });
  }

 private:
  using Memory = ThreadMemory<W>;

  int64_t phases() const { return volume(stencil_.phases()); }
  int64_t items() const { return ceil_div(p_.groups, bundle_) * boxes_.count(); }
  double products() const {
    return 2.0 * bundle_ * volume(boxes_.size) * (volume(blocks_.total) + 16 * phases());
  }
  StagedSource stage_for(const Index& cells, const Index& block) const {
    const Index all = with(block, kChannel, bundle_ * block[kChannel]);
    return {stencil_, cells, all, StageOrder::kLines, sizeof(W)};
  }
  // The distance between the sums of two channels or phases.
  static int64_t sum_pitch(const Index& cells, const StagedSource& stage) {
    return spread(cells[kOuter] * stage.cell_stride()[kOuter] + kLineSlack<W>, sizeof(W));
  }
  static int64_t weight_pitch(const Index& block) { return spread(positions(block), sizeof(W)); }

  void choose_sizes() {
    const int64_t& channels = boxes_.size[kChannel];
    const auto stage = [&] { return stage_for(boxes_.size, with(blocks_.size, kChannel, 1)); };
    const auto sum_bytes = [&] {
      if (stage().bytes() > limits_.source_bytes) return stage().bytes();
      return 1.0 * phases() * bundle_ * channels * sum_pitch(boxes_.size, stage()) * sizeof(W);
    };
    const auto weight_bytes = [&] {
      return 1.0 * bundle_ * channels * blocks_.size[kChannel] * weight_pitch(blocks_.size) *
             sizeof(W);
    };
    const auto fewer_cells = [&](int64_t above) {
      return positions(boxes_.size) > above && stencil_.halve_positions(boxes_, kOnes);
    };
    const auto fewer_taps = [&] { return stencil_.halve_taps(blocks_, boxes_.size); };

    const int64_t lines = most_lines(limits_);
    const int64_t usual_bytes = std::min<int64_t>(192 << 10, limits_.source_bytes);
    while (channels > 1 && channels * phases() > std::min<int64_t>(48, lines / 2))
      boxes_.halve(kChannel, 6);
    if (channels == boxes_.total[kChannel]) {
      bundle_ = std::min(groups_in_bundle(p_), lines / (channels * phases()));
    }
    while (fewer_cells(16384));
    const int64_t few = std::min<int64_t>(blocks_.total[kChannel], 16);
    while (std::max(sum_bytes(), few * stage().bytes()) > usual_bytes &&
           stage().positions() < 2.0 * volume(boxes_.size) * volume(blocks_.size) &&
           fewer_cells(positions(blocks_.size) > 1024 ? 4096 : 512));
    while (items() < kEnoughItems && nanoseconds<W>(products()) > 20e3 &&
           fewer_cells(phases() > 16 ? 128 : 512));
    // The halo's columns are computed too, so they must not outnumber the others by much.
    const auto halo_columns = [&] {
      const Axis& width = stencil_[kWidth];
      return (blocks_.size[kWidth] - 1) * width.dilation / width.stride;
    };
    while (boxes_.size[kHeight] > 1 &&
           halo_columns() > std::max<int64_t>(boxes_.size[kWidth], 64)) {
      blocks_.halve(kWidth);
    }
    const auto too_many_taps = [&] {
      const Index taps = with(blocks_.size, kChannel, 1);
      return stencil_.terms_in(taps) > limits_.offsets ||
             1.0 * bundle_ * channels * weight_pitch(taps) * sizeof(W) > limits_.panel_bytes ||
             stage().positions() > 4.0 * positions(boxes_.size) * volume(taps);
    };
    while (too_many_taps() && fewer_taps());
    while (sum_bytes() > limits_.sum_bytes && (fewer_cells(64) || fewer_taps() || fewer_cells(0)));
    // Only whole groups lie side by side, so a bundle ends before its channels are cut.
    while (blocks_.size[kChannel] > 1 &&
           (stage_for(boxes_.size, blocks_.size).bytes() > usual_bytes ||
            stencil_.terms_in(blocks_.size) > limits_.offsets ||
            weight_bytes() > limits_.panel_bytes)) {
      bundle_ > 1 ? void(bundle_ /= 2) : blocks_.halve(kChannel);
    }
  }

  void make(Range<int64_t> groups, const Box& cells, Memory& memory) const {
    const int64_t channels = cells.size[kChannel];
    // From a range of one group's channels to those of the bundle.
    const auto in_bundle = [&](const Box& box, int axis, int64_t in_group) {
      return box.along(axis, groups.begin * in_group + box.begin[axis],
                       groups.size() * box.size[axis]);
    };
    const Box all_cells = in_bundle(cells, kChannel, boxes_.total[kChannel]);
    const bool backward = stencil_.is_backward();

    StagedSource stage = stage_for(cells.size, blocks_.size);
    const int64_t pitch = sum_pitch(cells.size, stage);
    const Index stride = with(stage.cell_stride(), kChannel, pitch);
    const Index phase_stride =
        interleaved_strides(stencil_.phases(), all_cells.size[kChannel] * pitch);
    const auto sums_of = [&](const Index& phase) {
      return view_of(memory.sums + dot(phase, phase_stride), all_cells.size, stride);
    };
    // The halo's columns too, lest stale bits there be slow subnormal numbers.
    std::fill_n(memory.sums, phase_stride[kOuter], W{});
    LongSums long_sums(memory.sums, memory.totals, phase_stride[kOuter]);
    Box targets = stencil_.targets_of(all_cells, {});
    for (int axis : kSpatial) targets.size[axis] *= std::exchange(targets.step[axis], 1);
    results_.list_lines(targets, false, memory.prefetches);

    for (int64_t b = 0, blocks = blocks_.count(); b < blocks; ++b) {
      if (should_stop()) return;
      long_sums.expect(runs_in(stencil_.terms_in(blocks_.size)));
      const Box block = blocks_[b].along(kOuter, cells.begin[kChannel], channels);
      const Box read = in_bundle(block, kChannel, blocks_.total[kChannel]);
      stage.load(operands_.source(), operands_.source_padding, cells, read, memory.source);
      const Box weights = backward ? read : in_bundle(block, kOuter, boxes_.total[kChannel]);
      const int64_t plane = weight_pitch(with(block.size, kOuter, 1));
      const Index weight_stride =
          with(planar_strides(block.size, plane), kOuter, weights.size[kChannel] * plane);
      const View staged_weights = view_of(memory.panel, weights.size, weight_stride);
      gather(operands_.weights(0, 1), weights, staged_weights);
      const int grouped = backward ? kChannel : kOuter;
      // Of one group of the bundle.
      const auto weights_of = [&](int64_t g) {
        return memory.panel + g * block.size[grouped] * weight_stride[grouped];
      };
      const auto source_of = [&](int64_t g) {
        return memory.source + g * block.size[kChannel] * stage.cell_stride()[kChannel];
      };
      const bool is_spoilt = operands_.source_padding.is_zeros() && !all_finite(staged_weights);

      // Rows pile up for as long as the phases have the same terms.
      LineProduct<W> product{.weight_terms = memory.weight_terms,
                             .sum_rows = memory.sum_rows,
                             .prefetches = b + 1 == blocks ? &memory.prefetches : nullptr};
      size_t rows = 0;
      Box reads{};  // the offset of the first term, and the number of taps
      const auto flush = [&] {
        product.rows = {memory.rows, std::exchange(rows, 0)};
        for (int64_t g = 0; g < groups.size() && !product.rows.empty(); ++g) {
          product.weights = weights_of(g);
          product.stage = source_of(g);
          product.sums = memory.sums + g * channels * pitch;
          multiply_planes(product, cells.size, stride);
        }
      };
      stencil_.for_each_phase(block, [&](const Box& taps, const Index& phase) {
        Index first{}, within{};
        for (int axis : kSpatial) {
          first[axis] = stage.tap_offset(axis, taps.begin[axis]);
          within[axis] = taps.begin[axis] - block.begin[axis];
        }
        for (int64_t g = 0; is_spoilt && g < groups.size(); ++g) {
          const View own = view_of(weights_of(g), block.size, weight_stride);
          add_non_finite_terms(own[{within, taps.size, taps.step}], taps, cells, stage,
                               source_of(g), sums_of(phase).part(kChannel, g, groups.size()));
        }
        if (first != reads.begin || taps.size != reads.size) {
          flush();
          reads = {first, taps.size};
          product.terms = stage.tap_offsets(taps, memory.terms);
          offsets_of({{}, with(taps.size, kOuter, 1), taps.step}, weight_stride,
                     memory.weight_terms);
        }
        for (int64_t c = 0; c < channels; ++c, ++rows) {
          memory.rows[rows] = dot(with(within, kOuter, c), weight_stride);
          memory.sum_rows[rows] = dot(phase, phase_stride) + c * pitch;
        }
      });
      flush();
    }
    long_sums.finish();
    for_each_index(stencil_.phases(), [&](const Index& phase) {
      results_.store(stencil_.targets_of(all_cells, phase), sums_of(phase));
    });
  }

  // Adds the terms of each weight that is not finite, where its tap is inside the source. The
  // weight then becomes 1 or -1, which changes none of those sums, and is safe on the padding.
  [[gnu::noinline]] void add_non_finite_terms(const View& weights, const Box& taps,
                                              const Box& cells, const StagedSource& stage,
                                              const W* source, const View& sums) const {
    const Index& stride = stage.cell_stride();
    int64_t lost = -1;  // a filter that will have a NaN in every sum
    for_each_index(with(weights.size, kChannel, 1), [&](const Index& at) {
      if (at[kOuter] == lost) return;
      W* const own_weights = static_cast<W*>(weights.data) + dot(at, weights.stride);
      Box live{{}, with(cells.size, kChannel, 1)};
      const W* first = source;
      for (int axis : kSpatial) {
        const int64_t tap = taps.begin[axis] + at[axis] * taps.step[axis];
        const Range<int64_t> inside = stencil_.cells_inside(axis, tap);
        const Range<int64_t> own = steps_inside<int64_t>(cells.begin[axis] - inside.begin, 1,
                                                         cells.size[axis], inside.size());
        live = live.along(axis, own.begin, own.size());
        first += stage.tap_offset(axis, tap);
      }
      if (volume(live.size) == positions(cells.size)) {
        if (std::isnan(*own_weights)) lost = at[kOuter];
        return;
      }
      W* const plane = static_cast<W*>(sums.data) + at[kOuter] * sums.stride[kChannel];
      bool is_final = false;  // as these sums are after a NaN
      for (int64_t c = 0; c < weights.size[kChannel]; ++c, first += stride[kChannel]) {
        W& weight = own_weights[c * weights.stride[kChannel]];
        if (std::isfinite(weight)) continue;
        const W factor = std::exchange(weight, std::copysign(W(1), weight));
        if (is_final) continue;
        is_final = std::isnan(factor);
        const int64_t width = live.size[kWidth], pitch = stride[kHeight];
        for_each_index(with(with(live.size, kWidth, 1), kHeight, 1), [&](const Index& corner) {
          const int64_t offset = dot(live.begin, stride) + dot(corner, stride);
          for (int64_t column = 0; column < width; column += kLanes<W>) {
            const auto is_live = lane_numbers<W>() < Word<W>(width - column);
            W* to = plane + offset + column;
            const W* from = first + offset + column;
            for (int64_t rows = live.size[kHeight]; rows > 0; --rows, to += pitch, from += pitch)
              store(to, is_live ? load(to) + factor * load(from) : load(to));
          }
        });
      }
    });
  }

  // One line for each plane of the box, or one for them all if little lies between them.
  static void multiply_planes(LineProduct<W> product, const Index& cells, const Index& stride) {
    Index line = with(cells, kChannel, 1), lines = kOnes;
    const auto length = [&] { return dot(line, stride) - dot(kOnes, stride) + 1; };
    for (int axis : {kOuter, kDepth}) {
      const int64_t together = length(), count = std::exchange(line[axis], 1);
      const int64_t gap = stride[axis] - length();
      if (count > 1 && gap < kLineSlack<W>) {
        product.length = together;
        break;
      }
      lines[axis] = count;
      product.length = length();
    }
    for_each_index(lines, [&](const Index& at) {
      LineProduct<W> own = product;
      own.stage += dot(at, stride), own.sums += dot(at, stride);
      multiply(own);
    });
  }

  const ConvProblem& p_;
  const TileLimits limits_;
  const Operands operands_;
  const Results results_;
  const Stencil stencil_;
  const Box cells_;  // all of one group
  Grid boxes_;       // of those
  Grid blocks_;      // of the terms
  int64_t bundle_ = 1;
};

const char* refusal(const ConvProblem& p) {
  return phases_of(p) <= kMaxPhases ? nullptr : "the product of the strides is above 512";
}

const char* reluctance(const ConvProblem& p) {
  return fits_tile(p) ? reluctance_by_cost(Method::kThin, p) : kTileIsTooSmall;
}

size_t scratch_size(const ConvProblem& p) {
  return p.pass == Pass::kBackwardWeight ? weight_scratch_size(p, Across::kWidth) : 0;
}

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  if (p.pass == Pass::kBackwardWeight) return run_weight_gradient(p, data, context, Across::kWidth);
  if (!fits_tile(p)) {
    ConvProblem again = p;
    again.scratch_limit = 0;
    return kImplicitGemm.run(again, data, context);
  }
  with_wide_type(p.dtype, [&]<class W>() { Lines<W>(p, data).run(); });
}

}  // namespace

const ConvAlgorithm kThin{.name = "thin",
                          .refusal = refusal,
                          .reluctance = reluctance,
                          .scratch_size = scratch_size,
                          .run = run,
                          .mixes_orders = true,
                          .fuses_input = reads_x,
                          .fuses_epilogue = always,
                          .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
