"""The norms as PyTorch operators, and their gradient, for `pyconv.torch` and the compiler."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from pyconv._bindings import calls
from pyconv._norm import _BATCH, _GROUP, _INSTANCE, _LAYER, _RMS, batch_norm
from pyconv._torch_ops import define_plain, keywords_of, ops, strided_like
from pyconv.functional import Activation

_Optional = Tensor | None


_KINDS = {"batch": _BATCH, "group": _GROUP, "instance": _INSTANCE, "layer": _LAYER, "rms": _RMS}
_DEFAULTS: dict[str, Any] = {**(batch_norm.__kwdefaults__ or {}), "groups": None, "axis": None}


@lru_cache(maxsize=1024)
def _options(settings: str) -> tuple[Any, ...]:
    """What the bindings take. Compiled code makes too many calls to go through keywords."""
    keywords = _DEFAULTS | keywords_of(settings)
    shared = itemgetter("groups", "axis", "activation", "workspace_mb")(keywords)
    is_frozen = not keywords["training"]
    forward = *shared, keywords["eps"], keywords["momentum"], is_frozen
    return _KINDS[keywords["kind"]], forward, (*shared, is_frozen), is_frozen


def run_norm(
    out: tuple[Tensor] | None, x: Tensor, residual: _Optional, weight: _Optional, bias: _Optional,
    moments: _Optional, settings: str, running_mean: _Optional = None,
    running_var: _Optional = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`moments` are the partial statistics of x that a convolution made."""
    kind, options, _, is_frozen = _options(settings)
    running = running_mean, running_var
    inputs = x, weight, bias, residual, *(running if is_frozen else (None, None)), moments
    options += (None if is_frozen or running_mean is None else running,)
    y, mean, rstd = calls.norm(kind, inputs, True, out, None, False, *options)
    return (
        y if out else strided_like(x, y),
        rstd.new_empty(0) if mean is None else mean.contiguous(),
        rstd.contiguous(),
    )


_norm = partial(run_norm, None)


def _fake_norm(x: Tensor, *others: Any) -> Any:
    return torch.empty_like(x), *statistics_like(x, others[4])


def statistics_like(x: Tensor, settings: str) -> tuple[Tensor, Tensor]:
    keywords = keywords_of(settings)
    shape: Sequence[Any]
    if "axis" in keywords:
        axes = keywords["axis"] if isinstance(keywords["axis"], tuple) else [keywords["axis"]]
        shape = [1 if i in axes or i - x.dim() in axes else n for i, n in enumerate(x.shape)]
    elif keywords["kind"] == "batch":
        shape = x.shape[1:2]
    else:
        shape = x.shape[0], keywords.get("groups", x.shape[1])
    rstd = x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return rstd.new_empty(0 if keywords["kind"] == "rms" else shape), rstd


def _norm_backward(
    dy: Tensor, x: Tensor, residual: _Optional, y: _Optional, mean: _Optional, rstd: Tensor,
    weight: _Optional, bias: _Optional, needs: list[bool], settings: str,
) -> list[Any]:  # fmt: skip
    """The gradients of x, weight, bias and residual that are needed."""
    kind, _, options, _ = _options(settings)
    inputs = dy, x, mean, rstd, weight, bias, residual, y
    wanted = needs[0] | needs[1] << 1 | needs[2] << 2 | needs[3] << 3
    dx, dweight, dbias, dresidual = calls.norm_backward(
        kind, inputs, wanted, 0, None, None, False, *options
    )
    dx = strided_like(x, dx) if needs[0] else None
    dresidual = strided_like(x, dresidual) if needs[3] else None
    return list(compress((dx, dweight, dbias, dresidual), needs))


def _fake_norm_backward(dy: Tensor, x: Tensor, *others: Any) -> list[Tensor]:
    weight, bias, needs, _ = others[-4:]
    models = compress((x, weight, bias, x), needs)
    return [torch.empty_like(x) if model is x else model.new_empty(model.shape) for model in models]


# fmt: off
OPERANDS = "Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? moments, str settings"
_plain = define_plain("norm", f"({OPERANDS}) -> (Tensor, Tensor, Tensor)", _norm, _fake_norm)
_frozen = define_plain(
    "frozen_norm", f"({OPERANDS}, Tensor running_mean, Tensor running_var) "
    "-> (Tensor, Tensor, Tensor)", _norm, _fake_norm)
_tracked = define_plain(
    "tracked_norm", f"({OPERANDS}, Tensor(a!) running_mean, Tensor(b!) running_var) "
    "-> (Tensor, Tensor, Tensor)", _norm, _fake_norm)
_backward = define_plain(
    "norm_backward", "(Tensor dy, Tensor x, Tensor? residual, Tensor? y, Tensor? mean, "
    "Tensor rstd, Tensor? weight, Tensor? bias, bool[] needs, str settings) -> Tensor[]",
    _norm_backward, _fake_norm_backward)
# fmt: on


def _keeps_signs(activation: Activation | None) -> bool:
    """Whether the result shows the activation's slope."""
    if isinstance(activation, tuple):
        return activation[1] > 0
    return activation in ("relu", "relu6")


class _Gradients(torch.autograd.Function):
    """PyTorch's `once_differentiable` would give zero, not an error, for a gradient penalty."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        return tuple(_backward(*arguments))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("pyconv.torch's norms have no second derivative; use PyTorch's")


_gradients: Any = _Gradients.apply


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: _Optional, bias: _Optional, residual: _Optional,
        running_mean: _Optional, running_var: _Optional, settings: str,
    ) -> Any:  # fmt: skip
        keywords = keywords_of(settings)
        if (running_mean is None) != (running_var is None):
            raise ValueError("batch_norm: give both running_mean and running_var, or neither")
        operands = x, residual, weight, bias, None, settings
        if running_mean is None:
            y, mean, rstd = _plain(*operands)
        else:
            operator = _tracked if keywords.get("training", True) else _frozen
            y, mean, rstd = operator(*operands, running_mean, running_var)
        # The slope depends on the residual. The next layer keeps y anyway, so that is free.
        ctx.settings, ctx.has_activation = settings, keywords["activation"] is not None
        kept: tuple[_Optional, _Optional] = None, None
        if residual is not None and ctx.has_activation:
            kept = (None, y) if _keeps_signs(keywords["activation"]) else (residual, None)
        mean = None if keywords["kind"] == "rms" else mean
        ctx.save_for_backward(x, *kept, mean, rstd, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        needs = [*ctx.needs_input_grad[:3], ctx.needs_input_grad[3] and ctx.has_activation]
        made = iter(_gradients(dy, *ctx.saved_tensors, needs, ctx.settings) if any(needs) else ())
        gradients = [next(made) if is_needed else None for is_needed in needs]
        if ctx.needs_input_grad[3] and not ctx.has_activation:
            gradients[3] = dy
        return *gradients, None, None, None


# It is an operator too, so that Dynamo need not trace into it. `settings` has "kind", such as
# "batch", and the keywords of that kind's function.
torch.library.define(
    "pyconv::normalize",
    "(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor(a!)? running_mean, "
    "Tensor(b!)? running_var, str settings) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
torch.library.impl("pyconv::normalize", "CompositeImplicitAutograd", _Norm.apply)
normalize: Callable[..., Tensor] = ops.normalize.default
