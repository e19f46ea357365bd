// Copies between any two real types, a block of one row at a time. Each block passes through
// float64, so a type needs one loop to read it and one to write it.
#include "core/elementwise/conversion.h"

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/threads.h"
#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kBlock = 1024;

// Calls visit(index, offset, swaps). The compiler turns the plain loop into vectors.
template <class Visit>
PYCONV_INLINE void for_each_element(int64_t count, int64_t stride, bool swaps, Visit visit) {
  if (stride == 1 && !swaps) {
    for (int64_t i = 0; i < count; ++i) visit(i, i, false);
  } else {
    for (int64_t i = 0; i < count; ++i) visit(i, i * stride, swaps);
  }
}

template <class T>
void read(const T* source, int64_t stride, bool is_swapped, int64_t count,
          double* __restrict block) {
  for_each_element(count, stride, is_swapped, [&](int64_t i, int64_t at, bool swaps) {
    block[i] = to_double(swapped_if(swaps, source[at]));
  });
}

template <class T>
void write(T* __restrict target, int64_t stride, bool is_swapped, int64_t count,
           const double* block) {
  for_each_element(count, stride, is_swapped, [&](int64_t i, int64_t at, bool swaps) {
    if constexpr (std::is_integral_v<T>) {
      target[at] = swapped_if(swaps, saturated<T>(block[i]));
    } else {
      target[at] = swapped_if(swaps, narrow<T>(block[i]));
    }
  });
}

}  // namespace

void convert(const Conversion& c, const Context&) {
  const int last = c.rank - 1;
  const int64_t length = c.sizes[last], per_row = ceil_div(length, kBlock);
  int64_t blocks = per_row;
  for (int axis = 0; axis < last; ++axis) blocks *= c.sizes[axis];

  parallel_for(blocks, 20 + 0.4 * length / per_row, [&](int64_t begin, int64_t end, std::byte*) {
    alignas(64) double block[kBlock];
    if (!c.source.data) std::fill_n(block, std::min(length, kBlock), c.value);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t first = index % per_row * kBlock, count = std::min(kBlock, length - first);
      int64_t from = first * c.source.strides[last], to = first * c.target.strides[last];
      for (int64_t axis = last - 1, row = index / per_row; row > 0; row /= c.sizes[axis--]) {
        from += row % c.sizes[axis] * c.source.strides[axis];
        to += row % c.sizes[axis] * c.target.strides[axis];
      }
      if (c.source.data) {
        with_storage_type<Float16, BFloat16>(c.source.dtype, [&]<class T>() {
          read(static_cast<const T*>(c.source.data) + from, c.source.strides[last],
               c.source.is_swapped, count, block);
        });
      }
      with_storage_type<Float16, BFloat16>(c.target.dtype, [&]<class T>() {
        write(static_cast<T*>(c.target.data) + to, c.target.strides[last], c.target.is_swapped,
              count, block);
      });
    }
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
