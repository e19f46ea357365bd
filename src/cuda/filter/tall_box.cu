// A box along one axis that is not the innermost, at a cost that hardly grows with its length.
//
// Layout   any strides. Shared memory holds no inputs, only the total of each kRun rows.
//          So x is read again, from the cache, at the two ends of each run's windows.
// Threads  a block takes 32 columns, one to a lane. Its warps share out first the totals, and then
//          the runs (runs.cuh).
// Limits   one pass, with no weights, over float32, float64 or the usual integer images. The totals
//          must fit in shared memory. No scratch.
// Wins     from about a hundred taps, where a ring or a tile would be mostly halo.
#include <algorithm>
#include <cmath>

#include "cuda/card.h"
#include "cuda/device/block.cuh"
#include "cuda/filter/algorithms.h"
#include "cuda/filter/runs.cuh"
#include "cuda/filter/tile_grid.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace filter {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32, kRun = 16;

struct Arguments {
  TileGrid grid;  // whose first two axes are the columns and the rows
  FilterData data;
  float gain;
  int rows;  // that a block reads. Shared memory starts with the index in x of each, or -1.
  int totals_at, shared_bytes;
  int x_bytes, y_bytes;
};

// A line in x. All the loads of a Cursor are in flight at once.
template <class W>
struct Column {
  struct Cursor {
    W values[kRun];

    PYCONV_DEVICE W next() {
      const W value = values[0];
#pragma unroll
      for (int i = 1; i < kRun; ++i) values[i - 1] = values[i];
      return value;
    }
  };

  const FilterProblem& p;
  const char* top;
  const int* indices;

  PYCONV_DEVICE Cursor from(int row) const {
    if (p.x_type == DType::kUInt8) return load<uint8_t>(row);
    if (p.x_type == DType::kUInt16) return load<uint16_t>(row);
    return p.x_type == DType::kInt16 ? load<int16_t>(row) : load<W>(row);
  }

  template <class T>
  PYCONV_DEVICE Cursor load(int row) const {
    const int spacing = p.axes[1].x_stride * sizeof(T);
    const W constant = p.padding_value;
    Cursor cursor;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int index = indices[row + i];
      const T value = *advanced(reinterpret_cast<const T*>(top), max(index, 0), spacing);
      cursor.values[i] = index < 0 ? constant : W(value);
    }
    return cursor;
  }
};

template <class W, class Reduction>
__global__ void __launch_bounds__(kThreads, sizeof(W) == 4 ? 3 : 1)
    reduce_columns(const __grid_constant__ Arguments a) {
  const FilterProblem& p = a.grid.p;
  const FilterAxis& axis = p.axes[1];
  const Origin origin = a.grid.origin_of(blockIdx.x);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, taps = axis.kernel;
#pragma unroll 1
  for (int i = threadIdx.x; i < a.rows; i += kThreads) {
    shared<int>(0)[i] = padded_index(axis.mode, origin.begin[1] - axis.before + i, axis.input);
  }
  __syncthreads();

  const bool has_column = origin.begin[0] + lane < p.axes[0].output;
  int64_t x = origin.x, y = origin.y;
#pragma unroll
  for (int i = 0; i < kTileRank; ++i) {
    const int64_t index = origin.begin[i] + (i == 0 && has_column ? lane : 0);
    x += i == 1 ? 0 : index * p.axes[i].x_stride, y += index * p.axes[i].y_stride;
  }
  const char* const top = static_cast<const char*>(a.data.x) + x * a.x_bytes;
  const int height = min(int64_t{a.grid.size[1]}, axis.output - origin.begin[1]);
  const W gain = a.gain;
  W* const totals = shared<W>(a.totals_at) + lane;
#pragma unroll 1
  for (int row = (warp + 1) * kRun; row < height + taps - kRun; row += kWarps * kRun) {
    const Column<W> column{p, top, shared<int>(0) + row};
    totals[row / kRun * 32] =
        joined<Reduction, kRun>(W(Reduction::kIdentity), column.from(0), gain);
  }
  __syncthreads();

#pragma unroll 1
  for (int row = warp * kRun; row < height && has_column; row += kWarps * kRun) {
    W run[kRun];
    long_box<Reduction>(
        run, Column<W>{p, top, shared<int>(0) + row}, taps, gain,
        [&](W so_far, int i) { return Reduction::join(so_far, totals[(row / kRun + i) * 32]); });
    remove_gain<Reduction>(run, p, taps, gain);
    with_store<W>(p, [&]<class T>(auto put) {
      char* next = static_cast<char*>(a.data.y) + (y + row * axis.y_stride) * a.y_bytes;
#pragma unroll
      for (int i = 0; i < kRun; ++i, next += axis.y_stride * a.y_bytes) {
        if (row + i < height) put(reinterpret_cast<T*>(next), run[i]);
      }
    });
  }
}

// With each block making so many runs in each column. False if that does not fit.
bool lay_out(Arguments& a, int64_t runs) {
  const FilterProblem& p = a.grid.p;
  const int64_t rows = runs * kRun + p.axes[1].kernel;
  if (rows > kMostSharedBytes) return false;
  a.grid.set_size(0, 32), a.grid.set_size(1, runs * kRun);
  a.gain = gain_of(p, p.axes[1].kernel), a.rows = rows, a.x_bytes = size_of(p.x_type),
  a.y_bytes = size_of(p.y_type);
  a.totals_at = round_up(rows * sizeof(int), 16);
  a.shared_bytes = a.totals_at + ceil_div(rows, kRun) * 32 * size_of(p.wide);
  return a.shared_bytes <= std::min(p.device.shared_bytes, kMostSharedBytes);
}

Arguments arguments_of(const FilterProblem& p) {
  Arguments a{TileGrid(p)};
  a.grid.swap_axes(1, a.grid.p.passes[0].axis);
  return a;
}

const char* refusal(const FilterProblem& p) {
  if (p.has_w || p.pass_count != 1 || p.wide == DType::kInt64)
    return "it takes a box along one axis";
  const DType type = p.x_type;
  if (type != p.wide && type != DType::kUInt8 && type != DType::kUInt16 && type != DType::kInt16)
    return "it does not read x's type";
  const FilterAxis& axis = p.axes[p.passes[0].axis];
  if (p.passes[0].axis == p.rank - 1 || axis.kernel < kRun) return "the box is not tall";
  if (std::max(axis.input, std::abs(axis.x_stride) * size_of(p.x_type)) >= kIntLimit)
    return "its indices have 32 bits";
  Arguments a = arguments_of(p);
  return lay_out(a, 1) ? nullptr : "the totals do not fit";
}

PreparedFilter prepare(const FilterProblem& p) {
  // In nanoseconds of a multiprocessor, for a total and for a run in each of 32 columns.
  constexpr double kTotalTime = 70, kRunTime = 270, kWait = 4000;
  const double scale = p.wide == DType::kFloat32 ? 1 : has_fast_float64(p.device) ? 1.7 : 8;
  Arguments a = arguments_of(p), best = a;
  const int64_t all = ceil_div(a.grid.p.axes[1].output, kRun);
  const double chunks = 1.0 * a.grid.p.axes[1].kernel / kRun;
  double least = INFINITY;
  for (int64_t most = 1, runs = 0; runs < all; most = next_size(most)) {
    if (!lay_out(a, runs = ceil_div(all, ceil_div(all, most)))) break;
    const double time =
        scale * ((runs + chunks) * kTotalTime + round_up(runs, kWarps) * (kRunTime + chunks));
    const int resident =
        std::min(blocks_that_fit(p.device, a.shared_bytes), p.wide == DType::kFloat32 ? 3 : 1);
    const int64_t each = ceil_div(a.grid.tiles(), p.device.multiprocessors);
    const double cost = 0.5 * each * time + ceil_div(each, resident) * (time + kWait);
    if (cost < least) least = cost, best = a;
  }
  const bool is_sum = p.op == FilterOp::kMean;
  const auto kernel =
      p.wide == DType::kFloat32
          ? (is_sum ? reduce_columns<float, Sum> : reduce_columns<float, Maximum>)
          : (is_sum ? reduce_columns<double, Sum> : reduce_columns<double, Maximum>);
  return {least, 0, [=](const FilterData& data, const Context& context) {
            Arguments all = best;
            all.data = data;
            launch(kernel, {all.grid.tiles(), kThreads, all.shared_bytes}, context, all);
          }};
}

}  // namespace
}  // namespace filter

const FilterAlgorithm kTallBoxFilter{"tall_box", filter::refusal, filter::prepare};

}  // namespace pyconv::cuda
