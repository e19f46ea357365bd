#include "cpu/conv/weight_chunks.h"

#include "cpu/conv/tiling.h"

namespace pyconv::cpu::PYCONV_ISA {

WeightChunks::WeightChunks(const ConvProblem& p, const Operands& operands, bool held_back)
    : p_(p), operands_(operands), held_back_(held_back) {}

size_t WeightChunks::copy_bytes() const {
  return round_up(size_t(volume(operands_.w.size)) * size_of(wide_type(p_.dtype)),
                  kWorkspaceAlignment);
}

bool WeightChunks::split(size_t reserved) {
  if (2 * count_ * copy_bytes() + reserved > p_.scratch_limit) return false;
  count_ *= 2;
  return true;
}

void WeightChunks::put(const Context& context, int64_t chunk, int64_t group, int64_t groups,
                       const Box& box, const View& sums) const {
  if (!scratch_size()) return store(group, groups, box, sums);
  const View all{context.scratch + chunk * copy_bytes(), sums.dtype, operands_.w.size,
                 operands_.w.stride};
  copy(sums, all.part(kOuter, group, groups)[box]);
}

void WeightChunks::finish(const Context& context) const {
  if (!scratch_size()) return;
  with_wide_type(p_.dtype, [&]<class W>() {
    const View all =
        view_of(reinterpret_cast<W*>(context.scratch), operands_.w.size, operands_.w.stride);
    const int64_t pitch = copy_bytes() / sizeof(W);
    Grid boxes(all.size);  // of whole filters, which are contiguous
    while (volume(boxes.size) * count_ > 8192 && boxes.size[kOuter] > 1) boxes.halve(kOuter);
    parallel_items(boxes.count(), 0.5 * volume(boxes.size) * count_, [&](int64_t item, std::byte*) {
      const Box box = boxes[item];
      W* sums = static_cast<W*>(all[box].data);
      const int64_t length = volume(box.size);
      for (int64_t apart = pitch; apart < count_ * pitch; apart *= 2) {
        for (W* own = sums; own < sums + count_ * pitch; own += 2 * apart) {
          for (int64_t i = 0; i < length; ++i) own[i] += own[apart + i];
        }
      }
      store(0, 1, box, all[box]);
    });
  });
}

void WeightChunks::store(int64_t group, int64_t groups, const Box& box, const View& sums) const {
  Results(p_, operands_).part(group, groups).store(box, sums);
}

}  // namespace pyconv::cpu::PYCONV_ISA
