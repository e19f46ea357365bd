"""The error that each result of a convolution may have: see Guarantees in docs/operations.md."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from support import BFLOAT16, COMPLEX128, FLOAT16, FLOAT64, host, reference

# Relative to a result. A tf32 operand may be cut short rather than rounded, and a term has two.
ROUNDING = {FLOAT16: 2.0**-11, BFLOAT16: 2.0**-8, "tf32": 2 * 2.0**-10}


def _is_double(dtype):
    return dtype in (FLOAT64, COMPLEX128)


def whole_limit(dtype):
    """Whole numbers come out exact while the magnitudes of their products sum to less."""
    return 2.0 ** (51 if _is_double(dtype) else 15 if dtype == FLOAT16 else 22)


def _is_whole(*arrays):
    return all((np.round(array) == array).all() for array in arrays)


@dataclass(frozen=True)
class Expected:
    """A result, with the sum of its terms' magnitudes, and whether all the factors are whole."""

    values: np.ndarray
    magnitudes: np.ndarray
    is_whole: bool

    @property
    def shape(self):
        return self.values.shape

    def __add__(self, terms):
        terms = reference.double(terms)
        is_whole = self.is_whole and _is_whole(terms)
        return Expected(self.values + terms, self.magnitudes + abs(terms), is_whole)

    def map(self, rearrange):
        return replace(self, values=rearrange(self.values), magnitudes=rearrange(self.magnitudes))


def _leading_bits(array):
    if np.iscomplexobj(array):
        return _leading_bits(array.real) + 1j * _leading_bits(array.imag)
    fractions, exponents = np.frexp(array)
    return np.ldexp(np.round(fractions * 2**12), exponents - 12)


def _expect(bilinear, first, others):
    """Of `bilinear(first, *others)`, whose results are each linear in `first` and in one other."""
    needs_more = _is_double(first.dtype)
    first, *others = map(reference.double, (first, *others))
    if needs_more:
        # Products of 12-bit heads add up exactly, unless their sizes differ widely, and errors in
        # the small remainder do not matter. So even a million equal terms come out right.
        head, heads = _leading_bits(first), [_leading_bits(other) for other in others]
        tails = (other - other_head for other, other_head in zip(others, heads, strict=True))
        parts = bilinear(first - head, *others), bilinear(head, *tails), bilinear(head, *heads)
        values = map(sum, zip(*parts, strict=True))
    else:
        values = bilinear(first, *others)
    magnitudes, is_whole = bilinear(abs(first), *map(abs, others)), _is_whole(first, *others)
    return [Expected(*pair, is_whole) for pair in zip(values, magnitudes, strict=True)]


def expect_forward(op, x, w, bias=None, **options):
    """`op` is "conv" or "conv_transpose". The operands have the type that pyconv will get."""
    [y] = _expect(lambda x, w: [getattr(reference, op)(x, w, **options)], x, [w])
    return y if bias is None else y + bias.reshape(-1, *[1] * (x.ndim - 2))


def expect_backward(op, dy, x, w, **options):
    """The gradients of x and of w."""
    backward = getattr(reference, f"{op}_backward")
    return _expect(lambda dy, x, w: backward(dy, x, w, **options)[:2], dy, [x, w])


def expect_channel_sums(dy):
    """The gradient of the bias."""
    axes = 0, *range(2, dy.ndim)
    return _expect(lambda dy, one: [dy.sum(axes) * one], dy, [np.ones(())])[0]


def assert_within_bound(got, expected, label="result", tf32=False):
    got, want, magnitudes = host(got), expected.values, expected.magnitudes
    assert got.shape == want.shape, f"{label}: shape {got.shape}, expected {want.shape}"
    dtype, got = got.dtype, reference.double(got)
    limits, rounding = ml_dtypes.finfo(dtype), ROUNDING.get(dtype, 0)
    allowed = (1e-13 if _is_double(dtype) else 2e-5 + tf32 * ROUNDING["tf32"]) * magnitudes
    if expected.is_whole and not tf32:
        allowed[magnitudes < whole_limit(dtype)] = 0
    allowed += rounding * (abs(want) + allowed)
    allowed += float(limits.smallest_subnormal) * (allowed > 0)
    overflows = np.isinf(got) & (abs(want) + allowed > float(limits.max))
    errors = np.where(overflows, 0, abs(got - want))
    wrong = ~(errors <= allowed)
    if wrong.any():
        with np.errstate(all="ignore"):
            ratios = np.where(wrong, errors / magnitudes, 0)
        worst = tuple(int(i) for i in np.unravel_index(np.argmax(ratios), got.shape))
        raise AssertionError(
            f"{label}: {wrong.sum()} of {got.shape} beyond the bound; worst at {worst}: "
            f"{got[worst]:.9g}, expected {want[worst]:.9g}, off by {ratios[worst]:.2g} "
            f"of its terms' {magnitudes[worst]:.3g}"
        )
