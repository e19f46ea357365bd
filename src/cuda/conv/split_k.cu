// Adds up partial sums.
//
// Threads  the lanes of a block that share a pack of results take every `split_lanes`th row, and
//          then combine in a tree. There are more such lanes the fewer results there are.
#include <bit>

#include "cuda/conv/split_k.h"
#include "cuda/conv/weight_repair.cuh"
#include "cuda/device/early_start.cuh"
#include "cuda/device/long_sum.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256, kBatch = 8;

struct Rows {
  void* data;
  int64_t count, rows;
};

struct Carrying : Rows {
  bool has_totals;  // in the row after the others
};

template <class Real>
__global__ void __launch_bounds__(kThreads) carry_rows(const Carrying a) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index >= a.count) return;
  Real* const column = static_cast<Real*>(a.data) + index;
  Real total = a.has_totals ? column[a.rows * a.count] : 0;
  for (int64_t row = 0; row < a.rows; ++row) carry(total, column[row * a.count]);
  column[a.rows * a.count] = total;
}

template <class I>
struct Summing : Rows {
  int result_lanes;  // a power of two
  PartialSums::Matrix result;
  WeightTerms<I> terms;
  I first_weight;
};

// A result with packs longer than 1 is dense.
template <class T, int kSize>
PYCONV_DEVICE void store(const PartialSums::Matrix& to, int64_t index, Pack<Wide<T>, kSize> sums) {
  const int64_t row = kSize > 1 || index < to.columns ? 0 : index / to.columns;
  T* const target = static_cast<T*>(to.data) + row * to.row_stride +
                    (index - row * to.columns) * to.column_stride;
  const auto old = to.accumulate ? Pack<T, kSize>::load(target) : Pack<T, kSize>{};
  Pack<T, kSize>::rounded([&](int j) { return sums[j] + old[j]; }).store(target);
}

template <class T, int kSize, class I>
__device__ __noinline__ void repair_and_store(const Summing<I>& a, int64_t index,
                                              Pack<Wide<T>, kSize> sums) {
#pragma unroll 1
  for (int j = 0; j < kSize; ++j) {
    if (isnan(sums[j]) && !is_settled(sums[j]))
      sums.words[j] = WeightRepair<T, I>(a.terms, a.first_weight + index + j).compute();
  }
  store<T, kSize>(a.result, index, sums);
}

template <class T, int kSize, class I>
__global__ void __launch_bounds__(kThreads, 4) sum_rows(const __grid_constant__ Summing<I> a) {
  using Wides = Pack<Wide<T>, kSize>;
  const int shift = __ffs(a.result_lanes) - 1, split_lanes = kThreads >> shift;
  const int64_t index = ((int64_t{blockIdx.x} << shift) + threadIdx.x % a.result_lanes) * kSize;
  const int64_t rows = index < a.count ? a.rows : 0;

  ptx::wait_for_earlier_kernels();
  Wides sums{}, totals{};
  bool settled[kSize] = {};
#pragma unroll 1
  for (int64_t first = threadIdx.x >> shift; first < rows; first += kBatch * split_lanes) {
    Wides terms[kBatch];
    const Wide<T>* source = static_cast<const Wide<T>*>(a.data) + (first * a.count + index);
#pragma unroll
    for (int i = 0; i < kBatch; ++i, source += split_lanes * a.count)
      terms[i] = first + i * split_lanes < rows ? Wides::load(source) : Wides{};
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        sums.words[j] += terms[i][j], settled[j] |= is_settled(terms[i][j]);
      carry(totals.words[j], sums.words[j]);
    }
  }
  sums = Wides::of([&](int j) { return settled[j] ? settled_nan() : totals[j] + sums[j]; });

  __shared__ Wides shared[kThreads];
#pragma unroll 1
  for (int half = kThreads / 2; half >= a.result_lanes; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) shared[threadIdx.x] = sums;
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const Wides other = shared[threadIdx.x + half];
    sums = Wides::of([&](int j) {
      return is_settled(sums[j]) || is_settled(other[j]) ? settled_nan() : sums[j] + other[j];
    });
  }
  if (threadIdx.x >= a.result_lanes || index >= a.count) return;

  Wide<T> probe = 0;
#pragma unroll
  for (int j = 0; j < kSize; ++j) probe += sums[j];
  if (!isnan(probe) || !a.terms.x) [[likely]]
    return store<T, kSize>(a.result, index, sums);
  repair_and_store<T, kSize>(a, index, sums);
}

}  // namespace

bool PartialSums::begin_kernel(int64_t splits, const Context& context) {
  if (kernels_ == 0) splits_ = splits;
  if (kernels_ > 0 && kernels_ % kShortRun == 0) {
    launch(dtype_ == DType::kFloat64 ? carry_rows<double> : carry_rows<float>,
           {ceil_div(count_, kThreads), kThreads}, context,
           {{data_, count_, splits_}, kernels_ > kShortRun});
  }
  return kernels_++ > 0;
}

int64_t PartialSums::rows() const { return splits_ + (kernels_ > kShortRun); }

template <class I>
void PartialSums::sum(const Matrix& result, const WeightTerms<I>& terms, I first_weight,
                      const Context& context) const {
  constexpr int64_t kEnoughThreads = 1 << 16;
  with_float_type(dtype_, [&]<class T>() {
    // Sums with 64-bit offsets are too rare to have a second kernel.
    constexpr int kSize = sizeof(I) == 4 ? kPackSize<Wide<T>> : 1;
    const bool in_packs = result.columns == count_ && result.column_stride == 1 &&
                          count_ % kSize == 0 && is_aligned(result.data);
    const int64_t packs = count_ / (in_packs ? kSize : 1);
    const int split_lanes = std::bit_floor<uint64_t>(
        std::clamp<int64_t>(std::min(kEnoughThreads / packs, rows() / 4), 1, kThreads / 2));
    const Summing<I> a{
        {data_, count_, rows()}, kThreads / split_lanes, result, terms, first_weight};
    launch(in_packs ? sum_rows<T, kSize, I> : sum_rows<T, 1, I>,
           {.blocks = ceil_div(packs, a.result_lanes), .threads = kThreads, .starts_early = true},
           context, a);
  });
}

void PartialSums::sum_into(const Matrix& result, const Context& context) const {
  sum<int>(result, {}, 0, context);
}

void PartialSums::sum_into_weights(const ConvProblem& p, const ConvData& data,
                                   const Context& context, bool repairs, int64_t first) const {
  const Matrix result{static_cast<std::byte*>(data.w) + first * size_of(dtype_), count_, 0, 1,
                      p.epilogue.accumulate};
  if (!repairs) return sum_into(result, context);
  if (fits_int(p.window) && p.filters * p.w_strides().outer < kIntLimit)
    return sum<int>(result, {p, data}, first, context);
  sum<int64_t>(result, {p, data}, first, context);
}

void sum_weight_splits(const ConvProblem& p, const ConvData& data, int64_t splits,
                       const Context& context) {
  PartialSums partials(p.dtype, context.scratch, p.filters * p.group_channels() * p.window.taps());
  partials.begin_kernel(splits, context);
  partials.sum_into_weights(p, data, context, false);
}

}  // namespace pyconv::cuda
