"""Sharpens a blurred 3-D volume by Richardson-Lucy deconvolution, and times it beside SciPy.

    python examples/deconvolve.py [--device cuda] [--shape 64 128 128] [--sizes 3 5 7]

The same code runs on NumPy arrays and, with `--device cuda`, on CuPy's. The volume is simulated:
fluorescent beads, seen through a lopsided point-spread function (PSF), with photon noise.
"""

import argparse
import importlib
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import scipy.fft

import pyconv

Array = Any  # (depth, height, width), NumPy's or CuPy's
Filter = Callable[[Array], Array]

SLOW_SECONDS = 1.0  # a method that takes longer over an iteration is spared the larger sizes


def richardson_lucy(observed: Array, blur: Filter, adjoint: Filter, iterations: int) -> Array:
    """Climbs towards the volume under which the `observed` photon counts are likeliest."""
    estimate = np.ones_like(observed)
    sensitivity = adjoint(estimate)  # under 1 near the faces, where light leaves the volume
    for _ in range(iterations):
        estimate = improved(estimate, observed, sensitivity, blur, adjoint)
    return estimate


def improved(
    estimate: Array, observed: Array, sensitivity: Array, blur: Filter, adjoint: Filter
) -> Array:
    return estimate * adjoint(observed / (blur(estimate) + 1e-6)) / sensitivity


def by_pyconv(psf: Array) -> tuple[Filter, Filter]:
    """Convolution with `psf`, and its adjoint."""
    w = psf[None, None, ::-1, ::-1, ::-1].copy()  # flipped, since conv cross-correlates

    def blur(volume: Array) -> Array:
        return pyconv.conv(volume[None, None], w, padding="same")[0, 0]

    def adjoint(volume: Array) -> Array:
        return pyconv.conv_transpose(volume[None, None], w, padding="same")[0, 0]

    return blur, adjoint


def by_ndimage(psf: Array) -> tuple[Filter, Filter]:
    ndimage, keywords = scipy_for(psf, "ndimage"), {"weights": psf, "mode": "constant"}
    return partial(ndimage.convolve, **keywords), partial(ndimage.correlate, **keywords)


def by_fft(psf: Array) -> tuple[Filter, Filter]:
    """The PSF's sizes must be odd."""
    convolve = partial(scipy_for(psf, "signal").fftconvolve, mode="same")
    return partial(convolve, in2=psf), partial(convolve, in2=psf[::-1, ::-1, ::-1].copy())


METHODS = {"pyconv": by_pyconv, "ndimage": by_ndimage, "fftconvolve": by_fft}


def scipy_for(array: Array, name: str) -> Any:
    package = "scipy" if isinstance(array, np.ndarray) else "cupyx.scipy"
    return importlib.import_module(f"{package}.{name}")


def point_spread(size: int) -> Array:
    """A bent Gaussian, which is neither separable nor symmetric."""
    z, y, x = np.meshgrid(*[np.linspace(-2, 2, size)] * 3, indexing="ij")
    psf = np.exp(-(z**2) / 2 - (y - z / 4) ** 2 - (x - z**2 / 4) ** 2)
    return (psf / psf.sum()).astype(np.float32)


def beads(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Photons from each voxel: bright beads on a faint background."""
    return np.where(rng.random(shape) < 1e-3, 20_000, 10).astype(np.float32)


def best_seconds(work: Callable[[], Array]) -> float:
    """The best of two to ten runs."""
    times: list[float] = []
    while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 0.3):
        start = time.perf_counter()
        float(work()[0, 0, 0])  # which waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)


def compare(observed: Array, psfs: list[Array]) -> None:
    """Prints a table of each method's time for one iteration."""
    print(f"\nMilliseconds an iteration\n{'PSF':>6}" + "".join(f"{name:>13}" for name in METHODS))
    ones, seconds, fft_wins = np.ones_like(observed), dict.fromkeys(METHODS, 0.0), []
    for psf in psfs:
        for name, method in METHODS.items():
            work = partial(improved, ones, observed, ones, *method(psf))
            seconds[name] = best_seconds(work) if seconds[name] < SLOW_SECONDS else math.inf
        cells = [f"{1000 * s:.2f}" if s < math.inf else "-" for s in seconds.values()]
        print(f"{len(psf):>4}^3" + "".join(f"{cell:>13}" for cell in cells), flush=True)
        if seconds["fftconvolve"] < seconds["pyconv"]:
            fft_wins.append(f"{len(psf)}^3")
    print(f"The FFT beats pyconv at {', '.join(fft_wins) or 'none of these sizes'}.")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shape", type=int, nargs=3, default=[64, 128, 128])
    parser.add_argument("--sizes", type=int, nargs="+", default=[3, 5, 7, 9, 11, 13, 15, 21])
    parser.add_argument("--iterations", type=int, default=50)
    options = parser.parse_args(arguments)
    if min(options.shape) < 1 or any(size < 1 or size % 2 == 0 for size in options.sizes):
        parser.error("--shape must be positive, and --sizes positive and odd")
    xp = importlib.import_module("cupy" if options.device == "cuda" else "numpy")

    rng = np.random.default_rng(0)
    truth = xp.asarray(beads(tuple(options.shape), rng))
    blur, adjoint = by_pyconv(xp.asarray(point_spread(7)))
    observed = xp.asarray(rng.poisson(pyconv.to_device(blur(truth), "cpu")).astype(np.float32))
    restored = richardson_lucy(observed, blur, adjoint, options.iterations)
    for name, volume in [("observed", observed), ("restored", restored)]:
        error = float(((volume - truth) ** 2).sum() / (truth**2).sum()) ** 0.5
        print(f"Relative error of the {name} volume: {error:.3f}")

    with scipy.fft.set_workers(pyconv.get_num_threads()):
        compare(observed, [xp.asarray(point_spread(size)) for size in sorted(options.sizes)])


if __name__ == "__main__":
    main()
