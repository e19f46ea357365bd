// The multiplications of every fast algorithm: one register-blocked loop, fed in three ways.
//
// Operands are addressed through tables of offsets. That is what makes the matrix product
// implicit: with the offsets of pixels in one table and those of (channel, tap) pairs in the other,
// a padded stage of the image *is* the column matrix, or with the tables exchanged its transpose.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/conv/prefetch.h"

namespace pyconv::cpu::PYCONV_ISA {

using Offsets = std::span<const int32_t>;

// The widest panel: six rows of it fill the registers.
inline constexpr int kPanelVectors = kVectorRegisters / 8;
template <class W>
inline constexpr int kPanelWidth = kPanelVectors * kLanes<W>;

// A product sums a run of about so many terms in registers before it adds them to memory. That many
// rows of a panel stay in the first-level cache.
inline constexpr int64_t kRun = kVectorBytes * kPanelVectors > 64 ? 128 : 256;
inline int64_t runs_in(int64_t terms) { return ceil_div(terms, kRun + kRun / 8); }

// Cuts [0, terms) into equal runs.
template <class Visit>
void for_each_run(int64_t terms, Visit visit) {
  if (terms == 0) return;
  const int64_t length = ceil_div(terms, runs_in(terms));
  for (int64_t k = 0; k < terms; k += length) visit(Range{k, std::min(terms, k + length)});
}

// For each row i, and each j below `width`, which is whole vectors and at most kPanelWidth:
//
//   sums[sum_rows[i] + j] += sum over k of  stage[rows[i] + terms[k]] * panel[k * width + j]
template <class W>
struct PanelProduct {
  const W* stage;
  Offsets rows, terms;
  const W* panel;
  int64_t width;
  W* sums;
  const int32_t* sum_rows;
  int tail = 0;  // if not 0, only so many sums of the last vector exist; needs kHasMaskedMoves
  bool lanewise = false;   // read stage[rows[i] + terms[k] + j] instead
  bool overwrite = false;  // the old sums count as zero
  PrefetchQueue* prefetches = nullptr;
};

// For each row i, and each j below `length`:
//
//   sums[sum_rows[i] + j] += sum over k of  weights[rows[i] + weight_terms[k]] * stage[terms[k] +
//   j]
//
// It runs on past `length`, in the stage and in the sums, by less than kLineSlack.
template <class W>
struct LineProduct {
  const W* weights;
  Offsets rows;
  const int32_t* weight_terms;
  const W* stage;
  Offsets terms;
  int64_t length;
  W* sums;
  const int32_t* sum_rows;
  PrefetchQueue* prefetches = nullptr;
};

template <class W>
inline constexpr int kLineSlack = 8 * kLanes<W>;

template <class W>
void multiply(const PanelProduct<W>&);
template <class W>
void multiply(const LineProduct<W>&);

}  // namespace pyconv::cpu::PYCONV_ISA
