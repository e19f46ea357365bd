// The kernel that arguments.h describes.
#include "cuda/filter/by_definition.cuh"
#include "cuda/filter/marching/staging.cuh"
#include "cuda/filter/runs.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::marching {
namespace {

// A column of the ring of rows. Its first rows come again after its last, so no Cursor must wrap.
template <class W>
struct RingLine {
  const W* top;
  int start, rows;

  PYCONV_DEVICE Cursor<W, Constant<kRingPitch>> from(int i) const {
    const unsigned row = start + i;
    return {top + min(row, row - rows) * kRingPitch};
  }
};

template <class W, class Reduction, int kRun, bool kCrossesPlanes>
class March {
  using Run = W[kRun];
  static constexpr int kRows = rows_of_a_step(kRun);

 public:
  PYCONV_DEVICE explicit March(const Arguments& a) : a_(a), p_(a.grid.p), staging_(a) {}

  PYCONV_DEVICE void make() const {
    const Origin origin = a_.grid.origin_of(blockIdx.x);
    const bool meets_constant = __syncthreads_or(staging_.make_tables(origin));
    if (threadIdx.x == 0) describe_results(origin);
    const auto [has_zeros, is_spoilt] = load_weights(origin.w);
    if (!kCrossesPlanes && is_spoilt && meets_constant && skips_padding(p_)) {
      return make_by_definition(a_.grid, a_.data, a_.inline_w.or_else(p_, a_.data.w));
    }

    const int steps = uniform(header().steps);
    int oldest = 0;  // row in the ring of rows or, if there is one, plane in the ring of planes
#pragma unroll 1
    for (int step = -1; step < steps; ++step) {
      if (step >= 0) {
        __pipeline_wait_prior(0);
        __syncthreads();
        if constexpr (kCrossesPlanes) {
          pass_along_a_plane();
        } else {
          pass_along_new_rows(oldest, has_zeros && p_.skips_zeros);
          oldest = wrapped(oldest + kRows);
        }
        __syncthreads();
      }
      if (step + 1 < steps)
        staging_.start(kCrossesPlanes ? step + 1 : 0, kCrossesPlanes ? 0 : (step + 1) * kRows);
      if (step < (kCrossesPlanes ? 0 : a_.idle_steps)) continue;

      Run run;
      const W* const top = ring() + threadIdx.x % kColumns;
      const int row = threadIdx.x / kColumns * kRun;
      if constexpr (kCrossesPlanes) {
        pass(run, 1, Cursor<W, Constant<kRingPitch>>{top + row * kRingPitch});
        pass_across_planes(run, oldest, step >= a_.idle_steps);
        if (step >= a_.idle_steps) store(run, step - a_.idle_steps, row);
      } else {
        pass(run, 1, RingLine<W>{top, wrapped(oldest + row), a_.ring_rows});
        store(run, 0, (step - a_.idle_steps) * kRows + row);
      }
    }
  }

 private:
  using Row = Cursor<W, Constant<1>>;

  PYCONV_DEVICE W* ring() const { return shared<W>(a_.row_ring_at); }
  PYCONV_DEVICE W* weights(int axis) const { return shared<W>(a_.passes[axis].weights_at); }
  PYCONV_DEVICE W gain(int axis) const {
    return Reduction::kRounds || axis == 0 ? a_.passes[axis].gain : 1;
  }
  PYCONV_DEVICE int wrapped(unsigned row) const { return min(row, row - a_.ring_rows); }

  PYCONV_DEVICE void describe_results(const Origin& origin) const {
    int64_t offset = origin.y;
    int counts[kTileRank];
#pragma unroll
    for (int i = 0; i < kTileRank; ++i) {
      offset += origin.begin[i] * p_.axes[i].y_stride;
      counts[i] = min(int64_t{a_.grid.size[i]}, p_.axes[i].output - origin.begin[i]);
    }
    header().y = static_cast<char*>(a_.data.y) + offset * a_.y_bytes;
    header().width = counts[0], header().height = counts[1];
    header().steps = a_.idle_steps + (kCrossesPlanes ? counts[2] : ceil_div(counts[1], kRows));
  }

  PYCONV_DEVICE Findings load_weights(int64_t first) const {
    Findings own{};
#pragma unroll 1
    for (int axis = 0; axis < 3; ++axis) {
      const Pass& pass = a_.passes[axis];
      const int count = pass.taps * (axis == 0 ? a_.lines : 1);
#pragma unroll 1
      for (int i = (threadIdx.x - 64 * axis) % kThreads; i < count; i += kThreads) {
        const int line = i / pass.taps, tap = i % pass.taps;
        const int64_t offset =
            first + pass.w_offset + tap * p_.axes[axis].w_stride + line * p_.axes[1].w_stride;
        const W weight = pass.has_w ? read<W>(p_.w_type, a_.inline_w.or_else(p_, a_.data.w), offset)
                                    : gain(axis);
        weights(axis)[line * a_.line_length + tap] = weight;
        own.take(weight);
      }
    }
    const bool has_zeros = __syncthreads_or(own.has_zeros);
    return {has_zeros, __syncthreads_or(own.is_spoilt) != 0};
  }

  template <bool kSkipsZeros = false>
  PYCONV_DEVICE void add_line(Run& run, int axis, const auto& line, const W* weights) const {
    slide<Reduction, kSkipsZeros>(run, line, weights, a_.passes[axis].taps, gain(axis), [] {});
  }

  PYCONV_DEVICE void pass(Run& run, int axis, const auto& line) const {
    if (a_.passes[axis].is_long_box)
      return long_box<Reduction>(run, line, a_.passes[axis].taps, gain(axis));
#pragma unroll
    for (W& result : run) result = Reduction::kIdentity;
    add_line(run, axis, line, weights(axis));
  }

  template <bool kSkipsZeros>
  PYCONV_DEVICE void dense_pass(Run& run, Row line) const {
#pragma unroll
    for (W& result : run) result = Reduction::kIdentity;
    const W* line_weights = weights(0);
#pragma unroll 1
    for (int i = 0; i < a_.lines; ++i, line.x += a_.staged_pitch, line_weights += a_.line_length) {
      add_line<kSkipsZeros>(run, 0, line, line_weights);
    }
  }

  PYCONV_DEVICE void keep(const Run& run, int row, int column) const {
#pragma unroll
    for (int i = 0; i < kRun; ++i) ring()[row * kRingPitch + column + i] = run[i];
  }

  PYCONV_DEVICE void pass_along_new_rows(int oldest, bool skips_zeros) const {
    const int row = threadIdx.x % kRows, column = threadIdx.x / kRows * kRun;
    const Row line{staging_.cells() + row * a_.staged_pitch + column};
    Run run;
    if (skips_zeros) {
      dense_pass<true>(run, line);
    } else if (a_.lines > 1) {
      dense_pass<false>(run, line);
    } else {
      pass(run, 0, line);
    }
    const int ring_row = wrapped(oldest + row);
    keep(run, ring_row, column);
    if (a_.idle_steps && ring_row < kRun) keep(run, ring_row + a_.ring_rows, column);
  }

  PYCONV_DEVICE void pass_along_a_plane() const {
    int number = threadIdx.x;
#pragma unroll 1
    do {
      int across = number;
      const int row = a_.passed_rows.take(across);
      Run run;
      pass(run, 0, Row{staging_.cells() + row * a_.staged_pitch + across * kRun});
      keep(run, row, across * kRun);
    } while ((number += kThreads) < a_.passed_rows * (kColumns / kRun));
  }

  // Each thread has its own part of this ring, which holds all planes of a window but the last.
  PYCONV_DEVICE void pass_across_planes(Run& run, int& oldest, bool is_full) const {
    constexpr int kSize = kPackSize<W>, kPacks = kRun / kSize;
    const auto packs_of = [&](int plane) {
      return shared<Pack<W>>(a_.plane_ring_at) + plane * kPacks * kThreads + threadIdx.x;
    };
    const int planes = a_.passes[2].taps - 1;
    Run sums;
    const auto term = [](W value, W weight) { return Reduction::kRounds ? value * weight : value; };
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = term(run[i], weights(2)[planes]);
#pragma unroll 2
    for (int tap = 0; tap < (is_full ? planes : 0); ++tap) {
      const unsigned plane = oldest + tap;
      const Pack<W>* const packs = packs_of(min(plane, plane - planes));
      const W weight = weights(2)[tap];
      static_for<kPacks>([&]<int kPack>() {
        const Pack<W> pack = packs[kPack * kThreads];
#pragma unroll
        for (int i = kPack * kSize; i < (kPack + 1) * kSize; ++i)
          sums[i] = Reduction::join(sums[i], term(pack[i % kSize], weight));
      });
    }
#pragma unroll
    for (int j = 0; j < kPacks; ++j)
      packs_of(oldest)[j * kThreads] = Pack<W>::of([&](int i) { return run[j * kSize + i]; });
    oldest = oldest + 1 == planes ? 0 : oldest + 1;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = sums[i];
  }

  PYCONV_DEVICE void store(Run& run, int plane, int row) const {
    const int column = threadIdx.x % kColumns, count = header().height - row;
    if (column >= header().width) return;
    remove_gain<Reduction>(run, p_, a_.passes[0].taps * a_.passes[1].taps * a_.passes[2].taps,
                           gain(0) * gain(1) * (kCrossesPlanes ? gain(2) : 1));
    char* const y = advanced(header().y + plane * a_.y_plane_bytes, column, a_.y_column_bytes);
    with_store<W>(p_, [&]<class T>(auto put) {
      char* next = advanced(y, row, a_.y_row_bytes);
      const auto put_some = [&](int count) {
#pragma unroll
        for (int i = 0; i < kRun; ++i, next = advanced(next, 1, a_.y_row_bytes)) {
          if (i < count) put(reinterpret_cast<T*>(next), run[i]);
        }
      };
      std::is_same_v<T, W>&& count >= kRun ? put_some(kRun) : put_some(count);
    });
  }

  const Arguments& a_;
  const FilterProblem& p_;
  const Staging<W> staging_;
};

template <class W, class Reduction, int kRun, bool kCrossesPlanes>
__global__ void __launch_bounds__(kThreads, resident_blocks(kRun, sizeof(W)))
    march(const __grid_constant__ Arguments a) {
  March<W, Reduction, kRun, kCrossesPlanes>(a).make();
}

}  // namespace

void launch_kernel(const Arguments& a, const Context& context) {
  const auto kernel = with_arithmetic(a.grid.p, [&]<class W, class Reduction>(W, Reduction) {
    return a.crosses_planes ? march<W, Reduction, run_of(sizeof(W), true), true>
                            : march<W, Reduction, run_of(sizeof(W), false), false>;
  });
  launch(kernel, {a.grid.tiles(), kThreads, a.shared_bytes}, context, a);
}

}  // namespace pyconv::cuda::filter::marching
