// Pooling and its gradients in bricks, with a channel in each lane.
//
//   max, average      y[o] = the maximum or mean of x over o's window
//   average backward  dx[i] = the sum of dy[o] / divisor(o) over the windows o that hold i
//   max backward      dx[i] = the sum of dy[o] over the windows o whose maximum is at i
//
// The first two lines are passes (pass.h): one in all or, if windows are large or overlap much, one
// for each axis, so that k x k taps cost 2 k steps. The last is such passes to find the indices,
// unless the caller has them, and one to route dy.
//
// A task owns a brick of the result for a group of channels, so each element is summed by one
// thread in a fixed order. Channels-last data of 32 or 64 bits is used in place. Anything else is
// transposed or widened into the thread's tile, and back.
//
// One window must fit in the tile. Lanes idle if there are fewer channels than lanes or, in
// channels-first memory, fewer planes.
#include <numeric>

#include "core/context.h"
#include "cpu/kernels.h"
#include "cpu/pool/pass.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// The taps of output o that fall inside the input, found with no division if that is all of them.
PYCONV_INLINE Range<int64_t> taps_of(const Axis& axis, int64_t o) {
  const int64_t start = axis.source(o, 0);
  if (start >= 0 && start + axis.span() <= axis.input) return {0, axis.kernel};
  return axis.taps_inside(o);
}

// The runs of outputs, whose windows are their taps.
Runs runs_of_outputs(const Axis& axis, Run* room) {
  Runs runs{room, 0, axis.dilation, 1, axis.stride};
  // Those with all their taps inside are one run.
  const Range<int64_t> interior =
      steps_inside(-axis.before, axis.stride, axis.output, axis.input - axis.span() + 1);
  for (int64_t o = 0; o < axis.output; ++o) {
    if (o == interior.begin && interior.size()) {
      room[runs.count++] = {int32_t(o), int32_t(interior.size()), int32_t(axis.source(o, 0)),
                            int32_t(axis.kernel)};
      o = interior.end - 1;
    } else if (const Range<int64_t> taps = axis.taps_inside(o); taps.size()) {
      runs.append(o, axis.source(o, taps.begin), taps.size());
    }
  }
  return runs;
}

// The runs of inputs, whose windows are the outputs that hold them. `room` has two for each input.
Runs runs_of_inputs(const Axis& axis, Run* room) {
  Run* holders = room + axis.input;
  std::fill_n(holders, axis.input, Run{});
  for (int64_t o = 0; o < axis.output; ++o) {
    const Range<int64_t> taps = taps_of(axis, o);
    for (int64_t t = taps.begin; t < taps.end; ++t) {
      Run& own = holders[axis.source(o, t)];
      if (own.taps++ == 0) own.first = o;
    }
  }
  Runs runs{room, 0, axis.dilation / std::gcd(axis.stride, axis.dilation), axis.stride, 1};
  for (int64_t phase = 0; phase < std::min(axis.stride, axis.input); ++phase) {
    for (int64_t i = phase, step = 0; i < axis.input; i += axis.stride, ++step) {
      runs.append(i, holders[i].taps ? holders[i].first : step, holders[i].taps);
    }
  }
  return runs;
}

Axis crop(const Axis& axis, int a, const Brick& inputs, const Brick& outputs) {
  return crop_outputs(crop_inputs(axis, inputs.origin[a], inputs.size[a]), outputs.origin[a],
                      outputs.size[a]);
}

// One thread's share of the work: the tables of its current brick, and the buffers in its tile.
template <class T>
class Worker {
  using W = Wide<T>;
  using I = Index<W>;

 public:
  Worker(const PoolProblem& problem, const PoolData& data, const PoolTiling& tiling,
         const Groups& groups, std::byte* tile)
      : p_(problem),
        data_(data),
        tiling_(tiling),
        groups_(groups),
        spreads_(problem.op == PoolOp::kAverageBackward) {
    const Extents &source = tiling.source, &target = tiling.target;
    Arena arena(tile);
    for (int a = 0; a < kMaxAxes; ++a) {
      axes_[a].runs = arena.take<Run>(2 * target[a]);
      factors_[a] = arena.take<W>(spreads_ ? source[a] : target[a]);
    }
    taps_ = arena.take<Tap>(tiling.taps);
    staged_ = arena.take<W>(volume(tiling.staged) * tiling.width);
    // Passes write to these two in turn. Indices follow, laid out alike.
    const int64_t slices = tiling.separate ? std::max(source[0], target[0]) : target[0];
    const int64_t rows = tiling.separate ? std::max(source[1], target[1]) : target[1];
    results_[0] = arena.take<W>(slices * rows * target[2] * tiling.width);
    results_[1] = arena.take<W>(tiling.separate * slices * target[1] * target[2] * tiling.width);
    to_indices_ = reinterpret_cast<W*>(tile + arena.size()) - results_[0];
    gradients_ = reinterpret_cast<W*>(tile + PoolTiling::kPassBytes);
  }

  void run(int64_t group, const Brick& brick) {
    if (std::exchange(group_index_, group) != group) maxima_for_ = {};
    group_ = groups_[group];
    width_ = round_up(group_.channels, kLanes<T>);
    if (p_.op == PoolOp::kMaxBackward) return route(brick);

    prepare(brick);
    const View<T> to = (spreads_ ? like_x(data_.dx) : like_y(data_.y)).at(brick.origin);
    const View<W> place = p_.accumulate ? View<W>{} : in_place(to);
    View<W> result;
    if (spreads_) {
      result = pool<Sum<false>>(like_y(data_.dy), place);
    } else if (p_.op == PoolOp::kAverage) {
      result = pool<Sum<false>, Sum<true>>(like_x(data_.x), place);
    } else if (!data_.indices) {
      result = pool<Max<Indices::kNone>>(like_x(data_.x), place);
    } else {
      result = pool<Max<Indices::kCounted>>(like_x(data_.x), place);
      copy_brick(indices_, like_y<uint64_t>(data_.indices).at(brick.origin), brick.size,
                 group_.channels);
    }
    if (!place.data) copy_brick(result, to, brick.size, group_.channels, p_.accumulate);
  }

 private:
  View<T> like_x(const void* tensor) const { return groups_.view<T>(tensor, &Axis::input, group_); }
  template <class U = T>
  View<U> like_y(const void* tensor) const {
    return groups_.view<U>(tensor, &Axis::output, group_);
  }
  template <class U>
  View<U> in_tile(U* data, const Extents& size) const {
    return View<U>::dense(data, size, width_, Order::kChannelsLast);
  }
  // The same memory if passes can use it as it is, else null.
  View<W> in_place(const View<T>& view) const {
    if (sizeof(T) == 2 || view.channel_stride != 1 || group_.channels != width_) return {};
    return {reinterpret_cast<W*>(view.data), view.strides, 1};
  }
  View<W> readable(const View<T>& view, const Extents& size, W* buffer) const {
    if (const View<W> same = in_place(view); same.data) return same;
    // Stale bits in idle lanes could be subnormal, and so slow.
    if (group_.channels < width_) std::fill_n(buffer, volume(size) * width_, W{});
    copy_brick(view, in_tile(buffer, size), size, group_.channels);
    return in_tile(buffer, size);
  }
  I* indices_of(W* results) const { return reinterpret_cast<I*>(results) + to_indices_; }

  // A pass whose windows start at the given pixel of the input.
  Pass<W> pass_from(const Extents& origin) const {
    const auto flat =
        View<I>::dense(nullptr, extents(p_.window, &Axis::input), 1, Order::kChannelsFirst);
    return {.width = width_,
            .taps = taps_,
            .factors = {factors_[0], factors_[1], factors_[2]},
            .first_index = flat.offset(origin),
            .index_strides = flat.strides};
  }

  // Finds the source of a brick, and the tables for those axes that differ from the last brick's.
  void prepare(const Brick& target) {
    const bool averages = spreads_ || p_.op == PoolOp::kAverage;
    const Brick last = std::exchange(target_, target);
    if (spreads_ && target != last) source_ = outputs_covering(p_.window, target);
    const Brick &inputs = spreads_ ? target_ : source_, &outputs = spreads_ ? source_ : target_;
    for (int a = 0; a < kMaxAxes; ++a) {
      if (target.origin[a] == last.origin[a] && target.size[a] == last.size[a]) continue;
      const Axis& axis = p_.window.axes[a];
      if (!spreads_) {
        const int64_t end = axis.source(target.origin[a] + target.size[a] - 1, 0) + axis.span();
        source_.origin[a] = std::max<int64_t>(axis.source(target.origin[a], 0), 0);
        source_.size[a] = std::min(end, axis.input) - source_.origin[a];
      }
      axes_[a] = (spreads_ ? runs_of_inputs : runs_of_outputs)(crop(axis, a, inputs, outputs),
                                                               axes_[a].runs);
      for (int64_t i = 0; averages && i < outputs.size[a]; ++i) {
        const int64_t o = outputs.origin[a] + i;
        const bool is_whole = !p_.divisor && taps_of(axis, o).size() == axis.kernel;
        factors_[a][i] = is_whole ? axis.kernel : divisor_factor(p_, a, o);
      }
    }
  }

  // Pools the prepared brick, into `place` unless that is null. `Last` is for the last pass.
  template <class Operation, class Last = Operation>
  View<W> pool(const View<T>& image, const View<W>& place) {
    int outermost = 0;
    while (outermost < 2 && p_.window.axes[outermost].is_identity()) ++outermost;
    Pass<W> pass = pass_from(source_.origin);
    pass.size = source_.size;
    for (int a = 2, turn = 0; a >= outermost; --a) {
      if (a < 2 && p_.window.axes[a].is_identity()) continue;
      const bool is_last = a == outermost || !tiling_.separate;
      for (int b = 0; b < kMaxAxes; ++b) {
        const bool pools = b == a || !tiling_.separate;
        pass.axes[b] = pools ? axes_[b] : Runs{};
        if (pools) pass.size[b] = target_.size[b];
      }
      W* const results = results_[turn++ % 2];
      pass.windows = pass.points;
      pass.window_indices = pass.point_indices.data;
      pass.points = is_last && place.data ? place : in_tile(results, pass.size);
      pass.point_indices = indices_ = in_tile(indices_of(results), pass.size);
      CellRunner<W> run = is_last ? run_cell<Last, W> : run_cell<Operation, W>;
      if (a < 2 && std::is_same_v<Operation, Max<Indices::kCounted>>)
        run = run_cell<Max<Indices::kStored>, W>;
      a == 2 ? first_pass(image.at(source_.origin), pass, run) : run_pass(pass, run);
      if (is_last) break;
    }
    return pass.points;
  }

  // Runs the pass that reads the source. If it pools only the width, that is a few rows at a time.
  void first_pass(const View<T>& source, const Pass<W>& whole, CellRunner<W> run) {
    const Extents& staged = tiling_.staged;
    const int64_t slices = tiling_.separate ? source_.size[0] : 1;
    const int64_t rows = tiling_.separate ? source_.size[1] : 1;
    Pass<W> pass = whole;
    for (int64_t d = 0; d < slices; ++d) {
      for (int64_t h = 0; h < rows; h += staged[1]) {
        Extents size = source_.size;
        if (tiling_.separate) {
          size[0] = pass.size[0] = 1;
          size[1] = pass.size[1] = std::min(staged[1], rows - h);
          pass.points = whole.points.at({d, h, 0});
          pass.point_indices = whole.point_indices.at({d, h, 0});
          pass.first_index =
              whole.first_index + d * whole.index_strides[0] + h * whole.index_strides[1];
        }
        pass.windows = readable(source.at({d, h, 0}), size, staged_);
        if (spreads_) {
          run_pass<W>({.windows = pass.windows,
                       .points = in_tile(staged_, size),
                       .size = size,
                       .width = width_,
                       .taps = taps_,
                       .factors = {factors_[0] + d, factors_[1] + h, factors_[2]}},
                      run_cell<Sum<true>, W>);
          pass.windows = in_tile(staged_, size);
        }
        run_pass(pass, run);
      }
    }
  }

  // Routes a lane at a time, at a cost that does not depend on the window. The indices must be
  // sound, and `windows` must be `length` consecutive pixels of the input.
  void scatter(const Pass<W>& pass, uint64_t length) const {
    W* const sums = pass.windows.data;
    const int64_t channels = group_.channels, pitch = pass.windows.strides[2],
                  first = pass.first_index;
    for (int64_t row = 0; row < pass.size[0] * pass.size[1]; ++row) {
      for (Extents at{row / pass.size[1], row % pass.size[1], 0}; at[2] < pass.size[2]; ++at[2]) {
        const W* values = pass.points.at(at).data;
        const I* indices = pass.point_indices.at(at).data;
#pragma GCC unroll 8
        for (int64_t c = 0; c < channels; ++c) {
          const uint64_t pixel = indices[c] - first;
          if (pixel < length) sums[pixel * pitch + c] += values[c];
        }
      }
    }
  }

  // The backward pass of max pooling, for a brick of dx.
  void route(const Brick& owned) {
    const View<T> dx = like_x(data_.dx).at(owned.origin);
    const View<W> place = in_place(dx);
    Pass<W> pass = pass_from(owned.origin);
    pass.windows = place.data ? place : in_tile(gradients_, owned.size);
    if (!place.data || !p_.accumulate) zero_brick(pass.windows, owned.size, width_);

    const Brick covering = outputs_covering(p_.window, owned);
    const Bricks bricks(covering.size, tiling_.target);
    for (int64_t i = 0; i < bricks.count(); ++i) {
      Brick brick = bricks[i];
      for (int a = 0; a < kMaxAxes; ++a) brick.origin[a] += covering.origin[a];
      if (data_.indices) {
        indices_ = in_tile(indices_of(results_[0]), brick.size);
        copy_brick(like_y<uint64_t>(data_.indices).at(brick.origin), indices_, brick.size,
                   group_.channels);
      } else if (std::exchange(maxima_for_, brick) != brick) {
        prepare(brick);
        pool<Max<Indices::kCounted>>(like_x(data_.x), {});
      }
      pass.size = brick.size;
      pass.points = readable(like_y(data_.dy).at(brick.origin), brick.size, results_[0]);
      pass.point_indices = indices_;
      if (tiling_.scatters && !data_.indices) {
        scatter(pass, volume(owned.size));
        continue;
      }
      for (int a = 0; a < kMaxAxes; ++a) {
        pass.axes[a] = runs_of_outputs(crop(p_.window.axes[a], a, owned, brick),
                                       axes_[a].runs + tiling_.target[a]);
      }
      run_pass(pass, run_cell<Route, W>);
    }
    if (!place.data) copy_brick(pass.windows, dx, owned.size, group_.channels, p_.accumulate);
  }

  const PoolProblem& p_;
  const PoolData& data_;
  const PoolTiling& tiling_;
  const Groups& groups_;
  const bool spreads_;  // dy over dx, which exchanges the parts of inputs and outputs

  Group group_;
  int64_t group_index_ = -1, width_;
  Brick target_{}, source_;
  View<I> indices_;
  Brick maxima_for_{};  // a window that spans many bricks of dx is searched once

  Runs axes_[kMaxAxes];
  Tap* taps_;
  W *factors_[kMaxAxes], *staged_, *results_[2], *gradients_;
  int64_t to_indices_;
};

}  // namespace

void pool(const PoolProblem& p, const PoolData& data, const Context&) {
  const PoolTiling tiling(p);
  if (!tiling.fits) return pool_plainly(p, data);

  const bool forward = p.op == PoolOp::kMax || p.op == PoolOp::kAverage;
  const Groups groups(p, tiling.width);
  const Bricks bricks(extents(p.window, forward ? &Axis::output : &Axis::input),
                      p.op == PoolOp::kMaxBackward ? tiling.owned : tiling.target);
  const double cost = 0.05 * size_of(wide_type(p.dtype)) * tiling.width *
                      (p.window.inputs() + p.window.outputs()) / bricks.count();
  with_float_type(p.dtype, [&]<class T>() {
    parallel_for(groups.count() * bricks.count(), cost,
                 [&](int64_t begin, int64_t end, std::byte* tile) {
                   Worker<T> worker(p, data, tiling, groups, tile);
                   for (int64_t task = begin; task < end; ++task) {
                     worker.run(task / bricks.count(), bricks[task % bricks.count()]);
                   }
                 });
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
