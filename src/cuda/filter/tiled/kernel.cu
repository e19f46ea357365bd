// The kernel that arguments.h describes.
#include "cuda/filter/tiled/runs.cuh"
#include "cuda/filter/tiled/transfer.cuh"
#include "cuda/launch.cuh"

namespace pyconv::cuda::filter::tiled {
namespace {

template <class W, class Reduction>
class Tile {
 public:
  PYCONV_DEVICE explicit Tile(const Arguments& a) : a_(a), p_(a.grid.p) {}

  PYCONV_DEVICE void make() const {
    const Transfer<W> transfer(a_);
    transfer.start_loading();
    const bool has_zeros = load_weights();
    __pipeline_wait_prior(0);
    const bool skips_zeros = __syncthreads_or(has_zeros && p_.skips_zeros);
    for (int i = 0; i < a_.pass_count; ++i) {
      const Pass& pass = a_.passes[i];
      if (i > 0) transfer.pad_again(pass.axis);
      make_pass(pass, skips_zeros, i + 1 < a_.pass_count);
      __syncthreads();
    }
    transfer.store();
  }

 private:
  PYCONV_DEVICE W gain_of(const Pass& pass) const {
    if constexpr (!Reduction::kRounds) return p_.op == FilterOp::kMin ? -1 : 1;
    return p_.op == FilterOp::kMean ? __int_as_float((95 + __clz(pass.taps)) << 23) : 1;
  }

  // Also lists where each line starts in the tile. Returns whether this thread found a zero.
  PYCONV_DEVICE bool load_weights() const {
    bool has_zeros = false;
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
        W weight = gain_of(pass);
        if (p_.has_w) weight = read<W>(p_.w_type, a_.data.w, offset);
        has_zeros |= weight == 0;
        shared<W>(a_.weights_at)[pass.first_weight + slot] = weight;
      }
    }
    return has_zeros;
  }

  // Each result replaces the first input of its window, which no run with a higher number reads.
  PYCONV_DEVICE void make_pass(const Pass& pass, bool skips_zeros, bool has_next) const {
    const int pitch = a_.pitch[pass.axis];
#pragma unroll 1
    for (int first = 0; first < pass.runs; first += kThreads) {
      int number = first + threadIdx.x, place = 0;
      const bool has_run = number < pass.runs;
      Run<W> run;
      if (has_run) {
#pragma unroll
        for (int i = 0; i < kTileRank; ++i) {
          if (i + 1 >= pass.digits) {
            place += number * pass.steps[i];
            break;
          }
          place += pass.counts[i].take(number) * pass.steps[i];
        }
        make_run(run, shared<W>(a_.tile_at) + place, pitch, pass, skips_zeros);
        if (has_next && is_integer(p_.y_type)) truncate(run);
      }
      __syncthreads();
      if (!has_run) continue;
      W* const results = shared<W>(a_.tile_at) + opaque(place);
#pragma unroll
      for (int i = 0; i < kRun; ++i) results[i * pitch] = run[i];
    }
  }

  PYCONV_DEVICE void make_run(Run<W>& run, const W* x, int pitch, const Pass& pass,
                              bool skips_zeros) const {
    const W gain = gain_of(pass);
    if (is_long_box(p_, pass)) {
      long_box<Reduction>(run, x, pitch, pass.taps, gain);
    } else if (skips_zeros) {
      add_lines<true>(run, x, pitch, pass, gain);
    } else {
      add_lines<false>(run, x, pitch, pass, gain);
    }
    if (p_.op == FilterOp::kCorrelate || p_.op == FilterOp::kMax) return;
    // One step of Newton's method makes the quotient of a mean exact wherever it can be.
    const W divisor = Reduction::kRounds ? pass.taps * gain : gain, reciprocal = 1 / divisor;
#pragma unroll
    for (W& result : run) {
      const W quotient = result * reciprocal;
      result = Reduction::kRounds && isfinite(quotient)
                   ? fma(fma(-quotient, divisor, result), reciprocal, quotient)
                   : quotient;
    }
  }

  template <bool kSkipsZeros>
  PYCONV_DEVICE void add_lines(Run<W>& run, const W* x, int pitch, const Pass& pass, W gain) const {
    TotalsMemory<W, Run<W>> memory;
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
    for (int line = 0; line < pass.lines; ++line, weights += pass.line_length) {
      const int start = line ? shared<int>(a_.lines_at)[line] : 0;
      slide<Reduction, kSkipsZeros>(run, x + start, pitch, weights, pass.taps, gain, make_room);
    }
    totals.add_to(run);
  }

  // Between passes, values go through y's type.
  PYCONV_DEVICE void truncate(Run<W>& run) const {
    const W nudge = nudge_of(p_);
    with_type(p_.y_type, [&]<class T>() {
      if constexpr (Whole<T> && kHolds<W, T>) {
#pragma unroll
        for (W& result : run) result = through<T>(result * nudge);
      }
    });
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
  const FilterProblem& p = a.grid.p;
  const bool is_sum = p.op == FilterOp::kCorrelate || p.op == FilterOp::kMean;
  const auto kernel = p.wide == DType::kFloat32
                          ? (is_sum ? filter_tiles<float, Sum> : filter_tiles<float, Maximum>)
                          : (is_sum ? filter_tiles<double, Sum> : filter_tiles<double, Maximum>);
  launch(kernel, {a.grid.tiles(), kThreads, a.shared_bytes}, context, a);
}

}  // namespace pyconv::cuda::filter::tiled
