#include "core/error.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

void pool(const PoolProblem&, const PoolData&, const Context&) {
  fail(PYCONV_ERROR_UNSUPPORTED, "there is no CPU kernel for this yet");
}

}  // namespace pyconv::cpu::PYCONV_ISA
