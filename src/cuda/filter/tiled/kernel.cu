// The kernel that arguments.h describes.
#include <cuda_pipeline_primitives.h>

#include "cuda/filter/access.cuh"
#include "cuda/filter/tiled/runs.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::tiled {
namespace {

constexpr int kLoadsAtOnce = 8;

template <class W, class Reduction>
class Tile {
 public:
  PYCONV_DEVICE explicit Tile(const Arguments& a) : a_(a), p_(a.grid.p) {}

  PYCONV_DEVICE void make() const {
    load_input();
    const bool has_zeros = load_weights();
    __pipeline_commit();
    __pipeline_wait_prior(0);
    const bool skips_zeros = __syncthreads_or(has_zeros && p_.skips_zeros);
    list_rows<false>(a_.results, origin());
    for (int i = 0; i < a_.pass_count; ++i) {
      if (i > 0) pad_again(a_.passes[i].axis);
      make_pass(a_.passes[i], skips_zeros, i + 1 < a_.pass_count);
      __syncthreads();
    }
    store_results();
  }

 private:
  template <class T>
  PYCONV_DEVICE static T* shared(int offset) {
    return reinterpret_cast<T*>(ptx::shared_memory() + offset);
  }
  PYCONV_DEVICE W* tile() const { return shared<W>(a_.tile_at); }
  PYCONV_DEVICE Origin origin() const { return a_.grid.origin_of(blockIdx.x); }

  // ---- Loading and storing ----

  // A row or a column, by its number: the digits on the axes from `first` up to `end`.
  template <bool kInput>
  PYCONV_DEVICE Row locate(const Extent& extent, const Origin& origin, int number, int first,
                           int end) const {
    Cell cell{};
    int place = 0;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      if (i < first || i >= end) continue;
      const int digit = extent.size[i].take(number);
      place += digit * a_.pitch[i];
      if (kInput) cell.move_in_x(p_.axes[i], origin.begin[i] - p_.axes[i].before + digit);
      if (!kInput) cell.move_in_y(p_.axes[i], origin.begin[i] + digit);
    }
    return {cell.offset, place, cell.is_outside};
  }

  template <bool kInput>
  PYCONV_DEVICE void list_rows(const Extent& extent, const Origin& origin) const {
    for (int i = threadIdx.x; i < extent.rows; i += kThreads) {
      Row row = locate<kInput>(extent, origin, i, a_.column_axes, kTileRank);
      row.offset += kInput ? origin.x : origin.y;
      shared<Row>(0)[i] = row;
    }
  }

  // Calls visit(column, the first of this thread's rows, the step to its next) for its columns.
  template <bool kInput>
  PYCONV_DEVICE void for_each_column(const Extent& extent, const Origin& origin, auto visit) const {
    const int shift = __ffs(a_.row_threads) - 1;
#pragma unroll 1
    for (int i = threadIdx.x & (a_.row_threads - 1); i < extent.columns; i += a_.row_threads) {
      visit(locate<kInput>(extent, origin, i, 0, a_.column_axes), threadIdx.x >> shift, kThreads >> shift);
    }
  }

  PYCONV_DEVICE void load_input() const {
    const Origin start = origin();
    list_rows<true>(a_.inputs, start);
    __syncthreads();
    const Row* const rows = shared<Row>(0);
    const int count = a_.inputs.rows;
    const W padding = p_.padding_value;
    for_each_column<true>(a_.inputs, start, [&](const Row& column, int first, int step) {
      W* const target = tile() + column.place;
      with_type(p_.x_type, [&]<class T>() {
        const T* const x = static_cast<const T*>(a_.data.x) + column.offset;
        if constexpr (std::is_same_v<T, W>) {
#pragma unroll 4
          for (int i = first; i < count; i += step) {
            const Row row = rows[i];
            if (row.is_outside | column.is_outside) {
              target[row.place] = padding;
            } else {
              __pipeline_memcpy_async(target + row.place, x + row.offset, sizeof(W));
            }
          }
        } else if constexpr (sizeof(W) == 8 || sizeof(T) <= 2) {
#pragma unroll 1
          for (; first < count; first += kLoadsAtOnce * step) {
            // The last row stands in for those past it.
            T stored[kLoadsAtOnce] = {};
            int places[kLoadsAtOnce];
#pragma unroll
            for (int i = 0; i < kLoadsAtOnce; ++i) {
              const Row row = rows[min(first + i * step, count - 1)];
              const bool is_outside = row.is_outside | column.is_outside;
              places[i] = is_outside ? ~row.place : row.place;
              if (!is_outside) stored[i] = x[row.offset];
            }
#pragma unroll
            for (int i = 0; i < kLoadsAtOnce; ++i) {
              if (first + i * step >= count) break;
              if (places[i] < 0) target[~places[i]] = padding;
              if (places[i] >= 0) target[places[i]] = value_of<W>(stored[i]);
            }
          }
        }
      });
    });
  }

  PYCONV_DEVICE void store_results() const {
    const Row* const rows = shared<Row>(0);
    const W nudge = nudge_of(p_);
    for_each_column<false>(a_.results, origin(), [&](const Row& column, int first, int step) {
      if (column.is_outside) return;
      const auto for_each_row = [&](auto store) {
#pragma unroll 4
        for (int i = first; i < a_.results.rows; i += step) {
          const Row row = rows[i];
          const W result = tile()[column.place + row.place];
          if (!row.is_outside) store(row.offset, result);
        }
      };
      if (!p_.epilogue.is_plain()) {
        return for_each_row([&](int64_t row, W result) { store_any(p_, a_.data.y, column.offset + row, result); });
      }
      with_type(p_.y_type, [&]<class T>() {
        T* const y = static_cast<T*>(a_.data.y) + column.offset;
        if constexpr (sizeof(W) == 8 || sizeof(T) <= 2 || std::is_same_v<T, W>) {
          for_each_row([&](int64_t row, W result) {
            if constexpr (Whole<T>) {
              y[row] = truncated<T>(result * nudge);
            } else {
              y[row] = narrow<T>(result);
            }
          });
        }
      });
    });
  }

  // ---- The passes ----

  PYCONV_DEVICE W gain_of(const Pass& pass) const {
    if constexpr (!Reduction::kRounds) return p_.op == FilterOp::kMin ? -1 : 1;
    return p_.op == FilterOp::kMean ? __int_as_float((95 + __clz(pass.taps)) << 23) : 1;
  }

  // Also lists where each line starts in the tile. Returns whether this thread found a zero.
  PYCONV_DEVICE bool load_weights() const {
    bool has_zeros = false;
    const int64_t own = origin().w;
    for (int i = 0; i < a_.pass_count; ++i) {
      const Pass& pass = a_.passes[i];
      if (is_long_box(p_, pass)) continue;
      for (int slot = threadIdx.x; slot < pass.lines * pass.line_length; slot += kThreads) {
        const int line = slot / pass.line_length, within = slot % pass.line_length;
        const int tap = within - within / kChunk;
        if (within % kChunk == kRun || tap >= pass.taps) continue;
        int64_t offset = own + pass.w_offset + tap * p_.axes[pass.axis].w_stride;
        int place = 0, rest = line;
#pragma unroll
        for (int axis = 0; axis < kTileRank; ++axis) {
          const int digit = a_.line_counts[axis].take(rest);
          offset += digit * p_.axes[axis].w_stride, place += digit * a_.pitch[axis];
        }
        if (within == 0 && i == 0) shared<int>(a_.lines_at)[line] = place;
        W weight = gain_of(pass);
        if (p_.has_w) weight = read<W>(p_.w_type, a_.data.w, offset);
        has_zeros |= weight == 0;
        shared<W>(a_.weights_at)[pass.first_weight + slot] = weight;
      }
    }
    return has_zeros;
  }

  // Earlier passes have changed the constant that lies outside this axis.
  PYCONV_DEVICE void pad_again(int axis) const {
    const FilterAxis& along = p_.axes[axis];
    if (along.mode != PaddingMode::kConstant) return;
    const Origin start = origin();
    int64_t begin = -along.before;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) begin += i == axis ? start.begin[i] : 0;
    const int length = a_.inputs.size[axis];
    if (begin >= 0 && begin + length <= along.input) return;
    for (int cell = threadIdx.x; cell < a_.inputs.rows * a_.inputs.columns; cell += kThreads) {
      int rest = cell, place = 0, index = 0;
#pragma unroll
      for (int i = 0; i < kTileRank; ++i) {
        const int digit = a_.inputs.size[i].take(rest);
        place += digit * a_.pitch[i], index += i == axis ? digit : 0;
      }
      if (uint64_t(begin + index) >= uint64_t(along.input)) tile()[place] = p_.padding_value;
    }
    __syncthreads();
  }

  // Each result replaces the first input of its window, which no run with a higher number reads.
  PYCONV_DEVICE void make_pass(const Pass& pass, bool skips_zeros, bool has_next) const {
    const int pitch = a_.pitch[pass.axis];
#pragma unroll 1
    for (int first = 0; first < pass.runs; first += kThreads) {
      int number = first + threadIdx.x;
      const bool has_run = number < pass.runs;
      W* x = tile();
#pragma unroll
      for (int i = 0; i < kTileRank; ++i) x += pass.counts[i].take(number) * pass.steps[i];
      Run<W> run;
      if (has_run) {
        make_run(run, x, pitch, pass, skips_zeros);
        if (has_next && is_integer(p_.y_type)) truncate(run);
      }
      __syncthreads();
      if (!has_run) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i * pitch] = run[i];
    }
  }

  PYCONV_DEVICE void make_run(Run<W>& run, const W* x, int pitch, const Pass& pass, bool skips_zeros) const {
    const W gain = gain_of(pass);
    if (is_long_box(p_, pass)) {
      long_box<Reduction>(run, x, pitch, pass.taps, gain);
    } else if (skips_zeros) {
      add_lines<true>(run, x, pitch, pass, gain);
    } else {
      add_lines<false>(run, x, pitch, pass, gain);
    }
    if (p_.op == FilterOp::kCorrelate) return;
    const W divisor = pass.taps * gain;
#pragma unroll
    for (W& result : run) result = Reduction::kRounds ? result / divisor : result * gain;
  }

  template <bool kSkipsZeros>
  PYCONV_DEVICE void add_lines(Run<W>& run, const W* x, int pitch, const Pass& pass, W gain) const {
    TotalsMemory<W, Run<W>> memory;
    Totals totals(memory);
    // The passes' errors add up, so they share one budget.
    const int additions = min(pass.taps, kRun) * a_.pass_count;
    const auto make_room = [&] {
      if constexpr (Reduction::kRounds) totals.make_room(run, additions);
    };
#pragma unroll
    for (W& result : run) result = Reduction::kIdentity;
    const W* weights = shared<W>(a_.weights_at) + pass.first_weight;
#pragma unroll 1
    for (int line = 0; line < pass.lines; ++line, weights += pass.line_length) {
      const int start = line ? shared<int>(a_.lines_at)[line] : 0;
      slide<Reduction, kSkipsZeros>(run, x + start, pitch, weights, pass.taps, gain, make_room);
    }
    totals.add_to(run);
  }

  // Between passes, values go through y's type.
  PYCONV_DEVICE void truncate(Run<W>& run) const {
    const W nudge = nudge_of(p_);
    with_type(p_.y_type, [&]<class T>() {
      if constexpr (Whole<T> && (sizeof(W) == 8 || sizeof(T) <= 2)) {
#pragma unroll
        for (W& result : run) result = through<T>(result * nudge);
      }
    });
  }

  const Arguments& a_;
  const FilterProblem& p_;
};

template <class W, class Reduction>
__global__ void __launch_bounds__(kThreads, resident_blocks(sizeof(W)))
    filter_tiles(const __grid_constant__ Arguments a) {
  Tile<W, Reduction>(a).make();
}

}  // namespace

void launch_kernel(const Arguments& a, const Context& context) {
  const FilterProblem& p = a.grid.p;
  const bool is_sum = p.op == FilterOp::kCorrelate || p.op == FilterOp::kMean;
  const auto kernel = p.wide == DType::kFloat32
                          ? (is_sum ? filter_tiles<float, Sum> : filter_tiles<float, Maximum>)
                          : (is_sum ? filter_tiles<double, Sum> : filter_tiles<double, Maximum>);
  launch(kernel, {a.grid.tiles(), kThreads, a.shared_bytes}, context, a);
}

}  // namespace pyconv::cuda::filter::tiled
