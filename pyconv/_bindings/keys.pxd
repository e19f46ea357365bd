# The values of arguments as a string of bytes, under which to remember what was made of them.

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.float cimport PyFloat_AsDouble
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy

from pyconv._bindings.arrays cimport Operand
from pyconv._bindings.device cimport key_of

cdef extern from "Python.h":
    unsigned long PyType_GetFlags(type)
    unsigned long Py_TPFLAGS_HEAPTYPE

cdef enum:
    KEY_BYTES = 9216  # enough for a kernel of 1,024 doubles
    SPOILT = KEY_BYTES + 1  # the size of a key that is too long, or that cannot hold some value

ctypedef struct Key:
    Py_ssize_t size
    char data[KEY_BYTES]


cdef inline void add_bytes(Key* key, const void* data, Py_ssize_t size) noexcept:
    if size > KEY_BYTES - key.size:
        key.size = SPOILT
    else:
        memcpy(key.data + key.size, data, size)
        key.size += size


cdef inline void add_word(Key* key, int64_t word) noexcept:
    add_bytes(key, &word, sizeof(word))


cdef inline void add_identity(Key* key, object lasting) noexcept:
    add_word(key, <uintptr_t><void*>lasting)


cdef inline int add_value(Key* key, object value) except -1:
    """A value that could change and keep its bytes, as a tensor could, spoils the key."""
    cdef int overflow = 0
    cdef double number
    cdef Py_ssize_t length
    cdef const char* characters
    kind = type(value)
    if value is None or kind is bool:
        add_identity(key, value)
        return 0
    add_identity(key, kind)
    if kind is int:
        add_word(key, PyLong_AsLongLongAndOverflow(value, &overflow))
    elif kind is float:
        number = PyFloat_AsDouble(value)
        add_bytes(key, &number, sizeof(number))
    elif kind is str:
        characters = PyUnicode_AsUTF8AndSize(value, &length)
        add_word(key, length)
        add_bytes(key, characters, length)
    elif kind is tuple or kind is list or kind is dict:
        add_word(key, len(value))
        for item in value.items() if kind is dict else value:
            if key.size == SPOILT:
                break
            add_value(key, item)
    else:
        add_rarer_value(key, value)
    if overflow:
        key.size = SPOILT
    return 0


cdef inline int add_rarer_value(Key* key, object value) except -1:
    kind = type(value)
    if cnp.PyArray_CheckExact(value):
        add_contents(key, <cnp.ndarray>value)
    elif isinstance(value, cnp.dtype):
        add_dtype(key, <cnp.dtype>value)
    elif PyType_GetFlags(kind) & Py_TPFLAGS_HEAPTYPE:  # whose address may be used again
        key.size = SPOILT
    elif kind is complex or isinstance(value, cnp.number):
        add_contents(key, <cnp.ndarray>cnp.PyArray_FROM_O(value))
    elif kind is type and not PyType_GetFlags(<type>value) & Py_TPFLAGS_HEAPTYPE:
        add_identity(key, value)
    else:
        key.size = SPOILT
    return 0


cdef inline void add_dtype(Key* key, cnp.dtype dtype) noexcept:
    add_word(key, dtype.type_num << 8 | dtype.byteorder)
    if not cnp.PyTypeNum_ISNUMBER(dtype.type_num) and not cnp.PyTypeNum_ISUSERDEF(dtype.type_num):
        key.size = SPOILT


cdef inline int add_contents(Key* key, cnp.ndarray array) except -1:
    add_dtype(key, <cnp.dtype>cnp.PyArray_DESCR(array))
    add_word(key, cnp.PyArray_NDIM(array))
    add_bytes(key, cnp.PyArray_DIMS(array), cnp.PyArray_NDIM(array) * sizeof(cnp.npy_intp))
    if cnp.PyArray_NBYTES(array) > KEY_BYTES - key.size:
        key.size = SPOILT
    else:
        array = cnp.PyArray_GETCONTIGUOUS(array)
        add_bytes(key, cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    return 0


cdef inline void add_layout(Key* key, Operand operand) noexcept:
    """All that a plan depends on."""
    add_word(key, key_of(&operand.tensor) << 8 | operand.tensor.ndim << 1
             | (<uintptr_t>operand.tensor.data % 16 == 0))
    add_identity(key, type(operand.array))
    add_bytes(key, &operand.tensor.device, sizeof(operand.tensor.device))
    add_bytes(key, operand.numbers, 2 * operand.tensor.ndim * sizeof(int64_t))


cdef inline bytes finished(const Key* key):
    return None if key.size == SPOILT else PyBytes_FromStringAndSize(key.data, key.size)
