"""Each library's arrays, streams and graphs behind one interface, in that library's own words."""

from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

import pyconv
from support import FLOAT32


class Kind:
    """By default, a library with no streams of its own to choose from."""

    def __init__(self, device):
        self.device = device

    def full(self, shape, value):
        return self.put(np.full(shape, value, FLOAT32))

    def on_new_stream(self):
        """Makes a new non-blocking stream current, if there is such a thing; gives its handle."""
        return nullcontext(0)

    def address(self, array):
        return array.__cuda_array_interface__["data"][0]


class Own(Kind):
    type = pyconv.DeviceArray

    def put(self, array):
        return pyconv.to_device(array, self.device)

    def get(self, array):
        return pyconv.to_device(array, "cpu")


class Torch(Kind):
    def __init__(self, device):
        import torch

        if device != "cpu" and not torch.cuda.is_available():
            raise RuntimeError("torch.cuda is not available")
        self.device, self.torch, self.type = device, torch, torch.Tensor

    def put(self, array):
        dtype = getattr(self.torch, array.dtype.name)
        wide = array.astype(np.complex128 if dtype.is_complex else np.float64)
        return self.torch.from_numpy(wide).to(dtype).to(self.device)

    def get(self, array):
        return (array if array.is_complex() else array.double()).cpu().numpy()

    @contextmanager
    def on_new_stream(self):
        with self.torch.cuda.stream(stream := self.torch.cuda.Stream()):
            yield stream.cuda_stream

    def capture(self, function):
        """What `function` returns, and a function that replays its work.

        Only this thread is held to the rules of a capture. Once JAX has run, a thread of its own
        polls its streams, which would now and then spoil a capture in the global mode.
        """
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = function()
        return results, graph.replay


class CuPy(Kind):
    def __init__(self, device):
        import cupy

        self.cupy, self.type, self.index = cupy, cupy.ndarray, int(device.partition(":")[2] or 0)

    def put(self, array):
        with self.cupy.cuda.Device(self.index):
            return self.cupy.asarray(array)

    def get(self, array):
        return array.get()

    @contextmanager
    def on_new_stream(self):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            yield stream.ptr

    def capture(self, function):
        with self.cupy.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                results = function()
            finally:
                graph = stream.end_capture()
        return results, graph.launch


class Jax(Kind):
    def __init__(self, device):
        import jax

        platform, _, index = device.partition(":")
        self.jax, self.type, self.device = jax, jax.Array, jax.devices(platform)[int(index or 0)]

    def put(self, array):
        with self.jax.enable_x64(True):
            return self.jax.device_put(array, self.device)

    def get(self, array):
        return np.asarray(array)

    def address(self, array):
        return array.unsafe_buffer_pointer()


def each_kind(*kinds, devices=("cuda",)):
    """Gives a test `kind` and `device`."""
    cases = [
        pytest.param(device, kind, id=f"{device}-{kind.__name__}")
        for device in devices
        for kind in kinds
        if device == "cuda" or kind in (Torch, Jax)
    ]
    return pytest.mark.parametrize(("device", "kind"), cases, indirect=True)
