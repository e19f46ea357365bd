"""The cards that the tests describe to the planner."""

import os
from typing import NamedTuple

from pyconv._bindings import device


class Card(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_kib: int  # for one block
    has_memory_pools: bool = True


CARDS = {
    "T4": Card(75, 40, 64),
    "A100": Card(80, 108, 163),
    "RTX4090": Card(89, 128, 99),
    "H100": Card(90, 132, 227),
    "RTX5090": Card(120, 170, 99),
}


def plan_for(card):
    """The value of PYCONV_PLAN_FOR that makes a real card stand in for this one."""
    return ",".join(str(int(field)) for field in card)


def architecture():
    """That of the first GPU, or of the card that it stands in for."""
    description = os.environ.get("PYCONV_PLAN_FOR") or device.describe_gpu(0).partition("sm_")[2]
    return int(description.partition(",")[0])
