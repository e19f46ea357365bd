// The types that filters store, and how a result becomes one.
#pragma once

#include "core/elementwise/conversion.h"
#include "core/filter/problem.h"

namespace pyconv {

struct Bool {
  uint8_t byte;
};

PYCONV_INLINE float widen(Bool value) { return value.byte != 0; }

template <class T>
concept Whole = std::is_integral_v<T> || std::is_same_v<T, Bool>;

// with_storage_type, for every real type.
template <class Float16, class BFloat16, class Body>
PYCONV_INLINE decltype(auto) with_filter_type(DType dtype, Body body) {
  if (dtype == DType::kUInt64) return body.template operator()<uint64_t>();
  if (dtype == DType::kBool) return body.template operator()<Bool>();
  return with_storage_type<Float16, BFloat16>(dtype, body);
}

template <class W, class T>
PYCONV_INLINE W value_of(T stored) {
  if constexpr (std::is_arithmetic_v<T>) {
    return W(stored);
  } else {
    return W(widen(stored));
  }
}

// Weights that are rounded to float32 may sum to just under 1, and truncation would then darken a
// flat image. So such results grow by this factor first. It changes no exact result that has fewer
// than 20 significant bits.
PYCONV_INLINE float nudge_of(const FilterProblem& p) {
  const bool is_needed = p.op == FilterOp::kCorrelate && p.wide == DType::kFloat32;
  return is_needed && is_integer(p.y_type) ? 1 + 0x1p-20f : 1;
}

// Drops the fraction, and wraps. NaN gives 0, and what is beyond W's own integers saturates.
template <Whole T, class W>
PYCONV_INLINE T truncated(W value) {
  if constexpr (std::is_same_v<T, Bool>) {
    return {uint8_t((value >= 1) | (value <= -1))};
  } else {
#ifdef __CUDA_ARCH__
    if constexpr (sizeof(W) == 4) return T(__float2int_rz(value));  // which does all of that
#endif
    using Integer = std::conditional_t<sizeof(W) == 4, int32_t, int64_t>;
    constexpr W kLimit = -W(std::numeric_limits<Integer>::min());
    if constexpr (std::is_same_v<T, uint64_t>) {
      if (value >= kLimit) return value < 0x1p64 ? T(value) : ~T{0};
    }
    const Integer inside = Integer(std::abs(value) < kLimit ? value : W(0));
    const Integer above = value >= kLimit ? std::numeric_limits<Integer>::max() : inside;
    return T(value <= -kLimit ? std::numeric_limits<Integer>::min() : above);
  }
}

// What is left of a value that passes through a T, if that is an integer.
template <class T, class W>
PYCONV_INLINE W through(W value) {
  if constexpr (std::is_same_v<T, uint64_t>) {
    return std::trunc(value);  // W could not hold a negative number that had wrapped
  } else if constexpr (Whole<T>) {
    return value_of<W>(truncated<T>(value));
  } else {
    return value;
  }
}

// The value to store in y, which holds a T.
template <class T>
PYCONV_INLINE double finished(const FilterEpilogue& e, double result, const T* y) {
  result = through<T>(e.negates ? -result : result);
  if (e.squares) result = through<T>(result * result);
  if (e.adds) {
    const double old = value_of<double>(*y);
    result = through<T>(result + (e.squares_y ? old * old : old));
  }
  return e.roots ? std::sqrt(result) : result;
}

// Takes one result through the epilogue, into y[offset].
template <class Machine>
PYCONV_INLINE void store_result(const FilterProblem& p, void* y, int64_t offset, double result) {
  result *= nudge_of(p);
  with_filter_type<typename Machine::Float16, typename Machine::BFloat16>(p.y_type, [&]<class T>() {
    T* const target = static_cast<T*>(y) + offset;
    const double value = finished(p.epilogue, result, target);
    if constexpr (Whole<T>) {
      *target = truncated<T>(value);
    } else {
      *target = Machine::template rounded<T>(value);
    }
  });
}

}  // namespace pyconv
