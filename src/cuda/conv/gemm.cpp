// Convolution as a cuBLAS product with the matrix of patches, `columns` (positions, channels *
// taps):
//
//   forward          y = im2col(x) w^T
//   backward-data    x = col2im(y w)
//   backward-weight  w = y^T im2col(x), with split-K
//
// Layout   either order. A patch is ordered like a filter, so the weights are used in place.
// Pieces   one product spans as much of the batch as the scratch limit allows, or part of a sample.
// Limits   needs cuBLAS; the groups run one after another.
// Wins     on 1 x 1 layers, whose columns are x itself, and where the columns are small beside the
//          weights or the other image. It takes filters of any size.
#include <array>
#include <utility>

#include "core/elementwise/map_reduce.h"
#include "cuda/conv/direct.h"
#include "cuda/conv/pieces.h"
#include "cuda/conv/split_k.h"
#include "cuda/conv/work.h"
#include "cuda/cublas.h"
#include "cuda/device/run_length.h"
#include "cuda/kernels.h"
#include "cuda/patches/patches.h"
#include "cuda/runtime.h"

namespace pyconv::cuda {
namespace {

constexpr int64_t kMostGroups = 64, kShortestSplit = 512;
constexpr size_t kMostPartialBytes = 32 << 20, kMostColumnBytes = size_t{1} << 30;

// The positions of a piece, as a batch of matrix rows. Channels-last samples run on into each
// other.
struct Rows {
  int64_t length, batch;

  Rows(const ConvProblem& p, const Piece& piece)
      : length(piece.window.outputs()), batch(piece.size(kSample)) {
    if (p.x_order == Order::kChannelsLast) length *= std::exchange(batch, 1);
  }
};

// The longest sum that cuBLAS may make in one go: it adds the terms one after another. Tensor cores
// may take more, since the rounding of their types is far coarser.
int64_t longest_run(const ConvProblem& p) {
  if (p.dtype == DType::kFloat64) return kLongestRun<double>;
  return p.dtype == DType::kFloat32 && !p.allow_tf32 ? kLongestRun<float> : 8192;
}

// A piece's product, for one group. A weight gradient's batch is summed too.
ProductSize product_size(const ConvProblem& p, const Piece& piece) {
  const auto [positions, batch] = Rows(p, piece);
  const int64_t patch = p.group_channels() * p.window.taps(), filters = p.group_filters();
  return p.pass == Pass::kForward        ? ProductSize{positions, filters, patch, batch}
         : p.pass == Pass::kBackwardData ? ProductSize{positions, patch, filters, batch}
                                         : ProductSize{filters, patch, positions, batch};
}

// Whether the rows of some matrix are not whole 16-byte chunks, which tensor cores need for speed.
bool is_ragged(const ConvProblem& p) {
  const int64_t pitches =
      p.w_strides().outer |
      (p.x_order == Order::kChannelsLast ? p.group_filters() : p.window.outputs());
  return pitches * size_of(p.dtype) % 16 != 0;
}

// How split-K cuts a sum: into whole matrices of a batch, or within them.
struct Splits {
  int64_t count = 0, length = 0;

  Splits() = default;
  Splits(const ConvProblem& p, const ProductSize& size) {
    const int64_t longest = longest_run(p), depth = size.depth;
    const int64_t bytes = PartialSums::bytes(p.dtype, size.rows * size.columns, 1);
    const int64_t tiles = ceil_div(size.rows, 128) * ceil_div(size.columns, 128);
    count = std::min<int64_t>(ceil_div(int64_t{2} * p.device.multiprocessors, tiles),
                              std::min(kMostPartialBytes, p.scratch_limit / 4) / bytes);
    count = std::max<int64_t>(count, 1);
    length =
        std::min(std::max<int64_t>(round_up(ceil_div(depth, count), 64), kShortestSplit), longest);
    if (size.batch >= depth / length) {
      length = std::min(round_up(ceil_div(depth, ceil_div(depth, longest)), 8), depth);
    } else {  // splits that leave no remainder save a product
      for (int64_t gap = 8; gap < length / 3 && depth % length != 0; gap += 8) {
        if (depth % (length + gap) == 0 && length + gap <= longest) {
          length += gap;
        } else if (depth % (length - gap) == 0 && depth / (length - gap) <= count) {
          length -= gap;
        }
      }
    }
    count = std::min(count, std::max(size.batch, depth / length));
  }
};

// The zeros among the columns make a NaN of a weight that is not finite.
bool repairs_forward(const ConvProblem& p) {
  return p.pass == Pass::kForward && overhangs(p.window);
}

// Whether cuBLAS does, and not col2im.
bool writes_result(const ConvProblem& p) {
  return p.pass != Pass::kBackwardData || p.window.is_identity();
}

// The most elements between two terms of a sum, in either operand.
int64_t term_spacing(const ConvProblem& p) {
  const Strides x = p.x_strides(), y = p.y_strides();
  const int64_t patch = p.w_strides().outer;
  return p.pass == Pass::kForward        ? (p.window.is_identity() ? x.channel : 1)
         : p.pass == Pass::kBackwardData ? std::max(y.channel, patch)
                                         : std::max({x.position, y.position, patch});
}

// Whether an image's product is quicker by split-K, though its sums are short enough without. With
// few tiles its runs would follow one another on a few multiprocessors. And for ragged 16-bit
// matrices of that shape, cuBLAS has a kernel that takes ten to twenty times as long.
bool is_quicker_split(const ConvProblem& p, const ProductSize& size) {
  if (p.pass == Pass::kBackwardWeight || size.batch > 1 ||
      PartialSums::bytes(p.dtype, size.rows * size.columns, 16) > p.scratch_limit) {
    return false;
  }
  const double waves =
      1.0 * ceil_div(size.rows, 128) * ceil_div(size.columns, 128) / p.device.multiprocessors;
  if (!is_16_bit(p.dtype)) return size.depth >= 2 * longest_run(p) && waves <= 0.5;
  return is_ragged(p) && writes_result(p) && size.depth >= 2 * kShortestSplit && waves <= 1.5;
}

struct Scratch {
  std::span<std::byte> for_cublas;
  void *columns = nullptr, *partials = nullptr, *old = nullptr;
  DType column_type;
  Splits splits;  // none, unless the pass needs split-K
  size_t size;
  // The result starts as the bias times this. cuBLAS rounds only once if it has to subtract that.
  float bias_sign = 1;

  Scratch(const ConvProblem& p, const Piece& largest, std::byte* base = nullptr)
      : column_type(p.pass == Pass::kBackwardData ? wide_type(p.dtype) : p.dtype) {
    Arena arena(base);
    const int64_t patch = p.group_channels() * p.window.taps();
    const size_t cublas_bytes = p.scratch_limit >= 32 << 20 ? 4 << 20 : 0;
    for_cublas = {arena.take(cublas_bytes), cublas_bytes};
    if (!p.window.is_identity()) {
      const double bytes =
          1.0 * largest.size(kSample) * largest.window.outputs() * patch * size_of(column_type);
      columns = arena.take(std::min(bytes, 0x1p60));
    }
    if (repairs_forward(p) && p.epilogue.accumulate) {
      old = arena.take(largest.size(kSample) * largest.window.outputs() * p.group_filters() *
                       size_of(p.dtype));
    }
    // A result takes a few runs, one on top of another; but a 16-bit one would be rounded each
    // time, and so it would be if it were added to.
    ProductSize product = product_size(p, largest);
    const bool weights = p.pass == Pass::kBackwardWeight;
    const bool is_cut = 1.0 * product.depth * term_spacing(p) >= kLongestSumSpan;
    const bool adds_to_halves =
        is_16_bit(p.dtype) && (p.epilogue.accumulate || is_cut) && writes_result(p);
    const bool is_short =
        !adds_to_halves && !is_quicker_split(p, product) &&
        product.depth <= longest_run(p) * (is_16_bit(p.dtype) ? 1 : 2 * kShortRun);
    if (weights || !is_short) {
      if (!weights) product.batch = 1;
      splits = Splits(p, product);
    }
    // One short product of all the pixels can be written straight to the weights.
    if (weights && is_short && splits.count == 1 && product.depth == p.batch * p.window.outputs() &&
        !(overhangs(p.window) && p.epilogue.accumulate)) {
      splits = {};
    }
    if (splits.count > 0) {
      partials =
          arena.take(PartialSums::bytes(p.dtype, product.rows * product.columns, splits.count + 1));
    }
    size = arena.size();
    if (is_16_bit(p.dtype) && p.epilogue.has_bias && splits.count == 0) bias_sign = -1;
  }
};

Pieces pieces_of(const ConvProblem& p) {
  return Pieces(p, [&](const Piece& piece) {
    return Scratch(p, piece).size <= std::min(p.scratch_limit, kMostColumnBytes);
  });
}

// One group of a pass.
class Group {
 public:
  Group(const ConvProblem& p, const ConvData& data, const Scratch& scratch, const Cublas& cublas,
        const Context& context, int64_t index)
      : p_(p), data_(data), scratch_(scratch), cublas_(cublas), context_(context), index_(index) {}

  void run(const Piece& piece) {
    const ProductSize size = product_size(p_, piece);
    const Matrices x = image(data_.x, p_.x_strides(), channels_, piece.x[kSample].begin,
                             first_position(p_, piece, true));
    const Matrices y = image(data_.y, p_.y_strides(), filters_, piece.x[kSample].begin,
                             first_position(p_, piece, false));
    const Strides own = Strides::of(p_.x_order, patch_, piece.window.outputs());
    const Strides within = p_.w_strides();
    const Patches patches{
        p_.dtype,
        piece.window,
        piece.size(kSample),
        channels_,
        p_.x_strides(),
        {own.outer, own.channel * within.channel, own.channel * within.position, own.position}};
    const bool in_place = p_.window.is_identity();
    const Matrices columns = in_place ? x
                                      : Matrices{scratch_.columns, scratch_.column_type,
                                                 own.position, own.channel, own.outer};
    if (!in_place && p_.pass != Pass::kBackwardData)
      im2col(patches, x.data, columns.data, context_);

    if (p_.pass == Pass::kForward) {
      if (scratch_.old) keep_old(piece, y.data);
      multiply(columns, transposed(weights()), y, size,
               p_.epilogue.accumulate || p_.epilogue.has_bias);
      if (repairs_forward(p_)) repair(piece);
    } else if (p_.pass == Pass::kBackwardWeight && scratch_.splits.count == 0) {
      multiply(transposed(y), columns, weights(), size, p_.epilogue.accumulate);
    } else if (p_.pass == Pass::kBackwardWeight) {
      add_splits(transposed(y), columns, size, weight_sums_);
    } else {
      multiply(y, weights(), columns, size,
               in_place && (p_.epilogue.accumulate || p_.epilogue.has_bias));
      if (in_place) return;
      const auto* bias = static_cast<const std::byte*>(data_.epilogue.bias);
      col2im(patches, columns.data, x.data,
             {true, bias ? bias + index_ * channels_ * size_of(p_.dtype) : nullptr,
              p_.epilogue.accumulate},
             context_);
    }
  }

  void finish_weights() const {
    weight_sums_.sum_into_weights(p_, data_, context_, overhangs(p_.window),
                                  index_ * filters_ * patch_);
  }

 private:
  Matrices image(void* data, Strides strides, int64_t channels, int64_t sample,
                 int64_t position) const {
    return shifted({data, p_.dtype, strides.position, strides.channel, strides.outer}, position,
                   index_ * channels, sample);
  }
  Matrices weights() const {
    return shifted({data_.w, p_.dtype, patch_, 1, 0}, index_ * filters_, 0);
  }

  void keep_old(const Piece& piece, void* y) const {
    const Layout to =
        Layout::dense(p_.dtype, {piece.size(kSample), filters_, piece.window.outputs()});
    Layout from = to;
    const Strides strides = p_.y_strides();
    std::ranges::copy(std::array{strides.outer, strides.channel, strides.position}, from.strides);
    map_reduce(make_map_reduce(Functor::named("copy"), p_.dtype, p_.device, to.shape,
                               std::array<const Layout*, 2>{&from, &to}),
               std::array{y, scratch_.old}.data(), 0, context_);
  }
  void repair(const Piece& piece) const {
    const int64_t first = first_position(p_, piece, false);
    ConvData data = data_;
    if (scratch_.old) data.epilogue.bias = nullptr;  // which that holds already
    repair_forward(p_, data,
                   {piece.x[kSample],
                    {index_ * filters_, (index_ + 1) * filters_},
                    {first, first + piece.window.outputs()},
                    scratch_.old},
                   context_);
  }

  void multiply(const Matrices& a, const Matrices& b, const Matrices& c, ProductSize size,
                bool accumulate) const {
    if (scratch_.splits.count == 0) {
      const int64_t depth = size.depth, run = longest_run(p_);
      for (int64_t done = 0; done < depth; done += run) {
        size.depth = std::min(run, depth - done);
        cublas_.multiply(shifted(a, 0, done), shifted(b, done, 0), c, size,
                         done > 0     ? 1
                         : accumulate ? scratch_.bias_sign
                                      : 0);
      }
      return;
    }
    const int64_t batch = std::exchange(size.batch, 1);
    for (int64_t i = 0; i < batch; ++i) {
      PartialSums sums(c.dtype, scratch_.partials, size.rows * size.columns);
      add_splits(shifted(a, 0, 0, i), shifted(b, 0, 0, i), size, sums);
      sums.sum_into({shifted(c, 0, 0, i).data, size.columns, c.row, c.column, accumulate},
                    context_);
    }
  }

  // Adds the products of a whole batch to `sums`.
  void add_splits(const Matrices& a, const Matrices& b, ProductSize size, PartialSums& sums) const {
    const Matrices partials{sums.data(), wide_type(p_.dtype), size.columns, 1,
                            size.rows * size.columns};
    const auto add = [&](const Matrices& a, const Matrices& b, int64_t length, int64_t count) {
      for (int64_t done = 0; done < count; done += sums.splits()) {
        const bool accumulate = sums.begin_kernel(std::min(count, scratch_.splits.count), context_);
        cublas_.multiply(shifted(a, 0, 0, done), shifted(b, 0, 0, done), partials,
                         {size.rows, size.columns, length, std::min(count - done, sums.splits())},
                         accumulate);
      }
    };
    // Each launch runs over the batch or along the depth, whichever has more splits.
    const int64_t length = scratch_.splits.length, whole = size.depth / length;
    const bool over_batch = size.batch >= whole;
    for (int64_t i = 0; !over_batch && i < size.batch; ++i) {
      Matrices own_a = shifted(a, 0, 0, i), own_b = shifted(b, 0, 0, i);
      own_a.batch = length * a.column;
      own_b.batch = length * b.row;
      add(own_a, own_b, length, whole);
    }
    for (int64_t done = over_batch ? 0 : whole * length; done < size.depth; done += length) {
      add(shifted(a, 0, done), shifted(b, done, 0), std::min(length, size.depth - done),
          size.batch);
    }
  }

  const ConvProblem& p_;
  const ConvData& data_;
  const Scratch& scratch_;
  const Cublas& cublas_;
  const Context& context_;
  const int64_t index_, channels_ = p_.group_channels(), filters_ = p_.group_filters();
  const int64_t patch_ = channels_ * p_.window.taps();
  PartialSums weight_sums_{p_.dtype, scratch_.partials, filters_ * patch_};
};

// Where cuBLAS writes the result itself, it adds to the bias.
void start_from_bias(const ConvProblem& p, const ConvData& data, float sign,
                     const Context& context) {
  const bool forward = p.pass == Pass::kForward;
  const Layout result = Layout::dense(
      p.dtype, {p.batch, forward ? p.filters : p.channels, p.window.outputs()}, p.x_order);
  const Layout bias = Layout::dense(p.dtype, {result.shape[1], 1});
  MapReduce copy = make_map_reduce(Functor::named("scale"), p.dtype, p.device, result.shape,
                                   std::array{&bias, &result});
  copy.accumulate = p.epilogue.accumulate;
  copy.constants[0] = sign;
  map_reduce(copy,
             std::array{const_cast<void*>(data.epilogue.bias), forward ? data.y : data.x}.data(), 0,
             context);
}

void run(const ConvProblem& p, const ConvData& data, const Context& context) {
  const Pieces pieces = pieces_of(p);
  const Scratch scratch(p, pieces.largest(), context.scratch);
  const Cublas cublas(p.device, context.stream, scratch.for_cublas, p.allow_tf32);
  if (p.epilogue.has_bias && writes_result(p)) start_from_bias(p, data, scratch.bias_sign, context);
  for (int64_t index = 0; index < p.groups; ++index) {
    Group group(p, data, scratch, cublas, context, index);
    pieces.for_each([&](const Piece& piece) { group.run(piece); });
    if (p.pass == Pass::kBackwardWeight && scratch.splits.count > 0) group.finish_weights();
  }
  if (p.pass == Pass::kBackwardWeight && scratch.splits.count == 0 && overhangs(p.window))
    repair_weights(p, data, context);
}

const char* refusal(const ConvProblem& p) {
  if (p.groups > kMostGroups) return "it takes at most 64 groups";
  return cublas_refusal(p.device, p.dtype);
}

// ---- The work, for the cost model ----

// Multiply-adds in a cycle.
double cublas_rate(const ConvProblem& p) {
  if (p.dtype == DType::kFloat64) return float64_rate(p.device);
  if (is_16_bit(p.dtype)) return float16_rate(p.device);
  return p.allow_tf32 && is_ampere_or_later(p.device) ? float16_rate(p.device) / 2
                                                      : float32_rate(p.device);
}

// Those of Group::add_splits.
double calls_to_add(const Splits& splits, int64_t depth, int64_t batch) {
  const int64_t whole = depth / splits.length, runs = ceil_div(depth, splits.length);
  if (batch >= whole) return runs * ceil_div(batch, splits.count);
  return batch * ceil_div(whole, splits.count) + (runs - whole) * ceil_div(batch, splits.count);
}

void count_products(Work& work, const ConvProblem& p, const Pieces& pieces) {
  const Scratch scratch(p, pieces.largest());
  const Splits& splits = scratch.splits;
  const auto [rows, columns, depth, batch] = product_size(p, pieces.largest());
  const bool weights = p.pass == Pass::kBackwardWeight;
  const int64_t length = splits.count ? splits.length : std::min(depth, longest_run(p));
  const double runs = ceil_div(depth, length), times = 1.0 * p.groups * pieces.count();
  const double calls = !splits.count ? runs
                       : weights     ? calls_to_add(splits, depth, batch)
                                     : batch * calls_to_add(splits, depth, 1);
  const double sums = !splits.count ? 0 : weights ? p.groups : times * batch;
  const int size = size_of(p.dtype), wide = size_of(wide_type(p.dtype));
  const int result_size = splits.count             ? wide
                          : p.window.is_identity() ? size
                                                   : size_of(scratch.column_type);
  const double operands = 1.0 * depth * (batch * rows + (weights ? batch : 1) * columns);
  const double moving =
      traffic(p, times * (operands * size + (2 * runs - 1) * batch * rows * columns * result_size));
  const double cycles = share(p, times * batch * round_up(rows, 64) *
                                     round_up(columns, size == 2 ? 64 : 32) * round_up(depth, 16)) /
                        cublas_rate(p);
  const double tiles = share(p, runs * batch * ceil_div(rows, 128) * ceil_div(columns, 128));
  const bool has_tensor_cores = cublas_rate(p) > 128,
             has_ragged_rows = has_tensor_cores && is_ragged(p);

  const bool is_quick = has_tensor_cores && !has_ragged_rows;
  work[is_quick ? kCublasCalls : kCublasSlowCalls] = times * calls;
  work[kSmallLaunches] += sums;
  work[kMemory] += traffic(p, sums * rows * columns * splits.count * wide);
  work[cycles < moving ? kMemory : kCublasCycles] += std::max(cycles, moving);
  work[kCublasHidden] = std::min(cycles, moving);
  work[kCublasRagged] = has_ragged_rows * cycles;
  work[kCublasRaggedBytes] = has_ragged_rows * moving;
  work[kCublasTiles] = times * tiles;
  work[is_quick ? kCublasChain : kCublasSlowChain] =
      times * calls * length / (1 + tiles / calls / 2);
}

void count_columns(Work& work, const ConvProblem& p, const Pieces& pieces) {
  const bool folds = p.pass == Pass::kBackwardData;
  const double elements = 1.0 * p.batch * p.window.outputs() * p.channels * p.window.taps();
  const int size = size_of(p.dtype), wide = size_of(wide_type(p.dtype));
  work[kSmallLaunches] += p.groups * pieces.count() * (1 + (!folds && overhangs(p.window)));
  if (!folds) {
    const bool in_packs = p.x_order == Order::kChannelsLast && p.group_channels() * size % 16 == 0;
    work[in_packs ? kColumnPacks : kColumnElements] =
        traffic(p, elements * (in_packs ? size : wide));
    work[kMemory] += traffic(p, touched_x_bytes(p));
    return;
  }
  double steps = 0, readers = 1;  // of a pack of x
  for (const Axis& a : p.window.axes) {
    steps += readers * std::min<double>(1.0 * a.span() / a.stride, a.output);
    readers *= std::min<double>(1.0 * a.kernel / a.stride, a.output);
  }
  work[kFolded] = traffic(p, elements * wide);
  work[kFoldedResults] = share(p, x_bytes(p) / size);
  work[kFoldSteps] = share(p, x_bytes(p) / 16 * steps);
}

}  // namespace

Work gemm_work(const ConvProblem& p) {
  const Pieces pieces = pieces_of(p);
  Work work{};
  count_products(work, p, pieces);
  if (!p.window.is_identity()) count_columns(work, p, pieces);
  if (p.epilogue.has_bias && writes_result(p)) {  // which is written first, and read again
    work[kLaunches] = 1;
    work[kMemory] += traffic(p, 2 * (p.pass == Pass::kForward ? y_bytes(p) : x_bytes(p)));
  }
  return work;
}

const ConvAlgorithm kGemm{
    .name = "gemm",
    .refusal = refusal,
    .scratch_size = [](const ConvProblem& p) { return Scratch(p, pieces_of(p).largest()).size; },
    .run = run};

}  // namespace pyconv::cuda
