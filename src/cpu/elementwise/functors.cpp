#include "cpu/elementwise/functors.h"

#include "core/elementwise/training_functors.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Memory is fetched this far ahead, which also keeps it busy between one block and the next.
constexpr int64_t kAheadBytes = 2048, kLineBytes = 64;

template <class F, class W>
void loop(W* const* operands, int64_t length, const double* constants, bool adding,
          bool streaming) {
  constexpr int kInputs = F::kInputs.size(), kMapped = F::kMapped.size();
  constexpr int kResults = kMapped + F::kSummed.size();
  W* data[kInputs + kResults];
  for (int i = 0; i < kInputs + kResults; ++i) data[i] = operands[i];
  Vector<W> splatted[kMaxConstants];
  for (int i = 0; i < kMaxConstants; ++i) splatted[i] = splat(W(constants[i]));

  constexpr int64_t kLine = kLineBytes / sizeof(W), kAhead = kAheadBytes / sizeof(W);
  for (int64_t at = 0; at < length; at += kLanes<W>) {
    for (int i = 0; (kLanes<W> == kLine || at % kLine == 0) && i < kInputs + kMapped; ++i) {
      if (i < kInputs || !streaming) __builtin_prefetch(data[i] + at + kAhead);
    }
    Vector<W> in[kInputs + 1], out[kResults];
    for (int i = 0; i < kInputs; ++i) in[i] = load(data[i] + at);
    F::apply(in, out, splatted);
    for (int i = 0; i < kResults; ++i) {
      W* result = data[kInputs + i] + at;
      store(result, i >= kMapped && adding ? load(result) + out[i] : out[i],
            i < kMapped && streaming);
    }
  }
}

template <class F, class W>
constexpr FunctorLoop<W> loop_if_defined() {
  if constexpr (F::kTakesIntegers || std::is_floating_point_v<W>) return loop<F, W>;
  return nullptr;
}

}  // namespace

template <class W>
FunctorLoop<W> loop_of(const Functor& functor) {
  using namespace functors;
#define PYCONV_ROW(name, F) loop_if_defined<F, W>(),
  static constexpr FunctorLoop<W> kLoops[] = {PYCONV_ARITHMETIC_FUNCTORS(PYCONV_ROW)
                                                  PYCONV_TRAINING_FUNCTORS(PYCONV_ROW)};
  return kLoops[functor.id];
}

template FunctorLoop<double> loop_of(const Functor&);
template FunctorLoop<float> loop_of(const Functor&);
template FunctorLoop<uint64_t> loop_of(const Functor&);
template FunctorLoop<uint32_t> loop_of(const Functor&);

}  // namespace pyconv::cpu::PYCONV_ISA
