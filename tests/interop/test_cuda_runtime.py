"""Contexts, memory pools and cuBLAS. Each test has a process of its own."""

import subprocess

import pytest

from support import run_python
from support.cards import CARDS, plan_for

on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)

CONTEXTS = """
import ctypes, threading
import numpy as np
import pyconv

driver = ctypes.CDLL("libcuda.so.1")
get_state = driver.cuDevicePrimaryCtxGetState

def active():
    flags, states = ctypes.c_uint(), [ctypes.c_int() for _ in range(pyconv.cuda.device_count())]
    for index, state in enumerate(states):
        assert not get_state(index, ctypes.byref(flags), ctypes.byref(state))
    return [index for index, state in enumerate(states) if state.value]

pyconv.cuda.empty_cache()
pyconv.show_config()
assert active() == []

last = pyconv.cuda.device_count() - 1
x = pyconv.to_device(np.ones((2, 32, 8, 8), np.float32), f"cuda:{last}")

class Foreign:
    __cuda_array_interface__ = x.__cuda_array_interface__

def work():
    for size in 1, 3:
        w = pyconv.to_device(np.ones((4, 32, size, size), np.float32), x.device)
        y = pyconv.to_device(pyconv.conv(Foreign(), w), "cpu")
        assert np.allclose(y, 32 * size**2)
    pyconv.cuda.synchronize(x.device)
    pyconv.cuda.empty_cache()
    print(active() == [last])

thread = threading.Thread(target=work)
thread.start()
thread.join()
"""


@on_gpu
def test_only_the_gpu_that_is_used_gets_a_context(device):
    assert run_python("-c", CONTEXTS).splitlines()[-1] == "True"


NO_POOLS = """
import numpy as np
import pyconv
from support import reference

rng = np.random.default_rng(0)
x, w = rng.integers(-3, 4, (8, 32, 40, 40)) * 1.0, rng.integers(-3, 4, (32, 32, 3, 3)) * 1.0
right = reference.conv(x, w)
x, w = pyconv.to_device(x, "cuda"), pyconv.to_device(w, "cuda")
assert pyconv.explain(pyconv.conv, x, w).workspace_bytes > 0
for _ in range(100):  # which frees what has been dropped, several times
    y = pyconv.conv(x, w)
pyconv.cuda.empty_cache()
try:
    pyconv.conv(x, w, padding=40_000)
except MemoryError:
    print(np.array_equal(pyconv.to_device(y, "cpu"), right))
"""


@on_gpu
def test_a_gpu_without_memory_pools_works(device):
    card = CARDS["T4"]._replace(has_memory_pools=False)  # for which any can stand in
    assert run_python("-c", NO_POOLS, PYCONV_PLAN_FOR=plan_for(card)).strip() == "True"


FAKE_CUBLAS = """
int cublasGetProperty(int minor, int* value) { return *value = minor ? 7 : MAJOR, 0; }
void cublasGemmStridedBatchedEx_64(void) {}
"""
FIND_CUBLAS = """
import ctypes, sys
import pyconv
from pyconv._bindings import device

ctypes.CDLL(sys.argv[1])
try:
    print(device.describe_gpu(-1))
except pyconv.CudaError as error:
    print(error)
"""


@pytest.mark.parametrize("major", [12, 13])
def test_the_cublas_that_is_loaded_is_used(tmp_path, major):
    library = tmp_path / f"libcublas.so.{major}"
    flags = ["-shared", "-fPIC", f"-DMAJOR={major}", f"-Wl,-soname,{library.name}"]
    subprocess.run(
        ["cc", *flags, "-xc", "-", "-o", library], input=FAKE_CUBLAS, text=True, check=True
    )
    printed = run_python("-c", FIND_CUBLAS, str(library))
    if "built without CUDA" in printed:
        pytest.skip("built without CUDA")
    assert printed.strip() == f"{major}.7, {library}"
