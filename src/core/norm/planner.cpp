#include "core/norm/planner.h"

#include <algorithm>
#include <cmath>

#include "core/norm/moments.h"
#include "core/tensor/pitch.h"

namespace pyconv {
namespace {

using enum Normalization::Operand;
using enum Normalization::Role;

constexpr char kAlgorithm[] = "direct";

// Checks the operands of a call against x, and gives them all the axes of a Normalization.
class Planner {
 public:
  // x is input `x_index`.
  Planner(Plan& plan, const pyconv_options& options, int x_index, bool backward)
      : plan_(plan), x_(plan.input(x_index)) {
    plan.require_floating_point();
    require(options.norm >= 0 && options.norm <= PYCONV_NORM_INSTANCE, "norm is ", options.norm,
            "; use a constant such as PYCONV_NORM_BATCH");
    model() = {
        .kind = options.norm == PYCONV_NORM_INSTANCE ? NormKind::kGroup : NormKind(options.norm),
        .backward = backward,
        .dtype = x_.dtype,
        .parameter_type = x_.dtype,
        .running_type = x_.dtype,
        .device = plan.device(),
        .activation = activation_option(options, x_.dtype),
        .frozen = options.frozen != 0};
    require(!options.frozen || model().kind == NormKind::kBatch,
            "frozen is set, but only batch norm has running statistics");
    model().is_per_pixel() ? find_pixel_sets(options) : find_channel_sets(options);
    require(model().kind != NormKind::kBatch || options.frozen || x_.shape.elements() == 0 ||
                x_.shape.elements() > statistics_.elements(),
            "x has shape ", x_.shape,
            ", with one value a channel; batch statistics need more, so give a larger batch or use "
            "the running statistics");
    if (x_.shape.elements() != 0) order_axes();
    set(kX, x_);
  }

  NormProblem& model() { return norm_.model; }

  // Parameters and running statistics have x's type, or float32 beside 16 bits.
  DType narrow_or_wide(DType given) const {
    return given == wide_type(x_.dtype) ? given : x_.dtype;
  }

  void read(Normalization::Operand operand, int index) {
    const Tensor& tensor = plan_.input(index, layout_of(operand).dtype);
    const Layout layout = layout_of(operand, tensor.rank() == 1);
    require(tensor.shape == layout.shape, plan_.input_name(index), " has shape ", tensor.shape,
            "; it must be ", layout.shape);
    set(operand, tensor);
  }
  void read_if_given(Normalization::Operand operand, int index) {
    if (plan_.has_input(index)) read(operand, index);
  }
  void write(Normalization::Operand operand, int index) {
    const bool is_flat = plan_.wants(index) && plan_.given_output(index).rank() == 1;
    Tensor tensor = plan_.output(index, layout_of(operand, is_flat), kAlgorithm);
    tensor.accumulate &= model().backward;
    const bool is_zero =
        x_.shape.elements() == 0 || (operand == kMean && model().kind == NormKind::kRms);
    if (!is_zero) return set(operand, tensor);
    if (operand != kRunningMean && operand != kRunningVar) plan_.add_zero_fill(tensor);
  }
  void write_if_wanted(Normalization::Operand operand, int index) {
    if (plan_.wants(index)) write(operand, index);
  }
  void read_moments(int index) {
    require(!model().is_per_pixel() && !model().frozen,
            "moments are given, but they serve only a batch, group or instance norm in training");
    const Tensor& moments = plan_.input(index, DType::kFloat32);
    const int64_t samples = model().kind == NormKind::kBatch ? 1 : x_.shape[0];
    const Layout layout =
        moments_layout(moments.rank() ? moments.shape[0] : 0, samples, x_.shape[first_]);
    require(moments.shape == layout.shape, "moments has shape ", moments.shape, "; it must be ",
            layout.shape);
    const int64_t size = layout.shape.elements();
    if (size > 0 && size <= INT32_MAX && moments.aligned &&
        moments.is_in_place(wide_type(x_.dtype), Order::kChannelsFirst)) {
      moments_ = moments;
    }
  }
  void forget(Normalization::Operand operand) { norm_.tensors[operand] = {}; }

  void add_steps() {
    if (x_.shape.elements() == 0) return;
    const NormKernel* kernel = plan_.backend().norm;
    if (!kernel) fail(PYCONV_ERROR_UNSUPPORTED, "there is no norm kernel for ", plan_.device());

    NormProblem problem = norm_.problem(norm_.shape());
    std::array<Place, kOperands> places;
    for (int i = 0; i < kOperands; ++i) {
      const Tensor& tensor = norm_.tensors[i];
      if (!tensor.has_values()) continue;
      const int64_t pitch = kernel->takes_pitches ? take_pitch(problem, i) : 0;
      if (tensor.accumulate || !tensor.is_in_place(tensor.dtype, Order::kChannelsFirst, pitch)) {
        return add_staged_norm(plan_, norm_);
      }
      problem.aligned &= (tensor.aligned && pitch * size_of(tensor.dtype) % 16 == 0) ||
                         !Normalization::is_like_x(i);
      places[i] = tensor;
    }
    const Place moments = moments_;
    if (moments_.has_values()) problem.moment_parts = moments_.shape[0];
    const size_t scratch_size = kernel->scratch_size(problem, plan_.scratch_limit());
    if (scratch_size > plan_.scratch_limit()) return add_staged_norm(plan_, norm_);
    plan_.add_step(scratch_size, [=](Addresses at, const Context& context) {
      void* addresses[kOperands];
      for (int i = 0; i < kOperands; ++i) addresses[i] = at[places[i]];
      NormData data = Normalization::data(addresses);
      data.moments = at[moments];
      kernel->run(problem, data, scratch_size, context);
    });
  }

 private:
  // Gives the problem the operand's pitch, if it has one and may, and returns that.
  int64_t take_pitch(NormProblem& p, int operand) const {
    if (p.is_per_pixel() || p.order != Order::kChannelsLast) return 0;
    if (operand != kX && operand != kY && operand != kDy) return 0;
    int first = rank_;
    while (first > 0 && (norm_.roles[first - 1] == kGroups || norm_.roles[first - 1] == kChannels))
      --first;
    int64_t& pitch = operand == kX ? p.x_pitch : operand == kY ? p.y_pitch : p.dy_pitch;
    return pitch = pitch_of(norm_.tensors[operand], first);
  }

  // Of batch, group and instance norm.
  void find_channel_sets(const pyconv_options& options) {
    const int rank = x_.rank(), least = options.norm == PYCONV_NORM_INSTANCE ? 3 : 2;
    require(rank >= least && rank < kMaxRank, "x has shape ", x_.shape, "; it must have from ",
            least, " to ", kMaxRank - 1, " axes: samples, channels and spatial ones");
    first_ = options.channels_last ? rank - 1 : 1, end_ = first_ + 1;
    Layout image = x_;
    image.move_axis(first_, 1);
    model().order = plan_.order_of(image);
    like_x_ = Layout::dense(x_.dtype, image.shape, model().order);
    like_x_.move_axis(1, first_);

    const int64_t channels = x_.shape[first_];
    parameters_ = statistics_ = {channels};
    if (model().kind == NormKind::kBatch) return;
    groups_ = options.norm == PYCONV_NORM_INSTANCE ? channels : options.groups ? options.groups : 1;
    require(options.norm == PYCONV_NORM_INSTANCE || (groups_ > 0 && channels % groups_ == 0),
            "groups is ", groups_, "; it must be positive and divide the ", channels,
            " channels of x");
    statistics_ = {x_.shape[0], groups_};
  }

  // Of layer and RMS norm.
  void find_pixel_sets(const pyconv_options& options) {
    const int64_t rank = x_.rank(), axis = options.has_axis ? options.axis : -1;
    const int64_t count = options.axis_count ? options.axis_count : 1;
    require(axis >= -rank && axis < rank, "axis is ", axis, ", but x has shape ", x_.shape);
    first_ = axis < 0 ? axis + rank : axis;
    require(count > 0 && count <= rank - first_, "axis names ", count, " axes from ", axis,
            " on, but x has shape ", x_.shape);
    end_ = first_ + count;
    statistics_ = x_.shape;
    for (int a = first_; a < end_; ++a) {
      parameters_.push_back(x_.shape[a]);
      statistics_[a] = 1;
    }

    // x's memory order will do, unless it has another axis among the normalised ones.
    model().order = Order::kChannelsFirst;
    like_x_ = Layout::dense_like(x_.dtype, x_.shape, x_);
    int64_t least = INT64_MAX, most = 0;
    for (int a = first_; a < end_; ++a) {
      if (x_.shape[a] <= 1) continue;
      least = std::min(least, like_x_.strides[a]);
      most = std::max(most, like_x_.strides[a] * x_.shape[a]);
    }
    if (most / least > parameters_.elements()) like_x_ = Layout::dense(x_.dtype, x_.shape);
  }

  // Lists the axes longer than 1 in memory order, and gives each its role.
  void order_axes() {
    const Tensor x = with_groups(Tensor{like_x_});
    const int split = x.rank() - x_.rank();
    for (int a = 0; a < x.rank(); ++a) {
      if (x.shape[a] > 1) axes_[rank_++] = a;
    }
    std::sort(axes_, axes_ + rank_, [&](int a, int b) { return x.strides[a] > x.strides[b]; });
    bool is_inside_channels = false;
    for (int i = 0; i < rank_; ++i) {
      const int a = axes_[i];
      if (a >= first_ && a < end_ + split) {
        norm_.roles[i] = split && a == first_ ? kGroups : kChannels;
        is_inside_channels = true;
      } else {
        norm_.roles[i] = (model().is_per_pixel() ? is_inside_channels : a > 0) ? kPixels : kSamples;
      }
    }
  }

  static bool is_statistic(int operand) { return operand == kMean || operand == kRstd; }

  // As the caller sees it. The caller may give the statistics flattened.
  Layout layout_of(int operand, bool is_flat = false) {
    if (Normalization::is_like_x(operand)) return like_x_;
    if (is_statistic(operand)) {
      const DType dtype = wide_type(x_.dtype);
      if (is_flat) return Layout::dense(dtype, {statistics_.elements()});
      return model().is_per_pixel() ? Layout::dense_like(dtype, statistics_, like_x_)
                                    : Layout::dense(dtype, statistics_);
    }
    const bool is_running = operand == kRunningMean || operand == kRunningVar;
    return Layout::dense(is_running ? model().running_type : model().parameter_type, parameters_);
  }

  // Splits the channel axis of a group norm's operand, which has x's axes.
  Tensor with_groups(Tensor tensor) const {
    if (groups_ > 0) tensor.split_axis(first_, std::min(groups_, tensor.shape[first_]));
    return tensor;
  }

  void set(int operand, Tensor tensor) {
    if (x_.shape.elements() == 0) return;
    // First it gets x's axes.
    for (int a = tensor.rank() - 1; is_statistic(operand) && a < statistics_.rank - 1; ++a) {
      tensor.split_axis(a, statistics_[a]);
    }
    if (const int own = tensor.rank(); !Normalization::is_like_x(operand) && own < x_.rank()) {
      const bool has_samples = is_statistic(operand) && groups_ > 0;
      tensor.append_unit_axes(x_.rank() - own);
      for (int a = own - 1; a >= has_samples; --a) tensor.move_axis(a, first_ + a - has_samples);
    }
    tensor = with_groups(tensor);
    Tensor& ordered = norm_.tensors[operand] = tensor;
    ordered.shape.rank = rank_;
    for (int i = 0; i < rank_; ++i) {
      ordered.shape[i] = tensor.shape[axes_[i]];
      ordered.strides[i] = tensor.strides[axes_[i]];
    }
  }

  Plan& plan_;
  const Tensor& x_;
  Normalization norm_;
  Tensor moments_;
  int first_, end_;     // x's channel axes
  int64_t groups_ = 0;  // unless it is a group or instance norm
  Layout like_x_;       // dense, in the order that the kernel takes
  Shape parameters_, statistics_;
  int axes_[kMaxRank], rank_ = 0;
};

}  // namespace

NormProblem Normalization::problem(const Shape& part) const {
  int64_t sizes[] = {1, 1, 1, 1};
  for (int a = 0; a < part.rank; ++a) sizes[roles[a]] *= part[a];
  NormProblem p = model;
  p.batch = sizes[kSamples];
  p.groups = sizes[kGroups];
  p.channels = sizes[kGroups] * sizes[kChannels];
  p.pixels = sizes[kPixels];
  if (p.channels == 1) p.order = Order::kChannelsFirst;
  if (p.pixels == 1) p.order = Order::kChannelsLast;
  p.wants_parameter_gradients = tensors[kDweight].has_values() || tensors[kDbias].has_values();
  p.aligned = true;
  return p;
}

NormData Normalization::data(void* const* at) {
  return {at[kX],    at[kWeight],  at[kBias],        at[kResidual],   at[kY],
          at[kMean], at[kRstd],    at[kRunningMean], at[kRunningVar], at[kDy],
          at[kDx],   at[kDweight], at[kDbias],       at[kDresidual]};
}

void plan_norm(Plan& plan, const pyconv_options& options) {
  Planner planner(plan, options, 0, false);
  NormProblem& model = planner.model();
  model.eps = options.eps;
  model.momentum = options.momentum;
  require(model.eps >= 0 && std::isfinite(model.eps), "eps is ", model.eps,
          "; it must be finite and at least 0");
  require(model.momentum >= 0 && model.momentum <= 1, "momentum is ", model.momentum,
          "; it must be from 0 to 1");

  if (plan.has_input(1) || plan.has_input(2)) {
    model.parameter_type = planner.narrow_or_wide(plan.input_type(plan.has_input(1) ? 1 : 2));
  }
  planner.read_if_given(kWeight, 1);
  planner.read_if_given(kBias, 2);
  planner.read_if_given(kResidual, 3);
  if (plan.has_input(6)) planner.read_moments(6);
  planner.write(kY, 0);
  planner.write_if_wanted(kMean, 1);
  planner.write_if_wanted(kRstd, 2);

  const bool moves = plan.wants(3) || plan.wants(4);
  if (model.frozen) {
    require(!moves, "frozen is set, so the running statistics must be inputs, not outputs");
    if (plan.has_input(4)) model.running_type = planner.narrow_or_wide(plan.input_type(4));
    planner.read(kRunningMean, 4);
    planner.read(kRunningVar, 5);
  } else {
    require(!plan.has_input(4) && !plan.has_input(5),
            "frozen is not set, so the running statistics must be outputs, not inputs");
  }
  if (moves) {
    require(model.kind == NormKind::kBatch, "only batch norm has running statistics");
    require(plan.wants(3) && plan.wants(4) && plan.result(3).given && plan.result(4).given,
            "running_mean and running_var are updated in place; give both arrays, or neither");
    model.running_type = planner.narrow_or_wide(plan.given_output(3).dtype);
    planner.write(kRunningMean, 3);
    planner.write(kRunningVar, 4);
  }
  planner.add_steps();
}

void plan_norm_backward(Plan& plan, const pyconv_options& options) {
  Planner planner(plan, options, 1, true);
  NormProblem& model = planner.model();
  for (int i = 2; i >= 1; --i) {
    if (plan.wants(i) && plan.result(i).given) {
      model.parameter_type = planner.narrow_or_wide(plan.given_output(i).dtype);
    }
  }
  if (plan.has_input(4) || plan.has_input(5)) {
    model.parameter_type = planner.narrow_or_wide(plan.input_type(plan.has_input(4) ? 4 : 5));
  }
  planner.read(kDy, 0);
  if (model.kind != NormKind::kRms) planner.read(kMean, 2);
  planner.read(kRstd, 3);
  planner.read_if_given(kWeight, 4);
  planner.read_if_given(kBias, 5);
  planner.read_if_given(kResidual, 6);
  planner.read_if_given(kY, 7);

  // The bias, the residual and y serve only to find the activation's slope.
  const Activation& activation = model.activation;
  if (!activation) {
    for (const auto operand : {kBias, kResidual, kY}) planner.forget(operand);
  } else if (plan.has_input(7)) {
    require(activation.kind == Activation::kRelu || activation.kind == Activation::kRelu6 ||
                (activation.kind == Activation::kLeakyRelu && activation.slope > 0),
            "y does not tell this activation's slope; leave it out, and give the bias and the "
            "residual that the forward call had");
    for (const auto operand : {kBias, kResidual}) planner.forget(operand);
  } else {
    require(plan.has_input(6) || !plan.wants(3),
            "the residual's gradient is asked for, so the activation's slope depends on the "
            "residual; give it, or y");
    require(plan.has_input(5) || !plan.wants(2),
            "the bias's gradient is asked for, so the activation's slope depends on the bias; give "
            "it, or y");
  }

  const Normalization::Operand gradients[] = {kDx, kDweight, kDbias, kDresidual};
  bool wants_any = false;
  for (int i = 0; i < 4; ++i) {
    planner.write_if_wanted(gradients[i], i);
    wants_any |= plan.wants(i);
  }
  if (wants_any) planner.add_steps();
}

}  // namespace pyconv
