"""Operands that are some of the channels of a channels-last image, as in a concatenation."""

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    LAST,
    Guarded,
    assert_equal,
    gaussian,
    host,
    in_last_order,
    integers,
    put,
    reference,
    seeded,
)
from support.norms import Norm, check


class Slice:
    """`.array` holds `values` amid channels of NaN. `read` fails if those were written."""

    def __init__(self, values, device, dtype, before=8, after=16):
        self._inside = np.s_[:, before : before + values.shape[1]]
        wide = np.full((len(values), before + values.shape[1] + after, *values.shape[2:]), np.nan)
        wide[self._inside] = values
        self._wide = put(in_last_order(wide), device, dtype)
        self.array = self._wide[self._inside]

    def read(self):
        wide = host(self._wide).copy()
        values, wide[self._inside] = wide[self._inside].copy(), np.nan
        assert np.isnan(wide.astype(float)).all(), "a neighbouring channel was written"
        return values


LAYERS = {
    "3x3": ("conv", (2, 64, 11, 13), (64, 64, 3, 3), {"padding": 1}),
    "1x1": ("conv", (3, 40, 9, 9), (136, 40, 1, 1), {}),
    "narrow": ("conv", (2, 8, 5, 9, 10), (16, 8, 3, 3, 3), {"padding": 1}),
    "few filters": ("conv", (4, 32, 20, 20), (3, 32, 3, 3), {"padding": 1}),
    "odd": ("conv", (2, 5, 40), (11, 5, 4), {"stride": 2}),
    "strided": ("conv", (2, 32, 13, 12), (64, 32, 3, 3), {"stride": 2, "padding": 1}),
    "groups": ("conv", (2, 32, 9, 9), (32, 16, 3, 3), {"groups": 2}),
    "reflected": ("conv", (2, 16, 9, 9), (16, 16, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
    "transposed": ("conv_transpose", (2, 64, 3, 5, 6), (64, 32, 2, 2, 2), {"stride": 2}),
}


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("has_infinity", [False, True], ids=["finite", "infinite"])
@pytest.mark.parametrize("name", LAYERS)
def test_convolutions(name, has_infinity, dtype, device):
    (op, x_shape, w_shape, keywords), rng = LAYERS[name], seeded(name)
    x, w = integers(rng, x_shape, 1), in_last_order(integers(rng, w_shape, 1))
    dy = integers(rng, getattr(reference, op)(x, w, **keywords).shape, 1)
    if has_infinity:  # whose sums a GPU forms again
        w[0, 0].flat[0] = dy[0, 1].flat[0] = np.inf
    with np.errstate(invalid="ignore"):
        # The oracle multiplies by zero padding, so dense operands show what infinities give.
        oracle = pyconv if has_infinity else reference
        y = getattr(oracle, op)(x, w, **keywords)
        dx, dw = getattr(oracle, f"{op}_backward")(dy, x, w, **keywords)[:2]

    def sliced(values):
        return Slice(values, device, dtype, after=16 + -values.shape[1] % 8)

    x, dy, w = sliced(x).array, sliced(dy).array, put(w, device, dtype)
    y_held, dx_held = (sliced(np.full(a.shape, 7)) for a in (y, dx))
    getattr(pyconv, op)(x, w, out=y_held.array, **keywords)
    assert_equal(y_held.read(), y, "y")
    got = getattr(pyconv, f"{op}_backward")(dy, x, w, out=(dx_held.array, None, None), **keywords)
    assert_equal(dx_held.read(), dx, "dx")
    assert_equal(got.w, dw, "dw")


@pytest.mark.parametrize(
    "algorithm", ["scatter", "dot", "depthwise", "thin", "winograd", "fft", "direct"]
)
def test_the_cpu_makes_no_copy(algorithm, rng):
    values, w = integers(rng, (2, 20, 15, 17), 1), gaussian(rng, (20, 1, 3, 3), FLOAT32)
    needs = ("x",) if algorithm in ("scatter", "fft") else ("x", "w")
    keywords = {"padding": 1, "groups": 20, "needs": needs, "algorithm": algorithm}
    dense, x, dx = (
        in_last_order(values.astype(FLOAT32)),
        *(Slice(values, "cpu", FLOAT32) for _ in "ab"),
    )
    plans = [pyconv.explain(pyconv.conv_backward, a, a, w, **keywords) for a in (dense, x.array)]
    assert plans[0].workspace_bytes == plans[1].workspace_bytes
    got = pyconv.conv_backward(x.array, x.array, w, out=(dx.array, None), **keywords)
    want = pyconv.conv_backward(dense, dense, w, **keywords)
    assert_equal(dx.read(), want.x, "dx")
    np.testing.assert_array_equal(got.w, want.w)
    assert pyconv.explain(pyconv.batch_norm, x.array, out=dx.array, workspace_mb=0).algorithm


def test_a_layer_can_read_and_write_parts_of_one_image(device, rng):
    values, w = integers(rng, (2, 48, 30, 31), 1), integers(rng, (16, 32, 3, 3), 1)
    wide = put(in_last_order(values), device, BFLOAT16)
    pyconv.conv(wide[:, :32], put(w, device, BFLOAT16), padding=1, out=wide[:, 32:])
    values[:, 32:] = reference.conv(values[:, :32], w, padding=1)
    assert_equal(wide, values)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("shape", [(3, 32, 21, 19), (2, 12, 300), (70, 264, 2, 3)], ids=str)
@pytest.mark.parametrize("kind", ["batch", "group", "instance"])
def test_norms(kind, shape, dtype, device, rng):
    """x, y and dy are slices of different images. The other operands are dense."""
    for from_y in False, True:
        gaps = iter([8, None, 16, 40, None, None])  # in the order that `check` makes them

        def place(values, dtype, gaps=gaps):
            gap = next(gaps) if values.shape == shape else None
            if gap is None:
                return Guarded(values, device, dtype, LAST)
            return Slice(values, device, dtype, after=gap)

        norm, x = Norm(kind, 4, activation="relu"), gaussian(rng, shape) + 3
        check(norm, x, device, dtype, rng, place=place, residual=True, from_y=from_y)
