// A pass as Winograd's method sees it: small convolutions of stride 1, cut into tiles.
//
// Along an axis, the taps phase, phase + stride, ... form one such convolution, between every
// (stride * dilation)-th element of x and every dilation-th of y. So there are `stride` phases,
// each with taps of its own, and `dilation` interleaved images, which count as more of the batch.
// Height and width are transformed. Depth is not: its taps join the channels in the sum.
#pragma once

#include "cpu/conv/tiling.h"
#include "cpu/conv/winograd/transforms.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

// How a thread's memory is divided. Each of the first three holds a matrix for every point.
template <class W>
struct Memory {
  static constexpr int64_t kSize = (800 << 10) / sizeof(W);
  static constexpr int64_t kPositions = 2304, kSlice = 32, kOffsets = 1024, kChannels = 512;

  W source[kSize], sums[kSize], panels[kSize];
  W taps[kSize];                 // weights before their transform, or their gradient after it
  W stage[kPositions * kSlice];  // a slice of an image's channels, channels last
  W bias[kChannels];
  int32_t rows[kOffsets], sum_rows[kOffsets], terms[kOffsets];
};

// A matrix [tile][channel] for each point.
template <class W>
struct Points {
  // Laid out for a box of tiles.
  static Points in(W* data, const Index& size) {
    const int64_t pitch = spread(round_up(size[kChannel], kLanes<W>), sizeof(W));
    return {data, interleaved_strides(size, pitch), spread(positions(size) * pitch, sizeof(W))};
  }

  W* data;
  Index stride;
  int64_t point_stride;
};

class Tiles {
 public:
  explicit Tiles(const ConvProblem&);

  // The tiles of the targets (for backward-weight, of y), with one channel.
  Index total() const { return total_; }
  // A phase's taps, the last of which may lie outside the kernel and count as zero.
  const Index& taps() const { return taps_; }
  int64_t points() const { return points_for(taps_[kHeight]) * points_for(taps_[kWidth]); }
  int64_t phases() const { return volume(phases_); }
  Box taps_of(int64_t phase) const;

  // Halves a grid's boxes so that they stay compact. False if they are single tiles.
  bool halve(Grid&) const;
  // The tiles of the source that a box of tiles reads: more, by the halo in depth.
  Index read_by(const Index& size) const {
    return with(size, kDepth, size[kDepth] + taps_[kDepth] - 1);
  }

  template <class W>
  void transform(Matrix matrix, Patch<W> from, Patch<W> to, int64_t length) const {
    winograd::transform(matrix, taps_[kHeight], taps_[kWidth], from, to, length);
  }
  template <class W>
  Patch<W> patch_of_points(W* data, int64_t point_stride) const {
    return {data, points_for(taps_[kWidth]) * point_stride, point_stride};
  }

  // Transforms the tiles of a box between an image and `points`, by one of the three matrices for
  // images. The box's channels are whole vectors. Returns false if a result that it stored is not
  // finite.
  template <class W>
  bool transform_image(Matrix, const View& image, const Box& tiles, int64_t phase,
                       const Points<W>& points, W* stage) const;

 private:
  // The elements of the source, or of the target, that a box's tiles in one image cover.
  Box elements_of(const Box& tiles, int64_t phase, bool source) const;

  Window window_;
  bool backward_;
  Index total_, taps_ = kOnes, phases_ = kOnes, images_ = kOnes, outputs_ = kOnes;
};

template <class W>
bool all_finite(const W* values, int64_t count) {
  Vector<W> zeros[2] = {};
  for (int64_t i = 0; i < count; i += kLanes<W>) {
    zeros[0] += load(values + i) * 0;
    std::swap(zeros[0], zeros[1]);
  }
  W zero = 0;
  for (int i = 0; i < kLanes<W>; ++i) zero += zeros[0][i] + zeros[1][i];
  return zero == 0;
}

// The passes. They return false, with the result unfinished, if some of it is not finite.
size_t data_scratch_size(const ConvProblem&);
bool run_data(const ConvProblem&, const ConvData&, const Context&);
size_t weight_scratch_size(const ConvProblem&);
bool run_weights(const ConvProblem&, const ConvData&, const Context&);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
