// The products multiply zero padding, which makes a NaN if a weight is not finite (absent_terms.h).
// Such a weight spoils every sum that it is used for, so one sum of each filter gives it away.
#pragma once

#include "cpu/conv/view.h"

namespace pyconv::cpu::PYCONV_ISA::amx {

// Computes such sums again from the definition, for a box of targets in which each
// phase that occurs does so within `period`.
void drop_absent_terms(const ConvProblem&, const Operands&, const Box&, const Index& period,
                       const View& sums);

}  // namespace pyconv::cpu::PYCONV_ISA::amx
