"""Losses. Each returns ``(mean loss, gradient)``, both on the prediction's device.

The loss has no axes, and is float32 for 16-bit predictions; ``float(loss)`` waits for it.
`grad_scale`, a number or a `LossScale`, multiplies the gradient alone. An optimizer's `grad_scale`
divides it out again.
"""

import math
from functools import lru_cache
from numbers import Real
from typing import Any

import numpy as np

from pyconv._bindings.arrays import empty, to_device
from pyconv._bindings.calls import functor
from pyconv._bindings.deferred import fail_if
from pyconv.functional import Array, max_pool
from pyconv.nn._arrays import as_array, device_of, float_type, wide_type
from pyconv.nn._loss_scale import LossScale
from pyconv.nn._scalars import Place, place_of, placed

_IGNORED_LABEL = -100


def mse_loss(
    prediction: Array, target: Array, *, grad_scale: float | LossScale = 1
) -> tuple[Array, Array]:
    """The mean squared difference. `target` has the prediction's shape, or is one number."""
    return _compare("mse_loss", prediction, target, grad_scale)


def l1_loss(
    prediction: Array, target: Array, *, grad_scale: float | LossScale = 1
) -> tuple[Array, Array]:
    """The mean absolute difference. `target` has the prediction's shape, or is one number."""
    return _compare("l1_loss", prediction, target, grad_scale)


def bce_with_logits(
    prediction: Array, target: Array, *, grad_scale: float | LossScale = 1
) -> tuple[Array, Array]:
    """The mean binary cross-entropy of ``sigmoid(prediction)``, with no overflow at any logit.

    `target` holds probabilities in the prediction's shape, or is one number.
    """
    return _compare("bce_with_logits", prediction, target, grad_scale)


def cross_entropy(
    prediction: Array, target: Array, weight: Array | None = None, *, label_smoothing: float = 0,
    grad_scale: float | LossScale = 1,
) -> tuple[Array, Array]:  # fmt: skip
    """The mean cross-entropy of the softmax of logits ``(N, classes, *spatial)``.

    `target` is int64 labels ``(N, *spatial)``, one label for all, or probabilities shaped like the
    logits. The label -100 is left out of the mean, whatever its logits hold. Any other that is not
    a class is a ValueError: for labels on a GPU, at the latest when a result is next read.

    `weight` is ``(classes,)``, and scales each class's terms; the mean over labels is weighted.
    `label_smoothing` is the share of each target that is spread evenly over the classes.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"cross_entropy: label_smoothing is {label_smoothing}; give 0 to 1")
    logits = _checked_prediction("cross_entropy", prediction)
    shape = tuple(logits.shape)
    if len(shape) < 2 or shape[1] == 0:
        raise ValueError(
            f"cross_entropy: prediction has shape {shape}; it must be (N, classes, ...)"
        )
    classes, row_shape = shape[1], (shape[0], 1, *shape[2:])
    rows = math.prod(row_shape)
    if np.shape(target) == shape:
        probabilities, count = _checked_target("cross_entropy", logits, target), None
    else:
        probabilities, count = _one_hot(logits, target)
    if rows == 0:
        return _of_nothing(logits)
    given = logits
    if weight is not None or label_smoothing:
        if float_type(logits.dtype) == np.float16:  # whose range a weighted probability may leave
            logits = _widened(logits)
            if hasattr(probabilities, "dtype"):
                probabilities = _widened(probabilities)
        probabilities, count = _weighed(logits, probabilities, count, weight, label_smoothing)

    planes = logits.reshape((shape[0], 1, classes, rows // shape[0]))
    operands = logits, max_pool(planes, (classes, 1)).reshape(row_shape), probabilities
    sums = functor("softmax_sums", operands, (empty(logits, row_shape, wide_type(logits)), None))
    count, fixed_count = (sums[0], rows) if count is None else (count, 0)
    name, inputs, scale = _scaled("cross_entropy", (*operands, *sums, count), grad_scale)
    gradient, loss = functor(name, inputs, (None, None), (scale, fixed_count))
    if logits is not given:
        gradient = functor("round_master", (given, gradient))[0]
    return loss, gradient


def _widened(array: Array) -> Array:
    return functor("widen", (array,))[0]


def _scaled(
    name: str, inputs: tuple[Array, ...], grad_scale: float | LossScale
) -> tuple[str, tuple[Array, ...], float]:
    """A loss's functor, inputs and constant scale. A dynamic scale is one more input."""
    if not isinstance(grad_scale, LossScale):
        return name, inputs, grad_scale
    grad_scale.update()
    return f"{name}_scaled", (*inputs, grad_scale._scalars.at(place_of(inputs[0]))["value"]), 1


def _compare(
    name: str, prediction: Array, target: Array, grad_scale: float | LossScale
) -> tuple[Array, Array]:
    prediction = _checked_prediction(name, prediction)
    if _is_host_scalar(target):  # a constant of the functor, so that nothing is uploaded
        target, scalar = prediction, (1, float(target))
    else:
        target, scalar = _checked_target(name, prediction, target), (0, 0.0)
    if not (count := math.prod(prediction.shape)):
        return _of_nothing(prediction)
    name, inputs, scale = _scaled(name, (prediction, target), grad_scale)
    gradient, loss = functor(name, inputs, (None, None), (1 / count, scale / count, *scalar))
    return loss, gradient


def _is_host_scalar(target: Any) -> bool:
    return isinstance(target, Real) or (
        isinstance(target, np.generic | np.ndarray) and target.ndim == 0
    )


def _checked_prediction(name: str, prediction: Any) -> Array:
    array = as_array(prediction)
    float_type(array.dtype, f"{name}: the type of prediction")
    return array


def _checked_target(name: str, prediction: Array, target: Any) -> Array:
    if (shape := tuple(np.shape(target))) not in ((), prediction.shape):
        raise ValueError(
            f"{name}: target has shape {shape}; it must be {tuple(prediction.shape)}, "
            "like the prediction, or a scalar"
        )
    if hasattr(target, "dtype"):
        given, wanted = (
            (float_type(array.dtype, f"{name}: the type of target"), device_of(array))
            for array in (target, prediction)
        )
        if given != wanted:
            raise TypeError(
                f"{name}: target is {given[0]} on {given[1]}; like the prediction, it must be "
                f"{wanted[0]} on {wanted[1]}"
            )
    return target


def _of_nothing(prediction: Array) -> tuple[Array, Array]:
    """The mean over an empty batch is NaN."""
    loss = to_device(np.full((), np.nan, wide_type(prediction)), device_of(prediction))
    return loss, empty(prediction, prediction.shape)


def _one_hot(logits: Array, target: Any) -> tuple[Array, Array]:
    """Labels as probabilities shaped like the logits, and how many of them count."""
    classes, device = logits.shape[1], device_of(logits)
    labels = as_array(target)
    if "int" not in getattr(labels.dtype, "name", str(labels.dtype)):
        raise TypeError(
            f"cross_entropy: target is {labels.dtype} of shape {tuple(labels.shape)}; give int64 "
            f"labels, or probabilities of shape {tuple(logits.shape)}"
        )
    if labels.shape not in ((), wanted := (logits.shape[0], *logits.shape[2:])):
        raise ValueError(
            f"cross_entropy: target has shape {tuple(labels.shape)}; "
            f"it must be {wanted}, or a scalar"
        )
    if on_host := isinstance(labels, np.generic) or device_of(labels) == "cpu":
        labels = to_device(labels, "cpu")
        wrong = labels[((labels < 0) | (labels >= classes)) & (labels != _IGNORED_LABEL)]
        if wrong.size:
            raise ValueError(
                f"cross_entropy: target has the label {wrong[0]}; "
                f"it must be from 0 to {classes - 1}"
            )
        labels = labels.astype(np.int64, copy=False)

    indices = _class_indices(classes, logits.ndim, device)
    scalar = (0, 0)
    if _is_host_scalar(labels):
        labels, scalar = indices, (1, int(labels))
    elif isinstance(target, list | tuple):
        labels = to_device(labels, device)[:, None]
    elif device_of(labels) != device or labels.dtype.itemsize != 8:
        raise TypeError(
            f"cross_entropy: target is {labels.dtype} on {device_of(labels)}; "
            f"it must be int64 on {device}"
        )
    elif labels.ndim:
        labels = labels[:, None]
    constants = classes, _IGNORED_LABEL, *scalar
    operands = logits, indices, labels
    probabilities, count, wrong = functor("one_hot", operands, (None, None, None), constants)
    if not on_host:
        fail_if(wrong, f"cross_entropy: target has a label that is not from 0 to {classes - 1}")
    return probabilities, count


def _weighed(
    logits: Array, probabilities: Array, count: Array | None, weight: Array | None, smoothing: float
) -> tuple[Array, Array | None]:
    """The probabilities, smoothed and weighted; and for labels, what the mean divides by."""
    (batch, classes, *spatial), place = logits.shape, place_of(logits)
    if weight is not None and tuple(np.shape(weight)) != (classes,):
        raise ValueError(
            f"cross_entropy: weight has shape {tuple(np.shape(weight))}; it must be ({classes},)"
        )
    weight = _one(place) if weight is None else placed(as_array(weight), place)
    mass = _one(place)
    if count is not None:  # an ignored label has none
        mass = functor(
            "wide_sum", (probabilities,), (empty(logits, (batch, 1, *spatial), place[1]),)
        )[0]
    if not hasattr(probabilities, "dtype"):
        probabilities = placed(np.asarray(probabilities), (place[0], float_type(logits.dtype)))
    operands = probabilities, mass, weight.reshape((-1, *[1] * len(spatial)))
    weighed, total = functor("weigh_target", operands, (None, None), (smoothing, 1 / classes))
    return weighed, None if count is None else total


@lru_cache(maxsize=16)
def _one(place: Place) -> Array:
    return placed(np.ones(1), place)


@lru_cache(maxsize=16)
def _class_indices(classes: int, rank: int, device: str) -> Array:
    return to_device(np.arange(classes, dtype=np.int64).reshape(-1, *[1] * (rank - 2)), device)
