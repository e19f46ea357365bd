"""Times each pass of random layers beside PyTorch's and its floor, and lists the worst layers.

A layer has one to four axes, kernels up to the whole input, strides and dilations up to 2,048, 1 to
8,192 channels, a batch of 1 to 50,000, any groups and either memory order. Sizes are log-uniform,
and a draw is kept if its work suits the device. Steps are timed as in run.py, and so are the passes
of a layer that does not win clearly.

With `--jobs`, several processes check layers at once, and then take turns to time them. A result is
held to PyTorch's in float64. That can take minutes on a GPU, so there it is only done if the result
differs from the one that PyTorch's timed call gives.
"""

import argparse
import json
import multiprocessing
import random
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from dataclasses import asdict
from math import exp, log, nan, prod
from pathlib import Path
from statistics import geometric_mean, quantiles
from time import perf_counter
from typing import Any

import torch

import measure
import pyconv
import sides
from networks import within
from report import Row, Settings, Timing
from suites import Case, Mode

OPERATIONS = {"conv": 6, "conv_transpose": 2, "max_pool": 1, "avg_pool": 1}  # and how often
LONGEST_AXIS = {1: 1 << 20, 2: 2048, 3: 160, 4: 32}
# A forward call's terms, and the most elements in an operand or a sample's column matrix.
TERMS = {"cpu": (2e6, 1e9), "cuda": (5e7, 5e10)}
ELEMENTS = {"cpu": 2e7, "cuda": 2e8}
AGREEMENT = {"f32": 1e-4, "bf16": 8e-3}  # with PyTorch's result in the same type
CLEAR_WIN = 1.5
ROUND_SECONDS = 6  # of checking, after which the layers so far are timed


def between(dice: random.Random, low: int, high: int) -> int:
    return min(int(exp(dice.uniform(log(low), log(high + 1)))), high)


def draw_axis(dice: random.Random, longest: int, op: str) -> tuple[int, ...]:
    """The larger image's length, the smaller's, and the kernel, stride, dilation and padding."""
    length = between(dice, 1, longest)
    kernel = between(dice, 1, dice.choice([min(length, 7), length]))
    stride = dice.choice([1, 1, min(kernel, 2048), between(dice, 1, min(length, 2048))])
    widest = min((length - 1) // (kernel - 1), 2048) if kernel > 1 and op != "avg_pool" else 1
    dilation = dice.choice([1, 1, 1, between(dice, 1, widest)])
    span = dilation * (kernel - 1) + 1
    padding = dice.choice([0, (kernel if op.endswith("pool") else span) // 2])
    outputs = (length + 2 * padding - span) // stride + 1
    if op == "conv_transpose":
        length = (outputs - 1) * stride + span - 2 * padding
    return length, outputs, kernel, stride, dilation, padding


def draw_case(dice: random.Random, name: str, device: str) -> Case:
    [op] = dice.choices(list(OPERATIONS), list(OPERATIONS.values()))
    rank = dice.choice([1, 1, 2, 2, 2, 2, 3, 3] + [4] * (op == "conv"))
    while True:
        axes = [draw_axis(dice, LONGEST_AXIS[rank], op) for _ in range(rank)]
        large, small, kernel, stride, dilation, padding = map(list, zip(*axes, strict=True))
        batch, channels, filters = (between(dice, 1, most) for most in (50_000, 8192, 8192))
        groups = dice.choice([1, 1, 1, channels, between(dice, 1, min(channels, filters))])
        if op.endswith("pool") or groups == channels:
            groups = filters = channels
        channels, filters = channels - channels % groups, filters - filters % groups
        w = [filters, channels // groups, *kernel]
        sizes = [batch * channels * prod(large), batch * filters * prod(small), prod(w)]
        columns = channels * prod(kernel) * prod(small)
        least, most = TERMS[device]
        is_bounded = min(large) > 0 and max(*sizes, columns) <= ELEMENTS[device]
        if not (is_bounded and least <= batch * prod(small) * prod(w) <= most):
            continue
        window = {"stride": stride, "padding": padding}
        window |= {} if op == "avg_pool" else {"dilation": dilation}
        x = [batch, filters, *small] if op == "conv_transpose" else [batch, channels, *large]
        if op.endswith("pool"):
            return Case(name, op, x, None, window | {"kernel_size": kernel})
        return Case(name, op, x, w, {**window, "groups": groups})


def draw_layer(index: int, device: str) -> tuple[Case, Mode]:
    dice = random.Random(index)
    case = draw_case(dice, f"layer_{index}", device)
    arithmetic = dice.choice(["f32", "bf16"]) if device == "cuda" else "f32"
    return case, Mode(arithmetic + dice.choice(["", "-cl"]))


# ---- In a job's own process ----


def make_trial(index: int, device: str) -> measure.Trial:
    if torch.cuda.memory_reserved() > 4 << 30:  # which the other jobs may need
        torch.cuda.empty_cache()
    budget = 1e-3 if device == "cuda" else 0.02
    settings = Settings(device, True, True, False, None, None, repeats=3, budget=budget)
    measure.set_up(settings)
    return measure.Trial(*draw_layer(index, device), settings)


def difference_from_peer(trial: measure.Trial) -> float:
    """The largest relative one among a step's results."""
    theirs = sides.tensors_in(trial.peer["step"]())
    torch._foreach_mul_(sides.tensors_in(trial.ours["step"]()), nan)  # as in Trial.verify
    pairs = zip(sides.tensors_in(trial.ours["step"]()), theirs, strict=True)
    errors = [torch.dist(a.float(), b.reshape(a.shape).float()) / b.norm() for a, b in pairs]
    return float(torch.stack(errors).max())


def check_layer(index: int, options: argparse.Namespace) -> float:
    """The step's error. Raises if that is too large."""
    trial = make_trial(index, options.device)
    if options.device == "cuda":
        # cuDNN remembers its choices for each setting of `deterministic`.
        torch.backends.cudnn.deterministic = options.trials == "alone"
        torch.backends.cudnn.benchmark = options.trials == "early"
        if (difference := difference_from_peer(trial)) <= AGREEMENT[trial.mode.arithmetic]:
            return difference
    return trial.verify("step", trial.ours["step"])


def time_layer(index: int, options: argparse.Namespace, error: float) -> Row:
    trial = make_trial(index, options.device)
    torch.backends.cudnn.deterministic = False
    torch.backends.cudnn.benchmark = options.trials != "none"
    row = Row("search", trial.case.name, trial.mode.name, trial.case.classes)
    if trial.case.is_convolution:
        row.algorithms = trial.planned_algorithms()
    for name in ["step", "forward", *trial.gradients]:
        calls = trial.ours[name], trial.peer[name]
        for call in calls:
            call()
        ours, peer = trial.time(*calls)
        row.timings[name] = Timing(*ours, *peer, trial.floor_us(name), error)
        if step_speed_up(row) >= CLEAR_WIN:
            break
    return row


# ---- In the main process ----


class Job:
    """A process, and the errors of the layers that it has checked but not yet timed."""

    def __init__(self, waiting: list[int], options: argparse.Namespace) -> None:
        self.waiting, self.options = waiting, options
        self.checked: dict[int, float] = {}
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))

    def submit(self, task: Callable[..., Any], index: int, *more: Any) -> Future[Any]:
        return self.process.submit(within, self.options.patience, task, index, self.options, *more)

    def has_failed(self, index: int, future: Future[Any]) -> bool:
        """If so, another process takes over, as this one may be gone or have lost its GPU."""
        if (error := future.exception()) is None:
            return False
        print(f"failed: {error!r}\n  {draw_layer(index, self.options.device)}", flush=True)
        if not isinstance(error, ArithmeticError):
            self.waiting[:0] = self.checked
            self.checked.clear()
            self.process.shutdown(wait=False)
            self.process = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"))
        return True


def run(waiting: list[int], options: argparse.Namespace) -> Iterator[Row]:
    multiprocessing.set_forkserver_preload(["measure", "networks"])
    jobs = [Job(waiting, options) for _ in range(options.jobs)]
    while waiting:
        idle, end = list(jobs), perf_counter() + ROUND_SECONDS
        running: dict[Future[Any], tuple[Job, int]] = {}
        while True:
            while idle and waiting and perf_counter() < end:
                job, index = idle.pop(), waiting.pop(0)
                running[job.submit(check_layer, index)] = job, index
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                job, index = running.pop(future)
                if not job.has_failed(index, future):
                    job.checked[index] = future.result()
                idle.append(job)
        for job in jobs:
            while job.checked:
                index, error = job.checked.popitem()
                future = job.submit(time_layer, index, error)
                if not job.has_failed(index, future):
                    yield future.result()


def step_speed_up(row: Row) -> float:
    return row.timings["step"].speed_up or 0


def describe(row: Row, device: str) -> str:
    """Its passes, and then its entry for a suite's file."""
    passes = ", ".join(
        f"{name} {time.speed_up:.2f}x ({time.ours_us:.0f} us, {time.floors:.1f} floors)"
        for name, time in row.timings.items()
    )
    case, _ = draw_layer(int(row.case.removeprefix("layer_")), device)
    entry = {key: getattr(case, key) for key in ("name", "op", "x", "w", "options")}
    return f"{row.mode} {' '.join(row.algorithms.values())}: {passes}\n  {json.dumps(entry)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--seed", type=int, default=0)
    add("--count", type=int, default=500)
    add("--layers", type=int, nargs="+", help="their numbers, in place of a seed's")
    add("--worst", type=int, default=20, help="how many layers to list")
    add("--jobs", type=int, default=1, help="how many layers are checked at once")
    add("--patience", type=float, default=600, help="seconds before a layer is given up")
    add(
        "--trials",
        choices=["alone", "early", "none"],
        default="alone",
        help="cuDNN times its algorithms on an idle GPU, or beside other checks, or only estimates",
    )
    add("--out", type=Path, help="a file that gains a line of JSON for each layer")
    options = parser.parse_args()
    options.device = options.device or ("cuda" if pyconv.cuda.is_available() else "cpu")
    first = options.seed * 100_000
    layers = options.layers or range(first, first + options.count)

    rows = []
    for row in run(list(layers), options):
        rows.append(row)
        if options.out:
            with options.out.open("a") as file:
                print(json.dumps(asdict(row)), file=file)

    rows.sort(key=step_speed_up)
    for row in rows[: options.worst]:
        print(describe(row, options.device))
    speed_ups = [step_speed_up(row) for row in rows]
    percentiles = quantiles(speed_ups, n=100, method="inclusive")
    print(f"\n{options.device}, PyTorch {torch.__version__}, {len(rows)} of {len(layers)} steps")
    print(f"geometric mean {geometric_mean(speed_ups):.2f}", end=", ")
    print(f"worst {speed_ups[0]:.2f}, at least 0.8 for {sum(s >= 0.8 for s in speed_ups)}")
    print("percentiles", *(f"{n}: {percentiles[n - 1]:.2f}" for n in (2, 10, 25, 50, 75, 90)))


if __name__ == "__main__":
    main()
