// A map-reduce applies a functor to every element of some broadcast operands. It is the one
// mechanism behind multiply, add, copies, bias gradients, activations, losses and optimizers.
#pragma once

#include <span>
#include <string_view>

#include "core/plan/device.h"
#include "core/tensor/layout.h"

namespace pyconv {

inline constexpr int kMaxOperands = 10;
inline constexpr int kMaxConstants = 8;

// What the planner knows of a functor. `id` counts through PYCONV_ARITHMETIC_FUNCTORS and then
// PYCONV_TRAINING_FUNCTORS.
struct Functor {
  int id;
  std::string_view name, inputs, mapped, summed;
  bool takes_integers;

  static const Functor& named(std::string_view name);
};

// The type that a letter of a functor's signature stands for.
constexpr DType operand_type(char letter, DType data) {
  return letter == 'd' ? data : letter == 'w' ? wide_type(data) : DType::kInt64;
}

// The axes run from the outermost in memory to the innermost, and neighbours that every operand
// crosses evenly are merged. There is at least one, and none is empty. Operands are numbered
// inputs first, then mapped results, then summed ones. A mapped result may be an input's exact
// alias.
struct MapReduce {
  const Functor* functor;
  DType dtype;
  Device device;
  Shape shape;
  bool summed[kMaxRank];                    // whether the summed results lack the axis
  int64_t strides[kMaxOperands][kMaxRank];  // in elements; 0 where an operand is broadcast
  unsigned accumulate;                      // bit i: add to result i instead of overwriting it
  unsigned swapped, unaligned;              // bit i: operand i is stored so (tensor/storage.h)
  double constants[kMaxConstants];
};

// The shape to which all the operands broadcast; false if there is none.
bool broadcast(std::span<const Layout* const> operands, Shape& shape);

// A map-reduce over `shape`, to which the operands broadcast and which must not be empty.
MapReduce make_map_reduce(const Functor& functor, DType dtype, const Device& device,
                          const Shape& shape, std::span<const Layout* const> operands);

}  // namespace pyconv
