// All three passes as filters, by the fast Fourier transform (cuda/filter/fft/arguments.h).
// Backward-data correlates y with the flipped w, and backward-weight x with y. The axis that a pass
// sums over is one more axis of the kernel, as long as the image's.
//
// Layout   any mixture of orders.
// Threads  as in a filter. Each kernel has launches of its own, which transform the image again.
// Limits   stride and dilation are 1, and there are at most 256 channels and at least 32 taps. The
//          scratch must hold a tile at least as large as a kernel.
// Wins     on a few channels with a thousand taps or more.
#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "core/conv/problem.h"
#include "cuda/conv/costs.h"
#include "cuda/conv/work.h"
#include "cuda/filter/fft/correlation.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace {

class Lowering {
 public:
  explicit Lowering(const ConvProblem& conv)
      : pass_(conv.pass), element_bytes_(size_of(conv.dtype)) {
    p_ = {.device = conv.device,
          .x_type = conv.dtype,
          .w_type = conv.dtype,
          .y_type = conv.dtype,
          .wide = wide_type(conv.dtype),
          .has_w = true,
          .epilogue = {.adds = conv.epilogue.accumulate},
          .scratch_limit = conv.scratch_limit};
    const Strides x = conv.x_strides(), y = conv.y_strides(), w = conv.w_strides();
    const int64_t channels = conv.group_channels(), filters = conv.group_filters();
    add_axis(conv.batch, {x.outer, y.outer, 0});
    add_axis(conv.groups, {channels * x.channel, filters * y.channel, filters * w.outer});
    add_axis(channels, {x.channel, 0, w.channel});
    add_axis(filters, {0, y.channel, w.outer});
    Steps steps{x.position, y.position, w.position};
    for (int i = kMaxAxes - 1; i >= 0; --i) {
      const Axis& axis = conv.window.axes[i];
      add_window(axis, steps);
      steps = {steps.x * axis.input, steps.y * axis.output, steps.w * axis.kernel};
    }
    std::stable_sort(p_.axes, p_.axes + p_.rank,
                     [](auto& a, auto& b) { return a.x_stride > b.x_stride; });
  }

  // The planner asks three times in a row, so the last answer is kept.
  const filter::fft::Correlation& correlation() const {
    thread_local std::vector<int64_t> last_key;
    thread_local std::optional<filter::fft::Correlation> last;
    const Device& d = p_.device;
    std::vector<int64_t> key{d.id,
                             d.architecture,
                             d.multiprocessors,
                             int64_t(p_.x_type),
                             p_.epilogue.adds,
                             int64_t(p_.scratch_limit)};
    for (const FilterAxis& a : std::span(p_.axes, p_.rank)) {
      key.insert(key.end(), {a.input, a.output, a.kernel, a.before, a.x_stride, a.y_stride,
                             a.w_stride, a.w_step});
    }
    if (key != last_key) last = filter::fft::Correlation(p_), last_key = std::move(key);
    return *last;
  }

  FilterData operands(const ConvData& data) const {
    const auto [image, kernel, result] = roles(data.x, data.y, data.w);
    return {image, static_cast<std::byte*>(kernel) + first_tap_ * element_bytes_, result};
  }

 private:
  struct Steps {
    int64_t x, y, w;
  };

  // As the filter's x, w and y.
  template <class T>
  std::array<T, 3> roles(T x, T y, T w) const {
    if (pass_ == Pass::kForward) return {x, w, y};
    return pass_ == Pass::kBackwardData ? std::array{y, w, x} : std::array{x, y, w};
  }

  // A step is 0 in the tensor that lacks the axis.
  void add_axis(int64_t size, Steps steps) {
    if (size == 1) return;
    const auto [image, kernel, result] = roles(steps.x, steps.y, steps.w);
    const bool is_summed = result == 0;
    p_.axes[p_.rank++] = {
        {.input = size, .output = is_summed ? 1 : size, .kernel = is_summed ? size : 1},
        PaddingMode::kConstant,
        1,
        image,
        result,
        is_summed ? kernel : 0,
        is_summed ? 0 : kernel};
  }

  void add_window(const Axis& axis, Steps steps) {
    if (axis.is_identity() && axis.input == 1) return;
    const auto [input, taps, output] = roles(axis.input, axis.output, axis.kernel);
    const auto [image, kernel, result] = roles(steps.x, steps.y, steps.w);
    const bool flips = pass_ == Pass::kBackwardData;
    first_tap_ += flips * (taps - 1) * kernel;
    p_.axes[p_.rank++] = {{.input = input,
                           .output = output,
                           .kernel = taps,
                           .before = flips ? taps - 1 - axis.before : axis.before},
                          PaddingMode::kConstant,
                          1,
                          image,
                          result,
                          flips ? -kernel : kernel};
  }

  Pass pass_;
  int element_bytes_;
  FilterProblem p_;
  int64_t first_tap_ = 0;
};

const char* refusal(const ConvProblem& p) {
  if (is_integer(p.dtype)) return "it has no integer arithmetic";
  for (const Axis& a : p.window.axes) {
    if (a.stride > 1 || a.dilation > 1) return "it takes no stride and no dilation";
  }
  if (std::max(p.channels, p.filters) > 256) return "there are over 256 channels";
  return p.window.taps() < 32 ? "the kernel has fewer than 32 taps" : nullptr;
}

// The search for a tile takes too long to be made for every small kernel.
const char* reluctance(const ConvProblem& p) {
  return p.window.taps() < 128 ? "the kernel is small" : by_cost<kFft>(p);
}

ConvRun prepare(const ConvProblem& p) {
  const Lowering lowering(p);
  return
      [lowering, correlate = lowering.correlation()](const ConvData& data, const Context& context) {
        correlate(lowering.operands(data), context, data.epilogue.bias);
      };
}

}  // namespace

Work fft_work(const ConvProblem& p) {
  Work work{};
  work[kFftTime] = Lowering(p).correlation().cost();
  return work;
}

const ConvAlgorithm kFft{
    .name = "fft",
    .refusal = refusal,
    .reluctance = reluctance,
    .scratch_size = [](const ConvProblem& p) { return Lowering(p).correlation().scratch_size(); },
    .mixes_orders = true,
    .prepare = prepare};

}  // namespace pyconv::cuda
