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

// Calls visit(index, offset, storage) along a row. The compiler turns the plain loop into vectors.
template <class Visit>
PYCONV_INLINE void for_each_element(const Conversion::Side& side, int axis, int64_t first,
                                    int64_t count, Visit visit) {
  const int64_t stride = side.strides[axis];
  const Storage storage = side.storage;
  if (stride == 1 && storage.is_native()) {
    for (int64_t i = 0; i < count; ++i) visit(i, first + i, Storage{});
  } else {
    for (int64_t i = 0; i < count; ++i) visit(i, first + i * stride, storage);
  }
}

template <class T>
void read(const Conversion::Side& source, int axis, int64_t first, int64_t count,
          double* __restrict block) {
  for_each_element(source, axis, first, count,
                   [block, data = source.data](int64_t i, int64_t at, Storage storage) {
                     block[i] = to_double(storage.read<T>(data, at));
                   });
}

template <class T>
void write(const Conversion::Side& target, int axis, int64_t first, int64_t count,
           const double* __restrict block) {
  for_each_element(target, axis, first, count,
                   [block, data = target.data](int64_t i, int64_t at, Storage storage) {
                     if constexpr (std::is_integral_v<T>) {
                       storage.write<T>(data, at, saturated<T>(block[i]));
                     } else {
                       storage.write<T>(data, at, narrow<T>(block[i]));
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
        with_storage_type<Float16, BFloat16>(
            c.source.dtype, [&]<class T>() { read<T>(c.source, last, from, count, block); });
      }
      with_storage_type<Float16, BFloat16>(
          c.target.dtype, [&]<class T>() { write<T>(c.target, last, to, count, block); });
    }
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
