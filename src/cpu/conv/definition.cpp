#include "cpu/conv/definition.h"

#include "core/conv/element.h"
#include "cpu/threads.h"
#include "cpu/types.h"

namespace pyconv::cpu {
namespace {

using namespace PYCONV_ISA;

// A weight's sum runs over the whole batch, so it is made in shares that can be interrupted.
template <class T>
double weight_in_shares(const ConvProblem& p, const T* x, const T* y, auto... at) {
  constexpr int64_t kTerms = 1 << 23;
  const int64_t width = p.window.width().output, rows = p.batch * p.window.outputs() / width;
  const Share step{std::min(rows, ceil_div(rows * width, kTerms)), ceil_div(width, kTerms)};
  double sum = 0;
  for (int64_t i = 0; i < step.h * step.w && !(i && should_stop()); ++i) {
    sum += backward_weight_element(p, x, y, at..., {i / step.w, i % step.w}, step);
  }
  return sum;
}

}  // namespace

double sum_by_definition(const ConvProblem& p, const ConvData& data,
                         const std::array<int64_t, 5>& at) {
  const auto length = p.pass == Pass::kForward        ? &Axis::output
                      : p.pass == Pass::kBackwardData ? &Axis::input
                                                      : &Axis::kernel;
  const int64_t outer = at[0], channel = at[1], row = at[2] * (p.window.height().*length) + at[3];
  const int64_t position = row * (p.window.width().*length) + at[4];
  return with_float_type(p.dtype, [&]<class T>() {
    const T *x = static_cast<T*>(data.x), *y = static_cast<T*>(data.y),
            *w = static_cast<T*>(data.w);
    if (p.pass == Pass::kForward) return forward_element(p, x, w, outer, channel, position);
    if (p.pass == Pass::kBackwardData)
      return backward_data_element(p, y, w, outer, channel, position);
    return weight_in_shares(p, x, y, outer, channel, position);
  });
}

}  // namespace pyconv::cpu
