// The one loop that is compiled for each formula.
#pragma once

#include "core/sweep.h"

namespace pyconv::cpu::PYCONV_ISA {

// Applies a formula to `length` elements, a whole number of vectors, of operands that are all
// contiguous and of the wide type W. Summed results have an element for each too; if `adding`, they
// are added to. `streaming` is for the mapped results' stores.
template <class W>
using FormulaLoop = void (*)(W* const* operands, int64_t length, const double* constants,
                             bool adding, bool streaming);

template <class W>
FormulaLoop<W> loop_of(const Formula&);

}  // namespace pyconv::cpu::PYCONV_ISA
