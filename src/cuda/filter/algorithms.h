// The rows of the GPU's table of filter algorithms.
#pragma once

#include "core/filter/problem.h"

namespace pyconv::cuda {

extern const FilterAlgorithm kMarchingFilter, kBandsFilter, kScansFilter, kTiledFilter, kFftFilter,
    kPolyphaseFilter, kDirectFilter;

}  // namespace pyconv::cuda
