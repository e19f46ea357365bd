// The strided, converting copy. It merges the axes that it can, and hands the two that matter to a
// loop for matrices: by whole vectors along rows, by transposed squares, or element by element.
#include <algorithm>
#include <utility>

#include "cpu/conv/view.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

struct Loop {
  int64_t count = 1, from = 0, to = 0;  // the last two are strides
};

// Calls visit(i) for pieces [i, i + kSize) that cover [0, count). The last may overlap another.
template <int kSize, class Visit>
PYCONV_INLINE void for_each_piece(int64_t count, Visit visit) {
  const int64_t last = count - kSize;
  for (int64_t i = 0;; i = std::min(i + kSize, last)) {
    visit(i);
    if (i == last) return;
  }
}

// The first kCount lanes of a vector, which is repeated if it has fewer.
template <int kCount, class V>
PYCONV_INLINE auto resize(V values) {
  return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
    return __builtin_shufflevector(values, values, (kLane % (sizeof(V) / sizeof values[0]))...);
  }(std::make_index_sequence<kCount>());
}

// Exchanges the off-diagonal kBlock x kBlock squares, then the same within each square.
template <int kBlock, class V, int kCount, size_t... kLane>
PYCONV_INLINE void transpose(V (&rows)[kCount], std::index_sequence<kLane...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    if (i & kBlock) continue;
    const V a = rows[i], b = rows[i + kBlock];
    rows[i] = __builtin_shufflevector(a, b, (kLane & kBlock ? kCount + kLane - kBlock : kLane)...);
    rows[i + kBlock] =
        __builtin_shufflevector(a, b, (kLane & kBlock ? kCount + kLane : kLane + kBlock)...);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows, lanes);
}

// Matrices of `rows` x `columns`, by vectors of kCount elements or, failing that, shorter ones.
template <class From, class To, int kCount = kLanes<From>>
struct Matrix {
  using V = Lanes<Wide<From>, kCount>;
  using Narrower = Matrix<From, To, kCount / 2>;
  static constexpr bool kHasNarrower = sizeof(V) > 16;

  PYCONV_INLINE static V read(const From* from) {
    V values;
    if constexpr (sizeof(From) == 2) {
      Lanes<uint16_t, kCount> bits;
      std::memcpy(&bits, from, sizeof bits);
      const auto whole = resize<kLanes<From>>(bits);
      values = resize<kCount>(load(reinterpret_cast<const From*>(&whole)));
    } else {
      std::memcpy(&values, from, sizeof values);
    }
    return values;
  }
  PYCONV_INLINE static void write(To* to, V values) {
    if constexpr (sizeof(To) == 2) {
      To whole[kLanes<To>];
      store(whole, resize<kLanes<To>>(values));
      std::memcpy(to, whole, kCount * sizeof(To));
    } else {
      std::memcpy(to, &values, sizeof values);
    }
  }
  // Every kStep-th element, without touching any beyond the last.
  template <int kStep>
  PYCONV_INLINE static V read(const From* from) {
    if constexpr (kStep == 1) return read(from);
    return [&]<size_t... kLane>(std::index_sequence<kLane...>) {
      return __builtin_shufflevector(read(from), read(from + kCount - 1),
                                     (2 * kLane + (2 * kLane >= kCount))...);
    }(std::make_index_sequence<kCount>());
  }

  template <bool kAdd = false>
  static void by_elements(const From* from, To* to, Loop rows, Loop columns) {
    if (columns.count < 4 && rows.count > columns.count) std::swap(rows, columns);
    for (int64_t i = 0; i < rows.count; ++i, from += rows.from, to += rows.to) {
#pragma GCC unroll 4
      for (int64_t j = 0; j < columns.count; ++j) {
        const auto value = widen(from[j * columns.from]);
        to[j * columns.to] = narrow<To>(kAdd ? value + widen(to[j * columns.to]) : value);
      }
    }
  }

  // Needs columns.to == 1 and columns.from <= 2.
  static void by_rows(const From* from, To* to, Loop rows, Loop columns) {
    if (columns.count < kCount) {
      if constexpr (kHasNarrower) return Narrower::by_rows(from, to, rows, columns);
      return by_elements(from, to, rows, columns);
    }
    const auto each_row = [&](auto vector_at) {
      const int64_t last = columns.count - kCount;
      for (int64_t i = 0; i < rows.count; ++i, from += rows.from, to += rows.to) {
        for (int64_t j = 0; j < last; j += kCount) write(to + j, vector_at(j));
        write(to + last, vector_at(last));
      }
    };
    if (columns.from == 0) return each_row([&](int64_t) { return widen(*from) - V{}; });
    if (columns.from == 1) return each_row([&](int64_t j) { return read(from + j); });
    each_row([&](int64_t j) { return read<2>(from + 2 * j); });
  }

  // Needs columns.to == 1 and rows.from == kStep.
  template <int kStep>
  static void by_squares(const From* from, To* to, Loop rows, Loop columns) {
    if (std::min(rows.count, columns.count) < kCount) {
      if constexpr (kHasNarrower)
        return Narrower::template by_squares<kStep>(from, to, rows, columns);
      return by_elements(from, to, rows, columns);
    }
    // The side whose lines lie further apart is the one to walk along them.
    const bool along_rows = columns.from > rows.to;
    for_each_piece<kCount>(along_rows ? columns.count : rows.count, [&](int64_t outer) {
      for_each_piece<kCount>(along_rows ? rows.count : columns.count, [&](int64_t inner) {
        const int64_t i = along_rows ? inner : outer, j = along_rows ? outer : inner;
        V square[kCount];
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k) {
          square[k] = read<kStep>(from + i * kStep + (j + k) * columns.from);
        }
        transpose<kCount / 2>(square, std::make_index_sequence<kCount>());
#pragma GCC unroll 16
        for (int k = 0; k < kCount; ++k) write(to + j + (i + k) * rows.to, square[k]);
      });
    });
  }
};

// The loops of a copy from the innermost on, padded with loops of one turn.
std::array<Loop, kAxes> loops_of(const View& from, const View& to) {
  std::array<Loop, kAxes> sorted, loops;
  int count = 0;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (to.size[axis] == 1) continue;
    int at = count++;
    for (; at > 0 && sorted[at - 1].to > to.stride[axis]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = {to.size[axis], from.stride[axis], to.stride[axis]};
  }
  Loop* last = &(loops[0] = sorted[0]);
  for (int i = 1; i < count; ++i) {
    if (sorted[i].from == last->from * last->count && sorted[i].to == last->to * last->count) {
      last->count *= sorted[i].count;
    } else {
      *++last = sorted[i];
    }
  }
  return loops;
}

template <class From, class To>
void transfer(const From* from, To* to, std::array<Loop, kAxes> loops, bool adding) {
  using M = Matrix<From, To>;
  auto matrix = adding ? M::template by_elements<true> : M::template by_elements<false>;
  Loop &columns = loops[0], &rows = loops[1];

  // The other axis of a transposition.
  Loop* across = std::min_element(&rows, loops.end(), [](Loop a, Loop b) {
    return uint64_t(a.from - 1) < uint64_t(b.from - 1);
  });
  const bool vectors = !adding && columns.to == 1 && columns.count >= 16 / int(sizeof(Wide<To>));
  if (vectors && columns.from <= 2 && (columns.from < 2 || across->from != 1)) {
    matrix = M::by_rows;
    if (rows.count < 4)
      std::swap(rows, *std::ranges::max_element(&rows, loops.end(), {}, &Loop::count));
  } else if (vectors && across->count >= 4 && (across->from == 1 || across->from == 2)) {
    matrix = across->from == 1 ? M::template by_squares<1> : M::template by_squares<2>;
    std::rotate(&rows, across, across + 1);
  } else {
    // Innermost go the loops that are long enough and stay closest on both sides.
    std::ranges::sort(loops, {}, [](Loop loop) {
      return std::pair(-std::min<int64_t>(loop.count, 4), std::max(loop.from, loop.to));
    });
  }

  const Loop a = loops[2], b = loops[3], c = loops[4];
  for (int64_t k = 0; k < c.count; ++k) {
    for (int64_t j = 0; j < b.count; ++j) {
      for (int64_t i = 0; i < a.count; ++i) {
        matrix(from + i * a.from + j * b.from + k * c.from, to + i * a.to + j * b.to + k * c.to,
               rows, columns);
      }
    }
  }
}

void transfer(const View& from, const View& to, bool adding) {
  const bool narrowing = size_of(to.dtype) < size_of(from.dtype);
  with_float_type(narrowing ? to.dtype : from.dtype, [&]<class T>() {
    const auto loops = loops_of(from, to);
    if (narrowing) {
      transfer(static_cast<const Wide<T>*>(from.data), static_cast<T*>(to.data), loops, adding);
    } else {
      transfer(static_cast<const T*>(from.data), static_cast<Wide<T>*>(to.data), loops, adding);
    }
  });
}

}  // namespace

void copy(const View& from, const View& to) { transfer(from, to, false); }
void add(const View& from, const View& to) { transfer(from, to, true); }

}  // namespace pyconv::cpu::PYCONV_ISA
