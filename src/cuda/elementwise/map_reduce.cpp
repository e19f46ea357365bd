// Lays a map-reduce out over the threads of a GPU. kernels.cuh describes the kernels.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>

#include "cuda/elementwise/walk.h"
#include "cuda/kernels.h"
#include "cuda/runtime.h"

namespace pyconv::cuda {
namespace {

// What a finishing map-reduce looks like to the functions here, for one result and for two.
constexpr Functor kFinish{.name = "finish", .inputs = "w", .mapped = "", .summed = "d"};
constexpr Functor kFinishPair{.name = "finish", .inputs = "ww", .mapped = "", .summed = "dd"};

int operand_count(const Functor& f) { return f.inputs.size() + f.mapped.size() + f.summed.size(); }

DType type_of(const MapReduce& map_reduce, size_t operand) {
  const Functor& f = *map_reduce.functor;
  for (std::string_view letters : {f.inputs, f.mapped}) {
    if (operand < letters.size()) return operand_type(letters[operand], map_reduce.dtype);
    operand -= letters.size();
  }
  return operand_type(f.summed[operand], map_reduce.dtype);
}

int pack_size(const MapReduce& map_reduce) { return 16 / size_of(map_reduce.dtype); }
int64_t row_length(const MapReduce& map_reduce) {
  return map_reduce.shape[map_reduce.shape.rank - 1];
}

int64_t extent(const MapReduce& map_reduce, bool summed) {
  int64_t product = 1;
  for (int axis = 0; axis < map_reduce.shape.rank; ++axis) {
    if (map_reduce.summed[axis] == summed) product *= map_reduce.shape[axis];
  }
  return product;
}

Access access_of(const MapReduce& map_reduce, int operand, const void* data) {
  const int64_t* strides = map_reduce.strides[operand];
  const int last = map_reduce.shape.rank - 1, size = pack_size(map_reduce);
  const bool whole_packs = row_length(map_reduce) % size == 0;
  bool dense = strides[last] == 1, rows_aligned = dense && whole_packs, constant = !strides[last];
  for (int axis = 0; axis < last; ++axis) {
    dense &= strides[axis] == strides[axis + 1] * map_reduce.shape[axis + 1];
    rows_aligned &= strides[axis] % size == 0;
    constant &= whole_packs || strides[axis] == 0;
  }
  if ((dense || rows_aligned) && is_aligned(data)) return Access::kVector;
  return constant ? Access::kSplat : Access::kGather;
}

// ---- Sums ----

struct Lanes {
  int kept, summed, splits;
};

size_t bytes_per_split(const MapReduce& map_reduce) {
  return extent(map_reduce, false) * map_reduce.functor->summed.size() *
         size_of(wide_type(map_reduce.dtype));
}

Lanes choose_lanes(const MapReduce& map_reduce, int pack, size_t scratch_size) {
  constexpr uint64_t kThreads = kMapReduceThreads, kPacksPerLane = 4;
  const bool innermost = map_reduce.summed[map_reduce.shape.rank - 1];
  const uint64_t kept = extent(map_reduce, false) / (innermost ? 1 : pack);
  const uint64_t summed = extent(map_reduce, true) / (innermost ? pack : 1);
  const uint64_t useful = std::clamp<uint64_t>(std::bit_floor(summed / kPacksPerLane), 1, kThreads);

  // Neighbouring lanes should read neighbouring packs.
  uint64_t lanes =
      innermost
          ? std::max(useful, std::min<uint64_t>(std::bit_ceil(summed) / (pack > 1 ? 2 : 8), 16))
          : std::min(useful, kThreads / std::min<uint64_t>(std::bit_ceil(kept), 32));
  const uint64_t multiprocessors = map_reduce.device.multiprocessors;
  const auto blocks = [&] { return ceil_div(kept, kThreads / lanes); };
  const uint64_t wanted =
      std::min(24 * multiprocessors / blocks(), summed / (2 * kPacksPerLane * lanes));
  const uint64_t splits =
      std::max<uint64_t>(std::min(wanted, scratch_size / bytes_per_split(map_reduce)), 1);
  while (splits < wanted && blocks() * splits < 2 * multiprocessors && lanes < useful) lanes *= 2;
  return {int(kThreads / lanes), int(lanes), int(splits)};
}

void run(const MapReduce&, MapReduceLauncher, void* const* operands, size_t scratch_size,
         const Context&);

// Adds up the splits' partial sums. Neighbouring results of one type share a launch.
void finish_sums(const MapReduce& map_reduce, const Walk& walk, const Context& context) {
  const int first = map_reduce.functor->inputs.size(), end = operand_count(*map_reduce.functor);
  auto* partials = static_cast<std::byte*>(walk.partials);
  for (int result = end - map_reduce.functor->summed.size(), count; result < end; result += count) {
    const DType dtype = type_of(map_reduce, result);
    const bool pair =
        result + 1 < end && type_of(map_reduce, result + 1) == dtype && !is_integer(dtype);
    count = pair ? 2 : 1;
    MapReduce finish{
        .functor = pair ? &kFinishPair : &kFinish, .dtype = dtype, .device = map_reduce.device};
    finish.accumulate = map_reduce.accumulate >> (result - first) & ((1 << count) - 1);
    finish.shape.push_back(walk.splits);
    finish.summed[0] = true;
    void* operands[4];
    for (int i = 0; i < count; ++i) {
      finish.strides[i][0] = walk.kept;
      operands[i] = partials;
      operands[count + i] = walk.data[result + i];
      partials += size_t(walk.splits) * walk.kept * size_of(wide_type(map_reduce.dtype));
    }
    for (int axis = 0; axis < map_reduce.shape.rank; ++axis) {
      if (map_reduce.summed[axis]) continue;
      const int last = finish.shape.rank;
      finish.shape.push_back(map_reduce.shape[axis]);
      for (int i = 0; i < count; ++i) {
        finish.strides[i][last] = finish.strides[i][last - 1] / map_reduce.shape[axis];
        finish.strides[count + i][last] = map_reduce.strides[result + i][axis];
      }
    }
    run(finish, pair ? add_partial_pairs : add_partials, operands, 0, context);
  }
}

// ---- Launching ----

Walk make_walk(const MapReduce& map_reduce, void* const* operands) {
  const int count = operand_count(*map_reduce.functor), last = map_reduce.shape.rank - 1;
  Walk walk{.accumulate = map_reduce.accumulate,
            .kept = int(extent(map_reduce, false)),
            .summed = int(extent(map_reduce, true)),
            .sums_innermost = map_reduce.summed[last]};
  std::ranges::copy(map_reduce.constants, walk.constants);
  for (int i = 0; i < count; ++i) {
    walk.data[i] = operands[i];
    walk.access[i] = access_of(map_reduce, i, operands[i]);
    walk.steps[i] = map_reduce.strides[i][last];
  }
  for (const bool summed : {false, true}) {
    walk.kept_rank = walk.rank;
    for (int axis = last; axis >= 0; --axis) {
      if (map_reduce.summed[axis] != summed) continue;
      for (int i = 0; i < count; ++i) walk.strides[walk.rank][i] = map_reduce.strides[i][axis];
      walk.sizes[walk.rank++] = map_reduce.shape[axis];
    }
  }
  return walk;
}

// The axis to halve so that offsets come closer to fitting an int, or -1 if they do.
int axis_to_split(const MapReduce& map_reduce) {
  int widest = -1;
  int64_t widest_reach = 0;
  bool fits = map_reduce.shape.elements() < kIntLimit / 2;
  for (int i = 0; i < operand_count(*map_reduce.functor); ++i) {
    int64_t total = 0;
    for (int axis = 0; axis < map_reduce.shape.rank; ++axis) {
      const int64_t reach = (map_reduce.shape[axis] - 1) *
                            std::max<int64_t>(std::abs(map_reduce.strides[i][axis]), 1);
      total += reach;
      if (reach > widest_reach) widest = axis, widest_reach = reach;
    }
    fits &= total < kIntLimit / 2;
  }
  return fits ? -1 : widest;
}

void run_halves(MapReduce map_reduce, int axis, MapReduceLauncher launcher, void* const* operands,
                size_t scratch_size, const Context& context) {
  const int64_t size = map_reduce.shape[axis], half = size > 64 ? size / 64 * 32 : size / 2;
  map_reduce.shape[axis] = half;
  run(map_reduce, launcher, operands, scratch_size, context);

  void* rest[kMaxOperands];
  for (int i = 0; i < operand_count(*map_reduce.functor); ++i) {
    rest[i] = static_cast<std::byte*>(operands[i]) +
              half * map_reduce.strides[i][axis] * size_of(type_of(map_reduce, i));
  }
  map_reduce.shape[axis] = size - half;
  if (map_reduce.summed[axis]) map_reduce.accumulate |= ~0u << map_reduce.functor->mapped.size();
  run(map_reduce, launcher, rest, scratch_size, context);
}

void run(const MapReduce& map_reduce, MapReduceLauncher launcher, void* const* operands,
         size_t scratch_size, const Context& context) {
  if (const int axis = axis_to_split(map_reduce); axis >= 0) {
    return run_halves(map_reduce, axis, launcher, operands, scratch_size, context);
  }
  const Functor& functor = *map_reduce.functor;
  Walk walk = make_walk(map_reduce, operands);
  const int pack = pack_size(map_reduce);
  const auto vectors = [&](size_t begin, size_t count) {
    return std::all_of(walk.access + begin, walk.access + begin + count,
                       [](Access access) { return access == Access::kVector; });
  };
  bool packed =
      vectors(functor.inputs.size(), functor.mapped.size()) && row_length(map_reduce) >= pack;

  if (functor.summed.empty()) {
    // Whole packs, then what is left an element at a time. A small map-reduce is not worth two
    // launches.
    const int count = walk.kept;
    if (packed && (count % pack == 0 || count > 1 << 18)) {
      walk.kept -= count % pack;
      launcher(map_reduce.dtype, true, walk, context);
      walk.first = std::exchange(walk.kept, count);
    }
    if (walk.first < count) launcher(map_reduce.dtype, false, walk, context);
    return;
  }

  packed &= row_length(map_reduce) % pack == 0;
  const Lanes lanes = choose_lanes(map_reduce, packed ? pack : 1, scratch_size);
  walk.kept_lanes = lanes.kept;
  walk.summed_lanes = lanes.summed;
  walk.split_length = round_up(ceil_div(walk.summed, lanes.splits),
                               lanes.summed * (walk.sums_innermost ? pack : 1));
  walk.splits = ceil_div(walk.summed, walk.split_length);
  walk.partials = walk.splits > 1 ? context.scratch : nullptr;
  launcher(map_reduce.dtype, packed, walk, context);
  if (walk.partials) finish_sums(map_reduce, walk, context);
}

}  // namespace

size_t map_reduce_scratch_size(const MapReduce& map_reduce, size_t limit) {
  const int pack = row_length(map_reduce) % pack_size(map_reduce) == 0 ? pack_size(map_reduce) : 1;
  const int splits = choose_lanes(map_reduce, pack, limit).splits;
  return splits > 1 ? splits * bytes_per_split(map_reduce) : 0;
}

void map_reduce(const MapReduce& map_reduce, void* const* operands, size_t scratch_size,
                const Context& context) {
  const auto arithmetic = arithmetic_launchers();
  const size_t id = map_reduce.functor->id;
  run(map_reduce,
      id < arithmetic.size() ? arithmetic[id] : training_launchers()[id - arithmetic.size()],
      operands, scratch_size, context);
}

}  // namespace pyconv::cuda
