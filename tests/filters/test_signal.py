"""`pyconv.signal` against SciPy."""

import itertools

import numpy as np
import pytest
import scipy.signal

from pyconv import _windows, signal
from support import BFLOAT16, Failures, assert_close, assert_equal, host, put
from support.against_scipy import (
    FLOAT_TYPES,
    WHOLE_TYPES,
    assert_like_scipy,
    assert_raises_like_scipy,
    parameters,
    picture,
    scipys,
)
from support.kinds import CuPy, Jax, Own, Torch, each_kind

MODES = ("full", "same", "valid")
EXTENSIONS = ("constant", "edge", "wrap", "symmetric", "reflect")
EXTENSIONS += ("antisymmetric", "antireflect", "smooth", "line")
PADTYPES = (*EXTENSIONS, "mean", "median", "minimum", "maximum")
ANY_RANK = (signal.convolve, signal.correlate, signal.fftconvolve, signal.oaconvolve)
SINGLE = {"float16", "float32", "complex64"}
TWO_AXES = (signal.convolve2d, signal.correlate2d)


def each(functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def test_the_signatures_are_scipys():
    for function in [getattr(signal, name) for name in signal.__all__]:
        assert parameters(function) == parameters(scipys(function))


@each(ANY_RANK + TWO_AXES)
def test_either_operand_may_be_the_larger(function, rng, device):
    shapes = [(9, 8), (4, 3), (3, 4), (1, 5), (6, 1), (1, 1), (2, 12)]
    with Failures() as failures:
        for first, second, mode in itertools.product(shapes, shapes, MODES):
            a, b = picture(rng, first, "complex128"), picture(rng, second, "complex128")
            with failures.case(first, second, mode):
                try:
                    scipys(function)(a, b, mode)
                except ValueError:
                    assert_raises_like_scipy(function, a, b, mode)
                else:
                    assert_like_scipy(function, a, b, mode, device=device)


@each(ANY_RANK)
def test_every_rank(function, rng, device):
    for rank, mode in itertools.product(range(5), MODES):
        a, b = picture(rng, (7, 5, 4, 6)[:rank], float), picture(rng, (4, 3, 2, 3)[:rank], float)
        assert_like_scipy(function, a, b, mode, device=device)
        assert_like_scipy(function, b, a, mode, device=device)
    assert type(function(2, 3)) is np.int64
    with pytest.raises(ValueError, match="spans 5 axes, and the limit is 4"):
        function(np.ones((2,) * 5), np.ones((2,) * 5))


@each(ANY_RANK + TWO_AXES)
def test_types_mix_as_in_scipy(function, rng, device):
    types = WHOLE_TYPES + FLOAT_TYPES + (("bool", "float16") if function in ANY_RANK else ())
    shapes = [(5, 6), (2, 3)] if function in TWO_AXES else [14, 4]
    options = {"method": "direct"} if function in ANY_RANK[:2] else {}
    with Failures() as failures:
        for pair in itertools.product(types, types):
            a, b = (picture(rng, shape, dtype) for shape, dtype in zip(shapes, pair, strict=True))
            if "float16" in pair:
                a, b = (v if v.dtype != "float16" else v / 1024 for v in (a, b))
            # SciPy transforms each operand in its own precision.
            tolerance = 5e-6 if SINGLE & set(pair) and function in ANY_RANK[2:] else None
            with failures.case(*pair):
                assert_like_scipy(function, a, b, device=device, tolerance=tolerance, **options)


def test_bfloat16(rng, device):
    a, b = picture(rng, 20, BFLOAT16), picture(rng, 5, BFLOAT16)
    want = np.convolve(a.astype(float), b.astype(float))
    for y, dtype in [
        (signal.convolve(put(a, device), b), BFLOAT16),
        (signal.convolve(put(a, device), b.astype("float16")), "float32"),
        (signal.fftconvolve(put(a, device), b), "float32"),
        (signal.upfirdn(b, put(a, device)), "float32"),
    ]:
        assert y.dtype == dtype
        assert_close(y, want)


@pytest.mark.parametrize("bits", [3, 12, 20, 26, 40, 62])
def test_integer_results_are_exact_and_wrap(bits, rng, device):
    a, b = (rng.integers(-(2**bits), 2**bits, length) for length in (3000, 700))
    for first, second in (a, b), (b, a):
        operands = put(first, device), put(second, device)
        assert_equal(signal.convolve(*operands, method="fft"), np.convolve(first, second))
        assert_equal(signal.correlate(*operands), np.correlate(first, second, "full"))


def test_only_wide_integers_ask_for_integer_arithmetic(monkeypatch):
    monkeypatch.setattr(signal, "Job", lambda f, x, weights, dtype: weights.dtype)
    assert signal.convolve(np.ones(3, "uint8"), np.ones(2, "uint8")) == "float32"
    assert signal.convolve(np.ones(3, "int32"), [1, 1]) == "float64"
    assert signal.convolve([-(2**51), 0], [1, 1]) == "int64"


@each(ANY_RANK[2:])
def test_the_other_axes_broadcast(function, rng, device):
    for (first, second, axes), mode in itertools.product(
        [
            ((3, 20), (3, 5), 1),
            ((3, 5), (3, 20), [-1]),
            ((1, 20), (4, 5), 1),
            ((4, 5), (1, 20), 1),
            ((9, 2, 1, 8, 3), (4, 2, 3, 3, 1), (3, 0)),
            ((3, 1), (3, 4), 1),
        ],
        MODES,
    ):
        a, b = picture(rng, first, "int16"), picture(rng, second, "int16")
        assert_like_scipy(function, a, b, mode, axes, device=device)
    assert_like_scipy(function, np.ones(0), np.ones(3), device=device)


@each(TWO_AXES)
def test_boundaries(function, rng, device):
    with Failures() as failures:
        for shape, mode, (boundary, fill), types in itertools.product(
            [(6, 7), (2, 3), (1, 1)],
            MODES,
            [("fill", 3), ("fill", [2.5]), ("wrap", 0), ("symm", 1)],
            [("int16", "uint8"), ("float64", "complex128")],
        ):
            a, b = picture(rng, shape, types[0]), picture(rng, (4, 5), types[1])
            with failures.case(shape, mode, boundary, fill, types):
                assert_like_scipy(function, a, b, mode, boundary, fill, device=device)
    assert_like_scipy(function, np.eye(5), b, fillvalue=1 - 2j, device=device)


@each(ANY_RANK)
def test_a_nan_spoils_only_its_window(function, rng, device):
    x, taps = picture(rng, 5000, float), np.hanning(301)  # whose ends are zeros
    x[2000] = np.nan
    assert_equal(function(put(x, device), taps), np.convolve(x, taps), atol=1e-8)
    short = x[1750:2010]  # the kernel is the longer now
    assert_equal(function(put(short, device), taps), np.convolve(short, taps), atol=1e-8)


@pytest.mark.parametrize("mode", EXTENSIONS)
def test_upfirdn(mode, rng, device):
    with Failures() as failures:
        for (up, down), taps, (shape, axis) in itertools.product(
            [(1, 1), (3, 1), (1, 4), (3, 2), (4, 6), (7, 19)],
            [1, 4, 23],
            [(30, -1), ((3, 4), 0), ((2, 5, 3), -2)],
        ):
            x, h = picture(rng, shape, float), rng.normal(size=taps)
            with failures.case(up, down, taps, shape):
                assert_like_scipy(signal.upfirdn, h, x, up, down, axis, mode, 2.5, device=device)


def test_the_types_of_upfirdn(rng, device):
    types = ("bool", "uint8", "int16", "int64", "float16", *FLOAT_TYPES)
    for first, second, mode in itertools.product(types, types, ["constant", "antireflect", "line"]):
        h, x = picture(rng, 5, first), picture(rng, 9, second)
        cval = 1j if "complex" in first + second else 1
        assert_like_scipy(signal.upfirdn, h, x, 2, 3, mode=mode, cval=cval, device=device)


@pytest.mark.parametrize("padtype", PADTYPES)
def test_resample_poly(padtype, rng, device):
    with Failures() as failures:
        for (up, down), dtype, window in itertools.product(
            [(2, 2), (2, 1), (1, 3), (6, 4), (160, 147)],
            ["int16", "float32", "float64", "complex64"],
            [("kaiser", 5.0), [1, 3, 4, 2], np.hanning(9).astype(np.float32)],
        ):
            x = picture(rng, (2, 31), dtype)
            # SciPy subtracts a statistic in x's own type, and so wraps or rounds.
            x = x // 2 if dtype == "int16" else x
            options = {"device": device, "tolerance": 5e-6 if dtype in SINGLE else None}
            with failures.case(up, down, dtype, window):
                assert_like_scipy(signal.resample_poly, x, up, down, 1, window, padtype, **options)


def test_every_window(rng):
    parameters = {"gauss": [9], "gss": [9], "tuk": [0.3]}
    parameters |= {"general_gauss": [1.5, 20], "ggs": [1.5, 20], "general_hamming": [0.7]}
    parameters |= {"kaiser": [8], "ksr": [2.5], "cheb": [80], "dpss": [3]}
    windows = [
        (name, *next((values for key, values in parameters.items() if name.startswith(key)), []))
        for name in _windows._WINDOWS
    ]
    windows += ["hann", "tukey", ("tukey", 0), ("tukey", 2), 6.5, ("general hamming", 0.6)]
    windows += [("dpss", 25), ("taylor", 7, 60), ("exponential", None, 9)]
    windows += [(f"{w[0]}_periodic", *w[1:]) for w in windows if isinstance(w, tuple)]
    windows += [("exponential_periodic", 20, 9), "hann_symmetric"]
    x = picture(rng, 40, float)
    with Failures() as failures:
        for window in windows:
            with failures.case(window):
                assert_like_scipy(signal.resample_poly, x, 3, 2, window=window, cval=4)
    for window in ("kbd", 4), ("dpss", 31), "dpss", ("exponential", 20, 9), ("hann", 1):
        assert_raises_like_scipy(signal.resample_poly, x, 3, 2, window=window)


def test_a_single_sample_is_extended(device):
    for mode in "edge", "reflect", "antireflect", "smooth", "line":
        assert host(signal.upfirdn([1, 1, 1], put([2.0], device), mode=mode)).tolist() == [6, 6, 6]


@each_kind(Own, Torch, CuPy, Jax, devices=("cpu", "cuda"))
def test_the_result_is_of_the_inputs_kind(kind, rng):
    def check(got, want):
        assert isinstance(got, kind.type)
        assert_close(got, want)

    large, small = picture(rng, (9, 8), "complex64"), picture(rng, (3, 4), "complex64")
    for function, mode in itertools.product(ANY_RANK + TWO_AXES, MODES):
        for a, b in (large, small), (small, large):
            want = scipys(function)(a, b, mode)
            check(function(kind.put(a), kind.put(b), mode), want)
            check(function(kind.put(a), b, mode), want)
        check(function(small, kind.put(large), mode), want)
    x, h = large.real.copy(), small[0].real.copy()
    check(signal.upfirdn(kind.put(h), kind.put(x), 2, 3), scipy.signal.upfirdn(h, x, 2, 3))
    for padtype in PADTYPES:
        want = scipy.signal.resample_poly(x, 3, 2, padtype=padtype)
        check(signal.resample_poly(kind.put(x), 3, 2, padtype=padtype), want)


def test_a_dask_array_stays_lazy(rng):
    import dask
    import dask.array as da

    def refuse(*_, **__):
        raise AssertionError("something was computed")

    x, small = picture(rng, (20, 17), "complex128"), picture(rng, (3, 4), "complex128")
    calls = [lambda module, v: module.correlate(small, v, "same")]
    calls += [lambda module, v: module.correlate2d(small, v, "valid")]
    calls += [lambda module, v: module.convolve(v.real.astype(int), [[1, 2]])]
    for padtype in PADTYPES:
        calls += [lambda module, v, p=padtype: module.resample_poly(v.real, 3, 2, padtype=p)]
    for call in calls:
        with dask.config.set(scheduler=refuse):
            lazy = call(signal, da.from_array(x, (6, 5)))
        assert_equal(lazy.compute(scheduler="sync"), call(scipy.signal, x), atol=1e-8)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        *[(function, ([[1]], [1])) for function in ANY_RANK + TWO_AXES],
        *[(function, ([[1]], [[1]], "middle")) for function in ANY_RANK + TWO_AXES],
        (signal.convolve, ([1], [1], "full", "quick")),
        (signal.correlate, ([], [1.0])),
        (signal.fftconvolve, (np.ones((2, 3)), np.ones((3, 3)), "full", 1)),
        *[(signal.oaconvolve, ([1], [1, 2], "full", axes)) for axes in ([], 1, [0, -1], 0.5)],
        (signal.convolve2d, ([1], [1])),
        (signal.convolve2d, ([[1]], [[1]], "full", "reflect")),
        *[(signal.convolve2d, ([[1]], [[1, 2]], "full", "fill", v)) for v in ([1, 2], 1j, None)],
        (signal.upfirdn, ([], [1])),
        (signal.upfirdn, ([[1]], [1])),
        (signal.upfirdn, ([1], [1], 0)),
        (signal.upfirdn, ([1], [1], 1, 1, 1)),
        (signal.upfirdn, ([1], [1], 1, 1, 0, "mean")),
        (signal.upfirdn, ([1], [1], 1, 1, 0, "constant", 1j)),
        (signal.resample_poly, ([1], 1.5, 1)),
        (signal.resample_poly, ([1], 1, -1)),
        (signal.resample_poly, ([1], 2, 1, 1)),
        *[(signal.resample_poly, ([1], 2, 1, 0, w)) for w in ("x", "kaiser", ("hann", 1), [[1]])],
        (signal.resample_poly, ([1], 2, 1, 0, None)),
        (signal.resample_poly, ([1], 2, 1, 0, "hann", "zero")),
        (signal.resample_poly, ([1], 2, 1, 0, "hann", "edge", 0)),
    ],
)
def test_bad_arguments_raise_what_scipy_raises(function, arguments):
    assert_raises_like_scipy(function, *arguments)


@pytest.mark.parametrize("function", ["convolve", "fftconvolve"])
@pytest.mark.parametrize("length", [7, 2000, 3000, 5000])
def test_a_nan_in_either_trace_spoils_what_it_does_in_numpy(function, length, rng, device):
    first, second = rng.random(3000), rng.random(length)
    second[length // 3] = np.nan
    for a, b in (first, second), (second, first):
        got = host(getattr(signal, function)(put(a, device), put(b, device)))
        np.testing.assert_allclose(got, np.convolve(a, b), rtol=1e-12)
