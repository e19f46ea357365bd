// ATen's max and average pooling on two and three axes, and their gradients. PyTorch pools on one
// axis by adding a second.
#include "bindings/torch/slower.h"

namespace pyconv::torch {
namespace {

constexpr pyconv_dtype kIndex{PYCONV_INT, 64, 1};

// The arguments of a pooling operator from x on, which its gradient has too.
struct Pool {
  Pool(const Word* words, int axes, bool is_max)
      : axes(axes),
        is_max(is_max),
        x(words[0]),
        kernel(words[1]),
        stride(words[2]),
        padding(words[3]),
        dilation(is_max ? std::optional(words[4]) : std::nullopt),
        ceil_mode(as_bool(words[is_max ? 5 : 4])),
        count_padding(is_max || as_bool(words[5])),
        divisor(is_max ? std::nullopt : as_optional(words[6])) {}

  const List& steps() const { return stride.size() ? stride : kernel; }
  int64_t length(int axis) const { return x.shape[x.ndim - axes + axis]; }
  int64_t spacing(int axis) const { return is_max ? dilation[axis] : 1; }
  int64_t span(int axis) const { return spacing(axis) * (kernel[axis] - 1) + 1; }
  bool is_batched() const { return x.ndim == axes + 2; }

  // PyTorch's average on three axes is contiguous whatever its input.
  bool is_channels_last() const {
    return is_batched() && (is_max || axes == 2) && x.looks_channels_last();
  }

  Reason check(const Tensor& dy) const {
    if (Reason reason = check_operands({&x, &dy})) return reason;
    if (x.has_names()) return "its axes have names";
    if ((!is_batched() && x.ndim != axes + 1) || (dy.is_defined() && dy.ndim != x.ndim) ||
        !kernel.covers(axes, 1) || !steps().covers(axes, 1) || !padding.covers(axes, 0) ||
        (is_max && !dilation.covers(axes, 1)) || divisor.value_or(1) < 1)
      return kOddArguments;
    const bool is_avg3d = !is_max && axes == 3;
    if (is_avg3d && x.dtype.bits == 16 && !x.is_on_gpu()) return "PyTorch may not take this type";
    if (axes == 3 && !is_batched() && (x.strides[0] < x.strides[1] || x.looks_channels_last()))
      return "it has no batch axis, and is in channels-last order";
    double overlap = 1;
    for (int axis = 0; axis < axes; ++axis) {
      overlap *= 1.0 * kernel[axis] / steps()[axis];
      // With a dilation above the input's length, a window could hold only padding.
      if (padding[axis] > kernel[axis] / 2 || spacing(axis) > length(axis) ||
          span(axis) > length(axis) + (is_avg3d ? 0 : 2 * padding[axis]))
        return kOddArguments;
    }
    return is_max && dy.is_defined() ? why_max_gradient_is_slower(x, axes, overlap) : nullptr;
  }

  // The output's length, as PyTorch has it. The planner checks it against its own.
  int64_t windows(int axis) const {
    const int64_t step = steps()[axis], room = length(axis) + 2 * padding[axis] - span(axis);
    const int64_t last = (room + (ceil_mode ? step - 1 : 0)) / step;
    return ceil_mode && last * step >= length(axis) + padding[axis] ? last : last + 1;
  }

  pyconv_options options() const {
    return {.struct_size = sizeof(pyconv_options),
            .kernel_size = kernel.for_axes(axes),
            .stride = steps().for_axes(axes),
            .dilation = is_max ? dilation.for_axes(axes) : pyconv_axes{},
            .padding_before = padding.for_axes(axes),
            .padding_after = padding.for_axes(axes),
            .ceil_mode = ceil_mode,
            .exclude_padding = !count_padding,
            .divisor_override = divisor.value_or(0)};
  }

  // Each of these two runs the call and returns true, or leaves it to PyTorch.
  bool forward(Word* stack) const {
    Call call{stack, is_max ? "max_pool" : "avg_pool", x, kernel, !is_batched()};
    if (call.is_kept(check(Tensor()))) return false;
    int64_t shape[kMaxRank] = {x.shape[0], x.shape[1]};
    for (int axis = 0; axis < axes; ++axis) shape[x.ndim - axes + axis] = windows(axis);
    const Result y(x, {shape, size_t(x.ndim)}, is_channels_last());
    const Result results[] = {y, y.with(kIndex)};
    return !call.is_kept(call.run(is_max ? PYCONV_MAX_POOL : PYCONV_AVG_POOL, options(), {&x},
                                  {results, is_max ? 2u : 1u}));
  }

  bool backward(Word* stack, const Tensor& dy, const Tensor& indices) const {
    Call call{stack, is_max ? "max_pool_backward" : "avg_pool_backward", x, kernel, !is_batched()};
    const bool lacks_indices = is_max && (indices.dtype != kIndex || indices.ndim != x.ndim);
    if (call.is_kept(lacks_indices ? kOddArguments : check(dy))) return false;
    const Result dx[] = {{x, is_channels_last()}};
    return !call.is_kept(
        is_max ? call.run(PYCONV_MAX_POOL_BACKWARD, options(), {&dy, &x, &indices}, dx)
               : call.run(PYCONV_AVG_POOL_BACKWARD, options(), {&dy, &x}, dx));
  }

  // PyTorch's kernels for the device that the dispatcher chose: a GPU if any tensor is on one.
  const Aten::Pools& theirs(const Tensor& dy = {}, const Tensor& indices = {}) const {
    return aten.pools[x.is_on_gpu() || dy.is_on_gpu() || indices.is_on_gpu()][axes == 3];
  }

  const int axes;
  const bool is_max;
  const Tensor x;
  const List kernel, stride, padding, dilation;
  const bool ceil_mode, count_padding;
  const std::optional<int64_t> divisor;
};

}  // namespace

// (x, kernel_size, stride, padding, dilation, ceil_mode) -> (y, indices)
template <int kAxes>
void Pooling<kAxes>::max(Word* stack, uint64_t, uint64_t) {
  const Pool p(stack, kAxes, true);
  if (p.forward(stack)) return;
  put_results(stack, p.theirs().max(p.x, p.kernel, p.stride, p.padding, p.dilation, p.ceil_mode));
}

// (dy, the arguments of `max`, indices) -> dx
template <int kAxes>
void Pooling<kAxes>::max_backward(Word* stack, uint64_t, uint64_t) {
  const Tensor dy(stack[0]), indices(stack[7]);
  const Pool p(stack + 1, kAxes, true);
  if (p.backward(stack, dy, indices)) return;
  const auto kernel = p.theirs(dy, indices).max_backward;
  stack[0] =
      as_result(kernel(dy, p.x, p.kernel, p.stride, p.padding, p.dilation, p.ceil_mode, indices));
}

// (x, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override?) -> y
template <int kAxes>
void Pooling<kAxes>::avg(Word* stack, uint64_t, uint64_t) {
  const Pool p(stack, kAxes, false);
  if (p.forward(stack)) return;
  stack[0] = as_result(
      p.theirs().avg(p.x, p.kernel, p.stride, p.padding, p.ceil_mode, p.count_padding, p.divisor));
}

// (dy, the arguments of `avg`) -> dx
template <int kAxes>
void Pooling<kAxes>::avg_backward(Word* stack, uint64_t, uint64_t) {
  const Tensor dy(stack[0]);
  const Pool p(stack + 1, kAxes, false);
  if (p.backward(stack, dy, Tensor())) return;
  stack[0] = as_result(p.theirs(dy).avg_backward(dy, p.x, p.kernel, p.stride, p.padding,
                                                 p.ceil_mode, p.count_padding, p.divisor));
}

template struct Pooling<2>;
template struct Pooling<3>;

}  // namespace pyconv::torch
