// Runs a pass as implicit products: packs what must be packed, a piece at a time, and describes
// each piece to the kernels. lowering.h has the overview.
#include <utility>

#include "cuda/conv/implicit/arguments.h"
#include "cuda/conv/implicit/packing.h"
#include "cuda/conv/pieces.h"
#include "cuda/cublas.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace implicit {
namespace {

// The most terms that a block adds in float32 without losing accuracy.
constexpr int64_t kLongestSum = 1 << 16;

class Job {
 public:
  Job(const ConvProblem& p, const Architecture& architecture)
      : p_(p), architecture_(architecture), lowering_(p, architecture.widths) {}

  const char* refusal() const {
    if (field_bits(lowering_.fold(p_.window), backward_) > 16)
      return "the filter has too many taps";
    if (packed_weight_count() >= kIntLimit / 4) return "there are too many weights";
    if (!weights_ && patch_size() > kLongestSum) return "a sum has more than 65536 terms";
    return can_run(pieces().largest()) ? nullptr : "a row of the image is too large";
  }
  size_t scratch_size() const { return lay_out(pieces().largest(), nullptr).size; }

  void run(const ConvData& data, const Context& context) const {
    const Pieces all = pieces();
    const Scratch scratch = lay_out(all.largest(), context.scratch);
    if (packs_weights()) pack_weights(p_, lowering_, data.w, scratch.weights, context);
    all.for_each([&](const Piece& piece) {
      (this->*(weights_ ? &Job::add_to_weights : &Job::make_image))(piece, data, scratch, context);
    });
    if (weights_) finish_weights(p_, data, lowering_, scratch.partials, scratch.slices, context);
  }

 private:
  // ---- Sizes ----

  int64_t patch_size() const {
    return lowering_.fold(p_.window).taps() * lowering_.source_channels(p_.pass);
  }
  int64_t packed_weight_count() const {
    return int64_t{lowering_.groups} * lowering_.columns(p_.pass) * patch_size();
  }
  int parts() const { return lowering_.math == Math::kSplit ? 2 : 1; }
  int step_depth() const { return 8 * lowering_.chunk; }
  int64_t column_tiles() const {
    return ceil_div(lowering_.columns(p_.pass), lowering_.tile_width);
  }
  int64_t weight_tiles() const {
    return ceil_div(patch_size(), kTileRows) * column_tiles() * lowering_.groups;
  }

  Folding unfolded_filters() const { return {{1, 1, 1}, lowering_.filters, true}; }
  // Whether the kernels can read x, or y, where it is.
  bool is_ready(bool x) const {
    const Folding folding = x ? lowering_.folding : unfolded_filters();
    const Order order = x ? p_.x_order : p_.y_order;
    return p_.aligned && order == Order::kChannelsLast && folding.phases.volume() == 1 &&
           folding.channels % lowering_.chunk == 0;
  }
  bool packs_weights() const {
    return !weights_ && (backward_ || !p_.aligned || p_.dtype == DType::kFloat32 ||
                         !lowering_.keeps_weights(p_));
  }

  // The elements of a piece's packed x, or y.
  int64_t packed_count(const Piece& piece, bool x) const {
    if (x) {
      Window window = piece.window;
      for (Axis& axis : window.axes)
        axis.before = axis.stride - 1;  // the shift that needs most room
      return piece.batch * lowering_.fold(window).inputs() * lowering_.groups *
             round_up(lowering_.folding.count(), lowering_.chunk);
    }
    const int64_t pixels = piece.batch * piece.window.outputs();
    if (weights_ && !is_16_bit(p_.dtype))
      return round_up(pixels, step_depth()) * p_.filters * parts();
    return pixels * lowering_.groups * round_up(lowering_.filters, lowering_.chunk);
  }

  struct Scratch {
    void *weights = nullptr, *partials = nullptr, *x = nullptr, *y = nullptr;
    int slices = 1;
    size_t size;
  };

  bool packs_x() const { return !backward_ && !is_ready(true); }
  bool packs_y(const Piece& largest) const {
    if (p_.pass == Pass::kForward) return false;
    if (backward_ || is_16_bit(p_.dtype)) return !is_ready(false);
    // Channels-first y already has a row for each filter. For TF32, tensor cores then truncate it.
    const bool whole_samples = largest.window.outputs() == p_.window.outputs();
    return lowering_.math == Math::kSplit || p_.y_order != Order::kChannelsFirst || !p_.aligned ||
           !whole_samples || p_.window.outputs() % lowering_.chunk != 0;
  }

  // The operand that the other pass of a backward call reads too, dy, comes first.
  Scratch lay_out(const Piece& largest, std::byte* base) const {
    Arena arena(base);
    Scratch scratch;
    const int size = size_of(p_.dtype);
    const bool x_first = p_.preceded_by != Pass::kBackwardData;
    for (const bool x : {x_first, !x_first}) {
      if (x ? packs_x() : packs_y(largest))
        (x ? scratch.x : scratch.y) = arena.take(packed_count(largest, x) * size);
    }
    if (packs_weights()) scratch.weights = arena.take(packed_weight_count() * parts() * size);
    if (weights_) {
      const int64_t slice_bytes = packed_weight_count() * size_of(wide_type(p_.dtype));
      const int64_t steps = ceil_div(largest.batch * largest.window.outputs(), step_depth());
      // Partial sums should not outweigh the operands.
      const int64_t operand_bytes = p_.batch * (p_.x_strides().outer + p_.y_strides().outer) * size;
      const int64_t room = std::min<int64_t>(p_.scratch_limit / 3, operand_bytes);
      scratch.slices = choose_slices(device_info(p_.device), lowering_, weight_tiles(), steps,
                                     room / slice_bytes);
      scratch.partials = arena.take(scratch.slices * slice_bytes);
    }
    scratch.size = arena.size();
    return scratch;
  }

  // Whether the pass before left in the scratch just what packing x, or y, would put there.
  bool is_already_packed(bool x) const {
    if (p_.preceded_by != (x ? Pass::kForward : Pass::kBackwardData)) return false;
    ConvProblem problem = p_;
    problem.pass = *std::exchange(problem.preceded_by, std::nullopt);
    const Job before(problem, architecture_);
    const bool same_form = !x || before.lowering_.folding.count() == lowering_.folding.count();
    return same_form && before.pieces().count() == 1 && pieces().count() == 1;
  }

  // Whether the piece's offsets fit an int, with room for its tiles to overhang.
  bool can_run(const Piece& piece) const {
    const int64_t spread = (piece.batch - 1) * std::max(p_.x_strides().outer, p_.y_strides().outer);
    return std::max({2 * spread, packed_count(piece, true), packed_count(piece, false)}) <
           kIntLimit / 2;
  }
  Pieces pieces() const {
    return Pieces(p_, [&](const Piece& piece) {
      if (!can_run(piece)) return false;
      const Scratch scratch = lay_out(piece, nullptr);
      const bool accurate =
          !weights_ || piece.batch * piece.window.outputs() <= kLongestSum * scratch.slices;
      return accurate && scratch.size <= p_.scratch_limit;
    });
  }

  // ---- Describing a piece ----

  int64_t pixels_per_phase(const Axis& a) const {
    return backward_ ? ceil_div(a.input, a.stride) : a.output;
  }
  int64_t taps_per_phase(const Axis& a) const {
    return backward_ ? ceil_div(a.kernel, TapAxis(a).period()) : a.kernel;
  }

  // Reuses patches if every phase can, and if that means less traffic in shared memory.
  Reuse choose_reuse(const Window& folded) const {
    const auto& [d, h, w] = folded.axes;
    const TapAxis taps(w);
    const int64_t uses = w.kernel / taps.period(), line = pixels_per_phase(w);
    if (uses < 2 || w.kernel % taps.period() != 0 || uses * taps.spacing() > Reuse::kMostRows)
      return {};
    // Narrow pixels are fetched faster in a run of taps.
    if (lowering_.source_channels(p_.pass) < 4 * lowering_.chunk) return {};
    if (!can_reuse(lowering_.math, lowering_.tile_width)) return {};
    Reuse reuse{int(uses), backward_ ? 1 : int{taps.period()}, taps.spacing()};
    const int64_t lines = kTileRows % line == 0 || line % kTileRows == 0
                              ? ceil_div(kTileRows, line)
                              : ceil_div(kTileRows - 1, line) + 1;
    reuse.rows = kTileRows + lines * reuse.extra();

    const int64_t chunks = taps_per_phase(d) * taps_per_phase(h) * taps_per_phase(w) *
                           lowering_.source_channels(p_.pass) / lowering_.chunk;
    const int rest_of_step =
        kTileRows / 2 + lowering_.tile_width * (lowering_.math <= Math::kSplit ? 8 : 2);
    const int64_t with = ceil_div(chunks / uses, 8) * (uses * rest_of_step + reuse.rows);
    const int64_t without = ceil_div(chunks, 8) * (rest_of_step + kTileRows);
    return reuse.rows <= Reuse::kMostRows && with < without ? reuse : Reuse{};
  }

  ImageView view(const Piece& piece, const ConvData& data, bool x) const {
    const Strides strides = x ? p_.x_strides() : p_.y_strides();
    const int64_t offset = strides.at(piece.sample, 0, x ? piece.first_input : piece.first_output);
    return {static_cast<std::byte*>(x ? data.x : data.y) + offset * size_of(p_.dtype), strides,
            int(piece.batch), box_of<int>(piece.window, x ? &Axis::input : &Axis::output)};
  }

  // The piece's x, or y, as a channels-last image; it is packed into `buffer` unless that is null.
  ImageView channels_last(const Piece& piece, const ConvData& data, bool x, void* buffer,
                          const Context& context) const {
    const ImageView from = view(piece, data, x);
    if (!buffer) return from;
    const Folding folding = x ? lowering_.folding : unfolded_filters();
    const Box<int> size = x ? box_of<int>(lowering_.fold(piece.window), &Axis::input) : from.size;
    if (!is_already_packed(x)) {
      pack_image(p_.dtype, from, folding, lowering_.shift(piece.window), size, lowering_.groups,
                 buffer, context);
    }
    const int channels = lowering_.groups * round_up(folding.count(), lowering_.chunk);
    return {buffer, Strides::of(Order::kChannelsLast, channels, size.volume()), from.batch, size};
  }

  PatchMatrix patches(const Piece& piece, const Reuse& reuse, const ConvData& data,
                      const Scratch& scratch, const Context& context) const {
    const ImageView image =
        channels_last(piece, data, !backward_, backward_ ? scratch.y : scratch.x, context);
    const Window window = lowering_.fold(piece.window);
    const int chunks = lowering_.source_channels(p_.pass) / lowering_.chunk;
    PatchMatrix matrix{.data = image.data,
                       .sample_stride = int(image.strides.outer / lowering_.chunk),
                       .group_stride = chunks,
                       .chunks = chunks,
                       .by_phases = backward_,
                       .uses = reuse.uses};
    int64_t pixels[kMaxAxes];
    for (int i = kMaxAxes - 1, stride = image.strides.position / lowering_.chunk, shift = 0; i >= 0;
         --i) {
      const Axis& a = window.axes[i];
      const TapAxis phases(a);
      const bool is_width = i == kMaxAxes - 1;
      const int64_t taps = taps_per_phase(a) / (is_width ? reuse.uses : 1);
      matrix.axes[i] = {.length = int(backward_ ? a.output : a.input),
                        .stride = stride,
                        .row_step = int(backward_ ? 1 : a.stride),
                        .origin = int(-a.before),
                        .tap_step = backward_ ? phases.spacing() : a.dilation,
                        .taps = {taps, std::max<int64_t>(taps - 1, 1)},
                        .guard = int(std::bit_ceil(uint64_t(taps))),
                        .shift = shift,
                        .phases = phases};
      pixels[i] = pixels_per_phase(a) + (is_width ? reuse.extra() : 0);
      matrix.guards |= matrix.axes[i].guard * 0x10001u << shift;
      shift += std::bit_width(unsigned(matrix.axes[i].guard));
      stride *= matrix.axes[i].length;
    }
    matrix.pixels = {pixels[0], pixels[1], pixels[2]};
    matrix.rows = piece.batch * matrix.pixels.volume();
    return matrix;
  }

  Destination destination(const Piece& piece, const ConvData& data) const {
    const ImageView to = view(piece, data, backward_);
    const auto& [d, h, w] = piece.window.axes;
    const Window folded = lowering_.fold(piece.window);
    const Box<int> pixels{pixels_per_phase(folded.depth()), pixels_per_phase(folded.height()),
                          pixels_per_phase(folded.width())};
    Destination result{
        const_cast<void*>(to.data),
        int(to.strides.outer),
        int(to.strides.channel),
        int(to.strides.position),
        to.size,
        pixels,
        int(piece.batch * pixels.volume()),
        backward_ ? Point<int>{int(d.stride), int(h.stride), int(w.stride)} : Point<int>{1, 1, 1},
        backward_ ? lowering_.shift(piece.window) : Point<int>{},
        backward_ ? lowering_.folding : unfolded_filters(),
        data.bias,
        p_.accumulate,
        (backward_ ? p_.x_order : p_.y_order) == Order::kChannelsLast};
    const bool in_one_run = result.step.d * result.step.h * result.step.w == 1;
    const int64_t lengths = result.channels_last ? int{result.folding.channels}
                            : in_one_run         ? to.size.volume() | to.strides.channel
                                                 : 1;
    result.in_chunks = is_aligned(to.data) && lengths % lowering_.chunk == 0;
    return result;
  }

  void make_image(const Piece& piece, const ConvData& data, const Scratch& scratch,
                  const Context& context) const {
    const Window window = lowering_.fold(piece.window);
    const Reuse reuse = choose_reuse(window);
    const int row = patch_size() / lowering_.chunk, group = row * lowering_.columns(p_.pass);
    const ImageProduct product{
        patches(piece, reuse, data, scratch, context),
        {scratch.weights ? scratch.weights : data.w, row, group, group * lowering_.groups},
        reuse,
        box_of<int>(window, &Axis::kernel),
        destination(piece, data),
        column_tiles(),
        lowering_.groups,
        backward_ ? box_of<int>(window, &Axis::stride) : Box<int>{1, 1, 1},
        lowering_.needs_repair,
        p_,
        data};
    const int64_t blocks = column_tiles() * lowering_.groups * product.phases.volume() *
                           ceil_div(product.result.rows, kTileRows);
    architecture_.image_product(lowering_.math, lowering_.tile_width, blocks, product, context);
  }

  void add_to_weights(const Piece& piece, const ConvData& data, const Scratch& scratch,
                      const Context& context) const {
    const int steps = ceil_div(piece.batch * piece.window.outputs(), step_depth());
    DenseMatrix gradient;
    int sample_chunks = 8 * steps, sample_stride = 0;
    if (is_16_bit(p_.dtype)) {
      const ImageView y = channels_last(piece, data, false, scratch.y, context);
      gradient = {y.data, int(y.strides.position / lowering_.chunk),
                  ceil_div(lowering_.filters, lowering_.chunk)};
    } else if (scratch.y) {
      pack_channels_as_rows(lowering_.math, view(piece, data, false), p_.filters,
                            steps * step_depth(), scratch.y, context);
      gradient = {scratch.y, 8 * steps, 8 * steps * lowering_.filters, int(8 * steps * p_.filters)};
    } else {
      const ImageView y = view(piece, data, false);
      const int row = y.strides.channel / lowering_.chunk;
      gradient = {y.data, row, row * lowering_.filters};
      sample_chunks = y.size.volume() / lowering_.chunk;
      sample_stride = y.strides.outer / lowering_.chunk;
    }
    const WeightProduct product{patches(piece, {}, data, scratch, context),
                                gradient,
                                sample_chunks,
                                sample_stride,
                                lowering_.filters,
                                scratch.partials,
                                !piece.is_first(),
                                column_tiles(),
                                ceil_div(patch_size(), kTileRows),
                                lowering_.groups,
                                ceil_div(steps, scratch.slices)};
    architecture_.weight_product(lowering_.math, lowering_.tile_width,
                                 weight_tiles() * scratch.slices, product, context);
  }

  const ConvProblem& p_;
  const Architecture& architecture_;
  const Lowering lowering_;
  const bool backward_ = p_.pass == Pass::kBackwardData,
             weights_ = p_.pass == Pass::kBackwardWeight;
};

template <const Architecture& kArchitecture>
const char* refusal(const ConvProblem& p) {
  if (&kArchitecture == &kSm90 && device_info(p.device).architecture != 90)
    return "it needs a Hopper GPU";
  if (const char* reason = refusal_for_size(p.window, p.channels, p.filters)) return reason;
  const double phases =
      1.0 * p.window.depth().stride * p.window.height().stride * p.window.width().stride;
  if (std::max<double>(phases, p.window.taps()) * std::max(p.channels, p.filters) >=
      kIntLimit / 16) {
    return "the filter or the stride is too large";
  }
  return Job(p, kArchitecture).refusal();
}

const char* reluctance(const ConvProblem& p) {
  const bool is_product = p.window.is_identity() && p.groups == 1 && !p.has_bias;
  // cuBLAS has no split float32, but a narrow layer is bound by memory anyway.
  const bool gains_by_split =
      p.dtype == DType::kFloat32 && !p.allow_tf32 &&
      (p.x_order == Order::kChannelsLast || std::min(p.channels, p.filters) > 64);
  return is_product && !gains_by_split && has_cublas() ? "cuBLAS needs no packing for a 1 x 1 layer"
                                                       : nullptr;
}

template <const Architecture& kArchitecture>
constexpr ConvAlgorithm algorithm(const char* name) {
  return {name,
          refusal<kArchitecture>,
          reluctance,
          [](const ConvProblem& p) { return Job(p, kArchitecture).scratch_size(); },
          [](const ConvProblem& p, const ConvData& data, const Context& context) {
            Job(p, kArchitecture).run(data, context);
          },
          true};
}

}  // namespace
}  // namespace implicit

const ConvAlgorithm kImplicitSm90 = implicit::algorithm<implicit::kSm90>("implicit_sm90");
const ConvAlgorithm kImplicitSm80 = implicit::algorithm<implicit::kSm80>("implicit_sm80");

}  // namespace pyconv::cuda
