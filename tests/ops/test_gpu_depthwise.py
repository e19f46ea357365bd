"""The depthwise kernels, on each way that they cut images and filters."""

from itertools import cycle, product

import numpy as np
import pytest

import pyconv
from support import DTYPES, FIRST, FLOAT64, LAST, Guarded, assert_equal, integers, reference, seeded
from support.cards import architecture
from support.conv_checks import Variant, calls, check_all
from support.conv_problems import conv, transposed
from support.non_finite import NON_FINITE

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)
HALVES = [dtype for dtype in DTYPES if dtype.itemsize == 2]


@pytest.fixture
def ampere(device):
    if architecture() < 80:
        pytest.skip("`banded` and `diagonal` need sm_80 or later")


def depthwise(x, kernel, make=conv, **options):
    return make(x, x[1], kernel, groups=x[1], **options)


LAYERS = {
    "tiles that overhang": depthwise((2, 40, 37, 45), 7, padding=3),
    "bands of seven rows": depthwise((3, 32, 28, 28), 5, padding=2),
    "samples that share a tile": depthwise((9, 24, 7, 7), 7, padding=3),
    "many tiles for a block": depthwise((1200, 8, 9, 9), 3, padding=1),
    "an even filter": depthwise((2, 16, 20, 21), (4, 8), padding=(1, 5)),
    "patches": depthwise((2, 8, 26, 30), (13, 31), padding=(6, 15)),
    "a patch of one column": depthwise((1, 8, 18, 40), (1, 16)),
    "a column": depthwise((2, 8, 40, 3), (21, 1), padding=(10, 0)),
    "more padding than filter": depthwise((2, 8, 9, 10), 5, padding=6),
    "volume": depthwise((2, 16, 5, 14, 15), (3, 5, 5), padding=2),
    "line": depthwise((3, 8, 100), 9, padding=4),
    "transposed": depthwise((2, 16, 15, 18), 5, transposed, padding=3),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_is_right(device, ampere, name):
    conditions = [{}, {"accumulate": True}, {"data": "non-finite"}, {"data": "gaussian"}]
    for dtype, condition in zip(HALVES * 2, conditions, strict=True):
        accepted = calls(LAYERS[name], Variant(dtype, layout=LAST, **condition), device, "diagonal")
        assert accepted
        for call in accepted:
            call.check()


LARGE_FILTERS = {
    "several tiles": depthwise((2, 16, 37, 70), (3, 31), padding=(1, 15)),
    "channels that fill no block": depthwise((3, 11, 20, 33), (5, 13), padding=(2, 6)),
    "a whole patch": depthwise((1, 8, 9, 12), 32, padding=15),
    "patches down": depthwise((1, 8, 40, 20), (35, 2), padding=(17, 0)),
    "patches across": depthwise((1, 8, 6, 45), (2, 41), padding=(1, 20)),
    "more padding than filter": depthwise((2, 8, 9, 10), 4, padding=12),
    "many steps for a block": depthwise((700, 8, 3, 4), 3, padding=1),
    "transposed": depthwise((2, 8, 15, 38), (4, 18), transposed, padding=3),
    "volume": depthwise((3, 8, 5, 6, 35), (3, 2, 9), padding=2),
    "reflection": depthwise((2, 8, 35, 21), (5, 11), padding=5, padding_mode="reflect"),
    "a circle": depthwise((1, 9, 20, 40), (3, 17), padding=8, padding_mode="circular"),
}


@pytest.mark.parametrize("name", LARGE_FILTERS)
def test_banded_products(device, ampere, name):
    turn = list(LARGE_FILTERS).index(name)
    conditions = [{}, {"accumulate": True}, {"data": "gaussian"}]
    conditions += [{"data": data} for data in list(NON_FINITE)[turn % 2 :: 2]]
    for i, condition in enumerate(conditions, turn):
        variant = Variant(HALVES[i // 2 % 2], layout=(FIRST, LAST)[i % 2], **condition)
        accepted = calls(LARGE_FILTERS[name], variant, device, "banded")
        assert len(accepted) == 3
        for call in accepted:
            call.check()


SIGNALS = {
    "causal": depthwise((2, 5, 1000), 4, padding=3),
    "strided": depthwise((1, 3, 2011), 7, stride=3, padding=2),
    "dilated": depthwise((2, 2, 900), 3, dilation=2, padding=2),
    "grouped": conv((2, 4, 449), 6, 2, groups=2),
    "many segments for a warp": depthwise((3, 1, 20000), 8, stride=2, padding=9),
    "transposed": depthwise((2, 3, 700), 4, transposed, stride=2, padding=5),
}


@pytest.mark.parametrize("name", SIGNALS)
def test_short_filters_on_channels_first_signals(device, name):
    conditions = [{}, {"accumulate": True}, {"data": "non-finite"}, {"data": "gaussian"}]
    conditions += [{"data": data} for data in NON_FINITE]
    for dtype, condition in zip(cycle(DTYPES), conditions, strict=False):
        accepted = calls(SIGNALS[name], Variant(dtype, **condition), device, "signal")
        assert accepted
        for call in accepted:
            call.check()


def test_a_signal_that_is_padded_with_a_value(device):
    layer = depthwise((2, 3, 600), 5, padding=3, padding_value=1)
    check_all(product([layer], map(Variant, DTYPES)), device, "signal")


@pytest.mark.parametrize("algorithm", ["channelwise", "signal", "halo", "stencil"])
@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_the_terms_that_fall_on_the_padding(device, algorithm, mode):
    layers = [
        depthwise((9, 8, 35, 21), 3, padding=1, padding_mode=mode),
        depthwise((2, 8, 19, 22), 3, stride=2, padding=((2, 0), 1), padding_mode=mode),
        depthwise((1, 8, 3, 4), 3, padding=((2, 2), (0, 3)), padding_mode=mode),
        depthwise((2, 3, 5, 18, 7), (3, 5, 2), padding=(1, 2, (0, 1)), padding_mode=mode),
        depthwise((2, 2, 700), 4, padding=((3, 1),), padding_mode=mode),
        depthwise((1, 2, 24, 25), 21, padding=10, padding_mode=mode),  # which has too many
        conv(
            (2, 4, 33, 14), 6, 3, stride=(3, 1), dilation=2, padding=3, groups=2, padding_mode=mode
        ),
    ]
    variants = [
        Variant(HALVES[0], data="whole"),
        Variant(HALVES[1], layout=LAST, data="whole", accumulate=True),
        Variant(FLOAT64, layout=LAST, data="gaussian"),
        Variant(data="missing pixels"),
    ]
    check_all(product(layers, variants), device, algorithm)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_a_weight_gradient_whose_tiles_do_not_overhang_needs_no_padded_copy(device, ampere, mode):
    layer = depthwise((2, 32, 32, 32), 5, padding=2, padding_mode=mode)
    variants = [Variant(HALVES[0], layout=LAST, data=data) for data in ("whole", "missing pixels")]
    check_all(product([layer], variants), device, "diagonal")

    x = place(np.zeros(layer.x), device).array
    options = {"padding": 2, "groups": 32, "needs": "w", "algorithm": "diagonal"} | LAST.keywords
    plain, padded = (
        pyconv.explain(pyconv.conv_backward, x, x, (32, 1, 5, 5), padding_mode=name, **options)
        for name in ("zeros", mode)
    )
    assert padded.workspace_bytes == plain.workspace_bytes


def place(values, device, is_image=True):
    return Guarded(values, device, np.dtype("float16"), LAST, is_image)


def test_padding_modes_and_the_epilogue_are_fused(device, ampere):
    rng = seeded("fused")
    x, residual = integers(rng, (2, 3, 16, 19, 22), limit=2)
    w, (scale, bias) = integers(rng, (16, 1, 7, 7), limit=1), integers(rng, (2, 16), limit=2)
    x[1, 3, 1, 1] = np.nan
    modes = {
        "reflect": "reflect",
        "replicate": "edge",
        "circular": "wrap",
        "symmetric": "symmetric",
    }
    for mode, numpy_mode in modes.items():
        sums = reference.conv(np.pad(x, [(0, 0)] * 2 + [(3, 3)] * 2, numpy_mode), w, groups=16)
        right = np.maximum(sums * scale[:, None, None] + bias[:, None, None] + residual, 0)
        y = place(np.zeros_like(right), device)
        pyconv.conv(
            place(x, device).array,
            *(place(values, device, False).array for values in (w, bias)),
            scale=place(scale, device, False).array,
            residual=place(residual, device).array,
            out=y.array,
            **{"padding": 3, "padding_mode": mode, "groups": 16, "activation": "relu"},
            **{"algorithm": "diagonal"} | LAST.keywords,
        )
        assert_equal(y.read(), right, mode)


def test_a_nan_spoils_only_the_weights_that_read_it(device, ampere):
    for row, column in product((0, 16), repeat=2):
        x, dy = np.ones((2, 1, 8, 17, 17))
        x[0, 5, row, column] = np.nan
        w = place(np.ones((8, 1, 5, 5)), device, False)
        options = {"padding": 2, "groups": 8}
        pyconv.conv_backward(
            place(dy, device).array,
            place(x, device).array,
            (8, 1, 5, 5),
            needs=("w",),
            out=(None, w.array, None),
            **{"algorithm": "diagonal"} | options | LAST.keywords,
        )
        right = reference.conv_backward(dy, x, np.ones((8, 1, 5, 5)), **options)[1]
        assert np.isnan(right).sum() == 9
        assert_equal(w.read(), right, "dw")
