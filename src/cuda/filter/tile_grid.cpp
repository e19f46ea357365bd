#include "cuda/filter/tile_grid.h"

#include <algorithm>

namespace pyconv::cuda::filter {

TileGrid::TileGrid(const FilterProblem& given) : p(given) {
  bool is_windowed[kMaxRank];
  for (int i = 0; i < given.rank; ++i) is_windowed[i] = !given.axes[i].is_identity();
  for (int i = 0; i < given.pass_count; ++i) is_windowed[given.passes[i].axis] = true;
  int spare = kTileRank - std::count(is_windowed, is_windowed + given.rank, true);

  p.rank = kTileRank;
  std::fill_n(p.axes, kTileRank, FilterAxis{});
  for (int i = given.rank - 1; i >= 0; --i) {
    const int place = is_windowed[i] || spare-- > 0 ? tile_rank++ : p.rank++;
    p.axes[place] = given.axes[i];
    counts[place] = std::min(given.axes[i].output, kIntLimit);
    for (int j = 0; j < given.pass_count; ++j) {
      if (given.passes[j].axis == i) p.passes[j].axis = place;
    }
  }
  for (int i = 0; i < kTileRank; ++i) set_size(i, 1);
}

bool TileGrid::is_filtered(int axis) const {
  const auto is_along = [&](auto& pass) { return pass.axis == axis; };
  return !p.axes[axis].is_identity() || std::any_of(p.passes, p.passes + p.pass_count, is_along);
}

void TileGrid::swap_axes(int a, int b) {
  std::swap(p.axes[a], p.axes[b]), std::swap(size[a], size[b]), std::swap(counts[a], counts[b]);
  for (int i = 0; i < p.pass_count; ++i) {
    int& axis = p.passes[i].axis;
    axis = axis == a ? b : axis == b ? a : axis;
  }
}

void TileGrid::set_size(int axis, int64_t results) {
  size[axis] = results;
  counts[axis] = std::min(ceil_div(p.axes[axis].output, results), kIntLimit);
}

int64_t TileGrid::tiles() const {
  int64_t all = 1;
  for (int i = 0; i < p.rank; ++i) all *= ceil_div(p.axes[i].output, i < kTileRank ? size[i] : 1);
  return all;
}

}  // namespace pyconv::cuda::filter
