"""Runs a small case of every GPU kernel, quickly enough for compute-sanitizer to watch.

The sanitizer's tools are slow, so several processes can each take a share of the cases.
"""

import argparse
import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import pyconv
from pyconv import ndimage, signal

# x, w, keywords
CONVOLUTIONS = [
    ((2, 64, 7, 8), (136, 64, 3, 3), {"padding": 1}),
    ((1, 33, 5, 9), (24, 33, 3, 3), {"stride": 2, "padding": 1}),
    ((2, 3, 12, 17), (40, 3, 5, 4), {"stride": 2, "padding": 2}),
    ((2, 16, 9, 9), (16, 1, 5, 5), {"padding": 2, "groups": 16}),
    ((2, 12, 9, 7), (12, 1, 3, 3), {"padding": 1, "groups": 12}),
    ((2, 12, 9, 7), (12, 1, 3, 3), {"stride": 2, "groups": 12}),
    ((1, 32, 3, 4, 5), (32, 8, 2, 2, 2), {"stride": 2, "groups": 4}),
    ((2, 3, 700), (3, 1, 4), {"padding": 3, "groups": 3}),  # a signal, with ends and a middle
    ((1, 8, 6, 36), (8, 1, 3, 34), {"padding": (1, 17), "groups": 8}),  # two bands for a row
    ((2, 24, 40), (16, 24, 1), {}),
    ((8, 32, 8, 16), (24, 32, 3, 3), {"padding": 1}),  # lines of whole steps
    ((1, 2, 3, 3, 4, 4), (2, 2, 2, 2, 2, 2), {}),
    ((2, 64, 9, 16), (64, 64, 3, 3), {"padding": 1, "padding_mode": "reflect"}),
    ((2, 8, 9, 7), (8, 1, 3, 3), {"padding": 1, "groups": 8, "padding_mode": "circular"}),
    ((1, 1, 20, 21), (1, 1, 19, 19), {"padding": 2, "padding_value": 1}),  # a sum that is carried
    ((1, 8320, 2, 4), (8, 8320, 1, 1), {}),  # the same on tensor cores, and split-K in cuBLAS
    ((2, 24, 64), (24, 24, 5), {"padding": 6, "dilation": 3}),  # short pixels on a lone line
    ((1, 1, 4, 24, 24), (16, 1, 3, 3, 3), {"padding": 1}),  # unfolded
    ((40, 8, 6, 6), (8, 8, 3, 3), {"workspace_mb": 0.02}),  # many pieces
]
# Hopper's kernel splits these sums, along the channels and along the taps.
SPLIT = [((1, 1024, 4, 4), (128, 1024, 3, 3)), ((2, 64, 10, 10), (64, 64, 9, 9))]
HAVE_TF32 = "implicit_sm90", "implicit_sm80", "gemm"
LONG = (1, 16, 40_000), (48, 16, 2)
# x, kernel size, keywords
WINDOWS = [
    ((1, 8, 8, 16), 3, {"stride": 2, "padding": 1}),
    ((1, 8, 4, 16), 2, {"stride": 2}),
    ((1, 2, 20, 9), 7, {"stride": 1, "padding": 3}),
    ((2, 8, 9, 11), 3, {"stride": 2, "padding": 1}),
    ((1, 3, 7, 33), 5, {"stride": 1, "padding": 2}),
    ((2, 16, 32, 32), 16, {"stride": 16}),
    ((1, 5, 4, 5, 6), 2, {"stride": 2}),
    ((3, 8, 14, 14), 14, {}),
    ((1, 67, 5, 6), (2, 4), {"stride": 1}),  # packs within a pixel
    ((1, 2, 700), 130, {"stride": 1, "padding": 60}),
    ((1, 3, 40, 45), (17, 26), {"stride": 1, "padding": 8}),  # one axis at a time
]
# Short and long sets, few and many, with and without whole vectors.
NORMS = [(2, 6, 7), (3, 64, 8, 8), (2, 4, 40_000), (700, 24, 2), (2, 1030, 3), (33, 4096, 1)]
FACTORS = [(2, 8, 9, 16), (8, 1, 1), (2, 1, 9, 16), (16,), ()]

Array = Callable[..., Any]  # makes one of a shape


def draw(dtype: str, channels_last: bool, shape: tuple[int, ...], nan: bool = False) -> Any:
    values = np.random.default_rng(0).standard_normal(shape).astype(dtype)
    if nan:
        values.flat[0] = np.nan
    if channels_last and len(shape) > 2:
        values = np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
    return pyconv.to_device(values, "cuda")


def run_convolution(array: Array, *shapes: tuple[int, ...], **keywords: Any) -> None:
    x, w = map(array, shapes)
    with contextlib.suppress(pyconv.UnsupportedError):
        y = pyconv.conv(x, w, array(w.shape[:1]), **keywords)
        for activation in (None,) if x.dtype.kind == "c" else ("relu", "gelu"):
            pyconv.conv(x, w, residual=y, activation=activation, **keywords)
        pyconv.conv_backward(y, x, w, needs=("x", "w", "bias"), **keywords)
        if x.size < 10_000 and w.size < 100_000:  # for the repairs
            x, w = array(x.shape, nan=True), array(w.shape, nan=True)
            pyconv.conv_backward(pyconv.conv(x, w, **keywords), x, w, **keywords)


def run_long_convolution(array: Array) -> None:
    """Hopper's kernel, with more tiles than multiprocessors."""
    with contextlib.suppress(pyconv.UnsupportedError):
        pyconv.conv(*map(array, LONG), algorithm="implicit_sm90")


def run_windows(array: Array, shape: tuple[int, ...], size: Any, **keywords: Any) -> None:
    x = array(shape)
    y, indices = pyconv.max_pool(x, size, return_indices=True, **keywords)
    pyconv.max_pool_backward(y, shape, size, indices=indices, **keywords)
    pyconv.max_pool_backward(pyconv.max_pool(x, size, **keywords), x, size, **keywords)
    pyconv.avg_pool_backward(pyconv.avg_pool(x, size, **keywords), x, size, **keywords)
    pyconv.col2im(pyconv.im2col(x, size, **keywords), shape[2:], size, **keywords)


def run_products(array: Array) -> None:
    for shape in FACTORS:
        x, y = array(FACTORS[0]), array(shape)
        pyconv.multiply_double_backward(x * y, x, y, *pyconv.multiply_backward(x, x, y))


def run_norms(array: Array, shape: tuple[int, ...]) -> None:
    x, weight = array(shape), array(shape[1:2])
    running = {"running_mean": weight * 0, "running_var": weight * weight}
    frozen = {"training": False}
    kinds: list[tuple[str, dict[str, Any], dict[str, Any]]] = [
        ("batch", {}, running), ("batch", frozen, running), ("group", {"groups": 2}, {}),
        ("instance", {}, {}), ("layer", {"axis": 1}, {}), ("rms", {"axis": 1}, {}),
    ]  # fmt: skip
    for (kind, keywords, statistics), activation in itertools.product(
        kinds, (None, "relu", "silu")
    ):
        keywords = keywords | {"weight": weight, "activation": activation}
        keywords["residual"] = x if activation else None
        forward, backward = (getattr(pyconv, f"{kind}_norm{end}") for end in ("", "_backward"))
        y, mean, rstd = forward(x, return_stats=True, **keywords, **statistics)
        backward(y, x, mean, rstd, needs=("x", "weight", "residual"), **keywords)


def run_filters() -> None:
    rng = np.random.default_rng(0)
    for dtype, mode in itertools.product(("f8", "f4", "u1"), ("constant", "reflect")):
        for shape, size in ((70, 200), 17), ((20, 30, 3), (4, 3, 1)), ((9000,), 40):
            x = pyconv.to_device((rng.random(shape) * 200).astype(dtype), "cuda")
            ndimage.gaussian_gradient_magnitude(x, 1, mode=mode)
            ndimage.uniform_filter(x, size, mode=mode)
            ndimage.minimum_filter(x, size, mode=mode)
            ndimage.laplace(x, mode=mode)
            signal.resample_poly(x, 3, 2)
    for dtype in "f8", "f4":  # long boxes, and steps in place
        for shape, size in ((40_000,), 30_000), ((200, 2000), (1300, 2500)), ((40, 50, 60), 39):
            ndimage.uniform_filter(pyconv.to_device(rng.random(shape).astype(dtype), "cuda"), size)
    for dtype in "f8", "f4":  # by FFT, with every round of its guard
        image = rng.standard_normal((500, 600)).astype(dtype)
        image[:150], image[300, 9], image[400, 9] = 0, np.nan, 1e20
        image[450:, :50] = np.inf
        signal.fftconvolve(
            pyconv.to_device(image, "cuda"), rng.random((90, 90)).astype(dtype), "same"
        )


def cases(algorithms: list[str]) -> Iterator[partial[None]]:
    for dtype, channels_last in itertools.product(("f8", "f4", "f2", "c8"), (False, True)):
        array = partial(draw, dtype, channels_last)
        # Only `halo` has complex kernels. The others run real ones, on copies that are made alike.
        names = ["halo", "implicit_sm80"] if dtype == "c8" else algorithms
        for (x, w, keywords), name in itertools.product(CONVOLUTIONS, names):
            case = partial(run_convolution, array, x, w, algorithm=name, **keywords)
            yield case
            if dtype == "f4" and name in HAVE_TF32:
                yield partial(case, precision="tf32")
        for x, w in SPLIT if dtype in ("f4", "f2") else []:
            yield partial(run_convolution, array, x, w, algorithm="implicit_sm90", padding=1)
        yield partial(run_products, array)
        if dtype == "c8":
            continue
        for shape, size, keywords in WINDOWS:
            yield partial(run_windows, array, shape, size, **keywords)
        for shape in NORMS:
            yield partial(run_norms, array, shape)
    for dtype in "f4", "f2":
        yield partial(run_long_convolution, partial(draw, dtype, False))
    yield partial(run_filters)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without", metavar="ALGORITHM", help="one of convolution's")
    parser.add_argument("--shares", type=int, default=1)
    parser.add_argument("--share", type=int, default=0, help="which of them, from 0")
    arguments = parser.parse_args()
    algorithms = [name for name in pyconv.algorithms("conv", "cuda") if name != arguments.without]
    for case in itertools.islice(cases(algorithms), arguments.share, None, arguments.shares):
        case()
    pyconv.cuda.synchronize()


if __name__ == "__main__":
    main()
