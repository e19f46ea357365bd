#include "core/plan/plan.h"

#include <algorithm>

#include "core/plan/tiles.h"

namespace pyconv {
namespace {

constexpr size_t kDefaultScratchLimit = size_t{4} << 30;

bool is_aligned(const void* address, size_t power_of_two) {
  return (reinterpret_cast<uintptr_t>(address) & (power_of_two - 1)) == 0;
}

}  // namespace

Plan::Plan(const Operation& operation, const pyconv_options& options,
           std::span<const pyconv_tensor* const> inputs,
           std::span<const pyconv_tensor* const> outputs)
    : operation_(operation),
      natural_order_(options.channels_last ? Order::kChannelsLast : Order::kChannelsFirst),
      scratch_limit_(options.has_workspace_limit ? options.workspace_limit : kDefaultScratchLimit),
      input_count_(inputs.size()),
      output_count_(outputs.size()) {
  require(inputs.size() + outputs.size() <= kMaxCallOperands &&
              (inputs.empty() || operation.inputs[inputs.size() - 1]) &&
              (outputs.empty() || operation.outputs[outputs.size() - 1]),
          inputs.size(), " inputs and ", outputs.size(), " outputs are too many");
  scratch_limit_ -= scratch_limit_ % kWorkspaceAlignment;
  for (int i = 0; i < input_count_; ++i) {
    if (inputs[i]) adopt(i, *inputs[i], options.input_storage[i]);
  }
  for (int i = 0; i < output_count_; ++i) {
    Operand& output = operands_[input_count_ + i];
    output.present = outputs[i] != nullptr;
    if (!output.present || outputs[i]->dtype.bits == 0) continue;
    adopt(input_count_ + i, *outputs[i], options.output_storage[i]);
    output.tensor.accumulate = options.accumulate >> i & 1;
    require(!overlaps_itself(output.tensor), operation.outputs[i],
            " has elements that share memory, as in a broadcast view; give an ordinary array");
  }
  if (!backend_) fail(PYCONV_ERROR_TYPE, operation.inputs[0], " is missing; give an array");
}

const char* Plan::name_of(int slot) const {
  return slot < input_count_ ? operation_.inputs[slot] : operation_.outputs[slot - input_count_];
}

Storage Plan::checked_storage(int slot, const pyconv_tensor& tensor, uint8_t bits) const {
  const Storage storage{bool(bits & PYCONV_STORED_SWAPPED), bool(bits & PYCONV_STORED_UNALIGNED),
                        bool(bits & PYCONV_STORED_NEGATED), bool(bits & PYCONV_STORED_CONJUGATED)};
  require(bits < 2 * PYCONV_STORED_CONJUGATED, name_of(slot), " has the storage ", int{bits},
          "; use constants such as PYCONV_STORED_SWAPPED");
  require(!storage.is_unaligned || tensor.strides || tensor.ndim == 0, name_of(slot),
          " is said to have strides in bytes, but has none");
  const bool is_misplaced = storage.is_swapped || storage.is_unaligned,
             is_refused = bits & operation_.storages_refused;
  if (is_misplaced && (tensor.device.type == PYCONV_CUDA || (is_refused && !storage.has_signs()))) {
    fail(PYCONV_ERROR_TYPE, name_of(slot),
         " is byte-swapped or unaligned, which neither a GPU nor a filter takes; give a copy");
  }
  const DType dtype = operands_[slot].tensor.dtype;
  if (storage.has_signs() && (is_refused || slot >= input_count_ || is_misplaced ||
                              is_integer(dtype) || (storage.is_conjugated && !is_complex(dtype)))) {
    fail(PYCONV_ERROR_TYPE, name_of(slot), " cannot be stored negated or conjugated; give a copy");
  }
  return storage;
}

void Plan::adopt(int slot, const pyconv_tensor& tensor, uint8_t storage) {
  Operand& operand = operands_[slot];
  static_cast<Layout&>(operand.tensor) = from_public(tensor, name_of(slot));
  operand.present = true;
  operand.given = tensor.dtype.bits != 0;
  if (!operand.given) {
    if (!(operation_.shapes_allowed >> slot & 1)) require_values(slot);
    return;
  }
  if (is_for_filters(operand.tensor.dtype) && !operation_.takes_every_type) {
    fail(PYCONV_ERROR_TYPE, name_of(slot), " has type ", operand.tensor.dtype,
         "; convert it to float64, float32, float16 or bfloat16");
  }
  operand.tensor.slot = slot;
  static_cast<Storage&>(operand.tensor) = checked_storage(slot, tensor, storage);
  operand.tensor.aligned =
      !operand.tensor.is_unaligned &&
      (reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset) % 16 == 0;

  const bool on_gpu = tensor.device.type == PYCONV_CUDA;
  if (!on_gpu && tensor.device.type != PYCONV_CPU) {
    fail(PYCONV_ERROR_TYPE, name_of(slot), " is on a device of DLPack type ", tensor.device.type,
         "; pyconv runs on the CPU and on CUDA GPUs");
  }
  const pyconv_device device{tensor.device.type, on_gpu ? tensor.device.id : 0};
  if (!backend_) {
    backend_ = on_gpu ? &cuda_backend() : &cpu_backend();
    const size_t share =
        on_gpu ? 0 : round_up(share_for_tiles(scratch_limit_), kWorkspaceAlignment);
    device_ = on_gpu ? gpu(device.id) : cpu_with_tiles(tile_size_for(share), share);
    scratch_limit_ -= share;
    dtype_ = operand.tensor.dtype;
  } else if (!on_gpu && slot < input_count_ && operation_.hosts_allowed >> slot & 1) {
    operand.is_on_host = device_.type == PYCONV_CUDA;
  } else if (device.type != device_.type || device.id != device_.id) {
    fail(PYCONV_ERROR_TYPE, name_of(slot), " is on ", device, " but ", name_of(0), " is on ",
         device_, "; move them to one device");
  }
}

void Plan::require_floating_point(bool or_complex) const {
  if (!is_integer(dtype_) && (or_complex || !is_complex(dtype_))) return;
  fail(PYCONV_ERROR_TYPE, name_of(0), " has type ", dtype_,
       "; convert it to float64, float32, float16 or bfloat16");
}

void Plan::require_arithmetic() const {
  if (!has_arithmetic(dtype_)) require_floating_point();
}

void Plan::require_values(int index) const {
  if (operands_[index].given) return;
  fail(PYCONV_ERROR_TYPE, name_of(index), " was given as the shape ", operands_[index].tensor.shape,
       ", but its values are needed; give an array");
}

const Tensor& Plan::input(int index, DType dtype) const {
  if (!has_input(index)) fail(PYCONV_ERROR_TYPE, input_name(index), " is missing; give an array");
  const Tensor& tensor = operands_[index].tensor;
  if (tensor.has_values() && tensor.dtype != dtype) {
    fail(PYCONV_ERROR_TYPE, name_of(index), " has type ", tensor.dtype, "; beside ", name_of(0),
         " of type ", dtype_, " it must be ", dtype);
  }
  return tensor;
}

const Tensor& Plan::output(int index, const Layout& layout, const char* algorithm) {
  require(wants(index), operation_.outputs[index], " is missing");
  const int slot = input_count_ + index;
  Operand& operand = operands_[slot];
  operand.algorithm = algorithm;
  if (!operand.given) {
    static_cast<Layout&>(operand.tensor) = layout;
    operand.tensor.slot = slot;
  } else if (operand.tensor.dtype != layout.dtype) {
    fail(PYCONV_ERROR_TYPE, name_of(slot), " has type ", operand.tensor.dtype, "; it must be ",
         layout.dtype);
  }
  require(operand.tensor.shape == layout.shape, name_of(slot), " has shape ", operand.tensor.shape,
          "; it must be ", layout.shape);
  return operand.tensor;
}

void Plan::set_choice(int index, const char* algorithm, std::string reasons) {
  operands_[input_count_ + index].algorithm = algorithm;
  operands_[input_count_ + index].reasons = std::move(reasons);
}

Tensor Plan::input_image(int index, DType dtype) const {
  Tensor image = input(index, dtype);
  if (natural_order_ == Order::kChannelsLast && image.rank() > 2) {
    image.move_axis(image.rank() - 1, 1);
  }
  return image;
}

Tensor Plan::output_image(int index, Layout layout, const char* algorithm) {
  const int channel_axis = natural_order_ == Order::kChannelsLast ? layout.rank() - 1 : 1;
  layout.move_axis(1, channel_axis);
  Tensor image = output(index, layout, algorithm);
  image.move_axis(channel_axis, 1);
  return image;
}

void Plan::require_image_shape(int index, const Shape& image) const {
  Layout expected = Layout::dense(dtype_, image);
  if (natural_order_ == Order::kChannelsLast) expected.move_axis(1, image.rank - 1);
  const Shape& shape = operands_[index].tensor.shape;
  require(shape == expected.shape, name_of(index), " has shape ", shape, "; it must be ",
          expected.shape);
}

void Plan::finish() {
  for (Operand& operand : std::span(operands_, input_count_ + output_count_)) {
    const Tensor& tensor = operand.tensor;
    if (tensor.has_values() && tensor.shape.elements() != 0) operand.bounds.emplace(tensor);
  }
  if (device_.type != PYCONV_CPU) return;
  const size_t unused = scratch_limit_ - std::min(scratch_size_, scratch_limit_);
  device_ = cpu_with_tiles(device_.shared_bytes, bytes_of_tiles(device_, INT32_MAX) + unused);
}

void Plan::add_step(size_t scratch_size, Step step) {
  scratch_size_ = std::max(scratch_size_, round_up(scratch_size, kWorkspaceAlignment));
  steps_.push_back(std::move(step));
}

void Plan::add_zero_fill(const Tensor& output) {
  if (!output.accumulate) add_map_reduce("zero", {output});
}

void Plan::add_map_reduce(std::string_view functor, std::initializer_list<Tensor> operands,
                          std::initializer_list<double> constants) {
  const Tensor* pointers[kMaxOperands];
  std::ranges::transform(operands, pointers, [](const Tensor& tensor) { return &tensor; });
  add_map_reduce(Functor::named(functor), operands.end()[-1].dtype, {pointers, operands.size()},
                 constants);
}

void Plan::add_map_reduce(const Functor& functor, DType dtype,
                          std::span<const Tensor* const> operands,
                          std::span<const double> constants) {
  const size_t count = operands.size();
  if (is_complex(dtype)) {
    // The parts make one more axis, if there is room for it.
    const bool together =
        std::ranges::all_of(operands, [](auto* t) { return t->rank() < kMaxRank; });
    for (int part = 0; part < (together ? 1 : 2); ++part) {
      Tensor views[kMaxOperands];
      const Tensor* pointers[kMaxOperands];
      for (size_t i = 0; i < count; ++i) {
        pointers[i] = &(views[i] = together ? operands[i]->parts() : operands[i]->part(part));
      }
      add_map_reduce(functor, real_type(dtype), {pointers, count}, constants);
    }
    return;
  }

  std::array<Place, kMaxOperands> places{};
  for (size_t i = 0; i < count; ++i) places[i] = *operands[i];
  Shape shape;
  require(broadcast(operands, shape), "the operands of ", functor.name, " do not broadcast");
  if (shape.elements() == 0) {
    for (const Tensor* sum : operands.last(functor.summed.size())) add_zero_fill(*sum);
    return;
  }

  MapReduce map_reduce = make_map_reduce(functor, dtype, device_, shape, operands);
  std::ranges::copy(constants, map_reduce.constants);
  const size_t scratch_size =
      functor.summed.empty() ? 0 : backend_->map_reduce_scratch_size(map_reduce, scratch_limit_);
  add_step(
      scratch_size, [=, run = backend_->map_reduce](Addresses addresses, const Context& context) {
        void* data[kMaxOperands];
        for (size_t i = 0; i < count; ++i) data[i] = addresses[places[i]];
        const void* given = addresses[Place{kConstantsSlot}];
        if (!given) return run(map_reduce, data, scratch_size, context);
        MapReduce with_constants = map_reduce;
        std::copy_n(static_cast<const double*>(given), kMaxConstants, with_constants.constants);
        run(with_constants, data, scratch_size, context);
      });
}

void Plan::check_addresses(void* const* slots) const {
  for (int slot = 0; slot < input_count_ + output_count_; ++slot) {
    if (!operands_[slot].bounds) continue;
    const Tensor& tensor = operands_[slot].tensor;
    const size_t alignment = tensor.aligned        ? 16
                             : tensor.is_unaligned ? 1
                                                   : size_of(real_type(tensor.dtype));
    require(slots[slot] != nullptr, name_of(slot), " has a null address");
    require(is_aligned(slots[slot], alignment), name_of(slot), " is at ", slots[slot],
            "; it must be aligned to ", alignment, " bytes");

    if (slot < input_count_) continue;
    const Bounds bounds = operands_[slot].bounds->at(slots[slot]);
    for (int other = 0; other < slot; ++other) {
      const auto& its_bounds = operands_[other].bounds;
      if (!its_bounds || !bounds.meet(its_bounds->at(slots[other]))) continue;
      const Tensor& earlier = operands_[other].tensor;
      const bool alias = other < input_count_ && operation_.aliases_allowed >> other & 1 &&
                         slots[other] == slots[slot] && tensor.same_places(earlier) &&
                         tensor.is_unaligned == earlier.is_unaligned;
      require(alias || !overlap(tensor, slots[slot], earlier, slots[other]), name_of(slot),
              " overlaps ", name_of(other), " in memory; give a separate array");
    }
  }
}

void Plan::run(const void* const* inputs, void* const* outputs, const pyconv_execution& execution,
               const double* constants) const {
  require((inputs || !input_count_) && (outputs || !output_count_), "the addresses are missing");
  void* slots[kSlots];
  std::copy_n(const_cast<void* const*>(inputs), input_count_, slots);
  std::copy_n(outputs, output_count_, slots + input_count_);
  slots[kConstantsSlot] = const_cast<double*>(constants);
  check_addresses(slots);
  if (execution.workspace) {
    require(execution.workspace_size >= scratch_size_, "the workspace has ",
            execution.workspace_size, " bytes; the plan needs ", scratch_size_);
    require(is_aligned(execution.workspace, kWorkspaceAlignment), "the workspace is at ",
            execution.workspace, "; it must be aligned to ", kWorkspaceAlignment, " bytes");
  }

  const auto body = [&](std::byte* workspace) {
    const Context context{execution.stream, workspace};
    slots[kScratchSlot] = context.scratch;
    for (const Step& step : steps_) step(Addresses{slots}, context);
  };
  backend_->enter(device_, execution.stream, static_cast<std::byte*>(execution.workspace),
                  scratch_size_, std::cref(body));
}

}  // namespace pyconv
