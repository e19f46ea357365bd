// Winograd's method for all three passes (transforms.h, tiles.h, data.cpp, weights.cpp).
//
// Limits   at most 5 taps a phase. A transform spreads rounding errors over its tile, so a guard
//          (data_guard.h, weight_guard.h) hands what they would spoil to an ordinary product.
//          That also does the work if the tile is small.
// Wins     on dense data, when there are enough channels and tiles to pay for the transforms.
#include <numeric>

#include "cpu/conv/costs.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/winograd/data_guard.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

const char* refusal(const ConvProblem& p) {
  for (const Axis& a : p.window.axes) {
    if (a.stride > a.kernel) return "the stride is larger than the kernel";
    if (a.kernel > winograd::kMaxTaps * a.stride) return "the kernel is more than 5 strides long";
    if (std::gcd(a.stride, a.dilation) > 1) return "the stride and the dilation share a factor";
    if (a.dilation > a.output) return "the dilation is larger than the output";
  }
  const winograd::Tiles tiles(p);
  if (tiles.points() == 1) return "the last two axes of the kernel are no longer than the stride";
  if (std::max(p.group_channels(), p.group_filters()) * p.window.taps() > 1 << 18) {
    return "the sums are too long to stay accurate";
  }
  return nullptr;
}

// The guard of a weight gradient weighs the elements of one image that every tap meets, against all
// of the other (weight_guard.h). This is the better of the two ratios.
double core_ratio(const Window& window) {
  double of_x = 1, of_y = 1;
  for (const Axis& a : window.axes) {
    const Range<int64_t> y{a.outputs_inside(0).begin, a.outputs_inside(a.kernel - 1).end};
    const Range<int64_t> x{std::max<int64_t>(a.source(-1, a.kernel - 1) + 1, 0),
                           std::min(a.source(a.output, 0), a.input)};
    of_x *= 1.0 * x.size() / a.stride / a.output;
    of_y *= 1.0 * y.size() * a.stride / a.input;
  }
  return std::max(of_x, of_y);
}

bool fits_tile(const ConvProblem& p) {
  return tile_size(p) >=
         with_wide_type(p.dtype, []<class W>() { return winograd::kLeastTileBytes<W>; });
}

const char* reluctance(const ConvProblem& p) {
  if (!fits_tile(p)) return kTileIsTooSmall;
  if (p.pass == Pass::kBackwardWeight && !winograd::weight_scratch_size(p)) {
    return "its guard needs more scratch than workspace_mb allows";
  }
  if (p.pass == Pass::kBackwardWeight && core_ratio(p.window) < 0.45) {
    return "so much of the image is border that its guard would refuse the pass";
  }
  if (p.window.taps() > winograd::kMaxKernel) return "its guard takes at most 1024 taps";
  return reluctance_by_cost(Method::kWinograd, p);
}

size_t scratch_size(const ConvProblem& p) {
  if (!fits_tile(p)) return kImplicitGemm.scratch_size(p);
  return p.pass == Pass::kBackwardWeight ? winograd::weight_scratch_size(p)
                                         : winograd::data_scratch_size(p);
}

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  const auto pass = p.pass == Pass::kBackwardWeight ? winograd::run_weights : winograd::run_data;
  if (fits_tile(p) && pass(p, data, context)) return;
  ConvProblem again = p;
  again.scratch_limit = scratch_size(p);
  kImplicitGemm.run(again, data, context);
}

}  // namespace

const ConvAlgorithm kWinograd{.name = "winograd",
                              .refusal = refusal,
                              .reluctance = reluctance,
                              .scratch_size = scratch_size,
                              .run = run,
                              .mixes_orders = true,
                              .fuses_input = reads_x,
                              .fuses_epilogue = always,
                              .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
