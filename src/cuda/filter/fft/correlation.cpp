#include "cuda/filter/fft/correlation.h"

#include <algorithm>
#include <span>
#include <utility>

#include "cuda/card.h"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/host_weights.h"

namespace pyconv::cuda {
namespace filter::fft {
namespace {

constexpr int kMostLevels = 30;            // so that an Outlier's key fits
constexpr int64_t kBatchPoints = 1 << 24;  // enough to fill any card

FilterProblem without_groups(FilterProblem p) {
  p.rank = std::remove_if(p.axes, p.axes + p.rank, [](auto& axis) { return axis.w_step; }) - p.axes;
  return p;
}

// Calls visit(step) for each step of a round, on w or on x.
void for_each_step(const Arguments& a, Round round, bool is_kernel, auto visit) {
  const auto add = [&](Step::Kind kind, int low_level, int top_level) {
    if (low_level < top_level)
      visit(Step{kind, round, is_kernel, uint8_t(low_level), uint8_t(top_level)});
  };
  // The levels above the last 12 take one step, or two.
  const bool is_deep = a.levels - kBlockLevels > kMostColumnLevels;
  const int middle = is_deep ? (a.levels + kBlockLevels) / 2 : kBlockLevels;
  add(Step::kForward, middle, a.levels);
  add(Step::kForward, kBlockLevels, middle);
  if (round == kOutliers) add(Step::kSort, middle, a.levels), add(Step::kSpread, middle, a.levels);
  add(Step::kMultiply, 0, kBlockLevels);
  if (is_kernel) return;
  add(Step::kInverse, kBlockLevels, middle);
  if (measures_peaks(a.grid.p, round) && !is_low_or_high(round))
    add(Step::kMeasure, middle, a.levels);
  add(Step::kInverse, middle, a.levels);
}

// Adds the steps that write the classes, and take a census of them. Each widening makes the windows
// some times longer along one axis.
void add_widenings(Arguments& a, const Step& last) {
  uint8_t count = 0;
  a.steps[a.step_count++] = {Step::kClassify, kCensus, false, 0, kBlockLevels};
  for (int i = 0, inner = 1; i < kTileRank; inner *= a.held[i++]) {
    for (int length = 1; length < a.kernel[i]; ++count) {
      const int next = std::min<int64_t>(int64_t{length} * kWideningFactor, a.kernel[i]);
      a.widenings[count] = {ceil_div(next, length), length * inner, (next - length) * inner};
      a.steps[a.step_count++] = {Step::kWiden, kCensus, false, 0, kBlockLevels, count};
      length = next;
    }
  }
  a.steps[a.step_count++] = {Step::kLookUp, kCensus, false, last.low_level, last.top_level, count};
}

// Where the axes inside the outermost are short, a row takes several steps along it.
PatchGrid patches_of(const Arguments& a) {
  int pitch = 1, row_taps = 1;
  for (int i = 0; row_taps * a.kernel[i] < a.taps; ++i) pitch *= a.held[i], row_taps *= a.kernel[i];
  const int steps = ceil_div(32, pitch);
  pitch *= steps, row_taps = std::min(row_taps * steps, a.taps);
  const int strips = ceil_div(pitch, 32), rows = ceil_div(a.volume, pitch);
  const int height = std::min(2 * kPatchRows - 1, rows);
  return {pitch,
          strips,
          strips * ceil_div(rows, kPatchRows),
          row_taps,
          row_taps * ceil_div(ceil_div(a.taps, row_taps), kPatchRows),
          {height, pitch, (height - 1) * pitch}};
}

void run_batch(Arguments& a, const Context& context) {
  const auto launch = [&](Step step) { a.steps[0] = step, launch_step(a, context); };
  launch_start(a, context);
  if (a.first_pair == 0) for_each_step(a, kValues, true, launch);
  for_each_step(a, kValues, false, launch);

  const Step last = a.steps[0];  // whose blocks made the marks
  const auto add = [&](Step step) { a.steps[a.step_count++] = step; };
  a.step_count = 0;
  for (const Round round : {kSample, kSurvey})
    add({Step::kOther, round, false, last.low_level, last.top_level});
  for (Round round = kOutliers; round <= kFaint; round = Round(round + 1)) {
    if (!transforms_plain_w(round)) for_each_step(a, round, true, add);
    for_each_step(a, round, false, add);
    if (round == kCensus) add_widenings(a, last);
  }
  add({Step::kCopy, kPatches, false, 0, kBlockLevels});
  add({Step::kOther, kPatches, false, last.low_level, last.top_level});
  add({Step::kOther, kSettle, false, last.low_level, last.top_level});
  launch_doubts(a, context);
}

PreparedFilter prepare(const FilterProblem& p) {
  const Correlation correlation(p);
  return {correlation.cost(), correlation.scratch_size(), correlation};
}

}  // namespace

Correlation::Correlation(const FilterProblem& p) : a_{.grid = TileGrid(without_groups(p))} {
  for (int i = p.rank - 1; i >= 0; --i) {
    if (p.axes[i].w_step) groups_.push_back(p.axes[i]);
  }
  Arguments best = a_;
  double planes = 1;  // that tiles do not cross
  for (int i = kTileRank; i < a_.grid.p.rank; ++i) planes *= a_.grid.p.axes[i].output;
  for (a_.levels = kBlockLevels + 1; a_.levels <= kMostLevels; ++a_.levels) {
    if (bytes_for(1) > p.scratch_limit) break;
    try_sizes(a_.grid.tile_rank - 1, 1, planes, best);
  }
  a_ = best;
  if (!std::isinf(cost_)) a_.patches = patches_of(a_);
}

size_t Correlation::scratch_size() const {
  return std::isinf(cost_) ? SIZE_MAX : bytes_for(a_.pairs);
}

void Correlation::operator()(const FilterData& data, const Context& context,
                             const void* bias) const {
  Arguments a = a_;
  Arena arena(context.scratch);
  a.memory = lay_out(arena, a_.pairs);
  const FilterProblem& p = a.grid.p;
  const auto at = [](const void* array, int64_t offset, DType type) {
    return static_cast<std::byte*>(const_cast<void*>(array)) + offset * size_of(type);
  };
  for (int64_t group = 0; group < group_count(); ++group) {
    int64_t x = 0, w = 0, y = 0, rest = group;
    for (const FilterAxis& axis : groups_) {
      const int64_t i = std::exchange(rest, rest / axis.output) % axis.output;
      x += i * axis.x_stride, w += i * axis.w_step, y += i * axis.y_stride;
    }
    a.data = {at(data.x, x, p.x_type), at(data.w, w, p.w_type), at(data.y, y, p.y_type)};
    if (bias) a.bias = at(bias, group, p.y_type);
    for (a.first_pair = 0; a.first_pair < ceil_div(a.tiles, 2); a.first_pair += a_.pairs) {
      a.pairs = std::min(a_.pairs, ceil_div(a.tiles, 2) - a.first_pair);
      run_batch(a, context);
    }
  }
}

int64_t Correlation::group_count() const {
  int64_t count = 1;
  for (const FilterAxis& axis : groups_) count *= axis.output;
  return count;
}

Memory Correlation::lay_out(Arena& arena, int64_t pairs) const {
  const int64_t points = int64_t{1} << a_.levels;
  const auto signals = [&](int64_t count) { return arena.take<Complex>(count * points); };
  return {arena.take<Complex>(points / 4),
          {signals(1), signals(1)},
          {signals(pairs), signals(pairs)},
          arena.take<double>(a_.grid.p.taps() + 1),
          arena.take<int>(a_.grid.p.taps()),
          arena.take<Weights>(kWeightShares),
          arena.take<Weights>(1),
          arena.take<Marks>(pairs * points / kPoints),
          arena.take<PairClasses>(2 * pairs * points / 32),
          arena.take<Outlier>(pairs * 2 * a_.most_outliers()),
          arena.take<Pair>(pairs),
          arena.take<Batch>(1)};
}

size_t Correlation::bytes_for(int64_t pairs) const {
  Arena arena;
  lay_out(arena, pairs);
  return arena.size();
}

// In nanoseconds, for one group, if x's rows are long.
double Correlation::time_of(double pairs) const {
  const Device& device = a_.grid.p.device;
  const double point_time = has_fast_float64(device) ? 3.6 : 40;  // of one multiprocessor
  const int column_levels = a_.levels - kBlockLevels;
  // Blocks that take more levels of a column read narrower pieces of memory.
  const double depth =
      column_levels > kMostColumnLevels ? 1.6 : 1 + 0.06 * std::max(column_levels - 8, 0);
  return (pairs + 0.6) * (1 << a_.levels) * depth * point_time / device.multiprocessors;
}

// Along this axis and those inside it, given the volume and the tiles of those outside.
void Correlation::try_sizes(int axis, int64_t volume, double tiles, Arguments& best) {
  double inner_points = 1;
  for (const FilterAxis& inner : std::span(a_.grid.p.axes, axis + 1))
    inner_points *= inner.output + (inner.kernel - 1.0);
  const double fewest = tiles * std::max(inner_points * volume / (1 << a_.levels), 1.0);
  if (fewest >= kIntLimit || group_count() * time_of(fewest / 2) >= cost_) return;
  if (axis < 0) return weigh(best);

  const FilterAxis& along = a_.grid.p.axes[axis];
  const int64_t room = (int64_t{1} << a_.levels) / volume - (along.kernel - 1);
  if (room < 1) return;
  for (int64_t count = ceil_div(along.output, room), tried = 0; tried != 1;
       count = next_size(count)) {
    const int64_t size = ceil_div(along.output, count);
    if (std::exchange(tried, size) == size) continue;
    a_.grid.set_size(axis, size);
    try_sizes(axis - 1, volume * (size + along.kernel - 1), tiles * ceil_div(along.output, size),
              best);
    if (axis == 0) break;
  }
}

void Correlation::weigh(Arguments& best) {
  const FilterProblem& p = a_.grid.p;
  const double batch_time = 30000;  // of its launches, in nanoseconds
  const int64_t points = int64_t{1} << a_.levels, tiles = a_.grid.tiles(),
                pairs = ceil_div(tiles, 2);
  const double row_bytes = std::abs(p.axes[0].x_stride) > 1
                               ? 4
                               : (a_.grid.size[0] + p.axes[0].kernel - 1) * size_of(p.x_type);
  const double work = time_of(pairs) * (1 + 2 / row_bytes);
  if (group_count() * work >= cost_) return;

  double reach = 0;  // of a tile, in x or y
  for (int i = 0; i < kTileRank; ++i) {
    const FilterAxis& axis = p.axes[i];
    reach += std::max(std::abs(axis.x_stride) * (a_.grid.size[i] + axis.kernel - 2.0),
                      std::abs(axis.y_stride) * (a_.grid.size[i] - 1.0));
  }
  if (reach >= kIntLimit) return;

  int64_t batches = ceil_div(pairs, ceil_div(kBatchPoints, points));
  batches = std::max(batches, ceil_div(pairs, kMostPairs));
  while (bytes_for(ceil_div(pairs, batches)) > p.scratch_limit) batches = next_size(batches);
  a_.pairs = ceil_div(pairs, batches);
  const double total = group_count() * (work + batch_time * ceil_div(pairs, a_.pairs));
  if (total >= cost_) return;

  cost_ = total;
  a_.tiles = tiles, a_.taps = p.taps(), a_.volume = 1;
  a_.segments = ceil_div(p.axes[0].kernel, 32);
  for (int i = 0; i < kTileRank; ++i) {
    a_.kernel[i] = p.axes[i].kernel;
    a_.held[i] = a_.grid.size[i] + p.axes[i].kernel - 1;
    a_.volume *= a_.held[i];
  }
  best = a_;
}

}  // namespace filter::fft

const FilterAlgorithm kFftFilter{"fft", fft_filter_refusal,
                                 filter::with_w_on_gpu<filter::fft::prepare>};

}  // namespace pyconv::cuda
