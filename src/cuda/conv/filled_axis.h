// An axis of windows whose padding may repeat the image's pixels, as a kernel's argument. The
// padding must be shallow (load.h).
#pragma once

#include "core/tensor/repeats.h"
#include "cuda/conv/load.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

// If the padding repeats no pixel, `source` gives the nearest.
struct FilledAxis : PaddedAxis {
  bool repeats, wraps;
  Range<int> padded;      // the positions that windows read
  Range<int> inner;       // the pixels that the padding does not repeat
  int leading, trailing;  // how many windows reach past each end

  FilledAxis() = default;
  FilledAxis(PaddingMode mode, const Axis& a)
      : repeats(mode != PaddingMode::kConstant && a.before + padding_after(a) > 0),
        wraps(repeats && mode == PaddingMode::kCircular),
        padded{int(-a.before), int(a.input + padding_after(a))},
        leading(repeats ? a.outputs_inside(0).begin : 0),
        trailing(repeats ? a.output - a.outputs_inside(a.kernel - 1).end : 0) {
    static_cast<PaddedAxis&>(*this) = {repeats ? mode : PaddingMode::kReplicate, int(a.input)};
    const auto repeated = [&](int64_t width) -> int {
      if (!repeats || width == 0) return 0;
      return mode == PaddingMode::kReplicate ? 1 : width + (mode == PaddingMode::kReflect);
    };
    const int64_t before = a.before, after = padding_after(a);
    inner = {repeated(wraps ? after : before), int(a.input) - repeated(wraps ? before : after)};
  }

  PYCONV_INLINE bool is_inner(int i) const { return i >= inner.begin && i < inner.end; }

  // Steps through the positions that hold pixel i: from i itself, to those before the axis, and
  // then to those after it. False if `position` was the last.
  PYCONV_INLINE bool next_copy(int i, int& position) const {
    if (!repeats || is_inner(i)) return false;
    const Range<int> before = repeats_before(i), after = repeats_after(i);
    if (position <= i) {
      position = position == i ? std::max(before.begin, padded.begin) : position + 1;
      if (position < before.end) return true;
      position = after.begin - 1;
    }
    return ++position < std::min(after.end, padded.end);
  }

  // The windows that may read any of the `count` pixels from i, themselves or in the padding. The
  // range goes round the ends of a circular axis, but holds no window twice.
  PYCONV_INLINE Range<int> readers(const FastAxis<int>& axis, int i, int count = 1) const {
    Range<int> r = axis.outputs_covering(i, count);
    if (!repeats) return r;
    if (i < inner.begin) r = {wraps ? -trailing : 0, std::max(r.end, wraps ? 0 : leading)};
    if (i + count > inner.end) {
      r = {std::min(r.begin, axis.output - (wraps ? 0 : trailing)),
           axis.output + (wraps ? leading : 0)};
    }
    return r.size() > axis.output ? Range<int>{0, axis.output} : r;
  }
};

// An index that is less than one turn outside a circular axis.
PYCONV_INLINE int wrapped(int i, int length) {
  return i < 0 ? i + length : i < length ? i : i - length;
}

}  // namespace pyconv::cuda
