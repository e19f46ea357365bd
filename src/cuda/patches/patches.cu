// im2col and col2im, both as gathers: each thread makes one pack of the result
// (core/patches/problem.h has the definitions).
//
// Layout   any strides. A pack takes whichever direction makes the accesses widest:
//            channels   in channels-last images, where it is contiguous;
//            taps       in channels-first images whose windows start and end on 16-byte bounds;
//            planes     otherwise: an element from each of several channels or samples.
// Threads  follow the result's memory order.
#include "cuda/patches/patches.h"

#include "core/patches/problem.h"
#include "cuda/conv/filled_axis.h"
#include "cuda/device/channels.cuh"
#include "cuda/device/early_start.cuh"
#include "cuda/device/long_sum.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256;

enum class Along : uint8_t { kChannels, kTaps, kSamples };

// One coordinate of a flat thread index.
template <class I>
struct Digit {
  Divisor<I> below = 1, size = 1;

  PYCONV_DEVICE I of(I index) const {
    I rest = below.quotient(index);
    return size.take(rest);
  }
};

// One side of the copy.
template <class I>
struct Side {
  void* data;
  I sample, channel, tap, position;  // strides
  I step;                            // from one element of a pack to the next
  bool contiguous;

  template <class T, int kSize>
  PYCONV_DEVICE Pack<T, kSize> load(I offset, int count) const {
    const T* source = ptx::offset(static_cast<const T*>(data), offset);
    if (contiguous) return Pack<T, kSize>::load(source);
    return Pack<T, kSize>::of(
        [&](int j) { return *ptx::offset(source, j < count ? j * step : 0); });
  }
  template <class T, int kSize>
  PYCONV_DEVICE void store(I offset, int count, const Pack<T, kSize>& pack) const {
    T* target = ptx::offset(static_cast<T*>(data), offset);
    if (contiguous) return pack.store(target);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (j < count) *ptx::offset(target, j * step) = pack.element(j);
    }
  }
};

template <class I>
struct Arguments {
  Side<I> image, columns;
  FastWindow<I> window;
  Point<FilledAxis> filled;
  bool is_filled, repeats;  // whether the padding is not zeros, and whether it has a mode
  double value;
  DType dtype;
  Box<I> taps, positions;  // of the result; along taps, their widths count packs
  Digit<I> sample, channel, tap, position;
  I threads;
  Along along;
  I length;  // of the direction that packs take
  const void* bias;
  bool accumulate;

  // A thread's first sample and channel, and how many elements of its pack exist.
  template <int kSize>
  PYCONV_DEVICE auto plane(I index) const {
    struct {
      I n, c;
      int count;
    } plane{sample.of(index), channel.of(index), kSize};
    if (along == Along::kTaps) return plane;
    if (along == Along::kSamples) plane.n *= kSize;
    if (along == Along::kChannels) plane.c *= kSize;
    plane.count = min(length - (along == Along::kSamples ? plane.n : plane.c), I(kSize));
    return plane;
  }
};

// The bits of a floating-point constant, in a type that has only its size.
template <class T>
PYCONV_DEVICE T bits_of(double value, DType dtype) {
  if constexpr (sizeof(T) == 2) {
    return {dtype == DType::kFloat16 ? narrow<Float16>(value).bits : narrow<BFloat16>(value).bits};
  } else {
    return std::bit_cast<T>(std::conditional_t<sizeof(T) == 4, float, double>(value));
  }
}

template <class T, class I>
__global__ void __launch_bounds__(kThreads) gather_columns(const Arguments<I> a) {
  constexpr int kSize = kPackSize<T>;
  const I index = I(blockIdx.x) * kThreads + threadIdx.x;
  ptx::wait_for_earlier_kernels();
  if (index >= a.threads) return;
  const auto [n, c, count] = a.template plane<kSize>(index);
  const I run = a.along == Along::kTaps ? kSize : 1;
  const I tap = a.tap.of(index), position = a.position.of(index);
  const Point<I> t = a.taps.split(tap), o = a.positions.split(position);
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  I id = D.source(o.d, t.d), ih = H.source(o.h, t.h), iw = X.source(o.w, t.w * run);

  Pack<T, kSize> pack{};
  bool is_pixel = id >= 0 && id < D.input && ih >= 0 && ih < H.input && iw >= 0 && iw < X.input;
  if (a.is_filled && !is_pixel) [[unlikely]] {
    is_pixel = a.repeats;
    id = a.filled.d.source(id), ih = a.filled.h.source(ih), iw = a.filled.w.source(iw);
    if (!is_pixel) pack = Pack<T, kSize>::of([&](int) { return bits_of<T>(a.value, a.dtype); });
  }
  if (is_pixel) {
    pack = a.image.template load<T, kSize>(n * a.image.sample + c * a.image.channel +
                                               a.window.input_index(id, ih, iw) * a.image.position,
                                           count);
  }
  a.columns.store(n * a.columns.sample + c * a.columns.channel + tap * run * a.columns.tap +
                      position * a.columns.position,
                  count, pack);
}

template <class Column, class T, class I, bool kRepeats>
__global__ void __launch_bounds__(kThreads, 16 / sizeof(I)) gather_image(const Arguments<I> a) {
  constexpr int kSize = kPackSize<T>;
  const I index = I(blockIdx.x) * kThreads + threadIdx.x;
  ptx::wait_for_earlier_kernels();
  if (index >= a.threads) return;
  const auto plane = a.template plane<kSize>(index);
  const I run = a.along == Along::kTaps ? kSize : 1, position = a.position.of(index);
  Point<I> i = a.positions.split(position);
  i.w *= run;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const I source = plane.n * a.columns.sample + plane.c * a.columns.channel;
  const I target =
      plane.n * a.image.sample + plane.c * a.image.channel + position * run * a.image.position;

  Wide<T> sums[kSize] = {};
  TotalsMemory<Wide<T>, decltype(sums)> memory;
  Totals totals(memory);
  // Only padding that has a mode has copies, and then its positions fit an int.
  const auto next_copy = [](const FilledAxis& filled, I i, I& position) {
    int copy = position;
    return kRepeats && filled.next_copy(i, copy) && (position = copy, true);
  };
  const auto for_each_reader = [&](const FastAxis<I>& axis, const FilledAxis& filled, I i,
                                   auto visit) {
    I position = i;
#pragma unroll 1
    do {
      axis.for_each_reader(position, visit);
    } while (next_copy(filled, i, position));
  };
  // Two positions of the width share a loop, so that a warp seldom waits for the pixel at its edge.
  I first = i.w, second;
  bool has_second;
#pragma unroll 1
  do {
    has_second = next_copy(a.filled.w, i.w, second = first);
    const Range<I> own = X.outputs_covering(first),
                   other = has_second ? X.outputs_covering(second) : Range<I>{};
    const I end = own.end + other.size();
    for_each_reader(D, a.filled.d, i.d, [&](I od, I td) {
      for_each_reader(H, a.filled.h, i.h, [&](I oh, I th) {
        const I row = source + (td * H.kernel + th) * X.kernel * a.columns.tap +
                      a.window.output_index(od, oh, 0) * a.columns.position;
#pragma unroll 1
        for (I k = kRepeats ? min(own.begin, own.end) : own.begin; k < end; ++k) {
          const I ow = !kRepeats || k < own.end ? k : k + (other.begin - own.end);
          I tw = (!kRepeats || k < own.end ? first : second) - X.source(ow, 0);
          if (X.dilation > 1 && X.dilation.take(tw) != 0) continue;
          const auto pack = a.columns.template load<Column, kSize>(
              row + tw * a.columns.tap + ow * a.columns.position, plane.count);
          totals.make_room(
              sums, kLongestRun<Wide<T>> / kShortRun);  // as they may have been rounded before
#pragma unroll
          for (int j = 0; j < kSize; ++j) sums[j] += pack[j];
        }
      });
    });
  } while (has_second && next_copy(a.filled.w, i.w, first = second));
  totals.add_to(sums);

  if (a.bias) {
    const T* bias = static_cast<const T*>(a.bias) + plane.c;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      sums[j] += widen(bias[a.along == Along::kChannels && j < plane.count ? j : 0]);
    }
  }
  if (a.accumulate) {
    const auto old = a.image.template load<T, kSize>(target, plane.count);
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j] += old[j];
  }
  a.image.store(target, plane.count, Pack<T, kSize>::rounded([&](int j) { return sums[j]; }));
}

template <class I>
Arguments<I> arguments(const Patches& p, bool to_columns, const void* image, const void* columns) {
  const int size = 16 / size_of(p.dtype);
  const auto whole = [&](auto... numbers) { return ((numbers % size == 0) && ...); };
  const auto& [d, h, w] = p.window.axes;
  const bool image_aligned = is_aligned(image) && whole(p.image.outer);
  const bool channels_last = p.image.channel == 1 && p.channels > 1;
  const bool by_channel = channels_last && image_aligned && whole(p.channels, p.image.position);
  const bool repeats = p.padding.mode != PaddingMode::kConstant;
  const bool by_tap = !repeats && !channels_last && image_aligned && p.image.position == 1 &&
                      w.dilation == 1 &&
                      whole(p.image.channel, w.input, w.kernel, w.stride, w.before);
  // With channels outermost in a patch, a pack of them would be scattered far and wide.
  const bool patchwise = p.columns.position != 1 && p.columns.channel != 1;
  const bool few_channels = p.channels < 4 * size && !whole(p.channels) && p.batch >= size;
  const bool few_samples = p.batch == 1 || (2 * p.batch <= size && p.channels >= 4 * size);
  const Along along = by_tap                                            ? Along::kTaps
                      : by_channel && !(patchwise && p.batch >= size)   ? Along::kChannels
                      : (channels_last && !few_samples) || few_channels ? Along::kSamples
                                                                        : Along::kChannels;

  Arguments<I> a{.image = {const_cast<void*>(image), I(p.image.outer), I(p.image.channel), 0,
                           I(p.image.position)},
                 .columns = {const_cast<void*>(columns), I(p.columns.sample), I(p.columns.channel),
                             I(p.columns.tap), I(p.columns.position)},
                 .window = p.window,
                 .filled = {{p.padding.mode, d}, {p.padding.mode, h}, {p.padding.mode, w}},
                 .is_filled = !p.padding.is_zeros(),
                 .repeats = repeats,
                 .value = p.padding.value,
                 .dtype = p.dtype,
                 .along = along,
                 .length = I(along == Along::kSamples ? p.batch : p.channels)};
  const auto stride_along = [&](const Side<I>& side, I taps) {
    return along == Along::kTaps ? taps : along == Along::kSamples ? side.sample : side.channel;
  };
  a.image.step = stride_along(a.image, 1);
  a.columns.step = stride_along(a.columns, a.columns.tap);
  a.image.contiguous = by_tap || (by_channel && along == Along::kChannels);
  a.columns.contiguous = a.image.contiguous && !by_tap && a.columns.step == 1 &&
                         is_aligned(columns) &&
                         whole(p.columns.sample, p.columns.tap, p.columns.position);

  const int run = by_tap ? size : 1;
  a.taps = {d.kernel, h.kernel, w.kernel / run};
  a.positions =
      to_columns ? box_of<I>(p.window, &Axis::output) : Box<I>{d.input, h.input, w.input / run};
  const Side<I>& target = to_columns ? a.columns : a.image;
  struct Coordinate {
    Digit<I>* digit;
    int64_t size, stride;
  } coordinates[] = {
      {&a.sample, ceil_div(p.batch, along == Along::kSamples ? size : 1), target.sample},
      {&a.channel, ceil_div(p.channels, along == Along::kChannels ? size : 1), target.channel},
      {&a.tap, to_columns ? a.taps.volume() : 1, target.tap},
      {&a.position, a.positions.volume(), target.position}};
  std::ranges::sort(coordinates, {}, &Coordinate::stride);
  a.threads = 1;
  for (const Coordinate& coordinate : coordinates) {
    *coordinate.digit = {a.threads, coordinate.size};
    a.threads *= coordinate.size;
  }
  return a;
}

// Calls body.operator()<I>() with the narrowest index type that serves.
template <class Body>
void with_index(const Patches& p, Body body) {
  const int64_t image = p.image.at(p.batch, p.channels, p.window.inputs());
  const int64_t columns = p.batch * p.columns.sample + p.channels * p.columns.channel +
                          p.window.taps() * p.columns.tap + p.window.outputs() * p.columns.position;
  if (fits_int(p.window) && std::max(image, columns) < kIntLimit)
    return body.template operator()<int>();
  body.template operator()<int64_t>();
}

}  // namespace

void im2col(const Patches& p, const void* image, void* columns, const Context& context) {
  with_size(p.dtype, [&]<class T>() {
    with_index(p, [&]<class I>() {
      const Arguments<I> a = arguments<I>(p, true, image, columns);
      launch(gather_columns<T, I>,
             {.blocks = ceil_div(a.threads, kThreads), .threads = kThreads, .starts_early = true},
             context, a);
    });
  });
}

void col2im(const Patches& p, const void* columns, void* image, const ImageEpilogue& epilogue,
            const Context& context) {
  with_type(p.dtype, [&]<class T>() {
    with_index(p, [&]<class I>() {
      Arguments<I> a = arguments<I>(p, false, image, columns);
      a.bias = epilogue.bias;
      a.accumulate = epilogue.accumulate;
      // These make do with the kernel that takes any padding, which is a tenth slower.
      constexpr bool kIsRare = std::integral<T> || sizeof(I) == 8;
      launch(epilogue.wide_columns ? gather_image<Wide<T>, T, I, kIsRare>
             : a.repeats           ? gather_image<T, T, I, true>
                                   : gather_image<T, T, I, kIsRare>,
             {.blocks = ceil_div(a.threads, kThreads), .threads = kThreads, .starts_early = true},
             context, a);
    });
  });
}

void patches(const PatchProblem& p, const void* source, void* target, const Context& context) {
  const int64_t taps = p.window.taps();
  const Strides rows = Strides::of(p.order, p.channels * taps, p.window.outputs());
  const Patches strided{p.dtype,
                        p.window,
                        p.batch,
                        p.channels,
                        Strides::of(p.order, p.channels, p.window.inputs()),
                        {rows.outer, rows.channel * (p.taps_outermost ? 1 : taps),
                         rows.channel * (p.taps_outermost ? p.channels : 1), rows.position},
                        {p.padding_mode, p.padding_value}};
  if (p.to_columns) return im2col(strided, source, target, context);
  col2im(strided, source, target, {}, context);
}

}  // namespace pyconv::cuda
