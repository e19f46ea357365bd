"""Refits the prices by which the CPU chooses a convolution's algorithm (src/cpu/conv/costs.h).

It times every algorithm on each pass of random layers, as CPU time on one thread. Half of them are
search.py's, and half are like those of networks. Times are appended to a file, so a run can be
stopped and resumed. It needs a C++ compiler, to count each algorithm's work with the source's own
formulas. One layer in four is kept out of the fit, to judge it by.
"""

import argparse
import json
import random
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

import pyconv
import search
from suites import Case

ROOT = Path(__file__).parents[1]
PRICES = ROOT / "src/cpu/conv/prices.h"
ALGORITHMS = ("scatter", "dot", "depthwise", "thin", "winograd", "implicit_gemm")
PATIENCE = 2.5  # a call is interrupted at this multiple of the quickest one's time
OVERHEAD = 3e3  # nanoseconds that any call takes
Record = dict[str, Any]
Array = NDArray[Any]


def draw_network_layer(dice: random.Random, name: str) -> Case:
    least = dice.choice([2e2, 2e6, 2e6])  # terms
    while True:
        rank = dice.choice([1, 2, 2, 2, 3])
        kernel, stride = (
            dice.choice([1, 2, 3, 3, 3, 3, 4, 5, 7, 11]),
            dice.choice([1, 1, 1, 2, 2, 4]),
        )
        dilation = dice.choice([1, 1, 1, 1, 1, 2, 5]) if stride == 1 else 1
        size = [search.between(dice, 4, {1: 16384, 2: 256, 3: 48}[rank])] * rank
        if rank == 3:
            size[0] = search.between(dice, 1, size[0])
        channels, filters = (
            dice.choice([1, 3, 8, 16, 24, 32, 64, 96, 128, 256, 384, 512]) for _ in "cf"
        )
        groups = dice.choice([1, 1, 1, 1, channels, 8])
        filters = channels if groups > 1 else filters
        padding = dice.choice([0, 1, 1]) * dilation * (kernel - 1) // 2
        outputs = [(n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for n in size]
        batch, w = search.between(dice, 1, 64), [filters, channels // groups, *[kernel] * rank]
        elements = batch * max(channels * prod(size), filters * prod(outputs))
        fits = channels % groups == 0 and stride <= 2 * kernel and min(outputs) > 0
        if fits and elements <= 4e6 and least <= batch * prod(outputs) * prod(w) <= 1000 * least:
            window = {"stride": stride, "dilation": dilation, "padding": padding}
            options = {key: [value] * rank for key, value in window.items()} | {"groups": groups}
            return Case(name, "conv", [batch, channels, *size], w, options)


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


def time_layer(index: int, noise: Array) -> Iterator[Record]:
    dice = random.Random(index)
    case = draw_network_layer(dice, "") if index % 2 else search.draw_case(dice, "", "cpu")
    if case.w is None or len(case.x) > 5:
        return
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
    window = [case.options[key] for key in ("stride", "dilation", "padding")]
    axes = [[1, 1, 1, 1, 1, 0]] * (5 - x.ndim)
    axes += map(list, zip(x.shape[2:], y.shape[2:], w.shape[2:], *window, strict=True))
    sizes = [dtype.itemsize, is_last, len(x), case.options["groups"], x.shape[1], y.shape[1]]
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
        problem = [int(value) for value in (number, *sizes, *np.ravel(axes))]
        yield {"layer": index, "problem": problem, "planned": planned, "seconds": times}


def collect(path: Path, count: int) -> list[Record]:
    def interrupt(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGPROF, interrupt)
    pyconv.set_num_threads(1)
    noise = np.random.default_rng(0).standard_normal(100_003)
    with path.open("a+") as file:
        file.seek(0)
        records = [json.loads(line) for line in file]
        for index in range(records[-1]["layer"] + 1 if records else 0, count):
            for record in time_layer(index, noise):
                records.append(record)
                print(json.dumps(record), file=file, flush=True)
    return records


def count_work(lines: list[list[int]]) -> Array:
    """A row of counts for each algorithm's number and problem."""
    with tempfile.TemporaryDirectory() as directory:
        program = f"{directory}/count_work"
        sources = "benchmarks/count_work.cpp", "src/cpu/conv/work.cpp"
        flags = "-std=c++20", "-march=native", "-DPYCONV_ISA=native", "-Isrc", "-Iinclude"
        subprocess.run(["c++", *flags, *sources, "-o", program], cwd=ROOT, check=True)
        text = "\n".join(" ".join(map(str, line)) for line in lines)
        return np.loadtxt(subprocess.check_output(program, input=text, text=True).splitlines())


class Timings:
    """An entry for each algorithm on each pass."""

    def __init__(self, records: list[Record]) -> None:
        entries = [(i, *entry) for i, r in enumerate(records) for entry in r["seconds"].items()]
        self.passes, _, seconds = map(np.array, zip(*entries, strict=True))
        self.times, self.finished = abs(seconds) * 1e9, seconds > 0
        self.work = count_work(
            [[ALGORITHMS.index(name), *records[i]["problem"]] for i, name, _ in entries]
        )
        self.is_held_out = np.array([record["layer"] % 8 >= 6 for record in records])
        self.best = np.full(len(records), np.inf)
        np.minimum.at(self.best, self.passes, self.times)

    def fit(self) -> Array:
        """What counts most is how a pass's quick algorithms compare, not its absolute time."""
        passes, shares = self.passes, self.work / self.times[:, None]
        weights = np.clip((2 * self.best[passes] / self.times) ** 2, 0.1, 1)
        units = np.maximum(shares.mean(axis=0), 1e-9)

        def errors(scaled: Array) -> Array:
            error = np.log(shares @ (scaled / units) + OVERHEAD / self.times)
            error = np.where(self.finished, error, np.minimum(error, 0))
            common = np.bincount(passes, error * weights) / np.bincount(passes, weights)
            weighted = np.sqrt(weights) * (error - 0.7 * common[passes])
            return np.asarray(weighted[~self.is_held_out[passes]])

        start = np.full(len(units), 0.1)
        fitted = least_squares(errors, start, bounds=(0, np.inf), loss="soft_l1", f_scale=0.3)
        return np.asarray(fitted.x / units)

    def judge(self, prices: Array) -> str:
        order = np.lexsort((self.work @ prices, self.passes))
        chosen = order[np.unique(self.passes[order], return_index=True)[1]]
        ratios = (self.times[chosen] / self.best)[self.is_held_out]
        return (
            f"on {len(ratios)} passes the choice takes {np.exp(np.log(ratios).mean()):.3f} times "
            f"the quickest's time, and over twice on {(ratios > 2).sum()}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="the file of times")
    parser.add_argument("--count", type=int, default=1600, help="of layers")
    parser.add_argument("--write", action="store_true", help=f"the new prices to {PRICES.name}")
    arguments = parser.parse_args()
    timings = Timings(collect(arguments.times, arguments.count))
    price, source = re.compile(r"(?<=^    )[\d.]+(?=,)", re.MULTILINE), PRICES.read_text()
    prices = timings.fit().round(3)
    print("old prices:", timings.judge(np.array(price.findall(source), float)))
    print("new prices:", timings.judge(prices), prices.tolist())
    if arguments.write:
        texts = (f"{value:.3f}" for value in prices)
        PRICES.write_text(price.sub(lambda _: next(texts), source))


if __name__ == "__main__":
    main()
