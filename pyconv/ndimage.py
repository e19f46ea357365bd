"""The filters of `scipy.ndimage`, with its names, signatures and results, for any kind of array.

A result has the input's shape, kind and device, and by default its type. These options are shared:

- `output`: an array to fill, which may be the input itself, or the result's type.
- `mode`: how the input goes on past its edges. It is "reflect" (``b a | a b c``), "mirror"
  (``c b | a b c``), "nearest", "wrap", or "constant", which pads with `cval`. Separable filters
  take one for each axis.
- `origin`: shifts the window, towards lower indices if it is positive.
- `axes`: the axes to filter; by default all of them.
"""

import numbers
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import NDArray

from pyconv import _filter
from pyconv._bindings import arrays
from pyconv._bindings.filters import remembered, repeatable
from pyconv._filter import COPY, Filter, Job
from pyconv._ndimage_arguments import (
    Output,
    dense_window,
    filtered_axes,
    image,
    output_for,
    padding_mode,
    padding_value,
    per_axis,
    taps_before,
)
from pyconv._scipy_arguments import (
    MAX_FILTERED_AXES,
    DType,
    Operand,
    check_axis_count,
    on_host,
    weights_type,
)
from pyconv.functional import Array

__all__ = [
    "convolve", "convolve1d", "correlate", "correlate1d", "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "laplace", "maximum_filter",
    "maximum_filter1d", "minimum_filter", "minimum_filter1d", "prewitt", "sobel", "uniform_filter",
    "uniform_filter1d",
]  # fmt: skip

_T = TypeVar("_T")
_PerAxis: TypeAlias = _T | Sequence[_T]
_Axes: TypeAlias = _PerAxis[int] | None
_Box: TypeAlias = Literal["mean", "max", "min"]
_Taps: TypeAlias = tuple[float, ...]  # of one pass, as a correlation

_NO_SIGMA = 1e-15  # an axis with no more is left alone


def _in_turn(filters: Sequence[Filter], x: Operand, y: Output) -> Job:
    array = x.array
    for f in filters[:-1]:
        array = _filter.apply(f, array, y.dtype)
    return y.job(filters[-1] if filters else COPY, array)


@repeatable
def _run(input: Array, output: Any, describe: Callable[..., list[Filter]], *options: Any) -> Job:
    """Applies the filters `describe(rank, the input's type, the result's type, *options)`."""
    x = image(input)
    y = output_for(x, output, x.dtype.kind == "c")
    return _in_turn(describe(len(x.shape), x.dtype, y.dtype, *options), x, y)


# Dense kernels.


def correlate(
    input: Array, weights: Array, output: Any = None, mode: str = "reflect", cval: complex = 0.0,
    origin: _PerAxis[int] = 0, *, axes: _Axes = None,
) -> Array:  # fmt: skip
    """Correlates with `weights`, conjugated. A zero weight is no term, so it hides a NaN."""
    return _dense(input, weights, output, mode, cval, origin, axes, False)


def convolve(
    input: Array, weights: Array, output: Any = None, mode: str = "reflect", cval: complex = 0.0,
    origin: _PerAxis[int] = 0, *, axes: _Axes = None,
) -> Array:  # fmt: skip
    """Convolves with `weights`. A zero weight is no term, so it hides a NaN."""
    return _dense(input, weights, output, mode, cval, origin, axes, True)


def correlate1d(
    input: Array, weights: Array, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """Correlates each line along `axis` with the 1-D `weights`, conjugated."""
    return _along_axis(input, weights, axis, output, mode, cval, origin, False)


def convolve1d(
    input: Array, weights: Array, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """Convolves each line along `axis` with the 1-D `weights`."""
    return _along_axis(input, weights, axis, output, mode, cval, origin, True)


def laplace(
    input: Array, output: Any = None, mode: _PerAxis[str] = "reflect", cval: complex = 0.0, *,
    axes: _Axes = None,
) -> Array:  # fmt: skip
    """The sum of the second differences, ``[1, -2, 1]``, along each axis."""
    return _run(input, output, _laplace, mode, cval, axes)


@remembered
def _laplace(
    rank: int, x: DType, y: DType, mode: _PerAxis[str], cval: complex, axes: _Axes
) -> list[Filter]:
    axes = filtered_axes(axes, rank)
    if not axes:
        return []
    check_axis_count(axes)
    modes = tuple(map(padding_mode, per_axis("mode", mode, len(axes))))
    offsets = np.indices([3 if axis in axes else 1 for axis in range(rank)])[list(axes)] - 1
    distance = np.abs(offsets).sum(0)
    cross = (distance == 1) - 2.0 * len(axes) * (distance == 0)
    cval = padding_value(cval, x, modes)
    cross = cross.astype(weights_type([cross], x, y, cval))
    sizes, before = (3,) * len(axes), (1,) * len(axes)
    return [Filter("correlate", axes, sizes, before, modes, cross, cval, skip_zeros=True)]


def _is_ready_on_gpu(weights: Array, x: Operand) -> bool:
    """Such a kernel is used where it is: to fetch it would mean waiting for the GPU."""
    if type(weights) is not type(x.array) or type(weights) is np.ndarray or arrays.is_dask(weights):
        return False
    _, dtype, is_on_gpu = arrays.describe_array(weights)
    return is_on_gpu and dtype == x.dtype and dtype.char in "fdFD"


def _host_kernel(weights: Array, x: Operand, cval: complex) -> tuple[NDArray[Any], bool]:
    """Also returns whether the result is complex."""
    kernel = on_host(weights)
    is_complex = kernel.dtype.kind == "c"
    if is_complex and x.dtype.kind != "c" and np.iscomplexobj(cval):
        raise ValueError(f"cval is {cval}; it can be complex only if the input is")
    return kernel, is_complex or x.dtype.kind == "c"


@repeatable
def _dense(
    input: Array, weights: Array, output: Any, mode: str, cval: complex, origin: _PerAxis[int],
    axes: _Axes, flip: bool,
) -> Job:  # fmt: skip
    x = image(input)
    options = len(x.shape), x.dtype, mode, cval, origin, axes, flip
    if axes is None and _is_ready_on_gpu(weights, x):
        y = output_for(x, output, x.dtype.kind == "c", may_promote=True)
        f = _window("weights", tuple(weights.shape), *options)[1]
        return y.job(f, x.array, weights)
    kernel, is_complex = _host_kernel(weights, x, cval)
    y = output_for(x, output, is_complex, may_promote=True)
    return y.job(_correlation(kernel, y.dtype, True, *options), x.array)


@repeatable
def _along_axis(
    input: Array, weights: Array, axis: int, output: Any, mode: str, cval: complex, origin: int,
    flip: bool,
) -> Job:  # fmt: skip
    x = image(input)
    taps, is_complex = _host_kernel(weights, x, cval)
    y = output_for(x, output, is_complex, may_promote=True)
    if taps.ndim != 1 or taps.size == 0:
        raise RuntimeError(f"weights has shape {taps.shape}; it must be 1-D, and not empty")
    rank = len(x.shape)
    axis = normalize_axis_index(axis, rank)
    f = _correlation(taps, y.dtype, False, rank, x.dtype, mode, cval, (origin,), axis, flip)
    return y.job(f, x.array)


@remembered
def _window(
    name: str, shape: tuple[int, ...], rank: int, x: DType, mode: str, cval: complex,
    origin: _PerAxis[int], axes: _Axes, flip: bool,
) -> tuple[list[int], Filter]:  # fmt: skip
    """A dense kernel's shape with an axis for each of x's, and its correlation without weights."""
    sizes, origins = dense_window(name, shape, origin, axes, rank)
    before = [taps_before(size, origin, flip) for size, origin in zip(sizes, origins, strict=True)]
    axes = tuple(axis for axis, size in enumerate(sizes) if size > 1)
    check_axis_count(axes)
    modes = (padding_mode(mode),) * len(axes)
    return sizes, Filter(
        "correlate", axes, tuple(sizes[i] for i in axes), tuple(before[i] for i in axes), modes,
        None, padding_value(cval, x, modes), flip=flip, conjugate=not flip, skip_zeros=True,
    )  # fmt: skip


@remembered
def _correlation(
    kernel: NDArray[Any], y: DType, skip_zeros: bool, rank: int, x: DType, *options: Any
) -> Filter:
    """`options` are the rest of `_window`'s."""
    kernel = kernel.astype(np.complex128 if kernel.dtype.kind == "c" else np.float64, order="C")
    shape, f = _window("weights", kernel.shape, rank, x, *options)
    kernel = kernel.astype(weights_type([kernel], x, y, f.padding_value), copy=False)
    return replace(f, weights=kernel.reshape(shape), skip_zeros=skip_zeros)


# Separable kernels.


def gaussian_filter(
    input: Array, sigma: _PerAxis[float], order: _PerAxis[int] = 0, output: Any = None,
    mode: _PerAxis[str] = "reflect", cval: complex = 0.0, truncate: float = 4.0, *,
    radius: _PerAxis[int | None] = None, axes: _Axes = None,
) -> Array:  # fmt: skip
    """Convolves with a Gaussian, or with its derivative of this `order` along each axis.

    The kernel reaches `radius` elements each way, by default `truncate` standard deviations. An
    axis whose `sigma` is 0 is left alone.
    """
    return _run(input, output, _blur, sigma, order, mode, cval, truncate, radius, axes)


@remembered
def _blur(
    rank: int, x: DType, y: DType, sigma: Any, order: Any, mode: _PerAxis[str], cval: complex,
    truncate: float, radius: Any, axes: _Axes,
) -> list[Filter]:  # fmt: skip
    axes = filtered_axes(axes, rank)
    passes = _gaussian_passes(axes, sigma, order, truncate, radius=radius)
    modes = dict(zip(axes, per_axis("mode", mode, len(axes)), strict=True))
    return _separable(x, passes, y, [modes[axis] for axis in passes], cval)


def gaussian_filter1d(
    input: Array, sigma: float, axis: int = -1, order: int = 0, output: Any = None,
    mode: str = "reflect", cval: complex = 0.0, truncate: float = 4.0, *, radius: int | None = None,
) -> Array:  # fmt: skip
    """`gaussian_filter` along one axis. `sigma` cannot be 0."""
    taps = _gaussian_line(sigma, order, truncate, radius)
    return _along_axis(input, taps, axis, output, mode, cval, 0, False)


@remembered
def _gaussian_line(*options: Any) -> NDArray[Any]:
    return np.array(_gaussian(*options))


def gaussian_laplace(
    input: Array, sigma: _PerAxis[float], output: Any = None, mode: _PerAxis[str] = "reflect",
    cval: complex = 0.0, *, axes: _Axes = None, **kwargs: Any,
) -> Array:  # fmt: skip
    """The sum of the Gaussian second derivatives. `kwargs` are `truncate` and `radius`."""
    return _gaussian_derivatives(input, output, sigma, 2, mode, cval, axes, kwargs)


def gaussian_gradient_magnitude(
    input: Array, sigma: _PerAxis[float], output: Any = None, mode: _PerAxis[str] = "reflect",
    cval: complex = 0.0, *, axes: _Axes = None, **kwargs: Any,
) -> Array:  # fmt: skip
    """The 2-norm of the Gaussian first derivatives. `kwargs` are `truncate` and `radius`.

    As in SciPy, `axes` picks the derivatives, while `sigma` is for all the input's axes.
    """
    return _gaussian_derivatives(input, output, sigma, 1, mode, cval, axes, kwargs)


def sobel(
    input: Array, axis: int = -1, output: Any = None, mode: _PerAxis[str] = "reflect",
    cval: complex = 0.0,
) -> Array:  # fmt: skip
    """Correlates with ``[-1, 0, 1]`` along `axis`, and with ``[1, 2, 1]`` along all the others."""
    return _edges(input, axis, (1.0, 2.0, 1.0), output, mode, cval)


def prewitt(
    input: Array, axis: int = -1, output: Any = None, mode: _PerAxis[str] = "reflect",
    cval: complex = 0.0,
) -> Array:  # fmt: skip
    """Correlates with ``[-1, 0, 1]`` along `axis`, and with ``[1, 1, 1]`` along all the others."""
    return _edges(input, axis, (1.0, 1.0, 1.0), output, mode, cval)


@repeatable
def _edges(
    input: Array, axis: int, smoothing: _Taps, output: Any, mode: _PerAxis[str], cval: complex
) -> Job:
    x = image(input)
    axis = normalize_axis_index(axis, len(x.shape))
    y = output_for(x, output, x.dtype.kind == "c")
    if y.dtype.kind == "b":  # as in SciPy, the sums are bytes, so that rises and falls cancel
        sums = _edges(input, axis, smoothing, np.uint8, mode, cval)
        return y.job(COPY, sums)
    return _in_turn(_difference(len(x.shape), x.dtype, y.dtype, axis, smoothing, mode, cval), x, y)


@remembered
def _difference(
    rank: int, x: DType, y: DType, axis: int, smoothing: _Taps, mode: _PerAxis[str], cval: complex
) -> list[Filter]:
    passes = {axis: (-1.0, 0.0, 1.0)} | {i: smoothing for i in range(rank) if i != axis}
    modes = per_axis("mode", mode, rank)
    return _separable(x, passes, y, [modes[i] for i in passes], cval)


def _gaussian(sigma: float, order: int, truncate: float, radius: Any) -> _Taps:
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"the radius is {radius}; it must be an integer, and at least 0")
    if order < 0:
        raise ValueError(f"order is {order}; it must be at least 0")
    sigma, order, radius = float(sigma), operator.index(order), int(radius)
    offsets = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / sigma**2 * offsets**2)
    lower, taps = 0, bell / bell.sum()
    for n in range(order):  # the recurrence of Hermite's polynomials
        lower, taps = taps, (offsets * taps - n * lower) / sigma**2
    return tuple(taps.tolist())


def _gaussian_passes(
    axes: Sequence[int], sigma: Any, order: Any, truncate: float = 4.0, *, radius: Any = None
) -> dict[int, _Taps]:
    count = len(axes)
    sigmas, orders = per_axis("sigma", sigma, count), per_axis("order", order, count)
    options = zip(axes, sigmas, orders, per_axis("radius", radius, count), strict=True)
    return {
        axis: _gaussian(sigma, order, truncate, radius)
        for axis, sigma, order, radius in options
        if sigma > _NO_SIGMA
    }


@repeatable
def _gaussian_derivatives(
    input: Array, output: Any, sigma: Any, order: int, mode: _PerAxis[str], cval: complex,
    axes: _Axes, kwargs: dict[str, Any],
) -> Job:  # fmt: skip
    """Combines a term for each of `axes`. As in SciPy, a mode is for all the passes of one term."""
    x = image(input)
    rank, is_magnitude = len(x.shape), order == 1
    axes = filtered_axes(axes, rank)
    if not is_magnitude:
        sigma = per_axis("sigma", sigma, len(axes))
    if not is_magnitude and len(axes) < rank:
        sigma = [sigma[axes.index(axis)] if axis in axes else 0 for axis in range(rank)]
    y = output_for(x, output, x.dtype.kind == "c")
    if not axes:
        return y.job(COPY, x.array)
    terms = _derivatives(rank, x.dtype, y.dtype, sigma, order, mode, cval, axes, kwargs)
    if isinstance(terms, Filter):
        return y.job(terms, x.array)
    results = (_in_turn(term, x, Output(y.dtype)).run() for term in terms)
    total = reduce(operator.add, (r * r for r in results) if is_magnitude else results)
    return y.job(COPY, _root(total) if is_magnitude else total)


@remembered
def _derivatives(
    rank: int, x: DType, y: DType, sigma: Any, order: int, mode: _PerAxis[str], cval: complex,
    axes: Sequence[int], kwargs: dict[str, Any],
) -> Filter | list[list[Filter]]:  # fmt: skip
    """One filter for the whole sum, if the core can make it; or else those of each term."""
    modes, every, is_magnitude = per_axis("mode", mode, len(axes)), range(rank), order == 1
    terms = [
        _gaussian_passes(every, sigma, [order * (i == axis) for i in every], **kwargs)
        for axis in axes
    ]
    count = len(terms[0])
    has_one_mode = len(set(map(padding_mode, modes))) == 1
    if has_one_mode and 0 < count <= MAX_FILTERED_AXES and not (is_magnitude and x.kind == "c"):
        return _sum_of_terms(x, terms, y, modes[:1] * count, cval, is_magnitude)
    pairs = zip(terms, modes, strict=True)
    return [_separable(x, passes, y, [mode] * count, cval) for passes, mode in pairs]


def _root(array: Array) -> Array:
    """A DeviceArray has no powers, so its roots are taken on the host."""
    if hasattr(array, "__pow__"):
        return array**0.5
    return arrays.to_device(on_host(array) ** 0.5, array.device)


def _separable(
    x: DType, passes: dict[int, _Taps], y: DType, modes: Sequence[str], cval: complex
) -> list[Filter]:
    """Takes the passes in order, in as many calls as they need."""
    if len(passes) <= MAX_FILTERED_AXES:
        return [_sum_of_terms(x, [passes], y, modes, cval)] if passes else []
    *earlier, last = passes.items()
    first = _separable(x, dict(earlier), y, modes[:-1], cval)
    return [*first, _sum_of_terms(y, [dict([last])], y, modes[-1:], cval)]


def _sum_of_terms(
    x: DType, terms: Sequence[dict[int, _Taps]], y: DType, modes: Sequence[str], cval: complex,
    magnitude: bool = False,
) -> Filter:  # fmt: skip
    modes = tuple(map(padding_mode, modes))
    cval = padding_value(cval, x, modes)
    sizes = tuple(map(len, terms[0].values()))
    kernels = [np.array(taps) for term in terms for taps in term.values()]
    weights = np.concatenate(kernels).reshape(len(terms), -1)
    weights = weights.astype(weights_type(kernels, x, y, cval))
    before = tuple(size // 2 for size in sizes)
    axes = tuple(terms[0])
    return Filter("separable", axes, sizes, before, modes, weights, cval, magnitude=magnitude)


# Means, maxima and minima.


def uniform_filter(
    input: Array, size: _PerAxis[int] = 3, output: Any = None, mode: _PerAxis[str] = "reflect",
    cval: complex = 0.0, origin: _PerAxis[int] = 0, *, axes: _Axes = None,
) -> Array:  # fmt: skip
    """The mean over a box of this `size`."""
    return _run_boxes(input, output, "mean", size, mode, cval, origin, axes)


def maximum_filter(
    input: Array, size: _PerAxis[int] | None = None, footprint: Array | None = None,
    output: Any = None, mode: _PerAxis[str] = "reflect", cval: float = 0.0,
    origin: _PerAxis[int] = 0, *, axes: _Axes = None,
) -> Array:  # fmt: skip
    """The maximum over a box of this `size`, or where `footprint` is true. A NaN wins."""
    return _extreme("max", input, size, footprint, output, mode, cval, origin, axes)


def minimum_filter(
    input: Array, size: _PerAxis[int] | None = None, footprint: Array | None = None,
    output: Any = None, mode: _PerAxis[str] = "reflect", cval: float = 0.0,
    origin: _PerAxis[int] = 0, *, axes: _Axes = None,
) -> Array:  # fmt: skip
    """The minimum over a box of this `size`, or where `footprint` is true. A NaN wins."""
    return _extreme("min", input, size, footprint, output, mode, cval, origin, axes)


def uniform_filter1d(
    input: Array, size: int, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: complex = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """The mean of `size` neighbours along `axis`."""
    _check_line(size, axis, mode, origin)
    return _run_boxes(input, output, "mean", size, mode, cval, origin, axis)


def maximum_filter1d(
    input: Array, size: int, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """The maximum of `size` neighbours along `axis`. A NaN wins."""
    _check_line(size, axis, mode, origin)
    return _box_extreme("max", input, size, output, mode, cval, origin, axis)


def minimum_filter1d(
    input: Array, size: int, axis: int = -1, output: Any = None, mode: str = "reflect",
    cval: float = 0.0, origin: int = 0,
) -> Array:  # fmt: skip
    """The minimum of `size` neighbours along `axis`. A NaN wins."""
    _check_line(size, axis, mode, origin)
    return _box_extreme("min", input, size, output, mode, cval, origin, axis)


def _check_line(size: int, axis: int, mode: str, origin: int) -> None:
    """A filter along one axis is stricter than `_boxes`, which passes over any size below 2."""
    if size < 1:
        raise RuntimeError(f"size is {size}; it must be at least 1")
    taps_before(operator.index(size), origin)
    operator.index(axis)
    padding_mode(mode)


def _check_order(x: DType) -> None:
    if x.kind == "c":
        raise TypeError("the input is complex, and complex numbers have no maximum or minimum")


def _box_extreme(
    kind: _Box, input: Array, size: Any, output: Any, mode: _PerAxis[str], cval: complex,
    origin: _PerAxis[int], axes: _Axes,
) -> Array:  # fmt: skip
    if output is not None:
        _check_order(image(input).dtype)  # before any complaint about the output
    return _run_boxes(input, output, kind, size, mode, cval, origin, axes)


@repeatable
def _run_boxes(input: Array, output: Any, *options: Any) -> Job:
    """As `_run`, but SciPy's box filters promote a real `output` type for a complex input."""
    x = image(input)
    y = output_for(x, output, x.dtype.kind == "c", may_promote=True)
    return _in_turn(_boxes(len(x.shape), x.dtype, y.dtype, *options), x, y)


@remembered
def _boxes(
    rank: int, x: DType, y: DType, kind: _Box, size: Any, mode: _PerAxis[str], cval: complex,
    origin: _PerAxis[int], axes: _Axes,
) -> list[Filter]:  # fmt: skip
    if kind != "mean":
        _check_order(x)
    axes = filtered_axes(axes, rank)
    count = len(axes)
    sizes, origins = per_axis("size", size, count), per_axis("origin", origin, count)
    options = zip(axes, sizes, origins, per_axis("mode", mode, count), strict=True)
    passes = [
        (axis, int(size), taps_before(int(size), origin), padding_mode(mode))
        for axis, size, origin, mode in options
        if size > 1
    ]
    filters = []
    for first in range(0, len(passes), MAX_FILTERED_AXES):
        axes, lengths, before, modes = zip(*passes[first : first + MAX_FILTERED_AXES], strict=True)
        value = padding_value(cval, x, modes)
        filters.append(Filter(kind, axes, lengths, before, modes, None, value))
    return filters


def _extreme(
    kind: _Box, input: Array, size: Any, footprint: Array | None, output: Any, mode: Any,
    cval: float, origin: _PerAxis[int], axes: _Axes,
) -> Array:  # fmt: skip
    if footprint is None:
        if size is None:
            raise RuntimeError("there is no footprint; give `size` or `footprint`")
        return _box_extreme(kind, input, size, output, mode, cval, origin, axes)
    if size is not None:
        warnings.warn("ignoring size because footprint is set", stacklevel=3)
    return _extreme_in_footprint(input, footprint, kind, output, mode, cval, origin, axes)


@repeatable
def _extreme_in_footprint(
    input: Array, footprint: Array, kind: _Box, output: Any, mode: Any, cval: float,
    origin: _PerAxis[int], axes: _Axes,
) -> Array | Job:  # fmt: skip
    mask = on_host(footprint).astype(bool)
    if not mask.any():
        raise ValueError("the footprint is all zeros; it needs at least one true element")
    if mask.all():
        return _box_extreme(kind, input, mask.shape, output, mode, cval, origin, axes)
    x = image(input)
    _check_order(x.dtype)
    y = output_for(x, output, is_complex=False)
    shape, f = _window(
        "footprint", mask.shape, len(x.shape), x.dtype, mode, cval, origin, axes, False
    )
    f = replace(f, kind=kind, weights=mask.reshape(shape), conjugate=False)
    return y.job(f, x.array)
