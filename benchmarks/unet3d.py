"""Times a training step of models.py's 3-D U-Net, written in pyconv.nn, beside PyTorch's.

A step is forward, cross-entropy, backward and SGD, by the wall clock, with each side in both memory
orders. On a GPU it is in bfloat16 and PyTorch is also compiled; on the CPU it is in float32.
The peak of memory leaves out the weights on a GPU, and has both sides' on the CPU.
"""

import argparse
import copy
from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch

import clocks
import memory
import models
import pyconv
from pyconv import nn, optim


class UNet3d(nn.Layer):
    def __init__(
        self, widths: tuple[int, ...] = (32, 64, 128, 256, 320), last: bool = False
    ) -> None:
        """`last` is the layers' `channels_last`."""

        def unit(a: int, b: int, s: int = 1) -> list[nn.Layer]:
            norm = nn.InstanceNorm3d(b, affine=True, channels_last=last)
            return [nn.Conv3d(a, b, 3, s, 1, channels_last=last), norm, nn.LeakyReLU()]

        def block(a: int, b: int, s: int = 1) -> nn.Layer:
            return nn.Sequential(*unit(a, b, s), *unit(b, b))

        pairs = list(pairwise(widths))
        self.down = [block(1, widths[0])] + [block(a, b, 2) for a, b in pairs]
        self.up = [nn.ConvTranspose3d(b, a, 2, 2, channels_last=last) for a, b in pairs[::-1]]
        self.merge = [block(2 * a, a) for a, _ in pairs[::-1]]
        self.classes = nn.Conv3d(widths[0], 4, 1, channels_last=last)
        self.concat = nn.Concat(-1 if last else 1)

    def forward(self, x: Any) -> Any:
        skips = [x := block(x) for block in self.down][:-1]
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(self.concat(up(x), skips.pop()))
        return self.classes(x)

    def backward(self, dy: Any) -> Any:
        dy, skips = self.classes.backward(dy), []
        for up, merge in zip(self.up[::-1], self.merge[::-1], strict=True):
            dy, skip = self.concat.backward(merge.backward(dy))
            skips.append(skip)
            dy = up.backward(dy)
        for block in self.down[:0:-1]:
            dy = block.backward(dy) + skips.pop()
        return self.down[0].backward(dy)


def steps(device: str, channels_last: bool) -> Iterator[tuple[str, clocks.Call]]:
    """Each side's name and step, from equal weights."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    _, gpu_shape, cpu_shape, _ = models.MODELS["unet3d"]
    x = torch.randn(gpu_shape if device == "cuda" else cpu_shape).to(device, dtype)
    labels = (x[:, 0] * 2).long() % 4
    theirs: Any = models.UNet3d().to(device, dtype)
    ours = UNet3d(last=channels_last).to(device, dtype)
    start = copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(start)
    our_optimizer = optim.SGD(ours.parameters(), lr=1e-3)
    axis = -1 if channels_last else 1
    if channels_last:
        theirs = theirs.to(memory_format=torch.channels_last_3d)
    their_optimizer = torch.optim.SGD(theirs.parameters(), lr=1e-3)

    def our_step() -> Any:
        loss, dy = nn.cross_entropy(ours(x.movedim(1, axis)).movedim(axis, 1), labels)
        our_optimizer.zero_grad()
        ours.backward(dy.movedim(1, axis))
        our_optimizer.step()
        return loss

    def their_step(model: Any) -> Any:
        loss: Any = torch.nn.functional.cross_entropy(model(x), labels)
        their_optimizer.zero_grad()
        loss.backward()
        their_optimizer.step()
        return loss.detach()

    yield "pyconv.nn", our_step
    yield "eager", lambda: their_step(theirs)
    if device == "cuda":
        theirs.load_state_dict(start)
        compiled = torch.compile(theirs)
        yield "torch.compile", lambda: their_step(compiled)


def step_on_cpu(name: str, channels_last: bool) -> clocks.Call:
    return dict(steps("cpu", channels_last))[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    device = parser.parse_args().device or ("cuda" if pyconv.cuda.is_available() else "cpu")
    torch.backends.cudnn.benchmark = True
    for order in "first", "last":
        for name, step in steps(device, order == "last"):
            loss = float(step())
            [(seconds, _)] = clocks.medians(clocks.burst_clock(device, 1), [step], 7, 5)
            if device == "cuda":
                peak = memory.peak_bytes_on_gpu(step) - torch.cuda.memory_allocated()
            else:
                peak = memory.peak_bytes_on_cpu(partial(step_on_cpu, name, order == "last"))
            figures = f"{seconds * 1e3:8.1f} ms{peak / 2**20:7.0f} MiB, first loss {loss:.4f}"
            print(f"channels-{order:6}{name:14}{figures}", flush=True)


if __name__ == "__main__":
    main()
