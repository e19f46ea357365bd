"""Runs a small case of every GPU kernel, quickly enough for compute-sanitizer to watch.

Any arguments name convolution algorithms to leave out.
"""

import contextlib
import itertools
import sys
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
    ((1, 1024, 4, 4), (128, 1024, 3, 3), {"padding": 1}),  # split-K in every pass
    ((1, 1, 4, 24, 24), (16, 1, 3, 3, 3), {"padding": 1}),  # unfolded
    ((40, 8, 6, 6), (8, 8, 3, 3), {"workspace_mb": 0.02}),  # many pieces
]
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
]
# Short and long sets, few and many, with and without whole vectors.
NORMS = [(2, 6, 7), (3, 64, 8, 8), (2, 4, 40_000), (700, 24, 2), (2, 1030, 3), (33, 4096, 1)]
FACTORS = [(2, 8, 9, 16), (8, 1, 1), (2, 1, 9, 16), (16,), ()]


def run_norms(x: Any, weight: Any) -> None:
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


def run_filters(rng: np.random.Generator) -> None:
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


def main() -> None:
    rng = np.random.default_rng(0)
    algorithms = [name for name in pyconv.algorithms("conv", "cuda") if name not in sys.argv]
    for dtype, channels_last in itertools.product(("f8", "f4", "f2", "c8"), (False, True)):

        def array(shape, nan=False, dtype=dtype, channels_last=channels_last):
            values = rng.standard_normal(shape).astype(dtype)
            if nan:
                values.flat[0] = np.nan
            if channels_last and len(shape) > 2:
                values = np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
            return pyconv.to_device(values, "cuda")

        precisions = ("full", "tf32") if dtype == "f4" else ("full",)
        for (x, w, keywords), algorithm, precision in itertools.product(
            CONVOLUTIONS, algorithms, precisions
        ):
            x, w = array(x), array(w)
            keywords = keywords | {"algorithm": algorithm, "precision": precision}
            with contextlib.suppress(pyconv.UnsupportedError):
                y = pyconv.conv(x, w, array(w.shape[:1]), **keywords)
                for activation in ("relu", "gelu") if dtype != "c8" else (None,):
                    pyconv.conv(x, w, residual=y, activation=activation, **keywords)
                pyconv.conv_backward(y, x, w, needs=("x", "w", "bias"), **keywords)
                if x.size < 10_000 and w.size < 100_000:  # for the repairs
                    x, w = array(x.shape, nan=True), array(w.shape, nan=True)
                    pyconv.conv_backward(pyconv.conv(x, w, **keywords), x, w, **keywords)

        for shape, size, keywords in WINDOWS if dtype != "c8" else []:
            x = array(shape)
            y, indices = pyconv.max_pool(x, size, return_indices=True, **keywords)
            pyconv.max_pool_backward(y, shape, size, indices=indices, **keywords)
            pyconv.max_pool_backward(pyconv.max_pool(x, size, **keywords), x, size, **keywords)
            pyconv.avg_pool_backward(pyconv.avg_pool(x, size, **keywords), x, size, **keywords)
            pyconv.col2im(pyconv.im2col(x, size, **keywords), shape[2:], size, **keywords)

        for shape in NORMS if dtype != "c8" else []:
            run_norms(array(shape), array(shape[1:2]))

        for shape in FACTORS:
            x, y = array(FACTORS[0]), array(shape)
            pyconv.multiply_double_backward(x * y, x, y, *pyconv.multiply_backward(x, x, y))

    if "implicit_sm90" in algorithms:  # more tiles than multiprocessors
        for dtype in "f4", "f2":
            x, w = (pyconv.to_device(np.ones(shape, dtype), "cuda") for shape in LONG)
            with contextlib.suppress(pyconv.UnsupportedError):
                pyconv.conv(x, w, algorithm="implicit_sm90")
    run_filters(rng)
    pyconv.cuda.synchronize()


if __name__ == "__main__":
    main()
