// A block's part of a long transform: up to 12 levels, in three stages of four.
//
// The forward transform reduces the signal, as a polynomial, modulo ever smaller factors of
// z^N - 1. Each level splits node k into nodes 2k and 2k + 1, with one twiddle for the whole node:
// exp(i pi r), where the fraction r has k's bits in reverse. The spectrum comes out in bit-reversed
// order, which a product does not mind, and the inverse retraces the steps.
#pragma once

#include "cuda/device/pack.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

using Points = Complex[kPoints];

// Real and imaginary parts take turns in it. A gap after every 16 avoids bank conflicts.
inline constexpr int kSharedBytes = kThreads * (kPoints + 1) * sizeof(double);

PYCONV_DEVICE Complex operator*(Complex a, Complex b) {
  return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
}
PYCONV_DEVICE Complex conjugate(Complex a) { return {a.re, -a.im}; }

PYCONV_DEVICE Complex twiddle_of(uint32_t node) {
  Complex twiddle;
  sincospi(__brev(node) * 0x1p-32, &twiddle.im, &twiddle.re);
  return twiddle;
}

// The twiddle of node k + m, from that of a node k whose low three bits are clear.
PYCONV_DEVICE Complex sibling(Complex twiddle, int m) {
  constexpr double kRoot = 0.70710678118654752440;
  constexpr double kCos = 0.92387953251128675613, kSin = 0.38268343236508977173;
  if (m / 2 == 1) twiddle = twiddle * Complex{kRoot, kRoot};
  if (m / 2 == 2) twiddle = twiddle * Complex{kCos, kSin};
  if (m / 2 == 3) twiddle = twiddle * Complex{kSin, kCos};
  return m % 2 ? Complex{-twiddle.im, twiddle.re} : twiddle;
}

// A block's points are numbered by the bits that it transforms, and then by as many of the signal's
// lowest bits as make 12. In stage s, a thread holds the points that differ in the s-th four bits.
class Block {
 public:
  PYCONV_DEVICE Block(const Arguments& a, const Step& step, int index)
      : roots_(a.memory.roots),
        low_level_(step.low_level),
        levels_(step.top_level - step.low_level),
        column_bits_(kBlockLevels - levels_),
        node_(index >> (low_level_ - column_bits_)),
        first_(node_ << step.top_level | (index << column_bits_ & ((1 << low_level_) - 1))) {}

  // In the signal.
  template <int kStage>
  PYCONV_DEVICE int position(int j, int thread = threadIdx.x) const {
    const auto spread = [&](int point) {
      return point >> column_bits_ << low_level_ | (point & ((1 << column_bits_) - 1));
    };
    return (first_ | spread(point<kStage>(0, thread))) + spread(point<kStage>(j, 0));
  }

  // Which block of a top step has this position, and which of its points that is.
  PYCONV_DEVICE std::pair<unsigned, unsigned> owner_of(unsigned position) const {
    return {(position & ((1 << low_level_) - 1)) >> column_bits_,
            position >> low_level_ << column_bits_ | (position & ((1 << column_bits_) - 1))};
  }

  // In stage 0, how far the j-th point lies after the first.
  PYCONV_DEVICE int step(int j) const { return position<0>(j, 0) - first_; }

  // Where a thread may keep a number for each of its points of stage 0.
  PYCONV_DEVICE static double& slot(int j) { return cell<0>(j); }

  // From stage 0's layout to kLast's, which is 1 for columns and 2 for rows.
  template <int kLast>
  PYCONV_DEVICE void forward(Points& v) const {
    stage<0, false, kLast == 2>(v);
    exchange<0, 1>(v);
    stage<1, false, kLast == 2>(v);
    if (kLast == 1 && levels_ <= 8) return;
    exchange<1, 2>(v);
    stage<2, false, kLast == 2>(v);
    if (kLast == 1) exchange<2, 1>(v);
  }

  template <int kLast>
  PYCONV_DEVICE void inverse(Points& v) const {
    if (kLast == 2 || levels_ > 8) {
      if (kLast == 1) exchange<1, 2>(v);
      stage<2, true, kLast == 2>(v);
      exchange<2, 1>(v);
    }
    stage<1, true, kLast == 2>(v);
    exchange<1, 0>(v);
    stage<0, true, kLast == 2>(v);
  }

 private:
  template <int kStage>
  PYCONV_DEVICE static int point(int j, unsigned thread) {
    constexpr int kStep = kThreads >> 4 * kStage;
    return (thread / kStep * kPoints + j) * kStep + thread % kStep;
  }

  template <int kStage>
  PYCONV_DEVICE static double& cell(int j) {
    const auto spaced = [](unsigned point) { return point + point / 16; };
    return reinterpret_cast<double*>(
        ptx::shared_memory())[spaced(point<kStage>(0, threadIdx.x)) + spaced(point<kStage>(j, 0))];
  }

  // Stages 1 and 2 trade points only within a warp.
  template <int kFrom, int kTo>
  PYCONV_DEVICE static void exchange(Points& v) {
    const auto wait = [] { kFrom == 0 || kTo == 0 ? __syncthreads() : __syncwarp(); };
    const auto trade = [&](double Complex::* part) {
      wait();
#pragma unroll
      for (int j = 0; j < kPoints; ++j) cell<kFrom>(j) = v[j].*part;
      wait();
#pragma unroll
      for (int j = 0; j < kPoints; ++j) v[j].*part = cell<kTo>(j);
    };
    trade(&Complex::re), trade(&Complex::im);
  }

  template <int kStage, bool kInverse, bool kIsRow>
  PYCONV_DEVICE void stage(Points& v) const {
    const Complex* const roots =
        roots_ + 4 * (node_ << 4 * kStage | threadIdx.x >> (8 - 4 * kStage));
    static_for<4>([&]<int kStep> {
      constexpr int kLevel = kInverse ? 3 - kStep : kStep, kHalf = kPoints / 2 >> kLevel;
      // Rows take every level. With no branch there, the twiddles can be loaded ahead.
      if (!kIsRow && kStage + kLevel > 0 && 4 * kStage + kLevel >= levels_) return;
      const Complex root = roots[kLevel];
#pragma unroll
      for (int m = 0; m < 1 << kLevel; ++m) {
        const Complex w = sibling(root, m);
#pragma unroll
        for (int i = 0; i < kHalf; ++i) {
          Complex &low = v[2 * m * kHalf + i], &high = v[(2 * m + 1) * kHalf + i];
          const Complex a = low, b = high;
          if (kInverse) {
            low = {a.re + b.re, a.im + b.im};
            high = Complex{a.re - b.re, a.im - b.im} * conjugate(w);
          } else {
            high = {fma(-b.re, w.re, fma(b.im, w.im, a.re)),
                    fma(-b.im, w.re, fma(-b.re, w.im, a.im))};
            low = {fma(2.0, a.re, -high.re), fma(2.0, a.im, -high.im)};
          }
        }
      }
    });
  }

  const Complex* roots_;  // entry 4 k + l is the twiddle of node k << l
  int low_level_, levels_, column_bits_, node_, first_;
};

}  // namespace pyconv::cuda::filter::fft
