#include "cpu/norm/worker.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA::norm {
namespace {

constexpr int64_t kNarrow = 128, kTallestPanel = 32 << 10;  // columns, and rows
// A panel adds up its planes in one chain, whose rounding errors would show in float64.
constexpr int64_t kMostPlanes = 256;

}  // namespace

template <class W>
Worker<W>::Worker(const Tiling& tiling, std::byte* tile) : t_(tiling) {
  const auto take = [&]<class... T>(T*&... arrays) {
    const int64_t length = t_.max_lines + Tiling::kLinesApart;
    ((arrays = reinterpret_cast<T*>(std::exchange(tile, tile + length * sizeof(T)))), ...);
  };
  take(lines_.mean, lines_.gain, lines_.shift, lines_.tilt, lines_.weight, lines_.bias,
       lines_.column_sums[0], lines_.column_sums[1], lines_.set_sums[0], lines_.set_sums[1],
       sets_.sums[0], sets_.sums[1], sets_.mean, sets_.rstd, sets_.shift, sets_.tilt);
}

template <class W>
void Worker<W>::sum(const Step<W>& step, const Box& box, const Sets<W>& sets, double* totals) {
  for (double* sums : sets.sums) std::fill_n(sums, box.sets.size(), 0.0);
  for_each_panel(
      step.problem, box, [&](const Panel& panel, Span lines, Span channels, int64_t repeats) {
        const int64_t count = lines.size();
        spread(sets.mean, lines_.mean, lines, repeats);
        if (step.problem.backward) lay_out_gains(step, sets, lines, channels, repeats);
        for (int i = 0; i < 2; ++i) {
          std::fill_n(lines_.set_sums[i], count * repeats, 0.0);
          lines_.channel_sums[i] = totals ? totals + i * t_.channels + channels.begin : nullptr;
        }
        step.loop(step.problem, step.data, panel, lines_);

        double *first = lines_.set_sums[0], *second = lines_.set_sums[1];
        for (int64_t at = count; at < count * repeats; at += count) {
          for (int64_t i = 0; i < count; ++i)
            first[i] += first[at + i], second[i] += second[at + i];
        }
        if (step.problem.backward && step.problem.kind == NormKind::kGroup) {
          if (totals) spread(sets.rstd, lines_.tilt, lines, 1);
          for (int64_t i = 0; i < count && totals; ++i) {
            lines_.channel_sums[0][i] += first[i];
            lines_.channel_sums[1][i] += second[i] * lines_.tilt[i];
          }
          for (int64_t i = 0; i < count; ++i)
            first[i] *= lines_.weight[i], second[i] *= lines_.weight[i];
        }
        gather(first, sets.sums[0], lines);
        gather(second, sets.sums[1], lines);
      });
}

template <class W>
void Worker<W>::map(const Step<W>& step, const Box& box, const Sets<W>& sets) {
  for_each_panel(step.problem, box,
                 [&](const Panel& panel, Span lines, Span channels, int64_t repeats) {
                   spread(sets.mean, lines_.mean, lines, repeats);
                   lay_out_gains(step, sets, lines, channels, repeats);
                   if (step.problem.backward) {
                     spread(sets.shift, lines_.shift, lines, repeats);
                     spread(sets.tilt, lines_.tilt, lines, repeats);
                   }
                   step.loop(step.problem, step.data, panel, lines_);
                 });
}

template <class W>
template <class Visit>
void Worker<W>::for_each_panel(const NormProblem& p, const Box& box, Visit visit) const {
  const int64_t width = box.columns.size();
  int64_t repeats = 1;
  const bool has_row_arrays = t_.sets_are_rows || t_.channels_are_rows;
  const bool is_dense = !p.x_pitch && !p.y_pitch && !p.dy_pitch;
  if (!has_row_arrays && is_dense && width == t_.columns && width < kNarrow) {
    repeats = round_up(ceil_div(kNarrow, width), 16 / std::gcd(width, 16));
    if (box.rows.size() < 8 * repeats || width * repeats > t_.max_lines) repeats = 1;
  }
  const auto gap = [&](int64_t pitch) { return pitch ? pitch - t_.columns : 0; };
  const int64_t height = has_row_arrays ? t_.max_lines : kTallestPanel;
  for (int64_t r = box.rows.begin; r < box.rows.end; r += height) {
    for (int64_t c = box.columns.begin; c < box.columns.end && !should_stop(); c += t_.max_lines) {
      const Span rows{r, std::min(r + height, box.rows.end)};
      const Span columns{c, std::min(c + t_.max_lines, box.columns.end)};
      const int64_t count = repeats > 1 ? ceil_div(rows.size(), repeats) : rows.size();
      const int64_t first = t_.sets_are_rows ? r - box.rows.begin : c - box.columns.begin;
      for (int64_t plane = box.planes.begin; plane < box.planes.end; plane += kMostPlanes) {
        const Panel panel{.offset = (plane * t_.rows + r) * t_.columns + c,
                          .planes = std::min(kMostPlanes, box.planes.end - plane),
                          .rows = count,
                          .columns = columns.size() * repeats,
                          .plane_stride = t_.rows * t_.columns,
                          .row_stride = t_.columns * repeats,
                          .last_columns = columns.size() * (rows.size() - (count - 1) * repeats),
                          .is_large = t_.bytes >= kStreamBytes,
                          .first_row = plane * t_.rows + r,
                          .x_gap = gap(p.x_pitch),
                          .y_gap = gap(p.y_pitch),
                          .dy_gap = gap(p.dy_pitch)};
        visit(panel, Span{first, first + (t_.sets_are_rows ? rows : columns).size()},
              t_.channels_are_rows ? rows : columns, repeats);
      }
    }
  }
}

template <class W>
void Worker<W>::repeat(W* values, int64_t count, int64_t repeats) {
  for (int64_t i = 1; i < repeats; ++i) std::copy_n(values, count, values + i * count);
}

template <class W>
template <class Visit>
void Worker<W>::for_each_set(Span lines, Visit visit) const {
  int64_t set = lines.begin / t_.set_lines;
  for (int64_t begin = 0, end; begin < lines.size(); begin = end, ++set) {
    end = std::min((set + 1) * t_.set_lines, lines.end) - lines.begin;
    visit(set, begin, end);
  }
}

template <class W>
void Worker<W>::spread(const W* of_sets, W* of_lines, Span lines, int64_t repeats) const {
  if (t_.set_lines == 1) {
    std::copy_n(of_sets + lines.begin, lines.size(), of_lines);
  } else {
    for_each_set(lines, [&](int64_t set, int64_t begin, int64_t end) {
      std::fill(of_lines + begin, of_lines + end, W{of_sets[set]});
    });
  }
  repeat(of_lines, lines.size(), repeats);
}

template <class W>
void Worker<W>::gather(const double* of_lines, double* of_sets, Span lines) const {
  if (t_.set_lines == 1) {
    for (int64_t i = 0; i < lines.size(); ++i) of_sets[lines.begin + i] += of_lines[i];
  } else {
    for_each_set(lines, [&](int64_t set, int64_t begin, int64_t end) {
      of_sets[set] += std::accumulate(of_lines + begin, of_lines + end, 0.0);
    });
  }
}

template <class W>
void Worker<W>::lay_out_gains(const Step<W>& step, const Sets<W>& sets, Span lines, Span channels,
                              int64_t repeats) {
  const int64_t count = channels.size();
  if (const std::array wanted{channels.begin, count, repeats}; wanted != loaded_) {
    loaded_ = wanted;
    const auto lay_out = [&](const void* source, W absent, W* values) {
      source ? read(source, step.problem.parameter_type, channels.begin, count, values)
             : void(std::fill_n(values, count, absent));
      repeat(values, count, repeats);
    };
    lay_out(step.data.weight, 1, lines_.weight);
    lay_out(step.data.bias, -0.0, lines_.bias);
  }
  spread(sets.rstd, lines_.gain, lines, repeats);
  if (step.problem.is_per_pixel()) return;
  for (int64_t i = 0; i < count * repeats; ++i) lines_.gain[i] *= lines_.weight[i];
}

template class Worker<float>;
template class Worker<double>;

}  // namespace pyconv::cpu::PYCONV_ISA::norm
