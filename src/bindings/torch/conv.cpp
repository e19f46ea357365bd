// aten::_convolution and aten::convolution_backward, in which every convolution ends: plain or
// transposed, of a module, a function or a traced model. PyTorch has by then added a missing batch
// axis, applied any padding mode, and split complex numbers into real ones.
#include "bindings/torch/slower.h"

namespace pyconv::torch {
namespace {

// The arguments that the two operators share, which lie in this order on their stacks.
struct Conv {
  Conv(const Word* operands, const Word* settings)
      : x(operands[0]),
        w(operands[1]),
        stride(settings[0]),
        padding(settings[1]),
        dilation(settings[2]),
        transposed(as_bool(settings[3])),
        output_padding(settings[4]),
        groups(settings[5]) {}

  int axes() const { return w.ndim - 2; }

  Reason check() const {
    const bool is_usual =
        axes() >= 1 && axes() <= 3 && x.ndim == w.ndim && groups >= 1 && groups <= INT32_MAX &&
        stride.covers(axes(), 1) && padding.covers(axes(), 0) && dilation.covers(axes(), 1) &&
        output_padding.covers(axes(), 0) && (transposed || std::ranges::max(output_padding) == 0);
    if (!is_usual) return kOddArguments;
    // PyTorch adds an axis to it, and may then take it for a channels-last weight.
    if (axes() == 1 && w.shape[1] * w.shape[2] > 1 && w.strides[2] >= w.strides[1] * w.shape[1])
      return "its 1-D weight is in channels-last order";
    return nullptr;
  }

  // The format of its results depends on which of its libraries PyTorch would have used.
  bool is_channels_last() const {
    if (!x.looks_channels_last() && !w.looks_channels_last()) return false;
    const int backend = aten.conv_backend(x, w, std::nullopt, stride, padding, dilation, transposed,
                                          output_padding, groups, std::nullopt);
    return aten.conv_memory_format(x, w, backend) != 0;
  }

  // The shape of y, as PyTorch has it. The planner checks it against its own.
  std::array<int64_t, kMaxRank> output_shape() const {
    std::array<int64_t, kMaxRank> shape{x.shape[0], transposed ? w.shape[1] * groups : w.shape[0]};
    for (int axis = 0; axis < axes(); ++axis) {
      const int64_t n = x.shape[2 + axis];
      const int64_t reach = dilation[axis] * (w.shape[2 + axis] - 1) + 1 - 2 * padding[axis];
      shape[2 + axis] = transposed ? (n - 1) * stride[axis] + reach + output_padding[axis]
                                   : (n - reach + stride[axis]) / stride[axis];
    }
    return shape;
  }

  Reason check_layer(std::span<const int64_t> y_shape, bool tf32) const {
    if (std::ranges::min(y_shape) < 1) return kOddArguments;
    ConvLayer layer{.on_gpu = x.is_on_gpu(),
                    .dtype = x.dtype,
                    .tf32 = tf32,
                    .channels_last = x.looks_channels_last(),
                    .batch = double(x.shape[0]),
                    .groups = double(groups),
                    .in_channels = double(w.shape[1]),
                    .out_channels = double(w.shape[0]) / groups};
    for (int axis = 0; axis < axes(); ++axis) {
      layer.in_pixels *= x.shape[2 + axis];
      layer.out_pixels *= y_shape[2 + axis];
      layer.taps *= w.shape[2 + axis];
    }
    if (transposed) std::swap(layer.in_pixels, layer.out_pixels);
    return why_slower(layer);
  }

  bool can_use_tf32() const { return x.is_on_gpu() && x.dtype.bits == 32; }

  pyconv_options options(bool tf32) const {
    return {.struct_size = sizeof(pyconv_options),
            .stride = stride.for_axes(axes()),
            .dilation = dilation.for_axes(axes()),
            .padding_before = padding.for_axes(axes()),
            .padding_after = padding.for_axes(axes()),
            .output_padding = transposed ? output_padding.for_axes(axes()) : pyconv_axes{},
            .groups = groups,
            .precision = tf32 ? PYCONV_PRECISION_TF32 : PYCONV_PRECISION_FULL};
  }

  Call call(Word* stack, const char* name, const char* transposed_name) const {
    return {stack, transposed ? transposed_name : name, x, {w.shape, size_t(w.ndim)}};
  }

  const Tensor x, w;
  const List stride, padding, dilation;
  const bool transposed;
  const List output_padding;
  const int64_t groups;
};

Reason forward(Call& call, const Conv& conv, const Tensor& bias, bool tf32) {
  if (Reason reason = check_operands({&conv.x, &conv.w, &bias})) return reason;
  if (Reason reason = conv.check()) return reason;
  const auto sizes = conv.output_shape();
  const std::span shape(sizes.data(), conv.x.ndim);
  if (Reason reason = conv.check_layer(shape, tf32)) return reason;
  const Result y[] = {{conv.x, shape, conv.is_channels_last()}};
  return call.run(conv.transposed ? PYCONV_CONV_TRANSPOSE : PYCONV_CONV, conv.options(tf32),
                  {&conv.x, &conv.w, &bias}, y);
}

Reason backward(Call& call, const Conv& conv, const Tensor& dy, Mask wanted) {
  if (Reason reason = check_operands({&conv.x, &conv.w, &dy})) return reason;
  if (Reason reason = conv.check()) return reason;
  if (dy.ndim != conv.x.ndim) return kOddArguments;
  const bool tf32 = conv.can_use_tf32() && aten.uses_cudnn(aten.context) &&
                    aten.allows_tf32(aten.context, Aten::kConv);
  const std::span shape(dy.shape, dy.ndim);
  if (Reason reason = conv.check_layer(shape, tf32)) return reason;
  const bool channels_last = conv.is_channels_last();
  const Result gradients[] = {wanted[0] ? Result(conv.x, channels_last) : Result(),
                              wanted[1] ? Result(conv.w, channels_last) : Result(),
                              wanted[2] ? Result(dy, shape.subspan(1, 1), false) : Result()};
  return call.run(conv.transposed ? PYCONV_CONV_TRANSPOSE_BACKWARD : PYCONV_CONV_BACKWARD,
                  conv.options(tf32), {&dy, &conv.x, &conv.w}, gradients);
}

}  // namespace

// (x, w, bias?, six settings, benchmark, deterministic, cudnn_enabled, allow_tf32) -> y
void convolution(Word* stack, uint64_t, uint64_t) {
  const Conv conv(stack, stack + 3);
  const Tensor bias(as_optional(stack[2]));
  const bool use_cudnn = as_bool(stack[11]), allow_tf32 = as_bool(stack[12]);
  Call call = conv.call(stack, "conv", "conv_transpose");
  if (!call.is_kept(forward(call, conv, bias, conv.can_use_tf32() && use_cudnn && allow_tf32)))
    return;
  stack[0] =
      as_result(aten.convolution(conv.x, conv.w, bias.if_defined(), conv.stride, conv.padding,
                                 conv.dilation, conv.transposed, conv.output_padding, conv.groups,
                                 as_bool(stack[9]), as_bool(stack[10]), use_cudnn, allow_tf32));
}

// (dy, x, w, bias_sizes?, six settings, output_mask) -> (dx, dw, dbias)
void convolution_backward(Word* stack, uint64_t, uint64_t) {
  const Tensor dy(stack[0]);
  const Conv conv(stack + 1, stack + 4);
  const std::optional<Word> has_bias = as_optional(stack[3]);
  const List bias_shape(has_bias);
  const Mask wanted = as_mask(stack[10]);
  Call call = conv.call(stack, "conv_backward", "conv_transpose_backward");
  if (!call.is_kept(backward(call, conv, dy, wanted))) return;
  const bool on_gpu = dy.is_on_gpu() || conv.x.is_on_gpu() || conv.w.is_on_gpu();
  const auto theirs = aten.convolution_backward[on_gpu];
  put_results(stack,
              theirs(dy, conv.x, conv.w, has_bias ? std::optional<Ints>(bias_shape) : std::nullopt,
                     conv.stride, conv.padding, conv.dilation, conv.transposed, conv.output_padding,
                     conv.groups, wanted));
}

}  // namespace pyconv::torch
