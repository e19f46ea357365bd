// The multiplications of every fast algorithm: one register-blocked loop, fed in three ways.
//
// Operands are addressed through tables of offsets. That is what makes the matrix product
// implicit: with the offsets of pixels in one table and those of (channel, tap) pairs in the other,
// a padded tile of the image *is* the column matrix, or with the tables exchanged its transpose.
#pragma once

#include <span>

#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

using Offsets = std::span<const int32_t>;

// The widest panel: six rows of it fill the registers.
inline constexpr int kPanelVectors = kVectorRegisters / 8;
template <class W>
inline constexpr int kPanelWidth = kPanelVectors * kLanes<W>;

template <class W>
inline constexpr W kZeros[kPanelWidth<W>] = {};

// For each row i, and each j below `width`, which is whole vectors and at most kPanelWidth:
//
//   sums[sum_rows[i] + j] += sum over k of  tile[rows[i] + terms[k]] * panel[k * width + j]
template <class W>
struct PanelProduct {
  const W* tile;
  Offsets rows, terms;
  const W* panel;
  int64_t width;
  W* sums;
  const int32_t* sum_rows;
  bool lanewise = false;     // read tile[rows[i] + terms[k] + j] instead
  const W* start = nullptr;  // if given, add to start[j] instead of to the old sums
};

// For each row i, and each j below `length`:
//
//   sums[sum_rows[i] + j] += sum over k of  weights[rows[i] + weight_terms[k]] * tile[terms[k] + j]
//
// It runs on past `length`, in the tile and in the sums, by less than kLineSlack.
template <class W>
struct LineProduct {
  const W* weights;
  Offsets rows;
  const int32_t* weight_terms;
  const W* tile;
  Offsets terms;
  int64_t length;
  W* sums;
  const int32_t* sum_rows;
};

template <class W>
inline constexpr int kLineSlack = 8 * kLanes<W>;

// Both sum a few hundred terms at a time in registers, so long sums are blocked.
template <class W>
void multiply(const PanelProduct<W>&);
template <class W>
void multiply(const LineProduct<W>&);

}  // namespace pyconv::cpu::PYCONV_ISA
