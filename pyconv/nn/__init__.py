"""Layers with hand-written backward passes, losses, and checkpoints, for the CPU and the GPU."""

from pyconv.nn._activations import LeakyReLU, ReLU, Sigmoid, Tanh
from pyconv.nn._batch_norm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from pyconv.nn._checkpoint import load, save
from pyconv.nn._conv import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
    Linear,
)
from pyconv.nn._layer import Layer
from pyconv.nn._losses import bce_with_logits, cross_entropy, l1_loss, mse_loss
from pyconv.nn._parameter import Parameter
from pyconv.nn._pool import (
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    GlobalAvgPool,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Pool,
)
from pyconv.nn._sequential import Sequential
from pyconv.nn._wiring import Add, Concat, Flatten, Identity, Multiply

__all__ = [
    "Add",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Flatten",
    "GlobalAvgPool",
    "Identity",
    "Layer",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Multiply",
    "Parameter",
    "Pool",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "bce_with_logits",
    "cross_entropy",
    "l1_loss",
    "load",
    "mse_loss",
    "save",
]
