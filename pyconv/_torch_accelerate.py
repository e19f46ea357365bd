"""`accelerate`, `restore` and `Report`, over the kernels in src/bindings/torch."""

import threading
import warnings
from collections import Counter
from functools import cache
from typing import Any, NamedTuple, Self, TypeVar, overload

import torch
from torch import nn

from pyconv._bindings import dispatcher

_Module = TypeVar("_Module", bound=nn.Module)


@overload
def accelerate(module: _Module) -> _Module: ...
@overload
def accelerate(module: None = None) -> None: ...
def accelerate(module: nn.Module | None = None) -> nn.Module | None:
    """Runs PyTorch's convolution, pooling, upsampling and norms on pyconv, until `restore`.

    It acts on the whole process, and returns `module` as it is. PyTorch keeps the calls that pyconv
    cannot run or would run slower; a `Report` shows which. Call this while no other thread is
    running PyTorch.
    """
    if module is not None and not isinstance(module, nn.Module):
        raise TypeError(f"accelerate: module is a {type(module).__name__}; give a torch.nn.Module")
    _skip_replacement_warning()
    dispatcher.install()
    return module


def restore() -> None:
    """Undoes `accelerate`. Call this while no other thread is running PyTorch."""
    dispatcher.remove()


@cache
def _skip_replacement_warning() -> None:
    """PyTorch warns of the first kernel that a process replaces.

    For a native kernel it writes straight to stderr, so we first replace one from Python.
    """
    library: Any = torch.library
    scratch = library.Library("pyconv", "FRAGMENT")
    scratch.define("replaced() -> ()")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(2):
            scratch.impl("replaced", lambda: None, "CPU", allow_override=True)


class Call(NamedTuple):
    """A kind of call that reached `accelerate`'s kernels."""

    operation: str  # the name of pyconv's function, such as "conv_backward"
    device: str
    dtype: str
    input: tuple[int, ...]
    window: tuple[int, ...]  # a convolution's weight shape, or a pool's kernel size
    ran_on: str  # "pyconv" or "PyTorch"
    why: str  # pyconv's algorithms, or the reason that PyTorch kept the call


class Report:
    """Counts what runs where inside a ``with`` block, on every thread. It prints as a table."""

    def __init__(self) -> None:
        self.calls: Counter[Call] = Counter()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        dispatcher.add_observer(self._count)
        return self

    def __exit__(self, *exception: object) -> None:
        dispatcher.remove_observer(self._count)

    def _count(self, fields: tuple[Any, ...]) -> None:
        with self._lock:
            self.calls[Call(*fields)] += 1

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("calls", *Call._fields)]
        with self._lock:
            rows += [tuple(map(str, (count, *call))) for call, count in self.calls.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
