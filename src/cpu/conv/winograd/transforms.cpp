#include "cpu/conv/winograd/transforms.h"

#include <algorithm>
#include <array>

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

// The last point of every transform is infinity. These lose fewer digits than the usual +-2.
constexpr double kPoints[kMaxPoints - 1] = {1, -1, 0, 0.5, -2};
static_assert(kPoints[kUnitPoint] == 1);

struct Coefficients {
  int rows, columns;
  double at[kMaxPoints][kMaxPoints] = {};

  constexpr Coefficients transposed() const {
    Coefficients result{columns, rows};
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) result.at[j][i] = at[i][j];
    }
    return result;
  }
};

// Evaluates a polynomial of `terms` coefficients at each point.
constexpr Coefficients evaluation(int points, int terms) {
  Coefficients m{points, terms};
  for (int i = 0; i < points - 1; ++i) {
    for (int j = 0; j < terms; ++j) m.at[i][j] = j ? m.at[i][j - 1] * kPoints[i] : 1;
  }
  m.at[points - 1][terms - 1] = 1;
  return m;
}

// Row i is the polynomial that vanishes at every finite point but the i-th.
constexpr Coefficients interpolation(int points) {
  Coefficients m{points, points};
  for (int i = 0; i < points; ++i) {
    double* row = m.at[i];
    row[0] = 1;
    for (int root = 0; root < points - 1; ++root) {
      if (root == i) continue;
      for (int j = points - 1; j >= 0; --j) row[j] = (j ? row[j - 1] : 0) - kPoints[root] * row[j];
    }
  }
  return m;
}

constexpr Coefficients coefficients(Matrix matrix, int taps) {
  const int points = points_for(taps);
  const Coefficients a = evaluation(points, outputs_for(taps));
  Coefficients g = evaluation(points, taps);  // which also takes Lagrange's denominators
  for (int i = 0; i < points - 1; ++i) {
    double denominator = 1;
    for (int k = 0; k < points - 1; ++k) denominator *= k == i ? 1 : kPoints[i] - kPoints[k];
    for (int j = 0; j < taps; ++j) g.at[i][j] /= denominator;
  }
  const Coefficients all[] = {interpolation(points), g, a.transposed(), a, g.transposed()};
  return all[int(matrix)];
}

// Multiplies each of `count` columns by the matrix. The compiler drops the zeros and the ones.
template <Matrix kMatrix, int kTaps, class W>
void multiply_columns(Patch<W> from, Patch<W> to, int count, int64_t length) {
  static constexpr Coefficients kM = coefficients(kMatrix, kTaps);
  for (; count > 0; --count, from.data += from.column_stride, to.data += to.column_stride) {
    for (int64_t at = 0; at < length; at += kLanes<W>) {
      Vector<W> column[kM.columns];
#pragma GCC unroll 6
      for (int j = 0; j < kM.columns; ++j) column[j] = load(from.data + j * from.row_stride + at);
#pragma GCC unroll 6
      for (int i = 0; i < kM.rows; ++i) {
        Vector<W> sum = splat<W>(-0.0);  // adding to which is no operation
#pragma GCC unroll 6
        for (int j = kM.columns - 1; j >= 0; --j) {
          if (kM.at[i][j] != 0) sum += W(kM.at[i][j]) * column[j];
        }
        store(to.data + i * to.row_stride + at, sum);
      }
    }
  }
}

template <class W>
struct Multiplier {
  void (*apply)(Patch<W>, Patch<W>, int count, int64_t length);
  int rows, columns;
};

template <class W, size_t... kIndex>
constexpr auto multipliers(std::index_sequence<kIndex...>) {
  constexpr auto matrix = [](int index) { return Matrix(index / kMaxTaps); };
  constexpr auto taps = [](int index) { return index % kMaxTaps + 1; };
  return std::array{Multiplier<W>{multiply_columns<matrix(kIndex), taps(kIndex), W>,
                                  coefficients(matrix(kIndex), taps(kIndex)).rows,
                                  coefficients(matrix(kIndex), taps(kIndex)).columns}...};
}

}  // namespace

template <class W>
void transform(Matrix matrix, int height_taps, int width_taps, Patch<W> from, Patch<W> to,
               int64_t length) {
  static constexpr auto kAll = multipliers<W>(std::make_index_sequence<5 * kMaxTaps>());
  const auto& down = kAll[int(matrix) * kMaxTaps + height_taps - 1];
  const auto& across = kAll[int(matrix) * kMaxTaps + width_taps - 1];
  const auto rows_of = [](Patch<W> p) { return Patch<W>{p.data, p.column_stride, p.row_stride}; };
  if (height_taps == 1) return across.apply(rows_of(from), rows_of(to), 1, length);
  if (width_taps == 1) return down.apply(from, to, 1, length);

  constexpr int64_t kRun = 256 / sizeof(W);
  alignas(64) W memory[kMaxPoints * kMaxPoints * kRun];
  const Patch<W> half{memory, kMaxPoints * kRun, kRun};
  for (; length > 0; length -= kRun, from.data += kRun, to.data += kRun) {
    down.apply(from, half, across.columns, std::min(length, kRun));
    across.apply(rows_of(half), rows_of(to), down.rows, std::min(length, kRun));
  }
}

template void transform(Matrix, int, int, Patch<float>, Patch<float>, int64_t);
template void transform(Matrix, int, int, Patch<double>, Patch<double>, int64_t);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
