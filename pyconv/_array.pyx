"""Any array as a C tensor, without a copy; and new arrays of the same kind.

Errors raised here lack their subject ("has type ..."): the caller puts the function's and the
argument's names in front.
"""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.object cimport PyObject, PyObject_CallFunctionObjArgs, PyObject_CallMethodObjArgs
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcmp

from pyconv cimport _c as c
from pyconv._c cimport check, pyconv_tensor
from pyconv._device cimport (
    DeviceArray, describe, download, empty_on_gpu, key_of, new_ndarray, upload
)

import operator
import sys

import numpy as np

from pyconv import _dtypes
from pyconv._device import parse_device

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

    cdef void* address_of(self, object array) except? NULL:
        """The first element of an array that `empty` made."""
        if type(array) is DeviceArray:
            return cnp.PyArray_DATA((<DeviceArray>array).phantom)
        return cnp.PyArray_DATA(<cnp.ndarray>array)

    cdef int note_write(self, object array) except -1:
        """Called when a caller's array has been used as `out`."""
        return 0

    cdef void* current_stream(self, int device) except? NULL:
        """The stream in whose order this library's arrays are ready, and are freed."""
        return NULL

    cdef bint allocates_workspace(self) noexcept:
        """Whether GPU scratch should come from `empty` too, and not from the core."""
        return False


cdef int view_ndarray(Operand operand, cnp.ndarray array, int key) except -1:
    check_rank(cnp.PyArray_NDIM(array))
    describe(array, key, operand.numbers, &operand.tensor)
    operand.tensor.device = c.pyconv_device(c.PYCONV_CPU, 0)
    return 0


cdef class Host(Library):
    """NumPy arrays, and whatever else NumPy can view: buffers, and objects with `__array__`."""

    cdef object seen_dtype  # the type of the last array viewed, as a dtype and as a key
    cdef int seen_key

    cdef int view(self, Operand operand) except -1:
        if not cnp.PyArray_Check(operand.array):
            operand.memory = np.asarray(operand.array)
        cdef cnp.ndarray array = <cnp.ndarray>(
            operand.array if operand.memory is None else operand.memory)
        operand.writable = cnp.PyArray_ISWRITEABLE(array)
        if not (cnp.PyArray_ISALIGNED(array) and cnp.PyArray_ISNOTSWAPPED(array)):
            operand.memory = array = array.astype(array.dtype.newbyteorder("="))
            operand.is_copy = True
        dtype = <object>cnp.PyArray_DESCR(array)
        if dtype is not self.seen_dtype:
            self.seen_key, self.seen_dtype = _dtypes.key_of(dtype), dtype
        return view_ndarray(operand, array, self.seen_key)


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
        operand.memory = capsule  # whose own destructor lets go of the tensor
        if PyCapsule_IsValid(capsule, "dltensor"):
            operand.writable = False  # such a capsule cannot say
            return operand.adopt(<pyconv_tensor*>PyCapsule_GetPointer(capsule, "dltensor"))
        managed = <c.DLManagedTensorVersioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        operand.writable = not managed.flags & c.DLPACK_FLAG_BITMASK_READ_ONLY
        return operand.adopt(<pyconv_tensor*>&managed.dl_tensor)


cdef class CudaInterfaceProducer(Library):
    """Any array with `__cuda_array_interface__`."""

    cdef int view(self, Operand operand) except -1:
        cdef pyconv_tensor tensor
        interface = operand.array.__cuda_array_interface__
        address, read_only = interface["data"]
        dtype = np.dtype(interface["typestr"])
        strides = interface.get("strides") or ()
        if not dtype.isnative or any([step % dtype.itemsize for step in strides]):
            raise TypeError("is byte-swapped or unaligned, which a GPU array cannot be")
        cdef Operand shape = shape_operand(tuple(interface["shape"]))
        cdef Operand steps = shape_operand(tuple([step // dtype.itemsize for step in strides]))
        tensor = shape.tensor
        tensor.strides = steps.tensor.shape if strides else NULL
        tensor.data = <void*><uintptr_t>address
        tensor.dtype = dtype_of(_dtypes.key_of(dtype))
        tensor.device.type = c.PYCONV_CUDA
        check(c.pyconv_internal_gpu_of(tensor.data, &tensor.device.id))
        if interface.get("stream"):
            check(c.pyconv_internal_gpu_join(
                tensor.device.id, NULL, <void*><uintptr_t>interface["stream"]))
        operand.writable = not read_only
        return operand.adopt(&tensor)


cdef bint same_layout(const pyconv_tensor* a, const pyconv_tensor* b) noexcept:
    return (key_of(a) == key_of(b) and a.ndim == b.ndim
            and not memcmp(a.shape, b.shape, a.ndim * sizeof(int64_t))
            and not memcmp(a.strides, b.strides, a.ndim * sizeof(int64_t)))


cdef class Torch(Library):
    """PyTorch tensors, through DLPack's C exchange interface.

    What every call needs of PyTorch goes through Python's C API, which builds no bound method and
    no tuple of arguments.
    """

    cdef object torch, empty_like
    cdef dict types
    cdef c.DLPackExchangeAPI* exchange

    def __cinit__(self, torch):
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            raise TypeError(f"is from PyTorch {torch.__version__}; pyconv needs 2.10 or later")
        self.torch, self.empty_like = torch, torch.empty_like
        self.exchange = <c.DLPackExchangeAPI*>PyCapsule_GetPointer(
            torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api")
        names = "float64", "float32", "float16", "int64", "int32", "uint8"
        self.types = {_dtypes.key_of(np.dtype(name)): getattr(torch, name) for name in names}
        self.types[_dtypes.BFLOAT16] = torch.bfloat16

    cdef int view(self, Operand operand) except -1:
        cdef pyconv_tensor tensor
        array = operand.array
        if array.requires_grad and self.torch.is_grad_enabled():
            raise TypeError(
                "is a PyTorch tensor that records gradients, which this call would lose; "
                "detach() it, or use pyconv.torch for autograd")
        operand.writable = not PyObject_CallMethodObjArgs(array, "is_neg", NULL)
        if not operand.writable:
            operand.memory = array = array.resolve_neg()
        try:
            self.exchange.dltensor_from_py_object_no_sync(<void*>array, <c.DLTensor*>&tensor)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"is not a strided tensor in memory: {error}") from None
        return operand.adopt(&tensor)

    cdef object empty(self, Operand model, const pyconv_tensor* layout):
        try:
            if same_layout(layout, &model.tensor):
                return PyObject_CallFunctionObjArgs(self.empty_like, <PyObject*>model.array, NULL)
            shape = [layout.shape[axis] for axis in range(layout.ndim)]
            strides = [layout.strides[axis] for axis in range(layout.ndim)]
            if key_of(layout) == key_of(&model.tensor):
                return PyObject_CallMethodObjArgs(
                    model.array, "new_empty_strided", <PyObject*>shape, <PyObject*>strides, NULL)
            return model.array.new_empty_strided(shape, strides, dtype=self.types[key_of(layout)])
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(str(error)) from None

    cdef void* address_of(self, object array) except? NULL:
        cdef pyconv_tensor tensor
        self.exchange.dltensor_from_py_object_no_sync(<void*>array, <c.DLTensor*>&tensor)
        return <char*>tensor.data + tensor.byte_offset

    cdef int note_write(self, object array) except -1:
        """Lets autograd refuse a backward pass that would need the old values."""
        self.torch.autograd.graph.increment_version(array)
        return 0

    cdef void* current_stream(self, int device) except? NULL:
        cdef void* stream
        self.exchange.current_work_stream(c.PYCONV_CUDA, device, &stream)
        return stream

    cdef bint allocates_workspace(self) noexcept:
        return True


cdef Library HOST = Host(), OWN = Own()
cdef Library DLPACK = DLPackProducer(), CUDA_INTERFACE = CudaInterfaceProducer()
OWN.shows_stream = True
cdef dict LIBRARIES = {np.ndarray: HOST, DeviceArray: OWN, float: None, int: None, list: None}


cdef Library find_library(object array):
    """None for scalars, nested lists and anything else that is not an array."""
    cdef Library library
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        library = Torch(torch)
        library.shows_stream = True
        if type(array) in (torch.Tensor, torch.nn.Parameter):
            LIBRARIES[type(array)] = library
        return library
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("is a masked array; fill it first, as with array.filled(0)")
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


cdef Operand array_operand(object array):
    """None unless `array` is one."""
    found = LIBRARIES.get(type(array), False)
    cdef Library library = find_library(array) if found is False else <Library>found
    if library is None:
        return None
    cdef Operand operand = Operand.__new__(Operand)
    operand.array, operand.library = array, library
    library.view(operand)
    return operand


cdef Operand numbers_operand(object numbers, int key, Operand model):
    """A scalar or nested list with the keyed type, on the device of `model` if there is one."""
    values = _dtypes.from_numbers(numbers, key)
    if model is not None and model.tensor.device.type == c.PYCONV_CUDA:
        return array_operand(upload(values, key, model.tensor.device.id))
    operand = array_operand(values)
    operand.tensor.dtype = dtype_of(key)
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


cdef Operand required_operand(object array):
    operand = array_operand(array)
    return array_operand(np.asarray(array)) if operand is None else operand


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
    except (TypeError, ValueError) as error:
        raise type(error)(f"to_device: array {error}") from None
    cdef int key = key_of(&operand.tensor), source = operand.tensor.device.id
    if operand.tensor.device.type == c.PYCONV_CUDA:
        if operand.library is OWN and source == target:
            return array
        check(c.pyconv_internal_gpu_join(source, NULL, operand.library.current_stream(source)))
        host = download(&operand.tensor)
    elif operand.library is HOST:
        host = np.asarray(operand.array)
    elif operand.tensor.device.type == c.PYCONV_CPU:
        host = new_ndarray(_dtypes.numpy_type(key), &operand.tensor, operand.tensor.data).copy("K")
    else:
        raise TypeError("to_device: array is neither in host memory nor on a CUDA GPU")
    return host if target < 0 else upload(host, key, target)
