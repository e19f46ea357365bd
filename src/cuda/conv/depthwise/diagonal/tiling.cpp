#include <cmath>

#include "cuda/card.h"
#include "cuda/conv/costs.h"
#include "cuda/conv/depthwise/diagonal/arguments.h"
#include "cuda/conv/split_k.h"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace diagonal {
namespace {

// The most terms that a tensor core may add in a row. It truncates, and then loses no more than
// rounding the terms to their type would.
int64_t longest_sum(DType dtype) { return dtype == DType::kFloat16 ? 8192 : 16384; }
constexpr int kMostTaps = 4096;

class Tiling {
 public:
  explicit Tiling(const ConvProblem& p) : p_(p), window_(p.window) {
    if (p.pass == Pass::kBackwardData) {
      for (Axis& a : window_.axes) a = {a.output, a.input, a.kernel, 1, 1, a.kernel - 1 - a.before};
    }
    const auto& [d, h, w] = window_.axes;
    for (const int rows : {5, 3}) {
      if (round_up(h.kernel, rows) * (rows + 1.0) / rows <
          round_up(h.kernel, patch_rows_) * (patch_rows_ + 1.0) / patch_rows_) {
        patch_rows_ = rows;
      }
    }
    const int64_t columns = weights_ ? w.kernel : w.kernel + 1;
    const int widest = weights_ ? 2 * kGradientColumns : kFilterColumns;
    patches_ = {d.kernel, ceil_div(h.kernel, patch_rows_), ceil_div(columns, widest)};
    patch_columns_ = round_up(std::min<int64_t>(columns, widest), 2);

    double least = INFINITY;
    for (const int rows : {8, 7}) {
      for (int pairs = 1; pairs <= kStrips; ++pairs) {
        for (int bands = 1; pairs * bands <= kStrips; ++bands) {
          for (int samples = 1; pairs * bands * samples <= kStrips; ++samples) {
            const Shape shape{rows, pairs, bands, samples};
            const double own = cost(shape);
            if (own < least) least = own, shape_ = shape;
          }
        }
      }
    }
  }

  int64_t tile_count() const { return tile_count(shape_); }

  // Whether every strip of every tile lies within y.
  bool is_exact() const {
    return tile_count() * kStrips * 2 * shape_.rows == p_.batch * window_.outputs();
  }

  int64_t walkers() const {
    if (!weights_) return tile_count();
    const int64_t room = std::max<int64_t>(2 * p_.device.multiprocessors / blocks_each(), 1);
    const int64_t most_tiles = longest_sum(p_.dtype) / (kStrips * 2 * 8);
    return ceil_div(tile_count(), std::min(ceil_div(tile_count(), room), most_tiles));
  }

  ConvRun prepare(const Margins& margins) const {
    const auto& [d, h, w] = window_.axes;
    const bool flipped = p_.pass == Pass::kBackwardData;
    const Arguments fixed{
        .x = {nullptr, p_.channels * window_.inputs(), int(d.input), int(h.input), int(w.input)},
        .y = {nullptr, p_.channels * window_.outputs(), int(d.output), int(h.output),
              int(w.output)},
        .input = {p_.input.padding, window_},
        .flipped = flipped,
        .batch = int(p_.batch),
        .channels = int(p_.channels),
        .kernel = {int(d.kernel), int(h.kernel), int(w.kernel)},
        .before = {int(d.before), int(h.before), int(w.before)},
        .pairs = shape_.pairs,
        .bands = shape_.bands,
        .samples = shape_.samples,
        .tiles = tiles(shape_),
        .patches = patches_,
        .channel_blocks = channel_blocks_,
        .walkers = int(walkers()),
        .tile_count = int(tile_count()),
        .x_staging = x_staging(shape_),
        .y_staging = staging(shape_, 0, 0),
        .second_part = second_part(shape_),
        .stage_size = stage_size(shape_)};
    const Kernel kernel = kernel_for(p_.dtype, p_.pass, shape_.rows, patch_rows_);
    const Grid grid{walkers() * blocks_each(), (weights_ ? 64 : 32) * kSlices, shared_size(shape_)};
    return [=, p = p_, weights = weights_](const ConvData& data, const Context& context) {
      Arguments a = fixed;
      a.x.data = flipped ? data.y : data.x, a.y.data = flipped ? data.x : data.y;
      a.weights = weights ? context.scratch : data.w;
      a.epilogue = epilogue_arguments(p, data);
      a.margins = margins.at(data, context.scratch);
      launch(kernel, grid, context, a);
      if (!weights) return a.margins.fold(context);
      // Where a tile overhangs y, its zeros meet x.
      PartialSums partials(p.dtype, context.scratch, p.channels * p.window.taps());
      partials.begin_kernel(a.walkers, context);
      partials.sum_into_weights(p, data, context, p.input.is_plain());
    };
  }

 private:
  struct Shape {
    int rows, pairs, bands, samples;
  };

  int64_t blocks_each() const { return channel_blocks_ * (weights_ ? patches_.volume() : 1); }
  Box<int> tiles(const Shape& s) const {
    const auto& [d, h, w] = window_.axes;
    return {d.output, ceil_div(h.output, s.bands * s.rows), ceil_div(w.output, 2 * s.pairs)};
  }
  int64_t tile_count(const Shape& s) const {
    return ceil_div(p_.batch, s.samples) * tiles(s).volume();
  }

  // Rows and samples are padded so that consecutive strips lie in consecutive banks, if they can.
  static Staging staging(const Shape& s, int more_rows, int more_columns) {
    const int rows = s.bands * s.rows + more_rows, columns = 2 * s.pairs + more_columns;
    int row_size = columns / 2 * kPairSize;
    while (s.bands > 1 && s.rows % 2 && (row_size * s.rows - s.pairs * kPairSize) % 128 != 0)
      row_size += 16;
    const int misfit = floor_mod(s.bands * s.pairs * kPairSize - rows * row_size, 128);
    return {rows, columns, row_size, rows * row_size + misfit};
  }
  Staging x_staging(const Shape& s) const {
    return staging(s, patch_rows_ - 1, patch_columns_ - (weights_ ? 0 : 2));
  }
  int second_part(const Shape& s) const {
    const int x_size = s.samples * x_staging(s).sample_size;
    return weights_ ? x_size + 16 : std::max(x_size, s.rows * kStrips * kSumsSize);
  }
  int shared_size(const Shape& s) const {
    return weights_ ? 2 * stage_size(s) + kTableSize : stage_size(s);
  }
  int stage_size(const Shape& s) const {
    return second_part(s) +
           (weights_ ? s.samples * staging(s, 0, 0).sample_size : (patch_columns_ + 1) * 32 * 16);
  }

  // In cycles of a multiprocessor, for one patch and one block of channels.
  double cost(const Shape& s) const {
    if (shared_size(s) > std::min(p_.device.shared_bytes, weights_ ? 113 << 10 : 56 << 10))
      return INFINITY;
    const Staging x = x_staging(s);
    const double products = 0.8 * kSlices * s.rows * patch_rows_ * patch_columns_;
    // A tile that lacks some strips reads the first in their place, and so meets bank conflicts.
    const double conflicts = s.pairs * s.bands * s.samples < kStrips ? 1.08 : 1;
    return tile_count(s) * (products + 2.0 * s.samples * x.rows * x.columns + 300) * conflicts;
  }

  const ConvProblem p_;
  Window window_;
  const bool weights_ = p_.pass == Pass::kBackwardWeight;
  const int64_t channel_blocks_ = ceil_div(p_.channels, 8 * kSlices);
  int patch_rows_ = 7, patch_columns_;
  Box<int> patches_;
  Shape shape_{8, 1, 1, 1};
};

const char* refusal(const ConvProblem& p) {
  if (p.group_channels() > 1 || p.group_filters() > 1) return "it is only for depthwise layers";
  if (!is_16_bit(p.dtype)) return "it takes only 16-bit types";
  if (!is_ampere_or_later(p.device)) return "it needs the tensor cores of sm_80 or later";
  if (p.x_order != Order::kChannelsLast || p.y_order != Order::kChannelsLast || !p.aligned ||
      p.channels % 8 != 0) {
    return "it needs channels-last memory, with channels that fill aligned 16-byte words";
  }
  double pixels = 1;
  for (const Axis& a : p.window.axes) {
    if (a.stride > 1 || a.dilation > 1) return "it takes no stride or dilation";
    pixels *= std::max(a.input, a.output) + std::abs(a.before) + a.kernel;
  }
  if (p.window.taps() > kMostTaps) return "the filter is too large";
  return pixels * std::max(p.channels, p.batch) < kIntLimit / 2
             ? nullptr
             : "the image or the batch is too large";
}

size_t scratch_size(const ConvProblem& p) {
  if (p.pass != Pass::kBackwardWeight) return Margins(p).scratch_size();
  return PartialSums::bytes(p.dtype, p.channels * p.window.taps(), Tiling(p).walkers());
}

// Its copies fill only zeros. The repair of a weight knows no padding mode, so a weight gradient's
// tiles must not overhang.
bool fuses_input(const ConvProblem& p) {
  if (has_margins(p)) return fuses_margins(p, kDiagonal);
  return p.input.padding.mode != PaddingMode::kConstant && fuses_shallow_padding(p) &&
         (p.pass == Pass::kForward || Tiling(p).is_exact());
}

}  // namespace
}  // namespace diagonal

const ConvAlgorithm kDiagonal{.name = "diagonal",
                              .refusal = diagonal::refusal,
                              .reluctance = by_cost<kDiagonal>,
                              .scratch_size = diagonal::scratch_size,
                              .mixes_orders = true,
                              .fuses_input = diagonal::fuses_input,
                              .fuses_epilogue = fuses_any_epilogue,
                              .prepare = [](const ConvProblem& p) {
                                return diagonal::Tiling(with_margins(p)).prepare(Margins(p));
                              }};

}  // namespace pyconv::cuda
