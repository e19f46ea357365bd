"""Times whole float32 training steps of the examples' U-Net and DCGAN, beside eager PyTorch.

A step is forward, loss, backward and Adam, by the wall clock and so with the host's share. Both
sides start from equal weights, and their first losses must agree. PyTorch has cudnn.benchmark and
its fused Adam. "x" is its time over ours.

Peak memory counts the model, its optimizer and a step. On the CPU it is the growth of a fresh
process's anonymous memory (Linux only). On a GPU it is the peak of PyTorch's allocator, from which
pyconv takes activations and scratch when it is given tensors, plus what pyconv holds itself.
"""

import argparse
import gc
import inspect
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import memory
import pyconv
from clocks import Call, burst_clock, medians
from pyconv import nn, optim

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import dcgan
import unet

Step = Callable[..., tuple[Any, ...]]  # takes a batch, and returns its losses


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    widths: tuple[int, ...]
    side: int = dcgan.SIDE

    def arrays(self) -> list[Any]:
        if self.model == "unet":
            shapes = [(self.batch, 3, self.side, self.side)] * 2
        else:
            shapes = [(self.batch, 1, self.side, self.side), (self.batch, dcgan.LATENT, 1, 1)]
        rng = np.random.default_rng(1)
        return [rng.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


# The first two are the examples as they run by default.
CASES = {
    "unet": Case("unet", 8, (16, 32, 64), 48),
    "dcgan": Case("dcgan", 64, (64,)),
    "unet_large": Case("unet", 16, (32, 64, 128, 256), 128),
    "dcgan_large": Case("dcgan", 512, (128,)),
}


class Twin(torch.nn.Module):
    """A module whose forward is any function of itself and the inputs."""

    def __init__(self, function: Callable[..., Any], **children: torch.nn.Module) -> None:
        super().__init__()
        self._function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs: Any) -> Any:
        return self._function(self, *inputs)


def _chain(module: Twin, *inputs: Any) -> Any:
    for child in module.children():
        inputs = (child(*inputs),)
    return inputs[0]


_WIRING: dict[type, Callable[..., Any]] = {
    nn.Sequential: _chain,
    nn.Add: lambda _, x, y: x + y,
    nn.Multiply: lambda _, x, y: x * y,
    nn.Concat: lambda _, *inputs: torch.cat(inputs, 1),
}


def in_pytorch(layer: Any) -> torch.nn.Module:
    """The same network, made of PyTorch's modules. A model that branches keeps its own forward."""
    kind = type(layer)
    if kind in _WIRING or kind.__name__ not in nn.__all__:
        children = {k: in_pytorch(v) for k, v in vars(layer).items() if isinstance(v, nn.Layer)}
        return Twin(_WIRING.get(kind) or inspect.unwrap(kind.forward), **children)
    theirs = getattr(torch.nn, kind.__name__)
    settings = vars(layer) | {"inplace": True, "bias": getattr(layer, "bias", None) is not None}
    names = inspect.signature(theirs).parameters.keys() & settings.keys()
    module: torch.nn.Module = theirs(**{name: settings[name] for name in names})
    module.load_state_dict({key: torch.tensor(array) for key, array in layer.state_dict().items()})
    return module


def our_step(case: Case, device: str, tf32: bool) -> tuple[Step, list[nn.Layer]]:
    rng = np.random.default_rng(0)
    networks: list[nn.Layer]
    if case.model == "dcgan":
        gan = dcgan.Gan(1, case.widths[0], device, rng)
        networks = [gan.generator, gan.discriminator]
    else:
        networks = [model := unet.UNet(3, case.widths, rng).to(device)]
        adam = optim.Adam(model.parameters())

    def unet_step(x: Any, target: Any) -> tuple[Any, ...]:
        loss, dy = nn.mse_loss(model(x), target)
        adam.zero_grad()
        model.backward(dy)
        adam.step()
        return (loss,)

    for network in networks:
        for layer in network.modules():
            if tf32 and hasattr(layer, "precision"):
                layer.precision = "tf32"
    return gan.step if case.model == "dcgan" else unet_step, networks


def peer_step(case: Case, device: str, tf32: bool) -> Step:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = tf32
    networks = [in_pytorch(network).to(device) for network in our_step(case, "cpu", False)[1]]
    settings = dcgan.ADAM if case.model == "dcgan" else {}
    adams = [torch.optim.Adam(network.parameters(), fused=True, **settings) for network in networks]

    def unet_step(x: Any, target: Any) -> tuple[Any, ...]:
        adams[0].zero_grad()
        loss: Any = functional.mse_loss(networks[0](x), target)
        loss.backward()
        adams[0].step()
        return (loss.detach(),)

    def judge(images: Any, label: int) -> Any:
        logits = networks[1](images)
        loss: Any = functional.binary_cross_entropy_with_logits(
            logits, torch.full_like(logits, label)
        )
        loss.backward()
        return loss.detach()

    def dcgan_step(real: Any, noise: Any) -> tuple[Any, ...]:
        adams[1].zero_grad()
        real_loss = judge(real, 1)
        fake = networks[0](noise)
        fake_loss = judge(fake.detach(), 0)
        adams[1].step()
        networks[1].requires_grad_(False)
        adams[0].zero_grad()
        generator_loss = judge(fake, 1)
        networks[1].requires_grad_(True)
        adams[0].step()
        return real_loss + fake_loss, generator_loss

    return dcgan_step if case.model == "dcgan" else unet_step


def seconds_per_step(case: Case, device: str, tf32: bool, budget: float) -> list[float]:
    """Ours and PyTorch's, taking turns."""
    ours, peer = our_step(case, device, tf32)[0], peer_step(case, device, tf32)
    our_batch = [pyconv.to_device(array, device) for array in case.arrays()]
    peer_batch = [torch.tensor(array, device=device) for array in case.arrays()]
    calls: list[Call] = [lambda: ours(*our_batch), lambda: peer(*peer_batch)]
    for _ in range(2):
        got, want = ([float(loss) for loss in call()] for call in calls)
        np.testing.assert_allclose(got, want, rtol=5e-2 if tf32 else 5e-3, err_msg="the losses")
    clock = burst_clock(device, 10 if device == "cuda" else 1)
    return [seconds for seconds, _ in medians(clock, calls, 25, budget)]


def step_on_cpu(case: Case, is_ours: bool) -> Call:
    step = our_step(case, "cpu", False)[0] if is_ours else peer_step(case, "cpu", False)
    return partial(step, *(case.arrays() if is_ours else map(torch.from_numpy, case.arrays())))


def peak_bytes(case: Case, device: str, is_ours: bool, tf32: bool) -> int:
    if device == "cpu":
        return memory.peak_bytes_on_cpu(partial(step_on_cpu, case, is_ours))
    gc.collect()
    before = torch.cuda.memory_allocated()
    if is_ours:
        step, networks = our_step(case, "cuda", tf32)
        weights = sum(p.value.size for network in networks for p in network.parameters())
        before -= 4 * 4 * weights  # float32 values, gradients, and Adam's two averages
    else:
        step = peer_step(case, "cuda", tf32)
    batch = [torch.tensor(array, device="cuda") for array in case.arrays()]
    return memory.peak_bytes_on_gpu(partial(step, *batch)) - before


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--device", choices=["cpu", "cuda"], default="cuda" if pyconv.cuda.is_available() else "cpu"
    )
    add("--case", choices=CASES, nargs="+", help="default: the first two, and all on a GPU")
    add("--budget", type=float, help="seconds for one median (default: 0.5 on GPU, 5 on CPU)")
    add("--no-memory", dest="memory", action="store_false", help="only time the steps")
    add("--json", type=Path, metavar="PATH", help="write the results here too")
    options = parser.parse_args(arguments)
    device, on_gpu = options.device, options.device == "cuda"
    budget = options.budget or (0.5 if on_gpu else 5)

    print(f"{device}, {pyconv.get_num_threads()} threads, PyTorch {torch.__version__}")
    print(f"{'case':12} mode  ours ms  peer ms      x" + "  ours MiB  peer MiB" * options.memory)
    rows = []
    for name in options.case or [*CASES][: None if on_gpu else 2]:
        for mode in ("f32", "tf32") if on_gpu else ("f32",):
            case, tf32 = CASES[name], mode == "tf32"
            ours, peer = seconds_per_step(case, device, tf32, budget)
            sides = (True, False) if options.memory else ()
            peaks = [peak_bytes(case, device, is_ours, tf32) for is_ours in sides]
            line = f"{name:12} {mode:4} {1e3 * ours:8.2f} {1e3 * peer:8.2f} {peer / ours:6.2f}"
            print(line + "".join(f"{peak / 2**20:10.1f}" for peak in peaks), flush=True)
            rows.append({"case": name, "mode": mode, "seconds": [ours, peer], "peak_bytes": peaks})
            if options.json:
                options.json.write_text(json.dumps(rows) + "\n")


if __name__ == "__main__":
    main()
