# cython: binding=False
"""Remembers what a function made of its options. A GPU can filter an image sooner than Python can
read those."""

cimport cython
cimport numpy as cnp

import numpy as np

cnp.import_array()

cdef enum:
    CAPACITY = 128
    MOST_BYTES = 8192  # of an array that is known by its contents

cdef frozenset PLAIN = frozenset([int, float, str, type(None), bool, complex, range])
cdef tuple NUMPY_SCALARS = (np.dtype, np.number)


cdef bint add_to_key(list key, object value) except -1:
    """False if the value could change and keep its key, as a tensor could."""
    kind = type(value)
    key.append(kind)
    if kind in PLAIN or isinstance(value, NUMPY_SCALARS):
        key.append(value)
        return True
    if cnp.PyArray_CheckExact(value):
        if cnp.PyArray_NBYTES(<cnp.ndarray>value) > MOST_BYTES or value.dtype.hasobject:
            return False
        key.append((value.dtype, value.shape, value.tobytes()))
        return True
    if kind is not tuple and kind is not list and kind is not dict:
        return False
    key.append(len(value))
    for item in value.items() if kind is dict else value:
        if not add_to_key(key, item):
            return False
    return True


cdef tuple key_of(tuple options):
    cdef list key = []
    return tuple(key) if add_to_key(key, options) else None


@cython.final
cdef class remembered:
    """Decorates a function whose result depends only on the values of its positional arguments.

    The result must not share memory with them, and no caller may change it.
    """

    cdef object function
    cdef dict results

    def __init__(self, function):
        self.function, self.results = function, {}

    def __call__(self, *options):
        key = key_of(options)
        result = self.results.get(key)
        if result is not None:
            return result
        result = self.function(*options)
        if key is not None and key == key_of(options):  # unless another thread changed them
            if len(self.results) >= CAPACITY:
                self.results = {}
            self.results[key] = result
        return result
