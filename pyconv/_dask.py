"""Convolution, pooling and filters of Dask arrays, as graphs of calls on blocks.

Each axis of the result is cut into `Part`s, which name the inputs that they read. A block has one
part of each axis. Its task joins those slices of the chunks, and makes the ordinary call on them,
with padding only where the block meets an edge of the array.
"""

import bisect
import contextlib
import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple, TypeAlias

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from pyconv import _explain, _filter, functional
from pyconv._bindings import arrays, calls
from pyconv.functional import Array, Sizes


class Part(NamedTuple):
    """Some outputs along an axis, the inputs that they read, and the padding around those."""

    outputs: range
    inputs: range  # which wrap around if they run past an end
    before: int = 0
    after: int = 0


Block: TypeAlias = Sequence[Part]
# Along one of its axes, an operand is read whole, or in a range of the part of the result's axis.
Reading: TypeAlias = tuple[int, Literal["inputs", "outputs"]] | None
Operand: TypeAlias = tuple[Array, Sequence[Reading]]


# Cutting an axis


def _starts(chunks: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def _group_parts(chunks: Sequence[int], inputs: int = 1, outputs: int = 1) -> list[Part]:
    """For an axis on which each group of `inputs` makes `outputs` results."""
    cuts = sorted({start // inputs for start in _starts(chunks)})
    return [
        Part(range(a * outputs, b * outputs), range(a * inputs, b * inputs))
        for a, b in itertools.pairwise(cuts)
    ]


def _window_parts(
    chunks: Sequence[int], outputs: int, span: int, before: int, after: int, mode: str,
    down: int = 1, up: int = 1,
) -> list[Part]:  # fmt: skip
    """For an axis whose output o reads `span` places from ``o * down - before`` on.

    Input i is at place ``i * up``.
    """
    length = sum(chunks)

    def end(o: int) -> int:
        return (o * down - before + span - 1) // up + 1

    def begin(o: int) -> int:
        return min(-((before - o * down) // up), end(o) - 1)

    # The cuts follow the input's. No part is shorter than half a window, which bounds the number of
    # parts that read a chunk, and each holds the inputs that its padding would mirror.
    cuts = [0]
    for start in _starts(chunks)[:-1]:
        o = -(-start * up // down)
        is_long = cuts[-1] < o < outputs and (o - cuts[-1]) * down >= span // 2
        if is_long and end(o - 1) > -begin(0) and begin(o) < 2 * length - end(outputs - 1):
            cuts.append(o)

    parts = []
    for a, b in itertools.pairwise([*cuts, outputs]):
        low, high = begin(a), end(b - 1)
        start, stop = max(min(low, 2 * length - 1 - high), 0), min(max(high, 1 - low), length)
        if mode == "circular" and (len(cuts) > 1 or high - low < length):
            start, stop = low, min(high, length + after)  # `ceil_mode` can reach past the padding
            high = stop
        elif mode == "circular" and (low < 0 or high > length):
            start, stop = 0, length
        padded = 0 if high <= stop else after if b == outputs else high - stop
        parts.append(Part(range(a, b), range(start, stop), before + start * up - a * down, padded))
    return parts


# The graph


def _overlaps(starts: list[int], wanted: range) -> Iterator[tuple[int, int, int]]:
    """Each chunk that holds some of `wanted`, with the start and stop of those within it."""
    position = wanted.start
    while position < wanted.stop:
        index = position % starts[-1]
        chunk = bisect.bisect_right(starts, index) - 1
        count = min(starts[chunk + 1] - index, wanted.stop - position)
        yield chunk, index - starts[chunk], index - starts[chunk] + count
        position += count


def _cut(index: tuple[slice, ...], chunk: Array) -> Array:
    return chunk[index].copy("K")  # a view would keep the whole chunk in memory


def _join(lengths: list[list[int]], pieces: list[Array]) -> Array:
    """The pieces lie in row-major order on a grid, which has these lengths along each axis."""
    if len(pieces) == 1:
        return pieces[0]
    whole = np.empty_like(max(pieces, key=np.size), shape=[*map(sum, lengths)])
    grid = [[slice(*ends) for ends in itertools.pairwise(_starts(axis))] for axis in lengths]
    for index, piece in zip(itertools.product(*grid), pieces, strict=True):
        whole[index] = piece
    return whole


def _run(
    call: Callable[..., Any], block: Block, grids: dict[str, list[list[int]]], *pieces: Array
) -> Any:
    rest, operands = iter(pieces), {}
    for name, lengths in grids.items():
        operands[name] = _join(lengths, [next(rest) for _ in itertools.product(*lengths)])
    return call(block, **operands)


def _map_blocks(
    label: str, call: Callable[..., Any], axes: list[list[Part]], operands: dict[str, Operand],
    *dtypes: np.dtype[Any],
) -> Any:  # fmt: skip
    """The array whose blocks are ``call(block, **operands)``; or a tuple, for several `dtypes`."""
    token = tokenize(call, axes, operands)
    name = f"{label}-{token}"
    graph: dict[Any, Any] = {}

    starts = {key: [*map(_starts, array.chunks)] for key, (array, _) in operands.items()}

    @cache
    def overlaps(operand: str, axis: int, wanted: range | None) -> list[tuple[int, int, int]]:
        along = starts[operand][axis]
        return [*_overlaps(along, wanted or range(along[-1]))]

    def piece(operand: str, overlap: Sequence[tuple[int, int, int]]) -> TaskRef:
        """A slice is a task of its own, so that only it travels and waits, and not its chunk."""
        array = operands[operand][0]
        chunk = TaskRef((array.name, *(i for i, _, _ in overlap)))
        if all(b - a == sizes[i] for (i, a, b), sizes in zip(overlap, array.chunks, strict=True)):
            return chunk
        key: Any = (f"slice_{operand}-{token}", *itertools.chain(*overlap))
        graph[key] = Task(key, partial(_cut, tuple(slice(a, b) for _, a, b in overlap)), chunk)
        return TaskRef(key)

    indices = [*np.ndindex(*map(len, axes))]
    for index, block in zip(indices, itertools.product(*axes), strict=True):
        grids, pieces = {}, []
        for operand, (_, readings) in operands.items():
            grid = [
                overlaps(operand, axis, reading and getattr(block[reading[0]], reading[1]))
                for axis, reading in enumerate(readings)
            ]
            grids[operand] = [[b - a for _, a, b in along] for along in grid]
            pieces += [piece(operand, overlap) for overlap in itertools.product(*grid)]
        graph[name, *index] = Task((name, *index), partial(_run, call, block, grids), *pieces)

    inputs = [array for array, _ in operands.values()]
    chunks = [tuple(len(part.outputs) for part in axis) for axis in axes]
    meta = da.utils.meta_from_array(inputs[0], len(axes), dtypes[0])
    layers = HighLevelGraph.from_collections(name, graph, inputs)
    result = da.Array(layers, name, chunks, meta=meta)
    if len(dtypes) == 1:
        return result
    return tuple(
        result.map_blocks(operator.itemgetter(i), meta=meta.astype(dtype))
        for i, dtype in enumerate(dtypes)
    )


# Arguments


def _stand_in(array: Array) -> Array:
    """What the core needs to check a whole call: a shape and a type, with no memory behind them."""
    with contextlib.suppress(TypeError):  # the check raises it again, with the argument's name
        if arrays.is_array(array):
            shape, dtype, _ = arrays.describe_array(array)
            return np.broadcast_to(np.zeros((), dtype), shape)
    return array


def _as_dask(array: Array, dtype: np.dtype[Any] | None = None, chunks: Any = -1) -> Array:
    """A scalar or a list takes `dtype`."""
    if arrays.is_dask(array):
        return array
    if not arrays.is_array(array):
        array = np.asarray(array, dtype)
    elif not hasattr(array, "__array_function__"):  # which Dask needs of a chunk
        array = arrays.to_device(array, "cpu")
    return da.from_array(array, chunks)


def _refuse_eager(name: str, out: Array | None, stream: object = None) -> None:
    if stream is calls.Planned:
        raise TypeError("explain: x is a Dask array, whose blocks each have a plan; give one block")
    if out is not None:
        raise TypeError(
            f"{name}: the result for a Dask array is lazy, so it cannot be written to a given "
            "array; pass it to dask.array.store"
        )
    if stream is not None:
        raise TypeError(f"{name}: the result for a Dask array is lazy, so it takes no stream")


def _each(sizes: Sizes | None, rank: int) -> list[int]:
    return [int(size) for size in np.broadcast_to(1 if sizes is None else sizes, rank)]


def _planned(
    function: Callable[..., Any], *operands: Any, **keywords: Any
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """A whole call's result's shape, and each spatial axis's padding."""
    plan = _explain.planned(function, *operands, **keywords)
    return plan.args[1][0][1], plan.padding


def _spatial_parts(
    x: Array, shape: tuple[int, ...], padding: list[tuple[int, int]], kernel: Sizes,
    keywords: dict[str, Any], transposed: bool,
) -> dict[int, list[Part]]:  # fmt: skip
    """For each spatial axis of a convolution or pooling whose result has `shape`."""
    rank, first = x.ndim - 2, 1 if keywords["channels_last"] else 2
    strides, dilations = _each(keywords["stride"], rank), _each(keywords["dilation"], rank)
    spans = [(k - 1) * d + 1 for k, d in zip(_each(kernel, rank), dilations, strict=True)]
    parts = {}
    for i, (before, after) in enumerate(padding):
        cut = partial(_window_parts, x.chunks[first + i], shape[first + i], spans[i])
        if not transposed:
            parts[first + i] = cut(before, after, keywords["padding_mode"], down=strides[i])
            continue
        # This is a convolution of the upsampled input, but its padding says what to crop.
        parts[first + i] = []
        for outputs, inputs, padded, _ in cut(spans[i] - 1 - before, 0, "zeros", up=strides[i]):
            surplus = (len(inputs) - 1) * strides[i] + 1 + padded - len(outputs)
            parts[first + i].append(Part(outputs, inputs, spans[i] - 1 - padded, surplus))
    return parts


def _reading(what: Literal["inputs", "outputs"], rank: int) -> list[Reading]:
    return [(axis, what) for axis in range(rank)]


def _spatial(block: Block, keywords: dict[str, Any]) -> Block:
    return block[1:-1] if keywords["channels_last"] else block[2:]


# The operations


def convolve(
    function: Callable[..., Any], out: Array | None, stream: object, **keywords: Any
) -> Array:
    """`conv` or `conv_transpose`."""
    _refuse_eager(function.__name__, out, stream)
    given = {name: keywords.pop(name) for name in ("x", "w", "bias", "scale", "residual")}
    stand_ins = {name: _stand_in(array) for name, array in given.items()}
    shape, padding = _planned(function, **stand_ins, **keywords)
    x, dtype = given["x"], stand_ins["x"].dtype
    if dtype.kind in "iu":
        dtype = stand_ins["w"].dtype if arrays.is_array(given["w"]) else np.dtype(np.float64)
    if 0 in shape:
        return da.empty(shape, dtype=dtype)

    transposed, groups = function is functional.conv_transpose, keywords["groups"]
    w, channel = _as_dask(given["w"], dtype), x.ndim - 1 if keywords["channels_last"] else 1
    parts = _spatial_parts(x, shape, padding, w.shape[2:], keywords, transposed)
    parts[0] = _group_parts(x.chunks[0])
    per_group = shape[channel] // groups
    parts[channel] = _group_parts(x.chunks[channel], x.shape[channel] // groups, per_group)
    axes = [parts[axis] for axis in range(x.ndim)]

    operands: dict[str, Operand] = {
        "x": (x, _reading("inputs", x.ndim)),
        "w": (w, [(channel, "inputs" if transposed else "outputs"), *[None] * (w.ndim - 1)]),
    }
    for name in ("bias", "scale"):
        if given[name] is not None:
            operands[name] = _as_dask(given[name], dtype), [(channel, "outputs")]
    if given["residual"] is not None:
        chunks = [tuple(len(part.outputs) for part in axis) for axis in axes]
        residual = _as_dask(given["residual"], dtype, tuple(chunks))
        operands["residual"] = residual, _reading("outputs", x.ndim)
    call = partial(_convolve_block, function, keywords, channel, per_group)
    return _map_blocks(function.__name__, call, axes, operands, dtype)


def _convolve_block(
    function: Callable[..., Any], keywords: dict[str, Any], channel: int, per_group: int,
    block: Block, **operands: Array,
) -> Array:  # fmt: skip
    spatial = _spatial(block, keywords)
    own: dict[str, Any] = {
        "groups": len(block[channel].outputs) // per_group,
        "padding": [(part.before, max(part.after, 0)) for part in spatial],
    }
    if function is functional.conv_transpose:
        own |= {"output_padding": 0, "output_size": [len(part.outputs) for part in spatial]}
    return function(**operands, **keywords | own)


def pool(
    function: Callable[..., Any], x: Array, out: Array | None, stream: object, **keywords: Any
) -> Array:
    """`max_pool` or `avg_pool`."""
    _refuse_eager(function.__name__, out, stream)
    stand_in = _stand_in(x)
    shape, padding = _planned(function, stand_in, **keywords)
    dtypes = [stand_in.dtype] + [np.dtype(np.int64)] * bool(keywords.get("return_indices"))
    if 0 in shape:
        results = tuple(da.empty(shape, dtype=dtype) for dtype in dtypes)
        return results if len(results) > 1 else results[0]
    if keywords["stride"] is None:
        keywords["stride"] = keywords["kernel_size"]
    parts = _spatial_parts(x, shape, padding, keywords["kernel_size"], keywords, transposed=False)
    axes = [parts.get(axis) or _group_parts(x.chunks[axis]) for axis in range(x.ndim)]
    call = partial(_pool_block, function, keywords, [x.shape[axis] for axis in parts])
    operands: dict[str, Operand] = {"x": (x, _reading("inputs", x.ndim))}
    return _map_blocks(function.__name__, call, axes, operands, *dtypes)


def _pool_block(
    function: Callable[..., Any], keywords: dict[str, Any], plane: list[int], block: Block, x: Array
) -> Any:
    spatial = _spatial(block, keywords)
    result = function(x, **keywords | {"padding": [(part.before, part.after) for part in spatial]})
    if not keywords.get("return_indices"):
        return result
    y, indices = result
    places = np.unravel_index(np.maximum(indices, 0), [len(part.inputs) for part in spatial])
    moved = [place + part.inputs.start for place, part in zip(places, spatial, strict=True)]
    return y, np.where(indices < 0, indices, np.ravel_multi_index(moved, plane, mode="wrap"))


def apply_filter(
    f: _filter.Filter, x: Array, dtype: np.dtype[Any], out: Array | None, algorithm: str | None
) -> Array:
    """`_filter.apply`."""
    _refuse_eager("filter", out)
    weights, dtype = f.weights, np.dtype(dtype).newbyteorder("=")
    whole = dataclasses.replace(f, weights=_stand_in(weights))
    shape, _ = _planned(_filter.apply, whole, _stand_in(x), dtype, None, algorithm)
    if 0 in shape:
        return da.empty(shape, dtype=dtype)

    x = _as_dask(x)
    filtered = [axis % x.ndim for axis in f.axes]
    axes = [_group_parts(chunks) for chunks in x.chunks]
    for axis, size, before, mode in zip(filtered, f.sizes, f.before, f.modes, strict=True):
        window = size, before, sys.maxsize, mode  # a filter pads as far as it reads
        axes[axis] = _window_parts(x.chunks[axis], shape[axis], *window, f.down, f.up)
    operands: dict[str, Operand] = {"x": (x, _reading("inputs", x.ndim))}
    if weights is not None:
        weights = _as_dask(weights)
        readings: list[Reading] = [None] * weights.ndim
        for axis, size in enumerate(weights.shape):
            if f.kind != "separable" and axis not in filtered and size > 1:  # a kernel to an index
                readings[axis] = axis, "outputs"
                if x.shape[axis] == 1:
                    parts = _group_parts(weights.chunks[axis])
                    axes[axis] = [part._replace(inputs=range(1)) for part in parts]
        operands["weights"] = weights, readings
    call = partial(_filter_block, dataclasses.replace(f, weights=None), dtype, algorithm)
    return _map_blocks(f.kind, call, axes, operands, dtype)


def _filter_block(
    f: _filter.Filter, dtype: np.dtype[Any], algorithm: str | None, block: Block, x: Array,
    weights: Array | None = None,
) -> Array:  # fmt: skip
    before = tuple(block[axis].before for axis in f.axes)
    size = tuple(len(block[axis].outputs) for axis in f.axes)
    own = dataclasses.replace(f, weights=weights, before=before, output_size=size)
    return _filter.apply(own, x, dtype, None, algorithm)
