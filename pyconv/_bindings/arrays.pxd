from libc.stdint cimport int64_t, uintptr_t

from pyconv._bindings.c cimport pyconv_tensor

cdef enum:
    MAX_RANK = 12
    MAX_OPERANDS = 12


cdef class Library


cdef class Operand:
    cdef object array  # the caller's, or a new one
    cdef object memory  # keeps the tensor's memory alive, if `array` does not
    cdef Library library
    cdef Operand previous  # of the same call
    cdef bint writable
    cdef unsigned storage, storages_allowed  # sums of PYCONV_STORED_SWAPPED and so on
    cdef bint is_copy  # `memory` is an ndarray that stands in for `array`
    cdef pyconv_tensor tensor
    cdef int64_t[2 * MAX_RANK] numbers

    cdef int adopt(self, const pyconv_tensor* tensor) except -1


cdef class Library:
    cdef bint shows_stream  # else a call waits for its own work
    cdef bint lends_scratch  # through `reserve`; else the core allocates it
    cdef bint hands_over  # results are arrays of its own only after `hand_over`
    cdef bint has_int32_indices
    cdef int made_key  # the type of the last new ndarray, as a key and as a dtype
    cdef object made_dtype

    cdef int view(self, Operand operand) except -1
    cdef object empty(self, Operand model, const pyconv_tensor* layout)
    cdef object reserve(self, Operand model, const pyconv_tensor* layout, bint is_temporary)
    cdef object temporary(self, Operand model, const pyconv_tensor* layout)
    cdef void* address_of(self, object array) except? NULL
    cdef int note_write(self, object array) except -1
    cdef void* current_stream(self, int device) except? NULL
    cdef object hand_over(self, Operand model, object array, const pyconv_tensor* layout,
                          bint are_indices)
    cdef object widened(self, object indices)


cdef class DLPackProducer(Library):
    pass


cdef int key_on_gpu(object dtype) except -1
cdef int view_gpu_memory(Operand operand, uintptr_t address, int device, int key, tuple shape,
                         tuple strides) except -1
cdef Operand array_operand(object array, unsigned storages_allowed=*)
cdef Operand familiar_operand(object array)
cdef int check_writable(Operand operand) except -1
cdef int check_copied_output(Operand output, Operand last, int count) except -1
cdef Operand indices_operand(Operand given)
cdef Operand numbers_operand(object numbers, int key, Operand model)
cdef Operand shape_operand(tuple shape)
