#include "core/pool/stages.h"

#include <algorithm>

namespace pyconv {
namespace {

// Enough that a GPU's launches cost little, or that a CPU's threads have plenty to share.
size_t usual_scratch(const Device& device) { return (device.type == PYCONV_CPU ? 16 : 128) << 20; }

// The images before the first stage, between stages, and after the last.
struct Levels {
  struct Level {
    PoolStage::Image values, gradient;
    int64_t* indices;
  };
  std::vector<Level> all;
  size_t scratch_size;

  Levels(const PoolProblem& p, int64_t planes, std::byte* scratch = nullptr) {
    const std::vector<int> axes = pooled_axes(p.window);
    const DType wide = wide_type(p.dtype);
    Arena arena(scratch);
    all.resize(axes.size() + 1);
    for (size_t i = 1; i < axes.size(); ++i) {
      const size_t count = std::min(planes * elements_after(p, axes[i - 1]), 0x1p56);
      const auto take = [&](DType dtype) {
        return PoolStage::Image{arena.take(count * size_of(dtype)), dtype};
      };
      if (p.op != PoolOp::kAverageBackward)
        all[i].values = take(p.op == PoolOp::kAverage ? wide : p.dtype);
      if (is_gradient(p.op)) all[i].gradient = take(wide);
      if (p.has_indices) all[i].indices = arena.take<int64_t>(count);
    }
    scratch_size = arena.size();
  }
};

int64_t planes_at_once(const PoolProblem& p) {
  const size_t limit = std::min(p.scratch_limit, usual_scratch(p.device));
  int64_t planes = planes_of(p);
  while (planes > 1 && Levels(p, planes).scratch_size > limit) planes = ceil_div(planes, 2);
  return planes;
}

}  // namespace

std::vector<int> pooled_axes(const Window& window) {
  std::vector<int> axes;
  for (int i = kMaxAxes - 1; i >= 0; --i) {
    if (has_window(window.axes[i])) axes.push_back(i);
  }
  return axes;
}

int64_t channels_in_plane(const PoolProblem& p) {
  return p.order == Order::kChannelsLast ? p.channels : 1;
}

double elements_after(const PoolProblem& p, int axis) {
  double elements = channels_in_plane(p);
  for (int i = 0; i < kMaxAxes; ++i)
    elements *= i < axis ? p.window.axes[i].input : p.window.axes[i].output;
  return elements;
}

const char* stages_refusal(const PoolProblem& p) {
  if (p.has_indices && p.op == PoolOp::kMaxBackward) return "it takes no stored indices";
  return Levels(p, 1).scratch_size > p.scratch_limit
             ? "workspace_mb leaves too little room for an image between two axes"
             : nullptr;
}

size_t stages_scratch_size(const PoolProblem& p) {
  return Levels(p, planes_at_once(p)).scratch_size;
}

void for_each_stage(const PoolProblem& p, const PoolData& data, std::byte* scratch,
                    const std::function<void(const PoolStage&)>& run) {
  const std::vector<int> axes = pooled_axes(p.window);
  const int64_t inputs = p.window.inputs(), outputs = p.window.outputs(), step = planes_at_once(p);
  const int last = axes.size() - 1;
  // The stages of a maximum's gradient need the maxima of those before them.
  const int forward_stages =
      p.op == PoolOp::kAverageBackward ? 0 : last + (p.op != PoolOp::kMaxBackward);
  std::vector levels = Levels(p, step, scratch).all;

  for (int64_t first = 0; first < planes_of(p); first += step) {
    const int64_t planes = std::min(step, planes_of(p) - first);
    const auto part = [&](const void* image, int64_t pixels, DType dtype) {
      auto* const bytes = static_cast<std::byte*>(const_cast<void*>(image));
      const int64_t offset = first * channels_in_plane(p) * pixels * size_of(dtype);
      return PoolStage::Image{bytes ? bytes + offset : nullptr, dtype};
    };
    levels.front() = {part(data.x, inputs, p.dtype), part(data.dx, inputs, p.dtype)};
    levels.back() = {part(data.y, outputs, p.dtype), part(data.dy, outputs, p.dtype),
                     static_cast<int64_t*>(part(data.indices, outputs, DType::kInt64).data)};
    for (int i = 0; i < forward_stages; ++i) {
      run({.op = p.op == PoolOp::kAverage ? p.op : PoolOp::kMax,
           .which = axes[i],
           .planes = planes,
           .x = levels[i].values,
           .result = levels[i + 1].values,
           .x_indices = levels[i].indices,
           .indices = levels[i + 1].indices,
           .is_outermost = i == last});
    }
    for (int i = last; is_gradient(p.op) && i >= 0; --i) {
      run({.op = p.op,
           .which = axes[i],
           .planes = planes,
           .x = levels[i].values,
           .dy = levels[i + 1].gradient,
           .result = levels[i].gradient,
           .is_outermost = i == last,
           .accumulate = i == 0 && p.accumulate});
    }
  }
}

}  // namespace pyconv
