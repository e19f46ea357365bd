"""Calls that no kernel takes as they are: random strides, types, padding and epilogues, at any cap.

The data are small whole numbers, so a result that is rounded once must equal the oracle's.
"""

import os

import numpy as np
import pytest

import pyconv
from support import (
    COMPLEX_DTYPES,
    DTYPES,
    FLOAT64,
    INTEGER_DTYPES,
    Failures,
    assert_equal,
    integers,
    reference,
    seeded,
)
from support.views import Strided

MODES = "zeros", "reflect", "symmetric", "replicate", "circular"
CAPS = 0, 0.003, 0.006, 0.012, 0.03, 0.1, 4096, 4096
ROUNDS = int(os.environ.get("PYCONV_STAGING_ROUNDS", 120))


class Case:
    def __init__(self, seed, device, dtypes):
        self.rng, self.device = seeded(seed), device
        self.dtype = self.pick(*dtypes)
        self.rank = self.pick(1, 1, 2, 2, 2, 3, 4)
        self.cap = self.pick(*CAPS)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def per_axis(self, *choices):
        return tuple(self.pick(*choices) for _ in range(self.rank))

    def window(self, fills=True):
        """(lengths, kernel, keywords)"""
        most = {1: 300, 2: 24, 3: 9, 4: 5}[self.rank]
        kernel = self.per_axis(*(1, 2, 3, 3, 5)[: 7 - self.rank])
        widths = (0, 1, 1, 2) + (7, 13) * (self.rank < 3)
        keywords = {
            "stride": self.per_axis(1, 1, 1, 2, 3, 4),
            "dilation": self.per_axis(1, 1, 1, 2),
            "padding": tuple(zip(self.per_axis(*widths), self.per_axis(*widths), strict=True)),
        }
        lengths = [
            max(self.pick(1, 2, most // 2, most - 1, most), (k - 1) * d + 1 - sum(pads))
            for k, d, pads in zip(kernel, keywords["dilation"], keywords["padding"], strict=True)
        ]
        if fills:
            keywords["padding_mode"] = mode = self.pick("zeros", *MODES)
            keywords["padding_value"] = self.pick(None, 0, 2) if mode == "zeros" else None
        return lengths, kernel, keywords

    def draw(self, *shape, limit=3):
        values = integers(self.rng, shape, limit)
        return values + 1j * integers(self.rng, shape, limit) if self.dtype.kind == "c" else values

    def view(self, values, dtype=None):
        return Strided(values, self.device, dtype or self.dtype, self.rng)

    def place(self, *arrays):
        return [None if array is None else self.view(array).array for array in arrays]

    def call(self, name, *arguments, **keywords):
        """False if a forced algorithm refuses. Forcing one keeps even tiny pieces from `direct`."""
        function = getattr(pyconv, name)
        if names := pyconv.algorithms(name, self.device):
            keywords["algorithm"] = self.pick(None, self.pick(*names), names[-2])
        try:
            plan = pyconv.explain(function, *arguments, workspace_mb=self.cap, **keywords)
        except pyconv.UnsupportedError:
            assert keywords["algorithm"] not in (None, "direct")
            return False
        assert plan.workspace_bytes <= self.cap * 2**20
        function(*arguments, workspace_mb=self.cap, **keywords)
        return True


def sweep(check, device, dtypes):
    with Failures() as failures:
        for index in range(ROUNDS):
            case = Case((check.__name__, index), device, dtypes)
            with failures.case(index, case.dtype, f"rank {case.rank}", f"cap {case.cap}"):
                check(case)


def convolution(case):
    """(op, x, w, keywords, the shape of the result)"""
    op = case.pick("conv", "conv", "conv_transpose")
    lengths, kernel, keywords = case.window(fills=op == "conv")
    groups = keywords["groups"] = case.pick(1, 1, 2, 5)
    channels, filters = case.pick(1, 1, 3, 8), case.pick(1, 1, 2, 9)
    if op == "conv_transpose":
        keywords["padding"] = case.pick(0, "same")
        lengths = [-(-n // s) for n, s in zip(lengths, keywords["stride"], strict=True)]
    x = case.draw(case.pick(1, 2, 3), groups * channels, *lengths, limit=9)
    sizes = (groups * filters, channels) if op == "conv" else (groups * channels, filters)
    w = case.draw(*sizes, *kernel, limit=9)
    return op, x, w, keywords, getattr(reference, op)(x, w, **keywords).shape


def check_forward(case):
    op, x, w, keywords, shape = convolution(case)
    bias, scale = (case.pick(None, case.draw(shape[1])) for _ in range(2))
    residual = case.pick(None, case.draw(*shape))
    if case.dtype.kind != "c":
        keywords["activation"] = case.pick(None, None, "relu", ("leaky_relu", 0.25))
    want = getattr(reference, op)(x, w, bias, scale=scale, residual=residual, **keywords)
    is_alias = residual is not None and case.pick(False, True)
    out = case.view(residual if is_alias else np.full(shape, np.nan))
    x, w, bias, scale, residual = case.place(x, w, bias, scale, residual)
    residual = out.array if is_alias else residual
    if case.call(op, x, w, bias, scale=scale, residual=residual, out=out.array, **keywords):
        assert_equal(out.read(), want, f"{op} {x.shape} {w.shape} {keywords}")


def check_backward(case):
    op, x, w, keywords, shape = convolution(case)
    dy, accumulate = case.draw(*shape, limit=9), case.pick(False, True)
    wanted = getattr(reference, f"{op}_backward")(dy, x, w, **keywords)[:2]
    starts = [case.draw(*a.shape) if accumulate else np.full(a.shape, np.nan) for a in (x, w)]
    outs = [case.view(start) for start in starts]
    keywords |= {"out": (outs[0].array, outs[1].array), "accumulate": accumulate}
    if case.call(f"{op}_backward", *case.place(dy, x, w), **keywords):
        for name, out, start, want in zip("xw", outs, starts, wanted, strict=True):
            label = f"d{name} of {op} {x.shape} {w.shape} {keywords | {'out': None}}"
            with np.errstate(over="ignore"):
                assert_equal(out.read(), want + start if accumulate else want, label)


def check_pooling(case):
    lengths, kernel, keywords = case.window()
    keywords["ceil_mode"] = case.pick(False, True)
    x = case.draw(case.pick(1, 3), case.pick(1, 3, 16), *lengths)
    try:
        y, indices = reference.max_pool(x, kernel, **keywords)
    except ValueError:
        keywords["padding"] = "same"
        keywords["dilation"] = 1
        y, indices = reference.max_pool(x, kernel, **keywords)
    dy, start = case.draw(*y.shape), case.draw(*x.shape)
    label = f"{x.shape} {kernel} {keywords}"

    out, places = case.view(np.full(y.shape, np.nan)), case.view(0 * indices - 7, np.int64)
    if case.call("max_pool", *case.place(x), kernel, out=out.array, **keywords):
        assert_equal(out.read(), y, f"max of {label}")
    both = {"out": (out.array, places.array), "return_indices": True}
    if case.call("max_pool", *case.place(x), kernel, **both, **keywords):
        assert_equal(places.read(), indices, f"indices of {label}")
    given = case.pick(None, None, case.view(indices, np.int64).array)
    divisor = case.pick({}, {"divisor_override": 4})
    error = 0 if divisor else 1e-13 if case.dtype == FLOAT64 else 0.01
    if case.call("avg_pool", *case.place(x), kernel, out=out.array, **divisor, **keywords):
        want = reference.avg_pool(x, kernel, **divisor, **keywords)
        assert_equal(out.read(), want, f"mean of {label}", error, error)

    for name, own, tolerance in ("max", {}, 0), ("avg", divisor, error):
        name, accumulate = f"{name}_pool_backward", case.pick(False, True)
        want = getattr(reference, name)(dy, x, kernel, **own, **keywords) + accumulate * start
        dx = case.view(start)
        own = own | {"indices": given} if name.startswith("max") else own
        own = own | {"out": dx.array, "accumulate": accumulate}
        if case.call(name, *case.place(dy, x), kernel, **own, **keywords):
            assert_equal(dx.read(), want, f"{name} of {label}", tolerance, tolerance)


def check_patches(case):
    lengths, kernel, keywords = case.window()
    x = case.draw(case.pick(1, 3), case.pick(1, 2, 8), *lengths, limit=90)
    cols = reference.im2col(x, kernel, **keywords)
    image = reference.col2im(cols, lengths, kernel, **keywords)
    if case.pick(False, True):
        keywords["channels_last"] = True
        rows = cols.reshape(*x.shape[:2], -1, cols.shape[2]).transpose(0, 3, 2, 1)
        cols = rows.reshape(len(x), cols.shape[2], -1)
        x, image = np.moveaxis(x, 1, -1), np.moveaxis(image, 1, -1)
    out = case.view(np.full(cols.shape, 99))
    case.call("im2col", *case.place(x), kernel, out=out.array, **keywords)
    assert_equal(out.read(), cols, f"im2col {x.shape} {kernel} {keywords}")
    out = case.view(np.full(x.shape, 99))
    case.call("col2im", *case.place(cols), lengths, kernel, out=out.array, **keywords)
    with np.errstate(over="ignore"):
        assert_equal(out.read(), image, f"col2im {x.shape} {kernel} {keywords}")


@pytest.mark.parametrize("dtypes", [DTYPES, COMPLEX_DTYPES], ids=["real", "complex"])
@pytest.mark.parametrize("check", [check_forward, check_backward])
def test_convolution(device, check, dtypes):
    sweep(check, device, dtypes)


def test_pooling(device):
    sweep(check_pooling, device, DTYPES)


def test_patches(device):
    sweep(check_patches, device, DTYPES + COMPLEX_DTYPES + INTEGER_DTYPES)
