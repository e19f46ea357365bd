// Pooling a window at a time, for windows too large for the tile. A task is one element of the
// result or, for max pooling's gradient, as much of a plane as the tile holds. Sums are in float64.
// There are no limits.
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

template <class T>
double average(const PoolProblem& p, const BrickView<const T>& x, const Extents& output) {
  const int64_t step = p.window.width().dilation * x.strides[2];
  double sum = 0;
  for_each_row(p.window, output, [&](const Extents& pixel, int64_t count) {
    const T* row = x.at(pixel).data;
    for (int64_t t = 0; t < count; ++t) sum += widen(row[t * step]);
  });
  return sum / divisor_of(p, output);
}

template <class T>
double average_gradient(const PoolProblem& p, const BrickView<const T>& dy, const Extents& input) {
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
          2, [&](int64_t w) { sum += widen(*dy.at({d, h, w}).data) / divisor_of(p, {d, h, w}); });
    });
  });
  return sum;
}

template <class T>
int64_t find_maximum(const Window& window, const BrickView<const T>& x, const Extents& output) {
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

// The backward pass of max pooling for consecutive pixels of one plane, summed in `sums`.
template <class T>
void route(const PoolProblem& p, const PoolData& data, const Groups& planes, const Group& plane,
           const Brick& owned, double* sums) {
  const BrickView<T> dx = planes.view<T>(data.dx, &Axis::input, plane),
                     dy = planes.view<T>(data.dy, &Axis::output, plane);
  const uint64_t first = dx.offset(owned.origin) / dx.strides[2], length = volume(owned.size);
  std::fill_n(sums, length, 0.0);
  const Brick covering = outputs_covering(p.window, owned);
  const Bricks outputs(covering.size, {1, 1, 1});
  for (int64_t i = 0; i < outputs.count() && !should_stop(); ++i) {
    Extents output = outputs[i].origin;
    for (int a = 0; a < kMaxAxes; ++a) output[a] += covering.origin[a];
    const uint64_t index =
        data.indices
            ? *planes.view<int64_t>(data.indices, &Axis::output, plane).at(output).data
            : find_maximum(p.window, planes.view<const T>(data.x, &Axis::input, plane), output);
    if (index - first < length) sums[index - first] += widen(*dy.at(output).data);
  }
  for (uint64_t i = 0; i < length; ++i) {
    T& gradient = dx.data[(first + i) * dx.strides[2]];
    gradient = narrow<T>(sums[i] + (p.accumulate ? widen(gradient) : 0));
  }
}

template <class T>
void one_element(const PoolProblem& p, const PoolData& data, const Groups& planes,
                 const Group& plane, const Extents& pixel) {
  if (p.op == PoolOp::kAverageBackward) {
    T& dx = *planes.view<T>(data.dx, &Axis::input, plane).at(pixel).data;
    const double sum =
        average_gradient(p, planes.view<const T>(data.dy, &Axis::output, plane), pixel);
    dx = narrow<T>(sum + (p.accumulate ? widen(dx) : 0));
    return;
  }
  const auto x = planes.view<const T>(data.x, &Axis::input, plane);
  T* y = planes.view<T>(data.y, &Axis::output, plane).at(pixel).data;
  if (p.op == PoolOp::kAverage) {
    *y = narrow<T>(average(p, x, pixel));
    return;
  }
  const int64_t index = find_maximum(p.window, x, pixel);
  *y = x.data[index * x.strides[2]];
  if (data.indices) data.indices[y - static_cast<T*>(data.y)] = index;
}

void run(const PoolProblem& p, const PoolData& data, const Context&) {
  const bool forward = p.op == PoolOp::kMax || p.op == PoolOp::kAverage,
             routes = p.op == PoolOp::kMaxBackward;
  if (routes && data.indices) check_indices(p, data.indices);
  const Extents size = extents(p.window, forward ? &Axis::output : &Axis::input);
  const Groups planes(p, 1);
  const Bricks bricks(size, contiguous_step(size, routes ? tile_size(p) / sizeof(double) : 1));
  const double cost = 1.0 * p.window.taps() * p.window.outputs() / bricks.count() + 50;
  with_float_type(p.dtype, [&]<class T>() {
    parallel_for(
        planes.count() * bricks.count(), cost, [&](int64_t begin, int64_t end, std::byte* tile) {
          for (int64_t task = begin; task < end; ++task) {
            const Group plane = planes[task / bricks.count()];
            const Brick brick = bricks[task % bricks.count()];
            routes ? route<T>(p, data, planes, plane, brick, reinterpret_cast<double*>(tile))
                   : one_element<T>(p, data, planes, plane, brick.origin);
          }
        });
  });
}

const char* refusal(const PoolProblem&) { return nullptr; }

}  // namespace

const PoolAlgorithm kDirectPool{"direct", refusal, run};

}  // namespace pyconv::cpu::PYCONV_ISA
