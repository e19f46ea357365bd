// A run of kRun results along one axis, in one thread's registers.
//
// Its inputs are a line in shared memory. `line.from(i)` is a Cursor, which gives up to kRun of
// them from the i-th on.
#pragma once

#include "cuda/device/long_sum.cuh"
#include "cuda/filter/access.cuh"

namespace pyconv::cuda::filter {

// In both reductions, x counts as x * gain (tile_grid.h).
struct Sum {
  static constexpr bool kRounds = true;
  static constexpr float kIdentity = 0;
  template <class W>
  PYCONV_DEVICE static W join(W a, W b) {
    return a + b;
  }
};

struct Maximum {
  static constexpr bool kRounds = false;
  static constexpr float kIdentity = -INFINITY;
  PYCONV_DEVICE static float join(float a, float b) { return ptx::max_nan(a, b); }
  PYCONV_DEVICE static double join(double a, double b) { return a > b || a != a ? a : b; }
};

// What choose(W, Reduction) returns for a problem's arithmetic.
auto with_arithmetic(const FilterProblem& p, auto choose) {
  const auto in = [&](auto wide) {
    return p.op >= FilterOp::kMax ? choose(wide, Maximum()) : choose(wide, Sum());
  };
  return p.wide == DType::kFloat32 ? in(float{}) : in(double{});
}

// Makes means of sums of so many taps, or minima of maxima.
template <class Reduction, class W, int kRun>
PYCONV_DEVICE void remove_gain(W (&run)[kRun], const FilterProblem& p, int taps, W gain) {
  if (p.op == FilterOp::kCorrelate || p.op == FilterOp::kMax) return;
  // One step of Newton's method makes the quotient of a mean exact wherever it can be.
  const W divisor = Reduction::kRounds ? taps * gain : -1, reciprocal = 1 / divisor;
#pragma unroll
  for (W& result : run) {
    const W quotient = result * reciprocal;
    result = Reduction::kRounds && isfinite(quotient)
                 ? fma(fma(-quotient, divisor, result), reciprocal, quotient)
                 : quotient;
  }
}

// Between passes, values go through y's type.
template <class W, int kRun>
PYCONV_DEVICE void truncate(W (&run)[kRun], const FilterProblem& p) {
  const W nudge = nudge_of(p);
  const DType type = p.y_type;
  if (type == DType::kBool || type == DType::kUInt64) {
#pragma unroll
    for (W& result : run)
      result = type == DType::kBool ? through<Bool>(result * nudge) : through<uint64_t>(result);
    return;
  }
  // The other types share their code: each keeps the low bits of the widest.
  using Integer = std::conditional_t<sizeof(W) == 4, int32_t, int64_t>;
  using Bits = std::make_unsigned_t<Integer>;
  const Bits mask = ~Bits{0} >> 8 * (sizeof(W) - size_of(type));
  const bool is_unsigned =
      type == DType::kUInt8 || type == DType::kUInt16 || type == DType::kUInt32;
  const Bits sign = is_unsigned ? 0 : mask / 2 + 1;
#pragma unroll
  for (W& result : run)
    result = Integer(((truncated<Integer>(result * nudge) & mask) ^ sign) - sign);
}

// What a thread, or a block, has seen among the weights.
struct Findings {
  bool has_zeros, is_spoilt;  // some are not finite

  PYCONV_DEVICE void take(auto weight) { has_zeros |= weight == 0, is_spoilt |= !isfinite(weight); }
};

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Evenly spaced inputs, which are a line too. Pitch is int, or a Constant.
template <class W, class Pitch>
struct Cursor {
  const W* x;
  Pitch pitch;

  PYCONV_DEVICE Cursor from(int i) const { return {x + i * pitch, pitch}; }
  PYCONV_DEVICE W next() {
    const W value = *x;
    x += pitch;
    return value;
  }
};

// Adds a line of taps to a run. The window of x rotates through the registers, so each tap costs
// one load. A sum has its gain in the weights, which come in chunks of kRun, each padded to whole
// packs. `make_room` comes before each chunk.
template <class Reduction, bool kSkipsZeros, class W, int kRun>
PYCONV_DEVICE void slide(W (&run)[kRun], const auto& line, const W* weights, int taps, W gain,
                         auto make_room) {
  W window[kRun];
  const auto gained = [&](W value) { return Reduction::kRounds ? value : value * gain; };
  const auto chunk = [&](int first, int count) {
    make_room();
    auto inputs = line.from(first + kRun - 1);
    Pack<W> pack;
#pragma unroll
    for (int t = 0; t < kRun; ++t) {
      if (t == count) break;
      if (t % kPackSize<W> == 0) pack = Pack<W>::load(weights + t);
      const W weight = pack[t % kPackSize<W>];
      window[(t + kRun - 1) % kRun] = gained(inputs.next());
      if (kSkipsZeros && weight == 0) continue;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const W value = window[(t + i) % kRun];
        run[i] = Reduction::join(run[i], Reduction::kRounds ? value * weight : value);
      }
    }
  };

  auto head = line.from(0);
#pragma unroll
  for (int i = 0; i < kRun - 1; ++i) window[i] = gained(head.next());
  int done = 0;
#pragma unroll 1
  for (; done + kRun <= taps; done += kRun, weights += round_up(kRun, 4)) chunk(done, kRun);
  if (done < taps) chunk(done, taps - done);
}

// Joins up to kMost inputs to a result.
template <class Reduction, int kMost, class W>
PYCONV_DEVICE W joined(W so_far, auto inputs, W gain, int count = kMost) {
#pragma unroll
  for (int i = 0; i < kMost; ++i) {
    if (i < count) so_far = Reduction::join(so_far, inputs.next() * gain);
  }
  return so_far;
}

// A box of at least kRun taps, after van Herk, Gil and Werman. The run's windows share a middle,
// and each adds to it a suffix of what lies before and a prefix of what lies after. Nothing is
// subtracted, so a NaN or a bright pixel's rounding error stays in its own windows.
template <class Reduction, class W, int kRun>
PYCONV_DEVICE void around_middle(W (&run)[kRun], W middle, auto before, auto after, W gain) {
#pragma unroll
  for (W& input : run) input = before.next();
#pragma unroll
  for (int i = kRun - 1; i >= 0; --i) run[i] = middle = Reduction::join(middle, run[i] * gain);
  W prefix = Reduction::kIdentity;
#pragma unroll
  for (int i = 1; i < kRun; ++i) {
    prefix = Reduction::join(prefix, after.next() * gain);
    run[i] = Reduction::join(run[i], prefix);
  }
}

// The same along a line. with_chunk(so_far, i) joins the i-th kRun inputs to a result.
template <class Reduction, class W, int kRun>
PYCONV_DEVICE void long_box(W (&run)[kRun], const auto& line, int taps, W gain, auto with_chunk) {
  const int chunks = unsigned(taps) / kRun, rest = unsigned(taps) % kRun;
  W middle =
      joined<Reduction, kRun - 1>(W(Reduction::kIdentity), line.from(taps - rest), gain, rest);
  W total = 0;
#pragma unroll 1
  for (int i = 1; i < chunks; ++i) {
    middle = with_chunk(middle, i);
    if constexpr (Reduction::kRounds) carry(total, middle);
  }
  if constexpr (Reduction::kRounds) middle += total;
  around_middle<Reduction>(run, middle, line.from(0), line.from(taps), gain);
}

template <class Reduction, class W, int kRun>
PYCONV_DEVICE void long_box(W (&run)[kRun], const auto& line, int taps, W gain) {
  long_box<Reduction>(run, line, taps, gain, [&](W so_far, int i) {
    return joined<Reduction, kRun>(so_far, line.from(i * kRun), gain);
  });
}

}  // namespace pyconv::cuda::filter
