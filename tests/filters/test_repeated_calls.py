"""A call like an earlier one goes straight to its plan. Nothing but its speed may show that."""

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal

import pyconv
from pyconv import ndimage, signal

WITH_KERNELS = {
    "correlate": lambda nd, _, x, w: nd.correlate(x, w),
    "convolve1d": lambda nd, _, x, w: nd.convolve1d(x, w[0], 0),
    "maximum_filter": lambda nd, _, x, w: nd.maximum_filter(x, footprint=w),
    "convolve2d": lambda _, sig, x, w: sig.convolve2d(x, w, "same"),
    "correlate_swapped": lambda _, sig, x, w: sig.correlate(w, x),
    "fftconvolve": lambda _, sig, x, w: sig.fftconvolve(x, w),
    "upfirdn": lambda _, sig, x, w: sig.upfirdn(w[0], x, 2, 3),
}


@pytest.mark.parametrize("name", WITH_KERNELS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_new_values_in_the_same_arrays(device, name, dtype):
    rng, call = np.random.default_rng(0), WITH_KERNELS[name]
    x, w = np.empty((20, 24), dtype), np.empty((3, 4), dtype)
    for turn in range(8):
        x[:] = rng.integers(-9, 9, x.shape)
        if turn % 2 == 0:
            w[:] = rng.integers(0, 3, w.shape)
        kernel = w if turn < 4 else pyconv.to_device(w, device)
        found = call(ndimage, signal, pyconv.to_device(x, device), kernel)
        expected = call(scipy.ndimage, scipy.signal, x, w)
        np.testing.assert_allclose(pyconv.to_device(found, "cpu"), expected, atol=1e-3)


def test_a_kept_kernel_is_a_copy():
    x, w = np.arange(12.0), np.array([1.0, 2.0, 3.0])
    expected = scipy.signal.upfirdn(w, x)
    signal.upfirdn(w, x)
    same, w[:] = w.copy(), 0
    np.testing.assert_array_equal(signal.upfirdn(same, x), expected)


def test_each_layout_has_its_own_plan():
    memory = np.random.default_rng(0).random(200, "f4")
    square = memory[:64].reshape(8, 8)
    views = [square, square.T, square[::-1], memory[1:65].reshape(8, 8), square.view("i4")]
    views += [square.astype(">f4"), memory[:128].reshape(8, 16)[:, ::2]]
    for x in views * 2:
        np.testing.assert_array_equal(
            ndimage.maximum_filter(x, 3), scipy.ndimage.maximum_filter(x, 3)
        )
        w = x[:3, :3].astype(x.dtype)
        np.testing.assert_allclose(
            signal.convolve2d(square, w), scipy.signal.convolve2d(square, w), rtol=1e-5
        )


def test_options_are_known_by_type_and_value():
    x, sigma = np.random.default_rng(0).random((9, 9)), [1.0, 2.0]
    for sigma[0] in 1.0, 1.5, np.float32(2), 1.0:
        for output in None, np.float32, np.dtype("f8"), "f4", np.empty_like(x):
            found = ndimage.gaussian_filter(x, sigma, output=output)
            expected = scipy.ndimage.gaussian_filter(x, sigma, output=found.dtype)
            assert found is output or found.dtype == np.dtype(output)
            np.testing.assert_allclose(found, expected, rtol=1e-6)
    ndimage.gaussian_filter(x, 1, radius=2)
    with pytest.raises(ValueError, match="radius"):
        ndimage.gaussian_filter(x, 1, radius=2.0)


def test_warnings_come_each_time():
    for _ in range(2):
        with pytest.warns(UserWarning, match="promoting") as caught:
            ndimage.uniform_filter(np.ones(4, complex), output=np.float64)
        assert caught[0].filename == __file__
