// The formulas behind activations, losses and optimizers. formulas.h gives the conventions.
#pragma once

#include "core/formulas.h"

namespace pyconv::formulas {

// x -> max(x, 0), keeping NaN
struct Relu : Defaults {
  static constexpr std::string_view kInputs = "d";
  template <class V>
  PYCONV_INLINE static void apply(const V* in, V* out, const V*) {
    out[0] = in[0] < 0 ? V{} : in[0];
  }
};

}  // namespace pyconv::formulas

// X(name, type); Python asks for these by name.
#define PYCONV_TRAINING_FORMULAS(X) X(relu, Relu)
