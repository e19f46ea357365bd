#include "core/conv/problem.h"
#include "cuda/filter/algorithms.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace pyconv {

const Backend& cuda_backend() {
  using namespace cuda;
  static constexpr const ConvAlgorithm* kAlgorithms[] = {
      &kFft,     &kBanded, &kDiagonal,     &kChannelwise,  &kSignal, &kHalo,
      &kStencil, &kThin,   &kImplicitSm90, &kImplicitSm80, &kGemm,   &kDirect};
  static constexpr const FilterAlgorithm* kFilters[] = {
      &kMarchingFilter, &kTiledFilter,     &kBandsFilter, &kScansFilter,
      &kFftFilter,      &kPolyphaseFilter, &kDirectFilter};
  static const Backend kBackend{kAlgorithms, pool_algorithms(),
                                patches,     map_reduce_scratch_size,
                                map_reduce,  enter,
                                generic,     convert,
                                &kPad,       &kNorm,
                                kFilters};
  return kBackend;
}

}  // namespace pyconv
