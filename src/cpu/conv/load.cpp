#include "cpu/conv/load.h"

#include <numeric>

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Fills the part of a stage that lies in the padding along `axis`, given the part that does not.
// It goes by runs of positions that repeat evenly spaced elements of the image.
void repeat_edge(const View& image, const Box& box, const View& stage, const Padding& padding,
                 int axis, Range<int64_t> edge, Range<int64_t> inside) {
  const int64_t begin = box.begin[axis], step = box.step[axis];
  const auto element = [&](int64_t i) {
    return padded_index(padding.mode, begin + i * step, image.size[axis]);
  };
  const auto is_staged = [&](int64_t at) {
    const int64_t i = (at - begin) / step;
    return (at - begin) % step == 0 && i >= inside.begin && i < inside.end;
  };
  const Box whole{{}, box.size};
  for (int64_t i = edge.begin, count; i < edge.end; i += count) {
    const int64_t first = element(i), hop = i + 1 < edge.end ? element(i + 1) - first : 0;
    for (count = 1; i + count < edge.end && element(i + count) == first + count * hop;) ++count;
    const View run = stage[whole.along(axis, i, count)];
    if (hop % step == 0 && is_staged(first) && is_staged(first + (count - 1) * hop)) {
      Box originals = whole.along(axis, (first - begin) / step, count);
      originals.step[axis] = hop / step;
      copy(stage[originals], run);
    } else {
      const Box elements = Box{{}, image.size}.along(axis, first, count);
      gather(image[{elements.begin, elements.size, with(kOnes, axis, hop)}],
             {with(box.begin, axis, 0), run.size, with(box.step, axis, 1)}, run, padding);
    }
  }
}

}  // namespace

void gather(const View& tensor, const Box& box, const View& stage, const Padding& padding) {
  const Box kept = tensor.inside(box);
  // Zeros that only fill up a vector are written fastest as whole vectors, before the rest.
  for (int axis : {kOuter, kChannel}) {
    const int64_t count = kept.size[axis];
    if (stage.stride[axis] == 1 && count < box.size[axis] && box.size[axis] <= 16) {
      const Box part = Box{{}, box.size}.along(axis, kept.begin[axis], count);
      fill(stage, 0);
      if (count > 0) gather(tensor, box[part], stage[part], padding);
      return;
    }
  }
  if (volume(kept.size) > 0) copy(tensor[box[kept]], stage[kept]);
  // The filled part grows an axis at a time, so that corners come from edges.
  Box filled = kept;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const Range inside{kept.begin[axis], kept.begin[axis] + kept.size[axis]};
    filled = filled.along(axis, 0, box.size[axis]);
    for (const Range<int64_t> edge :
         {Range<int64_t>{0, inside.begin}, {inside.end, box.size[axis]}}) {
      if (edge.size() == 0 || volume(filled.size) == 0) continue;
      if (axis < kDepth || padding.mode == PaddingMode::kConstant) {
        fill(stage[filled.along(axis, edge.begin, edge.size())], axis < kDepth ? 0 : padding.value);
      } else {
        repeat_edge(tensor, box[filled], stage[filled], padding, axis, edge, inside);
      }
    }
  }
}

StagedSource::StagedSource(const Stencil& stencil, const Index& cells, const Index& block,
                           StageOrder order, int element_bytes)
    : stencil_(stencil),
      extent_(with(cells, kChannel, block[kChannel])),
      widens_(element_bytes > 2),
      is_rows_(order == StageOrder::kRows) {
  for (int axis : kSpatial) {
    const Axis& a = stencil[axis];
    const int64_t reach = (block[axis] - 1) * a.dilation;
    if (stencil.is_backward()) {
      // A block that does not start at tap 0 may straddle one more cell.
      extent_[axis] += block[axis] == a.kernel ? reach / a.stride : ceil_div(reach, a.stride);
      continue;
    }
    if (a.stride == 1) {  // the usual case, which needs none of the divisions below
      extent_[axis] += reach;
      continue;
    }
    const int64_t common = std::gcd(a.stride, a.dilation);
    const bool sorted = order == StageOrder::kLines || reach + common < a.stride ||
                        (is_rows_ && (axis != kWidth || block[kChannel] > kFewChannels));
    step_[axis] = sorted ? a.stride : common;
    hop_[axis] = a.stride / step_[axis];
    slots_[axis] = std::min(block[axis], step_[axis] / common);
    extent_[axis] = (cells[axis] - 1) * hop_[axis] + reach / step_[axis] + 1;
    if (is_rows_) extent_[axis] = round_up(extent_[axis], hop_[axis]);
  }
  for (int axis : {kOuter, kDepth, kHeight, kWidth})
    positions_ *= 1.0 * slots_[axis] * extent_[axis];
  bytes_ = positions_ * block[kChannel] * element_bytes;
  if (bytes_ > kTileBytes) return;

  const bool interleaved = order == StageOrder::kInterleaved || is_rows_;
  const int64_t pitch = spread(interleaved ? block[kChannel] : positions_, element_bytes);
  bytes_ = (interleaved ? positions_ : block[kChannel]) * pitch * element_bytes;
  stride_ = interleaved ? interleaved_strides(extent_, pitch) : planar_strides(extent_, pitch);
  slot_stride_ = interleaved_strides(slots_, extent_[kOuter] * stride_[kOuter]);
  for (int axis = 0; axis < kAxes; ++axis) cell_stride_[axis] = hop_[axis] * stride_[axis];
}

const void* StagedSource::load(const View& source, const Padding& padding, const Box& cells,
                               const Box& block, void* memory, Borrow when) {
  if (const void* borrowed = borrow(source, cells, block, when)) return borrowed;
  const DType dtype = widens_ ? wide_type(source.dtype) : source.dtype;
  Box box{with(cells.begin, kChannel, block.begin[kChannel]),
          with(extent_, kChannel, block.size[kChannel]), step_};
  first_cell_ = cells.begin;
  const View slots{memory, dtype, slots_, slot_stride_};
  for_each_index(slots_, [&](const Index& slot) {
    for (int axis : kSpatial) {
      const Axis& a = stencil_[axis];
      if (stencil_.is_backward()) {
        anchor_[axis] = block.begin[axis] + block.size[axis] - 1;
        box.begin[axis] = cells.begin[axis] - anchor_[axis] * a.dilation / a.stride;
      } else {
        anchor_[axis] = block.begin[axis];
        box.begin[axis] = a.source(cells.begin[axis], anchor_[axis] + slot[axis]);
      }
    }
    gather(source, box, {slots[{slot, kOnes}].data, dtype, box.size, stride_}, padding);
  });
  return memory;
}

const void* StagedSource::borrow(const View& source, const Box& cells, const Box& block,
                                 Borrow when) {
  if (when == Borrow::kNever || source.stride[kChannel] != 1 ||
      (widens_ && source.dtype != wide_type(source.dtype)) ||
      dot(source.size, source.stride) > INT32_MAX)
    return nullptr;
  const int64_t first_channel = block.begin[kChannel];
  const int64_t channels = std::min(block.size[kChannel], source.size[kChannel] - first_channel);
  const int64_t idle = block.size[kChannel] - channels;  // lanes, which a copy fills with zeros
  if (when == Borrow::kWithoutHalo && (idle || positions_ > PYCONV_ISA::positions(cells.size)))
    return nullptr;

  Box hull = cells.along(kChannel, first_channel, channels);
  Index anchor = block.begin;
  for (int axis : kSpatial) {
    const Axis& a = stencil_[axis];
    const int64_t first = cells.begin[axis], last_tap = block.begin[axis] + block.size[axis] - 1;
    if (stencil_.is_backward()) {
      anchor[axis] = last_tap;
      hull = hull.along(axis, first - last_tap * a.dilation / a.stride, extent_[axis]);
    } else {
      hull.begin[axis] = a.source(first, anchor[axis]);
      hull.size[axis] = a.source(first + cells.size[axis] - 1, last_tap) + 1 - hull.begin[axis];
    }
  }
  if (source.inside(hull).size != hull.size) return nullptr;

  const View pixels = source[hull];
  Index stride = pixels.stride, slot_stride{}, cell_stride = stride;
  for (int axis : kSpatial) {  // a stride or a dilation that is never used could overflow
    if (slots_[axis] > 1) slot_stride[axis] = stencil_[axis].dilation * stride[axis];
    stride[axis] *= extent_[axis] > 1 ? step_[axis] : 0;
    cell_stride[axis] = stride[axis] * (cells.size[axis] > 1 ? hop_[axis] : 1);
  }
  // Rows must keep the spacing that they have in a copy, as the sums do.
  const auto is_on_grid = [&](int axis) {
    return cells.size[axis] == 1 ||
           cell_stride[axis] * cell_stride_[kWidth] == cell_stride_[axis] * cell_stride[kWidth];
  };
  if (is_rows_ && !(is_on_grid(kOuter) && is_on_grid(kDepth) && is_on_grid(kHeight)))
    return nullptr;
  // What is read after the hull's last element must not pass the source's last one.
  const int64_t overrun = idle + (is_rows_ ? kRowsAtOnce * cell_stride[kWidth] : 0);
  if (dot(hull.begin, source.stride) + dot(hull.size, source.stride) + overrun >
      dot(source.size, source.stride))
    return nullptr;

  first_cell_ = cells.begin, anchor_ = anchor;
  stride_ = stride, slot_stride_ = slot_stride, cell_stride_ = cell_stride;
  return pixels.data;
}

bool StagedSource::holds(const Box& cells, const Box& taps) const {
  return std::ranges::all_of(kSpatial, [&](int axis) {
    const Axis& a = stencil_[axis];
    const auto back = [&](int64_t tap) { return tap * a.dilation / a.stride; };
    const int64_t first = cells.begin[axis] - first_cell_[axis] + back(anchor_[axis]);
    return first >= back(taps.begin[axis] + taps.size[axis] - 1) &&
           first + cells.size[axis] - back(taps.begin[axis]) <= extent_[axis];
  });
}

int64_t StagedSource::tap_offset(int axis, int64_t tap) const {
  const Axis& a = stencil_[axis];
  if (a.stride == 1) {
    const int64_t offset = (tap - anchor_[axis]) * a.dilation * stride_[axis];
    return stencil_.is_backward() ? -offset : offset;
  }
  if (stencil_.is_backward()) {
    return (anchor_[axis] * a.dilation / a.stride - tap * a.dilation / a.stride) * stride_[axis];
  }
  const int64_t slot = (tap - anchor_[axis]) % slots_[axis];
  return slot * slot_stride_[axis] +
         (tap - anchor_[axis] - slot) * a.dilation / step_[axis] * stride_[axis];
}

Table& StagedSource::repeat_for_taps(Table& table, const Box& taps) const {
  for (int axis : {kWidth, kHeight, kDepth}) {
    table.repeat(taps.size[axis], [&](int64_t j) {
      return tap_offset(axis, taps.begin[axis] + j * taps.step[axis]);
    });
  }
  return table;
}

Offsets StagedSource::tap_offsets(const Box& taps, int32_t* memory) const {
  Table table(memory, 0);
  return repeat_for_taps(table, taps).repeat(with(kOnes, kChannel, taps.size[kChannel]), stride_);
}

Offsets StagedSource::vector_offsets(const Box& taps, int64_t step, int32_t* memory) const {
  Table table(memory, 0);
  table.repeat(with(kOnes, kChannel, taps.size[kChannel] / step), with({}, kChannel, step));
  return repeat_for_taps(table, taps);
}

void for_interior_and_strips(const Stencil& stencil, const Box& cells, const Box& taps,
                             const std::function<void(const Box&)>& visit) {
  Box rest{{}, cells.size}, interior = rest;
  for (int axis : kSpatial) {
    const Range<int64_t> a = stencil.cells_inside(axis, taps.begin[axis]);
    const Range<int64_t> b = stencil.cells_inside(axis, taps.begin[axis] + taps.size[axis] - 1);
    const int64_t first = std::max({a.begin, b.begin, cells.begin[axis]});
    const int64_t end = std::min({a.end, b.end, cells.begin[axis] + cells.size[axis]});
    interior = interior.along(axis, first - cells.begin[axis], std::max<int64_t>(end - first, 0));
  }
  if (positions(interior.size) < 0.8 * positions(cells.size)) return visit(rest);
  visit(interior);
  for (int axis : kSpatial) {
    const int64_t first = interior.begin[axis], end = first + interior.size[axis];
    if (first > 0) visit(rest.along(axis, 0, first));
    if (end < rest.size[axis]) visit(rest.along(axis, end, rest.size[axis] - end));
    rest = rest.along(axis, first, end - first);
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
