// A convolution pass on its way to the kernels. It takes the first of these ways that is open:
//
//   one launch  the operands are dense, and the algorithm fuses all that is asked (planner.cpp)
//   border      the same with zero padding, then strips for what the padding holds (border.cpp)
//   staged      in pieces that are copied through the scratch (staged.cpp)
//   generic     an element at a time, with no scratch (core/generic)
#pragma once

#include "core/conv/choice.h"
#include "core/staging/staging.h"

namespace pyconv {

// One pass, over tensors that are named as in problem.h and have any strides.
struct Convolution {
  Pass pass;
  bool transposed;
  DType dtype;  // w's. An image may hold integers instead.
  Geometry geometry;
  Padding padding;
  int64_t groups;
  Tensor x, y, w;
  Tensor scale, bias, residual;  // without values where there is none
  Activation activation;
  const char* algorithm;  // if one is forced
  bool allow_tf32;
  int64_t moment_samples;  // as in a ConvProblem, but only a single launch may make them

  // The operand that a pass writes.
  Tensor& result_of(Pass role) {
    return role == Pass::kForward ? y : role == Pass::kBackwardData ? x : w;
  }
  const Tensor& result() const { return const_cast<Convolution&>(*this).result_of(pass); }
  // The number of products in the whole pass.
  double terms() const;
  // What the kernels would see of the last three axes, if every tensor were dense.
  ConvProblem problem(const Plan&) const;
};

// A step that is ready to be added to a plan. If a forced algorithm refuses the pieces, there is no
// step, and `reasons` says why.
struct StagedConv {
  const ConvAlgorithm* algorithm;
  std::string reasons;
  size_t scratch_size;
  Plan::Step step;
};

// The pass, in pieces that fit the plan's scratch limit; none if it leaves room for none, or only
// for uselessly small ones. `geometry` and `region` are as in a StagedProblem.
std::optional<StagedConv> stage_conv(const Plan&, const Convolution&,
                                     const PaddedGeometry& geometry,
                                     const std::optional<Region>& region = {});

// The steps that turn the pass's result with zero padding into the one that it asks for; none if
// staging all of it would be quicker, or more accurate.
std::vector<StagedConv> stage_border(const Plan&, const Convolution&);

}  // namespace pyconv
