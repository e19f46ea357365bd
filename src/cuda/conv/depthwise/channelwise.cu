// Depthwise 3 x 3 convolution in channels-last memory, all in registers.
//
// Layout   a thread takes 8 bytes of channels, so a warp's accesses are contiguous. The cache
//          serves the columns that neighbouring threads share.
// Threads  each keeps its channels' weights, or their gradients, and takes strip after strip: a few
//          rows of one column of y. It loads all that a strip needs before it uses any.
// Limits   one channel and one filter in a group, a stride of 1 or 2, and no dilation.
// Wins     on all such layers: they are bound by memory, and `halo` spends longer staging them.
#include <numeric>

#include "cuda/conv/depthwise/masks.cuh"
#include "cuda/conv/depthwise/padding_terms.cuh"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/load.h"
#include "cuda/conv/split_k.h"
#include "cuda/device/index.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128, kResidentBlocks = 4, kLaneBytes = 8, kSide = 3, kTaps = kSide * kSide;

constexpr int strip_rows(int stride) { return 8 / stride; }

template <class T>
constexpr int kLanes = kLaneBytes / sizeof(T);
template <class T>
using Lanes = Pack<T, kLanes<T>>;

struct Pixels {
  void* data;
  int64_t sample;
  int height, width;
};

PYCONV_DEVICE bool contains(const Pixels& image, int row, int column) {
  return (unsigned(row) < unsigned(image.height)) & (unsigned(column) < unsigned(image.width));
}

// Whether any of the `count` pixels from `first` is repeated.
PYCONV_DEVICE bool meets(const PaddingTerms::Ends& ends, int first, int count) {
  return (first < ends.ranges[0].end) | (first + count > ends.ranges[1].begin);
}

struct Arguments {
  Pixels x,
      y;  // exchanged for backward-data at a stride of 1, which is forward with `flipped` taps
  void* weights;  // for the weight gradient, its partial sums: a row for each walker
  InputArguments input;
  EpilogueArguments epilogue;
  bool flipped;
  int channels, top, left;
  Divisor<int> packs;            // of channels, and the lowest digit of a thread's index
  Divisor<int> columns, strips;  // the digits of a strip's index below its sample
  int walkers, strip_count;      // a thread takes every `walkers`th strip
  PaddingTerms padding_terms;
};

// One thread's channels.
template <class T>
class Worker {
 public:
  int walker, channel;
  Wide<T> weights[kTaps][kLanes<T>] = {};

  PYCONV_DEVICE Worker(const Arguments& a, int thread)
      : walker(blockIdx.x * kThreads + thread), channel(a.packs.take(walker) * kLanes<T>), a_(a) {}

  // Calls visit(sample, first row, column).
  template <int kRows, class Visit>
  PYCONV_DEVICE void for_each_strip(Visit visit) const {
#pragma unroll 1
    for (int index = walker; index < a_.strip_count; index += a_.walkers) {
      int n = index;
      const int column = a_.columns.take(n), row = a_.strips.take(n) * kRows;
      visit(n, row, column);
    }
  }

  // Huge ones count as not finite.
  PYCONV_DEVICE bool has_finite_weights() const {
    Wide<T> probe = 0;
#pragma unroll
    for (int i = 0; i < kTaps * kLanes<T>; ++i) probe += weights[i % kTaps][i / kTaps];
    return isfinite(probe);
  }

  // Zeros stand for whatever lies outside the image.
  template <int kRows, int kColumns>
  PYCONV_DEVICE void load(Lanes<T> (&patch)[kRows][kColumns], const Pixels& image, int n, int row,
                          int column) const {
    const T* line = at(image, n, row, column);
#pragma unroll
    for (int h = 0; h < kRows; ++h, line = ptx::offset(line, image.width * a_.channels)) {
#pragma unroll
      for (int w = 0; w < kColumns; ++w) {
        const T* const source = ptx::offset(line, w * a_.channels);
        patch[h][w] = contains(image, row + h, column + w) ? Lanes<T>::load(source) : Lanes<T>{};
      }
    }
  }

  // The same for x, with its padding.
  template <int kRows, int kColumns>
  PYCONV_DEVICE void load_input(Lanes<T> (&patch)[kRows][kColumns], int n, int row,
                                int column) const {
    if (a_.input.is_zeros || (contains(a_.x, row, column) &
                              contains(a_.x, row + kRows - 1, column + kColumns - 1))) [[likely]]
      return load(patch, a_.x, n, row, column);
    const auto fill = Lanes<T>::rounded([&](int) { return Wide<T>(a_.input.value); });
#pragma unroll
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int h = a_.input.h.source(row + i / kColumns),
                w = a_.input.w.source(column + i % kColumns);
      patch[i / kColumns][i % kColumns] =
          contains(a_.x, h, w) ? Lanes<T>::load(at(a_.x, n, h, w)) : fill;
    }
  }

  PYCONV_DEVICE void load_weights() {
#pragma unroll
    for (int j = 0; j < kLanes<T>; ++j) {
      const T* const filter = static_cast<const T*>(a_.weights) + (channel + j) * kTaps;
#pragma unroll
      for (int t = 0; t < kTaps; ++t) weights[t][j] = widen(filter[a_.flipped ? kTaps - 1 - t : t]);
      affine_[j] = Affine<T>::of(a_.epilogue, channel + j);
    }
    needs_masks_ = a_.input.is_zeros && !has_finite_weights();
  }

  // Finishes a block of kRows by kColumns pixels, of which the image may lack some. sum(row,
  // column, lane, whether to use masks) gives their sums.
  template <int kRows, int kColumns, class Sum>
  PYCONV_DEVICE void store(const Pixels& image, int n, int row, int column, Sum sum) const {
    constexpr int kPixels = kRows * kColumns;
    const auto exists = [&](int i) {
      return contains(image, row + i / kColumns, column + i % kColumns);
    };
    const auto target = [&](int i) {
      return at(image, n, row + i / kColumns, column + i % kColumns);
    };
    Wide<T> values[kPixels * kLanes<T>];
    const auto make_values = [&](auto masks) {
#pragma unroll
      for (int k = 0; k < kPixels * kLanes<T>; ++k) {
        const int i = k / kLanes<T>, j = k % kLanes<T>;
        values[k] = affine_[j](sum(i / kColumns, i % kColumns, j, masks));
      }
    };
    if (needs_masks_) [[unlikely]] {
      make_values(std::true_type{});
    } else {
      make_values(std::false_type{});
    }
    const PaddingTerms& terms = a_.padding_terms;
    if (terms && (meets(terms.h, row, kRows) || meets(terms.w, column, kColumns))) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        add_padding_terms<kLanes<T>>(terms, n, channel, row + i / kColumns, column + i % kColumns,
                                     exists(i), values + i * kLanes<T>);
      }
    }
    if (a_.epilogue.has_residual) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kPixels; ++i) {
        const auto residual =
            exists(i) ? Lanes<T>::load(residual_of(a_.epilogue, target(i))) : Lanes<T>{};
#pragma unroll
        for (int j = 0; j < kLanes<T>; ++j) values[i * kLanes<T> + j] += residual[j];
      }
    }
    activate_by_calls<T>(a_.epilogue.activation, values);
#pragma unroll
    for (int i = 0; i < kPixels; ++i) {
      if (exists(i))
        Lanes<T>::rounded([&](int j) { return values[i * kLanes<T> + j]; }).store(target(i));
    }
  }

 private:
  PYCONV_DEVICE T* at(const Pixels& image, int n, int row, int column) const {
    return ptx::offset(static_cast<T*>(image.data) + n * image.sample,
                       (row * image.width + column) * a_.channels + channel);
  }

  const Arguments& a_;
  Affine<T> affine_[kLanes<T>];
  bool needs_masks_;
};

template <class T, int kStride>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) filter_strips(const Arguments a) {
  constexpr int kRows = strip_rows(kStride);
  Worker<T> worker(a, threadIdx.x);
  if (worker.walker >= a.walkers) return;
  worker.load_weights();
  worker.template for_each_strip<kRows>([&](int n, int row, int column) {
    const int top = row * kStride - a.top, left = column * kStride - a.left;
    Lanes<T> x[(kRows - 1) * kStride + kSide][kSide];
    worker.load_input(x, n, top, left);
    worker.template store<kRows, 1>(a.y, n, row, column, [&](int r, int, int j, auto masks) {
      Wide<T> sum = 0;
#pragma unroll
      for (int t = 0; t < kTaps; ++t) {
        const int h = r * kStride + t / kSide, w = t % kSide;
        if (!masks.value || contains(a.x, top + h, left + w))
          sum += x[h][w][j] * worker.weights[t][j];
      }
      return sum;
    });
  });
}

// Backward-data at a stride of 2. Place q makes the 2 x 2 inputs from 2 q of the padded x: those
// that the first two taps of output q read, on each axis, and the last tap of output q - 1.
template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) spread_strips(const Arguments a) {
  constexpr int kRows = strip_rows(2);
  Worker<T> worker(a, threadIdx.x);
  if (worker.walker >= a.walkers) return;
  worker.load_weights();
  worker.template for_each_strip<kRows>([&](int n, int row, int column) {
    Lanes<T> y[kRows + 1][2];
    worker.load(y, a.y, n, row - 1, column - 1);
#pragma unroll
    for (int first = 0; first < 2 * kRows; first += 2) {
      const auto sum_at = [&](int r, int w, int j, auto masks) {
        const int h = first + r;
        Wide<T> sum = 0;
#pragma unroll
        for (int t = 0; t < kTaps; ++t) {
          const int th = t / kSide, tw = t % kSide, oh = h / 2 - th / 2, ow = -(tw / 2);
          if (th % 2 == h % 2 && tw % 2 == w &&
              (!masks.value || contains(a.y, row + oh, column + ow)))
            sum += y[oh + 1][ow + 1][j] * worker.weights[t][j];
        }
        return sum;
      };
      worker.template store<2, 2>(a.x, n, 2 * row + first - a.top, 2 * column - a.left, sum_at);
    }
  });
}

// Writes a walker's share of the weight gradient. False if it needs masks.
template <class T, int kStride, bool kMasks>
PYCONV_DEVICE bool make_share(const Arguments& a) {
  constexpr int kRows = strip_rows(kStride);
  Worker<T> worker(a, thread_index<kMasks>());
  if (worker.walker >= a.walkers) return true;
  TotalsMemory<Wide<T>, decltype(worker.weights)> memory;
  Totals totals(memory);
  worker.template for_each_strip<kRows>([&](int n, int row, int column) {
    totals.make_room(worker.weights, kRows);
    const int top = row * kStride - a.top, left = column * kStride - a.left;
    Lanes<T> x[(kRows - 1) * kStride + kSide][kSide], y[kRows][1];
    worker.load_input(x, n, top, left);
    worker.load(y, a.y, n, row, column);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (row + r >= a.y.height) break;
#pragma unroll
      for (int i = 0; i < kTaps * kLanes<T>; ++i) {
        const int t = i % kTaps, j = i / kTaps, h = r * kStride + t / kSide, w = t % kSide;
        if (!kMasks || contains(a.x, top + h, left + w))
          worker.weights[t][j] += x[h][w][j] * y[r][0][j];
      }
    }
  });
  totals.add_to(worker.weights);
  if (!kMasks && a.input.is_zeros && !worker.has_finite_weights()) return false;

  // A thread's gradients are kTaps packs of the wide type.
  using Wides = Pack<Wide<T>, kLanes<T>>;
  Wides* const partials =
      static_cast<Wides*>(a.weights) + int64_t{blockIdx.x * kThreads + threadIdx.x} * kTaps;
#pragma unroll
  for (int i = 0; i < kTaps; ++i) {
    partials[i] = Wides::of([&](int j) {
      const int index = i * kLanes<T> + j;
      return worker.weights[index % kTaps][index / kTaps];
    });
  }
  return true;
}

template <class T, int kStride>
__global__ void __launch_bounds__(kThreads, kResidentBlocks) correlate_strips(const Arguments a) {
  if (!make_share<T, kStride, false>(a)) [[unlikely]]
    make_share<T, kStride, true>(a);
}

// ---- Planning ----

bool spreads(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData && p.window.width().stride == 2;
}
bool flips(const ConvProblem& p) { return p.pass == Pass::kBackwardData && !spreads(p); }

// A weight gradient has partial sums for each thread, and needs fewer threads the more that each
// loads at once. A strided forward pass is quickest with short walks, which keep the blocks that
// share rows of x close together in time.
int blocks_per_multiprocessor(const ConvProblem& p) {
  const int stride = p.window.width().stride;
  if (p.pass == Pass::kBackwardWeight) return kResidentBlocks - stride;
  return kResidentBlocks * (p.pass == Pass::kForward && stride == 2 ? 16 : 1);
}

struct Strips {
  int64_t columns, per_column, count, walkers;

  explicit Strips(const ConvProblem& p) {
    const auto length = [&](const Axis& a) {
      return spreads(p) ? ceil_div(a.input + a.before, 2) : flips(p) ? a.input : a.output;
    };
    const int rows = strip_rows(p.window.width().stride);
    columns = length(p.window.width());
    per_column = ceil_div(length(p.window.height()), rows);
    count = p.batch * per_column * columns;
    // Each thread should have a few strips to set against its weights.
    const int64_t threads = p.device.multiprocessors * blocks_per_multiprocessor(p) * kThreads;
    const int64_t packs = p.channels * size_of(p.dtype) / kLaneBytes;
    walkers = std::max<int64_t>(std::min(threads / packs, count / 2), 1);
    // Filled padding makes the end columns slower, so no thread should keep to one of them.
    while (!p.input.is_plain() && std::gcd(walkers, columns) > 1) --walkers;
  }
};

const char* refusal(const ConvProblem& p) {
  const auto& [d, h, w] = p.window.axes;
  if (p.group_channels() > 1 || p.group_filters() > 1) return "it is only for depthwise layers";
  if (!d.is_identity() || d.input > 1 || h.kernel != kSide || w.kernel != kSide ||
      h.dilation * w.dilation > 1 || h.stride != w.stride || w.stride > 2 || h.before < 0 ||
      w.before < 0) {
    return "it takes only 3 x 3 filters, at a stride of 1 or 2";
  }
  if (p.x_order != Order::kChannelsLast || p.y_order != Order::kChannelsLast || !p.aligned ||
      p.channels < 8 || p.channels * size_of(p.dtype) % kLaneBytes != 0) {
    return "it needs channels-last memory, with 8 or more channels that fill aligned 8-byte words";
  }
  const double pixels = (std::max(h.input, h.output) + h.before + 16.0) *
                        (std::max(w.input, w.output) + w.before + 4.0);
  return pixels * p.channels < kIntLimit / 2 && pixels * p.batch < kIntLimit / 2 &&
                 1.0 * Strips(p).walkers * p.channels < kIntLimit
             ? nullptr
             : "the image or the batch is too large";
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass != Pass::kBackwardWeight) return PaddingTerms(p).scratch_size;
  return PartialSums::bytes(p.dtype, p.channels * kTaps, Strips(p).walkers);
}

bool fuses_input(const ConvProblem& p) {
  return fuses_shallow_padding(p) || fuses_padding_terms(p, kChannelwise);
}

void run(const ConvProblem& given, const ConvData& data, const Context& context) {
  const ConvProblem p = without_padding_terms(given);
  const auto& [d, h, w] = p.window.axes;
  const Strips strips(given);
  const bool weights = p.pass == Pass::kBackwardWeight, flipped = flips(p);
  const Pixels x{data.x, p.x_strides().outer, int(h.input), int(w.input)};
  const Pixels y{data.y, p.y_strides().outer, int(h.output), int(w.output)};
  const auto before = [&](const Axis& a) -> int {
    return flipped ? kSide - 1 - a.before : a.before;
  };
  const Arguments a{
      .x = flipped ? y : x,
      .y = flipped ? x : y,
      .weights = weights ? context.scratch : data.w,
      .input = {p.input.padding, p.window},
      .epilogue = epilogue_arguments(p, data),
      .flipped = flipped,
      .channels = int(p.channels),
      .top = before(h),
      .left = before(w),
      .packs = p.channels * size_of(p.dtype) / kLaneBytes,
      .columns = strips.columns,
      .strips = strips.per_column,
      .walkers = int(strips.walkers),
      .strip_count = int(strips.count),
      .padding_terms = PaddingTerms(given).make(given, data, context.scratch, context)};
  with_float_type(p.dtype, [&]<class T>() {
    const auto kernel = weights ? (w.stride == 1 ? correlate_strips<T, 1> : correlate_strips<T, 2>)
                        : spreads(p)    ? spread_strips<T>
                        : w.stride == 1 ? filter_strips<T, 1>
                                        : filter_strips<T, 2>;
    launch(kernel, {ceil_div(strips.walkers * a.packs, kThreads), kThreads}, context, a);
  });
  if (weights) sum_weight_splits(p, data, strips.walkers, context);
}

}  // namespace

const ConvAlgorithm kChannelwise{.name = "channelwise",
                                 .refusal = refusal,
                                 .scratch_size = scratch_size,
                                 .run = run,
                                 .mixes_orders = true,
                                 .fuses_input = fuses_input,
                                 .fuses_epilogue = fuses_any_epilogue};

}  // namespace pyconv::cuda
