"""Skipping the steps whose gradients are not finite, and counting them, all on the device.

src/core/elementwise/training/optimizers.h has the arithmetic.
"""

import math
from typing import NamedTuple

from pyconv._bindings.calls import functor
from pyconv._bindings.deferred import warn_if
from pyconv.functional import Array
from pyconv.nn._loss_scale import LossScale
from pyconv.nn._scalars import Place, Scalars, placed

# How many steps skipped in a row bring a warning. A dynamic scale may need 24 to come down.
_PATIENCE, _PATIENCE_WITH_LOSS_SCALE = 5, 30


class Coefficients(NamedTuple):
    """The scalars of an update that depend on which ones were skipped."""

    factor: Array  # of the gradient; 0 if this update is skipped
    t: Array  # the updates taken, with this one
    correction1: Array  # Adam's bias corrections
    correction2: Array


class Skipper:
    """A step is one or more rounds of `inspect` and then `decide`, and last of all `end_step`."""

    def __init__(self, skipped_steps: int = 0) -> None:
        names = *Coefficients._fields, "overflows", "skips", "in_a_row", "alarm", "zero", "unused"
        self._scalars = Scalars(**dict.fromkeys(names, 0), one=1, skipped_steps=skipped_steps)
        self._steps = 0

    @property
    def skipped_steps(self) -> int:
        return int(float(self._scalars.at()["skipped_steps"]))

    def inspect(self, gradient: Array, place: Place, limit: float, is_first: bool) -> None:
        """Looks for an element that is NaN or beyond `limit`, in one of a round's gradients."""
        overflows = self._scalars.at(place)["overflows"]
        functor("count_overflows", (gradient,), (overflows,), (limit,), not is_first)

    def decide(
        self, place: Place, number: int, skipped: Array | None, factor: float,
        betas: tuple[float, float], scale: LossScale | None,
    ) -> tuple[Array, Coefficients]:  # fmt: skip
        """For update `number` of some parameters, counted from 1, of which `skipped` were skipped:
        the new `skipped`, and coefficients that last until the next call.
        """
        own = self._scalars.at(place)
        divisor, skips_for_scale = own["one"], own["unused"]
        if scale is not None:
            scale._stepped, its = True, scale._scalars.at(place)
            divisor, skips_for_scale = its["value"], its["skips"]
        coefficients = Coefficients(own["factor"], own["t"], own["correction1"], own["correction2"])
        rates = [-math.log(beta) if beta else math.inf for beta in betas]
        results = functor(
            "step_coefficients",
            (own["overflows"], own["zero"] if skipped is None else placed(skipped, place), divisor),
            (None, *coefficients, own["skips"], skips_for_scale),
            (number, factor, *rates),
            accumulate=0b1100000,
        )
        return results[0], coefficients

    def end_step(self, has_loss_scale: bool) -> None:
        own = self._scalars.at()
        patience = _PATIENCE_WITH_LOSS_SCALE if has_loss_scale else _PATIENCE
        counts = own["skips"], own["skipped_steps"], own["in_a_row"]
        functor("count_skipped_step", counts, (*counts, own["alarm"]), (patience,))
        self._steps += 1
        if self._steps % patience == 0:
            warn_if(
                own["alarm"],
                f"the optimizer has skipped all of its last {patience} steps, because a gradient "
                "was infinite, NaN or too large; check the data, and lower grad_scale or lr",
            )
