"""Runs a convolution problem through one algorithm and compares it with the oracle."""

from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import cycle
from math import prod

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    DEVICES,
    DTYPES,
    FIRST,
    FIRST_MISALIGNED,
    FLOAT32,
    FLOAT64,
    LAST,
    LAST_MISALIGNED,
    TOLERANCE,
    Failures,
    Guarded,
    Layout,
    assert_close,
    assert_equal,
    gaussian,
    integers,
    reference,
    seeded,
)
from support.data import DATA, make_operands
from support.error_bound import Expected, assert_within_bound, expect_backward, expect_forward
from support.non_finite import NON_FINITE, sum_of_terms

OPS = ("conv", "conv_backward", "conv_transpose", "conv_transpose_backward")
GRADIENTS = ("x", "w", "bias")


def has_amx():
    one = np.ones((1, 1, 1), BFLOAT16)
    try:
        pyconv.explain(pyconv.conv, one, one, algorithm="amx")
    except pyconv.UnsupportedError:
        return False
    return True


def algorithm_names(device):
    """Those that this machine can run."""
    if device == "cuda" and not pyconv.cuda.is_available():
        return []
    names = dict.fromkeys(name for op in OPS for name in pyconv.algorithms(op, device))
    return [name for name in names if name != "amx" or has_amx()]


# Gives a test `device` and `algorithm`: the planner's choice (None), then each algorithm forced.
each_algorithm = pytest.mark.parametrize(
    ("device", "algorithm"),
    [
        pytest.param(device, name, id=f"{device}-{name or 'planned'}")
        for device in DEVICES
        for name in [None, *algorithm_names(device)]
    ],
    indirect=["device"],
)


@dataclass(frozen=True)
class Variant:
    """One way to run a problem.

    data: "integers" must match exactly, "gaussian" within the promised error, and "non-finite" is
    integers with NaN and infinities in x, forward only. With a name from `DATA`, each element must
    be within its own error bound. A name from `NON_FINITE` spoils other operands, in every pass.
    """

    dtype: np.dtype = FLOAT32
    precision: str = "full"
    layout: Layout = FIRST
    data: str = "integers"
    together: bool = False  # all gradients from one call
    accumulate: bool = False
    workspace_mb: float = 4096

    def __repr__(self):
        words = ["tf32" if self.precision == "tf32" else self.dtype, self.layout, self.data]
        words += [flag for flag in ("together", "accumulate") if getattr(self, flag)]
        words += [f"workspace_mb={self.workspace_mb}"] * (self.workspace_mb != 4096)
        return ", ".join(map(str, words))


def precisions(device):
    """A plain variant for each arithmetic that the device has."""
    return [Variant(dtype) for dtype in DTYPES] + [Variant(precision="tf32")] * (device == "cuda")


def sweep(problems, device):
    """Every problem in every arithmetic and both orders, with rarer conditions taken in turn."""
    extras = [
        {"layout": FIRST_MISALIGNED, "accumulate": True},
        {"layout": LAST, "data": "gaussian", "together": True},
        {"layout": FIRST, "accumulate": True, "together": True},
        {"layout": LAST_MISALIGNED, "together": True},
        {"layout": FIRST, "data": "gaussian", "together": True},
        {"layout": LAST, "accumulate": True},
    ]
    for p, problem in enumerate(problems):
        for v, variant in enumerate(precisions(device)):
            yield problem, variant
            yield problem, replace(variant, layout=LAST)
            yield problem, replace(variant, **extras[(p + v) % len(extras)])


def rotation(problems, device, **changes):
    """Every problem in every arithmetic, with the two orders taken in turn."""
    for p, problem in enumerate(problems):
        orders = cycle([FIRST, LAST] if p % 2 else [LAST, FIRST])
        for variant, layout in zip(precisions(device), orders, strict=False):
            yield problem, replace(variant, layout=layout, **changes)


@lru_cache(maxsize=64)
def _solve(problem, data, dtype, is_complex):
    rng, parts = seeded(problem), np.array([1, 1j] if is_complex else [1])

    def draw(shape):
        if data == "gaussian":
            return gaussian(rng, shape, dtype).astype(np.promote_types(FLOAT64, parts.dtype))
        return sum(part * integers(rng, shape, limit=1) for part in parts)

    x, w, bias = draw(problem.x), draw(problem.w), draw(problem.outputs)
    if data == "non-finite":
        w[w == 0] = 1
        x.flat[[0, x.size - 1, *rng.integers(x.size, size=2)]] = np.nan, np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        y = getattr(reference, problem.op)(x, w, bias, **problem.options)
        dy = draw(y.shape)
        gradients = getattr(reference, f"{problem.op}_backward")(dy, x, w, **problem.options)
    operands = {"x": x, "w": w, "bias": bias, "dy": dy}
    return operands, {"y": y, **dict(zip(GRADIENTS, gradients, strict=True))}


@lru_cache(maxsize=64)
def _solve_with_bounds(problem, data, dtype):
    y = problem.y
    products = y[0] * prod(problem.w) * prod((y if problem.op == "conv" else problem.x)[2:])
    x, w, dy = make_operands(data, seeded(problem), dtype, (problem.x, problem.w, y), products)
    dx, dw = expect_backward(problem.op, dy, x, w, **problem.options)
    results = {"y": expect_forward(problem.op, x, w, **problem.options), "x": dx, "w": dw}
    return {"x": x, "w": w, "dy": dy}, results


@lru_cache(maxsize=128)
def _solve_spoilt(problem, data):
    rng, shapes = seeded(problem), {"x": problem.x, "w": problem.w, "dy": problem.y}
    operands = {name: rng.choice([-1.0, 1], shape) for name, shape in shapes.items()}
    for name, spoil in NON_FINITE[data].items():
        spoil(rng, operands[name])
    x, w, dy = operands.values()
    forward = partial(getattr(reference, problem.op), **problem.options)
    backward = partial(getattr(reference, f"{problem.op}_backward"), **problem.options)
    return operands, {
        "y": sum_of_terms(forward, x, w),
        "x": sum_of_terms(lambda dy, w: backward(dy, np.zeros(x.shape), w)[0], dy, w),
        "w": sum_of_terms(lambda dy, x: backward(dy, x, np.zeros(w.shape))[1], dy, x),
    }


def solve(problem, variant):
    """(operands, right results). A gradient is filed under its operand's name."""
    if variant.data in DATA:
        return _solve_with_bounds(problem, variant.data, variant.dtype)
    if variant.data in NON_FINITE:
        return _solve_spoilt(problem, variant.data)
    rounding = variant.dtype if variant.data == "gaussian" else None
    return _solve(problem, variant.data, rounding, variant.dtype.kind == "c")


def _is_activation(name):
    return name in ("x", "y", "dy")


@lru_cache(maxsize=256)
def _placed(problem, variant, device):
    return {
        name: Guarded(values, device, variant.dtype, variant.layout, _is_activation(name)).array
        for name, values in solve(problem, variant)[0].items()
    }


class Call:
    """One call of a problem: the forward function for names == ("y",), else the backward one."""

    def __init__(self, problem, variant, device, algorithm, names):
        self.problem, self.variant, self.device, self.names = problem, variant, device, names
        arrays = _placed(problem, variant, device)
        self.keywords = problem.options | variant.layout.keywords
        self.keywords.update(
            precision=variant.precision, workspace_mb=variant.workspace_mb, algorithm=algorithm
        )
        self.forward = names == ("y",)
        if self.forward:
            self.function = getattr(pyconv, problem.op)
            self.arguments = arrays["x"], arrays["w"], arrays.get("bias")
        else:
            self.function = getattr(pyconv, f"{problem.op}_backward")
            self.arguments = arrays["dy"], arrays["x"], arrays["w"]
            self.keywords["needs"] = names
        self.plan = self._plan(algorithm)

    def _plan(self, algorithm):
        """None if the algorithm refuses, which only a forced one may do."""
        if algorithm and algorithm not in pyconv.algorithms(self.function.__name__, self.device):
            return None
        keywords = dict(self.keywords)
        if self.variant.accumulate and not self.forward:  # which an algorithm may refuse
            keywords.update(accumulate=True, out=self._out(self._outputs()[0]))
        try:
            return pyconv.explain(self.function, *self.arguments, **keywords)
        except pyconv.UnsupportedError as refusal:
            if algorithm is None or algorithm not in str(refusal):
                raise
            return None

    def algorithm(self, name):
        return self.plan.algorithm if self.forward else getattr(self.plan.algorithm, name)

    def _outputs(self):
        variant, outputs, right = self.variant, {}, {}
        accumulate = variant.accumulate and not self.forward
        for name in self.names:
            want = solve(self.problem, variant)[1][name]
            start = (
                integers(seeded(name), want.shape) if accumulate else np.full(want.shape, np.nan)
            )
            right[name] = want + start if accumulate else want
            outputs[name] = Guarded(
                start, self.device, variant.dtype, variant.layout, _is_activation(name)
            )
        return outputs, right

    @staticmethod
    def _out(outputs):
        return tuple(outputs[name].array if name in outputs else None for name in GRADIENTS)

    def run(self):
        """Starts the call. Returns its guarded outputs, and the right values, by name."""
        outputs, right = self._outputs()
        if self.forward:
            self.function(*self.arguments, out=outputs["y"].array, **self.keywords)
        else:
            out, accumulate = self._out(outputs), self.variant.accumulate
            self.function(*self.arguments, out=out, accumulate=accumulate, **self.keywords)
        return outputs, right

    def check(self):
        cap = self.variant.workspace_mb * 2**20
        assert self.plan.workspace_bytes <= cap, f"scratch of {self.plan.workspace_bytes} bytes"
        outputs, right = self.run()
        for name, output in outputs.items():
            self._compare(name, output.read(), right[name])

    def _compare(self, name, got, want):
        variant, algorithm = self.variant, str(self.algorithm(name))
        label = f"{name if self.forward else 'd' + name} by {algorithm}"
        rounded = variant.precision == "tf32" and self.device == "cuda"
        if isinstance(want, Expected):
            assert_within_bound(got, want, label, tf32=rounded)
            return
        if variant.data != "gaussian":
            assert_equal(got, want, label)
            return
        tolerance = TOLERANCE["tf32" if rounded else variant.dtype]
        # In a result of a few elements, one chance cancellation would decide the relative error.
        if want.size >= 8:
            assert_close(got, want, label, tolerance)
        if _is_activation(name) and len(want) > 1 and want[0].size >= 32:
            for sample in range(len(want)):
                assert_close(got[sample], want[sample], f"{label}, sample {sample}", tolerance)


def calls(problem, variant, device, algorithm):
    """The calls that between them make every result which the algorithm accepts."""

    def accepted(*groups):
        attempts = (Call(problem, variant, device, algorithm, names) for names in groups)
        return [call for call in attempts if call.plan is not None]

    if variant.data == "non-finite":
        return accepted(("y",))
    gradients = GRADIENTS[:2] if variant.data in DATA | NON_FINITE else GRADIENTS
    backward = accepted(gradients) if variant.together else []
    return accepted(("y",)) + (backward or accepted(("x",), ("w",)))


def check_all(cases, device, algorithm):
    """Every (problem, variant) is either computed rightly, or refused by name."""
    with Failures() as failures:
        for problem, variant in cases:
            for call in calls(problem, variant, device, algorithm):
                with failures.case(problem, variant):
                    call.check()
