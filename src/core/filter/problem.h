// A filter over some axes of an array, as the algorithms see it. Unlike a convolution it has no
// channels, and its operands have any strides and any real types.
//
//   result[o] = reduction over the taps t of  w[t] * padded x[o * stride - before + t]
//
// A dense filter reduces over all axes at once. A separable one makes a pass along each of its axes
// in turn, and each pass pads what the one before made.
#pragma once

#include <algorithm>
#include <functional>

#include "core/plan/context.h"
#include "core/tensor/padding.h"
#include "core/tensor/window.h"

namespace pyconv {

inline constexpr int kMaxFilterAxes = 4;

// In kMax and kMin a NaN wins, and w, if there is one, only says which taps count.
enum class FilterOp : uint8_t { kCorrelate, kMean, kMax, kMin };

// An axis that is not filtered has one tap. Dilation is 1.
struct FilterAxis : Axis {
  PaddingMode mode;
  // The padded x is read as if `upsampling` - 1 zeros followed each element. They are no terms.
  // Only a dense correlation along one axis has a stride, or upsampling, above 1.
  int64_t upsampling = 1;
  // In elements, and of either sign. w moves by `w_stride` from tap to tap, and by `w_step` from
  // output to output: an axis that is not filtered may have a different kernel at each index.
  int64_t x_stride, y_stride, w_stride, w_step;
};

// How a result r reaches y. Filters that are sums of several terms, such as complex ones, run once
// for each term. If y holds integers, each step below is truncated and wraps, as in SciPy.
struct FilterEpilogue {
  bool negates;    // r = -r
  bool squares;    // r = r * r
  bool adds;       // r += y
  bool squares_y;  // with `adds`: r += y * y instead
  bool roots;      // r = sqrt(r)

  PYCONV_INLINE bool is_plain() const { return !(negates || squares || adds || roots); }
};

// No size is zero. The axes run from the outermost in y to the innermost, and there is at least
// one.
struct FilterProblem {
  FilterOp op;
  Device device;
  DType x_type, w_type, y_type;
  // The narrowest arithmetic that will do: float32, float64, or int64, which wraps.
  DType wide;
  int rank;
  FilterAxis axes[kMaxRank];

  // None if the filter is dense, as a correlation along one axis is unless it is in place.
  int pass_count;
  struct {
    int axis;
    int64_t first_weight;  // its offset in w
  } passes[kMaxFilterAxes];

  bool has_w;
  bool w_is_on_host;  // though the device is a GPU
  bool skips_zeros;   // a zero weight is no term, so a NaN under it does not spread
  bool is_in_place;   // y is x, so whoever writes a line must have read all of it
  double padding_value;
  FilterEpilogue epilogue;
  size_t scratch_limit;

  PYCONV_INLINE int64_t outputs() const { return product(&Axis::output); }
  PYCONV_INLINE int64_t taps() const { return product(&Axis::kernel); }
  PYCONV_INLINE bool resamples() const {
    return product(&Axis::stride) > 1 || product(&FilterAxis::upsampling) > 1;
  }

 private:
  PYCONV_INLINE int64_t product(int64_t FilterAxis::* size) const {
    int64_t all = 1;
    for (int i = 0; i < rank; ++i) all *= axes[i].*size;
    return all;
  }
};

// In a dense correlation, constant padding whose value is 0 is no term.
PYCONV_INLINE bool skips_padding(const FilterProblem& p) {
  return p.op == FilterOp::kCorrelate && p.pass_count == 0 && p.padding_value == 0;
}

// Whether the result is the same if the passes go in another order, but for rounding.
inline bool can_reorder_passes(const FilterProblem& p) {
  if (p.pass_count <= 1) return true;
  const bool has_constant = std::any_of(p.passes, p.passes + p.pass_count, [&](auto& pass) {
    return p.axes[pass.axis].mode == PaddingMode::kConstant;
  });
  if (has_constant && p.padding_value != 0 &&
      (p.op == FilterOp::kCorrelate || is_integer(p.y_type)))
    return false;
  return !is_integer(p.y_type) || (p.op >= FilterOp::kMax && p.x_type == p.y_type);
}

// Each points at the element whose indices are all zero.
struct FilterData {
  const void *x, *w;
  void* y;
};

// An algorithm that has chosen its tiles for one problem.
struct PreparedFilter {
  double cost;          // about how many nanoseconds one CPU thread, or a whole GPU, would take
  size_t scratch_size;  // within the problem's limit, if that is possible
  std::function<void(const FilterData&, const Context&)> run;
};

// A row of a back end's table. The planner takes the cheapest that does not refuse, or runs the
// passes of a separable filter in several steps if that is cheaper still. The last row takes every
// problem that has at most one pass, with no scratch.
struct FilterAlgorithm {
  const char* name;
  // Null if the algorithm can run the problem, else the reason why not.
  const char* (*refusal)(const FilterProblem&);
  PreparedFilter (*prepare)(const FilterProblem&);
  bool can_work_in_place = false;  // if not, it is never asked to
};

// What both back ends' "fft" rows say of a problem.
inline const char* fft_filter_refusal(const FilterProblem& p) {
  if (p.op != FilterOp::kCorrelate || p.pass_count > 0) return "it takes only dense correlations";
  if (p.resamples()) return "it takes no stride and no upsampling";
  return p.wide == DType::kInt64 ? "it has no 64-bit integer arithmetic" : nullptr;
}

}  // namespace pyconv
