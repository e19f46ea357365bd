// The GPU's table of pooling algorithms.
#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "core/elementwise/map_reduce.h"
#include "core/pool/stages.h"
#include "core/tensor/repeats.h"
#include "cuda/conv/load.h"
#include "cuda/device/index.h"
#include "cuda/kernels.h"
#include "cuda/pool/kernels.h"
#include "cuda/runtime.h"

namespace pyconv::cuda {
namespace {

// The same pooling with its last two axes merged while each window spans whole rows, so that a
// global window is one run of memory.
PoolProblem merge_whole_rows(PoolProblem p) {
  Window& window = p.window;
  auto& [d, h, w] = window.axes;
  for (int i = 0; i < 2 && !p.is_filled(); ++i) {
    if (w.kernel != w.input || w.output > 1 || w.before || w.dilation > 1 || h.dilation > 1) break;
    w = {h.input * w.input,  h.output,         h.kernel * w.input, h.stride * w.input, 1,
         h.before * w.input, h.after * w.input};
    h = std::exchange(d, Axis{});
  }
  for (Axis& axis : window.axes) {
    if (axis.output == 1) axis.stride = axis.span();
  }
  return p;
}

// A mean of whole planes is a scaled sum, and its gradient a scaled broadcast. Map-reduces do the
// sum better only if a plane is long enough for many lanes.
const char* global_refusal(const PoolProblem& p) {
  const Axis& w = p.window.width();
  const bool global = p.window.outputs() == 1 && w.kernel == p.window.inputs() && w.before == 0 &&
                      w.dilation == 1 && p.window.taps() == w.input;
  if (!global || p.op == PoolOp::kMax || p.op == PoolOp::kMaxBackward) {
    return "it takes only the mean of a whole plane";
  }
  return p.op == PoolOp::kAverage && w.kernel < 256 ? "the plane has under 256 elements" : nullptr;
}

void average_globally(const PoolProblem& p, const PoolData& data, const Context& context) {
  const Axis& w = p.window.width();
  const bool forward = p.op == PoolOp::kAverage;
  const Layout planes = Layout::dense(p.dtype, {p.batch, p.channels, w.input}, p.order);
  const Layout means = Layout::dense(p.dtype, {p.batch, p.channels, 1});
  MapReduce scale = make_map_reduce(
      Functor::named(forward ? "scale_summed" : "scale"), p.dtype, p.device, planes.shape,
      forward ? std::array{&planes, &means} : std::array{&means, &planes});
  scale.constants[0] = 1.0 / (p.divisor ? p.divisor : w.kernel);
  scale.accumulate = p.accumulate;
  const std::array operands{const_cast<void*>(forward ? data.x : data.dy),
                            forward ? data.y : data.dx};
  map_reduce(scale, operands.data(), 0, context);
}

template <auto kOwnRefusal>
const char* plain_window_refusal(const PoolProblem& p) {
  if (p.has_indices) return "it takes no indices";
  if (!fits_int(p)) return "its offsets are 32-bit";
  if (p.window.depth().kernel > 16) return "the window is more than 16 deep";
  if (std::ranges::any_of(p.window.axes, [](const Axis& axis) { return axis.dilation > 1; })) {
    return "it takes no dilation";
  }
  return kOwnRefusal(p);
}

// The kernels for small windows change only the addresses and weights of their taps. That serves
// for a constant, for padding that repeats a window's own elements, and for circular padding if the
// windows go round evenly.
template <auto kOwnRefusal>
const char* small_window_refusal(const PoolProblem& p) {
  if (const char* reason = plain_window_refusal<kOwnRefusal>(p)) return reason;
  if (!p.is_filled()) return nullptr;
  if (std::isnan(p.padding_value.value_or(0))) return "the padding is NaN";
  for (const Axis& a : p.window.axes) {
    if (a.taps_inside_padding(a.output - 1).size() < a.kernel)
      return "a window overhangs the padding";
    if (p.padding_value || a.before + padding_after(a) == 0) continue;
    if (&a == &p.window.depth()) return "it takes no padding mode in the depth";
    if (a.input < 8 || a.kernel > 5 || 2 * std::max(a.before, padding_after(a)) > a.kernel) {
      return "the padding is deep beside the image or the window";
    }
    if (p.padding_mode == PaddingMode::kCircular
            ? a.input != a.output * a.stride
            : !repeats_own_elements(a, p.padding_mode, false)) {
      return "the padding brings other windows to a pixel";
    }
  }
  return nullptr;
}

const char* any_refusal(const PoolProblem& p) {
  if (!p.is_filled()) return nullptr;
  if (!fits_int(p)) return "with filled padding, its offsets are 32-bit";
  for (const Axis& a : p.window.axes) {
    if (!is_shallow(p.padding_mode, std::max(a.before, a.after), a.input) ||
        (p.op == PoolOp::kAverageBackward && a.dilation > 1)) {
      return "the padding is deeper than the image, or that of a dilated mean's gradient";
    }
  }
  const bool slides =
      !lines_refusal(p) || (p.window.taps() > 27 && !plain_window_refusal<columns_refusal>(p));
  return slides && !p.has_indices ? "a window that slides over a padded copy is quicker" : nullptr;
}

void pool_any(const PoolProblem& p, const PoolData& data, const Context& context) {
  (data.dx ? pool_any_backward : pool_any_forward)(p, data, context);
}

size_t no_scratch(const PoolProblem&) { return 0; }

template <auto kRefusal, auto kRun, auto kScratchSize = no_scratch>
constexpr PoolAlgorithm row(const char* name, bool takes_padding = false) {
  return {.name = name,
          .refusal = [](const PoolProblem& p) { return kRefusal(merge_whole_rows(p)); },
          .run = [](const PoolProblem& p, const PoolData& data,
                    const Context& context) { kRun(merge_whole_rows(p), data, context); },
          .takes_any_padding = takes_padding,
          .scratch_size = [](const PoolProblem& p) { return kScratchSize(merge_whole_rows(p)); }};
}

}  // namespace

bool fits_int(const PoolProblem& p) {
  const int64_t pixels = std::max(p.window.inputs(), p.window.outputs());
  return fits_int(p.window) && __int128{p.batch + 8} * (p.channels + 8) * pixels < kIntLimit;
}

bool has_whole_packs(const PoolProblem& p) {
  return p.order == Order::kChannelsLast && p.channels * size_of(p.dtype) % 16 == 0 && p.aligned;
}

std::span<const PoolAlgorithm* const> pool_algorithms() {
  static constexpr PoolAlgorithm
      kGlobal = row<global_refusal, average_globally>("global"),
      kHalves = row<small_window_refusal<halves_refusal>, pool_in_halves>("halves", true),
      kStrips = row<small_window_refusal<strips_refusal>, pool_in_strips>("strips", true),
      kLines = row<lines_refusal, pool_in_lines, stages_scratch_size>("lines"),
      kColumns = row<plain_window_refusal<columns_refusal>, pool_in_columns>("columns"),
      kScatter = row<scatter_refusal, pool_by_scattering>("scatter"),
      kAny = row<any_refusal, pool_any>("direct", true);
  static constexpr const PoolAlgorithm* kTable[] = {&kGlobal,  &kHalves,  &kStrips, &kLines,
                                                    &kColumns, &kScatter, &kAny};
  return kTable;
}

}  // namespace pyconv::cuda
