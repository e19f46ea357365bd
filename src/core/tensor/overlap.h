// Whether strided tensors share memory.
#pragma once

#include "core/tensor/tensor.h"

namespace pyconv {

// A tensor's lowest and highest bytes, counted from its first element.
struct Bounds {
  int64_t low, high;

  explicit Bounds(const Tensor& tensor);
  // The same as addresses.
  Bounds at(const void* data) const {
    Bounds moved = *this;
    moved.low += reinterpret_cast<intptr_t>(data);
    moved.high += reinterpret_cast<intptr_t>(data);
    return moved;
  }
  bool meet(const Bounds& other) const { return low <= other.high && other.low <= high; }
};

// Whether some byte belongs to both. Interleaved views of one buffer are told apart; a pair of
// layouts too tangled to settle quickly counts as overlapping.
bool overlap(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data);

// Whether two elements may lie in one place, as they do along a broadcast axis.
bool overlaps_itself(const Tensor& tensor);

}  // namespace pyconv
