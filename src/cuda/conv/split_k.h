// Split-K: a long sum is cut into splits that run side by side, and their partial sums are then
// added in a fixed order. Every weight gradient ends here.
#pragma once

#include "cuda/conv/weight_terms.h"

namespace pyconv::cuda {

// A row of `count` partial sums for each split, in the wide type. Kernels may add to the rows again
// and again; after a few times, that takes one more row, for totals.
class PartialSums {
 public:
  // `dtype` is the result's. A complex number counts as one.
  PartialSums(DType dtype, void* data, int64_t count)
      : dtype_(real_type(dtype)), data_(data), count_(count * (is_complex(dtype) ? 2 : 1)) {}

  static size_t bytes(DType dtype, int64_t count, int64_t rows) {
    return rows * count * size_of(wide_type(dtype));
  }

  // Call it before each kernel that makes partial sums, of which the first has the most splits.
  // Returns whether that kernel must add to the rows, and not overwrite them.
  bool begin_kernel(int64_t splits, const Context&);

  void* data() const { return data_; }
  int64_t splits() const { return splits_; }
  int64_t rows() const;

  // Finishes the weights from number `first` on, which the partial sums are laid out like. If
  // `repairs`, each weight that comes out NaN is recomputed.
  void sum_into_weights(const ConvProblem&, const ConvData&, const Context&, bool repairs,
                        int64_t first = 0) const;

  // A matrix with any strides, of which a row of partial sums is the row-major form.
  struct Matrix {
    void* data;
    int64_t columns, row_stride, column_stride;
    bool accumulate;
  };
  void sum_into(const Matrix&, const Context&) const;

 private:
  template <class I>
  void sum(const Matrix&, const WeightTerms<I>&, I first_weight, const Context&) const;

  DType dtype_;
  void* data_;
  int64_t count_, splits_ = 0, kernels_ = 0;
};

// The same for a weight gradient whose partial sums, at the start of the scratch, one kernel made.
// They need no repair.
void sum_weight_splits(const ConvProblem&, const ConvData&, int64_t splits, const Context&);

}  // namespace pyconv::cuda
