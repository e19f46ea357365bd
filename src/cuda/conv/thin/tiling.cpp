// Shares a pass out between the threads of `thin`, and counts its work.
#include <algorithm>
#include <array>
#include <cmath>

#include "cuda/conv/costs.h"
#include "cuda/conv/split_k.h"
#include "cuda/conv/thin/arguments.h"
#include "cuda/conv/work.h"
#include "cuda/device/run_length.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace thin {
namespace {

constexpr int kMostWeightBytes = 24 << 10;  // of a block, which then fits any card
constexpr int kWarpsWanted = 96;            // for each multiprocessor: a few waves

Image image_of(const ConvProblem& p, const ConvData& data, bool x) {
  const Strides by = x ? p.x_strides() : p.y_strides();
  return {x ? data.x : data.y, box_of<int>(p.window, x ? &Axis::input : &Axis::output),
          int(by.outer), int(by.channel), int(by.position)};
}

// ---- Forward and backward-data ----

struct ImageTiling {
  bool backward;
  int64_t depth, columns, column_tiles;
  std::array<int64_t, 1 + kMaxAxes> whole, part;  // the result's batch and spatial sizes
  int cut_axis;
  int64_t part_pixels, pixel_blocks;

  explicit ImageTiling(const ConvProblem& p)
      : backward(p.pass == Pass::kBackwardData),
        depth(backward ? p.group_filters() : p.group_channels()),
        columns(backward ? p.group_channels() : p.group_filters()),
        column_tiles(ceil_div(columns, kColumns)),
        whole{p.batch} {
    for (int i = 0; i < kMaxAxes; ++i)
      whole[1 + i] = backward ? p.window.axes[i].input : p.window.axes[i].output;
    const auto part_length = [&](int i) {
      const int64_t unit = backward && i > 0 ? p.window.axes[i - 1].stride : 1;
      return std::min(round_up(ceil_div(whole[i], kParts), unit), whole[i]);
    };
    // The axis that leaves the fewest threads idle. An outer one keeps a warp's pixels together.
    cut_axis = std::ranges::min({0, 1, 2, 3}, {}, [&](int i) {
      const bool breaks_lines = i == kMaxAxes && part_length(i) < 32;
      return part_length(i) * (1 + 0.03 * i + breaks_lines) / whole[i];
    });
    part = whole, part[cut_axis] = part_length(cut_axis);
    part_pixels = part[0] * part[1] * part[2] * part[3];
    const int64_t needed = ceil_div(part_pixels, kThreads);
    const int64_t wanted =
        ceil_div(kWarpsWanted / kWarps * p.device.multiprocessors, column_tiles * p.groups);
    pixel_blocks = ceil_div(needed, ceil_div(needed, wanted));
  }
};

// The most along an axis, for one result.
int64_t most_taps(const ConvProblem& p, const Axis& a) {
  return p.pass == Pass::kBackwardData ? std::min(ceil_div(a.kernel, TapAxis(a).period()), a.output)
                                       : std::min(a.kernel, ceil_div(a.input, a.dilation));
}

void make_image(const ConvProblem& p, const ConvData& data, const Context& context) {
  const ImageTiling t(p);
  const Image source = image_of(p, data, !t.backward), result = image_of(p, data, t.backward);
  const auto reach = [&](const Axis& a) {
    const TapAxis taps(a);
    return Reach{taps,
                 int(a.stride),
                 int(a.before),
                 int(a.kernel),
                 t.backward ? taps.spacing() : a.dilation,
                 t.backward ? -taps.period() : 1};
  };
  const auto part_step = [&](const Image& image, bool is_source) {
    std::array<int, 1 + kMaxAxes> step{};
    if (const int i = t.cut_axis; t.part[i] < t.whole[i]) {
      const int64_t stride = is_source && i > 0 ? p.window.axes[i - 1].stride : 1;
      step[i] = t.backward ? t.part[i] / stride : t.part[i] * stride;
    }
    const Point<int> pixel{step[1], step[2], step[3]};
    return PartStep{pixel, image.offset(step[0], 0, pixel)};
  };
  const Strides by = p.w_strides();
  launch_images(p.dtype,
                {.source = source,
                 .result = result,
                 .weights = data.w,
                 .by_group = int(by.outer * p.group_filters()),
                 .by_column = int(t.backward ? by.channel : by.outer),
                 .by_depth = int(t.backward ? by.outer : by.channel),
                 .by_tap = int(by.position),
                 .epilogue = epilogue_arguments(p, data),
                 .backward = t.backward,
                 .d = reach(p.window.depth()),
                 .h = reach(p.window.height()),
                 .w = reach(p.window.width()),
                 .depth = t.depth,
                 .columns = int(t.columns),
                 .patch = int(t.depth * p.window.taps()),
                 .part = {t.part[1], t.part[2], t.part[3]},
                 .part_pixels = int(t.part_pixels),
                 .cut_axis = t.cut_axis,
                 .cut_length = int(t.whole[t.cut_axis]),
                 .part_length = t.part[t.cut_axis],
                 .source_step = part_step(source, true),
                 .result_step = part_step(result, false).offset,
                 .tile_columns = ceil_div(t.columns, t.column_tiles),
                 .column_tiles = t.column_tiles,
                 .groups = p.groups,
                 .pixel_step = int(t.pixel_blocks * kThreads)},
                context);
}

// ---- Backward-weight ----

struct WeightTiling {
  int64_t channel_tiles, filter_tiles, tiles, pixels, split_pixels, splits;

  explicit WeightTiling(const ConvProblem& p)
      : channel_tiles(ceil_div(p.group_channels(), kDepth)),
        filter_tiles(ceil_div(p.group_filters(), kColumns)),
        tiles(channel_tiles * filter_tiles * p.window.taps() * p.groups),
        pixels(p.batch * p.window.outputs()) {
    const int64_t affordable = p.scratch_limit / partial_bytes(p, 1);
    const int64_t wanted =
        std::min<int64_t>(ceil_div(kWarpsWanted * p.device.multiprocessors, tiles), affordable);
    const int64_t turns = ceil_div(pixels, 32 * std::max<int64_t>(wanted, 1));  // of a lane
    split_pixels =
        32 * std::clamp<int64_t>(round_up(turns, kBatch), 4, kLongestRun<float> - kShortRun);
    splits = ceil_div(pixels, split_pixels);
  }

  static size_t partial_bytes(const ConvProblem& p, int64_t splits) {
    return PartialSums::bytes(p.dtype, p.filters * p.w_strides().outer, splits);
  }
};

void make_weights(const ConvProblem& p, const ConvData& data, const Context& context) {
  const WeightTiling t(p);
  const Strides by = p.w_strides();
  launch_weights(p.dtype,
                 {.x = image_of(p, data, true),
                  .y = image_of(p, data, false),
                  .window = p.window,
                  .channels = int(p.group_channels()),
                  .filters = int(p.group_filters()),
                  .pixels = int(t.pixels),
                  .split_pixels = int(t.split_pixels),
                  .channel_tiles = t.channel_tiles,
                  .filter_tiles = t.filter_tiles,
                  .kernel = box_of<int>(p.window, &Axis::kernel),
                  .groups = p.groups,
                  .warps = int(t.tiles * t.splits),
                  .partials = context.scratch,
                  .by_filter = int(by.outer),
                  .by_channel = int(by.channel),
                  .by_tap = int(by.position)},
                 context);
  sum_weight_splits(p, data, t.splits, context);
}

// ---- The algorithm ----

const char* refusal(const ConvProblem& p) {
  if (const char* reason = refusal_for_size(p.window, p.channels, p.filters)) return reason;
  // Offsets are formed for pixels in the padding too, and for parts past the end.
  double pixels = 1;
  for (const Axis& a : p.window.axes)
    pixels *= std::max(a.input, a.output * a.stride + a.span() - 1) + std::abs(a.before);
  const double padded = (p.batch + 1.0) * std::max(p.channels, p.filters) * pixels;
  if (std::max(padded, w_bytes(p)) >= kIntLimit / 2) return "its offsets are 32-bit";
  if (p.pass == Pass::kBackwardWeight) {
    const WeightTiling t(p);
    return t.tiles * t.splits < kIntLimit ? nullptr : "there are too many weights and pixels";
  }
  const ImageTiling t(p);
  int64_t terms = t.depth;
  for (const Axis& a : p.window.axes) terms *= most_taps(p, a);
  const int64_t bytes = t.depth * p.window.taps() * kColumns * size_of(wide_type(p.dtype));
  return terms > kLongestRun<float> ? "a sum has more than 256 terms"
         : bytes > kMostWeightBytes ? "a block's weights do not fit its shared memory"
                                    : nullptr;
}

size_t scratch_size(const ConvProblem& p) {
  return p.pass == Pass::kBackwardWeight ? WeightTiling::partial_bytes(p, WeightTiling(p).splits)
                                         : 0;
}

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  (p.pass == Pass::kBackwardWeight ? make_weights : make_image)(p, data, context);
}

// ---- The work, for the cost model ----

// Beside an H100's float32.
double slowness(const ConvProblem& p) {
  return 128 / (p.dtype == DType::kFloat64 ? float64_rate(p.device) : float32_rate(p.device));
}

// The 128-byte lines that a warp's load touches, if its lanes are `step` pixels of x, or y, apart.
double lines_of_load(const ConvProblem& p, bool x, double step) {
  const int64_t pixel = (x ? p.x_strides() : p.y_strides()).position;
  const int64_t run = p.pass == Pass::kBackwardData ? p.window.inputs() : p.window.outputs();
  return std::min(std::max(step * pixel * size_of(p.dtype) / 4, 1.0) + 31.0 / run, 32.0);
}

void count_image(Work& work, const ConvProblem& p) {
  const ImageTiling t(p);
  const auto& [d, h, w] = p.window.axes;
  const double tiles = t.column_tiles * p.groups, columns = 1.0 * t.columns / t.column_tiles;
  const double warps = share(p, tiles * ceil_div(t.part_pixels, 32));
  // A warp takes as long as its busiest lane, unless it lies within a line.
  const auto lines_of_taps = [&](const Axis& a) {
    return t.backward && w.input >= 32 ? std::min<double>(1.0 * a.kernel / a.stride, a.output)
                                       : most_taps(p, a);
  };
  const double taps = lines_of_taps(d) * lines_of_taps(h) * most_taps(p, w);
  work[kThinSteps] = warps * taps * t.depth * slowness(p);
  work[kThinTaps] = warps * taps;
  const double lines = lines_of_load(p, !t.backward, t.backward ? 1.0 / w.stride : w.stride);
  work[lines < 32 ? kThinLines : kThinStrays] = warps * taps * t.depth * kParts * lines;
  work[kThinWarps] = warps + share(p, tiles * t.pixel_blocks * t.depth * p.window.taps() / 64);
  work[kThinChain] = taps * ceil_div(t.depth, kBatch);

  // The runs of neighbouring results that a warp stores at once.
  const bool is_last = (t.backward ? p.x_strides() : p.y_strides()).channel == 1;
  const double run = !is_last ? t.part[1] * t.part[2] * t.part[3] : tiles > 1 ? columns : 32;
  if (run < 32) work[kThinSectors] = warps * kParts * columns * (32 / run + size_of(p.dtype));
}

void count_weights(Work& work, const ConvProblem& p) {
  const WeightTiling t(p);
  const double steps = share(p, 1.0 * t.tiles * ceil_div(t.pixels, 32));
  const double x_lines = lines_of_load(p, true, p.window.width().stride) * p.group_channels(),
               y_lines = lines_of_load(p, false, 1) * p.group_filters();
  work[kSmallLaunches] = 1;
  work[kMemory] += traffic(p, 2 * WeightTiling::partial_bytes(p, t.splits));
  work[kThinWeightSteps] = steps * slowness(p);
  work[kThinLines] = steps * (x_lines / t.channel_tiles + y_lines / t.filter_tiles);
  work[kThinWarps] = share(p, t.tiles * t.splits);
}

}  // namespace
}  // namespace thin

Work thin_work(const ConvProblem& p) {
  Work work{};
  work[kLaunches] = 1;
  work[kMemory] = traffic(p, touched_x_bytes(p) + y_bytes(p));
  (p.pass == Pass::kBackwardWeight ? thin::count_weights : thin::count_image)(work, p);
  return work;
}

const ConvAlgorithm kThin{.name = "thin",
                          .refusal = thin::refusal,
                          .reluctance = by_cost<kThin>,
                          .scratch_size = thin::scratch_size,
                          .run = thin::run,
                          .mixes_orders = true,
                          .fuses_epilogue = fuses_any_epilogue};

}  // namespace pyconv::cuda
