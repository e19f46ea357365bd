// Elements that are not stored as kernels read them. Those of NumPy arrays can be byte-swapped or
// unaligned, which a CPU's map-reduce, conversion and generic kernel undo. Those of PyTorch's lazy
// views have the wrong sign, which staging and the generic kernel put right.
#pragma once

#include <cstring>

#include "core/tensor/integer.h"

namespace pyconv {

struct Storage {
  bool is_swapped = false;    // the tensor has the other byte order
  bool is_unaligned = false;  // its elements may lie at any address, and its strides count bytes
  bool is_negated = false, is_conjugated = false;

  PYCONV_INLINE bool has_signs() const { return is_negated || is_conjugated; }
  PYCONV_INLINE bool is_native() const { return !is_swapped && !is_unaligned && !has_signs(); }

  // Whether the real number at `offset` is stored with the wrong sign. Imaginary parts lie at odd
  // offsets.
  PYCONV_INLINE bool negates(int64_t offset) const {
    return is_negated != (is_conjugated && offset % 2);
  }

  // `offset` is a sum of strides.
  template <class T>
  PYCONV_INLINE T read(const void* data, int64_t offset) const {
#ifdef __CUDA_ARCH__
    return static_cast<const T*>(data)[offset];
#else
    T value;
    std::memcpy(&value, static_cast<const char*>(data) + byte_offset<T>(offset), sizeof value);
    return in_order(value);
#endif
  }
  template <class T>
  PYCONV_INLINE void write(void* data, int64_t offset, T value) const {
#ifdef __CUDA_ARCH__
    static_cast<T*>(data)[offset] = value;
#else
    value = in_order(value);
    std::memcpy(static_cast<char*>(data) + byte_offset<T>(offset), &value, sizeof value);
#endif
  }

 private:
  template <class T>
  PYCONV_INLINE int64_t byte_offset(int64_t offset) const {
    return offset * (is_unaligned ? 1 : int64_t{sizeof(T)});
  }
  template <class T>
  __attribute__((always_inline)) T in_order(T value) const {
    uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof value);
    bits = __builtin_bswap64(bits) >> (64 - 8 * sizeof value);
    if (is_swapped) std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
    return value;
  }
};

}  // namespace pyconv
