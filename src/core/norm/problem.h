// A normalisation pass, as the kernels see it. The elements of x are dealt into sets, and
//
//   y = activation((x - mean) * rstd * weight + bias + residual),  rstd = 1 / sqrt(variance + eps)
//
// with the mean and variance of the element's set, and the weight and bias of its channel.
#pragma once

#include "core/elementwise/activation.h"
#include "core/plan/context.h"
#include "core/tensor/layout.h"

namespace pyconv {

enum class NormKind : uint8_t {
  kBatch,  // a set for each channel
  kGroup,  // for each sample and group of channels; instance norm has a group for each channel
  kLayer,  // for each sample and pixel
  kRms     // as kLayer, but the mean is taken to be zero
};

// No size is zero. x and all that is shaped like it are (batch, channels, pixels) in `order`, and
// dense unless they have a pitch.
struct NormProblem {
  NormKind kind;
  bool backward;
  DType dtype;
  DType parameter_type;  // of weight, bias and their gradients: dtype, or float32 beside 16 bits
  DType running_type;    // of running_mean and running_var: likewise
  Device device;
  int64_t batch, channels, pixels;
  int64_t groups;  // of kGroup
  Order order;     // channels-last if there is one pixel, else channels-first if one channel
  double eps;
  double momentum;
  Activation activation;
  // The statistics of a kBatch are the running ones, which do not depend on x and do not change.
  bool frozen;
  bool wants_parameter_gradients;
  bool aligned;  // every tensor shaped like x starts on a multiple of 16 bytes
  // Zero, or else that of a channels-last tensor (core/tensor/pitch.h). See `takes_pitches`.
  int64_t x_pitch, y_pitch, dy_pitch;
  // Of x's moments (moments.h), if they are given. A kernel may use them in place of its own sums.
  int64_t moment_parts;

  PYCONV_INLINE bool is_per_pixel() const { return kind >= NormKind::kLayer; }
  PYCONV_INLINE int64_t sets() const {
    return kind == NormKind::kBatch ? channels : batch * (is_per_pixel() ? pixels : groups);
  }
  PYCONV_INLINE int64_t set_size() const { return batch * channels * pixels / sets(); }
};

// Any but x, forward's y, and backward's dy and rstd may be null. y may be x or the residual, and
// dx or dresidual may be dy.
struct NormData {
  const void *x, *weight, *bias;
  // Backward needs the residual only to find the activation's slope. For a piecewise linear
  // activation that keeps signs it may be given y instead.
  const void* residual;
  void* y;
  // One for each set, in float32, or in float64 for float64. Forward writes and backward reads.
  // A variance that overflows gives an rstd of NaN.
  void *mean, *rstd;
  // Of a kBatch. Unless it is frozen, forward moves them by `momentum` towards the mean and the
  // unbiased variance, but leaves both of a channel as they are if either would not be finite.
  // One that is not finite to begin with is replaced by the batch's.
  void *running_mean, *running_var;
  const void* dy;
  void *dx, *dweight, *dbias, *dresidual;
  const void* moments;
};

struct NormKernel {
  // Scratch for partial sums: at most `limit`, unless the kernel cannot do with so little.
  size_t (*scratch_size)(const NormProblem&, size_t limit);
  // `scratch_size` is what the function above returned.
  void (*run)(const NormProblem&, const NormData&, size_t scratch_size, const Context&);
  bool takes_pitches;  // of a kBatch or kGroup
};

}  // namespace pyconv
