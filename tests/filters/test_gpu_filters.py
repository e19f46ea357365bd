"""What only a GPU does, on arrays large enough that its blocks take many steps.

The data are small whole numbers, so every order of summing gives the bits that the CPU gives.
"""

from dataclasses import replace

import numpy as np
import pytest

from pyconv import signal
from pyconv._filter import Filter, apply
from support import host, put, seeded
from support.cards import architecture
from support.filters import PAD_MODES

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.mark.parametrize("kind", ["separable", "correlate", "mean", "max", "min", "footprint"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_blocks_that_march_far(kind, dtype, device):
    if architecture() < 80 and (kind, dtype) == ("separable", "float64"):
        pytest.skip("these rings do not fit Turing's shared memory")
    rng, is_dense = seeded((kind, dtype)), kind in ("correlate", "footprint")
    for shape, axes, widest in [
        (
            (9001, 700),
            (0, 1),
            12 if is_dense else 70 if architecture() >= 80 or dtype == "float64" else 40,
        ),
        ((2, 5003, 650), (1,), 40),
        ((700, 70, 131), (2, 1) if is_dense else (2, 0, 1), 6),
    ]:
        sizes = tuple(rng.integers(2, widest, len(axes)).tolist())
        modes = tuple(map(str, rng.choice(list(PAD_MODES), len(axes))))
        f = Filter(kind, axes, sizes, tuple(rng.integers(sizes).tolist()), modes)
        if is_dense:
            kernel = [sizes[axes.index(i)] if i in axes else 1 for i in range(len(shape))]
            weights = rng.integers(-2, 3, kernel).astype("f4")
            weights.flat[0] = 1
            f = replace(f, kind=kind.replace("footprint", "max"), weights=weights, padding_value=3)
        elif kind == "separable":
            f = replace(f, weights=rng.integers(-2, 3, (1, sum(sizes))).astype("f4"))
        x = rng.integers(0, 200, shape, np.uint8).astype(dtype)
        if x.dtype.kind == "f":
            x.flat[rng.integers(x.size, size=20)] = np.nan
        y = np.promote_types(dtype, "f4") if kind in ("separable", "mean") else x.dtype
        found = host(apply(f, put(x, device), y, algorithm="marching"))
        if kind == "mean":
            np.testing.assert_allclose(found, apply(f, x, y), 1e-5 if y == "f4" else 1e-13)
        else:
            np.testing.assert_array_equal(found, apply(f, x, y), str(f))


@pytest.mark.parametrize("taps", [5, 300, 9000])
def test_weights_on_the_host_are_read_before_the_call_returns(taps, device, rng):
    x, w = rng.integers(-9, 9, 50_000).astype("f4"), rng.integers(-9, 9, 2 * taps).astype("f4")
    for kernel in w[:taps], w[::-2]:
        expected = np.convolve(x, kernel)
        found = signal.convolve(put(x, device), kernel)
        w += 1
        np.testing.assert_array_equal(host(found), expected)


@pytest.mark.parametrize("kind", ["mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int16"])
def test_tall_boxes(kind, dtype, device):
    rng = seeded((kind, dtype))
    for mode, shape, axis in zip(
        PAD_MODES,
        [(3000, 70), (2, 900, 33, 3), (5000,), (2500, 1500), (5, 64, 1, 700)],
        [0, 1, 0, 0, 3],
        strict=True,
    ):
        size = int(rng.integers(16, 1200))
        f = Filter(kind, (axis,), (size,), (int(rng.integers(size)),), (mode,), padding_value=3)
        x = rng.integers(-2000, 2000, shape, np.int16).astype(dtype)
        if x.dtype.kind == "f":
            x.flat[rng.integers(x.size, size=3)] = np.nan
        found = host(apply(f, put(x, device), x.dtype, algorithm="bands"))
        np.testing.assert_allclose(found, apply(f, x, x.dtype), 1e-6, err_msg=str(f))


@pytest.mark.parametrize("kind", ["mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int32"])
def test_very_long_boxes(kind, dtype, device):
    """The data drift, so that windows differ. The last one's totals have totals of their own."""
    rng = seeded((kind, dtype))
    for shape, axis, size in [
        ((5000,), 0, 480),
        ((5, 2100), 1, 960),
        ((3, 2, 2, 1, 700), 4, 2999),
        ((2, 4000, 3), 1, 1439),
        ((3, 300), 1, 700),
        ((30_000,), 0, 17_000),
        ((280_000,), 0, 250_001),
    ]:
        mode = str(rng.choice(list(PAD_MODES)))
        f = Filter(kind, (axis,), (size,), (int(rng.integers(size)),), (mode,), padding_value=3)
        x = rng.integers(-3, 4, shape).cumsum(axis).astype(dtype)
        if x.dtype.kind == "f" and size < 1500:
            x.flat[rng.integers(x.size)] = np.nan
        found = host(apply(f, put(x, device), x.dtype, algorithm="scans"))
        rounding = 2e-5 * np.nanmax(abs(x)) * ((kind, dtype) == ("mean", "float32"))
        np.testing.assert_allclose(found, apply(f, x, x.dtype), 1e-13, rounding, err_msg=str(f))


def test_a_very_long_box_outside_more_axes_than_a_tile_has(device, rng):
    whole = rng.integers(-3, 4, (1000, 3, 3, 3, 3)).cumsum(0).astype("f4")
    f, crop = Filter("max", (0,), (500,), (250,), ("symmetric",)), np.s_[:, :2, :2, :2, :2]
    found = host(apply(f, put(whole, device)[crop], whole.dtype, algorithm="scans"))
    np.testing.assert_array_equal(found, apply(f, whole[crop], whole.dtype))


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "sizes", "algorithm"),
    [
        ("separable", "float32", (70, 90, 110), (41, 35, 33), None),
        ("separable", "float64", (50, 200, 300), (25, 25, 25), None),
        ("separable", "int16", (70, 90, 110), (41, 35, 33), None),
        ("separable", "float32", (30, 40, 50, 60), (21, 15, 17, 19), "tiled"),
        ("max", "uint8", (100, 120, 140), (63, 50, 77), None),
        ("mean", "uint16", (70, 90, 110), (41, 35, 33), None),
        ("mean", "float32", (40, 2100), (500, 1500), "scans"),
        ("min", "float64", (900, 1000), (700, 2001), None),
    ],
)
def test_wide_windows_in_several_steps(kind, dtype, shape, sizes, algorithm, device):
    """Later steps work in place, where they can."""
    rng = seeded((kind, dtype))
    modes = tuple(map(str, rng.choice(list(PAD_MODES), len(shape))))
    f = Filter(kind, tuple(range(len(shape))), sizes, tuple(rng.integers(sizes).tolist()), modes)
    x = rng.integers(1, 4 if kind == "separable" else 200, shape).astype(dtype)
    if kind == "separable":
        weights = rng.integers(-1, 2, (1, sum(sizes)))
        f = replace(f, weights=weights.astype("f8" if dtype == "int16" else "f4"))
    elif kind != "mean":  # so that windows differ
        x = np.where(rng.random(shape) < 9 / np.prod(sizes), x, 0 if kind == "max" else 200)
    found = host(apply(f, put(x, device), x.dtype, algorithm=algorithm))
    tolerance = 1e-5 * ((kind, dtype) == ("mean", "float32"))
    np.testing.assert_allclose(found, apply(f, x, x.dtype), tolerance, err_msg=str(f))


@pytest.mark.parametrize("kind", ["separable", "mean", "max", "min"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "uint16", "int16"])
def test_windows_that_are_tall_and_wide(kind, dtype, device):
    rng = seeded((kind, dtype))
    for shape, axes in [
        ((333, 2500), (0, 1)),
        ((2, 90, 3, 131), (1, 3)),
        ((2, 5), (0, 1)),
        ((70, 2, 600, 3), (0, 2)),
        ((40, 3, 700), (0, 2)),
        ((200, 300), (1, 0) if dtype[0] == "f" else (0, 1)),
    ]:
        widest = 100 if architecture() < 80 else 130 if 3 in shape[3:] else 600
        sizes = tuple(rng.integers(17, rng.choice([40, widest]), 2).tolist())
        modes = tuple(map(str, rng.choice(list(PAD_MODES), 2)))
        f = Filter(kind, axes, sizes, tuple(rng.integers(sizes).tolist()), modes, padding_value=3)
        if kind == "separable":
            weights = rng.integers(-1, 2, (1, sum(sizes))).astype(
                "f8" if dtype[-1] == "6" else "f4"
            )
            f = replace(f, weights=weights, padding_value=3 * (axes[0] < axes[1]))
        x = rng.integers(0, 60 if kind == "separable" else 60000, shape, np.uint16).astype(dtype)
        if x.dtype.kind == "f":
            x.flat[rng.integers(x.size, size=x.size // 50_000)] = np.nan
        found = host(apply(f, put(x, device), x.dtype, algorithm="bands"))
        tolerance = {"float32": 1e-5, "float64": 1e-13}.get(dtype, 0) * (kind == "mean")
        np.testing.assert_allclose(found, apply(f, x, x.dtype), tolerance, err_msg=str(f))
