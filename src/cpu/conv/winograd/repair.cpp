#include "cpu/conv/winograd/repair.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

// So many windows of so many terms are staged at a time.
constexpr int64_t kWindows = 128, kTerms = 768;

// The smallest box that holds two others, either of which may be empty.
Box hull(const Box& a, const Box& b) {
  if (volume(a.size) == 0 || volume(b.size) == 0) return volume(a.size) ? a : b;
  Box both;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int64_t begin = std::min(a.begin[axis], b.begin[axis]);
    const int64_t end = std::max(a.begin[axis] + a.size[axis], b.begin[axis] + b.size[axis]);
    both = both.along(axis, begin, end - begin);
  }
  return both;
}

}  // namespace

template <class W>
void Repair<W>::run(Offsets refused) const {
  static_assert(kWindows * kTerms <= Memory<W>::size_in(kLeastTileBytes<W>));
  static_assert(kWindows * Memory<W>::kChannels <= Memory<W>::kPositions * kSlice);
  const int64_t channels = weights.size[kChannel], block = kTerms / volume(tiles.taps());
  for (size_t done = 0; done < refused.size(); done += kWindows) {
    const Offsets own = refused.subspan(done, std::min<size_t>(kWindows, refused.size() - done));
    const int64_t count = own.size() * box.size[kChannel];
    W* const sums = memory.taps + done * box.size[kChannel];
    std::fill_n(sums, count, W{});
    LongSums long_sums(sums, memory.stage, count);
    for (int64_t phase = phases.begin; phase < phases.end; ++phase) {
      for (int64_t c = 0; c < channels && !should_stop(); c += block) {
        add_block(own, phase, {c, std::min(c + block, channels)}, sums, long_sums);
      }
    }
    long_sums.finish();
  }
}

template <class W>
void Repair<W>::add_block(Offsets positions, int64_t phase, Range<int64_t> channels, W* sums,
                          LongSums<W>& long_sums) const {
  const Box taps = tiles.kernel_taps_of(phase).along(kChannel, channels.begin, channels.size());
  const Box first_window = tiles.window_of(phase).along(kChannel, channels.begin, channels.size());
  const Index stride = interleaved_strides(taps.size, channels.size());
  // Most repairs are in corners, where few taps reach the image. The others' weights are left out.
  Box live{};
  for (size_t i = 0; i < positions.size(); ++i) {
    const Index at = unflatten(positions[i], size);
    Box window = first_window;
    for (int axis : kSpatial) window.begin[axis] += at[axis];
    const Box sample = box.along(kOuter, box.begin[kOuter] + at[kOuter], 1).along(kChannel, 0, 1);
    window = tiles.elements_of(sample, phase, true)[window];
    gather(source, window, view_of(memory.source + i * stride[kOuter], taps.size, stride),
           operands.source_padding);
    live =
        hull(live, operands.source_padding.is_zeros() ? source.inside(window) : Box{{}, taps.size});
  }
  Box terms = live;
  for (int axis : kSpatial) {
    if (!operands.backward_data) break;  // which meets the taps in reverse
    terms.begin[axis] += live.size[axis] - 1, terms.step[axis] = -1;
    live.begin[axis] = taps.size[axis] - 1 - terms.begin[axis];
  }

  // Each product is a single run, so that leaving out zeros does not change how a sum is rounded.
  const int64_t width = box.size[kChannel], step = kRun / volume(tiles.taps());
  const Box rows{{}, with(kOnes, kOuter, positions.size())};
  PanelProduct<W> product{.stage = memory.source,
                          .rows = offsets_of(rows, stride, memory.rows),
                          .panel = memory.panels,
                          .sum_rows = offsets_of(rows, {width}, memory.sum_rows).data()};
  for (int64_t c = 0; c < channels.size(); c += step) {
    long_sums.expect(1);
    if (volume(live.size) == 0) continue;
    const int64_t count = std::min(step, channels.size() - c);
    product.terms = offsets_of(terms.along(kChannel, c, count), stride, memory.terms);
    for (int64_t j = 0; j < width; j += kPanelWidth<W>) {
      product.width = std::min<int64_t>(kPanelWidth<W>, width - j);
      product.sums = sums + j;
      const Box panel = taps[live.along(kChannel, c, count)];
      gather_panel(weights, panel.along(kOuter, box.begin[kChannel] + j, product.width),
                   memory.panels);
      multiply(product);
    }
  }
}

template struct Repair<float>;
template struct Repair<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
