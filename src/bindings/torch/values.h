// The arguments and results of a kernel. A kernel owns the words on its stack, so it first turns
// each into one of these, which frees it even if PyTorch's own kernel then throws.
#pragma once

#include <algorithm>
#include <bit>
#include <memory>
#include <vector>

#include "bindings/torch/libtorch.h"

namespace pyconv::torch {

inline bool operator==(pyconv_dtype a, pyconv_dtype b) {
  return a.code == b.code && a.bits == b.bits;
}

inline bool as_bool(Word word) { return word & 0xff; }
inline double as_double(Word word) { return std::bit_cast<double>(word); }
Mask as_mask(Word list);

// An optional argument is zero, or the address of a word on the heap.
inline std::optional<Word> as_optional(Word word) {
  const std::unique_ptr<Word> value(reinterpret_cast<Word*>(word));
  return value ? std::optional(*value) : std::nullopt;
}

class List {
 public:
  explicit List(std::optional<Word> word) {
    if (!word) return;
    shim.list_size(*word, &size_);
    if (size_ > few_.size()) many_.resize(size_);
    int64_t* items = many_.empty() ? few_.data() : many_.data();
    for (size_t i = 0; i < size_; ++i) shim.list_item(*word, i, reinterpret_cast<Word*>(items + i));
    shim.delete_list(*word);
  }

  size_t size() const { return size_; }
  const int64_t* begin() const { return many_.empty() ? few_.data() : many_.data(); }
  const int64_t* end() const { return begin() + size_; }
  operator Ints() const { return {begin(), size_}; }

  // A single number stands for every axis.
  int64_t operator[](int axis) const { return begin()[size_ == 1 ? 0 : axis]; }

  // Whether it has a number for each axis, from `least` up to the most that PyTorch's kernels take.
  bool covers(int axes, int64_t least) const {
    return (size_ == 1 || size_ == size_t(axes)) &&
           std::ranges::all_of(*this, [&](int64_t n) { return n >= least && n <= INT32_MAX; });
  }

  pyconv_axes for_axes(int axes) const {
    pyconv_axes result{axes};
    for (int axis = 0; axis < axes; ++axis) result.values[axis] = (*this)[axis];
    return result;
  }

 private:
  size_t size_ = 0;
  std::array<int64_t, 5> few_{};
  std::vector<int64_t> many_;  // only for a call that is wrong
};

// A tensor of PyTorch's, described for pyconv. The dtype is all zero unless it is in `shim.dtypes`,
// and the description is empty if the tensor is undefined.
class Tensor : public pyconv_tensor {
 public:
  Tensor() : pyconv_tensor{} {}
  explicit Tensor(std::optional<Word> word);

  // It is undefined if PyTorch is out of memory.
  static Tensor empty(const pyconv_tensor& layout);

  bool is_defined() const { return is_defined_; }
  bool is_on_gpu() const { return device.type == PYCONV_CUDA; }
  int64_t elements() const;
  bool has_names() const { return aten.has_names && aten.has_names(handle_->impl); }
  bool is_dense(bool channels_last) const;
  // What Tensor::suggest_memory_format would say: whether its strides are ordered as channels-last
  // ones are. Ties, which axes of length 1 make, count against that.
  bool looks_channels_last() const;

  operator const AtTensor&() const { return *handle_; }
  std::optional<AtTensor> if_defined() const {
    return is_defined_ ? std::optional(*handle_) : std::nullopt;
  }

  // Gives a copy-on-write tensor data of its own.
  void make_writable() { shim.writable_data(handle_.get(), &data); }
  Tensor converted(pyconv_dtype dtype) const;

  // Gives it up, as a result for the stack.
  Word release();

 private:
  struct Delete {
    void operator()(AtTensor* handle) const { shim.delete_tensor(handle); }
  };
  std::unique_ptr<AtTensor, Delete> handle_;
  bool is_defined_ = false;
};

// Takes over a result of one of PyTorch's own kernels, for the stack.
Word as_result(const AtTensor& tensor);

template <class... Tensors>
void put_results(Word* stack, const std::tuple<Tensors...>& results) {
  std::apply([&](const auto&... tensor) { ((*stack++ = as_result(tensor)), ...); }, results);
}

}  // namespace pyconv::torch
