"""The operators ``torch.ops.pyconv.*``: each one's kernel, fake kernel and gradient.

Every gradient is made of these operators again, so it can be differentiated in turn. A result that
was not asked for is an empty tensor. A function's keywords travel as one string, `settings`,
because the time that torch.library spends on a call grows quickly with the number of arguments.
"""

import ast
import math
import operator
from bisect import bisect
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

import pyconv

ops: Any = torch.ops.pyconv
OPERATORS: list[Any] = []
_forward_ad: Any = torch.autograd.forward_ad  # which has no annotations


# ---- Settings ----


def _literal(name: str, value: Any) -> Any:
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, (tuple, list, range)):
        items = tuple([_literal(name, item) for item in value])
        # As in PyTorch, a sequence of one number stands for every axis.
        return items[0] if len(items) == 1 and isinstance(items[0], int) else items
    if isinstance(value, float) and torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # which loads SymPy

        value = guard_scalar(value)
    if isinstance(value, float) and not math.isnan(value):
        return max(-1e18, min(float(value), 1e18))  # infinity has no literal
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"pyconv.torch: {name} has {value!r}; give integers") from None


def as_settings(**keywords: Any) -> str:
    """Under torch.compile this is a constant: any symbolic number is pinned."""
    return repr(tuple([(name, _literal(name, value)) for name, value in keywords.items()]))


def as_text(number: float | None) -> str | None:
    """A setting that may be any real number, even one that has no literal."""
    return None if number is None else f"{float(number)}"


@lru_cache(maxsize=1024)
def keywords_of(settings: str) -> dict[str, Any]:
    keywords = dict(ast.literal_eval(settings))
    if keywords.get("padding_value") is not None:
        keywords["padding_value"] = float(keywords["padding_value"])
    return keywords


@lru_cache(maxsize=1024)
def _linear_part(settings: str) -> str:
    """The settings for a tangent of the image, whose constant padding is zero."""
    pairs = ast.literal_eval(settings)
    return repr(tuple([(k, v and "0") if k == "padding_value" else (k, v) for k, v in pairs]))


def cudnn_precision() -> str:
    cudnn: Any = torch.backends.cudnn
    return "tf32" if cudnn.conv.fp32_precision == "tf32" else "full"


def conv_call(transposed: bool, settings: str) -> tuple[Any, Any, dict[str, Any]]:
    """The forward function, the backward function, and their keywords."""
    keywords = keywords_of(settings)
    if keywords["precision"] is None:
        keywords = keywords | {"precision": cudnn_precision()}
    if transposed:
        return pyconv.conv_transpose, pyconv.conv_transpose_backward, keywords
    return pyconv.conv, pyconv.conv_backward, keywords


# ---- Results. A compiler relies on the real and the fake kernel giving the same strides. ----


def _is_last(x: Tensor) -> bool:
    """Whether x is in channels-last memory, as results made from it will be."""
    return x.dim() > 2 and x.stride(1) == 1 and x.shape[1] > 1 and not x.is_contiguous()


def empty_as(model: Tensor, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
    order = list(range(len(shape)))
    if len(shape) > 2 and _is_last(model):
        order.append(order.pop(1))
    return torch.empty_permuted(shape, order, dtype=dtype or model.dtype, device=model.device)


def laid_out_as(model: Tensor, result: Tensor | None) -> Tensor:
    """`result`, laid out as by `empty_as`: a copy if the core chose another memory order."""
    if result is None:
        return model.new_empty(0)
    if (result.movedim(1, -1) if result.dim() > 2 and _is_last(model) else result).is_contiguous():
        return result
    return empty_as(model, result.shape, result.dtype).copy_(result)


def widened(x: Tensor) -> Tensor:
    """In float32, if it is 16-bit."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def strided_like(x: Tensor, result: Tensor) -> Tensor:
    """`result`, laid out as by ``empty_like(x)``."""
    if result.stride() == x.stride() or (result.is_contiguous() and x.is_contiguous()):
        return result
    is_alike = _is_like(x.shape, x.stride(), result.stride())
    return result if is_alike else torch.empty_like(x).copy_(result)


@lru_cache(maxsize=1024)
def _is_like(shape: torch.Size, model: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    promised = torch.empty_like(torch.empty_strided(shape, model, device="meta")).stride()
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, promised, strict=True))


def size_hint(n: Any) -> int:
    """The value that a symbolic size has in the call being compiled. It stays symbolic."""
    return int(n.node.hint if isinstance(n, torch.SymInt) and n.node.hint is not None else n)


def output_shape(
    function: Any, x: Sequence[Any], *others: Tensor | None, **keywords: Any
) -> list[Any]:
    """The shape of a convolution's or a pool's result, with x's batch and image left symbolic.

    The core checks the call and measures it at the example's sizes. Other sizes follow, because a
    stride more of input is one more output, or the reverse for a transposed convolution.
    """
    example = [1, int(x[1]), *map(size_hint, x[2:])] if len(x) > 1 else list(x)
    shapes = [[int(n) for n in other.shape] for other in others if other is not None]
    shape = list(pyconv.output_shape(function, example, *shapes, **keywords))
    strides = keywords["stride"] or keywords["kernel_size"]

    def length(axis: int) -> Any:
        stride = strides if isinstance(strides, int) else strides[axis - 2]
        growth = x[axis] - example[axis]
        if function is pyconv.conv_transpose:
            return shape[axis] + growth * stride

        def grown(by: int) -> int:
            larger = [n + by * (i == axis) for i, n in enumerate(example)]
            return int(pyconv.output_shape(function, larger, *shapes, **keywords)[axis])

        next_output = bisect(range(stride), shape[axis], key=grown)
        return shape[axis] + 1 + (growth - next_output) // stride

    is_free = [isinstance(n, torch.SymInt) and keywords.get("output_size") is None for n in x]
    return [x[0], shape[1], *(length(i) if is_free[i] else shape[i] for i in range(2, len(x)))]


def define_plain(name: str, schema: str, kernel: Any, fake: Any) -> Callable[..., Any]:
    """An operator with no gradient of its own, which costs far less host time."""
    torch.library.define(f"pyconv::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"pyconv::{name}", ("cpu", "cuda"), kernel)
    torch.library.register_fake(f"pyconv::{name}", fake)
    getattr(ops, name).default.kernel = kernel  # for compiled code, which needs no dispatcher
    op: Callable[..., Any] = getattr(ops, name).default
    OPERATORS.append(op)
    return op


def _define(
    name: str, schema: str, kernel: Any, fake: Any, gradient: Callable[..., Any], saved: int
) -> None:
    """`gradient` takes (needs, result gradients, arguments); the first `saved` are kept for it."""
    op = define_plain(name, schema, kernel, fake)

    def below_autograd(*inputs: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:saved])
        ctx.rest = [None if isinstance(value, Tensor) else value for value in inputs[saved:]]
        return below_autograd(*inputs)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        needs, results = ctx.needs_input_grad, ()
        if any(grad is not None for grad in grads):
            results = gradient(needs, grads, *ctx.saved_tensors, *ctx.rest)
        return *results, *[None] * (len(needs) - len(results))

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    recorded: Any = type(f"pyconv_{name}", (torch.autograd.Function,), methods)

    # torch.library.register_autograd would take every forward-mode tangent to be zero. This is the
    # one place that sees them all: each level of a nested transform, and those in a backward pass.
    def with_autograd(*inputs: Any) -> Any:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        if any(_forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise NotImplementedError(
                f"pyconv.{name} has no forward mode; use PyTorch's function, under accelerate()"
            )
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return recorded.apply(*inputs)
        return below_autograd(*inputs)

    torch.library.impl(f"pyconv::{name}", "Autograd", with_autograd)


# ---- Convolution and multiply, which are linear in each of two operands ----


def _chosen(needs: Sequence[bool], values: Sequence[Any]) -> list[Any]:
    return [value if needed else None for needed, value in zip(needs, values, strict=True)]


def _second_gradients(
    forward: Callable[[Tensor, Tensor, bool], Tensor],
    backward: Callable[[Tensor, Tensor, list[bool]], Sequence[Tensor]],
    needs: Sequence[bool],
    operands: tuple[Tensor, Tensor],
    grads: Sequence[Any],
) -> tuple[Any, ...]:
    """The gradients of (dy, a, b), given those of the (da, db) that `backward` made from them.

    `forward` is also told whether its first operand is a tangent.
    """
    (a, b), (dda, ddb) = operands, grads[:2]
    terms = [t for t in ((dda, b, True), (a, ddb, False)) if t[0] is not None and t[1] is not None]
    ddy = reduce(torch.add, [forward(*term) for term in terms]) if needs[0] and terms else None
    wanted = [needs[1] and ddb is not None, needs[2] and dda is not None]
    if not any(wanted):
        return (ddy,)
    gradients = backward(a if dda is None else dda, b if ddb is None else ddb, wanted)
    return ddy, *_chosen(wanted, gradients[:2])


def _conv(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any, **epilogue: Any) -> Tensor:
    forward, _, keywords = conv_call(*settings)
    # As in PyTorch, channels-last weights make a channels-last result too.
    out = _fake_conv(x, w, bias, *settings) if _is_last(w) and not _is_last(x) else None
    y = forward(x, w, bias, out=out, **epilogue, **keywords)
    return laid_out_as(x, y) if out is None else out


def _fake_conv(x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    forward, _, keywords = conv_call(*settings)
    shape = output_shape(forward, x.shape, w, bias, **keywords)
    return empty_as(w if _is_last(w) else x, shape, w.dtype)


def _fused_conv(
    x: Tensor, w: Tensor, bias: Tensor | None, scale: Tensor | None, residual: Tensor | None,
    activation: str | None, slope: float | None, *settings: Any,
) -> Tensor:  # fmt: skip
    named = activation if slope is None else (activation, slope)
    return _conv(x, w, bias, *settings, scale=scale, residual=residual, activation=named)


def _fake_fused_conv(x: Tensor, w: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    return _fake_conv(x, w, bias, *others[-2:])


def _no_gradient(*_: Any) -> Any:
    raise NotImplementedError("pyconv::fused_conv has no gradient; call pyconv.torch.conv")


def _conv_gradient(needs: Any, grads: Any, x: Tensor, w: Tensor, _: None, *settings: Any) -> Any:
    dy = grads[0]
    if x.dtype != w.dtype:  # an image of integers, which 16 bits would round
        dy, w = widened(dy), widened(w)
        x = x.to(w.dtype)
    return _chosen(needs[:3], ops.conv_backward(dy, x, w, needs[:3], *settings))


def _conv_backward(dy: Tensor, x: Tensor, w: Tensor, needs: list[bool], *settings: Any) -> Any:
    _, backward, keywords = conv_call(*settings)
    names = filter(None, _chosen(needs, ("x", "w", "bias")))
    return tuple(map(laid_out_as, (x, w, dy), backward(dy, x, w, needs=names, **keywords)))


def _fake_conv_backward(dy: Tensor, x: Tensor, w: Tensor, needs: list[bool], *_: Any) -> Any:
    shapes = _chosen(needs, (x.shape, w.shape, dy.shape[1:2]))
    return tuple(map(empty_as, (x, w, dy), [shape or (0,) for shape in shapes]))


def _conv_backward_gradient(
    needs: Any, grads: Any, dy: Tensor, x: Tensor, w: Tensor, made: list[bool], *settings: Any
) -> Any:
    grads = _chosen(made, grads)
    linear = settings[0], _linear_part(settings[1])
    ddy, *others = _second_gradients(
        lambda x, w, is_tangent: ops.conv(x, w, None, *(linear if is_tangent else settings)),
        lambda x, w, wanted: ops.conv_backward(dy, x, w, [*wanted, False], *linear),
        needs, (x, w), grads,
    )  # fmt: skip
    if needs[0] and grads[2] is not None:
        spread = grads[2].reshape(-1, *[1] * (dy.dim() - 2)).expand_as(dy)
        ddy = spread if ddy is None else ddy + spread
    return ddy, *others


def _larger(x: Tensor, y: Tensor) -> Tensor:
    return y if y.numel() > x.numel() else x


def _multiply(x: Tensor, y: Tensor, axis: int | None) -> Tensor:
    return laid_out_as(_larger(x, y), pyconv.multiply(x, y, axis=axis))


def _fake_multiply(x: Tensor, y: Tensor, axis: int | None) -> Tensor:
    short, long = sorted([x.shape, y.shape], key=len)
    if axis is not None and axis >= 0:
        short = torch.Size((*short, *[1] * len(long))[: len(long) - axis])
    return empty_as(_larger(x, y), torch.broadcast_shapes(short, long))  # type: ignore[no-untyped-call]


def _multiply_gradient(needs: Any, grads: Any, x: Tensor, y: Tensor, axis: int | None) -> Any:
    return _chosen(needs[:2], ops.multiply_backward(grads[0], x, y, needs[:2], axis))


def _multiply_backward(dz: Tensor, x: Tensor, y: Tensor, needs: list[bool], axis: Any) -> Any:
    names = filter(None, _chosen(needs, ("x", "y")))
    return tuple(
        map(laid_out_as, (x, y), pyconv.multiply_backward(dz, x, y, axis=axis, needs=names))
    )


def _fake_multiply_backward(dz: Tensor, x: Tensor, y: Tensor, needs: list[bool], _: Any) -> Any:
    return empty_as(x, x.shape if needs[0] else (0,)), empty_as(y, y.shape if needs[1] else (0,))


def _multiply_backward_gradient(
    needs: Any, grads: Any, dz: Tensor, x: Tensor, y: Tensor, made: list[bool], axis: int | None
) -> Any:
    return _second_gradients(
        lambda x, y, _: ops.multiply(x, y, axis),
        lambda x, y, wanted: ops.multiply_backward(dz, x, y, wanted, axis),
        needs, (x, y), _chosen(made, grads),
    )  # fmt: skip


# ---- Max pooling, whose gradient finds the maxima again rather than keep their indices ----


def _max_pool(x: Tensor, with_indices: bool, settings: str) -> Any:
    y = pyconv.max_pool(x, return_indices=with_indices, **keywords_of(settings))
    if with_indices:
        return laid_out_as(x, y[0]), laid_out_as(x, y[1])
    return laid_out_as(x, y), x.new_empty(0, dtype=torch.int64)


def _fake_max_pool(x: Tensor, with_indices: bool, settings: str) -> Any:
    y = empty_as(x, output_shape(pyconv.max_pool, x.shape, **keywords_of(settings)))
    return y, empty_as(x, y.shape if with_indices else (0,), torch.int64)


def _max_pool_gradient(needs: Any, grads: Any, x: Tensor, _: bool, settings: str) -> Any:
    return (ops.max_pool_backward(grads[0], x, settings),)


def _max_pool_backward(dy: Tensor, x: Tensor, settings: str) -> Tensor:
    return laid_out_as(x, pyconv.max_pool_backward(dy, x, **keywords_of(settings)))


def _fake_max_pool_backward(dy: Tensor, x: Tensor, _: str) -> Tensor:
    return empty_as(x, x.shape)


def _max_pool_backward_gradient(needs: Any, grads: Any, _: Any, x: Tensor, settings: str) -> Any:
    indices = ops.max_pool(x.detach(), True, settings)[1]
    winners = grads[0].flatten(2).gather(2, indices.clamp(min=0).flatten(2)).reshape(indices.shape)
    return (winners.masked_fill(indices < 0, 0),)  # where padding_value won


# ---- Average pooling and patches, which are linear: the gradient of each is its adjoint ----
# `size` is the spatial shape of the image, so that an operator and its adjoint take the same.


def _avg_pool(x: Tensor, _: list[int], settings: str) -> Tensor:
    return laid_out_as(x, pyconv.avg_pool(x, **keywords_of(settings)))


def _fake_avg_pool(x: Tensor, _: list[int], settings: str) -> Tensor:
    return empty_as(x, output_shape(pyconv.avg_pool, x.shape, **keywords_of(settings)))


def _avg_pool_backward(dy: Tensor, size: list[int], settings: str) -> Tensor:
    shape = (*dy.shape[:2], *size)
    return laid_out_as(dy, pyconv.avg_pool_backward(dy, shape, **keywords_of(settings)))


def _fake_avg_pool_backward(dy: Tensor, size: list[int], _: str) -> Tensor:
    return empty_as(dy, (*dy.shape[:2], *size))


def _im2col(x: Tensor, _: list[int], settings: str) -> Tensor:
    return laid_out_as(x, pyconv.im2col(x, **keywords_of(settings)))


def _fake_im2col(x: Tensor, _: list[int], settings: str) -> Tensor:
    keywords = keywords_of(settings)
    is_last = keywords["channels_last"]
    taps = pyconv.output_shape(pyconv.im2col, [1, *map(size_hint, x.shape[1:])], **keywords)
    # It has the windows of a pool that may hold padding alone.
    pool = keywords | {"channels_last": False, "padding_mode": "zeros", "padding_value": 0}
    image = x.movedim(-1, 1) if is_last else x
    count = math.prod(output_shape(pyconv.max_pool, image.shape, **pool)[2:])
    return empty_as(x, (x.shape[0], count, taps[2]) if is_last else (x.shape[0], taps[1], count))


def _col2im(cols: Tensor, size: list[int], settings: str) -> Tensor:
    return laid_out_as(cols, pyconv.col2im(cols, size, **keywords_of(settings)))


def _fake_col2im(cols: Tensor, size: list[int], settings: str) -> Tensor:
    keywords = keywords_of(settings)
    is_last = keywords["channels_last"]
    example = [1, *map(size_hint, cols.shape[1:])]
    example[2 if is_last else 1] = int(cols.shape[2 if is_last else 1])
    shape = pyconv.output_shape(
        pyconv.col2im, example, output_size=[*map(size_hint, size)], **keywords
    )
    return empty_as(cols, (cols.shape[0], *((*size, shape[-1]) if is_last else (shape[1], *size))))


def _adjoint(name: str) -> Callable[..., Any]:
    return lambda needs, grads, _, size, settings: (
        getattr(ops, name)(grads[0], size, _linear_part(settings)),
    )


_CONV = "bool transposed, str settings"
_LINEAR = "(Tensor x, SymInt[] size, str settings) -> Tensor"

# fmt: off
_define("conv", f"(Tensor x, Tensor w, Tensor? bias, {_CONV}) -> Tensor",
        _conv, _fake_conv, _conv_gradient, saved=2)
_define("fused_conv",
        "(Tensor x, Tensor w, Tensor? bias, Tensor? scale, Tensor? residual, str? activation, "
        f"float? slope, {_CONV}) -> Tensor",
        _fused_conv, _fake_fused_conv, _no_gradient, saved=0)
_define("conv_backward",
        f"(Tensor dy, Tensor x, Tensor w, bool[] needs, {_CONV}) -> (Tensor, Tensor, Tensor)",
        _conv_backward, _fake_conv_backward, _conv_backward_gradient, saved=3)
_define("multiply", "(Tensor x, Tensor y, int? axis) -> Tensor",
        _multiply, _fake_multiply, _multiply_gradient, saved=2)
_define("multiply_backward",
        "(Tensor dz, Tensor x, Tensor y, bool[] needs, int? axis) -> (Tensor, Tensor)",
        _multiply_backward, _fake_multiply_backward, _multiply_backward_gradient, saved=3)
_define("max_pool", "(Tensor x, bool with_indices, str settings) -> (Tensor, Tensor)",
        _max_pool, _fake_max_pool, _max_pool_gradient, saved=1)
_define("max_pool_backward", "(Tensor dy, Tensor x, str settings) -> Tensor",
        _max_pool_backward, _fake_max_pool_backward, _max_pool_backward_gradient, saved=2)
_define("avg_pool", _LINEAR, _avg_pool, _fake_avg_pool, _adjoint("avg_pool_backward"), saved=0)
_define("avg_pool_backward", _LINEAR,
        _avg_pool_backward, _fake_avg_pool_backward, _adjoint("avg_pool"), saved=0)
_define("im2col", _LINEAR, _im2col, _fake_im2col, _adjoint("col2im"), saved=0)
_define("col2im", _LINEAR, _col2im, _fake_col2im, _adjoint("im2col"), saved=0)
# fmt: on


# ---- What FlopCounterMode counts. Its formulas are given shapes in place of tensors. ----


def _conv_flops(x: Any, w: Any, *others: Any, out_shape: Any) -> int:
    image = x if others[-2] else out_shape  # the side on which each pixel meets every weight once
    return 2 * math.prod([image[0], *image[2:], *w])


def _conv_backward_flops(dy: Any, x: Any, w: Any, needs: Any, *settings: Any, **_: Any) -> int:
    return sum(map(bool, needs[:2])) * _conv_flops(x, w, *settings, out_shape=dy)


register_flop_formula([ops.conv, ops.fused_conv])(_conv_flops)
register_flop_formula(ops.conv_backward)(_conv_backward_flops)
