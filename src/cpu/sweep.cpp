// Sweeps, an element at a time.
#include "core/training_formulas.h"
#include "cpu/kernels.h"
#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <class F, class T>
void run(const Sweep& s, void* const* data) {
  using W = Wide<T>;
  using Sum = std::conditional_t<std::is_integral_v<T>, T, double>;
  constexpr int kIn = F::kInputs.size(), kMapped = F::kMapped.size(), kSummed = F::kSummed.size();
  int64_t kept = 1, summed = 1, offsets[kMaxOperands];
  for (int a = 0; a < s.shape.rank; ++a) (s.summed[a] ? summed : kept) *= s.shape[a];
  const auto get = [&](int i, char letter) -> W {
    if (letter == 'd') return widen(static_cast<T*>(data[i])[offsets[i]]);
    if (letter == 'w') return static_cast<W*>(data[i])[offsets[i]];
    return static_cast<int64_t*>(data[i])[offsets[i]];
  };
  const auto put = [&](int i, char letter, W value) {
    if (s.accumulate >> (i - kIn) & 1) value += get(i, letter);
    if (letter == 'd') static_cast<T*>(data[i])[offsets[i]] = narrow<T>(value);
    if (letter == 'w') static_cast<W*>(data[i])[offsets[i]] = value;
  };
  W constants[kMaxConstants], in[kIn + 1], out[kMapped + kSummed];
  std::copy_n(s.constants, kMaxConstants, constants);
  for (int64_t k = 0; k < kept; ++k) {
    Sum sums[kSummed + 1] = {};
    for (int64_t r = 0; r < summed; ++r) {
      std::fill_n(offsets, kMaxOperands, 0);
      int64_t rest[2] = {k, r};
      for (int a = s.shape.rank - 1; a >= 0; --a) {
        for (int i = 0; i < kIn + kMapped + kSummed; ++i) {
          offsets[i] += rest[s.summed[a]] % s.shape[a] * s.strides[i][a];
        }
        rest[s.summed[a]] /= s.shape[a];
      }
      for (int i = 0; i < kIn; ++i) in[i] = get(i, F::kInputs[i]);
      F::apply(in, out, constants);
      for (int i = 0; i < kMapped; ++i) put(kIn + i, F::kMapped[i], out[i]);
      for (int i = 0; i < kSummed; ++i) sums[i] += out[kMapped + i];
    }
    for (int i = 0; i < kSummed; ++i) put(kIn + kMapped + i, F::kSummed[i], sums[i]);
  }
}

template <class F>
void dispatch(const Sweep& s, void* const* data) {
  if constexpr (F::kTakesIntegers) {
    with_type(s.dtype, [&]<class T>() { run<F, T>(s, data); });
  } else {
    with_float_type(s.dtype, [&]<class T>() { run<F, T>(s, data); });
  }
}

}  // namespace

size_t sweep_scratch_size(const Sweep&, size_t) { return 0; }

void sweep(const Sweep& s, void* const* operands, size_t, const Context&) {
  using namespace formulas;
#define PYCONV_ROW(name, F) dispatch<F>,
  static constexpr void (*kKernels[])(const Sweep&, void* const*) = {
      PYCONV_ARITHMETIC_FORMULAS(PYCONV_ROW) PYCONV_TRAINING_FORMULAS(PYCONV_ROW)};
  kKernels[s.formula->id](s, operands);
}

}  // namespace pyconv::cpu::PYCONV_ISA
