#include "cpu/conv/costs.h"

#include <numeric>

#include "cpu/conv/passes.h"
#include "cpu/conv/prices.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

double cost_of(Method method, const ConvProblem& p) {
  const Work work = work_of(method, p);
  // A small gain is not worth Winograd's larger rounding error. And the prices are of one thread,
  // while scatter loses more than the others when several share the memory.
  const double handicap = method == Method::kWinograd  ? 1.05
                          : method == Method::kScatter ? 1.15
                                                       : 1;
  return handicap * std::inner_product(work.begin(), work.end(), kPrices.begin(), 0.0);
}

}  // namespace

const char* reluctance_by_cost(Method method, const ConvProblem& p) {
  static constexpr struct {
    Method method;
    const ConvAlgorithm* row;
    const char* reason;
  } kRivals[] = {{Method::kDepthwise, &kDepthwise, "depthwise would be quicker"},
                 {Method::kThin, &kThin, "thin would be quicker"},
                 {Method::kWinograd, &kWinograd, "winograd would be quicker"},
                 {Method::kImplicitGemm, &kImplicitGemm, "implicit_gemm would be quicker"}};
  const char* reason = nullptr;
  double least = cost_of(method, p);
  for (const auto& rival : kRivals) {
    if (rival.method <= method || rival.row->refusal(p)) continue;
    const double cost = cost_of(rival.method, p);
    // It may have other objections, such as a small tile or the limits of Winograd's guard.
    if (cost > least || (rival.row->reluctance && rival.row->reluctance(p))) continue;
    least = cost, reason = rival.reason;
  }
  return reason;
}

}  // namespace pyconv::cpu::PYCONV_ISA
