// What the pooling kernels share.
#pragma once

#include "core/pool.h"
#include "cpu/bricks.h"

namespace pyconv::cpu::PYCONV_ISA {

#define PYCONV_FOR_FLOAT_TYPES(X) X(double) X(float) X(Float16) X(BFloat16)

// Indices are computed in lanes as wide as the values'.
template <class T>
using Index = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

// Consecutive channels of one sample. In channels-first memory the whole batch is one sample.
struct Group {
  int64_t sample, first, channels;
};

// The channels of a problem, dealt into groups of `size`.
class Groups {
 public:
  Groups(const PoolProblem& p, int64_t size)
      : order_(p.order),
        channels_(channels_of(p)),
        size_(std::min(size, channels_)),
        per_sample_(ceil_div(channels_, size_)),
        count_(p.order == Order::kChannelsLast ? p.batch * per_sample_ : per_sample_) {}

  static int64_t channels_of(const PoolProblem& p) {
    return p.order == Order::kChannelsLast ? p.channels : p.batch * p.channels;
  }
  int64_t size() const { return size_; }
  int64_t count() const { return count_; }
  Group operator[](int64_t index) const {
    const int64_t first = index % per_sample_ * size_;
    return {index / per_sample_, first, std::min(size_, channels_ - first)};
  }
  // The group's part of a tensor whose images have the given size.
  template <class T>
  View<T> view(T* tensor, const Extents& size, const Group& group) const {
    return View<T>::dense(tensor + group.sample * channels_ * volume(size), size, channels_, order_)
        .at({}, group.first);
  }

 private:
  Order order_;
  int64_t channels_, size_, per_sample_, count_;
};

// The factor that axis `a` gives the divisor of output `o`.
inline int64_t divisor_factor(const PoolProblem& p, int a, int64_t o) {
  if (p.divisor) return a == 0 ? p.divisor : 1;
  return (p.exclude_padding ? p.window.axes[a].taps_inside(o)
                            : p.window.axes[a].taps_inside_padding(o))
      .size();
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

// plain.cpp: any problem but the backward pass of max pooling, a window at a time.
template <class T>
void pool_plainly(const PoolProblem&, const PoolData&);
// The index of the maximum of one window in the first channel of `x`.
template <class T>
int64_t find_maximum(const Window&, const View<const T>& x, const Extents& output);

// scatter.cpp: the backward pass of max pooling.
template <class T>
void scatter_gradients(const PoolProblem&, const PoolData&);

}  // namespace pyconv::cpu::PYCONV_ISA
