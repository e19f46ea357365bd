"""GPU memory: `DeviceArray`, transfers, and the CUDA runtime calls behind `pyconv.cuda`.

A `DeviceArray` is allocated, written and freed in the order of the legacy default stream. Once
exported, it is freed only after a wait for the whole device.
"""

cimport cython
cimport numpy as cnp
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uintptr_t
from libc.stdlib cimport calloc, free

from pyconv._bindings cimport c
from pyconv._bindings.c cimport DLManagedTensor, DLManagedTensorVersioned, check, pyconv_tensor

import operator
import warnings

import numpy as np

from pyconv import _dtypes

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(
        cnp.PyTypeObject*, cnp.dtype, int, cnp.npy_intp*, cnp.npy_intp*, void*, int, void*)
    cnp.PyTypeObject PyArray_Type

cdef extern from "Python.h":
    bint Py_IsInitialized() nogil

cdef enum:
    MAX_AXES = 64  # NumPy's limit
    NOWHERE = 256  # the address of an empty array
    CACHE_LINE = 64
    ALIGNED_BYTES = 4 << 20  # from here on, kernels gain from a result that starts a cache line

# Opaque types by size in bytes, for arrays whose elements are only moved.
cdef dict OPAQUE = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16)}


cdef cnp.ndarray aligned_ndarray(cnp.dtype dtype, const pyconv_tensor* layout):
    """A new ndarray with the dense `layout`, which starts a cache line."""
    memory = np.empty(size_in_bytes(layout) + CACHE_LINE, np.uint8)
    offset = -<uintptr_t>cnp.PyArray_DATA(<cnp.ndarray>memory) % CACHE_LINE
    return np.ndarray(shape_of(layout), dtype, memory, offset, byte_strides_of(layout))


cdef cnp.ndarray new_ndarray(cnp.dtype dtype, const pyconv_tensor* layout, void* address):
    """An ndarray over `address`; or, if that is null, a new one with the dense `layout`."""
    cdef cnp.npy_intp[MAX_AXES] strides
    cdef int axis
    cdef int64_t step = 1
    cdef bint is_row_major = True  # which NumPy makes faster if it is given no strides
    if address == NULL and size_in_bytes(layout) >= ALIGNED_BYTES:
        return aligned_ndarray(dtype, layout)
    for axis in reversed(range(layout.ndim)):
        strides[axis] = layout.strides[axis] * (layout.dtype.bits // 8)
        is_row_major &= layout.strides[axis] == step
        step *= layout.shape[axis]
    Py_INCREF(dtype)  # which the call steals
    return <cnp.ndarray>PyArray_NewFromDescr(
        &PyArray_Type, dtype, layout.ndim, <cnp.npy_intp*>layout.shape,
        NULL if is_row_major else &strides[0], address, 0, NULL)


cdef void describe(cnp.ndarray array, int key, int64_t* numbers, pyconv_tensor* tensor) noexcept:
    """Fills in all of `tensor` but its device. `numbers` receives the shape, then the strides."""
    cdef int rank = cnp.PyArray_NDIM(array)
    cdef int axis, size = (key & 255) >> 3
    for axis in range(rank):
        numbers[axis] = cnp.PyArray_DIM(array, axis)
        numbers[rank + axis] = cython.cdiv(cnp.PyArray_STRIDE(array, axis), size)
    tensor.data = cnp.PyArray_DATA(array)
    tensor.ndim = rank
    tensor.dtype = c.pyconv_dtype(key >> 8, key & 255, 1)
    tensor.shape = numbers
    tensor.strides = numbers + rank
    tensor.byte_offset = 0


@cython.final
cdef class Allocation:
    def __cinit__(self, int device, size_t size):
        cdef c.pyconv_status status
        self.device, self.size = device, size
        with nogil:
            status = c.pyconv_internal_gpu_allocate(device, size, &self.address)
        check(status)

    def __dealloc__(self):
        if self.address != NULL:
            c.pyconv_internal_gpu_free(self.device, self.address, self.size, self.was_exported)


cdef DeviceArray empty_on_gpu(const pyconv_tensor* layout):
    """A new array with the dense `layout`."""
    cdef cnp.dtype opaque = OPAQUE[layout.dtype.bits // 8]
    cdef DeviceArray array = DeviceArray.__new__(DeviceArray)
    array.allocation = Allocation.__new__(Allocation, layout.device.id, size_in_bytes(layout))
    array.phantom = new_ndarray(opaque, layout, array.allocation.address or <void*>NOWHERE)
    array.key = key_of(layout)
    return array


cdef int issue_deferred_warning(int device) except -1:
    cdef const char* message = c.pyconv_internal_gpu_warning(device)
    if message != NULL:
        warnings.warn(message.decode(), RuntimeWarning, stacklevel=2)
    return 0


cdef int transfer(int device, void* target, const void* source, size_t size) except -1:
    cdef c.pyconv_status status
    with nogil:
        status = c.pyconv_internal_gpu_copy(device, target, source, size)
    return check(status)


cdef DeviceArray upload(cnp.ndarray array, int key, int device):
    """A copy of `array`, dense and with its axes nested in the same order."""
    cdef int64_t[2 * MAX_AXES] numbers
    cdef pyconv_tensor layout
    cdef const unsigned char[::1] source
    nesting = np.argsort(-np.abs((<object>array).strides), kind="stable")
    if not (array.transpose(nesting).flags.c_contiguous and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="), order="K")
    describe(array, key, numbers, &layout)
    layout.device = c.pyconv_device(c.PYCONV_CUDA, device)
    result = empty_on_gpu(&layout)
    source = array.ravel(order="K").view(np.uint8)
    if source.shape[0]:
        transfer(device, result.allocation.address, &source[0], source.shape[0])
    return result


cdef cnp.ndarray download(const pyconv_tensor* tensor):
    """A copy of a GPU tensor in host memory, dense and with its axes nested in the same order."""
    cdef unsigned char[::1] target
    dtype = _dtypes.numpy_type(key_of(tensor))
    cdef object phantom = new_ndarray(OPAQUE[dtype.itemsize], tensor, tensor.data or <void*>NOWHERE)
    if phantom.size == 0:
        return np.empty(phantom.shape, dtype)
    low, high = np.lib.array_utils.byte_bounds(phantom)
    memory = np.empty(high - low, np.uint8)
    target = memory
    transfer(tensor.device.id, &target[0], <void*><uintptr_t>low, target.shape[0])
    issue_deferred_warning(tensor.device.id)
    offset = <uintptr_t>tensor.data - low
    array = np.ndarray(phantom.shape, dtype, memory, offset, phantom.strides)
    return array if offset == 0 and array.nbytes == memory.nbytes else array.copy("K")


ctypedef struct Export:
    DLManagedTensorVersioned versioned
    DLManagedTensor unversioned
    int64_t numbers[2 * MAX_AXES]
    void* array


cdef void release(Export* export) noexcept nogil:
    if Py_IsInitialized():  # a consumer's own threads may outlive Python
        with gil:
            Py_DECREF(<object>export.array)
    free(export)


cdef void release_versioned(DLManagedTensorVersioned* managed) noexcept nogil:
    release(<Export*>managed.manager_ctx)


cdef void release_unversioned(DLManagedTensor* managed) noexcept nogil:
    release(<Export*>managed.manager_ctx)


cdef void release_if_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor_versioned"):
        release_versioned(
            <DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned"))
    elif PyCapsule_IsValid(capsule, "dltensor"):
        release_unversioned(<DLManagedTensor*>PyCapsule_GetPointer(capsule, "dltensor"))


@cython.final
cdef class DeviceArray:
    """An array in GPU memory, made by `to_device` or returned by an operation.

    It has views, `+` and `*`, DLPack and `__cuda_array_interface__`. For anything more, hand it to
    PyTorch or CuPy with their `from_dlpack`, which does not copy.
    """

    __array_ufunc__ = None  # so that `numpy_scalar * array` comes to __rmul__

    def __init__(self, *_arguments):
        raise TypeError('make a DeviceArray with pyconv.to_device(array, "cuda")')

    cdef DeviceArray view_of(self, cnp.ndarray phantom):
        cdef DeviceArray view = DeviceArray.__new__(DeviceArray)
        view.allocation, view.phantom, view.key = self.allocation, phantom, self.key
        return view

    @property
    def shape(self):
        """The size of each axis."""
        return (<object>self.phantom).shape

    @property
    def strides(self):
        """The step along each axis, in bytes."""
        return (<object>self.phantom).strides

    @property
    def ndim(self):
        """The number of axes."""
        return self.phantom.ndim

    @property
    def size(self):
        """The number of elements."""
        return self.phantom.size

    @property
    def dtype(self):
        """The element type, as a NumPy dtype."""
        return _dtypes.numpy_type(self.key)

    @property
    def device(self):
        """The GPU that holds the array, such as "cuda:0"."""
        return f"cuda:{self.allocation.device}"

    @property
    def _version(self):
        """As in PyTorch, it rises when a function writes to this array or to a view of it."""
        return self.allocation.version

    def _parts(self):
        """Of a complex array: a real view, with the two parts on a new last axis."""
        view = self.view_of(self.phantom[..., None].view(OPAQUE[self.dtype.itemsize // 2]))
        view.key = _dtypes.key_of(np.finfo(self.dtype).dtype)
        return view

    def reshape(self, *shape):
        """The same elements in row-major order with another shape: a view if that is possible."""
        cdef DeviceArray dense
        # Raises for a wrong size, without touching any element.
        new_shape = np.broadcast_to(0, self.shape).reshape(*shape).shape
        try:
            return self.view_of(self.phantom.reshape(new_shape, copy=False))
        except ValueError:
            from pyconv._bindings.arrays import empty
            from pyconv._bindings.calls import functor

            dense = functor("copy", (self,), (empty(self, self.shape),))[0]
            return dense.view_of(dense.phantom.reshape(new_shape, copy=False))

    def __getitem__(self, index):
        parts = []
        for part in index if isinstance(index, tuple) else (index,):
            if part is None or part is ... or isinstance(part, slice):
                parts.append(part)
            elif isinstance(part, (int, np.integer)) and not isinstance(part, bool):
                parts.append(operator.index(part))
            else:
                raise TypeError(f"index {part!r} is not an int, a slice, None or ...")
        # With an ellipsis, NumPy returns a view even of a single element.
        return self.view_of(self.phantom[tuple(parts if ... in parts else [*parts, ...])])

    def __len__(self):
        return len(self.phantom)

    def __float__(self):
        from pyconv._bindings.arrays import to_device

        return float(to_device(self, "cpu").item())

    def __bool__(self):
        return bool(float(self))

    def __add__(self, other):
        from pyconv.functional import add

        return add(self, other)

    def __mul__(self, other):
        from pyconv.functional import multiply

        return multiply(self, other)

    def __radd__(self, other):
        return self + other

    def __rmul__(self, other):
        return self * other

    def __array__(self, dtype=None, copy=None):
        raise TypeError('a DeviceArray is in GPU memory; copy it with to_device(array, "cpu")')

    def __reduce__(self):
        from pyconv._bindings.arrays import to_device

        return to_device, (to_device(self, "cpu"), self.device)

    def __repr__(self):
        dtype = "bfloat16" if self.key == _dtypes.BFLOAT16 else self.dtype
        return f"DeviceArray(shape={self.shape}, dtype={dtype}, device={self.device!r})"

    @property
    def __cuda_array_interface__(self):
        self.allocation.was_exported = True
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (<uintptr_t>cnp.PyArray_DATA(self.phantom) if self.size else 0, False),
            "stream": 1,
        }

    def __dlpack_device__(self):
        return c.PYCONV_CUDA, self.allocation.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("a DeviceArray is exported in place; copy it with to_device")
        self.allocation.was_exported = True
        if stream not in (None, 1, -1):
            check(c.pyconv_internal_gpu_join(
                self.allocation.device, <void*><uintptr_t>stream, NULL))

        cdef Export* export = <Export*>calloc(1, sizeof(Export))
        if export == NULL:
            raise MemoryError
        cdef pyconv_tensor* tensor = <pyconv_tensor*>&export.versioned.dl_tensor
        describe(self.phantom, self.key, export.numbers, tensor)
        tensor.device = c.pyconv_device(c.PYCONV_CUDA, self.allocation.device)
        Py_INCREF(self)
        export.array = <void*>self
        export.versioned.version.major = 1
        export.versioned.manager_ctx = export
        export.versioned.deleter = release_versioned
        export.unversioned.dl_tensor = export.versioned.dl_tensor
        export.unversioned.manager_ctx = export
        export.unversioned.deleter = release_unversioned
        if max_version is not None and max_version[0] >= 1:
            return PyCapsule_New(&export.versioned, "dltensor_versioned", release_if_unused)
        return PyCapsule_New(&export.unversioned, "dltensor", release_if_unused)


def gpu_count():
    """The number of GPUs. Raises CudaError, saying why, if there is none."""
    cdef int32_t count
    check(c.pyconv_internal_gpu_count(&count))
    return count


def current_gpu():
    cdef int32_t device
    check(c.pyconv_internal_gpu_of(NULL, &device))
    return device


def describe_gpu(int device):
    """A line on a GPU, or on cuBLAS if `device` is -1."""
    cdef char[512] text
    check(c.pyconv_internal_gpu_describe(device, text, sizeof(text)))
    return text.decode()


def synchronize(int device):
    cdef c.pyconv_status status
    with nogil:
        status = c.pyconv_internal_gpu_wait_device(device)
    check(status)
    issue_deferred_warning(device)


def empty_cache(int device):
    cdef c.pyconv_status status
    with nogil:
        status = c.pyconv_internal_gpu_empty_cache(device)
    check(status)


def parse_device(device):
    """-1 for the CPU, else the index of a GPU, from a name such as "cpu", "cuda" or "cuda:1"."""
    kind, colon, index = str(device).partition(":")
    if kind == "cpu" and not colon:
        return -1
    if kind == "cuda" and (not colon or (index.isdecimal() and len(index) < 9)):
        return int(index) if colon else current_gpu()
    raise ValueError(f'device is {device!r}; it must be "cpu", "cuda" or like "cuda:1"')
