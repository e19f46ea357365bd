"""Polyphase resampling with each of SciPy's ways to extend a signal, in terms of the core's.

Those that the core lacks are sums of its own, so they work on any kind of array that can be added.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyconv import _filter
from pyconv._filter import COPY, Filter, Job
from pyconv._scipy_arguments import (
    COMPLEX64,
    FLOAT32,
    DType,
    Operand,
    along,
    on_host,
    operand,
    promoted,
)
from pyconv.functional import Array

_CORE_MODES = {
    "constant": "zeros", "edge": "replicate", "wrap": "circular", "symmetric": "symmetric",
    "reflect": "reflect",
}  # fmt: skip
# Twice the first extension, less the second.
_ODD_MODES = {"antisymmetric": ("zeros", "symmetric"), "antireflect": ("replicate", "reflect")}
_SLOPED_MODES = ("smooth", "line")
STATISTICS: dict[str, Callable[..., Any]] = {
    "mean": np.mean, "median": np.median, "minimum": np.min, "maximum": np.max,
}  # fmt: skip


def resample(
    x: Operand, taps: NDArray[Any], up: int, down: int, axis: int, delay: int, length: int,
    mode: str, cval: complex = 0,
) -> Job:  # fmt: skip
    """Output o is element ``o * down + delay`` of the upsampled x's convolution with the taps."""
    modes = [*_CORE_MODES, *_ODD_MODES, *_SLOPED_MODES]
    if mode not in modes:
        raise ValueError(f"there is no padding called {mode!r}; use {', '.join(modes)}")
    rank, dtype = len(x.shape), promoted(x.dtype, taps.dtype, FLOAT32)
    axis, before = axis % rank, len(taps) - 1 - delay
    cval = complex(cval) if dtype.kind == "c" else float(cval)  # type: ignore[arg-type]
    cval = cval if mode == "constant" else 0
    if mode not in _CORE_MODES and 0 not in x.shape:
        margin = len(taps) // up + 1
        extended = _oddly_extended if mode in _ODD_MODES else _sloped
        x, before = operand(extended(x, axis, margin, mode, dtype)), before - margin * up
    taps = taps.astype(dtype if taps.dtype.kind == "c" else np.finfo(dtype).dtype, copy=False)
    f = Filter(
        "correlate", (axis,), (len(taps),), (before,), (_CORE_MODES.get(mode, "zeros"),),
        along(axis, rank, taps), cval, (length,), flip=True, up=up, down=down,
    )  # fmt: skip
    return Job(f, able_to_pad_with(cval, x), f.weights, dtype)


def resample_about(
    x: Operand, taps: NDArray[Any], up: int, down: int, axis: int, delay: int, length: int,
    statistic: str,
) -> Array:  # fmt: skip
    """Resamples what is left of each line without its statistic, which it then adds again."""
    takes_numpy_functions = hasattr(x.array, "__array_function__")
    values = x.array if takes_numpy_functions else on_host(x.array)
    level = STATISTICS[statistic](values, axis=axis, keepdims=True)
    dtype = promoted(level.dtype, taps.dtype, FLOAT32)
    level = level.astype(dtype)
    if not takes_numpy_functions:
        level = like(x.array, level, axis % len(x.shape))
    rest = operand(_filter.apply(COPY, x.array, dtype) + level * -1)
    return resample(rest, taps, up, down, axis, delay, length, "constant").run() + level


def able_to_pad_with(value: complex, x: Operand) -> Array:
    """The core pads only a complex array with a complex value."""
    if value.imag == 0 or x.dtype.kind == "c":
        return x.array
    return _filter.apply(COPY, x.array, promoted(x.dtype, COMPLEX64))


def like(model: Array, values: NDArray[Any], axis: int) -> Array:
    """`values` as an array of `model`'s kind. They have its shape, with `axis` cut to 1."""
    f = Filter("correlate", (axis,), (1,), (1,), ("zeros",), values, 1, (1,))  # times the padding
    return _filter.apply(f, model, values.dtype)


def _correlated(
    x: Operand, axis: int, taps: list[float], before: int, length: int, mode: str, dtype: DType
) -> Array:
    weights = along(axis, len(x.shape), np.array(taps, np.finfo(dtype).dtype))
    f = Filter("correlate", (axis,), (len(taps),), (before,), (mode,), weights, 0, (length,))
    return _filter.apply(f, x.array, dtype)


def _oddly_extended(x: Operand, axis: int, margin: int, mode: str, dtype: DType) -> Array:
    """Each round adds at most one mirror image to each end."""
    centre, mirror = _ODD_MODES[mode]
    while margin:
        n = x.shape[axis]
        step = min(margin, n - (mirror == "reflect")) or margin
        x = operand(
            _correlated(x, axis, [2], step, n + 2 * step, centre, dtype)
            + _correlated(x, axis, [-1], step, n + 2 * step, mirror, dtype)
        )
        margin -= step
    return x.array


def _sloped(x: Operand, axis: int, margin: int, mode: str, dtype: DType) -> Array:
    """Each end goes on with its own slope if `mode` is "smooth", or else with that between them."""
    n = x.shape[axis]
    total = _correlated(x, axis, [1], margin, n + 2 * margin, "replicate", dtype)
    positions = np.arange(-margin, n + margin)
    before, after = np.minimum(positions, 0), np.maximum(positions - (n - 1), 0)
    for first, distances in (0, before), (n - 2, after):
        first, run = (first, 1) if mode == "smooth" else (-1, -max(n - 1, 1))
        rise = _correlated(x, axis, [-1, 1], -first, 1, "circular", dtype)
        ramp = along(axis, len(x.shape), distances / run).astype(np.finfo(dtype).dtype)
        outer_product = Filter("correlate", (), (), (), (), ramp, skip_zeros=True)
        total += _filter.apply(outer_product, rise, dtype)
    return total
