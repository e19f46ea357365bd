"""algorithms, explain and the workspace cap."""

import gc
import weakref

import numpy as np
import pytest

import pyconv
from support import FLOAT32, assert_equal, integers, put, run_python
from support.conv_checks import OPS, check_all, each_algorithm, rotation
from support.conv_problems import KINDS, conv, transposed

# One sample's column matrix is 0.1 to 2 MiB in each of these.
CAPPED = [
    conv((3, 32, 16, 16), 32, 3, padding=1),
    conv((2, 8, 5, 9, 16), 16, 3, stride=(1, 2, 1), padding=1, groups=2),
    transposed((3, 24, 9, 16), 16, 4, stride=2, padding=1),
    transposed((1, 8, 1000), 3, 9, stride=3),
]


@pytest.fixture
def operands(device, rng):
    shapes = (2, 16, 10, 12), (16, 16, 3, 3)
    return tuple(put(integers(rng, shape), device, FLOAT32) for shape in shapes)


@pytest.mark.parametrize("op", OPS)
def test_algorithms_have_distinct_names(device, op):
    names = pyconv.algorithms(op, device)
    assert len(names) == len(set(names)) >= 2
    assert all(isinstance(name, str) for name in names)


@pytest.mark.parametrize(
    ("op", "shape"), [("conv", (2, 16, 4, 5)), ("conv_transpose", (2, 16, 21, 25))]
)
def test_explain_describes_the_forward_call(device, operands, op, shape):
    function = getattr(pyconv, op)
    plan = pyconv.explain(function, *operands, stride=2)
    assert plan.output_shape == shape
    assert plan.algorithm in pyconv.algorithms(op, device)
    assert 0 <= plan.workspace_bytes <= 4096 * 2**20
    forced = function(*operands, stride=2, algorithm=plan.algorithm)
    assert_equal(function(*operands, stride=2), forced)


def test_explain_keeps_no_operand_alive():
    x = np.ones((2, 2, 5, 5))
    watched = weakref.ref(x)
    gc.disable()
    try:
        pyconv.explain(pyconv.conv, x, x)
        del x
        assert watched() is None
    finally:
        gc.enable()


def test_explain_describes_each_gradient(device, operands):
    x, w = operands
    plan = pyconv.explain(pyconv.conv_backward, x, x, w, padding=1, needs=("w", "bias"))
    assert tuple(plan.output_shape) == (None, w.shape, (16,))
    assert plan.algorithm.x is None
    assert plan.algorithm.w in pyconv.algorithms("conv_backward", device)


def test_explain_follows_channels_last(operands):
    x, w = operands
    plan = pyconv.explain(pyconv.conv, x.reshape((2, 10, 12, 16)), w, channels_last=True)
    assert plan.output_shape == (2, 8, 10, 16)


def test_output_shape_takes_shapes_in_place_of_arrays():
    x, w, y = (2**20, 6, 2**10, 12), (4, 3, 3, 3), (2**20, 4, 2**9, 6)
    window = {"stride": 2, "padding": "same", "groups": 2, "algorithm": "implicit_sm90"}
    assert pyconv.output_shape(pyconv.conv, x, w, (4,), **window) == y
    assert pyconv.output_shape(pyconv.conv_transpose, y, w, **window) == x
    gradients = pyconv.output_shape(pyconv.conv_backward, y, x, w, needs=("w", "bias"), **window)
    assert (gradients.x, gradients.w, gradients.bias) == (None, w, (4,))
    assert pyconv.output_shape(pyconv.max_pool, w, 2, ceil_mode=True) == (4, 3, 2, 2)
    assert (
        pyconv.output_shape(pyconv.max_pool_backward, (4, 3, 1, 1), w, 2, indices=(4, 3, 1, 1)) == w
    )
    assert pyconv.output_shape(pyconv.im2col, w, 2, channels_last=True) == (4, 4, 12)
    assert pyconv.output_shape(pyconv.multiply, (3,), x[:1] + w[1:], axis=1) == x[:1] + w[1:]
    with pytest.raises(ValueError, match="conv: x has 6 channels"):
        pyconv.output_shape(pyconv.conv, x, w)
    with pytest.raises(TypeError, match=r"conv: w is 3.*give a shape"):
        pyconv.output_shape(pyconv.conv, x, 3)


def test_explain_runs_nothing(device, operands):
    out = put(np.full((2, 16, 8, 10), 7), device, FLOAT32)
    pyconv.explain(pyconv.conv, *operands, out=out)
    assert_equal(out, np.full(out.shape, 7))


def test_a_printed_plan_names_the_algorithms_passed_over(device, operands):
    plan = pyconv.explain(pyconv.conv, *operands, workspace_mb=0)
    names = list(pyconv.algorithms("conv", device))
    for name in names[: names.index(plan.algorithm) + 1]:
        assert name in str(plan)


def test_a_forced_algorithm_runs_or_says_why_not(device, operands):
    refusals = {}
    for name in pyconv.algorithms("conv", device):
        options = {"stride": 2, "workspace_mb": 0, "algorithm": name}
        try:
            assert pyconv.explain(pyconv.conv, *operands, **options).algorithm == name
        except pyconv.UnsupportedError:
            with pytest.raises(pyconv.UnsupportedError, match=name) as refusal:
                pyconv.conv(*operands, **options)
            refusals[name] = refusal.value
    assert 0 < len(refusals) < len(pyconv.algorithms("conv", device))


def test_a_small_problem_takes_little_of_a_large_cap(operands):
    assert pyconv.explain(pyconv.conv, *operands).workspace_bytes < 64 * 2**20


@each_algorithm
@pytest.mark.parametrize("workspace_mb", [0, 0.004, 0.07, 0.7])
def test_caps_smaller_than_the_column_matrix(workspace_mb, device, algorithm):
    cases = rotation(CAPPED, device, workspace_mb=workspace_mb, together=True)
    check_all(cases, device, algorithm)


@each_algorithm
def test_every_kind_under_a_cap(device, algorithm):
    problems = [problems[1] for problems in KINDS.values()]
    check_all(rotation(problems, device, workspace_mb=0.1, accumulate=True), device, algorithm)


PEAK_MEMORY = """
import numpy as np
import pyconv

def peak_kib():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

x, w = np.ones((1, 8, 512, 512), np.float32), np.ones((4, 8, 5, 5), np.float32)
y, dx = np.ones((1, 4, 512, 512), np.float32), np.ones_like(x)
pyconv.set_num_threads(2)
before = peak_kib()
pyconv.conv(x, w, padding=2, workspace_mb=1, out=y)
pyconv.conv_backward(y, x, w, padding=2, workspace_mb=1, out=(dx, None, None))
print(peak_kib() - before)
"""


def test_the_cap_bounds_the_memory_really_used():
    """The column matrix would be 200 MiB, and a copy of x 8 MiB."""
    assert int(run_python("-c", PEAK_MEMORY)) < 7 * 1024
