"""Times a training step of a PyTorch 3-D U-Net, with and without pyconv.torch.accelerate.

A step is forward, loss, backward and fused Adam, by the wall clock. Both sides start from equal
weights, and their first losses must agree. PyTorch has cudnn.benchmark, and is timed in both memory
formats, as we are. "x" is its time over ours; the last line of a mode compares each side's best.
"""

import argparse
import copy
from typing import Any

import torch
from torch import Tensor, nn

import pyconv
from clocks import Call, burst_clock, medians
from pyconv.torch import accelerate

FORMATS = {"first": torch.contiguous_format, "last": torch.channels_last_3d}
MODES = ["f32", "tf32", "bf16"]


def block(channels: int, width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs in (channels, width):
        layers += [nn.Conv3d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm3d(width)]
        layers += [nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class Level(nn.Module):
    """One resolution of the U-Net, with all the coarser ones inside it."""

    def __init__(self, channels: int, width: int, *deeper: int) -> None:
        super().__init__()
        self.down = block(channels, width)
        inner = Level(width, *deeper) if len(deeper) > 1 else block(width, deeper[0])
        self.inner = nn.Sequential(
            nn.MaxPool3d(2), inner, nn.ConvTranspose3d(deeper[0], width, 2, stride=2)
        )
        self.up = block(2 * width, width)

    def forward(self, x: Tensor) -> Any:
        x = self.down(x)
        return self.up(torch.cat([x, self.inner(x)], 1))


def training_step(model: Any, x: Tensor, target: Tensor, mode: str, order: str) -> Call:
    model.to(memory_format=FORMATS[order])
    x = x.to(memory_format=FORMATS[order])
    adam = torch.optim.Adam(model.parameters(), fused=True)

    def step() -> Any:
        adam.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=mode == "bf16"):
            loss: Any = nn.functional.mse_loss(model(x).float(), target)
        loss.backward()
        adam.step()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--mode", choices=MODES, nargs="+", help="default: f32, and all on a GPU; bf16 is autocast")
    add("--batch", type=int, default=2)
    add("--side", type=int, help="of the cubic volume (default: 96 on GPU, 32 on CPU)")
    add("--widths", type=int, nargs="+", default=[32, 64, 128, 256], help="channels at each level")
    add("--budget", type=float, default=3, help="seconds for one pair of medians")
    options = parser.parse_args()
    device = options.device or ("cuda" if pyconv.cuda.is_available() else "cpu")
    side, burst = (options.side or 96, 3) if device == "cuda" else (options.side or 32, 1)
    if len(options.widths) < 2 or side % 2 ** (len(options.widths) - 1):
        parser.error("give two or more widths, and a side that can be halved between each two")

    clock = burst_clock(device, burst)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = nn.Sequential(Level(1, *options.widths), nn.Conv3d(options.widths[0], 1, 1)).to(device)
    x, target = torch.randn(2, options.batch, 1, side, side, side, device=device)
    print(f"{device}, PyTorch {torch.__version__}, input {tuple(x.shape)}, widths {options.widths}")
    print("mode channels  ours ms  peer ms      x")
    for mode in options.mode or MODES[: None if device == "cuda" else 1]:
        torch.backends.cudnn.allow_tf32 = mode != "f32"
        rows = {}
        for order in FORMATS:
            sides = accelerate(copy.deepcopy(model)), copy.deepcopy(model)
            steps = [training_step(network, x, target, mode, order) for network in sides]
            for _ in range(2):
                losses = [step() for step in steps]
                torch.testing.assert_close(*losses, rtol=5e-3 if mode == "f32" else 5e-2, atol=0)
            rows[order] = [seconds for seconds, _ in medians(clock, steps, 25, options.budget)]
        rows["best"] = [min(times) for times in zip(*rows.values(), strict=True)]
        for label, (ours, peer) in rows.items():
            print(f"{mode:4} {label:8} {1e3 * ours:8.2f} {1e3 * peer:8.2f} {peer / ours:6.2f}")


if __name__ == "__main__":
    main()
