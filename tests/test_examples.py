"""Each example in a small form, and the models in them against PyTorch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import dcgan
import resnet
import unet
from pyconv import nn
from support import FLOAT64, assert_close, assert_equal, gaussian, put, run_python

EXAMPLES = Path(unet.__file__).parent


def assert_gradients_match(model, x, function, device, rng):
    """`function` is the model in PyTorch, given x and a dict of the state."""
    import torch

    model.to(device, FLOAT64)
    state = {key: torch.tensor(array) for key, array in model.state_dict().items()}
    leaves = {name: state[name].requires_grad_() for name, _ in model.named_parameters()}
    leaf = torch.tensor(x, requires_grad=True)
    y = function(leaf, state)
    dy = gaussian(rng, tuple(y.shape))
    y.backward(torch.tensor(dy))
    assert_close(model(put(x, device)), y.detach().numpy(), "y", 1e-10)
    assert_close(model.backward(put(dy, device)), leaf.grad.numpy(), "dx", 1e-10)
    for name, parameter in model.named_parameters():
        assert_close(parameter.grad, leaves[name].grad.numpy(), name, 1e-9)


def test_the_unets_backward_matches_autograd(device, rng):
    from torch.func import functional_call

    from training import in_pytorch

    model = unet.UNet(3, (4, 6, 8), rng)
    twin = in_pytorch(model).double()
    x = gaussian(rng, (2, 3, 8, 12))
    assert_gradients_match(model, x, lambda x, state: functional_call(twin, state, x), device, rng)


def test_the_demo_learns_and_resumes_exactly(device, tmp_path, capsys, monkeypatch):
    import denoise

    monkeypatch.setattr(denoise, "WIDTHS", (8, 8))
    monkeypatch.setattr(denoise, "CROP", 16)
    monkeypatch.setattr(denoise, "PEAK_LR", 1e-2)
    monkeypatch.setattr(denoise, "TRAINING_PHOTOGRAPHS", ("chelsea",))
    options = ["--device", device, "--steps", "150", "--out"]
    denoise.main([*options, str(tmp_path / "whole")])
    before, after = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert after > before + 2
    assert Image.open(tmp_path / "whole/denoised.png").size == (3 * 512, 512)

    denoise.main([*options, str(tmp_path / "parts"), "--stop-after", "60"])
    denoise.main([*options, str(tmp_path / "parts"), "--resume"])
    assert "Resuming from step 60" in capsys.readouterr().out
    whole, parts = (
        safetensors.numpy.load_file(tmp_path / run / "denoise.safetensors")
        for run in ("whole", "parts")
    )
    np.testing.assert_equal(parts, whole)


@pytest.mark.parametrize("source", ["folder", "npy"])
def test_the_dcgan_learns_its_images_colour(source, device, tmp_path, monkeypatch):
    monkeypatch.setitem(dcgan.ADAM, "lr", 5e-3)
    colour = [230, 30, 130] if source == "folder" else 220
    images = np.full((4, 40, 50, *np.shape(colour)), colour, np.uint8)
    np.save(tmp_path / "images.npy", images)
    for index, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{index}.png")
    path, out = tmp_path / ("images.npy" if source == "npy" else ""), tmp_path / "out/grid.png"
    options = f"--device {device} --steps 100 --batch 4 --width 4".split()
    dcgan.main([*options, "--images", str(path), "--out", str(out)])
    grid = np.asarray(Image.open(out))
    assert grid.shape[:2] == (320, 320)
    # It starts from grey, about 100 away. A GAN circles its goal, so this asks only for progress.
    assert np.abs(grid.mean((0, 1)) - colour).max() < 75


def resnet_in_pytorch(x, state, training=False):
    from torch.nn import functional

    def unit(x, conv, norm, stride=1):
        weight = state[f"{conv}.weight"]
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        names = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(state[f"{norm}.{name}"] for name in names), training)

    x = functional.max_pool2d(unit(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}." for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}downsample.0.weight" in state else 1
        inner = unit(x, f"{block}conv1", f"{block}bn1", stride).relu()
        if stride == 2:
            x = unit(x, f"{block}downsample.0", f"{block}downsample.1", stride)
        x = (x + unit(inner, f"{block}conv2", f"{block}bn2")).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_the_resnets_backward_matches_autograd(device, rng):
    def function(x, state):
        return resnet_in_pytorch(x, state, training=True)

    assert_gradients_match(resnet.resnet18(), gaussian(rng, (3, 3, 33, 40)), function, device, rng)


def test_resnet_with_published_weights_matches_pytorch(capsys):
    import torch
    from huggingface_hub.errors import LocalEntryNotFoundError
    from safetensors.torch import load_file
    from skimage import data

    try:
        weights = resnet.download(*resnet.WEIGHTS)
    except LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    model = resnet.resnet18().eval()
    nn.load(model, weights)
    photographs = data.chelsea(), data.coffee()
    x = np.concatenate([resnet.normalised(Image.fromarray(pixels)) for pixels in photographs])
    assert_equal(
        model(x), resnet_in_pytorch(torch.tensor(x), load_file(weights)).numpy(), atol=1e-4
    )
    resnet.main(["--weights", str(weights)])
    assert capsys.readouterr().out.splitlines()[0].endswith("class 285")  # Egyptian cat


def test_two_ranks_end_with_the_weights_of_one(tmp_path):
    """The batch is odd, so that the shares differ."""
    script = [EXAMPLES / "data_parallel.py", "--steps", "40", "--batch", "15", "--dtype", "float64"]
    printed = run_python(*script, "--out", tmp_path / "one")
    assert float(printed.split("%")[0]) > 50
    mpiexec = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    command = [mpiexec, "-n", "2", sys.executable, *script, "--out", tmp_path / "two"]
    assert "on 2 processes" in subprocess.check_output(command, text=True, timeout=600)
    one, two = (safetensors.numpy.load_file(tmp_path / name) for name in ("one", "two"))
    for key in one:
        assert_close(two[key], one[key], key, 1e-11)


def test_the_training_benchmark_verifies_and_times_both_sides(device, torch, capsys, monkeypatch):
    import training

    cases = {"unet": training.Case("unet", 2, (4, 8), 8), "dcgan": training.Case("dcgan", 4, (4,))}
    monkeypatch.setattr(training, "CASES", cases)
    training.main(["--device", device, "--budget", "0.01", *["--no-memory"] * (device == "cpu")])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert {row[0] for row in rows} == set(cases)
    assert all(float(number) > 0 for row in rows for number in row[2:4])
