// Hopper's forward and backward-data kernel.
//
// Layout   a tile is kPixels pixels of one phase, by 64 or 128 columns of one group. The pixels
//          are wgmma's N, since a long N reads the least shared memory.
// Threads  blocks are persistent, and take every gridDim.x-th tile. There are two consumer
//          warpgroups. Cooperative ones share each tile, which halves the fetching of pixels. In
//          ping-pong they take tiles in turn, so that one's epilogue runs while the other
//          multiplies.
#pragma once

#include "cuda/conv/implicit_gemm/sm90/gather.cuh"
#include "cuda/conv/implicit_gemm/sm90/image_epilogue.cuh"
#include "cuda/conv/implicit_gemm/sm90/retry.cuh"

namespace pyconv::cuda::implicit {

// Named barriers: one of the first two for each consumer, and one for both.
inline constexpr int kOwnBarrier = 1, kTurnBarrier = 3, kCommonBarrier = 5;

// Counts modulo `period`, and says whether that went back to 0.
PYCONV_DEVICE bool count_up(int& counter, int period) {
  const bool wraps = ++counter == period;
  counter = wraps ? 0 : counter;
  return wraps;
}

struct WorkTile {
  int first_row, first_column, first_channel, group;
  Point<int> phase;
  TapRun runs[kMaxAxes];

  PYCONV_DEVICE WorkTile(const ImageArguments& a, int index, int pixels) {
    first_channel = a.splits.take(index) * a.split_channels;
    int column = a.column_tiles.take(index);
    group = a.groups.take(index);
    int which = a.phase_count.take(index);
    first_row = index * pixels;
    // Phases and column tiles differ in size, so each wave deals them out differently.
    const int wave = a.row_tiles_per_wave.quotient(index);
    column += wave, which += wave;
    first_column = a.column_tiles.take(column) * (a.cooperative ? 2 * kWgmmaM : kWgmmaM);
    phase = a.phases.take(which);

    const Raster& r = a.patches;
    runs[0] = a.by_phases ? a.phase_taps[0].readers(phase.d) : TapRun{r.corner.d, 0, r.kernel.d};
    runs[1] = a.by_phases ? a.phase_taps[1].readers(phase.h) : TapRun{r.corner.h, 0, r.kernel.h};
    runs[2] = a.by_phases ? a.phase_taps[2].readers(phase.w) : TapRun{r.corner.w, 0, r.kernel.w};
    if (a.skips_padding) skip_padding(a, pixels);
  }

  // A tile within one sample covers a range of layers, and one within a layer a range of lines.
  PYCONV_DEVICE void skip_padding(const ImageArguments& a, int pixels) {
    const Raster& r = a.patches;
    int first_sample = first_row, last_sample = min(first_row + pixels, a.result.rows) - 1;
    const Point<int> first = r.grid.take(first_sample), last = r.grid.take(last_sample);
    const auto clip = [&](int axis, int low, int high) {
      TapRun& run = runs[axis];
      const auto& [length, tap_step] = a.skipping[axis];
      const Range<int> steps =
          tap_step.steps_inside(run.source + high, run.count, length + high - low);
      run.source += steps.begin * tap_step;
      run.tap += steps.begin * (a.by_phases ? -a.phase_taps[axis].period() : 1);
      run.count = steps.size();
    };
    if (first_sample != last_sample) return;
    clip(0, first.d * r.step.d, last.d * r.step.d);
    if (first.d == last.d) clip(1, first.h * r.step.h, last.h * r.step.h);
  }

  // Where step u of the runs reads, from the raster's corner.
  PYCONV_DEVICE Point<int> offset(const Raster& r, Point<int> u) const {
    return {runs[0].source - r.corner.d + u.d * r.tap_step.d,
            runs[1].source - r.corner.h + u.h * r.tap_step.h,
            runs[2].source - r.corner.w + u.w * r.tap_step.w};
  }

  // The fetches of pixels for one line of taps.
  PYCONV_DEVICE int residues(const ImageArguments& a) const {
    return min(runs[2].count, a.reuse.fetches);
  }
  PYCONV_DEVICE int end_channel(const ImageArguments& a) const {
    return min(first_channel + a.split_channels, a.patches.channels);
  }
  // The fetches for one row's worth of channels, and for all of them.
  PYCONV_DEVICE int row_fetches(const ImageArguments& a) const {
    return runs[0].count * runs[1].count * residues(a);
  }
  PYCONV_DEVICE int fetches(const ImageArguments& a) const {
    return row_fetches(a) *
           a.row_channels.quotient(end_channel(a) - first_channel + a.row_channels - 1);
  }

  // Calls fetch(u, channel) for each fetch of pixels, whose first tap is step u of the runs.
  template <class Fetch>
  PYCONV_DEVICE void for_each_fetch(const ImageArguments& a, Fetch fetch) const {
    Point<int> u{};
    int channel = first_channel;
    PYCONV_ROLLED for (int left = fetches(a); left > 0; --left) {
      fetch(u, channel);
      u.h += count_up(u.w, residues(a));
      if (u.h == runs[1].count) u.h = 0, ++u.d;
      if (u.d == runs[0].count) u.d = 0, channel += a.row_channels;
    }
  }
};

enum class Role { kProducer, kTransformer, kConsumer };  // the first is one thread

// Goes through a block's tiles, and then through those to retry. All but the consumers come to each
// of these twice, once for each attempt.
template <Role kRole>
class Schedule {
 public:
  // Of `takers` that take the tiles in turn, this is number `own`.
  PYCONV_DEVICE explicit Schedule(const ImageArguments& a, int own = 0, int takers = 1)
      : a_(a), takers_(takers), index_(blockIdx.x + (own - takers) * gridDim.x), end_(a.tiles) {}

  PYCONV_DEVICE bool advance() {
    index_ += takers_ * gridDim.x;
    return index_ < end_ || (a_.retries && find_retry());
  }

  PYCONV_DEVICE int index() const { return index_; }
  PYCONV_DEVICE bool is_retry() const { return end_ == 0; }
  // After the retries: whether another tile would be this taker's.
  PYCONV_DEVICE bool has_next_turn() const { return has_turn_; }

 private:
  PYCONV_DEVICE bool find_retry() {
    // A vote tells the compiler that the warp agrees.
    const auto agreed = [](bool is) { return kRole == Role::kProducer ? is : __any_sync(~0u, is); };
    Retries& retries = Retries::own();
    if (!is_retry()) {
      if (kRole == Role::kConsumer) retries.close();
      retries.wait();
      has_turn_ = takers_ == 1 || index_ - int(gridDim.x) < a_.tiles, end_ = 0;
      if (agreed(retries.is_empty)) return false;
    }
    while (true) {
      const int number = step_++ >> (kRole != Role::kConsumer);
      index_ = blockIdx.x + number * gridDim.x;
      if (index_ >= a_.tiles) return false;
      if (!agreed(retries.halves(number))) continue;
      const bool is_own = has_turn_;
      has_turn_ ^= takers_ > 1;
      if (is_own) return true;
    }
  }

  const ImageArguments& a_;
  const int takers_;
  int index_, end_, step_ = 0;
  bool has_turn_ = false;
};

// ---- Producer and transform warps ----

// One thread. The latency of its loops bounds narrow layers, so they hold no choice that can be
// made outside them. It can feed both pipelines only in 3xTF32, whose products are slow.
template <Math kMath, int kPixels>
class Producer {
 public:
  PYCONV_DEVICE explicit Producer(const ImageArguments& a)
      : a_(a), pixels_(a.pixel_pipeline, 0), weights_(a.weight_pipeline, 1) {}

  template <bool kLoadsPixels, bool kLoadsWeights>
  PYCONV_DEVICE void run() {
    PYCONV_ROLLED for (Schedule<Role::kProducer> schedule(a_); schedule.advance();) {
      const WorkTile tile(a_, schedule.index(), kPixels);
      if (element_size(kMath) == 2 &&
          a_.transposed == (kLoadsPixels ? Transposed::kPixels : Transposed::kWeights)) {
        kLoadsPixels ? load_planes(tile) : load_transposed_weights(tile);
      } else {
        load<kLoadsPixels, kLoadsWeights>(tile);
      }
    }
  }

 private:
  template <bool kLoadsPixels, bool kLoadsWeights>
  PYCONV_DEVICE void load(const WorkTile& tile) {
    const Raster& r = a_.patches;
    int n = tile.first_row;
    const Point<int> start = start_of_run(r, n);
    const int last = columns_from(tile) <= (a_.cooperative ? 2 * kWgmmaM : kWgmmaM);
    const int part_bytes = a_.weight_pipeline.stage_bytes / parts(kMath);
    tile.for_each_fetch(a_, [&](Point<int> u, int channel) {
      if constexpr (kLoadsPixels) {
        fill(pixels_, a_.fetched_rows * r.row_bytes, [&](uint32_t stage, uint32_t barrier) {
          ptx::load_pixels(stage, barrier, r.map, r.axes, n, start, tile.offset(r, u),
                           tile.group * r.channels + channel);
        });
      }
      if constexpr (kLoadsWeights) {
        for_each_tap(tile, u, [&](int tap) {
          fill(weights_, a_.weights.bytes[last] * parts(kMath),
               [&](uint32_t stage, uint32_t barrier) {
#pragma unroll
                 for (int part = 0; part < parts(kMath); ++part) {
                   ptx::load_box(stage + part * part_bytes, barrier, a_.weights.maps[last],
                                 tap * r.channels + channel, tile.first_column, tile.group, part);
                 }
               });
        });
      }
    });
  }

  PYCONV_DEVICE void load_planes(const WorkTile& tile) {
    const Raster& r = a_.patches;
    tile.for_each_fetch(a_, [&](Point<int>, int channel) {
      fill(pixels_, a_.fetched_rows * r.row_bytes, [&](uint32_t stage, uint32_t barrier) {
        PYCONV_ROLLED for (int i = 0; i < kPixels / kPlanarPixels; ++i) {
          int sample = tile.first_row + i * kPlanarPixels;
          const int pixel = r.grid.w.take(sample);
          ptx::load_box(stage + i * kPlanarBoxBytes, barrier, r.map, pixel, channel, 0, sample);
        }
      });
    });
  }

  PYCONV_DEVICE void load_transposed_weights(const WorkTile& tile) {
    constexpr int kBoxBytes = kWgmmaM * 128;
    const bool has_two = a_.cooperative && columns_from(tile) > kWgmmaM;
    tile.for_each_fetch(a_, [&](Point<int> u, int channel) {
      for_each_tap(tile, u, [&](int tap) {
        fill(weights_, kBoxBytes << has_two, [&](uint32_t stage, uint32_t barrier) {
#pragma unroll
          for (int i = 0; i < 1 + has_two; ++i) {
            ptx::load_box(stage + i * kBoxBytes, barrier, a_.weights.maps[0],
                          tile.first_column + i * kWgmmaM, channel,
                          a_.last_tap ? a_.last_tap - tap : tap, tile.group);
          }
        });
      });
    });
  }

  PYCONV_DEVICE int columns_from(const WorkTile& tile) const {
    return a_.result.depth_map.count() - tile.first_column;
  }

  // The taps that one fetch of pixels serves.
  template <class Visit>
  PYCONV_DEVICE void for_each_tap(const WorkTile& tile, Point<int> u, Visit visit) const {
    const int line =
        a_.patches.kernel.flat({tile.runs[0].tap, tile.runs[1].tap, tile.runs[2].tap}) +
        u.d * a_.tap_stride.d + u.h * a_.tap_stride.h;
    PYCONV_ROLLED do visit(line + u.w * a_.tap_stride.w);
    while ((u.w += a_.reuse.period) < tile.runs[2].count);
  }

  // copy(address, barrier) starts the copies of `bytes` to the next stage.
  template <class Copy>
  PYCONV_DEVICE static void fill(PipelineState& state, int bytes, Copy copy) {
    state.wait(PipelineState::kEmpty);
    ptx::arrive_expecting(state.barrier(PipelineState::kFull), bytes);
    copy(state.address(), state.barrier(PipelineState::kFull));
    state.advance();
  }

  const ImageArguments& a_;
  PipelineState pixels_, weights_;
};

template <int kPixels>
PYCONV_DEVICE void gather_pixels(const ImageArguments& a, int worker) {
  constexpr int kBatches =
      ceil_div(std::min(kPixels + kMostExtraPixels, kMostGatheredRows), kGatherThreads);
  const Raster& r = a.patches;
  PipelineState pixels(a.pixel_pipeline, 0);
  PYCONV_ROLLED for (Schedule<Role::kTransformer> schedule(a); schedule.advance();) {
    const WorkTile tile(a, schedule.index(), kPixels);
    GatheredRows<false> batches[kBatches];
#pragma unroll
    for (int i = 0; i < kBatches; ++i)
      batches[i] = {r, tile.first_row + 32 * worker + i * kGatherThreads, r.padded.batch};
    tile.for_each_fetch(a, [&](Point<int> u, int channel) {
      pixels.wait(PipelineState::kEmpty);
#pragma unroll
      for (int i = 0; i < kBatches; ++i) {
        const int first = 32 * worker + i * kGatherThreads;
        batches[i].copy(r, pixels.address() + first * r.row_bytes,
                        min(a.fetched_rows - first, 32) * r.row_bytes, tile.offset(r, u),
                        tile.group * r.channels + channel);
      }
      ptx::arrive_after_copies(pixels.barrier(PipelineState::kFull));
      pixels.advance();
    });
  }
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

template <int kPixels>
PYCONV_DEVICE void transform_pixels(const ImageArguments& a) {
  PipelineState pixels(a.pixel_pipeline, 0);
  PYCONV_ROLLED for (Schedule<Role::kTransformer> schedule(a); schedule.advance();) {
    PYCONV_ROLLED for (int left = WorkTile(a, schedule.index(), kPixels).fetches(a); left > 0;
                       --left) {
      pixels.wait(PipelineState::kFull);
      const float largest = add_low_parts<kPixels <= 128 ? 11 : 6>(
          pixels.data(), a.fetched_rows * a.patches.row_bytes, a.pixel_pipeline.stage_bytes / 2);
      if (largest >= 0x1p40f) Retries::own().met_huge = true;
      pixels.finish_transform();
      pixels.advance();
    }
  }
}

// ---- Consumer warpgroups ----

template <Math kMath, int kPixels>
class Consumer {
  using T = Element<kMath>;
  static constexpr bool k3xTf32 = kMath == Math::k3xTf32;
  // TF32 is as coarse as float16.
  using Epilogue =
      WarpgroupEpilogue<T, kPixels, std::conditional_t<kMath == Math::kTf32, Float16, T>>;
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
        store_partials(sums, index);
        continue;
      }
      PYCONV_ROLLED for (int i = 0; i < a_.finished_splits; ++i)
          add_partials(sums, index * a_.finished_splits + i);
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

  // A thread's partial sums are packs, a warpgroup's worth apart.
  PYCONV_DEVICE Pack<float>* partials(int tile) const {
    const int part = a_.cooperative ? 2 * tile + index_ : tile;
    return reinterpret_cast<Pack<float>*>(a_.partials) + part * (kPixels / 8 * ptx::kWarpgroup) +
           threadIdx.x % ptx::kWarpgroup;
  }
  PYCONV_DEVICE void store_partials(const Sums& sums, int tile) const {
#pragma unroll
    for (int i = 0; i < kPixels / 8; ++i)
      partials(tile)[i * ptx::kWarpgroup] = Pack<float>::of([&](int j) { return sums[4 * i + j]; });
  }
  PYCONV_DEVICE void add_partials(Sums& sums, int tile) const {
#pragma unroll
    for (int i = 0; i < kPixels / 8; ++i) {
      const Pack<float> terms = partials(tile)[i * ptx::kWarpgroup];
#pragma unroll
      for (int j = 0; j < 4; ++j) sums[4 * i + j] += terms[j];
    }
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
    if (attempt != Attempt::kPlain) [[unlikely]] {
      const int size = a_.pixel_pipeline.stage_bytes;
      attempt == Attempt::kMarking
          ? team().rewrite(pixels_.data(), size, [](uint32_t w) { return Marks<T>::of_pixel(w); })
          : team().rewrite(pixels_.data(), size, [](uint32_t w) { return Marks<T>::cleaned(w); });
      clear(products);  // which frees their registers meanwhile
    }
    PYCONV_ROLLED do {
      const MatrixDescriptor a = first_weights + weights_.chunks_from_first();
      weights_.wait(PipelineState::kFull);
      if (attempt == Attempt::kMarking) [[unlikely]] {
        team().rewrite(weights_.data(), a_.weight_pipeline.stage_bytes,
                       [](uint32_t w) { return Marks<T>::of_weight(w); });
        clear(products);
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
        for (int i = 0; i < kSteps * kStep; i += kStep) ptx::wgmma(T{}, sums, a + i, b + i);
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

template <Math kMath, int kPixels>
__global__ void __launch_bounds__(3 * ptx::kWarpgroup, 1)
    image_kernel(const __grid_constant__ ImageArguments a) {
  constexpr bool kIsHalf = element_size(kMath) == 2;
  constexpr int kRegisters = 168, kFewRegisters = kPixels <= 128 ? 88 : kIsHalf ? 56 : 40;
  const bool gathers = kIsHalf && a.patches.padded.data;
  const int warp = ptx::uniform_warp_index();
  if (warp < 2) {
    PipelineState(warp ? a.weight_pipeline : a.pixel_pipeline, warp)
        .initialize(a.cooperative ? 8 : 4, gathers && warp == 0 ? kGatherThreads : 1);
  } else if (warp == 2) {
    ptx::prefetch(a.patches.map);
    ptx::prefetch(a.weights.maps[0]);
    Retries::own().initialize();
  }
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  if (warp < 4) {
    ptx::shrink_registers<kFewRegisters>();
    if constexpr (kMath == Math::k3xTf32) {
      if (warp > 0) return transform_pixels<kPixels>(a);
    } else {
      if (warp > 0 && gathers) return gather_pixels<kPixels>(a, warp - 1);
    }
    // With the other lanes gone, the compiler keeps a producer's numbers in uniform registers.
    if (!ptx::elect()) return;
    Producer<kMath, kPixels> producer(a);
    if (warp == 0) return producer.template run<kMath == Math::k3xTf32, true>();
    if (kMath != Math::k3xTf32 && warp == 1) producer.template run<true, false>();
  } else {
    ptx::grow_registers<(3 * kRegisters - kFewRegisters) / 2>();
    Consumer<kMath, kPixels>(a, warp / 4 - 1).run();
  }
}

template <Math... kMaths>
void launch_image_kernel(Math math, int pixels, int blocks, const ImageArguments& arguments,
                         const Context& context) {
  with_math_and_size<kPixelTiles, kMaths...>(math, pixels, [&]<Math kMath, int kPixels>() {
    if constexpr (has_pixel_tile(kMath, kPixels)) {
      launch(image_kernel<kMath, kPixels>, hopper_grid(blocks, 3 * ptx::kWarpgroup), context,
             arguments);
    }
  });
}

}  // namespace pyconv::cuda::implicit
