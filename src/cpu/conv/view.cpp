#include "cpu/conv/view.h"

#include <algorithm>

#include "cpu/strided.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// The loops of a copy from the innermost on, with the two that vectors can serve first.
std::array<Loop, kAxes> loops_of(const View& from, const View& to) {
  std::array<Loop, kAxes> sorted, loops;
  loops.fill(sorted[0] = {1, 0, 0});
  int count = 0;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (to.size[axis] == 1) continue;
    int at = count++;
    for (; at > 0 && sorted[at - 1].to > to.stride[axis]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = {to.size[axis], from.stride[axis], to.stride[axis]};
  }
  Loop* last = &(loops[0] = sorted[0]);
  for (int i = 1; i < count; ++i) {
    if (sorted[i].from == last->from * last->size && sorted[i].to == last->to * last->size) {
      last->size *= sorted[i].size;
    } else {
      *++last = sorted[i];
    }
  }

  Loop &columns = loops[0], &rows = loops[1];
  // The other axis of a transposition.
  Loop* across = std::min_element(&rows, loops.end(), [](Loop a, Loop b) {
    return uint64_t(a.from - 1) < uint64_t(b.from - 1);
  });
  const bool vectors = columns.to == 1 && columns.size >= 16 / size_of(wide_type(to.dtype));
  const bool transposes = vectors && across->size >= 4 && (across->from == 1 || across->from == 2);
  const bool zips =
      columns.to == 1 && columns.size <= 3 && across->from == 1 && across->to == columns.size;
  if (vectors && (columns.from < 2 || (columns.from <= 3 && !(transposes && across->from == 1)))) {
    if (rows.size < 4)
      std::swap(rows, *std::ranges::max_element(&rows, loops.end(), {}, &Loop::size));
  } else if (transposes || zips) {
    std::rotate(&rows, across, across + 1);
  } else {
    // Innermost go the loops that are long enough and stay closest on both sides.
    std::ranges::sort(loops, {}, [](Loop loop) {
      return std::pair(-std::min<int64_t>(loop.size, 4), std::max(loop.from, loop.to));
    });
  }
  return loops;
}

void transfer(const View& from, const View& to, bool adding) {
  const auto [a, b, c, d, e] = loops_of(from, to);
  const std::initializer_list<Loop> loops{e, d, c, b, a};
  const bool narrowing = size_of(to.dtype) < size_of(from.dtype);
  with_float_type(narrowing ? to.dtype : from.dtype, [&]<class T>() {
    if (narrowing) {
      copy_strided(static_cast<const Wide<T>*>(from.data), static_cast<T*>(to.data), loops, adding);
    } else if (to.dtype == from.dtype) {
      copy_strided(static_cast<const T*>(from.data), static_cast<T*>(to.data), loops, adding);
    } else {
      copy_strided(static_cast<const T*>(from.data), static_cast<Wide<T>*>(to.data), loops, adding);
    }
  });
}

}  // namespace

Box Box::operator[](const Box& part) const {
  Box box{begin, part.size, step};
  for (int axis = 0; axis < kAxes; ++axis) {
    box.begin[axis] += part.begin[axis] * step[axis];
    box.step[axis] *= part.step[axis];
  }
  return box;
}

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

Box View::inside(const Box& box) const {
  Box kept;
  for (int axis = 0; axis < kAxes; ++axis) {
    const auto steps = [&](int64_t step) {
      return steps_inside(box.begin[axis], step, box.size[axis], size[axis]);
    };
    const auto range = box.step[axis] == 1 ? steps(1) : steps(box.step[axis]);  // saves divisions
    kept.begin[axis] = range.begin;
    kept.size[axis] = range.size();
  }
  return kept;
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
    : epilogue(data.epilogue), backward_data(p.pass == Pass::kBackwardData) {
  if (!backward_data) source_padding = p.input.padding;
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
}

View Operands::weights(int64_t group, int64_t groups) const {
  const View part = w.part(kOuter, group, groups);
  return backward_data ? part.transposed() : part;
}

ConvProblem Operands::drop_dead_taps(ConvProblem p, int last_axis) {
  for (int axis = kDepth; axis <= last_axis && p.input.padding.is_zeros(); ++axis) {
    Axis& a = p.window.axes[axis - kDepth];
    if (a.stride > 1 || a.span() <= std::min(a.input, a.output)) continue;
    const int64_t first = std::max<int64_t>(a.before - a.output + a.dilation, 0) / a.dilation;
    const int64_t end = std::min(a.kernel, ceil_div(a.input + a.before, a.dilation));
    if (first >= end || first * a.dilation > a.before) continue;
    a.before -= first * a.dilation;
    w.size[axis] = a.kernel = end - first;
    if (w.data)
      w.data = static_cast<std::byte*>(w.data) + first * w.stride[axis] * size_of(w.dtype);
  }
  return p;
}

void copy(const View& from, const View& to) { transfer(from, to, false); }

void add(const View& from, const View& to) { transfer(from, to, true); }

void fill(const View& view, double value) {
  with_wide_type(view.dtype, [&]<class W>() {
    W constant = value;
    copy(view_of(&constant, view.size, {}), view);
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
