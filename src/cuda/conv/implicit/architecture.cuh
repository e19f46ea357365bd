// Makes an architecture's kernels from its engine.
#pragma once

#include "cuda/conv/implicit/image_product.cuh"
#include "cuda/conv/implicit/weight_product.cuh"

namespace pyconv::cuda::implicit {

template <class Engine>
void launch_tile(int64_t blocks, const ImageProduct& product, const Context& context) {
  constexpr int kBytes = Engine::kStagesBytes + Reuse::kMostRows * sizeof(PatchMatrix::Part);
  launch(image_product<Engine>, {blocks, kThreads, kBytes}, context, product);
}

template <class Engine>
void launch_tile(int64_t blocks, const WeightProduct& product, const Context& context) {
  launch(weight_product<Engine>, {blocks, kThreads, Engine::kStagesBytes}, context, product);
}

// Walks down from the widest tile to the one asked for.
template <template <class> class Engine, int kNarrowest, int kWidth, class Product>
void launch_product(Math math, int width, int64_t blocks, const Product& product,
                    const Context& context) {
  constexpr bool kWeights = std::is_same_v<Product, WeightProduct>;
  if constexpr (kWidth > std::max(kNarrowest, kWeights ? kNarrowestWeightTile : 0)) {
    if (width < kWidth)
      return launch_product<Engine, kNarrowest, kWidth / 2>(math, width, blocks, product, context);
  }
  const auto try_math = [&]<Math... kMath>() {
    (
        [&] {
          if constexpr (kWidth <= widest_tile(kMath)) {
            if (math == kMath)
              launch_tile<Engine<Tile<kMath, kWidth, kWeights>>>(blocks, product, context);
          }
        }(),
        ...);
  };
  try_math.template
  operator()<Math::kFloat64, Math::kSplit, Math::kTf32, Math::kFloat16, Math::kBFloat16>();
}

template <template <class> class Engine, int kNarrowest, int kWidest>
constexpr Architecture architecture() {
  return {{kNarrowest, kWidest},
          launch_product<Engine, kNarrowest, kWidest, ImageProduct>,
          launch_product<Engine, kNarrowest, kWidest, WeightProduct>};
}

}  // namespace pyconv::cuda::implicit
