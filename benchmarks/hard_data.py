"""The FFT's time on data that defeat FFTs, over its time on plain data of the same type.

The cases are `psf_63` and `reverb` of filters.json, on a CPU at a quarter of their size. Each
figure is the ratio of two shortest times: in CPU seconds on one thread, or on a GPU (with CuPy's
arrays) by the wall clock.
"""

import argparse
import importlib
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import pyconv
from pyconv import signal

Maker = Callable[[Any], Any]
SHAPES = {
    "cpu": {"psf_63": ((2048, 2048), (63, 63)), "reverb": ((2_000_000,), (48_001,))},
    "cuda": {"psf_63": ((4096, 4096), (63, 63)), "reverb": ((8_000_000,), (48_001,))},
}
rng = np.random.default_rng(0)


def scattered(share: float, value: float) -> Maker:
    return lambda x: np.where(rng.random(x.shape, np.float32) < share, value, x)


def rows(value: float) -> Maker:
    return lambda x: np.where(abs(coordinates(x)[0]) < 0.4, value, x)


def blobs(value: float) -> Maker:
    """They cover a third of the data, and are two or three kernels wide."""

    def make(x: Any) -> Any:
        waves = len(x) * (22 / 2048 if x.ndim == 2 else 30 / 2_000_000)
        height = math.prod(np.sin(waves * c) for c in coordinates(x))
        return np.where(height > 0.5**x.ndim * 0.9, value, x)

    return make


def coordinates(x: Any) -> tuple[Any, ...]:
    return np.ix_(*(np.linspace(-1, 1, n) for n in x.shape))


def gaussian(decay: float) -> Maker:
    return lambda w: np.exp(-decay * sum(c**2 for c in coordinates(w)))


def plain(w: Any) -> Any:
    return w


def signed(w: Any) -> Any:
    return rng.standard_normal(w.shape)


DATA: dict[str, tuple[Maker, Maker]] = {
    "signed, under signed weights": (signed, signed),
    "1e8 in one pixel of 10,000": (scattered(1e-4, 1e8), plain),
    "NaN in one pixel of 100": (scattered(0.01, np.nan), plain),
    "zeros over 40% of the rows": (rows(0), plain),
    "1e20 over the same rows": (rows(1e20), plain),
    "zeros in all but one pixel of 10,000, under a Gaussian": (
        lambda x: x * (rng.random(x.shape) < 1e-4),
        gaussian(12),
    ),
    "1e20 in one pixel of 100": (scattered(0.01, 1e20), plain),
    "blobs of NaN": (blobs(np.nan), plain),
    "blobs of infinity, under signed weights": (blobs(np.inf), signed),
    "blobs of zeros": (blobs(0), plain),
    "blobs of zeros, under a Gaussian": (blobs(0), gaussian(12)),
    "blobs of 1e20": (blobs(1e20), plain),
    "blobs of 1e20, under a Gaussian": (blobs(1e20), gaussian(12)),
    "blobs of zeros, under a Gaussian that falls to e⁻⁴⁰": (blobs(0), gaussian(40)),
}


def seconds(x: Any, w: Any) -> float:
    clock = time.thread_time if isinstance(x, np.ndarray) else time.perf_counter
    start = clock()
    signal.fftconvolve(x, w, "same")
    if not isinstance(x, np.ndarray):
        x.device.synchronize()
    return clock() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SHAPES), default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    shapes = SHAPES[arguments.device]
    arrays = importlib.import_module("numpy" if arguments.device == "cpu" else "cupy")
    pyconv.set_num_threads(1)
    cases = [(rng.random(x) * 250, rng.random(w)) for x, w in shapes.values()]
    print("| Data |", *(f"`{name}`, float32 | float64 |" for name in shapes))
    print("|---|" + "--:|--:|" * len(shapes))
    for name, (make_x, make_w) in DATA.items():
        cells = []
        for x, w in cases:
            pairs = [list(map(arrays.asarray, pair)) for pair in ((x, w), (make_x(x), make_w(w)))]
            for dtype in np.float32, np.float64:
                typed = [[array.astype(dtype) for array in pair] for pair in pairs]
                times = [[seconds(*pair) for pair in typed] for _ in range(arguments.repeats)]
                easy, hard = np.min(times, 0)
                cells.append(f"{hard / easy:.1f} |")
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    main()
