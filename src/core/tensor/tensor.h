// A tensor as planners see it: a layout, and a place where a run will find its first element.
#pragma once

#include "core/elementwise/map_reduce.h"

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

struct Tensor : Layout, Place {
  bool aligned = true;      // to 16 bytes
  bool accumulate = false;  // of an output: add to it
  // It has the other byte order, which only a CPU's map-reduce, conversion and generic kernel read.
  bool is_swapped = false;

  bool has_values() const { return slot >= 0; }

  // Elements first, first + step, ... of an axis.
  Tensor slice(int axis, int64_t first, int64_t count, int64_t step = 1) const {
    Tensor view = *this;
    view.skip(first * strides[axis]);
    view.shape[axis] = count;
    if (count > 1) view.strides[axis] *= step;
    return view;
  }

  // Of a complex tensor: its real parts (0) or its imaginary parts (1).
  Tensor part(int index) const {
    Tensor view = *this;
    view.dtype = real_type(dtype);
    for (int axis = 0; axis < rank(); ++axis) view.strides[axis] *= 2;
    view.skip(index);
    return view;
  }

  // Both, on a new last axis.
  Tensor parts() const {
    Tensor view = part(0);
    view.append_unit_axes(1);
    view.shape[rank()] = 2;
    return view;
  }

 private:
  void skip(int64_t elements) {
    offset += elements * size_of(dtype);
    aligned &= offset % 16 == 0;
  }
};

}  // namespace pyconv
