// How wgmma is told of an operand in shared memory.
#pragma once

#include <cstdint>

#include "core/tensor/integer.h"

namespace pyconv::cuda {

struct MatrixDescriptor {
  uint32_t low, high;

  // A tile with swizzled rows of 32, 64 or 128 bytes. If its rows run along M or N, not along K, a
  // wider tile continues in another panel `panel_bytes` further on.
  PYCONV_INLINE static MatrixDescriptor of(uint32_t address, uint32_t panel_bytes,
                                           uint32_t row_bytes) {
    return {(address >> 4 & 0x3fff) | panel_bytes >> 4 << 16,
            8 * row_bytes >> 4 | (3 - row_bytes / 64) << 30};
  }

  // The tile 16 n bytes further on.
  PYCONV_INLINE MatrixDescriptor operator+(uint32_t n) const { return {low + n, high}; }
};

}  // namespace pyconv::cuda
