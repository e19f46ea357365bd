// A filter's w may be in host memory. It is read while the call is queued, and never again.
#pragma once

#include <cstring>

#include "core/filter/problem.h"

namespace pyconv::cuda::filter {

// The bytes that hold the weights, from the one whose indices are all zero.
Range<int64_t> bytes_of_w(const FilterProblem&);

// A few weights as part of a kernel's arguments, which saves a launch and the scratch.
class InlineWeights {
 public:
  static bool can_hold(const FilterProblem& p) {
    return p.w_is_on_host && bytes_of_w(p).size() <= kBytes;
  }

  // Both do nothing unless w is in host memory.
  void fill(const FilterProblem& p, const void* w) {
    if (!p.w_is_on_host) return;
    const Range<int64_t> range = bytes_of_w(p);
    std::memcpy(bytes_, static_cast<const std::byte*>(w) + range.begin, range.size());
    origin_ = -range.begin;
  }
  PYCONV_INLINE const void* or_else(const FilterProblem& p, const void* w) const {
    return p.w_is_on_host ? bytes_ + origin_ : w;
  }

 private:
  static constexpr int kBytes = 1024;

  int64_t origin_;
  alignas(8) std::byte bytes_[kBytes];
};

// Prepares an algorithm that reads w from the GPU's memory. If w is not there, it is first written
// to the scratch.
PreparedFilter with_w_on_gpu(FilterProblem, PreparedFilter (*prepare)(const FilterProblem&));
template <auto kPrepare>
PreparedFilter with_w_on_gpu(const FilterProblem& p) {
  return with_w_on_gpu(p, kPrepare);
}

// The same for an algorithm that has InlineWeights.
template <auto kPrepare>
PreparedFilter with_inline_w(const FilterProblem& p) {
  return InlineWeights::can_hold(p) ? kPrepare(p) : with_w_on_gpu(p, kPrepare);
}

}  // namespace pyconv::cuda::filter
