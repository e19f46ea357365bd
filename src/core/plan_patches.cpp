// Planners of im2col and col2im. Columns are planned as an image with one spatial axis.
#include "core/plan.h"

namespace pyconv {
namespace {

constexpr char kAlgorithm[] = "gather";

void add_patches(Plan& plan, const pyconv_options& options, bool to_columns, const Window& window,
                 int64_t channels, const Tensor& source, const Shape& target_shape) {
  const Order order = plan.order_of(source);
  const Tensor target =
      plan.output_image(0, Layout::dense(source.dtype, target_shape, order), kAlgorithm);
  if (target_shape.elements() == 0) return;
  const PatchProblem problem{.to_columns = to_columns,
                             .dtype = source.dtype,
                             .device = plan.device().id,
                             .window = window,
                             .batch = source.shape[0],
                             .channels = channels,
                             .order = order,
                             .taps_outermost = options.channels_last != 0};
  const int from = plan.readable(source, order).slot, to = plan.writable(target, order).slot;
  plan.add_step(0, [=, run = plan.backend().patches](Addresses at, const Context& context) {
    run(problem, at[from], at[to], context);
  });
}

}  // namespace

void plan_im2col(Plan& plan, const pyconv_options& options) {
  const Tensor x = plan.input_image(0);
  const Shape size = spatial_sizes(x.shape, "x");
  const Window window = conv_window(options, size, kernel_option(options, size.rank));
  add_patches(plan, options, true, window, x.shape[1], x,
              {x.shape[0], checked_mul(x.shape[1], window.taps()), window.outputs()});
}

void plan_col2im(Plan& plan, const pyconv_options& options) {
  const Tensor columns = plan.input_image(0);
  require(columns.rank() == 3, "cols has shape ", columns.shape, "; it must have three axes");
  const int64_t rank = options.output_size.count;
  require(rank != PYCONV_EVERY_AXIS, "output_size is the number ", options.output_size.values[0],
          "; give a sequence, with an entry for each spatial axis");
  require(rank >= 1 && rank <= kMaxAxes, "output_size has ", rank, " entries; it must have 1 to ",
          kMaxAxes, ", one for each spatial axis");
  const Shape kernel = kernel_option(options, rank);
  const Shape size = per_axis(options.output_size, kernel, 1, "output_size");
  const Window window = conv_window(options, size, kernel);
  require(columns.shape[1] % window.taps() == 0, "cols has ", columns.shape[1],
          " entries in each patch; with kernel_size ", kernel, " that must be a multiple of ",
          window.taps());
  require(columns.shape[2] == window.outputs(), "cols has ", columns.shape[2],
          " patches, but output_size ", size, " has ", window.outputs());
  const int64_t channels = columns.shape[1] / window.taps();
  add_patches(plan, options, false, window, channels, columns,
              window.input_shape(columns.shape[0], channels));
}

}  // namespace pyconv
