// Cuts a box into panels, lays out their coefficients, and runs the loops of panels.h on them.
#pragma once

#include <array>

#include "cpu/norm/panels.h"
#include "cpu/norm/statistics.h"

namespace pyconv::cpu::PYCONV_ISA::norm {

// A loop over panels, with the operands that it is to see.
template <class W>
struct Step {
  NormProblem problem;
  NormData data;
  typename Loops<W>::Loop loop;  // null if the step is not needed
};

// A thread's work on boxes. Its arrays are in the thread's tile.
template <class W>
class Worker {
 public:
  Worker(const Tiling&, std::byte* tile);

  // Room for those of a block.
  Sets<W> own_sets(int64_t first) {
    sets_.first = first;
    return sets_;
  }

  // Makes the box's share of its sets' sums, and adds its share to any `totals` of the channels.
  void sum(const Step<W>& step, const Box& box, const Sets<W>& sets, double* totals);
  void map(const Step<W>& step, const Box& box, const Sets<W>& sets);

 private:
  // Calls visit(panel, lines, channels, repeats). `lines` are those of its sets, counted from the
  // box's first. A panel of few channels takes `repeats` short rows as one, to fill its vectors.
  template <class Visit>
  void for_each_panel(const NormProblem& p, const Box& box, Visit visit) const;
  static void repeat(W* values, int64_t count, int64_t repeats);
  // Calls visit(set, begin, end) with the part of `lines` that each set has, counted from 0.
  template <class Visit>
  void for_each_set(Span lines, Visit visit) const;
  void spread(const W* of_sets, W* of_lines, Span lines, int64_t repeats) const;
  void gather(const double* of_lines, double* of_sets, Span lines) const;
  // Lays out the weights and biases too, unless they are still there.
  void lay_out_gains(const Step<W>& step, const Sets<W>& sets, Span lines, Span channels,
                     int64_t repeats);

  const Tiling& t_;
  std::array<int64_t, 3> loaded_{};
  Lines<W> lines_;
  Sets<W> sets_;
};

}  // namespace pyconv::cpu::PYCONV_ISA::norm
