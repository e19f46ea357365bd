// The kernel that arguments.h describes.
#include "cuda/filter/by_definition.cuh"
#include "cuda/filter/runs.cuh"
#include "cuda/filter/tiled/transfer.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::tiled {
namespace {

template <class W, class Reduction>
class Tile {
  using Run = W[kRun];

 public:
  PYCONV_DEVICE explicit Tile(const Arguments& a) : a_(a), p_(a.grid.p) {}

  PYCONV_DEVICE void make() const {
    const Transfer<W> transfer(a_);
    transfer.start_loading();
    const auto [has_zeros, is_spoilt] = load_weights();
    __pipeline_wait_prior(0);
    const bool skips_zeros = __syncthreads_or(has_zeros && p_.skips_zeros);
    if (skips_padding(p_) && transfer.bounds().meets_constant && __syncthreads_or(is_spoilt)) {
      return make_by_definition(a_.grid, a_.data, a_.inline_w.or_else(p_, a_.data.w));
    }
    for (int i = 0; i < a_.pass_count; ++i) {
      const Pass& pass = a_.passes[i];
      if (i > 0) transfer.pad_again(pass.axis);
      if (pass.totals) make_totals(pass);
      make_pass(pass, skips_zeros, i + 1 < a_.pass_count);
      __syncthreads();
    }
    transfer.store();
  }

 private:
  PYCONV_DEVICE W* tile() const { return shared<W>(a_.tile_at); }

  // Also lists where each line starts in the tile. Returns what this thread found.
  PYCONV_DEVICE Findings load_weights() const {
    Findings own{};
    for (int i = 0; i < a_.pass_count; ++i) {
      const Pass& pass = a_.passes[i];
      if (is_long_box(p_, pass)) continue;
#pragma unroll 1
      for (int slot = (threadIdx.x - pass.first_weight) % kThreads;
           slot < pass.lines * pass.line_length; slot += kThreads) {
        const int line = slot / pass.line_length, within = slot % pass.line_length;
        const int tap = within - within / kChunk;
        if (within % kChunk == kRun || tap >= pass.taps) continue;
        int64_t offset =
            a_.grid.origin_of(blockIdx.x).w + pass.w_offset + tap * p_.axes[pass.axis].w_stride;
        int place = 0, rest = line;
#pragma unroll
        for (int axis = 0; axis < kTileRank; ++axis) {
          const int digit = a_.line_counts[axis].take(rest);
          offset += digit * p_.axes[axis].w_stride, place += digit * a_.pitch[axis];
        }
        if (within == 0 && i == 0) shared<int>(a_.lines_at)[line] = place;
        W weight = W(pass.gain);
        if (p_.has_w) weight = read<W>(p_.w_type, a_.inline_w.or_else(p_, a_.data.w), offset);
        own.take(weight);
        shared<W>(a_.weights_at)[pass.first_weight + slot] = weight;
      }
    }
    return own;
  }

  // Of the first input of the run, or the total, with this number.
  PYCONV_DEVICE static int place_of(const Pass& pass, int number) {
    int place = 0;
#pragma unroll
    for (int i = 0; i < kTileRank - 1; ++i) {
      if (i + 1 >= pass.digits) return place + number * pass.steps[i];
      place += pass.counts[i].take(number) * pass.steps[i];
    }
    return place + number * pass.steps[kTileRank - 1];
  }

  PYCONV_DEVICE void make_totals(const Pass& pass) const {
#pragma unroll 1
    for (int number = threadIdx.x; number < pass.totals; number += kThreads) {
      const Cursor<W, int> inputs{tile() + place_of(pass, number), a_.pitch[pass.axis]};
      shared<W>(a_.totals_at)[number] =
          joined<Reduction, kRun>(W(Reduction::kIdentity), inputs, W(pass.gain));
    }
    __syncthreads();
  }

  // Each result replaces the first input of its window, which no run with a higher number reads.
  PYCONV_DEVICE void make_pass(const Pass& pass, bool skips_zeros, bool has_next) const {
    const int pitch = a_.pitch[pass.axis];
#pragma unroll 1
    for (int first = 0; first < pass.runs; first += kThreads) {
      const int number = first + threadIdx.x;
      int place = 0;
      Run run;
      if (number < pass.runs) {
        place = place_of(pass, number);
        make_run(run, {tile() + place, pitch}, number, pass, skips_zeros);
        remove_gain<Reduction>(run, p_, pass.taps, W(pass.gain));
        if (has_next && is_integer(p_.y_type)) truncate(run, p_);
      }
      __syncthreads();
      if (number >= pass.runs) continue;
      W* const results = tile() + opaque(place);
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i * pitch] = run[i];
    }
  }

  PYCONV_DEVICE void make_run(Run& run, Cursor<W, int> line, int number, const Pass& pass,
                              bool skips_zeros) const {
    if (pass.totals) {
      const W* const totals = shared<W>(a_.totals_at) + number;
      long_box<Reduction>(run, line, pass.taps, W(pass.gain), [&](W so_far, int i) {
        return Reduction::join(so_far, totals[i * pass.totals_apart]);
      });
    } else if (is_long_box(p_, pass)) {
      long_box<Reduction>(run, line, pass.taps, W(pass.gain));
    } else if (skips_zeros) {
      add_lines<true>(run, line, pass);
    } else if (Reduction::kRounds && line.pitch == 1) {
      add_lines<false>(run, Cursor<W, Constant<1>>{line.x}, pass);
    } else {
      add_lines<false>(run, line, pass);
    }
  }

  template <bool kSkipsZeros>
  PYCONV_DEVICE void add_lines(Run& run, auto first_line, const Pass& pass) const {
    TotalsMemory<W, Run> memory;
    Totals totals(memory);
    // The passes' errors add up, so they share one budget.
    const int additions = min(pass.taps, kRun) * a_.pass_count;
    const auto make_room = [&] {
      if constexpr (Reduction::kRounds) totals.make_room(run, additions);
    };
#pragma unroll
    for (W& result : run) result = Reduction::kIdentity;
    const W* weights = shared<W>(a_.weights_at) + pass.first_weight;
#pragma unroll 1
    for (int i = 0; i < pass.lines; ++i, weights += pass.line_length) {
      auto line = first_line;
      line.x += i ? shared<int>(a_.lines_at)[i] : 0;
      slide<Reduction, kSkipsZeros>(run, line, weights, pass.taps, W(pass.gain), make_room);
    }
    totals.add_to(run);
  }

  const Arguments& a_;
  const FilterProblem& p_;
};

template <class W, class Reduction>
__global__ void __launch_bounds__(kThreads, resident_blocks(sizeof(W)))
    filter_tiles(const __grid_constant__ Arguments a) {
  Tile<W, Reduction>(a).make();
}

}  // namespace

void launch_kernel(const Arguments& a, const Context& context) {
  const auto kernel = with_arithmetic(
      a.grid.p, []<class W, class Reduction>(W, Reduction) { return filter_tiles<W, Reduction>; });
  launch(kernel, {a.grid.tiles(), kThreads, a.shared_bytes}, context, a);
}

}  // namespace pyconv::cuda::filter::tiled
