// The sizes of the tiled pooling kernel's bricks.
#include <utility>

#include "core/pool/stages.h"
#include "cpu/pool/circular.h"
#include "cpu/pool/pass.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kStagedBytes = 16 << 10;  // rows that stay in the first-level cache
constexpr int64_t kBrickBytes = 400 << 10;  // what a brick should need, if its halo allows
constexpr int64_t kSampleBytes = 32 << 10;  // with which a task's setting out costs little
constexpr int64_t kMaxTapsAtOnce = 32, kMaxOverlapAtOnce = 12;

// With so many windows over each pixel of a line, sliding is quicker than visiting their taps.
int64_t enough_to_slide(const PoolProblem& p) {
  if (p.op == PoolOp::kMax && !p.has_indices) return 21;
  if (p.op != PoolOp::kMaxBackward || !p.has_indices) return 17;
  return overlap_of(p.window) < 32 ? 13 : 2;  // as given indices are matched on all axes at once
}

// The most that a group holds of one pixel. Memory that is read about once is best read in order.
int64_t pixel_bytes(const Window& window) { return overlap_of(window) > 2 ? 2 << 10 : 8 << 10; }

// How many samples it takes for channels-last pixels to fill a vector.
int64_t samples_in_group(const PoolProblem& p) {
  if (p.order != Order::kChannelsLast || p.has_indices) return 1;
  return std::clamp<int64_t>(kVectorBytes / size_of(wide_type(p.dtype)) / p.channels, 1, p.batch);
}

// An unrolled circular window may hold more than an integer can count.
double pixels_in(const Extents& size) { return 1.0 * size[0] * size[1] * size[2]; }

// Halves the outermost axis of a brick that then reads at most `halo` times as much again.
bool halve(const Window& window, Extents& size, bool of_inputs, double halo) {
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = window.axes[a];
    // Whole strides of the input keep windows within one brick.
    int64_t half = ceil_div(size[a], 2);
    if (of_inputs && half > axis.stride) half = round_up(half, axis.stride);
    const int64_t covered = of_inputs ? half : half * axis.stride;
    if (half < size[a] && axis.span() - std::min(axis.stride, covered) <= halo * covered) {
      size[a] = half;
      return true;
    }
  }
  return false;
}

}  // namespace

double PoolTiling::readings(const PoolProblem& p) const {
  double times = 1;
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = p.window.axes[a];
    const int64_t bricks = ceil_div(is_gradient(p.op) ? axis.input : axis.output, brick[a]);
    times *=
        1.0 * bricks * source[a] / (p.op == PoolOp::kAverageBackward ? axis.output : axis.input);
  }
  return times;
}

PoolProblem reshaped(PoolProblem p) {
  if (p.has_indices) return p;
  const int64_t item = size_of(wide_type(p.dtype));
  Axis* const axes = p.window.axes;
  // Takes out an axis, and returns its length.
  const auto remove = [&](int a) {
    std::rotate(axes, axes + a, axes + a + 1);
    return std::exchange(axes[0], Axis{}).input;
  };
  if (!has_window(axes[1]) && axes[1].input == 1) remove(1);

  // Rows with no window are like channels that come last, if they fill a vector.
  int64_t row = 1;
  int trailing = 0;
  const bool is_copy = std::ranges::none_of(p.window.axes, has_window);
  while (!is_copy && !has_window(axes[2 - trailing])) row *= axes[2 - trailing++].input;
  if (p.order == Order::kChannelsFirst && row * item >= kVectorBytes) {
    p.batch *= std::exchange(p.channels, 1), p.order = Order::kChannelsLast;
  }
  const bool is_last = p.order == Order::kChannelsLast;
  for (; trailing > 0 && (is_last || axes[2].input == 1); --trailing) p.channels *= remove(2);

  int leading = 0;
  for (; leading < 2 && !has_window(axes[leading]); ++leading) {
    (is_last ? p.batch : p.channels) *= std::exchange(axes[leading], Axis{}).input;
  }
  // Small samples become an axis again, so that a brick has several.
  const int64_t inputs = p.window.inputs();
  if (is_last && leading > 0 && samples_in_group(p) == 1 &&
      p.channels * item <= pixel_bytes(p.window) && inputs * p.channels * item < kSampleBytes &&
      p.batch * inputs <= INT32_MAX) {
    axes[leading - 1].input = axes[leading - 1].output = std::exchange(p.batch, 1);
  }
  return p;
}

PoolTiling::PoolTiling(const PoolProblem& p, bool may_slide) {
  const Window& window = p.window;
  const bool spreads = p.op == PoolOp::kAverageBackward, routes = p.op == PoolOp::kMaxBackward;
  const bool forward = !spreads && !routes;
  const bool is_max = p.op == PoolOp::kMax || p.op == PoolOp::kMaxBackward;
  const int64_t item = size_of(wide_type(p.dtype)), lanes = kVectorBytes / item;
  const int64_t channels = Groups::channels_of(p);
  const int64_t staged_bytes = std::min(kStagedBytes, tile_size(p) / 8);

  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = window.axes[a];
    const double holders = 1.0 * std::min(axis.kernel, axis.input) * axis.output / axis.input;
    slides[a] = may_slide && axis.dilation == 1 && holders >= enough_to_slide(p);
  }
  const double overlap = overlap_of(window);
  separate =
      is_sliding() || overlap > kMaxOverlapAtOnce || (!spreads && window.taps() > kMaxTapsAtOnce);
  samples = samples_in_group(p);
  passes = separate ? 1 + !window.height().is_identity() + !window.depth().is_identity() : 1;
  stages_dx = routes && (p.order == Order::kChannelsFirst || is_16_bit(p.dtype) ||
                         channels % lanes || p.accumulate);
  if (p.order == Order::kChannelsLast) {
    width = round_up(ceil_div(channels, ceil_div(channels * item, pixel_bytes(window))), lanes);
  } else {
    // Small planes come in larger groups, which share the cost of setting out.
    const int64_t plane = std::max(window.inputs(), window.outputs());
    width = round_up(std::clamp<int64_t>(staged_bytes / item / plane, 1, channels), lanes);
  }

  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = window.axes[a];
    const bool repeats = p.padding_mode != PaddingMode::kConstant && axis.before + axis.after > 0;
    uneven_taps[a] = std::min<double>(kTileBytes, 4.0 * repeats * axis.kernel * axis.kernel);
  }

  // Sizes all else for `brick`, and bounds what a worker then takes of its tile.
  const auto bytes = [&] {
    double tables = 0, window_taps = 1, longest = 1, holders = 1, folds = 0;
    for (int a = 0; a < kMaxAxes; ++a) {
      const Axis& axis = window.axes[a];
      const int64_t covering = (brick[a] + axis.span() - 2) / axis.stride + 1;
      int64_t outputs = forward ? brick[a] : std::min(axis.output, covering);
      int64_t inputs = std::min(axis.input, (outputs - 1) * axis.stride + axis.span());
      unrolls[a] = wraps(p, axis) && brick[a] < (forward ? axis.output : axis.input);
      if (unrolls[a]) {
        if (!forward) outputs = covering + 2;  // one more where each lap ends
        inputs = forward ? (outputs - 1) * axis.stride + axis.span() : brick[a] + 2 * axis.span();
      } else if (wraps(p, axis)) {
        inputs = axis.input;
      }
      target[a] = spreads ? brick[a] : outputs;
      source[a] = spreads ? outputs : inputs;
      tables += (sizeof(Run) + item) * (outputs + 2.0 * !forward * brick[a]);
      tables += 2 * sizeof(int32_t) * uneven_taps[a];
      double along = std::min(source[a], axis.kernel);
      if (uneven_taps[a]) along = spreads ? along * (1 + axis.before + axis.after) : axis.kernel;
      window_taps *= along;
      if (slides[a]) folds = std::max<double>(folds, std::min(source[a], axis.kernel));
      longest = std::max<double>({longest, along, 1.0 * source[a]});
      holders *= std::min(outputs, ceil_div(axis.span(), axis.stride) + wraps(p, axis));
    }
    const double taps =
        std::max(separate ? longest : window_taps, routes && !is_sliding() ? holders : 1);
    tap_bytes = std::min<double>(kTileBytes, std::max(taps * sizeof(Tap), folds * kFoldBytes));
    double results = 0;
    for (int pass = 0; pass < passes; ++pass) results += pixels_in(result_of(pass));
    const double pixels = (separate ? source[2] : pixels_in(source)) + results * (is_max ? 2 : 1) +
                          stages_dx * pixels_in(brick);
    return (pixels * width + pixels_in(spreads ? source : target)) * item + tables + tap_bytes;
  };
  const auto shrink = [&](int64_t limit, double halo, int64_t narrowest) {
    while (bytes() > limit && width / 2 >= narrowest) width = round_up(width / 2, lanes);
    while (bytes() > limit && halve(window, brick, !forward, halo)) continue;
    return bytes() <= limit;
  };
  const int64_t limit = tile_size(p) - staged_bytes - 36 * kWorkspaceAlignment;
  const int64_t usual = std::min(kBrickBytes, limit);
  brick = extents(window, forward ? &Axis::output : &Axis::input);
  // An outer axis with no window is cut for nothing.
  for (int a = 0; a < kMaxAxes - 1 && window.axes[a].is_identity(); ++a) {
    const double bytes = 1.0 * window.inputs() / window.axes[a].input * width * item;
    brick[a] = std::clamp<double>(kSampleBytes / bytes, 1, brick[a]);
  }
  // First for the cache; then, at ever greater cost, only to fit the tile.
  fits = (routes && shrink(usual, 0.125, width)) || shrink(usual, 0.25, width) ||
         shrink(limit, 0.25, 16 * lanes) || shrink(limit, 1, lanes) ||
         shrink(limit, kTileBytes, lanes);
  if (is_max && item == 4 && window.inputs() >> 32) fits = false;

  staged = source;
  if (separate) {
    staged = {1, std::clamp<int64_t>(staged_bytes / width / item / source[2], 1, source[1]),
              source[2]};
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
