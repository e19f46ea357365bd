// Matrix products through cuBLAS, which is loaded on first use.
#pragma once

#include <span>
#include <string>

#include "core/plan/context.h"
#include "core/tensor/layout.h"

namespace pyconv::cuda {

// Null if it can multiply this type; else the reason why not. A described GPU always finds it.
const char* cublas_refusal(const Device&, DType);
// Its version and path, or how to get it.
std::string describe_cublas();

// A batch of matrices. One of `row` and `column` must be 1.
struct Matrices {
  void* data;
  DType dtype;
  int64_t row, column, batch;  // strides, in elements
};

inline Matrices transposed(const Matrices& m) {
  return {m.data, m.dtype, m.column, m.row, m.batch};
}

inline Matrices shifted(Matrices m, int64_t rows, int64_t columns, int64_t batches = 0) {
  const int64_t offset = rows * m.row + columns * m.column + batches * m.batch;
  m.data = static_cast<std::byte*>(m.data) + offset * size_of(m.dtype);
  return m;
}

struct ProductSize {
  int64_t rows, columns, depth, batch;
};

// A sum whose terms span this many elements of an operand is made in parts, one on top of another.
constexpr int64_t kLongestSumSpan = 1 << 30;

class Cublas {
 public:
  // cuBLAS takes no memory but `workspace`.
  Cublas(const Device&, void* stream, std::span<std::byte> workspace, bool allow_tf32);
  ~Cublas();
  Cublas(const Cublas&) = delete;

  // c = a b + c_factor c; 16-bit types accumulate in float32. With a factor of 1, some of cuBLAS's
  // kernels round a b to 16 bits before they add it.
  void multiply(const Matrices& a, const Matrices& b, const Matrices& c, ProductSize size,
                float c_factor) const;

 private:
  int device_;
  void* handle_ = nullptr;  // on a described GPU, always
  bool allow_tf32_;
};

}  // namespace pyconv::cuda
