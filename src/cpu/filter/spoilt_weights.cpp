// The algorithm runs on a copy of the kernel that has 1 or -1 for each such weight. That is right
// wherever they all lie in the padding. Each other result then gets their true terms, which are not
// finite, and so hide what the stand-ins added.
#include "cpu/filter/spoilt_weights.h"

#include <algorithm>
#include <vector>

#include "core/filter/epilogue.h"
#include "cpu/filter/load.h"
#include "cpu/kernels.h"
#include "cpu/machine.h"

namespace pyconv::cpu::PYCONV_ISA::filter {
namespace {

// On an axis that is not filtered, w may have a kernel for each output.
int64_t weights_along(const FilterAxis& a) { return a.w_step ? a.output : a.kernel; }
int64_t weight_stride(const FilterAxis& a) { return a.w_step ? a.w_step : a.w_stride; }

bool reads_constant(const FilterAxis& a) {
  return a.mode == PaddingMode::kConstant &&
         (a.before > 0 || a.source(a.output - 1, a.kernel - 1) >= a.input * a.upsampling);
}

struct Spoilt {
  int64_t index, offset;  // row-major among the weights, and in memory
  double value;
};

template <class T>
void find_spoilt(const FilterProblem& p, const T* w, int axis, Spoilt at,
                 std::vector<Spoilt>& all) {
  const int64_t count = weights_along(p.axes[axis]), stride = weight_stride(p.axes[axis]);
  at.index *= count;
  for (int64_t i = 0; i < count; ++i, ++at.index, at.offset += stride) {
    if (axis + 1 < p.rank) {
      find_spoilt(p, w, axis + 1, at, all);
    } else if (const auto value = widen(w[at.offset]); !std::isfinite(value)) {
      all.push_back({at.index, at.offset, value});
    }
  }
}

// The product of a weight and its input for one result, or 0 if it is no term of that result.
double term(const FilterProblem& p, const void* x, const Sizes& output, const Spoilt& weight) {
  int64_t offset = 0;
  for (int64_t i = p.rank - 1, index = weight.index; i >= 0; index /= weights_along(p.axes[i--])) {
    const FilterAxis& a = p.axes[i];
    const int64_t t = index % weights_along(a), place = a.source(output[i], a.w_step ? 0 : t);
    if ((a.w_step && t != output[i]) || place % a.upsampling != 0) return 0;
    const int64_t input = padded_index(a.mode, place / a.upsampling, a.input);
    if (input < 0) return 0;
    offset += input * a.x_stride;
  }
  return weight.value * with_filter_type<Float16, BFloat16>(p.x_type, [&]<class T>() {
           return value_of<double>(static_cast<const T*>(x)[offset]);
         });
}

void add_terms(FilterProblem p, const FilterData& data, const std::vector<Spoilt>& weights) {
  p.epilogue.adds = true;
  parallel_for(p.outputs(), 20.0 * weights.size(), [&](int64_t begin, int64_t end, std::byte*) {
    for (int64_t result = begin; result < end; ++result) {
      Sizes output;
      int64_t offset = 0;
      for (int64_t i = p.rank - 1, index = result; i >= 0; index /= p.axes[i--].output) {
        offset += (output[i] = index % p.axes[i].output) * p.axes[i].y_stride;
      }
      double sum = 0;
      for (auto weight = weights.begin(); weight != weights.end() && sum == sum; ++weight) {
        sum += term(p, data.x, output, *weight);
      }
      if (sum != 0) store_result<Machine>(p, data.y, offset, sum);
    }
  });
}

template <class T>
void run(const FilterProblem& p, const PreparedFilter& plain, const FilterData& data,
         const Context& context) {
  const T* const w = static_cast<const T*>(data.w);
  std::vector<Spoilt> spoilt;
  find_spoilt(p, w, 0, {}, spoilt);
  if (spoilt.empty()) return plain.run(data, context);
  // Nothing can be added to such results afterwards.
  if (is_integer(p.y_type) || p.epilogue.squares) {
    return kDirectFilter.prepare(p).run(data, context);
  }

  int64_t lowest = 0, highest = 0;
  for (const FilterAxis& a : std::span(p.axes, p.rank)) {
    (weight_stride(a) < 0 ? lowest : highest) += (weights_along(a) - 1) * weight_stride(a);
  }
  std::vector<T> copy(w + lowest, w + highest + 1);
  for (const Spoilt& weight : spoilt) {
    copy[weight.offset - lowest] = narrow<T>(weight.value < 0 ? -1 : 1);
  }
  plain.run({data.x, copy.data() - lowest, data.y}, context);
  add_terms(p, data, spoilt);
}

}  // namespace

PreparedFilter sparing_padding(const FilterProblem& p, PreparedFilter plain) {
  if (!skips_padding(p) || is_integer(p.w_type) ||
      std::none_of(p.axes, p.axes + p.rank, reads_constant)) {
    return plain;
  }
  return with_float_type(p.w_type, [&]<class T>() {
    return PreparedFilter{plain.cost, plain.scratch_size, std::bind_front(run<T>, p, plain)};
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA::filter
