"""The seams of the CPU's pooling, patch and element-wise kernels: bricks, blocks and the tile.

The data are small whole numbers unless a test is about rounding, so one wrong element shows.
"""

from functools import partial

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    TOLERANCE,
    assert_close,
    assert_equal,
    gaussian,
    in_last_order,
    integers,
    reference,
)

VARIANTS = pytest.mark.parametrize(
    ("dtype", "arrange"),
    [
        (FLOAT32, np.ascontiguousarray),
        (FLOAT32, in_last_order),
        (FLOAT64, in_last_order),
        (FLOAT16, np.ascontiguousarray),
    ],
    ids=["f32", "f32-cl", "f64-cl", "f16"],
)


def window(kernel_size, stride=None, padding=0, **options):
    return {
        "kernel_size": kernel_size,
        "stride": stride or kernel_size,
        "padding": padding,
    } | options


POOLS = {
    "bricks of rows": ((1, 16, 150, 131), window(3, 2, 1, ceil_mode=True)),
    "bricks of one row": ((1, 17, 40001), window(4, 3, 2, dilation=2)),
    "bricks on every axis": ((1, 16, 19, 35, 67), window(3, 2, 1)),
    "bricks that no window meets": ((1, 16, 40000), window(2, 15000)),
    "one pass for each axis": ((1, 16, 90, 101), window((5, 4), 1, 2)),
    "three passes": ((1, 9, 14, 27, 30), window((3, 4, 3), (1, 2, 1), 1, dilation=(2, 1, 1))),
    "passes that skip an axis": ((1, 16, 30, 5, 300), window((5, 1, 4), 1, (2, 0, 1))),
    "passes that leave gaps": ((1, 16, 64, 200), window((2, 40), (5, 1))),
    "groups of channels": ((2, 1100, 5, 6), window(3, 1, 1)),
    "groups of small planes": ((301, 7, 3, 3), window(2, 1)),
    "samples in a brick": ((700, 19, 1, 9), window((1, 3), (1, 2), (0, 1))),
    "samples with no window": ((300, 19, 3, 2), window(1)),
    "samples in a vector": ((7, 3, 30, 200), window((3, 9), (2, 4), 1)),
    "rows with no window": ((3, 5, 4, 21, 18), window((1, 3, 1), (1, 2, 1), (0, 1, 0))),
    "short rows with no window": ((30, 6, 12, 1, 3), window((4, 1, 1), 1, (2, 0, 0))),
    "a circle before rows": ((9, 4, 30, 17), window((3, 1), 1, (1, 0), padding_mode="circular")),
    "sliding over bricks": ((1, 2, 20001), window(41, 1, 20)),
    "sliding with a stride": ((2, 19, 2000), window(70, 3, 20, ceil_mode=True)),
    "sliding on two axes": ((1, 2, 30, 45), window((22, 23), 1, (10, 11))),
    "short windows that overlap much": ((1, 3, 9, 10, 11), window((4, 3, 5), 1, (2, 1, 2))),
    "sliding on an outer axis": ((1, 10, 70, 5, 9), window((25, 2, 2), 1, 1, dilation=(1, 2, 1))),
    "a window over many bricks": ((1, 8, 300, 301), window((300, 301))),
    "a window beyond the tile": ((1, 2, 300000), window(140000, 70001, 9)),
    "a span beyond the tile": ((1, 2, 600040), window(3, 2, 1, dilation=300000)),
    "reflected rows": ((1, 16, 150, 67), window((5, 3), 2, (2, 1), padding_mode="reflect")),
    "a mirrored line": ((1, 9, 40001), window(7, 3, 3, ceil_mode=True, padding_mode="symmetric")),
    "replicated passes": ((1, 16, 70, 101), window((5, 4), 1, 2, padding_mode="replicate")),
}


@VARIANTS
@pytest.mark.parametrize("name", POOLS)
def test_max_pool_across_seams(rng, name, dtype, arrange):
    shape, options = POOLS[name]
    x = arrange(integers(rng, shape, limit=1000).astype(dtype))
    x[0, 1].flat[:: x[0, 1].size // 5] = np.nan
    want_y, want_indices = reference.max_pool(x, **options)
    y, indices = pyconv.max_pool(x, return_indices=True, **options)
    assert_equal(y, want_y)
    assert_equal(indices, want_indices)
    assert_equal(pyconv.max_pool(x, **options), want_y)

    dy = arrange(integers(rng, y.shape).astype(dtype))
    want_dx = reference.max_pool_backward(dy, x, **options)
    dx = pyconv.max_pool_backward(dy, x, **options)
    assert_equal(dx, want_dx)
    pyconv.max_pool_backward(dy, shape, indices=indices, out=dx, accumulate=True, **options)
    assert_equal(dx, 2 * want_dx)


@VARIANTS
@pytest.mark.parametrize("name", POOLS)
def test_avg_pool_across_seams(rng, name, dtype, arrange):
    shape, options = POOLS[name]
    options = options | {"count_include_pad": "padding_mode" in options}
    slack = {"rtol": TOLERANCE[dtype], "atol": TOLERANCE[dtype] / 4}
    x = arrange(integers(rng, shape).astype(dtype))
    y = pyconv.avg_pool(x, **options)
    assert_equal(y, reference.avg_pool(x, **options), **slack)
    dy = arrange(integers(rng, y.shape).astype(dtype))
    dx = pyconv.avg_pool_backward(dy, x, out=np.full_like(x, np.nan), **options)
    assert_equal(dx, reference.avg_pool_backward(dy, x, **options), **slack)


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, in_last_order])
@pytest.mark.parametrize("workspace_mb", [0, 1])
def test_a_small_tile_gives_the_same_results(rng, workspace_mb, arrange):
    x = arrange(integers(rng, (2, 300, 33, 47)).astype(FLOAT32))
    moves = {"stride": 2, "padding": 1}
    y, columns = pyconv.max_pool(x, 4, **moves), pyconv.im2col(x, 2, padding=1).astype(FLOAT16)
    for call in (
        partial(pyconv.max_pool, x, 4, **moves),
        partial(pyconv.max_pool_backward, y, x, 4, **moves),
        partial(pyconv.avg_pool_backward, y, x, 4, **moves),
        partial(pyconv.avg_pool, x, (1, 32), stride=1),
        partial(pyconv.col2im, columns, (33, 47), 2, padding=1, padding_mode="reflect"),
    ):
        assert_equal(call(workspace_mb=workspace_mb), call())


@pytest.mark.parametrize("length", [*range(1, 35), 2047, 2048, 2049, 4097, 4113])
def test_global_average_of_every_length(rng, length, dtype):
    x = integers(rng, (3, 100, length)).astype(dtype)
    y = pyconv.avg_pool(x, length, divisor_override=2)
    assert_equal(y, x.astype(np.float64).sum(axis=2, keepdims=True) / 2)
    dx = pyconv.avg_pool_backward(y, x.shape, length, divisor_override=1)
    assert_equal(dx, np.broadcast_to(y, x.shape))


@pytest.mark.parametrize("arrange", [np.ascontiguousarray, in_last_order])
@pytest.mark.parametrize(("length", "size"), [(20000, 10000), (10**6, 10**6), (10**6, 499999)])
def test_long_averages_do_not_drift(rng, length, size, arrange):
    x = arrange(gaussian(rng, (1, 2, length), FLOAT32) + 100)
    assert_close(pyconv.avg_pool(x, size), reference.avg_pool(x, size), tolerance=5e-7)


@pytest.mark.parametrize("size", [40, 701])
def test_sliding_means_are_accurate_beside_their_own_terms(rng, size):
    x = rng.uniform(1, 2, (1, 2, 2500)).astype(FLOAT32)
    x[0, 0, 100], x[0, 1, [50, 2300]] = 1e30, (np.inf, np.nan)
    options = window(size, 1, size // 2)
    y = pyconv.avg_pool(x, algorithm="sliding", **options)
    assert_equal(y, reference.avg_pool(x, **options), rtol=2e-6)
    dx = pyconv.avg_pool_backward(y, x.shape, algorithm="sliding", **options)
    assert_equal(dx, reference.avg_pool_backward(y, x, **options), rtol=5e-6)


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_sliding_windows_take_in_their_padding(rng, mode):
    x, options = integers(rng, (1, 3, 26, 40), limit=9), window(23, 1, 11, padding_mode=mode)
    for name in "max_pool", "avg_pool":
        y = getattr(pyconv, name)(x, algorithm="sliding", **options)
        want = getattr(reference, name)(x, **options)
        assert_equal(y, want[0] if name == "max_pool" else want, atol=1e-12)
        dx = getattr(pyconv, f"{name}_backward")(x, x, algorithm="sliding", **options)
        assert_equal(dx, getattr(reference, f"{name}_backward")(x, x, **options), atol=1e-12)


CIRCULAR = {
    "one brick": ((3, 5, 7, 6), window((3, 4), (1, 3), (1, 2))),
    "bricks of rows": ((1, 16, 150, 67), window(3, 1, 1)),
    "laps that overlap": ((1, 17, 151, 67), window((4, 3), 2, (2, 1))),
    "laps with a gap": ((1, 16, 151, 67), window((5, 2), (3, 1), ((1, 0), (0, 1)))),
    "a line": ((1, 16, 20003), window(7, 3, 3)),
    "bricks on every axis": ((1, 16, 9, 11, 1301), window(3, 2, 1)),
    "one pass for each axis": ((1, 16, 90, 61), window((5, 4), 1, 2)),
}


@VARIANTS
@pytest.mark.parametrize("name", CIRCULAR)
def test_pooling_wraps_around_with_no_copy(rng, name, dtype, arrange):
    shape, options = CIRCULAR[name]
    x = arrange(integers(rng, shape, limit=20).astype(dtype))
    for op, own in ("max_pool", {}), ("avg_pool", {"divisor_override": 2}):
        keywords = options | own | {"padding_mode": "circular"}
        want = getattr(reference, op)(x, **keywords)
        y = getattr(pyconv, op)(x, **keywords)
        assert_equal(y, want if own else want[0], op)
        dy, op = arrange(integers(rng, y.shape).astype(dtype)), f"{op}_backward"
        dx = getattr(pyconv, op)(dy, x, out=np.full_like(x, np.nan), **keywords)
        assert_equal(dx, getattr(reference, op)(dy, x, **keywords), op)
        assert pyconv.explain(getattr(pyconv, op), dy, x, **keywords).workspace_bytes == 0


PATCHES = {
    "bricks of rows": ((1, 2, 300, 290), window(3, 1, 1)),
    "every other pixel": ((1, 3, 300, 291), window(3, 2, 2, dilation=(2, 1))),
    "rows of taps": ((2, 1, 150001), window(70, 18, 33)),
    "exact tiles": ((1, 2, 320, 336), window(16, 16, (8, 0))),
    "tiles with a remainder": ((1, 3, 300, 301), window(7)),
    "bricks on every axis": ((1, 40, 3, 2, 2000), window((2, 2, 5), (1, 1, 3), 2)),
    "groups of channels": ((1, 70001, 4), window(2, 1, 1)),
    "a kernel as large as the image": ((2, 3, 20, 33), window((20, 33), 1)),
    "whole rows": ((2, 3, 40, 7), window((5, 7), (2, 1), (3, 0))),
    "whole planes": ((1, 2, 9, 6, 5), window((4, 6, 5), 1, (1, 0, 0))),
    "a kernel nearly as large": ((2, 3, 20, 33), window((19, 32), (1, 2), (1, 2))),
    "wrapped rows": ((1, 2, 300, 290), window(3, (1, 2), 2, padding_mode="circular")),
    "many reflected planes": ((3, 7, 40, 41), window(3, 1, 1, padding_mode="reflect")),
    "reflected tiles": ((1, 2, 320, 336), window(4, 4, (2, 0), padding_mode="reflect")),
    "a replicated line": ((1, 2, 150001), window(9, 2, 6, padding_mode="replicate")),
}


@VARIANTS
@pytest.mark.parametrize("name", PATCHES)
def test_patches_across_seams(rng, name, dtype, arrange):
    shape, options = PATCHES[name]
    x = arrange(integers(rng, shape).astype(dtype))
    want = reference.im2col(x, **options)
    columns = arrange(np.full(want.shape, np.nan, dtype))
    assert_equal(pyconv.im2col(x, out=columns, **options), want)
    image = pyconv.col2im(columns, shape[2:], out=np.full_like(x, np.nan), **options)
    assert_equal(image, reference.col2im(want, shape[2:], **options))


BROADCASTS = {
    "a ragged last block": ((3, 5, 4099), (5, 1)),
    "blocks of short rows": ((70001, 3), (70001, 1)),
    "chunks of short rows": ((200003, 3), (3,)),
    "chunks of one sum": ((1000003,), ()),
    "chunks of ragged sums": ((150, 4101), (4101,)),
    "a middle axis": ((7, 301, 130), (7, 1, 130)),
    "rows from an outer axis": ((5001, 2, 3, 2), (2, 1, 2)),
    "many folds": ((65, 66, 1025), (65, 1, 1)),
}


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64, BFLOAT16, np.dtype(np.int32)], ids=str)
@pytest.mark.parametrize("name", BROADCASTS)
def test_map_reduce_across_seams(rng, name, dtype):
    shape, factor_shape = BROADCASTS[name]
    x, dz, y = (np.asarray(integers(rng, s)).astype(dtype) for s in (shape, shape, factor_shape))
    want = reference.multiply_backward(dz, x, y)
    for other in (x, np.asfortranarray(x)):
        assert_equal(pyconv.multiply(other, y), reference.multiply(x, y))
        for got, gradient in zip(pyconv.multiply_backward(dz, other, y), want, strict=True):
            assert_equal(got, gradient)


def test_a_long_sum_does_not_drift(rng):
    x = gaussian(rng, 2 * 10**7, FLOAT32) + 100
    total = pyconv.multiply_backward(x, x, np.float32(1), needs=("y",)).y
    assert_close(total, np.dot(x.astype(np.float64), x), tolerance=5e-7)


def test_bits_do_not_depend_on_the_thread_count(rng):
    x = gaussian(rng, (2, 16, 150, 131), FLOAT32)

    def results():
        yield from pyconv.multiply_backward(x, x, x[:1, :, :1, :1])
        yield pyconv.multiply_backward(x, x, np.float32(2)).y
        yield pyconv.max_pool_backward(x, x, 5, stride=1, padding=2)
        yield pyconv.avg_pool_backward(x, x, 3, stride=1, padding=1)
        yield pyconv.max_pool_backward(x, x, 25, stride=1, padding=12)
        yield pyconv.avg_pool(x, 25, stride=1)
        yield pyconv.col2im(pyconv.im2col(x, 3), x.shape[2:], 3)

    threads = pyconv.get_num_threads()
    try:
        runs = []
        for count in (1, 2, 5):
            pyconv.set_num_threads(count)
            runs.append([result.tobytes() for result in results()])
    finally:
        pyconv.set_num_threads(threads)
    assert runs[0] == runs[1] == runs[2]


def test_results_that_are_written_past_the_cache(rng):
    x = in_last_order(integers(rng, (1, 32, 258, 514)).astype(FLOAT32))
    assert x.nbytes > 16 << 20
    assert np.array_equal(pyconv.multiply(x, x[:, :, :1, :1]), x * x[:, :, :1, :1])
    dy = x[:, :, ::2, ::2]
    spread = dy.repeat(2, axis=2).repeat(2, axis=3)
    assert np.array_equal(pyconv.avg_pool_backward(dy, x, 2), spread / 4)
    spread[:, :, 1::2] = spread[:, :, :, 1::2] = 0
    assert np.array_equal(pyconv.max_pool_backward(dy, np.ones_like(x), 2), spread)


@pytest.mark.parametrize("length", [3, 5, 9, 17, 40])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_copies_of_integers_keep_bits_that_would_be_nan(dtype, length, rng):
    """They share the code of the floating-point type of their size."""
    infinity = np.array(np.inf, f"f{np.dtype(dtype).itemsize}").view(dtype)
    x = infinity + rng.integers(1, 1000, (2, length, 3 * length), dtype)
    for stride in (1, 2, 3):
        assert_equal(pyconv.im2col(x, 1, stride=stride), x[..., ::stride])
    assert_equal(pyconv.add(x, x[..., :1]), x + x[..., :1])
    assert_equal(pyconv.add(x, np.asfortranarray(x)), x + x)
