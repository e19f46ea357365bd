// The kernels that arguments.h describes.
#include "cuda/device/block.cuh"
#include "cuda/filter/bands/arguments.h"
#include "cuda/filter/runs.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::bands {
namespace {

// A line in x, through the listed rows. All the loads of a Cursor are in flight at once.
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
  int listed;
  bool meets_constant;

  // `row` is 0, or one of those from which the list goes on in whole groups.
  PYCONV_DEVICE Cursor from(int row) const {
    const int* const rows = shared<int>(0) + (row + 1) / kRun * kRun;
    Cursor cursor = p.x_type == p.wide          ? load<W>(rows)
                    : p.x_type == DType::kUInt8 ? load<uint8_t>(rows)
                                                : load<uint16_t>(rows);
    if (meets_constant) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        if (rows[listed + i]) cursor.values[i] = p.padding_value;
      }
    }
    return cursor;
  }

  template <class T>
  PYCONV_DEVICE Cursor load(const int* rows) const {
    const int spacing = p.axes[1].x_stride * sizeof(T);
    const int sign = p.x_type == DType::kInt16 ? 0x8000 : 0;
    Cursor cursor;
    Pack<int> pack;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i % 4 == 0) pack = Pack<int>::load(rows + i);
      const T stored = *advanced(reinterpret_cast<const T*>(top), pack[i % 4], spacing);
      if constexpr (sizeof(T) == 2) {
        cursor.values[i] = (stored ^ sign) - sign;
      } else {
        cursor.values[i] = stored;
      }
    }
    return cursor;
  }
};

// Where a block works. It also lists its rows.
template <class W>
struct Place {
  PYCONV_DEVICE Place(const Arguments& a, int tile) {
    const FilterProblem& p = a.grid.p;
    const Origin origin = a.grid.origin_of(tile);
    int64_t x_offset = origin.x, y_offset = origin.y;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      x_offset += i > 1 ? origin.begin[i] * p.axes[i].x_stride : 0;
      y_offset += origin.begin[i] * p.axes[i].y_stride;
    }
    x = static_cast<const char*>(a.data.x) + x_offset * a.x_bytes;
    y = static_cast<char*>(a.data.y) + y_offset * a.y_bytes;
    pixel = origin.begin[0], width = min(a.grid.size[0], int(p.axes[0].output) - pixel);
    height = min(int64_t{kRun}, p.axes[1].output - origin.begin[1]);
    const int64_t plane = a.grid.counts[1].quotient(a.grid.counts[0].quotient(tile));
    totals = a.totals.of_chunk<W>(plane, origin.begin[1] / kRun);

    // After the first group come the rows that a run's window meets next or, in a box, its far end.
    const FilterAxis& down = p.axes[1];
#pragma unroll 1
    for (int i = threadIdx.x; i < a.listed_rows; i += blockDim.x) {
      const int64_t row = i < kRun ? i : i - kRun + (p.has_w ? kRun - 1 : down.kernel);
      const int index = index_in_x(down, origin.begin[1] - down.before + row);
      shared<int>(0)[i] = max(index, 0), shared<int>(0)[a.listed_rows + i] = index < 0;
      meets_constant |= index < 0;
    }
    meets_constant = __syncthreads_or(meets_constant);
  }

  PYCONV_DEVICE Column<W> column(const Arguments& a, int index) const {
    return {a.grid.p, advanced(x, index, a.x_spacing), a.listed_rows, meets_constant};
  }

  const char* x;  // its plane
  char* y;        // its first result
  W* totals;      // of its first rows
  int pixel, width, height;
  bool meets_constant = false;
};

// The blocks run backwards, so that the next kernel starts on what the L2 cache still holds.
template <class W, class Reduction>
__global__ void __launch_bounds__(kTotalsThreads) make_totals(const __grid_constant__ Arguments a) {
  const Place<W> place(a, gridDim.x - 1 - blockIdx.x);
  const int rest = unsigned(a.grid.p.axes[1].kernel) % kRun;
#pragma unroll 1
  for (int i = threadIdx.x; i < place.width * a.colours; i += kTotalsThreads) {
    const int column = place.pixel * a.colours + i;
    auto inputs = place.column(a, column).from(0);
    W total = Reduction::kIdentity, part = total;
#pragma unroll
    for (int row = 0; row < kRun; ++row) {
      if (row == rest) part = total;
      total = Reduction::join(total, inputs.next() * a.passes[1].gain);
    }
    place.totals[column] = total, place.totals[a.totals.columns + column] = part;
  }
}

template <class W, class Reduction>
class Band {
 public:
  PYCONV_DEVICE explicit Band(const Arguments& a) : a_(a), p_(a.grid.p), place_(a, blockIdx.x) {}

  PYCONV_DEVICE void make() const {
    if (has_w()) load_weights(), __syncthreads();
#pragma unroll 1
    for (int i = threadIdx.x; i < (place_.width + taps(0) - 1) * a_.colours; i += blockDim.x)
      pass_down(i);
    __syncthreads();
#pragma unroll 1
    for (int row = uniform(threadIdx.x / 32); row < place_.height; row += blockDim.x / 32) {
      if (p_.pass_count > 1) pass_along(row);
      store(row);
    }
  }

 private:
  using Line = Cursor<W, Constant<1>>;

  PYCONV_DEVICE bool has_w() const { return Reduction::kRounds && p_.has_w; }
  PYCONV_DEVICE int taps(int axis) const { return p_.axes[axis].kernel; }
  PYCONV_DEVICE W gain(int axis) const { return a_.passes[axis].gain; }
  PYCONV_DEVICE W* weights(int axis) const { return shared<W>(a_.passes[axis].weights_at); }
  PYCONV_DEVICE W* cells(int row, int colour) const {
    return shared<W>(a_.cells_at) + (colour * kRun + row) * a_.pitch;
  }

  PYCONV_DEVICE void load_weights() const {
    constexpr int kGap = round_up(kRunAlong, 4) - kRunAlong;
#pragma unroll 1
    for (int i = threadIdx.x; i < taps(0) + taps(1); i += blockDim.x) {
      const int axis = i >= taps(0), tap = i - axis * taps(0);
      weights(axis)[axis ? tap : tap + tap / kRunAlong * kGap] =
          read<W>(p_.w_type, a_.inline_w.or_else(p_, a_.data.w),
                  a_.passes[axis].w_offset + tap * p_.axes[axis].w_stride);
    }
  }

  template <int kCount>
  PYCONV_DEVICE void add_terms(W (&run)[kCount], const auto& line, int axis) const {
    TotalsMemory<W, W[kCount]> memory;
    Totals totals(memory);
#pragma unroll
    for (W& result : run) result = 0;
    // The passes' errors add up, so they share one budget.
    slide<Sum, false>(run, line, weights(axis), taps(axis), W(1),
                      [&] { totals.make_room(run, 2 * kCount); });
    totals.add_to(run);
  }

  PYCONV_DEVICE void pass_down(int pixel) const {
    const int colour = a_.colours.take(pixel);
    const int index = index_in_x(p_.axes[0], place_.pixel - p_.axes[0].before + pixel);
    const int column = index * a_.colours + colour;
    W run[kRun];
    if (index < 0) {
#pragma unroll
      for (W& result : run) result = p_.padding_value;
    } else {
      const Column<W> line = place_.column(a_, column);
      if (has_w()) {
        add_terms(run, line, 1);
      } else {
        const W middle = middle_of(place_.totals + column);
        const auto before = line.from(0), after = line.from(kRun);
        around_middle<Reduction>(run, middle, before, after, gain(1));
        remove_gain<Reduction>(run, p_, taps(1), gain(1));
      }
      if (p_.pass_count > 1 && is_integer(p_.y_type)) truncate(run, p_);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) cells(i, colour)[pixel] = run[i];
  }

  // Of the rows that all windows of a run share.
  PYCONV_DEVICE W middle_of(const W* totals) const {
    constexpr int kAtOnce = 16;
    const int chunks = a_.totals.spanned, row = int(a_.totals.columns) * sizeof(W);
    W middle = *advanced(totals, a_.totals.entries * chunks + BoxTotals::kPart, row), carried = 0;
    if (a_.totals.has_middles())
      return Reduction::join(middle, *advanced(totals, BoxTotals::kMiddle, row));
#pragma unroll 1
    for (int first = 1; first < chunks; first += kAtOnce) {
      W values[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        values[i] = Reduction::kIdentity;
        if (first + i < chunks) values[i] = *advanced(totals, first + i, 2 * row);
      }
#pragma unroll
      for (const W value : values) middle = Reduction::join(middle, value);
      if constexpr (Reduction::kRounds) carry(carried, middle);
    }
    return Reduction::kRounds ? middle + carried : middle;
  }

  // Each result replaces the first input of its window, which no later run reads.
  PYCONV_DEVICE void pass_along(int row) const {
    const int lane = threadIdx.x % 32, totals_at = a_.pitch - a_.chunks;
#pragma unroll 1
    for (int colour = 0; colour < a_.colours; ++colour) {
      W* const line = cells(row, colour);
#pragma unroll 1
      for (int i = lane; i < a_.chunks; i += 32) {
        line[totals_at + i] = joined<Reduction, kRunAlong>(W(Reduction::kIdentity),
                                                           Line{line + i * kRunAlong}, gain(0));
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < a_.runs * a_.colours; first += 32) {
      int colour = first + lane;
      const int number = a_.runs.take(colour);
      const bool has_run = colour < a_.colours && number * kRunAlong < place_.width;
      W* const line = cells(row, colour);
      W* const start = line + number * kRunAlong;
      W run[kRunAlong];
      if (has_run && has_w()) {
        add_terms(run, Line{start}, 0);
      } else if (has_run) {
        long_box<Reduction>(run, Line{start}, taps(0), gain(0), [&](W so_far, int i) {
          return Reduction::join(so_far, line[totals_at + number + i]);
        });
        remove_gain<Reduction>(run, p_, taps(0), gain(0));
      }
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kRunAlong && has_run; ++i) start[i] = run[i];
    }
    __syncwarp();
  }

  PYCONV_DEVICE void store(int row) const {
    char* const y = place_.y + row * p_.axes[1].y_stride * a_.y_bytes;
    const int count = place_.width * a_.colours;
    with_store<W>(p_, [&]<class T>(auto put) {
      const auto put_all = [&](auto cell) {
#pragma unroll(std::is_same_v<T, W> ? 4 : 2)
        for (int i = threadIdx.x % 32; i < count; i += 32)
          put(reinterpret_cast<T*>(advanced(y, i, a_.y_spacing)), cell(i));
      };
      if (std::is_same_v<T, W> && a_.colours == 1)
        return put_all([&](int i) { return cells(row, 0)[i]; });
      put_all([&](int pixel) {
        const int colour = a_.colours.take(pixel);
        return cells(row, colour)[pixel];
      });
    });
  }

  const Arguments& a_;
  const FilterProblem& p_;
  const Place<W> place_;
};

template <class W, class Reduction>
__global__ void __launch_bounds__(most_threads(sizeof(W)), 2)
    make_bands(const __grid_constant__ Arguments a) {
  Band<W, Reduction>(a).make();
}

}  // namespace

void launch_totals(const Arguments& a, const Context& context) {
  const auto kernel = with_arithmetic(
      a.grid.p, []<class W, class Reduction>(W, Reduction) { return make_totals<W, Reduction>; });
  launch(kernel, {a.grid.tiles(), kTotalsThreads, 2 * kRun * sizeof(int)}, context, a);
}

void launch_bands(const Arguments& a, const Context& context) {
  const auto kernel = with_arithmetic(
      a.grid.p, []<class W, class Reduction>(W, Reduction) { return make_bands<W, Reduction>; });
  launch(kernel, {a.grid.tiles(), a.threads, a.shared_bytes}, context, a);
}

}  // namespace pyconv::cuda::filter::bands
