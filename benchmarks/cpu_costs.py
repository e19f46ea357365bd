"""The CPU's part of fit_costs.py.

Times are CPU time on one thread. A C++ compiler counts the work, with the source's own formulas.
"""

import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NoReturn

import numpy as np

import pyconv
from cost_layers import ROOT, Array, Record, draw_layer, problem_numbers

PRICES = ROOT / "src/cpu/conv/prices.h"
ALGORITHMS = ("scatter", "dot", "depthwise", "thin", "winograd", "implicit_gemm")
PATIENCE = 2.5  # a call is interrupted at this multiple of the quickest one's time
OVERHEAD = 3e3  # nanoseconds that any call takes


def interrupt(*_: object) -> NoReturn:
    raise TimeoutError


def seconds(call: Callable[[], Any], limit: float) -> float:
    """The least of a few times; or minus the limit, if the call was interrupted there."""
    times: list[float] = []
    while len(times) < 4 and sum(times) < 3e-3:
        start = time.thread_time()
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, limit)
                call()
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except TimeoutError:
            return -limit
        times.append(time.thread_time() - start)
    return min(times)


def time_layer(index: int) -> Iterator[Record]:
    dice = random.Random(index)
    if not (case := draw_layer(dice, index, "cpu")) or not case.w:
        return
    signal.signal(signal.SIGPROF, interrupt)
    pyconv.set_num_threads(1)
    noise = np.random.default_rng(0).standard_normal(100_003)
    is_last, dtype = dice.random() < 0.5, np.dtype(dice.choice(["f4", "f4", "f4", "f8"]))

    def draw(shape: list[int]) -> Array:
        values = np.resize(noise.astype(dtype), prod(shape))
        if is_last:
            return np.moveaxis(values.reshape(shape[0], *shape[2:], shape[1]), -1, 1)
        return values.reshape(shape)

    x, w = draw(case.x), draw(case.w)
    y = draw(pyconv.explain(getattr(pyconv, case.op), x, w, **case.options).output_shape)
    x, y = (x, y) if case.op == "conv" else (y, x)
    backward = partial(pyconv.conv_backward, y, x, w, **case.options)
    passes = [
        partial(pyconv.conv, x, w, out=y.copy("K"), **case.options),
        partial(backward, needs="x", out=(x.copy("K"), None)),
        partial(backward, needs="w", out=(None, w.copy("K"))),
    ]
    numbers = problem_numbers(case, x.shape, y.shape, dtype.itemsize, is_last)
    for number, call in enumerate(passes):
        planned = pyconv.explain(call.func, *call.args, **call.keywords).algorithm
        planned = planned[number - 1] if number else planned
        times: dict[str, float] = {}
        for algorithm in sorted(ALGORITHMS, key=lambda name: name != planned):
            limit = PATIENCE * min((t for t in times.values() if t > 0), default=1) + 1e-3
            try:
                times[algorithm] = seconds(partial(call, algorithm=algorithm), limit)
            except pyconv.UnsupportedError:
                continue
        yield {"layer": index, "problem": [number, *numbers], "planned": planned, "seconds": times}


def count_work(entries: list[tuple[str, Record]]) -> Array:
    """A row of counts for each algorithm and pass."""
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/count_work"
        sources = "benchmarks/count_work.cpp", "src/cpu/conv/work.cpp"
        flags = "-std=c++20", "-march=native", "-DPYCONV_ISA=native", "-Isrc", "-Iinclude"
        subprocess.run(["c++", *flags, *sources, "-o", program], cwd=ROOT, check=True)
        lines = ([ALGORITHMS.index(name), *record["problem"]] for name, record in entries)
        text = "\n".join(" ".join(map(str, line)) for line in lines)
        return np.loadtxt(subprocess.check_output(program, input=text, text=True).splitlines())
