#include "cpu/norm/panels.h"

#include <algorithm>
#include <utility>

#include "cpu/activations.h"
#include "cpu/partial_vectors.h"

#define PYCONV_INLINE_LAMBDA __attribute__((always_inline))

namespace pyconv::cpu::PYCONV_ISA::norm {
namespace {

// The most terms of a column that are added up in the wide type.
constexpr int64_t kShortSum = 64;
constexpr int64_t kAheadBytes = 2048;

// A vector's place in its row. Only a row's last vector may have lanes that are not used.
template <class T, bool kIsWhole>
struct At {
  int64_t column;
  int count;

  template <class U>
  PYCONV_INLINE Vector<T> read(const U* row) const {
    return kIsWhole ? load(row + column) : load_first(row + column, count);
  }
  PYCONV_INLINE void write(T* row, Vector<T> values, bool streaming = false) const {
    if constexpr (kIsWhole && sizeof(T) > 2) return store(row + column, values, streaming);
    kIsWhole ? store(row + column, values) : store_first(row + column, values, count);
  }
  // A processor's own prefetching stops at the end of each page.
  PYCONV_INLINE void prefetch(const T* row, int64_t ahead) const {
    if (kIsWhole) __builtin_prefetch(row + column + ahead);
  }
  PYCONV_INLINE Vector<T> masked(Vector<T> values) const {
    return kIsWhole ? values : first_lanes<T>(count) ? values : Vector<T>{};
  }
};

// Calls body(at, chain) for each vector of a row. Successive ones take turns at kChains chains.
template <class T, int kChains, class Body>
PYCONV_INLINE void for_each_vector(int64_t columns, Body body) {
  constexpr int kStep = kLanes<T>;
  int64_t c = 0;
  for (; c + kChains * kStep <= columns; c += kChains * kStep) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) body(At<T, true>{c + chain * kStep}, chain);
  }
#pragma GCC unroll 1
  for (; kChains > 1 && c + kStep <= columns; c += kStep) body(At<T, true>{c}, 0);
  if (c < columns) body(At<T, false>{c, int(columns - c)}, kChains - 1);
}

// Calls body(row, offset of its first element, columns).
template <class Body>
PYCONV_INLINE void for_each_row(const Panel panel, Body body, int64_t first_row = 0) {
  for (int64_t plane = 0; plane < panel.planes; ++plane) {
    int64_t offset = panel.offset + plane * panel.plane_stride + first_row * panel.row_stride;
    for (int64_t row = first_row; row < panel.rows; ++row, offset += panel.row_stride) {
      body(row, offset, row + 1 < panel.rows ? panel.columns : panel.last_columns);
    }
  }
}

// y or dx. A large one is streamed past the cache, unless it is written over an input.
template <class T>
class Output {
 public:
  PYCONV_INLINE Output(const Panel& panel, void* data, bool is_in_place)
      : data_(static_cast<T*>(data)), streams_(sizeof(T) > 2 && panel.is_large && !is_in_place) {}
  PYCONV_INLINE ~Output() {
    if (streams_) end_streaming();
  }

  // A function write(at, chain, values), for one row.
  PYCONV_INLINE auto writer(int64_t offset, int64_t columns, int64_t ahead) const {
    T* row = data_ + offset;
    const bool streaming = streams_ && starts_line(row) && starts_line(row + columns);
    return [row, streaming, ahead](auto at, int chain, Vector<T> values) PYCONV_INLINE_LAMBDA {
      if (streaming) [[unlikely]]
        return at.write(row, values, true);
      if (chain == 0) at.prefetch(row, ahead);
      at.write(row, values);
    };
  }

 private:
  T* data_;
  bool streams_;
};

// A coefficient, as one row sees it.
template <class W, bool kOfRows>
struct Coefficient {
  const W* columns;
  Vector<W> own;

  PYCONV_INLINE Coefficient(const W* lines, int64_t row)
      : columns(lines), own(kOfRows ? splat(lines[row]) : Vector<W>{}) {}
  PYCONV_INLINE Vector<W> operator[](auto at) const {
    return kOfRows ? own : load(columns + at.column);
  }
};

// Two sums along each row, or down each column, that end up added to `first` and `second`.
template <class W, bool kOfRows, int kChains>
class Sums {
  using V = Vector<W>;

 public:
  PYCONV_INLINE Sums(const Panel& panel, const Lines<W>& lines, double* first, double* second)
      : columns_(panel.columns),
        rows_(panel.rows),
        sums_{lines.column_sums[0], lines.column_sums[1]},
        totals_{first, second} {
    for (int i = 0; i < 2 && !kOfRows && first; ++i) {
      std::fill_n(sums_[i], round_up(columns_, kLanes<W>), W{0});
    }
  }

  PYCONV_INLINE void add(auto at, int chain, V first, V second) {
    const V terms[] = {at.masked(first), at.masked(second)};
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      if constexpr (kOfRows) {
        chains_[i][chain] += terms[i];
      } else {
        W* sum = sums_[i] + at.column;
        store(sum, load(sum) + terms[i]);
      }
    }
  }

  PYCONV_INLINE void end_row(int64_t row) {
    if (!kOfRows && (row + 1) % kShortSum && row + 1 < rows_) return;
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      if constexpr (kOfRows) {
        V sum = std::exchange(chains_[i][0], V{});
#pragma GCC unroll 4
        for (int chain = 1; chain < kChains; ++chain) sum += std::exchange(chains_[i][chain], V{});
        totals_[i][row] += sum_of_lanes(sum);
      } else {
        carry(sums_[i], totals_[i], columns_);
      }
    }
  }

 private:
  [[gnu::noinline]] static void carry(W* __restrict sums, double* __restrict totals,
                                      int64_t count) {
    for (int64_t c = 0; c < count; ++c) totals[c] += std::exchange(sums[c], 0);
  }

  int64_t columns_, rows_;
  W* sums_[2];  // down the columns
  double* totals_[2];
  V chains_[2][kChains] = {};
};

// The activations that usually follow a norm have loops of their own: ReLU unless sets and channels
// cross, and SiLU going forward. The loops for the others still have those two inline.
enum class Family { kNone, kRelu, kSilu, kOther };

template <class V>
PYCONV_INLINE V silu_slope(V x) {
  const V small = decay(x), inverse = 1 / (1 + small), size = math::absolute(x);
  const V most = activations::all<V>(1000);
  const V at_minus_size = small * inverse * (1 - (most < size ? most : size) * inverse);
  return x < 0 ? at_minus_size : 1 - at_minus_size;
}

// The others are called, rather than inlined into each of many loops.
template <class V>
[[gnu::noinline]] V value_at(const Activation& activation, V a) {
  return activate(activation, a);
}

template <class V>
[[gnu::noinline]] V slope_at(const Activation& activation, V a) {
  return with_activation(activation, [a](auto f) -> V { return f.derivative(a); });
}

template <class T, bool kSetsAreRows, bool kChannelsAreRows, Family kFamily>
struct Kernels {
  using W = Wide<T>;
  using V = Vector<T>;
  static constexpr bool kAreCrossed = kSetsAreRows != kChannelsAreRows;
  static constexpr bool kIsSimple = kFamily <= Family::kRelu;
  static constexpr int kChains = kIsSimple && !kIsSmallBuild ? 2 : 1;

  static T* row_of(const void* data, int64_t offset) {
    return data ? static_cast<T*>(const_cast<void*>(data)) + offset : nullptr;
  }

  // The offset of a row in an operand with such gaps, which only channels-last images have.
  PYCONV_INLINE static int64_t with_gaps(int64_t offset, const Panel& panel, int64_t row,
                                         int64_t gap) {
    return kSetsAreRows || kChannelsAreRows ? offset : offset + (panel.first_row + row) * gap;
  }

  // How far to prefetch in it. With gaps that is whole rows, or it would fetch other channels.
  PYCONV_INLINE static int64_t ahead_in(const Panel& panel, int64_t gap) {
    constexpr int64_t kAhead = kAheadBytes / sizeof(T);
    if (kSetsAreRows || kChannelsAreRows || gap == 0) return kAhead;
    return ceil_div(kAhead, panel.columns) * (panel.row_stride + gap);
  }

  // One row's operands.
  struct Row {
    const Activation& activation;
    const bool is_relu = kAreCrossed && activation.kind == Activation::kRelu;
    const bool is_silu = !kIsSmallBuild && activation.kind == Activation::kSilu;
    const T *x, *residual, *dy, *y;
    T* dresidual;
    Coefficient<W, kSetsAreRows> mean, set_gain;
    Coefficient<W, kChannelsAreRows> weight, bias;

    PYCONV_INLINE Row(const NormProblem& p, const NormData& data, const Panel& panel,
                      const Lines<W>& lines, int64_t row, int64_t offset)
        : activation(p.activation),
          x(static_cast<const T*>(data.x) + with_gaps(offset, panel, row, panel.x_gap)),
          residual(row_of(data.residual, offset)),
          dy(row_of(data.dy, with_gaps(offset, panel, row, panel.dy_gap))),
          y(row_of(data.y, with_gaps(offset, panel, row, panel.y_gap))),
          dresidual(row_of(data.dresidual, offset)),
          mean(lines.mean, row),
          set_gain(lines.gain, row),
          weight(lines.weight, row),
          bias(lines.bias, row) {}

    PYCONV_INLINE V deviation(auto at) const { return at.read(x) - mean[at]; }
    PYCONV_INLINE V gain(auto at) const {
      return kAreCrossed ? set_gain[at] * weight[at] : set_gain[at];
    }
    PYCONV_INLINE V affine(auto at, V d) const {
      const V a = d * gain(at) + bias[at];
      if (residual) [[unlikely]]
        return a + at.read(residual);
      return a;
    }
    PYCONV_INLINE V activated(V a) const {
      if constexpr (kIsSimple) return kFamily == Family::kRelu ? activations::Relu{}(a) : a;
      if constexpr (kFamily == Family::kSilu) return silu(a);
      return is_relu ? activations::Relu{}(a) : value_at(activation, a);
    }
    PYCONV_INLINE V gradient(auto at, V d) const {
      V g = at.read(dy);
      if constexpr (kFamily != Family::kNone) {
        const V a = __builtin_expect(y != nullptr, 0) ? at.read(y) : affine(at, d);
        if (kIsSimple || is_relu) {
          g = a <= 0 ? V{} : g;
        } else {
          const V slope = __builtin_expect(is_silu, 1) ? silu_slope(a) : slope_at(activation, a);
          g = slope == 0 ? V{} : slope * g;
        }
      }
      if (dresidual) [[unlikely]]
        at.write(dresidual, g);
      return g;
    }
  };

  static void sum_moments(const NormProblem&, const NormData& data, const Panel& panel,
                          const Lines<W> lines) {
    Sums<W, kSetsAreRows, 4> sums(panel, lines, lines.set_sums[0], lines.set_sums[1]);
    const int64_t stride = panel.row_stride + panel.x_gap, x_ahead = ahead_in(panel, panel.x_gap);
    // Adds `count` rows at once, which saves a column's sums some trips to memory.
    const auto add_rows = [&](auto count, int64_t row, int64_t offset,
                              int64_t columns) PYCONV_INLINE_LAMBDA {
      const T* x = static_cast<const T*>(data.x) + with_gaps(offset, panel, row, panel.x_gap);
      const Coefficient<W, kSetsAreRows> mean(lines.mean, row);
      for_each_vector<T, count == 1 ? 4 : 2>(columns, [&](auto at, int chain) PYCONV_INLINE_LAMBDA {
        const V pivot = mean[at], first = at.read(x) - pivot;
        V sum = first, squares = first * first;
#pragma GCC unroll 4
        for (int i = 0; i < decltype(count)::value; ++i) {
          if (chain % 2 == 0) at.prefetch(x + (i + count - 1) * stride, x_ahead);
          if (i == 0) continue;
          const V d = at.read(x + i * stride) - pivot;
          sum += d, squares += d * d;
        }
        sums.add(at, chain, sum, squares);
      });
      sums.end_row(row + count - 1);
    };
    int64_t done = 0;
    for (; !kSetsAreRows && done + 4 < panel.rows; done += 4) {
      add_rows(std::integral_constant<int, 4>{}, done, panel.offset + done * panel.row_stride,
               panel.columns);
    }
    for_each_row(
        panel,
        [&](int64_t row, int64_t offset, int64_t columns) PYCONV_INLINE_LAMBDA {
          add_rows(std::integral_constant<int, 1>{}, row, offset, columns);
        },
        done);
  }

  static void normalize(const NormProblem& p, const NormData& data, const Panel& panel,
                        const Lines<W> lines) {
    const Output<T> output(panel, data.y, data.y == data.x || data.y == data.residual);
    const int64_t x_ahead = ahead_in(panel, panel.x_gap), y_ahead = ahead_in(panel, panel.y_gap);
    for_each_row(panel, [&](int64_t row, int64_t offset, int64_t columns) PYCONV_INLINE_LAMBDA {
      const Row r(p, data, panel, lines, row, offset);
      const auto write =
          output.writer(with_gaps(offset, panel, row, panel.y_gap), columns, y_ahead);
      for_each_vector<T, kChains>(columns, [&](auto at, int chain) PYCONV_INLINE_LAMBDA {
        if (chain == 0) at.prefetch(r.x, x_ahead);
        write(at, chain, r.activated(r.affine(at, r.deviation(at))));
      });
    });
  }

  static void sum_gradients(const NormProblem& p, const NormData& data, const Panel& panel,
                            const Lines<W> lines) {
    const bool sums_channels = kAreCrossed && lines.channel_sums[0];
    const bool writes_dx = !kAreCrossed && p.frozen && data.dx;
    const Output<T> output(panel, data.dx, !writes_dx || data.dx == data.dy);
    const int64_t x_ahead = ahead_in(panel, panel.x_gap), dy_ahead = ahead_in(panel, panel.dy_gap);
    Sums<W, kSetsAreRows, kChains> sets(panel, lines, lines.set_sums[0], lines.set_sums[1]);
    Sums<W, kChannelsAreRows, kChains> channels(
        panel, lines, sums_channels ? lines.channel_sums[0] : nullptr, lines.channel_sums[1]);
    for_each_row(panel, [&](int64_t row, int64_t offset, int64_t columns) PYCONV_INLINE_LAMBDA {
      const Row r(p, data, panel, lines, row, offset);
      const auto write = output.writer(writes_dx ? offset : 0, columns, ahead_in(panel, 0));
      for_each_vector<T, kChains>(columns, [&](auto at, int chain) PYCONV_INLINE_LAMBDA {
        if (chain == 0) at.prefetch(r.x, x_ahead), at.prefetch(r.dy, dy_ahead);
        const V d = r.deviation(at), g = r.gradient(at, d);
        const V weighted = kAreCrossed ? g * r.weight[at] : g;
        sets.add(at, chain, weighted, weighted * d);
        if (sums_channels) [[likely]]
          channels.add(at, chain, g, g * (d * r.set_gain[at]));
        if (writes_dx) [[unlikely]]
          write(at, chain, g * r.gain(at));
      });
      sets.end_row(row);
      if (sums_channels) channels.end_row(row);
    });
  }

  static void differentiate(const NormProblem& p, const NormData& data, const Panel& panel,
                            const Lines<W> lines) {
    const Output<T> output(panel, data.dx, data.dx == data.dy);
    for_each_row(panel, [&](int64_t row, int64_t offset, int64_t columns) PYCONV_INLINE_LAMBDA {
      const Row r(p, data, panel, lines, row, offset);
      const Coefficient<W, kSetsAreRows> shift(lines.shift, row), tilt(lines.tilt, row);
      const auto write = output.writer(offset, columns, ahead_in(panel, 0));
      for_each_vector<T, kChains>(columns, [&](auto at, int chain) PYCONV_INLINE_LAMBDA {
        const V d = r.deviation(at), g = r.gradient(at, d);
        write(at, chain, g * r.gain(at) - shift[at] - d * tilt[at]);
      });
    });
  }
};

template <class T, bool kSetsAreRows, bool kChannelsAreRows>
Loops<Wide<T>> loops_of(const Activation& activation) {
  const auto of = []<Family kFamily>() -> Loops<Wide<T>> {
    using K = Kernels<T, kSetsAreRows, kChannelsAreRows, kFamily>;
    using Backward = Kernels<T, kSetsAreRows, kChannelsAreRows,
                             kFamily == Family::kSilu ? Family::kOther : kFamily>;
    return {Kernels<T, kSetsAreRows, kSetsAreRows, Family::kOther>::sum_moments, K::normalize,
            Backward::sum_gradients, Backward::differentiate};
  };
  switch (activation.kind) {
    case Activation::kNone:
      return of.template operator()<Family::kNone>();
    case Activation::kRelu:
      return of
          .template operator()<kSetsAreRows == kChannelsAreRows ? Family::kRelu : Family::kOther>();
    case Activation::kSilu:
      return of.template operator()<kIsSmallBuild ? Family::kOther : Family::kSilu>();
    default:
      return of.template operator()<Family::kOther>();
  }
}

template <class T>
Loops<Wide<T>> loops_of(const NormProblem& p, const Tiling& tiling) {
  if (tiling.sets_are_rows) {
    return tiling.channels_are_rows ? loops_of<T, true, true>(p.activation)
                                    : loops_of<T, true, false>(p.activation);
  }
  return tiling.channels_are_rows ? loops_of<T, false, true>(p.activation)
                                  : loops_of<T, false, false>(p.activation);
}

}  // namespace

template <>
Loops<double> Loops<double>::of(const NormProblem& p, const Tiling& tiling) {
  return loops_of<double>(p, tiling);
}

template <>
Loops<float> Loops<float>::of(const NormProblem& p, const Tiling& tiling) {
  if (p.dtype == DType::kFloat32) return loops_of<float>(p, tiling);
  return p.dtype == DType::kFloat16 ? loops_of<Float16>(p, tiling) : loops_of<BFloat16>(p, tiling);
}

}  // namespace pyconv::cpu::PYCONV_ISA::norm
