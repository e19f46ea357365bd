#include "cuda/conv/implicit_gemm/work.h"

#include <algorithm>
#include <bit>

#include "cuda/conv/implicit_gemm/sm80/arguments.h"

namespace pyconv::cuda::implicit {
namespace {

// Multiply-adds in a cycle. Later cards reach their peak only with their own instructions.
double portable_rate(const Family& family, const Product& p) {
  if (p.math == Math::kFloat32) return float32_rate(p.device);
  if (p.math == Math::kFloat64)
    return float64_rate(p.device) * (&family == &kSm80 && p.device.architecture >= 90 ? 1 : 1.5);
  return std::min(float16_rate(p.device), 1280.0) /
         (p.math == Math::k3xTf32 ? 6 : element_size(p.math) / 2);
}

}  // namespace

double count_portable_kernel(Work& work, const Family& family, const Product& p, int splits,
                             double times) {
  constexpr double kStepLatency = 400;
  const bool weights = p.pass == Pass::kBackwardWeight;
  const int depth = kRowBytes / element_size(p.math);
  const int width = std::clamp<int>(std::bit_ceil(unsigned(p.columns)),
                                    weights ? kNarrowestWeightTile : 16, kWidestTile);
  const double phases = p.phases().volume(), taps = p.window.taps() / phases;
  const double blocks = phases * p.groups * ceil_div(weights ? p.patch() : p.rows(), kTileRows) *
                        ceil_div(p.columns, width) * splits / p.device.multiprocessors;
  const double steps = weights    ? ceil_div(p.rows(), int64_t{splits} * depth)
                       : taps < 1 ? taps * ceil_div(p.channels, depth)
                                  : std::ceil(taps * p.channels / depth);
  const double step_cycles = kTileRows * width * depth / portable_rate(family, p);
  work[weights ? kPortableWeightSteps : kPortableSteps] = times * blocks * steps;
  work[kPortableNarrowSteps] = p.channels % depth ? times * blocks * steps : 0;
  work[kPortableTiles] = times * blocks;
  // Three blocks on a multiprocessor hide each other's latency.
  const double most_steps = weights ? steps : ceil_div(p.most_taps() * p.channels, depth);
  const double busy_blocks = blocks * steps / most_steps;
  work[kPortableChain] =
      times * most_steps * (step_cycles + kStepLatency) * std::max(1 - busy_blocks / 3, 0.0);
  return times * blocks * steps * step_cycles;
}

void count_stray_results(Work& work, const ConvProblem& p, const Lowering& lowering,
                         const Product& product, int step) {
  const SpaceToDepth columns = lowering.columns(p);
  const bool is_last = columns.channels_last, has_groups = is_last && product.groups > 1;
  if (is_last && !product.is_ragged) return;
  const double size = size_of(p.dtype), run = is_last ? columns.channels * size : size;
  const double pitch = step * run * (is_last ? product.groups : 1);
  const double bytes = p.pass == Pass::kBackwardData ? x_bytes(p) : y_bytes(p);
  const bool has_gaps = pitch > run && (!is_last || has_groups || product.by_phases());
  if (is_last || has_gaps) work[kSingleResults] = share(p, bytes / size);
  const bool is_far = product.by_phases() && pitch >= 16 && bytes > 16 << 20;
  if (has_gaps)
    work[has_groups ? kScatteredGroups
         : is_far   ? kScatteredFar
                    : kScattered] = traffic(p, bytes / run * std::min(pitch, 64.0));
}

}  // namespace pyconv::cuda::implicit
