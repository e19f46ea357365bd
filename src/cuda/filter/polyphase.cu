// Resampling at any ratio: each result is a dot product over only the taps that meet an input.
//
// Layout   any strides and types. Neighbouring results share their x and w through the L1 cache.
// Threads  one for each result, in y's memory order.
// Limits   one kernel, of float32 or float64, and fewer than 2^31 results. No scratch.
// Wins     whenever there is a stride or upsampling.
#include <algorithm>
#include <utility>

#include "cuda/device/index.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/filter/access.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace filter {
namespace {

constexpr int kThreads = 256, kTermsAtOnce = 64;

struct Arguments {
  FilterProblem p;
  FilterData data;
  int outputs, along;
  Divisor<int> lengths[kMaxRank], upsampling;
  // Output 0 starts at first_source * upsampling + first_phase, in the upsampled x.
  int64_t first_source;
  int first_phase;
};

template <class W>
PYCONV_DEVICE W dot(const auto* w, int64_t w_stride, int count, auto next_x) {
  W total = 0, sum = 0;
  for (int first = 0; first < count; first += kTermsAtOnce) {
    if (first > 0) carry(total, sum);
    const int end = min(count, first + kTermsAtOnce);
#pragma unroll 4
    for (int i = first; i < end; ++i, w += w_stride) sum += next_x() * W(*w);
  }
  return total + sum;
}

template <class W, class Weight>
__global__ void __launch_bounds__(kThreads) resample(const __grid_constant__ Arguments a) {
  const FilterProblem& p = a.p;
  int index = blockIdx.x * kThreads + threadIdx.x, o = 0;
  if (index >= a.outputs) return;
  int64_t line = 0, y = 0;
  for (int i = p.rank - 1; i >= 0; --i) {
    const int digit = a.lengths[i].take(index);
    y += digit * p.axes[i].y_stride;
    if (i == a.along) o = digit;
    if (i != a.along) line += digit * p.axes[i].x_stride;
  }

  const FilterAxis& axis = p.axes[a.along];
  // With o = q * up + r, output o has the phase of output r, and starts q * stride inputs later.
  const int up = a.upsampling;
  int ahead = a.upsampling.take(o) * int(axis.stride) + a.first_phase + up - 1;
  const int first_tap = up - 1 - a.upsampling.take(ahead);
  const int64_t source = a.first_source + o * axis.stride + ahead;
  const int count = a.upsampling.quotient(int(axis.kernel) - first_tap + up - 1);
  const Weight* const w = static_cast<const Weight*>(a.data.w) + first_tap * axis.w_stride;
  const int64_t w_stride = up * axis.w_stride;

  W sum;
  if (source >= 0 && source + count <= axis.input) {
    with_type(p.x_type, [&]<class T>() {
      const T* x = static_cast<const T*>(a.data.x) + line + source * axis.x_stride;
      sum = dot<W>(w, w_stride, count,
                   [&] { return value_of<W>(*std::exchange(x, x + axis.x_stride)); });
    });
  } else {
    sum = dot<W>(w, w_stride, count, [&, i = source]() mutable {
      Cell cell{line};
      cell.move_in_x(axis, i++);
      return cell.is_outside ? W(p.padding_value) : read<W>(p.x_type, a.data.x, cell.offset);
    });
  }
  store(p, a.data.y, y, sum);
}

int resampled_axis(const FilterProblem& p) {
  const auto resamples = [](const FilterAxis& a) { return a.stride > 1 || a.upsampling > 1; };
  return std::find_if(p.axes, p.axes + p.rank, resamples) - p.axes;
}

const char* refusal(const FilterProblem& p) {
  if (!p.resamples()) return "there is no stride and no upsampling";
  if (p.w_type != DType::kFloat32 && p.w_type != DType::kFloat64) {
    return "w is not float32 or float64";
  }
  if (p.skips_zeros || std::any_of(p.axes, p.axes + p.rank, [](auto& a) { return a.w_step; })) {
    return "it takes one kernel, and all of its taps";
  }
  const FilterAxis& axis = p.axes[resampled_axis(p)];
  const double reach = (axis.stride + 2.0) * axis.upsampling + axis.kernel;
  return std::max<double>(reach, p.outputs()) < kIntLimit ? nullptr : "its indices have 32 bits";
}

PreparedFilter prepare(const FilterProblem& p) {
  const int along = resampled_axis(p);
  const FilterAxis& axis = p.axes[along];
  Arguments arguments{.p = p,
                      .outputs = int(p.outputs()),
                      .along = along,
                      .upsampling = axis.upsampling,
                      .first_source = floor_div(-axis.before, axis.upsampling),
                      .first_phase = int(floor_mod(-axis.before, axis.upsampling))};
  for (int i = 0; i < p.rank; ++i) arguments.lengths[i] = p.axes[i].output;
  const auto kernel = p.w_type == DType::kFloat64 ? resample<double, double>
                      : p.wide == DType::kFloat64 ? resample<double, float>
                                                  : resample<float, float>;
  const double terms = 10 + 1.0 * axis.kernel / axis.upsampling;
  return {0.1 * p.outputs() * terms / p.device.multiprocessors, 0,
          [=](const FilterData& data, const Context& context) {
            Arguments all = arguments;
            all.data = data;
            launch(kernel, {ceil_div(all.outputs, kThreads), kThreads}, context, all);
          }};
}

}  // namespace
}  // namespace filter

const FilterAlgorithm kPolyphaseFilter{"polyphase", filter::refusal, filter::prepare};

}  // namespace pyconv::cuda
