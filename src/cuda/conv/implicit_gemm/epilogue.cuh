// Where a product's results go, and how they get there. They pass through a staging tile in shared
// memory, so that they leave in the order of the image's memory. The residual comes in the same
// way.
#pragma once

#include "core/conv/element.h"
#include "cuda/conv/epilogue.cuh"
#include "cuda/conv/implicit_gemm/destination.h"
#include "cuda/device/long_sum.cuh"

namespace pyconv::cuda::implicit {

template <Math kMath>
using Element = std::conditional_t<
    kMath == Math::kFloat64, double,
    std::conditional_t<kMath == Math::kFloat16, Float16,
                       std::conditional_t<kMath == Math::kBFloat16, BFloat16, float>>>;

// Where a row or a column of the tile goes. An element exists unless the two share an `edges` bit.
// Only an axis's first and last pixels have phases outside the image: a row says which ends it is
// at, and a column at which ends it is missing.
struct alignas(8) Line {
  static constexpr uint32_t kNoRow = 1 << 6, kNoColumn = 1 << 7;
  int offset;
  uint32_t edges;

  PYCONV_DEVICE bool meets(Line other) const { return !(edges & other.edges); }
};

PYCONV_DEVICE Line row_line(const Destination& to, Point<int> phase, int index) {
  bool exists = index < to.rows;
  const Point<int> q = to.grid.take(index);
  uint32_t edges = Line::kNoColumn;
  const auto place = [&](int q, int count, int step, int phase, int shift, int size, int bit) {
    edges |= (q == 0) << bit | (q == count - 1) << (bit + 1);
    exists &= q * step + phase - shift < size;
    return q * step + phase - shift;
  };
  const Box<int>& count = to.pixels;
  const int pixel =
      to.size.flat({place(q.d, count.d, to.step.d, phase.d, to.shift.d, to.size.d, 0),
                    place(q.h, count.h, to.step.h, phase.h, to.shift.h, to.size.h, 2),
                    place(q.w, count.w, to.step.w, phase.w, to.shift.w, to.size.w, 4)});
  return {index * to.sample_stride + pixel * to.pixel_stride, exists ? edges : Line::kNoRow};
}

// Also gives the column's scale and bias.
template <class T>
PYCONV_DEVICE Line column_line(const Destination& to, int group, int column, Affine<T>& affine) {
  const bool exists = column < to.depth_map.count();
  const auto [within, r] = to.depth_map.split(column);
  const int channel = group * to.depth_map.channels + within;
  affine = Affine<T>::of(to.epilogue, exists ? channel : 0);
  const auto missing = [](int r, int phases, int count, int shift, int size) {
    return (r < shift) | (phases > 1 && (count - 1) * phases + r - shift >= size) << 1;
  };
  const Box<int>&count = to.pixels, &phases = to.depth_map.phases;
  return {channel * to.channel_stride + to.size.flat(r) * to.pixel_stride,
          Line::kNoRow | (exists ? 0 : Line::kNoColumn) |
              missing(r.d, phases.d, count.d, to.shift.d, to.size.d) |
              missing(r.h, phases.h, count.h, to.shift.h, to.size.h) << 2 |
              missing(r.w, phases.w, count.w, to.shift.w, to.size.w) << 4};
}

// The destination's memory order, and whether it takes 16-byte chunks.
enum class Form { kLastChunks, kLastElements, kFirstChunks, kFirstElements };

PYCONV_DEVICE constexpr bool is_channels_last(Form form) { return form <= Form::kLastElements; }

template <class Body>
PYCONV_DEVICE void with_form(const Destination& to, Body body) {
  if (to.channels_last) {
    if (to.in_chunks) return body.template operator()<Form::kLastChunks>();
    return body.template operator()<Form::kLastElements>();
  }
  if (to.in_chunks) return body.template operator()<Form::kFirstChunks>();
  body.template operator()<Form::kFirstElements>();
}

// What a staging tile does with the destination.
enum class Transfer { kStore, kLoadResidual };

// A block of results, laid out along the destination's innermost axis, that four warps move.
// kGap elements lie between the columns of a channels-first one.
template <class T, int kRows, int kColumns, int kGap = kPackSize<T>>
class StagingTile {
  static constexpr int kMovers = 128, kChunk = kPackSize<T>;
  template <bool kChannelsLast>
  static constexpr int kPitch = kChannelsLast ? kColumns + kChunk : kRows + kGap;

 public:
  template <bool kChannelsLast>
  PYCONV_DEVICE T* at(int row, int column) {
    return values_ + (kChannelsLast ? row * kPitch<true> + column : column * kPitch<false> + row);
  }

  // A thread moves the same elements in every kind of transfer, so a load may follow a store with
  // no barrier between them.
  template <Transfer kTransfer, Form kForm>
  PYCONV_DEVICE void move(const Destination& to, const Line* rows, const Line* columns) {
    if constexpr (kForm == Form::kLastChunks) {
      move_lines<kTransfer, true, kChunk>(to, columns, rows);
    } else if constexpr (kForm == Form::kFirstChunks) {
      move_lines<kTransfer, false, kChunk>(to, rows, columns);
    } else if constexpr (kForm == Form::kLastElements) {
      move_lines<kTransfer, true, 1>(to, columns, rows);
    } else {
      const int phases = to.depth_map.phases.w;
      move_interleaved<kTransfer>(to, rows, columns, min(phases & -phases, kColumns / 8));
    }
  }
  template <Transfer kTransfer>
  PYCONV_DEVICE void move(const Destination& to, const Line* rows, const Line* columns) {
    with_form(to, [&]<Form kForm>() { move<kTransfer, kForm>(to, rows, columns); });
  }

  // The chunks that `move` gives this thread, for a caller that holds them in registers meanwhile.
  // Calls visit(number, line, other line, staged).
  static constexpr int kOwnChunks = kRows * kColumns / kChunk / kMovers;
  template <bool kChannelsLast, class Visit>
  PYCONV_DEVICE void for_each_chunk(const Line* rows, const Line* columns, Visit visit) {
    constexpr int kPerLine = (kChannelsLast ? kColumns : kRows) / kChunk;
    const int mover = threadIdx.x % kMovers, place = mover % kPerLine * kChunk;
#pragma unroll
    for (int i = 0; i < kOwnChunks; ++i) {
      const int line = mover / kPerLine + i * (kMovers / kPerLine);
      visit(i, (kChannelsLast ? columns : rows)[place], (kChannelsLast ? rows : columns)[line],
            values_ + line * kPitch<kChannelsLast> + place);
    }
  }

 private:
  // Moves the elements where `own` meets every `step`th of `count` lines from `first`. Those of
  // line i are at staged + i * pitch. They come to a multiple of kBatch.
  template <Transfer kTransfer, int kSize, int kBatch>
  PYCONV_DEVICE static void move_across(const Destination& to, Line own, const Line* lines,
                                        T* staged, int pitch, int first, int step, int count) {
    using P = Pack<T, kSize>;
    T* const result = ptx::offset(static_cast<T*>(to.data), own.offset);
    const T* const residual = residual_of(to.epilogue, result);
#pragma unroll 1
    for (; first < count; first += kBatch * step) {
      Line others[kBatch];
      P packs[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        others[b] = lines[first + b * step];
        if constexpr (kTransfer == Transfer::kStore) {
          packs[b] = P::load(staged + (first + b * step) * pitch);
        } else {
          packs[b] = own.meets(others[b]) ? P::load(ptx::offset(residual, others[b].offset)) : P{};
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        if constexpr (kTransfer == Transfer::kStore) {
          if (own.meets(others[b])) packs[b].store(ptx::offset(result, others[b].offset));
        } else {
          packs[b].store(staged + (first + b * step) * pitch);
        }
      }
    }
  }

  // A thread keeps its place along the innermost axis, and goes from line to line.
  template <Transfer kTransfer, bool kChannelsLast, int kSize>
  PYCONV_DEVICE void move_lines(const Destination& to, const Line* inner, const Line* outer) {
    constexpr int kLength = kChannelsLast ? kColumns : kRows, kPerLine = kLength / kSize;
    const int mover = threadIdx.x % kMovers, place = mover % kPerLine * kSize;
    constexpr int kBatch = std::min(kSize == 1 ? 8 : 4, kRows * kColumns / kSize / kMovers);
    move_across<kTransfer, kSize, kBatch>(to, inner[place], outer, values_ + place,
                                          kPitch<kChannelsLast>, mover / kPerLine,
                                          kMovers / kPerLine, kRows * kColumns / kLength);
  }

  // Channels-first, when neighbouring columns are phases of the width and so share a row's memory.
  template <Transfer kTransfer>
  PYCONV_DEVICE void move_interleaved(const Destination& to, const Line* rows, const Line* columns,
                                      int phases) {
    const int shift = __ffs(phases) - 1, mover = threadIdx.x % kMovers, place = mover >> shift;
    const int first = place / kRows * phases + (mover & (phases - 1));
#pragma unroll 1
    for (int row = place % kRows; row < kRows; row += kMovers >> shift) {
      move_across<kTransfer, 1, 8>(to, rows[row], columns, values_ + row, kPitch<false>, first,
                                   max(phases, kMovers / kRows), kColumns);
    }
  }

  alignas(16) T values_[std::max(kRows * kPitch<true>, kColumns* kPitch<false>)];
};

}  // namespace pyconv::cuda::implicit
