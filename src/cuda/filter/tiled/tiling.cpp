// Chooses the size of a tile, and lays it out.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <optional>
#include <span>

#include "cuda/filter/tiled/arguments.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace filter::tiled {
namespace {

// What every card with more than 64 KiB lets a block have.
constexpr int kMostSharedBytes = 99 << 10;

class Search {
 public:
  explicit Search(const FilterProblem& given) : a_{TileGrid(given)}, p_(a_.grid.p) {
    a_.pass_count = std::max(p_.pass_count, 1);
    for (int i = 0; i < p_.pass_count; ++i) {
      a_.passes[i] = {.axis = p_.passes[i].axis, .lines = 1, .w_offset = p_.passes[i].first_weight};
    }
    std::fill_n(a_.line_counts, kTileRank, 1);
    if (p_.pass_count == 0) set_dense_pass();
    for (Pass& pass : passes()) {
      pass.taps = p_.axes[pass.axis].kernel;
      pass.first_weight = weights_;
      pass.line_length = is_long_box(p_, pass) ? 0 : ceil_div(pass.taps, kRun) * kChunk;
      weights_ += pass.lines * pass.line_length;
      unit_[pass.axis] = kRun;
    }
    for (int i = 0; i < kTileRank; ++i) a_.grid.set_size(i, unit_[i]);
  }

  // With the size that the grid now has. False if that does not fit.
  bool lay_out() {
    int64_t held[kTileRank], cells = 1;
    for (int i = 0; i < kTileRank; ++i) {
      held[i] = a_.grid.size[i] + p_.axes[i].kernel - 1;
      if ((cells *= held[i]) > kMostSharedBytes) return false;
    }
    a_.column_axes = held[0] < 24 ? 2 : 1;
    a_.inputs = extent_of(held), a_.results = extent_of(a_.grid.size);
    a_.row_threads = kThreads / std::bit_floor(unsigned(std::min(a_.results.rows, kThreads / 32)));
    int length = 1;
    for (int i = 0; i < kTileRank; length *= held[i++]) {
      a_.pitch[i] = length |= i == a_.column_axes;
    }
    for (Pass& pass : passes()) {
      for (int i = 0; i < kTileRank; ++i) {
        if (i == pass.axis || p_.pass_count == 0) held[i] = a_.grid.size[i];
      }
      number_runs(pass, held);
    }
    a_.weights_at = a_.inputs.rows * sizeof(Row);
    a_.lines_at = a_.weights_at + weights_ * size_of(p_.wide);
    a_.tile_at = round_up(a_.lines_at + a_.passes[0].lines * sizeof(int), 16);
    a_.shared_bytes = a_.tile_at + length * size_of(p_.wide);
    return a_.shared_bytes <= std::min(p_.device.shared_bytes, kMostSharedBytes);
  }

  PreparedFilter best() {
    if (const char* forced = getenv("TILE")) {  // TUNE
      int s[4] = {1, 1, 1, 1};
      sscanf(forced, "%d,%d,%d,%d", s, s + 1, s + 2, s + 3);
      for (int i = 0; i < 4; ++i) a_.grid.set_size(i, round_up(s[i], unit_[i]));
      if (lay_out()) best_ = a_, least_ = cost();
    }
    if (!best_) try_sizes(a_.grid.tile_rank - 1);
    if (getenv("SHOW")) printf("  tile %d,%d,%d passes %d smem %d cost %.0f\n", best_->grid.size[0], best_->grid.size[1], best_->grid.size[2], a_.pass_count, best_->shared_bytes, least_ / 1000), fflush(stdout);  // TUNE
    return {least_, 0, [chosen = *best_](const FilterData& data, const Context& context) {
              Arguments a = chosen;
              a.data = data;
              launch_kernel(a, context);
            }};
  }

 private:
  std::span<Pass> passes() { return {a_.passes, size_t(a_.pass_count)}; }

  // It slides along the axis that wastes least on the ends of lines and runs.
  void set_dense_pass() {
    const auto waste = [](const FilterAxis& axis) {
      if (axis.w_step != 0) return HUGE_VAL;
      return (1 + 3.0 / axis.kernel) * round_up(axis.output, kRun) / axis.output;
    };
    int along = kTileRank - 1;
    for (int i = along - 1; i >= 0; --i) along = waste(p_.axes[i]) < waste(p_.axes[along]) ? i : along;
    a_.passes[0] = {.axis = along, .lines = int(p_.taps() / p_.axes[along].kernel)};
    for (int i = 0; i < kTileRank; ++i) a_.line_counts[i] = i == along ? 1 : p_.axes[i].kernel;
  }

  Extent extent_of(const auto& size) const {
    Extent extent{.rows = 1, .columns = 1};
    for (int i = 0; i < kTileRank; ++i) {
      extent.size[i] = size[i];
      (i < a_.column_axes ? extent.columns : extent.rows) *= size[i];
    }
    return extent;
  }

  // A warp's runs lie in different columns or, if they go along the rows, in different rows.
  void number_runs(Pass& pass, const int64_t* results) const {
    const bool crosses_rows = pass.axis < a_.column_axes && a_.results.rows >= kRun;
    pass.runs = 1;
    for (int digit = 0; digit < kTileRank; ++digit) {
      const int i = (digit + crosses_rows * a_.column_axes) % kTileRank;
      const int step = i == pass.axis ? kRun : 1;
      pass.counts[digit] = results[i] / step, pass.steps[digit] = a_.pitch[i] * step;
      pass.runs *= results[i] / step;
    }
  }

  // Along this axis and those inside it. Returns whether any size fits.
  bool try_sizes(int axis) {
    if (axis < 0) {
      if (!lay_out()) return false;
      if (const double now = cost(); now < least_) least_ = now, best_ = a_;
      return true;
    }
    const int64_t units = p_.axes[axis].w_step ? 1 : ceil_div(p_.axes[axis].output, unit_[axis]);
    int64_t tried = 0;
    for (int64_t most = 1; tried < units; most = next_size(most)) {
      const int64_t even = ceil_div(units, ceil_div(units, most));
      if (even == tried) continue;
      a_.grid.set_size(axis, even * unit_[axis]);
      if (!try_sizes(axis - 1)) break;
      tried = even;
    }
    return tried > 0;
  }

  // The instructions that a warp issues to move a tile, and the bytes that it moves.
  double instructions_to_move(const Extent& extent, double each) const {
    const double rows = ceil_div(extent.rows, kThreads / a_.row_threads);
    return 1.0 * round_up(extent.columns, 32) / a_.row_threads * (40 + rows * each);
  }
  double bytes_moved(const Extent& extent, int64_t FilterAxis::* stride, DType type) const {
    constexpr double kSector = 32;
    double dense = size_of(type), count = 1;
    for (int i = 0; i < kTileRank; ++i) {
      const bool continues = i < a_.column_axes && std::abs(p_.axes[i].*stride) * size_of(type) <= std::max(dense, kSector);
      if (continues && extent.size[i] > 1) dense = std::abs(p_.axes[i].*stride) * size_of(type) * extent.size[i];
      if (!continues) count *= extent.size[i];
    }
    return count * (dense + kSector);
  }

  // In nanoseconds. Blocks that share a multiprocessor hide each other's waits.
  double cost() {
    constexpr double kIssueTime = 1.3, kByteTime = 0.05, kHaloByteTime = 0.02, kWait = 2500;
    const bool is_double = p_.wide == DType::kFloat64;
    const double per_term = is_double ? 2 : p_.op >= FilterOp::kMax ? 2 : 1;
    double instructions = 300 + instructions_to_move(a_.inputs, p_.x_type == p_.wide ? 8 : 14) +
                          instructions_to_move(a_.results, 9) + 60.0 * weights_ / kThreads;
    for (const Pass& pass : passes()) {
      const double line = is_long_box(p_, pass) ? 3 * (pass.taps + 3 * kRun)
                                                : 3 * kRun + pass.taps * (kRun * per_term + 3);
      const double turns = (1.0 * pass.runs / kThreads + ceil_div(pass.runs, kThreads)) / 2;
      instructions += turns * (80 + pass.lines * line);
    }
    const double share = 1.0 * a_.results.rows * a_.results.columns / a_.inputs.rows / a_.inputs.columns;
    const double moving = kByteTime * bytes_moved(a_.results, &FilterAxis::y_stride, p_.y_type) +
        std::lerp(kHaloByteTime, kByteTime, share) * bytes_moved(a_.inputs, &FilterAxis::x_stride, p_.x_type);
    const auto [less, more] = std::minmax({kIssueTime * instructions, moving});
    const int resident = std::clamp((p_.device.shared_bytes + 1024) / (a_.shared_bytes + 1024), 1,
                                    resident_blocks(size_of(p_.wide)));
    const int64_t each = ceil_div(a_.grid.tiles(), p_.device.multiprocessors);
    return each * more + ceil_div(each, resident) * (less + kWait);
  }

  Arguments a_;
  const FilterProblem& p_;
  int unit_[kTileRank] = {1, 1, 1, 1};  // that each size is a multiple of
  int weights_ = 0;
  std::optional<Arguments> best_;
  double least_ = INFINITY;
};

const char* refusal(const FilterProblem& p) {
  if (p.wide == DType::kInt64) return "it has no integer arithmetic";
  if (p.resamples()) return "it does not resample";
  if (p.rank >= kTileRank && std::all_of(p.axes + p.rank - kTileRank, p.axes + p.rank, [](auto& a) { return a.w_step; })) {
    return "the kernel differs from each result to the next";
  }
  return p.taps() < kMostSharedBytes && Search(p).lay_out() ? nullptr : "a window does not fit a tile";
}

}  // namespace
}  // namespace filter::tiled

const FilterAlgorithm kTiledFilter{"tiled", filter::tiled::refusal, [](const FilterProblem& p) { return filter::tiled::Search(p).best(); }};

}  // namespace pyconv::cuda
