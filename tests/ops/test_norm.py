"""Batch, group, instance, layer and RMS norm, and their gradients."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    DTYPES,
    FIRST,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    LAST,
    LAYOUTS,
    Failures,
    assert_close,
    assert_equal,
    gaussian,
    host,
    in_last_order,
    memory_order,
    put,
    reference,
)
from support.norms import KINDS, Norm, check
from support.views import Strided

ACTIVATIONS = [*reference.ACTIVATIONS, ("leaky_relu", 0.125), ("leaky_relu", -2)]
NORMS = [
    Norm("batch"), Norm("batch", frozen=True), Norm("group", groups=2), Norm("instance"),
    Norm("layer"), Norm("rms"),
]  # fmt: skip
each_norm = pytest.mark.parametrize("norm", NORMS, ids=lambda n: n.kind + "-frozen" * n.frozen)
each_kind = pytest.mark.parametrize("kind", KINDS)


def image(rng, shape):
    """Each channel has its own offset and scale."""
    channels = (shape[1], *[1] * (len(shape) - 2))
    return rng.normal(0, 2, channels) + rng.uniform(0.2, 3, channels) * rng.standard_normal(shape)


def fitted(norm, shape, turn=0):
    """The norm with one of the group counts that the shape allows."""
    divisors = [g for g in (1, 2, 3, 4, 8, 32, shape[1] // 2) if g and shape[1] % g == 0]
    return replace(norm, groups=divisors[turn % len(divisors)])


@each_norm
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "hardswish", "relu6"])
def test_the_oracle_agrees_with_pytorch(norm, activation, torch, rng):
    norm, f = replace(norm, activation=activation), torch.nn.functional
    values = image(rng, (3, 4, 5)), *rng.normal(1, 1, (2, 4)), rng.normal(0, 3, (3, 4, 5))
    x, weight, bias, residual = tensors = [torch.tensor(v, requires_grad=True) for v in values]
    running = rng.uniform(1, 2, (2, 4))
    normalized = {
        "batch": lambda: f.batch_norm(x, *torch.tensor(running), training=not norm.frozen),
        "group": lambda: f.group_norm(x, 2),
        "instance": lambda: f.instance_norm(x),
        "layer": lambda: f.layer_norm(x.mT, (4,)).mT,
        "rms": lambda: f.rms_norm(x.mT, (4,), eps=1e-5).mT,
    }[norm.kind]()
    want = normalized * weight[:, None] + bias[:, None] + residual
    want = getattr(f, activation)(want) if activation else want
    y, mean, rstd = norm.forward(*values, running)
    dy = rng.standard_normal(y.shape)
    assert_close(y, want.detach().numpy())
    gradients = torch.autograd.grad(want, tensors, torch.tensor(dy))
    ours = norm.backward(dy, values[0], mean, rstd, *values[1:])
    for got, gradient in zip(ours, gradients, strict=True):
        assert_close(got, gradient.numpy())


SHAPES = [
    (2, 1, 7), (3, 3, 5, 3), (2, 5, 33), (3, 24, 7, 7), (2, 96, 3, 3, 2), (2, 64, 16, 16),
    (2, 1000, 3), (2, 20000, 2), (5, 8, 1, 1), (1, 6, 1031), (37, 40, 1), (4, 256, 8),
]  # fmt: skip


@each_norm
def test_shapes_types_and_layouts(norm, device, dtype, rng):
    turns = itertools.count()
    with Failures() as failures:
        for position, shape in enumerate(SHAPES):
            for layout in (FIRST, LAST, LAYOUTS[2 + position % 2]):
                turn = next(turns)
                activation = [None, "relu", None, "silu", None][turn % 5]
                case = replace(fitted(norm, shape, turn), activation=activation)
                options = {"residual": turn % 4 == 1, "wide_parameters": turn % 2 == 0}
                options["affine"] = turn % 7 != 3
                with failures.case(case, shape, layout, options):
                    check(case, image(rng, shape), device, dtype, rng, layout=layout, **options)


@each_norm
@pytest.mark.parametrize(
    "shape", [(2, 2, 150_001), (3, 16, 9000), (20_011, 4, 3), (2100, 136, 1), (5, 128, 2600)]
)
def test_large_sets_and_very_many_small_ones(norm, shape, device, rng):
    x = image(rng, shape)
    with Failures() as failures:
        for layout, dtype in [(FIRST, FLOAT32), (LAST, BFLOAT16 if shape[0] % 2 else FLOAT32)]:
            with failures.case(layout, dtype):
                check(norm, x, device, dtype, rng, layout=layout, wide_parameters=True)


@pytest.mark.parametrize("shape", [(140_000, 1, 2), (300_000, 3, 2)], ids=str)
def test_a_long_batch_of_mostly_equal_samples_keeps_float64_accuracy(shape, device, rng):
    """Equal terms round the same way, so the errors of one long chain of them would add up."""
    x = np.maximum(rng.standard_normal(shape) - 1.5, 0)
    x[:: shape[0] // 8] = 0.1  # so that the pivot is not zero
    _, _, rstd = Norm("batch")(put(x, device))
    deviation = np.sqrt(x.astype(np.longdouble).var((0, 2)) + 1e-5)
    np.testing.assert_allclose(host(rstd), (1 / deviation).astype(float), rtol=2e-14)


@each_norm
def test_every_activation(norm, device, rng):
    cases = itertools.product(ACTIVATIONS, (FIRST, LAST), (False, True))
    with Failures() as failures:
        for turn, (activation, layout, residual) in enumerate(cases):
            case, dtype = replace(norm, activation=activation), DTYPES[turn * 3 // 4 % 4]
            options = {"layout": layout, "residual": residual}
            with failures.case(case, dtype, options):
                check(case, image(rng, (2, 16, 24)), device, dtype, rng, **options)
                if activation in ("relu", "relu6", ("leaky_relu", 0.125)):
                    check(case, image(rng, (2, 16, 24)), device, dtype, rng, from_y=True, **options)


@pytest.mark.parametrize("activation", ["gelu", "silu"])
def test_16_bit_slopes_are_accurate_enough_to_sum(activation, device, rng):
    """Most inputs are equal, so the errors of their slopes do not cancel."""
    x = np.maximum(rng.standard_normal((19, 9, 2943)) - 1.5, 0)
    check(Norm("instance", activation=activation), x, device, BFLOAT16, rng, wide_parameters=True)


@each_norm
def test_any_choice_of_gradients(norm, device, rng):
    names = ["x", "weight", "residual"] + ["bias"] * (norm.kind != "rms")
    choices = [c for n in (1, 2, 3) for c in itertools.combinations(names, n)]
    with Failures() as failures:
        for turn, (needs, layout) in enumerate(itertools.product(choices, (FIRST, LAST))):
            case = replace(norm, activation=[None, "relu", "tanh"][turn % 3])
            options = {"needs": needs, "layout": layout, "accumulate": turn % 5 == 0}
            with failures.case(case, options):
                check(case, image(rng, (3, 8, 20)), device, FLOAT32, rng, residual=True, **options)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_any_adjacent_axes_in_any_memory_order(kind, device, rng):
    shape = (3, 4, 2, 5)
    axes = [0, 2, -1, (0, 1), (1, 2), (-2, -1), (1, 2, 3), (0, 1, 2, 3)]
    with Failures() as failures:
        for axis, nesting in itertools.product(axes, itertools.permutations(range(4))):
            norm, x = Norm(kind, axis=axis), image(rng, shape)
            weight = rng.standard_normal(norm.parameter_shape(x))
            permuted = x.transpose(nesting).copy().transpose(np.argsort(nesting))
            with failures.case(axis, nesting):
                arrays = put(permuted, device), put(weight, device)
                y, mean, rstd = norm(*arrays)
                want = norm.forward(x, weight)
                assert_close(y, want[0])
                assert_close(rstd, want[2])
                assert isinstance(axis, tuple) or y.strides == arrays[0].strides
                gradients = norm.gradients(put(x * x, device), arrays[0], mean, rstd, arrays[1])
                wanted = norm.backward(x * x, x, *want[1:], weight)
                assert_close(gradients.x, wanted[0], tolerance=1e-10)
                assert_close(gradients.weight, wanted[1])


def test_arrays_with_one_or_two_axes(device, rng):
    check(Norm("layer", axis=-1), rng.standard_normal(77), device, FLOAT32, rng)
    for norm in [Norm("batch"), Norm("group", groups=3), Norm("rms"), Norm("layer", axis=0)]:
        check(norm, image(rng, (9, 12)), device, FLOAT32, rng)


def hard_inputs(rng, shape, dtype):
    usual, large = rng.standard_normal(shape), 1e4 if dtype == FLOAT16 else 1e12
    yield "offset", usual + {FLOAT64: 1e9, FLOAT32: 1e4}.get(dtype, 100)
    yield "constant", np.full(shape, 1234.567)
    yield "zeros", np.zeros(shape)
    yield "sparse", usual * (rng.random(shape) < 0.01)
    yield "ramp", np.arange(usual.size).reshape(shape) / 16
    for place in [(0, 0, 0), (0, slice(None), 0), (-1, -1, -1), (slice(None), 0), (1, 3, 77)]:
        x = usual.copy()
        x[place] = large
        yield f"outliers at {place}", x


@each_kind
@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, FLOAT16], ids=str)
def test_offsets_outliers_and_constants(kind, dtype, device, rng):
    norm = Norm(kind, groups=2)
    with Failures() as failures:
        for (name, x), layout in itertools.product(
            hard_inputs(rng, (2, 8, 1500), dtype), (FIRST, LAST)
        ):
            with failures.case(name, layout):
                check(norm, x, device, dtype, rng, layout=layout, wide_parameters=True)


@each_kind
@pytest.mark.parametrize("order", [np.asarray, in_last_order])
def test_a_square_may_overflow_if_the_variance_does_not(kind, order, device, rng):
    norm, x = Norm(kind, groups=2), gaussian(rng, (2, 200, 150), FLOAT32)
    x[1, 7, 3] = 1e20
    y, _, rstd = norm(put(order(x), device))
    want = norm.forward(x.astype(FLOAT64))
    assert_close(y, want[0])
    assert_equal(rstd, want[2], rtol=1e-5)


@pytest.mark.parametrize("kind", KINDS[:4])
@pytest.mark.parametrize("order", [np.asarray, in_last_order])
def test_a_constant_gives_the_bias(kind, order, device):
    x, bias = order(np.full((3, 10, 777), 1234.567, "f")), np.arange(10, dtype="f")
    y, mean, _ = Norm(kind, groups=2)(put(x, device), None, put(bias, device))
    assert_equal(y, np.broadcast_to(bias[:, None], x.shape))
    assert_equal(mean, np.full(mean.shape, x.flat[0]))


@each_kind
@pytest.mark.parametrize("order", [np.asarray, in_last_order])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_value_spoils_only_its_set(kind, order, value, device, rng):
    norm, x = Norm(kind, groups=4), image(rng, (3, 12, 21))
    x[1, 4, 20] = value
    with np.errstate(invalid="ignore"):
        want, _, rstd = norm.forward(x)
    y, is_spared = host(norm(put(order(x), device))[0]), norm.spread(rstd, x) > 0
    assert np.isnan(y[1, 4, 20])
    assert_close(np.where(is_spared, y, 0), np.where(is_spared, want, 0))


@pytest.mark.parametrize("order", [np.asarray, in_last_order])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_running_statistics_skip_what_is_not_finite(order, dtype, device, rng):
    x = image(rng, (4, 5, 30))
    x[0, 0, 0], x[3, 1, 29], x[1, 2, 5] = np.nan, -np.inf, 6e4 if dtype == FLOAT16 else 1e30
    mean, var = (put(np.full(5, 2), device, dtype) for _ in range(2))
    pyconv.batch_norm(put(order(x), device, dtype), running_mean=mean, running_var=var)
    for running in map(host, (mean, var)):
        assert (running[:3] == 2).all()
        assert np.isfinite(running).all()
        assert (running[3:] != 2).all()


@each_norm
@pytest.mark.parametrize("from_y", [False, True])
def test_a_zero_slope_stops_a_non_finite_gradient(norm, from_y, device, rng):
    norm, x = replace(norm, activation="relu"), put(image(rng, (2, 8, 19)), device, FLOAT32)
    ones = put(np.ones(8), device, FLOAT32)
    y, *statistics = norm(x, **{"running_mean": ones, "running_var": ones} if norm.frozen else {})
    dy = rng.standard_normal(x.shape).astype(FLOAT32)
    spoilt = np.where(host(y) > 0, dy, rng.choice([np.nan, np.inf], x.shape)).astype(FLOAT32)
    want, got = (
        norm.gradients(put(d, device), x, *statistics, y=y if from_y else None)
        for d in (dy, spoilt)
    )
    assert np.isfinite(host(got.x)).all()
    assert_equal(got.x, want.x)
    assert_equal(got.weight, want.weight)


@each_norm
@pytest.mark.parametrize("workspace_mb", [4096, 0.02])
def test_any_strides(norm, workspace_mb, device, dtype, rng):
    def place(values, dtype):
        return Strided(values, device, dtype, rng)

    with Failures() as failures:
        for turn in range(6):
            case = replace(norm, activation=[None, "relu", "silu"][turn % 3])
            options = {"residual": turn > 2, "accumulate": turn == 4, "workspace_mb": workspace_mb}
            with failures.case(turn):
                check(case, image(rng, (5, 14, 6, 7)), device, dtype, rng, place=place, **options)


def test_accumulate_may_name_some_gradients(device, rng):
    x, dy = (put(image(rng, (3, 4, 9)), device) for _ in range(2))
    operands = dy, x, *pyconv.batch_norm(x, return_stats=True)[1:]
    want, out = pyconv.batch_norm_backward(*operands), (dy, put(np.ones(4), device))
    pyconv.batch_norm_backward(*operands, out=out, accumulate=["weight"])
    assert_equal(out[0], want.x)
    assert_close(out[1], host(want.weight) + 1)


@pytest.mark.parametrize("norm", NORMS[:2] + NORMS[-1:], ids=["batch", "frozen", "rms"])
def test_results_larger_than_the_cache(norm, device, rng):
    """They are many copies of one sample, and aligned, so that the CPU streams them."""
    x, dy = (gaussian(rng, (1, 32, 1024), FLOAT32) for _ in range(2))
    running = {"running_mean": np.ones(32, "f"), "running_var": np.ones(32, "f")}
    running = {name: put(array, device) for name, array in running.items() if norm.frozen}

    def results(copies):
        buffer = np.empty(2 * copies * x.size + 16, FLOAT32)
        aligned = buffer[-buffer.ctypes.data % 64 // 4 :][: 2 * copies * x.size]
        y, dx = (pyconv.to_device(a, device) for a in aligned.reshape(2, copies, 32, 1024))
        inputs = [put(a.repeat(copies, 0), device) for a in (dy, x)]
        norm.gradients(*inputs, *norm(inputs[1], out=(y,), **running)[1:], out=(dx,))
        return host(y), host(dx)

    for got, want in zip(results(130), results(1), strict=True):
        assert_equal(got, np.broadcast_to(want, got.shape), atol=1e-5)


@each_kind
def test_broadcast_operands(kind, rng):
    norm, x = Norm(kind, groups=2), image(rng, (3, 4, 9))
    weight, dy = np.broadcast_to(1.5, 4), np.broadcast_to(gaussian(rng, (4, 9)), x.shape)
    y, mean, rstd = norm(x, weight, residual=dy)
    want = norm.forward(x, weight, residual=dy)
    assert_close(y, want[0])
    dx = norm.gradients(dy, x, mean, rstd, weight).x
    assert_close(dx, norm.backward(dy, x, *want[1:], weight)[0])


@each_kind
def test_the_cap_holds_or_the_call_says_what_it_needs(kind, device, rng):
    x = put(image(rng, (6, 8, 400)), device)[:, :, ::2]
    function, arguments = getattr(pyconv, f"{kind}_norm"), (x, 4) if kind == "group" else (x,)
    out, want = put(np.empty((6, 8, 400)), device)[:, :, ::2], function(*arguments)
    with pytest.raises(pyconv.UnsupportedError, match=r"_norm: workspace_mb .* \d+ bytes") as error:
        function(*arguments, out=out, workspace_mb=0)
    needed = int(str(error.value).split("needs ")[1].split()[0])
    keywords = {"out": out, "workspace_mb": needed / 2**20}
    assert pyconv.explain(function, *arguments, **keywords).workspace_bytes == needed < 20_000
    assert_close(function(*arguments, **keywords), want)


@each_norm
@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
@pytest.mark.parametrize("workspace_mb", [0.002, 0.05])
def test_dense_operands_under_a_tiny_cap(norm, layout, workspace_mb, device, rng):
    x = image(rng, (6, 24, 700))
    check(norm, x, device, FLOAT32, rng, layout=layout, workspace_mb=workspace_mb)


@each_kind
@pytest.mark.parametrize("order", [np.asarray, in_last_order])
@pytest.mark.parametrize("shape", [(3, 10, 37), (2, 6, 20_001)], ids=str)
def test_results_may_overwrite_operands(kind, order, shape, device, rng):
    norm = Norm(kind, groups=2, activation="silu")
    values = [order(gaussian(rng, shape, FLOAT32)) for _ in range(3)]
    x, residual, dy = (put(v, device) for v in values)
    y, *statistics = norm(x, residual=residual)
    needs = {"needs": ("x", "weight", "residual"), "residual": residual}
    wanted = norm.gradients(dy, x, *statistics, **needs)
    for index in (0, 1):
        copies = [put(v, device) for v in values[:2]]
        norm(copies[0], residual=copies[1], out=(copies[index],))
        assert_equal(copies[index], y)
    for index in (0, 3):
        out = [None] * 4
        out[index] = put(values[2], device)
        gradients = norm.gradients(out[index], x, *statistics, out=tuple(out), **needs)
        for name in needs["needs"]:
            assert_equal(getattr(gradients, name), getattr(wanted, name), name)


@each_kind
@pytest.mark.parametrize("order", [np.asarray, in_last_order])
@pytest.mark.parametrize("shape", [(8, 48, 900), (1, 4, 100_000)], ids=str)
def test_the_same_bits_on_each_run_and_thread_count(kind, order, shape, device, rng):
    norm, threads, runs = Norm(kind, groups=2), pyconv.get_num_threads(), []
    x, dy = (put(order(gaussian(rng, shape, FLOAT32)), device) for _ in range(2))
    try:
        for count in (1, 2, 5):
            pyconv.set_num_threads(count)
            y, mean, rstd = norm(x)
            results = y, rstd, *norm.gradients(dy, x, mean, rstd)[:2]
            runs.append([host(r).tobytes() for r in results])
    finally:
        pyconv.set_num_threads(threads)
    assert runs[0] == runs[1] == runs[2]


@each_kind
@pytest.mark.parametrize("shape", [(0, 4, 3), (2, 4, 0), (2, 0, 3)], ids=str)
def test_empty_arrays(kind, shape, device):
    norm, x, weight = Norm(kind), put(np.ones(shape), device), put(np.ones(shape[1]), device)
    running = {name: put(host(weight), device) for name in ("running_mean", "running_var")}
    y, mean, rstd = norm(x, weight, **running if kind == "batch" else {})
    gradients = norm.gradients(y, x, mean, rstd, weight)
    assert y.shape == gradients.x.shape == shape
    assert_equal(gradients.weight, np.zeros(shape[1]))
    assert_equal(running["running_var"], np.ones(shape[1]))


@each_kind
def test_results_have_the_memory_order_of_x(kind, device, rng):
    norm, values = Norm(kind), gaussian(rng, (2, 3, 4, 5), FLOAT16)
    for x, dy in itertools.permutations([put(values, device), put(in_last_order(values), device)]):
        y, mean, rstd = norm(x)
        dx = norm.gradients(dy, x, mean, rstd).x
        assert memory_order(y) == memory_order(dx) == memory_order(x)
        assert (y.dtype, rstd.dtype) == (FLOAT16, FLOAT32)


def test_shapes_alone():
    shape, c = (2, 6, 5), (6,)
    assert pyconv.output_shape(pyconv.batch_norm, shape, running_mean=c, running_var=c) == shape
    assert pyconv.output_shape(pyconv.rms_norm, shape, return_stats=True) == shape
    gradients = pyconv.output_shape(pyconv.group_norm_backward, shape, shape, (2, 3), (2, 3), 3, c)
    assert gradients == (shape, c, None, None)


X, C, READ_ONLY = np.ones((2, 6, 5), "f"), np.ones(6, "f"), np.broadcast_to(np.ones(6, "f"), 6)
SAVED = X, X.copy(), C, C
# fmt: off
ERRORS = [
    ("batch_norm", (X[:1, :, :1],), {}, ValueError, "one value a channel"),
    ("batch_norm", (C,), {}, ValueError, r"x has shape \(6,\); it must have from 2"),
    ("batch_norm", (X.astype("i"),), {}, TypeError, "x has type int32"),
    ("batch_norm", (X.astype("F"),), {}, TypeError, "x has type complex64"),
    ("batch_norm", (X, C[:5]), {}, ValueError, r"weight has shape \(5,\); it must be \(6,\)"),
    ("batch_norm", (X, C.astype("d")), {}, TypeError, "weight has type float64"),
    ("batch_norm", (X.astype("e"), C, C.astype("e")), {}, TypeError, "bias has type float16"),
    ("batch_norm", (X,), {"training": False}, TypeError, "running_mean is missing"),
    ("batch_norm", (X,), {"running_var": C}, ValueError, "give both"),
    ("batch_norm", (X,), {"running_mean": C, "running_var": C}, ValueError, "overlaps"),
    ("batch_norm", (X,), {"running_mean": C, "running_var": READ_ONLY}, ValueError,
     "running_var is read-only"),
    ("batch_norm", (X,), {"momentum": 2}, ValueError, "momentum is 2"),
    ("batch_norm", (X,), {"momentum": None}, TypeError, "momentum is None"),
    ("group_norm", (X, 4), {}, ValueError, "groups is 4; .* the 6 channels"),
    ("group_norm", (X, 0), {}, ValueError, "groups is 0"),
    ("group_norm", (X, 2), {"residual": X[:1]}, ValueError, "residual has shape"),
    ("instance_norm", (X[0],), {}, ValueError, "it must have from 3"),
    ("layer_norm", (X,), {"axis": 3}, ValueError, "axis is 3"),
    ("layer_norm", (X,), {"axis": (0, 2)}, ValueError, "adjacent"),
    ("layer_norm", (X,), {"axis": (2, 3)}, ValueError, "2 axes from 2 on"),
    ("rms_norm", (X,), {"eps": -1}, ValueError, "eps is -1"),
    ("rms_norm", (X,), {"eps": np.nan}, ValueError, "eps is nan"),
    ("batch_norm_backward", (X, X, None, C), {}, TypeError, "mean is missing"),
    ("batch_norm_backward", (X[:1], X, C, C), {}, ValueError, "dy has shape"),
    ("batch_norm_backward", SAVED, {"needs": "w"}, ValueError, "needs has 'w'"),
    ("batch_norm_backward", SAVED, {"out": (SAVED[1],)}, ValueError, "overlaps x"),
    ("batch_norm_backward", SAVED, {"activation": "silu", "y": X}, ValueError, "y does not tell"),
    ("batch_norm_backward", SAVED, {"activation": "relu", "needs": "residual"}, ValueError,
     "depends on the residual"),
    ("batch_norm_backward", SAVED, {"activation": "relu", "needs": "bias"}, ValueError,
     "depends on the bias"),
    ("layer_norm_backward", SAVED, {}, ValueError, "mean has shape"),
]
# fmt: on


@pytest.mark.parametrize(("name", "arguments", "keywords", "error", "text"), ERRORS)
def test_errors(name, arguments, keywords, error, text):
    with pytest.raises(error, match=f"^{name}: .*{text}"):
        getattr(pyconv, name)(*arguments, **keywords)
