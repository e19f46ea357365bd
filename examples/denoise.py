"""Trains a small attention-gated U-Net to remove noise from photographs, on a GPU if there is one.

    python examples/denoise.py [--resume]

It learns from photographs that come with scikit-image, is scored on another, and writes that one
as noisy | denoised | clean. A run that is stopped and resumed ends with the very same weights.
"""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from skimage import data
from tqdm import tqdm

import pyconv
from pyconv import nn, optim
from unet import UNet

Images = NDArray[np.float32]  # (N, 3, H, W), from 0 to 1

TRAINING_PHOTOGRAPHS = "chelsea", "coffee", "rocket", "immunohistochemistry", "stereo_motorcycle"
HELD_OUT_PHOTOGRAPH = "astronaut"
WIDTHS = 16, 32, 64
BATCH, CROP = 8, 48
PEAK_LR = 4e-3
STEPS_BETWEEN_SAVES = 100


def photograph(name: str) -> Images:
    pixels = getattr(data, name)()
    pixels = pixels[0] if isinstance(pixels, tuple) else pixels  # one of a stereo pair
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None] / 255, np.float32)


def random_crops(photographs: list[Images], rng: np.random.Generator) -> Images:
    """Turned, and with their colours shuffled, to make a few photographs go further."""
    crops = []
    for index in rng.integers(len(photographs), size=BATCH):
        image = photographs[index][0]
        top, left = rng.integers(np.subtract(image.shape[1:], CROP))
        crop = image[rng.permutation(3), top : top + CROP, left : left + CROP]
        crops.append(np.rot90(crop, int(rng.integers(4)), axes=(1, 2)))
    return np.array(crops)


def with_noise(images: Images, sigma: float, rng: np.random.Generator) -> Images:
    return images + np.float32(sigma) * rng.standard_normal(images.shape, np.float32)


def learning_rate(step: int, steps: int) -> float:
    """A short warm-up, then half a cosine."""
    return PEAK_LR * min((step + 1) / 20, (1 + math.cos(math.pi * step / steps)) / 2)


def psnr(image: Images, clean: Images) -> float:
    """In decibels, of the image as it would be shown."""
    return -10 * math.log10(np.mean((image.clip(0, 1) - clean) ** 2))


def train(model: UNet, options: argparse.Namespace) -> None:
    optimizer = optim.Adam(model.parameters())
    checkpoint: dict[str, Any] = {"model": model, "optimizer": optimizer}
    path = options.out / "denoise.safetensors"
    first = 0
    if options.resume and path.exists():
        first = nn.load(checkpoint, path)["step"]
        print(f"Resuming from step {first} of {path}")
    elif options.resume:
        print(f"There is no {path} to resume from, so starting afresh")

    photographs = [photograph(name) for name in TRAINING_PHOTOGRAPHS]
    last = min(options.steps, options.stop_after)
    progress = tqdm(range(first, last), "Training", initial=first, total=options.steps, unit="step")
    for step in progress:
        rng = np.random.default_rng([1, step])  # the step alone decides the batch
        clean = random_crops(photographs, rng)
        noisy = with_noise(clean, options.sigma, rng)
        x, target = (pyconv.to_device(images, options.device) for images in (noisy, clean))

        loss, dy = nn.mse_loss(model(x), target)
        optimizer.lr = learning_rate(step, options.steps)
        optimizer.zero_grad()
        model.backward(dy)
        optimizer.step()

        if step % 10 == 0:
            progress.set_postfix(loss=f"{float(loss):.5f}", refresh=False)
        if (step + 1) % STEPS_BETWEEN_SAVES == 0 or step + 1 == last:
            nn.save(checkpoint, path, {"step": step + 1})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if pyconv.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--sigma", type=float, default=0.1, help="the noise; white is 1")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder to write to")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint")
    parser.add_argument("--stop-after", type=int, default=math.inf, metavar="STEP")
    options = parser.parse_args(arguments)
    options.out.mkdir(parents=True, exist_ok=True)

    rng = np.random.default_rng(0)
    model = UNet(3, WIDTHS, rng).to(options.device)
    weights = sum(parameter.value.size for parameter in model.parameters())
    print(f"A U-Net of {weights:,} weights, on {options.device}")
    start = time.perf_counter()
    train(model, options)
    print(f"Trained for {time.perf_counter() - start:.0f} s")

    clean = photograph(HELD_OUT_PHOTOGRAPH)
    noisy = with_noise(clean, options.sigma, rng)
    denoised = pyconv.to_device(model.eval()(pyconv.to_device(noisy, options.device)), "cpu")
    before, after = psnr(noisy, clean), psnr(denoised, clean)
    print(f"PSNR on a held-out photograph: {before:.2f} dB before, {after:.2f} dB after")

    strip = np.concatenate([noisy, denoised, clean], axis=3)[0].transpose(1, 2, 0)
    picture = options.out / "denoised.png"
    Image.fromarray((strip.clip(0, 1) * 255).round().astype(np.uint8)).save(picture)
    print(f"Wrote {picture}: noisy, denoised, clean")


if __name__ == "__main__":
    main()
