// Partial sums, and the kernels that merge them into statistics and parameter gradients.
#pragma once

#include "cuda/device/index.h"
#include "cuda/norm/kernels.h"

namespace pyconv::cuda::norm {

// A row-major (splits, samples, folds, channels, repeats) array. Each split is the work of other
// blocks, and a slot is a place in one split. A batch norm has one sample.
struct Partials {
  void* data;
  int splits, samples;
  Divisor<int> folds, channels, repeats;
  Divisor<int> group_channels;

  PYCONV_INLINE int slots() const { return samples * folds * channels * repeats; }
  PYCONV_INLINE int groups() const { return group_channels.quotient(channels); }

  struct Owner {
    int channel, set;
  };
  PYCONV_INLINE Owner owner(int slot) const {
    int rest = repeats.quotient(slot);
    const int channel = channels.take(rest);
    return {channel, folds.quotient(rest) * groups() + group_channels.quotient(channel)};
  }
};

// GradientSums for each channel, which added down the rows are the parameters' gradients.
struct ParameterRows {
  void* data;
  int rows, channels;
};

// From Moments, writes mean and rstd and moves the running statistics.
void merge_moments(const NormProblem&, const NormData&, const Partials&, const Context&);

// From GradientSums, writes dweight and dbias. `set_means`, unless null, gets for each set the
// means of the two sums' terms times their weights.
void merge_gradients(const NormProblem&, const NormData&, const Partials&, void* set_means,
                     const Context&);

// The scratch of a layer or RMS norm: a row of GradientSums for each block, up to `blocks`.
size_t parameter_scratch_size(const NormProblem&, int64_t blocks, size_t limit);
// Those rows, for as many of `blocks` as have room. Without any scratch they all do.
Partials parameter_partials(const NormProblem&, int64_t blocks, size_t scratch_size,
                            const Context&);

}  // namespace pyconv::cuda::norm
