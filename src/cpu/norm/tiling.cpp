#include "cpu/norm/tiling.h"

#include <algorithm>

#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA::norm {
namespace {

// In elements: a block that stays in a core's own cache, the largest that one thread keeps to
// itself, a wave, and the least that is worth a split.
constexpr int64_t kBlock = 16 << 10, kLargeBlock = 512 << 10, kWave = 2 << 20, kSplit = 16 << 10;
constexpr int64_t kEnoughBlocks = 16, kTasks = 64;
// Adding to a partial sum in memory costs as much as several terms.
constexpr int64_t kTermsOfAPartialSum = 32;
constexpr int64_t kLineElements = 16;  // in a cache line, and in the widest vector

// Part `index` of `count` about equal ones, in multiples of `unit`.
Span part_of(Span span, int64_t index, int64_t count, int64_t unit = 1) {
  const int64_t units = ceil_div(span.size(), unit);
  const auto edge = [&](int64_t i) {
    return std::min(span.begin + units * i / count * unit, span.end);
  };
  return {edge(index), edge(index + 1)};
}

}  // namespace

Tiling::Tiling(const NormProblem& p, size_t scratch_limit)
    : channels(p.channels),
      channels_are_rows(p.order == Order::kChannelsFirst),
      sets_span_planes(p.kind == NormKind::kBatch),
      set_lines(p.kind == NormKind::kGroup ? p.channels / p.groups : 1),
      set_size(p.set_size()),
      bytes(p.batch * p.channels * p.pixels * size_of(p.dtype)),
      max_lines(std::min<int64_t>(2048, tile_size(p) / (16 * sizeof(double)) - kLinesApart)) {
  sets_are_rows = channels_are_rows != p.is_per_pixel();
  planes = channels_are_rows || p.kind == NormKind::kGroup ? p.batch : 1;
  columns = channels_are_rows ? p.pixels : p.channels;
  rows = channels_are_rows ? p.channels : p.batch / planes * p.pixels;
  plane_sets = (sets_are_rows ? rows : columns) / set_lines;

  // A block's runs of memory must be long enough to prefetch, and must share their coefficients.
  int64_t least = 1;
  if (!sets_are_rows) {
    least = p.is_per_pixel() ? 16 * kLineElements : max_lines / set_lines;
  } else if (p.is_per_pixel()) {
    least = std::min<int64_t>(8, kLargeBlock / set_size);
  } else if (sets_span_planes) {
    // Frozen statistics take one pass, so their blocks need not stay in the cache.
    least = (p.frozen ? kBlock : 32 * kLineElements) / columns;
  }
  block_sets = std::clamp<int64_t>(std::max(kBlock / set_size, least), 1, max_lines);
  block_sets = ceil_div(plane_sets, ceil_div(plane_sets, block_sets));
  if (!sets_are_rows && set_lines == 1) {
    block_sets = std::min(round_up(block_sets, kLineElements), plane_sets);
  }
  plane_blocks = ceil_div(plane_sets, block_sets);
  blocks = plane_blocks * (sets_span_planes ? 1 : planes);

  const int64_t block_size = block_sets * set_size;
  if (blocks < kEnoughBlocks || block_size > kLargeBlock) {
    wave_blocks = std::clamp<int64_t>(kWave / block_size, 1, blocks);
    const int64_t most = sets_are_rows ? std::max(sets_span_planes ? planes : 1, columns / 512)
                                       : rows / kTermsOfAPartialSum;
    splits =
        std::max<int64_t>(std::min({ceil_div(kTasks, wave_blocks), block_size / kSplit, most}), 1);
  }

  // The totals have the first claim on the scratch.
  int64_t room = scratch_limit / sizeof(double);
  if (p.wants_parameter_gradients && !sets_span_planes) {
    totals = std::min({kTasks, splits > 1 ? wave_blocks * splits : blocks,
                       p.batch * p.pixels / kTermsOfAPartialSum, room / (2 * channels)});
    totals = std::max<int64_t>(totals, 1);
    room = std::max<int64_t>(room - totals_size(), 0);
  }
  if (splits > 1) splits = std::clamp<int64_t>((room / wave_sets() - kCoefficients) / 2, 1, splits);
}

Box Tiling::box_of(Span sets) const {
  const int64_t plane = sets.begin / plane_sets, first = sets.begin % plane_sets;
  Box box{.planes = sets_span_planes ? Span{0, planes} : Span{plane, plane + 1},
          .rows = {0, rows},
          .columns = {0, columns},
          .sets = sets};
  const Span lines{first * set_lines, (first + sets.size()) * set_lines};
  (sets_are_rows ? box.rows : box.columns) = lines;
  return box;
}

Box Tiling::block(int64_t index) const {
  const int64_t before = index / plane_blocks * plane_sets,
                first = index % plane_blocks * block_sets;
  return box_of({before + first, before + std::min(first + block_sets, plane_sets)});
}

Box Tiling::split(Box box, int64_t index) const {
  if (!sets_are_rows) {
    box.rows = part_of(box.rows, index, splits);
  } else if (box.planes.size() >= splits) {
    box.planes = part_of(box.planes, index, splits);
  } else {
    box.columns = part_of(box.columns, index, splits, kLineElements);
  }
  return box;
}

}  // namespace pyconv::cpu::PYCONV_ISA::norm
