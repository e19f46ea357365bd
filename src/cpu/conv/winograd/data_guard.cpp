#include "cpu/conv/winograd/data_guard.h"

#include <mutex>
#include <numbers>

#include "core/conv/guard.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

// Sums over the channels for one tap of a vector of filters, which are divided by their level.
template <class W>
struct TapSums {
  Vector<W> shortfalls, squares, fractions;
  // Of consecutive channels' weights, the products and their magnitudes; and the latest weight.
  Vector<W> products, product_magnitudes, last;
  // One channel's magnitude, not zero if it can be helped, and how many others about equal it.
  Vector<W> reference, ties;

  void add(const W* begin, const W* end, int64_t step, Vector<W> scale, PrefetchQueue& queue) {
    TapSums sums = *this;
    const char** line = queue.next;
    const Vector<W> scaled = reference * scale;
    for (const W* at = begin; at < end; at += step) {
      if (line < queue.end) __builtin_prefetch(*line++, 0, 2);
      const Vector<W> value = load(at) * scale, magnitude = math::absolute(value);
      const Vector<W> s = guard::shortfall(magnitude, splat<W>(1));
      sums.ties += math::absolute(magnitude - scaled) <= scaled * W(0x1p-9) ? splat<W>(1) : 0;
      sums.shortfalls += s * s, sums.squares += value * value, sums.products += value * sums.last;
      sums.product_magnitudes += magnitude * math::absolute(sums.last), sums.last = value;
    }
    *this = sums, queue.next = line;
  }
};

// Each point takes a weighted mean of the taps' squares. This is the largest.
template <class W>
Vector<W> largest_point(const Vector<W> (&squares)[kMaxTaps][kMaxTaps], int height, int width) {
  const auto &down = gains(height).tap_share, &across = gains(width).tap_share;
  Vector<W> largest{};
  for (int p = 0; p < points_for(height); ++p) {
    Vector<W> row[kMaxTaps] = {};
    for (int h = 0; h < height; ++h) {
      for (int w = 0; w < width; ++w) row[w] += W(down[p][h]) * squares[h][w];
    }
    for (int q = 0; q < points_for(width); ++q) {
      Vector<W> mean{};
      for (int w = 0; w < width; ++w) mean += W(across[q][w]) * row[w];
      largest = mean > largest ? mean : largest;
    }
  }
  return largest;
}

// Sums over the channels for up to kSlice filters.
template <class W>
struct FilterSums {
  static constexpr int64_t kVectors = kSlice / kLanes<W>, kBlock = 1024;

  // `width` is whole vectors. The levels, and whether the weights look whole, come from the first
  // block of channels.
  void measure(const View& weights, int64_t first, int64_t width) {
    const int64_t count = volume(with(with(weights.size, kOuter, 1), kChannel, 1));
    const int64_t channels = weights.size[kChannel];
    int64_t block = ceil_div(kBlock, count);
    if (block > 8) block = round_up(block, 16);
    const Box own = Box{{}, weights.size}.along(kOuter, first, width);
    for (int64_t c = 0; c < channels; c += block) {
      const Box box = own.along(kChannel, c, std::min(block, channels - c));
      gather_panel(weights, box, stage);
      const Box next = c + block < channels ? own : own.along(kOuter, first + width, width);
      PrefetchQueue queue(lines, std::ssize(lines));
      if (is_large(weights))
        queue.append(weights, next.along(kChannel, c + block < channels ? c + block : 0, block));
      const W* end = stage + volume(box.size);
      for (int64_t v = 0; v < width / kLanes<W>; ++v) {
        const W* begin = stage + v * kLanes<W>;
        if (c == 0) sample(v, begin, end, width, count);
        for (int64_t t = 0; t < count; ++t)
          taps[v][t].add(begin + t * width, end, count * width, scales[v], queue);
      }
    }
  }

  void sample(int64_t v, const W* begin, const W* end, int64_t width, int64_t count) {
    Vector<W> sum{};
    for (int64_t t = 0; t < count; ++t) {
      TapSums<W> tap{.ties = splat<W>(-1)};
      for (const W* at = begin + t * width; at < end; at += count * width) {
        const Vector<W> magnitude = math::absolute(load(at));
        sum += magnitude, tap.fractions += guard::fraction<W>(magnitude);
        tap.reference = magnitude > 0 ? magnitude : tap.reference;
      }
      taps[v][t] = tap;
    }
    const W lowest = std::numeric_limits<W>::min() * 0x1p26;  // so that no scaled weight underflows
    scales[v] = 1 / (sum * W(guard::kLevel / ceil_div(end - begin, width)) + lowest);
  }

  // Takes these phases of a vector of filters into the summary. False if one rules Winograd out.
  bool summarize(int64_t v, const Tiles& tiles, Range<int64_t> phases, const Index& size,
                 FilterSummary& worst) const {
    using V = Vector<W>;
    V mean{}, spread{}, products{}, product_magnitudes{}, fractions{}, total{}, tied{}, most{};
    V squares[kMaxTaps][kMaxTaps] = {};  // by the tap's place in a transform
    W count = 0;
    for (int64_t phase = phases.begin; phase < phases.end; ++phase) {
      const Box own = tiles.kernel_taps_of(phase);
      for_each_index(own.size, [&](const Index& at) {
        const TapSums<W>& tap = taps[v][dot(own[{at, kOnes}].begin, planar_strides(size, 0))];
        const V distance = tap.shortfalls - mean;  // Welford's method
        mean += distance / ++count, spread += distance * (tap.shortfalls - mean);
        products += tap.products, fractions += tap.fractions, total += tap.squares;
        product_magnitudes += tap.product_magnitudes;
        most = tap.shortfalls > most ? tap.shortfalls : most;
        tied += tap.ties * (tap.reference * scales[v]) * (tap.reference * scales[v]);
        squares[at[kHeight]][at[kWidth]] += tap.squares;
      });
    }
    const V largest = largest_point<W>(squares, tiles.taps()[kHeight], tiles.taps()[kWidth]);
    const double channels = size[kChannel];
    const int64_t run = std::min(size[kChannel] * tiles.taps()[kDepth], kMaxTerms);
    for (int i = 0; i < kLanes<W>; ++i) {
      if (!(std::sqrt(total[i]) / scales[v][i] < guard::kLargestNorm<W>)) return false;
      if (total[i] == 0) continue;  // its results are exact zeros
      if (fractions[i] == 0) return false;
      // The source's channels may be as much alike as the weights' are, and may match their signs.
      // So magnitudes count too, as far as they are more alike than Gaussian ones.
      const double pairs = total[i] * std::max(channels - 1, 1.0) / channels;
      constexpr double kGaussian = 2 / std::numbers::pi;
      const double correlation =
          std::max(std::abs(products[i]) / pairs,
                   (product_magnitudes[i] / pairs - kGaussian) / (1 - kGaussian));
      const double roundings = guard::roundings(correlation * correlation, tied[i] / pairs, run);
      worst.include(
          {most[i], mean[i], std::sqrt(std::abs(spread[i])), roundings * std::sqrt(largest[i])});
    }
    return true;
  }

  W stage[(2 * kBlock + kMaxKernel) * kSlice];
  TapSums<W> taps[kVectors][kMaxKernel];
  Vector<W> scales[kVectors];
  const char* lines[PrefetchQueue::kCapacity];
};

// Lane i of the result is the sum of the lanes of vector(first + i).
template <class W, int kCount = kLanes<W>, class Source>
PYCONV_INLINE auto sums_of_lanes(int64_t first, Source vector) {
  if constexpr (kCount == 1) {
    return vector(first);
  } else {
    constexpr int kHalf = kCount / 2;
    const auto a = sums_of_lanes<W, kHalf>(first, vector);
    const auto b = sums_of_lanes<W, kHalf>(first + kHalf, vector);
    const auto merge = []<int... kLane>(auto a, auto b, std::integer_sequence<int, kLane...>) {
      return __builtin_shufflevector(a, b, (kLane & kHalf ? kLane + kLanes<W> : kLane)...) +
             __builtin_shufflevector(a, b, ((kLane ^ kHalf) + (kLane & kHalf ? kLanes<W> : 0))...);
    };
    constexpr std::make_integer_sequence<int, kLanes<W>> kAll;
    return std::pair{merge(a.first, b.first, kAll), merge(a.second, b.second, kAll)};
  }
}

// Adds the first `count` lanes, or all.
template <class W>
PYCONV_INLINE void add_lanes(W* target, Vector<W> values, int64_t count) {
  if (count >= kLanes<W>) return store(target, load(target) + values);
  for (int i = 0; i < count; ++i) target[i] += values[i];
}

}  // namespace

template <class W>
std::optional<FilterSummary> summarize_filters(const ConvProblem& p, const Operands& operands,
                                               const Tiles& tiles) {
  const Index size = operands.weights(0, p.groups).size;
  if (p.window.taps() > kMaxKernel) return {};
  int64_t slice = kSlice;
  const auto items = [&] { return p.groups * ceil_div(size[kOuter], slice); };
  const auto cost = [&] { return 0.5 * volume(with(size, kOuter, slice)); };
  // Narrower slices are slower to gather, so they are only for threads that would be idle.
  while (items() < pyconv_get_num_threads() && cost() > 4e3 && slice > kLanes<W>) slice /= 2;
  const int64_t slices = items() / p.groups;
  // In backward-data each phase of the weights is a filter of its own.
  const int64_t phases = operands.backward_data ? 1 : tiles.phases();
  std::optional<FilterSummary> worst = FilterSummary{};
  std::mutex mutex;
  parallel_items(items(), cost(), [&](int64_t item, std::byte* memory) {
    const int64_t first = item % slices * slice;
    const int64_t width = std::min(slice, round_up(size[kOuter] - first, kLanes<W>));
    static_assert(sizeof(FilterSums<W>) <= kLeastTileBytes<W>);
    auto& sums = *reinterpret_cast<FilterSums<W>*>(memory);
    sums.measure(operands.weights(item / slices, p.groups), first, width);
    const std::lock_guard lock(mutex);
    for (int64_t v = 0; v < width / kLanes<W>; ++v) {
      for (int64_t phase = 0; worst && phase < tiles.phases(); phase += phases) {
        if (!sums.summarize(v, tiles, {phase, phase + phases}, size, *worst)) worst.reset();
      }
    }
  });
  return worst;
}

template <class W>
DataGuard<W>::DataGuard(const Tiles& tiles, const FilterSummary& filters, const Box& box,
                        Memory<W>& memory)
    : tiles_(tiles), filters_(filters), box_(box), memory_(memory) {
  size_ = with(box.size, kChannel, 1);
  for (int axis : {kHeight, kWidth}) {
    size_[axis] = size_[axis] * tiles.outputs()[axis] + tiles.taps()[axis] - 1;
  }
  source_size_ = tiles.read_by(size_);
  for (W* values : memory.pixels) std::fill_n(values, volume(source_size_), W{});
  for (W* values : memory.windows) std::fill_n(values, volume(size_), W{});
}

template <class W>
void DataGuard<W>::measure(const Plane& plane) {
  const int64_t count = positions(plane.box.size), channels = plane.box.size[kChannel];
  const int64_t first = (plane.at[kOuter] * source_size_[kDepth] + plane.at[kDepth]) * count;
  const W* stage = static_cast<W*>(plane.stage.data);
  auto& [sums, squares] = memory_.pixels;
  const auto measure_all = [&](auto length) {
    for (int64_t i = 0; i < count; i += kLanes<W>) {
      const auto totals = sums_of_lanes<W>(i, [&](int64_t pixel) __attribute__((always_inline)) {
        const W* values = stage + pixel * length;
        Vector<W> sum = math::absolute(load(values)), square = sum * sum;
        for (int64_t c = kLanes<W>; c < length; c += kLanes<W>) {
          const Vector<W> magnitude = math::absolute(load(values + c));
          sum += magnitude, square += magnitude * magnitude;
        }
        return std::pair{sum, square};
      });
      add_lanes(sums + first + i, totals.first, count - i);
      add_lanes(squares + first + i, totals.second, count - i);
    }
  };
  if (channels == kSlice) return measure_all(std::integral_constant<int64_t, kSlice>());
  measure_all(channels);
}

template <class W>
void DataGuard<W>::end_phase(int64_t phase) {
  using V = Vector<W>;
  auto& [pixel_sums, pixel_squares] = memory_.pixels;
  auto& [sums, squares, counts, mixed] = memory_.windows;
  // Squares may have underflowed, so each pixel gets at least the smallest norm, unless it is zero.
  constexpr W kLeast = guard::kSmallestNorm<W> * guard::kSmallestNorm<W>;
  for (int64_t i = 0, count = volume(source_size_); i < count; ++i) {
    pixel_squares[i] += pixel_sums[i] > 0 ? kLeast : 0;
  }

  const Index stride = planar_strides(source_size_, 0);
  const Offsets taps = offsets_of(tiles_.window_of(phase), stride, memory_.terms);
  const int64_t length = volume(with(size_, kOuter, 1)), depth = tiles_.taps()[kDepth];
  taps_ += taps.size();
  for (int64_t sample = 0; sample < size_[kOuter]; ++sample) {
    for (int64_t i = 0; i < length; i += kLanes<W>) {
      const int64_t from = sample * stride[kOuter] + i, to = sample * length + i;
      V sum{}, square{}, count{}, column{};
      for (const int32_t tap : taps) {
        const V magnitude = load(pixel_sums + from + tap);
        sum += magnitude, square += load(pixel_squares + from + tap);
        count += magnitude > 0 ? splat<W>(1) : V{};
      }
      for (int64_t d = 0; d < depth; ++d) column += load(pixel_squares + from + d * stride[kDepth]);
      add_lanes(sums + to, sum, length - i);
      add_lanes(squares + to, square, length - i);
      add_lanes(counts + to, count, length - i);
      add_lanes(mixed + to, column, length - i);
    }
  }
  for (W* values : memory_.pixels) std::fill_n(values, volume(source_size_), W{});
}

// Turns each pixel's squares into each output's: those of its whole tile, weighted by their gains.
template <class W>
void DataGuard<W>::estimate_errors() {
  using Outputs = Lanes<W, kMaxOutputs>;
  const int64_t height = tiles_.taps()[kHeight], width = tiles_.taps()[kWidth],
                pitch = size_[kWidth];
  Outputs across[kMaxPoints];
  for (int j = 0; j < kMaxPoints; ++j) {
    for (int o = 0; o < kMaxOutputs; ++o) across[j][o] = gains(width).of_input[o][j];
  }
  const auto& down = gains(height).of_input;
  const int rows = points_for(height), columns = points_for(width);
  const int tile_height = outputs_for(height), tile_width = outputs_for(width);
  auto& [errors, line] = memory_.pixels;
  for_each_index(with(with(box_.size, kChannel, 1), kWidth, 1), [&](const Index& at) {
    const int64_t corner =
        dot(with(at, kHeight, at[kHeight] * tile_height), planar_strides(size_, 0));
    const W* mixed = memory_.windows[3] + corner;
    for (int o = 0; o < tile_height; ++o) {
      for (int64_t x = 0; x < pitch; x += kLanes<W>) {
        Vector<W> sum{};
        for (int i = 0; i < rows; ++i) sum += W(down[o][i]) * load(mixed + i * pitch + x);
        store(line + x, sum);
      }
      for (int64_t x = 0; x < box_.size[kWidth] * tile_width; x += tile_width) {
        Outputs sum{};
        for (int j = 0; j < columns; ++j) sum += across[j] * line[x + j];
        std::memcpy(errors + corner + o * pitch + x, &sum, sizeof sum);
      }
    }
  });
}

template <class W>
Offsets DataGuard<W>::refused(const View& target, int64_t phase) {
  using V = Vector<W>;
  estimate_errors();
  W* verdicts = memory_.pixels[0];
  const auto& [sums, squares, counts, mixed] = memory_.windows;
  const W taps = taps_, mean = filters_.mean_shortfall, error = filters_.error;
  const W most = filters_.most_shortfall, spread = filters_.shortfall_spread / std::sqrt(taps);
  for (int64_t i = 0, count = volume(size_); i < count; i += kLanes<W>) {
    // Taps on padding and on zero pixels add no terms. This bounds the shortfalls of any k others.
    const V k = load(counts + i), norm = math::square_root(load(verdicts + i));
    const V typical = k * mean + math::square_root(math::absolute(k * (taps - k))) * spread;
    const V shortfalls = typical < k * most ? typical : k * most;
    const auto admitted =
        guard::admits<W>(load(sums + i), load(squares + i), shortfalls, error * norm);
    store(verdicts + i, admitted & (norm < guard::kLargestNorm<W>) ? V{} : splat<W>(1));
  }

  size_t count = 0;
  const Index stride = planar_strides(size_, 0);
  for (int64_t sample = 0; sample < size_[kOuter]; ++sample) {
    const Box tiles = box_.along(kOuter, box_.begin[kOuter] + sample, 1).along(kChannel, 0, 1);
    const Box kept = target.inside(tiles_.elements_of(tiles, phase, false));
    for_each_index(with(kept.size, kWidth, 1), [&](const Index& row) {
      const int64_t first = sample * stride[kOuter] + dot(kept.begin, stride) + dot(row, stride);
      for (int64_t i = first; i < first + kept.size[kWidth]; ++i) {
        if (verdicts[i] != 0) [[unlikely]]
          memory_.refused[count++] = i;
      }
    });
  }
  return {memory_.refused, count};
}

template std::optional<FilterSummary> summarize_filters<float>(const ConvProblem&, const Operands&,
                                                               const Tiles&);
template std::optional<FilterSummary> summarize_filters<double>(const ConvProblem&, const Operands&,
                                                                const Tiles&);
template class DataGuard<float>;
template class DataGuard<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
