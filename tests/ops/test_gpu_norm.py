"""Norms at sizes where a GPU's blocks wait for one another, against PyTorch in float64."""

import pytest

from support.norms import Norm

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

# The kind, the shape, and whether it is channels-last.
CASES = {
    "one team of the whole card": ("batch", (9, 24, 30_001), True),
    "more than the ring holds": ("batch", (5, 64, 70_003), True),
    "teams that take several strips": ("batch", (11, 200, 12_008), False),
    "ragged planes": ("batch", (700, 202, 49), False),
    "planes of odd length": ("batch", (3, 70, 60_001), False),
    "groups that teams share": ("group", (3, 160, 50_003), True),
    "groups of planes": ("group", (7, 96, 40_008), False),
    "more strips than blocks": ("instance", (23, 400, 2056), False),
    "many strips of pixels": ("layer", (13, 100, 15_000), False),
    "few long columns": ("layer", (2, 150_001, 24), False),
    "small odd planes": ("rms", (70, 768, 49), False),
    "many rows": ("layer", (30_011, 200, 1), True),
    "few long rows": ("layer", (3, 2_000_008, 1), True),
    "many long rows": ("rms", (301, 20_001, 1), True),
}


def operands(torch, kind, shape, is_last, dtype):
    """x, dy, weight, bias and residual. Each sample and each channel has its own offset."""

    def draw(*shape):
        return torch.randn(shape, device="cuda")

    x = draw(*shape) + draw(shape[1], 1) + draw(shape[0], 1, 1)
    images = [image.to(dtype) for image in (x, draw(*shape) + 0.5, draw(*shape))]
    x, dy, residual = (image.mT.contiguous().mT if is_last else image for image in images)
    return x, dy, draw(shape[1]) + 1, None if kind == "rms" else draw(shape[1]), residual


def both_passes(norm, x, dy, weight, bias, residual):
    y, *statistics = norm(x, weight, bias, residual=residual)
    needs = ["x", "weight"] + ["bias"] * (bias is not None) + ["residual"] * (residual is not None)
    gradients = norm.gradients(dy, x, *statistics, weight, bias, residual=residual, needs=needs)
    return [y, *(gradient for gradient in gradients if gradient is not None)]


def before_activation(norm, x, weight, bias, residual):
    sets = x.reshape(len(x), norm.groups, -1) if norm.kind == "group" else x
    axes = {"batch": (0, 2), "group": 2, "instance": 2}.get(norm.kind, 1)
    sets = sets if norm.kind == "rms" else sets - sets.mean(axes, keepdim=True)
    y = (sets * (sets.square().mean(axes, keepdim=True) + norm.eps).rsqrt()).reshape(x.shape)
    y = y * weight[:, None] + (0 if bias is None else bias[:, None])
    return y if residual is None else y + residual


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("type_name", "activation", "has_residual"),
    [("bfloat16", "relu", True), ("float16", "silu", False), ("float32", None, False)],
)
def test_results(name, type_name, activation, has_residual, device, torch):
    dtype, norm = getattr(torch, type_name), Norm(CASES[name][0], groups=8, activation=activation)
    x, dy, weight, bias, residual = operands(torch, *CASES[name], dtype)
    residual = residual if has_residual else None
    leaves = [t if t is None else t.double().requires_grad_() for t in (x, weight, bias, residual)]
    y = before_activation(norm, *leaves)
    dy[y.abs() < 1e-3] = 0  # At a kink, rounding decides the slope.
    y = getattr(torch.nn.functional, activation)(y) if activation else y
    wanted = y, *torch.autograd.grad(y, [t for t in leaves if t is not None], dy.double())
    for got, want in zip(both_passes(norm, x, dy, weight, bias, residual), wanted, strict=True):
        rounding, typical = torch.finfo(got.dtype).eps, want.square().mean().sqrt().item()
        torch.testing.assert_close(got.double(), want, rtol=rounding + 1e-5, atol=5e-5 * typical)


@pytest.mark.parametrize(
    ("kind", "shape", "is_last"),
    [
        ("batch", (1, 8, 600_000), True),
        ("instance", (2, 300, 60_000), False),
        ("layer", (1, 200_000, 16), False),
    ],
)
def test_outliers_where_the_mean_is_guessed(kind, shape, is_last, device, torch):
    """The guess is from the elements that are one, three and five sixths along a set."""
    x = operands(torch, kind, shape, is_last, torch.float32)[0]
    sets = x.mT if kind == "layer" else x
    for sixths in (1, 3, 5):
        middle = sets.shape[2] * sixths // 6
        sets[:, ::2, middle - 24 : middle + 24] = 1e6
    y, _, rstd = Norm(kind)(x)
    variance, mean = torch.var_mean(
        x.double(), 1 if kind == "layer" else 2, keepdim=True, correction=0
    )
    want = (variance + 1e-5).rsqrt()
    torch.testing.assert_close(rstd.double().flatten(), want.flatten(), rtol=2e-6, atol=0)
    torch.testing.assert_close(y.double(), (x - mean) * want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["one team of the whole card", "groups of planes", "many rows"])
def test_the_same_bits_on_streams_that_compete_and_in_a_graph(name, device, torch):
    norm = Norm(CASES[name][0], groups=8, activation="relu")
    inputs = [operands(torch, *CASES[name], torch.bfloat16) for _ in range(3)]
    wanted = [both_passes(norm, *given) for given in inputs]
    streams, graph = [torch.cuda.Stream() for _ in inputs], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # as in Torch.capture
        captured = both_passes(norm, *inputs[0])
    torch.cuda.synchronize()
    runs = []
    for _ in range(4):
        for stream, given, want in zip(streams, inputs, wanted, strict=True):
            with torch.cuda.stream(stream):
                runs.append((both_passes(norm, *given), want))
        graph.replay()
        runs.append(([result.clone() for result in captured], wanted[0]))
    torch.cuda.synchronize()
    for got, want in runs:
        assert all(map(torch.equal, got, want))
