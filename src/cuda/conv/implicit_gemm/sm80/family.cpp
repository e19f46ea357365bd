// Chooses the tiles of the portable kernels, and describes products to them.
#include <cmath>

#include "cuda/card.h"
#include "cuda/conv/implicit_gemm/sm80/arguments.h"

namespace pyconv::cuda::implicit {
namespace {

// A step of a tile costs its width, plus this much for fetching its patches.
int patch_cost(const Product& p) {
  if (p.math == Math::kFloat64) return has_fast_float64(p.device) ? 12 : 1;
  return p.math <= Math::k3xTf32 ? 24 : 96;
}

int shared_bytes(const Product& p, int width, int stages) {
  const bool weights = p.pass == Pass::kBackwardWeight;
  const int bytes = stages * (kTileRows * kRowBytes +
                              parts(p.math) * second_operand_bytes(p.math, width, weights));
  if (weights) return bytes;
  const int rows = stages == kMostStages ? Reuse::kMostRows : kTileRows;
  return std::max<int>(bytes + rows * sizeof(PatchMatrix::Part), epilogue_bytes(p.math, width));
}

// Four warps cannot keep a multiprocessor busy, so a block should leave room for another.
bool leaves_room(const Product& p, int width, int stages) {
  return blocks_that_fit(p.device, shared_bytes(p, width, stages)) >= 2;
}

// Turing's copies are not asynchronous, so more stages would gain it nothing.
int choose_stages(const Product& p, int width) {
  if (!is_ampere_or_later(p.device)) return 1;
  if (p.device.architecture == 90) return kMostStages;  // see stage_count
  return leaves_room(p, width, kMostStages) ? kMostStages : 2;
}

int64_t steps_over_pixels(const Product& p) { return ceil_div(p.rows(), 8 * p.chunk()); }

// Reuses patches if every phase can, and if that means less traffic in shared memory.
Reuse choose_reuse(const Product& p, int width) {
  const auto& [d, h, w] = p.window.axes;
  const TapAxis taps(w);
  const int64_t uses = w.kernel / taps.period(), line = p.pixels(w);
  if (uses < 2 || w.kernel % taps.period() != 0 || uses * taps.spacing() > Reuse::kMostRows)
    return {};
  // Narrow pixels are fetched faster in a run of taps.
  if (p.channels < 4 * p.chunk()) return {};
  Reuse reuse{int(uses), p.by_phases() ? 1 : int{taps.period()}, taps.spacing()};
  const int64_t lines = kTileRows % line == 0 || line % kTileRows == 0
                            ? ceil_div(kTileRows, line)
                            : ceil_div(kTileRows - 1, line) + 1;
  reuse.rows = kTileRows + lines * reuse.extra();

  const int64_t chunks = p.most_taps(d) * p.most_taps(h) * p.most_taps(w) * p.channels / p.chunk();
  const int rest_of_step = kTileRows / 2 + width * (p.math <= Math::k3xTf32 ? 8 : 2);
  const int64_t with = ceil_div(chunks / uses, 8) * (uses * rest_of_step + reuse.rows);
  const int64_t without = ceil_div(chunks, 8) * (rest_of_step + kTileRows);
  return reuse.rows <= Reuse::kMostRows && with < without ? reuse : Reuse{};
}

PatchMatrix patches(const Product& p, const ImagePiece& image, const Reuse& reuse) {
  const int chunks = p.channels / p.chunk();
  PatchMatrix matrix{.data = image.data,
                     .sample_stride = int(image.strides.outer / p.chunk()),
                     .group_stride = chunks,
                     .chunks = chunks,
                     .by_phases = p.by_phases(),
                     .uses = reuse.uses};
  int64_t pixels[kMaxAxes];
  for (int i = kMaxAxes - 1, stride = image.strides.position / p.chunk(), shift = 0; i >= 0; --i) {
    const Axis& a = p.window.axes[i];
    const TapAxis phases(a);
    const bool is_width = i == kMaxAxes - 1;
    const int64_t taps = p.most_taps(a) / (is_width ? reuse.uses : 1);
    matrix.axes[i] = {.length = int(p.length(a)),
                      .stride = stride,
                      .row_step = int(p.by_phases() ? 1 : a.stride),
                      .origin = int(-a.before),
                      .tap_step = p.by_phases() ? phases.spacing() : a.dilation,
                      .taps = {taps, std::max<int64_t>(taps - 1, 1)},
                      .guard = int(std::bit_ceil(uint64_t(taps))),
                      .shift = shift,
                      .phases = phases};
    pixels[i] = p.pixels(a) + (is_width ? reuse.extra() : 0);
    matrix.guards |= matrix.axes[i].guard * 0x10001u << shift;
    shift += std::bit_width(unsigned(matrix.axes[i].guard));
    stride *= matrix.axes[i].length;
  }
  matrix.pixels = {pixels[0], pixels[1], pixels[2]};
  matrix.rows = p.batch * matrix.pixels.volume();
  return matrix;
}

class PortableKernel final : public Kernel {
 public:
  PortableKernel(const Architecture& architecture, const Product& p, int64_t most_splits)
      : architecture_(architecture), p_(p) {
    choose_width();
    if (p.pass == Pass::kBackwardWeight) choose_splits(most_splits);
  }

  void make_image(const ImagePiece& source, const void* weights, const Destination& result, void*,
                  const Context& context) const override {
    const Product& p = p_;
    const int row = p.patch() / p.chunk(), group = row * p.columns;
    const Reuse reuse = stages_ == kMostStages ? choose_reuse(p, width_) : Reuse{};
    const ImageProduct product{patches(p, source, reuse),
                               {weights, row, group, group * p.groups},
                               reuse,
                               box_of<int>(p.window, &Axis::kernel),
                               result,
                               ceil_div(p.columns, width_),
                               p.groups,
                               p.phases(),
                               stages_};
    const int64_t blocks =
        ceil_div(p.rows(), kTileRows) * product.column_tiles * p.groups * product.phases.volume();
    architecture_.image_product(p.math, width_, grid(blocks), product, context);
  }

  void add_to_weights(const WeightOperands& operands, const Context& context) const override {
    const Product& p = p_;
    const int steps = steps_over_pixels(p), chunk = p.chunk();
    const ImagePiece& y = operands.y;
    DenseMatrix gradient;
    int sample_chunks = 8 * steps, sample_stride = 0;
    if (operands.form == GradientForm::kChannelsLast) {
      gradient = {y.data, int(y.strides.position / chunk), ceil_div(p.columns, chunk)};
    } else if (operands.form == GradientForm::kPackedRows) {
      gradient = {y.data, 8 * steps, 8 * steps * p.columns, 8 * steps * p.columns * p.groups};
    } else {
      const int row = y.strides.channel / chunk;
      gradient = {y.data, row, row * p.columns};
      sample_chunks = y.size.volume() / chunk;
      sample_stride = y.strides.outer / chunk;
    }
    const WeightProduct product{patches(p, operands.x, {}),
                                gradient,
                                sample_chunks,
                                sample_stride,
                                p.columns,
                                operands.partials,
                                operands.accumulate,
                                ceil_div(p.columns, width_),
                                ceil_div(p.patch(), kTileRows),
                                p.groups,
                                ceil_div(steps, operands.splits),
                                stages_};
    architecture_.weight_product(p.math, width_, grid(weight_tiles() * operands.splits), product,
                                 context);
  }

 private:
  Grid grid(int64_t blocks) const { return {blocks, kThreads, shared_bytes(p_, width_, stages_)}; }

  void choose_width() {
    const bool weights = p_.pass == Pass::kBackwardWeight;
    const double phases = p_.phases().volume(), steps = p_.patch() / phases / (8 * p_.chunk());
    const double row_tiles = p_.groups * (weights ? 1e6 : phases * p_.rows() / kTileRows);
    const int narrowest = weights ? kNarrowestWeightTile : architecture_.narrowest_tile;
    cost = INFINITY;
    for (int width = kWidestTile; width >= narrowest; width /= 2) {
      const int stages = choose_stages(p_, width);
      if (width > narrowest && !leaves_room(p_, width, stages)) continue;
      const double tiles =
          std::max(row_tiles * ceil_div(p_.columns, width), 1.5 * p_.device.multiprocessors);
      const double time = tiles * (width + patch_cost(p_)) * (steps + (p_.scatters() ? 8 : 3));
      if (time < cost) cost = time, width_ = width, stages_ = stages;
    }
  }

  void choose_splits(int64_t most) {
    constexpr int kStepsToStartAndFinish = 12;
    const int64_t tiles = weight_tiles(), steps = steps_over_pixels(p_);
    const int64_t resident =
        p_.device.multiprocessors *
        std::clamp(blocks_that_fit(p_.device, shared_bytes(p_, width_, stages_)), 1,
                   resident_blocks(p_.math, width_));
    std::pair<int64_t, int64_t> best{INT64_MAX, 1};
    for (int waves = 1; waves <= 4; ++waves) {
      const int64_t count =
          std::max<int64_t>(std::min({waves * resident / tiles, steps / 4, most}), 1);
      const int64_t time =
          ceil_div(tiles * count, resident) * (steps / count + kStepsToStartAndFinish);
      best = std::min(best, {time, count});
    }
    splits = best.second;
  }

  int64_t weight_tiles() const {
    return ceil_div(p_.patch(), kTileRows) * ceil_div(p_.columns, width_) * p_.groups;
  }

  const Architecture& architecture_;
  const Product p_;
  int width_, stages_;
};

// Tensor cores can transpose 16-bit operands only. They truncate a y that was not packed.
GradientForm gradient_form(const Product& p, bool in_place, bool) {
  if (element_size(p.math) == 2) return GradientForm::kChannelsLast;
  return in_place && p.math != Math::k3xTf32 ? GradientForm::kChannelsFirst
                                             : GradientForm::kPackedRows;
}

template <const Architecture& kArchitecture>
constexpr Family family() {
  return {.refusal = [](const Product& p) -> const char* {
            if (&kArchitecture == &kHopperKernels && p.device.architecture != 90)
              return "it needs a Hopper GPU";
            return field_bits(p.window, p.by_phases()) > 16 ? "the filter has too many taps"
                                                            : nullptr;
          },
          .kernel = [](const Product& p, int64_t most_splits) -> std::unique_ptr<Kernel> {
            return std::make_unique<PortableKernel>(kArchitecture, p, most_splits);
          },
          .gradient_form = gradient_form};
}

}  // namespace

const Family kSm80 = family<kPortableKernels>(), kSm80OnHopper = family<kHopperKernels>();

}  // namespace pyconv::cuda::implicit
