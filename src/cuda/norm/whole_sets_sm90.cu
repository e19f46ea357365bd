// Batch and group norm in one kernel, where a cluster of Hopper's blocks can take whole sets.
//
// Layout   x is a list of matrices, as in per_channel.cu, and a cluster takes a strip of columns.
// Threads  its blocks share out the rows. Each thread streams its packs through a ring in shared
//          memory for the sums, which the blocks then read from one another. For the results it
//          goes back the other way, so it starts with what the ring still holds.
// Limits   a strip has at most kMostSlots slots, and x fewer than kIntLimit elements.
// Wins     where there are enough strips to fill the card, or x is so small that launches count.
#include <cooperative_groups.h>

#include <numeric>

#include "cuda/launch.cuh"
#include "cuda/norm/affine.cuh"
#include "cuda/norm/merge.h"

namespace pyconv::cuda::norm {
namespace {

using Cluster = cooperative_groups::cluster_group;

constexpr int kLargestCluster = 8;
// With these a block has under 99 KiB of shared memory, and a multiprocessor has room for two.
constexpr int kStages = 3, kMostSlots = 400;

// A thread's rows in a stage of the ring.
__host__ __device__ constexpr int batch_size(bool backward) { return backward ? 2 : 4; }

// A slot is a column of the strip, or a whole plane. A set is a run of slots.
struct Strips {
  int lanes, row_lanes, width;  // A lane is a pack of each row, and has `width` slots.
  bool is_planar;  // a row is one pack, and neighbouring threads take neighbouring rows
  int packs;       // in one row of every matrix
  Divisor<int> row_packs;
  int matrix_size;
  // A batch norm's planes go on in the next sample, after a gap.
  int rows;
  Divisor<int> sample_rows;
  int sample_gap;

  int share, steps;                // a block's rows, and the stages that they would fill
  int tensors;                     // in the ring
  int sums_at, slots_at, sets_at;  // in shared memory, after the ring
  Divisor<int> run;
};

struct Arguments : Call {
  Strips strips;
  Partials partials;  // one split
  double momentum;
};

template <class R>
struct Slot {
  R weight, bias, mean, rstd;
};

template <class T, int kSize, bool kBackward>
struct Block : Place {
  using R = Wide<T>;
  using Sum = std::conditional_t<kBackward, GradientSums<R>, Moments<R>>;
  using Packed = Pack<T, kSize>;
  static constexpr int kBatch = batch_size(kBackward), kMostTensors = kBackward ? 3 : 1;
  struct Batch {
    Packed packs[kBatch];
    PYCONV_DEVICE Packed operator[](int i) const { return packs[i]; }
  };

  const Arguments& a;
  const Strips& s;
  int first_slot, slots, first_row, end_row, origin;

  PYCONV_DEVICE explicit Block(const Arguments& a)
      : Place{a.strips.lanes, a.strips.row_lanes}, a(a), s(a.strips) {
    const int inner = s.is_planar ? row_lanes : lanes;
    lane = threadIdx.x % inner, row_lane = threadIdx.x / inner;
    if (s.is_planar) std::swap(lane, row_lane);
    if (lane >= lanes) lane = 0, row_lane = row_lanes;
    const int first_pack = blockIdx.x / Cluster::num_blocks() * lanes;
    first_slot = first_pack * s.width, slots = min(lanes, s.packs - first_pack) * s.width;

    int matrix = first_pack + lane;
    const bool has_work = matrix < s.packs && row_lane < row_lanes;
    if (!has_work) matrix = 0;
    origin = s.row_packs.take(matrix) * kSize;
    origin += matrix * s.matrix_size;
    first_row = Cluster::block_rank() * s.share;
    end_row = has_work ? min(s.rows, first_row + s.share) : 0;
    first_row += row_lane;
  }

  template <class Item>
  PYCONV_DEVICE static Item* shared(int offset) {
    return reinterpret_cast<Item*>(ptx::shared_memory() + offset);
  }

  PYCONV_DEVICE int row(int step, int i) const {
    return first_row + (step * kBatch + i) * row_lanes;
  }
  PYCONV_DEVICE bool exists(int step, int i) const { return row(step, i) < end_row; }
  // It may wrap around for a row that does not exist.
  PYCONV_DEVICE int offset(int step, int i) const {
    const unsigned r = row(step, i), sample = s.sample_rows.quotient(r);
    return origin + r * (s.row_packs * kSize) + sample * s.sample_gap;
  }
  // The slot of this thread's column j. For a thread with no work, any will do.
  PYCONV_DEVICE int slot(int j) const { return min(lane * s.width + (j < s.width) * j, slots - 1); }

  // ---- The ring. A thread reads only what it fetched itself. ----

  PYCONV_DEVICE Packed* held(unsigned step, int tensor, int i) const {
    const int first =
        step % kStages * (kBackward ? s.tensors : 1) * kBatch * kThreads + threadIdx.x;
    return shared<Packed>(0) + first + (tensor * kBatch + i) * kThreads;
  }
  PYCONV_DEVICE bool holds(int tensor) const { return tensor < 2 || s.tensors > 2; }

  // Starts to fill a step's stage with x, dy and the slope's source, or with zeros past the end.
  PYCONV_DEVICE void fetch(int step) const {
    const void* const tensors[] = {a.x, a.dy, slope_source(a)};
#pragma unroll
    for (int t = 0; t < kMostTensors && holds(t); ++t) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int at = offset(step, i) * exists(step, i);
        if constexpr (kSize > 1) {
          const T* const source = ptx::offset(static_cast<const T*>(tensors[t]), at);
          ptx::copy_async(ptx::shared_address(held(step, t, i)), source, exists(step, i));
        } else {
          *held(step, t, i) = load_if<T, kSize>(exists(step, i), tensors[t], at);
        }
      }
    }
  }

  PYCONV_DEVICE void fill_ring() const {
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) {
      if (step < s.steps) fetch(step);
      ptx::commit_copies();
    }
  }

  // Calls use(step, batches) for each step: first with a direction of 1, and then with -1.
  template <int kDirection, class Use>
  PYCONV_DEVICE void sweep(Use use) const {
#pragma unroll 1
    for (int done = 0; done < s.steps; ++done) {
      const int step = kDirection > 0 ? done : s.steps - 1 - done;
      ptx::wait_for_copies<kStages - 1>();
      Batch batches[kMostTensors] = {};
#pragma unroll
      for (int k = 0; k < kMostTensors * kBatch; ++k) {
        const int t = k / kBatch, i = k % kBatch;
        if (holds(t)) batches[t].packs[i] = *held(step, t, i);
      }
      __syncwarp();  // which keeps those reads ahead of the copies over them
      if (done + kStages < s.steps) fetch(step + kDirection * kStages);
      ptx::commit_copies();
      use(step, batches);
    }
  }

  // ---- Sums ----

  // They are ready after the next barrier.
  PYCONV_DEVICE Slot<R>* load_slots() const {
    Slot<R>* const table = shared<Slot<R>>(s.slots_at);
#pragma unroll 1
    for (int k = threadIdx.x; k < slots; k += kThreads) {
      const auto [channel, set] = a.partials.owner(first_slot + k);
      table[k] = {weight_of<T>(a, channel)[0], bias_of<T>(a, channel)[0],
                  kBackward ? statistic<T>(a.mean, set) : 0,
                  kBackward ? statistic<T>(a.rstd, set) : 0};
    }
    return table;
  }

  // Totals the block's sums, and waits until the whole cluster has.
  PYCONV_DEVICE void publish(Sum (&sums)[kSize]) const {
    if (s.width == 1) {
#pragma unroll
      for (int j = 1; j < kSize; ++j) sums[0] = sums[0] + sums[j];
    }
    sum_rows(sums, s.width, *this, shared<Sum>(s.sums_at));
    Cluster::sync();
  }

  // Calls finish(index, total) for each run of slots, with the total over the cluster of
  // weigh(sum, slot). A few lanes of a warp take each run.
  template <class Weigh, class Finish>
  PYCONV_DEVICE void sum_runs(const Divisor<int>& run, Weigh weigh, Finish finish) const {
    const int runs = run.quotient(slots), terms = run * Cluster::num_blocks();
    const int shift = min(5, 32 - __clz(terms - 1)), team = 1 << shift;
    const int member = threadIdx.x & team - 1;
#pragma unroll 1
    for (int first = 0; first < runs; first += kThreads >> shift) {
      const int index = first + (threadIdx.x >> shift);
      Sum total{};
#pragma unroll 2
      for (int term = index < runs ? member : terms; term < terms; term += team) {
        int rank = term;
        const int k = index * run + run.take(rank);
        const int place = s.width == 1 ? k : k % kSize * lanes + k / kSize;
        total = total + weigh(*Cluster::map_shared_rank(shared<Sum>(s.sums_at) + place, rank), k);
      }
      total = sum_lanes(total, team);
      if (index < runs && member == 0) finish(index, total);
    }
  }
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) forward(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  using Own = Block<T, kSize, false>;
  const Own block(a);
  block.fill_ring();
  const Slot<R>* const slots = block.load_slots();

  const R scale = a.scale;
  Moments<R> moments[kSize] = {};
  block.template sweep<1>([&](int step, const auto& x) {
    int size = 0;
#pragma unroll
    for (int i = 0; i < Own::kBatch; ++i) size += block.exists(step, i);
    add_rows<Own::kBatch>(moments, size, true, [&](int i, int j) { return x[0][i][j] * scale; });
  });

  // The residual is loaded a step ahead of its use.
  typename Own::Batch next;
  const auto load_residual = [&](int step) {
#pragma unroll
    for (int i = 0; i < Own::kBatch; ++i) {
      const bool exists = a.residual && step >= 0 && block.exists(step, i);
      next.packs[i] = load_if<T, kSize>(exists, a.residual, block.offset(step, i));
    }
  };
  block.publish(moments);
  load_residual(a.strips.steps - 1);
  Statistics<R>* const sets = Own::template shared<Statistics<R>>(a.strips.sets_at);
  block.sum_runs(
      a.strips.run, [](Moments<R> m, int) { return m; },
      [&](int set, Moments<R> m) { sets[set] = {a, m}; });
  Cluster::barrier_arrive();
  __syncthreads();

  Affine<R> affine[kSize];
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    const int k = block.slot(j);
    const Statistics<R>& set = sets[a.strips.run.quotient(k)];
    affine[j] = {set.mean, set.rstd * slots[k].weight, slots[k].bias};
  }
  block.template sweep<-1>([&](int step, const auto& x) {
    const auto residual = next;
    if (a.residual) load_residual(step - 1);
#pragma unroll
    for (int i = 0; i < Own::kBatch; ++i) {
      if (!block.exists(step, i)) break;
      store_y(a, block.offset(step, i), residual[i], [&](int j) { return affine[j](x[0][i][j]); });
    }
  });

  const int first_set = a.strips.run.quotient(block.first_slot);
  const int count = Cluster::block_rank() == 0 ? a.strips.run.quotient(block.slots) : 0;
#pragma unroll 1
  for (int set = threadIdx.x; set < count; set += kThreads)
    record<T>(a, first_set + set, sets[set], a.momentum);
  Cluster::barrier_wait();  // Another block may still be reading this one's sums.
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads, 2) backward(const __grid_constant__ Arguments a) {
  using R = Wide<T>;
  using Sums = GradientSums<R>;
  using Own = Block<T, kSize, true>;
  const Own block(a);
  block.fill_ring();
  const Slot<R>* const slots = block.load_slots();
  __syncthreads();

  InputGradient<R> mine[kSize];
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    const Slot<R> slot = slots[block.slot(j)];
    mine[j] = {{slot.mean, slot.rstd * slot.weight, slot.bias}};
  }
  // Calls use(offset, x, gradient) for each pack.
  const auto for_each_gradient = [&]<int kDirection>(auto use) {
    block.template sweep<kDirection>([&](int step, const auto& batches) {
      const auto& [x, dy, source] = batches;
#pragma unroll
      for (int i = 0; i < Own::kBatch; ++i) {
        if (!block.exists(step, i)) break;
        const auto pack = x[i];
        use(block.offset(step, i), pack,
            gradient(a, dy[i], source[i], [&](int j) { return mine[j](pack[j]); }));
      }
    });
  };

  Sums sums[kSize] = {};
  for_each_gradient.template operator()<1>([&](int64_t, auto x, auto g) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) sums[j].add(g[j], x[j] - mine[j].mean);
  });
  block.publish(sums);
  const auto normalised = [&](Sums s, int k) { return Sums{s.plain, s.with_x * slots[k].rstd}; };
  Sums* const means = Own::template shared<Sums>(a.strips.sets_at);
  block.sum_runs(
      a.strips.run, [&](Sums s, int k) { return normalised(s, k) * slots[k].weight; },
      [&](int set, Sums s) { means[set] = s * a.inverse_size; });
  if (Cluster::block_rank() == 0 && (a.dweight || a.dbias)) {
    block.sum_runs(a.partials.repeats, normalised, [&](int index, Sums s) {
      index += a.partials.repeats.quotient(block.first_slot);
      if (a.partials.samples == 1) return store_parameter_gradients<T>(a, index, s);
      static_cast<Sums*>(a.partials.data)[index] = s;
    });
  }
  Cluster::barrier_arrive();
  __syncthreads();

#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    const int k = block.slot(j);
    mine[j].take(means[a.strips.run.quotient(k)], slots[k].rstd);
  }
  if (a.dx || a.dresidual) {
    for_each_gradient.template operator()<-1>([&](int64_t offset, auto x, auto g) {
      if (a.dx) store<T, kSize>(a.dx, offset, [&](int j) { return mine[j].dx(g[j], x[j]); });
      if (a.dresidual) store<T, kSize>(a.dresidual, offset, [&](int j) { return g[j]; });
    });
  }
  Cluster::barrier_wait();
}

class Tiling {
 public:
  // `tensors` are those that go through the ring.
  Tiling(const NormProblem& p, int tensors) : p_(p) {
    const bool is_batch = p.kind == NormKind::kBatch;
    const int64_t samples = is_batch ? 1 : p.batch, whole = 16 / size_of(p.dtype);
    const int64_t group = is_batch ? 1 : p.channels / p.groups;
    int64_t repeats = 1, rows = p.pixels * (p.batch / samples), columns = p.channels;
    const bool is_ragged = p.pixels % whole != 0 || p.pixels < 8 * whole;
    if (p.order == Order::kChannelsFirst && is_batch && is_ragged &&
        std::lcm(p.pixels, whole) <= kMostSlots) {
      repeats = p.pixels, rows = p.batch, columns = p.channels * p.pixels;
    } else if (p.order == Order::kChannelsFirst) {
      s.is_planar = true;
      columns = norm::pack_size(p, p.pixels), rows /= columns;
    }
    pack_size = norm::pack_size(p, columns);
    s.width = s.is_planar ? 1 : pack_size;
    const int64_t run = repeats * group, slots = samples * p.channels * repeats;
    const int64_t least_lanes = std::lcm(run, s.width) / s.width;
    if (p.batch * p.channels * p.pixels >= kIntLimit || least_lanes > most_lanes()) return;

    partials = {nullptr, 1, int(samples), 1, p.channels, repeats, group};
    s.packs = slots / s.width, s.row_packs = columns / pack_size, s.rows = rows, s.run = run;
    s.matrix_size = s.is_planar ? p.pixels : rows * columns;
    s.sample_rows = s.is_planar ? p.pixels / pack_size : rows;
    s.sample_gap = (p.channels - 1) * p.pixels;
    s.tensors = tensors;
    choose_lanes(least_lanes);
    choose_cluster();
    wins = is_faster();
  }

  int64_t strips() const { return ceil_div(s.packs, s.lanes); }

  Strips s{};
  Partials partials;
  int pack_size, cluster, shared_bytes;
  bool wins = false;

 private:
  int most_lanes() const { return std::min(kThreads, kMostSlots / s.width); }
  int pack_bytes() const { return pack_size * size_of(p_.dtype); }
  bool is_one_wave(int64_t blocks) const { return blocks <= 2 * p_.device.multiprocessors; }
  bool fills_card(int64_t blocks) const { return 10 * blocks >= 9 * p_.device.multiprocessors; }

  // A block has a few microseconds of waits of its own, so the best grid is one wave of them.
  void choose_lanes(int least) {
    s.lanes = least;
    const auto widen_while = [&](auto is_narrow) {
      while (2 * s.lanes <= most_lanes() && s.lanes < s.packs && is_narrow()) s.lanes *= 2;
    };
    const auto packs = [&] { return int64_t{s.rows} * s.lanes; };
    if (!s.is_planar) {
      widen_while([&] { return s.lanes * pack_bytes() < 32; });
      widen_while([&] { return s.lanes * pack_bytes() < 64 && fills_card(strips()); });
    }
    widen_while([&] { return packs() <= 2 * kThreads; });
    widen_while([&] {
      return packs() < 16 * kThreads && !is_one_wave(strips()) && s.lanes <= kThreads / 4;
    });
    s.row_lanes = kThreads / s.lanes;
    if (s.is_planar) s.row_lanes = std::bit_floor<unsigned>(s.row_lanes);
  }

  void choose_cluster() {
    const int batch = batch_size(p_.backward), step_rows = batch * s.row_lanes;
    cluster = 1;
    while (cluster < kLargestCluster && s.rows > cluster * step_rows &&
           !fills_card(strips() * cluster))
      cluster *= 2;
    s.share = round_up(ceil_div(s.rows, cluster), s.row_lanes);
    s.steps = ceil_div(s.share, step_rows);

    const int wide = wide_size(p_.dtype), slots = s.lanes * s.width;
    const int stages = std::min(kStages, s.steps);
    s.sums_at = stages * s.tensors * batch * kThreads * pack_bytes();
    s.slots_at = s.sums_at + round_up(s.row_lanes * slots * (p_.backward ? 2 : 4) * wide, 16);
    s.sets_at = s.slots_at + slots * 4 * wide;
    shared_bytes = s.sets_at + slots / s.run * (p_.backward ? 2 : 3) * wide;
  }

  // A strip of channels-last x is a short piece of each pixel, and memory serves those badly. So
  // unless x is small, the whole rows of per_channel.cu are worth its second reading.
  bool is_faster() const {
    const int thread_rows = s.steps * batch_size(p_.backward);
    if (thread_rows <= 16 && is_one_wave(strips() * cluster)) return true;
    const int adjacent_bytes = (s.is_planar ? s.row_lanes : s.lanes) * pack_bytes();
    if (pack_size == 1 || adjacent_bytes < 64 || !fills_card(strips() * cluster)) return false;
    return p_.order == Order::kChannelsFirst || (cluster <= 2 && thread_rows <= 128);
  }

  const NormProblem& p_;
};

// The gradients of the parameters are merged from a sum for each sample.
size_t scratch_size(const NormProblem& p, size_t) {
  const bool merges = p.kind == NormKind::kGroup && p.batch > 1 && p.wants_parameter_gradients;
  return merges ? p.batch * p.channels * 2 * wide_size(p.dtype) : 0;
}

void run(const NormProblem& p, const NormData& data, size_t, const Context& context) {
  const bool has_source = p.activation && (data.y || data.residual);
  const Tiling tiling(p, p.backward ? 2 + has_source : 1);
  Arguments a{{p, data}, tiling.s, tiling.partials, p.momentum};
  a.partials.data = context.scratch;
  with_pack(p.dtype, tiling.pack_size, [&]<class T, int kSize>() {
    launch(p.backward ? backward<T, kSize> : forward<T, kSize>,
           {.blocks = tiling.strips() * tiling.cluster,
            .threads = kThreads,
            .shared_bytes = tiling.shared_bytes,
            .cluster = tiling.cluster},
           context, a);
  });
  if (scratch_size(p, 0) > 0) merge_gradients(p, data, a.partials, nullptr, context);
}

}  // namespace

const NormKernel* whole_sets_if_faster(const NormProblem& p) {
  static constexpr NormKernel kKernel{scratch_size, run};
  return p.device.architecture == 90 && !p.frozen && Tiling(p, 1).wins ? &kKernel : nullptr;
}

}  // namespace pyconv::cuda::norm
