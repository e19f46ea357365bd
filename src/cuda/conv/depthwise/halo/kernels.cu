// Depthwise convolution at a stride of 1, from a tile of x and its halo in shared memory.
// Backward-data is the forward pass with the filter flipped.
//
// Layout   either order. The tile is widened, padded and transposed as it is loaded, so that its
//          columns are contiguous; neighbouring threads take neighbouring columns, or channels.
// Threads  each reads a strip of a column 16 bytes at a time, and slides a run of taps down it in
//          registers. For the weight gradient a thread keeps one run of taps and a block walks a
//          split of the tiles.
// Types    complex ones too, as such layers are too quick to afford copies into real planes.
// Limits   one channel and one filter in a group, no stride or dilation, and a halo that fits.
// Wins     on all such layers, and most on large filters: the inner loop is little but arithmetic.
#include "cuda/conv/depthwise/halo/arguments.h"
#include "cuda/conv/depthwise/masks.cuh"
#include "cuda/conv/depthwise/padding_terms.cuh"
#include "cuda/conv/epilogue.cuh"
#include "cuda/device/long_sum.cuh"

namespace pyconv::cuda::halo {
namespace {

template <class T>
using Quad = Pack<Wide<T>>;

template <class T>
constexpr int kResidentBlocks = sizeof(T) <= 4   ? 4
                                : sizeof(T) == 8 ? 3
                                                 : 2;

// The type of an accumulator's parts, and how many additions a term counts as.
template <class T>
using Part = decltype(real_part(Wide<T>{}));
template <class T>
constexpr int kAdditions = sizeof(Part<T>) < sizeof(Wide<T>) ? kComplexAdditions : 1;

template <class W>
PYCONV_DEVICE bool is_finite(W value) {
  return isfinite(real_part(multiply_add(value, W{}, W{})));
}

// Outside the image it finds zeros or, with kPads, the input's padding.
template <class T, bool kPads>
PYCONV_DEVICE void load_block(const Arguments& a, const Planes& image, int n, int first_channel,
                              Point<int> corner, const Block& block, Quad<T>* quads) {
  constexpr int kRows = kPackSize<Wide<T>>, kBatch = 3;
  const T* const sample = static_cast<const T*>(image.data) + n * image.sample;
  const int row_step = image.size.w * image.position;
  const T fill = kPads ? narrow<T>(Wide<T>{Part<T>(a.input.value)}) : T{};
#pragma unroll 1
  for (int first = threadIdx.x; first < block.count; first += kBatch * kThreads) {
    T values[kBatch][kRows];
    int targets[kBatch];
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const auto [plane, at] = block.item(first + b * kThreads);
      Point<int> p{corner.d + at.d, corner.h + at.h * kRows, corner.w + at.w};
      if constexpr (kPads) p = {a.input.d.source(p.d), p.h, a.input.w.source(p.w)};
      const bool exists = first + b * kThreads < block.count &&
                          first_channel + plane < a.channels && image.size.contains({p.d, 0, p.w});
      const unsigned height = exists ? int{image.size.h} : 0;
      const int offset =
          (first_channel + plane) * image.channel + image.size.flat(p) * image.position;
      const auto load_rows = [&](auto row_of) {
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const int row = row_of(r);
          values[b][r] =
              unsigned(p.h + row) < height ? *ptx::offset(sample, offset + row * row_step) : fill;
        }
      };
      if (kPads && (p.h < 0 || p.h + kRows > image.size.h)) {
        load_rows([&](int r) { return a.input.h.source(p.h + r) - p.h; });
      } else {
        load_rows([](int r) { return r; });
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

// Loads the part of x that the tile from `corner` reads.
template <class T>
PYCONV_DEVICE void load_halo(const Arguments& a, int n, int first_channel, Point<int> corner,
                             Quad<T>* halo) {
  corner = {corner.d - a.before.d, corner.h - a.before.h, corner.w - a.before.w};
  const Box<int>& size = a.halo.size;
  const Point<int> last{corner.d + size.d - 1, corner.h + size.h * kPackSize<Wide<T>> - 1,
                        corner.w + size.w - 1};
  if (a.input.is_zeros || (a.source.size.contains(corner) && a.source.size.contains(last))) {
    load_block<T, false>(a, a.source, n, first_channel, corner, a.halo, halo);
  } else {
    load_block<T, true>(a, a.source, n, first_channel, corner, a.halo, halo);
  }
}

// Bit r says whether the row r below what `tap` of an output reads is in the image.
PYCONV_DEVICE unsigned rows_inside(const Arguments& a, Point<int> output, Point<int> tap) {
  const int row = output.h + tap.h - a.before.h;
  const auto rows_above = [&](int end) { return (1u << min(max(end - row, 0), 31)) - 1; };
  return a.source.size.contains({output.d + tap.d - a.before.d, 0, output.w + tap.w - a.before.w})
             ? rows_above(a.source.size.h) & ~rows_above(0)
             : 0;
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

// From the tile and its weights in shared memory.
template <class T, int kRun, bool kMasks>
PYCONV_DEVICE void filter_strips(const Arguments& a, int n, int first_channel, Point<int> corner) {
  using W = Wide<T>;
  constexpr int kStrip = kStripBytes / sizeof(W), kRunQuads = kRunSlots / kPackSize<W>;
  const Quad<T>* const halo = reinterpret_cast<Quad<T>*>(ptx::shared_memory());
#pragma unroll 1
  for (int index = thread_index<kMasks>(); index < a.strips.count; index += kThreads) {
    const auto [plane, at] = a.strips.item(index);
    const Point<int> o{corner.d + at.d, corner.h + at.h * kStrip, corner.w + at.w};
    const int channel = first_channel + plane;
    if (channel >= a.channels || !a.target.size.contains(o)) continue;
    W sums[kStrip] = {};
    if constexpr (std::floating_point<W>) {
      if (a.padding_terms) start_from_padding_terms(a.padding_terms, n, channel, o, 1, sums);
    }
    TotalsMemory<Part<T>, decltype(sums)> memory;
    Totals totals(memory);
    const Quad<T>* filter = halo + a.second_quad + plane * a.filter_quads;
#pragma unroll 1
    for (int td = 0; td < a.kernel.d; ++td) {
      if constexpr (kRun < kRunSlots) totals.make_room(sums, kRun * a.kernel.w * kAdditions<T>);
      const Quad<T>* column = halo + a.halo.quad(plane, at.d + td, at.h * kStripBytes / 16, at.w);
#pragma unroll 1
      for (int tw = 0; tw < a.kernel.w; ++tw, column += a.halo.column_stride) {
#pragma unroll 1
        for (int run = 0; run < (kRun == kRunSlots ? int{a.runs} : 1); ++run, filter += kRunQuads) {
          if constexpr (kRun == kRunSlots) totals.make_room(sums, kRun * kAdditions<T>);
          const unsigned inside = kMasks ? rows_inside(a, o, {td, run * kRun, tw}) : ~0u;
          const Column<W, kStrip + kRun - 1> rows(column + run * kRunQuads);
          const Column<W, kRun> weights(filter);
#pragma unroll
          for (int u = 0; u < kRun; ++u) {
            if (kRun == kRunSlots && run * kRun + u >= a.kernel.h) break;
#pragma unroll
            for (int r = 0; r < kStrip; ++r) {
              if (inside >> (r + u) & 1) sums[r] = multiply_add(rows[r + u], weights[u], sums[r]);
            }
          }
        }
      }
    }

    totals.add_to(sums);
    T* const target =
        ptx::offset(static_cast<T*>(a.target.data) + n * a.target.sample,
                    channel * a.target.channel + a.target.size.flat(o) * a.target.position);
    store_results(a.epilogue, channel, sums, target, a.target.size.w * a.target.position,
                  (1u << min(a.target.size.h - o.h, kStrip)) - 1);
  }
}

// Weights that are not finite are rare, so this one form serves filters of every height.
template <class T>
__device__ __noinline__ void filter_with_masks(const Arguments& a, int n, int first_channel,
                                               Point<int> corner) {
  filter_strips<T, kRunSlots, true>(a, n, first_channel, corner);
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>)
    filter_tile(const __grid_constant__ Arguments a) {
  using W = Wide<T>;
  Quad<T>* const halo = reinterpret_cast<Quad<T>*>(ptx::shared_memory());
  Quad<T>* const filters = halo + a.second_quad;
  int n = blockIdx.x;
  const int first_channel = a.plane_groups.take(n) * a.planes;
  const Point<int> corner = a.corner(n);

  const int taps = a.kernel.volume();
  bool needs_masks = false;
  for (int i = threadIdx.x; i < min(a.planes, a.channels - first_channel) * taps; i += kThreads) {
    const W weight = widen(static_cast<const T*>(a.weights)[first_channel * taps + i]);
    needs_masks |= !is_finite(weight);
    int plane = i;
    Point<int> t = a.kernel.take(plane);
    if (a.flipped) t = {a.kernel.d - 1 - t.d, a.kernel.h - 1 - t.h, a.kernel.w - 1 - t.w};
    reinterpret_cast<W*>(
        filters + plane * a.filter_quads)[(t.d * a.kernel.w + t.w) * a.runs * kRunSlots + t.h] =
        a.conjugates ? conjugate(weight) : weight;
  }
  load_halo<T>(a, n, first_channel, corner, halo);
  if (!__syncthreads_or(needs_masks && a.input.is_zeros)) [[likely]]
    return filter_strips<T, kRun, false>(a, n, first_channel, corner);
  filter_with_masks<T>(a, n, first_channel, corner);
}

// Writes each lane's share of a split to its own row of the partial sums. False if it needs masks.
template <class T, int kRun, bool kMasks>
PYCONV_DEVICE bool correlate_split(const Arguments& a) {
  using W = Wide<T>;
  constexpr int kStrip = kStripBytes / sizeof(W), kRunQuads = kRunSlots / kPackSize<W>;
  Quad<T>* const halo = reinterpret_cast<Quad<T>*>(ptx::shared_memory());
  Quad<T>* const gradient = halo + a.second_quad;
  int split = blockIdx.x, plane = thread_index<kMasks>();
  const int first_channel = a.plane_groups.take(split) * a.planes;
  const int low = a.halo.inner_planes.take(plane), lane = a.lanes.take(plane);
  const int tw = a.kernel.w.take(plane), run = a.runs.take(plane), td = a.kernel.d.take(plane);
  plane = plane * a.halo.inner_planes + low;
  const bool works = plane < a.planes && first_channel + plane < a.channels;

  W sums[kRun] = {};
  TotalsMemory<Part<T>, decltype(sums)> memory;
  Totals totals(memory);
  const int begin = split * a.split_length, end = begin + min(a.split_length, a.tile_count - begin);
#pragma unroll 1
  for (int tile = begin; tile < end; ++tile) {
    int n = tile;
    const Point<int> corner = a.corner(n);
    if (tile > begin) __syncthreads();
    load_halo<T>(a, n, first_channel, corner, halo);
    load_block<T, false>(a, a.target, n, first_channel, corner, a.gradient, gradient);
    __syncthreads();

#pragma unroll 1
    for (int index = lane; works && index < a.strips.size.volume(); index += a.lanes) {
      const Point<int> at = a.strips.size.split(index);
      const Point<int> o{corner.d + at.d, corner.h + at.h * kStrip, corner.w + at.w};
      if (!a.target.size.contains(o)) continue;
      const unsigned inside = kMasks ? rows_inside(a, o, {td, run * kRun, tw}) : ~0u;
      totals.make_room(sums, kStrip * kAdditions<T>);
      const int quad = at.h * kStripBytes / 16, rows = a.target.size.h - o.h;
      const Column<W, kStrip + kRun - 1> x(
          halo + a.halo.quad(plane, at.d + td, quad + run * kRunQuads, at.w + tw));
      const Column<W, kStrip> y(gradient + a.gradient.quad(plane, at.d, quad, at.w));
#pragma unroll
      for (int r = 0; r < kStrip; ++r) {
        if (r >= rows) break;
#pragma unroll
        for (int u = 0; u < kRun; ++u) {
          if (inside >> (r + u) & 1) sums[u] = multiply_add(conjugate(x[r + u]), y[r], sums[u]);
        }
      }
    }
  }
  totals.add_to(sums);
  // A gradient that is not finite leaves no finite sum.
  if (!kMasks && __syncthreads_or(a.input.is_zeros && !is_finite(sums[0]))) return false;

  W* const filter =
      static_cast<W*>(a.weights) +
      (int64_t{split * a.lanes + lane} * a.channels + first_channel + plane) * a.kernel.volume();
#pragma unroll
  for (int u = 0; u < kRun; ++u) {
    if (works && run * kRun + u < a.kernel.h)
      filter[a.kernel.flat({td, run * kRun + u, tw})] = a.conjugates ? conjugate(sums[u]) : sums[u];
  }
  return true;
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T>) correlate_tiles(const Arguments a) {
  if (!correlate_split<T, kRun, false>(a)) [[unlikely]]
    correlate_split<T, kRun, true>(a);
}

template <class T, int kRun>
Kernel kernel_of(Pass pass) {
  return pass == Pass::kBackwardWeight ? correlate_tiles<T, kRun> : filter_tile<T, kRun>;
}

}  // namespace

Kernel kernel_for(DType dtype, Pass pass, int run) {
  Kernel kernel;
  with_real_or_complex_type(dtype, [&]<class T>() {
    kernel = (run == 3   ? kernel_of<T, 3>
              : run == 5 ? kernel_of<T, 5>
              : run == 7 ? kernel_of<T, 7>
                         : kernel_of<T, kRunSlots>)(pass);
  });
  return kernel;
}

}  // namespace pyconv::cuda::halo
