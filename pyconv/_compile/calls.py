"""Reads a node of Dynamo's graph as an operation, whichever way the model spelled it.

A reader has the signature of the PyTorch function that it stands for. It returns None for a call
that pyconv does not take.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_free_unbacked_symbols
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_always
from torch.nn import functional

from pyconv._compile import interpolation
from pyconv.functional import Activation

Pairs = tuple[tuple[int, int], ...]
_OPERANDS = {"input", "other", "weight", "bias", "running_mean", "running_var", "v", "g"}
_TYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16


@dataclass
class Conv:
    x: fx.Node
    w: fx.Node
    bias: fx.Node | None
    transposed: bool
    window: dict[str, Any]  # keywords of pyconv's function, with an entry for each axis


@dataclass
class Linear:
    x: fx.Node
    w: fx.Node
    bias: fx.Node | None


@dataclass
class Norm:
    x: fx.Node
    weight: fx.Node | None
    bias: fx.Node | None
    kind: str  # "batch", "group", "instance" or "layer"
    keywords: dict[str, Any]
    running: tuple[fx.Node | None, fx.Node | None] = None, None


@dataclass
class FrozenNorm:
    """A batch norm that uses its running statistics, and so only scales and shifts."""

    x: fx.Node
    operands: tuple[Any, ...]  # mean, variance, weight, bias, eps


@dataclass
class Pool:
    x: fx.Node
    function: str
    keywords: dict[str, Any]


@dataclass
class Activate:
    x: fx.Node
    activation: Activation


@dataclass
class Add:
    x: fx.Node
    y: fx.Node
    in_place: bool


@dataclass
class Pad:
    x: fx.Node
    widths: Pairs  # of each spatial axis
    mode: str
    value: float


@dataclass
class Upsample:
    """Repeats each pixel a whole number of times."""

    x: fx.Node
    factors: tuple[int, ...]


@dataclass
class Interpolate:
    """Any other nearest or linear interpolation."""

    x: fx.Node
    arguments: tuple[Any, ...]  # PyTorch's, from size on, with a factor for each axis


@dataclass
class WeightNorm:
    v: fx.Node
    g: fx.Node
    axis: int


@dataclass
class Identity:
    x: fx.Node


Call = (
    Conv | Linear | Norm | FrozenNorm | Pool | Activate | Add | Pad | Upsample | Interpolate
    | WeightNorm | Identity
)  # fmt: skip


def example(node: Any) -> Any:
    """The fake tensor or the number that a node gives in eager PyTorch."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def name_of(node: fx.Node) -> str:
    """The name of the function or the method that a node calls."""
    return str(getattr(node.target, "__name__", node.target)) if "call" in node.op else ""


def read(node: fx.Node) -> Call | None:
    reader = _READERS.get(node.target) if node.op in ("call_function", "call_method") else None
    if reader is None or not is_plain(example(node)):
        return None
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), _as_number)
    try:
        given = _signature(reader).bind(node, *args, **kwargs).arguments
    except TypeError:  # another overload, such as one with out=
        return None
    for name, argument in list(given.items())[1:]:
        if name in _OPERANDS and not (argument is None or is_plain(example(argument))):
            return None
        # A setting must be known now. These two are read from the shapes.
        is_known = not any(isinstance(item, fx.Node) for item in _items(argument))
        if not (is_known or name in _OPERANDS or name in ("size", "normalized_shape")):
            return None
    return reader(node, *args, **kwargs)


def _as_number(node: fx.Node) -> Any:
    """Under dynamic=True even eps is symbolic. This pins it."""
    value = example(node)
    is_float = isinstance(value, torch.SymFloat) and not has_free_unbacked_symbols(value)
    return guard_scalar(value) if is_float else node


def _items(argument: Any) -> Sequence[Any]:
    return argument if isinstance(argument, (tuple, list)) else [argument]


_signature = cache(inspect.signature)


def is_strided(value: Any) -> bool:
    """Whether it is a tensor with memory of its own: not sparse, and of no subclass."""
    return type(value) is FakeTensor and value.layout == torch.strided


def is_plain(value: Any) -> bool:
    """Whether it is a tensor that pyconv takes."""
    return (
        is_strided(value)
        and value.device.type in ("cpu", "cuda")
        and value.dtype in _TYPES
        and not has_free_unbacked_symbols(value)
        and is_always(value.numel() > 0)
    )


def are_alike(a: Any, b: Any) -> bool:
    """Whether they are tensors of one type, device and shape."""
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (a.dtype, a.device, a.dim()) == (b.dtype, b.device, b.dim())
        and all(is_always(m == n) for m, n in zip(a.shape, b.shape, strict=True))
    )


def _each_axis(sizes: Any, axes: int) -> tuple[int, ...]:
    given = tuple(_items(sizes))
    return given * axes if len(given) == 1 else given


# The formatter would give each of these many arguments a line of its own.
# fmt: off

def _conv(
    _: fx.Node, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    dilation: Any = 1, groups: int = 1,
) -> Conv | None:
    kernel = example(weight).shape[2:]
    axes = len(kernel)
    if example(input).dim() != axes + 2 or not all(isinstance(k, int) for k in kernel):
        return None
    dilation = _each_axis(dilation, axes)
    if padding == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    else:
        totals = [2 * p for p in _each_axis(0 if padding == "valid" else padding, axes)]
    pairs = tuple([(total // 2, total - total // 2) for total in totals])
    return Conv(input, weight, bias, False, {
        "stride": _each_axis(stride, axes), "padding": pairs, "dilation": dilation, "groups": groups
    })


def _conv_transpose(
    node: fx.Node, input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Conv | None:
    if conv := _conv(node, input, weight, bias, stride, padding, dilation, groups):
        conv.transposed = True
        conv.window["output_padding"] = _each_axis(output_padding, example(input).dim() - 2)
    return conv


def _batch_norm(
    _: fx.Node, input: Any, running_mean: Any, running_var: Any, weight: Any = None,
    bias: Any = None, training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Norm | FrozenNorm | None:
    if not training:
        return FrozenNorm(input, (running_mean, running_var, weight, bias, eps))
    types = {None if t is None else example(t).dtype for t in (running_mean, running_var)}
    allowed = None, example(input).dtype, torch.promote_types(example(input).dtype, torch.float32)
    if not 0 <= momentum <= 1 or len(types) > 1 or types.pop() not in allowed:
        return None
    keywords = {"momentum": momentum, "eps": eps}
    return Norm(input, weight, bias, "batch", keywords, (running_mean, running_var))


def _instance_norm(
    _: fx.Node, input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> Norm | None:
    is_tracked = running_mean is not None or running_var is not None
    return None if is_tracked else Norm(input, weight, bias, "instance", {"eps": eps})


def _group_norm(
    _: fx.Node, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Norm:
    return Norm(input, weight, bias, "group", {"groups": num_groups, "eps": eps})


def _layer_norm(
    _: fx.Node, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None,
    eps: float = 1e-5,
) -> Norm | None:
    # A symbolic torch.Size is one node, however many axes it has.
    if isinstance(normalized_shape, fx.Node) or len(_items(normalized_shape)) != 1:
        return None
    if example(input).dim() < 2:
        return None
    return Norm(input, weight, bias, "layer", {"axis": 1, "eps": eps})


def _pool(function: str, axes: int, x: fx.Node, sizes: dict[str, Any], **others: Any) -> Any:
    if example(x).dim() != axes + 2:
        return None
    sizes["stride"] = sizes["stride"] or sizes["kernel_size"]
    return Pool(x, function, {name: _each_axis(n, axes) for name, n in sizes.items()} | others)


def _max_pool(
    axes: int, _: fx.Node, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False, return_indices: bool = False,
) -> Any:
    if max(_each_axis(dilation, axes)) > 1:
        return None  # a window could hold padding alone, which pyconv refuses
    sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return _pool("max_pool", axes, input, sizes, ceil_mode=bool(ceil_mode))


def _avg_pool(
    axes: int, _: fx.Node, input: Any, kernel_size: Any, stride: Any = None, padding: Any = 0,
    ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:
    sizes = {"kernel_size": kernel_size, "stride": stride, "padding": padding}
    return _pool("avg_pool", axes, input, sizes, ceil_mode=bool(ceil_mode),
                 count_include_pad=bool(count_include_pad), divisor_override=divisor_override)


def _interpolate(
    node: fx.Node, input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: Any = None, recompute_scale_factor: Any = None, antialias: bool = False,
) -> Upsample | Interpolate | None:
    if mode not in interpolation.MODES or antialias:
        return None
    # PyTorch finds a pixel's source with a rounded reciprocal, which larger factors can upset.
    factors = tuple([
        next((f for f in range(1, 9) if is_always(m == f * n)), 0)
        for n, m in zip(example(input).shape[2:], example(node).shape[2:], strict=True)
    ])
    is_whole = all(f is None or f % 1 == 0 for f in _items(scale_factor))
    if mode.startswith("nearest") and all(factors) and is_whole:
        return Upsample(input, factors)
    scales = None if scale_factor is None else _each_axis(scale_factor, len(factors))
    return Interpolate(input, (size, scales, mode, align_corners, recompute_scale_factor))

# fmt: on


def _linear(_: fx.Node, input: Any, weight: Any, bias: Any = None) -> Linear | None:
    w = example(weight)
    if bias is not None:  # which PyTorch would broadcast
        shape = example(bias).shape
        if len(shape) != 1 or not is_always(shape[0] == w.shape[0]):
            return None
    return Linear(input, weight, bias) if w.dim() == 2 else None


def _pad(_: fx.Node, input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Pad | None:
    axes = example(input).dim() - 2
    widths = [*pad, *[0] * (2 * axes - len(pad))]
    if min(widths, default=0) < 0 or any(widths[2 * axes :]) or not math.isfinite(value or 0):
        return None
    pairs = tuple([(widths[2 * i], widths[2 * i + 1]) for i in reversed(range(axes))])
    return Pad(input, pairs, "zeros" if mode == "constant" else mode, value or 0)


def _add(in_place: bool, node: fx.Node, input: Any, other: Any) -> Add | None:
    if input is other or not all(
        are_alike(example(term), example(node)) for term in (input, other)
    ):
        return None
    return Add(input, other, in_place)


def _activate(name: str, _: fx.Node, input: Any, inplace: bool = False) -> Activate:
    return Activate(input, name)


def _gelu(_: fx.Node, input: Any, approximate: str = "none") -> Activate | None:
    return Activate(input, "gelu") if approximate == "none" else None


def _leaky_relu(
    _: fx.Node, input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> Activate | None:
    if not 0 <= negative_slope <= 1:
        return None
    return Activate(input, ("leaky_relu", float(negative_slope)))


def _hardtanh(
    _: fx.Node, input: Any, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Activate | None:
    return Activate(input, "relu6") if (min_val, max_val) == (0, 6) else None


def _weight_norm(_: fx.Node, v: Any, g: Any, dim: int = 0) -> WeightNorm | None:
    is_wide = example(v).dtype == example(g).dtype and example(v).dtype.itemsize > 2
    return WeightNorm(v, g, dim) if is_wide and 0 <= dim < example(v).dim() > 1 else None


def _dropout(
    _: fx.Node, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Identity | None:
    return None if training and p > 0 else Identity(input)


def _spellings(name: str) -> list[Any]:
    """The functions of this name, and the name itself, which is a method's target."""
    return [name, *(getattr(home, name) for home in (torch, functional) if hasattr(home, name))]


_READERS: dict[Any, Callable[..., Call | None]] = {
    functional.linear: _linear,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.group_norm: _group_norm,
    functional.layer_norm: _layer_norm,
    functional.interpolate: _interpolate,
    functional.pad: _pad,
    torch._C._nn.pad: _pad,
    torch._weight_norm: _weight_norm,
    functional.dropout: _dropout,
    functional.gelu: _gelu,
    functional.hardtanh: _hardtanh,
    functional.leaky_relu: _leaky_relu,
    functional.leaky_relu_: _leaky_relu,
    **dict.fromkeys([operator.add, *_spellings("add")], partial(_add, False)),
    **dict.fromkeys([operator.iadd, "add_"], partial(_add, True)),
}
for _axes in 1, 2, 3:
    _READERS[getattr(torch, f"conv{_axes}d")] = _conv
    _READERS[getattr(torch, f"conv_transpose{_axes}d")] = _conv_transpose
    _READERS |= dict.fromkeys(_spellings(f"max_pool{_axes}d"), partial(_max_pool, _axes))
    _READERS |= dict.fromkeys(_spellings(f"avg_pool{_axes}d"), partial(_avg_pool, _axes))
for _name in "relu", "relu6", "silu", "hardswish", "sigmoid", "tanh":
    for _target in _spellings(_name) + _spellings(_name + "_"):
        _READERS[_target] = partial(_activate, _name)
