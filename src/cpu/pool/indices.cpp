// Checks that the indices given to max pooling's gradient lie in their windows.
//
// A tap's index is that of its window's first tap, plus a few steps along each axis. So take away
// as many steps as the window has room for, from the outermost axis in, and nothing must be left.
// This needs no division, and a few instructions for each vector of indices.
#include <atomic>

#include "core/api/error.h"
#include "cpu/pool/pool.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Distances that, each taken once or not at all, add up to any tap's distance from the first.
struct Steps {
  uint64_t sizes[64 + kMaxAxes];
  int count = 0;

  void add_axis(int64_t taps, uint64_t step) {
    for (int64_t left = taps - 1; left > 0; left /= 2) sizes[count++] = (left + 1) / 2 * step;
  }
};

// What is left of a distance, or a vector of them, after those steps. kCount is theirs, or -1.
template <int kCount, class I, class V>
V remainder(V rest, const Steps& steps) {
  for (int s = 0; s < (kCount < 0 ? steps.count : kCount); ++s) {
    const V less = rest - I(steps.sizes[s]);
    if constexpr (sizeof(I) == 8 && sizeof(V) > 8) {  // which AVX2 compares only as signed
      rest = Lanes<int64_t, kLanes<I>>(less) < 0 ? rest : less;
    } else {
      rest = less < rest ? less : rest;
    }
  }
  return rest;
}

// Calls visit(first output, count, taps) for each run of outputs that have the same taps inside.
template <class Visit>
void for_each_run(const Axis& axis, int64_t begin, int64_t end, Visit visit) {
  const int64_t interior_end = floor_div(axis.input + axis.before - axis.span(), axis.stride) + 1;
  for (int64_t o = begin, count; o < end; o += count) {
    const Range<int64_t> taps = taps_of(axis, o);
    count = taps.size() == axis.kernel ? std::min(end, interior_end) - o : 1;
    visit(o, count, taps);
  }
}

// Outputs whose windows have one shape. Their first taps are `slopes` apart on each axis.
template <class I>
struct Cell {
  BrickView<I> indices;
  Extents size;
  int64_t channels;
  uint64_t first, slopes[kMaxAxes];
  Steps steps;
};

// All the remainders, ORed together. Lanes run along rows or channels, whichever is contiguous,
// and a last vector is shifted back to end with them.
template <int kSteps, class I>
[[gnu::flatten]] Vector<I> remainders(const Cell<I>& cell) {
  constexpr int64_t kCount = kLanes<I>;
  const BrickView<I> view = cell.indices;
  const int64_t columns = cell.size[2], channels = cell.channels;
  const I slope = cell.slopes[2];
  const auto for_each_row = [&](int64_t channel, auto visit) {
    for (int64_t d = 0; d < cell.size[0]; ++d) {
      for (int64_t h = 0; h < cell.size[1]; ++h) {
        visit(view.at({d, h, 0}, channel).data,
              I(cell.first + d * cell.slopes[0] + h * cell.slopes[1]));
      }
    }
  };
  Vector<I> all{};
  if (view.strides[2] == 1 && columns >= kCount) {
    Vector<I> ramp;
    for (int i = 0; i < kCount; ++i) ramp[i] = i * slope;
    for (int64_t c = 0; c < channels; ++c) {
      for_each_row(c, [&](const I* row, I first) {
        for (int64_t next = 0; next < columns; next += kCount) {
          const int64_t w = std::min(next, columns - kCount);
          all |= remainder<kSteps, I>(load(row + w) - ramp - I(first + w * slope), cell.steps);
        }
      });
    }
  } else if (view.channel_stride == 1 && channels >= kCount) {
    for_each_row(0, [&](const I* row, I first) {
      for (int64_t next = 0; next < channels; next += kCount) {
        const I* pixel = row + std::min(next, channels - kCount);
        Vector<I> firsts = splat(first);
        for (int64_t w = 0; w < columns; ++w, pixel += view.strides[2], firsts += slope) {
          all |= remainder<kSteps, I>(load(pixel) - firsts, cell.steps);
        }
      }
    });
  } else {
    I left = 0;
    for (int64_t c = 0; c < channels; ++c) {
      for_each_row(c, [&](const I* row, I first) {
        for (int64_t w = 0; w < columns; ++w) {
          left |= remainder<kSteps, I>(I(row[w * view.strides[2]] - first - w * slope), cell.steps);
        }
      });
    }
    all[0] = left;
  }
  return all;
}

}  // namespace

template <class I>
bool are_taps(const Window& window, const BrickView<I>& indices, const Brick& outputs,
              int64_t channels) {
  const uint64_t width = window.width().input;
  const uint64_t pitches[] = {window.height().input * width, width, 1};
  const auto runs = [&](int a, auto visit) {
    for_each_run(window.axes[a], outputs.origin[a], outputs.origin[a] + outputs.size[a], visit);
  };
  Vector<I> all{};
  runs(0, [&](int64_t d, int64_t slices, Range<int64_t> deep) {
    runs(1, [&](int64_t h, int64_t rows, Range<int64_t> down) {
      runs(2, [&](int64_t w, int64_t columns, Range<int64_t> across) {
        const Extents corner{d, h, w}, &origin = outputs.origin;
        const Range<int64_t> taps[] = {deep, down, across};
        Cell<I> cell;
        cell.indices = indices.at({d - origin[0], h - origin[1], w - origin[2]});
        cell.size = {slices, rows, columns};
        cell.channels = channels;
        cell.first = 0;
        for (int a = 0; a < kMaxAxes; ++a) {
          const Axis& axis = window.axes[a];
          cell.first += axis.source(corner[a], taps[a].begin) * pitches[a];
          cell.slopes[a] = axis.stride * pitches[a];
          cell.steps.add_axis(taps[a].size(), axis.dilation * pitches[a]);
        }
        const int count = cell.steps.count;
        all |= count == 2   ? remainders<2>(cell)
               : count == 3 ? remainders<3>(cell)
               : count == 4 ? remainders<4>(cell)
               : count == 6 ? remainders<6>(cell)
                            : remainders<-1>(cell);
      });
    });
  });
  for (int i = 0; i < kLanes<I>; ++i) {
    if (all[i]) return false;
  }
  return true;
}

template bool are_taps(const Window&, const BrickView<uint32_t>&, const Brick&, int64_t);
template bool are_taps(const Window&, const BrickView<uint64_t>&, const Brick&, int64_t);

void check_indices(const PoolProblem& p, const int64_t* indices) {
  constexpr int64_t kAtOnce = 1 << 16;
  const int64_t channels = Groups::channels_of(p);
  const int64_t width = p.order == Order::kChannelsLast
                            ? channels
                            : std::clamp<int64_t>(kAtOnce / p.window.outputs(), 1, channels);
  const Groups groups(p, width);
  const Extents size = extents(p.window, &Axis::output);
  const Bricks bricks(size, contiguous_step(size, kAtOnce / width));
  std::atomic<bool> has_stray_index = false;
  const auto check = [&](int64_t begin, int64_t end, std::byte*) {
    for (int64_t task = begin; task < end; ++task) {
      const Group group = groups[task / bricks.count()];
      const Brick brick = bricks[task % bricks.count()];
      const BrickView<uint64_t> view = groups.view<uint64_t>(indices, &Axis::output, group);
      if (!are_taps(p.window, view.at(brick.origin), brick, group.channels)) has_stray_index = true;
    }
  };
  parallel_for(groups.count() * bricks.count(), 0.5 * width * volume(size) / bricks.count(), check);
  require(!has_stray_index, kStrayIndex);
}

}  // namespace pyconv::cpu::PYCONV_ISA
