"""A data-parallel step over every device of one kind. JAX must be told of two CPUs as it starts."""

import sys
from functools import partial

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pyconv.jax as ours
from support import assert_close, lax

WINDOW = {"stride": (1, 1), "padding": ((1, 1), (0, 1))}


def network(module, x, w, bias):
    y = module.conv(x, w, bias, activation="tanh", **WINDOW)
    y = module.group_norm(y, 2, bias)
    y = module.multiply(module.max_pool(y, (2, 2), **WINDOW), bias, axis=1)
    return module.avg_pool(y, (2, 2), **WINDOW)


def step(function):
    return jax.jit(jax.value_and_grad(lambda *a: (function(*a) ** 2).sum(), (0, 1, 2)))


jax.config.update("jax_enable_x64", True)
devices, rng = jax.devices(sys.argv[1]), np.random.default_rng(0)
operands = [rng.standard_normal(s) for s in [(2 * len(devices), 3, 5, 5), (4, 3, 3, 2), (4,)]]
with jax.default_device(jax.devices("cpu")[0]):
    want = step(partial(network, lax))(*operands)

specs = P("batch"), P(), P()
plain = partial(network, ours)
explicit, automatic = (
    Mesh(devices, "batch", axis_types=(kind,)) for kind in (AxisType.Explicit, AxisType.Auto)
)
by_hand = jax.shard_map(plain, mesh=explicit, in_specs=specs, out_specs=P("batch"))


def by_sample(x, w, bias):
    """Each sample has its own copy of w."""
    return jax.vmap(lambda x: plain(x[None], w + 0 * x.sum(), bias)[0])(x)


for name, function, mesh, layout, may_gather in [
    ("shard_map", by_hand, explicit, specs, False),
    ("explicit", plain, explicit, specs, False),
    ("vmap", by_sample, explicit, specs, False),
    ("sharded weights", plain, explicit, [P("batch")] * 3, True),
    ("automatic", plain, automatic, specs, True),
]:
    sharded = jax.device_put(operands, [NamedSharding(mesh, spec) for spec in layout])
    with jax.set_mesh(mesh):
        compiled = step(function).lower(*sharded).compile()
    for a, b in zip(*map(jax.tree.leaves, (compiled(*sharded), want)), strict=True):
        assert_close(np.asarray(a), np.asarray(b), name, 1e-12)
    assert may_gather or "all-gather" not in compiled.as_text(), name
print("ok")
