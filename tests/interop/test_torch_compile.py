"""The torch.compile back end against eager PyTorch.

Inductor's code generation is slow, so most tests stop short of it and interpret the graphs that it
would get.
"""

import copy
import tomllib
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import pyconv.torch
from pyconv._compile import blocks, compile_graph, fusion, launches, moments, operators
from support.compiled import IMAGE, SOUND, VOLUME, Net, chain, check, conv, has, step, unit

pytestmark = pytest.mark.usefixtures("_fresh_compiler")


def basic_block(x, a, norm_a, b, norm_b):
    y = norm_b(b(fn.relu(norm_a(a(x)), inplace=True)))
    y += x
    return y.relu_()


def projected_block(x, a, norm_a, b, norm_b):
    y = norm_a(a(x))
    y += norm_b(b(x))
    return torch.relu(y)


def convnext_block(x, a, norm, mix):
    return x + mix(norm(a(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)


def gated(x, a, gate, b):
    y = a(x)
    return b(y * gate(y.mean((2, 3), keepdim=True)).sigmoid())


def skip_connection(x, a, up, b):
    return b(torch.cat([up(a(x)), x], 1))


# Each has a model, its input's shape, and how often some operators must appear in a training step.
FUSED = {
    "batch-norm": (
        lambda: Net(basic_block, conv(), nn.BatchNorm2d(4), conv(), nn.BatchNorm2d(4)),
        IMAGE,
        {"block": 2, "tracked_norm": 2, "norm_backward": 2, "relu": 0, "add": 0, "_foreach_add": 1},
    ),
    "projection": (
        lambda: Net(projected_block, conv(), nn.BatchNorm2d(4), conv(k=1), nn.BatchNorm2d(4)),
        IMAGE,
        {"block": 2, "tracked_norm": 2, "relu": 0, "add": 0},
    ),
    "group-norm": (
        lambda: Net(lambda x, a, norm: fn.silu(norm(a(x)) + x), conv(), nn.GroupNorm(2, 4)),
        IMAGE,
        {"norm": 1, "sigmoid": 0, "add": 0},
    ),
    "instance-norm": (
        lambda: chain(nn.Conv3d(1, 4, 2), nn.InstanceNorm3d(4, affine=True), nn.LeakyReLU()),
        (2, 1, 3, 4, 5),
        {"block": 1, "norm": 1, "where": 0},
    ),
    "layer-norm": (
        lambda: Net(convnext_block, conv(groups=4), nn.LayerNorm(4), nn.Linear(4, 4)),
        IMAGE,
        {"block": 1, "norm": 1},
    ),
    "epilogue": (
        lambda: Net(
            lambda x, a, b: torch.tanh(b(fn.leaky_relu(a(x), 0.2)) + x),
            nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3, dilation=2, padding=2)),
            nn.Conv1d(4, 4, 3, padding="same"),
        ),
        SOUND,
        {"block": 2, "tanh": 0, "_weight_norm_interface_backward": 0},
    ),
    "activations": (
        lambda: chain(conv(), nn.ReLU6(), conv(), nn.GELU(), conv(), nn.Sigmoid(), nn.Hardswish()),
        IMAGE,
        {"block": 3, "sigmoid": 0, "erf": 2},
    ),
    "padding": (
        lambda: chain(
            nn.ZeroPad2d((1, 0, 2, 1)),
            conv(stride=2),
            conv(padding_mode="reflect"),
            nn.ConstantPad2d(1, -2.5),
            conv(padding=0),
            conv(padding_mode="circular"),
        ),
        IMAGE,
        {"block": 4, "constant_pad_nd": 0, "slice_scatter": 0},
    ),
    "upsampling": (
        lambda: chain(
            nn.Upsample(scale_factor=(1, 2, 3)),
            nn.ConstantPad3d((1, 0, 0, 2, 1, 0), 0),
            nn.Conv3d(4, 6, (2, 3, 2), groups=2),
            nn.ReLU(),
            nn.Upsample(scale_factor=2, mode="nearest-exact"),
        ),
        VOLUME,
        {"block": 1, "_unsafe_index": 0, "_unsafe_index_put": 0},
    ),
    "pooling": (
        lambda: chain(conv(), nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d(2, 1, 1)),
        IMAGE,
        {"max_pool": 1, "max_pool_backward": 1, "avg_pool": 1},
    ),
    "stem": (
        lambda: chain(conv(), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv()),
        IMAGE,
        {"tracked_norm": 1, "norm": 1},  # the pool's input is made again rather than kept
    ),
    "transposed": (
        lambda: Net(
            skip_connection, conv(stride=2), nn.ConvTranspose2d(4, 2, 3, 2, 1, 1, 2), conv(6)
        ),
        IMAGE,
        {"block": 3},
    ),
    "gate": (
        lambda: Net(gated, conv(), conv(k=1), conv()),
        IMAGE,
        {"block": 2, "addmm": 1, "mul": 6},  # the product is made again rather than kept
    ),
    "checkpoint": (
        lambda: Net(
            lambda x, a, b: b(checkpoint(a, x, use_reentrant=False)),
            nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.SiLU(), conv()),
            conv(),
        ),
        IMAGE,
        {"block": 5, "norm": 2},
    ),
}


@pytest.mark.parametrize("case", FUSED)
def test_fused_blocks_train_as_eager_ones_do(case, calls, device):
    build, shape, expected = FUSED[case]
    check(build(), torch.randn(shape, device=device), fullgraph=True)
    assert has(calls, expected | {"convolution": 0, "convolution_backward": 0}), calls


@pytest.mark.parametrize("case", ["batch-norm", "stem", "gate"])
def test_a_channels_last_model_is_fused_as_far(case, calls, device):
    build, shape, expected = FUSED[case]
    last = {"memory_format": torch.channels_last}
    check(build().to(**last), torch.randn(shape, device=device).to(**last), fullgraph=True)
    assert has(calls, expected), calls


def test_inference_folds_batch_norm_and_any_activation_into_the_convolution(calls, device):
    up = nn.ConvTranspose2d(4, 6, 2, 2, groups=2)
    model = chain(FUSED["batch-norm"][0](), up, nn.BatchNorm2d(6, affine=False), nn.SiLU()).eval()
    check(model, torch.randn(IMAGE, device=device), records=False)
    assert has(calls, {"block": 3, "relu": 0, "sigmoid": 0, "exp": 0}), calls


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize(
    ("case", "count"), [("batch-norm", 2), ("stem", 1), ("checkpoint", 2), ("layer-norm", 0)]
)
def test_a_norm_takes_its_statistics_from_the_convolution(case, count, calls, device):
    build, shape, _ = FUSED[case]
    check(build(), torch.randn(shape, device=device), fullgraph=True)
    assert calls["block_with_moments"] == count


def test_the_cast_of_weights_also_reorders_them(calls, monkeypatch, device):
    monkeypatch.setattr(blocks, "_is_better_last", lambda w, *_: w.shape[0] == 4)
    are_last, run = [], operators._forward

    def spy(wanted, y, x, residual, w, *others):
        are_last.append(w.stride(1) == 1)
        return run(wanted, y, x, residual, w, *others)

    monkeypatch.setattr(operators, "_forward", spy)
    model = chain(conv(), nn.ConvTranspose2d(4, 6, 2), conv(6, 6)).to(device)
    compiled, x = torch.compile(model, backend=compile_graph), torch.randn(IMAGE, device=device)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            actual, expected = step(compiled, x)[:2], step(model, x)[:2]
        for a, b in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert a.shape == IMAGE or a.stride() == b.stride()
            assert (a - b).norm() <= 0.02 * b.norm()
        model.layers[0][0].weight.data.neg_()  # which PyTorch's version counter does not see
    assert are_last == [True, True, False] * 2
    assert calls["cast"] == 2
    assert calls["clone"] <= 3  # x, y and dy


def test_moments_do_not_raise_the_peak_of_memory(calls, monkeypatch):
    monkeypatch.setattr(moments, "_pays", lambda _: True)
    norm = partial(nn.GroupNorm, 2)
    check(chain(unit(norm=norm), unit(4, 16, norm), conv(16)), torch.randn(IMAGE), records=False)
    assert has(calls, {"block_with_moments": 1, "block": 2}), calls


def test_a_cpu_reads_mirrored_padding_in_place(calls):
    check(chain(conv(padding_mode="reflect"), conv(padding_mode="replicate")), torch.randn(IMAGE))
    assert has(calls, {"block": 2, "_unsafe_index": 0}), calls


@pytest.fixture
def _as_on_amd(monkeypatch):
    """Linear layers of any size run as convolutions, on any CPU."""
    monkeypatch.setattr(fusion, "_outruns_blas", lambda: True)
    monkeypatch.setattr(fusion, "_LEAST_ROWS", 1)
    monkeypatch.setattr(fusion, "_LEAST_PRODUCTS", 1)


def attention(x, qkv, out):
    q, k, v = qkv(x).view(*x.shape[:2], 3, 2, -1).permute(2, 0, 3, 1, 4)
    y = fn.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    return x + out(y)


def mlp():
    return nn.Sequential(nn.Linear(4, 7), nn.GELU(), nn.Linear(7, 4, bias=False))


LINEAR = {
    "convnext": (lambda: Net(convnext_block, conv(groups=4), nn.LayerNorm(4), mlp()), IMAGE, 3),
    "attention": (lambda: Net(attention, nn.Linear(4, 12), nn.Linear(4, 4)), (2, 5, 4), 2),
    "strided": (lambda: Net(lambda x, a: a(x.transpose(1, 2)[:, ::2]).mT, mlp()), SOUND, 2),
    "vector": (lambda: chain(nn.Linear(4, 1), nn.ReLU(), nn.Linear(1, 3)), (4,), 2),
    "transposed weights": (
        lambda: Net(lambda x, a: fn.linear(a(x), a.weight.T), nn.Linear(4, 6)),
        (5, 4),
        2,
    ),
    "broadcast bias": (
        lambda: Net(lambda x, a: fn.linear(x, a.weight, a.bias[:1]), nn.Linear(4, 6)),
        (5, 4),
        0,
    ),
}


@pytest.mark.usefixtures("_as_on_amd")
@pytest.mark.parametrize("records", [True, False])
@pytest.mark.parametrize("case", LINEAR)
def test_a_cpu_runs_linear_layers_as_convolutions(case, records, calls):
    build, shape, count = LINEAR[case]
    check(build(), torch.randn(shape), records=records, fullgraph=True)
    assert calls["block"] == count, calls


@pytest.mark.usefixtures("_as_on_amd")
def test_linear_layers_take_other_sizes_without_compiling_again(calls):
    model = LINEAR["attention"][0]().double()
    compiled = torch.compile(model, backend=compile_graph, dynamic=True)
    for shape in (3, 5, 4), (6, 9, 4):
        x = torch.randn(shape, dtype=torch.float64)
        assert_close(step(compiled, x), step(model, x))
    assert calls["block"] == 2


@pytest.mark.parametrize("slope", [0.0, 0.2])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_cpu_keeps_no_mask_for_a_leaky_relu_before_a_convolution(slope, inplace, calls):
    model = Net(lambda x, a: x + a(fn.leaky_relu(x, slope, inplace)), conv())
    check(model, torch.randn(IMAGE), fullgraph=True)
    assert inplace or calls["gt"] == 2, calls  # one in each pass


def test_a_frozen_norm_cancels_a_large_mean(device):
    model = nn.Sequential(nn.Conv1d(8, 8, 1, groups=8, bias=False), nn.BatchNorm1d(8, eps=1e-9))
    model[0].weight.data.fill_(1)
    model[1].running_mean.fill_(64)
    model[1].running_var.uniform_(0.5, 2)
    compiled = torch.compile(model.to(device).bfloat16().eval(), backend=compile_graph)
    with torch.no_grad():
        assert not compiled(torch.full((2, 8, 4), 64.0, device=device).bfloat16()).any()


@pytest.mark.parametrize("is_autocast", [False, True], ids=["weights", "autocast"])
def test_nothing_is_folded_into_weights_that_float16_cannot_hold(is_autocast, calls, device):
    """The norm's scale, and the sum of the taps that read one pixel, would each overflow."""
    model = chain(
        nn.Upsample(scale_factor=2),
        conv(bias=False),
        conv(k=1, bias=False),
        nn.BatchNorm2d(4, eps=1e-10),
    ).eval()
    _, summed, scaled, norm = model.layers[0]
    summed.weight.data.fill_(2e4), scaled.weight.data.fill_(1e-4), norm.running_var.zero_()
    norm.weight.data.fill_(1), norm.running_mean.zero_()
    x = torch.rand(IMAGE, device=device) * 1e-3 + 1e-4
    exact = copy.deepcopy(model).to(device, torch.float64)(x.double())
    if not is_autocast:
        summed.half(), scaled.half()
    compiled = torch.compile(model.to(device), backend=compile_graph)
    with torch.no_grad(), torch.autocast(device, torch.float16, enabled=is_autocast):
        y = compiled(x if is_autocast else x.half())
    assert_close(y.double(), exact.detach(), rtol=4e-3, atol=0)
    assert has(calls, {"block": 2}), calls


def test_frozen_layers_pass_gradients_on(calls, device):
    model = FUSED["batch-norm"][0]().eval()
    model.layers[0].requires_grad_(False)
    check(model, torch.randn(IMAGE, device=device))
    assert has(calls, {"block": 2, "block_backward": 2, "tracked_norm": 0}), calls


@pytest.mark.parametrize("shape", [SOUND, VOLUME], ids=["1d", "3d"])
def test_images_change_order_only_on_the_way_in_and_out(shape, calls, device):
    layer = partial(getattr(nn, f"Conv{len(shape) - 2}d"), 4, 4, 3, padding=1)
    model = chain(
        layer(), nn.Mish(), layer(), nn.GroupNorm(2, 4), nn.ELU(), layer(), nn.SiLU(), layer()
    )
    check(model, torch.randn(shape, device=device))
    assert calls["clone"] == 3  # x, y and dy


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -dy


def changes_modes_on_the_way(x, a, b):
    y = a(x)
    with torch.no_grad():
        gate = y.relu()
    z = b(x)
    with torch.no_grad():
        z = z.relu()
    return ReversedGradient.apply(y) * gate + z


def reads_strides(x, a, b):
    y = a(x)
    tokens = b(y).flatten(2).transpose(1, 2).unsqueeze(1)
    attended = fn.scaled_dot_product_attention(tokens, tokens, tokens)
    return y[1:].as_strided((3, 5), (7, 2)).sin(), attended.sum(1), y.cumsum(1), y[:, 1:3]


def changes_a_shape_in_place(x, a, b):
    y = a(x)
    return b(y.transpose_(2, 3)).unsqueeze_(0)


def only_looks_like_a_block(x, a, b):
    y = torch.add(a(x), x, alpha=2) + (b(x) + x[:1])
    y = a(fn.pad(y, (-1, 2, 1, 0))) + b(fn.pad(y, (1, 0, 1, 0), mode="reflect"))
    y = b(fn.interpolate(y, scale_factor=2.5))
    return fn.gelu(a(y), approximate="tanh"), fn.hardtanh(b(y)), a(y[0])


def has_one_channel_or_pixel(x, a, b):
    y = fn.conv2d(x, a.weight[:1].contiguous(memory_format=torch.channels_last))
    z = b(a(x).amax((2, 3), keepdim=True))
    return (
        torch.cat([y, -y], 1),
        z,
        fn.conv_transpose2d(z, a.weight) + b(z),
        fn.conv2d(y, b.weight[:, :1]),
    )


def is_inside_a_transform(x, a, b):
    return torch.func.vmap(lambda scale: b(a(x).relu()) * scale)(x[0, 0, 0])


def shares_a_norm(x, a, b):
    return b(a(x)).relu() + b(x) + b.running_mean.view(4, 1, 1)


def calls_pyconv_itself(x, a, b):
    return b(pyconv.torch.conv(a(x), a.weight, padding="same", padding_mode="symmetric"))


@pytest.mark.parametrize(
    "function",
    [
        changes_modes_on_the_way,
        reads_strides,
        changes_a_shape_in_place,
        only_looks_like_a_block,
        has_one_channel_or_pixel,
        is_inside_a_transform,
        shares_a_norm,
        calls_pyconv_itself,
    ],
    ids=lambda function: function.__name__,
)
def test_the_rest_of_a_model_means_what_it_did(function, calls, device):
    model = Net(function, conv(), nn.BatchNorm2d(4) if function is shares_a_norm else conv())
    check(model, torch.randn(IMAGE, device=device), fullgraph=True)


def test_a_layer_norm_over_several_axes_of_symbolic_size(calls, device):
    model = Net(lambda x, a: fn.layer_norm(a(x), x.shape[1:]), conv())
    check(model, torch.randn(IMAGE, device=device), dynamic=True)


def test_pools_have_the_types_that_autocast_gives_them(calls, device):
    model = Net(lambda x, a: [pool(a(x), 2) for pool in (fn.max_pool3d, fn.avg_pool3d)])
    model.layers.append(nn.Conv3d(4, 4, 1))
    model, x = model.to(device), torch.randn(VOLUME, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = torch.compile(model, backend=compile_graph)(x), model(x)
    assert_close(actual, expected, rtol=0.02, atol=0.02)


def test_a_channels_last_model_gives_channels_last_results(calls, device):
    model = FUSED["batch-norm"][0]().to(memory_format=torch.channels_last)
    check(model, torch.randn(IMAGE, device=device).to(memory_format=torch.channels_last))


def small_network():
    block = Net(basic_block, conv(8, 8), nn.BatchNorm2d(8), conv(8, 8), nn.BatchNorm2d(8))
    return chain(
        *(conv(4, 8, stride=2), block, nn.GroupNorm(2, 8), nn.SiLU()),
        *(nn.Upsample(scale_factor=2), conv(8, 8), nn.ReLU(), nn.MaxPool2d(2)),
    )


def test_other_sizes_do_not_compile_again(calls, device):
    model = small_network().to(device, torch.float64)
    compiled = torch.compile(copy.deepcopy(model), backend=compile_graph, dynamic=True)
    for i, shape in enumerate([(3, 4, 10, 14), (2, 4, 9, 7), (5, 4, 6, 11)]):
        x = torch.randn(shape, device=device, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(step(compiled, x), step(model, x))
    assert has(calls, {"block": 4, "tracked_norm": 2, "norm": 1, "convolution": 0}), calls


@pytest.mark.parametrize("is_trained", [True, False], ids=["training", "inference"])
def test_autocast_is_as_accurate_as_eager_and_repeats_its_bits(is_trained, calls, device):
    def error(model):
        with torch.autocast(device, torch.bfloat16):
            (y,), gradients, _, _ = step(model, x, records=is_trained)
        assert y.dtype == torch.bfloat16
        return (y - exact).norm() / exact.norm(), gradients

    model, x = (
        small_network().to(device).train(is_trained),
        torch.randn(4, 4, 24, 24, device=device),
    )
    exact = copy.deepcopy(model).double()(x.double())
    compiled = torch.compile(copy.deepcopy(model), backend=compile_graph)
    assert error(compiled)[0] <= error(model)[0]
    assert_close(error(compiled), error(compiled), rtol=0, atol=0)
    assert has(calls, {"norm": 1, "cast": 1 + is_trained}), calls


def test_later_weights_are_not_cast_until_a_huge_image_has_passed(calls, monkeypatch):
    monkeypatch.setattr(launches, "_HUGE_IMAGE", 2 * 16 * 6 * 6)
    model = chain(conv(), conv(4, 16), conv(16, 4), conv(), conv())
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        torch.compile(model, backend=compile_graph)(torch.randn(IMAGE))
    assert has(calls, {"block": 5, "cast": 3}), calls


@pytest.mark.parametrize(
    ("function", "norms"),
    [
        (lambda x, a, norm, b: b(fn.silu(norm(a(x).float()).to(torch.bfloat16))), 1),
        (lambda x, a, norm, b: b(fn.dropout(fn.silu(norm(a(x).float())), 0.0)), 1),
        (lambda x, a, norm, b: b(y := norm(a(x).float())) + y, 0),
    ],
    ids=["cast-back", "into-a-layer", "kept-wide"],
)
def test_a_float32_norm_gives_16_bits_only_if_they_are_all_that_is_used(
    function, norms, calls, device
):
    model = Net(function, conv(), nn.GroupNorm(2, 4), conv()).to(device)
    x = torch.randn(IMAGE, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = torch.compile(model, backend=compile_graph)(x), model(x)
    assert_close(actual, expected, rtol=0.02, atol=0.02)
    assert calls["norm"] == norms


def test_cuda_graphs_replay_a_training_step(device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    model, x = small_network().to(device), torch.randn(4, 4, 24, 24, device=device)
    plain, graphed = (
        torch.compile(copy.deepcopy(model), backend=compile_graph, mode=mode)
        for mode in (None, "reduce-overhead")
    )
    for i in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device, torch.bfloat16):
            assert_close(step(graphed, x + i), step(plain, x + i), rtol=0, atol=0)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return (2 * x).view(-1).view(x.shape)  # which needs the strides of eager PyTorch


doubled.register_fake(lambda x: torch.empty_like(x))


def test_a_custom_operator_can_follow_many_residuals(device):
    """The compiler must not walk each of the 2**40 paths that lead to it."""

    def function(x, a):
        for _ in range(40):
            x = a(x) + x
        return doubled(x)

    layer = nn.Conv1d(3, 3, 1, bias=False)
    layer.weight.data *= 0.01
    check(Net(function, layer), torch.randn(2, 3, 3, device=device), records=False)


def test_through_inductor(device):
    model = chain(FUSED["batch-norm"][0](), nn.Mish(), conv(stride=2), nn.Flatten())
    check(model, torch.randn(IMAGE, device=device), fullgraph=True)


def test_the_entry_point_names_the_back_end():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["torch_dynamo_backends"]["pyconv"]
    assert EntryPoint("pyconv", target, "torch_dynamo_backends").load() is compile_graph
