#include "core/generic/planner.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace pyconv {
namespace {

using Operand = GenericProblem::Operand;

constexpr std::pair<Tensor GenericTensors::*, Operand GenericProblem::*> kOperands[] = {
    {&GenericTensors::x, &GenericProblem::x},
    {&GenericTensors::y, &GenericProblem::y},
    {&GenericTensors::w, &GenericProblem::w},
    {&GenericTensors::indices, &GenericProblem::indices},
    {&GenericTensors::scale, &GenericProblem::scale},
    {&GenericTensors::bias, &GenericProblem::bias},
    {&GenericTensors::residual, &GenericProblem::residual}};

const Tensor& result_of(GenericOp op, const GenericTensors& tensors) {
  using enum GenericOp;
  if (op == kBackwardWeight) return tensors.w;
  if (op == kCheckIndices || (op == kMax && !tensors.y.has_values())) return tensors.indices;
  return op == kForward || op == kMax || op == kAverage || op == kToColumns ? tensors.y : tensors.x;
}

void insert_unit_axes(Tensor& tensor, int at, int count) {
  for (int i = 0; i < count; ++i) {
    tensor.append_unit_axes(1);
    tensor.move_axis(tensor.rank() - 1, at);
  }
}

}  // namespace

void add_generic_kernel(Plan& plan, GenericProblem p, const Geometry& geometry,
                        GenericTensors tensors, size_t scratch_size) {
  p.device = plan.device();
  std::copy_backward(geometry.axes, geometry.axes + geometry.rank, std::end(p.axes));
  if (p.groups) {
    p.batch = tensors.x.shape[0];
    p.group_channels = tensors.w.shape[1];
    p.group_filters = tensors.w.shape[0] / p.groups;
    p.is_complex = is_complex(tensors.w.dtype);
  }

  std::array<Place, std::size(kOperands)> places;
  for (size_t i = 0; i < places.size(); ++i) {
    Tensor& tensor = tensors.*kOperands[i].first;
    if (!tensor.has_values()) continue;
    if (p.is_complex) tensor = tensor.part(0);
    const int missing = kMaxSpatialAxes - geometry.rank;
    if (tensor.rank() > 2 + geometry.rank) insert_unit_axes(tensor, 2 + geometry.rank, missing);
    if (tensor.rank() > 1) insert_unit_axes(tensor, 2, missing);
    tensor.append_unit_axes(p.kRank - tensor.rank());
    places[i] = tensor;
    Operand& operand = p.*kOperands[i].second;
    operand.dtype = tensor.dtype;
    operand.storage = tensor;
    operand.storage.is_negated = tensor.sign() < 0;  // as it may be a view of imaginary parts
    operand.part = size_of(tensor.dtype) / tensor.stride_unit();
    std::copy_n(tensor.strides, p.kRank, operand.strides);
  }

  const Tensor& result = result_of(p.op, tensors);
  p.accumulate = result.accumulate;
  p.elements = result.shape.elements();
  std::copy_n(result.shape.sizes, p.kRank, p.sizes);
  std::iota(p.nesting, p.nesting + p.kRank, 0);
  std::ranges::sort(p.nesting, {}, [&](int axis) {
    return std::pair(p.sizes[axis] == 1, std::abs(result.strides[axis]));
  });

  const auto run = plan.backend().generic;
  plan.add_step(scratch_size, [=](Addresses at, const Context& context) {
    GenericProblem problem = p;
    for (size_t i = 0; i < places.size(); ++i) (problem.*kOperands[i].second).data = at[places[i]];
    run(problem, context);
  });
}

}  // namespace pyconv
