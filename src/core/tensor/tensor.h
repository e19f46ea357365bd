// A tensor as planners see it: a layout, and a place where a run will find its first element.
#pragma once

#include "core/elementwise/map_reduce.h"
#include "core/tensor/storage.h"

namespace pyconv {

// The most inputs and outputs that a call has. A map-reduce's limit is kMaxOperands.
inline constexpr int kMaxCallOperands = 12;

// A run has an address for each operand, for its scratch, and for a functor's constants.
enum : int { kScratchSlot = kMaxCallOperands, kConstantsSlot, kSlots };

struct Place {
  int slot = -1;       // -1 if there is no memory
  int64_t offset = 0;  // in bytes
};

struct Addresses {
  void* const* slots;
  void* operator[](Place place) const {
    return place.slot < 0 ? nullptr : static_cast<std::byte*>(slots[place.slot]) + place.offset;
  }
};

struct Tensor : Layout, Place, Storage {
  bool aligned = true;      // to 16 bytes
  bool accumulate = false;  // of an output: add to it

  bool has_values() const { return slot >= 0; }
  // The bytes that a stride of 1 takes.
  int stride_unit() const { return is_unaligned ? 1 : size_of(dtype); }

  // Of a real tensor, or a view of parts: the factor that puts its first element's sign right.
  double sign() const { return negates(offset / size_of(dtype)) ? -1 : 1; }

  // Whether a kernel for that type and order can take it where it is, or there is nothing to take.
  // `pitch` is the tensor's own (pitch.h) if the kernel takes those, and otherwise zero.
  bool is_in_place(DType type, Order order, int64_t pitch = 0) const {
    return !has_values() || (is_native() && dtype == type && (pitch || is_dense(order)));
  }

  // Elements first, first + step, ... of an axis.
  Tensor slice(int axis, int64_t first, int64_t count, int64_t step = 1) const {
    Tensor view = *this;
    view.skip(first * strides[axis] * stride_unit());
    view.shape[axis] = count;
    if (count > 1) view.strides[axis] *= step;
    return view;
  }

  // Of a complex tensor: its real parts (0) or its imaginary parts (1).
  Tensor part(int index) const {
    Tensor view = *this;
    view.dtype = real_type(dtype);
    for (int axis = 0; axis < rank() && !is_unaligned; ++axis) view.strides[axis] *= 2;
    view.skip(index * size_of(view.dtype));
    return view;
  }

  // Both, on a new last axis.
  Tensor parts() const {
    Tensor view = part(0);
    view.append_unit_axes(1);
    view.shape[rank()] = 2;
    view.strides[rank()] = size_of(view.dtype) / view.stride_unit();
    return view;
  }

 private:
  void skip(int64_t bytes) {
    offset += bytes;
    aligned &= offset % 16 == 0;
  }
};

// A map-reduce that also knows how each tensor is stored, and which results accumulate.
MapReduce make_map_reduce(const Functor& functor, DType dtype, const Device& device,
                          const Shape& shape, std::span<const Tensor* const> operands);
bool broadcast(std::span<const Tensor* const> operands, Shape& shape);

}  // namespace pyconv
