// Pooling that exactly halves the last two axes, with 2 x 2 windows or padded 3 x 3 ones: the most
// common kind, and one whose windows line up with 16-byte accesses in either order.
//
// Layout   channels-first rows, or channels-last pixels, that are whole aligned packs.
// Threads  each takes one pack's width of a row: some neighbouring windows, or one window of some
//          channels.
// Limits   no indices. A maximum's gradient needs windows that tile the depth; for 3 x 3 ones, no
//          depth and channels-first. pool.cpp says which filled padding it takes.
#include "cuda/launch.cuh"
#include "cuda/pool/divisor.cuh"
#include "cuda/pool/kernels.h"
#include "cuda/pool/padding.h"
#include "cuda/pool/reducers.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256;

struct Arguments {
  PoolData data;
  FastWindow<int> window;
  MeanDivisor divisor;
  bool accumulate;
  // Digits of the thread index, from the lowest; the last is the plane.
  Divisor<int> packs;
  Box<int> places;
  int threads;
  int pixel, input_row, output_row;  // strides
  // Of 3 x 3 windows' padding.
  bool repeats, wraps, has_value;
  double value;
  int above, beside;  // from the first row, and the first pixel, to the one that it reads
  // The tap of the first window whose pixel it repeats. Otherwise 0, or 1 if it is left out.
  int stands_for;
};

// A thread's share of one row. It has kOutputs results, and two inputs under each.
template <class T, bool kChannelsLast>
struct Line {
  using W = Wide<T>;
  static constexpr int kSize = kPackSize<T>, kOutputs = kChannelsLast ? kSize : kSize / 2;
  static constexpr int kWindows = kChannelsLast ? 1 : kOutputs, kPacks = kChannelsLast ? 2 : 1;
  using Outputs = Pack<T, kOutputs>;
  using Pixel = Pack<T, kOutputs / kWindows>;

  Pack<T> packs[kPacks];

  PYCONV_DEVICE static Line load(const T* source, int pixel) {
    Line line;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) line.packs[i] = Pack<T>::load(source + i * pixel);
    return line;
  }
  PYCONV_DEVICE W at(int output, int side) const {
    return kChannelsLast ? packs[side % kPacks][output] : packs[0][2 * output + side];
  }
  // The input before an output's two. That of the first window is in `before`.
  PYCONV_DEVICE W left_of(int output, const Pixel& before) const {
    return kChannelsLast || output == 0 ? before[kChannelsLast ? output : 0] : at(output - 1, 1);
  }

  // Stores value(output, side).
  template <class Value>
  PYCONV_DEVICE static void store(const Arguments& a, T* target, Value value) {
    const Line old = a.accumulate ? load(target, a.pixel) : Line{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      Pack<T>::rounded([&](int j) {
        return old.packs[i][j] + (kChannelsLast ? value(j, i) : value(j / 2, j % 2));
      }).store(target + i * a.pixel);
    }
  }

  struct Place {
    int plane;
    Point<int> at;
    int input, output;  // the offsets within a row
  };
  PYCONV_DEVICE static Place place(const Arguments& a, int index) {
    const int channel = kChannelsLast ? a.packs.take(index) * kSize : 0;
    const Point<int> at = a.places.take(index);
    const int output = at.w * kWindows * a.pixel;
    return {index, {at.d, at.h, at.w * kWindows}, 2 * output + channel, output + channel};
  }
};

PYCONV_DEVICE int input_row(const Arguments& a, int plane, int d, int h) {
  return ((plane * a.window.d.input + d) * a.window.h.input + h) * a.input_row;
}
PYCONV_DEVICE int output_row(const Arguments& a, int plane, int d, int h) {
  return ((plane * a.window.d.output + d) * a.window.h.output + h) * a.output_row;
}

template <class T, bool kChannelsLast, int kTaps, bool kMean>
__global__ void __launch_bounds__(kThreads, 4) halve(const Arguments a) {
  using L = Line<T, kChannelsLast>;
  using W = Wide<T>;
  constexpr int kHalo = kTaps - 2;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= a.threads) return;
  const auto [plane, o, input, output] = L::place(a, index);
  const FastAxis<int>& D = a.window.d;
  const Range<int> depths = D.taps_inside(o.d);
  const W neutral = kMean ? 0 : -INFINITY;
  const auto combine = [](W x, W y) { return kMean ? x + y : larger(x, y); };
  const bool has_above = o.h > 0 || a.repeats, has_before = o.w > 0 || a.repeats;

  W results[L::kOutputs];
#pragma unroll
  for (W& result : results) result = neutral;
  if (kHalo && a.has_value) {
#pragma unroll
    for (int j = 0; j < L::kOutputs; ++j) {
      const int pixels = (3 - (o.h == 0)) * (3 - (o.w == 0 && (kChannelsLast || j == 0)));
      if (pixels < 9) results[j] = W(a.value) * (kMean ? (9 - pixels) * D.kernel : 1);
    }
  }
#pragma unroll 1
  for (int td = depths.begin; td < depths.end; ++td) {
    const T* x =
        static_cast<const T*>(a.data.x) + (input_row(a, plane, D.source(o.d, td), 2 * o.h) + input);
    L lines[kTaps];
    typename L::Pixel before[kTaps];
#pragma unroll
    for (int t = 0; t < kTaps; ++t) {
      const T* row = x + (t >= kHalo || o.h > 0 ? (t - kHalo) * a.input_row : a.above);
      lines[t] = L::load(row, a.pixel);
      if (kHalo) before[t] = L::Pixel::load(row + (o.w > 0 ? -a.pixel : a.beside));
    }
#pragma unroll
    for (int k = 0; k < kTaps * L::kOutputs; ++k) {
      const int t = k / L::kOutputs, j = k % L::kOutputs;
      W row = combine(lines[t].at(j, 0), lines[t].at(j, 1));
      if (kHalo && (has_before || (!kChannelsLast && j > 0)))
        row = combine(row, lines[t].left_of(j, before[t]));
      if (t >= kHalo || has_above) results[j] = combine(results[j], row);
    }
  }

  const int across = a.divisor.taps(0, D, o.d) * a.divisor.taps(1, a.window.h, o.h);
  const Scale<W> first(a.divisor.of<W>(across * a.divisor.taps(2, a.window.w, o.w)));
  const Scale<W> rest(a.divisor.of<W>(across * kTaps));
  L::Outputs::rounded([&](int j) {
    return kMean ? (kChannelsLast || j == 0 ? first : rest).template divide<T>(results[j])
                 : results[j];
  }).store(static_cast<T*>(a.data.y) + (output_row(a, plane, o.d, o.h) + output));
}

// A thread makes two rows of one depth of dx.
template <class T, bool kChannelsLast, int kTaps>
__global__ void __launch_bounds__(kThreads, 4) double_means(const Arguments a) {
  using L = Line<T, kChannelsLast>;
  using W = Wide<T>;
  constexpr int kRows = kTaps - 1;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= a.threads) return;
  const auto [plane, o, input, output] = L::place(a, index);
  const auto &D = a.window.d, &H = a.window.h, &X = a.window.w;
  const Range<int> depths = D.outputs_covering(o.d);
  // The next windows, which at the ends are the first.
  const int below = o.h + 1 < H.output ? 1 : -o.h,
            next = o.w + L::kWindows < X.output ? L::kWindows : -o.w;
  const bool has_below = below > 0 || a.wraps, has_after = next > 0 || a.wraps;

  W sums[2][L::kOutputs][2] = {};  // by row, output and side
#pragma unroll 1
  for (int od = depths.begin; od < depths.end; ++od) {
    const T* dy = static_cast<const T*>(a.data.dy) + (output_row(a, plane, od, o.h) + output);
    typename L::Outputs own[kRows];
    typename L::Pixel after[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const T* row = dy + r * (has_below ? below : 0) * a.output_row;
      own[r] = L::Outputs::load(row);
      if (kTaps == 3) after[r] = L::Pixel::load(row + (has_after ? next : 0) * a.pixel);
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r > 0 && !has_below) break;
      const int across = a.divisor.taps(0, D, od) * a.divisor.taps(1, H, o.h + r);
      const W first = reciprocal(a.divisor.of<W>(across * a.divisor.taps(2, X, o.w)));
      const W rest = reciprocal(a.divisor.of<W>(across * kTaps));
#pragma unroll
      for (int j = 0; j < L::kOutputs; ++j) {
        const W left = own[r][j] * (kChannelsLast || j == 0 ? first : rest);
        W right = left;
        if (kTaps == 3 && !kChannelsLast && j + 1 < L::kOutputs) {
          right += own[r][(j + 1) % L::kOutputs] * rest;
        } else if (kTaps == 3 && has_after) {
          right += after[r][kChannelsLast ? j : 0] * rest;
        }
#pragma unroll
        for (int row = r; row < 2; ++row) sums[row][j][0] += left, sums[row][j][1] += right;
      }
    }
  }
  // The padding gets just what the first row, or column, does.
  if (kTaps == 3 && a.repeats && !a.wraps) {
    const auto fold = [&](W& first, W& second) {
      a.stands_for == 1 ? void(first += first) : void(second += first);
    };
#pragma unroll
    for (int k = 0; k < 2 * L::kOutputs / L::kWindows; ++k) {
      if (o.w == 0) fold(sums[k % 2][k / 2][0], sums[k % 2][k / 2][1]);
    }
#pragma unroll
    for (int k = 0; k < 2 * L::kOutputs; ++k) {
      if (o.h == 0) fold(sums[0][k / 2][k % 2], sums[1][k / 2][k % 2]);
    }
  }
  T* dx = static_cast<T*>(a.data.dx) + (input_row(a, plane, o.d, 2 * o.h) + input);
#pragma unroll
  for (int r = 0; r < 2; ++r)
    L::store(a, dx + r * a.input_row, [&](int j, int side) { return sums[r][j][side]; });
}

template <class T, bool kChannelsLast>
__global__ void __launch_bounds__(kThreads, 4) route_2x2(const Arguments a) {
  using L = Line<T, kChannelsLast>;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= a.threads) return;
  const auto [plane, o, input, output] = L::place(a, index);
  const int depth = a.window.d.kernel, slice = a.window.h.input * a.input_row;
  const int corner = input_row(a, plane, o.d * depth, 2 * o.h) + input;
  const auto dy = L::Outputs::load(static_cast<const T*>(a.data.dy) +
                                   (output_row(a, plane, o.d, o.h) + output));

  Winner<Wide<T>> winners[L::kOutputs];
#pragma unroll
  for (auto& winner : winners) winner = {-INFINITY, 0};
#pragma unroll 1
  for (int td = 0; td < depth; ++td) {
    const T* x = static_cast<const T*>(a.data.x) + (corner + td * slice);
    const L lines[] = {L::load(x, a.pixel), L::load(x + a.input_row, a.pixel)};
#pragma unroll
    for (int k = 0; k < 4 * L::kOutputs; ++k)
      winners[k / 4].meet(lines[k / 2 % 2].at(k / 4, k % 2), 4 * td + k % 4);
  }
#pragma unroll 1
  for (int td = 0; td < depth; ++td) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      L::store(
          a, static_cast<T*>(a.data.dx) + (corner + td * slice + r * a.input_row),
          [&](int j, int side) { return winners[j].place == 4 * td + 2 * r + side ? dy[j] : 0; });
    }
  }
}

// A thread makes four rows of dx, for which it works out one more window below and one to the
// right. A tap in the padding is counted as the pixel that it reads, which is the nearest if the
// padding is left out. What falls on a constant, or beyond a circular edge, is not stored.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) route_3x3(const Arguments a) {
  using L = Line<T, false>;
  using W = Wide<T>;
  constexpr int kAcross = L::kWindows + 1, kDown = 3, kRows = 2 * kDown + 1;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= a.threads) return;
  const auto [plane, o, input, output] = L::place(a, index);
  const auto &H = a.window.h, &X = a.window.w;
  const int oh = 2 * o.h;
  const bool has_after = o.w + L::kWindows < X.output || a.wraps;
  const int next = o.w + L::kWindows < X.output ? L::kWindows : a.wraps ? -o.w : 0;
  const auto within = [&](int i, int length) {
    return i < length ? i : a.wraps ? i - length : length - 1;
  };

  L lines[kRows];
  T before[kRows], last[kDown];
  Pack<T, 2> after[kRows];
  typename L::Outputs dy[kDown];
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const T* row =
        static_cast<const T*>(a.data.x) +
        ((r == 0 && oh == 0 ? input_row(a, plane, o.d, 0) + a.above
                            : input_row(a, plane, o.d, within(2 * oh - 1 + r, H.input))) +
         input);
    lines[r] = L::load(row, 1);
    before[r] = row[o.w > 0 ? -1 : a.beside];
    after[r] = Pack<T, 2>::load(row + 2 * next);
  }
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    const T* row = static_cast<const T*>(a.data.dy) +
                   (output_row(a, plane, o.d, within(oh + i, H.output)) + output);
    dy[i] = L::Outputs::load(row);
    last[i] = row[next];
  }

  W sums[kRows][2 * kAcross + 1] = {};
#pragma unroll
  for (int j = 0; j < kAcross; ++j) {
    const bool is_own = j < L::kWindows;
    Winner<W> best[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      best[r] = {j > 0                     ? lines[r].at(j - 1, 1)
                 : a.has_value && o.w == 0 ? W(a.value)
                                           : widen(before[r]),
                 j == 0 && o.w == 0 ? a.stands_for : 0};
#pragma unroll
      for (int side = 0; side < 2; ++side)
        best[r].meet(is_own ? lines[r].at(j % L::kWindows, side) : after[r][side], side + 1);
    }
    W gradients[kRows] = {};
#pragma unroll
    for (int i = 0; i < kDown; ++i) {
      Winner<W> winner{best[2 * i].value, 0};
      if (i == 0 && oh == 0) winner = {a.has_value ? W(a.value) : winner.value, a.stands_for};
      winner.meet(best[2 * i + 1].value, 1);
      winner.meet(best[2 * i + 2].value, 2);
      const bool exists = (oh + i < H.output || a.wraps) && (is_own || has_after);
      const W gradient = !exists ? 0 : is_own ? dy[i][j % L::kWindows] : widen(last[i]);
#pragma unroll
      for (int t = 0; t < 3; ++t) gradients[2 * i + t] += winner.place == t ? gradient : 0;
    }
#pragma unroll
    for (int k = 0; k < 3 * kRows; ++k)
      sums[k / 3][2 * j + k % 3] += best[k / 3].place == k % 3 ? gradients[k / 3] : 0;
  }
  T* dx = static_cast<T*>(a.data.dx) + (input_row(a, plane, o.d, 2 * oh) + input);
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    if (2 * oh + r < H.input)
      L::store(a, dx + r * a.input_row,
               [&](int j, int side) { return sums[r + 1][2 * j + side + 1]; });
  }
}

template <class T, bool kChannelsLast, int kTaps>
void run(const PoolProblem& p, const PoolData& data, const Context& context) {
  const auto& [d, h, w] = p.window.axes;
  const int pixel = kChannelsLast ? p.channels : 1;
  int64_t depth = d.output, height = h.output;
  void (*kernel)(Arguments) = p.op == PoolOp::kMax ? halve<T, kChannelsLast, kTaps, false>
                                                   : halve<T, kChannelsLast, kTaps, true>;
  if (p.op == PoolOp::kAverageBackward) {
    kernel = double_means<T, kChannelsLast, kTaps>;
    depth = d.input;
  } else if (p.op == PoolOp::kMaxBackward) {
    kernel = kTaps == 2 ? route_2x2<T, kChannelsLast> : route_3x3<T>;
    height = ceil_div(height, kTaps - 1);
  }
  Arguments a{.data = data,
              .window = p.window,
              .divisor = p,
              .accumulate = p.accumulate,
              .packs = kChannelsLast ? pixel / kPackSize<T> : 1,
              .places = {depth, height, w.output / Line<T, kChannelsLast>::kWindows},
              .pixel = pixel,
              .input_row = int(w.input * pixel),
              .output_row = int(w.output * pixel)};
  const FilledPadding padding(p);
  a.repeats = padding.w.repeats, a.wraps = padding.w.wraps;
  a.has_value = padding.has_value, a.value = padding.value;
  a.above = padding.h.source(-1) * a.input_row, a.beside = padding.w.source(-1) * pixel;
  a.stands_for = a.wraps || a.has_value ? 0 : 1 + padding.w.source(-1);
  a.threads = p.batch * p.channels / pixel * a.places.volume() * a.packs;
  launch(kernel, {ceil_div(a.threads, kThreads), kThreads}, context, a);
}

}  // namespace

const char* halves_refusal(const PoolProblem& p) {
  const auto& [d, h, w] = p.window.axes;
  const int64_t taps = w.kernel;
  for (const Axis& a : {h, w}) {
    if (a.kernel != taps || a.stride != 2 || a.before != taps - 2 || a.input != 2 * a.output ||
        taps < 2 || taps > 3) {
      return "it takes only 2 x 2 and padded 3 x 3 windows that halve an image exactly";
    }
  }
  const bool channels_last = p.order == Order::kChannelsLast;
  if ((channels_last ? p.channels : w.input) * size_of(p.dtype) % 16 != 0 || !p.aligned) {
    return "its rows or pixels must be whole, aligned 16-byte packs";
  }
  if (p.padding_value && d.before + padding_after(d) > 0)
    return "it takes no padding value in the depth";
  if (p.op != PoolOp::kMaxBackward) return nullptr;
  if (taps == 3) {
    const bool takes = !channels_last && d.is_identity();
    return takes ? nullptr : "a 3 x 3 maximum's gradient must be channels-first, with no depth";
  }
  const bool tiles_depth = d.kernel == d.stride && d.before == 0 && d.input == d.output * d.stride;
  return tiles_depth ? nullptr : "a maximum's gradient needs windows that tile the depth";
}

void pool_in_halves(const PoolProblem& p, const PoolData& data, const Context& context) {
  const bool channels_last = p.order == Order::kChannelsLast;
  const int64_t taps = p.window.width().kernel;
  with_float_type(p.dtype, [&]<class T>() {
    (channels_last ? (taps == 2 ? run<T, true, 2> : run<T, true, 3>)
                   : (taps == 2 ? run<T, false, 2> : run<T, false, 3>))(p, data, context);
  });
}

}  // namespace pyconv::cuda
