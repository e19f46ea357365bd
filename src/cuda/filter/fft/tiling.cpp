// Chooses the transforms' length and the tiles, and deals the pairs out in batches.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <utility>
#include <vector>

#include "cuda/filter/fft/arguments.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace filter::fft {
namespace {

constexpr int kMostLevels = 30;
constexpr int64_t kBatchPoints = 1 << 24;  // enough to fill any card

class Correlation {
 public:
  // Along an axis where the kernel differs, each index is a problem of its own.
  explicit Correlation(FilterProblem p) : a_{TileGrid(without_groups(p))} {
    for (int i = 0; i < p.rank; ++i) {
      if (p.axes[i].w_step) groups_.push_back(p.axes[i]);
    }
    Arguments best = a_;
    for (a_.levels = kBlockLevels + 1; a_.levels <= kMostLevels; ++a_.levels) {
      if (getenv("LEVELS") && atoi(getenv("LEVELS")) != a_.levels) continue;  // TUNE
      try_sizes(a_.grid.tile_rank - 1, 1, best);
    }
    a_ = best;
    if (getenv("SHOW"))
      printf("  fft %d tile %d,%d,%d tiles %d cost %.0f\n", a_.levels, a_.grid.size[0],
             a_.grid.size[1], a_.grid.size[2], a_.tiles, cost / 1000),
          fflush(stdout);  // TUNE
  }

  size_t scratch_size() const {
    Arena arena;
    return std::isinf(cost) ? SIZE_MAX : (lay_out(arena, a_.pairs), arena.size());
  }

  void operator()(const FilterData& data, const Context& context) const {
    Arguments a = a_;
    Arena arena(context.scratch);
    a.memory = lay_out(arena, a_.pairs);
    const FilterProblem& p = a.grid.p;
    for (int64_t group = 0; group < group_count(); ++group) {
      int64_t x = 0, w = 0, y = 0, rest = group;
      for (const FilterAxis& axis : groups_) {
        const int64_t i = std::exchange(rest, rest / axis.output) % axis.output;
        x += i * axis.x_stride, w += i * axis.w_step, y += i * axis.y_stride;
      }
      a.data = {static_cast<const std::byte*>(data.x) + x * size_of(p.x_type),
                static_cast<const std::byte*>(data.w) + w * size_of(p.w_type),
                static_cast<std::byte*>(data.y) + y * size_of(p.y_type)};
      for (a.first_pair = 0; 2 * a.first_pair < a.tiles; a.first_pair += a_.pairs) {
        a.pairs = std::min(a_.pairs, ceil_div(a.tiles, 2) - a.first_pair);
        launch_batch(a, context);
      }
    }
  }

  double cost = INFINITY;

 private:
  static FilterProblem without_groups(FilterProblem p) {
    p.rank =
        std::remove_if(p.axes, p.axes + p.rank, [](auto& axis) { return axis.w_step; }) - p.axes;
    return p;
  }

  int64_t group_count() const {
    int64_t count = 1;
    for (const FilterAxis& axis : groups_) count *= axis.output;
    return count;
  }

  Memory lay_out(Arena& arena, int64_t pairs) const {
    const int64_t points = int64_t{1} << a_.levels;
    const auto signals = [&](int64_t count) { return arena.take<Complex>(count * points); };
    return {arena.take<Complex>(points / 4),
            {signals(1), signals(1)},
            {signals(pairs), signals(pairs)},
            arena.take<double>(a_.grid.p.taps()),
            arena.take<Weights>(kWeightShares),
            arena.take<Weights>(1),
            arena.take<Marks>(pairs * points / kPoints),
            arena.take<Pair>(pairs),
            arena.take<Batch>(1)};
  }

  // Along this axis and those inside it, given the volume of those outside.
  void try_sizes(int axis, int64_t volume, Arguments& best) {
    if (axis < 0) return weigh(best);
    const FilterAxis& along = a_.grid.p.axes[axis];
    const int64_t room = (int64_t{1} << a_.levels) / volume - (along.kernel - 1);
    if (room < 1) return;
    for (int64_t count = ceil_div(along.output, room), tried = 0; tried != 1;
         count = next_size(count)) {
      const int64_t size = ceil_div(along.output, count);
      if (std::exchange(tried, size) == size) continue;
      a_.grid.set_size(axis, size);
      try_sizes(axis - 1, volume * (size + along.kernel - 1), best);
      if (axis == 0) break;
    }
  }

  // In nanoseconds.
  void weigh(Arguments& best) {
    constexpr double kLaunchTime = 4000, kPointTime = 4.5;  // a point's on one multiprocessor
    const FilterProblem& p = a_.grid.p;
    const int64_t points = int64_t{1} << a_.levels, tiles = a_.grid.tiles(),
                  pairs = ceil_div(tiles, 2);
    const int column_levels = a_.levels - kBlockLevels;
    // Blocks that take more levels of a column read narrower pieces of memory.
    const double depth =
        column_levels > kMostColumnLevels ? 1.6 : 1 + 0.12 * std::max(column_levels - 8, 0);
    const double row_bytes =
        std::abs(p.axes[0].x_stride) > 1 ? 4 : a_.grid.size[0] * size_of(p.x_type);
    const double work = (pairs + 0.6) * points * depth * (1 + 2 / row_bytes) * kPointTime /
                        p.device.multiprocessors;
    if (group_count() * work >= cost || tiles >= kIntLimit) return;

    const auto bytes = [&](int64_t count) {
      Arena arena;
      return lay_out(arena, count), arena.size();
    };
    int64_t batches = ceil_div(pairs, ceil_div(kBatchPoints, points));
    while (batches < pairs && bytes(ceil_div(pairs, batches)) > p.scratch_limit)
      batches = next_size(batches);
    a_.pairs = ceil_div(pairs, batches);
    const double total = group_count() * (work + 16 * kLaunchTime * ceil_div(pairs, a_.pairs));
    if (total >= cost || bytes(a_.pairs) > p.scratch_limit) return;

    cost = total;
    a_.tiles = tiles, a_.taps = p.taps(), a_.volume = 1;
    for (int i = 0; i < kTileRank; ++i) {
      a_.kernel[i] = p.axes[i].kernel;
      a_.held[i] = a_.grid.size[i] + p.axes[i].kernel - 1;
      a_.volume *= a_.held[i];
    }
    best = a_;
  }

  Arguments a_;
  std::vector<FilterAxis> groups_;
};

PreparedFilter prepare(const FilterProblem& p) {
  const Correlation correlation(p);
  return {correlation.cost, correlation.scratch_size(), correlation};
}

}  // namespace
}  // namespace filter::fft

const FilterAlgorithm kFftFilter{"fft", fft_filter_refusal, filter::fft::prepare};

}  // namespace pyconv::cuda
