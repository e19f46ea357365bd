// Planners of max and average pooling. The kernels take dense floating-point images on three axes,
// and some read filled padding. Anything else is staged, run in two stages or, failing that,
// left to the generic kernel.
#include "core/generic/planner.h"
#include "core/plan/table.h"
#include "core/pool/problem.h"
#include "core/staging/border.h"
#include "core/tensor/repeats.h"

namespace pyconv {
namespace {

// The last row of every table, which also stands for the generic kernel.
constexpr char kDirect[] = "direct";

// A pass, with its tensors named as in PoolData.
struct Pooling {
  PoolOp op;
  Geometry geometry;
  Order order;
  Tensor x, y, indices, dy, dx;
  std::optional<Padding> padding;  // if it takes part

  bool is_backward() const { return is_gradient(op); }
  const Tensor& image() const { return is_backward() ? dx : x; }
};

// The padding, unless leaving it out gives the same result.
std::optional<Padding> padding_of(const pyconv_options& options, const Pooling& pool) {
  const Padding padding = padding_option(options, pool.image().dtype);
  if (!fills_padding(options)) return {};
  require(!options.exclude_padding,
          "count_include_pad is False, which leaves out the padding that padding_mode or "
          "padding_value fills; give only one of them");
  if (!has_padding(pool.geometry)) return {};
  const int64_t taps = pool.geometry.taps();
  require(taps <= std::max(pool.geometry.input_shape(1, 1).elements(), int64_t{1} << 32),
          "kernel_size gives a window ", taps, " taps, nearly all in the padding; it is too large");
  if (has_empty_window(pool.geometry)) return padding;
  if (pool.op == PoolOp::kAverage)
    return padding.is_zeros() ? std::nullopt : std::optional(padding);
  if (pool.op == PoolOp::kAverageBackward && padding.mode == PaddingMode::kConstant) return {};
  const bool in_order = pool.is_backward() || pool.indices.has_values();
  const bool adds_nothing = pool.op != PoolOp::kAverageBackward &&
                            std::ranges::all_of(pool.geometry.axes, [&](const Axis& axis) {
                              return repeats_own_elements(axis, padding.mode, in_order);
                            });
  return adds_nothing ? std::nullopt : std::optional(padding);
}

bool is_allowed(const pyconv_options& options, const PoolAlgorithm& row) {
  return !options.algorithm || std::strcmp(options.algorithm, row.name) == 0;
}

const PoolAlgorithm& choose_algorithm(const Backend& backend, const PoolProblem& problem,
                                      const char* name, std::string& reasons) {
  return choose_from(
      backend.pool_algorithms, name,
      [&](const PoolAlgorithm& row) { return Objections{row.refusal(problem)}; }, reasons);
}

// Also records the choice, for each result.
const PoolAlgorithm& choose_algorithm(Plan& plan, const PoolProblem& problem, const char* name) {
  std::string reasons;
  const PoolAlgorithm& algorithm = choose_algorithm(plan.backend(), problem, name, reasons);
  for (int i = 0; plan.wants(i); ++i) plan.set_choice(i, algorithm.name, reasons);
  return algorithm;
}

PoolProblem problem_of(const Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const Shape& image = pool.image().shape;
  return {.op = pool.op,
          .dtype = plan.dtype(),
          .device = plan.device(),
          .window = pool.geometry.window(),
          .batch = image[0],
          .channels = image[1],
          .order = image[1] == 1 ? Order::kChannelsFirst : pool.order,
          .exclude_padding = options.exclude_padding != 0,
          .divisor = options.divisor_override,
          .accumulate = pool.dx.accumulate,
          .has_indices = pool.indices.has_values(),
          .aligned = pool.x.aligned && pool.y.aligned && pool.indices.aligned && pool.dy.aligned &&
                     pool.dx.aligned,
          .scratch_limit = plan.scratch_limit()};
}

bool is_in_place(const Plan& plan, const Pooling& pool) {
  return !is_integer(plan.dtype()) && pool.indices.is_in_place(DType::kInt64, pool.order) &&
         std::ranges::all_of(
             std::array{&pool.x, &pool.y, &pool.dy, &pool.dx},
             [&](const Tensor* t) { return t->is_in_place(plan.dtype(), pool.order); });
}

PoolProblem with_padding(PoolProblem problem, const Padding& padding) {
  problem.padding_mode = padding.mode;
  if (padding.mode == PaddingMode::kConstant) problem.padding_value = padding.value;
  return problem;
}

// The algorithm that can read the padding by itself, or null.
const char* algorithm_with_padding(const Plan& plan, const pyconv_options& options,
                                   const Pooling& pool) {
  const PoolProblem problem = with_padding(problem_of(plan, options, pool), *pool.padding);
  const bool is_simple = problem.padding_mode == PaddingMode::kCircular ||
                         std::ranges::all_of(pool.geometry.axes, [&](const Axis& axis) {
                           return repeats_own_elements(axis, problem.padding_mode, false);
                         });
  for (const PoolAlgorithm* row : plan.backend().pool_algorithms) {
    const bool is_offered = row->takes_any_padding ? !has_empty_window(pool.geometry)
                                                   : row->takes_padding_mode && is_simple;
    if (is_offered && is_allowed(options, *row) && !row->refusal(problem)) return row->name;
  }
  return nullptr;
}

// What is kept for an algorithm beside widened copies of its operands, which take the most.
size_t scratch_beside_copies(const Plan& plan) { return plan.scratch_limit() / 4; }

bool is_better_widened(const Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const PoolProblem given = problem_of(plan, options, pool);
  PoolProblem wide = given;
  wide.dtype = wide_type(given.dtype), wide.scratch_limit = scratch_beside_copies(plan);
  return is_16_bit(given.dtype) &&
         std::ranges::any_of(plan.backend().pool_algorithms, [&](const PoolAlgorithm* row) {
           return row->prefers_wide_copies && is_allowed(options, *row) && row->refusal(given) &&
                  !row->refusal(wide);
         });
}

size_t scratch_size(const PoolAlgorithm& algorithm, const PoolProblem& problem) {
  return algorithm.scratch_size ? algorithm.scratch_size(problem) : 0;
}

struct PoolPlaces {
  Place x, y, indices, dy, dx;
};

// Some places may be in the first `taken` bytes of the scratch. The algorithm has the rest.
void add_launch(Plan& plan, PoolProblem problem, const char* name, const PoolPlaces& places,
                size_t taken = 0) {
  problem.scratch_limit -= taken;
  const PoolAlgorithm& algorithm = choose_algorithm(plan, problem, name);
  const PoolRun run =
      algorithm.prepare ? algorithm.prepare(problem) : std::bind_front(algorithm.run, problem);
  plan.add_step(taken + scratch_size(algorithm, problem),
                [=](Addresses at, const Context& context) {
                  const auto& [x, y, indices, dy, dx] = places;
                  run({at[x], at[y], static_cast<int64_t*>(at[indices]), at[dy], at[dx]},
                      {context.stream, context.scratch + taken});
                });
}

enum : int { kX, kY, kIndices, kDx };  // the staged operands; kY may be dy

Staging stage(const Plan& plan, const Pooling& pool, const std::optional<Region>& region,
              DType dtype, bool kernel_finishes, size_t limit) {
  const auto operand = [&](const Tensor& tensor, StagedOperand::Shaped shaped, DType type,
                           bool is_written) -> StagedOperand {
    return {.tensor = with_staged_axes(tensor, "ng", pool.geometry.rank),
            .shaped = shaped,
            .dtype = type,
            .nesting = pool.order == Order::kChannelsFirst ? "ngdhw" : "ndhwg",
            .is_written = is_written && tensor.has_values()};
  };
  const bool backward = pool.is_backward();
  StagedProblem problem{.geometry = pool.padding
                                        ? PaddedGeometry::filled(pool.geometry, *pool.padding)
                                        : PaddedGeometry{pool.geometry},
                        .result = backward ? kDx : kY,
                        .kernel_finishes = kernel_finishes,
                        .needs_whole_windows = true,
                        .needs_whole_planes = pool.indices.has_values(),
                        .region = region};
  if (plan.device().type == PYCONV_CPU) problem.planes_at_once = 16;  // one in each lane
  problem.operands[kX] = operand(pool.x, StagedOperand::kLikeX, dtype, false);
  problem.operands[kY] =
      operand(backward ? pool.dy : pool.y, StagedOperand::kLikeY, dtype, !backward);
  problem.operands[kIndices] =
      operand(pool.indices, StagedOperand::kLikeY, DType::kInt64, !backward);
  problem.operands[kDx] = operand(pool.dx, StagedOperand::kLikeX, dtype, true);
  return Staging(plan, problem, limit);
}

struct StagedPool {
  size_t scratch_size;
  Plan::Step step;
};

std::optional<StagedPool> stage_pool(Plan& plan, const pyconv_options& options, const Pooling& pool,
                                     const std::optional<Region>& region = {}) {
  if (pool.padding && pool.indices.has_values()) return {};  // they would count the padding
  const DType given = plan.dtype();
  PoolProblem model = problem_of(plan, options, pool);
  if (is_integer(given)) model.dtype = size_of(given) < 4 ? DType::kFloat32 : DType::kFloat64;
  const bool widens = !region && is_better_widened(plan, options, pool);
  if (widens) model.dtype = wide_type(given);
  const size_t limit = plan.scratch_limit() - (widens ? scratch_beside_copies(plan) : 0);
  std::optional<Staging> staging(stage(plan, pool, region, model.dtype, !widens, limit));
  model.accumulate &= staging->fits() && staging->kernel_finishes();
  if (staging->fits() && staging->is_summed()) {
    model.dtype = wide_type(model.dtype);
    staging.emplace(stage(plan, pool, region, model.dtype, false, limit));
  }
  const double terms =
      1.0 * model.batch * model.channels * pool.geometry.outputs() * pool.geometry.taps();
  const bool is_forced = options.algorithm && std::strcmp(options.algorithm, kDirect) != 0;
  if (!staging->fits() || (!is_forced && staging->is_futile(terms))) return {};

  const auto problem_for = [model](const Piece& piece, bool aligned, size_t scratch_limit) {
    PoolProblem problem = model;
    problem.scratch_limit = scratch_limit;
    problem.window = piece.window;
    problem.batch = piece.size(kSample);
    problem.channels = piece.size(kGroup);
    if (problem.channels == 1) problem.order = Order::kChannelsFirst;
    problem.aligned = aligned;
    return problem;
  };
  const PoolProblem largest = problem_for(staging->largest(), staging->is_aligned(),
                                          plan.scratch_limit() - staging->scratch_size());
  const PoolAlgorithm& planned = choose_algorithm(plan, largest, options.algorithm);
  const size_t own_scratch = scratch_size(planned, largest);
  const auto kernel = [=, &planned, &backend = plan.backend(), backward = pool.is_backward()](
                          const Piece& piece, void* const* data, bool aligned,
                          const Context& context) {
    const PoolProblem problem = problem_for(piece, aligned, own_scratch);
    std::string reasons;
    const PoolAlgorithm& algorithm =
        planned.refusal(problem) ? choose_algorithm(backend, problem, nullptr, reasons) : planned;
    algorithm.run(problem,
                  {data[kX], backward ? nullptr : data[kY], static_cast<int64_t*>(data[kIndices]),
                   backward ? data[kY] : nullptr, data[kDx]},
                  context);
  };
  return StagedPool{staging->scratch_size() + own_scratch, staging->step(kernel)};
}

// The steps that make the border again, after a launch that left out the padding; or none.
std::vector<StagedPool> stage_border(Plan& plan, pyconv_options options, Pooling pool) {
  const bool is_first = pool.order == Order::kChannelsFirst;
  const double weight = (is_first ? 20 : 6) * (pool.is_backward() ? 1.5 : 1);  // as measured
  if (pool.dx.accumulate || has_empty_window(pool.geometry) ||
      !is_border_quicker(plan.device(), pool.geometry, pool.image().bytes(), weight)) {
    return {};
  }
  options.algorithm = nullptr;
  // A strip's rows may be one element long, so its kernel had better run along the channels.
  if (is_first && pool.image().shape[1] >= 8) pool.order = Order::kChannelsLast;
  std::vector<StagedPool> steps;
  for (const Strip& strip : pool.is_backward() ? border_of_inputs(pool.geometry, pool.padding->mode,
                                                                  pool.op == PoolOp::kMaxBackward)
                                               : border_of_outputs(pool.geometry)) {
    std::optional<StagedPool> staged = stage_pool(plan, options, pool, strip.region);
    if (!staged) return {};
    steps.push_back(std::move(*staged));
  }
  return steps;
}

// Finds a maximum's indices first, in the scratch, if an earlier algorithm then takes its gradient.
bool add_through_indices(Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const PoolProblem given = problem_of(plan, options, pool);
  PoolProblem routed = given;
  routed.has_indices = true;
  const auto first_row = [&](const PoolProblem& problem) {
    return std::ranges::find_if(plan.backend().pool_algorithms, [&](const PoolAlgorithm* row) {
      return is_allowed(options, *row) && !row->refusal(problem);
    });
  };
  if (first_row(routed) >= first_row(given)) return false;
  const int64_t y_bytes = round_up(pool.dy.bytes(), kWorkspaceAlignment);
  const size_t bytes = y_bytes * (1 + sizeof(int64_t) / size_of(given.dtype));
  if (bytes > plan.scratch_limit()) return false;
  PoolProblem forward = routed;
  forward.op = PoolOp::kMax, forward.accumulate = false;
  const Place indices{kScratchSlot, y_bytes};
  add_launch(plan, forward, nullptr, {.x = pool.x, .y = {kScratchSlot}, .indices = indices}, bytes);
  add_launch(plan, routed, options.algorithm, {.indices = indices, .dy = pool.dy, .dx = pool.dx},
             bytes);
  return true;
}

// False if only the generic kernel will do.
bool add_kernels(Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const bool needs_no_copy = is_in_place(plan, pool) && !is_better_widened(plan, options, pool);
  if (pool.op == PoolOp::kMaxBackward && !pool.padding && needs_no_copy &&
      add_through_indices(plan, options, pool)) {
    return true;
  }
  std::vector<StagedPool> steps;
  const char* reader = nullptr;  // of the padding
  if (needs_no_copy && (!pool.padding || (reader = algorithm_with_padding(plan, options, pool)) ||
                        !(steps = stage_border(plan, options, pool)).empty())) {
    PoolProblem problem = problem_of(plan, options, pool);
    if (reader) problem = with_padding(problem, *pool.padding);
    add_launch(plan, problem, reader ? reader : options.algorithm,
               {pool.x, pool.y, pool.indices, pool.dy, pool.dx});
  } else if (std::optional<StagedPool> whole = stage_pool(plan, options, pool)) {
    steps.push_back(std::move(*whole));
  } else {
    return false;
  }
  for (StagedPool& staged : steps) plan.add_step(staged.scratch_size, std::move(staged.step));
  return true;
}

// A window on four axes is one on the last three and then one on the first, and the same one of
// equal maxima wins. False if the array between them would not fit, or would have to be rounded.
bool add_two_stages(Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const bool is_exact = pool.op == PoolOp::kMax || !is_16_bit(plan.dtype());
  if (!is_exact || !is_in_place(plan, pool) || pool.padding || pool.indices.has_values())
    return false;
  const Axis& first_axis = pool.geometry.axes[0];
  const bool is_first = pool.order == Order::kChannelsFirst;
  PoolProblem inner = problem_of(plan, options, pool), outer = inner;
  // For the outer stage, all that follows the first axis in memory counts as channels.
  outer.window = {1, {{}, {}, first_axis}};
  outer.batch = inner.batch * (is_first ? inner.channels : 1);
  outer.channels = inner.window.outputs() * (is_first ? 1 : inner.channels);
  outer.order = outer.channels == 1 ? Order::kChannelsFirst : Order::kChannelsLast;
  outer.accumulate = false;
  (is_first ? inner.channels : inner.batch) *= first_axis.input;
  inner.divisor = inner.divisor != 0;

  const double elements = 1.0 * outer.batch * first_axis.input * outer.channels;
  const double bytes = elements * size_of(plan.dtype()) + kWorkspaceAlignment;
  const int arrays = pool.op == PoolOp::kMaxBackward ? 2 : 1;
  if (arrays * bytes > plan.scratch_limit()) return false;
  const int64_t size = int64_t(bytes) / kWorkspaceAlignment * kWorkspaceAlignment;
  const Place between{kScratchSlot}, maxima{arrays == 2 ? kScratchSlot : -1, size};
  const auto add = [&](const PoolProblem& problem, const PoolPlaces& places) {
    add_launch(plan, problem, nullptr, places, arrays * size);
  };
  if (!pool.is_backward()) {
    add(inner, {.x = pool.x, .y = between});
    add(outer, {.x = between, .y = pool.y});
    return true;
  }
  if (pool.op == PoolOp::kMaxBackward) {
    PoolProblem forward = inner;
    forward.op = PoolOp::kMax, forward.accumulate = false;
    add(forward, {.x = pool.x, .y = maxima});
  }
  add(outer, {.x = maxima, .dy = pool.dy, .dx = between});
  add(inner, {.x = pool.x, .dy = between, .dx = pool.dx});
  return true;
}

void add_generic(Plan& plan, const pyconv_options& options, const Pooling& pool) {
  const auto add = [&](GenericOp op, const GenericTensors& tensors, size_t scratch_size = 0) {
    add_generic_kernel(plan,
                       {.op = op,
                        .is_padded = pool.padding.has_value(),
                        .padding = pool.padding.value_or(Padding{}),
                        .exclude_padding = options.exclude_padding != 0,
                        .divisor = options.divisor_override},
                       pool.geometry, tensors, scratch_size);
  };
  switch (pool.op) {
    case PoolOp::kAverage:
      return add(GenericOp::kAverage, {.x = pool.x, .y = pool.y});
    case PoolOp::kAverageBackward:
      return add(GenericOp::kAverageBackward, {.x = pool.dx, .y = pool.dy});
    case PoolOp::kMax:
      return add(GenericOp::kMax, {.x = pool.x, .y = pool.y, .indices = pool.indices});
    case PoolOp::kMaxBackward:
      break;
  }
  // Without indices, each input searches all its windows. Searching each just once is far quicker.
  Tensor indices = pool.indices;
  const Layout layout = Layout::dense(DType::kInt64, pool.dy.shape, plan.order_of(pool.dy));
  if (indices.has_values()) {
    add(GenericOp::kCheckIndices, {.indices = indices});
  } else if (size_t(layout.bytes()) <= plan.scratch_limit()) {
    indices = {layout, {kScratchSlot}};
    add(GenericOp::kMax, {.x = pool.x, .indices = indices}, layout.bytes());
  }
  add(GenericOp::kMaxBackward, {.x = pool.dx, .y = pool.dy, .w = pool.x, .indices = indices});
}

void add_pool(Plan& plan, const pyconv_options& options, Pooling pool) {
  if (options.algorithm) algorithm_named(plan.backend().pool_algorithms, options.algorithm);
  pool.padding = padding_of(options, pool);
  if (pool.image().shape.elements() == 0) return;
  const bool fits = pool.geometry.fits_window();
  if (fits && add_kernels(plan, options, pool)) return;
  if (!fits && !options.algorithm && add_two_stages(plan, options, pool)) return;
  if (options.algorithm && std::strcmp(options.algorithm, kDirect) != 0) {
    refuse(options.algorithm,
           !fits ? "it takes at most three spatial axes"
           : pool.padding && pool.indices.has_values()
               ? "it takes no indices if the padding is filled"
               : "workspace_mb leaves too little room for copies of the operands");
  }
  for (int i = 0; plan.wants(i); ++i) plan.set_choice(i, kDirect, "");
  add_generic(plan, options, pool);
}

void plan_forward(Plan& plan, const pyconv_options& options, PoolOp op) {
  const Tensor x = plan.input_image(0);
  // Floating-point numbers hold these integers exactly.
  if (op != PoolOp::kMax || !is_integer(x.dtype) || size_of(x.dtype) > 4) {
    plan.require_floating_point();
  }
  Pooling pool{op, pool_geometry(options, spatial_sizes(x.shape, "x")), plan.order_of(x), x};
  plan.set_geometry(pool.geometry);
  const Shape shape = pool.geometry.output_shape(x.shape[0], x.shape[1]);
  const auto result = [&](int index, DType dtype) {
    return plan.output_image(index, Layout::dense(dtype, shape, pool.order), kDirect);
  };
  pool.y = result(0, x.dtype);
  if (plan.wants(1)) pool.indices = result(1, DType::kInt64);
  pool.y.accumulate = pool.indices.accumulate = false;  // which is for gradients
  add_pool(plan, options, pool);
}

void plan_backward(Plan& plan, const pyconv_options& options, PoolOp op) {
  const Tensor dy = plan.input_image(0), x = plan.input_image(1);
  plan.require_floating_point();
  Pooling pool{.op = op,
               .geometry = pool_geometry(options, spatial_sizes(x.shape, "x")),
               .order = plan.order_of(x.has_values() ? x : dy),
               .dy = dy};
  const Shape shape = pool.geometry.output_shape(x.shape[0], x.shape[1]);
  plan.require_image_shape(0, shape);
  if (plan.has_input(2)) {
    pool.indices = plan.input_image(2, DType::kInt64);
    plan.require_image_shape(2, shape);
  } else if (op == PoolOp::kMaxBackward) {
    plan.require_values(1);
    pool.x = x;
  }
  pool.dx = plan.output_image(0, Layout::dense(dy.dtype, x.shape, pool.order), kDirect);
  add_pool(plan, options, pool);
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
