// Devices, memory and streams.
#include "cuda/runtime.h"

#include <atomic>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "core/api/error.h"
#include "core/api/internal.h"
#include "core/plan/backend.h"
#include "cuda/capture.h"
#include "cuda/cublas.h"
#include "cuda/deferred.h"
#include "cuda/described.h"
#include "cuda/driver.h"
#include "cuda/targets.h"

namespace pyconv::cuda {
namespace {

struct Card {
  std::atomic<bool> is_open;
  Device description;
  CUcontext context;  // the primary one
  // pyconv's own, which keeps freed memory until empty_cache. Some virtual GPUs can have none.
  cudaMemPool_t pool;
};
Card cards[kMaxDevices];

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver) {
    fail(PYCONV_ERROR_CUDA,
         "no GPU can be used: there is no NVIDIA driver, or it is too old; install 580 or later");
  }
  fail(PYCONV_ERROR_CUDA, "no GPU can be used: ", cudaGetErrorString(status),
       "; check that nvidia-smi lists one, and that CUDA_VISIBLE_DEVICES does not hide it");
}

int attribute(cudaDeviceAttr name, int device) {
  int value;
  check(cudaDeviceGetAttribute(&value, name, device));
  return value;
}

int architecture_of(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

// Makes a card current for a scope. Going back with cudaSetDevice would create a context on GPU 0.
class Current {
 public:
  explicit Current(int device) {
    CUcontext previous;
    CUdevice owner;
    check(PYCONV_DRIVER(cuCtxGetCurrent)(&previous));
    const CUcontext own = cards[device].context;
    if (!previous && device == 0) {  // the thread's default, which stays, as that is quicker
      check(PYCONV_DRIVER(cuCtxSetCurrent)(own));
    } else if (previous != own) {
      switches_ = PYCONV_DRIVER(cuCtxGetDevice)(&owner) != CUDA_SUCCESS || owner != device;
      if (switches_) check(PYCONV_DRIVER(cuCtxPushCurrent)(own));
    }
  }
  ~Current() {
    CUcontext context;
    if (switches_) PYCONV_DRIVER(cuCtxPopCurrent)(&context);
  }

 private:
  bool switches_ = false;
};

// Why pyconv cannot use a card, or nothing.
std::string fault_of(int device) {
  const int architecture = architecture_of(device);
  if (architecture < 75) return "too old, as pyconv needs sm_75";
  if (usable_architecture(architecture)) return "";
  return concat("this build has code only for ", kGpuCode,
                ", so install pyconv again on this machine");
}

void open(Card& card, int id) {
  if (const std::string fault = fault_of(id); !fault.empty()) {
    fail(PYCONV_ERROR_CUDA, "cuda:", id, " is an sm_", architecture_of(id), " card: ", fault);
  }
  Device& description = card.description = {{PYCONV_CUDA, id}};
  description.architecture = usable_architecture(architecture_of(id));
  description.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, id);
  description.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, id);
  int has_pools = attribute(cudaDevAttrMemoryPoolsSupported, id);
  hold_to_description(description, has_pools);
  check(PYCONV_DRIVER(cuDevicePrimaryCtxRetain)(&card.context, id));
  if (has_pools) {
    const Current current(id);
    const BesideCapture beside;
    const cudaMemPoolProps properties{.allocType = cudaMemAllocationTypePinned,
                                      .location = {cudaMemLocationTypeDevice, id}};
    check(cudaMemPoolCreate(&card.pool, &properties));
    uint64_t keep = UINT64_MAX;
    check(cudaMemPoolSetAttribute(card.pool, cudaMemPoolAttrReleaseThreshold, &keep));
  }
  card.is_open = true;
}

const Card& device_at(int id) {
  static const int count = std::min(device_count(), kMaxDevices);
  if (id < 0 || id >= count) {
    fail(PYCONV_ERROR_CUDA, "there is no GPU cuda:", id, "; they go up to cuda:", count - 1);
  }
  if (!cards[id].is_open) {
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    if (!cards[id].is_open) open(cards[id], id);
  }
  return cards[id];
}

cudaError_t free_in_order(int device, void* address, cudaStream_t stream) {
  const BesideCapture beside;
  return cards[device].pool ? cudaFreeAsync(address, stream) : cudaFree(address);
}

// Memory that has been dropped, but that another library's streams may still be reading. Only a
// wait for the whole device makes it safe to reuse, and that wait would spoil any graph capture. So
// dropping makes no CUDA call, and one wait, at a later allocation, frees many blocks.
class Quarantine {
 public:
  void add(void* address, size_t size) {
    const std::lock_guard lock(mutex_);
    addresses_.push_back(address);
    bytes_ += std::max(size, kSmallestBlock);
  }
  bool is_empty() const { return bytes_ == 0; }
  bool is_full() const { return bytes_ >= kCapacity; }

  // Waits for the device, which is current, and frees all that was added before the wait.
  void drain(int device) {
    std::unique_lock lock(mutex_);
    const std::vector<void*> addresses = std::exchange(addresses_, {});
    const size_t bytes = bytes_.exchange(0);
    lock.unlock();
    if (const cudaError_t status = cudaDeviceSynchronize(); status != cudaSuccess) {
      for (void* address : addresses) add(address, bytes / addresses.size());
      check(status);
    }
    for (void* address : addresses) check(free_in_order(device, address, nullptr));
  }

 private:
  static constexpr size_t kCapacity = 256 << 20, kSmallestBlock = kCapacity / 64;
  std::mutex mutex_;
  std::vector<void*> addresses_;
  std::atomic<size_t> bytes_ = 0;
};

Quarantine& quarantine_of(int device) {
  static Quarantine* const quarantines = new Quarantine[kMaxDevices];  // arrays outlive statics
  return quarantines[device];
}

// Never waits, as cudaFree would.
cudaError_t release(int device, void* address, size_t size, cudaStream_t stream) {
  if (cards[device].pool) return free_in_order(device, address, stream);
  quarantine_of(device).add(address, size);
  return cudaSuccess;
}

void* allocate(int device, size_t size, cudaStream_t stream) {
  const cudaMemPool_t pool = cards[device].pool;
  Quarantine& quarantine = quarantine_of(device);
  if (quarantine.is_full() && !is_capturing(stream)) quarantine.drain(device);
  const BesideCapture beside;
  void* address = nullptr;
  size_t free, total;
  // An absurd request is refused at once, before the pool takes all there is in trying.
  const bool absurd = size >> 32 && cudaMemGetInfo(&free, &total) == cudaSuccess && size > total;
  const cudaError_t status = absurd ? cudaErrorMemoryAllocation
                             : pool ? cudaMallocFromPoolAsync(&address, size, pool, stream)
                                    : cudaMalloc(&address, size);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    if (absurd || quarantine.is_empty() || is_capturing(stream)) {
      fail(PYCONV_ERROR_MEMORY, "cannot allocate ", size, " bytes on cuda:", device);
    }
    quarantine.drain(device);
    return allocate(device, size, stream);
  }
  check(status);
  return address;
}

template <class Body>
pyconv_status on_device(int device, Body body) {
  if (described_gpu(device)) return PYCONV_OK;
  return guarded("cuda", [&] {
    device_at(device);
    const Current current(device);
    body();
  });
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call starts clean
  fail(status == cudaErrorMemoryAllocation ? PYCONV_ERROR_MEMORY : PYCONV_ERROR_CUDA,
       cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

void enter(const Device& device, void* handle, std::byte* workspace, size_t size,
           const std::function<void(std::byte*)>& body) {
  const LaunchTarget target(device);
  if (device.is_described) return body(static_cast<std::byte*>(imaginary_memory(size)));
  const Current current(device.id);
  check_deferred_error(device.id, handle);
  if (workspace || size == 0) return body(workspace);
  const auto stream = static_cast<cudaStream_t>(handle);
  if (!cards[device.id].pool && is_capturing(stream)) {
    fail(PYCONV_ERROR_UNSUPPORTED, "cuda:", device.id,
         " has no memory pools, so a call in a graph must be given a workspace");
  }
  const auto deleter = [&](void* address) { release(device.id, address, size, stream); };
  const std::unique_ptr<void, decltype(deleter)> own(allocate(device.id, size, stream), deleter);
  body(static_cast<std::byte*>(own.get()));
}

}  // namespace pyconv::cuda

pyconv::Device pyconv::gpu(int id) {
  const Device* described = cuda::described_gpu(id);
  return described ? *described : cuda::device_at(id).description;
}

using namespace pyconv;
using namespace pyconv::cuda;

pyconv_status pyconv_internal_gpu_count(int32_t* count) {
  return guarded("cuda", [&] {
    *count = device_count();
    for (int id = 0; id < *count; ++id) {
      if (fault_of(id).empty()) return;
    }
    fail(PYCONV_ERROR_CUDA, "no GPU can be used; cuda:0 is an sm_", architecture_of(0),
         " card: ", fault_of(0));
  });
}

pyconv_status pyconv_internal_gpu_describe(int32_t device, char* text, size_t size) {
  return guarded("cuda", [&] {
    if (device < 0) return void(std::snprintf(text, size, "%s", describe_cublas().c_str()));
    cudaDeviceProp properties;
    check(cudaGetDeviceProperties(&properties, device));
    const std::string fault = fault_of(device);
    std::snprintf(text, size, "%s, sm_%d%d, %zu MiB%s%s", properties.name, properties.major,
                  properties.minor, properties.totalGlobalMem >> 20, fault.empty() ? "" : "; ",
                  fault.c_str());
  });
}

pyconv_status pyconv_internal_gpu_of(const void* address, int32_t* device) {
  return guarded("cuda", [&] {
    device_count();
    if (!address) return check(cudaGetDevice(device));
    // The runtime's own function would create a context on the current GPU.
    unsigned type = 0;
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    void* values[] = {&type, device};
    check(PYCONV_DRIVER(cuPointerGetAttributes)(2, names, values, CUdeviceptr(address)));
    require(type != 0, address, " is not in GPU memory");
  });
}

pyconv_status pyconv_internal_gpu_allocate(int32_t device, size_t size, void** address) {
  if (described_gpu(device)) *address = imaginary_memory(size);
  return on_device(device, [&] { *address = size ? allocate(device, size, nullptr) : nullptr; });
}

pyconv_status pyconv_internal_gpu_free(int32_t device, void* address, size_t size,
                                       int32_t was_exported) {
  return on_device(device, [&] {
    if (was_exported || is_capturing(nullptr)) return quarantine_of(device).add(address, size);
    check(release(device, address, size, nullptr));
  });
}

pyconv_status pyconv_internal_gpu_empty_cache(int32_t device) {
  if (unsigned(device) >= kMaxDevices || !cards[device].is_open)
    return PYCONV_OK;  // and no context is made
  return on_device(device, [&] {
    quarantine_of(device).drain(device);
    check(cudaStreamSynchronize(nullptr));  // for the frees
    if (cards[device].pool) check(cudaMemPoolTrimTo(cards[device].pool, 0));
  });
}

pyconv_status pyconv_internal_gpu_copy(int32_t device, void* target, const void* source,
                                       size_t size) {
  return on_device(device, [&] {
    // CUDA copies ordinary host memory aside before it returns, so an upload need not wait. But a
    // card that shares the host's page tables, such as a GH200, may read it later.
    cudaPointerAttributes from;
    check(cudaPointerGetAttributes(&from, source));
    check(cudaMemcpyAsync(target, source, size, cudaMemcpyDefault, nullptr));
    const bool is_ordinary = from.type == cudaMemoryTypeUnregistered;
    if (is_ordinary && !attribute(cudaDevAttrPageableMemoryAccessUsesHostPageTables, device))
      return;
    check(cudaStreamSynchronize(nullptr));
    if (!is_ordinary && from.type != cudaMemoryTypeHost) check_deferred_error(device, nullptr);
  });
}

pyconv_status pyconv_internal_gpu_write(int32_t device, void* stream, void* target,
                                        const void* source, size_t size) {
  return on_device(device, [&] { write_bytes(target, source, size, {.stream = stream}); });
}

pyconv_status pyconv_internal_gpu_fail_if(int32_t device, void* stream, const void* flag,
                                          size_t size, int32_t only_warns, const char* function,
                                          const char* message) {
  return on_device(device, [&] {
    const Severity severity = only_warns ? Severity::kWarning : Severity::kError;
    raise_if(flag, size, deferred_error(gpu(device), function, message, severity),
             {.stream = stream});
  });
}

pyconv_status pyconv_internal_gpu_join(int32_t device, void* waiter, void* stream) {
  return on_device(device, [&] {
    if (waiter == stream) return;
    cudaEvent_t event;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
    check(cudaEventRecord(event, static_cast<cudaStream_t>(stream)));
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(waiter), event));
  });
}

pyconv_status pyconv_internal_gpu_wait_stream(int32_t device, void* stream) {
  return on_device(device, [&] {
    check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)));
    check_deferred_error(device, stream);
  });
}

pyconv_status pyconv_internal_gpu_wait_device(int32_t device) {
  return on_device(device, [&] {
    quarantine_of(device).drain(device);
    check_deferred_error(device, nullptr);
  });
}
