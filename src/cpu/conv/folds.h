// The adjoint of padding that repeats the image: what backward-data sums at a place in the padding
// belongs to the element that the place repeats.
#pragma once

#include "core/staging/segments.h"
#include "cpu/conv/view.h"

namespace pyconv::cpu::PYCONV_ISA {

// A box of places in the padding, whose sums go to evenly spaced targets.
struct Fold {
  Box places;
  Box targets;  // counted from the corner of the box that was asked about; steps are 1, 0 or -1
  Box taps;     // all that reach those sides of the padding
};

// How far the windows reach past the end of an axis.
inline int64_t overhang(const Axis& a) {
  return std::max<int64_t>(a.source(a.output - 1, a.kernel - 1) + 1 - a.input, 0);
}

// Calls visit(fold) for each fold into a box of x. A target meets its folds in one order, whatever
// the box.
template <class Visit>
void for_each_fold(const ConvProblem& p, const Box& box, Visit visit) {
  const auto descend = [&](auto& self, int axis, const Fold& outer, bool in_padding) -> void {
    if (axis == kAxes) return in_padding ? visit(outer) : void();
    const Axis& a = p.window.axes[axis - kDepth];
    Fold fold = outer;
    fold.taps = outer.taps.along(axis, 0, a.kernel);
    self(self, axis + 1, fold, in_padding);
    const Range<int64_t> own{box.begin[axis], box.begin[axis] + box.size[axis]};
    const auto side = [&](int64_t start, int64_t count, Range<int64_t> taps) {
      for_each_segment(p.input.padding.mode, a.input, start, 1, count, [&](Segment segment) {
        if ((segment = segment.within(own)).count == 0) return;
        fold.places = outer.places.along(axis, start + segment.first, segment.count);
        fold.targets = outer.targets.along(axis, segment.source - own.begin, segment.count);
        fold.targets.step[axis] = segment.step;
        fold.taps = outer.taps.along(axis, taps.begin, taps.size());
        self(self, axis + 1, fold, true);
      });
    };
    if (a.before > 0) side(-a.before, a.before, {0, a.taps_inside(0).begin});
    if (overhang(a)) side(a.input, overhang(a), {a.taps_inside(a.output - 1).end, a.kernel});
  };
  descend(descend, kDepth, {box, {{}, box.size}, {{}, kOnes}}, false);
}

inline bool has_folds(const ConvProblem& p) {
  return p.pass == Pass::kBackwardData && p.input.padding.mode != PaddingMode::kConstant;
}

}  // namespace pyconv::cpu::PYCONV_ISA
