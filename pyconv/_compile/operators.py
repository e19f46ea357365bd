"""The operators that only compiled code calls, such as ``torch.ops.pyconv.block``.

A step makes hundreds of these calls. So they have no autograd kernel, as `blocks` gives them their
gradients while the graph is traced, and they go straight to the bindings. Images come out
channels-last.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

import pyconv
from pyconv._bindings import calls
from pyconv._compile.orders import channels_last
from pyconv._torch_norm import OPERANDS, run_norm, statistics_like
from pyconv._torch_ops import (
    conv_call,
    cudnn_precision,
    define_plain,
    keywords_of,
    output_shape,
    strided_like,
)
from pyconv.functional import _OPS

_FORWARD = _OPS["conv"], _OPS["conv_transpose"]
_BACKWARD = _OPS["conv_backward"], _OPS["conv_transpose_backward"]
_DEFAULTS = pyconv.conv.__kwdefaults__ or {}


def empty_last(model: Tensor, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    order = tuple(channels_last(len(shape)))
    return torch.empty_permuted(shape, order, dtype=dtype or model.dtype, device=model.device)


def _last(y: Tensor) -> Tensor:
    is_last = y.stride(1) == 1 or y.shape[1] == 1
    return y if is_last else empty_last(y, y.shape).copy_(y)


@lru_cache(maxsize=1024)
def _result_shape(x: torch.Size, w: torch.Size, transposed: bool, settings: str) -> Any:
    forward, _, keywords = conv_call(transposed, settings)
    return pyconv.output_shape(forward, x, w, **keywords)


@lru_cache(maxsize=1024)
def _options(settings: str) -> tuple[Any, ...]:
    """The arguments of `calls.convolution` before `output_size`; `precision`; and the rest."""
    keywords = {**_DEFAULTS, "output_padding": None} | keywords_of(settings)
    window = itemgetter("stride", "padding", "dilation", "groups", "output_padding")
    rest = itemgetter("workspace_mb", "algorithm", "padding_mode", "padding_value", "activation")
    return window(keywords), keywords["precision"], rest(keywords)


def _run(
    op: int, inputs: tuple[Any, ...], wanted: int, out: Any, settings: str, output_size: Any = None
) -> Any:
    window, precision, rest = _options(settings)
    options: Any = *window, output_size, precision or cudnn_precision(), *rest
    return calls.convolution(op, inputs, wanted, out, False, None, False, *options)


def _forward(
    wanted: int, y: Tensor | None, x: Tensor, residual: Tensor | None, w: Tensor,
    bias: Tensor | None, scale: Tensor | None, transposed: bool, settings: str,
) -> Any:  # fmt: skip
    # The core gives its result x's order, which the strides of one channel or pixel do not show.
    if y is None and x.is_contiguous():
        shape = _result_shape(x.shape, w.shape, transposed, settings)
        y = None if math.prod(shape[2:]) == 1 else empty_last(x, shape)
    out = None if y is None else (y,)
    return _run(_FORWARD[transposed], (x, w, bias, scale, residual), wanted, out, settings)


def _conv(*operands: Any) -> Tensor:
    return _last(_forward(1, None, *operands)[0])


def _fake_conv(x: Tensor, _: None, w: Tensor, *others: Any) -> Tensor:
    forward, _, keywords = conv_call(*others[-2:])
    return empty_last(x, output_shape(forward, x.shape, w, **keywords))


def _conv_with_moments(of_samples: bool, *operands: Any) -> tuple[Tensor, Tensor]:
    results = _forward(0b101 if of_samples else 0b11, None, *operands)
    return _last(results[0]), results[1 + of_samples]


def _fake_conv_with_moments(_: bool, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    """The tiles decide how many moments there are. Only norms read them, so no size is promised."""
    return _fake_conv(x, *others), x.new_empty(0, dtype=torch.float32)


def _conv_backward(
    dy: Tensor, x: Tensor, addend: Tensor | None, w: Tensor, needs: list[bool], is_reordered: bool,
    transposed: bool, settings: str,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x, w and bias that are needed. `addend` is added to the first.

    If w `is_reordered`, its gradient is row-major, as the parameter is.
    """
    wanted = (needs[0] and addend is None) | needs[1] << 1 | needs[2] << 2
    dx = dw = dbias = None
    if wanted:
        out: Any = (None, w.new_empty(w.shape)) if is_reordered and needs[1] else None
        dx, dw, dbias = _run(_BACKWARD[transposed], (dy, x, w), wanted, out, settings)
    if addend is not None:
        out = empty_last(x, x.shape) if dy.is_contiguous() else None
        [dx] = _run(_FORWARD[True], (dy, w, None, None, addend), 1, out, settings, x.shape[2:])
    gradients = [] if dx is None else [_last(dx)]
    if dw is not None:
        gradients.append(dw if is_reordered else strided_like(w, dw))
    return gradients if dbias is None else [*gradients, dbias]


def _fake_conv_backward(
    dy: Tensor, x: Tensor, _: Any, w: Tensor, needs: list[bool], is_reordered: bool, *__: Any
) -> Any:
    dw = w.new_empty(w.shape) if is_reordered else torch.empty_like(w)
    return list(compress((empty_last(x, x.shape), dw, dy.new_empty(dy.shape[1])), needs))


def _empty_alike(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


# ---- A concatenation's buffer, and the operators that write its channels from `start` on ----


def _room(channels: int, x: Tensor, w: Tensor | None, transposed: bool, settings: str) -> Tensor:
    """With the pixels of x or, given w, of its convolution."""
    shape = x.shape if w is None else _result_shape(x.shape, w.shape, transposed, settings)
    return empty_last(x, (shape[0], channels, *shape[2:]))


def _fake_room(channels: int, x: Tensor, w: Tensor | None, *settings: Any) -> Tensor:
    shape = (x if w is None else _fake_conv(x, None, w, *settings)).shape
    return empty_last(x, (shape[0], channels, *shape[2:]))


def _conv_into(out: Tensor, start: int, x: Tensor, residual: None, w: Tensor, *others: Any) -> None:
    part = out.narrow(1, start, w.shape[others[-2]])  # it has one group, and may be transposed
    _forward(1, part, x, residual, w, *others)


def _norm_into(out: Tensor, start: int, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return run_norm((out.narrow(1, start, x.shape[1]),), x, *others)[1:]


def _fake_norm_into(_: Tensor, __: int, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return statistics_like(x, others[-3])


def _copy_into(out: Tensor, start: int, x: Tensor) -> None:
    out.narrow(1, start, x.shape[1]).copy_(x)


# fmt: off
_CONV = ("Tensor x, Tensor? residual, Tensor w, Tensor? bias, Tensor? scale, bool transposed, "
         "str settings")
_INTO = "Tensor(a!) out, int start"
conv = define_plain("block", f"({_CONV}) -> Tensor", _conv, _fake_conv)
conv_with_moments = define_plain(
    "block_with_moments", f"(bool of_samples, {_CONV}) -> (Tensor, Tensor)",
    _conv_with_moments, _fake_conv_with_moments)
conv_backward = define_plain(
    "block_backward", "(Tensor dy, Tensor x, Tensor? addend, Tensor w, bool[] needs, "
    "bool is_reordered, bool transposed, str settings) -> Tensor[]",
    _conv_backward, _fake_conv_backward)
snapshot = define_plain(
    "snapshot", "(Tensor x) -> Tensor", lambda x: _empty_alike(x).copy_(x), _empty_alike)
room = define_plain(
    "room", "(int channels, Tensor x, Tensor? w, bool? transposed, str settings) -> Tensor",
    _room, _fake_room)
conv_into = define_plain("block_into", f"({_INTO}, {_CONV}) -> ()", _conv_into, lambda *_: None)
norm_into = define_plain(
    "norm_into", f"({_INTO}, {OPERANDS}, Tensor(b!)? running_mean, Tensor(c!)? running_var) "
    "-> (Tensor, Tensor)", _norm_into, _fake_norm_into)
copy_into = define_plain("copy_into", f"({_INTO}, Tensor x) -> ()", _copy_into, lambda *_: None)
# fmt: on
