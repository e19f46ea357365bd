// Prepares some groups' kernels at a time, and deals out their tiles.
#include <vector>

#include "cpu/fft/tile.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

template <class W>
void run(const Problem& p, const Tiling& t, const Operands& operands, std::byte* scratch) {
  Tables<W>& tables = build<Tables<W>>(scratch, t);
  tables.prepare(p, t, {true});
  const size_t kernel_bytes = measure<Kernel<W>>(p, t), slot_bytes = measure<TileMemory<W>>(p, t);
  std::vector<Kernel<W>*> kernels(t.groups_at_once * p.filters);
  std::byte* const kernel_memory = scratch + measure<Tables<W>>(t);
  std::byte* const slots = kernel_memory + kernels.size() * kernel_bytes;

  for (int64_t first = 0; first < p.groups; first += t.groups_at_once) {
    const int64_t groups = std::min(t.groups_at_once, p.groups - first);
    const auto prepare = [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        kernels[i] = &build<Kernel<W>>(kernel_memory + i * kernel_bytes, p, t);
        operands.load_weights(first + i / p.filters, i % p.filters, kernels[i]->taps);
        kernels[i]->prepare(p, t, tables, {t.shares_tiles});
      }
    };
    Team{!t.shares_tiles}.share(groups * p.filters, 2 * p.channels * t.transform_cost, prepare);

    const int64_t items = groups * t.tiles * p.images;
    const double cost = 2 * (p.channels + p.filters) * t.transform_cost;
    const auto make = [&](int64_t item, std::byte* memory) {
      const int64_t group = item / p.images / t.tiles;
      Tile<W>::make(p, t, operands, tables,
                    std::span(kernels).subspan(group * p.filters, p.filters), first + group,
                    item % p.images, item / p.images % t.tiles, memory);
    };
    if (t.shares_tiles) {
      for (int64_t item = 0; item < items; ++item) make(item, slots);
    } else if (t.slots) {
      // A thread keeps its slot until no tile is left, so that spare slots are never touched.
      std::atomic<int64_t> next = 0;
      parallel_for(t.slots, cost * items, [&](int64_t slot, int64_t, std::byte*) {
        for (int64_t i; (i = next++) < items && !should_stop();) make(i, slots + slot * slot_bytes);
      });
    } else {
      parallel_for(items, cost, [&](int64_t begin, int64_t end, std::byte* memory) {
        for (int64_t item = begin; item < end; ++item) make(item, memory);
      });
    }
  }
}

}  // namespace

Prepared prepare(const Problem& p) {
  const Tiling t = choose_tiling(p);
  return {t.estimate, std::bind_front(p.element_bytes == 4 ? run<float> : run<double>, p, t)};
}

}  // namespace pyconv::cpu::PYCONV_ISA::fft
