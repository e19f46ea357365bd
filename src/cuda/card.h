// What follows from a GPU's description. The rates are those of the CUDA Programming Guide's table
// of arithmetic throughput, and of NVIDIA's papers on each architecture.
#pragma once

#include "core/plan/device.h"

namespace pyconv::cuda {

// cp.async, and tensor cores for every type. Turing's take float16 alone.
inline bool is_ampere_or_later(const Device& device) { return device.architecture >= 80; }

// TF32 runs at about eight times the rate of float32, as on an A100, an H100 or a B200. GeForce
// cards run it at the same rate, and those built from their chips, such as the L40, at twice that.
inline bool has_fast_tensor_cores(const Device& device) {
  const int architecture = device.architecture;
  return architecture == 80 || (architecture >= 90 && architecture < 120);
}

// It runs at half the rate of float32, and on other cards at a 32nd or a 64th.
inline bool has_fast_float64(const Device& device) {
  return device.architecture == 80 || device.architecture == 90 || device.architecture == 100;
}

// The bytes of memory that each multiprocessor can move in a cycle, with HBM or with GDDR.
inline double memory_rate(const Device& device) { return has_fast_tensor_cores(device) ? 13 : 5; }

// The multiply-adds of a multiprocessor in a cycle: on its tensor cores, of float16 numbers that
// are added in float32, which is twice the rate of TF32; and of float32 or float64 numbers.
inline double float16_rate(const Device& device) {
  if (has_fast_tensor_cores(device)) return device.architecture == 80 ? 1024 : 2048;
  return is_ampere_or_later(device) ? 256 : 512;
}
inline double float32_rate(const Device& device) { return device.architecture <= 80 ? 64 : 128; }
inline double float64_rate(const Device& device) {
  return has_fast_float64(device) ? float32_rate(device) : 2;
}

// How many blocks of this size a multiprocessor's shared memory holds.
inline int blocks_that_fit(const Device& device, int shared_bytes) {
  const int reserved = is_ampere_or_later(device) ? 1024 : 0;  // for each block, by the system
  return (device.shared_bytes + reserved) / (shared_bytes + reserved);
}

}  // namespace pyconv::cuda
