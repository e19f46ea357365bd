"""A norm that takes its statistics from the convolution before it, as compiled models' do."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import pyconv
from pyconv._bindings import calls
from pyconv._norm import _BATCH, _GROUP, _INSTANCE, _LAYER
from pyconv.functional import _OPS
from support import BFLOAT16, FLOAT16, FLOAT32, Guarded, gaussian, host, in_last_order, put, seeded
from support.cards import architecture
from support.norms import Norm, assert_within

KINDS = {"batch": _BATCH, "group": _GROUP, "instance": _INSTANCE}
each_type = pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32], ids=str)
each_kind = pytest.mark.parametrize("kind", KINDS)


@dataclass
class Layer:
    x: tuple
    w: tuple
    keywords: dict = field(default_factory=dict)
    op: str = "conv"
    has_residual: bool = False

    def run(self, kind, x, w, bias=None, residual=None, moments=None):
        """The result, and its moments."""
        get, index = self.keywords.get, 1 if kind == "batch" else 2
        out = None if moments is None else (*[None] * index, moments)
        results = calls.convolution(
            _OPS[self.op], (x, w, bias, None, residual), 1 | 1 << index, out, False, None, False,
            get("stride", 1), get("padding", 0), 1, get("groups", 1), None, None, "full", 4096,
            None, "zeros", None, get("activation"),
        )  # fmt: skip
        return results[0], results[index]


LAYERS = {
    "1x1": Layer((3, 64, 20, 23), (160, 64, 1, 1)),
    "whole tiles": Layer((2, 32, 48, 32), (64, 32, 1, 1)),
    "3x3": Layer((5, 64, 19, 21), (72, 64, 3, 3), {"padding": 1}),
    "residual": Layer((3, 32, 30, 17), (128, 32, 3, 3), {"padding": 1}, has_residual=True),
    "activation": Layer((2, 32, 18, 18), (64, 32, 3, 3), {"padding": 1, "activation": "relu"}),
    "stacked": Layer((2, 32, 7, 33, 35), (32, 32, 3, 3, 3), {"padding": 1}),
    "stem": Layer((2, 3, 70, 66), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "groups": Layer((2, 128, 600), (128, 64, 3), {"groups": 2}),
    "split": Layer((1, 1024, 17, 17), (64, 1024, 3, 3), {"padding": 1}),
    "transposed": Layer((2, 64, 19, 18), (64, 128, 3, 3), {"stride": 2}, "conv_transpose"),
    "narrow transposed": Layer(
        (2, 64, 19, 18), (64, 16, 3, 3), {"stride": 2, "padding": 1}, "conv_transpose"
    ),
}


def is_hopper(device):
    return device == "cuda" and architecture() == 90


def normalize(kind, y, moments, eps=1e-5):
    return calls.norm(
        KINDS[kind], (y, *[None] * 5, moments), True, None, None, False, 8, None, None, 4096, eps
    )


def check(kind, y, moments, eps=1e-5):
    """Against the statistics of y as it was rounded. Returns the norm's result."""
    z, mean, rstd = map(host, normalize(kind, y, moments, eps))
    want_z, want_mean, want_rstd = Norm(kind, 8, eps=eps).forward(host(y).astype(float))
    assert_within(rstd / want_rstd.astype(FLOAT32), np.ones(rstd.shape), "rstd")
    assert_within(mean, want_mean, "mean", 1 / want_rstd)
    assert_within(z, want_z, "y", 1 + abs(want_mean * want_rstd).max() / 25)
    return z


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_they_are_those_of_the_rounded_result(name, dtype, device):
    layer, rng = LAYERS[name], seeded(name)
    x, w = (put(in_last_order(gaussian(rng, shape)), device, dtype) for shape in (layer.x, layer.w))
    function = getattr(pyconv, layer.op)
    shape = pyconv.output_shape(function, layer.x, layer.w, **layer.keywords)
    bias = put(30 * gaussian(rng, shape[1]), device, dtype)
    residual = (
        put(in_last_order(gaussian(rng, shape)), device, dtype) if layer.has_residual else None
    )
    for kind in KINDS:
        y, moments = layer.run(kind, x, w, bias, residual)
        assert (len(moments) > 0) == is_hopper(device)
        same = "implicit_sm90" if len(moments) else None
        plain = function(x, w, bias, residual=residual, algorithm=same, **layer.keywords)
        np.testing.assert_array_equal(host(y), host(plain))
        check(kind, y, moments)
        poisoned = Guarded.blank(moments.shape, device, FLOAT32)
        layer.run(kind, x, w, bias, residual, poisoned.array)
        np.testing.assert_array_equal(poisoned.read(), host(moments))


def copied(kind, values, device, dtype):
    """`values` as the result of a convolution."""
    channels = values.shape[1]
    x, w = put(in_last_order(values), device, dtype), np.eye(channels)[..., None, None]
    return Layer(x.shape, w.shape).run(kind, x, put(w, device, dtype))


@each_type
@each_kind
def test_offsets_and_outliers_cost_no_digits(kind, dtype, device, rng):
    noise = gaussian(rng, (3, 64, 25, 27))
    check(kind, *copied(kind, noise + {BFLOAT16: 200, FLOAT16: 2e3}.get(dtype, 1e6), device, dtype))
    # Each channel has one at a different pixel of the first or the last tile of a sample.
    for channel in range(64):
        noise[0, channel].flat[channel] = noise[2, channel].flat[-channel] = 5e4
    check(kind, *copied(kind, noise, device, dtype))


def test_a_huge_sample_does_not_disturb_the_next(device, rng):
    values = gaussian(rng, (4, 64, 25, 27)) * np.reshape([1e18, 1, 1e18, 1e-6], (4, 1, 1, 1))
    check("instance", *copied("instance", values, device, BFLOAT16), eps=0)


@pytest.mark.parametrize("scale", [1e-12, 1e18])
@each_kind
def test_any_variance_that_float32_holds_is_found(kind, scale, device, rng):
    check(kind, *copied(kind, scale * gaussian(rng, (2, 64, 30, 30)), device, BFLOAT16), eps=0)


@each_type
@each_kind
def test_a_constant_set_gives_zeros(kind, dtype, device):
    levels = np.repeat([0.1, 3, 777.7, 1e4, -1e-3, 0, 6e4, 1e10 if dtype != FLOAT16 else 7], 8)
    values = np.ones((3, 64, 25, 27)) * levels[:, None, None]
    assert not host(normalize(kind, *copied(kind, values, device, dtype))[0]).any()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_sample(value, device, rng):
    layer = LAYERS["3x3"]
    x = in_last_order(gaussian(rng, layer.x))
    x[1, 0, -1, -1] = x[3, 0, 0, 0] = value
    operands = (put(a, device, BFLOAT16) for a in (x, gaussian(rng, layer.w)))
    rstd = host(normalize("instance", *layer.run("instance", *operands))[2])
    assert np.isnan(rstd[1::2]).all()
    assert np.isfinite(rstd[::2]).all()


@pytest.mark.parametrize(
    ("layer", "arrange"),
    [
        (Layer((2, 64, 20, 20), (64, 1, 3, 3), {"groups": 64}), in_last_order),
        (Layer((2, 64, 20, 20), (64, 64, 3, 3), {"activation": "silu"}), in_last_order),
        (Layer((2, 64, 20, 20), (64, 64, 3, 3)), np.asarray),
    ],
    ids=["depthwise", "silu", "channels-first"],
)
def test_other_layers_leave_the_norm_to_itself(layer, arrange, device, rng):
    x, w = (put(arrange(gaussian(rng, shape)), device, BFLOAT16) for shape in (layer.x, layer.w))
    y, moments = layer.run("batch", x, w)
    assert moments.shape == (0, 1, 64, 4)
    check("batch", y, moments)


def test_moments_of_another_shape_or_norm_are_refused(device):
    y, moments = copied("instance", np.ones((3, 64, 20, 20)), device, FLOAT32)
    with pytest.raises(ValueError, match="moments has shape"):
        normalize("batch", y, moments)
    with pytest.raises(ValueError, match="serve only a batch, group or instance norm"):
        calls.norm(_LAYER, (y, *[None] * 5, moments), True, None, None, False, None, 1, None, 1, 0)
