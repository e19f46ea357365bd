// Every result of a filter straight from its definition (core/filter/element.h).
//
// Layout   any strides and types.
// Threads  share out the results.
// Limits   one pass. No scratch.
// Wins     it alone has 64-bit integer arithmetic, and it is the plain kernel to check others by.
#include "core/filter/element.h"
#include "cpu/kernels.h"
#include "cpu/machine.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

PreparedFilter prepare(const FilterProblem& p) {
  const double each = direct_filter_cost(p);
  return {each * p.outputs(), 0, [=](const FilterData& data, const Context&) {
            parallel_for(p.outputs(), each, [&](int64_t begin, int64_t end, std::byte*) {
              for (int64_t i = begin; i < end; ++i) FilterElement<Machine>(p, data, i).make();
            });
          }};
}

}  // namespace

const FilterAlgorithm kDirectFilter{"direct", direct_filter_refusal, prepare};

}  // namespace pyconv::cpu::PYCONV_ISA
