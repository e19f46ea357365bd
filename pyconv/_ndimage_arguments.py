"""The options of `pyconv.ndimage`, read as SciPy reads them and refused with its exceptions."""

import numbers
import operator
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyconv._filter import Filter, Job
from pyconv._scipy_arguments import COMPLEX64, DType, Operand, operand, promoted, supported
from pyconv.functional import Array

_MODES = {
    "reflect": "symmetric", "grid-mirror": "symmetric", "mirror": "reflect", "nearest": "replicate",
    "wrap": "circular", "grid-wrap": "circular", "constant": "zeros", "grid-constant": "zeros",
}  # fmt: skip


class Output(NamedTuple):
    dtype: DType
    array: Array | None = None
    is_promoted: bool = False

    def job(self, f: Filter, x: Array, weights: Array | None = None) -> Job:
        """By default the weights are the filter's own."""
        weights = f.weights if weights is None else weights
        return Job(f, x, weights, self.dtype, self.array, not self.is_promoted)


def image(given: Any) -> Operand:
    return operand(given, RuntimeError)


def output_for(x: Operand, given: Any, is_complex: bool, may_promote: bool = False) -> Output:
    """Reads `output`. `may_promote` makes a real type for a complex result only a warning."""
    if given is None:
        return Output(promoted(x.dtype, COMPLEX64) if is_complex else x.dtype)
    if isinstance(given, type | np.dtype | str) or type(given).__name__ == "dtype":
        name = given if isinstance(given, type | np.dtype) else str(given).removeprefix("torch.")
        output = Output(supported(np.dtype(name), RuntimeError))
        may_promote &= not isinstance(given, str)
    else:
        array, shape, dtype = image(given)
        if shape != x.shape:
            raise RuntimeError(f"output has shape {shape}; it must have the input's, {x.shape}")
        output, may_promote = Output(dtype, array), False
    if is_complex and output.dtype.kind != "c":
        if not may_promote:
            raise RuntimeError(f"output must have complex dtype, not {output.dtype}")
        warnings.warn("promoting specified output dtype to complex", stacklevel=4)
        return Output(promoted(output.dtype, COMPLEX64), is_promoted=True)
    return output


def filtered_axes(axes: Any, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    if not isinstance(axes, Iterable | numbers.Number):
        raise ValueError(f"axes is {axes!r}; give an integer, a sequence of integers or None")
    listed: Any = axes if np.iterable(axes) else [axes]
    given = [operator.index(axis) for axis in listed]
    if not all(-rank <= axis < rank for axis in given):
        raise np.exceptions.AxisError(f"an axis of {axes} is out of range for {rank} dimensions")
    found = tuple(axis % rank for axis in given)
    if len(set(found)) < len(found):
        raise ValueError(f"axes must be unique, but they are {axes}")
    return found


def per_axis(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, int | float | str | None) or not np.iterable(value):
        return [value] * count
    values = list(value)
    if len(values) != count:
        raise RuntimeError(
            f"{name}: a sequence argument must have length equal to input rank, or to len(axes): "
            f"{count}, not {len(values)}"
        )
    return values


def padding_mode(mode: Any) -> str:
    """The core's name for one of SciPy's modes."""
    if not isinstance(mode, str) and isinstance(mode, Iterable):
        raise RuntimeError("a sequence of modes is not supported by this filter; give one")
    if mode not in _MODES:
        raise RuntimeError(f"boundary mode {mode!r} is not supported; use {', '.join(_MODES)}")
    return _MODES[mode]


def padding_value(cval: Any, x: DType, modes: Sequence[str]) -> complex:
    if not hasattr(cval, "real") or (
        x.kind != "c" and type(cval) is not float and np.iscomplexobj(cval)
    ):
        raise TypeError(f"cval is {cval!r}; give a number, and a real one if the input is real")
    return complex(cval) if "zeros" in modes else 0


def taps_before(size: int, origin: Any, flip: bool = False) -> int:
    """How many of a window's taps lie before the output's own position."""
    centre = size // 2 + operator.index(origin)
    if not 0 <= centre < size:
        raise ValueError(
            f"invalid origin {origin}: for {size} taps it must be from {-(size // 2)} to "
            f"{(size - 1) // 2}"
        )
    return size - 1 - centre if flip else centre


def dense_window(
    name: str, shape: tuple[int, ...], origin: Any, axes: Any, rank: int
) -> tuple[list[int], list[Any]]:
    """A kernel's size along each of the input's axes, and its origin there.

    As in SciPy, the kernel's axes go to `axes` in rising order, and so do the origins if no axis is
    left out.
    """
    axes = filtered_axes(axes, rank)
    if len(shape) != len(axes):
        raise RuntimeError(f"{name}.ndim ({len(shape)}) must match len(axes) ({len(axes)})")
    if 0 in shape:
        raise RuntimeError(f"{name} has shape {shape}; it needs at least one element")
    origins = per_axis("origin", origin, len(axes))
    if len(axes) == rank:
        return list(shape), origins
    sizes, by_axis = (
        dict(zip(sorted(axes), shape, strict=True)),
        dict(zip(axes, origins, strict=True)),
    )
    return [sizes.get(i, 1) for i in range(rank)], [by_axis.get(i, 0) for i in range(rank)]
