// A convolution pass as a staged problem (core/staging/staging.h).
//
// Four axes  Call an index on the first spatial axis a layer. Each layer of y becomes a sample, and
//            the layers of x that its taps reach are stacked as that sample's channels.
// Complex    Each weight becomes the real matrix (re, -im; im, re), so a product is four real ones.
//            Three would do (Gauss's trick), but only by first adding the parts of a number, which
//            can overflow, and mixes the error of one part into the other. The matrix's adjoint
//            conjugates the weight, which is just what gradients need. A transposed convolution is
//            an adjoint that must not conjugate, so it is given conjugate weights.
#include <cstring>
#include <memory>

#include "core/conv/planner.h"
#include "core/plan/table.h"

namespace pyconv {
namespace {

enum : int { kX, kY, kW };  // the operands

// Where the kernel finds the parts of complex numbers.
enum class Parts {
  kNone,
  kAdjacent,    // side by side, for an algorithm that takes complex numbers
  kAsChannels,  // as twice the channels, so that a channels-last image needs no copy
  kAsPlanes,    // as two images, with a launch for each product, so that a thin layer stays thin
};

bool has_matrices(Parts parts) { return parts == Parts::kAsChannels || parts == Parts::kAsPlanes; }

// How the kernel sees the pieces.
struct Form {
  Parts parts;
  DType dtype;  // real
  Order x_order, y_order, w_order;
  bool kernel_finishes;
};

// The order of the images. The copy is made of a dense one only if both are dense, and then not of
// the result.
Order image_order(const Plan& plan, const Convolution& conv, Parts parts) {
  const auto is_dense = [&](const Tensor& image) { return image.is_dense(plan.order_of(image)); };
  if (parts == Parts::kAsChannels && conv.x.is_dense(Order::kChannelsLast) &&
      conv.y.is_dense(Order::kChannelsLast)) {
    return Order::kChannelsLast;
  }
  // A stack of single channels is copied fastest a plane at a time.
  if (!conv.geometry.fits_window() && conv.w.shape[1] == 1) return Order::kChannelsFirst;
  const Tensor *first = &conv.x, *second = &conv.y;
  if (is_dense(conv.x) == is_dense(conv.y) ? conv.pass == Pass::kForward : is_dense(conv.y)) {
    std::swap(first, second);
  }
  return first->nearest_order(second->nearest_order(conv.w.nearest_order(Order::kChannelsFirst)));
}

StagedProblem staged_problem(const Convolution& conv, const PaddedGeometry& geometry,
                             const Form& form) {
  const int rank = geometry.rank;
  const auto nesting = [&](Order order, std::string outer, std::string channel) {
    std::string axes = outer + (order == Order::kChannelsFirst ? channel + "dhw" : "dhw" + channel);
    if (form.parts == Parts::kAsChannels) return axes;
    std::erase_if(axes, [](char letter) { return letter == 'r' || letter == 'p'; });
    return form.parts == Parts::kAsPlanes ? "rp" + axes : axes + "rp";
  };
  const auto grouped = [&](Tensor tensor, int axis, std::string_view letters, int spatial,
                           int part) {
    if (tensor.has_values()) tensor.split_axis(axis, conv.groups);
    return with_staged_axes(tensor, letters, spatial, part);
  };

  StagedProblem problem{.geometry = geometry,
                        .result = conv.pass == Pass::kForward        ? kY
                                  : conv.pass == Pass::kBackwardData ? kX
                                                                     : kW,
                        .activation = conv.activation,
                        .kernel_finishes = form.kernel_finishes};
  auto& operands = problem.operands;
  operands[kX] = {grouped(conv.x, 1, "ngc", rank, kPartOfX), StagedOperand::kLikeX, form.dtype,
                  nesting(form.x_order, "nl", "gtcp")};
  operands[kY] = {grouped(conv.y, 1, "ngf", rank, kPartOfY), StagedOperand::kLikeY, form.dtype,
                  nesting(form.y_order, "nl", "gfr")};
  operands[kW] = {grouped(conv.w, 0, "gfc", rank, kPartOfX), StagedOperand::kLikeW, form.dtype,
                  nesting(form.w_order, "gfr", "lcp")};
  if (has_matrices(form.parts)) operands[kW].imaginary_sign = conv.transposed ? -1 : 1;
  operands[problem.result].is_written = true;

  const bool makes_y = conv.pass == Pass::kForward;
  const int part = makes_y ? kPartOfY : kPartOfX;
  for (const auto& [index, vector] :
       {std::pair{problem.kScale, &conv.scale}, {problem.kBias, &conv.bias}}) {
    operands[index] = {grouped(*vector, 0, makes_y ? "gf" : "gc", 0, part), StagedOperand::kLikeW,
                       form.dtype, "gfcrp"};
  }
  operands[problem.kResidual] = {grouped(conv.residual, 1, makes_y ? "ngf" : "ngc", rank, part),
                                 StagedOperand::kLikeResult, form.dtype,
                                 operands[problem.result].nesting};
  return problem;
}

// Runs each piece with the plan's algorithm, or with another if that cannot.
class PieceRunner {
 public:
  PieceRunner(const Plan& plan, const Convolution& conv, const Form& form)
      : backend_(plan.backend()),
        model_(conv.problem(plan)),
        stacked_taps_(conv.geometry.fits_window() ? 1 : conv.geometry.axes[0].kernel),
        parts_(form.parts) {
    if (parts_ != Parts::kAdjacent) model_.dtype = form.dtype;
    model_.x_order = form.x_order;
    model_.y_order = form.y_order;
    model_.w_order = form.w_order;
    model_.input = {};
    if (!form.kernel_finishes) model_.epilogue = {};
    // TF32 holds 16-bit floats and 8-bit integers exactly.
    const auto fits_tf32 = [](const Tensor& t) {
      return is_16_bit(t.dtype) || size_of(t.dtype) == 1;
    };
    model_.allow_tf32 |= form.dtype != conv.dtype && is_16_bit(conv.dtype) &&
                         fits_tf32(conv.pass == Pass::kBackwardData ? conv.y : conv.x);
  }

  ConvProblem problem(const Piece& piece, bool aligned, size_t scratch_limit) const {
    const int64_t parts = parts_ == Parts::kAsChannels ? 2 : 1;
    ConvProblem p = model_;
    p.window = piece.window;
    p.batch = piece.size(kSample) * piece.size(kSpace);
    p.groups = piece.size(kGroup);
    p.channels = p.groups * stacked_taps_ * piece.size(kChannel) * parts;
    p.filters = p.groups * piece.size(kFilter) * parts;
    if (p.channels == 1 || p.window.inputs() == 1) p.x_order = p.y_order;
    if (p.filters == 1 || p.window.outputs() == 1) p.y_order = p.x_order;
    if (p.group_channels() == 1 || p.window.taps() == 1) p.w_order = p.x_order;
    p.aligned = aligned;
    if (parts_ == Parts::kAsPlanes) {
      for (const int64_t bytes : plane_bytes(p)) p.aligned &= bytes % 16 == 0;
      p.epilogue.accumulate = p.pass != Pass::kBackwardWeight;  // in half of the launches
    }
    p.scratch_limit = scratch_limit;
    return p;
  }

  // Takes the choice for the largest piece, and the scratch that every piece may use.
  void adopt(ConvProblem problem, const ConvChoice& choice, size_t scratch_size) {
    algorithm_ = choice.algorithm;
    scratch_size_ = problem.scratch_limit = scratch_size;
    met_.emplace_back(problem, choice);
    if (parts_ == Parts::kAsPlanes) problem.epilogue.accumulate = false, choice_for(problem);
    planned_ = std::make_shared<const std::vector<Known>>(std::exchange(met_, {}));
  }

  void operator()(const Piece& piece, void* const* data, bool aligned, const Context& context) {
    ConvProblem p = problem(piece, aligned, scratch_size_);
    if (parts_ != Parts::kAsPlanes) {
      const EpilogueData epilogue{
          p.epilogue.has_scale ? data[StagedProblem::kScale] : nullptr,
          p.epilogue.has_bias ? data[StagedProblem::kBias] : nullptr,
          p.epilogue.has_residual ? data[StagedProblem::kResidual] : nullptr};
      return choice_for(p).run({data[kX], data[kY], data[kW], epilogue}, context);
    }
    const std::array<int64_t, 3> bytes = plane_bytes(p);
    const auto plane = [&](int operand, int index) {
      return static_cast<std::byte*>(data[operand]) + index * bytes[operand];
    };
    for (int row = 0; row < 2; ++row) {
      for (int column = 0; column < 2; ++column) {
        p.epilogue.accumulate =
            p.pass == Pass::kForward ? column : p.pass == Pass::kBackwardData && row;
        choice_for(p).run({plane(kX, column), plane(kY, row), plane(kW, 2 * row + column)},
                          context);
      }
    }
  }

 private:
  using Known = std::pair<ConvProblem, ConvChoice>;

  static std::array<int64_t, 3> plane_bytes(const ConvProblem& p) {
    const int64_t size = size_of(p.dtype);
    return {p.batch * p.x_strides().outer * size, p.batch * p.y_strides().outer * size,
            p.filters * p.w_strides().outer * size};
  }

  const ConvChoice& choice_for(const ConvProblem& p) {
    const auto is_same = [&](const Known& known) {
      const ConvProblem& q = known.first;
      return !std::memcmp(p.window.axes, q.window.axes, sizeof p.window.axes) &&
             p.batch == q.batch && p.groups == q.groups && p.channels == q.channels &&
             p.filters == q.filters && p.aligned == q.aligned &&
             p.epilogue.accumulate == q.epilogue.accumulate;
    };
    for (const std::vector<Known>* list : {planned_.get(), &std::as_const(met_)}) {
      if (!list) continue;
      if (const auto known = std::ranges::find_if(*list, is_same); known != list->end()) {
        return known->second;
      }
    }
    std::string reasons;
    const char* name = algorithm_->name;
    ConvChoice choice =
        choose_algorithm(backend_, p, can_run(backend_, p, name) ? name : nullptr, reasons);
    for (const ConvAlgorithm* row : backend_.conv_algorithms) {
      if (choice.is_complete()) break;
      if (!can_run(backend_, p, row->name)) continue;
      choice = choose_algorithm(backend_, p, row->name, reasons);
    }
    if (met_.size() == kMostMet) met_.clear();
    return met_.emplace_back(p, std::move(choice)).second;
  }

  static constexpr size_t kMostMet = 64;

  const Backend& backend_;
  ConvProblem model_;
  int64_t stacked_taps_;
  Parts parts_;
  const ConvAlgorithm* algorithm_ = nullptr;
  size_t scratch_size_ = 0;
  std::shared_ptr<const std::vector<Known>> planned_;  // for the largest piece
  std::vector<Known> met_;                             // for the others, in this run
};

std::optional<StagedConv> stage_in_form(const Plan& plan, const Convolution& conv,
                                        const PaddedGeometry& geometry,
                                        const std::optional<Region>& region, Form form) {
  StagedProblem staged = staged_problem(conv, geometry, form);
  staged.region = region;
  const Backend& backend = plan.backend();
  // Half of the scratch is left for the algorithm.
  const Staging staging(plan, staged, plan.scratch_limit() / 2);
  const ConvAlgorithm& direct = *backend.conv_algorithms.back();
  const bool is_forced = conv.algorithm && std::strcmp(conv.algorithm, direct.name) != 0;
  if (!staging.fits() || (form.kernel_finishes && staging.is_summed()) ||
      (!is_forced && staging.is_futile(conv.terms())) ||
      (form.parts == Parts::kAdjacent && !staging.is_single_piece())) {
    return {};
  }

  form.kernel_finishes = staging.kernel_finishes();
  PieceRunner runner(plan, conv, form);
  const size_t limit = plan.scratch_limit() - staging.scratch_size();
  const ConvProblem problem = runner.problem(staging.largest(), staging.is_aligned(), limit);
  if (conv.algorithm) {
    const ConvAlgorithm& forced = algorithm_named(backend.conv_algorithms, conv.algorithm);
    if (const char* refusal = consider(forced, problem).refusal) {
      if (form.parts == Parts::kAdjacent) return {};
      const char* note = conv.geometry.fits_window()
                             ? ""
                             : " (on four axes, the first one's taps count as channels)";
      return StagedConv{&forced, concat(refusal, note)};
    }
  } else if (!can_run(backend, problem, nullptr)) {
    return {};
  }

  StagedConv result;
  const ConvChoice choice = choose_algorithm(backend, problem, conv.algorithm, result.reasons);
  size_t scratch_size = choice.scratch_size;
  if (!choice.is_complete()) return {};
  if (!staging.is_single_piece()) {
    if (!consider(direct, problem).is_complete()) return {};  // on which any piece can fall back
    const ConvProblem misaligned = runner.problem(staging.largest(), false, limit);
    const ConvChoice other = consider(*choice.algorithm, misaligned);
    if (!other.refusal) scratch_size = std::max(scratch_size, other.scratch_size);
  }
  runner.adopt(problem, choice, scratch_size);
  result.algorithm = choice.algorithm;
  result.scratch_size = staging.scratch_size() + scratch_size;
  result.step = staging.step(std::move(runner));
  return result;
}

// Whether an algorithm for thin layers would take this one if it were real, but not with twice the
// channels. That is worth copies, unless the images could stay in place with several channels.
bool is_better_in_planes(const Plan& plan, const Convolution& conv) {
  constexpr int64_t kThin = 4;
  const bool is_in_place =
      conv.x.is_dense(Order::kChannelsLast) && conv.y.is_dense(Order::kChannelsLast);
  if (conv.w.shape[1] > (is_in_place ? 1 : kThin) || conv.algorithm ||
      !conv.geometry.fits_window()) {
    return false;
  }
  ConvProblem real = conv.problem(plan);
  real.dtype = real_type(real.dtype);
  real.input = {};
  real.epilogue = {};
  ConvProblem doubled = real;
  doubled.channels *= 2;
  doubled.filters *= 2;
  doubled.x_order = doubled.y_order = doubled.w_order = image_order(plan, conv, Parts::kAsChannels);
  const auto row_of = [&, table = plan.backend().conv_algorithms](const ConvProblem& problem) {
    std::string reasons;
    return std::ranges::find(table,
                             choose_algorithm(plan.backend(), problem, nullptr, reasons).algorithm);
  };
  return row_of(real) < row_of(doubled);
}

}  // namespace

std::optional<StagedConv> stage_conv(const Plan& plan, const Convolution& conv,
                                     const PaddedGeometry& geometry,
                                     const std::optional<Region>& region) {
  std::vector<Parts> ways{Parts::kNone};
  if (is_complex(conv.dtype)) {
    ways = {Parts::kAdjacent, Parts::kAsChannels, Parts::kAsPlanes};
    if (is_better_in_planes(plan, conv)) std::swap(ways[1], ways[2]);
  }
  const DType real = real_type(conv.dtype);
  const auto has_own_type = [&](const Tensor& t) {
    return !t.has_values() || t.dtype == conv.dtype;
  };
  // Integers become the wide type, which holds more of them.
  const bool keeps_type = has_own_type(conv.result()) && has_own_type(conv.residual) &&
                          (!is_16_bit(real) || (has_own_type(conv.x) && has_own_type(conv.y)));

  std::optional<StagedConv> refused;
  for (const Parts parts : ways) {
    const bool in_matrices = has_matrices(parts);
    const Order order = image_order(plan, conv, parts);
    const Order w_order =
        in_matrices || !conv.geometry.fits_window() ? order : conv.w.nearest_order(order);
    const bool may_finish =
        keeps_type && parts != Parts::kAsPlanes &&
        !(in_matrices && (conv.scale.has_values() || conv.pass == Pass::kBackwardWeight));
    for (const bool finishes : {true, false}) {
      if (finishes && !may_finish) continue;
      Form form{parts, finishes ? real : wide_type(real), order, order, w_order, finishes};
      std::optional<StagedConv> staged = stage_in_form(plan, conv, geometry, region, form);
      if (staged && staged->step) {
        // The copy that fills the padding can also spare the algorithm its own.
        const ConvAlgorithm& algorithm = *staged->algorithm;
        if (!algorithm.prefers_channels_last || !algorithm.mixes_orders || !geometry.is_filled ||
            order == Order::kChannelsLast || parts != Parts::kNone || !geometry.fits_window()) {
          return staged;
        }
        form.x_order = Order::kChannelsLast;
        std::optional<StagedConv> reordered = stage_in_form(plan, conv, geometry, region, form);
        return reordered && reordered->step && reordered->algorithm->prefers_channels_last
                   ? reordered
                   : staged;
      }
      if (staged) refused = std::move(staged);
    }
  }
  return refused;
}

}  // namespace pyconv
