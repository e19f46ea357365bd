"""Random filters, and checks by an oracle that pads with NumPy and sums in long double."""

import itertools
from dataclasses import replace

import numpy as np

import pyconv
from pyconv._bindings import calls
from pyconv._filter import Filter, apply
from support import host, put

FILTER = 17
KINDS = ["correlate", "separable", "mean", "max", "min", "footprint", "resample"]
PAD_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def windows(f, x, passes):
    """For each tap of these entries of f.axes: its index, its inputs, and which of them exist."""
    outputs, margins = {}, {}
    for i in passes:
        axis = f.axes[i]
        outputs[i] = x.shape[axis] if f.output_size is None else f.output_size[i]
        reach = abs(f.before[i]) + outputs[i] * f.down + f.sizes[i]
        widths = [(reach // f.up + 1,) * 2 if a == axis else (0, 0) for a in range(x.ndim)]
        value = f.padding_value if np.iscomplexobj(x) else f.padding_value.real
        keywords = {"constant_values": value} if f.modes[i] == "zeros" else {}
        x = np.pad(x, widths, PAD_MODES[f.modes[i]], **keywords)
        margins[i] = widths[axis][0]
        outputs[i] = np.arange(outputs[i]) * f.down - f.before[i] + margins[i] * f.up
    for tap in itertools.product(*(range(f.sizes[i]) for i in passes)):
        inputs, exists = x, np.True_
        for i, t in zip(passes, tap, strict=True):
            inputs = inputs.take((outputs[i] + t) // f.up, f.axes[i])
            shape = [-1 if a == f.axes[i] else 1 for a in range(x.ndim)]
            is_term = (outputs[i] + t) % f.up == 0
            if f.kind == "correlate" and f.modes[i] == "zeros" and f.padding_value == 0:
                place = (outputs[i] + t) // f.up - margins[i]
                is_term &= (place >= 0) & (place < x.shape[f.axes[i]] - 2 * margins[i])
            exists = exists & is_term.reshape(shape)
        yield tap, inputs, exists


def reduced(f, x, passes, weight_of):
    """`weight_of(tap)` broadcasts with the result."""
    extreme = {"max": np.maximum, "min": np.minimum}.get(f.kind)
    result = {"max": -np.inf, "min": np.inf}.get(f.kind, 0)
    for tap, inputs, exists in windows(f, x, passes):
        w = weight_of(
            [f.sizes[i] - 1 - t if f.flip else t for i, t in zip(passes, tap, strict=True)]
        )
        counts = exists & (w != 0) if extreme or f.skip_zeros else exists
        term = extreme(result, inputs) if extreme else result + inputs * w
        result = np.where(counts, term, result)
    return result / f.sizes[passes[0]] if f.kind == "mean" else result


def as_stored(values, dtype):
    return np.trunc(values).astype(np.int64).astype(dtype) if dtype.kind in "iu" else values


def oracle(f, x, dtype):
    """The result before it is rounded to a floating-point `dtype`."""

    def widened(array):
        is_complex = np.iscomplexobj(array)
        return array.astype(complex if is_complex else float).astype("G" if is_complex else "g")

    x, w = widened(x), None if f.weights is None else widened(f.weights)
    w = w.conj() if f.conjugate else w
    if w is not None and f.kind != "separable":

        def weight_of(tap):
            index = dict(zip(f.axes, tap, strict=True))
            return w[tuple(slice(index.get(a), index[a] + 1 if a in index else None)
                           for a in range(w.ndim))]  # fmt: skip

        return as_stored(reduced(f, x, range(len(f.axes)), weight_of), dtype)
    terms = []
    for row in np.ones((1, sum(f.sizes))) if w is None else w:
        y = x
        for i, kernel in enumerate(np.split(row, np.cumsum(f.sizes)[:-1])):
            y = widened(as_stored(reduced(f, y, [i], lambda tap, k=kernel: k[tap[0]]), dtype))
        terms.append(y)
    return as_stored(np.sqrt(sum(y * y for y in terms)) if f.magnitude else sum(terms), dtype)


def magnitudes(f, x):
    """The sum of the magnitudes of each result's terms."""
    weights = None if f.weights is None else np.abs(f.weights)
    absolute = replace(f, weights=weights, padding_value=abs(f.padding_value), magnitude=False)
    return oracle(absolute, np.abs(x), np.dtype(float))


def random_filter(rng, kind, draw):
    """A filter and the shape of its input. `draw(shape)` makes the weights."""
    rank = int(rng.integers(1, 6))
    longest = [3000, 300, 50, 14, 8][rank - 1]
    shape = [int(rng.choice([1, 3, rng.integers(1, longest), longest])) for _ in range(rank)]
    resamples = kind == "resample"
    count = 1 if resamples else rng.integers(1, min(rank, 4) + 1)
    axes = tuple(int(a) for a in rng.permutation(rank)[:count])
    is_dense = kind in ("correlate", "footprint", "resample")
    widest = [120, 9, 4, 3][count - 1] if is_dense else [120, 40, 12, 6][count - 1]
    sizes = tuple(int(rng.integers(1, rng.choice([4, widest]) + 1)) for _ in axes)
    modes = tuple(str(mode) for mode in rng.choice(list(PAD_MODES), count))
    f = Filter(kind, axes, sizes, tuple(int(rng.integers(-1, k + 1)) for k in sizes), modes)
    f = replace(f, padding_value=float(rng.choice([0, 3])), flip=rng.random() < 0.5)
    if resamples or rng.random() < 0.3:
        f = replace(f, output_size=tuple(int(rng.integers(1, shape[a] + 9)) for a in axes))
    if kind == "separable":
        terms = rng.choice([1, 1, 3])
        return replace(f, weights=draw((terms, sum(sizes))), magnitude=rng.random() < 0.2), shape
    if not is_dense:
        return f, shape
    kernel = [n if rng.random() < 0.1 and not resamples else 1 for n in shape]
    for axis, size in zip(axes, sizes, strict=True):
        kernel[axis] = size
    if kind == "footprint":
        footprint = rng.random(kernel) < 0.6
        footprint[tuple(0 if a in axes else slice(None) for a in range(rank))] = True
        return replace(f, kind=str(rng.choice(["max", "min"])), weights=footprint), shape
    up, down = rng.choice([1, 2, 3, 7, 16], 2).tolist() if resamples else (1, 1)
    skips = not resamples and rng.random() < 0.5
    f = replace(f, kind="correlate", weights=draw(kernel), up=up, down=down, skip_zeros=skips)
    return f, shape


def in_any_order(rng, array, device):
    """The same values, with the axes nested at random and, on the CPU, now and then reversed."""
    order = rng.permutation(array.ndim) if rng.random() < 0.3 else np.arange(array.ndim)
    array = array.transpose(order).copy().transpose(np.argsort(order))
    if device == "cpu" and rng.random() < 0.2:
        return np.flip(np.flip(array).repeat(2, -1)[..., ::2])
    return put(array, device)


def results(rng, f, x, shape, dtype, device):
    """The result of each algorithm that can make it."""
    found = {}
    for name in calls.algorithm_names(FILTER, device == "cuda"):
        out = in_any_order(rng, np.ones(shape, dtype), device) if rng.random() < 0.5 else None
        is_on_gpu = device == "cuda" and f.weights is not None and rng.random() < 0.5
        g = replace(f, weights=put(f.weights, device)) if is_on_gpu else f
        try:
            found[name] = host(apply(g, in_any_order(rng, x, device), dtype, out, name))
        except pyconv.UnsupportedError:
            assert name != "direct"
    return found.items()


def check_bound(rng, f, x, dtype, device):
    """Returns the algorithms that ran."""
    expected = oracle(f, x, dtype)
    finite = np.isfinite(expected)
    share = 1e-13 if np.finfo(dtype).bits == 64 else 2e-5 * (1 + (dtype.kind == "c"))
    bound = 0 if f.kind in ("max", "min") else (share * magnitudes(f, x))[finite]
    found = results(rng, f, x, expected.shape, dtype, device)
    for name, y in found:
        assert (y.shape, y.dtype) == (expected.shape, dtype)
        assert (np.abs(y - expected)[finite] <= bound).all(), (name, f, x.shape)
        np.testing.assert_array_equal(y[~finite], expected[~finite].astype(dtype), f"{name} {f}")
    return [name for name, _ in found]


def rough(rng, shape, dtype):
    """Zeros, values over twelve orders of magnitude, and in some arrays NaN and infinities."""
    x = rng.standard_normal(shape) * 10.0 ** (rng.choice([0, 6]) * rng.uniform(-1, 1, shape))
    x[rng.random(shape) < rng.choice([0, 0.5, 0.98])] = 0
    stray = rng.random(shape) < rng.choice([0, 0.003])
    x[stray] = rng.choice([np.nan, np.inf, -np.inf], stray.sum())
    return x.astype(dtype)


def check_random_filter(rng, kind, dtype, device):
    def draw(shape):
        is_kept = rng.random(shape) > rng.choice([0, 0.3])
        return (rng.standard_normal(shape) * is_kept).astype(dtype)

    f, shape = random_filter(rng, kind, draw)
    with np.errstate(invalid="ignore"):
        return check_bound(rng, f, rough(rng, shape, dtype), dtype, device)
