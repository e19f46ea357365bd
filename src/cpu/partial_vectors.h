// The first few lanes of a vector, for the end of a row. No other memory is touched.
#pragma once

#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// Whether load_first and store_first are one instruction each. If not, they would bloat a kernel
// that is unrolled many times.
inline constexpr bool kHasMaskedMoves = kVectorBytes == 64;

// A mask of the first `count` lanes.
template <class T>
PYCONV_INLINE auto first_lanes(int count) {
  decltype(Vector<T>{} < 0) numbers;
  for (int i = 0; i < kLanes<T>; ++i) numbers[i] = i;
  return numbers < count;
}

// The other lanes are zero. `count` is less than kLanes<T>, and not 0.
template <class T>
PYCONV_INLINE Vector<T> load_first(const T* source, int count) {
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t{1} << count * sizeof(T)) - 1, source);
  return load(reinterpret_cast<const T*>(&bytes));
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_maskload_epi32(reinterpret_cast<const int*>(source),
                                              __m256i(first_lanes<float>(count * sizeof(T) / 4)));
  const Vector<T> values = load(reinterpret_cast<const T*>(&bytes));
  if (sizeof(T) > 2) return values;
  return first_lanes<T>(count) & ~first_lanes<T>(count - 1) ? splat(widen(source[count - 1]))
                                                            : values;
#else
  T elements[kLanes<T>] = {};
  for (int i = 0; i < count; ++i) elements[i] = source[i];
  return load(elements);
#endif
}

template <class T>
PYCONV_INLINE void store_first(T* target, Vector<T> values, int count) {
  T elements[kLanes<T>];
  store(elements, values);
#if defined(__AVX512F__)
  __m512i bytes{};
  std::memcpy(&bytes, elements, sizeof elements);
  _mm512_mask_storeu_epi8(target, (uint64_t{1} << count * sizeof(T)) - 1, bytes);
#else
  // AVX2's masked store is slow on AMD's processors.
#pragma GCC unroll 3
  for (int piece = kLanes<T> / 2; piece > 0; piece /= 2) {
    const int done = count & -2 * piece;
    if (count & piece) std::memcpy(target + done, elements + done, piece * sizeof(T));
  }
#endif
}

// Whether it pays to fetch lines beforehand, where store_first would miss them in no order.
inline bool is_store_first_slow_to_miss() {
#if defined(__AVX512F__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace pyconv::cpu::PYCONV_ISA
