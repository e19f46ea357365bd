"""PyTorch's, CuPy's and JAX's arrays come back as their own kind, with no copy."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import pyconv
from pyconv import nn
from support import (
    COMPLEX_DTYPES,
    DEVICES,
    FLOAT32,
    assert_close,
    assert_equal,
    in_last_order,
    integers,
    memory_order,
    put,
    reference,
    resident_bytes,
    run_python,
)
from support.kinds import CuPy, Jax, Own, Torch, each_kind
from support.operations import OPERATIONS, X, listed, nans

each_framework = each_kind(Torch, CuPy, Jax, devices=DEVICES)
with_jax = each_kind(Jax, devices=DEVICES)


@each_framework
def test_results_are_of_the_same_kind(kind, dtype):
    for operation in OPERATIONS:
        arrays = [kind.put(operand.astype(dtype)) for operand in operation.operands()]
        results = listed(operation(*arrays))
        for result in results:
            assert isinstance(result, kind.type)
            assert (result.dtype, result.device) == (arrays[0].dtype, arrays[0].device)
        operation.check(tuple(map(kind.get, results)))


@each_framework
@pytest.mark.parametrize("dtype", COMPLEX_DTYPES, ids=str)
def test_complex_results_are_of_the_same_kind(kind, dtype):
    x = kind.put(np.array([[[1, 2j, 3]]], dtype))
    y = pyconv.conv(x, [[[1j, 1]]])
    assert (type(y), y.dtype) == (type(x), x.dtype)
    assert_equal(kind.get(y), np.array([[[3j, 1]]]))


@each_framework
def test_the_first_array_decides_the_kind(kind, device):
    theirs, ours = kind.full(3, 2), put([1, 2, 3], device, FLOAT32)
    assert_equal(kind.get(pyconv.multiply(theirs, ours)), [2, 4, 6])
    assert isinstance(pyconv.multiply(3, theirs), kind.type)
    assert type(pyconv.multiply(ours, theirs)) is type(ours)
    assert_equal(pyconv.to_device(theirs, "cpu"), [2, 2, 2])


@each_framework
def test_lists_scalars_and_empty_arrays(kind):
    ramp = list(range(700))
    assert_equal(kind.get(pyconv.multiply(kind.full(1, 2), ramp)), 2 * np.array(ramp))
    assert_equal(kind.get(pyconv.add(kind.full((), 2), 0.5)), 2.5)
    dy, x = kind.full((0, 1, 3), 1), kind.full((0, 1, 4), 1)
    dx, dw, _ = pyconv.conv_backward(dy, x, [[[1, 1]]])
    assert isinstance(dx, kind.type)
    assert dx.shape == (0, 1, 4)
    assert_equal(kind.get(dw), [[[0, 0]]])


@each_framework
def test_layers_take_any_kind(kind, device, rng):
    stages = nn.Conv2d(4, 4, 3), nn.ReLU(), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*stages, nn.Linear(24, 2)).to(device)
    x, dy = integers(rng, X).astype(FLOAT32), integers(rng, (2, 2)).astype(FLOAT32)
    for loss, target in [(nn.mse_loss, 1), (nn.cross_entropy, put([0, 1], device))]:
        assert_close(loss(kind.put(dy), target)[1], loss(put(dy, device), target)[1])
    want = model(put(x, device)), model.backward(put(dy, device))
    got = model(kind.put(x)), model.backward(kind.put(dy))
    for result, wanted in zip(got, want, strict=True):
        assert isinstance(result, kind.type)
        assert_close(result, wanted)


@each_kind(Own, Torch, CuPy, Jax, devices=DEVICES)
def test_ten_thousand_calls_leak_nothing(kind, device):
    x, w = kind.full((1, 16, 16, 16), 1), kind.full((16, 16, 3, 3), 1)

    def use_after(calls):
        addresses = set()
        for call in range(calls):
            y = pyconv.conv(x, w, [1] * 16)
            if device == "cuda" and call % 50 == 0:
                addresses.add(kind.address(y) >> 16)  # a pool may wander a little
        assert_equal(kind.get(y), np.full(y.shape, 145))
        assert len(addresses) < 100  # leaked memory is not dealt out again, which would give 200
        gc.collect()
        return np.array([sys.getrefcount(x), sys.getallocatedblocks(), resident_bytes()])

    warm = use_after(500)
    assert (use_after(10_000) - warm < [100, 2000, 16 << 20]).all()


def test_no_framework_is_imported():
    program = "import sys, pyconv; pyconv.add([1.0], range(1)); print(*sys.modules)"
    assert not {"torch", "cupy", "jax"} & set(run_python("-c", program).split())


@each_kind(CuPy)
def test_cupy_views_in_and_out(kind):
    def backwards(array):
        return kind.put(np.flip(array).astype(FLOAT32, order="C"))[(np.s_[::-1],) * array.ndim]

    for operation in OPERATIONS:
        outputs = [backwards(nans(want.shape)) for want in operation.right()]
        results = operation(*map(backwards, operation.operands()), out=operation.out(outputs))
        assert all(r is output for r, output in zip(listed(results), outputs, strict=True))
        operation.check(tuple(pyconv.to_device(output, "cpu") for output in outputs))


@each_kind(CuPy)
def test_cupy_memory_order_and_indices(kind, rng):
    x = in_last_order(integers(rng, X))
    array = kind.put(np.moveaxis(x, 1, -1)).transpose(0, 3, 1, 2)
    y, indices = pyconv.max_pool(array, 2, return_indices=True)
    assert (memory_order(y), indices.dtype) == ("last", np.int64)
    for got, want in zip((y, indices), reference.max_pool(x, 2), strict=True):
        assert_equal(kind.get(got), want)


@each_kind(CuPy)
def test_results_and_scratch_come_from_cupys_allocator(kind):
    x, w = kind.full((4, 32, 16, 16), 1), kind.full((32, 32, 3, 3), 1)
    scratch, sizes = pyconv.explain(pyconv.conv, x, w).workspace_bytes, []
    pool = kind.cupy.cuda.MemoryPool()
    with kind.cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
        y = pyconv.conv(x, w)
    assert sizes == [y.nbytes, scratch]
    assert_equal(kind.get(y), np.full(y.shape, 288))
    del y
    assert pool.used_bytes() == 0


@each_kind(CuPy, Torch)
def test_a_full_allocator_raises_memory_error(kind):
    with pytest.raises(MemoryError):
        pyconv.multiply(kind.full((2**20, 1), 1), kind.full(2**20, 1))
    assert_equal(kind.get(pyconv.add(kind.full(1, 1), 1)), [2])


@each_kind(Jax, devices=["cpu"])
def test_jax_keeps_the_memory_that_pyconv_wrote(kind, dtype):
    """tracemalloc sees NumPy's allocations and not JAX's, so a copy would leave nothing behind."""
    x = kind.put(np.ones(2**16, dtype))
    tracemalloc.start()
    try:
        y = pyconv.add(x, x).block_until_ready()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert y.nbytes <= kept <= peak < 1.5 * y.nbytes


@with_jax
def test_jax_can_compute_on_a_result(kind, rng):
    x = integers(rng, (2, 6, 8, 4)).astype(FLOAT32)
    y = pyconv.avg_pool(kind.put(x), 2, channels_last=True)
    want = np.moveaxis(reference.avg_pool(np.moveaxis(x, -1, 1), 2), 1, -1)
    assert_equal(kind.get(kind.jax.jit(lambda y: y + 1, donate_argnums=0)(y)), want + 1)


@with_jax
@pytest.mark.parametrize("x64", [False, True])
def test_jax_indices_are_int32_both_ways(kind, rng, x64):
    x, dy = integers(rng, X).astype(FLOAT32), integers(rng, (2, 4, 3, 4)).astype(FLOAT32)
    with kind.jax.enable_x64(x64):
        _, indices = pyconv.max_pool(kind.put(x), 2, return_indices=True)
        dx = pyconv.max_pool_backward(kind.put(dy), X, 2, indices=indices)
    assert indices.dtype == np.int32
    assert_equal(kind.get(indices), reference.max_pool(x, 2)[1])
    assert_equal(kind.get(dx), reference.max_pool_backward(dy, x, 2))


@each_kind(Jax, devices=["cpu"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_jax_indices_are_refused_where_int32_is_too_small(kind, channels_last):
    def pooled(length):
        shape = (0, length, 2) if channels_last else (0, 2, length)
        window = {"kernel_size": 1, "stride": 2**30, "channels_last": channels_last}
        return shape, window, pyconv.max_pool(kind.full(shape, 0), **window)

    shape, window, y = pooled(2**31)
    assert pyconv.max_pool(kind.full(shape, 0), return_indices=True, **window)[1].shape == y.shape
    shape, window, y = pooled(2**31 + 1)
    with pytest.raises(ValueError, match=r"max_pool: x has 2147483649 .*int32"):
        pyconv.max_pool(kind.full(shape, 0), return_indices=True, **window)
    with pytest.raises(ValueError, match=r"max_pool_backward: x has 2147483649 .*int32"):
        pyconv.max_pool_backward(y, shape, indices=kind.put(np.zeros(y.shape, np.int32)), **window)


@with_jax
def test_a_jax_array_is_never_an_out(kind, device):
    x, out = kind.full(3, 1), put(nans(3), device)
    with pytest.raises(ValueError, match="add: out is read-only"):
        pyconv.add(x, x, out=kind.full(3, 0))
    assert pyconv.add(x, x, out=out) is out
    assert_equal(out, [2, 2, 2])


@each_kind(Jax, devices=["cpu"])
def test_jax_tracers_are_refused(kind):
    jax, x = kind.jax, kind.full((2, 3), 1)
    for transform in (jax.jit, jax.vmap, jax.jacfwd):
        with pytest.raises(TypeError, match=r"add: y is a JAX tracer.*pure_callback"):
            transform(lambda y: pyconv.add(1, y))(x)
    through_callback = jax.jit(lambda y: jax.pure_callback(pyconv.add, y, y, y))
    assert_equal(kind.get(through_callback(x)), np.full((2, 3), 2))


def test_jax_results_stay_on_their_device_and_shards_are_refused():
    program = """if True:
        import jax, numpy as np, pyconv, pytest
        second = jax.devices("cpu")[1]
        assert pyconv.add(jax.device_put(np.ones(2), second), 1).device == second
        mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
        with pytest.raises(TypeError, match="add: x cannot be read in place"):
            pyconv.add(jax.device_put(np.ones(2), jax.NamedSharding(mesh, jax.P("i"))), 1)
    """
    run_python("-c", program, JAX_NUM_CPU_DEVICES="2", JAX_PLATFORMS="cpu")
