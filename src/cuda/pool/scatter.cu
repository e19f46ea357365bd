// A maximum's gradient from its indices, at a cost that hardly grows with the window.
//
// Layout   either order. A tile is a box of inputs, of a few planes or a few channels of a pixel.
// Threads  a warp keeps a tile's sums in shared memory, and goes through the windows that touch it,
//          32 at a time. Lanes whose windows have the same maximum first add up their dy, so there
//          are no atomics, and the order of summing is fixed.
// Limits   offsets that fit an int. The planner finds the indices first if the call has none.
// Wins     on large windows, where `direct` would search each in several tiles, and each input
//          would look through many of them.
#include "cuda/deferred.h"
#include "cuda/launch.cuh"
#include "cuda/pool/kernels.h"
#include "cuda/pool/tile.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kWarps = 4, kTileInputs = 1024, kBatch = 4;

struct Arguments : PoolData {
  FastWindow<int> window;
  Box<int> plane;
  int planes, inner, outputs;  // see device/channels.cuh. Here a pack is one channel.
  Tile<int> tiles, inputs_tile, windows_tile;
  bool accumulate;
  DeferredError stray_index;
};

// Adds `value` to sums[slot] for each lane whose slot is not negative.
template <class W>
PYCONV_DEVICE void add_in_order(W* sums, int slot, W value) {
  const unsigned peers = __match_any_sync(~0u, slot), own = 1u << threadIdx.x % 32;
  const int rank = __popc(peers & (own - 1));
  // In each round, a lane of even rank takes the sum of the next that is left.
  unsigned later = slot < 0 ? 0 : peers & ~(own | (own - 1));
#pragma unroll 1
  for (int bit = 1; __any_sync(~0u, later); bit *= 2) {
    const W next = __shfl_sync(~0u, value, __ffs(later) - 1);
    if (later) value += next;
    later &= __ballot_sync(~0u, !(rank & bit));
  }
  if (slot >= 0 && rank == 0) sums[slot] += value;
  __syncwarp();
}

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    scatter_gradient(const __grid_constant__ Arguments a) {
  using W = Wide<T>;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, number = blockIdx.x * kWarps + warp;
  if (number >= a.tiles.volume()) return;
  const auto tile = a.tiles.split(number);
  const Box<int>& size = a.inputs_tile.places;
  const int first_plane = tile.group * a.inputs_tile.groups, channels = a.inputs_tile.packs,
            first_channel = tile.pack * channels, count = a.inputs_tile.volume();
  const Point<int> corner{tile.place.d * size.d, tile.place.h * size.h, tile.place.w * size.w};
  const Range<int> ds = a.window.d.outputs_covering(corner.d, size.d),
                   hs = a.window.h.outputs_covering(corner.h, size.h),
                   ws = a.window.w.outputs_covering(corner.w, size.w);
  const auto exists = [&](const Tile<int>::Position& at) {
    return (at.group < a.inputs_tile.groups) & (first_plane + at.group < a.planes) &
           (first_channel + at.pack < a.inner);
  };
  const auto offset = [&](const Tile<int>::Position& at, int pixels, int pixel) {
    return ((first_plane + at.group) * pixels + pixel) * a.inner + first_channel + at.pack;
  };

  W* const sums = reinterpret_cast<W*>(ptx::shared_memory()) + warp * count;
  for (int i = lane; i < count; i += 32) sums[i] = 0;
  __syncwarp();

#pragma unroll 1
  for (int first = 0; first < a.windows_tile.volume(); first += 32 * kBatch) {
    Tile<int>::Position windows[kBatch];
    int64_t indices[kBatch];
    T gradients[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      auto& at = windows[j] = a.windows_tile.split(first + 32 * j + lane);
      Point<int>& o = at.place;
      o = {ds.begin + o.d, hs.begin + o.h, ws.begin + o.w};
      if (exists(at) & (o.d < ds.end) & (o.h < hs.end) & (o.w < ws.end)) {
        const int source = offset(at, a.outputs, a.window.output_index(o.d, o.h, o.w));
        indices[j] = a.indices[source], gradients[j] = static_cast<const T*>(a.dy)[source];
      } else {
        at.group = -1, indices[j] = 0, gradients[j] = {};
      }
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const auto& at = windows[j];
      const bool is_valid = is_tap_of(a.window, a.plane, at.place, indices[j]);
      if (at.group >= 0 && !is_valid) a.stray_index.raise();
      const Point<int> i = a.plane.split(is_valid ? indices[j] : 0);
      const Point<int> own{i.d - corner.d, i.h - corner.h, i.w - corner.w};
      const bool is_own = (at.group >= 0) & is_valid & size.contains(own);
      const int slot =
          is_own ? (at.group * size.volume() + size.flat(own)) * channels + at.pack : -1;
      if (__any_sync(~0u, is_own)) add_in_order(sums, slot, widen(gradients[j]));
    }
  }

#pragma unroll 2
  for (int slot = lane; slot < count; slot += 32) {
    const auto at = a.inputs_tile.split(slot);
    const Point<int> i{corner.d + at.place.d, corner.h + at.place.h, corner.w + at.place.w};
    if (exists(at) & a.plane.contains(i))
      put(static_cast<T*>(a.dx) + offset(at, a.plane.volume(), a.plane.flat(i)), sums[slot],
          a.accumulate);
  }
}

// The windows whose span covers one input.
double spans_over_input(const Window& window) {
  double count = 1;
  for (const Axis& a : window.axes) count *= std::min<double>(1.0 * a.span() / a.stride, a.output);
  return count;
}

// Halves the axis on which neighbouring tiles would repeat the least work, until a tile fits.
void choose_tiles(Arguments& a, const PoolProblem& p) {
  const auto& axes = p.window.axes;
  int64_t size[] = {axes[0].input, axes[1].input, axes[2].input};
  const auto area = [&] { return size[0] * size[1] * size[2]; };
  const int64_t wanted =
      std::max<int64_t>(spans_over_input(p.window) > 4 ? 8 : 32, kTileInputs / area());
  const int64_t channels = ceil_div(a.inner, ceil_div(a.inner, wanted));
  while (area() * channels > kTileInputs) {
    const auto ease = [&](int i) {
      const int64_t shared =
          axes[i].output > 1 ? std::max<int64_t>(axes[i].span() - axes[i].stride, 0) : 0;
      // Short rows coalesce badly.
      return (size[i] - 1) /
             (0.25 + shared + (i == 2 && channels == a.inner ? 16.0 / channels : 0));
    };
    int64_t& length = size[std::ranges::max({0, 1, 2}, {}, ease)];
    length = ceil_div(length, 2);
  }
  const int planes = std::clamp<int64_t>(kTileInputs / (area() * channels), 1,
                                         ceil_div(a.planes, 32 * p.device.multiprocessors));
  const auto windows = [&](int i) {
    return std::min(axes[i].output, (size[i] + axes[i].span() - 2) / axes[i].stride + 1);
  };
  const auto tiles = [&](int i) { return ceil_div(axes[i].input, size[i]); };
  a.inputs_tile = {channels, {size[0], size[1], size[2]}, planes};
  a.windows_tile = {channels, {windows(0), windows(1), windows(2)}, planes};
  a.tiles = {
      ceil_div(a.inner, channels), {tiles(0), tiles(1), tiles(2)}, ceil_div(a.planes, planes)};
}

}  // namespace

const char* scatter_refusal(const PoolProblem& p) {
  if (p.op != PoolOp::kMaxBackward) return "it takes only a maximum's gradient";
  if (std::max<double>(p.window.taps(), spans_over_input(p.window)) < 32)
    return "the window is small";
  if (!fits_int(p)) return "its offsets are 32-bit";
  return p.has_indices ? nullptr : "it needs the indices, or room for them in workspace_mb";
}

void pool_by_scattering(const PoolProblem& p, const PoolData& data, const Context& context) {
  const bool is_last = p.order == Order::kChannelsLast;
  Arguments a{data,
              p.window,
              box_of<int>(p.window, &Axis::input),
              int(is_last ? p.batch : p.batch * p.channels),
              int(is_last ? p.channels : 1),
              int(p.window.outputs())};
  a.accumulate = p.accumulate;
  a.stray_index = deferred_error(p.device, "max_pool_backward", kStrayIndex);
  choose_tiles(a, p);
  with_float_type(p.dtype, [&]<class T>() {
    const int bytes = kWarps * a.inputs_tile.volume() * sizeof(Wide<T>);
    launch(scatter_gradient<T>, {ceil_div(a.tiles.volume(), kWarps), 32 * kWarps, bytes}, context,
           a);
  });
}

}  // namespace pyconv::cuda
