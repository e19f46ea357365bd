// Chooses the size of a tile, and lays it out.
#include <algorithm>
#include <cmath>
#include <optional>
#include <span>

#include "cuda/card.h"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/tiled/arguments.h"

namespace pyconv::cuda {
namespace filter::tiled {
namespace {

constexpr int kVeryLongBox = 4 * kRun;  // from so many taps, a box goes by totals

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
      pass.gain = gain_of(p_, pass.taps);
      pass.first_weight = weights_;
      pass.line_length = is_long_box(p_, pass) ? 0 : ceil_div(pass.taps, kRun) * kChunk;
      weights_ += pass.lines * pass.line_length;
      unit_[pass.axis] = kRun;
    }
    a_.column_axes = has_colour() ? 2 : 1;
    if (has_colour()) unit_[0] = p_.axes[0].output;
    for (const Pass& pass : passes()) {
      if (p_.is_in_place) unit_[pass.axis] = round_up(p_.axes[pass.axis].output, kRun);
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
    a_.inputs = extent_of(held, p_.axes[0].x_stride, p_.x_type);
    a_.results = extent_of(a_.grid.size, p_.axes[0].y_stride, p_.y_type);
    int length = 1;
    for (int i = 0; i < kTileRank; length *= held[i++]) {
      a_.pitch[i] = length |= i == a_.column_axes;
    }
    int totals = 0;
    for (Pass& pass : passes()) {
      for (int i = 0; i < kTileRank; ++i) {
        if (i == pass.axis || p_.pass_count == 0) held[i] = a_.grid.size[i];
      }
      number_runs(pass, held);
      totals = std::max(totals, pass.totals);
    }
    a_.inputs_at = sizeof(Bounds);
    a_.results_at = a_.inputs_at + a_.inputs.pieces() * sizeof(Piece);
    a_.weights_at = a_.results_at + a_.results.pieces() * sizeof(Piece);
    a_.lines_at = a_.weights_at + weights_ * size_of(p_.wide);
    a_.totals_at = round_up(a_.lines_at + a_.passes[0].lines * sizeof(int), 16);
    a_.tile_at = round_up(a_.totals_at + totals * size_of(p_.wide), 16);
    a_.shared_bytes = a_.tile_at + length * size_of(p_.wide);
    return a_.shared_bytes <= std::min(p_.device.shared_bytes, kMostSharedBytes);
  }

  PreparedFilter best() {
    try_sizes(a_.grid.tile_rank - 1);
    return {least_, 0, [chosen = *best_](const FilterData& data, const Context& context) {
              Arguments a = chosen;
              a.data = data, a.inline_w.fill(a.grid.p, data.w);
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
    for (int i = along - 1; i >= 0; --i) {
      if (waste(p_.axes[i]) < waste(p_.axes[along])) along = i;
    }
    a_.passes[0] = {.axis = along, .lines = int(p_.taps() / p_.axes[along].kernel)};
    for (int i = 0; i < kTileRank; ++i) a_.line_counts[i] = i == along ? 1 : p_.axes[i].kernel;
  }

  bool has_colour() const { return unit_[0] != kRun && is_colour(p_.axes[0], p_.axes[1]); }

  Extent extent_of(const auto& size, int64_t stride, DType type) const {
    Extent extent{.rows = 1,
                  .columns = 1,
                  .element_bytes = size_of(type),
                  .spacing = int(stride) * size_of(type)};
    for (int i = 0; i < kTileRank; ++i) {
      extent.size[i] = size[i];
      (i < a_.column_axes ? extent.columns : extent.rows) *= size[i];
    }
    extent.row_pieces = ceil_div(extent.columns, Piece::kLongest);
    return extent;
  }

  // A warp's runs lie in different columns or, if they go along the rows, in different rows. A pass
  // with totals has the digit of its own axis last.
  void number_runs(Pass& pass, const int64_t* results) const {
    const bool has_totals = is_long_box(p_, pass) && pass.taps >= kVeryLongBox;
    const bool crosses_rows = pass.axis < a_.column_axes && a_.results.rows >= kRun;
    pass.runs = 1, pass.digits = 0;
    const auto add_digit = [&](int axis, bool is_kept) {
      const int step = axis == pass.axis ? kRun : 1, count = results[axis] / step;
      pass.counts[pass.digits] = count, pass.steps[pass.digits] = a_.pitch[axis] * step;
      pass.runs *= count, pass.digits += count > 1 || is_kept;
    };
    for (int turn = 0; turn < kTileRank; ++turn) {
      const int axis = (turn + crosses_rows * a_.column_axes) % kTileRank;
      if (axis != pass.axis || !has_totals) add_digit(axis, false);
    }
    if (!has_totals) return;
    pass.totals_apart = pass.runs;
    pass.totals = pass.runs * ((results[pass.axis] + pass.taps - 1) / kRun);
    add_digit(pass.axis, true);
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

  // The instructions that each warp issues to move a tile, and the bytes that move.
  static double instructions_to_move(const Extent& extent, double each) {
    return 70 * ceil_div(extent.pieces(), kThreads) +
           each * ceil_div(extent.pieces(), kThreads / 32);
  }
  static double bytes_moved(const Extent& extent) {
    constexpr double kSector = 32;
    return extent.rows *
           (extent.columns * std::min<double>(std::abs(extent.spacing), kSector) + kSector);
  }

  // In nanoseconds. Blocks that share a multiprocessor hide each other's waits. The instruction
  // counts and the times are from profiles on Hopper.
  double cost() {
    constexpr double kIssueTime = 0.95, kByteTime = 0.05, kHaloByteTime = 0.02, kWait = 2500;
    constexpr double kConversionTime = 0.1;
    double per_term = p_.op >= FilterOp::kMax ? 2 : 1;
    if (p_.wide == DType::kFloat64) per_term = has_fast_float64(p_.device) ? 2 : 64;
    double instructions = 300 + instructions_to_move(a_.inputs, p_.x_type == p_.wide ? 28 : 38) +
                          instructions_to_move(a_.results, p_.y_type == p_.wide ? 25 : 35) +
                          60.0 * weights_ / kThreads;
    for (const Pass& pass : passes()) {
      double line = is_long_box(p_, pass) ? 3 * (pass.taps + 3 * kRun)
                                          : 3 * kRun + pass.taps * (kRun * per_term + 3);
      if (pass.totals) line = 14 * kRun + (p_.wide == DType::kFloat32 ? 6 : 15) * pass.taps / kRun;
      instructions += 80 * ceil_div(pass.totals, kThreads);
      // A turn lasts nearly as long if few warps have a run.
      const double turns =
          std::lerp(1.0 * pass.runs / kThreads, ceil_div(pass.runs, kThreads), 0.7);
      instructions += turns * (110 + pass.lines * line);
    }
    const double share =
        1.0 * a_.results.rows * a_.results.columns / a_.inputs.rows / a_.inputs.columns;
    const double moving = kByteTime * bytes_moved(a_.results) +
                          std::lerp(kHaloByteTime, kByteTime, share) * bytes_moved(a_.inputs);
    const int resident =
        std::min(blocks_that_fit(p_.device, a_.shared_bytes), resident_blocks(size_of(p_.wide)));
    const double converting =
        kConversionTime * ((p_.x_type != p_.wide) * a_.inputs.rows * a_.inputs.columns +
                           (p_.y_type != p_.wide) * a_.results.rows * a_.results.columns);
    const auto [less, more] =
        std::minmax({kIssueTime * instructions * (1 + 1.0 / resident) + converting, moving});
    const int64_t each = ceil_div(a_.grid.tiles(), p_.device.multiprocessors);
    return each * more + ceil_div(each, resident) * (less / 2 + kWait);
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
  if (p.rank >= kTileRank &&
      std::all_of(p.axes + p.rank - kTileRank, p.axes + p.rank, [](auto& a) { return a.w_step; })) {
    return "the kernel differs from each result to the next";
  }
  const FilterAxis& inner = p.axes[p.rank - 1];
  const int64_t stride = std::max(std::abs(inner.x_stride), std::abs(inner.y_stride));
  if (stride > kIntLimit / 8 / Piece::kLongest) return "the elements of a row are too far apart";
  for (int i = 0; p.is_in_place && i < p.pass_count; ++i) {
    if (p.axes[p.passes[i].axis].output > kMostSharedBytes) return "a line does not fit a tile";
  }
  const bool fits = p.taps() < kMostSharedBytes && Search(p).lay_out();
  return fits ? nullptr : "a window does not fit a tile";
}

PreparedFilter prepare(const FilterProblem& p) { return Search(p).best(); }

}  // namespace
}  // namespace filter::tiled

const FilterAlgorithm kTiledFilter{"tiled", filter::tiled::refusal,
                                   filter::with_inline_w<filter::tiled::prepare>, true};

}  // namespace pyconv::cuda
