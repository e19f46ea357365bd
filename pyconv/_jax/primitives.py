"""The JAX primitives of convolution, pooling, patches and `multiply`.

Their rules for `jvp`, transposition and `vmap` are made of these primitives again, so
transformations nest to any depth.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.interpreters import ad, batching

from pyconv._jax.ffi import Call
from pyconv._jax.rules import (
    Dims,
    Fold,
    Layer,
    Rule,
    Types,
    activated,
    as_larger_batch,
    define,
    is_zero,
    mapped_size,
    no_tangent,
    replaced,
    types_of,
    widened,
)

# ---- Convolution and multiply ----
# Each relates three tensors: x, w and y. Any one is a product of the other two, and linear in both.
# `makes` says which, so a forward call and its two gradients are one primitive.

X, W, Y = range(3)


def _factors(makes: int) -> list[int]:
    return [role for role in (X, W, Y) if role != makes]


def product(layer: Layer, makes: int, result: ShapeDtypeStruct, factors: dict[int, Array]) -> Array:
    layer = layer.for_tangent() if makes == X else layer
    operands = [factors[role] for role in _factors(makes)]
    if layer.name == "multiply":
        has_batch = [makes == Y and x.ndim > 0 and len(x) == result.shape[0] for x in operands]
    else:
        has_batch = [W not in (role, makes) for role in _factors(makes)]
    made: list[Array] = _product(
        *operands, has_batch=has_batch, layer=layer, makes=makes, results=(result,)
    )
    return made[0]


def _lower_product(
    gpu: int | None, a: Array, b: Array, layer: Layer, makes: int, results: Types
) -> Any:
    if makes == Y:
        return Call.of(layer.name, a, b, **layer.keywords).emit(gpu)
    if a.dtype != b.dtype and a.dtype.itemsize > 1 and b.dtype.itemsize == 2:
        # A 16-bit type would round the image's integers, or overflow.
        (dw,) = _lower_product(gpu, a, widened(b), layer.but(algorithm=None), makes, results)
        return [dw.astype(b.dtype)]
    # The core conjugates the other factor, and JAX's gradients do not. x may hold integers.
    other, shape = jnp.conj(a).astype(b.dtype), results[0].shape
    x, w = (shape, other) if makes == X else (other, shape)
    needs = "x" if makes == X else "y" if layer.name == "multiply" else "w"
    return Call.of(f"{layer.name}_backward", b, x, w, needs=needs, **layer.keywords).emit(gpu)


def _product_jvp(operands: Any, tangents: Any, layer: Layer, makes: int, results: Types) -> Any:
    factors = dict(zip(_factors(makes), operands, strict=True))
    terms = [
        product(layer.for_tangent() if role == X else layer, makes, results[0], factors | {role: t})
        for role, t in zip(factors, tangents, strict=True)
        if not is_zero(t)
    ]
    y = product(layer, makes, results[0], factors)
    return [y], [reduce(jnp.add, terms) if terms else no_tangent(y)]


def _transpose_product(cotangent: Array, *operands: Any, layer: Layer, makes: int, **_: Any) -> Any:
    factors = dict(zip(_factors(makes), operands, strict=True))
    return [
        product(layer, role, types_of(x.aval)[0], factors | {makes: cotangent})
        if ad.is_undefined_primal(x)
        else None
        for role, x in factors.items()
    ]


def _batch_product(operands: Any, dims: Dims, layer: Layer, makes: int, results: Types) -> Any:
    size, (one,) = mapped_size(operands, dims), results
    factors = dict(zip(_factors(makes), zip(operands, dims, strict=True), strict=True))
    if size == 0:
        return [jnp.zeros_like(operands[0], one.dtype, (0, *one.shape))]
    if layer.name == "multiply":  # which broadcasts x and w, but needs all of y
        arrays = {
            role: batching.bdim_at_front(x, dim, size if role == Y else 1)
            for role, (x, dim) in factors.items()
        }
        return [product(layer, makes, ShapeDtypeStruct((size, *one.shape), one.dtype), arrays)]

    mapped = {makes} | {role for role, (_, dim) in factors.items() if dim is not None}
    folds = _folds(layer, mapped, size)
    if len(mapped) == 3:
        layer = layer.but(groups=size * layer.keywords["groups"])
    arrays = {r: folds[r].apply(x, dim) if r in mapped else x for r, (x, dim) in factors.items()}
    made = product(layer, makes, folds[makes].of_type(one), arrays)
    return [folds[makes].undo(made, one)]


def _folds(layer: Layer, mapped: set[int], size: int) -> dict[int, Fold]:
    """`vmap`'s axis joins the one that just the mapped tensors share: batch, channels or groups."""
    if mapped == {X, Y}:
        return {X: Fold(size), Y: Fold(size)}
    if mapped == {X, W, Y}:
        channels = Fold(size, layer.channel_axis)
        return {X: channels, W: Fold(size), Y: channels}
    (image,), groups = mapped - {W}, layer.keywords["groups"]
    has_first_axis_of_w = image == (X if layer.name == "conv_transpose" else Y)
    return {
        image: Fold(size, layer.channel_axis, groups),
        W: Fold(size, 0, groups) if has_first_axis_of_w else Fold(size, 1),
    }


_product = define("product", _lower_product, _product_jvp, _transpose_product, _batch_product)


# ---- A convolution with its epilogue. Derivatives need the values between the steps. ----
# The operands are x, w, and those of scale, bias and residual that `extras` names.


def _has_batch(extras: tuple[str, ...]) -> list[bool]:
    return [name in ("x", "residual") for name in ("x", "w", *extras)]


def fused(*operands: Array, extras: tuple[str, ...], **parameters: Any) -> Any:
    return _fused(*operands, has_batch=_has_batch(extras), extras=extras, **parameters)


def _unfused(
    x: Array, w: Array, *others: Array, layer: Layer, extras: tuple[str, ...], activation: Any,
    results: Types,
) -> list[Array]:  # fmt: skip
    (sums,), factors = results, {X: x, W: w}
    if "scale" in extras and w.dtype == jnp.float16:
        # The sums may be beyond float16 until they are scaled.
        layer, sums = layer.but(algorithm=None), sums.update(dtype=jnp.float32)
        if x.dtype.itemsize == 1 or x.dtype == w.dtype:  # which TF32 holds exactly
            layer = layer.but(precision="tf32")
        factors = {role: factor.astype(jnp.float32) for role, factor in factors.items()}
    y = widened(product(layer, Y, sums, factors))
    per_channel = [-1 if axis == layer.channel_axis % y.ndim else 1 for axis in range(y.ndim)]
    for name, other in zip(extras, others, strict=True):
        other = other.astype(y.dtype).reshape(y.shape if name == "residual" else per_channel)
        y = y * other if name == "scale" else y + other
    return [activated(y, activation).astype(w.dtype)]


def _unfused_in(chosen: Sequence[bool], operands: Sequence[Any], parameters: Any) -> Rule:
    """`_unfused` as a function of the chosen operands alone."""
    return lambda *values: _unfused(*replaced(operands, chosen, values), **parameters)


def _lower_fused(
    gpu: int | None, x: Array, w: Array, *others: Array, layer: Layer, extras: tuple[str, ...],
    activation: Any, results: Types,
) -> Any:  # fmt: skip
    named = dict(zip(extras, others, strict=True))
    return Call.of(layer.name, x, w, **named, activation=activation, **layer.keywords).emit(gpu)


def _fused_jvp(operands: Any, tangents: Any, **parameters: Any) -> Any:
    moving = [not is_zero(t) for t in tangents]
    function = _unfused_in(moving, operands, parameters)
    return jax.jvp(function, [*compress(operands, moving)], [*compress(tangents, moving)])


def _transpose_fused(cotangent: Array, *operands: Any, **parameters: Any) -> Any:
    linear = [*map(ad.is_undefined_primal, operands)]
    function = _unfused_in(linear, operands, parameters)
    types = [x.aval for x in compress(operands, linear)]
    found = jax.linear_transpose(function, *types)([cotangent])
    return replaced([None] * len(operands), linear, found)


def _batch_fused(operands: Any, dims: Dims, **parameters: Any) -> Any:
    has_batch = _has_batch(parameters["extras"])
    shared_dims = [dim for dim, has in zip(dims, has_batch, strict=True) if not has]
    if dims[0] is None or any(dim is not None for dim in shared_dims):
        return jax.vmap(partial(_unfused, **parameters), tuple(dims))(*operands)

    def bind(*images: Array, **parameters: Any) -> Any:
        return fused(*replaced(operands, has_batch, images), **parameters)

    images, image_dims = [*compress(operands, has_batch)], [*compress(dims, has_batch)]
    return as_larger_batch(bind, images, image_dims, **parameters)


_fused = define("fused", _lower_fused, _fused_jvp, _transpose_fused, _batch_fused)


# ---- Average pooling and patches, which are linear: the transpose of each is its adjoint ----


def _lower_window(gpu: int | None, x: Array, layer: Layer, is_adjoint: bool, results: Types) -> Any:
    shape = results[0].shape
    if not is_adjoint:
        return Call.of(layer.name, x, **layer.keywords).emit(gpu)
    if layer.name == "avg_pool":
        return Call.of("avg_pool_backward", x, shape, **layer.keywords).emit(gpu)
    size = shape[2:] if layer.channel_axis == 1 else shape[1:-1]
    return Call.of("col2im", x, size, **layer.keywords).emit(gpu)


def _window_jvp(operands: Any, tangents: Any, layer: Layer, **others: Any) -> Any:
    y = window(*operands, layer=layer, **others)
    return y, window(*tangents, layer=layer.for_tangent(), **others)


def _transpose_window(cotangent: Array, x: Any, layer: Layer, is_adjoint: bool, **_: Any) -> Any:
    layer = layer.for_tangent()
    return window(cotangent, layer=layer, is_adjoint=not is_adjoint, results=types_of(x.aval))


window = define("window", _lower_window, _window_jvp, _transpose_window)


# ---- Max pooling. Its results are the maxima and perhaps their indices. ----
# Its derivative picks a tangent's elements at x's maxima, which it finds again rather than keep.


def _lower_max_pool(gpu: int | None, x: Array, layer: Layer, results: Types) -> Any:
    call = Call.of("max_pool", x, return_indices=len(results) == 2, **layer.keywords)
    with jax.enable_x64(True):  # for the core's indices
        return [y.astype(r.dtype) for y, r in zip(call.emit(gpu), results, strict=True)]


def _max_pool_jvp(operands: Any, tangents: Any, layer: Layer, results: Types) -> Any:
    made = max_pool(*operands, layer=layer, results=results)
    picked = _pick(*tangents, *operands, layer=layer, is_adjoint=False, results=results[:1])
    return made, [*picked, *map(no_tangent, made[1:])]


def _lower_pick(
    gpu: int | None, values: Array, x: Array, layer: Layer, is_adjoint: bool, results: Types
) -> Any:
    if is_adjoint:
        return Call.of("max_pool_backward", values, x, **layer.keywords).emit(gpu)

    def flattened(image: Array) -> Array:
        image = jnp.moveaxis(image, layer.channel_axis, 1)
        return image.reshape(*image.shape[:2], math.prod(image.shape[2:]))

    with jax.enable_x64(True):
        _, indices = Call.of("max_pool", x, return_indices=True, **layer.keywords).emit(gpu)
        # An index of -1, where padding_value won, picks zero.
        picked = jnp.take_along_axis(flattened(values), flattened(indices), 2, mode="clip")
        picked = jnp.where(flattened(indices) < 0, 0, picked)
        return [jnp.moveaxis(picked, 1, layer.channel_axis).reshape(indices.shape)]


def _pick_jvp(operands: Any, tangents: Any, **parameters: Any) -> Any:
    (y,), tangent, x = _pick(*operands, **parameters), tangents[0], operands[1]
    return [y], [no_tangent(y)] if is_zero(tangent) else _pick(tangent, x, **parameters)


def _transpose_pick(
    cotangent: Array, values: Any, x: Array, layer: Layer, is_adjoint: bool, **_: Any
) -> Any:
    results = types_of(values.aval)
    return [*_pick(cotangent, x, layer=layer, is_adjoint=not is_adjoint, results=results), None]


max_pool = define("max_pool", _lower_max_pool, _max_pool_jvp)
_pick = define("pick", _lower_pick, _pick_jvp, _transpose_pick)
