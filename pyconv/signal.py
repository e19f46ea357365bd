"""The convolutions and resampling of `scipy.signal`, with its names, signatures and results.

They take any kind of array, and return that kind. The `mode` of a convolution picks its outputs:
"full" has all that the operands overlap in, "valid" those where one covers the other, and "same"
the middle ones, in the shape of `in1`.

The core picks the algorithm by cost, whichever function or `method` is named. With any of them, a
NaN spoils only the outputs that it is a term of.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyconv import _filter, _resampling
from pyconv._bindings import arrays
from pyconv._bindings.filters import remembered, repeatable
from pyconv._filter import COPY, Filter, Job
from pyconv._scipy_arguments import (
    FLOAT32,
    FLOAT64,
    DType,
    Operand,
    check_axis_count,
    is_whole,
    largest_whole,
    on_host,
    operand,
    promoted,
    weights_type,
)
from pyconv._windows import low_pass
from pyconv.functional import Array

__all__ = [
    "convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve",
    "resample_poly", "upfirdn",
]  # fmt: skip

_BOUNDARIES = {
    "fill": "zeros", "pad": "zeros", "wrap": "circular", "circular": "circular",
    "symm": "symmetric", "symmetric": "symmetric",
}  # fmt: skip

_Shape = tuple[int, ...]
# For each axis that is convolved: the first output's index in the full result, and their number.
_Spans = dict[int, tuple[int, int]]


def convolve(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Convolves two arrays with equally many axes. Integer results are exact, and wrap."""
    return _over_all_axes(in1, in2, mode, method, True)


def correlate(in1: Array, in2: Array, mode: str = "full", method: str = "auto") -> Array:
    """Convolves `in1` with `in2` reversed and conjugated."""
    return _over_all_axes(in1, in2, mode, method, False)


def fftconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """Convolves along `axes`, by default all, and broadcasts along the rest. It returns floats."""
    return _over_some_axes(in1, in2, mode, axes)


@repeatable
def _over_some_axes(in1: Array, in2: Array, mode: str, axes: Any) -> Array | Job:
    a, b = _operands(in1, in2)
    for empty in (a, b):
        if 0 in empty.shape:
            return _filter.apply(COPY, empty.array.reshape(0), promoted(empty.dtype, FLOAT64))
    spans, dtype = _broadcast_spans(a.shape, b.shape, a.dtype, b.dtype, mode, axes)
    return _convolution(a, b, spans, dtype, flip=True)


def oaconvolve(
    in1: Array, in2: Array, mode: str = "full", axes: int | Sequence[int] | None = None
) -> Array:
    """The same as `fftconvolve`, since the core cuts long signals into blocks by itself."""
    return _over_some_axes(in1, in2, mode, axes)


def convolve2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0
) -> Array:
    """Convolves two 2-D arrays. `boundary` extends `in1`: "fill", "wrap" or "symm"."""
    return _in_two_axes(in1, in2, mode, boundary, fillvalue, True)


def correlate2d(
    in1: Array, in2: Array, mode: str = "full", boundary: str = "fill", fillvalue: complex = 0
) -> Array:
    """`convolve2d`, with `in2` reversed and conjugated."""
    return _in_two_axes(in1, in2, mode, boundary, fillvalue, False)


def upfirdn(
    h: Array, x: Array, up: int = 1, down: int = 1, axis: int = -1, mode: str = "constant",
    cval: complex = 0,
) -> Array:  # fmt: skip
    """Puts ``up - 1`` zeros after each sample, convolves with `h`, and keeps each `down`-th result.

    Along `axis`, n samples give ``((n - 1) * up + len(h) - 1) // down + 1``; the rest of the shape
    is kept. `mode` extends x: "constant", with `cval`, "edge", "wrap", "symmetric", "reflect",
    "antisymmetric", "antireflect", "smooth" or "line".
    """
    return _upfirdn(x, h, up, down, axis, mode, cval)


@repeatable
def _upfirdn(x: Array, h: Array, up: int, down: int, axis: int, mode: str, cval: complex) -> Job:
    signal, taps = operand(x), _taps("h", h)
    up, down = int(up), int(down)
    _check_rates(up, down)
    length = ((signal.shape[axis] - 1) * up + len(taps) - 1) // down + 1
    return _resampling.resample(signal, taps, up, down, axis, 0, length, mode.lower(), cval)


def resample_poly(
    x: Array, up: int, down: int, axis: int = 0, window: Any = ("kaiser", 5.0),
    padtype: str = "constant", cval: complex | None = None,
) -> Array:  # fmt: skip
    """Changes the sampling rate by ``up / down``, through a low-pass filter with no delay.

    Along `axis`, n samples give ``ceil(n * up / down)``; the rest of the shape is kept. `window`
    names the window that shapes the filter, or is a list or array of the filter's taps. `padtype`
    is one of `upfirdn`'s modes, or "mean", "median", "minimum" or "maximum".
    """
    return _resample_poly(x, window, up, down, axis, padtype, cval)


@repeatable
def _resample_poly(
    x: Array, window: Any, up: int, down: int, axis: int, padtype: str, cval: complex | None
) -> Array | Job:
    signal = operand(x)
    if up != int(up) or down != int(down):
        raise ValueError(f"up and down are {up} and {down}; they must be integers")
    _check_rates(int(up), int(down))
    if cval is not None and padtype != "constant":
        raise ValueError(f"cval has no effect when padtype is {padtype!r}; leave it out")
    common = math.gcd(int(up), int(down))
    up, down = int(up) // common, int(down) // common
    if up == down:
        return _filter.apply(COPY, signal.array, signal.dtype)
    length = -(-signal.shape[axis] * up // down)
    if isinstance(window, list) or getattr(window, "shape", None):
        taps = _taps("window", window)
        taps = taps.astype(promoted(taps.dtype, FLOAT32)) * up
    else:
        taps = low_pass(max(up, down), window) * up
        if not is_whole(signal.dtype):
            taps = taps.astype(np.finfo(promoted(signal.dtype, FLOAT32)).dtype)
    delay = (len(taps) - 1) // 2
    if padtype in _resampling.STATISTICS:
        return _resampling.resample_about(signal, taps, up, down, axis, delay, length, padtype)
    return _resampling.resample(signal, taps, up, down, axis, delay, length, padtype, cval or 0)


def _taps(name: str, given: Array) -> NDArray[Any]:
    taps: NDArray[Any] = operand(on_host(given)).array
    if taps.ndim != 1 or taps.size == 0:
        raise ValueError(f"{name} has shape {taps.shape}; it must be 1-D, and not empty")
    return taps


def _check_rates(up: int, down: int) -> None:
    if up < 1 or down < 1:
        raise ValueError(f"up and down are {up} and {down}; they must be at least 1")


def _operands(in1: Array, in2: Array) -> tuple[Operand, Operand]:
    a, b = operand(in1), operand(in2)
    if len(a.shape) != len(b.shape):
        raise ValueError(
            f"in1 and in2 should have the same dimensionality, not shapes {a.shape} and {b.shape}"
        )
    return a, b


def _convolved_axes(axes: Any, rank: int) -> Sequence[int]:
    if axes is None:
        return range(rank)
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ValueError(f"axes must be a scalar or iterable of integers, not {axes!r}") from None
    if not given:
        raise ValueError("when provided, axes cannot be empty; leave it out to convolve along all")
    if not all(-rank <= axis < rank for axis in given):
        raise ValueError(f"axes exceeds dimensionality of input: it is {axes}, for {rank} axes")
    if len({axis % rank for axis in given}) < len(given):
        raise ValueError(f"all axes must be unique, but they are {axes}")
    return [axis % rank for axis in given]


def _check_mode(a: _Shape, b: _Shape, mode: str, axes: Sequence[int]) -> None:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode is {mode!r}; acceptable mode flags are 'valid', 'same', or 'full'")
    margins = [a[axis] - b[axis] for axis in axes]
    if mode == "valid" and min(margins, default=0) < 0 < max(margins):
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, but "
            f"in1 and in2 have shapes {a} and {b}"
        )


def _spans(a: _Shape, b: _Shape, mode: str, axes: Sequence[int]) -> _Spans:
    def span(n: int, k: int) -> tuple[int, int]:
        if mode == "valid":
            return min(n, k) - 1, abs(n - k) + 1
        return (0, n + k - 1) if mode == "full" else ((k - 1) // 2, n)

    return {axis: span(a[axis], b[axis]) for axis in axes}


@remembered
def _all_spans(a: _Shape, b: _Shape, mode: str) -> _Spans:
    _check_mode(a, b, mode, range(len(a)))
    return _spans(a, b, mode, range(len(a)))


@remembered
def _broadcast_spans(
    a: _Shape, b: _Shape, a_type: DType, b_type: DType, mode: str, axes: Any
) -> tuple[_Spans, DType]:
    """`fftconvolve`'s, and the type of its result."""
    axes = [i for i in _convolved_axes(axes, len(a)) if 1 not in (a[i], b[i])]
    # Where either has a single element, to broadcast is to convolve.
    single = [i for i, sizes in enumerate(zip(a, b, strict=True)) if 1 in sizes]
    if any(a[i] != b[i] for i in range(len(a)) if i not in (*axes, *single)):
        raise ValueError(f"incompatible shapes for in1 and in2: {a} and {b}")
    _check_mode(a, b, mode, axes)
    floats = [FLOAT64 if is_whole(t) else promoted(t, FLOAT32) for t in (a_type, b_type)]
    dtype = promoted(*floats) if axes else promoted(a_type, b_type)
    return _spans(a, b, mode, sorted(axes + single)), dtype


@repeatable
def _over_all_axes(in1: Array, in2: Array, mode: str, method: str, flip: bool) -> Array | Job:
    a, b = _operands(in1, in2)
    spans = _all_spans(a.shape, b.shape, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"method is {method!r}; use 'auto', 'direct' or 'fft'")
    return _convolution(a, b, spans, promoted(a.dtype, b.dtype), flip)


@repeatable
def _in_two_axes(
    in1: Array, in2: Array, mode: str, boundary: str, fillvalue: Any, flip: bool
) -> Array | Job:
    a, b = operand(in1), operand(in2)
    if not len(a.shape) == len(b.shape) == 2:
        raise ValueError(f"in1 and in2 have shapes {a.shape} and {b.shape}; both must be 2-D")
    spans = _all_spans(a.shape, b.shape, mode)
    if boundary not in _BOUNDARIES:
        raise ValueError(f"boundary is {boundary!r}; use 'fill', 'wrap' or 'symm'")
    dtype, padding = promoted(a.dtype, b.dtype), _BOUNDARIES[boundary]
    fill = _fill(fillvalue, dtype) if padding == "zeros" else 0
    if mode == "same" and not flip:  # SciPy's two correlations differ over an even kernel's middle
        spans = {axis: (b.shape[axis] // 2, a.shape[axis]) for axis in spans}
    if mode != "valid":
        return _convolution(a, b, spans, dtype, flip, padding, fill)
    result = _convolution(a, b, spans, dtype, flip)
    # SciPy swaps the operands here too, but leaves the conjugate on the wrong one.
    is_conjugated = not flip and dtype.kind == "c" and math.prod(b.shape) > math.prod(a.shape)
    return _conjugate(_finished(result)) if is_conjugated else result


def _finished(result: Array | Job) -> Array:
    return result.run() if isinstance(result, Job) else result


def _fill(fillvalue: Any, dtype: DType) -> complex:
    if np.size(fillvalue) != 1:
        raise ValueError("`fillvalue` must be scalar or an array with one element")
    try:
        return complex(np.array(np.asarray(fillvalue).item(), dtype))
    except (OverflowError, TypeError):
        raise ValueError(
            f"could not cast `fillvalue` directly to the output type, {dtype}: it is {fillvalue!r}"
        ) from None


def _convolution(
    a: Operand, b: Operand, spans: _Spans, dtype: DType, flip: bool, padding: str = "zeros",
    fill: complex = 0,
) -> Array | Job:  # fmt: skip
    """Convolves, or without `flip` correlates."""
    if 0 in a.shape or 0 in b.shape:
        raise ValueError(f"in1 and in2 have shapes {a.shape} and {b.shape}; neither can be empty")
    if padding != "zeros" or fill != 0 or not _should_swap(a, b, spans, flip):
        job = _filtered(a, b, spans, dtype, flip, padding, fill)
        if a.shape:
            return job
        result = job.run()
        return result[()] if type(result) is np.ndarray else result
    if flip:
        return _filtered(b, a, spans, dtype, flip)
    mirrored = {
        axis: (a.shape[axis] + b.shape[axis] - 1 - start - length, length)
        for axis, (start, length) in spans.items()
    }
    result = _reversed(_filtered(b, a, mirrored, dtype, flip).run())
    return _conjugate(result) if dtype.kind == "c" else result


def _should_swap(a: Operand, b: Operand, spans: _Spans, flip: bool) -> bool:
    """Whether to filter b, with a as the kernel."""
    if math.prod(b.shape) <= math.prod(a.shape):
        return False
    if type(a.array) is not type(b.array):
        return type(a.array) is np.ndarray  # the result has the kind of what is filtered

    def taps(kernel: Operand, x: Operand) -> int:
        return math.prod(kernel.shape[axis] for axis in spans if x.shape[axis] > 1 or not flip)

    return taps(b, a) >= taps(a, b)


def _filtered(
    x: Operand, kernel: Operand, spans: _Spans, dtype: DType, flip: bool, padding: str = "zeros",
    fill: complex = 0,
) -> Job:  # fmt: skip
    f = _window(x.shape, kernel.shape, spans, flip, padding, fill)
    weights = _weights(x, kernel, dtype, fill)
    return Job(f, _resampling.able_to_pad_with(fill, x), weights, dtype)


@remembered
def _window(
    x: _Shape, kernel: _Shape, spans: _Spans, flip: bool, padding: str, fill: complex
) -> Filter:
    """It has no weights."""

    def broadcasts(axis: int) -> bool:
        n, k = x[axis], kernel[axis]
        spreads_x = n == 1 and flip and padding == "zeros" and fill == 0
        return (k == 1 or spreads_x) and spans[axis] == (0, max(n, k))

    axes = tuple(axis for axis in spans if not broadcasts(axis))
    check_axis_count(axes)
    sizes = tuple(kernel[axis] for axis in axes)
    before = tuple(kernel[axis] - 1 - spans[axis][0] for axis in axes)
    return Filter(
        "correlate", axes, sizes, before, (padding,) * len(axes), None, fill,
        tuple(spans[axis][1] for axis in axes), flip=flip, conjugate=not flip,
    )  # fmt: skip


def _weights(x: Operand, kernel: Operand, dtype: DType, fill: complex) -> Array:
    """Integers stay so only if x's type leaves room for sums that float64 would round."""
    is_usable = type(kernel.array) is type(x.array) and not is_whole(dtype)
    if is_usable or arrays.is_dask(kernel.array):
        return kernel.array
    given = on_host(kernel.array)
    if not is_whole(dtype):
        return given
    weights = given.astype(FLOAT64)
    limit = 2.0**51 / max(float(np.abs(weights).sum()), 1)
    if max(largest_whole(x.dtype), abs(fill), 1) > limit:
        return given.view()  # not the argument itself, as this choice depends on its values
    return weights.astype(weights_type([weights], x.dtype, dtype, fill), copy=False)


def _reversed(array: Array) -> Array:
    """A copy that is reversed on every axis: it reads the mirror image just before the array."""
    if arrays.is_dask(array):  # whose padding would be a single block
        return np.flip(array)
    _, shape, dtype = operand(array)
    axes = tuple(axis for axis, length in enumerate(shape) if length > 1)
    one = np.ones((1,) * len(shape), dtype if is_whole(dtype) else FLOAT32)
    before, modes = tuple(shape[axis] for axis in axes), ("symmetric",) * len(axes)
    f = Filter("correlate", axes, (1,) * len(axes), before, modes, one)
    return _filter.apply(f, array, dtype)


def _conjugate(array: Array) -> Array:
    """The core conjugates only weights, so this is their product with an array of ones."""
    _, shape, dtype = operand(array)
    if hasattr(array, "__array_function__"):
        return np.conjugate(array)
    ones = _resampling.like(array, np.ones((1,) * len(shape), dtype), 0)
    return _filter.apply(Filter("correlate", (), (), (), (), array, conjugate=True), ones, dtype)
