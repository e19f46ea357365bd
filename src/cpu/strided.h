// Copies between strided arrays: how every kernel fills and empties its tiles.
#pragma once

#include <initializer_list>

#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA {

// One loop of a copy: its length, and its strides in the source and the target, in elements.
struct Loop {
  int64_t size, from, to;
};

inline constexpr int kMaxLoops = 5;

// Copies over a nest of loops, given outermost first, and converts the type (uint32_t saturates).
// If `add`, it adds to the target, whose elements may then be visited more than once. It runs in
// vectors if the inner loop is contiguous in the target and has a stride of 0 to 3 in the
// source, or if the inner two are a transposition or interleave two or three runs.
struct Copier {
  template <class From, class To>
  static Copier of(bool add = false);

  void operator()(const void* from, void* to, std::initializer_list<Loop>) const;

  void (*move_block)(const void* from, void* to, const Loop& rows, const Loop& columns);
  int from_size, to_size;
};

template <class From, class To>
void copy_strided(const From* from, To* to, std::initializer_list<Loop> loops, bool add = false) {
  Copier::of<From, To>(add)(from, to, loops);
}

// A source of zeros, for strides of 0.
template <class T>
inline constexpr T kZero{};

}  // namespace pyconv::cpu::PYCONV_ISA
