#include "cuda/card.h"
#include "cuda/conv/costs.h"
#include "cuda/conv/depthwise/banded/arguments.h"
#include "cuda/conv/split_k.h"
#include "cuda/device/run_length.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace banded {
namespace {

Planes planes_of(const Window& window, int64_t Axis::* size, Strides strides) {
  Planes planes{.sample_stride = strides.outer, .channel_stride = int(strides.channel)};
  int stride = strides.position;
  for (int i = kMaxAxes; PlaneAxis* axis : {&planes.w, &planes.h, &planes.d}) {
    const int length = window.axes[--i].*size;
    *axis = {length, stride, 0, {PaddingMode::kConstant, length}};
    stride *= length;
  }
  return planes;
}

Box<int> pieces_of(const Planes& planes) {
  return {planes.d.length, ceil_div(planes.h.length, kSide), ceil_div(planes.w.length, kSide)};
}

// All but the addresses. Backward-data is the forward pass with the filter flipped.
Arguments describe(const ConvProblem& p) {
  const bool weights = p.pass == Pass::kBackwardWeight, flips = p.pass == Pass::kBackwardData;
  Window window = p.window;
  for (Axis& a : window.axes) {
    if (flips) a = {a.output, a.input, a.kernel, 1, 1, a.kernel - 1 - a.before};
  }
  const auto image = [&](int64_t Axis::* size, Strides strides) {
    Planes planes = planes_of(window, size, strides);
    planes.in_packs = p.aligned && strides.channel == 1 && strides.position % kChannels == 0;
    return planes;
  };
  Planes source = image(&Axis::input, flips ? p.y_strides() : p.x_strides());
  for (int i = 0; PlaneAxis* axis : {&source.d, &source.h, &source.w})
    axis->before = window.axes[i++].before, axis->padding = {p.input.padding.mode, axis->length};
  const int64_t taps = window.taps();
  const Planes target = image(&Axis::output, flips ? p.x_strides() : p.y_strides()),
               filter = planes_of(window, &Axis::kernel,
                                  {weights ? p.channels * taps : 0, taps, flips ? -1 : 1});
  Arguments a{.operands = {source, weights ? target : filter},
              .result = weights ? filter : target,
              .makes_weights = weights,
              .channels = int(p.channels),
              .channel_blocks = ceil_div(p.channels, kChannels)};
  a.tiles = pieces_of(a.result), a.patches = pieces_of(a.operands[1]);
  a.steps_each = a.patches.volume();
  a.steps = p.batch * a.steps_each;
  if (weights) {
    const int64_t wanted = 4 * p.device.multiprocessors / (a.channel_blocks * a.tiles.volume());
    const int64_t affordable =
        p.scratch_limit / PartialSums::bytes(p.dtype, filter.sample_stride, 1);
    a.steps_each = std::min<int64_t>(
        ceil_div(a.steps, std::max<int64_t>(std::min(wanted, affordable), 1)), kLongestRun<float>);
  }
  return a;
}

// The result's samples, or a weight gradient's splits.
int64_t parts(const Arguments& a) { return ceil_div(a.steps, a.steps_each); }

const char* refusal(const ConvProblem& p) {
  if (p.group_channels() > 1 || p.group_filters() > 1) return "it is only for depthwise layers";
  if (!is_16_bit(p.dtype)) return "it takes only 16-bit types";
  if (!is_ampere_or_later(p.device)) return "it needs the tensor cores of sm_80 or later";
  double pixels = 1, patches = 1, tiles = 1;
  for (const Axis& a : p.window.axes) {
    if (a.stride > 1 || a.dilation > 1) return "it takes no stride or dilation";
    const int side = &a == &p.window.depth() ? 1 : kSide;
    const int64_t length = std::max(a.input, a.output) + std::abs(a.before) + a.kernel + side;
    pixels *= length, tiles *= length / side, patches *= ceil_div(a.kernel, side);
  }
  if (patches > kLongestRun<float>) return "the filter is too large";
  return pixels * p.channels < kIntLimit / 2 &&
                 tiles * patches * ceil_div(p.channels, kChannels) * p.batch < kIntLimit / 2
             ? nullptr
             : "the image or the batch is too large";
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass != Pass::kBackwardWeight) return Margins(p).scratch_size();
  return PartialSums::bytes(p.dtype, p.channels * p.window.taps(), parts(describe(p)));
}

bool fuses_input(const ConvProblem& p) {
  if (has_margins(p)) return fuses_margins(p, kBanded);
  return p.input.padding.mode != PaddingMode::kConstant && fuses_shallow_padding(p);
}

ConvRun prepare(const ConvProblem& p) {
  const Arguments fixed = describe(with_margins(p));
  const Margins margins(p);
  const Grid grid{parts(fixed) * fixed.tiles.volume() * fixed.channel_blocks, kThreads,
                  kChannels * kPlaneSize};
  return [=](const ConvData& data, const Context& context) {
    Arguments a = fixed;
    auto& [image, filter] = a.operands;
    if (a.makes_weights) {
      image.data = data.x, filter.data = data.y, a.result.data = context.scratch;
    } else if (p.pass == Pass::kForward) {
      image.data = data.x, filter.data = data.w, a.result.data = data.y;
    } else {
      image.data = data.y, a.result.data = data.x;
      filter.data = static_cast<uint16_t*>(data.w) + p.window.taps() - 1;
    }
    a.epilogue = epilogue_arguments(p, data);
    a.margins = margins.at(data, context.scratch);
    launch(kernel_for(p.dtype), grid, context, a);
    a.makes_weights ? sum_weight_splits(p, data, parts(a), context) : a.margins.fold(context);
  };
}

}  // namespace
}  // namespace banded

const ConvAlgorithm kBanded{.name = "banded",
                            .refusal = banded::refusal,
                            .reluctance = by_cost<kBanded>,
                            .scratch_size = banded::scratch_size,
                            .mixes_orders = true,
                            .fuses_input = banded::fuses_input,
                            .fuses_epilogue = fuses_any_epilogue,
                            .prepare = banded::prepare};

}  // namespace pyconv::cuda
