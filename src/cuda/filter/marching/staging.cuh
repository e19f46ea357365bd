// Brings each step's rows from x into shared memory.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/device/block.cuh"
#include "cuda/filter/access.cuh"
#include "cuda/filter/marching/arguments.h"

namespace pyconv::cuda::filter::marching {

PYCONV_DEVICE Header& header() { return *shared<Header>(0); }

template <class W>
class Staging {
 public:
  PYCONV_DEVICE explicit Staging(const Arguments& a) : a_(a), p_(a.grid.p) {}

  // Lists the offset of each column, row and plane that the block will read, and fills the columns
  // that hold the constant. Returns whether this thread met any of that.
  PYCONV_DEVICE bool make_tables(const Origin& origin) const {
    bool meets_constant = false;
    const auto cell_at = [&](int axis, int i) {
      Cell cell{};
      cell.move_in_x(p_.axes[axis], origin.begin[axis] - p_.axes[axis].before + i);
      meets_constant |= cell.is_outside;
      return cell;
    };
    const auto offset_of = [](Cell cell) { return cell.is_outside ? kConstant : int(cell.offset); };
#pragma unroll 1
    for (int i = threadIdx.x; i < kMostStagedColumns; i += kThreads) {
      header().columns[i] = i < a_.staged_columns ? offset_of(cell_at(0, i)) : kConstant;
      if (i >= a_.staged_columns || header().columns[i] != kConstant) continue;
#pragma unroll 1
      for (int row = 0; row < a_.staged_rows; ++row)
        cells()[row * a_.staged_pitch + i] = p_.padding_value;
    }
#pragma unroll 1
    for (int i = kThreads - 1 - threadIdx.x; i < a_.listed_rows; i += kThreads) {
      rows()[i] = offset_of(cell_at(1, max(a_.first_listed_row + i, 0)));
    }
#pragma unroll 1
    for (int i = (threadIdx.x + kThreads / 2) % kThreads; i < a_.listed_planes; i += kThreads) {
      const Cell cell = cell_at(2, i);
      const int64_t offset = origin.x + origin.begin[3] * p_.axes[3].x_stride + cell.offset;
      planes()[i] =
          cell.is_outside ? nullptr : static_cast<const char*>(a_.data.x) + offset * a_.x_bytes;
    }
    const int64_t first = origin.begin[0] - p_.axes[0].before;
    if (threadIdx.x == 0) {
      header().has_dense_rows =
          p_.axes[0].x_stride == 1 && first >= 0 && first + a_.staged_columns <= p_.axes[0].input;
    }
    return meets_constant;
  }

  // The caller waits for the copies, and for the block.
  PYCONV_DEVICE void start(int plane, int first_row) const {
    if (p_.x_type == p_.wide) {
      stage<W>(planes()[plane], rows() + first_row);
    } else {
      with_type(p_.x_type, [&]<class T>() {
        if constexpr (kHolds<W, T> && !std::is_same_v<T, W>)
          stage<T>(planes()[plane], rows() + first_row);
      });
    }
    __pipeline_commit();
  }

  PYCONV_DEVICE W* cells() const { return shared<W>(a_.staged_at); }

 private:
  PYCONV_DEVICE int* rows() const { return shared<int>(sizeof(Header)); }
  PYCONV_DEVICE const char** planes() const { return shared<const char*>(a_.planes_at); }

  // A warp takes kRowsAtOnce rows and kGroups times 32 columns at a time.
  template <class T>
  PYCONV_DEVICE void stage(const char* plane, const int* row_offsets) const {
    int column = threadIdx.x % 32;
#pragma unroll 1
    do {
      const T* sources[kGroups];
      bool is_inside[kGroups];
#pragma unroll
      for (int j = 0; j < kGroups; ++j) {
        const int offset = header().columns[column + 32 * j];
        sources[j] = advanced(reinterpret_cast<const T*>(plane), offset, a_.x_bytes);
        is_inside[j] = offset != kConstant;
      }
      int row = threadIdx.x / 32 * kRowsAtOnce;
#pragma unroll 1
      do {
        const auto offsets = Pack<int>::load(row_offsets + row);
        W* targets[kRowsAtOnce];
#pragma unroll
        for (int i = 0; i < kRowsAtOnce; ++i) {
          targets[i] =
              shared<W>(opaque(a_.staged_at + ((row + i) * a_.staged_pitch + column) * sizeof(W)));
        }
        const auto for_each = [&](auto visit) {
#pragma unroll
          for (int j = 0; j < kGroups; ++j) {
#pragma unroll
            for (int i = 0; i < kRowsAtOnce; ++i) {
              if (is_inside[j]) visit(i, j, targets[i][32 * j]);
            }
          }
        };
        const auto source = [&](int i, int j) {
          return advanced(sources[j], offsets[i], a_.x_bytes);
        };
        const auto is_constant = [&](int i) { return !plane || offsets[i] == kConstant; };
        const bool meets_constant =
            is_constant(0) | is_constant(1) | is_constant(2) | is_constant(3);
        if (std::is_same_v<T, W> && !meets_constant) {
          const auto copy = [](W& target, const T* x) {
            __pipeline_memcpy_async(&target, x, sizeof(W));
          };
          if (!header().has_dense_rows) {
            for_each([&](int i, int j, W& target) { copy(target, source(i, j)); });
            continue;
          }
          const T* const starts[] = {source(0, 0), source(1, 0), source(2, 0), source(3, 0)};
          for_each([&](int i, int j, W& target) { copy(target, starts[i] + 32 * j); });
          continue;
        }
        // Through registers, with all the loads in flight at once.
        T stored[kRowsAtOnce][kGroups] = {};
        for_each([&](int i, int j, W&) {
          if (!is_constant(i)) stored[i][j] = *source(i, j);
        });
        for_each([&](int i, int j, W& target) { target = value_of<W>(stored[i][j]); });
        if (meets_constant) {
          for_each([&](int i, int, W& target) {
            if (is_constant(i)) target = p_.padding_value;
          });
        }
      } while ((row += kThreads / 32 * kRowsAtOnce) < a_.staged_rows);
    } while ((column += 32 * kGroups) < a_.staged_columns);
  }

  const Arguments& a_;
  const FilterProblem& p_;
};

}  // namespace pyconv::cuda::filter::marching
