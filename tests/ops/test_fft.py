"""The FFT keeps each result within the bound of its own window, on data that defeats FFTs."""

import itertools

import numpy as np
import pytest

import pyconv
from pyconv._filter import Filter, apply
from support import COMPLEX_DTYPES, FIRST, FLOAT64, LAST, host, put
from support.conv_checks import Variant, calls, check_all
from support.conv_problems import conv, transposed
from support.error_bound import whole_limit
from support.filters import PAD_MODES, magnitudes, oracle

TOLERANCE = {np.float32: 2e-5, np.float64: 1e-13}
each_type = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def correlation(w, axes=None, mode="zeros", before=None, **options):
    axes = tuple(range(w.ndim)) if axes is None else axes
    sizes = tuple(w.shape[axis] for axis in axes)
    before = tuple(size // 2 for size in sizes) if before is None else before
    return Filter("correlate", axes, sizes, before, (mode,) * len(axes), w, **options)


def assert_within_bound(got, want, sums, label=None):
    is_finite = np.isfinite(want)
    np.testing.assert_array_equal(got[~is_finite], want[~is_finite], str(label))
    error = abs(got[is_finite] - want[is_finite])
    assert (error <= TOLERANCE[got.dtype.type] * sums[is_finite]).all(), label


def by_fft(f, x, device, dtype=None):
    return host(apply(f, put(x, device), np.dtype(dtype or x.dtype), algorithm="fft"))


def check(f, x, device, label=None):
    got = by_fft(f, x, device)
    with np.errstate(invalid="ignore"):
        want, sums = oracle(f, x, x.dtype), magnitudes(f, x)
    assert_within_bound(got, want, sums, label)
    if all(np.array_equal(a, np.round(a), equal_nan=True) for a in (x, f.weights)):
        is_small = sums < whole_limit(x.dtype)
        assert np.array_equal(got[is_small], want[is_small]), label


def index(shape):
    return np.arange(np.prod(shape)).reshape(shape)


def radius(shape):
    """From the centre, and 1 at the middle of each side."""
    return np.sqrt(sum(a**2 for a in np.ix_(*(np.linspace(-1, 1, n) for n in shape))))


def scattered(rng, x, share, values):
    return np.where(rng.random(x.shape) < share, values, x)


def stars(rng, background, share=0.002):
    return scattered(rng, background, share, 10 ** rng.uniform(1, 8, background.shape))


def masked(x, value):
    return np.where(abs(radius(x.shape) - 0.6) < 0.3, value, x)


def infinities(rng, shape):
    return rng.choice([np.inf, -np.inf, np.nan], shape)


IMAGES = {
    "plain": lambda rng, s: rng.uniform(0, 250, s),
    "signed": lambda rng, s: rng.standard_normal(s),
    "flat": lambda rng, s: np.full(s, 0.7),
    "fading": lambda rng, s: rng.standard_normal(s) * 10 ** (-9 * radius(s)),
    "every scale": lambda rng, s: rng.standard_normal(s) * 10 ** rng.uniform(-12, 12, s),
    "tone": lambda rng, s: np.cos(np.pi / 2 * index(s)) * np.exp(-8 * radius(s) ** 2),
    "stars": lambda rng, s: stars(rng, rng.random(s)),
    "bright sources": lambda rng, s: scattered(rng, rng.random(s), 0.02, 1e15),
    "stars on zeros": lambda rng, s: stars(rng, np.zeros(s)),
    "stars and NaN": lambda rng, s: scattered(rng, stars(rng, rng.random(s)), 0.001, np.nan),
    "crowded stars": lambda rng, s: stars(rng, rng.random(s), 0.1),
    "zero mask": lambda rng, s: masked(rng.uniform(0, 250, s), 0),
    "NaN mask": lambda rng, s: masked(rng.uniform(0, 250, s), np.nan),
    "infinite mask": lambda rng, s: masked(rng.uniform(0, 250, s), -np.inf),
    "fill value": lambda rng, s: masked(rng.random(s), 1e20),
    "a few infinities": lambda rng, s: scattered(rng, rng.random(s), 0.001, infinities(rng, s)),
    "counts": lambda rng, s: rng.integers(0, 4096, s),
    "signed counts": lambda rng, s: masked(rng.integers(-60000, 60000, s), 1),
    "huge counts": lambda rng, s: masked(rng.integers(0, 2**46, s), 3),
    "huge": lambda rng, s: rng.random(s) * 1e33,
    "tiny": lambda rng, s: rng.random(s) * 1e-18,
}
KERNELS = {
    "plain": lambda rng, s: rng.random(s),
    "signed": lambda rng, s: rng.standard_normal(s),
    "negative": lambda rng, s: np.full(s, -0.1),
    "gaussian": lambda rng, s: np.exp(-12 * radius(s) ** 2),
    "disc": lambda rng, s: 0.3 * (radius(s) < 0.9),
    "whole": lambda rng, s: rng.integers(-3, 4, s),
}


@each_type
@pytest.mark.parametrize("image", IMAGES)
def test_each_result_keeps_its_own_bound(image, dtype, rng, device):
    shapes = itertools.cycle([((70, 90), (11, 9)), ((6000,), (101,)), ((14, 20, 30), (4, 5, 5))])
    for kernel, skip_zeros in [
        *((name, False) for name in KERNELS),
        ("disc", True),
        ("whole", True),
    ]:
        shape, size = next(shapes)
        w = KERNELS[kernel](rng, size).astype(dtype)
        check(
            correlation(w, skip_zeros=skip_zeros),
            IMAGES[image](rng, shape).astype(dtype),
            device,
            kernel,
        )


@each_type
@pytest.mark.parametrize("image", ["signed", "fading", "stars", "stars on zeros", "huge counts"])
def test_a_kernel_that_makes_wider_transforms_pay(image, dtype, rng, device):
    for kernel in "gaussian", "whole":
        w, x = KERNELS[kernel](rng, (31, 33)), IMAGES[image](rng, (90, 100))
        check(correlation(w.astype(dtype)), x.astype(dtype), device, kernel)


@each_type
@pytest.mark.parametrize("value", [0, np.nan, 1e20])
def test_masks_under_kernels_of_any_length(value, dtype, rng, device):
    """A GPU finds the windows that meet a mask by widening it 16 times at a step."""
    for shape, size in [
        ((9000,), (256,)),
        ((9000,), (257,)),
        ((90, 140), (17, 33)),
        ((24, 30, 40), (2, 1, 18)),
    ]:
        x = masked(rng.random(shape), value).astype(dtype)
        x.flat[rng.integers(x.size, size=4)] = 0.5, 1e20, np.nan, 0
        check(correlation(rng.uniform(0.1, 1, size).astype(dtype)), x, device, size)


@each_type
@pytest.mark.parametrize("value", [0, 1e20])
def test_the_tails_of_a_gaussian_beside_a_mask(value, dtype, rng, device):
    """These results are summed directly, from the few terms that are not zero, or are bright."""
    for shape, size, whole in [
        ((130, 150), (35, 41), False),
        ((12000,), (2500,), False),
        ((130, 150), (19, 70), True),
    ]:
        x, w = rng.uniform(-50, 250, shape), np.exp(-20 * radius(size) ** 2)
        if whole:
            x, w = np.round(x), np.round(w * 2**20)
        x = np.where((radius(shape) > 0.7) == (value != 0), value, x)
        check(correlation(w.astype(dtype), mode="symmetric"), x.astype(dtype), device, size)


def wave(rng, n):
    """A signal whose spectrum, or whose energy, is concentrated: rounding errors then add up."""
    i, rate = np.arange(n), rng.choice([0, 1 / 16, 1 / 4, 3 / 8, 1 / 2, rng.random()])
    carrier = rng.choice([np.cos(2 * np.pi * rate * i), np.cos(np.pi * i * i / n), i % 64 < 5])
    return carrier * rng.uniform(1, 2)


@each_type
def test_the_error_estimate_holds_for_concentrated_spectra(dtype, rng, device):
    """The signal fades, so some results stand with as little to spare as the guard allows."""
    for _ in range(25):
        x = wave(rng, 8000) * np.minimum(1, np.geomspace(1e8, 1e-3, 8000))
        check(correlation(wave(rng, rng.integers(200, 700)).astype(dtype)), x.astype(dtype), device)


@each_type
def test_any_geometry(dtype, rng, device):
    """Windows that overhang or miss the input, other axes, and kernels that differ along them."""
    for _ in range(60):
        rank = rng.integers(1, 6)
        shape = rng.integers(1, [900, 70, 22, 13, 7][rank - 1], rank)
        axes = tuple(rng.permutation(rank)[: rng.integers(1, 5)].tolist())
        longest = [60, 12, 6, 4][len(axes) - 1]
        size = [
            rng.integers(1, longest) if a in axes else rng.choice([1, shape[a]])
            for a in range(rank)
        ]
        f = correlation(
            rng.standard_normal(size).astype(dtype),
            axes,
            rng.choice(["zeros"] * 4 + list(PAD_MODES)),
            tuple(int(rng.integers(-2, size[a] + 3)) for a in axes),
            output_size=tuple(int(rng.integers(1, shape[a] + size[a] + 3)) for a in axes),
            padding_value=rng.choice([0, 0, 0, 2.5, np.nan]),
        )
        x = scattered(rng, rng.standard_normal(shape), 0.002, rng.choice([1e9, np.nan]))
        check(f, np.asarray(x.astype(dtype), order=rng.choice(["C", "F"])), device, f)


@each_type
@pytest.mark.parametrize("weight", [np.nan, np.inf, 0])
def test_a_kernel_that_is_not_finite_or_all_zeros(weight, dtype, rng, device):
    w = (rng.random((7, 9)) * (weight != 0)).astype(dtype)
    w[2, 3] = weight
    x = scattered(rng, rng.standard_normal((40, 50)), 0.003, infinities(rng, (40, 50)))
    for skip_zeros in False, True:
        check(correlation(w, skip_zeros=skip_zeros, padding_value=1), x.astype(dtype), device)


@each_type
@pytest.mark.parametrize("skip_zeros", [False, True])
def test_areas_of_infinities_under_weights_of_both_signs(skip_zeros, dtype, rng, device):
    ring = (1 - 8 * radius((21, 23)) ** 2) * (radius((21, 23)) < 1.1)
    sparse = scattered(rng, np.zeros((21, 23)), 0.4, rng.uniform(-0.1, 1, (21, 23)))
    for w, values in [
        (ring, (np.inf, -np.inf, np.nan)),
        (sparse, (np.inf, -np.inf, np.nan)),
        (ring, (np.inf, 0, 1e20)),
        (sparse, (-np.inf, -np.inf, 0)),
    ]:
        x = rng.random((120, 150))
        x[20:50, 30:70], x[55:90, 60:110], x[100:, :20] = values
        check(correlation(w.astype(dtype), skip_zeros=skip_zeros), x.astype(dtype), device)


@each_type
def test_whole_windows_are_exact_beside_fractions(dtype, rng, device):
    x = rng.integers(0, 4096, (90, 120)).astype(dtype)
    x[:, 100:] += 0.3
    f = correlation(rng.integers(-9, 10, (13, 13)).astype(dtype))
    got = by_fft(f, x, device)
    assert np.array_equal(got[:, :94], oracle(f, x, x.dtype)[:, :94])


@each_type
@pytest.mark.parametrize("scale", [1, 0.25])
def test_integer_results_do_not_fall_short(scale, dtype, rng, device):
    x = masked(rng.integers(0, 200, (100, 120)), 64).astype(np.uint8)
    f = correlation((rng.integers(0, 3, (16, 16)) * scale).astype(dtype), mode="symmetric")
    got = by_fft(f, x, device, np.int32)
    assert np.array_equal(got, oracle(f, x, got.dtype))


def test_a_flat_integer_image_stays_flat(device):
    x = np.full((200, 300, 3), 101, np.uint8)
    f = correlation(np.full((15, 15, 1), 1 / 225), (0, 1), "replicate")
    assert (by_fft(f, x, device) == 101).all()


LARGE = {
    "slots": ((3_000_000,), (60_000,)),
    "one signal": ((300_000,), (300_000,)),
    "one image": ((400, 500), (400, 500)),
    "volume": ((70, 120, 130), (31, 21, 21)),
}


@each_type
@pytest.mark.parametrize("name", LARGE)
def test_large_kernels_at_any_thread_count(name, dtype, rng, device):
    shape, size = LARGE[name]
    x = (rng.standard_normal(shape) * 10 ** (-3 * radius(shape))).astype(dtype)
    x.flat[[5, x.size // 3]] = np.nan, 1e8
    w = rng.random(size).astype(dtype)
    outputs = tuple(n + k - 1 for n, k in zip(shape, size, strict=True))
    f = correlation(w, before=tuple(k - 1 for k in size), output_size=outputs)
    threads, results = pyconv.get_num_threads(), []
    try:
        for count in 1, 3:
            pyconv.set_num_threads(count)
            results.append(by_fft(f, x, device))
    finally:
        pyconv.set_num_threads(threads)
    assert results[0].tobytes() == results[1].tobytes()

    padded = np.pad(x, [(k - 1, k - 1) for k in size])
    corners = list(itertools.product(*((0, n - 1) for n in outputs)))
    for place in corners + list(rng.integers(0, outputs, (40, len(size)))):
        window = padded[tuple(slice(o, o + k) for o, k in zip(place, size, strict=True))]
        terms = window.astype(np.longdouble) * w
        got = results[0][tuple(place)]
        assert_within_bound(got[None], terms.sum()[None], abs(terms).sum()[None], place)


def test_a_kernel_of_millions_of_taps(rng, device):
    """A GPU takes such a transform in three parts. Under ones, a running sum is the oracle."""
    x, taps = rng.integers(-99, 100, 4_400_000), 4_300_000
    f = correlation(np.ones(taps), before=(0,), output_size=(len(x) - taps + 1,))
    sums = np.cumsum(np.r_[0, x])
    assert np.array_equal(by_fft(f, x.astype(float), device), sums[taps:] - sums[:-taps])


LARGE_KERNELS = [
    conv((2, 4, 40, 50), 6, (15, 13), padding=(7, 12), groups=2),
    conv((3, 2, 3000), 2, 201, padding=100),
    conv((1, 2, 14, 15, 16), 3, 6, padding=2),
    transposed((2, 3, 30, 31), 3, 17, padding=3, groups=3),
]


@pytest.mark.parametrize("problem", LARGE_KERNELS, ids=repr)
def test_every_pass_of_a_convolution(problem, device):
    variants = [
        Variant(data="non-finite"),
        Variant(data="filled-x", layout=LAST),
        Variant(data="wide-pixels", workspace_mb=1),
        Variant(data="large-counts"),
        Variant(FLOAT64, data="wide-everything", layout=LAST),
        Variant(FLOAT64, data="blobs", layout=FIRST),
        Variant(COMPLEX_DTYPES[0], data="gaussian"),
    ]
    assert len(calls(problem, Variant(), device, "fft")) >= 3
    check_all([(problem, variant) for variant in variants], device, "fft")


def test_a_convolution_takes_it_for_large_kernels_within_the_cap(rng):
    x, w = rng.random((2, 4, 300, 300), np.float32), rng.random((16, 4, 31, 31), np.float32)
    want = pyconv.conv(x[:1, :, :60], w, algorithm="implicit_gemm")
    for cap in 4096, 8, 3:
        plan = pyconv.explain(pyconv.conv, x, w, workspace_mb=cap)
        assert plan.algorithm == "fft"
        assert plan.workspace_bytes + plan.tile_bytes <= cap * 2**20
        np.testing.assert_allclose(pyconv.conv(x, w, workspace_mb=cap)[:1, :, :30], want, 4e-5)
    assert pyconv.explain(pyconv.conv, x, w, workspace_mb=0).algorithm != "fft"
    assert pyconv.explain(pyconv.conv, x, w[..., :5, :5]).algorithm != "fft"
