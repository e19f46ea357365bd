# pyconv for Cython: `from pyconv cimport capi`. Compile with pyconv.get_include(); link nothing.
#
# The operations take C-contiguous float or double memoryviews with two spatial axes, run without
# the GIL, and raise what the Python functions of the same names raise. Inputs come first, then
# outputs, then options (NULL for the defaults). A bias, or an unwanted gradient, may be None.
# A literal None hides the type from Cython, so name it: conv[float](x, w, None, y, NULL).
# For other ranks, types and strides, for the GPU, and to plan once, use import_pyconv()'s table.

from cython cimport floating
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset

from pyconv.capi_types cimport *  # no-cython-lint


cdef extern from "pyconv/capi.h":
    """static const pyconv_capi* pyconv_imported_table;"""

    ctypedef struct pyconv_capi:
        int32_t capi_version
        int (*check)(pyconv_status) except -1
        const char* (*last_error)() noexcept nogil
        const char* (*algorithm_name)(pyconv_op, int32_t device_type, int32_t index) noexcept nogil
        pyconv_status (*plan_create)(
            pyconv_op, const pyconv_options*, const pyconv_tensor** inputs, int32_t input_count,
            const pyconv_tensor** outputs, int32_t output_count, pyconv_plan**) noexcept nogil
        void (*plan_destroy)(pyconv_plan*) noexcept nogil
        pyconv_status (*plan_output)(const pyconv_plan*, int32_t, pyconv_tensor*) noexcept nogil
        const char* (*plan_algorithm)(const pyconv_plan*, int32_t index) noexcept nogil
        const char* (*plan_reasons)(const pyconv_plan*, int32_t index) noexcept nogil
        size_t (*plan_scratch_size)(const pyconv_plan*) noexcept nogil
        size_t (*plan_workspace_size)(const pyconv_plan*) noexcept nogil
        pyconv_status (*plan_run)(
            const pyconv_plan*, const void** inputs, void** outputs,
            const pyconv_execution*) noexcept nogil
        const char* (*version)() noexcept nogil
        pyconv_status (*set_num_threads)(int32_t) noexcept nogil
        int32_t (*get_num_threads)() noexcept nogil
        pyconv_status (*deferred_status)(int32_t device) noexcept nogil
        pyconv_status (*set_option)(
            pyconv_options*, const char* option, const char* name) noexcept nogil
        pyconv_status (*output_shape)(
            pyconv_op, const pyconv_options*, const pyconv_tensor** inputs, int32_t input_count,
            int32_t index, int32_t* ndim, int64_t* shape) noexcept nogil

    const pyconv_capi* _import "pyconv_import"() except NULL
    const pyconv_capi* _table "pyconv_imported_table"


cdef inline const pyconv_capi* import_pyconv() except NULL nogil:
    """The table of C functions. Call this at module level to meet any ImportError at once."""
    if _table == NULL:
        with gil:
            (&_table)[0] = _import()
    return _table


cdef inline pyconv_options default_options() noexcept nogil:
    cdef pyconv_options options
    memset(&options, 0, sizeof(options))
    options.struct_size = sizeof(options)
    return options


cdef inline pyconv_axes every_axis(int64_t value) noexcept nogil:
    return pyconv_axes(PYCONV_EVERY_AXIS, [value, 0, 0, 0])


cdef inline pyconv_axes per_axis(int64_t height, int64_t width) noexcept nogil:
    return pyconv_axes(2, [height, width, 0, 0])


# ---- The routine behind every operation ----

ctypedef struct _Operand:
    const void* data
    int32_t ndim  # 0 if the operand is absent
    int bits  # 0 if it stands for its shape alone
    int64_t shape[4]


cdef inline _Operand _vector(const floating[::1] a) noexcept nogil:
    return _Operand(a._data, a is not None, 8 * sizeof(floating), [a.shape[0], 0, 0, 0])


cdef inline _Operand _columns(const floating[:, :, ::1] a) noexcept nogil:
    return _Operand(
        a._data, 3 * (a is not None), 8 * sizeof(floating), [a.shape[0], a.shape[1], a.shape[2], 0])


cdef inline _Operand _image(const floating[:, :, :, ::1] a) noexcept nogil:
    return _Operand(
        a._data, 4 * (a is not None), 8 * sizeof(floating),
        [a.shape[0], a.shape[1], a.shape[2], a.shape[3]])


cdef inline _Operand _shape_of(_Operand operand) noexcept nogil:
    operand.bits = 0
    return operand


cdef inline int _run(pyconv_op op, const pyconv_options* options, int inputs, int outputs,
                     const _Operand* operands) except -1 nogil:
    cdef const pyconv_capi* api = import_pyconv()
    cdef pyconv_tensor tensors[12]
    cdef const pyconv_tensor* present[12]
    cdef const void* data[12]
    cdef pyconv_plan* plan = NULL
    cdef int i
    memset(tensors, 0, sizeof(tensors))
    for i in range(inputs + outputs):
        data[i] = tensors[i].data = <void*>operands[i].data
        tensors[i].device.type = PYCONV_CPU
        tensors[i].ndim = operands[i].ndim
        tensors[i].shape = <int64_t*>operands[i].shape
        if operands[i].bits:
            tensors[i].dtype = pyconv_dtype(PYCONV_FLOAT, operands[i].bits, 1)
        present[i] = &tensors[i] if operands[i].ndim else NULL

    cdef pyconv_status status = api.plan_create(
        op, options, present, inputs, &present[inputs], outputs, &plan)
    if status == PYCONV_OK:
        status = api.plan_run(plan, data, <void**>&data[inputs], NULL)
        api.plan_destroy(plan)
    if status != PYCONV_OK:
        with gil:
            api.check(status)
    return 0


# ---- Convolution ----

cdef inline int conv(
        const floating[:, :, :, ::1] x, const floating[:, :, :, ::1] w, const floating[::1] bias,
        floating[:, :, :, ::1] y, const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV, options, 3, 1, [_image(x), _image(w), _vector(bias), _image(y)])


cdef inline int conv_backward(
        const floating[:, :, :, ::1] dy, const floating[:, :, :, ::1] x,
        const floating[:, :, :, ::1] w, floating[:, :, :, ::1] dx, floating[:, :, :, ::1] dw,
        floating[::1] dbias, const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV_BACKWARD, options, 3, 3,
                [_image(dy), _image(x), _image(w), _image(dx), _image(dw), _vector(dbias)])


cdef inline int conv_transpose(
        const floating[:, :, :, ::1] x, const floating[:, :, :, ::1] w, const floating[::1] bias,
        floating[:, :, :, ::1] y, const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV_TRANSPOSE, options, 3, 1,
                [_image(x), _image(w), _vector(bias), _image(y)])


cdef inline int conv_transpose_backward(
        const floating[:, :, :, ::1] dy, const floating[:, :, :, ::1] x,
        const floating[:, :, :, ::1] w, floating[:, :, :, ::1] dx, floating[:, :, :, ::1] dw,
        floating[::1] dbias, const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV_TRANSPOSE_BACKWARD, options, 3, 3,
                [_image(dy), _image(x), _image(w), _image(dx), _image(dw), _vector(dbias)])


# ---- The same with a scale and a residual, either of which may be None ----

cdef inline int fused_conv(
        const floating[:, :, :, ::1] x, const floating[:, :, :, ::1] w, const floating[::1] bias,
        const floating[::1] scale, const floating[:, :, :, ::1] residual, floating[:, :, :, ::1] y,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV, options, 5, 1,
                [_image(x), _image(w), _vector(bias), _vector(scale), _image(residual), _image(y)])


cdef inline int fused_conv_transpose(
        const floating[:, :, :, ::1] x, const floating[:, :, :, ::1] w, const floating[::1] bias,
        const floating[::1] scale, const floating[:, :, :, ::1] residual, floating[:, :, :, ::1] y,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_CONV_TRANSPOSE, options, 5, 1,
                [_image(x), _image(w), _vector(bias), _vector(scale), _image(residual), _image(y)])


# ---- Patches and pooling, which need options.kernel_size ----

cdef inline int im2col(
        const floating[:, :, :, ::1] x, floating[:, :, ::1] cols,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_IM2COL, options, 1, 1, [_image(x), _columns(cols)])


cdef inline int col2im(
        const floating[:, :, ::1] cols, floating[:, :, :, ::1] x,
        const pyconv_options* options) except -1 nogil:
    """The gradient of im2col. It also needs options.output_size, x's height and width."""
    return _run(PYCONV_COL2IM, options, 1, 1, [_columns(cols), _image(x)])


cdef inline int max_pool(
        const floating[:, :, :, ::1] x, floating[:, :, :, ::1] y,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_MAX_POOL, options, 1, 1, [_image(x), _image(y)])


cdef inline int max_pool_backward(
        const floating[:, :, :, ::1] dy, const floating[:, :, :, ::1] x, floating[:, :, :, ::1] dx,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_MAX_POOL_BACKWARD, options, 2, 1, [_image(dy), _image(x), _image(dx)])


cdef inline int avg_pool(
        const floating[:, :, :, ::1] x, floating[:, :, :, ::1] y,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_AVG_POOL, options, 1, 1, [_image(x), _image(y)])


cdef inline int avg_pool_backward(
        const floating[:, :, :, ::1] dy, floating[:, :, :, ::1] dx,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_AVG_POOL_BACKWARD, options, 2, 1,
                [_image(dy), _shape_of(_image(dx)), _image(dx)])


# ---- Norms, whose kind is options.norm. `mean` and `rstd` have an element for each set. ----

cdef inline int norm(
        const floating[:, :, :, ::1] x, const floating[::1] weight, const floating[::1] bias,
        const floating[:, :, :, ::1] residual, floating[:, :, :, ::1] y, floating[::1] mean,
        floating[::1] rstd, floating[::1] running_mean, floating[::1] running_var,
        const pyconv_options* options) except -1 nogil:
    """All but x and y may be None."""
    cdef _Operand[11] operands
    memset(operands, 0, sizeof(operands))
    operands[:4] = [_image(x), _vector(weight), _vector(bias), _image(residual)]
    operands[6:9] = [_image(y), _vector(mean), _vector(rstd)]
    cdef int running = 4 if options != NULL and options.frozen else 9  # as inputs, or as outputs
    operands[running], operands[running + 1] = _vector(running_mean), _vector(running_var)
    return _run(PYCONV_NORM, options, 6, 5, operands)


cdef inline int norm_backward(
        const floating[:, :, :, ::1] dy, const floating[:, :, :, ::1] x, const floating[::1] mean,
        const floating[::1] rstd, const floating[::1] weight, const floating[::1] bias,
        const floating[:, :, :, ::1] residual, floating[:, :, :, ::1] dx, floating[::1] dweight,
        floating[::1] dbias, floating[:, :, :, ::1] dresidual,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_NORM_BACKWARD, options, 7, 4, [
        _image(dy), _image(x), _vector(mean), _vector(rstd), _vector(weight), _vector(bias),
        _image(residual), _image(dx), _vector(dweight), _vector(dbias), _image(dresidual)])


# ---- Multiply. An axis of length 1 in either factor is broadcast. ----

cdef inline int multiply(
        const floating[:, :, :, ::1] x, const floating[:, :, :, ::1] y, floating[:, :, :, ::1] z,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_MULTIPLY, options, 2, 1, [_image(x), _image(y), _image(z)])


cdef inline int multiply_backward(
        const floating[:, :, :, ::1] dz, const floating[:, :, :, ::1] x,
        const floating[:, :, :, ::1] y, floating[:, :, :, ::1] dx, floating[:, :, :, ::1] dy,
        const pyconv_options* options) except -1 nogil:
    return _run(PYCONV_MULTIPLY_BACKWARD, options, 3, 2,
                [_image(dz), _image(x), _image(y), _image(dx), _image(dy)])
