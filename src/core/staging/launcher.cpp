#include "core/staging/launcher.h"

#include <algorithm>
#include <array>

#include "core/elementwise/conversion.h"

namespace pyconv {
namespace {

// `source` has no values if every element is to be `value`.
void convert(const Launcher& launcher, const Tensor& source, const Tensor& target, double value) {
  const MapReduce walk =
      make_map_reduce(Functor::named("copy"), target.dtype, launcher.device, target.shape,
                      std::array<const Layout*, 2>{&source, &target});
  Conversion conversion{.rank = walk.shape.rank,
                        .source = {source.dtype, source, launcher.at[source]},
                        .target = {target.dtype, target, launcher.at[target]},
                        .value = value};
  std::copy_n(walk.shape.sizes, conversion.rank, conversion.sizes);
  std::copy_n(walk.strides[0], conversion.rank, conversion.source.strides);
  std::copy_n(walk.strides[1], conversion.rank, conversion.target.strides);
  launcher.backend.convert(conversion, launcher.context);
}

// `target` holds the stored numbers of `source`. Only an axis of parts has an odd stride in a
// conjugated tensor.
void mend_signs(const Launcher& launcher, const Tensor& source, const Tensor& target) {
  for (int axis = 0; source.is_conjugated && axis < source.rank(); ++axis) {
    if (source.shape[axis] == 1 || source.strides[axis] % 2 == 0) continue;
    for (int part : {0, 1})
      mend_signs(launcher, source.slice(axis, part, 1), target.slice(axis, part, 1));
    return;
  }
  if (source.sign() < 0) launcher.apply("scale", target.dtype, {&target, &target}, {-1});
}

}  // namespace

void Launcher::apply(std::string_view name, DType dtype,
                     std::initializer_list<const Tensor*> operands,
                     std::initializer_list<double> constants) const {
  void* data[kMaxOperands];
  std::ranges::transform(operands, data, [&](const Tensor* operand) { return at[*operand]; });
  Shape shape;
  broadcast(operands, shape);
  MapReduce map_reduce = make_map_reduce(Functor::named(name), dtype, device, shape, operands);
  std::ranges::copy(constants, map_reduce.constants);
  backend.map_reduce(map_reduce, data, 0, context);
}

void Launcher::copy(const Tensor& source, const Tensor& target) const {
  const DType from = source.dtype, to = target.dtype;
  if (from == to && has_arithmetic(to)) {
    const bool sums = source.shape.elements() > target.shape.elements();
    apply(sums ? "sum" : "copy", to, {&source, &target});
  } else if (from != to && wide_type(from) == to) {
    apply("widen", from, {&source, &target});
  } else if (from != to && wide_type(to) == from) {
    apply("narrow", to, {&source, &target});
  } else {
    convert(*this, source, target, 0);
  }
  if (source.has_signs()) mend_signs(*this, source, target);
}

void Launcher::add(const Tensor& source, Tensor target) const {
  target.accumulate = true;
  copy(source, target);
}

void Launcher::fill(const Tensor& target, double value) const {
  if (value == 0) return apply("zero", target.dtype, {&target});
  convert(*this, {}, target, value);
}

}  // namespace pyconv
