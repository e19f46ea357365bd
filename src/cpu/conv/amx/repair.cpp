#include "cpu/conv/amx/repair.h"

#include <algorithm>
#include <cmath>

#include "cpu/conv/absent_terms.h"
#include "cpu/conv/definition.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA::amx {
namespace {

bool has_all_taps(const ConvProblem& p, const Index& at, bool of_x) {
  return std::ranges::all_of(kSpatial, [&](int axis) {
    const Axis& a = p.window.axes[axis - kDepth];
    if (!of_x) return a.taps_inside(at[axis]).size() == a.kernel;
    return at[axis] >= a.source(0, a.kernel - 1) && at[axis] <= a.source(a.output - 1, 0);
  });
}

void repair_channel(const ConvProblem& p, const Operands& operands, const Box& box,
                    const View& sums) {
  const bool backward = operands.backward_data;
  const int64_t channel = box.begin[kChannel];
  const int64_t in_group = backward ? p.group_channels() : p.group_filters();
  const View weights = operands.weights(channel / in_group, p.groups);
  if (all_finite(weights.part(kOuter, channel % in_group, in_group))) return;
  for_each_index(box.size, [&](const Index& i) {
    float& sum = static_cast<float*>(sums.data)[dot(i, sums.stride)];
    const Index at = box[{i, kOnes}].begin;
    if (!std::isnan(sum) || has_all_taps(p, at, backward) || should_stop()) return;
    sum = sum_by_definition(p, {operands.x.data, operands.y.data, operands.w.data}, at);
  });
}

}  // namespace

void drop_absent_terms(const ConvProblem& p, const Operands& operands, const Box& all,
                       const Index& period, const View& all_sums) {
  if (!operands.source_padding.is_zeros()) return;
  const Box kept = operands.target().inside(all), box = all[kept];
  if (volume(kept.size) == 0) return;
  const View sums = all_sums[kept];
  Index corner = with(kOnes, kChannel, box.size[kChannel]);
  for (int axis : kSpatial) corner[axis] = std::min(period[axis], box.size[axis]);
  if (all_finite(sums[{{}, corner}])) return;
  for (int64_t c = 0; c < box.size[kChannel] && !should_stop(); ++c) {
    const View own = sums.part(kChannel, c, box.size[kChannel]);
    if (all_finite(own[{{}, with(corner, kChannel, 1)}])) continue;
    repair_channel(p, operands, box.along(kChannel, box.begin[kChannel] + c, 1), own);
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
