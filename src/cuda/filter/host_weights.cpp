#include "cuda/filter/host_weights.h"

#include <algorithm>
#include <span>

#include "cuda/capture.h"

namespace pyconv::cuda::filter {

Range<int64_t> bytes_of_w(const FilterProblem& p) {
  int64_t low = 0, high = 0;
  for (const FilterAxis& axis : std::span(p.axes, p.pass_count ? 0 : p.rank)) {
    const int64_t reach = (axis.kernel - 1) * axis.w_stride + (axis.output - 1) * axis.w_step;
    (reach < 0 ? low : high) += reach;
  }
  for (const auto& [along, first] : std::span(p.passes, p.pass_count)) {
    const int64_t last = first + (p.axes[along].kernel - 1) * p.axes[along].w_stride;
    low = std::min({low, first, last}), high = std::max({high, first, last});
  }
  return {low * size_of(p.w_type), (high + 1) * size_of(p.w_type)};
}

PreparedFilter with_w_on_gpu(FilterProblem p, PreparedFilter (*prepare)(const FilterProblem&)) {
  if (!p.w_is_on_host) return prepare(p);
  constexpr double kLaunchTime = 4000;  // in nanoseconds
  const Range<int64_t> range = bytes_of_w(p);
  const size_t reserved = round_up(range.size(), kWorkspaceAlignment);
  if (reserved > p.scratch_limit) return {.scratch_size = reserved};
  p.w_is_on_host = false, p.scratch_limit -= reserved;
  const PreparedFilter rest = prepare(p);
  if (rest.scratch_size > p.scratch_limit) return {.scratch_size = SIZE_MAX};
  return {rest.cost + kLaunchTime, reserved + rest.scratch_size,
          [=](FilterData data, Context context) {
            write_bytes(context.scratch, static_cast<const std::byte*>(data.w) + range.begin,
                        range.size(), context);
            data.w = context.scratch - range.begin, context.scratch += reserved;
            rest.run(data, context);
          }};
}

}  // namespace pyconv::cuda::filter
