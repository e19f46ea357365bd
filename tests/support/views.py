"""Operands with any strides, in poisoned memory."""

import numpy as np

import pyconv
from support import Guarded, host, in_last_order


class Strided:
    """`.array` holds `values` on a device, as a random view of a larger buffer.

    About half of the views are dense. The others are cropped, stepped or reversed on some axes.
    On a CPU, some are byte-swapped, and some are an unaligned field of packed records.
    """

    def __init__(self, values, device, dtype, rng):
        values, is_dense = np.asarray(values), rng.random() < 0.5
        self._slices, shape = [], []
        for n in values.shape:
            start, step = (0, 1) if is_dense or rng.random() < 0.6 else (1, rng.choice([1, 2, -1]))
            first = n if step < 0 else start
            self._slices.append(slice(first, int(first + n * step), int(step)))
            shape.append(n * abs(step) + 2 * start)
        self._dtype = dtype
        self._poison = 77 if np.dtype(dtype).kind in "iu" else Guarded.poison(dtype)
        buffer = np.full(shape, self._poison, dtype)
        buffer = in_last_order(buffer) if rng.random() < 0.5 else buffer
        buffer[*self._slices] = values
        self._buffer = pyconv.to_device(buffer, device)
        if device == "cpu" and buffer.dtype.kind != "V" and rng.random() < 0.15:
            self._buffer = buffer.astype(buffer.dtype.newbyteorder())
        if device == "cpu" and rng.random() < 0.15:
            records = np.empty_like(buffer, [("flag", np.uint8), ("value", self._buffer.dtype)])
            records["value"] = buffer
            self._buffer = records["value"]
        self.array = self._buffer[*self._slices]

    def read(self):
        """The present values. Fails if memory between or around them was written."""
        buffer = host(self._buffer).astype(self._dtype)
        values = buffer[*self._slices].copy()
        buffer[*self._slices] = self._poison
        untouched = np.full(buffer.shape, self._poison, buffer.dtype)
        assert buffer.tobytes() == untouched.tobytes(), "memory outside the view was written"
        return values
