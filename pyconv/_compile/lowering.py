"""How Inductor writes calls of pyconv's operators."""

from functools import cache, partial
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from pyconv._compile import operators
from pyconv._torch_ops import OPERATORS


@cache
def register() -> None:
    inductor: Any = lowering
    for op in OPERATORS:
        inductor.make_fallback(op, inductor.constrain_to_fake_tensors, warn=False)
        inductor.lowerings[op] = partial(_lower, op, inductor.lowerings[op])
    inductor.lowerings[operators.copy_into] = _copy_into


def _copy_into(out: Any, start: int, x: Any) -> None:
    """As one of Inductor's own kernels, it fuses with whatever makes x."""
    aten: Any = torch.ops.aten
    part = lowering.lowerings[aten.slice.Tensor](out, 1, start, start + x.get_size()[1])
    lowering.lowerings[aten.copy_.default](part, x)


class _Inputs(list[Any]):
    """PyTorch 2.11 prints the operands of each new operator, even to a log that is off.

    That would walk every path back through a chain of calls, and each residual doubles the paths.
    """

    def __repr__(self) -> str:
        return f"[{len(self)} inputs]"


def _lower(op: Any, fallback: Any, *args: Any, **kwargs: Any) -> Any:
    first = len(V.graph.operations)
    result = fallback(*args, **kwargs)
    steps: list[Any] = V.graph.operations[first:]
    for step in steps:
        if isinstance(step, ir.MultiOutput):  # Each kernel has seen to its results' strides.
            step.skip_size_stride_alignment_checks = True
        if getattr(step, "op_overload", None) is not op:
            continue
        step.inputs = _Inputs(step.inputs)
        if not V.graph.cpp_wrapper:  # PyTorch's dispatcher would double the host's time for a call
            step.python_kernel_name += ".kernel"
    return result
