#include "core/tensor/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>

namespace pyconv {
namespace {

// For each stride in bytes, largest first, how many times it may be taken.
using Steps = std::map<int64_t, int64_t, std::greater<>>;

// Whether steps from `first` on can cover a distance in [target - slack, target].
bool reachable(Steps::const_iterator first, Steps::const_iterator end, int64_t target,
               int64_t slack, int& budget) {
  if (first == end) return target <= slack;
  if (--budget < 0) return true;
  const auto [stride, limit] = *first++;
  int64_t rest = slack, divisor = stride;
  for (auto step = first; step != end; ++step) {
    rest += step->first * step->second;
    divisor = std::gcd(divisor, step->first);
  }
  if (target % divisor > slack) return false;
  for (int64_t n = std::min(limit, target / stride); n >= 0 && target - n * stride <= rest; --n) {
    if (reachable(first, end, target - n * stride, slack, budget)) return true;
  }
  return false;
}

}  // namespace

Bounds::Bounds(const Tensor& tensor) : low(0), high(size_of(tensor.dtype) - 1) {
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * tensor.stride_unit();
    (reach < 0 ? low : high) += reach;
  }
}

bool overlap(const Tensor& a, const void* a_data, const Tensor& b, const void* b_data) {
  const Bounds a_bounds = Bounds(a).at(a_data), b_bounds = Bounds(b).at(b_data);
  if (!a_bounds.meet(b_bounds)) return false;
  if (a.shape.elements() == 0 || b.shape.elements() == 0) return false;

  // They meet if a walk up from a's first byte and one down from b's last can close the gap.
  Steps steps;
  for (const Tensor* tensor : {&a, &b}) {
    for (int axis = 0; axis < tensor->rank(); ++axis) {
      const int64_t stride = std::abs(tensor->strides[axis]) * tensor->stride_unit();
      if (stride != 0) steps[stride] += tensor->shape[axis] - 1;
    }
  }
  int budget = 10000;
  return reachable(steps.begin(), steps.end(), b_bounds.high - a_bounds.low,
                   size_of(a.dtype) + size_of(b.dtype) - 2, budget);
}

bool overlaps_itself(const Tensor& tensor) {
  if (tensor.shape.elements() == 0) return false;
  // Each axis must step past all that the axes with smaller strides can reach.
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = size_of(tensor.dtype) / tensor.stride_unit() - 1;
    for (int other = 0; other < tensor.rank(); ++other) {
      const int64_t smaller = std::abs(tensor.strides[other]);
      if (other != axis && smaller <= stride) reach += smaller * (tensor.shape[other] - 1);
    }
    if (stride <= reach) return true;
  }
  return false;
}

}  // namespace pyconv
