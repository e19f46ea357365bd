#include "cpu/conv/winograd/transforms.h"

#include <algorithm>
#include <array>

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

// Of a transform with five or six points, whose last is infinity. Among pairs +-p with few enough
// bits to keep A and B exact, these have about the smallest gains: a third and two thirds of those
// of the usual small whole numbers and halves.
constexpr double point(int points, int index) {
  constexpr double kOfFive[] = {7.0 / 16, -7.0 / 16, 20.0 / 16, -20.0 / 16};
  constexpr double kOfSix[] = {11.0 / 16, -11.0 / 16, 23.0 / 16, -23.0 / 16, 0};
  return points == 5 ? kOfFive[index] : kOfSix[index];
}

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
    for (int j = 0; j < terms; ++j) m.at[i][j] = j ? m.at[i][j - 1] * point(points, i) : 1;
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
      for (int j = points - 1; j >= 0; --j)
        row[j] = (j ? row[j - 1] : 0) - point(points, root) * row[j];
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
    for (int k = 0; k < points - 1; ++k)
      denominator *= k == i ? 1 : point(points, i) - point(points, k);
    for (int j = 0; j < taps; ++j) g.at[i][j] /= denominator;
  }
  const Coefficients all[] = {interpolation(points), g, a.transposed(), a, g.transposed()};
  return all[int(matrix)];
}

constexpr Gains gains_for(int taps) {
  const Coefficients a = coefficients(Matrix::kOutputsToPoints, taps);
  const Coefficients b = coefficients(Matrix::kInputsToPoints, taps);
  const Coefficients g = coefficients(Matrix::kTapsToPoints, taps);
  const auto square = [](double value) { return value * value; };
  const auto squares = [&](const auto& row) {
    double sum = 0;
    for (double value : row) sum += square(value);
    return sum;
  };
  Gains gains{};
  double of_tap[kMaxTaps] = {};
  for (int p = 0; p < a.rows; ++p) {
    for (int o = 0; o < a.columns; ++o) {
      for (int i = 0; i < b.columns; ++i)
        gains.of_input[o][i] += square(a.at[p][o] * b.at[p][i]) * squares(g.at[p]);
    }
    for (int t = 0; t < taps; ++t) {
      gains.tap_share[p][t] = square(g.at[p][t]) / squares(g.at[p]);
      of_tap[t] += square(g.at[p][t]) * squares(a.at[p]) * squares(b.at[p]);
    }
  }
  gains.of_gradient = std::ranges::max(of_tap) / square(a.columns);
  return gains;
}

// The sum of the products with a row's coefficients, of which every `step`-th from `first` counts.
// The compiler drops the zeros and the ones.
template <class W, int kCount>
PYCONV_INLINE Vector<W> weighted(const double* row, const Vector<W> (&values)[kCount], int first,
                                 int step) {
  Vector<W> sum = splat<W>(-0.0);  // adding to which is no operation
#pragma GCC unroll 6
  for (int j = first; j < kCount; j += step) {
    if (row[j] == 1) sum += values[j];
  }
#pragma GCC unroll 6
  for (int j = first; j < kCount; j += step) {
    if (row[j] != 0 && row[j] != 1) sum += W(row[j]) * values[j];
  }
  return sum;
}

// A matrix whose columns are points, for an input in which each pair of them is replaced by its sum
// and its difference.
constexpr Coefficients for_paired_columns(Coefficients m) {
  for (auto& row : m.at) {
    for (int j = 0; j + 2 < m.columns; j += 2) {
      const double first = row[j], second = row[j + 1];
      row[j] = (first + second) / 2, row[j + 1] = (first - second) / 2;
    }
  }
  return m;
}

struct Steps {
  int64_t from_row, from_column, to_row, to_column;
};

// Multiplies each of `count` columns by the matrix. The coefficients for the points p and -p differ
// only in every other sign, so each pair shares its products.
template <Matrix kMatrix, int kTaps, class W>
void multiply_columns(const W* from, W* to, const Steps& steps, int count, int64_t length) {
  const auto [from_row, from_column, to_row, to_column] = steps;
  constexpr bool kFromPoints =
      kMatrix == Matrix::kPointsToOutputs || kMatrix == Matrix::kPointsToTaps;
  constexpr Coefficients kPlain = coefficients(kMatrix, kTaps);
  static constexpr Coefficients kM = kFromPoints ? for_paired_columns(kPlain) : kPlain;
  constexpr int kPaired = kTaps == 1 ? 0 : 4, kPairedRows = kFromPoints ? 0 : kPaired;
  for (; count > 0; --count, from += from_column, to += to_column) {
    for (int64_t at = 0; at < length; at += kLanes<W>) {
      Vector<W> column[kM.columns];
#pragma GCC unroll 6
      for (int j = 0; j < kM.columns; ++j) column[j] = load(from + j * from_row + at);
#pragma GCC unroll 2
      for (int j = 0; j < kPaired - kPairedRows; j += 2) {
        const Vector<W> first = column[j], second = column[j + 1];
        column[j] = first + second, column[j + 1] = first - second;
      }
      const auto put = [out = to + at, step = to_row](int i, Vector<W> value) {
        store(out + i * step, value);
      };
#pragma GCC unroll 2
      for (int i = 0; i < kPairedRows; i += 2) {
        const int same = kM.at[i][1] == kM.at[i + 1][1];  // the first column with equal signs
        const Vector<W> shared = weighted<W>(kM.at[i], column, same, 2);
        const Vector<W> opposite = weighted<W>(kM.at[i], column, 1 - same, 2);
        put(i, shared + opposite), put(i + 1, shared - opposite);
      }
#pragma GCC unroll 6
      for (int i = kPairedRows; i < kM.rows; ++i) put(i, weighted<W>(kM.at[i], column, 0, 1));
    }
  }
}

template <class W>
struct Multiplier {
  void (*apply)(const W* from, W* to, const Steps&, int count, int64_t length);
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

const Gains& gains(int taps) {
  static constexpr Gains kAll[kMaxTaps] = {gains_for(1), gains_for(2), gains_for(3), gains_for(4),
                                           gains_for(5)};
  return kAll[taps - 1];
}

template <class W>
void transform(Matrix matrix, int height_taps, int width_taps, const Runs<W>& from,
               const Runs<W>& to, int64_t length, const Batch& batch) {
  static constexpr auto kAll = multipliers<W>(std::make_index_sequence<5 * kMaxTaps>());
  const auto& down = kAll[int(matrix) * kMaxTaps + height_taps - 1];
  const auto& across = kAll[int(matrix) * kMaxTaps + width_taps - 1];
  constexpr int64_t kLength = 256 / sizeof(W), kRow = kMaxPoints * kLength;
  alignas(64) W half[kMaxPoints * kRow];
  const Steps first{from.row_stride, from.column_stride, kRow, kLength};
  const Steps second{kLength, kRow, to.column_stride, to.row_stride};
  if (height_taps == 1) {
    return across.apply(from.data, to.data,
                        {from.column_stride, batch.from_step, to.column_stride, batch.to_step},
                        batch.count, length);
  }
  if (width_taps == 1) {
    return down.apply(from.data, to.data,
                      {from.row_stride, batch.from_step, to.row_stride, batch.to_step}, batch.count,
                      length);
  }
  for (int64_t i = 0; i < batch.count; ++i) {
    for (int64_t at = 0; at < length; at += kLength) {
      const int64_t own = std::min(length - at, kLength);
      down.apply(from.data + i * batch.from_step + at, half, first, across.columns, own);
      across.apply(half, to.data + i * batch.to_step + at, second, down.rows, own);
    }
  }
}

template void transform(Matrix, int, int, const Runs<float>&, const Runs<float>&, int64_t,
                        const Batch&);
template void transform(Matrix, int, int, const Runs<double>&, const Runs<double>&, int64_t,
                        const Batch&);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
