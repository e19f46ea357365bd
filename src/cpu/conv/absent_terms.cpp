#include "cpu/conv/absent_terms.h"

#include <cmath>
#include <ranges>
#include <utility>

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// A finite number less itself is zero, and any other gives NaN.
template <class T>
bool all_finite(const T* data, const Index& runs, const Index& stride, int64_t length) {
  using Bits = decltype(Vector<T>{} < 0);
  Bits bits{};
  bool finite = true;
  for_each_index(runs, [&](const Index& at) {
    const T* const run = data + dot(at, stride);
    const auto add = [&](int64_t i) { bits |= Bits(load(run + i) - load(run + i)); };
    if (length < kLanes<T>) {
      for (int64_t i = 0; i < length; ++i) finite &= std::isfinite(widen(run[i]));
    } else {
#pragma GCC unroll 2
      for (int64_t i = 0; i < length - kLanes<T>; i += kLanes<T>) add(i);
      add(length - kLanes<T>);
    }
  });
  return finite && sum_of_lanes(Vector<T>(bits)) == 0;
}

// Which of a box's taps a cell has inside the source along an axis, as a first and a count.
std::pair<int64_t, int64_t> live_taps(const Stencil& stencil, const Box& taps, int axis,
                                      int64_t cell) {
  const Range<int64_t> inside = stencil.taps_inside(axis, cell);
  const Range<int64_t> live = steps_inside(taps.begin[axis] - inside.begin, taps.step[axis],
                                           taps.size[axis], inside.size());
  return {live.begin, live.size()};
}

}  // namespace

bool all_finite(const View& view) {
  Index runs = view.size;
  int64_t length = 1;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (runs[axis] <= 1 || view.stride[axis] != length) continue;
    length *= std::exchange(runs[axis], 1);
    axis = kAxes;  // any other may go on from this one
  }
  return with_float_type(view.dtype, [&]<class T>() {
    return all_finite(static_cast<const T*>(view.data), runs, view.stride, length);
  });
}

bool leaves_source(const Stencil& stencil, const Box& cells, const Box& taps) {
  return std::ranges::any_of(kSpatial, [&](int axis) {
    const auto reaches = [&](int64_t tap) {
      const Range<int64_t> inside = stencil.cells_inside(axis, tap);
      return cells.begin[axis] >= inside.begin &&
             cells.begin[axis] + cells.size[axis] <= inside.end;
    };
    const int64_t first = taps.begin[axis], count = taps.size[axis];
    return count > 0 && !(reaches(first) && reaches(first + (count - 1) * taps.step[axis]));
  });
}

void for_each_part(const Stencil& stencil, const Box& cells, const Box& taps,
                   const std::function<bool(const Box&)>& is_harmless,
                   const std::function<void(const Box&, const Box&)>& visit) {
  const auto cut = [&](auto& self, int axis, const Box& part, const Box& live) -> void {
    if (axis == kAxes || volume(live.size) == 0 ||
        !leaves_source(stencil, cells[part], taps[live]) || is_harmless(part))
      return visit(part, live);
    const auto live_at = [&](int64_t i) {
      return live_taps(stencil, taps, axis, cells.begin[axis] + i);
    };
    for (int64_t i = 0, count; i < cells.size[axis]; i += count) {
      const auto own = live_at(i);
      const auto rest = std::views::iota(i, cells.size[axis]);
      count = std::ranges::partition_point(rest, [&](int64_t j) { return live_at(j) == own; }) -
              rest.begin();
      self(self, axis + 1, part.along(axis, i, count), live.along(axis, own.first, own.second));
    }
  };
  cut(cut, kDepth, {{}, cells.size}, {{}, taps.size});
}

}  // namespace pyconv::cpu::PYCONV_ISA
