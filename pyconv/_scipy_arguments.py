"""The arrays, types and weights that `pyconv.ndimage` and `pyconv.signal` are given."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyconv._bindings import arrays
from pyconv.functional import Array

DType: TypeAlias = np.dtype[Any]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
COMPLEX64 = np.dtype(np.complex64)
NATIVE_TYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
MAX_FILTERED_AXES = 4


class Operand(NamedTuple):
    array: Array
    shape: tuple[int, ...]
    dtype: DType  # in the machine's byte order


def operand(given: Any, error: type[Exception] = ValueError) -> Operand:
    """Describes an array without reading it, as it may be lazy. Lists become NumPy arrays."""
    if type(given) is np.ndarray and given.dtype in NATIVE_TYPES:
        return Operand(given, given.shape, given.dtype)
    if arrays.is_dask(given):
        shape, dtype, _ = arrays.describe_array(given)  # which refuses unknown sizes
    elif isinstance(getattr(given, "dtype", None), np.dtype) and not isinstance(given, np.generic):
        shape, dtype = tuple(given.shape), given.dtype
    elif arrays.is_array(given):
        shape, dtype, _ = arrays.describe_array(given)
    else:
        return operand(np.asarray(given), error)
    return Operand(given, shape, supported(dtype, error))


def supported(dtype: DType, error: type[Exception]) -> DType:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    if native not in NATIVE_TYPES and dtype.name != "bfloat16":
        raise error(f"arrays of {dtype} are not supported; convert to float64 or a narrower type")
    return native


def on_host(given: Any) -> NDArray[Any]:
    is_foreign = not isinstance(given, np.ndarray) and hasattr(given, "__dlpack__")
    return np.asarray(arrays.to_device(given, "cpu") if is_foreign else given)


def is_whole(dtype: DType) -> bool:
    return dtype.kind in "biu"


def promoted(*dtypes: DType) -> DType:
    """NumPy's rule, under which bfloat16 beside another type counts as float32."""
    if len(set(dtypes)) == 1:
        return dtypes[0]
    return np.result_type(*[FLOAT32 if dtype.kind == "V" else dtype for dtype in dtypes])


def along(axis: int, rank: int, taps: Any) -> NDArray[Any]:
    """The taps on one axis of an array of this rank."""
    return np.asarray(taps).reshape([-1 if i == axis else 1 for i in range(rank)])


def check_axis_count(axes: Sequence[int]) -> None:
    if len(axes) > MAX_FILTERED_AXES:
        raise ValueError(
            f"the filter spans {len(axes)} axes, and the limit is {MAX_FILTERED_AXES}; leave some "
            "out with `axes`, or give the kernel a length of 1 along them"
        )


def largest_whole(dtype: DType) -> int:
    """The greatest magnitude in an integer or boolean type."""
    bits = 8 * dtype.itemsize
    return {"b": 1, "i": 1 << bits - 1, "u": (1 << bits) - 1}[dtype.kind]


def _fits_float32(dtype: DType) -> bool:
    return dtype.itemsize <= 2 or dtype.char in "fF"


def _is_normal_in_float32(kernel: NDArray[Any]) -> bool:
    sizes = np.abs(kernel)
    smallest = sizes.min(initial=1, where=sizes != 0)
    return bool(smallest >= 2.0**-126 and sizes.max() < 2.0**127)


def _sums_exactly(kernel: NDArray[Any], largest: float, bits: int) -> bool:
    """Whether all sums of its products with whole numbers up to `largest` fit in so many bits."""
    spare_bits = bits - math.frexp(largest * float(np.abs(kernel).sum()))[1]
    return spare_bits >= 0 and not np.any(np.ldexp(kernel, spare_bits) % 1)


def weights_type(kernels: Sequence[NDArray[Any]], x: DType, y: DType, cval: complex) -> DType:
    """The narrowest arithmetic for double-precision kernels that take an array from type x to y."""
    is_narrow = _fits_float32(x) and _fits_float32(y) and all(map(_is_normal_in_float32, kernels))
    if is_narrow and is_whole(y):
        is_narrow = is_whole(x) and cval.real % 1 == 0 and _truncates_alike(kernels, x, y, cval)
    if any(kernel.dtype.kind == "c" for kernel in kernels):
        return np.dtype(np.complex64 if is_narrow else np.complex128)
    return FLOAT32 if is_narrow else FLOAT64


def _truncates_alike(kernels: Sequence[NDArray[Any]], x: DType, y: DType, cval: complex) -> bool:
    """Whether float32 keeps exact integer results exact, and the rest within a unit of each pass.

    The core's float32 is exact up to 20 bits. Any other error could tip a result into wrapping,
    unless each kernel is an average, whose results stay within the range of its inputs.
    """
    largest = max(largest_whole(x), largest_whole(y) if len(kernels) > 1 else 0, abs(cval))
    stays_in_range = np.can_cast(x, y) and 0 <= cval.real <= largest_whole(x)

    def is_inexact_average(kernel: NDArray[Any]) -> bool:
        is_average = stays_in_range and kernel.min() >= 0 and kernel.sum() < 1 + 2**-20
        return bool(is_average) and not _sums_exactly(kernel, largest, 53)

    return all(_sums_exactly(k, largest, 20) or is_inexact_average(k) for k in kernels)
