// Finding the runs (pass.h) of a brick. Padding that repeats a window's own elements needs no copy:
// the window lists those taps twice.
#pragma once

#include "cpu/pool/pass.h"

namespace pyconv::cpu::PYCONV_ISA {

// The padding of an axis that has been cropped to a brick.
struct Edges {
  PaddingMode mode;
  Range<int64_t> image;  // in the brick's positions; it is cut off where no window can reach
  int32_t* room;         // for the taps of uneven runs
  // Of an unrolled axis: the outputs of the image's own lap, and how far those of the others slip.
  Range<int64_t> lap;
  int64_t slip;

  int64_t start(const Axis& axis, int64_t o) const {
    return axis.source(o, 0) + (o < lap.begin ? -slip : o < lap.end ? 0 : slip);
  }
  bool repeats() const { return mode != PaddingMode::kConstant; }
  int64_t element(int64_t place) const {
    return image.begin + padded_index(mode, place - image.begin, image.size());
  }
};

// The runs of outputs, whose windows are their taps.
Runs runs_of_outputs(const Axis&, Edges, Run* room);
// The runs of inputs, whose windows are the outputs that hold them. `room` has two for each input.
Runs runs_of_inputs(const Axis&, Edges, Run* room);

// The runs of the last brick, which are kept as long as an axis is cropped alike.
class RunCache {
 public:
  void take_room(Arena& arena, const Extents& size, int per_point) {
    for (int a = 0; a < kMaxAxes; ++a) axes_[a].runs = arena.take<Run>(size[a] * per_point);
  }
  void take_in_padding(Arena& arena, PaddingMode mode, const PoolTiling& tiling) {
    unrolls_ = tiling.unrolls;
    for (int a = 0; a < kMaxAxes; ++a) {
      const int64_t taps = tiling.uneven_taps[a];
      if (taps) edges_[a] = {mode, {}, arena.take<int32_t>(taps)};
    }
  }
  void update(const Window&, const Brick& inputs, const Brick& outputs,
              Runs (*find)(const Axis&, Edges, Run*));
  const Runs& operator[](int a) const { return axes_[a]; }

 private:
  using Key = std::array<int64_t, 7>;

  Runs axes_[kMaxAxes];
  Edges edges_[kMaxAxes] = {};
  Key keys_[kMaxAxes] = {};
  std::array<bool, kMaxAxes> unrolls_{};
};

}  // namespace pyconv::cpu::PYCONV_ISA
