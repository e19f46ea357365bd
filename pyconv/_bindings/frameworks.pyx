"""The arrays of PyTorch, CuPy and JAX. This is imported when the first of them is met."""

cimport cython
from cpython.object cimport PyObject, PyObject_CallFunctionObjArgs
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcmp

from pyconv._bindings cimport c
from pyconv._bindings.arrays cimport (
    DLPackProducer, Library, Operand, key_on_gpu, view_gpu_memory
)
from pyconv._bindings.c cimport pyconv_tensor
from pyconv._bindings.device cimport (
    aligned_ndarray, byte_strides_of, key_of, shape_of, size_in_bytes
)

import sys
from functools import cache

import numpy as np

from pyconv import _dtypes

cdef enum:
    MAX_TEMPLATES = 512


cdef bint same_layout(const pyconv_tensor* a, const pyconv_tensor* b) noexcept:
    return (key_of(a) == key_of(b) and a.ndim == b.ndim
            and a.device.type == b.device.type and a.device.id == b.device.id
            and not memcmp(a.shape, b.shape, a.ndim * sizeof(int64_t))
            and not memcmp(a.strides, b.strides, a.ndim * sizeof(int64_t)))


cdef int64_t layout_hash(const pyconv_tensor* layout) noexcept:
    cdef int axis
    cdef uint64_t mixed = key_of(layout) << 16 | layout.device.id << 8 | layout.device.type
    for axis in range(layout.ndim):
        mixed = (mixed * 1000003 + layout.shape[axis]) * 1000003 + layout.strides[axis]
    return mixed


@cython.final
cdef class Torch(Library):
    """PyTorch tensors, through DLPack's C exchange interface.

    What every call needs of PyTorch goes through Python's C API, as Cython would build a bound
    method and a tuple of arguments each time.
    """

    cdef object torch, Tensor, empty_like, is_grad_enabled, is_neg
    cdef dict types, forward_ad  # the latter is that module's globals
    cdef dict templates  # Operands, by `layout_hash`
    cdef c.DLPackExchangeAPI* exchange

    def __cinit__(self, torch):
        if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
            raise TypeError(f"is from PyTorch {torch.__version__}; pyconv needs 2.10 or later")
        self.torch, self.Tensor, self.empty_like = torch, torch.Tensor, torch.empty_like
        self.is_grad_enabled, self.is_neg = torch.is_grad_enabled, torch.Tensor.is_neg
        self.templates, self.forward_ad = {}, torch.autograd.forward_ad.__dict__
        self.shows_stream = self.lends_scratch = True
        self.exchange = <c.DLPackExchangeAPI*>PyCapsule_GetPointer(
            torch.Tensor.__dlpack_c_exchange_api__, "dlpack_exchange_api")
        if self.exchange.header.version.major != c.DLPACK_MAJOR_VERSION:
            raise TypeError(f"is from PyTorch {torch.__version__}, whose DLPack is too new")
        names = "float64 float32 float16 complex128 complex64 int64 int32 uint8".split()
        names += "int16 int8 uint64 uint32 uint16 bool".split()
        self.types = {_dtypes.key_of(np.dtype(name)): getattr(torch, name) for name in names}
        self.types[_dtypes.BFLOAT16] = torch.bfloat16

    cdef int view(self, Operand operand) except -1:
        cdef pyconv_tensor tensor
        array = operand.array
        if array.requires_grad and self.is_grad_enabled():
            raise TypeError(
                "is a PyTorch tensor that records gradients, which this call would lose; "
                "detach() it, or use pyconv.torch for autograd")
        if self.forward_ad.get("_current_level") != -1 and self.has_tangent(array):
            raise TypeError(
                "is a PyTorch tensor with a forward-mode tangent, which this call would lose; "
                "detach() it, or use pyconv.torch and reverse mode")
        try:
            self.exchange.dltensor_from_py_object_no_sync(<void*>array, <c.DLTensor*>&tensor)
        except (BufferError, RuntimeError) as error:
            raise TypeError(f"is not a strided tensor in memory: {error}") from None
        if PyObject_CallFunctionObjArgs(self.is_neg, <PyObject*>array, NULL):
            operand.storage |= c.PYCONV_STORED_NEGATED
        if tensor.dtype.code == c.PYCONV_COMPLEX and array.is_conj():
            operand.storage |= c.PYCONV_STORED_CONJUGATED
        operand.writable = not operand.storage
        if operand.storage and (
                operand.storage & ~operand.storages_allowed or tensor.dtype.code <= c.PYCONV_UINT):
            operand.memory, operand.storage = array.resolve_conj().resolve_neg(), 0
            self.exchange.dltensor_from_py_object_no_sync(
                <void*>operand.memory, <c.DLTensor*>&tensor)
        return operand.adopt(&tensor)

    cdef bint has_tangent(self, object array) except -1:
        return self.forward_ad["unpack_dual"](array).tangent is not None

    cdef object empty(self, Operand model, const pyconv_tensor* layout):
        try:
            if same_layout(layout, &model.tensor):
                like = model.array
            elif type(model.array) is self.Tensor:
                like = self.template(model, layout)
            else:  # a subclass, which decides the type of its results
                return self.new_tensor(model, layout)
            return PyObject_CallFunctionObjArgs(self.empty_like, <PyObject*>like, NULL)
        except RuntimeError as error:
            if "memory" not in str(error):
                raise
            raise MemoryError(str(error)) from None

    cdef object new_tensor(self, Operand model, const pyconv_tensor* layout):
        strides = [layout.strides[axis] for axis in range(layout.ndim)]
        return model.array.new_empty_strided(
            shape_of(layout), strides, dtype=self.types[key_of(layout)])

    cdef object template(self, Operand model, const pyconv_tensor* layout):
        """A tensor with `layout` and no memory, whose elements must never be read.

        It is for `empty_like`, which is much quicker than any function that parses sizes.
        """
        cdef object key = layout_hash(layout)
        cdef Operand kept = <Operand>self.templates.get(key)
        if kept is None or not same_layout(layout, &kept.tensor):
            kept = Operand.__new__(Operand)
            kept.adopt(layout)
            kept.array = self.new_tensor(model, layout)
            kept.array.untyped_storage().resize_(0)
            if len(self.templates) >= MAX_TEMPLATES:
                self.templates = {}
            if type(kept.array) is self.Tensor:  # which under a dispatch mode it may not be
                self.templates[key] = kept
        return kept.array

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


@cython.final
cdef class CuPy(Library):
    """CuPy arrays, through their attributes: their DLPack export garbles negative strides.

    A result is bare memory until its kernels are launched, so the GPU does not wait for its array.
    """

    cdef object cuda, ndarray, alloc, get_device_id, get_current_stream
    cdef object seen_dtype  # the type of the last array viewed, as a dtype and as a key
    cdef int seen_key

    def __cinit__(self, cupy):
        self.cuda, self.ndarray, self.alloc = cupy.cuda, cupy.ndarray, cupy.cuda.alloc
        self.get_device_id = cupy.cuda.get_device_id
        self.get_current_stream = cupy.cuda.get_current_stream
        self.shows_stream = self.lends_scratch = self.hands_over = True

    cdef int view(self, Operand operand) except -1:
        array = operand.array
        memory, dtype = array.data, array.dtype
        if dtype is not self.seen_dtype:
            self.seen_key, self.seen_dtype = key_on_gpu(dtype), dtype
        operand.writable = True
        cdef int key = self.seen_key
        return view_gpu_memory(
            operand, memory.ptr, memory.device_id, key, array.shape, array.strides)

    cdef object reserve(self, Operand model, const pyconv_tensor* layout, bint is_temporary):
        """A graph must own a temporary, or a replay would write to memory that was lent again."""
        if layout.device.id != <int>self.get_device_id():
            with self.cuda.Device(layout.device.id):
                return self.reserve(model, layout, is_temporary)
        if is_temporary:
            stream = self.get_current_stream(layout.device.id)
            if stream.ptr and stream.is_capturing():
                return self.cuda.malloc_async(size_in_bytes(layout))
        return self.alloc(size_in_bytes(layout))

    cdef object hand_over(self, Operand model, object memory, const pyconv_tensor* layout,
                          bint are_indices):
        dtype = _dtypes.numpy_type(key_of(layout))
        return self.ndarray(shape_of(layout), dtype, memory, byte_strides_of(layout))

    cdef object empty(self, Operand model, const pyconv_tensor* layout):
        return self.hand_over(model, self.reserve(model, layout, False), layout, False)

    cdef object temporary(self, Operand model, const pyconv_tensor* layout):
        return self.hand_over(model, self.reserve(model, layout, True), layout, False)

    cdef void* address_of(self, object memory) except? NULL:
        return <void*><uintptr_t>memory.ptr

    cdef void* current_stream(self, int device) except? NULL:
        return <void*><uintptr_t>self.get_current_stream(device).ptr


cdef class Jax(DLPackProducer):
    """JAX arrays. They are immutable, so a result is made in pyconv's memory and then handed over.

    JAX narrows 64-bit types on the quiet unless `enable_x64` is in force.
    """

    cdef object jax

    def __cinit__(self, jax):
        if not hasattr(jax, "enable_x64"):
            raise TypeError(f"is from JAX {jax.__version__}; pyconv needs 0.8 or later")
        self.jax, self.hands_over, self.has_int32_indices = jax, True, True

    cdef int view(self, Operand operand) except -1:
        if isinstance(operand.array, self.jax.core.Tracer):
            raise TypeError(
                "is a JAX tracer, which has no values; under jit, grad and vmap, use pyconv.jax "
                "or jax.pure_callback")
        operand.array.block_until_ready()
        DLPackProducer.view(self, operand)
        operand.writable = False
        return 0

    cdef object empty(self, Operand model, const pyconv_tensor* layout):
        if layout.device.type == c.PYCONV_CUDA:
            return Library.empty(self, model, layout)
        return aligned_ndarray(_dtypes.numpy_type(key_of(layout)), layout)  # or JAX would copy it

    cdef object hand_over(self, Operand model, object array, const pyconv_tensor* layout,
                          bint are_indices):
        (device,) = model.array.devices()
        with self.jax.enable_x64(True):
            if array.size == 0:  # whose address means nothing
                array = np.empty(array.shape, array.dtype)
            if isinstance(array, np.ndarray):
                array = self.jax.device_put(array, device, may_alias=True)
            else:
                array = self.jax.numpy.from_dlpack(array)
            return array.astype(np.int32) if are_indices else array

    cdef object widened(self, object indices):
        with self.jax.enable_x64(True):
            return indices.astype(np.int64)


@cache
def library_for(name):
    """The library of a framework that the caller has imported."""
    return {"torch": Torch, "cupy": CuPy, "jax": Jax}[name](sys.modules[name])
