// How x is dealt out to the kernels that hold it in shared memory between their two sweeps.
//
// x is a list of row-major matrices, and each column lies within one set. Channels-last, a row is
// a pixel. Channels-first, a matrix is a plane with one pack to a row; but a batch of small planes
// has a sample to a row, and a layer norm has a channel. A strip is some adjacent columns that make
// up whole sets, and a team of blocks shares out its rows.
#pragma once

#include "cuda/device/index.h"
#include "cuda/norm/kernels.h"
#include "cuda/norm/merge.h"
#include "cuda/runtime.h"

namespace pyconv::cuda::norm {

inline constexpr int kMostStages = 6;
// Unless x is planar, a block is four quarters, each made of 8 threads of every warp. They take the
// same columns, so two shuffles add them together.
inline constexpr int kQuarter = kThreads / 4;

// The entries in a block's table of sums. Each column of a quarter is padded for the banks.
PYCONV_INLINE constexpr int table_size(int pack_size) {
  return pack_size < 4 ? kThreads : pack_size * (kQuarter + 1);
}

// A thread's rows in a stage of the pipeline.
PYCONV_INLINE constexpr int stage_rows(int pack_size, bool backward) {
  return pack_size == 1 ? 8 : backward ? 2 : 4;
}

struct Strips {
  int count;
  int lanes, row_lanes;  // A block's threads are a table of packs, with this width and height.
  bool is_planar;        // A row is one pack, and neighbouring threads take neighbouring rows.
  Divisor<int> inner;    // lanes, or row_lanes if it is planar
  int packs;             // in one row of every matrix
  Divisor<int> row_packs;
  int matrix_size;
  // A batch norm's planes go on in the next sample, after a gap.
  int rows;
  Divisor<int> sample_rows;
  int sample_gap;

  // A unit is `repeats` columns: a channel of one matrix, or a layer norm's pixel.
  Divisor<int> repeats, set_columns, set_units, channels;
  int sets;  // in a full strip
  // Log2 of the threads that add up a set, a unit, and one of `merged_sets`.
  int set_shift, unit_shift, merge_shift;

  Divisor<int> team;
  int teams;
  int merged_sets;   // by each block of a team: all of them, or its part
  int share, steps;  // a block's rows, and the stages that they would fill
  int stages, stage_bytes;
  int mailbox_words;
  bool evicts_first;  // what it has read for the last time
};

class StripTiling {
 public:
  // With less than it would like of `limit`, or unless its blocks `may_wait` for one another, a
  // tiling has smaller teams or fewer.
  StripTiling(const NormProblem&, size_t limit, bool may_wait = true);

  // Whether x can be cut so. If not, nothing else is set.
  bool fits() const { return s_.count > 0; }
  bool is_faster_than_two_reads() const;
  bool is_cooperative() const { return s_.team > 1 || merges_parameters(); }
  bool merges_parameters() const { return may_wait_ && parameter_row_count() > 0; }
  int pack_size() const { return pack_size_; }
  size_t scratch_size() const;

  // `tensors` go through the pipeline.
  Strips strips(int tensors) const;
  Grid grid(const Strips&) const;
  ParameterRows parameter_rows(std::byte* scratch) const;

 private:
  bool find_matrices();
  void choose_lanes();
  void choose_teams();
  int steps_with(int team) const;
  int64_t all_steps() const;  // that run one after another
  int fastest_team() const;
  int stage_bytes(int tensors) const;
  int stages_that_fit(int tensors) const;
  int table_bytes() const;
  size_t mailbox_bytes() const;
  int64_t parameter_row_count() const;

  const NormProblem& p_;
  size_t limit_;
  bool may_wait_;
  Strips s_{};
  int pack_size_, least_lanes_, most_lanes_, blocks_each_ = 2;
};

}  // namespace pyconv::cuda::norm
