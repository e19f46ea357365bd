// Whether strided tensors share memory.
#pragma once

#include "core/layout.h"

namespace pyconv {

// Whether some byte belongs to both. Interleaved views of one buffer are told apart; a pair of
// layouts too tangled to settle quickly counts as overlapping.
bool overlap(const Layout& a, const void* a_data, const Layout& b, const void* b_data);

// Whether two elements may lie in one place, as they do along a broadcast axis.
bool overlaps_itself(const Layout& layout);

}  // namespace pyconv
