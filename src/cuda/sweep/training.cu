// The kernels of the formulas behind layers, losses and optimizers.
#include "core/training_formulas.h"
#include "cuda/sweep/kernels.cuh"

namespace pyconv::cuda {

using namespace formulas;

struct MaximumOfPartials : Summed<Copy> {
  static constexpr std::string_view kInputs = "w";
  static constexpr bool kTakesIntegers = false, kTakesMaximum = true;
};

void take_maximum_of_partials(DType dtype, bool packed, const Walk& walk, const Context& context) {
  launch_formula<MaximumOfPartials>(dtype, packed, walk, context);
}

std::span<const SweepKernels> training_kernels() {
  static constexpr SweepKernels kKernels[] = {PYCONV_TRAINING_FORMULAS(PYCONV_SWEEP_KERNELS)};
  return kKernels;
}

}  // namespace pyconv::cuda
