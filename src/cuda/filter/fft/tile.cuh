// Between the points of a signal and the elements of x and y.
#pragma once

#include "cuda/filter/access.cuh"
#include "cuda/filter/fft/arguments.h"

namespace pyconv::cuda::filter::fft {

inline constexpr int kOutside = INT32_MIN;  // as an offset

// Calls visit(axis) from the innermost outwards.
PYCONV_DEVICE void for_each_axis(const Arguments& a, auto visit) {
#pragma unroll
  for (int i = 0; i < kTileRank; ++i) {
    if (i > 0 && i >= a.grid.tile_rank) break;
    visit(i);
  }
}

// Out of line, for the points that lie in the padding.
static __device__ __noinline__ Cell padded_input(const Arguments& a, int tile, int position) {
  const Origin origin = a.grid.origin_of(tile);
  Cell cell{origin.x, tile >= a.tiles};
  for_each_axis(a, [&](int i) {
    const FilterAxis& axis = a.grid.p.axes[i];
    cell.move_in_x(axis, origin.begin[i] - axis.before + a.held[i].take(position));
  });
  return cell;
}

// The real or the imaginary part of a pair, as a box in x or in y.
template <bool kInput>
class Tile {
 public:
  PYCONV_DEVICE Tile(const Arguments& a, int pair, int part)
      : a_(a), index_(2 * (a.first_pair + pair) + part) {
    const Origin origin = a.grid.origin_of(index_);
    offset_ = kInput ? origin.x : origin.y;
    for_each_axis(a, [&](int i) {
      const FilterAxis& axis = a.grid.p.axes[i];
      const int64_t first = origin.begin[i] - (kInput ? axis.before : 0);
      const Range<int64_t> inside = steps_inside<int64_t>(
          first, 1, kInput ? int(a.held[i]) : a.grid.size[i], kInput ? axis.input : axis.output);
      begin_[i] = inside.begin, count_[i] = index_ < a.tiles ? inside.size() : 0;
      offset_ += first * stride(i);
      repeats_ |= kInput && axis.mode != PaddingMode::kConstant;
    });
  }

  // Of the points at position(0), position(1) and so on, from the tile's first. A result is outside
  // if its window wraps around the tile.
  template <int kCount>
  PYCONV_DEVICE void locate(int (&offsets)[kCount], auto position) const {
    static_for<kTileRank>([&]<int kLast> {
      if (kLast != max(a_.grid.tile_rank - 1, 0)) return;
#pragma unroll
      for (int k = 0; k < kCount; ++k) offsets[k] = offset_of<kLast>(position(k));
    });
  }

  // Stores the results that are not outside.
  template <int kCount>
  PYCONV_DEVICE void store(const int (&offsets)[kCount], const double (&results)[kCount]) const {
    const FilterProblem& p = a_.grid.p;
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (offsets[k] != kOutside) visit(offsets[k], results[k]);
      }
    };
    const auto store_as = [&]<class T>(T* y) {
      for_each([&](int offset, double result) { *ptx::offset(y + offset_, offset) = result; });
    };
    if (p.y_type == DType::kFloat32 && p.epilogue.is_plain()) {
      store_as(static_cast<float*>(a_.data.y));
    } else if (p.y_type == DType::kFloat64 && p.epilogue.is_plain()) {
      store_as(static_cast<double*>(a_.data.y));
    } else {
      for_each(
          [&](int offset, double result) { store_any(p, a_.data.y, offset_ + offset, result); });
    }
  }

  // The same points in the padded x.
  template <int kCount>
  PYCONV_DEVICE void locate(Cell (&cells)[kCount], auto position) const {
    int offsets[kCount];
    locate(offsets, position);
#pragma unroll
    for (int k = 0; k < kCount; ++k) cells[k] = {offset_ + offsets[k], offsets[k] == kOutside};
    if (!repeats_) return;
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (cells[k].is_outside) cells[k] = padded_input(a_, index_, position(k));
    }
  }

  // A point's taps, less those that meet only zero padding on the kernel's outermost axis.
  PYCONV_DEVICE Range<int> taps_that_count(int position) const {
    Range<int> taps{0, a_.taps};
    int inner = 1;
    for_each_axis(a_, [&](int i) {
      const int first = a_.held[i].take(position) - begin_[i], kernel = a_.kernel[i];
      if (inner * kernel == a_.taps && kernel > 1 &&
          Padding{a_.grid.p.axes[i].mode, a_.grid.p.padding_value}.is_zeros()) {
        const auto [begin, end] = steps_inside<int>(first, 1, kernel, count_[i]);
        taps = {begin * inner, end * inner};
      }
      inner *= kernel;
    });
    return taps;
  }

 private:
  // From the tile's first point. The planner has made sure that it fits.
  template <int kLast>
  PYCONV_DEVICE int offset_of(int position) const {
    unsigned offset = 0;
    bool is_inside = true;
#pragma unroll
    for (int i = 0; i <= kLast; ++i) {
      const unsigned digit = i == kLast ? position : a_.held[i].take(position);
      is_inside &= digit - begin_[i] < count_[i];
      offset += digit * unsigned(stride(i));
    }
    return is_inside ? int(offset) : kOutside;
  }

  PYCONV_DEVICE int64_t stride(int i) const {
    return kInput ? a_.grid.p.axes[i].x_stride : a_.grid.p.axes[i].y_stride;
  }

  const Arguments& a_;
  int index_;
  int64_t offset_;                                // of its first point, which may lie outside
  unsigned begin_[kTileRank], count_[kTileRank];  // of the digits that lie inside
  bool repeats_ = false;                          // some of the padding comes from x
};

}  // namespace pyconv::cuda::filter::fft
