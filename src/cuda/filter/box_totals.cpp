#include "cuda/filter/box_totals.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/filter/algorithms.h"

namespace pyconv::cuda::filter {
namespace {

size_t bytes_of(const BoxTotals& totals, DType wide) {
  return round_up(size_t(std::min(totals.elements(), 0x1p58)) * size_of(wide), kWorkspaceAlignment);
}

// A plain sum is a correlation with no w. The totals of a minimum are already negated.
FilterProblem box_over(const BoxTotals& t, const FilterProblem& outer) {
  FilterProblem p{outer.op >= FilterOp::kMax ? FilterOp::kMax : FilterOp::kCorrelate, outer.device};
  p.x_type = p.w_type = p.y_type = p.wide = outer.wide;
  const auto add_axis = [&](Axis axis, int64_t stride) {
    p.axes[p.rank++] = {axis, PaddingMode::kConstant, 1, stride, stride};
  };
  add_axis({t.planes, t.planes}, t.chunks * t.entries * t.columns);
  p.passes[p.pass_count++] = {p.rank};
  add_axis({t.chunks - 1, t.chunks - t.spanned, t.spanned - 1}, t.entries * t.columns);
  add_axis({t.columns, t.columns}, 1);
  return p;
}

}  // namespace

PreparedFilter prepare_middles(const FilterProblem& outer, BoxTotals& totals, int most) {
  const PreparedFilter nothing{0, bytes_of(totals, outer.wide), [](auto&, auto&) {}};
  if (totals.spanned <= most || totals.elements() > 0x1p50) return nothing;
  BoxTotals with = totals;
  with.entries = BoxTotals::kMiddle + 1;
  const FilterProblem p = box_over(with, outer);
  PreparedFilter best{INFINITY};
  for (const FilterAlgorithm* algorithm : {&kBandsFilter, &kScansFilter}) {
    if (algorithm->refusal(p)) continue;
    if (PreparedFilter own = algorithm->prepare(p); own.cost < best.cost) best = std::move(own);
  }
  if (!best.run) return nothing;
  totals = with;
  const size_t bytes = bytes_of(with, p.wide), row = with.columns * size_of(p.wide);
  return {best.cost, bytes + best.scratch_size,
          [=, run = best.run](const FilterData&, Context context) {
            std::byte* const first = std::exchange(context.scratch, context.scratch + bytes);
            run({first + with.entries * row, nullptr, first + BoxTotals::kMiddle * row}, context);
          }};
}

}  // namespace pyconv::cuda::filter
