// Forward and backward-data by Winograd's method: for each point, one matrix product
//
//   sums[tile, channel] = sum over terms of  source[tile, term] * panel[term, channel]
//
// where a term is a source channel and a depth tap. The guard watches the source go by, and the
// positions that it refuses are computed again before the epilogue.
//
// Layout   any mixture of orders. Weights are transformed into panels: beforehand if there is
//          scratch and it pays, else by each item as it goes.
// Threads  share out (group, box of tiles, range of channels), and backward-data's phases, which
//          make different targets. The forward pass sums over its phases.
#include <atomic>
#include <cmath>
#include <utility>

#include "cpu/conv/epilogue.h"
#include "cpu/conv/winograd/data_guard.h"
#include "cpu/conv/winograd/repair.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

template <class W>
class DataPass {
 public:
  DataPass(const ConvProblem& p, const ConvData& data)
      : p_(p),
        operands_(p, data),
        results_(p, operands_),
        tiles_(p),
        boxes_(with(tiles_.total(), kChannel, operands_.weights(0, p.groups).size[kOuter])),
        blocks_(with(kOnes, kChannel, operands_.weights(0, p.groups).size[kChannel])),
        target_phases_(operands_.backward_data ? tiles_.phases() : 1) {
    choose_sizes();
  }

  size_t scratch_size() const {
    const size_t size =
        round_up(packed_blocks() * packed_block_size() * sizeof(W), kWorkspaceAlignment);
    // Weights that come from beyond the caches cost more than transforming them again.
    const bool pays = positions(boxes_.counts()) > 2 && size <= size_t{16} << 20;
    return pays && size <= p_.scratch_limit ? size : 0;
  }

  bool run(const Context& context) {
    const std::optional<FilterSummary> filters = summarize_filters<W>(p_, operands_, tiles_);
    if (!filters) return false;
    filters_ = *filters;
    if (!probe()) return false;
    if (scratch_size()) pack_all(reinterpret_cast<W*>(context.scratch));
    balance([&] { return items(); }, [&] { return nanoseconds<W>(products()); },
            [&] { return positions(boxes_.size) > 24 && tiles_.halve(boxes_); });
    const int64_t boxes = boxes_.count();
    parallel_items(items(), nanoseconds<W>(products()), [&](int64_t item, std::byte* memory) {
      const int64_t box = item / target_phases_;
      make(box / boxes, boxes_[box % boxes], item % target_phases_,
           *reinterpret_cast<Memory<W>*>(memory));
    });
    return true;
  }

 private:
  static constexpr int64_t kPanel = kPanelWidth<W>;

  // ---- Planning ----

  int64_t items() const { return p_.groups * boxes_.count() * target_phases_; }
  double products() const {
    return 1.0 * volume(boxes_.size) * tiles_.points() * tiles_.taps()[kDepth] *
           blocks_.total[kChannel] * (tiles_.phases() / target_phases_);
  }
  int64_t terms() const { return blocks_.size[kChannel] * tiles_.taps()[kDepth]; }

  void choose_sizes() {
    const auto too_large = [&](int64_t point_stride) {
      return point_stride * tiles_.points() > Memory<W>::kSize;
    };
    const auto fewer_tiles = [&](int64_t above) {
      return positions(boxes_.size) > above && tiles_.halve(boxes_);
    };
    const auto fewer_channels = [&](int64_t above) {
      return boxes_.size[kChannel] > std::max(above, kPanel) && (boxes_.halve(kChannel, kPanel), 1);
    };
    const auto source_too_large = [&](int64_t channels) {
      return too_large(Points<W>::in(nullptr, with(tiles_.read_by(boxes_.size), kChannel, channels))
                           .point_stride);
    };
    while (fewer_channels(Memory<W>::kChannels));
    while (fewer_tiles(std::min<int64_t>(256, Memory<W>::kPositions / tiles_.points())));
    while (too_large(Points<W>::in(nullptr, boxes_.size).point_stride) &&
           (fewer_channels(128) || fewer_tiles(40) || fewer_channels(0) || fewer_tiles(0)));
    while (source_too_large(16) && fewer_tiles(0));
    while (items() < kEnoughItems / 2 && nanoseconds<W>(products()) > 20e3 &&
           (fewer_tiles(48) || fewer_channels(64) || fewer_tiles(24) || fewer_channels(32)));
    while (source_too_large(blocks_.size[kChannel]) || terms() > kMaxTerms ||
           too_large(spread(terms() * kPanel, sizeof(W)))) {
      blocks_.halve(kChannel, 16);
    }
  }

  // ---- Weights ----

  // Packed weights are [group][phase][block][point][panel][term][channel of the panel].
  int64_t packed_blocks() const { return p_.groups * tiles_.phases() * blocks_.count(); }
  int64_t packed_point_stride() const {
    return spread(round_up(boxes_.total[kChannel], kLanes<W>) * terms(), sizeof(W));
  }
  int64_t packed_block_size() const { return tiles_.points() * packed_point_stride(); }
  int64_t panel_width(int64_t first) const {
    return std::min(kPanel, round_up(boxes_.total[kChannel] - first, kLanes<W>));
  }

  // Transforms the weights of one panel of the `index`-th packed block.
  void pack(int64_t index, int64_t first, W* panel, int64_t point_stride, W* taps) const {
    const int64_t blocks = blocks_.count(), width = panel_width(first);
    const Box block = blocks_[index % blocks];
    const Box box = tiles_.taps_of(index / blocks % tiles_.phases())
                        .along(kOuter, first, width)
                        .along(kChannel, block.begin[kChannel], block.size[kChannel]);
    const int64_t length = box.size[kChannel] * box.size[kDepth] * width;
    const int64_t pitch = spread(length, sizeof(W));
    Runs<W> runs{taps, box.size[kWidth] * pitch, pitch};
    const Index stride{1, box.size[kDepth] * width, width, runs.row_stride, pitch};
    gather(operands_.weights(index / blocks / tiles_.phases(), p_.groups), box,
           view_of(taps, box.size, stride));
    if (operands_.backward_data) {  // which meets the taps in reverse
      runs = {taps + (box.size[kHeight] * box.size[kWidth] - 1) * pitch, -runs.row_stride, -pitch};
    }
    tiles_.transform(Matrix::kTapsToPoints, runs, tiles_.runs_of_points(panel, point_stride),
                     length);
  }

  void pack_all(W* scratch) {
    packed_ = scratch;
    const int64_t panels = ceil_div(boxes_.total[kChannel], kPanel);
    parallel_items(packed_blocks() * panels, 0.1 * tiles_.points() * terms() * kPanel,
                   [&](int64_t item, std::byte* memory) {
                     const int64_t index = item / panels, first = item % panels * kPanel;
                     pack(index, first, packed_ + index * packed_block_size() + first * terms(),
                          packed_point_stride(), reinterpret_cast<Memory<W>*>(memory)->taps);
                   });
  }

  // ---- One item ----

  // The phases whose sums make one phase of the targets.
  Range<int64_t> phases_of(int64_t target_phase) const {
    return {target_phase, target_phase + tiles_.phases() / target_phases_};
  }

  // Whether the guard admits most of a few tiles, spread over the pass. If not, repairs would cost
  // more than the transforms save.
  bool probe() const {
    const Index total = with(tiles_.total(), kChannel, p_.groups * target_phases_);
    const int64_t count = std::min<int64_t>(ceil_div(volume(total), 16), 8);
    const int64_t channels = round_up(blocks_.total[kChannel], kLanes<W>);
    std::atomic<int64_t> refused = 0;
    parallel_items(count, 20.0 * channels * tiles_.phases(), [&](int64_t i, std::byte* bytes) {
      auto& memory = *reinterpret_cast<Memory<W>*>(bytes);
      Box tile{{}, with(kOnes, kChannel, channels)};
      for (int axis = 0; axis < kAxes; ++axis) {
        constexpr double kIrrational[] = {0.618034, 0.414214, 0.732051, 0.236068, 0.645751};
        tile.begin[axis] = std::fmod(0.5 + i * kIrrational[axis], 1) * total[axis];
      }
      const int64_t which = std::exchange(tile.begin[kChannel], 0),
                    target_phase = which % target_phases_;
      const View source = operands_.source().part(kChannel, which / target_phases_, p_.groups);
      DataGuard<W> guard(tiles_, filters_, tile, memory);
      for (auto [phase, end] = phases_of(target_phase); phase < end; ++phase) {
        tiles_.for_each_plane(tile, phase, true, memory.stage, [&](const Plane& plane) {
          gather(source, plane.box, plane.stage, operands_.source_padding);
          guard.measure(plane);
        });
        guard.end_phase(phase);
      }
      refused += guard.refused(operands_.target(), target_phase).size();
    });
    return 3 * refused <= count * volume(tiles_.outputs());
  }

  void make(int64_t group, Box box, int64_t target_phase, Memory<W>& memory) const {
    box.size[kChannel] = round_up(box.size[kChannel], kLanes<W>);
    const Points<W> sums = Points<W>::in(memory.sums, box.size);
    DataGuard<W> guard(tiles_, filters_, box, memory);
    const Results results = results_.part(group, p_.groups);
    Box targets = tiles_.elements_of(box, target_phase, false);
    targets.size[kOuter] = ceil_div(box.size[kOuter] * p_.batch, boxes_.total[kOuter]);
    results.list_lines(targets, false, memory.prefetches);
    for (auto [phase, end] = phases_of(target_phase); phase < end; ++phase) {
      for (int64_t block = 0, blocks = blocks_.count(); block < blocks; ++block) {
        if (should_stop()) return;
        const bool is_last = phase + 1 == end && block + 1 == blocks;
        add_block(group, box, phase, block, phase == target_phase && block == 0, sums, guard,
                  is_last, memory);
      }
      guard.end_phase(phase);
    }

    const Offsets refused = guard.refused(results.tensor(), target_phase);
    Repair<W>{tiles_,
              operands_,
              operands_.source().part(kChannel, group, p_.groups),
              operands_.weights(group, p_.groups),
              box,
              phases_of(target_phase),
              guard.size(),
              memory}
        .run(refused);
    const Index stride = planar_strides(guard.size(), 0);
    tiles_.for_each_plane(box, target_phase, false, memory.stage, [&](const Plane& plane) {
      tiles_.transform(Matrix::kPointsToOutputs, plane, box.size, sums);
      const int64_t corner = dot(plane.at, stride);
      auto at = std::ranges::lower_bound(refused, corner);
      for (; at != refused.end() && *at < corner + stride[kDepth]; ++at) {
        const Index position{0, 0, 0, (*at - corner) / stride[kHeight],
                             (*at - corner) % stride[kHeight]};
        std::copy_n(memory.taps + (at - refused.begin()) * box.size[kChannel] + plane.at[kChannel],
                    plane.box.size[kChannel], memory.stage + dot(position, plane.stage.stride));
      }
      results.store(plane.box, plane.stage);
    });
  }

  void add_block(int64_t group, const Box& box, int64_t phase, int64_t block_index, bool overwrite,
                 const Points<W>& sums, DataGuard<W>& guard, bool is_last,
                 Memory<W>& memory) const {
    const int64_t first = box.begin[kChannel], width = box.size[kChannel];
    const int64_t index = (group * tiles_.phases() + phase) * blocks_.count() + block_index;
    const Box block = blocks_[block_index];
    const Box read =
        box.along(kChannel, block.begin[kChannel], round_up(block.size[kChannel], kLanes<W>));
    const Points<W> source = Points<W>::in(memory.source, tiles_.read_by(read.size));
    const View image = operands_.source().part(kChannel, group, p_.groups);
    tiles_.for_each_plane(read, phase, true, memory.stage, [&](const Plane& plane) {
      gather(image, plane.box, plane.stage, operands_.source_padding);
      guard.measure(plane);
      tiles_.transform(Matrix::kInputsToPoints, plane, box.size, source);
    });

    const Box rows{{}, with(box.size, kChannel, 1)};
    PanelProduct<W> product{.sum_rows = offsets_of(rows, sums.stride, memory.sum_rows).data(),
                            .overwrite = overwrite,
                            .prefetches = is_last ? &memory.prefetches : nullptr};
    const int64_t depth = tiles_.taps()[kDepth];
    Box terms{{}, with(block.size, kDepth, depth)};
    if (operands_.backward_data) terms.begin[kDepth] = depth - 1, terms.step[kDepth] = -1;
    product.rows = offsets_of(rows, source.stride, memory.rows);
    product.terms = offsets_of(terms, source.stride, memory.terms);

    // Weights that are ready are taken point by point, which reads the source only once.
    const int64_t span = packed_ ? width : kPanel;
    const int64_t point_stride =
        packed_ ? packed_point_stride() : spread(this->terms() * kPanel, sizeof(W));
    for (int64_t begin = 0; begin < width; begin += span) {
      const W* panels = memory.panels;
      if (packed_) panels = packed_ + index * packed_block_size() + first * this->terms();
      if (!packed_) pack(index, first + begin, memory.panels, point_stride, memory.taps);
      for (int64_t point = 0; point < tiles_.points(); ++point) {
        product.stage = source.data + point * source.point_stride;

        for (int64_t j = begin; j < std::min(width, begin + span); j += kPanel) {
          product.panel = panels + point * point_stride + (j - begin) * this->terms();
          product.width = panel_width(first + j);
          product.sums = sums.data + point * sums.point_stride + j;
          multiply(product);
        }
      }
    }
  }

  const ConvProblem& p_;
  const Operands operands_;
  const Results results_;
  const Tiles tiles_;
  Grid boxes_;   // of one group's tiles and target channels
  Grid blocks_;  // of its source channels
  const int64_t target_phases_;
  FilterSummary filters_;
  W* packed_ = nullptr;
};

}  // namespace

size_t data_scratch_size(const ConvProblem& p) {
  return with_wide_type(p.dtype, [&]<class W>() { return DataPass<W>(p, {}).scratch_size(); });
}

bool run_data(const ConvProblem& p, const ConvData& data, const Context& context) {
  return with_wide_type(p.dtype, [&]<class W>() { return DataPass<W>(p, data).run(context); });
}

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
