// Fetches patches under a padding mode. The TMA can fill only zeros, so the transform warps copy
// the pixels instead, with cp.async, into the rows where it would have put them.
//
// A scheduler has one such warp, so every instruction here is paid for in full.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/pipeline.cuh"

namespace pyconv::cuda::implicit {

// Up to 32 consecutive rows of a run of pixels. Each lane of a warp finds the source of one. With
// kHasEnd, those from some sample on are zeros; any other row outside the padding repeats an edge.
template <bool kHasEnd>
class GatheredRows {
 public:
  GatheredRows() = default;
  // Rows are numbered through the batch, extra pixels included.
  PYCONV_DEVICE GatheredRows(const Raster& r, int first_row, int end) {
    // The lanes that copy a row's chunks find the rows that they will copy.
    const int lane = threadIdx.x % 32, bits = r.padded.chunk_bits;
    int n = first_row + (lane >> bits) + (lane << (5 - bits) & 31);
    const Point<int> q = r.padded.grid.take(n);
    start_ = {q.d * r.step.d + r.corner.d, q.h * r.step.h + r.corner.h,
              q.w * r.step.w + r.corner.w};
    first_layer_ = n < end ? n * r.padded.size.d : kHasEnd ? -r.padded.size.d : 0;
  }

  // Starts copying the rows' first `bytes`, each from `offset` further on in the image.
  PYCONV_DEVICE void copy(const Raster& r, uint32_t target, int bytes, Point<int> offset,
                          int channel) const {
    const PaddedImage& image = r.padded;
    const int own = image.size.flat({first_layer_ + image.d.nearest_source(start_.d + offset.d),
                                     image.h.nearest_source(start_.h + offset.h),
                                     image.w.nearest_source(start_.w + offset.w)});

    const int lane = threadIdx.x % 32, chunks = r.row_bytes / 16;
    channel += (lane & (chunks - 1)) * 8;
    const std::byte* const source = static_cast<const std::byte*>(image.data) + 2 * channel;
    // An instruction copies 512 bytes, and the swizzle repeats after two.
    const auto swizzled = [&](uint32_t at) { return at ^ (at >> 3 & (r.row_bytes - 16)); };
    const uint32_t targets[] = {swizzled(target + 16 * lane), swizzled(target + 16 * lane + 512)};
    int pixels[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) pixels[i] = __shfl_sync(~0u, own, i, chunks);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      ptx::copy_async_if(i * 512 < bytes - 16 * lane, targets[i % 2] + i / 2 * 1024, source,
                         pixels[i], image.pixel_bytes,
                         (channel < image.channels) & (!kHasEnd || pixels[i] >= 0));
    }
  }

 private:
  Point<int> start_;
  int first_layer_;  // of its sample, through the batch
};

}  // namespace pyconv::cuda::implicit
