// Gives the axes their roles, and chooses how far each block marches.
#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "cuda/card.h"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/marching/arguments.h"

namespace pyconv::cuda {
namespace filter::marching {
namespace {

constexpr int kMostTerms = 320;  // the error bound allows 335 roundings in float32
static_assert(kColumns + kMostTerms - 1 <= kMostStagedColumns);
constexpr int kMostListedRows = 2048;

// The innermost axis stays first, and the filtered ones follow it.
TileGrid grid_of(const FilterProblem& given) {
  TileGrid grid(given);
  for (int last = kTileRank - 1; last > 1; --last) {
    for (int i = 1; i < last; ++i) {
      if (!grid.is_filtered(i) && grid.is_filtered(i + 1)) grid.swap_axes(i, i + 1);
    }
  }
  return grid;
}

// With each block making so many steps that have results. False if that does not fit.
bool lay_out(Arguments& a, int steps) {
  const FilterProblem& p = a.grid.p;
  a.crosses_planes = p.pass_count > 0 && p.axes[2].kernel > 1;
  const int bytes = size_of(p.wide), run = run_of(bytes, a.crosses_planes),
            rows = rows_of_a_step(run);
  // A kernel of one column goes through the ring, as a pass would.
  const bool is_column = p.pass_count == 0 && p.axes[0].kernel == 1 && !p.skips_zeros;
  const bool is_dense = p.pass_count == 0 && !is_column;
  a.run = run, a.x_bytes = size_of(p.x_type), a.y_bytes = size_of(p.y_type);
  a.y_column_bytes = p.axes[0].y_stride * a.y_bytes, a.y_row_bytes = p.axes[1].y_stride * a.y_bytes;
  a.y_plane_bytes = p.axes[2].y_stride * a.y_bytes;
  a.lines = is_dense ? p.axes[1].kernel : 1;
  for (int axis = 0; axis < 3; ++axis) {
    Pass& pass = a.passes[axis];
    pass = {.taps = is_dense && axis > 0 ? 1 : int(p.axes[axis].kernel),
            .has_w = p.pass_count == 0 && axis == is_column};
    for (const auto& [along, first] : std::span(p.passes, p.pass_count)) {
      if (along == axis) pass.has_w = p.has_w, pass.w_offset = first;
    }
    // The first pass has a minimum's gain, and each has its share of a mean's.
    pass.gain = axis == 0 || p.op == FilterOp::kMean ? gain_of(p, pass.taps) : 1;
    pass.is_long_box = !p.has_w && pass.taps >= run;
  }
  a.line_length = round_up(a.passes[0].taps, 4);

  const int halo = p.axes[1].kernel - 1;
  const bool keeps_rows = !a.crosses_planes && !is_dense;
  a.idle_steps = keeps_rows ? ceil_div(halo, rows) : a.passes[2].taps - 1;
  a.staged_columns = kColumns + a.passes[0].taps - 1, a.staged_pitch = a.staged_columns | 1;
  a.staged_rows = keeps_rows ? rows : rows + halo;
  a.passed_rows = a.staged_rows - (a.lines - 1);
  a.ring_rows = rows + a.passes[1].taps - 1;
  a.grid.set_size(0, kColumns);
  a.grid.set_size(1, a.crosses_planes ? rows : rows * steps);
  a.grid.set_size(2, a.crosses_planes ? steps : 1);
  a.first_listed_row = keeps_rows ? halo - a.idle_steps * rows : 0;
  a.listed_rows = round_up(a.grid.size[1] + halo - a.first_listed_row, kRowsAtOnce);
  a.listed_planes = a.grid.size[2] + a.passes[2].taps - 1;

  a.shared_bytes = sizeof(Header) + a.listed_rows * sizeof(int);
  const auto take = [&](int size) {
    return std::exchange(a.shared_bytes, a.shared_bytes + round_up(size, 16));
  };
  a.planes_at = take(a.listed_planes * sizeof(void*));
  for (Pass& pass : a.passes)
    pass.weights_at = take(round_up(pass.taps, 4) * bytes * (&pass == a.passes ? a.lines : 1));
  a.staged_at = take(round_up(a.staged_rows, kRowsAtOnce) * a.staged_pitch * bytes);
  a.row_ring_at = take((a.ring_rows + keeps_rows * run) * kRingPitch * bytes);
  a.plane_ring_at = take((a.passes[2].taps - 1) * rows * kColumns * bytes);
  return a.shared_bytes <= std::min(p.device.shared_bytes, kMostSharedBytes) &&
         a.listed_rows <= kMostListedRows;
}

// In nanoseconds. The instruction counts and the times are from profiles on Hopper.
double cost_of(const Arguments& a, int steps) {
  constexpr double kIssueTime = 1.3, kByteTime = 0.05, kStepWait = 600, kBlockWait = 3000;
  const FilterProblem& p = a.grid.p;
  double per_term = p.op >= FilterOp::kMax ? 2 : 1;
  if (p.wide == DType::kFloat64) per_term = has_fast_float64(p.device) ? 2 : 64;
  // The instructions that each warp issues.
  const auto line = [&](const Pass& pass) {
    if (pass.is_long_box) return 20 + (2 + per_term) * (pass.taps + 2.0 * a.run);
    return 15 + a.run + pass.taps * (a.run * per_term + 2);
  };
  const double staging = 25 + 1.5 * a.staged_rows * ceil_div(a.staged_columns, 32 * kGroups) *
                                  (p.x_type == p.wide ? 1 : 2);
  const double along =
      1.0 * a.passed_rows / rows_of_a_step(a.run) * (30 + a.lines * line(a.passes[0]));
  const double down = 20 + line(a.passes[1]);
  const double finishing = 30 + 4 * a.run + (a.passes[2].taps - 1) * (a.run * per_term + 10);
  const double issuing =
      kIssueTime * ((steps + a.idle_steps) * (staging + along) +
                    (steps + a.crosses_planes * a.idle_steps) * down + steps * finishing);

  const auto bytes_of = [](const FilterAxis& axis, int64_t stride, DType type) {
    return std::min<int64_t>(std::abs(stride) * size_of(type), 32) *
           std::min<int64_t>(axis.output, kColumns);
  };
  const double moving = kByteTime * steps * rows_of_a_step(a.run) *
                        (bytes_of(p.axes[0], p.axes[0].x_stride, p.x_type) +
                         bytes_of(p.axes[0], p.axes[0].y_stride, p.y_type));
  const int64_t each = ceil_div(a.grid.tiles(), p.device.multiprocessors);
  const int resident =
      std::min(blocks_that_fit(p.device, a.shared_bytes), resident_blocks(a.run, size_of(p.wide)));
  const auto [less, more] = std::minmax(issuing, moving);
  return each * more +
         ceil_div(each, resident) * (less / 2 + kBlockWait + (steps + a.idle_steps) * kStepWait);
}

const char* refusal(const FilterProblem& given) {
  if (given.wide == DType::kInt64) return "it has no integer arithmetic";
  if (given.resamples()) return "it does not resample";
  if (!can_reorder_passes(given)) return "the passes must keep their order";
  Arguments a{grid_of(given)};
  const FilterProblem& p = a.grid.p;
  const bool can_cross_planes = p.pass_count > 0 && p.axes[2].kernel > 1;
  if (a.grid.is_filtered(can_cross_planes ? 3 : 2)) return "too many axes are filtered";
  if (p.axes[0].w_step || p.axes[1].w_step) return "the kernel differs within a plane";
  if (p.pass_count == 0 ? !p.has_w : p.has_w && p.skips_zeros) return "it is no kernel and no box";
  const int64_t terms =
      p.pass_count ? p.axes[0].kernel + p.axes[1].kernel + p.axes[2].kernel : p.taps();
  if (terms > kMostTerms) return "the window is too large";
  double reach = 0;  // of a plane, in bytes
  for (const FilterAxis& axis : std::span(p.axes, 2)) {
    reach += std::max(1.0 * axis.input * std::abs(axis.x_stride) * size_of(p.x_type),
                      (axis.output + 1.0 * kColumns) * std::abs(axis.y_stride) * size_of(p.y_type));
  }
  if (reach >= kIntLimit) return "its offsets in a plane have 32 bits";
  return lay_out(a, 1) ? nullptr : "the rings do not fit";
}

PreparedFilter search(const FilterProblem& p) {
  Arguments a{grid_of(p)}, best = a;
  double least = INFINITY;
  lay_out(a, 1);
  const FilterAxis* const axes = a.grid.p.axes;
  const int64_t all =
      a.crosses_planes ? axes[2].output : ceil_div(axes[1].output, rows_of_a_step(a.run));
  // With no ring to fill, shorter marches share the work out more evenly.
  const int64_t farthest = a.idle_steps ? kMostListedRows : 5;
  for (int64_t most = 1, steps = 0; steps < std::min(all, farthest); most = next_size(most)) {
    steps = ceil_div(all, ceil_div(all, most));
    if (!lay_out(a, steps)) break;
    if (const double cost = cost_of(a, steps); cost < least) least = cost, best = a;
  }
  return {least, 0, [best](const FilterData& data, const Context& context) {
            Arguments a = best;
            a.data = data, a.inline_w.fill(a.grid.p, data.w);
            launch_kernel(a, context);
          }};
}

}  // namespace
}  // namespace filter::marching

const FilterAlgorithm kMarchingFilter{"marching", filter::marching::refusal,
                                      filter::with_inline_w<filter::marching::search>};

}  // namespace pyconv::cuda
