from typing import Any

class Planned(Exception):
    padding: list[tuple[int, int]]
    tile_bytes: int

class Shaped(Exception): ...
class Parsed(Exception): ...

def convolution(
    op: int,
    inputs: tuple[Any, ...],
    wanted: int,
    out: Any,
    accumulate: bool,
    stream: object,
    channels_last: bool,
    stride: object,
    padding: object,
    dilation: object,
    groups: int,
    output_padding: object,
    output_size: object,
    precision: str,
    workspace_mb: float,
    algorithm: str | None,
    padding_mode: str = ...,
    padding_value: float | None = None,
    activation: object = None,
    /,
) -> tuple[Any, ...]: ...
def windowed(
    op: int,
    inputs: tuple[Any, ...],
    count: int,
    out: Any,
    accumulate: bool,
    stream: object,
    channels_last: bool,
    kernel_size: object,
    stride: object,
    padding: object,
    dilation: object,
    padding_mode: str,
    padding_value: float | None,
    workspace_mb: float,
    output_size: object = None,
    algorithm: str | None = None,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    /,
) -> tuple[Any, ...]: ...
def broadcast(
    op: int,
    inputs: tuple[Any, ...],
    count: int,
    wanted: int,
    out: Any,
    accumulate: bool,
    stream: object,
    axis: int | None,
    /,
) -> tuple[Any, ...]: ...
def norm(
    kind: int,
    inputs: tuple[Any, ...],
    return_stats: bool,
    out: Any,
    stream: object,
    channels_last: bool,
    groups: int | None,
    axis: object,
    activation: object,
    workspace_mb: float,
    eps: float,
    momentum: float = 0,
    frozen: bool = False,
    moving: tuple[Any, Any] | None = None,
    /,
) -> Any: ...
def norm_backward(
    kind: int,
    inputs: tuple[Any, ...],
    wanted: int,
    accumulate: int,
    out: Any,
    stream: object,
    channels_last: bool,
    groups: int | None,
    axis: object,
    activation: object,
    workspace_mb: float,
    frozen: bool = False,
    /,
) -> tuple[Any, ...]: ...
def functor(
    name: str,
    inputs: tuple[Any, ...],
    out: tuple[Any, ...] = (None,),
    constants: tuple[float, ...] = (),
    accumulate: int = 0,
) -> tuple[Any, ...]: ...
def algorithm_names(op: int, on_gpu: bool) -> tuple[str, ...]: ...
