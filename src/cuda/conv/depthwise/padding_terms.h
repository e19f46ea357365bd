// Backward-data under a padding mode, for small filters in narrow groups.
//
// A small kernel goes first. For each pixel that the padding repeats, it adds up the terms that
// fall on its copies, and leaves that sum in the scratch in the wide type. The main kernel then
// runs as for zero padding, but starts those pixels from their sums. So every result is rounded
// once.
#pragma once

#include "core/conv/problem.h"
#include "cuda/device/index.h"

namespace pyconv::cuda {

inline bool has_padding_terms(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData && !p.input.is_plain();
}

// The problem as the main kernel sees it.
inline ConvProblem without_padding_terms(ConvProblem p) {
  if (has_padding_terms(p)) p.input = {};
  return p;
}

// For the ConvAlgorithm::fuses_input of an algorithm whose kernels take PaddingTerms.
bool fuses_padding_terms(const ConvProblem&, const ConvAlgorithm&);

struct PaddingTerms {
  // The pixels of an axis that are repeated. They are numbered from the first range on.
  struct Ends {
    Range<int> ranges[2];

    PYCONV_INLINE int count() const { return length(0) + length(1); }
    PYCONV_INLINE int length(int end) const { return ranges[end].end - ranges[end].begin; }
    // -1 for any other pixel.
    PYCONV_INLINE int number(int i) const {
      const int first = i - ranges[0].begin, second = i - ranges[1].begin;
      return unsigned(first) < unsigned(length(0))    ? first
             : unsigned(second) < unsigned(length(1)) ? length(0) + second
                                                      : -1;
    }
    PYCONV_INLINE int pixel(int number) const {
      return number < length(0) ? ranges[0].begin + number : ranges[1].begin + number - length(0);
    }
  };

  PaddingTerms() = default;
  // If the main kernel `turns` a lone axis, it takes that for the height.
  explicit PaddingTerms(const ConvProblem&, bool turns = false);

  // Makes the sums in `scratch`, if the problem has any, and returns the main kernel's argument.
  PaddingTerms make(const ConvProblem&, const ConvData&, void* scratch, const Context&) const;

  // Whether there are any, in a run.
  PYCONV_INLINE explicit operator bool() const { return sums; }

  // The sums are three rims, each like x but for one axis, on which it has only the ends. Where
  // they cross, the rows have the sum. These give a place in each, from a number and two
  // coordinates.
  PYCONV_INLINE int in_layers(int number, int ih, int iw) const {
    return (number * size.h + ih) * size.w + iw;
  }
  PYCONV_INLINE int in_rows(int id, int number, int iw) const {
    return starts.h + (id * h.count() + number) * size.w + iw;
  }
  PYCONV_INLINE int in_columns(int id, int ih, int number) const {
    return starts.w + (id * size.h + ih) * w.count() + number;
  }

  void* sums;
  size_t scratch_size;
  int sample, channel, position;  // their strides, in x's order
  Ends d, h, w;
  Point<int> size, starts;  // of x; and the first place of each rim
  int places;
  bool is_turned;
};

}  // namespace pyconv::cuda
