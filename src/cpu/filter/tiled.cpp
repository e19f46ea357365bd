// Filters a tile at a time. A tile is loaded with its halo, every pass shrinks it in place while it
// stays in the cache, and what is left is stored. So memory is read once and written once.
// The halo of a long box would outgrow the tile, so such a box slides down its axis (reduce.h).
//
// Layout   any strides and types. Vectors run along the tile's rows (tiling.h), and what they
//          compute in a halo that a pass has used up is never stored.
// Threads  share out the tiles.
// Limits   a window must fit a tile, and a sum has at most kDoubleTerms terms. Only a box of
//          some 100,000 taps along a row takes scratch.
// Wins     on separable filters, boxes and footprints, and on dense kernels too small for an FFT.
#include <algorithm>
#include <atomic>
#include <utility>

#include "core/elementwise/math.h"
#include "core/filter/epilogue.h"
#include "cpu/filter/reduce.h"
#include "cpu/filter/spoilt_weights.h"
#include "cpu/filter/tiling.h"
#include "cpu/kernels.h"
#include "cpu/masks.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

template <class W>
struct Memory {
  static constexpr int64_t kSlack = 4096;  // bytes that vectors may reach on each side of a tile

  static constexpr size_t size_for(int64_t tile_bytes) {
    return 2 * round_up(tile_bytes, kSlack) + 3 * kSlack +
           kMostTaps * (sizeof(W) + sizeof(int32_t));
  }

  Memory(std::byte* bytes, const Tiling& tiling) {
    const int64_t pitch = round_up(tiling.bytes(), kSlack) + kSlack;
    tile = reinterpret_cast<W*>(bytes + kSlack);
    spare = tile + pitch / sizeof(W), weights = spare + pitch / sizeof(W);
    columns = reinterpret_cast<int32_t*>(weights + kMostTaps);
    // The gaps between rows are computed too, and subnormal leftovers there would be slow.
    if (std::is_floating_point_v<W>) std::memset(tile, 0, tiling.bytes() + kVectorBytes);
  }

  W *tile, *spare, *weights;
  int32_t* columns;
};
static_assert(Memory<double>::size_for(kLargestTileBytes) <= kTileBytes);

// Tiles that are too large for a thread's own memory have slots in the scratch.
struct Slots {
  explicit Slots(const Tiling& tiling) : size(Memory<double>::size_for(tiling.bytes())) {
    if (int64_t(size) <= tile_size(tiling.p)) return;
    count =
        std::clamp<int64_t>(tiling.p.scratch_limit / size, 1, std::min<int64_t>(tiling.count(), 8));
  }

  size_t size;
  int64_t count = 0;
};

// Calls visit(offset) for each index of the axes from `first` up to `last`.
template <class Visit>
void for_each_offset(const Region& r, int first, int last, const Visit& visit, int64_t offset = 0) {
  if (first >= last) return visit(offset);
  for (int64_t i = 0; i < r.size[first]; ++i) {
    for_each_offset(r, first + 1, last, visit, offset + i * r.stride[first]);
  }
}

// `through` of core/filter/epilogue.h, in vectors.
template <class W>
void truncate_row(const FilterProblem& p, W* row, int64_t length) {
  using Integer = Word<W>;
  constexpr W kLimit = -W(std::numeric_limits<Integer>::min());
  const auto [code, bits, lanes] = to_public(p.y_type);
  const Integer mask = bits < 8 * sizeof(W) ? (Integer{1} << bits) - 1 : -1;
  const Integer sign = code == PYCONV_INT && mask > 0 ? mask / 2 + 1 : 0;
  const W nudge = nudge_of(p);
  // A mean of numbers that y's type holds cannot wrap.
  if (p.op == FilterOp::kMean && p.x_type == p.y_type && p.padding_value == 0 && bits <= 16) {
    for (int64_t i = 0; i < length; i += kLanes<W>) {
      const auto whole = __builtin_convertvector(load(row + i), Mask<W>);
      store(row + i, __builtin_convertvector(whole, Vector<W>));
    }
    return;
  }
  for (int64_t i = 0; i < length; i += kLanes<W>) {
    const Vector<W> value = load(row + i) * nudge;
    const auto fits = math::absolute(value) < kLimit;
    auto whole = __builtin_convertvector(fits ? value : 0, Mask<W>);
    whole = code == PYCONV_BOOL ? (whole != 0) & 1 : ((whole & mask) ^ sign) - sign;
    const Vector<W> small = __builtin_convertvector(whole, Vector<W>);
    store(row + i, math::absolute(value) >= kLimit ? value : small);
  }
}

// The main loops of one operation. A correlation has no boxes.
template <class W>
struct Loops {
  decltype(&Reduce<W, FilterOp::kMax>::taps) taps;
  decltype(&Reduce<W, FilterOp::kMax>::box_down) box_down;
  decltype(&Reduce<W, FilterOp::kMax>::box_step) box_step;
  decltype(&Reduce<W, FilterOp::kMax>::box_along) box_along;
};

template <class W>
class Tile {
 public:
  Tile(const Loops<W>& loops, const Tiling& tiling, const FilterData& data, const Region& results,
       Memory<W> memory)
      : loops_(loops),
        p_(tiling.p),
        data_(data),
        row_axis_(tiling.row_axis),
        memory_(memory),
        results_(results) {
    held_ = tiling.layout(results_.size);
    results_.stride = held_.stride;
    for (int i = 0; i < p_.rank; ++i) held_.begin[i] = p_.axes[i].source(results_.begin[i], 0);
  }

  void make() {
    load_input(p_, data_.x, held_, memory_.tile);
    if (p_.pass_count == 0 && p_.has_w) {
      Region kernel{};
      for (int i = 0; i < p_.rank; ++i) kernel.size[i] = p_.axes[i].kernel;
      held_.size = results_.size;
      apply_kernel(kernel, 0);
    }
    finish(0);
  }

  // If it `follows` the block before it, the totals that they share are still in the memory.
  void slide(const Blocks& blocks, bool follows) {
    const int axis = p_.passes[0].axis;
    const int64_t pitch = held_.stride[axis], index = results_.begin[axis] / blocks.rows;
    W *const leading = memory_.tile + blocks.trailing() * pitch, *const totals =
                                                                     leading + blocks.rows * pitch;
    const auto load_rows = [&](int64_t first, int64_t count, W* to) {
      Region rows = held_;
      rows.begin[axis] += first, rows.size[axis] = count;
      load_input(p_, data_.x, rows, to);
    };
    load_rows(0, blocks.trailing(), memory_.tile);
    for (int64_t t = follows ? 0 : -blocks.totals(); t <= 0; ++t) {
      load_rows(blocks.window + t * blocks.rows, blocks.rows, leading);
      loops_.box_step(t == 0 ? memory_.tile : nullptr, leading, totals,
                      floor_mod(index + t, blocks.totals()), blocks, span(axis + 1), pitch);
    }
    held_.size[axis] = results_.size[axis];
    finish(1);
  }

 private:
  // Makes the passes from this one on, and stores the results.
  void finish(int pass) {
    for (int i = pass; i < p_.pass_count; ++i) {
      const auto [axis, first_weight] = p_.passes[i];
      if (i > 0) truncate(), pad_again(axis);
      held_.size[axis] = results_.size[axis];
      if (p_.op == FilterOp::kCorrelate) {
        Region kernel{};
        kernel.size.fill(1);
        kernel.size[axis] = p_.axes[axis].kernel;
        apply_kernel(kernel, first_weight);
      } else {
        apply_box(axis);
      }
    }
    store_results(p_, data_.y, results_, memory_.tile);
  }

  // The elements from the first to the last that the axes from `first` on now hold.
  [[gnu::noinline]] int64_t span(int first) const {
    int64_t length = 1;
    for (int i = first; i < p_.rank; ++i) length += (held_.size[i] - 1) * held_.stride[i];
    return length;
  }

  // Calls visit(start, length) for each run of the axes from `first` on.
  void for_each_run(int first, auto visit) const {
    const int64_t length = span(first);
    for_each_offset(held_, 0, first, [&](int64_t offset) { visit(memory_.tile + offset, length); });
  }

  // Between passes, values go through y's type.
  void truncate() const {
    if constexpr (std::is_floating_point_v<W>) {
      if (!truncates(p_)) return;
      for_each_run(row_axis_, [&](W* row, int64_t length) { truncate_row(p_, row, length); });
    }
  }

  // Earlier passes have changed the constant that lies outside this axis.
  void pad_again(int axis) const {
    const FilterAxis& a = p_.axes[axis];
    const int64_t size = held_.size[axis], stride = held_.stride[axis];
    const auto [first, last] = steps_inside<int64_t>(held_.begin[axis], 1, size, a.input);
    if (a.mode != PaddingMode::kConstant || last - first == size) return;
    for_each_run(axis, [&](W* run, int64_t) {
      fill<W>(run, first * stride, 1, p_.padding_value);
      fill<W>(run + last * stride, (size - last) * stride, 1, p_.padding_value);
    });
  }

  void apply_box(int axis) const {
    const int64_t size = p_.axes[axis].kernel, stride = held_.stride[axis];
    if (axis >= row_axis_) {
      // A short box makes one sweep, so short rows can share it.
      const bool joins_rows =
          row_axis_ > 0 && size <= kShortBox && span(row_axis_) < 32 * kLanes<W>;
      for_each_run(row_axis_ - joins_rows, [&](W* row, int64_t length) {
        loops_.box_along(row, length, size, stride, memory_.spare);
      });
    } else {
      for_each_run(axis, [&](W* run, int64_t) {
        loops_.box_down(run, held_.size[axis], span(axis + 1), size, stride);
      });
    }
  }

  void apply_kernel(Region kernel, int64_t first_weight) const {
    // The columns of taps run down the axis, outside the rows, on which the kernel is longest.
    int down = row_axis_ - 1;
    for (int i = down - 1; i >= 0; --i) down = kernel.size[i] > kernel.size[down] ? i : down;
    Taps<W> taps{memory_.columns, memory_.weights, 0, down < 0 ? 1 : kernel.size[down]};
    int64_t count = taps.height;
    for (int i = p_.rank - 1; i >= 0; --i) {
      kernel.stride[i] = i == down ? 1 : std::exchange(count, count * kernel.size[i]);
    }
    const std::byte* w = static_cast<const std::byte*>(data_.w) + first_weight * size_of(p_.w_type);
    load_weights(p_, w, results_.begin, kernel, memory_.weights);

    kernel.stride = held_.stride;
    if (down >= 0) taps.pitch = held_.stride[down], kernel.size[down] = 1;
    // Columns cannot leave out a tap, so then each tap is a column.
    const bool drops_taps = p_.skips_zeros && std::count(taps.weights, taps.weights + count, 0);
    const bool is_flat = drops_taps || p_.op != FilterOp::kCorrelate;
    const W* weight = memory_.weights;
    for_each_offset(kernel, 0, p_.rank, [&](int64_t offset) {
      if (!is_flat) return void(memory_.columns[taps.count++] = offset);
      for (int64_t t = 0; t < taps.height; ++t, ++weight) {
        if (*weight == 0) continue;
        memory_.weights[taps.count] = *weight;
        memory_.columns[taps.count++] = offset + t * taps.pitch;
      }
    });
    if (is_flat) taps.height = 1;

    const int64_t rows = down < 0 ? 1 : held_.size[down], length = span(down + 1);
    for_each_run(std::max(down, 0),
                 [&](W* run, int64_t) { loops_.taps(run, run, rows, length, taps); });
  }

  const Loops<W>& loops_;
  const FilterProblem& p_;
  const FilterData& data_;
  const int row_axis_;
  const Memory<W> memory_;
  Region results_, held_;
};

// To start anywhere a box must first load a whole window, so each thread takes few, long runs of
// blocks. The totals are the same wherever it starts.
template <class W>
void run_blocks(const Loops<W>& loops, const Tiling& tiling, const FilterData& data) {
  const FilterProblem& p = tiling.p;
  const int axis = p.passes[0].axis;
  const int64_t count = tiling.count(), rows = tiling.blocks.rows;
  const int64_t along = ceil_div(p.axes[axis].output, rows), threads = pyconv_get_num_threads();
  const int64_t runs =
      threads * std::clamp<int64_t>(count / (8 * threads * tiling.blocks.totals()), 1, 4);
  Sizes strip = tiling.size;
  strip[axis] = p.axes[axis].output;
  const auto slide = [&](int64_t begin, int64_t end, std::byte* bytes) {
    const Memory<W> memory(bytes, tiling);
    const int64_t first = begin * count / runs, last = end * count / runs;
    for (int64_t i = first; i < last && !should_stop(); ++i) {
      Region block = tile_of(p, strip, i / along);
      block.begin[axis] = i % along * rows;
      block.size[axis] = std::min(rows, block.size[axis] - block.begin[axis]);
      Tile<W>(loops, tiling, data, block, memory).slide(tiling.blocks, i > first && i % along > 0);
    }
  };
  parallel_for(runs, tiling.tile_cost * count / runs, slide);
}

template <class W>
void run_tiles(const Loops<W>& loops, const Tiling& tiling, const FilterData& data,
               const Context& context) {
  if (loops.box_step && tiling.slides()) return run_blocks(loops, tiling, data);
  const auto make = [&](int64_t begin, int64_t end, std::byte* bytes) {
    const Memory<W> memory(bytes, tiling);
    for (int64_t i = begin; i < end; ++i) {
      Tile<W>(loops, tiling, data, tile_of(tiling.p, tiling.size, i), memory).make();
    }
  };
  const int64_t count = tiling.count();
  const Slots slots(tiling);
  if (slots.count == 0) return parallel_for(count, tiling.tile_cost, make);
  // A thread keeps its slot until no tile is left, so that spare slots are never touched.
  std::atomic<int64_t> next = 0;
  parallel_for(slots.count, tiling.tile_cost * count, [&](int64_t slot, int64_t, std::byte*) {
    for (int64_t i; (i = next++) < count && !should_stop();)
      make(i, i + 1, context.scratch + slot * slots.size);
  });
}

template <class W, FilterOp kOp>
void run(const Tiling& tiling, const FilterData& data, const Context& context) {
  using R = Reduce<W, kOp>;
  if constexpr (kOp == FilterOp::kCorrelate) {
    run_tiles<W>({R::taps}, tiling, data, context);
  } else {
    run_tiles<W>({R::taps, R::box_down, R::box_step, R::box_along}, tiling, data, context);
  }
}

template <FilterOp kOp>
auto runner_for(DType type) {
  if constexpr (kOp >= FilterOp::kMax) {
    if (type == DType::kUInt8) return run<uint8_t, kOp>;
    if (type == DType::kInt16) return run<int16_t, kOp>;
  }
  if constexpr (kOp == FilterOp::kMean) {
    if (type == DType::kUInt32) return run<uint32_t, kOp>;
  }
  if constexpr (kOp != FilterOp::kCorrelate) {
    if (type == DType::kUInt16) return run<uint16_t, kOp>;
  }
  return type == DType::kFloat64 ? run<double, kOp> : run<float, kOp>;
}

const char* refusal(const FilterProblem& p) {
  if (p.wide == DType::kInt64) return "it has no integer arithmetic";
  if (p.resamples()) return "it does not resample";
  if (longest_sum(p) > kDoubleTerms) return "the sums are too long to stay accurate";
  if (p.pass_count == 0 && p.taps() > kMostTaps) return "the footprint has too many taps";
  return Tiling::choose(p).fits() ? nullptr : "a window does not fit a tile";
}

PreparedFilter prepare(const FilterProblem& p) {
  using enum FilterOp;
  constexpr std::array kRunners{runner_for<kCorrelate>, runner_for<kMean>, runner_for<kMax>,
                                runner_for<kMin>};
  const Tiling tiling = Tiling::choose(p);
  const Slots slots(tiling);
  return sparing_padding(p, {tiling.count() * tiling.tile_cost, slots.count * slots.size,
                             std::bind_front(kRunners[int(p.op)](tiling.type), tiling)});
}

}  // namespace
}  // namespace pyconv::cpu::PYCONV_ISA::filter

namespace pyconv::cpu::PYCONV_ISA {

const FilterAlgorithm kTiledFilter{"tiled", filter::refusal, filter::prepare};

}  // namespace pyconv::cpu::PYCONV_ISA
