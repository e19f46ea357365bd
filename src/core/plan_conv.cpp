// Turns the four convolution operations into passes, and chooses each pass's algorithm.
#include <cstring>
#include <optional>

#include "core/plan.h"

namespace pyconv {
namespace {

// ---- Choosing an algorithm ----

// An algorithm, with the problem as it will see it.
struct Candidate {
  const ConvAlgorithm* algorithm;
  ConvProblem problem;
  size_t reorder_size =
      0;  // of the copy that brings x and y into one order, at the scratch's start
  size_t scratch_size = 0;  // in all
  const char* refusal = nullptr;
};

// Backward-data and backward-weight reorder y; forward reorders x. Never the result.
bool reorders_x(const ConvProblem& p) { return p.pass == Pass::kForward; }

Layout reordered_layout(const ConvProblem& p) {
  return reorders_x(p)
             ? Layout::dense(p.dtype, {p.batch, p.channels, p.window.inputs()}, p.x_order)
             : Layout::dense(p.dtype, {p.batch, p.filters, p.window.outputs()}, p.y_order);
}

Candidate consider(const ConvAlgorithm& algorithm, const ConvProblem& problem) {
  Candidate candidate{&algorithm, problem};
  ConvProblem& p = candidate.problem;
  if (p.x_order != p.y_order && !algorithm.mixes_orders) {
    p.x_order = p.y_order = reorders_x(p) ? p.y_order : p.x_order;
    candidate.reorder_size = round_up(reordered_layout(p).bytes(), kWorkspaceAlignment);
    p.scratch_limit -= std::min(p.scratch_limit, candidate.reorder_size);
  }
  candidate.refusal = algorithm.refusal(p);
  if (candidate.refusal) return candidate;
  candidate.scratch_size =
      candidate.reorder_size + (algorithm.scratch_size ? algorithm.scratch_size(p) : 0);
  if (candidate.scratch_size > problem.scratch_limit) {
    candidate.refusal = "it needs more scratch than workspace_mb allows";
  }
  return candidate;
}

Candidate forced(std::span<const ConvAlgorithm* const> table, const ConvProblem& problem,
                 const char* name) {
  std::string names;
  for (const ConvAlgorithm* algorithm : table) {
    if (std::strcmp(algorithm->name, name) == 0) {
      const Candidate candidate = consider(*algorithm, problem);
      if (!candidate.refusal) return candidate;
      fail(PYCONV_ERROR_UNSUPPORTED, "algorithm \"", name,
           "\" cannot run this problem: ", candidate.refusal);
    }
    names.append(names.empty() ? "\"" : ", \"").append(algorithm->name).append("\"");
  }
  fail(PYCONV_ERROR_VALUE, "algorithm is \"", name, "\"; on this device it must be one of ", names);
}

Candidate first_willing(std::span<const ConvAlgorithm* const> table, const ConvProblem& problem,
                        std::string& reasons) {
  std::optional<Candidate> able;  // the first that could, had it wanted to
  size_t reasons_before_able = 0;
  for (const ConvAlgorithm* algorithm : table.first(table.size() - 1)) {
    const Candidate candidate = consider(*algorithm, problem);
    const char* reason = candidate.refusal;
    if (!reason && algorithm->reluctance) reason = algorithm->reluctance(candidate.problem);
    if (!reason) return candidate;
    if (!candidate.refusal && !able) {
      able = candidate;
      reasons_before_able = reasons.size();
    }
    reasons.append(algorithm->name).append(": ").append(reason).append("\n");
  }
  if (!able) return consider(*table.back(), problem);
  reasons.resize(reasons_before_able);
  return *able;
}

// Whether two passes of one call differ in nothing that their algorithm's packing depends on.
bool can_share_scratch(const Candidate& first, const Candidate& second) {
  const ConvProblem &a = first.problem, &b = second.problem;
  return first.algorithm == second.algorithm && !first.reorder_size && !second.reorder_size &&
         a.x_order == b.x_order && a.y_order == b.y_order && a.w_order == b.w_order &&
         a.aligned == b.aligned && a.window.outputs() > 1;
}

// ---- Passes ----

class Convolution {
 public:
  // `image` and `weight` are the forward function's x and w.
  Convolution(Plan& plan, const pyconv_options& options, bool transposed, const Shape& image,
              const Shape& weight)
      : plan_(plan), options_(options), transposed_(transposed) {
    plan.require_floating_point();
    const Shape kernel = spatial_sizes(weight, "w");
    require(image.rank == weight.rank, "x has ", image.rank, " axes and w has shape ", weight,
            "; x must have ", weight.rank, ": batch, channels and ", kernel.rank, " spatial");
    const Shape size = spatial_sizes(image, "x");
    const int64_t groups = options.groups ? options.groups : 1;
    require(groups > 0, "groups is ", groups, "; it must be at least 1");
    require(weight[0] > 0 && weight[1] > 0, "w has shape ", weight, "; it cannot be empty");
    require(weight[0] % groups == 0, "groups is ", groups, " but w has shape ", weight,
            "; groups must divide its first axis");
    require(
        options.precision == PYCONV_PRECISION_FULL || options.precision == PYCONV_PRECISION_TF32,
        "precision is ", options.precision, "; use a PYCONV_PRECISION_* constant");

    problem_ = {.dtype = plan.dtype(),
                .device = plan.device().id,
                .batch = image[0],
                .groups = groups,
                .channels = checked_mul(weight[1], groups),
                .filters = weight[0],
                .allow_tf32 = options.precision == PYCONV_PRECISION_TF32,
                .scratch_limit = plan.scratch_limit()};
    const int64_t expected = transposed ? problem_.filters : problem_.channels;
    require(image[1] == expected, "x has ", image[1], " channels, but w of shape ", weight,
            " with groups=", groups, " takes ", expected);
    problem_.window =
        transposed ? transposed_window(options, size, kernel) : conv_window(options, size, kernel);
  }

  // The shape of the forward function's result.
  Shape result_shape() const {
    return transposed_ ? problem_.window.input_shape(problem_.batch, problem_.channels)
                       : problem_.window.output_shape(problem_.batch, problem_.filters);
  }

  // Each pass makes output `index`. The tensors are named for their roles in the forward function.
  void add_result(int index, const Tensor& image, const Tensor& weight, const Tensor& bias,
                  const Tensor& result) {
    add_pass(index, transposed_ ? Pass::kBackwardData : Pass::kForward, image, weight, bias,
             result);
  }
  void add_image_gradient(int index, const Tensor& image, const Tensor& weight,
                          const Tensor& result) {
    add_pass(index, transposed_ ? Pass::kForward : Pass::kBackwardData, image, weight, {}, result);
  }
  void add_weight_gradient(int index, const Tensor& image, const Tensor& weight,
                           const Tensor& result) {
    add_pass(index, Pass::kBackwardWeight, image, weight, {}, result);
  }

 private:
  void add_pass(int index, Pass pass, const Tensor& image, const Tensor& w, const Tensor& bias,
                const Tensor& result) {
    const Tensor &x = transposed_ ? result : image, &y = transposed_ ? image : result;
    const Tensor& target = pass == Pass::kForward ? y : pass == Pass::kBackwardData ? x : w;
    const auto table = plan_.backend().conv_algorithms;
    if (problem_.batch == 0) {
      plan_.add_zero_fill(target);
      return plan_.set_choice(index, table.back()->name, "");
    }

    ConvProblem problem = problem_;
    problem.pass = pass;
    if (pass == Pass::kBackwardData && problem.window.outputs() == 1) {
      // A lone window is the same at any stride. At this one each input has a single tap to sum.
      for (Axis& axis : problem.window.axes) {
        if (axis.dilation == 1) axis.stride = axis.kernel;
      }
    }
    problem.x_order = x.nearest_order(y.nearest_order(w.nearest_order(Order::kChannelsFirst)));
    problem.y_order = y.nearest_order(problem.x_order);
    problem.w_order = w.nearest_order(problem.x_order);
    problem.has_bias = bias.has_values();
    problem.accumulate = target.accumulate;
    problem.aligned = x.aligned && y.aligned && w.aligned;

    std::string reasons;
    Candidate chosen = options_.algorithm ? forced(table, problem, options_.algorithm)
                                          : first_willing(table, problem, reasons);
    if (previous_ && can_share_scratch(*previous_, chosen))
      chosen.problem.preceded_by = previous_->problem.pass;
    previous_ = chosen;
    plan_.set_choice(index, chosen.algorithm->name, std::move(reasons));

    const std::array slots{x.slot, y.slot, w.slot, bias.slot};
    plan_.add_step(
        chosen.scratch_size, [=, sweep = plan_.backend().sweep](Addresses at, Context context) {
          ConvData data{at[slots[0]], at[slots[1]], at[slots[2]], at[slots[3]]};
          if (chosen.reorder_size) {
            const Layout from = reordered_layout(problem), to = reordered_layout(chosen.problem);
            void*& operand = reorders_x(problem) ? data.x : data.y;
            const std::array<void*, 2> copy{operand, context.scratch};
            sweep(make_sweep(Formula::named("copy"), to.dtype, problem.device, to.shape,
                             std::array{&from, &to}),
                  copy.data(), 0, context);
            operand = context.scratch;
            context.scratch += chosen.reorder_size;
          }
          chosen.algorithm->run(chosen.problem, data, context);
        });
  }

  Plan& plan_;
  const pyconv_options& options_;
  bool transposed_;
  ConvProblem problem_;
  std::optional<Candidate> previous_;
};

// ---- Operations ----

Order weight_order(const Tensor& weight) { return weight.nearest_order(Order::kChannelsFirst); }

void plan_forward(Plan& plan, const pyconv_options& options, bool transposed) {
  const Tensor x = plan.input_image(0);
  const Tensor& w = plan.input(1);
  Convolution convolution(plan, options, transposed, x.shape, w.shape);
  const Shape shape = convolution.result_shape();

  Tensor bias;
  if (plan.has_input(2)) {
    require(plan.input(2).shape == Shape{shape[1]}, "bias has shape ", plan.input(2).shape,
            "; it must be ", Shape{shape[1]}, ", an entry for each output channel");
    bias = plan.readable(plan.input(2), Order::kChannelsFirst);
  }
  const Tensor y = plan.output_image(0, Layout::dense(x.dtype, shape, plan.order_of(x)), nullptr);
  convolution.add_result(0, plan.readable(x, plan.order_of(x)), plan.readable(w, weight_order(w)),
                         bias, plan.writable(y, plan.order_of(y)));
}

void plan_backward(Plan& plan, const pyconv_options& options, bool transposed) {
  const Tensor x = plan.input_image(1);
  const Tensor& w = plan.input(2);
  Convolution convolution(plan, options, transposed, x.shape, w.shape);
  Tensor dy = plan.input_image(0);
  plan.require_image_shape(0, convolution.result_shape());
  const Order dy_order = plan.order_of(dy);
  if (plan.wants(0) || plan.wants(1)) dy = plan.readable(dy, dy_order);

  if (plan.wants(0)) {
    plan.require_values(2);
    const Order order = x.has_values() ? plan.order_of(x) : dy_order;
    const Tensor dx = plan.output_image(0, Layout::dense(dy.dtype, x.shape, order), nullptr);
    convolution.add_image_gradient(0, plan.writable(dx, plan.order_of(dx)),
                                   plan.readable(w, weight_order(w)), dy);
  }
  if (plan.wants(1)) {
    plan.require_values(1);
    const Order order = w.has_values() ? weight_order(w) : dy_order;
    const Tensor& dw = plan.output(1, Layout::dense(dy.dtype, w.shape, order), nullptr);
    convolution.add_weight_gradient(1, plan.readable(x, plan.order_of(x)),
                                    plan.writable(dw, weight_order(dw)), dy);
  }
  if (plan.wants(2)) {
    Tensor dbias = plan.output(2, Layout::dense(dy.dtype, {dy.shape[1]}), "sweep");
    dbias.append_unit_axes(dy.rank() - 2);
    plan.add_sweep("sum", {&dy, &dbias});
  }
}

}  // namespace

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
