// Runs a kernel on operands that it cannot use as they are, a piece at a time, inside the scratch.
//
//   load    copies a piece of each such operand: from any strides, to the kernel's type and memory
//           order, with its padding filled in, and with a fourth axis's taps stacked as channels
//   kernel  sees dense operands and zero padding
//   store   folds the padding's gradient back, applies the epilogue and converts the type
//
// Each part of the result is finished before the next is begun, so it is rounded once. If it has
// several terms, they are added in the kernel's type. Nothing here grows with the number of pieces.
#pragma once

#include <string_view>

#include "core/elementwise/activation.h"
#include "core/plan/plan.h"
#include "core/staging/pad.h"
#include "core/staging/pieces.h"

namespace pyconv {

// Every staged operand has these axes, at length 1 where it lacks them. They are those that can be
// cut, then y's real and imaginary part, x's, and taps.
inline constexpr std::string_view kAxisLetters = "ngfcldhwrpt";
enum : int { kPartOfY = kCutAxes, kPartOfX, kTap, kStagedRank };

constexpr int axis_named(char letter) {
  int axis = 0;
  while (kAxisLetters[axis] != letter) ++axis;
  return axis;
}

// The tensor with those axes. `letters` name its own, but for the `rank` spatial ones at the end.
// A complex tensor becomes a real one, with its parts on `part_axis`.
Tensor with_staged_axes(Tensor, std::string_view letters, int rank, int part_axis = kPartOfX);

// The windows of a problem, over an image whose padding may be filled in as it is loaded.
struct PaddedGeometry : Geometry {
  bool is_filled = false;  // if not, the padding is left to the kernel
  Padding padding;
  int64_t origin[kMaxSpatialAxes] = {};  // where the geometry's first input lies in the image

  // The same windows, over an image that includes its padding.
  static PaddedGeometry filled(const Geometry&, const Padding&);
  static PaddedGeometry unless_zeros(const Geometry& geometry, const Padding& padding) {
    return padding.is_zeros() ? PaddedGeometry{geometry} : filled(geometry, padding);
  }
};

// Some positions on each of a geometry's axes.
using Region = std::array<Range<int64_t>, kMaxSpatialAxes>;

struct StagedOperand {
  enum Shaped : uint8_t { kLikeX, kLikeY, kLikeResult, kLikeW };

  Tensor tensor;  // without values if there is no such operand
  Shaped shaped;
  // As the kernel wants it: the type, and the letters of the axes from the outermost inwards.
  DType dtype;
  std::string nesting;
  // Unless 0, the kernel has each complex weight as a matrix (re, -im; im, re), with im times this.
  double imaginary_sign = 0;
  bool is_written = false;
};

struct StagedProblem {
  // The last three operands are the epilogue's. The others are the kernel's to number.
  enum : int { kScale = 4, kBias, kResidual, kOperands };

  PaddedGeometry geometry;
  std::array<StagedOperand, kOperands> operands;
  int result;
  Activation activation;
  // Whether the kernel is to apply the epilogue, and to accumulate, if the result has one term.
  bool kernel_finishes = false;
  bool needs_whole_windows = false;  // even for a gradient of which only a part is kept
  bool needs_whole_planes = false;
  int planes_at_once = 1;  // the kernel takes as long for fewer
  // If given, the only positions of the result to make.
  std::optional<Region> region;
};

class Staging {
 public:
  // `aligned` says whether every address is a multiple of 16.
  using Kernel = std::function<void(const Piece&, void* const* data, bool aligned, const Context&)>;

  // Chooses pieces that take at most `limit` bytes, if there are any.
  Staging(const Plan&, const StagedProblem&, size_t limit);

  bool fits() const { return fits_; }
  // Whether the generic kernel would be much quicker, with so many terms to add up.
  bool is_futile(double terms) const;
  // Whether the kernel does finish the result.
  bool kernel_finishes() const { return p_.kernel_finishes && !is_summed(); }
  // Whether anything is added to, or cropped from, the kernel's result, which must then be wide.
  bool is_summed() const;
  bool is_single_piece() const { return partition_.count() == 1 && !is_spatially_cut(); }
  bool is_aligned() const;
  Piece largest() const;
  size_t scratch_size() const { return scratch_size_; }

  // The kernel's scratch follows the staging's own. Each run works on a copy of `kernel`.
  Plan::Step step(Kernel kernel) const;

 private:
  class Execution;
  struct Footprint {
    double bytes, traffic;
  };

  const StagedOperand& result() const { return p_.operands[p_.result]; }
  int64_t image_length(int a) const { return image_lengths_[a]; }
  bool makes_x() const { return result().shaped == StagedOperand::kLikeX; }
  bool is_stacked() const { return windows_.rank > kMaxAxes; }
  bool is_spatially_cut() const;
  unsigned summed_axes() const;
  // Whether a sum takes a separate total, and whether that has so many terms that it must be
  // compensated.
  bool has_total() const;
  bool is_compensated() const;
  double repetitions() const;

  Ranges whole_box() const;
  // The operand's part in a piece that contributes to the box `own` of the result.
  Ranges box_of(const StagedOperand&, const Piece&, const Ranges& own) const;
  Shape staged_shape(const StagedOperand&, const Ranges&) const;
  // The operand's copy in the scratch.
  Tensor buffer(const StagedOperand&, const Ranges&, int64_t offset) const;
  // How the pad kernel would fill or fold that box of an image, if there is one and it can.
  std::optional<PadProblem> pad_problem(const StagedOperand&, const Ranges&) const;
  StagedOperand total() const;
  bool is_in_place(const StagedOperand&) const;
  Footprint footprint(bool allows_in_place) const;
  bool choose_pieces(size_t limit);

  const Backend& backend_;
  Device device_;
  StagedProblem p_;
  Windows windows_;
  int64_t origin_[kMaxSpatialAxes] = {}, image_lengths_[kMaxSpatialAxes];
  Partition partition_;
  bool fits_;

  // In the scratch; -1 for an operand that is used in place.
  int64_t offsets_[StagedProblem::kOperands], total_offset_ = -1, error_offset_ = -1;
  size_t scratch_size_ = 0;
};

}  // namespace pyconv
