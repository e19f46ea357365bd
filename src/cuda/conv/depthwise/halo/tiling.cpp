// The halo algorithm on the host: which problems it takes, and the search for a tile.
#include <algorithm>

#include "cuda/conv/costs.h"
#include "cuda/conv/depthwise/halo/arguments.h"
#include "cuda/conv/depthwise/upright.h"
#include "cuda/conv/split_k.h"
#include "cuda/device/run_length.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

using namespace halo;

// Filters of these heights have their own kernels, unless a plane of taps is too long a run of
// additions. Others go in runs of kRunSlots taps.
int run_length(DType dtype, int64_t height, int64_t width) {
  const int64_t additions = height * width * (is_complex(dtype) ? kComplexAdditions : 1);
  const bool has_kernel = height == 3 || height == 5 || height == 7;
  return has_kernel && additions <= kLongestRun<float> ? height : kRunSlots;
}

class Tiling {
 public:
  explicit Tiling(const ConvProblem& p) : p_(p), window_(upright(p.window)) {
    auto& [d, h, w] = window_.axes;
    if (p.pass == Pass::kBackwardData) {
      for (Axis& a : window_.axes) a = {a.output, a.input, a.kernel, 1, 1, a.kernel - 1 - a.before};
    }
    run = run_length(p.dtype, h.kernel, w.kernel);
    runs_ = ceil_div(h.kernel, run);
    choose_tile();
  }

  int run;
  int shared_bytes() const {
    return 16 * (halo_quads() +
                 planes_ * (weights_ ? plane_quads(size_[0], quads(), size_[2]) : filter_quads()));
  }
  bool fits() const {
    return 16.0 * planes_ * halo_quads() < kIntLimit && shared_bytes() <= most_bytes() &&
           (!weights_ || planes_ * run_count() <= kThreads);
  }
  int64_t tile_count() const { return p_.batch * tiles(0) * tiles(1) * tiles(2); }
  int64_t blocks() const { return plane_groups() * (weights_ ? split_count() : tile_count()); }

  int64_t split_length() const {
    const int64_t wanted = 6 * p_.device.multiprocessors / plane_groups();
    const int64_t affordable = p_.scratch_limit / (lanes() * p_.channels * p_.window.taps() *
                                                   size_of(wide_type(p_.dtype)));
    return ceil_div(tile_count(), std::max<int64_t>(std::min(wanted, affordable), 1));
  }
  int64_t partial_rows() const { return split_count() * lanes(); }

  TileSizes sizes() const {
    int64_t staged = planes_;
    for (int i = 0; i < kMaxAxes; ++i)
      staged *= size_[i] * (i == 1 ? strip_ : 1) + window_.axes[i].kernel - 1;
    return {1.0 * plane_groups() * tile_count(), planes_ * size_[0] * size_[1] * size_[2], staged};
  }

  Arguments arguments(const ConvData& data, void* scratch) const {
    const auto& [d, h, w] = window_.axes;
    const bool flipped = p_.pass == Pass::kBackwardData;
    const auto image = [&](bool x, int64_t Axis::* size) {
      const Strides s = x ? p_.x_strides() : p_.y_strides();
      return Planes{x ? data.x : data.y, s.outer, int(s.channel), int(s.position),
                    box_of<int>(window_, size)};
    };
    return {.source = image(!flipped, &Axis::input),
            .target = image(flipped, &Axis::output),
            .weights = weights_ ? scratch : data.w,
            .input = {p_.input.padding, window_},
            .epilogue = epilogue_arguments(p_, data),
            .flipped = flipped,
            .conjugates = p_.conjugates_w,
            .channels = int(p_.channels),
            .planes = int(planes_),
            .kernel = box_of<int>(window_, &Axis::kernel),
            .before = {int(d.before), int(h.before), int(w.before)},
            .runs = runs_,
            .tiles = {tiles(0), tiles(1), tiles(2)},
            .tile_size = {int(size_[0]), int(size_[1] * strip_), int(size_[2])},
            .plane_groups = plane_groups(),
            .halo = block(size_[0] + d.kernel - 1, halo_height(), size_[2] + w.kernel - 1),
            .strips = block(size_[0], size_[1], size_[2]),
            .second_quad = int(halo_quads()),
            .filter_quads = int(filter_quads()),
            .gradient = block(size_[0], quads(), size_[2]),
            .lanes = lanes(),
            .tile_count = int(tile_count()),
            .split_length = weights_ ? int(split_length()) : 0};
  }

 private:
  // Two blocks of this size still share one of Hopper's multiprocessors.
  int most_bytes() const { return std::min(p_.device.shared_bytes, 99 << 10); }

  // Four blocks share a multiprocessor, unless a large halo would leave them little else.
  int target_bytes() const {
    const int64_t filter_bytes = window_.taps() * size_of(wide_type(p_.dtype));
    return filter_bytes > 2 << 10 ? most_bytes() : 52 << 10;
  }

  int64_t extent(int i) const { return ceil_div(window_.axes[i].output, i == 1 ? strip_ : 1); }
  int64_t tiles(int i) const { return ceil_div(extent(i), size_[i]); }
  int64_t plane_groups() const { return ceil_div(p_.channels, planes_); }
  int64_t split_count() const { return ceil_div(tile_count(), split_length()); }
  int64_t run_count() const { return window_.depth().kernel * runs_ * window_.width().kernel; }
  // Eight lanes share a 16-byte access, and meet in no bank if they have the same taps.
  int64_t lanes() const {
    const int64_t most = std::max<int64_t>(kThreads / (planes_ * run_count()), 1);
    return across_ || most < 8 ? most : most / 8 * 8;
  }

  // Odd strides keep the lanes of a 16-byte access in different banks.
  static int64_t plane_quads(int64_t d, int64_t h, int64_t w) { return (d * w * (h | 1)) | 1; }
  int64_t quads() const { return size_[1] * kStripBytes / 16; }
  // A last, short run reads on past the column, and uses none of that.
  int64_t halo_height() const {
    return quads() + ceil_div(window_.height().kernel - 1, strip_ / 4);
  }
  int64_t halo_quads() const {
    return planes_ * plane_quads(size_[0] + window_.depth().kernel - 1, halo_height(),
                                 size_[2] + window_.width().kernel - 1);
  }
  int64_t filter_quads() const { return (run_count() * kRunSlots / (strip_ / 4)) | 1; }
  Block block(int64_t d, int64_t h, int64_t w) const {
    return {across_ ? planes_ : 1,     {d, h, w},        int(planes_ * d * h * w),
            int(plane_quads(d, h, w)), int(w * (h | 1)), int(h | 1)};
  }

  // Grows the tile on whichever axis most reduces the share of its halo, until memory is full.
  void choose_tile() {
    const int64_t target_strips = 2 * kThreads;
    const auto grow = [&](int64_t& size, int64_t whole) {
      const int64_t old = size, pieces = ceil_div(whole, size);
      if (pieces > 1) size = ceil_div(whole, std::min(pieces - 1, ceil_div(pieces * 3, 4)));
      const bool helps = size > old && fits() && shared_bytes() <= target_bytes() &&
                         planes_ * size_[0] * size_[1] * size_[2] <= target_strips;
      if (!helps) size = old;
      return helps;
    };
    // Neighbouring threads should touch a sector's worth of memory, or more.
    if (across_) planes_ = std::min<int64_t>(p_.channels, 32 / size_of(p_.dtype));
    while (planes_ > 1 && !fits()) planes_ /= 2;
    while (!across_ && size_[2] < 28 && grow(size_[2], extent(2))) continue;

    for (bool open[kMaxAxes] = {true, true, true}; open[0] || open[1] || open[2];) {
      const auto waste = [&](int i) {
        return open[i] ? (window_.axes[i].kernel - 0.5) / (size_[i] * (i == 1 ? strip_ : 1)) : -1;
      };
      const int axis = std::ranges::max({0, 1, 2}, {}, waste);
      open[axis] = grow(size_[axis], extent(axis));
    }
    while (!across_ && grow(planes_, p_.channels)) continue;
  }

  const ConvProblem p_;
  Window window_;
  const bool weights_ = p_.pass == Pass::kBackwardWeight;
  const bool across_ = p_.x_order == Order::kChannelsLast && p_.channels > 1;
  const int strip_ = kStripBytes / size_of(wide_type(p_.dtype));
  int64_t runs_, planes_ = 1, size_[kMaxAxes] = {1, 1, 1};  // the height counts strips
};

const char* refusal(const ConvProblem& p) {
  if (p.group_channels() > 1 || p.group_filters() > 1) return "it is only for depthwise layers";
  int64_t padded = p.channels;
  for (const Axis& axis : p.window.axes) {
    if (axis.stride > 1 || axis.dilation > 1) return "it takes no stride or dilation";
    padded = std::min<double>(
        1.0 * padded * (std::max(axis.input, axis.output) + 2 * axis.kernel + axis.before),
        kIntLimit);
  }
  if (padded >= kIntLimit || p.window.taps() > 1 << 14)
    return "a sample or the filter is too large";
  const Tiling tiling(p);
  if (!tiling.fits()) return "the filter is too large for a block";
  if (tiling.tile_count() >= kIntLimit || tiling.blocks() >= kIntLimit)
    return "the batch is too large";
  return nullptr;
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass != Pass::kBackwardWeight) return PaddingTerms(p).scratch_size;
  return PartialSums::bytes(p.dtype, p.channels * p.window.taps(), Tiling(p).partial_rows());
}

bool fuses_input(const ConvProblem& p) {
  return fuses_shallow_padding(p) || fuses_padding_terms(p, kHalo);
}

ConvRun prepare(const ConvProblem& p) {
  const Tiling tiling(without_padding_terms(p));
  const PaddingTerms terms(p, true);
  const Kernel kernel = kernel_for(p.dtype, p.pass, tiling.run);
  return [=](const ConvData& data, const Context& context) {
    Arguments a = tiling.arguments(data, context.scratch);
    a.padding_terms = terms.make(p, data, context.scratch, context);
    launch(kernel, {tiling.blocks(), kThreads, tiling.shared_bytes()}, context, a);
    if (p.pass == Pass::kBackwardWeight) sum_weight_splits(p, data, tiling.partial_rows(), context);
  };
}

}  // namespace

TileSizes halo::tile_sizes(const ConvProblem& p) { return Tiling(p).sizes(); }

const ConvAlgorithm kHalo{.name = "halo",
                          .refusal = refusal,
                          .reluctance = by_cost<kHalo>,
                          .scratch_size = scratch_size,
                          .mixes_orders = true,
                          .takes_complex = true,
                          .fuses_input = fuses_input,
                          .fuses_epilogue = fuses_any_epilogue,
                          .prepare = prepare};

}  // namespace pyconv::cuda
