#include "cpu/conv/microkernel.h"

#include <algorithm>

#include "cpu/partial_vectors.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// sums(i)[vector j] += sum over k in `run` of left(k, i, j) * right(k, j).
template <int kRows, int kVectors, class W, class Left, class Right, class Sums>
PYCONV_INLINE void microkernel(Range<int64_t> run, Left left, Right right, Sums sums, int tail,
                               bool overwrite, PrefetchQueue* prefetches) {
  static constexpr W kZeros[kVectors * kLanes<W>] = {};
  Vector<W> block[kRows][kVectors] = {};
  const auto add_term = [&](int64_t k) __attribute__((always_inline)) {
  // The shorter side stays in registers while the longer one streams past.
#pragma GCC unroll 32
    for (int n = 0; n < kRows * kVectors; ++n) {
      const int i = kRows < kVectors ? n % kRows : n / kVectors;
      const int j = kRows < kVectors ? n / kRows : n % kVectors;
      block[i][j] += left(k, i, j) * right(k, j);
    }
  };
  int64_t k = run.begin;
  if (prefetches) {
    const char** line = prefetches->next;
    const char** const end = line + std::min(prefetches->end - line, (run.end - k - 1) / 2);
    prefetches->next = end;
    for (; line < end; ++line, k += 2) {
      __builtin_prefetch(*line, 0, 2);
      add_term(k), add_term(k + 1);
    }
  }
  if (k >= run.end) __builtin_unreachable();
#pragma GCC unroll 2
  for (; k < run.end; ++k) add_term(k);
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
    W* row = sums(i);
    const W* old = overwrite ? kZeros : row;
#pragma GCC unroll 8
    for (int j = 0; j < kVectors; ++j, row += kLanes<W>) {
      if (kHasMaskedMoves && j == kVectors - 1 && tail) {
        store_first(row, block[i][j] + load_first(old + j * kLanes<W>, tail), tail);
      } else {
        store(row, block[i][j] + load(old + j * kLanes<W>));
      }
    }
  }
}

// Keeps a row's address in a register of its own, so that one index serves all the rows.
template <class W>
PYCONV_INLINE const W* pinned(const W* address) {
  asm("" : "+r"(address));
  return address;
}

// The rows from `first` on: kRows at a time, and the rest with a smaller block.
template <int kRows, int kVectors, bool kLanewise, class W>
[[gnu::noinline]] void panel_rows(const PanelProduct<W>& p, Range<int64_t> run, size_t first) {
  const int32_t* terms = p.terms.data();
  const W* panel = p.panel;
  for (; first + kRows <= p.rows.size(); first += kRows) {
    if (kRows == 6 && first + 8 == p.rows.size()) break;  // two blocks of four are quicker
    const W* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = pinned(p.stage + p.rows[first + i]);
    microkernel<kRows, kVectors, W>(
        run,
        [&](int64_t k, int i, int j) {
          return kLanewise ? load(rows[i] + terms[k] + j * kLanes<W>) : splat(rows[i][terms[k]]);
        },
        [&](int64_t k, int j) { return load(panel + (k * kVectors + j) * kLanes<W>); },
        [&](int i) { return p.sums + p.sum_rows[first + i]; }, p.tail,
        run.begin == 0 && p.overwrite, p.prefetches);
  }
  if constexpr (kRows > 1) {
    if (first < p.rows.size()) {
      panel_rows<(kRows > 4 ? 4 : kRows / 2), kVectors, kLanewise>(p, run, first);
    }
  }
}

template <int kVectors, class W>
void panel_of_width(const PanelProduct<W>& p, Range<int64_t> run) {
  if constexpr (kVectors > 1) {
    if (p.width < kVectors * kLanes<W>) return panel_of_width<kVectors - 1>(p, run);
  }
  constexpr int kRows = kVectors == 1 ? 8 : 6;  // eight sums hide the latency of one
  if (p.lanewise) return panel_rows<kRows, kVectors, true>(p, run, 0);
  panel_rows<kRows, kVectors, false>(p, run, 0);
}

template <int kRows, class W>
[[gnu::noinline]] void line_rows(const LineProduct<W>& p, Range<int64_t> run, size_t first) {
  constexpr int kVectors = std::min(8, 6 * kPanelVectors / kRows);
  const int32_t *terms = p.terms.data(), *weight_terms = p.weight_terms;
  // Seven to nine rows make two blocks of middling size.
  for (size_t left; (left = p.rows.size() - first) >= kRows; first += kRows) {
    if (kRows == 6 && (left == 7 || left == 8)) break;
    const W* rows[kRows];
    for (int i = 0; i < kRows; ++i) rows[i] = pinned(p.weights + p.rows[first + i]);
    for (int64_t at = 0; at < p.length; at += kVectors * kLanes<W>) {
      const W* line = pinned(p.stage + at);
      microkernel<kRows, kVectors, W>(
          run, [&](int64_t k, int i, int) { return splat(rows[i][weight_terms[k]]); },
          [&](int64_t k, int j) { return load(pinned(line + terms[k]) + j * kLanes<W>); },
          [&](int i) { return p.sums + p.sum_rows[first + i] + at; }, 0, false, p.prefetches);
    }
  }
  if constexpr (kRows > 1) {
    if (first < p.rows.size()) line_rows<(kRows > 4 ? 4 : kRows - 1)>(p, run, first);
  }
}

}  // namespace

template <class W>
void multiply(const PanelProduct<W>& p) {
  for (size_t i = 0; p.terms.empty() && p.overwrite && i < p.rows.size(); ++i)
    std::fill_n(p.sums + p.sum_rows[i], p.width - (p.tail ? kLanes<W> - p.tail : 0), W{});
  for_each_run(p.terms.size(), [&](auto run) { panel_of_width<kPanelVectors>(p, run); });
}

template <class W>
void multiply(const LineProduct<W>& p) {
  for_each_run(p.terms.size(), [&](auto run) { line_rows<6>(p, run, 0); });
}

template void multiply(const PanelProduct<float>&);
template void multiply(const PanelProduct<double>&);
template void multiply(const LineProduct<float>&);
template void multiply(const LineProduct<double>&);

}  // namespace pyconv::cpu::PYCONV_ISA
