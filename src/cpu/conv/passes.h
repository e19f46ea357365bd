// The passes that the rows of the algorithm table are made of.
#pragma once

#include "core/conv/problem.h"
#include "cpu/simd.h"

namespace pyconv::cpu::PYCONV_ISA {

// What lies side by side in a vector.
enum class Across {
  kFilters,   // the channels that one group makes: the implicit matrix product
  kGroups,    // groups of one channel in and one out
  kChannels,  // those that one group reads: dot products
  kWidth,     // neighbouring positions
};

// Forward and backward-data, across any but the width.
size_t panel_scratch_size(const ConvProblem&, Across);
void run_panels(const ConvProblem&, const ConvData&, const Context&, Across);
// Whether backward-data can take the problem's padding mode.
bool can_fold_across_groups(const ConvProblem&);

// With at most so many channels, which come last, backward-weight stages x as it is.
inline constexpr int64_t kNarrowPixel = 8;

// Backward-weight, across any of the four.
size_t weight_scratch_size(const ConvProblem&, Across);
void run_weight_gradient(const ConvProblem&, const ConvData&, const Context&, Across);

// Any pass, across any but the width.
template <Across kAcross>
size_t product_scratch_size(const ConvProblem& p) {
  return (p.pass == Pass::kBackwardWeight ? weight_scratch_size : panel_scratch_size)(p, kAcross);
}
template <Across kAcross>
void run_product(const ConvProblem& p, const ConvData& data, const Context& context) {
  (p.pass == Pass::kBackwardWeight ? run_weight_gradient : run_panels)(p, data, context, kAcross);
}

inline int64_t lanes_of(DType dtype) {
  return dtype == DType::kFloat64 ? kLanes<double> : kLanes<float>;
}

// What an algorithm fuses by using the loader and the epilogue.
inline bool reads_x(const ConvProblem& p) { return p.pass != Pass::kBackwardData; }
inline bool always(const ConvProblem&) { return true; }

// Whether another algorithm, which must have a `reluctance`, would take the problem.
inline bool is_willing(const ConvAlgorithm& algorithm, const ConvProblem& p) {
  return !algorithm.refusal(p) && !algorithm.reluctance(p);
}

}  // namespace pyconv::cpu::PYCONV_ISA
