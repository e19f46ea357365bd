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
  // A short run's lines are listed by one store, whose surplus the next overwrites.
  constexpr int kAtOnce = 8;
  constexpr Lanes<uintptr_t, kAtOnce> kSteps{0, 1, 2, 3, 4, 5, 6, 7};
  const char **out = end, **const last = full - kAtOnce;
  for_each_index(runs, [&](const Index& at) {
    uintptr_t run = reinterpret_cast<uintptr_t>(view.data) + dot(at, view.stride) * element;
    for (int64_t row = 0; row < rows && out <= last; ++row, run += pitch) {
      uintptr_t line = run & -kLine;
      int64_t left = (run + length - line + kLine - 1) / kLine;
      for (; left > 0 && out <= last; left -= kAtOnce, line += kAtOnce * kLine) {
        const auto addresses = line + kSteps * kLine;
        std::memcpy(out, &addresses, sizeof addresses);
        out += std::min<int64_t>(left, kAtOnce);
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
