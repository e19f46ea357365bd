"""Convolutions, transposed convolutions, and `Linear`, which is a convolution with one tap."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyconv import functional
from pyconv._bindings.arrays import to_device
from pyconv.functional import Activation, Array, ConvGradients, Padding, Precision, Sizes
from pyconv.nn._arrays import PARAMETER_TYPES, as_array, float_type, positive
from pyconv.nn._layer import Layer
from pyconv.nn._parameter import Parameter
from pyconv.nn._tape import Callback

# From this many elements on, an input's gradient is worth a call of its own.
_LARGE = 1 << 18


class _Weighted(Layer):
    """A layer with a `weight` and perhaps a `bias`.

    `Sequential` may have `forward` apply the next layer's `_activation`, which that layer undoes.
    """

    def _initialize(
        self, shape: tuple[int, ...], biases: int, device: Any, dtype: Any, rng: Any
    ) -> None:
        """Draws both uniformly from within ``1 / sqrt(fan_in)`` of zero, as PyTorch does."""
        subject = f"{type(self).__name__}: dtype"
        dtype = float_type(np.float32 if dtype is None else dtype, subject, PARAMETER_TYPES)
        rng = np.random.default_rng(rng)
        bound = math.prod(shape[1:]) ** -0.5

        def drawn(*shape: int) -> Parameter:
            values = rng.uniform(-bound, bound, shape).astype(dtype)
            if dtype.kind == "c":
                values.imag = rng.uniform(-bound, bound, shape)
            return Parameter(to_device(values, "cpu" if device is None else device))

        self.weight = drawn(*shape)
        self.bias = drawn(biases) if biases else None

    def _gradients(
        self,
        function: Callable[..., ConvGradients],
        operands: tuple[Array, Array, Array],
        dw: Array,
        keywords: dict[str, Any],
        apart: bool = False,
    ) -> Array:
        """Returns the input's gradient, and adds the parameters' to `dw` and the bias's own.

        The weight's gradient takes the most scratch. If `apart`, it comes before the input's is
        allocated; otherwise one call makes them all.
        """
        needs, out = [], [None, None, None]
        if self.weight.trainable:
            needs.append("w")
            out[1] = dw
        if self.bias and self.bias.trainable:
            needs.append("bias")
            out[2] = self.bias.grad
        if apart and needs:
            function(*operands, needs=needs, out=tuple(out), accumulate=True, **keywords)
            return function(*operands, needs=("x",), **keywords).x
        needs.append("x")
        return function(*operands, needs=needs, out=tuple(out), accumulate=True, **keywords).x


class _Windowed(_Weighted):
    _axes: int
    stride: Sizes
    padding: Padding
    dilation: Sizes
    precision: Precision
    workspace_mb: float
    algorithm: str | None
    channels_last: bool

    def _set_sizes(self, inputs: int, outputs: int, kernel_size: Any, groups: int) -> None:
        self.in_channels = positive(self, "in_channels", inputs)
        self.out_channels = positive(self, "out_channels", outputs)
        self.groups = positive(self, "groups", groups)
        if inputs % groups or outputs % groups:
            raise ValueError(
                f"{type(self).__name__}: groups is {groups}; it must divide both in_channels "
                f"({inputs}) and out_channels ({outputs})"
            )
        sizes = kernel_size if np.ndim(kernel_size) else [kernel_size] * self._axes
        if len(sizes) != self._axes:
            raise ValueError(
                f"{type(self).__name__}: kernel_size is {kernel_size}; "
                f"give one number, or {self._axes}"
            )
        self.kernel_size = tuple(positive(self, "kernel_size", size) for size in sizes)

    def _saved_input(self) -> tuple[Array, dict[str, Any]]:
        """`Sequential` may have replaced x with a function that makes it again."""
        x, keywords, _ = self.saved_values()
        return x() if callable(x) else x, keywords

    def _check_mode(self, mode: str, modes: tuple[str, ...]) -> None:
        if mode not in modes:
            choices = " or ".join(f'"{name}"' for name in modes)
            raise ValueError(
                f"{type(self).__name__}: padding_mode is {mode!r}; it must be {choices}"
            )

    def _keywords(self) -> dict[str, Any]:
        """Those that both kinds of convolution take."""
        return {
            "stride": self.stride, "padding": self.padding, "dilation": self.dilation,
            "groups": self.groups, "precision": self.precision, "workspace_mb": self.workspace_mb,
            "algorithm": self.algorithm, "channels_last": self.channels_last,
        }  # fmt: skip


class Convolution(_Windowed):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Padding = 0, dilation: Sizes = 1, groups: int = 1, bias: bool = True,
        padding_mode: str = "zeros", device: Any = None, dtype: Any = None, *,
        precision: Precision = "full", workspace_mb: float = 4096, algorithm: str | None = None,
        channels_last: bool = False, rng: np.random.Generator | None = None,
    ) -> None:  # fmt: skip
        self._check_mode(padding_mode, ("zeros", "reflect", "symmetric", "replicate", "circular"))
        self._set_sizes(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.padding_mode, self.channels_last = padding_mode, channels_last
        self.precision, self.workspace_mb, self.algorithm = precision, workspace_mb, algorithm
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        self._initialize(shape, out_channels if bias else 0, device, dtype, rng)

    def forward(self, x: Array, *, _activation: Activation | None = None) -> Array:
        keywords = self._keywords()
        keywords["padding_mode"] = self.padding_mode
        self.save_for_backward(x, keywords, self.weight)
        bias = self.bias and self.bias.value
        return functional.conv(x, self.weight.value, bias, activation=_activation, **keywords)

    def backward(self, dy: Array, callback: Callback | None = None) -> Array:
        x, keywords = self._saved_input()
        w, dw = self.weight.value, self.weight.grad
        # In 16 bits, as in a transposed layer, the passes of one call share a packed dy.
        apart = w.dtype.itemsize > 2 and math.prod(getattr(x, "shape", ())) >= _LARGE
        return self._gradients(functional.conv_backward, (dy, x, w), dw, keywords, apart)


class ConvolutionTransposed(_Windowed):
    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: Sizes, stride: Sizes = 1,
        padding: Padding = 0, output_padding: Sizes = 0, groups: int = 1, bias: bool = True,
        dilation: Sizes = 1, padding_mode: str = "zeros", device: Any = None, dtype: Any = None, *,
        precision: Precision = "full", workspace_mb: float = 4096, algorithm: str | None = None,
        channels_last: bool = False, rng: np.random.Generator | None = None,
    ) -> None:  # fmt: skip
        self._check_mode(padding_mode, ("zeros",))
        self._set_sizes(in_channels, out_channels, kernel_size, groups)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.output_padding, self.channels_last = output_padding, channels_last
        self.precision, self.workspace_mb, self.algorithm = precision, workspace_mb, algorithm
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        self._initialize(shape, out_channels if bias else 0, device, dtype, rng)

    def forward(
        self, x: Array, output_size: Sizes | None = None, *, _activation: Activation | None = None
    ) -> Array:
        """`output_size` is spatial, or a whole shape. It takes the place of `output_padding`."""
        keywords = self._keywords()
        if output_size is None:
            keywords["output_padding"] = self.output_padding
        elif isinstance(output_size, Sequence) and len(output_size) == self._axes + 2:
            keywords["output_size"] = output_size[1:-1] if self.channels_last else output_size[2:]
        else:
            keywords["output_size"] = output_size
        self.save_for_backward(x, keywords, self.weight)
        bias = self.bias and self.bias.value
        return functional.conv_transpose(
            x, self.weight.value, bias, activation=_activation, **keywords
        )

    def backward(self, dy: Array, callback: Callback | None = None) -> Array:
        x, keywords = self._saved_input()
        function = functional.conv_transpose_backward
        return self._gradients(function, (dy, x, self.weight.value), self.weight.grad, keywords)


class Conv1d(Convolution):
    """`pyconv.conv` of ``(N, C_in, L)``, with a weight ``(C_out, C_in / groups, k)``."""

    _axes = 1


class Conv2d(Convolution):
    """`pyconv.conv` of ``(N, C_in, H, W)``, with a weight ``(C_out, C_in / groups, *k)``."""

    _axes = 2


class Conv3d(Convolution):
    """`pyconv.conv` of ``(N, C_in, D, H, W)``, with a weight ``(C_out, C_in / groups, *k)``."""

    _axes = 3


class ConvTranspose1d(ConvolutionTransposed):
    """`pyconv.conv_transpose` of ``(N, C_in, L)``; weight ``(C_in, C_out / groups, k)``."""

    _axes = 1


class ConvTranspose2d(ConvolutionTransposed):
    """`pyconv.conv_transpose` of ``(N, C_in, H, W)``; weight ``(C_in, C_out / groups, *k)``."""

    _axes = 2


class ConvTranspose3d(ConvolutionTransposed):
    """`pyconv.conv_transpose` of ``(N, C_in, D, H, W)``; weight ``(C_in, C_out / groups, *k)``."""

    _axes = 3


class Linear(_Weighted):
    """``x @ weight.T + bias``, from ``(..., in_features)`` to ``(..., out_features)``."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None,
        dtype: Any = None, *, precision: Precision = "full", workspace_mb: float = 4096,
        rng: np.random.Generator | None = None,
    ) -> None:  # fmt: skip
        self.in_features = positive(self, "in_features", in_features)
        self.out_features = positive(self, "out_features", out_features)
        self.precision, self.workspace_mb = precision, workspace_mb
        shape = out_features, in_features
        self._initialize(shape, out_features if bias else 0, device, dtype, rng)

    def forward(self, x: Array, *, _activation: Activation | None = None) -> Array:
        x = as_array(x)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"Linear: x has shape {tuple(x.shape)}; its last axis must be in_features, "
                f"{self.in_features}"
            )
        keywords: dict[str, Any] = {
            "channels_last": True, "precision": self.precision, "workspace_mb": self.workspace_mb,
        }  # fmt: skip
        rows, bias = _rows(x), self.bias and self.bias.value
        self.save_for_backward(rows, x.shape, keywords, self.weight)
        y = functional.conv(
            rows, self.weight.value[..., None], bias, activation=_activation, **keywords
        )
        return y.reshape((*x.shape[:-1], self.out_features))

    def backward(self, dy: Array, callback: Callback | None = None) -> Array:
        rows, shape, keywords, _ = self.saved_values()
        operands = _rows(as_array(dy)), rows, self.weight.value[..., None]
        dw = self.weight.grad[..., None]
        return self._gradients(functional.conv_backward, operands, dw, keywords).reshape(shape)


def _rows(x: Array) -> Array:
    """The vectors in x as the pixels of one channels-last line, or as an empty batch."""
    count = math.prod(x.shape[:-1])
    return x.reshape((1, count, x.shape[-1]) if count else (0, 1, x.shape[-1]))
