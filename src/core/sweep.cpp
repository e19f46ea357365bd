#include "core/sweep.h"

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/training_formulas.h"

namespace pyconv {
namespace {

using namespace formulas;

#define PYCONV_ID(name, F) name##_id,
enum { PYCONV_ARITHMETIC_FORMULAS(PYCONV_ID) PYCONV_TRAINING_FORMULAS(PYCONV_ID) };

#define PYCONV_ROW(name, F) \
  {name##_id, #name, F::kInputs, F::kMapped, F::kSummed, F::kTakesIntegers},
constexpr Formula kFormulas[] = {PYCONV_ARITHMETIC_FORMULAS(PYCONV_ROW)
                                     PYCONV_TRAINING_FORMULAS(PYCONV_ROW)};

// The operand's size and stride on an axis of the `rank` that it is broadcast to.
int64_t size_on(const Layout& operand, int axis, int rank) {
  const int own = axis + operand.rank() - rank;
  return own < 0 ? 1 : operand.shape[own];
}

int64_t stride_on(const Layout& operand, int axis, int rank) {
  return size_on(operand, axis, rank) == 1 ? 0 : operand.strides[axis + operand.rank() - rank];
}

}  // namespace

const Formula& Formula::named(std::string_view name) {
  for (const Formula& formula : kFormulas) {
    if (formula.name == name) return formula;
  }
  fail(PYCONV_ERROR_INTERNAL, "there is no formula named ", name);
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

Sweep make_sweep(const Formula& formula, DType dtype, int device, const Shape& shape,
                 std::span<const Layout* const> operands) {
  const int rank = shape.rank, count = operands.size();

  // Follow the first mapped result through memory, or else the first input.
  const Layout& leader = *operands[formula.mapped.empty() ? 0 : formula.inputs.size()];
  const auto outer = [&](int a, int b) {
    return std::abs(stride_on(leader, a, rank)) > std::abs(stride_on(leader, b, rank));
  };
  int axes[kMaxRank], *end = axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == 1) continue;
    *end++ = axis;
    std::rotate(std::upper_bound(axes, end - 1, axis, outer), end - 1, end);
  }

  Sweep sweep;
  sweep.formula = &formula;
  sweep.dtype = dtype;
  sweep.device = device;
  sweep.accumulate = 0;
  std::fill_n(sweep.constants, kMaxConstants, 0.0);
  for (int axis : std::span(axes, end)) {
    const bool summed = !formula.summed.empty() && size_on(*operands.back(), axis, rank) == 1;
    int last = sweep.shape.rank - 1;
    bool merges = last >= 0 && sweep.summed[last] == summed;
    for (int i = 0; merges && i < count; ++i) {
      merges = sweep.strides[i][last] == stride_on(*operands[i], axis, rank) * shape[axis];
    }
    if (!merges) {
      sweep.shape.push_back(1);
      sweep.summed[++last] = summed;
    }
    sweep.shape[last] *= shape[axis];
    for (int i = 0; i < count; ++i) sweep.strides[i][last] = stride_on(*operands[i], axis, rank);
  }
  if (sweep.shape.rank == 0) {
    sweep.shape.push_back(1);
    sweep.summed[0] = false;
    for (int i = 0; i < count; ++i) sweep.strides[i][0] = 1;
  }
  return sweep;
}

}  // namespace pyconv
