#include "cpu/conv/tiling.h"

#include <numeric>

namespace pyconv::cpu::PYCONV_ISA {

// The shares add up to 61/64 of the tile, and the rest holds the source's slack.
TileLimits::TileLimits(const ConvProblem& p)
    : sum_bytes(std::min<int64_t>(448 << 10, tile_size(p) / 16 * 3)),
      source_bytes(std::min<int64_t>(704 << 10, tile_size(p) / 4)),
      panel_bytes(std::min<int64_t>(288 << 10, tile_size(p) / 4)),
      offsets(std::min<int64_t>(4096, tile_size(p) / 256)),
      prefetches(std::min(PrefetchQueue::kCapacity, tile_size(p) / 512)) {}

template <class W>
ThreadMemory<W>::ThreadMemory(const TileLimits& limits, Arena tile)
    : sums(tile.take<W>(limits.sum_bytes / sizeof(W))),
      totals(tile.take<W>(limits.sum_bytes / sizeof(W))),
      source(tile.take<W>(limits.source_bytes / sizeof(W) + kLineSlack<W>)),
      panel(tile.take<W>(limits.panel_bytes / sizeof(W))),
      rows(tile.take<int32_t>(limits.offsets)),
      sum_rows(tile.take<int32_t>(limits.offsets)),
      terms(tile.take<int32_t>(limits.offsets)),
      weight_terms(tile.take<int32_t>(limits.offsets)),
      prefetches(tile.take<const char*>(limits.prefetches), limits.prefetches) {}

template struct ThreadMemory<float>;
template struct ThreadMemory<double>;

int64_t groups_in_bundle(const ConvProblem& p) {
  if (p.x_order == Order::kChannelsFirst && p.y_order == Order::kChannelsFirst) return 1;
  const auto [fewer, more] = std::minmax({p.group_channels(), p.group_filters()});
  return std::clamp<int64_t>(std::min(32 / fewer, 64 / more), 1, p.groups);
}

Index Grid::counts() const {
  Index counts;
  for (int axis = 0; axis < kAxes; ++axis) counts[axis] = ceil_div(total[axis], size[axis]);
  return counts;
}

Box Grid::operator[](int64_t index) const {
  const Index count = counts();
  Box box;
  for (int axis : {kChannel, kWidth, kHeight, kDepth, kOuter}) {
    box.begin[axis] = index % count[axis] * size[axis];
    box.size[axis] = std::min(size[axis], total[axis] - box.begin[axis]);
    index /= count[axis];
  }
  return box;
}

void Grid::halve(int axis, int64_t granule) {
  const int64_t half = ceil_div(size[axis], 2);
  size[axis] = size[axis] > granule ? round_up(half, granule) : half;
}

Grid slices_to_pack(const Index& block, int64_t blocks) {
  Grid slices(block);
  while (blocks * slices.count() < pyconv_get_num_threads() && slices.size[kChannel] > 16)
    slices.halve(kChannel, 16);
  return slices;
}

Table& Table::repeat(const Index& count, const Index& stride) {
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const int32_t step = stride[axis];
    if (size_ == 1) {  // the same, in a loop that is vectorised
      const int32_t first = *data_, length = size_ = count[axis];
      for (int32_t j = 0; j < length; ++j) data_[j] = first + j * step;
    } else if (count[axis] > 1) {
      repeat(count[axis], [=](int64_t j) { return j * step; });
    }
  }
  return *this;
}

Offsets offsets_of(const Box& box, const Index& stride, int32_t* memory) {
  int64_t first = 0;
  Index step{};
  for (int axis = 0; axis < kAxes; ++axis) {
    first += box.begin[axis] * stride[axis];
    if (box.size[axis] > 1) step[axis] = box.step[axis] * stride[axis];
  }
  return Table(memory, first).repeat(box.size, step);
}

Stencil::Stencil(const ConvProblem& p)
    : window_(p.window), backward_(p.pass == Pass::kBackwardData) {
  if (!backward_) return;
  for (int axis : kSpatial) {
    const Axis& a = (*this)[axis];
    phases_[axis] = a.stride;
    period_[axis] = a.stride / std::gcd(a.stride, a.dilation);
  }
}

Box Stencil::cells_of(const Box& targets) const {
  Box cells = targets;
  if (!backward_) return cells;
  for (int axis : kSpatial) {
    const int64_t first = targets.begin[axis] + (*this)[axis].before;
    cells.begin[axis] = floor_div(first, phases_[axis]);
    cells.size[axis] =
        floor_div(first + targets.size[axis] - 1, phases_[axis]) - cells.begin[axis] + 1;
  }
  return cells;
}

Index Stencil::cells_in(const Index& size) const {
  Index cells = size;
  for (int axis : kSpatial) cells[axis] = ceil_div(size[axis], phases_[axis]);
  return cells;
}

Box Stencil::targets_of(const Box& cells, const Index& phase) const {
  Box targets{cells.begin, cells.size, phases_};
  if (!backward_) return targets;
  for (int axis : kSpatial) {
    targets.begin[axis] = cells.begin[axis] * phases_[axis] + phase[axis] - (*this)[axis].before;
  }
  return targets;
}

std::pair<Box, Box> Stencil::share_of(const Box& box, const Index& phase) const {
  const Box cells = cells_of(box), targets = targets_of(cells, phase);
  Box own_cells{{}, with(cells.size, kChannel, 1)}, own_targets{{}, own_cells.size, phases_};
  for (int axis : kSpatial) {
    const int64_t origin = targets.begin[axis] - box.begin[axis], step = targets.step[axis];
    const auto inside = steps_inside(origin, step, cells.size[axis], box.size[axis]);
    own_cells = own_cells.along(axis, inside.begin, inside.size());
    own_targets = own_targets.along(axis, origin + inside.begin * step, inside.size());
  }
  return {own_cells, own_targets};
}

bool Stencil::serves_all_phases(const Index& block) const {
  return std::ranges::all_of(kSpatial, [&](int axis) {
    return block[axis] >= phases_[axis] && period_[axis] == phases_[axis];
  });
}

Range<int64_t> Stencil::taps_inside(int axis, int64_t cell) const {
  const Axis& a = (*this)[axis];
  if (!backward_) return a.taps_inside(cell);
  return steps_inside((a.output - 1 - cell) * a.stride, a.dilation, a.kernel, a.output * a.stride);
}

Range<int64_t> Stencil::cells_inside(int axis, int64_t tap) const {
  const Axis& a = (*this)[axis];
  if (!backward_) return a.outputs_inside(tap);
  const int64_t first = tap * a.dilation / a.stride;
  return {first, first + a.output};
}

int64_t Stencil::terms_in(const Index& block) const {
  int64_t terms = block[kChannel];
  for (int axis : kSpatial) terms *= ceil_div(block[axis], period_[axis]);
  return terms;
}

bool Stencil::halve_positions(Grid& boxes, const Index& granule) const {
  if (boxes.size[kOuter] > 1) return boxes.halve(kOuter), true;
  int best = 0;
  double longest = 0;
  for (int axis : kSpatial) {
    // A cut costs a halo, and along the width it also shortens the lines that are copied.
    const Axis& a = (*this)[axis];
    const double cut = (a.span() - 1.0) / a.stride + (axis == kWidth ? 32 : 0.25);
    const double length = 1.0 * boxes.size[axis] / granule[axis];
    const double merit = length > 1 ? 1 + length / cut : length;
    if (boxes.size[axis] > 1 && merit > longest) best = axis, longest = merit;
  }
  if (best) boxes.halve(best, granule[best]);
  return best;
}

bool Stencil::halve_taps(Grid& blocks, const Index& cells) const {
  int best = 0;
  double widest = 0;
  for (int axis : kSpatial) {
    const Axis& a = (*this)[axis];
    const double halo = (blocks.size[axis] - 1.0) * a.dilation / a.stride / cells[axis];
    if (halo > widest) best = axis, widest = halo;
  }
  if (best) blocks.halve(best, period_[best]);
  return best;
}

}  // namespace pyconv::cpu::PYCONV_ISA
