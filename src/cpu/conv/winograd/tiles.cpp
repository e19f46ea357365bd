#include "cpu/conv/winograd/tiles.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

Tiles::Tiles(const ConvProblem& p)
    : window_(p.window), backward_(p.pass == Pass::kBackwardData), total_(kOnes) {
  for (int axis : kSpatial) {
    const Axis& a = window_.axes[axis - kDepth];
    phases_[axis] = a.stride;
    subgrids_[axis] = a.dilation;
    taps_[axis] = ceil_div(a.kernel, a.stride);
    if (axis != kDepth) outputs_[axis] = outputs_for(taps_[axis]);
    const int64_t targets = backward_ ? ceil_div(a.input, a.stride) : a.output;
    total_[axis] = ceil_div(ceil_div(targets, a.dilation), outputs_[axis]);
  }
  total_[kOuter] = p.batch * volume(subgrids_);
}

Box Tiles::taps_of(int64_t phase) const { return {unflatten(phase, phases_), taps_, phases_}; }

Box Tiles::kernel_taps_of(int64_t phase) const {
  Box taps = taps_of(phase);
  for (int axis : kSpatial) {
    taps.size[axis] =
        ceil_div(window_.axes[axis - kDepth].kernel - taps.begin[axis], phases_[axis]);
  }
  return taps;
}

Box Tiles::window_of(int64_t phase) const {
  Box window{{}, kernel_taps_of(phase).size};
  if (!backward_) return window;
  for (int axis : kSpatial) window.begin[axis] = taps_[axis] - window.size[axis];
  return window;
}

bool Tiles::halve(Grid& boxes) const {
  const Index& size = boxes.size;
  // In depth a cut costs whole transforms, and along the width it shortens the copied lines.
  const int64_t merit[] = {size[kDepth] * 12 / (2 * taps_[kDepth] - 1) * 3 / 2, size[kHeight] * 8,
                           size[kWidth] * 2};
  int best = size[kOuter] > 1 ? kOuter : -1;
  for (int axis : kSpatial) {
    if (best == kOuter || size[axis] == 1) continue;
    if (best < 0 || merit[axis - kDepth] > merit[best - kDepth]) best = axis;
  }
  if (best >= 0) boxes.halve(best);
  return best >= 0;
}

Box Tiles::elements_of(const Box& tiles, int64_t phase, bool source) const {
  const Index subgrid = unflatten(tiles.begin[kOuter], subgrids_), first_tap = taps_of(phase).begin;
  Box box = tiles.along(kOuter, tiles.begin[kOuter] / volume(subgrids_), 1);
  for (int axis : kSpatial) {
    const Axis& a = window_.axes[axis - kDepth];
    int64_t x = a.source(subgrid[axis], first_tap[axis]), y = subgrid[axis];
    if (backward_) {
      // Start at the first x inside the image, and at the y that reaches it by the last tap.
      const int64_t outside = floor_div(x, a.stride * a.dilation);
      x -= outside * a.stride * a.dilation;
      y -= (outside + taps_[axis] - 1) * a.dilation;
    }
    const bool is_x = source != backward_;
    box.step[axis] = is_x ? a.stride * a.dilation : a.dilation;
    box.begin[axis] = (is_x ? x : y) + tiles.begin[axis] * outputs_[axis] * box.step[axis];
    box.size[axis] = tiles.size[axis] * outputs_[axis];
    if (source && axis != kDepth) box.size[axis] += taps_[axis] - 1;
  }
  return box;
}

Box Tiles::hull_of(const Box& tiles, int64_t phase, bool source) const {
  const Box box =
      elements_of({tiles.begin, source ? read_by(tiles.size) : tiles.size}, phase, source);
  return box.along(kOuter, box.begin[kOuter], ceil_div(tiles.size[kOuter], volume(subgrids_)));
}

template <class W>
void Tiles::transform(Matrix matrix, const Plane& plane, const Index& tiles,
                      const Points<W>& points) const {
  const bool to_stage = matrix == Matrix::kPointsToOutputs;
  const Index& stride = plane.stage.stride;
  Runs<W> elements{static_cast<W*>(plane.stage.data), stride[kHeight], stride[kWidth]};
  Runs<W> spectrum =
      runs_of_points(points.data + dot(plane.at, points.stride), points.point_stride);
  Batch row{tiles[kWidth], outputs_[kWidth] * stride[kWidth], points.stride[kWidth]};
  if (to_stage) std::swap(row.from_step, row.to_step);
  for (int64_t h = 0; h < tiles[kHeight]; ++h) {
    transform(matrix, to_stage ? spectrum : elements, to_stage ? elements : spectrum,
              plane.box.size[kChannel], row);
    elements.data += outputs_[kHeight] * stride[kHeight], spectrum.data += points.stride[kHeight];
  }
}

template void Tiles::transform(Matrix, const Plane&, const Index&, const Points<float>&) const;
template void Tiles::transform(Matrix, const Plane&, const Index&, const Points<double>&) const;

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
