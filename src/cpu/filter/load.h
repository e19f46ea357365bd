// The filters' loader and epilogue: copies between a box of x, w or y and a thread's own tile of
// float or double, or of integers if x and y both hold small ones. They deal with strides, types
// and padding, so that a main loop need not.
#pragma once

#include <array>

#include "core/filter/problem.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA::filter {

// A number for each of a problem's axes.
using Sizes = std::array<int64_t, kMaxRank>;

// The indices from `begin` on, and how far apart a tile holds them.
struct Region {
  Sizes begin, size, stride;
};

template <class W>
void fill(W* tile, int64_t count, int64_t stride, W value);

// tile = the padded x. The region may lie outside x, in part or whole.
template <class W>
void load_input(const FilterProblem&, const void* x, const Region&, W* tile);

// tile = a region of the taps of the dense kernel that makes the result at `output`.
template <class W>
void load_weights(const FilterProblem&, const void* w, const Sizes& output, const Region&, W* tile);

// y = epilogue(tile), for a region inside y.
template <class W>
void store_results(const FilterProblem&, void* y, const Region&, const W* tile);

}  // namespace pyconv::cpu::PYCONV_ISA::filter
