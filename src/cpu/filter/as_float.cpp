// A correlation of 64-bit integers, in float64 if their values show that no sum can round. The
// planner knows only their types, and most such arrays hold small numbers.
//
// Layout   any strides.
// Threads  share out the search for the largest values, and then as in the algorithm that runs.
// Limits   larger values fall back on "direct". The scratch is that of "tiled" or "fft".
// Wins     whenever the values are small, as "direct" has no vectors.
#include <atomic>
#include <cmath>
#include <span>

#include "core/elementwise/math.h"
#include "cpu/filter/tiling.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

constexpr double kExactSums = 0x1p51, kPerElement = 0.5;
constexpr int64_t kTileElements = kStackTileBytes / sizeof(double);

// The largest magnitude in x.
double largest(FilterProblem p, const void* x) {
  Sizes size{}, stride{};
  int64_t volume = 1;
  for (int i = p.rank - 1; i >= 0; volume *= size[i--]) {
    p.axes[i].output = p.axes[i].input;
    size[i] = std::min(p.axes[i].input, kTileElements / volume), stride[i] = volume;
  }
  std::atomic<double> all = 0;
  parallel_for(count_tiles(p, size), volume * kPerElement,
               [&](int64_t begin, int64_t end, std::byte* memory) {
                 double* const tile = reinterpret_cast<double*>(memory);
                 std::fill_n(tile, kTileElements, 0);
                 Vector<double> peaks{};
                 for (int64_t index = begin; index < end; ++index) {
                   Region region = tile_of(p, size, index);
                   region.stride = stride;
                   load_input(p, x, region, tile);
                   for (int64_t i = 0; i < volume; i += kLanes<double>) {
                     const Vector<double> values = math::absolute(load(tile + i));
                     peaks = values > peaks ? values : peaks;
                   }
                 }
                 for (int i = 0; i < kLanes<double>; ++i) {
                   for (double old = all;
                        old < peaks[i] && !all.compare_exchange_weak(old, peaks[i]);)
                     continue;
                 }
               });
  return all;
}

// The problem whose x is this one's w.
FilterProblem of_weights(FilterProblem p) {
  p.x_type = p.w_type;
  for (FilterAxis& a : std::span(p.axes, p.rank)) {
    a.input = a.w_step ? a.output : a.kernel, a.x_stride = a.w_step ? a.w_step : a.w_stride;
  }
  return p;
}

const char* refusal(const FilterProblem& p) {
  const bool is_exact = p.wide == DType::kInt64 && p.has_w && p.pass_count == 0 && !p.resamples();
  return is_exact ? nullptr : "it takes only dense correlations that may need 64-bit integers";
}

PreparedFilter prepare(const FilterProblem& p) {
  FilterProblem in_floats = p;
  in_floats.wide = DType::kFloat64;
  const PreparedFilter exact = kDirectFilter.prepare(p);
  PreparedFilter quick = exact;
  for (const FilterAlgorithm* algorithm : {&kTiledFilter, &kFftFilter}) {
    if (algorithm->refusal(in_floats)) continue;
    const PreparedFilter other = algorithm->prepare(in_floats);
    if (other.scratch_size <= p.scratch_limit && other.cost < quick.cost) quick = other;
  }
  return {quick.cost + kPerElement * (p.outputs() + p.taps()), quick.scratch_size,
          [=](const FilterData& data, const Context& context) {
            const double x = std::max(largest(p, data.x), std::abs(p.padding_value));
            const bool is_small = x * largest(of_weights(p), data.w) * p.taps() < kExactSums;
            (is_small ? quick : exact).run(data, context);
          }};
}

}  // namespace
}  // namespace pyconv::cpu::PYCONV_ISA::filter

namespace pyconv::cpu::PYCONV_ISA {

const FilterAlgorithm kAsFloatFilter{"as_float", filter::refusal, filter::prepare};

}  // namespace pyconv::cpu::PYCONV_ISA
