"""The benchmark runs, and gives no time for a wrong result."""

import json
from pathlib import Path

import numpy as np
import pytest

import pyconv
from support import run_python

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_the_tiny_suite_runs(tmp_path):
    options = "--device cpu --suite tiny --mode f32 f64-cl --passes --algorithms --repeats 1"
    table = run_python(BENCHMARKS / "run.py", *options.split(), "--json", tmp_path / "out.json")
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert len(rows) == 11
    assert all(row["timings"]["step"]["peer_us"] > 0 for row in rows)
    assert "step speed-up" in table
    assert "pick/best" in table


@pytest.mark.parametrize("wrong", [np.nan, 100])
def test_a_wrong_result_is_not_timed(monkeypatch, wrong):
    monkeypatch.syspath_prepend(BENCHMARKS)
    import measure
    import report
    import suites

    def spoiled(*arguments, right=pyconv.multiply_backward):
        gradients = right(*arguments)
        gradients.y.flat[-1] = wrong
        return gradients

    monkeypatch.setattr(pyconv, "multiply_backward", spoiled)
    [(case, mode)] = suites.select("tiny", "cpu", None, ["multiply"], None)
    settings = report.Settings("cpu", True, False, False, None, None, repeats=1, budget=1)
    row = measure.measure("tiny", case, mode, settings)
    assert list(row.timings) == ["forward"]
    assert row.failures[0].startswith("step: errors of")


def test_the_network_benchmark_runs():
    options = "--device cpu --networks style_transfer --routes eager accelerate --orders last"
    table = run_python(BENCHMARKS / "networks.py", *options.split(), "--repeats=1")
    assert [line.split()[1] for line in table.splitlines()[2:4]] == ["eager", "accelerate"]


def test_the_filter_benchmark_runs():
    table = run_python(BENCHMARKS / "filters.py", "--device=cpu", "--case=box_31", "--repeats=1")
    assert table.splitlines()[2].startswith("| `box_31` |")


def test_the_search_runs():
    table = run_python(BENCHMARKS / "search.py", "--device=cpu", "--count=3")
    assert "3 of 3 steps\ngeometric mean" in table


def test_the_cost_model_can_be_refitted(tmp_path):
    report = run_python(BENCHMARKS / "fit_costs.py", tmp_path / "times.jsonl", "--count=8")
    assert report.splitlines()[1].startswith("new prices: on ")
