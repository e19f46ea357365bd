// Pooling one axis at a time, with a channel in each lane. separable.cpp describes the kernel.
#pragma once

#include "cpu/pool/pool.h"

namespace pyconv::cpu::PYCONV_ISA {

// How a problem is cut up. It depends on nothing but the problem.
struct SeparablePlan {
  explicit SeparablePlan(const PoolProblem&);

  // How much of the thread's tile the kernel may use.
  static constexpr int64_t kMaxBytes = 1 << 20;

  bool fits;       // if not, a single window is too large for the tile
  int64_t width;   // channels in a group, a multiple of the lanes
  Extents step;    // the largest brick of the target
  Extents source;  // the most that such a brick reads
  int64_t rows;    // how many rows of the source are staged at once
};

// Any problem but the backward pass of max pooling.
template <class T>
void pool_separably(const PoolProblem&, const PoolData&, const SeparablePlan&);

// The indices of the maxima for a brick of outputs, left in the tile.
template <class T>
View<Index<T>> find_maxima(const PoolProblem&, const SeparablePlan&, const View<const T>& x,
                           int64_t channels, const Brick& outputs, std::byte* tile);

}  // namespace pyconv::cpu::PYCONV_ISA
