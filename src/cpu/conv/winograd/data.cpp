// Forward and backward-data by Winograd's method: for each point, one matrix product
//
//   sums[tile, channel] = sum over terms of  source[tile, term] * panel[term, channel]
//
// where a term is a depth tap and a source channel. The guard watches the source go by, and the
// positions that it refuses are computed again before the epilogue.
//
// Layout   any mixture of orders. Weights are transformed into panels: beforehand if there is
//          scratch and it pays, else by each item as it goes.
//          Planes of zero padding are neither transformed nor multiplied.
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
      : operands_(p, data),
        p_(operands_.drop_dead_taps(p, kDepth)),
        results_(p, operands_),
        tiles_(p_),
        boxes_(with(tiles_.total(), kChannel, operands_.weights(0, p.groups).size[kOuter])),
        blocks_(with(kOnes, kChannel, operands_.weights(0, p.groups).size[kChannel])),
        target_phases_(operands_.backward_data ? tiles_.phases() : 1) {
    choose_sizes();
  }

  size_t scratch_size() const {
    const size_t size =
        round_up(packed_blocks() * packed_block_size() * sizeof(W), kWorkspaceAlignment);
    return packs_once() && size <= p_.scratch_limit ? size : 0;
  }

  bool run(const Context& context) {
    const std::optional<FilterSummary> filters = summarize_filters<W>(p_, operands_, tiles_);
    if (!filters) return false;
    filters_ = *filters;
    if (!probe()) return false;
    if (scratch_size()) pack_all(reinterpret_cast<W*>(context.scratch));
    balance([&] { return items(); }, [&] { return nanoseconds<W>(products()); },
            [&] {
              return (packed_ && fewer_tiles(48)) || fewer_channels(64) || fewer_tiles(24) ||
                     fewer_channels(32);
            });
    parallel_for(items(), nanoseconds<W>(products()),
                 [&](int64_t i, int64_t end, std::byte* memory) {
                   for (; i < end; ++i) make(i, i + 1 < end, Memory<W>::in(memory, p_));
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

  bool packs_once() const {
    const double weights = 1.0 * p_.groups * tiles_.phases() * tiles_.taps()[kDepth] *
                           boxes_.total[kChannel] * blocks_.total[kChannel];
    return transforms_once(weights * tiles_.points() * sizeof(W), positions(boxes_.total));
  }

  bool fewer_tiles(int64_t above) { return positions(boxes_.size) > above && tiles_.halve(boxes_); }
  bool fewer_channels(int64_t above) {
    return boxes_.size[kChannel] > std::max(above, kPanel) && (boxes_.halve(kChannel, kPanel), 1);
  }

  void choose_sizes() {
    const auto too_large = [&](int64_t point_stride) {
      return point_stride * tiles_.points() > Memory<W>::size_in(tile_size(p_));
    };
    const auto source_too_large = [&](int64_t channels) {
      return too_large(Points<W>::in(nullptr, with(tiles_.read_by(boxes_.size), kChannel, channels))
                           .point_stride);
    };
    // Fewer channels repeat the source's transform, and fewer tiles the weights', unless those are
    // ready. A strided pass has few taps in a phase, which are quickly transformed.
    const int64_t wide = packs_once() || target_phases_ > 1 ? 128 : 64;
    while (fewer_channels(Memory<W>::kChannels));
    while (fewer_tiles(std::min<int64_t>(256, Memory<W>::kPositions / tiles_.points())));
    while (too_large(Points<W>::in(nullptr, boxes_.size).point_stride) &&
           (fewer_channels(wide) || fewer_tiles(40) || fewer_channels(0) || fewer_tiles(0)));
    while (source_too_large(16) && fewer_tiles(0));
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

  // The weights of some target channels in the `index`-th packed block, within their group.
  Box weights_in(int64_t index, int64_t first, int64_t width) const {
    const int64_t blocks = blocks_.count();
    const Box block = blocks_[index % blocks];
    return tiles_.taps_of(index / blocks % tiles_.phases())
        .along(kOuter, first, width)
        .along(kChannel, block.begin[kChannel], block.size[kChannel]);
  }

  // Transforms one panel of them, or only its source channels in `slice`.
  void pack(int64_t index, int64_t first, const Box& slice, W* panel, int64_t point_stride,
            W* taps) const {
    const int64_t blocks = blocks_.count(), width = panel_width(first);
    const Box whole = weights_in(index, first, width);
    const int64_t skipped = slice.begin[kChannel], channels = whole.size[kChannel];
    if (skipped >= channels) return;
    const Box own = whole.along(kChannel, whole.begin[kChannel] + skipped,
                                std::min(slice.size[kChannel], channels - skipped));
    // Every other tap of a row would be moved one by one. With the rows between, the taps are
    // evenly spaced, and can be transposed in vectors.
    const View& w = operands_.w;
    const bool has_all_rows = w.stride[kWidth] == 1 && w.size[kWidth] % 2 == 0 &&
                              own.step[kWidth] == 2 && own.step[kHeight] == 2 &&
                              w.size[kHeight] % 2 == 0 &&
                              w.size[kHeight] <= points_for(own.size[kHeight]);
    Box box = own;
    if (has_all_rows) box = box.along(kHeight, 0, w.size[kHeight]), box.step[kHeight] = 1;
    const int64_t length = box.size[kChannel] * width;
    const int64_t pitch = spread(box.size[kDepth] * length, sizeof(W)),
                  row = box.size[kWidth] * pitch;
    gather(operands_.weights(index / blocks / tiles_.phases(), p_.groups), box,
           view_of(taps, box.size, {1, width, length, row, pitch}));
    Runs<W> runs{taps, row, pitch};
    if (has_all_rows) runs = {taps + own.begin[kHeight] * row, 2 * row, pitch};
    if (operands_.backward_data) {  // which meets the taps in reverse
      runs.data += (own.size[kHeight] - 1) * runs.row_stride + row - pitch;
      runs.row_stride *= -1, runs.column_stride *= -1;
    }
    for (int64_t d = 0; d < box.size[kDepth]; ++d, runs.data += length) {
      W* const to = panel + (d * channels + skipped) * width;
      tiles_.transform(Matrix::kTapsToPoints, runs, tiles_.runs_of_points(to, point_stride),
                       length);
    }
  }

  void pack_all(W* scratch) {
    packed_ = scratch;
    const int64_t panels = ceil_div(boxes_.total[kChannel], kPanel);
    const Grid slices = slices_to_pack(blocks_.size, packed_blocks() * panels);
    const Index counts{1, 1, packed_blocks(), panels, slices.count()};
    const double cost = 0.3 * tiles_.points() * terms() * kPanel / slices.count();
    parallel_items(volume(counts), cost, [&](int64_t item, std::byte* memory) {
      const Index at = unflatten(item, counts);
      const int64_t index = at[2], first = at[3] * kPanel;
      pack(index, first, slices[at[4]], packed_ + index * packed_block_size() + first * terms(),
           packed_point_stride(), Memory<W>::in(memory, p_).taps);
    });
  }

  // ---- One item ----

  // The phases whose sums make one phase of the targets.
  Range<int64_t> phases_of(int64_t target_phase) const {
    return {target_phase, target_phase + tiles_.phases() / target_phases_};
  }

  // Whether the guard admits five sixths of a few tiles, spread over the pass. If not, repairs
  // would cost more than the transforms save. If it refuses much of any, a larger sample decides.
  bool probe() const {
    const int64_t total = volume(tiles_.total()) * p_.groups * target_phases_;
    const int64_t few = std::min<int64_t>(ceil_div(total, 16), 8), each = volume(tiles_.outputs());
    const int64_t refused = count_refused(0, few), more = std::min(4 * few, total);
    return 4 * refused <= each || 6 * (refused + count_refused(few, more - few)) <= more * each;
  }

  // The positions that it refuses in some tiles of an evenly spread sequence.
  int64_t count_refused(int64_t first, int64_t count) const {
    const Index total = with(tiles_.total(), kChannel, p_.groups * target_phases_);
    const int64_t channels = round_up(blocks_.total[kChannel], kLanes<W>);
    std::atomic<int64_t> refused = 0;
    parallel_items(count, 20.0 * channels * tiles_.phases(), [&](int64_t i, std::byte* bytes) {
      auto& memory = Memory<W>::in(bytes, p_);
      Box tile{{}, with(kOnes, kChannel, channels)};
      for (int axis = 0; axis < kAxes; ++axis) {
        constexpr double kIrrational[] = {0.618034, 0.414214, 0.732051, 0.236068, 0.645751};
        tile.begin[axis] = std::fmod(0.5 + (first + i) * kIrrational[axis], 1) * total[axis];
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
    return refused;
  }

  struct Item {
    int64_t group;
    Box box;
    int64_t target_phase;
  };
  Item item(int64_t index) const {
    const int64_t box = index / target_phases_, boxes = boxes_.count();
    return {box / boxes, boxes_[box % boxes], index % target_phases_};
  }

  // `goes_on` says that this thread will also make the next item.
  void make(int64_t index, bool goes_on, Memory<W>& memory) const {
    const Item own = item(index);
    const int64_t group = own.group, target_phase = own.target_phase;
    Box box = own.box;
    box.size[kChannel] = round_up(box.size[kChannel], kLanes<W>);
    const Points<W> sums = Points<W>::in(memory.sums, box.size);
    DataGuard<W> guard(tiles_, filters_, box, memory);
    const Results results = results_.part(group, p_.groups);
    const Box targets = tiles_.hull_of(box, target_phase, false);
    for (auto [phase, end] = phases_of(target_phase); phase < end; ++phase) {
      for (int64_t block = 0, blocks = blocks_.count(); block < blocks; ++block) {
        if (should_stop()) return;
        const bool is_last = phase + 1 == end && block + 1 == blocks;
        memory.prefetches.clear();
        if (is_last) results.list_lines(targets, false, memory.prefetches);
        if (block + 1 < blocks) list_lines(group, box, phase, block + 1, memory.prefetches);
        if (is_last && goes_on) {
          const Item next = item(index + 1);
          list_lines(next.group, next.box, next.target_phase, 0, memory.prefetches);
        }
        add_block(group, box, phase, block, phase == target_phase && block == 0, sums, guard,
                  memory);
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

  // Queues what a box will load for a block.
  void list_lines(int64_t group, const Box& box, int64_t phase, int64_t block,
                  PrefetchQueue& queue) const {
    const Box weights =
        weights_in(phase * blocks_.count() + block, box.begin[kChannel], box.size[kChannel]);
    // Under a stride in depth they lie in too many short runs to be worth listing.
    if (!packed_ && is_large(operands_.w) && weights.step[kDepth] == 1)
      queue.append(operands_.weights(group, p_.groups), weights);
    if (!is_large(operands_.source())) return;
    const Box read = box.along(kChannel, weights.begin[kChannel], weights.size[kChannel]);
    queue.append(operands_.source().part(kChannel, group, p_.groups),
                 tiles_.hull_of(read, phase, true));
  }

  // The planes of the source that a box reads and that can hold terms, counted from its corner.
  Range<int64_t> live_planes(const Box& box, int64_t phase) const {
    const Box planes = tiles_.elements_of({box.begin, tiles_.read_by(box.size)}, phase, true);
    // With dilation, they would differ from one subgrid to the next.
    if (!operands_.source_padding.is_zeros() || p_.window.depth().dilation > 1)
      return {0, planes.size[kDepth]};
    return steps_inside(planes.begin[kDepth], planes.step[kDepth], planes.size[kDepth],
                        operands_.source().size[kDepth]);
  }

  void add_block(int64_t group, const Box& box, int64_t phase, int64_t block_index, bool overwrite,
                 const Points<W>& sums, DataGuard<W>& guard, Memory<W>& memory) const {
    const int64_t first = box.begin[kChannel], width = box.size[kChannel];
    const int64_t index = (group * tiles_.phases() + phase) * blocks_.count() + block_index;
    const Box block = blocks_[block_index];
    const Box read =
        box.along(kChannel, block.begin[kChannel], round_up(block.size[kChannel], kLanes<W>));
    const Points<W> source = Points<W>::in(memory.source, tiles_.read_by(read.size));
    const View image = operands_.source().part(kChannel, group, p_.groups);
    const Range<int64_t> live = live_planes(box, phase);
    tiles_.for_each_plane(read, phase, true, memory.stage, [&](const Plane& plane) {
      if (plane.at[kDepth] < live.begin || plane.at[kDepth] >= live.end) return;
      gather(image, plane.box, plane.stage, operands_.source_padding);
      guard.measure(plane);
      tiles_.transform(Matrix::kInputsToPoints, plane, box.size, source);
    });

    // Weights that are ready are taken point by point, which reads the source only once.
    const int64_t span = packed_ ? width : kPanel, channels = block.size[kChannel];
    const int64_t point_stride =
        packed_ ? packed_point_stride() : spread(terms() * kPanel, sizeof(W));
    PanelProduct<W> product{.overwrite = overwrite, .prefetches = &memory.prefetches};
    for (int64_t begin = 0; begin < width; begin += span) {
      const W* panels = memory.panels;
      if (packed_) panels = packed_ + index * packed_block_size() + first * terms();
      if (!packed_)
        pack(index, first + begin, {{}, block.size}, memory.panels, point_stride, memory.taps);
      for_each_slab(box.size[kDepth], live, [&](Range<int64_t> planes, Range<int64_t> taps) {
        const Box rows =
            Box{{}, with(box.size, kChannel, 1)}.along(kDepth, planes.begin, planes.size());
        product.rows = offsets_of(rows, source.stride, memory.rows);
        product.sum_rows = offsets_of(rows, sums.stride, memory.sum_rows).data();
        const auto plane_of = [&](int64_t t) {
          return flipped(taps.begin + t) * source.stride[kDepth];
        };
        product.terms = Table(memory.terms, 0)
                            .repeat(with(kOnes, kChannel, channels), source.stride)
                            .repeat(taps.size(), plane_of);
        for (int64_t point = 0; point < tiles_.points(); ++point) {
          product.stage = source.data + point * source.point_stride;
          for (int64_t j = begin; j < std::min(width, begin + span); j += kPanel) {
            product.width = panel_width(first + j);
            product.panel = panels + point * point_stride + (j - begin) * terms() +
                            taps.begin * channels * product.width;
            product.sums = sums.data + point * sums.point_stride + j;
            multiply(product);
          }
        }
      });
    }
  }

  // Between a depth tap and the plane that it reads, counted from a target's first.
  int64_t flipped(int64_t tap) const {
    return operands_.backward_data ? tiles_.taps()[kDepth] - 1 - tap : tap;
  }

  // Calls visit(planes, taps) for each run of a box's planes whose depth taps on the `live` planes
  // of the source are the same. The other taps would only multiply zero padding.
  template <class Visit>
  void for_each_slab(int64_t count, Range<int64_t> live, Visit visit) const {
    const int64_t depth = tiles_.taps()[kDepth];
    const auto reach = [&](int64_t plane) {
      const int64_t end = std::clamp<int64_t>(live.end - plane, 0, depth);
      return std::pair(std::clamp<int64_t>(live.begin - plane, 0, end), end);
    };
    for (int64_t plane = 0, next = 0; plane < count; plane = next) {
      while (next < count && reach(next) == reach(plane)) ++next;
      const auto [begin, end] = reach(plane);
      visit(Range{plane, next},
            operands_.backward_data ? Range{depth - end, depth - begin} : Range{begin, end});
    }
  }

  Operands operands_;
  const ConvProblem p_;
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
