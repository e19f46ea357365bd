// Choosing the pieces of a staged problem. execution.cpp runs them.
#include "core/staging/staging.h"

#include <cmath>

namespace pyconv {
namespace {

using enum StagedOperand::Shaped;

// A sum of more terms than this is compensated.
constexpr double kMostPlainTerms = 32;

// Rough figures, which only ever choose between ways to get the same result.
struct Costs {
  double best_bytes;  // of a piece: a CPU's should stay in its cache
  double bytes_per_nanosecond, launch_nanoseconds;
  double generic_nanoseconds;  // for each term
};

Costs costs_of(const Device& device) {
  return device.type == PYCONV_CPU ? Costs{2 << 20, 10, 2000, 3}
                                   : Costs{INFINITY, 1000, 3000, 0.02};
}

double bytes_of(const Shape& shape, DType dtype) {
  double bytes = size_of(dtype);
  for (int axis = 0; axis < shape.rank; ++axis) bytes *= shape[axis];
  return std::ceil(bytes / kWorkspaceAlignment) * kWorkspaceAlignment;
}

}  // namespace

Tensor with_staged_axes(Tensor tensor, std::string_view letters, int rank, int part_axis) {
  if (!tensor.has_values()) return tensor;
  const bool has_parts = is_complex(tensor.dtype);
  const Tensor given = tensor = has_parts ? tensor.parts() : tensor;
  tensor.shape.rank = 0;
  tensor.append_unit_axes(kStagedRank);
  const int named = letters.size();
  for (int from = 0; from < given.rank(); ++from) {
    const int to = from < named          ? axis_named(letters[from])
                   : from < named + rank ? kCutAxes - rank + (from - named)
                                         : part_axis;
    tensor.shape[to] = given.shape[from];
    tensor.strides[to] = given.strides[from];
  }
  return tensor;
}

PaddedGeometry PaddedGeometry::filled(const Geometry& geometry, const Padding& padding) {
  PaddedGeometry padded{geometry, true, padding};
  for (int a = 0; a < geometry.rank; ++a) {
    Axis& axis = padded.axes[a];
    padded.origin[a] = -axis.before;
    axis.input += axis.before + axis.after;
    axis.before = axis.after = 0;
  }
  return padded;
}

Staging::Staging(const Plan& plan, const StagedProblem& problem, size_t limit)
    : backend_(plan.backend()),
      device_(plan.device()),
      p_(problem),
      windows_(problem.geometry.axes, problem.geometry.rank),
      partition_(Ranges{}) {
  std::copy_backward(p_.geometry.origin, p_.geometry.origin + windows_.rank, std::end(origin_));
  for (const StagedOperand& operand : p_.operands) {
    if (!operand.tensor.has_values() || operand.shaped != kLikeX) continue;
    std::copy_n(operand.tensor.shape.sizes + kSpace, kMaxSpatialAxes, image_lengths_);
  }
  // Finding the segments of padding that repeats the image this often would itself take too long.
  if (!(fits_ = repetitions() < 1e7)) return;
  partition_ = Partition(whole_box());
  if (!(fits_ = choose_pieces(limit))) return;

  Arena arena;
  const Piece piece = largest();
  const auto take = [&](const StagedOperand& operand) {
    const int64_t offset = arena.size();
    const Ranges box = box_of(operand, piece, partition_.first());
    arena.take(bytes_of(staged_shape(operand, box), operand.dtype));
    return offset;
  };
  for (int i = 0; i < p_.kOperands; ++i) {
    offsets_[i] = is_in_place(p_.operands[i]) ? -1 : take(p_.operands[i]);
  }
  if (has_total()) total_offset_ = take(total());
  if (is_compensated()) error_offset_ = take(total());
  scratch_size_ = arena.size();
}

Ranges Staging::whole_box() const {
  Ranges box;
  box.fill({0, 1});
  for (const StagedOperand& operand : p_.operands) {
    for (int axis = 0; axis < kSpace && operand.tensor.has_values(); ++axis) {
      box[axis].end = std::max(box[axis].end, operand.tensor.shape[axis]);
    }
  }
  for (int a = kMaxSpatialAxes - windows_.rank, own = 0; a < kMaxSpatialAxes; ++a, ++own) {
    Range<int64_t>& range = box[kSpace + a];
    range = {0, makes_x() ? image_length(a) : windows_.axes[a].output};
    if (p_.region) range = (*p_.region)[own];
  }
  return box;
}

// ---- Sums ----

bool Staging::is_spatially_cut() const {
  for (int a = 0; a < kMaxSpatialAxes; ++a) {
    const int64_t whole = makes_x() ? image_length(a) : windows_.axes[a].output;
    if (partition_.first()[kSpace + a].size() < whole) return true;
  }
  return false;
}

unsigned Staging::summed_axes() const {
  unsigned axes = result().shaped == kLikeW ? ~0u << kSpace : 0;
  for (int axis = 0; axis < kSpace; ++axis) axes |= (result().tensor.shape[axis] == 1) << axis;
  return axes;
}

// The most segments that can hold one element of the image.
double Staging::repetitions() const {
  const PaddingMode mode = p_.geometry.padding.mode;
  double count = 1;
  for (int a = 0; a < kMaxSpatialAxes && mode != PaddingMode::kConstant; ++a) {
    const int64_t length = image_length(a), extra = windows_.axes[a].input - length;
    if (extra <= 0 && origin_[a] == 0) continue;
    const bool is_flat = mode == PaddingMode::kReplicate || length == 1;
    count *= is_flat ? 3 : 3 + std::max<int64_t>(extra, 0) / (length - 1);
  }
  return count;
}

bool Staging::is_summed() const {
  const bool folds = p_.geometry.is_filled || (p_.needs_whole_windows && is_spatially_cut());
  return has_total() || (makes_x() && folds);
}

bool Staging::has_total() const {
  if (partition_.count(summed_axes()) > 1) return true;
  if (!makes_x()) return false;
  if (is_stacked()) return true;
  if (!p_.geometry.is_filled) return false;
  // Padding is folded within the kernel's result, if that holds the whole image.
  for (int a = 0; a < kMaxSpatialAxes; ++a) {
    if (origin_[a] > 0 || origin_[a] + windows_.axes[a].input < image_length(a)) return true;
  }
  return is_spatially_cut() || is_compensated();
}

bool Staging::is_compensated() const {
  const double folded = makes_x() ? repetitions() * windows_.axes[0].kernel : 1;
  return partition_.count(summed_axes()) * folded > kMostPlainTerms && !is_integer(result().dtype);
}

// ---- Operands ----

Piece Staging::largest() const {
  Ranges box = partition_.first();
  if (!makes_x()) return windows_.largest_of_outputs(box);
  for (int a = 0; a < kMaxSpatialAxes && p_.geometry.is_filled; ++a) {
    const int64_t input = windows_.axes[a].input;
    const int64_t inside = steps_inside<int64_t>(origin_[a], 1, input, image_length(a)).size();
    box[kSpace + a] = {0, std::min(input, box[kSpace + a].size() + (input - inside))};
  }
  return windows_.largest_of_inputs(box, p_.needs_whole_windows);
}

Ranges Staging::box_of(const StagedOperand& operand, const Piece& piece, const Ranges& own) const {
  Ranges box = operand.shaped == kLikeX ? piece.x : operand.shaped == kLikeY ? piece.y : own;
  if (operand.shaped == kLikeX) box[kSpace] = piece.y[kSpace];
  for (int axis = 0; axis < kCutAxes; ++axis) {
    const int64_t length = operand.tensor.shape[axis];
    if (axis < kSpace) box[axis] = length == 1 ? Range<int64_t>{0, 1} : piece.y[axis];
    if (axis >= kSpace && operand.shaped == kLikeW) box[axis] = {0, length};
  }
  return box;
}

Shape Staging::staged_shape(const StagedOperand& operand, const Ranges& box) const {
  Shape shape = operand.tensor.shape;
  for (int axis = 0; axis < kCutAxes; ++axis) shape[axis] = box[axis].size();
  if (operand.shaped == kLikeX) shape[kTap] = windows_.axes[0].kernel;
  if (operand.imaginary_sign) shape[kPartOfY] = 2;
  return shape;
}

Tensor Staging::buffer(const StagedOperand& operand, const Ranges& box, int64_t offset) const {
  int nesting[kStagedRank], *end = nesting;
  for (int axis = 0; axis < kStagedRank; ++axis) {
    if (operand.nesting.find(kAxisLetters[axis]) == std::string::npos) *end++ = axis;
  }
  for (char letter : operand.nesting) *end++ = axis_named(letter);
  return {Layout::nested(operand.dtype, staged_shape(operand, box), nesting),
          {kScratchSlot, offset}};
}

std::optional<PadProblem> Staging::pad_problem(const StagedOperand& operand,
                                               const Ranges& box) const {
  const Tensor& image = operand.tensor;
  const DType padded_type = operand.is_written ? wide_type(image.dtype) : image.dtype;
  if (!backend_.pad || !p_.geometry.is_filled || is_stacked() || padded_type != operand.dtype ||
      image.shape[kPartOfX] > 1 || !image.is_native()) {
    return {};
  }
  PadProblem problem{operand.is_written, image.accumulate, p_.geometry.padding};
  const int64_t groups = box[kGroup].size(), channels = box[kChannel].size();
  // False unless the groups and their channels make one axis.
  const auto flatten = [&](const Layout& from, Layout& to) {
    to = {from.dtype, {box[kSample].size(), groups * channels}};
    to.strides[0] = from.strides[kSample];
    to.strides[1] = from.strides[channels > 1 ? kChannel : kGroup];
    for (int axis = kCutAxes - kMaxAxes; axis < kCutAxes; ++axis) {
      to.strides[to.rank()] = from.strides[axis];
      to.shape.push_back(from.shape[axis]);
    }
    return groups == 1 || from.strides[kGroup] == channels * to.strides[1];
  };
  for (int a = 1; a < kMaxSpatialAxes; ++a)
    problem.origin[a - 1] = origin_[a] + box[kSpace + a].begin;
  if (!flatten(image, problem.image) || !flatten(buffer(operand, box, 0), problem.padded) ||
      !backend_.pad->takes(problem)) {
    return {};
  }
  return problem;
}

StagedOperand Staging::total() const {
  StagedOperand total = result();
  if (total.shaped != kLikeW) total.shaped = kLikeResult;
  return total;
}

bool Staging::is_in_place(const StagedOperand& operand) const {
  const Tensor& tensor = operand.tensor;
  if (!tensor.has_values()) return true;
  if (tensor.dtype != operand.dtype || !tensor.is_native() || operand.imaginary_sign ||
      (operand.shaped == kLikeX && (p_.geometry.is_filled || is_stacked())) ||
      (&operand == &result() && !kernel_finishes())) {
    return false;
  }
  // Outside the first axis that is cut, no other may have any length.
  const Shape shape = staged_shape(operand, box_of(operand, largest(), partition_.first()));
  // A gradient is made only for the padding that repeats the elements asked for.
  const bool is_cropped = p_.region || (makes_x() && p_.geometry.is_filled &&
                                        p_.geometry.padding.mode == PaddingMode::kConstant);
  int64_t stride = 1;
  bool is_cut = false;
  for (auto letter = operand.nesting.rbegin(); letter != operand.nesting.rend(); ++letter) {
    const int axis = axis_named(*letter);
    if (shape[axis] > 1 && (is_cut || tensor.strides[axis] != stride)) return false;
    stride *= shape[axis];
    if (tensor.shape[axis] == 1 || axis >= (operand.shaped == kLikeW ? kSpace : kCutAxes)) continue;
    is_cut |= partition_.count(1u << axis) > 1 || (axis >= kSpace && is_cropped);
  }
  return true;
}

bool Staging::is_aligned() const {
  for (int i = 0; i < p_.kOperands; ++i) {
    if (offsets_[i] < 0 && !p_.operands[i].tensor.aligned) return false;
  }
  return true;
}

// ---- Choosing ----

// The scratch that a piece takes, and the cost of all the pieces in bytes moved.
Staging::Footprint Staging::footprint(bool allows_in_place) const {
  constexpr double kRowBytes = 256;    // that starting a row costs
  constexpr double kWeightPasses = 8;  // kernels pack or transform their weights for each piece
  const Costs costs = costs_of(device_);
  const Piece piece = largest();
  Footprint sum{0, 4 * costs.launch_nanoseconds * costs.bytes_per_nanosecond};
  const auto add = [&](const StagedOperand& operand, bool is_staged) {
    const Shape shape = staged_shape(operand, box_of(operand, piece, partition_.first()));
    const double bytes = bytes_of(shape, operand.dtype);
    double row = size_of(operand.dtype);
    for (auto letter = operand.nesting.rbegin(); letter != operand.nesting.rend(); ++letter) {
      const int axis = axis_named(*letter);
      row *= shape[axis];
      if (shape[axis] < operand.tensor.shape[axis]) break;
    }
    sum.bytes += is_staged ? bytes : 0;
    sum.traffic += bytes * (operand.shaped == kLikeW ? kWeightPasses : 1 + kRowBytes / row);
  };
  for (const StagedOperand& operand : p_.operands) {
    if (operand.tensor.has_values()) add(operand, !allows_in_place || !is_in_place(operand));
  }
  for (int i = 0; i < has_total() + is_compensated(); ++i) add(total(), true);
  const int64_t planes = piece.size(kSample) * piece.size(kGroup);
  sum.traffic *= 1.0 * partition_.count() * round_up(planes, p_.planes_at_once) / planes;
  return sum;
}

bool Staging::choose_pieces(size_t limit) {
  constexpr double kHalving = 1.5, kTolerance = 1.15;
  const double best_bytes = std::min<double>(costs_of(device_).best_bytes, limit);
  const Partition whole = partition_;

  // Halves whichever axis frees the most scratch for the least traffic. Once the piece fits, it
  // goes on towards the best size only while that is nearly free.
  const auto halve = [&](int axes, bool allows_in_place) {
    partition_ = whole;
    Footprint now = footprint(allows_in_place);
    const double affordable = kTolerance * now.traffic;
    while (now.bytes > best_bytes) {
      const Partition from = partition_;
      Partition best = from;
      Footprint next = now;
      double least = INFINITY;
      for (int axis = 0; axis < axes; ++axis) {
        if (partition_ = from; !partition_.refine(axis, kHalving)) continue;
        const Footprint trial = footprint(allows_in_place);
        if (now.bytes <= limit && trial.traffic > affordable) continue;
        // A step that frees nothing may still make way for one that does.
        const double freed = std::max(std::log(now.bytes / trial.bytes), 1e-9);
        const double price = (std::max(std::log(trial.traffic / now.traffic), 0.0) + 1e-3) / freed;
        if (price < least) least = price, best = partition_, next = trial;
      }
      partition_ = best;
      if (least == INFINITY) break;
      now = next;
    }
    return footprint(true).bytes;
  };

  // Whole samples leave every dense operand in place.
  const double by_samples = halve(kSample + 1, true);
  if (by_samples <= std::min<double>(2 * best_bytes, limit)) return true;
  return halve(p_.needs_whole_planes ? kSpace : kCutAxes, false) <= std::min<double>(limit, 0x1p59);
}

bool Staging::is_futile(double terms) const {
  constexpr double kNegligibleNanoseconds = 1e6;
  const Costs costs = costs_of(device_);
  const double launches = partition_.count() * repetitions() * windows_.axes[0].kernel;
  return footprint(true).traffic / costs.bytes_per_nanosecond +
             launches * costs.launch_nanoseconds >
         terms * costs.generic_nanoseconds + kNegligibleNanoseconds;
}

}  // namespace pyconv
