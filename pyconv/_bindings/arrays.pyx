"""Any array as a C tensor, without a copy; and new arrays of the same kind.

Errors raised here lack their subject ("has type ..."): the caller puts the function's and the
argument's names in front.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int32_t, int64_t, uintptr_t

from pyconv._bindings cimport c
from pyconv._bindings.c cimport check, pyconv_tensor
from pyconv._bindings.device cimport (
    DeviceArray, describe, download, empty_on_gpu, key_of, new_ndarray, shape_of, upload
)

import operator
import sys

import numpy as np

from pyconv import _dtypes
from pyconv._bindings.device import parse_device

cnp.import_array()


cdef int check_rank(Py_ssize_t rank) except -1:
    if rank > MAX_RANK:
        raise ValueError(f"has {rank} axes; the limit is {MAX_RANK}")
    return 0


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Operand:
    """An argument or a result of one call."""

    cdef int adopt(self, const pyconv_tensor* tensor) except -1:
        """Copies a DLPack tensor, with explicit strides and no offset."""
        cdef int axis, rank = tensor.ndim
        cdef int64_t step = 1
        check_rank(rank)
        if tensor.dtype.lanes != 1:
            raise TypeError(f"has {tensor.dtype.lanes} lanes in each element; it must have 1")
        for axis in reversed(range(rank)):
            self.numbers[axis] = tensor.shape[axis]
            self.numbers[rank + axis] = tensor.strides[axis] if tensor.strides else step
            step *= tensor.shape[axis]
        self.tensor = tensor[0]
        self.tensor.data, self.tensor.byte_offset = <char*>tensor.data + tensor.byte_offset, 0
        self.tensor.shape, self.tensor.strides = &self.numbers[0], &self.numbers[rank]
        if tensor.device.type == c.PYCONV_CPU or tensor.device.type == c.kDLCUDAHost:
            self.tensor.device = c.pyconv_device(c.PYCONV_CPU, 0)
        elif tensor.device.type == c.kDLCUDAManaged:
            self.tensor.device.type = c.PYCONV_CUDA
        return 0


cdef class Library:
    """A kind of array. By default, new arrays are NumPy's on the host and pyconv's on a GPU."""

    cdef int view(self, Operand operand) except -1:
        """Fills in `operand` from its array."""
        raise NotImplementedError

    cdef object empty(self, Operand model, const pyconv_tensor* layout):
        """An uninitialised array of `model`'s kind, with the dense `layout`."""
        if layout.device.type == c.PYCONV_CUDA:
            return empty_on_gpu(layout)
        if key_of(layout) != self.made_key:
            self.made_dtype, self.made_key = _dtypes.numpy_type(key_of(layout)), key_of(layout)
        return new_ndarray(<cnp.dtype>self.made_dtype, layout, NULL)

    cdef object reserve(self, Operand model, const pyconv_tensor* layout, bint is_temporary):
        """The memory for such an array, which on a GPU may last only as long as the call."""
        return self.empty(model, layout)

    cdef object temporary(self, Operand model, const pyconv_tensor* layout):
        """An array that lasts only as long as the call."""
        return self.reserve(model, layout, True)

    cdef void* address_of(self, object array) except? NULL:
        """The first element of what `reserve` made."""
        if type(array) is DeviceArray:
            return cnp.PyArray_DATA((<DeviceArray>array).phantom)
        return cnp.PyArray_DATA(<cnp.ndarray>array)

    cdef int note_write(self, object array) except -1:
        """Called when a caller's array has been used as `out`."""
        return 0

    cdef void* current_stream(self, int device) except? NULL:
        """The stream in whose order this library's arrays are ready, and are freed."""
        return NULL

    cdef object hand_over(self, Operand model, object array, const pyconv_tensor* layout,
                          bint are_indices):
        """If `hands_over`: the library's own array over what `reserve` made."""
        raise NotImplementedError

    cdef object widened(self, object indices):
        """If `has_int32_indices`: these as int64."""
        raise NotImplementedError


cdef int view_ndarray(Operand operand, cnp.ndarray array, int key) except -1:
    check_rank(cnp.PyArray_NDIM(array))
    describe(array, key, operand.numbers, &operand.tensor)
    operand.tensor.device = c.pyconv_device(c.PYCONV_CPU, 0)
    return 0


cdef bint is_aligned(cnp.ndarray array) noexcept:
    """Stricter than NumPy, which lets a complex array step by half an element."""
    cdef int axis
    for axis in range(cnp.PyArray_NDIM(array) if cnp.PyArray_ISCOMPLEX(array) else 0):
        if cython.cmod(cnp.PyArray_STRIDE(array, axis), cnp.PyArray_ITEMSIZE(array)):
            return False
    return cnp.PyArray_ISALIGNED(array)


cdef int refuse_masked(object array) except -1:
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("is a masked array; fill it first, as with array.filled(0)")
    return 0


cdef class Host(Library):
    """NumPy arrays, and whatever else NumPy can view: buffers, and objects with `__array__`."""

    cdef object seen_dtype  # the type of the last array viewed, as a dtype and as a key
    cdef int seen_key

    cdef int view(self, Operand operand) except -1:
        if not cnp.PyArray_Check(operand.array):
            operand.memory = np.asanyarray(operand.array)
            refuse_masked(operand.memory)
        cdef cnp.ndarray array = <cnp.ndarray>(
            operand.array if operand.memory is None else operand.memory)
        operand.writable = cnp.PyArray_ISWRITEABLE(array)
        operand.storage = 0 if cnp.PyArray_ISNOTSWAPPED(array) else c.PYCONV_STORED_SWAPPED
        operand.storage |= 0 if is_aligned(array) else c.PYCONV_STORED_UNALIGNED
        if operand.storage & ~operand.storages_allowed:
            operand.memory = array = array.astype(array.dtype.newbyteorder("="))
            operand.is_copy, operand.storage = True, 0
        dtype = <object>cnp.PyArray_DESCR(array)
        if dtype is not self.seen_dtype:
            native = dtype if cnp.PyArray_ISNOTSWAPPED(array) else dtype.newbyteorder("=")
            self.seen_key, self.seen_dtype = _dtypes.key_of(native), dtype
        view_ndarray(operand, array, self.seen_key)
        cdef int axis, rank = operand.tensor.ndim
        for axis in range(rank if operand.storage & c.PYCONV_STORED_UNALIGNED else 0):
            operand.numbers[rank + axis] = cnp.PyArray_STRIDE(array, axis)
        return 0


cdef class Own(Library):
    """DeviceArrays."""

    cdef int view(self, Operand operand) except -1:
        cdef DeviceArray array = operand.array
        view_ndarray(operand, array.phantom, array.key)
        operand.tensor.device = c.pyconv_device(c.PYCONV_CUDA, array.allocation.device)
        operand.writable = True
        return 0


cdef class DLPackProducer(Library):
    """Any array with `__dlpack__`, which makes it ready on the legacy default stream."""

    cdef int view(self, Operand operand) except -1:
        cdef c.DLManagedTensorVersioned* managed
        try:
            capsule = operand.array.__dlpack__(max_version=(1, 0))
        except TypeError:  # a producer from before DLPack 1.0
            capsule = operand.array.__dlpack__()
        except BufferError as error:
            raise TypeError(f"cannot be read in place: {error}") from None
        operand.memory = capsule  # whose own destructor lets go of the tensor
        if PyCapsule_IsValid(capsule, "dltensor"):
            operand.writable = False  # such a capsule cannot say
            return operand.adopt(<pyconv_tensor*>PyCapsule_GetPointer(capsule, "dltensor"))
        managed = <c.DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if managed.version.major != c.DLPACK_MAJOR_VERSION:
            raise TypeError(f"has version {managed.version.major} of DLPack; pyconv reads 1")
        operand.writable = not managed.flags & (
            c.DLPACK_FLAG_BITMASK_READ_ONLY | c.DLPACK_FLAG_BITMASK_IS_COPIED)
        return operand.adopt(<pyconv_tensor*>&managed.dl_tensor)


cdef int key_on_gpu(object dtype) except -1:
    if not dtype.isnative:
        raise TypeError("is byte-swapped, which a GPU array cannot be")
    return _dtypes.key_of(dtype)


cdef int view_gpu_memory(Operand operand, uintptr_t address, int device, int key, tuple shape,
                         tuple strides) except -1:
    """`strides` are in bytes, or empty for a row-major array."""
    cdef int64_t[MAX_RANK] sizes, steps
    cdef int64_t step
    cdef int axis, size = (key & 255) // 8
    check_rank(max(len(shape), len(strides)))
    for axis in range(len(shape)):
        step = strides[axis] if strides else 0
        if step % size:
            raise TypeError("is unaligned, which a GPU array cannot be")
        sizes[axis], steps[axis] = shape[axis], step // size
    cdef pyconv_tensor tensor = pyconv_tensor(
        <void*>address, c.pyconv_device(c.PYCONV_CUDA, device), len(shape), dtype_of(key),
        &sizes[0], &steps[0], 0)
    if not strides:
        tensor.strides = NULL
    return operand.adopt(&tensor)


cdef class CudaInterfaceProducer(Library):
    """Any array with `__cuda_array_interface__`."""

    cdef int view(self, Operand operand) except -1:
        cdef int32_t device
        interface = operand.array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise TypeError("has a mask; fill it first")
        address, read_only = interface["data"]
        check(c.pyconv_internal_gpu_of(<void*><uintptr_t>address, &device))
        if interface.get("stream"):
            check(c.pyconv_internal_gpu_join(device, NULL, <void*><uintptr_t>interface["stream"]))
        operand.writable = not read_only
        return view_gpu_memory(
            operand, address, device, key_on_gpu(np.dtype(interface["typestr"])),
            tuple(interface["shape"]), tuple(interface.get("strides") or ()))


cdef Library HOST = Host(), OWN = Own()
cdef Library DLPACK = DLPackProducer(), CUDA_INTERFACE = CudaInterfaceProducer()
OWN.shows_stream = True
cdef dict LIBRARIES = {np.ndarray: HOST, DeviceArray: OWN}
LIBRARIES.update(dict.fromkeys([float, int, list, tuple]))
cdef dict FRAMEWORK_ARRAYS = {"torch": "Tensor", "cupy": "ndarray", "jax": "Array"}


cpdef bint is_dask(object array) except -1:
    """Whether it is a Dask array, which has no memory to view."""
    if array is None or type(array) in LIBRARIES:
        return False
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


cdef Library find_library(object array):
    """None for scalars, nested lists and anything else that is not an array."""
    for name, base in FRAMEWORK_ARRAYS.items():
        if isinstance(array, getattr(sys.modules.get(name), base, ())):
            from pyconv._bindings.frameworks import library_for

            if type(array).__module__.startswith(name):  # a caller may make subclasses without end
                LIBRARIES[type(array)] = library_for(name)
            return library_for(name)
    refuse_masked(array)
    if is_dask(array):
        raise TypeError("is a Dask array, which this call cannot take lazily; compute it first")
    if isinstance(array, np.ndarray):
        return HOST
    if isinstance(array, np.generic):
        return None
    if hasattr(array, "__dlpack__"):
        return DLPACK
    if hasattr(array, "__cuda_array_interface__"):
        return CUDA_INTERFACE
    if hasattr(array, "__array__") or hasattr(array, "__array_interface__"):
        return HOST
    return HOST if PyObject_CheckBuffer(array) else None


cdef inline c.pyconv_dtype dtype_of(int key) noexcept:
    return c.pyconv_dtype(key >> 8, key & 255, 1)


cdef Operand array_operand(object array, unsigned storages_allowed=0):
    """None unless `array` is one. One that is stored in a way that is not allowed is copied."""
    found = HOST if cnp.PyArray_CheckExact(array) else LIBRARIES.get(type(array), False)
    cdef Library library = find_library(array) if found is False else <Library>found
    if library is None:
        return None
    cdef Operand operand = Operand.__new__(Operand)
    operand.array, operand.library, operand.storages_allowed = array, library, storages_allowed
    library.view(operand)
    return operand


cdef Operand familiar_operand(object array):
    """None unless it is of a kind that has been met, and the core can read it as it is."""
    found = HOST if cnp.PyArray_CheckExact(array) else LIBRARIES.get(type(array))
    if found is None:
        return None
    cdef Operand operand = Operand.__new__(Operand)
    operand.array, operand.library, operand.storages_allowed = array, <Library>found, ~0u
    try:
        operand.library.view(operand)
    except (TypeError, ValueError):
        return None
    return None if operand.storage else operand


cdef bint can_write(Operand operand) except -1:
    """Not every producer says when it exports a copy, but then two exports differ in address."""
    if not operand.writable:
        return False
    if operand.library is HOST and not cnp.PyArray_Check(operand.array):
        first, second = np.asarray(operand.array), np.asarray(operand.array)
        return first.size == 0 or np.may_share_memory(first, second)
    if operand.library is DLPACK and 0 not in shape_of(&operand.tensor):
        again = array_operand(operand.array)
        return again.tensor.data == operand.tensor.data
    return True


cdef int check_writable(Operand operand) except -1:
    if not can_write(operand):
        raise ValueError("is read-only, or gives out only a copy of itself; give a writable array")
    return 0


cdef object bytes_written(Operand output):
    """An ndarray over the caller's own memory."""
    if output.library is HOST:
        return np.asarray(output.array)
    return new_ndarray(np.dtype(f"V{output.tensor.dtype.bits // 8}"), &output.tensor,
                       output.tensor.data)


cdef int check_copied_output(Operand output, Operand last, int count) except -1:
    """Refuses one that overlaps itself, or another of the `count` outputs chained from `last`."""
    array = bytes_written(output)
    extent = array.itemsize
    for step, size in sorted(zip(map(abs, array.strides), array.shape)):
        if size > 1 and step < extent and array.size:
            raise ValueError("has elements that share memory; give an ordinary array")
        extent += step * (size - 1)
    for _ in range(count):
        if last is not output and last.tensor.device.type == c.PYCONV_CPU:
            if np.shares_memory(array, bytes_written(last)):
                raise ValueError("has arrays that overlap in memory; give separate ones")
        last = last.previous
    return 0


cdef Operand numbers_operand(object numbers, int key, Operand model):
    """A scalar or nested list with the keyed type, on the device of `model` if there is one."""
    values = _dtypes.from_numbers(numbers, key)
    if model is not None and model.tensor.device.type == c.PYCONV_CUDA:
        return numbers_on_gpu(np.asarray(values, order="C"), key, model)
    operand = array_operand(values)
    operand.tensor.dtype = dtype_of(key)
    return operand


cdef Operand numbers_on_gpu(cnp.ndarray values, int key, Operand model):
    """They take `model`'s allocator and stream, so that a CUDA graph can capture them."""
    cdef Operand dense = Operand.__new__(Operand)
    cdef int device = model.tensor.device.id
    view_ndarray(dense, values, key)
    dense.tensor.device = model.tensor.device
    operand = array_operand(model.library.temporary(model, &dense.tensor))
    check(c.pyconv_internal_gpu_write(
        device, operand.library.current_stream(device), operand.tensor.data, dense.tensor.data,
        cnp.PyArray_NBYTES(values)))
    return operand


cdef Operand shape_operand(tuple shape):
    """A tensor with no type, which the core takes for its shape alone."""
    cdef Operand operand = Operand.__new__(Operand)
    check_rank(len(shape))
    try:
        for axis, size in enumerate(shape):
            operand.numbers[axis] = operator.index(size)
    except OverflowError:
        raise ValueError(f"has shape {shape}, too large: sizes overflow 64 bits") from None
    operand.tensor.ndim = len(shape)
    operand.tensor.shape = operand.numbers
    return operand


cdef Operand indices_operand(Operand given):
    """Pooling's indices as the core takes them."""
    if given.library.has_int32_indices and key_of(&given.tensor) == _dtypes.INT32:
        return array_operand(given.library.widened(given.array))
    return given


cdef Operand required_operand(object array):
    operand = array_operand(array)
    return array_operand(np.asarray(array)) if operand is None else operand


def is_writable(array):
    """Whether `array` can be an `out`."""
    return can_write(required_operand(array))


def is_array(array):
    """Whether it is an array of any kind, rather than a scalar or a list."""
    return is_dask(array) or array_operand(array) is not None


def describe_array(array):
    """The shape and the NumPy type of an array of any kind, and whether it is on a GPU."""
    if is_dask(array):
        if any([size != size for size in array.shape]):
            raise ValueError("a Dask array has chunks of unknown size; call compute_chunk_sizes()")
        return array.shape, array.dtype.newbyteorder("="), False
    cdef Operand operand = required_operand(array)
    return (tuple(shape_of(&operand.tensor)), _dtypes.numpy_type(key_of(&operand.tensor)),
            operand.tensor.device.type == c.PYCONV_CUDA)


cdef tuple bounds_of(object array):
    """The addresses of its lowest byte and past its highest."""
    cdef Operand operand = required_operand(array)
    cdef const pyconv_tensor* tensor = &operand.tensor
    cdef int64_t size = tensor.dtype.bits // 8
    spans = [(tensor.shape[axis] - 1) * tensor.strides[axis] * size for axis in range(tensor.ndim)]
    start = <uintptr_t>tensor.data
    return (start + sum([min(span, 0) for span in spans]),
            start + sum([max(span, 0) for span in spans]) + size)


def may_overlap(a, b):
    """Whether the memory that one array spans meets the other's."""
    (a_low, a_high), (b_low, b_high) = bounds_of(a), bounds_of(b)
    return a_low < b_high and b_low < a_high


def empty(model, shape, dtype=None, bint keep_order=False):
    """An uninitialised array of `model`'s kind and device, and by default its type.

    It is row-major, unless `keep_order` is set and `model`, of equal rank, is channels-last.
    """
    cdef Operand like = required_operand(model), new = Operand.__new__(Operand)
    cdef Operand size = shape_operand(tuple(shape))
    size.tensor.device = like.tensor.device
    size.tensor.dtype = like.tensor.dtype if dtype is None else dtype_of(
        _dtypes.key_of(np.dtype(dtype)))
    new.adopt(&size.tensor)
    cdef int last = new.tensor.ndim - 1
    cdef int64_t* strides = &new.numbers[last + 1]
    if keep_order and last > 1 and like.tensor.strides[1] == 1 < like.tensor.strides[last]:
        strides[1] = 1
        for axis in range(2, last + 1):
            strides[axis] *= new.tensor.shape[1]
    return like.library.empty(like, &new.tensor)


def to_device(array, device):
    """Returns `array` on `device`: a NumPy array for "cpu", a `DeviceArray` for "cuda" or "cuda:1".

    The shape, type and memory order are kept. A NumPy array or `DeviceArray` that is already there
    is returned as it is; anything else is copied.
    """
    cdef Operand operand
    cdef int target
    try:
        target = parse_device(device)
    except ValueError as error:
        raise ValueError(f"to_device: {error}") from None
    try:
        operand = required_operand(array)
        if operand.library is OWN and operand.tensor.device.id == target:
            return array
        dtype = _dtypes.numpy_type(key_of(&operand.tensor))
    except (TypeError, ValueError) as error:
        raise type(error)(f"to_device: array {error}") from None
    cdef int key = key_of(&operand.tensor), source = operand.tensor.device.id
    if operand.tensor.device.type == c.PYCONV_CUDA:
        check(c.pyconv_internal_gpu_join(source, NULL, operand.library.current_stream(source)))
        host = download(&operand.tensor)
    elif operand.library is HOST:
        host = np.asarray(operand.array)
    elif operand.tensor.device.type == c.PYCONV_CPU:
        host = new_ndarray(dtype, &operand.tensor, operand.tensor.data).copy("K")
    else:
        raise TypeError("to_device: array is neither in host memory nor on a CUDA GPU")
    return host if target < 0 else upload(host, key, target)


to_device.__module__ = "pyconv"  # the name under which a pickled DeviceArray finds it
