// ATen's nearest upsampling on two and three axes, and its gradient. With whole factors, the larger
// image is a broadcast of the smaller, once each of its axes is seen as positions and phases.
#include "bindings/torch/slower.h"

namespace pyconv::torch {
namespace {

// An image with each spatial axis split in two, whose first parts are as long as those of `small`.
class Phases : public pyconv_tensor {
 public:
  Phases(const pyconv_tensor& image, const int64_t* small) : pyconv_tensor(image) {
    ndim = 0, shape = lengths_, strides = steps_;
    const auto add = [&](int64_t length, int64_t step) {
      lengths_[ndim] = length, steps_[ndim++] = step;
    };
    for (int axis = 0; axis < image.ndim; ++axis) {
      const int64_t factor = image.shape[axis] / small[axis];
      add(small[axis], factor * image.strides[axis]);
      if (axis >= 2) add(factor, image.strides[axis]);
    }
  }
  Phases(const Phases&) = delete;

 private:
  int64_t lengths_[kMaxRank], steps_[kMaxRank];
};

template <int kAxes>
using Scales = std::array<std::optional<double>, kAxes>;

template <int kAxes>
Scales<kAxes> as_scales(const Word* words) {
  Scales<kAxes> scales;
  for (auto& scale : scales)
    if (const auto word = as_optional(*words++)) scale = as_double(*word);
  return scales;
}

// PyTorch finds a pixel's source in float32, which is exact only within these limits.
template <int kAxes>
Reason check_factors(const int64_t* small, const List& large, const Scales<kAxes>& scales) {
  if (large.size() != kAxes || !large.covers(kAxes, 1)) return kOddArguments;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t factor = large[axis] / small[2 + axis];
    if (large[axis] % small[2 + axis] != 0 || !std::has_single_bit(uint64_t(factor)) ||
        scales[axis].value_or(factor) != factor || large[axis] > 1 << 22)
      return "a factor is not a power of two, or an axis is very long";
  }
  return nullptr;
}

Reason check_image(const Tensor& image, int axes, bool is_gradient) {
  if (Reason reason = check_operands({&image})) return reason;
  if (image.has_names()) return "its axes have names";
  return image.ndim == axes + 2 ? why_upsampling_is_slower(image, is_gradient) : kOddArguments;
}

// Each of these two runs the call and returns true, or leaves it to PyTorch.
template <int kAxes>
bool enlarge(Word* stack, const Tensor& x, const List& size, const Scales<kAxes>& scales) {
  Call call{stack, "upsample", x, size};
  if (call.is_kept(check_image(x, kAxes, false)) ||
      call.is_kept(check_factors<kAxes>(x.shape, size, scales)))
    return false;
  int64_t shape[kAxes + 2] = {x.shape[0], x.shape[1]};
  std::ranges::copy(size, shape + 2);
  const Result y(x, shape, x.looks_channels_last());
  return !call.is_kept(call.map("copy", Phases(x, x.shape), y, Phases(y.layout(), x.shape)));
}

template <int kAxes>
bool add_phases(Word* stack, const Tensor& dy, const List& size, const List& x_shape,
                const Scales<kAxes>& scales) {
  Call call{stack, "upsample_backward", dy, size};
  if (call.is_kept(check_image(dy, kAxes, true))) return false;
  const int64_t* const shape = x_shape.begin();
  const bool fits = x_shape.size() == kAxes + 2 && x_shape.covers(kAxes + 2, 1) &&
                    std::equal(shape, shape + 2, dy.shape) &&
                    std::ranges::equal(size, std::span(dy.shape + 2, kAxes));
  if (call.is_kept(fits ? check_factors<kAxes>(shape, size, scales) : kOddArguments)) return false;
  // On three axes, PyTorch's gradient is contiguous whatever dy is.
  const Result dx(dy, {shape, kAxes + 2}, kAxes == 2 && dy.looks_channels_last());
  return !call.is_kept(call.map("sum", Phases(dy, shape), dx, Phases(dx.layout(), shape)));
}

template <int kAxes>
const auto& theirs(const Tensor& image, bool is_exact) {
  return std::get<kAxes - 2>(aten.upsamplings[image.is_on_gpu()][is_exact]);
}

}  // namespace

// (x, output_size, a scale? for each axis) -> y
template <int kAxes, bool kIsExact>
void Upsampling<kAxes, kIsExact>::forward(Word* stack, uint64_t, uint64_t) {
  const Tensor x(stack[0]);
  const List size(stack[1]);
  const auto scales = as_scales<kAxes>(stack + 2);
  if (enlarge<kAxes>(stack, x, size, scales)) return;
  const auto kernel = theirs<kAxes>(x, kIsExact).forward;
  stack[0] = as_result(std::apply([&](auto... all) { return kernel(x, size, all...); }, scales));
}

// (dy, output_size, input_size, a scale? for each axis) -> dx
template <int kAxes, bool kIsExact>
void Upsampling<kAxes, kIsExact>::backward(Word* stack, uint64_t, uint64_t) {
  const Tensor dy(stack[0]);
  const List size(stack[1]), x_shape(stack[2]);
  const auto scales = as_scales<kAxes>(stack + 3);
  if (add_phases<kAxes>(stack, dy, size, x_shape, scales)) return;
  const auto kernel = theirs<kAxes>(dy, kIsExact).backward;
  stack[0] =
      as_result(std::apply([&](auto... all) { return kernel(dy, size, x_shape, all...); }, scales));
}

template struct Upsampling<2, false>;
template struct Upsampling<2, true>;
template struct Upsampling<3, false>;
template struct Upsampling<3, true>;

}  // namespace pyconv::torch
