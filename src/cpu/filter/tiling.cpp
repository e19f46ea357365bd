#include "cpu/filter/tiling.h"

#include <algorithm>
#include <cmath>
#include <span>

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

constexpr int64_t kShortRow = 128, kCachedBytes = 640 << 10, kShortestSlide = 16;

// In nanoseconds, on one core of an Ice Lake Xeon.
constexpr double kPerTile = 400, kPerRow = 50, kPerMovedByte = 0.08, kPerPassVector = 0.8,
                 kPerTapVector = 0.3, kPerListedTap = 4;

double volume(const Sizes& size, int first, int last) {
  double elements = 1;
  for (int i = first; i < last; ++i) elements *= size[i];
  return elements;
}

// A mean adds its terms one by one down the rows, but in vectors and trees along them.
int64_t terms_down(const FilterProblem& p, const Blocks& blocks, int row_axis) {
  int64_t terms = 0;
  for (int i = 0; p.op == FilterOp::kMean && i < row_axis; ++i) {
    const bool slides = blocks.rows > 0 && i == p.passes[0].axis;
    terms += slides ? 2 * blocks.trailing() + blocks.totals() : p.axes[i].kernel;
  }
  return terms;
}

// Small integers stay integers, so that a vector holds more of them, or no sum needs a double.
// Their extremes keep their type, and their sums take one twice as wide.
DType tile_type(const FilterProblem& p, const Blocks& blocks) {
  const auto holds = [&](DType type, double lowest, double highest) {
    return p.x_type == type && p.y_type == type &&
           p.padding_value == std::clamp(std::trunc(p.padding_value), lowest, highest);
  };
  const bool has_bytes = holds(DType::kUInt8, 0, UINT8_MAX);
  const bool has_words = holds(DType::kUInt16, 0, UINT16_MAX);
  if (p.op >= FilterOp::kMax && (!p.has_w || p.w_type == DType::kBool)) {
    if (has_bytes || holds(DType::kBool, 0, 1)) return DType::kUInt8;
    if (has_words || holds(DType::kInt16, INT16_MIN, INT16_MAX)) return p.x_type;
  }
  if (p.op == FilterOp::kMean) {
    const int64_t widest = std::ranges::max(std::span(p.axes, p.rank), {}, &Axis::kernel).kernel;
    if (has_bytes && widest <= 1 << 8) return DType::kUInt16;
    if ((has_bytes || has_words) && widest <= 1 << 16) return DType::kUInt32;
  }
  const int64_t along =
      std::min<int64_t>(p.axes[p.rank - 1].kernel / 4, 100) * (p.op == FilterOp::kMean);
  const int64_t terms = longest_sum(p) + terms_down(p, blocks, p.rank - 1) + along;
  return terms > kFloatTerms ? DType::kFloat64 : p.wide;
}

// Blocks of about the root of the window take the least memory, and the least work for each result.
Blocks blocks_for(int64_t window) {
  const auto overhead = [](const Blocks& b) { return (3.0 * b.trailing() + b.totals()) / b.rows; };
  const int64_t root = std::sqrt(window);
  const int64_t most_rows = std::min(root * 4 / 3, kLargestTileBytes / 64);  // of a cache line each
  Blocks best{window, root};
  for (Blocks b{window, root * 2 / 3 + 1}; b.rows <= most_rows; ++b.rows) {
    if (overhead(b) < overhead(best)) best = b;
  }
  return best;
}

}  // namespace

int64_t longest_sum(const FilterProblem& p) {
  if (p.op != FilterOp::kCorrelate) return 0;
  int64_t terms = p.pass_count ? 0 : p.taps();
  for (int i = 0; i < p.pass_count; ++i) terms += p.axes[p.passes[i].axis].kernel;
  return terms;
}

bool truncates(const FilterProblem& p) {
  const bool selects = p.op >= FilterOp::kMax && p.x_type == p.y_type && p.padding_value == 0;
  return is_integer(p.y_type) && !selects;
}

Tiling Tiling::choose(const FilterProblem& given) {
  FilterProblem p = given;
  if (p.op == FilterOp::kCorrelate || p.pass_count == 0) return Tiling(p, {});
  // Boxes commute unless they truncate, and the outer ones leave less for the inner.
  if (!truncates(p) || (p.op != FilterOp::kMean && size_of(tile_type(p, {})) <= 2)) {
    std::sort(p.passes, p.passes + p.pass_count, [](auto a, auto b) { return a.axis < b.axis; });
  }
  Tiling best(p, {});
  const auto consider = [&](Tiling other) {
    if (other.weigh() < best.weigh()) best = other;
  };
  const int axis = p.passes[0].axis;
  const int64_t window = p.axes[axis].kernel;
  const bool is_outermost =
      std::all_of(p.axes, p.axes + axis, [](auto& a) { return a.kernel == 1; });
  if (is_outermost && axis < p.rank - 1 && window >= kShortestSlide)
    consider({p, blocks_for(window)});
  // A box that would fill much of a thread's memory may have tiles in the scratch.
  const double bytes = 1.0 * window * size_of(best.type);
  if (p.pass_count == 1 && 3 * bytes > kLargestTileBytes) {
    consider({p, {}, int64_t(std::min({4 * bytes, p.scratch_limit / 3.0, 0x1p29}))});
  }
  return best;
}

// Halves a tile again and again, each time along the axis that frees the most memory for its cost,
// and keeps the best size on the way.
Tiling::Tiling(const FilterProblem& p, Blocks blocks, int64_t most_bytes)
    : p(p), blocks(blocks), type(tile_type(p, blocks)), most_bytes_(most_bytes) {
  const int first = slides() ? p.passes[0].axis + 1 : 0;  // of the axes that are free
  for (int i = 0; i < p.rank; ++i) size[i] = p.axes[i].w_step || i < first ? 1 : p.axes[i].output;
  if (slides()) size[first - 1] = blocks.rows;
  Sizes best = size;
  // A small array is in the caller's cache, and is done sooner there than in parts that threads
  // share. Truncation, which the costs leave out, about doubles the work.
  const int work = 1 + (is_integer(p.y_type) && !is_integer(type));
  if (std::isfinite(weigh()) && work * count() * tile_cost < 100 * kPerTile) return;
  for (double least = weigh(); tile_cost > 20 * kPerTile || std::isinf(least);) {
    const Sizes whole = size;
    const double cost = tile_cost * count(), held = bytes();
    Sizes next = whole;
    double lowest_price = INFINITY;
    for (int i = first; i < p.rank; ++i) {
      if (whole[i] == 1) continue;
      size = whole;
      size[i] = round_up(ceil_div(whole[i], 2), whole[i] < 64 ? 1 : 16);
      weigh();
      const double price = (tile_cost * count() - cost) / std::max(held - bytes(), 1.0);
      if (price < lowest_price) next = size, lowest_price = price;
    }
    if (next == whole) break;
    size = next;
    const double score = weigh();
    if (score <= least) best = size, least = score;
  }
  size = best;
  weigh();
}

Region tile_of(const FilterProblem& p, const Sizes& size, int64_t index) {
  Region tile{};
  for (int i = p.rank - 1; i >= 0; --i) {
    const int64_t tiles = ceil_div(p.axes[i].output, size[i]);
    tile.begin[i] = index % tiles * size[i];
    tile.size[i] = std::min(size[i], p.axes[i].output - tile.begin[i]);
    index /= tiles;
  }
  return tile;
}

int64_t count_tiles(const FilterProblem& p, const Sizes& size) {
  int64_t tiles = 1;
  for (int i = 0; i < p.rank; ++i) tiles *= ceil_div(p.axes[i].output, size[i]);
  return tiles;
}

Region Tiling::layout(const Sizes& results) const {
  const int64_t line = 64 / size_of(type);
  Region tile{};
  for (int64_t i = p.rank - 1, stride = 1; i >= 0; --i) {
    tile.size[i] = results[i] + p.axes[i].kernel - 1;
    if (slides() && i == p.passes[0].axis)
      tile.size[i] = blocks.trailing() + blocks.rows + blocks.totals();
    // An odd number of cache lines spreads a column over all the sets of a cache.
    tile.stride[i] = i < row_axis ? (ceil_div(stride, line) | 1) * line : stride;
    stride = std::min(1.0 * tile.stride[i] * tile.size[i], 0x1p50);
  }
  return tile;
}

int64_t Tiling::bytes_of(const Region& tile) const {
  return std::min(1.0 * tile.size[0] * tile.stride[0], 0x1p50) * size_of(type);
}

double Tiling::weigh() {
  double row_length = 1;
  const int sliding = slides() ? p.passes[0].axis : -1;
  for (row_axis = p.rank - 1; row_axis > sliding + 1; --row_axis) {
    row_length *= size[row_axis] + p.axes[row_axis].kernel - 1;
    if (row_length >= kShortRow && terms_down(p, blocks, row_axis) <= kDoubleTerms) break;
  }
  const Region tile = layout(size);

  const double lanes = kVectorBytes / size_of(type);
  const auto moving = [&](const Sizes& box, DType stored) {
    int run = p.rank - 1;  // the axes from this one on are whole, and so probably contiguous
    while (run > 0 && box[run] == p.axes[run].output && p.axes[run].kernel == 1) --run;
    return volume(box, 0, p.rank) * (size_of(stored) + 1) * kPerMovedByte +
           volume(box, 0, run) * kPerRow;
  };
  double vectors = 0;
  Sizes held = tile.size;
  if (slides()) held[sliding] -= blocks.totals();
  const double loading = moving(held, p.x_type);
  for (int i = 0; i < p.pass_count; ++i) {
    const int axis = p.passes[i].axis;
    const double kernel = p.axes[axis].kernel;
    const double taps = p.op == FilterOp::kCorrelate ? kernel
                        : axis < row_axis            ? 6
                                                     : 3 * std::min(std::log2(kernel), 7.0);
    if (axis <= row_axis) held[axis] = size[axis];
    vectors += volume(held, 0, p.rank) / lanes * (kPerPassVector + kPerTapVector * taps);
  }
  if (p.pass_count == 0) {
    std::copy_n(size.begin(), row_axis + 1, held.begin());
    vectors =
        std::ceil(volume(held, 0, p.rank) / lanes) * (kPerPassVector + kPerTapVector * p.taps());
  }
  const int64_t bytes = bytes_of(tile);
  const double work = loading + moving(size, p.y_type) + vectors;
  tile_cost =
      kPerTile + kPerListedTap * longest_sum(p) +
      work * std::max(std::sqrt(1.0 * std::min(bytes, kLargestTileBytes) / kCachedBytes), 1.0);
  // With 16 threads, each waits for the last tiles, or first loads a window of rows.
  const double idle = slides() ? 4.0 * blocks.totals() : 8;
  return bytes > most_bytes_ ? INFINITY : tile_cost * (count() + idle);
}

}  // namespace pyconv::cpu::PYCONV_ISA::filter
