"""Under `accelerate`, each operator has PyTorch's values, strides and errors."""

import copy
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from pyconv.torch import Report, accelerate, restore
from support.accelerated import accelerated, assert_unchanged, outcome, places, step

pytestmark = [
    pytest.mark.usefixtures("plain_pytorch"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
aten = torch.ops.aten


def draw_tensor(draw, shape, device, dtype):
    """Small whole numbers, so that maxima tie and sums are exact, in one of several layouts."""
    x = torch.randint(-2, 3, shape).to(device, dtype)
    layout = draw.choice(["first", "first", "last", "last", "sliced", "reversed", "expanded"])
    if layout in ("last", "sliced") and x.dim() > 2:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "sliced":
        return torch.cat([x, x], -1)[..., ::2]
    if layout == "reversed":
        return x.transpose(0, -1).contiguous().transpose(0, -1)
    return x[:1].expand(shape) if layout == "expanded" else x


def draw_convolution(draw, device, dtype):
    axes, groups, transposed = draw.randint(1, 3), draw.choice([1, 1, 2, 4]), draw.random() < 0.3

    def each(*choices):
        return [draw.choice(choices) for _ in range(axes)]

    a, b = draw.choice([1, 2, 3]), draw.choice([1, 2, 3])
    x = draw_tensor(draw, [draw.choice([1, 2, 3]), a * groups, *each(1, 4, 5, 7, 9)], device, dtype)
    channels = [a * groups, b] if transposed else [b * groups, a]
    w = draw_tensor(draw, [*channels, *each(1, 1, 2, 3, 4)], device, dtype)
    bias = draw_tensor(draw, [b * groups], device, dtype) if draw.random() < 0.5 else None
    extra = each(0, 0, 0, 1) if transposed else [0]
    settings = each(1, 2, 3), each(0, 1, 2), each(1, 1, 1, 2), transposed, extra, groups
    wanted = draw.choice([[True, True, True], [True, False, False], [False, True, False]])

    def backward(dy, x, w, _, __):
        gradients = aten.convolution_backward(dy, x, w, [b * groups], *settings, wanted)
        return [gradient for gradient, keep in zip(gradients, wanted, strict=True) if keep]

    return [x, w, bias], lambda *tensors: aten.convolution(*tensors, *settings), backward


def draw_pooling(draw, device, dtype):
    axes, is_max, ceil_mode = draw.randint(2, 3), draw.random() < 0.5, draw.random() < 0.5

    def each(*choices):
        return [draw.choice(choices) for _ in range(draw.choice([1, axes, axes]))]

    batch = draw.choice([[], [1], [2], [3]])
    shape = [*batch, draw.choice([1, 2, 5]), *(draw.choice([1, 4, 5, 8, 9]) for _ in range(axes))]
    settings = [each(1, 2, 3, 3, 4), draw.choice([[], each(1, 2, 3)]), each(0, 0, 0, 1)]
    if is_max:
        name, settings = f"max_pool{axes}d_with_indices", [*settings, each(1, 1, 2), ceil_mode]
    else:
        divisor = draw.choice([None, None, None, 3, -2, 0])
        name, settings = f"avg_pool{axes}d", [*settings, ceil_mode, draw.random() < 0.5, divisor]
    return (
        [draw_tensor(draw, shape, device, dtype)],
        lambda x: getattr(aten, name)(x, *settings),
        lambda dy, x, y: getattr(aten, f"{name}_backward")(dy, x, *settings, *y[1:]),
    )


def draw_upsampling(draw, device, dtype):
    axes = draw.randint(2, 3)
    name = draw.choice(["upsample_nearest", "_upsample_nearest_exact"]) + f"{axes}d"
    lengths = [draw.choice([1, 4, 5, 9]) for _ in range(axes)]
    factors = [draw.choice([1, 1, 2, 2, 2, 2, 2, 2, 4, 4, 3, 2.1, 0.5]) for _ in lengths]
    size = [int(n * factor) for n, factor in zip(lengths, factors, strict=True)]
    shape = [draw.choice([0, 1, 1, 2, 3]), draw.choice([1, 2, 5, 8]), *lengths]
    scales = draw.choice([[], factors])
    return (
        [draw_tensor(draw, shape, device, dtype)],
        lambda x: getattr(aten, name)(x, size, *scales),
        lambda dy, x, _: getattr(aten, f"{name}_backward")(dy, size, x.shape, *scales),
    )


def layouts(tensors):
    """The stride of an axis of length 1 means nothing, and differs among PyTorch's libraries."""
    return [
        (
            t.dtype,
            t.device,
            [(n, s if n > 1 else 0) for n, s in zip(t.shape, t.stride(), strict=True)],
        )
        for t in tensors
    ]


def plain(x):
    return x.to("cpu", torch.float64 if x.is_floating_point() else None).contiguous()


def check_operator(function, *arguments):
    """Layouts and errors are PyTorch's on this device, and values are its float64 ones on a CPU."""

    theirs = outcome(function, *arguments)
    with accelerated() as report:
        ours = outcome(function, *arguments)
    if isinstance(theirs, tuple):
        assert ours == theirs, str(report)
        return None, False
    if layouts(ours) != layouts(theirs):
        # With an image of one pixel, cuDNN can depart from the strides that compilers are promised.
        assert ours[0].is_cuda, str(report)
        with FakeTensorMode() as mode:
            fakes = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
            assert layouts(ours) == layouts(outcome(function, *fakes)), str(report)
    is_ours = places(report) == {"pyconv"}
    if is_ours:
        theirs = outcome(function, *tree_map_only(torch.Tensor, plain, arguments))
    for got, want in zip(ours, theirs, strict=True):
        assert_close(got, want.to(got), equal_nan=True, msg=lambda text: f"{text}\n{report}")
    return ours, is_ours


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("draw_case", [draw_convolution, draw_pooling, draw_upsampling])
def test_random_calls_have_pytorchs_values_strides_and_errors(device, draw_case, dtype):
    draw, taken = random.Random(str(dtype)), 0
    for _ in range(150):
        tensors, forward, backward = draw_case(draw, device, dtype)
        y, is_ours = check_operator(forward, *tensors)
        if is_ours:
            dy = draw_tensor(draw, y[0].shape, device, dtype)
            taken += check_operator(backward, dy, *tensors, y)[1]
    assert taken > 30


def draw_norm(draw, device, dtype):
    """A function, its operands, and running statistics for it to use."""
    kind = draw.choice(["batch", "batch", "group", "instance", "layer"])
    size = [draw.choice([1, 3, 4, 9]) for _ in range(draw.randint(kind == "instance", 3))]
    shape = [draw.choice([1, 2, 5]), draw.choice([1, 4, 6, 12]), *size]
    x = draw_tensor(draw, shape, device, dtype)
    own = shape[-draw.randint(1, len(shape)) :] if kind == "layer" else shape[1:2]
    beside = draw.choice([dtype, torch.promote_types(dtype, torch.float32)])
    weight, bias, *running = (torch.rand(own).add(0.5).to(device, beside) for _ in range(4))
    parameters = draw.choice([(weight, bias), (weight, bias), (weight, None), (None, None)])
    running = running if kind in ("batch", "instance") and draw.random() < 0.7 else [None, None]
    training, groups = running[0] is None or draw.random() < 0.6, draw.choice([1, 2, shape[1]])

    def norm(x, weight, bias, *running):
        if kind in ("group", "layer"):
            first = groups if kind == "group" else own
            return getattr(functional, f"{kind}_norm")(x, first, weight, bias, 0.1)
        return getattr(functional, f"{kind}_norm")(x, *running, weight, bias, training, 0.3, 0.1)

    return norm, [x, *parameters], running, draw_tensor(draw, shape, device, dtype)


class Statistics(TorchDispatchMode):
    """Keeps the mean and rstd that a norm saves for its gradient."""

    def __torch_dispatch__(self, operator, types, arguments, keywords=None):
        results = operator(*arguments, **keywords or {})
        if operator.__name__.endswith("_norm.default"):
            self.saved = results[1:3]
        return results


def norm_step(norm, operands, running, dy):
    operands = tree_map_only(torch.Tensor, lambda t: t.detach().requires_grad_(), operands)
    running = tree_map_only(torch.Tensor, torch.clone, running)
    with Statistics() as statistics:
        y = norm(*operands, *running)
    gradients = torch.autograd.grad(y, [t for t in operands if t is not None], dy)
    return [y.detach(), *gradients, *(t for t in running if t is not None), *statistics.saved]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.half], ids=str
)
def test_random_norms_have_pytorchs_values_types_strides_and_errors(device, dtype):
    draw, taken = random.Random(str(dtype)), Counter()
    for _ in range(150):
        norm, *tensors = draw_norm(draw, device, dtype)
        theirs = outcome(norm_step, norm, *tensors)
        with accelerated() as report:
            ours = outcome(norm_step, norm, *tensors)
        if isinstance(theirs, tuple) and isinstance(ours, tuple):
            assert ours == theirs, str(report)
        if isinstance(theirs, tuple):
            # Some versions fail in the gradient of a norm that has only a weight, or mixed types.
            assert isinstance(ours, tuple) or len(report.calls) == 2, str(report)
            continue
        assert layouts(ours) == layouts(theirs), str(report)
        if places(report) != {"pyconv"}:
            continue
        taken.update(call.operation for call in report.calls)
        exact = norm_step(norm, *tree_map_only(torch.Tensor, plain, tensors))
        for got, want in zip(ours, exact, strict=True):
            if want.numel():  # The CPU saves no frozen statistics.
                terms = ours[0].numel() / got.numel()  # in a sum, whose error grows as the root
                limit = 8 * torch.finfo(dtype).eps * max(want.abs().max(), 4 * terms**0.5)
                assert (plain(got) - want).abs().max() <= limit, str(report)
    assert len(taken) == 6
    assert min(taken.values()) > 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.half], ids=str)
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("switches", [(accelerate, restore), (restore, accelerate)])
def test_either_side_takes_the_gradient_of_the_others_norm(device, switches, memory_format, dtype):
    x, dy = (
        torch.randn(8, 16, 12, 12).to(device, dtype, memory_format=memory_format) for _ in "xy"
    )
    x.requires_grad_()
    frozen = nn.BatchNorm2d(16).eval()
    for norm in (
        nn.BatchNorm2d(16),
        frozen,
        nn.GroupNorm(4, 16).to(dtype),
        nn.LayerNorm(12).to(dtype),
    ):
        [want] = torch.autograd.grad(norm.to(device)(x), x, dy)
        with Report() as report:
            switches[0]()
            y = norm(x)
            switches[1]()
            [got] = torch.autograd.grad(y, x, dy)
            restore()
        assert_close(got, want, rtol=0, atol=32 * torch.finfo(dtype).eps)
        assert [call.ran_on for call in report.calls] == ["pyconv"]


def test_running_statistics_in_a_decomposed_graph_and_in_a_lazy_clone(device):
    def program():
        model = nn.Sequential(nn.BatchNorm1d(3), nn.InstanceNorm1d(3)).to(device)
        x = 5 + torch.randn(4, 3, 7, device=device)
        before = model[0].running_mean._lazy_clone()
        y = model(x).detach()
        graph = torch.export.export(model, (x,)).run_decompositions({}).module()
        return y, graph(2 * x), before, model.state_dict(), graph.state_dict()

    assert_unchanged(program)


def test_wrong_calls_raise_pytorchs_errors(device):
    x, w = torch.ones(1, 2, 4, 4, device=device), torch.ones(3, 2, 3, 3, device=device)
    calls = [
        lambda: functional.conv2d(x, w.double()),
        lambda: functional.conv2d(x, w, w[:, 0, 0, 0].half()),
        lambda: functional.conv2d(x, w, w[0, :, 0, 0]),
        lambda: functional.conv2d(x, w[:, :1]),
        lambda: functional.conv2d(x, w, padding=-1),
        lambda: functional.conv2d(x, w, stride=0),
        lambda: functional.conv2d(x, w, stride=(1,) * 7),
        lambda: functional.conv2d(x, w, groups=0),
        lambda: functional.conv2d(x[..., :0], w),
        lambda: functional.conv2d(x.bool(), w.bool()),
        lambda: functional.conv_transpose2d(x, w.transpose(0, 1), output_padding=1),
        lambda: functional.max_pool2d(x, 2, padding=2),
        lambda: functional.max_pool2d(x[0, 0], 2),
        lambda: functional.avg_pool2d(x, 5),
        lambda: functional.avg_pool2d(x.cfloat(), 2),
        lambda: aten.avg_pool2d_backward(x, x, [2], [2], [0], False, True, None),
        lambda: functional.batch_norm(x, None, None, w[:2, 0, 0, 0].double(), training=True),
        lambda: functional.batch_norm(x, w[0, :, 0, 0], None, training=True),
        lambda: functional.batch_norm(x.long(), None, None, training=True),
        lambda: aten.native_group_norm(x, None, None, 1, 2, 16, 3, 1e-5),
        lambda: aten.native_group_norm(x, w[0, 0, 0], None, 1, 2, 16, 1, 1e-5),
        lambda: functional.layer_norm(x, [3]),
        lambda: functional.layer_norm(x, []),
        lambda: functional.layer_norm(x, [4], x[0, 0, 0, 0]),
        lambda: functional.layer_norm(x, [4], x[0, 0, :1]),
    ]
    if device == "cuda":
        calls += [
            lambda: functional.conv2d(x, w.cpu()),
            lambda: functional.conv2d(x.cpu(), w),
            lambda: functional.group_norm(x.cpu(), 1, w[0, :, 0, 0]),
            lambda: functional.layer_norm(x, [4], x[0, 0, 0].cpu()),
        ]
    for call in calls:
        assert check_operator(call) == (None, False)


@pytest.mark.skipif(not hasattr(torch.Tensor, "refine_names"), reason="needs named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
def test_max_pooling_keeps_the_names_of_axes():
    with accelerated():
        y = functional.max_pool2d(torch.ones(1, 2, 4, 4).refine_names(*"NCHW"), 2)
    assert y.names == tuple("NCHW")


def test_maxima_of_nan_and_infinity(device):
    x = torch.randn(2, 3, 8, 8, device=device)
    x[0, :, ::2, 1::4], x[1, 0], x[1, 1, 2:5] = torch.nan, -torch.inf, torch.inf
    assert_unchanged(lambda: functional.max_pool2d(x, 2, return_indices=True), equal_nan=True)


MODULES = [
    (nn.Conv1d(2, 4, 4, padding="same", padding_mode="circular"), (7,)),
    (nn.Conv2d(2, 4, (3, 2), 2, (2, 1), groups=2, bias=False, padding_mode="reflect"), (7, 6)),
    (nn.Conv3d(2, 3, 3, padding="same", dilation=(1, 2, 1)), (3, 4, 5)),
    (nn.ConvTranspose1d(2, 3, 3, stride=3, padding=1, output_padding=2), (4,)),
    (nn.ConvTranspose2d(2, 4, 3, stride=2, groups=2, dilation=2), (3, 4)),
    (nn.ConvTranspose3d(2, 3, 2, stride=2), (2, 3, 2)),
    (nn.MaxPool1d(3, 2, 1, dilation=2), (9,)),
    (nn.MaxPool2d((3, 2), ceil_mode=True), (7, 5)),
    (nn.MaxPool3d(2), (4, 5, 4)),
    (nn.AvgPool1d(3, 2, 1, count_include_pad=False), (8,)),
    (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (6, 8)),
    (nn.AvgPool3d(2, divisor_override=3), (4, 4, 5)),
]


@pytest.mark.parametrize(("batch", "where"), [((3,), "pyconv"), ((), "pyconv"), ((0,), "PyTorch")])
def test_each_module_batched_unbatched_and_empty(device, batch, where):
    for module, size in MODULES:
        module = copy.deepcopy(module).to(device, torch.float64)
        x = torch.randn(*batch, 2, *size, dtype=torch.float64, device=device)
        report = assert_unchanged(lambda module=module, x=x: step(module, x), [where])
        assert len(report.calls) == 2
