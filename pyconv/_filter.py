"""A description of a filter, which `pyconv.ndimage` and `pyconv.signal` hand to the core."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from pyconv._bindings import arrays, filters
from pyconv.functional import Array


@dataclass(slots=True)
class Filter:
    """Output o of an axis reduces the padded inputs from ``o * down - before`` on.

    The tuples have an entry for each of up to four `axes`, which a separable filter takes in order.
    `pyconv.h` gives the shape of `weights` for each kind, and the meaning of the flags. They are a
    NumPy array, or of the input's kind. Their type is the narrowest arithmetic that will do:
    integers ask for exact, wrapping int64 if the input and the result are integers too.
    """

    kind: Literal["correlate", "separable", "mean", "max", "min"]
    axes: tuple[int, ...]
    sizes: tuple[int, ...]  # of the kernel
    before: tuple[int, ...]
    modes: tuple[str, ...]  # as `padding_mode` names them
    weights: Array | None = None
    padding_value: complex = 0
    output_size: tuple[int, ...] | None = None  # by default, the input's
    flip: bool = False
    conjugate: bool = False
    skip_zeros: bool = False
    magnitude: bool = False
    up: int = 1  # these two are for a correlation along one axis
    down: int = 1


COPY = Filter("max", (), (), (), ())


def apply(
    f: Filter, x: Array, dtype: np.dtype[Any], out: Array | None = None,
    algorithm: str | None = None, stream: object = None, weights: Array | None = None,
) -> Array:  # fmt: skip
    """Filters x into `out`, which may overlap it, or else into a new array of x's kind.

    `weights` are for a filter that has none of its own.
    """
    weights = f.weights if weights is None else weights
    if arrays.is_dask(x) or arrays.is_dask(weights):
        from pyconv import _dask

        return _dask.apply_filter(replace(f, weights=weights), x, dtype, out, algorithm)
    if out is not None and arrays.may_overlap(x, out):
        x = apply(COPY, x, arrays.describe_array(x)[1])
    if out is not None and weights is not None and arrays.may_overlap(weights, out):
        weights = apply(COPY, weights, arrays.describe_array(weights)[1])
    return filters.filter(f, x, weights, out, dtype, algorithm, stream)


class Job(NamedTuple):
    """The call of `apply` that ends a `repeatable` function, which has still to be made."""

    f: Filter
    x: Array
    weights: Array | None
    dtype: np.dtype[Any]
    out: Array | None = None
    is_repeatable: bool = True  # It is not if it came with a warning.

    def run(self) -> Array:
        return apply(self.f, self.x, self.dtype, self.out, weights=self.weights)
