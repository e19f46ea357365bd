"""Gathers the tiny kernels that a network has one of for each layer, which would wait for the host.

These are autocast's casts of weights, the casts of their gradients, and batch norm's counters.
"""

from collections import defaultdict
from itertools import accumulate
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx

from pyconv._compile.calls import example, is_strided
from pyconv._compile.nodes import append, insert, operator_of, value
from pyconv._compile.operators import empty_last
from pyconv._compile.orders import channels_last, inverse, is_dense_in
from pyconv._torch_ops import define_plain, size_hint

aten: Any = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default}
_CONVOLUTIONS = {"block", "block_into", "block_backward", "room"}
_VIEWS = {aten.view.default, aten.permute.default}
_LARGEST = 1 << 20  # elements. A longer cast is no slower on its own.
_MOST_ELEMENTS = 1 << 23  # in one launch. They are all in memory at once.
_HUGE_IMAGE = 1 << 27  # elements. Beside one, memory is at its peak and the host has time to spare.


def _fake_cast(tensors: list[Tensor], dtype: torch.dtype, to_last: list[bool]) -> list[Tensor]:
    return [
        empty_last(x, x.shape, dtype) if is_moved else torch.empty_like(x, dtype=dtype)
        for x, is_moved in zip(tensors, to_last, strict=True)
    ]


def _cast(tensors: list[Tensor], dtype: torch.dtype, to_last: list[bool]) -> list[Tensor]:
    results, targets, sources = _fake_cast(tensors, dtype, to_last), [], []
    for y, x, is_moved in zip(results, tensors, to_last, strict=True):
        if is_moved:  # One such pair would make PyTorch copy all the others singly too.
            y.copy_(x)
        else:
            targets.append(y)
            sources.append(x)
    if targets:
        torch._foreach_copy_(targets, sources)
    return results


_cast_all = define_plain(
    "cast", "(Tensor[] tensors, ScalarType dtype, bool[] to_last) -> Tensor[]", _cast, _fake_cast
)


def gather_counters(graph: fx.Graph) -> None:
    """In Dynamo's graph, makes one call of every ``num_batches_tracked.add_(1)``."""
    inputs = [example(node) for node in graph.find_nodes(op="placeholder")]
    storages = [x.untyped_storage() for x in inputs if is_strided(x)]
    steps = []
    for step in graph.find_nodes(op="call_method", target="add_"):
        counter, x = step.all_input_nodes[0], example(step)
        if step.args != (counter, 1) or step.kwargs or step.users or len(counter.users) > 1:
            continue
        is_counter = is_strided(x) and x.dtype == torch.int64 and x.dim() == 0
        if counter.op == "placeholder" and is_counter and storages.count(x.untyped_storage()) == 1:
            steps.append(step)
    if len(steps) > 1:
        with graph.inserting_after(steps[-1]):
            graph.call_function(torch._foreach_add_, ([step.args[0] for step in steps], 1))
        for step in steps:
            graph.erase_node(step)


def gather_casts(graph: fx.Graph) -> None:
    """In the joint graph, casts many weights at a time, and many of their gradients."""
    convert = torch.ops.prims.convert_element_type.default
    casts = graph.find_nodes(op="call_function", target=convert)
    weights, gradients = [list(filter(test, casts)) for test in (_is_weight, _is_gradient)]
    nodes = list(graph.nodes)
    stretches: dict[fx.Node, int] = dict(
        zip(nodes, accumulate(map(_has_huge_image, nodes)), strict=True)
    )
    for group in _groups(weights, stretches):
        _replace(group, before=group[0])
    for group in _groups(gradients, stretches):
        _replace(group, before=group[-1])


def _is_product(node: fx.Node) -> bool:
    """Whether it is a call that Inductor could not fuse a cast into."""
    return node.target in _PRODUCTS or operator_of(node) in _CONVOLUTIONS


def _has_huge_image(node: Any) -> bool:
    """Whether it is a convolution that reads or writes one."""
    images = [node, node.args[0]] if operator_of(node) == "block" else []
    return any(size_hint(value(image).numel()) >= _HUGE_IMAGE for image in images)


def _feeds_products(node: fx.Node) -> bool:
    return all(_feeds_products(u) if u.target in _VIEWS else _is_product(u) for u in node.users)


def _steps(cast: fx.Node) -> list[fx.Node]:
    """The cast, and then any nodes that only copy its result to channels-last."""
    steps, order = [cast], list(channels_last(value(cast).dim()))
    if len(order) < 3:
        return steps
    while len(steps) < 4 and len(steps[-1].users) == 1:
        steps += steps[-1].users
    copy = [
        (aten.permute.default, order),
        (aten.clone.default,),
        (aten.permute.default, inverse(order)),
    ]
    is_copy = [(step.target, *step.args[1:]) for step in steps[1:]] == copy
    return steps if is_copy and is_dense_in(value(steps[-1]), order) else [cast]


def _is_weight(cast: Any) -> bool:
    is_input = cast.args[0].op == "placeholder" and "recompute" not in cast.meta
    return is_input and _feeds_products(_steps(cast)[-1])


def _is_gradient(cast: Any) -> bool:
    source = cast.args[0]
    while source.target in _VIEWS or source.target is getitem:
        source = source.args[0]
    return _is_product(source) and all(user.op == "output" for user in cast.users)


def _groups(casts: list[Any], stretches: dict[fx.Node, int]) -> list[list[fx.Node]]:
    """Runs of casts between the same types, on one device, in one pass and one stretch of it."""
    groups = []
    open_groups: dict[Any, list[fx.Node]] = defaultdict(list)
    for cast in casts:
        x, y = value(cast.args[0]), value(cast)
        if not (isinstance(x.numel(), int) and x.numel() <= _LARGEST and x.stride() == y.stride()):
            continue
        key = x.device, x.dtype, y.dtype, cast.meta.get("partitioner_tag"), stretches[cast]
        if sum(value(node).numel() for node in [*open_groups[key], cast]) > _MOST_ELEMENTS:
            groups.append(open_groups.pop(key))
        open_groups[key].append(cast)
    return [group for group in [*groups, *open_groups.values()] if len(group) > 1]


def _replace(casts: list[fx.Node], before: fx.Node) -> None:
    chains, dtype = list(map(_steps, casts)), value(before).dtype
    to_last = [len(steps) > 1 for steps in chains]
    together = insert(before, before, _cast_all, [cast.args[0] for cast in casts], dtype, to_last)
    for i, steps in enumerate(chains):
        steps[-1].replace_all_uses_with(append(together, getitem, i))
        for step in reversed(steps):
            step.graph.erase_node(step)
