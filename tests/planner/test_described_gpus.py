"""The GPU's planners, run for cards that are only described, so that no GPU is needed.

A call on such a card runs all of its host code, and fails if a launch or a tensor map is past the
card's limits. No kernel runs and no memory is touched.
"""

import ctypes
import itertools
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import pyconv
import suites
from pyconv import ndimage, signal
from pyconv._explain import planned
from pyconv._filter import Filter, apply
from support import BFLOAT16, DTYPES, FLOAT16, FLOAT32, FLOAT64, random_calls
from support.cards import CARDS, Card
from support.random_norms import draw_norm

each_card = pytest.mark.parametrize("card", CARDS)


@cache
def pretend(card):
    """The number of a new GPU with this description."""
    library = ctypes.CDLL("libpyconv.so")  # the copy that is loaded
    number = ctypes.c_int32()
    arguments = card.architecture, card.multiprocessors, card.shared_kib << 10, ctypes.byref(number)
    if library.pyconv_internal_gpu_pretend(*arguments):
        pytest.skip("built without CUDA, or without Hopper's kernels")
    return number.value


class Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(Tensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Phantom:
    """An array of any size on a described GPU. It has a layout and an address, but no memory."""

    def __init__(self, gpu, shape, dtype, channels_last=False, skipped=0):
        self.gpu, self.shape, self.dtype, self.skipped = gpu, shape, np.dtype(dtype), skipped
        nesting = list(range(len(shape)))
        if channels_last and len(shape) > 2:
            nesting.append(nesting.pop(1))
        strides, stride = [0] * len(shape), self.dtype.itemsize
        for axis in reversed(nesting):
            strides[axis], stride = stride, stride * max(shape[axis], 1)
        element = np.empty(1, FLOAT16 if dtype == BFLOAT16 else dtype)
        self.layout = np.lib.stride_tricks.as_strided(element, shape, strides)

    def __dlpack_device__(self):
        return 2, self.gpu

    def __dlpack__(self, **_):
        capsule = self.layout.__dlpack__()
        tensor = capsule_pointer(capsule, b"dltensor").contents
        tensor.data = (1 << 50) + self.skipped * self.dtype.itemsize
        tensor.device_type, tensor.device = self.__dlpack_device__()
        if self.dtype == BFLOAT16:
            tensor.type_code = 4
        return capsule


def step(gpu, case, dtype, channels_last, **keywords):
    """Runs a benchmark case forward and backward, and returns the algorithms that took it."""
    operands = [
        Phantom(gpu, shape, dtype, channels_last, case.misaligned)
        for shape in (case.x, case.w)
        if shape is not None
    ]
    forward, keywords = getattr(pyconv, case.op), case.options | keywords
    y = forward(*operands, **keywords)
    assert y.device == f"cuda:{gpu}"
    names = {pyconv.explain(forward, *operands, **keywords).algorithm}
    if case.op == "im2col":
        pyconv.col2im(y, case.x[2:], **keywords)
    else:
        backward = getattr(pyconv, f"{case.op}_backward")
        backward(y, *operands, **keywords)
        names |= set(np.ravel(pyconv.explain(backward, y, *operands, **keywords).algorithm))
    return names - {None}


def cases(*names):
    chosen = (case for name in names for case, _ in suites.select(name, "cuda", [], [], ["f32"]))
    return [case for case in chosen if not case.op.endswith("backward")]


@each_card
def test_padding_that_no_window_reads_leaves_no_margins_to_fold(card):
    gpu = pretend(CARDS[card])
    x, w = Phantom(gpu, (2, 192, 1), FLOAT64, True), Phantom(gpu, (192, 64, 1), FLOAT64)
    options = {"stride": 3, "padding": [(0, 1)], "padding_mode": "reflect", "groups": 3}
    assert pyconv.conv_backward(pyconv.conv(x, w, **options), x, w, **options).x.shape == x.shape


@each_card
def test_filters_launch_within_the_cards_limits(card):
    gpu = pretend(CARDS[card])
    volume = Phantom(gpu, (1500, 1500, 1500), FLOAT32)
    assert ndimage.maximum_filter(volume, 5).shape == (1500, 1500, 1500)
    assert ndimage.uniform_filter(Phantom(gpu, (9, 7, 3), np.uint8), (3, 3, 1)).dtype == np.uint8
    for dtype, width in itertools.product((FLOAT32, FLOAT64), (3, 21, 255, 3001)):
        image = Phantom(gpu, (4000, 5000), dtype)
        assert ndimage.gaussian_filter(image, width / 8).shape == (4000, 5000)
        assert signal.fftconvolve(image, Phantom(gpu, (width, width), dtype), "same").dtype == dtype
        assert ndimage.uniform_filter(image, width).shape == (4000, 5000)
        assert ndimage.maximum_filter1d(Phantom(gpu, (10**7,), dtype), width**2).dtype == dtype


@pytest.mark.parametrize("shape", [(256, 256, 256), (64, 512, 512), (4096, 4096), (40, 1500, 1500)])
def test_separable_filters_have_no_array_of_their_size_between_passes(shape):
    x, axes = Phantom(pretend(CARDS["H100"]), shape, FLOAT32), tuple(range(len(shape)))
    for kind, size in itertools.product(("separable", "mean"), (5, 25, 63, 1001)):
        w = np.ones((1, size * len(axes)), FLOAT32) if kind == "separable" else None
        f = Filter(kind, axes, *([value] * len(axes) for value in (size, size // 2, "reflect")), w)
        if size < min(shape) and (kind, size) != ("separable", 1001):  # which takes the FFT
            assert planned(apply, f, x, x.dtype).args[0] < np.prod(shape) * 4 / 2, (kind, size)


@each_card
def test_benchmark_layers_launch_within_the_cards_limits(card):
    gpu, used = pretend(CARDS[card]), set()
    for case in cases("workloads", "odd", "cliffs", "padded"):
        for dtype in DTYPES:
            for channels_last in False, True:
                names = step(gpu, case, dtype, channels_last)
                used |= names if case.is_convolution else set()
    architecture = CARDS[card].architecture
    assert {"channelwise", "halo", "stencil", "gemm"} <= used
    assert ("diagonal" in used) == (card in ("A100", "H100"))
    assert ("implicit_sm90" in used) == (architecture == 90)
    assert "implicit_sm80" in used or architecture == 90
    assert "direct" not in used


@each_card
def test_capped_and_tf32_layers_launch_within_the_cards_limits(card):
    gpu = pretend(CARDS[card])
    for case in cases("workloads"):
        if case.is_convolution:
            assert step(gpu, case, FLOAT32, True, precision="tf32")
            assert step(gpu, case, FLOAT16, False, workspace_mb=16)


@each_card
def test_random_calls_launch_within_the_cards_limits(card):
    gpu, ran = pretend(CARDS[card]), set()
    for seed in range(400):
        dice = random_calls.Dice(f"{card} {seed}")
        call = random_calls.draw(dice, dice.choice([2**12, 2**16, 2**20]))
        last = call.keywords.pop("channels_last", False)
        operands = {
            name: Phantom(gpu, shape, "int64" if name == "indices" else call.dtype, last)
            for name, shape in call.operands.items()
        }
        function, keywords = getattr(pyconv, call.op), operands | call.options | call.keywords
        print(call)  # for a failure's report
        function(**keywords)
        for algorithm in pyconv.algorithms(call.op, "cuda") if "conv" in call.op else []:
            with suppress(pyconv.UnsupportedError):
                function(**keywords, algorithm=algorithm)
                ran.add(algorithm)
    assert ran >= {"halo", "stencil", "gemm", "direct"}


@each_card
def test_norms_launch_within_the_cards_limits(card):
    gpu = pretend(CARDS[card])
    for seed in range(600):
        dice = random_calls.Dice(f"{card} {seed}")
        call = draw_norm(dice, 2 ** dice.choice([8, 14, 20, 26, 33]))
        norm, last, skipped = call.norm, dice.chance(0.5), dice.chance(0.2)
        x = Phantom(gpu, call.shape, call.dtype, last, skipped)
        weight = Phantom(gpu, norm.parameter_shape(x.layout), call.dtype)
        running = {"running_mean": weight, "running_var": weight} if norm.frozen else {}
        keywords = {"residual": x if call.options["residual"] else None}
        keywords["workspace_mb"] = dice.choice([4096, 16]) if x.layout.size < 2**18 else 2**20
        print(call, last, skipped)  # for a failure's report
        if weight.layout.size > 2_130_706_431:
            with pytest.raises(pyconv.UnsupportedError, match="at most 2,130,706,431 channels"):
                norm(x, weight, **keywords, **running)
            continue
        y, mean, rstd = norm(x, weight, **keywords, **running)
        assert norm.gradients(y, x, mean, rstd, weight, **keywords).x.device == f"cuda:{gpu}"


@each_card
def test_3xtf32_is_chosen_only_where_tensor_cores_are_fast(card):
    """It alone packs channels-last weights, and beats cuBLAS on a 1 x 1 layer."""
    gpu, is_fast = pretend(CARDS[card]), card in ("A100", "H100")
    x = Phantom(gpu, (64, 256, 32, 32), FLOAT32, True)
    wide, point = (Phantom(gpu, (256, 256, size, size), FLOAT32, True) for size in (3, 1))
    assert (pyconv.explain(pyconv.conv, x, wide).workspace_bytes > 0) == is_fast
    assert (pyconv.explain(pyconv.conv, x, point).algorithm != "gemm") == is_fast


@each_card
def test_cublas_is_not_given_thousands_of_tiny_products(card):
    """In channels-first memory each sample is a product of its own."""
    gpu = pretend(CARDS[card])
    x, w = Phantom(gpu, (2000, 4096, 2), FLOAT16), Phantom(gpu, (128, 4096, 1), FLOAT16)
    plan = pyconv.explain(pyconv.conv_backward, pyconv.conv(x, w), x, w)
    assert plan.algorithm.w.startswith("implicit")


def test_few_pixels_go_to_cublas_only_beside_many_weights():
    """Loading it takes 70 MiB of the host's memory."""
    gpu = pretend(CARDS["H100"])
    tiny = suites.Case("tiny", "conv_transpose", [1, 8, 2, 3], [8, 1, 2, 2], {"stride": 2})
    heavy = suites.Case("heavy", "conv", [1, 1536, 7, 9], [1024, 1536, 3, 3], {"padding": 1})
    assert "gemm" not in step(gpu, tiny, FLOAT32, False)
    assert "gemm" in step(gpu, heavy, BFLOAT16, True)


def test_a_large_windows_maxima_are_found_first_if_the_cap_allows():
    gpu = pretend(CARDS["H100"])
    x = Phantom(gpu, (8, 4, 300, 300), FLOAT32)
    options = {"kernel_size": 13, "stride": 1, "dilation": 2}
    dy = pyconv.max_pool(x, **options)
    roomy, tight = (
        pyconv.explain(pyconv.max_pool_backward, dy, x, workspace_mb=cap, **options)
        for cap in (64, 1)
    )
    assert roomy.algorithm == "scatter"
    assert 8 * 8 * 4 * 276**2 <= roomy.workspace_bytes <= 64 * 2**20
    assert (tight.algorithm, tight.workspace_bytes) == ("direct", 0)


def test_a_large_window_slides_along_one_axis_at_a_time():
    gpu = pretend(CARDS["H100"])
    x = Phantom(gpu, (8, 4, 300, 300), FLOAT32)
    for cap, planes in (64, 32), (1, 2):
        plan = pyconv.explain(pyconv.avg_pool, x, 25, stride=1, workspace_mb=cap)
        assert plan.algorithm == "lines"
        assert plan.workspace_bytes == pytest.approx(planes * 300 * 276 * 4, abs=256)


def test_a_layer_with_few_channels_needs_no_packed_copy():
    gpu = pretend(CARDS["H100"])
    x, w = Phantom(gpu, (16, 10, 256, 256), FLOAT32), Phantom(gpu, (3, 10, 1, 2), FLOAT32)
    plan = pyconv.explain(pyconv.conv, x, w)
    assert (plan.algorithm, plan.workspace_bytes) == ("thin", 0)
    with pytest.raises(pyconv.UnsupportedError, match="32-bit"):
        pyconv.conv(Phantom(gpu, (2000, 10, 256, 256), FLOAT32), w, algorithm="thin")


def test_bfloat16_is_kept_from_cublas_on_turing():
    gpu = pretend(CARDS["T4"])
    x, w = Phantom(gpu, (8, 64, 32, 32), BFLOAT16), Phantom(gpu, (64, 64, 1, 1), BFLOAT16)
    assert pyconv.explain(pyconv.conv, x, w).algorithm == "implicit_sm80"


def test_a_launch_past_the_limits_is_noticed():
    """The smallest portable tile takes more than 16 KiB."""
    gpu = pretend(Card(80, 108, 16))
    x, w = Phantom(gpu, (8, 64, 32, 32), FLOAT32), Phantom(gpu, (64, 64, 3, 3), FLOAT32)
    with pytest.raises(pyconv.CudaError, match=r"sm_80 card cannot launch .* shared memory"):
        pyconv.conv(x, w, algorithm="implicit_sm80")
