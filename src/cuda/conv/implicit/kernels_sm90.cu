// The kernels for Hopper, whose wgmma has no float64.
#include "cuda/conv/implicit/architecture.cuh"
#include "cuda/conv/implicit/mma_engine.cuh"
#include "cuda/conv/implicit/wgmma_engine.cuh"

namespace pyconv::cuda::implicit {

template <class Tile>
struct HopperEngine
    : std::conditional_t<Tile::kMath == Math::kFloat64, MmaEngine<Tile>, WgmmaEngine<Tile>> {};

const Architecture kSm90 = architecture<HopperEngine, 16, 128>();

}  // namespace pyconv::cuda::implicit
