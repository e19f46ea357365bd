// The kernels of the formulas behind layers, losses and optimizers.
#include "core/training_formulas.h"
#include "cuda/sweep/kernels.cuh"

namespace pyconv::cuda {

using namespace formulas;

std::span<const SweepLauncher> training_launchers() {
  static constexpr SweepLauncher kLaunchers[] = {PYCONV_TRAINING_FORMULAS(PYCONV_SWEEP_LAUNCHER)};
  return kLaunchers;
}

}  // namespace pyconv::cuda
