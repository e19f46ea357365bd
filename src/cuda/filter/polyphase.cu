// Resampling at any ratio: each result is a dot product over only the taps that meet an input.
//
// Layout   any strides and types. Neighbouring results share their x and w through the L1 cache.
// Threads  each makes four results of one phase, a quarter of a line apart, which share their taps.
// Limits   one kernel, of float32 or float64, and fewer than 2^31 results. No scratch.
// Wins     whenever there is a stride or upsampling.
#include <algorithm>

#include "cuda/device/index.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/filter/access.cuh"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/host_weights.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace filter {
namespace {

constexpr int kThreads = 256, kResults = 4, kTermsAtOnce = 64;

struct Arguments {
  FilterProblem p;
  FilterData data;
  int threads, along;
  Divisor<int> counts[kMaxRank], upsampling;  // of threads along each axis
  int64_t x_gap;                              // between the first inputs of a thread's results
  // Output 0 starts at first_source * upsampling + first_phase, in the upsampled x.
  int64_t first_source;
  int first_phase;
};

// term(k, i, weight) is the i-th term of the k-th sum.
template <class W>
PYCONV_DEVICE void dot(W (&sums)[kResults], const auto* w, int64_t w_stride, int count, auto term) {
  W totals[kResults] = {};
  for (int first = 0; first < count; first += kTermsAtOnce) {
    const int end = min(count, first + kTermsAtOnce);
#pragma unroll 2
    for (int i = first; i < end; ++i, w += w_stride) {
#pragma unroll
      for (int k = 0; k < kResults; ++k) sums[k] += term(k, i, W(*w));
    }
#pragma unroll
    for (int k = 0; k < kResults && end < count; ++k) carry(totals[k], sums[k]);
  }
#pragma unroll
  for (int k = 0; k < kResults; ++k) sums[k] += totals[k];
}

template <class W, class Weight>
__global__ void __launch_bounds__(kThreads) resample(const __grid_constant__ Arguments a) {
  const FilterProblem& p = a.p;
  int index = blockIdx.x * kThreads + threadIdx.x, o = 0;
  if (index >= a.threads) return;
  int64_t line = 0, y = 0;
  for (int i = p.rank - 1; i >= 0; --i) {
    const int digit = a.counts[i].take(index);
    y += digit * p.axes[i].y_stride;
    if (i == a.along) o = digit;
    if (i != a.along) line += digit * p.axes[i].x_stride;
  }

  // With o = q * up + r, output o has the phase of output r, and starts q * stride inputs later.
  const FilterAxis& axis = p.axes[a.along];
  const int up = a.upsampling, gap = a.counts[a.along];
  int q = o, ahead = a.upsampling.take(q) * int(axis.stride) + a.first_phase + up - 1;
  const int first_tap = up - 1 - a.upsampling.take(ahead);
  const int64_t source = a.first_source + q * axis.stride + ahead;
  const int count = a.upsampling.quotient(int(axis.kernel) - first_tap + up - 1);
  const Weight* const w = static_cast<const Weight*>(a.data.w) + first_tap * axis.w_stride;

  W sums[kResults] = {};
  const auto dot_inside = [&]<class T>(const T* x, auto stride) {
    dot(sums, w, up * axis.w_stride, count, [&](int k, int i, W weight) {
      return value_of<W>((x + k * a.x_gap * stride)[i * stride]) * weight;
    });
  };
  if (source >= 0 && source + (kResults - 1) * a.x_gap + count <= axis.input) {
    with_type(p.x_type, [&]<class T>() {
      const T* const x = static_cast<const T*>(a.data.x) + line + source * axis.x_stride;
      if constexpr (std::is_same_v<T, W>) {
        if (axis.x_stride == 1) return dot_inside(x, std::integral_constant<int, 1>{});
      }
      if constexpr (kHolds<W, T>) dot_inside(x, axis.x_stride);
    });
  } else {
    dot(sums, w, up * axis.w_stride, count, [&](int k, int i, W weight) -> W {
      Cell cell{line};
      cell.move_in_x(axis, source + k * a.x_gap + i);
      if (cell.is_outside) return skips_padding(p) ? 0 : W(p.padding_value) * weight;
      return read<W>(p.x_type, a.data.x, cell.offset) * weight;
    });
  }

  Cell cells[kResults];
  double results[kResults];
#pragma unroll
  for (int k = 0; k < kResults; ++k) {
    cells[k] = {y + k * gap * axis.y_stride, o + k * gap >= axis.output}, results[k] = sums[k];
  }
  scatter(p, a.data.y, cells, results);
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
  const double reach = (axis.stride + 2.0 * kResults) * axis.upsampling + axis.kernel;
  return reach + p.outputs() < kIntLimit ? nullptr : "its indices have 32 bits";
}

PreparedFilter prepare(const FilterProblem& p) {
  const int along = resampled_axis(p);
  const FilterAxis& axis = p.axes[along];
  const int64_t gap = round_up(ceil_div(axis.output, kResults), axis.upsampling);
  const int64_t count = std::min(gap, axis.output);
  Arguments arguments{.p = p,
                      .threads = int(p.outputs() / axis.output * count),
                      .along = along,
                      .upsampling = axis.upsampling,
                      .x_gap = gap / axis.upsampling * axis.stride,
                      .first_source = floor_div(-axis.before, axis.upsampling),
                      .first_phase = int(floor_mod(-axis.before, axis.upsampling))};
  for (int i = 0; i < p.rank; ++i) arguments.counts[i] = i == along ? count : p.axes[i].output;
  const auto kernel = p.w_type == DType::kFloat64 ? resample<double, double>
                      : p.wide == DType::kFloat64 ? resample<double, float>
                                                  : resample<float, float>;
  const double terms = 10 + 1.0 * axis.kernel / axis.upsampling;
  return {0.05 * p.outputs() * terms / p.device.multiprocessors, 0,
          [=](const FilterData& data, const Context& context) {
            Arguments all = arguments;
            all.data = data;
            launch(kernel, {ceil_div(all.threads, kThreads), kThreads}, context, all);
          }};
}

}  // namespace
}  // namespace filter

const FilterAlgorithm kPolyphaseFilter{"polyphase", filter::refusal,
                                       filter::with_w_on_gpu<filter::prepare>};

}  // namespace pyconv::cuda
