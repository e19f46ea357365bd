"""Every algorithm against the oracle, as convolution and as transposed convolution."""

from dataclasses import replace

import pytest
from hypothesis import strategies as st

from support import for_all, geometry
from support.cards import architecture
from support.conv_checks import Variant, calls, check_all, each_algorithm, sweep
from support.conv_problems import KINDS, MEDIUM, tiny


@each_algorithm
@pytest.mark.parametrize("kind", KINDS)
def test_medium_problems(kind, device, algorithm):
    check_all(sweep(KINDS[kind], device), device, algorithm)


@each_algorithm
@pytest.mark.parametrize("op", ["conv", "conv_transpose"])
def test_tiny_problems(op, device, algorithm):
    def check(example):
        problem, variant = example
        accumulating = replace(variant, together=True, accumulate=True)
        check_all([(problem, variant), (problem, accumulating)], device, algorithm)

    variants = st.builds(Variant, dtype=geometry.dtypes, layout=geometry.layouts)
    for_all(st.tuples(tiny(op), variants), check, device)


@each_algorithm
def test_algorithm_accepts_a_medium_problem(device, algorithm):
    """Otherwise the tests that walk the algorithms would pass without ever running this one."""
    if algorithm == "implicit_sm90" and architecture() != 90:
        pytest.skip("needs a Hopper GPU")
    if algorithm in ("diagonal", "banded") and architecture() < 80:
        pytest.skip("needs sm_80 or later")
    assert any(calls(*case, device, algorithm) for case in sweep(MEDIUM, device))
