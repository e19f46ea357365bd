#include "cpu/norm/statistics.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace pyconv::cpu::PYCONV_ISA::norm {
namespace {

constexpr double kMostCancelled = 3;   // variances
constexpr int64_t kWorthAGuess = 256;  // elements in a set; a smaller one's first pivot is zero

}  // namespace

template <class W>
[[gnu::noinline]] void read(const void* data, DType dtype, int64_t first, int64_t count,
                            W* values) {
  with_float_type(dtype, [&]<class T>() {
    const T* source = static_cast<const T*>(data) + first;
    for (int64_t i = 0; i < count; ++i) values[i] = widen(source[i]);
  });
}

template <class W>
[[gnu::noinline]] void write(void* data, DType dtype, int64_t first, int64_t count,
                             const W* values) {
  if (!data) return;
  with_float_type(dtype, [&]<class T>() {
    T* target = static_cast<T*>(data) + first;
    for (int64_t i = 0; i < count; ++i) target[i] = narrow<T>(values[i]);
  });
}

template <class W>
void Statistics<W>::start(const Box& block, const Sets<W>& sets) const {
  const int64_t count = block.sets.size();
  std::fill_n(sets.mean, count, W{0});
  if (p.backward) {
    if (data.mean) std::copy_n(static_cast<const W*>(data.mean) + sets.first, count, sets.mean);
    std::copy_n(static_cast<const W*>(data.rstd) + sets.first, count, sets.rstd);
  } else if (p.frozen) {
    read(data.running_mean, p.running_type, sets.first, count, sets.mean);
    read(data.running_var, p.running_type, sets.first, count, sets.rstd);
    for (int64_t s = 0; s < count; ++s) sets.rstd[s] = 1 / std::sqrt(sets.rstd[s] + p.eps);
    publish(count, sets);
  } else if (p.is_per_pixel() ? p.kind == NormKind::kLayer && tiling.splits > 1
                              : tiling.set_size >= kWorthAGuess) {
    with_float_type(p.dtype, [&]<class T>() { guess_means<T>(block, sets.mean); });
  }
}

template <class W>
bool Statistics<W>::move_pivots(int64_t count, const Sets<W>& sets) const {
  if (p.kind == NormKind::kRms) return false;
  const double share = 1.0 / tiling.set_size;
  int64_t moved = 0;
  for (int64_t s = 0; s < count; ++s) {
    const double d = sets.sums[0][s] * share, variance = sets.sums[1][s] * share - d * d;
    const W pivot = sets.mean[s], mean = pivot + d;
    const bool is_near = (d * d <= kMostCancelled * variance) & (variance < INFINITY);
    const bool moves = !is_near & (mean != pivot) & (mean - mean == 0);
    sets.mean[s] = moves ? mean : pivot;
    moved += moves;
  }
  return moved;
}

template <class W>
void Statistics<W>::finish_forward(int64_t count, const Sets<W>& sets) const {
  const double share = 1.0 / tiling.set_size, eps = p.eps;
  double *means = sets.sums[0], *variances = sets.sums[1];
  if (p.kind == NormKind::kRms) std::fill_n(means, count, 0.0);
  for (int64_t s = 0; s < count; ++s) {
    const double d = means[s] * share;
    variances[s] = variances[s] * share - d * d;
    means[s] = sets.mean[s] + d;
  }
  for (int64_t s = 0; s < count; ++s) {
    if (std::isfinite(variances[s])) continue;
    variances[s] = std::isfinite(means[s]) ? slow_variance(sets.first + s, means[s]) : NAN;
  }
  for (int64_t s = 0; s < count; ++s) {
    variances[s] = variances[s] < 0 ? 0 : variances[s];
    sets.mean[s] = means[s];
    sets.rstd[s] = 1 / std::sqrt(variances[s] + eps);
  }
  publish(count, sets);
  if (!data.running_mean) return;
  with_float_type(p.running_type, [&]<class T>() {
    T* running_mean = static_cast<T*>(data.running_mean) + sets.first;
    T* running_var = static_cast<T*>(data.running_var) + sets.first;
    const double bessel = tiling.set_size / (tiling.set_size - 1.0);
    for (int64_t s = 0; s < count; ++s) {
      const T mean = moved(running_mean[s], means[s]);
      const T variance = moved(running_var[s], variances[s] * bessel);
      if (!std::isfinite(widen(mean)) || !std::isfinite(widen(variance))) continue;
      running_mean[s] = mean, running_var[s] = variance;
    }
  });
}

template <class W>
void Statistics<W>::finish_backward(int64_t count, const Sets<W>& sets) const {
  double *of_g = sets.sums[0], *of_gz = sets.sums[1];
  for (int64_t s = 0; s < count; ++s) of_gz[s] *= sets.rstd[s];
  if (p.kind == NormKind::kBatch) {  // whose sums are a channel's, and lack its weight
    write(data.dbias, p.parameter_type, sets.first, count, of_g);
    write(data.dweight, p.parameter_type, sets.first, count, of_gz);
    if (data.weight) read(data.weight, p.parameter_type, sets.first, count, sets.shift);
    for (int64_t s = 0; s < count && data.weight; ++s) {
      of_g[s] *= sets.shift[s], of_gz[s] *= sets.shift[s];
    }
  }
  if (p.kind == NormKind::kRms) std::fill_n(of_g, count, 0.0);
  const double share = 1.0 / tiling.set_size;
  for (int64_t s = 0; s < count; ++s) {
    const double rstd = sets.rstd[s];
    sets.shift[s] = of_g[s] * share * rstd;
    sets.tilt[s] = of_gz[s] * share * rstd * rstd;
  }
}

template <class W>
template <class T>
void Statistics<W>::guess_means(const Box& block, W* means) const {
  const int64_t step = tiling.set_lines * (tiling.sets_are_rows ? tiling.columns : 1);
  const int64_t rows = tiling.sets_are_rows ? tiling.set_lines : tiling.rows;
  const int64_t columns = tiling.sets_are_rows ? tiling.columns : tiling.set_lines;
  for (int64_t k = 0; k < 8; ++k) {
    const int64_t plane = block.planes.begin + block.planes.size() * k / 8;
    const int64_t row = block.rows.begin + rows * (2 * k + 1) * 7 / 113;
    const int64_t column = block.columns.begin + columns * (2 * (3 * k % 8) + 1) * 7 / 113;
    const T* x = row_of_x<T>(plane, row) + column;
    for (int64_t s = 0; s < block.sets.size(); ++s) means[s] += widen(x[s * step]) / 8;
  }
}

template <class W>
[[gnu::cold]] double Statistics<W>::slow_variance(int64_t set, double mean) const {
  const Box box = tiling.box_of({set, set + 1});
  long double sum = 0;
  with_float_type(p.dtype, [&]<class T>() {
    for (int64_t plane = box.planes.begin; plane < box.planes.end; ++plane) {
      for (int64_t row = box.rows.begin; row < box.rows.end; ++row) {
        const T* x = row_of_x<T>(plane, row);
        for (int64_t c = box.columns.begin; c < box.columns.end; ++c) {
          const long double d = widen(x[c]) - mean;
          if (!std::isfinite(d)) return void(sum = NAN);
          sum += d * d;
        }
      }
    }
  });
  const long double variance = sum / tiling.set_size;
  return variance <= std::numeric_limits<W>::max() ? variance : NAN;
}

template <class W>
template <class T>
T Statistics<W>::moved(T average, double value) const {
  const double old = widen(average);
  return narrow<T>(std::isfinite(old) ? (1 - p.momentum) * old + p.momentum * value : value);
}

template <class W>
void Statistics<W>::publish(int64_t count, const Sets<W>& sets) const {
  if (data.mean) std::copy_n(sets.mean, count, static_cast<W*>(data.mean) + sets.first);
  if (data.rstd) std::copy_n(sets.rstd, count, static_cast<W*>(data.rstd) + sets.first);
}

template void read(const void*, DType, int64_t, int64_t, float*);
template void read(const void*, DType, int64_t, int64_t, double*);
template void write(void*, DType, int64_t, int64_t, const double*);
template struct Statistics<float>;
template struct Statistics<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::norm
