// im2col and col2im (core/patches/problem.h) as strided copies, one for each tap or row of
// taps. Both memory orders and both orders of the rows differ only in the strides.
//
// A task owns a brick of what it writes, for some channels of one sample: outputs in im2col, inputs
// in col2im. So col2im adds each pixel's taps in a fixed order, and needs no atomics. It sums
// 16-bit data in the thread's tile, and long sums in blocks. There are no limits.
#include <utility>

#include "core/patches/problem.h"
#include "core/staging/segments.h"
#include "cpu/bricks.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kBrickBytes = 256 << 10;   // of the image, which each tap crosses again
constexpr int64_t kColumnBytes = 128 << 10;  // of channels-last columns, likewise
constexpr int64_t kSumBlock = 1024;          // longer sums are made of sums this long

// Part of the columns, for one tap in depth and height.
enum { kDepth, kHeight, kWidth, kTap, kChannel };
using Region = std::array<Range<int64_t>, kMaxLoops>;
using Strides = std::array<int64_t, kMaxLoops>;

// A box of one tap's outputs that lies in the padding, and repeats evenly spaced pixels.
struct Repeat {
  Region region;
  Strides steps;  // in the image
  int64_t image_at, columns_at;
};

// Those of a thread's last task. For a small plane, finding them takes as long as copying them.
struct RepeatCache {
  using Key = std::array<int64_t, 3>;  // the brick, the block and the number of channels

  Repeat* repeats;
  int64_t capacity, count = 0;
  Key key{};
};

// A view of any type, whose strides count its elements.
using Bytes = BrickView<std::byte>;
alignas(8) constexpr std::byte kZeros[8] = {};

// The copies between data of a problem's type and sums of its wide type.
struct Copiers {
  Copier data, to_sums, add_to_sums, sums, add_sums, from_sums;

  template <class T, class W = Wide<T>>
  static Copiers of() {
    return {Copier::of<T, T>(), Copier::of<T, W>(),     Copier::of<T, W>(true),
            Copier::of<W, W>(), Copier::of<W, W>(true), Copier::of<W, T>()};
  }
};

// The copies between a brick of the image and a brick of the columns.
class Walk {
 public:
  // The window is cropped to the bricks; `columns` has the strides of tap 0.
  Walk(const Copier& copier, const Window& window, int64_t channels, const Bytes& image,
       const Bytes& columns, int64_t tap_stride, const PatchProblem& p)
      : copier_(copier), window_(window), channels_(channels), pixel_(image.strides) {
    for (int a = 0; a < kMaxAxes; ++a) {
      image_[a] = window.axes[a].stride * image.strides[a];
      columns_[a] = columns.strides[a];
    }
    const Axis& width = window.width();
    image_[kTap] = width.dilation * image.strides[kWidth];
    columns_[kTap] = tap_stride;
    image_[kChannel] = image.channel_stride;
    columns_[kChannel] = columns.channel_stride;
    // A row of taps moves at once if that makes a transposition, or a longer run.
    if (p.order == Order::kChannelsFirst) {
      const bool has_few_outputs =
          width.output < std::min<int64_t>(width.kernel, p.to_columns ? 8 : 4);
      whole_rows_ =
          width.dilation == 1 && width.kernel >= 4 && (width.stride > 2 || has_few_outputs);
      nesting_ = {kChannel, kDepth, kHeight, kTap, kWidth};
    } else {
      whole_rows_ = tap_stride == 1 ? width.kernel >= 4 : image_[kTap] == channels;
      nesting_ = {kDepth, kHeight, kWidth, kTap, kChannel};
    }
  }

  void to_columns(const std::byte* image, std::byte* columns, bool pads_with_zeros) const {
    for_each_region([&](Region all, const Region& inside, int64_t image_at, int64_t columns_at) {
      copy(inside, image, image_at, image_, columns, columns_at, columns_);
      if (!pads_with_zeros) return;
      // What is left is padding: two slices for each loop.
      for (int a : nesting_) {
        const Range<int64_t> whole = all[a], kept = inside[a].size() ? inside[a] : Range<int64_t>{};
        for (Range<int64_t> slice :
             {Range{whole.begin, kept.begin}, Range{std::max(whole.begin, kept.end), whole.end}}) {
          all[a] = slice;
          if (slice.size()) copy(all, kZeros, 0, {}, columns, columns_at, columns_);
        }
        all[a] = kept;
      }
    });
  }

  void to_image(const std::byte* columns, std::byte* image) const {
    for_each_region([&](const Region&, const Region& inside, int64_t image_at, int64_t columns_at) {
      copy(inside, columns, columns_at, columns_, image, image_at, image_);
    });
  }

  // The same two for padding that repeats the image `whole`, in which the brick starts at `origin`.
  void padding_to_columns(PaddingMode mode, const Window& whole, const std::byte* image,
                          std::byte* columns) const {
    for_each_repeat(mode, whole, {}, [&](const Repeat& r) {
      copy(r.region, image, r.image_at, r.steps, columns, r.columns_at, columns_);
    });
  }

  void padding_to_image(PaddingMode mode, const Window& whole, const Extents& origin,
                        const std::byte* columns, std::byte* image, const RepeatCache::Key& key,
                        RepeatCache& cache) const {
    const auto add = [&](const Repeat& r) {
      copy(r.region, columns, r.columns_at, columns_, image, r.image_at, r.steps);
    };
    if (std::exchange(cache.key, key) == key && cache.count <= cache.capacity) {
      std::for_each_n(cache.repeats, cache.count, add);
      return;
    }
    cache.count = 0;
    for_each_repeat(mode, whole, origin, [&](const Repeat& repeat) {
      if (cache.count++ < cache.capacity) cache.repeats[cache.count - 1] = repeat;
      add(repeat);
    });
  }

 private:
  template <class Visit>
  void for_each_repeat(PaddingMode mode, const Window& whole, const Extents& origin,
                       Visit visit) const {
    Region region{{{}, {}, {}, {0, 1}, {0, channels_}}};
    Strides steps = image_;
    const auto descend = [&](auto& self, int a, int64_t tap, int64_t image_at,
                             bool in_padding) -> void {
      if (a == kMaxAxes) {
        if (in_padding) visit(Repeat{region, steps, image_at, tap * columns_[kTap]});
        return;
      }
      const Axis& axis = window_.axes[a];
      for (int64_t t = 0; t < axis.kernel; ++t) {
        const int64_t start = origin[a] + axis.source(0, t);
        for_each_segment(mode, whole.axes[a].input, start, axis.stride, axis.output,
                         [&](Segment s) {
                           if ((s = s.within({origin[a], origin[a] + axis.input})).count == 0)
                             return;
                           region[a] = {s.first, s.first + s.count};
                           steps[a] = s.count > 1 ? s.step * pixel_[a] : 0;
                           self(self, a + 1, tap * axis.kernel + t,
                                image_at + (s.source - origin[a]) * pixel_[a] - s.first * steps[a],
                                in_padding || s.source != start + s.first * axis.stride);
                         });
      }
    };
    descend(descend, 0, 0, 0, false);
  }

  // Calls visit(region, the part of it that is not padding, offset in the image, in the columns).
  template <class Visit>
  void for_each_region(Visit visit) const {
    const auto& [depth, height, width] = window_.axes;
    const Range<int64_t> all_taps{0, width.kernel};
    // The outputs that have no padding along the width.
    Range<int64_t> interior{width.outputs_inside(0).begin,
                            width.outputs_inside(width.kernel - 1).end};
    if (!interior.size()) interior = {};
    for (int64_t td = 0; td < depth.kernel; ++td) {
      for (int64_t th = 0; th < height.kernel; ++th) {
        Region all{{{0, depth.output}, {0, height.output}, {0, width.output}, all_taps}};
        all[kChannel] = {0, channels_};
        Region inside = all;
        inside[kDepth] = depth.outputs_inside(td);
        inside[kHeight] = height.outputs_inside(th);
        const int64_t image_at = depth.source(0, td) * pixel_[kDepth] +
                                 height.source(0, th) * pixel_[kHeight] +
                                 width.source(0, 0) * pixel_[kWidth];
        const int64_t columns_at = (td * height.kernel + th) * width.kernel * columns_[kTap];
        for (int64_t i = 0; i < (whole_rows_ ? width.output : width.kernel);) {
          if (whole_rows_) {
            all[kWidth] =
                inside[kWidth] = {i, i == interior.begin && interior.end ? interior.end : i + 1};
            inside[kTap] = width.taps_inside(i);
            i = all[kWidth].end;
          } else {
            all[kTap] = inside[kTap] = {i, i + 1};
            inside[kWidth] = width.outputs_inside(i++);
          }
          visit(all, inside, image_at, columns_at);
        }
      }
    }
  }

  void copy(const Region& region, const std::byte* from, int64_t from_at,
            const Strides& from_strides, std::byte* to, int64_t to_at,
            const Strides& to_strides) const {
    for (int a = 0; a < kMaxLoops; ++a) {
      if (!region[a].size()) return;
      from_at += region[a].begin * from_strides[a];
      to_at += region[a].begin * to_strides[a];
    }
    const auto loop = [&](int level) {
      const int a = nesting_[level];
      return Loop{region[a].size(), from_strides[a], to_strides[a]};
    };
    copier_(from + from_at * copier_.from_size, to + to_at * copier_.to_size,
            {loop(0), loop(1), loop(2), loop(3), loop(4)});
  }

  const Copier& copier_;
  const Window& window_;
  int64_t channels_;
  Extents pixel_;
  Strides image_, columns_;
  std::array<int, kMaxLoops> nesting_;
  bool whole_rows_;
};

void run(const PatchProblem& p, std::byte* image_data, std::byte* column_data) {
  const Copiers copiers = with_type(p.dtype, []<class T>() { return Copiers::of<T>(); });
  const int64_t size = copiers.data.to_size, wide_size = copiers.sums.to_size;
  const auto moved = [&](Bytes view, const Extents& pixel, int64_t elements = 0) {
    view.data += (view.offset(pixel) + elements) * size;
    return view;
  };
  const Extents inputs = extents(p.window, &Axis::input),
                outputs = extents(p.window, &Axis::output);
  const int64_t taps = p.window.taps();
  const bool repeats = p.padding_mode != PaddingMode::kConstant;
  const auto image = Bytes::dense(image_data, inputs, p.channels, p.order);
  auto columns = Bytes::dense(column_data, outputs, p.channels * taps, p.order);
  const int64_t tap_stride = columns.channel_stride * (p.taps_outermost ? p.channels : 1);
  if (!p.taps_outermost) columns.channel_stride *= taps;

  // If every pixel is one tap of one output, col2im has nothing to sum.
  const bool tiles_exactly = std::ranges::all_of(p.window.axes, [](const Axis& axis) {
    return axis.dilation == 1 && axis.stride == axis.kernel &&
           axis.source(axis.output, 0) >= axis.input;
  });

  int64_t overlap = 1;  // the most terms that a pixel sums
  for (const Axis& axis : p.window.axes)
    overlap *= std::min({axis.kernel, axis.output, ceil_div(axis.span(), axis.stride)});
  const Bricks blocks(outputs, overlap > kSumBlock ? contiguous_step(outputs, kSumBlock) : outputs);

  // How many elements of the owned side a task takes, and from how many channels.
  const Extents& owned = p.to_columns ? outputs : inputs;
  const int64_t sum_bytes = std::min(kBrickBytes, tile_size(p) / 4);
  const int64_t brick_bytes = p.to_columns ? kBrickBytes : sum_bytes;
  int64_t elements = brick_bytes / wide_size, group;
  if (p.to_columns) elements /= ceil_div(volume(inputs), volume(outputs));
  if (p.order == Order::kChannelsFirst) {
    group = std::clamp<int64_t>(elements / 16 / volume(owned), 1, p.channels);
  } else {
    if (p.to_columns) elements = kColumnBytes / wide_size / taps;
    group = std::min<int64_t>(p.channels, brick_bytes / wide_size);
  }
  const Bricks bricks(owned, contiguous_step(owned, elements / group));
  const int64_t groups = ceil_div(p.channels, group), per_sample = groups * bricks.count();
  const double cost =
      0.03 * size * p.channels * (volume(inputs) + 1.0 * taps * volume(outputs)) / per_sample;

  parallel_for(p.batch * per_sample, cost, [&](int64_t begin, int64_t end, std::byte* tile) {
    RepeatCache cache{reinterpret_cast<Repeat*>(tile + 2 * sum_bytes),
                      sum_bytes / int64_t{sizeof(Repeat)}};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t sample = task / per_sample, first = task % per_sample / bricks.count() * group;
      const int64_t channels = std::min(group, p.channels - first);
      const Brick brick = bricks[task % bricks.count()];
      Window window = p.window;
      for (int a = 0; a < kMaxAxes; ++a) {
        window.axes[a] = (p.to_columns ? crop_outputs : crop_inputs)(
            window.axes[a], brick.origin[a], brick.size[a]);
      }
      const Bytes own_image =
          moved(image, p.to_columns ? Extents{} : brick.origin,
                sample * p.channels * volume(inputs) + first * image.channel_stride);
      const Bytes own_columns =
          moved(columns, p.to_columns ? brick.origin : Extents{},
                sample * p.channels * taps * volume(outputs) + first * columns.channel_stride);

      if (p.to_columns) {
        const Walk walk(copiers.data, window, channels, own_image, own_columns, tap_stride, p);
        walk.to_columns(own_image.data, own_columns.data, !repeats);
        if (repeats)
          walk.padding_to_columns(p.padding_mode, p.window, own_image.data, own_columns.data);
        continue;
      }
      auto sums = Bytes::dense(tile, brick.size, channels, p.order);
      if (size == wide_size) sums = own_image;
      const auto part = Bytes::dense(tile + sum_bytes, brick.size, channels, p.order);
      for (int64_t b = 0; b < blocks.count(); ++b) {
        const Brick block = blocks[b];
        Window cropped = window;
        for (int a = 0; a < kMaxAxes; ++a)
          cropped.axes[a] = crop_outputs(window.axes[a], block.origin[a], block.size[a]);
        const Bytes& to = b ? part : sums;
        if (!tiles_exactly)
          copy_brick(copiers.sums, BrickView<const std::byte>{kZeros}, to, brick.size, channels);
        const Walk walk(tiles_exactly ? copiers.to_sums : copiers.add_to_sums, cropped, channels,
                        to, own_columns, tap_stride, p);
        const std::byte* from = moved(own_columns, block.origin).data;
        walk.to_image(from, to.data);
        if (repeats) {
          Walk(copiers.add_to_sums, cropped, channels, to, own_columns, tap_stride, p)
              .padding_to_image(p.padding_mode, p.window, brick.origin, from, to.data,
                                {task % bricks.count(), b, channels}, cache);
        }
        if (b) copy_brick(copiers.add_sums, part, sums, brick.size, channels);
      }
      if (size < wide_size) copy_brick(copiers.from_sums, sums, own_image, brick.size, channels);
    }
  });
}

// Where each patch is made of whole rows that follow one another, the height and width are one
// axis.
void join_whole_rows(PatchProblem& p) {
  auto& [depth, height, width] = p.window.axes;
  const int64_t row = width.input;
  if (width.kernel != row || width.output != 1 || width.before != 0 || width.dilation != 1 ||
      height.dilation != 1 || p.padding_mode != PaddingMode::kConstant ||
      std::max({height.kernel, height.stride, height.before, height.after}) > height.input) {
    return;
  }
  width = height;
  for (auto length : {&Axis::input, &Axis::kernel, &Axis::stride, &Axis::before, &Axis::after}) {
    width.*length *= row;
  }
  height = std::exchange(depth, Axis{});
}

}  // namespace

void patches(const PatchProblem& given, const void* source, void* target, const Context&) {
  PatchProblem problem = given;
  for (int a = 1; a < kMaxAxes; ++a) join_whole_rows(problem);
  void *image = const_cast<void*>(source), *columns = target;
  if (!problem.to_columns) std::swap(image, columns);
  run(problem, static_cast<std::byte*>(image), static_cast<std::byte*>(columns));
}

}  // namespace pyconv::cpu::PYCONV_ISA
