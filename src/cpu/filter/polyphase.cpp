// Resampling along one axis, at any ratio. A result meets only every `upsampling`-th tap, so the
// kernel is dealt into that many phases, and each result is the dot product of one phase with
// consecutive inputs.
//
// Layout   any strides and types. A tile holds parts of some lines, each contiguous.
// Threads  share out the tiles.
// Limits   one kernel, whose phases are the scratch.
// Wins     whenever there is a stride or upsampling.
#include <algorithm>

#include "cpu/filter/spoilt_weights.h"
#include "cpu/filter/tiling.h"
#include "cpu/kernels.h"
#include "cpu/masks.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

using filter::kDoubleTerms, filter::kFloatTerms, filter::Region;

constexpr int kSums = 4;  // the vectors that a dot product keeps
constexpr int64_t kLineLength = 4096, kTileElements = kTileBytes / 2 / sizeof(double);

int resampled_axis(const FilterProblem& p) {
  const auto resamples = [](const FilterAxis& a) { return a.stride > 1 || a.upsampling > 1; };
  return std::find_if(p.axes, p.axes + p.rank, resamples) - p.axes;
}

int64_t phase_length(const FilterProblem& p) {
  return ceil_div(p.taps(), p.axes[resampled_axis(p)].upsampling);
}

bool is_double(const FilterProblem& p) {
  return p.wide == DType::kFloat64 || phase_length(p) > kFloatTerms * kSums * kLanes<float>;
}

// It reads whole vectors, but what lies past `count` in x is no term.
template <class W>
PYCONV_INLINE W dot(const W* x, const W* w, int64_t count) {
  constexpr int kWidth = kLanes<W>;
  Vector<W> sums[kSums] = {};
  int64_t i = 0;
  for (; i + kSums * kWidth <= count; i += kSums * kWidth) {
    for (int s = 0; s < kSums; ++s) sums[s] += load(x + i + s * kWidth) * load(w + i + s * kWidth);
  }
  Vector<W> sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i + kWidth <= count; i += kWidth) sum += load(x + i) * load(w + i);
  const Mask<W> is_term = lane_numbers<W>() < Word<W>(count - i);
  return sum_of_lanes(is_term ? sum + load(x + i) * load(w + i) : sum);
}

template <class W>
class Resampler {
 public:
  explicit Resampler(const FilterProblem& p)
      : p_(p), along_(resampled_axis(p)), axis_(p.axes[along_]), taps_(phase_length(p)) {
    size_.fill(1);
    const double ratio = 1.0 * axis_.upsampling / axis_.stride;
    size_[along_] = std::clamp<double>(std::max(kLineLength, taps_) * ratio, 1,
                                       std::min(kLineLength, axis_.output));
    across_ = along_ == p.rank - 1 ? along_ - 1 : p.rank - 1;
    if (across_ < 0) return;
    const int64_t longest = std::max(inputs_of(size_[along_]), size_[along_]) + 32;
    const int64_t lines = std::max<int64_t>(kLineLength / longest, across_ > along_ ? 16 : 1);
    size_[across_] = std::min({lines, kTileElements / longest, p.axes[across_].output});
  }

  size_t scratch_size() const { return (phases() * pitch() + kLanes<W>)*sizeof(W); }

  double cost() const {
    return p_.outputs() * (3 + 0.5 * taps_ / kLanes<W> + 0.3 * axis_.stride / axis_.upsampling);
  }

  void run(const FilterData& data, W* weights) const {
    std::fill_n(weights, scratch_size() / sizeof(W), 0);
    FilterProblem dealt = p_;
    dealt.axes[along_].w_stride *= std::min(axis_.upsampling, axis_.kernel);
    Region phase{};
    phase.size.fill(1), phase.stride.fill(1);
    for (int64_t first = 0; first < phases(); ++first) {
      phase.size[along_] = ceil_div(axis_.kernel - first, axis_.upsampling);
      const int64_t offset = first * axis_.w_stride * size_of(p_.w_type);
      filter::load_weights(dealt, static_cast<const std::byte*>(data.w) + offset, {}, phase,
                           weights + first * pitch());
    }
    const int64_t count = filter::count_tiles(p_, size_);
    parallel_for(count, cost() / count, [&](int64_t begin, int64_t end, std::byte* memory) {
      for (int64_t i = begin; i < end; ++i) make(data, weights, i, reinterpret_cast<W*>(memory));
    });
  }

 private:
  int64_t phases() const { return std::min(axis_.upsampling, axis_.kernel); }
  int64_t pitch() const { return round_up(taps_, kLanes<W>); }
  int64_t inputs_of(int64_t results) const {
    return ceil_div((results - 1) * axis_.stride, axis_.upsampling) + taps_;
  }

  Region as_lines(Region region) const {
    region.stride.fill(0);
    region.stride[along_] = 1;
    if (across_ >= 0) region.stride[across_] = (ceil_div(region.size[along_], 16) | 1) * 16;
    return region;
  }

  void make(const FilterData& data, const W* weights, int64_t tile, W* inputs) const {
    const Region target = as_lines(filter::tile_of(p_, size_, tile));
    const int64_t up = axis_.upsampling, origin = axis_.source(target.begin[along_], 0);
    Region source = target;
    source.begin[along_] = -floor_div(-origin, up);
    source.size[along_] = inputs_of(target.size[along_]);
    source = as_lines(source);
    filter::load_input(p_, data.x, source, inputs);

    W* const results = inputs + kTileElements;
    const int64_t step = axis_.stride / up, turn = axis_.stride % up, pitch = this->pitch();
    const int64_t taps = taps_, full_phases = axis_.kernel - (taps - 1) * up;
    for (int64_t line = 0; line < (across_ < 0 ? 1 : target.size[across_]); ++line) {
      const W* x = inputs + (line ? line * source.stride[across_] : 0);
      W* const y = results + (line ? line * target.stride[across_] : 0);
      int64_t phase = floor_mod(-origin, up);
      for (int64_t i = 0; i < target.size[along_]; ++i) {
        const int64_t count = taps - (phase >= full_phases);
        y[i] = count ? dot(x, weights + phase * pitch, count) : 0;
        phase -= turn;
        x += step + (phase < 0);
        phase += phase < 0 ? up : 0;
      }
    }
    filter::store_results(p_, data.y, target, results);
  }

  const FilterProblem& p_;
  const int along_;
  const FilterAxis& axis_;
  const int64_t taps_;  // of the longest phase
  int across_;          // the axis whose lines share a tile, or -1
  filter::Sizes size_;  // of a tile's results
};

auto with_resampler(const FilterProblem& p, auto body) {
  return is_double(p) ? body(Resampler<double>(p)) : body(Resampler<float>(p));
}

const char* refusal(const FilterProblem& p) {
  if (!p.resamples()) return "there is no stride and no upsampling";
  if (tile_size(p) < int64_t{kTileBytes}) return kTileIsTooSmall;
  if (p.wide == DType::kInt64) return "it has no integer arithmetic";
  if (p.skips_zeros || std::any_of(p.axes, p.axes + p.rank, [](auto& a) { return a.w_step; })) {
    return "it takes one kernel, and all of its taps";
  }
  const bool is_long = phase_length(p) > kDoubleTerms * kSums * kLanes<double>;
  return is_long ? "the sums are too long to stay accurate" : nullptr;
}

void run(const FilterProblem& p, const FilterData& data, const Context& context) {
  with_resampler(p, [&]<class W>(const Resampler<W>& resampler) {
    resampler.run(data, reinterpret_cast<W*>(context.scratch));
  });
}

PreparedFilter prepare(const FilterProblem& p) {
  return with_resampler(p, [&](const auto& resampler) {
    return filter::sparing_padding(
        p, {resampler.cost(), resampler.scratch_size(), std::bind_front(run, p)});
  });
}

}  // namespace

const FilterAlgorithm kPolyphaseFilter{"polyphase", refusal, prepare};

}  // namespace pyconv::cpu::PYCONV_ISA
