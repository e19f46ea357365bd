"""Nearest and linear interpolation, with a gradient that gathers.

Inductor's own scatters with atomics, whose order varies from run to run.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

MODES = "nearest", "nearest-exact", "linear", "bilinear", "trilinear"


class Interpolate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, size: Any, factors: Sequence[float] | None, mode: str,
        align_corners: bool | None, recomputes: bool | None,
    ) -> Any:  # fmt: skip
        used = factors if factors and not recomputes else [None] * (x.dim() - 2)
        ctx.rest = x.shape[2:], used, mode, bool(align_corners)
        return functional.interpolate(x, size, factors, mode, align_corners, recomputes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        lengths, factors, *settings = ctx.rest
        dx = dy.to(torch.promote_types(dy.dtype, torch.float32))
        for axis, (length, factor) in enumerate(zip(lengths, factors, strict=True), 2):
            dx = _adjoint(dx, axis, length, factor, *settings)
        return dx.to(dy.dtype), *[None] * 5


def _adjoint(
    dy: Tensor, axis: int, inputs: int, factor: float | None, mode: str, align_corners: bool
) -> Tensor:
    """Along one axis. Each input sums a window that holds every output within a pixel of it."""
    outputs, gaps = dy.shape[axis], torch.sym_max(inputs - 1, 1)
    i = torch.arange(inputs, device=dy.device).unsqueeze(1)
    if align_corners:
        step, first = (inputs - 1) / torch.sym_max(outputs - 1, 1), (i - 1) * (outputs - 1) // gaps
        width = 2 * (outputs - 1) // gaps + 3
    else:
        # A factor's product was rounded down to give the number of outputs.
        step, first = (
            1 / factor if factor else inputs / outputs,
            ((2 * i - 1) * outputs - inputs) // (2 * inputs),
        )
        width = 2 * outputs // inputs + (3 if factor is None or factor % 1 == 0 else 5)
    width = torch.sym_min(width, outputs)
    o = first.clamp(0, outputs - width) + torch.arange(width, device=dy.device)

    terms = torch.ops.aten._unsafe_index(dy, [*[None] * axis, o])
    o, i = (index.reshape(*index.shape, *[1] * (dy.dim() - 1 - axis)) for index in (o, i))
    if mode.startswith("nearest"):
        source = ((o.float() + (0.5 if mode == "nearest-exact" else 0)) * step).long()
        return terms.where(source == i, 0).sum(axis + 1)
    place = step * o.to(dy.dtype) if align_corners else step * (o.to(dy.dtype) + 0.5) - 0.5
    weights = 1 - (place.clamp(0, inputs - 1) - i).abs()
    return (weights * terms).where(weights > 0, 0).sum(axis + 1)
