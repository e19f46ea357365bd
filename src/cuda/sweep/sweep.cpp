// Lays a sweep out over the threads of a GPU. kernels.cuh describes the kernels.
#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <utility>

#include "cuda/kernels.h"
#include "cuda/runtime.h"
#include "cuda/sweep/walk.h"

namespace pyconv::cuda {
namespace {

// What a finishing sweep looks like to the functions here.
constexpr Formula kFinish{.name = "finish", .inputs = "w", .mapped = "", .summed = "d"};

int operand_count(const Formula& f) { return f.inputs.size() + f.mapped.size() + f.summed.size(); }

DType type_of(const Sweep& sweep, size_t operand) {
  const Formula& f = *sweep.formula;
  for (std::string_view letters : {f.inputs, f.mapped}) {
    if (operand < letters.size()) return operand_type(letters[operand], sweep.dtype);
    operand -= letters.size();
  }
  return operand_type(f.summed[operand], sweep.dtype);
}

int pack_size(const Sweep& sweep) { return 16 / size_of(sweep.dtype); }
int64_t row_length(const Sweep& sweep) { return sweep.shape[sweep.shape.rank - 1]; }

int64_t extent(const Sweep& sweep, bool summed) {
  int64_t product = 1;
  for (int axis = 0; axis < sweep.shape.rank; ++axis) {
    if (sweep.summed[axis] == summed) product *= sweep.shape[axis];
  }
  return product;
}

Access access_of(const Sweep& sweep, int operand, const void* data) {
  const int64_t* strides = sweep.strides[operand];
  const int last = sweep.shape.rank - 1, size = pack_size(sweep);
  const bool whole_packs = row_length(sweep) % size == 0;
  bool dense = strides[last] == 1, rows_aligned = dense && whole_packs, constant = !strides[last];
  for (int axis = 0; axis < last; ++axis) {
    dense &= strides[axis] == strides[axis + 1] * sweep.shape[axis + 1];
    rows_aligned &= strides[axis] % size == 0;
    constant &= whole_packs || strides[axis] == 0;
  }
  if ((dense || rows_aligned) && is_aligned(data)) return Access::kVector;
  return constant ? Access::kSplat : Access::kGather;
}

// ---- Sums ----

struct Lanes {
  int kept, summed, slices;
};

size_t bytes_per_slice(const Sweep& sweep) {
  return extent(sweep, false) * sweep.formula->summed.size() * size_of(wide_type(sweep.dtype));
}

Lanes choose_lanes(const Sweep& sweep, int pack, size_t scratch_size) {
  constexpr uint64_t kThreads = kSweepThreads, kPacksPerLane = 4;
  const bool innermost = sweep.summed[sweep.shape.rank - 1];
  const uint64_t kept = extent(sweep, false) / (innermost ? 1 : pack);
  const uint64_t summed = extent(sweep, true) / (innermost ? pack : 1);
  const uint64_t useful = std::clamp<uint64_t>(std::bit_floor(summed / kPacksPerLane), 1, kThreads);

  // Neighbouring lanes should read neighbouring packs.
  uint64_t lanes =
      innermost
          ? std::max(useful, std::min<uint64_t>(std::bit_ceil(summed) / (pack > 1 ? 2 : 8), 16))
          : std::min(useful, kThreads / std::min<uint64_t>(std::bit_ceil(kept), 32));
  const uint64_t multiprocessors = device_info(sweep.device).multiprocessors;
  const auto blocks = [&] { return ceil_div(kept, kThreads / lanes); };
  const uint64_t wanted =
      std::min(24 * multiprocessors / blocks(), summed / (2 * kPacksPerLane * lanes));
  const uint64_t slices =
      std::max<uint64_t>(std::min(wanted, scratch_size / bytes_per_slice(sweep)), 1);
  while (slices < wanted && blocks() * slices < 2 * multiprocessors && lanes < useful) lanes *= 2;
  return {int(kThreads / lanes), int(lanes), int(slices)};
}

void run(const Sweep&, SweepLauncher, void* const* operands, size_t scratch_size, const Context&);

void finish_sums(const Sweep& sweep, const Walk& walk, const Context& context) {
  const int first = sweep.formula->inputs.size(), end = operand_count(*sweep.formula);
  auto* partials = static_cast<std::byte*>(walk.partials);
  for (int result = end - sweep.formula->summed.size(); result < end; ++result) {
    Sweep finish{.formula = &kFinish, .dtype = type_of(sweep, result), .device = sweep.device};
    finish.accumulate = sweep.accumulate >> (result - first) & 1;
    finish.shape.push_back(walk.slices);
    finish.summed[0] = true;
    finish.strides[0][0] = walk.kept;
    for (int axis = 0; axis < sweep.shape.rank; ++axis) {
      if (sweep.summed[axis]) continue;
      const int last = finish.shape.rank;
      finish.shape.push_back(sweep.shape[axis]);
      finish.strides[0][last] = finish.strides[0][last - 1] / sweep.shape[axis];
      finish.strides[1][last] = sweep.strides[result][axis];
    }
    run(finish, add_partials, std::array<void*, 2>{partials, walk.data[result]}.data(), 0, context);
    partials += size_t(walk.slices) * walk.kept * size_of(wide_type(sweep.dtype));
  }
}

// ---- Launching ----

Walk make_walk(const Sweep& sweep, void* const* operands) {
  const int count = operand_count(*sweep.formula), last = sweep.shape.rank - 1;
  Walk walk{.accumulate = sweep.accumulate,
            .kept = int(extent(sweep, false)),
            .summed = int(extent(sweep, true)),
            .sums_innermost = sweep.summed[last]};
  std::ranges::copy(sweep.constants, walk.constants);
  for (int i = 0; i < count; ++i) {
    walk.data[i] = operands[i];
    walk.access[i] = access_of(sweep, i, operands[i]);
    walk.steps[i] = sweep.strides[i][last];
  }
  for (const bool summed : {false, true}) {
    walk.kept_rank = walk.rank;
    for (int axis = last; axis >= 0; --axis) {
      if (sweep.summed[axis] != summed) continue;
      for (int i = 0; i < count; ++i) walk.strides[walk.rank][i] = sweep.strides[i][axis];
      walk.sizes[walk.rank++] = sweep.shape[axis];
    }
  }
  return walk;
}

// The axis to halve so that offsets come closer to fitting an int, or -1 if they do.
int axis_to_split(const Sweep& sweep) {
  int widest = -1;
  int64_t widest_reach = 0;
  bool fits = sweep.shape.elements() < kIntLimit / 2;
  for (int i = 0; i < operand_count(*sweep.formula); ++i) {
    int64_t total = 0;
    for (int axis = 0; axis < sweep.shape.rank; ++axis) {
      const int64_t reach =
          (sweep.shape[axis] - 1) * std::max<int64_t>(std::abs(sweep.strides[i][axis]), 1);
      total += reach;
      if (reach > widest_reach) widest = axis, widest_reach = reach;
    }
    fits &= total < kIntLimit / 2;
  }
  return fits ? -1 : widest;
}

void run_halves(Sweep sweep, int axis, SweepLauncher launcher, void* const* operands,
                size_t scratch_size, const Context& context) {
  const int64_t size = sweep.shape[axis], half = size > 64 ? size / 64 * 32 : size / 2;
  sweep.shape[axis] = half;
  run(sweep, launcher, operands, scratch_size, context);

  void* rest[kMaxOperands];
  for (int i = 0; i < operand_count(*sweep.formula); ++i) {
    rest[i] = static_cast<std::byte*>(operands[i]) +
              half * sweep.strides[i][axis] * size_of(type_of(sweep, i));
  }
  sweep.shape[axis] = size - half;
  if (sweep.summed[axis]) sweep.accumulate |= ~0u << sweep.formula->mapped.size();
  run(sweep, launcher, rest, scratch_size, context);
}

void run(const Sweep& sweep, SweepLauncher launcher, void* const* operands, size_t scratch_size,
         const Context& context) {
  if (const int axis = axis_to_split(sweep); axis >= 0) {
    return run_halves(sweep, axis, launcher, operands, scratch_size, context);
  }
  const Formula& formula = *sweep.formula;
  Walk walk = make_walk(sweep, operands);
  const int pack = pack_size(sweep);
  const auto vectors = [&](size_t begin, size_t count) {
    return std::all_of(walk.access + begin, walk.access + begin + count,
                       [](Access access) { return access == Access::kVector; });
  };
  bool packed = vectors(formula.inputs.size(), formula.mapped.size()) && row_length(sweep) >= pack;

  if (formula.summed.empty()) {
    // Whole packs, then what is left an element at a time. A small sweep is not worth two launches.
    const int count = walk.kept;
    if (packed && (count % pack == 0 || count > 1 << 18)) {
      walk.kept -= count % pack;
      launcher(sweep.dtype, true, walk, context);
      walk.first = std::exchange(walk.kept, count);
    }
    if (walk.first < count) launcher(sweep.dtype, false, walk, context);
    return;
  }

  packed &= row_length(sweep) % pack == 0;
  const Lanes lanes = choose_lanes(sweep, packed ? pack : 1, scratch_size);
  walk.kept_lanes = lanes.kept;
  walk.summed_lanes = lanes.summed;
  walk.slice_length = round_up(ceil_div(walk.summed, lanes.slices),
                               lanes.summed * (walk.sums_innermost ? pack : 1));
  walk.slices = ceil_div(walk.summed, walk.slice_length);
  walk.partials = walk.slices > 1 ? context.scratch : nullptr;
  launcher(sweep.dtype, packed, walk, context);
  if (walk.partials) finish_sums(sweep, walk, context);
}

}  // namespace

size_t sweep_scratch_size(const Sweep& sweep, size_t limit) {
  const int pack = row_length(sweep) % pack_size(sweep) == 0 ? pack_size(sweep) : 1;
  const int slices = choose_lanes(sweep, pack, limit).slices;
  return slices > 1 ? slices * bytes_per_slice(sweep) : 0;
}

void sweep(const Sweep& sweep, void* const* operands, size_t scratch_size, const Context& context) {
  const auto arithmetic = arithmetic_launchers();
  const size_t id = sweep.formula->id;
  run(sweep, id < arithmetic.size() ? arithmetic[id] : training_launchers()[id - arithmetic.size()],
      operands, scratch_size, context);
}

void sum_partials(int device, const Layout& partials, const void* partial_data,
                  const Layout& result, void* result_data, bool accumulate,
                  const Context& context) {
  Sweep sweep =
      make_sweep(kFinish, result.dtype, device, partials.shape, std::array{&partials, &result});
  sweep.accumulate = accumulate;
  run(sweep, add_partials, std::array{const_cast<void*>(partial_data), result_data}.data(), 0,
      context);
}

}  // namespace pyconv::cuda
