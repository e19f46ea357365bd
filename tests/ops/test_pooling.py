"""Max and average pooling, and their gradients."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy import ndimage

import pyconv
from support import (
    FIRST,
    FLOAT32,
    FLOAT64,
    LAST,
    LAYOUTS,
    TOLERANCE,
    Failures,
    Guarded,
    assert_close,
    assert_equal,
    for_all,
    gaussian,
    geometry,
    integers,
    put,
    reference,
    seeded,
    type_and_layout_sweep,
)


@dataclass
class Pool:
    x: tuple
    options: dict


def pool(x, kernel_size, stride=None, padding=0, **options):
    return Pool(x, {"kernel_size": kernel_size, "stride": stride, "padding": padding, **options})


KINDS = {
    "tiling": [
        pool((2, 8, 16, 64), 2),
        pool((2, 33, 7, 33), 2),
        pool((1, 24, 6, 56), 2, ceil_mode=True),
        pool((2, 3, 5, 131), 2, ceil_mode=True),
        pool((1, 8, 12, 48), 4),
        pool((1, 64, 130), 3),
        pool((1, 16, 4, 6, 32), 2),
        pool((2, 3, 5, 7, 9), 2, ceil_mode=True),
    ],
    "strided": [
        pool((1, 16, 16, 112), 3, 2, 1),
        pool((2, 33, 7, 33), 3, 2, 1),
        pool((1, 8, 14, 56), 3, 2, ceil_mode=True),
        pool((1, 1, 130, 130), 3, 2),
        pool((2, 130, 7, 1), 3, 2, 1),
        pool((1, 8, 6, 8, 24), 3, 2, 1),
        pool((2, 8, 16, 33), 2, 3),
        pool((1, 3, 5000), 3, 2, 1),
    ],
    "sliding": [
        pool((2, 24, 9, 35), 3, 1, 1),
        pool((1, 64, 8, 16), 3, 1, 1),
        pool((1, 16, 20, 40), 5, 1, 2),
        pool((1, 3, 70, 130), 5, 1, 2),
        pool((2, 33, 7, 7), 2, 1, "same"),
        pool((1, 8, 5, 6, 16), 3, 1, 1),
        pool((1, 4, 40, 12), (9, 7), (2, 1), (4, 3)),
    ],
    "long": [
        pool((2, 9, 150), 31, 1, 15),
        pool((1, 3, 26, 30), (23, 25), 1, (11, 12)),
        pool((1, 17, 60, 5), (45, 2), (2, 1), (22, 0)),
        pool((1, 8, 25), 40, 1, "full"),
    ],
    "global": [
        pool((3, 130, 7, 7), 7, 1),
        pool((2, 64, 8, 8), 8),
        pool((2, 3, 56, 56), 56),
        pool((2, 8, 1000), 1000),
        pool((1, 24, 4, 7, 7), (4, 7, 7)),
        pool((2, 8, 7, 33), (1, 33)),
        pool((2, 8, 1, 1), 1),
    ],
    "very long": [
        pool((2, 2, 2600), 51, 1, 25),
        pool((1, 4, 3100), 255, 1, ((100, 7),)),
        pool((1, 4, 2, 140, 3), (1, 128, 1), 1, (0, 64, 0)),
    ],
    "long on several axes": [
        pool((3, 2, 33, 41), 8, 1, 4),
        pool((1, 40, 21, 90), (7, 16), 1, (3, 0)),
        pool((1, 2, 150, 64), (17, 41), (1, 2), ((0, 16), 20), ceil_mode=True),
        pool((2, 3, 12, 13, 14), (9, 6, 7), 1, (4, 2, 3)),
        pool((1, 12, 20, 25, 4), (14, 14, 1), 1),
        pool((1, 2, 30, 3, 70), (9, 1, 24), (1, 2, 1), (4, 0, 12)),
        pool((1, 33, 700, 3), (25, 2), 1, (12, 1)),
        pool((1, 1, 70, 66), (5, 6), 1, 2),
        pool((1, 1, 17, 16, 19), 3, 1, 1, dilation=(1, 2, 1)),
    ],
    "unusual": [
        pool((1, 8, 20, 20), 13, 1, 6),
        pool((1, 3, 40, 56), 17, 5, 8),
        pool((1, 8, 600), 300, 7),
        pool((1, 8, 30, 31), (9, 11), (3, 6), (4, 1), dilation=(2, 1)),
        pool((1, 24, 16, 33), (2, 5), (1, 3), (1, 2)),
        pool((1, 8, 16, 56), (3, 1), (2, 1), ((0, 2), 0), ceil_mode=True),
        pool((1, 8, 16, 32), 3, 2, 2, dilation=2),
        pool((1, 16, 4, 8, 16), (1, 3, 3), (1, 2, 2), (0, 1, 1)),
        pool((1, 8, 7, 16), 4, 2, "full"),
        pool((1, 67, 9, 10), (4, 2), (1, 2), (2, 1)),
        pool((2, 5, 12, 30, 9), (3, 7, 2), (1, 2, 3), (1, 3, 0), dilation=(2, 1, 1)),
    ],
}


def planned(function, *operands, **options):
    function(*operands, **options)


class Forced:
    """Runs one algorithm wherever it is able to, and the planner's choice elsewhere."""

    def __init__(self, algorithm):
        self.algorithm, self.functions = algorithm, set()

    def __call__(self, function, *operands, **options):
        try:
            plan = pyconv.explain(function, *operands, algorithm=self.algorithm, **options)
        except pyconv.UnsupportedError:
            return function(*operands, **options)
        assert plan.algorithm == self.algorithm
        self.functions.add(function)
        return function(*operands, algorithm=self.algorithm, **options)


class MaxPooling:
    """Holds the oracle's answers to one problem. With few distinct values, ties are everywhere."""

    def __init__(self, problem):
        rng, self.options = seeded(problem), problem.options
        self.x = integers(rng, problem.x, limit=20)
        # Planes take turns: finite, a few NaN and infinities, nearly all -inf, all negative.
        planes = self.x.reshape(-1, *problem.x[2:])
        for chosen, share, value in [(1, 0.05, np.nan), (1, 0.05, np.inf), (2, 0.9, -np.inf)]:
            planes[chosen::4][rng.random(planes[chosen::4].shape) < share] = value
        planes[3::4] = planes[3::4] // 8 - 5
        self.y, self.indices = reference.max_pool(self.x, **self.options)
        self.dy, self.start = integers(rng, self.y.shape), integers(rng, problem.x)
        self.dx = reference.max_pool_backward(self.dy, self.x, **self.options)

    def check(self, device, dtype, layout, accumulate, run=planned):
        options, place = self.options | layout.keywords, (device, dtype, layout)
        x, dy = Guarded(self.x, *place).array, Guarded(self.dy, *place).array
        y, y_too = (Guarded.blank(self.y.shape, *place) for _ in range(2))
        indices = Guarded.blank(self.y.shape, device, np.int64, layout)
        start = self.start if accumulate else np.full(self.x.shape, np.nan)
        dx, dx_too = (Guarded(start, *place) for _ in range(2))

        run(pyconv.max_pool, x, out=y.array, **options)
        run(pyconv.max_pool, x, return_indices=True, out=(y_too.array, indices.array), **options)
        options["accumulate"] = accumulate
        run(pyconv.max_pool_backward, dy, x, out=dx.array, **options)
        run(
            pyconv.max_pool_backward,
            dy,
            x.shape,
            indices=indices.array,
            out=dx_too.array,
            **options,
        )

        assert_equal(y.read(), self.y, "y")
        assert_equal(y_too.read(), self.y, "y beside indices")
        assert_equal(indices.read(), self.indices, "indices")
        want = self.dx + accumulate * self.start
        assert_equal(dx.read(), want, "dx from x")
        assert_equal(dx_too.read(), want, "dx from indices")


class AveragePooling:
    """Holds the oracle's answers to one problem. The data are positive, so nothing cancels."""

    def __init__(self, problem, **divisor):
        rng, self.options = seeded(problem), problem.options | divisor
        self.x = integers(rng, problem.x, limit=8) + 9
        if self.x.size > 1000:
            self.x.flat[[0, self.x.size // 2, -1]] = np.inf, np.nan, np.nan
        self.y = reference.avg_pool(self.x, **self.options)
        self.dy, self.start = integers(rng, self.y.shape) + 4, integers(rng, problem.x) + 3
        self.dx = reference.avg_pool_backward(self.dy, self.x, **self.options)

    def check(self, device, dtype, layout, accumulate, run=planned):
        options, place = self.options | layout.keywords, (device, dtype, layout)
        x, dy = Guarded(self.x, *place).array, Guarded(self.dy, *place).array
        y = Guarded.blank(self.y.shape, *place)
        dx = Guarded(self.start if accumulate else np.full(self.x.shape, np.nan), *place)
        run(pyconv.avg_pool, x, out=y.array, **options)
        run(pyconv.avg_pool_backward, dy, x.shape, out=dx.array, accumulate=accumulate, **options)
        assert_equal(y.read(), self.y, "y", rtol=TOLERANCE[dtype])
        assert_equal(dx.read(), self.dx + accumulate * self.start, "dx", rtol=TOLERANCE[dtype])


MODES = {
    "max": MaxPooling,
    "avg": AveragePooling,
    "avg_excluding_padding": lambda problem: AveragePooling(problem, count_include_pad=False),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_medium_problems(device, kind, mode):
    with Failures() as failures:
        for turn, problem in enumerate(KINDS[kind]):
            solved = MODES[mode](problem)
            for dtype, layout, accumulate in type_and_layout_sweep(turn):
                with failures.case(problem, dtype, layout, f"{accumulate=}"):
                    solved.check(device, dtype, layout, accumulate)


def test_every_algorithm_on_every_kind_of_problem(device):
    rows = [Forced(name) for name in pyconv.algorithms("max_pool", device)]
    problems = [problem for problems in KINDS.values() for problem in problems]
    with Failures() as failures:
        for turn, problem in enumerate(problems):
            variants = list(type_and_layout_sweep(turn))[turn % 4 * 3 :][:3]
            for mode in "max", ("avg", "avg_excluding_padding")[turn % 2]:
                solved = MODES[mode](problem)
                for row, variant in itertools.product(rows, variants):
                    with failures.case(row.algorithm, mode, problem, *variant):
                        solved.check(device, *variant, run=row)
    assert all(row.functions for row in rows)
    assert len(rows[-1].functions) == 4


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workspace_mb", [0, 0.03])
def test_long_windows_under_a_cap(device, mode, workspace_mb):
    """The larger cap has room for a few planes between two axes, but not for all."""

    def capped(function, *operands, **options):
        plan = pyconv.explain(function, *operands, workspace_mb=workspace_mb, **options)
        assert plan.workspace_bytes + plan.tile_bytes <= workspace_mb * 2**20
        function(*operands, workspace_mb=workspace_mb, **options)

    solved = MODES[mode](pool((7, 3, 24, 30), (9, 12), 1, (4, 5)))
    for variant in list(type_and_layout_sweep(0))[::2]:
        solved.check(device, *variant, run=capped)


@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
@pytest.mark.parametrize(("shape", "size"), [((2, 9, 270, 280), 255), ((1, 5, 48, 50, 52), 41)])
def test_windows_whose_halo_outgrows_a_tile(device, rng, dtype, layout, shape, size):
    """SciPy's filters are the oracle, as the usual one would take hours."""
    x = rng.integers(-100, 100, shape) + rng.integers(2, size=shape) * np.arange(shape[-1]) // 4
    axes = range(2, len(shape))
    window = {"kernel_size": size, "stride": 1, "padding": size // 2} | layout.keywords
    x_here, shares = (Guarded(a, device, dtype, layout).array for a in (x, np.ones(shape) / 256))
    assert pyconv.explain(pyconv.max_pool_backward, shares, x_here, **window).algorithm == "lines"

    y, indices = pyconv.max_pool(x_here, return_indices=True, **window)
    want = ndimage.maximum_filter(x, size, mode="constant", cval=-1000, axes=axes)
    assert_equal(y, want)
    planes = pyconv.to_device(indices, "cpu").reshape(shape[0] * shape[1], -1)
    assert_equal(np.take_along_axis(x.reshape(planes.shape), planes, 1).reshape(shape), want)
    wins = np.reshape([np.bincount(p, minlength=len(p)) for p in planes], shape) / 256
    assert_close(pyconv.max_pool_backward(shares, x_here, **window), wins, "from x")
    assert_close(pyconv.max_pool_backward(shares, shape, indices=indices, **window), wins)

    means = ndimage.uniform_filter(1.0 * x, size, mode="constant", axes=axes)
    assert_close(pyconv.avg_pool(x_here, **window), means)
    assert_close(pyconv.avg_pool_backward(x_here, shape, **window), means)


def test_the_algorithm_that_explain_names_can_be_asked_for(device, dtype):
    x, window = put(np.ones((1, 1, 128, 128)), device, dtype), {"kernel_size": 9, "stride": 1}
    name = pyconv.explain(pyconv.avg_pool, x, **window).algorithm
    assert_close(pyconv.avg_pool(x, algorithm=name, **window), np.ones((1, 1, 120, 120)))


FILLED = [
    pool((2, 8, 10, 32), 3, 2, 1),
    pool((1, 8, 16, 16), 3, 2, ((0, 1), (0, 1))),
    pool((1, 5, 11, 13), 3, 2, 1),
    pool((1, 8, 17, 35), 3, 1, 1),
    pool((1, 4, 15, 9), 5, 1, 2),
    pool((1, 4, 8, 12), 2, 2, ((1, 0), 0)),
    pool((1, 4, 8, 9, 8), 3, 1, 1),
    pool((1, 8, 4, 8, 16), (2, 3, 3), 2, (0, 1, 1)),
    pool((1, 4, 70, 90), (4, 3), (3, 1), ((3, 2), (0, 2)), ceil_mode=True),
    pool((1, 4, 3, 4), 3, 1, 2),
    pool((1, 4, 12, 14), 3, (1, 2), 2, dilation=2),
    pool((1, 4, 4500), 40, 20, (17,)),
    pool((1, 1, 66, 70), (7, 9), 1, (3, 4)),
]
FILLS = [{"padding_mode": mode} for mode in ("reflect", "symmetric", "replicate", "circular")]


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("fill", [*FILLS, {"padding_value": 12}, {"padding_value": -4}], ids=str)
def test_kernels_that_read_filled_padding(device, fill, mode):
    """The planner's choice, and the most general kernel. Each constant ties with some maxima."""
    if mode == "avg" and fill.get("padding_value", 0) < 0:
        fill = {"padding_value": np.inf}  # so that nothing cancels
    with Failures() as failures:
        for turn, problem in enumerate(FILLED):
            solved = MODES[mode](Pool(problem.x, problem.options | fill))
            variants = list(type_and_layout_sweep(turn))
            for run, chosen in (
                (planned, variants),
                (Forced("direct"), variants[turn % 4 * 3 :][:3]),
            ):
                for variant in chosen if device == "cuda" else chosen[turn % 3 :: 6]:
                    with failures.case(problem, run, *variant):
                        solved.check(device, *variant, run=run)


def test_a_printed_plan_says_why_algorithms_were_passed_over(device):
    x, names = put(np.ones((1, 8, 9, 9)), device), pyconv.algorithms("avg_pool", device)
    plan = pyconv.explain(pyconv.max_pool, x, 2, dilation=2)
    assert names.index(plan.algorithm) > 0
    for name in names[: names.index(plan.algorithm)]:
        assert f"not {name}: " in str(plan)
        with pytest.raises(pyconv.UnsupportedError, match=f"max_pool.*{name}"):
            pyconv.max_pool(x, 2, dilation=2, algorithm=name)
    with pytest.raises(ValueError, match=f"one of .*{names[0]}"):
        pyconv.max_pool(x, 2, algorithm="winograd")
    with pytest.raises(pyconv.UnsupportedError, match="three spatial axes"):
        pyconv.avg_pool(x.reshape(1, 1, 2, 4, 9, 9), 2, algorithm=names[1])


@pytest.mark.parametrize("mode", MODES)
def test_tiny_problems(device, mode):
    def check(example):
        (lengths, kernel, options), ceil_mode, planes, *variant = example
        problem = pool(planes + lengths, kernel, ceil_mode=ceil_mode, **options)
        try:
            reference.pool_windows(lengths, **problem.options)
        except ValueError:
            name = f"{mode[:3]}_pool"
            with pytest.raises(ValueError, match=name):
                getattr(pyconv, name)(put(np.ones(problem.x), device), **problem.options)
        else:
            MODES[mode](problem).check(device, *variant)

    planes = st.sampled_from([(1, 1), (2, 3), (1, 8)])
    variant = geometry.dtypes, geometry.layouts, st.booleans()
    for_all(st.tuples(geometry.windows(), st.booleans(), planes, *variant), check, device, 150)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_divisor_override(device, layout):
    for problem in [
        pool((2, 8, 8, 16), 2),
        pool((2, 8, 7, 7), 7),
        *KINDS["strided"][1:3],
        *KINDS["long on several axes"][-2:],
    ]:
        AveragePooling(problem, divisor_override=5).check(device, FLOAT32, layout, False)


@pytest.mark.parametrize("layout", [FIRST, LAST], ids=str)
def test_values_keep_their_precision(device, rng, dtype, layout):
    for problem in [problems[0] for problems in KINDS.values()]:
        x = gaussian(rng, problem.x, dtype)
        placed = Guarded(x, device, dtype, layout).array
        maxima, _ = reference.max_pool(x, **problem.options)
        assert_equal(pyconv.max_pool(placed, **problem.options), maxima, problem)
        means = reference.avg_pool(x, **problem.options)
        assert_close(pyconv.avg_pool(placed, **problem.options), means, problem)


@pytest.mark.parametrize(
    ("row", "index"),
    [
        ([2, 5, 5], 1),
        ([-0.0, 0.0, -1], 0),
        ([np.nan, np.inf, 1], 0),
        ([np.nan, 1, np.nan], 2),
        ([-np.inf, -np.inf, -np.inf], 0),
    ],
    ids=str,
)
def test_which_element_wins(device, row, index):
    x, window = put([[row]], device, FLOAT32), {"kernel_size": 5, "padding": 1}
    y, indices = pyconv.max_pool(x, return_indices=True, **window)
    assert indices.dtype == np.int64
    assert_equal(y, [[[row[index]]]])
    assert_equal(indices, [[[index]]])
    dx = pyconv.max_pool_backward(put([[[1]]], device, FLOAT32), x, **window)
    assert_equal(dx, [[np.eye(3)[index]]])


def test_a_non_finite_gradient_goes_only_to_the_winner(device):
    x, dy = put([[[1, 2, 4, 3]]], device, FLOAT32), put([[[np.inf, np.nan]]], device, FLOAT32)
    assert_equal(pyconv.max_pool_backward(dy, x, 2), [[[0, np.inf, np.nan, 0]]])


@pytest.mark.parametrize(
    ("options", "want"),
    [
        ({"padding": 1, "ceil_mode": True}, [6, 18, 12]),
        ({"padding": 1, "ceil_mode": True, "count_include_pad": False}, [9, 18, 24]),
        ({"ceil_mode": True}, [12, 21]),
        ({"padding": 1, "divisor_override": 1}, [18, 54]),
    ],
    ids=str,
)
def test_what_the_divisor_counts(device, options, want):
    x = put([[[6, 12, 18, 24]]], device, FLOAT64)
    assert_close(pyconv.avg_pool(x, 3, stride=2, **options), [[want]])


def test_a_window_whose_taps_straddle_the_input_is_refused(rng):
    outcomes = set()
    for _ in range(2000):
        length, kernel, stride, gap = rng.integers(1, [12, 8, 30, 4]).tolist()
        window = {"stride": stride, "dilation": length + gap}
        window["padding"] = [
            tuple(rng.integers((kernel - 1) * (length + gap) + 1, size=2).tolist())
        ]
        x = np.ones((1, 1, length))
        try:
            want = reference.avg_pool(x, kernel, **window)
        except ValueError:
            with pytest.raises(ValueError, match=r"holds no input|spans") as refusal:
                pyconv.avg_pool(x, kernel, **window)
            outcomes.add("holds" in str(refusal.value))
        else:
            assert_close(pyconv.avg_pool(x, kernel, **window), want)
    assert outcomes == {False, True}


def test_an_empty_window_is_found_among_trillions():
    n = 2**40
    with pytest.raises(ValueError, match=f"window {n} on spatial axis 0 holds no input"):
        pyconv.avg_pool_backward([[[1.0]]], (1, 1, n), 2, stride=1, dilation=n + 1, padding=n + 1)


def test_ceil_mode_lets_the_only_window_overhang(device):
    x = put([[[1, 3]]], device, FLOAT32)
    assert_equal(pyconv.max_pool(x, 3, stride=2, ceil_mode=True), [[[3]]])
    assert_equal(pyconv.avg_pool(x, 3, stride=2, ceil_mode=True), [[[2]]])


@pytest.mark.parametrize(
    ("shape", "size", "stride"), [((1, 1, 16000), 4800, 2), ((1, 2, 170, 170), 85, 1)]
)
def test_inputs_that_lie_in_thousands_of_windows(device, rng, shape, size, stride):
    x = put(rng.permutation(np.prod(shape)).reshape(shape).astype(FLOAT32), device)
    y, indices = pyconv.max_pool(x, size, stride=stride, return_indices=True)
    dy = put(np.ones(y.shape, FLOAT32), device)
    planes = pyconv.to_device(indices, "cpu").reshape(shape[1], -1)
    wins = np.reshape([np.bincount(p, minlength=np.prod(shape[2:])) for p in planes], shape)
    assert_equal(pyconv.max_pool_backward(dy, x, size, stride=stride), wins, "from x")
    assert_equal(pyconv.max_pool_backward(dy, shape, size, stride=stride, indices=indices), wins)

    starts = np.zeros(shape[-1] - size + 1)
    starts[::stride] = 1
    share = np.convolve(starts, np.ones(size)) / size
    want = share if len(shape) == 3 else np.outer(share, share)
    got = pyconv.avg_pool_backward(dy, shape, size, stride=stride)
    assert_close(got, np.broadcast_to(want, shape), "mean")
