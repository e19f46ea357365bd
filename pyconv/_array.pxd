from libc.stdint cimport int64_t

from pyconv._c cimport pyconv_tensor

cdef enum:
    MAX_RANK = 12
    MAX_OPERANDS = 10


cdef class Library


cdef class Operand:
    cdef object array  # the caller's, or a new one
    cdef object memory  # keeps the tensor's memory alive, if `array` does not
    cdef Library library
    cdef Operand previous  # of the same call
    cdef bint writable
    cdef bint is_copy  # `memory` is an ndarray that stands in for `array`
    cdef pyconv_tensor tensor
    cdef int64_t[2 * MAX_RANK] numbers

    cdef int adopt(self, const pyconv_tensor* tensor) except -1


cdef class Library:
    cdef bint shows_stream
    cdef int made_key  # the type of the last new ndarray, as a key and as a dtype
    cdef object made_dtype

    cdef int view(self, Operand operand) except -1
    cdef object empty(self, Operand model, const pyconv_tensor* layout)
    cdef void* address_of(self, object array) except? NULL
    cdef int note_write(self, object array) except -1
    cdef void* current_stream(self, int device) except? NULL
    cdef bint allocates_workspace(self) noexcept


cdef Operand array_operand(object array)
cdef Operand numbers_operand(object numbers, int key, Operand model)
cdef Operand shape_operand(tuple shape)
