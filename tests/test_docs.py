"""The manual's Python examples run. The blocks of a page share one namespace."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    ["README.md", "docs/operations.md", "docs/arrays.md", "docs/pytorch.md", "docs/coming-from.md"],
)
def test_examples_run(page):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert blocks
    exec(compile("\n".join(blocks), page, "exec"), {})
