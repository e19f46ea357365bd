// Stands in for Hopper's kernels in a build for other cards.
#include "cuda/norm/kernels.h"

namespace pyconv::cuda::norm {

const NormKernel* whole_sets_if_faster(const NormProblem&) { return nullptr; }

}  // namespace pyconv::cuda::norm
