// Makes an architecture's kernels for the kinds of arithmetic that it takes.
#pragma once

#include "cuda/conv/implicit_gemm/sm80/fma_engine.cuh"
#include "cuda/conv/implicit_gemm/sm80/image_product.cuh"
#include "cuda/conv/implicit_gemm/sm80/mma_engine.cuh"
#include "cuda/conv/implicit_gemm/sm80/weight_product.cuh"

namespace pyconv::cuda::implicit {
// Each source that includes this is compiled for a different card, so they must share no symbol.
namespace {

template <class Engine>
void launch_tile(Grid grid, const ImageProduct& product, const Context& context) {
  launch(image_product<Engine>, grid, context, product);
}

template <class Engine>
void launch_tile(Grid grid, const WeightProduct& product, const Context& context) {
  launch(weight_product<Engine>, grid, context, product);
}

// Walks down from the widest tile to the one asked for.
template <Math kMath, int kNarrowest, int kWidth = kWidestTile, class Arguments>
void launch_width(int width, Grid grid, const Arguments& product, const Context& context) {
  constexpr bool kWeights = std::is_same_v<Arguments, WeightProduct>;
  if constexpr (kWidth > (kWeights ? kNarrowestWeightTile : kNarrowest)) {
    if (width < kWidth)
      return launch_width<kMath, kNarrowest, kWidth / 2>(width, grid, product, context);
  }
  using Tile = BlockTile<kMath, kWidth, kWeights>;
  launch_tile<std::conditional_t<kMath == Math::kFloat32, FmaEngine<Tile>, MmaEngine<Tile>>>(
      grid, product, context);
}

template <int kNarrowest, Math... kMath>
constexpr Architecture architecture() {
  const auto launch_math = [](Math math, int width, Grid grid, const auto& product,
                              const Context& context) {
    ((math == kMath ? launch_width<kMath, kNarrowest>(width, grid, product, context) : void()),
     ...);
  };
  return {kNarrowest, launch_math, launch_math};
}

}  // namespace
}  // namespace pyconv::cuda::implicit
