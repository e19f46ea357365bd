"""Convolution, pooling, patches, norms and multiply, with their gradients, on CPUs and GPUs."""

import importlib as _importlib
import typing as _typing

from pyconv import _capi as _capi  # for other extensions
from pyconv import cuda
from pyconv._bindings.about import version as _version
from pyconv._bindings.arrays import to_device
from pyconv._bindings.device import DeviceArray
from pyconv._bindings.threads import get_num_threads, set_num_threads
from pyconv._config import get_cmake_dir, get_include, get_pkgconfig_dir, show_config
from pyconv._errors import CudaError, UnsupportedError
from pyconv._explain import algorithms, explain, output_shape
from pyconv._norm import (
    batch_norm,
    batch_norm_backward,
    group_norm,
    group_norm_backward,
    instance_norm,
    instance_norm_backward,
    layer_norm,
    layer_norm_backward,
    rms_norm,
    rms_norm_backward,
)
from pyconv.functional import (
    add,
    avg_pool,
    avg_pool_backward,
    col2im,
    conv,
    conv_backward,
    conv_transpose,
    conv_transpose_backward,
    im2col,
    max_pool,
    max_pool_backward,
    multiply,
    multiply_backward,
    multiply_double_backward,
)

if _typing.TYPE_CHECKING:
    from pyconv import ndimage, nn, optim, signal
else:

    def __getattr__(name: str) -> object:
        """These take longer to import than all the rest, so they wait for their first use."""
        if name in ("ndimage", "nn", "optim", "signal"):
            return _importlib.import_module(f"pyconv.{name}")
        raise AttributeError(f"module 'pyconv' has no attribute {name!r}")


__version__ = _version()

__all__ = [
    "CudaError",
    "DeviceArray",
    "UnsupportedError",
    "add",
    "algorithms",
    "avg_pool",
    "avg_pool_backward",
    "batch_norm",
    "batch_norm_backward",
    "col2im",
    "conv",
    "conv_backward",
    "conv_transpose",
    "conv_transpose_backward",
    "cuda",
    "explain",
    "get_cmake_dir",
    "get_include",
    "get_num_threads",
    "get_pkgconfig_dir",
    "group_norm",
    "group_norm_backward",
    "im2col",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "max_pool",
    "max_pool_backward",
    "multiply",
    "multiply_backward",
    "multiply_double_backward",
    "ndimage",
    "nn",
    "optim",
    "output_shape",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "show_config",
    "signal",
    "to_device",
]
