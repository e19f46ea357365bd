"""The operations, as functions of arrays.

Activations are shaped ``(N, C, *spatial)``, or ``(N, *spatial, C)`` with ``channels_last=True``,
and have one to four spatial axes. Complex gradients conjugate the other operand, as in PyTorch.
Every function takes ``out=`` (an array to write to, or a tuple for several results) and ``stream=``
(a CUDA stream to run on). The backward functions add into `out` if ``accumulate=True``.
Given a Dask array as x, `conv`, `conv_transpose`, `max_pool` and `avg_pool` return a lazy one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from pyconv._bindings import arrays, calls

__all__ = [
    "add",
    "avg_pool",
    "avg_pool_backward",
    "col2im",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "im2col",
    "max_pool",
    "max_pool_backward",
    "multiply",
    "multiply_backward",
    "multiply_double_backward",
]

Array: TypeAlias = Any
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
Activation: TypeAlias = str | tuple[str, float]
Precision: TypeAlias = Literal["full", "tf32"]

# The pyconv_op of each function.
_OPS = {
    "conv": 1,
    "conv_backward": 2,
    "conv_transpose": 3,
    "conv_transpose_backward": 4,
    "im2col": 5,
    "col2im": 6,
    "max_pool": 7,
    "max_pool_backward": 8,
    "avg_pool": 9,
    "avg_pool_backward": 10,
    "add": 11,
    "multiply": 12,
    "multiply_backward": 13,
    "multiply_double_backward": 14,
}
# A tiny call would notice a look-up.
(_CONV, _CONV_BACKWARD, _CONV_TRANSPOSE, _CONV_TRANSPOSE_BACKWARD, _IM2COL, _COL2IM, _MAX_POOL,
 _MAX_POOL_BACKWARD, _AVG_POOL, _AVG_POOL_BACKWARD, _ADD, _MULTIPLY, _MULTIPLY_BACKWARD,
 _MULTIPLY_DOUBLE_BACKWARD) = _OPS.values()  # fmt: skip


class ConvGradients(NamedTuple):
    """The gradients of a convolution's operands; None where not asked for."""

    x: Array
    w: Array
    bias: Array


class MultiplyGradients(NamedTuple):
    """The gradients of a product's factors; None where not asked for."""

    x: Array
    y: Array


class MultiplySecondGradients(NamedTuple):
    """The gradients of `multiply_backward`'s operands; None where not asked for."""

    x: Array
    y: Array
    dz: Array


def _wanted(
    function: str, needs: Iterable[str], names: tuple[str, ...], keyword: str = "needs"
) -> int:
    """A bit for each of `names` that is in `needs`."""
    bits = 0
    for name in (needs,) if isinstance(needs, str) else needs:
        if name not in names:
            raise ValueError(f"{function}: {keyword} has {name!r}; choose from {names}")
        bits |= 1 << names.index(name)
    return bits


def _lazily(function: Callable[..., Any], arguments: dict[str, Any]) -> Array:
    """For a Dask array. The bindings refuse one, so other calls spend no time looking for it."""
    from pyconv import _dask

    return (_dask.convolve if "w" in arguments else _dask.pool)(function, **arguments)


# The formatter would give each of these many keywords a line of its own.
# fmt: off

def conv(
    x: Array, w: Array, bias: Array | None = None, *, stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, groups: int = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, scale: Array | None = None, residual: Array | None = None,
    activation: Activation | None = None, precision: Precision = "full", workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False, out: Array | None = None,
    stream: object = None,
) -> Array:
    """Cross-correlates x ``(N, C_in, *spatial)`` with w ``(C_out, C_in / groups, *kernel)``.

    Returns ``activation(scale * convolution + bias + residual)``, shaped ``(N, C_out, *output)``
    and rounded once. `scale` and `bias` are ``(C_out,)``; `residual` has the result's shape, and
    may be `out`. `activation` is "relu", "relu6", ``("leaky_relu", slope)``, "silu", "gelu",
    "hardswish", "sigmoid" or "tanh".

    `padding` is an int, an int or ``(before, after)`` pair for each axis, "valid", "same" or
    "full". It holds zeros or `padding_value`, unless `padding_mode` is "reflect", "symmetric",
    "replicate" or "circular". ``precision="tf32"`` lets a GPU round float32 operands to 10
    mantissa bits. `workspace_mb` is a strict cap on scratch memory, and `algorithm` forces one of
    `algorithms`.
    """
    try:
        return calls.convolution(
            _CONV, (x, w, bias, scale, residual), 1, out, False, stream, channels_last,
            stride, padding, dilation, groups, None, None, precision, workspace_mb, algorithm,
            padding_mode, padding_value, activation)[0]
    except TypeError:
        if not arrays.is_dask(x):
            raise
    return _lazily(conv, locals())


def conv_backward(
    dy: Array, x: Array, w: Array, *, needs: Iterable[str] = ("x", "w"), stride: Sizes = 1,
    padding: Padding = 0, dilation: Sizes = 1, groups: int = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, precision: Precision = "full", workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False,
    out: tuple[Array | None, ...] | None = None, accumulate: bool = False, stream: object = None,
) -> ConvGradients:
    """The gradients of ``conv(x, w, bias)``, given dy ``(N, C_out, *output)``.

    `needs` picks from "x", "w" and "bias"; each has its operand's shape. An operand whose values
    are not needed may be given as its shape, so that ``conv_backward(dy, x.shape, w,
    needs=("x",)).x`` is the adjoint of `conv`.
    """
    wanted = _wanted("conv_backward", needs, ConvGradients._fields)
    return ConvGradients(*calls.convolution(
        _CONV_BACKWARD, (dy, x, w), wanted, out, accumulate, stream, channels_last,
        stride, padding, dilation, groups, None, None, precision, workspace_mb, algorithm,
        padding_mode, padding_value))


def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, stride: Sizes = 1, padding: Padding = 0,
    output_padding: Sizes = 0, output_size: Sizes | None = None, dilation: Sizes = 1,
    groups: int = 1, scale: Array | None = None, residual: Array | None = None,
    activation: Activation | None = None, precision: Precision = "full", workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False, out: Array | None = None,
    stream: object = None,
) -> Array:
    """The adjoint of `conv`: x is ``(N, C_in, *spatial)``, w ``(C_in, C_out / groups, *kernel)``.

    Returns ``(N, C_out, *output)``, plus bias ``(C_out,)``. `padding` crops the result. Several
    output lengths fit a stride; `output_padding` or the spatial `output_size` picks one. The other
    keywords are `conv`'s.
    """
    try:
        return calls.convolution(
            _CONV_TRANSPOSE, (x, w, bias, scale, residual), 1, out, False, stream,
            channels_last, stride, padding, dilation, groups, output_padding, output_size,
            precision, workspace_mb, algorithm, "zeros", None, activation)[0]
    except TypeError:
        if not arrays.is_dask(x):
            raise
    return _lazily(conv_transpose, locals())


def conv_transpose_backward(
    dy: Array, x: Array, w: Array, *, needs: Iterable[str] = ("x", "w"), stride: Sizes = 1,
    padding: Padding = 0, output_padding: Sizes = 0, output_size: Sizes | None = None,
    dilation: Sizes = 1, groups: int = 1, precision: Precision = "full",
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
    out: tuple[Array | None, ...] | None = None, accumulate: bool = False, stream: object = None,
) -> ConvGradients:
    """The gradients of ``conv_transpose(x, w, bias)``, given dy ``(N, C_out, *output)``.

    `needs`, and shapes in place of operands, work as in `conv_backward`.
    """
    wanted = _wanted("conv_transpose_backward", needs, ConvGradients._fields)
    return ConvGradients(*calls.convolution(
        _CONV_TRANSPOSE_BACKWARD, (dy, x, w), wanted, out, accumulate, stream,
        channels_last, stride, padding, dilation, groups, output_padding, output_size, precision,
        workspace_mb, algorithm))


def im2col(
    x: Array, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1,
    padding_mode: str = "zeros", padding_value: float | None = None, workspace_mb: float = 4096,
    channels_last: bool = False, out: Array | None = None, stream: object = None,
) -> Array:
    """The L patches of x ``(N, C, *spatial)``, as columns ``(N, C * prod(kernel_size), L)``.

    Rows run over channel, then kernel position. With ``channels_last=True`` the result is
    ``(N, L, prod(kernel_size) * C)``: kernel position, then channel. Padding is as in `conv`.
    """
    return calls.windowed(
        _IM2COL, (x,), 1, out, False, stream, channels_last, kernel_size, stride, padding,
        dilation, padding_mode, padding_value, workspace_mb)[0]


def col2im(
    cols: Array, output_size: Sequence[int], kernel_size: Sizes, *, stride: Sizes = 1,
    padding: Padding = 0, dilation: Sizes = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, workspace_mb: float = 4096, channels_last: bool = False,
    out: Array | None = None, stream: object = None,
) -> Array:
    """The gradient of `im2col`: sums cols ``(N, C * taps, L)`` into ``(N, C, *output_size)``."""
    return calls.windowed(
        _COL2IM, (cols,), 1, out, False, stream, channels_last, kernel_size, stride, padding,
        dilation, padding_mode, padding_value, workspace_mb, output_size)[0]


def max_pool(
    x: Array, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, return_indices: bool = False, workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False, out: Any = None,
    stream: object = None,
) -> Array:
    """The maximum of each window of x ``(N, C, *spatial)``, as ``(N, C, *output)``.

    x may hold integers of up to 32 bits. `stride` defaults to `kernel_size`. The first of equal
    maxima wins, and a NaN beats every number. Padding takes part only if `padding_mode` or
    `padding_value` fills it. With `return_indices` the result is ``(y, indices)``, the int64
    indices being flat and row-major within one ``(n, c)`` plane, or -1 for `padding_value`.
    """
    try:
        results = calls.windowed(
            _MAX_POOL, (x,), 2 if return_indices else 1, out, False, stream, channels_last,
            kernel_size, stride, padding, dilation, padding_mode, padding_value, workspace_mb, None,
            algorithm, ceil_mode)
        return results if return_indices else results[0]
    except TypeError:
        if not arrays.is_dask(x):
            raise
    return _lazily(max_pool, locals())


def max_pool_backward(
    dy: Array, x: Array, kernel_size: Sizes, *, indices: Array | None = None,
    stride: Sizes | None = None, padding: Padding = 0, dilation: Sizes = 1,
    padding_mode: str = "zeros", padding_value: float | None = None, ceil_mode: bool = False,
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
    out: Array | None = None, accumulate: bool = False, stream: object = None,
) -> Array:
    """The gradient of `max_pool`, shaped like x, given dy ``(N, C, *output)``.

    The maxima are found again in x, unless `indices` gives them; x may then be just its shape.
    An index outside its window is a ValueError.
    """
    return calls.windowed(
        _MAX_POOL_BACKWARD, (dy, x, indices), 1, out, accumulate, stream, channels_last,
        kernel_size, stride, padding, dilation, padding_mode, padding_value, workspace_mb, None,
        algorithm, ceil_mode)[0]


def avg_pool(
    x: Array, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
    out: Array | None = None, stream: object = None,
) -> Array:
    """The mean of each window of x ``(N, C, *spatial)``, as ``(N, C, *output)``.

    The divisor is `divisor_override`, or else the number of taps inside the padded input
    (`count_include_pad`) or inside the input itself. What `ceil_mode` adds never counts.
    """
    try:
        return calls.windowed(
            _AVG_POOL, (x,), 1, out, False, stream, channels_last, kernel_size, stride,
            padding, dilation, padding_mode, padding_value, workspace_mb, None, algorithm,
            ceil_mode, count_include_pad, divisor_override)[0]
    except TypeError:
        if not arrays.is_dask(x):
            raise
    return _lazily(avg_pool, locals())


def avg_pool_backward(
    dy: Array, x: Array, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
    out: Array | None = None, accumulate: bool = False, stream: object = None,
) -> Array:
    """The gradient of `avg_pool`, shaped like x, given dy ``(N, C, *output)``.

    x may be just its shape.
    """
    return calls.windowed(
        _AVG_POOL_BACKWARD, (dy, x), 1, out, accumulate, stream, channels_last, kernel_size,
        stride, padding, dilation, padding_mode, padding_value, workspace_mb, None, algorithm,
        ceil_mode, count_include_pad, divisor_override)[0]


def add(
    x: Array, y: Array, *, axis: int | None = None, out: Array | None = None, stream: object = None,
) -> Array:
    """``x + y``, in the shape to which they broadcast as in `multiply`."""
    return calls.broadcast(_ADD, (x, y), 1, 1, out, False, stream, axis)[0]


def multiply(
    x: Array, y: Array, *, axis: int | None = None, out: Array | None = None, stream: object = None,
) -> Array:
    """``x * y``, in the shape to which they broadcast. `out` may be either factor.

    By default their last axes line up, as in NumPy. With ``axis=a`` the first axis of the one with
    fewer lines up with axis a of the other: ``(N, C, H, W)`` by ``(C,)`` takes ``axis=1``.
    """
    return calls.broadcast(_MULTIPLY, (x, y), 1, 1, out, False, stream, axis)[0]


def multiply_backward(
    dz: Array, x: Array, y: Array, *, axis: int | None = None, needs: Iterable[str] = ("x", "y"),
    out: tuple[Array | None, ...] | None = None, accumulate: bool = False, stream: object = None,
) -> MultiplyGradients:
    """The gradients of ``multiply(x, y)``, given dz, each summed back to its factor's shape."""
    wanted = _wanted("multiply_backward", needs, MultiplyGradients._fields)
    return MultiplyGradients(*calls.broadcast(
        _MULTIPLY_BACKWARD, (dz, x, y), 2, wanted, out, accumulate, stream, axis))


def multiply_double_backward(
    dz: Array, x: Array, y: Array, ddx: Array | None = None, ddy: Array | None = None, *,
    axis: int | None = None, needs: Iterable[str] = ("x", "y", "dz"),
    out: tuple[Array | None, ...] | None = None, accumulate: bool = False, stream: object = None,
) -> MultiplySecondGradients:
    """The gradients of ``multiply_backward(dz, x, y)``, given ddx and ddy, shaped like x and y.

    They are ``dz * ddy`` summed to x's shape, ``dz * ddx`` summed to y's, and
    ``ddx * y + x * ddy``. A missing ddx or ddy counts as zeros.
    """
    wanted = _wanted("multiply_double_backward", needs, MultiplySecondGradients._fields)
    return MultiplySecondGradients(*calls.broadcast(
        _MULTIPLY_DOUBLE_BACKWARD, (dz, x, y, ddx, ddy), 3, wanted, out, accumulate, stream,
        axis))
