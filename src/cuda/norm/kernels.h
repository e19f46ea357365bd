// The GPU's norm kernels, and what they are all given.
#pragma once

#include <bit>
#include <cmath>

#include "core/norm/moments.h"
#include "core/norm/problem.h"

namespace pyconv::cuda::norm {

inline constexpr int kThreads = 256;

extern const NormKernel kWholeSets;   // batch and group norm
extern const NormKernel kPerChannel;  // those that kWholeSets passes on
extern const NormKernel kPlanes;      // layer and RMS norm, channels-first
extern const NormKernel kRows;        // layer and RMS norm, channels-last
extern const NormKernel kLongRows;    // those that kRows passes on

struct Call : NormData {
  Call(const NormProblem& p, const NormData& data)
      : NormData(data),
        activation(p.activation),
        eps(p.eps),
        inverse_size(1.0 / p.set_size()),
        scale(p.moment_parts ? kMomentScale
                             : std::ldexp(0.25, -(std::bit_width(uint64_t(p.set_size())) + 1) / 2)),
        inverse_scale(1 / scale),
        variance_factor(inverse_size / scale / scale),
        wide_parameters(p.parameter_type != p.dtype),
        wide_running(p.running_type != p.dtype),
        centres(p.kind != NormKind::kRms),
        frozen(p.frozen) {}

  Activation activation;
  double eps, inverse_size;
  // Moments are of x times this power of two, so that no sum overflows unless the variance does.
  double scale, inverse_scale, variance_factor;
  bool wide_parameters, wide_running, centres, frozen;
};

inline bool has_pitches(const NormProblem& p) { return p.x_pitch || p.y_pitch || p.dy_pitch; }

// The bytes of a number that is computed with.
inline size_t wide_size(DType dtype) { return dtype == DType::kFloat64 ? 8 : 4; }

// The elements of a 16-byte access if runs of `run` elements allow one, else 1.
inline int pack_size(const NormProblem& p, int64_t run) {
  const int size = 16 / size_of(p.dtype);
  return p.aligned && run % size == 0 ? size : 1;
}

}  // namespace pyconv::cuda::norm
