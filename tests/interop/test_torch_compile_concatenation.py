"""The torch.compile back end writes a concatenation's parts straight into it."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.utils import ReinplaceCounters
from torch.nn import functional as fn
from torch.testing import assert_close

from pyconv._compile import compile_graph, moments
from support.compiled import IMAGE, SOUND, Net, chain, check, conv, has, step, unit

pytestmark = pytest.mark.usefixtures("_fresh_compiler")


def u_net(x, first, down, up, merge):
    skip = first(x)
    return merge(torch.cat([up(down(skip)), skip], 1))


def inception(x, a, b, c, last):
    return last(torch.cat([a(x), fn.max_pool2d(x, 3, 1, 1), b(x), c(x).sin()], 1))


def dense_block(x, first, *layers):
    features = [first(x)]
    for layer in layers[:-1]:
        features.append(layer(torch.cat(features, 1)))
    return layers[-1](torch.cat(features, 1))


def growing(x, first, *layers):
    x = first(x)
    for layer in layers:
        x = torch.cat([x, fn.leaky_relu(layer(x))], 1)
    return x


def awkward_parts(x, a, b, c):
    y, z = a(x), b(x)
    twice, other = torch.cat([y, y, z], 1), torch.cat([c(x), z], 1)
    return twice.view(2, -1), other, z, fn.max_pool2d(y, 2)


def dense_layer(channels):
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), conv(channels, 2))


def u_net_3d():
    def unit(a, b, stride=1):
        norm = nn.InstanceNorm3d(b, affine=True)
        return nn.Sequential(nn.Conv3d(a, b, 3, stride, 1), norm, nn.LeakyReLU())

    return Net(u_net, unit(4, 4), unit(4, 6, 2), nn.ConvTranspose3d(6, 2, 2, 2), unit(6, 4))


JOINED = {
    "u-net": (u_net_3d, (2, 4, 4, 6, 4), {"room": 1, "norm_into": 1, "block_into": 1, "cat": 0}),
    "inception": (
        lambda: Net(inception, unit(k=1), unit(4, 2), conv(), conv(14)),
        IMAGE,
        {"room": 1, "norm_into": 2, "copy_into": 2, "cat": 0},
    ),
    "dense": (
        lambda: Net(dense_block, conv(), *map(dense_layer, (4, 6, 8, 10))),
        IMAGE,
        {"room": 1, "block_into": 4, "copy_into": 0, "cat": 0, "clone": 3},  # x, y and dy
    ),
    "growing": (
        lambda: Net(growing, *(nn.Conv1d(a, 4, 3, padding=1) for a in (4, 4, 8))),
        SOUND,
        {"block_backward": 3},
    ),
    "awkward": (lambda: Net(awkward_parts, conv(), unit(), conv()), IMAGE, {"block_into": 1}),
}


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("case", JOINED)
def test_parts_are_written_into_their_concatenation(case, calls, device):
    build, shape, expected = JOINED[case]
    check(build(), torch.randn(shape, device=device), fullgraph=True)
    assert has(calls, expected), calls


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_concatenation_takes_other_sizes_without_compiling_again(calls, device):
    model = Net(u_net, conv(), unit(), conv(), unit(8)).to(device, torch.float64)
    compiled = torch.compile(copy.deepcopy(model), backend=compile_graph, dynamic=True)
    for i, shape in enumerate([(3, 4, 10, 14), (2, 4, 9, 7)]):
        x = torch.randn(shape, device=device, dtype=torch.float64)
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_close(step(compiled, x), step(model, x))
    assert has(calls, {"block_into": 2, "block_with_moments": 2, "cat": 0}), calls


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("case", ["inception", "dense"])
def test_inductor_makes_every_write_in_place(case, device):
    build, shape, _ = JOINED[case]
    ReinplaceCounters.clear()
    check(build(), torch.randn(shape, device=device), fullgraph=True)
    assert ReinplaceCounters.get_total_missed_bytes() == 0


def test_a_wide_u_net_is_as_accurate_as_eager(device, monkeypatch):
    if device == "cpu":
        pytest.skip("needs a GPU")
    monkeypatch.setattr(moments, "_LEAST_BYTES", 0)
    layers = unit(64, 64), unit(64, 64, stride=2), nn.ConvTranspose2d(64, 64, 2, 2), unit(128, 64)
    model = chain(Net(u_net, *layers), nn.MaxPool2d(2), conv(64)).to(device)
    compiled, x = torch.compile(model, backend=compile_graph), torch.randn(4, 64, 60, 60).cuda()

    def errors(model):
        with torch.autocast(device, torch.bfloat16):
            (y,), gradients, _, _ = step(model, x)
        pairs = zip([y, *gradients[:2]], [exact[0][0], *exact[1][:2]], strict=True)
        return torch.stack([(a - b).norm() / b.norm() for a, b in pairs])

    exact = step(copy.deepcopy(model).double(), x.double())
    assert (errors(compiled) <= 1.05 * errors(model)).all()
