// Forward and backward-data as an implicit matrix product:
//
//   sums[cell, channel] = sum over terms of  stage[cell, term] * panel[term, channel]
//
// where a term is a source channel and a tap.
//
// Layout   any mixture of orders. The stage keeps the source's order, and may be borrowed
//          (load.h). Unless the targets hold them, the sums are channels last with all phases
//          interleaved, so they leave as one dense box. Weights are packed into panels:
//          beforehand if there is scratch and it pays, else by each item as it goes.
//          Across groups, a lane has a source channel of its own and the terms are only the taps.
//          There, backward-data also takes a padding mode: an item adds its folds (folds.h).
//          Across channels, a term is a vector of them, and a panel is one target channel's.
// Threads  share out (bundle of groups, box of targets, range of channels). Each sum belongs to one
//          item.
// Limits   none: the terms come in blocks of channels and taps, small enough for the stage.
// Wins     when the channels fill most of a vector.
#include <atomic>
#include <utility>

#include "cpu/conv/absent_terms.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/folds.h"
#include "cpu/conv/load.h"
#include "cpu/conv/long_sums.h"
#include "cpu/conv/passes.h"
#include "cpu/partial_vectors.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <class W>
class Panels {
 public:
  Panels(const ConvProblem& p, const ConvData& data, Across across)
      : p_(p),
        limits_(p),
        operands_(p, data),
        results_(p, operands_),
        stencil_(operands_.drop_dead_taps(p, kWidth)),
        lanewise_(across == Across::kGroups),
        depth_(across == Across::kChannels ? kLanes<W> : 1),
        groups_(lanewise_ ? 1 : p.groups),
        bundle_(lanewise_ ? 1 : groups_in_bundle(p)),
        order_(across != Across::kFilters || operands_.source().stride[kChannel] == 1
                   ? StageOrder::kInterleaved
                   : StageOrder::kPlanar),
        panel_(widest_panel()),
        boxes_(with(operands_.target().size, kChannel, weights(0).size[kOuter])),
        blocks_(with(with(weights(0).size, kOuter, 1), kChannel,
                     round_up(weights(0).size[kChannel], depth_))) {
    choose_boxes();
    choose_blocks();
  }

  size_t scratch_size() const {
    const size_t size = round_up(groups_ * group_panels_size() * sizeof(W), kWorkspaceAlignment);
    const bool may_be_cut = cells() > kFewCells && nanoseconds<W>(products()) > 20e3;
    const bool may_be_reused = may_be_cut || positions(boxes_.counts()) > kReuses;
    return may_be_reused && size <= p_.scratch_limit ? size : 0;
  }

  // Whether an item can add to its sums those of the padding. They must fit where its own do, and
  // must not take a sum past its share of roundings (long_sums.h).
  bool can_fold() const {
    const bool replicates = p_.input.padding.mode == PaddingMode::kReplicate;
    double repeats = 1;
    for (int axis : kSpatial) {
      const Axis& a = stencil_[axis];
      const int64_t widest = std::max(a.before, overhang(a));
      if (widest >= a.input || (replicates && widest > boxes_.size[axis])) return false;
      if (widest) repeats *= replicates ? 1 + widest : 3;
    }
    const int64_t run = ceil_div(stencil_.terms_in(blocks_.size), runs_in_block());
    return blocks_.count() == 1 && largest_stage(1, 2).bytes() <= limits_.source_bytes &&
           run + repeats * runs_in_block() <= kLongestRun + kMaxRuns;
  }

  void run(const Context& context) {
    const bool has_scratch = scratch_size();
    balance([&] { return items(); }, [&] { return nanoseconds<W>(products()); },
            [&] { return smaller_box(); });
    if (has_scratch && positions(boxes_.counts()) > kReuses)
      pack_all(reinterpret_cast<W*>(context.scratch));
    const int64_t count = boxes_.count(), bundles = ceil_div(groups_, bundle_);
    parallel_items(items(), nanoseconds<W>(products()), [&](int64_t i, std::byte* tile) {
      Memory memory(limits_, Arena(tile));
      // Neighbouring groups share cache lines if channels come last.
      const bool last = order_ == StageOrder::kInterleaved;
      const int64_t first = (last ? i % bundles : i / count) * bundle_;
      for (int64_t group = first; group < std::min(first + bundle_, groups_); ++group) {
        make(group, boxes_[last ? i / bundles : i % count], memory);
      }
    });
  }

 private:
  using Memory = ThreadMemory<W>;
  static constexpr int64_t kPanel = kPanelWidth<W>;
  static constexpr int64_t kMaxChannels = 256, kMaxTerms = 1152;
  // Packed weights go through memory, which pays only if more than so many boxes use each.
  static constexpr int64_t kReuses = 2, kFewCells = 48;

  // ---- Planning ----

  View weights(int64_t group) const {
    return lanewise_ ? operands_.w : operands_.weights(group, groups_);
  }
  // Across groups, more lanes share no loads. So planes come a few at a time, in larger pieces.
  int64_t widest_panel() const {
    if (is_dot()) return 1;
    constexpr int64_t kFew = std::min<int64_t>(kPanel, 64 / sizeof(W));
    const bool has_planes = lanewise_ && operands_.source().stride[kChannel] != 1;
    return has_planes && p_.groups > 2 * kFew ? kFew : kPanel;
  }
  bool is_dot() const { return depth_ > 1; }
  // So many target channels, rounded up to fill whole vectors of sums.
  int64_t filled(int64_t channels) const {
    return is_dot() ? channels : round_up(channels, kLanes<W>);
  }
  int64_t sum_pitch(int64_t channels) const { return spread(filled(channels) * depth_, sizeof(W)); }
  int64_t terms_in(const Index& block) const { return stencil_.terms_in(block) / depth_; }
  int64_t cells() const { return positions(stencil_.cells_in(boxes_.size)); }
  int64_t items() const { return ceil_div(groups_, bundle_) * boxes_.count(); }
  double products() const {
    return 1.0 * bundle_ * cells() * filled(boxes_.size[kChannel]) *
           (volume(blocks_.total) + 16 * depth_);
  }
  // The largest that an item loads, given so many channels of a block.
  StagedSource largest_stage(int64_t channels, int64_t straddled = 1) const {
    Index cells = stencil_.cells_in(boxes_.size);
    for (int axis : kSpatial) cells[axis] += stencil_.phases()[axis] > 1 ? straddled : 0;
    if (lanewise_) channels = round_up(boxes_.size[kChannel], kLanes<W>);
    return {stencil_, cells, with(blocks_.size, kChannel, channels), order_, sizeof(W)};
  }
  double sum_bytes() const {
    return 1.0 * positions(boxes_.size) * sum_pitch(boxes_.size[kChannel]) * sizeof(W);
  }
  int64_t usual_stage_bytes() const { return std::min<int64_t>(224 << 10, limits_.source_bytes); }
  int64_t most_terms() const {
    const int64_t row_bytes = panel_width(0) * depth_ * sizeof(W);
    return std::min({kMaxTerms, limits_.offsets, limits_.panel_bytes / row_bytes});
  }
  int64_t runs_in_block() const { return runs_in(terms_in(blocks_.size)); }
  int64_t few_channels() const { return std::min<int64_t>(blocks_.total[kChannel], 16); }

  bool fewer_cells(int64_t above) {
    return cells() > above && stencil_.halve_positions(boxes_, stencil_.phases());
  }
  bool fewer_channels(int64_t above) {
    return boxes_.size[kChannel] > std::max(above, panel_) && (boxes_.halve(kChannel, panel_), 1);
  }
  // Fewer cells repeat the work on the weights, and fewer channels that on the source.
  bool smaller_box() {
    return fewer_cells(400) || fewer_channels(64) || fewer_cells(96) || fewer_channels(0) ||
           fewer_cells(kFewCells);
  }

  // Across groups, a few taps are little arithmetic, and memory is quickest if it is read in order.
  // So a box has all the channels, if its halo is then small.
  bool choose_whole_pixels() {
    const int64_t limit = usual_stage_bytes() / 2;
    while (fewer_cells(limits_.offsets / 2) ||
           (std::max(largest_stage(1).bytes(), sum_bytes()) > limit && fewer_cells(0)));
    if (cells() >= 12 && largest_stage(1).positions() <= 1.4 * cells()) return true;
    boxes_.size = boxes_.total;
    return false;
  }

  void choose_boxes() {
    const bool is_last = operands_.source().stride[kChannel] == 1;
    if (lanewise_ && is_last && volume(blocks_.total) <= 4 && choose_whole_pixels()) return;
    while (lanewise_ && fewer_channels(is_last ? 128 : 0));
    while (fewer_channels(is_dot() ? 8 : kMaxChannels) || fewer_cells(limits_.offsets / 2));
    while (sum_bytes() > std::min<int64_t>(160 << 10, limits_.sum_bytes) &&
           (fewer_cells(256) || fewer_channels(lanewise_ ? 128 : 64) || fewer_cells(128)));
    while (sum_bytes() > limits_.sum_bytes && (fewer_channels(0) || fewer_cells(0)));
    while (largest_stage(few_channels()).bytes() > usual_stage_bytes() &&
           (fewer_cells(96) || (lanewise_ && fewer_channels(0))));
    // Where channels come last, blocks of them would cut the source into short pieces.
    while (order_ == StageOrder::kInterleaved &&
           largest_stage(blocks_.total[kChannel]).bytes() > usual_stage_bytes() &&
           fewer_cells(is_dot() ? 32 : 256));
    // A small tile must still have room for a block of several taps.
    const Index kernel = std::exchange(blocks_.size, kOnes);
    while (largest_stage(few_channels()).bytes() > limits_.source_bytes / 2 && fewer_cells(0));
    blocks_.size = kernel;
  }

  void choose_blocks() {
    const auto too_many_taps = [&] {
      const StagedSource stage = largest_stage(few_channels());
      const Index taps = with(blocks_.size, kChannel, 1);
      const bool mostly_unread = stage.positions() > 4.0 * cells() * volume(taps);
      return stage.bytes() > limits_.source_bytes || stencil_.terms_in(taps) > most_terms() ||
             mostly_unread;
    };
    while (too_many_taps() && stencil_.halve_taps(blocks_, stencil_.cells_in(boxes_.size)));
    const int64_t& channels = blocks_.size[kChannel];
    while (terms_in(blocks_.size) > most_terms() ||
           (channels > few_channels() && largest_stage(channels).bytes() > usual_stage_bytes())) {
      blocks_.halve(kChannel, is_dot() ? depth_ : 16);
    }
  }

  // ---- Weights ----

  // Packed weights are [group][panel][block][phase][term][channel of the panel].
  int64_t group_panels_size() const {
    return filled(boxes_.total[kChannel]) * blocks_.count() * volume(blocks_.size);
  }
  int64_t panel_width(int64_t first) const {
    return std::min(panel_, filled(boxes_.total[kChannel] - first));
  }
  W* packed_block(int64_t group, int64_t first, int64_t block) const {
    return packed_ + group * group_panels_size() +
           (first * blocks_.count() + panel_width(first) * block) * volume(blocks_.size);
  }

  // The panel of the target channels from `first`, for a box of taps of this size.
  View as_panel(const W* panel, int64_t first, Index size) const {
    size[kOuter] = panel_width(first);
    Index stride = interleaved_strides(size, size[is_dot() ? kChannel : kOuter]);
    if (!is_dot()) stride[kChannel] = std::exchange(stride[kOuter], 1);
    return view_of(const_cast<W*>(panel), size, stride);
  }

  void pack(const View& weights, int64_t first, const Box& taps, W* panel) const {
    gather(weights, taps.along(kOuter, first, panel_width(first)),
           as_panel(panel, first, taps.size));
  }

  void pack_all(W* scratch) {
    packed_ = scratch;
    const int64_t panels = ceil_div(boxes_.total[kChannel], panel_);
    const int64_t blocks = groups_ * panels * blocks_.count();
    const Grid slices = slices_to_pack(blocks_.size, blocks);
    // A strided layer may have few channels, so threads also share out their phases.
    const int64_t threads_each =
        ceil_div<int64_t>(pyconv_get_num_threads(), blocks * slices.count());
    const int64_t shares = std::min(threads_each, volume(stencil_.phases()));
    const Index counts{groups_, panels, blocks_.count(), slices.count(), shares};
    const double cost = 1.0 * panel_ * volume(slices.size) / shares;
    parallel_items(volume(counts), cost, [&](int64_t item, std::byte*) {
      const auto [group, number, block, slice, share] = unflatten(item, counts);
      const int64_t first = number * panel_, c = slice * slices.size[kChannel];
      W* panel = packed_block(group, first, block);
      int64_t phase = 0;
      stencil_.for_each_phase(blocks_[block], [&](const Box& taps, auto) {
        if (phase++ % shares == share && c < taps.size[kChannel]) {
          const View whole = as_panel(panel, first, taps.size);
          const Box part = Box{{}, whole.size}.along(
              kChannel, c, std::min(slices.size[kChannel], taps.size[kChannel] - c));
          gather(weights(group), taps.along(kOuter, first, panel_width(first))[part], whole[part]);
          if (!all_finite(whole[part])) packed_are_finite_ = false;
        }
        panel += volume(taps.size) * panel_width(first);
      });
    });
  }

  // ---- One item ----

  void make(int64_t group, const Box& box, Memory& memory) const {
    const Results results = results_.part(group, groups_);
    const View& target = results.tensor();
    const int64_t width = filled(box.size[kChannel]);
    const bool in_place = sums_in_place(target[box]);
    const Index size = with(box.size, kChannel, box.size[kChannel] * depth_);
    View sums = in_place ? target[box]
                         : view_of(memory.sums, size, interleaved_strides(size, sum_pitch(width)));
    const int tail = in_place ? box.size[kChannel] % kLanes<W> : 0;
    // Many phases scatter the first writes, so a fill with zeros fetches the lines first, in order.
    const bool fills_first =
        tail && volume(stencil_.phases()) > 16 && is_store_first_slow_to_miss();
    const bool overwrites = stencil_.serves_all_phases(blocks_.size) && !fills_first;
    if (!overwrites) fill(sums, 0);
    LongSums long_sums(memory.sums, memory.totals, box.size[kOuter] * sums.stride[kOuter]);

    results.list_lines(box, in_place, memory.prefetches);

    for (int64_t b = 0, blocks = blocks_.count(); b < blocks; ++b) {
      if (should_stop()) return;
      long_sums.expect(runs_in_block());
      add_block(group, box, b, sums,
                {.tail = tail,
                 .overwrite = b == 0 && overwrites,
                 .prefetches = b + 1 == blocks ? &memory.prefetches : nullptr},
                memory);
    }
    long_sums.finish();
    if (is_dot()) sums = add_lanes(sums, memory.totals);
    results.store(box, sums);
  }

  // Across groups, a pixel of several panels is quicker to copy than to sweep once for each.
  Borrow borrowing() const {
    if (!lanewise_) return Borrow::kWithoutHalo;
    return p_.groups <= panel_ ? lanewise_borrowing(operands_.source()) : Borrow::kNever;
  }

  // Adds the terms of the block with this number to the sums of a box, and then its folds.
  void add_block(int64_t group, const Box& box, int64_t number, const View& sums,
                 PanelProduct<W> product, Memory& memory) const {
    const View source = operands_.source().part(kChannel, group, groups_);
    const Box block = blocks_[number];
    const int64_t first = box.begin[kChannel], width = filled(box.size[kChannel]);
    std::optional<StagedSource> stage;
    const auto load_stage = [&](const Box& cells, const Box& taps) {
      const Box read = lanewise_ ? taps.along(kChannel, first, width) : taps;
      stage.emplace(stencil_, cells.size, read.size, order_, sizeof(W));
      product.stage = static_cast<const W*>(
          stage->load(source, operands_.source_padding, cells, read, memory.source, borrowing()));
    };
    const auto add_part = [&](const Box& part) {
      load_stage(stencil_.cells_of(box[part]), block);
      add_terms(group, box[part], block, packed_ ? number : -1, *stage, sums[part], product,
                memory);
    };
    if (borrowing() == Borrow::kLanewise && stencil_.phases() == kOnes) {
      for_interior_and_strips(stencil_, stencil_.cells_of(box), block, std::cref(add_part));
    } else {
      add_part({{}, box.size});
    }
    if (!has_folds(p_)) return;
    product.overwrite = false;
    for_each_fold(p_, box, [&](const Fold& fold) {
      const Box places = stencil_.cells_of(fold.places);
      if (!stage->holds(places, fold.taps)) load_stage(places, fold.taps);
      add_terms(group, fold.places, fold.taps, -1, *stage, sums[fold.targets], product, memory);
    });
  }

  // Turns vectors of sums into planes of results.
  static View add_lanes(const View& sums, W* planes) {
    const Index size = with(sums.size, kChannel, sums.size[kChannel] / kLanes<W>);
    const int64_t count = positions(size), pitch = round_up(count, kLanes<W>);
    for (int64_t c = 0; c < size[kChannel]; ++c) {
      const W* lanes = static_cast<W*>(sums.data) + c * kLanes<W>;
      for (int64_t i = 0; i < count; ++i, lanes += sums.stride[kWidth]) {
        planes[c * pitch + i] = sum_of_lanes(load(lanes));
      }
    }
    return view_of(planes, size, planar_strides(size, pitch));
  }

  // Adds a block's terms to the sums of a box. `packed` is the block's number, or else -1.
  void add_terms(int64_t group, const Box& box, const Box& block, int64_t packed,
                 const StagedSource& stage, const View& sums, PanelProduct<W> product,
                 Memory& memory) const {
    const int64_t first = box.begin[kChannel], width = filled(box.size[kChannel]);
    const Box cells = stencil_.cells_of(box);
    const W* const source = product.stage + stage.offset_of(cells.begin);
    const bool checks_weights = (packed < 0 || !packed_are_finite_) &&
                                operands_.source_padding.is_zeros() &&
                                leaves_source(stencil_, cells, block);
    product.lanewise = lanewise_ || is_dot();
    const int tail = product.tail;  // of the last panel
    const auto aim = [&](const Box& own_cells, const Box& targets,
                         const Box& taps) __attribute__((noinline)) {
      product.rows = offsets_of(own_cells, stage.cell_stride(), memory.rows);
      product.terms = {};
      if (volume(taps.size) > 0) {
        product.terms = is_dot() ? stage.vector_offsets(taps, depth_, memory.terms)
                                 : stage.tap_offsets(taps, memory.terms);
      }
      product.sum_rows = offsets_of(targets, sums.stride, memory.sum_rows).data();
    };
    int64_t terms_before = 0;
    stencil_.for_each_phase(block, [&](const Box& taps, const Index& phase) {
      const auto share = stencil_.share_of(box, phase);
      const Box &own_cells = share.first, &targets = share.second;
      const int64_t skipped = std::exchange(terms_before, terms_before + volume(taps.size));
      if (volume(own_cells.size) == 0) return;

      aim(own_cells, targets, taps);
      for (int64_t j = 0; j < width; j += panel_) {
        product.stage = source + (lanewise_ ? j : 0);
        product.width = panel_width(first + j) * depth_;
        product.sums = static_cast<W*>(sums.data) + j * depth_;
        product.tail = j + panel_ >= width ? tail : 0;
        product.panel = memory.panel;
        if (packed >= 0) {
          product.panel = packed_block(group, first + j, packed) + skipped * panel_width(first + j);
        } else {
          pack(weights(group), first + j, taps, memory.panel);
        }
        if (!checks_weights || all_finite(as_panel(product.panel, first + j, taps.size))) {
          multiply(product);
          continue;
        }
        // A part's weights are quickest to get from the whole panel, if there is room for both.
        const View whole = as_panel(product.panel, first + j, taps.size);
        const int64_t used = round_up<int64_t>(stage.bytes(), 64) / sizeof(W);
        const bool has_room =
            (used + volume(whole.size)) * sizeof(W) <= size_t(limits_.source_bytes);
        W* const own = has_room ? memory.source + used : memory.panel;
        const auto add_part = [&](const Box& part, const Box& live) {
          product.panel = own;
          if (volume(live.size) == 0 || (has_room && live.size == taps.size)) {
            product.panel = static_cast<W*>(whole.data);
          } else if (has_room) {
            copy(whole[live.along(kOuter, 0, whole.size[kOuter])],
                 as_panel(own, first + j, live.size));
          } else {
            pack(weights(group), first + j, taps[live], own);
          }
          aim(own_cells[part], targets[part], taps[live]);
          multiply(product);
        };
        for_each_part(stencil_, cells[own_cells], taps, [](const Box&) { return false; }, add_part);
        aim(own_cells, targets, taps);
      }
    });
  }

  // Whether the targets can be their own sums, which saves a copy.
  bool sums_in_place(const View& targets) const {
    return !is_dot() && results_.can_hold_sums(targets.size[kChannel]) &&
           (kHasMaskedMoves || targets.size[kChannel] % kLanes<W> == 0) &&
           dot(targets.size, targets.stride) <= INT32_MAX &&
           blocks_.count() * runs_in_block() <= kMaxRuns;
  }

  const ConvProblem& p_;
  const TileLimits limits_;
  Operands operands_;  // without dead taps
  const Results results_;
  const Stencil stencil_;
  const bool lanewise_;
  const int64_t depth_;  // the source channels in a term
  const int64_t groups_, bundle_;
  const StageOrder order_;
  const int64_t panel_;  // the width of a whole one
  Grid boxes_;           // of one group's targets
  Grid blocks_;          // of the terms
  W* packed_ = nullptr;
  std::atomic<bool> packed_are_finite_ = true;
};

}  // namespace

size_t panel_scratch_size(const ConvProblem& p, Across across) {
  return with_wide_type(p.dtype,
                        [&]<class W>() { return Panels<W>(p, {}, across).scratch_size(); });
}

bool can_fold_across_groups(const ConvProblem& p) {
  return with_wide_type(p.dtype,
                        [&]<class W>() { return Panels<W>(p, {}, Across::kGroups).can_fold(); });
}

void run_panels(const ConvProblem& p, const ConvData& data, const Context& context, Across across) {
  with_wide_type(p.dtype, [&]<class W>() { Panels<W>(p, data, across).run(context); });
}

}  // namespace pyconv::cpu::PYCONV_ISA
