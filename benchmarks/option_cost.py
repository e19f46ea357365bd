"""What a fused epilogue, a padding mode or NaN costs, as a multiple of the plain call's time.

"fusion" runs the workloads' convolutions. The time to read a residual, at the copy bandwidth, is
taken off first. "padding" runs the padded suite, forward and backward. "nan" runs each pass of the
workloads' convolutions, with NaN in x and dy.
"""

import argparse
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor

import clocks
import sides
import suites
from suites import Case, Mode

ACTIVATIONS = ("relu", "silu", "gelu")
PADDING_MODES = ("reflect", "replicate", "circular")
# A column's name, the plain call, the call with the option, and the seconds that it is allowed.
Comparison = tuple[str, clocks.Call, clocks.Call, float]
Operands = dict[str, Tensor]
MakePasses = Callable[[Operands], sides.Passes]


def draw_operands(case: Case, mode: Mode, device: str) -> Operands:
    def draw(shape: list[int]) -> Tensor:
        dtype = getattr(torch, suites.DTYPE_NAMES[mode.arithmetic])
        tensor = torch.randn(shape, dtype=dtype, device=device)
        last = mode.channels_last and tensor.ndim > 2
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor

    operands = {"x": draw(case.x)} | ({} if case.w is None else {"w": draw(case.w)})
    return operands | {"dy": draw(sides.our_forward(case, operands)().shape)}


def fusion(make_passes: MakePasses, operands: Operands) -> Iterator[Comparison]:
    plain, dy = make_passes(operands)["forward"], operands["dy"]
    scale, bias = (sides.for_pyconv(dy.new_empty(dy.shape[1]).normal_()) for _ in range(2))
    fused = partial(plain, scale=scale, bias=bias)
    for activation in ACTIVATIONS:
        yield activation, plain, partial(fused, activation=activation), 0
    reading = dy.nbytes / clocks.copy_bandwidth(dy.device.type)
    yield (
        "residual",
        plain,
        partial(fused, activation="relu", residual=sides.for_pyconv(dy)),
        reading,
    )


def padding(make_passes: MakePasses, operands: Operands) -> Iterator[Comparison]:
    passes = make_passes(operands)
    for name in ("forward", "backward"):
        for mode in PADDING_MODES:
            yield f"{name} {mode}", passes[name], partial(passes[name], padding_mode=mode), 0


def nan(make_passes: MakePasses, operands: Operands) -> Iterator[Comparison]:
    def draws(image: Tensor) -> Tensor:
        return torch.rand_like(image, dtype=torch.float32)

    def first_side(image: Tensor) -> Tensor:
        places = torch.arange(image.shape[2], device=image.device)
        return places.view(-1, *[1] * (image.ndim - 3)) == 0

    def spoilt(names: tuple[str, ...], where: Callable[[Tensor], Tensor]) -> sides.Passes:
        images = {name: operands[name].clone() for name in names}
        for image in images.values():
            image.masked_fill_(where(image), torch.nan)
        return make_passes(operands | images)

    def in_turn(turns: Iterator[clocks.Call]) -> None:
        next(turns)()

    plain = make_passes(operands)
    shares: dict[str, tuple[tuple[str, ...], Callable[[Tensor], Tensor]]] = {
        "1% of pixels": (("x", "dy"), lambda image: draws(image[:, :1]) < 0.01),
        "0.1% of elements": (("x", "dy"), lambda image: draws(image) < 0.001),
        "all": (("x", "dy"), torch.isfinite),
        "a side of dy": (("dy",), first_side),
    }
    for label, share in shares.items():
        # A weight gradient would profit from finding its NaN where they were the last time.
        versions = spoilt(*share), spoilt(*share)
        for name in ("forward", "dx", "dw"):
            turns = cycle([passes[name] for passes in versions])
            yield f"{name} {label}", plain[name], partial(in_turn, turns), 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("option", choices=["fusion", "padding", "nan"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--case", metavar="GLOB", nargs="+")
    parser.add_argument("--mode", metavar="GLOB", nargs="+", help=", ".join(suites.MODES))
    parser.add_argument("--repeats", type=int, default=9)
    arguments = parser.parse_args()
    device, device_clock = arguments.device, clocks.device_clock(arguments.device)

    def clock(call: clocks.Call) -> tuple[float, float]:
        call()  # so that no call finds its code cached by the one before, unless all do
        return device_clock(call)

    suite, ops, compare = {
        "fusion": ("workloads", ["conv*"], fusion),
        "padding": ("padded", None, padding),
        "nan": ("workloads", ["conv*"], nan),
    }[arguments.option]

    ratios: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for case, mode in suites.select(suite, device, arguments.case, ops, arguments.mode):
        operands = draw_operands(case, mode, device)
        precision: dict[str, Any] = {"precision": "tf32"} if mode.arithmetic == "tf32" else {}
        comparisons = list(compare(partial(sides.ours, case, **precision), operands))
        calls = list(dict.fromkeys(call for row in comparisons for call in row[1:3]))
        readings = clocks.medians(clock, calls, arguments.repeats, 0.5)
        seconds = {call: reading for call, (reading, _) in zip(calls, readings, strict=True)}
        print(f"{case.name:20}{mode.name:8}{seconds[calls[0]] * 1e6:8.0f} us", end="")
        for name, plain, with_option, allowed in comparisons:
            ratios[mode.name][name].append((seconds[with_option] - allowed) / seconds[plain])
            print(f"{ratios[mode.name][name][-1]:6.2f}", end="")
        print(flush=True)

    print("\ngeometric mean (worst)")
    for mode_name, columns in ratios.items():
        means = (f"{name} {geometric_mean(r):.2f} ({max(r):.2f})" for name, r in columns.items())
        print(f"{mode_name:8}", ", ".join(means))


if __name__ == "__main__":
    main()
