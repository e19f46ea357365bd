// Hopper's backward-weight kernel.
//
// Layout   a tile is a few fragments of one group, summed over one split of the pixels. A stage
//          holds y and then the panels. The depth is the pixels, so channels-last rows run across
//          it. wgmma can transpose 16-bit operands. Floats it cannot: their patches pass through
//          registers, and the transform warps transpose their y.
// Threads  a block makes one tile, and up to four consumer warpgroups take its fragments in turn.
//          With few filters each takes several, so that y is fetched less often.
#include <array>

#include "cuda/conv/implicit_gemm/sm90/border_table.cuh"
#include "cuda/conv/implicit_gemm/sm90/gather.cuh"
#include "cuda/conv/weight_repair.cuh"
#include "cuda/device/hints.cuh"

namespace pyconv::cuda::implicit {
namespace {

template <Math kMath, int kFilters>
class Block {
  using T = Element<kMath>;
  using Table = BorderTable<kMath, kFilters>;
  static constexpr int kDepth = Table::kDepth, kPanelBytes = Table::kPanelBytes;
  static constexpr int kPanels = ceil_div(kFilters, kDepth);
  static constexpr int kStepsAtOnce = 32, kConsumers = most_consumers(kMath, kFilters);
  // 3xTF32 makes NaN of an infinity, and might of products of numbers this large.
  static constexpr float kHuge = 0x1p40f;
  static constexpr int kYBytes = kPanels * kPanelBytes * parts(kMath);

 public:
  // The attempt that `cleans` the border (border.h) has barriers of its own.
  PYCONV_DEVICE Block(const WeightArguments& a, bool cleans)
      : a_(a), stage_(a.pipeline, cleans), cleans_(cleans) {
    split_ = blockIdx.x;
    first_filter_ = a.column_tiles.take(split_) * kFilters;
    first_panel_ = a.row_tiles.take(split_) * a.tile_panels;
    group_ = a.groups.take(split_);
    panels_ = min(a.tile_panels, a.panels - first_panel_);
    steps_ = min(a.split_steps, a.steps - split_ * a.split_steps);
  }

  PYCONV_DEVICE int fragments() const {
    return ceil_div(panels_ * panel_channels(), kWgmmaM) * a_.uses;
  }
  PYCONV_DEVICE bool converts() const {
    return kMath == Math::k3xTf32 || (sizeof(T) == 4 && !a_.channels_first);
  }
  PYCONV_DEVICE bool transforms() const { return converts() || cleans_; }
  PYCONV_DEVICE bool sums_y() const { return sizeof(T) == 2 && a_.y_sums && !cleans_; }
  PYCONV_DEVICE bool gathers() const { return sizeof(T) == 2 && a_.patches.padded.data; }
  PYCONV_DEVICE void initialize(int stage) const {
    stage_.initialize(stage, 4 * min(fragments(), kConsumers) + (sums_y() ? kTransformWarps : 0),
                      gathers() ? 1 + kGatherThreads : 1);
    if (cleans_ && stage == 0) Table(a_).initialize();
  }

  // Every thread calls it once in an attempt. Returns whether there must be another.
  PYCONV_DEVICE bool vote(bool has_nan) const {
    __syncwarp();
    // __any_sync tells the compiler that the warp agrees, which keeps the main loops uniform.
    return __any_sync(~0u, a_.border.words && !cleans_ &&
                               ptx::sync_or(1, (1 + kConsumers) * ptx::kWarpgroup, has_nan));
  }

  // A lane fetches the same panel in every step.
  PYCONV_DEVICE void produce() {
    const Raster& r = a_.patches;
    const int lane = threadIdx.x, panels = gathers() ? 0 : panels_;
    const auto source = source_of(lane);
    const int last = first_filter_ + kFilters >= a_.filters;
    const int y_panels = min(ceil_div(a_.filters - first_filter_, kDepth), kPanels);
    const int y_bytes = a_.channels_first ? a_.gradient.bytes[last] : y_panels * kPanelBytes;

    const auto locate = [&](int run, int pixel) {
      int n = run * r.grid.volume() + pixel;
      const Point<int> start = start_of_run(r, n);
      return std::array{pixel, n, start.d, start.h, start.w};
    };
    for_each_step(
        locate, [] {},
        [&](const std::array<int, 5>& place) {
          const int pixel = place[0], n = place[1];
          const Point<int> start{place[2], place[3], place[4]};
          const uint32_t barrier = stage_.barrier(PipelineState::kFull), y = stage_.address();
          stage_.wait(PipelineState::kEmpty);
          if (ptx::elect()) {
            ptx::arrive_expecting(barrier, panels * a_.fetched_rows * r.row_bytes + y_bytes);
            if (a_.channels_first) {
              ptx::load_box(y, barrier, a_.gradient.maps[last], pixel, first_filter_, group_, n);
            } else {
#pragma unroll
              for (int panel = 0; panel < kPanels; ++panel) {
                if (panel == y_panels) break;
                ptx::load_box(y + panel * kPanelBytes, barrier, a_.gradient.maps[0],
                              first_filter_ + panel * kDepth, pixel, group_, 0);
              }
            }
          }
          __syncwarp();
          if (lane < panels) {
            ptx::load_pixels(y + kYBytes + lane * a_.panel_bytes, barrier, r.map, r.axes, n, start,
                             source.second, source.first);
          }
          __syncwarp();
        });
  }

  // The transform warps share out the rows of every panel.
  PYCONV_DEVICE void gather(int worker) {
    const Raster& r = a_.patches;
    const auto source = source_of(threadIdx.x % 32);
    const int share = min(round_up(ceil_div(a_.fetched_rows, kTransformWarps), 8), 32);
    const auto locate = [&](int run, int pixel) {
      const int row = run * r.grid.volume() + pixel;
      return std::array{row + r.grid.w.quotient(row) * a_.reuse.extra,
                        a_.channels_first ? run + 1 : r.padded.batch};
    };
    for_each_step(
        locate, [] {},
        [&](const std::array<int, 2>& place) {
          stage_.wait(PipelineState::kEmpty);
          PYCONV_ROLLED for (int first = worker * share; first < a_.fetched_rows;
                             first += kTransformWarps * share) {
            const GatheredRows<true> rows(r, place[0] + first, place[1]);
            uint32_t target = stage_.address() + kYBytes + first * r.row_bytes;
            PYCONV_ROLLED for (int panel = 0; panel < panels_; ++panel, target += a_.panel_bytes) {
              const auto of_panel = [&](int value) { return __shfl_sync(~0u, value, panel); };
              const auto& [channel, tap] = source;
              rows.copy(r, target, min(a_.fetched_rows - first, share) * r.row_bytes,
                        {of_panel(tap.d), of_panel(tap.h), of_panel(tap.w)}, of_panel(channel));
            }
          }
          ptx::arrive_after_copies(stage_.barrier(PipelineState::kFull));
        });
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

  // The transform warps take the panels of y in turn.
  // These warps can hold up the consumers, so the first attempt has a copy with no cleaning in it.
  template <bool kCleans>
  PYCONV_DEVICE void transform(int worker) {
    constexpr int kBytes = kFilters * 128;
    constexpr int kBatch = kCleans ? 4 : ceil_div(kFilters * 8, 32 * kTransformWarps);
    Table border(a_);
    PYCONV_ROLLED for (int i = 0, panel = worker; i < steps_; ++i, stage_.advance()) {
      std::byte* const y = stage_.data();
      if constexpr (kCleans) {
        border.clean(stage_, worker, split_ * a_.split_steps + i, first_filter_);
        if (converts()) ptx::sync(2, 32 * kTransformWarps);
      }
      stage_.wait(PipelineState::kFull);
      float largest = 0;
      if (kMath == Math::k3xTf32 && a_.channels_first) {
        largest = add_low_parts<kBatch>(y, kBytes, kBytes);
      } else if (converts()) {
        PYCONV_ROLLED for (; panel < kPanels; panel += kTransformWarps) largest =
            fmaxf(largest, transpose(y + panel * kPanelBytes));
        panel -= kPanels;
      }
      if (kCleans && kMath == Math::k3xTf32 && largest >= kHuge) border.doubts() = true;
      stage_.finish_transform();
    }
  }

  // Adds up y for the bias gradient. The row tiles, which all fetch the same y, take its steps in
  // turn. A thread takes one chunk of every twelfth row.
  PYCONV_DEVICE void sum_y(int worker) {
    constexpr int kRowLanes = 4 * kTransformWarps;
    const int chunk = threadIdx.x % 8, row_lane = threadIdx.x / 8 - 4;
    const int row_tile = first_panel_ / a_.tile_panels;
    float sums[kPanels][8] = {}, totals[kPanels][8] = {};
    PYCONV_ROLLED for (int i = 0, next = row_tile; i < steps_; ++i, stage_.advance()) {
      stage_.wait(PipelineState::kFull);
      if (i == next) {
        next += a_.row_tiles;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
          for (int first = 0; first < kDepth; first += kRowLanes) {
            const int row = first + row_lane;
            if (row >= kDepth) break;
            const auto y = Pack<T>::load(stage_.data() + panel * kPanelBytes + row * 128 +
                                         (chunk ^ row % 8) * 16);
#pragma unroll
            for (int j = 0; j < 8; ++j) sums[panel][j] += y[j];
          }
        }
      }
      __syncwarp();
      if (ptx::elect()) ptx::arrive(stage_.barrier(PipelineState::kEmpty));
      if (i % kStepsAtOnce < kStepsAtOnce - 1) continue;
#pragma unroll
      for (int k = 0; k < kPanels * 8; ++k) carry(totals[k / 8][k % 8], sums[k / 8][k % 8]);
    }
    const int64_t row = (split_ * a_.row_tiles + row_tile) * kTransformWarps + worker;
    float* const target = a_.y_sums + (row * a_.groups + group_) * a_.filters + first_filter_;
#pragma unroll
    for (int k = 0; k < kPanels * 8; ++k) {
      float sum = totals[k / 8][k % 8] + sums[k / 8][k % 8];
      sum += __shfl_xor_sync(~0u, sum, 8), sum += __shfl_xor_sync(~0u, sum, 16);
      const int filter = k / 8 * kDepth + 8 * chunk + k % 8;
      if (threadIdx.x % 32 < 8 && filter < min(kFilters, a_.filters - first_filter_))
        target[filter] = sum;
    }
  }

  // Returns whether it has written a NaN.
  PYCONV_DEVICE bool consume(int consumer) {
    const int count = (fragments() + kConsumers - 1 - consumer) / kConsumers;
    static_for<most_fragments(kMath, kFilters)>([&]<int kIndex>() {
      if (count == kIndex + 1) multiply<kIndex + 1>(consumer);
    });
    return has_written_nan_;
  }

  // After the last attempt.
  PYCONV_DEVICE void mend(int consumer) const {
    if constexpr (sizeof(T) == 2) {
      if (has_written_nan_ && !settles_ && a_.terms.x) [[unlikely]]
        repair(consumer);
    }
    if (cleans_) [[unlikely]]
      restore_border(consumer);
  }

 private:
  struct Patches {
    int offset;  // in shared memory
    uint32_t rows;

    PYCONV_DEVICE int row(int product) const { return rows >> 8 * product & 255; }
  };

  // A fragment's first panel, and which use of that it is.
  PYCONV_DEVICE std::pair<int, int> place_of(int fragment) const {
    const int use = a_.uses.take(fragment);
    return {fragment * kWgmmaM / panel_channels(), use};
  }

  template <int kFragments>
  PYCONV_DEVICE void multiply(int consumer) {
    // [fragment][4 * block of 8 filters + 2 * half of the warp's 16 rows + filter]
    float sums[kFragments][kFilters / 2] = {};
    ptx::pin(sums);
    int starts[kFragments];
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto [panel, use] = place_of(consumer + i * kConsumers);
      starts[i] = kYBytes + panel * a_.panel_bytes + use * a_.reuse.shift * a_.patches.row_bytes;
      if constexpr (sizeof(T) == 4) starts[i] += own_floats();
    }

    // A byte for each of a step's four products: its first row in a panel, which also holds the
    // extra pixels after each line.
    const auto find_rows = [&](int, int pixel) {
      const Divisor<int>& line = a_.patches.grid.w;
      int rows = 0;
#pragma unroll
      for (int i = 1; i < 4; ++i) {
        const int lines = line.quotient(pixel + i * kDepth / 4) - line.quotient(pixel);
        rows |= (i * kDepth / 4 + lines * a_.reuse.extra) << 8 * i;
      }
      return std::array{rows};
    };
    TotalsMemory<float, decltype(sums)> memory;
    Totals totals(memory);
    uint32_t held = 0;  // the barrier of the stage that is still being read
    const auto before_steps = [&] {
      constexpr int kAdditions = kStepsAtOnce * step_additions(kMath);
      if (totals.is_full(kAdditions)) [[unlikely]]
        take_products(totals, sums, kAdditions);
    };
    for_each_step(find_rows, before_steps, [&](const std::array<int, 1>& rows) {
      Patches patches[kFragments];
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        patches[i] = {int(stage_.data() - ptx::shared_memory()) + starts[i], uint32_t(rows[0])};
      const auto y = MatrixDescriptor::of(stage_.address(), kPanelBytes, 128);
      stage_.wait(PipelineState::kFull);
      if constexpr (sizeof(T) == 2) {
        if (cleans_) [[unlikely]]
          stage_.wait(PipelineState::kTransformed);
        a_.channels_first ? add_halves<false>(sums, patches, y)
                          : add_halves<true>(sums, patches, y);
        ptx::arrive_once(held);
        held = stage_.barrier(PipelineState::kEmpty);
      } else {
        PYCONV_ROLLED for (int i = 0; kMath == Math::k3xTf32 && cleans_ && i < 16; i += 2) {
          const auto pair = pair_of(patches[0], i);
          largest_ = fmaxf(largest_, fmaxf(fabsf(pair[0]), fabsf(pair[1])));
        }
        add_floats(sums[0], patches[0], y);
        if (ptx::elect()) ptx::arrive(stage_.barrier(PipelineState::kEmpty));
      }
    });
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
    totals.add_to(sums);
    settles_ = cleans_ && !__any_sync(~0u, largest_ >= kHuge || Table(a_).doubts());
#pragma unroll
    for (int i = 0; i < kFragments; ++i) store(sums[i], consumer + i * kConsumers);
  }

  // Writes NaN over the warp's sums that the cleaning has taken a term from.
  PYCONV_DEVICE void restore_border(int consumer) const {
    __syncwarp();
    PYCONV_ROLLED for (int k = 2 * consumer; k < 2 * fragments();
                       k += k % 2 ? 2 * kConsumers - 1 : 1) {
      const int element = patch_element(k / 2, k % 2);
      if (element < 0) continue;
      // The four threads that share a row take a word of filters each.
      const int word = threadIdx.x % 4;
      if (word >= Table::kWords) return;
      uint32_t filters = Table(a_).cleaned_filters(element, word);
      PYCONV_ROLLED for (; filters; filters &= filters - 1) {
        const int filter = first_filter_ + 32 * word + __ffs(filters) - 1;
        if (filter >= a_.filters) break;
        const int64_t offset =
            (int64_t{split_ * a_.groups + group_} * a_.filters + filter) * patch() + element;
        if (sizeof(T) == 2 && a_.weights) {
          static_cast<T*>(a_.weights)[offset] = narrow<T>(NAN);
        } else {
          a_.partials[offset] = settled_nan();
        }
      }
    }
  }

  // Calls body(describe(run, pixel)) for each step, in its stage. That takes divisions, which would
  // hold up every step, so the lanes of the warp describe kStepsAtOnce steps, after before().
  template <class Describe, class Before, class Body>
  PYCONV_DEVICE void for_each_step(Describe describe, Before before, Body body) {
    PYCONV_ROLLED for (int first = 0; first < steps_; first += kStepsAtOnce) {
      before();
      int run = split_ * a_.split_steps + first + threadIdx.x % 32;
      const int pixel = a_.run_steps.take(run) * kDepth;
      const auto own = describe(run, pixel);
      PYCONV_ROLLED for (int i = 0; i < min(steps_ - first, kStepsAtOnce); ++i, stage_.advance()) {
        auto shared = own;
#pragma unroll
        for (size_t j = 0; j < own.size(); ++j) shared[j] = __shfl_sync(~0u, own[j], i);
        body(shared);
      }
    }
  }

  // The first channel of one of the block's panels, and its tap's offset from the raster's corner.
  PYCONV_DEVICE std::pair<int, Point<int>> source_of(int panel) const {
    const Raster& r = a_.patches;
    int tap = first_panel_ + panel;
    const int channel = group_ * r.channels + a_.tap_panels.take(tap) * panel_channels();
    const Point<int> t = r.kernel.split(tap);
    return {channel, {t.d * r.tap_step.d, t.h * r.tap_step.h, t.w * r.tap_step.w}};
  }

  PYCONV_DEVICE int panel_channels() const { return a_.patches.row_bytes / sizeof(T); }

  // A warp transposes 32 by 32 floats in place. Each lane takes two squares of 4 by 4, on diagonals
  // that keep both its loads and its stores free of bank conflicts. Returns their largest
  // magnitude.
  PYCONV_DEVICE static float transpose(std::byte* panel) {
    const auto at = [&](int row, int chunk) { return panel + row * 128 + (chunk ^ row % 8) * 16; };
    const int filters = threadIdx.x % 8, pixels = filters ^ threadIdx.x % 32 / 8 * 2;
    Pack<float> rows[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      rows[i / 4][i % 4] = Pack<float>::load(at(4 * (pixels ^ i / 4) + i % 4, filters));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto column = Pack<float>::of([&](int j) { return rows[i / 4][j][i % 4]; });
      std::byte* const target = at(4 * filters + i % 4, pixels ^ i / 4);
      column.store(target);
      if constexpr (kMath == Math::k3xTf32) low_parts(column).store(target + kFilters * 128);
    }
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) largest = fmaxf(largest, fabsf(rows[i / 16][i / 4 % 4][i % 4]));
    return largest;
  }

  // The element of a fragment's 64 that an accumulator belongs to. Floats are permuted, so that a
  // thread's two are neighbours and half a warp reads from all the banks.
  PYCONV_DEVICE int element(int half) const {
    const int warp = threadIdx.x / 32 % 4, quad = threadIdx.x % 32 / 4;
    if constexpr (sizeof(T) == 2) return 16 * warp + 8 * half + quad;
    const int rest = 2 * warp + quad / 4, low = rest & (a_.patches.row_bytes / 32 - 1);
    const int chunk = 2 * (rest - low) + quad / 2 % 2 * (a_.patches.row_bytes / 32) + low;
    return 4 * chunk + quad % 2 * 2 + half;
  }

  // Where this thread's first two floats are in its panels, before swizzling.
  PYCONV_DEVICE int own_floats() const {
    const int panel = element(0) / panel_channels(), within = element(0) - panel * panel_channels();
    return panel * a_.panel_bytes + threadIdx.x % 4 * a_.patches.row_bytes + 4 * within;
  }

  // Returns once the step before this one is done.
  template <bool kTransposedY, int kFragments>
  PYCONV_DEVICE void add_halves(float (&sums)[kFragments][kFilters / 2],
                                const Patches (&patches)[kFragments], MatrixDescriptor y) const {
    const uint32_t row_bytes = a_.patches.row_bytes;
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < 4 * kFragments; ++k) {
      const int i = k / kFragments, fragment = k % kFragments;
      const auto x =
          MatrixDescriptor::of(ptx::shared_address(ptx::shared_memory()) + patches[fragment].offset,
                               a_.panel_pitch, row_bytes);
      ptx::wgmma<true, kTransposedY>(T{}, sums[fragment], x + patches[0].row(i) * (row_bytes / 16),
                                     y + i * (kTransposedY ? 128 : kStepBytes / 16));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  // Floats i and i + 1 of the sixteen that a thread multiplies in a step.
  PYCONV_DEVICE Pack<float, 2> pair_of(Patches patches, int i) const {
    const int row_bytes = a_.patches.row_bytes;
    const int offset = patches.offset + (patches.row(i / 4) + i % 4 * 2) * row_bytes;
    return Pack<float, 2>::load(ptx::shared_memory() + (offset ^ (offset >> 3 & (row_bytes - 16))));
  }

  // Tensor cores truncate as they add, so in 3xTF32 they add only one step, and the small
  // products first.
  PYCONV_DEVICE void add_floats(float (&sums)[kFilters / 2], Patches patches, MatrixDescriptor y) {
    constexpr bool k3xTf32 = kMath == Math::k3xTf32;
    constexpr int kStep = kStepBytes / 16, kLow = kFilters * 128 / 16;
    constexpr int kBatch = !k3xTf32 && kFilters > 96 ? 2 : 4;  // what the registers hold
#pragma unroll
    for (int first = 0; first < 4; first += kBatch, y = y + kBatch * kStep) {
      uint32_t high[kBatch][4], low[kBatch][4];
#pragma unroll
      for (int i = 0; i < 4 * kBatch; i += 2) {
        const auto pair = pair_of(patches, 4 * first + i);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          // A NaN may round to zero, but then its low part is a NaN.
          const float rounded =
              k3xTf32 ? __uint_as_float(__float_as_uint(pair[j]) + 0x1000 & ~0x1fffu) : pair[j];
          high[i / 4][i % 4 + j] = __float_as_uint(rounded);
          low[i / 4][i % 4 + j] = __float_as_uint(pair[j] - rounded);
        }
      }
      if (first == 0 && transforms()) stage_.wait(PipelineState::kTransformed);
      float products[kFilters / 2];
      auto& results = k3xTf32 ? products : sums;
      ptx::pin(high);
      k3xTf32 ? ptx::pin(low) : ptx::pin(sums);
      ptx::wgmma_begin();
      if constexpr (k3xTf32) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          ptx::wgmma(products, low[i], y + i * kStep, i > 0);
          ptx::wgmma(products, high[i], y + i * kStep + kLow);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ptx::wgmma(results, high[i], y + i * kStep);
      ptx::wgmma_commit();
      ptx::wgmma_wait<0>();
      ptx::pin(results);
      if constexpr (k3xTf32) {
#pragma unroll
        for (int i = 0; i < kFilters / 2; ++i) sums[i] += products[i];
      }
    }
  }

  PYCONV_DEVICE int patch() const {
    return a_.patches.kernel.d * a_.patches.kernel.h * a_.width_taps * a_.patches.channels;
  }

  // The element of the patch that half of a fragment's accumulators belong to, or -1 if none.
  PYCONV_DEVICE int patch_element(int fragment, int half) const {
    const auto [panel, use] = place_of(fragment);
    const int part = element(half) / panel_channels();
    const int repeat = sizeof(T) == 2 && a_.repeats_panel ? part : 0;
    int tap = first_panel_ + panel + part - repeat;
    if (tap >= a_.panels) return -1;
    const int channel =
        a_.tap_panels.take(tap) * panel_channels() + (element(half) & (panel_channels() - 1));
    const int along_width = a_.patches.kernel.w.take(tap) + use * a_.reuse.period + repeat;
    if (channel >= a_.patches.channels || along_width >= a_.width_taps) return -1;
    return (tap * a_.width_taps + along_width) * a_.patches.channels + channel;
  }

  // Transposed, the warp's eight elements around `element` are neighbours in a thread. It has a
  // pair for every eighth filter from own_filter(), and the first belongs at this offset.
  PYCONV_DEVICE int own_filter() const { return first_filter_ + threadIdx.x % 32 / 4; }
  PYCONV_DEVICE int own_pair(int element) const {
    return (group_ * a_.filters + own_filter()) * patch() + (element & -8) + threadIdx.x % 4 * 2;
  }

  // Neighbouring threads exchange a pair, so that even ones write the first half and odd ones the
  // second. Each store then fills whole sectors, which is several times as fast.
  PYCONV_DEVICE void store_rounded(const float (&sums)[kFilters / 2], int fragment) {
    const int half = threadIdx.x % 2, element = patch_element(fragment, half);
    T* const target = static_cast<T*>(a_.weights) + (own_pair(element) - 2 * half);
    Pack<T, 2> largest{};
#pragma unroll
    for (int i = 0; i < kFilters / 8; ++i) {
      const float* const four = sums + 4 * i;
      const uint32_t first = ptx::transpose_matrix(ptx::to_pair(T{}, four[0], four[1])),
                     second = ptx::transpose_matrix(ptx::to_pair(T{}, four[2], four[3]));
      const uint32_t other = __shfl_xor_sync(~0u, half ? first : second, 1);
      const Pack<T, 4> pack{{half ? other : first, half ? second : other}};
      if (element < 0 || own_filter() + 8 * i >= a_.filters) continue;
      pack.store(ptx::offset(target, 8 * i * patch()));
      for (const uint32_t pair : pack.words)
        largest.words[0] = ptx::max_nan(T{}, largest.words[0], pair);
    }
    const float probe = largest[0] + largest[1];
    has_written_nan_ |= isnan(probe + __shfl_xor_sync(~0u, probe, 1));
  }

  // Goes over this thread's pairs of weights.
  PYCONV_DEVICE void repair(int consumer) const {
    const int filters = min(kFilters, a_.filters - own_filter());
    PYCONV_ROLLED for (int fragment = consumer; fragment < fragments(); fragment += kConsumers) {
      PYCONV_ROLLED for (int k = 0; k < 4; ++k) {
        const int element = patch_element(fragment, k / 2);
        PYCONV_ROLLED for (int filter = 0; filter < filters && element >= 0; filter += 8) {
          const int offset = own_pair(element) + filter * patch() + k % 2;
          T& weight = static_cast<T*>(a_.weights)[offset];
          if (isnan(widen(weight)))
            weight = narrow<T>(WeightRepair<T, int>(a_.terms, offset).compute());
        }
      }
    }
  }

  // No product overlaps this, so the rare steps have loops of their own, and the last has no
  // branch.
  PYCONV_DEVICE void store(float (&sums)[kFilters / 2], int fragment) {
    if constexpr (sizeof(T) == 2) {
      if (a_.weights) return store_rounded(sums, fragment);
    }
    constexpr int kRun = sizeof(T) == 2 ? 1 : 2;
    using Run = Pack<float, kRun>;
    const int first = first_filter_ + threadIdx.x % 4 * 2, pitch = patch();
    float* const row =
        a_.partials + (int64_t{split_ * a_.groups + group_} * a_.filters + first) * pitch;
    float* columns[2 / kRun];
    int filters[2 / kRun];
#pragma unroll
    for (int half = 0; half < 2 / kRun; ++half) {
      const int element = patch_element(fragment, half);
      columns[half] = row + element, filters[half] = element < 0 ? 0 : a_.filters - first;
    }
    // Calls visit(place, first sum) for each run that exists. A run's sums are two apart.
    const auto for_each_run = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kFilters / 2; ++i) {
        const int half = i / 2 % 2, filter = i / 4 * 8 + i % 2;
        if (half < 2 / kRun && filter < filters[half])
          visit(advanced(columns[half], pitch, 4 * filter), sums + i);
      }
    };
    if (a_.accumulate) [[unlikely]] {
      for_each_run([](const float* place, float* sum) {
        const Run old = Run::load(place);
#pragma unroll
        for (int j = 0; j < kRun; ++j) sum[2 * j] += old[j];
      });
    }
    if (settles_) [[unlikely]] {
#pragma unroll
      for (float& sum : sums) sum = isnan(sum) ? settled_nan() : sum;
    }
    float largest = 0;
    for_each_run([&](float* place, const float* sum) {
      Run::of([&](int j) {
        return largest = ptx::max_nan(largest, sum[2 * j]), sum[2 * j];
      }).store(place);
    });
    has_written_nan_ |= isnan(largest);
  }

  const WeightArguments& a_;
  PipelineState stage_;
  int split_, group_, first_filter_, first_panel_, panels_, steps_;
  const bool cleans_;
  bool has_written_nan_ = false, settles_ = false;
  float largest_ = 0;  // of x, in a 3xTF32 attempt that cleans
};

template <Math kMath, int kFilters>
constexpr int kThreads = (1 + most_consumers(kMath, kFilters)) * ptx::kWarpgroup;

template <Math kMath, int kFilters>
__global__ void __launch_bounds__(kThreads<kMath, kFilters>, 1)
    weight_kernel(const __grid_constant__ WeightArguments a) {
  constexpr int kConsumers = most_consumers(kMath, kFilters),
                kFewRegisters = kConsumers == 4 ? 64 : 80;
  constexpr int kRegisters = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);  // at the launch
  const int warp = ptx::uniform_warp_index();
  if (warp == 1) {
    ptx::prefetch(a.patches.map);
    ptx::prefetch(a.gradient.maps[0]);
  }
  static_assert(kThreads<kMath, kFilters> >= 32 * kMostStages, "each warp sets up a stage");
  if (warp < a.pipeline.stages) {
    Block<kMath, kFilters>(a, false).initialize(warp);
    Block<kMath, kFilters>(a, true).initialize(warp);
    ptx::fence_for_async_proxy();
  }
  __syncthreads();
  ptx::wait_for_earlier_kernels();
  if (warp < 4) {
    ptx::shrink_registers<kFewRegisters>();
    PYCONV_ROLLED for (bool cleans = false;; cleans = true) {
      Block<kMath, kFilters> block(a, cleans);
      if (warp == 0) {
        block.produce();
      } else if (cleans) {
        block.template transform<true>(warp - 1);
      } else if (block.converts()) {
        block.template transform<false>(warp - 1);
      } else if constexpr (element_size(kMath) == 2) {
        if (block.gathers()) {
          block.gather(warp - 1);
        } else if (block.sums_y()) {
          block.sum_y(warp - 1);
        }
      }
      if (!block.vote(false)) return;
    }
  } else {
    ptx::grow_registers<(kRegisters - kFewRegisters) / kConsumers / 8 * 8>();
    PYCONV_ROLLED for (bool cleans = false;; cleans = true) {
      Block<kMath, kFilters> block(a, cleans);
      if (!block.vote(block.consume(warp / 4 - 1))) return block.mend(warp / 4 - 1);
    }
  }
}

}  // namespace

void launch_weight_kernel(Math math, int filters, int blocks, const WeightArguments& arguments,
                          const Context& context) {
  with_math_and_size<kFilterTiles, Math::k3xTf32, Math::kTf32, Math::kFloat16, Math::kBFloat16>(
      math, filters, [&]<Math kMath, int kFilters>() {
        launch(weight_kernel<kMath, kFilters>, hopper_grid(blocks, kThreads<kMath, kFilters>),
               context, arguments);
      });
}

}  // namespace pyconv::cuda::implicit
