cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New
from libc.stdint cimport int64_t

from pyconv._c cimport pyconv_tensor


cdef extern from "Python.h":
    int PyTuple_SetItem(object, Py_ssize_t, object stolen) except -1


cdef class Allocation:
    cdef void* address
    cdef int device
    cdef bint seen_by_other_streams


cdef class DeviceArray:
    cdef Allocation allocation
    # An ndarray over the device addresses, through which NumPy does the view arithmetic. Its
    # elements must never be read, so it never leaves the bindings.
    cdef cnp.ndarray phantom
    cdef int key
    cdef object __weakref__

    cdef DeviceArray view_of(self, cnp.ndarray phantom)


cdef DeviceArray empty_on_gpu(const pyconv_tensor* layout)
cdef DeviceArray upload(cnp.ndarray array, int key, int device)
cdef cnp.ndarray download(const pyconv_tensor* tensor)
cdef cnp.ndarray new_ndarray(cnp.dtype dtype, const pyconv_tensor* layout, void* address)
cdef cnp.ndarray aligned_ndarray(cnp.dtype dtype, const pyconv_tensor* layout)
cdef void describe(cnp.ndarray array, int key, int64_t* numbers, pyconv_tensor* tensor) noexcept


cdef inline int key_of(const pyconv_tensor* tensor) noexcept:
    return tensor.dtype.code << 8 | tensor.dtype.bits


cdef inline int64_t size_in_bytes(const pyconv_tensor* dense) noexcept:
    cdef int axis
    cdef int64_t size = dense.dtype.bits // 8
    for axis in range(dense.ndim):
        size *= dense.shape[axis]
    return size


cdef inline int fill(tuple new, int index, object entry) except -1:
    """Sets an entry of a tuple from PyTuple_New."""
    Py_INCREF(entry)
    return PyTuple_SetItem(new, index, entry)


cdef inline tuple tuple_of(const int64_t* numbers, int count):
    cdef int index
    cdef tuple result = PyTuple_New(count)
    for index in range(count):
        fill(result, index, numbers[index])
    return result


cdef inline tuple shape_of(const pyconv_tensor* tensor):
    return tuple_of(tensor.shape, tensor.ndim)


cdef inline list byte_strides_of(const pyconv_tensor* tensor):
    return [tensor.strides[axis] * (tensor.dtype.bits // 8) for axis in range(tensor.ndim)]
