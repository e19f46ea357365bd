// A pass as Winograd's method sees it: small convolutions of stride 1, cut into tiles.
//
// Along an axis, the taps phase, phase + stride, ... form one such convolution, between every
// (stride * dilation)-th element of x and every dilation-th of y. So there are `stride` phases,
// each with taps of its own, and `dilation` interleaved subgrids, which count as more of the batch.
// Height and width are transformed. Depth is not: its taps join the channels in the sum.
#pragma once

#include "cpu/conv/load.h"
#include "cpu/conv/winograd/transforms.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {

// Images are staged this many channels at a time, and a product has at most so many terms.
inline constexpr int64_t kSlice = 32, kMaxTerms = 256;

// Whether a pass's weights, of so many bytes once transformed, are better transformed beforehand.
// They then come from beyond a core's own caches, which pays only if many tiles share them.
inline bool transforms_once(double bytes, double tiles) {
  return bytes <= 16 << 20 && tiles > std::min(256.0, 64 + bytes / 8192);
}

// With a smaller tile than this, the passes do not run.
template <class W>
inline constexpr int64_t kLeastTileBytes = sizeof(W) * (512 << 10);

// How a thread's tile is divided. Each of the first three holds a matrix for every point.
template <class W>
struct Memory {
  static constexpr int64_t kPositions = 2304, kOffsets = 1024, kChannels = 512;

  // The length of each of the first four.
  static constexpr int64_t size_in(int64_t tile_size) {
    return std::min<int64_t>(800, (tile_size - sizeof(Memory)) / 4 >> 10) * 1024 / sizeof(W);
  }
  static Memory& in(std::byte* tile, const ConvProblem& p) {
    W* const first = reinterpret_cast<W*>(tile);
    const int64_t size = size_in(tile_size(p));
    return *new (first + 4 * size) Memory(first, size);
  }
  Memory(W* first, int64_t size)
      : source(first), sums(source + size), panels(sums + size), taps(panels + size) {}

  W *const source, *const sums, *const panels;
  W* const taps;  // weights before their transform, or their gradient after it; repaired sums
  alignas(64) W stage[(kPositions + kLanes<W>)*kSlice];
  // The guard's figures for each position of the source, halo included, and of the target.
  W pixels[2][kMaxTaps * kPositions + 64], windows[4][kPositions + 16];
  int32_t refused[kPositions], rows[kOffsets], sum_rows[kOffsets], terms[kOffsets];
  const char* lines[PrefetchQueue::kCapacity];
  PrefetchQueue prefetches{lines, std::ssize(lines)};
};

// A slice of the channels of one plane of an image, as far as a box of tiles covers it.
struct Plane {
  Index at;    // its sample, channel and depth, counted from the box's corner
  Box box;     // its elements in the image
  View stage;  // where they are staged, channels last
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
  // Those that lie inside the kernel, and which of the source's elements the first target reads by
  // them, counted from the corner of `elements_of`.
  Box kernel_taps_of(int64_t phase) const;
  Box window_of(int64_t phase) const;
  // The size of a tile.
  const Index& outputs() const { return outputs_; }

  // Halves a grid's boxes so that they stay compact. False if they are single tiles.
  bool halve(Grid&) const;
  // The tiles of the source that a box of tiles reads: more, by the halo in depth.
  Index read_by(const Index& size) const {
    return with(size, kDepth, size[kDepth] + taps_[kDepth] - 1);
  }

  template <class W>
  void transform(Matrix matrix, const Runs<W>& from, const Runs<W>& to, int64_t length,
                 const Batch& batch = {}) const {
    winograd::transform(matrix, taps_[kHeight], taps_[kWidth], from, to, length, batch);
  }
  template <class W>
  Runs<W> runs_of_points(W* data, int64_t point_stride) const {
    return {data, points_for(taps_[kWidth]) * point_stride, point_stride};
  }

  // The elements of the source, or of the target, that a box's tiles in its first sample cover.
  Box elements_of(const Box& tiles, int64_t phase, bool source) const;
  // The same in all its samples, and with the source's halo in depth.
  Box hull_of(const Box& tiles, int64_t phase, bool source) const;

  // Calls visit(plane) for the source, or the target, of a box whose channels are whole vectors.
  template <class W, class Visit>
  void for_each_plane(const Box& tiles, int64_t phase, bool source, W* stage, Visit visit) const {
    const Index size = source ? read_by(tiles.size) : tiles.size;
    const Index planes{size[kOuter], ceil_div(size[kChannel], kSlice), size[kDepth], 1, 1};
    for_each_index(planes, [&](Index at) {
      at[kChannel] *= kSlice;
      const int64_t length = std::min(kSlice, size[kChannel] - at[kChannel]);
      const Box part{at, {1, length, 1, size[kHeight], size[kWidth]}};
      const Box box = elements_of(tiles[part], phase, source);
      visit(Plane{at, box, view_of(stage, box.size, interleaved_strides(box.size, length))});
    });
  }
  // Transforms a plane's tiles between its stage and `points`, by one of the matrices for images.
  template <class W>
  void transform(Matrix, const Plane&, const Index& tiles, const Points<W>& points) const;

 private:
  Window window_;
  bool backward_;
  Index total_, taps_ = kOnes, phases_ = kOnes, subgrids_ = kOnes, outputs_ = kOnes;
};

// The passes. They return false, having written no result, if the guard refuses the data.
size_t data_scratch_size(const ConvProblem&);
bool run_data(const ConvProblem&, const ConvData&, const Context&);
size_t weight_scratch_size(const ConvProblem&);
bool run_weights(const ConvProblem&, const ConvData&, const Context&);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
