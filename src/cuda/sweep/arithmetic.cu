// The kernels of the formulas behind the public operations.
#include "cuda/sweep/kernels.cuh"

namespace pyconv::cuda {

using namespace formulas;

struct AddPartials : Summed<Copy> {
  static constexpr std::string_view kInputs = "w";
};

void add_partials(DType dtype, bool packed, const Walk& walk, const Context& context) {
  launch_formula<AddPartials>(dtype, packed, walk, context);
}

std::span<const SweepLauncher> arithmetic_launchers() {
  static constexpr SweepLauncher kLaunchers[] = {PYCONV_ARITHMETIC_FORMULAS(PYCONV_SWEEP_LAUNCHER)};
  return kLaunchers;
}

}  // namespace pyconv::cuda
