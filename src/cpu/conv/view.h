// Strided views of five axes, and the copies between them. The words that this folder uses:
//
//   image   x or y, with its batch and its channels
//   source  the image that a forward or backward-data pass reads; `target`, the one that it makes
//   box     a regular selection of a tensor's indices
//   stage   a box copied into a thread's memory, in a type and a layout that a kernel chose
//   item    what one thread does at a time
//   tile    the few outputs that one Winograd transform makes
#pragma once

#include <array>

#include "core/conv/problem.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// The axes of every tensor. The outer one is an image's batch, or a weight's filters.
enum : int { kOuter, kChannel, kDepth, kHeight, kWidth, kAxes };
inline constexpr int kSpatial[] = {kDepth, kHeight, kWidth};

using Index = std::array<int64_t, kAxes>;
inline constexpr Index kOnes{1, 1, 1, 1, 1};

inline Index with(Index index, int axis, int64_t value) {
  index[axis] = value;
  return index;
}
inline int64_t volume(const Index& size) { return size[0] * size[1] * size[2] * size[3] * size[4]; }
inline int64_t positions(const Index& size) { return volume(with(size, kChannel, 1)); }
inline int64_t dot(const Index& a, const Index& b) {
  return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3] + a[4] * b[4];
}

// The indices begin + i * step, for i below size.
struct Box {
  Index begin, size, step = kOnes;

  Box along(int axis, int64_t first, int64_t count) const {
    return {with(begin, axis, first), with(size, axis, count), step};
  }
  // Some of its elements, which `part` counts from its corner.
  Box operator[](const Box& part) const;
};

// The `n`-th index below `size`, in row-major order.
inline Index unflatten(int64_t n, const Index& size) {
  Index index;
  for (int axis = kAxes - 1; axis >= 0; n /= size[axis--]) index[axis] = n % size[axis];
  return index;
}

// Calls visit(i) for every index below `size`, in row-major order.
template <class Visit>
void for_each_index(const Index& size, Visit visit) {
  Index i{};
  for (int64_t left = volume(size); left > 0; --left) {
    visit(i);
    for (int axis = kAxes - 1; axis >= 0 && ++i[axis] == size[axis]; --axis) i[axis] = 0;
  }
}

template <class W>
inline constexpr DType kDType = sizeof(W) == 8 ? DType::kFloat64 : DType::kFloat32;

// Calls body.operator()<W>() with the type in which `dtype` is computed.
template <class Body>
decltype(auto) with_wide_type(DType dtype, Body body) {
  if (dtype == DType::kFloat64) return body.template operator()<double>();
  return body.template operator()<float>();
}

struct View {
  void* data;
  DType dtype;
  Index size, stride;

  // The part that a box inside the view selects.
  View operator[](const Box&) const;
  // Which of a box's elements, counted from its corner, lie inside the view.
  Box inside(const Box&) const;
  // The `index`-th of `count` equal parts along an axis.
  View part(int axis, int64_t index, int64_t count) const;
  // With the outer and channel axes exchanged.
  View transposed() const;
};

template <class W>
View view_of(W* data, const Index& size, const Index& stride) {
  return {data, kDType<W>, size, stride};
}

// The strides of a stage. The pitch is the distance between channels if they come first, and
// between positions if they come last.
Index planar_strides(const Index& size, int64_t pitch);
Index interleaved_strides(const Index& size, int64_t pitch);

// A pitch of at least `count` that spreads consecutive rows over the sets of a cache.
inline int64_t spread(int64_t count, int element_bytes) {
  const int64_t line = 64 / element_bytes;
  const int64_t lines = ceil_div(count, line);
  return count <= line ? count : (lines + (lines % 4 == 0)) * line;
}

// A problem's tensors.
struct Operands {
  Operands(const ConvProblem&, const ConvData& = {});

  const View& source() const { return backward_data ? y : x; }
  const View& target() const { return backward_data ? x : y; }
  // A group's weights, with the target's channels on the outer axis.
  View weights(int64_t group, int64_t groups) const;
  // Crops w to the taps that ever meet the image, on the axes up to `last_axis`. The others read
  // only zero padding, which is no term. Returns the problem with that kernel.
  ConvProblem drop_dead_taps(ConvProblem, int last_axis);

  View x, y, w;
  EpilogueData epilogue;
  Padding source_padding;
  bool backward_data;
};

// The size is that of `to`. The types are equal, or one is the other's wide type.
void copy(const View& from, const View& to);
void add(const View& from, const View& to);
// Of a stage.
void fill(const View&, double value);

}  // namespace pyconv::cpu::PYCONV_ISA
