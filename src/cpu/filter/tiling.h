// How filters cut y into tiles.
#pragma once

#include "cpu/filter/load.h"

namespace pyconv::cpu::PYCONV_ISA::filter {

// The most that a tile may take with its halo, and the most taps that it can list.
inline constexpr int64_t kLargestTileBytes = 1792 << 10, kMostTaps = 1 << 14;

// Sums of so many terms, added one by one, keep the error bound.
inline constexpr int64_t kFloatTerms = 320, kDoubleTerms = 2048;

// Of tiles with this many results. Those at the ends of y are smaller, and none has strides yet.
int64_t count_tiles(const FilterProblem&, const Sizes& size);
Region tile_of(const FilterProblem&, const Sizes& size, int64_t index);

// The tiles of tiled.cpp, and their layout in a thread's memory.
struct Tiling {
  explicit Tiling(const FilterProblem&);

  // The inputs that so many results read, with their strides in the tile. It begins at zero.
  Region layout(const Sizes& results) const;
  int64_t bytes() const { return bytes_of(layout(size)); }
  int64_t count() const { return count_tiles(p, size); }

  FilterProblem p;
  DType type;    // of a tile's elements
  Sizes size{};  // of the results of a whole tile
  // The axes from this one on make a row, which is dense and starts on a whole vector.
  int row_axis;
  double tile_cost;  // in nanoseconds

 private:
  int64_t bytes_of(const Region& tile) const;
  // Sets the row axis and the cost from the size, and returns a score: the lower, the better.
  double weigh();
};

// The most roundings on the way to one result of a correlation.
int64_t longest_sum(const FilterProblem&);

}  // namespace pyconv::cpu::PYCONV_ISA::filter
