// The table of border.h, in a block's shared memory, and the cleaning that fills it.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/pipeline.cuh"

namespace pyconv::cuda::implicit {

template <Math kMath, int kFilters>
class BorderTable {
  using T = Element<kMath>;

 public:
  static constexpr int kDepth = 128 / sizeof(T);  // pixels in a step, and filters in a panel of y
  static constexpr int kPanelBytes = kDepth * 128;
  static constexpr int kWords = kFilters / 32;  // for each class

  PYCONV_DEVICE explicit BorderTable(const WeightArguments& a) : a_(a) {}

  // One warp calls this before the block synchronises.
  PYCONV_DEVICE void initialize() const {
    PYCONV_ROLLED for (int i = threadIdx.x % 32; i < a_.border.words; i += 32) table()[i] =
        i == a_.border.words - 1 && a_.border.is_ragged && kMath != Math::k3xTf32;
  }

  PYCONV_DEVICE uint32_t& doubts() const { return table()[a_.border.words - 1]; }

  // Waits for a step's y, and takes the NaN out of its border. The transform warps take its pixels
  // in turn, with a lane for every 32nd filter.
  PYCONV_DEVICE void clean(const PipelineState& stage, int worker, int step, int first_filter) {
    constexpr int kBatch = 4;
    const int lane = threadIdx.x % 32, own = lane * kTransformWarps + worker;
    int index = a_.run_steps.take(step) * kDepth + own;
    const int own_class = a_.border.class_of(a_.patches.grid.take(index));
    uint32_t lanes = __ballot_sync(~0u, own < kDepth && own_class >= 0);
    const auto place = [&](int pixel, int word) {
      const int panel = 32 * word / kDepth, within = 32 * word % kDepth * sizeof(T);
      const int row = a_.channels_first ? lane : pixel, column = a_.channels_first ? pixel : lane;
      const int first = row * 128 + (column * int{sizeof(T)} ^ row % 8 * 16);
      return reinterpret_cast<T*>(stage.data() + (first ^ (a_.channels_first ? 0 : within)) +
                                  (a_.channels_first ? word * 32 * 128 : panel * kPanelBytes));
    };
    stage.wait(PipelineState::kFull);
    // Once every filter has had a NaN inside the border, all the sums are NaN whatever is done
    // here.
    const uint32_t inner = __ballot_sync(~0u, own < kDepth && own_class < 0);
    if (has_cleaned_ && inner) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        const T value = *place((__ffs(inner) - 1) * kTransformWarps + worker, i);
        lost_ |= (isnan(widen(value)) || first_filter + 32 * i + lane >= a_.filters) << i;
      }
    }
    has_cleaned_ = false;
    if (__all_sync(~0u, lost_ == (1 << kWords) - 1)) lanes = 0;
    PYCONV_ROLLED while (lanes) {
      int sources[kBatch];
      float values[kBatch][kWords], probe = 0;
#pragma unroll
      for (int b = 0; b < kBatch; ++b, lanes &= lanes - 1) {
        sources[b] = b == 0 || lanes ? __ffs(lanes) - 1 : sources[0];
#pragma unroll
        for (int i = 0; i < kWords; ++i)
          probe += 0 * (values[b][i] = widen(*place(sources[b] * kTransformWarps + worker, i)));
      }
      if (!__any_sync(~0u, isnan(probe))) continue;
      has_cleaned_ = true;

      // Each lane notes one word of filters, of one pixel.
      uint32_t filters = 0;
      int source = 0;
      bool has_infinity = false;
#pragma unroll
      for (int k = 0; k < kBatch * kWords; ++k) {
        const int b = k / kWords, i = k % kWords;
        const uint32_t word = __ballot_sync(~0u, isnan(values[b][i]));
        if (isnan(values[b][i])) *place(sources[b] * kTransformWarps + worker, i) = T{};
        if (lane == k) filters = word, source = sources[b];
        has_infinity |= isinf(values[b][i]);
      }
      const int number = __shfl_sync(~0u, own_class, source);
      if (filters) atomicOr(table() + number * kWords + lane % kWords, filters);
      if (has_infinity) doubts() = true;
    }
  }

  // One word of the filters whose sums for an element of the patch have lost a NaN to the cleaning.
  PYCONV_DEVICE uint32_t cleaned_filters(int element, int word) const {
    const Border& b = a_.border;
    const Point<int> tap = b.tap_of(element);
    const Range<int> d = b.d.classes_with(tap.d), h = b.h.classes_with(tap.h),
                     w = b.w.classes_with(tap.w);
    uint32_t filters = 0;
    PYCONV_ROLLED for (int i = d.begin; i < d.end; ++i) {
      PYCONV_ROLLED for (int j = h.begin; j < h.end; ++j) {
        PYCONV_ROLLED for (int c = b.number(i, j, w.begin); c < b.number(i, j, w.end); ++c)
            filters |= table()[c * kWords + word];
      }
    }
    return filters;
  }

 private:
  PYCONV_DEVICE uint32_t* table() const {
    return reinterpret_cast<uint32_t*>(ptx::shared_memory() + a_.border.offset);
  }

  const WeightArguments& a_;
  bool has_cleaned_ = false;  // anything, in the last step
  int lost_ = 0;              // a bit for each of a lane's filters that has a NaN inside the border
};

}  // namespace pyconv::cuda::implicit
