"""What this installation is and where its parts are."""

import os

from pyconv import _capi
from pyconv._bindings import about, device, threads
from pyconv._errors import CudaError


def get_include() -> str:
    """The folder that holds ``pyconv/pyconv.h``, for a C compiler's include path."""
    return os.path.join(os.path.dirname(_capi.__file__), "include")


def get_cmake_dir() -> str:
    """The folder that holds pyconv's CMake package, for ``pyconv_DIR``."""
    return os.path.join(os.path.dirname(_capi.__file__), "cmake")


def get_pkgconfig_dir() -> str:
    """The folder that holds ``pyconv.pc``, for ``PKG_CONFIG_PATH``."""
    return os.path.join(os.path.dirname(_capi.__file__), "pkgconfig")


def show_config() -> None:
    """Prints the version, instruction set and threads, and the GPUs or why there is none."""
    print(f"pyconv {about.version()}")
    print(f"CPU: {about.instruction_set()}, {threads.get_num_threads()} threads")
    try:
        for index in range(device.gpu_count()):
            print(f"cuda:{index}: {device.describe_gpu(index)}")
        print(f"cuBLAS: {device.describe_gpu(-1)}")
    except CudaError as error:
        print(error)
