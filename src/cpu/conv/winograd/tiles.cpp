#include "cpu/conv/winograd/tiles.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

static_assert(sizeof(Memory<double>) <= kTileBytes);

Tiles::Tiles(const ConvProblem& p)
    : window_(p.window), backward_(p.pass == Pass::kBackwardData), total_(kOnes) {
  for (int axis : kSpatial) {
    const Axis& a = window_.axes[axis - kDepth];
    phases_[axis] = a.stride;
    images_[axis] = a.dilation;
    taps_[axis] = ceil_div(a.kernel, a.stride);
    if (axis != kDepth) outputs_[axis] = outputs_for(taps_[axis]);
    const int64_t targets = backward_ ? ceil_div(a.input, a.stride) : a.output;
    total_[axis] = ceil_div(ceil_div(targets, a.dilation), outputs_[axis]);
  }
  total_[kOuter] = p.batch * volume(images_);
}

Box Tiles::taps_of(int64_t phase) const { return {unflatten(phase, phases_), taps_, phases_}; }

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
  const Index image = unflatten(tiles.begin[kOuter], images_), first_tap = taps_of(phase).begin;
  Box box = tiles.along(kOuter, tiles.begin[kOuter] / volume(images_), 1);
  for (int axis : kSpatial) {
    const Axis& a = window_.axes[axis - kDepth];
    int64_t x = a.source(image[axis], first_tap[axis]), y = image[axis];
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

template <class W>
bool Tiles::transform_image(Matrix matrix, const View& image, const Box& tiles, int64_t phase,
                            const Points<W>& points, W* stage) const {
  constexpr int64_t slice = Memory<W>::kSlice;
  const bool source = matrix == Matrix::kInputsToPoints, store = matrix == Matrix::kPointsToOutputs;
  const Index size = source ? read_by(tiles.size) : tiles.size;
  bool finite = true;
  const Index planes{size[kOuter], ceil_div(size[kChannel], slice), size[kDepth], 1, 1};
  for_each_index(planes, [&](const Index& at) {
    const int64_t first = at[kChannel] * slice, length = std::min(slice, size[kChannel] - first);
    const Box box = elements_of(tiles.along(kOuter, tiles.begin[kOuter] + at[kOuter], 1)
                                    .along(kChannel, tiles.begin[kChannel] + first, length)
                                    .along(kDepth, tiles.begin[kDepth] + at[kDepth], 1),
                                phase, source);
    const View staged = view_of(stage, box.size, interleaved_strides(box.size, length));
    if (!store) gather(image, box, staged);
    for (int64_t h = 0; h < size[kHeight]; ++h) {
      for (int64_t w = 0; w < size[kWidth]; ++w) {
        const Index corner{0, 0, 0, h * outputs_[kHeight], w * outputs_[kWidth]};
        const Patch<W> elements{stage + dot(corner, staged.stride), staged.stride[kHeight], length};
        const Patch<W> spectrum =
            patch_of_points(points.data + dot({at[kOuter], first, at[kDepth], h, w}, points.stride),
                            points.point_stride);
        transform(matrix, store ? spectrum : elements, store ? elements : spectrum, length);
      }
    }
    if (!store) return;
    finite &= all_finite(stage, volume(box.size));
    scatter(staged, image, box);
  });
  return finite;
}

template bool Tiles::transform_image(Matrix, const View&, const Box&, int64_t, const Points<float>&,
                                     float*) const;
template bool Tiles::transform_image(Matrix, const View&, const Box&, int64_t,
                                     const Points<double>&, double*) const;

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
