// Pooling and its gradients in bricks, with a channel in each lane.
//
//   max, average      y[o] = the maximum or mean of x over o's window
//   average backward  dx[i] = the sum of dy[o] / divisor(o) over the windows o that hold i
//   max backward      dx[i] = the sum of dy[o] over the windows o whose maximum is at i
//
// Each is a pass (pass.h) or, if windows are large or overlap much, one pass for each axis, so that
// k x k taps cost 2 k steps. Max backward first finds the indices, unless the caller has them.
//
// The algorithm `sliding` differs in two ways, which make its cost the same for any window. Its
// passes along long windows are those of sliding.h, and max backward sends each dy to its index.
//
// A task owns a brick of the result for a group of channels, so each element is summed by one
// thread in a fixed order. Channels-last data of 32 or 64 bits is used in place. Anything else is
// transposed or widened into the thread's tile, and back.
//
// runs.h has the padding that repeats a window's own elements, and circular.h that which wraps.
//
// One window must fit in the tile. Lanes idle if the whole batch has fewer channels than lanes.
#include <atomic>

#include "core/api/error.h"
#include "core/plan/context.h"
#include "cpu/kernels.h"
#include "cpu/pool/circular.h"
#include "cpu/pool/runs.h"
#include "cpu/pool/sliding.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Some channels of x, y or a gradient, in the problem's type. Its strides count bytes.
using StoredView = BrickView<std::byte>;

template <class To, class From>
BrickView<To> reinterpreted(const BrickView<From>& view) {
  const auto stride = [](int64_t s) { return s * int64_t{sizeof(From)} / int64_t{sizeof(To)}; };
  const auto [d, h, w] = view.strides;
  return {reinterpret_cast<To*>(view.data),
          {stride(d), stride(h), stride(w)},
          stride(view.channel_stride)};
}

// One thread's share of the work: the tables of its current brick, and the buffers in its tile.
template <class W>
class Worker {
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
    const bool routes = problem.op == PoolOp::kMaxBackward;
    Arena arena(tile);
    of_outputs_.take_room(arena, target, !spreads_);
    of_inputs_.take_room(arena, tiling.brick, 2 * (spreads_ || routes));
    const PaddingMode mode = problem.padding_mode;
    if (!spreads_) of_outputs_.take_in_padding(arena, mode, tiling);
    // A maximum is found once, however often its window repeats it.
    if (spreads_ || (routes && mode == PaddingMode::kCircular)) {
      of_inputs_.take_in_padding(arena, mode, tiling);
    }
    gradients_ = arena.take<W>(tiling.stages_dx * volume(tiling.brick) * tiling.width);
    for (int a = 0; a < kMaxAxes; ++a) {
      factors_[a] = arena.take<W>(spreads_ ? source[a] : target[a]);
    }
    divisors_ = arena.take<W>(volume(spreads_ ? source : target));
    taps_ = arena.take<Tap>(tiling.tap_bytes / sizeof(Tap));
    staged_ = arena.take<W>(volume(tiling.staged) * tiling.width);
    // Each pass writes to one of these. Indices follow, laid out alike.
    for (int pass = 0; pass < tiling.passes; ++pass) {
      results_[pass] = arena.take<W>(volume(tiling.result_of(pass)) * tiling.width);
    }
    to_indices_ = reinterpret_cast<W*>(tile + arena.size()) - results_[0];
  }

  void run(int64_t group, const Brick& brick) {
    const bool same_group = std::exchange(group_index_, group) == group;
    group_ = groups_[group];
    in_place_ = !is_16_bit(p_.dtype) && p_.order == Order::kChannelsLast &&
                group_.channels >= kLanes<W> && group_.samples == 1;
    width_ = in_place_ ? group_.channels : round_up(group_.channels, kLanes<W>);
    const bool forward = p_.op == PoolOp::kMax || p_.op == PoolOp::kAverage;
    if (p_.op != PoolOp::kMaxBackward) prepare(brick);
    const StoredView to = (forward ? like_y(data_.y) : like_x(data_.dx)).at(brick.origin);
    const BrickView<W> place = p_.accumulate ? BrickView<W>{} : in_place(to);
    BrickView<W> result;
    if (p_.op == PoolOp::kMaxBackward) {
      result = route(brick, place, same_group);
    } else if (spreads_) {
      result = pool(like_y(data_.dy), place);
    } else {
      result = pool(like_x(data_.x), place);
      if (p_.op == PoolOp::kMax && data_.indices)
        copy_brick(indices_, given_indices().at(brick.origin), brick.size, group_.channels);
    }
    if (place.data) return;
    for_each_sample(to, forward ? all_outputs() : inputs(), result,
                    [&](const auto& own, const BrickView<W>& lanes, int64_t channels) {
                      copy_brick(lanes, own, brick.size, channels, p_.accumulate);
                    });
  }

  bool found_stray_index() const { return found_stray_index_; }

 private:
  auto with_stored_type(auto body) const {
    if constexpr (std::is_same_v<W, float>) {
      if (p_.dtype == DType::kFloat16) return body.template operator()<Float16>();
      if (p_.dtype == DType::kBFloat16) return body.template operator()<BFloat16>();
    }
    return body.template operator()<W>();
  }
  // Calls visit(a sample's part of an image of size `whole`, its lanes in the tile, their number).
  void for_each_sample(const StoredView& image, const Extents& whole, BrickView<W> lanes,
                       auto visit) const {
    const int64_t channels = group_.samples > 1 ? p_.channels : group_.channels;
    with_stored_type([&]<class T>() {
      BrickView<T> own = reinterpreted<T>(image);
      for (int64_t left = group_.samples; left > 0; --left, lanes.data += channels) {
        visit(own, lanes, channels);
        if (left > 1) own.data += volume(whole) * channels;
      }
    });
  }
  StoredView image_of(const void* tensor, int64_t Axis::* side) const {
    return is_16_bit(p_.dtype)
               ? reinterpreted<std::byte>(groups_.view<Float16>(tensor, side, group_))
               : reinterpreted<std::byte>(groups_.view<W>(tensor, side, group_));
  }
  StoredView like_x(const void* tensor) const { return image_of(tensor, &Axis::input); }
  StoredView like_y(const void* tensor) const { return image_of(tensor, &Axis::output); }
  BrickView<uint64_t> given_indices() const {
    return groups_.view<uint64_t>(data_.indices, &Axis::output, group_);
  }
  template <class U>
  BrickView<U> in_tile(U* data, const Extents& size) const {
    return BrickView<U>::dense(data, size, width_, Order::kChannelsLast);
  }
  // The same memory if passes can use it as it is, else null.
  BrickView<W> in_place(const StoredView& view) const {
    return in_place_ ? reinterpreted<W>(view) : BrickView<W>{};
  }
  bool streams_to(const BrickView<W>& place) const {
    return place.data && starts_line(place.data) && starts_line(place.data + width_) &&
           starts_line(place.at({0, 0, 1}).data) &&
           p_.batch * p_.channels * p_.window.inputs() * int64_t{sizeof(W)} >= kStreamBytes;
  }
  // The same for a brick of an image of size `whole`.
  BrickView<W> in_place(const StoredView& image, const Extents& whole, const Brick& brick) const {
    return is_inside(brick, whole) ? in_place(image.at(brick.origin)) : BrickView<W>{};
  }
  BrickView<W> stage(const StoredView& image, const Extents& whole, const Brick& brick,
                     W* buffer) const {
    // Stale bits in idle lanes could be subnormal, and so slow.
    if (group_.channels < width_) std::fill_n(buffer, volume(brick.size) * width_, W{});
    const BrickView<W> staged = in_tile(buffer, brick.size);
    for_each_lap(whole, brick, [&](const Brick& part, const Extents& at) {
      for_each_sample(image.at(part.origin), whole, staged.at(at),
                      [&](const auto& own, const BrickView<W>& lanes, int64_t channels) {
                        copy_brick(own, lanes, part.size, channels);
                      });
    });
    return staged;
  }
  I* indices_of(W* results) const { return reinterpret_cast<I*>(results) + to_indices_; }

  // Labels that count through a volume, from pixel `origin` of it.
  static void count_through(const Extents& size, const Extents& origin, int64_t& label,
                            Extents& strides) {
    const auto flat = BrickView<I>::dense(nullptr, size, 1, Order::kChannelsFirst);
    label = flat.offset(origin);
    strides = flat.strides;
  }
  Extents inputs() const { return extents(p_.window, &Axis::input); }
  Extents all_outputs() const { return extents(p_.window, &Axis::output); }

  // Finds the source of a brick, its runs, and the factors of its divisors.
  void prepare(const Brick& target) {
    const Brick last = std::exchange(target_, target);
    if (target == last) return;
    const bool reads_in_place = in_place_ && !tiling_.separate && p_.op != PoolOp::kMaxBackward;
    source_ = spreads_ ? outputs_covering(p_, tiling_, target)
                       : inputs_read(p_, tiling_, target, reads_in_place);
    spreads_ ? of_inputs_.update(p_.window, target_, source_, runs_of_inputs)
             : of_outputs_.update(p_.window, source_, target_, runs_of_outputs);
    if (spreads_ || p_.op == PoolOp::kAverage) find_divisors(spreads_ ? source_ : target_);
  }

  // Fills the table of divisors, unless the last brick had the same.
  void find_divisors(const Brick& outputs) {
    const Brick last = std::exchange(divided_, outputs);
    bool same = last.size == outputs.size;
    for (int a = 0; a < kMaxAxes; ++a) {
      if (outputs.origin[a] == last.origin[a] && outputs.size[a] == last.size[a]) continue;
      const Axis& axis = p_.window.axes[a];
      for (int64_t i = 0, o = outputs.origin[a]; i < outputs.size[a]; ++i, ++o) {
        const bool is_whole =
            !p_.divisor && (tiling_.unrolls[a] || taps_of(axis, o).size() == axis.kernel);
        const W factor = is_whole ? axis.kernel : divisor_factor(p_, a, o);
        same = same && factors_[a][i] == factor;
        factors_[a][i] = factor;
      }
    }
    W* divisor = divisors_;
    for (int64_t d = 0; d < outputs.size[0] && !same; ++d) {
      for (int64_t h = 0; h < outputs.size[1]; ++h) {
        const W outer = factors_[0][d] * factors_[1][h];
        for (int64_t w = 0; w < outputs.size[2]; ++w) *divisor++ = outer * factors_[2][w];
      }
    }
  }

  template <class Operation>
  void run_along(const Pass<W>& pass, int a) const {
    tiling_.slides[a] ? slide<Operation>(pass, a) : run_pass(pass, run_cell<Operation, W>);
  }
  using PassRunner = void (Worker::*)(const Pass<W>&, int) const;

  PassRunner runner_of(int a, bool is_last) const {
    if (spreads_ || (p_.op == PoolOp::kAverage && !is_last)) return &Worker::run_along<Sum<false>>;
    if (p_.op == PoolOp::kAverage) return &Worker::run_along<Sum<true>>;
    if (p_.op == PoolOp::kMax && !data_.indices) return &Worker::run_along<Max<Indices::kNone>>;
    return a == 2 ? &Worker::run_along<Max<Indices::kCounted>>
                  : &Worker::run_along<Max<Indices::kStored>>;
  }

  // Pools the prepared brick, into `place` unless that is null.
  BrickView<W> pool(const StoredView& image, const BrickView<W>& place) {
    int outermost = 0;
    while (outermost < 2 && p_.window.axes[outermost].is_identity()) ++outermost;
    Pass<W> pass{.size = source_.size, .width = width_, .taps = taps_, .divisors = divisors_};
    if (p_.op == PoolOp::kAverage) {
      count_through(target_.size, {}, pass.label, pass.point_labels);
    } else {
      count_through(inputs(), source_.origin, pass.label, pass.window_labels);
    }
    for (int a = 2, turn = 0; a >= outermost; --a) {
      if (a < 2 && p_.window.axes[a].is_identity()) continue;
      const bool is_last = a == outermost || !tiling_.separate;
      for (int b = 0; b < kMaxAxes; ++b) {
        const bool pools = b == a || !tiling_.separate;
        pass.axes[b] = pools ? (spreads_ ? of_inputs_ : of_outputs_)[b] : Runs{};
        if (pools) pass.size[b] = target_.size[b];
      }
      W* const results = results_[turn++];
      pass.windows = pass.points;
      pass.window_indices = pass.point_indices.data;
      pass.points = is_last && place.data ? place : in_tile(results, pass.size);
      pass.streaming = is_last && streams_to(place);
      pass.point_indices = indices_ = in_tile(indices_of(results), pass.size);
      const PassRunner run = runner_of(a, is_last);
      a == 2 ? first_pass(image, pass, run) : (this->*run)(pass, a);
      if (is_last) break;
    }
    return pass.points;
  }

  // Runs the pass that reads the source. If it pools only the width, that is a few rows at a time.
  void first_pass(const StoredView& image, const Pass<W>& whole, PassRunner run) {
    const Extents &staged = tiling_.staged, &origin = source_.origin;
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
          pass.label = whole.label + d * (whole.window_labels[0] + whole.point_labels[0]) +
                       h * (whole.window_labels[1] + whole.point_labels[1]);
        }
        const Brick part{{origin[0] + d, origin[1] + h, origin[2]}, size};
        pass.windows = spreads_ ? divide(image, part) : in_place(image, inputs(), part);
        if (!pass.windows.data) pass.windows = stage(image, inputs(), part, staged_);
        (this->*run)(pass, 2);
      }
    }
  }

  // Stages a part of the source, which is of dy, over its divisors.
  BrickView<W> divide(const StoredView& dy, const Brick& part) const {
    const BrickView<W> quotients = in_tile(staged_, part.size);
    const auto divide_from = [&](const BrickView<W>& from, const Extents& size, Extents at) {
      Pass<W> division{.windows = from,
                       .points = quotients.at(at),
                       .size = size,
                       .width = width_,
                       .taps = taps_,
                       .divisors = divisors_};
      for (int a = 0; a < kMaxAxes; ++a) at[a] += part.origin[a] - source_.origin[a];
      count_through(source_.size, at, division.label, division.point_labels);
      run_pass(division, run_cell<Sum<true>, W>);
    };
    if (in_place_) {
      for_each_lap(all_outputs(), part, [&](const Brick& lap, const Extents& at) {
        divide_from(in_place(dy.at(lap.origin)), lap.size, at);
      });
    } else {
      divide_from(stage(dy, all_outputs(), part, staged_), part.size, {});
    }
    return quotients;
  }

  // The backward pass of max pooling for a brick of dx, into `place` unless that is null.
  BrickView<W> route(const Brick& brick, const BrickView<W>& place, bool same_group) {
    const Brick outputs = outputs_covering(p_, tiling_, brick);
    // A window that spans many bricks is searched once.
    if (std::exchange(routed_, outputs) != outputs || !same_group) {
      W* spent = results_[0];  // where dy may go
      indices_ = in_tile(indices_of(spent), outputs.size);
      if (data_.indices) {
        const BrickView<uint64_t> given = given_indices().at(outputs.origin);
        copy_brick(given, indices_, outputs.size, group_.channels);
        // The copy has narrower lanes, but only enough channels fill them.
        found_stray_index_ |= group_.channels >= kLanes<W>
                                  ? !are_taps(p_.window, indices_, outputs, group_.channels)
                                  : !are_taps(p_.window, given, outputs, group_.channels);
      } else if (volume(outputs.size)) {
        prepare(outputs);
        spent = pool(like_x(data_.x), {}).data;
      }
      has_row_maxima_ = spent != results_[0];
      // It is read where it is if it is laid out like the indices.
      const StoredView dy = like_y(data_.dy);
      dy_ = in_place(dy, all_outputs(), outputs);
      for (int a = 0; a < kMaxAxes; ++a) {
        if (outputs.size[a] > 1 && dy_.strides[a] != indices_.strides[a]) dy_ = {};
      }
      if (!dy_.data) dy_ = stage(dy, all_outputs(), outputs, spent);
    }
    const BrickView<W> dx = place.data ? place : in_tile(gradients_, brick.size);
    if (tiling_.is_sliding()) return send(outputs.size, brick, dx), dx;
    of_inputs_.update(p_.window, brick, outputs, runs_of_inputs);
    Pass<W> pass{.windows = dy_,
                 .size = {brick.size[0], brick.size[1], outputs.size[2]},
                 .width = width_,
                 .axes = {of_inputs_[0], of_inputs_[1]},
                 .taps = taps_,
                 .window_indices = indices_.data};

    // If the first pass left the maxima of these rows, dy goes to those first, and then along them.
    const auto skipped = [&](int a) { return brick.origin[a] - source_.origin[a]; };
    const auto was_read = [&](int a) {
      return skipped(a) >= 0 && skipped(a) + brick.size[a] <= source_.size[a];
    };
    if (has_row_maxima_ && was_read(0) && was_read(1)) {
      pass.points = in_tile(results_[0], {source_.size[0], source_.size[1], outputs.size[2]})
                        .at({skipped(0), skipped(1), 0});
      pass.point_indices = {indices_of(pass.points.data), pass.points.strides, 1};
      run_pass(pass, run_cell<SumOfMatches<Indices::kStored>, W>);
      pass.windows = pass.points;
      pass.window_indices = pass.point_indices.data;
      pass.axes[0] = pass.axes[1] = {};
    }
    pass.axes[2] = of_inputs_[2];
    pass.points = dx;
    pass.streaming = streams_to(place);
    count_through(inputs(), brick.origin, pass.label, pass.point_labels);
    run_pass(pass, run_cell<SumOfMatches<Indices::kCounted>, W>);
    return pass.points;
  }

  // Adds each dy to the pixel that its index names, if that lies in the brick. Long windows share
  // their maxima, so neighbours with one index are summed first.
  void send(const Extents& outputs, const Brick& brick, const BrickView<W>& dx) const {
    zero_brick(dx, brick.size, width_);
    const I width = p_.window.width().input, height = p_.window.height().input;
    const auto add = [&](I index, int64_t channel, W sum) {
      const I row = index < width ? 0 : index / width, slice = row < height ? 0 : row / height;
      Extents at{int64_t(slice), int64_t(row - slice * height), int64_t(index - row * width)};
      for (int a = 0; a < kMaxAxes; ++a) {
        if (at[a] < brick.origin[a] || (at[a] -= brick.origin[a]) >= brick.size[a]) return;
      }
      *dx.at(at, channel).data += sum;
    };
    for (int64_t row = 0; outputs[2] && row < outputs[0] * outputs[1]; ++row) {
      for (int64_t c = 0; c < group_.channels; ++c) {
        const Extents first{row / outputs[1], row % outputs[1], 0};
        const I* indices = indices_.at(first, c).data;
        const W* dy = dy_.at(first, c).data;
        for (int64_t i = 0, step = width_, end = outputs[2] * step; i < end;) {
          const I index = indices[i];
          double sum = 0;
          for (; i < end && indices[i] == index; i += step) sum += dy[i];
          add(index, c, sum);
        }
      }
    }
  }

  const PoolProblem& p_;
  const PoolData& data_;
  const PoolTiling& tiling_;
  const Groups& groups_;
  const bool spreads_;  // dy over dx, which exchanges the parts of inputs and outputs

  Group group_;
  bool in_place_, has_row_maxima_, found_stray_index_ = false;
  int64_t group_index_ = -1, width_;
  Brick target_{}, source_{};
  BrickView<I> indices_{};
  BrickView<W> dy_;
  Brick routed_{}, divided_{};

  RunCache of_outputs_, of_inputs_;
  Tap* taps_;
  W *factors_[kMaxAxes], *divisors_, *staged_, *results_[kMaxAxes], *gradients_;
  int64_t to_indices_;
};

template <bool kSlides>
const char* refusal(const PoolProblem& given) {
  const PoolProblem p = reshaped(given);
  if (p.padding_mode == PaddingMode::kCircular) {
    const auto is_ready = [&](const Axis& axis) { return !wraps(p, axis) || can_unroll(axis); };
    if (p.has_indices || !std::ranges::all_of(p.window.axes, is_ready) ||
        PoolTiling(p, true).is_sliding()) {
      return "this circular padding needs a copy";
    }
  }
  // A mean visits each tap of a window that meets such padding.
  const auto has_long_border = [](const Axis& a) {
    return a.kernel >= 32 && 1.0 * (a.before + a.after) * a.kernel > 16.0 * a.input * a.stride;
  };
  const bool is_mean = p.op == PoolOp::kAverage || p.op == PoolOp::kAverageBackward;
  if (is_mean && p.is_filled() && std::ranges::any_of(p.window.axes, has_long_border))
    return "so deep a padding is quicker in a copy";
  const PoolTiling tiling(p, kSlides);
  if (kSlides && !tiling.is_sliding()) return "the windows are dilated, or overlap too little";
  if (p.op == PoolOp::kMaxBackward && p.has_indices && overlap_of(p.window) >= kMuchOverlap &&
      tiling.readings(p) > 32) {
    return "its bricks would read each index many times";
  }
  return tiling.fits ? nullptr : "a window or a plane is too large for a thread's tile";
}

void run_tiles(const PoolProblem& p, const PoolTiling& tiling, const PoolData& data,
               const Context&) {
  // Workers check indices as they read them. But a failure must leave what dx has accumulated.
  if (p.accumulate && data.indices) check_indices(p, data.indices);
  std::atomic<bool> has_stray_index = false;
  const bool forward = p.op == PoolOp::kMax || p.op == PoolOp::kAverage;
  const Groups groups(p, tiling.width, tiling.samples);
  const Bricks bricks(extents(p.window, forward ? &Axis::output : &Axis::input), tiling.brick);
  const double cost = 0.05 * size_of(wide_type(p.dtype)) * tiling.width *
                      (p.window.inputs() + p.window.outputs()) / bricks.count();
  const auto run = [&]<class W>() {
    parallel_for(groups.count() * bricks.count(), cost,
                 [&](int64_t begin, int64_t end, std::byte* tile) {
                   Worker<W> worker(p, data, tiling, groups, tile);
                   for (int64_t task = begin; task < end && !should_stop(); ++task) {
                     worker.run(task / bricks.count(), bricks[task % bricks.count()]);
                   }
                   end_streaming();
                   if (worker.found_stray_index()) has_stray_index = true;
                 });
  };
  p.dtype == DType::kFloat64 ? run.operator()<double>() : run.operator()<float>();
  require(!has_stray_index, kStrayIndex);
}

template <bool kSlides>
void run(const PoolProblem& given, const PoolData& data, const Context& context) {
  const PoolProblem p = reshaped(given);
  run_tiles(p, PoolTiling(p, kSlides), data, context);
}

template <bool kSlides>
PoolRun prepare(const PoolProblem& given) {
  const PoolProblem p = reshaped(given);
  return std::bind_front(run_tiles, p, PoolTiling(p, kSlides));
}

}  // namespace

const PoolAlgorithm kSlidingPool{"sliding", refusal<true>, run<true>, prepare<true>, true};
const PoolAlgorithm kTiledPool{"tiled", refusal<false>, run<false>, prepare<false>, true};

std::span<const PoolAlgorithm* const> pool_algorithms() {
  static constexpr const PoolAlgorithm* kTable[] = {&kGlobalPool, &kLinesPool, &kSlidingPool,
                                                    &kTiledPool, &kDirectPool};
  return kTable;
}

}  // namespace pyconv::cpu::PYCONV_ISA
