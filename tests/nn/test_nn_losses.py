"""The losses against PyTorch's, and at the edges of their range."""

import numpy as np
import pytest

from pyconv import nn
from support import FLOAT32, FLOAT64, TOLERANCE, assert_close, assert_equal, gaussian, host, put

PYTORCH_NAMES = {"bce_with_logits": "binary_cross_entropy_with_logits"}


def check(name, prediction, target, device, full_target=None):
    import torch

    leaf = torch.tensor(prediction.astype(FLOAT64), requires_grad=True)
    full = target if full_target is None else full_target
    full = torch.tensor(full if full.dtype == np.int64 else full.astype(FLOAT64))
    want = getattr(torch.nn.functional, PYTORCH_NAMES.get(name, name))(leaf, full)
    (64 * want).backward()

    target = put(target, device) if isinstance(target, np.ndarray) else target
    loss, gradient = getattr(nn, name)(put(prediction, device), target, grad_scale=64)
    assert loss.dtype == (FLOAT64 if prediction.dtype == FLOAT64 else FLOAT32)
    assert gradient.dtype == prediction.dtype
    assert_close(loss, want.item(), "loss")
    assert_close(gradient, leaf.grad.numpy(), "gradient")


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "bce_with_logits"])
def test_elementwise_loss_matches_pytorch(name, device, dtype, rng):
    prediction = gaussian(rng, (5, 3, 37), dtype)
    check(name, prediction, rng.random(prediction.shape).astype(dtype), device)
    for scalar in 1, np.float32(0.25):
        check(name, prediction, scalar, device, np.full(prediction.shape, float(scalar)))


@pytest.mark.parametrize("shape", [(9, 10), (1, 1000), (3, 4, 5, 6), (2, 3, 2, 3, 4)])
def test_cross_entropy_matches_pytorch(shape, device, dtype, rng):
    logits = (3 * gaussian(rng, shape)).astype(dtype)
    labels = rng.integers(shape[1], size=(shape[0], *shape[2:]))
    check("cross_entropy", logits, labels, device)
    check("cross_entropy", logits, labels.tolist(), device, labels)
    check("cross_entropy", logits, 2, device, np.full_like(labels, 2))
    check("cross_entropy", logits, rng.random(shape).astype(dtype), device)
    labels.flat[1::3] = -100
    check("cross_entropy", logits, labels, device)


def test_extreme_logits_give_finite_losses(device):
    logits = np.array([[1e4, -1e4, -np.inf], [-3e4, -3e4 + 1, -3e4]], np.float32)
    check("cross_entropy", logits, np.array([1, 1]), device)
    check("bce_with_logits", logits[:, :2], np.array([[0, 0], [1, 0.5]], np.float32), device)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_a_confident_right_answer_keeps_its_tiny_loss(device, dtype):
    for logit in 0.5, 5, 17, 40, 80:
        loss, gradient = nn.bce_with_logits(put([logit], device, dtype), 1)
        assert float(loss) == pytest.approx(np.log1p(np.exp(-logit)), TOLERANCE[dtype], abs=0)
        assert_close(gradient, [-1 / (1 + np.exp(logit))])


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_equal_logits_cost_the_logarithm_of_the_classes(device, dtype):
    for classes in 1, 2, 3, 11, 181, 5793:
        loss, _ = nn.cross_entropy(put(np.zeros((1, classes)), device, dtype), 0)
        assert float(loss) == pytest.approx(np.log(classes), TOLERANCE[dtype], abs=0)


def test_nan_reaches_the_loss(device):
    prediction = put([[0.5, np.nan], [1, 2]], device)
    for function in nn.mse_loss, nn.l1_loss, nn.bce_with_logits, nn.cross_entropy:
        loss, gradient = function(prediction, 0)
        assert np.isnan(float(loss))
        assert np.isfinite(host(gradient)[1]).all()


def test_a_label_that_is_no_class_never_passes_silently(device):
    logits = put(np.zeros((2, 3)), device)
    for label in 3, -1:
        with pytest.raises(ValueError, match=f"label {label}; it must be from 0 to 2"):
            nn.cross_entropy(logits, [0, label])
        with pytest.raises(ValueError, match=r"label .* from 0 to 2"):
            float(nn.cross_entropy(logits, put([0, label], device))[0])
    assert float(nn.cross_entropy(logits, put([0, 2], device))[0]) == pytest.approx(np.log(3))


def test_an_unsigned_label_does_not_wrap_around_to_the_ignored_one():
    with pytest.raises(ValueError, match="from 0 to 2"):
        nn.cross_entropy(np.zeros((1, 3)), np.array([2**64 - 100], np.uint64))


@pytest.mark.parametrize("rubbish", [np.nan, np.inf, -np.inf])
def test_an_ignored_label_contributes_an_exact_zero(rubbish, device, dtype, rng):
    logits, labels = gaussian(rng, (2, 3, 9), dtype), rng.integers(3, size=(2, 9))
    labels[:, ::2] = -100
    want = nn.cross_entropy(put(logits, device), put(labels, device))
    logits[0, :, ::2] = logits[1, 1, ::2] = rubbish
    loss, gradient = nn.cross_entropy(put(logits, device), put(labels, device))
    assert_equal(loss, want[0])
    assert_equal(gradient, want[1])
    assert not host(gradient)[..., ::2].any()


def test_an_infinite_logit_on_the_right_side_costs_nothing(device):
    loss, gradient = nn.bce_with_logits(put([np.inf, -np.inf], device), put([1.0, 0], device))
    assert float(loss) == 0
    assert_equal(gradient, [0, 0])


def test_ignoring_every_label_gives_no_gradient(device):
    loss, gradient = nn.cross_entropy(put(np.ones((2, 3)), device), -100)
    assert np.isnan(float(loss))
    assert_equal(gradient, np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("name", "target", "error", "message"),
    [
        ("mse_loss", np.ones(3), ValueError, r"target has shape \(3,\); it must be \(4, 3\)"),
        ("l1_loss", np.ones((4, 1)), ValueError, r"target has shape \(4, 1\)"),
        ("bce_with_logits", np.ones((4, 3), np.float32), TypeError, "target is float32"),
        ("cross_entropy", np.ones((4, 1), int), ValueError, r"it must be \(4,\)"),
        ("cross_entropy", np.ones(4), TypeError, "give int64 labels"),
    ],
)
def test_a_bad_target_is_named(name, target, error, message):
    with pytest.raises(error, match=f"{name}: .*{message}"):
        getattr(nn, name)(np.ones((4, 3)), target)


def test_labels_may_be_byte_swapped():
    loss, gradient = nn.cross_entropy(np.zeros((1, 2)), np.array([1], ">i4"))
    assert float(loss) == pytest.approx(np.log(2))
    assert gradient.tolist() == [[0.5, -0.5]]


@pytest.mark.parametrize("shape", [(9, 5), (3, 5, 4, 2)])
@pytest.mark.parametrize(("weighted", "smoothing"), [(True, 0), (False, 0.1), (True, 0.3)])
def test_class_weights_and_label_smoothing(shape, weighted, smoothing, device, torch, rng):
    logits, weight = 3 * gaussian(rng, shape), rng.uniform(0, 2, 5) if weighted else None
    labels = rng.integers(5, size=(shape[0], *shape[2:]))
    labels[0] = -100
    for target in labels, rng.random(shape):
        leaf = torch.tensor(logits, requires_grad=True)
        weights = torch.tensor(weight) if weighted else None
        want = torch.nn.functional.cross_entropy(
            leaf, torch.tensor(target), weights, label_smoothing=smoothing
        )
        want.backward()
        arrays = put(logits, device), put(target, device)
        loss, gradient = nn.cross_entropy(*arrays, weight, label_smoothing=smoothing)
        assert_close(loss, want.detach().numpy())
        assert_close(gradient, leaf.grad.numpy())


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_class_weights_beyond_the_range_of_float16(size, device, torch, rng):
    logits, labels = gaussian(rng, (4, 3, 5), np.float16), rng.integers(0, 3, (4, 5))
    weight = size * np.array([1.0, 2, 5])
    leaf = torch.tensor(logits.astype(FLOAT64), requires_grad=True)
    want = torch.nn.functional.cross_entropy(leaf, torch.tensor(labels), torch.tensor(weight))
    want.backward()
    loss, gradient = nn.cross_entropy(put(logits, device), put(labels, device), weight)
    assert gradient.dtype == np.float16
    assert_close(loss, want.detach().numpy())
    assert_close(gradient, leaf.grad.numpy())


def test_bad_class_weights_and_smoothing_are_named():
    with pytest.raises(ValueError, match=r"weight has shape \(2,\); it must be \(3,\)"):
        nn.cross_entropy(np.ones((2, 3)), [0, 1], [1, 2])
    with pytest.raises(ValueError, match="label_smoothing is 2"):
        nn.cross_entropy(np.ones((2, 3)), [0, 1], label_smoothing=2)
