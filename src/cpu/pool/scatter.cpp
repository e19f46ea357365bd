// The backward pass of max pooling: dx[index(o)] += dy[o], at a cost that does not depend on the
// window. The indices are the caller's, or are found again from x a brick at a time.
//
// A task owns a band of dx (consecutive pixels of a group of channels), walks the outputs whose
// windows meet it, and drops the gradients that fall outside. So no two threads write one element,
// and each is summed in a fixed order. 16-bit bands are summed in the tile. There are no limits.
#include "cpu/pool/separable.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kBandBytes = 256 << 10;

// The part of dx that a task owns, and the gradients that it draws on.
template <class T>
struct Band {
  uint64_t first, length;  // in pixels
  int64_t channels;
  View<Wide<T>> sums;
  View<const T> dy;

  // Adds a brick of dy. row_of(d, h) gives a function from (w, channel) to an index, or -1.
  template <class RowOf>
  void add(const Brick& outputs, RowOf row_of) const {
    const Band band = *this;  // a copy that no store can alias
    const int64_t pixels = outputs.size[2];
    for (int64_t d = 0; d < outputs.size[0]; ++d) {
      for (int64_t h = 0; h < outputs.size[1]; ++h) {
        const auto index_at = row_of(d, h);
        const T* row = dy.at(outputs.origin).at({d, h, 0}).data;
        const auto add_one = [&](int64_t w, int64_t c, int64_t from, int64_t to, int64_t pitch) {
          const uint64_t pixel = index_at(w, c) - band.first;
          if (pixel < band.length) [[likely]]
            band.sums.data[to + pixel * pitch] += widen(row[from]);
        };
        if (band.dy.channel_stride == 1 && band.sums.channel_stride == 1) {
          for (int64_t w = 0; w < pixels; ++w) {
#pragma GCC unroll 4
            for (int64_t c = 0; c < band.channels; ++c) {
              add_one(w, c, w * band.dy.strides[2] + c, c, band.sums.strides[2]);
            }
          }
        } else {
          for (int64_t c = 0; c < band.channels; ++c) {
#pragma GCC unroll 4
            for (int64_t w = 0; w < pixels; ++w) {
              add_one(w, c, c * band.dy.channel_stride + w, c * band.sums.channel_stride, 1);
            }
          }
        }
      }
    }
  }
};

// Whether `index` is a tap of the given output, if it is a pixel of the input at all.
bool holds(const Window& window, const Extents& output, uint64_t index) {
  for (int a = kMaxAxes - 1; a >= 0; --a) {
    const Axis& axis = window.axes[a];
    const uint64_t offset = index % axis.input - axis.source(output[a], 0);
    if (offset >= uint64_t(axis.span()) || offset % axis.dilation) return false;
    index /= axis.input;
  }
  return true;
}

// Bands of about kBandBytes: more if windows would be cut too often, but never above `limit`.
Extents band_size(const Window& window, int64_t pixel_bytes, int64_t limit) {
  const Extents inputs = extents(window, &Axis::input);
  Extents size = inputs;
  int a = 0;
  while (a < 2 && inputs[a] == 1) ++a;
  const Axis& axis = window.axes[a];
  const int64_t slice = volume(inputs) / inputs[a];
  const int64_t overlap = axis.span() - axis.stride + floor_mod(axis.before, axis.stride);
  const int64_t slices = std::max({kBandBytes / pixel_bytes / slice, 8 * overlap, int64_t{1}});
  size[a] = std::min(
      inputs[a],
      round_up(ceil_div(inputs[a], std::max<int64_t>(inputs[a] / slices, 1)), axis.stride));
  return volume(size) <= limit / pixel_bytes ? size : contiguous_step(inputs, limit / pixel_bytes);
}

}  // namespace

template <class T>
void scatter_gradients(const PoolProblem& p, const PoolData& data) {
  using W = Wide<T>;
  constexpr bool kInPlace = std::is_same_v<T, W>;
  const Extents inputs = extents(p.window, &Axis::input),
                outputs = extents(p.window, &Axis::output);
  const SeparablePlan plan(p);
  const Groups groups(p, plan.width);
  const int64_t pixel_bytes = groups.size() * sizeof(W);
  const Extents step =
      band_size(p.window, pixel_bytes, kInPlace ? INT64_MAX : kTileBytes - plan.kMaxBytes);
  const Bricks bands(inputs, step);

  parallel_for(
      groups.count() * bands.count(), 0.1 * pixel_bytes * volume(step),
      [&](int64_t begin, int64_t end, std::byte* tile) {
        for (int64_t task = begin; task < end; ++task) {
          const Group group = groups[task / bands.count()];
          const Brick own = bands[task % bands.count()];
          const View<T> dx = groups.view(static_cast<T*>(data.dx), inputs, group);
          Band<T> band{.first = uint64_t(dx.offset(own.origin) / dx.strides[2]),
                       .length = uint64_t(volume(own.size)),
                       .channels = group.channels,
                       .sums = View<W>::dense(reinterpret_cast<W*>(tile + plan.kMaxBytes), own.size,
                                              group.channels, p.order),
                       .dy = groups.view(static_cast<const T*>(data.dy), outputs, group)};
          if constexpr (kInPlace) band.sums = dx.at(own.origin);
          if (!kInPlace || !p.accumulate) zero_brick(band.sums, own.size, group.channels);

          const Brick covering = outputs_covering(p.window, own);
          const auto output_at = [&](int64_t d, int64_t h, int64_t w) {
            return Extents{covering.origin[0] + d, covering.origin[1] + h, covering.origin[2] + w};
          };
          const auto x = [&] { return groups.view(static_cast<const T*>(data.x), inputs, group); };
          if (data.indices) {
            const auto indices = groups.view(data.indices, outputs, group);
            band.add(covering, [&](int64_t d, int64_t h) {
              return [&, d, h](int64_t w, int64_t c) {
                const int64_t index = *indices.at(output_at(d, h, w), c).data;
                return holds(p.window, output_at(d, h, w), index) ? index : -1;
              };
            });
          } else if (!plan.fits) {
            band.add(covering, [&](int64_t d, int64_t h) {
              return [&, d, h](int64_t w, int64_t c) {
                return find_maximum(p.window, x().at({}, c), output_at(d, h, w));
              };
            });
          } else {
            const Bricks bricks(covering.size, plan.step);
            for (int64_t i = 0; i < bricks.count(); ++i) {
              Brick brick = bricks[i];
              brick.origin = output_at(brick.origin[0], brick.origin[1], brick.origin[2]);
              const auto maxima = find_maxima(p, plan, x(), group.channels, brick, tile);
              band.add(brick, [&](int64_t d, int64_t h) {
                return [row = maxima.at({d, h, 0})](int64_t w, int64_t c) {
                  return row.data[w * row.strides[2] + c];
                };
              });
            }
          }
          if constexpr (!kInPlace)
            copy_brick(band.sums, dx.at(own.origin), own.size, group.channels, p.accumulate);
        }
      });
}

#define PYCONV_INSTANTIATE(T) \
  template void scatter_gradients<T>(const PoolProblem&, const PoolData&);
PYCONV_FOR_FLOAT_TYPES(PYCONV_INSTANTIATE)

}  // namespace pyconv::cpu::PYCONV_ISA
