#include "cuda/described.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "core/api/error.h"
#include "core/api/internal.h"
#include "cuda/targets.h"

namespace pyconv::cuda {
namespace {

// They are numbered after the real ones.
constexpr int kMostDescribed = 16;
Device descriptions[kMostDescribed];

}  // namespace

const Device* described_gpu(int id) {
  const unsigned index = id - kMaxDevices;
  return index < kMostDescribed && descriptions[index].is_described ? descriptions + index
                                                                    : nullptr;
}

void* imaginary_memory(size_t size) {
  static std::atomic<uintptr_t> next = uintptr_t{1} << 60;
  return reinterpret_cast<void*>(next.fetch_add(round_up(size, kWorkspaceAlignment)));
}

void hold_to_description(Device& device, int& has_pools) {
  const char* text = std::getenv("PYCONV_PLAN_FOR");
  if (!text || !*text) return;
  int architecture, multiprocessors, kib, pools;
  require(
      std::sscanf(text, "%3d,%4d,%4d,%1d", &architecture, &multiprocessors, &kib, &pools) == 4 &&
          architecture >= 75 && multiprocessors > 0 && kib >= 64,
      "PYCONV_PLAN_FOR is ", text, "; it must be like 89,128,99,1");
  require(kib << 10 <= device.shared_bytes && pools <= has_pools &&
              (architecture != 90 || device.architecture == 90) &&
              (architecture < 80 || device.architecture >= 80),
          "cuda:", device.id, " and this build cannot stand in for PYCONV_PLAN_FOR=", text);
  device = {{PYCONV_CUDA, device.id}, architecture, multiprocessors, kib << 10};
  has_pools = pools;
}

}  // namespace pyconv::cuda

pyconv_status pyconv_internal_gpu_pretend(int32_t architecture, int32_t multiprocessors,
                                          int32_t shared_bytes, int32_t* device) {
  using namespace pyconv;
  return guarded("cuda", [&] {
    require(architecture != 90 || cuda::usable_architecture(90) == 90,
            "built without Hopper's kernels");
    static std::atomic<int> count;
    const int index = count++;
    require(index < cuda::kMostDescribed, "too many GPUs have been described");
    *device = cuda::kMaxDevices + index;
    cuda::descriptions[index] = {
        {PYCONV_CUDA, *device}, architecture, multiprocessors, shared_bytes, true};
  });
}
