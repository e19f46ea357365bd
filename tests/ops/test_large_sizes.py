"""Every operation on tensors of over 2^31 elements, and on axes longer than a GPU grid's.

The data repeat along the long axis, so the oracle needs only a few periods. A result is then its
first period, the second over and over, and its last; or, if it is a sum along that axis, it grows
by the same amount with each period. No period is a power of two, so an offset that wraps shows.
"""

from dataclasses import dataclass
from functools import partial
from math import prod

import numpy as np
import pytest

import pyconv
from support import Failures, assert_close, integers, reference, seeded
from support.conv_checks import algorithm_names

pytestmark = pytest.mark.huge


@dataclass
class Call:
    op: str
    shapes: tuple
    options: dict
    by_indices: bool = False

    def right(self, operands):
        results = getattr(reference, self.op)(*operands, **self.options)
        results = results[0] if self.op == "max_pool" else results
        return list(results) if isinstance(results, tuple) else [results]

    def run(self, arrays, outputs, **keywords):
        keywords |= self.options
        if self.by_indices:
            dy, x = arrays
            keywords["indices"] = pyconv.max_pool(x, return_indices=True, **self.options)[1]
            arrays = dy, tuple(x.shape)
        if "conv" in self.op and "backward" in self.op:
            keywords["needs"] = "x", "w", "bias"
        out = tuple(outputs) if len(outputs) > 1 else outputs[0]
        getattr(pyconv, self.op)(*arrays, out=out, **keywords)


def convolutions(x):
    """Depthwise, from x to a few channels, from a few to x, and up to x from half its size."""
    (batch, channels, *lengths), axes = x, len(x) - 2
    few, small = (batch, 16, *lengths), (batch, 16, *(n // 2 for n in lengths))
    for op, source, w, target, options in [
        ("conv", x, (channels, 1, *[3] * axes), x, {"groups": channels}),
        ("conv", x, (16, channels, *[3] * axes), few, {}),
        ("conv", few, (channels, 16, *[3] * axes), x, {}),
        ("conv_transpose", small, (16, channels, *[4] * axes), x, {"stride": 2}),
    ]:
        yield Call(op, (source, w, target[1:2]), options | {"padding": 1})
        yield Call(f"{op}_backward", (target, source, w), options | {"padding": 1})


def other_operations(x):
    batch, channels, *lengths = x
    half, scale = (batch, channels, *(n // 2 for n in lengths)), (channels, *[1] * len(lengths))
    overlapping = {"kernel_size": 3, "stride": 2, "padding": 1}
    for window in overlapping, {"kernel_size": 2}:
        yield Call("max_pool", (x,), window)
        yield Call("max_pool_backward", (half, x), window)
        yield Call("max_pool_backward", (half, x), window, by_indices=True)
        yield Call("avg_pool", (x,), window | {"divisor_override": 8})
        yield Call("avg_pool_backward", (half, x), window | {"divisor_override": 8})
    columns = batch, channels * 3 ** len(lengths), prod(half[2:])
    yield Call("im2col", (x,), overlapping)
    yield Call("col2im", (columns,), overlapping | {"output_size": tuple(lengths)})
    yield Call("add", (x, x), {})
    yield Call("multiply", (x, scale), {})
    yield Call("multiply_backward", (x, x, scale), {})
    yield Call("multiply_double_backward", (x, x, scale, x, scale), {})


class Repeated:
    """The calls that `family` makes for a shape, with one of its axes `count` periods long."""

    def __init__(self, torch, device, family, period, axis, count):
        self.torch, self.device, self.count = torch, device, count
        shapes = ((*period[:axis], period[axis] * r, *period[axis + 1 :]) for r in (1, 3, 4, count))
        self.calls = list(zip(*map(family, shapes), strict=True))

    def _empty(self, shape, dtype, last):
        if last and len(shape) > 2:
            return self._empty((shape[0], *shape[2:], shape[1]), dtype, False).movedim(-1, 1)
        return self.torch.empty(shape, dtype=dtype, device=self.device)

    def _tiled(self, block, shape, dtype, last):
        array, axis = self._empty(shape, dtype, last), _longer_axis(block.shape, shape) or 0
        block = self.torch.tensor(block, dtype=dtype, device=self.device)
        array.unflatten(axis, (-1, block.shape[axis])).copy_(block.unsqueeze(axis))
        return array

    def _compare(self, got, three, four, label):
        if (axis := _longer_axis(three.shape, four.shape)) is None:
            want, tolerance = three + (self.count - 3) * (four - three), 8e-3 * (got.itemsize == 2)
            return assert_close(got.double(), want, label, max(tolerance, 5e-6))
        got = got.unflatten(axis, (self.count, -1)).movedim(axis, 0)
        want = got.new_tensor(three).unflatten(axis, (3, -1)).movedim(axis, 0)
        for part, right in zip((got[:1], got[1:-1], got[-1:]), want, strict=True):
            # Winograd's transforms have fractions in them. A wrong term is off by 1/8 or more.
            error = part.sub_(right).abs_().amax().item()
            assert error <= 0.02, f"{label}: off by {error}"

    def check(self, calls, dtype, last, algorithms):
        """Returns those of `algorithms` that took the call."""
        one, *few, whole = calls
        blocks = [integers(seeded((one, i)), shape, 1) for i, shape in enumerate(one.shapes)]
        threes, fours = (call.right(map(_tiled, blocks, call.shapes)) for call in few)
        arrays = list(map(partial(self._tiled, dtype=dtype, last=last), blocks, whole.shapes))
        rights, outputs, took = list(zip(threes, fours, strict=True)), [], set()
        for three, four in rights:
            shape = three.shape + (self.count - 3) * (np.array(four.shape) - three.shape)
            outputs.append(self._empty(shape.tolist(), dtype, last))
        for algorithm in algorithms:
            keywords = {"algorithm": algorithm} if algorithm else {}
            try:
                whole.run(arrays, [output.fill_(np.nan) for output in outputs], **keywords)
            except pyconv.UnsupportedError:
                assert algorithm is not None
                continue
            for index, output in enumerate(outputs):
                self._compare(output, *rights[index], f"result {index} by {algorithm or 'default'}")
            took.add(algorithm)
        return took


def _tiled(block, shape):
    return np.tile(block, np.array(shape) // block.shape)


def _longer_axis(shape, longer):
    return next((axis for axis, size in enumerate(shape) if longer[axis] != size), None)


on_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@on_gpu
@pytest.mark.parametrize("family", [convolutions, other_operations])
@pytest.mark.parametrize(
    ("period", "axis"),
    [((3, 8, 4, 8), 0), ((2, 3, 4, 8), 1), ((1, 8, 6, 8), 2), ((2, 8, 6), 2)],
    ids=["batch", "channels", "height", "width"],
)
def test_axes_longer_than_65535(torch, device, family, period, axis):
    repeated = Repeated(torch, device, family, period, axis, 24_000)
    algorithms = [None, *algorithm_names(device) * (family is convolutions)]
    with Failures() as failures:
        for calls in repeated.calls:
            for dtype, last in (torch.float32, False), (torch.bfloat16, True):
                with failures.case(calls[-1], dtype, f"{last=}"):
                    repeated.check(calls, dtype, last, algorithms)


@pytest.mark.parametrize("kernel", [(2**15, 1), (1, 2**15)], ids=["height", "width"])
def test_col2im_sums_a_long_overlap_in_blocks(torch, device, kernel):
    """The columns of 2^20 taps would fit no memory, so the bound is scaled down to these."""
    taps, size = prod(kernel), [min(k, 256) for k in kernel]
    count = taps + 255
    cols = torch.randn(1, taps, count, device=device)
    terms = cols.as_strided((256, taps), (1, count - 1), taps - 1)
    got = pyconv.col2im(cols, size, kernel, padding="full").flatten()
    assert_close(got, terms.double().sum(1), tolerance=5e-6 * (taps / 2**20) ** 0.5)
    del cols, terms
    torch.cuda.empty_cache()


@on_gpu
def test_a_sum_that_spans_2_to_the_31_elements_is_rounded_once(torch, device):
    """float16 has 2,050, but would round 2,049 to 2,048 on the way there."""
    x = torch.zeros(1, 4096, 2**19 + 1024, dtype=torch.float16, device=device)
    x[:, 0], x[:, 1], x[:, -1] = 2048, 1, 1
    w = x.new_ones(8, 4096, 1)
    assert (pyconv.conv(x, w) == 2050).all()
    assert (pyconv.conv_transpose(x, w.transpose(0, 1).contiguous()) == 2050).all()
    del x
    torch.cuda.empty_cache()


@on_gpu
def test_tensors_of_over_2_to_the_31_elements(torch, device):
    """All in one test, so that one process holds the 25 GiB or so."""
    names, took = algorithm_names(device), set()
    samples, one_sample, one_line = ((3, 64, 6, 40), 0), ((1, 64, 6, 40), 2), ((1, 1, 30), 2)
    cases = [
        (convolutions, samples, torch.bfloat16, False, names),
        (convolutions, samples, torch.bfloat16, True, names[:-1]),
        (convolutions, samples, torch.float32, False, [None]),
        (convolutions, ((3, 64, 240), 0), torch.bfloat16, False, ["signal"]),
        (convolutions, one_sample, torch.bfloat16, False, [None]),
        (other_operations, samples, torch.bfloat16, False, [None]),
        (other_operations, samples, torch.bfloat16, True, [None]),
        (other_operations, one_sample, torch.bfloat16, True, [None]),
        (other_operations, one_line, torch.bfloat16, False, [None]),
    ]
    with Failures() as failures:
        for family, (period, axis), dtype, last, algorithms in cases:
            count = int(1.05 * 2**31) // prod(period)
            repeated = Repeated(torch, device, family, period, axis, count)
            for calls in repeated.calls:
                is_quick = "groups" in calls[0].options  # enough for `direct`
                forced = [name for name in algorithms if is_quick or name != "direct"]
                with failures.case(calls[-1], dtype, f"{last=}"):
                    took |= repeated.check(calls, dtype, last, forced)
            torch.cuda.empty_cache()
    # `fft` needs a larger kernel, and `thin` refuses as its offsets are 32-bit.
    assert took == {None, *names} - {"fft", "thin"}
