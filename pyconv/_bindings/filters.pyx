# cython: binding=False, boundscheck=False, wraparound=False
"""The core's filter, and two ways to remember what was made of a call's arguments. A GPU can filter
an image sooner than Python can read those."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT64_MAX
from libc.string cimport memset

from pyconv._bindings cimport c
from pyconv._bindings.arrays cimport Operand, familiar_operand
from pyconv._bindings.c cimport check, pyconv_options, pyconv_plan, pyconv_tensor
from pyconv._bindings.calls cimport perform_filter, run_filter
from pyconv._bindings.keys cimport (
    Key, add_contents, add_identity, add_layout, add_value, finished
)
from pyconv._bindings.options cimport integer, set_algorithm, set_axes, set_by_name

import numpy as np

from pyconv import _dtypes

cnp.import_array()

cdef enum:
    CAPACITY = 128

cdef dict FILTER_KINDS = {"correlate": 0, "separable": 1, "mean": 2, "max": 3, "min": 4}
cdef pyconv_tensor UNDECIDED  # all zeros: an output for the plan to lay out


cdef int set_filter(pyconv_options* options, f, dtype, algorithm) except -1:
    cdef int key = _dtypes.key_of(dtype)
    memset(options, 0, sizeof(pyconv_options))
    options.struct_size = sizeof(pyconv_options)
    options.filter = FILTER_KINDS[f.kind]
    options.filter_flags = (<bint>f.flip | <bint>f.conjugate << 1 | <bint>f.skip_zeros << 2
                            | <bint>f.magnitude << 3)
    options.result_type = c.pyconv_dtype(key >> 8, key & 255, 1)
    options.has_workspace_limit, options.workspace_limit = True, INT64_MAX
    options.has_padding_value = True
    value, up = f.padding_value, f.up
    options.padding_value, options.padding_value_imag = value.real, value.imag
    try:
        if f.axes:
            set_axes(&options.filter_axes, "axes", f.axes)
            set_axes(&options.kernel_size, "size", f.sizes)
            set_axes(&options.padding_before, "origin", f.before)
            set_axes(&options.output_size, "output_size", f.output_size)
            modes = []
            for mode in f.modes:
                set_by_name(options, "padding_mode", mode)
                modes.append(options.padding_mode)
            set_axes(&options.padding_modes, "mode", modes)
            set_axes(&options.stride, "down", f.down)
        options.upsampling = min(integer("up", up), INT32_MAX)
        if options.upsampling != up:
            raise ValueError(f"up is {up}; the limit is {INT32_MAX}")
        set_algorithm(options, algorithm)
    except (TypeError, ValueError) as error:
        raise type(error)(f"filter: {error}") from None
    return 0


cdef object without_gaps(object w):
    """A GPU would be sent them too."""
    return w.copy() if type(w) is np.ndarray and not w.flags.forc else w


def filter(f, x, w, out, dtype, algorithm, stream, /):
    """`f` is a `Filter`, and `w` stands for its weights."""
    cdef pyconv_options options
    set_filter(&options, f, dtype, algorithm)
    return perform_filter(&options, x, without_gaps(w), out, stream)


cdef class Memo:
    cdef object function
    cdef dict known

    def __init__(self, function):
        self.function, self.known = function, {}

    cdef int keep(self, bytes key, object value) except -1:
        if len(self.known) >= CAPACITY:
            self.known = {}
        self.known[key] = value
        return 0


cdef bytes key_of_values(tuple values):
    cdef Key key
    key.size = 0
    add_value(&key, values)
    return finished(&key)


@cython.final
cdef class remembered(Memo):
    """Decorates a function whose result depends only on the values of its positional arguments.

    The result must not share memory with them, and no caller may change it.
    """

    def __call__(self, *options):
        key = key_of_values(options)
        result = self.known.get(key)
        if result is None:
            result = self.function(*options)
            if key is not None and key == key_of_values(options):  # or another thread changed them
                self.keep(key, result)
        return result


@cython.final
cdef class Planned:
    """A job's plan, for any arrays with the layouts of its own."""

    cdef pyconv_plan* plan
    cdef Operand weights  # if the job had some that were no argument

    def __dealloc__(self):
        c.pyconv_plan_destroy(self.plan)


cdef Planned planned(object job, Operand x, Operand w):
    cdef Planned made = Planned.__new__(Planned)
    cdef pyconv_options options
    cdef const pyconv_tensor* tensors[3]
    if w is None and job.weights is not None:
        native = job.weights.dtype.newbyteorder("=")
        w = made.weights = familiar_operand(job.weights.astype(native))
    tensors[0], tensors[1], tensors[2] = &x.tensor, NULL, &UNDECIDED
    if w is not None:
        tensors[1] = &w.tensor
    set_filter(&options, job.f, job.dtype, None)
    check(c.pyconv_plan_create(c.PYCONV_FILTER, &options, tensors, 2, tensors + 2, 1, &made.plan))
    return made


cdef bytes key_of_call(tuple arguments, Operand x, Operand w, bint with_contents):
    cdef Key key
    cdef Py_ssize_t index
    key.size = 0
    add_layout(&key, x)
    if w is not None:
        add_layout(&key, w)
    for index in range(1 if w is None else 2, len(arguments)):
        option = arguments[index]
        if type(option) is remembered:
            add_identity(&key, option)
        else:
            add_value(&key, option)
    if with_contents:
        add_contents(&key, <cnp.ndarray>w.array)
    return finished(&key)


@cython.final
cdef class repeatable(Memo):
    """Decorates a function that returns its result, or else a `Job` that makes it.

    Its first argument is an array, and its second may be a kernel. If the job filters the first
    into a new array, then a later call with the same layouts and options goes straight to the job's
    plan. So a job may depend on no array's values, but for a kernel's that is not its `weights`.
    """

    def __call__(self, *arguments):
        cdef Operand x = familiar_operand(arguments[0]), w = None
        cdef bint has_host_kernel = False
        key = full_key = None
        if x is not None:
            w = familiar_operand(arguments[1])
            key = full_key = key_of_call(arguments, x, w, False)
            found = self.known.get(key)
            has_host_kernel = w is not None and cnp.PyArray_CheckExact(w.array)
            if found is None and has_host_kernel:
                full_key = key_of_call(arguments, x, w, True)
                found = self.known.get(full_key)
            if found is not None:
                own = (<Planned>found).weights
                return run_filter((<Planned>found).plan, x, w if own is None else own)

        job = self.function(*arguments)
        if not isinstance(job, tuple):
            return job
        result = job.run()
        if key is None or job.x is not x.array or job.out is not None or not job.is_repeatable:
            return result
        if w is not None and without_gaps(job.weights) is w.array:
            self.keep(key, planned(job, x, w))
        elif full_key is not None and (w is None or has_host_kernel):
            made = planned(job, x, None)
            if full_key == key_of_call(arguments, x, w, has_host_kernel) and (
                    w is None or made.weights is not None):
                self.keep(full_key, made)
        return result
