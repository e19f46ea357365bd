// How warps add what they find to the records of a pair or a kernel.
#pragma once

#include "cuda/device/block.cuh"
#include "cuda/device/pack.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

// The high word of a magnitude orders it well enough, and NaN counts as the greatest.
class Peak {
 public:
  PYCONV_DEVICE explicit Peak(int high = 0) : high_(high) {}

  PYCONV_DEVICE void take(double value) { high_ = max(high_, __double2hiint(value) & INT32_MAX); }

  PYCONV_DEVICE bool is_finite() const { return high_ < 0x7ff << 20; }

  PYCONV_DEVICE void report(unsigned long long& peak, double scale = 1) const {
    Peak{over_warp(high_, [](int a, int b) { return max(a, b); })}.report_once(peak, scale);
  }

  // The least of the warp's.
  PYCONV_DEVICE Peak least() const {
    return Peak{over_warp(high_, [](int a, int b) { return min(a, b); })};
  }
  PYCONV_DEVICE bool dwarfs(Peak other) const {
    constexpr int kBits = 6;
    return high_ - other.high_ > kBits << 20;
  }

  // The same for a peak that all lanes have.
  PYCONV_DEVICE void report_once(unsigned long long& peak, double scale = 1) const {
    const unsigned long long bits =
        __double_as_longlong(high_ ? __hiloint2double(high_, ~0) * scale : 0);
    if (leads_warp()) atomicMax(&peak, bits);
  }

 private:
  int high_;
};

PYCONV_DEVICE void report_bits(uint32_t& all, uint32_t own) {
  own = over_warp(own, std::bit_or());
  if (leads_warp() && own) atomicOr(&all, own);
}

template <class T>
PYCONV_DEVICE void report_count(T& all, int own) {
  own = over_warp(own, std::plus());
  if (leads_warp() && own) atomicAdd(&all, T(own));
}

PYCONV_DEVICE void merge(Weights& all, const Weights& more) {
  all = {all.sum + more.sum, all.squares + more.squares,
         all.largest > more.largest ? all.largest : more.largest, all.kinds | more.kinds};
}

PYCONV_DEVICE void report_weights(Weights& all, const Weights& own) {
  const Weights merged{over_warp(own.sum, std::plus()), over_warp(own.squares, std::plus()),
                       over_warp(own.largest, [](uint64_t a, uint64_t b) { return a > b ? a : b; }),
                       over_warp(own.kinds, std::bit_or())};
  if (leads_warp()) all = merged;
}

}  // namespace pyconv::cuda::filter::fft
