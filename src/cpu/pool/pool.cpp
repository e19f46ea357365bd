// Chooses a pooling kernel.
#include "cpu/kernels.h"
#include "cpu/pool/separable.h"

namespace pyconv::cpu::PYCONV_ISA {

void pool(const PoolProblem& problem, const PoolData& data, const Context&) {
  with_float_type(problem.dtype, [&]<class T>() {
    if (problem.op == PoolOp::kMaxBackward) return scatter_gradients<T>(problem, data);
    const SeparablePlan plan(problem);
    plan.fits ? pool_separably<T>(problem, data, plan) : pool_plainly<T>(problem, data);
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
