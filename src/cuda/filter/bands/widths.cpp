// Gives the axes their roles, and chooses how wide a block's band is.
#include <algorithm>
#include <cmath>
#include <span>
#include <utility>

#include "cuda/card.h"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/bands/arguments.h"

namespace pyconv::cuda {
namespace filter::bands {
namespace {

// The pass down the rows.
int tall_pass(const FilterProblem& p) {
  return p.pass_count > 1 && p.passes[1].axis < p.passes[0].axis;
}

// Whether the last axis is short, and the pass along the rows steps over it.
bool has_colours(const FilterProblem& p) {
  if (p.pass_count < 2 || p.passes[1 - tall_pass(p)].axis != p.rank - 2) return false;
  return is_colour(p.axes[p.rank - 1], p.axes[p.rank - 2]);
}

Arguments arguments_of(const FilterProblem& given) {
  Arguments a{TileGrid(given)};
  const FilterProblem& p = a.grid.p;
  a.x_bytes = size_of(p.x_type), a.y_bytes = size_of(p.y_type);
  a.colours = has_colours(given) ? p.axes[0].output : 1;
  if (has_colours(given)) a.grid.swap_axes(0, 1), a.grid.swap_axes(1, 2);
  a.grid.swap_axes(1, p.passes[tall_pass(given)].axis);
  const FilterAxis& inner = p.axes[a.colours > 1 ? 2 : 0];
  a.x_spacing = inner.x_stride * a.x_bytes, a.y_spacing = inner.y_stride * a.y_bytes;
  a.grid.set_size(1, kRun), a.grid.set_size(2, a.colours);
  for (const auto& [axis, first] : std::span(p.passes, p.pass_count))
    a.passes[axis] = {.gain = gain_of(p, p.axes[axis].kernel), .w_offset = first};
  const int64_t planes = p.outputs() / p.axes[0].output / p.axes[1].output / a.colours;
  if (!p.has_w) a.totals = {p.axes[1], kRun, planes, p.axes[0].input * a.colours};
  return a;
}

// With each block making so many pixels of a row. False if that does not fit.
bool lay_out(Arguments& a, int64_t width) {
  const FilterProblem& p = a.grid.p;
  const int64_t cells = round_up(width, kRunAlong) + p.axes[0].kernel - 1;
  const int64_t rows = kRun + (p.has_w ? round_up(p.axes[1].kernel, kRun) : kRun);
  if (std::max(cells, rows) > kMostSharedBytes) return false;
  a.grid.set_size(0, width);
  a.listed_rows = rows, a.runs = ceil_div(width, kRunAlong);
  a.chunks = p.has_w || p.pass_count == 1 ? 0 : cells / kRunAlong;
  a.pitch = (cells + a.chunks) | 1;

  a.shared_bytes = 2 * rows * sizeof(int);
  const auto take = [&](int count) {
    return std::exchange(a.shared_bytes, a.shared_bytes + round_up(count * size_of(p.wide), 16));
  };
  if (p.has_w) {
    a.passes[0].weights_at = take(ceil_div(p.axes[0].kernel, kRunAlong) * round_up(kRunAlong, 4));
    a.passes[1].weights_at = take(round_up(p.axes[1].kernel, kRun));
  }
  a.cells_at = take(a.colours * kRun * a.pitch);
  return a.shared_bytes <= std::min(p.device.shared_bytes, kMostSharedBytes);
}

const char* refusal(const FilterProblem& p) {
  if (p.pass_count < 1 || p.pass_count > 2 || p.wide == DType::kInt64 || (p.has_w && p.skips_zeros))
    return "it takes a box along one axis, or a separable filter along two";
  const DType type = p.x_type;
  if (type != p.wide && type != DType::kUInt8 && type != DType::kUInt16 && type != DType::kInt16)
    return "it does not read x's type";
  const int tall = tall_pass(p);
  if (p.pass_count == 2 && p.passes[1 - tall].axis != p.rank - 1 - has_colours(p))
    return "its second pass must go along the rows";
  if (tall > 0 && !can_reorder_passes(p)) return "the passes must keep their order";
  Arguments a = arguments_of(p);
  const FilterAxis &along = a.grid.p.axes[0], &down = a.grid.p.axes[1];
  if (!p.has_w && (down.kernel < kRun || (p.pass_count == 2 && along.kernel < kRunAlong)))
    return "the box is small";
  const double reach =
      std::max({1.0 * down.input, 1.0 * down.output + down.kernel, 8.0 * std::abs(down.x_stride),
                128.0 * std::max(along.input, along.output), 8.0 * std::abs(along.x_stride),
                8.0 * std::abs(along.y_stride)});
  if (reach >= kIntLimit) return "its indices have 32 bits";
  if (a.totals.elements() > std::max(1.0 * p.outputs(), 0x1p24)) return "the box dwarfs the result";
  return lay_out(a, 1) ? nullptr : "a window does not fit in shared memory";
}

double float64_slowdown(const FilterProblem& p) {
  if (has_fast_float64(p.device)) return p.has_w ? 1.45 : 1.6;
  return p.has_w ? 48 : 8;
}

// In nanoseconds. The instruction counts and the times are from profiles on Hopper.
double cost_of(const Arguments& a) {
  constexpr double kIssueTime = 0.2, kByteTime = 0.055, kTurnWait = 1200, kBlockWait = 2500;
  const FilterProblem& p = a.grid.p;
  const double scale = p.wide == DType::kFloat32 ? 1 : float64_slowdown(p);
  const int wide = p.axes[0].kernel, tall = a.totals.has_middles() ? 0 : p.axes[1].kernel,
            width = a.grid.size[0];
  const int columns = (width + wide - 1) * a.colours;
  // The instructions of a warp's run.
  const double down = p.has_w ? 250 + 17 * tall : 400 + 0.3 * tall;
  const double along = p.pass_count == 1 ? 0 : p.has_w ? 100 + 17 * wide : 300 + 0.4 * wide;
  const double row = 100 + ceil_div(a.runs * a.colours, 32) * along + 0.2 * width * a.colours;
  const double issuing = scale * kIssueTime * (ceil_div(columns, 32) * down + kRun * row);
  const int resident = std::min(blocks_that_fit(p.device, a.shared_bytes),
                                2 * most_threads(size_of(p.wide)) / a.threads);
  const int64_t each = ceil_div(a.grid.tiles(), p.device.multiprocessors);
  const double waits = ceil_div(columns, a.threads) * (1 + tall / (p.has_w ? 64.0 : 800.0));
  const double moving = kByteTime * kRun * width * a.colours *
                        (std::min(std::abs(a.x_spacing), 32) + std::min(std::abs(a.y_spacing), 32));
  return each * std::max(issuing, moving) +
         ceil_div(each, resident) * (kBlockWait + waits * kTurnWait);
}

// For the kernel that makes the totals.
Arguments over_padded_rows(Arguments a) {
  FilterAxis* const axes = a.grid.p.axes;
  axes[0].output = axes[0].input, axes[1].output = a.totals.chunks * kRun;
  a.grid.set_size(0, 2 * kTotalsThreads / a.colours), a.grid.set_size(1, kRun);
  a.listed_rows = kRun;
  return a;
}

PreparedFilter search(const FilterProblem& p) {
  constexpr double kLaunchTime = 4000, kTotalTime = 0.4;  // of a multiprocessor, for each byte
  constexpr int kMostChunks = 80;                         // that a thread joins itself
  Arguments a = arguments_of(p), best = a;
  const PreparedFilter middles = prepare_middles(p, a.totals, kMostChunks);
  const int64_t all = a.grid.p.axes[0].output;
  double least = INFINITY;
  for (int64_t most = 1, width = 0; width < all; most = next_size(most)) {
    if (!lay_out(a, width = ceil_div(all, ceil_div(all, most)))) break;
    for (a.threads = 128; a.threads <= most_threads(size_of(p.wide)); a.threads *= 2) {
      if (const double cost = cost_of(a); cost < least) least = cost, best = a;
    }
  }
  const double bytes = 2 * a.totals.elements() / a.totals.entries * size_of(p.wide);
  if (bytes) least += kLaunchTime + kTotalTime * bytes / p.device.multiprocessors;
  return {least + middles.cost, middles.scratch_size,
          [=](const FilterData& data, const Context& context) {
            Arguments a = best;
            a.data = data, a.totals.data = context.scratch, a.inline_w.fill(a.grid.p, data.w);
            if (a.totals.chunks)
              launch_totals(over_padded_rows(a), context), middles.run(data, context);
            launch_bands(a, context);
          }};
}

}  // namespace
}  // namespace filter::bands

const FilterAlgorithm kBandsFilter{"bands", filter::bands::refusal,
                                   filter::with_inline_w<filter::bands::search>};

}  // namespace pyconv::cuda
