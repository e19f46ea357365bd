// A pooling pass, as the kernels see it.
#pragma once

#include <functional>
#include <optional>

#include "core/plan/context.h"
#include "core/tensor/padding.h"
#include "core/tensor/window.h"

namespace pyconv {

enum class PoolOp : uint8_t { kMax, kMaxBackward, kAverage, kAverageBackward };

inline bool is_gradient(PoolOp op) {
  return op == PoolOp::kMaxBackward || op == PoolOp::kAverageBackward;
}

// No size is zero, every window holds an input element, and all tensors are dense in `order`.
struct PoolProblem {
  PoolOp op;
  DType dtype;
  Device device;
  Window window;
  int64_t batch, channels;
  Order order;  // channels-first whenever there is only one channel
  bool exclude_padding;
  int64_t divisor;  // if not zero, it replaces the count of taps
  bool accumulate;  // add to dx instead of overwriting it
  bool has_indices;
  bool aligned;  // every tensor starts on a multiple of 16 bytes
  size_t scratch_limit;
  // Windows leave out their padding, unless it has a mode other than kConstant, or a value.
  PaddingMode padding_mode;
  std::optional<double> padding_value;

  bool is_filled() const { return padding_mode != PaddingMode::kConstant || padding_value; }
};

// Forward reads x, and writes y and, unless null, indices. Backward reads dy and writes dx; the
// maxima come from indices, or from x if indices is null. An index outside its window adds nothing
// to dx, and fails with kStrayIndex: on a GPU, as a deferred error.
struct PoolData {
  const void* x;
  void* y;
  int64_t* indices;
  const void* dy;
  void* dx;
};

inline constexpr char kStrayIndex[] =
    "indices has an entry outside its window; give the indices that max_pool returned for the same "
    "shape and options";

using PoolRun = std::function<void(const PoolData&, const Context&)>;

// A row of a back end's table. The planner takes the first row that does not refuse.
struct PoolAlgorithm {
  const char* name;
  // Null if the algorithm can run the problem, else the reason why not.
  const char* (*refusal)(const PoolProblem&);
  void (*run)(const PoolProblem&, const PoolData&, const Context&);
  // Optional. The same run, with its tiles chosen once, for a plan.
  PoolRun (*prepare)(const PoolProblem&);
  // Which filled padding it is offered, and may still refuse: that which is circular or repeats
  // only each window's own elements; or all that leaves no window without a pixel.
  bool takes_padding_mode, takes_any_padding;
  // Optional. It is within the limit of any problem that the algorithm does not refuse.
  size_t (*scratch_size)(const PoolProblem&);
  // Whether 16-bit operands are worth copying to the wide type, if it would then take the problem.
  bool prefers_wide_copies;
};

}  // namespace pyconv
