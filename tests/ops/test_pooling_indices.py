"""`max_pool_backward` takes every index inside its window, and raises for any other."""

import itertools
import warnings

import numpy as np
import pytest

import pyconv
import pyconv._bindings.deferred
from support import (
    FIRST,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    LAST,
    Guarded,
    assert_equal,
    host,
    integers,
    put,
    seeded,
)

# Lengths, kernel, stride, padding and dilation.
WINDOWS = [
    ((40,), 2, 2, 0, 1),
    ((23,), 7, 3, 3, 2),
    ((12, 22), 2, 2, 0, 1),
    ((9, 21), 3, 2, 1, 1),
    ((7, 13), 3, 1, 2, 2),
    ((6, 6), 6, 6, 0, 1),
    ((40, 45), 5, 2, 2, 2),
    ((5, 6, 11), 2, 2, 1, 1),
    ((3, 4, 3, 5), 2, 1, 1, 2),
]


def taps_of(output, lengths, kernel, stride, padding, dilation):
    """The flat indices of a window's taps inside the input."""
    axes = [
        [i for t in range(kernel) if 0 <= (i := o * stride - padding + t * dilation) < length]
        for o, length in zip(output, lengths, strict=True)
    ]
    return [int(np.ravel_multi_index(pixel, lengths)) for pixel in itertools.product(*axes)]


@pytest.mark.parametrize(
    ("channels", "dtype", "layout"),
    [(3, FLOAT32, FIRST), (9, FLOAT32, FIRST), (16, FLOAT16, LAST), (5, FLOAT64, LAST)],
    ids=str,
)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_an_index_must_be_a_tap_of_its_window(device, window, channels, dtype, layout):
    lengths, rng = window[0], seeded(window)
    options = dict(zip(("kernel_size", "stride", "padding", "dilation"), window[1:], strict=True))
    shape, pixels = (2, channels, *lengths), int(np.prod(lengths))
    dy = integers(rng, pyconv.max_pool(np.zeros(shape), **options).shape)
    indices, want = np.empty(dy.shape, np.int64), np.zeros((2, channels, pixels))
    for output in np.ndindex(dy.shape[2:]):
        indices[..., *output] = rng.choice(taps_of(output, *window), (2, channels))
    for place in np.ndindex(dy.shape):
        want[*place[:2], indices[place]] += dy[place]
    dy = Guarded(dy, device, dtype, layout).array
    dx = Guarded.blank(shape, device, dtype, layout)

    def gradient(indices, algorithm):
        placed = Guarded(indices, device, np.int64, layout).array
        pyconv.max_pool_backward(
            dy, shape, indices=placed, out=dx.array, algorithm=algorithm, **options
        )
        return dx.read()

    for algorithm in None, "direct":
        for _ in range(12):
            place = tuple(rng.integers(indices.shape))
            taps = taps_of(place[2:], *window)
            near = {tap + step for tap in taps for step in (-1, 1, -lengths[-1], lengths[-1])}
            far = [
                -1,
                pixels,
                *(taps[0] + np.array([pixels, 2**32, -(2**32)])),
                2**63 - 1,
                -(2**63),
            ]
            for stray in rng.choice(sorted(near - set(taps))), far[rng.integers(len(far))]:
                spoiled = indices.copy()
                spoiled[place] = stray
                with pytest.raises(ValueError, match=r"max_pool_backward: indices .* its window"):
                    gradient(spoiled, algorithm)
        assert_equal(gradient(indices, algorithm), want.reshape(shape))


@pytest.mark.parametrize("algorithm", ["tiled", "direct"])
def test_on_the_cpu_a_stray_index_leaves_an_accumulated_gradient_as_it_was(algorithm):
    x = np.arange(2.0 * 20 * 30).reshape(1, 2, 20, 30)
    y, indices = pyconv.max_pool(x, 2, return_indices=True)
    indices[0, 1, -1, -1] = 0
    total = x.copy()
    with pytest.raises(ValueError, match="indices"):
        pyconv.max_pool_backward(
            y, x.shape, 2, indices=indices, out=total, accumulate=True, algorithm=algorithm
        )
    assert_equal(total, x)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_an_error_is_raised_once_by_whatever_looks_first(device):
    dy, strays = put(np.ones((64, 64, 4096)), device), put(np.full((64, 64, 4096), -1), device)

    def keep_calling():
        for _ in range(100_000):
            pyconv.add(dy[0, 0], dy[0, 0])

    for look in pyconv.cuda.synchronize, lambda: float(dy[0, 0, 0]), keep_calling:
        pyconv.max_pool_backward(dy, (64, 64, 8192), 2, indices=strays)
        with pytest.raises(ValueError, match="max_pool_backward: indices"):
            look()
        pyconv.cuda.synchronize()
        assert host(dy[0, 0, 0] * 2) == 2


def test_a_flag_on_the_device_can_warn(device):
    def check(value):
        flag = put(value, device, FLOAT32)
        pyconv._bindings.deferred.warn_if(flag, "step: all were skipped")
        host(flag)

    with pytest.warns(RuntimeWarning, match="step: all were skipped"):
        check(1)
    with warnings.catch_warnings(action="error"):
        check(0)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_flag_on_the_device_raises_unless_it_is_zero(device, dtype):
    def check(value):
        flag = put(value, device, dtype)
        pyconv._bindings.deferred.fail_if(flag, "loss: a label is wrong")
        host(flag)

    for value in 2, np.nan:
        with pytest.raises(ValueError, match="loss: a label is wrong"):
            check(value)
        check(-0.0)
