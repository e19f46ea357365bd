// Short filters along channels-first signals, in narrow groups.
//
// Layout   a warp takes a segment of one channel, and a lane every 32nd result in it, so that every
//          access is contiguous. The cache serves all the taps but the first.
// Threads  for the weight gradient a warp walks a split of the segments, and each thread keeps its
//          sums in shared memory.
// Limits   one axis, up to eight taps, and groups of at most 8 channels and 8 filters.
// Wins     on long signals, which are bound by memory. A thread that slid the filter along a strip
//          of its own would save few loads, and they would not coalesce.
#include <numeric>

#include "cuda/conv/costs.h"
#include "cuda/conv/depthwise/padding_terms.cuh"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/load.h"
#include "cuda/conv/split_k.h"
#include "cuda/conv/taps.h"
#include "cuda/device/block.cuh"
#include "cuda/device/run_length.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128, kWarps = kThreads / 32, kMostTaps = 8;
template <class T>
constexpr int kLength = sizeof(T) == 8 ? 8 : 16;  // a thread's results in a segment

struct Signals {
  void* data;
  int64_t sample;
  int length;

  template <class T>
  PYCONV_DEVICE T* at(int n, int channel) const {
    return ptx::offset(static_cast<T*>(data) + n * sample, channel * length);
  }
};

struct Arguments {
  Signals source, target;     // for the weight gradient, x and y
  void* weights;              // for the weight gradient, its partial sums
  Point<int> weight_strides;  // of a filter, a channel and a tap
  InputArguments input;
  EpilogueArguments epilogue;
  PaddingTerms padding_terms;
  FastAxis<int> axis;
  bool backward;
  Divisor<int> depth, columns;  // a group's channels in the source, and in the target
  // A thread's results are a multiple of the stride apart in backward-data, to have the same taps.
  // That makes several interleaved phases of segments.
  Divisor<int> target_step, source_step, phases;
  Divisor<int> segments, channels;  // the digits of a warp's index below its sample
  int warps, items, split_length;   // an item is a segment of a sample
};

PYCONV_DEVICE int warp_index() { return blockIdx.x * kWarps + threadIdx.x / 32; }

PYCONV_DEVICE int first_result(const Arguments& a, int segment, int length) {
  const int phase = a.phases.take(segment);
  return segment * length * a.target_step + 32 * phase + threadIdx.x % 32;
}

// A bit for each of a thread's `count` results from `first` that exists.
PYCONV_DEVICE unsigned results_inside(const Arguments& a, int first, int count) {
  return (1u << a.target_step.steps_inside(first, count, a.target.length).end) - 1;
}

// Calls visit(r, element) for each of a thread's results that has a term at this tap.
template <class T, class Visit>
PYCONV_DEVICE void for_each_term(const Arguments& a, const T* signal, int first, unsigned results,
                                 Visit visit) {
  constexpr int kCount = kLength<T>;
  T values[kCount];
  if (first >= 0 && first + (kCount - 1) * a.source_step < a.source.length &&
      results >> (kCount - 1)) [[likely]] {
#pragma unroll
    for (int r = 0; r < kCount; ++r) values[r] = *ptx::offset(signal + first, r * a.source_step);
#pragma unroll
    for (int r = 0; r < kCount; ++r) visit(r, widen(values[r]));
    return;
  }
  const Range<int> range = a.source_step.steps_inside(first, kCount, a.source.length);
  const unsigned inside = range.size() ? results & ((1u << range.size()) - 1) << range.begin : 0;
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    const T* const source = ptx::offset(signal + first, r * a.source_step);
    values[r] = inside >> r & 1 ? *source : T{};
  }
  if (a.input.is_zeros) results = inside;
#pragma unroll 1
  for (unsigned padding = results & ~inside; padding; padding &= padding - 1) {
    const int own = __ffs(padding) - 1, i = a.input.w.source(first + own * a.source_step);
    const T value = unsigned(i) < unsigned(a.source.length) ? signal[i] : narrow<T>(a.input.value);
#pragma unroll
    for (int r = 0; r < kCount; ++r) values[r] = r == own ? value : values[r];
  }
#pragma unroll
  for (int r = 0; r < kCount; ++r) {
    if (results >> r & 1) visit(r, widen(values[r]));
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8) filter_segments(const Arguments a) {
  int n = warp_index();
  if (n >= a.warps) return;
  const int first = first_result(a, a.segments.take(n), kLength<T>), channel = a.channels.take(n);
  const unsigned results = results_inside(a, first, kLength<T>);
  if (!results) return;
  int group = channel;
  const int own = a.columns.take(group);

  Wide<T> sums[kLength<T>] = {};
  if (a.padding_terms)
    start_from_padding_terms(a.padding_terms, n, channel, {0, first, 0}, a.target_step, sums);
#pragma unroll 1
  for (int k = 0; k < a.depth; ++k) {
    const T* const signal = a.source.at<T>(n, group * a.depth + k);
    const auto& [by_filter, by_channel, by_tap] = a.weight_strides;
    const T* const filter = static_cast<const T*>(a.weights) +
                            (a.backward ? (group * a.depth + k) * by_filter + own * by_channel
                                        : channel * by_filter + k * by_channel);
#pragma unroll 1
    for (int t = 0; t < a.axis.kernel; ++t) {
      int start = a.axis.source(first, t);
      if (a.backward) {
        // A whole number of strides keeps the dividend from being negative.
        const int lead = a.axis.span + abs(a.axis.before);
        start = first - a.axis.source(-lead, t);
        if (a.axis.stride.take(start) != 0) continue;
        start -= lead;
      }
      const Wide<T> weight = widen(filter[t * by_tap]);
      for_each_term(a, signal, start, results, [&](int r, Wide<T> x) { sums[r] += x * weight; });
    }
  }
  store_results(a.epilogue, channel, sums, a.target.at<T>(n, channel) + first, a.target_step,
                results);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 8) correlate_segments(const Arguments a) {
  using W = Wide<T>;
  __shared__ W totals[kMostTaps][kThreads];
  int split = warp_index();
  if (split >= a.warps) return;
  const int k = a.depth.take(split), filter = a.channels.take(split);
  const int channel = a.columns.quotient(filter) * a.depth + k;
#pragma unroll
  for (int t = 0; t < kMostTaps; ++t) totals[t][threadIdx.x] = 0;

#pragma unroll 1
  for (int item = split * a.split_length; item < min((split + 1) * a.split_length, a.items);
       ++item) {
    int n = item;
    const int first = first_result(a, a.segments.take(n), kLength<T>);
    const unsigned results = results_inside(a, first, kLength<T>);
    const T* const y = a.target.at<T>(n, filter) + first;
    T gradients[kLength<T>];
#pragma unroll
    for (int r = 0; r < kLength<T>; ++r) gradients[r] = results >> r & 1 ? y[32 * r] : T{};
#pragma unroll 1
    for (int t = 0; t < a.axis.kernel; ++t) {
      W sum = 0;
      for_each_term(a, a.source.at<T>(n, channel), a.axis.source(first, t), results,
                    [&](int r, W x) { sum += x * widen(gradients[r]); });
      totals[t][threadIdx.x] += sum;
    }
  }

  const auto& [by_filter, by_channel, by_tap] = a.weight_strides;
  W* const partials = static_cast<W*>(a.weights) +
                      (int64_t{split} * a.channels + filter) * by_filter + k * by_channel;
#pragma unroll 1
  for (int t = 0; t < a.axis.kernel; ++t) {
    const W sum = over_warp(totals[t][threadIdx.x], [](W p, W q) { return p + q; });
    if (leads_warp()) partials[t * by_tap] = sum;
  }
}

// ---- Planning ----

struct Segments {
  int64_t step, count, items, split_length = 1, splits, warps;

  explicit Segments(const ConvProblem& p) {
    const Axis& w = p.window.width();
    const bool backward = p.pass == Pass::kBackwardData;
    const int length = p.dtype == DType::kFloat64 ? kLength<double> : kLength<float>;
    step = std::lcm(32, backward ? w.stride : 1);
    count = step / 32 * ceil_div(backward ? w.input : w.output, step * length);
    items = p.batch * count;
    int64_t lines = backward ? p.channels : p.filters;
    if (p.pass == Pass::kBackwardWeight) {
      lines *= p.group_channels();
      const int64_t wanted = 256 * p.device.multiprocessors / lines;
      const int64_t affordable = p.scratch_limit / PartialSums::bytes(p.dtype, lines * w.kernel, 1);
      split_length =
          std::min<int64_t>(ceil_div(items, std::max<int64_t>(std::min(wanted, affordable), 1)),
                            kLongestRun<float> - length);
    }
    splits = ceil_div(items, split_length), warps = splits * lines;
  }
};

const char* refusal(const ConvProblem& p) {
  const auto& [d, h, w] = p.window.axes;
  if (p.group_channels() > 8 || p.group_filters() > 8)
    return "a group has more than 8 channels or filters";
  if (!d.is_identity() || !h.is_identity() || d.input * h.input > 1 || w.kernel > kMostTaps ||
      w.stride > 8 || p.x_strides().position != 1 || p.y_strides().position != 1) {
    return "it takes only channels-first signals, with up to 8 taps and a stride of up to 8";
  }
  if (const char* reason = refusal_for_size(p.window, p.channels, p.filters)) return reason;
  const double length = std::max(w.input, w.output) + std::abs(w.before) + w.span() + 4096;
  return length * w.stride < kIntLimit / 2 && p.filters < 1 << 24 &&
                 length / 32 * p.batch * std::max(p.channels, p.filters) < kIntLimit
             ? nullptr
             : "the signal or the batch is too large";
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass != Pass::kBackwardWeight) return PaddingTerms(p).scratch_size;
  return PartialSums::bytes(p.dtype, p.filters * p.w_strides().outer, Segments(p).splits);
}

bool fuses_input(const ConvProblem& p) {
  return fuses_shallow_padding(p) || fuses_padding_terms(p, kSignal);
}

void run(const ConvProblem& given, const ConvData& data, const Context& context) {
  const ConvProblem p = without_padding_terms(given);
  const Axis& w = p.window.width();
  const bool backward = p.pass == Pass::kBackwardData, weights = p.pass == Pass::kBackwardWeight;
  const Segments segments(p);
  const Signals x{data.x, p.x_strides().outer, int(w.input)},
      y{data.y, p.y_strides().outer, int(w.output)};
  const Strides by = p.w_strides();
  const Arguments a{
      .source = backward ? y : x,
      .target = backward ? x : y,
      .weights = weights ? context.scratch : data.w,
      .weight_strides = {int(by.outer), int(by.channel), int(by.position)},
      .input = {p.input.padding, p.window},
      .epilogue = epilogue_arguments(p, data),
      .padding_terms = PaddingTerms(given, true).make(given, data, context.scratch, context),
      .axis = w,
      .backward = backward,
      .depth = backward ? p.group_filters() : p.group_channels(),
      .columns = backward ? p.group_channels() : p.group_filters(),
      .target_step = segments.step,
      .source_step = backward ? segments.step / w.stride : segments.step * w.stride,
      .phases = segments.step / 32,
      .segments = segments.count,
      .channels = backward ? p.channels : p.filters,
      .warps = int(segments.warps),
      .items = int(segments.items),
      .split_length = int(segments.split_length)};
  with_float_type(p.dtype, [&]<class T>() {
    launch(weights ? correlate_segments<T> : filter_segments<T>,
           {ceil_div(segments.warps, kWarps), kThreads}, context, a);
  });
  if (weights) sum_weight_splits(p, data, segments.splits, context);
}

}  // namespace

const ConvAlgorithm kSignal{.name = "signal",
                            .refusal = refusal,
                            .reluctance = by_cost<kSignal>,
                            .scratch_size = scratch_size,
                            .run = run,
                            .mixes_orders = true,
                            .fuses_input = fuses_input,
                            .fuses_epilogue = fuses_any_epilogue};

}  // namespace pyconv::cuda
