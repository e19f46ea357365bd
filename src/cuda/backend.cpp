#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace pyconv {

const Backend& cuda_backend() {
  using namespace cuda;
  static constexpr const ConvAlgorithm* kAlgorithms[] = {&kStencil, &kImplicitSm90, &kImplicitSm80,
                                                         &kGemm, &kDirect};
  static constexpr auto pool = [](const PoolProblem& p, const PoolData& data, const Context& c) {
    (data.dx ? pool_backward : pool_forward)(p, data, c);
  };
  static constexpr Backend kBackend{kAlgorithms, pool, patches, sweep_scratch_size, sweep, enter};
  return kBackend;
}

}  // namespace pyconv
