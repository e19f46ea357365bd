"""Every filter algorithm against the oracle."""

from dataclasses import replace

import numpy as np
import pytest

import pyconv
from pyconv._bindings import calls
from pyconv._filter import Filter, apply
from support import host, put, seeded
from support.filters import (
    KINDS,
    PAD_MODES,
    check_bound,
    check_random_filter,
    oracle,
    random_filter,
    results,
    rough,
)

each_kind = pytest.mark.parametrize("kind", KINDS)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the oracle's, on NaN


@each_kind
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_result_is_accurate_beside_its_own_terms(kind, dtype, device):
    rng = seeded((kind, dtype))
    for _ in range(40):
        check_random_filter(rng, kind, np.dtype(dtype), device)


@pytest.mark.parametrize("kind", ["correlate", "resample"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weights_that_are_not_finite_spare_zero_padding(kind, dtype, device):
    rng = seeded((kind, dtype))

    def draw(shape):
        w = rng.standard_normal(shape).astype(dtype)
        w.flat[rng.integers(w.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
        return w

    for _ in range(30):
        f, shape = random_filter(rng, kind, draw)
        modes = tuple(mode if rng.random() < 0.3 else "zeros" for mode in f.modes)
        f = replace(f, modes=modes, padding_value=0)
        check_bound(rng, f, rough(rng, shape, dtype), np.dtype(dtype), device)


@each_kind
def test_integers_are_exact_and_wrap(kind, device):
    rng = seeded(kind)
    types = [np.dtype(code) for code in "bBhHiIlL"]
    for _ in range(60):
        weights_type = rng.choice(["f4", "f8", "i8"])
        f, shape = random_filter(
            rng, kind, lambda s, t=weights_type: rng.integers(-2, 3, s).astype(t)
        )
        x = rng.integers(0, 100 if len(f.axes) < 3 else 4, shape).astype(rng.choice(types))
        # Between passes and terms, a wide type's wrapped values would be too large to stay exact.
        outputs = ["i8"] if f.magnitude else ["i1", "u1", "i8"] if kind == "separable" else types
        dtype = np.dtype(rng.choice(outputs))
        expected = oracle(f, x, dtype)
        for name, y in results(rng, f, x, expected.shape, dtype, device):
            np.testing.assert_array_equal(y, expected, f"{name} {f}", strict=True)


@pytest.mark.parametrize("kind", ["max", "min", "footprint", "mean"])
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
def test_small_integers_over_their_whole_range(kind, dtype, device):
    rng, limits = seeded((kind, dtype)), np.iinfo(dtype)
    for _ in range(15):
        f, shape = random_filter(rng, kind, None)
        f = replace(f, padding_value=float(rng.choice([0, limits.min, limits.max, 2.5])))
        x = rng.integers(limits.min, limits.max + 1, shape, dtype)
        expected = oracle(f, x, x.dtype)
        for name, y in results(rng, f, x, expected.shape, x.dtype, device):
            np.testing.assert_array_equal(y, expected, f"{name} {f}", strict=True)


@pytest.mark.parametrize("kind", ["correlate", "separable", "mean", "resample"])
@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_complex_operands(kind, dtype, device):
    rng, dtype = seeded((kind, dtype)), np.dtype(dtype)

    def draw(shape, may_be_complex=kind != "separable"):
        z = (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
        return z if may_be_complex and rng.random() < 0.7 else z.real.copy()

    for _ in range(15):
        f, shape = random_filter(rng, kind, draw)
        x = draw(shape, True)
        value = rng.choice([0, 2 - 1j]) if np.iscomplexobj(x) else 1.0
        conjugate = kind != "mean" and rng.random() < 0.5
        f = replace(f, magnitude=False, conjugate=conjugate, padding_value=value)
        check_bound(rng, f, x, dtype, device)


@pytest.mark.parametrize("kind", ["separable", "mean", "max"])
@pytest.mark.parametrize(
    ("shape", "sizes"), [((700, 900), (33, 21)), ((40, 90, 300), (5, 9, 11)), ((900, 70), (700, 3))]
)
def test_images_of_many_tiles(kind, shape, sizes, device, rng):
    weights = rng.random((1, sum(sizes)), np.float32) if kind == "separable" else None
    axes, modes = tuple(range(len(shape))), ("zeros", "circular", "zeros")[: len(shape)]
    f = Filter(kind, axes, sizes, tuple(k // 2 for k in sizes), modes, weights, padding_value=0.5)
    check_bound(rng, f, rng.random(shape, np.float32), np.dtype("f4"), device)


@pytest.mark.parametrize("kind", ["mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "float32", "float64"])
def test_boxes_too_long_for_a_halo(kind, dtype, device):
    rng, dtype = seeded((kind, dtype)), np.dtype(dtype)
    for shape, axes, sizes in [
        ((150, 170), (0, 1), (int(rng.integers(200, 257)), int(rng.integers(30, 90)))),
        ((2, 40, 50, 3), (1, 2), (int(rng.integers(257, 300)), 2)),
        ((50, 12, 30), (2, 0, 1), (3, int(rng.integers(60, 120)), 5)),
    ]:
        before = tuple(int(rng.integers(size)) for size in sizes)
        modes = tuple(map(str, rng.choice(list(PAD_MODES), len(axes))))
        f = Filter(kind, axes, sizes, before, modes, padding_value=float(rng.choice([0, 3])))
        if dtype.kind == "f":
            x = rng.standard_normal(shape).astype(dtype)
            x.flat[rng.integers(x.size, size=3)] = np.nan, np.inf, 1e12
            assert "tiled" in check_bound(rng, f, x, dtype, device)
            continue
        # Windows that hold nothing but the largest value test the division.
        x = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
        x[..., : shape[-1] // 2] = np.iinfo(dtype).max
        expected = oracle(f, x, dtype)
        for name, y in results(rng, f, x, shape, dtype, device):
            np.testing.assert_array_equal(y, expected, f"{name} {f}", strict=True)


@pytest.mark.parametrize("kind", ["separable", "mean"])
def test_wide_windows_need_no_array_of_the_full_size(kind, rng):
    """A product of three lines has the product of their results."""
    lines, size = [rng.random(length) for length in (250, 160, 120)], 101
    taps = rng.random((1, size)) if kind == "separable" else None
    one = Filter(kind, (0,), (size,), (40,), ("symmetric",), taps)
    weights = None if taps is None else np.tile(taps, 3)
    f = Filter(kind, (0, 1, 2), one.sizes * 3, one.before * 3, one.modes * 3, weights)
    x = np.einsum("i,j,k", *lines)[::-1]
    with pytest.raises(calls.Planned) as planned:
        apply(f, x, x.dtype, stream=calls.Planned)
    assert planned.value.args[0] < 0.6 * x.nbytes
    lines[0] = lines[0][::-1]
    expected = np.einsum("i,j,k", *(oracle(one, line, x.dtype).astype(float) for line in lines))
    np.testing.assert_allclose(apply(f, x, x.dtype, np.empty(x.shape)[::-1]), expected, 1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(30000,), (9000, 200)])
def test_a_long_mean_of_equal_terms_stays_accurate(dtype, shape):
    x = np.full(shape, 0.1, dtype)
    y = apply(Filter("mean", (0,), (8191,), (4095,), ("replicate",)), x, x.dtype)
    np.testing.assert_allclose(y, x, rtol=1e-13 if dtype == "float64" else 2e-5)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32", "float64"])
@pytest.mark.parametrize("size", [65, 130, 1031, 9999, 700_001])
def test_long_boxes_along_a_line(size, dtype, rng):
    x = rng.integers(0, 200, 3 * size + 1000).astype(dtype)
    x[rng.integers(len(x))] = 255
    f = Filter("mean", (0,), (size,), (0,), ("zeros",), output_size=(len(x) - size + 1,))
    sums = np.cumsum(np.r_[0, x], dtype=float)
    means = ((sums[size:] - sums[:-size]) / size).astype(dtype)
    np.testing.assert_allclose(apply(f, x, x.dtype), means, 1e-13 if dtype == "float64" else 2e-5)
    peaks = np.cumsum(np.r_[0, x == 255])
    found = apply(replace(f, kind="max"), x, x.dtype)
    np.testing.assert_array_equal(found == 255, peaks[size:] > peaks[:-size])


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_integer_means_are_exact_at_every_level(dtype):
    for size in range(2, 40):
        x = np.arange(np.iinfo(dtype).max + 1, dtype=dtype).repeat(size)  # so every sum occurs
        f = Filter("mean", (0,), (size,), (0,), ("zeros",), output_size=(len(x) - size + 1,))
        np.testing.assert_array_equal(apply(f, x, x.dtype), x[: 1 - size])


def test_a_mean_of_fill_values_does_not_overflow(device):
    x = np.full((40, 200), np.finfo("f4").min)
    f = Filter("mean", (0, 1), (5, 13), (2, 6), ("symmetric",) * 2)
    np.testing.assert_allclose(host(apply(f, put(x, device), x.dtype)), x, rtol=1e-6)


@pytest.mark.parametrize("largest", [1000, 2**45, 2**62])
@pytest.mark.parametrize("size", [3, 21])
def test_64_bit_integers_with_one_large_value(size, largest, device, rng):
    for operand in range(2):
        x, w = arrays = rng.integers(-99, 99, (70, 90)), rng.integers(-9, 9, (size, size))
        arrays[operand][-1, -2] = -largest - 1
        windows = np.lib.stride_tricks.sliding_window_view(x, w.shape)
        expected = np.einsum("ijkl,kl", windows, w)
        f = Filter("correlate", (0, 1), w.shape, (0, 0), ("zeros",) * 2, w, 0, expected.shape)
        for name, y in results(rng, f, x, expected.shape, x.dtype, device):
            np.testing.assert_array_equal(y, expected, name, strict=True)
    with pytest.raises(calls.Planned) as planned:
        apply(f, x, x.dtype, stream=calls.Planned)
    assert planned.value.args[1][0][0] == "as_float"


def test_64_bit_integers_stay_exact(device):
    x, w = np.array([2**60 + 1, -3, 2**61 + 5]), np.array([1, 2, -1])
    f = Filter("correlate", (0,), (3,), (2,), ("zeros",), w, output_size=(5,), flip=True)
    assert host(apply(f, put(x, device), x.dtype)).tolist() == np.convolve(x, w).tolist()


@pytest.mark.parametrize("size", [21, 201])
def test_results_do_not_depend_on_the_thread_count(size, rng):
    x = rng.standard_normal((600, 700), np.float32)
    f = Filter("mean", (0, 1), (size, size), (10, 10), ("symmetric",) * 2)
    count, found = pyconv.get_num_threads(), []
    try:
        for threads in (1, 5):
            pyconv.set_num_threads(threads)
            found.append(apply(f, x, x.dtype))
    finally:
        pyconv.set_num_threads(count)
    np.testing.assert_array_equal(*found)
