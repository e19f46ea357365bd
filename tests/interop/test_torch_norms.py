"""The norms of pyconv.torch, against PyTorch's own."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as fn
from torch.testing import assert_close

import pyconv.torch as ours

pytestmark = pytest.mark.usefixtures("torch")

# Each has the shape of its weight, our function, and the same thing in PyTorch.
NORMS = {
    "batch": (
        (4,),
        ours.batch_norm,
        lambda x, w, b: fn.batch_norm(x, None, None, w, b, training=True),
    ),
    "group": (
        (4,),
        lambda x, w, b, **fused: ours.group_norm(x, 2, w, b, **fused),
        lambda x, w, b: fn.group_norm(x, 2, w, b),
    ),
    "instance": (
        (3,),
        lambda *operands, **fused: ours.instance_norm(*operands, channels_last=True, **fused),
        lambda x, w, b: fn.instance_norm(x.movedim(-1, 1), None, None, w, b).movedim(1, -1),
    ),
    "layer": (
        (5, 3),
        lambda *operands, **fused: ours.layer_norm(*operands, axis=(2, 3), eps=0.1, **fused),
        lambda x, w, b: fn.layer_norm(x, (5, 3), w, b, 0.1),
    ),
    "rms": (
        (3,),
        lambda x, w, b, **fused: ours.rms_norm(x, w, **fused) + 0 * b,
        lambda x, w, b: fn.rms_norm(x, (3,), w, 1e-5) + 0 * b,
    ),
}
ACTIVATIONS = {
    None: lambda y: y,
    "relu": fn.relu,
    "silu": fn.silu,
    ("leaky_relu", -0.5): lambda y: fn.leaky_relu(y, -0.5),
}
every_norm = pytest.mark.parametrize("kind", NORMS)


def operands(kind, device, memory_format=torch.contiguous_format):
    """x, weight, bias and residual."""
    shapes = (2, 4, 5, 3), NORMS[kind][0], NORMS[kind][0], (2, 4, 5, 3)
    x, *others = (3 + torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    return [t.requires_grad_() for t in (x.to(memory_format=memory_format), *others)]


def with_gradients(y, inputs):
    return y, torch.autograd.grad(y.sin().sum(), inputs)


@every_norm
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_values_and_gradients_are_pytorchs(device, kind, memory_format):
    _, function, reference = NORMS[kind]
    *plain, residual = inputs = operands(kind, device, memory_format)
    for activation, activate in ACTIVATIONS.items():
        y = function(*plain, residual=residual - 6, activation=activation)
        expected = activate(reference(*plain) + residual - 6)
        assert_close(with_gradients(y, inputs), with_gradients(expected, inputs))
        assert y.stride() == plain[0].stride()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_running_statistics(device, training, is_compiled):
    inputs = operands("batch", device)[:3]
    mean, var, expected_mean, expected_var = torch.rand(2, 4).to(inputs[0]).detach().repeat(2, 1)
    function = ours.batch_norm
    if is_compiled:
        function = torch.compile(function, backend="aot_eager", fullgraph=True)
    y = function(*inputs, running_mean=mean.clone(), running_var=var.clone(), training=training)
    running = {"running_mean": mean.clone(), "running_var": var.clone()}
    function(*inputs, **running, training=training)
    expected = fn.batch_norm(inputs[0], expected_mean, expected_var, *inputs[1:], training)
    assert_close(with_gradients(y, inputs), with_gradients(expected, inputs))
    assert_close(list(running.values()), [expected_mean, expected_var])


@every_norm
def test_a_norm_compiles_whole(device, kind):
    def function(x, w, b, residual):
        return NORMS[kind][1](x, w, b, residual=residual, activation="relu")

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    inputs = operands(kind, device, torch.channels_last)
    assert_close(*(with_gradients(f(*inputs), inputs) for f in (compiled, function)))
    with torch.inference_mode():
        assert_close(compiled(*inputs), function(*inputs))


def test_sixteen_bit_images_take_float32_parameters(device):
    x, weight, bias, _ = (t.detach().float().requires_grad_() for t in operands("group", device))
    y = ours.group_norm(x.bfloat16(), 2, weight, bias)
    expected = fn.group_norm(x.bfloat16().float(), 2, weight, bias).bfloat16()
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(z, [weight, bias], x.bfloat16()) for z in (y, expected)))


def test_frozen_statistics_must_be_given():
    x = operands("batch", "cpu")[0]
    for running in {}, {"running_mean": x.new_zeros(4)}:
        with pytest.raises((TypeError, ValueError), match="running_"):
            ours.batch_norm(x, training=False, **running)


def test_higher_derivatives_raise():
    x = operands("batch", "cpu")[0]

    def tangent_of_the_gradient():
        y = ours.batch_norm(x)
        with forward_ad.dual_level():
            torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach()))

    def penalty():
        [dx] = torch.autograd.grad(ours.batch_norm(x), x, x.detach().sin(), create_graph=True)
        (dx.square().sum() + x.sum()).backward()

    for derivative in (
        lambda: torch.func.jvp(ours.batch_norm, (x,), (x,)),
        lambda: torch.func.grad(lambda x: ours.batch_norm(x).sum())(x),
        tangent_of_the_gradient,
        penalty,
    ):
        with pytest.raises(RuntimeError):
            derivative()


def test_a_compiled_norm_takes_any_size_without_a_graph_break(device):
    def normalize(x):
        return ours.rms_norm(ours.group_norm(ours.batch_norm(x), 2), axis=1)

    torch.compiler.reset()
    compiled = torch.compile(normalize, backend="eager", dynamic=True, fullgraph=True)
    for i, shape in enumerate([(3, 4, 5, 6), (2, 4, 7, 9)]):
        x = torch.randn(shape, device=device)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert compiled(x).equal(normalize(x))
