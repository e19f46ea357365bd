// One result of a filter with at most one pass, straight from its definition. The "direct"
// algorithm of each back end is a loop over these. `Machine` is as in core/generic/element.h.
#pragma once

#include "core/conv/element.h"
#include "core/filter/epilogue.h"

namespace pyconv {

template <class Machine>
class FilterElement {
 public:
  // Of the result with this row-major index.
  PYCONV_INLINE FilterElement(const FilterProblem& p, const FilterData& data, int64_t index)
      : p_(p), data_(data) {
    PYCONV_ROLLED for (int i = p.rank - 1; i >= 0; --i) {
      const FilterAxis& axis = p.axes[i];
      const int64_t o = index % axis.output;
      index /= axis.output;
      y_ += o * axis.y_stride;
      w_ += o * axis.w_step;
      if (axis.is_identity() && axis.upsampling == 1) {
        x_ += o * axis.x_stride;
      } else {
        windows_[window_count_++] = {&axis, axis.source(o, 0)};
      }
    }
    if (p.pass_count) w_ += p.passes[0].first_weight;
  }

  // Before the epilogue.
  PYCONV_INLINE double result() const {
    if (p_.op == FilterOp::kMax || p_.op == FilterOp::kMin) return extreme();
    // Scaling each term of a mean, by a power of two, keeps their sum from overflowing.
    const double scale = p_.op == FilterOp::kMean ? std::ldexp(0.5, -ilogb(1.0 * p_.taps())) : 1;
    BlockedSum<double> sum;
    for_each_term<double>([&](double x, double w) { sum.add(x * w * scale); });
    return p_.op == FilterOp::kMean ? sum.total() / (p_.taps() * scale) : sum.total();
  }

  PYCONV_INLINE void make() const {
    if (p_.wide != DType::kInt64) return store_result<Machine>(p_, data_.y, y_, result());
    uint64_t exact = 0;
    for_each_term<int64_t>([&](uint64_t x, uint64_t w) { exact += x * w; });
    with_type(p_.y_type, [&]<class T>() {
      T* const y = static_cast<T*>(data_.y) + y_;
      if constexpr (std::is_same_v<T, Bool>) {
        *y = {exact != 0};
      } else if constexpr (Whole<T>) {
        *y = T(exact);
      }
    });
  }

 private:
  struct Window {
    const FilterAxis* axis;
    int64_t origin;  // what its first tap reads, in the upsampled x
  };

  template <class Body>
  PYCONV_INLINE static decltype(auto) with_type(DType dtype, Body body) {
    return with_filter_type<typename Machine::Float16, typename Machine::BFloat16>(dtype, body);
  }

  template <class W>
  PYCONV_INLINE static W read(DType dtype, const void* data, int64_t offset) {
    return with_type(dtype,
                     [&]<class T>() { return value_of<W>(static_cast<const T*>(data)[offset]); });
  }

  PYCONV_INLINE double extreme() const {
    const double sign = p_.op == FilterOp::kMax ? 1 : -1;
    double best = -INFINITY;
    for_each_term<double>([&](double x, double) {
      if (sign * x > best || x != x) best = sign * x;
    });
    return sign * best;
  }

  // Calls visit(x, w).
  template <class W, class Visit>
  PYCONV_INLINE void for_each_term(Visit visit) const {
    for_each_tap<kMaxFilterAxes>(x_, w_, false, [&](int64_t x, int64_t w, bool is_outside) {
      const W weight = p_.has_w ? read<W>(p_.w_type, data_.w, w) : 1;
      if (weight == 0 && p_.skips_zeros) return;
      if (is_outside && skips_padding(p_)) return;
      visit(is_outside ? W(p_.padding_value) : read<W>(p_.x_type, data_.x, x), weight);
    });
  }

  // Over the first kCount windows, it calls visit(x's offset, w's, whether x is the constant).
  template <int kCount, class Visit>
  PYCONV_INLINE void for_each_tap(int64_t x, int64_t w, bool is_outside, const Visit& visit) const {
    if constexpr (kCount == 0) {
      visit(x, w, is_outside);
    } else {
      const auto [given, origin] = kCount <= window_count_ ? windows_[kCount - 1] : Window{};
      const FilterAxis axis = given ? *given : FilterAxis{};
      const int64_t first = floor_mod(-origin, axis.upsampling);
      int64_t source = (origin + first) / axis.upsampling;
      PYCONV_ROLLED for (int64_t t = first; t < axis.kernel; t += axis.upsampling) {
        const int64_t i = padded_index(axis.mode, source++, axis.input);
        for_each_tap<kCount - 1>(x + i * axis.x_stride, w + t * axis.w_stride, is_outside || i < 0,
                                 visit);
      }
    }
  }

  const FilterProblem& p_;
  const FilterData& data_;
  int64_t x_ = 0, w_ = 0, y_ = 0;
  Window windows_[kMaxFilterAxes];  // the innermost first
  int window_count_ = 0;
};

// What both back ends' "direct" rows say of a problem.
inline const char* direct_filter_refusal(const FilterProblem& p) {
  return p.pass_count > 1 ? "it makes one pass at a time" : nullptr;
}

// For one result, in nanoseconds of a CPU thread.
inline double direct_filter_cost(const FilterProblem& p) {
  double terms = p.taps();
  for (int i = 0; i < p.rank; ++i) terms /= p.axes[i].upsampling;
  return 40 + 5 * terms;
}

}  // namespace pyconv
