// Turns the four convolution operations into passes, and finds a way to run each.
#include "core/conv/planner.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/generic/planner.h"
#include "core/norm/moments.h"
#include "core/plan/table.h"
#include "core/tensor/pitch.h"

namespace pyconv {
namespace {

Order weight_order(const Tensor& weight) { return weight.nearest_order(Order::kChannelsFirst); }

// ---- Checks ----

// `image` and `weight` are the forward function's x and w. Its result has only a shape so far.
Convolution checked(Plan& plan, const pyconv_options& options, bool transposed, DType dtype,
                    const Tensor& image, const Tensor& weight) {
  const Shape &x = image.shape, &w = weight.shape;
  const Shape kernel = spatial_sizes(w, "w");
  require(x.rank == w.rank, "x has ", x.rank, " axes and w has shape ", w, "; x must have ", w.rank,
          ": batch, channels and ", kernel.rank, " spatial");
  const Shape size = spatial_sizes(x, "x");
  const int64_t groups = options.groups ? options.groups : 1;
  require(groups > 0, "groups is ", groups, "; it must be at least 1");
  require(w[0] > 0 && w[1] > 0, "w has shape ", w, "; it cannot be empty");
  require(w[0] % groups == 0, "groups is ", groups, " but w has shape ", w,
          "; groups must divide its first axis");
  require(options.precision == PYCONV_PRECISION_FULL || options.precision == PYCONV_PRECISION_TF32,
          "precision is ", options.precision, "; use a PYCONV_PRECISION_* constant");
  // Even a call that needs no kernel must name one that exists.
  if (options.algorithm) algorithm_named(plan.backend().conv_algorithms, options.algorithm);
  const int64_t channels = checked_mul(w[1], groups), expected = transposed ? w[0] : channels;
  require(x[1] == expected, "x has ", x[1], " channels, but w of shape ", w,
          " with groups=", groups, " takes ", expected);

  Convolution conv{
      .pass = transposed ? Pass::kBackwardData : Pass::kForward,
      .transposed = transposed,
      .dtype = dtype,
      .padding = padding_option(options, is_integer(plan.dtype()) ? wide_type(dtype) : dtype),
      .groups = groups,
      .w = weight,
      .algorithm = options.algorithm,
      .allow_tf32 = options.precision == PYCONV_PRECISION_TF32};
  if (transposed) {
    require(conv.padding.is_zeros(), "padding_mode is ", options.padding_mode,
            " and padding_value ", conv.padding.value,
            "; a transposed convolution takes only PYCONV_MODE_ZEROS and 0");
    conv.geometry = transposed_geometry(options, size, kernel);
    conv.x = {Layout::dense(dtype, conv.geometry.input_shape(x[0], channels))};
    conv.y = image;
  } else {
    conv.geometry = conv_geometry(options, size, kernel);
    conv.x = image;
    conv.y = {Layout::dense(dtype, conv.geometry.output_shape(x[0], w[0]))};
  }
  if (!has_padding(conv.geometry)) conv.padding = {};
  plan.set_geometry(conv.geometry);
  return conv;
}

// The types of the images that a convolution with real weights converts.
bool is_converted(DType image, DType weights) {
  return is_integer(image) && size_of(image) <= 4 && !is_integer(weights) && !is_complex(weights);
}

// ---- Ways to run a pass ----

int64_t image_pitch(Layout image, Order order) {
  image.move_axis(1, image.rank() - 1);
  return order == Order::kChannelsLast ? pitch_of(image, image.rank() - 1) : 0;
}

// Whether the kernels can take every operand where it is.
bool is_in_place(const Convolution& conv, const ConvProblem& p) {
  const auto is_ready = [&](const Tensor& tensor, Order order, int64_t pitch = 0) {
    return tensor.is_in_place(conv.dtype, order, pitch);
  };
  const Tensor& residual = conv.residual;
  return conv.geometry.fits_window() && is_ready(conv.x, p.x_order, p.x_pitch) &&
         is_ready(conv.y, p.y_order, p.y_pitch) && is_ready(conv.w, p.w_order) &&
         is_ready(conv.scale, p.x_order) && is_ready(conv.bias, p.x_order) &&
         (!residual.has_values() || (residual.is_native() && residual.dtype == conv.dtype &&
                                     residual.same_places(conv.result())));
}

// A forward call's output 1 is the moments of the batch, and its output 2 those of each sample.
int moments_output(const Plan& plan) { return plan.wants(1) ? 1 : 2; }

Tensor add_moments(Plan& plan, const Convolution& conv, int64_t parts) {
  const Shape& shape = conv.result().shape;
  const Tensor& moments =
      plan.output(moments_output(plan), moments_layout(parts, conv.moment_samples, shape[1]),
                  plan.result(0).algorithm);
  require(parts == 0 ||
              (moments.aligned && moments.is_in_place(DType::kFloat32, Order::kChannelsFirst)),
          "the moments must be dense, and aligned to 16 bytes");
  return moments;
}

void add_launch(Plan& plan, const Convolution& conv, const ConvChoice& choice, Place dbias = {}) {
  const Place moments =
      choice.moment_parts ? add_moments(plan, conv, choice.moment_parts) : Place{};
  const Place x = conv.x, y = conv.y, w = conv.w, scale = conv.scale, bias = conv.bias,
              residual = conv.residual;
  plan.add_step(choice.scratch_size, [=](Addresses at, const Context& context) {
    choice.run({at[x], at[y], at[w], {at[scale], at[bias], at[residual]}, at[dbias], at[moments]},
               context);
  });
}

void add_generic(Plan& plan, const Convolution& conv) {
  const GenericOp op = conv.pass == Pass::kForward        ? GenericOp::kForward
                       : conv.pass == Pass::kBackwardData ? GenericOp::kBackwardData
                                                          : GenericOp::kBackwardWeight;
  add_generic_kernel(plan,
                     {.op = op,
                      .is_padded = !conv.padding.is_zeros(),
                      .padding = conv.padding,
                      .groups = conv.groups,
                      .conjugates_w = conv.problem(plan).conjugates_w,
                      .activation = conv.activation},
                     conv.geometry,
                     {.x = conv.x,
                      .y = conv.y,
                      .w = conv.w,
                      .scale = conv.scale,
                      .bias = conv.bias,
                      .residual = conv.residual});
}

// A window has no term in zero padding, but the stack of a fourth axis would hold zeros there, and
// those give NaN beside an infinite weight or gradient.
bool would_stack_zeros(const Convolution& conv) {
  const Axis& axis = conv.geometry.axes[0];
  return !conv.geometry.fits_window() && conv.padding.is_zeros() &&
         conv.pass != Pass::kBackwardData &&
         (axis.before > 0 || axis.source(axis.output - 1, axis.kernel - 1) >= axis.input);
}

// Outputs and taps of an axis.
struct Block {
  Range<int64_t> outputs, taps;
};

// Cuts a result's axis into blocks in which every tap of every output is inside the input, or no
// tap is. The largest comes last.
std::vector<Block> blocks_inside(const Axis& axis, Pass pass) {
  std::vector<Block> blocks;
  if (pass == Pass::kForward) {
    std::set<int64_t> cuts{0, axis.output};
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const Range<int64_t> outputs = axis.outputs_inside(tap);
      if (outputs.size()) cuts.insert({outputs.begin, outputs.end});
    }
    for (auto cut = cuts.begin(); *cut < axis.output; ++cut) {
      blocks.push_back({{*cut, *std::next(cut)}, axis.taps_inside(*cut)});
    }
  } else {
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      blocks.push_back({axis.outputs_inside(tap), {tap, tap + 1}});
    }
  }
  std::ranges::stable_sort(blocks, {}, [](Block b) { return b.outputs.size() * b.taps.size(); });
  return blocks;
}

// The pass over a block of its first axis.
Convolution cropped(Convolution conv, const Block& block) {
  const auto& [outputs, taps] = block;
  Axis& axis = conv.geometry.axes[0];
  const int64_t first = axis.source(outputs.begin, taps.begin);
  axis.before = axis.after = 0;
  axis.output = outputs.size();
  axis.kernel = taps.size();
  conv.moment_samples = 0;
  conv.y = conv.y.slice(2, outputs.begin, outputs.size());
  conv.w = conv.w.slice(2, taps.begin, taps.size());
  if (conv.residual.has_values())
    conv.residual = conv.residual.slice(2, outputs.begin, outputs.size());
  if (outputs.size() && taps.size()) {
    axis.input = axis.source(axis.output - 1, axis.kernel - 1) + 1;
    conv.x = conv.x.slice(2, first, axis.input);
  }
  return conv;
}

// Leaves out one of four axes, if one is idle.
void drop_idle_axis(Convolution& conv) {
  Axis* const axes = conv.geometry.axes;
  const int idle = std::find_if(axes, axes + kMaxSpatialAxes, is_idle) - axes;
  if (idle == kMaxSpatialAxes) return;
  std::copy(axes + idle + 1, axes + kMaxSpatialAxes, axes + idle);
  axes[--conv.geometry.rank] = {};
  for (Tensor* tensor : {&conv.x, &conv.y, &conv.w, &conv.residual}) {
    if (tensor->rank() == 0) continue;
    tensor->move_axis(2 + idle, tensor->rank() - 1);
    --tensor->shape.rank;
  }
}

// Adds the pass that makes the plan's output number `output`. `previous` is the choice of the step
// before, if that was a single launch; and so is the result. A weight gradient may take on
// `dbias`.
std::optional<ConvChoice> add_pass(Plan& plan, int output, Convolution conv,
                                   const std::optional<ConvChoice>& previous = {},
                                   const Tensor* dbias = nullptr) {
  const Backend& backend = plan.backend();
  const char* direct = backend.conv_algorithms.back()->name;
  if (conv.x.shape[0] == 0) {
    plan.add_zero_fill(conv.result());
    plan.set_choice(output, direct, "");
    return {};
  }
  const auto leave_to_generic = [&](const char* reason) {
    if (conv.algorithm && std::strcmp(conv.algorithm, direct) != 0) refuse(conv.algorithm, reason);
    plan.set_choice(output, direct, conv.algorithm ? "" : concat("the others: ", reason, "\n"));
    add_generic(plan, conv);
    return std::nullopt;
  };
  if (!conv.geometry.fits_window()) drop_idle_axis(conv);
  if (would_stack_zeros(conv)) {
    constexpr int64_t kMostTaps = 256;  // as each adds steps to the plan
    if (conv.geometry.axes[0].kernel > kMostTaps) {
      return leave_to_generic("the first of four axes has padding, and too long a kernel");
    }
    plan.set_choice(output, direct, "");
    for (const Block& block : blocks_inside(conv.geometry.axes[0], conv.pass)) {
      const Convolution part = cropped(conv, block);
      if (block.outputs.size() == 0) {
        plan.add_zero_fill(part.w);
      } else if (block.taps.size() == 0) {
        add_generic(plan, part);  // for the epilogue
      } else {
        add_pass(plan, output, part);
      }
    }
    return {};
  }
  if (conv.pass == Pass::kBackwardData) conv.padding.value = 0;  // a constant has no gradient
  const PaddedGeometry geometry = PaddedGeometry::unless_zeros(conv.geometry, conv.padding);

  std::optional<StagedConv> staged;
  ConvProblem problem = conv.problem(plan);
  problem.x_pitch = image_pitch(conv.x, problem.x_order);
  problem.y_pitch = image_pitch(conv.y, problem.y_order);
  problem.moment_samples = conv.moment_samples;
  // An algorithm that refuses these as they are may still take them staged.
  const bool has_other_form =
      is_complex(conv.dtype) || !conv.padding.is_zeros() || problem.x_pitch || problem.y_pitch;
  if (is_in_place(conv, problem) &&
      (!has_other_form || can_run(backend, problem, conv.algorithm))) {
    std::string reasons;
    ConvChoice choice = choose_algorithm(backend, problem, conv.algorithm, reasons,
                                         previous ? &*previous : nullptr);
    plan.set_choice(output, choice.algorithm->name, reasons);
    if (choice.is_complete()) {
      if (dbias) offer_dbias(choice);
      add_launch(plan, conv, choice, choice.problem.makes_dbias ? Place(*dbias) : Place{});
      return choice;
    }

    const bool is_dense = !problem.x_pitch && !problem.y_pitch;
    if (is_dense && choice.leaves_input && !choice.leaves_epilogue && !choice.leaves_order) {
      if (std::vector<StagedConv> strips = stage_border(plan, conv); !strips.empty()) {
        add_launch(plan, conv,
                   choose_algorithm(backend, choice.problem, choice.algorithm->name, reasons));
        for (StagedConv& strip : strips) plan.add_step(strip.scratch_size, std::move(strip.step));
        return {};
      }
    } else if (is_dense && !choice.leaves_input && !choice.leaves_epilogue) {
      // It was chosen in spite of the change of order, so it keeps the pass.
      Convolution reordered = conv;
      reordered.algorithm = choice.algorithm->name;
      staged = stage_conv(plan, reordered, geometry);
      if (staged && staged->step) staged->reasons = reasons;
    }
  }

  if (!staged || !staged->step) staged = stage_conv(plan, conv, geometry);
  if (staged && !staged->step) refuse(conv.algorithm, staged->reasons.c_str());
  if (staged) {
    plan.set_choice(output, staged->algorithm->name, std::move(staged->reasons));
    plan.add_step(staged->scratch_size, std::move(staged->step));
    return {};
  }
  return leave_to_generic("workspace_mb leaves too little room for copies of the operands");
}

// ---- Operations ----

void plan_forward(Plan& plan, const pyconv_options& options, bool transposed) {
  const Tensor x = plan.input_image(0);
  const bool converts_x = plan.has_input(1) && is_converted(x.dtype, plan.input_type(1));
  if (!converts_x) plan.require_floating_point(true);
  const DType dtype = converts_x ? plan.input_type(1) : x.dtype;
  Convolution conv = checked(plan, options, transposed, dtype, x, plan.input(1, dtype));
  conv.activation = activation_option(options, dtype);

  const Shape shape = conv.result().shape;
  for (const auto& [index, vector] : {std::pair{2, &conv.bias}, {3, &conv.scale}}) {
    if (!plan.has_input(index)) continue;
    *vector = plan.input(index, dtype);
    require(vector->shape == Shape{shape[1]}, plan.input_name(index), " has shape ", vector->shape,
            "; it must be ", Shape{shape[1]}, ", an entry for each output channel");
  }
  const bool converts_out =
      plan.wants(0) && plan.result(0).given && is_converted(plan.given_output(0).dtype, dtype);
  const DType out_type = converts_out ? plan.given_output(0).dtype : dtype;
  if (plan.has_input(4)) {
    conv.residual = plan.input_image(4, plan.input_type(4) == out_type ? out_type : dtype);
    plan.require_image_shape(4, shape);
  }
  conv.result_of(conv.pass) =
      plan.output_image(0, Layout::dense(out_type, shape, plan.order_of(x)), nullptr);
  require(!conv.result().accumulate ||
              (!conv.residual.has_values() && !conv.activation && !converts_out),
          "accumulate is for backward operations; give out as the residual instead");
  require(!plan.wants(1) || !plan.wants(2),
          "the moments of both the batch and each sample are asked for; ask for one kind");
  conv.moment_samples = plan.wants(1) ? 1 : plan.wants(2) ? shape[0] : 0;
  const std::optional<ConvChoice> choice = add_pass(plan, 0, conv);
  if ((plan.wants(1) || plan.wants(2)) && !(choice && choice->moment_parts)) {
    add_moments(plan, conv, 0);
  }
}

void add_bias_gradient(Plan& plan, const Tensor& dy, const Tensor& dbias) {
  if (!dy.has_signs()) return plan.add_map_reduce("sum", {dy, dbias});
  if (!is_complex(dy.dtype)) return plan.add_map_reduce("scale_summed", {dy, dbias}, {dy.sign()});
  for (int part : {0, 1}) add_bias_gradient(plan, dy.part(part), dbias.part(part));
}

void plan_backward(Plan& plan, const pyconv_options& options, bool transposed) {
  const Tensor x = plan.input_image(1);
  const Tensor& w = plan.input(2);
  plan.require_floating_point(true);
  Convolution conv = checked(plan, options, transposed, plan.dtype(), x, w);
  const Tensor dy = plan.input_image(0);
  plan.require_image_shape(0, conv.result().shape);
  conv.result_of(conv.pass) = dy;

  Convolution for_x = conv, for_w = conv;
  for_x.pass = transposed ? Pass::kForward : Pass::kBackwardData;
  for_w.pass = Pass::kBackwardWeight;
  if (plan.wants(0)) {
    plan.require_values(2);
    const Layout dx = Layout::dense(dy.dtype, x.shape, plan.order_of(x.has_values() ? x : dy));
    for_x.result_of(for_x.pass) = plan.output_image(0, dx, nullptr);
  }
  if (plan.wants(1)) {
    plan.require_values(1);
    const Order order = w.has_values() ? weight_order(w) : plan.order_of(dy);
    for_w.w = plan.output(1, Layout::dense(dy.dtype, w.shape, order), nullptr);
  }
  Tensor dbias;
  if (plan.wants(2)) dbias = plan.output(2, Layout::dense(dy.dtype, {dy.shape[1]}), "sweep");
  const bool offers_dbias = plan.wants(2) && !transposed &&
                            dbias.accumulate == for_w.w.accumulate &&
                            dbias.is_in_place(dy.dtype, Order::kChannelsFirst);

  std::optional<ConvChoice> choice;
  if (plan.wants(0)) choice = add_pass(plan, 0, for_x);
  if (plan.wants(1)) choice = add_pass(plan, 1, for_w, choice, offers_dbias ? &dbias : nullptr);
  if (choice && choice->problem.makes_dbias) {
    plan.set_choice(2, choice->algorithm->name, "");
  } else if (plan.wants(2)) {
    dbias.append_unit_axes(dy.rank() - 2);
    add_bias_gradient(plan, dy, dbias);
  }
}

}  // namespace

double Convolution::terms() const {
  return (is_complex(dtype) ? 4.0 : 1.0) * y.shape.elements() * w.shape[1] * geometry.taps();
}

ConvProblem Convolution::problem(const Plan& plan) const {
  // Images of one pixel are dense in both orders. Channels-last, their batch is one matrix.
  const bool are_vectors = geometry.window().inputs() == 1 && geometry.window().outputs() == 1;
  const Order tie = w.nearest_order(are_vectors ? Order::kChannelsLast : Order::kChannelsFirst);
  const Order x_order = x.nearest_order(y.nearest_order(tie));
  return {.pass = pass,
          .dtype = dtype,
          .device = plan.device(),
          .window = geometry.window(),
          .batch = x.shape[0],
          .groups = groups,
          .channels = x.shape[1],
          .filters = y.shape[1],
          .x_order = x_order,
          .y_order = y.nearest_order(x_order),
          .w_order = w.nearest_order(x_order),
          .input = {padding},
          .epilogue = {.has_scale = scale.has_values(),
                       .has_bias = bias.has_values(),
                       .has_residual = residual.has_values(),
                       .accumulate = result().accumulate,
                       .activation = activation},
          .allow_tf32 = allow_tf32,
          .conjugates_w = (pass == Pass::kBackwardData) != transposed,
          .aligned = x.aligned && y.aligned && w.aligned && residual.aligned,
          .scratch_limit = plan.scratch_limit()};
}

void plan_conv(Plan& plan, const pyconv_options& options) { plan_forward(plan, options, false); }

void plan_conv_transpose(Plan& plan, const pyconv_options& options) {
  plan_forward(plan, options, true);
}

void plan_conv_backward(Plan& plan, const pyconv_options& options) {
  plan_backward(plan, options, false);
}

void plan_conv_transpose_backward(Plan& plan, const pyconv_options& options) {
  plan_backward(plan, options, true);
}

}  // namespace pyconv
