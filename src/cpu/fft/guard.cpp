// Decides which of a tile's results stand, and settles those that the kinds of value in their
// windows decide.
#include "core/conv/guard.h"

#include <utility>

#include "cpu/fft/tile.h"

namespace pyconv::cpu::PYCONV_ISA::fft {
namespace {

// The kinds of value.
constexpr uint8_t kNonzero = 1, kFraction = 2, kPlus = 4, kMinus = 8, kNaN = 16;
constexpr uint8_t kNotFinite = kPlus | kMinus | kNaN;

// to[i] |= from[offset + i] & bits for each of the runs' offsets, and each i below a count that is
// rounded up. `from` may be `to`.
template <class Run>
void merge(uint8_t* to, const uint8_t* from, std::span<Run> runs, int64_t count,
           uint8_t bits = 0xff) {
  for (int64_t i = 0; i < count; i += kVectorBytes) {
    Vector<uint8_t> sum = load(to + i);
    for (const Run& run : runs) sum |= load(from + run.offset + i) & bits;
    store(to + i, sum);
  }
}

template <class W>
PYCONV_INLINE Mask<W> load_bytes(const uint8_t* bytes) {
#ifdef __AVX512F__
  const __m128i all = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  return Mask<W>(sizeof(W) == 4 ? _mm512_maskz_cvtepu8_epi32(-1, all)
                                : _mm512_maskz_cvtepu8_epi64(-1, all));
#else
  Mask<W> words;
  for (int i = 0; i < kLanes<W>; ++i) words[i] = bytes[i];
  return words;
#endif
}

// What the kinds in a window make of its result, at a given error.
template <class W>
class Rules {
  using V = Vector<W>;

 public:
  Rules(const Problem& p, const Kernel<W>& kernel, double error, bool is_finite, bool has_signs)
      : error_(error),
        least_(error * (1 + (1 + p.truncates) / guard::kFftTolerance<W>)),
        unit_(kernel.unit),
        large_(unit_ / 2 / std::numeric_limits<W>::epsilon()),
        infinity_(kernel.has_negative && !has_signs ? -INFINITY : INFINITY),
        rounds_(error < guard::kFftShare * unit_ / 2),
        truncates_(p.truncates),
        is_finite_(is_finite) {
    least_if_whole_ = rounds_      ? 0
                      : unit_ == 0 ? least_
                                   : std::max<W>(least_, 1.001 * (large_ + error));
    unsure_ = has_signs             ? 0
              : !kernel.knows_terms ? kNotFinite
              : !kernel.knows_signs ? kPlus | kMinus
                                    : 0;
  }

  // The S that allows the error.
  W least() const { return least_; }

  // Corrects some results, and returns the S that each needs.
  PYCONV_INLINE V settle(V& values, Mask<W> held) const {
    const auto holds = [&](uint8_t kinds) { return (held & kinds) != 0; };
    if (rounds_) {
      const V exact = math::absolute(values) < large_ ? nearest_multiple(values, unit_) : values;
      values = holds(kFraction) ? values : exact;
    }
    if (truncates_) {
      const V whole = nearest_multiple(values, W(1));
      values = math::absolute(whole - values) <= error_ ? whole : values;
    }
    values = holds(kNonzero) ? values : 0;
    if (!is_finite_) {
      values = holds(kPlus) ? values + infinity_ : values;
      values = holds(kMinus) ? values - infinity_ : values;
      values = holds(kNaN | unsure_) ? W(NAN) : values;
    }
    const V need = holds(kFraction) ? splat(least_) : splat(least_if_whole_);
    return holds(kNonzero) ? need : 0;
  }

  // The results that it makes NaN without knowing that they are.
  PYCONV_INLINE Mask<W> guesses(Mask<W> held) const {
    return (held & uint8_t(kNaN & ~unsure_)) != 0 ? Mask<W>{} : (held & unsure_) != 0;
  }

 private:
  W error_, least_, least_if_whole_;
  W unit_, large_;  // a window of whole numbers must give an exact multiple, unless its S is large
  W infinity_;      // what a positive one becomes
  bool rounds_, truncates_, is_finite_;
  uint8_t unsure_;  // kinds that may be under a zero weight, or meet either sign
};

// Whether the largest taps show that each window at x has the S that it needs, and that the guesses
// are NaN. Adds the terms that it took to `work`, each twice because they are scattered.
template <class W>
PYCONV_INLINE bool top_taps_vouch(const Kernel<W>& kernel, const W* x, Vector<W> need,
                                  Mask<W> guesses, int64_t& work) {
  const bool has_guesses = any(guesses);
  Vector<W> bound{}, sum{};
  for (size_t i = 0; i < kernel.top.size();) {
    Vector<W> part{};
    for (int j = 0; j < Kernel<W>::kTopStep; ++j, ++i) {
      const auto [offset, weight] = kernel.top[i];
      const Vector<W> terms = load(x + offset) * weight;
      part += math::absolute(terms);
      if (has_guesses && weight != 0) sum += terms;
    }
    bound += part, work += 2 * Kernel<W>::kTopStep;
    if (!any(bound < need) && !(has_guesses && any(sum == sum ? guesses : 0))) return true;
  }
  return false;
}

// What share of the terms at x a direct sum would pay for, as it skips blank areas. It is only
// right on average, so each window samples other taps, by the golden ratio.
template <class W>
double busy_share(std::span<const int32_t> offsets, const W* x, uint32_t seed) {
  constexpr int kSamples = 3;
  int busy = 0;
  for (uint32_t i = 0; i < kSamples; ++i)
    busy += any(load(x + offsets[(seed * kSamples + i) * 0x9e3779b9 * offsets.size() >> 32]) != 0);
  return 0.04 + 1.0 * busy / kSamples;
}

}  // namespace

// Whether the error would surely be too much for the faint part of the tile.
template <class W>
bool Tile<W>::is_too_uneven(const Kernel<W>& kernel) const {
  const double bound = faint_ * (cancels(kernel) ? 4 * kernel.top_sum : 2 * kernel.sum);
  // A blank area is then lined with a wide band of faint results.
  const bool has_tails = kernel.sum < kernel.largest * p_.channels * t_.taps / 8;
  return largest_ > 0 && kernel.largest > 0 &&
         (t_.has_faint_edges || (has_blank_ && !upper_ && has_tails && t_.taps > 1000) ||
          least_error(kernel) > guard::kFftTolerance<W> * bound);
}

template <class W>
auto Tile<W>::judge(Kernel<W>& kernel, double error, double budget) -> Verdict {
  if (!(4 * error / guard::kFftTolerance<W> < std::numeric_limits<W>::max()))
    return Verdict::kTooCostly;
  if (kernel.unit != 0 && !has_fractions_) {
    has_fractions_ = team_.peak<W>(p_.channels * t_.pitch, [from = x](int64_t i) {
      return guard::fraction<W>(math::absolute(load(from + i)));
    }) > 0;
  }
  const bool needs_kinds = has_kinds_ || !is_finite_ || (kernel.unit != 0 && *has_fractions_);
  if (!needs_kinds && check(kernel, error, budget) == Verdict::kSound) return Verdict::kSound;
  if (!has_kinds_) find_kinds(kernel), find_signs(kernel);
  return check(kernel, error, budget);
}

// kinds[o] = the kinds in the window of result o.
template <class W>
void Tile<W>::find_kinds(const Kernel<W>& kernel) {
  has_kinds_ = true;
  std::fill(kinds + t_.volume, kinds + t_.pitch + t_.overrun + kVectorBytes, 0);
  team_.share(t_.volume / kWidth, 4 * p_.channels, [&, from = x, to = kinds](int64_t a, int64_t b) {
    const int64_t all = p_.channels * t_.pitch, pitch = t_.pitch;
    for (int64_t i = a * kWidth; i < b * kWidth; i += kWidth) {
      Mask<W> found{};
      for (int64_t j = i; j < all; j += pitch) {
        const Vector<W> v = load(from + j);
        found = v != 0 ? found | kNonzero : found;
        found = guard::fraction<W>(math::absolute(v)) > 0 ? found | kFraction : found;
        found = v == W(INFINITY) ? found | kPlus : found;
        found = v == -W(INFINITY) ? found | kMinus : found;
        found = v != v ? found | kNaN : found;
      }
      const auto bytes = __builtin_convertvector(found, Lanes<uint8_t, kWidth>);
      std::memcpy(to + i, &bytes, sizeof bytes);
    }
  });

  // From windows of `done` taps along an axis to windows of `wanted`, by doubling.
  using Run = Kernel<W>::Run;
  Sizes done;
  done.fill(1);
  const auto lengthen = [&](int axis, int64_t wanted) {
    for (int64_t more; (more = std::min(done[axis], wanted - done[axis])) > 0; done[axis] += more) {
      Run shift{int32_t(more * t_.stride[axis])};
      merge<Run>(kinds, kinds, {&shift, 1}, t_.volume - shift.offset);
    }
  };
  const int last = p_.rank - 1;
  const bool follows_runs = !kernel.runs.empty() && (has_zero_ || !is_finite_);
  if (follows_runs) std::fill_n(kinds_in_runs, t_.pitch + kVectorBytes, 0);
  for (auto rest = kernel.runs; follows_runs && !rest.empty() && !should_stop();) {
    const size_t equal =
        std::ranges::upper_bound(rest, rest[0].length, {}, &Run::length) - rest.begin();
    lengthen(last, rest[0].length);
    merge(kinds_in_runs, kinds, rest.first(equal), t_.last_result + 1);
    rest = rest.subspan(equal);
  }
  if (!follows_runs || !(p_.skips_zeros || is_finite_)) {
    for (int axis = 0; axis <= last; ++axis) lengthen(axis, p_.axes[axis].kernel);
    Run same{};
    if (follows_runs) merge<Run>(kinds_in_runs, kinds, {&same, 1}, t_.volume, kNotFinite);
  }
  if (follows_runs) kinds = kinds_in_runs;
}

// Where the kinds of x leave open what becomes of NaN and infinity, puts those of the terms in
// their place. A NaN among the terms counts as both infinities.
template <class W>
void Tile<W>::find_signs(Kernel<W>& kernel) {
  if (is_finite_ || p_.channels * p_.filters > 1) return;
  const auto has_infinity = [&] {
    return team_.peak<W>(t_.pitch, [from = x](int64_t i) {
      return math::absolute(load(from + i)) == W(INFINITY) ? splat(W(1)) : 0;
    });
  };
  if (kernel.knows_terms && (kernel.knows_signs || !has_infinity())) return;
  const W* const counts = count_terms(kernel);
  if (!counts) return;
  has_signs_ = true;
  team_.share(t_.last_result + 1, 0.3, [&](int64_t begin, int64_t end) {
    uint8_t* __restrict const to = kinds;
    const W *const all = counts, *const excess = counts + t_.pitch;
    for (int64_t i = begin; i < end; ++i) {
      to[i] = (to[i] & ~kNotFinite) | (all[i] + excess[i] > W(0.5)) * kPlus |
              (all[i] - excess[i] > W(0.5)) * kMinus;
    }
  });
}

// Until the kinds are known it stops at the first doubt. It gives up once bounds and direct sums
// would take more nanoseconds than the budget.
template <class W>
auto Tile<W>::check(const Kernel<W>& kernel, double error, double budget) -> Verdict {
  const bool is_plain = !has_kinds_ && kernel.unit == 0 && !p_.truncates;
  const int64_t most = std::min(budget / kTermCost, 0x1p62);
  // Where sums cancel doubts are scattered, and each takes a whole patch. Others share theirs.
  const double cost = p_.channels * t_.taps * (cancels(kernel) ? kPatchRows / 4.0 : 0.4);
  std::atomic<int64_t> all_work = 0;
  std::atomic<bool> has_doubts = false;
  team_.share(vectors_, 5, [&](int64_t begin, int64_t end) {
    const Rules<W> rules(p_, kernel, error, is_finite_, has_signs_);
    // Without cancellation a result is its own S, and the largest taps can show no more.
    const bool tries_top = cancels(kernel) || !is_finite_;
    int64_t work = 0;
    // Its copies of members cannot change with a store, and so stay in registers.
    const auto visit = [&, is_plain, results = y, flags = doubts, upper = upper_,
                        all_kinds = has_kinds_ ? kinds : nullptr](
                           int64_t at, int64_t left) __attribute__((always_inline)) {
      Vector<W> values = load(results + at), need = splat(rules.least());
      Mask<W> guesses{};
      if (!is_plain) {
        const Mask<W> held = all_kinds ? load_bytes<W>(all_kinds + at) : kNonzero + Mask<W>{};
        need = rules.settle(values, held), guesses = rules.guesses(held);
        store(results + at, values);
      }
      need = math::absolute(values) < need ? need : 0;
      // The upper band has an error of its own, so it must have far more than is needed.
      if (upper) need = math::absolute(load(upper + at)) < 64 * need ? need : 0;
      if (left < kWidth) {
        const auto is_result = lane_numbers<W>() < Word<W>(left);
        need = is_result ? need : 0, guesses = is_result ? guesses : 0;
      }
      flags[size_t(at) / kWidth] = false;
      if (!any(Mask<W>(need) | guesses)) [[likely]]
        return true;
      if (!tries_top || !top_taps_vouch(kernel, x + at, need, guesses, work)) {
        flags[at / kWidth] = true;
        if (!has_doubts) has_doubts = true;
        work += int64_t(cost * busy_share({tables_.offsets, size_t(t_.taps)}, x + at, at / kWidth));
      }
      if (work < 4096 && (all_kinds || !flags[at / kWidth])) return true;
      const bool is_affordable = (all_work += std::exchange(work, 0)) <= most;
      return is_affordable && (has_kinds_ || !has_doubts) && !should_stop();
    };
    for_each_vector(begin, end, visit);
    all_work += work;
  });
  return all_work > most ? Verdict::kTooCostly : has_doubts ? Verdict::kDoubtful : Verdict::kSound;
}

#define PYCONV_INSTANTIATE(W)                                   \
  template bool Tile<W>::is_too_uneven(const Kernel<W>&) const; \
  template Tile<W>::Verdict Tile<W>::judge(Kernel<W>&, double, double);
PYCONV_INSTANTIATE(float)
PYCONV_INSTANTIATE(double)

}  // namespace pyconv::cpu::PYCONV_ISA::fft
