"""`pyconv.ndimage` against SciPy."""

import inspect
import itertools

import numpy as np
import pytest
import scipy.ndimage

from pyconv import ndimage
from pyconv._ndimage_arguments import Output
from support import BFLOAT16, FLOAT16, Failures, assert_close, assert_equal, host, put, seeded
from support.against_scipy import (
    FLOAT_TYPES,
    SCIPY_WRAPS,
    WHOLE_TYPES,
    assert_like_scipy,
    assert_raises_like_scipy,
    parameters,
    picture,
    scipys,
)
from support.kinds import CuPy, Jax, Own, Torch, each_kind

MODES = ("reflect", "mirror", "nearest", "wrap", "constant")
MODES += ("grid-mirror", "grid-wrap", "grid-constant")
RING = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 1], [1, 0, 0]], bool)
KERNEL = np.arange(-4.0, 8).reshape(3, 4) / 4
SIGNED_IF_NEED_BE = None if SCIPY_WRAPS else np.int64  # an `output` that may be negative

# A call of each function on a 2-D input. All but the Gaussians are exact in integers.
CALLS = {
    ndimage.correlate: {"weights": KERNEL, "origin": (1, -2)},
    ndimage.convolve: {"weights": KERNEL, "origin": (-1, 1)},
    ndimage.correlate1d: {"weights": [3, 0, -1, 2], "axis": 0, "origin": 1},
    ndimage.convolve1d: {"weights": [3, 0, -1, 2], "origin": -2},
    ndimage.laplace: {},
    ndimage.sobel: {"axis": 0},
    ndimage.prewitt: {},
    ndimage.uniform_filter: {"size": (4, 3), "origin": (1, 0)},
    ndimage.uniform_filter1d: {"size": 6, "axis": -2},
    ndimage.maximum_filter: {"size": (2, 5), "origin": (-1, 2)},
    ndimage.maximum_filter1d: {"size": 4, "origin": 1},
    ndimage.minimum_filter: {"footprint": RING, "origin": (-2, 1)},
    ndimage.minimum_filter1d: {"size": 3, "axis": 0},
    ndimage.gaussian_filter: {"sigma": (1.5, 0.7)},
    ndimage.gaussian_filter1d: {"sigma": 2, "axis": 0},
    ndimage.gaussian_laplace: {"sigma": (1, 1.3)},
    ndimage.gaussian_gradient_magnitude: {"sigma": 0.8, "truncate": 3},
}
DERIVATIVES = (ndimage.gaussian_laplace, ndimage.gaussian_gradient_magnitude)

each_function = pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)


def compares(function):
    return "imum" in function.__name__


def test_the_signatures_are_scipys():
    assert sorted(function.__name__ for function in CALLS) == sorted(ndimage.__all__)
    for function in CALLS:
        assert parameters(function) == parameters(scipys(function))


@each_function
def test_every_type_and_mode(function, device):
    rng = seeded(function.__name__)
    units = 2 * function.__name__.startswith("gaussian")
    with Failures() as failures:
        for dtype, mode in itertools.product(WHOLE_TYPES + FLOAT_TYPES, MODES):
            x = picture(rng, (11, 14), dtype)
            if compares(function) and x.dtype.kind == "c":
                continue
            keywords = CALLS[function] | {"mode": mode, "cval": 7 - 2j if "com" in dtype else 7}
            if function in DERIVATIVES and dtype in WHOLE_TYPES:
                keywords["output"] = np.float64  # or one unit's difference might wrap
            elif dtype == "uint64":
                keywords["output"] = np.int64  # as float64 cannot hold what wraps
            elif x.dtype.kind == "u":
                keywords["output"] = SIGNED_IF_NEED_BE
            with failures.case(dtype, mode):
                assert_like_scipy(function, x, device=device, units=units, **keywords)


@each_function
def test_an_input_smaller_than_the_kernel(function, rng, device):
    with Failures() as failures:
        for shape, mode in itertools.product([(1, 9), (2, 3), (7, 1), (0, 4)], MODES[:5]):
            x = picture(rng, shape, "float64")
            with failures.case(shape, mode):
                assert_like_scipy(function, x, device=device, mode=mode, **CALLS[function])


def test_reflection_goes_on_however_long_the_kernel(rng, device):
    x, kernel = rng.random(3), rng.random(41)
    want = np.correlate(np.pad(x, 20, "symmetric"), kernel)
    assert_close(ndimage.correlate(put(x, device), kernel), want)


@each_function
def test_output_may_be_a_type_an_array_or_the_input(function, rng, device):
    for dtype in ["float64"] + ["complex128"] * (not compares(function)):
        x = picture(rng, (9, 12), dtype)
        want = scipys(function)(x, **CALLS[function])
        strided, itself = put(np.zeros((18, 12), dtype), device)[::2], put(x, device)
        for given, output in (put(x, device), strided), (itself, itself):
            assert function(given, output=output, **CALLS[function]) is output
            assert_close(output, want)
    for output in np.float32, "float64", np.dtype("f4"):
        x = picture(rng, (9, 12), "uint8")
        assert_like_scipy(function, x, device=device, output=output, **CALLS[function])


@each_function
def test_awkward_numpy_arrays_and_lists(function, rng):
    x = picture(rng, (9, 12), "float64")
    want = scipys(function)(x, **CALLS[function])
    read_only, backwards = np.broadcast_to(x, x.shape), x[::-1, ::-1].copy()[::-1, ::-1]
    for given in x.astype(">f8"), np.asfortranarray(x), read_only, backwards, x.tolist():
        assert_close(function(given, **CALLS[function]), want)
    swapped = x.astype(">f8")
    function(swapped, output=swapped, **CALLS[function])
    assert_close(swapped.astype("=f8"), want)


@each_kind(Own, Torch, CuPy, Jax, devices=("cpu", "cuda"))
def test_the_result_is_of_the_inputs_kind(kind, rng):
    x = picture(rng, (9, 12), "float32")
    for function, keywords in CALLS.items():
        own = {k: kind.put(v) if type(v) is np.ndarray else v for k, v in keywords.items()}
        y = function(kind.put(x), **own)
        assert isinstance(y, kind.type)
        assert_close(y, scipys(function)(x, **keywords), function.__name__)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_a_kernel_on_the_inputs_device(dtype, rng, device):
    x, kernel = picture(rng, (9, 12), dtype), picture(rng, (4, 3), dtype)
    for function in ndimage.correlate, ndimage.convolve:
        assert_like_scipy(function, x, kernel, device=device, origin=(1, -1))


def test_output_may_be_a_pytorch_type(torch):
    y = ndimage.sobel(torch.tensor([0, 100, 250], dtype=torch.uint8), output=torch.int16)
    assert (y.dtype, y.tolist()) == (torch.int16, [100, 250, 150])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_sixteen_bit_floats(dtype, rng, device):
    x = picture(rng, (9, 12), dtype)
    for function, keywords in CALLS.items():
        y = host(function(put(x, device), **keywords))
        assert y.dtype == dtype
        assert_close(y, scipys(function)(x.astype(float), **keywords), function.__name__)


def test_masks(rng, device):
    mask = picture(rng, (9, 12), "bool")
    for function in filter(compares, CALLS):
        assert_like_scipy(function, mask, device=device, **CALLS[function])
    for function in ndimage.sobel, ndimage.prewitt, ndimage.laplace:
        assert_like_scipy(function, mask, device=device, output=SIGNED_IF_NEED_BE)
    assert_like_scipy(ndimage.convolve, mask, RING, device=device)
    assert_like_scipy(ndimage.convolve, mask, RING, device=device, output=np.uint8)
    assert_like_scipy(ndimage.gaussian_filter, mask, 1, device=device, output=float)


def test_complex_weights(rng, device):
    weights = picture(rng, (3, 4), "complex128")
    for dtype in "uint8", "int32", *FLOAT_TYPES:
        x = picture(rng, (7, 8), dtype)
        options = {"device": device, "mode": "constant", "cval": 2 + 1j if "com" in dtype else 2}
        for function in ndimage.correlate, ndimage.convolve:
            assert_like_scipy(function, x, weights, **options)
        for function in ndimage.correlate1d, ndimage.convolve1d:
            assert_like_scipy(function, x, weights[0], **options)
    with pytest.warns(UserWarning, match="promoting") as caught:
        assert ndimage.convolve(x, weights, np.float32).dtype == np.complex64
    assert caught[0].filename == __file__


@pytest.mark.parametrize("axes", [None, (), 1, (-1,), (0, 2), (2, 0), (-1, 1), (2, 0, 1)], ids=str)
def test_axes_with_an_option_for_each(axes, rng, device):
    x = picture(rng, (6, 7, 8), "float64")
    count = 3 if axes is None else np.size(axes)
    modes, sizes, origins = MODES[2 : 2 + count], (4, 3, 5)[:count], (1, -1, 0)[:count]
    kernel, sigmas = rng.normal(size=sizes), (0.6, 1, 0)[:count]
    for function, keywords in [
        (ndimage.correlate, {"weights": kernel, "origin": origins}),
        (ndimage.convolve, {"weights": kernel, "origin": origins}),
        (ndimage.maximum_filter, {"footprint": kernel < 0.9 if count else True, "origin": origins}),
        (ndimage.minimum_filter, {"footprint": np.ones(sizes), "mode": modes}),
        (ndimage.uniform_filter, {"size": sizes, "origin": origins, "mode": modes, "cval": 3}),
        (ndimage.gaussian_filter, {"sigma": sigmas, "order": (2, 1, 0)[:count], "mode": modes}),
        (ndimage.gaussian_filter, {"sigma": 1, "radius": (2, None, 0)[:count]}),
        (ndimage.laplace, {"mode": modes, "cval": 3}),
        (ndimage.gaussian_laplace, {"sigma": sigmas}),
        (ndimage.gaussian_laplace, {"sigma": sigmas, "mode": modes, "radius": 2}),
        (ndimage.gaussian_gradient_magnitude, {"sigma": (1, 0, 0.6)}),
        (ndimage.gaussian_gradient_magnitude, {"sigma": 0.7, "mode": modes}),
    ]:
        assert_like_scipy(function, x, device=device, axes=axes, **keywords)


@pytest.mark.parametrize("order", range(6))
def test_derivatives_of_a_gaussian(order, rng):
    assert_like_scipy(ndimage.gaussian_filter1d, picture(rng, 50, "float64"), 1.7, order=order)


def test_with_nothing_to_filter_the_input_is_copied(device):
    for x in np.array([2**62 + 1, -3]), np.array([1 + 2j]), np.array(2.5), np.array([True, False]):
        assert_like_scipy(ndimage.gaussian_filter, x, 0, device=device)
        assert_like_scipy(ndimage.uniform_filter, x, 1, device=device)
        assert_like_scipy(ndimage.laplace, x, axes=(), device=device)
    assert_like_scipy(ndimage.correlate, np.array(3.0), 2, device=device)
    assert_like_scipy(ndimage.gaussian_laplace, np.eye(3), 0, device=device)


def test_more_than_four_axes(rng, device):
    x = picture(rng, (3, 2, 4, 3, 2, 3), "float64")
    assert_like_scipy(ndimage.gaussian_filter, x, 0.5, device=device, mode=MODES[:6])
    assert_like_scipy(ndimage.sobel, x.astype("int16"), 2, device=device)
    assert_like_scipy(ndimage.uniform_filter, x, 2, device=device, mode=MODES[:6])
    assert_like_scipy(ndimage.maximum_filter, x, 2, device=device)
    assert_like_scipy(ndimage.gaussian_laplace, x, 0.5, device=device)
    assert_like_scipy(ndimage.convolve, x, rng.random((2, 1, 3, 1, 2, 2)), device=device)
    with pytest.raises(ValueError, match="spans 6 axes, and the limit is 4"):
        ndimage.correlate(x, np.ones((2,) * 6))


def test_a_photograph_is_blurred_in_place(rng, device):
    photo = picture(rng, (30, 40, 3), "uint8")
    want, y = scipy.ndimage.gaussian_filter(photo, (1.5, 1.5, 0)), put(photo, device)
    ndimage.gaussian_filter(y, (1.5, 1.5, 0), output=y)
    assert_equal(y, want, atol=2)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16"])
def test_integer_results_are_exact_where_scipys_are(dtype, rng, device):
    x, binomial = picture(rng, (40, 50), dtype), np.array([1, 4, 6, 4, 1]) / 16
    wide = rng.integers(-4, 5, (25, 27))
    single = rng.dirichlet(np.ones(9)).astype(np.float32).reshape(3, 3)
    for kernel in np.outer(binomial, binomial), wide, wide / 1024, single:
        assert_like_scipy(ndimage.correlate, x, kernel, device=device)
    assert_like_scipy(ndimage.correlate1d, x, binomial, device=device, mode="constant", cval=0.5)
    assert_like_scipy(ndimage.uniform_filter, x, 31, device=device)
    assert_like_scipy(ndimage.correlate, x, np.ones((3, 3)) / 9, device=device, units=1)
    for function in DERIVATIVES:
        noise = rng.integers(0, 100, x.shape).astype(dtype)
        assert_like_scipy(function, noise, 1.2, device=device, output=SIGNED_IF_NEED_BE)


@pytest.mark.parametrize(
    ("dtype", "weights", "output", "arithmetic"),
    [
        ("float32", [0.1, 0.2], None, "float32"),
        ("float32", [1e-40, 0.2], None, "float64"),
        ("float32", [1e39, 0.2], None, "float64"),
        ("float32", [0.1, 0.2], "float64", "float64"),
        ("float32", [0.1, 0.2j], None, "complex64"),
        ("uint8", [0.1, -0.2], "float32", "float32"),
        ("uint8", [0.1, 0.9], None, "float32"),
        ("uint8", [0.1, -0.9], None, "float64"),  # the least error could make a result wrap
        ("uint8", [-1000, 1000], None, "float32"),
        ("uint16", [-1000, 1000], None, "float64"),
        ("uint16", [1 / 256, 255 / 256], None, "float64"),
        ("int32", [1, 1], None, "float64"),
    ],
)
def test_the_arithmetic_is_the_narrowest_that_will_do(
    dtype, weights, output, arithmetic, monkeypatch
):
    monkeypatch.setattr(Output, "job", lambda _, f, x: f.weights.dtype)
    assert ndimage.correlate1d(np.ones(3, dtype), weights, output=output) == arithmetic


def test_a_nan_spreads_as_in_scipy(rng, device):
    x = picture(rng, (12, 13), "float64")
    x[5, 6] = x[0, 12] = np.nan
    for function, keywords in [
        (ndimage.correlate, {"weights": RING}),
        (ndimage.convolve, {"weights": RING}),
        (ndimage.correlate1d, {"weights": [1, 0, 0, 1]}),
        (ndimage.laplace, {}),
        (ndimage.sobel, {}),
        (ndimage.gaussian_filter, {"sigma": 0.5}),
    ]:
        want = scipys(function)(x, **keywords)
        assert_equal(function(put(x, device), **keywords), want, function.__name__, atol=1e-10)


def test_tiny_weights_count(device):
    """SciPy drops those below 2e-16, and so returns zeros for a kernel in small units."""
    x = put(np.arange(5), device, np.float32)
    y = host(ndimage.correlate(x, np.array([1, 0, 2]) * 1e-20, mode="constant"))
    np.testing.assert_allclose(y, np.array([2, 4, 7, 10, 3]) * 1e-20, rtol=1e-6)


def test_a_nan_fills_its_window_of_a_box_filter_and_no_more(device):
    x = put([1, 2, np.nan, 4, 5, 6, 7], device)
    for function in ndimage.uniform_filter, ndimage.maximum_filter, ndimage.minimum_filter:
        assert np.isnan(host(function(x, 3))).nonzero()[0].tolist() == [1, 2, 3]


def test_a_footprint_overrides_size():
    with pytest.warns(UserWarning, match="ignoring size") as caught:
        assert ndimage.maximum_filter([1, 5, 2], 3, [1, 0, 0]).tolist() == [1, 1, 5]
    assert caught[0].filename == __file__


@each_function
def test_bad_shared_arguments_raise_what_scipy_raises(function):
    x = np.ones((5, 6))
    faults = [{"mode": "edge"}, {"mode": ["wrap"] * 3}, {"cval": 1j}, {"cval": None}]
    faults += [{"output": np.ones((5, 5))}, {"output": np.broadcast_to(0.0, x.shape)}]
    faults += [{"origin": 9}, {"origin": 0.5}, {"axis": 2}, {"axis": 0.5}]
    faults += [{"axes": axes} for axes in [(0, -2), (0, 2), (0, 1.0), object()]]
    for fault in faults:
        if set(fault) <= set(inspect.signature(function).parameters):
            assert_raises_like_scipy(function, x, **CALLS[function] | fault)
    assert_raises_like_scipy(function, x + 1j, output=np.ones((5, 6)), **CALLS[function])
    assert_raises_like_scipy(function, x.astype(object), **CALLS[function])
    assert_raises_like_scipy(function, x.astype(np.longdouble), **CALLS[function])


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (ndimage.correlate, {"weights": [1, 2]}),
        (ndimage.correlate, {"weights": [[]]}),
        (ndimage.correlate, {"weights": [[1j]], "cval": 1j}),
        (ndimage.convolve, {"weights": [[1, 2]], "axes": 0}),
        (ndimage.convolve, {"weights": [[1, 2]], "origin": (1, 0)}),
        (ndimage.correlate1d, {"weights": []}),
        (ndimage.correlate1d, {"weights": [[1]]}),
        (ndimage.gaussian_filter, {"sigma": (1, 2, 3)}),
        (ndimage.gaussian_filter, {"sigma": 1, "order": -1}),
        (ndimage.gaussian_filter, {"sigma": 1, "order": 1.5}),
        (ndimage.gaussian_filter, {"sigma": 1, "radius": 1.5}),
        (ndimage.gaussian_filter1d, {"sigma": 0}),
        (ndimage.gaussian_filter1d, {"sigma": -1}),
        (ndimage.gaussian_laplace, {"sigma": 1, "order": 1}),
        (ndimage.uniform_filter1d, {"size": 0}),
        (ndimage.uniform_filter1d, {"size": 2.5}),
        (ndimage.maximum_filter, {}),
        (ndimage.maximum_filter, {"footprint": np.zeros((2, 2))}),
        (ndimage.maximum_filter, {"footprint": [1, 0, 1]}),
        (ndimage.maximum_filter, {"footprint": RING, "mode": ("wrap", "wrap")}),
    ],
)
def test_bad_kernels_raise_what_scipy_raises(function, keywords):
    assert_raises_like_scipy(function, np.ones((5, 6)), **keywords)


def test_an_option_may_be_a_tensor_that_changes_between_calls(torch, rng):
    x, sigma = rng.random((20, 30)), torch.tensor([1.0, 1.0])
    for given in sigma, list(sigma):  # the list holds views
        for value in 1, 3:
            sigma.fill_(value)
            assert_close(ndimage.gaussian_filter(x, given), scipy.ndimage.gaussian_filter(x, value))


def test_a_kernel_or_a_list_may_change_between_calls(rng):
    x, kernel, sigmas = rng.random((20, 30)), rng.random((3, 4)), [1.0, 2.0]
    for _ in range(2):
        assert_close(ndimage.correlate(x, kernel), scipy.ndimage.correlate(x, kernel))
        assert_close(ndimage.gaussian_filter(x, sigmas), scipy.ndimage.gaussian_filter(x, sigmas))
        first = kernel.copy()
        kernel[1, 2] += 1
        sigmas[0] += 1
        assert_close(ndimage.correlate(x, first), scipy.ndimage.correlate(x, first))
