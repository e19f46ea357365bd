#include "cpu/conv/absent_terms.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/definition.h"
#include "cpu/conv/folds.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

double element(const View& view, const Index& at) {
  return with_float_type(view.dtype, [&]<class T>() -> double {
    return widen(static_cast<T*>(view.data)[dot(at, view.stride)]);
  });
}

bool all_finite(const View& view) {
  bool finite = true;
  with_float_type(view.dtype, [&]<class T>() {
    for_each_index(view.size, [&](const Index& at) {
      finite &= std::isfinite(widen(static_cast<T*>(view.data)[dot(at, view.stride)]));
    });
  });
  return finite;
}

bool has_all_taps(const ConvProblem& p, const Index& at, bool of_x) {
  return std::ranges::all_of(kSpatial, [&](int axis) {
    const Axis& a = p.window.axes[axis - kDepth];
    if (!of_x) return a.taps_inside(at[axis]).size() == a.kernel;
    return at[axis] >= a.source(0, a.kernel - 1) && at[axis] <= a.source(a.output - 1, 0);
  });
}

// What the padding adds to an element of x's gradient.
double folded_terms(const ConvProblem& p, const Operands& operands, const Index& at) {
  ConvProblem padded = p;
  for (int axis : kSpatial) {
    Axis& a = padded.window.axes[axis - kDepth];
    a.input += a.before + overhang(a);
    a.before = 0;
  }
  double sum = 0;
  for_each_fold(p, {at, kOnes}, [&](const Fold& fold) {
    for_each_index(fold.places.size, [&](Index place) {
      for (int axis : kSpatial) {
        place[axis] += fold.places.begin[axis] + p.window.axes[axis - kDepth].before;
      }
      place[kOuter] = at[kOuter], place[kChannel] = at[kChannel];
      sum += sum_by_definition(padded, operands, place);
    });
  });
  return sum;
}

void repair_channel(const ConvProblem& p, const Operands& operands, const Box& box,
                    const View& sums) {
  const bool backward = operands.backward_data;
  const int64_t channel = box.begin[kChannel];
  const int64_t in_group = backward ? p.group_channels() : p.group_filters();
  const View weights = operands.weights(channel / in_group, p.groups);
  if (all_finite(weights.part(kOuter, channel % in_group, in_group))) return;
  for_each_index(box.size, [&](const Index& i) {
    const double sum = element(sums, i);
    const Index at = box[{i, kOnes}].begin;
    if (!std::isnan(sum) || (!has_folds(p) && has_all_taps(p, at, backward)) || should_stop())
      return;
    const double folded = has_folds(p) ? folded_terms(p, operands, at) : -0.0;
    set(sums, i, sum_by_definition(p, operands, at) + folded);
  });
}

void repair_filter(const ConvProblem& p, const Operands& operands, const Box& box,
                   const View& sums) {
  // The corners of the box that holds all of this filter's y that are not finite.
  const View y = operands.y.part(kChannel, box.begin[kOuter], p.filters);
  Index low = y.size, high{};
  bool all_nan = false;
  for_each_index(y.size, [&](const Index& at) {
    if (all_nan || std::isfinite(element(y, at))) return;
    all_nan = std::isnan(element(y, at)) && has_all_taps(p, at, false);
    for (int axis : kSpatial) {
      low[axis] = std::min(low[axis], at[axis]), high[axis] = std::max(high[axis], at[axis] + 1);
    }
  });
  if (all_nan) return;
  for_each_index(box.size, [&](const Index& i) {
    const double sum = element(sums, i);
    const Index at = box[{i, kOnes}].begin;
    const auto misses_some = [&](int axis) {
      const Range<int64_t> outputs = p.window.axes[axis - kDepth].outputs_inside(at[axis]);
      return low[axis] < outputs.begin || high[axis] > outputs.end;
    };
    if (!std::isnan(sum) || std::ranges::none_of(kSpatial, misses_some) || should_stop()) return;
    set(sums, i, sum_by_definition(p, operands, at));
  });
}

// Calls repair(box, sums) on each slice along `axis` whose corner holds a sum that is not finite.
template <class Repair>
void for_each_suspect(int axis, int64_t offset, const Box& box, const Index& corner,
                      const View& sums, Repair repair) {
  const bool is_one_sum = volume(corner) == 1;
  const int64_t step = sums.stride[axis] * size_of(sums.dtype);
  for (int64_t i = 0; i < box.size[axis]; ++i) {
    std::byte* const sum = static_cast<std::byte*>(sums.data) + i * step;
    const auto is_finite = [&]<class W>() { return std::isfinite(*reinterpret_cast<W*>(sum)); };
    if (is_one_sum && with_wide_type(sums.dtype, is_finite)) continue;
    const View first{sum, sums.dtype, corner, sums.stride};
    if (all_finite(first) || should_stop()) continue;
    repair(box.along(axis, offset + box.begin[axis] + i, 1), first);
  }
}

}  // namespace

void drop_absent_terms(const ConvProblem& p, const Operands& operands, int64_t first_channel,
                       const Box& box, const Index& period, const View& sums) {
  if (!operands.source_padding.is_zeros()) return;
  const Box kept = operands.target().inside(box);
  if (volume(kept.size) == 0) return;
  Index corner = kOnes;
  for (int axis : kSpatial) corner[axis] = std::min(period[axis], kept.size[axis]);
  // A fold may bring in a phase that the box lacks.
  if (has_folds(p) && corner != period) corner = with(kept.size, kChannel, 1);
  for_each_suspect(
      kChannel, first_channel, box[kept], corner, sums[kept],
      [&](const Box& slice, const View& own) { repair_channel(p, operands, slice, own); });
}

void drop_absent_terms(const ConvProblem& p, const Operands& operands, int64_t first_filter,
                       const Box& box, const View& sums) {
  if (!operands.source_padding.is_zeros()) return;
  for_each_suspect(kOuter, first_filter, box, kOnes, sums, [&](const Box& slice, const View& own) {
    repair_filter(p, operands, slice, own);
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
