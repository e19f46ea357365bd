// What lets a long box skip the middle of its windows.
//
// Its padded axis is cut into chunks, and a first kernel writes the total of each to the scratch.
// The windows that start in one chunk share a middle: the totals of the next few, and a part of one
// more. If those are many, they are themselves a long box, on a much smaller array. So a result's
// cost is bounded at any width.
#pragma once

#include "core/filter/problem.h"

namespace pyconv::cuda::filter {

// An array of (planes, chunks, entries, columns), in the type of the arithmetic.
struct BoxTotals {
  enum Entry {
    kWhole,
    kPart,   // of the chunk's first `taps % length` inputs
    kMiddle  // of the whole chunks that follow it in a window
  };

  BoxTotals() = default;
  // Chunks have this length along that axis.
  BoxTotals(const FilterAxis& axis, int length, int64_t planes, int64_t columns)
      : planes(planes),
        chunks(ceil_div(axis.output, length) + axis.kernel / length),
        spanned(axis.kernel / length),
        columns(columns) {}

  // It may be too large for an integer.
  double elements() const { return 1.0 * planes * chunks * entries * columns; }
  PYCONV_INLINE bool has_middles() const { return entries > kMiddle; }
  template <class W>
  PYCONV_INLINE W* of_chunk(int64_t plane, int64_t chunk) const {
    return static_cast<W*>(data) + (plane * chunks + chunk) * entries * columns;
  }

  void* data = nullptr;
  int64_t planes = 0, chunks = 0;
  int64_t spanned = 0;  // how many whole chunks a window holds, with the one where it starts
  int64_t columns = 0;
  int entries = kMiddle;
};

// Gives the totals their middles, if a window holds more than `most` chunks. The step that it
// returns comes after the kernel that writes them, and its scratch starts with the totals.
PreparedFilter prepare_middles(const FilterProblem&, BoxTotals&, int most);

}  // namespace pyconv::cuda::filter
