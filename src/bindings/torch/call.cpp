#include "bindings/torch/call.h"

#include <stdexcept>
#include <string>

#include "core/api/internal.h"

namespace pyconv::torch {
namespace {

constexpr int kMaxOperands = 6, kMaxResults = 3;
constexpr size_t kWorkspaceAlignment = 256;
constexpr Reason kOutOfMemory = "there is too little memory";

using Plan = std::unique_ptr<pyconv_plan, decltype(&pyconv_plan_destroy)>;

// The inputs or the outputs of a plan.
class Operands {
 public:
  explicit Operands(bool adds_batch) : adds_batch_(adds_batch) {}

  void add(const pyconv_tensor* tensor) {
    const int i = count++;
    if (!tensor || tensor->ndim == 0) return;
    pyconv_tensor& copy = copies_[i] = *tensor;
    tensors[i] = &copy;
    data[i] = copy.data;
    if (!adds_batch_) return;
    shapes_[i][0] = 1;
    strides_[i][0] = copy.shape[0] * copy.strides[0];
    std::copy_n(std::exchange(copy.shape, shapes_[i]), copy.ndim, shapes_[i] + 1);
    std::copy_n(std::exchange(copy.strides, strides_[i]), copy.ndim++, strides_[i] + 1);
  }

  int count = 0;
  const pyconv_tensor* tensors[kMaxOperands] = {};
  void* data[kMaxOperands] = {};

 private:
  bool adds_batch_;
  pyconv_tensor copies_[kMaxOperands];
  int64_t shapes_[kMaxOperands][kMaxRank], strides_[kMaxOperands][kMaxRank];
};

void report(const Call& call, bool on_pyconv, const char* why) {
  const pyconv_torch_call described{call.operation,   &call.input, int32_t(call.window.size),
                                    call.window.data, on_pyconv,   why};
  if (const auto tell = observer.load()) tell(&described);
}

// The algorithms of the first two results. A third is a bias's gradient, which is only a sum.
std::string algorithms(const pyconv_plan* plan, const pyconv_options& options) {
  std::string names;
  for (const int result : {0, 1}) {
    const char* name = pyconv_plan_algorithm(plan, result);
    if (name && *name && names != name) names += (names.empty() ? "" : ", ") + std::string(name);
  }
  return options.precision == PYCONV_PRECISION_TF32 ? names + " (TF32 allowed)" : names;
}

// Allocates the results, runs a new plan, and destroys it.
Reason execute(const Call& call, pyconv_plan* created, const pyconv_options& options,
               const Operands& inputs, Operands& outputs, std::span<const Result> results) {
  const Plan plan(created, pyconv_plan_destroy);
  const Tensor& input = call.input;
  Tensor made[kMaxResults], workspace;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].rank) continue;
    made[i] = Tensor::empty(results[i].layout());
    if (!(outputs.data[i] = made[i].data)) return kOutOfMemory;
  }
  // A GPU's allocator orders reuse by stream, so the workspace can be freed while kernels still
  // run. On the CPU, pyconv's own allocation is the quicker.
  pyconv_execution execution{sizeof execution};
  if (input.is_on_gpu() && (execution.workspace_size = pyconv_plan_workspace_size(created))) {
    size_t room = execution.workspace_size + kWorkspaceAlignment;
    const int64_t length = room, stride = 1;
    workspace = Tensor::empty({nullptr, input.device, 1, {PYCONV_UINT, 8, 1}, &length, &stride});
    if (!(execution.workspace = workspace.data)) return kOutOfMemory;
    std::align(kWorkspaceAlignment, execution.workspace_size, execution.workspace, room);
  }

  if (uint32_t threads; input.is_on_gpu())
    shim.current_stream(input.device.id, &execution.stream);
  else
    shim.thread_count(&threads);  // which gives a new thread PyTorch's OpenMP setting
  if (pyconv_plan_run(created, inputs.data, outputs.data, &execution)) {
    // A GPU's failure may be an earlier call's, and must not go unseen.
    if (input.is_on_gpu()) throw std::runtime_error(std::string("pyconv: ") + pyconv_last_error());
    return pyconv_last_error();
  }
  if (call.operation && observer.load(std::memory_order_relaxed))
    report(call, true, algorithms(created, options).c_str());
  for (size_t i = 0; i < results.size(); ++i) call.stack[i] = made[i].release();
  return nullptr;
}

}  // namespace

Result::Result(const Tensor& model, std::span<const int64_t> sizes, bool channels_last)
    : device(model.device), dtype(model.dtype), rank(sizes.size()) {
  std::ranges::copy(sizes, shape);
  uint64_t stride = 1;  // It may wrap around for an absurd shape, which the planner refuses.
  const auto place = [&](int axis) { strides[axis] = std::exchange(stride, stride * shape[axis]); };
  if (channels_last) place(1);
  for (int axis = rank - 1; axis >= 0; --axis)
    if (axis != 1 || !channels_last) place(axis);
}

Reason check_operands(std::initializer_list<const Tensor*> operands) {
  const Tensor& first = **operands.begin();
  if (first.dtype.code != PYCONV_FLOAT && first.dtype.code != PYCONV_BFLOAT)
    return "its type is not a real floating-point one of 16 bits or more";
  for (const Tensor* operand : operands) {
    if (!operand->is_defined()) continue;
    if (operand->elements() == 0 || !operand->data) return "a tensor is empty";
    if (operand->ndim == 0 || operand->dtype != first.dtype) return kOddArguments;
  }
  return nullptr;
}

Reason Call::run(pyconv_op op, const pyconv_options& options, Tensors operands,
                 std::span<const Result> results, Tensors updated) {
  Operands inputs(adds_batch), outputs(adds_batch);
  for (const pyconv_tensor* operand : operands) inputs.add(operand);
  for (const Result& result : results) {
    const pyconv_tensor layout = result.rank ? result.layout() : pyconv_tensor{};
    outputs.add(&layout);
  }
  for (const pyconv_tensor* operand : updated) outputs.add(operand);
  pyconv_plan* created;
  if (pyconv_plan_create(op, &options, inputs.tensors, inputs.count, outputs.tensors, outputs.count,
                         &created))
    return pyconv_last_error();
  return execute(*this, created, options, inputs, outputs, results);
}

Reason Call::map(const char* functor, const pyconv_tensor& source, const Result& result,
                 const pyconv_tensor& view) {
  const pyconv_options options{.struct_size = sizeof options};
  Operands inputs(false), outputs(false);
  inputs.add(&source), outputs.add(&view);
  pyconv_plan* created;
  if (pyconv_internal_plan_functor(functor, &options, inputs.tensors, 1, outputs.tensors, 1,
                                   &created))
    return pyconv_last_error();
  return execute(*this, created, options, inputs, outputs, {&result, 1});
}

bool Call::is_kept(Reason reason) const {
  if (reason) report(*this, false, reason);
  return reason;
}

}  // namespace pyconv::torch
