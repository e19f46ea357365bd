// Pooling one axis at a time (core/pool/stages.h), each by the tiled kernel.
//
// Limits   scratch, and no 16-bit sums, which would be rounded between the stages.
// Wins     where a brick would be mostly halo, since a stage has that on one axis alone; and on a
//          few large planes, since a stage's other axes fill the lanes.
#include "core/pool/stages.h"
#include "cpu/pool/pool.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

PoolProblem problem_of(PoolProblem p, const PoolStage& stage) {
  for (int i = 0; i < kMaxAxes; ++i) {
    Axis& a = p.window.axes[i];
    const int64_t length = i < stage.which ? a.input : a.output;
    if (i != stage.which) a = {length, length};
  }
  if (p.order == Order::kChannelsFirst) p.batch = 1;
  (p.order == Order::kChannelsFirst ? p.channels : p.batch) = stage.planes;
  p.op = stage.op, p.accumulate = stage.accumulate;
  if (p.divisor && !stage.is_outermost) p.divisor = 1;
  return p;
}

// Null if the stage's padding, or its window, is too much for both.
const PoolAlgorithm* tiled_algorithm(const PoolProblem& stage) {
  return !kSlidingPool.refusal(stage) ? &kSlidingPool
         : !kTiledPool.refusal(stage) ? &kTiledPool
                                      : nullptr;
}

// A stage finds positions in its own x. This looks up where those came from.
void follow_indices(const PoolProblem& p, const PoolStage& stage) {
  const int64_t channels = channels_in_plane(p), inputs = p.window.inputs(),
                outputs = p.window.outputs();
  parallel_for(stage.planes * outputs, channels, [&](int64_t begin, int64_t end, std::byte*) {
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      const int64_t* const earlier = stage.x_indices + pixel / outputs * inputs * channels;
      int64_t* const own = stage.indices + pixel * channels;
      for (int64_t c = 0; c < channels; ++c) own[c] = earlier[own[c] * channels + c];
    }
  });
}

const char* refusal(const PoolProblem& p) {
  const std::vector<int> axes = pooled_axes(p.window);
  if (axes.size() < 2 || overlap_of(p.window) < kMuchOverlap)
    return "the windows overlap little, or along one axis";
  if (is_16_bit(p.dtype) && p.op != PoolOp::kMax) return "it would round 16-bit sums twice";
  const PoolProblem whole = reshaped(p);
  const PoolTiling tiling(whole, true);
  const bool has_idle_lanes =
      4 * p.batch * p.channels * size_of(wide_type(p.dtype)) <= kVectorBytes &&
      whole.channels == p.channels && p.window.inputs() >= 1 << 12 && !p.has_indices;
  if (tiling.fits && tiling.readings(whole) < 3 && !has_idle_lanes)
    return "all the axes together fit a tile well";
  for (const int axis : axes) {
    if (!tiled_algorithm(problem_of(p, {.op = p.op, .which = axis, .planes = 1})))
      return "the window is too long for a tile, or its padding needs a copy";
  }
  return stages_refusal(p);
}

void run(const PoolProblem& p, const PoolData& data, const Context& context) {
  for_each_stage(p, data, context.scratch, [&](const PoolStage& stage) {
    const PoolProblem own = problem_of(p, stage);
    void* const result = stage.result.data;
    const bool is_backward = is_gradient(stage.op);
    const PoolAlgorithm* const tiled = tiled_algorithm(own);
    (tiled ? *tiled : kDirectPool)
        .run(own,
             {stage.x.data, is_backward ? nullptr : result, stage.indices, stage.dy.data,
              is_backward ? result : nullptr},
             context);
    if (stage.x_indices) follow_indices(own, stage);
  });
}

}  // namespace

const PoolAlgorithm kLinesPool{.name = "lines",
                               .refusal = refusal,
                               .run = run,
                               .takes_padding_mode = true,
                               .scratch_size = stages_scratch_size,
                               .prefers_wide_copies = true};

}  // namespace pyconv::cpu::PYCONV_ISA
