// How filters cut y into tiles.
#pragma once

#include "cpu/filter/load.h"
#include "cpu/filter/reduce.h"

namespace pyconv::cpu::PYCONV_ISA::filter {

// The most that a tile in a thread's own memory may take with its halo, and the most taps that it
// can list.
inline constexpr int64_t kLargestTileBytes = 1792 << 10, kMostTaps = 1 << 14;

// Sums of so many terms, added one by one, keep the error bound.
inline constexpr int64_t kFloatTerms = 320, kDoubleTerms = 2048;

// Of tiles with this many results. Those at the ends of y are smaller, and none has strides yet.
int64_t count_tiles(const FilterProblem&, const Sizes& size);
Region tile_of(const FilterProblem&, const Sizes& size, int64_t index);

// The tiles of tiled.cpp, and their layout in a thread's memory.
class Tiling {
 public:
  // The cheapest, which may not fit.
  static Tiling choose(const FilterProblem&);

  // The inputs that a tile with so many results holds, with their strides. It begins at zero.
  Region layout(const Sizes& results) const;
  int64_t bytes() const { return bytes_of(layout(size)); }
  int64_t count() const { return count_tiles(p, size); }
  bool fits() const { return bytes() <= most_bytes_; }
  bool slides() const { return blocks.rows > 0; }

  FilterProblem p;
  // If the first pass is a box that slides, a tile is one of its blocks, and has no halo on its
  // axis.
  Blocks blocks;
  DType type;    // of a tile's elements
  Sizes size{};  // of the results of a whole tile
  // The axes from this one on make a row, which is dense and starts on a whole vector.
  int row_axis;
  double tile_cost;  // in nanoseconds

 private:
  Tiling(const FilterProblem&, Blocks, int64_t most_bytes = kLargestTileBytes);
  int64_t bytes_of(const Region& tile) const;
  // Sets the row axis and the cost from the size, and returns a score: the lower, the better.
  double weigh();

  int64_t most_bytes_;
};

// Whether a value changes on its way through y's type, between passes.
bool truncates(const FilterProblem&);

// The most roundings on the way to one result of a correlation.
int64_t longest_sum(const FilterProblem&);

}  // namespace pyconv::cpu::PYCONV_ISA::filter
