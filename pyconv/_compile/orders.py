"""Memory orders. An order lists a tensor's axes from the outermost in memory to the innermost."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_always

from pyconv._torch_ops import size_hint

Order = Sequence[int]


def channels_last(rank: int) -> Order:
    return 0, *range(2, rank), 1


def order_of(x: Tensor) -> Order:
    """With one channel or one pixel both orders fit, and PyTorch goes by the unused strides."""
    looks_last = (
        x.dim() > 2 and is_always(x.stride(1) == 1) and is_always(x.stride(-1) == x.shape[1])
    )
    if looks_last and is_dense_in(x, channels_last(x.dim())):
        return channels_last(x.dim())
    if is_dense_in(x, range(x.dim())):
        return range(x.dim())
    return sorted(range(x.dim()), key=lambda axis: -size_hint(x.stride(axis)))


def in_order(x: Tensor, order: Order) -> Tensor:
    """A copy of x that is dense in `order`."""
    if list(order) == sorted(order):
        return x.clone(memory_format=torch.contiguous_format)
    return in_order(x.permute(*order), sorted(order)).permute(*inverse(order))


def inverse(order: Order) -> Order:
    return [order.index(axis) for axis in range(len(order))]


def is_channel_slice(x: Tensor) -> bool:
    """Whether it is some of the channels of a channels-last image, in whole 16-byte chunks."""
    if x.dim() < 3 or size_hint(x.stride(1)) != 1:
        return False
    channels, pitch, first = map(size_hint, (x.shape[1], x.stride(-1), x.storage_offset()))
    if pitch < channels or (channels | pitch | first) * x.element_size() % 16:
        return False
    return is_dense_in(x, channels_last(x.dim())[:-1], pitch)


def is_dense_in(x: Tensor, order: Order, stride: int = 1) -> bool:
    """Symbolic strides are compared at the example's sizes, as equal ones can look different."""
    for axis in reversed(order):
        if not is_always(x.shape[axis] == 1) and size_hint(x.stride(axis)) != stride:
            return False
        stride *= size_hint(x.shape[axis])
    return True
