// The algorithm for groups of one channel in and one out, with vectors across the groups. Its loops
// are those of the implicit product: panels.cpp and weight_gradient.cpp.
#include "cpu/conv/costs.h"
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

const char* refusal(const ConvProblem& p) {
  const bool single = p.group_channels() == 1 && p.group_filters() == 1;
  return single ? nullptr : "each group must have one input and one output channel";
}

bool fuses_input(const ConvProblem& p) { return reads_x(p) || can_fold_across_groups(p); }

}  // namespace

const ConvAlgorithm kDepthwise{.name = "depthwise",
                               .refusal = refusal,
                               .reluctance = by_cost<Method::kDepthwise>,
                               .scratch_size = product_scratch_size<Across::kGroups>,
                               .run = run_product<Across::kGroups>,
                               .mixes_orders = true,
                               .fuses_input = fuses_input,
                               .fuses_epilogue = always,
                               .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
