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

// Calls visit(offset in the source, offset in the target). The compiler turns the contiguous loops
// into vectors.
template <class Visit>
PYCONV_INLINE void along_row(Loop row, Visit visit) {
  if (row.from == 1 && row.to == 1) {
    for (int64_t i = 0; i < row.count; ++i) visit(i, i);
  } else {
    for (int64_t i = 0; i < row.count; ++i) visit(i * row.from, i * row.to);
  }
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

PYCONV_INLINE Run run_at(const FilterAxis& a, int64_t position) {
  if (position >= 0 && position < a.input) return {position, 1, a.input - position};
  const int64_t first = padded_index(a.mode, position, a.input);
  if (first < 0 || a.mode == PaddingMode::kReplicate || a.input == 1) {
    return {first, 0, position < 0 ? -position : INT64_MAX};
  }
  const int64_t next = padded_index(a.mode, position + 1, a.input);
  if (next == first + 1) return {first, 1, a.input - first};
  return {first, -1, next == first - 1 && a.mode != PaddingMode::kCircular ? first + 1 : 1};
}

// A tile of integers has the type of x and y, or a wider one.
template <class W, class Body>
void with_type(DType type, Body body) {
  if constexpr (std::is_integral_v<W>) {
    if (size_of(type) == 1) return body.template operator()<uint8_t>();
    body.template operator()<std::conditional_t<sizeof(W) == 4, uint16_t, W>>();
  } else {
    with_filter_type<Float16, BFloat16>(type, body);
  }
}

template <class T, class W>
class Loader {
 public:
  Loader(const FilterProblem& p, const Region& r) : p_(p), r_(r), row_axis_(p.rank - 1) {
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
  void load(int axis, const T* x, W* tile, Loop rows = {}) const {
    const FilterAxis& a = p_.axes[axis];
    for (int64_t i = 0, size = r_.size[axis]; i < size;) {
      const Run run = x ? run_at(a, r_.begin[axis] + i) : Run{-1, 0, size};
      const T* const source = run.first < 0 ? nullptr : x + run.first * a.x_stride;
      const Loop loop{std::min(run.length, size - i), run.direction * a.x_stride, r_.stride[axis]};
      W* const target = tile + i * loop.to;
      if (axis == row_axis_) {
        copy(source, target, rows, loop);
      } else if (axis == row_axis_ - 1) {
        load(axis + 1, source, target, loop);
      } else {
        for (int64_t j = 0; j < loop.count; ++j)
          load(axis + 1, source + j * loop.from, target + j * loop.to);
      }
      i += loop.count;
    }
  }

 private:
  void copy(const T* x, W* tile, Loop rows, Loop cells) const {
    Loop inner{cell_, p_.axes[p_.rank - 1].x_stride, r_.stride[p_.rank - 1]};
    if (cell_ == 1) {
      inner = std::exchange(cells, {});
    } else if (!x || cells.from == cell_ * inner.from) {
      inner.count *= std::exchange(cells.count, 1);
    }
    if (inner.yields_to(cells)) std::swap(inner, cells);
    if (inner.yields_to(rows)) std::swap(inner, rows);
    const W constant = p_.padding_value;
    for (int64_t i = 0; i < rows.count; ++i) {
      for (int64_t j = 0; j < cells.count; ++j) {
        W* __restrict const to = tile + i * rows.to + j * cells.to;
        if (!x) {
          along_row({inner.count, 1, inner.to}, [&](int64_t, int64_t t) { to[t] = constant; });
          continue;
        }
        const T* const from = x + cell_offset_ + i * rows.from + j * cells.from;
        const auto move = [&](int64_t s, int64_t t) { to[t] = value_of<W>(from[s]); };
        if (inner.from == -1 && inner.to == 1) {
          for (int64_t k = 0; k < inner.count; ++k) move(-k, k);
        } else {
          along_row(inner, move);
        }
      }
    }
  }

  const FilterProblem& p_;
  const Region& r_;
  // A row is a run of cells along this axis. A cell has the elements of all later axes.
  int row_axis_;
  int64_t cell_ = 1, cell_offset_ = 0;
};

template <class T, class W>
PYCONV_INLINE T stored(W value) {
  if constexpr (Whole<T>) {
    return truncated<T>(value);
  } else {
    return narrow<T>(value);
  }
}

template <class T, class W>
void store_plane(const FilterProblem& p, T* __restrict y, const W* tile, Loop rows, Loop row) {
  if (row.yields_to(rows)) std::swap(row, rows);
  const auto store_each = [&](auto result) {
    for (int64_t i = 0; i < rows.count; ++i, tile += rows.from, y += rows.to) {
      along_row(row, [&](int64_t s, int64_t t) { y[t] = result(tile[s], y + t); });
    }
  };
  [[maybe_unused]] const W nudge = nudge_of(p);
  if constexpr (std::is_integral_v<W>) {
    store_each([](W value, T*) { return T(value); });
  } else if (const FilterEpilogue e = p.epilogue; !e.is_plain()) {
    store_each([=](W value, T* old) { return stored<T>(finished(e, value * nudge, old)); });
  } else {
    store_each([=](W value, T*) { return stored<T>(Whole<T> ? value * nudge : value); });
  }
}

template <class T, class W>
void store_rows(const FilterProblem& p, const Region& r, int axis, T* y, const W* tile) {
  const auto row_from = [&](int first) {
    return Loop{run_length(p, r, first, &FilterAxis::y_stride), r.stride[p.rank - 1],
                p.axes[p.rank - 1].y_stride};
  };
  const Loop loop{r.size[axis], r.stride[axis], p.axes[axis].y_stride};
  if (const Loop row = row_from(axis); row.count) return store_plane(p, y, tile, {}, row);
  if (const Loop row = row_from(axis + 1); row.count) return store_plane(p, y, tile, loop, row);
  for (int64_t i = 0; i < loop.count; ++i)
    store_rows(p, r, axis + 1, y + i * loop.to, tile + i * loop.from);
}

template <class T, class W>
void copy_taps(const FilterProblem& p, const Region& r, int axis, const T* w, W* tile) {
  const int64_t from = p.axes[axis].w_stride, to = r.stride[axis];
  w += r.begin[axis] * from;
  if (axis == p.rank - 1) {
    for (int64_t i = 0; i < r.size[axis]; ++i) tile[i * to] = value_of<W>(w[i * from]);
  } else {
    for (int64_t i = 0; i < r.size[axis]; ++i)
      copy_taps(p, r, axis + 1, w + i * from, tile + i * to);
  }
}

}  // namespace

template <class W>
void load_input(const FilterProblem& p, const void* x, const Region& region, W* tile) {
  with_type<W>(p.x_type,
               [&]<class T>() { Loader<T, W>(p, region).load(0, static_cast<const T*>(x), tile); });
}

template <class W>
void load_weights(const FilterProblem& p, const void* w, const Sizes& output, const Region& region,
                  W* tile) {
  int64_t offset = 0;
  for (int i = 0; i < p.rank; ++i) offset += output[i] * p.axes[i].w_step;
  with_filter_type<Float16, BFloat16>(p.w_type, [&]<class T>() {
    copy_taps(p, region, 0, static_cast<const T*>(w) + offset, tile);
  });
}

template <class W>
void store_results(const FilterProblem& p, void* y, const Region& region, const W* tile) {
  int64_t offset = 0;
  for (int i = 0; i < p.rank; ++i) offset += region.begin[i] * p.axes[i].y_stride;
  with_type<W>(p.y_type,
               [&]<class T>() { store_rows(p, region, 0, static_cast<T*>(y) + offset, tile); });
}

#define PYCONV_INSTANTIATE(W)                                                                     \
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
