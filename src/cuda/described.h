// GPUs that exist only as descriptions, so that a machine with none can test the planners. A call
// on one runs all of its host code. Each launch is checked against the description, and then
// dropped.
#pragma once

#include <utility>

#include "cuda/runtime.h"

namespace pyconv::cuda {

// Null unless pyconv_internal_gpu_pretend has described a GPU with this number.
const Device* described_gpu(int id);

// A new address that nothing may be read from.
void* imaginary_memory(size_t size);

// A real card can stand in for a lesser one. If PYCONV_PLAN_FOR is set, to the architecture,
// multiprocessors, KiB of shared memory and whether there are memory pools, as in "89,128,99,1",
// this puts those in place of the card's own.
void hold_to_description(Device&, int& has_pools);

// While one lives, this thread's launches are checked against the device.
class LaunchTarget {
 public:
  explicit LaunchTarget(const Device& device) : previous_(std::exchange(current_, &device)) {}
  ~LaunchTarget() { current_ = previous_; }

  static const Device* current() { return current_; }

 private:
  static inline thread_local const Device* current_;
  const Device* previous_;
};

}  // namespace pyconv::cuda
