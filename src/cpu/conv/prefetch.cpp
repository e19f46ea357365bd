#include "cpu/conv/prefetch.h"

#include <algorithm>
#include <utility>

namespace pyconv::cpu::PYCONV_ISA {

void PrefetchQueue::append(const View& view) {
  constexpr int64_t kLine = 64;
  const int64_t element = size_of(view.dtype);
  // The innermost axes make runs of bytes, as long as they skip no whole line.
  std::array axes{kWidth, kHeight, kDepth, kChannel, kOuter};
  for (int i = 1; i < kAxes; ++i) {
    for (int j = i; j > 0 && view.stride[axes[j]] < view.stride[axes[j - 1]]; --j)
      std::swap(axes[j], axes[j - 1]);
  }
  Index runs = view.size;
  int64_t length = element;
  for (int axis : axes) {
    if (view.stride[axis] * element >= length + kLine) break;
    length += (std::exchange(runs[axis], 1) - 1) * view.stride[axis] * element;
  }
  const int inner = *std::ranges::max_element(axes, {}, [&](int axis) { return runs[axis] > 1; });
  const int64_t rows = std::exchange(runs[inner], 1), pitch = view.stride[inner] * element;
  const char** out = end;
  for_each_index(runs, [&](const Index& at) {
    uintptr_t run = reinterpret_cast<uintptr_t>(view.data) + dot(at, view.stride) * element;
    for (int64_t row = 0; row < rows && out < full; ++row, run += pitch) {
      for (uintptr_t line = run & -kLine; line < run + length && out < full; line += kLine) {
        *out++ = reinterpret_cast<const char*>(line);
      }
    }
  });
  end = out;
}

void PrefetchQueue::append(const View& tensor, const Box& box) {
  const Box inside = box[tensor.inside(box)];
  if (volume(inside.size) > 0) append(tensor[inside]);
}

}  // namespace pyconv::cpu::PYCONV_ISA
