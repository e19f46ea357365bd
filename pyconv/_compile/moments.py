"""Has a convolution make the statistics for the norm that follows it, which then reads x once."""

import math
from operator import getitem
from typing import Any

from torch import fx

from pyconv._compile import layout, operators
from pyconv._compile.calls import is_plain
from pyconv._compile.nodes import append, arguments_of, insert, operator_of, set_argument, value
from pyconv._torch_ops import keywords_of, size_hint

_LEAST_BYTES = 1 << 25  # of an image. A smaller one's norm reads it from memory only once anyway.
_LEAST_TERMS = 512  # in a sum. With fewer, the epilogue is what the convolution waits for.
_SHARE = 16  # An image is at least this many times the size of its moments.


def take_from_convolutions(graph: fx.Graph) -> None:
    convs = graph.find_nodes(op="call_function", target=operators.conv)
    chosen = {conv: norms for conv in convs if (norms := _norms(conv)) and _pays(conv)}
    held = _bytes_held(graph) if chosen else {}
    peak = max(held.values(), default=0)
    for conv, norms in chosen.items():
        if max(held[conv], held[norms[0]]) + _bytes(conv) // _SHARE > peak:
            continue  # the moments would add to the peak of memory
        both = insert(conv, conv, operators.conv_with_moments, _is_of_samples(norms[0]), *conv.args)
        moments = append(both, getitem, 1)
        conv.replace_all_uses_with(append(both, getitem, 0))
        graph.erase_node(conv)
        for norm in norms:
            if _is_of_samples(norm) == both.args[0]:
                set_argument(norm, "moments", moments)


def _norms(conv: fx.Node) -> list[fx.Node]:
    return [
        user
        for user in conv.users
        if operator_of(user) in layout.NORMS
        and layout.has_slice_kernel(user)
        and arguments_of(user)["x"] is conv
    ]


def _is_of_samples(norm: fx.Node) -> bool:
    return bool(keywords_of(arguments_of(norm)["settings"])["kind"] != "batch")


def _pays(conv: fx.Node) -> bool:
    call = arguments_of(conv)
    w, window = value(call["w"]), keywords_of(call["settings"])
    terms = size_hint(w.numel()) // size_hint(value(conv).shape[1])
    if call["transposed"]:
        terms //= math.prod(window["stride"])
    return value(conv).is_cuda and terms >= _LEAST_TERMS and _bytes(conv) >= _LEAST_BYTES


def _bytes(node: fx.Node) -> int:
    return size_hint(value(node).numel() * value(node).element_size())


def _bytes_held(graph: fx.Graph) -> dict[fx.Node, int]:
    """While each node runs, in the tensors that pyconv's operators read or write."""

    def is_counted(x: Any) -> bool:
        is_ours = any(map(operator_of, [x.args[0] if x.target is getitem else x, *x.users]))
        return is_ours and x.op != "placeholder" and is_plain(value(x))

    held, live = {}, dict[fx.Node, int]()
    for node in reversed(graph.nodes):
        live |= {x: _bytes(x) for x in node.all_input_nodes if is_counted(x)}
        held[node] = sum(live.values())
        if node.target is not getitem:
            for result in node, *(user for user in node.users if user.target is getitem):
                live.pop(result, None)
    return held
