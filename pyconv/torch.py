"""pyconv's functions as differentiable PyTorch operations, and `accelerate` for whole models.

Arguments mean what they do in the `pyconv` function of the same name. There is no ``out=`` or
``stream=``: work goes on PyTorch's current stream.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyconv._torch_accelerate import Call, Report, accelerate, restore
from pyconv._torch_norm import normalize
from pyconv._torch_ops import as_settings, as_text, ops
from pyconv.functional import Activation, Padding, Precision, Sizes

__all__ = [
    "Call",
    "Report",
    "accelerate",
    "avg_pool",
    "batch_norm",
    "col2im",
    "conv",
    "conv_transpose",
    "group_norm",
    "im2col",
    "instance_norm",
    "layer_norm",
    "max_pool",
    "multiply",
    "restore",
    "rms_norm",
]

_ACTIVATIONS = None, "relu", "relu6", "leaky_relu", "silu", "gelu", "hardswish", "sigmoid", "tanh"


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, scale: Tensor | None, residual: Tensor | None,
    activation: Activation | None, transposed: bool, channels_last: bool, settings: str,
) -> Tensor:  # fmt: skip
    x, w, bias = _first(_autocast(x), channels_last), _autocast(w), _autocast(bias)
    if scale is None and residual is None and activation is None:
        return _restored(ops.conv.default(x, w, bias, transposed, settings), channels_last)

    name, slope = activation if isinstance(activation, (tuple, list)) else (activation, None)
    if name not in _ACTIVATIONS or (slope is None) == (name == "leaky_relu"):
        raise ValueError(f"conv: activation is {activation!r}; see help(pyconv.conv)")
    residual = None if residual is None else _first(_autocast(residual), channels_last)
    operands = x, w, bias, _autocast(scale), residual
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands):
        # The gradients need the values between the steps.
        dtype = w.dtype
        if scale is not None and dtype == x.dtype == torch.float16:
            x, w = x.float(), w.float()  # as the sums may be beyond float16 until they are scaled
        y = ops.conv.default(x, w, None, transposed, settings)
        y = _epilogue(y, dtype, *operands[2:], name, slope).to(dtype)
    else:
        y = ops.fused_conv.default(*operands, name, slope, transposed, settings)
    return _restored(y, channels_last)


def _epilogue(
    y: Tensor, dtype: torch.dtype, bias: Tensor | None, scale: Tensor | None,
    residual: Tensor | None, activation: str | None, slope: float | None,
) -> Tensor:  # fmt: skip
    for name, operand in ("scale", scale), ("bias", bias), ("residual", residual):
        if operand is None:
            continue
        shape = y.shape if name == "residual" else y.shape[1:2]
        if operand.shape != shape:
            raise ValueError(f"conv: {name} has shape {operand.shape}; it must be {shape}")
        if operand.dtype != dtype:
            raise TypeError(f"conv: {name} has type {operand.dtype}; it must be {dtype}")
        spread = operand if name == "residual" else operand.reshape(-1, *[1] * (y.dim() - 2))
        y = y * spread if name == "scale" else y + spread
    if activation is None:
        return y
    if y.is_complex():
        raise TypeError(f"conv: activation is given, but the result has type {y.dtype}")
    result: Tensor = getattr(nn.functional, activation)(y, *[] if slope is None else [slope])
    return result


def _autocast(x: Any) -> Any:
    """x in the type that autocast gives the operands of PyTorch's own convolutions."""
    if x is None or not x.is_floating_point() or x.dtype == torch.float64 or not _is_autocast(x):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _first(x: Tensor, channels_last: bool) -> Tensor:
    return x.movedim(-1, 1) if channels_last else x


def _restored(y: Tensor, channels_last: bool) -> Tensor:
    return y.movedim(1, -1) if channels_last else y


# The formatter would give each of these many keywords a line of its own.
# fmt: off

def conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, groups: int = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, scale: Tensor | None = None, residual: Tensor | None = None,
    activation: Activation | None = None, precision: Precision | None = "full",
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
) -> Tensor:
    """Cross-correlates x ``(N, C_in, *spatial)`` with w ``(C_out, C_in / groups, *kernel)``.

    ``precision=None`` follows PyTorch's TF32 setting for cuDNN's convolutions. `scale`, `residual`
    and `activation` are fused unless a gradient is recorded; then they are PyTorch's operations.
    """
    return _convolve(x, w, bias, scale, residual, activation, False, channels_last, as_settings(
        stride=stride, padding=padding, dilation=dilation, groups=groups, padding_mode=padding_mode,
        padding_value=as_text(padding_value), precision=precision, workspace_mb=workspace_mb,
        algorithm=algorithm))


def conv_transpose(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, stride: Sizes = 1, padding: Padding = 0,
    output_padding: Sizes = 0, output_size: Sizes | None = None, dilation: Sizes = 1,
    groups: int = 1, scale: Tensor | None = None, residual: Tensor | None = None,
    activation: Activation | None = None, precision: Precision | None = "full",
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
) -> Tensor:
    """The adjoint of `conv`: x is ``(N, C_in, *spatial)``, w ``(C_in, C_out / groups, *k)``."""
    return _convolve(x, w, bias, scale, residual, activation, True, channels_last, as_settings(
        stride=stride, padding=padding, output_padding=output_padding, output_size=output_size,
        dilation=dilation, groups=groups, precision=precision, workspace_mb=workspace_mb,
        algorithm=algorithm))


def max_pool(
    x: Tensor, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, return_indices: bool = False, workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False,
) -> Any:
    """The maximum of each window of x ``(N, C, *spatial)``, or ``(maxima, indices)``."""
    y, indices = ops.max_pool.default(_first(x, channels_last), return_indices, as_settings(
        kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=as_text(padding_value), ceil_mode=ceil_mode,
        workspace_mb=workspace_mb, algorithm=algorithm))
    y = _restored(y, channels_last)
    return (y, _restored(indices, channels_last)) if return_indices else y


def avg_pool(
    x: Tensor, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
) -> Tensor:
    """The mean of each window of x ``(N, C, *spatial)``, as ``(N, C, *output)``."""
    x = _first(x, channels_last)
    y = ops.avg_pool.default(x, x.shape[2:], as_settings(
        kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=as_text(padding_value), ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, divisor_override=divisor_override,
        workspace_mb=workspace_mb, algorithm=algorithm))
    return _restored(y, channels_last)


def im2col(
    x: Tensor, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1,
    padding_mode: str = "zeros", padding_value: float | None = None, workspace_mb: float = 4096,
    channels_last: bool = False,
) -> Tensor:
    """The L patches of x ``(N, C, *spatial)``, as columns ``(N, C * prod(kernel_size), L)``."""
    size = x.shape[1:-1] if channels_last else x.shape[2:]
    cols: Tensor = ops.im2col.default(x, size, as_settings(
        kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=as_text(padding_value), workspace_mb=workspace_mb,
        channels_last=channels_last))
    return cols


def col2im(
    cols: Tensor, output_size: Sequence[int], kernel_size: Sizes, *, stride: Sizes = 1,
    padding: Padding = 0, dilation: Sizes = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, workspace_mb: float = 4096, channels_last: bool = False,
) -> Tensor:
    """The gradient of `im2col`: sums cols ``(N, C * taps, L)`` into ``(N, C, *output_size)``."""
    x: Tensor = ops.col2im.default(cols, output_size, as_settings(
        kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=as_text(padding_value), workspace_mb=workspace_mb,
        channels_last=channels_last))
    return x


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    channels_last: bool, settings: str, running: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    residual = None if residual is None else _first(residual, channels_last)
    y = normalize(_first(x, channels_last), weight, bias, residual, *running, settings)
    return _restored(y, channels_last)


def batch_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *,
    running_mean: Tensor | None = None, running_var: Tensor | None = None, training: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, residual: Tensor | None = None,
    activation: Activation | None = None, workspace_mb: float = 4096, channels_last: bool = False,
) -> Tensor:
    """Normalises each channel of x ``(N, C, *spatial)``, over all samples and positions.

    In every norm, `residual` and `activation` are fused in the gradient too.
    """
    return _normalize(x, weight, bias, residual, channels_last, as_settings(
        kind="batch", training=training, momentum=momentum, eps=eps, activation=activation,
        workspace_mb=workspace_mb), (running_mean, running_var))


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *,
    eps: float = 1e-5, residual: Tensor | None = None, activation: Activation | None = None,
    workspace_mb: float = 4096, channels_last: bool = False,
) -> Tensor:
    """Normalises each of `groups` runs of channels in each sample of x ``(N, C, *spatial)``."""
    return _normalize(x, weight, bias, residual, channels_last, as_settings(
        kind="group", groups=groups, eps=eps, activation=activation, workspace_mb=workspace_mb))


def instance_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5,
    residual: Tensor | None = None, activation: Activation | None = None,
    workspace_mb: float = 4096, channels_last: bool = False,
) -> Tensor:
    """Normalises each channel of each sample of x ``(N, C, *spatial)``."""
    return _normalize(x, weight, bias, residual, channels_last, as_settings(
        kind="instance", eps=eps, activation=activation, workspace_mb=workspace_mb))


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, axis: Sizes = -1,
    eps: float = 1e-5, residual: Tensor | None = None, activation: Activation | None = None,
    workspace_mb: float = 4096,
) -> Tensor:
    """Normalises x along one axis or adjacent ones, whose shape `weight` and `bias` have."""
    return _normalize(x, weight, bias, residual, False, as_settings(
        kind="layer", axis=axis, eps=eps, activation=activation, workspace_mb=workspace_mb))


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, axis: Sizes = -1, eps: float = 1e-5,
    residual: Tensor | None = None, activation: Activation | None = None,
    workspace_mb: float = 4096,
) -> Tensor:
    """Divides x by its root mean square along `axis`, whose shape `weight` has."""
    return _normalize(x, weight, None, residual, False, as_settings(
        kind="rms", axis=axis, eps=eps, activation=activation, workspace_mb=workspace_mb))

# fmt: on


def multiply(x: Tensor | float, y: Tensor | float, *, axis: int | None = None) -> Tensor:
    """``x * y``, in the shape to which they broadcast; ``axis=1`` lines ``(C,)`` up with channels.

    One factor may be a number. Under autocast, the narrower of two types is widened.
    """
    if not isinstance(x, Tensor):
        if not isinstance(y, Tensor):
            raise TypeError(f"multiply: x is {x!r} and y is {y!r}; at least one must be a tensor")
        return multiply(y, x, axis=axis)
    if not isinstance(y, Tensor):
        if x.dtype in (torch.float16, torch.bfloat16):
            return x * y  # which keeps the number in float32, as a tensor beside x could not
        y = x.new_full((), y, dtype=(x.new_empty(0) * y).dtype)
    if x.dtype != y.dtype and _is_autocast(x):
        dtype = torch.promote_types(x.dtype, y.dtype)
        x, y = x.to(dtype), y.to(dtype)
    z: Tensor = ops.multiply.default(x, y, axis)
    return z


def __getattr__(name: str) -> type:
    """Version 0.1.0 gave accelerated modules classes of its own, which its pickles name."""
    if re.fullmatch("_Pyconv(Conv|ConvTranspose|MaxPool|AvgPool)[123]d", name):
        module_class: type = getattr(nn, name.removeprefix("_Pyconv"))
        return module_class
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
