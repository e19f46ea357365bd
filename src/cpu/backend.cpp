#include "core/conv/problem.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {

const Backend& backend() {
  static constexpr const ConvAlgorithm* kAlgorithms[] = {
      &kAmx, &kFft, &kScatter, &kDot, &kDepthwise, &kThin, &kWinograd, &kImplicitGemm, &kDirect};
  static constexpr const FilterAlgorithm* kFilters[] = {
      &kTiledFilter, &kPolyphaseFilter, &kFftFilter, &kAsFloatFilter, &kDirectFilter};
  static const Backend kBackend{kAlgorithms, pool_algorithms(),
                                patches,     map_reduce_scratch_size,
                                map_reduce,  enter,
                                generic,     convert,
                                nullptr,     &kNorm,
                                kFilters};
  return kBackend;
}

}  // namespace pyconv::cpu::PYCONV_ISA
