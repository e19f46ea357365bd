"""The layers that the cost models are fitted on, and the form in which their times are kept."""

import random
import re
from collections.abc import Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import search
from suites import Case

ROOT = Path(__file__).parents[1]
PRICE = re.compile(r"(?<=^    )[\d.]+(?=,)", re.MULTILINE)  # in a prices.h
Record = dict[str, Any]  # one pass: its layer, its problem, and the seconds of each algorithm
Array = NDArray[Any]


def draw_network_layer(dice: random.Random, device: str) -> Case:
    scale = 25 if device == "cuda" else 1
    least = scale * dice.choice([2e2, 2e6, 2e6])  # terms
    while True:
        rank = dice.choice([1, 2, 2, 2, 3])
        kernel, stride = (
            dice.choice([1, 2, 3, 3, 3, 3, 4, 5, 7, 11]),
            dice.choice([1, 1, 1, 2, 2, 4]),
        )
        dilation = dice.choice([1, 1, 1, 1, 1, 2, 5]) if stride == 1 else 1
        size = [search.between(dice, 4, {1: 16384, 2: 256, 3: 48}[rank])] * rank
        if rank == 3:
            size[0] = search.between(dice, 1, size[0])
        channels, filters = (
            dice.choice([1, 3, 8, 16, 24, 32, 64, 96, 128, 256, 384, 512]) for _ in "cf"
        )
        groups = dice.choice([1, 1, 1, 1, channels, 8])
        filters = channels if groups > 1 else filters
        padding = dice.choice([0, 1, 1]) * dilation * (kernel - 1) // 2
        outputs = [(n + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1 for n in size]
        batch, w = (
            search.between(dice, 1, 256 if device == "cuda" else 64),
            [filters, channels // groups, *[kernel] * rank],
        )
        elements = batch * max(channels * prod(size), filters * prod(outputs))
        terms = batch * prod(outputs) * prod(w)
        fits = channels % groups == 0 and stride <= 2 * kernel and min(outputs) > 0
        if fits and elements <= scale * 4e6 and least <= terms <= 1000 * least:
            window = {"stride": stride, "dilation": dilation, "padding": padding}
            options = {key: [value] * rank for key, value in window.items()} | {"groups": groups}
            return Case("", "conv", [batch, channels, *size], w, options)


def draw_layer(dice: random.Random, index: int, device: str) -> Case | None:
    """By turns search.py's, if it is a convolution on three axes or fewer, and a network's."""
    case = draw_network_layer(dice, device) if index % 2 else search.draw_case(dice, "", device)
    return case if case.w and len(case.x) <= 5 else None


def problem_numbers(
    case: Case, x: Sequence[int], y: Sequence[int], itemsize: int, is_last: bool
) -> list[int]:
    """For the counting of work. x and y are the shapes of the larger and the smaller image."""
    rank = len(x) - 2
    defaults = {"stride": 1, "dilation": 1, "padding": 0}
    window = [np.broadcast_to(case.options.get(*option), rank) for option in defaults.items()]
    axes = [(1, 1, 1, 1, 1, 0)] * (3 - rank)
    axes += zip(x[2:], y[2:], (case.w or [])[2:], *window, strict=True)
    sizes = [itemsize, is_last, x[0], case.options.get("groups", 1), x[1], y[1]]
    return [int(value) for value in (*sizes, *np.ravel(axes))]


def read_prices(path: Path) -> Array:
    return np.array(PRICE.findall(path.read_text()), float)
