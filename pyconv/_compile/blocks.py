"""The differentiable functions that stand for chains of PyTorch's calls.

They run only while AOTAutograd traces the graph, and leave operators behind. `order` lists the
axes of PyTorch's own result from the outermost in memory. Each block ends by copying its result
into that order, so that the rest of the model sees the strides that it expects, and may write to
it. `layout` removes those copies.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import pyconv.torch
from pyconv._compile import operators
from pyconv._compile.interpolation import Interpolate
from pyconv._compile.orders import Order, channels_last, in_order
from pyconv._torch_norm import normalize
from pyconv._torch_ops import widened
from pyconv.functional import Activation

aten: Any = torch.ops.aten

# The gradients that need only the activation's result, which the next layer keeps anyway.
_GRADIENTS_BY_RESULT = {
    "relu": lambda dy, y: aten.threshold_backward(dy, y, 0),
    "relu6": lambda dy, y: aten.hardtanh_backward(dy, y, 0, 6),
    "leaky_relu": lambda dy, y, slope: aten.leaky_relu_backward(dy, y, slope, True),
    "sigmoid": aten.sigmoid_backward,
    "tanh": aten.tanh_backward,
}


def _split(activation: Activation) -> tuple[Any, ...]:
    """The name, then any slope."""
    return (activation,) if isinstance(activation, str) else tuple(activation)


def _activated(y: Tensor, activation: Activation | None) -> Tensor:
    if activation is None:
        return y
    name, *slope = _split(activation)
    result: Tensor = getattr(functional, name)(y, *slope)
    return result


def _is_recorded(*operands: Any) -> bool:
    return torch.is_grad_enabled() and any(getattr(t, "requires_grad", False) for t in operands)


def _result(y: Tensor, order: Order) -> Tensor:
    """A copy that is no view, or AOTAutograd would remake the views of it from the wrong base."""
    return in_order(y, order).clone()


def _settings(keywords: dict[str, Any], **others: Any) -> str:
    return repr(tuple((keywords | others).items()))


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None,
        activation: Activation | None, is_centred: bool, is_reordered: bool, transposed: bool,
        window: dict[str, Any],
    ) -> Any:  # fmt: skip
        settings = _settings(window, activation=activation)
        y = operators.conv(x, residual, w, bias, None, transposed, settings)
        ctx.save_for_backward(x, w, y if activation else None)
        ctx.rest = activation, is_centred, is_reordered, transposed, _settings(window)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        (x, w, y), (activation, is_centred, *settings) = ctx.saved_tensors, ctx.rest
        if activation:
            name, *slope = _split(activation)
            dy = _GRADIENTS_BY_RESULT[name](dy, y, *slope)
        needs = [*ctx.needs_input_grad[:2], ctx.needs_input_grad[2] and not is_centred]
        made = iter(operators.conv_backward(dy, x, None, w, needs, *settings))
        dx, dw, dbias = [next(made) if is_needed else None for is_needed in needs]
        if is_centred and ctx.needs_input_grad[2]:
            dbias = dy.new_zeros(dy.shape[1])
        return dx, dw, dbias, dy if ctx.needs_input_grad[3] else None, *[None] * 5


def conv(
    x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, transposed: bool,
    window: dict[str, Any], *, order: Order, residual: Tensor | None = None,
    activation: Activation | None = None, factors: Sequence[int] = (),
    frozen_norm: Sequence[Any] = (), is_centred: bool = False, is_stored: bool = False,
) -> Tensor:  # fmt: skip
    """`factors` upsample x. `is_centred` says that a norm will subtract each channel's mean from
    the result, so that the gradient of the bias is zero. `is_stored` says that the graph does not
    compute w.
    """
    is_recorded = _is_recorded(x, w, bias, residual, *frozen_norm)
    if frozen_norm and is_recorded:  # whose gradients need the convolution's own result
        y = conv(
            x, w, bias, dtype, transposed, window, factors=factors, is_stored=is_stored, order=order
        )
        mean, variance, weight, shift, eps = frozen_norm
        y = functional.batch_norm(y, mean, variance, weight, shift, eps=eps)
        return _result(_activated(y if residual is None else y + residual, activation), order)

    window = window | {"precision": None if dtype == torch.float32 else "full"}
    scale, is_cast = None, is_stored and w.dtype != dtype
    if frozen_norm:
        scale, bias = _scale_and_shift(bias, *frozen_norm)
        if w.dtype != dtype:  # Scaling weights that are about to be rounded is free.
            w, scale = _scaled(w, scale, transposed, window["groups"]), None
    if factors:
        (w, window), transposed = _with_upsampling(w, window, factors), True

    is_reordered = is_cast and _is_better_last(w, dtype, window["groups"])
    x, w = x.to(dtype), w.to(dtype)
    if is_reordered:
        w = in_order(w, channels_last(w.dim()))
    bias, scale = [None if vector is None else vector.to(dtype) for vector in (bias, scale)]
    if not is_recorded:
        settings = _settings(window, activation=activation)
        return _result(operators.conv(x, residual, w, bias, scale, transposed, settings), order)
    is_fused = activation is not None and _split(activation)[0] in _GRADIENTS_BY_RESULT
    inner, outer = (activation, None) if is_fused else (None, activation)
    y = _Conv.apply(x, w, bias, residual, inner, is_centred, is_reordered, transposed, window)  # type: ignore[no-untyped-call]
    return _result(_activated(y, outer), order)


def _is_better_last(w: Tensor, dtype: torch.dtype, groups: int) -> bool:
    """Whether a GPU's kernels would pack these weights in each pass, but not channels-last ones.

    The kernel that casts them can then write them in that order.
    """
    filters, channels, *kernel = w.shape
    is_wide = groups == 1 and filters > 32 and channels % 16 == 0 and math.prod(kernel) > 1
    return w.is_cuda and dtype.itemsize == 2 and is_wide and w.is_contiguous()


def _scale_and_shift(
    conv_bias: Tensor | None, mean: Tensor, variance: Tensor, weight: Tensor | None,
    bias: Tensor | None, eps: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scale = (widened(variance) + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = scale * (-mean if conv_bias is None else conv_bias - widened(mean))
    return scale, shift if bias is None else shift + bias


def _scaled(w: Tensor, scale: Tensor, transposed: bool, groups: int) -> Tensor:
    """w, with each output channel's weights multiplied by its entry of `scale`."""
    taps = [1] * (w.dim() - 2)
    if not transposed:
        return w * scale.reshape(-1, 1, *taps)
    return (w.reshape(groups, -1, *w.shape[1:]) * scale.reshape(groups, 1, -1, *taps)).flatten(0, 1)


def _with_upsampling(
    w: Tensor, window: dict[str, Any], factors: Sequence[int]
) -> tuple[Tensor, dict[str, Any]]:
    """The transposed convolution that equals nearest upsampling and then this convolution.

    Taps that would read copies of one pixel are summed: at a factor of two, a 3x3 kernel takes
    four products for each output in place of nine.
    """
    kernel, groups = w.shape[2:], window["groups"]
    w = w.flip(list(range(2, w.dim())))
    for axis, factor in enumerate(factors):
        later = [0, 0] * (len(factors) - 1 - axis)
        first, *rest = [functional.pad(w, [*later, i, factor - 1 - i]) for i in range(factor)]
        w = sum(rest, first)
    w = w.reshape(groups, -1, *w.shape[1:]).transpose(1, 2).flatten(0, 1)
    # A CPU's kernels want the result's channels side by side.
    w = w.contiguous() if w.is_cuda else in_order(w, channels_last(w.dim()))
    pairs = zip(kernel, window["padding"], strict=True)
    padding = tuple([(k - 1 - before, k - 1 - after) for k, (before, after) in pairs])
    return w, window | {"stride": tuple(factors), "padding": padding}


def linear(
    x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, *, order: Order
) -> Tensor:
    bias = None if bias is None else bias.to(dtype)
    y = functional.linear(x.to(dtype).flatten(1), w.to(dtype).flatten(1), bias)
    return _result(y.reshape(*y.shape, *x.shape[2:]), order)


def linear_as_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, residual: Tensor | None,
    activation: Activation | None, *, order: Order,
) -> Tensor:  # fmt: skip
    """The rows of x are the pixels of a one-dimensional image."""

    def image(rows: Tensor) -> Tensor:
        return rows.reshape(1, -1, rows.shape[-1]).transpose(1, 2)

    window = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,), "groups": 1}
    y = conv(
        image(x), w.unsqueeze(2), bias, x.dtype, False, window, order=channels_last(3),
        residual=None if residual is None else image(residual), activation=activation,
    )  # fmt: skip
    return _result(y.transpose(1, 2).reshape(*x.shape[:-1], -1), order)


def norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Sequence[Tensor | None],
    kind: str, keywords: dict[str, Any], *, order: Order, residual: Tensor | None,
    activation: Activation | None,
) -> Tensor:  # fmt: skip
    """The result has x's type. A layer norm's last axis becomes the channels of an image."""
    if any(vector is not None and vector.dtype != x.dtype for vector in (weight, bias)):
        dtype = torch.promote_types(x.dtype, torch.float32)
        weight, bias = [None if vector is None else vector.to(dtype) for vector in (weight, bias)]
    if kind == "layer":
        x, residual = x.movedim(-1, 1), None if residual is None else residual.movedim(-1, 1)
    settings = _settings(keywords, kind=kind, activation=activation)
    y = normalize(x, weight, bias, residual, *running, settings)
    return _result(y.movedim(1, -1) if kind == "layer" else y, order)


def pool(
    x: Tensor, dtype: torch.dtype, function: str, keywords: dict[str, Any], *, order: Order
) -> Tensor:
    return _result(getattr(pyconv.torch, function)(x.to(dtype), **keywords), order)


def upsample(x: Tensor, factors: Sequence[int], dtype: torch.dtype, *, order: Order) -> Tensor:
    y = x.to(dtype).movedim(1, -1)
    for axis, factor in reversed(list(enumerate(factors, 2))):
        y = y.unsqueeze(axis).expand(*y.shape[:axis], factor, *y.shape[axis:])
    sizes = [n * factor for n, factor in zip(x.shape[2:], factors, strict=True)]
    return _result(y.reshape(x.shape[0], *sizes, x.shape[1]).movedim(-1, 1), order)


def interpolate(x: Tensor, dtype: torch.dtype, *arguments: Any, order: Order) -> Tensor:
    return _result(Interpolate.apply(x.to(dtype), *arguments), order)  # type: ignore[no-untyped-call]


def weight_norm(v: Tensor, g: Tensor, axis: int, *, order: Order) -> Tensor:
    """Written out, its gradient is one of Inductor's kernels, with the cast that comes before."""
    others = [i for i in range(v.dim()) if i != axis]
    return _result(v * (g * v.square().sum(others, keepdim=True).rsqrt()), order)


ALL = conv, linear, linear_as_conv, norm, pool, upsample, interpolate, weight_norm
