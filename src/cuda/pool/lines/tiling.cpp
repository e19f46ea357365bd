// Which problems `lines` takes, and how it cuts a stage into blocks.
#include <algorithm>
#include <vector>

#include "cuda/pool/kernels.h"
#include "cuda/pool/lines/arguments.h"

namespace pyconv::cuda {
namespace lines {
namespace {

constexpr int kUsualThreads = 256;

// The positions that a segment needs beyond its own.
int64_t halo_of(PoolOp op, const Axis& a) {
  return (a.kernel - 1) * (op == PoolOp::kMaxBackward ? 2 : 1);
}

// Below this, other kernels are quicker. `columns` is a strong rival for the maxima of images.
double least_overlap(const PoolProblem& p) {
  if (pooled_axes(p.window).size() == 1) return 12;
  const bool suits_columns = p.window.depth().kernel == 1 && !p.has_indices;
  return p.op == PoolOp::kMax && suits_columns ? 64 : 30;
}

void choose_blocks(Arguments& stage, PoolOp op, const Axis& a, int most_threads) {
  const int64_t windows = (a.output - 1) * a.stride + 1, halo = halo_of(op, a);
  const int64_t results = is_gradient(op) ? a.input : windows;
  // The table of a whole line leaves out the padding after it.
  const int64_t whole =
      std::max(results, op == PoolOp::kAverageBackward ? a.kernel - 1 - a.before + windows
                                                       : std::max(a.before + a.input, windows));
  const int64_t wanted = ceil_div(std::min(whole, 6 * halo + kChunk), kChunk);

  int lanes = std::min(stage.elements, 32);
  while (lanes > 1 && lanes * wanted > (lanes > 8 ? most_threads / 2 : most_threads)) lanes /= 2;
  const int lane_tiles = ceil_div(stage.elements, lanes);
  lanes = std::min(round_up(ceil_div(stage.elements, lane_tiles), 8), lanes);

  const int64_t room =
      kChunk * std::clamp<int64_t>(wanted, kUsualThreads / lanes, most_threads / lanes);
  const int64_t length =
      whole <= room ? results : ceil_div(results, ceil_div(results, room - halo));
  const int chunks = ceil_div(std::min(length + halo, whole), kChunk);
  stage.length = length;
  stage.lanes = lanes, stage.chunks = chunks;
  stage.lane_tiles = lane_tiles, stage.segments = ceil_div(results, length);
  stage.block_lines = std::clamp(kUsualThreads / (lanes * chunks), 1, stage.lines);
  stage.pitch = round_up(lanes * chunks * stage.block_lines, 32) + 32 / kChunk;
}

Arguments arguments(const PoolProblem& p, const PoolStage& given) {
  const int which = given.which;
  int64_t plane_lines = 1, pixels = 1;
  for (int i = 0; i < which; ++i) plane_lines *= p.window.axes[i].input;
  for (int i = which + 1; i < kMaxAxes; ++i) pixels *= p.window.axes[i].output;
  Arguments stage{given,
                  p.window.axes[which],
                  int(given.planes * plane_lines),
                  int(pixels * channels_in_plane(p)),
                  plane_lines,
                  channels_in_plane(p),
                  int(pixels),
                  p.window.height(),
                  p.window.width(),
                  p.window.width().output,
                  p};
  choose_blocks(stage, given.op, p.window.axes[which], most_threads(size_of(p.dtype)));
  return stage;
}

}  // namespace
}  // namespace lines

const char* lines_refusal(const PoolProblem& p) {
  using namespace lines;
  const std::vector<int> axes = pooled_axes(p.window);
  double overlap = 1;  // the windows that an input lies in
  for (const int i : axes) {
    const Axis& a = p.window.axes[i];
    if (a.dilation > 1) return "it takes no dilation";
    if (4 * halo_of(p.op, a) > 3 * kChunk * most_threads(size_of(p.dtype)))
      return "the window is too long for a block";
    overlap *= 1.0 * std::min(a.kernel, a.input) * a.output / a.input;
  }
  if (overlap < least_overlap(p)) return "the windows overlap little";
  const auto is_large = [&](int i) { return planes_of(p) * elements_after(p, i) >= kIntLimit / 2; };
  if (!fits_int(p) || std::ranges::any_of(axes, is_large)) return "its offsets are 32-bit";
  return stages_refusal(p);
}

void pool_in_lines(const PoolProblem& p, const PoolData& data, const Context& context) {
  for_each_stage(p, data, context.scratch, [&](const PoolStage& stage) {
    lines::launch_stage(p.dtype, lines::arguments(p, stage), context);
  });
}

}  // namespace pyconv::cuda
