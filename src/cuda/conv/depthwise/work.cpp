// The work of the depthwise algorithms (cuda/conv/work.h). The counts are closed formulas that
// follow the kernels' loops, and only for `halo` its exact tiles. Most are of a warp's steps.
#include "cuda/conv/work.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cuda/conv/depthwise/halo/arguments.h"
#include "cuda/conv/depthwise/upright.h"
#include "cuda/conv/taps.h"

namespace pyconv::cuda {
namespace {

// What all of them have: reading and writing each element once, and a weight gradient's split-K.
Work least_work(const ConvProblem& p) {
  Work work{};
  work[kLaunches] = 1 + (p.pass == Pass::kBackwardWeight);
  work[kMemory] = traffic(p, touched_x_bytes(p) + y_bytes(p));
  return work;
}

// The length of the image that the threads are spread over, and that image's channels.
int64_t length(const ConvProblem& p, const Axis& a) {
  return p.pass == Pass::kBackwardData ? a.input : a.output;
}
int64_t channels(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData ? p.channels : p.filters;
}

double warps(const ConvProblem& p, double threads) { return share(p, threads / 32); }

// How much longer a loop takes than on an H100, where its arithmetic takes half the time.
double slowness(double rate, double h100_rate) { return std::max(h100_rate / rate / 2, 1.0); }
double tensor_slowness(const ConvProblem& p) { return slowness(float16_rate(p.device), 2048); }
// The same for ordinary cores, beside float32.
double slowness(const ConvProblem& p) {
  return p.dtype == DType::kFloat64 ? 2 * slowness(float64_rate(p.device), 64) : 1;
}

}  // namespace

Work banded_work(const ConvProblem& p) {
  const auto& [d, h, w] = p.window.axes;
  const bool weights = p.pass == Pass::kBackwardWeight;
  const double images = 1.0 * p.batch * ceil_div(p.channels, 8) * length(p, d) *
                        ceil_div(length(p, h), 32) * ceil_div(length(p, w), 32);
  const double patches = 1.0 * d.kernel * ceil_div(h.kernel, 32) * ceil_div(w.kernel, 32);
  const double rows = std::min<int64_t>(h.kernel, 32);
  Work work = least_work(p);
  work[weights ? kBandedWeightSteps : kBandedSteps] = share(p, images * patches);
  work[kBandedRows] = share(p, images * patches * rows) * tensor_slowness(p);
  work[kBandedChain] = weights ? 1 : patches;
  return work;
}

Work diagonal_work(const ConvProblem& p) {
  const auto& [d, h, w] = p.window.axes;
  const bool weights = p.pass == Pass::kBackwardWeight;
  const int rows =
      std::ranges::min({7, 5, 3}, {}, [&](int n) { return round_up(h.kernel, n) * (n + 1.0) / n; });
  const int64_t columns = w.kernel + !weights, widest = weights ? 8 : 16;
  const double taps = 1.0 * d.kernel * round_up(h.kernel, rows) * ceil_div(columns, widest) *
                      round_up(std::min(columns, widest), 2);
  const double pixels =
      warps(p, 1.0 * p.batch * round_up(p.channels, 32) * length(p, d) *
                   std::min(round_up(length(p, h), 7), round_up(length(p, h), 8)) *
                   round_up(length(p, w), 2));
  Work work = least_work(p);
  // These are bound by the tensor cores even on an H100.
  work[weights ? kDiagonalWeightTaps : kDiagonalTaps] =
      pixels * taps * 2048 / float16_rate(p.device);
  work[kDiagonalPixels] = pixels * d.kernel * ceil_div(h.kernel, rows) * ceil_div(columns, widest);
  work[kDiagonalChain] = weights ? 0 : taps;
  return work;
}

Work channelwise_work(const ConvProblem& p) {
  Work work = least_work(p);
  work[kChannelwisePixels] = warps(p, y_bytes(p) / size_of(p.dtype)) * slowness(p);
  return work;
}

Work signal_work(const ConvProblem& p) {
  const Axis& w = p.window.width();
  const bool backward = p.pass == Pass::kBackwardData;
  const int64_t segment = std::lcm(32, backward ? w.stride : 1) * 16;
  const double results = warps(p, 1.0 * p.batch * channels(p) * round_up(length(p, w), segment));
  const double taps =
      backward ? 1.0 * p.group_filters() * w.kernel / w.stride : p.group_channels() * w.kernel;
  Work work = least_work(p);
  work[p.pass == Pass::kBackwardWeight ? kSignalWeightTaps : kSignalTaps] =
      results * taps * slowness(p);
  if (!backward)
    work[kSignalLines] = results * taps * std::max(w.stride * size_of(p.dtype) / 4 - 1.0, 0.0);
  if (p.pass != Pass::kBackwardWeight) work[kSignalChain] = taps;
  return work;
}

Work halo_work(const ConvProblem& p) {
  const auto [d, h, w] = upright(p.window).axes;
  const bool weights = p.pass == Pass::kBackwardWeight;
  const bool across = p.x_order == Order::kChannelsLast && p.channels > 1;
  const int strip = p.dtype == DType::kFloat64 ? 8 : 16;
  const auto [blocks, strips, staged] = halo::tile_sizes(p);
  const double taps =
      1.0 * d.kernel * w.kernel *
      (h.kernel < 8 && h.kernel % 2 && h.kernel > 1 ? h.kernel : round_up(h.kernel, 8));
  Work work = least_work(p);
  work[weights ? kHaloWeightTaps : kHaloTaps] =
      warps(p, blocks * round_up(strips, 32) * strip * taps) * slowness(p);
  work[(across ? p.channels : w.input) >= 8 ? kHaloStaged : kHaloStrays] =
      warps(p, blocks * (staged + weights * strips * strip));
  work[kHaloBlocks] = share(p, blocks);
  work[kHaloChain] = weights ? 0 : taps;
  return work;
}

Work stencil_work(const ConvProblem& p) {
  const auto [d, h, w] = upright(p.window).axes;
  const bool backward = p.pass == Pass::kBackwardData, weights = p.pass == Pass::kBackwardWeight;
  const bool is_last = p.x_order == Order::kChannelsLast, across = is_last && p.groups > 1;
  const TapAxis down(h);
  const int64_t size = size_of(p.dtype), strip = size == 8 ? 8 : 14;
  const int64_t step = down.spacing() * (backward ? h.stride : 1), height = length(p, h),
                width = length(p, w);
  const int64_t taps = ceil_div(h.kernel, down.period()),
                run = taps > 3 ? 5 : std::max<int64_t>(taps, 2);
  const int64_t lanes =
      weights && !across ? std::bit_ceil<uint64_t>(std::min<int64_t>(width, 32)) : 1;
  const double strips =
      warps(p, 1.0 * p.batch * channels(p) * length(p, d) * round_up(width, lanes) *
                   (height <= step ? height : step * ceil_div(height, strip * step)));
  const auto reach = [&](const Axis& a) {
    return backward ? std::min<double>(1.0 * a.kernel / a.stride, a.output)
                    : std::min(a.kernel, weights ? a.kernel : a.input);
  };
  const double slides =
      reach(d) * reach(w) * ceil_div(taps, run) *
      (backward ? p.group_filters() * std::min(1.0 * h.kernel / h.stride, 1.0)
                : p.group_channels() * std::min<int64_t>(down.period(), h.kernel));

  // The 32-byte sectors that a warp's load touches.
  const bool is_signal = w.input == 1 && !across;
  const double row = is_signal ? std::min({weights ? 1 : step, height, int64_t{32}})
                               : std::min<int64_t>(across ? channels(p) : width, 32);
  const double apart =
      size * (across ? 1
                     : p.x_strides().position *
                           (!backward && std::min(w.stride, w.kernel) < 4 ? w.stride : 1));
  const double sectors = across ? std::max<double>(size, 32.0 / channels(p))
                                : 32 / row * std::ceil(row * std::min(apart, 32.0) / 32);
  const double loads =
      std::min(strip + run - 1, backward ? h.output : h.input) + weights * std::min(strip, height);

  Work work = least_work(p);
  work[kLaunches] += across && !weights;
  work[weights ? kStencilWeightSlides : kStencilSlides] =
      strips * slides * slowness(p) * (size == 8 ? 0.6 : 1);
  work[kStencilSectors] = strips * slides * loads * std::max(sectors - size, 0.0);
  if (weights) return work;
  const auto covering = [](const Axis& a) {
    return std::min<double>(1.0 * a.span() / a.stride, a.output);
  };
  if (backward && d.dilation * w.dilation > 1)
    work[kStencilSkips] =
        strips * slides / (reach(d) * reach(w)) * (covering(d) + reach(d) * covering(w));
  work[kStencilSectors] += 4 * strips * std::min(strip, height) * std::max(sectors - size, 0.0);
  work[kStencilStrips] = strips;
  work[kStencilChain] = slides;
  return work;
}

}  // namespace pyconv::cuda
