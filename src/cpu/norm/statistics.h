// What a norm works out for each set, from its sums.
//
// The variance is the mean square of x - pivot, less the square of its mean. That cancels unless
// the pivot is near the set's mean. So the pivot starts as a guess, and if the sums show that it
// was a bad one, they are made again about the mean that they found.
#pragma once

#include "cpu/norm/tiling.h"
#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA::norm {

// Converts `count` parameters or running statistics, from index `first` on.
template <class W>
void read(const void* data, DType, int64_t first, int64_t count, W* values);
template <class W>
void write(void* data, DType, int64_t first, int64_t count, const W* values);

// Arrays with an entry for each set from `first` on. `mean` is the pivot until the sums are done.
template <class W>
struct Sets {
  int64_t first;
  double* sums[2];
  W *mean, *rstd, *shift, *tilt;

  Sets from(int64_t set) const {
    const int64_t i = set - first;
    return {set, {sums[0] + i, sums[1] + i}, mean + i, rstd + i, shift + i, tilt + i};
  }
};

// What is done once for each set of a span, which starts at sets.first.
template <class W>
struct Statistics {
  const NormProblem& p;
  const NormData& data;
  const Tiling& tiling;

  // Sets the pivots, or else the statistics that are already known.
  void start(const Box& block, const Sets<W>& sets) const;
  // Moves each pivot that is too far from its mean, and returns whether there were any.
  bool move_pivots(int64_t count, const Sets<W>& sets) const;
  void finish_forward(int64_t count, const Sets<W>& sets) const;
  void finish_backward(int64_t count, const Sets<W>& sets) const;

 private:
  template <class T>
  const T* row_of_x(int64_t plane, int64_t row) const {
    const int64_t pitch = p.x_pitch ? p.x_pitch : tiling.columns;
    return static_cast<const T*>(data.x) + (plane * tiling.rows + row) * pitch;
  }
  // The mean of eight elements that are spread over each set.
  template <class T>
  void guess_means(const Box& block, W* means) const;

  // Of a set whose sum of squares has overflowed, as with a fill value of 1e20. NaN if the variance
  // overflows too.
  double slow_variance(int64_t set, double mean) const;
  template <class T>
  T moved(T average, double value) const;
  void publish(int64_t count, const Sets<W>& sets) const;
};

}  // namespace pyconv::cpu::PYCONV_ISA::norm
