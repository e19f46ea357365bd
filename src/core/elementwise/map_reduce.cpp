#include "core/elementwise/map_reduce.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/api/error.h"
#include "core/elementwise/training_functors.h"
#include "core/tensor/tensor.h"

namespace pyconv {
namespace {

using namespace functors;

#define PYCONV_ID(name, F) name##_id,
enum { PYCONV_ARITHMETIC_FUNCTORS(PYCONV_ID) PYCONV_TRAINING_FUNCTORS(PYCONV_ID) };

#define PYCONV_ROW(name, F) \
  {name##_id, #name, F::kInputs, F::kMapped, F::kSummed, F::kTakesIntegers},
constexpr Functor kFunctors[] = {PYCONV_ARITHMETIC_FUNCTORS(PYCONV_ROW)
                                     PYCONV_TRAINING_FUNCTORS(PYCONV_ROW)};

// The operand's size and stride on an axis of the `rank` that it is broadcast to.
int64_t size_on(const Layout& operand, int axis, int rank) {
  const int own = axis + operand.rank() - rank;
  return own < 0 ? 1 : operand.shape[own];
}

int64_t stride_on(const Layout& operand, int axis, int rank) {
  return size_on(operand, axis, rank) == 1 ? 0 : operand.strides[axis + operand.rank() - rank];
}

std::array<const Layout*, kMaxOperands> layouts_of(std::span<const Tensor* const> tensors) {
  std::array<const Layout*, kMaxOperands> layouts{};
  std::ranges::copy(tensors, layouts.begin());
  return layouts;
}

}  // namespace

const Functor& Functor::named(std::string_view name) {
  for (const Functor& functor : kFunctors) {
    if (functor.name == name) return functor;
  }
  fail(PYCONV_ERROR_INTERNAL, "there is no functor named ", name);
}

bool broadcast(std::span<const Layout* const> operands, Shape& shape) {
  shape.rank = 0;
  for (const Layout* operand : operands) shape.rank = std::max(shape.rank, operand->rank());
  for (int axis = 0; axis < shape.rank; ++axis) {
    shape[axis] = 1;
    for (const Layout* operand : operands) {
      const int64_t size = size_on(*operand, axis, shape.rank);
      if (size == 1) continue;
      if (shape[axis] != 1 && shape[axis] != size) return false;
      shape[axis] = size;
    }
  }
  return true;
}

MapReduce make_map_reduce(const Functor& functor, DType dtype, const Device& device,
                          const Shape& shape, std::span<const Layout* const> operands) {
  const int rank = shape.rank, count = operands.size();

  // Follow the first mapped result through memory, or else the first input.
  const Layout& leader = *operands[functor.mapped.empty() ? 0 : functor.inputs.size()];
  const auto outer = [&](int a, int b) {
    return std::abs(stride_on(leader, a, rank)) > std::abs(stride_on(leader, b, rank));
  };
  int axes[kMaxRank], *end = axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    *end++ = axis;
    std::rotate(std::upper_bound(axes, end - 1, axis, outer), end - 1, end);
  }

  MapReduce map_reduce;
  map_reduce.functor = &functor;
  map_reduce.dtype = dtype;
  map_reduce.device = device;
  map_reduce.accumulate = map_reduce.swapped = map_reduce.unaligned = 0;
  std::fill_n(map_reduce.constants, kMaxConstants, 0.0);
  for (int axis : std::span(axes, end)) {
    const bool summed = !functor.summed.empty() && size_on(*operands.back(), axis, rank) == 1;
    int last = map_reduce.shape.rank - 1;
    bool merges = last >= 0 && map_reduce.summed[last] == summed;
    for (int i = 0; merges && i < count; ++i) {
      merges = map_reduce.strides[i][last] == stride_on(*operands[i], axis, rank) * shape[axis];
    }
    if (!merges) {
      map_reduce.shape.push_back(1);
      map_reduce.summed[++last] = summed;
    }
    map_reduce.shape[last] *= shape[axis];
    for (int i = 0; i < count; ++i)
      map_reduce.strides[i][last] = stride_on(*operands[i], axis, rank);
  }
  if (map_reduce.shape.rank == 0) {
    map_reduce.shape.push_back(1);
    map_reduce.summed[0] = false;
    for (int i = 0; i < count; ++i) map_reduce.strides[i][0] = 1;
  }
  return map_reduce;
}

bool broadcast(std::span<const Tensor* const> operands, Shape& shape) {
  return broadcast({layouts_of(operands).data(), operands.size()}, shape);
}

MapReduce make_map_reduce(const Functor& functor, DType dtype, const Device& device,
                          const Shape& shape, std::span<const Tensor* const> operands) {
  MapReduce map_reduce = make_map_reduce(functor, dtype, device, shape,
                                         {layouts_of(operands).data(), operands.size()});
  for (size_t i = 0; i < operands.size(); ++i) {
    map_reduce.accumulate |= operands[i]->accumulate << i >> functor.inputs.size();
    map_reduce.swapped |= operands[i]->is_swapped << i;
    map_reduce.unaligned |= operands[i]->is_unaligned << i;
  }
  return map_reduce;
}

}  // namespace pyconv
