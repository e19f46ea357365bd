"""The most memory that a step of training holds."""

import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from clocks import Call


def _status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _peak_bytes_here(make_step: Callable[[], Call]) -> int:
    torch.optim.Adam([torch.ones(1, requires_grad=True)]).zero_grad()  # imports much of PyTorch
    before = _status_bytes("RssAnon")
    step = make_step()
    for _ in range(3):
        step()
    return _status_bytes("VmHWM") - _status_bytes("RssFile") - before


def peak_bytes_on_cpu(make_step: Callable[[], Call]) -> int:
    """The resident memory that making the step and running it add to a new process."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_peak_bytes_here, make_step).result()


def peak_bytes_on_gpu(step: Call) -> int:
    """What PyTorch's allocator holds at the peak of a step, after one to warm up."""
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()
