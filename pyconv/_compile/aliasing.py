"""Keeps the caller's writes from spoiling what the backward pass reads.

A fused call may keep the very memory that it takes or returns, where eager PyTorch has a copy.
Autograd would not always notice a write to that, as Inductor's views have version counters of their
own.
"""

import sys
from functools import cache
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from pyconv._compile import operators
from pyconv._compile.nodes import append, insert, is_backward, reads_a_scalar, value

aten: Any = torch.ops.aten


def keep_inputs_whole(joint: fx.Graph) -> None:
    """Has the backward pass keep an input in place of its views, so that a write to it raises."""
    for node in joint.nodes:
        if _is_view(node) and _base(node).op == "placeholder" and not is_backward(node):
            # PyTorch would keep a node that feeds a checkpoint with a higher number.
            node.meta |= {"recompute": CheckpointPolicy.MUST_RECOMPUTE, "ac_graph_id": sys.maxsize}


def copy_kept_results(forward: fx.Graph, count: int) -> None:
    """The first `count` outputs of the forward graph are results, and the rest are kept."""
    output: Any = forward.output_node()
    results, others = output.args[0][:count], output.args[0][count:]
    kept = {_base(x) for x in others if _is_tensor(x)}

    @cache
    def copy_of(x: Any) -> fx.Node:
        """Results that are views of one tensor become views of one copy."""
        if not _is_view(x) or reads_a_scalar(x):
            return append(x, operators.snapshot)
        return insert(output, x, x.target, copy_of(x.args[0]), *x.args[1:], **x.kwargs)

    def is_kept(x: Any) -> bool:
        return _is_tensor(x) and _base(x).op != "placeholder" and _holds_any(_base(x), kept)

    output.args = ((*[copy_of(x) if is_kept(x) else x for x in results], *others),)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(value(x), Tensor)


def _is_view(x: Any) -> bool:
    if x.target is getitem:
        return _is_view(x.args[0])
    return getattr(x.target, "is_view", False) or x.target is aten._unsafe_view.default


def _base(x: Any) -> Any:
    return _base(x.args[0]) if _is_view(x) else x


def _holds_any(base: Any, others: set[fx.Node]) -> bool:
    """Inductor too may write the parts of a concatenation straight into it."""
    parts = base.args[0] if base.target is aten.cat.default else ()
    return base in others or any(_holds_any(_base(part), others) for part in parts)
