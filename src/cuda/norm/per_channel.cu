// Batch and group norm, in three kernels: partial sums, their merge, and the results.
//
// Layout   channels-last, a row is a pixel, or a few if that makes it whole packs. Channels-first,
//          a matrix is a plane with one pack to a row; but a batch of small planes is one matrix
//          with a sample to a row.
// Threads  a block walks down one strip of columns, and takes turns at its rows with the other
//          splits. The sums go from the end of x to its start and the results come back the other
//          way, so that each kernel begins with what the last one left in L2.
#include <numeric>

#include "cuda/launch.cuh"
#include "cuda/norm/affine.cuh"
#include "cuda/norm/columns.cuh"
#include "cuda/norm/merge.h"

namespace pyconv::cuda::norm {
namespace {

constexpr int kForwardBlocks = 3, kBackwardBlocks = 2;  // on a multiprocessor

struct Arguments : Call {
  Columns columns;
  Partials partials;
  void* set_means;
  int strips, splits;
  int64_t steps;
  int64_t x_gap, y_gap, dy_gap;  // see ColumnWalk
};

// A slot is a column of the strip, or a whole plane. The first threads look after one each.
template <class T, int kSize>
struct Block : ColumnWalk<T, kSize> {
  int split, width;
  int slot;  // or -1

  PYCONV_DEVICE Block(const Arguments& a, int index)
      : ColumnWalk<T, kSize>(a.columns, index % a.strips),
        split(index / a.strips),
        width(a.columns.is_planar ? 1 : kSize) {
    const int lanes = this->lanes, j = threadIdx.x / lanes;
    const int pack = index % a.strips * lanes + threadIdx.x % lanes;
    slot = j < width && pack < a.columns.packs ? pack * width + j : -1;
  }

  // Hands each thread the values of its own columns, given that of each slot.
  template <class Value>
  PYCONV_DEVICE void share(const Value& of_slot, Value (&mine)[kSize]) const {
    __shared__ Value shared[kThreads];
    shared[threadIdx.x] = of_slot;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kSize; ++j)
      mine[j] = shared[(j < width ? j : 0) * this->lanes + this->lane];
  }

  // Totals the block's sums, and stores finish(total) as each slot's partial sum.
  template <class Sum, class Finish>
  PYCONV_DEVICE void store_sums(const Arguments& a, Sum (&sums)[kSize], Finish finish) const {
    __shared__ Sum shared[kThreads * kSize];
    if (width == 1) {
#pragma unroll
      for (int j = 1; j < kSize; ++j) sums[0] = sums[0] + sums[j];
    }
    sum_rows(sums, width, *this, shared);
    Sum* const partials = static_cast<Sum*>(a.partials.data) + split * a.partials.slots();
    if (slot >= 0) partials[slot] = finish(shared[threadIdx.x]);
  }

  PYCONV_DEVICE int64_t last_step(const Arguments& a) const { return a.steps - 1 - split; }
};

template <class T>
PYCONV_DEVICE Affine<Wide<T>> affine_of(const Call& a, int channel, Wide<T> mean, Wide<T> rstd) {
  return {mean, rstd * weight_of<T>(a, channel)[0], bias_of<T>(a, channel)[0]};
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    sum_moments(const __grid_constant__ Arguments a) {
  const Block<T, kSize> block(a, gridDim.x - 1 - blockIdx.x);
  Moments<Wide<T>> moments[kSize] = {};
#pragma unroll 1
  for (int64_t index = block.last_step(a); index >= 0; index -= a.splits)
    block.add(moments, a, block.step(index), a.x_gap);
  block.store_sums(a, moments, [](auto total) { return total; });
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kForwardBlocks)
    write_y(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  const Block<T, kSize> block(a, blockIdx.x);
  Affine<R> of_slot{}, affine[kSize];
  if (block.slot >= 0) {
    const auto [channel, set] = a.partials.owner(block.slot);
    R mean, rstd;
    if (a.frozen) {
      mean = load_either<T>(a.running_mean, a.wide_running, set)[0];
      rstd = rsqrt(load_either<T>(a.running_var, a.wide_running, set)[0] + R(a.eps));
      if (block.split == 0) store_statistics<T>(a, set, mean, rstd);
    } else {
      mean = statistic<T>(a.mean, set), rstd = statistic<T>(a.rstd, set);
    }
    of_slot = affine_of<T>(a, channel, mean, rstd);
  }
  block.share(of_slot, affine);

#pragma unroll 1
  for (int64_t index = block.split; index < a.steps; index += a.splits) {
    const auto step = block.step(index);
    const auto x = block.load(a.x, step, a.x_gap), residual = block.load(a.residual, step);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i >= step.size) break;
      store_y(a, block.offset(step, i, a.y_gap), residual[i],
              [&](int j) { return affine[j](x[i][j]); });
    }
  }
}

// Calls use(offset, x, gradient) for each pack of a step.
template <class T, int kSize, class Coefficients, class Use>
PYCONV_DEVICE void for_each_gradient(const Arguments& a, const Block<T, kSize>& block,
                                     int64_t index, const Coefficients (&affine)[kSize], Use use) {
  const auto step = block.step(index);
  const auto dy = block.load(a.dy, step, a.dy_gap), x = block.load(a.x, step, a.x_gap);
  const auto source = block.load(slope_source(a), step, a.y_gap);
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (i >= step.size) break;
    use(block.offset(step, i), x[i],
        gradient(a, dy[i], source[i], [&](int j) { return affine[j](x[i][j]); }));
  }
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    sum_gradients(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  const Block<T, kSize> block(a, gridDim.x - 1 - blockIdx.x);
  Affine<R> of_slot{}, affine[kSize];
  R rstd = 0;
  if (block.slot >= 0) {
    const auto [channel, set] = a.partials.owner(block.slot);
    rstd = statistic<T>(a.rstd, set);
    of_slot = affine_of<T>(a, channel, statistic<T>(a.mean, set), rstd);
  }
  block.share(of_slot, affine);

  GradientSums<R> sums[kSize] = {};
#pragma unroll 1
  for (int64_t index = block.last_step(a); index >= 0; index -= a.splits) {
    for_each_gradient(a, block, index, affine, [&](int64_t offset, auto x, auto g) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[j].add(g[j], x[j] - affine[j].mean);
      if (a.frozen && a.dx)
        store<T, kSize>(a.dx, offset, [&](int j) { return g[j] * affine[j].scale; });
      if (a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[j]; });
    });
  }
  block.store_sums(a, sums, [&](GradientSums<R> total) {
    return GradientSums<R>{total.plain, total.with_x * rstd};
  });
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, kBackwardBlocks)
    write_dx(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  const Block<T, kSize> block(a, blockIdx.x);
  InputGradient<R> of_slot{}, mine[kSize];
  if (block.slot >= 0) {
    const auto [channel, set] = a.partials.owner(block.slot);
    const R rstd = statistic<T>(a.rstd, set);
    of_slot = {affine_of<T>(a, channel, statistic<T>(a.mean, set), rstd)};
    of_slot.take(static_cast<GradientSums<R>*>(a.set_means)[set], rstd);
  }
  block.share(of_slot, mine);

#pragma unroll 1
  for (int64_t index = block.split; index < a.steps; index += a.splits) {
    for_each_gradient(a, block, index, mine, [&](int64_t offset, auto x, auto g) {
      store<T, kSize>(a.dx, offset, [&](int j) { return mine[j].dx(g[j], x[j]); });
      if (a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[j]; });
    });
  }
}

class Tiling {
 public:
  // With less than it would like of `limit`, a tiling has fewer splits.
  Tiling(const NormProblem& p, size_t limit) : p_(p) {
    const bool is_batch = p.kind == NormKind::kBatch;
    const int64_t samples = is_batch ? 1 : p.batch;
    const size_t wide = wide_size(p.dtype), slot_size = (p.backward ? 2 : 4) * wide;
    sets_size_ = round_up(2 * p.sets() * wide, 16);
    const int64_t room =
        needs_scratch() ? (limit - std::min(limit, sets_size_)) / slot_size : kIntLimit;

    int64_t folds = 1, repeats = 1, matrices = samples;
    if (p.order == Order::kChannelsLast) {
      const int64_t pixels = p.pixels * (p.batch / samples), whole = 16 / size_of(p.dtype);
      folds = whole / std::gcd(whole, p.channels);
      if (pixels % folds != 0 || !p.aligned || pixels < 64 * folds || has_pitches(p)) folds = 1;
      c_ = {pixels / folds, folds * p.channels};
      pack_size = norm::pack_size(p, c_.columns);
    } else if (is_batch && p.pixels < std::min<int64_t>(4 * p.batch, 1024) &&
               p.channels * p.pixels <= room) {
      c_ = {p.batch, p.channels * p.pixels}, repeats = p.pixels;
      pack_size = norm::pack_size(p, c_.columns);
    } else {
      pack_size = norm::pack_size(p, p.pixels);
      c_ = {.rows = p.pixels / pack_size, .columns = pack_size, .is_planar = true};
      c_.samples = p.batch / samples, c_.sample_size = p.channels * p.pixels;
      matrices = samples * p.channels;
    }
    c_.packs = matrices * c_.columns / pack_size;
    choose_lanes();

    const int64_t slots = samples * folds * p.channels * repeats;
    is_too_large_ =
        slots >= kIntLimit || (c_.is_planar && std::max(p.batch, c_.steps()) >= kIntLimit);
    if (is_too_large_) return;
    split_size_ = slots * slot_size;
    const int64_t wanted = splits(p.backward ? kBackwardBlocks : kForwardBlocks);
    const int64_t splits = std::clamp<int64_t>(std::min(room, kIntLimit) / slots, 1, wanted);
    partials_ = {nullptr,
                 int(splits),
                 int(samples),
                 folds,
                 p.channels,
                 repeats,
                 is_batch ? 1 : p.channels / p.groups};
  }

  // Two numbers for each set, and then the partial sums. Asking for more than there can be has the
  // planner cut a problem whose slots an int cannot count.
  size_t scratch_size() const {
    if (is_too_large_) return SIZE_MAX / 4;
    if (p_.moment_parts) return sets_size_;
    return needs_scratch() ? sets_size_ + partials_.splits * split_size_ : 0;
  }

  Arguments arguments(const NormData& data, std::byte* scratch) const {
    Arguments a{{p_, data}, c_, partials_, scratch, int(c_.strips()), partials_.splits, c_.steps()};
    a.partials.data = scratch + sets_size_;
    const auto gap = [&](int64_t pitch) { return pitch ? pitch - p_.channels : 0; };
    a.x_gap = gap(p_.x_pitch), a.y_gap = gap(p_.y_pitch), a.dy_gap = gap(p_.dy_pitch);
    if (!p_.backward && !p_.frozen) {
      if (!a.mean) a.mean = scratch;
      if (!a.rstd) a.rstd = scratch + p_.sets() * wide_size(p_.dtype);
    }
    return a;
  }

  // Enough to fill the card once, or a few times if once would leave it part empty.
  int64_t splits(int blocks_each) const {
    const int64_t room = blocks_each * p_.device.multiprocessors;
    const int64_t strips = c_.strips();
    const bool fits = room / strips * strips * 5 >= room * 4;
    const int64_t most = fits ? room / strips : ceil_div(4 * room, strips);
    return ceil_div(c_.steps(), ceil_div(c_.steps(), most));
  }

  int pack_size;

 private:
  bool needs_scratch() const { return p_.backward || !p_.frozen; }

  void choose_lanes() {
    if (c_.is_planar) {
      c_.row_lanes = std::min<int64_t>(kThreads, std::bit_ceil<uint64_t>(ceil_div(c_.rows, 8)));
      c_.lanes = kThreads / c_.row_lanes;
      return;
    }
    // Whole rows if they are short. Otherwise even strips of whole 32-byte sectors.
    const int64_t packs = c_.columns / pack_size;
    const int most = pack_size == 1 || c_.rows < 256 ? 32 : 16;
    c_.lanes = packs < 2 * most && packs <= 32
                   ? packs
                   : round_up(ceil_div(packs, ceil_div(packs, most)), 2);
    // Small matrices share a block.
    while (2 * c_.lanes * pack_size <= kThreads && c_.rows * c_.lanes < 2 * kThreads) c_.lanes *= 2;
    c_.row_lanes = kThreads / c_.lanes;
  }

  const NormProblem& p_;
  Columns c_;
  Partials partials_;
  size_t sets_size_, split_size_;
  bool is_too_large_;
};

Partials given_partials(const NormProblem& p, const NormData& data) {
  const bool is_batch = p.kind == NormKind::kBatch;
  return {.data = const_cast<void*>(data.moments),
          .splits = int(p.moment_parts),
          .samples = is_batch ? 1 : int(p.batch),
          .folds = 1,
          .channels = p.channels,
          .repeats = 1,
          .group_channels = is_batch ? 1 : p.channels / p.groups};
}

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const Tiling tiling(p, scratch_size);
  Arguments a = tiling.arguments(data, context.scratch);
  const auto start = [&](void (*kernel)(Arguments)) {
    launch(kernel, {int64_t{a.strips} * a.splits, kThreads}, context, a);
  };
  with_pack(p.dtype, tiling.pack_size, [&]<class T, int kSize>() {
    if (!p.backward) {
      if (p.moment_parts) {
        merge_moments(p, a, given_partials(p, data), context);
      } else if (!p.frozen) {
        start(sum_moments<T, kSize>), merge_moments(p, a, a.partials, context);
      }
      a.splits = tiling.splits(kForwardBlocks);
      return start(write_y<T, kSize>);
    }
    // If dresidual is not rounded, it is written first, and then stands in for dy and the slope.
    const bool is_exact = sizeof(T) > 2 || p.activation.kind <= Activation::kRelu6;
    // With frozen statistics, dx does not depend on the sums, and is written as they are taken.
    const bool needs_set_means = a.dx && !p.frozen;
    const bool writes_first = data.dresidual && (is_exact || !needs_set_means);
    a.dresidual = writes_first ? data.dresidual : nullptr;
    start(sum_gradients<T, kSize>);
    merge_gradients(p, a, a.partials, needs_set_means ? a.set_means : nullptr, context);
    if (!needs_set_means) return;
    if (writes_first) a.dy = data.dresidual, a.dy_gap = 0, a.activation = {};
    a.dresidual = writes_first ? nullptr : data.dresidual;
    a.splits = tiling.splits(kBackwardBlocks);
    start(write_dx<T, kSize>);
  });
}

}  // namespace

const NormKernel kPerChannel{
    [](const NormProblem& p, size_t limit) { return Tiling(p, limit).scratch_size(); }, run};

}  // namespace pyconv::cuda::norm
