// Vectors of the widest size that the instruction set has, on the compiler's vector extensions.
#pragma once

#include <cstring>

#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__aarch64__)
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#endif

// Whether this instruction set is compiled for size, and so should unroll little.
#ifdef PYCONV_SMALL
inline constexpr bool kIsSmallBuild = true;
#else
inline constexpr bool kIsSmallBuild = false;
#endif

// How many elements of type T a vector holds once they are widened.
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(Wide<T>);

template <class T, int kCount>
using Lanes [[gnu::vector_size(kCount * sizeof(T))]] = T;

template <class T>
using Vector = Lanes<Wide<T>, kLanes<T>>;

template <class W>
PYCONV_INLINE Vector<W> splat(W value) {
  return value - Vector<W>{};
}

template <class V>
PYCONV_INLINE auto sum_of_lanes(V values) {
  using W = std::remove_cvref_t<decltype(values[0])>;
  constexpr int kHalf = sizeof values / sizeof(W) / 2;
  if constexpr (kHalf == 1) {
    return values[0] + values[1];
  } else {
    Lanes<W, kHalf> halves[2];
    std::memcpy(halves, &values, sizeof values);
    return sum_of_lanes(halves[0] + halves[1]);
  }
}

#ifndef __AVX2__
// With no instruction for them, conversions of float16 are too long to inline.
[[gnu::noinline]] inline Vector<float> widen_lanes(Lanes<uint16_t, kLanes<float>> bits) {
  using Words = Lanes<int32_t, kLanes<float>>;
  const Words words = __builtin_convertvector(bits, Words), magnitude = words & 0x7fff;
  const Words small = Words(__builtin_convertvector(magnitude, Vector<float>) * 0x1p-24f);
  const Words large = (magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23);
  return Vector<float>((magnitude < 0x400 ? small : large) | (words ^ magnitude) << 16);
}

[[gnu::noinline]] inline Lanes<uint16_t, kLanes<float>> narrow_lanes(Vector<float> values) {
  Lanes<uint16_t, kLanes<float>> bits{};
  for (int i = 0; i < kLanes<float>; ++i) bits[i] = narrow<Float16>(values[i]).bits;
  return bits;
}
#endif

// Loads and widens kLanes<T> elements from any address.
template <class T>
PYCONV_INLINE Vector<T> load(const T* source) {
  if constexpr (std::is_arithmetic_v<T>) {
    Vector<T> values;
    std::memcpy(&values, source, sizeof values);
    return values;
  } else {
    Lanes<uint16_t, kLanes<T>> bits;
    std::memcpy(&bits, source, sizeof bits);
#if defined(__AVX512F__)
    if constexpr (std::is_same_v<T, Float16>) return _mm512_maskz_cvtph_ps(-1, __m256i(bits));
    return Vector<T>(Lanes<uint32_t, 16>(_mm512_maskz_cvtepu16_epi32(-1, __m256i(bits))) << 16);
#elif defined(__AVX2__)
    if constexpr (std::is_same_v<T, Float16>) return _mm256_cvtph_ps(__m128i(bits));
    return Vector<T>(_mm256_slli_epi32(_mm256_cvtepu16_epi32(__m128i(bits)), 16));
#else
    if constexpr (std::is_same_v<T, Float16>) return widen_lanes(bits);
    return Vector<T>(__builtin_convertvector(bits, Lanes<uint32_t, kLanes<T>>) << 16);
#endif
  }
}

// Narrows and stores kLanes<T> elements at any address.
template <class T>
PYCONV_INLINE void store(T* target, Vector<T> values) {
  if constexpr (std::is_arithmetic_v<T>) {
    std::memcpy(target, &values, sizeof values);
  } else {
    using Words = Lanes<uint32_t, kLanes<T>>;
    Lanes<uint16_t, kLanes<T>> bits;
    if constexpr (std::is_same_v<T, BFloat16>) {
      const Words words = Words(values);
      const Words rounded =
          values != values ? words | 0x400000 : words + 0x7fff + (words >> 16 & 1);
      bits = __builtin_convertvector(rounded >> 16, decltype(bits));
    } else {
#if defined(__AVX512F__)
      bits = decltype(bits)(_mm512_maskz_cvtps_ph(-1, values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
      bits = decltype(bits)(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#else
      bits = narrow_lanes(values);
#endif
    }
    std::memcpy(target, &bits, sizeof bits);
  }
}

// A result of this size would not stay in the cache, so it is better written past it.
inline constexpr int64_t kStreamBytes = 16 << 20;

PYCONV_INLINE bool starts_line(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 64 == 0;
}

// Like `store`, but if `streaming` it does not read the cache lines that it overwrites. Those must
// then be written whole, and `end_streaming` must follow.
template <class W>
PYCONV_INLINE void store(W* target, Vector<W> values, [[maybe_unused]] bool streaming) {
#if defined(__AVX512F__)
  if (streaming) return _mm512_stream_si512(reinterpret_cast<__m512i*>(target), __m512i(values));
#elif defined(__AVX2__)
  if (streaming) return _mm256_stream_si256(reinterpret_cast<__m256i*>(target), __m256i(values));
#endif
  store(target, values);
}

PYCONV_INLINE void end_streaming() {
#ifdef __AVX2__
  _mm_sfence();
#endif
}

}  // namespace pyconv::cpu::PYCONV_ISA
