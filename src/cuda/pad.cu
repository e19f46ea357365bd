// Fills padding, or folds its gradient back (core/staging/pad.h).
//
// Layout   any strides. A thread works out one pixel's sources, and moves a few packs of channels
//          from them. A pack is one access in channels-last memory. Where both sides are
//          channels-first, the samples count as more channels.
// Threads  a warp takes neighbouring pixels, neighbouring packs, or some of each if the orders
//          differ.
// Limits   padding at most one copy of the image deep, and offsets that fit an int.
#include "core/staging/pad.h"
#include "cuda/conv/load.h"
#include "cuda/device/index.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256, kPacks = 2;

struct Side {
  void* data;
  int sample, channel;  // strides
  Point<int> step;
  Box<int> size;
  bool has_packs;  // whole, aligned and contiguous

  PYCONV_DEVICE int offset(int n, int c, Point<int> p) const {
    return n * sample + c * channel + p.d * step.d + p.h * step.h + p.w * step.w;
  }
  // `count` is how many of the pack's channels exist, and may be 0 or less.
  template <class T>
  PYCONV_DEVICE Pack<T> load(int offset, int count) const {
    const T* const first = ptx::offset(static_cast<const T*>(data), offset);
    if (has_packs) return count > 0 ? Pack<T>::load(first) : Pack<T>{};
    T values[kPackSize<T>];
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j)
      values[j] = j < count ? *ptx::offset(first, j * channel) : T{};
    return Pack<T>::of([&](int j) { return values[j]; });
  }
  template <class T>
  PYCONV_DEVICE void store(int offset, int count, const Pack<T>& pack) const {
    T* const first = ptx::offset(static_cast<T*>(data), offset);
    if (has_packs) return count > 0 ? pack.store(first) : void();
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j) {
      if (j < count) *ptx::offset(first, j * channel) = pack.element(j);
    }
  }
};

struct Arguments {
  Side image, padded;
  Point<int> origin;
  PaddedAxis d, h, w;
  double value;
  bool accumulate;
  int batch, channels, pixels;  // of the side that is written
  // The digits of a thread's index, from the lowest. The highest is its sample.
  Divisor<int> pixel_lanes, pack_lanes, pack_rest, pixel_rest;
  bool pixels_first;  // the last two digits are exchanged
};

// A thread's pixel, and its packs, which are `spacing` channels apart.
struct Work {
  int n, channel, spacing;
  Point<int> at;
  bool exists;

  PYCONV_DEVICE Work(const Arguments& a, const Side& target, int pack_size) {
    n = blockIdx.x * kThreads + threadIdx.x;
    int pixel = a.pixel_lanes.take(n), pack = a.pack_lanes.take(n);
    if (a.pixels_first) pixel += a.pixel_rest.take(n) * a.pixel_lanes;
    pack += a.pack_rest.take(n) * a.pack_lanes * kPacks;
    if (!a.pixels_first) pixel += a.pixel_rest.take(n) * a.pixel_lanes;
    channel = pack * pack_size, spacing = a.pack_lanes * pack_size;
    at = target.size.split(pixel);
    exists = n < a.batch && pixel < a.pixels;
  }
  // The `count` of pack i, and its offset.
  PYCONV_DEVICE int count(const Arguments& a, int i) const {
    return a.channels - channel - i * spacing;
  }
  PYCONV_DEVICE int offset(const Side& side, Point<int> p, int i) const {
    return side.offset(n, channel + i * spacing, p);
  }
};

template <class T>
__global__ void __launch_bounds__(kThreads) fill(const Arguments a) {
  const Work work(a, a.padded, kPackSize<T>);
  if (!work.exists) return;
  const Point<int> source{a.d.source(work.at.d + a.origin.d), a.h.source(work.at.h + a.origin.h),
                          a.w.source(work.at.w + a.origin.w)};
  Pack<T> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    packs[i] = a.image.size.contains(source)
                   ? a.image.load<T>(work.offset(a.image, source, i), work.count(a, i))
                   : Pack<T>::rounded([&](int) { return Wide<T>(a.value); });
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    a.padded.store(work.offset(a.padded, work.at, i), work.count(a, i), packs[i]);
}

template <class T>
__global__ void __launch_bounds__(kThreads) fold(const Arguments a) {
  constexpr int kSize = kPackSize<T>;
  const Work work(a, a.image, kSize);
  if (!work.exists) return;
  const Copies d(a.d, work.at.d, a.origin.d, a.padded.size.d),
      h(a.h, work.at.h, a.origin.h, a.padded.size.h),
      w(a.w, work.at.w, a.origin.w, a.padded.size.w);
  Wide<T> sums[kPacks * kSize] = {};
  // The side holds numbers of the type of `term`. Wider ones take two loads to a pack.
  const auto add = [&](auto term, const Side& side, Point<int> p) {
    using Term = decltype(term);
    constexpr int kTerms = kPackSize<Term>, kLoads = kSize / kTerms;
    Pack<Term> packs[kPacks * kLoads];
#pragma unroll
    for (int i = 0; i < kPacks * kLoads; ++i) {
      const int first = i % kLoads * kTerms;
      packs[i] = side.load<Term>(work.offset(side, p, i / kLoads) + first * side.channel,
                                 work.count(a, i / kLoads) - first);
    }
#pragma unroll
    for (int k = 0; k < kPacks * kSize; ++k) sums[k] += packs[k / kTerms][k % kTerms];
  };
#pragma unroll 1
  for (int i = 0; i < d.count(); ++i) {
#pragma unroll 1
    for (int j = 0; j < h.count(); ++j) {
#pragma unroll 1
      for (int k = 0; k < w.count(); ++k) add(Wide<T>{}, a.padded, {d[i], h[j], w[k]});
    }
  }
  if (a.accumulate) add(T{}, a.image, work.at);
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    a.image.store(work.offset(a.image, work.at, i), work.count(a, i),
                  Pack<T>::rounded([&](int j) { return sums[i * kSize + j]; }));
  }
}

// ---- Planning ----

bool takes(const PadProblem& p) {
  if (is_integer(p.image.dtype) || is_complex(p.image.dtype)) return false;
  double copies = 1;  // that a fold may add up
  for (int a = 0; a < kMaxAxes; ++a) {
    const int64_t length = p.image.shape[2 + a], before = std::max<int64_t>(-p.origin[a], 0),
                  after = std::max<int64_t>(p.origin[a] + p.padded.shape[2 + a] - length, 0);
    if (!is_shallow(p.padding.mode, std::max(before, after), length) ||
        std::abs(p.origin[a]) + length + after >= kIntLimit / 4) {
      return false;
    }
    if (p.padding.mode == PaddingMode::kReplicate) {
      copies *= 1 + (length == 1 ? before + after : std::max(before, after));
    }
  }
  const auto fits = [](const Layout& layout) {
    double reach = 0;
    for (int axis = 0; axis < layout.rank(); ++axis)
      reach += (layout.shape[axis] - 1.0) * std::abs(layout.strides[axis]);
    return std::max<double>(reach, layout.shape.elements()) < kIntLimit / 2;
  };
  return fits(p.image) && fits(p.padded) && (!p.folds || copies <= 2 * kShortRun);
}

void run(const PadProblem& problem, void* image, void* padded, const Context& context) {
  PadProblem p = problem;
  const int pack = 16 / size_of(p.image.dtype);
  const auto has_planes = [](const Layout& l) {
    return l.shape[1] == 1 || l.strides[0] == l.shape[1] * l.strides[1];
  };
  if (has_planes(p.image) && has_planes(p.padded)) {
    for (Layout* layout : {&p.image, &p.padded}) {
      if (layout->shape[1] == 1) layout->strides[1] = layout->strides[0];
      layout->shape[1] *= std::exchange(layout->shape[0], 1);
    }
  }
  const auto side = [&](const Layout& l, void* data) {
    const auto stride = [&](int axis) { return l.shape[axis] > 1 ? int(l.strides[axis]) : 0; };
    const bool is_whole = (l.shape[1] | stride(0) | stride(2) | stride(3) | stride(4)) % pack == 0;
    return Side{data,
                stride(0),
                stride(1),
                {stride(2), stride(3), stride(4)},
                {l.shape[2], l.shape[3], l.shape[4]},
                stride(1) == 1 && is_whole && is_aligned(data)};
  };
  const auto axis = [&](int a) { return PaddedAxis(p.padding.mode, p.image.shape[2 + a]); };
  Arguments a{.image = side(p.image, image),
              .padded = side(p.padded, padded),
              .origin = {int(p.origin[0]), int(p.origin[1]), int(p.origin[2])},
              .d = axis(0),
              .h = axis(1),
              .w = axis(2),
              .value = p.padding.value,
              .accumulate = p.accumulate,
              .batch = int(p.image.shape[0]),
              .channels = int(p.image.shape[1])};
  a.pixels = (p.folds ? a.image : a.padded).size.volume();
  const int rest = ceil_div(a.channels, pack * kPacks);
  const int last_sides = (a.image.channel == 1) + (a.padded.channel == 1);
  a.pack_lanes = last_sides == 0   ? 1
                 : last_sides == 1 ? std::min(rest, 2)
                                   : ceil_div(rest, ceil_div(rest, 32));
  a.pixel_lanes = last_sides == 1 ? std::min(a.pixels, 16) : 1;
  a.pack_rest = ceil_div(rest, a.pack_lanes);
  a.pixel_rest = ceil_div(a.pixels, a.pixel_lanes);
  a.pixels_first = last_sides == 0;
  const int64_t threads =
      int64_t{a.batch} * a.pixel_lanes * a.pixel_rest * a.pack_lanes * a.pack_rest;
  with_float_type(p.image.dtype, [&]<class T>() {
    launch(p.folds ? fold<T> : fill<T>, {ceil_div(threads, kThreads), kThreads}, context, a);
  });
}

}  // namespace

const PadKernel kPad{takes, run};

}  // namespace pyconv::cuda
