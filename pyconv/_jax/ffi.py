"""A call of a pyconv function on JAX's tracers, as a custom call for src/bindings/xla.

The function itself parses the keywords, and the core checks the call, so errors are the usual ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array, ShapeDtypeStruct

import pyconv
from pyconv import _dtypes
from pyconv._bindings import calls, xla

for _platform, _handler in xla.HANDLERS.items():
    jax.ffi.register_ffi_target("pyconv", _handler, platform=_platform)


class Call(NamedTuple):
    """An operation of the C interface, and its operands."""

    name: str
    op: int
    options: bytes
    algorithm: str
    inputs: tuple[Any, ...]  # arrays, shapes and None
    wanted: list[bool]  # for each output

    @classmethod
    def of(cls, name: str, *arguments: Any, **keywords: Any) -> "Call":
        """That which ``pyconv.<name>(*arguments, **keywords)`` would make."""
        cap = keywords.get("workspace_mb")
        if isinstance(cap, int | float) and cap > 0:  # which must leave room to align the scratch
            keywords["workspace_mb"] = max(cap - xla.ALIGNMENT / 2**20, 0)
        try:
            getattr(pyconv, name)(*arguments, **keywords, stream=calls.Parsed)
        except calls.Parsed as parsed:
            op, options, inputs, count, bits = parsed.args
        wanted = [bool(bits >> index & 1) for index in range(count)]
        return cls(name, op, options, keywords.get("algorithm") or "", inputs, wanted)

    def results(self) -> tuple[ShapeDtypeStruct, ...]:
        """Checks the call, apart from its algorithm, and gives the types of its results."""
        found, _ = self._replace(algorithm="")._plan([((), 0)] * sum(self.wanted), None)
        return tuple(ShapeDtypeStruct(shape, _dtypes.numpy_type(key)) for shape, key in found)

    def emit(self, gpu: int | None) -> Sequence[Array]:
        """The custom call. Its scratch is one more result, so that XLA plans that memory too."""
        results = self.results()
        _, size = self._plan([*map(self._described, results)], gpu)
        scratch = [ShapeDtypeStruct((size + xla.ALIGNMENT,), np.uint8)] * (size > 0)
        letters = ["-" if x is None else "s" if isinstance(x, tuple) else "a" for x in self.inputs]
        arrays = [x for x, letter in zip(self.inputs, letters, strict=True) if letter == "a"]
        return jax.ffi.ffi_call("pyconv", [*results, *scratch])(
            *arrays,
            algorithm=self.algorithm,
            inputs="".join(letters),
            op=np.array([self.op], np.int64),
            options=np.frombuffer(self.options, np.int64),
            outputs="".join("a" if wanted else "-" for wanted in self.wanted),
        )[: len(results)]

    def _plan(self, results: list[Any], gpu: int | None) -> tuple[list[Any], int]:
        remaining = iter(results)
        outputs = [next(remaining) if wanted else None for wanted in self.wanted]
        inputs = [None if x is None else self._described(x) for x in self.inputs]
        return xla.plan(self.op, self.options, self.algorithm.encode(), inputs, outputs, gpu)

    def _described(self, x: Any) -> tuple[tuple[int, ...], int]:
        try:
            return (x, 0) if isinstance(x, tuple) else (x.shape, _dtypes.key_of(x.dtype))
        except TypeError as error:
            raise TypeError(f"{self.name}: an operand {error}") from None
