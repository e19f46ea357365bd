"""Element-wise activations. Each keeps its output for backward, so that its input can be freed."""

from pyconv._core import formula
from pyconv.functional import Array
from pyconv.nn._arrays import float_type, reusable
from pyconv.nn._layer import Layer


def _checked(layer: Layer, x: Array) -> Array:
    """x, refused in the layer's name, and not the formula's, if it has the wrong type."""
    float_type(getattr(x, "dtype", float), f"{type(layer).__name__}: the type of x")
    return x


class LeakyReLU(Layer):
    """x, of any shape, if positive, and else ``negative_slope * x``. `inplace` is ignored."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope = float(negative_slope)

    def forward(self, x: Array, *, _applied: bool = False, _overwrite: bool = False) -> Array:
        """The private keywords are `Sequential`'s, which knows where x came from."""
        if _applied:
            return x
        slope = self.negative_slope
        y = reusable(x) if _overwrite and slope >= 0 else None
        y = formula("rectify", (_checked(self, x),), (y,), (slope,))[0]
        self.save_for_backward(y if slope >= 0 else x, slope)
        return y

    def backward(self, dy: Array, *, _overwrite: bool = False) -> Array:
        if not self.saved_values():
            return dy
        signs, slope = self.saved_values()
        dx = reusable(dy) if _overwrite else None
        return formula("rectify_backward", (dy, signs), (dx,), (slope,))[0]


class ReLU(LeakyReLU):
    """``max(x, 0)``, for x of any shape. `inplace` is ignored."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0)


class _Squashing(Layer):
    _formula: str

    def forward(self, x: Array) -> Array:
        y = formula(self._formula, (_checked(self, x),))[0]
        self.save_for_backward(y)
        return y

    def backward(self, dy: Array) -> Array:
        return formula(f"{self._formula}_backward", (dy, *self.saved_values()))[0]


class Sigmoid(_Squashing):
    """``1 / (1 + exp(-x))``, for x of any shape."""

    _formula = "sigmoid"


class Tanh(_Squashing):
    """The hyperbolic tangent, for x of any shape."""

    _formula = "tanh"
