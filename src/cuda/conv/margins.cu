// Folds the margins of a padded image's gradient into x.
//
// Threads  each takes a few channels of a pixel of x that is not inner. They are numbered in
//          rims, as the blocks are.
#include "cuda/conv/margins.h"
#include "cuda/device/long_sum.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128;
template <class T>
constexpr int kChannels = 64 / sizeof(Wide<T>);  // for a thread

struct Arguments {
  Margins margins;
  PaddedAxis d, h, w;
  Point<int> begin, end;  // x's inner pixels
  Box<int> rims[kMaxAxes];
  int rim_ends[kMaxAxes];
  // The digits of a thread's index, from the lowest. One of the two lanes is 1.
  Divisor<int> low_lanes, pixels, high_lanes;
};

// Pixel `index` of those that are not inner.
PYCONV_DEVICE Point<int> outer_pixel(const Arguments& a, int index) {
  const int rim = (index >= a.rim_ends[0]) + (index >= a.rim_ends[1]);
  const Point<int> i = a.rims[rim].split(index - (rim ? a.rim_ends[rim - 1] : 0));
  const Point<int>&begin = a.begin, &end = a.end;
  const auto place = [&](int axis, int i, int begin, int end) {
    return axis < rim ? begin + i : axis == rim && i >= begin ? i - begin + end : i;
  };
  return {place(0, i.d, begin.d, end.d), place(1, i.h, begin.h, end.h),
          place(2, i.w, begin.w, end.w)};
}

// A thread takes kPacks packs of kSize channels.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) fold_margins(const __grid_constant__ Arguments a) {
  using Wides = Pack<Wide<T>, kSize>;
  constexpr int kPacks = kChannels<T> / kSize;
  const Margins& m = a.margins;
  int n = blockIdx.x * kThreads + threadIdx.x, channel = a.low_lanes.take(n);
  const Point<int> at = outer_pixel(a, a.pixels.take(n));
  channel = (channel + a.high_lanes.take(n)) * kSize;
  if (n >= m.batch) return;
  const int spacing = a.low_lanes * a.high_lanes * kSize;
  const auto exists = [&](int pack) { return channel + pack * spacing < m.channels; };
  const Copies d(a.d, at.d, -m.before.d, m.padded.d), h(a.h, at.h, -m.before.h, m.padded.h),
      w(a.w, at.w, -m.before.w, m.padded.w);

  Wide<T> sums[kChannels<T>] = {};
  TotalsMemory<Wide<T>, decltype(sums)> memory;
  Totals totals(memory);
#pragma unroll 1
  for (int i = 0; i < d.count(); ++i) {
#pragma unroll 1
    for (int j = 0; j < h.count(); ++j) {
#pragma unroll 1
      for (int k = 0; k < w.count(); ++k) {
        Point<int> q{d[i], h[j], w[k]};
        const int phase = m.take_phase(q);
        const Wide<T>* const first = ptx::offset(static_cast<const Wide<T>*>(m.sums.data),
                                                 m.sums.offset(n, phase + channel, m.index(q)));
        Wides terms[kPacks];
#pragma unroll
        for (int p = 0; p < kPacks; ++p)
          terms[p] =
              exists(p) ? Wides::load(ptx::offset(first, p * spacing * m.sums.channel)) : Wides{};
        totals.make_room(sums,
                         kLongestRun<Wide<T>> / kShortRun);  // as they have been rounded before
#pragma unroll
        for (int c = 0; c < kChannels<T>; ++c) sums[c] += terms[c / kSize][c % kSize];
      }
    }
  }
  totals.add_to(sums);
  T* const first = ptx::offset(static_cast<T*>(m.x.data), m.x.offset(n, channel, m.size.flat(at)));
  const auto target = [&](int pack) { return ptx::offset(first, pack * spacing * m.x.channel); };
  if (m.accumulate) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto old = exists(p) ? Pack<T, kSize>::load(target(p)) : Pack<T, kSize>{};
#pragma unroll
      for (int c = 0; c < kSize; ++c) sums[p * kSize + c] += old[c];
    }
  }
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    if (exists(p))
      Pack<T, kSize>::rounded([&](int c) { return sums[p * kSize + c]; }).store(target(p));
  }
}

double padded_elements(const ConvProblem& p) {
  double elements = 1.0 * p.batch * p.channels;
  for (const Axis& a : p.window.axes) elements *= a.before + a.input + a.after;
  return elements;
}

}  // namespace

ConvProblem with_margins(ConvProblem p) {
  if (!has_margins(p)) return p;
  for (Axis& a : p.window.axes) a.input += std::exchange(a.before, 0) + std::exchange(a.after, 0);
  p.input = {};
  return p;
}

bool fuses_margins(const ConvProblem& p, const ConvAlgorithm& algorithm) {
  const auto is_too_deep = [&](const Axis& a) {
    return !is_shallow(p.input.padding.mode, std::max(a.before, a.after), a.input);
  };
  return has_margins(p) && !is_complex(p.dtype) &&
         std::ranges::none_of(p.window.axes, is_too_deep) && padded_elements(p) < kIntLimit / 2 &&
         !algorithm.refusal(with_margins(p)) &&
         algorithm.scratch_size(p) <= std::min<size_t>(p.scratch_limit, kIntLimit);
}

Margins::Margins(const ConvProblem& p, Point<int> phases) : Margins{} {
  if (!has_margins(p)) return;
  batch = p.batch, channels = p.channels, accumulate = p.epilogue.accumulate;
  dtype = p.dtype, mode = p.input.padding.mode;
  size = box_of<int>(p.window, &Axis::input), block = {phases.d, phases.h, phases.w};
  for (int i = 0; int Point<int>::* const on : {&Point<int>::d, &Point<int>::h, &Point<int>::w}) {
    const Axis& a = p.window.axes[i++];
    int64_t repeated = std::max(a.before, a.after);  // at each end of x
    if (repeated && mode == PaddingMode::kReflect) ++repeated;
    if (repeated && mode == PaddingMode::kReplicate) repeated = 1;
    const int step = phases.*on;
    before.*on = a.before, padded.*on = a.before + a.input + a.after;
    grid.*on = ceil_div(padded.*on, step);
    const auto inset = [&](Blocks& blocks, int64_t by) {
      const Range<int64_t> range{ceil_div(a.before + by, step), (a.before + a.input - by) / step};
      blocks.begin.*on = range.size() ? range.begin : 0, blocks.size.*on = range.size();
    };
    inset(inner, repeated), inset(stored, accumulate ? repeated : 0);
  }
  rim_ends[0] = (grid.d - inner.size.d) * grid.h * grid.w;
  rim_ends[1] = rim_ends[0] + inner.size.d * (grid.h - inner.size.h) * grid.w;
  rim_ends[2] = rim_ends[1] + inner.size.d * inner.size.h * (grid.w - inner.size.w);
  const auto array = [&](int64_t channels, int64_t places) {
    const Strides s = Strides::of(p.x_order, channels, places);
    return Array{nullptr, int(s.outer), int(s.channel), int(s.position)};
  };
  x = array(channels, size.volume()), sums = array(channels * block.volume(), rim_ends[2]);
}

size_t Margins::scratch_size() const {
  return batch ? size_t(batch) * channels * block.volume() * rim_ends[2] * size_of(wide_type(dtype))
               : 0;
}

void Margins::fold(const Context& context) const {
  if (!batch) return;
  const auto in_x = [&](Point<int> q) {
    return Point<int>{std::max(q.d * block.d - before.d, 0), std::max(q.h * block.h - before.h, 0),
                      std::max(q.w * block.w - before.w, 0)};
  };
  const auto& [first, count] = inner;
  const Point<int> begin = in_x(first),
                   end = in_x({first.d + count.d, first.h + count.h, first.w + count.w});
  Arguments a{*this, {mode, size.d}, {mode, size.h}, {mode, size.w}, begin, end};
  int sizes[] = {size.d, size.h, size.w}, pixels = 0;
  for (int i = 0; const int length : {end.d - begin.d, end.h - begin.h, end.w - begin.w}) {
    sizes[i] -= length;
    a.rims[i] = {std::max(sizes[0], 1), std::max(sizes[1], 1), std::max(sizes[2], 1)};
    a.rim_ends[i] = pixels += sizes[0] * sizes[1] * sizes[2];
    sizes[i++] = length;
  }
  with_float_type(dtype, [&]<class T>() {
    constexpr int kSize = kPackSize<Wide<T>>;
    const int lanes = ceil_div(channels, kChannels<T>);
    const bool in_packs = x.channel == 1 && channels % kSize == 0 && is_aligned(x.data);
    a.low_lanes = x.channel == 1 ? lanes : 1, a.high_lanes = lanes / a.low_lanes, a.pixels = pixels;
    launch(in_packs ? fold_margins<T, kSize> : fold_margins<T, 1>,
           {ceil_div(batch * pixels * lanes, kThreads), kThreads}, context, a);
  });
}

}  // namespace pyconv::cuda
