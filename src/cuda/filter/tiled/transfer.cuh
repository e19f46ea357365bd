// Moves a block's tile between shared memory and x or y.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/filter/access.cuh"
#include "cuda/filter/tiled/arguments.h"

namespace pyconv::cuda::filter::tiled {

template <class T>
PYCONV_DEVICE T* shared(int offset) {
  return reinterpret_cast<T*>(ptx::shared_memory() + offset);
}

// Whether the planner can give a tile of W an array of T.
template <class W, class T>
inline constexpr bool kHolds = sizeof(W) == 8 || sizeof(T) <= 2 || std::is_same_v<T, W>;

template <class W>
class Transfer {
 public:
  PYCONV_DEVICE explicit Transfer(const Arguments& a)
      : a_(a), p_(a.grid.p), origin_(a.grid.origin_of(blockIdx.x)), tile_(shared<W>(a.tile_at)) {}

  // The caller waits for the copies, and for the block.
  PYCONV_DEVICE void start_loading() const {
    const Range<int> inside = list_pieces<true>(a_.inputs);
    if (meets_constant(0) || meets_constant(1) || meets_constant(2) || meets_constant(3)) {
      for (int i = threadIdx.x; i < a_.pitch[kTileRank - 1] * a_.inputs.size[kTileRank - 1];
           i += kThreads) {
        tile_[i] = p_.padding_value;
      }
    }
    __syncthreads();
    with_type(p_.x_type, [&]<class T>() {
      if constexpr (kHolds<W, T>) load_pieces(static_cast<const T*>(a_.data.x));
    });
    load_row_ends(inside);
    __pipeline_commit();
  }

  // Earlier passes have changed the constant that lies outside this axis.
  PYCONV_DEVICE void pad_again(int axis) const {
    static_for<kTileRank>([&]<int kAxis> {
      if (kAxis != axis || !meets_constant(kAxis)) return;
      const Range<int> inside = digits_inside<true>(kAxis);
#pragma unroll 1
      for (int cell = threadIdx.x; cell < a_.inputs.rows * a_.inputs.columns; cell += kThreads) {
        int rest = cell, place = 0;
        bool is_outside;
#pragma unroll
        for (int i = 0; i < kTileRank; ++i) {
          const int digit = a_.inputs.size[i].take(rest);
          place += digit * a_.pitch[i];
          if (i == kAxis) is_outside = digit < inside.begin || digit >= inside.end;
        }
        if (is_outside) tile_[place] = p_.padding_value;
      }
      __syncthreads();
    });
  }

  // The block must meet between this and `store`.
  PYCONV_DEVICE void list_results() const { list_pieces<false>(a_.results); }

  PYCONV_DEVICE void store() const {
    const auto for_each_result = [&](auto* y, auto visit) {
#pragma unroll 1
      for (int i = threadIdx.x / 32; i < a_.results.pieces(); i += kWarps) {
        const Piece piece = shared<Piece>(0)[i];
        W results[Piece::kCellsToALane];
        for_each_cell(piece, [&](int j, int cell) { results[j] = tile_[piece.place + cell]; });
        for_each_cell(piece, [&](int j, int cell) {
          visit(address(y, a_.results, piece, cell), results[j]);
        });
      }
    };
    const W nudge = nudge_of(p_);
    with_type(p_.y_type, [&]<class T>() {
      if constexpr (kHolds<W, T>) {
        T* const y = static_cast<T*>(a_.data.y);
        if (!p_.epilogue.is_plain()) {
          for_each_result(y, [&](T* target, W result) { store_any(p_, target, 0, result); });
        } else if constexpr (Whole<T>) {
          for_each_result(y, [&](T* target, W result) { *target = truncated<T>(result * nudge); });
        } else {
          for_each_result(y, [&](T* target, W result) { *target = narrow<T>(result); });
        }
      }
    });
  }

 private:
  static constexpr int kWarps = kThreads / 32;

  // The tile's indices along an axis that lie in x, or in y.
  template <bool kInput>
  PYCONV_DEVICE Range<int> digits_inside(int i) const {
    const FilterAxis& axis = p_.axes[i];
    const int64_t first = origin_.begin[i] - (kInput ? axis.before : 0);
    const auto [begin, end] = steps_inside<int64_t>(
        first, 1, (kInput ? a_.inputs : a_.results).size[i], kInput ? axis.input : axis.output);
    return {int(begin), int(end)};
  }

  PYCONV_DEVICE bool meets_constant(int i) const {
    return p_.axes[i].mode == PaddingMode::kConstant &&
           digits_inside<true>(i).size() < a_.inputs.size[i];
  }

  // A cell by its number in the extent. `place` gets where the tile holds it.
  template <bool kInput>
  PYCONV_DEVICE Cell locate(const Extent& extent, int number, int& place) const {
    Cell cell{kInput ? origin_.x : origin_.y};
    place = 0;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      const int digit = extent.size[i].take(number);
      place += digit * a_.pitch[i];
      if (kInput) cell.move_in_x(p_.axes[i], origin_.begin[i] - p_.axes[i].before + digit);
      if (!kInput) cell.move_in_y(p_.axes[i], origin_.begin[i] + digit);
    }
    return cell;
  }

  // They cover the columns that lie in the array, which it returns.
  template <bool kInput>
  PYCONV_DEVICE Range<int> list_pieces(const Extent& extent) const {
    Range<int> inside = digits_inside<kInput>(0);
    if (a_.column_axes == 2) {
      const auto [begin, end] = digits_inside<kInput>(1);
      inside = {begin * extent.size[0], end * extent.size[0]};
    }
#pragma unroll 1
    for (int i = threadIdx.x; i < extent.pieces(); i += kThreads) {
      int row = i, place;
      const int column = inside.begin + extent.row_pieces.take(row) * Piece::kLongest;
      const Cell cell = locate<kInput>(extent, row * extent.columns + column, place);
      shared<Piece>(0)[i] = {cell.offset, place, cell.is_outside ? 0 : inside.end - column};
    }
    return inside;
  }

  template <class T>
  PYCONV_DEVICE static T* address(T* array, const Extent& extent, const Piece& piece, int cell) {
    return (T*)ptx::offset((char*)(array + piece.offset), cell * extent.spacing);
  }

  // Calls visit(j, cell) for the j-th of this lane's cells.
  PYCONV_DEVICE static void for_each_cell(const Piece& piece, auto visit) {
#pragma unroll
    for (int j = 0; j < Piece::kCellsToALane; ++j) {
      const int cell = threadIdx.x % 32 + 32 * j;
      if (cell < piece.length) visit(j, cell);
    }
  }

  // Values that must be converted pass through registers, so several pieces are read at once.
  template <class T>
  PYCONV_DEVICE void load_pieces(const T* x) const {
    constexpr bool kCopies = std::is_same_v<T, W>;
    constexpr int kAtOnce = 2;
#pragma unroll 1
    for (int first = threadIdx.x / 32; first < a_.inputs.pieces(); first += kAtOnce * kWarps) {
      Piece pieces[kAtOnce] = {};
      T stored[kAtOnce][Piece::kCellsToALane];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kWarps < a_.inputs.pieces())
          pieces[i] = shared<Piece>(0)[first + i * kWarps];
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        for_each_cell(pieces[i], [&](int j, int cell) {
          const T* const source = address(x, a_.inputs, pieces[i], cell);
          if (kCopies) __pipeline_memcpy_async(tile_ + pieces[i].place + cell, source, sizeof(W));
          if (!kCopies) stored[i][j] = *source;
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && !kCopies; ++i) {
        for_each_cell(pieces[i], [&](int j, int cell) {
          tile_[pieces[i].place + cell] = value_of<W>(stored[i][j]);
        });
      }
    }
  }

  // The columns before and after x, a cell at a time.
  PYCONV_DEVICE void load_row_ends(Range<int> inside) const {
    const unsigned count = a_.inputs.columns - inside.size();
    if (p_.axes[a_.column_axes - 1].mode == PaddingMode::kConstant) return;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * a_.inputs.rows; i += kThreads) {
      int column = i % count, place;
      if (column >= inside.begin) column += inside.size();
      const Cell cell = locate<true>(a_.inputs, i / count * a_.inputs.columns + column, place);
      if (cell.is_outside) continue;
      if (p_.x_type == p_.wide) {
        __pipeline_memcpy_async(tile_ + place, static_cast<const W*>(a_.data.x) + cell.offset,
                                sizeof(W));
      } else {
        tile_[place] = read<W>(p_.x_type, a_.data.x, cell.offset);
      }
    }
  }

  const Arguments& a_;
  const FilterProblem& p_;
  const Origin origin_;
  W* const tile_;
};

}  // namespace pyconv::cuda::filter::tiled
