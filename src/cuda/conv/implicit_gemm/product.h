// The products that a lowered pass comes to, and the families of kernels that form them.
#pragma once

#include <memory>

#include "core/conv/problem.h"
#include "cuda/conv/taps.h"
#include "cuda/conv/weight_terms.h"
#include "cuda/runtime.h"

namespace pyconv::cuda::implicit {

// How products are formed. Float32 uses no tensor cores. 3xTF32 gets the same accuracy from three
// TF32 products, of each number's high and low parts.
enum class Math : uint8_t { kFloat64, kFloat32, k3xTf32, kTf32, kFloat16, kBFloat16 };

PYCONV_INLINE constexpr int element_size(Math math) {
  return math == Math::kFloat64 ? 8 : math <= Math::kTf32 ? 4 : 2;
}
PYCONV_INLINE constexpr bool is_tf32(Math math) {
  return math == Math::k3xTf32 || math == Math::kTf32;
}
// How many matrices an operand is kept as: in 3xTF32, the high parts and the low ones.
PYCONV_INLINE constexpr int parts(Math math) { return math == Math::k3xTf32 ? 2 : 1; }

// What a step of 128 bytes of depth counts as, of a run's kLongestRun additions. Tensor cores can
// lose 2^-24 of the running sum for each term. This many keep a run's loss within what rounding its
// terms to their type would lose. A 3xTF32 step is summed apart, and added once.
PYCONV_INLINE constexpr int step_additions(Math math) { return math == Math::kFloat16 ? 2 : 1; }

// Longer sums are left to cuBLAS.
inline constexpr int64_t kLongestPatch = 1 << 20;

// A planar product takes a sample's pixels in runs of this many.
inline constexpr int kPlanarPixels = 64;

// The sizes of a product, for a piece of the pass.
struct Product {
  Pass pass;
  Math math;
  Device device;
  Window window;
  int64_t batch;
  int groups;
  int channels, columns;  // of a group: in the image that patches come from, and in the result
  int stored_channels;    // fewer than `channels` if zeros are added to each pixel as it is fetched
  bool channels_last;     // the result
  bool is_ragged;         // a channels-last result whose pixels are not whole chunks
  // The weights are the problem's own, (group, channel, tap, column), and not a packed copy.
  bool transposes_weights, flips_taps;
  // A 1 x 1 layer on one axis reads its channels-first image as it is.
  bool planar;
  PaddingMode padding;   // kConstant means zeros
  bool has_added_zeros;  // among the weights
  bool keeps_weights;    // as they lie, so that a weight product may be able to write them itself

  bool by_phases() const { return pass == Pass::kBackwardData; }
  int chunk() const { return 16 / element_size(math); }

  // Along an axis: the length of the image that patches come from; and a phase's pixels and taps.
  int64_t length(const Axis& a) const { return by_phases() ? a.output : a.input; }
  int64_t pixels(const Axis& a) const {
    return by_phases() ? ceil_div(a.input, a.stride) : a.output;
  }
  int64_t most_taps(const Axis& a) const {
    return by_phases() ? ceil_div(a.kernel, TapAxis(a).period()) : a.kernel;
  }

  // Phases differ in their taps, and some may have none.
  int64_t most_taps() const {
    return most_taps(window.depth()) * most_taps(window.height()) * most_taps(window.width());
  }

  Box<int> phases() const {
    return by_phases() ? box_of<int>(window, &Axis::stride) : Box<int>{1, 1, 1};
  }
  // The pixels of one phase, over the batch.
  int64_t rows() const {
    return batch * pixels(window.depth()) * pixels(window.height()) * pixels(window.width());
  }
  int64_t patch() const { return window.taps() * channels; }
  // Whether a phase writes an element here and an element there.
  bool scatters() const { return by_phases() && window.width().stride > 1 && !channels_last; }
};

// A piece of x or y.
struct ImagePiece {
  const void* data;
  Strides strides;
  int batch;
  Box<int> size;
};

// How a weight product reads y.
enum class GradientForm : uint8_t {
  kChannelsLast,
  kChannelsFirst,
  kPackedRows,  // see pack_channels_as_rows
};

struct SpaceToDepth;

// The operands of a weight product, which uses split-K over the pixels.
struct WeightOperands {
  ImagePiece x, y;
  GradientForm form;
  void* partials;  // (splits, groups, filters, patch), in the wide type
  int splits;
  bool accumulate;
  void* weights;  // unless null, the only split's sums are rounded and written here instead
  float* y_sums;  // (splits * Kernel::y_sum_rows, groups, filters), or null
  WeightTerms<int> terms;  // for the repair of `weights`
  // What the product was lowered from. The window is null if no sum can need a repair.
  const Window* window;
  const SpaceToDepth* depth_map;
};

struct Destination;

// A kernel, with its tiles chosen for one product.
class Kernel {
 public:
  virtual ~Kernel() = default;

  double cost = 0;           // comparable within a family
  int splits = 1;            // into which the product's sum is best cut
  size_t partial_bytes = 0;  // for the splits of an image's sum

  bool writes_weights = false;
  // The partial sums of a channels-last y that each split of a weight product can make.
  int y_sum_rows = 0;

  // For an image's moments over this many samples: the most tiles that one meets, or 0 if the
  // kernel cannot make them.
  virtual int moment_tiles(int64_t /*samples*/) const { return 0; }

  // Only the one for the product's pass may be called. Packed `weights` are (parts, groups,
  // columns, taps, channels).
  virtual void make_image(const ImagePiece&, const void* /*weights*/, const Destination&,
                          void* /*partials*/, const Context&) const {}
  virtual void add_to_weights(const WeightOperands&, const Context&) const {}
};

struct Family {
  // Null if the family can form the product, and those of its pieces; else the reason why not.
  const char* (*refusal)(const Product&);
  std::unique_ptr<Kernel> (*kernel)(const Product&, int64_t most_splits);
  // `in_place` says that y is channels-first, with aligned rows that hold whole samples;
  // `is_packed`, that there is a channels-last copy already.
  GradientForm (*gradient_form)(const Product&, bool in_place, bool is_packed);

  bool pads_pixels;     // to a length that is faster to fetch
  bool rounds_to_tf32;  // so that the weights need no packing for that
  bool transposes;      // 16-bit weights with whole stages of channels, as it reads them
  bool reads_any_half;  // a 16-bit image under a padding mode, or a planar one
  bool unfolds;         // since it is slow over narrow pixels. Its costs are then in cycles.
};

// The family's refusal, or one that holds for all.
inline const char* refusal(const Family& family, const Product& p) {
  if (p.patch() * p.columns * p.groups >= kIntLimit / 4) return "there are too many weights";
  if (p.pass != Pass::kBackwardWeight && p.patch() > kLongestPatch)
    return "a sum has more than 2^20 terms";
  if (p.by_phases() && p.phases().volume() / 64 * (p.rows() / p.batch) > p.window.inputs())
    return "the stride is far longer than the image";
  return family.refusal(p);
}

extern const Family kSm90, kSm80OnHopper, kSm80;

}  // namespace pyconv::cuda::implicit
