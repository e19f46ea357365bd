// Forward and backward-data. As in panels.cpp,
//
//   sums[cell, channel] = sum over terms of  stage[cell, term] * panel[term, channel]
//
// Layout   any mixture of orders. The stage is channels last, and a left tile is 16 of its rows.
//          A channels-last source with no halo may be its own stage. The sums have the same rows,
//          and what they get in the halo is never stored. A step takes 32 channels of one tap, or
//          all of a few channels for several taps. Only zeros meet the zeros that fill up a step,
//          so no NaN spreads. Weights are packed beforehand if there is scratch and it pays, else
//          by each item as it goes. The sums of small groups lie side by side, and are stored
//          together.
// Threads  share out (bundle of groups, box of targets, range of channels).
#include <utility>

#include "cpu/conv/amx/passes.h"
#include "cpu/conv/amx/product.h"
#include "cpu/conv/amx/repair.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/long_sums.h"

namespace pyconv::cpu::PYCONV_ISA::amx {
namespace {

constexpr int64_t kPanel = 2 * kSide;  // the channels that are packed together
constexpr int64_t kMaxChannels = 256, kMaxTaps = 128, kMaxTerms = 4608, kMaxCells = 4096;

struct Memory {
  static constexpr int64_t kBytes = 768 << 10;

  float sums[kBytes / sizeof(float)], totals[kBytes / sizeof(float)];
  BFloat16 source[kBytes / sizeof(BFloat16)];
  float widened[kMaxDepth * kMaxTaps * kPanel];
  Pair panel[kMaxTerms / 2 * kPanel];
  int32_t rows[kMaxCells], sum_rows[kMaxCells], columns[kMaxChannels / kSide];
  int32_t taps[kMaxTaps], steps[kMaxSteps], panel_steps[kMaxSteps];
};
static_assert(sizeof(Memory) <= kTileBytes);

class DataPass {
 public:
  DataPass(const ConvProblem& p, const ConvData& data)
      : p_(p),
        operands_(p, data),
        results_(p, operands_),
        stencil_(p),
        boxes_(operands_.target().part(kChannel, 0, p.groups).size),
        blocks_(padded_terms()),
        bundle_(std::min(p.groups, 2 * groups_in_bundle(p))) {
    choose_sizes();
  }

  Estimate estimate() const {
    return {steps(boxes_.size) * boxes_.count() * p_.groups, scratch_size()};
  }

  void run(const Context& context) {
    if (scratch_size()) pack_all(reinterpret_cast<Pair*>(context.scratch));
    balance([&] { return items(); }, [&] { return nanoseconds(); },
            [&] { return halve_boxes(32); });
    const int64_t bundles = ceil_div(p_.groups, bundle_);
    parallel_items(items(), nanoseconds(), [&](int64_t item, std::byte* memory) {
      const int64_t first = item % bundles * bundle_, end = std::min(first + bundle_, p_.groups);
      for (int64_t group = first; group < end; group += groups_together()) {
        make({group, std::min(group + groups_together(), end)}, boxes_[item / bundles],
             *reinterpret_cast<Memory*>(memory));
      }
    });
  }

 private:
  // ---- Planning ----

  Index padded_terms() const {
    const Index size = with(operands_.weights(0, p_.groups).size, kOuter, 1);
    const int64_t granule = size[kChannel] <= kFewChannels ? 2 : kMaxDepth;
    return with(size, kChannel, round_up(size[kChannel], granule));
  }

  // How many of a phase's taps along the width one step takes.
  int64_t taps_per_step(int64_t count) const {
    const Axis& a = stencil_[kWidth];
    if (a.stride % a.dilation != 0 || (!stencil_.is_backward() && a.dilation > 1)) return 1;
    if (!stencil_.is_backward() && blocks_.size[kWidth] < a.stride) return 1;
    int64_t taps = std::max<int64_t>(kMaxDepth / blocks_.total[kChannel], 1);
    while (count % taps != 0) --taps;
    return taps;
  }

  StagedSource stage_for(const Index& cells, const Index& block) const {
    return {stencil_, cells, block, StageOrder::kRows, sizeof(BFloat16)};
  }
  // The largest that a box of this size loads.
  StagedSource largest_stage(const Index& size) const {
    Index cells = stencil_.cells_in(size);
    for (int axis : kSpatial) cells[axis] += stencil_.phases()[axis] > 1;
    return stage_for(cells, blocks_.size);
  }
  // A group's last tile runs on over the sums of the next, so each sum must be written only once.
  // Many phases would leave room for too few cells.
  int64_t groups_together() const {
    const bool is_one_product = blocks_.count() == 1 && stencil_.serves_all_phases(blocks_.size);
    const bool are_few = boxes_.total[kChannel] <= kPanel && volume(stencil_.phases()) <= 8;
    return is_one_product && are_few ? bundle_ : 1;
  }
  int64_t sum_pitch(int64_t channels) const {
    const int64_t before_last = (groups_together() - 1) * channels;
    return spread(round_up(before_last, kSide) + round_up(channels, kSide), sizeof(float));
  }
  // Both include the rows that a last tile runs on into.
  double stage_bytes() const {
    const StagedSource stage = largest_stage(boxes_.size);
    return stage.bytes() + kSide * stage.cell_stride()[kWidth] * sizeof(BFloat16);
  }
  double sum_bytes() const {
    const double rows =
        boxes_.size[kOuter] * row_strides(largest_stage(boxes_.size))[kOuter] + kSide;
    return rows * volume(stencil_.phases()) * sum_pitch(boxes_.size[kChannel]) * sizeof(float);
  }

  // Of one group's box of this size.
  double steps(const Index& size) const {
    const double tiles =
        runs_to_cover(stencil_.cells_in(size), row_strides(largest_stage(size)), kSide);
    const int64_t taps = taps_per_step(ceil_div(blocks_.size[kWidth], stencil_.phases()[kWidth]));
    return tiles * ceil_div(size[kChannel], kSide) * positions(blocks_.total) / taps *
           ceil_div(blocks_.total[kChannel], kMaxDepth);
  }
  // The same with loading the source, fetching the weights and storing the sums.
  double cycles(const Index& size) const {
    const double loaded = largest_stage(size).positions() * blocks_.count();
    return kStepCycles * steps(size) + loaded * (4 + 0.25 * blocks_.size[kChannel]) +
           0.05 * volume(blocks_.total) * size[kChannel] +
           positions(size) * (8 + 0.5 * size[kChannel]) + 2000;
  }
  double nanoseconds() const { return bundle_ * cycles(boxes_.size) / kCyclesPerNanosecond; }
  int64_t items() const { return ceil_div(p_.groups, bundle_) * boxes_.count(); }
  int64_t cells() const { return positions(stencil_.cells_in(boxes_.size)); }

  // Halves the channels, or the cells if there are more than so many: whichever adds less work.
  bool halve_boxes(int64_t cells_above) {
    Grid fewer_cells = boxes_, fewer_channels = boxes_;
    const bool can_cut_cells =
        cells() > cells_above && stencil_.halve_positions(fewer_cells, stencil_.phases());
    if (boxes_.size[kChannel] <= kPanel) {
      boxes_ = fewer_cells;
      return can_cut_cells;
    }
    fewer_channels.halve(kChannel, kPanel);
    const auto work = [&](const Grid& boxes) { return boxes.count() * cycles(boxes.size); };
    boxes_ =
        can_cut_cells && work(fewer_cells) < work(fewer_channels) ? fewer_cells : fewer_channels;
    return true;
  }

  void choose_sizes() {
    const auto fewer_cells = [&](int64_t above) {
      return cells() > above && stencil_.halve_positions(boxes_, stencil_.phases());
    };
    const auto fewer_taps = [&] {
      return stencil_.halve_taps(blocks_, stencil_.cells_in(boxes_.size));
    };
    const auto shorter_block = [&](int64_t above) {
      return blocks_.size[kChannel] > above && (blocks_.halve(kChannel, kMaxDepth), true);
    };
    const auto mostly_unread = [&] {
      return largest_stage(boxes_.size).positions() > 4.0 * cells() * positions(blocks_.size);
    };
    while (boxes_.size[kChannel] > kMaxChannels) boxes_.halve(kChannel, kPanel);
    while (fewer_cells(kMaxCells) || shorter_block(kMaxChannels));
    while (stencil_.terms_in(with(blocks_.size, kChannel, 1)) > kMaxTaps && fewer_taps());
    while (stencil_.terms_in(blocks_.size) > kMaxTerms && shorter_block(kMaxDepth));
    while (mostly_unread() && fewer_taps());
    while (stage_bytes() > 256 << 10 &&
           (fewer_cells(256) || shorter_block(64) || fewer_cells(128)));
    while (stage_bytes() > Memory::kBytes &&
           (shorter_block(kMaxDepth) || fewer_cells(32) || fewer_taps() || fewer_cells(0)));
    while (sum_bytes() > 600 << 10 && halve_boxes(32));
    while (sum_bytes() > Memory::kBytes && (halve_boxes(32) || fewer_taps() || fewer_cells(0)));
    while (items() < 2 * kEnoughItems && nanoseconds() > 10e3 && halve_boxes(64));
  }

  // ---- Weights ----

  // Packed weights are [group][block][tile of channels][phase][tap][pair of terms][channel].
  int64_t column_size() const { return volume(blocks_.size) / 2 * kSide; }
  int64_t columns() const { return ceil_div(boxes_.total[kChannel], kSide); }
  Pair* packed_block(int64_t group, int64_t block, int64_t first) const {
    return packed_ +
           ((group * blocks_.count() + block) * columns() + first / kSide) * column_size();
  }
  size_t scratch_size() const {
    const size_t size =
        round_up(p_.groups * blocks_.count() * columns() * column_size() * sizeof(Pair),
                 kWorkspaceAlignment);
    const bool reused = positions(boxes_.counts()) > 1;
    return reused && size <= p_.scratch_limit ? size : 0;
  }

  // A phase's taps, in the order of their place in the stage along the width.
  Box in_stage_order(Box taps) const {
    if (!stencil_.is_backward()) return taps;
    taps.begin[kWidth] += (taps.size[kWidth] - 1) * taps.step[kWidth];
    taps.step[kWidth] *= -1;
    return taps;
  }

  // Up to kPanel target channels from `first` on, as columns that lie `apart`. It takes one step's
  // worth of source channels, from `c` on.
  void pack(int64_t group, int64_t first, const Box& taps, int64_t c, Pair* panel, int64_t apart,
            Memory& memory) const {
    const View all = operands_.weights(group, p_.groups);
    const View weights = all[in_stage_order(taps)
                                 .along(kOuter, 0, all.size[kOuter])
                                 .along(kChannel, 0, all.size[kChannel])];
    const int64_t width = std::min(kPanel, columns() * kSide - first);
    const int64_t count = positions(taps.size), channels = taps.size[kChannel];
    const int64_t depth = std::min(kMaxDepth, channels - c);
    const Box box = Box{{}, taps.size}.along(kOuter, first, width);
    gather_panel(weights, box.along(kChannel, taps.begin[kChannel] + c, depth), memory.widened);
    for (int64_t tap = 0; tap < count; ++tap) {
      for (int64_t j = 0; j < width; j += kSide) {
        Pair* to = panel + j / kSide * apart + (tap * channels + c) / 2 * kSide;
        const float* from = memory.widened + tap * width + j;
        for (int64_t k = 0; k < depth; k += 2, to += kSide, from += 2 * count * width) {
          Lanes<Pair, kSide> even, odd;
          std::memcpy(&even, from, sizeof even);
          std::memcpy(&odd, from + count * width, sizeof odd);
          odd |= even >> 16;
          std::memcpy(to, &odd, sizeof odd);
        }
      }
    }
  }

  void pack_all(Pair* scratch) {
    packed_ = scratch;
    const Index counts{1, p_.groups, blocks_.count(), ceil_div(blocks_.size[kChannel], kMaxDepth),
                       ceil_div(boxes_.total[kChannel], kPanel)};
    const double cost = 0.4 * kPanel * volume(blocks_.size) / counts[3];
    parallel_items(volume(counts), cost, [&](int64_t item, std::byte* memory) {
      const Index at = unflatten(item, counts);
      const int64_t group = at[1], c = at[3] * kMaxDepth, first = at[4] * kPanel;
      const Box block = blocks_[at[2]];
      if (c >= block.size[kChannel]) return;
      Pair* panel = packed_block(group, at[2], first);
      stencil_.for_each_phase(block, [&](const Box& taps, auto) {
        pack(group, first, taps, c, panel, column_size(), *reinterpret_cast<Memory*>(memory));
        panel += volume(taps.size) / 2 * kSide;
      });
    });
  }

  // ---- One item ----

  // The sums are [phase of the depth and height][row of the stage][phase of the width][channel],
  // so that the targets along the width leave together.
  void make(Range<int64_t> groups, const Box& box, Memory& memory) const {
    const Index& phases = stencil_.phases();
    const Box cells = stencil_.cells_of(box);
    const StagedSource stage = stage_for(cells.size, blocks_.size);
    const Index row_stride = row_strides(stage);
    const int64_t pitch = sum_pitch(box.size[kChannel]), channels = boxes_.total[kChannel];
    const int64_t plane =
        (cells.size[kOuter] * row_stride[kOuter] + kSide) * phases[kWidth] * pitch;
    const Index phase_stride{0, 0, phases[kHeight] * plane, plane, pitch};
    for (int64_t i = 0; i < groups.size(); ++i)
      sum(groups.begin + i, box, stage, phase_stride, memory.sums + i * channels, memory);
    if (should_stop()) return;
    store(box.along(kChannel, groups.begin * channels + box.begin[kChannel],
                    groups.size() * box.size[kChannel]),
          row_stride, phase_stride, memory.sums);
  }

  void sum(int64_t group, const Box& box, const StagedSource& layout, const Index& phase_stride,
           float* sums, Memory& memory) const {
    const View source = operands_.source().part(kChannel, group, p_.groups);
    const Box cells = stencil_.cells_of(box);
    const Index row_stride = row_strides(layout);
    const int64_t row_pitch = stencil_.phases()[kWidth] * phase_stride[kWidth];
    const int64_t count = stencil_.phases()[kDepth] * phase_stride[kDepth];
    const bool overwrites = stencil_.serves_all_phases(blocks_.size);
    if (!overwrites) std::fill_n(sums, count, 0.f);
    LongSums long_sums(sums, memory.totals, count);

    for (int64_t b = 0, blocks = blocks_.count(); b < blocks; ++b) {
      if (should_stop()) return;
      const Box block = blocks_[b];
      long_sums.expect(runs_in_steps(stencil_.terms_in(
          with(block.size, kChannel, ceil_div(block.size[kChannel], kMaxDepth)))));
      StagedSource stage = layout;
      const void* staged = stage.load(source, operands_.source_padding, cells, block, memory.source,
                                      Borrow::kWithoutHalo);
      int64_t terms_before = 0;
      stencil_.for_each_phase(block, [&](const Box& taps, const Index& phase) {
        const int64_t skipped = std::exchange(terms_before, terms_before + volume(taps.size));
        const Box own_cells = stencil_.share_of(box, phase).first;
        if (volume(own_cells.size) == 0) return;
        Product product = steps_of(taps, staged, stage, memory);
        product.left.tiles = cover(own_cells, row_stride, kSide, 1, memory.rows);
        for (size_t i = 0; i < product.left.tiles.size(); ++i) {
          memory.sum_rows[i] = dot(phase, phase_stride) + memory.rows[i] * row_pitch;
          memory.rows[i] *= product.left.pitch;
        }
        product.sum_pitch = row_pitch;
        product.overwrite = b == 0 && overwrites;

        const int64_t first = box.begin[kChannel], width = box.size[kChannel];
        const int64_t apart = packed_ ? column_size() : volume(taps.size) / 2 * kSide;
        const int64_t at_once = packed_ ? width : kPanel;
        for (int64_t j = 0; j < width; j += at_once) {
          for (int64_t c = 0; !packed_ && c < taps.size[kChannel]; c += kMaxDepth)
            pack(group, first + j, taps, c, memory.panel, apart, memory);
          product.right.data =
              packed_ ? packed_block(group, b, first + j) + skipped / 2 * kSide : memory.panel;
          product.right.tiles =
              multiples(ceil_div(std::min(at_once, width - j), kSide), apart, memory.columns);
          product.sums = sums + j;
          multiply(product);
        }
      });
    }
    long_sums.finish();
  }

  // The box's channels count through all the groups.
  void store(const Box& box, const Index& row_stride, const Index& phase_stride,
             float* all_sums) const {
    const Index& phases = stencil_.phases();
    const Box cells = stencil_.cells_of(box);
    const int64_t pitch = phase_stride[kWidth];
    Index stride = row_stride;
    for (int64_t& each : stride) each *= phases[kWidth] * pitch;
    stride[kChannel] = 1, stride[kWidth] = pitch;
    for_each_index(with(phases, kWidth, 1), [&](const Index& phase) {
      const auto [own_cells, own] = stencil_.share_of(box, phase);
      const int64_t skipped = box.begin[kWidth] - stencil_.targets_of(cells, {}).begin[kWidth];
      Box targets = box[own.along(kChannel, 0, box.size[kChannel])];
      targets = targets.along(kWidth, box.begin[kWidth], box.size[kWidth]);
      targets.step[kWidth] = 1;
      if (volume(targets.size) == 0) return;
      const int64_t corner =
          dot(phase, phase_stride) + dot(with(own_cells.begin, kWidth, skipped), stride);
      const View sums = view_of(all_sums + corner, targets.size, stride);
      drop_absent_terms(p_, operands_, targets, with(kOnes, kWidth, phases[kWidth]), sums);
      results_.store(targets, sums);
    });
  }

  // The part of a phase's product that its taps decide.
  Product steps_of(const Box& taps, const void* staged, const StagedSource& stage,
                   Memory& memory) const {
    const int64_t together = taps_per_step(taps.size[kWidth]);
    const int64_t depth = std::min(kMaxDepth, together * taps.size[kChannel]);
    const Offsets offsets =
        stage.tap_offsets(in_stage_order(taps).along(kChannel, 0, 1), memory.taps);
    size_t count = 0;
    for (size_t tap = 0; tap < offsets.size(); tap += together) {
      for (int64_t c = 0; c < taps.size[kChannel]; c += depth)
        memory.steps[count++] = offsets[tap] + c;
    }
    return {.left = {static_cast<const BFloat16*>(staged),
                     {},
                     {memory.steps, count},
                     stage.cell_stride()[kWidth]},
            .right = {nullptr, {}, multiples(count, depth / 2 * kSide, memory.panel_steps), kSide},
            .depth = depth,
            .sum_tiles = memory.sum_rows};
  }

  const ConvProblem& p_;
  const Operands operands_;
  const Results results_;
  const Stencil stencil_;
  Grid boxes_;            // of one group's targets
  Grid blocks_;           // of the terms
  const int64_t bundle_;  // twice the usual groups, since elements are half the size
  Pair* packed_ = nullptr;
};

}  // namespace

Estimate estimate_data(const ConvProblem& p) { return DataPass(p, {}).estimate(); }

void run_data(const ConvProblem& p, const ConvData& data, const Context& context) {
  DataPass(p, data).run(context);
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
