#include "cpu/fft/tiling.h"

#include <cmath>

#include "cpu/fft/tile.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

constexpr int64_t kShortest = Transform<float>::kShortest, kLongest = int64_t{1} << 30;
constexpr int64_t kMostSlots = 32;
// What the kernels, and the slots, may take if the problem can do with less.
constexpr size_t kKernelBytes = 16 << 20, kSlotBytes = 256 << 20;

// One axis's part of a tiling.
struct Cut {
  int64_t count, extent, step;
};

template <class W>
class Planner {
 public:
  explicit Planner(const Problem& p) : p_(p) {}

  // Starts from one tile, and keeps cutting the axis where that shrinks it most for the tiles that
  // it adds.
  Tiling best() const {
    Tiling best{.estimate = {INFINITY, 1, 0}};
    Cuts cuts;
    for (int i = 0; i < p_.rank; ++i) cuts[i] = cut(i, INT64_MAX);
    for (int64_t length = kLongest; length >= kShortest; length /= 2) {
      if (length > kShortest && 2 * volume(cuts) <= length) continue;
      while (volume(cuts) > length) {
        if (!shrink(cuts)) return best;
      }
      const Tiling tiling = finished(cuts, length);
      if (tiling.estimate.rank() < best.estimate.rank()) best = tiling;
      if (tiling.estimate.rank() > 2 * best.estimate.rank()) break;
    }
    return best;
  }

 private:
  using Cuts = std::array<Cut, kMaxTileRank>;

  double volume(const Cuts& cuts) const {
    double all = 1;
    for (int i = 0; i < p_.rank; ++i) all *= cuts[i].extent;
    return all;
  }

  // Into as few, equal tiles as have at most this extent. The count is 0 if none can.
  Cut cut(int axis, int64_t most) const {
    const Axis& a = p_.axes[axis];
    const int64_t unit = axis == p_.rank - 1 ? kLanes<W> : 1, span = a.output + a.kernel - 1;
    // A lone tile needs no room for the zeros at its end, where it runs on into those at the start
    // of its next row, or wraps around.
    const int64_t whole = !p_.pads_zeros[axis]
                              ? span
                              : std::max({std::min(span, a.before + a.input), a.output, a.kernel,
                                          span - std::max<int64_t>(a.before, 0)});
    most -= most % unit;
    if (whole <= most) return {1, round_up(whole, unit), a.output};
    if (most < a.kernel) return {};
    const int64_t count = ceil_div(a.output, most - a.kernel + 1), step = ceil_div(a.output, count);
    return {count, round_up(step + a.kernel - 1, unit), step};
  }

  bool shrink(Cuts& cuts) const {
    int chosen = -1;
    Cut smaller{};
    double best_gain = 0;
    for (int i = 0; i < p_.rank; ++i) {
      const Cut next = cut(i, cuts[i].extent - 1 - cuts[i].step / 8);
      if (next.count == 0) continue;
      const double gain =
          std::log(1.0 * cuts[i].extent / next.extent) / std::log(1.0 * next.count / cuts[i].count);
      if (gain > best_gain) chosen = i, smaller = next, best_gain = gain;
    }
    if (chosen >= 0) cuts[chosen] = smaller;
    return chosen >= 0;
  }

  Tiling finished(Cuts cuts, int64_t length) const {
    Tiling t{.tiles = 1, .volume = 1, .length = length, .pitch = length + 16, .taps = 1};
    double covered = 1;  // of a window in a corner
    for (int i = p_.rank - 1; i >= 0; --i) {
      const Axis& a = p_.axes[i];
      const int64_t inside = std::min(a.taps_inside(0).size(), a.taps_inside(a.output - 1).size());
      if (p_.pads_zeros[i]) covered *= 1.0 * inside / std::min(a.kernel, a.input);
      // Each axis takes up what room is left.
      const Cut c = cuts[i] = cut(i, length / int64_t(volume(cuts) / cuts[i].extent));
      t.count[i] = c.count, t.extent[i] = c.extent, t.step[i] = c.step, t.stride[i] = t.volume;
      t.reach += (p_.axes[i].kernel - 1) * t.volume;
      t.last_result += (c.step - 1) * t.volume;
      t.tiles *= c.count, t.volume *= c.extent, t.taps *= p_.axes[i].kernel;
    }
    const int64_t many_taps = sizeof(W) == 4 ? std::max<int64_t>(length / 64, 1 << 10)
                                             : std::max<int64_t>(length / 16, 1 << 13);
    const bool all_have_corners = std::ranges::max(t.count) <= 2;
    t.has_faint_edges = covered < 1.0 / 32 && all_have_corners && t.taps > many_taps;
    const int64_t width = p_.axes[p_.rank - 1].kernel;
    const int64_t height = p_.rank > 1 ? p_.axes[p_.rank - 2].kernel : 1;
    const int64_t row = kLanes<W> * std::clamp<int64_t>(width / (64 * kLanes<W>), 1, 6);
    t.patches = height < 4 ? PatchGrid{row, row, width}
                           : PatchGrid{t.stride[p_.rank - 2], width, height * width};
    const int64_t last = t.last_result + 2 * kPatchRows * t.patches.pitch + t.reach;
    t.overrun = round_up(std::max<int64_t>(last + 2 * kLanes<W> - t.pitch, 0), kLanes<W>);
    t.estimate.cost = set_memory(t) ? cost(t) : INFINITY;
    const double items = std::max(1.0 * t.groups_at_once * p_.images * t.tiles, 1.0);
    t.estimate.threads = t.shares_tiles ? 5 : items;  // its steps wait for each other
    return t;
  }

  // False if it does not fit.
  bool set_memory(Tiling& t) const {
    if (1.0 * p_.filters * p_.channels * t.pitch > 0x1p50) return false;
    const size_t tables = measure<Tables<W>>(t), slot = measure<TileMemory<W>>(p_, t);
    const size_t group = p_.filters * measure<Kernel<W>>(p_, t);
    const size_t least = tables + group + (slot > p_.tile_size ? slot : 0);
    if (least > p_.scratch_limit) return false;
    size_t spare = p_.scratch_limit - least;
    t.groups_at_once = std::min<int64_t>(p_.groups, 1 + std::min(spare, kKernelBytes) / group);
    spare -= (t.groups_at_once - 1) * group;
    if (slot > p_.tile_size) {
      const int64_t items = t.groups_at_once * p_.images * t.tiles;
      t.slots =
          std::min<int64_t>({items, kMostSlots, int64_t(1 + std::min(spare, kSlotBytes) / slot)});
      t.shares_tiles = (t.slots < 8 && t.length >= 1 << 17) || t.length > 1 << 21;
      if (t.shares_tiles) t.slots = 1;
    }
    t.estimate.scratch_size = tables + t.groups_at_once * group + t.slots * slot;
    return true;
  }

  // By how many doublings so many bytes outgrow the inner caches, until all come from memory.
  static double spill(double bytes) { return std::clamp(std::log2(bytes / (256 << 10)), 0.0, 8.0); }

  // What it adds to the copy of an element that its neighbours are far away.
  static double strided(double spacing) {
    return spacing > sizeof(W) ? std::min(0.7 + spacing / 20, 7.0) : 0;
  }

  // Fitted to an Ice Lake core.
  double cost(Tiling& t) const {
    constexpr double kWords = sizeof(W) / 4, kVectors = 16.0 / kLanes<W>;
    const double length = t.length, bytes = length * sizeof(W),
                 kernels = 1.0 * p_.filters * p_.channels;
    t.transform_cost =
        length * (0.036 * kVectors * std::log2(length) + 0.08 * kWords * spill(bytes));
    const double product = length * kWords * (0.06 + 0.04 * spill(bytes * kernels));
    const double copies = length * kWords * (0.3 + 0.06 * spill(bytes)) + 500 +
                          10.0 * t.volume / t.extent[p_.rank - 1];
    const double tile =
        (p_.channels + p_.filters) * (t.transform_cost + copies) + kernels * product;
    const double kernel =
        t.transform_cost + 0.5 * length * kWords + (4 + strided(p_.w_spacing)) * t.taps + 1000;
    double inputs = 1.0 * p_.groups * p_.images * p_.channels,
           outputs = inputs / p_.channels * p_.filters;
    for (const Axis& a : std::span(p_.axes, p_.rank)) {
      inputs *= std::min(a.input, a.output + a.kernel), outputs *= a.output;
    }
    const double memory = 0.09 * kWords * spill(outputs * sizeof(W));
    const double arrays =
        inputs * (memory + strided(p_.x_spacing)) + outputs * (memory + strided(p_.y_spacing));
    return 5000 + 0.2 * length * kVectors + arrays +
           p_.groups * (kernels * kernel + 1.0 * p_.images * t.tiles * tile);
  }

  const Problem& p_;
};

}  // namespace

Tiling choose_tiling(const Problem& p) {
  return p.element_bytes == 4 ? Planner<float>(p).best() : Planner<double>(p).best();
}

}  // namespace pyconv::cpu::PYCONV_ISA::fft
