// Moves a block's tile between shared memory and x or y.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/device/block.cuh"
#include "cuda/filter/access.cuh"
#include "cuda/filter/tiled/arguments.h"

namespace pyconv::cuda::filter::tiled {

// A tile's place in x, or in y. Working that out takes long, so few threads do.
template <bool kInput>
class Site {
 public:
  PYCONV_DEVICE explicit Site(const Arguments& a)
      : a_(a), extent_(kInput ? a.inputs : a.results), origin_(a.grid.origin_of(blockIdx.x)) {}

  PYCONV_DEVICE Bounds bounds() const {
    Bounds bounds{};
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      const FilterAxis& axis = a_.grid.p.axes[i];
      const auto [begin, end] =
          steps_inside<int64_t>(first(i), 1, extent_.size[i], kInput ? axis.input : axis.output);
      bounds.inside[i] = {int(begin < end ? begin : end), int(end)};
      bounds.meets_constant |= axis.mode == PaddingMode::kConstant && end - begin < extent_.size[i];
    }
    bounds.columns = bounds.inside[0];
    if (a_.column_axes == 2)
      bounds.columns = {bounds.inside[1].begin * extent_.size[0],
                        bounds.inside[1].end * extent_.size[0]};
    if (bounds.columns.size() == 0) bounds.columns = {};
    return bounds;
  }

  // A cell by its number in the extent. `place` gets where the tile holds it.
  PYCONV_DEVICE Cell locate(int number, int& place) const {
    Cell cell{kInput ? origin_.x : origin_.y};
    place = 0;
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      if (i > 0 && extent_.size[i] == 1 && i >= a_.grid.tile_rank) continue;
      const int digit = extent_.size[i].take(number);
      place += digit * a_.pitch[i];
      if (kInput) cell.move_in_x(a_.grid.p.axes[i], first(i) + digit);
      if (!kInput) cell.move_in_y(a_.grid.p.axes[i], first(i) + digit);
    }
    return cell;
  }

  // The pieces cover the columns that lie in the array.
  PYCONV_DEVICE Piece piece(int number) const {
    const Range<int> columns = bounds().columns;
    const int column = columns.begin + extent_.row_pieces.take(number) * Piece::kLongest;
    int place;
    const Cell cell = locate(number * extent_.columns + column, place);
    char* const array = static_cast<char*>(kInput ? const_cast<void*>(a_.data.x) : a_.data.y);
    return {array + cell.offset * extent_.element_bytes, place,
            cell.is_outside ? -1 : columns.end - column};
  }

 private:
  PYCONV_DEVICE int64_t first(int i) const {
    return origin_.begin[i] - (kInput ? a_.grid.p.axes[i].before : 0);
  }

  const Arguments& a_;
  const Extent& extent_;
  const Origin origin_;
};

template <class W>
class Transfer {
 public:
  PYCONV_DEVICE explicit Transfer(const Arguments& a) : a_(a), p_(a.grid.p) {}

  // The caller waits for the copies, and for the block.
  PYCONV_DEVICE void start_loading() const {
    // The two lists are made from opposite ends of the block.
#pragma unroll 1
    for (int i = threadIdx.x; i < a_.inputs.pieces(); i += kThreads) {
      const Site<true> site(a_);
      shared<Piece>(a_.inputs_at)[i] = site.piece(i);
      if (i == 0) bounds() = site.bounds();
    }
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < a_.results.pieces(); i += kThreads) {
      shared<Piece>(a_.results_at)[i] = Site<false>(a_).piece(i);
    }
    __syncthreads();
    if (bounds().meets_constant) {
      const int cells = a_.pitch[kTileRank - 1] * a_.inputs.size[kTileRank - 1];
      for (int i = threadIdx.x; i < cells; i += kThreads) tile()[i] = p_.padding_value;
      __syncthreads();
    }
    with_type(p_.x_type, [&]<class T>() {
      if constexpr (kHolds<W, T>)
        with_spacing<T>(a_.inputs, [&](auto spacing) { load_pieces<T>(spacing); });
    });
    load_row_ends();
    __pipeline_commit();
  }

  // Earlier passes have changed the constant that lies outside this axis.
  PYCONV_DEVICE void pad_again(int axis) const {
    const Range<int> inside = bounds().inside[axis];
    if (p_.axes[axis].mode != PaddingMode::kConstant || inside.size() == a_.inputs.size[axis])
      return;
#pragma unroll 1
    for (int cell = threadIdx.x; cell < a_.inputs.rows * a_.inputs.columns; cell += kThreads) {
      int rest = cell, place = 0, index = 0;
#pragma unroll
      for (int i = 0; i < kTileRank; ++i) {
        const int digit = a_.inputs.size[i].take(rest);
        place += digit * a_.pitch[i], index += i == axis ? digit : 0;
      }
      if (index < inside.begin || index >= inside.end) tile()[place] = p_.padding_value;
    }
    __syncthreads();
  }

  PYCONV_DEVICE void store() const {
    with_store<W>(p_, [&]<class T>(auto put) {
      with_spacing<T>(a_.results, [&](auto spacing) { store_pieces<T>(spacing, put); });
    });
  }

  PYCONV_DEVICE static Bounds& bounds() { return *shared<Bounds>(0); }

 private:
  static constexpr int kWarps = kThreads / 32;

  PYCONV_DEVICE W* tile() const { return shared<W>(a_.tile_at); }

  // Dense rows get code of their own, in which a cell takes no arithmetic.
  template <class T>
  PYCONV_DEVICE static void with_spacing(const Extent& extent, auto body) {
    extent.spacing == sizeof(T) ? body(std::integral_constant<int, sizeof(T)>{})
                                : body(extent.spacing);
  }

  // Calls visit(j, its place in the tile, its place in the array) for the j-th of this lane's
  // cells.
  template <class T>
  PYCONV_DEVICE void for_each_cell(const Piece& piece, auto spacing, auto visit) const {
    const int lane = threadIdx.x % 32;
    W* const cell = tile() + opaque(piece.place + lane);
    char* const element = ptx::offset(piece.start, lane * spacing);
#pragma unroll
    for (int j = 0; j < Piece::kCellsToALane; ++j) {
      if (lane + 32 * j < piece.length)
        visit(j, cell + 32 * j, reinterpret_cast<T*>(element + 32 * j * spacing));
    }
  }

  // Values that must be converted pass through registers, so several pieces are read at once.
  template <class T>
  PYCONV_DEVICE void load_pieces(auto spacing) const {
    constexpr bool kCopies = std::is_same_v<T, W>;
    constexpr int kAtOnce = kCopies ? 2 : 3;
    const int count = a_.inputs.pieces();
#pragma unroll 1
    for (int first = threadIdx.x / 32; first < count; first += kAtOnce * kWarps) {
      Piece pieces[kAtOnce];
      T stored[kAtOnce][Piece::kCellsToALane];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = shared<Piece>(a_.inputs_at)[min(first + i * kWarps, count - 1)];
        if (first + i * kWarps >= count) pieces[i].length = 0;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        for_each_cell<T>(pieces[i], spacing, [&](int j, W* cell, const T* x) {
          if (kCopies) __pipeline_memcpy_async(cell, x, sizeof(W));
          if (!kCopies) stored[i][j] = *x;
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce && !kCopies; ++i) {
        for_each_cell<T>(pieces[i], spacing,
                         [&](int j, W* cell, T*) { *cell = value_of<W>(stored[i][j]); });
      }
    }
  }

  template <class T>
  PYCONV_DEVICE void store_pieces(auto spacing, auto put) const {
#pragma unroll 1
    for (int i = threadIdx.x / 32; i < a_.results.pieces(); i += kWarps) {
      const Piece piece = shared<Piece>(a_.results_at)[i];
      W results[Piece::kCellsToALane];
      for_each_cell<T>(piece, spacing, [&](int j, W* cell, T*) { results[j] = *cell; });
      for_each_cell<T>(piece, spacing, [&](int j, W*, T* y) { put(y, results[j]); });
    }
  }

  // The columns before and after x. A thread finds its column there once, for all of its rows.
  PYCONV_DEVICE void load_row_ends() const {
    const Range<int> inside = bounds().columns;
    const unsigned count = a_.inputs.columns - inside.size();
    if (count == 0 || p_.axes[a_.column_axes - 1].mode == PaddingMode::kConstant) return;
    const Site<true> site(a_);
    const unsigned rows_at_once = max(kThreads / count, 1u);
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count * rows_at_once; i += kThreads) {
      const int column = i % count + (i % count < inside.begin ? 0 : inside.size());
      // Both are from the start of the row's first piece.
      int start;
      const int64_t offset =
          (site.locate(column, start).offset - site.locate(inside.begin, start).offset) *
          a_.inputs.element_bytes;
      const int place = column - inside.begin;
#pragma unroll 2
      for (int row = i / count; row < a_.inputs.rows; row += rows_at_once) {
        const Piece piece = shared<Piece>(a_.inputs_at)[row * a_.inputs.row_pieces];
        if (piece.length < 0) continue;
        W* const cell = tile() + piece.place + place;
        if (p_.x_type == p_.wide) __pipeline_memcpy_async(cell, piece.start + offset, sizeof(W));
        if (p_.x_type != p_.wide) *cell = read<W>(p_.x_type, piece.start + offset, 0);
      }
    }
  }

  const Arguments& a_;
  const FilterProblem& p_;
};

}  // namespace pyconv::cuda::filter::tiled
