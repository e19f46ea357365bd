// The kernels of the functors behind the public operations.
#include "cuda/elementwise/kernels.cuh"

namespace pyconv::cuda {

using namespace functors;

// A map of single 8-byte elements already keeps the memory busy.
struct ArithmeticPacks {
  template <class F, class T>
  static constexpr bool kServe =
      sizeof(T) < 8 || (std::is_same_v<T, double> && !F::kSummed.empty());
};

struct AddPartials : Summed<Copy> {
  static constexpr std::string_view kInputs = "w";
};

void add_partials(DType dtype, bool packed, const Walk& walk, const Context& context) {
  launch_functor<AddPartials, ArithmeticPacks>(dtype, packed, walk, context);
}

struct AddPartialPairs : Defaults {
  static constexpr std::string_view kInputs = "ww", kMapped = "", kSummed = "dd";
  template <class V>
  PYCONV_INLINE static void apply(const V* in, V* out, const V*) {
    out[0] = in[0];
    out[1] = in[1];
  }
};

void add_partial_pairs(DType dtype, bool packed, const Walk& walk, const Context& context) {
  launch_functor<AddPartialPairs, ArithmeticPacks>(dtype, packed, walk, context);
}

std::span<const MapReduceLauncher> arithmetic_launchers() {
  using Packs = ArithmeticPacks;
  static constexpr MapReduceLauncher kLaunchers[] = {
      PYCONV_ARITHMETIC_FUNCTORS(PYCONV_MAP_REDUCE_LAUNCHER)};
  return kLaunchers;
}

}  // namespace pyconv::cuda
