"""Errors and warnings that depend on a value which may still be on its way on a GPU."""

from pyconv._bindings cimport c
from pyconv._bindings.arrays cimport Operand, array_operand
from pyconv._bindings.c cimport check, pyconv_tensor
from pyconv._bindings.device cimport issue_deferred_warning, shape_of

import math
import warnings


cdef bint is_raised_now(object flag, str message, bint only_warns) except -1:
    """On a GPU, queues the test for later and returns False."""
    cdef Operand operand = array_operand(flag)
    cdef const pyconv_tensor* tensor = &operand.tensor
    cdef int size = tensor.dtype.bits // 8, device = tensor.device.id
    if tensor.dtype.code != c.PYCONV_FLOAT or size < 4 or math.prod(shape_of(tensor)) != 1:
        raise TypeError("a flag must be one float32 or float64")
    if tensor.device.type == c.PYCONV_CPU:
        return ((<double*>tensor.data)[0] if size == 8 else (<float*>tensor.data)[0]) != 0
    function, _, reason = message.encode().partition(b": ")
    cdef void* stream = operand.library.current_stream(device)
    check(c.pyconv_internal_gpu_fail_if(
        device, stream, tensor.data, size, only_warns, function, reason))
    if not operand.library.shows_stream:
        check(c.pyconv_internal_gpu_wait_stream(device, stream))
    if only_warns:
        issue_deferred_warning(device)
    return False


def fail_if(flag, str message):
    """Raises ValueError unless the one float32 or float64 in `flag` is zero.

    `message` is like "function: reason". On a GPU nothing waits: a later call or read raises the
    error, and the message is kept for the life of the process.
    """
    if is_raised_now(flag, message, False):
        raise ValueError(message)


def warn_if(flag, str message):
    """The same with a RuntimeWarning, which on a GPU a later `warn_if` or read issues."""
    if is_raised_now(flag, message, True):
        warnings.warn(message, RuntimeWarning, stacklevel=2)
