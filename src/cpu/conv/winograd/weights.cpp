// Backward-weight by Winograd's method: for each point, one matrix product
//
//   sums[(channel, depth tap), filter] = sum over tiles of  source[tile, row] * panel[tile, filter]
//
// Layout   any mixture of orders. y is transformed straight into panels.
// Scratch  the chunks, and then the guard's sums for each channel. Without room for them,
//          nothing is admitted.
// Threads  share out (chunk of the tiles, group, phase, block of channels and filters).
#include <atomic>

#include "cpu/conv/long_sums.h"
#include "cpu/conv/weight_chunks.h"
#include "cpu/conv/winograd/weight_guard.h"

namespace pyconv::cpu::PYCONV_ISA::winograd {
namespace {

template <class W>
class WeightPass {
 public:
  WeightPass(const ConvProblem& p, const ConvData& data)
      : p_(p),
        operands_(p, data),
        tiles_(p),
        boxes_(tiles_.total()),
        blocks_({p.group_filters(), p.group_channels(), 1, 1, 1}),
        // What w held before is needed again if the guard refuses the pass.
        chunks_(p, operands_, p.epilogue.accumulate) {
    choose_sizes();
  }

  size_t scratch_size() const {
    const size_t size = chunks_.scratch_size() + guard_size(chunks_.count());
    return size <= p_.scratch_limit ? size : 0;
  }

  bool run(const Context& context) const {
    if (!scratch_size()) return false;
    const Guard guard(p_, operands_, tiles_, chunks_.count(),
                      context.scratch + chunks_.scratch_size());
    if (!guard.probe()) return false;
    std::atomic<bool> finite = true;
    const Index counts{chunks_.count(), p_.groups, 1, tiles_.phases(), blocks_.count()};
    parallel_items(items(), nanoseconds<W>(products()), [&](int64_t index, std::byte* memory) {
      const auto [chunk, group, _, phase, block] = unflatten(index, counts);
      const Item item{chunk, group, phase, blocks_[block]};
      if (finite && !make(context, guard, item, Memory<W>::in(memory, p_))) finite = false;
    });
    if (!finite || !guard.admits(volume(boxes_.size))) return false;
    chunks_.finish(context);
    return true;
  }

 private:
  static constexpr int64_t kPanel = kPanelWidth<W>;
  using Guard = WeightGuard<W>;

  struct Item {
    int64_t chunk, group, phase;
    Box block;
  };

  size_t guard_size(int64_t chunks) const { return Guard::scratch_size(p_, tiles_, chunks); }
  int64_t items() const { return chunks_.count() * p_.groups * tiles_.phases() * blocks_.count(); }
  double products() const {
    return 1.0 * volume(boxes_.total) / chunks_.count() * tiles_.points() * volume(blocks_.size) *
           tiles_.taps()[kDepth];
  }
  // With the filters in the place of the channels.
  Index sums_size(const Index& block) const {
    return {block[kChannel], round_up(block[kOuter], kLanes<W>), tiles_.taps()[kDepth], 1, 1};
  }
  static int64_t panel_stride(const Index& tiles, int64_t filters) {
    return spread(positions(tiles) * round_up(filters, kPanel), sizeof(W));
  }

  void choose_sizes() {
    const auto too_large = [&](int64_t point_stride) {
      return point_stride * tiles_.points() > Memory<W>::size_in(tile_size(p_));
    };
    const auto smaller_block = [&](int64_t above) {
      const bool filters = blocks_.size[kOuter] > std::max(kPanel, blocks_.size[kChannel]);
      const int axis = filters ? kOuter : kChannel;
      return blocks_.size[axis] > above && (blocks_.halve(axis, filters ? kPanel : 16), 1);
    };
    const auto source_stride = [&] {
      const Index size = with(tiles_.read_by(boxes_.size), kChannel, blocks_.size[kChannel]);
      return Points<W>::in(nullptr, size).point_stride;
    };
    while (too_large(Points<W>::in(nullptr, sums_size(blocks_.size)).point_stride) ||
           too_large(panel_stride(kOnes, blocks_.size[kOuter])) ||
           positions(sums_size(blocks_.size)) > Memory<W>::kOffsets) {
      smaller_block(0);
    }
    const auto too_few = [&] {
      return items() < kEnoughItems / 2 && nanoseconds<W>(products()) > 20e3;
    };
    while (too_few() && volume(boxes_.total) >= 96 * chunks_.count() &&
           chunks_.split(guard_size(2 * chunks_.count())));
    while (too_few() && smaller_block(32));
    while ((volume(boxes_.size) > std::min<int64_t>(256, Memory<W>::kPositions / tiles_.points()) ||
            too_large(source_stride()) ||
            too_large(panel_stride(boxes_.size, blocks_.size[kOuter])) ||
            boxes_.count() < chunks_.count()) &&
           tiles_.halve(boxes_));
    balance([&] { return items(); }, [&] { return nanoseconds<W>(products()); },
            [&] { return smaller_block(32); });
  }

  // False if an image is not finite.
  bool make(const Context& context, const Guard& guard, const Item& item, Memory<W>& memory) const {
    const Box& block = item.block;
    const Index size = sums_size(block.size);
    const Points<W> sums = Points<W>::in(memory.sums, size);
    const Box rows{{}, with(size, kChannel, 1)};
    PanelProduct<W> product{.sum_rows = offsets_of(rows, sums.stride, memory.sum_rows).data(),
                            .prefetches = &memory.prefetches};

    const int64_t pitch = sums.point_stride;
    LongSums long_sums(sums.data, memory.taps, tiles_.points() * pitch);
    const Range<int64_t> share = chunks_.share(item.chunk, boxes_.count());
    for (int64_t b = share.begin; b < share.end; ++b) {
      long_sums.expect(runs_in(volume(boxes_.size)));
      product.overwrite = b == share.begin;
      memory.prefetches.clear();
      if (b + 1 < share.end) list_lines(item, boxes_[b + 1], memory.prefetches);
      if (should_stop() || !add_box(product, guard, item, boxes_[b], sums, memory)) return false;
    }
    long_sums.finish();

    const int64_t row_pitch = tiles_.taps()[kWidth] * pitch;
    tiles_.transform(Matrix::kPointsToTaps, tiles_.runs_of_points(sums.data, pitch),
                     Runs<W>{memory.taps, row_pitch, pitch}, size[kOuter] * sums.stride[kOuter]);
    const Box box = tiles_.kernel_taps_of(item.phase)
                        .along(kOuter, block.begin[kOuter], block.size[kOuter])
                        .along(kChannel, block.begin[kChannel], block.size[kChannel]);
    const Index stride{1, sums.stride[kOuter], sums.stride[kDepth], row_pitch, pitch};
    chunks_.put(context, item.chunk, item.group, p_.groups, box,
                view_of(memory.taps, box.size, stride));
    return true;
  }

  // Queues what a box will load.
  void list_lines(const Item& item, const Box& box, PrefetchQueue& queue) const {
    for (const bool of_x : {true, false}) {
      const View& image = of_x ? operands_.x : operands_.y;
      const int axis = of_x ? kChannel : kOuter;
      const Box tiles = box.along(kChannel, item.block.begin[axis], item.block.size[axis]);
      if (is_large(image))
        queue.append(image.part(kChannel, item.group, p_.groups),
                     tiles_.hull_of(tiles, item.phase, of_x));
    }
  }

  // Transforms a box of x, or of y, into `points`, and if `watched` shows it to the guard.
  bool load_points(bool of_x, const Guard& guard, bool watched, const Item& item, const Box& tiles,
                   const Points<W>& points, W* stage) const {
    const View image = (of_x ? operands_.x : operands_.y).part(kChannel, item.group, p_.groups);
    const int64_t operand = of_x ? item.phase : kY;
    bool finite = true;
    tiles_.for_each_plane(tiles, item.phase, of_x, stage, [&](const Plane& plane) {
      gather(image, plane.box, plane.stage, of_x ? operands_.source_padding : Padding{});
      if (watched) finite &= guard.measure(item.chunk, item.group, operand, tiles, plane);
      tiles_.transform(of_x ? Matrix::kInputsToPoints : Matrix::kOutputsToPoints, plane, tiles.size,
                       points);
    });
    if (watched) guard.correlate(item.chunk, item.group, operand, tiles, points);
    return finite;
  }

  bool add_box(PanelProduct<W> product, const Guard& guard, const Item& item, const Box& box,
               const Points<W>& sums, Memory<W>& memory) const {
    const Box& block = item.block;
    const int64_t channels = block.size[kChannel], width = round_up(block.size[kOuter], kLanes<W>);
    const Box read = box.along(kChannel, block.begin[kChannel], round_up(channels, kLanes<W>));
    const Points<W> source = Points<W>::in(memory.source, tiles_.read_by(read.size));
    if (!load_points(true, guard, block.begin[kOuter] == 0, item, read, source, memory.stage))
      return false;
    product.rows =
        offsets_of({{}, {1, channels, tiles_.taps()[kDepth], 1, 1}}, source.stride, memory.rows);
    product.terms = offsets_of({{}, box.size}, source.stride, memory.terms);

    const int64_t tiles = volume(box.size), point_stride = panel_stride(box.size, width);
    const bool watches_y = block.begin[kChannel] == 0 && item.phase == 0;
    for (int64_t j = 0; j < width; j += kPanel) {
      const Box panel = box.along(kChannel, block.begin[kOuter] + j, std::min(kPanel, width - j));
      const Points<W> points{memory.panels + j * tiles,
                             interleaved_strides(box.size, panel.size[kChannel]), point_stride};
      if (!load_points(false, guard, watches_y, item, panel, points, memory.stage)) return false;
    }
    for (int64_t point = 0; point < tiles_.points(); ++point) {
      product.stage = source.data + point * source.point_stride;
      for (int64_t j = 0; j < width; j += kPanel) {
        product.panel = memory.panels + point * point_stride + j * tiles;
        product.width = std::min(kPanel, width - j);
        product.sums = sums.data + point * sums.point_stride + j;
        multiply(product);
      }
    }
    return true;
  }

  const ConvProblem& p_;
  const Operands operands_;
  const Tiles tiles_;
  Grid boxes_;   // of the tiles
  Grid blocks_;  // of one group's filters and channels
  WeightChunks chunks_;
};

}  // namespace

size_t weight_scratch_size(const ConvProblem& p) {
  return with_wide_type(p.dtype, [&]<class W>() { return WeightPass<W>(p, {}).scratch_size(); });
}

bool run_weights(const ConvProblem& p, const ConvData& data, const Context& context) {
  return with_wide_type(p.dtype, [&]<class W>() { return WeightPass<W>(p, data).run(context); });
}

}  // namespace pyconv::cpu::PYCONV_ISA::winograd
