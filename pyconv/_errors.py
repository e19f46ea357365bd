"""pyconv's own exceptions, and the exception for each status of the C interface."""


class UnsupportedError(ValueError):
    """The call is well formed, but cannot run as asked: say, with the algorithm it names."""

    __module__ = "pyconv"


class CudaError(RuntimeError):
    """There is no usable GPU, or CUDA reported a fault."""

    __module__ = "pyconv"


BY_STATUS: dict[int, type[Exception]] = {
    1: ValueError,
    2: TypeError,
    3: MemoryError,
    4: UnsupportedError,
    5: CudaError,
    6: RuntimeError,
}
