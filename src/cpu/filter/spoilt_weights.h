// Keeps a weight that is NaN or infinite away from zero padding, which is no term
// (`skips_padding`).
#pragma once

#include "core/filter/problem.h"

namespace pyconv::cpu::PYCONV_ISA::filter {

// The same filter, for an algorithm that multiplies every weight by the padding.
PreparedFilter sparing_padding(const FilterProblem&, PreparedFilter);

}  // namespace pyconv::cpu::PYCONV_ISA::filter
