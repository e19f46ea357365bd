"""GPU calls among streams, threads, graphs and devices, with no manual synchronisation."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import pyconv
from support import COMPLEX64, FLOAT16, FLOAT32, assert_equal, integers, put, reference, run_python
from support.cards import architecture
from support.conv_checks import algorithm_names
from support.kinds import CuPy, Jax, Own, Torch, each_kind
from support.operations import OPERATIONS, listed

every_kind = each_kind(Own, Torch, CuPy, Jax)
with_graphs = each_kind(Torch, CuPy)
IMAGE = (1, 1, 256, 256)


@pytest.fixture
def keep_busy(torch):
    """Queues tens of milliseconds of work on the stream with a handle."""

    def queue(handle):
        stream = torch.cuda.ExternalStream(handle) if handle else torch.cuda.default_stream()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)

    return queue


def assert_full(array, value):
    assert_equal(array, np.full(array.shape, value))


@every_kind
@pytest.mark.parametrize("given", ["nothing", "handle", "object"])
def test_a_call_is_ordered_between_its_producer_and_its_consumer(kind, torch, keep_busy, given):
    worker = torch.cuda.Stream()
    stream = {
        "handle": worker.cuda_stream,
        "object": SimpleNamespace(__cuda_stream__=lambda: (0, worker.cuda_stream)),
    }.get(given)
    with kind.on_new_stream() as own:
        # The first round loads the kernels, which hides races. Then each stream is the late one.
        for value, late in enumerate([own, own, worker.cuda_stream]):
            x = kind.full(IMAGE, 10 * value)
            keep_busy(late)
            x += 1
            assert_full(kind.get(2 * pyconv.avg_pool(x, 2, stream=stream)), 20 * value + 2)


@with_graphs
def test_a_device_array_passes_between_busy_streams(kind, keep_busy, device):
    from_dlpack = (kind.torch if isinstance(kind, Torch) else kind.cupy).from_dlpack
    for value in (1, 2):
        one = put([1], device, FLOAT32)
        with kind.on_new_stream() as writer:
            x = kind.full(IMAGE, 0)
            keep_busy(writer)
            x += value
            copy = pyconv.multiply(one, pyconv.avg_pool(x, 2))
            with kind.on_new_stream():
                assert_full(kind.get(from_dlpack(copy)), value)


@each_kind(Jax)
def test_a_call_waits_for_jax_and_for_its_own_work(kind, torch, keep_busy):
    count_up = kind.jax.jit(lambda x: kind.jax.lax.fori_loop(0, 2000, lambda _, x: x + 1, x))
    worker = torch.cuda.Stream()
    for start in (0, 1):
        assert_full(kind.get(pyconv.avg_pool(count_up(kind.full(IMAGE, start)), 2)), 2000 + start)
    keep_busy(worker.cuda_stream)
    pyconv.avg_pool(kind.full(IMAGE, 1), 2, stream=worker.cuda_stream)
    assert worker.query()


@every_kind
def test_inputs_may_be_dropped_straight_after_a_call(kind, torch, keep_busy):
    worker, shapes = torch.cuda.Stream().cuda_stream, [(2, 32, 16, 16), (32, 32, 3, 3)]
    with kind.on_new_stream():
        for value in (1, 2):
            x, w = (kind.full(shape, value) for shape in shapes)
            keep_busy(worker)
            y = pyconv.conv(x, w, [value] * 32, stream=worker)
            del x, w
            _in_their_memory = [kind.full(shape, np.nan) for shape in [*shapes, 32] * 2]
            assert_full(kind.get(y), 288 * value**2 + value)


@every_kind
def test_threads_with_a_stream_each(kind):
    def work(number):
        with kind.on_new_stream():
            x, w = kind.full((2, 8, 16, 16), number), kind.full((8, 8, 3, 3), 1)
            outputs = [pyconv.conv(x, w) for _ in range(200)]
            return np.unique([kind.get(y) for y in outputs]).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 2, 3, 4])) == [[72], [144], [216], [288]]


def check_replays(kind, rng, shapes, call, oracle, dtype=FLOAT32):
    """Captures `call` after one warm-up, then replays it twice on new values."""
    arrays = [kind.put(np.zeros(shape, dtype)) for shape in shapes]
    call(*arrays)
    results, replay = kind.capture(lambda: listed(call(*arrays)))
    for _ in range(2):
        values = [integers(rng, shape, limit=1) for shape in shapes]
        for array, new in zip(arrays, values, strict=True):
            array[...] = kind.put(new.astype(dtype))
        replay()
        for got, want in zip(results, oracle(values), strict=True):
            assert_equal(kind.get(got), want)


@with_graphs
def test_a_graph_replays_every_operation(kind, rng):
    for operation in OPERATIONS:
        check_replays(kind, rng, operation.shapes, operation, operation.right)


@with_graphs
def test_a_graph_replays_a_complex_padded_convolution_on_four_axes(kind, rng):
    window = {"padding": 1, "padding_mode": "reflect"}

    def oracle(values):
        return [reference.conv(*values, **window).astype(COMPLEX64)]

    shapes = (1, 2, 3, 4, 4, 4), (2, 2, 3, 3, 3, 3)
    check_replays(kind, rng, shapes, partial(pyconv.conv, **window), oracle, COMPLEX64)


@with_graphs
def test_a_graph_keeps_scalars_and_follows_another_stream(kind, rng, torch):
    worker = torch.cuda.Stream(priority=-1).cuda_stream  # from another pool than a capture's

    def call(x):
        return pyconv.add(pyconv.multiply(x, 3), [1, 2], stream=worker)

    check_replays(kind, rng, [(5, 2)], call, lambda values: [3 * values[0] + [1, 2]])


@with_graphs
@pytest.mark.parametrize("algorithm", algorithm_names("cuda"))
@pytest.mark.parametrize(("dtype", "workspace_mb"), [(FLOAT32, 4096), (FLOAT16, 8)], ids=str)
def test_a_graph_replays_every_algorithm(kind, rng, algorithm, dtype, workspace_mb):
    def passes(dy, x, w, **keywords):
        yield partial(pyconv.conv, x, w, **keywords), 0
        for position, name in enumerate("xw", 1):
            yield partial(pyconv.conv_backward, dy, x, w, needs=(name,), **keywords), position

    def accepted(call):
        try:
            return pyconv.explain(call.func, *call.args, **call.keywords)
        except pyconv.UnsupportedError:
            return None

    ran, size = False, 7 if algorithm == "fft" else 3
    for groups, last in (1, False), (32, False), (32, True):
        image, axis = ((2, 16, 16, 32), -1) if last else ((2, 32, 16, 16), 1)
        shapes = [image, image, (32, 32 // groups, size, size)]
        window = {"padding": size // 2, "groups": groups}
        keywords = {"algorithm": algorithm, "workspace_mb": workspace_mb, "channels_last": last}
        forced = partial(passes, **keywords, **window)
        zeros = [kind.put(np.zeros(shape, dtype)) for shape in shapes]
        kept = [position for call, position in forced(*zeros) if accepted(call)]

        def run(*arrays, forced=forced, kept=kept):
            return tuple(listed(call())[0] for call, at in forced(*arrays) if at in kept)

        def oracle(values, window=window, kept=kept, axis=axis):
            dy, x = (np.moveaxis(value, axis, 1) for value in values[:2])
            dx, dw, _ = reference.conv_backward(dy, x, values[2], **window)
            y = reference.conv(x, values[2], **window)
            return [(np.moveaxis(y, 1, axis), np.moveaxis(dx, 1, axis), dw)[at] for at in kept]

        if kept:
            check_replays(kind, rng, shapes, run, oracle, dtype)
            ran = True
    if not ran:
        lacks_tensor_cores = dtype == FLOAT32 or architecture() < 80
        assert algorithm in ("implicit_sm90", "signal") or (
            algorithm in ("banded", "diagonal") and lacks_tensor_cores
        )
        pytest.skip("needs a later card, a 16-bit type, or one axis")


@each_kind(CuPy)
def test_a_graph_does_not_borrow_from_cupys_pool(kind):
    x, w = kind.full((4, 32, 16, 16), 1), kind.full((32, 32, 3, 3), 1)
    y, pool = pyconv.conv(x, w), kind.cupy.cuda.MemoryPool()
    assert pyconv.explain(pyconv.conv, x, w).workspace_bytes > 0
    with kind.cupy.cuda.using_allocator(pool.malloc):
        kind.capture(lambda: pyconv.conv(x, w, [1] * 32, out=y))
    assert pool.total_bytes() == 0


EXPORTS = {
    "not exported": lambda torch, array: array,
    "DLPack": lambda torch, array: torch.from_dlpack(array),
    "array interface": lambda torch, array: torch.as_tensor(array, device="cuda"),
}


@with_graphs
@pytest.mark.parametrize("export", EXPORTS)
def test_dropping_a_device_array_does_not_spoil_a_capture(kind, device, torch, export):
    x, garbage = kind.full(3, 1), [EXPORTS[export](torch, put([1], device, FLOAT32))]
    pyconv.add(x, x)
    y, replay = kind.capture(lambda: garbage.clear() or pyconv.add(x, x))
    replay()
    assert_full(kind.get(y), 2)


@each_kind(CuPy)
def test_dropping_a_device_array_does_not_spoil_the_capture_of_a_blocking_stream(kind, device):
    x, garbage = kind.full(3, 1), [put([1], device, FLOAT32)]
    y = pyconv.add(x, x)
    with kind.cupy.cuda.Stream(non_blocking=False) as stream:
        stream.begin_capture()
        garbage.clear()
        pyconv.add(x, y, out=y)
        stream.end_capture().launch(stream)
    assert_full(y.get(), 3)


@each_kind(Torch)
@pytest.mark.parametrize("export", ["DLPack", "array interface"])
@pytest.mark.parametrize("length", [2**20, 2**26 + 1], ids=["small", "large"])
def test_an_exported_array_outlives_a_read_on_any_stream(kind, torch, keep_busy, export, length):
    side, zero = torch.cuda.Stream(), put([0], "cuda", FLOAT32)
    ones = put(np.ones(length, FLOAT32), "cuda")
    for _ in range(2):  # the first round loads the kernels, which hides races
        tensor = EXPORTS[export](torch, ones * 1)
        torch.cuda.synchronize()
        keep_busy(side.cuda_stream)
        with torch.cuda.stream(side):
            least = tensor.min()
        del tensor
        _in_its_memory = [ones * zero for _ in range(3)]
        side.synchronize()
        assert least.item() == 1


@each_kind(Torch)
def test_the_memory_of_exported_arrays_is_reused(kind, torch):
    x = put(np.ones(2**22, FLOAT32), "cuda")
    total = torch.cuda.mem_get_info()[1]
    for _ in range(total // (4 * x.size) + 1):  # more than the card holds
        y = torch.from_dlpack(x * 2)
    assert y[-1].item() == 2


@each_kind(Torch)
def test_a_replayed_graph_reports_a_stray_index(kind, torch):
    dy, indices = kind.full((1, 1, 2), 1), torch.tensor([[[0, 3]]], device="cuda")
    call = partial(pyconv.max_pool_backward, dy, (1, 1, 4), 2, indices=indices)
    call()
    dx, replay = kind.capture(call)
    indices[0, 0, 0] = 2
    replay()
    with pytest.raises(ValueError, match="indices"):
        pyconv.cuda.synchronize()
    indices[0, 0, 0] = 1
    replay()
    pyconv.cuda.synchronize()
    assert dx.tolist() == [[[0, 1, 0, 1]]]


FULL_PRECISION_PRODUCT = """
import numpy as np
import pyconv
from support import FLOAT32, assert_close, gaussian, put

rng = np.random.default_rng(0)
x, w = gaussian(rng, (4, 256, 32, 32), FLOAT32), gaussian(rng, (256, 256, 1, 1), FLOAT32)
want = np.einsum("nchw,fc->nfhw", x.astype(float), w[..., 0, 0].astype(float), optimize=True)
assert_close(pyconv.conv(put(x, "cuda"), put(w, "cuda"), algorithm="gemm"), want)
"""


@each_kind(Own)
def test_the_environment_cannot_lower_full_precision(kind):
    run_python("-c", FULL_PRECISION_PRODUCT, NVIDIA_TF32_OVERRIDE="1")


@every_kind
def test_a_call_uses_its_arrays_device_and_restores_the_current_one(kind, torch):
    if pyconv.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    other = type(kind)("cuda:1")
    x, w = other.full((2, 32, 8, 8), 1), other.full((32, 32, 1, 1), 1)
    with torch.cuda.device(0):
        for algorithm in (None, "gemm"):
            y = pyconv.conv(x, w, [1] * 32, algorithm=algorithm)
            assert (y.device, torch.cuda.current_device()) == (x.device, 0)
            assert_full(other.get(y), 33)
        with pytest.raises(TypeError, match="cuda:1"):
            pyconv.conv(x, kind.full(w.shape, 1))
