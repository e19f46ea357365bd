// The warpgroups of Hopper's image kernel that multiply a tile and store it.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/image_splits.cuh"

namespace pyconv::cuda::implicit {

// Named barriers: one of the first two for each consumer, and one for both.
inline constexpr int kOwnBarrier = 1, kTurnBarrier = 3, kCommonBarrier = 5;

template <Math kMath, int kPixels>
class Consumer {
  using T = Element<kMath>;
  static constexpr bool k3xTf32 = kMath == Math::k3xTf32;
  using Epilogue = EpilogueFor<kMath, kPixels>;
  using Sums = typename Epilogue::Sums;

  // Where the other warpgroup's turn ended.
  struct Handover {
    PipelineState::Place pixels, weights;
  };
  static_assert(sizeof(Epilogue) <= ImageArguments::kEpilogueBytes);

 public:
  PYCONV_DEVICE Consumer(const ImageArguments& a, int index)
      : a_(a), index_(index), pixels_(a.pixel_pipeline, 0), weights_(a.weight_pipeline, 1) {}

  PYCONV_DEVICE void run() {
    const int own_column = a_.cooperative ? index_ * kWgmmaM : 0;
    Schedule<Role::kConsumer> schedule(a_, a_.cooperative ? 0 : index_, a_.cooperative ? 1 : 2);
    PYCONV_ROLLED while (schedule.advance()) {
      const int index = schedule.index();
      const WorkTile tile(a_, index, kPixels);
      const Destination& to = a_.result;
      const int first_column = tile.first_column + own_column;
      Hazard hazard = to.hazard;
      Sums sums;
      TotalsMemory<float, Sums> memory;
      if (schedule.is_retry()) [[unlikely]] {
        hazard = retry(tile, own_column, sums, memory);
        if (!__any_sync(~0u, Retries::own().halves(number_of(index)) >> own_column / kWgmmaM & 1))
          continue;
      } else {
        if (!a_.cooperative && index >= gridDim.x) take_turn();
        clear(sums);
        ptx::pin(sums);
        Totals totals(memory);
        multiply(tile, own_column, Attempt::kPlain, sums, totals);
        if (!a_.cooperative & ((index + gridDim.x < a_.tiles) | a_.retries)) pass_turn();
        epilogue().locate(to, tile.phase, tile.group, tile.first_row, first_column);
        finish(sums, totals);
        if (k3xTf32 && a_.trusts_nan & !Retries::own().met_huge) hazard = Hazard::kWeights;
      }
      if (a_.splits > 1) [[unlikely]] {
        ptx::let_next_kernel_start();  // any sooner, its blocks delay this kernel's first fetches
        if (first_column < to.depth_map.count())
          store_partials(sums, partials_of(a_, index, index_, kPixels), to.rows - tile.first_row);
        continue;
      }
      const auto postpone = [&] {
        if (!a_.retries || schedule.is_retry()) return false;
        Retries::own().add(number_of(index), own_column / kWgmmaM);
        return true;
      };
      epilogue().store(to, sums, first_column, hazard, memory, kOwnBarrier + index_, postpone,
                       [&] { return WorkTile(a_, __shfl_sync(~0u, index, 0), kPixels); });
    }
    if (!a_.cooperative && a_.retries && schedule.has_next_turn()) take_turn();
  }

 private:
  // Returns the hazard that is left for this thread's sums.
  PYCONV_DEVICE Hazard retry(const WorkTile& tile, int own_column, Sums& sums,
                             TotalsMemory<float, Sums>& memory) {
    const Destination& to = a_.result;
    const int first_column = tile.first_column + own_column;
    epilogue().locate(to, tile.phase, tile.group, tile.first_row, first_column);
    if (!a_.cooperative) take_turn();
    MarkedSums<T, kPixels / 2> marked;
    PYCONV_ROLLED for (int cleans = 0; cleans < 2; ++cleans) {
      clear(sums);
      ptx::pin(sums);
      Totals totals(memory);
      multiply(tile, own_column, cleans ? Attempt::kCleaning : Attempt::kMarking, sums, totals);
      if (cleans && !a_.cooperative) pass_turn();
      finish(sums, totals);
      if (!cleans) marked.take(sums);
    }
    const bool has_doubts =
        Epilogue::may_be_spoilt(to.hazard, sums, to.depth_map.count() - first_column);
    return marked.spoil(sums) || has_doubts ? Hazard::kEither : Hazard::kNone;
  }

  // Waits for the last products.
  PYCONV_DEVICE void finish(Sums& sums, Totals<float, Sums>& totals) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    release_held();
    totals.add_to(sums);
  }

  // Among the block's tiles.
  PYCONV_DEVICE static int number_of(int index) { return index / gridDim.x; }
  PYCONV_DEVICE static void clear(Sums& sums) {
#pragma unroll
    for (float& sum : sums) sum = 0;
  }
  PYCONV_DEVICE Team team() const {
    return a_.cooperative ? Team{2 * ptx::kWarpgroup, kCommonBarrier}
                          : Team{ptx::kWarpgroup, kOwnBarrier + index_};
  }
  PYCONV_DEVICE Epilogue& epilogue() const {
    return *reinterpret_cast<Epilogue*>(ptx::shared_memory() + kBarrierBytes +
                                        index_ * ImageArguments::kEpilogueBytes);
  }
  // They follow the barriers.
  PYCONV_DEVICE static Handover& handover(int index) {
    return reinterpret_cast<Handover*>(ptx::shared_memory() + kBarrierBytes)[index - 2];
  }

  PYCONV_DEVICE void take_turn() {
    ptx::sync(kTurnBarrier + index_, 2 * ptx::kWarpgroup);
    const auto uniform = [](PipelineState::Place p) {
      return PipelineState::Place{__shfl_sync(~0u, p.stage, 0), __shfl_sync(~0u, p.parity, 0)};
    };
    pixels_.place = uniform(handover(index_).pixels);
    weights_.place = uniform(handover(index_).weights);
  }
  PYCONV_DEVICE void pass_turn() const {
    Handover& other = handover(1 - index_);
    if (threadIdx.x % ptx::kWarpgroup == 0)
      other.pixels = pixels_.place, other.weights = weights_.place;
    ptx::signal(kTurnBarrier + 1 - index_, 2 * ptx::kWarpgroup);
  }

  // Frees the stages that the last products read.
  PYCONV_DEVICE void release_held() {
    ptx::arrive_once(held_weights_, held_pixels_);
    held_weights_ = held_pixels_ = 0;
  }

  // The last products may still be running on return. The latency of these loops bounds narrow
  // layers, so they count only what a consumer needs to know of a fetch.
  PYCONV_DEVICE void multiply(const WorkTile& tile, int own_column, Attempt attempt, Sums& sums,
                              Totals<float, Sums>& totals) {
    Sums products = {};  // of one 3xTF32 stage
    // Spelt with columns_left, this has nvcc 13.0 make a longer loop for 3xTF32.
    const bool idle = tile.first_column + own_column >= a_.result.depth_map.count();
    int bytes = idle ? 0 : a_.span - tile.first_channel * int{sizeof(T)};
    int left = tile.fetches(a_), residue = 0, in_row = 0;
    const int residues = tile.residues(a_), row_fetches = tile.row_fetches(a_);
    PYCONV_ROLLED while (left > 0) {
      const int end = max(left - a_.run_fetches, 0);
      PYCONV_ROLLED do {
        multiply_fetch(tile.runs[2].count - residue, bytes, own_column, attempt, sums, products);
        count_up(residue, residues);
        if (count_up(in_row, row_fetches)) bytes -= a_.patches.row_bytes;
      }
      while (--left > end);
      if (left == 0) break;
      take_products(totals, sums);
    }
  }

  // Multiplies a stage of pixels by each stage of weights that goes with it. `taps` are left in its
  // line, and `bytes` in the span.
  PYCONV_DEVICE void multiply_fetch(int taps, int bytes, int own_column, Attempt attempt,
                                    Sums& sums, Sums& products) {
    const uint32_t base = ptx::shared_address(ptx::shared_memory()) >> 4;
    const MatrixDescriptor first_weights =
        a_.weight_matrix + (base + own_column / 16 * a_.weight_row_bytes);
    MatrixDescriptor b = a_.pixel_matrix + (base + pixels_.chunks_from_first());
    pixels_.wait(k3xTf32 ? PipelineState::kTransformed : PipelineState::kFull);
    if (!k3xTf32 && attempt != Attempt::kPlain) [[unlikely]] {
      const int size = a_.pixel_pipeline.stage_bytes;
      attempt == Attempt::kMarking
          ? team().rewrite(pixels_.data(), size, [](uint32_t w) { return Marks<T>::of_pixel(w); })
          : team().rewrite(pixels_.data(), size, [](uint32_t w) { return Marks<T>::cleaned(w); });
    }
    PYCONV_ROLLED do {
      const MatrixDescriptor a = first_weights + weights_.chunks_from_first();
      weights_.wait(PipelineState::kFull);
      if (attempt == Attempt::kMarking) [[unlikely]] {
        team().rewrite(weights_.data(), a_.weight_pipeline.stage_bytes,
                       [](uint32_t w) { return Marks<T>::of_weight(w); });
        clear(products);  // which frees their registers meanwhile
      }
      add_products(sums, products, a, b, bytes);
      if constexpr (!k3xTf32) release_held();
      taps -= a_.reuse.period;
      b = b + a_.reuse.shift * (a_.patches.row_bytes >> 4);
      bytes -= a_.span_step;
      held_weights_ = weights_.barrier(PipelineState::kEmpty);
      held_pixels_ = taps > 0 ? 0 : pixels_.barrier(PipelineState::kEmpty);
      if constexpr (k3xTf32) release_held();
      weights_.advance();
    }
    while (taps > 0);
    pixels_.advance();
  }

  // Takes up to 128 `bytes` of depth. Returns once the products before these are done; in 3xTF32,
  // once these are.
  PYCONV_DEVICE void add_products(Sums& sums, Sums& products, MatrixDescriptor a,
                                  MatrixDescriptor b, int bytes) {
    // A branch among a batch of products would make the compiler wait for each one.
    const auto with_steps = [&](auto batch) {
      bytes > 3 * kStepBytes   ? batch.template operator()<4>()
      : bytes > 2 * kStepBytes ? batch.template operator()<3>()
      : bytes > kStepBytes     ? batch.template operator()<2>()
      : bytes > 0              ? batch.template operator()<1>()
                               : void();
    };
    constexpr int kStep = kStepBytes / 16;
    if constexpr (k3xTf32) {
      // Tensor cores truncate as they add, so they add only these, and the small products first.
      const int a_low = a_.weight_pipeline.stage_bytes / 32,
                b_low = a_.pixel_pipeline.stage_bytes / 32;
      with_steps([&]<int kSteps>() {
        ptx::pin(products);
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i < kSteps * kStep; i += kStep) {
          ptx::wgmma(T{}, products, a + a_low + i, b + i, i > 0);
          ptx::wgmma(T{}, products, a + i, b + b_low + i);
        }
#pragma unroll
        for (int i = 0; i < kSteps * kStep; i += kStep) ptx::wgmma(T{}, products, a + i, b + i);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(products);
      });
#pragma unroll
      for (int i = 0; i < kPixels / 2; ++i) sums[i] += products[i];
    } else if (sizeof(T) == 2 && (a_.transposed != Transposed::kNeither) & (bytes > 0)) {
      const auto batch = [&]<bool kIsPlanar>() {
        constexpr bool kIsHalf = sizeof(T) == 2;
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          ptx::wgmma<kIsHalf && !kIsPlanar, kIsHalf && kIsPlanar>(
              T{}, sums, a + i * (kIsPlanar ? kStep : 128), b + i * (kIsPlanar ? 128 : kStep));
        }
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
      };
      a_.transposed == Transposed::kPixels ? batch.template operator()<true>()
                                           : batch.template operator()<false>();
    } else {
      with_steps([&]<int kSteps>() {
        ptx::wgmma_begin();
#pragma unroll
        for (int i = 0; i < kSteps; ++i)
          ptx::wgmma(T{}, sums, a + i * kStep, b + (i ? a_.step_chunks[i] : 0));
        ptx::wgmma_commit();
        ptx::wgmma_wait<1>();
      });
    }
  }

  const ImageArguments& a_;
  const int index_;
  PipelineState pixels_, weights_;
  uint32_t held_pixels_ = 0, held_weights_ = 0;  // barriers
};

}  // namespace pyconv::cuda::implicit
