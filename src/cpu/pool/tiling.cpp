// The sizes of the tiled pooling kernel's bricks.
#include "cpu/pool/pass.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kStagedBytes = 16 << 10;  // rows that stay in the first-level cache
constexpr int64_t kBrickBytes = 96 << 10;   // what a brick should need, if its halo allows
constexpr int64_t kPixelBytes = 2 << 10;    // the most that a group holds of one pixel
constexpr int64_t kMaxTapsAtOnce = 32, kMaxOverlapAtOnce = 12;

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

PoolTiling::PoolTiling(const PoolProblem& p) {
  const Window& window = p.window;
  const bool spreads = p.op == PoolOp::kAverageBackward;
  const bool is_max = p.op == PoolOp::kMax || p.op == PoolOp::kMaxBackward;
  const int64_t item = size_of(wide_type(p.dtype)), lanes = kVectorBytes / item;
  const int64_t channels = Groups::channels_of(p);

  const double overlap = 1.0 * window.taps() * window.outputs() / window.inputs();
  separate = overlap > kMaxOverlapAtOnce || (!spreads && window.taps() > kMaxTapsAtOnce);
  if (p.order == Order::kChannelsLast) {
    width = round_up(ceil_div(channels, ceil_div(channels * item, kPixelBytes)), lanes);
  } else {
    // Small planes come in larger groups, which share the cost of setting out.
    const int64_t plane = std::max(window.inputs(), window.outputs());
    width = round_up(std::clamp<int64_t>(kStagedBytes / item / plane, 1, channels), lanes);
  }

  // Sizes the source for `target`, and bounds what a worker then takes of its tile.
  const auto bytes = [&] {
    double entries = 0;
    taps = 1;
    for (int a = 0; a < kMaxAxes; ++a) {
      const Axis& axis = window.axes[a];
      source[a] = spreads ? std::min(axis.output, (target[a] + axis.span() - 2) / axis.stride + 1)
                          : std::min(axis.input, (target[a] - 1) * axis.stride + axis.span());
      taps *= std::min(source[a], axis.kernel);
      entries += 2.0 * sizeof(Run) * target[a] + item * (spreads ? source[a] : target[a]);
    }
    const double results = separate ? 1.0 * std::max(source[0], target[0]) * target[2] *
                                          (std::max(source[1], target[1]) + target[1])
                                    : volume(target);
    const double pixels = (separate ? source[2] : volume(source)) + results * (is_max ? 2 : 1);
    if (separate && p.op != PoolOp::kMaxBackward) taps = std::min(taps, std::ranges::max(source));
    return pixels * width * item + entries + 1.0 * taps * sizeof(Tap);
  };
  const int64_t limit = kPassBytes - kStagedBytes - 16 * kWorkspaceAlignment;
  target = extents(window, spreads ? &Axis::input : &Axis::output);
  while (bytes() > kBrickBytes && halve(window, target, spreads, 0.25)) continue;
  while (bytes() > limit && width > lanes) width = round_up(width / 2, lanes);
  while (bytes() > limit &&
         (halve(window, target, spreads, 1) || halve(window, target, spreads, 64)))
    continue;
  fits = bytes() <= limit && !(is_max && item == 4 && window.inputs() >> 32);
  if (!fits) return;

  staged = source;
  if (separate) {
    staged = {1, std::clamp<int64_t>(kStagedBytes / (source[2] * width * item), 1, source[1]),
              source[2]};
  }

  owned = extents(window, &Axis::input);
  if (p.op != PoolOp::kMaxBackward) return;
  const auto exceeds = [&](int64_t bytes) { return volume(owned) > bytes / (width * item); };
  while (exceeds(overlap > kMaxOverlapAtOnce ? kPassBytes : 2 * kBrickBytes) &&
         halve(window, owned, true, 0.125))
    continue;
  for (double halo = 0.25; exceeds(kTileBytes - kPassBytes);) {
    if (!halve(window, owned, true, halo)) halo *= 2;
  }
  scatters = overlap > kMaxOverlapAtOnce && (owned[0] == 1 || owned[1] == window.height().input) &&
             (owned[0] * owned[1] == 1 || owned[2] == window.width().input);
}

}  // namespace pyconv::cpu::PYCONV_ISA
