// How a kernel reads x when the padding is not zeros (core/conv/input.h), as a kernel's argument.
//
// It takes padding that is at most one copy of the image deep, so that finding the element which a
// position repeats needs no division. The planner stages wider padding.
#pragma once

#include <algorithm>

#include "core/conv/problem.h"

namespace pyconv::cuda {

class PaddedAxis {
 public:
  PaddedAxis() = default;
  // Each side of the padding is a linear function of the position.
  PaddedAxis(PaddingMode mode, int length) : length_(length) {
    if (mode == PaddingMode::kConstant) return;
    const bool mirrors = mode == PaddingMode::kReflect || mode == PaddingMode::kSymmetric;
    direction_ = mirrors ? -1 : mode == PaddingMode::kCircular;
    before_ = padded_index(mode, -1, length) + direction_;
    after_ = padded_index(mode, length, length) - direction_ * length;
  }

  // The index that position i repeats. It lies outside the axis if the padding holds a constant,
  // and may if i is beyond the padding.
  PYCONV_INLINE int source(int i) const {
    return unsigned(i) < unsigned(length_) ? i : (i < 0 ? before_ : after_) + direction_ * i;
  }

  // The same, but always within the axis. It has no branch.
  PYCONV_INLINE int nearest_source(int i) const {
    const int before = before_ + direction_ * i, after = after_ + direction_ * i;
    return std::min<unsigned>(i < 0 ? before : i < length_ ? i : after, length_ - 1);
  }

  // The positions before the axis, and after it, that repeat index i.
  PYCONV_INLINE Range<int> repeats_before(int i) const {
    const Range<int> all = repeats(i, before_);
    return {all.begin, all.end < 0 ? all.end : 0};
  }
  PYCONV_INLINE Range<int> repeats_after(int i) const {
    const Range<int> all = repeats(i, after_);
    return {all.begin > length_ ? all.begin : length_, all.end};
  }

 private:
  PYCONV_INLINE Range<int> repeats(int i, int intercept) const {
    constexpr int kFar = 1 << 30;
    if (direction_ == 0) return {-kFar, i == intercept ? kFar : -kFar};
    return {(i - intercept) * direction_, (i - intercept) * direction_ + 1};
  }

  int length_, direction_ = 1, before_ = 0, after_ = 0;
};

// The `length` padded positions from `origin` that hold element i of the image: those before the
// image, the element itself and those after, each a range that may be empty.
struct Copies {
  Range<int> ranges[3];

  PYCONV_INLINE Copies(const PaddedAxis& axis, int i, int origin, int length) {
    const auto clip = [&](Range<int> range) {
      return Range<int>{std::max(range.begin - origin, 0), std::min(range.end - origin, length)};
    };
    ranges[0] = clip(axis.repeats_before(i)), ranges[1] = clip({i, i + 1}),
    ranges[2] = clip(axis.repeats_after(i));
  }
  PYCONV_INLINE int count() const { return ranges[0].size() + ranges[1].size() + ranges[2].size(); }
  PYCONV_INLINE int operator[](int k) const {
    const int first = ranges[0].size(), second = first + ranges[1].size();
    return k < first    ? ranges[0].begin + k
           : k < second ? ranges[1].begin
                        : ranges[2].begin + k - second;
  }
};

struct InputArguments {
  bool is_zeros;
  PaddedAxis d, h, w;
  double value;  // of positions whose source lies outside

  InputArguments() = default;
  InputArguments(const Padding& padding, const Window& window)
      : is_zeros(padding.is_zeros()),
        d(padding.mode, window.depth().input),
        h(padding.mode, window.height().input),
        w(padding.mode, window.width().input),
        value(padding.value) {}
};

// Whether PaddedAxis can take padding of this width.
inline bool is_shallow(PaddingMode mode, int64_t width, int64_t length) {
  return mode == PaddingMode::kConstant || mode == PaddingMode::kReplicate || width < length;
}

// ConvAlgorithm::fuses_input, for an algorithm whose kernels take InputArguments.
inline bool fuses_shallow_padding(const ConvProblem& p) {
  return p.pass != Pass::kBackwardData && std::ranges::all_of(p.window.axes, [&](const Axis& a) {
           const int64_t after = a.source(a.output - 1, a.kernel - 1) + 1 - a.input;
           return is_shallow(p.input.padding.mode, std::max(a.before, after), a.input);
         });
}

}  // namespace pyconv::cuda
