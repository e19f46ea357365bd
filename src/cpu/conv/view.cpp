#include "cpu/conv/view.h"

#include <algorithm>

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr double kZero = 0;  // in every type

View zeros(DType dtype, const Index& size) {
  return {const_cast<double*>(&kZero), dtype, size, {}};
}

// The indices of the box's elements that lie inside the image.
Box inside(const View& image, const Box& box) {
  Box kept;
  for (int axis = 0; axis < kAxes; ++axis) {
    const auto range =
        steps_inside(box.begin[axis], box.step[axis], box.size[axis], image.size[axis]);
    kept.begin[axis] = range.begin;
    kept.size[axis] = range.size();
  }
  return kept;
}

Box select(Box box, const Box& kept) {
  for (int axis = 0; axis < kAxes; ++axis) box.begin[axis] += kept.begin[axis] * box.step[axis];
  box.size = kept.size;
  return box;
}

}  // namespace

View View::operator[](const Box& box) const {
  View part{data, dtype, box.size, {}};
  int64_t offset = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    offset += box.begin[axis] * stride[axis];
    if (box.size[axis] > 1) part.stride[axis] = stride[axis] * box.step[axis];
  }
  part.data = static_cast<std::byte*>(data) + offset * size_of(dtype);
  return part;
}

View View::part(int axis, int64_t index, int64_t count) const {
  const int64_t length = size[axis] / count;
  return (*this)[Box{{}, size}.along(axis, index * length, length)];
}

View View::transposed() const {
  View view = *this;
  std::swap(view.size[kOuter], view.size[kChannel]);
  std::swap(view.stride[kOuter], view.stride[kChannel]);
  return view;
}

Index interleaved_strides(const Index& size, int64_t pitch) {
  const int64_t row = size[kWidth] * pitch, plane = size[kHeight] * row;
  return {size[kDepth] * plane, 1, plane, row, pitch};
}

Index planar_strides(const Index& size, int64_t pitch) {
  return with(interleaved_strides(size, 1), kChannel, pitch);
}

Operands::Operands(const ConvProblem& p, const ConvData& data)
    : backward_data(p.pass == Pass::kBackwardData) {
  const auto tensor = [&](void* at, int64_t outer, int64_t channels, int64_t Axis::* length,
                          Strides strides) {
    const Window& window = p.window;
    const Index size{outer, channels, window.depth().*length, window.height().*length,
                     window.width().*length};
    const Index stride = interleaved_strides(size, strides.position);
    return View{at, p.dtype, size,
                with(with(stride, kOuter, strides.outer), kChannel, strides.channel)};
  };
  x = tensor(data.x, p.batch, p.channels, &Axis::input, p.x_strides());
  y = tensor(data.y, p.batch, p.filters, &Axis::output, p.y_strides());
  w = tensor(data.w, p.filters, p.group_channels(), &Axis::kernel, p.w_strides());
  bias = zeros(p.dtype, target().size);
  if (data.bias) bias = {const_cast<void*>(data.bias), p.dtype, bias.size, with({}, kChannel, 1)};
}

View Operands::weights(int64_t group, int64_t groups) const {
  const View part = w.part(kOuter, group, groups);
  return backward_data ? part.transposed() : part;
}

void clear(const View& view) { copy(zeros(view.dtype, view.size), view); }

void gather(const View& image, const Box& box, const View& tile) {
  const Box kept = inside(image, box);
  Box rest{{}, box.size};
  if (volume(kept.size) == 0) return clear(tile[rest]);
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t begin = kept.begin[axis], end = begin + kept.size[axis];
    if (begin > 0) clear(tile[rest.along(axis, 0, begin)]);
    if (end < box.size[axis]) clear(tile[rest.along(axis, end, box.size[axis] - end)]);
    rest = rest.along(axis, begin, end - begin);
  }
  copy(image[select(box, kept)], tile[kept]);
}

void scatter(const View& tile, const View& image, const Box& box) {
  const Box kept = inside(image, box);
  if (volume(kept.size) > 0) copy(tile[kept], image[select(box, kept)]);
}

void start_sums(const ConvProblem& p, const View& target, const View& bias, const Box& box,
                const View& sums) {
  const View biases = bias[{with({}, kChannel, box.begin[kChannel]), box.size}];
  if (!p.accumulate) return copy(biases, sums[{{}, box.size}]);
  gather(target, box, sums);
  if (p.has_bias) add(biases, sums[{{}, box.size}]);
}

}  // namespace pyconv::cpu::PYCONV_ISA
