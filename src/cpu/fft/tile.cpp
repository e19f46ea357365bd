#include "cpu/fft/tile.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// Calls body(part, its offset in the tile) on slabs that make up a region.
template <class Body>
void in_slabs(const Problem& p, Team team, const Region& region, Body body) {
  const int64_t thickness = p.rank == 1 ? 1024 : 1, size = region.size[0];
  team.share(ceil_div(size, thickness), thickness * region.stride[0], [&](int64_t a, int64_t b) {
    Region part = region;
    part.begin[0] += a * thickness;
    part.size[0] = std::min(b * thickness, size) - a * thickness;
    body(part, a * thickness * region.stride[0]);
  });
}

}  // namespace

template <class W>
void Tile<W>::make(const Problem& p, const Tiling& t, const Operands& operands, Tables<W>& tables,
                   std::span<Kernel<W>* const> kernels, int64_t group, int64_t image, int64_t index,
                   std::byte* memory) {
  Region inputs{{}, t.extent, t.stride}, outputs = inputs;
  for (int i = p.rank - 1; i >= 0; index /= t.count[i--]) {
    outputs.begin[i] = index % t.count[i] * t.step[i];
    outputs.size[i] = std::min(t.step[i], p.axes[i].output - outputs.begin[i]);
    inputs.begin[i] = outputs.begin[i] - p.axes[i].before;
  }
  Tile tile(build<Memory>(memory, p, t), p, t, tables, outputs.size);
  in_slabs(p, tile.team_, inputs, [&](const Region& part, int64_t offset) {
    operands.load_input(group, image, part, t.pitch, tile.x + offset);
  });
  for (int64_t c = 0; c < p.channels; ++c) {
    const int64_t end = t.pitch + (c == p.channels - 1 ? t.overrun : 0);
    tile.team_.zero(tile.x + c * t.pitch + t.volume, end - t.volume);
  }
  const bool is_finite = p.filters > 1 || std::isfinite(kernels[0]->sum);
  const W gap = is_finite ? tile.survey(*kernels[0], p.filters == 1) : 0;

  for (int64_t filter = 0; filter < p.filters && !should_stop(); ++filter) {
    Kernel<W>& kernel = *kernels[filter];
    gap > 0 ? tile.make_in_bands(kernel, gap) : tile.make_results(kernel);
    in_slabs(p, tile.team_, outputs, [&](const Region& part, int64_t offset) {
      operands.store(group, image, filter, part, tile.y + offset);
    });
  }
}

template <class W>
Tile<W>::Tile(const Memory& memory, const Problem& p, const Tiling& t, Tables<W>& tables,
              const Sizes& outputs)
    : Memory(memory), p_(p), t_(t), tables_(tables), team_{t.shares_tiles}, outputs_(outputs) {
  for (int i = 0; i < p.rank; ++i) vectors_ *= ceil_div(outputs[i], i == p.rank - 1 ? kWidth : 1);
}

// Sets the outliers aside, copies what is left and finite to where it will be transformed, and
// returns 0. Or, if it may, it returns a magnitude between two bands.
template <class W>
W Tile<W>::survey(const Kernel<W>& kernel, bool may_split) {
  constexpr W kFinite = std::numeric_limits<W>::max(), kOutlier = 8, kGap = 0x1p24;
  constexpr W kBeyondWidening = sizeof(W) == 4 ? 0x1p28 : 0x1p23;
  const auto copy = [&](auto part) {
    return team_.peak<W>(p_.channels * t_.pitch, [=, from = x, to = narrow.data](int64_t i) {
      const Vector<W> values = part(load(from + i));
      store(to + i, values);
      return values;
    });
  };
  const auto refresh = [&] {
    largest_ = copy([](Vector<W> values) { return values; });
    is_finite_ = largest_ <= kFinite;
    if (!is_finite_) largest_ = copy([](Vector<W> values) { return finite_part<W>(values); });
  };
  refresh();

  constexpr int kSamples = 64;
  W sample[kSamples], mean = 0, least = kFinite;
  for (int64_t i = 0, channel = 0; i < kSamples; channel = ++channel < p_.channels ? channel : 0) {
    const int64_t place = (i * 0x9e3779b9 & 0xffffffff) * t_.volume >> 32;  // by the golden ratio
    const W value = finite_part<W>(x[channel * t_.pitch + place]);
    has_negative_ |= value < 0, has_zero_ |= value == 0;
    if (value == 0) {
      const int64_t first = std::clamp<int64_t>(place - t_.reach / 2, 0, t_.last_result);
      const W* const window = x + channel * t_.pitch + first;
      const auto is_blank = [&](int64_t tap) {
        return !any(load(window + tables_.offsets[tap]) != 0);
      };
      has_blank_ |= is_blank(t_.taps / 4) && is_blank(t_.taps / 2) && is_blank(t_.taps * 3 / 4);
    }
    mean += (sample[i++] = std::abs(value)) / kSamples;
    if (value != 0) least = std::min(least, std::abs(value));
  }
  faint_ = mean;
  if (largest_ > kOutlier * mean || largest_ > kGap * least) {
    std::ranges::sort(sample);
    const int zeros = std::ranges::upper_bound(sample, 0) - sample;
    faint_ = sample[std::min(zeros + (kSamples - zeros) / 4, kSamples - 1)];
    // Bands that the sample shows have too many values to set aside.
    for (int i = zeros; may_split && i + 4 < kSamples; ++i) {
      if (sample[i + 1] > kGap * sample[i]) return sample[i + 1] / 4096;
    }
    const W level = sample[kSamples - 4];
    const auto clears = [&](W ratio) {
      return largest_ <= ratio * level || set_aside(ratio * level);
    };
    if (!clears(kOutlier) && !clears(kBeyondWidening) && may_split && level > 0 &&
        largest_ > 16 * kGap * level) {
      return 4096 * level;
    }
  }
  if (!is_finite_) set_aside(kernel.knows_terms ? kFinite : INFINITY);
  if (outlier_count_ > 0) refresh();
  return 0;
}

template <class W>
void Tile<W>::make_in_bands(Kernel<W>& kernel, W threshold) {
  const int64_t vectors = (p_.channels * t_.pitch + t_.overrun) / kWidth;
  team_.share(vectors, 2, [=, upper = x, lower = this->lower_band](int64_t a, int64_t b) {
    for (int64_t i = a * kWidth; i < b * kWidth; i += kWidth) {
      const Vector<W> values = load(upper + i);
      const auto is_upper = math::absolute(values) > threshold;
      store(upper + i, is_upper ? values : 0), store(lower + i, is_upper ? 0 : values);
    }
  });
  for (W* const band : {x, this->lower_band}) {
    Tile tile(*this, p_, t_, tables_, outputs_);
    tile.x = band, tile.upper_ = band == x ? nullptr : x;
    tile.survey(kernel, false), tile.make_results(kernel);
    // The upper band's results wait where its values were.
    team_.share(t_.length, 0.3, [&](int64_t a, int64_t b) {
      if (band == x) std::copy(y + a, y + b, x + a);
      if (band != x) std::transform(y + a, y + b, x + a, y + a, std::plus());
    });
  }
}

// For one kernel.
template <class W>
double Tile<W>::widening_cost() const {
  return t_.transform_cost * (3 + 3.0 * p_.channels / p_.filters + 0.3 * p_.channels);
}

template <class W>
void Tile<W>::make_results(Kernel<W>& kernel) {
  if (std::isnan(kernel.sum)) return void(std::fill_n(y, t_.length, NAN));
  Verdict verdict = Verdict::kTooCostly;
  std::fill_n(doubts, t_.length / kWidth, false);
  if (std::isfinite(kernel.sum)) {
    if (!is_too_uneven(kernel)) verdict = judge(kernel, narrow_product(kernel), widening_cost());
    if (verdict == Verdict::kTooCostly) verdict = judge(kernel, wide_product(kernel), INFINITY);
  }
  if (verdict != Verdict::kSound) sum_directly(kernel, verdict == Verdict::kTooCostly);
  add_outliers(kernel);
}

template class Tile<float>;
template class Tile<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::fft
