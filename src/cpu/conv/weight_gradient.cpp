// Backward-weight as the transposed implicit matrix product:
//
//   sums[(channel, tap), filter] = sum over outputs o of  stage[o, (channel, tap)] * y[o, filter]
//
// Layout   any mixture of orders. x is loaded as the forward pass loads it, and y is packed into
//          panels. Across groups, a lane has a channel of x of its own. Across the width, each
//          weight has a vector of sums, whose lanes are added up at the end. Across channels, a
//          row is a vector of them, and a panel repeats one filter's y in every lane.
// Threads  share out (chunk of the outputs, bundle of groups, block of w). With no scratch there
//          is one chunk, and the blocks are smaller.
// Limits   none.
// Wins     as the passes with the same lanes do.
#include <bit>
#include <utility>

#include "cpu/conv/absent_terms.h"
#include "cpu/conv/load.h"
#include "cpu/conv/long_sums.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/weight_chunks.h"
#include "cpu/masks.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <class W>
class WeightGradient {
 public:
  WeightGradient(const ConvProblem& p, const ConvData& data, Across across)
      : limits_(p),
        operands_(p, data),
        stencil_(p),
        across_(across),
        groups_(across == Across::kGroups ? 1 : p.groups),
        order_(stage_order()),
        boxes_(with(operands_.y.size, kChannel, 1)),
        blocks_(operands_.w.part(kOuter, 0, groups_).size),
        chunks_(p, operands_) {
    choose_sizes(groups_ > 1 && !is_dot() ? groups_in_bundle(p) : 1);
  }

  size_t scratch_size() const { return chunks_.scratch_size(); }

  void run(const Context& context) const {
    const Index counts{1, 1, chunks_.count(), ceil_div(groups_, bundle_), blocks_.count()};
    parallel_items(volume(counts), nanoseconds<W>(products()), [&](int64_t item, std::byte* tile) {
      Memory memory(limits_, Arena(tile));
      const Index at = unflatten(item, counts);
      const int64_t first = at[3] * bundle_;
      const Range<int64_t> groups{first, std::min(first + bundle_, groups_)};
      for (bool checks_y = checks_y_first();
           !make(context, at[2], groups, blocks_[at[4]], checks_y, memory);)
        checks_y = true;
    });
    chunks_.finish(context);
  }

 private:
  using Memory = ThreadMemory<W>;
  static constexpr int64_t kPanel = kPanelWidth<W>;

  // ---- Planning ----

  bool is_dot() const { return across_ == Across::kChannels; }
  bool has_vector_each() const { return across_ == Across::kWidth || is_dot(); }  // filter

  StageOrder stage_order() const {
    if (across_ == Across::kWidth) return StageOrder::kLines;
    // Rows of neighbouring taps should share cache lines, as they do in planes.
    const bool is_narrow = groups_ == 1 && operands_.x.size[kChannel] <= kNarrowPixel;
    const bool last = operands_.x.stride[kChannel] == 1 &&
                      (is_narrow || positions(with(operands_.w.size, kOuter, 1)) == 1);
    return across_ != Across::kFilters || last ? StageOrder::kInterleaved : StageOrder::kPlanar;
  }

  // The sums that a row has for so many filters.
  int64_t sum_width(int64_t filters) const {
    return has_vector_each() ? filters * kLanes<W> : round_up(filters, kLanes<W>);
  }
  int64_t channels_in_row() const { return is_dot() ? kLanes<W> : 1; }
  int64_t rows() const {
    const Index& size = blocks_.size;
    return ceil_div(size[kChannel], channels_in_row()) * positions(with(size, kOuter, 1));
  }
  // Of one item.
  double products() const {
    const int64_t filters = blocks_.size[kOuter];
    return bundle_ * (rows() + 16.0) * volume(boxes_.total) / chunks_.count() *
           (across_ == Across::kWidth ? 2 * filters : sum_width(filters));
  }
  // Of the microkernel, for each sum.
  int64_t runs_in_box(const Index& size) const {
    if (across_ != Across::kWidth) return runs_in(volume(size));
    return runs_in(volume(size) / kLanes<W>) + runs_in(volume(with(size, kWidth, 1)));
  }
  // The block's channels of x, and its taps.
  Box read_by(const Box& block) const {
    if (is_dot())
      return block.along(kChannel, block.begin[kChannel],
                         round_up(block.size[kChannel], kLanes<W>));
    if (across_ != Across::kGroups) return block;
    return block.along(kChannel, block.begin[kOuter], sum_width(block.size[kOuter]));
  }
  StagedSource stage_for(const Index& outputs, const Index& block) const {
    const Index read = read_by({{}, block}).size;
    return {stencil_, outputs, with(read, kChannel, bundle_ * read[kChannel]), order_, sizeof(W)};
  }

  void choose_sizes(int64_t bundle) {
    const bool lines = across_ == Across::kWidth;
    const auto stage = [&] { return stage_for(boxes_.size, blocks_.size); };
    const auto fewer_outputs = [&](int64_t above) {
      return volume(boxes_.size) > above &&
             stencil_.halve_positions(boxes_, with(kOnes, kWidth, lines ? kLanes<W> : 1));
    };
    // Only whole groups lie side by side, so a bundle ends before its groups are cut.
    const auto fewer_groups = [&] { return bundle_ > 1 && (bundle_ /= 2); };
    const auto fewer_filters = [&](int64_t above) {
      const int64_t granule = has_vector_each() ? 1 : kPanel;
      return blocks_.size[kOuter] > std::max(above, granule) &&
             (fewer_groups() || (blocks_.halve(kOuter, granule), 1));
    };
    const auto fewer_channels = [&](int64_t rows_above) {
      return blocks_.size[kChannel] > channels_in_row() && rows() > rows_above &&
             (fewer_groups() || (blocks_.halve(kChannel, 16), 1));
    };
    const auto fewer_taps = [&] { return stencil_.halve_taps(blocks_, boxes_.size); };
    const auto sum_bytes = [&] {
      return 1.0 * bundle_ * rows() * spread(sum_width(blocks_.size[kOuter]), sizeof(W)) *
             sizeof(W);
    };
    bundle_ = bundle;
    while (sum_bytes() > std::min<int64_t>(160 << 10, limits_.sum_bytes) && fewer_groups());

    const bool planar_groups = across_ == Across::kGroups && operands_.x.stride[kChannel] != 1;
    while (bundle_ == 1 && fewer_filters(is_dot() ? 8 : lines ? 4 : planar_groups ? 0 : 128));
    const auto lines_in_box = [&] { return volume(with(boxes_.size, kWidth, 1)); };
    const auto most_outputs = [&] {
      const int64_t terms = std::min<int64_t>(1024, limits_.offsets);
      if (lines)
        return lines_in_box() > terms ? terms
                                      : std::min<int64_t>(8192, limits_.offsets * kLanes<W>);
      const int64_t row_bytes = std::min(kPanel, sum_width(blocks_.size[kOuter])) * sizeof(W);
      return std::min(terms, limits_.panel_bytes / row_bytes);
    };
    while (fewer_outputs(most_outputs()) || fewer_channels(512));
    const auto y_bytes = [&] {
      const int64_t plane = lines_in_box() * std::max<int64_t>(boxes_.size[kWidth], kLanes<W>);
      return 1.0 * bundle_ * blocks_.size[kOuter] * spread(plane, sizeof(W)) * sizeof(W);
    };
    while (lines && y_bytes() > limits_.panel_bytes && fewer_outputs(0));
    while ((rows() > limits_.offsets || sum_bytes() > limits_.sum_bytes) &&
           (fewer_filters(0) || fewer_channels(0) || fewer_taps()));
    const int64_t few_outputs =
        std::min<int64_t>(is_dot() ? 32 : 128, limits_.source_bytes >> 10) * (lines ? 16 : 1);
    while (stage().bytes() > std::min<int64_t>(160 << 10, limits_.source_bytes) &&
           (fewer_outputs(few_outputs) || (across_ == Across::kGroups && fewer_filters(0))));
    while (stage().positions() >
               4.0 * volume(boxes_.size) * positions(with(blocks_.size, kOuter, 1)) &&
           fewer_taps());
    while (stage().bytes() > limits_.source_bytes &&
           (fewer_groups() || fewer_channels(0) || fewer_taps() || fewer_outputs(0)));

    // Chunks cost a pass over w each, and smaller blocks cost more packing.
    const auto items = [&] {
      return ceil_div(groups_, bundle_) * blocks_.count() * chunks_.count();
    };
    const auto too_few = [&] {
      return items() < kEnoughItems && nanoseconds<W>(products()) > 20e3;
    };
    while (too_few() && volume(boxes_.total) >= 512 * chunks_.count() && chunks_.split());
    while (boxes_.count() < chunks_.count() && fewer_outputs(0));
    // What follows depends on the threads, so its items must nest in those that it starts from.
    checked_groups_ = bundle_, checked_filters_ = blocks_.size[kOuter];
    const auto smaller_block = [&] {
      if (!(fewer_groups() || fewer_filters(64) || fewer_channels(96) || fewer_filters(0)))
        return false;
      if (checked_groups_ < groups_ && checked_groups_ % bundle_) bundle_ = 1;
      if (checked_filters_ < blocks_.total[kOuter] && checked_filters_ % blocks_.size[kOuter])
        blocks_.size[kOuter] = has_vector_each() ? 1 : kPanel;
      return true;
    };
    balance(items, [&] { return nanoseconds<W>(products()); }, smaller_block);
  }

  // ---- One item ----

  // The channels of y that decide whether an item cuts its boxes (absent_terms.h). That changes how
  // sums are rounded, so they are the same for any number of threads.
  View checked_channels(int64_t group, int64_t filter) const {
    const int64_t filters = blocks_.total[kOuter];
    group -= group % checked_groups_, filter -= filter % checked_filters_;
    const int64_t count =
        std::min(checked_groups_, groups_ - group) * std::min(checked_filters_, filters - filter);
    return operands_.y[Box{{}, operands_.y.size}.along(kChannel, group * filters + filter, count)];
  }

  // With few rows that check would be much of the work. An item whose own sums reveal all that the
  // check would find then does without it, and starts again if they are not finite.
  bool checks_y_first() const {
    return rows() >= 256 || bundle_ < checked_groups_ || blocks_.size[kOuter] < checked_filters_;
  }

  struct Bundle {
    int64_t groups, stages_apart, sums_apart;
  };

  // False if it must be called again, to check y.
  bool make(const Context& context, int64_t chunk, Range<int64_t> groups, const Box& block,
            bool checks_y, Memory& memory) const {
    const int64_t pitch = spread(sum_width(block.size[kOuter]), sizeof(W));
    const Box rows = (is_dot() ? read_by(block) : block).along(kOuter, 0, 1);
    Index stride = interleaved_strides(rows.size, is_dot() ? rows.size[kChannel] : pitch);
    Bundle bundle{.groups = groups.size(), .sums_apart = block.size[kOuter] * stride[kOuter]};
    if (!is_dot()) {
      stride[kChannel] = std::exchange(stride[kOuter], across_ == Across::kWidth ? kLanes<W> : 1);
      bundle.sums_apart = volume(rows.size) * pitch;
    }
    const int64_t count = groups.size() * bundle.sums_apart;
    std::fill_n(memory.sums, count, W{});
    LongSums long_sums(memory.sums, memory.totals, count);

    // From a range of one group's channels to those of the bundle.
    const auto in_bundle = [&](const Box& box, const View& image) {
      const int64_t first = groups.begin * (image.size[kChannel] / groups_) + box.begin[kChannel];
      return box.along(kChannel, first, groups.size() * box.size[kChannel]);
    };
    const View checked = checked_channels(groups.begin, block.begin[kOuter]);
    const bool may_be_spoilt =
        operands_.source_padding.is_zeros() && leaves_source(stencil_, {{}, boxes_.total}, rows);
    const auto is_spoilt = [&] {
      return may_be_spoilt && !checks_y &&
             !all_finite(view_of(memory.sums, with(kOnes, kWidth, count), kOnes));
    };
    // A pixel of over two panels is quicker to copy than to sweep once for each. Strips change the
    // rounding, so this goes by the block from before it was cut for the threads.
    const bool may_borrow = across_ == Across::kGroups && checked_filters_ <= 2 * kPanel;
    const Borrow borrowing = may_borrow ? lanewise_borrowing(operands_.x) : Borrow::kNever;
    const Range<int64_t> boxes = chunks_.share(chunk, boxes_.count());
    const auto add_box = [&](const Box& box) {
      StagedSource stage = stage_for(box.size, block.size);
      const W* staged = static_cast<const W*>(stage.load(operands_.x, operands_.source_padding, box,
                                                         in_bundle(read_by(block), operands_.x),
                                                         memory.source, borrowing));
      bundle.stages_apart = block.size[kChannel] * stage.cell_stride()[kChannel];
      const auto is_harmless = [&](const Box& part) {
        return all_finite(checked[box[part].along(kChannel, 0, checked.size[kChannel])]);
      };
      const auto add_part = [&](const Box& part, const Box& live) __attribute__((noinline)) {
        if (volume(live.size) == 0) return;
        long_sums.expect(runs_in_box(part.size));
        PanelProduct<W> product{
            .stage = staged + dot(part.begin, stage.cell_stride()),
            .rows = is_dot() ? stage.vector_offsets(rows[live], kLanes<W>, memory.rows)
                             : stage.tap_offsets(rows[live], memory.rows),
            .panel = memory.panel,
            .sums = memory.sums,
            .sum_rows = sum_offsets(live, stride, memory.sum_rows),
            .lanewise = across_ != Across::kFilters};
        const Box outputs = box[part].along(kChannel, block.begin[kOuter], block.size[kOuter]);
        if (across_ == Across::kWidth)
          return add_lines(product, bundle, in_bundle(outputs, operands_.y), stage.cell_stride(),
                           memory);
        product.terms = offsets_of({{}, part.size}, stage.cell_stride(), memory.terms);
        for (int64_t group = groups.begin; group < groups.end; ++group) {
          const View y = operands_.y.part(kChannel, group, groups_);
          is_dot() ? add_filters(product, stride[kOuter], y, outputs, memory)
                   : add_panels(product, y, outputs, memory);
          product.stage += bundle.stages_apart, product.sums += bundle.sums_apart;
        }
      };
      if (may_be_spoilt && checks_y) {
        for_each_part(stencil_, box, rows, std::cref(is_harmless), std::cref(add_part));
      } else {
        add_part({{}, box.size}, {{}, rows.size});
      }
    };
    for (int64_t b = boxes.begin; b < boxes.end; ++b) {
      if (should_stop()) return true;
      const Box box = boxes_[b];
      if (borrowing == Borrow::kNever) {
        add_box(box);
      } else {
        for_interior_and_strips(stencil_, box, block, [&](const Box& part) { add_box(box[part]); });
      }
      if (b + 1 < boxes.end && std::has_single_bit<uint64_t>(b + 1 - boxes.begin) && is_spoilt())
        return false;
    }
    long_sums.finish();
    if (is_spoilt()) return false;

    if (across_ == Across::kWidth) {
      for (W* lanes = memory.sums; lanes < memory.sums + count; lanes += kLanes<W>) {
        *lanes = sum_of_lanes(load(lanes));
      }
    }
    for (int64_t g = 0; g < bundle.groups; ++g) {
      const View sums = view_of(memory.sums + g * bundle.sums_apart, block.size, stride);
      chunks_.put(context, chunk, groups.begin + g, groups_, block, sums);
    }
    return true;
  }

  // In the order of the stage's rows.
  const int32_t* sum_offsets(const Box& rows, const Index& stride, int32_t* memory) const {
    if (!is_dot()) return offsets_of(rows, stride, memory).data();
    Table(memory, dot(rows.begin, stride))
        .repeat(with(kOnes, kChannel, rows.size[kChannel] / kLanes<W>),
                with({}, kChannel, kLanes<W>))
        .repeat(with(rows.size, kChannel, 1), stride);
    return memory;
  }

  void add_panels(PanelProduct<W> product, const View& y, const Box& outputs,
                  Memory& memory) const {
    const int64_t width = sum_width(outputs.size[kChannel]);
    for (int64_t j = 0; j < width; j += kPanel) {
      product.width = std::min(kPanel, width - j);
      const Box box = outputs.along(kChannel, outputs.begin[kChannel] + j, product.width);
      gather(y, box, view_of(memory.panel, box.size, interleaved_strides(box.size, product.width)));
      multiply(product);
      product.stage += product.lanewise ? kPanel : 0;
      product.sums += kPanel;
    }
  }

  void add_filters(PanelProduct<W> product, int64_t sums_apart, const View& y, const Box& outputs,
                   Memory& memory) const {
    const Index size = with(outputs.size, kChannel, product.width = kLanes<W>);
    for (int64_t f = 0; f < outputs.size[kChannel]; ++f) {
      copy(y[outputs.along(kChannel, outputs.begin[kChannel] + f, 1)],
           view_of(memory.panel, size, interleaved_strides(size, kLanes<W>)));
      multiply(product);
      product.sums += sums_apart;
    }
  }

  void add_lines(PanelProduct<W> product, const Bundle& bundle, const Box& outputs,
                 const Index& cell_stride, Memory& memory) const {
    const int64_t width = outputs.size[kWidth], whole = width - width % kLanes<W>;
    const int64_t filters = outputs.size[kChannel] / bundle.groups;
    const W* const source = product.stage;
    product.width = kLanes<W>;
    for (const Range<int64_t> columns : {Range<int64_t>{0, whole}, {whole, width}}) {
      if (columns.size() == 0) continue;
      const Box box = outputs.along(kWidth, outputs.begin[kWidth] + columns.begin, columns.size());
      const int64_t vectors = ceil_div(columns.size(), kLanes<W>);
      const Index size = with(box.size, kWidth, vectors * kLanes<W>);
      const int64_t plane = spread(positions(size), sizeof(W));
      const bool is_ragged = columns.size() < kLanes<W>;
      if (is_ragged) std::fill_n(memory.panel, size[kChannel] * plane, W{});
      gather(operands_.y, box, view_of(memory.panel, box.size, planar_strides(size, plane)));
      product.terms = offsets_of(
          {with({}, kWidth, columns.begin), with(with(size, kChannel, 1), kWidth, vectors),
           with(kOnes, kWidth, kLanes<W>)},
          cell_stride, memory.terms);
      for (int64_t f = 0; f < box.size[kChannel]; ++f) {
        product.stage = source + f / filters * bundle.stages_apart;
        product.panel = memory.panel + f * plane;
        product.sums = memory.sums + f / filters * bundle.sums_apart + f % filters * kLanes<W>;
        is_ragged ? multiply_first_lanes(product, columns.size()) : multiply(product);
      }
    }
  }

  // The other lanes are dropped: with zeros for y, they would still carry a NaN of x to taps that
  // never read it.
  static void multiply_first_lanes(const PanelProduct<W>& product, int count) {
    constexpr size_t kRows = 32;
    alignas(64) W sums[kRows * kLanes<W>];
    int32_t sum_rows[kRows];
    for (size_t i = 0; i < kRows; ++i) sum_rows[i] = i * kLanes<W>;
    const auto is_live = lane_numbers<W>() < Word<W>(count);
    PanelProduct<W> some = product;
    some.sums = sums, some.sum_rows = sum_rows, some.overwrite = true;
    for (size_t first = 0; first < product.rows.size(); first += kRows) {
      some.rows = product.rows.subspan(first, std::min(kRows, product.rows.size() - first));
      multiply(some);
      for (size_t i = 0; i < some.rows.size(); ++i) {
        W* const row = product.sums + product.sum_rows[first + i];
        store(row, load(row) + (is_live ? load(sums + sum_rows[i]) : 0));
      }
    }
  }

  const TileLimits limits_;
  const Operands operands_;
  const Stencil stencil_;
  const Across across_;
  const int64_t groups_;
  const StageOrder order_;
  Grid boxes_;   // of the outputs
  Grid blocks_;  // of one group's weights
  WeightChunks chunks_;
  int64_t bundle_ = 1;
  int64_t checked_groups_, checked_filters_;  // so many are cut at the border together
};

}  // namespace

size_t weight_scratch_size(const ConvProblem& p, Across across) {
  return with_wide_type(p.dtype,
                        [&]<class W>() { return WeightGradient<W>(p, {}, across).scratch_size(); });
}

void run_weight_gradient(const ConvProblem& p, const ConvData& data, const Context& context,
                         Across across) {
  with_wide_type(p.dtype, [&]<class W>() { WeightGradient<W>(p, data, across).run(context); });
}

}  // namespace pyconv::cpu::PYCONV_ISA
