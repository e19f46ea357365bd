// Every kind of norm, forward and backward: sums over each set, and then a map. tiling.h has the
// layout and the threads, panels.h the arithmetic on elements, and statistics.h that on sets.
#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/norm/worker.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace norm {
namespace {

constexpr int kMostPivots = 4;
constexpr double kNanoseconds = 0.125;  // for each element, in each loop

template <class W>
class Pass {
 public:
  Pass(const NormProblem& p, const NormData& data, const Tiling& tiling, double* scratch)
      : p_(p), data_(data), t_(tiling), scratch_(scratch), sum_{p, data}, map_{p, data} {
    const Loops<W> loops = Loops<W>::of(p, tiling);
    if (!p.backward) {
      sum_.loop = p.frozen ? nullptr : loops.sum_moments;
      map_.loop = loops.normalize;
      return;
    }
    sum_.loop = loops.sum_gradients;
    if (p.frozen || !data.dx) return;
    // Where g loses nothing by being stored, the second step can read it in place of dy. That saves
    // reading the residual again, or working out the slope again.
    const bool is_cheap = !p.activation || p.activation.kind == Activation::kRelu;
    void* kept = data.dresidual ? data.dresidual : is_cheap ? nullptr : data.dx;
    sum_.data.dresidual = nullptr;
    if (kept && (is_cheap || !is_16_bit(p.dtype))) {
      map_.data.dy = sum_.data.dresidual = kept;
      map_.data.dresidual = nullptr;
      map_.problem.activation = {};
      map_.problem.dy_pitch = 0;
    }
    map_.loop = Loops<W>::of(map_.problem, tiling).differentiate;
  }

  void run() const {
    std::fill_n(scratch_, t_.totals_size(), 0.0);
    if (t_.splits == 1) {
      for_each(t_.blocks, 2, t_.totals, [&](int64_t index, Worker<W>& worker, double* totals) {
        run_block(t_.block(index), worker, totals);
      });
    } else {
      for (int64_t first = 0; first < t_.blocks; first += t_.wave_blocks) {
        run_wave({first, std::min(first + t_.wave_blocks, t_.blocks)});
      }
    }
    if (t_.totals) add_up_totals();
  }

 private:
  Statistics<W> statistics() const { return {p_, data_, t_}; }

  // Calls body(index, worker, totals) for blocks or splits. With `totals`, a run of them shares
  // each.
  template <class Body>
  void for_each(int64_t count, int loops, int64_t totals, Body body) const {
    const int64_t tasks = totals ? std::min(totals, count) : count;
    const double cost = kNanoseconds * (1 + p_.backward) * loops * t_.block_sets * t_.set_size /
                        t_.splits * count / tasks;
    parallel_for(tasks, cost, [&](int64_t begin, int64_t end, std::byte* tile) {
      Worker<W> worker(t_, tile);
      for (int64_t task = begin; task < end; ++task) {
        if (!totals) body(task, worker, nullptr);
        for (int64_t i = count * task / tasks; totals && i < count * (task + 1) / tasks; ++i) {
          body(i, worker, scratch_ + task * 2 * t_.channels);
        }
      }
    });
  }

  // Calls sum() until the sums of these sets are good, and turns them into coefficients.
  template <class Sum>
  void settle(int64_t count, const Sets<W>& sets, Sum sum) const {
    if (!sum_.loop) return;
    sum();
    if (p_.backward) return statistics().finish_backward(count, sets);
    for (int i = 1; i < kMostPivots && statistics().move_pivots(count, sets); ++i) sum();
    statistics().finish_forward(count, sets);
  }

  void run_block(const Box& block, Worker<W>& worker, double* totals) const {
    const Sets<W> sets = worker.own_sets(block.sets.begin);
    statistics().start(block, sets);
    settle(block.sets.size(), sets, [&] { worker.sum(sum_, block, sets, totals); });
    if (map_.loop) worker.map(map_, block, sets);
  }

  void run_wave(Span blocks) const {
    const int64_t room = t_.wave_sets(), first = t_.block(blocks.begin).sets.begin;
    const int64_t count = t_.block(blocks.end - 1).sets.end - first;
    double* const sums = scratch_ + t_.totals_size();
    W* const values = reinterpret_cast<W*>(sums + 2 * room * t_.splits);
    const auto sets_of = [&](int64_t split) -> Sets<W> {
      double* own = sums + 2 * room * split;
      return {first,         {own, own + room}, values,
              values + room, values + 2 * room, values + 3 * room};
    };
    const auto box_of = [&](int64_t index) {
      return t_.split(t_.block(blocks.begin + index / t_.splits), index % t_.splits);
    };

    const Sets<W> sets = sets_of(0);
    const int64_t boxes = blocks.size() * t_.splits;
    for (int64_t index = blocks.begin; index < blocks.end; ++index) {
      const Box block = t_.block(index);
      statistics().start(block, sets.from(block.sets.begin));
    }
    settle(count, sets, [&] {
      for_each(boxes, 1, t_.totals, [&](int64_t index, Worker<W>& worker, double* totals) {
        const Box box = box_of(index);
        worker.sum(sum_, box, sets_of(index % t_.splits).from(box.sets.begin), totals);
      });
      add_up(sums, t_.splits, 2 * room);
    });
    if (!map_.loop) return;
    // What was summed last is the most likely to be in the cache still.
    for_each(boxes, 1, 0, [&](int64_t index, Worker<W>& worker, double*) {
      const Box box = box_of(boxes - 1 - index);
      worker.map(map_, box, sets.from(box.sets.begin));
    });
  }

  // Adds `count` consecutive arrays into the first.
  static void add_up(double* arrays, int64_t count, int64_t length) {
    constexpr int64_t kRun = 256;
    parallel_for(ceil_div(length, kRun), 0.5 * kRun * count, [&](int64_t begin, int64_t end, auto) {
      const int64_t last = std::min(end * kRun, length);
      for (const double* next = arrays + length; next < arrays + count * length; next += length) {
        for (int64_t i = begin * kRun; i < last; ++i) arrays[i] += next[i];
      }
    });
  }

  void add_up_totals() const {
    add_up(scratch_, t_.totals, 2 * t_.channels);
    write(data_.dbias, p_.parameter_type, 0, t_.channels, scratch_);
    write(data_.dweight, p_.parameter_type, 0, t_.channels, scratch_ + t_.channels);
  }

  const NormProblem& p_;
  const NormData& data_;
  const Tiling& t_;
  double* scratch_;
  Step<W> sum_, map_;
};

size_t scratch_size(const NormProblem& p, size_t limit) { return Tiling(p, limit).scratch_size(); }

void run(const NormProblem& p, const NormData& data, size_t scratch_size, const Context& context) {
  const Tiling tiling(p, scratch_size);
  double* scratch = reinterpret_cast<double*>(context.scratch);
  if (p.dtype == DType::kFloat64) return Pass<double>(p, data, tiling, scratch).run();
  Pass<float>(p, data, tiling, scratch).run();
}

}  // namespace
}  // namespace norm

const NormKernel kNorm{norm::scratch_size, norm::run, true};

}  // namespace pyconv::cpu::PYCONV_ISA
