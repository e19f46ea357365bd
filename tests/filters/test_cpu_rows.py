"""The CPU's filters read and write rows in blocks, whose length depends on the types."""

import numpy as np
import pytest

from pyconv import ndimage

theirs = pytest.importorskip("scipy.ndimage")

LENGTHS = [1, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 130, 257, 600]
TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("step", [1, -1, 2])
def test_rows_of_any_length_and_step(dtype, step, rng):
    """Small whole numbers make every result exact."""
    calls = [
        lambda module, x: module.correlate1d(x, np.ones(41), mode="mirror"),
        lambda module, x: module.maximum_filter(x, 3, mode="constant", cval=1),
        lambda module, x: module.laplace(x),
    ]
    for length in LENGTHS:
        x = rng.integers(0, 3, (3, length * abs(step))).astype(dtype)[:, ::step]
        for call in calls[: 2 if dtype[0] == "u" else 3]:
            expected = call(theirs, x.astype(np.float64)).astype(dtype)
            np.testing.assert_array_equal(call(ndimage, x), expected, strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_magnitudes_on_rows_of_any_length(dtype, rng):
    for length in LENGTHS:
        x = rng.random((5, length)).astype(dtype)
        expected = theirs.gaussian_gradient_magnitude(x.astype(np.float64), 1)
        result = ndimage.gaussian_gradient_magnitude(x, 1)
        np.testing.assert_allclose(result, expected, atol=8 * np.finfo(dtype).eps)
