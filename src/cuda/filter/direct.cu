// Every result of a filter straight from its definition (core/filter/element.h).
//
// Layout   any strides and types.
// Threads  one for each result, in y's memory order.
// Limits   one pass. No scratch.
// Wins     it alone has 64-bit integer arithmetic, and takes windows of any size.
#include "core/filter/element.h"
#include "cuda/device/machine.cuh"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/host_weights.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 1 << 20;

struct Arguments {
  FilterProblem problem;
  FilterData data;
  int64_t outputs;
};

__global__ void __launch_bounds__(kThreads, 2) make_results(const __grid_constant__ Arguments a) {
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < a.outputs;
       i += int64_t{gridDim.x} * kThreads) {
    FilterElement<Machine>(a.problem, a.data, i).make();
  }
}

PreparedFilter prepare(const FilterProblem& p) {
  const int64_t blocks = std::min(ceil_div(p.outputs(), kThreads), kMostBlocks);
  // A multiprocessor is about as fast as four CPU threads, and one of its own threads far slower.
  const double turns = std::max(p.outputs() / (4.0 * p.device.multiprocessors), 50.0);
  return {turns * direct_filter_cost(p), 0, [=](const FilterData& data, const Context& context) {
            launch(make_results, {blocks, kThreads}, context, {p, data, p.outputs()});
          }};
}

}  // namespace

const FilterAlgorithm kDirectFilter{"direct", direct_filter_refusal,
                                    filter::with_w_on_gpu<prepare>};

}  // namespace pyconv::cuda
