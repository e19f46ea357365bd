#include "cpu/conv/costs.h"

#include <algorithm>
#include <numeric>

#include "cpu/conv/passes.h"
#include "cpu/conv/prices.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

double cost_of(Method method, const ConvProblem& p) {
  const Work work = work_of(method, p);
  // A small gain is not worth Winograd's larger rounding error. And the prices are of one thread,
  // while scatter loses more than the others when several share the memory.
  const double handicap = method == Method::kWinograd  ? 1.05
                          : method == Method::kScatter ? 1.15
                                                       : 1;
  return handicap * std::inner_product(work.begin(), work.end(), kPrices.begin(), 0.0);
}

namespace {

constexpr struct Rival {
  Method method;
  const ConvAlgorithm* row;
  const char* reason;
} kRivals[] = {{Method::kScatter, &kScatter, "scatter would be quicker"},
               {Method::kDot, &kDot, "dot would be quicker"},
               {Method::kDepthwise, &kDepthwise, "depthwise would be quicker"},
               {Method::kThin, &kThin, "thin would be quicker"},
               {Method::kWinograd, &kWinograd, "winograd would be quicker"},
               {Method::kImplicitGemm, &kImplicitGemm, "implicit_gemm would be quicker"}};

// A row is willing only if no later one is quicker, so the first that is willing is the quickest.
// It may have other objections too, such as a small tile or the limits of Winograd's guard.
bool is_willing(const Rival& rival, const ConvProblem& p) {
  return !rival.row->reluctance || !rival.row->reluctance(p);
}

}  // namespace

const char* reluctance_by_cost(Method method, const ConvProblem& p) {
  const double own = cost_of(method, p);
  for (const Rival& rival : kRivals) {
    if (rival.method <= method || rival.row->refusal(p)) continue;
    if (cost_of(rival.method, p) <= own && is_willing(rival, p)) return rival.reason;
  }
  return nullptr;
}

double least_cost(const ConvProblem& p) {
  const auto runs = [&](const Rival& rival) {
    return !rival.row->refusal(p) && is_willing(rival, p);
  };
  return cost_of(std::ranges::find_if(kRivals, runs)->method, p);
}

}  // namespace pyconv::cpu::PYCONV_ISA
