// Planners of max and average pooling.
#include "core/plan.h"

namespace pyconv {
namespace {

constexpr char kAlgorithm[] = "window";

PoolProblem pool_problem(const Plan& plan, const pyconv_options& options, PoolOp op,
                         const Shape& image, Order order) {
  plan.require_floating_point();
  const Window window = pool_window(options, spatial_sizes(image, "x"));
  return {.op = op,
          .dtype = plan.dtype(),
          .device = plan.device().id,
          .window = window,
          .batch = image[0],
          .channels = image[1],
          .order = image[1] == 1 ? Order::kChannelsFirst : order,
          .exclude_padding = options.exclude_padding != 0,
          .divisor = options.divisor_override};
}

struct PoolSlots {
  int x = -1, y = -1, indices = -1, dy = -1, dx = -1;
};

void add_pool(Plan& plan, const PoolProblem& problem, PoolSlots slots) {
  if (problem.batch == 0 || problem.channels == 0) return;
  plan.add_step(0, [=, run = plan.backend().pool](Addresses at, const Context& context) {
    run(problem,
        {at[slots.x], at[slots.y], static_cast<int64_t*>(at[slots.indices]), at[slots.dy],
         at[slots.dx]},
        context);
  });
}

void plan_forward(Plan& plan, const pyconv_options& options, PoolOp op) {
  const Tensor x = plan.input_image(0);
  const Order order = plan.order_of(x);
  const PoolProblem problem = pool_problem(plan, options, op, x.shape, order);
  const Shape shape = problem.window.output_shape(problem.batch, problem.channels);
  const auto result = [&](int index, DType dtype) {
    const Tensor image = plan.output_image(index, Layout::dense(dtype, shape, order), kAlgorithm);
    return plan.writable(image, order).slot;
  };
  add_pool(plan, problem,
           {.x = plan.readable(x, order).slot,
            .y = result(0, x.dtype),
            .indices = plan.wants(1) ? result(1, DType::kInt64) : -1});
}

void plan_backward(Plan& plan, const pyconv_options& options, PoolOp op) {
  const Tensor dy = plan.input_image(0), x = plan.input_image(1);
  const Order order = plan.order_of(x.has_values() ? x : dy);
  PoolProblem problem = pool_problem(plan, options, op, x.shape, order);
  const Shape shape = problem.window.output_shape(problem.batch, problem.channels);
  plan.require_image_shape(0, shape);

  PoolSlots slots{.dy = plan.readable(dy, order).slot};
  if (plan.has_input(2)) {
    const Tensor indices = plan.input_image(2, DType::kInt64);
    plan.require_image_shape(2, shape);
    slots.indices = plan.readable(indices, order).slot;
  } else if (op == PoolOp::kMaxBackward) {
    plan.require_values(1);
    slots.x = plan.readable(x, order).slot;
  }
  const Tensor dx = plan.output_image(0, Layout::dense(dy.dtype, x.shape, order), kAlgorithm);
  slots.dx = plan.writable(dx, order).slot;
  problem.accumulate = dx.accumulate;
  add_pool(plan, problem, slots);
}

}  // namespace

void plan_max_pool(Plan& plan, const pyconv_options& options) {
  plan_forward(plan, options, PoolOp::kMax);
}

void plan_avg_pool(Plan& plan, const pyconv_options& options) {
  plan_forward(plan, options, PoolOp::kAverage);
}

void plan_max_pool_backward(Plan& plan, const pyconv_options& options) {
  plan_backward(plan, options, PoolOp::kMaxBackward);
}

void plan_avg_pool_backward(Plan& plan, const pyconv_options& options) {
  plan_backward(plan, options, PoolOp::kAverageBackward);
}

}  // namespace pyconv
