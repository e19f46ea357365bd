// Copies between any two real types. Functors have one type each, and so cannot do this.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/tensor/layout.h"
#include "core/tensor/storage.h"

namespace pyconv {

// The axes run from the outermost in the target to the innermost. There is at least one, and none
// is empty.
struct Conversion {
  struct Side {
    DType dtype;
    Storage storage;
    void* data;
    int64_t strides[kMaxRank];
  };

  int rank;
  int64_t sizes[kMaxRank];
  Side source, target;
  double value;  // of every element, if the source's data is null
};

// Calls body.operator()<T>() with the storage type of a real `dtype`, in host or device code.
// It leaves out those that only filters take.
template <class Float16, class BFloat16, class Body>
PYCONV_INLINE decltype(auto) with_storage_type(DType dtype, Body body) {
  // clang-format off
  switch (dtype) {
    case DType::kFloat64: return body.template operator()<double>();
    case DType::kFloat32: return body.template operator()<float>();
    case DType::kFloat16: return body.template operator()<Float16>();
    case DType::kBFloat16: return body.template operator()<BFloat16>();
    case DType::kInt64: return body.template operator()<int64_t>();
    case DType::kInt32: return body.template operator()<int32_t>();
    case DType::kInt16: return body.template operator()<int16_t>();
    case DType::kInt8: return body.template operator()<int8_t>();
    case DType::kUInt32: return body.template operator()<uint32_t>();
    case DType::kUInt16: return body.template operator()<uint16_t>();
    case DType::kUInt8: return body.template operator()<uint8_t>();
    default: break;
  }
    // clang-format on
#ifdef __CUDA_ARCH__
  __trap();
  __builtin_unreachable();
#else
  fail_on_type(dtype);
#endif
}

// `widen(T)` must be visible by argument-dependent lookup for 16-bit types.
template <class T>
PYCONV_INLINE double to_double(T value) {
  if constexpr (std::is_arithmetic_v<T>) {
    return value;
  } else {
    return widen(value);
  }
}

// The nearest integer of type T, with ties to even. NaN gives 0.
template <class T>
PYCONV_INLINE T saturated(double value) {
  // The highest int64 is no double; this is the double below it.
  constexpr double kHighest = sizeof(T) < 8 ? std::numeric_limits<T>::max() : 0x1p63 - 1024;
  constexpr double kLowest = std::numeric_limits<T>::min();
  value = value == value ? value : 0;
  value = value < kHighest ? value : kHighest;
  return T(std::rint(value > kLowest ? value : kLowest));
}

}  // namespace pyconv
