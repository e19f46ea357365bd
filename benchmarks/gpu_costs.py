"""The GPU's part of fit_costs.py.

Times are device time, as in run.py. The benchmark's own layers come first, and are all in the fit.
The library counts the work for a description of the card, so a fit to old times needs no GPU.
"""

import ctypes
import random
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import torch

import clocks
import pyconv
import sides
import suites
from cost_layers import ROOT, Array, Record, draw_layer, problem_numbers, read_prices
from suites import DTYPE_NAMES, Mode

PRICES = ROOT / "src/cuda/conv/prices.h"
PATIENCE = 8  # an algorithm is not run if it would take this multiple of the quickest one's time
OVERHEAD = 3e3  # nanoseconds that any call takes
SCRATCH_BYTES = 4096 << 20
MODES = [
    Mode(a + order) for a, order in product(["f32", "bf16"] * 3 + ["tf32", "f64"], ["", "-cl"])
]
NAMED_LAYERS = [
    *suites.select("workloads", "cuda", None, ["conv*"], ["f64", "f32", "tf32*", "f16*"]),
    *suites.select("layers", "cuda", None, ["conv*"], ["f32", "bf16-cl"]),
]

library = ctypes.CDLL("libpyconv.so")  # the copy that is loaded
old_prices = read_prices(PRICES)


@cache
def described_gpu(*card: int) -> ctypes.c_int32:
    number = ctypes.c_int32()
    if library.pyconv_internal_gpu_pretend(*card, ctypes.byref(number)):
        raise RuntimeError(f"pyconv was not built for sm_{card[0]}")
    return number


def work_of(algorithm: str, record: Record) -> Array | None:
    """None if the algorithm refuses the pass."""
    numbers, work = np.array([*record["problem"], SCRATCH_BYTES]), np.zeros_like(old_prices)
    gpu = described_gpu(*record["card"])
    failed = library.pyconv_internal_gpu_work(gpu, algorithm.encode(), numbers.ctypes, work.ctypes)
    return None if failed else work


def count_work(entries: list[tuple[str, Record]]) -> Array:
    """A row of counts for each algorithm and pass."""
    return np.array([work_of(*entry) for entry in entries])


def time_pass(call: Any, record: Record) -> dict[str, float]:
    works = {name: work_of(name, record) for name in pyconv.algorithms("conv", "cuda")[:-1]}
    expected = {name: work @ old_prices / 1e9 for name, work in works.items() if work is not None}
    times: dict[str, float] = {}
    clock = clocks.GpuClock()  # a new one, as it keeps each call and so its arrays
    for name in sorted(expected, key=expected.__getitem__):
        if times and expected[name] > PATIENCE * min(times.values()) + 2e-4:
            break
        forced = partial(call, algorithm=name)
        with suppress(pyconv.UnsupportedError):
            forced()
            times[name] = clock(forced)[0]
    return times


def time_layer(index: int) -> Iterator[Record]:
    dice, is_named = random.Random(index), index < len(NAMED_LAYERS)
    case, mode = (
        NAMED_LAYERS[index] if is_named else (draw_layer(dice, index, "cuda"), dice.choice(MODES))
    )
    if not case or not case.w:
        return
    dtype, is_tf32 = getattr(torch, DTYPE_NAMES[mode.arithmetic]), mode.arithmetic == "tf32"

    def draw(shape: list[int]) -> torch.Tensor:
        if mode.channels_last:
            return torch.randn(shape[0], *shape[2:], shape[1], dtype=dtype, device="cuda").movedim(
                -1, 1
            )
        return torch.randn(shape, dtype=dtype, device="cuda")

    x, w = draw(case.x), draw(case.w)
    y = draw(pyconv.explain(getattr(pyconv, case.op), x, w, **case.options).output_shape)
    calls = sides.ours(case, {"x": x, "w": w, "dy": y}, precision="tf32" if is_tf32 else "full")
    names = ["forward", "dx", "dw"]
    if case.op == "conv_transpose":
        x, y, names = y, x, ["dx", "forward", "dw"]
    # Images that are dense in both orders count as the planner takes them.
    are_vectors = max(*x.shape[2:], *y.shape[2:]) == 1
    is_last = are_vectors or (mode.channels_last and max(x.shape[1], y.shape[1]) > 1)
    numbers = problem_numbers(case, x.shape, y.shape, dtype.itemsize, is_last)
    gpu: Any = torch.cuda.get_device_properties(0)
    card = [
        10 * gpu.major + gpu.minor,
        gpu.multi_processor_count,
        gpu.shared_memory_per_block_optin,
    ]
    for number, name in enumerate(names):
        problem = [number, *numbers, int(is_tf32)]
        record = {"layer": index, "is_named": is_named, "card": card, "problem": problem}
        if seconds := time_pass(calls[name], record):
            yield record | {"seconds": seconds}
