// Pooling a window at a time, for windows too large for the tile. A task is one element of the
// result, and sums are in float64. It needs no memory and has no limits.
#include "cpu/pool/pool.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Calls visit(pixel, count) for each row of a window's taps inside the input.
template <class Visit>
void for_each_row(const Window& window, const Extents& output, Visit visit) {
  const auto& [depth, height, width] = window.axes;
  const Range<int64_t> slices = depth.taps_inside(output[0]), rows = height.taps_inside(output[1]),
                       taps = width.taps_inside(output[2]);
  for (int64_t td = slices.begin; td < slices.end; ++td) {
    for (int64_t th = rows.begin; th < rows.end; ++th) {
      visit(Extents{depth.source(output[0], td), height.source(output[1], th),
                    width.source(output[2], taps.begin)},
            taps.size());
    }
  }
}

double divisor(const PoolProblem& p, const Extents& output) {
  return 1.0 * divisor_factor(p, 0, output[0]) * divisor_factor(p, 1, output[1]) *
         divisor_factor(p, 2, output[2]);
}

template <class T>
double average(const PoolProblem& p, const View<const T>& x, const Extents& output) {
  const int64_t step = p.window.width().dilation * x.strides[2];
  double sum = 0;
  for_each_row(p.window, output, [&](const Extents& pixel, int64_t count) {
    const T* row = x.at(pixel).data;
    for (int64_t t = 0; t < count; ++t) sum += widen(row[t * step]);
  });
  return sum / divisor(p, output);
}

template <class T>
double average_gradient(const PoolProblem& p, const View<const T>& dy, const Extents& input) {
  const Brick outputs = outputs_covering(p.window, {input, {1, 1, 1}});
  const auto for_each_holder = [&](int a, auto visit) {
    const Axis& axis = p.window.axes[a];
    for (int64_t o = outputs.origin[a]; o < outputs.origin[a] + outputs.size[a]; ++o) {
      if ((input[a] - axis.source(o, 0)) % axis.dilation == 0) visit(o);
    }
  };
  double sum = 0;
  for_each_holder(0, [&](int64_t d) {
    for_each_holder(1, [&](int64_t h) {
      for_each_holder(
          2, [&](int64_t w) { sum += widen(*dy.at({d, h, w}).data) / divisor(p, {d, h, w}); });
    });
  });
  return sum;
}

}  // namespace

template <class T>
int64_t find_maximum(const Window& window, const View<const T>& x, const Extents& output) {
  const int64_t dilation = window.width().dilation, step = dilation * x.strides[2];
  int64_t best_index = -1;
  Wide<T> best = 0;
  for_each_row(window, output, [&](const Extents& pixel, int64_t count) {
    const T* row = x.at(pixel).data;
    const int64_t first = x.offset(pixel) / x.strides[2];
    for (int64_t t = 0; t < count; ++t) {
      const Wide<T> value = widen(row[t * step]);
      if (value > best || value != value || best_index < 0) {
        best = value;
        best_index = first + t * dilation;
      }
    }
  });
  return best_index;
}

template <class T>
void pool_plainly(const PoolProblem& p, const PoolData& data) {
  const bool backward = p.op == PoolOp::kAverageBackward;
  const Extents sources = extents(p.window, backward ? &Axis::output : &Axis::input);
  const Extents targets = extents(p.window, backward ? &Axis::input : &Axis::output);
  const Groups planes(p, 1);
  const Bricks pixels(targets, {1, 1, 1});
  T* const results = static_cast<T*>(backward ? data.dx : data.y);
  parallel_for(
      planes.count() * pixels.count(), p.window.taps(),
      [&](int64_t begin, int64_t end, std::byte*) {
        for (int64_t task = begin; task < end; ++task) {
          const Group plane = planes[task / pixels.count()];
          const Extents pixel = pixels[task % pixels.count()].origin;
          const auto from =
              planes.view(static_cast<const T*>(backward ? data.dy : data.x), sources, plane);
          T* to = planes.view(results, targets, plane).at(pixel).data;
          if (backward) {
            *to = narrow<T>(average_gradient(p, from, pixel) + (p.accumulate ? widen(*to) : 0));
          } else if (p.op == PoolOp::kAverage) {
            *to = narrow<T>(average(p, from, pixel));
          } else {
            const int64_t index = find_maximum(p.window, from, pixel);
            *to = from.data[index * from.strides[2]];
            if (data.indices) data.indices[to - results] = index;
          }
        }
      });
}

#define PYCONV_INSTANTIATE(T)                                         \
  template void pool_plainly<T>(const PoolProblem&, const PoolData&); \
  template int64_t find_maximum(const Window&, const View<const T>&, const Extents&);
PYCONV_FOR_FLOAT_TYPES(PYCONV_INSTANTIATE)

}  // namespace pyconv::cpu::PYCONV_ISA
