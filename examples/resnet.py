"""Classifies a photograph with ResNet-18 (He et al., 2016) and weights published for PyTorch.

    python examples/resnet.py [PHOTOGRAPH]

The attributes below have the names that they have in timm and torchvision, so the weights load as
they are. They come from the Hugging Face hub (47 MB), unless --weights gives a file.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

import pyconv
from pyconv import nn

WEIGHTS = "timm/resnet18.a1_in1k", "model.safetensors"
CLASS_NAMES = "microsoft/resnet-50", "config.json"  # which lists ImageNet's classes
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Layer):
    """Two convolutions, added to their input."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))
        self.relu = nn.ReLU()  # runs twice

    def forward(self, x: Any) -> Any:
        inner = self.relu(self.bn1(self.conv1(x)))
        return self.relu(self.bn2(self.conv2(inner)) + self.downsample(x))

    def backward(self, dy: Any) -> Any:
        d_sum = self.relu.backward(dy)
        d_inner = self.conv2.backward(self.bn2.backward(d_sum))
        dx = self.conv1.backward(self.bn1.backward(self.relu.backward(d_inner)))
        return dx + self.downsample.backward(d_sum)


def resnet18() -> nn.Sequential:
    """From normalised images ``(N, 3, H, W)`` to logits ``(N, 1000)``."""
    return nn.Sequential(
        {
            "conv1": nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False),
            "bn1": nn.BatchNorm2d(64),
            "relu": nn.ReLU(),
            "maxpool": nn.MaxPool2d(3, stride=2, padding=1),
            "layer1": nn.Sequential(Block(64, 64), Block(64, 64)),
            "layer2": nn.Sequential(Block(64, 128, stride=2), Block(128, 128)),
            "layer3": nn.Sequential(Block(128, 256, stride=2), Block(256, 256)),
            "layer4": nn.Sequential(Block(256, 512, stride=2), Block(512, 512)),
            "pool": nn.GlobalAvgPool(),
            "flatten": nn.Flatten(),
            "fc": nn.Linear(512, 1000),
        }
    )


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def normalised(photograph: Image.Image) -> NDArray[np.float32]:
    """Its central square, as ``(1, 3, 224, 224)``."""
    pixels = np.asarray(ImageOps.fit(photograph.convert("RGB"), (224, 224))) / 255
    return np.ascontiguousarray(((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)[None], np.float32)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("photograph", nargs="?", type=Path, help="default: scikit-image's cat")
    parser.add_argument("--weights", type=Path, help="a safetensors file; classes go by number")
    parser.add_argument("--device", default="cuda" if pyconv.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)

    model = resnet18().to(options.device).eval()
    nn.load(model, options.weights or download(*WEIGHTS))
    names = {} if options.weights else json.loads(download(*CLASS_NAMES).read_bytes())["id2label"]
    if options.photograph:
        photograph: Image.Image = Image.open(options.photograph)
    else:
        from skimage import data

        photograph = Image.fromarray(data.chelsea())  # type: ignore[no-untyped-call]

    x = pyconv.to_device(normalised(photograph), options.device)
    logits = pyconv.to_device(model(x), "cpu")[0]
    odds = np.exp(logits - logits.max())
    for index in np.argsort(-logits)[:5]:
        print(f"{odds[index] / odds.sum():6.1%}  {names.get(str(index), f'class {index}')}")


if __name__ == "__main__":
    main()
