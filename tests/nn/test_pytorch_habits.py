"""What a PyTorch user would write either works or raises."""

import numpy as np
import pytest

import pyconv
from pyconv import nn, optim
from pyconv._bindings.checksum import checksum
from support import FLOAT32, FLOAT64, assert_close, assert_equal, gaussian, host, put


def test_train_false_is_eval(device):
    layer, x = nn.BatchNorm1d(1, device=device), put([[1], [3]], device, FLOAT32)
    for switch in lambda: layer.train(False), lambda: layer.train(mode=False):
        layer.train()
        assert_close(switch()(x), host(x) / (1 + 1e-5) ** 0.5)
        assert not layer.training
    assert_equal(layer.running_mean, [0])
    layer.train(record=False)(x)
    assert_close(layer.running_mean, [0.2])
    with pytest.raises(TypeError, match="mode is 'eval'"):
        layer.train("eval")


def test_settings_may_be_changed_after_construction(device):
    layer, x = nn.BatchNorm1d(1, device=device), put([[1], [3]], device, FLOAT32)
    layer.track_running_stats = False
    y = layer(x)
    np.testing.assert_equal(layer.state_dict(), nn.BatchNorm1d(1).state_dict())
    layer.running_mean = layer.running_var = None
    assert_equal(layer.eval()(x), y)
    assert "running_mean" not in layer.to(dtype=FLOAT64).state_dict()

    pool = nn.AvgPool1d(2, padding=1)
    pool.count_include_pad = False
    assert_equal(pool(put([[[4.0, 6]]], device)), [[[4, 6]]])


def linear(device):
    model = nn.Linear(2, 1).to(device, FLOAT64)
    model.load_state_dict({"weight": [[1, 2]], "bias": [3]})
    return model


def step(model, optimizer, device):
    """Every gradient is 1."""
    optimizer.zero_grad()
    model(put([[1.0, 1]], device))
    model.backward(put([[1.0]], device))
    optimizer.step()
    return [host(parameter.value).ravel().tolist() for parameter in model.parameters()]


def test_requires_grad_freezes(device):
    model = linear(device)
    optimizer = optim.SGD(model.parameters(), lr=1)
    model.weight.requires_grad = False
    assert step(model, optimizer, device) == [[1, 2], [2]]
    model.requires_grad_(False).weight.requires_grad_()
    assert step(model, optimizer, device) == [[0, 1], [2]]
    assert [parameter.requires_grad for parameter in model.parameters()] == [True, False]


def test_data_can_be_set_and_swapped_back(device):
    model = linear(device)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=1)
    assert step(model, optimizer, device) == [[0, 1], [2]]
    own, model.weight.data = model.weight.data, np.array([[10, 20]], FLOAT32)
    assert step(model, optimizer, device) == [[8, 18], [0]]
    model.weight.data = own
    assert step(model, optimizer, device) == [[-3, -2], [-3]]
    with pytest.raises(ValueError, match=r"'data' has shape \(2,\); it must be \(1, 2\)"):
        model.weight.data = np.ones(2)


def test_a_tensor_may_be_assigned(device, torch):
    for name in "value", "data":
        model = linear(device)
        setattr(model.weight, name, torch.tensor([[5.0, 6]], dtype=torch.float64, device=device))
        assert step(model, optim.SGD(model.parameters(), lr=1), device) == [[4, 5], [2]]


def test_a_gradient_set_to_none_is_cleared(device):
    model = linear(device)
    step(model, optim.SGD(model.parameters()), device)
    model.weight.grad = None
    model(put([[5.0, 6]], device))
    model.backward(put([[1.0]], device))
    assert_equal(model.weight.grad, [[5, 6]])
    with pytest.raises(ValueError, match="'grad' has shape"):
        model.weight.grad = np.ones(1)


@pytest.mark.parametrize("by_update", [False, True])
def test_a_gradient_set_to_none_is_not_stepped(device, by_update):
    model = linear(device)
    optimizer = optim.SGD(model.parameters(), lr=1, momentum=0.5, weight_decay=0.5)
    weight, bias = step(model, optimizer, device)
    model.weight.grad = None
    nn.clip_grad_norm_(model.parameters(), 10)
    if by_update:
        for parameter in model.parameters():
            optimizer.update(parameter)
    else:
        optimizer.step()
    assert_equal(model.weight.value, [weight])
    assert float(model.bias.value[0]) != bias[0]
    assert step(model, optimizer, device)[0] != weight


def test_setting_lr_keeps_the_groups_in_proportion():
    def fresh(*rates):
        return optim.SGD([{"params": [nn.Parameter([1.0])], "lr": lr} for lr in rates])

    def rates(optimizer):
        return [group["lr"] for group in optimizer.param_groups]

    optimizer, resumed = fresh(1, 0.25, 0), fresh(9, 9, 9)
    optimizer.lr /= 2
    assert rates(optimizer) == [0.5, 0.125, 0]
    optimizer.lr = 0  # as a warm-up begins
    assert rates(optimizer) == [0, 0, 0]
    resumed.load_state_dict(optimizer.state_dict())
    optimizer.lr = resumed.lr = 4
    assert rates(optimizer) == rates(resumed) == [4, 1, 0]
    with pytest.raises(ValueError, match="no multiples of the first"):
        fresh(0, 1).lr = 1


def test_optimizer_mistakes_raise():
    parameters = nn.Linear(1, 1).parameters()
    with pytest.raises(AttributeError, match="momentum belongs to each group"):
        optim.SGD(parameters).momentum = 0.9
    with pytest.raises(TypeError, match="params is a set"):
        optim.SGD(set(parameters))
    with pytest.raises(TypeError, match="a group has a LossScale"):
        optim.SGD([{"params": parameters, "grad_scale": optim.LossScale()}])


def test_a_sequential_loses_no_layer():
    tail = nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid())[1:].append(nn.Flatten())
    assert [type(layer) for layer in tail] == [nn.Tanh, nn.Sigmoid, nn.Flatten]
    with pytest.raises(ValueError, match="'training' is taken"):
        nn.Sequential({"training": nn.ReLU()})


# ---- Changes between forward and backward ----


class Square(nn.Layer):
    def forward(self, x):
        self.save_for_backward(x)
        return pyconv.multiply(x, x)

    def backward(self, dy):
        return pyconv.multiply(pyconv.multiply(dy, *self.saved_values()), 2)


def chain(*layers):
    return nn.Sequential(nn.Conv1d(2, 2, 1), *layers)


# Each model, and whether its backward needs its input and its output.
MODELS = {
    "ReLU": (nn.ReLU, False, True),
    "negative slope": (lambda: nn.LeakyReLU(-1), True, False),
    "Tanh": (nn.Tanh, False, True),
    "Linear": (lambda: nn.Linear(4, 4), True, False),
    "BatchNorm": (lambda: nn.BatchNorm1d(2), True, False),
    "MaxPool": (lambda: nn.MaxPool1d(2), True, False),
    "AvgPool": (lambda: nn.AvgPool1d(2), False, False),
    "a user's": (Square, True, False),
    "fused": (lambda: chain(nn.BatchNorm1d(2), nn.ReLU()), True, False),
    "viewed output": (lambda: chain(nn.ReLU(), nn.Flatten()), True, True),
    "nested": (lambda: chain(nn.Sigmoid(), nn.Sequential(nn.Identity())), True, True),
    "viewed input": (lambda: nn.Sequential(nn.Flatten(), nn.Linear(8, 2)), True, False),
}


@pytest.fixture(params=["own", "torch", "inference", "cupy"])
def convert(request, device):
    """Makes arrays of one kind. `convert.is_copied` if backward works from copies of them."""
    if request.param == "own":
        make = lambda array: put(array, device)  # noqa: E731
    elif request.param == "cupy":
        if device == "cpu":
            pytest.skip("CuPy has no arrays on the host")
        make = lambda array: pytest.importorskip("cupy").array(array)  # noqa: E731
    else:
        torch = request.getfixturevalue("torch")
        make = lambda array: torch.tensor(array, device=device)  # noqa: E731
    make.is_copied = request.param in ("inference", "cupy")
    if request.param == "inference":
        with torch.inference_mode():
            yield make
    else:
        yield make


def add_one_in_place(array):
    if isinstance(array, pyconv.DeviceArray):  # whose += makes a new array
        pyconv.add(array, 1, out=array)
    else:
        array += 1


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "output"])
def test_a_change_in_place_raises_or_does_no_harm(changed, convert, device, rng):
    for name, (build, *needs) in MODELS.items():
        model, x = build().to(device), gaussian(rng, (3, 2, 4), FLOAT32)
        dy = convert(gaussian(rng, tuple(model(convert(x)).shape), FLOAT32))
        want = [host(model.backward(dy)), *(host(p.grad).copy() for p in model.parameters())]
        model.zero_grad()
        x = convert(x)
        add_one_in_place((x, model(x))[changed])
        if needs[changed] and not convert.is_copied:
            with pytest.raises(RuntimeError, match="changed in place"):
                model.backward(dy)
        else:
            got = [model.backward(dy), *(parameter.grad for parameter in model.parameters())]
            for ours, theirs in zip(got, want, strict=True):
                assert_equal(ours, theirs, name)


def test_a_residual_added_in_place_inside_a_model_raises(rng):
    class Block(nn.Layer):
        def __init__(self):
            self.body = chain(nn.ReLU())

        def forward(self, x):
            y = self.body(x)
            y += x
            return y

        def backward(self, dy):
            return dy + self.body.backward(dy)

    model = Block()
    y = model(gaussian(rng, (3, 2, 4), FLOAT32))
    with pytest.raises(RuntimeError, match=r"ReLU\.backward: .* not y \+= x"):
        model.backward(y)


@pytest.mark.parametrize("kept", [lambda y: y, lambda y: y[:1]], ids=["itself", "a view"])
@pytest.mark.parametrize("length", [4, 2**19])
def test_a_result_that_a_users_layer_kept_is_watched(kept, length):
    class Keeping(Square):
        def forward(self, x):
            y = pyconv.add(x, x)
            self.features = kept(y)
            return y

    model = nn.Sequential(Keeping(), nn.Conv1d(2, 1, 1))
    y = model(np.ones((2, 2, length), FLOAT32))
    model[0].features += 1
    with pytest.raises(RuntimeError, match=r"Conv1d\.backward: .* changed in place"):
        model.backward(y)


@pytest.mark.parametrize("size", [2, 33, 4096, 100_003])
def test_the_checksum_notices_any_kind_of_change(size, dtype, rng):
    x = (1 + rng.permutation(size) % 100).astype(dtype)
    changed = [-x, x[::-1].copy(), np.roll(x, 1 if size < 100 else 64), 2 * x]
    for index in {0, size // 2, size - 1}:
        changed.append(x.copy())
        changed[-1].view(f"u{x.itemsize}")[index] ^= 1
    assert checksum(x) == checksum(np.repeat(x, 2)[::2])
    assert checksum(x) not in [checksum(array) for array in changed]


@pytest.mark.parametrize("kind", [lambda: nn.Conv1d(2, 2, 1), lambda: nn.BatchNorm1d(2)])
def test_weights_changed_before_backward_raise(kind, device, rng):
    model = nn.Sequential(nn.Tanh(), kind()).to(device)
    optimizer, weight = optim.SGD(model.parameters()), model[1].weight
    for change in (
        optimizer.step,
        lambda: optimizer.update(weight),
        lambda: model.load_state_dict(model.state_dict()),
        lambda: setattr(weight, "data", weight.data * 2),
    ):
        y = model(put(gaussian(rng, (3, 2, 4), FLOAT32), device))
        change()
        with pytest.raises(RuntimeError, match=r"Parameter\(.*\) has changed since forward"):
            model.backward(y)


@pytest.mark.parametrize(
    ("build", "inputs"),
    [
        (nn.Identity, 1),
        (nn.Flatten, 1),
        (nn.Sequential, 1),
        (nn.Add, 3),
        (nn.Concat, 2),
        (lambda: nn.Sequential(nn.Identity(), nn.Flatten()), 1),
        (lambda: nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(), nn.Flatten()), 1),
        (lambda: nn.Sequential(nn.Add(), nn.ReLU(), nn.Conv1d(2, 2, 1)), 2),
        (lambda: nn.Sequential(nn.Concat(), nn.Flatten()), 2),
    ],
)
def test_gradients_share_no_memory_with_dy_or_each_other(build, inputs, device, rng):
    model = build().to(device)
    y = model(*(put(gaussian(rng, (3, 2, 4), FLOAT32), device) for _ in range(inputs)))
    dy = put(values := gaussian(rng, y.shape, FLOAT32), device)
    gradients = model.backward(dy) if inputs > 1 else [model.backward(dy)]
    before = [host(gradient).copy() for gradient in gradients]
    for gradient in gradients:
        add_one_in_place(gradient)
    assert_equal(dy, values)
    for gradient, old in zip(gradients, before, strict=True):
        assert_equal(gradient, old + 1)
