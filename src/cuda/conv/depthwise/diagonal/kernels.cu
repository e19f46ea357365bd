#include "cuda/conv/depthwise/diagonal/arguments.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/margins.cuh"
#include "cuda/conv/marks.cuh"
#include "cuda/conv/settled_nan.cuh"

namespace pyconv::cuda::diagonal {
namespace {

// A place in the batch.
struct Pixel : Point<int> {
  int n;
  PYCONV_DEVICE Pixel operator+(const Pixel& p) const {
    return {{d + p.d, h + p.h, w + p.w}, n + p.n};
  }
};

template <int kRows>
PYCONV_DEVICE Pixel tile_origin(const Arguments& a, int tile) {
  const Point<int> at = a.tiles.take(tile);
  return {{at.d, at.h * a.bands * kRows, at.w * a.pairs * 2}, tile * a.samples};
}

// Relative to its tile. A strip that the tile lacks has a sample past the tile's last.
template <int kRows>
PYCONV_DEVICE Pixel strip_origin(const Arguments& a, int strip) {
  const int pair = a.pairs.take(strip), band = a.bands.take(strip);
  return {{0, band * kRows, 2 * pair}, strip};
}

PYCONV_DEVICE int offset_in(const Staging& s, const Pixel& p) {
  return p.n * s.sample_size + p.h * s.row_size + p.w / 2 * kPairSize + p.w % 2 * kPixelSize;
}

PYCONV_DEVICE bool within(int index, int size) { return unsigned(index) < unsigned(size); }

template <class T>
PYCONV_DEVICE T* address(const Arguments& a, const Pixels& image, const Pixel& p, int channel) {
  return ptx::offset(static_cast<T*>(image.data) + p.n * image.sample,
                     ((p.d * image.height + p.h) * image.width + p.w) * a.channels + channel);
}

// Starts copying the block's channels of a box of pixels, with zeros for those outside the image.
// A thread takes one slice of a column.
template <class T>
PYCONV_DEVICE void stage(const Arguments& a, const Pixels& image, bool has_mode, const Staging& s,
                         const Pixel& origin, int first_channel, uint32_t shared) {
  const int slice = threadIdx.x % kSlices, channel = first_channel + 8 * slice;
  if (channel >= a.channels) return;
#pragma unroll 1
  for (int index = threadIdx.x / kSlices; index < a.samples * s.columns;
       index += blockDim.x / kSlices) {
    Pixel place{{}, index};
    place.w = s.columns.take(place.n);
    uint32_t target = shared + offset_in(s, place) + 16 * slice;
    Pixel top = origin + place;
    top.h = 0;
    if (has_mode) top.d = a.input.d.source(top.d), top.w = a.input.w.source(top.w);
    const bool exists = top.n < a.batch && within(top.d, image.depth) && within(top.w, image.width);
    const T* const column =
        exists ? address<T>(a, image, top, channel) : static_cast<T*>(image.data);
    const int height = exists ? image.height : 0, row_size = image.width * a.channels;
    // A row that is not there is not read.
    const auto copy = [&](int h) {
      ptx::copy_async(target, ptx::offset(column, h * row_size), within(h, height));
      target += s.row_size;
    };
    if (has_mode) [[unlikely]] {
#pragma unroll 1
      for (int row = origin.h; row < origin.h + s.rows; ++row) copy(a.input.h.source(row));
      continue;
    }
    // There are at least seven.
#pragma unroll
    for (int row = 0; row < 7; ++row) copy(origin.h + row);
#pragma unroll 1
    for (int row = origin.h + 7; row < origin.h + s.rows; ++row) copy(row);
  }
}

PYCONV_DEVICE void finish_staging() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();
}

// ---- Forward and backward-data ----

template <class T>
PYCONV_DEVICE T weight(const Arguments& a, int channel, Point<int> tap) {
  const int taps = a.kernel.d * a.kernel.h * a.kernel.w;
  const int index = (tap.d * a.kernel.h + tap.h) * a.kernel.w + tap.w;
  return static_cast<const T*>(a.weights)[channel * taps + (a.flipped ? taps - 1 - index : index)];
}

// Stages a pack for each column of a patch and each channel, which holds that column's rows. A
// strip's second column meets each input one tap earlier, so there is one more column on the left.
template <class T, int kPatchRows>
PYCONV_DEVICE void stage_weights(const Arguments& a, Point<int> first, int first_channel,
                                 bool marks) {
  Pack<T>* const packs = reinterpret_cast<Pack<T>*>(ptx::shared_memory() + a.second_part);
  const int columns = min(kFilterColumns, round_up(a.kernel.w + 1, 2) - first.w) + 1;
#pragma unroll 1
  for (int i = threadIdx.x; i < columns * 32; i += blockDim.x) {
    const int channel = first_channel + i % 32, column = first.w - 1 + i / 32;
    const int rows = channel < a.channels && within(column, a.kernel.w) ? a.kernel.h - first.h : 0;
    packs[i] = Pack<T>::of([&](int row) {
      const bool exists = row < kPatchRows && row < rows;
      const T value = exists ? weight<T>(a, channel, {first.d, first.h + row, column}) : T{};
      return exists && marks ? T{uint16_t(Marks<T>::kWeight)} : value;
    });
  }
}

// Marks or cleans the staged x.
template <class T>
PYCONV_DEVICE void rewrite_x(const Arguments& a, Attempt attempt) {
  auto* const packs = reinterpret_cast<Pack<uint32_t>*>(ptx::shared_memory());
#pragma unroll 2
  for (int i = threadIdx.x; i < a.samples * a.x_staging.sample_size / 16; i += 32 * kSlices) {
    const Pack<uint32_t> old = packs[i];
    packs[i] = attempt == Attempt::kMarking
                   ? Pack<uint32_t>::of([&](int j) { return Marks<T>::of_pixel(old[j]); })
                   : Pack<uint32_t>::of([&](int j) { return Marks<T>::cleaned(old[j]); });
  }
  __syncthreads();
}

// Marks do not settle a sum that has an infinite pixel, or a weight that is not finite. It is
// formed again from its own terms.
template <class T>
__device__ __noinline__ float recompute(const Arguments& a, Pixel output, int channel) {
  float sum = 0;
  Point<int> tap;
#pragma unroll 1
  for (tap.d = 0; tap.d < a.kernel.d; ++tap.d) {
#pragma unroll 1
    for (tap.h = 0; tap.h < a.kernel.h && !isnan(sum); ++tap.h) {
      Pixel p{{a.input.d.source(output.d + tap.d - a.before.d),
               a.input.h.source(output.h + tap.h - a.before.h)},
              output.n};
      if (!within(p.d, a.x.depth) || !within(p.h, a.x.height)) continue;
#pragma unroll 1
      for (tap.w = 0; tap.w < a.kernel.w; ++tap.w) {
        p.w = a.input.w.source(output.w + tap.w - a.before.w);
        if (within(p.w, a.x.width))
          sum += widen(*address<T>(a, a.x, p, channel)) * widen(weight<T>(a, channel, tap));
      }
    }
  }
  return sum;
}

// The sums wait in shared memory as (row, strip, half of a slice, column, slice, 4 channels). A
// thread finishes one slice of one column of a strip.
template <class T, int kRows>
PYCONV_DEVICE void finish_tile(const Arguments& a, const Pixel& tile, int first_channel,
                               bool has_doubts) {
  const int strip = threadIdx.x / 8, channel = first_channel + threadIdx.x % kSlices * 8;
  const Pixel offset = strip_origin<kRows>(a, strip);
  Pixel p = tile + offset;
  p.w += threadIdx.x / kSlices % 2;
  if (offset.n >= a.samples || p.n >= a.batch || p.w >= a.y.width || channel >= a.channels) return;

  Affine<T> affine[8];
#pragma unroll
  for (int j = 0; j < 8; ++j) affine[j] = Affine<T>::of(a.epilogue, channel + j);
  const std::byte* source = ptx::shared_memory() + strip * kSumsSize + threadIdx.x % 8 * 16;
  T* target = address<T>(a, a.y, p, channel);
  const int row_size = a.y.width * a.channels, end = min(p.h + kRows, a.y.height);
  const auto sums_at = [](const std::byte* row, float (&values)[8]) {
    const Pack<float> halves[] = {Pack<float>::load(row), Pack<float>::load(row + kPairSize)};
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = halves[j / 4][j % 4];
  };
  float values[8];
  // The kernel is bound by its instructions, and this case takes a third as many as the next.
  if (!has_doubts && !a.margins && !a.epilogue.has_residual && !a.epilogue.activation) {
#pragma unroll 1
    for (; p.h < end;
         ++p.h, source += kStrips * kSumsSize, target = ptx::offset(target, row_size)) {
      sums_at(source, values);
      Pack<T>::rounded([&](int j) { return affine[j](values[j]); }).store(target);
    }
    return;
  }

  const auto residual_at = [&](int row, const T* result) {
    return a.epilogue.has_residual && !a.margins && row < end
               ? Pack<T>::load(residual_of(a.epilogue, result))
               : Pack<T>{};
  };
  Pack<T> next_residual = residual_at(p.h, target);
#pragma unroll 1
  for (; p.h < end; ++p.h, source += kStrips * kSumsSize, target = ptx::offset(target, row_size)) {
    const Pack<T> residual = next_residual;
    next_residual = residual_at(p.h + 1, ptx::offset(target, row_size));
    sums_at(source, values);
    if (has_doubts) [[unlikely]] {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if (!isfinite(values[j])) values[j] = recompute<T>(a, p, channel + j);
      }
    }
    if (a.margins) [[unlikely]] {
      store_padded<T, 8>(a.margins, p.n, channel, p, [&](int j) { return values[j]; });
      continue;
    }
#pragma unroll
    for (int j = 0; j < 8; ++j) values[j] = affine[j](values[j]) + residual[j];
    activate_by_calls<T>(a.epilogue.activation, values);
    Pack<T>::rounded([&](int j) { return values[j]; }).store(target);
  }
}

// The sums are (row, column, half of the strips, channel). Returns whether a thread's are finite.
template <class T, int kRows, int kPatchRows>
PYCONV_DEVICE bool multiply(const Arguments& a, const Pixel& origin, int first_channel,
                            Attempt attempt, float (&sums)[kRows * 8]) {
  const int slice = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
  const bool has_channels = first_channel + 8 * slice < a.channels;
  const uint32_t shared = ptx::shared_address(ptx::shared_memory());

  Pixel strip = strip_origin<kRows>(a, lane % kStrips);
  if (strip.n >= a.samples) strip = {};
  const uint32_t x_rows =
      shared + offset_in(a.x_staging, strip) + lane / 16 * kPixelSize + 16 * slice;
  // Moves the low half of a word to this thread's part of the diagonal, if it has one.
  const uint32_t selector = member != group / 2 ? 0x4444 : group % 2 ? 0x1044 : 0x4410;
  const Pack<T>* const weights =
      reinterpret_cast<const Pack<T>*>(ptx::shared_memory() + a.second_part) + 8 * slice + group;

#pragma unroll
  for (float& sum : sums) sum = 0;
#pragma unroll 1
  for (int patch = 0; patch < a.patches.volume(); ++patch) {
    Point<int> tap = a.patches.split(patch);
    tap.h *= kPatchRows, tap.w *= kFilterColumns;
    const Pixel shift{{tap.d - a.before.d, tap.h - a.before.h, tap.w - a.before.w}};
    __syncthreads();
    stage<T>(a, a.x, !a.input.is_zeros, a.x_staging, origin + shift, first_channel, shared);
    stage_weights<T, kPatchRows>(a, tap, first_channel, attempt == Attempt::kMarking);
    finish_staging();
    if (attempt != Attempt::kPlain) [[unlikely]]
      rewrite_x<T>(a, attempt);

    const int pairs = has_channels ? min(kFilterColumns, a.kernel.w + 2 - tap.w) / 2 : 0;
#pragma unroll 1
    for (int pair = 0; pair < pairs; ++pair) {
      uint32_t diagonals[3][kPatchRows];
#pragma unroll
      for (int column = 0; column < 3; ++column) {
        const Pack<T> pack = weights[(2 * pair + column) * 32];
#pragma unroll
        for (int t = 0; t < kPatchRows; ++t)
          diagonals[column][t] = __byte_perm(pack.words[t / 2], 0, selector + t % 2 * 0x2222);
      }
#pragma unroll
      for (int row = 0; row < kRows + kPatchRows - 1; ++row) {
        uint32_t x[4];
        ptx::load_matrices(x, x_rows + pair * kPairSize + row * a.x_staging.row_size);
#pragma unroll
        for (int i = 0; i < 2 * kPatchRows; ++i) {
          const int t = i % kPatchRows, column = i / kPatchRows;
          if (row - t < 0 || row - t >= kRows) continue;
          ptx::mma(T{}, sums + (row - t) * 8 + column * 4, x, diagonals[1 - column][t],
                   diagonals[2 - column][t]);
        }
      }
    }
  }

  float probe = 0;
#pragma unroll
  for (int i = 0; i < kRows * 8; i += 2) probe += sums[i] * sums[i + 1];
  return isfinite(probe);
}

template <class T, int kRows, int kPatchRows>
__global__ void __launch_bounds__(32 * kSlices, 4) filter(const __grid_constant__ Arguments a) {
  ptx::assume_ampere();
  int tile = blockIdx.x;
  const int first_channel = a.channel_blocks.take(tile) * 8 * kSlices;
  const Pixel origin = tile_origin<kRows>(a, tile);
  float sums[kRows * 8];
  MarkedSums<T, kRows * 8> marked;
  bool has_doubts;
#pragma unroll 1
  for (Attempt attempt = Attempt::kPlain;; attempt = Attempt(int(attempt) + 1)) {
    has_doubts = !multiply<T, kRows, kPatchRows>(a, origin, first_channel, attempt, sums);
    if (attempt == Attempt::kMarking) marked.take(sums);
    if (attempt == Attempt::kCleaning) has_doubts |= marked.spoil(sums);
    has_doubts = __syncthreads_or(has_doubts);
    if (attempt == Attempt::kCleaning || (attempt == Attempt::kPlain && !has_doubts)) [[likely]]
      break;
  }

  const int slice = threadIdx.x / 32, group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  std::byte* const mine = ptx::shared_memory() + group * kSumsSize + member / 2 * kPairSize +
                          16 * slice + member % 2 * 8;
#pragma unroll
  for (int i = 0; i < kRows * 4; ++i) {
    const int row = i / 4, column = i / 2 % 2, half = i % 2;
    const float* const two = sums + 2 * i;
    Pack<float, 2>{two[0], two[1]}.store(mine + (row * kStrips + 8 * half) * kSumsSize +
                                         column * kPixelSize);
  }
  __syncthreads();
  finish_tile<T, kRows>(a, origin, first_channel, has_doubts);
}

// ---- Backward-weight ----

PYCONV_DEVICE uint64_t& table_entry(const Arguments& a, int column, int slice) {
  return reinterpret_cast<uint64_t*>(ptx::shared_memory() +
                                     2 * a.stage_size)[column * kSlices + slice];
}

// Takes the NaN out of a staged x, or y, as they would spoil sums by meeting the other's zeros. The
// table learns which sums they are terms of. Threads take pixels as in `stage`. `other` is the
// pixel of the other image that the first meets, at the patch's first tap.
template <class T>
__device__ __noinline__ void clean(const Arguments& a, bool is_x, Pixel other, int shared) {
  const Staging& s = is_x ? a.x_staging : a.y_staging;
  const Pixels& image = is_x ? a.y : a.x;
  const auto taps_inside = [&](int first, int length) {
    const int begin = is_x ? first - length + 1 : -first;
    return Range<int>{max(begin, 0), min(begin + length, 8)};
  };
  const int slice = threadIdx.x % kSlices;
#pragma unroll 1
  for (int index = threadIdx.x / kSlices; index < a.samples * s.columns;
       index += blockDim.x / kSlices) {
    Pixel place{{}, index};
    place.w = s.columns.take(place.n);
    std::byte* pixel = ptx::shared_memory() + shared + offset_in(s, place) + 16 * slice;
    uint64_t reached = 0;
#pragma unroll 2
    for (int row = 0; row < s.rows; ++row, pixel += s.row_size) {
      const auto pack = Pack<T>::load(pixel);
      const Pack<T, 2> largest{ptx::max_nan(T{}, ptx::max_nan(T{}, pack.words[0], pack.words[1]),
                                            ptx::max_nan(T{}, pack.words[2], pack.words[3]))};
      if (!isnan(largest[0]) && !isnan(largest[1])) continue;
      uint32_t channels = 0;
      Pack<T>::of([&](int j) {
        channels |= isnan(pack[j]) << j;
        return isnan(pack[j]) ? T{} : pack.element(j);
      }).store(pixel);
      const Range<int> rows = taps_inside(other.h + row, image.height);
      if (rows.size())
        reached |= channels * 0x0101010101010101u >> 8 * (8 - rows.size()) << 8 * rows.begin;
    }
    if (!reached || !within(other.d, image.depth)) continue;
    const Range<int> columns = taps_inside(other.w + place.w, image.width);
#pragma unroll 1
    for (int column = columns.begin; column < columns.end; ++column) {
      auto* const entry = reinterpret_cast<uint32_t*>(&table_entry(a, column, slice));
      atomicOr(entry, uint32_t(reached)), atomicOr(entry + 1, uint32_t(reached >> 32));
    }
  }
}

// A block takes one patch. Two columns of x, transposed, times y gives two taps of every channel
// with every other, of which the diagonals are kept. If that makes a NaN, it starts again and
// cleans each tile.
template <class T, int kRows, int kPatchRows>
__global__ void __launch_bounds__(64 * kSlices, 2) correlate(const __grid_constant__ Arguments a) {
  ptx::assume_ampere();
  int walker = blockIdx.x;
  const int first_channel = a.channel_blocks.take(walker) * 8 * kSlices;
  Point<int> tap = a.patches.take(walker);
  tap.h *= kPatchRows, tap.w *= 2 * kGradientColumns;
  const Pixel shift{{tap.d - a.before.d, tap.h - a.before.h, tap.w - a.before.w}};
  const int warp = threadIdx.x / 32, slice = warp % kSlices, lane = threadIdx.x % 32;
  const int channel = first_channel + 8 * slice + lane / 4;
  const int first_column = warp / kSlices * kGradientColumns;
  const int columns = channel < a.channels ? a.kernel.w - tap.w - first_column : 0;
  const uint32_t shared = ptx::shared_address(ptx::shared_memory());

  // Matrices 0 and 1 are the two columns of the first eight strips. A strip that the tile lacks
  // reads zeros for y.
  Pixel strip = strip_origin<kRows>(a, lane % 8 + lane / 16 * 8);
  const bool exists = strip.n < a.samples;
  if (!exists) strip = {};
  strip.w += lane / 8 % 2;
  const uint32_t y_rows =
      shared + a.second_part + (exists ? offset_in(a.y_staging, strip) + 16 * slice : -16);
  const int y_row_size = exists ? a.y_staging.row_size : 0;
  strip.w += first_column;
  const uint32_t x_rows = shared + offset_in(a.x_staging, strip) + 16 * slice;
  if (threadIdx.x < 2)
    Pack<float>{}.store(ptx::shared_memory() + threadIdx.x * a.stage_size + a.second_part - 16);
  if (threadIdx.x < kTableSize / 8) table_entry(a, 0, threadIdx.x) = 0;

  float sums[2][kPatchRows][4];
#pragma unroll 1
  for (bool cleans = false;; cleans = true) {
#pragma unroll
    for (int i = 0; i < 8 * kPatchRows; ++i) sums[i % 2][i / 8][i / 2 % 4] = 0;
#pragma unroll 1
    for (int tile = walker - a.walkers, own = 0; tile < a.tile_count;
         tile += a.walkers, own = a.stage_size - own) {
      finish_staging();
      if (tile + a.walkers < a.tile_count) {
        const Pixel origin = tile_origin<kRows>(a, tile + a.walkers);
        const uint32_t next = shared + a.stage_size - own;
        stage<T>(a, a.x, !a.input.is_zeros, a.x_staging, origin + shift, first_channel, next);
        stage<T>(a, a.y, false, a.y_staging, origin, first_channel, next + a.second_part);
      }
      if (tile < 0) continue;
      if (cleans) [[unlikely]] {
        const Pixel origin = tile_origin<kRows>(a, tile);
        clean<T>(a, true, origin, own);
        clean<T>(a, false, origin + shift, own + a.second_part);
        __syncthreads();
      }
      if (columns <= 0) continue;

      uint32_t y[kRows][4];
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        ptx::load_matrices<true>(y[row], y_rows + own + row * y_row_size);
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        if (2 * pair >= columns) break;
#pragma unroll
        for (int row = 0; row < kRows + kPatchRows - 1; ++row) {
#pragma unroll
          for (int column = 0; column < 2; ++column) {
            // One pixel on is the other half of a pair, or the start of the next.
            const int step = column == 0 ? 0 : lane / 8 % 2 ? kPairSize - kPixelSize : kPixelSize;
            uint32_t x[4];
            ptx::load_matrices<true>(
                x, x_rows + own + pair * kPairSize + step + row * a.x_staging.row_size);
#pragma unroll
            for (int t = 0; t < kPatchRows; ++t) {
              if (row - t < 0 || row - t >= kRows) continue;
              ptx::mma(T{}, sums[pair][t], x, y[row - t][column], y[row - t][2 + column]);
            }
          }
        }
      }
    }
    float probe = 0;
#pragma unroll
    for (int i = 0; i < 8 * kPatchRows; ++i) probe += sums[i % 2][i / 8][i / 2 % 4];
    if (cleans || !__syncthreads_or(isnan(probe) && a.input.is_zeros)) [[likely]]
      break;
  }

  if (lane % 4 != lane / 8) return;
  float* const partials =
      static_cast<float*>(a.weights) +
      (((int64_t{walker} * a.channels + channel) * a.kernel.d + tap.d) * a.kernel.h + tap.h) *
          a.kernel.w +
      tap.w + first_column;
#pragma unroll
  for (int i = 0; i < kPatchRows * kGradientColumns; ++i) {
    const int t = i / kGradientColumns, column = i % kGradientColumns;
    const float* const two = sums[column / 2][t] + column % 2 * 2;
    const bool has_nan = table_entry(a, first_column + column, slice) >> (8 * t + lane / 4) & 1;
    if (column < columns && tap.h + t < a.kernel.h)
      partials[t * a.kernel.w + column] = has_nan ? settled_nan() : lane / 4 % 2 ? two[1] : two[0];
  }
}

template <class T, int kRows>
Kernel kernel_of(Pass pass, int patch_rows) {
  constexpr Kernel kKernels[2][3] = {
      {filter<T, kRows, 3>, filter<T, kRows, 5>, filter<T, kRows, 7>},
      {correlate<T, kRows, 3>, correlate<T, kRows, 5>, correlate<T, kRows, 7>}};
  return kKernels[pass == Pass::kBackwardWeight][patch_rows / 2 - 1];
}

}  // namespace

Kernel kernel_for(DType dtype, Pass pass, int strip_rows, int patch_rows) {
  const auto of_type = [&]<class T>(T) {
    return strip_rows == 7 ? kernel_of<T, 7>(pass, patch_rows) : kernel_of<T, 8>(pass, patch_rows);
  };
  return dtype == DType::kFloat16 ? of_type(Float16{}) : of_type(BFloat16{});
}

}  // namespace pyconv::cuda::diagonal
