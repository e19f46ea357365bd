#include "cuda/conv/costs.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "core/conv/choice.h"
#include "core/plan/table.h"
#include "cuda/conv/prices.h"
#include "cuda/described.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace {

struct Rival {
  const ConvAlgorithm* row;
  Work (*work)(const ConvProblem&);
  const char* reason;
};

// In the order of the table.
constexpr Rival kRivals[] = {{&kFft, fft_work, nullptr},
                             {&kBanded, banded_work, "banded would be quicker"},
                             {&kDiagonal, diagonal_work, "diagonal would be quicker"},
                             {&kChannelwise, channelwise_work, "channelwise would be quicker"},
                             {&kSignal, signal_work, "signal would be quicker"},
                             {&kHalo, halo_work, "halo would be quicker"},
                             {&kStencil, stencil_work, "stencil would be quicker"},
                             {&kThin, thin_work, "thin would be quicker"},
                             {&kImplicitSm90, implicit_sm90_work, "implicit_sm90 would be quicker"},
                             {&kImplicitSm80, implicit_sm80_work, "implicit_sm80 would be quicker"},
                             {&kGemm, gemm_work, "gemm would be quicker"}};

const Rival* rival_of(const ConvAlgorithm& row) {
  return std::ranges::find(kRivals, &row, &Rival::row);
}

double price_of(const Work& work) {
  return std::inner_product(work.begin(), work.end(), kPrices.begin(), 0.0);
}

// Whether the weights are most of a layer's traffic, and outweigh gemm's columns.
bool is_mostly_weights(const ConvProblem& p) {
  return w_bytes(p) >= 1 << 20 && p.batch * p.window.outputs() <= p.group_filters();
}

// A small gain is not worth the FFT's larger rounding error, or gemm's columns and the loading of
// cuBLAS. And Hopper's kernels fuse more than the portable ones, in a backward call too.
double handicap(const ConvAlgorithm* row, const ConvProblem& p) {
  if (row == &kImplicitSm80 && p.device.architecture == 90) return 1.4;
  const bool is_costly_gemm = row == &kGemm && !p.window.is_identity() && !is_mostly_weights(p);
  return row == &kFft || is_costly_gemm ? 1.25 : 1;
}

double cost_of(const Rival& rival, const ConvProblem& p) {
  return handicap(rival.row, p) * price_of(rival.work(p));
}

// The copies that the planner makes for what an algorithm does not fuse.
Work work_left_by(const ConvChoice& choice, const ConvProblem& p) {
  const double x = x_bytes(p), y = y_bytes(p), result = p.pass == Pass::kForward ? y : x;
  Work work{};
  const auto add_copy = [&](bool is_needed, double bytes) {
    work[kLaunches] += is_needed;
    work[kMemory] += is_needed * traffic(p, 2 * bytes);
  };
  add_copy(choice.leaves_input, x);
  add_copy(choice.leaves_epilogue, result);
  add_copy(choice.leaves_order, std::min(x, y));
  add_copy(choice.leaves_pitches && p.x_pitch, x);
  add_copy(choice.leaves_pitches && p.y_pitch, y);
  return work;
}

}  // namespace

const char* reluctance_by_cost(const ConvAlgorithm& row, const ConvProblem& p) {
  if (p.moment_samples) return nullptr;  // which it makes, and so saves a norm a pass
  const Rival* const own = rival_of(row);
  const char* reason = nullptr;
  double least = cost_of(*own, p);
  for (const Rival& rival : std::span(own + 1, std::end(kRivals))) {
    const ConvChoice choice = consider(*rival.row, p);
    if (choice.refusal) continue;
    const double cost = cost_of(rival, choice.problem) + price_of(work_left_by(choice, p));
    if (cost < least) least = cost, reason = rival.reason;
  }
  return reason;
}

}  // namespace pyconv::cuda

// For benchmarks/fit_costs.py, which lists the numbers of a problem: the work of an algorithm on a
// described GPU.
extern "C" PYCONV_API pyconv_status pyconv_internal_gpu_work(int32_t device, const char* algorithm,
                                                             const int64_t* numbers, double* work) {
  using namespace pyconv;
  return guarded("cuda", [&] {
    const auto next = [&] { return *numbers++; };
    ConvProblem p{.pass = Pass(next()), .device = *cuda::described_gpu(device), .aligned = true};
    const int64_t bytes = next();
    p.dtype = bytes == 8 ? DType::kFloat64 : bytes == 4 ? DType::kFloat32 : DType::kBFloat16;
    p.x_order = p.y_order = p.w_order = next() ? Order::kChannelsLast : Order::kChannelsFirst;
    p.batch = next(), p.groups = next(), p.channels = next(), p.filters = next();
    p.window.rank = kMaxAxes;
    for (Axis& a : p.window.axes) a = {next(), next(), next(), next(), next(), next()};
    p.allow_tf32 = next(), p.scratch_limit = next();
    const ConvAlgorithm& row = algorithm_named(cuda_backend().conv_algorithms, algorithm);
    const ConvChoice choice = consider(row, p);
    if (choice.refusal) refuse(algorithm, choice.refusal);
    std::ranges::copy(cuda::rival_of(row)->work(choice.problem), work);
  });
}
