// The C entry points for plans, and the table of operations behind them.
#include <algorithm>
#include <cstring>
#include <memory>

#include "core/api/internal.h"
#include "core/api/plan_cache.h"
#include "core/conv/problem.h"
#include "core/filter/problem.h"
#include "core/plan/tiles.h"
#include "core/pool/problem.h"

using namespace pyconv;

namespace {

constexpr pyconv_op kFunctor = 0;
constexpr unsigned kSigns = PYCONV_STORED_NEGATED | PYCONV_STORED_CONJUGATED;

// Indexed by pyconv_op.
constexpr Operation kOperations[] = {
    {.name = "functor",
     .inputs = {"input 0", "input 1", "input 2", "input 3", "input 4", "input 5", "input 6",
                "input 7"},
     .outputs = {"out[0]", "out[1]", "out[2]", "out[3]", "out[4]", "out[5]", "out[6]"},
     .aliases_allowed = ~0u,
     .storages_refused = kSigns},
    {"conv",
     {"x", "w", "bias", "scale", "residual"},
     {"out", "out[1]", "out[2]"},
     0,
     0b10000,
     plan_conv},
    {"conv_backward",
     {"dy", "x", "w"},
     {"out[0]", "out[1]", "out[2]"},
     0b110,
     0,
     plan_conv_backward},
    {"conv_transpose",
     {"x", "w", "bias", "scale", "residual"},
     {"out", "out[1]", "out[2]"},
     0,
     0b10000,
     plan_conv_transpose},
    {"conv_transpose_backward",
     {"dy", "x", "w"},
     {"out[0]", "out[1]", "out[2]"},
     0b110,
     0,
     plan_conv_transpose_backward},
    {"im2col", {"x"}, {"out"}, 0, 0, plan_im2col},
    {"col2im", {"cols"}, {"out"}, 0, 0, plan_col2im},
    {"max_pool", {"x"}, {"out", "out[1]"}, 0, 0, plan_max_pool},
    {"max_pool_backward", {"dy", "x", "indices"}, {"out"}, 0b10, 0, plan_max_pool_backward},
    {"avg_pool", {"x"}, {"out"}, 0, 0, plan_avg_pool},
    {"avg_pool_backward", {"dy", "x"}, {"out"}, 0b10, 0, plan_avg_pool_backward},
    {"add", {"x", "y"}, {"out"}, 0, 0b11, plan_add, kSigns},
    {"multiply", {"x", "y"}, {"out"}, 0, 0b11, plan_multiply, kSigns},
    {"multiply_backward",
     {"dz", "x", "y"},
     {"out[0]", "out[1]"},
     0b110,
     0,
     plan_multiply_backward,
     kSigns},
    {"multiply_double_backward",
     {"dz", "x", "y", "ddx", "ddy"},
     {"out[0]", "out[1]", "out[2]"},
     0b110,
     0,
     plan_multiply_double_backward,
     kSigns},
    {"norm",
     {"x", "weight", "bias", "residual", "running_mean", "running_var", "moments"},
     {"out", "out[1]", "out[2]", "running_mean", "running_var"},
     0,
     0b1001,
     plan_norm},
    {"norm_backward",
     {"dy", "x", "mean", "rstd", "weight", "bias", "residual", "y"},
     {"out[0]", "out[1]", "out[2]", "out[3]"},
     0,
     0b1,
     plan_norm_backward},
    {"filter", {"x", "w"}, {"out"}, 0, 0, plan_filter, ~0u, true, 0b10},
};

bool is_public(pyconv_op op) { return op > kFunctor && op < pyconv_op(std::size(kOperations)); }

// The caller's struct, which may be older and shorter than ours, with zeros for what it lacks.
template <class Struct>
Struct extended(const Struct* given, const char* name) {
  Struct whole{};
  if (!given) return whole;
  require(given->struct_size >= sizeof(size_t) && given->struct_size <= sizeof whole, name,
          " has struct_size ", given->struct_size, "; this version of pyconv has ", sizeof whole);
  std::memcpy(&whole, given, given->struct_size);
  return whole;
}

std::span<const pyconv_tensor* const> tensors(const pyconv_tensor* const* list, int32_t count) {
  require(count == 0 || (count > 0 && list), "a list of ", count, " tensors is missing");
  return {list, size_t(count)};
}

using Tensors = std::span<const pyconv_tensor* const>;

std::unique_ptr<pyconv_plan> new_plan(pyconv_op op, const char* functor,
                                      const pyconv_options& options, Tensors inputs,
                                      Tensors outputs) {
  auto plan = std::make_unique<pyconv_plan>(kOperations[op], options, inputs, outputs);
  functor ? plan_functor(*plan, Functor::named(functor)) : kOperations[op].planner(*plan, options);
  plan->finish();
  return plan;
}

void create(pyconv_op op, const char* functor, const pyconv_options* given_options, Tensors inputs,
            Tensors outputs, pyconv_plan** result) {
  require(result != nullptr, "there is nowhere to put the plan");
  *result = nullptr;
  pyconv_options longer;
  const pyconv_options& options = given_options&& given_options->struct_size == sizeof longer
                                      ? * given_options
                                      : longer = extended(given_options, "options");
  // Before version 3 only convolutions read these, and callers share options between operations.
  if (options.struct_size <= offsetof(pyconv_options, padding_value) && op >= PYCONV_IM2COL) {
    longer.padding_mode = PYCONV_MODE_ZEROS;
    longer.algorithm = nullptr;
  }
  const PlanKey key(op, functor ? functor : options.algorithm, options, inputs, outputs);
  if ((*result = find_plan(key))) return;
  auto plan = new_plan(op, functor, options, inputs, outputs);
  cache_plan(key, plan.get());
  *result = plan.release();
}

bool makes(const pyconv_plan* plan, int32_t index) {
  return plan && index >= 0 && plan->wants(index);
}

}  // namespace

pyconv_status pyconv_plan_create(pyconv_op op, const pyconv_options* options,
                                 const pyconv_tensor* const* inputs, int32_t input_count,
                                 const pyconv_tensor* const* outputs, int32_t output_count,
                                 pyconv_plan** plan) {
  return guarded(is_public(op) ? kOperations[op].name : __func__, [&] {
    require(is_public(op), "op is ", op, "; use a constant such as PYCONV_CONV");
    create(op, nullptr, options, tensors(inputs, input_count), tensors(outputs, output_count),
           plan);
  });
}

void pyconv_plan_destroy(pyconv_plan* plan) { release_plan(plan); }

// Shapes depend on neither type nor device, so the call is planned for float32 on the CPU.
pyconv_status pyconv_output_shape(pyconv_op op, const pyconv_options* given_options,
                                  const pyconv_tensor* const* given_inputs, int32_t input_count,
                                  int32_t index, int32_t* ndim, int64_t* shape) {
  static_assert(PYCONV_MAX_RANK == kMaxRank);
  return guarded(is_public(op) ? kOperations[op].name : __func__, [&] {
    require(is_public(op), "op is ", op, "; use a constant such as PYCONV_CONV");
    require(index >= 0 && index < kMaxCallOperands && kOperations[op].outputs[index],
            "there is no output ", index);
    require(index == 0 || (op != PYCONV_CONV && op != PYCONV_CONV_TRANSPOSE),
            "the shape of the moments depends on the algorithm; ask a plan for it");
    require(ndim && shape, "there is nowhere to put the shape");
    pyconv_options options = extended(given_options, "options");
    options.algorithm = nullptr;
    options.has_workspace_limit = options.wide_inputs = 0;
    options.padding_value_imag = 0;
    std::ranges::fill(options.input_storage, 0);

    std::vector<pyconv_tensor> described(tensors(given_inputs, input_count).size());
    std::vector<const pyconv_tensor*> inputs(input_count);
    for (int i = 0; i < input_count; ++i) {
      if (!given_inputs[i]) continue;
      const bool is_indices = op == PYCONV_MAX_POOL_BACKWARD && i == 2;
      described[i] = {.device = kCpu,
                      .ndim = given_inputs[i]->ndim,
                      .dtype = to_public(is_indices ? DType::kInt64 : DType::kFloat32),
                      .shape = given_inputs[i]->shape};
      inputs[i] = &described[i];
    }
    const pyconv_tensor undecided{};
    const std::vector outputs(index + 1, &undecided);
    const Shape found = new_plan(op, nullptr, options, inputs, outputs)->result(index).tensor.shape;
    *ndim = found.rank;
    std::copy_n(found.sizes, found.rank, shape);
  });
}

pyconv_status pyconv_plan_output(const pyconv_plan* plan, int32_t index, pyconv_tensor* output) {
  return guarded(__func__, [&] {
    require(makes(plan, index) && output, "the plan makes no output ", index);
    const Tensor& tensor = plan->result(index).tensor;
    *output = {.device = plan->device(),
               .ndim = tensor.rank(),
               .dtype = to_public(tensor.dtype),
               .shape = tensor.shape.sizes,
               .strides = tensor.strides};
  });
}

const char* pyconv_plan_algorithm(const pyconv_plan* plan, int32_t index) {
  return makes(plan, index) ? plan->result(index).algorithm : nullptr;
}

const char* pyconv_plan_reasons(const pyconv_plan* plan, int32_t index) {
  return makes(plan, index) ? plan->result(index).reasons.c_str() : nullptr;
}

size_t pyconv_plan_scratch_size(const pyconv_plan* plan) { return plan ? plan->scratch_size() : 0; }

size_t pyconv_plan_workspace_size(const pyconv_plan* plan) {
  return plan ? plan->scratch_size() : 0;
}

pyconv_status pyconv_plan_run(const pyconv_plan* plan, const void* const* inputs,
                              void* const* outputs, const pyconv_execution* execution) {
  return pyconv_internal_run(plan, inputs, outputs, execution, nullptr);
}

const char* pyconv_algorithm_name(pyconv_op op, int32_t device_type, int32_t index) {
  if (device_type != PYCONV_CPU && device_type != PYCONV_CUDA) return nullptr;
  const Backend& backend = device_type == PYCONV_CPU ? cpu_backend() : cuda_backend();
  const auto name_in = [&](auto table) {
    return size_t(index) < table.size() ? table[index]->name : nullptr;
  };
  if (op >= PYCONV_CONV && op <= PYCONV_CONV_TRANSPOSE_BACKWARD)
    return name_in(backend.conv_algorithms);
  if (op >= PYCONV_MAX_POOL && op <= PYCONV_AVG_POOL_BACKWARD)
    return name_in(backend.pool_algorithms);
  return op == PYCONV_FILTER ? name_in(backend.filter_algorithms) : nullptr;
}

const char* pyconv_version() { return PYCONV_VERSION; }

const char* pyconv_internal_op_name(pyconv_op op) { return kOperations[op].name; }

const char* pyconv_internal_input_name(pyconv_op op, int32_t index) {
  return kOperations[op].inputs[index];
}

uint32_t pyconv_internal_shapes_allowed(pyconv_op op) { return kOperations[op].shapes_allowed; }

uint32_t pyconv_internal_storages_allowed(pyconv_op op) {
  return ~kOperations[op].storages_refused;
}

size_t pyconv_internal_plan_tile_bytes(const pyconv_plan* plan) {
  return bytes_of_tiles(plan->device(), pyconv_get_num_threads());
}

int32_t pyconv_internal_plan_padding(const pyconv_plan* plan, int32_t axis, int64_t* before,
                                     int64_t* after) {
  if (axis >= plan->geometry().rank) return 0;
  *before = plan->geometry().axes[axis].before, *after = plan->geometry().axes[axis].after;
  return 1;
}

pyconv_status pyconv_internal_plan_functor(const char* name, const pyconv_options* options,
                                           const pyconv_tensor* const* inputs, int32_t input_count,
                                           const pyconv_tensor* const* outputs,
                                           int32_t output_count, pyconv_plan** plan) {
  return guarded(name, [&] {
    create(kFunctor, name, options, tensors(inputs, input_count), tensors(outputs, output_count),
           plan);
  });
}

pyconv_status pyconv_internal_run(const pyconv_plan* plan, const void* const* inputs,
                                  void* const* outputs, const pyconv_execution* execution,
                                  const double* constants) {
  return guarded(plan ? plan->name() : "pyconv_plan_run", [&] {
    require(plan != nullptr, "the plan is missing");
    plan->run(inputs, outputs, extended(execution, "execution"), constants);
  });
}
