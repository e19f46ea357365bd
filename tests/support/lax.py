"""pyconv's functions written with `jax.lax`, so that JAX itself works out their transformations.

They take `padding` as a (before, after) pair for each axis, and the other sizes for each axis too.
"""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import lax

NUMPY_MODES = {
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}
ACTIVATIONS = {
    None: lambda z: z,
    "relu": lambda z: lax.max(z, 0.0),
    "relu6": lambda z: lax.clamp(0.0, z, 6.0),
    ("leaky_relu", 0.25): lambda z: lax.max(z, z / 4),
    "silu": lambda z: z / (1 + lax.exp(-z)),
    "gelu": lambda z: z * (1 + lax.erf(z / math.sqrt(2))) / 2,
    "hardswish": lambda z: z * lax.clamp(0.0, z + 3, 6.0) / 6,
    "sigmoid": lax.logistic,
    "tanh": lax.tanh,
}


def _either_order(function):
    def wrapped(x, *arguments, channels_last=False, residual=None, **keywords):
        def first(image):
            return jnp.moveaxis(image, -1, 1) if channels_last else image

        if residual is not None:
            keywords["residual"] = first(residual)
        y = function(first(x), *arguments, **keywords)
        return jnp.moveaxis(y, 1, -1) if channels_last else y

    return wrapped


def _padded(x, padding, padding_mode="zeros", padding_value=0):
    widths = [(0, 0), (0, 0), *padding]
    if padding_mode == "zeros":
        return jnp.pad(x, widths, constant_values=padding_value)
    return jnp.pad(x, widths, NUMPY_MODES[padding_mode])


def _epilogue(y, bias=None, scale=None, residual=None, activation=None):
    y = jnp.moveaxis(y, 1, -1)
    y = y * (1 if scale is None else scale) + (0 if bias is None else bias)
    return ACTIVATIONS[activation](jnp.moveaxis(y, -1, 1) + (0 if residual is None else residual))


@_either_order
def conv(
    x, w, bias=None, *, stride, padding, dilation=None, groups=1, scale=None, residual=None,
    activation=None, **fill,
):  # fmt: skip
    x = _padded(x.astype(w.dtype), padding, **fill)
    y = lax.conv_general_dilated(x, w, stride, "VALID", None, dilation, None, groups)
    return _epilogue(y, bias, scale, residual, activation)


@_either_order
def conv_transpose(x, w, bias=None, *, stride, padding, output_padding, dilation, groups=1, **rest):
    kernel = w.shape[2:]
    w = w.reshape(groups, -1, *w.shape[1:]).swapaxes(1, 2).reshape(-1, len(w) // groups, *kernel)
    margins = [
        (d * (k - 1) - before, d * (k - 1) - after + extra)
        for k, d, (before, after), extra in zip(
            kernel, dilation, padding, output_padding, strict=True
        )
    ]
    w = jnp.flip(w, range(2, w.ndim))
    y = lax.conv_general_dilated(x, w, [1] * len(kernel), margins, stride, dilation, None, groups)
    return _epilogue(y, bias, **rest)


def _pooled(x, start, combine, kernel_size, stride):
    return lax.reduce_window(x, start, combine, (1, 1, *kernel_size), (1, 1, *stride), "VALID")


@_either_order
def max_pool(x, kernel_size, *, stride, padding, padding_mode="zeros", padding_value=-math.inf):
    x = _padded(x, padding, padding_mode, padding_value)
    return jnp.max(_patches(x, kernel_size, stride), 2)


@_either_order
def avg_pool(x, kernel_size, *, stride, padding, count_include_pad=True, **fill):
    counted = _padded(jnp.ones_like(x), padding, padding_value=count_include_pad)
    sums = [
        _pooled(t, 0.0, lax.add, kernel_size, stride)
        for t in (_padded(x, padding, **fill), counted)
    ]
    return sums[0] / sums[1]


def _patches(x, kernel_size, stride):
    """Shaped (N, C, taps, *output)."""
    slices = []
    for tap in itertools.product(*map(range, kernel_size)):
        ends = [n - k + t + 1 for n, k, t in zip(x.shape[2:], kernel_size, tap, strict=True)]
        slices.append(lax.slice(x, (0, 0, *tap), (*x.shape[:2], *ends), (1, 1, *stride)))
    return jnp.stack(slices, 2)


def im2col(x, kernel_size, *, stride, padding, channels_last=False, **fill):
    x = jnp.moveaxis(x, -1, 1) if channels_last else x
    patches = _patches(_padded(x, padding, **fill), kernel_size, stride)
    patches = patches.reshape(*patches.shape[:3], -1)
    if channels_last:
        return patches.transpose(0, 3, 2, 1).reshape(len(x), patches.shape[3], -1)
    return patches.reshape(len(x), -1, patches.shape[3])


def col2im(cols, output_size, kernel_size, *, channels_last=False, **window):
    channels = cols.shape[2 if channels_last else 1] // math.prod(kernel_size)
    shape = (*output_size, channels) if channels_last else (channels, *output_size)
    image = jnp.zeros((len(cols), *shape), cols.dtype)
    _, adjoint = jax.vjp(
        lambda x: im2col(x, kernel_size, channels_last=channels_last, **window), image
    )
    return adjoint(cols)[0]


def multiply(x, y, *, axis=None):
    if axis is not None:
        y = y.reshape(*y.shape, *[1] * (x.ndim - axis - y.ndim))
    return x * y


def _normalized(x, axes, eps, is_centred=True):
    centred = x - x.mean(axes, keepdims=True) if is_centred else x
    return centred / jnp.sqrt((centred**2).mean(axes, keepdims=True) + eps)


@_either_order
def batch_norm(x, weight=None, bias=None, *, eps=1e-5, training=True, **rest):
    if training:
        return _epilogue(_normalized(x, (0, *range(2, x.ndim)), eps), bias, weight, **rest)
    mean, variance = rest.pop("running_mean"), rest.pop("running_var")
    z = (jnp.moveaxis(x, 1, -1) - mean) / jnp.sqrt(variance + eps)
    return _epilogue(jnp.moveaxis(z, -1, 1), bias, weight, **rest)


@_either_order
def group_norm(x, groups, weight=None, bias=None, *, eps=1e-5, **rest):
    z = _normalized(x.reshape(len(x), groups, -1), 2, eps)
    return _epilogue(z.reshape(x.shape), bias, weight, **rest)


def instance_norm(x, channels_last=False, **rest):
    return group_norm(x, x.shape[-1 if channels_last else 1], channels_last=channels_last, **rest)


def layer_norm(x, weight, bias=0, *, axis, eps=1e-5, residual=0, activation=None, is_centred=True):
    after = (..., *[None] * (x.ndim - 1 - max(axis)))
    z = _normalized(x, axis, eps, is_centred) * weight[after] + jnp.asarray(bias)[after]
    return ACTIVATIONS[activation](z + residual)


def rms_norm(x, weight, **rest):
    return layer_norm(x, weight, is_centred=False, **rest)
