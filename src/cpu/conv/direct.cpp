// Every element of the result straight from its definition.
//
// Layout   any mixture of orders.
// Threads  share out boxes of the result.
// Limits   none, and no scratch.
// Wins     never on speed: it is the last resort, and the plain kernel to check the others by.
#include "cpu/conv/definition.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/tiling.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

void run(const ConvProblem& p, const ConvData& data, const Context&) {
  const Operands operands(p, data);
  const Results results(p, operands);
  const double terms = p.pass == Pass::kBackwardWeight
                           ? p.batch * p.window.outputs()
                           : operands.source().size[kChannel] / p.groups * p.window.taps();
  const double most = std::min<double>({1024, 1e5 / terms, 1.0 * tile_size(p) / kVectorBytes});
  Grid boxes(results.tensor().size);
  for (int axis = 0; axis < kAxes; ++axis) {
    while (boxes.size[axis] > 1 && volume(boxes.size) > most) boxes.halve(axis);
  }
  parallel_items(boxes.count(), volume(boxes.size) * terms, [&](int64_t item, std::byte* tile) {
    const Box box = boxes[item];
    const int64_t pitch = round_up(box.size[kChannel], lanes_of(p.dtype));
    const View sums{tile, wide_type(p.dtype), box.size, interleaved_strides(box.size, pitch)};
    for_each_index(box.size, [&](const Index& i) {
      const double sum = sum_by_definition(p, data, box[{i, kOnes}].begin);
      with_wide_type(p.dtype,
                     [&]<class W>() { static_cast<W*>(sums.data)[dot(i, sums.stride)] = sum; });
    });
    results.store(box, sums);
  });
}

}  // namespace

const ConvAlgorithm kDirect{.name = "direct",
                            .refusal = [](const ConvProblem&) -> const char* { return nullptr; },
                            .run = run,
                            .mixes_orders = true,
                            .fuses_epilogue = always,
                            .takes_pitches = always};

}  // namespace pyconv::cpu::PYCONV_ISA
