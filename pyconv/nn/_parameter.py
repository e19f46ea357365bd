"""Parameters, and the blocks of memory in which a model's parameters lie side by side."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Self

import numpy as np

from pyconv._bindings.arrays import to_device
from pyconv._bindings.device import DeviceArray
from pyconv.functional import Array
from pyconv.nn._arrays import PARAMETER_TYPES, device_of, float_type, host_copy, zero, zeros
from pyconv.nn._state import checked_copy

_ALIGNMENT = 64  # elements


class Parameter:
    """An array to be learned: `value`, and `grad` of the same shape, which backward adds to.

    A NumPy array or `DeviceArray` is used as it is, and anything else is copied. While `trainable`
    is false, the gradient is not computed and optimizers leave the value alone.
    """

    # The block that it was put in, with its number there; and that block again, for as long as
    # `value` and `grad` are still the block's views.
    _home: "tuple[Block, int] | None" = None
    _block: "Block | None" = None
    _lacks_grad = False  # from when `grad` is set to None until it is next used
    _version = 0  # rises whenever the value is set, loaded or updated

    def __init__(self, value: Array, trainable: bool = True) -> None:
        self._value: Array = _as_value(value)
        self._grad: Array = zeros(self._value)
        self.trainable = trainable

    @property
    def value(self) -> Array:
        """The array itself."""
        return self._value

    @value.setter
    def value(self, value: Array) -> None:
        self._version += 1
        self._bind(_as_value(value), self._grad)

    @property
    def grad(self) -> Array:
        """The sum of the gradients so far. Setting it to None clears it.

        As in PyTorch, optimizers then pass over the parameter, until `grad` is used again.
        """
        self._lacks_grad = False
        return self._grad

    @grad.setter
    def grad(self, grad: Array | None) -> None:
        if grad is None:
            zero(self._grad)
        else:
            self._bind(self._value, self._like_value("grad", grad))
        self._lacks_grad = grad is None

    @property
    def _is_stepped(self) -> bool:
        return self.trainable and not self._lacks_grad

    @property
    def data(self) -> Array:
        """PyTorch's name for `value`. What it is set to takes the value's type and device."""
        return self._value

    @data.setter
    def data(self, data: Array) -> None:
        self.value = self._like_value("data", data)

    @property
    def requires_grad(self) -> bool:
        """PyTorch's name for `trainable`."""
        return self.trainable

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.trainable = requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Sets `trainable`."""
        self.trainable = requires_grad
        return self

    def _like_value(self, name: str, array: Array) -> Array:
        """`array` if it is like the value, or else a copy with the value's type and device."""
        value = self._value
        if type(array) is type(value) and _description(array) == _description(value):
            return array
        values = checked_copy("Parameter", name, array, value.shape, value.dtype)
        return to_device(values, device_of(value))

    def _bind(self, value: Array, grad: Array) -> None:
        self._value, self._grad = value, grad
        if self._home:
            block, index = self._home
            at_home = value is block.views[index][0] and grad is block.views[index][1]
            self._block = block if at_home else None

    def __repr__(self) -> str:
        value = self.value
        return (
            f"Parameter(shape={value.shape}, dtype={value.dtype}, device={device_of(value)!r}, "
            f"trainable={self.trainable})"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy is in no block, since copies of views do not share their memory."""
        state = vars(self) | {"_home": None, "_block": None}
        state["value"], state["grad"] = state.pop("_value"), state.pop("_grad")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        self._value, self._grad = own.pop("value"), own.pop("grad")


def _as_value(value: Array) -> Array:
    if not isinstance(value, np.ndarray | DeviceArray):
        device = device_of(value) if hasattr(value, "__dlpack_device__") else "cpu"
        value = to_device(host_copy(value), device)
    float_type(value.dtype, "Parameter: the type of value", PARAMETER_TYPES)
    return value


def _description(array: Array) -> tuple[Any, ...]:
    return array.shape, array.dtype, device_of(array)


class Block:
    """One flat `value` and `grad`, of which those of several parameters are views.

    A GPU spends longer launching a kernel than updating a typical parameter. With a block, one
    launch clears or updates a whole model.
    """

    def __init__(self, parameters: Sequence[Parameter], device: str, dtype: np.dtype[Any]) -> None:
        """Copies the parameters to `device`; `adopt` then makes them use the copies."""
        self._shapes = [parameter.value.shape for parameter in parameters]
        self._sizes = [parameter.value.size for parameter in parameters]
        padded = (size + -size % _ALIGNMENT for size in self._sizes)
        *self._starts, total = accumulate(padded, initial=0)

        def gathered(arrays: Iterable[Array]) -> Array:
            flat = np.zeros(total, dtype)
            for view, array in zip(self.split(flat), arrays, strict=True):
                view[...] = to_device(array, "cpu")
            return to_device(flat, device)

        self.value = gathered(parameter.value for parameter in parameters)
        self.grad = gathered(parameter._grad for parameter in parameters)
        self.views = list(zip(self.split(self.value), self.split(self.grad), strict=True))

    def split(self, flat: Array) -> list[Array]:
        """Each parameter's part of an array that is laid out like the block."""
        places = zip(self._starts, self._sizes, self._shapes, strict=True)
        return [flat[start : start + size].reshape(shape) for start, size, shape in places]

    def adopt(self, parameters: Sequence[Parameter]) -> None:
        for index, parameter in enumerate(parameters):
            parameter._home = self, index
            parameter._version += 1
            parameter._bind(*self.views[index])


def by_block(parameters: Iterable[Parameter]) -> Iterator[tuple[Block | None, list[Parameter]]]:
    """Sorts distinct parameters into groups, each with the block that it fills, or else None."""
    groups: defaultdict[Block | None, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        groups[parameter._block].append(parameter)
    for block, group in groups.items():
        yield block if block and len(group) == len(block.views) else None, group


def zero_gradients(parameters: Iterable[Parameter]) -> None:
    for block, group in by_block(parameters):
        for owner in [block] if block else group:
            zero(owner.grad)
