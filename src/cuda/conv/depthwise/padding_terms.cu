// Adds up the terms of backward-data that fall on the padding (padding_terms.h).
//
// Threads  each takes one channel of a repeated pixel in several samples, which share its weights
//          and its indices. They follow x's memory order.
#include "cuda/conv/depthwise/padding_terms.h"
#include "cuda/conv/depthwise/upright.h"
#include "cuda/conv/filled_axis.h"
#include "cuda/device/pack.cuh"
#include "cuda/device/run_length.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128, kSamples = 8;
// Of one pixel, in both kernels together. With more, the gradient of a padded copy is quicker.
constexpr int kMostTerms = kLongestRun<float>;

struct Arguments {
  PaddingTerms terms;
  const void *y, *w;
  int64_t y_sample;
  int y_channel, y_position, w_filter, w_channel, w_tap;  // strides
  FastWindow<int> window;
  Point<FilledAxis> filled;
  Point<Box<int>> rims;
  int batch, group_filters;
  Divisor<int> group_channels;
  // The digits of a thread's index, from the lowest. One of the two counts of channels is 1.
  Divisor<int> low_channels, places, high_channels;
};

// The pixel of thread `place` in a plane, which becomes the place of its sum. Corners have the most
// terms, so the rows' threads go down the columns, from the last end round to the first: that puts
// the corners together in a warp or two.
PYCONV_DEVICE Point<int> pixel_of(const Arguments& a, int& place) {
  const PaddingTerms& t = a.terms;
  Point<int> at;
  if (place >= t.starts.w) {
    at = a.rims.w.split(place - t.starts.w), at.w = t.w.pixel(at.w);
  } else if (place >= t.starts.h) {
    const Point<int> turned = a.rims.h.split(place - t.starts.h);
    at = {turned.d, t.h.pixel(turned.w), wrapped(turned.h + t.w.ranges[1].begin, t.size.w)};
    place = t.in_rows(at.d, turned.w, at.w);
  } else {
    at = a.rims.d.split(place), at.d = t.d.pixel(at.d);
  }
  return at;
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) < 8 ? 6 : 4)
    add_padding_terms(const Arguments a) {
  using W = Wide<T>;
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  int n = blockIdx.x * kThreads + threadIdx.x, channel = a.low_channels.take(n);
  int place = a.places.take(n);
  channel += a.high_channels.take(n);
  if ((n *= kSamples) >= a.batch) return;
  const Point<int> at = pixel_of(a, place);
  int group = channel;
  const int own = a.group_channels.take(group), first_filter = group * a.group_filters;
  const T* const w =
      ptx::offset(static_cast<const T*>(a.w), first_filter * a.w_filter + own * a.w_channel);
  const T* y[kSamples] = {
      ptx::offset(static_cast<const T*>(a.y) + n * a.y_sample, first_filter * a.y_channel)};
#pragma unroll
  for (int j = 1; j < kSamples; ++j) y[j] = n + j < a.batch ? y[j - 1] + a.y_sample : y[0];

  W sums[kSamples] = {};
  const PaddingTerms& t = a.terms;
  const bool is_left_to_rows = place >= t.starts.w && t.h.number(at.h) >= 0;
  const auto add_position = [&](Point<int> q, int k) {
    const Range<int> down = H.outputs_covering(q.h), across = X.outputs_covering(q.w);
    D.for_each_reader(q.d, [&](int od, int td) {
      H.for_each_reader(q.h, down, [&](int oh, int th) {
        const int row = a.window.output_index(od, oh, 0) * a.y_position + k * a.y_channel;
        const int taps = (td * H.kernel + th) * X.kernel * a.w_tap + k * a.w_filter;
        X.for_each_reader(q.w, across, [&](int ow, int tw) {
          const T weight = *ptx::offset(w, taps + tw * a.w_tap);
          T gradients[kSamples];
#pragma unroll
          for (int j = 0; j < kSamples; ++j)
            gradients[j] = *ptx::offset(y[j], row + ow * a.y_position);
#pragma unroll
          for (int j = 0; j < kSamples; ++j) sums[j] += widen(weight) * widen(gradients[j]);
        });
      });
    });
  };
  // Every position that holds the pixel, but its own, as the digits of a counter.
  const auto advance = [](const FilledAxis& axis, int i, int& position) {
    return axis.next_copy(i, position) || (position = i, false);
  };
#pragma unroll 1
  for (Point<int> q = at;
       !is_left_to_rows && (advance(a.filled.w, at.w, q.w) || advance(a.filled.h, at.h, q.h) ||
                            advance(a.filled.d, at.d, q.d));) {
#pragma unroll 1
    for (int k = 0; k < a.group_filters; ++k) add_position(q, k);
  }

  W* const target =
      ptx::offset(static_cast<W*>(t.sums), n * t.sample + channel * t.channel + place * t.position);
#pragma unroll
  for (int j = 0; j < kSamples; ++j) {
    if (n + j < a.batch) *ptx::offset(target, j * t.sample) = sums[j];
  }
}

PaddingTerms::Ends ends_of(PaddingMode mode, const Axis& axis) {
  const FilledAxis filled(mode, axis);
  const int length = axis.input, skipped = mode == PaddingMode::kReflect;
  const auto [begin, end] = filled.inner;
  if (begin > end) return {{{0, length}, {length, length}}};
  return {{{std::min(skipped, begin), begin}, {end, std::max(length - skipped, end)}}};
}

// The most taps on an axis that read one pixel, or more than kMostTerms.
int64_t most_readers(PaddingMode mode, const Axis& axis) {
  const FilledAxis filled(mode, axis);
  const PaddingTerms::Ends ends = ends_of(mode, axis);
  int64_t most = ceil_div(axis.kernel, axis.stride);
  for (int number = 0; number < ends.count() && most <= kMostTerms; ++number) {
    const int i = ends.pixel(number);
    int64_t count = 0;
    int position = i;
    do {
      count += std::clamp<int64_t>(axis.outputs_covering(position).size(), 1, axis.kernel);
    } while (count <= kMostTerms && filled.next_copy(i, position));
    most = std::max(most, count);
  }
  return most;
}

Window window_of(const ConvProblem& p, bool is_turned) {
  return is_turned ? upright(p.window) : p.window;
}

}  // namespace

bool fuses_padding_terms(const ConvProblem& p, const ConvAlgorithm& algorithm) {
  if (!has_padding_terms(p) || is_complex(p.dtype) || !fits_int(p.window)) return false;
  double terms = p.group_filters(), share = 0;
  for (const Axis& a : p.window.axes) {
    const int64_t width = std::max(a.before, a.after);
    if (a.before < 0 || width > 1 << 14 || !is_shallow(p.input.padding.mode, width, a.input))
      return false;
    // An edge that is repeated far gives a few threads long sums, which a small image cannot hide.
    if (p.input.padding.mode == PaddingMode::kReplicate && width > 2 && 32 * width > a.input)
      return false;
    terms *= most_readers(p.input.padding.mode, a);
    share += 1.0 * ends_of(p.input.padding.mode, a).count() / a.input;
  }
  return terms <= kMostTerms &&
         share * (p.batch + kSamples) * p.channels * p.window.inputs() < kIntLimit / 2 &&
         1.0 * p.filters * p.group_channels() * p.window.taps() < kIntLimit &&
         algorithm.scratch_size(p) <= p.scratch_limit;
}

PaddingTerms::PaddingTerms(const ConvProblem& p, bool turns) : PaddingTerms{} {
  if (!has_padding_terms(p)) return;
  is_turned = turns;
  const Window window = window_of(p, is_turned);
  const auto& [depth, height, width] = window.axes;
  const PaddingMode mode = p.input.padding.mode;
  d = ends_of(mode, depth), h = ends_of(mode, height), w = ends_of(mode, width);
  size = {int(depth.input), int(height.input), int(width.input)};
  starts.h = d.count() * size.h * size.w;
  starts.w = starts.h + size.d * h.count() * size.w;
  places = starts.w + size.d * size.h * w.count();
  const Strides strides = Strides::of(p.x_order, p.channels, places);
  sample = strides.outer, channel = strides.channel, position = strides.position;
  scratch_size = size_t(p.batch) * sample * size_of(wide_type(p.dtype));
}

PaddingTerms PaddingTerms::make(const ConvProblem& p, const ConvData& data, void* scratch,
                                const Context& context) const {
  if (places == 0) return *this;
  const Window window = window_of(p, is_turned);
  const PaddingMode mode = p.input.padding.mode;
  const Strides y = p.y_strides(), weights = p.w_strides();
  const int64_t low_channels = p.x_order == Order::kChannelsLast ? p.channels : 1;
  const auto count = [](const Ends& ends) { return std::max(ends.count(), 1); };
  Arguments a{
      .terms = *this,
      .y = data.y,
      .w = data.w,
      .y_sample = y.outer,
      .y_channel = int(y.channel),
      .y_position = int(y.position),
      .w_filter = int(weights.outer),
      .w_channel = int(weights.channel),
      .w_tap = int(weights.position),
      .window = window,
      .filled = {{mode, window.depth()}, {mode, window.height()}, {mode, window.width()}},
      .rims = {{count(d), size.h, size.w}, {size.d, size.w, count(h)}, {size.d, size.h, count(w)}},
      .batch = int(p.batch),
      .group_filters = int(p.group_filters()),
      .group_channels = p.group_channels(),
      .low_channels = low_channels,
      .places = places,
      .high_channels = p.channels / low_channels};
  a.terms.sums = scratch;
  with_float_type(p.dtype, [&]<class T>() {
    launch(add_padding_terms<T>,
           {ceil_div(ceil_div(p.batch, kSamples) * sample, kThreads), kThreads}, context, a);
  });
  return a.terms;
}

}  // namespace pyconv::cuda
