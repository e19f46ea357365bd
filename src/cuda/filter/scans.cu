// A very long box along one axis. A warp makes one chunk of results (box_totals.h) from the two
// stretches of x where their windows start and end, so it holds no halo at any width.
//
// Layout   any strides and types, but it is only fast along the innermost axis.
// Threads  each makes a run (runs.cuh). Two scans across the warp give it the rest of its middle.
//          If a block can hold a whole line, it also makes that line's totals. That saves a launch.
// Limits   one pass, of at least kChunk taps. In place, only whole lines. A little scratch.
// Wins     on signals and along rows, from about a thousand taps.
#include "cuda/card.h"
#include "cuda/device/block.cuh"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/box_totals.h"
#include "cuda/filter/runs.cuh"
#include "cuda/filter/tile_grid.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace filter::scans {
namespace {

constexpr int kRun = 15;  // odd, so that a warp's runs have no bank conflicts
constexpr int kChunk = 32 * kRun, kWarps = 4, kMostWarps = 32;

struct Arguments {
  TileGrid grid;  // a tile is a chunk
  FilterData data;
  BoxTotals totals;
  Divisor<int> columns;
  int tiles, rest;  // the latter is taps % kChunk
  float gain;
  bool makes_totals, makes_results;
  int farthest;  // if it makes both: how many chunks ahead of its own a warp starts on totals
};

// The reductions share the code that loads and stores, which is most of it.
template <class W>
class Chunk {
 public:
  PYCONV_DEVICE Chunk(const Arguments& a, int tile)
      : a_(a), p_(a.grid.p), axis_(p_.axes[p_.passes[0].axis]) {
    const Origin origin = a.grid.origin_of(tile);
    x_ = origin.x, y_ = origin.y;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      x_ += i == p_.passes[0].axis ? 0 : origin.begin[i] * p_.axes[i].x_stride;
      y_ += origin.begin[i] * p_.axes[i].y_stride;
    }
    const int column = a.columns.take(tile), chunk = a.grid.counts[p_.passes[0].axis].take(tile);
    chunk_ = chunk;
    totals_ = a.totals.of_chunk<W>(tile, chunk) + column;
  }

  PYCONV_DEVICE void make() const {
    const bool compares = p_.op >= FilterOp::kMax;
#pragma unroll 1
    for (int ahead = a_.farthest; ahead >= 0; ahead -= warps()) {
      if (chunk_ + ahead >= a_.totals.chunks) continue;
#pragma unroll 1
      for (int end = 0; end <= (ahead == 0 && a_.makes_results); ++end) load(ahead, end);
      __syncwarp();
      if (a_.makes_totals) compares ? write_totals<Maximum>(ahead) : write_totals<Sum>(ahead);
      __syncwarp();
    }
    if (!a_.makes_results) return;
    if (a_.makes_totals) __syncthreads();
    compares ? make_results<Maximum>() : make_results<Sum>();
    store();
  }

 private:
  using Line = Cursor<W, Constant<1>>;

  PYCONV_DEVICE static int lane() { return threadIdx.x % 32; }
  PYCONV_DEVICE static int warps() { return blockDim.x / 32; }
  // Of the stretch where the windows start, or where they end.
  PYCONV_DEVICE static W* cells(int end) {
    return shared<W>(0) + (end * warps() + threadIdx.x / 32) * kChunk;
  }
  PYCONV_DEVICE static Line own(int end) { return {cells(end) + lane() * kRun}; }
  template <class Reduction>
  PYCONV_DEVICE W own_total(int end, int count = kRun) const {
    return joined<Reduction, kRun>(W(Reduction::kIdentity), own(end), W(a_.gain), count);
  }
  PYCONV_DEVICE W& total(int64_t chunk, BoxTotals::Entry entry) const {
    return totals_[(chunk * a_.totals.entries + entry) * a_.columns];
  }

  PYCONV_DEVICE void load(int ahead, int end) const {
    constexpr int kAtOnce = 5, kReach = kChunk - 32;
    const int64_t start =
        int64_t{chunk_ + ahead} * kChunk - axis_.before + end * axis_.kernel + lane();
    // Even in the padding, most stretches run straight through x, forwards or backwards.
    const int64_t from = index_in_x(axis_, start), to = index_in_x(axis_, start + kReach);
    const bool mirrors =
        axis_.mode == PaddingMode::kReflect || axis_.mode == PaddingMode::kSymmetric;
    const int step = from >= 0 && to - from == kReach ? 32
                     : mirrors && from - to == kReach ? -32
                                                      : 0;
    const int64_t spacing = step * axis_.x_stride;
    int64_t offset = x_ + from * axis_.x_stride;
    if (p_.x_type == p_.wide && step != 0) {
      const W* x = static_cast<const W*>(a_.data.x) + offset;
      W values[kRun];
#pragma unroll
      for (W& value : values) value = *std::exchange(x, x + spacing);
#pragma unroll
      for (int i = 0; i < kRun; ++i) cells(end)[32 * i + lane()] = values[i];
      return;
    }
#pragma unroll 1
    for (int done = 0; done < kRun; done += kAtOnce) {
      Cell inputs[kAtOnce];
      W values[kAtOnce];
#pragma unroll
      for (Cell& input : inputs) input = {std::exchange(offset, offset + spacing)};
      if (step == 0) {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          inputs[i] = {x_}, inputs[i].move_in_x(axis_, start + 32 * (done + i));
      }
      gather(p_, a_.data.x, inputs, values);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) cells(end)[32 * (done + i) + lane()] = values[i];
    }
  }

  template <class Reduction>
  PYCONV_DEVICE void write_totals(int ahead) const {
    const auto join = [](W a, W b) { return Reduction::join(a, b); };
    const W whole = over_warp(own_total<Reduction>(0), join);
    const W part = over_warp(own_total<Reduction>(0, a_.rest - lane() * kRun), join);
    if (leads_warp())
      total(ahead, BoxTotals::kWhole) = whole, total(ahead, BoxTotals::kPart) = part;
  }

  // Of what all the chunk's windows share.
  template <class Reduction>
  PYCONV_DEVICE W middle() const {
    const auto join = [](W a, W b) { return Reduction::join(a, b); };
    const int64_t spanned = a_.totals.spanned;
    if (a_.totals.has_middles())
      return join(total(0, BoxTotals::kMiddle), total(spanned, BoxTotals::kPart));
    W all = Reduction::kIdentity;
#pragma unroll 1
    for (int i = 1 + lane(); i <= spanned; i += 32)
      all = join(all, total(i, i < spanned ? BoxTotals::kWhole : BoxTotals::kPart));
    return over_warp(all, join);
  }

  template <class Reduction>
  PYCONV_DEVICE void make_results() const {
    const auto join = [](W a, W b) { return Reduction::join(a, b); };
    // What the later lanes hold at the start, and the earlier ones at the end.
    W later = __shfl_down_sync(~0u, own_total<Reduction>(0), 1),
      earlier = __shfl_up_sync(~0u, own_total<Reduction>(1), 1);
    if (lane() == 31) later = Reduction::kIdentity;
    if (lane() == 0) earlier = Reduction::kIdentity;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const W above = __shfl_down_sync(~0u, later, distance);
      const W below = __shfl_up_sync(~0u, earlier, distance);
      if (lane() + distance < 32) later = join(later, above);
      if (lane() >= distance) earlier = join(earlier, below);
    }
    W run[kRun];
    around_middle<Reduction>(run, join(middle<Reduction>(), join(later, earlier)), own(0), own(1),
                             W(a_.gain));
    remove_gain<Reduction>(run, p_, axis_.kernel, W(a_.gain));
#pragma unroll
    for (int i = 0; i < kRun; ++i) cells(0)[lane() * kRun + i] = run[i];
  }

  PYCONV_DEVICE void store() const {
    __syncwarp();
    const int count = min(int64_t{kChunk}, axis_.output - int64_t{chunk_} * kChunk);
    with_type(p_.y_type, [&]<class T>() {
      T* y = static_cast<T*>(a_.data.y) + y_ + lane() * axis_.y_stride;
#pragma unroll(std::is_same_v<T, W> ? 5 : 1)
      for (int i = lane(); kHolds<W, T> && i < count; i += 32, y += 32 * axis_.y_stride) {
        if constexpr (Whole<T>) {
          *y = truncated<T>(cells(0)[i]);
        } else {
          *y = Machine::rounded<T>(cells(0)[i]);
        }
      }
    });
  }

  const Arguments& a_;
  const FilterProblem& p_;
  const FilterAxis& axis_;
  int64_t x_, y_;  // the offsets of its line, and of its first result
  int chunk_;
  W* totals_;
};

// The totals are made backwards, so that the results start on what the L2 cache still holds.
template <class W>
__global__ void __launch_bounds__(32 * kMostWarps)
    make_chunks(const __grid_constant__ Arguments a) {
  const int tile = blockIdx.x * (blockDim.x / 32) + uniform(threadIdx.x / 32);
  if (tile < a.tiles) Chunk<W>(a, a.makes_results ? tile : a.tiles - 1 - tile).make();
}

int shared_bytes(const FilterProblem& p, int stretches) {
  return stretches * kChunk * size_of(p.wide);
}

void launch_chunks(Arguments a, int warps, const Context& context) {
  FilterProblem& p = a.grid.p;
  if (!a.makes_results) p.axes[p.passes[0].axis].output = a.totals.chunks * kChunk;
  a.grid.set_size(p.passes[0].axis, kChunk);
  a.tiles = a.grid.tiles();
  launch(p.wide == DType::kFloat32 ? make_chunks<float> : make_chunks<double>,
         {ceil_div(a.tiles, warps), 32 * warps, shared_bytes(p, (1 + a.makes_results) * warps)},
         context, a);
}

BoxTotals totals_of(const FilterProblem& p) {
  const int along = p.passes[0].axis;
  int64_t planes = 1, columns = 1;
  for (int i = 0; i < p.rank; ++i) {
    // A TileGrid puts only the innermost few before the filtered axis.
    if (i != along) (i < along || i <= p.rank - kTileRank ? planes : columns) *= p.axes[i].output;
  }
  return {p.axes[along], kChunk, planes, columns};
}

// Of a block that takes a whole line, or 0 if none can.
int warps_for_a_line(const FilterProblem& p) {
  const BoxTotals totals = totals_of(p);
  const int64_t warps = totals.chunks - totals.spanned;
  if (totals.columns > 1 || warps > kMostWarps || totals.spanned > 8 * warps) return 0;
  return shared_bytes(p, 2 * warps) <= std::min(p.device.shared_bytes, kMostSharedBytes) ? warps
                                                                                         : 0;
}

const char* refusal(const FilterProblem& p) {
  if (p.pass_count != 1 || p.has_w || p.wide == DType::kInt64 || !p.epilogue.is_plain())
    return "it takes a box along one axis";
  const FilterAxis& axis = p.axes[p.passes[0].axis];
  if (axis.kernel < kChunk) return "the box is small";
  if (axis.kernel >= kIntLimit || totals_of(p).elements() >= kIntLimit)
    return "its indices have 32 bits";
  return p.is_in_place && !warps_for_a_line(p) ? "a line does not fit a block" : nullptr;
}

// In nanoseconds. The times are of a multiprocessor, from profiles on Hopper.
double cost_of(const FilterProblem& p, const BoxTotals& totals, bool takes_lines) {
  constexpr double kLaunchTime = 5000, kByteTime = 0.05, kChunkTime = 180, kConversionTime = 65;
  const FilterAxis& axis = p.axes[p.passes[0].axis];
  const double issuing = (kChunkTime + kConversionTime * (p.x_type != p.wide)) *
                         (p.wide == DType::kFloat32 || has_fast_float64(p.device) ? 1 : 8);
  // Warps that take neighbouring lines share sectors.
  const auto moving = [](int64_t stride, DType type) {
    return kByteTime * kChunk * std::min<int64_t>((std::abs(stride) / 3 + 1) * size_of(type), 28);
  };
  const double x = moving(axis.x_stride, p.x_type), y = moving(axis.y_stride, p.y_type);
  const double line = (takes_lines ? totals.spanned : totals.chunks) * std::max(issuing / 2, x) +
                      (totals.chunks - totals.spanned) * std::max(issuing, 1.2 * x + y);
  // The warps of a line wait for those at its ends.
  return (2 - takes_lines) * kLaunchTime + (takes_lines ? 1.25 : 1) * line * totals.planes *
                                               totals.columns / p.device.multiprocessors;
}

PreparedFilter prepare(const FilterProblem& p) {
  const int taps = p.axes[p.passes[0].axis].kernel, warps = warps_for_a_line(p);
  Arguments chosen{TileGrid(p), {}, totals_of(p)};
  chosen.columns = chosen.totals.columns;
  chosen.rest = taps % kChunk, chosen.gain = gain_of(p, taps);
  chosen.makes_totals = true, chosen.makes_results = warps > 0;
  if (warps) chosen.farthest = (chosen.totals.chunks - 1) / warps * warps;
  const PreparedFilter middles = prepare_middles(p, chosen.totals, kChunk);
  return {cost_of(p, chosen.totals, warps) + middles.cost, middles.scratch_size,
          [=](const FilterData& data, const Context& context) {
            Arguments a = chosen;
            a.data = data, a.totals.data = context.scratch;
            launch_chunks(a, warps ? warps : kWarps, context);
            if (warps) return;
            middles.run(data, context);
            a.makes_totals = false, a.makes_results = true;
            launch_chunks(a, kWarps, context);
          }};
}

}  // namespace
}  // namespace filter::scans

const FilterAlgorithm kScansFilter{"scans", filter::scans::refusal, filter::scans::prepare, true};

}  // namespace pyconv::cuda
