"""What all of pyconv's JAX primitives share. Each has the types of its results as a parameter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from pyconv._jax import sharding

Types: TypeAlias = tuple[ShapeDtypeStruct, ...]
Dims: TypeAlias = Sequence[int | None]  # the axis that `vmap` maps, for each operand
Rule: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class Layer:
    """A pyconv function and its keywords."""

    name: str
    settings: tuple[tuple[str, Any], ...]

    @property
    def keywords(self) -> dict[str, Any]:
        return dict(self.settings)

    @property
    def channel_axis(self) -> int:
        return -1 if self.keywords["channels_last"] else 1

    def but(self, **changes: Any) -> "Layer":
        return Layer(self.name, tuple((self.keywords | changes).items()))

    def for_tangent(self) -> "Layer":
        """The layer for a tangent of the image, whose constant padding is zero."""
        return self if self.keywords.get("padding_value") is None else self.but(padding_value=0)


def define(
    name: str, lower: Rule, jvp: Rule, transpose: Rule | None = None, batch: Rule | None = None
) -> Rule:
    """Returns the function that binds the primitive.

    `lower` is given a GPU's number or None. `batch` returns results with the mapped axis first.
    """
    primitive: Any = Primitive(f"pyconv_{name}")
    primitive.multiple_results = True

    def result_types(first: Any, *_: Any, results: Types, **__: Any) -> list[Any]:
        whole = first.sharding.update(spec=PartitionSpec())
        return [first.update(r.shape, r.dtype, weak_type=False, sharding=whole) for r in results]

    def on_gpu(*operands: Array, **parameters: Any) -> Any:
        gpu = jax.local_devices(backend="cuda")[0].local_hardware_id
        return lower(gpu, *operands, **parameters)

    def transpose_unless_zero(cotangents: Any, *operands: Any, **parameters: Any) -> Any:
        if isinstance(cotangents[0], ad.Zero):
            return [None] * len(operands)
        assert transpose
        return transpose(cotangents[0], *operands, **parameters)

    def bind(*operands: Array, results: Types, has_batch: Any = None, **parameters: Any) -> Any:
        def on_one_device(parts: Sequence[Array], count: int) -> Any:
            types = tuple(sharding.part_of(result, count) for result in results)
            return primitive.bind(*sharding.varying_alike(parts), results=types, **parameters)

        dims = [0 if has else None for has in has_batch or [True] * len(operands)]
        return sharding.by_parts(on_one_device, operands, dims)

    def batch_by_parts(operands: Any, dims: Dims, **parameters: Any) -> Any:
        rule = batch or partial(as_larger_batch, bind)
        made = sharding.by_parts(lambda parts, _: rule(parts, dims, **parameters), operands, dims)
        return made, [0] * len(made)

    primitive.def_impl(partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, mlir.lower_fun(partial(lower, None)), platform="cpu")
    mlir.register_lowering(primitive, mlir.lower_fun(on_gpu), platform="cuda")
    ad.primitive_jvps[primitive] = jvp
    if transpose:
        ad.primitive_transposes[primitive] = transpose_unless_zero
    batching.primitive_batchers[primitive] = batch_by_parts
    return bind


def types_of(*arrays: Any) -> Types:
    return tuple(ShapeDtypeStruct(x.shape, x.dtype) for x in arrays)


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def no_tangent(x: Array) -> Any:
    return ad.Zero(jax.typeof(x).to_tangent_aval())


def mapped_size(operands: Sequence[Array], dims: Dims) -> int:
    return next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)


@dataclass(frozen=True)
class Fold:
    """Makes `vmap`'s axis part of another, inside each of that one's `groups`."""

    size: int
    axis: int = 0
    groups: int = 1

    def _parts(self, shape: Sequence[int]) -> tuple[Sequence[int], int, Sequence[int]]:
        axis = self.axis % len(shape)
        return shape[:axis], shape[axis] // self.groups, shape[axis + 1 :]

    def of_type(self, one: ShapeDtypeStruct) -> ShapeDtypeStruct:
        before, length, after = self._parts(one.shape)
        return ShapeDtypeStruct((*before, self.groups * self.size * length, *after), one.dtype)

    def apply(self, x: Array, dim: int | None) -> Array:
        x = jnp.broadcast_to(x, (self.size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)
        before, length, after = self._parts(x.shape[1:])
        x = x.reshape(self.size, *before, self.groups, length, *after)
        x = jnp.moveaxis(x, 0, len(before) + 1)
        return x.reshape(*before, self.groups * self.size * length, *after)

    def undo(self, x: Array, one: ShapeDtypeStruct) -> Array:
        """With the mapped axis first."""
        before, length, after = self._parts(one.shape)
        x = x.reshape(*before, self.groups, self.size, length, *after)
        return jnp.moveaxis(x, len(before) + 1, 0).reshape(self.size, *one.shape)


def as_larger_batch(bind: Rule, operands: Any, dims: Dims, results: Types, **others: Any) -> Any:
    """The `vmap` rule for a primitive whose operands and results all have a batch axis."""
    fold = Fold(mapped_size(operands, dims))
    made = bind(*map(fold.apply, operands, dims), results=(*map(fold.of_type, results),), **others)
    return [*map(fold.undo, made, results)]


def replaced(operands: Sequence[Any], chosen: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    given = iter(values)
    return [next(given) if c else x for c, x in zip(chosen, operands, strict=True)]


def _with_limit(function: Rule) -> Rule:
    """The function with its limit at minus infinity, where JAX's gives NaN."""
    return lambda z: function(jnp.where(z == -jnp.inf, np.finfo(z.dtype).min, z))


_ACTIVATIONS: dict[str | None, Rule] = {
    None: lambda z: z,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda z, slope: jax.nn.leaky_relu(z, slope) if slope else jax.nn.relu(z),
    "silu": _with_limit(jax.nn.silu),
    "gelu": _with_limit(partial(jax.nn.gelu, approximate=False)),
    "hardswish": _with_limit(lambda z: z * jax.nn.hard_sigmoid(z)),
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
}


def activated(z: Array, activation: Any) -> Array:
    name, *slope = activation if isinstance(activation, tuple) else (activation,)
    y: Array = _ACTIVATIONS[name](z, *slope)
    return y


def widened(x: Array) -> Array:
    return x.astype(jnp.float32 if x.dtype.itemsize == 2 else x.dtype)
