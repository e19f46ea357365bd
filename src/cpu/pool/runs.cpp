#include "cpu/pool/runs.h"

#include <numeric>

#include "cpu/pool/circular.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// Lists the outputs that hold input i, once for each time that they do. False if none does twice.
bool list_holders(const Axis& axis, Edges& edges, int64_t i, Run& run) {
  const int64_t end =
      std::min(axis.source(axis.output - 1, 0) + axis.span(), axis.input + axis.after);
  int32_t* next = edges.room + run.taps;
  for (const Range<int64_t> places :
       {Range{axis.source(0, 0), edges.image.begin}, Range{edges.image.end, end}}) {
    for (int64_t place = places.begin; place < places.end; ++place) {
      if (edges.element(place) != i) continue;
      const Range<int64_t> outputs = axis.outputs_covering(place);
      for (int64_t o = outputs.begin; o < outputs.end; ++o) *next++ = o - run.first;
    }
  }
  if (next == edges.room + run.taps) return false;
  std::iota(edges.room, edges.room + run.taps, 0);
  run = {int32_t(i), 1, run.first, int32_t(next - edges.room), edges.room};
  edges.room = next;
  return true;
}

}  // namespace

Runs runs_of_outputs(const Axis& axis, Edges edges, Run* room) {
  // A step longer than the input is never taken, and could overflow an offset.
  Runs runs{room, 0, std::min(axis.dilation, axis.input), 1, std::min(axis.stride, axis.input)};
  if (edges.slip) {
    for (int64_t o = 0; o < axis.output; ++o) runs.append(o, edges.start(axis, o), axis.kernel);
    return runs;
  }
  // Those with all their taps inside are one run.
  const Range<int64_t> interior =
      steps_inside(-axis.before, axis.stride, axis.output, axis.input - axis.span() + 1);
  for (int64_t o = 0; o < axis.output; ++o) {
    if (o == interior.begin && interior.size()) {
      room[runs.count++] = {int32_t(o), int32_t(interior.size()), int32_t(axis.source(o, 0)),
                            int32_t(axis.kernel)};
      o = interior.end - 1;
    } else if (const Range<int64_t> taps = axis.taps_inside(o), all = axis.taps_inside_padding(o);
               edges.repeats() && all.size() > taps.size()) {
      const int32_t first = edges.element(axis.source(o, 0));
      room[runs.count++] = {int32_t(o), 1, first, int32_t(all.size()), edges.room};
      for (int64_t t = 0; t < all.end; ++t)
        *edges.room++ = edges.element(axis.source(o, t)) - first;
    } else if (taps.size()) {
      runs.append(o, axis.source(o, taps.begin), taps.size());
    }
  }
  return runs;
}

Runs runs_of_inputs(const Axis& axis, Edges edges, Run* room) {
  Run* holders = room + axis.input;
  std::fill_n(holders, axis.input, Run{});
  if (axis.dilation == 1) {
    // Both ends of an input's outputs only ever move on.
    for (int32_t i = 0, first = 0, end = 0; i < axis.input; ++i) {
      while (end < axis.output && edges.start(axis, end) <= i) ++end;
      while (first < end && edges.start(axis, first) + axis.kernel <= i) ++first;
      if (first < end) holders[i].first = first, holders[i].taps = end - first;
    }
  } else {
    for (int64_t o = 0; o < axis.output; ++o) {
      const Range<int64_t> taps = taps_of(axis, o);
      for (int64_t t = taps.begin; t < taps.end; ++t) {
        Run& own = holders[axis.source(o, t)];
        if (own.taps++ == 0) own.first = o;
      }
    }
  }
  const int64_t between_holders = axis.dilation / std::gcd(axis.stride, axis.dilation);
  Runs runs{room, 0, std::min(between_holders, axis.output), axis.stride, 1};
  // Inputs a stride apart are alike, and so are most neighbours if the stride is long.
  if (axis.stride > axis.output) runs = {room, 0, runs.tap_step, 1, 0};
  for (int64_t phase = 0; phase < std::min(runs.point_step, axis.input); ++phase) {
    for (int64_t i = phase, first = 0; i < axis.input;
         i += runs.point_step, first += runs.window_step) {
      const bool is_near_edge =
          std::min(i - edges.image.begin, edges.image.end - 1 - i) < axis.kernel;
      if (edges.repeats() && is_near_edge && list_holders(axis, edges, i, holders[i])) {
        room[runs.count++] = holders[i];
      } else {
        runs.append(i, holders[i].taps ? holders[i].first : first, holders[i].taps);
      }
    }
  }
  return runs;
}

void RunCache::update(const Window& window, const Brick& inputs, const Brick& outputs,
                      Runs (*find)(const Axis&, Edges, Run*)) {
  for (int a = 0; a < kMaxAxes; ++a) {
    const Axis& whole = window.axes[a];
    const Axis axis = crop_outputs(crop_inputs(whole, inputs.origin[a], inputs.size[a]),
                                   outputs.origin[a], outputs.size[a]);
    if (unrolls_[a]) {
      const bool has_all = inputs.origin[a] == 0 && inputs.size[a] == whole.input;
      edges_[a].mode = has_all ? PaddingMode::kCircular : PaddingMode::kConstant;
    }
    Range<int64_t>& image = edges_[a].image;
    if (edges_[a].repeats()) {
      image = {-std::min(inputs.origin[a], axis.span()),
               std::min(whole.input - inputs.origin[a], axis.input + axis.span())};
    }
    Range<int64_t>& lap = edges_[a].lap;
    if (unrolls_[a]) {
      lap = {std::max<int64_t>(-outputs.origin[a], 0),
             std::min(whole.output - outputs.origin[a], axis.output)};
      edges_[a].slip = lap.size() < axis.output ? slip_of(whole) : 0;
    }
    const Key key{axis.input, axis.output, axis.before, image.begin, image.end, lap.begin, lap.end};
    if (std::exchange(keys_[a], key) != key) axes_[a] = find(axis, edges_[a], axes_[a].runs);
  }
}

}  // namespace pyconv::cpu::PYCONV_ISA
