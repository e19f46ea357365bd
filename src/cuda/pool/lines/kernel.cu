// One stage of `lines`. arguments.h has the overview.
#include "cuda/device/block.cuh"
#include "cuda/launch.cuh"
#include "cuda/pool/divisor.cuh"
#include "cuda/pool/lines/arguments.h"

namespace pyconv::cuda::lines {
namespace {

template <class W>
struct Total {
  W value = 0;
  PYCONV_DEVICE Total then(Total next) const { return {value + next.value}; }
};

// The first of equal maxima, or the last NaN. Padding has no place.
template <class W>
struct alignas(2 * sizeof(W)) Largest {
  W value = -INFINITY;
  int place = -1;
  PYCONV_DEVICE Largest then(Largest next) const {
    return (place < 0) | (next.value > value) | isnan(next.value) ? next : *this;
  }
};

// A segment of a line. Each thread has a chunk of its entries, and a column of shared memory.
template <class Entry>
class Table {
 public:
  PYCONV_DEVICE Table(const Arguments& a, int chunk) : a_(a), chunk_(chunk) {}

  Entry own[kChunk];

  // Makes each entry cover `length` of the present ones, from itself on.
  PYCONV_DEVICE void slide(int length) {
    length < kChunk ? slide_short(length) : slide_long(length);
  }

  // Leaves at position p the total value of the entries whose place is first + p. Those are
  // neighbours, and at most `most`.
  PYCONV_DEVICE void gather_by_place(int first, int most) {
    const auto join = [](Entry& entry, Entry earlier) {
      if (earlier.place == entry.place) entry.value += earlier.value;
    };
#pragma unroll
    for (int j = 1; j < kChunk; ++j) join(own[j], own[j - 1]);
    Entry last = own[kChunk - 1];
    __syncthreads();
    slot(0) = last, slot(1) = own[0];
    __syncthreads();
#pragma unroll 1
    for (int run = 1; kChunk * run < most - 1; run *= 2) join(last, read(0, -run)), replace(last);
    const Entry carried = read(0, -1);
    const int next_place = read(1, 1).place;

    __syncthreads();
#pragma unroll
    for (int j = 0; j < kChunk; ++j) slot(j).value = 0;
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      join(own[j], carried);
      const bool ends_run = own[j].place != (j + 1 < kChunk ? own[j + 1].place : next_place);
      const int position = own[j].place - first;
      if (ends_run & (unsigned(position) < a_.length)) at(position).value = own[j].value;
    }
    __syncthreads();
  }

  PYCONV_DEVICE void publish() {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kChunk; ++j) slot(j) = own[j];
    __syncthreads();
  }

  // Calls visit(position, entry) for the published entries, so that neighbouring threads have
  // neighbouring ones.
  template <class Visit>
  PYCONV_DEVICE void for_each_result(Visit visit) const {
#pragma unroll 1
    for (int position = chunk_; position < a_.length; position += a_.chunks)
      visit(position, at(position));
  }

 private:
  PYCONV_DEVICE void slide_short(int length) {
    publish();
    Entry taps[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) taps[j] = own[j];
#pragma unroll 1
    for (int row = 0; row < length - 1; ++row) {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        taps[j] = j + 1 < kChunk ? taps[j + 1] : read(row, 1);
        own[j] = own[j].then(taps[j]);
      }
    }
  }

  // Row j of shared memory covers a chunk's first j entries, and row 0 all of them. That row is
  // then doubled again and again, and the bits of a number name the runs that make so many chunks.
  PYCONV_DEVICE void slide_long(unsigned length) {
    Entry total = own[0];
#pragma unroll
    for (int j = 1; j < kChunk; ++j) slot(j) = total, total = total.then(own[j]);
    slot(0) = total;
#pragma unroll
    for (int j = kChunk - 2; j >= 0; --j) own[j] = own[j].then(own[j + 1]);
    __syncthreads();

    const int whole = length / kChunk - 1;
    const Entry one_more = read(0, whole + 1);
    Entry middle;
#pragma unroll 1
    for (int run = 1; run <= whole; run *= 2) {
      if (whole & run) middle = middle.then(read(0, 1 + (whole & (run - 1))));
      if (2 * run <= whole) replace(total = total.then(read(0, run)));
    }
    const Entry longer = middle.then(one_more);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      const unsigned end = j + length % kChunk;
      own[j] = own[j].then(end < kChunk ? middle : longer);
      if (end % kChunk) own[j] = own[j].then(read(end % kChunk, whole + 1 + end / kChunk));
    }
  }

  // In the column of the chunk that is `distance` further on.
  PYCONV_DEVICE Entry& slot(int row, int distance = 0) const {
    return shared<Entry>(0)[row * a_.pitch + int(threadIdx.x) + distance * a_.lanes];
  }
  PYCONV_DEVICE Entry read(int row, int distance) const {
    return unsigned(chunk_ + distance) < a_.chunks ? slot(row, distance) : Entry{};
  }
  PYCONV_DEVICE Entry& at(unsigned position) const {
    return slot(position % kChunk, position / kChunk - chunk_);
  }
  PYCONV_DEVICE void replace(Entry first_row) const {
    __syncthreads();
    slot(0) = first_row;
    __syncthreads();
  }

  const Arguments& a_;
  const int chunk_;
};

// The type of a 16-bit array is an argument, since a kernel for each would double the code.
PYCONV_DEVICE float widen_half(uint16_t bits, DType dtype) {
  return dtype == DType::kFloat16 ? widen(Float16{bits}) : widen(BFloat16{bits});
}
template <class W>
PYCONV_DEVICE bool has_halves(const PoolStage::Image& array) {
  return sizeof(W) == 4 && array.dtype != DType::kFloat32;
}

// Loads a chunk's elements together. where(j) is the offset of each, or negative for `absent`.
template <class W, class Where>
PYCONV_DEVICE void load(const PoolStage::Image& array, W absent, W (&values)[kChunk], Where where) {
  int offsets[kChunk];
#pragma unroll
  for (int j = 0; j < kChunk; ++j) offsets[j] = where(j), values[j] = absent;
  if (has_halves<W>(array)) {
    uint16_t halves[kChunk];
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (offsets[j] >= 0) halves[j] = *ptx::offset(static_cast<uint16_t*>(array.data), offsets[j]);
    }
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (offsets[j] >= 0) values[j] = widen_half(halves[j], array.dtype);
    }
    return;
  }
#pragma unroll
  for (int j = 0; j < kChunk; ++j) {
    if (offsets[j] >= 0) values[j] = *ptx::offset(static_cast<W*>(array.data), offsets[j]);
  }
}

template <class W>
PYCONV_DEVICE void store(const PoolStage::Image& array, int offset, W value, bool accumulate) {
  if (!has_halves<W>(array))
    return put(ptx::offset(static_cast<W*>(array.data), offset), value, accumulate);
  uint16_t& half = *ptx::offset(static_cast<uint16_t*>(array.data), offset);
  if (accumulate) value += widen_half(half, array.dtype);
  half =
      array.dtype == DType::kFloat16 ? narrow<Float16>(value).bits : narrow<BFloat16>(value).bits;
}

// One element of each position in a line. Windows are numbered as if the stride were 1.
template <class W>
class Line {
 public:
  PYCONV_DEVICE Line(const Arguments& a, int line, int element)
      : a_(a), line_(line), element_(element), exists_((line < a.lines) & (element < a.elements)) {}

  // The input, or the window's output, or -1 if there is none.
  PYCONV_DEVICE int input(int i) const { return exists_ & (unsigned(i) < a_.axis.input) ? i : -1; }
  PYCONV_DEVICE int output(int window) const {
    int o = window;
    const bool is_skipped = a_.axis.stride.take(o) != 0;
    return exists_ & (window >= 0) & !is_skipped & (o < a_.axis.output) ? o : -1;
  }

  PYCONV_DEVICE int input_offset(int i) const { return offset(i, a_.axis.input); }
  PYCONV_DEVICE int output_offset(int o) const { return offset(o, a_.axis.output); }

  PYCONV_DEVICE void load_x(int first, W absent, W (&values)[kChunk]) const {
    load(a_.x, absent, values,
         [&](int j) { return input(first + j) < 0 ? -1 : input_offset(first + j); });
  }
  PYCONV_DEVICE void load_dy(int first, W (&values)[kChunk]) const {
    load(a_.dy, W{0}, values, [&](int j) {
      const int o = output(first + j);
      return o < 0 ? -1 : output_offset(o);
    });
  }

  // What a mean counts on the later axes.
  PYCONV_DEVICE int later_taps() const {
    int h = a_.channels.quotient(element_);
    const int w = a_.outputs_across.take(h);
    return (a_.which < 1 ? a_.divisor.taps(1, a_.h, h) : 1) *
           (a_.which < 2 ? a_.divisor.taps(2, a_.w, w) : 1);
  }
  PYCONV_DEVICE W divide(W sum, int o, int later_taps) const {
    const Scale scale(a_.divisor.of<W>(later_taps * a_.divisor.taps(a_.which, a_.axis, o)));
    return scale.template divide<W>(sum);
  }

  // Within its plane, of the element of x that input i holds.
  PYCONV_DEVICE int index_of(int i) const {
    if (a_.x_indices) return a_.x_indices[input_offset(i)];
    int plane = line_;
    return (a_.plane_lines.take(plane) * a_.axis.input + i) * a_.pixels +
           a_.channels.quotient(element_);
  }

 private:
  PYCONV_DEVICE int offset(int i, int size) const {
    return (line_ * size + i) * a_.elements + element_;
  }

  const Arguments& a_;
  const int line_, element_;
  const bool exists_;
};

// `first` is the segment's first result.
template <class W, bool kIsGradient>
PYCONV_DEVICE void slide_mean(const Arguments& a, const Line<W>& line, int first, int chunk) {
  const int later_taps = a.is_outermost ? line.later_taps() : 0;
  W values[kChunk];
  if constexpr (kIsGradient) {
    const int window = first + a.axis.before - (a.axis.kernel - 1) + chunk * kChunk;
    line.load_dy(window, values);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (const int o = line.output(window + j); a.is_outermost & (o >= 0))
        values[j] = line.divide(values[j], o, later_taps);
    }
  } else {
    line.load_x(first - a.axis.before + chunk * kChunk, 0, values);
  }
  Table<Total<W>> table(a, chunk);
#pragma unroll
  for (int j = 0; j < kChunk; ++j) table.own[j] = {values[j]};
  table.slide(a.axis.kernel);
  table.publish();
  table.for_each_result([&](int position, Total<W> sum) {
    const int i = kIsGradient ? line.input(first + position) : line.output(first + position);
    if (i < 0) return;
    if (kIsGradient) return store(a.result, line.input_offset(i), sum.value, a.accumulate);
    store(a.result, line.output_offset(i),
          a.is_outermost ? line.divide(sum.value, i, later_taps) : sum.value, false);
  });
}

template <class W, bool kIsGradient>
PYCONV_DEVICE void slide_max(const Arguments& a, const Line<W>& line, int first, int chunk) {
  const int window =
      (kIsGradient ? max(first + a.axis.before - (a.axis.kernel - 1), 0) : first) + chunk * kChunk;
  W values[kChunk], gradients[kChunk];
  line.load_x(window - a.axis.before, -INFINITY, values);
  if constexpr (kIsGradient) line.load_dy(window, gradients);
  Table<Largest<W>> table(a, chunk);
#pragma unroll
  for (int j = 0; j < kChunk; ++j)
    table.own[j] = {values[j], line.input(window - a.axis.before + j)};
  table.slide(a.axis.kernel);

  if constexpr (kIsGradient) {
#pragma unroll
    for (int j = 0; j < kChunk; ++j) table.own[j].value = gradients[j];
    table.gather_by_place(first, a.axis.kernel);
    table.for_each_result([&](int position, Largest<W> sum) {
      if (const int i = line.input(first + position); i >= 0)
        store(a.result, line.input_offset(i), sum.value, a.accumulate);
    });
  } else {
    table.publish();
    table.for_each_result([&](int position, Largest<W> largest) {
      const int o = line.output(first + position), offset = line.output_offset(o);
      if (o < 0) return;
      store(a.result, offset, largest.value, false);
      if (a.indices) a.indices[offset] = line.index_of(largest.place);
    });
  }
}

template <class W, PoolOp kOp>
__global__ void __launch_bounds__(most_threads(sizeof(W)))
    pool_lines(const __grid_constant__ Arguments a) {
  int own_line = threadIdx.x, block = blockIdx.x;
  const int lane = a.lanes.take(own_line), chunk = a.chunks.take(own_line);
  const int element = a.lane_tiles.take(block) * a.lanes + lane;
  const int first = a.segments.take(block) * a.length;
  const Line<W> line(a, block * a.block_lines + own_line, element);
  if constexpr (kOp == PoolOp::kMax || kOp == PoolOp::kMaxBackward) {
    slide_max<W, kOp == PoolOp::kMaxBackward>(a, line, first, chunk);
  } else {
    slide_mean<W, kOp == PoolOp::kAverageBackward>(a, line, first, chunk);
  }
}

}  // namespace

void launch_stage(DType dtype, const Arguments& a, const Context& context) {
  const int64_t blocks = int64_t{ceil_div(a.lines, a.block_lines)} * a.segments * a.lane_tiles;
  with_float_type(dtype, [&]<class T>() {
    using W = Wide<T>;
    constexpr void (*kKernels[])(Arguments) = {
        pool_lines<W, PoolOp::kMax>, pool_lines<W, PoolOp::kMaxBackward>,
        pool_lines<W, PoolOp::kAverage>, pool_lines<W, PoolOp::kAverageBackward>};
    const int entry = a.op < PoolOp::kAverage ? sizeof(Largest<W>) : sizeof(Total<W>);
    launch(kKernels[int(a.op)],
           {blocks, a.lanes * a.chunks * a.block_lines, kChunk * a.pitch * entry}, context, a);
  });
}

}  // namespace pyconv::cuda::lines
