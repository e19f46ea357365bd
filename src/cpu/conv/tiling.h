// Cutting a pass into boxes.
//
// The forward pass reads x and makes y; backward-data reads y and makes x. These are its source and
// its target. Backward-data is not run with zeros inserted: along an axis, target i is in *cell*
// (i + before) / stride and *phase* (i + before) % stride, tap t serves only the phase
// t * dilation % stride, and there it reads the source at cell - t * dilation / stride. So each
// phase is a dense convolution over the cells. The forward pass has one phase, and a cell a target.
#pragma once

#include <algorithm>

#include "cpu/conv/microkernel.h"
#include "cpu/conv/view.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {

// Where a cut changes how a sum is rounded, `balance` cannot make it. Work is then cut into about
// this many items if it can be, whatever the number of threads.
inline constexpr int64_t kEnoughItems = 32;

// A rough time for so many multiply-adds, as parallel_for wants it.
template <class W>
double nanoseconds(double products) {
  return products / (4 * kLanes<W>);
}

// parallel_for, an item at a time.
template <class Body>
void parallel_items(int64_t count, double cost, const Body& body) {
  parallel_for(count, cost, [&](int64_t begin, int64_t end, std::byte* memory) {
    for (int64_t item = begin; item < end; ++item) body(item, memory);
  });
}

// Goes on cutting the work until the threads can share it evenly, with two items or more for each,
// or cut() returns false. A cut may change which item makes a result, but not how, since no result
// may depend on the thread count.
template <class Items, class Cost, class Cut>
void balance(Items items, Cost nanoseconds_each, Cut cut) {
  const int threads = pyconv_get_num_threads();
  const auto is_uneven = [&] { return items() < (items() % threads ? 4 : 2) * threads; };
  while (threads > 1 && is_uneven() && nanoseconds_each() > 20e3 && cut());
}

// Where channels come last, a small group has only a piece of each cache line, and of each vector
// that a copy could move. So an item makes a *bundle* of up to this many neighbouring groups.
int64_t groups_in_bundle(const ConvProblem&);

// [0, total) cut into boxes of `size`; the last along each axis may be smaller.
struct Grid {
  explicit Grid(const Index& whole) : total(whole), size(whole) {}

  Index counts() const;
  int64_t count() const { return volume(counts()); }
  Box operator[](int64_t index) const;
  // Halves the boxes along an axis, if possible to a multiple of `granule`.
  void halve(int axis, int64_t granule = 1);

  Index total, size;
};

// Cuts the channels of a block of weights, if so many blocks would leave threads with none to pack.
Grid slices_to_pack(const Index& block, int64_t blocks);

// Builds a table of offsets, from the innermost axis outwards.
class Table {
 public:
  Table(int32_t* memory, int64_t first) : data_(memory) { *data_ = first; }

  // Repeats the table `count` times, adding offset(j) to the j-th copy.
  template <class Offset>
  Table& repeat(int64_t count, Offset offset) {
    for (int64_t j = count - 1; j >= 0; --j) {
      const int32_t shift = offset(j);
      for (int64_t i = 0; i < size_; ++i) data_[j * size_ + i] = data_[i] + shift;
    }
    size_ *= count;
    return *this;
  }
  // The same along every axis, in row-major order.
  Table& repeat(const Index& count, const Index& stride);
  operator Offsets() const { return {data_, size_t(size_)}; }

 private:
  int32_t* data_;
  int64_t size_ = 1;
};

// The offsets of a box's elements.
Offsets offsets_of(const Box&, const Index& stride, int32_t* memory);

// How the targets of a pass read its source. The taps of a "block" are a box of the weights.
class Stencil {
 public:
  // Backward-weight reads x as the forward pass does.
  explicit Stencil(const ConvProblem&);

  const Index& phases() const { return phases_; }
  // The cells that hold a box of targets, and how many of them `size` targets fill.
  Box cells_of(const Box& targets) const;
  Index cells_in(const Index& size) const;
  // The targets that one phase has in a box of cells.
  Box targets_of(const Box& cells, const Index& phase) const;
  // The cells and the targets that one phase has in a box of targets, each counted from its corner.
  std::pair<Box, Box> share_of(const Box& box, const Index& phase) const;
  // Whether the first block of this size has a tap for every phase.
  bool serves_all_phases(const Index& block) const;

  // Calls visit(taps, phase) for each phase that has taps in the block.
  template <class Visit>
  void for_each_phase(const Box& block, Visit visit) const {
    Index firsts = kOnes;
    for (int axis : kSpatial) firsts[axis] = std::min(block.size[axis], period_[axis]);
    for_each_index(firsts, [&](const Index& first) {
      Box taps{block.begin, block.size, period_};
      Index phase{};
      for (int axis : kSpatial) {
        taps.begin[axis] += first[axis];
        taps.size[axis] = ceil_div(block.size[axis] - first[axis], period_[axis]);
        phase[axis] = taps.begin[axis] * (*this)[axis].dilation % phases_[axis];
      }
      visit(taps, phase);
    });
  }
  // Along an axis, the taps through which a cell reads inside the source, and the cells that do so
  // through a tap.
  Range<int64_t> taps_inside(int axis, int64_t cell) const;
  Range<int64_t> cells_inside(int axis, int64_t tap) const;
  // The most (channel, tap) pairs that a phase has in a block of this size.
  int64_t terms_in(const Index& block) const;

  // Halve boxes of cells or targets, and blocks of taps, where that most shrinks the staged source
  // for what it computes. They return false if there is nothing left to halve.
  bool halve_positions(Grid& boxes, const Index& granule) const;
  bool halve_taps(Grid& blocks, const Index& cells) const;

  const Axis& operator[](int axis) const { return window_.axes[axis - kDepth]; }
  bool is_backward() const { return backward_; }

 private:
  Window window_;
  bool backward_;
  Index phases_ = kOnes;
  Index period_ = kOnes;  // the distance between the taps of a phase
};

// How the algorithms that load a StagedSource divide a thread's tile. Planning keeps within these
// limits always, and where it can to far less, which the second-level cache holds.
struct TileLimits {
  explicit TileLimits(const ConvProblem&);

  int64_t sum_bytes, source_bytes, panel_bytes;
  int64_t offsets, prefetches;  // in each table, and in the queue
};

template <class W>
struct ThreadMemory {
  ThreadMemory(const TileLimits&, Arena);

  W *sums, *totals, *source, *panel;
  int32_t *rows, *sum_rows, *terms, *weight_terms;
  PrefetchQueue prefetches;
};

}  // namespace pyconv::cpu::PYCONV_ISA
