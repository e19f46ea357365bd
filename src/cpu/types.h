// The element types as the CPU stores them, and the types in which it computes.
//
// Like every header and source that is compiled for each instruction set, this one keeps to the
// namespace that PYCONV_ISA names.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/tensor/layout.h"

#ifdef __F16C__
#include <immintrin.h>
#endif

namespace pyconv::cpu::PYCONV_ISA {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// Integers are stored and computed unsigned, so that they wrap.
template <class T>
using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

template <class T>
  requires std::is_arithmetic_v<T>
PYCONV_INLINE T widen(T value) {
  return value;
}

PYCONV_INLINE float widen(BFloat16 value) {
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
}

PYCONV_INLINE float widen(Float16 value) {
#ifdef __F16C__
  return _cvtsh_ss(value.bits);
#else
  const uint32_t sign = (value.bits & 0x8000u) << 16, magnitude = value.bits & 0x7fffu;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | magnitude << 13 | 0x7f800000);
  const float size = magnitude < 0x400 ? magnitude * 0x1p-24f
                                       : std::bit_cast<float>((magnitude << 13) + (112u << 23));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(size));
#endif
}

// Rounds to nearest, ties to even.
template <class T>
PYCONV_INLINE T narrow(Wide<T> value) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    return {uint16_t((value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
#ifdef __F16C__
    return {_cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT)};
#else
    const uint32_t bits = std::bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffff;
    // Adding a half leaves a subnormal result in the low bits, already rounded.
    const uint32_t subnormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5f);
    const uint32_t normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t result = magnitude > 0x7f800000    ? 0x7e00
                            : magnitude >= 143u << 23 ? 0x7c00
                            : magnitude < 113u << 23  ? subnormal & 0x7ff
                                                      : normal;
    return {uint16_t((bits >> 16 & 0x8000) | result)};
#endif
  } else {
    return value;
  }
}

// Calls body.operator()<T>() with the storage type of a floating-point `dtype`.
template <class Body>
decltype(auto) with_float_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat64:
      return body.template operator()<double>();
    case DType::kFloat16:
      return body.template operator()<Float16>();
    case DType::kBFloat16:
      return body.template operator()<BFloat16>();
    case DType::kFloat32:
      return body.template operator()<float>();
    default:
      fail_on_type(dtype);
  }
}

// The same for any real `dtype` that has arithmetic.
template <class Body>
decltype(auto) with_type(DType dtype, Body body) {
  if (dtype == DType::kInt64) return body.template operator()<uint64_t>();
  if (dtype == DType::kInt32) return body.template operator()<uint32_t>();
  return with_float_type(dtype, body);
}

}  // namespace pyconv::cpu::PYCONV_ISA
