// Pooling one axis at a time, from the innermost out, through images in the scratch. That finds the
// same one of equal maxima, and the same NaN. A gradient takes the axes in reverse.
//
// A plane is one channel of a sample or, if channels come last, all of them. As many go through the
// stages together as the scratch has room for.
#pragma once

#include <vector>

#include "core/pool/problem.h"

namespace pyconv {

struct PoolStage {
  struct Image {
    void* data;
    DType dtype;  // sums between stages have the wide type
  };

  PoolOp op;
  int which;  // of the axes. Later ones have been pooled already, and earlier ones have not
  int64_t planes;
  Image x, dy, result;
  // Of the maxima, if they are wanted: those of the stage before, unless this is the first; and its
  // own. Both count positions in the problem's x.
  int64_t *x_indices, *indices;
  bool is_outermost, accumulate;
};

inline bool has_window(const Axis& axis) { return !axis.is_identity() || axis.after > 0; }
// Those that have one, from the innermost.
std::vector<int> pooled_axes(const Window&);
int64_t channels_in_plane(const PoolProblem&);
inline int64_t planes_of(const PoolProblem& p) {
  return p.batch * p.channels / channels_in_plane(p);
}
// The elements of a plane after the stage on this axis.
double elements_after(const PoolProblem&, int axis);

const char* stages_refusal(const PoolProblem&);
size_t stages_scratch_size(const PoolProblem&);
void for_each_stage(const PoolProblem&, const PoolData&, std::byte* scratch,
                    const std::function<void(const PoolStage&)>&);

}  // namespace pyconv
