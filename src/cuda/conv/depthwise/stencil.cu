// Convolution on ordinary cores, for groups so narrow that a matrix product has nothing to share.
//
// Layout   either order: neighbouring threads take neighbouring columns, or channels.
// Threads  each holds a strip of results that runs down the image. For a run of taps down the
//          filter it loads each row once, and slides the taps over them in registers. For the
//          weight gradient a thread keeps one run of taps, and walks a split of the strips.
// Limits   groups of at most 8 channels and 8 filters.
// Wins     on strided or dilated depthwise layers, and on those with a channel multiplier.
#include <array>

#include "core/elementwise/map_reduce.h"
#include "cuda/conv/costs.h"
#include "cuda/conv/depthwise/masks.cuh"
#include "cuda/conv/depthwise/padding_terms.cuh"
#include "cuda/conv/depthwise/upright.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/load.h"
#include "cuda/conv/split_k.h"
#include "cuda/conv/taps.h"
#include "cuda/device/hints.cuh"
#include "cuda/device/long_sum.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128;
template <class T>
constexpr int kStrip = sizeof(T) == 8 ? 8 : 14;

// A tensor that is indexed with ints within a sample.
struct Operand {
  void* data;
  int64_t sample;
  int channel, position;

  Operand() = default;
  Operand(void* data, Strides s)
      : data(data), sample(s.outer), channel(s.channel), position(s.position) {}
  template <class T>
  PYCONV_DEVICE T* plane(int n, int c) const {
    return ptx::offset(static_cast<T*>(data) + n * sample, c * channel);
  }
};

struct Stencil {
  Operand x, y, w;
  InputArguments input;
  EpilogueArguments epilogue;
  FastWindow<int> window;
  TapAxis down;
  Divisor<int> channels, filters;  // in a group
  // A strip's results are `result_step` apart, which makes that many interleaved phases of strips.
  Divisor<int> result_step, source_step;
  // Digits of the thread index, from the lowest. Channels are the lowest or the highest but one.
  Divisor<int> low_channels, high_channels;
  Divisor<int> tap_lanes;  // that take turns along a row of taps, to coalesce at a wide stride
  Box<int> strips;
  int threads;
};

struct ImageStencil : Stencil {
  PaddingTerms padding_terms;
};

template <int kLength, class T>
PYCONV_DEVICE void load_rows(Wide<T> (&rows)[kLength], const T* first, int step, unsigned valid) {
  T loaded[kLength];
#pragma unroll
  for (int r = 0; r < kLength; ++r, first = ptx::offset(first, step)) {
    loaded[r] = valid >> r & 1 ? *first : T{};
  }
#pragma unroll
  for (int r = 0; r < kLength; ++r) rows[r] = widen(loaded[r]);
}

// The same for a column of x under a padding mode, from row `first`.
template <int kLength, class T>
PYCONV_DEVICE void load_padded_rows(const Stencil& a, Wide<T> (&rows)[kLength], const T* column,
                                    int first) {
  const int pitch = a.window.w.input * a.x.position;
  T loaded[kLength];
#pragma unroll
  for (int r = 0; r < kLength; ++r)
    loaded[r] = *ptx::offset(column, a.input.h.nearest_source(first + r * a.source_step) * pitch);
#pragma unroll
  for (int r = 0; r < kLength; ++r) rows[r] = widen(loaded[r]);
}

// Bit r says whether r < count and first + r * step lies in [0, limit).
PYCONV_DEVICE unsigned rows_inside(int first, const Divisor<int>& step, int count, int limit) {
  const Range<int> rows = step.steps_inside(first, count, limit);
  return rows.size() ? ((1u << rows.size()) - 1) << rows.begin : 0;
}

PYCONV_DEVICE int first_row(const Stencil& a, int strip, int length) {
  const int phase = a.result_step.take(strip);
  return strip * length * a.result_step + phase;
}

// False if it has stored nothing, as it needs masks.
template <class T, int kRun, bool kForward, bool kMasks, bool kPads = false>
PYCONV_DEVICE bool make_strip(const ImageStencil& a) {
  using W = Wide<T>;
  constexpr int kLength = kStrip<T>;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  int n = blockIdx.x * kThreads + thread_index<kMasks>();
  if (n >= a.threads) return true;
  const int low = a.low_channels.take(n), tap_lane = a.tap_lanes.take(n);
  Point<int> at = a.strips.take(n);
  const int channel = low + a.high_channels.take(n);
  at.h = first_row(a, at.h, kLength);

  const Operand &source = kForward ? a.x : a.y, &target = kForward ? a.y : a.x;
  const int height = kForward ? H.input : H.output, width = kForward ? X.input : X.output;
  const int depth = kForward ? a.channels : a.filters;  // of the sum over the group
  int group = channel;
  const int own = (kForward ? a.filters : a.channels).take(group);
  const int tap_step = (kForward ? 1 : -1) * a.down.period();
  const auto for_each_tap = [&](const FastAxis<int>& axis, int i, int lane, int lanes, auto visit) {
    if constexpr (kForward) {
      const Range<int> taps = kPads ? Range<int>{0, axis.kernel} : axis.taps_inside(i);
// Taps a stride apart read what neighbours are reading, so they go together.
#pragma unroll 1
      for (int first = taps.begin + lane; first < min(taps.begin + axis.stride, taps.end);
           first += lanes) {
#pragma unroll 1
        for (int t = first; t < taps.end; t += axis.stride) visit(axis.source(i, t), t);
      }
    } else {
      axis.for_each_reader(i, visit);
    }
  };

  W sums[kLength] = {};
  if (!kForward && a.padding_terms)
    start_from_padding_terms(a.padding_terms, n, channel, at, a.result_step, sums);
  TotalsMemory<W, decltype(sums)> memory;
  Totals totals(memory);
  const auto slide = [&](TapRun run) {
    const unsigned valid = rows_inside(run.source, a.source_step, kLength + run.count - 1, height);
#pragma unroll 1
    for (int k = 0; k < depth; ++k) {
      const T* plane = source.plane<T>(n, group * depth + k);
      const T* filter = kForward ? a.w.plane<T>(channel, k) : a.w.plane<T>(group * depth + k, own);
      for_each_tap(D, at.d, 0, 1, [&](int sd, int td) {
        for_each_tap(X, at.w, tap_lane, a.tap_lanes, [&](int sw, int tw) {
          totals.make_room(sums, kRun);
          W rows[kLength + kRun - 1], taps[kRun];
          if (kPads) sd = a.input.d.nearest_source(sd), sw = a.input.w.nearest_source(sw);
          if (kPads && valid != (1u << (kLength + run.count - 1)) - 1) {
            load_padded_rows(a, rows, plane + (sd * height * width + sw) * source.position,
                             run.source);
          } else {
            load_rows(rows,
                      plane + (int64_t{sd * height + run.source} * width + sw) * source.position,
                      a.source_step * width * source.position, valid);
          }
          load_rows(taps, filter + ((td * H.kernel + run.tap) * X.kernel + tw) * a.w.position,
                    tap_step * X.kernel * a.w.position, (1u << run.count) - 1);
#pragma unroll
          for (int u = 0; u < kRun; ++u) {
            if (u >= run.count) break;
#pragma unroll
            for (int r = 0; r < kLength; ++r) {
              if (!kMasks || valid >> (r + u) & 1) sums[r] += rows[r + u] * taps[u];
            }
          }
        });
      });
    }
  };
#pragma unroll 1
  for (int first = 0; first < (kForward ? min(tap_step, H.kernel) : 1); ++first) {
    TapRun rest = kForward ? TapRun{H.source(at.h, first), first,
                                    a.down.period().quotient(H.kernel - 1 - first) + 1}
                           : a.down.readers(at.h);
#pragma unroll 1
    for (; rest.count > 0; rest = {rest.source + kRun * a.source_step, rest.tap + kRun * tap_step,
                                   rest.count - kRun}) {
      slide({rest.source, rest.tap, opaque(min(rest.count, kRun))});  // for less code
    }
  }
  totals.add_to(sums);
  // A weight that is not finite leaves no finite sum.
  if (!kMasks && !kPads && __any_sync(~0u, !isfinite(sums[0]) && !isfinite(sums[kLength - 1])))
    return false;

  for (int distance = 1; kForward && distance < a.tap_lanes; distance *= 2) {
#pragma unroll
    for (int r = 0; r < kLength; ++r) sums[r] += __shfl_xor_sync(~0u, sums[r], distance);
  }
  if (tap_lane != 0) return true;

  const int rows = kForward ? H.output : H.input, columns = kForward ? X.output : X.input;
  T* result = target.plane<T>(n, channel) +
              (int64_t{at.d * rows + at.h} * columns + at.w) * target.position;
  store_results(a.epilogue, channel, sums, result, a.result_step * columns * target.position,
                rows_inside(at.h, a.result_step, kLength, rows));
  return true;
}

template <class T, int kRun, bool kForward>
__global__ void __launch_bounds__(kThreads, kRun == 2 && !kForward && sizeof(T) < 8 ? 7 : 6)
    slide_over_image(const ImageStencil a) {
  if (!make_strip<T, kRun, kForward, false>(a)) [[unlikely]]
    make_strip<T, kRun, kForward, true>(a);
}

// Under a padding mode every tap is a term, so there is no need of masks.
template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 6) slide_over_padded_image(const ImageStencil a) {
  make_strip<T, kRun, true, false, true>(a);
}

struct WeightStencil : Stencil {
  // More digits: lanes that share a row; a run of taps; a channel of the group.
  Divisor<int> lanes, runs_per_phase;
  Box<int> runs;
  int filter_count, items, split_length;  // an item is one strip of each lane
  int64_t weights;
};

// Writes a split's share of the gradient to `w`, which has the wide type. False if it needs masks.
template <class T, int kRun, bool kMasks, bool kPads = false>
PYCONV_DEVICE bool make_share(const WeightStencil& a) {
  using W = Wide<T>;
  constexpr int kLength = kStrip<T>;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  int split = blockIdx.x * kThreads + thread_index<kMasks>();
  const int low = a.low_channels.take(split), tap_lane = a.tap_lanes.take(split),
            lane = a.lanes.take(split);
  Point<int> t = a.runs.take(split);
  t.w = t.w * a.tap_lanes + tap_lane;
  const int run = a.runs_per_phase.take(t.h);
  t.h += run * kRun * a.down.period();
  const int k = a.channels.take(split), filter = a.high_channels.take(split) * a.low_channels + low;
  const bool works = filter < a.filter_count && t.h < H.kernel && t.w < X.kernel &&
                     int64_t{split} * a.split_length < a.items;
  const int channel = a.filters.quotient(filter) * a.channels + k;

  W sums[kRun] = {};
  TotalsMemory<W, decltype(sums)> memory;
  Totals totals(memory);
  const int begin = works ? split * a.split_length : 0;
  const int end = works ? begin + min(a.split_length, a.items - begin) : 0;
#pragma unroll 1
  for (int item = begin; item < end; ++item) {
    int n = item;
    const Point<int> at = a.strips.take(n);
    const int oh = first_row(a, at.h, kLength), ow = at.w * a.lanes + lane;
    int id = D.source(at.d, t.d), ih = H.source(oh, t.h), iw = X.source(ow, t.w);
    if (kPads) id = a.input.d.nearest_source(id), iw = a.input.w.nearest_source(iw);
    if (ow >= X.output || unsigned(id) >= D.input || unsigned(iw) >= X.input) continue;

    totals.make_room(sums, kLength);
    W rows[kLength + kRun - 1], gradients[kLength];
    const unsigned valid = rows_inside(oh, a.result_step, kLength, H.output),
                   inside = rows_inside(ih, a.source_step, kLength + kRun - 1, H.input);
    load_rows(gradients,
              a.y.plane<T>(n, filter) + int64_t{a.window.output_index(at.d, oh, ow)} * a.y.position,
              a.result_step * X.output * a.y.position, valid);
    if (kPads && inside != (1u << (kLength + kRun - 1)) - 1) {
      load_padded_rows(a, rows,
                       a.x.plane<T>(n, channel) + (id * H.input * X.input + iw) * a.x.position, ih);
    } else {
      load_rows(
          rows,
          a.x.plane<T>(n, channel) + (int64_t{id * H.input + ih} * X.input + iw) * a.x.position,
          a.source_step * X.input * a.x.position, inside);
    }
#pragma unroll
    for (int r = 0; r < kLength; ++r) {
#pragma unroll
      for (int u = 0; u < kRun; ++u) {
        if (valid >> r & (kMasks ? inside >> (r + u) : 1) & 1)
          sums[u] += rows[r + u] * gradients[r];
      }
    }
  }
  totals.add_to(sums);
  // A gradient that is not finite leaves no finite sum.
  if (!kMasks && !kPads && __any_sync(~0u, !isfinite(sums[0]))) return false;

#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    for (int distance = a.tap_lanes; distance < a.tap_lanes * a.lanes; distance *= 2)
      sums[u] += __shfl_xor_sync(~0u, sums[u], distance);
    const int th = t.h + u * a.down.period();
    if (!works || lane != 0 || th >= H.kernel) continue;
    a.w.plane<W>(filter,
                 k)[split * a.weights + ((t.d * H.kernel + th) * X.kernel + t.w) * a.w.position] =
        sums[u];
  }
  return true;
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, kRun == 2 && sizeof(T) < 8 ? 7 : 6)
    slide_over_weights(const WeightStencil a) {
  if (!make_share<T, kRun, false>(a)) [[unlikely]]
    make_share<T, kRun, true>(a);
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 6) slide_over_padded_weights(const WeightStencil a) {
  make_share<T, kRun, false, true>(a);
}

// ---- Planning ----

int64_t weight_count(const ConvProblem& p) {
  return p.filters * p.group_channels() * p.window.taps();
}
bool lanes_take_channels(const ConvProblem& p) {
  return p.x_order == Order::kChannelsLast && p.groups > 1;
}

// The number of taps that the kernels slide at once, given how many there are in a row.
int run_length(int64_t taps) { return taps <= 2 ? 2 : taps == 3 ? 3 : 5; }

struct Launch : WeightStencil {
  int run;
  int64_t splits = 1, thread_count;

  explicit Launch(const ConvProblem& p) {
    const Window turned = upright(p.window);
    const auto& [d, h, w] = turned.axes;
    const bool backward = p.pass == Pass::kBackwardData, weight = p.pass == Pass::kBackwardWeight;
    window = turned;
    input = {p.input.padding, turned};
    down = h;
    channels = p.group_channels();
    filters = p.group_filters();
    const int wide_step = h.stride * down.spacing();
    result_step = backward ? wide_step : down.spacing();
    source_step = backward ? down.spacing() : wide_step;
    const int64_t taps = ceil_div(h.kernel, down.period());
    run = run_length(taps);

    const auto size = backward ? &Axis::input : &Axis::output;
    const int length = p.dtype == DType::kFloat64 ? kStrip<double> : kStrip<float>;
    const int64_t down_strips =
        h.*size <= result_step ? h.*size
                               : result_step * ceil_div(h.*size, int64_t{length} * result_step);
    const int64_t count = backward ? p.channels : p.filters;
    const bool across = lanes_take_channels(p);
    low_channels = !across ? 1 : weight ? ceil_div(count, ceil_div(count, 32)) : count;
    high_channels = ceil_div(count, low_channels);
    const uint64_t apart = std::min<int64_t>({w.stride, w.kernel, 32});
    tap_lanes = across || backward || apart < 4 ? 1 : std::bit_floor(apart);
    lanes = weight && !across ? std::bit_ceil<uint64_t>(std::min<int64_t>(w.output, 32 / tap_lanes))
                              : 1;
    strips = {d.*size, down_strips, ceil_div(w.*size, lanes)};
    const int64_t strip_count = p.batch * (d.*size) * down_strips * strips.w;
    thread_count = strip_count * count * tap_lanes;
    if (!weight || thread_count >= kIntLimit) return;

    runs_per_phase = ceil_div(taps, run);
    runs = {d.kernel, std::min<int64_t>(down.period(), h.kernel) * runs_per_phase,
            ceil_div(w.kernel, tap_lanes)};
    filter_count = count;
    items = strip_count;
    weights = weight_count(p);
    const int64_t per_split =
        int64_t{low_channels} * tap_lanes * lanes * runs.volume() * channels * high_channels;
    const int64_t wanted = 4096 * p.device.multiprocessors / per_split;
    const int64_t affordable = p.scratch_limit / (weights * size_of(wide_type(p.dtype)));
    split_length = ceil_div<int64_t>(items, std::max<int64_t>(std::min(wanted, affordable), 1));
    splits = ceil_div(items, split_length);
    thread_count = per_split * splits;
  }
};

const char* refusal(const ConvProblem& p) {
  if (p.group_channels() > 8 || p.group_filters() > 8)
    return "a group has more than 8 channels or filters";
  if (p.window.taps() * std::max(p.group_channels(), p.group_filters()) > 1 << 15) {
    return "a sum has more than 32768 terms";
  }
  if (const char* reason = refusal_for_size(p.window, p.channels, p.filters)) return reason;
  for (const Axis& axis : p.window.axes) {
    const double row = std::max(p.window.width().input, p.window.width().output);
    const double step = (&axis == &p.window.width() ? 1 : row) * axis.stride * axis.dilation;
    if (step * std::max(p.channels, p.filters) >= kIntLimit) return "a stride is too long";
  }
  if (weight_count(p) >= kIntLimit) return "there are 2^31 weights or more";
  return Launch(p).thread_count < kIntLimit ? nullptr : "the batch is too large";
}

bool fuses_input(const ConvProblem& p) {
  if (has_padding_terms(p)) return fuses_padding_terms(p, kStencil);
  return p.input.padding.mode != PaddingMode::kConstant && fuses_shallow_padding(p);
}

size_t copy_bytes(const ConvProblem& p) {
  return lanes_take_channels(p) ? round_up(weight_count(p) * size_of(p.dtype), 16) : 0;
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass == Pass::kBackwardWeight)
    return PartialSums::bytes(p.dtype, weight_count(p), Launch(p).splits);
  return copy_bytes(p) + PaddingTerms(p).scratch_size;
}

// Copies the weights so that neighbouring filters are neighbours in memory.
Operand with_filters_innermost(const ConvProblem& p, void* weights, const Context& context) {
  const Layout from =
      Layout::dense(p.dtype, {p.filters, p.group_channels(), p.window.taps()}, p.w_order);
  Layout to = from;
  std::ranges::copy(std::array{int64_t{1}, p.filters, p.filters * p.group_channels()}, to.strides);
  map_reduce(make_map_reduce(Functor::named("copy"), p.dtype, p.device, to.shape,
                             std::array<const Layout*, 2>{&from, &to}),
             std::array<void*, 2>{weights, context.scratch}.data(), 0, context);
  return {context.scratch, {to.strides[0], to.strides[1], to.strides[2]}};
}

using ImageKernel = void (*)(ImageStencil);
using WeightKernel = void (*)(WeightStencil);

template <class T, int kRun>
std::pair<ImageKernel, WeightKernel> kernels_for(Pass pass, bool pads) {
  if (pads) return {slide_over_padded_image<T, kRun>, slide_over_padded_weights<T, kRun>};
  return {
      pass == Pass::kForward ? slide_over_image<T, kRun, true> : slide_over_image<T, kRun, false>,
      slide_over_weights<T, kRun>};
}

ConvRun prepare(const ConvProblem& given) {
  const ConvProblem p = without_padding_terms(given);
  const PaddingTerms terms(given, true);
  const Launch setup(p);
  std::pair<ImageKernel, WeightKernel> kernels;
  with_float_type(p.dtype, [&]<class T>() {
    kernels = (setup.run == 2   ? kernels_for<T, 2>
               : setup.run == 3 ? kernels_for<T, 3>
                                : kernels_for<T, 5>)(p.pass, !p.input.is_plain());
  });
  return [=](const ConvData& data, const Context& context) {
    const Grid grid{ceil_div(setup.thread_count, kThreads), kThreads};
    WeightStencil arguments = setup;
    arguments.threads = setup.thread_count;
    arguments.x = {data.x, p.x_strides()};
    arguments.y = {data.y, p.y_strides()};
    arguments.w = {data.w, p.w_strides()};
    arguments.epilogue = epilogue_arguments(p, data);
    if (p.pass != Pass::kBackwardWeight) {
      if (lanes_take_channels(p)) arguments.w = with_filters_innermost(p, data.w, context);
      const ImageStencil image{arguments,
                               terms.make(given, data, context.scratch + copy_bytes(p), context)};
      return launch(kernels.first, grid, context, image);
    }
    arguments.w.data = context.scratch;
    launch(kernels.second, grid, context, arguments);
    sum_weight_splits(p, data, setup.splits, context);
  };
}

}  // namespace

const ConvAlgorithm kStencil{.name = "stencil",
                             .refusal = refusal,
                             .reluctance = by_cost<kStencil>,
                             .scratch_size = scratch_size,
                             .mixes_orders = true,
                             .fuses_input = fuses_input,
                             .fuses_epilogue = fuses_any_epilogue,
                             .prepare = prepare};

}  // namespace pyconv::cuda
