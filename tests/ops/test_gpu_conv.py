"""GPU convolution on layers large enough to fill the card, where blocks take tile after tile.

The oracle is PyTorch in float64, on the same GPU.
"""

from itertools import product

import pytest

import pyconv
from support.conv_problems import conv, transposed

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)
each_family = pytest.mark.parametrize("algorithm", ["implicit_sm90", "implicit_sm80"])

LAYERS = {
    "cooperative": conv((64, 128, 28, 28), 128, 3, padding=1),
    "ping-pong": conv((4, 64, 128, 128), 64, 3, padding=1),
    "idle warpgroup": conv((128, 160, 17, 17), 192, (1, 7), padding=(0, 3)),
    "part of a row": conv((24, 33, 45, 37), 130, 3, padding=1),
    "unequal phases": conv((64, 96, 27, 28), 160, 3, stride=2, padding=1),
    "dilated": conv((12, 64, 64, 64), 96, 3, padding=6, dilation=6),
    "space-to-depth": conv((16, 3, 128, 128), 64, 7, stride=2, padding=3),
    "stacked": conv((2, 32, 16, 64, 64), 32, 3, padding=1),
    "stacked along the width": conv((8, 32, 30_000), 8, 7, padding=3),
    "merged": conv((48, 128, 28, 28), 128, 3, padding=1, groups=16),
    "depthwise": conv((32, 96, 41, 41), 96, 3, stride=2, padding=1, groups=96),
    "upsampling": transposed((48, 128, 32, 32), 64, 4, stride=2, padding=1),
    "tapless phases": transposed((32, 64, 24, 24), 72, 2, stride=3, output_padding=1),
    "thin upsampling": transposed((8, 56, 96, 96), 1, 9, stride=3, padding=4, output_padding=2),
    "unfolded volume": conv((2, 1, 24, 64, 66), 32, 3, padding=1),
    "unfolded width": conv((4, 3, 100, 131), 64, 7, padding=(3, 2)),
    "unfolded stride": conv((16, 3, 129, 128), 32, 3, stride=2, padding=1),
    "unfolded in part": conv((6, 1, 16_000), 80, 251, padding=7),
    "few filters": conv((4, 64, 100, 131), 3, 7, padding=3),
    "many fragments": conv((4, 32, 32_768), 32, 11, padding=15, dilation=3),
    "causal": conv((2, 64, 3, 40, 48), 72, 3, padding=(2, 1, 1)),
    "few layers": conv((2, 64, 4, 42, 50), 96, 3, stride=(2, 1, 1), dilation=(1, 4, 1)),
    "tall filter": conv((3, 32, 12, 700), 40, (9, 3), padding=(5, 1)),
    "split sum": conv((1, 1280, 8, 8), 704, 3, padding=1),
    "split phases": conv((2, 200, 7, 7), 1024, 3, stride=2, padding=1),
    "split groups": transposed((1, 1536, 24), 160, 7, padding=3, groups=2),
    "split taps": conv((8, 64, 12, 12), 72, 11, padding=(0, 2)),
    "split width": conv((1, 64, 700), 64, 101, stride=2, padding=10),
    "split taps of phases": conv((1, 64, 6, 9, 9), 64, 5, stride=2, padding=2, dilation=(1, 1, 2)),
    "split narrow lines": conv((1, 32, 31, 40), 32, (31, 9), padding=(3, 4), dilation=(1, 2)),
    "short pixels": conv((9, 24, 64, 48), 24, 3, padding=1),
    "shortest pixels": conv((9, 8, 30_016), 8, 5, padding=4, dilation=2),
    "narrow dilated line": conv((5, 16, 16_384), 16, 7, padding=12, dilation=4),
    "narrow strided line": conv((5, 32, 16_384), 48, 5, stride=2, padding=4, dilation=2),
    "planar": conv((20, 104, 28, 28), 136, 1),
    "few planes": conv((9, 40, 4, 30, 36), 24, 1),
    "split planes": conv((1, 4096, 8, 9), 64, 1),
    "one pixel": conv((256, 1152, 1, 1), 48, 1),
    "long patch": conv((3, 1500, 8, 9), 8, 7, padding=1),
    "long dilation": conv((2, 24, 40_000), 24, 11, padding=25, dilation=5),
    "long stride": transposed((8, 64, 2000), 48, 16, stride=8, padding=4),
}


def in_order(tensor, last):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor


def arithmetics(torch):
    dtypes = torch.float64, torch.float32, torch.float16, torch.bfloat16
    return [(torch.float32, "tf32")] + [(dtype, "full") for dtype in dtypes]


def whole_numbers(torch, device):
    """A function that draws -1, 0 and 1 in any shape."""
    generator = torch.Generator(device).manual_seed(0)
    return lambda shape: torch.randint(-1, 2, shape, generator=generator, device=device).double()


def oracle(torch, problem, x, w, bias, draw, padding_mode=None):
    """(dy, y, dx, dw)"""
    x, w = x.clone().requires_grad_(), w.clone().requires_grad_()
    function = getattr(torch.nn.functional, f"{problem.op}{x.ndim - 2}d")
    if padding_mode:
        widths = [problem.options["padding"]] * 2 * (x.ndim - 2)
        padded = torch.nn.functional.pad(x, widths, padding_mode)
        y = function(padded, w, bias, **problem.options | {"padding": 0})
    else:
        y = function(x, w, bias, **problem.options)
    dy = draw(y.shape)
    return dy, y.detach(), *torch.autograd.grad(y, (x, w), dy)


def skip_unless_it_runs(problem, x, w, algorithm):
    try:
        pyconv.explain(getattr(pyconv, problem.op), x, w, algorithm=algorithm, **problem.options)
    except pyconv.UnsupportedError as error:
        if "Hopper" not in str(error):
            raise
        pytest.skip("needs a Hopper GPU")


@each_family
@pytest.mark.parametrize("name", LAYERS)
def test_large_layers_are_exact_on_integers(torch, device, name, algorithm):
    problem, draw = LAYERS[name], whole_numbers(torch, device)
    x, w, bias = draw(problem.x), draw(problem.w), draw((problem.outputs,))
    skip_unless_it_runs(problem, x, w, algorithm)
    dy, *rights = oracle(torch, problem, x, w, bias, draw)
    rights.append(dy.transpose(0, 1).flatten(1).sum(1))
    tight = 12 + 3 * w.nbytes // 2**20  # for pieces of the images, beside the weights
    for dtype, precision in arithmetics(torch):
        for last, cap in (False, 4096), (True, 4096), (False, tight):
            given = [in_order(tensor.to(dtype), last) for tensor in (dy, x, w)]
            keywords = {"algorithm": algorithm, "precision": precision, "workspace_mb": cap}
            keywords |= problem.options
            y = getattr(pyconv, problem.op)(*given[1:], bias.to(dtype), **keywords)
            backward = getattr(pyconv, f"{problem.op}_backward")
            results = y, *backward(*given, needs=("x", "w", "bias"), **keywords)
            for label, got, right in zip(("y", "dx", "dw", "dbias"), results, rights, strict=True):
                assert got.equal(right.round().to(dtype)), (label, dtype, precision, last, cap)


@each_family
@pytest.mark.parametrize("name", LAYERS)
def test_large_fused_layers_are_rounded_once(torch, device, name, algorithm):
    """Sums of a few hundred and residuals of halves are exact in float32, but not in 16 bits."""
    problem, draw = LAYERS[name], whole_numbers(torch, device)
    x, w = draw(problem.x), draw(problem.w)
    skip_unless_it_runs(problem, x, w, algorithm)
    residual, sums, _, _ = oracle(torch, problem, x, w, None, lambda shape: draw(shape) / 2)
    scale, bias = 37 * draw((2, problem.outputs))
    affine = (sums.movedim(1, -1) * scale + bias).movedim(-1, 1)
    epilogues = [
        ({"activation": "relu"}, affine.relu()),
        ({"residual": residual}, affine + residual),
        (
            {"residual": residual, "activation": ("leaky_relu", 0.25)},
            torch.nn.functional.leaky_relu(affine + residual, 0.25),
        ),
    ]
    for (dtype, precision), last, (fused, right) in product(
        arithmetics(torch), (False, True), epilogues
    ):
        keywords = problem.options | fused | {"algorithm": algorithm, "precision": precision}
        keywords |= {"scale": scale.to(dtype), "bias": bias.to(dtype)}
        if "residual" in fused:
            keywords["residual"] = in_order(residual.to(dtype), last)
        y = getattr(pyconv, problem.op)(in_order(x.to(dtype), last), w.to(dtype), **keywords)
        assert y.equal(right.round(decimals=3).to(dtype)), (list(fused), dtype, precision, last)


@each_family
@pytest.mark.parametrize("name", LAYERS)
def test_large_layers_keep_nan_to_its_own_terms(torch, device, name, algorithm):
    problem, draw = LAYERS[name], whole_numbers(torch, device)
    x, w, dy = draw(problem.x), draw(problem.w), draw(problem.y)
    skip_unless_it_runs(problem, x, w, algorithm)

    def passes(x, w, dy):
        return oracle(torch, problem, x, w, None, lambda _: dy)[1:]

    masks = [torch.zeros_like(tensor) for tensor in (x, w, dy)]
    for mask in masks[0], masks[2]:
        mask.view(-1)[torch.randint(mask.numel(), (20,), device=device)] = 1
    masks[0][-1, :, -1] = masks[1].view(-1)[0] = 1
    rights = passes(x, w, dy)
    # Each result that has a masked factor falls short of its count of terms.
    counts = passes(*map(torch.ones_like, masks))
    for right, count, clean in zip(rights, counts, passes(*(1 - m for m in masks)), strict=True):
        right[clean < count - 0.5] = torch.nan
    spoilt = [t.masked_fill(mask > 0, torch.nan) for t, mask in zip((x, w, dy), masks, strict=True)]
    for dtype, last in (torch.float32, False), (torch.float32, True), (torch.bfloat16, True):
        x, w, dy = (in_order(tensor.to(dtype), last) for tensor in spoilt)
        keywords = problem.options | {"algorithm": algorithm}
        y = getattr(pyconv, problem.op)(x, w, **keywords)
        dx, dw, _ = getattr(pyconv, f"{problem.op}_backward")(dy, x, w, **keywords)
        for label, got, right in zip(("y", "dx", "dw"), (y, dx, dw), rights, strict=True):
            assert got.allclose(right.round().to(dtype), 0, 0, True), (label, dtype, last)


PADDED = {
    "cooperative": conv((16, 128, 40, 64), 128, 3, padding=1),
    "ping-pong": conv((3, 64, 97, 101), 64, 5, padding=2),
    "strided": conv((8, 192, 63, 64), 96, 3, stride=2, padding=1),
    "dilated": conv((4, 128, 64, 64), 128, 3, padding=6, dilation=6, groups=2),
    "line": conv((5, 64, 9000), 128, 7, padding=3),
    "volume": conv((2, 64, 9, 32, 32), 64, 3, padding=1),
    "stacked": conv((20, 32, 64, 48), 32, 3, padding=1),
    "narrow rows": conv((6, 16, 70, 50), 40, 5, padding=2),
    "part of a row": conv((7, 72, 33, 16), 40, 3, padding=1),
    "split sum": conv((1, 1280, 8, 8), 128, 3, padding=1),
    "split taps": conv((1, 64, 8, 8), 64, 9, padding=4),
    "short pixels": conv((4, 24, 9024), 24, 7, padding=9, dilation=3),
    "wide stem": conv((24, 3, 128, 128), 112, 7, stride=2, padding=3),
    "diagonal": conv((4, 40, 37, 45), 40, 7, padding=3, groups=40),
    "merged": conv((12, 128, 28, 28), 128, 3, padding=1, groups=16),
    "few channels": conv((4, 3, 128, 128), 32, 7, padding=3),
    "depthwise": conv((8, 96, 64, 64), 96, 3, padding=1, groups=96),
    "strided depthwise": conv((8, 24, 64, 65), 24, 5, stride=2, padding=2, groups=24),
    "strided signals": conv((4, 24, 3001), 24, 5, stride=2, padding=2, groups=24),
}


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("name", PADDED)
def test_large_padded_layers_are_exact_on_integers(torch, device, name, mode):
    problem, draw = PADDED[name], whole_numbers(torch, device)
    x, w = draw(problem.x), draw(problem.w)
    dy, *rights = oracle(torch, problem, x, w, None, draw, mode)
    for dtype, last in product((torch.float32, torch.float16), (False, True)):
        given = [in_order(tensor.to(dtype), last) for tensor in (dy, x, w)]
        y = pyconv.conv(*given[1:], padding_mode=mode, **problem.options)
        dx, dw, _ = pyconv.conv_backward(*given, padding_mode=mode, **problem.options)
        for label, got, right in zip(("y", "dx", "dw"), (y, dx, dw), rights, strict=True):
            assert got.equal(right.round().to(dtype)), (label, dtype, last)


@pytest.mark.parametrize("mode", [None, "reflect"])
@pytest.mark.parametrize("name", ["stacked", "merged", "wide stem", "diagonal", "cooperative"])
@pytest.mark.parametrize("intruder", ["nan", "inf"])
def test_scattered_non_finite_pixels_reach_their_own_windows(torch, device, name, mode, intruder):
    """A weight that is really zero makes a NaN of them, and one that a reshaping adds does not."""
    problem, draw = PADDED[name], whole_numbers(torch, device)
    x, w = draw(problem.x), draw(problem.w)
    generator = torch.Generator(device).manual_seed(1)
    mask = torch.rand(x.shape, generator=generator, device=device) < 0.3 / w[0].numel()

    def forward(x, w):
        return oracle(torch, problem, x, w, None, draw, mode)[1].round()

    right = forward(x.masked_fill(mask, 0), w)
    for sign in -1, 0, 1:
        right[forward(mask.double(), (w == sign).double()) > 0] += sign * float(intruder)
    x[mask] = float(intruder)
    for dtype, precision in arithmetics(torch):
        keywords = problem.options | {"precision": precision, "padding_mode": mode or "zeros"}
        y = draw(right.shape).to(dtype)
        want = (right + y).to(dtype)
        y = in_order(y, last=True)
        pyconv.conv(in_order(x.to(dtype), last=True), w.to(dtype), residual=y, out=y, **keywords)
        assert y.allclose(want, 0, 0, True), (dtype, precision)


@each_family
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_16_bit_sum_of_equal_terms_loses_little_beyond_its_rounding(
    torch, device, dtype, algorithm
):
    """Tensor cores truncate as they add, so on such data all their errors have one sign."""
    dtype = getattr(torch, dtype)
    x = torch.full((1, 2048, 2048, 64), 0.0123, dtype=dtype, device=device)
    skip_unless_it_runs(LAYERS["ping-pong"], x[:, :64], x.new_empty(64, 64, 3, 3), algorithm)
    keywords = {"channels_last": True, "algorithm": algorithm}
    dw = pyconv.conv_backward(x, x, (64, 64, 1, 1), needs=("w",), workspace_mb=0.1, **keywords).w
    line = x.view(1, -1, 1, 2**16)[:, :256]
    y = pyconv.conv(line, line[0, :64].reshape(64, -1, 1, 1), **keywords)
    for got, terms in (dw, 2**22), (y, 2**16):
        right = terms * x[0, 0, 0, 0].double() ** 2
        assert (got.double() - right).abs().max() <= (torch.finfo(dtype).eps / 2 + 2**-11) * right


@each_family
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_faint_terms_after_a_bright_one_lose_no_more_than_their_types_rounding(
    torch, device, dtype, algorithm
):
    """Each is too small for a tensor core to add to the first. The last cancels the first, so that
    the result's own rounding hides nothing."""
    dtype, terms = getattr(torch, dtype), 2**15
    line = torch.full((terms,), 2**-11 * 0.98, dtype=dtype, device=device)
    line[0], line[-1] = 2**14, -(2**14)
    x = line.expand(1, 128, 128, terms).contiguous()
    probe = x.new_empty(64, 64, 3, 3)
    skip_unless_it_runs(LAYERS["ping-pong"], probe, probe, algorithm)
    y = pyconv.conv(x, x.new_ones(64, terms, 1, 1), channels_last=True, algorithm=algorithm)
    # Only the first term meets the faint ones, so the magnitudes that count are half of all.
    assert (y.double() - line.double().sum()).abs().max() <= torch.finfo(dtype).eps / 2 * 2**14


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_nan_in_x_spoils_only_the_weights_that_read_it(torch, device, dtype):
    """This weight gradient is taken from y to x, where x meets the zeros round y."""
    x, dy = torch.ones(2, 8, 32, 16, 16, dtype=getattr(torch, dtype), device=device)
    x[0, 5, 0, 0] = torch.nan
    dw = pyconv.conv_backward(dy, x, x.new_ones(32, 32, 3, 3), padding=1).w
    spoilt = torch.zeros_like(dw, dtype=torch.bool)
    spoilt[:, 5, :2, :2] = True
    assert dw.isnan().equal(spoilt)
    assert (dw[:, :, 2, 2] == 8 * 15 * 15).all()


@pytest.mark.parametrize("precision", ["full", "tf32"])
def test_a_weight_gradient_over_one_huge_layer_of_an_image_is_accurate(torch, device, precision):
    """A piece is at least a layer, so its sum must be carried whatever the cap."""
    generator = torch.Generator(device).manual_seed(0)
    x, dy = torch.randn(2, 1, 2, 1024, 1024, 16, generator=generator, device=device)
    keywords = {"precision": precision, "workspace_mb": 0.2, "channels_last": True}
    keywords |= {"needs": ("w",), "padding": (0, 0, 1)}
    dw = pyconv.conv_backward(dy, x, (16, 16, 1, 1, 3), **keywords).w[:, :, 0, 0, 1]
    right = dy.flatten(0, 3).double().T @ x.flatten(0, 3).double()
    assert (dw - right).norm() <= {"full": 5e-6, "tf32": 1e-3}[precision] * right.norm()
