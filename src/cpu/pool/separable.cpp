// Pooling as up to three one-dimensional passes, along the width, the height and the depth:
//
//   target[i] = the sum or the maximum of source[first(i) + t * step], for t < count(i)
//
// So a k x k window costs 2 k steps. The backward pass of average pooling has the same form, with
// the outputs that hold an input as its taps.
//
// Each lane holds a channel, which makes every stride, dilation and border alike. A task is a brick
// of the target for a group of channels. It stages a few rows of the source at a time in the tile
// (transposing channels-first data and widening 16-bit data), or reads them in place if they
// already have that form, and likewise for the target.
//
// One window must fit in the tile. Lanes idle if there are fewer channels than lanes, or, in
// channels-first memory, fewer planes.
#include "cpu/pool/separable.h"

#include <numeric>
#include <utility>

#include "core/context.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kStagedBytes = 16 << 10;  // rows that stay in the first-level cache
constexpr int64_t kBrickBytes = 96 << 10;   // what a brick should need, if its halo allows
constexpr int64_t kPixelBytes = 2 << 10;    // the most that a group holds of one pixel
constexpr int kSumBlock = 256;              // longer sums are made of sums this long

// Where the taps of one position of the target start in the source, and how many there are.
struct Reach {
  int32_t first, count;
};

// One pixel's worth of a pass, or that of several neighbours with the same reach.
template <class W>
struct Run {
  const W* from;
  W* to;
  int64_t length, step;  // in elements; `step` is from one tap to the next
  int count;
  // For indices, which lie a fixed distance after their values:
  int64_t twin;
  Index<W> first_index, index_step;
};

// Each reducer takes the count of taps as a constant, or 0 for any count.
struct Sum {
  template <int kCount, class W>
  PYCONV_INLINE static void reduce(const Run<W>& run, int64_t i) {
    const auto sum = [&](int begin, int end) {
      Vector<W> total = load(run.from + i + begin * run.step);
      for (int t = begin + 1; t < end; ++t) total += load(run.from + i + t * run.step);
      return total;
    };
    Vector<W> total = kCount ? sum(0, kCount) : Vector<W>{};
    for (int t = 0; !kCount && t < run.count; t += kSumBlock) {
      total += sum(t, std::min(t + kSumBlock, run.count));
    }
    store(run.to + i, total);
  }
};

// A lane with all its bits set is a NaN, and stays one.
template <class V>
PYCONV_INLINE V larger(V best, V value) {
  const auto is_nan = value != value;
  return V(decltype(is_nan)(value > best ? value : best) | is_nan);
}

struct Max {
  template <int kCount, class W>
  PYCONV_INLINE static void reduce(const Run<W>& run, int64_t i) {
    Vector<W> best = load(run.from + i);
    for (int t = 1; t < (kCount ? kCount : run.count); ++t) {
      best = larger(best, load(run.from + i + t * run.step));
    }
    store(run.to + i, best);
  }
};

// The first pass counts its taps' indices, and the others read them.
template <bool kFirstPass>
struct ArgMax {
  template <int kCount, class W>
  PYCONV_INLINE static void reduce(const Run<W>& run, int64_t i) {
    const auto stored_index = [&](int t) {
      return load(reinterpret_cast<const Index<W>*>(run.from) + run.twin + i + t * run.step);
    };
    Vector<W> best = load(run.from + i);
    auto index = kFirstPass ? splat(run.first_index) : stored_index(0), best_index = index;
    for (int t = 1; t < (kCount ? kCount : run.count); ++t) {
      const Vector<W> value = load(run.from + i + t * run.step);
      index = kFirstPass ? index + run.index_step : stored_index(t);
      best_index = (value > best) | (value != value) ? index : best_index;
      best = larger(best, value);
    }
    store(run.to + i, best);
    store(reinterpret_cast<Index<W>*>(run.to) + run.twin + i, best_index);
  }
};

template <class W>
struct Pass {
  int axis;
  const Reach* reach;
  int64_t step;  // in pixels
  View<const W> from;
  View<W> to;
  Extents size;  // of the target
  int64_t width, twin;
  int64_t first_index, index_pitch;  // of the source's first pixel, and from row to row
};

template <class Reducer, class W>
[[gnu::noinline]] void run_pass(Pass<W> pass) {
  const int64_t tap_stride = std::exchange(pass.from.strides[pass.axis], 0);
  const int64_t from_pixel = pass.from.strides[2], to_pixel = pass.to.strides[2];
  const int along_width = pass.axis == 2;
  Run<W> run{.length = pass.width,
             .step = pass.step * tap_stride,
             .twin = pass.twin,
             .index_step = Index<W>(pass.step)};
  if (from_pixel == pass.width && to_pixel == pass.width) {
    run.length *= std::exchange(pass.size[2], 1);
  }
  const auto reduce = [&]<int kCount>() {
    int64_t i = 0;
    do Reducer::template reduce<kCount>(run, i);
    while ((i += kLanes<W>) < run.length);
  };
  for (int64_t d = 0; d < pass.size[0]; ++d) {
    for (int64_t h = 0; h < pass.size[1]; ++h) {
      const W* from = pass.from.at({d, h, 0}).data;
      const Reach* reach = pass.reach + (pass.axis == 0 ? d : pass.axis == 1 ? h : 0);
      const int64_t row_index = pass.first_index + h * pass.index_pitch;
      run.to = pass.to.at({d, h, 0}).data;
      for (int64_t w = pass.size[2]; w > 0; --w) {
        run.from = from + reach->first * tap_stride;
        run.count = reach->count;
        run.first_index = row_index + reach->first;
        if (run.count == 2) {
          reduce.template operator()<2>();
        } else if (run.count == 3) {
          reduce.template operator()<3>();
        } else if (run.count == 1) {
          reduce.template operator()<1>();
        } else {
          reduce.template operator()<0>();
        }
        from += from_pixel;
        run.to += to_pixel;
        reach += along_width;
      }
    }
  }
}

// to = from / (the product of one factor for each axis)
template <class W>
void divide(const View<const W>& from, const View<W>& to, const Extents& size, int64_t width,
            std::array<const W*, kMaxAxes> factors) {
  for (int64_t d = 0; d < size[0]; ++d) {
    for (int64_t h = 0; h < size[1]; ++h) {
      const W outer = factors[0][d] * factors[1][h];
      const W* source = from.at({d, h, 0}).data;
      W* target = to.at({d, h, 0}).data;
      const int64_t pixels = size[2], from_pixel = from.strides[2], to_pixel = to.strides[2];
      for (int64_t w = 0; w < pixels; ++w, source += from_pixel, target += to_pixel) {
        const Vector<W> divisor = splat(outer * factors[2][w]);
        for (int64_t i = 0; i < width; i += kLanes<W>)
          store(target + i, load(source + i) / divisor);
      }
    }
  }
}

// One thread's share of the work: the tables of its current brick, and the buffers in its tile.
template <class T>
class Worker {
  using W = Wide<T>;

 public:
  Worker(const PoolProblem& problem, const SeparablePlan& plan, std::byte* tile)
      : p_(problem), plan_(plan), backward_(problem.op == PoolOp::kAverageBackward) {
    const Extents &source = plan.source, &step = plan.step;
    Arena arena(tile);
    for (int a = 0; a < kMaxAxes; ++a) {
      reach_[a] = arena.take<Reach>(step[a]);
      factors_[a] = arena.take<W>(backward_ ? source[a] : step[a]);
    }
    staged_ = arena.take<W>(plan.rows * source[2] * plan.width);
    // Passes write to these two in turn.
    const int64_t height = std::max(source[1], step[1]), depth = std::max(source[0], step[0]);
    buffers_[0] = arena.take<W>(depth * height * step[2] * plan.width);
    buffers_[1] = arena.take<W>(depth * step[1] * step[2] * plan.width);
    twin_ = reinterpret_cast<W*>(tile + arena.size()) - buffers_[0];
  }

  // Pools a brick of the target. Returns where the result is: in `place` if that is given.
  template <class FirstReducer, class Reducer = FirstReducer>
  View<W> pool(const View<const T>& image, int64_t channels, const Brick& target,
               const View<W>* place = nullptr) {
    for (int a = 0; a < kMaxAxes; ++a) prepare(a, target.origin[a], target.size[a]);
    width_ = round_up(channels, kLanes<T>);
    int last = 0;
    while (last < 2 && p_.window.axes[last].is_identity()) ++last;

    Pass<W> pass{.size = source_.size, .width = width_, .twin = twin_};
    for (int a = 2, turn = 0; a >= last; --a) {
      if (a < 2 && p_.window.axes[a].is_identity()) continue;
      const Axis& axis = p_.window.axes[a];
      pass.axis = a;
      pass.reach = reach_[a];
      pass.step = backward_ ? axis.dilation / std::gcd(axis.stride, axis.dilation) : axis.dilation;
      pass.size[a] = target.size[a];
      pass.from = readable(pass.to);
      pass.to = a == last && place ? *place : in_tile(buffers_[turn++ % 2], pass.size);
      if (a == 2) {
        first_pass<FirstReducer>(image.at(source_.origin), channels, pass);
      } else {
        run_pass<Reducer>(pass);
      }
    }
    return pass.to;
  }

  void divide_outputs(const View<W>& sums, const View<W>& to) const {
    divide(readable(sums), to, target_.size, width_, {factors_[0], factors_[1], factors_[2]});
  }

  View<Index<T>> indices_of(const View<W>& maxima) const {
    return {reinterpret_cast<Index<T>*>(maxima.data) + twin_, maxima.strides, 1};
  }

  // Whether passes can use such memory as it is.
  template <class U>
  static bool has_tile_form(const View<U>& view, int64_t channels) {
    return sizeof(T) > 2 && view.channel_stride == 1 && channels % kLanes<T> == 0;
  }

 private:
  static View<const W> readable(const View<W>& view) { return {view.data, view.strides, 1}; }
  View<W> in_tile(W* data, const Extents& size) const {
    return View<W>::dense(data, size, width_, Order::kChannelsLast);
  }

  // Finds the source's range and the tables for one axis of a brick.
  void prepare(int a, int64_t origin, int64_t size) {
    if (target_.origin[a] == origin && target_.size[a] == size) return;
    target_.origin[a] = origin;
    target_.size[a] = size;
    const Axis& whole = p_.window.axes[a];
    int64_t begin, end;
    if (backward_) {
      begin = whole.outputs_covering(origin).begin;
      end = std::max(begin, whole.outputs_covering(origin + size - 1).end);
    } else {
      begin = std::max<int64_t>(whole.source(origin, 0), 0);
      end = std::min(whole.source(origin + size - 1, whole.kernel - 1) + 1, whole.input);
    }
    source_.origin[a] = begin;
    source_.size[a] = end - begin;

    const Range<int64_t> own{origin, origin + size}, other{begin, end};
    const Range<int64_t> inputs = backward_ ? own : other, outputs = backward_ ? other : own;
    const Axis axis = crop_inputs(whole, inputs.begin, inputs.size());
    if (backward_) std::fill_n(reach_[a], size, Reach{});
    for (int32_t i = 0; i < outputs.size(); ++i) {
      const int64_t o = outputs.begin + i, start = axis.source(o, 0);
      const bool is_inside = start >= 0 && start + axis.span() <= axis.input;
      const Range<int64_t> taps = is_inside ? Range<int64_t>{0, axis.kernel} : axis.taps_inside(o);
      factors_[a][i] = is_inside && !p_.divisor ? axis.kernel : divisor_factor(p_, a, o);
      if (!backward_) reach_[a][i] = {int32_t(axis.source(o, taps.begin)), int32_t(taps.size())};
      for (int64_t t = taps.begin; backward_ && t < taps.end; ++t) {
        Reach& reach = reach_[a][axis.source(o, t)];
        if (reach.count++ == 0) reach.first = i;
      }
    }
  }

  // The pass along the width, a few rows at a time.
  template <class Reducer>
  void first_pass(const View<const T>& source, int64_t channels, const Pass<W>& whole) {
    const Extents inputs = extents(p_.window, &Axis::input);
    const auto indices = View<W>::dense(nullptr, inputs, 1, Order::kChannelsFirst);
    if (channels < width_) std::fill_n(staged_, plan_.rows * source_.size[2] * width_, W{});
    Pass<W> pass = whole;
    pass.index_pitch = inputs[2];
    for (int64_t d = 0; d < whole.size[0]; ++d) {
      for (int64_t h = 0; h < whole.size[1]; h += plan_.rows) {
        const Extents size{1, std::min(plan_.rows, whole.size[1] - h), source_.size[2]};
        const View<const T> rows = source.at({d, h, 0});
        const View<W> staged = in_tile(staged_, size);
        if (has_tile_form(rows, channels)) {
          pass.from = {reinterpret_cast<const W*>(rows.data), rows.strides, 1};
        } else {
          copy_brick(rows, staged, size, channels);
          pass.from = readable(staged);
        }
        if (backward_) {
          divide(pass.from, staged, size, width_, {factors_[0] + d, factors_[1] + h, factors_[2]});
          pass.from = readable(staged);
        }
        pass.to = whole.to.at({d, h, 0});
        pass.size = {1, size[1], whole.size[2]};
        pass.first_index = indices.offset(source_.origin) + indices.offset({d, h, 0});
        run_pass<Reducer>(pass);
      }
    }
  }

  const PoolProblem& p_;
  const SeparablePlan& plan_;
  const bool backward_;
  Brick target_{}, source_;
  int64_t width_, twin_;
  Reach* reach_[kMaxAxes];
  W *factors_[kMaxAxes], *staged_, *buffers_[2];
};

}  // namespace

SeparablePlan::SeparablePlan(const PoolProblem& p) {
  const bool backward = p.op == PoolOp::kAverageBackward;
  const bool is_max = p.op == PoolOp::kMax || p.op == PoolOp::kMaxBackward;
  const int64_t item = size_of(wide_type(p.dtype)), lanes = kVectorBytes / item;
  const auto reach = [&](int a, int64_t length) {
    const Axis& axis = p.window.axes[a];
    return backward ? std::min(axis.output, (length + axis.span() - 2) / axis.stride + 1)
                    : std::min(axis.input, (length - 1) * axis.stride + axis.span());
  };
  // An upper bound on what a Worker takes for one channel, in elements.
  const auto footprint = [&] {
    for (int a = 0; a < kMaxAxes; ++a) source[a] = reach(a, step[a]);
    const double slices = 1.0 * std::max(source[0], step[0]) * step[2] * (is_max ? 2 : 1);
    return source[2] + slices * (std::max(source[1], step[1]) + step[1]);
  };
  const auto bytes = [&] {
    const double data = footprint() * width * item;
    return data + 16.0 * (step[0] + step[1] + step[2]) + 8.0 * (source[0] + source[1] + source[2]);
  };

  step = extents(p.window, backward ? &Axis::input : &Axis::output);
  const int64_t channels = Groups::channels_of(p);
  if (p.order == Order::kChannelsLast) {
    width = round_up(ceil_div(channels, ceil_div(channels * item, kPixelBytes)), lanes);
  } else {
    // Small planes come in larger groups, which share the cost of setting out.
    const int64_t plane = std::max(p.window.inputs(), p.window.outputs());
    width = round_up(std::clamp<int64_t>(kStagedBytes / item / plane, 1, channels), lanes);
  }

  // Halve the outermost axis that keeps its halo small; when there is none, only to fit the tile.
  const int64_t limit = kMaxBytes - kStagedBytes - 16 * kWorkspaceAlignment;
  const auto halve = [&](double overhead) {
    for (int a = 0; a < kMaxAxes; ++a) {
      const Axis& axis = p.window.axes[a];
      const int64_t half = ceil_div(step[a], 2), covered = backward ? half : half * axis.stride;
      if (half == step[a] || axis.span() - axis.stride > overhead * covered) continue;
      // Backward, whole strides keep a window within one brick.
      const int64_t next = backward && half > axis.stride ? round_up(half, axis.stride) : half;
      if (backward && half < axis.stride && overhead < 1) continue;
      step[a] = next;
      return true;
    }
    return false;
  };
  while (bytes() > kBrickBytes && halve(0.25)) continue;
  while (bytes() > limit && width > lanes) width = round_up(width / 2, lanes);
  while (bytes() > limit && (halve(1) || halve(8))) continue;
  fits = bytes() <= limit && !(is_max && item == 4 && p.window.inputs() >> 32);
  rows = fits ? std::clamp<int64_t>(kStagedBytes / (source[2] * width * item), 1, source[1]) : 0;
}

template <class T>
void pool_separably(const PoolProblem& p, const PoolData& data, const SeparablePlan& plan) {
  using W = Wide<T>;
  const bool backward = p.op == PoolOp::kAverageBackward;
  const Extents sources = extents(p.window, backward ? &Axis::output : &Axis::input);
  const Extents targets = extents(p.window, backward ? &Axis::input : &Axis::output);
  const Groups groups(p, plan.width);
  const Bricks bricks(targets, plan.step);
  const double cost = 0.05 * sizeof(W) * plan.width * (volume(plan.source) + volume(plan.step));

  parallel_for(
      groups.count() * bricks.count(), cost, [&](int64_t begin, int64_t end, std::byte* tile) {
        Worker<T> worker(p, plan, tile);
        for (int64_t task = begin; task < end; ++task) {
          const Group group = groups[task / bricks.count()];
          const Brick brick = bricks[task % bricks.count()];
          const auto from =
              groups.view(static_cast<const T*>(backward ? data.dy : data.x), sources, group);
          const auto to = groups.view(static_cast<T*>(backward ? data.dx : data.y), targets, group)
                              .at(brick.origin);
          const View<W> in_place{reinterpret_cast<W*>(to.data), to.strides, 1};
          const View<W>* place =
              worker.has_tile_form(to, group.channels) && !p.accumulate && !data.indices ? &in_place
                                                                                         : nullptr;

          View<W> result;
          if (backward) {
            result = worker.template pool<Sum>(from, group.channels, brick, place);
          } else if (p.op == PoolOp::kAverage) {
            result = worker.template pool<Sum>(from, group.channels, brick);
            worker.divide_outputs(result, place ? *place : result);
          } else if (!data.indices) {
            result = worker.template pool<Max>(from, group.channels, brick, place);
          } else {
            result = worker.template pool<ArgMax<true>, ArgMax<false>>(from, group.channels, brick);
            copy_brick(worker.indices_of(result),
                       groups.view(reinterpret_cast<uint64_t*>(data.indices), targets, group)
                           .at(brick.origin),
                       brick.size, group.channels);
          }
          if (!place) copy_brick(result, to, brick.size, group.channels, p.accumulate);
        }
      });
}

template <class T>
View<Index<T>> find_maxima(const PoolProblem& p, const SeparablePlan& plan, const View<const T>& x,
                           int64_t channels, const Brick& outputs, std::byte* tile) {
  Worker<T> worker(p, plan, tile);
  return worker.indices_of(worker.template pool<ArgMax<true>, ArgMax<false>>(x, channels, outputs));
}

#define PYCONV_INSTANTIATE(T)                                                                 \
  template void pool_separably<T>(const PoolProblem&, const PoolData&, const SeparablePlan&); \
  template View<Index<T>> find_maxima(const PoolProblem&, const SeparablePlan&,               \
                                      const View<const T>&, int64_t, const Brick&, std::byte*);
PYCONV_FOR_FLOAT_TYPES(PYCONV_INSTANTIATE)

}  // namespace pyconv::cpu::PYCONV_ISA
