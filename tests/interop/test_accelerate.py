"""`accelerate`: whatever works in plain PyTorch gives the same answer, and runs on pyconv."""

import copy
import io
import pickle
import random
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import func, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from pyconv.torch import Call, Report, accelerate, restore
from support import run_python
from support.cards import architecture

pytestmark = [
    pytest.mark.usefixtures("torch"),  # which skips if PyTorch has no GPU
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:ONNX export mode"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _plain_pytorch(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    restore()


@contextmanager
def accelerated():
    accelerate()
    try:
        with Report() as report:
            yield report
    finally:
        restore()


def places(report):
    return {call.ran_on for call in report.calls}


def assert_unchanged(program, ran_on=("pyconv",), **tolerances):
    torch.manual_seed(0)
    want = program()
    torch.manual_seed(0)
    with accelerated() as report:
        got = program()
    assert_close(got, want, **tolerances)
    assert places(report) == set(ran_on), str(report)
    return report


def network(device, dtype=torch.float64, with_norms=False):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.Tanh(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 3, 2, stride=2),
        nn.AvgPool2d(2),
    )
    if with_norms:
        model.append(nn.BatchNorm2d(3, track_running_stats=False)).append(nn.Tanh())
        model.append(nn.GroupNorm(1, 3)).append(nn.InstanceNorm2d(3, affine=True))
        model.append(nn.LayerNorm((3, 2)))
        for parameter in model[5:].parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
    return model.to(device, dtype), torch.randn(2, 2, 6, 4, device=device, dtype=dtype)


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return y.detach(), torch.autograd.grad(y.sin().abs().sum(), [x, *parameters])


# ---- Operators: values, strides and errors ----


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


def outcome(function, *arguments):
    try:
        return tree_leaves(function(*arguments))
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error).splitlines()[0]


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


# ---- Programs, each given a model and its input ----

PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


@program
def patched_conv_forward(model, x):
    def wrapped(x, w, bias):
        return functional.conv2d(functional.pad(x, (1, 1, 0, 0), "circular"), w, bias, 1, (1, 0))

    model[0]._conv_forward = wrapped
    return step(model, x)


@program
def subclassed_weight_normed_and_functional(model, x):
    class Causal(nn.Conv2d):
        def forward(self, x):
            return functional.avg_pool2d(super().forward(functional.pad(x, (0, 0, 2, 0))), 1)

    model[0] = nn.utils.parametrizations.weight_norm(Causal(2, 4, (3, 1))).to(x)
    return step(model, x)


@program
def hooks(model, x):
    seen = []
    model[0].register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    model[2].register_forward_hook(lambda _, __, y: y.add(1))
    model[3].register_full_backward_hook(lambda _, dx, dy: seen.append((dx, dy)))
    return step(model, x), seen


@program
def nested_jacfwd(model, x):
    return func.jacfwd(func.jacfwd(lambda a: model(a * x).sin().sum()))(x[0, 0, 0, 0])


@program
def hessian(model, x):
    return func.hessian(lambda x: model(x).sin().sum())(x[:1])


@program
def per_sample_gradients(model, x):
    def loss(parameters, x):
        return func.functional_call(model, parameters, x[None]).square().sum()

    return func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)


@program
def forward_over_reverse(model, x):
    del model[7]  # PyTorch has no forward mode for group norm's gradient.
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.requires_grad_(), x.detach().cos())
        [dx] = torch.autograd.grad(model(dual).sin().sum(), dual)
        return tuple(forward_ad.unpack_dual(dx))


@program
def compiled_jvp(model, x):
    del model[5:]  # PyTorch cannot compile the tangent of a batch norm.
    torch.compiler.reset()
    return torch.compile(lambda x: func.jvp(model, (x,), (x.cos(),)), backend="aot_eager")(x)


@program
def double_backward(model, x):
    [dx] = torch.autograd.grad(model(x.requires_grad_()).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])


@program
def flop_counter(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    assert counter.get_total_flops()
    return counter.get_total_flops()


@program
def traced(model, x):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, x), file)
    return step(torch.jit.load(io.BytesIO(file.getvalue())), 2 * x)


@program
def scripted(model, x):
    return step(torch.jit.script(model), x)


@program
def exported(model, x):
    exported = torch.export.export(model, (x,))
    assert "pyconv" not in str(exported.graph)
    return exported.module()(2 * x)


@program
def onnx_export(model, x):
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False)
    graph = pytest.importorskip("onnx").load_from_string(file.getvalue()).graph
    assert {"Conv", "MaxPool", "ConvTranspose", "AveragePool"} <= {n.op_type for n in graph.node}
    return len(graph.node)


@program
def inference_mode(model, x):
    with torch.inference_mode():
        y = model(x)
    assert y.is_inference()
    return y


@program
def checkpointed(model, x):
    return step(lambda x: checkpoint(model, x, use_reentrant=False), x)


@program
def conjugate_and_negative_views(model, x):
    z = torch.complex(x, x.cos())
    layer = nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular", dtype=z.dtype, device=z.device)
    assert z.conj().imag.is_neg()
    return step(layer, z.conj()), step(model, z.conj().imag), model[2](z.conj().imag)


@program
def threads(model, x):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda i: step(model, i * x), range(1, 17)))


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_is_unchanged(device, program):
    assert_unchanged(lambda: program(*network(device, with_norms=True)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    def program():
        with torch.autocast(device, dtype):
            return step(*network(device, torch.float32))

    report = assert_unchanged(program, rtol=0.03, atol=0.03)
    assert {f"torch.{call.dtype}" for call in report.calls} == {str(dtype)}


def test_fusing_and_quantisation():
    def program():
        ao = torch.ao.quantization
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.AvgPool2d(2)
        model = nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval()
        model = ao.fuse_modules(model, ["1", "2", "3"])
        model.qconfig = ao.default_qconfig
        model, x = ao.prepare(model), torch.randn(2, 2, 10, 10)
        return model(x), ao.convert(model)(x)

    assert_unchanged(program)


def test_inductor_finds_the_strides_that_it_predicted(device):
    model, x = network(device, torch.float32)
    model = nn.Sequential(model[0], model[3]).to(memory_format=torch.channels_last)
    want = step(model, x)
    with accelerated() as report:
        assert_close(step(torch.compile(model, fullgraph=True), x), want, rtol=1e-4, atol=1e-4)
    assert places(report) == {"pyconv"}


def test_distributed_data_parallel(tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    output = run_python(script, tmp_path / "store", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert output.count("agrees") == 2


def test_a_forked_loader_convolves():
    model, x = network("cpu")
    want = model(x).detach()
    with accelerated():
        model(torch.randn(8, 2, 64, 64, dtype=x.dtype))  # which starts the parent's threads
        loader = torch.utils.data.DataLoader(
            [x],
            num_workers=1,
            multiprocessing_context="fork",
            timeout=120,
            collate_fn=lambda items: model(items[0]).detach(),
        )
        assert_close(next(iter(loader)), want)


# ---- The switch and the report ----


def test_restore_brings_back_pytorchs_kernels_and_nothing_is_printed(capfd):
    model, x = network("cpu")
    before = torch._C._dispatch_dump("aten::avg_pool2d"), [type(part) for part in model]
    with warnings.catch_warnings(action="error"), Report() as report:
        assert accelerate(accelerate(model)) is model
        model(x)
        restore()
        restore()
        model(x)
    assert report.calls.total() == 4
    assert (torch._C._dispatch_dump("aten::avg_pool2d"), [type(part) for part in model]) == before
    assert capfd.readouterr() == ("", "")
    with pytest.raises(TypeError, match=r"give a torch\.nn\.Module"):
        accelerate(print)


def test_the_report_says_what_pytorch_kept_and_why(device):
    x = torch.randn(1, 2, 3000, device=device)

    def program():
        means = [functional.avg_pool1d(x[:0], 1000, 1) for _ in range(2)]
        return means, functional.conv1d(x, x[..., :3])

    report = assert_unchanged(program, ["pyconv", "PyTorch"])
    why = "a tensor is empty"
    kept = Call("avg_pool", str(x.device), "float32", (0, 2, 1, 3000), (1, 1000), "PyTorch", why)
    assert report.calls[kept] == 2
    header, first, second = str(report).splitlines()
    assert first[header.index("why") :] == why
    assert second.split()[:2] == ["1", "conv"]


@pytest.mark.parametrize("pool", [nn.MaxPool2d, nn.AvgPool2d])
def test_large_windows_that_overlap_run_on_pyconv(device, pool):
    """But for a maximum's gradient on a CPU, where PyTorch is faster."""
    model, x = pool(21, 1, 10), torch.randn(2, 8, 64, 64, device=device, dtype=torch.float64)
    is_shared = device == "cpu" and pool is nn.MaxPool2d
    runners = ["pyconv", "PyTorch" if is_shared else "pyconv"]
    report = assert_unchanged(lambda: step(model, x), runners)
    assert [call.ran_on for call in report.calls] == runners


def test_a_layer_of_few_pixels_is_kept_by_pytorch_on_a_gpu_only(device):
    model = nn.Conv2d(64, 64, 3).to(device, torch.half, memory_format=torch.channels_last)
    x = torch.randn(1, 6, 6, 64, device=device, dtype=torch.half).permute(0, 3, 1, 2)
    runner = "PyTorch" if device == "cuda" else "pyconv"
    assert_unchanged(lambda: step(model, x), [runner], rtol=0.02, atol=0.05)


@pytest.mark.parametrize(
    ("model", "shape", "dtype"),
    [
        (nn.BatchNorm2d(4).eval(), (4, 4, 64, 64), torch.bfloat16),
        (nn.BatchNorm2d(4).eval(), (4, 4, 64, 64), torch.float32),
        (nn.GroupNorm(2, 512), (32, 512, 2, 2), torch.float32),
    ],
)
def test_a_norm_that_pytorch_keeps_has_its_gradient_on_pyconv(model, shape, dtype):
    x = torch.randn(shape, dtype=dtype)
    report = assert_unchanged(lambda: step(model, x), ["PyTorch", "pyconv"], rtol=0.02, atol=1e-3)
    assert [call.ran_on for call in report.calls] == ["PyTorch", "pyconv"]


def test_no_tensor_is_leaked_by_a_call_that_runs_is_kept_or_raises(device):
    shapes = (1, 1, 4, 4), (1, 1, 3, 3), 1, 1, 1
    x, w, bias, mean, var = (torch.ones(shape, device=device) for shape in shapes)
    with accelerated():
        results = [functional.conv2d(image, w, bias) for image in (x, x[:0])]
        results += functional.max_pool2d(x[:0], 2, return_indices=True)
        outcome(lambda: functional.conv2d(x, w, bias, dilation=2))
        for training, eps in (True, 0.1), (False, 0.1), (True, 0.0):
            results += aten.native_batch_norm(x, bias, bias, mean, var, training, 0.1, eps)
        outcome(lambda: functional.layer_norm(x, [4], bias))
    assert {t._use_count() for t in (x, w, bias, mean, var, *results)} == {1}


def test_a_pickle_from_version_0_1_loads_and_runs():
    model, x = network("cpu")
    stored = pickle.dumps(model, protocol=0)
    for name in "Conv2d", "ConvTranspose2d", "MaxPool2d", "AvgPool2d":
        theirs = f"c{getattr(nn, name).__module__}\n{name}\n".encode()
        assert theirs in stored
        stored = stored.replace(theirs, f"cpyconv.torch\n_Pyconv{name}\n".encode())
    assert_close(step(pickle.loads(stored), x), step(model, x))


# ---- On a GPU ----

on_a_gpu = pytest.mark.parametrize("device", ["cuda"], indirect=True)


def wide_network(device):
    layers = nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.Conv2d(64, 64, 1), nn.AvgPool2d(2)
    norms = nn.BatchNorm2d(64), nn.GroupNorm(8, 64), nn.LayerNorm(8)
    return nn.Sequential(*layers, *norms).to(device), torch.randn(8, 32, 32, 32, device=device)


@on_a_gpu
def test_tf32_follows_pytorchs_setting(device):
    x = torch.full((8, 64, 32, 32), 1 + 2**-13, device=device, requires_grad=True)
    w = torch.ones(64, 64, 3, 3, device=device)
    for allowed in False, True, False:
        torch.backends.cudnn.allow_tf32 = allowed
        with accelerated() as report:
            y = functional.conv2d(x, w, padding=1)
            [dx] = torch.autograd.grad(y, x, x.detach())
        assert ["TF32" in call.why for call in report.calls] == [allowed] * 2
        for result in y, dx:
            assert (result[0, 0, 5, 5].item() == 576) == (allowed and architecture() >= 80)


@on_a_gpu
def test_work_goes_on_the_current_stream(device):
    model, x = wide_network(device)
    with accelerated() as report:
        want, late, stream = step(model, x), torch.zeros_like(x), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            got = step(model, late.copy_(x))
        stream.synchronize()
    assert_close(got, want, rtol=0, atol=0)
    assert places(report) == {"pyconv"}


@on_a_gpu
def test_a_graph_captures_a_step(device):
    model, x = wide_network(device)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with accelerated() as report:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(model, x)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # as in Torch.capture
            got = step(model, x)
        for _ in range(2):
            want = step(model, x.normal_())
            graph.replay()
            assert_close(got, want, rtol=0, atol=0)
    assert places(report) == {"pyconv"}


@on_a_gpu
def test_running_out_of_memory_raises_pytorchs_error(device):
    x = torch.ones(1, 1, 1, 1, device=device)
    with accelerated(), pytest.raises(torch.OutOfMemoryError):
        functional.conv2d(x.expand(64, 1, 256, 256), x.new_ones(2**16, 1, 1, 1))
