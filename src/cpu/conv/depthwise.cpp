// The algorithm for groups of one channel in and one out, with vectors across the groups. Its loops
// are those of the implicit product: panels.cpp and weight_gradient.cpp.
#include "cpu/conv/passes.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

const char* refusal(const ConvProblem& p) {
  const bool single = p.group_channels() == 1 && p.group_filters() == 1;
  return single ? nullptr : "each group must have one input and one output channel";
}

const char* reluctance(const ConvProblem& p) {
  // A few lanes are still better than the one that the implicit product would fill.
  const bool wins = 2 * p.groups > lanes_of(p.dtype) ||
                    (p.groups > 1 && p.pass != Pass::kBackwardData && !is_willing(kThin, p));
  return wins ? nullptr : "there are too few groups to fill a vector";
}

bool fuses_input(const ConvProblem& p) { return reads_x(p) || can_fold_across_groups(p); }

}  // namespace

const ConvAlgorithm kDepthwise{.name = "depthwise",
                               .refusal = refusal,
                               .reluctance = reluctance,
                               .scratch_size = product_scratch_size<Across::kGroups>,
                               .run = run_product<Across::kGroups>,
                               .mixes_orders = true,
                               .fuses_input = fuses_input,
                               .fuses_epilogue = always};

}  // namespace pyconv::cpu::PYCONV_ISA
