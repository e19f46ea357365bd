// In a batch or group norm, all the elements of a column go through one affine function.
#pragma once

#include "cuda/norm/element.cuh"

namespace pyconv::cuda::norm {

template <class R>
struct Affine {
  R mean, scale, shift;
  PYCONV_DEVICE R operator()(R x) const { return fma(x - mean, scale, shift); }
};

// What reaches x through the statistics is a line in x.
template <class R>
struct InputGradient : Affine<R> {
  R slope, intercept;

  // `means` are those over the set of the sums' terms times their weights.
  PYCONV_DEVICE void take(const GradientSums<R>& means, R rstd) {
    slope = means.with_x * rstd * rstd, intercept = means.plain * rstd;
  }
  PYCONV_DEVICE R dx(R gradient, R x) const {
    return gradient * this->scale - ((x - this->mean) * slope + intercept);
  }
};

// Stores a set's statistics, and moves the running ones towards them.
template <class T>
PYCONV_DEVICE void record(const Call& a, int set, const Statistics<Wide<T>>& batch,
                          Wide<T> momentum) {
  using R = Wide<T>;
  store_statistics<T>(a, set, batch.mean, batch.rstd);
  if (!a.running_mean && !a.running_var) return;
  const auto toward = [&](const void* running, R target) {
    const R old = load_either<T>(running, a.wide_running, set)[0];
    const R value = isfinite(old) ? (1 - momentum) * old + momentum * target : target;
    return a.wide_running ? value : widen(narrow<T>(value));
  };
  const R mean = toward(a.running_mean, batch.mean);
  const R variance = toward(a.running_var, batch.variance / R(1 - a.inverse_size));
  if (!isfinite(mean) || !isfinite(variance)) return;
  store_either<T>(a.running_mean, a.wide_running, set, mean);
  store_either<T>(a.running_var, a.wide_running, set, variance);
}

template <class T>
PYCONV_DEVICE void store_parameter_gradients(const Call& a, int channel, GradientSums<Wide<T>> s) {
  store_either<T>(a.dweight, a.wide_parameters, channel, s.with_x);
  store_either<T>(a.dbias, a.wide_parameters, channel, s.plain);
}

}  // namespace pyconv::cuda::norm
