// Planners of im2col and col2im. Columns are planned as an image with one spatial axis. The kernels
// take dense, real images on three axes. Anything else, or padding that they cannot read, is
// staged or, failing that, left to the generic kernel.
#include "core/generic/planner.h"
#include "core/patches/problem.h"
#include "core/staging/staging.h"

namespace pyconv {
namespace {

constexpr char kAlgorithm[] = "gather";

struct Patches {
  PatchProblem problem;
  Geometry geometry;
  Padding padding;
  Tensor image, columns;

  // The columns as (batch, channel, tap, output on each axis).
  Tensor split_columns() const {
    Tensor split = columns;
    split.split_axis(1, problem.taps_outermost ? geometry.taps() : problem.channels);
    if (problem.taps_outermost) split.move_axis(1, 2);
    for (int i = 0; i < geometry.rank - 1; ++i) split.split_axis(3 + i, geometry.axes[i].output);
    return split;
  }
};

// Whether the kernel can read the padding by itself.
bool is_padding_fused(const Patches& patches) {
  const bool on_gpu = patches.problem.device.type == PYCONV_CUDA;
  if (patches.padding.mode == PaddingMode::kConstant) {
    return patches.padding.is_zeros() || (on_gpu && !is_integer(patches.problem.dtype));
  }
  // col2im adds the padding's terms one after another, so a pixel must not have too many.
  double terms = patches.geometry.taps();
  for (const Axis& axis : patches.geometry.axes) {
    const int64_t width = std::max(axis.before, axis.after);
    if (on_gpu && (width >= axis.input || axis.input >= 1 << 28)) return false;  // cuda/conv/load.h
    terms *= 1 + width;
  }
  return terms <= 1 << 12 || (on_gpu && patches.problem.to_columns);
}

bool add_in_place(Plan& plan, const Patches& patches) {
  PatchProblem problem = patches.problem;
  problem.padding_mode = patches.padding.mode, problem.padding_value = patches.padding.value;
  if (is_complex(problem.dtype) || !is_padding_fused(patches) ||
      !patches.image.is_in_place(problem.dtype, problem.order) ||
      !patches.columns.is_in_place(problem.dtype, problem.order)) {
    return false;
  }
  const Place from = problem.to_columns ? patches.image : patches.columns,
              to = problem.to_columns ? patches.columns : patches.image;
  plan.add_step(0, [=, run = plan.backend().patches](Addresses at, const Context& context) {
    run(problem, at[from], at[to], context);
  });
  return true;
}

enum : int { kImage, kColumns };  // the staged operands

// The real parts and the imaginary parts go through as two halves of one batch.
Staging stage(const Plan& plan, const Patches& patches, DType dtype, bool kernel_finishes) {
  const PatchProblem& p = patches.problem;
  const Geometry& geometry = patches.geometry;
  const auto nesting = [&](std::string rows) {
    return "pn" + (p.order == Order::kChannelsFirst ? rows + "dhw" : "dhw" + rows);
  };
  StagedProblem problem{.geometry = PaddedGeometry::unless_zeros(geometry, patches.padding),
                        .result = p.to_columns ? kColumns : kImage,
                        .kernel_finishes = kernel_finishes};
  problem.operands[kImage] = {with_staged_axes(patches.image, "ng", geometry.rank),
                              StagedOperand::kLikeX, dtype, nesting("g")};
  problem.operands[kColumns] = {with_staged_axes(patches.split_columns(), "ngt", geometry.rank),
                                StagedOperand::kLikeY, dtype,
                                nesting(p.taps_outermost ? "tg" : "gt")};
  problem.operands[problem.result].is_written = true;
  return Staging(plan, problem, plan.scratch_limit());
}

bool add_staged(Plan& plan, const Patches& patches) {
  PatchProblem model = patches.problem;
  const int64_t parts = is_complex(model.dtype) ? 2 : 1;
  model.dtype = real_type(model.dtype);
  std::optional<Staging> staging(stage(plan, patches, model.dtype, true));
  if (staging->fits() && staging->is_summed() && is_16_bit(model.dtype)) {
    model.dtype = wide_type(model.dtype);
    staging.emplace(stage(plan, patches, model.dtype, false));
  }
  if (!staging->fits() || staging->is_futile(patches.columns.shape.elements())) return false;
  const auto kernel = [=, run = plan.backend().patches](const Piece& piece, void* const* data, bool,
                                                        const Context& context) {
    PatchProblem problem = model;
    problem.window = piece.window;
    problem.batch = piece.size(kSample) * parts;
    problem.channels = piece.size(kGroup);
    run(problem, data[model.to_columns ? kImage : kColumns],
        data[model.to_columns ? kColumns : kImage], context);
  };
  plan.add_step(staging->scratch_size(), staging->step(kernel));
  return true;
}

void add_generic(Plan& plan, const Patches& patches) {
  const int rank = patches.geometry.rank;
  Tensor columns = patches.split_columns();
  columns.move_axis(2, 2 + rank);
  for (int i = 0; i < rank - 1; ++i)
    columns.split_axis(2 + rank + i, patches.geometry.axes[i].kernel);
  const bool has_parts = is_complex(columns.dtype);
  for (int part = 0; part <= has_parts; ++part) {
    add_generic_kernel(
        plan,
        {.op = patches.problem.to_columns ? GenericOp::kToColumns : GenericOp::kFromColumns,
         .padding = {patches.padding.mode, part ? 0 : patches.padding.value}},
        patches.geometry,
        {.x = has_parts ? patches.image.part(part) : patches.image,
         .y = has_parts ? columns.part(part) : columns});
  }
}

void add_patches(Plan& plan, const pyconv_options& options, bool to_columns,
                 const Geometry& geometry, int64_t channels, const Tensor& source,
                 const Shape& target_shape) {
  plan.require_arithmetic();
  Padding padding = padding_option(options, source.dtype);
  if (!has_padding(geometry)) padding = {};
  if (!to_columns) padding.value = 0;  // a constant has no gradient
  const Order order = plan.order_of(source);
  Tensor target =
      plan.output_image(0, Layout::dense(source.dtype, target_shape, order), kAlgorithm);
  target.accumulate = false;  // neither is a backward operation
  if (target_shape.elements() == 0) return;
  const Patches patches{{.to_columns = to_columns,
                         .dtype = source.dtype,
                         .device = plan.device(),
                         .window = geometry.window(),
                         .batch = source.shape[0],
                         .channels = channels,
                         .order = order,
                         .taps_outermost = options.channels_last != 0},
                        geometry,
                        padding,
                        to_columns ? source : target,
                        to_columns ? target : source};
  if (geometry.fits_window() && (add_in_place(plan, patches) || add_staged(plan, patches))) return;
  add_generic(plan, patches);
}

}  // namespace

void plan_im2col(Plan& plan, const pyconv_options& options) {
  const Tensor x = plan.input_image(0);
  const Shape size = spatial_sizes(x.shape, "x");
  const Geometry geometry = conv_geometry(options, size, kernel_option(options, size.rank));
  add_patches(plan, options, true, geometry, x.shape[1], x,
              {x.shape[0], checked_mul(x.shape[1], geometry.taps()), geometry.outputs()});
}

void plan_col2im(Plan& plan, const pyconv_options& options) {
  const Tensor columns = plan.input_image(0);
  require(columns.rank() == 3, "cols has shape ", columns.shape, "; it must have three axes");
  const int64_t rank = options.output_size.count;
  require(rank != PYCONV_EVERY_AXIS, "output_size is the number ", options.output_size.values[0],
          "; give a sequence, with an entry for each spatial axis");
  require(rank >= 1 && rank <= kMaxSpatialAxes, "output_size has ", rank,
          " entries; it must have 1 to ", kMaxSpatialAxes, ", one for each spatial axis");
  const Shape kernel = kernel_option(options, rank);
  const Shape size = per_axis(options.output_size, kernel, 1, "output_size");
  const Geometry geometry = conv_geometry(options, size, kernel);
  require(columns.shape[1] % geometry.taps() == 0, "cols has ", columns.shape[1],
          " entries in each patch; with kernel_size ", kernel, " that must be a multiple of ",
          geometry.taps());
  require(columns.shape[2] == geometry.outputs(), "cols has ", columns.shape[2],
          " patches, but output_size ", size, " has ", geometry.outputs());
  const int64_t channels = columns.shape[1] / geometry.taps();
  add_patches(plan, options, false, geometry, channels, columns,
              geometry.input_shape(columns.shape[0], channels));
}

}  // namespace pyconv
