"""What a call would do, without doing it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from pyconv import _norm, functional
from pyconv._bindings import calls

_NORMS = [f"{kind}_norm" for kind in ("batch", "group", "instance", "layer", "rms")]
_OPS = functional._OPS | dict.fromkeys(_NORMS, 15) | {f"{name}_backward": 16 for name in _NORMS}
_GRADIENTS: dict[str, Any] = {
    "conv_backward": functional.ConvGradients,
    "conv_transpose_backward": functional.ConvGradients,
    "multiply_backward": functional.MultiplyGradients,
    "multiply_double_backward": functional.MultiplySecondGradients,
    **{f"{name}_backward": _norm.NormGradients for name in _NORMS},
}


@dataclass(frozen=True)
class Plan:
    """The result of `explain`. Printed, it also says why other algorithms were passed over.

    For a function with several gradients, `algorithm` and `output_shape` are named tuples like its
    result. `workspace_bytes` is the scratch, and `tile_bytes` the most that the CPU's threads work
    in. Together they never exceed `workspace_mb`.
    """

    algorithm: Any
    workspace_bytes: int
    output_shape: Any
    tile_bytes: int
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def _name_of(function: Callable[..., Any], caller: str) -> str:
    name = getattr(function, "__name__", "")
    if name not in _OPS or function is not getattr(
        functional if name in functional._OPS else _norm, name
    ):
        raise TypeError(f"{caller}: function is {function!r}; give one such as pyconv.conv")
    return name


def output_shape(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The shape of ``function(*args, **kwargs)``, with each array argument given as its shape.

    For a function with several gradients, it is a named tuple like the function's result.
    """
    gradients = _GRADIENTS.get(_name_of(function, "output_shape"))
    try:
        function(*args, **(kwargs | {"stream": calls.Shaped}))
    except calls.Shaped as shaped:
        return gradients(*shaped.args) if gradients else shaped.args[0]


def planned(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> calls.Planned:
    """Has the core check and plan a call of any function that takes a `stream`."""
    try:
        function(*args, **(kwargs | {"stream": calls.Planned}))
    except calls.Planned as plan:
        return plan.with_traceback(None)  # whose frames would keep the operands in a cycle
    raise AssertionError("the call ran")


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Plan:
    """Checks and plans ``function(*args, **kwargs)`` for a pyconv function. Nothing runs."""
    name = _name_of(function, "explain")
    plan = planned(function, *args, **kwargs)
    workspace_bytes, outputs = plan.args

    gradients = _GRADIENTS.get(name)
    tiles = f" and up to {plan.tile_bytes} of threads' tiles" if plan.tile_bytes else ""
    lines = [f"{name}, with {workspace_bytes} bytes of scratch{tiles}"]
    for label, output in zip(gradients._fields if gradients else ["result"], outputs, strict=False):
        if output:
            algorithm, shape, reasons = output
            lines.append(f"  {label}: {algorithm}, shape {shape}")
            lines += [f"    not {reason}" for reason in reasons.splitlines()]

    def column(index: int) -> Any:
        entries = [output and output[index] for output in outputs]
        return gradients(*entries) if gradients else entries[0]

    return Plan(column(0), workspace_bytes, column(1), plan.tile_bytes, "\n".join(lines))


def algorithms(op: str, device: str) -> tuple[str, ...]:
    """The names that ``algorithm=`` takes, in order of preference.

    `op` is a function's name, such as "conv", and `device` is "cpu" or "cuda". Convolution and
    pooling have a choice; the others have no names.
    """
    if not isinstance(op, str) or op not in _OPS:
        raise ValueError(f'algorithms: op is {op!r}; give the name of a function, such as "conv"')
    kind = str(device).partition(":")[0]
    if kind not in ("cpu", "cuda"):
        raise ValueError(f'algorithms: device is {device!r}; it must be "cpu" or "cuda"')
    return calls.algorithm_names(_OPS[op], kind == "cuda")
