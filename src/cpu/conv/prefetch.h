// Fetching what the next loads and the epilogue will touch, while the products keep the core busy.
// The microkernel asks for a line every other term: a burst of requests would stall it for as long
// as the loads themselves would.
#pragma once

#include "cpu/conv/view.h"

namespace pyconv::cpu::PYCONV_ISA {

// Whether a tensor is too large to be waiting in the second-level cache.
inline bool is_large(const View& tensor) {
  return volume(tensor.size) * size_of(tensor.dtype) > 512 << 10;
}

// The cache lines that are still to be fetched.
struct PrefetchQueue {
  static constexpr int64_t kCapacity = 4096;  // more would not stay in the second level

  PrefetchQueue(const char** room, int64_t capacity) : lines(room), full(room + capacity) {}

  void clear() { next = end = lines; }
  // Adds those of a view, as far as there is room.
  void append(const View&);
  // The same for the part of a box that is inside a tensor.
  void append(const View& tensor, const Box&);

  const char **const lines, **const full;
  const char **next = lines, **end = lines;
};

}  // namespace pyconv::cpu::PYCONV_ISA
