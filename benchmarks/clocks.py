"""Timing. A clock runs a call and returns (seconds that it took, seconds of host time)."""

from collections.abc import Callable, Sequence
from functools import cache
from statistics import median
from time import perf_counter
from typing import Any

import torch

Call = Callable[[], Any]
Clock = Callable[[Call], tuple[float, float]]
_cuda: Any = torch.cuda  # parts of which have no annotations


def wall_clock(call: Call) -> tuple[float, float]:
    start = perf_counter()
    call()
    seconds = perf_counter() - start
    return seconds, seconds


class HostClock:
    """The host's time for one of a burst of tiny calls, too few to fill the GPU's queue."""

    BURST = 50

    def __init__(self, device: str) -> None:
        self._synchronize = torch.get_device_module(device).synchronize

    def __call__(self, call: Call) -> tuple[float, float]:
        self._synchronize()
        start = perf_counter()
        for _ in range(self.BURST):
            call()
        seconds = (perf_counter() - start) / self.BURST
        return seconds, seconds


class GpuClock:
    """Device time between two events, from a flushed L2 cache.

    A spin kernel holds the stream while the host queues the call, so that host time is not counted.
    """

    SPIN_CYCLES_PER_SECOND = 2e9
    FIRST_SPIN_SECONDS = 1e-3

    def __init__(self) -> None:
        cache_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._flush = torch.empty(cache_bytes, dtype=torch.float32, device="cuda")
        self._start, self._end = (_cuda.Event(enable_timing=True) for _ in range(2))
        self._host_seconds: dict[Call, float] = {}

    def __call__(self, call: Call) -> tuple[float, float]:
        spin_seconds = 2 * self._host_seconds.get(call, self.FIRST_SPIN_SECONDS) + 2e-4
        self._flush.zero_()
        _cuda._sleep(int(spin_seconds * self.SPIN_CYCLES_PER_SECOND))
        self._start.record()
        host_seconds, _ = wall_clock(call)
        self._end.record()
        self._end.synchronize()
        self._host_seconds[call] = min(host_seconds, self._host_seconds.get(call, host_seconds))
        return self._start.elapsed_time(self._end) / 1e3, host_seconds


def device_clock(device: str) -> Clock:
    return GpuClock() if device == "cuda" else wall_clock


def burst_clock(device: str, burst: int) -> Clock:
    """Wall time for one of `burst` calls, during which the host may run ahead, as in training."""

    def clock(call: Call) -> tuple[float, float]:
        start = perf_counter()
        for _ in range(burst):
            call()
        torch.get_device_module(device).synchronize()
        return (perf_counter() - start) / burst, 0

    return clock


def medians(
    clock: Clock, calls: Sequence[Call], repeats: int, budget: float
) -> list[tuple[float, float]]:
    """The median readings of calls that are already warm, which take turns.

    Stops early once `budget` seconds are spent, though only at ten times that before three rounds.
    """
    rounds: list[list[tuple[float, float]]] = []
    start = perf_counter()
    while len(rounds) < repeats:
        rounds.append([clock(call) for call in calls])
        if perf_counter() - start > budget * (1 if len(rounds) >= 3 else 10):
            break
    return [
        (median(seconds for seconds, _ in readings), median(host for _, host in readings))
        for readings in zip(*rounds, strict=True)
    ]


def _best_seconds(device: str, call: Call) -> float:
    clock = device_clock(device)
    return min(clock(call)[0] for _ in range(5))


@cache
def copy_bandwidth(device: str) -> float:
    """Bytes read and written per second by a large copy."""
    source = torch.ones(2**28 if device == "cuda" else 2**26, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / _best_seconds(device, lambda: target.copy_(source))


@cache
def gemm_rate(device: str, dtype: torch.dtype, tf32: bool) -> float:
    """FLOP per second of a large matrix product."""
    size = 8192 if device == "cuda" else 1536
    a, b, product = (torch.randn(size, size, dtype=dtype, device=device) for _ in range(3))
    torch.backends.cuda.matmul.allow_tf32 = tf32
    return 2 * size**3 / _best_seconds(device, lambda: torch.mm(a, b, out=product))
