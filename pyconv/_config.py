"""What this installation is and where its parts are."""

import os

from pyconv import _core, _device
from pyconv._errors import CudaError


def get_include() -> str:
    """The folder that holds ``pyconv/pyconv.h``, for a C compiler's include path."""
    return os.path.join(os.path.dirname(_core.__file__), "include")


def get_cmake_dir() -> str:
    """The folder that holds pyconv's CMake package, for ``pyconv_DIR``."""
    return os.path.join(os.path.dirname(_core.__file__), "cmake")


def show_config() -> None:
    """Prints the version, instruction set and threads, and the GPUs or why there is none."""
    print(f"pyconv {_core.version()}")
    print(f"CPU: {_core.instruction_set()}, {_core.get_num_threads()} threads")
    try:
        for index in range(_device.gpu_count()):
            print(f"cuda:{index}: {_device.describe_gpu(index)}")
        print(f"cuBLAS: {_device.describe_gpu(-1)}")
    except CudaError as error:
        print(error)
