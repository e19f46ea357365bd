// target[i] = source[i], with the bytes passed as a kernel's argument, which a graph keeps a copy
// of. It is for scalars, short lists and filters' kernels.
#include <algorithm>
#include <cstring>

#include "cuda/capture.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

// A launch takes longer with more arguments, and takes at most 32,764 bytes of them.
constexpr int kShortPayload = 1024, kLongPayload = 31 * 1024, kThreads = 256;

template <int kBytes>
struct Payload {
  unsigned char* target;
  int count;
  unsigned char bytes[kBytes];
};

template <int kBytes>
__global__ void write_payload(const __grid_constant__ Payload<kBytes> payload) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < payload.count) payload.target[i] = payload.bytes[i];
}

template <int kBytes>
void write_in_payloads(void* target, const void* source, size_t size, const Context& context) {
  for (size_t done = 0; done < size; done += kBytes) {
    Payload<kBytes> payload{static_cast<unsigned char*>(target) + done,
                            int(std::min<size_t>(size - done, kBytes))};
    std::memcpy(payload.bytes, static_cast<const unsigned char*>(source) + done, payload.count);
    launch(write_payload<kBytes>, {ceil_div(payload.count, kThreads), kThreads}, context, payload);
  }
}

}  // namespace

void write_bytes(void* target, const void* source, size_t size, const Context& context) {
  (size <= 2 * kShortPayload ? write_in_payloads<kShortPayload>
                             : write_in_payloads<kLongPayload>)(target, source, size, context);
}

}  // namespace pyconv::cuda
