"""Gradient clipping."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from pyconv._bindings.calls import functor
from pyconv.functional import Array, add
from pyconv.nn._arrays import real_view
from pyconv.nn._loss_scale import LossScale
from pyconv.nn._parameter import Parameter, by_block
from pyconv.nn._scalars import Place, place_of, placed


def clip_grad_norm_(
    parameters: Parameter | Iterable[Parameter], max_norm: float, *,
    grad_scale: float | LossScale = 1,
) -> Array:  # fmt: skip
    """Shrinks the gradients, if need be, so that their joint Euclidean norm is at most `max_norm`.

    Returns the norm that they had, on their device. If it is not finite they all become NaN, and
    the optimizer skips the step. `grad_scale` is the loss's, and is divided out of the norm.
    """
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm is {max_norm}; it must be at least 0")
    listed = [parameters] if isinstance(parameters, Parameter) else parameters
    gradients = [
        real_view(owner.grad)
        for block, group in by_block(p for p in dict.fromkeys(listed) if p._is_stepped)
        for owner in ([block] if block else group)
    ]
    totals: dict[Place, Array] = {}
    for gradient in gradients:
        place = place_of(gradient)
        inputs, total = (gradient, _scale_at(grad_scale, place)), totals.get(place)
        totals[place] = functor("sum_of_squares", inputs, (total,), (), total is not None)[0]
    total, *others = totals.values() or [np.zeros((), np.float32)]
    for other in others:
        total = add(total, placed(other, place_of(total)))
    norm, factor = functor("clipping_factor", (total,), (None, None), (max_norm,))
    factors = {place: placed(factor, place) for place in totals}
    for gradient in gradients:
        functor("product_by_wide", (gradient, factors[place_of(gradient)]), (gradient,))
    return norm


def _scale_at(scale: float | LossScale, place: Place) -> Array:
    if isinstance(scale, LossScale):
        return placed(scale._scalars.at()["value"], place)
    return _number_at(scale, place)


@lru_cache(maxsize=16)
def _number_at(number: float, place: Place) -> Array:
    return placed(np.array(float(number)), place)
