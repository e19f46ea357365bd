"""Layers in a chain."""

from collections.abc import Iterator, Mapping
from typing import Any

from pyconv.functional import Array
from pyconv.nn._activations import LeakyReLU
from pyconv.nn._batch_norm import BatchNorm
from pyconv.nn._conv import Convolution, ConvolutionTransposed, Linear
from pyconv.nn._layer import Layer
from pyconv.nn._tape import Callback

_CONVOLUTIONS = (Convolution, ConvolutionTransposed)
# What either pass of these returns may be overwritten: it is a new array, which they never read.
_RETURN_NEW_ARRAYS = (*_CONVOLUTIONS, Linear)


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
        """Neighbours save each other time and memory, through their private keywords.

        A rectifier runs inside the batch norm before it, or in place after a convolution. A
        convolution does not keep what a batch norm gave it, but has that made again for backward.
        """
        layers: list[Any] = self._layers()
        hints: list[dict[str, Any]] = [{} for _ in layers]
        kinds = [*(layer._implementer for layer in layers), None]
        for index, layer in enumerate(layers):
            reader = index + 1
            if kinds[reader] is LeakyReLU and kinds[index] is BatchNorm:
                hints[index]["_slope"] = layers[reader].negative_slope
                hints[reader]["_applied"] = True
                reader += 1
            elif kinds[reader] is LeakyReLU and kinds[index] in _RETURN_NEW_ARRAYS:
                hints[reader]["_overwrite"] = True
            inputs = (layer.forward(*inputs, **hints[index]),)
            if kinds[index] is BatchNorm and kinds[reader] in _CONVOLUTIONS:
                hints[reader]["_remake"] = layer._remaker()
        return inputs[0] if len(inputs) == 1 else inputs

    def backward(self, dy: Array, callback: Callback | None = None) -> Array:
        """Batch norms and rectifiers work in place on a gradient that nobody else has seen."""
        is_ours = False
        for layer in reversed(self._layers()):
            kind = layer._implementer
            if is_ours and kind in (BatchNorm, LeakyReLU):
                dy = layer.backward(dy, _overwrite=True)
            else:
                dy, is_ours = layer.backward(dy), kind in _RETURN_NEW_ARRAYS or kind is BatchNorm
        return dy
