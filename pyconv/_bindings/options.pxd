# Python keywords into pyconv_options. Their form is checked here, and their values in the core.
# Errors lack the function's name, which the caller puts in front.
#
# Plain ints are dealt with first: under the stable ABI, entering a `try` costs several times what
# reading one does. A default name, which is the zero in the struct, is known by its identity.

from cpython.long cimport PyLong_AsDouble, PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t
from libc.string cimport strlen

from pyconv._bindings cimport c
from pyconv._bindings.c cimport pyconv_axes, pyconv_options


cdef inline const char* text(const char* option, object value) except NULL:
    """It lasts as long as `value`."""
    cdef Py_ssize_t length
    cdef const char* characters
    if isinstance(value, str):
        characters = PyUnicode_AsUTF8AndSize(value, &length)
        if <Py_ssize_t>strlen(characters) == length:
            return characters
    raise ValueError(f"{option.decode()} is {value!r}; it must be a name")


cdef inline int set_by_name(pyconv_options* options, const char* option, object value) except -1:
    if c.pyconv_set_option(options, option, text(option, value)) != c.PYCONV_OK:
        raise ValueError(c.pyconv_last_error().decode(errors="replace").partition(": ")[2])
    return 0


cdef inline int64_t integer(str name, object value) except? -1:
    cdef int overflow
    if type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        if not overflow:
            return number
    return converted_integer(name, value)


cdef inline int64_t converted_integer(str name, object value) except? -1:
    try:
        return PyNumber_Index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be an integer") from None
    except OverflowError:
        raise ValueError(f"{name} is {value}, too large: it overflows 64 bits") from None


cdef inline bint is_sequence(object value) except -1:
    if type(value) is int:
        return False
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) > 0


cdef inline int set_axes(pyconv_axes* axes, str name, object value) except -1:
    """From None, an int, or a sequence of ints."""
    if value is None:
        return 0
    if not is_sequence(value):
        axes.count = c.PYCONV_EVERY_AXIS
        axes.values[0] = integer(name, value)
        return 0
    axes.count = len(value)
    if axes.count == 0:
        raise ValueError(f"{name} is {value!r}; give one number, or one for each spatial axis")
    for axis in range(min(axes.count, 4)):
        axes.values[axis] = integer(name, value[axis])
    return 0


cdef inline int set_adjacent_axes(pyconv_options* options, object axes) except -1:
    """From an int, or a sequence of ints that count up by one."""
    cdef int64_t first
    if is_sequence(axes):
        numbers = [integer("axis", axis) for axis in axes]
        if not numbers or numbers != list(range(numbers[0], numbers[0] + len(numbers))):
            raise ValueError(f"axis is {axes!r}; give one axis, or adjacent ones in rising order")
        first, options.axis_count = numbers[0], len(numbers)
    else:
        first = integer("axis", axes)
    options.has_axis, options.axis = True, first
    if options.axis != first:
        raise ValueError(f"axis is {axes!r}; there is no such axis")
    return 0


cdef inline int set_padding(pyconv_options* options, object padding) except -1:
    if isinstance(padding, str):
        return set_by_name(options, "padding", padding)
    if not is_sequence(padding):
        set_axes(&options.padding_before, "padding", padding)
        options.padding_after = options.padding_before
        return 0
    before, after = [], []
    for entry in padding:
        if is_sequence(entry) and len(entry) != 2:
            raise ValueError(
                f"padding is {padding!r}; each entry must be an int or a (before, after) pair")
        before.append(entry[0] if is_sequence(entry) else entry)
        after.append(entry[1] if is_sequence(entry) else entry)
    set_axes(&options.padding_before, "padding", before)
    return set_axes(&options.padding_after, "padding", after)


cdef inline int set_padding_mode(pyconv_options* options, object mode, object value) except -1:
    if value is not None:
        options.has_padding_value = True
        options.padding_value = real("padding_value", value)
    return 0 if mode is "zeros" else set_by_name(options, "padding_mode", mode)


cdef inline int set_precision(pyconv_options* options, object precision) except -1:
    return 0 if precision is "full" else set_by_name(options, "precision", precision)


cdef inline int set_activation(pyconv_options* options, object activation) except -1:
    has_slope = isinstance(activation, (tuple, list)) and len(activation) == 2
    set_by_name(options, "activation", activation[0] if has_slope else activation)
    if has_slope != (options.activation == c.PYCONV_ACTIVATION_LEAKY_RELU):
        raise ValueError(
            f'activation is {activation!r}; give ("leaky_relu", slope), or any other name alone')
    if has_slope:
        options.activation_slope = real("activation's slope", activation[1])
    return 0


cdef inline int set_algorithm(pyconv_options* options, object name) except -1:
    """The options then point into `name`."""
    if name is None:
        return 0
    if not isinstance(name, str):
        raise TypeError(f"algorithm is {name!r}; give a name from pyconv.algorithms")
    options.algorithm = text("algorithm", name)
    return 0


cdef inline int set_window(
        pyconv_options* options, bint channels_last, stride, padding, dilation) except -1:
    options.channels_last = channels_last
    set_axes(&options.stride, "stride", stride)
    set_axes(&options.dilation, "dilation", dilation)
    return set_padding(options, padding)


cdef inline double real(str name, object value) except? -1:
    if type(value) is int:
        return PyLong_AsDouble(value)
    try:
        return value
    except TypeError:
        raise TypeError(f"{name} is {value!r}; it must be a real number") from None


cdef inline int set_workspace_limit(pyconv_options* options, object megabytes) except -1:
    cdef double limit = real("workspace_mb", megabytes)
    if not limit >= 0:
        raise ValueError(f"workspace_mb is {megabytes!r}; it must be at least 0")
    options.has_workspace_limit = True
    options.workspace_limit = <int64_t>min(limit * 2.0**20, 2.0**59)
    return 0
