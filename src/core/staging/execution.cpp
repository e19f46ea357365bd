// Running the pieces of a staged problem. staging.h has the overview.
#include <cstring>

#include "core/staging/launcher.h"
#include "core/staging/segments.h"
#include "core/staging/staging.h"

namespace pyconv {
namespace {

using enum StagedOperand::Shaped;
using Span = Range<int64_t>;

Tensor sliced(Tensor tensor, const Ranges& box, int axes = kCutAxes) {
  for (int axis = 0; axis < axes; ++axis) {
    tensor = tensor.slice(axis, box[axis].begin, box[axis].size());
  }
  return tensor;
}

Tensor index(const Tensor& tensor, int axis, int64_t i) { return tensor.slice(axis, i, 1); }

// The elements of an image that a segment holds. One that is repeated comes once.
Tensor elements(const Tensor& image, int axis, const Segment& segment, int64_t first = 0) {
  return image.slice(axis, segment.source - first, segment.step ? segment.count : 1, segment.step);
}

// Calls visit(entry, part, sign, column) for the entries of the weights' matrices, by columns.
template <class Visit>
void for_each_entry(const Tensor& matrices, const Tensor& weights, double sign, Visit visit) {
  for (int column = 0; column < 2; ++column) {
    for (int row = 0; row < 2; ++row) {
      visit(index(index(matrices, kPartOfY, row), kPartOfX, column),
            index(weights, kPartOfX, row != column), row == column ? 1 : (row - column) * sign,
            column);
    }
  }
}

}  // namespace

class Staging::Execution {
 public:
  Execution(const Staging& staging, const Kernel& kernel, Addresses at, const Context& context)
      : s_(staging),
        p_(staging.p_),
        kernel_(kernel),
        launcher_{staging.backend_, staging.device_, at, context} {}

  void run() {
    const unsigned summed = s_.summed_axes();
    s_.partition_.for_each(s_.partition_.whole(), ~summed, [&](const Ranges& own) {
      if (s_.total_offset_ >= 0) start_total(own);
      s_.partition_.for_each(own, summed, [&](const Ranges& box) {
        s_.makes_x() ? add_reaches(box, box, 0) : add_term(s_.windows_.of_outputs(box), box, box);
      });
      store(own);
    });
  }

 private:
  // The segments of some of the geometry's inputs on spatial axis `a`.
  template <class Visit>
  void for_each_segment_in(int a, int64_t first, int64_t stride, int64_t count, Visit visit) const {
    for_each_segment(p_.geometry.padding.mode, s_.image_length(a), s_.origin_[a] + first, stride,
                     count, visit);
  }

  // ---- Terms ----

  // A reach is a box of the geometry's inputs that all hold elements of the box `own` of the image.
  // Adds a term for each, on the spatial axes from `a` on.
  void add_reaches(const Ranges& own, Ranges reach, int a) {
    if (a == kMaxSpatialAxes) {
      return add_term(s_.windows_.of_inputs(reach, p_.needs_whole_windows), own, reach);
    }
    Span& span = reach[kSpace + a] = {};
    for_each_segment_in(a, 0, 1, s_.windows_.axes[a].input, [&](Segment segment) {
      if ((segment = segment.within(own[kSpace + a])).count == 0) return;
      if (span.size() && span.end != segment.first) add_reaches(own, reach, a + 1), span = {};
      span = {span.size() ? span.begin : segment.first, segment.first + segment.count};
    });
    if (span.size()) add_reaches(own, reach, a + 1);
  }

  void add_term(const Piece& piece, const Ranges& own, const Ranges& reach) {
    void* data[StagedProblem::kOperands] = {};
    bool aligned = true;
    for (int i = 0; i < p_.kOperands; ++i) {
      if (!p_.operands[i].tensor.has_values()) continue;
      prepare(i, s_.box_of(p_.operands[i], piece, own));
      data[i] = launcher_.at[current_[i]];
      aligned &= current_[i].aligned;
    }
    const Context& context = launcher_.context;
    kernel_(piece, data, aligned, {context.stream, context.scratch + s_.scratch_size_});

    const Tensor& term = current_[p_.result];
    if (s_.makes_x() && s_.total_offset_ < 0 && pad(p_.result)) return void(sum_ = {});
    if (s_.makes_x()) return fold(term, piece, own, reach);
    s_.total_offset_ < 0 ? void(sum_ = term) : add_to_total(term, sum_, error_);
  }

  // ---- Loading ----

  // Makes current_[i] the kernel's view of that box of the operand.
  void prepare(int i, const Ranges& box) {
    const StagedOperand& operand = p_.operands[i];
    Tensor& staged = current_[i];
    if (!operand.is_written && staged.has_values() && !std::memcmp(&box, &boxes_[i], sizeof box)) {
      return;
    }
    boxes_[i] = box;
    if (s_.offsets_[i] < 0) return void(staged = sliced(operand.tensor, box));
    staged = s_.buffer(operand, box, s_.offsets_[i]);
    if (operand.is_written && !(operand.tensor.accumulate && s_.kernel_finishes())) return;
    if (operand.shaped == kLikeX) {
      if (!pad(i)) load_stack(staged, sliced(operand.tensor, box, kSpace), box);
      return;
    }
    const Tensor source = sliced(operand.tensor, box);
    if (!operand.imaginary_sign) return launcher_.copy(source, staged);
    for_each_entry(staged, source, operand.imaginary_sign,
                   [&](const Tensor& entry, const Tensor& part, double sign, int) {
                     launcher_.apply("scale", entry.dtype, {&part, &entry}, {sign * part.sign()});
                   });
  }

  // Fills a staged image, or folds a gradient into its place, with the pad kernel. False if it
  // cannot.
  bool pad(int i) const {
    const std::optional<PadProblem> problem = s_.pad_problem(p_.operands[i], boxes_[i]);
    if (!problem) return false;
    s_.backend_.pad->run(*problem, launcher_.at[sliced(p_.operands[i].tensor, boxes_[i], kSpace)],
                         launcher_.at[current_[i]], launcher_.context);
    return true;
  }

  // On the first spatial axis the staged image has an element for each output and tap.
  void load_stack(const Tensor& staged, const Tensor& image, const Ranges& box) const {
    const Axis& axis = s_.windows_.axes[0];
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t first = axis.source(box[kSpace].begin, tap);
      for_each_segment_in(0, first, axis.stride, box[kSpace].size(), [&](const Segment& segment) {
        load_segment(index(staged, kTap, tap), image, box, 0, segment);
      });
    }
  }

  void load_segment(const Tensor& staged, const Tensor& image, const Ranges& box, int a,
                    const Segment& segment) const {
    const Tensor target = staged.slice(kSpace + a, segment.first, segment.count);
    if (!segment.is_constant())
      return load(target, elements(image, kSpace + a, segment), box, a + 1);
    const double value = p_.geometry.padding.value;
    if (value == 0 || target.shape[kPartOfX] == 1) return launcher_.fill(target, value);
    launcher_.fill(index(target, kPartOfX, 0), value);
    launcher_.fill(index(target, kPartOfX, 1), 0);
  }

  // Loads the spatial axes from `a` on. Padding that repeats what has been loaded is copied from
  // there, corners and all.
  void load(const Tensor& staged, const Tensor& image, const Ranges& box, int a) const {
    if (a == kMaxSpatialAxes) return launcher_.copy(image, staged);
    const int axis = kSpace + a;
    const int64_t start = s_.origin_[a] + box[axis].begin, count = box[axis].size();
    const Span inside = steps_inside<int64_t>(start, 1, count, s_.image_length(a));
    if (inside.size()) {
      load_segment(staged, image, box, a, {inside.begin, inside.size(), start + inside.begin, 1});
    }
    if (inside.size() == count) return;
    for_each_segment_in(a, box[axis].begin, 1, count, [&](const Segment& segment) {
      if (segment.first >= inside.begin && segment.first < inside.end) return;
      if (segment.within({start + inside.begin, start + inside.end}).count < segment.count) {
        return load_segment(staged, image, box, a, segment);
      }
      launcher_.copy(elements(staged, axis, segment, start),
                     staged.slice(axis, segment.first, segment.count));
    });
  }

  // ---- Summing ----

  void start_total(const Ranges& own) {
    const StagedOperand total = s_.total();
    const Ranges box = s_.box_of(total, {own, own}, own);
    launcher_.fill(sum_ = s_.buffer(total, box, s_.total_offset_), 0);
    error_ = s_.buffer(total, box, s_.error_offset_);
    if (s_.error_offset_ >= 0) launcher_.fill(error_, 0);
  }

  void add_to_total(const Tensor& term, const Tensor& total, const Tensor& error) const {
    if (s_.error_offset_ < 0) return launcher_.add(term, total);
    launcher_.apply("compensated_sum", total.dtype, {&term, &total, &error, &total, &error});
  }

  // The adjoint of loading: adds each element in the reach to the one that it holds.
  void fold(Tensor term, const Piece& piece, const Ranges& own, Ranges reach) {
    for (int a = 1; a < kMaxSpatialAxes; ++a) {
      const int axis = kSpace + a;
      term = term.slice(axis, reach[axis].begin - piece.x[axis].begin, reach[axis].size());
      // If the reach holds the elements themselves, the rest is added to them where they are.
      const int64_t start = s_.origin_[a] + reach[axis].begin;
      const Span inside{own[axis].begin - start, own[axis].end - start};
      if (inside.begin < 0 || inside.end > reach[axis].size() || s_.error_offset_ >= 0) continue;
      for_each_segment_in(a, reach[axis].begin, 1, reach[axis].size(), [&](const Segment& segment) {
        if (segment.first == inside.begin) return;
        launcher_.add(term.slice(axis, segment.first, segment.count),
                      elements(term, axis, segment, start));
      });
      term = term.slice(axis, inside.begin, inside.size());
      reach[axis] = {reach[axis].begin + inside.begin, reach[axis].begin + inside.end};
    }
    if (s_.total_offset_ < 0) return void(sum_ = term);

    const Axis& axis = s_.windows_.axes[0];
    for (int64_t tap = 0; tap < axis.kernel; ++tap) {
      const int64_t first = axis.source(piece.y[kSpace].begin, tap);
      const Span layers = steps_inside(first - reach[kSpace].begin, axis.stride, piece.size(kSpace),
                                       reach[kSpace].size());
      if (layers.size() == 0) continue;
      scatter(index(term, kTap, tap).slice(kSpace, layers.begin, layers.size()), sum_, error_, own,
              reach, 0, first + layers.begin * axis.stride, axis.stride);
    }
  }

  // On axis `a`, the term's elements stand for the inputs `first`, `first + stride` and so on.
  void scatter(const Tensor& term, const Tensor& total, const Tensor& error, const Ranges& own,
               const Ranges& reach, int a, int64_t first, int64_t stride) const {
    const int axis = kSpace + a;
    for_each_segment_in(a, first, stride, term.shape[axis], [&](const Segment& segment) {
      Tensor part = term.slice(axis, segment.first, segment.count);
      if (segment.step == 0 && segment.count > 1) {
        launcher_.add(part.slice(axis, 1, segment.count - 1), index(part, axis, 0));
        part = index(part, axis, 0);
      }
      const Tensor its_total = elements(total, axis, segment, own[axis].begin),
                   its_error = elements(error, axis, segment, own[axis].begin);
      if (axis + 1 == kCutAxes) return add_to_total(part, its_total, its_error);
      scatter(part, its_total, its_error, own, reach, a + 1, reach[axis + 1].begin, 1);
    });
  }

  // ---- Storing ----

  void store(const Ranges& own) const {
    for (int i = 0; i < p_.kOperands; ++i) {
      if (i == p_.result || !p_.operands[i].is_written || s_.offsets_[i] < 0) continue;
      launcher_.copy(current_[i], sliced(p_.operands[i].tensor, boxes_[i]));
    }
    if (s_.offsets_[p_.result] < 0 || !sum_.has_values()) return;  // it is in place already
    const StagedOperand total = s_.total();
    Tensor target = sliced(total.tensor, s_.box_of(total, {own, own}, own));
    if (s_.kernel_finishes()) {
      target.accumulate = false;
    } else if (p_.activation || has(p_.kScale) || has(p_.kBias) || has(p_.kResidual)) {
      if (target.dtype == sum_.dtype) return apply_epilogue(target);
      apply_epilogue(sum_);
    }
    if (!total.imaginary_sign) return launcher_.copy(sum_, target);
    for_each_entry(sum_, target, total.imaginary_sign,
                   [&](const Tensor& entry, Tensor part, double sign, int column) {
                     part.accumulate |= column > 0;
                     launcher_.apply("scale", entry.dtype, {&entry, &part}, {sign});
                   });
  }

  bool has(int operand) const { return p_.operands[operand].tensor.has_values(); }

  void apply_epilogue(const Tensor& target) const {
    const int parts = s_.makes_x() ? kPartOfX : kPartOfY;
    bool scales = has(p_.kScale);
    if (scales && sum_.shape[parts] == 2) {
      const Tensor &scale = current_[p_.kScale], a = index(sum_, parts, 0),
                   b = index(sum_, parts, 1), c = index(scale, parts, 0),
                   d = index(scale, parts, 1);
      launcher_.apply("complex_product", sum_.dtype, {&a, &b, &c, &d, &a, &b}, {1});
      scales = false;
    }
    // The sum stands in for what there is none of.
    const auto or_sum = [&](int operand) { return has(operand) ? &current_[operand] : &sum_; };
    launcher_.apply("epilogue", sum_.dtype,
                    {&sum_, or_sum(p_.kScale), or_sum(p_.kBias), or_sum(p_.kResidual), &target},
                    {double(scales), double(has(p_.kBias)), double(has(p_.kResidual)),
                     double(p_.activation.kind), p_.activation.slope});
  }

  const Staging& s_;
  const StagedProblem& p_;
  Kernel kernel_;
  Launcher launcher_;
  // Each operand as the kernel last saw it, and the box of it that that is.
  Tensor current_[StagedProblem::kOperands];
  Ranges boxes_[StagedProblem::kOperands];
  Tensor sum_, error_;  // of the part of the result that is being made
};

Plan::Step Staging::step(Kernel kernel) const {
  return [*this, kernel = std::move(kernel)](Addresses at, const Context& context) {
    Execution(*this, kernel, at, context).run();
  };
}

}  // namespace pyconv
