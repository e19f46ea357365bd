// Depthwise convolution at a stride of 1, from a tile of x and its halo in shared memory.
// Backward-data is the forward pass with the filter turned round.
//
// Layout   either order. The tile is widened, padded and transposed as it is loaded, so that its
//          columns are contiguous; neighbouring threads take neighbouring columns, or channels.
// Threads  each reads a strip of a column 16 bytes at a time, and slides a run of taps down it in
//          registers. For the weight gradient a thread keeps one run of taps and a block walks a
//          slice of the tiles.
// Limits   one channel and one filter in a group, no stride or dilation, and a halo that fits.
// Wins     on all such layers, and most on large filters: the inner loop is little but arithmetic.
#include "cuda/conv/taps.h"
#include "cuda/device/pack.cuh"
#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kStripBytes = 64, kRunSlots = 8;  // a run of taps takes this many elements

// A box of (plane, depth, quad of rows, column), walked with its planes innermost or outermost. A
// quad is 16 bytes of a column in shared memory.
struct Block {
  Divisor<int> inner_planes;
  Box<int> size;
  int count;
  int plane_stride, depth_stride, column_stride;  // in shared memory, in quads

  struct Item {
    int plane;
    Point<int> at;
  };
  PYCONV_DEVICE Item item(int index) const {
    const int low = inner_planes.take(index);
    const Point<int> at = size.take(index);
    return {low + index, at};
  }
  PYCONV_DEVICE int quad(int plane, int d, int h, int w) const {
    return plane * plane_stride + d * depth_stride + w * column_stride + h;
  }
};

struct Image {
  void* data;
  int64_t sample;
  int channel, position;
  Box<int> size;
};

struct Arguments {
  Image source, target;  // for the weight gradient, x and y
  void* weights;         // for the weight gradient, its partial sums
  const void* bias;
  bool flipped, accumulate;
  int channels, planes;
  Box<int> kernel;
  Point<int> before;
  Divisor<int> runs;

  Box<int> tiles;  // of one sample
  Point<int> tile_size;
  Divisor<int> plane_groups;
  Block halo, strips;  // the second counts strips where the first counts quads
  int second_quad;     // where the weights, or the tile of y, start in shared memory

  int filter_quads;  // the room that a plane's weights take

  // Of the weight gradient.
  Block gradient;
  Divisor<int> lanes;
  int tile_count, slice_length;

  PYCONV_DEVICE Point<int> corner(int& tile) const {
    const Point<int> at = tiles.take(tile);
    return {at.d * tile_size.d, at.h * tile_size.h, at.w * tile_size.w};
  }
};

template <class T>
using Quad = Pack<Wide<T>>;

template <class T>
PYCONV_DEVICE void load_block(const Arguments& a, const Image& image, int n, int first_channel,
                              Point<int> corner, const Block& block, Quad<T>* quads) {
  constexpr int kRows = kPackSize<Wide<T>>, kBatch = 3;
  const T* const sample = static_cast<const T*>(image.data) + n * image.sample;
  const int row_step = image.size.w * image.position;
#pragma unroll 1
  for (int first = threadIdx.x; first < block.count; first += kBatch * kThreads) {
    T values[kBatch][kRows];
    int targets[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const auto [plane, at] = block.item(first + b * kThreads);
      const Point<int> p{corner.d + at.d, corner.h + at.h * kRows, corner.w + at.w};
      const bool exists = first + b * kThreads < block.count &&
                          first_channel + plane < a.channels && image.size.contains({p.d, 0, p.w});
      const unsigned height = exists ? int{image.size.h} : 0;
      const int offset =
          (first_channel + plane) * image.channel + image.size.flat(p) * image.position;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        values[b][r] =
            unsigned(p.h + r) < height ? *ptx::offset(sample, offset + r * row_step) : T{};
      }
      targets[b] = block.quad(plane, at.d, at.h, at.w);
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      if (first + b * kThreads < block.count)
        quads[targets[b]] = Quad<T>::of([&](int r) { return widen(values[b][r]); });
    }
  }
}

// kLength elements of a column, in registers.
template <class W, int kLength>
struct Column {
  static constexpr int kRows = kPackSize<W>;
  Pack<W> quads[ceil_div(kLength, kRows)];

  PYCONV_DEVICE explicit Column(const Pack<W>* first) {
#pragma unroll
    for (int i = 0; i < ceil_div(kLength, kRows); ++i) quads[i] = first[i];
  }
  PYCONV_DEVICE W operator[](int row) const { return quads[row / kRows][row % kRows]; }
};

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 3) filter_tile(const Arguments a) {
  using W = Wide<T>;
  constexpr int kStrip = kStripBytes / sizeof(W), kRunQuads = kRunSlots / kPackSize<W>;
  Quad<T>* const halo = reinterpret_cast<Quad<T>*>(ptx::shared_memory());
  Quad<T>* const filters = halo + a.second_quad;
  int n = blockIdx.x;
  const int first_channel = a.plane_groups.take(n) * a.planes;
  const Point<int> corner = a.corner(n);

  const int taps = a.kernel.volume();
  for (int i = threadIdx.x; i < min(a.planes, a.channels - first_channel) * taps; i += kThreads) {
    const W weight = widen(static_cast<const T*>(a.weights)[first_channel * taps + i]);
    int plane = i;
    Point<int> t = a.kernel.take(plane);
    if (a.flipped) t = {a.kernel.d - 1 - t.d, a.kernel.h - 1 - t.h, a.kernel.w - 1 - t.w};
    reinterpret_cast<W*>(
        filters + plane * a.filter_quads)[(t.d * a.kernel.w + t.w) * a.runs * kRunSlots + t.h] =
        weight;
  }
  load_block<T>(a, a.source, n, first_channel,
                {corner.d - a.before.d, corner.h - a.before.h, corner.w - a.before.w}, a.halo,
                halo);
  __syncthreads();

#pragma unroll 1
  for (int index = threadIdx.x; index < a.strips.count; index += kThreads) {
    const auto [plane, at] = a.strips.item(index);
    const Point<int> o{corner.d + at.d, corner.h + at.h * kStrip, corner.w + at.w};
    const int channel = first_channel + plane;
    if (channel >= a.channels || !a.target.size.contains(o)) continue;
    W sums[kStrip] = {};
    const Quad<T>* filter = filters + plane * a.filter_quads;
#pragma unroll 1
    for (int td = 0; td < a.kernel.d; ++td) {
      const Quad<T>* column = halo + a.halo.quad(plane, at.d + td, at.h * kStripBytes / 16, at.w);
#pragma unroll 1
      for (int tw = 0; tw < a.kernel.w; ++tw, column += a.halo.column_stride) {
#pragma unroll 1
        for (int run = 0; run < (kRun == kRunSlots ? int{a.runs} : 1); ++run, filter += kRunQuads) {
          const Column<W, kStrip + kRun - 1> rows(column + run * kRunQuads);
          const Column<W, kRun> weights(filter);
#pragma unroll
          for (int u = 0; u < kRun; ++u) {
            if (kRun == kRunSlots && run * kRun + u >= a.kernel.h) break;
#pragma unroll
            for (int r = 0; r < kStrip; ++r) sums[r] += rows[r + u] * weights[u];
          }
        }
      }
    }

    const W bias = a.bias ? widen(static_cast<const T*>(a.bias)[channel]) : 0;
    T* const target =
        ptx::offset(static_cast<T*>(a.target.data) + n * a.target.sample,
                    channel * a.target.channel + a.target.size.flat(o) * a.target.position);
    const int row_step = a.target.size.w * a.target.position, rows = a.target.size.h - o.h;
    if (a.accumulate) {
#pragma unroll
      for (int r = 0; r < kStrip; ++r)
        sums[r] += r < rows ? widen(*ptx::offset(target, r * row_step)) : 0;
    }
#pragma unroll
    for (int r = 0; r < kStrip; ++r) {
      if (r < rows) *ptx::offset(target, r * row_step) = narrow<T>(sums[r] + bias);
    }
  }
}

// Writes each lane's share of a slice to its own row of the partial sums.
template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 3) correlate_tiles(const Arguments a) {
  using W = Wide<T>;
  constexpr int kStrip = kStripBytes / sizeof(W), kRunQuads = kRunSlots / kPackSize<W>;
  Quad<T>* const halo = reinterpret_cast<Quad<T>*>(ptx::shared_memory());
  Quad<T>* const gradient = halo + a.second_quad;
  int slice = blockIdx.x, plane = threadIdx.x;
  const int first_channel = a.plane_groups.take(slice) * a.planes;
  const int low = a.halo.inner_planes.take(plane), lane = a.lanes.take(plane);
  const int tw = a.kernel.w.take(plane), run = a.runs.take(plane), td = a.kernel.d.take(plane);
  plane = plane * a.halo.inner_planes + low;
  const bool works = plane < a.planes && first_channel + plane < a.channels;

  W totals[kRun] = {};
  const int begin = slice * a.slice_length, end = begin + min(a.slice_length, a.tile_count - begin);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    int n = tile;
    const Point<int> corner = a.corner(n);
    if (tile > begin) __syncthreads();
    load_block<T>(a, a.source, n, first_channel,
                  {corner.d - a.before.d, corner.h - a.before.h, corner.w - a.before.w}, a.halo,
                  halo);
    load_block<T>(a, a.target, n, first_channel, corner, a.gradient, gradient);
    __syncthreads();

    W sums[kRun] = {};
#pragma unroll 1
    for (int index = lane; works && index < a.strips.size.volume(); index += a.lanes) {
      const Point<int> at = a.strips.size.split(index);
      const Point<int> o{corner.d + at.d, corner.h + at.h * kStrip, corner.w + at.w};
      if (!a.target.size.contains(o)) continue;
      const int quad = at.h * kStripBytes / 16, rows = a.target.size.h - o.h;
      const Column<W, kStrip + kRun - 1> x(
          halo + a.halo.quad(plane, at.d + td, quad + run * kRunQuads, at.w + tw));
      const Column<W, kStrip> y(gradient + a.gradient.quad(plane, at.d, quad, at.w));
#pragma unroll
      for (int r = 0; r < kStrip; ++r) {
        if (r >= rows) break;
#pragma unroll
        for (int u = 0; u < kRun; ++u) sums[u] += x[r + u] * y[r];
      }
    }
#pragma unroll
    for (int u = 0; u < kRun; ++u) totals[u] += sums[u];
  }

  W* const filter =
      static_cast<W*>(a.weights) +
      (int64_t{slice * a.lanes + lane} * a.channels + first_channel + plane) * a.kernel.volume();
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    if (works && run * kRun + u < a.kernel.h)
      filter[a.kernel.flat({td, run * kRun + u, tw})] = totals[u];
  }
}

// ---- Planning ----

// Filters of these heights have their own kernels. Others go in runs of kRunSlots taps.
int run_length(int64_t height) {
  return height == 3 || height == 5 || height == 7 ? height : kRunSlots;
}

class Plan {
 public:
  explicit Plan(const ConvProblem& p) : p_(p), window_(p.window) {
    auto& [d, h, w] = window_.axes;
    if (h.input == 1 && h.is_identity()) std::swap(h, w);  // strips run along the height
    if (p.pass == Pass::kBackwardData) {
      for (Axis& a : window_.axes) a = {a.output, a.input, a.kernel, 1, 1, a.kernel - 1 - a.before};
    }
    run = run_length(h.kernel);
    runs_ = ceil_div(h.kernel, run);
    choose_tile();
  }

  int run;
  int shared_bytes() const {
    return 16 * (halo_quads() +
                 planes_ * (weights_ ? plane_quads(size_[0], quads(), size_[2]) : filter_quads()));
  }
  bool fits() const {
    return 16.0 * planes_ * halo_quads() < kIntLimit && shared_bytes() <= kMostBytes &&
           (!weights_ || planes_ * run_count() <= kThreads);
  }
  int64_t tile_count() const { return p_.batch * tiles(0) * tiles(1) * tiles(2); }
  int64_t blocks() const { return plane_groups() * (weights_ ? slices() : tile_count()); }

  int64_t slice_length() const {
    const int64_t wanted =
        std::max(6 * device_info(p_.device).multiprocessors / plane_groups(), tile_count() / 1024);
    const int64_t affordable = p_.scratch_limit / (lanes() * p_.channels * p_.window.taps() *
                                                   size_of(wide_type(p_.dtype)));
    return ceil_div(tile_count(), std::max<int64_t>(std::min(wanted, affordable), 1));
  }
  Layout partials() const {
    return Layout::dense(wide_type(p_.dtype), {slices() * lanes(), p_.channels * p_.window.taps()});
  }

  Arguments arguments(const ConvData& data, void* scratch) const {
    const auto& [d, h, w] = window_.axes;
    const bool flipped = p_.pass == Pass::kBackwardData;
    const auto image = [&](bool x, int64_t Axis::* size) {
      const Strides s = x ? p_.x_strides() : p_.y_strides();
      return Image{x ? data.x : data.y, s.outer, int(s.channel), int(s.position),
                   box_of<int>(window_, size)};
    };
    return {.source = image(!flipped, &Axis::input),
            .target = image(flipped, &Axis::output),
            .weights = weights_ ? scratch : data.w,
            .bias = data.bias,
            .flipped = flipped,
            .accumulate = p_.accumulate,
            .channels = int(p_.channels),
            .planes = int(planes_),
            .kernel = box_of<int>(window_, &Axis::kernel),
            .before = {int(d.before), int(h.before), int(w.before)},
            .runs = runs_,
            .tiles = {tiles(0), tiles(1), tiles(2)},
            .tile_size = {int(size_[0]), int(size_[1] * strip_), int(size_[2])},
            .plane_groups = plane_groups(),
            .halo = block(size_[0] + d.kernel - 1, halo_height(), size_[2] + w.kernel - 1),
            .strips = block(size_[0], size_[1], size_[2]),
            .second_quad = int(halo_quads()),
            .filter_quads = int(filter_quads()),
            .gradient = block(size_[0], quads(), size_[2]),
            .lanes = lanes(),
            .tile_count = int(tile_count()),
            .slice_length = weights_ ? int(slice_length()) : 0};
  }

 private:
  static constexpr int kMostBytes = 72 << 10, kTargetBytes = 52 << 10;

  int64_t extent(int i) const { return ceil_div(window_.axes[i].output, i == 1 ? strip_ : 1); }
  int64_t tiles(int i) const { return ceil_div(extent(i), size_[i]); }
  int64_t plane_groups() const { return ceil_div(p_.channels, planes_); }
  int64_t slices() const { return ceil_div(tile_count(), slice_length()); }
  int64_t run_count() const { return window_.depth().kernel * runs_ * window_.width().kernel; }
  // Eight lanes share a 16-byte access, and meet in no bank if they have the same taps.
  int64_t lanes() const {
    const int64_t most = std::max<int64_t>(kThreads / (planes_ * run_count()), 1);
    return across_ || most < 8 ? most : most / 8 * 8;
  }

  // Odd strides keep the lanes of a 16-byte access in different banks.
  static int64_t plane_quads(int64_t d, int64_t h, int64_t w) { return (d * w * (h | 1)) | 1; }
  int64_t quads() const { return size_[1] * kStripBytes / 16; }
  int64_t halo_height() const { return quads() + ceil_div(runs_ * run - 1, strip_ / 4); }
  int64_t halo_quads() const {
    return planes_ * plane_quads(size_[0] + window_.depth().kernel - 1, halo_height(),
                                 size_[2] + window_.width().kernel - 1);
  }
  int64_t filter_quads() const { return (run_count() * kRunSlots / (strip_ / 4)) | 1; }
  Block block(int64_t d, int64_t h, int64_t w) const {
    return {across_ ? planes_ : 1,     {d, h, w},        int(planes_ * d * h * w),
            int(plane_quads(d, h, w)), int(w * (h | 1)), int(h | 1)};
  }

  // Grows the tile on whichever axis most reduces the share of its halo, until memory is full.
  void choose_tile() {
    const int64_t target_strips = 2 * kThreads;
    const auto grow = [&](int64_t& size, int64_t whole) {
      const int64_t old = size, pieces = ceil_div(whole, size);
      if (pieces > 1) size = ceil_div(whole, std::min(pieces - 1, ceil_div(pieces * 3, 4)));
      const bool helps = size > old && fits() && shared_bytes() <= kTargetBytes &&
                         planes_ * size_[0] * size_[1] * size_[2] <= target_strips;
      if (!helps) size = old;
      return helps;
    };
    // Neighbouring threads should touch a sector's worth of memory, or more.
    if (across_) planes_ = std::min<int64_t>(p_.channels, 32 / size_of(p_.dtype));
    while (planes_ > 1 && !fits()) planes_ /= 2;
    while (!across_ && size_[2] < 28 && grow(size_[2], extent(2))) continue;

    for (bool open[kMaxAxes] = {true, true, true}; open[0] || open[1] || open[2];) {
      const auto waste = [&](int i) {
        return open[i] ? (window_.axes[i].kernel - 0.5) / (size_[i] * (i == 1 ? strip_ : 1)) : -1;
      };
      const int axis = std::ranges::max({0, 1, 2}, {}, waste);
      open[axis] = grow(size_[axis], extent(axis));
    }
    while (!across_ && grow(planes_, p_.channels)) continue;
  }

  const ConvProblem p_;
  Window window_;
  const bool weights_ = p_.pass == Pass::kBackwardWeight;
  const bool across_ = p_.x_order == Order::kChannelsLast && p_.channels > 1;
  const int strip_ = kStripBytes / size_of(wide_type(p_.dtype));
  int64_t runs_, planes_ = 1, size_[kMaxAxes] = {1, 1, 1};  // the height counts strips
};

const char* refusal(const ConvProblem& p) {
  if (p.group_channels() > 1 || p.group_filters() > 1) return "it is only for depthwise layers";
  int64_t padded = p.channels;
  for (const Axis& axis : p.window.axes) {
    if (axis.stride > 1 || axis.dilation > 1) return "it takes no stride or dilation";
    padded = std::min<double>(
        1.0 * padded * (std::max(axis.input, axis.output) + 2 * axis.kernel + axis.before),
        kIntLimit);
  }
  if (padded >= kIntLimit || p.window.taps() > 1 << 14)
    return "a sample or the filter is too large";
  const Plan plan(p);
  if (!plan.fits()) return "the filter is too large for a block";
  if (plan.tile_count() >= kIntLimit || plan.blocks() >= kIntLimit) return "the batch is too large";
  const bool too_long = p.pass == Pass::kBackwardWeight && plan.slice_length() > 1 << 14;
  return too_long ? "workspace_mb leaves too few slices for an accurate sum" : nullptr;
}

size_t scratch_size(const ConvProblem& p) {
  return p.pass == Pass::kBackwardWeight ? Plan(p).partials().bytes() : 0;
}

using Kernel = void (*)(Arguments);

template <class T, int kRun>
Kernel kernel_for(Pass pass) {
  return pass == Pass::kBackwardWeight ? correlate_tiles<T, kRun> : filter_tile<T, kRun>;
}

ConvRun prepare(const ConvProblem& p) {
  const Plan plan(p);
  Kernel kernel;
  with_float_type(p.dtype, [&]<class T>() {
    kernel = (plan.run == 3   ? kernel_for<T, 3>
              : plan.run == 5 ? kernel_for<T, 5>
              : plan.run == 7 ? kernel_for<T, 7>
                              : kernel_for<T, kRunSlots>)(p.pass);
  });
  return [=](const ConvData& data, const Context& context) {
    launch(kernel, {plan.blocks(), kThreads, plan.shared_bytes()}, context,
           plan.arguments(data, context.scratch));
    if (p.pass != Pass::kBackwardWeight) return;
    const Layout partials = plan.partials();
    sum_partials(p.device, partials, context.scratch,
                 Layout::dense(p.dtype, {1, partials.shape[1]}), data.w, p.accumulate, context);
  };
}

}  // namespace

const ConvAlgorithm kHalo{.name = "halo",
                          .refusal = refusal,
                          .scratch_size = scratch_size,
                          .mixes_orders = true,
                          .prepare = prepare};

}  // namespace pyconv::cuda
