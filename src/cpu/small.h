// Included first in each source of the baseline, when that is compiled for size.
#pragma once

#include "core/tensor/integer.h"

#define PYCONV_SMALL

// The baseline's copy of a function runs on any processor, so it need not be inlined.
#undef PYCONV_INLINE
#define PYCONV_INLINE inline
