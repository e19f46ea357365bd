"""The CPU's Winograd on data near the limits of its guard.

What the guard refuses comes from an ordinary product, so each test also sees to it that Winograd's
own results are among those it checks.
"""

import numpy as np
import pytest

import pyconv
from support import (
    FLOAT32,
    FLOAT64,
    Failures,
    assert_close,
    assert_equal,
    in_last_order,
    reference,
    seeded,
)
from support.conv_problems import conv, transposed
from support.error_bound import assert_within_bound, expect_backward, expect_forward


def all_passes(op, x, w, dy, **keywords):
    gradients = getattr(pyconv, f"{op}_backward")(dy, x, w, **keywords)
    return getattr(pyconv, op)(x, w, **keywords), gradients.x, gradients.w


DENSE = [
    conv((2, 64, 22, 25), 48, 3, padding=1),
    conv((1, 32, 8, 14, 14), 32, 3, padding=1),
    conv((1, 64, 40, 40), 64, 3, padding=2, dilation=2),
    conv((2, 96, 19, 20), 64, 5, padding=2, groups=2),
    conv((2, 40, 33, 30), 72, 5, stride=2, padding=2),
    conv((2, 300, 300), 64, 4),
    transposed((6, 128, 10, 12), 40, 4, stride=2, padding=1),
]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("problem", DENSE, ids=repr)
def test_dense_data_are_admitted_also_after_a_relu(problem, dtype, rng):
    x, w, dy = (rng.standard_normal(s).astype(dtype) for s in (problem.x, problem.w, problem.y))
    x, op, options = np.maximum(x, 0), problem.op, problem.options
    if dtype == FLOAT64:
        x, w = in_last_order(x), in_last_order(w)
    fast, plain = (
        all_passes(op, x, w, dy, algorithm=name, **options)
        for name in ("winograd", "implicit_gemm")
    )
    right = expect_forward(op, x, w, **options), *expect_backward(op, dy, x, w, **options)
    for name, got, other, want in zip(("y", "dx", "dw"), fast, plain, right, strict=True):
        assert_within_bound(got, want, name)
        assert (got != other).mean() > 0.5, f"{name} was left to implicit_gemm"


def weight_gradients(dy, x, shape, op="conv", **options):
    """By Winograd, where its guard allows, and by an ordinary product."""
    backward = getattr(pyconv, f"{op}_backward")
    return [
        backward(dy, x, shape, needs=("w",), algorithm=name, **options).w
        for name in ("winograd", "implicit_gemm")
    ]


BETWEEN_RELUS = [
    conv((4, 64, 36, 41), 80, 3, padding=1),
    conv((1, 40, 12, 24, 24), 64, 3, padding=1),
    conv((2, 64, 64, 64), 64, 3, padding=2, dilation=2, padding_mode="reflect"),
    conv((4, 128, 40, 40), 128, 3, padding=1, groups=2),
    conv((4, 96, 64, 64), 128, 6, stride=2, padding=2),
]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("problem", BETWEEN_RELUS, ids=repr)
def test_a_weight_gradient_is_admitted_with_half_zeros_in_both_images(problem, dtype, rng):
    x, dy = (rng.standard_normal(s).astype(dtype) for s in (problem.x, problem.y))
    x, dy = np.maximum(x, 0), dy * (rng.random(dy.shape) < 0.5)
    op, options, before = problem.op, problem.options, pyconv.get_num_threads()
    fast, plain = weight_gradients(dy, x, problem.w, op, **options)
    try:
        pyconv.set_num_threads(23)
        assert_equal(weight_gradients(dy, x, problem.w, op, **options)[0], fast)
    finally:
        pyconv.set_num_threads(before)
    assert (fast != plain).mean() > 0.85  # a product in other chunks would differ in fewer
    assert_within_bound(fast, expect_backward(op, dy, x, np.ones(problem.w, dtype), **options)[1])


@pytest.mark.parametrize("faint", [0, 1e-6])
def test_one_pair_of_channels_that_never_meet_at_a_tap_is_refused(faint, rng):
    x, dy = rng.standard_normal((2, 4, 64, 36, 40)).astype(FLOAT32)
    x, dy = np.maximum(x, 0), dy * (rng.random(dy.shape) < 0.5)
    dy[:, 50, :-1, 1:] *= np.where(x[:, 37, 1:, :-1] > 0, faint, 1)
    w = np.ones((64, 64, 3, 3), FLOAT32)
    right = expect_backward("conv", dy, x, w, padding=1)[1]
    assert right.magnitudes[50, 37, 2, 0] < 0.01
    assert_within_bound(weight_gradients(dy, x, w.shape, padding=1)[0], right)


@pytest.mark.parametrize("problem", DENSE, ids=repr)
def test_a_few_bad_pixels_are_repaired_alike_at_any_thread_count(problem, rng):
    x, w, dy = (rng.standard_normal(s).astype(FLOAT32) for s in (problem.x, problem.w, problem.y))
    for image in (x, dy):
        image.flat[rng.integers(image.size, size=2)] = 1e20, -9999
        image[(0, ..., *[slice(5)] * (x.ndim - 2))] = 0
    op, options = problem.op, problem.options
    before, results = pyconv.get_num_threads(), []
    try:
        for threads in (1, 3, 23):
            pyconv.set_num_threads(threads)
            results.append(all_passes(op, x, w, dy, algorithm="winograd", **options)[:2])
    finally:
        pyconv.set_num_threads(before)
    right = expect_forward(op, x, w, **options), expect_backward(op, dy, x, w, **options)[0]
    plain = all_passes(op, x, w, dy, algorithm="implicit_gemm", **options)
    for index, name in enumerate(("y", "dx")):
        assert_within_bound(results[0][index], right[index], name)
        assert len({result[index].tobytes() for result in results}) == 1
        assert (results[0][index] != plain[index]).mean() > 0.5


@pytest.mark.parametrize(
    "padding",
    [{"padding_mode": mode} for mode in ("zeros", "reflect", "replicate", "circular", "symmetric")]
    + [{"padding_value": -3}],
    ids=str,
)
@pytest.mark.parametrize("problem", DENSE[:5], ids=repr)
def test_repairs_come_before_the_epilogue_and_read_the_padding(problem, padding, rng):
    x, w, dy = (rng.standard_normal(s).astype(FLOAT32) for s in (problem.x, problem.w, problem.y))
    scale, bias = rng.standard_normal((2, problem.outputs)).astype(FLOAT32)
    options = problem.options | padding
    dw = pyconv.conv_backward(dy, x, w, needs=("w",), algorithm="winograd", **options).w
    assert_close(dw, reference.conv_backward(dy, x, w, **options)[1], "dw")

    x[(0,) * x.ndim], x[(-1,) * x.ndim] = np.nan, 1e20
    options |= {"scale": scale, "residual": dy, "activation": "relu6"}
    want = reference.conv(x, w, bias, **options)
    y = pyconv.conv(x, w, bias, out=dy, algorithm="winograd", **options)
    assert_equal(y, want, atol=2e-3)


@pytest.mark.parametrize(
    ("x_scale", "w_scale", "dy_scale"),
    [
        (1e-8, 5e37, 1e-8),
        (5e37, 1e-8, 1e-8),
        (1e-8, 1e-8, 5e37),
        (1e-25, 1e15, 1e15),
        (1e17, 1e-25, 1e17),
    ],
)
def test_operands_whose_transforms_or_squares_leave_the_range(x_scale, w_scale, dy_scale, rng):
    x, dy = rng.uniform(1, 5, (2, 1, 32, 12, 12)) * (rng.random((2, 1, 1, 12, 12)) < 0.6)
    w = rng.uniform(-5, 5, (32, 32, 3, 3))
    x, w, dy = (a.astype(FLOAT32) for a in (x * x_scale, w * w_scale, dy * dy_scale))
    right = expect_forward("conv", x, w, padding=1), *expect_backward("conv", dy, x, w, padding=1)
    results = all_passes("conv", x, w, dy, padding=1, algorithm="winograd")
    for got, want in zip(results, right, strict=True):
        assert_within_bound(got, want)


def uneven_planes(rng, shape):
    """Planes whose bright and dim parts may be just about as far apart as the guard allows."""
    dim, period = 10 ** rng.uniform(-2.5, 0), rng.choice([2, 4])
    values = rng.uniform(1, 2, shape) if rng.random() < 0.5 else rng.standard_normal(shape)
    values *= rng.choice(
        [
            np.exp(rng.uniform(0, 2) * rng.standard_normal(shape)),
            np.where(rng.random(shape) < rng.choice([0.02, 0.1, 0.3]), 1, dim),
            np.where(rng.random(shape[-1]) < 0.2, 1, dim) * np.ones(shape),
            rng.random(shape) < rng.uniform(0.2, 1),
        ]
    )
    if rng.random() < 0.3:  # every tile the same
        values = values[..., np.arange(shape[2])[:, None] % period, np.arange(shape[3]) % period]
    return values


def channel_pattern(rng, count):
    """Factors that make the terms of a sum equal, or of one sign, or leave them unrelated."""
    signs = np.resize([1, 1, -1, -1], count)
    return rng.choice(
        [
            np.ones(count),
            1 + 10 ** rng.uniform(-7, 0) * rng.uniform(-1, 1, count),
            signs * (1 + rng.random() * rng.uniform(-1, 1, count)),
            np.where(np.arange(count) < count // 2, 1, -1.05),
            np.resize(rng.standard_normal(rng.choice([2, 3, 8, 16])), count),
            rng.random(count) < rng.uniform(0.5, 0.95),
            rng.standard_normal(count),
        ]
    ).reshape(-1, 1, 1)


KERNELS = [(3, 3), (3, 3), (2, 2), (5, 5), (1, 3), (4, 4)]


def test_a_search_for_the_worst_windows():
    admitted = 0
    with Failures() as failures:
        for seed in range(400):
            rng = seeded(seed)
            channels, kernel = rng.choice([8, 32, 128, 256]), KERNELS[seed % len(KERNELS)]
            pattern, own_planes = channel_pattern(rng, channels), rng.random(2) < 0.3
            x = uneven_planes(rng, (1, channels if own_planes[0] else 1, 10, 12)) * pattern
            shape = 4, channels if own_planes[1] else 1, *kernel
            w = (rng.choice([0, 1]) + rng.standard_normal(shape) * rng.choice([0.1, 1])) * pattern
            x, w = x.astype(FLOAT32), (w * (rng.random(kernel) < 0.9)).astype(FLOAT32)
            y = pyconv.conv(x, w, padding="same", algorithm="winograd")
            if (y != pyconv.conv(x, w, padding="same", algorithm="implicit_gemm")).any():
                admitted += 1
                with failures.case(seed):
                    assert_within_bound(y, expect_forward("conv", x, w, padding="same"))
    assert admitted > 50


def test_a_search_for_the_worst_weight_gradients():
    admitted = 0
    with Failures() as failures:
        for seed in range(400):
            rng = seeded(seed)
            shape = [(1, 1, 16, 16), (4, 1, 32, 32), (1, 1, 96, 96), (16, 1, 12, 12)][seed % 4]
            x, dy = (uneven_planes(rng, shape).astype(FLOAT32) for _ in range(2))
            w = np.ones((1, 1, *KERNELS[seed % len(KERNELS)]), FLOAT32)
            fast, plain = weight_gradients(dy, x, w.shape, padding="same")
            if (fast != plain).any():
                admitted += 1
                with failures.case(seed):
                    assert_within_bound(fast, expect_backward("conv", dy, x, w, padding="same")[1])
    assert admitted > 50


def test_bright_pixels_that_share_a_tile_of_two_dense_images():
    admitted, w = 0, np.ones((1, 1, 3, 3), FLOAT32)
    with Failures() as failures:
        for seed in range(600):
            rng = seeded(seed)
            size = 2, 1, 1, 72, 72
            x, dy = (rng.uniform(1, 2, size) * rng.choice([-1, 1], size)).astype(FLOAT32)
            place = rng.integers(x.size // 4)
            x.flat[place], dy.flat[place + rng.integers(4)] = 10 ** rng.uniform(2, 3.2, 2)
            fast, plain = weight_gradients(dy, x, w.shape, padding=1)
            if (fast != plain).any():
                admitted += 1
                with failures.case(seed):
                    assert_within_bound(fast, expect_backward("conv", dy, x, w, padding=1)[1])
    assert admitted > 50


def test_a_search_for_the_worst_weight_gradients_of_two_sparse_images():
    """Each channel is the same, as a sample of the terms is taken only if there are many."""
    admitted = 0
    with Failures() as failures:
        for seed in range(200):
            rng = seeded(seed)
            shape = [(4, 1, 32, 32), (1, 1, 72, 72), (16, 1, 16, 16)][seed % 3]
            x, dy = (uneven_planes(rng, shape) * (rng.random(shape) < 0.6) for _ in range(2))
            if seed % 2:  # bright pixels that share a tile
                place = rng.integers(x.size - 4)
                x.flat[place], dy.flat[place + rng.integers(4)] = 10 ** rng.uniform(1, 2.7, 2)
            x, dy, w = x.astype(FLOAT32), dy.astype(FLOAT32), np.ones((1, 1, 3, 3), FLOAT32)
            many = (np.repeat(image, 64, 1) for image in (dy, x))
            fast, plain = weight_gradients(*many, (64, 64, 3, 3), padding=1)
            if (fast != plain).any():
                admitted += 1
                with failures.case(seed):
                    right = expect_backward("conv", dy, x, w, padding=1)[1]
                    assert_within_bound(fast[-1:, -1:], right)
    assert admitted > 25
