"""im2col and col2im."""

from math import prod

import numpy as np
import pytest
from hypothesis import strategies as st

import pyconv
from support import (
    DTYPES,
    FIRST,
    FLOAT16,
    FLOAT32,
    INTEGER_DTYPES,
    Failures,
    Guarded,
    assert_close,
    assert_equal,
    for_all,
    gaussian,
    geometry,
    host,
    integers,
    put,
    reference,
    seeded,
    type_and_layout_sweep,
)

KINDS = {
    "sliding": [
        ((2, 8, 8, 56), (3, 3), {"padding": 1}),
        ((1, 33, 7, 7), (3, 3), {"padding": 1}),
        ((1, 3, 9, 130), (2, 5), {"padding": ((1, 0), (3, 2))}),
        ((1, 24, 7, 1), (3, 3), {"padding": "full"}),
        ((1, 8, 4, 5, 16), (3, 3, 3), {"padding": "same"}),
        ((2, 64, 4, 16), (1, 1), {}),
    ],
    "strided": [
        ((2, 3, 32, 64), (16, 16), {"stride": 16}),
        ((1, 16, 9, 33), (2, 2), {"stride": 2}),
        ((1, 8, 16, 32), (3, 3), {"stride": 2, "padding": 1}),
        ((1, 8, 16, 33), (2, 3), {"stride": (3, 2), "dilation": (1, 2), "padding": 2}),
        ((2, 1, 5000), (256,), {"stride": 64}),
        ((1, 3, 4, 16, 16), (2, 8, 8), {"stride": (2, 8, 8)}),
    ],
}


class Patches:
    """Holds the oracle's answers to one problem."""

    def __init__(self, shape, kernel, options):
        rng, self.options = seeded(shape), {"kernel_size": kernel, **options}
        self.x = integers(rng, shape, limit=100)
        self.cols = reference.im2col(self.x, **self.options)
        self.dcols = integers(rng, self.cols.shape)
        self.dx = reference.col2im(self.dcols, shape[2:], **self.options)

    def arranged(self, cols, layout):
        """With channels_last=True, columns are (N, L, taps * C)."""
        if not layout.last_shape:
            return cols
        n, channels, taps = *self.x.shape[:2], prod(self.options["kernel_size"])
        return (
            cols.reshape(n, channels, taps, -1)
            .transpose(0, 3, 2, 1)
            .reshape(n, -1, taps * channels)
        )

    def check(self, device, dtype, layout):
        options, place = self.options | layout.keywords, (device, dtype, layout)
        want = self.arranged(self.cols, layout)
        cols = Guarded.blank(want.shape, *place, activation=False)
        dcols = Guarded(self.arranged(self.dcols, layout), *place, activation=False)
        dx = Guarded.blank(self.x.shape, *place)
        pyconv.im2col(Guarded(self.x, *place).array, out=cols.array, **options)
        pyconv.col2im(dcols.array, self.x.shape[2:], out=dx.array, **options)
        assert_equal(cols.read(), want, "im2col")
        assert_equal(dx.read(), self.dx, "col2im")


@pytest.mark.parametrize("kind", KINDS)
def test_medium_problems(device, kind):
    with Failures() as failures:
        for turn, problem in enumerate(KINDS[kind]):
            solved = Patches(*problem)
            for dtype, layout, _ in type_and_layout_sweep(turn, DTYPES + INTEGER_DTYPES):
                with failures.case(problem, dtype, layout):
                    solved.check(device, dtype, layout)


@pytest.mark.parametrize(
    "fill",
    [{"padding_mode": mode} for mode in ("reflect", "symmetric", "replicate", "circular")]
    + [{"padding_value": -3}],
    ids=str,
)
def test_filled_padding(device, fill):
    problems = [
        ((2, 8, 8, 24), (3, 3), {"padding": 1}),
        ((1, 3, 4, 5), (4, 7), {"padding": ((3, 1), (4, 3))}),
        ((1, 8, 3, 5, 9), (3, 2, 3), {"stride": (1, 3, 2), "dilation": (1, 1, 2), "padding": 2}),
        ((2, 2, 64), (16,), {"stride": 8, "padding": 8}),
    ]
    with Failures() as failures:
        for turn, (shape, kernel, options) in enumerate(problems):
            solved = Patches(shape, kernel, options | fill)
            for dtype, layout, _ in type_and_layout_sweep(turn, DTYPES + INTEGER_DTYPES):
                with failures.case(shape, dtype, layout):
                    solved.check(device, dtype, layout)


def test_tiny_problems(device):
    def check(example):
        (lengths, kernel, options), planes, dtype, layout = example
        Patches(planes + lengths, kernel, options).check(device, dtype, layout)

    planes = st.sampled_from([(1, 1), (2, 3), (1, 8)])
    dtypes = st.sampled_from(DTYPES + INTEGER_DTYPES)
    for_all(st.tuples(geometry.windows(), planes, dtypes, geometry.layouts), check, device, 120)


def test_row_order(device):
    x = np.array([[[1, 2, 3], [4, 5, 6]]], FLOAT32)
    assert_equal(pyconv.im2col(put(x, device), 2), [[[1, 2], [2, 3], [4, 5], [5, 6]]])
    last = pyconv.im2col(put(x.mT.copy(), device), 2, channels_last=True)
    assert_equal(last, [[[1, 4, 2, 5], [2, 5, 3, 6]]])


def test_a_product_with_the_columns_is_a_convolution(device, rng):
    x, w = gaussian(rng, (2, 3, 8, 9)), gaussian(rng, (5, 3, 3, 2))
    cols = host(pyconv.im2col(put(x, device), (3, 2), stride=2, padding=1))
    want = reference.conv(x, w, stride=2, padding=1)
    assert_close((w.reshape(5, -1) @ cols).reshape(want.shape), want)


def test_col2im_sums_in_float32_or_wider(device, rng, dtype):
    cols = gaussian(rng, (1, 512, 700), dtype)
    got = pyconv.col2im(put(cols, device), [1211], 512)
    assert_close(got, reference.col2im(cols, [1211], 512))


def test_col2im_sums_long_overlaps_in_blocks_on_the_cpu(rng):
    """One running sum of 4096 taps errs by 1.1e-6, and by more than is promised from 80000 on."""
    taps, length = 4096, 300
    cols = rng.standard_normal((1, taps, length + taps - 1), FLOAT32)
    want = sum(cols[0, t, taps - 1 - t :][:length].astype(np.float64) for t in range(taps))
    got = pyconv.col2im(cols, [length], taps, padding="full")
    assert_close(got[0, 0], want, tolerance=8e-7)


def test_col2im_with_long_overlaps_on_two_axes(device):
    solved = Patches((1, 2, 3, 4), (33, 35), {"padding": "full"})
    solved.dcols = np.sign(solved.dcols) * (seeded(0).random(solved.dcols.shape) < 0.1)
    solved.dx = reference.col2im(solved.dcols, (3, 4), **solved.options)
    for dtype, layout, _ in type_and_layout_sweep(0, [FLOAT32, FLOAT16]):
        solved.check(device, dtype, layout)


@pytest.mark.parametrize("integer", INTEGER_DTYPES, ids=str)
def test_integers_are_exact_and_wrap(device, integer):
    top = np.iinfo(integer).max
    cols = pyconv.im2col(Guarded([[[top, top - 1, 1]]], device, integer, FIRST).array, 2)
    assert host(cols).tolist() == [[[top, top - 1], [top - 1, 1]]]
    assert host(pyconv.col2im(cols, [3], 2)).tolist() == [[[top, -4, 1]]]
