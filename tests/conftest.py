"""Options and fixtures shared by every test. `-k cuda` selects the GPU half of the suite."""

import itertools
import os

# The oracle's matrices are small; idle BLAS threads would only compete with the code under test.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX would take three quarters of the GPU's memory in each process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import numpy as np
import pytest

import pyconv
from support import DEVICES, DTYPES
from support.cards import CARDS, plan_for


def pytest_addoption(parser):
    parser.addoption("--huge", action="store_true", help="also run tests that need gigabytes")
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")
    parser.addoption("--card", choices=CARDS, help="have the GPU stand in for this card")


def pytest_configure(config):
    if card := config.getoption("--card"):
        os.environ["PYCONV_PLAN_FOR"] = plan_for(CARDS[card])


def pytest_runtest_setup(item):
    if item.get_closest_marker("huge") and not item.config.getoption("--huge"):
        pytest.skip("needs gigabytes of memory: pass --huge")


@pytest.hookimpl(trylast=True)
def pytest_runtest_logfinish(nodeid):
    """Have xdist replace a worker whose CUDA context is lost, so that one fault fails one test."""
    if "cuda" in nodeid and "PYTEST_XDIST_WORKER" in os.environ and pyconv.cuda.is_available():
        try:
            pyconv.cuda.synchronize()
        except pyconv.CudaError:
            os._exit(1)


def _no_gpu(request, reason):
    (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(reason)


@pytest.fixture(params=DEVICES)
def device(request):
    if request.param == "cuda" and not pyconv.cuda.is_available():
        _no_gpu(request, "no GPU")
    return request.param


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _no_fresh_entropy(monkeypatch):
    """Layers made without `rng=` get the same weights on every run."""
    new, seeds = np.random.default_rng, itertools.count()
    monkeypatch.setattr(
        np.random, "default_rng", lambda seed=None: new(next(seeds) if seed is None else seed)
    )


@pytest.fixture
def kind(request, device):
    """One of `kinds.py`'s kinds of array, on the test's device."""
    try:
        return request.param(device)
    except (ImportError, RuntimeError) as error:
        if device == "cpu":
            raise
        _no_gpu(request, f"{request.param.__name__} has no GPU: {error}")


@pytest.fixture
def torch(request):
    """PyTorch, imported only by the tests that ask for it, and able to use the test's device."""
    import torch

    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    if on_gpu and not torch.cuda.is_available():
        _no_gpu(request, "PyTorch has no GPU")
    torch.manual_seed(0)
    return torch
