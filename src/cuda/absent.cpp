// Stands in for the GPU back end in a build without CUDA.
#include "core/api/error.h"
#include "core/api/internal.h"
#include "core/plan/backend.h"

namespace pyconv {

const Backend& cuda_backend() {
  static const Backend backend{};
  return backend;
}

Device gpu(int) {
  fail(PYCONV_ERROR_CUDA,
       "no GPU can be used, as pyconv was built without CUDA; install it again with "
       "PYCONV_CUDA=1");
}

}  // namespace pyconv

static pyconv_status absent() {
  return pyconv::guarded("cuda", [] { pyconv::gpu(0); });
}

pyconv_status pyconv_deferred_status(int32_t) { return absent(); }
pyconv_status pyconv_internal_gpu_count(int32_t*) { return absent(); }
pyconv_status pyconv_internal_gpu_pretend(int32_t, int32_t, int32_t, int32_t*) { return absent(); }
pyconv_status pyconv_internal_gpu_describe(int32_t, char*, size_t) { return absent(); }
pyconv_status pyconv_internal_gpu_of(const void*, int32_t*) { return absent(); }
pyconv_status pyconv_internal_gpu_allocate(int32_t, size_t, void**) { return absent(); }
pyconv_status pyconv_internal_gpu_free(int32_t, void*, size_t, int32_t) { return absent(); }
pyconv_status pyconv_internal_gpu_empty_cache(int32_t) { return absent(); }
pyconv_status pyconv_internal_gpu_copy(int32_t, void*, const void*, size_t) { return absent(); }
pyconv_status pyconv_internal_gpu_write(int32_t, void*, void*, const void*, size_t) {
  return absent();
}
pyconv_status pyconv_internal_gpu_fail_if(int32_t, void*, const void*, size_t, int32_t, const char*,
                                          const char*) {
  return absent();
}
const char* pyconv_internal_gpu_warning(int32_t) { return nullptr; }
pyconv_status pyconv_internal_gpu_join(int32_t, void*, void*) { return absent(); }
pyconv_status pyconv_internal_gpu_wait_stream(int32_t, void*) { return absent(); }
pyconv_status pyconv_internal_gpu_wait_device(int32_t) { return absent(); }
