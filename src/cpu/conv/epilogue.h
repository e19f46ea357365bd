// The epilogue (core/conv/epilogue.h). Every algorithm writes its results through `store`.
#pragma once

#include "cpu/conv/prefetch.h"

namespace pyconv::cpu::PYCONV_ISA {

// The tensor that a pass makes, with all that goes into it beside the sums.
class Results {
 public:
  Results(const ConvProblem&, const Operands&);

  const View& tensor() const { return tensor_; }
  // Those of one group.
  Results part(int64_t group, int64_t groups) const;
  // Whether the tensor itself may hold the sums of so many channels, which `store` then finishes.
  bool can_hold_sums(int64_t channels) const;

  // tensor[box] = epilogue(sums), where the box is inside the tensor. The sums of an image are
  // channels last, or planes. They are spoilt, and so are the gaps between a plane's rows, and what
  // follows a position's channels or a plane up to a whole vector, unless can_hold_sums let the
  // tensor hold them.
  void store(const Box&, const View& sums) const;
  // Fills the queue with what that will read and write, beside any sums that the tensor holds.
  void list_lines(const Box&, bool holds_sums, PrefetchQueue&) const;

 private:
  View tensor_, scale_, bias_, residual_;  // with no data if there is none
  Activation activation_;
  int group_axis_;
  bool is_large_;  // for the second-level cache
};

}  // namespace pyconv::cpu::PYCONV_ISA
