// One element of a pass's result, straight from its definition (core/conv/element.h). It uses no
// vectors, so one copy serves every instruction set.
#pragma once

#include <array>

#include "core/conv/problem.h"

namespace pyconv::cpu {

// The sum before the epilogue, at the result's outer index, channel, depth, height and width.
double sum_by_definition(const ConvProblem&, const ConvData&, const std::array<int64_t, 5>& at);

}  // namespace pyconv::cpu
