"""NaN and infinity reach the results that they are a term of. Zero padding is no term."""

from dataclasses import replace
from itertools import cycle, product

import numpy as np
import pytest

import pyconv
from support import COMPLEX64, FIRST, FLOAT16, FLOAT32, LAST, assert_equal, host, put, reference
from support.conv_checks import Variant, check_all, each_algorithm, precisions
from support.conv_problems import conv, transposed
from support.non_finite import NON_FINITE, sum_of_terms

PROBLEMS = [
    conv((2, 32, 12, 17), 72, 3, padding=1),
    conv((1, 64, 8, 8), 64, 3, padding=1),
    conv((2, 24, 9, 10), 16, 3),
    conv((1, 24, 13, 18), 32, 5, stride=2, padding=2),
    conv((2, 16, 14, 11), 16, 3, stride=(3, 2), padding=4, dilation=(2, 4)),
    conv((2, 64, 7, 16), 48, 1),
    conv((2, 3, 17, 24), 16, 7, stride=2, padding=3),
    conv((1, 8, 5, 8, 9), 8, 3, padding=1),
    conv((1, 32, 9, 14), 32, 3, padding=1, groups=4),
    conv((2, 32, 19, 16), 32, 3, padding=1, groups=32),
    conv((2, 16, 19, 16), 16, 3, stride=2, padding=1, groups=16),
    conv((1, 16, 20, 21), 16, 7, padding=3, groups=16),
    conv((1, 1, 6, 20, 13), 1, (3, 10, 4), padding=(1, 5, 2)),
    conv((3, 3, 11, 20), 40, (3, 12), stride=(1, 23), padding=(1, 2)),
    conv((2, 8, 70), 8, 4, padding=((3, 0),), groups=8),
    conv((1, 8, 12, 16), 8, 3, padding=1, groups=8, padding_mode="reflect"),
    transposed((2, 32, 9, 12), 32, 3, padding=1),
    transposed((1, 24, 7, 8), 16, 4, stride=2, padding=2),
    transposed((1, 16, 9, 8), 3, 5, stride=2),
    transposed((1, 16, 6, 16), 16, 4, stride=2, padding=1, groups=16),
    transposed((2, 2, 40), 1, 5, stride=3, padding=3),
    transposed((1, 8, 3, 4, 8), 8, 2, padding=1),
    transposed((24, 2, 64, 64), 2, 3, padding=1),
    transposed((1, 4, 3, 4, 4, 5), 4, 3, padding=1),
]


@each_algorithm
@pytest.mark.parametrize("data", NON_FINITE)
def test_every_pass_has_only_its_own_terms(data, device, algorithm):
    turn = list(NON_FINITE).index(data)
    others, layouts = precisions(device), (FIRST, LAST)
    extras = cycle([{"accumulate": True}, {"together": True}, {"workspace_mb": 0.1}])
    cases = []
    for p, problem in enumerate(PROBLEMS, turn):
        other = others[p % len(others)]
        variants = [
            Variant(FLOAT32, layout=layouts[p % 2], data=data),
            Variant(FLOAT16, layout=LAST, data=data),
            Variant(other.dtype, other.precision, layouts[1 - p % 2], data, **next(extras)),
        ]
        cases += [(problem, variant) for variant in variants]
    check_all(cases, device, algorithm)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("data", ["missing on the border", "missing pixels", "infinite dy"])
def test_a_weight_gradient_with_many_splits_and_wide_tiles(data, device):
    problems = [conv((24, 16, 8, 8), 128, 3, padding=1), conv((5, 8, 24, 26), 90, 3, padding=1)]
    variants = [replace(v, data=data) for v in precisions(device)]
    check_all(
        product(problems, variants + [replace(v, layout=LAST) for v in variants]), device, None
    )


def test_the_oracle_leaves_out_the_padding():
    def correlate(x, w):
        return reference.conv(x, w, padding=1)

    x, w = np.array([[[1, -2, 0, 3, np.inf, 4.0]]]), np.array([[[np.inf, 1, -1]]])
    want = [3, np.inf, -np.inf, np.nan, np.inf, np.inf]
    assert_equal(sum_of_terms(correlate, x, w)[0, 0], want)


def test_a_complex_infinity_does_not_meet_the_padding(device):
    x, w = np.full((1, 2, 9, 9), 1 + 1j, COMPLEX64), np.ones((2, 1, 3, 3), COMPLEX64)
    spoilt_w, spoilt_dy = w.copy(), x.copy()
    spoilt_w[0, 0, 0, 0] = spoilt_dy[0, 0, 0, 0] = np.inf
    x, w, spoilt_w, spoilt_dy = (put(array, device) for array in (x, w, spoilt_w, spoilt_dy))
    y = host(pyconv.conv(x, spoilt_w, padding=1, groups=2))[0, 0]
    dw = host(pyconv.conv_backward(spoilt_dy, x, w, padding=1, groups=2).w)[0, 0]
    for result in y, dw:
        assert np.isfinite([result[0], result[:, 0]]).all()
        assert not np.isfinite(result[1:, 1:]).any()
