// Only the copy of a plane depends on the types. The walks over a region count in bytes.
#include "cpu/filter/load.h"

#include <algorithm>
#include <utility>

#include "core/filter/epilogue.h"

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

// A loop of a copy, with its steps in the source and in the target.
struct Loop {
  int64_t count = 1, from = 0, to = 0;

  // Whether this one is too short to be the innermost, and the other would be better.
  bool yields_to(const Loop& other) const { return count < std::min<int64_t>(other.count, 6); }
};

// Calls block.operator()<size>(first) on blocks that cover a row; the last may overlap the one
// before it. Returns false if the row is too short for vectors.
template <int kSize, class Block>
PYCONV_INLINE bool in_blocks(int64_t count, Block block) {
  if (count < kSize) {
    if constexpr (kSize >= 32) return in_blocks<kSize / 4>(count, block);
    return false;
  }
  for (int64_t i = 0; i < count; i += kSize)
    block.template operator()<kSize>(std::min(i, count - kSize));
  return true;
}

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, Float16> || std::is_same_v<T, BFloat16>;

template <class T>
constexpr bool kIsLong = std::is_integral_v<T> && sizeof(T) == 8;

// A block of elements, from a source whose step is 1 or -1. The compiler turns it into vectors.
template <int kSize, int kStep, class From, class To, class Convert>
PYCONV_INLINE void copy_block(const From* __restrict from, To* __restrict to, Convert convert) {
  if constexpr (std::is_same_v<From, To> && std::is_arithmetic_v<To> && kStep == 1) {
    Lanes<To, kSize> values;
    std::memcpy(&values, from, sizeof values);
    std::memcpy(to, &values, sizeof values);
  } else if constexpr (kIsHalf<From>) {
    float wide[kSize];
    store(wide, load(kStep > 0 ? from : from + 1 - kSize));
    copy_block<kSize, kStep>(kStep > 0 ? wide : wide + kSize - 1, to, convert);
  } else if constexpr (kIsHalf<To>) {
    float wide[kSize];
    copy_block<kSize, kStep>(from, wide, [](From value) { return float(value); });
    store(to, load(wide));
  } else {
#pragma GCC unroll 1
    for (int i = 0; i < kSize; ++i) to[i] = convert(from[i * kStep]);
  }
}

template <bool kMayReverse, class From, class To, class Convert>
PYCONV_INLINE void copy_plane(const From* from, To* to, Loop rows, Loop row, Convert convert) {
  constexpr int kBlock = kIsHalf<From> || kIsHalf<To>
                             ? kLanes<float>
                             : kVectorBytes / std::min(sizeof(From), sizeof(To));
  // Only AVX-512 converts vectors of 64-bit integers.
  constexpr bool kHasVectors = kVectorBytes == 64 || !(kIsLong<From> || kIsLong<To>);
  for (int64_t r = 0; r < rows.count; ++r, from += rows.from, to += rows.to) {
    const auto in_vectors = [&]<int kStep>() __attribute__((always_inline)) {
      return row.from == kStep && row.to == 1 &&
             in_blocks<kBlock>(row.count, [&]<int kSize>(int64_t i) __attribute__((always_inline)) {
               copy_block<kSize, kStep>(from + i * kStep, to + i, convert);
             });
    };
    if (kHasVectors && in_vectors.template operator()<1>()) continue;
    if (kHasVectors && kMayReverse && in_vectors.template operator()<-1>()) continue;
#pragma GCC unroll 2
    for (int64_t i = 0; i < row.count; ++i) to[i * row.to] = convert(from[i * row.from]);
  }
}

// A tile of integers has the type of x and y, or a wider one.
template <class W, class Body>
auto with_type(DType type, Body body) {
  if constexpr (std::is_integral_v<W>) {
    if (size_of(type) == 1) return body.template operator()<uint8_t>();
    return body.template operator()<std::conditional_t<sizeof(W) == 4, uint16_t, W>>();
  } else {
    return with_filter_type<Float16, BFloat16>(type, body);
  }
}

template <class T, class W>
void read_plane(const void* x, W* tile, const Loop& rows, const Loop& row) {
  copy_plane<true>(static_cast<const T*>(x), tile, rows, row,
                   [](auto value) { return value_of<W>(value); });
}

template <class T, class W>
PYCONV_INLINE T stored(W value) {
  if constexpr (std::is_integral_v<W>) {
    return T(value);
  } else if constexpr (Whole<T>) {
    return truncated<T>(value);
  } else {
    return narrow<T>(value);
  }
}

template <class T, class W>
void write_plane(const W* tile, void* y, const Loop& rows, const Loop& row, W nudge) {
  copy_plane<false>(tile, static_cast<T*>(y), rows, row, [nudge](W value) {
    return stored<T>(Whole<T> && std::is_floating_point_v<W> ? W(value * nudge) : value);
  });
}

template <class W>
auto reader(DType type) {
  return with_type<W>(type, []<class T>() { return &read_plane<T, W>; });
}

template <class W>
auto writer(DType type) {
  return with_type<W>(type, []<class T>() { return &write_plane<T, W>; });
}

// The elements of the axes from `axis` on, if both the array and the tile hold them at equal
// distances; or else 0. A short last axis, such as colour, then joins the one before it in a row.
int64_t run_length(const FilterProblem& p, const Region& r, int axis,
                   int64_t FilterAxis::* stride) {
  int64_t length = 1;
  for (int i = p.rank - 1; i >= axis; length *= r.size[i--]) {
    if (i < p.rank - 1 && (p.axes[i].*stride != length * (p.axes[p.rank - 1].*stride) ||
                           r.stride[i] != length * r.stride[p.rank - 1])) {
      return 0;
    }
  }
  return length;
}

// Consecutive positions of a padded axis that read elements first, first + direction, and so on; or
// the constant, if `first` is -1.
struct Run {
  int64_t first, direction, length;
};

Run run_at(const FilterAxis& a, int64_t position) {
  if (position >= 0 && position < a.input) return {position, 1, a.input - position};
  const int64_t first = padded_index(a.mode, position, a.input);
  if (first < 0 || a.mode == PaddingMode::kReplicate || a.input == 1) {
    return {first, 0, position < 0 ? -position : INT64_MAX};
  }
  const int64_t next = padded_index(a.mode, position + 1, a.input);
  if (next == first + 1) return {first, 1, a.input - first};
  return {first, -1, next == first - 1 && a.mode != PaddingMode::kCircular ? first + 1 : 1};
}

template <class W>
class Loader {
 public:
  Loader(const FilterProblem& p, const Region& r)
      : p_(p), r_(r), read_(reader<W>(p.x_type)), size_(size_of(p.x_type)), row_axis_(p.rank - 1) {
    const auto is_inside = [&](int i) {
      return r.begin[i] >= 0 && r.begin[i] + r.size[i] <= p.axes[i].input;
    };
    while (row_axis_ > 0 && is_inside(row_axis_) &&
           run_length(p, r, row_axis_ - 1, &FilterAxis::x_stride)) {
      cell_offset_ += r.begin[row_axis_] * p.axes[row_axis_].x_stride;
      cell_ *= r.size[row_axis_--];
    }
  }

  // A null x stands for the constant. The runs of a row are worked out once for all these `rows`.
  void load(int axis, const std::byte* x, W* tile, Loop rows = {}) const {
    // Padding that repeats x comes last, when the cache has what it reads.
    const int64_t inside = std::clamp<int64_t>(-r_.begin[axis], 0, r_.size[axis]);
    load_runs(axis, x, tile, rows, inside, r_.size[axis]);
    if (inside > 0) load_runs(axis, x, tile, rows, 0, inside);
  }

 private:
  void load_runs(int axis, const std::byte* x, W* tile, Loop rows, int64_t i, int64_t size) const {
    const FilterAxis& a = p_.axes[axis];
    while (i < size) {
      const Run run = x ? run_at(a, r_.begin[axis] + i) : Run{-1, 0, size};
      const std::byte* const source = run.first < 0 ? nullptr : x + run.first * a.x_stride * size_;
      const Loop loop{std::min(run.length, size - i), run.direction * a.x_stride, r_.stride[axis]};
      W* const target = tile + i * loop.to;
      if (axis == row_axis_) {
        copy(source, target, rows, loop);
      } else if (axis == row_axis_ - 1) {
        load(axis + 1, source, target, loop);
      } else {
        for (int64_t j = 0; j < loop.count; ++j)
          load(axis + 1, source + j * loop.from * size_, target + j * loop.to);
      }
      i += loop.count;
    }
  }

  void copy(const std::byte* x, W* tile, Loop rows, Loop cells) const {
    Loop inner{cell_, p_.axes[p_.rank - 1].x_stride, r_.stride[p_.rank - 1]};
    if (cell_ == 1) {
      inner = std::exchange(cells, {});
    } else if (!x || cells.from == cell_ * inner.from) {
      inner.count *= std::exchange(cells.count, 1);
    }
    if (inner.yields_to(cells)) std::swap(inner, cells);
    if (inner.yields_to(rows)) std::swap(inner, rows);
    if (cells.count == 1) std::swap(rows, cells);
    for (int64_t i = 0; i < rows.count; ++i, tile += rows.to) {
      if (x) {
        read_(x + (cell_offset_ + i * rows.from) * size_, tile, cells, inner);
      } else {
        for (int64_t j = 0; j < cells.count; ++j)
          fill(tile + j * cells.to, inner.count, inner.to, W(p_.padding_value));
      }
    }
  }

  const FilterProblem& p_;
  const Region& r_;
  const decltype(reader<W>({})) read_;
  const int64_t size_;  // of an element of x
  // A row is a run of cells along this axis. A cell has the elements of all later axes.
  int row_axis_;
  int64_t cell_ = 1, cell_offset_ = 0;
};

PYCONV_INLINE Vector<double> roots_of(Vector<double> values) {
  double lanes[kLanes<double>];
  store(lanes, values);
#pragma GCC unroll 1  // so that it becomes one instruction
  for (double& lane : lanes) lane = std::sqrt(lane);
  return load(lanes);
}

// `finished` of core/filter/epilogue.h, for the whole vectors of a row of y that has the tile's
// type. Returns how many results that is.
template <class W>
int64_t finish_vectors(const FilterEpilogue e, const W* tile, W* y, int64_t count) {
  const auto widened = [](const W* source) {
    Lanes<W, kLanes<double>> values;
    std::memcpy(&values, source, sizeof values);
    return __builtin_convertvector(values, Vector<double>);
  };
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) {
    Vector<double> result = widened(tile + i);
    result = e.squares ? result * result : e.negates ? -result : result;
    if (e.adds) {
      const Vector<double> old = widened(y + i);
      result += e.squares_y ? old * old : old;
    }
    const auto rounded =
        __builtin_convertvector(e.roots ? roots_of(result) : result, Lanes<W, kLanes<double>>);
    std::memcpy(y + i, &rounded, sizeof rounded);
  }
  return i;
}

// The same for any row and type. Each step goes over a block.
template <class W>
void finish_row(const FilterProblem& p, const W* tile, std::byte* y, Loop row) {
  constexpr int kBlock = 256;
  const FilterEpilogue e = p.epilogue;
  const auto read = reader<double>(p.y_type);
  const auto write = writer<double>(p.y_type);
  const bool is_whole = with_type<W>(p.y_type, []<class T>() { return Whole<T>; });
  alignas(64) double results[kBlock], old[kBlock];
  const bool has_type = p.y_type == (sizeof(W) == 4 ? DType::kFloat32 : DType::kFloat64);
  int64_t first = 0;
  if (has_type && row.from == 1 && row.to == 1)
    first = finish_vectors(e, tile, reinterpret_cast<W*>(y), row.count);
  for (; first < row.count; first += kBlock) {
    const int64_t count = std::min<int64_t>(kBlock, row.count - first);
    const auto update = [&](auto step) {
      for (int64_t i = 0; i < count; i += kLanes<double>)
        store(results + i, step(load(results + i), i));
    };
    const auto pass_through_type = [&] {
      if (p.y_type == DType::kUInt64) {
        for (int64_t i = 0; i < count; ++i) results[i] = through<uint64_t>(results[i]);
      } else if (is_whole) {
        write(results, old, {}, {count, 1, 1}, 1);
        read(old, results, {}, {count, 1, 1});
      }
    };
    std::byte* const target = y + first * row.to * size_of(p.y_type);
    store(results + (count - 1) / kLanes<double> * kLanes<double>, Vector<double>{});
    read_plane<W>(tile + first * row.from, results, {}, {count, row.from, 1});
    const double factor = e.negates ? -nudge_of(p) : nudge_of(p);
    if (factor != 1) update([=](auto x, int64_t) { return x * factor; });
    pass_through_type();
    if (e.squares) update([](auto x, int64_t) { return x * x; }), pass_through_type();
    if (e.adds) {
      store(old + (count - 1) / kLanes<double> * kLanes<double>, Vector<double>{});
      read(target, old, {}, {count, row.to, 1});
      update([&](auto x, int64_t i) {
        return x + (e.squares_y ? load(old + i) * load(old + i) : load(old + i));
      });
      pass_through_type();
    }
    if (e.roots) update([](auto x, int64_t) { return roots_of(x); });
    write(results, target, {}, {count, 1, row.to}, 1);
  }
}

template <class W>
void store_plane(const FilterProblem& p, std::byte* y, const W* tile, Loop rows, Loop row) {
  if (row.yields_to(rows)) std::swap(row, rows);
  if constexpr (std::is_floating_point_v<W>) {
    if (!p.epilogue.is_plain()) {
      for (int64_t i = 0; i < rows.count; ++i)
        finish_row(p, tile + i * rows.from, y + i * rows.to * size_of(p.y_type), row);
      return;
    }
  }
  writer<W>(p.y_type)(tile, y, rows, row, nudge_of(p));
}

template <class W>
void store_rows(const FilterProblem& p, const Region& r, int axis, std::byte* y, const W* tile) {
  const auto row_from = [&](int first) {
    return Loop{run_length(p, r, first, &FilterAxis::y_stride), r.stride[p.rank - 1],
                p.axes[p.rank - 1].y_stride};
  };
  const Loop loop{r.size[axis], r.stride[axis], p.axes[axis].y_stride};
  if (const Loop row = row_from(axis); row.count) return store_plane(p, y, tile, {}, row);
  if (const Loop row = row_from(axis + 1); row.count) return store_plane(p, y, tile, loop, row);
  for (int64_t i = 0; i < loop.count; ++i)
    store_rows(p, r, axis + 1, y + i * loop.to * size_of(p.y_type), tile + i * loop.from);
}

template <class W>
void copy_taps(const FilterProblem& p, const Region& r, int axis, const std::byte* w, W* tile) {
  const Loop loop{r.size[axis], p.axes[axis].w_stride, r.stride[axis]};
  const int64_t step = loop.from * size_of(p.w_type);
  w += r.begin[axis] * step;
  if (axis < p.rank - 1) {
    for (int64_t i = 0; i < loop.count; ++i)
      copy_taps(p, r, axis + 1, w + i * step, tile + i * loop.to);
  } else if constexpr (std::is_floating_point_v<W>) {
    reader<W>(p.w_type)(w, tile, {}, loop);
  } else {
    with_filter_type<Float16, BFloat16>(p.w_type, [&]<class T>() {
      for (int64_t i = 0; i < loop.count; ++i)
        tile[i * loop.to] = value_of<W>(reinterpret_cast<const T*>(w)[i * loop.from]);
    });
  }
}

}  // namespace

template <class W>
void fill(W* tile, int64_t count, int64_t stride, W value) {
  if (stride == 1 && count >= kLanes<W>) {
    for (int64_t i = 0; i < count; i += kLanes<W>)
      store(tile + std::min(i, count - kLanes<W>), splat(value));
  } else {
    for (int64_t i = 0; i < count; ++i) tile[i * stride] = value;
  }
}

template <class W>
void load_input(const FilterProblem& p, const void* x, const Region& region, W* tile) {
  Loader<W>(p, region).load(0, static_cast<const std::byte*>(x), tile);
}

template <class W>
void load_weights(const FilterProblem& p, const void* w, const Sizes& output, const Region& region,
                  W* tile) {
  int64_t offset = 0;
  for (int i = 0; i < p.rank; ++i) offset += output[i] * p.axes[i].w_step;
  copy_taps(p, region, 0, static_cast<const std::byte*>(w) + offset * size_of(p.w_type), tile);
}

template <class W>
void store_results(const FilterProblem& p, void* y, const Region& region, const W* tile) {
  int64_t offset = 0;
  for (int i = 0; i < p.rank; ++i) offset += region.begin[i] * p.axes[i].y_stride;
  store_rows(p, region, 0, static_cast<std::byte*>(y) + offset * size_of(p.y_type), tile);
}

#define PYCONV_INSTANTIATE(W)                                                                     \
  template void fill(W*, int64_t, int64_t, W);                                                    \
  template void load_input(const FilterProblem&, const void*, const Region&, W*);                 \
  template void load_weights(const FilterProblem&, const void*, const Sizes&, const Region&, W*); \
  template void store_results(const FilterProblem&, void*, const Region&, const W*);
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)
PYCONV_INSTANTIATE(uint8_t)
PYCONV_INSTANTIATE(uint16_t)
PYCONV_INSTANTIATE(int16_t)
PYCONV_INSTANTIATE(uint32_t)

}  // namespace pyconv::cpu::PYCONV_ISA::filter
