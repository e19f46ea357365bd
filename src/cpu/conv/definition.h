// One element of a pass's result, straight from its definition (core/conv/element.h).
#pragma once

#include "cpu/conv/view.h"

namespace pyconv::cpu::PYCONV_ISA {

// The sum at an index of the result, before the epilogue. The operands give only their addresses.
double sum_by_definition(const ConvProblem&, const Operands&, const Index& at);

// Rounds a sum into a view of the wide type.
inline void set(const View& sums, const Index& at, double sum) {
  with_wide_type(sums.dtype,
                 [&]<class W>() { static_cast<W*>(sums.data)[dot(at, sums.stride)] = sum; });
}

}  // namespace pyconv::cpu::PYCONV_ISA
