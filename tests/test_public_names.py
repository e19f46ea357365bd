"""What is public, and that all of it is documented."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import pyconv
from pyconv import nn
from support import run_python
from support.norms import KINDS
from support.operations import OPERATIONS

FUNCTIONS = " ".join(operation.name for operation in OPERATIONS)
NORMS = " ".join(f"{kind}_norm {kind}_norm_backward" for kind in KINDS)
PUBLIC = {
    "pyconv": f"""{FUNCTIONS} {NORMS}
        algorithms explain output_shape to_device DeviceArray CudaError
        UnsupportedError get_num_threads set_num_threads get_include get_cmake_dir show_config
        get_pkgconfig_dir cuda ndimage nn optim signal""",
    "pyconv.cuda": "device_count empty_cache is_available synchronize",
    "pyconv.functional": FUNCTIONS,
    "pyconv.jax": """conv conv_transpose max_pool avg_pool im2col col2im multiply batch_norm
        group_norm instance_norm layer_norm rms_norm""",
    "pyconv.ndimage": """convolve correlate convolve1d correlate1d gaussian_filter gaussian_filter1d
        gaussian_laplace gaussian_gradient_magnitude laplace sobel prewitt uniform_filter
        uniform_filter1d maximum_filter maximum_filter1d minimum_filter minimum_filter1d""",
    "pyconv.nn": """Layer Parameter Sequential Linear Flatten Identity Add Multiply Concat
        Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d Pool GlobalAvgPool
        MaxPool1d MaxPool2d MaxPool3d AvgPool1d AvgPool2d AvgPool3d
        BatchNorm1d BatchNorm2d BatchNorm3d ReLU LeakyReLU Sigmoid Tanh
        InstanceNorm1d InstanceNorm2d InstanceNorm3d GroupNorm LayerNorm RMSNorm
        ReLU6 SiLU GELU Hardswish Upsample PixelShuffle Dropout clip_grad_norm_
        mse_loss l1_loss cross_entropy bce_with_logits save load""",
    "pyconv.optim": "Optimizer SGD Adam AdamW LossScale",
    "pyconv.signal": """convolve correlate fftconvolve oaconvolve convolve2d correlate2d upfirdn
        resample_poly""",
    "pyconv.torch": """accelerate restore Report Call
        conv conv_transpose max_pool avg_pool im2col col2im multiply
        batch_norm group_norm instance_norm layer_norm rms_norm""",
}
RESULT_TYPES = {"ConvGradients", "MultiplyGradients", "MultiplySecondGradients"}
GIVES_SHAPES = re.compile(r"``\((N|\.\.\.), |shape")

each_module = pytest.mark.parametrize("name", PUBLIC)


def takes_arrays(value):
    if inspect.isclass(value):
        return issubclass(value, nn.Layer) and value not in (nn.Layer, nn.Sequential)
    return inspect.isfunction(value) and {"x", "dy", "cols", "prediction"} & set(
        inspect.signature(value).parameters
    )


def test_every_other_module_is_private():
    sources = Path(pyconv.__file__).parent.rglob("[!_]*.py")
    public = [path.stem for path in sources if not path.parent.name.startswith("_")]
    assert sorted(public) == ["cuda", "functional", "jax", "ndimage", "optim", "signal", "torch"]


@each_module
def test_a_module_exports_what_it_should_and_no_more(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    defined = {key for key, value in vars(module).items() if inspect.getmodule(value) is module}
    assert {key for key in defined if key[0] != "_"} - RESULT_TYPES <= set(module.__all__)


@each_module
def test_public_names_have_docstrings_with_shapes(name):
    module = importlib.import_module(name)
    values = {key: getattr(module, key) for key in module.__all__}
    assert module.__doc__
    assert [key for key, value in values.items() if not value.__doc__] == []
    with_arrays = {key: value.__doc__ for key, value in values.items() if takes_arrays(value)}
    assert [key for key, text in with_arrays.items() if not GIVES_SHAPES.search(text)] == []
    undocumented = [
        f"{key}.{attribute}"
        for key, value in values.items()
        if inspect.isclass(value) and not issubclass(value, Exception)
        for attribute, member in inspect.getmembers(value)
        if attribute[0] != "_" and hasattr(member, "__get__") and not inspect.getdoc(member)
    ]
    assert undocumented == []


def test_the_layers_are_imported_on_first_use():
    program = "import sys, pyconv; print('pyconv.nn' in sys.modules, pyconv.nn.ReLU.__name__)"
    assert run_python("-c", program).split() == ["False", "ReLU"]


def test_the_filters_are_imported_on_first_use_and_need_no_scipy():
    program = """import sys, pyconv
print('pyconv.ndimage' in sys.modules, 'pyconv.signal' in sys.modules)
pyconv.ndimage.gaussian_filter([1.0, 2.0], 1), pyconv.signal.resample_poly([1.0, 2.0], 3, 2)
print('scipy' in sys.modules)"""
    assert run_python("-c", program).split() == ["False"] * 3
