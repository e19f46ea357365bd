// Tensor cores multiply pixels by zeros that are no weights: those of a reshaped layer, or beside a
// diagonal. If a pixel is not finite, a kernel multiplies its tile twice more:
//
//   marking   each pixel becomes a mark if it is not finite, and each weight if it is a real one.
//             The products then tell which sums have such a pixel as a term.
//   cleaning  those pixels become zeros, which gives all the other sums.
#pragma once

#include "cuda/device/long_sum.cuh"

namespace pyconv::cuda {

enum class Attempt { kPlain, kMarking, kCleaning };

// Rewrites a word of one number of type T, or two.
template <class T>
class Marks {
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr uint32_t kOnes = sizeof(T) == 2 ? 0x10001 : 1, kSigns = kOnes << (kBits - 1);
  static constexpr uint32_t kInfinity = kOnes * (sizeof(T) == 4               ? 0x7f800000
                                                 : std::is_same_v<T, Float16> ? 0x7c00
                                                                              : 0x7f80);

 public:
  // A weight's mark is 2. A NaN's is 4 or more, and an infinity's 2^-14 or less, so that a whole
  // patch of those adds up to less than this.
  static constexpr float kOneNan = 8;
  static constexpr uint32_t kWeight = kSigns >> 1;

  PYCONV_DEVICE static uint32_t of_weight(uint32_t word) {
    return (exceeds(word, 0) | word & kSigns) >> 1;
  }
  PYCONV_DEVICE static uint32_t of_pixel(uint32_t word) {
    return exceeds(word, kInfinity) >> 1 | exceeds(word, kInfinity - kOnes) >> 5;
  }
  PYCONV_DEVICE static uint32_t cleaned(uint32_t word) {
    const uint32_t signs = exceeds(word, kInfinity - kOnes);
    return word & ~(signs | (signs - (signs >> (kBits - 1))));
  }

 private:
  // The sign bit of each number whose magnitude has greater bits than `limit`.
  PYCONV_DEVICE static uint32_t exceeds(uint32_t word, uint32_t limit) {
    return ((word & ~kSigns) + (~kSigns - limit)) & kSigns;
  }
};

// What marking found out about a thread's sums. It waits in local memory.
template <class T, int kCount>
class MarkedSums {
  static constexpr int kWords = (kCount + 31) / 32;

 public:
  PYCONV_DEVICE void take(const float (&marks)[kCount]) {
    uint32_t has_infinity = 0;
#pragma unroll
    for (int first = 0; first < kCount; first += 32) {
      uint32_t bits = 0;
#pragma unroll
      for (int i = 0; i < 32 && first + i < kCount; ++i) {
        const float mark = marks[first + i];
        bits |= uint32_t{mark > 0} << i;
        has_infinity |= mark > 0 && mark < Marks<T>::kOneNan;
      }
      words_[first / 32] = bits;
    }
    words_[kWords] = has_infinity;
  }

  // Makes the marked sums NaN. Returns whether some of them should be infinities instead.
  PYCONV_DEVICE bool spoil(float (&sums)[kCount]) {
#pragma unroll
    for (int first = 0; first < kCount; first += 32) {
      const uint32_t bits = words_[first / 32];
#pragma unroll
      for (int i = 0; i < 32 && first + i < kCount; ++i) {
        if (bits >> i & 1) sums[first + i] = NAN;
      }
    }
    return words_[kWords];
  }

 private:
  TotalsMemory<uint32_t, uint32_t[kWords + 1]> words_;
};

}  // namespace pyconv::cuda
