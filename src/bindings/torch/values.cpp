#include "bindings/torch/values.h"

#include <functional>
#include <numeric>
#include <stdexcept>

namespace pyconv::torch {

Mask as_mask(Word list) {
  const List items(list);
  if (items.size() != 3) throw std::runtime_error("output_mask must have 3 items");
  return {as_bool(items[0]), as_bool(items[1]), as_bool(items[2])};
}

Tensor::Tensor(std::optional<Word> word)
    : pyconv_tensor{}, handle_(reinterpret_cast<AtTensor*>(word.value_or(0))) {
  AtTensor* handle = handle_.get();
  if (handle) shim.is_defined(handle, &is_defined_);
  if (!is_defined_) return;
  int64_t rank;
  int32_t type, device_type;
  shim.rank(handle, &rank);
  shim.shape(handle, &shape);
  shim.strides(handle, &strides);
  shim.data(handle, &data);
  shim.dtype(handle, &type);
  shim.device_type(handle, &device_type);
  ndim = rank;
  for (const auto& [theirs, ours] : shim.dtypes)
    if (theirs == type) dtype = ours;
  if (device_type == shim.cpu) device.type = PYCONV_CPU;
  if (device_type == shim.cuda) device.type = PYCONV_CUDA;
  if (is_on_gpu()) shim.device_index(handle, &device.id);
}

Tensor Tensor::empty(const pyconv_tensor& layout) {
  const auto type =
      std::ranges::find_if(shim.dtypes, [&](auto& pair) { return pair.second == layout.dtype; });
  const Ints shape{layout.shape, size_t(layout.ndim)}, strides{layout.strides, shape.size};
  const AtDevice gpu{int8_t(shim.cuda), int8_t(layout.device.id)};
  try {
    return Tensor(as_result(layout.device.type == PYCONV_CUDA
                                ? aten.empty_on_gpu(shape, strides, type->first, gpu)
                                : aten.empty_on_cpu(shape, strides, type->first, false)));
  } catch (const std::exception&) {
    return {};
  }
}

int64_t Tensor::elements() const {
  return std::reduce(shape, shape + ndim, int64_t{1}, std::multiplies());
}

bool Tensor::is_dense(bool channels_last) const {
  int64_t next = 1;
  const auto follows = [&](int axis) {
    return std::exchange(next, next * shape[axis]) == strides[axis] || shape[axis] == 1;
  };
  if (channels_last && !follows(1)) return false;
  for (int axis = ndim - 1; axis >= 0; --axis)
    if ((axis != 1 || !channels_last) && !follows(axis)) return false;
  return true;
}

bool Tensor::looks_channels_last() const {
  if ((ndim != 4 && ndim != 5) || strides[1] == 0) return false;
  int64_t least = strides[1] * shape[1];
  for (int axis = ndim - 1; axis > 1; --axis) {
    if (strides[axis] < least) return false;
    least = strides[axis] * shape[axis];
  }
  return strides[0] >= least && least != strides[1];
}

Tensor Tensor::converted(pyconv_dtype dtype) const {
  Tensor copy = empty({nullptr, device, ndim, dtype, shape, strides});
  if (!copy.is_defined() || shim.copy(copy.handle_.get(), handle_.get(), false))
    throw std::runtime_error("pyconv: PyTorch could not convert a norm's statistics");
  return copy;
}

Word Tensor::release() {
  AtTensor* handle = handle_.release();
  if (!handle) shim.new_undefined(&handle);
  return reinterpret_cast<Word>(handle);
}

// An undefined tensor holds no count, so it can be overwritten.
Word as_result(const AtTensor& tensor) {
  AtTensor* handle;
  shim.new_undefined(&handle);
  handle->impl = tensor.impl;
  return reinterpret_cast<Word>(handle);
}

}  // namespace pyconv::torch
