// Chooses the transforms' length and the tiles, and deals the pairs out in batches.
#pragma once

#include <cmath>
#include <vector>

#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

class Correlation {
 public:
  // Where the kernel differs along some axes, each index on those is a group with its own launches.
  explicit Correlation(const FilterProblem&);

  // In nanoseconds. If no tile fits the scratch limit, both are as large as they can be.
  double cost() const { return cost_; }
  size_t scratch_size() const;

  // `bias` may have a number of y's type for each group, in row-major order.
  void operator()(const FilterData&, const Context&, const void* bias = nullptr) const;

 private:
  int64_t group_count() const;
  Memory lay_out(Arena&, int64_t pairs) const;
  size_t bytes_for(int64_t pairs) const;
  double time_of(double pairs) const;
  void try_sizes(int axis, int64_t volume, double tiles, Arguments& best);
  void weigh(Arguments& best);

  Arguments a_;
  std::vector<FilterAxis> groups_;  // the innermost first
  double cost_ = INFINITY;
};

}  // namespace pyconv::cuda::filter::fft
