"""Fixtures of the PyTorch tests. Only a test that asks for one imports PyTorch."""

from collections import Counter
from functools import partial

import pytest


@pytest.fixture
def _fresh_compiler(torch):
    torch.compiler.reset()
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


@pytest.fixture
def calls(monkeypatch):
    """Counts the operators in the graphs that Inductor would get, and runs those as they are."""
    from functorch.compile import make_boxed_func
    from torch._inductor import compile_fx

    from pyconv._compile import nodes

    counts = Counter()

    def interpret(module, *_, **__):
        for node in module.graph.nodes:
            name = getattr(node.target, "__name__", "").split(".")[0]
            counts[nodes.operator_of(node) or name] += 1
        module.recompile()
        return make_boxed_func(module)

    interpreting = partial(compile_fx.compile_fx, inner_compile=interpret)
    monkeypatch.setattr(compile_fx, "compile_fx", interpreting)
    return counts


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    """The rewrites that pay only there, or only for large images, are made for any."""
    from pyconv._compile import moments

    monkeypatch.setattr(moments, "_pays", lambda _: True)
    monkeypatch.setattr(moments, "_SHARE", 1 << 30)


@pytest.fixture
def plain_pytorch(torch, monkeypatch):
    """With no TF32, and with its own kernels again after the test."""
    from pyconv.torch import restore

    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    yield
    restore()
