"""What is particular to the CPU's convolution kernels: their tiles' limits, and their choice."""

import ctypes
import mmap
from pathlib import Path

import numpy as np
import pytest

import pyconv
from support import (
    BFLOAT16,
    FIRST,
    FLOAT32,
    FLOAT64,
    LAST,
    TOLERANCE,
    assert_close,
    gaussian,
    in_last_order,
    integers,
    reference,
)
from support.conv_checks import Variant, algorithm_names, check_all, has_amx
from support.conv_problems import conv, transposed
from support.data import DATA
from support.non_finite import NON_FINITE, sum_of_terms

FAST = [name for name in algorithm_names("cpu") if name not in ("direct", "amx")]
EVERY_PASS = [name for name in FAST if name != "scatter"]
# The FFT keeps spectra in the scratch, and those of a weight gradient are of whole images.
WITHOUT_SPECTRA = [name for name in EVERY_PASS if name != "fft"]

needs_amx = pytest.mark.skipif(not has_amx(), reason="needs a CPU with AMX")

# Each is too large for a thread's tile in one way, so that something else has to be cut up.
OVERSIZED = {
    "taps": conv((1, 1, 5300), 1, 5000),
    "taps in two axes": conv((1, 2, 45, 60), 2, (40, 41), groups=2),
    "strided taps": transposed((1, 2, 9), 2, 4100, stride=3, padding=7, groups=2),
    "dilation": conv((1, 2, 610, 620), 2, 3, dilation=300, groups=2),
    "dilated phases": transposed((1, 3, 9, 7), 3, 3, stride=(4, 3), dilation=(150, 200), groups=3),
    "stride": conv((1, 2, 700, 900), 2, 2, stride=(200, 150), padding=1, groups=2),
    "phases": transposed((1, 2, 3, 2), 2, (3, 2), stride=(250, 300), groups=2),
    "phases with taps": transposed((1, 5, 12), 1, 1024, stride=256),
    "bands of phases": transposed((2, 3, 70), 2, 5000, stride=2100, padding=((2500, 33),)),
    "bands without taps": transposed((1, 2, 2, 300), 9, (2, 70), stride=(1, 600)),
    "filters and overlaps": conv((1, 1, 90, 50), 300, (45, 41)),
    "padding": conv((1, 1, 2, 3), 1, 3, padding=(150, 300)),
    "channels": conv((1, 2500, 3, 4), 3, 2),
    "filters": conv((1, 2, 5, 4), 2500, 2),
    "groups": conv((1, 700, 4, 5), 700, 3, padding=1, groups=700),
    "batch": conv((5000, 1, 2, 3), 1, 2),
    "height": conv((1, 1, 9000, 3), 1, 3, padding=1),
    "depth": conv((1, 2, 700, 3, 3), 2, 3, padding=1),
    "tiles and channels": conv((3, 150, 21, 18), 170, 3, padding=1),
    "tiles and phases": transposed((2, 40, 19, 37), 36, (4, 9), stride=2, padding=1),
}


@pytest.mark.parametrize("algorithm", FAST)
@pytest.mark.parametrize("problem", OVERSIZED.values(), ids=OVERSIZED)
def test_problems_larger_than_the_tile(problem, algorithm):
    variants = [
        Variant(FLOAT32, layout=FIRST),
        Variant(FLOAT64, layout=LAST, accumulate=True),
        Variant(FLOAT64, layout=FIRST, workspace_mb=0),
        Variant(FLOAT32, layout=LAST, workspace_mb=16 if algorithm == "winograd" else 1),
    ]
    check_all([(problem, variant) for variant in variants], "cpu", algorithm)


def plans(problem, **keywords):
    """The plans of a problem's forward call and of its backward call."""
    x, w = np.empty(problem.x, FLOAT32), np.empty(problem.w, FLOAT32)
    keywords |= problem.options
    forward = pyconv.explain(getattr(pyconv, problem.op), x, w, **keywords)
    dy = np.empty(forward.output_shape, FLOAT32)
    return forward, pyconv.explain(getattr(pyconv, f"{problem.op}_backward"), dy, x, w, **keywords)


@pytest.mark.parametrize("workspace_mb", [4096, 16, 0])
@pytest.mark.parametrize(
    ("problem", "algorithm"),
    [
        (conv((4, 192, 40, 40), 192, 3, padding=1), "winograd"),
        (conv((4, 96, 40, 40), 48, 1), "implicit_gemm"),
        (conv((4, 96, 40, 40), 96, 3, stride=2), "implicit_gemm"),
        (transposed((4, 96, 40, 40), 48, 2, stride=2), "implicit_gemm"),
        (conv((4, 96, 12, 12), 96, 5, groups=96), "depthwise"),
        (conv((4, 1, 90, 90), 1, 7), "thin"),
    ],
    ids=repr,
)
def test_choice_hardly_depends_on_scratch(problem, algorithm, workspace_mb):
    forward, backward = plans(problem, workspace_mb=workspace_mb)
    if algorithm == "winograd" and workspace_mb == 0:
        algorithm = "implicit_gemm"
    assert forward.algorithm == backward.algorithm.x == backward.algorithm.w == algorithm


@pytest.mark.parametrize(
    "problem",
    [
        conv((4, 1, 50, 200), 64, (3, 200)),
        conv((2, 128, 3, 20, 20), 128, 3),
        transposed((16, 100, 2, 2), 64, 7),
        transposed((1, 514, 40), 1, 1200, stride=600),
    ],
    ids=repr,
)
def test_taps_that_miss_the_image_are_not_multiplied(problem):
    forward, backward = plans(problem, workspace_mb=0)
    assert (backward.algorithm.x if problem.op == "conv" else forward.algorithm) == "scatter"


# Some taps, or some planes of a volume, meet only zero padding.
MOSTLY_PADDING = {
    "causal frame": conv((2, 24, 1, 9, 10), 20, 3, padding=((2, 0), (1, 1), (1, 1))),
    "causal clip": conv((2, 24, 2, 9, 10), 72, 3, padding=((2, 0), (1, 1), (1, 1))),
    "planes with no tap": conv((1, 24, 3, 9, 8), 20, 3, padding=(4, 1, 1)),
    "strided planes": conv((1, 24, 5, 9, 8), 20, (5, 3, 3), stride=(2, 1, 1), padding=(4, 1, 1)),
    "dilated planes": conv((1, 24, 3, 9, 8), 20, 3, dilation=(2, 1, 1), padding=(2, 1, 1)),
    "long dilation": conv((2, 24, 7, 13), 20, 3, dilation=9, padding=9),
    "one pixel": conv((9, 24, 1, 1), 20, 5, padding=2),
    "one tap": conv((2, 24, 7, 9), 20, 1, stride=(1, 2), padding=(1, 0)),
    "transposed": transposed((1, 24, 2, 9, 8), 20, (5, 3, 3), padding=(2, 1, 1)),
    "not zeros": conv((1, 24, 1, 9, 8), 20, 3, padding=1, padding_mode="replicate"),
}


@pytest.mark.parametrize("algorithm", ["winograd", "implicit_gemm"])
@pytest.mark.parametrize("problem", MOSTLY_PADDING.values(), ids=MOSTLY_PADDING)
def test_skipping_zero_padding_leaves_out_no_term(problem, algorithm):
    variants = [Variant(data="gaussian"), Variant(FLOAT64, layout=LAST, data="gaussian")]
    variants += [Variant(layout=LAST, data=data) for data in NON_FINITE]
    check_all([(problem, variant) for variant in variants], "cpu", algorithm)


@pytest.mark.parametrize("algorithm", ["winograd", "implicit_gemm"])
def test_skipping_zero_padding_does_not_depend_on_the_cuts(algorithm, rng):
    x, w = gaussian(rng, (1, 136, 5, 13, 16), FLOAT32), gaussian(rng, (136, 136, 3, 3, 3), FLOAT32)
    keywords = {"padding": 1, "algorithm": algorithm}
    before, results = pyconv.get_num_threads(), []
    try:
        for threads in (1, 3, 23):
            pyconv.set_num_threads(threads)
            y = pyconv.conv(x, w, **keywords)
            results.append(
                [a.tobytes() for a in (y, *pyconv.conv_backward(y, x, w, **keywords)[:2])]
            )
    finally:
        pyconv.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("algorithm", WITHOUT_SPECTRA)
def test_scratch_does_not_grow_with_the_image(algorithm):
    channels = 1 if algorithm == "depthwise" else 32
    small, large = (
        plans(conv((1, channels, height, 512), channels, 3), algorithm=algorithm)
        for height in (512, 5120)
    )
    assert [plan.workspace_bytes for plan in small] == [plan.workspace_bytes for plan in large]


def dtype_for(algorithm):
    return BFLOAT16 if algorithm == "amx" else FLOAT32


@pytest.mark.parametrize("algorithm", [*EVERY_PASS, pytest.param("amx", marks=needs_amx)])
@pytest.mark.parametrize("accumulate", [False, True])
def test_nan_reaches_only_the_taps_that_read_it(algorithm, accumulate, rng):
    dtype = dtype_for(algorithm)
    x, dy = (
        integers(rng, shape, limit=1).astype(dtype) for shape in [(2, 3, 9, 21), (2, 3, 7, 19)]
    )
    x[1, 1, 4, -1] = np.nan  # under the last column of taps only
    w = np.ones((3, 1, 3, 3), dtype)
    want = reference.conv_backward(dy, x, w, groups=3)[1] + accumulate
    assert np.isnan(want).sum() == 3
    keywords = {"groups": 3, "algorithm": algorithm, "accumulate": accumulate}
    got = pyconv.conv_backward(dy, x, w.shape, needs=("w",), out=(None, w, None), **keywords).w
    np.testing.assert_array_equal(got.astype(FLOAT64), want)


@pytest.mark.parametrize("algorithm", WITHOUT_SPECTRA)
def test_one_chunk_of_millions_of_terms(algorithm, rng):
    x, dy = gaussian(rng, (1, 1, 1500, 1500), FLOAT32), gaussian(rng, (1, 1, 1498, 1498), FLOAT32)
    keywords = {"needs": ("w",), "algorithm": algorithm, "workspace_mb": 0}
    got = pyconv.conv_backward(dy, x, (1, 1, 3, 3), **keywords).w
    windows = np.lib.stride_tricks.sliding_window_view(x[0, 0].astype(FLOAT64), dy.shape[2:])
    want = np.einsum("abij,ij->ab", windows, dy[0, 0].astype(FLOAT64))
    assert_close(got[0, 0], want, "dw", TOLERANCE[FLOAT32])


@pytest.mark.parametrize(
    "algorithm", ["thin", "winograd", "implicit_gemm", pytest.param("amx", marks=needs_amx)]
)
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
@pytest.mark.parametrize("workspace_mb", [4096, 16, 0])
def test_work_cut_for_many_threads_gives_the_same_bits(op, algorithm, workspace_mb, rng):
    if algorithm == "amx" and workspace_mb < 32:
        pytest.skip("it needs a whole tile")
    function, backward = getattr(pyconv, op), getattr(pyconv, f"{op}_backward")
    dtype = dtype_for(algorithm)
    x, w = gaussian(rng, (1, 136, 70, 45), dtype), gaussian(rng, (136, 136, 4, 3), dtype)
    keywords = {"stride": (2, 1), "algorithm": algorithm, "workspace_mb": workspace_mb}
    before, results = pyconv.get_num_threads(), []
    try:
        for threads in (1, 3, 23):
            pyconv.set_num_threads(threads)
            y = function(x, w, **keywords)
            results.append([a.tobytes() for a in (y, *backward(y, x, w, **keywords)[:2])])
    finally:
        pyconv.set_num_threads(before)
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    ("algorithm", "groups", "filters"),
    [
        ("implicit_gemm", 1, 200),
        ("implicit_gemm", 12, 24),
        ("dot", 1, 7),
        ("thin", 1, 7),
        ("thin", 12, 12),
        ("depthwise", 168, 168),
    ],
)
@pytest.mark.parametrize("workspace_mb", [4096, 0])
def test_borders_cut_for_a_few_filters_give_the_same_bits_on_many_threads(
    algorithm, groups, filters, workspace_mb, rng
):
    channels = max(groups, 36)
    x, dy = (in_last_order(gaussian(rng, (1, c, 30, 41), FLOAT32)) for c in (channels, filters))
    w = gaussian(rng, (filters, channels // groups, 5, 5), FLOAT32)
    dy[0, 1, 0], dy[0, -2, :, -1] = np.nan, np.inf
    w[1, 0, 0], w[-2, -1, :, -1] = np.nan, np.inf
    options = {"padding": 2, "groups": groups}
    keywords = options | {"algorithm": algorithm, "workspace_mb": workspace_mb}
    before, results = pyconv.get_num_threads(), []
    try:
        for threads in (1, 3, 23):
            pyconv.set_num_threads(threads)
            y = pyconv.conv(x, w, **keywords)
            results.append((y, pyconv.conv_backward(dy, x, w, needs=("w",), **keywords).w))
    finally:
        pyconv.set_num_threads(before)
    for first, *others in zip(*results, strict=True):
        for other in others:
            np.testing.assert_array_equal(other, first)
    y = sum_of_terms(lambda x, w: reference.conv(x, w, **options), x, w)
    dw = sum_of_terms(
        lambda x, dy: reference.conv_backward(dy, x, np.zeros(w.shape), **options)[1], x, dy
    )
    for got, want in zip(results[0], (y, dw), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)


@pytest.mark.parametrize("mode", ["reflect", "symmetric", "replicate", "circular"])
def test_depthwise_items_fold_the_padding_of_their_own_targets(mode):
    def depthwise(shape, kernel, **options):
        return conv(shape, shape[1], kernel, groups=shape[1], padding_mode=mode, **options)

    layers = [
        depthwise((1, 48, 67, 50), 3, padding=1),
        depthwise((1, 19, 49, 66), (5, 4), stride=(3, 2), padding=((4, 1), (1, 3))),
        depthwise((2, 16, 9001), 4, dilation=3, padding=((9, 2),)),
        depthwise((1, 16, 9, 17, 30), 3, stride=(2, 1, 1), padding=(2, 1, 1)),
    ]
    variants = [Variant(), Variant(layout=LAST), Variant(BFLOAT16, layout=LAST, accumulate=True)]
    variants += [Variant(data=data) for data in NON_FINITE]
    check_all([(layer, variant) for layer in layers[1:3] for variant in variants], "cpu", None)
    check_all([(layer, variant) for layer in layers[::3] for variant in variants[:3]], "cpu", None)


@pytest.mark.parametrize("algorithm", ["depthwise", "thin", "winograd", "implicit_gemm"])
@pytest.mark.parametrize("arrange", [np.ascontiguousarray, in_last_order])
def test_fused_and_folded_results_do_not_depend_on_the_cuts(algorithm, arrange, rng):
    """Narrower items take other ways through the epilogue."""
    groups = {"depthwise": 40, "thin": 10}.get(algorithm, 1)
    x, residual = (arrange(gaussian(rng, (1, 40, 61, 147), FLOAT32)) for _ in range(2))
    w, (scale, bias) = (
        gaussian(rng, (40, 40 // groups, 3, 3), FLOAT32),
        gaussian(rng, (2, 40), FLOAT32),
    )
    window = {"padding": 1, "groups": groups, "padding_mode": "replicate"}
    fused = window | {"scale": scale, "activation": "gelu"}
    before, results = pyconv.get_num_threads(), []
    try:
        for threads in (1, 3, 23):
            pyconv.set_num_threads(threads)
            y = residual.copy("K")
            pyconv.conv(x, w, bias, residual=y, out=y, algorithm=algorithm, **fused)
            z = pyconv.conv(x, w, bias, residual=residual, algorithm=algorithm, **fused)
            dx = pyconv.conv_backward(y, x, w, needs="x", algorithm=algorithm, **window).x
            results.append([a.tobytes() for a in (y, z, dx)])
    finally:
        pyconv.set_num_threads(before)
    assert results[0] == results[1] == results[2]
    assert results[0][0] == results[0][1]
    assert_close(y, reference.conv(x, w, bias, residual=residual, **fused))


def before_a_closed_page(image):
    """A channels-last copy, such that reading past its end is a segmentation fault."""
    size = -(-image.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    page = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(page, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    pixels = np.moveaxis(image, 1, -1)
    copy = memory[size - image.nbytes : size].view(image.dtype).reshape(pixels.shape)
    copy[...] = pixels
    return np.moveaxis(copy, -1, 1)


@pytest.mark.parametrize("algorithm", ["implicit_gemm", pytest.param("amx", marks=needs_amx)])
@pytest.mark.parametrize(
    "problem",
    [
        conv((2, 64, 8, 16), 40, 1),
        conv((3, 64, 37, 29), 32, 1),
        conv((1, 32, 1, 1), 32, 1),
        conv((5, 6, 9, 1), 20, 1),
        conv((2, 96, 31, 33), 64, 1, groups=2),
        conv((2, 600, 5, 7), 33, 1),
        conv((1, 32, 2001), 24, 1, stride=3),
        conv((2, 32, 21, 21), 24, 1, stride=2, padding=1),
        transposed((2, 64, 23, 19), 48, 2, stride=2),
        transposed((1, 32, 3, 5, 7), 20, 2, stride=3, dilation=2),
        transposed((2, 64, 45), 16, 4, stride=4, padding=3, groups=2),
    ],
    ids=repr,
)
def test_a_source_with_no_halo_is_read_within_its_bounds(problem, algorithm, rng):
    dtype = dtype_for(algorithm)
    x, w = (integers(rng, shape, limit=1).astype(dtype) for shape in (problem.x, problem.w))
    x[0, -1].flat[-1] = np.nan
    function = getattr(pyconv, problem.op)
    got = function(before_a_closed_page(x), w, algorithm=algorithm, **problem.options)
    want = getattr(reference, problem.op)(x, w, **problem.options)
    np.testing.assert_array_equal(got.astype(FLOAT64), want)


@pytest.mark.parametrize("workspace_mb", [4096, 1, 0.25])
@pytest.mark.parametrize("padding_mode", ["zeros", "reflect", "replicate"])
@pytest.mark.parametrize(
    "problem",
    [
        conv((2, 21, 40, 37), 21, 3, padding=1, groups=21),
        conv((1, 5, 7, 900), 5, 3, padding=(1, 0), groups=5),
        conv((1, 19, 6, 2500), 19, (3, 1), padding=(1, 0), groups=19),
        conv((1, 24, 70, 66), 24, (4, 7), stride=(2, 3), dilation=(3, 1), padding=2, groups=24),
        conv((3, 35, 500), 35, 9, stride=5, dilation=10, groups=35),
        conv((1, 9, 21, 20, 22), 9, 2, dilation=(1, 2, 1), padding=(1, 0, 1), groups=9),
        conv((1, 17, 45, 50), 17, 10, stride=5, padding=1, groups=17),
        conv((1, 150, 30, 30), 150, 3, padding=1, groups=150),
    ],
    ids=repr,
)
def test_depthwise_layers_whose_idle_lanes_meet_other_pixels(
    problem, padding_mode, workspace_mb, rng
):
    """A NaN in the first channel lies just after the last channel of the pixel before."""
    options = problem.options | {"padding_mode": padding_mode}
    keywords = options | {"algorithm": "depthwise", "workspace_mb": workspace_mb}
    x, w = (integers(rng, shape).astype(FLOAT32) for shape in (problem.x, problem.w))
    dy = integers(rng, reference.conv(x, w, **options).shape).astype(FLOAT32)
    x[0, 0].flat[x[0, 0].size // 2] = np.nan
    y = pyconv.conv(before_a_closed_page(x), w, **keywords)
    dx, dw, _ = pyconv.conv_backward(*map(before_a_closed_page, (dy, x)), w, **keywords)
    wanted = reference.conv(x, w, **options), *reference.conv_backward(dy, x, w, **options)[:2]
    for got, want in zip((y, dx, dw), wanted, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("groups", [1, None], ids=["dense", "depthwise"])
@pytest.mark.parametrize("filters", [3, 9, 21, 67, 259, 281])
def test_results_that_hold_their_sums_leave_their_neighbours_alone(filters, groups, dtype, rng):
    channels, groups = (5, 1) if groups else (filters, filters)
    shapes = (2, channels, 9, 40), (filters, channels // groups, 1, 2), (filters,)
    x, w, bias = (integers(rng, shape).astype(dtype) for shape in shapes)
    options = {"groups": groups, "activation": "relu"}
    whole = in_last_order(np.full((2, filters + 7, 9, 39), -5, dtype))
    algorithm = "implicit_gemm" if groups == 1 else "depthwise"
    pyconv.conv(in_last_order(x), w, bias, out=whole[:, 2:-5], algorithm=algorithm, **options)
    np.testing.assert_array_equal(whole[:, 2:-5], reference.conv(x, w, bias, **options))
    np.testing.assert_array_equal(np.delete(whole, np.s_[2:-5], axis=1), -5)


def test_amx_runs_where_the_processor_has_it(capsys):
    pyconv.show_config()
    is_built = "avx512" in capsys.readouterr().out
    x, w = np.ones((2, 64, 14, 14), BFLOAT16), np.ones((64, 64, 3, 3), BFLOAT16)
    if is_built and "amx_bf16" in Path("/proc/cpuinfo").read_text().split():
        assert pyconv.explain(pyconv.conv, x, w).algorithm == "amx"
    else:
        with pytest.raises(pyconv.UnsupportedError, match="needs a CPU with AMX"):
            pyconv.conv(x, w, algorithm="amx")


@needs_amx
@pytest.mark.parametrize("problem", OVERSIZED.values(), ids=OVERSIZED)
def test_amx_on_problems_larger_than_the_tile(problem):
    last = Variant(BFLOAT16, layout=LAST, accumulate=True)
    variants = [last, Variant(BFLOAT16, layout=FIRST, workspace_mb=32)]
    check_all([(problem, variant) for variant in variants], "cpu", "amx")


@needs_amx
@pytest.mark.parametrize("data", DATA)
def test_amx_keeps_the_error_bound(data):
    problems = [conv((2, 40, 13, 18), 48, 3, padding=1), transposed((2, 3, 9, 20), 5, 4, stride=2)]
    variant = Variant(BFLOAT16, layout=LAST, data=data)
    check_all([(problem, variant) for problem in problems], "cpu", "amx")


@needs_amx
def test_amx_keeps_small_terms_in_a_long_sum():
    """The first and the last term cancel. Added to the first, a step's other terms would vanish."""
    x = np.ones((1, 2**20, 1), BFLOAT16)
    x[0, 0], x[0, -1] = 2**30, -(2**30)
    y = pyconv.conv(x, np.ones_like(x), algorithm="amx")
    samples = x.reshape(-1, 1, 1)
    keywords = {"needs": ("w",), "algorithm": "amx"}
    dw = pyconv.conv_backward(np.ones_like(samples), samples, (1, 1, 1), **keywords).w
    np.testing.assert_allclose([float(y.item()), float(dw.item())], 2**20, atol=2e-5 * 2**31)


def test_a_huge_prime_number_of_filters_is_planned():
    filters = 2**40 - 87
    shape = pyconv.output_shape(pyconv.conv, (1, 1, 8, 8), (filters, 1, 7, 7))
    assert shape == (1, filters, 2, 2)
