// Runs a pass as implicit products: packs what must be packed, a piece at a time, and hands
// each piece to a family of kernels. lowering.h has the overview.
#include <utility>

#include "cuda/conv/costs.h"
#include "cuda/conv/implicit_gemm/destination.h"
#include "cuda/conv/implicit_gemm/packing.h"
#include "cuda/conv/implicit_gemm/work.h"
#include "cuda/conv/pieces.h"
#include "cuda/kernels.h"

namespace pyconv::cuda {
namespace implicit {
namespace {

bool has_rows_of_y(const ConvProblem& p) {
  return p.y_order == Order::kChannelsFirst && p.aligned &&
         p.window.outputs() * size_of(p.dtype) % 16 == 0;
}

// With no stride, a weight gradient is also that of the convolution from y to x, with its taps
// reversed.
ConvProblem exchange(ConvProblem p) {
  std::swap(p.channels, p.filters);
  std::swap(p.x_order, p.y_order);
  std::swap(p.x_pitch, p.y_pitch);
  for (Axis& a : p.window.axes) a = flipped(a);
  if (p.preceded_by) p.preceded_by = Pass::kForward;
  return p;
}

// The same sums, through a window that the kernels like better.
ConvProblem simplified(ConvProblem p) {
  auto& [d, h, w] = p.window.axes;
  if (!p.input.is_plain() || (p.window.is_identity() && p.pass != Pass::kForward)) return p;
  // A lone window is the same at any stride. At that of its kernel, an input has a single tap to
  // sum, and space-to-depth can make channels of the taps.
  const bool is_narrow = p.groups == 1 && p.channels * size_of(p.dtype) < 32;
  for (Axis& a : p.window.axes) {
    if (a.output > 1 || a.kernel > kLongestStride) continue;
    if (p.pass != Pass::kBackwardData) {
      a.stride = is_narrow && a.dilation == 1 && (&a == &w || a.stride > 1) ? a.kernel : 1;
    } else if (a.dilation == 1) {
      a.stride = std::max(a.stride, a.kernel);
    }
  }
  // The TMA reaches further on fewer axes.
  const auto merged = [](const Axis& a, const Axis& b) {
    return Axis{a.input * b.input, a.input * b.input};
  };
  if (d.is_identity() && h.is_identity()) h = merged(std::exchange(d, {}), h);
  if (h.is_identity() && w.is_identity()) w = merged(h, w), h = std::exchange(d, {});
  return p;
}

// Whether exchanging saves packing a channels-first x, or puts very few filters where they can be
// unfolded.
bool is_better_exchanged(const ConvProblem& p, const Family& family) {
  const auto& [d, h, w] = p.window.axes;
  const bool has_y = p.preceded_by == Pass::kBackwardData || p.y_order == Order::kChannelsLast;
  if (p.pass != Pass::kBackwardWeight || d.stride * h.stride * w.stride > 1 ||
      p.preceded_by == Pass::kForward || !(has_y || p.filters < p.channels) ||
      !p.input.is_plain()) {
    return false;
  }
  // The weights are then written an element here and an element there, so they must be few.
  if (p.batch * p.window.inputs() < 16.0 * p.group_filters() * p.window.taps()) return false;
  const ConvProblem other = exchange(p);
  const Lowering lowering(other, family);
  const Product product = lowering.product(other, other.window, p.batch);
  if (refusal(family, product) || p.group_channels() * 2 < p.group_filters()) return false;
  if (lowering.unfolds && lowering.cost < 0.7 * Lowering(p, family).cost) return true;
  return family.gradient_form(product, has_rows_of_y(other), false) == GradientForm::kChannelsFirst;
}

class Job {
 public:
  Job(const ConvProblem& p, const Family& family)
      : given_(p),
        exchanged_(is_better_exchanged(p, family)),
        p_(exchanged_       ? exchange(p)
           : has_margins(p) ? with_margins(p)
                            : simplified(p)),
        family_(family),
        lowering_(p_, family),
        whole_(lowering_.product(p_, p_.window, p_.batch)) {}

  const char* refusal() const {
    if (const char* reason = implicit::refusal(family_, whole_)) return reason;
    return can_run(pieces().largest()) ? nullptr : "a layer of the image is too large";
  }
  size_t scratch_size() const { return lay_out(pieces().largest()).size; }

  bool is_one_piece() const { return pieces().count() == 1; }
  // Whether the kernels read x under its padding mode. That slows them in proportion to their work,
  // so a padded copy is quicker if a pixel has many products, or must be packed anyway. A weight
  // product also needs wide tiles, to have few rows to gather.
  bool gathers() const {
    const auto& [d, h, w] = p_.window.axes;
    const bool is_light =
        d.kernel == 1 && p_.window.taps() * lowering_.filters <= 1152 * h.stride * w.stride;
    const bool is_wide = p_.group_channels() % 64 == 0 && p_.group_filters() >= 64;
    return family_.reads_any_half && is_16_bit(p_.dtype) && fuses_shallow_padding(given_) &&
           whole_.padding != PaddingMode::kConstant && is_ready(true) && is_light &&
           (is_wide || !weights_);
  }

  bool fuses_dbias() const {
    if (exchanged_ || !is_ready(false) || !p_.input.is_plain()) return false;
    const Pieces all = pieces();
    return all.count() == 1 && lay_out(all.largest()).y_sum_rows > 0;
  }

  int64_t moment_parts() const {
    const Pieces all = pieces();
    const SpaceToDepth columns = lowering_.columns(p_);
    // The results must take the epilogue's usual path, and a warp's 16 columns be of one phase.
    const bool is_usual =
        columns.channels_last && p_.aligned && p_.epilogue.activation.kind <= Activation::kRelu &&
        columns.channels % (columns.phases.volume() == 1 ? lowering_.chunk : 16) == 0;
    if (!is_usual || all.count() > 1 || has_margins(given_)) return 0;
    const Piece whole = all.largest();
    return int64_t{kernel(whole, lay_out(whole).splits)->moment_tiles(p_.moment_samples)} *
           whole_.phases().volume() * columns.phases.volume();
  }

  Work work() const {
    const Pieces all = pieces();
    const Piece largest = all.largest();
    const Scratch layout = lay_out(largest);
    const std::unique_ptr<Kernel> own = kernel(largest, layout.splits);
    const double count = all.count(), size = size_of(p_.dtype);
    const bool is_hopper = &family_ == &kSm90;
    Work work{};
    work[is_hopper ? kHopperLaunches : kLaunches] = count;
    work[kSmallLaunches] = !weights_ && layout.splits > 1;
    double bytes = w_bytes(p_) + (backward_ ? x_bytes(p_) : weights_ ? 0 : y_bytes(p_));
    for (const bool x : {true, false}) {
      if (x ? backward_ : p_.pass == Pass::kForward) continue;
      const double packed = count * packed_count(largest, x) * size;
      bytes += x ? packed * touched_x_bytes(p_) / x_bytes(p_) : packed;
      if (x ? !packs_x() : !packs_y(layout.form)) continue;
      work[kLaunches] += count;
      work[packs_in_squares(x) ? kTransposed : kGathered] += traffic(p_, packed);
    }
    if (packs_weights()) {
      work[kLaunches] += !(backward_ ? packs_y(layout.form) : packs_x());
      work[kPackedWeights] = share(p_, packed_weight_count());
    }
    if (weights_ && !skips_partials(layout, count == 1 ? own.get() : nullptr)) {
      work[kSmallLaunches] = 1;
      work[kMemory] =
          traffic(p_, PartialSums::bytes(p_.dtype, packed_weight_count(), layout.splits));
      work[kUnpackedWeights] = lowering_.keeps_weights(p_) ? 0 : share(p_, w_bytes(p_) / size);
    }
    if (!weights_) count_stray_results(work, p_, lowering_, whole_, step(whole_).w);

    // Multiplying and moving overlap, so the lesser of the two has a price of its own.
    const double cycles =
        is_hopper ? count * own->cost
                  : count_portable_kernel(work, family_, product(largest), layout.splits, count);
    const WorkKind kind = !is_hopper ? kPortableCycles
                          : weights_ ? kHopperWeightCycles
                                     : kHopperCycles;
    const double moving = traffic(p_, bytes);
    work[cycles < moving ? kMemory : kind] += std::max(cycles, moving);
    work[kHidden] = std::min(cycles, moving);
    return work;
  }

  ConvRun prepare() const {
    const Pieces all = pieces();
    Scratch layout = lay_out(all.largest());
    layout.has_x = is_already_packed(true), layout.has_y = is_already_packed(false);
    const std::shared_ptr<const Kernel> only =
        all.count() == 1 ? kernel(all.largest(), layout.splits) : nullptr;
    layout.skips_partials = skips_partials(layout, only.get());
    const ImageTerms terms = weights_ ? ImageTerms{} : ImageTerms(p_);
    return [=, *this](const ConvData& given, const Context& context) {
      const Margins margins = margins_.at(given, context.scratch + layout.margins);
      const ConvData data = exchanged_ ? ConvData{given.y, given.x, given.w} : given;
      void* const weights = packs_weights() ? context.scratch + layout.weights : data.w;
      const WeightsToPack to_pack{p_, lowering_, whole_, data.w, weights};
      const WeightsToPack* unpacked = packs_weights() ? &to_pack : nullptr;
      PartialSums partials(p_.dtype, context.scratch + layout.partials, packed_weight_count());
      all.for_each([&](const Piece& piece) {
        const std::shared_ptr<const Kernel> own = only ? only : kernel(piece, layout.splits);
        if (weights_)
          return own->add_to_weights(operands(piece, data, layout, partials, context), context);
        own->make_image(channels_last(piece, data, !backward_, layout, context,
                                      std::exchange(unpacked, nullptr)),
                        weights, destination(piece, data, margins, terms),
                        context.scratch + layout.partials, context);
      });
      margins.fold(context);
      if (weights_ && !layout.skips_partials)
        finish_weights(p_, lowering_, {partials, exchanged_, repairs_weights(layout)}, given_,
                       given, context);
      if (p_.makes_dbias) {
        PartialSums sums(p_.dtype, context.scratch + layout.y_sums, p_.filters);
        sums.begin_kernel(layout.y_sum_rows, context);
        sums.sum_into({given.dbias, p_.filters, 0, 1, p_.epilogue.accumulate}, context);
      }
    };
  }

 private:
  // ---- Sizes ----

  Product product(const Piece& piece) const {
    return lowering_.product(p_, piece.window, piece.size(kSample));
  }
  std::unique_ptr<Kernel> kernel(const Piece& piece, int64_t most_splits) const {
    return family_.kernel(product(piece), most_splits);
  }
  // See Destination.
  Point<int> step(const Product& product) const {
    const Box<int> columns = lowering_.columns(p_).phases, tiles = product.phases();
    return {columns.d * tiles.d, columns.h * tiles.h, columns.w * tiles.w};
  }
  int64_t packed_weight_count() const { return whole_.patch() * whole_.columns * whole_.groups; }
  int64_t packed_row_length(const Piece& piece) const {
    return round_up(piece.size(kSample) * piece.window.outputs(), 8 * lowering_.chunk);
  }

  // Whether the kernels can read x, or y, where it is.
  bool is_ready(bool x) const { return (x && whole_.planar) || lowering_.reads_in_place(p_, x); }
  bool packs_weights() const {
    const bool rounds = lowering_.math == Math::k3xTf32 ||
                        (lowering_.math == Math::kTf32 && !family_.rounds_to_tf32);
    return !weights_ && !whole_.transposes_weights &&
           (rounds || !p_.aligned || !lowering_.keeps_weights(p_));
  }

  // The elements of a piece's packed x, or y.
  int64_t packed_count(const Piece& piece, bool x) const {
    if (x) {
      Window window = piece.window;
      for (Axis& axis : window.axes)
        axis.before = axis.stride - 1;  // the shift that needs most room
      return piece.size(kSample) * lowering_.to_depth(window).inputs() * lowering_.groups *
             lowering_.packed_channels(true);
    }
    if (form_of_y(piece) == GradientForm::kPackedRows)
      return packed_row_length(piece) * p_.filters * parts(lowering_.math);
    return piece.size(kSample) * piece.window.outputs() * lowering_.groups *
           lowering_.packed_channels(false);
  }

  struct Scratch {
    GradientForm form;
    int splits = 1, y_sum_rows;
    size_t x, y, weights, margins, partials, y_sums, size;  // offsets
    bool has_x, has_y;                                      // from the pass before
    bool skips_partials;  // as the kernel writes the weights itself
  };

  bool packs_x() const { return !backward_ && !is_ready(true); }
  bool packs_y(GradientForm form) const {
    if (p_.pass == Pass::kForward || form == GradientForm::kChannelsFirst) return false;
    return form == GradientForm::kPackedRows || !is_ready(false);
  }
  GradientForm form_of_y(const Piece& largest) const {
    if (!weights_) return GradientForm::kChannelsLast;
    const bool whole_samples = largest.window.outputs() == p_.window.outputs();
    return family_.gradient_form(whole_, has_rows_of_y(p_) && whole_samples,
                                 p_.preceded_by == Pass::kBackwardData);
  }

  // The operand that the other pass of a backward call reads too, dy, comes first.
  Scratch lay_out(const Piece& largest) const {
    Scratch scratch{.form = form_of_y(largest)};
    const auto take = [&](int64_t bytes) {
      return std::exchange(scratch.size, scratch.size + round_up(bytes, kWorkspaceAlignment));
    };
    const int size = size_of(p_.dtype);
    const bool x_first = p_.preceded_by != Pass::kBackwardData;
    for (const bool x : {x_first, !x_first}) {
      if (x ? packs_x() : packs_y(scratch.form))
        (x ? scratch.x : scratch.y) = take(packed_count(largest, x) * size);
    }
    if (packs_weights())
      scratch.weights = take(packed_weight_count() * parts(lowering_.math) * size);
    scratch.margins = take(margins_.scratch_size());
    const int64_t Axis::* written = backward_ ? &Axis::input : &Axis::output;
    const bool is_whole =
        largest.size(kSample) == p_.batch &&
        std::ranges::equal(largest.window.axes, p_.window.axes, {}, written, written);
    if (!weights_ && is_whole) {
      const int splits = kernel(largest, INT32_MAX)->splits;
      const size_t bytes = splits > 1 ? kernel(largest, splits)->partial_bytes : 0;
      if (scratch.size + bytes + kWorkspaceAlignment <= p_.scratch_limit)
        scratch.splits = splits, scratch.partials = take(bytes);
    } else if (weights_) {
      const int64_t split_bytes = PartialSums::bytes(p_.dtype, packed_weight_count(), 1);
      // Partial sums should not outweigh the operands.
      const int64_t operand_bytes = p_.batch * (p_.x_strides().outer + p_.y_strides().outer) * size;
      const int64_t room = std::min<int64_t>(p_.scratch_limit / 3, operand_bytes);
      scratch.splits = kernel(largest, room / split_bytes)->splits;
      scratch.partials = take((scratch.splits + !is_whole) * split_bytes);
      if (p_.makes_dbias) {
        scratch.y_sum_rows = scratch.splits * kernel(largest, scratch.splits)->y_sum_rows;
        scratch.y_sums = take(PartialSums::bytes(p_.dtype, p_.filters, scratch.y_sum_rows));
      }
    }
    return scratch;
  }

  bool packs_in_squares(bool x) const {
    const SpaceToDepth depth_map = lowering_.channels_of(x);
    return (x ? p_.x_order : p_.y_order) == Order::kChannelsFirst &&
           depth_map.phases.volume() == 1 && depth_map.channels == lowering_.packed_channels(x) &&
           (x ? p_.window.inputs() : p_.window.outputs()) % lowering_.chunk == 0;
  }

  bool skips_partials(const Scratch& scratch, const Kernel* only) const {
    return weights_ && only && only->writes_weights && scratch.splits == 1 && !exchanged_ &&
           !p_.epilogue.accumulate && p_.aligned && lowering_.keeps_weights(p_);
  }

  // Whether the pass before left in the scratch just what packing x, or y, would put there.
  bool is_already_packed(bool x) const {
    if (p_.preceded_by != (x ? Pass::kForward : Pass::kBackwardData)) return false;
    ConvProblem problem = given_;
    problem.pass = *std::exchange(problem.preceded_by, std::nullopt);
    problem.makes_dbias = false;
    const Job before(problem, family_);
    return lowering_.packs_like(before.lowering_, x, x != exchanged_) &&
           !before.is_ready(x != exchanged_) && before.pieces().count() == 1 &&
           pieces().count() == 1;
  }

  // Whether the piece's offsets fit an int, with room for its tiles to overhang.
  bool can_run(const Piece& piece) const {
    const int64_t spread =
        (piece.size(kSample) - 1) * std::max(p_.x_strides().outer, p_.y_strides().outer);
    return std::max({2 * spread, packed_count(piece, true), packed_count(piece, false)}) <
           kIntLimit / 2;
  }
  Pieces pieces() const {
    return Pieces(p_, [&](const Piece& piece) {
      return can_run(piece) && lay_out(piece).size <= p_.scratch_limit;
    });
  }

  // Any y meets the zeros round x, an exchanged x those round y, and any x those after a sample's
  // row of y.
  bool repairs_weights(const Scratch& scratch) const {
    if (!p_.input.is_plain()) return false;
    return lowering_.needs_repair || overhangs(given_.window) || overhangs(p_.window) ||
           (scratch.form == GradientForm::kChannelsFirst &&
            p_.window.outputs() % (8 * lowering_.chunk) != 0);
  }

  // ---- Describing a piece ----

  ImagePiece view(const Piece& piece, const ConvData& data, bool x) const {
    const Strides strides = x ? p_.x_strides() : p_.y_strides();
    const int64_t offset = strides.at(piece.x[kSample].begin, 0, first_position(p_, piece, x));
    return {static_cast<std::byte*>(x ? data.x : data.y) + offset * size_of(p_.dtype), strides,
            int(piece.size(kSample)), box_of<int>(piece.window, x ? &Axis::input : &Axis::output)};
  }

  // The piece's x, or y, as a channels-last image, packed if need be. Any weights are packed too.
  ImagePiece channels_last(const Piece& piece, const ConvData& data, bool x, const Scratch& scratch,
                           const Context& context, const WeightsToPack* weights = nullptr) const {
    const ImagePiece from = view(piece, data, x);
    const bool packs = !is_ready(x) && !(x ? scratch.has_x : scratch.has_y);
    if (weights && !packs) pack_weights(*weights, context);
    if (is_ready(x)) return from;
    void* const packed = context.scratch + (x ? scratch.x : scratch.y);
    const Box<int> size =
        x ? box_of<int>(lowering_.to_depth(piece.window), &Axis::input) : from.size;
    const int channels = lowering_.packed_channels(x);
    if (packs) {
      pack_image(p_.dtype, from, lowering_.channels_of(x),
                 x ? lowering_.step(piece.window) : Point<int>{}, lowering_.shift(piece.window),
                 size, lowering_.groups, channels, packed, weights, context);
    }
    return {packed, Strides::of(Order::kChannelsLast, lowering_.groups * channels, size.volume()),
            from.batch, size};
  }

  Destination destination(const Piece& piece, const ConvData& data, const Margins& margins,
                          ImageTerms terms) const {
    terms.source = static_cast<std::byte*>(backward_ ? data.y : data.x) +
                   piece.x[kSample].begin * terms.sample_stride * size_of(p_.dtype);
    terms.weights = data.w;
    const ImagePiece to = view(piece, data, backward_);
    terms.first = first_position(p_, piece, backward_) * to.strides.position;
    const Product own = product(piece);
    const SpaceToDepth columns = lowering_.columns(p_);
    const Box<int> pixels{own.pixels(own.window.depth()), own.pixels(own.window.height()),
                          own.pixels(own.window.width())};
    const Point<int> step = this->step(own);
    const EpilogueArguments epilogue = epilogue_arguments(p_, data);
    // The lengths that must be whole chunks.
    const int64_t runs = own.channels_last       ? int{columns.channels}
                         : step.w > 1 || margins ? 1
                         : step.d * step.h == 1  ? to.size.volume() | to.strides.channel
                                                 : to.size.w | to.strides.channel;
    return {.data = const_cast<void*>(to.data),
            .sample_stride = int(to.strides.outer),
            .channel_stride = int(to.strides.channel),
            .pixel_stride = int(to.strides.position),
            .size = to.size,
            .pixels = pixels,
            .grid = pixels,
            .rows = int(own.rows()),
            .step = step,
            .shift = backward_ ? lowering_.shift(piece.window) : Point<int>{},
            .depth_map = columns,
            .epilogue = epilogue,
            .channels_last = own.channels_last,
            .in_chunks = is_aligned(to.data) && epilogue.residual_distance % 16 == 0 &&
                         runs % lowering_.chunk == 0,
            .hazard = lowering_.needs_repair                            ? Hazard::kEither
                      : p_.window.is_identity() || !p_.input.is_plain() ? Hazard::kNone
                                                                        : Hazard::kWeights,
            .has_margins = bool(margins),
            .margins = margins,
            .terms = terms,
            .moments = {data.moments, int(p_.moment_samples)}};
  }

  WeightOperands operands(const Piece& piece, const ConvData& data, const Scratch& scratch,
                          PartialSums& partials, const Context& context) const {
    ImagePiece y = view(piece, data, false);
    if (scratch.form == GradientForm::kChannelsLast) {
      y = channels_last(piece, data, false, scratch, context);
    } else if (scratch.form == GradientForm::kPackedRows) {
      void* const packed = context.scratch + scratch.y;
      pack_channels_as_rows(lowering_.math, y, p_.filters, packed_row_length(piece), packed,
                            context);
      y.data = packed;
    }
    return {channels_last(piece, data, true, scratch, context),
            y,
            scratch.form,
            partials.data(),
            scratch.splits,
            partials.begin_kernel(scratch.splits, context),
            scratch.skips_partials ? data.w : nullptr,
            p_.makes_dbias ? reinterpret_cast<float*>(context.scratch + scratch.y_sums) : nullptr,
            scratch.skips_partials && repairs_weights(scratch) ? WeightTerms<int>(p_, data)
                                                               : WeightTerms<int>{},
            repairs_weights(scratch) ? &piece.window : nullptr,
            &lowering_.depth_map};
  }

  const ConvProblem given_;
  const bool exchanged_;
  const ConvProblem p_;
  const Family& family_;
  const Lowering lowering_;
  const Product whole_;
  const Margins margins_{given_, step(whole_)};
  const bool backward_ = p_.pass == Pass::kBackwardData,
             weights_ = p_.pass == Pass::kBackwardWeight;
};

const char* refusal(const ConvProblem& p, const Family& family) {
  if (const char* reason = refusal_for_size(p.window, p.channels, p.filters)) return reason;
  double phases = 1;  // the most, once it is simplified
  for (const Axis& a : p.window.axes) phases *= std::max(a.stride, a.output > 1 ? 1 : a.kernel);
  if (std::max<double>(phases, p.window.taps()) * std::max(p.channels, p.filters) >=
      kIntLimit / 16) {
    return "the filter or the stride is too large";
  }
  return Job(p, family).refusal();
}

bool takes_pitches(const ConvProblem& p) {
  return p.groups == 1 && p.input.is_plain() &&
         (p.x_pitch | p.y_pitch) * size_of(p.dtype) % 16 == 0 &&
         !refusal_for_size(p.window, std::max(p.channels, p.x_pitch),
                           std::max(p.filters, p.y_pitch));
}

// Hopper's wgmma has no float64.
const Family& for_sm90(const ConvProblem& p) {
  return p.dtype == DType::kFloat64 ? kSm80OnHopper : kSm90;
}
const Family& for_sm80(const ConvProblem&) { return kSm80; }

template <const Family& (*kFamily)(const ConvProblem&), const ConvAlgorithm& kSelf>
constexpr ConvAlgorithm algorithm(const char* name) {
  return {.name = name,
          .refusal = [](const ConvProblem& p) { return refusal(p, kFamily(p)); },
          .reluctance = by_cost<kSelf>,
          .scratch_size = [](const ConvProblem& p) { return Job(p, kFamily(p)).scratch_size(); },
          .mixes_orders = true,
          .prefers_channels_last = true,
          .fuses_input =
              [](const ConvProblem& p) {
                if (has_margins(p) && !fuses_margins(p, kSelf)) return false;
                const Job job(p, kFamily(p));
                return (has_margins(p) || job.gathers()) && job.is_one_piece() &&
                       job.scratch_size() <= p.scratch_limit;
              },
          .fuses_epilogue = fuses_any_epilogue,
          .prepare = [](const ConvProblem& p) { return Job(p, kFamily(p)).prepare(); },
          .fuses_dbias = [](const ConvProblem& p) { return Job(p, kFamily(p)).fuses_dbias(); },
          .takes_pitches = takes_pitches,
          .moment_parts = [](const ConvProblem& p) { return Job(p, kFamily(p)).moment_parts(); }};
}

}  // namespace
}  // namespace implicit

Work implicit_sm90_work(const ConvProblem& p) {
  return implicit::Job(p, implicit::for_sm90(p)).work();
}
Work implicit_sm80_work(const ConvProblem& p) { return implicit::Job(p, implicit::kSm80).work(); }

const ConvAlgorithm kImplicitSm90 =
    implicit::algorithm<implicit::for_sm90, kImplicitSm90>("implicit_sm90");
const ConvAlgorithm kImplicitSm80 =
    implicit::algorithm<implicit::for_sm80, kImplicitSm80>("implicit_sm80");

}  // namespace pyconv::cuda
