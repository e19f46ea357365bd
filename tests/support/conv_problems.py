"""Convolution problems: tiny ones drawn by Hypothesis, and medium ones listed by kind.

The medium ones are sized to leave every sort of tile remainder in channels, rows and pixels, while
staying at a few million multiplications each.
"""

from dataclasses import dataclass

from hypothesis import strategies as st

from support import geometry, reference


@dataclass(frozen=True)
class Problem:
    op: str
    x: tuple
    w: tuple
    keywords: tuple

    @property
    def options(self):
        return dict(self.keywords)

    @property
    def outputs(self):
        return self.w[0] if self.op == "conv" else self.w[1] * self.options.get("groups", 1)

    @property
    def y(self):
        window = {name: value for name, value in self.keywords if name != "groups"}
        if self.op == "conv":
            lengths = reference.Windows(self.x[2:], self.w[2:], **window).counts
        else:
            lengths = reference._transposed_windows(self.x[2:], self.w[2:], **window).lengths
        return self.x[0], self.outputs, *lengths

    def __repr__(self):
        keywords = "".join(f" {name}={value!r}" for name, value in self.keywords)
        return f"{self.op} x={self.x} w={self.w}{keywords}".replace(", ", ",")


def _problem(op, x, outputs, kernel, **options):
    groups = options.get("groups", 1)
    channels = (outputs, x[1] // groups) if op == "conv" else (x[1], outputs // groups)
    kernel = (kernel,) * (len(x) - 2) if isinstance(kernel, int) else kernel
    return Problem(op, x, channels + kernel, tuple(options.items()))


def conv(x, outputs, kernel, **options):
    return _problem("conv", x, outputs, kernel, **options)


def transposed(x, outputs, kernel, **options):
    return _problem("conv_transpose", x, outputs, kernel, **options)


@st.composite
def tiny(draw, op):
    lengths, kernel, options = draw(geometry.windows(transposed=op == "conv_transpose"))
    channels = st.sampled_from([1, 1, 2, 3, 8, 5])
    groups = draw(st.sampled_from([1, 1, 2, 3]))
    x = (draw(st.integers(1, 3)), groups * draw(channels), *lengths)
    return _problem(op, x, groups * draw(channels), kernel, groups=groups, **options)


CONV = {
    "dense": [
        conv((2, 64, 7, 7), 64, 3, padding=1),
        conv((1, 33, 5, 33), 24, 3, padding=1),
        conv((1, 24, 3, 56), 130, 3, padding=1),
        conv((3, 130, 7, 1), 96, 3, padding=1),
        conv((1, 8, 5, 130), 33, (2, 5), padding=((0, 1), (3, 1))),
        conv((2, 96, 4, 16), 32, 3, padding=(2, 3), dilation=(2, 3)),
        conv((2, 128, 130), 136, 2),
        conv((1, 32, 3, 4, 16), 32, 3, padding=1),
        conv((5, 16, 24, 24), 16, (1, 3), padding="same"),
        conv((2, 48, 6, 7), 40, 3, padding=(0, 2), groups=2),
    ],
    "strided": [
        conv((2, 64, 16, 16), 128, 3, stride=2, padding=1),
        conv((2, 24, 7, 33), 33, 4, stride=2, padding=1),
        conv((1, 32, 11, 56), 96, 2, stride=3),
        conv((2, 33, 130), 64, 7, stride=4, padding="same"),
        conv((1, 16, 9, 16), 24, 3, stride=(2, 3), padding=2, dilation=(2, 2)),
        conv((1, 8, 5, 7, 16), 64, 3, stride=2, padding=1),
        conv((2, 128, 8, 7), 64, 3, stride=2, padding=1, groups=2),
    ],
    "three_by_three": [
        conv((1, 32, 16, 16), 32, 3, padding=1),
        conv((1, 64, 13, 18), 48, 3),
        conv((3, 33, 6, 7), 40, 3, padding=((2, 0), (1, 3))),
        conv((1, 96, 1, 33), 64, 3, padding=1),
        conv((1, 32, 33, 33), 32, 3, padding=1),
    ],
    "pointwise": [
        conv((2, 64, 16, 16), 96, 1),
        conv((3, 130, 7, 7), 33, 1),
        conv((1, 24, 3, 3, 56), 130, 1),
        conv((33, 96, 1, 1), 64, 1),
        conv((2, 64, 7, 16), 24, 1, stride=2),
        conv((2, 32, 33), 64, 1, padding=2),
        conv((2, 64, 130), 48, 1, groups=2),
    ],
    "patchwise": [
        conv((2, 3, 32, 48), 96, 16, stride=16),
        conv((2, 64, 8, 16), 130, 2, stride=2),
        conv((2, 24, 7, 35), 33, 3, stride=3),
        conv((1, 32, 4, 6, 16), 64, 2, stride=2),
        conv((9, 3, 2, 4, 4), 33, (2, 4, 4), stride=(2, 4, 4)),
        conv((2, 8, 130), 24, 4, stride=4, padding=1),
    ],
    "depthwise": [
        conv((2, 64, 16, 16), 64, 3, padding=1, groups=64),
        conv((1, 24, 28, 28), 24, 7, padding=3, groups=24),
        conv((2, 33, 7, 33), 33, 5, padding=2, groups=33),
        conv((1, 8, 37, 130), 8, 3, groups=8),
        conv((2, 130, 7, 1), 130, 3, padding=1, groups=130),
        conv((1, 32, 15, 56), 32, 3, stride=2, padding=1, groups=32),
        conv((1, 3, 33, 33), 3, 13, padding=6, groups=3),
        conv((1, 16, 16, 33), 16, 3, padding="same", dilation=(2, 3), groups=16),
        conv((2, 8, 16, 33), 24, 3, padding=1, groups=8),
        conv((1, 8, 33, 16), 16, (5, 4), stride=(3, 2), padding=2, groups=8),
        conv((2, 96, 130), 96, 31, padding=((30, 0),), groups=96),
        conv((1, 3, 5, 16, 33), 3, 3, padding=1, groups=3),
        conv((3, 12, 19, 10), 12, 3, stride=2, padding=((0, 1), (4, 2)), groups=12),
        conv((2, 20, 9, 5), 20, 3, padding=((3, 0), (0, 4)), groups=20),
        conv((1, 8, 1, 16), 8, 3, padding=1, groups=8),
        conv((1, 8, 1, 16), 8, 3, stride=2, padding=1, groups=8),
    ],
    "small_groups": [
        conv((2, 64, 7, 16), 64, 3, padding=1, groups=8),
        conv((1, 128, 14, 14), 128, 3, padding=1, groups=32),
        conv((1, 96, 7, 33), 96, 3, stride=2, padding=1, groups=6),
        conv((2, 24, 5, 56), 40, 3, padding=2, dilation=2, groups=8),
        conv((2, 130, 33), 65, 5, groups=65),
        conv((1, 24, 3, 7, 7), 48, 3, padding=1, groups=3),
    ],
    "thin": [
        conv((1, 3, 33, 56), 64, 7, stride=2, padding=3),
        conv((2, 1, 7, 130), 24, 3, padding=1),
        conv((1, 4, 16, 33), 33, 5, padding=4, dilation=2),
        conv((2, 2, 7, 7), 130, 3),
        conv((1, 64, 16, 33), 3, 3, padding=1),
        conv((2, 33, 7, 56), 1, 5, padding=2),
        conv((2, 24, 16, 16), 4, 4, stride=2, padding=1),
        conv((2, 3, 37, 33), 2, 3, padding=1),
        conv((1, 1, 7, 16, 33), 1, 5, padding=2),
        conv((2, 1, 5, 7, 16), 8, 3, stride=(1, 2, 2), padding=1),
        conv((1, 1, 40, 56), 1, (17, 21)),
        conv((2, 1, 1100), 8, 64, stride=16),
    ],
    "spanning": [
        conv((3, 1, 12, 70), 33, (5, 70)),
        conv((1, 40, 3, 9, 10), 24, 3),
        conv((5, 20, 7, 8), 12, 7, padding=((0, 1), (2, 0))),
        conv((2, 6, 40, 21), 4, (18, 9), stride=(3, 1), dilation=2, groups=2),
        conv((3, 40, 25, 30), 24, (3, 12), stride=(1, 23), padding=(1, 2)),
        conv((2, 3, 11, 20), 33, (9, 4), stride=(10, 1), padding=(2, 1)),
    ],
    "idle_axes": [
        conv((2, 24, 70, 1), 33, (20, 1), stride=(1, 3), padding=(4, 0)),
        conv((2, 16, 9, 1, 12), 16, (3, 1, 3), padding=(1, 0, 1), groups=16),
        conv((2, 32, 3, 5, 40), 24, (1, 1, 19), padding=(0, 0, 9)),
        conv((2, 8, 30, 3, 5), 40, (17, 1, 1), stride=(2, 1, 1), padding=(3, 0, 0)),
    ],
}

CONV_TRANSPOSE = {
    "dense": [
        transposed((2, 128, 4, 4), 64, 4, stride=2, padding=1),
        transposed((1, 64, 7, 16), 96, 3, stride=2, padding=1, output_padding=1),
        transposed((1, 33, 3, 33), 24, 4, stride=2, padding=1),
        transposed((3, 24, 7, 1), 130, 3, stride=(2, 1), padding="same"),
        transposed((1, 32, 130), 32, 16, stride=8, padding=4),
        transposed((1, 32, 2, 3, 7), 32, 4, stride=2, padding=1),
        transposed((2, 32, 7, 16), 48, 3, padding=1),
        transposed((5, 96, 1, 1), 64, 4),
        transposed((2, 64, 4, 7), 48, 5, stride=(3, 2), padding=((1, 3), (2, 0)), groups=2),
    ],
    "tapless_phases": [
        transposed((1, 64, 5, 16), 33, 2, stride=3, output_padding=2),
        transposed((2, 32, 7, 7), 64, 1, stride=2, output_padding=1),
        transposed((1, 24, 5, 33), 32, 3, stride=2, padding=1, dilation=2),
        transposed((1, 32, 56), 24, 3, stride=4, dilation=6, output_padding=5),
        transposed((1, 8, 7, 16), 8, 2, stride=3, padding="same", groups=8),
        transposed((1, 24, 7, 16), 3, 3, stride=(4, 2), dilation=(1, 2)),
    ],
    "patchwise": [
        transposed((2, 128, 4, 16), 64, 2, stride=2),
        transposed((1, 33, 7, 7), 24, 3, stride=3),
        transposed((1, 64, 2, 4, 8), 32, 2, stride=2),
        transposed((2, 24, 33), 8, 4, stride=4, output_padding=3),
        transposed((2, 96, 2, 3), 3, 16, stride=16),
        transposed((2, 64, 7, 16), 130, 1),
    ],
    "depthwise": [
        transposed((1, 21, 5, 7), 21, 16, stride=8, padding=4, groups=21),
        transposed((1, 24, 7, 33), 24, 4, stride=2, padding=1, groups=24),
        transposed((2, 130, 32), 130, 6, stride=3, padding=2, output_padding=1, groups=130),
        transposed((1, 8, 7, 56), 16, 3, stride=2, padding=1, output_padding=1, groups=8),
        transposed((2, 33, 7, 16), 33, 5, padding=2, groups=33),
        transposed((1, 3, 4, 7, 16), 3, 4, stride=2, padding=1, groups=3),
    ],
    "small_groups": [
        transposed((1, 64, 7, 16), 64, 4, stride=2, padding=1, groups=8),
        transposed((2, 24, 5, 7), 16, 3, stride=2, groups=8),
        transposed((1, 32, 7, 33), 32, 3, padding=1, groups=8),
    ],
    "thin": [
        transposed((2, 64, 16, 16), 3, 4, stride=2, padding=1),
        transposed((1, 56, 7, 33), 1, 9, stride=3, padding=4, output_padding=2),
        transposed((1, 33, 5, 130), 4, 3, stride=2),
        transposed((1, 130, 7), 1, 128, stride=32),
        transposed((2, 3, 7, 16), 33, 4, stride=2, padding=1),
        transposed((1, 24, 3, 7, 7), 2, 4, stride=2, padding=1),
        transposed((2, 1, 16, 56), 1, 5, stride=2, padding="same"),
    ],
    "long_strides": [
        transposed((2, 130, 9), 1, 1100, stride=530, padding=((300, 41),)),
        transposed((1, 8, 2, 3), 2, (30, 50), stride=(24, 25), output_padding=(0, 7)),
    ],
}

# Every medium problem, by operation and kind.
KINDS = {f"conv-{kind}": problems for kind, problems in CONV.items()} | {
    f"transposed-{kind}": problems for kind, problems in CONV_TRANSPOSE.items()
}
MEDIUM = [problem for problems in KINDS.values() for problem in problems]
