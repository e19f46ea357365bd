"""The JAX primitives of the norms.

`_norm` gives the result and the statistics: the mean, unless it is an RMS norm, and rstd.
`_project` applies the Jacobian of ``(x - mean) * rstd``. That is symmetric, so the core's gradient
of x serves both modes. XLA differentiates the weight, bias, residual and activation.

Axis 0 of x holds independent samples, except in a batch norm.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
    widened,
)


class _Sets:
    """How a norm deals the elements of an array of some shape into sets."""

    def __init__(self, layer: Layer, shape: tuple[int, ...]) -> None:
        self.shape = self._split = shape  # the second has an axis for the groups
        rank = len(shape)
        if "axis" in layer.keywords:
            self.axes = weighted = [a % rank for a in np.ravel(layer.keywords["axis"]).tolist()]
        else:
            weighted = [channel := layer.channel_axis % rank]
            if groups := layer.keywords.get("groups"):
                inside = shape[channel] // groups
                self._split = *shape[:channel], groups, inside, *shape[channel + 1 :]
            first = 0 if layer.name == "batch_norm" else 1
            self.axes = [a for a in range(first, len(self._split)) if a != channel]
        self._of_weight = [n if a in weighted else 1 for a, n in enumerate(shape)]
        self._of_statistic = [1 if a in self.axes else n for a, n in enumerate(self._split)]

    def mean(self, x: Array, statistic: Array) -> Array:
        """Each set's, shaped like `statistic`."""
        return x.reshape(self._split).mean(self.axes).reshape(statistic.shape)

    def spread(self, statistic: Array) -> Array:
        """For each element, its set's."""
        whole = jnp.broadcast_to(statistic.reshape(self._of_statistic), self._split)
        return whole.reshape(self.shape)

    def standardized(self, x: Array, *statistics: Array) -> Array:
        *mean, rstd = map(self.spread, statistics)
        return (widened(x) - mean[0] if mean else widened(x)) * rstd

    def finished(self, z: Array, extras: dict[str, Array], activation: Any) -> Array:
        """The result in the wide type, from the standardized x."""
        for name, other in extras.items():
            other = widened(other).reshape(self.shape if name == "residual" else self._of_weight)
            z = z * other if name == "weight" else z + other
        return activated(z, activation)


def normalize(layer: Layer, x: Array, extras: dict[str, Array], activation: Any) -> Any:
    """Gives ``(y, mean, rstd)``. `extras` are in the order of the function's arguments."""
    results = _call(layer, x, extras, activation).results()
    sets = _Sets(layer, x.shape)
    if not layer.keywords.get("training", True):  # element-wise, so XLA can fuse it
        mean, variance = (widened(extras.pop(name)) for name in ("running_mean", "running_var"))
        rstd = jax.lax.rsqrt(variance + layer.keywords["eps"])
        y = sets.finished(sets.standardized(x, mean, rstd), extras, activation)
        return y.astype(x.dtype), mean, rstd
    if "axis" in layer.keywords and 0 in sets.axes:  # which makes all of x one sample
        sample = {name: v[None] if name == "residual" else v for name, v in extras.items()}
        layer = layer.but(axis=tuple(a + 1 for a in sets.axes))
        return jax.tree.map(lambda v: v[0], normalize(layer, x[None], sample, activation))
    y, *statistics = _bind_norm(
        x, *extras.values(),
        layer=layer, extras=tuple(extras), activation=activation, results=results,
    )  # fmt: skip
    return y, _mean_of(statistics), statistics[-1]


def moved(
    layer: Layer, x: Array, mean: Array, rstd: Array, running: dict[str, Array], momentum: float
) -> dict[str, Array]:
    """The running statistics after this batch. A channel keeps both unless both stay finite."""
    Call.of(layer.name, x, **running, training=False, **layer.keywords).results()
    if not x.size:
        return {}
    count = x.size // mean.size
    variance = jnp.maximum(rstd**-2 - layer.keywords["eps"], 0) * (count / (count - 1))
    latest = jax.lax.stop_gradient({"running_mean": mean, "running_var": variance})
    new = {
        name: ((1 - momentum) * widened(old) + momentum * latest[name]).astype(old.dtype)
        for name, old in running.items()
    }
    is_finite = jnp.isfinite(new["running_mean"]) & jnp.isfinite(new["running_var"])
    return {name: jnp.where(is_finite, new[name], old) for name, old in running.items()}


def _mean_of(statistics: Sequence[Array]) -> Array | None:
    return statistics[0] if len(statistics) == 2 else None


def _as_more_channels(
    bind: Rule, operands: Any, dims: Dims, layer: Layer, results: Types, **others: Any
) -> Any:
    """The `vmap` rule of a batch norm, all of whose operands and results have a channel axis."""
    size = mapped_size(operands, dims)

    def fold(rank: int) -> Fold:
        return Fold(size, layer.channel_axis if rank > 1 else 0)

    pairs = zip(operands, dims, strict=True)
    folded = [fold(x.ndim - (dim is not None)).apply(x, dim) for x, dim in pairs]
    types = tuple(fold(one.ndim).of_type(one) for one in results)
    made = bind(*folded, layer=layer, results=types, **others)
    return [fold(one.ndim).undo(y, one) for y, one in zip(made, results, strict=True)]


# ---- The norm. Its operands are x, and the weight, bias and residual if in `extras`. ----


def _call(layer: Layer, x: Array, extras: dict[str, Array], activation: Any) -> Call:
    keywords = layer.keywords | extras
    return Call.of(layer.name, x, activation=activation, return_stats=True, **keywords)


def _has_batch(layer: Layer, extras: tuple[str, ...]) -> list[bool]:
    return [layer.name != "batch_norm" and name in ("x", "residual") for name in ("x", *extras)]


def _bind_norm(*operands: Array, layer: Layer, extras: tuple[str, ...], **others: Any) -> Any:
    has_batch = _has_batch(layer, extras)
    return _norm(*operands, has_batch=has_batch, layer=layer, extras=extras, **others)


def _lower_norm(
    gpu: int | None, x: Array, *others: Array, layer: Layer, extras: tuple[str, ...],
    activation: Any, results: Types,
) -> Any:  # fmt: skip
    return _call(layer, x, dict(zip(extras, others, strict=True)), activation).emit(gpu)


def _norm_jvp(
    operands: Any, tangents: Any, layer: Layer, extras: tuple[str, ...], activation: Any,
    results: Types,
) -> Any:  # fmt: skip
    made = _bind_norm(*operands, layer=layer, extras=extras, activation=activation, results=results)
    (x, *others), (dx, *d_others), statistics = operands, tangents, made[1:]
    sets, rstd = _Sets(layer, x.shape), made[-1]
    z = sets.standardized(x, *statistics)
    if is_zero(dx):
        dz, d_statistics = dx, [*map(no_tangent, statistics)]
    else:
        dz = widened(_bind_project(dx, x, *statistics, layer=layer, results=results[:1])[0])
        d_mean = [sets.mean(widened(dx), mean) for mean in statistics[:-1]]
        d_statistics = [*d_mean, -(rstd**2) * sets.mean(z * widened(dx), rstd)]

    def finished(z: Array, *others: Array) -> Array:
        return sets.finished(z, dict(zip(extras, others, strict=True)), activation).astype(x.dtype)

    return made, [_tangent(finished, [z, *others], [dz, *d_others]), *d_statistics]


def _tangent(function: Rule, operands: Sequence[Array], tangents: Sequence[Any]) -> Any:
    """That of a function of XLA's operations, with no work for the tangents that are zero."""
    moving = [not is_zero(t) for t in tangents]
    return jax.jvp(
        lambda *values: function(*replaced(operands, moving, values)),
        [*compress(operands, moving)],
        [*compress(tangents, moving)],
    )[1]


def _vmap_norm(
    operands: Any, dims: Dims, layer: Layer, extras: tuple[str, ...], activation: Any,
    results: Types,
) -> Any:  # fmt: skip
    bind = partial(_bind_norm, extras=extras, activation=activation)
    if layer.name == "batch_norm":
        return _as_more_channels(bind, operands, dims, layer, results)
    has_batch = _has_batch(layer, extras)
    if all(has or dim is None for has, dim in zip(has_batch, dims, strict=True)):
        return as_larger_batch(
            lambda *images, **rest: bind(*replaced(operands, has_batch, images), **rest),
            [*compress(operands, has_batch)], [*compress(dims, has_batch)], results, layer=layer,
        )  # fmt: skip

    def with_own_weights(x: Array, *others: Array) -> list[Array]:
        _, *statistics = _bind_norm(x, layer=layer, extras=(), activation=None, results=results)
        sets, named = _Sets(layer, x.shape), dict(zip(extras, others, strict=True))
        y = sets.finished(sets.standardized(x, *statistics), named, activation)
        return [y.astype(x.dtype), *statistics]

    return jax.vmap(with_own_weights, tuple(dims))(*operands)


_norm = define("norm", _lower_norm, _norm_jvp, batch=_vmap_norm)


# ---- The Jacobian's product. Its operands are a vector t, x and the statistics. ----


def _bind_project(*operands: Array, layer: Layer, results: Types) -> Any:
    has_batch = [layer.name != "batch_norm"] * len(operands)
    return _project(*operands, has_batch=has_batch, layer=layer, results=results)


def _lower_project(
    gpu: int | None, t: Array, x: Array, *statistics: Array, layer: Layer, results: Types
) -> Any:
    keywords = {name: value for name, value in layer.settings if name != "eps"}
    operands = t, x, _mean_of(statistics), statistics[-1]
    return Call.of(f"{layer.name}_backward", *operands, needs="x", **keywords).emit(gpu)


def _project_jvp(operands: Any, tangents: Any, layer: Layer, results: Types) -> Any:
    def projected(t: Array, x: Array, *statistics: Array) -> Array:
        sets, t, rstd = _Sets(layer, x.shape), widened(t), statistics[-1]
        z = sets.standardized(x, *statistics)
        along = z * sets.spread(sets.mean(z * t, rstd))
        if len(statistics) == 2:
            along += sets.spread(sets.mean(t, rstd))
        return (sets.spread(rstd) * (t - along)).astype(x.dtype)

    made = _bind_project(*operands, layer=layer, results=results)
    return made, [_tangent(projected, operands, tangents)]


def _transpose_project(cotangent: Array, _: Any, *others: Array, **parameters: Any) -> Any:
    return [*_bind_project(cotangent, *others, **parameters), *[None] * len(others)]


def _vmap_project(operands: Any, dims: Dims, layer: Layer, results: Types) -> Any:
    rule: Rule = _as_more_channels if layer.name == "batch_norm" else as_larger_batch
    return rule(_bind_project, operands, dims, layer=layer, results=results)


_project = define("project", _lower_project, _project_jvp, _transpose_project, _vmap_project)
