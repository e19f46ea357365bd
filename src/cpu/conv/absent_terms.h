// A window has no term where it leaves its image, but the fast algorithms multiply a staged zero
// there. That makes a NaN if the other factor, a weight or a gradient, is not finite. So they check
// that factor as they load it, and if need be multiply each part of the border by its own taps.
#pragma once

#include <functional>

#include "cpu/conv/tiling.h"

namespace pyconv::cpu::PYCONV_ISA {

bool all_finite(const View&);

// Whether any of these cells reads outside the source through any of these taps.
bool leaves_source(const Stencil&, const Box& cells, const Box& taps);

// Cuts a box of cells into parts whose cells have the same taps inside the source, and calls
// visit(part, live taps) on each. Both are counted from the corners of `cells` and `taps`. A part
// for which is_harmless(part) holds is cut no further, and so may keep taps that leave the source.
void for_each_part(const Stencil&, const Box& cells, const Box& taps,
                   const std::function<bool(const Box&)>& is_harmless,
                   const std::function<void(const Box&, const Box&)>& visit);

}  // namespace pyconv::cpu::PYCONV_ISA
