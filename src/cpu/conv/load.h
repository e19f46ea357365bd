// The loader. Every algorithm but `direct` reads its operands through `gather`, so that layouts,
// types and padding are dealt with here, and a main loop sees only a dense stage.
#pragma once

#include "cpu/conv/tiling.h"

namespace pyconv::cpu::PYCONV_ISA {

// stage = tensor[box]. Where the box leaves the tensor it reads the padding, on a spatial axis, and
// zeros on the other two.
void gather(const View& tensor, const Box&, const View& stage, const Padding& = {});

// A box of weights as a panel: [channel][tap][filter].
template <class W>
void gather_panel(const View& weights, const Box& box, W* panel) {
  const Index stride = interleaved_strides(box.size, box.size[kOuter]);
  gather(weights, box,
         view_of(panel, box.size, with(with(stride, kChannel, stride[kOuter]), kOuter, 1)));
}

enum class StageOrder {
  kInterleaved,  // channels last
  kPlanar,       // channels first
  kLines,        // channels first, and sorted by remainder so that strided cells become neighbours
  kRows,  // channels last, and all cells lie on one grid of equal steps, like the rows of a matrix
};

// With at most so many channels, a row of a kRows stage goes on into the taps along the width.
inline constexpr int64_t kFewChannels = 16;

// A kernel reads a kRows stage so many rows at a time, and may run on past its last cell.
inline constexpr int64_t kRowsAtOnce = 16;

// When a stage is *borrowed*: the source is read where it lies, with no copy. That needs a source
// of the stage's type with its channels side by side, and cells that reach no padding.
enum class Borrow {
  kNever,
  kWithoutHalo,  // if each cell reads one pixel; the lines of several may share sets of the cache
  kLanewise,     // with any halo. Idle lanes then read on past a pixel's channels
};

// kLanewise if the source has the layout and the type for it.
inline Borrow lanewise_borrowing(const View& source) {
  const bool fits = source.stride[kChannel] == 1 && source.dtype == wide_type(source.dtype);
  return fits ? Borrow::kLanewise : Borrow::kNever;
}

// The part of the source that a box of cells reads through a block of taps, padding included. It
// has the wide type, unless `element_bytes` is 2.
class StagedSource {
 public:
  StagedSource(const Stencil&, const Index& cells, const Index& block, StageOrder,
               int element_bytes);

  // In floating point, because planning asks about tiles of any size.
  double positions() const { return positions_; }
  double bytes() const { return bytes_; }

  // Copies it into `memory`, from the channels of `block`, which may be smaller than the
  // constructor's. Returns its address. Borrowing replaces the strides, so a stage that may have
  // been borrowed must not be loaded again.
  const void* load(const View& source, const Padding&, const Box& cells, const Box& block,
                   void* memory, Borrow = Borrow::kNever);

  // Of backward-data: whether what was loaded is also all that these cells read through these taps.
  bool holds(const Box& cells, const Box& taps) const;

  // The element that a cell reads through a tap is at the sum of their offsets.
  int64_t offset_of(const Index& cell) const {
    return dot(cell, cell_stride_) - dot(first_cell_, cell_stride_);
  }
  const Index& cell_stride() const { return cell_stride_; }
  Offsets tap_offsets(const Box& taps, int32_t* memory) const;
  // The same with the taps outermost, and the channels `step` apart.
  Offsets vector_offsets(const Box& taps, int64_t step, int32_t* memory) const;
  int64_t tap_offset(int axis, int64_t tap) const;

 private:
  const void* borrow(const View& source, const Box& cells, const Box& block, Borrow);
  Table& repeat_for_taps(Table&, const Box& taps) const;

  const Stencil& stencil_;
  // Along each axis the stage has `slots` rows of `extent` elements, `step` apart in the source.
  Index slots_ = kOnes, extent_, step_ = kOnes;
  Index hop_ = kOnes;  // the elements from one cell to the next

  Index slot_stride_{}, stride_{}, cell_stride_{};
  Index anchor_{};  // the tap that reads the stage's first element for the first cell
  Index first_cell_{};
  double positions_ = 1, bytes_;
  bool widens_, is_rows_;
};

// Visits a box of cells as an interior, which reaches no padding, and the strips around it. If they
// would be much of it, it is visited whole. Parts count from its corner.
void for_interior_and_strips(const Stencil&, const Box& cells, const Box& taps,
                             const std::function<void(const Box& part)>& visit);

}  // namespace pyconv::cpu::PYCONV_ISA
