// The zeros of a band and of the padding are no terms, so numbers that are not finite are staged as
// zeros. A step that met one is multiplied again, with marks that show the sums which it reaches.
#include "cuda/conv/depthwise/banded/arguments.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/margins.cuh"
#include "cuda/conv/marks.cuh"

namespace pyconv::cuda::banded {
namespace {

// A thread's sums are (parity of the row, block of columns, half of the rows, column).
constexpr int kSums = kSide * kSide / 32;
PYCONV_DEVICE int row_of(int i) { return threadIdx.x % 32 / 4 * 2 + i / 2 % 2 * 16 + i / 16; }
PYCONV_DEVICE int column_of(int i) { return i / 4 % 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// A tile, or a patch.
struct Rectangle {
  int layer, top, left, height, width;

  PYCONV_DEVICE Rectangle(const Planes& planes, Point<int> at)
      : layer(at.d),
        top(at.h * kSide),
        left(at.w * kSide),
        height(min(planes.h.length - top, kSide)),
        width(min(planes.w.length - left, kSide)) {}
};

// One channel's layer of a sample.
template <class T>
class Plane {
 public:
  PYCONV_DEVICE Plane(const Planes& planes, int sample, int channel, int layer)
      : planes_(planes),
        first_(ptx::offset(
            static_cast<T*>(planes.data) + sample * planes.sample_stride,
            channel * planes.channel_stride + planes.d.index(layer) * planes.d.stride)) {}

  PYCONV_DEVICE T* at(int row, int column) const {
    return ptx::offset(first_, row * planes_.h.stride + column * planes_.w.stride);
  }

 private:
  const Planes& planes_;
  T* const first_;
};

// One patch of taps for one tile.
struct Step {
  int sample, first_channel;
  Rectangle tile, patch;

  // The blocks of eight columns in the tile, and those that a band spans.
  PYCONV_DEVICE int blocks() const { return ceil_div(tile.width, 8); }
  PYCONV_DEVICE int parts() const { return patch.width <= 9 ? 2 : patch.width <= 17 ? 3 : 5; }
};

// Two neighbouring pixels of a channel become marks. In either type, the product of a mark for a
// number that is not finite with any other is at least 4, and a patch of the rest is far below 1.
template <class T>
PYCONV_DEVICE uint32_t marked(uint32_t pair, uint32_t exist, bool& met_infinity) {
  const uint32_t kinds = Marks<T>::of_pixel(pair), non_finite = kinds & 0x04000400;
  met_infinity |= (non_finite & ~(kinds >> 4)) != 0;
  return (exist & 0x10001000) | non_finite * 0x18;
}

// A lane takes a pair of columns, and a warp every eighth row. Returns whether it met a number that
// is not finite or, if it `marks`, an infinity.
template <class T>
PYCONV_DEVICE bool stage(const Arguments& a, const Step& step, bool is_filter, bool marks) {
  constexpr int kBatch = 2;
  const Planes& from = a.operands[is_filter];
  const Rectangle &tile = step.tile, &patch = step.patch;
  const int lane = threadIdx.x % 32, first = 2 * lane - (is_filter ? kMargin : 0);
  if (first >= (is_filter ? kSide : (step.blocks() + step.parts()) / 2 * 16)) return false;
  const Plane<const T> plane(from, step.sample, step.first_channel,
                             patch.layer + (is_filter ? 0 : tile.layer));
  const Point<int> corner{0, patch.top + (is_filter ? 0 : tile.top),
                          patch.left + (is_filter ? 0 : tile.left)};
  // The rest are zeros.
  const int height = patch.height + (is_filter ? 0 : tile.height - 1),
            width = patch.width + (is_filter ? 0 : tile.width - 1), rows = height + 1 + is_filter;
  int columns[2];
#pragma unroll
  for (int j = 0; j < 2; ++j)
    columns[j] = unsigned(first + j) < unsigned(width) ? from.w.index(corner.w + first + j) : -1;
  const int channels = a.channels - step.first_channel;
  bool met = false;
#pragma unroll 1
  for (int top = threadIdx.x / 32; top < rows; top += kBatch * kChannels) {
    // In place of a pixel that is not there, a lane loads the first, and masks it.
    const T* sources[kBatch][2];
    uint32_t exist[kBatch] = {}, pairs[kBatch][kChannels];
#pragma unroll
    for (int k = 0; k < 2 * kBatch; ++k) {
      const int b = k / 2, j = k % 2, place = top + b * kChannels;
      const int row = place < height ? from.h.index(corner.h + place) : -1;
      const bool exists = (row | columns[j]) >= 0;
      sources[b][j] = plane.at(exists ? row : 0, exists ? columns[j] : 0);
      exist[b] |= exists ? 0xffffu << 16 * j : 0;
    }
    const auto load = [&](auto element) {
#pragma unroll
      for (int k = 0; k < kBatch * kChannels; ++k) {
        const int b = k / kChannels, c = k % kChannels;
        pairs[b][c] = Pack<T, 2>::of([&](int j) { return element(b, j, c); }).words[0] & exist[b];
      }
    };
    if (from.in_packs) {
      Pack<T> packs[kBatch][2];
#pragma unroll
      for (int k = 0; k < 2 * kBatch; ++k)
        packs[k / 2][k % 2] = Pack<T>::load(sources[k / 2][k % 2]);
      load([&](int b, int j, int c) { return packs[b][j].element(c); });
    } else {
      // A channel past the last repeats it.
      load([&](int b, int j, int c) {
        return *ptx::offset(sources[b][j], min(c, channels - 1) * from.channel_stride);
      });
    }
#pragma unroll
    for (int b = 0; b < kBatch; ++b) {
      const int row = top + b * kChannels;
      if (row >= rows) break;
      uint32_t* const target = reinterpret_cast<uint32_t*>(
          ptx::shared_memory() + 4 * lane +
          (is_filter ? kPixelsSize + row * kTapRowSize : row * kPixelRowSize + row / 2 * 16));
      uint32_t largest = 0;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        target[c * kPlaneSize / 4] = pairs[b][c];
        largest = ptx::max_nan(T{}, largest, pairs[b][c] & 0x7fff7fff);
      }
      if (!marks && Marks<T>::cleaned(largest) == largest) [[likely]]
        continue;
      met |= !marks;
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        target[c * kPlaneSize / 4] =
            marks ? marked<T>(pairs[b][c], exist[b], met) : Marks<T>::cleaned(pairs[b][c]);
      }
    }
  }
  return met;
}

// The results in block j of eight columns meet the pixels in block j + q through the same part of
// the band, whatever j is. A thread holds two neighbouring taps of each part q.
template <class T, int kBlocks, int kParts>
PYCONV_DEVICE void multiply(int rows, float (&sums)[kSums]) {
  constexpr int kMatrices = (kBlocks + kParts) / 2;
  const int lane = threadIdx.x % 32, first_tap = kMargin + lane % 4 * 2 - lane / 4;
  const std::byte* const plane = ptx::shared_memory() + threadIdx.x / 32 * kPlaneSize;
  const uint32_t* taps = reinterpret_cast<const uint32_t*>(plane + kPixelsSize) + first_tap / 2;
  const uint32_t selector = first_tap % 2 ? 0x5432 : 0x3210;
  const uint32_t pixels =
      ptx::shared_address(plane) + lane % 16 * (2 * kPixelRowSize + 16) + lane / 16 * 16;

  uint32_t bands[2][kParts + 2] = {};  // for the even and the odd rows, between two zeros
#pragma unroll 1
  for (int row = 0; row <= rows; ++row, taps += kTapRowSize / 4) {
    uint32_t x[kMatrices][4];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m)
      ptx::load_matrices(x[m], pixels + row * kPixelRowSize + row / 2 * 16 + 32 * m);
#pragma unroll
    for (int q = 0; q < kParts; ++q) {
      bands[1][q + 1] = bands[0][q + 1];
      bands[0][q + 1] = __byte_perm(taps[4 * q], taps[4 * q + 1], selector);
    }
#pragma unroll
    for (int k = 0; k < 6 * kBlocks; ++k) {
      const int j = k % kBlocks, parity = 1 - k / kBlocks % 2, depth = k / kBlocks / 2;
      const int q = 2 * depth - j % 2;
      if (q >= kParts) continue;
      ptx::mma(T{}, sums + 16 * parity + 4 * j, x[j / 2 + depth], bands[parity][q + 1],
               bands[parity][q + 2]);
    }
  }
}

template <class T>
PYCONV_DEVICE void multiply(const Step& step, float (&sums)[kSums]) {
  static_for<12>([&]<int kIndex>() {
    constexpr int kBlocks = kIndex % 4 + 1, kParts = kIndex < 8 ? kIndex / 4 + 2 : 5;
    if (step.blocks() == kBlocks && step.parts() == kParts)
      multiply<T, kBlocks, kParts>(step.patch.height, sums);
  });
}

// A step's share of a sum, from its own terms. Marks cannot tell what infinities add up to.
template <class T>
PYCONV_DEVICE float recompute(const Arguments& a, const Step& step, int top, int left) {
  const Rectangle &tile = step.tile, &patch = step.patch;
  const auto& [image, filter] = a.operands;
  const int channel = min(step.first_channel + int(threadIdx.x / 32), a.channels - 1);
  const Plane<const T> pixels(image, step.sample, channel, tile.layer + patch.layer),
      taps(filter, step.sample, channel, patch.layer);
  float sum = 0;
#pragma unroll 1
  for (int h = patch.top; h < patch.top + patch.height && !isnan(sum); ++h) {
    const int row = image.h.index(tile.top + top + h);
#pragma unroll 2
    for (int w = patch.left; w < patch.left + patch.width; ++w) {
      const int column = image.w.index(tile.left + left + w);
      if ((row | column) >= 0) sum += widen(*pixels.at(row, column)) * widen(*taps.at(h, w));
    }
  }
  return sum;
}

template <class T>
PYCONV_DEVICE void add_step(const Arguments& a, const Step& step, float (&totals)[kSums]) {
#pragma unroll 1
  for (bool marks = false;; marks = true) {
    __syncthreads();
    bool met = false;
#pragma unroll 1
    for (int operand = 0; operand < 2; ++operand) met |= stage<T>(a, step, operand, marks);
    met = __syncthreads_or(met);
    float sums[kSums] = {};
    multiply<T>(step, sums);
    if (!marks) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] += sums[i];
      if (!met) return;
      continue;
    }

    uint32_t doubts = 0;
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      if (sums[i] >= 1 && !met) totals[i] = NAN;
      doubts |= uint32_t{sums[i] >= 1 && !isnan(totals[i])} << i;
    }
#pragma unroll 1
    for (; doubts; doubts &= doubts - 1) {
      const int own = __ffs(doubts) - 1;
      const float sum = recompute<T>(a, step, row_of(own), column_of(own));
#pragma unroll
      for (int i = 0; i < kSums; ++i) totals[i] += i == own ? sum : 0;
    }
    return;
  }
}

// The sums pass through shared memory, so that a thread finishes the channels of a pixel. A lane
// takes a column, and a warp every eighth row.
template <class T>
PYCONV_DEVICE void finish(const Arguments& a, int n, int first_channel, const Rectangle& tile,
                          const float (&totals)[kSums]) {
  constexpr int kPitch = kSide + 4;
  const auto sum_at = [](int plane, int row, int column) {
    return reinterpret_cast<float*>(ptx::shared_memory() + plane * kPlaneSize) + row * kPitch +
           column;
  };
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, channels = a.channels - first_channel;
  Affine<T> affine[kChannels];
#pragma unroll
  for (int c = 0; c < kChannels; ++c)
    affine[c] = Affine<T>::of(a.epilogue, first_channel + min(c, channels - 1));
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kSums; i += 2)
    Pack<float, 2>{totals[i], totals[i + 1]}.store(sum_at(warp, row_of(i), column_of(i)));
  __syncthreads();

  const Planes& to = a.result;
  const Plane<T> plane(to, n, first_channel, tile.layer);
  if (lane >= tile.width) return;
#pragma unroll 1
  for (int h = warp; h < tile.height; h += kChannels) {
    const Point<int> at{tile.layer, tile.top + h, tile.left + lane};
    T* const target = plane.at(at.h, at.w);
    if (a.makes_weights || a.margins) {
#pragma unroll 1
      for (int c = 0; c < min(channels, kChannels); ++c) {
        const float sum = *sum_at(c, h, lane);
        if (a.makes_weights) {
          static_cast<float*>(to.data)[target - static_cast<T*>(to.data) + c * to.channel_stride] =
              sum;
        } else {
          store_padded<T>(a.margins, n, first_channel + c, at, [&](int) { return sum; });
        }
      }
      continue;
    }
    float values[kChannels];
#pragma unroll
    for (int c = 0; c < kChannels; ++c) values[c] = affine[c](*sum_at(c, h, lane));
    if (a.epilogue.has_residual) [[unlikely]] {
      const T* const source = residual_of(a.epilogue, target);
      const Pack<T> residual = to.in_packs ? Pack<T>::load(source) : Pack<T>::of([&](int c) {
        return *ptx::offset(source, min(c, channels - 1) * to.channel_stride);
      });
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[c] += residual[c];
    }
    activate_by_calls<T>(a.epilogue.activation, values);
    const auto results = Pack<T>::rounded([&](int c) { return values[c]; });
    if (to.in_packs) {
      results.store(target);
      continue;
    }
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c < channels) *ptx::offset(target, c * to.channel_stride) = results.element(c);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) correlate(const __grid_constant__ Arguments a) {
  ptx::assume_ampere();
  int n = blockIdx.x;
  const int first_channel = a.channel_blocks.take(n) * kChannels;
  const Rectangle tile(a.result, a.tiles.take(n));
  float totals[kSums] = {};
#pragma unroll 1
  for (int index = n * a.steps_each; index < min((n + 1) * a.steps_each, a.steps); ++index) {
    int sample = index;
    const Rectangle patch(a.operands[1], a.patches.take(sample));
    if (a.operands[0].d.index(tile.layer + patch.layer) < 0) continue;
    add_step<T>(a, {sample, first_channel, tile, patch}, totals);
  }
  finish<T>(a, n, first_channel, tile, totals);
}

}  // namespace

Kernel kernel_for(DType dtype) {
  return dtype == DType::kFloat16 ? correlate<Float16> : correlate<BFloat16>;
}

}  // namespace pyconv::cuda::banded
