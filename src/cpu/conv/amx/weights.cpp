// Backward-weight:
//
//   sums[filter, (tap, channel)] = sum over outputs o of  y[filter, o] * stage[o, (tap, channel)]
//
// Layout   any mixture of orders. x is loaded as the forward pass loads it, and then each row is
//          paired with the next, so that a right tile may start at any tap. y is loaded as planes
//          with the same rows, and zeros in the halo. Those zeros would carry a NaN or an infinity
//          of x to taps that never read it, so the pass gives up if a sum is NaN.
// Threads  share out (chunk of the outputs, group, block of w).
#include <atomic>

#include "cpu/conv/amx/passes.h"
#include "cpu/conv/amx/product.h"
#include "cpu/conv/long_sums.h"
#include "cpu/conv/weight_chunks.h"

namespace pyconv::cpu::PYCONV_ISA::amx {
namespace {

constexpr int64_t kBlock = 2 * kSide;  // the fewest filters or channels that a block is cut to
constexpr int64_t kMaxFilters = 256, kMaxColumns = 512, kMaxRows = kMaxSteps * kMaxDepth;

struct Memory {
  static constexpr int64_t kSums = 144 << 10, kElements = 256 << 10;

  float sums[kSums], totals[kSums];
  BFloat16 x[kElements], y[kElements];
  Pair pairs[kElements];
  int32_t rows[kMaxFilters / kSide], sum_rows[kMaxFilters / kSide];
  int32_t taps[kMaxColumns], columns[kMaxColumns], y_steps[kMaxSteps], x_steps[kMaxSteps];
};
static_assert(sizeof(Memory) <= kTileBytes);

class WeightPass {
 public:
  WeightPass(const ConvProblem& p, const ConvData& data)
      : p_(p),
        operands_(p, data),
        stencil_(p),
        boxes_(with(operands_.y.size, kChannel, 1)),
        blocks_(operands_.w.part(kOuter, 0, p.groups).size),
        chunks_(p, operands_, p.epilogue.accumulate) {
    choose_sizes();
  }

  Estimate estimate() const {
    return {steps(blocks_.size) * boxes_.count() * blocks_.count() * p_.groups,
            chunks_.scratch_size()};
  }

  bool run(const Context& context) {
    balance([&] { return items(); }, [&] { return nanoseconds(); },
            [&] { return blocks_ = smaller_blocks(), can_halve_blocks(); });
    std::atomic<bool> gave_up = false;
    const Index counts{1, 1, chunks_.count(), p_.groups, blocks_.count()};
    parallel_items(items(), nanoseconds(), [&](int64_t item, std::byte* memory) {
      const Index at = unflatten(item, counts);
      if (!gave_up &&
          !make(context, at[2], at[3], blocks_[at[4]], *reinterpret_cast<Memory*>(memory))) {
        gave_up = true;
      }
    });
    if (!gave_up) chunks_.finish(context);
    return !gave_up;
  }

 private:
  // ---- Planning ----

  StagedSource stage_for(const Index& outputs, const Index& block) const {
    return {stencil_, outputs, block, StageOrder::kRows, sizeof(BFloat16)};
  }
  // Whether the channels of the taps along the width lie side by side in the stage.
  bool joins_taps(const Index& block) const {
    const Axis& a = stencil_[kWidth];
    return blocks_.total[kChannel] <= kFewChannels && a.dilation == 1 && block[kWidth] >= a.stride;
  }
  // The strides of one filter's sums, and as the outer one their number.
  Index column_strides(const Index& block) const {
    const bool joins = joins_taps(blocks_.size);
    const int64_t tap = joins ? block[kChannel] : round_up(block[kChannel], kSide);
    const int64_t line = round_up(block[kWidth] * tap, kSide), plane = block[kHeight] * line;
    return {block[kDepth] * plane, 1, plane, line, tap};
  }
  int64_t columns(const Index& block) const { return column_strides(block)[kOuter] / kSide; }
  static int64_t rows_of(const Index& outputs, const StagedSource& stage) {
    const Index stride = with(row_strides(stage), kChannel, 0);
    return round_up(dot(outputs, stride) - dot(kOnes, stride) + 1, kMaxDepth);
  }
  // The elements after a stage that the last step reads.
  static int64_t slack(const StagedSource& stage) {
    return kMaxDepth * stage.cell_stride()[kWidth] + 2 * kSide;
  }

  // Of one box and one block.
  double steps(const Index& block) const {
    return runs_to_cover(boxes_.size, row_strides(stage_for(boxes_.size, block)), kMaxDepth) *
           ceil_div(block[kOuter], kSide) * columns(block);
  }
  // Of an item, with loading both images and handing over the sums.
  double cycles(const Index& block, int64_t chunks) const {
    const double loads = stage_for(boxes_.size, block).positions() * (4 + 0.5 * block[kChannel]) +
                         volume(boxes_.size) * (4 + 0.5 * block[kOuter]);
    return (kStepCycles * steps(block) + loads + 2000) * ceil_div(boxes_.count(), chunks) +
           (chunks > 1 ? 2 : 0.5) * volume(block);
  }
  double nanoseconds() const {
    return cycles(blocks_.size, chunks_.count()) / kCyclesPerNanosecond;
  }
  double work(const Grid& blocks, int64_t chunks) const {
    return cycles(blocks.size, chunks) * blocks.count() * chunks;
  }
  int64_t items() const { return p_.groups * blocks_.count() * chunks_.count(); }

  bool can_halve_blocks() const {
    return std::max(blocks_.size[kOuter], blocks_.size[kChannel]) > kBlock;
  }
  // With half the filters or half the channels, whichever adds less work.
  Grid smaller_blocks() const {
    Grid filters = blocks_, channels = blocks_;
    if (blocks_.size[kOuter] > kBlock) filters.halve(kOuter, kBlock);
    if (blocks_.size[kChannel] <= kBlock) return filters;
    channels.halve(kChannel, kBlock);
    const bool cuts_filters = blocks_.size[kOuter] > kBlock && work(filters, 1) < work(channels, 1);
    return cuts_filters ? filters : channels;
  }

  // The share of the memory that the stages of x and y need, whichever is more.
  double fullness() const {
    const StagedSource stage = stage_for(boxes_.size, blocks_.size);
    const double x = stage.bytes() / sizeof(BFloat16);
    if (x > Memory::kElements) return x / Memory::kElements;
    const int64_t rows = rows_of(boxes_.size, stage);
    const double y = round_up(blocks_.size[kOuter], kSide) * spread(rows, sizeof(BFloat16));
    return std::max(std::max(x + 2 * slack(stage), y) / Memory::kElements, 1.0 * rows / kMaxRows);
  }

  void choose_sizes() {
    const auto fewer_outputs = [&](int64_t above) {
      return volume(boxes_.size) > above && stencil_.halve_positions(boxes_, kOnes);
    };
    const auto fewer_taps = [&] { return stencil_.halve_taps(blocks_, boxes_.size); };
    const auto fewer = [&](int axis, int64_t above) {
      return blocks_.size[axis] > above && (blocks_.halve(axis, kBlock), true);
    };
    const auto too_many_sums = [&] {
      const int64_t pitch = spread(columns(blocks_.size) * kSide, sizeof(float));
      return columns(blocks_.size) > kMaxColumns ||
             positions(with(blocks_.size, kOuter, 1)) > kMaxColumns ||
             round_up(blocks_.size[kOuter], kSide) * pitch > Memory::kSums;
    };
    const auto mostly_unread = [&] {
      return stage_for(boxes_.size, blocks_.size).positions() >
             4.0 * volume(boxes_.size) * positions(with(blocks_.size, kOuter, 1));
    };
    while (fewer(kOuter, kMaxFilters) || fewer(kChannel, 256) || fewer_outputs(1024));
    while (too_many_sums() && (fewer(kChannel, 64) || fewer(kOuter, 64) ||
                               fewer(kChannel, kBlock) || fewer(kOuter, kBlock) || fewer_taps()));
    while (mostly_unread() && fewer_taps());
    while (fullness() > 0.6 && (fewer_outputs(512) || fewer(kChannel, 64) || fewer_outputs(256)));
    while (fullness() > 1 && (fewer(kChannel, kBlock) || fewer(kOuter, kBlock) ||
                              fewer_outputs(64) || fewer_taps() || fewer_outputs(0)));

    // Chunks cost a pass over w each, and smaller blocks cost more loading.
    while (items() < kEnoughItems && nanoseconds() > 10e3) {
      const int64_t chunks = chunks_.count();
      while (boxes_.count() < 2 * chunks && fewer_outputs(256));
      const Grid smaller = smaller_blocks();
      const bool splits =
          boxes_.count() >= 2 * chunks &&
          (!can_halve_blocks() || work(blocks_, 2 * chunks) < work(smaller, chunks));
      if (splits && chunks_.split()) continue;
      if (!can_halve_blocks()) break;
      blocks_ = smaller;
    }
  }

  // ---- One item ----

  bool make(const Context& context, int64_t chunk, int64_t group, const Box& block,
            Memory& memory) const {
    const Index stride = column_strides(block.size);
    const int64_t pitch = spread(stride[kOuter], sizeof(float));
    const int64_t tiles = ceil_div(block.size[kOuter], kSide);
    LongSums long_sums(memory.sums, memory.totals, tiles * kSide * pitch);
    Product product{.depth = kMaxDepth,
                    .sums = memory.sums,
                    .sum_tiles = multiples(tiles, kSide * pitch, memory.sum_rows).data(),
                    .sum_pitch = pitch};
    const Range<int64_t> boxes = chunks_.share(chunk, boxes_.count());
    for (int64_t b = boxes.begin; b < boxes.end; ++b) {
      if (should_stop()) return true;
      const Box box = boxes_[b];
      StagedSource stage = stage_for(box.size, blocks_.size);
      product.left = load_y(group, box, block, stage, memory);
      product.right = load_x(group, box, block, stage, product.left.steps, memory);
      product.overwrite = b == boxes.begin;
      long_sums.expect(runs_in_steps(product.left.steps.size()));
      multiply(product);
    }
    long_sums.finish();

    const View sums = view_of(memory.sums, block.size, with(stride, kOuter, pitch));
    if (has_nan(sums)) return false;
    chunks_.put(context, chunk, group, p_.groups, block, sums);
    return true;
  }

  Factor<BFloat16> load_y(int64_t group, const Box& box, const Box& block,
                          const StagedSource& stage, Memory& memory) const {
    const int64_t rows = rows_of(box.size, stage), pitch = spread(rows, sizeof(BFloat16));
    const int64_t filters = block.size[kOuter];
    const Index stride = with(row_strides(stage), kChannel, pitch);
    if (rows > volume(box.size)) std::memset(memory.y, 0, filters * pitch * sizeof(BFloat16));
    const Box outputs = box.along(kChannel, block.begin[kOuter], filters);
    gather(operands_.y.part(kChannel, group, p_.groups), outputs,
           {memory.y, DType::kBFloat16, outputs.size, stride});
    return {memory.y, multiples(ceil_div(filters, kSide), kSide * pitch, memory.rows),
            cover({{}, box.size}, stride, kMaxDepth, kMaxDepth, memory.y_steps), pitch};
  }

  Factor<Pair> load_x(int64_t group, const Box& box, const Box& block, StagedSource& stage,
                      Offsets first_rows, Memory& memory) const {
    stage.load(operands_.x.part(kChannel, group, p_.groups), operands_.source_padding, box, block,
               memory.x);
    const int64_t size = stage.bytes() / sizeof(BFloat16), row = stage.cell_stride()[kWidth];
    const int64_t end = size + slack(stage);
    std::memset(memory.x + size, 0, (slack(stage) + row) * sizeof(BFloat16));
    for (int64_t i = 0; i < end; ++i) {
      memory.pairs[i] = memory.x[i].bits | Pair{memory.x[i + row].bits} << 16;
    }

    const int64_t together = joins_taps(blocks_.size) ? block.size[kWidth] : 1;
    const Offsets taps = stage.tap_offsets(block.along(kChannel, 0, 1), memory.taps);
    size_t count = 0;
    for (size_t tap = 0; tap < taps.size(); tap += together) {
      for (int64_t c = 0; c < together * block.size[kChannel]; c += kSide) {
        memory.columns[count++] = taps[tap] + c;
      }
    }
    std::ranges::transform(first_rows, memory.x_steps, [=](int32_t first) { return first * row; });
    return {memory.pairs, {memory.columns, count}, {memory.x_steps, first_rows.size()}, 2 * row};
  }

  static bool has_nan(const View& sums) {
    const bool joined = sums.stride[kWidth] == sums.size[kChannel];
    const int64_t length = sums.size[kChannel] * (joined ? sums.size[kWidth] : 1);
    const Index runs = with(with(sums.size, kChannel, 1), kWidth, joined ? 1 : sums.size[kWidth]);
    int found = 0;
    for_each_index(runs, [&](const Index& at) {
      const float* run = static_cast<float*>(sums.data) + dot(at, sums.stride);
      for (int64_t i = 0; i < length; ++i) found |= run[i] != run[i];
    });
    return found;
  }

  const ConvProblem& p_;
  const Operands operands_;
  const Stencil stencil_;
  Grid boxes_;   // of the outputs
  Grid blocks_;  // of one group's weights
  WeightChunks chunks_;
};

}  // namespace

Estimate estimate_weights(const ConvProblem& p) { return WeightPass(p, {}).estimate(); }

bool run_weights(const ConvProblem& p, const ConvData& data, const Context& context) {
  return WeightPass(p, data).run(context);
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
