"""An attention-gated U-Net (Oktay et al., 2018), as an example of a model that branches.

Each `backward` is its `forward` read from the bottom up. Where a value was used twice, its two
gradients are added. Whatever does not branch is in one `Sequential`, where it takes least memory.
"""

from typing import Any

import numpy as np

from pyconv import nn


def block(inputs: int, outputs: int, rng: np.random.Generator) -> list[nn.Layer]:
    """Two rounds of 3x3 convolution, batch norm and ReLU."""
    layers: list[nn.Layer] = []
    for channels in inputs, outputs:
        layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False, rng=rng))
        layers.append(nn.BatchNorm2d(outputs))
        layers.append(nn.ReLU())
    return layers


class AttentionGate(nn.Layer):
    """Scales each pixel of a skip connection by how much the decoder wants it, from 0 to 1."""

    def __init__(self, channels: int, rng: np.random.Generator) -> None:
        self.from_skip = nn.Conv2d(channels, channels // 2, 1, bias=False, rng=rng)
        self.from_guide = nn.Conv2d(channels, channels // 2, 1, rng=rng)
        self.score = nn.Sequential(
            nn.Add(), nn.ReLU(), nn.Conv2d(channels // 2, 1, 1, rng=rng), nn.Sigmoid()
        )
        self.scale = nn.Multiply()

    def forward(self, skip: Any, guide: Any) -> Any:
        return self.scale(skip, self.score(self.from_skip(skip), self.from_guide(guide)))

    def backward(self, dy: Any) -> tuple[Any, Any]:
        d_skip, d_score = self.scale.backward(dy)
        d_from_skip, d_from_guide = self.score.backward(d_score)
        return d_skip + self.from_skip.backward(d_from_skip), self.from_guide.backward(d_from_guide)


class Detour(nn.Layer):
    """Sends its input through the coarser levels, and joins their result to the gated input."""

    def __init__(self, widths: tuple[int, ...], rng: np.random.Generator) -> None:
        width, coarser = widths[0], widths[1:]
        self.below = nn.Sequential(
            nn.MaxPool2d(2),
            *level(width, coarser, rng),
            nn.ConvTranspose2d(coarser[0], width, 2, stride=2, rng=rng),
        )
        self.gate = AttentionGate(width, rng)
        self.join = nn.Concat()

    def forward(self, skip: Any) -> Any:
        up = self.below(skip)
        return self.join(self.gate(skip, up), up)

    def backward(self, dy: Any) -> Any:
        d_skip, d_up = self.join.backward(dy)
        d_skip, d_guide = self.gate.backward(d_skip)
        d_up = d_up + d_guide
        del d_guide  # frees it for the way down
        return d_skip + self.below.backward(d_up)


def level(inputs: int, widths: tuple[int, ...], rng: np.random.Generator) -> list[nn.Layer]:
    """One resolution of the U, around all the coarser ones. It gives `widths[0]` channels."""
    layers = block(inputs, widths[0], rng)
    if len(widths) > 1:
        layers += [Detour(widths, rng), *block(2 * widths[0], widths[0], rng)]
    return layers


class UNet(nn.Layer):
    """Adds a learned correction to images ``(N, channels, H, W)``.

    H and W must be multiples of ``2 ** (len(widths) - 1)``.
    """

    def __init__(self, channels: int, widths: tuple[int, ...], rng: np.random.Generator) -> None:
        last = nn.Conv2d(widths[0], channels, 1, rng=rng)
        last.weight.value *= 0.1  # so that training starts close to doing nothing
        self.correction = nn.Sequential(*level(channels, widths, rng), last)

    def forward(self, x: Any) -> Any:
        return x + self.correction(x)

    def backward(self, dy: Any) -> Any:
        return dy + self.correction.backward(dy)
