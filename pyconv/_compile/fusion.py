"""Finds chains of calls in Dynamo's graph, and replaces each by one of `blocks`:

    [pad or upsample] -> convolution -> [frozen batch norm] -> [+ residual] -> [activation]
                         linear layer -> [+ residual] -> [activation]
                         norm -> [+ residual] -> [activation]

Each link must be the only user of the one before. Every other node stays as it is, so grad mode,
autocast, hooks and custom autograd functions mean what they did.
"""

import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true as is_always
from torch.nn import functional

from pyconv._bindings import about
from pyconv._compile import blocks, calls, orders
from pyconv._compile.calls import example, name_of, read
from pyconv._torch_ops import size_hint

_Call = TypeVar("_Call")

# A graph with any of these is left to Inductor.
_UNREADABLE = {
    # After a shape changes in place, a node's example no longer says what the node gave.
    *("as_strided_", "resize_", "resize_as_", "set_", "squeeze_", "unsqueeze_"),
    *("swapaxes_", "swapdims_", "t_", "transpose_"),
    # The blocks have no forward mode, second derivative or rule for torch.func.
    *("_enter_dual_level", "grad", "_grad_increment_nesting", "_vmap_increment_nesting"),
}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
# These move values, and do no arithmetic.
_MOVES = {"permute", "transpose", "movedim", "reshape", "flatten", "contiguous"}
# Fewer rows do not pay for packing a linear layer's weights, and fewer products for the call.
_LEAST_ROWS, _LEAST_PRODUCTS = 16, 1 << 21


def fuse(module: fx.GraphModule) -> None:
    if any(name_of(node) in _UNREADABLE for node in module.graph.nodes):
        return
    for node in module.graph.nodes:
        call = read(node)
        if isinstance(call, calls.Conv) and _is_linear(node, call):
            _Chain(node).replace(blocks.linear, call.x, call.w, call.bias, example(node).dtype)
        elif isinstance(call, calls.Conv):
            _fuse_conv(node, call)
        elif isinstance(call, calls.Linear) and _is_better_as_conv(node, call):
            chain = _Chain(node)
            residual, activation = chain.take_residual(example(node).dtype), chain.take_activation()
            chain.replace(blocks.linear_as_conv, call.x, call.w, call.bias, residual, activation)
        elif isinstance(call, calls.Norm):
            _fuse_norm(node, call)
        elif isinstance(call, calls.Pool):
            dtype = example(node).dtype
            _Chain(node).replace(blocks.pool, call.x, dtype, call.function, call.keywords)
        elif isinstance(call, calls.WeightNorm):
            _Chain(node).replace(blocks.weight_norm, call.v, call.g, call.axis)
        elif name_of(node) == "tag_activation_checkpoint":
            fuse(getattr(module, node.args[0].target))
    # Those that no convolution took. Inductor would sum their gradients with atomics.
    for node in module.graph.nodes:
        if isinstance(call := read(node), calls.Upsample):
            _Chain(node).replace(blocks.upsample, call.x, call.factors, example(node).dtype)
        elif isinstance(call, calls.Interpolate) and example(node).requires_grad:
            _Chain(node).replace(blocks.interpolate, call.x, example(node).dtype, *call.arguments)
    module.recompile()


class _Chain:
    """Nodes that will become one call, at the place of the last."""

    def __init__(self, node: fx.Node) -> None:
        self.nodes = [node]

    def next_call(self, kind: type[_Call]) -> _Call | None:
        """The call that alone uses the chain's result, if the chain can be put off until then."""
        user = _only_user(self.nodes[-1])
        call = read(user) if user else None
        return call if user and isinstance(call, kind) and _can_wait([*self.nodes, user]) else None

    def extend(self) -> None:
        self.nodes += self.nodes[-1].users

    def extend_back(self, x: fx.Node, accepts: Callable[[Any], bool]) -> Any:
        """Takes in the call that made x, and the casts since, if it `accepts` that call."""
        nodes = [x]
        while _is_harmless_cast(nodes[0], self.nodes[0]):
            nodes.insert(0, nodes[0].all_input_nodes[0])
        call = read(nodes[0])
        if not (accepts(call) and all(map(_only_user, nodes)) and _can_wait(nodes + self.nodes)):
            return None
        self.nodes[:0] = nodes
        return call

    def operand(self, x: Any) -> Any:
        """x, or a copy if the model writes to it later. Eager PyTorch might not have kept x."""
        last = self.nodes[-1]
        if x is None or not (example(last).requires_grad and _is_written(x, after=last)):
            return x
        with x.graph.inserting_before(last):
            copy = x.graph.call_method("clone", (x,))
        copy.meta["example_value"] = example(x)
        return copy

    def take_residual(self, dtype: torch.dtype) -> fx.Node | None:
        last, add = self.nodes[-1], self.next_call(calls.Add)
        if add is None or example(last).dtype != dtype:
            return None
        if add.in_place and add.x is not last:
            return None
        self.extend()
        return add.y if add.x is last else add.x

    def take_activation(self) -> Any:
        if call := self.next_call(calls.Activate):
            self.extend()
            return call.activation
        return None

    def replace(self, block: Callable[..., Tensor], *args: Any, **kwargs: Any) -> None:
        last = self.nodes[-1]
        order = tuple(orders.order_of(example(last)))
        with last.graph.inserting_before(last):
            node = last.graph.call_function(block, args, kwargs | {"order": order})
        node.meta = dict(last.meta)
        last.replace_all_uses_with(node)
        for old in reversed(self.nodes):
            old.graph.erase_node(old)


def _only_user(node: fx.Node) -> fx.Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _storages(nodes: list[fx.Node]) -> set[torch.UntypedStorage]:
    return {x.untyped_storage() for x in map(example, nodes) if calls.is_strided(x)}


def _can_wait(chain: list[fx.Node]) -> bool:
    """Whether the nodes amid a chain surely leave its operands, and PyTorch's modes, alone."""
    operands: set[torch.UntypedStorage] = set()
    node = chain[0]
    while node is not chain[-1]:
        if node in chain:
            operands |= _storages(node.all_input_nodes)
        elif example(node) is None or (
            operands & _storages(node.all_input_nodes) and not _only_reads(node)
        ):
            return False
        node = node.next
    return True


def _is_written(x: fx.Node, after: fx.Node) -> bool:
    node, storage = after.next, _storages([x])
    while node.op != "output":
        if storage & _storages([a for a in node.all_input_nodes if _may_write(node, a)]):
            return True
        node = node.next
    return False


def _may_write(node: fx.Node, operand: fx.Node) -> bool:
    """PyTorch's own functions show it by their name, or by returning the operand or nothing."""
    if isinstance(call := read(node), calls.Norm):
        return operand in call.running
    module = getattr(node.target, "__module__", None) or "torch"
    is_function = isinstance(node.target, str) or inspect.isroutine(node.target)
    if not (is_function and module.startswith(("torch", "_operator", "pyconv"))):
        return True
    return name_of(node).endswith("_") or example(node) is None or example(node) is example(operand)


def _only_reads(node: fx.Node) -> bool:
    return isinstance(read(node), (calls.Conv, calls.Pool)) or node.target is blocks.conv


def _is_cast(node: fx.Node) -> bool:
    """Whether it changes nothing but the type of its one operand."""
    if node.op != "call_method" or node.target not in _CASTS:
        return False
    before, after = example(node.args[0]), example(node)
    return calls.is_plain(before) and calls.is_plain(after) and before.device == after.device


def _is_harmless_cast(node: fx.Node, conv: fx.Node) -> bool:
    """Whether it is a cast without which the convolution gets the same values."""
    if not _is_cast(node):
        return False
    before, after = example(node.args[0]).dtype, example(node).dtype
    return after in (example(conv).dtype, torch.promote_types(before, after))


def _is_linear(node: fx.Node, conv: calls.Conv) -> bool:
    """Whether it maps one pixel to one, as in squeeze-and-excitation. cuBLAS does that best."""
    sizes = [n for tensor in (conv.x, conv.w, node) for n in example(tensor).shape[2:]]
    is_plain = not (conv.transposed or any(map(any, conv.window["padding"])))
    return is_plain and conv.window["groups"] == 1 and all(is_always(n == 1) for n in sizes)


@cache
def _outruns_blas() -> bool:
    """Whether the CPU has AVX-512 that MKL leaves unused, as it does on AMD's."""
    has_mkl = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
    cpus = Path("/proc/cpuinfo")
    if not (has_mkl and about.instruction_set() == "avx512" and cpus.exists()):
        return False
    return "AuthenticAMD" in cpus.read_text()


def _is_better_as_conv(node: fx.Node, linear: calls.Linear) -> bool:
    x, y = example(linear.x), example(node)
    if y.device.type != "cpu" or y.dtype.itemsize < 4:
        return False
    rows = size_hint(x.numel()) // size_hint(x.shape[-1])
    products = rows * size_hint(example(linear.w).numel())
    return rows >= _LEAST_ROWS and products >= _LEAST_PRODUCTS and _outruns_blas()


def _fuse_conv(node: fx.Node, conv: calls.Conv) -> None:
    chain, x, window, dtype = _Chain(node), conv.x, conv.window, example(node).dtype
    kernel, others = example(conv.w).shape[2:], dict[str, Any]()

    def can_read_in_place(pad: Any) -> bool:
        if conv.transposed or not isinstance(pad, calls.Pad):
            return False
        if pad.mode in ("reflect", "replicate") and example(node).is_cuda:
            return False  # each pass would make a copy, and Inductor makes one for all three
        return (pad.mode, pad.value) == ("zeros", 0) or not any(map(any, window["padding"]))

    def can_fold(upsample: Any) -> bool:
        return (
            isinstance(upsample, calls.Upsample)
            and _folds_accurately(example(conv.w), dtype)
            and not (conv.transposed or "padding_mode" in window)
            and {*window["stride"], *window["dilation"]} == {1}
            and all(max(pair) < k for pair, k in zip(window["padding"], kernel, strict=True))
        )

    if pad := chain.extend_back(x, can_read_in_place):
        pairs = zip(window["padding"], pad.widths, strict=True)
        x, window["padding"] = pad.x, tuple([(a + c, b + d) for (a, b), (c, d) in pairs])
        if pad.mode != "zeros" or pad.value:
            window |= {"padding_mode": pad.mode, "padding_value": pad.value or None}
    if upsample := chain.extend_back(x, can_fold):
        x, others["factors"] = upsample.x, upsample.factors
    _keep_no_mask(x)

    norm = chain.next_call(calls.FrozenNorm)
    if norm and norm.x is node and _folds_accurately(example(conv.w), dtype):
        chain.extend()
        others["frozen_norm"] = norm.operands
    elif (user := _only_user(node)) and isinstance(centred := read(user), calls.Norm):
        others["is_centred"] = centred.kind in ("batch", "instance") and centred.x is node
    others |= {"residual": chain.take_residual(dtype), "activation": chain.take_activation()}
    x, others["is_stored"] = chain.operand(x), conv.w.op == "placeholder"
    chain.replace(blocks.conv, x, conv.w, conv.bias, dtype, conv.transposed, window, **others)


def _folds_accurately(w: Tensor, dtype: torch.dtype) -> bool:
    """Whether sums or multiples of these weights are as accurate in `dtype` as the weights are.

    16-bit weights would be rounded a second time, and float16 could overflow or underflow.
    """
    return w.dtype.itemsize > 2 and dtype != torch.float16


def _keep_no_mask(node: fx.Node) -> None:
    """If a convolution's input is a leaky ReLU, has that take its gradient from its result.

    Inductor would keep a mask of booleans, which its CPU kernels write slowly.
    """
    call = read(node)
    if not (isinstance(call, calls.Activate) and call.activation[0] == "leaky_relu"):
        return
    is_in_place = _storages([node]) & _storages([call.x])
    if example(node).device.type == "cpu" and _only_user(node) and not is_in_place:
        with node.graph.inserting_before(node):
            copy = node.graph.call_method("clone", (call.x,))
        copy.meta["example_value"] = example(node)
        node.target, node.args, node.kwargs = functional.leaky_relu_, (copy, call.activation[1]), {}


def _fuse_norm(node: fx.Node, norm: calls.Norm) -> None:
    chain, x = _Chain(node), norm.x
    # The kernels work in float32 anyway, so norm(x.float()).type_as(x) needs neither cast.
    if _is_cast(x) and example(x).dtype == torch.float32 and _only_user(x) and _can_wait([x, node]):
        source = x.all_input_nodes[0]
        if example(source).dtype.itemsize == 2:
            chain.nodes, x = [x, node], source
    # Inductor fuses a norm of weights, or of a transformer's tokens, with the steps around it.
    origin, dtype = _origin(x), example(x).dtype
    if isinstance(example(origin), torch.nn.Parameter):
        return
    if norm.kind == "layer" and origin.target is not blocks.conv:
        return
    user = _only_user(node)
    if user and _is_cast(user) and example(user).dtype == dtype and _can_wait([*chain.nodes, user]):
        chain.extend()
    residual, activation = chain.take_residual(dtype), chain.take_activation()
    # Autocast makes some norms return float32. The next layer may round that to x's type again.
    if example(chain.nodes[-1]).dtype == dtype or _is_only_multiplied(chain.nodes[-1], dtype):
        operands = chain.operand(x), norm.weight, norm.bias, norm.running
        others = {"residual": chain.operand(residual), "activation": activation}
        chain.replace(blocks.norm, *operands, norm.kind, norm.keywords, **others)


def _origin(node: fx.Node) -> fx.Node:
    while name_of(node) in _MOVES:
        node = node.all_input_nodes[0]
    return node


def _is_only_multiplied(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether all its values end in layers that autocast runs in `dtype`."""
    for user in node.users:
        call = read(user)
        is_move = name_of(user) in _MOVES or isinstance(
            call, (calls.Pad, calls.Upsample, calls.Identity)
        )
        if user.args[:1] != (node,) or node in user.all_input_nodes[1:]:
            return False
        if isinstance(call, calls.Conv) or user.target is functional.linear:
            if example(user).dtype != dtype:
                return False
        elif not (is_move and _is_only_multiplied(user, dtype)):
            return False
    return True
