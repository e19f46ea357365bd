/* Entry points for pyconv's own Python bindings. They are not part of the C interface, and may
 * change in any release. */
#pragma once

#include "pyconv/pyconv.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The names used in error messages. `op` 0 is a functor. */
PYCONV_API const char* pyconv_internal_op_name(pyconv_op op);
PYCONV_API const char* pyconv_internal_input_name(pyconv_op op, int32_t index);
/* Bit i: input i may be given as a shape. */
PYCONV_API uint32_t pyconv_internal_shapes_allowed(pyconv_op op);
/* The PYCONV_STORED_* bits that it may take. */
PYCONV_API uint32_t pyconv_internal_storages_allowed(pyconv_op op);

/* The padding that a plan worked out for a spatial axis. Returns 0 if it has no such axis. */
PYCONV_API int32_t pyconv_internal_plan_padding(const pyconv_plan* plan, int32_t axis,
                                                int64_t* before, int64_t* after);

/* The most that CPU threads' tiles take beside the workspace, at the present thread count. */
PYCONV_API size_t pyconv_internal_plan_tile_bytes(const pyconv_plan* plan);

/* pyconv_plan_create for a map-reduce of any functor. The first input has the functor's data type.
 */
PYCONV_API pyconv_status pyconv_internal_plan_functor(const char* name,
                                                      const pyconv_options* options,
                                                      const pyconv_tensor* const* inputs,
                                                      int32_t input_count,
                                                      const pyconv_tensor* const* outputs,
                                                      int32_t output_count, pyconv_plan** plan);

/* pyconv_plan_run, with a functor's eight constants, or null. */
PYCONV_API pyconv_status pyconv_internal_run(const pyconv_plan* plan, const void* const* inputs,
                                             void* const* outputs,
                                             const pyconv_execution* execution,
                                             const double* constants);

/* ---- The CPU ---- */

PYCONV_API const char* pyconv_internal_instruction_set(void);
PYCONV_API pyconv_status pyconv_internal_checksum(const void* data, int64_t size,
                                                  uint64_t* checksum);
/* Whether nothing has set a thread count, either for the process or for this thread. */
PYCONV_API int32_t pyconv_internal_has_default_threads(void);
/* Makes this thread's runs use another library's pool in place of OpenMP's, until it is called with
 * null. `schedule` returns whether the pool will call task(data). */
typedef int (*pyconv_internal_schedule)(const void* pool, void (*task)(void*), void* data);
PYCONV_API void pyconv_internal_borrow_threads(pyconv_internal_schedule schedule, const void* pool);
/* A long run calls `should_stop` on its caller's thread, ten times a second. If that returns
 * nonzero, the run fails with this status, and leaves its outputs partly written. */
enum { PYCONV_INTERNAL_INTERRUPTED = -1 };
PYCONV_API void pyconv_internal_on_long_run(int (*should_stop)(void));

/* ---- The CUDA runtime. A null stream is the legacy default stream. ---- */

/* Fails, saying why, when there is no GPU. */
PYCONV_API pyconv_status pyconv_internal_gpu_count(int32_t* count);
/* Adds a GPU that is only described, for tests of the planners: see cuda/described.h. */
PYCONV_API pyconv_status pyconv_internal_gpu_pretend(int32_t architecture, int32_t multiprocessors,
                                                     int32_t shared_bytes, int32_t* device);
/* One line on the GPU, or on cuBLAS if `device` is -1. */
PYCONV_API pyconv_status pyconv_internal_gpu_describe(int32_t device, char* text, size_t size);
/* The GPU that owns `address`, or the current one if that is null. */
PYCONV_API pyconv_status pyconv_internal_gpu_of(const void* address, int32_t* device);
PYCONV_API pyconv_status pyconv_internal_gpu_allocate(int32_t device, size_t size, void** address);
/* Never waits. If `was_exported`, streams that pyconv does not know may still be using it. */
PYCONV_API pyconv_status pyconv_internal_gpu_free(int32_t device, void* address, size_t size,
                                                  int32_t was_exported);
PYCONV_API pyconv_status pyconv_internal_gpu_empty_cache(int32_t device);
/* Copies in any direction on the legacy default stream. Host memory is done with on return. */
PYCONV_API pyconv_status pyconv_internal_gpu_copy(int32_t device, void* target, const void* source,
                                                  size_t size);
/* Queues a write of a few bytes, which are read before it returns. A graph can capture it. */
PYCONV_API pyconv_status pyconv_internal_gpu_write(int32_t device, void* stream, void* target,
                                                   const void* source, size_t size);
/* Queues a test of the float32 or float64 at `flag`: unless it is zero, a deferred error or
 * warning. */
PYCONV_API pyconv_status pyconv_internal_gpu_fail_if(int32_t device, void* stream, const void* flag,
                                                     size_t size, int32_t only_warns,
                                                     const char* function, const char* message);
/* Takes the message of a deferred warning, or returns null. */
PYCONV_API const char* pyconv_internal_gpu_warning(int32_t device);
/* Makes later work on `waiter` wait for the work now queued on `stream`. */
PYCONV_API pyconv_status pyconv_internal_gpu_join(int32_t device, void* waiter, void* stream);
PYCONV_API pyconv_status pyconv_internal_gpu_wait_stream(int32_t device, void* stream);
PYCONV_API pyconv_status pyconv_internal_gpu_wait_device(int32_t device);

#ifdef __cplusplus
}
#endif
