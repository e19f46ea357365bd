// Keeps the rounding error of a sum independent of its length.
//
// Each addition that a term goes through can add one rounding to the error, and a float32 result
// may have 335 (core/conv/guard.h). A term goes through at most kLongestRun in the microkernel's
// registers, kMaxRuns in `sums`, one here, and a dozen in the trees that add lanes and chunks.
#pragma once

#include <algorithm>

#include "cpu/conv/microkernel.h"

namespace pyconv::cpu::PYCONV_ISA {

inline constexpr int64_t kLongestRun = 288, kMaxRuns = 32;

template <class W>
class LongSums {
 public:
  // Both arrays have room for `count` numbers, rounded up to whole vectors.
  LongSums(W* sums, W* totals, int64_t count) : sums_(sums), totals_(totals), count_(count) {}

  // Call before adding so many of the microkernel's runs to each sum.
  void expect(int64_t runs) {
    if (runs_ > 0 && runs_ + runs > kMaxRuns) set_aside();
    runs_ += runs;
  }
  // Leaves the whole in `sums`.
  void finish() {
    for (int64_t i = 0; has_totals_ && i < count_; ++i) sums_[i] += totals_[i];
  }

 private:
  // Adds the sums to the totals, and leaves in them exactly what that rounded off (Knuth's TwoSum).
  void set_aside() {
    if (!has_totals_) std::fill_n(totals_, round_up(count_, kLanes<W>), W{});
    for (int64_t i = 0; i < count_; i += kLanes<W>) {
      const Vector<W> a = load(totals_ + i), b = load(sums_ + i), total = a + b, part = total - a;
      const Vector<W> error = (a - (total - part)) + (b - part);
      store(totals_ + i, total);
      store(sums_ + i, error == error ? error : 0);  // NaN if the total is not finite
    }
    has_totals_ = true, runs_ = 0;
  }

  W *sums_, *totals_;
  int64_t count_, runs_ = 0;
  bool has_totals_ = false;
};

}  // namespace pyconv::cpu::PYCONV_ISA
