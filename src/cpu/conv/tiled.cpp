// The three algorithms that multiply a padded tile directly. They differ in what fills a vector.
#include <algorithm>

#include "cpu/conv/passes.h"
#include "cpu/kernels.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <Across kAcross>
size_t scratch_size(const ConvProblem& p) {
  if (p.pass == Pass::kBackwardWeight) return weight_scratch_size(p, kAcross);
  return kAcross == Across::kWidth ? 0 : panel_scratch_size(p, kAcross);
}

template <Across kAcross>
void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  if (p.pass == Pass::kBackwardWeight) return run_weight_gradient(p, data, context, kAcross);
  if (kAcross == Across::kWidth) return run_lines(p, data);
  run_panels(p, data, context, kAcross);
}

int64_t lanes(const ConvProblem& p) {
  return p.dtype == DType::kFloat64 ? kLanes<double> : kLanes<float>;
}

const char* depthwise_refusal(const ConvProblem& p) {
  const bool single = p.group_channels() == 1 && p.group_filters() == 1;
  return single ? nullptr : "each group must have one input and one output channel";
}

const char* depthwise_reluctance(const ConvProblem& p) {
  return 2 * p.groups > lanes(p) ? nullptr : "there are too few groups to fill a vector";
}

const char* thin_refusal(const ConvProblem& p) {
  double phases = 1;
  for (const Axis& axis : p.window.axes) phases *= axis.stride;
  const bool fits = p.pass != Pass::kBackwardData || phases <= kMaxLinePhases;
  return fits ? nullptr : "the product of the strides is above 512";
}

const char* thin_reluctance(const ConvProblem& p) {
  const bool backward = p.pass == Pass::kBackwardData;
  const int64_t made = backward ? p.group_channels() : p.group_filters();
  if (2 * made > lanes(p)) return "a group makes enough channels to fill a vector";
  if (p.pass != Pass::kBackwardWeight) {
    const int64_t line = backward ? p.window.inputs() : p.window.outputs();
    return line >= lanes(p) ? nullptr : "the image is too small to fill a vector";
  }
  // In steps of the implicit product, which takes one for each column.
  const int64_t width = p.window.width().output;
  const double steps = made * (1.25 * (width / lanes(p)) + 3 * (width % lanes(p)));
  return steps < width ? nullptr : "too much of a row is left over from whole vectors";
}

}  // namespace

const ConvAlgorithm kDepthwise{.name = "depthwise",
                               .refusal = depthwise_refusal,
                               .reluctance = depthwise_reluctance,
                               .scratch_size = scratch_size<Across::kGroups>,
                               .run = run<Across::kGroups>,
                               .mixes_orders = true};

const ConvAlgorithm kThin{.name = "thin",
                          .refusal = thin_refusal,
                          .reluctance = thin_reluctance,
                          .scratch_size = scratch_size<Across::kWidth>,
                          .run = run<Across::kWidth>,
                          .mixes_orders = true};

const ConvAlgorithm kImplicitGemm{
    .name = "implicit_gemm",
    .refusal = [](const ConvProblem&) -> const char* { return nullptr; },
    .scratch_size = scratch_size<Across::kFilters>,
    .run = run<Across::kFilters>,
    .mixes_orders = true};

}  // namespace pyconv::cpu::PYCONV_ISA
