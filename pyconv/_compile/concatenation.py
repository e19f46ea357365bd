"""Has convolutions and norms write their results straight into the concatenation that needs them.

The first of them gets a channels-last buffer with room for all the parts, and Inductor copies in
those that pyconv does not make. A concatenation of some neighbouring parts, as each layer of a
DenseNet has, is a slice of the same buffer.

The graph may have no mutation, so each write gives a new version of the buffer. Every reader takes
its slice from the latest version. That leaves the earlier ones unused, and lets Inductor make all
the writes in place.
"""

from itertools import accumulate, pairwise
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_always

from pyconv._compile import layout, operators, orders
from pyconv._compile.calls import is_plain
from pyconv._compile.nodes import (
    append,
    arguments_of,
    insert,
    insert_writer,
    is_backward,
    operator_of,
    results_of,
    value,
)
from pyconv._torch_ops import size_hint

aten: Any = torch.ops.aten


def write_in_place(graph: fx.Graph) -> None:
    """It needs the images channels-last, and leaves them so."""
    if any("recompute" in node.meta for node in graph.nodes):
        return  # a checkpoint would keep earlier versions
    cats = list(filter(_joins_channels, graph.nodes))
    if not cats:
        return
    _drop_aliases(graph)
    has_backward, has_changed = any(map(is_backward, graph.nodes)), False
    while cats:
        parts = {cat: _parts(cat) for cat in cats}
        buffer = _Buffer(max(cats, key=lambda cat: len(parts[cat])), parts, has_backward)
        cats = [cat for cat in cats if cat not in buffer.cats]
        if buffer.writers:
            buffer.fill(graph)
            has_changed = True
    if has_changed:
        layout.keep_channels_last(graph)


def _joins_channels(node: Any) -> bool:
    if node.target is not aten.cat.default or is_backward(node):
        return False
    y, axis = value(node), arguments_of(node).get("dim", 0)
    return (
        is_plain(y)
        and y.dim() > 2
        and axis % y.dim() == 1
        and all(
            (x.dim(), x.dtype) == (y.dim(), y.dtype)
            and is_always(x.shape[1] == size_hint(x.shape[1]))
            for x in map(value, node.args[0])
        )
    )


def _drop_aliases(graph: fx.Graph) -> None:
    """Autograd keeps a result as an alias, which would hide from us where it is read."""
    for alias in graph.find_nodes(op="call_function", target=aten.alias.default):
        if all(user.op != "output" for user in alias.users):
            alias.replace_all_uses_with(alias.all_input_nodes[0])
            graph.erase_node(alias)


def _parts(node: Any) -> list[fx.Node]:
    return [part for x in node.args[0] for part in _parts(x)] if _joins_channels(node) else [node]


def _writer(part: Any) -> fx.Node | None:
    """The call that makes it, if that could write to a slice instead."""
    is_first = part.target is getitem and part.args[1] == 0
    call: fx.Node = part.args[0] if is_first else part
    if operator_of(call) == "block":
        arguments = arguments_of(call)
        return call if arguments["residual"] is None and layout.has_slice_kernel(call) else None
    return call if operator_of(call) in layout.NORMS and layout.has_slice_kernel(call) else None


class _Buffer:
    """That of one concatenation, the `whole`. `parts` has those of each in the graph."""

    def __init__(
        self, whole: fx.Node, parts: dict[fx.Node, list[fx.Node]], has_backward: bool
    ) -> None:
        self.parts, self.has_backward = parts[whole], has_backward
        self.ends = [0, *accumulate(size_hint(value(x).shape[1]) for x in self.parts)]
        self.cats = {  # and which parts each covers
            cat: range(i, i + len(own))
            for cat, own in parts.items()
            for i in range(len(self.parts))
            if self.parts[i : i + len(own)] == own
        }
        self.writers: dict[fx.Node, int] = {}  # and the part that each makes
        if not all(len(parts[cat]) == len(self.parts) or self.suits(cat) for cat in self.cats):
            return
        chunk = 16 // value(whole).element_size()
        for i, (part, ends) in enumerate(zip(self.parts, pairwise(self.ends), strict=True)):
            is_aligned = all(end % chunk == 0 for end in (*ends, self.ends[-1]))
            if (
                is_aligned
                and self.parts.count(part) == 1
                and (call := _writer(part))
                and self.suits(part)
            ):
                self.writers[call] = i

    def suits(self, x: fx.Node) -> bool:
        """Whether its readers would do as well with a slice.

        Inductor's own do, unless the backward pass repeats them and so keeps an early version.
        """
        return all(
            layout.reads_slice(user, x)
            if operator_of(user)
            else user in self.cats or is_backward(user) or not self.has_backward
            for user in x.users
        )

    def fill(self, graph: fx.Graph) -> None:
        self.latest: Any = None
        self.filled: set[int] = set()
        inside: dict[fx.Node, range] = {}  # the nodes that are slices by now
        replaced = []
        for node in list(graph.nodes):
            if node in self.cats and self.latest is not None:
                for i in sorted(set(self.cats[node]) - self.filled):
                    self.write(i, node, operators.copy_into, {"x": self.parts[i]})
                inside[node] = self.cats[node]
                replaced.append(node)
                continue
            for x in filter(inside.__contains__, node.all_input_nodes):
                node.replace_input_with(x, self.slice(inside[x], x, node))
            if node in self.writers:
                i = self.writers[node]
                replaced += self.redirect(node, i)
                inside[self.parts[i]] = range(i, i + 1)
        for node in reversed(replaced):
            graph.erase_node(node)

    def redirect(self, call: fx.Node, i: int) -> list[fx.Node]:
        """Has the call write part i. Returns the nodes that will be left unused."""
        arguments, is_conv = arguments_of(call), operator_of(call) == "block"
        if self.latest is None:
            window = [arguments.get(name) for name in ("x", "w", "transposed", "settings")]
            self.latest = insert(call, call, operators.room, self.ends[-1], *window)
        if is_conv:
            self.write(i, call, operators.conv_into, arguments)
            return [call]
        old = results_of(call)
        new = self.write(i, call, operators.norm_into, arguments)
        for index in old.keys() - {0}:  # the statistics, and the running ones
            old[index].replace_all_uses_with(append(new, getitem, index - 1))
        return [call, *old.values()]

    def write(self, i: int, before: fx.Node, op: Any, arguments: dict[str, Any]) -> fx.Node:
        call = insert_writer(before, op, "out", self.latest, arguments | {"start": self.ends[i]})
        self.latest = append(call, getitem, len(value(call)) - 1)
        self.filled.add(i)
        return call

    def slice(self, parts: range, old: fx.Node, user: fx.Node) -> fx.Node:
        """A copy with the strides of `old`, which `layout` removes where it can."""
        ends = self.ends[parts.start], self.ends[parts.stop]
        x = insert(user, user, aten.slice.Tensor, self.latest, 1, *ends)
        return layout.copy_in_order(x, orders.order_of(value(old)))
