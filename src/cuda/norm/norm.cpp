#include "core/api/error.h"
#include "cuda/device/index.h"
#include "cuda/kernels.h"
#include "cuda/norm/kernels.h"

namespace pyconv::cuda {
namespace {

const NormKernel& kernel_for(const NormProblem& p) {
  if (p.channels >= kIntLimit)
    fail(PYCONV_ERROR_UNSUPPORTED, "a GPU takes at most 2,130,706,431 channels");
  if (p.is_per_pixel()) return p.order == Order::kChannelsLast ? norm::kRows : norm::kPlanes;
  return p.moment_parts || norm::has_pitches(p) ? norm::kPerChannel : norm::kWholeSets;
}

}  // namespace

const NormKernel kNorm{
    [](const NormProblem& p, size_t limit) { return kernel_for(p).scratch_size(p, limit); },
    [](const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
      kernel_for(p).run(p, data, scratch_size, context);
    },
    true};

}  // namespace pyconv::cuda
