#include "cuda/conv/implicit/lowering.h"

#include <algorithm>

namespace pyconv::cuda::implicit {
namespace {

Math math_of(const ConvProblem& p) {
  if (p.dtype == DType::kFloat32) return p.allow_tf32 ? Math::kTf32 : Math::kSplit;
  return p.dtype == DType::kFloat64   ? Math::kFloat64
         : p.dtype == DType::kFloat16 ? Math::kFloat16
                                      : Math::kBFloat16;
}

// A step of a tile costs its width, plus this much for fetching its patches.
int patch_cost(Math math) { return math == Math::kFloat64 ? 12 : math == Math::kSplit ? 24 : 96; }

int groups_to_merge(const ConvProblem& p, Math math) {
  const int64_t width = math <= Math::kSplit ? 16 : 32;
  int merged = std::max<int64_t>(width / std::max(p.group_channels(), p.group_filters()), 1);
  while (p.groups % merged != 0) --merged;
  return merged;
}

// The time of a step for `row_tiles` of 128 by `columns`; and the tile width that gives it.
std::pair<double, int> best_width(const ConvProblem& p, Math math, TileWidths widths,
                                  double row_tiles, int64_t columns) {
  const int multiprocessors = device_info(p.device).multiprocessors;
  std::pair<double, int> best{1e300, 0};
  for (int width = std::min(widths.widest, widest_tile(math)); width >= widths.narrowest;
       width /= 2) {
    const double tiles = std::max(row_tiles * ceil_div(columns, width), 1.5 * multiprocessors);
    if (const double time = tiles * (width + patch_cost(math)); time < best.first)
      best = {time, width};
  }
  return best;
}

}  // namespace

Lowering::Lowering(const ConvProblem& p, TileWidths widths)
    : math(math_of(p)), chunk(16 / size_of(p.dtype)), merged(groups_to_merge(p, math)) {
  groups = p.groups / merged;
  filters = p.group_filters() * merged;
  folding = {{1, 1, 1}, p.group_channels() * merged, p.x_order == Order::kChannelsLast};
  const bool backward = p.pass == Pass::kBackwardData;
  if (p.pass == Pass::kBackwardWeight) widths.narrowest = kNarrowestWeightTile;

  // Picks the tile width for the present folding, and returns the time it would take.
  const auto estimate = [&] {
    const Window window = fold(p.window);
    const int64_t phases =
        backward ? window.depth().stride * window.height().stride * window.width().stride : 1;
    const double pixels = 1.0 * p.batch * (backward ? window.inputs() : window.outputs());
    const double row_tiles = p.pass == Pass::kBackwardWeight ? 1e6 : groups * pixels / kTileRows;
    const auto [time, width] = best_width(p, math, widths, row_tiles, columns(p.pass));
    tile_width = width;
    const double steps = 1.0 * window.taps() / phases * source_channels(p.pass) / (8 * chunk);
    // Phases write channels-first results an element here and an element there.
    const bool scatters =
        backward && window.width().stride > 1 && p.x_order == Order::kChannelsFirst;
    return time * (steps + (scatters ? 8 : 3));
  };

  const auto factor = [](const Axis& a) {
    return a.dilation == 1 && a.kernel >= a.stride ? a.stride : 1;
  };
  const auto& [d, h, w] = p.window.axes;
  const double unfolded_time = estimate();
  // Folding x as a source means packing it, which pays only if it has very few channels.
  if (factor(d) * factor(h) * factor(w) > 1 && (backward || folding.channels < 2 * chunk)) {
    const int unfolded_width = tile_width;
    folding.phases = {factor(d), factor(h), factor(w)};
    if (estimate() > unfolded_time) folding.phases = {1, 1, 1}, tile_width = unfolded_width;
  }

  const bool pads_taps = fold(p.window).taps() * folding.phases.volume() > p.window.taps();
  needs_repair =
      math == Math::kSplit || (p.pass != Pass::kBackwardWeight && (merged > 1 || pads_taps));
}

Window Lowering::fold(const Window& window) const {
  Window folded = window;
  const int factors[] = {folding.phases.d, folding.phases.h, folding.phases.w};
  for (int i = 0; i < kMaxAxes; ++i) {
    const Axis& a = window.axes[i];
    if (factors[i] == 1) continue;
    folded.axes[i] = {.input = ceil_div(floor_mod(a.before, a.stride) + a.input, a.stride),
                      .output = a.output,
                      .kernel = ceil_div(a.kernel, a.stride),
                      .before = floor_div(a.before, a.stride)};
  }
  return folded;
}

Point<int> Lowering::shift(const Window& window) const {
  const auto on = [](const Axis& axis, int factor) {
    return int(floor_mod<int64_t>(axis.before, factor));
  };
  return {on(window.depth(), folding.phases.d), on(window.height(), folding.phases.h),
          on(window.width(), folding.phases.w)};
}

int choose_slices(const DeviceInfo& device, const Lowering& lowering, int64_t tiles, int64_t steps,
                  int64_t most) {
  constexpr int kStepsToStartAndFinish = 12;
  const int64_t resident =
      device.multiprocessors * resident_blocks(lowering.math, lowering.tile_width);
  std::pair<int64_t, int64_t> best{INT64_MAX, 1};
  for (int waves = 1; waves <= 4; ++waves) {
    const int64_t slices =
        std::max<int64_t>(std::min({waves * resident / tiles, steps / 4, most}), 1);
    const int64_t time =
        ceil_div(tiles * slices, resident) * (steps / slices + kStepsToStartAndFinish);
    best = std::min(best, {time, slices});
  }
  return best.second;
}

}  // namespace pyconv::cuda::implicit
