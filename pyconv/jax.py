"""pyconv's functions as JAX operations, which work under `jit`, `grad`, `vmap` and the rest.

Arguments mean what they do in the `pyconv` function of the same name. There is no ``out=`` or
``stream=``: XLA provides the results, the scratch and the stream.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.typing import ArrayLike

from pyconv import _dtypes
from pyconv._jax import norms, primitives
from pyconv._jax.ffi import Call
from pyconv._jax.primitives import W, X, Y
from pyconv._jax.rules import Layer
from pyconv.functional import Activation, Padding, Precision, Sizes

__all__ = [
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
    "rms_norm",
]

if jax.__version_info__ < (0, 10):
    raise ImportError(f"pyconv.jax needs JAX 0.10 or later, not {jax.__version__}")


def _hashable(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | Array):
        value = value.tolist()
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple | range) else value


def _layer(name: str, **keywords: Any) -> Layer:
    return Layer(name, tuple((key, _hashable(value)) for key, value in keywords.items()))


def _precision(precision: Precision | None) -> Precision:
    if precision is not None:
        return precision
    setting = jax.default_matmul_precision.value
    return "tf32" if setting in (None, "default", "bfloat16", "high", "tensorfloat32") else "full"


def _is_numbers(x: Any) -> bool:
    """Whether x has no type of its own, like a Python number or a list of them."""
    return isinstance(x, list | tuple) or jax.typeof(jnp.asarray(x)).weak_type


def _beside(model: Any, x: Any) -> Array:
    """x as an array. Numbers take the type of `model`, unless they are of a more general kind."""
    array = jnp.asarray(x)
    if not _is_numbers(x):
        return array
    return array.astype(jnp.result_type(jnp.asarray(model), array.dtype.type(0).item()))


def _operand(layer: Layer, name: str, model: Any, x: Any) -> Array:
    """The same, but numbers that would overflow or vanish in 16 bits are an error."""
    array = _beside(model, x)
    is_plain = all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(x))
    if is_plain and array.dtype in (jnp.float16, jnp.bfloat16):
        try:
            _dtypes.from_numbers(x, _dtypes.key_of(array.dtype))
        except ValueError as error:
            raise ValueError(f"{layer.name}: {name} {error}") from None
    return array


def _operands(layer: Layer, model: Array, given: dict[str, Any]) -> dict[str, Array]:
    return {name: _operand(layer, name, model, x) for name, x in given.items() if x is not None}


def _convolve(layer: Layer, x: Any, w: Any, activation: Activation | None, **extras: Any) -> Array:
    x = _operand(layer, "x", w, x)
    w = _operand(layer, "w", x if jnp.issubdtype(x.dtype, jnp.inexact) else 0.0, w)
    extras = _operands(layer, w, extras)
    results = Call.of(layer.name, x, w, **extras, activation=activation, **layer.keywords).results()
    if not extras and activation is None:
        return primitives.product(layer, Y, results[0], {X: x, W: w})
    y: Array = primitives.fused(
        x, w, *extras.values(),
        layer=layer, extras=tuple(extras), activation=_hashable(activation), results=results,
    )[0]  # fmt: skip
    return y


def _slide(layer: Layer, x: ArrayLike) -> Array:
    x = jnp.asarray(x)
    results = Call.of(layer.name, x, **layer.keywords).results()
    y: Array = primitives.window(x, layer=layer, is_adjoint=False, results=results)[0]
    return y


def _normalize(
    layer: Layer, x: ArrayLike, activation: Activation | None, return_stats: bool, **extras: Any
) -> Any:
    x = jnp.asarray(x)
    y, mean, rstd = norms.normalize(layer, x, _operands(layer, x, extras), _hashable(activation))
    return (y, mean, rstd) if return_stats else y


# The formatter would give each of these many keywords a line of its own.
# fmt: off

def conv(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, stride: Sizes = 1,
    padding: Padding = 0, dilation: Sizes = 1, groups: int = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, scale: ArrayLike | None = None,
    residual: ArrayLike | None = None, activation: Activation | None = None,
    precision: Precision | None = "full", workspace_mb: float = 4096, algorithm: str | None = None,
    channels_last: bool = False,
) -> Array:
    """Cross-correlates x ``(N, C_in, *spatial)`` with w ``(C_out, C_in / groups, *kernel)``.

    ``precision=None`` follows `jax.default_matmul_precision`. `bias`, `scale`, `residual` and
    `activation` are fused unless the call is differentiated; then they are XLA's operations.
    """
    layer = _layer(
        "conv", stride=stride, padding=padding, dilation=dilation, groups=groups,
        padding_mode=padding_mode, padding_value=padding_value, precision=_precision(precision),
        workspace_mb=workspace_mb, algorithm=algorithm, channels_last=channels_last)
    return _convolve(layer, x, w, activation, scale=scale, bias=bias, residual=residual)


def conv_transpose(
    x: ArrayLike, w: ArrayLike, bias: ArrayLike | None = None, *, stride: Sizes = 1,
    padding: Padding = 0, output_padding: Sizes = 0, output_size: Sizes | None = None,
    dilation: Sizes = 1, groups: int = 1, scale: ArrayLike | None = None,
    residual: ArrayLike | None = None, activation: Activation | None = None,
    precision: Precision | None = "full", workspace_mb: float = 4096, algorithm: str | None = None,
    channels_last: bool = False,
) -> Array:
    """The adjoint of `conv`: x is ``(N, C_in, *spatial)``, w ``(C_in, C_out / groups, *k)``."""
    layer = _layer(
        "conv_transpose", stride=stride, padding=padding, output_padding=output_padding,
        output_size=output_size, dilation=dilation, groups=groups, precision=_precision(precision),
        workspace_mb=workspace_mb, algorithm=algorithm, channels_last=channels_last)
    return _convolve(layer, x, w, activation, scale=scale, bias=bias, residual=residual)


def max_pool(
    x: ArrayLike, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, return_indices: bool = False, workspace_mb: float = 4096,
    algorithm: str | None = None, channels_last: bool = False,
) -> Any:
    """The maximum of each window of x ``(N, C, *spatial)``, or ``(maxima, indices)``.

    Indices are int32, or int64 under ``jax_enable_x64``.
    """
    x = jnp.asarray(x)
    layer = _layer(
        "max_pool", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=padding_value, ceil_mode=ceil_mode,
        workspace_mb=workspace_mb, algorithm=algorithm, channels_last=channels_last)
    (y,) = Call.of("max_pool", x, **layer.keywords).results()
    if not return_indices:
        return primitives.max_pool(x, layer=layer, results=(y,))[0]
    indices = ShapeDtypeStruct(y.shape, jax.dtypes.canonicalize_dtype(np.int64))
    plane = math.prod(x.shape[1:-1] if channels_last else x.shape[2:])
    if plane - 1 > np.iinfo(indices.dtype).max:
        raise ValueError(f"max_pool: a plane has {plane} elements; indices need jax_enable_x64")
    return tuple(primitives.max_pool(x, layer=layer, results=(y, indices)))


def avg_pool(
    x: ArrayLike, kernel_size: Sizes, *, stride: Sizes | None = None, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
    workspace_mb: float = 4096, algorithm: str | None = None, channels_last: bool = False,
) -> Array:
    """The mean of each window of x ``(N, C, *spatial)``, as ``(N, C, *output)``."""
    layer = _layer(
        "avg_pool", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=padding_value, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, divisor_override=divisor_override,
        workspace_mb=workspace_mb, algorithm=algorithm, channels_last=channels_last)
    return _slide(layer, x)


def im2col(
    x: ArrayLike, kernel_size: Sizes, *, stride: Sizes = 1, padding: Padding = 0,
    dilation: Sizes = 1, padding_mode: str = "zeros", padding_value: float | None = None,
    workspace_mb: float = 4096, channels_last: bool = False,
) -> Array:
    """The L patches of x ``(N, C, *spatial)``, as columns ``(N, C * prod(kernel_size), L)``."""
    layer = _layer(
        "im2col", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=padding_value, workspace_mb=workspace_mb,
        channels_last=channels_last)
    return _slide(layer, x)


def col2im(
    cols: ArrayLike, output_size: Sequence[int], kernel_size: Sizes, *, stride: Sizes = 1,
    padding: Padding = 0, dilation: Sizes = 1, padding_mode: str = "zeros",
    padding_value: float | None = None, workspace_mb: float = 4096, channels_last: bool = False,
) -> Array:
    """The gradient of `im2col`: sums cols ``(N, C * taps, L)`` into ``(N, C, *output_size)``."""
    cols = jnp.asarray(cols)
    layer = _layer(
        "im2col", kernel_size=kernel_size, stride=stride, padding=padding, dilation=dilation,
        padding_mode=padding_mode, padding_value=padding_value, workspace_mb=workspace_mb,
        channels_last=channels_last)
    results = Call.of("col2im", cols, output_size, **layer.keywords).results()
    x: Array = primitives.window(cols, layer=layer, is_adjoint=True, results=results)[0]
    return x


def batch_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *,
    running_mean: Any = None, running_var: Any = None, training: bool = True,
    momentum: float = 0.1, eps: float = 1e-5, residual: ArrayLike | None = None,
    activation: Activation | None = None, return_stats: bool = False, workspace_mb: float = 4096,
    channels_last: bool = False,
) -> Any:
    """Normalises each channel of x ``(N, C, *spatial)``, over all samples and positions.

    Training moves the running statistics in place, so there they must be made by `jax.new_ref`.
    """
    given = {"running_mean": running_mean, "running_var": running_var}
    given = {name: value for name, value in given.items() if value is not None}
    running = {name: v[...] if isinstance(v, jax.Ref) else v for name, v in given.items()}
    layer = _layer("batch_norm", eps=eps, workspace_mb=workspace_mb, channels_last=channels_last)
    extras = {"weight": weight, "bias": bias, "residual": residual}
    if not 0 <= momentum <= 1:
        raise ValueError(f"batch_norm: momentum is {momentum}; it must be from 0 to 1")
    if not training:
        frozen = layer.but(training=False)
        return _normalize(frozen, x, activation, return_stats, **extras, **running)
    if not all(isinstance(value, jax.Ref) for value in given.values()):
        raise TypeError(
            "batch_norm: training changes running_mean and running_var in place; make them with "
            "jax.new_ref, or leave them out and use return_stats")
    y, mean, rstd = _normalize(layer, x, activation, True, **extras)
    if given:
        for name, moved in norms.moved(layer, y, mean, rstd, running, momentum).items():
            given[name][...] = moved
    return (y, mean, rstd) if return_stats else y


def group_norm(
    x: ArrayLike, groups: int, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *,
    eps: float = 1e-5, residual: ArrayLike | None = None, activation: Activation | None = None,
    return_stats: bool = False, workspace_mb: float = 4096, channels_last: bool = False,
) -> Any:
    """Normalises each of `groups` runs of channels in each sample of x ``(N, C, *spatial)``."""
    layer = _layer(
        "group_norm", groups=groups, eps=eps, workspace_mb=workspace_mb,
        channels_last=channels_last)
    return _normalize(
        layer, x, activation, return_stats, weight=weight, bias=bias, residual=residual)


def instance_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *,
    eps: float = 1e-5, residual: ArrayLike | None = None, activation: Activation | None = None,
    return_stats: bool = False, workspace_mb: float = 4096, channels_last: bool = False,
) -> Any:
    """Normalises each channel of each sample of x ``(N, C, *spatial)``."""
    layer = _layer("instance_norm", eps=eps, workspace_mb=workspace_mb, channels_last=channels_last)
    return _normalize(
        layer, x, activation, return_stats, weight=weight, bias=bias, residual=residual)


def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, *,
    axis: Sizes = -1, eps: float = 1e-5, residual: ArrayLike | None = None,
    activation: Activation | None = None, return_stats: bool = False, workspace_mb: float = 4096,
) -> Any:
    """Normalises x along one axis or adjacent ones, whose shape `weight` and `bias` have."""
    layer = _layer("layer_norm", axis=axis, eps=eps, workspace_mb=workspace_mb)
    return _normalize(
        layer, x, activation, return_stats, weight=weight, bias=bias, residual=residual)


def rms_norm(
    x: ArrayLike, weight: ArrayLike | None = None, *, axis: Sizes = -1, eps: float = 1e-5,
    residual: ArrayLike | None = None, activation: Activation | None = None,
    return_stats: bool = False, workspace_mb: float = 4096,
) -> Any:
    """Divides x by its root mean square along `axis`, whose shape `weight` has."""
    layer = _layer("rms_norm", axis=axis, eps=eps, workspace_mb=workspace_mb)
    return _normalize(layer, x, activation, return_stats, weight=weight, residual=residual)

# fmt: on


def multiply(x: ArrayLike, y: ArrayLike, *, axis: int | None = None) -> Array:
    """``x * y``, in the shape to which they broadcast; ``axis=1`` lines ``(C,)`` up with channels.

    Either factor may be a number, or a list of them.
    """
    factors = _beside(y, x), _beside(x, y)
    dtype = factors[0].dtype
    if (
        dtype in (jnp.float16, jnp.bfloat16)
        and factors[1].dtype == dtype
        and _is_numbers(x) != _is_numbers(y)
    ):
        # A number such as 1e-8 must not be rounded to 16 bits before it is used.
        x, y = (jnp.asarray(factor).astype(jnp.float32) for factor in (x, y))
        return multiply(x, y, axis=axis).astype(dtype)
    x, y = factors
    (z,) = Call.of("multiply", x, y, axis=axis).results()

    def lined_up(factor: Array) -> Array:
        first = z.ndim - factor.ndim if axis in (None, -1) or factor.ndim == z.ndim else axis
        assert first is not None
        return factor.reshape((*[1] * first, *factor.shape, *[1] * z.ndim)[: z.ndim])

    return primitives.product(_layer("multiply"), Y, z, {X: lined_up(x), W: lined_up(y)})
