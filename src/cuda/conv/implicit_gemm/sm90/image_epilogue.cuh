// The epilogue of one consumer warpgroup in the forward and backward-data kernel.
//
// A scheduler has just one of its warps to run here, so every branch is paid for in full. The usual
// cases, with no activation but ReLU, are therefore straight-line code for each memory form. One
// rolled loop serves the rest.
#pragma once

#include "cuda/conv/implicit_gemm/margins.cuh"
#include "cuda/conv/implicit_gemm/repair.cuh"
#include "cuda/conv/implicit_gemm/sm90/image_moments.cuh"
#include "cuda/conv/implicit_gemm/sm90/pipeline.cuh"

namespace pyconv::cuda::implicit {

// It lives in shared memory. `barrier` is the named barrier of its warpgroup. Activations are
// as accurate as type Accuracy needs.
template <class T, int kPixels, class Accuracy>
class WarpgroupEpilogue {
  static constexpr int kRows = 128 / sizeof(T);  // that are staged together
  using Staging = StagingTile<T, kRows, kWgmmaM, 8>;
  using Values = float[kRows / 2];

 public:
  // [4 * block of 8 pixels + 2 * half of the warp's 16 columns + pixel]
  using Sums = float[kPixels / 2];

  // Works out where the tile's rows and columns go.
  PYCONV_DEVICE void locate(const Destination& to, Point<int> phase, int group, int first_row,
                            int first_column) {
    PYCONV_ROLLED for (int row = thread(); row < kPixels; row += ptx::kWarpgroup) {
      rows_[row] = row_line(to, phase, first_row + row);
    }
    if (const int c = ptx::kWarpgroup - 1 - thread(); c < kWgmmaM)
      columns_[c] = column_line<T>(to, group, first_column + c, affines_[c]);
  }

  // `hazard` is what is left of the destination's for this thread's sums. If any need repair, and
  // postpone() is true, nothing is stored. `memory` is room for a repair. find_tile() gives the
  // WorkTile again, which spares registers.
  template <class Postpone, class FindTile>
  PYCONV_DEVICE void store(const Destination& to, Sums& sums, int first_column, Hazard hazard,
                           TotalsMemory<float, Sums>& memory, int barrier, Postpone postpone,
                           FindTile find_tile) {
    const int columns = to.depth_map.count() - first_column;
    const bool is_suspect = may_be_spoilt(to.hazard, sums, columns);
    if (ptx::sync_or(barrier, ptx::kWarpgroup, is_suspect || to.has_margins)) [[unlikely]] {
      const auto meet = [&] { sync(barrier); };
      const bool is_spoilt =
          is_suspect &&
          (hazard == Hazard::kEither || (hazard == Hazard::kWeights && lacks_finite_sums(sums)));
      if (ptx::sync_or(barrier, ptx::kWarpgroup, is_spoilt)) {
        if (postpone()) return;
        repair_.template run<WarpgroupEpilogue>(to, rows_, columns_, first_column, sums, memory,
                                                meet);
      }
      if (to.has_margins)
        store_margins<WarpgroupEpilogue, kPixels, kWgmmaM>(to, rows_, columns_, sums, meet);
    }
    Results<T, kPixels> results;
    const bool has_residual = to.epilogue.has_residual,
               is_unusual = to.epilogue.activation.kind > Activation::kRelu;
    if (has_residual | is_unusual) [[unlikely]] {
      if (has_residual) prefetch_residual(to);
      if (is_unusual || !to.in_chunks) return store_any(to, sums, barrier);
      to.channels_last ? store_usual<Form::kLastChunks, true>(to, sums, results, barrier)
                       : store_usual<Form::kFirstChunks, true>(to, sums, results, barrier);
    } else {
      with_form(to, [&]<Form kForm>() { store_usual<kForm, false>(to, sums, results, barrier); });
    }
    if (to.moments.data) [[unlikely]] {
      const auto tile = find_tile();
      const int column = thread() / 32 * 16;
      TileMoments<T, kPixels>(results, rows_, columns_[column])
          .store(to, tile.phase, tile.group, tile.first_row, first_column + column);
      sync(barrier);
    }
  }

  // Of this thread's sum i.
  PYCONV_DEVICE static int row_of(int i) { return i / 4 * 8 + thread() % 4 * 2 + i % 2; }
  PYCONV_DEVICE static int column_of(int i) {
    return thread() / 32 * 16 + i / 2 % 2 * 8 + thread() % 32 / 4;
  }

  // `columns` of the tile's exist. A weight that is not finite leaves no finite sum in its column.
  PYCONV_DEVICE static bool may_be_spoilt(Hazard hazard, const Sums& sums, int columns) {
    float probes[] = {sums[0], sums[2]};  // for each of this thread's columns
    if (hazard == Hazard::kEither) {
#pragma unroll
      for (int i = 0; i < kPixels / 2; i += 2) probes[i / 2 % 2] += sums[i] * sums[i + 1];
    }
    return (hazard != Hazard::kNone) & (((column_of(0) < columns) & !isfinite(probes[0])) |
                                        ((column_of(2) < columns) & !isfinite(probes[1])));
  }

 private:
  PYCONV_DEVICE static int thread() { return threadIdx.x % ptx::kWarpgroup; }
  PYCONV_DEVICE static void sync(int barrier) { ptx::sync(barrier, ptx::kWarpgroup); }

  // In either of this thread's columns.
  PYCONV_DEVICE static bool lacks_finite_sums(const Sums& sums) {
    float least[] = {INFINITY, INFINITY};
#pragma unroll
    for (int i = 0; i < kPixels / 2; ++i)
      least[i / 2 % 2] = fminf(least[i / 2 % 2], fabsf(sums[i]));
    return isinf(least[0] + least[1]);
  }

  // Asks for about one element in every 64 bytes of the tile's residual.
  PYCONV_DEVICE void prefetch_residual(const Destination& to) const {
    constexpr int kRun = 64 / sizeof(T);
    const T* const residual = residual_of(to.epilogue, static_cast<const T*>(to.data));
    const int lane = thread() % kWgmmaM;
#pragma unroll 4
    for (int i = thread() / kWgmmaM; i < kPixels / kRun; i += ptx::kWarpgroup / kWgmmaM) {
      // Phases of the width share their rows' memory, so each starts at a different row.
      const Line row = rows_[i * kRun + (to.channels_last ? lane % kRun : lane % 2 * (kRun - 1))];
      const Line column = columns_[to.channels_last ? lane / kRun * kRun : lane];
      if (row.meets(column)) ptx::prefetch_to_l2(ptx::offset(residual, row.offset + column.offset));
    }
  }

  // Each part's residual is fetched into registers while the part before it is stored.
  template <Form kForm, bool kHasResidual>
  PYCONV_DEVICE void store_usual(const Destination& to, const Sums& sums,
                                 Results<T, kPixels>& results, int barrier) {
    constexpr bool kChannelsLast = is_channels_last(kForm);
    const Affine<T> affines[] = {affines_[column_of(0)], affines_[column_of(2)]};
    const float least = to.epilogue.activation ? 0 : -INFINITY;
    const T* const residual = residual_of(to.epilogue, static_cast<const T*>(to.data));
    Pack<T> chunks[Staging::kOwnChunks];
    const auto fetch = [&](int first) {
      staging_.template for_each_chunk<kChannelsLast>(
          rows_ + first, columns_, [&](int i, Line a, Line b, T*) {
            chunks[i] =
                a.meets(b) ? Pack<T>::load(ptx::offset(residual, a.offset + b.offset)) : Pack<T>{};
          });
    };
    if constexpr (kHasResidual) fetch(0);
#pragma unroll
    for (int first = 0; first < kPixels; first += kRows) {
      Values values;
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) values[i] = affines[i / 2 % 2](sums[first / 2 + i]);
      if constexpr (kHasResidual) {
        staging_.template for_each_chunk<kChannelsLast>(
            rows_, columns_, [&](int i, Line, Line, T* staged) { chunks[i].store(staged); });
        if (first + kRows < kPixels) fetch(first + kRows);
        sync(barrier);
        add_staged<kChannelsLast>(values);
      }
      stage<kChannelsLast>(values, least, results + first / 4);
      sync(barrier);
      staging_.template move<Transfer::kStore, kForm>(to, rows_ + first, columns_);
      if (!kHasResidual || first + kRows == kPixels) sync(barrier);
    }
  }

  PYCONV_DEVICE void store_any(const Destination& to, const Sums& sums, int barrier) {
    const Affine<T> affines[] = {affines_[column_of(0)], affines_[column_of(2)]};
    const bool stages_residual = to.epilogue.has_residual && to.in_chunks;
    PYCONV_ROLLED for (int first = 0; first < kPixels; first += kRows) {
      if (stages_residual) {
        to.channels_last ? staging_.template move<Transfer::kLoadResidual, Form::kLastChunks>(
                               to, rows_ + first, columns_)
                         : staging_.template move<Transfer::kLoadResidual, Form::kFirstChunks>(
                               to, rows_ + first, columns_);
      }
      Values values = {};  // or else their registers would be held through the main loop
      static_for<kPixels / kRows>([&]<int kPart>() {
        if (first != kPart * kRows) return;
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i)
          values[i] = affines[i / 2 % 2](sums[kPart * kRows / 2 + i]);
        ptx::pin(values);
      });
      if (stages_residual) {
        sync(barrier);
        to.channels_last ? add_staged<true>(values) : add_staged<false>(values);
      } else if (to.epilogue.has_residual) {
        add_scattered_residual(to, values, first);
      }
      activate_inline<Accuracy>(to.epilogue.activation, values);
      if (!stages_residual) sync(barrier);
      to.channels_last ? stage<true>(values, -INFINITY) : stage<false>(values, -INFINITY);
      sync(barrier);
      staging_.template move<Transfer::kStore>(to, rows_ + first, columns_);
    }
    sync(barrier);
  }

  // Each thread loads its own elements, all at once.
  PYCONV_DEVICE void add_scattered_residual(const Destination& to, Values& values,
                                            int first) const {
    const T* const residual = residual_of(to.epilogue, static_cast<const T*>(to.data));
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const Line row = rows_[first + row_of(i)], column = columns_[column_of(i)];
      values[i] +=
          widen(row.meets(column) ? *ptx::offset(residual, row.offset + column.offset) : T{});
    }
  }

  // For ldmatrix and stmatrix, on values i to i + 7. Lane 8 m + r names line r of matrix m, which
  // is half m % 2 of the warp's columns in block m / 2 of their pixels.
  template <bool kChannelsLast>
  PYCONV_DEVICE uint32_t matrix_line(int i) {
    const int r = thread() % 8, m = thread() % 32 / 8;
    const int row = 2 * i + m / 2 * 8, column = thread() / 32 * 16 + m % 2 * 8;
    return ptx::shared_address(kChannelsLast ? staging_.template at<true>(row + r, column)
                                             : staging_.template at<false>(row, column + r));
  }
  template <bool kChannelsLast>
  PYCONV_DEVICE T* place_of(int i) {
    return staging_.template at<kChannelsLast>(row_of(i), column_of(i));
  }

  template <bool kChannelsLast>
  PYCONV_DEVICE void add_staged(Values& values) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 8) {
        Pack<T> pack;
        ptx::load_matrices<kChannelsLast>(pack.words, matrix_line<kChannelsLast>(i));
#pragma unroll
        for (int j = 0; j < 8; ++j) values[i + j] += pack[j];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) values[i] += *place_of<kChannelsLast>(i);
    }
  }

  // Rounds the values, and raises any that is below `least`. `kept`, unless null, gets them too.
  template <bool kChannelsLast>
  PYCONV_DEVICE void stage(const Values& values, float least, Pack<T, 2>* kept = nullptr) {
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int i = 0; i < kRows / 2; i += 8) {
        auto pack = Pack<T>::rounded([&](int j) { return values[i + j]; });
#pragma unroll
        for (uint32_t& pair : pack.words)
          pair = ptx::max_nan(T{}, pair, ptx::to_pair(T{}, least, least));
        ptx::store_matrices<kChannelsLast>(matrix_line<kChannelsLast>(i), pack.words);
#pragma unroll
        for (int j = 0; kept && j < 4; ++j) kept[i / 2 + j] = {{pack.words[j]}};
      }
    } else {
#pragma unroll
      for (int i = 0; kept && i < kRows / 2; ++i)
        kept[i / 2].words[i % 2] = ptx::max_nan(values[i], least);
      using Run = Pack<float, kChannelsLast ? 1 : 2>;
#pragma unroll
      for (int i = 0; i < kRows / 2; i += Run::kWords) {
        Run::of([&](int j) {
          return ptx::max_nan(values[i + j], least);
        }).store(place_of<kChannelsLast>(i));
      }
    }
  }

  union {
    Staging staging_;
    TileRepair<T, kPixels, kWgmmaM> repair_;
  };
  Line rows_[kPixels], columns_[kWgmmaM];
  Affine<T> affines_[kWgmmaM];
};

// TF32 is as coarse as float16.
template <Math kMath, int kPixels>
using EpilogueFor =
    WarpgroupEpilogue<Element<kMath>, kPixels,
                      std::conditional_t<kMath == Math::kTf32, Float16, Element<kMath>>>;

}  // namespace pyconv::cuda::implicit
