"""The GPU's `thin`, on each way that it cuts pixels and channels."""

from itertools import cycle

import pytest

from support import DTYPES, FIRST, LAST
from support.conv_checks import Variant, calls
from support.conv_problems import conv, transposed
from support.non_finite import NON_FINITE

pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

LAYERS = {
    "parts of the batch": conv((7, 3, 5, 6), 13, 3, padding=1),
    "parts of the depth": conv((1, 2, 15, 4, 5), 3, 3, stride=(2, 1, 1), padding=2),
    "parts of the height": conv((1, 5, 43, 9), 4, (4, 2), stride=(3, 2), dilation=2, padding=3),
    "parts of the width": conv((1, 4, 1001), 6, 5, stride=3, padding=1),
    "a lone pixel": conv((1, 9, 3, 3), 2, 3),
    "several tiles of columns": conv((2, 3, 9, 11), 27, 1),
    "groups": conv((2, 15, 8, 9), 33, 2, groups=3, padding=1),
    "inputs that no tap reads": conv((3, 2, 8, 200), 5, (1, 6), stride=(3, 30), dilation=(1, 4)),
    "taps far in the padding": conv((2, 3, 4, 70), 4, (3, 2), dilation=(9, 50), padding=(9, 25)),
    "transposed": transposed((3, 9, 5, 5), 20, (1, 2), stride=(1, 3), padding=(0, 1)),
    "the longest sum": conv((1, 16, 9, 9), 16, 4, padding=2),
    "many pixels for a thread": conv((1, 300, 7000), 300, 1, groups=300),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_pass_is_right(device, name):
    conditions = [{}, {"accumulate": True}, {"data": "gaussian"}, {}]
    conditions += [{"data": data} for data in NON_FINITE]
    layouts = cycle([FIRST, LAST, LAST, FIRST, LAST])
    for dtype, layout, condition in zip(cycle(DTYPES), layouts, conditions, strict=False):
        accepted = calls(LAYERS[name], Variant(dtype, layout=layout, **condition), device, "thin")
        assert accepted
        for call in accepted:
            call.check()
