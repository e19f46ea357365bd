"""The first few of fuzz.py's random calls."""

from pathlib import Path

from support import run_python

FUZZ = str(Path(__file__).with_name("fuzz.py"))


def test_random_calls(device):
    output = run_python(FUZZ, "--device", device, "--count=400", "--processes=1")
    assert "400 passed and 0 failed" in output
