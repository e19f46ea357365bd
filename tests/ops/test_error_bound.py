"""Each result's error is small beside the terms of its own window, whatever the data."""

import contextlib
from itertools import cycle

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    COMPLEX_DTYPES,
    FIRST,
    FLOAT32,
    FLOAT64,
    LAST,
    assert_equal,
    host,
    integers,
    put,
    reference,
)
from support.conv_checks import Variant, check_all, each_algorithm, precisions
from support.conv_problems import conv, transposed
from support.data import DATA
from support.error_bound import assert_within_bound, expect_forward

# Between them, these reach every algorithm. The first is one that Winograd is chosen for.
PROBLEMS = [
    conv((2, 32, 24, 24), 32, 3, padding=1),
    conv((1, 16, 5, 8, 9), 16, 3, padding=1),
    conv((1, 24, 13, 18), 32, 5, stride=2, padding=2),
    conv((2, 64, 7, 16), 48, 1),
    conv((2, 32, 9, 16), 32, 3, padding=1, groups=32),
    conv((1, 32, 9, 14), 32, 3, padding=1, groups=4),
    conv((1, 3, 17, 24), 16, 7, stride=2, padding=3),
    conv((2, 1, 20, 33), 1, 5, padding=2),
    conv((2, 32, 70), 32, 4),
    transposed((1, 32, 8, 9), 32, 4, stride=2, padding=1),
    transposed((1, 32, 9, 12), 24, 3, padding=1),
    transposed((1, 8, 7, 16), 8, 4, stride=2, padding=1, groups=8),
]

LONG_SUMS = {
    "channels": conv((1, 4096, 6, 6), 16, 3),
    "filters": conv((1, 16, 6, 6), 4096, 3),
    "pointwise": conv((1, 2**14, 2, 4), 16, 1),
    "kernel": conv((1, 1, 104, 108), 1, 101),
    "depthwise_kernel": conv((1, 8, 44, 44), 8, 41, groups=8),
    "transposed_kernel": transposed((1, 1, 3000), 1, 800),
    "pixels": conv((1, 1, 1200, 1700), 1, (1, 2)),
    "dense_pixels": conv((2, 16, 96, 128), 16, 3),
    "depthwise_pixels": conv((2, 8, 96, 128), 8, 3, padding=1, groups=8),
    "batch": conv((2**16, 8, 1), 8, 1),
}


@each_algorithm
@pytest.mark.parametrize("data", DATA)
def test_real_results(data, device, algorithm):
    """Every problem in float32, and a third of them in another arithmetic too."""
    turn = list(DATA).index(data)
    others = [variant for variant in precisions(device) if variant != Variant()]
    cases = []
    for p, problem in enumerate(PROBLEMS, turn):
        layout = (FIRST, LAST)[p % 2]
        cases.append((problem, Variant(layout=layout, data=data, together=True)))
        if p % 3 == 0:
            other = others[p // 3 % len(others)]
            cases.append((problem, Variant(other.dtype, other.precision, layout, data)))
    cases.append((PROBLEMS[0], Variant(FLOAT64, data=data)))
    check_all(cases, device, algorithm)


@each_algorithm
@pytest.mark.parametrize("data", ["sparse", "wide-everything", "whole", "counts", "constant"])
def test_complex_results(data, device, algorithm):
    variants = cycle(
        Variant(dtype, layout=layout, data=data, together=True)
        for dtype in COMPLEX_DTYPES
        for layout in (FIRST, LAST)
    )
    check_all(zip(PROBLEMS[::2], variants, strict=False), device, algorithm)


@each_algorithm
@pytest.mark.parametrize("name", LONG_SUMS)
def test_long_sums_whose_errors_do_not_cancel(name, device, algorithm):
    peaked = "peaked-x" if "pixels" in name or name == "batch" else "peaked-weights"
    variants = [
        Variant(data="constant"),
        Variant(data="non-negative", layout=LAST, workspace_mb=1),
        Variant(data=peaked),
        Variant(FLOAT64, data="constant", layout=LAST),
    ]
    check_all([(LONG_SUMS[name], variant) for variant in variants], device, algorithm)


def sum_windows(x, filters, device, **options):
    """A float32 convolution with 3-tap weights of ones, by the planner's choice of algorithm."""
    w = np.ones((filters, x.shape[1]) + (3,) * (x.ndim - 2))
    return host(pyconv.conv(put(x, device, FLOAT32), put(w, device, FLOAT32), **options))


def test_a_single_one_reaches_nine_pixels(device):
    for place in range(12, 16):
        x, want = np.zeros((2, 1, 32, 32, 32))
        x[0, 5, place, place] = want[0, :, place - 1 : place + 2, place - 1 : place + 2] = 1
        assert np.array_equal(sum_windows(x, 32, device, padding=1), want)


def test_a_bright_voxel_makes_nothing_negative(device):
    x = np.zeros((1, 8, 16, 32, 32))
    x[0, 3, 8, 15, 17] = 65535
    y = sum_windows(x, 8, device, padding=1)
    assert (y.min(), np.count_nonzero(y), (y == 65535).sum()) == (0, 216, 216)


def test_a_hole_stays_empty(device):
    x = np.ones((1, 64, 64, 64))
    x[..., 13:42, 13:42] = 0
    assert (sum_windows(x, 64, device, padding=1) == 0).sum() == 46656


def test_a_fill_value_disturbs_only_its_own_windows(device):
    x, want = np.ones((1, 64, 64, 64)), np.full((1, 64, 62, 62), 64 * 9, FLOAT32)
    x[0, 7, 30, 33] = want[..., 28:31, 31:34] = 1e20
    y = sum_windows(x, 64, device)
    np.testing.assert_allclose(y, want, rtol=2e-5)
    assert (y == 64 * 9).sum() == 64 * (62 * 62 - 9)


def test_twelve_bit_counts_with_whole_weights_are_exact(device, rng):
    x = rng.integers(0, 4096, (1, 64, 48, 48)).astype(FLOAT32)
    w = rng.integers(-3, 4, (64, 64, 3, 3)).astype(FLOAT32)
    want = expect_forward("conv", x, w, padding=1)
    assert want.magnitudes.max() < 2**22
    assert np.array_equal(host(pyconv.conv(put(x, device), put(w, device), padding=1)), want.values)


def test_the_oracle_sums_a_million_equal_doubles():
    x, w = np.full((1, 1, 10**6), 0.1), np.full((1, 1, 10**6), 0.7)
    assert expect_forward("conv", x, w).values.item() == pytest.approx(70000, rel=1e-15)


@pytest.mark.parametrize(("x", "wrong"), [(0, 1e-30), (3, 6.0000005), (0.3, 0.60002), (1, np.nan)])
def test_the_checker_notices(x, wrong):
    expected = expect_forward("conv", np.full((1, 1, 2), x, FLOAT32), np.ones((1, 1, 2), FLOAT32))
    assert_within_bound(np.full((1, 1, 1), 2 * x, FLOAT32), expected)
    with pytest.raises(AssertionError, match="beyond the bound"):
        assert_within_bound(np.full((1, 1, 1), wrong, FLOAT32), expected)


@each_algorithm
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_sum_is_not_rounded_before_it_joins_a_bias_or_an_old_value(
    device, algorithm, channels_last, rng
):
    def place(values, is_image=True):
        moved = np.moveaxis(values, 1, -1) if is_image and channels_last else values
        return put(np.ascontiguousarray(moved), device, BFLOAT16)

    def check(got, want, is_image=True):
        assert_equal(got, np.moveaxis(want, 1, -1) if is_image and channels_last else want)

    options = {"algorithm": algorithm, "channels_last": channels_last}
    for size, kernel in (8, 1), (40, 1), (8, 2):
        x, dy = (integers(rng, (2, 64, n, n), limit=30) for n in (size, size - kernel + 1))
        w, bias = integers(rng, (64, 64, kernel, kernel), limit=30), integers(rng, 64, limit=99)
        dx, dw, _ = reference.conv_backward(dy, x, w)
        weights, out = (place(w, False), place(bias, False)), (place(x), place(w, False), None)
        with contextlib.suppress(pyconv.UnsupportedError):
            check(pyconv.conv(place(x), *weights, **options), reference.conv(x, w, bias))
            check(pyconv.conv_transpose(place(dy), *weights, **options), dx + bias[:, None, None])
            operands = place(dy), place(x), weights[0]
            pyconv.conv_backward(*operands, out=out, accumulate=True, **options)
            check(out[0], dx + x)
            check(out[1], dw + w, False)
