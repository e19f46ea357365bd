# The constants and types of pyconv/pyconv.h, which documents them.

from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t


cdef extern from "pyconv/pyconv.h" nogil:
    ctypedef int32_t pyconv_status
    ctypedef int32_t pyconv_op
    enum:
        PYCONV_OK
        PYCONV_ERROR_VALUE
        PYCONV_ERROR_TYPE
        PYCONV_ERROR_MEMORY
        PYCONV_ERROR_UNSUPPORTED
        PYCONV_ERROR_CUDA
        PYCONV_ERROR_INTERNAL
        PYCONV_CPU
        PYCONV_CUDA
        PYCONV_INT
        PYCONV_UINT
        PYCONV_FLOAT
        PYCONV_BFLOAT
        PYCONV_COMPLEX
        PYCONV_BOOL
        PYCONV_CONV
        PYCONV_CONV_BACKWARD
        PYCONV_CONV_TRANSPOSE
        PYCONV_CONV_TRANSPOSE_BACKWARD
        PYCONV_IM2COL
        PYCONV_COL2IM
        PYCONV_MAX_POOL
        PYCONV_MAX_POOL_BACKWARD
        PYCONV_AVG_POOL
        PYCONV_AVG_POOL_BACKWARD
        PYCONV_ADD
        PYCONV_MULTIPLY
        PYCONV_MULTIPLY_BACKWARD
        PYCONV_MULTIPLY_DOUBLE_BACKWARD
        PYCONV_NORM
        PYCONV_NORM_BACKWARD
        PYCONV_FILTER
        PYCONV_EVERY_AXIS
        PYCONV_PADDING_EXPLICIT
        PYCONV_PADDING_SAME
        PYCONV_PADDING_FULL
        PYCONV_MODE_ZEROS
        PYCONV_MODE_REFLECT
        PYCONV_MODE_REPLICATE
        PYCONV_MODE_CIRCULAR
        PYCONV_MODE_SYMMETRIC
        PYCONV_ACTIVATION_NONE
        PYCONV_ACTIVATION_RELU
        PYCONV_ACTIVATION_RELU6
        PYCONV_ACTIVATION_LEAKY_RELU
        PYCONV_ACTIVATION_SILU
        PYCONV_ACTIVATION_GELU
        PYCONV_ACTIVATION_HARDSWISH
        PYCONV_ACTIVATION_SIGMOID
        PYCONV_ACTIVATION_TANH
        PYCONV_PRECISION_FULL
        PYCONV_PRECISION_TF32
        PYCONV_NORM_BATCH
        PYCONV_NORM_GROUP
        PYCONV_NORM_LAYER
        PYCONV_NORM_RMS
        PYCONV_NORM_INSTANCE
        PYCONV_FILTER_CORRELATE
        PYCONV_FILTER_SEPARABLE
        PYCONV_FILTER_MEAN
        PYCONV_FILTER_MAX
        PYCONV_FILTER_MIN
        PYCONV_FILTER_FLIP
        PYCONV_FILTER_CONJUGATE
        PYCONV_FILTER_SKIP_ZEROS
        PYCONV_FILTER_MAGNITUDE
        PYCONV_STORED_SWAPPED
        PYCONV_STORED_UNALIGNED
        PYCONV_STORED_NEGATED
        PYCONV_STORED_CONJUGATED
        PYCONV_MAX_RANK

    ctypedef struct pyconv_device:
        int32_t type, id

    ctypedef struct pyconv_dtype:
        uint8_t code, bits
        uint16_t lanes

    ctypedef struct pyconv_tensor:
        void* data
        pyconv_device device
        int32_t ndim
        pyconv_dtype dtype
        const int64_t* shape
        const int64_t* strides
        uint64_t byte_offset

    ctypedef struct pyconv_axes:
        int64_t count
        int64_t values[4]

    ctypedef struct pyconv_options:
        size_t struct_size
        pyconv_axes kernel_size, stride, dilation, padding_before, padding_after
        pyconv_axes output_padding, output_size
        int32_t padding_rule, channels_last
        int64_t groups
        int32_t precision, has_workspace_limit
        uint64_t workspace_limit
        const char* algorithm
        int32_t ceil_mode, exclude_padding
        int64_t divisor_override
        int32_t has_axis, axis
        uint64_t accumulate
        int32_t padding_mode
        double padding_value
        int32_t has_padding_value, activation
        double activation_slope
        uint64_t wide_inputs
        int32_t norm, frozen
        double eps, momentum
        int64_t axis_count
        int32_t filter
        uint32_t filter_flags
        pyconv_axes filter_axes, padding_modes
        double padding_value_imag
        int32_t upsampling
        pyconv_dtype result_type
        uint8_t input_storage[12]
        uint8_t output_storage[12]

    ctypedef struct pyconv_execution:
        size_t struct_size
        void* stream
        void* workspace
        size_t workspace_size

    ctypedef struct pyconv_plan:
        pass
