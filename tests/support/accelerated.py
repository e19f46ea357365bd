"""Running a PyTorch program with and without `accelerate`."""

from contextlib import contextmanager

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from pyconv.torch import Report, accelerate, restore


@contextmanager
def accelerated():
    accelerate()
    try:
        with Report() as report:
            yield report
    finally:
        restore()


def places(report):
    return {call.ran_on for call in report.calls}


def assert_unchanged(program, ran_on=("pyconv",), **tolerances):
    torch.manual_seed(0)
    want = program()
    torch.manual_seed(0)
    with accelerated() as report:
        got = program()
    assert_close(got, want, **tolerances)
    assert places(report) == set(ran_on), str(report)
    return report


def step(model, x):
    x = x.detach().requires_grad_()
    y = model(x)
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    return y.detach(), torch.autograd.grad(y.sin().abs().sum(), [x, *parameters])


def outcome(function, *arguments):
    try:
        return tree_leaves(function(*arguments))
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error), str(error).splitlines()[0]
