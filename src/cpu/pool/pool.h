// What the pooling kernels share.
#pragma once

#include "core/pool/problem.h"
#include "cpu/bricks.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// Consecutive channels of one sample, or all those of a few. In channels-first memory the whole
// batch is one sample.
struct Group {
  int64_t sample, first, channels;
  int64_t samples = 1;  // each has an equal share of the channels
};

// The channels of a problem, dealt into groups of `size`, or of so many whole `samples`.
class Groups {
 public:
  Groups(const PoolProblem& p, int64_t size, int64_t samples = 1)
      : p_(p),
        samples_(samples),
        size_(size),
        per_sample_(ceil_div(channels_of(p), size)),
        count_(p.order == Order::kChannelsLast ? ceil_div(p.batch, samples) * per_sample_
                                               : per_sample_) {}

  static int64_t channels_of(const PoolProblem& p) {
    return p.order == Order::kChannelsLast ? p.channels : p.batch * p.channels;
  }
  int64_t count() const { return count_; }
  Group operator[](int64_t index) const {
    if (samples_ > 1) {
      const int64_t samples = std::min(samples_, p_.batch - index * samples_);
      return {index * samples_, 0, samples * p_.channels, samples};
    }
    const int64_t first = index % per_sample_ * size_;
    return {index / per_sample_, first, std::min(size_, channels_of(p_) - first)};
  }
  // The group's part of a tensor that is shaped like x (&Axis::input) or like y (&Axis::output).
  template <class T>
  BrickView<T> view(const void* tensor, int64_t Axis::* side, const Group& group) const {
    const Extents size = extents(p_.window, side);
    T* sample =
        static_cast<T*>(const_cast<void*>(tensor)) + group.sample * p_.channels * volume(size);
    return BrickView<T>::dense(sample, size, p_.channels, p_.order).at({}, group.first);
  }

 private:
  const PoolProblem& p_;
  int64_t samples_, size_, per_sample_, count_;
};

// The taps of output o that fall inside the input, found with no division if that is all of them.
PYCONV_INLINE Range<int64_t> taps_of(const Axis& axis, int64_t o) {
  const int64_t start = axis.source(o, 0);
  if (start >= 0 && start + axis.span() <= axis.input) return {0, axis.kernel};
  return axis.taps_inside(o);
}

// The factor that axis `a` gives the divisor of output `o`.
inline int64_t divisor_factor(const PoolProblem& p, int a, int64_t o) {
  if (p.divisor) return a == 0 ? p.divisor : 1;
  const Axis& axis = p.window.axes[a];
  return (p.exclude_padding ? axis.taps_inside(o) : axis.taps_inside_padding(o)).size();
}

inline double divisor_of(const PoolProblem& p, const Extents& output) {
  return 1.0 * divisor_factor(p, 0, output[0]) * divisor_factor(p, 1, output[1]) *
         divisor_factor(p, 2, output[2]);
}

// The outputs whose spans meet a brick of inputs. There may be none.
inline Brick outputs_covering(const Window& window, const Brick& inputs) {
  Brick outputs;
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = window.axes[a];
    const Range<int64_t> range{axis.outputs_covering(inputs.origin[a]).begin,
                               axis.outputs_covering(inputs.origin[a] + inputs.size[a] - 1).end};
    outputs.origin[a] = range.begin;
    outputs.size[a] = range.size();
  }
  return outputs;
}

// The inputs that the spans of a brick of outputs meet.
inline Brick inputs_read(const Window& window, const Brick& outputs) {
  Brick inputs;
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& axis = window.axes[a];
    const int64_t end = axis.source(outputs.origin[a] + outputs.size[a] - 1, 0) + axis.span();
    inputs.origin[a] = std::max<int64_t>(axis.source(outputs.origin[a], 0), 0);
    inputs.size[a] = std::min(end, axis.input) - inputs.origin[a];
  }
  return inputs;
}

// How many windows an input lies in, on average.
inline double overlap_of(const Window& window) {
  return 1.0 * window.taps() * window.outputs() / window.inputs();
}
inline constexpr double kMuchOverlap = 16;

// The most that a sliding pass keeps for each tap of a window.
inline constexpr int64_t kFoldBytes = 2 * kVectorBytes;

// The same problem in the shape that suits the tiled kernel: axes with no window join the channels,
// the planes or the batch. Indices count positions, so a problem that has them stays as it is.
PoolProblem reshaped(PoolProblem);

// How the tiled kernel cuts a problem up. It depends on nothing but the problem.
struct PoolTiling {
  PoolTiling(const PoolProblem&, bool may_slide);

  // The most that a pass writes. Passes go from the width outwards, and skip axes with no window.
  Extents result_of(int pass) const {
    if (!separate) return target;

    return {pass == 2 ? target[0] : std::max(source[0], target[0]),
            pass ? target[1] : std::max(source[1], target[1]), target[2]};
  }

  bool is_sliding() const { return slides[0] || slides[1] || slides[2]; }
  // How often the bricks read each element, with their halos.
  double readings(const PoolProblem&) const;

  bool fits;                           // if not, a single window is too large for the tile
  bool separate;                       // one pass for each axis, not one in all
  bool stages_dx;                      // max pooling's gradient may have to pass through the tile
  std::array<bool, kMaxAxes> slides;   // whether an axis has a sliding pass
  std::array<bool, kMaxAxes> unrolls;  // whether it is circular, and cut (circular.h)
  int passes;
  int64_t width;        // channels in a group, a multiple of the lanes
  int64_t samples;      // in a group: several, if their pixels are narrow
  int64_t tap_bytes;    // for the taps of the longest window of any pass, or for their folds
  Extents uneven_taps;  // room for those of all the uneven runs of an axis
  Extents brick;        // of the result; the others are the most that one brick needs
  // What the passes write and read. In max pooling's gradient they find the maxima.
  Extents target, source;
  Extents staged;  // how much of the source is staged at once
};

// Whether each index of a brick of outputs is a tap of its window. The view starts at the brick.
template <class I>
bool are_taps(const Window&, const BrickView<I>& indices, const Brick& outputs, int64_t channels);
// Fails with kStrayIndex unless that is true of them all.
void check_indices(const PoolProblem&, const int64_t* indices);

extern const PoolAlgorithm kGlobalPool, kLinesPool, kSlidingPool, kTiledPool, kDirectPool;

}  // namespace pyconv::cpu::PYCONV_ISA
