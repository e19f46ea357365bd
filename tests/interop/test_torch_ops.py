"""The functions of pyconv.torch: values against PyTorch's own, gradients and compilers."""

import random

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import pyconv.torch as ours
from support import run_python

pytestmark = pytest.mark.usefixtures("torch")  # which skips if PyTorch has no GPU


def last(x):
    return x.movedim(1, -1)


def first(x):
    return x.movedim(-1, 1)


# Each has the operands' shapes, our function, and the same thing in PyTorch.
CASES = {
    "conv": (
        [(2, 4, 5, 4), (4, 2, 3, 2), (4,)],
        lambda x, w, b: ours.conv(x, w, b, stride=(2, 1), padding=(1, (0, 2)), groups=2),
        lambda x, w, b: functional.conv2d(functional.pad(x, (0, 2, 1, 1)), w, b, (2, 1), groups=2),
    ),
    "conv-same-last": (
        [(2, 6, 2), (3, 2, 3)],
        lambda x, w: ours.conv(
            x, w, padding="same", dilation=2, workspace_mb=0.5, channels_last=True
        ),
        lambda x, w: last(functional.conv1d(first(x), w, padding=2, dilation=2)),
    ),
    "conv_transpose": (
        [(2, 2, 2, 2, 3), (2, 3, 2, 1, 2), (3,)],
        lambda x, w, b: ours.conv_transpose(x, w, b, stride=2, output_size=(5, 3, 6)),
        lambda x, w, b: functional.conv_transpose3d(x, w, b, 2, output_padding=(1, 0, 0)),
    ),
    "max_pool": (
        [(2, 2, 6, 5)],
        lambda x: ours.max_pool(x, 3, stride=2, padding=1, ceil_mode=True),
        lambda x: functional.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "avg_pool": (
        [(2, 2, 6, 5)],
        lambda x: ours.avg_pool(x, (3, 2), padding=1, count_include_pad=False),
        lambda x: functional.avg_pool2d(x.contiguous(), (3, 2), None, 1, count_include_pad=False),
    ),
    "im2col": (
        [(2, 2, 4, 5)],
        lambda x: ours.im2col(x, 2, stride=(1, 2), padding=1),
        lambda x: functional.unfold(x, 2, stride=(1, 2), padding=1),
    ),
    "im2col-last": (
        [(2, 5, 3)],
        lambda x: ours.im2col(x, 2, channels_last=True),
        lambda x: torch.cat([x[:, :-1], x[:, 1:]], 2),
    ),
    "col2im": (
        [(2, 8, 6)],
        lambda cols: ours.col2im(cols, (3, 4), 2),
        lambda cols: functional.fold(cols, (3, 4), 2),
    ),
    "conv-fused": (
        [(2, 2, 4, 3), (3, 2, 3, 3), (3,), (3,), (2, 3, 4, 3)],
        lambda x, w, b, s, r: ours.conv(
            x, w, b, padding=1, padding_value=-1.5, scale=s, residual=r, activation="gelu"
        ),
        lambda x, w, b, s, r: functional.gelu(
            functional.conv2d(functional.pad(x, [1] * 4, value=-1.5), w * s.view(3, 1, 1, 1), b) + r
        ),
    ),
    "max_pool-value": (
        [(2, 2, 6)],
        lambda x: ours.max_pool(x, 2, padding=3, padding_value=0),
        lambda x: functional.max_pool1d(functional.pad(x, (3, 3)), 2),
    ),
    "avg_pool-value": (
        [(2, 2, 6)],
        lambda x: ours.avg_pool(x, 2, padding=3, padding_value=-2),
        lambda x: functional.avg_pool1d(functional.pad(x, (3, 3), value=-2), 2),
    ),
    "im2col-circular": (
        [(2, 2, 3, 4)],
        lambda x: ours.im2col(x, 2, padding=1, padding_mode="circular"),
        lambda x: functional.unfold(functional.pad(x, [1] * 4, "circular"), 2),
    ),
    "multiply": (
        [(3,), (2, 3, 2, 2)],
        lambda x, y: ours.multiply(x, y, axis=1),
        lambda x, y: x[:, None, None] * y,
    ),
    "multiply-number": ([(2, 3, 2)], lambda x: ours.multiply(0.1, x), lambda x: 0.1 * x),
}
every_case = pytest.mark.parametrize("case", CASES)
ORDERS = {
    "first": lambda x: x,
    "last": lambda x: first(last(x).contiguous()) if x.dim() > 2 else x,
    "reversed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
}


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def operands(case, device, order="first"):
    tensors = [torch.randn(shape, dtype=torch.float64, device=device) for shape in CASES[case][0]]
    return [ORDERS[order](tensor).requires_grad_() for tensor in tensors]


def with_gradients(function, inputs, parameters=()):
    y = function(*inputs)
    return y, *torch.autograd.grad(y.sin().sum(), [*inputs, *parameters])


class Calls(TorchDispatchMode):
    """Records each of pyconv's operators that runs, with its arguments."""

    def __init__(self):
        super().__init__()
        self.seen = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "pyconv":
            self.seen[operator] = arguments
        return operator(*arguments, **(keywords or {}))


@every_case
def test_values_and_gradients_are_pytorchs(device, case):
    for order in ORDERS:
        inputs = operands(case, device, order)
        assert_close(*(with_gradients(function, inputs) for function in CASES[case][1:]))


@every_case
def test_first_and_second_gradients(device, case):
    function, inputs = CASES[case][1], operands(case, device)
    for frozen in [None, *range(len(inputs))] if len(inputs) > 1 else [None]:
        some = [x.detach() if i == frozen else x for i, x in enumerate(inputs)]
        assert torch.autograd.gradcheck(function, some, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, some, fast_mode=True)


@every_case
def test_opcheck(device, case):
    for order in ORDERS:
        with Calls() as calls:
            with_gradients(CASES[case][1], operands(case, device, order))
        assert len(calls.seen) == 2
        for operator, arguments in calls.seen.items():
            leaves = [a.detach().requires_grad_() if torch.is_tensor(a) else a for a in arguments]
            only = {} if order == "last" else {"test_utils": "test_faketensor"}
            torch.library.opcheck(operator, leaves, **only)


@pytest.mark.parametrize("function", [ours.conv, ours.conv_transpose])
@pytest.mark.parametrize("activation", [None, "hardswish", ("leaky_relu", -0.5)], ids=str)
def test_an_epilogue_is_fused_unless_a_gradient_is_recorded(device, function, activation):
    shapes = (2, 5, 3), (3, 3, 1), (3,), (3,), (2, 5, 3)
    x, w, bias, scale, residual = (torch.randn(shape, device=device) for shape in shapes)
    keywords = {
        "scale": scale,
        "residual": residual,
        "activation": activation,
        "channels_last": True,
    }
    with Calls() as calls:
        fused = function(x, w, bias, **keywords)
    [(operator, arguments)] = calls.seen.items()
    assert operator == torch.ops.pyconv.fused_conv.default
    torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
    recorded = function(x, w.requires_grad_(), bias, **keywords)
    assert recorded.requires_grad
    assert_close(fused, recorded)
    for wrong in {"scale": scale[:1]}, {"residual": residual[:1]}, {"activation": "elu"}:
        with pytest.raises(ValueError, match=next(iter(wrong))):
            function(x, w, bias, **keywords | wrong)


def test_float16_sums_may_overflow_until_they_are_scaled(device):
    x, w, scale = (
        torch.full(shape, value, dtype=torch.float16, device=device, requires_grad=True)
        for shape, value in [((1, 4, 1), 256), ((1, 4, 1), 128), ((1,), 1 / 64)]
    )
    y = ours.conv(x, w, scale=scale)
    y.backward(torch.full_like(y, 1 / 4))
    assert y.dtype == torch.float16
    assert [t.flatten()[0].item() for t in (y, x.grad, w.grad, scale.grad)] == [2048, 0.5, 1, 32768]


@pytest.mark.parametrize("function", [ours.conv, ours.conv_transpose])
def test_an_integer_image_is_exact_in_the_gradient_of_16_bit_weights(device, function):
    x = torch.tensor([[[30001, 30000]]], dtype=torch.int16, device=device)
    w = torch.full((1, 1, 1), 0.5, dtype=torch.float16, device=device, requires_grad=True)
    function(x, w).backward(w.new_tensor([[[1, -1]]]))
    assert w.grad.item() == 1


def test_every_function_compiles_whole(device):
    inputs = [operands(case, device) for case in CASES]
    functions = [function for _, function, _ in CASES.values()]

    def everything(*flat):
        total, start = 0, 0
        for function, tensors in zip(functions, inputs, strict=True):
            total = total + function(*flat[start : start + len(tensors)]).square().sum()
            start += len(tensors)
        return total

    flat = [tensor for tensors in inputs for tensor in tensors]
    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True)
    assert_close(with_gradients(compiled, flat), with_gradients(everything, flat))


def test_a_compiled_function_takes_any_batch_and_image_size(device):
    def everything(x, w):
        y = ours.conv(x, w, stride=(2, 1), padding="same")
        y = ours.conv_transpose(ours.max_pool(y, 3, stride=2, ceil_mode=True), w, stride=(1, 3))
        y = ours.multiply(ours.avg_pool(y, 2, stride=1), w[0, :, 0, 0], axis=1)
        cols = ours.im2col(last(y), 2, padding=1, channels_last=True)
        y = first(ours.col2im(cols, y.shape[2:], 2, padding=1, channels_last=True))
        return ours.col2im(ours.im2col(y, 2), y.shape[2:], 2)

    compiled = torch.compile(everything, backend="aot_eager", fullgraph=True, dynamic=True)
    w = torch.randn(4, 2, 3, 3, dtype=torch.float64, device=device, requires_grad=True)
    for i, (batch, *size) in enumerate([(5, 17, 14), (3, 20, 31), (6, 23, 19), (7, 18, 18)]):
        x = torch.randn(batch, 2, *size, dtype=w.dtype, device=device, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(with_gradients(compiled, [x, w]), with_gradients(everything, [x, w]))


def test_symbolic_lengths_are_right_at_other_sizes():
    draw = random.Random(0)
    for _ in range(40):
        k, stride = draw.randint(2, 5), draw.randint(1, 6)
        padding = draw.choice(["same", "full", 1, [(0, 1)], [(1, 0)]])
        keywords = {"stride": stride, "padding": padding, "ceil_mode": draw.random() < 0.7}
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            with unset_fake_temporarily():
                real = torch.ones(1, 1, draw.randint(6, 20))
            x = mode.from_tensor(real, static_shapes=False)
            length = ours.max_pool(x, k, **keywords).shape[2].node.expr
        for n in range(k, 30):
            want = ours.max_pool(torch.ones(1, 1, n), k, **keywords).shape[2]
            assert length.subs(x.shape[2].node.expr, n) == want, (k, n, keywords)


@every_case
def test_transforms_give_pytorchs_answer_or_raise(case):
    x, *others = (tensor.detach() for tensor in operands(case, "cpu"))
    func, one = torch.func, torch.tensor(1.0, dtype=x.dtype)

    def over_reverse(f):
        leaf = x.clone().requires_grad_()
        y = f(leaf)
        with forward_ad.dual_level():
            [dx] = torch.autograd.grad(y, leaf, forward_ad.make_dual(y.detach(), y.detach()))
            return forward_ad.unpack_dual(dx).tangent

    def compiled_jvp(f):
        torch.compiler.reset()
        return torch.compile(lambda x: func.jvp(f, (x,), (x,)), backend="aot_eager")(x)

    transforms = [
        lambda f: func.jvp(f, (x,), (x,)),
        # Only the outer level's tangent reaches f.
        lambda f: func.jacfwd(lambda a: func.jacfwd(lambda b: (f(a * x) * b).sum())(one))(one),
        lambda f: func.grad(lambda x: f(x).sin().sum())(x),
        lambda f: func.vmap(f)(torch.stack([x, 2 * x])),
        lambda f: func.functionalize(f)(x),
        lambda f: torch.jit.trace(f, x, check_trace=False)(2 * x),
        over_reverse,
        *[compiled_jvp] * (case == "conv"),
    ]
    for transform in transforms:
        want = transform(lambda x: CASES[case][2](x, *others))
        try:
            got = transform(lambda x: CASES[case][1](x, *others))
        except RuntimeError:
            continue
        assert_close(got, want)


def test_channels_last_weights_need_no_copy_of_the_result(device, monkeypatch):
    x, w = torch.randn(2, 4, 6, 6, device=device), torch.randn(5, 4, 3, 3, device=device)
    want = ours.conv(x, w)
    monkeypatch.setattr("pyconv._torch_ops.laid_out_as", None)
    y = ours.conv(x, w.contiguous(memory_format=torch.channels_last))
    assert y.is_contiguous(memory_format=torch.channels_last)
    assert_close(y, want, rtol=1e-4, atol=1e-4)


def test_conjugate_and_negative_views(device):
    x, w = torch.randn(2, 2, 2, 4, dtype=torch.complex128, device=device)
    assert_close(ours.conv(x.conj(), w), functional.conv1d(x.conj(), w))
    assert_close(ours.max_pool(x.conj().imag, 2), functional.max_pool1d(-x.imag, 2))


@pytest.mark.parametrize("case", ["conv-same-last", "conv_transpose"])
def test_flops_are_counted(case):
    counts = []
    for function in CASES[case][1:]:
        with FlopCounterMode(display=False) as counter:
            function(*operands(case, "cpu")).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_a_compiled_window_can_depend_on_a_dynamic_size(device):
    pool = torch.compile(
        lambda x: ours.avg_pool(x, x.shape[2:]), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for length in (4, 5):
        x = torch.randn(2, 3, length, device=device)
        assert_close(pool(x), x.mean(2, keepdim=True))


def test_inductor(device):
    def block(x, w):
        return ours.max_pool(ours.conv(x, w, padding=1), 2)

    x, w = (ORDERS["last"](torch.randn(n, 3, 4, 4, device=device)).requires_grad_() for n in (2, 5))
    compiled = torch.compile(block, fullgraph=True)
    assert_close(with_gradients(compiled, [x, w]), with_gradients(block, [x, w]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(device, dtype):
    x, w, bias = inputs = [t.detach().float().requires_grad_() for t in operands("conv", device)]
    with torch.autocast(device, dtype):
        got, want = (with_gradients(function, inputs) for function in CASES["conv"][1:])
        assert ours.multiply(got[0], bias, axis=1).dtype == torch.float32
        assert ours.conv(x.double(), w.double(), groups=2).dtype == torch.float64
    assert got[0].dtype == dtype
    assert_close(got, want, rtol=0.03, atol=0.15)


def test_channels_last_weights_make_a_channels_last_result(device):
    for where in (device, "meta"):
        w = ORDERS["last"](torch.ones(3, 2, 2, 2, device=where))
        assert ours.conv(torch.ones(2, 2, 4, 5, device=where), w).stride() == (36, 1, 12, 3)


def test_no_precision_means_pytorchs_tf32_setting(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "pyconv.conv", lambda x, *_, precision, **__: seen.append(precision) or 1 * x
    )
    for allowed in (True, False):
        torch.backends.cudnn.allow_tf32 = allowed
        ours.conv(torch.ones(1, 1, 1), torch.ones(1, 1, 1), precision=None)
    assert seen == ["tf32", "full"]


def test_errors():
    x = torch.ones(1, 2, 4, 4)
    with pytest.raises(ValueError, match="conv: stride"):
        ours.conv(x, x, stride=(1, 1, 1))
    with pytest.raises(ValueError, match="avg_pool: padding is"):
        ours.avg_pool(x, 2, padding=[(1, 1, 1), 0])
    with pytest.raises(TypeError, match="dilation has nan"):
        ours.conv(x, x, dilation=(1, float("nan")), workspace_mb=float("inf"))
    with pytest.raises(TypeError, match="conv: w has type float64"):
        ours.conv(x, x.double())
    with pytest.raises(TypeError, match="multiply: y has type float32"):
        ours.multiply(x.int(), 0.5)
    with pytest.raises(NotImplementedError, match="avg_pool has no forward mode"):
        torch.func.jvp(lambda x: ours.avg_pool(x, 2), (x,), (x,))


def test_pyconv_alone_does_not_import_pytorch():
    assert run_python("-c", "import pyconv, sys; print('torch' in sys.modules)") == "False\n"
