"""Small PyTorch models, and checks of the torch.compile back end against eager PyTorch."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from pyconv._compile import compile_graph

IMAGE, SOUND, VOLUME = (2, 4, 6, 6), (2, 4, 9), (2, 4, 3, 4, 5)


class Net(nn.Module):
    """`function(x, *layers)`, with no parameter or statistic left at 0 or 1."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        for name, tensor in self.state_dict().items():
            if tensor.dim() == 1:
                tensor.uniform_(0.5, 1.5).sub_(name.endswith(("bias", "mean")) * 1)

    def forward(self, x):
        return self.function(x, *self.layers)


def chain(*layers):
    return Net(lambda x, body: body(x), nn.Sequential(*layers))


def conv(a=4, b=4, k=3, **keywords):
    return nn.Conv2d(a, b, k, **{"padding": k // 2} | keywords)


def unit(a=4, b=4, norm=nn.BatchNorm2d, **keywords):
    return nn.Sequential(conv(a, b, **keywords), norm(b), nn.ReLU())


def step(model, x, *, records=True):
    """The results, then every gradient, then the buffers and x as the call left them."""
    x = x.clone().requires_grad_(records)
    given = x.clone()
    with torch.set_grad_enabled(records):
        results = tree_leaves(model(given))
    gradients = ()
    if records:
        loss = sum((y * torch.arange(y.numel()).view(y.shape).to(y).cos()).sum() for y in results)
        operands = [x, *(p for p in model.parameters() if p.requires_grad)]
        gradients = torch.autograd.grad(loss, operands, materialize_grads=True)
    return results, gradients, [b.clone() for b in model.buffers()], given


def check(model, x, *, records=True, **keywords):
    model, x = model.to(x.device, torch.float64), x.double()
    compiled = torch.compile(copy.deepcopy(model), backend=compile_graph, **keywords)
    actual, expected = step(compiled, x, records=records), step(model, x, records=records)
    # On a GPU, PyTorch's own float64 hardswish and weight norm are only as good as float32.
    tolerance = 1e-6 if x.is_cuda else 1e-9
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert_close(actual[0], expected[0], check_stride=True)


def has(calls, expected):
    return {name: calls[name] for name in expected} == expected
