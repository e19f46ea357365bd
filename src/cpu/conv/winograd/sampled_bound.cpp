#include "cpu/conv/winograd/sampled_bound.h"

#include <atomic>
#include <numeric>

#include "core/elementwise/math.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

constexpr int64_t kMaxTiles = 16;  // in a box

template <class W>
Index gather_magnitudes(const View& image, const Box& box, const Padding& padding, W* stage) {
  const Index stride = interleaved_strides(box.size, box.size[kChannel]);
  gather(image, box, view_of(stage, box.size, stride), padding);
  for (W *at = stage, *end = stage + volume(box.size); at < end; at += kLanes<W>)
    store(at, math::absolute(load(at)));
  return stride;
}

}  // namespace

template <class W>
bool sample_reaches(const ConvProblem& p, const Operands& operands, const Tiles& tiles,
                    double share, const ChannelFactor& factor) {
  constexpr int64_t kPanel = kPanelWidth<W>, kRoom = Memory<W>::size_in(kLeastTileBytes<W>);
  static_assert(kMaxTiles * kMaxPoints * kMaxPoints * kMaxTaps * kSlice + kLanes<W> <= kRoom);
  static_assert(Memory<W>::kOffsets * kPanel <= kRoom);
  Grid boxes(tiles.total());
  const int64_t most_tiles = std::min(kMaxTiles, volume(boxes.total) / 48);
  while ((boxes.size[kOuter] > 1 || volume(boxes.size) > most_tiles) && tiles.halve(boxes));
  // Steps of the golden ratio spread the sample evenly, and these meet no box twice.
  const int64_t count = boxes.count(), limit = share * count;
  int64_t step = 0.618 * count;
  while (std::gcd(step, count) > 1) ++step;

  Grid blocks({p.group_filters(), p.group_channels(), 1, 1, 1});
  int64_t& channels = blocks.size[kChannel];
  blocks.size[kOuter] = kPanel, channels = kSlice;
  while (channels * volume(tiles.taps()) > Memory<W>::kOffsets) channels /= 2;
  const auto items = [&] { return p.groups * tiles.phases() * blocks.count(); };
  const auto cost = [&] {
    return nanoseconds<W>(1.0 * limit * volume(boxes.size) * volume(tiles.outputs()) *
                          volume(blocks.size) * volume(tiles.taps()));
  };
  balance(items, cost, [&] { return channels > 16 && (channels /= 2); });

  std::atomic<bool> all = true;
  parallel_items(items(), cost(), [&](int64_t item, std::byte* tile) {
    Memory<W>& memory = Memory<W>::in(tile, p);
    const Index at = unflatten(item, {1, 1, p.groups, tiles.phases(), blocks.count()});
    const int64_t group = at[2], phase = at[3];
    const Box block = blocks[at[4]];
    const int64_t width = round_up(block.size[kOuter], kLanes<W>);
    const Box rows{{}, with(tiles.kernel_taps_of(phase).size, kChannel, block.size[kChannel])};
    const int32_t taps = positions(rows.size);
    W of_x[kSlice], of_y[kPanel] = {};
    for (int64_t c = 0; c < block.size[kChannel]; ++c)
      of_x[c] = factor(group, phase, block.begin[kChannel] + c);
    for (int64_t f = 0; f < block.size[kOuter]; ++f)
      of_y[f] = factor(group, kY, block.begin[kOuter] + f);

    // The sums only grow, so a row that has enough takes no further part.
    int32_t* const open = memory.refused;
    size_t left = volume(rows.size);
    std::iota(open, open + left, 0);
    const auto has_reached = [&](int32_t row) {
      const W *sums = memory.sums + row * width, scale = of_x[row / taps];
      auto reached = Vector<W>{} == 0;
      for (int64_t j = 0; j < width; j += kLanes<W>)
        reached &= load(sums + j) >= scale * load(of_y + j);
      return sum_of_lanes(reached) == -kLanes<W>;
    };
    for (int64_t i = 0, b = count / 2; left > 0; ++i, b = (b + step) % count) {
      if (i >= limit || !all || should_stop()) return void(all = false);
      const Box box = boxes[b], read{box.begin, tiles.read_by(box.size)};
      const Box x = tiles.elements_of(read, phase, true), y = tiles.elements_of(box, phase, false);
      const Index stride =
          gather_magnitudes(operands.x.part(kChannel, group, p.groups),
                            x.along(kChannel, block.begin[kChannel], block.size[kChannel]),
                            operands.source_padding, memory.source);
      gather_magnitudes(operands.y.part(kChannel, group, p.groups),
                        y.along(kChannel, block.begin[kOuter], width), {}, memory.panels);
      const Offsets all_rows = offsets_of(rows, stride, memory.rows);
      for (size_t k = 0; k < left; ++k)
        memory.rows[k] = all_rows[open[k]], memory.sum_rows[k] = open[k] * width;
      multiply(PanelProduct<W>{.stage = memory.source,
                               .rows = all_rows.first(left),
                               .terms = offsets_of({{}, y.size}, stride, memory.terms),
                               .panel = memory.panels,
                               .width = width,
                               .sums = memory.sums,
                               .sum_rows = memory.sum_rows,
                               .overwrite = i == 0});
      left = std::remove_if(open, open + left, has_reached) - open;
    }
  });
  return all;
}

template bool sample_reaches<float>(const ConvProblem&, const Operands&, const Tiles&, double,
                                    const ChannelFactor&);
template bool sample_reaches<double>(const ConvProblem&, const Operands&, const Tiles&, double,
                                     const ChannelFactor&);

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
