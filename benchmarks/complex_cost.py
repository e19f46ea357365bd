"""How many times the real type's time a complex convolution takes, forward and backward."""

import argparse
from functools import partial

import torch

import pyconv
from clocks import device_clock, medians

# x, w, groups, and whether x is in channels-last memory. A GPU gets 16 times the batch.
CASES = {
    "signal 63": ((1, 1, 1 << 20), (1, 1, 63), 1, False),
    "image 3x3": ((1, 1, 1024, 1024), (1, 1, 3, 3), 1, False),
    "image 15x15": ((1, 1, 512, 512), (1, 1, 15, 15), 1, False),
    "volume 5x5x5": ((1, 1, 64, 64, 64), (1, 1, 5, 5, 5), 1, False),
    "filter bank 7x7": ((1, 1, 256, 256), (8, 1, 7, 7), 1, False),
    "thin 3x3": ((1, 3, 384, 384), (3, 3, 3, 3), 1, False),
    "depthwise 3x3": ((4, 64, 56, 56), (64, 1, 3, 3), 64, False),
    "depthwise 3x3, last": ((4, 64, 56, 56), (64, 1, 3, 3), 64, True),
    "depthwise 7x7": ((4, 64, 56, 56), (64, 1, 7, 7), 64, False),
    "dense 3x3": ((2, 64, 56, 56), (64, 64, 3, 3), 1, False),
    "dense 3x3, last": ((2, 64, 56, 56), (64, 64, 3, 3), 1, True),
    "dense 1x1": ((4, 128, 28, 28), (128, 128, 1, 1), 1, False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", default="float32", choices=["float32", "float64"])
    arguments = parser.parse_args()
    device, real = arguments.device, getattr(torch, arguments.dtype)
    clock = device_clock(device)

    for name, (x_shape, w_shape, groups, last) in CASES.items():
        calls = []
        for dtype in real, real.to_complex():
            batch = x_shape[0] * (16 if device == "cuda" else 1)
            x, w = (
                torch.randn(s, dtype=dtype, device=device) for s in [(batch, *x_shape[1:]), w_shape]
            )
            x = x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x
            y = pyconv.conv(x, w, padding="same", groups=groups)
            out = pyconv.conv_backward(y, x, w, padding="same", groups=groups)
            calls += [
                partial(pyconv.conv, x, w, padding="same", groups=groups, out=y),
                partial(pyconv.conv_backward, y, x, w, padding="same", groups=groups, out=out),
            ]
        seconds = [reading for reading, _ in medians(clock, calls, 15, 0.5)]
        print(f"{name:20}", end="")
        for i, direction in enumerate(("forward", "backward")):
            print(
                f"  {direction} {seconds[i] * 1e3:7.3f} ms x {seconds[i + 2] / seconds[i]:4.1f}",
                end="",
            )
        print("  by", pyconv.explain(pyconv.conv, x, w, padding="same", groups=groups).algorithm)


if __name__ == "__main__":
    main()
