// Makes an architecture's kernels from its engine.
#pragma once

#include "cuda/conv/implicit/image_product.cuh"
#include "cuda/conv/implicit/weight_product.cuh"

namespace pyconv::cuda::implicit {

template <template <class> class Engine, int kNarrowest, int kWidest, class Product>
void launch_product(Math math, int tile_width, int64_t blocks, const Product& product,
                    const Context& context) {
  constexpr bool kWeights = std::is_same_v<Product, WeightProduct>;
  with_tile<kWeights ? kNarrowestWeightTile : kNarrowest, kWidest>(
      math, tile_width, [&]<Math kMath, int kWidth>() {
        using E = Engine<Tile<kMath, kWidth, kWeights>>;
        const Grid grid{blocks, kThreads, kStages * E::kStageBytes};
        if constexpr (kWeights) {
          launch(weight_product<E>, grid, context, product);
        } else {
          launch(image_product<E>, grid, context, product);
        }
      });
}

template <template <class> class Engine, int kNarrowest, int kWidest>
constexpr Architecture architecture() {
  return {{kNarrowest, kWidest},
          launch_product<Engine, kNarrowest, kWidest, ImageProduct>,
          launch_product<Engine, kNarrowest, kWidest, WeightProduct>};
}

}  // namespace pyconv::cuda::implicit
