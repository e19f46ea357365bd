"""Layers in a chain."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

from pyconv.functional import Array
from pyconv.nn._activations import LeakyReLU
from pyconv.nn._batch_norm import BatchNorm
from pyconv.nn._conv import Convolution, ConvolutionTransposed, Linear
from pyconv.nn._layer import Layer
from pyconv.nn._tape import Callback

# A rectifier may overwrite what these return: it is a new array, which their backward never reads.
_RETURN_NEW_ARRAYS = (Convolution, ConvolutionTransposed, Linear)


class Sequential(Layer):
    """Runs layers one after another. They are named "0", "1", ..., or by the keys of one dict.

    The first layer may take several inputs.
    """

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        named = layers[0] if len(layers) == 1 and isinstance(layers[0], Mapping) else None
        for name, layer in enumerate(layers) if named is None else named.items():
            self._add(str(name), layer)

    def _add(self, name: str, layer: object) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"Sequential: layer {name} is {layer!r}; it must be a Layer")
        vars(self)[name] = layer

    def append(self, layer: Layer) -> "Sequential":
        """Adds a layer at the end."""
        self._add(str(len(self)), layer)
        return self

    def _layers(self) -> list[Layer]:
        return [layer for layer in vars(self).values() if isinstance(layer, Layer)]

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers())

    def __len__(self) -> int:
        return len(self._layers())

    def __getitem__(self, index: int | slice) -> Any:
        named = [item for item in vars(self).items() if isinstance(item[1], Layer)]
        return Sequential(dict(named[index])) if isinstance(index, slice) else named[index][1]

    def forward(self, *inputs: Array) -> Array:
        """A rectifier runs inside the batch norm before it, or in place after a convolution."""
        layers = self._layers()
        hint: dict[str, bool] = {}
        for index, layer in enumerate(layers, 1):
            keywords: dict[str, Any] = hint
            hint = {}
            if index < len(layers) and _is_rectifier(following := layers[index]):
                if layer._implementer is BatchNorm:
                    keywords, hint = {"_slope": following.negative_slope}, {"_applied": True}
                elif layer._implementer in _RETURN_NEW_ARRAYS:
                    hint = {"_overwrite": True}
            inputs = (layer.forward(*inputs, **keywords),)
        return inputs[0] if len(inputs) == 1 else inputs

    def backward(self, dy: Array, callback: Callback | None = None) -> Array:
        for layer in reversed(self._layers()):
            dy = layer.backward(dy)
        return dy


def _is_rectifier(layer: Layer) -> TypeGuard[LeakyReLU]:
    return layer._implementer is LeakyReLU
