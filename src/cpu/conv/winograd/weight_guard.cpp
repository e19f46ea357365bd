#include "cpu/conv/winograd/weight_guard.h"

#include <span>

#include "core/conv/guard.h"
#include "cpu/conv/costs.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

// Of the magnitudes of a vector of channels. The shortfalls are squared, and not yet divided by the
// level.
template <class W>
struct Sums {
  Vector<W> magnitudes{}, squares{}, shortfalls{};

  PYCONV_INLINE void add(const W* begin, const W* end, int64_t step, Vector<W> level) {
    for (; begin < end; begin += step) {
      const Vector<W> magnitude = math::absolute(load(begin));
      const Vector<W> shortfall = guard::shortfall(magnitude, level);
      magnitudes += magnitude, squares += magnitude * magnitude,
          shortfalls += shortfall * shortfall;
    }
  }
};

// Calls visit(begin, end) with the offsets of each row of a part of a staged plane.
template <class Visit>
PYCONV_INLINE void for_each_row(const Box& part, const Index& stride, Visit visit) {
  if (volume(part.size) == 0) return;
  for (int64_t h = part.begin[kHeight]; h < part.begin[kHeight] + part.size[kHeight]; ++h) {
    const int64_t begin = h * stride[kHeight] + part.begin[kWidth] * stride[kWidth];
    visit(h, begin, begin + part.size[kWidth] * stride[kWidth]);
  }
}

Box intersection(const Box& a, const Box& b) {
  Box both;
  for (int axis = 0; axis < kAxes; ++axis) {
    const Range<int64_t> range{
        std::max(a.begin[axis], b.begin[axis]),
        std::min(a.begin[axis] + a.size[axis], b.begin[axis] + b.size[axis])};
    both = both.along(axis, range.begin, range.size());
  }
  return both;
}

}  // namespace

// What one chunk has seen of a channel. Chunk 0 also holds what the probe found.
template <class W>
struct WeightGuard<W>::Channel {
  double magnitudes, squares, shortfalls, core_magnitudes, core_squares;
  // Of one point of consecutive tiles.
  double point_squares, point_products;
  W level;
  W peak;  // the largest squares of one row of tiles
  bool may_be_whole;

  bool is_zero() const { return magnitudes == 0; }
  void operator+=(const Channel& other) {
    magnitudes += other.magnitudes, squares += other.squares, shortfalls += other.shortfalls;
    core_magnitudes += other.core_magnitudes, core_squares += other.core_squares;
    point_squares += other.point_squares, point_products += other.point_products;
    peak = std::max(peak, other.peak);
  }
  // The rounding errors of a few bright pixels do not average out, and each later term is rounded
  // at their size. So the norm counts up to nine times, as far as one row of tiles holds it.
  double mixed_norm() const {
    return is_zero() ? 0 : std::sqrt(squares) * std::max(1.0, 9 * (peak / squares));
  }
};

template <class W>
size_t WeightGuard<W>::scratch_size(const ConvProblem& p, const Tiles& tiles, int64_t chunks) {
  const size_t size = chunks * (tiles.phases() * p.channels + p.filters) * sizeof(Channel);
  return round_up(size, kWorkspaceAlignment);
}

template <class W>
WeightGuard<W>::WeightGuard(const ConvProblem& p, const Operands& operands, const Tiles& tiles,
                            int64_t chunks, std::byte* scratch)
    : p_(p),
      operands_(operands),
      tiles_(tiles),
      chunks_(chunks),
      channels_(reinterpret_cast<Channel*>(scratch)) {
  std::memset(scratch, 0, scratch_size(p, tiles, chunks));
}

template <class W>
int64_t WeightGuard<W>::channel_count(int64_t phase) const {
  return phase == kY ? p_.group_filters() : p_.group_channels();
}

template <class W>
auto WeightGuard<W>::channels(int64_t chunk, int64_t group, int64_t phase) const -> Channel* {
  const int64_t in_group = p_.group_filters() + tiles_.phases() * p_.group_channels();
  return channels_ + (chunk * p_.groups + group) * in_group +
         (phase == kY ? 0 : p_.group_filters() + phase * p_.group_channels());
}

// Which of a box's elements, counted from its corner, are in the core.
template <class W>
Box WeightGuard<W>::core_of(int64_t phase, const Box& elements) const {
  Box core{{}, elements.size};
  for (int axis : kSpatial) {
    const Axis& a = p_.window.axes[axis - kDepth];
    Range range{a.outputs_inside(0).begin, a.outputs_inside(a.kernel - 1).end};
    if (phase != kY) {
      const Box taps = tiles_.kernel_taps_of(phase);
      const int64_t first = taps.begin[axis], last = first + (taps.size[axis] - 1) * a.stride;
      range = {std::max<int64_t>(a.source(0, last), 0),
               std::min(a.source(a.output - 1, first) + 1, a.input)};
    }
    range = steps_inside(elements.begin[axis] - range.begin, elements.step[axis],
                         elements.size[axis], range.size());
    core = core.along(axis, range.begin, range.size());
  }
  return core;
}

template <class W>
bool WeightGuard<W>::measure(int64_t chunk, int64_t group, int64_t phase, const Box& tiles,
                             const Plane& plane) const {
  // Neighbouring boxes share a halo, which belongs to the later one.
  Box own{{}, plane.box.size};
  for (int axis : kSpatial) {
    if (tiles.begin[axis] + tiles.size[axis] == tiles_.total()[axis]) continue;
    own.size[axis] = axis == kDepth ? plane.at[axis] < tiles.size[axis]
                                    : tiles.size[axis] * tiles_.outputs()[axis];
  }
  const bool has_zeros_outside = phase == kY || operands_.source_padding.is_zeros();
  if (has_zeros_outside)
    own = intersection(own, (phase == kY ? operands_.y : operands_.x).inside(plane.box));
  const Box core = intersection(own, core_of(phase, plane.box));
  const Range core_rows{core.begin[kHeight],
                        volume(core.size) ? core.begin[kHeight] + core.size[kHeight] : 0};

  const int64_t first = plane.box.begin[kChannel], step = plane.stage.stride[kWidth];
  const int64_t count = std::min(plane.box.size[kChannel], channel_count(phase) - first);
  const int64_t left = (core.begin[kWidth] - own.begin[kWidth]) * step,
                right = left + core.size[kWidth] * step;
  const Channel* probed = channels(0, group, phase) + first;
  Channel* totals = channels(chunk, group, phase) + first;
  bool finite = true;
  for (int64_t c = 0; c < count; c += kLanes<W>) {
    const int lanes = std::min<int64_t>(kLanes<W>, count - c);
    Vector<W> level{};
    for (int i = 0; i < lanes; ++i) level[i] = probed[c + i].level;
    const W* stage = static_cast<W*>(plane.stage.data) + c;
    Sums<W> inner, rim;
    Vector<W> peak{}, before{};
    const int64_t tile_height = tiles_.outputs()[kHeight];
    int64_t rows_left = tile_height - own.begin[kHeight] % tile_height;
    const auto add_row = [&](int64_t h, int64_t begin, int64_t end) __attribute__((always_inline)) {
      if (h < core_rows.begin || h >= core_rows.end) {
        rim.add(stage + begin, stage + end, step, level);
      } else {
        rim.add(stage + begin, stage + begin + left, step, level);
        inner.add(stage + begin + left, stage + begin + right, step, level);
        rim.add(stage + begin + right, stage + end, step, level);
      }
      const Vector<W> squares = inner.squares + rim.squares, latest = squares - before;
      peak = latest > peak ? latest : peak;
      if (--rows_left == 0) before = squares, rows_left = tile_height;
    };
    for_each_row(own, plane.stage.stride, add_row);
    const Sums<W> all{inner.magnitudes + rim.magnitudes, inner.squares + rim.squares,
                      inner.shortfalls + rim.shortfalls};
    for (int i = 0; i < lanes; ++i) {
      Channel& total = totals[c + i];
      total.magnitudes += all.magnitudes[i], total.squares += all.squares[i],
          total.shortfalls += all.shortfalls[i];
      total.core_magnitudes += inner.magnitudes[i], total.core_squares += inner.squares[i];
      total.peak = std::max(total.peak, peak[i]);
      finite &= std::isfinite(all.squares[i]);
    }
  }
  return finite;
}

template <class W>
void WeightGuard<W>::correlate(int64_t chunk, int64_t group, int64_t phase, const Box& tiles,
                               const Points<W>& points) const {
  const int64_t first = tiles.begin[kChannel], step = points.stride[kWidth];
  const int64_t count = std::min(tiles.size[kChannel], channel_count(phase) - first);
  Channel* totals = channels(chunk, group, phase) + first;
  for (int64_t c = 0; c < count; c += kLanes<W>) {
    Vector<W> squares{}, products{};
    const W* at = points.data + c;  // the first point, which all of a tile's elements go into
    for (int64_t tile = 1; tile < positions(tiles.size); ++tile, at += step) {
      const Vector<W> a = load(at), b = load(at + step);
      squares += a * a + b * b, products += 2 * a * b;
    }
    for (int i = 0; i < std::min<int64_t>(kLanes<W>, count - c); ++i) {
      totals[c + i].point_squares += squares[i], totals[c + i].point_products += products[i];
    }
  }
}

// Whether, for each group and phase, accept(a, b) holds with the channels of x and of y one way
// round or the other, and the two cannot both be whole numbers.
template <class W>
template <class Accept>
bool WeightGuard<W>::all_pairs(Accept accept) const {
  const auto has_whole = [](std::span<const Channel> all) {
    return std::ranges::any_of(all,
                               [](const Channel& c) { return c.may_be_whole && !c.is_zero(); });
  };
  for (int64_t group = 0; group < p_.groups; ++group) {
    const std::span<const Channel> y(channels(0, group, kY), channel_count(kY));
    for (int64_t phase = 0; phase < tiles_.phases(); ++phase) {
      const std::span<const Channel> x(channels(0, group, phase), channel_count(phase));
      if ((has_whole(x) && has_whole(y)) || !(accept(x, y) || accept(y, x))) return false;
    }
  }
  return true;
}

// Of the product of the two channels' 2-norms.
template <class W>
double WeightGuard<W>::roundings(double correlation, int64_t run) const {
  return guard::roundings(correlation * correlation, 0, run) *
         std::sqrt(gains(tiles_.taps()[kHeight]).of_gradient *
                   gains(tiles_.taps()[kWidth]).of_gradient);
}

// The most of the terms that a sample may have. It must cost less than the transforms save.
template <class W>
double WeightGuard<W>::largest_share() const {
  return std::min(0.3, 1 - cost_of(Method::kWinograd, p_) / cost_of(Method::kImplicitGemm, p_));
}

template <class W>
bool WeightGuard<W>::probe() const {
  Grid grid(tiles_.total());
  while (volume(grid.size) * volume(tiles_.outputs()) > 256 && tiles_.halve(grid));
  Box sample{{}, grid.size};
  for (int axis = 0; axis < kAxes; ++axis)
    sample.begin[axis] = (grid.total[axis] - grid.size[axis]) / 2;

  // The smaller the share of the terms that the cores hold, the lower is the best level.
  const double share =
      1.0 * volume(core_of(kY, {{}, operands_.y.size}).size) / volume(operands_.y.size);
  const int64_t slices = ceil_div(std::max(p_.group_channels(), p_.group_filters()), kSlice);
  const Index counts{1, 1, p_.groups, tiles_.phases() + 1, slices};
  parallel_items(volume(counts), 100.0 * kSlice, [&](int64_t item, std::byte* memory) {
    const Index at = unflatten(item, counts);
    const int64_t group = at[2], phase = at[3] + kY, first = at[4] * kSlice;
    const int64_t count = std::min(kSlice, channel_count(phase) - first);
    if (count <= 0) return;
    const View image = (phase == kY ? operands_.y : operands_.x).part(kChannel, group, p_.groups);
    // The sample's core, as rows of kSlice channels.
    W *const rows = reinterpret_cast<W*>(memory), *end = rows;
    tiles_.for_each_plane(sample.along(kChannel, first, kSlice), std::max<int64_t>(phase, 0),
                          phase != kY, rows, [&](const Plane& plane) {
                            const Box core = plane.box[core_of(phase, plane.box)];
                            gather(image, core,
                                   view_of(end, core.size, interleaved_strides(core.size, kSlice)));
                            end += volume(core.size);
                          });
    for (int64_t c = 0; c < count; c += kLanes<W>) {
      Vector<W> level{}, fractions{};
      for (const W* row = rows; row < end; row += kSlice) {
        level += math::absolute(load(row + c));
        fractions += guard::fraction<W>(math::absolute(load(row + c)));
      }
      level *= W(guard::kLevel * share * kSlice / std::max<int64_t>(end - rows, 1));
      Sums<W> sums;
      sums.add(rows + c, end, kSlice, level);
      for (int i = 0; i < std::min<int64_t>(kLanes<W>, count - c); ++i) {
        // Shortfalls are scaled to one element, and so are the magnitudes squared.
        const double elements = std::max<int64_t>((end - rows) / kSlice, 1);
        channels(0, group, phase)[first + c + i] = {.magnitudes = sums.magnitudes[i] / elements,
                                                    .squares = sums.squares[i] / elements,
                                                    .shortfalls = sums.shortfalls[i] / elements,
                                                    .level = level[i],
                                                    .may_be_whole = fractions[i] == 0};
      }
    }
  });

  // A sample's worst channel is worse than the image's, so this test is a lenient one.
  const bool is_dense = all_pairs([](auto a, auto b) {
    double shortfalls = 0;
    for (const Channel& c : b) {
      if (!c.is_zero()) shortfalls = std::max(shortfalls, c.shortfalls / c.level / c.level);
    }
    return std::ranges::all_of(a, [&](const Channel& c) {
      return guard::admits<W>(c.magnitudes, c.squares, 0.6 * shortfalls, 0.0);
    });
  });
  // Otherwise a small sample of the terms must be on its way to the bound. A channel that seems
  // blank gives no idea of how far that is.
  const std::span all(channels_, channels(1, 0, kY));
  const auto may_be_sampled = [&] {
    constexpr double kPart = 1.0 / 5, kFewTerms = 1024;
    const double terms = volume(with(operands_.y.size, kChannel, 1));
    const double of_y = kPart * terms * roundings(0, kMaxTerms) / guard::kTolerance<W>;
    const double share = largest_share() * std::clamp(kFewTerms / terms, kPart, 1.0);
    const auto factor = [&](int64_t group, int64_t phase, int64_t c) {
      return std::sqrt(channels(0, group, phase)[c].squares) * (phase == kY ? of_y : 1);
    };
    const auto is_usable = [](const Channel& c) {
      return c.squares > 0 && std::isfinite(c.squares);
    };
    return std::ranges::all_of(all, is_usable) && all_pairs([](auto, auto) { return true; }) &&
           sample_reaches<W>(p_, operands_, tiles_, share, factor);
  };
  const bool promising = is_dense || may_be_sampled();
  for (Channel& c : all) c.magnitudes = c.squares = c.shortfalls = 0;
  return promising;
}

template <class W>
bool WeightGuard<W>::admits(int64_t run) const {
  const int64_t count = channels(1, 0, kY) - channels_;
  for (int64_t i = count; i < chunks_ * count; ++i) channels_[i % count] += channels_[i];
  const auto correlation = [](auto all) {
    double most = 0;
    for (const Channel& c : all) {
      if (c.point_squares > 0) most = std::max(most, std::abs(c.point_products) / c.point_squares);
    }
    return most;
  };
  const auto in_range = [](double norm) {
    return norm > guard::kSmallestNorm<W> && norm < guard::kLargestNorm<W>;
  };
  const bool is_dense = all_pairs([&](auto a, auto b) {
    double shortfalls = 0, norm = 0;
    for (const Channel& c : b) {
      if (c.is_zero()) continue;  // its results are exact zeros
      if (!in_range(c.level) || !in_range(std::sqrt(c.squares))) return false;
      shortfalls = std::max(shortfalls, c.shortfalls / c.level / c.level);
      norm = std::max(norm, c.mixed_norm() / c.level);
    }
    // Both images are spread over the whole sum, so the estimate can be half that of a window.
    const double error = roundings(correlation(a) * correlation(b), run) / 2 * norm;
    return std::ranges::all_of(a, [&](const Channel& c) {
      if (c.is_zero()) return true;
      return in_range(std::sqrt(c.squares)) &&
             in_range(c.core_magnitudes / p_.batch / p_.window.inputs()) &&
             guard::admits<W>(c.core_magnitudes, c.core_squares, shortfalls,
                              error * c.mixed_norm());
    });
  });
  if (is_dense) return true;

  double alike = 0;
  const auto is_usable = [&](const Channel& c) {
    return c.is_zero() || in_range(std::sqrt(c.squares));
  };
  if (!std::all_of(channels_, channels_ + count, is_usable) || !all_pairs([&](auto a, auto b) {
        return alike = std::max(alike, correlation(a) * correlation(b)), true;
      }))
    return false;
  const double of_y = roundings(alike, run) / guard::kTolerance<W>;
  return sample_reaches<W>(
      p_, operands_, tiles_, largest_share(), [&](int64_t group, int64_t phase, int64_t c) {
        return channels(0, group, phase)[c].mixed_norm() * (phase == kY ? of_y : 1);
      });
}

template class WeightGuard<float>;
template class WeightGuard<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
