// The guard (core/conv/guard.h) of backward-weight, which admits the whole pass or none of it. A
// result's terms pair a channel of x with one of y, and either image may serve as the dense b.
//
// Each tap misses some elements near the edges. So a is summed over its *core*, the elements that
// every tap meets, and the shortfalls of b over the whole image. If neither image is dense, the
// bound comes from a sample of the terms (sampled_bound.h).
#pragma once

#include "cpu/conv/winograd/sampled_bound.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

template <class W>
class WeightGuard {
 public:
  static size_t scratch_size(const ConvProblem&, const Tiles&, int64_t chunks);
  WeightGuard(const ConvProblem&, const Operands&, const Tiles&, int64_t chunks,
              std::byte* scratch);

  // Takes the levels from a small sample. False if that already shows that the pass would fail.
  bool probe() const;
  // Each chunk shows every channel of every operand once: the staged planes of all its boxes of
  // tiles, and then the boxes' points. False if it meets a value that is not finite.
  bool measure(int64_t chunk, int64_t group, int64_t phase, const Box& tiles, const Plane&) const;
  void correlate(int64_t chunk, int64_t group, int64_t phase, const Box& tiles,
                 const Points<W>&) const;
  // `run` is the most tiles that are summed in one go.
  bool admits(int64_t run) const;

 private:
  struct Channel;
  Channel* channels(int64_t chunk, int64_t group, int64_t phase) const;
  int64_t channel_count(int64_t phase) const;
  Box core_of(int64_t phase, const Box& elements) const;
  template <class Visit>
  bool all_pairs(Visit) const;
  double roundings(double correlation, int64_t run) const;
  double largest_share() const;

  const ConvProblem& p_;
  const Operands& operands_;
  const Tiles& tiles_;
  int64_t chunks_;
  Channel* channels_;
};

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
