"""The scratch cap as an allocator sees it, running out of memory, and the size of caches."""

import os
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import pyconv
from support import put, resident_bytes, run_python
from support.conv_checks import algorithm_names

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)

LIMITED = """
import resource
from contextlib import contextmanager, suppress
import numpy as np
import pytest
import pyconv

def address_space():
    return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()

@contextmanager
def room_for(size):
    '''The system refuses this process more than `size` bytes beyond what it has.'''
    resource.setrlimit(resource.RLIMIT_AS, (address_space() + size, -1))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
"""

HOST_CAP = """
x, w = np.ones((1, 128, 72, 72), np.float32), np.ones((128, 128, 3, 3), np.float32)
y, dx, dw = map(np.empty_like, (x, x, w))

def step(**keywords):
    with suppress(pyconv.UnsupportedError):
        pyconv.conv(x, w, padding=1, out=y, **keywords)
    with suppress(pyconv.UnsupportedError):
        pyconv.conv_backward(x, x, w, padding=1, out=(dx, dw, None), **keywords)

cap = 9 * x.nbytes // 100
for algorithm in None, *pyconv.algorithms("conv", "cpu")[:-1]:
    step(algorithm=algorithm)
    with room_for(cap):
        step(algorithm=algorithm, workspace_mb=cap / 2**20)
with room_for(cap), pytest.raises(MemoryError):
    step()
"""

# The input has 128 MiB.
HOST_COPIES = """
import sys
reflects, is_cropped, is_complex = (word in sys.argv[1] for word in ("reflect", "crop", "complex"))
dtype = np.dtype("c8" if is_complex else "f4").newbyteorder("S" if "swap" in sys.argv[1] else "=")
shape = 2 if is_complex else 4, 2, 2048, 2048
def ones(*shape):
    if "record" in sys.argv[1]:
        return np.ones(shape, [("flag", "u1"), ("value", dtype)])["value"]
    skipped = "offset" in sys.argv[1]
    memory = np.empty(np.prod(shape) * dtype.itemsize + skipped, "u1")
    array = memory[int(skipped) :].view(dtype).reshape(shape)
    array[...] = 1
    return array
x = ones(*shape[:3], 2048 + is_cropped)[..., :2048]
w, y, dx, dw = ones(2, 2, 3, 3), ones(*shape), ones(*shape), ones(2, 2, 3, 3)
options = {"padding": 1, "padding_mode": "reflect" if reflects else "zeros", "workspace_mb": 1}
calls = [(pyconv.conv, x, w, y), (pyconv.conv_backward, x, x, w, (dx, dw))]
for function, *operands, out in calls:
    plan = pyconv.explain(function, *operands, out=out, **options)
    size = plan.workspace_bytes + plan.tile_bytes
    assert size <= 2**20 and "direct" not in str(plan.algorithm), plan
    with room_for(size + 2**18):
        function(*operands, out=out, **options)
assert (y[..., 1:-1, 1:-1] == 18).all() and (dx[..., 2:-2, 2:-2] == 18).all()
assert y[0, 0, 0, 0] == (18 if reflects else 8) and dw[1, 1, 1, 1] == len(x) * 2048**2
"""

# Threads keep their tiles, so what the process has gained since the start is all of them.
HOST_TILES = """
x, w = np.ones((4, 32, 64, 64), np.float32), np.ones((32, 32, 3, 3), np.float32)
y, dw, columns = np.empty_like(x), np.empty_like(w), np.ones((4, 32 * 9, 64 * 64), np.float32)
calls = [
    (pyconv.conv, (x, w), {"padding": 1, "out": y}),
    (pyconv.conv_backward, (x, x, w), {"padding": 1, "out": (y, dw)}),
    (pyconv.max_pool, (x, 3), {"stride": 1, "padding": 1, "out": y}),
    (pyconv.col2im, (columns, (64, 64), 3), {"padding": 1, "out": y}),
    (pyconv.instance_norm, (x,), {"out": y}),
]
pyconv.set_num_threads(12)
pyconv.conv(x[:1, :1], w[:1, :1, :1, :1], out=y[:1, :1], workspace_mb=0)  # starts the threads
pyconv.max_pool(x, 1, out=y, workspace_mb=0)
start = address_space()
for cap in 0, 0.25, 1, 4, 16, 64:
    reported = 0
    for function, operands, keywords in calls:
        plan = pyconv.explain(function, *operands, workspace_mb=cap, **keywords)
        assert plan.workspace_bytes + plan.tile_bytes <= cap * 2**20, plan
        assert function is not pyconv.conv or plan.algorithm != "direct"
        function(*operands, workspace_mb=cap, **keywords)
        reported = max(reported, plan.tile_bytes)
    taken = address_space() - start
    assert taken <= reported + 2**18, (cap, taken, reported)
    assert cap < 16 or taken >= reported / 2  # smaller tiles can fit in holes of the heap
"""

HOST_EXHAUSTION = """
x = np.ones((1, 1, 2, 2))
wide = np.broadcast_to(1.0, (1, 1, 2**14, 2**14))
far = 2**40
calls = [
    lambda: pyconv.multiply(wide, 2),
    lambda: pyconv.conv_transpose(x, x, stride=2**24),
    lambda: pyconv.conv(x, x, padding=2**24, padding_mode="replicate"),
    lambda: pyconv.conv_backward(x, (1, 1, 2, far), x[..., :1, :1], stride=(1, far - 1), needs="x"),
    lambda: pyconv.im2col(x, (2, 2**20), padding=(0, 2**20)),
    lambda: pyconv.col2im(np.ones((1, 1, 2)), (far,), 1, stride=far - 1),
    lambda: pyconv.max_pool(x, (1, far), stride=1, padding="full"),
    lambda: pyconv.avg_pool_backward(np.ones((1, 1, 1)), (1, 1, far), far),
]
with room_for(2**27):
    for call in calls:
        with pytest.raises(MemoryError):
            call()
        assert pyconv.conv(x, x) == 4
    with pytest.raises(ValueError, match="too large"):
        pyconv.conv_transpose(x, x, stride=far)
"""


# With these, malloc holds back no freed memory that a later call could use.
FRUGAL = {"MALLOC_MMAP_THRESHOLD_": "16384", "MALLOC_TOP_PAD_": "0", "OMP_NUM_THREADS": "1"}
COPIES = ["reflect", "crop", "complex", "reflect crop complex"]


def test_host_scratch_fits_a_cap_100_times_smaller_than_the_columns():
    run_python("-c", LIMITED + HOST_CAP, **FRUGAL)


def test_the_tiles_of_many_threads_take_what_explain_says():
    run_python("-c", LIMITED + HOST_TILES, **FRUGAL, MALLOC_ARENA_MAX="1")


@pytest.mark.parametrize("copy", [*COPIES, "swap", "swap complex", "offset", "swap record"])
def test_copies_on_the_host_take_what_explain_says(copy):
    run_python("-c", LIMITED + HOST_COPIES, copy, **FRUGAL)


@on_gpu
@pytest.mark.parametrize("copy", COPIES)
def test_copies_on_a_gpu_take_what_explain_says(torch, device, copy):
    dtype = torch.complex64 if "complex" in copy else torch.float32
    shape = 2 if dtype.is_complex else 4, 2, 2048, 2048
    x = torch.ones(*shape[:3], 2048 + ("crop" in copy), dtype=dtype, device=device)[..., :2048]
    w, y, dx = x.new_ones(2, 2, 3, 3), x.new_empty(shape), x.new_empty(shape)
    dw, mode = torch.empty_like(w), "reflect" if "reflect" in copy else "zeros"
    options = {"padding": 1, "padding_mode": mode, "workspace_mb": 1}
    for function, *operands, out in (
        (pyconv.conv, x, w, y),
        (pyconv.conv_backward, x, x, w, (dx, dw)),
    ):
        plan = pyconv.explain(function, *operands, out=out, **options)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        function(*operands, out=out, **options)
        taken = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
        assert taken == plan.workspace_bytes <= 2**20
    assert (y[..., 1:-1, 1:-1] == 18).all()
    assert (dx[..., 2:-2, 2:-2] == 18).all()
    assert dw[1, 1, 1, 1] == len(x) * 2048**2


def test_a_plan_does_not_grow_with_its_pieces():
    x, w = np.broadcast_to(1.0, (1024, 8, 4096, 4096)), np.ones((8, 8, 3, 3))
    before = resident_bytes()
    plan = pyconv.explain(pyconv.conv, x, w, padding=1, padding_mode="reflect", workspace_mb=0.1)
    assert plan.algorithm != "direct"
    assert 0 < plan.workspace_bytes <= 0.1 * 2**20
    assert resident_bytes() - before < 2**22


def test_running_out_of_host_memory():
    run_python("-c", LIMITED + HOST_EXHAUSTION)


@on_gpu
@pytest.mark.parametrize("algorithm", [None, *algorithm_names("cuda")])
@pytest.mark.parametrize("groups", [1, 64])
def test_gpu_scratch_fits_such_a_cap(torch, device, algorithm, groups):
    x, w = torch.ones(2, 64, 1024, 32, device=device), torch.ones(64, 64 // groups, 3, 3).to(device)
    y, dx, dw = map(torch.empty_like, (x, x, w))
    cap = 9 * x[0].nbytes // 100
    keywords = {"padding": 1, "groups": groups, "algorithm": algorithm, "workspace_mb": cap / 2**20}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    for call in (
        partial(pyconv.conv, x, w, out=y),
        partial(pyconv.conv_backward, x, x, w, needs="x", out=(dx,)),
        partial(pyconv.conv_backward, x, x, w, needs="w", out=(None, dw)),
    ):
        with suppress(*[pyconv.UnsupportedError] * bool(algorithm)):
            call(**keywords)
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before <= cap


@on_gpu
def test_running_out_of_pytorchs_gpu_memory(torch, device):
    x = torch.ones(1, 1, 2, 2, device=device)
    wide = x[..., :1, :1].expand(1, 1, 2**16, 2**16)
    torch.cuda.set_per_process_memory_fraction(0.05)
    try:
        # No room for the result, and then none for the scratch.
        for call in (
            lambda: pyconv.multiply(wide, wide),
            lambda: pyconv.max_pool(wide, 2**16, workspace_mb=2**20),
        ):
            with pytest.raises(MemoryError):
                call()
            assert pyconv.conv(x, x).item() == 4
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@on_gpu
@pytest.mark.huge
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="it would starve the other workers")
def test_filling_the_gpu(device):
    x, held = put(np.ones((1, 1, 2, 2)), device), []
    column, row = put(np.ones((2**14, 1)), device), put(np.ones(2**14), device)
    with pytest.raises(MemoryError):
        held.extend(column * row for _ in range(1000))
    with pytest.raises(MemoryError, match="max_pool"):  # no room for a dense copy
        pyconv.max_pool(held[0][None, None, ::-1], 2**14)
    held.clear()
    assert float(pyconv.conv(x, x)) == 4
    pyconv.cuda.empty_cache()


def test_the_plans_of_old_calls_are_forgotten(device):
    x, w = put(np.ones((1, 4, 8)), device), put(np.ones((4, 4, 3)), device)

    def resident_after(paddings):
        for padding in paddings:
            pyconv.explain(pyconv.conv, x, w, padding=padding)
        return resident_bytes()

    # All of these get one algorithm, so that their plans are of one size.
    warm = resident_after(range(12000, 16000))
    assert resident_after(range(16000, 26000)) - warm < 2**21
