// How the threads of a launch walk a map-reduce.
#pragma once

#include "core/elementwise/map_reduce.h"
#include "core/plan/context.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

inline constexpr int kMapReduceThreads = 256;

// How a pack of an operand is read.
enum class Access : uint8_t {
  kVector,  // contiguous and aligned
  kSplat,   // one element, repeated
  kGather,  // an element at a time; the pack may run over into the next row
};

// The kernels' argument. Offsets and counts are in elements, and fit an int.
struct Walk {
  void* data[kMaxOperands];
  Access access[kMaxOperands];
  int steps[kMaxOperands];  // the strides on the innermost axis
  unsigned accumulate;
  double constants[kMaxConstants];

  // The kept axes from the innermost outwards, then the summed ones likewise.
  int kept_rank, rank;
  Divisor<int> sizes[kMaxRank];
  int strides[kMaxRank][kMaxOperands];
  int kept, summed;  // the products of their sizes

  int first;  // of a map: where it starts

  // Of a sum. The threads of a block are `kept_lanes` by `summed_lanes`, both powers of two, with
  // the innermost axis running fastest. Each of `splits` blocks sums `split_length` elements.
  bool sums_innermost;
  int kept_lanes, summed_lanes, split_length;
  Divisor<int> splits;
  void* partials;  // (results, splits, kept) in the wide type, if there are several splits
};

// Launches the kernel of the map-reduce's functor and type, for packs of 16 bytes or of one
// element.
using MapReduceLauncher = void (*)(DType, bool packed, const Walk&, const Context&);

// By functor, in the order of their lists.
std::span<const MapReduceLauncher> arithmetic_launchers(), training_launchers();
// Sum values of the wide type: one array of them, or two of floating-point numbers.
void add_partials(DType, bool packed, const Walk&, const Context&);
void add_partial_pairs(DType, bool packed, const Walk&, const Context&);

}  // namespace pyconv::cuda
