// How a map-reduce is cut into blocks, and blocks are dealt into tasks. It depends on the
// map-reduce alone.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "core/elementwise/map_reduce.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {

// A block spans two axes, its rows and its columns, and is one element thick on the others. Blocks
// are numbered twice: along the axes that sums keep, and along those that they lack.
class Blocks {
 public:
  // Of one operand, in the wide type. The tile holds a block of each, and the totals of the sums.
  int64_t max_bytes() const { return std::min<int64_t>(8 << 10, tile_size(map_reduce_) / 32); }

  [[gnu::noinline]] explicit Blocks(const MapReduce& map_reduce)
      : map_reduce_(map_reduce), column_axis(map_reduce.shape.rank - 1) {
    const int64_t capacity = max_bytes() / size_of(wide_type(map_reduce.dtype));
    const int transposed = transposed_axis();
    row_axis = transposed >= 0 ? transposed : column_axis - 1;
    if (transposed < 0 && size(row_axis) * size(column_axis) < kSide) {
      row_axis = std::max_element(map_reduce.shape.sizes, map_reduce.shape.sizes + column_axis) -
                 map_reduce.shape.sizes;
      if (row_axis == column_axis) row_axis = -1;
    }
    columns = even_piece(size(column_axis),
                         transposed < 0 ? capacity : std::max(kSide, capacity / size(row_axis)));
    rows = even_piece(size(row_axis), capacity / columns);
    for (int a = 0; a <= column_axis; ++a) counts[map_reduce.summed[a]] *= steps(a);
  }

  // An axis of -1 has size 1.
  int64_t size(int axis) const { return axis < 0 ? 1 : map_reduce_.shape[axis]; }
  int64_t stride(int operand, int axis) const {
    return axis < 0 ? 0 : map_reduce_.strides[operand][axis];
  }
  bool is_summed(int axis) const { return axis >= 0 && map_reduce_.summed[axis]; }
  // How many elements of each sum a block adds to.
  int64_t sums() const {
    return (is_summed(row_axis) ? 1 : rows) * (is_summed(column_axis) ? 1 : columns);
  }

  // Moves `origin` to block `index` of the summed axes, or of the others.
  [[gnu::noinline]] void seek(int64_t* origin, bool summed, int64_t index) const {
    for (int a = column_axis; a >= 0; --a) {
      if (map_reduce_.summed[a] != summed) continue;
      const int64_t count = index ? steps(a) : 1;
      origin[a] = index % count * thickness(a);
      index /= count;
    }
  }
  void advance(int64_t* origin, bool summed) const {
    for (int a = column_axis; a >= 0; --a) {
      if (map_reduce_.summed[a] != summed) continue;
      if ((origin[a] += thickness(a)) < size(a)) return;
      origin[a] = 0;
    }
  }

 private:
  static constexpr int64_t kSide = 64;  // the columns of a block that is transposed

  // The length of about equal pieces, in whole vectors where `limit` allows.
  static int64_t even_piece(int64_t length, int64_t limit) {
    if (length <= limit) return length;
    const int64_t unit = limit < 16 ? 1 : 16;
    return round_up(ceil_div(length, ceil_div(length, limit / unit * unit)), unit);
  }

  // The axis along which an operand is contiguous, if one jumps along the columns; or -1.
  int transposed_axis() const {
    const int operands = map_reduce_.functor->inputs.size() + map_reduce_.functor->mapped.size();
    for (int i = 0; i < operands; ++i) {
      for (int a = 0; a < column_axis && std::abs(stride(i, column_axis)) > 1; ++a) {
        if (std::abs(stride(i, a)) == 1) return a;
      }
    }
    return -1;
  }

  int64_t thickness(int axis) const {
    return axis == column_axis ? columns : axis == row_axis ? rows : 1;
  }
  int64_t steps(int axis) const { return ceil_div(size(axis), thickness(axis)); }

  const MapReduce& map_reduce_;

 public:
  int column_axis, row_axis;
  int64_t rows, columns;       // of a whole block
  int64_t counts[2] = {1, 1};  // of blocks along the kept axes, and along the summed ones
};

}  // namespace pyconv::cpu::PYCONV_ISA
