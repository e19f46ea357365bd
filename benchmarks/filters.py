"""The filters of filters.json, against the fastest of SciPy and OpenCV, or of CuPy on a GPU.

Data are uniform in [0, 250), and kernels in [0, 1). A peer may make the call itself, `fftconvolve`,
`oaconvolve` or OpenCV's equivalent, with every core. Times are medians by the wall clock, with the
sides taking turns and allocation included. Each result is first checked against SciPy's or CuPy's.
"""

import argparse
import importlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import cv2
import numpy as np
import scipy.fft
from matplotlib.figure import Figure

import clocks
import pyconv

PEER = {"cpu": "scipy", "cuda": "cupyx.scipy"}
PLOTTED_SHAPE = [2048, 2048]
# CuPy compiles kernels for each size, which takes far longer than the timing.
PLOTTED_SIZES = {"cpu": [3, 5, 9, 15, 25, 41, 63, 101, 161, 255], "cuda": [3, 9, 25, 63, 127, 255]}


@dataclass
class Case:
    name: str
    call: str
    shape: list[int]
    dtype: str
    kernel: list[int] | None = None
    args: dict[str, Any] = field(default_factory=dict)

    def function(self, package: str) -> Any:
        module, name = self.call.split(".")
        return getattr(importlib.import_module(f"{package}.{module}"), name)

    def operands(self, device: str) -> list[Any]:
        rng = np.random.default_rng(0)
        arrays = importlib.import_module("numpy" if device == "cpu" else "cupy")
        values = [rng.random(self.shape) * 250] + ([rng.random(self.kernel)] if self.kernel else [])
        return [arrays.asarray(array.astype(self.dtype)) for array in values]


def opencv_call(case: Case, x: Any, *kernel: Any) -> clocks.Call | None:
    name, edge = case.call.partition(".")[2], cv2.BORDER_REFLECT
    if x.ndim != 2 and x.shape[2:] != (3,):
        return None
    if kernel:
        return partial(cv2.filter2D, x, -1, kernel[0], borderType=edge)
    if name == "gaussian_filter":
        sigma = float(np.ravel(case.args["sigma"])[0])
        taps = 2 * int(4 * sigma + 0.5) + 1
        return partial(cv2.GaussianBlur, x, (taps, taps), sigma, borderType=edge)
    box = (case.args["size"],) * 2
    if name == "uniform_filter":
        return partial(cv2.blur, x, box, borderType=edge)
    return partial(cv2.dilate, x, np.ones(box, np.uint8), borderType=edge)


def peer_calls(case: Case, device: str, operands: list[Any]) -> Iterator[tuple[str, clocks.Call]]:
    library = "SciPy" if device == "cpu" else "CuPy"
    # The time of its direct sums only grows from here, and they have already lost.
    if case.call != "ndimage.correlate" or operands[1].size <= 1024:
        yield library, partial(case.function(PEER[device]), *operands, **case.args)
    signal = importlib.import_module(f"{PEER[device]}.signal")
    for name in ("fftconvolve", "oaconvolve") if case.kernel else ():
        yield library, partial(getattr(signal, name), *operands, mode="same")
    if device == "cpu" and (call := opencv_call(case, *operands)):
        yield "OpenCV", call


def check(case: Case, device: str) -> None:
    operands = case.operands(device)
    ours, theirs = (case.function(p)(*operands, **case.args) for p in ("pyconv", PEER[device]))
    error = float(abs(ours.astype(float) - theirs).max())
    allowed = len(case.shape) if ours.dtype.kind in "iu" else 2e-5 * float(abs(theirs).max())
    if ours.dtype != theirs.dtype or not error <= allowed:
        raise SystemExit(f"{case.name}: the result is {ours.dtype}, with an error of {error}")


def measure(case: Case, device: str, repeats: int) -> tuple[float, float, str]:
    """pyconv's seconds, and the fastest peer's seconds and name."""
    operands, clock = case.operands(device), clocks.burst_clock(device, 1)
    ours = partial(case.function("pyconv"), *operands, **case.args)
    peers = list(peer_calls(case, device, operands))
    clock(ours)
    first = [min(clock(call)[0] for _ in range(2)) for _, call in peers]
    peers = [peer for peer, seconds in zip(peers, first, strict=True) if seconds < 2 * min(first)]
    own, *others = clocks.medians(clock, [ours, *(call for _, call in peers)], repeats, 5)
    return own[0], *min((time[0], name) for time, (name, _) in zip(others, peers, strict=True))


def plotted_case(name: str, size: int) -> Case:
    case = Case(name, f"ndimage.{name}", PLOTTED_SHAPE, "float32")
    if name == "correlate":
        case.kernel = [size, size]
    else:
        case.args = {"sigma": (size - 1) / 8} if "gaussian" in name else {"size": size}
    return case


def plot(device: str, repeats: int, path: Path) -> None:
    figure = Figure(figsize=(10, 3), layout="constrained")
    names = ["correlate", "gaussian_filter", "uniform_filter", "maximum_filter"]
    sizes = PLOTTED_SIZES[device]
    for axes, name in zip(figure.subplots(1, len(names), sharey=True), names, strict=True):
        times = [measure(plotted_case(name, size), device, repeats)[:2] for size in sizes]
        axes.loglog(sizes, np.array(times) * 1e3, marker=".", label=["pyconv", "fastest peer"])
        axes.set(title=name, xlabel="kernel width")
        axes.set_xticks([3, 9, 25, 63, 255], ["3", "9", "25", "63", "255"])
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel("ms for {} by {} float32".format(*PLOTTED_SHAPE))
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--case", metavar="GLOB", default="*")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--plot", type=Path, help="draw time against kernel size to this image")
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if pyconv.cuda.is_available() else "cpu")
    cases = [Case(**case) for case in json.loads(Path(__file__).with_suffix(".json").read_text())]

    print("| Case | pyconv, ms | Fastest peer, ms | Peer | Speed-up |\n|---|--:|--:|---|--:|")
    speed_ups = []
    with scipy.fft.set_workers(-1):
        for case in (case for case in cases if fnmatch(case.name, arguments.case)):
            check(case, device)
            ours, theirs, peer = measure(case, device, arguments.repeats)
            speed_ups.append(theirs / ours)
            cells = f"{ours * 1e3:.4g} | {theirs * 1e3:.4g} | {peer} | {theirs / ours:.1f}"
            print(f"| `{case.name}` | {cells} |", flush=True)
        if speed_ups:
            print(f"\ngeometric mean {geometric_mean(speed_ups):.2f}, worst {min(speed_ups):.2f}")
        if arguments.plot:
            plot(device, arguments.repeats, arguments.plot)


if __name__ == "__main__":
    main()
