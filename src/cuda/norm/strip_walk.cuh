// A block's way through its team's strips (strips.h).
//
// It sweeps its share of a strip twice: down for the sums, and back up for the results. Each thread
// streams its own packs through a pipeline in shared memory, so the second sweep starts with what
// the pipeline still holds, which is usually all of it. The stages that it frees take the next
// strip.
#pragma once

#include "cuda/cooperative.cuh"
#include "cuda/device/block.cuh"
#include "cuda/norm/merge.h"
#include "cuda/norm/strips.h"
#include "cuda/norm/team.cuh"

namespace pyconv::cuda::norm {

struct StripCall : Call {
  Strips strips;
  // What each sweep reads: x, and in backward dy and the slope's source, if there is one.
  const void *summed[3], *again[3];
  void* mailboxes;
  ParameterRows parameters;
  bool merges_parameters;  // and does not leave that to another kernel
  bool is_batch;
  double momentum;
};

// What the columns of a unit (strips.h) have in common.
template <class R>
struct alignas(16) Unit {
  R weight, bias, mean, rstd;
};

template <class T, int kSize, bool kBackward>
class StripWalk {
 public:
  using R = Wide<T>;
  // Forward's are of the distances from a guess at the mean, and of their squares.
  using Sum = GradientSums<R>;
  using Packed = Pack<T, kSize>;
  static constexpr int kRows = stage_rows(kSize, kBackward), kTensors = kBackward ? 3 : 1;

  // A thread's packs in one stage. Element j of row i is number i * kSize + j.
  struct Step {
    int index;
    Pack<T, kRows * kSize> packs[kTensors];
  };

  struct alignas(128) Tables {
    Unit<R> units[kThreads];
    Sum sets[kThreads];           // forward's mean and rstd, or the means of backward's terms
    Sum sums[table_size(kSize)];  // of each thread if x is planar, or else of a quarter's columns
  };

  int lane, rank, team_index, strip;

  PYCONV_DEVICE explicit StripWalk(const StripCall& a) : a_(a), s_(a.strips) {
    // This comes first, as the barrier's fence would wait for any loads ahead of it.
    if (s_.team > 1) blank_mailboxes(a.mailboxes, s_.mailbox_words), barrier_.arrive();
    int row;
    if (s_.is_planar) {
      lane = threadIdx.x, row = s_.inner.take(lane);
      place_ = lane < s_.lanes ? int(threadIdx.x) : -1;
    } else {
      const int place = row = threadIdx.x / 32 * 8 + threadIdx.x % 8;
      lane = s_.inner.take(row);
      place_ = 4 * row < s_.row_lanes ? place : -1;
      row += threadIdx.x / 8 % 4 * (s_.row_lanes / 4);
    }
    team_index = blockIdx.x, rank = s_.team.take(team_index), strip = team_index;
    first_row_ = rank * s_.share + row;
    here_ = columns_of(strip);
  }

  // Whatever the first sweep needs besides should have been asked for, or it will queue behind
  // this. For later strips, the last sweep has done it.
  PYCONV_DEVICE void fill_pipeline() {
    if (strip != team_index) return;
#pragma unroll 1
    for (int step = 0; step < s_.stages; ++step) {
      fetch(a_.summed, here_, step, step + s_.stages >= s_.steps);
      advance();
    }
  }

  PYCONV_DEVICE static Tables& tables() { return *shared<Tables>(0); }

  // ---- The strip ----

  PYCONV_DEVICE int first_column() const { return strip * s_.lanes * kSize; }
  PYCONV_DEVICE int columns() const { return min(s_.lanes, s_.packs - strip * s_.lanes) * kSize; }
  // The set of the strip that this thread helps to add up, and whether it is the first to do so.
  PYCONV_DEVICE int own_set() const { return threadIdx.x >> s_.set_shift; }
  PYCONV_DEVICE bool leads_set() const {
    return own_set() << s_.set_shift == threadIdx.x && own_set() * s_.set_columns < columns();
  }
  // This thread's column j, within the strip. For a thread with no work, any will do.
  PYCONV_DEVICE int column(int j) const { return min(lane * kSize, columns() - kSize) + j; }

  PYCONV_DEVICE int row(int step, int i) const {
    return first_row_ + (step * kRows + i) * s_.row_lanes;
  }
  PYCONV_DEVICE int end_row() const { return min(s_.rows, (rank + 1) * s_.share); }
  PYCONV_DEVICE bool exists(int step, int i) const { return row(step, i) < here_.end_row; }
  PYCONV_DEVICE int offset(int step, int i) const { return offset(here_, step, i); }

  PYCONV_DEVICE bool is_last() const { return strip + s_.teams >= s_.count; }
  // Moves on to the team's next strip, if there is one.
  PYCONV_DEVICE bool next() {
    if (is_last()) return false;
    here_ = columns_of(strip += s_.teams);
    __syncthreads();
    return true;
  }

  // ---- The sweeps. Each calls use(Step). ----

  template <class Use>
  PYCONV_DEVICE void sweep_down(Use use) {
#pragma unroll 1
    for (int step = 0; step < s_.steps; ++step) {
      use(read(a_.summed, step));
      const int ahead = step + s_.stages;
      if (ahead < s_.steps) fetch(a_.summed, here_, ahead, ahead + s_.stages >= s_.steps);
      advance();
    }
    direction_ = -direction_, advance();
  }

  template <class Use>
  PYCONV_DEVICE void sweep_up(Use use) {
    const Columns next = columns_of(is_last() ? s_.count : strip + s_.teams);
#pragma unroll 1
    for (int step = s_.steps - 1; step >= 0; --step) {
      use(read(a_.again, step));
      if (step >= s_.stages) {
        fetch(a_.again, here_, step - s_.stages, true);
      } else if (!is_last()) {
        const int first = s_.stages - 1 - step;
        fetch(a_.summed, next, first, first + s_.stages >= s_.steps);
      }
      advance();
    }
  }

  // Rounds and stores value(0), value(1), ... as a step of a tensor that is shaped like x.
  template <class Value>
  PYCONV_DEVICE void store(void* data, int step, Value value) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const auto pack = Packed::rounded([&](int j) { return value(i * kSize + j); });
      T* const target = ptx::offset(static_cast<T*>(data), offset(step, i));
      if (exists(step, i)) pack.store(target);
    }
  }
  // The reverse, with zeros for what does not exist.
  PYCONV_DEVICE Pack<T, kRows * kSize> load(const void* data, int step) const {
    return joined<T, kSize, kRows>(
        [&](int i) { return load_if<T, kSize>(exists(step, i), data, offset(step, i)); });
  }

  // Puts another pack in the place of one of the present step's, for the second sweep.
  PYCONV_DEVICE void replace(int tensor, int i, Packed pack) const { *entry(tensor, i) = pack; }

  // ---- Sums ----

  // Puts the threads' sums in the table, and waits for the block.
  PYCONV_DEVICE void tabulate(Sum (&sums)[kSize]) const {
    if (s_.is_planar) {
#pragma unroll
      for (int j = 1; j < kSize; ++j) sums[0] = sums[0] + sums[j];
      tables().sums[threadIdx.x] = sums[0];
    } else {
      int first = 0;
      bool is_writer = place_ >= 0;
      fold<kSize>(sums, 16, first, is_writer);
      fold<ceil_div(kSize, 2)>(sums, 8, first, is_writer);
#pragma unroll
      for (int j = 0; j < ceil_div(kSize, 4); ++j) {
        if (is_writer) tables().sums[(first + j) * (kQuarter + 1) + place_] = sums[j];
      }
    }
    __syncthreads();
  }

  // The block's total of weigh(sum, column) over each run of columns, as sum_terms gives it.
  template <class Weigh>
  PYCONV_DEVICE Sum sum_runs(const Divisor<int>& run, int shift, Weigh weigh) const {
    const int terms = unsigned(run * s_.row_lanes) / (s_.is_planar ? kSize : 4u);
    return sum_terms<4>(run.quotient(columns()), shift, terms, [&](int i, int term, bool&) {
      const unsigned thread = i * terms + term, column = i * run + run.take(term);
      const unsigned place = column % kSize * (kQuarter + 1) + term * s_.lanes + column / kSize;
      return s_.is_planar ? weigh(tables().sums[thread], s_.inner.quotient(thread) * kSize)
                          : weigh(tables().sums[place], column);
    });
  }

  // From the block's total for each set, the team's. If there are many, each block adds up some of
  // them, and posts them again.
  PYCONV_DEVICE Sum sum_team(Sum sum, int attempt = 0) const {
    if (s_.team == 1) return sum;
    const int sets = s_.set_columns.quotient(columns());
    Mailbox<Sum>* const boxes = static_cast<Mailbox<Sum>*>(a_.mailboxes) +
                                (attempt * s_.count + strip) * (s_.team + 1) * s_.sets;
    if (leads_set()) boxes[own_set() * s_.team + rank].post(sum);
    const bool merges_all = s_.merged_sets == s_.sets;
    const int first = merges_all ? 0 : rank * s_.merged_sets;
    const int count = min(s_.merged_sets, sets - first);
    const int shift = merges_all ? s_.set_shift : s_.merge_shift;
    sum = sum_terms<8>(count, shift, s_.team, [&](int i, int from, bool& has_come) {
      return boxes[(first + i) * s_.team + from].peek(has_come);
    });
    if (merges_all) return sum;
    Mailbox<Sum>* const totals = boxes + s_.team * s_.sets;
    if (const int i = threadIdx.x >> shift; i < count && i << shift == threadIdx.x)
      totals[first + i].post(sum);
    for (bool has_come = !leads_set(); !has_come;)
      has_come = true, sum = totals[own_set()].peek(has_come);
    return sum;
  }

  // The barrier after which the tables that threads have filled can be read, and sums can be
  // posted.
  PYCONV_DEVICE void begin_strip() {
    if (!barrier_.wait_if_pending()) __syncthreads();
  }

  // ---- Statistics ----

  // Three elements from far apart in a set. Their median is a guess at its mean.
  struct Guess {
    T elements[3];
    PYCONV_DEVICE R operator*() const {
      const R a = widen(elements[0]), b = widen(elements[1]), c = widen(elements[2]);
      return max(min(a, b), min(max(a, b), c));
    }
  };
  PYCONV_DEVICE Guess guess(int set) const {
    Guess guess{};
#pragma unroll
    for (int i = 0; i < 3 && a_.centres; ++i) {
      const unsigned column = set * s_.set_columns + (s_.set_columns - 1) * i / 2;
      const int row = (s_.rows - 1) / 6 * (2 * i + 1) + min(i, (s_.rows - 1) % 6);
      guess.elements[i] =
          static_cast<const T*>(a_.x)[offset_in(origin(column / kSize), row) + column % kSize];
    }
    return guess;
  }

  // Forward's first sweep. Given a guess at each set's mean in `plain` of tables().sets, it leaves
  // the mean there and rstd in `with_x`, and returns them to the thread that leads the set.
  //
  // Sums of the distances from the guess need no divisions to join. They cancel only if the guess
  // is several deviations out. That is rare, and they are then taken again from the mean.
  PYCONV_DEVICE Statistics<R> find_statistics() {
    const R scale = a_.scale;
    Sum* const sets = tables().sets;
#pragma unroll 1
    for (int attempt = 0;; ++attempt) {
      R centre[kSize];
      Sum sums[kSize] = {};
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        centre[j] = sets[s_.set_columns.quotient(column(j))].plain * scale;
      const auto add = [&](int j, R x) {
        const R distance = fma(x, scale, -centre[j]);
        sums[j].add(distance, distance);
      };
      if (attempt == 0) {
        sweep_down([&](const Step& step) {
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
#pragma unroll
            for (int j = 0; j < kSize && exists(step.index, i); ++j)
              add(j, step.packs[0][i * kSize + j]);
          }
        });
      } else {
#pragma unroll 2
        for (int i = 0; exists(0, i); ++i) {
          const auto x = load_if<T, kSize>(true, a_.x, offset(0, i));
#pragma unroll
          for (int j = 0; j < kSize; ++j) add(j, x[j]);
        }
      }
      tabulate(sums);
      const Sum total = sum_team(
          sum_runs(s_.set_columns, s_.set_shift, [](Sum sum, int) { return sum; }), attempt);
      const R step = a_.centres ? total.plain * R(a_.inverse_size) : 0;
      const R squares = a_.centres ? total.with_x - total.plain * step : total.with_x;
      const bool is_exact = 16 * squares >= total.with_x && isfinite(squares);
      Statistics<R> set(a_, {.squares = squares < 0 && isfinite(squares) ? 0 : squares});
      if (leads_set()) {
        set.mean = fma(step, R(a_.inverse_scale), sets[own_set()].plain);
        sets[own_set()] = {set.mean, set.rstd};
      }
      const bool asks_again =
          leads_set() && attempt == 0 && a_.centres && !is_exact && isfinite(set.mean);
      if (!__syncthreads_or(asks_again)) return set;
    }
  }

  // A block calls the first when it has written a strip's parameter rows, and the second last of
  // all.
  PYCONV_DEVICE void wrote_parameter_rows() {
    if (a_.merges_parameters && is_last()) barrier_.arrive();
  }
  PYCONV_DEVICE void merge_parameters() {
    if (!a_.merges_parameters) return;
    barrier_.wait_if_pending();
    merge_parameter_rows<T>(a_, a_.parameters, tables().sets);
  }

 private:
  // Asynchronous copies have at least 4 bytes, so a lone 16-bit element comes with its neighbour.
  static constexpr bool kIsHalfWord = sizeof(Packed) == 2;
  using Entry = std::conditional_t<kIsHalfWord, uint32_t, Packed>;

  struct Columns {
    int origin, end_row;
  };

  PYCONV_DEVICE Columns columns_of(int strip) const {
    const int pack = strip * s_.lanes + lane;
    return place_ < 0 || pack >= s_.packs ? Columns{} : Columns{origin(pack), end_row()};
  }
  PYCONV_DEVICE int origin(int pack) const {
    const int column = s_.row_packs.take(pack) * kSize;
    return pack * s_.matrix_size + column;
  }
  // It may wrap around for a row that does not exist.
  PYCONV_DEVICE int offset_in(int origin, unsigned row) const {
    return origin + row * (s_.row_packs * kSize) +
           unsigned(s_.sample_rows.quotient(row)) * s_.sample_gap;
  }
  PYCONV_DEVICE int offset(const Columns& c, int step, int i) const {
    return offset_in(c.origin, row(step, i));
  }

  PYCONV_DEVICE Entry* entry(int tensor, int i) const {
    Entry* const stage = shared<Entry>(sizeof(Tables) + stage_ * s_.stage_bytes);
    return stage + (tensor * kRows + i) * kThreads + threadIdx.x;
  }
  // Each stage is one group of copies, even if it has none.
  PYCONV_DEVICE void advance() {
    ptx::commit_copies();
    stage_ += direction_;
    stage_ = stage_ < 0 ? s_.stages - 1 : stage_ == s_.stages ? 0 : stage_;
  }

  PYCONV_DEVICE void fetch(const void* const (&tensors)[3], const Columns& c, int step,
                           bool is_last_use) const {
    const uint64_t policy = ptx::cache_policy(is_last_use && s_.evicts_first);
#pragma unroll
    for (int k = 0; k < kRows * kTensors; ++k) {
      const int i = k / kTensors, t = k % kTensors;
      if (row(step, i) >= c.end_row || (t == 2 && !tensors[t])) continue;
      const T* const source = ptx::offset(static_cast<const T*>(tensors[t]), offset(c, step, i));
      if constexpr (kIsHalfWord) {
        const int is_odd = reinterpret_cast<uintptr_t>(source) / 2 % 2;
        ptx::stream_in(entry(t, i), source - is_odd, policy, 2 + 2 * is_odd);
      } else {
        ptx::stream_in(entry(t, i), source, policy);
      }
    }
  }

  PYCONV_DEVICE Step read(const void* const (&tensors)[3], int index) const {
    if (s_.stages >= 4) {
      s_.stages >= 6 ? ptx::wait_for_copies<5>() : ptx::wait_for_copies<3>();
    } else {
      s_.stages == 3   ? ptx::wait_for_copies<2>()
      : s_.stages == 2 ? ptx::wait_for_copies<1>()
                       : ptx::wait_for_copies<0>();
    }
    Step step{index};
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
      if (t == 2 && !tensors[t]) continue;
      step.packs[t] = joined<T, kSize, kRows>([&](int i) {
        const auto* held = reinterpret_cast<const Packed*>(entry(t, i));
        if (kIsHalfWord)
          held += (reinterpret_cast<uintptr_t>(tensors[t]) / 2 + offset(index, i)) % 2;
        return *held;
      });
    }
    return step;
  }

  const StripCall& a_;
  const Strips& s_;
  int place_;  // in the table of sums, or -1 for a thread that is left over
  int first_row_, stage_ = 0, direction_ = 1;
  Columns here_;
  GridBarrier barrier_;
};

// Launches `kernel`, and any that must follow it. False if its blocks cannot all run at once.
inline bool launch_strips(void (*kernel)(StripCall), const NormProblem& p,
                          const StripTiling& tiling, const StripCall& a, const Context& context) {
  if (tiling.is_cooperative())
    return launch_cooperatively(kernel, tiling.grid(a.strips), context, a);
  launch(kernel, tiling.grid(a.strips), context, a);
  if (const auto& [data, rows, channels] = a.parameters; data)
    merge_gradients(p, a, {data, rows, 1, 1, channels, 1, 1}, nullptr, context);
  return true;
}

inline StripCall strip_call(const NormProblem& p, const NormData& data, const StripTiling& tiling,
                            const Context& context) {
  const void* const source = !p.backward || !p.activation ? nullptr
                             : data.y                     ? data.y
                                                          : data.residual;
  return {{p, data},
          tiling.strips(1 + p.backward + bool(source)),
          {data.x, data.dy, source},
          {data.x, data.dy, source},
          context.scratch,
          tiling.parameter_rows(context.scratch),
          tiling.merges_parameters(),
          p.kind == NormKind::kBatch,
          p.momentum};
}

}  // namespace pyconv::cuda::norm
