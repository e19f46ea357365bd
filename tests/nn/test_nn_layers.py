"""Every layer against finite differences, and against PyTorch's layer of the same name."""

from dataclasses import dataclass, field

import numpy as np
import pytest

import pyconv
from pyconv import nn
from support import (
    FLOAT64,
    TOLERANCE,
    assert_close,
    assert_equal,
    gaussian,
    host,
    in_last_order,
    memory_order,
    put,
)


@dataclass
class Case:
    """A layer's name and arguments, or a list of cases for a Sequential."""

    name: str | list
    arguments: tuple = ()
    keywords: dict = field(default_factory=dict)
    shapes: tuple = ()
    training: bool = True

    def on(self, *shapes, training=True):
        return Case(self.name, self.arguments, self.keywords, shapes, training)

    def build(self, library):
        if isinstance(self.name, list):
            return library.Sequential(*(case.build(library) for case in self.name))
        return getattr(library, self.name)(*self.arguments, **self.keywords)

    def __str__(self):
        if isinstance(self.name, list):
            text = "+".join(case.name for case in self.name)
        else:
            text = "-".join(map(str, [self.name, *self.arguments, *self.keywords]))
        return text.replace(" ", "") + "-eval" * (not self.training)


def layer(name, *arguments, **keywords):
    return Case(name, arguments, keywords)


IMAGE = (3, 4, 7, 6)
LIKE_PYTORCH = [
    layer("Conv1d", 4, 6, 3, 2, 1, 2, 2).on((2, 4, 11)),
    layer("Conv2d", 4, 5, (3, 5), padding="same", bias=False).on(IMAGE),
    layer("Conv3d", 2, 3, 2, stride=(1, 2, 1)).on((2, 2, 4, 5, 3)),
    layer("ConvTranspose1d", 4, 6, 3, 2, 1, 1, 2, True, 2).on((2, 4, 5)),
    layer("ConvTranspose2d", 4, 3, 4, stride=2, padding=1).on(IMAGE),
    layer("ConvTranspose3d", 2, 3, 2, stride=2, bias=False).on((2, 2, 2, 3, 2)),
    layer("Linear", 6, 5).on((3, 6)),
    layer("Linear", 6, 4, bias=False).on(IMAGE),
    layer("Linear", 6, 1).on((6,)),
    layer("MaxPool1d", 3, 2, 1, 2).on((2, 3, 12)),
    layer("MaxPool2d", 2, ceil_mode=True).on(IMAGE),
    layer("MaxPool3d", 2).on((2, 2, 4, 5, 4)),
    layer("AvgPool1d", 3, 2, 1, True, False).on((2, 3, 12)),
    layer("AvgPool2d", 3, 2, 1, divisor_override=5).on(IMAGE),
    layer("AvgPool3d", 2, padding=1).on((2, 2, 4, 5, 4)),
    layer("BatchNorm1d", 4).on((9, 4)),
    layer("BatchNorm1d", 4, momentum=None).on((3, 4, 50)),
    layer("BatchNorm2d", 4, 1e-3, 0.3).on(IMAGE),
    layer("BatchNorm2d", 4).on(IMAGE, training=False),
    layer("BatchNorm2d", 4, affine=False).on(IMAGE),
    layer("BatchNorm2d", 4, track_running_stats=False).on(IMAGE, training=False),
    layer("BatchNorm3d", 2).on((2, 2, 4, 5, 3)),
    layer("InstanceNorm1d", 4).on((2, 4, 9)),
    layer("InstanceNorm2d", 4, affine=True, track_running_stats=True).on(IMAGE),
    layer("InstanceNorm2d", 4, track_running_stats=True).on(IMAGE, training=False),
    layer("InstanceNorm3d", 2, 1e-3, affine=True).on((2, 2, 4, 5, 3), training=False),
    layer("GroupNorm", 2, 4).on(IMAGE),
    layer("GroupNorm", 2, 12, affine=False).on((5, 12)),
    layer("LayerNorm", 6).on(IMAGE),
    layer("LayerNorm", (4, 7, 6), bias=False).on(IMAGE),
    layer("RMSNorm", [7, 6]).on(IMAGE),
    layer("RMSNorm", 6, 1e-2, elementwise_affine=False).on((3, 6)),
    layer("Upsample", scale_factor=2).on(IMAGE),
    layer("Upsample", (4, 15, 3)).on((2, 2, 2, 5, 3)),
    layer("Upsample", scale_factor=3.0, mode="linear").on((2, 3, 5)),
    layer("Upsample", scale_factor=(2, 4), mode="bilinear").on(IMAGE),
    layer("Upsample", (21, 12), None, "bilinear", True).on(IMAGE),
    layer("Upsample", scale_factor=2, mode="trilinear").on((2, 3, 1, 2, 3)),
    layer("Upsample", scale_factor=2, mode="trilinear", align_corners=True).on((2, 3, 1, 2, 3)),
    layer("PixelShuffle", 2).on(IMAGE),
    layer("PixelShuffle", 3).on((18, 2, 3)),
    layer("Dropout").on(IMAGE, training=False),
    layer("Flatten").on(IMAGE),
    layer("Flatten", 0, -2).on(IMAGE),
    layer("Identity", 3, anything=1).on(IMAGE),
    layer("ReLU", inplace=False).on(IMAGE),
    layer("LeakyReLU", 0.2).on(IMAGE),
    layer("LeakyReLU", -0.5).on(IMAGE),
    layer("Sigmoid").on(IMAGE),
    layer("Tanh").on(IMAGE),
    *(layer(name).on(IMAGE) for name in ("ReLU6", "SiLU", "GELU", "Hardswish")),
    Case([layer("GroupNorm", 2, 4), layer("SiLU"), layer("Conv2d", 4, 3, 3)]).on(IMAGE),
    Case([layer("LayerNorm", 6), layer("GELU"), layer("Linear", 6, 3), layer("Tanh")]).on(IMAGE),
    Case([layer("BatchNorm2d", 4), layer("Hardswish"), layer("Conv2d", 4, 3, 1)]).on(
        IMAGE, training=False
    ),
    Case([layer("ConvTranspose2d", 4, 3, 2), layer("Sigmoid")]).on(IMAGE),
    Case([layer("Conv2d", 4, 3, 3), layer("SiLU"), layer("InstanceNorm2d", 3)]).on(IMAGE),
    Case([layer("BatchNorm2d", 4), layer("ReLU")]).on(IMAGE),
    Case([layer("BatchNorm2d", 4), layer("LeakyReLU", -0.3)]).on(IMAGE, training=False),
    Case([layer("Conv2d", 4, 3, 3), layer("LeakyReLU", 0.1), layer("ReLU")]).on(IMAGE),
    Case([layer("Linear", 6, 3), layer("LeakyReLU", -1.0)]).on(IMAGE),
]
OUR_OWN = [
    (layer("GlobalAvgPool").on(IMAGE), lambda x: x.mean((2, 3), keepdims=True)),
    (
        layer("RMSNorm", 4, 0, False, axis=1).on(IMAGE),
        lambda x: x / (x * x).mean(1)[:, None] ** 0.5,
    ),
    (layer("Upsample", 12, channels_last=True).on((2, 4, 3)), lambda x: x.repeat(3, 1)),
    (layer("Multiply").on(IMAGE, (3, 1, 7, 6)), np.multiply),
    (layer("Multiply", axis=1).on(IMAGE, (4,)), lambda x, y: x * y[:, None, None]),
    (layer("Add").on(IMAGE, (4, 1, 6), IMAGE), lambda x, y, z: x + y + z),
    (layer("Concat").on(IMAGE, (3, 2, 7, 6)), lambda *parts: np.concatenate(parts, 1)),
    (layer("Concat", -1).on((2, 3), (2, 1), (2, 4)), lambda *parts: np.concatenate(parts, -1)),
    (layer("Pool", "max", 1, 2).on(IMAGE), lambda x: x[..., ::2, ::2]),
]
EVERY_CASE = LIKE_PYTORCH + [case for case, _ in OUR_OWN]


def prepared(case, device, rng, dtype=FLOAT64):
    """The layer with a random state, and inputs for it."""
    model = case.build(nn).to(device, dtype)
    state = {
        key: rng.uniform(0.5, 2, value.shape) if "var" in key else gaussian(rng, value.shape)
        for key, value in model.state_dict().items()
        if "tracked" not in key
    }
    model.load_state_dict(state, strict=False)
    model = model.train() if case.training else model.eval(record=True)
    return model, [gaussian(rng, shape, dtype) for shape in case.shapes]


def test_every_layer_has_a_case():
    layers = {name for name in nn.__all__ if name[0].isupper()}
    tested = {case.name for case in EVERY_CASE if isinstance(case.name, str)}
    assert layers - tested == {"Layer", "Parameter", "Sequential"}


@pytest.mark.parametrize("case", EVERY_CASE, ids=str)
def test_gradients_match_finite_differences(case, device, rng):
    model, inputs = prepared(case, device, rng)
    dy = gaussian(rng, model(*(put(x, device) for x in inputs)).shape)
    dx = model.backward(put(dy, device))
    gradients = dict(enumerate(dx if len(inputs) > 1 else [dx]))
    gradients |= {name: parameter.grad for name, parameter in model.named_parameters()}
    point = dict(enumerate(inputs)) | model.state_dict()

    def objective(name, change):
        moved = point | {name: point[name] + change}
        model.load_state_dict({key: moved[key] for key in moved if isinstance(key, str)})
        return np.vdot(host(model(*(put(moved[i], device) for i in range(len(inputs))))), dy)

    for name, gradient in gradients.items():
        assert gradient.shape == point[name].shape
        change = 1e-6 * gaussian(rng, gradient.shape)
        slope = (objective(name, change) - objective(name, -change)) / 2
        assert np.vdot(host(gradient), change) == pytest.approx(slope, rel=1e-6, abs=1e-13), name


@pytest.mark.parametrize("case", LIKE_PYTORCH, ids=str)
def test_layer_matches_pytorch(case, device, rng):
    """Over two passes in different memory orders, so that gradients and statistics add up."""
    import torch

    ours, _ = prepared(case, device, rng)
    theirs = case.build(torch.nn).double().train(case.training)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    for order in np.asarray, in_last_order:
        x = gaussian(rng, case.shapes[0])
        leaf = torch.tensor(x, requires_grad=True)
        y = theirs(leaf)
        dy = gaussian(rng, tuple(y.shape))
        y.backward(torch.tensor(dy))
        assert_close(ours(put(order(x), device)), y.detach().numpy(), "y")
        assert_close(ours.backward(put(dy, device)), leaf.grad.numpy(), "dx")
    for name, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(name).grad.numpy(), name)
    for name, array in ours.state_dict().items():
        assert_close(array.astype(float), theirs.state_dict()[name].numpy(), name)


@pytest.mark.parametrize(("case", "function"), OUR_OWN, ids=[str(case) for case, _ in OUR_OWN])
def test_layer_matches_numpy(case, function, device, rng):
    model, inputs = prepared(case, device, rng)
    assert_close(model(*(put(x, device) for x in inputs)), function(*inputs))


def test_narrower_types_follow_float64(device, dtype, rng):
    for case in EVERY_CASE:
        model, inputs = prepared(case, device, rng, dtype)
        exact = case.build(nn).to(dtype=FLOAT64)
        exact = exact.train() if case.training else exact.eval(record=True)
        exact.load_state_dict(model.state_dict())
        y = model(*(put(x, device) for x in inputs))
        dy = gaussian(rng, y.shape, dtype)
        want = [exact(*(x.astype(FLOAT64) for x in inputs)), exact.backward(dy.astype(FLOAT64))]
        got = [y, model.backward(put(dy, device))]
        if len(inputs) > 1:
            got[1:], want[1:] = got[1], want[1]
        got += [parameter.grad for parameter in model.parameters()]
        want += [parameter.grad for parameter in exact.parameters()]
        for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert ours.dtype == dtype
            assert_close(ours, theirs, f"{case} result {index}", 3 * TOLERANCE[dtype])


def test_pytorch_tensors_pass_through_a_model(device, torch, rng):
    model = nn.Sequential(
        nn.Concat(),
        nn.Conv2d(4, 3, 3),
        nn.BatchNorm2d(3),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(60, 5),
    ).to(device)
    x, labels = gaussian(rng, (3, 2, 7, 6), np.float32), np.array([4, 0, 2])
    results = []
    for convert in lambda a: put(a, device), lambda a: torch.tensor(a, device=device):
        loss, dy = nn.cross_entropy(model(convert(x), convert(x)), convert(labels))
        results.append((loss, model.backward(dy)[1]))
    for own, tensor in zip(*results, strict=True):
        assert isinstance(tensor, torch.Tensor)
        assert_close(tensor, own)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_are_accurate_over_the_whole_range(device, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(limits.smallest_subnormal, limits.max / 2, 3000)
    sizes = np.concatenate([sizes, np.linspace(0, 80, 3000), [np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    wide = x.astype(np.longdouble)
    with np.errstate(over="ignore"):
        expected = {nn.Sigmoid: 1 / (1 + np.exp(-wide)), nn.Tanh: np.tanh(wide)}
    expected[nn.ReLU] = np.maximum(wide, 0)
    for kind, want in expected.items():
        got = host(kind()(put(x, device)))
        np.testing.assert_allclose(got, want, 4 * limits.eps, limits.tiny, err_msg=kind.__name__)


def test_batch_norm_survives_a_mean_far_from_zero(device, rng):
    x = (1000 + gaussian(rng, (16, 3, 32, 32))).astype(np.float32)
    model = nn.BatchNorm2d(3, momentum=1, device=device)
    model(put(x, device))
    assert_close(model.running_var, x.astype(FLOAT64).var((0, 2, 3), ddof=1))


def test_channels_last_layers_match_channels_first(device, rng):
    def network(**keywords):
        seed = np.random.default_rng(1)
        return nn.Sequential(
            nn.Conv2d(4, 5, 3, rng=seed, **keywords),
            nn.BatchNorm2d(5, **keywords),
            nn.ReLU(),
            nn.MaxPool2d(2, **keywords),
            nn.ConvTranspose2d(5, 2, 2, rng=seed, **keywords),
            nn.GlobalAvgPool(**keywords),
        ).to(device, FLOAT64)

    first, last = network(), network(channels_last=True)
    x, dy = gaussian(rng, IMAGE), gaussian(rng, (3, 2, 1, 1))
    for method, array in ("forward", x), ("backward", dy):
        want = np.moveaxis(host(getattr(first, method)(put(array, device))), 1, -1)
        assert_close(getattr(last, method)(put(np.moveaxis(array, 1, -1).copy(), device)), want)


def test_concat_keeps_the_memory_order(device, rng):
    x = in_last_order(gaussian(rng, IMAGE))
    y = nn.Concat()(put(x, device), put(x[:, :1], device))
    assert memory_order(y) == "last"
    assert_equal(y, np.concatenate([x, x[:, :1]], 1))


def test_an_empty_batch_changes_nothing(device):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten())
    model.append(nn.Linear(12, 4)).to(device)
    before = model.state_dict()
    x = put(np.zeros((0, 2, 4, 4), np.float32), device)
    loss, dy = nn.mse_loss(model(x), 0)
    assert np.isnan(float(loss))
    assert model.backward(dy).shape == x.shape
    assert not any(host(parameter.grad).any() for parameter in model.parameters())
    np.testing.assert_equal(model.state_dict(), before)


def test_symmetric_padding_repeats_the_edge(device):
    layer = nn.Conv1d(1, 1, 1, padding=2, bias=False, padding_mode="symmetric", device=device)
    layer.load_state_dict({"weight": [[[1]]]})
    y = layer(put([[[1, 2, 3]]], device, np.float32))
    assert_equal(y, [[[2, 1, 1, 2, 3, 3, 2]]])
    assert_equal(layer.backward(y), [[[2, 6, 6]]])


def test_output_size_picks_a_transposed_length(device):
    model = nn.ConvTranspose2d(2, 1, 3, stride=2, padding=1, output_padding=1, device=device)
    x = put(np.ones((1, 2, 4, 4), np.float32), device)
    for size, want in (None, (8, 8)), ((7, 8), (7, 8)), ((1, 1, 8, 7), (8, 7)):
        y = model(x, output_size=size)
        assert y.shape[2:] == want
        assert model.backward(y).shape == x.shape


@pytest.mark.parametrize(
    ("mode", "want"),
    [
        ("max", [2, 4]),
        ("avg", [1, 3]),
        ("avg-excl-pad", [1.5, 3]),
        ("cudnn-max-pool", [2, 4, 4]),
        ("cudnn-avg-pool", [1, 3, 2]),
        ("cudnn-avg-incl-pad-pool", [1, 3, 2]),
        ("cudnn-avg-excl-pad-pool", [1.5, 3, 4]),
    ],
)
def test_pool_modes(mode, want, device):
    x = put([[[1.0, 2, 3, 4]]], device)
    assert nn.Pool.type_check(mode)
    assert_equal(nn.Pool(mode, 3, stride=2, padding=1)(x), [[want]])
    assert_equal(nn.Pool(mode, 3, stride=2, padding=1, ceil_mode=False)(x), [[want[:2]]])


def test_initial_weights_are_seeded_and_spread_like_pytorchs():
    for kind, fan_in in (nn.Conv2d, 8 * 9), (nn.ConvTranspose2d, 32 * 9):
        model, twin = (kind(16, 64, 3, groups=2, rng=np.random.default_rng(3)) for _ in range(2))
        np.testing.assert_equal(model.state_dict(), twin.state_dict())
        for parameter in model.parameters():
            assert parameter.value.dtype == np.float32
            assert 0.9 < np.abs(parameter.value).max() * fan_in**0.5 <= 1


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.Conv2d(3, 4, 3, groups=2), ValueError, "Conv2d: groups is 2"),
        (lambda: nn.Conv2d(3, 0, 3), ValueError, "Conv2d: out_channels is 0"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), ValueError, "Conv2d: kernel_size is"),
        (lambda: nn.Conv1d(3, 4, 2.5), TypeError, "Conv1d: kernel_size is 2.5"),
        (lambda: nn.Conv1d(3, 4, 2, dtype=np.int32), TypeError, "Conv1d: dtype is int32"),
        (lambda: nn.Conv1d(3, 4, 2)(ones(1, 3, 5, dtype=float)), TypeError, "float64"),
        (lambda: nn.Linear(3, 4)(ones(2, 5)), ValueError, r"Linear: x has shape \(2, 5\)"),
        (lambda: nn.BatchNorm2d(3)(ones(2, 1, 4, 4)), ValueError, "3 channels"),
        (lambda: nn.BatchNorm1d(3)(ones(1, 3)), ValueError, "one value a channel"),
        (lambda: nn.BatchNorm1d(3)(ones(2, 3, dtype=float)), TypeError, "x is float64 on cpu"),
        (lambda: nn.GroupNorm(2, 5), ValueError, "GroupNorm: num_groups is 2"),
        (lambda: nn.GroupNorm(2, 4, affine=False)(ones(2, 6)), ValueError, "4 channels"),
        (lambda: nn.InstanceNorm1d(3)(ones(2, 3, 1)), ValueError, "one value a channel"),
        (lambda: nn.LayerNorm((3, 4))(ones(4)), ValueError, r"LayerNorm: x has shape \(4,\)"),
        (lambda: nn.RMSNorm(3, axis=1)(ones(2, 4, 3)), ValueError, "from axis 1 on"),
        (lambda: nn.GELU("tanh"), ValueError, "GELU: approximate is 'tanh'"),
        (lambda: nn.Upsample(), ValueError, "either size or scale_factor"),
        (lambda: nn.Upsample(2, mode="bicubic"), ValueError, "mode is 'bicubic'"),
        (lambda: nn.Upsample(5)(ones(1, 1, 2)), ValueError, "must be whole"),
        (lambda: nn.Upsample(scale_factor=1.5)(ones(1, 1, 2)), ValueError, "must be whole"),
        (lambda: nn.Upsample(4, mode="bilinear")(ones(1, 1, 2)), ValueError, "do not fit"),
        (lambda: nn.PixelShuffle(2)(ones(6, 2, 2)), ValueError, r"C \* 4"),
        (lambda: nn.Dropout(1.5), ValueError, "Dropout: p is 1.5"),
        (lambda: nn.ReLU()(ones(2, dtype=complex)), TypeError, "ReLU: the type of x is complex128"),
        (lambda: nn.Tanh()(ones(2, dtype=np.int32)), TypeError, "Tanh: the type of x is int32"),
        (lambda: nn.MaxPool2d(2)(ones(2, 4, 4)), ValueError, "MaxPool2d: x has shape"),
        (lambda: nn.Pool("mean", 2), ValueError, "mode is 'mean'"),
        (lambda: nn.Concat()(ones(2, 3, 4), ones(2, 3, 1)), ValueError, "only on axis 1"),
        (lambda: nn.Concat()(ones(2, 3), ones(2, 3, dtype=float)), TypeError, "Concat: input 1"),
        (lambda: nn.Concat(2)(ones(2, 3)), ValueError, "Concat: axis is 2"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, "layer 0 is"),
        (lambda: nn.Parameter([1, 2]), TypeError, "int64"),
        (lambda: nn.ReLU().to("gpu"), ValueError, "device is 'gpu'"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_moving_to_a_missing_gpu_changes_nothing():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    with pytest.raises((pyconv.CudaError, ValueError)):
        model.to("cuda:999")
    assert model(ones(2, 2)).shape == (2, 2)


def test_batch_norm_without_a_bias(device, rng):
    plain, layer = nn.BatchNorm1d(3, device=device), nn.BatchNorm1d(3, bias=False, device=device)
    assert [name for name, _ in layer.named_parameters()] == ["weight"]
    x, dy = (put(gaussian(rng, (5, 3), np.float32), device) for _ in range(2))
    assert_close(layer(x), plain(x))
    assert_close(layer.backward(dy), plain.backward(dy))
    assert_close(layer.weight.grad, plain.weight.grad)
