"""Makes one call of both pyconv and SciPy, and compares the results or the exceptions."""

import inspect
import warnings

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

from support import assert_close, assert_equal, host, put

WHOLE_TYPES = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")
FLOAT_TYPES = ("float32", "float64", "complex64", "complex128")
# A negative result in an unsigned type wraps in SciPy on x86-64, and is 0 on aarch64.
SCIPY_WRAPS = scipy.ndimage.correlate1d(np.ones(1, np.uint8), [-1])[0] == 255


def picture(rng, shape, dtype):
    """Noise with flat black and white patches. Wide integers stay small enough to sum exactly."""
    dtype = np.dtype(dtype)
    levels = np.clip(rng.normal(0.5, 0.45, shape), 0, 1)
    if dtype.kind == "b":
        return np.asarray(levels > 0.6)
    if dtype.kind in "iu":
        low, high = max(np.iinfo(dtype).min, -(2**20)), min(np.iinfo(dtype).max, 2**20)
        return np.asarray(low + levels * (high - low)).astype(dtype)
    if dtype.kind == "c":
        levels = levels + 1j * rng.normal(0, 0.5, shape)
    return np.asarray(100 * levels).astype(dtype)


def scipys(function):
    return getattr(getattr(scipy, function.__module__.removeprefix("pyconv.")), function.__name__)


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def assert_like_scipy(function, *arguments, device="cpu", units=0, tolerance=None, **keywords):
    """Integers may differ by so many `units`. NumPy arrays among `arguments` go to the device."""
    want = scipys(function)(*arguments, **keywords)
    placed = [put(a, device) if device != "cpu" and type(a) is np.ndarray else a for a in arguments]
    got = host(function(*placed, **keywords))
    assert got.dtype == want.dtype, f"the type is {got.dtype}, not {want.dtype}"
    if got.dtype.kind in "fc":
        assert_close(got, want, tolerance=tolerance)
    elif units:
        assert_equal(got.astype(float), want.astype(float), atol=units)
    else:
        assert got.shape == want.shape
        assert got.tolist() == want.tolist(), f"{np.sum(got != want)} of {got.size} differ"


def assert_raises_like_scipy(function, *arguments, **keywords):
    with warnings.catch_warnings(action="ignore"), pytest.raises(Exception) as theirs:  # noqa: PT011
        scipys(function)(*arguments, **keywords)
    with pytest.raises(theirs.type):
        function(*arguments, **keywords)
