#include "core/error.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {

void patches(const PatchProblem&, const void*, void*, const Context&) {
  fail(PYCONV_ERROR_UNSUPPORTED, "there is no CPU kernel for this yet");
}

}  // namespace pyconv::cpu::PYCONV_ISA
