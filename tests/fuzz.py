"""Checks random calls of every operation against the oracle.

Operands lie in poisoned memory, at random strides and alignments. So does the scratch on a GPU; on
the CPU, that is the sanitizers' part (scripts/sanitize.sh). Each failure prints the command that
repeats it, and the run goes on, also after a crash.
"""

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections import Counter
from math import prod
from multiprocessing.connection import wait

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # the processes share their cores

import numpy as np

import pyconv
from support import (
    BFLOAT16,
    COMPLEX64,
    FLOAT16,
    FLOAT32,
    TOLERANCE,
    assert_close,
    assert_equal,
    host,
    reference,
)
from support.data import DATA, make_operands
from support.error_bound import (
    Expected,
    assert_within_bound,
    expect_backward,
    expect_channel_sums,
    expect_forward,
)
from support.filters import KINDS, check_random_filter
from support.poisoned import Placed, on_device
from support.random_calls import Dice, draw
from support.random_norms import draw_norm

# The range of a call's budget, as powers of two.
BUDGETS = {"cpu": (7, 18), "cuda": (13, 21)}
SECONDS_FOR_A_CALL = 300
# What makes a result more than a sum of products and a bias.
FUSED = {"padding_value", "scale", "residual", "activation"}


class Trial:
    """One random call, with its data and the right results."""

    def __init__(self, seed, device):
        self.device, self.rng = device, np.random.default_rng(seed)
        self.dice = dice = Dice(seed)
        self.call = call = draw(dice, round(2 ** dice.uniform(*BUDGETS[device])))
        self.algorithms = []  # as planned, for each result
        self.data = dice.choice(["integers", "integers", "gaussian"])
        if call.dtype.kind == "i" or (call.dtype == FLOAT16 and "avg" in call.op):
            self.data = "integers"  # a small float16 mean would be subnormal
        is_plain = not (call.options | call.operands).keys() & FUSED
        if call.dtype.kind in "fV" and next(iter(call.operands)) == "x" and dice.chance(0.1):
            self.data = "non-finite"
        elif "conv" in call.op and is_plain and dice.chance(0.6):
            self.data = dice.choice(list(DATA))

    def __str__(self):
        return f"{self.call} | {self.data} | {'+'.join(self.algorithms)}"

    def names(self):
        """What to count it as."""
        return self.algorithms if "conv" in self.call.op else [self.call.op]

    def _real_values(self, name, shape):
        if self.data == "gaussian":
            return self.rng.standard_normal(shape)
        if self.data in DATA:  # a bias, or what is accumulated into, small enough to hide nothing
            return self.rng.integers(-1, 2, shape) * (self.rng.random(shape) < 0.3)
        if self.data == "non-finite" and name != "x":
            return self.rng.choice([-1, 1], shape)
        return self.rng.integers(-1, 2, shape, np.int8)

    def _values(self, name, shape):
        values = self._real_values(name, shape)
        if self.call.dtype.kind == "c":
            values = values + 1j * self._real_values(name, shape)
        if self.data == "integers" and name != "out" and self.dice.chance(0.05):
            return np.broadcast_to(self._repeated(np.array(values, self.call.dtype)), shape)
        values = np.array(values, self.call.dtype)
        if self.data == "non-finite" and name == "x" and values.size:
            values.flat[self.rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
        return values

    def _repeated(self, values):
        return values[(*(slice(1 if self.dice.chance(0.5) else None) for _ in values.shape), ...)]

    def _operands(self):
        call, made = self.call, {}
        if self.data in DATA:
            shapes = call.operands["x"], call.operands["w"], call.operands.get("dy", (0, 0, 0))
            arrays = make_operands(self.data, self.rng, call.dtype, shapes, call.work)
            made = dict(zip(("x", "w", "dy"), arrays, strict=True))
        return {
            name: made[name] if name in made else self._values(name, shape)
            for name, shape in call.operands.items()
            if name != "indices"
        }

    def _bounded_results(self, operands):
        op, options = self.call.op.removesuffix("_backward"), self.call.options
        if "dy" not in operands:
            return expect_forward(op, **operands, **options)
        return *expect_backward(op, **operands, **options), expect_channel_sums(operands["dy"])

    def _right_results(self, operands):
        """By name, with None for those that are not asked for."""
        call = self.call
        if self.data in DATA:
            results = self._bounded_results(operands)
        else:
            with np.errstate(invalid="ignore"):
                results = getattr(reference, call.op)(**operands, **call.options)
        if "needs" in call.keywords:
            names = ("x", "w", "bias") if "conv" in call.op else ("x", "y", "dz")
            pairs = zip(names, results, strict=False)
            return {name: r if name in call.keywords["needs"] else None for name, r in pairs}
        if "return_indices" in call.keywords:
            return {"y": results[0], "indices": results[1]}
        results = results[0] if call.op == "max_pool" else results
        return {"cols" if call.op == "im2col" else "y": results}

    def _as_passed(self, name, array):
        """An array of the oracle's, in the shape that pyconv takes or gives."""
        if "channels_last" not in self.call.keywords or name in ("w", "bias", "scale"):
            return array
        if isinstance(array, Expected):
            return array.map(lambda values: np.moveaxis(values, 1, -1))
        if name != "cols":
            return np.moveaxis(array, 1, -1)
        (batch, rows, columns), taps = array.shape, prod(self.call.options["kernel_size"])
        return (
            array.reshape(batch, rows // taps, taps, columns)
            .swapaxes(1, 3)
            .reshape(batch, columns, rows)
        )

    def _plan(self, function, keywords):
        """Half of the convolutions are forced on any algorithm that will take them."""
        names = list(
            pyconv.algorithms(self.call.op, self.device)[: self.dice.choice([-1, -1, None])]
        )
        self.dice.shuffle(names)
        for name in names * self.dice.chance(0.5):
            try:
                return pyconv.explain(function, **keywords, algorithm=name), {"algorithm": name}
            except pyconv.UnsupportedError:
                continue
        return pyconv.explain(function, **keywords), {}

    def check(self):
        call, dice = self.call, self.dice
        operands = self._operands()
        right = self._right_results(operands)
        if "indices" in call.operands:
            operands["indices"] = reference.max_pool(operands["x"], **call.options)[1]
        operands = {name: self._as_passed(name, array) for name, array in operands.items()}
        right = {n: r if r is None else self._as_passed(n, r) for n, r in right.items()}

        keywords = call.options | call.keywords | {n: operands.pop(n).shape for n in call.as_shapes}
        usual = dice.choice(["row-major", "channels-last"])
        if "channels_last" in keywords and dice.chance(0.8):
            usual = "row-major"
        # On a GPU, bfloat16 and the first operand must be tensors, which cannot run backwards.
        on_cpu = self.device == "cpu"
        reversible = on_cpu or call.dtype != BFLOAT16
        inputs, outputs = {}, {}
        for name, array in operands.items():
            inputs[name] = Placed(array, dice, usual, reversible if inputs else on_cpu)
        accumulate = "backward" in call.op and dice.chance(0.3)
        for name, want in right.items():
            if want is not None and (accumulate or dice.chance(0.8)):
                start = np.empty(want.shape, np.int64 if name == "indices" else call.dtype)
                if accumulate:
                    start = self._values("out", want.shape)
                    right[name] = want + (start if self.data in DATA else start.astype(want.dtype))
                outputs[name] = Placed(start, dice, usual, reversible, filled=accumulate)

        function = getattr(pyconv, call.op)
        with on_device([*inputs.values(), *outputs.values()], self.device) as scratch:
            keywords |= {name: placed.array for name, placed in inputs.items()}
            out = tuple(outputs[name].array if name in outputs else None for name in right)
            if outputs:
                keywords["out"] = out if len(out) > 1 else out[0]
            if accumulate:
                keywords["accumulate"] = True
            plan, forced = self._plan(function, keywords)
            chosen = plan.algorithm if isinstance(plan.algorithm, tuple) else [plan.algorithm]
            self.algorithms = list(filter(None, chosen))
            results = function(**keywords, **forced)
            results = dict(zip(right, results if len(right) > 1 else [results], strict=True))
        assert plan.workspace_bytes <= keywords.get("workspace_mb", 4096) * 2**20, "over the cap"
        if not on_cpu:
            assert sum(map(len, scratch)) >= plan.workspace_bytes, "the scratch was not guarded"

        for name, placed in inputs.items():
            assert placed.is_unchanged(), f"input {name} was written"
        for name, want in right.items():
            if want is None:
                assert results[name] is None, f"{name} was not asked for"
            else:
                got = outputs[name].read(name) if name in outputs else host(results[name])
                self._compare(got, want, f"result {name}")

    def _compare(self, got, want, label):
        call = self.call
        is_single = got.dtype in (FLOAT32, COMPLEX64)
        rounded = self.device == "cuda" and "precision" in call.keywords and is_single
        tolerance = TOLERANCE.get("tf32" if rounded else got.dtype, 0)
        if self.data in DATA:
            assert_within_bound(got, want, label, tf32=rounded)
        elif self.data != "gaussian" and "avg" in call.op:
            assert_equal(got, want, label, rtol=tolerance, atol=min(tolerance, 1e-5))
        elif self.data != "gaussian":
            assert_equal(got, want, label)
        elif len(np.unique(want.flat[:: want.size // 1000 + 1])) >= 64:
            assert_close(got, want, label, tolerance)
        else:  # so few that one chance cancellation would decide the relative error
            typical = (call.work / max(np.count_nonzero(want), 1)) ** 0.5
            assert_equal(got, want, label, rtol=tolerance, atol=4 * tolerance * typical)


class NormTrial:
    """A norm and its gradients."""

    def __init__(self, seed, device):
        self.device, self.rng, dice = device, np.random.default_rng(seed), Dice(seed)
        self.call = draw_norm(dice, round(2 ** dice.uniform(*BUDGETS[device])))

    def __str__(self):
        return str(self.call)

    def names(self):
        return [f"{self.call.norm.kind}_norm" if self.ran else "norms refused for their cap"]

    def check(self):
        self.ran = self.call.check(self.device, self.rng)


class FilterTrial:
    """A filter, by every algorithm that takes it."""

    def __init__(self, seed, device):
        self.device, self.rng = device, np.random.default_rng(seed)
        self.kind, self.dtype = self.rng.choice(KINDS), np.dtype(self.rng.choice(["f4", "f8"]))

    def __str__(self):
        return f"{self.kind} filter in {self.dtype}"

    def names(self):
        return [f"{name} filter" for name in self.ran]

    def check(self):
        self.ran = check_random_filter(self.rng, str(self.kind), self.dtype, self.device)


def new_trial(seed, device):
    return {5: FilterTrial, 6: NormTrial}.get(seed % 7, Trial)(seed, device)


def report(seed, device, what):
    print(f"python tests/fuzz.py --device {device} --first {seed} --count 1  # {what}", flush=True)


def work(seeds, device, pipe):
    """Sends the algorithms of each call that passes, and None for one that does not."""
    for seed in seeds:
        signal.alarm(SECONDS_FOR_A_CALL)
        pyconv.set_num_threads(1 + seed // 100 % 3)  # seldom changed, since that restarts them
        trial = new_trial(seed, device)
        try:
            trial.check()
        except Exception as error:
            report(seed, device, f"{trial} | {type(error).__name__}: {error}".splitlines()[0])
            if device == "cuda":
                pyconv.cuda.synchronize()  # ends this process if the context is lost
            pipe.send(None)
        else:
            pipe.send(trial.names())


def run(seeds, device, processes, seconds):
    """Shares the seeds out, and replaces each process that dies. Returns how many calls failed."""
    context, workers = multiprocessing.get_context("fork"), {}

    def start(share):
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=work, args=(share, device, theirs), daemon=True)
        process.start()
        workers[ours] = process, share

    for index in range(processes):
        start(seeds[index::processes])
    passed, failed, tally, began = 0, 0, Counter(), time.monotonic()
    while workers and time.monotonic() - began < seconds:
        for pipe in wait(list(workers), timeout=1):
            process, share = workers.pop(pipe)
            try:
                names = pipe.recv()
                workers[pipe] = process, share[1:]
            except EOFError:
                process.join()
                if not share:
                    continue
                names = None
                report(
                    share[0],
                    device,
                    f"{new_trial(share[0], device).call} | exit {process.exitcode}",
                )
                start(share[1:])
            tally.update(names or ())
            passed, failed = passed + (names is not None), failed + (names is None)
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
    print(f"{passed} passed and {failed} failed in {time.monotonic() - began:.0f} s")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=BUDGETS, default="cpu")
    add("--first", type=int, default=0, help="the first seed")
    add("--count", type=int, default=100_000)
    add("--processes", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    add("--seconds", type=float, default=np.inf, help="stop early, after so long")
    options = parser.parse_args()
    if options.device == "cuda":
        import torch  # noqa: F401 (once, for all the processes)
    seeds = range(options.first, options.first + options.count)
    return run(seeds, options.device, min(options.processes, len(seeds)), options.seconds) > 0


if __name__ == "__main__":
    sys.exit(main())
