"""Changes that can be made only once the backward pass has been traced."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from pyconv._compile import operators
from pyconv._compile.calls import are_alike
from pyconv._compile.nodes import (
    append,
    arguments_of,
    insert,
    is_backward,
    is_wrapped,
    operator_of,
    set_argument,
    value,
)
from pyconv._torch_ops import keywords_of, ops

aten: Any = torch.ops.aten

_POOLING = "max_pool", "max_pool_backward"


def fold_sums(graph: fx.Graph) -> None:
    """Where an image has several users, has a convolution's epilogue add up their gradients."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        if add.kwargs or not all(isinstance(term, fx.Node) for term in add.args):
            continue
        addend, dx = sorted(add.args, key=place.__getitem__)
        if not (_can_take_addend(dx) and are_alike(value(dx), value(addend))):
            continue
        conv = dx.args[0]
        if place[addend] < place[conv] and _is_in_memory(addend):
            set_argument(conv, "addend", addend)
            add.replace_all_uses_with(dx)
            graph.erase_node(add)


def _can_take_addend(dx: Any) -> bool:
    if dx.target is not operator.getitem or dx.args[1] != 0 or len(dx.users) > 1:
        return False
    if operator_of(dx.args[0]) != "block_backward":
        return False
    call = arguments_of(dx.args[0])
    # The sum is made by a transposed convolution, which pads only with zeros.
    has_adjoint = not call["transposed"] and "padding_mode" not in keywords_of(call["settings"])
    return has_adjoint and call["needs"][0] and call["addend"] is None


def _is_in_memory(node: fx.Node) -> bool:
    """If not, Inductor would have to write it out for us, and does better to add it itself."""
    return node.target is operator.getitem or any(map(operator_of, node.users))


def recompute_products(graph: fx.Graph) -> None:
    """Keeps no product for a weight gradient if its factors are kept anyway, as a gate's are."""

    def is_kept(factor: fx.Node) -> bool:
        return any(map(is_backward, factor.users))

    for conv in graph.find_nodes(op="call_function", target=operators.conv_backward):
        x = arguments_of(conv)["x"]
        if x.target is aten.mul.Tensor and all(map(is_kept, x.all_input_nodes)):
            _recompute(x)


def recompute_pooled_norms(graph: fx.Graph) -> None:
    """Keeps no norm's result for max pooling alone. In a stem it is the network's largest image."""
    for pool in graph.find_nodes(op="call_function", target=ops.max_pool_backward.default):
        y: Any = pool.args[1]
        if y.target is not operator.getitem or operator_of(y.args[0]) != "tracked_norm":
            continue
        call = arguments_of(y.args[0])
        if call["residual"] is None and all(operator_of(u) in _POOLING for u in y.users):
            names = "x", "residual", "weight", "bias", "moments", "settings"
            operands = [call[name] for name in names]
            again = _recompute(insert(pool, pool, ops.norm.default, *operands))
            pool.replace_input_with(y, _recompute(append(again, operator.getitem, 0)))


def keep_overwritten_inputs(graph: fx.Graph) -> None:
    """Copies a buffer that the forward pass overwrites, if a gradient depends on its old values.

    PyTorch would keep the buffer itself for the backward pass, and would drop an ordinary clone.
    """
    needed: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if is_backward(node) or node in needed:
            needed.update([node, *node.all_input_nodes])
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        x = write.args[0]
        if x.op != "placeholder" or write.meta.get("partitioner_tag") == "must_be_in_backward":
            continue
        readers = [user for user in x.users if user in needed and _reads_values(user)]
        if readers:
            copy = append(x, operators.snapshot)
            copy.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            for reader in readers:
                reader.replace_input_with(x, copy)


def _reads_values(node: fx.Node) -> bool:
    """Neither a size nor an update in place, as of running statistics, is ever made again."""
    return not (is_wrapped(node) or isinstance(value(node), torch.SymInt))


def _recompute(node: fx.Node) -> fx.Node:
    """Has the backward pass make it, as it would inside a checkpoint."""
    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    node.meta.setdefault("ac_graph_id", 0)
    return node
