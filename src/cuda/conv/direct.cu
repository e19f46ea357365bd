// Every element of the result straight from its definition (core/conv/element.h).
//
// Layout   any mixture of orders.
// Threads  one for each element of an image, in memory order; a block for each weight.
// Limits   none, and no scratch.
// Wins     never on speed: it is the last resort, and the plain kernel to check the others by.
#include "core/conv/element.h"
#include "cuda/conv/direct.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/device/early_start.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256, kWarp = 32;
constexpr int64_t kMostBlocks = 1 << 20;

struct Arguments {
  ConvProblem problem;
  ConvData data;
  // The result.
  Order order;
  int64_t channels, positions, elements;
  EpilogueArguments epilogue;
};

template <class T>
__global__ void __launch_bounds__(kThreads, 2) direct_image(const Arguments a) {
  const ConvProblem& p = a.problem;
  T *x = static_cast<T*>(a.data.x), *y = static_cast<T*>(a.data.y);
  const T* w = static_cast<const T*>(a.data.w);
  const bool forward = p.pass == Pass::kForward;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < a.elements;
       i += int64_t{gridDim.x} * kThreads) {
    const auto [n, channel, position] = locate(i, a.order, a.channels, a.positions);
    const double sum = forward ? forward_element(p, x, w, n, channel, position)
                               : backward_data_element(p, y, w, n, channel, position);
    Wide<T> sums[] = {Wide<T>(sum)};
    store_results(a.epilogue, channel, sums, (forward ? y : x) + i, 0, 1);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) direct_weight(const Arguments a) {
  __shared__ double sums[kThreads];
  const T *x = static_cast<const T*>(a.data.x), *y = static_cast<const T*>(a.data.y);
  for (int64_t i = blockIdx.x; i < a.elements; i += gridDim.x) {
    const auto [filter, channel, tap] = locate(i, a.order, a.channels, a.positions);
    sums[threadIdx.x] = backward_weight_element(a.problem, x, y, filter, channel, tap,
                                                {threadIdx.x / kWarp, threadIdx.x % kWarp},
                                                {kThreads / kWarp, kWarp});
    for (int half = kThreads / 2; half > 0; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    }
    if (threadIdx.x == 0)
      put(static_cast<T*>(a.data.w) + i, sums[0], a.problem.epilogue.accumulate);
    __syncthreads();
  }
}

struct Repair {
  ConvProblem problem;
  ConvData data;
  ForwardPart part;
};

// A block takes a filter. A weight that is not finite leaves it no finite result.
template <class T>
__global__ void __launch_bounds__(kThreads) repair_filter(const Repair a) {
  const ConvProblem& p = a.problem;
  const auto& [samples, filters, outputs, old] = a.part;
  const T *x = static_cast<const T*>(a.data.x), *w = static_cast<const T*>(a.data.w),
          *bias = static_cast<const T*>(a.data.epilogue.bias);
  const int64_t filter = filters.begin + blockIdx.x, patch = p.w_strides().outer;
  T* const y = static_cast<T*>(a.data.y) + p.y_strides().at(samples.begin, filter, outputs.begin);
  ptx::wait_for_earlier_kernels();
  if (isfinite(widen(*y))) return;
  bool is_spoilt = false;
  for (int64_t i = threadIdx.x; i < patch; i += kThreads)
    is_spoilt |= !isfinite(widen(w[filter * patch + i]));
  if (!__syncthreads_or(is_spoilt)) return;

  for (int64_t i = threadIdx.x; i < samples.size() * outputs.size(); i += kThreads) {
    const int64_t n = i / outputs.size(), o = i % outputs.size();
    T& result = y[p.y_strides().at(n, 0, o)];
    if (!isnan(widen(result))) continue;
    Wide<T> sum = forward_element(p, x, w, samples.begin + n, filter, outputs.begin + o);
    if (bias) sum += widen(bias[filter]);
    const int64_t place = (n * filters.size() + blockIdx.x) * outputs.size() + o;
    result = narrow<T>(old ? sum + widen(static_cast<const T*>(old)[place]) : sum);
  }
}

// A block takes a filter. A y that is not finite leaves it no finite weight.
template <class T>
__global__ void __launch_bounds__(kThreads) repair_gradient(const Repair a) {
  const ConvProblem& p = a.problem;
  const auto& [d, h, w] = p.window.axes;
  const T *x = static_cast<const T*>(a.data.x), *y = static_cast<const T*>(a.data.y);
  T* const weights = static_cast<T*>(a.data.w) + p.w_strides().at(blockIdx.x, 0, 0);
  const auto any_y = [&](auto holds) {
    bool is_found = false;
    PYCONV_ROLLED for (int i = threadIdx.x; i < p.batch * p.window.outputs(); i += kThreads) {
      const int n = i / int(p.window.outputs()), o = i % int(p.window.outputs());
      is_found |= holds(widen(y[p.y_strides().at(n, blockIdx.x, o)]), o);
    }
    return __syncthreads_or(is_found);
  };
  ptx::wait_for_earlier_kernels();
  if (isfinite(widen(*weights)) || !any_y([](auto value, int) { return !isfinite(value); })) return;

  PYCONV_ROLLED for (int64_t tap = 0; tap < p.window.taps(); ++tap) {
    const Point<int64_t> t = unflatten(tap, h.kernel, w.kernel);
    const auto is_nan_term = [&](auto value, int o) {
      const auto meets = [](const Axis& a, int o, int64_t t) {
        return uint64_t(a.source(o, t)) < a.input;
      };
      const int line = o / int(w.output);
      return isnan(value) && meets(w, o % int(w.output), t.w) &&
             meets(h, line % int(h.output), t.h) && meets(d, line / int(h.output), t.d);
    };
    if (any_y(is_nan_term)) continue;
    PYCONV_ROLLED for (int64_t c = threadIdx.x; c < p.group_channels(); c += kThreads) {
      T& weight = weights[p.w_strides().at(0, c, tap)];
      if (isnan(widen(weight)))
        weight = narrow<T>(Wide<T>(backward_weight_element(p, x, y, blockIdx.x, c, tap)));
    }
  }
}

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  const bool weight = p.pass == Pass::kBackwardWeight;
  Arguments a = weight ? Arguments{p, data, p.w_order, p.group_channels(), p.window.taps()}
                : p.pass == Pass::kForward
                    ? Arguments{p, data, p.y_order, p.filters, p.window.outputs()}
                    : Arguments{p, data, p.x_order, p.channels, p.window.inputs()};
  a.elements = (weight ? p.filters : p.batch) * a.channels * a.positions;
  a.epilogue = epilogue_arguments(p, data);
  const int64_t blocks = std::min(ceil_div(a.elements, weight ? 1 : kThreads), kMostBlocks);
  with_float_type(p.dtype, [&]<class T>() {
    launch(weight ? direct_weight<T> : direct_image<T>, {blocks, kThreads}, context, a);
  });
}

}  // namespace

void repair_forward(const ConvProblem& p, const ConvData& data, const ForwardPart& part,
                    const Context& context) {
  with_float_type(p.dtype, [&]<class T>() {
    launch(repair_filter<T>,
           {.blocks = part.filters.size(), .threads = kThreads, .starts_early = true}, context,
           {p, data, part});
  });
}

void repair_weights(const ConvProblem& p, const ConvData& data, const Context& context) {
  with_float_type(p.dtype, [&]<class T>() {
    launch(repair_gradient<T>, {.blocks = p.filters, .threads = kThreads, .starts_early = true},
           context, {p, data});
  });
}

const ConvAlgorithm kDirect{.name = "direct",
                            .refusal = [](const ConvProblem&) -> const char* { return nullptr; },
                            .run = run,
                            .mixes_orders = true,
                            .fuses_epilogue = fuses_any_epilogue};

}  // namespace pyconv::cuda
