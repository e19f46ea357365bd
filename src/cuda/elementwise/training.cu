// The kernels of the functors behind layers, losses and optimizers.
#include "core/elementwise/training_functors.h"
#include "cuda/elementwise/kernels.cuh"

namespace pyconv::cuda {

using namespace functors;

// These functors only ever see a few numbers.
template <class F>
concept Bookkeeping = std::same_as<F, ClippingFactor> || std::same_as<F, StepCoefficients> ||
                      std::same_as<F, CountSkippedStep> || std::same_as<F, AdjustLossScale>;

// These spend their time on exponentials, or on operands that are broadcast along the classes.
template <class F>
concept Classifying =
    std::derived_from<F, BinaryCrossEntropy> || std::derived_from<F, CrossEntropy> ||
    std::same_as<F, SoftmaxSums> || std::same_as<F, OneHot> || std::same_as<F, WeighTarget>;

template <class F>
  requires Bookkeeping<F> || std::derived_from<F, BinaryCrossEntropy> ||
               std::same_as<F, Activate> || std::same_as<F, ActivateBackward> ||
               std::same_as<F, Dropout>
inline constexpr bool kIsLong<F> = true;

struct TrainingPacks {
  template <class F, class T>
  static constexpr bool kServe = sizeof(T) < 8 && !Bookkeeping<F> && !Classifying<F>;
};

std::span<const MapReduceLauncher> training_launchers() {
  using Packs = TrainingPacks;
  static constexpr MapReduceLauncher kLaunchers[] = {
      PYCONV_TRAINING_FUNCTORS(PYCONV_MAP_REDUCE_LAUNCHER)};
  return kLaunchers;
}

}  // namespace pyconv::cuda
