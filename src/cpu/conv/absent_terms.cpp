#include "cpu/conv/absent_terms.h"

#include <algorithm>
#include <cmath>

#include "core/conv/element.h"
#include "cpu/conv/folds.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <class T>
T& element(const View& view, const Index& at) {
  return static_cast<T*>(view.data)[dot(at, view.stride)];
}

template <class T>
bool all_finite(const View& view) {
  bool finite = true;
  for_each_index(view.size,
                 [&](const Index& at) { finite &= std::isfinite(widen(element<T>(view, at))); });
  return finite;
}

int64_t flatten(const Index& at, const Index& size) {
  return (at[kDepth] * size[kHeight] + at[kHeight]) * size[kWidth] + at[kWidth];
}

bool has_all_taps(const ConvProblem& p, const Index& at, bool of_x) {
  return std::ranges::all_of(kSpatial, [&](int axis) {
    const Axis& a = p.window.axes[axis - kDepth];
    if (!of_x) return a.taps_inside(at[axis]).size() == a.kernel;
    return at[axis] >= a.source(0, a.kernel - 1) && at[axis] <= a.source(a.output - 1, 0);
  });
}

// What the padding adds to an element of x's gradient.
template <class T>
double folded_terms(const ConvProblem& p, const T* y, const T* w, const Index& at) {
  ConvProblem padded = p;
  Index size{};
  for (int axis : kSpatial) {
    Axis& a = padded.window.axes[axis - kDepth];
    size[axis] = a.input += a.before + overhang(a);
    a.before = 0;
  }
  double sum = 0;
  for_each_fold(p, {at, kOnes}, [&](const Fold& fold) {
    for_each_index(fold.places.size, [&](Index place) {
      for (int axis : kSpatial) {
        place[axis] += fold.places.begin[axis] + p.window.axes[axis - kDepth].before;
      }
      sum += backward_data_element(padded, y, w, at[kOuter], at[kChannel], flatten(place, size));
    });
  });
  return sum;
}

template <class T>
void repair_channel(const ConvProblem& p, const Operands& operands, const Box& box,
                    const View& sums) {
  const bool backward = operands.backward_data;
  const int64_t channel = box.begin[kChannel];
  const int64_t in_group = backward ? p.group_channels() : p.group_filters();
  const View weights = operands.weights(channel / in_group, p.groups);
  if (all_finite<T>(weights.part(kOuter, channel % in_group, in_group))) return;
  const T *source = static_cast<T*>(operands.source().data), *w = static_cast<T*>(operands.w.data);
  for_each_index(box.size, [&](const Index& i) {
    Wide<T>& sum = element<Wide<T>>(sums, i);
    const Index at = box[{i, kOnes}].begin;
    if (!std::isnan(sum) || (!has_folds(p) && has_all_taps(p, at, backward)) || should_stop())
      return;
    const int64_t position = flatten(at, operands.target().size);
    const double folded = has_folds(p) ? folded_terms(p, source, w, at) : -0.0;
    sum = backward ? backward_data_element(p, source, w, at[kOuter], channel, position) + folded
                   : forward_element(p, source, w, at[kOuter], channel, position);
  });
}

template <class T>
void repair_filter(const ConvProblem& p, const Operands& operands, const Box& box,
                   const View& sums) {
  // The corners of the box that holds all of this filter's y that are not finite.
  const View y = operands.y.part(kChannel, box.begin[kOuter], p.filters);
  Index low = y.size, high{};
  bool all_nan = false;
  for_each_index(y.size, [&](const Index& at) {
    if (all_nan || std::isfinite(widen(element<T>(y, at)))) return;
    all_nan = std::isnan(widen(element<T>(y, at))) && has_all_taps(p, at, false);
    for (int axis : kSpatial) {
      low[axis] = std::min(low[axis], at[axis]), high[axis] = std::max(high[axis], at[axis] + 1);
    }
  });
  if (all_nan) return;
  for_each_index(box.size, [&](const Index& i) {
    Wide<T>& sum = element<Wide<T>>(sums, i);
    const Index at = box[{i, kOnes}].begin;
    const auto misses_some = [&](int axis) {
      const Range<int64_t> outputs = p.window.axes[axis - kDepth].outputs_inside(at[axis]);
      return low[axis] < outputs.begin || high[axis] > outputs.end;
    };
    if (!std::isnan(sum) || std::ranges::none_of(kSpatial, misses_some) || should_stop()) return;
    sum = backward_weight_element(p, static_cast<T*>(operands.x.data),
                                  static_cast<T*>(operands.y.data), at[kOuter], at[kChannel],
                                  flatten(at, operands.w.size));
  });
}

// Calls repair(box, sums) on each slice along `axis` whose corner holds a sum that is not finite.
template <class W, class Repair>
void for_each_suspect(int axis, int64_t offset, const Box& box, const Index& corner,
                      const View& sums, Repair repair) {
  const bool is_one_sum = volume(corner) == 1;
  for (int64_t i = 0; i < box.size[axis]; ++i) {
    W& sum = element<W>(sums, with({}, axis, i));
    if (is_one_sum && std::isfinite(sum)) continue;
    const View first{&sum, sums.dtype, corner, sums.stride};
    if (all_finite<W>(first) || should_stop()) continue;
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
  with_float_type(p.dtype, [&]<class T>() {
    for_each_suspect<Wide<T>>(
        kChannel, first_channel, box[kept], corner, sums[kept],
        [&](const Box& slice, const View& own) { repair_channel<T>(p, operands, slice, own); });
  });
}

void drop_absent_terms(const ConvProblem& p, const Operands& operands, int64_t first_filter,
                       const Box& box, const View& sums) {
  if (!operands.source_padding.is_zeros()) return;
  with_float_type(p.dtype, [&]<class T>() {
    for_each_suspect<Wide<T>>(
        kOuter, first_filter, box, kOnes, sums,
        [&](const Box& slice, const View& own) { repair_filter<T>(p, operands, slice, own); });
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
