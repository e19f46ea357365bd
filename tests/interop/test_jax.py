"""pyconv.jax under JAX's transformations, against the same functions written with `jax.lax`."""

import inspect
import itertools
import os
import re
import subprocess
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    COMPLEX64,
    DTYPES,
    FLOAT16,
    assert_close,
    assert_equal,
    gaussian,
    integers,
    reference,
    run_python,
    seeded,
)

jax = pytest.importorskip("jax", minversion="0.10")
import jax.numpy as jnp  # noqa: E402

import pyconv.jax as ours  # noqa: E402
from support import lax as theirs  # noqa: E402


@pytest.fixture(autouse=True)
def _on_device(device):
    with jax.default_device(jax.devices(device)[0]):
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@dataclass
class Case:
    name: str
    shapes: dict
    keywords: dict = field(default_factory=dict)
    dtype: type = np.float64

    def function(self, module):
        _, *names = self.shapes

        def call(x, *others):
            named = dict(zip(names, others, strict=True))
            return getattr(module, self.name)(x, **named, **self.keywords)

        return call

    def operands(self, *leading):
        rng = seeded(leading)
        return [gaussian(rng, (*leading, *shape), self.dtype) for shape in self.shapes.values()]


LINE = {"stride": (2,), "padding": ((2, 1),)}
PLANE = {"stride": (2, 1), "padding": ((1, 2), (1, 0))}
POOL = PLANE | {"kernel_size": (3, 2)}
UP = PLANE | {"dilation": (1, 2), "output_padding": (1, 0), "groups": 2}
LAST = {"channels_last": True}
FUSED = {"bias": (6,), "scale": (6,), "residual": (2, 6, 3)}
CASES = {
    "grouped": Case(
        "conv", {"x": (2, 4, 5, 4), "w": (6, 2, 3, 2)}, PLANE | {"groups": 2, "dilation": (1, 2)}
    ),
    "filled": Case(
        "conv", {"x": (2, 5, 4), "w": (6, 2, 3)}, LINE | LAST | {"groups": 2, "padding_value": 1.5}
    ),
    "complex": Case(
        "conv", {"x": (2, 2, 5), "w": (3, 2, 3)}, LINE | {"padding_mode": "reflect"}, np.complex128
    ),
    "fused": Case("conv", {"x": (2, 2, 5), "w": (6, 2, 3)} | FUSED, LINE | {"activation": "gelu"}),
    "transposed": Case("conv_transpose", {"x": (2, 4, 3, 3), "w": (4, 3, 3, 2)}, UP),
    "complex_transposed": Case(
        "conv_transpose",
        {"x": (1, 3, 2, 4), "w": (4, 1, 3, 2), "bias": (2,)},
        UP | LAST,
        np.complex128,
    ),
    "max": Case("max_pool", {"x": (2, 3, 5, 4)}, POOL | {"padding_mode": "circular"}),
    "filled_max": Case("max_pool", {"x": (2, 5, 4, 3)}, POOL | LAST | {"padding_value": 0.5}),
    "mean": Case("avg_pool", {"x": (2, 3, 5, 4)}, POOL | {"count_include_pad": False}),
    "filled_mean": Case("avg_pool", {"x": (2, 5, 4, 3)}, POOL | LAST | {"padding_value": 2}),
    "im2col": Case("im2col", {"x": (2, 2, 5, 4)}, POOL | {"padding_value": -1}, np.complex128),
    "col2im": Case(
        "col2im",
        {"cols": (2, 12, 12)},
        POOL | LAST | {"output_size": (5, 4), "padding_mode": "replicate"},
    ),
    "multiply": Case("multiply", {"x": (2, 1, 4), "y": (3, 1)}, dtype=np.complex128),
    "channel_scale": Case("multiply", {"x": (2, 3, 4), "y": (3,)}, {"axis": 1}),
    "batch_norm": Case("batch_norm", {"x": (3, 5, 4), "weight": (4,)}, LAST | {"eps": 0.1}),
    "group_norm": Case(
        "group_norm",
        {"x": (2, 6, 3), "weight": (6,), "bias": (6,), "residual": (2, 6, 3)},
        {"groups": 2, "activation": "silu"},
    ),
    "last_group_norm": Case("group_norm", {"x": (2, 3, 2, 6)}, LAST | {"groups": 3}),
    "instance_norm": Case("instance_norm", {"x": (2, 3, 5), "bias": (3,)}, {"activation": "relu"}),
    "layer_norm": Case("layer_norm", {"x": (2, 3, 4, 2), "weight": (3, 4)}, {"axis": (1, 2)}),
    "rms_norm": Case("rms_norm", {"x": (5,), "weight": (5,), "residual": (5,)}, {"axis": (0,)}),
}
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def check(transform, case, operands):
    """`transform(function)(*operands)` is the same for our function and for that of lax."""
    jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})  # is quicker
    got = jit(transform(case.function(ours)))(*operands)
    with jax.default_device(jax.devices("cpu")[0]):
        want = jit(transform(case.function(theirs)))(*operands)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        assert a.dtype == b.dtype
        assert_close(np.asarray(a), np.asarray(b), jax.tree_util.keystr(path), 1e-12)


def custom_calls(function, *operands):
    text = jax.jit(function).lower(*operands).as_text()
    assert "while" not in text
    assert "callback" not in text
    return text.count("custom_call @pyconv")


def loss_of(function):
    return lambda *operands: jnp.sin(function(*operands)).real.sum()


def gradient_of(function, case):
    return jax.grad(loss_of(function), range(len(case.shapes)))


# ---- Transformations ----


@each_case
def test_first_and_second_derivatives_in_both_modes(case, x64):
    def transform(function):
        gradient = gradient_of(function, case)

        def results(operands, tangents):
            return {
                "value": function(*operands),
                "jvp": jax.jvp(function, operands, tangents),
                "jvp of grad": jax.jvp(gradient, operands, tangents),
                "vjp of grad": jax.vjp(gradient, *operands)[1](tangents),
            }

        return results

    check(transform, case, [tuple(case.operands()), tuple(x[0] for x in case.operands(1))])


@each_case
def test_vmap_over_any_operands_is_one_call(case, x64):
    count = len(case.shapes)
    choices = [*itertools.product([None, 1], repeat=count)][1:]
    if count > 3:  # each alone, all of them, and those that have a batch
        choices = [c for c in choices if c.count(1) in (1, count) or c == (1, None, None, None, 1)]

    def mapped(function, axes):
        def call(*stacks):
            pairs = zip(stacks, axes, strict=True)
            return jax.vmap(function, axes)(*(x.swapaxes(0, 1) if a else x[0] for x, a in pairs))

        return call

    def transform(function):
        both = function, gradient_of(function, case)
        return lambda *stacks: {str(c): [mapped(f, c)(*stacks) for f in both] for c in choices}

    check(transform, case, case.operands(3))
    for axes in choices:
        assert custom_calls(mapped(case.function(ours), axes), *case.operands(3)) == 1


@pytest.mark.parametrize(
    "name", ["filled", "transposed", "filled_max", "channel_scale", "batch_norm"]
)
def test_hessian_under_checkpoint(name, x64):
    case = CASES[name]
    every = tuple(range(len(case.shapes)))
    check(lambda f: jax.hessian(jax.checkpoint(loss_of(f)), every), case, case.operands())


@pytest.mark.parametrize("name", ["complex", "transposed", "mean", "col2im", "multiply"])
def test_linear_transpose_in_each_operand(name, x64):
    def transform(function):
        def results(*operands):
            y = function(*operands)
            return [
                jax.linear_transpose(
                    lambda t, i=i: function(*operands[:i], t, *operands[i + 1 :]), x
                )(y)
                for i, x in enumerate(operands)
            ]

        return results

    check(transform, CASES[name], CASES[name].operands())


def test_linear_transpose_of_a_fused_call(x64):
    shapes = {"x": (2, 2, 5), "residual": (2, 6, 3), "w": (6, 2, 3), "scale": (6,)}
    case = Case("conv", shapes, LINE)

    def transform(f):
        return lambda x, y, *rest: jax.linear_transpose(lambda x, y: f(x, y, *rest), x, y)(y)

    check(transform, case, case.operands())


def test_a_training_loop_that_xla_may_replay_as_a_graph(x64):
    def transform(conv):
        def network(x, w):
            for _ in range(3):
                x = jnp.tanh(conv(x, w))
            return x.sum()

        def step(w, x):
            return w - 0.01 * jax.grad(network, 1)(x, w), network(x, w)

        return jax.jit(lambda xs, w: jax.lax.scan(step, w, xs))

    same = {"stride": (1, 1), "padding": ((1, 1), (1, 1))}
    case = Case("conv", {"x": (2, 8, 6, 6), "w": (8, 8, 3, 3)}, same)
    xs, ws = case.operands(4)
    train = transform(case.function(ours))
    got = [train(scale * xs, ws[0] / 8)[0] for scale in (1, 2, 3)]
    with jax.default_device(jax.devices("cpu")[0]):
        train = transform(case.function(theirs))
        want = [train(scale * xs, ws[0] / 8)[0] for scale in (1, 2, 3)]
    assert_close(np.array(got), np.array(want), tolerance=1e-11)


def test_sharding_over_the_batch(device):
    assert (
        run_python(Path(__file__).with_name("jax_shards.py"), device, JAX_NUM_CPU_DEVICES="2")
        == "ok\n"
    )


# ---- Types and keywords ----


@pytest.mark.parametrize("dtype", [*DTYPES[1:], COMPLEX64], ids=str)
@pytest.mark.parametrize("channels_last", [False, True], ids=["first", "last"])
def test_each_type_on_a_layer_that_takes_the_fast_kernels(rng, dtype, channels_last):
    x, w, dy = (gaussian(rng, s, dtype) for s in [(3, 32, 9, 10), (32, 32, 3, 3), (3, 32, 9, 10)])
    want = reference.conv(x, w, padding=1)
    gradients = reference.conv_backward(dy.conj(), x, w, padding=1)

    def conv(x, w):
        x = jnp.moveaxis(x, 1, -1) if channels_last else x
        y = ours.conv(x, w, padding="same", channels_last=channels_last)
        return jnp.moveaxis(y, -1, 1) if channels_last else y

    y, dx, dw = jax.jit(lambda x, w, dy: (conv(x, w), *jax.vjp(conv, x, w)[1](dy)))(x, w, dy)
    assert y.dtype == dx.dtype == dw.dtype == dtype
    assert_close(np.asarray(y), want)
    assert_close(np.asarray(dx), gradients[0].conj())
    assert_close(np.asarray(dw), gradients[1].conj())


def test_an_activation_has_the_same_values_when_it_is_differentiated(x64):
    z = np.array([[[-np.inf, -7, -1, 0.5, 4, 7, np.inf, np.nan]]])

    @jax.jit
    def results(z):
        layers = [partial(ours.conv, w=[[[1]]], activation=a) for a in theirs.ACTIVATIONS]
        return [(f(z), *jax.jvp(f, [z], [jnp.ones_like(z)])) for f in layers]

    for (name, oracle), (fused, y, slope) in zip(
        theirs.ACTIVATIONS.items(), results(z), strict=True
    ):
        want = reference.epilogue(z, activation=name)
        assert_equal(np.asarray(fused), want, name, atol=1e-12)
        assert_equal(np.asarray(y), want, name, atol=1e-12)
        finite = z[0, 0, 1:-2]
        want = jax.jvp(oracle, [finite], [np.ones(5)])[1]
        assert_equal(np.asarray(slope)[0, 0, 1:-2], np.asarray(want), name, atol=1e-12)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_a_norm_has_pyconvs_bits_when_it_is_differentiated(rng, device, dtype):
    x, dy = (gaussian(rng, (2, 8, 5, 6), dtype) for _ in range(2))
    weight = gaussian(rng, (8,), np.float32)

    def norm(module, x, weight):
        return module.group_norm(x, 4, weight, activation="silu")

    y, adjoint = jax.vjp(partial(norm, ours), x, weight)
    assert np.array_equal(y, norm(pyconv, jnp.asarray(x), jnp.asarray(weight)))
    dx, dweight = adjoint(dy)
    assert (dx.dtype, dweight.dtype) == (dtype, np.float32)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        x, weight, dy = (a.astype(np.float64) for a in (x, weight, dy))
        want = jax.vjp(partial(norm, theirs), x, weight)[1](dy)
    assert_close(np.asarray(dx), np.asarray(want[0]))
    assert_close(np.asarray(dweight), np.asarray(want[1]))


def test_running_statistics(rng):
    x = 3 + 2 * gaussian(rng, (4, 3, 5), np.float32)
    x[0, 2, 0] = np.inf
    running = {"running_mean": jnp.full(3, 0.5), "running_var": jnp.full(3, 2.0)}
    with pytest.raises(TypeError, match="new_ref"):
        ours.batch_norm(x, **running)
    running = {name: jax.new_ref(value) for name, value in running.items()}
    jax.jit(jax.grad(lambda x: ours.batch_norm(x, momentum=0.25, **running).sum()))(x)
    finite = x[:, :2].astype(np.float64)
    want = {
        "running_mean": np.append(0.375 + finite.mean((0, 2)) / 4, 0.5),
        "running_var": np.append(1.5 + finite.var((0, 2), ddof=1) / 4, 2),
    }
    for name, values in want.items():
        assert_close(np.asarray(running[name][...]), values, name)
    y = ours.batch_norm(x[1:], [1, 2, 3], training=False, **running)
    want = theirs.batch_norm(x[1:], np.arange(1, 4), training=False, **want)
    assert_close(np.asarray(y), np.asarray(want))


def test_an_image_of_integers(rng):
    x = rng.integers(0, 256, (2, 3, 6, 5), np.uint8)
    w = integers(rng, (2, 3, 3, 2)).astype(np.float32)
    y, adjoint = jax.vjp(lambda w: ours.conv(x, w, [1, -1], padding=1), w)
    assert_equal(np.asarray(y), reference.conv(x, w, np.array([1, -1]), padding=1))
    dy = integers(rng, y.shape).astype(np.float32)
    assert_equal(np.asarray(adjoint(dy)[0]), reference.conv_backward(dy, x, w, padding=1)[1])
    pooled = ours.max_pool(x, 2)
    assert pooled.dtype == np.uint8
    assert np.array_equal(pooled, reference.max_pool(x, 2)[0])


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", ["conv", "conv_transpose"])
def test_an_image_of_integers_is_not_rounded_for_the_gradient_of_16_bit_weights(name, dtype):
    x, dy = np.array([[[65535, 65532]]], np.uint16), np.array([[[1, -1]]], dtype)
    _, adjoint = jax.vjp(partial(getattr(ours, name), x), np.full((1, 1, 1), 0.5, dtype))
    (dw,) = adjoint(jnp.asarray(dy))
    assert (dw.dtype, float(dw[0, 0, 0])) == (dtype, 3)


@pytest.mark.parametrize("is_x64", [False, True])
def test_indices_and_ties(rng, is_x64):
    x = integers(rng, (3, 2, 2, 7, 6), 1).astype(np.float32)
    window = {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}
    pool = jax.vmap(partial(ours.max_pool, **window, return_indices=True))
    ramp = np.broadcast_to(np.arange(42, dtype=np.float32).reshape(7, 6), x.shape)
    with jax.enable_x64(is_x64):
        (y, indices), (picked, _) = jax.jvp(pool, [x], [ramp])
        dx = jax.grad(lambda x: pool(x)[0].sum())(x)
    assert indices.dtype == (np.int64 if is_x64 else np.int32)
    x = x.reshape(6, 2, 7, 6)
    maxima, places = reference.max_pool(x, **window)
    for got, want in (y, maxima), (indices, places), (picked, places):
        assert_equal(np.asarray(got).reshape(want.shape), want)
    want = reference.max_pool_backward(np.ones_like(maxima), x, **window)
    assert_equal(np.asarray(dx).reshape(x.shape), want)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_a_number_is_not_rounded_to_16_bits(dtype):
    x = np.array([1e4, -3e4], dtype)
    z = jax.jit(ours.multiply)(1e-8, x)
    assert z.dtype == dtype
    assert_equal(np.asarray(z), x.astype(np.float64) * 1e-8)


def test_a_list_that_float16_cannot_hold_is_refused():
    x = np.ones((1, 1, 2), FLOAT16)
    with pytest.raises(ValueError, match="conv: w holds a number that does not fit"):
        ours.conv(x, [[[1e5]]])
    with pytest.raises(ValueError, match="conv: scale holds a number that does not fit"):
        ours.conv(x, x, scale=[1e-8])


def test_float16_sums_may_overflow_until_they_are_scaled():
    operands = [np.full(s, v, FLOAT16) for s, v in [((1, 4, 1), 256), ((1, 4, 1), 128), (1, 2**-6)]]
    y, adjoint = jax.vjp(lambda x, w, scale: ours.conv(x, w, scale=scale), *operands)
    results = y, *adjoint(jnp.full_like(y, 1 / 4))
    assert [result.dtype for result in results] == [FLOAT16] * 4
    assert [result.ravel()[0] for result in results] == [2048, 0.5, 1, 32768]


@pytest.mark.parametrize(("image", "fits"), [(FLOAT16, True), ("uint8", True), ("uint16", False)])
def test_such_sums_use_tf32_only_if_it_holds_the_image(image, fits):
    x, w = np.ones((1, 4, 1), image), np.ones((1, 4, 1), FLOAT16)
    gradient = jax.grad(lambda w: ours.conv(x, w, scale=[0.5]).sum())
    assert ("tf32" in str(jax.make_jaxpr(gradient)(w))) == fits


@pytest.mark.parametrize("dtype", [BFLOAT16, COMPLEX64], ids=str)
def test_numbers_and_lists_take_the_arrays_type(dtype):
    x = np.array([[[1, 2], [3, 4]]], dtype)
    for y, want in [
        (ours.multiply(x, [1, -2], axis=1), [[[1, 2], [-6, -8]]]),
        (ours.multiply(2, x), [[[2, 4], [6, 8]]]),
        (ours.conv(x, [[[1], [0.5]]], [1]), [[[3.5, 5]]]),
        (ours.conv(jnp.full((1, 2, 2), 2.0), x), [[[20]]]),
    ]:
        assert y.dtype == dtype
        assert np.array_equal(y, want)
    assert ours.conv(np.array([[[200, 100]]], np.uint8), [[[1, 1]]]).tolist() == [[[300.0]]]


def test_empty_batches():
    x, w = np.ones((0, 2, 5), np.float32), np.ones((3, 2, 2), np.float32)
    dx, dw = jax.grad(lambda x, w: ours.max_pool(ours.conv(x, w), 2).sum(), (0, 1))(x, w)
    assert dx.shape == x.shape
    assert_equal(np.asarray(dw), 0 * w)
    assert jax.vmap(partial(ours.conv, w))(w[None][:0]).shape == (0, 3, 3, 1)


def test_the_functions_are_those_of_pyconv_torch():
    others = pytest.importorskip("pyconv.torch").__all__
    assert ours.__all__ == [name for name in others if hasattr(pyconv, name)]


def test_the_keywords_are_those_of_pyconv():
    for name in ours.__all__:
        here, there = (inspect.signature(getattr(m, name)).parameters for m in (ours, pyconv))
        assert [(p.name, p.default, p.kind) for p in here.values()] == [
            (p.name, p.default, p.kind) for p in there.values() if p.name not in ("out", "stream")
        ]


def test_precision_none_follows_jax():
    x = np.ones((1, 1, 4), np.float32)

    def program(precision):
        return str(jax.make_jaxpr(lambda x: ours.conv(x, x, precision=precision))(x))

    assert program(None) == program("tf32") != program("full")
    with jax.default_matmul_precision("highest"):
        assert program(None) == program("full")


@pytest.mark.parametrize("cap", [4096, 0.25, 0])
def test_the_scratch_is_xlas_and_keeps_to_the_cap(rng, cap):
    # On either device, an image of integers passes through the scratch.
    x, w = rng.integers(0, 9, (2, 64, 24, 24), np.int32), integers(rng, (8, 64, 3, 3)).astype("f")
    lowered = jax.jit(partial(ours.conv, workspace_mb=cap)).lower(x, w)
    sizes = {*map(int, re.findall(r"tensor<(\d+)xui8>", lowered.as_text()))}
    assert len(sizes) == (cap > 0)
    assert sum(sizes) <= cap * 2**20
    assert_equal(np.asarray(lowered.compile()(x, w)), reference.conv(x, w))


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_calls_at_once_share_xlas_threads_and_give_the_usual_bits(rng):
    xs, w = gaussian(rng, (6, 2, 32, 24, 24), np.float32), gaussian(rng, (32, 32, 3, 3), np.float32)
    want = [pyconv.conv(x, w) for x in xs]
    side_by_side = jax.jit(lambda xs: [ours.conv(x, w) for x in xs])
    jax.block_until_ready(side_by_side(xs))
    count, threads = pyconv.get_num_threads(), len(os.listdir("/proc/self/task"))
    pyconv.set_num_threads(count + 16)
    try:
        for _ in range(20):
            assert np.array_equal(side_by_side(xs), want)
    finally:
        pyconv.set_num_threads(count)
    assert len(os.listdir("/proc/self/task")) < threads + 16


def test_errors_are_pyconvs():
    x, w = np.ones((1, 2, 8, 8), np.float32), np.ones((3, 2, 3, 3), np.float32)
    for error, message, call in [
        (ValueError, "conv: stride is 0", lambda x: ours.conv(x, w, stride=0)),
        (TypeError, "conv: stride is 1.0", lambda x: ours.conv(x, w, stride=1.0)),
        (ValueError, "conv: x has 1 channels", lambda x: ours.conv(x[:, :1], w)),
        (ValueError, "conv: bias has shape", lambda x: ours.conv(x, w, [1])),
        (TypeError, "conv: bias has type", lambda x: ours.conv(x, w, np.ones(3, np.float16))),
        (ValueError, "conv: activation", lambda x: ours.conv(x, w, activation="leaky_relu")),
        (ValueError, "conv: algorithm", lambda x: ours.conv(x, w, algorithm="fastest")),
        (ValueError, "conv: workspace_mb", lambda x: ours.conv(x, w, workspace_mb=-1)),
        (TypeError, "avg_pool: x has type", lambda x: ours.avg_pool(x > 0, 2)),
        (ValueError, "norm: groups is 3", lambda x: ours.group_norm(x, 3)),
        (TypeError, "running_mean", lambda x: ours.batch_norm(x, training=False)),
        (ValueError, "multiply: x of shape", lambda x: ours.multiply(x, w)),
        (ValueError, "multiply: y has 13 axes", lambda x: ours.multiply(x, jnp.ones([1] * 13))),
    ]:
        for transformed in call, jax.jit(call), jax.grad(loss_of(call)):
            with pytest.raises(error, match=message):
                transformed(x)
    huge = jax.ShapeDtypeStruct((1, 1, 2**16, 2**15 + 1), np.float16)
    with pytest.raises(ValueError, match="indices need jax_enable_x64"):
        jax.eval_shape(partial(ours.max_pool, kernel_size=2, return_indices=True), huge)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_our_declarations_match_xlas_header():
    here = Path(__file__).parent
    folders = [f"-I{jax.ffi.include_dir()}", f"-I{here.parents[1] / 'src'}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", "-fpermissive", *folders, here / "xla_abi.cpp"]
    subprocess.run(command, check=True)
