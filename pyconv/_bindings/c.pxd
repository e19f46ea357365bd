# The C declarations that the bindings use.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from pyconv.capi_types cimport *  # no-cython-lint


cdef extern from "pyconv/pyconv.h" nogil:
    const char* pyconv_last_error()
    const char* pyconv_algorithm_name(pyconv_op, int32_t device_type, int32_t index)
    pyconv_status pyconv_plan_create(
        pyconv_op, const pyconv_options*, const pyconv_tensor** inputs, int32_t,
        const pyconv_tensor** outputs, int32_t, pyconv_plan**)
    void pyconv_plan_destroy(pyconv_plan*)
    pyconv_status pyconv_plan_output(const pyconv_plan*, int32_t index, pyconv_tensor*)
    const char* pyconv_plan_algorithm(const pyconv_plan*, int32_t index)
    const char* pyconv_plan_reasons(const pyconv_plan*, int32_t index)
    size_t pyconv_plan_scratch_size(const pyconv_plan*)
    size_t pyconv_plan_workspace_size(const pyconv_plan*)
    pyconv_status pyconv_set_option(pyconv_options*, const char* option, const char* name)
    pyconv_status pyconv_output_shape(
        pyconv_op, const pyconv_options*, const pyconv_tensor** inputs, int32_t, int32_t index,
        int32_t* ndim, int64_t* shape)
    const char* pyconv_version()
    pyconv_status pyconv_set_num_threads(int32_t)
    int32_t pyconv_get_num_threads()


cdef extern from "core/api/internal.h" nogil:
    enum:
        PYCONV_INTERNAL_INTERRUPTED

    const char* pyconv_internal_op_name(pyconv_op)
    const char* pyconv_internal_input_name(pyconv_op, int32_t index)
    uint32_t pyconv_internal_shapes_allowed(pyconv_op)
    uint32_t pyconv_internal_storages_allowed(pyconv_op)
    bint pyconv_internal_plan_padding(const pyconv_plan*, int32_t, int64_t* before, int64_t* after)
    size_t pyconv_internal_plan_tile_bytes(const pyconv_plan*)
    pyconv_status pyconv_internal_plan_functor(
        const char* name, const pyconv_options*, const pyconv_tensor** inputs, int32_t,
        const pyconv_tensor** outputs, int32_t, pyconv_plan**)
    pyconv_status pyconv_internal_run(
        const pyconv_plan*, const void** inputs, void** outputs, const pyconv_execution*,
        const double* constants)
    int32_t pyconv_internal_has_default_threads()
    void pyconv_internal_on_long_run(int (*should_stop)() noexcept nogil)
    const char* pyconv_internal_instruction_set()
    pyconv_status pyconv_internal_gpu_count(int32_t*)
    pyconv_status pyconv_internal_gpu_describe(int32_t device, char* text, size_t)
    pyconv_status pyconv_internal_gpu_of(const void* address, int32_t* device)
    pyconv_status pyconv_internal_gpu_allocate(int32_t device, size_t, void**)
    pyconv_status pyconv_internal_gpu_free(int32_t device, void*, size_t, int32_t was_exported)
    pyconv_status pyconv_internal_gpu_empty_cache(int32_t device)
    pyconv_status pyconv_internal_gpu_copy(int32_t device, void* target, const void* source, size_t)
    pyconv_status pyconv_internal_gpu_write(
        int32_t device, void* stream, void* target, const void* source, size_t)
    pyconv_status pyconv_internal_gpu_fail_if(
        int32_t device, void* stream, const void* flag, size_t, int32_t only_warns,
        const char* function, const char* message)
    const char* pyconv_internal_gpu_warning(int32_t device)
    pyconv_status pyconv_internal_gpu_join(int32_t device, void* waiter, void* stream)
    pyconv_status pyconv_internal_gpu_wait_stream(int32_t device, void* stream)
    pyconv_status pyconv_internal_gpu_wait_device(int32_t device)


# A DLTensor is read and written as the pyconv_tensor that mirrors it.
cdef extern from "dlpack/dlpack.h" nogil:
    enum:
        kDLCUDAHost
        kDLCUDAManaged
        DLPACK_MAJOR_VERSION
        DLPACK_FLAG_BITMASK_READ_ONLY
        DLPACK_FLAG_BITMASK_IS_COPIED

    ctypedef struct DLTensor:
        pass

    ctypedef struct DLPackVersion:
        uint32_t major, minor

    ctypedef struct DLManagedTensor:
        DLTensor dl_tensor
        void* manager_ctx
        void (*deleter)(DLManagedTensor*) noexcept

    ctypedef struct DLManagedTensorVersioned:
        DLPackVersion version
        void* manager_ctx
        void (*deleter)(DLManagedTensorVersioned*) noexcept
        uint64_t flags
        DLTensor dl_tensor

    ctypedef struct DLPackExchangeAPIHeader:
        DLPackVersion version

    ctypedef struct DLPackExchangeAPI:
        DLPackExchangeAPIHeader header
        int (*dltensor_from_py_object_no_sync)(void* array, DLTensor*) except -1
        int (*current_work_stream)(int device_type, int32_t device_id, void** stream) except -1


cdef inline int check(pyconv_status status) except -1:
    if status != PYCONV_OK:
        from pyconv._errors import BY_STATUS
        raise BY_STATUS[status](pyconv_last_error().decode(errors="replace"))
    return 0
