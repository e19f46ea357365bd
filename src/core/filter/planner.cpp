// Checks a filter call, and states it as real problems: one for each term of its result.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "core/filter/steps.h"

namespace pyconv {
namespace {

constexpr int64_t kFarthest = int64_t{1} << 59, kMostTerms = 64;

Shape filtered_axes(const pyconv_axes& option, int rank) {
  const bool is_all = option.count == PYCONV_EVERY_AXIS;
  const int64_t count = is_all ? rank : option.count;
  require(count >= 0 && count <= kMaxFilterAxes, count, " axes are filtered; the limit is ",
          kMaxFilterAxes);
  Shape axes;
  for (int i = 0; i < count; ++i) {
    const int64_t axis = is_all ? i : option.values[i];
    require(axis >= -rank && axis < rank, "axis ", axis, " is filtered, but x has ", rank, " axes");
    require(!std::count(axes.sizes, axes.sizes + i, floor_mod<int64_t>(axis, rank)), "axis ", axis,
            " is filtered twice");
    axes.push_back(floor_mod<int64_t>(axis, rank));
  }
  return axes;
}

// A number for each filtered axis.
Shape each(const Shape& axes, auto number) {
  Shape numbers;
  for (int i = 0; i < axes.rank; ++i) numbers.push_back(number(i));
  return numbers;
}

bool fits_float32(DType type) { return size_of(type) <= 2 || type == DType::kFloat32; }

class Planner {
 public:
  Planner(Plan& plan, const pyconv_options& options)
      : plan_(plan),
        options_(options),
        x_(plan.input(0)),
        axes_(filtered_axes(options.filter_axes, x_.rank())) {
    const int kind = options.filter;
    require(kind >= 0 && kind <= PYCONV_FILTER_MIN, "filter is ", kind,
            "; use a constant such as PYCONV_FILTER_CORRELATE");
    require(options.filter_flags < 2 * PYCONV_FILTER_MAGNITUDE, "filter_flags is ",
            options.filter_flags, "; use constants such as PYCONV_FILTER_FLIP");
    require(options.accumulate == 0, "a filter cannot accumulate");
    p_.op = kind <= PYCONV_FILTER_SEPARABLE ? FilterOp::kCorrelate : FilterOp(kind - 1);
    p_.device = plan.device();
    p_.rank = x_.rank();
    p_.has_w = p_.op == FilterOp::kCorrelate || plan.has_input(1);
    p_.skips_zeros = p_.op != FilterOp::kCorrelate || has(PYCONV_FILTER_SKIP_ZEROS);
    require(!p_.has_w || p_.op != FilterOp::kMean, "a mean takes no w");
    require(!has(PYCONV_FILTER_MAGNITUDE) || is_separable(), "only a separable filter has terms");
    if (p_.has_w) w_ = plan.input(1, plan.input_type(1));
    p_.w_is_on_host = plan.is_on_host(1);
    set_windows(p_.has_w && !is_separable() ? dense_kernel() : separable_kernel());
    set_output();
  }

  void add_steps() {
    if (y_.shape.elements() == 0) return;
    require(x_.shape.elements() != 0, "x has shape ", x_.shape, ", so there is nothing to filter");
    const double padding[] = {options_.has_padding_value ? options_.padding_value : 0,
                              options_.padding_value_imag};
    require(padding[1] == 0 || is_complex(x_.dtype), "the padding is complex, but x is not");
    if (!is_complex(y_.dtype)) return add_terms(x_, w_, y_, padding[0], {});

    const int x_parts = 1 + is_complex(x_.dtype), w_parts = 1 + is_complex(w_.dtype);
    if (x_parts > w_parts && padding[0] == padding[1] && p_.rank < kMaxRank) {
      p_.axes[p_.rank++] = {{.input = 2, .output = 2}};
      return add_terms(x_.parts(), w_, y_.parts(), padding[0], {});
    }
    if (x_parts + w_parts == 2) plan_.add_zero_fill(y_.part(1));
    const auto part = [](const Tensor& t, int i) { return is_complex(t.dtype) ? t.part(i) : t; };
    for (int j = 0; j < w_parts; ++j) {
      for (int i = 0; i < x_parts; ++i) {
        add_terms(part(x_, i), part(w_, j), y_.part(i ^ j), padding[i],
                  {.negates = j && i != has(PYCONV_FILTER_CONJUGATE), .adds = j && x_parts == 2});
      }
    }
  }

 private:
  bool has(uint32_t flag) const { return options_.filter_flags & flag; }
  bool is_separable() const { return options_.filter == PYCONV_FILTER_SEPARABLE; }

  Shape dense_kernel() {
    require(w_.rank() == x_.rank(), "w has shape ", w_.shape, "; it needs as many axes as x, ",
            x_.rank());
    const Shape kernel = each(axes_, [&](int i) { return w_.shape[axes_[i]]; });
    require(kernel.elements() != 0, "w has shape ", w_.shape, "; a kernel needs at least one tap");
    return kernel;
  }

  Shape separable_kernel() {
    const Shape kernel = axes_.rank ? kernel_option(options_, axes_.rank) : Shape{};
    const int64_t taps = std::accumulate(kernel.sizes, kernel.sizes + kernel.rank, int64_t{0});
    require(!p_.has_w || (w_.rank() == 2 && w_.shape[0] > 0 && w_.shape[1] == taps && taps > 0),
            "w has shape ", w_.shape, "; it must be (terms, ", taps, ")");
    require(!p_.has_w || w_.shape[0] <= kMostTerms, "w has shape ", w_.shape, "; the limit is ",
            kMostTerms, " terms");
    for (int64_t i = 0, first = 0; i < axes_.rank; first += kernel[i++]) {
      p_.passes[p_.pass_count++] = {int(axes_[i]), p_.has_w ? first * w_.strides[1] : 0};
    }
    return kernel;
  }

  void set_windows(const Shape& kernel) {
    const auto option = [&](const pyconv_axes& given, auto fallback, int64_t least, auto name) {
      return per_axis(given, each(axes_, fallback), least, name);
    };
    const Shape stride = option(options_.stride, [](int) { return 1; }, 1, "stride");
    const Shape before = option(
        options_.padding_before, [&](int i) { return kernel[i] / 2; }, -kFarthest, "padding");
    const Shape output =
        option(options_.output_size, [&](int i) { return x_.shape[axes_[i]]; }, 0, "output_size");
    const Shape modes =
        option(options_.padding_modes, [&](int) { return options_.padding_mode; }, 0, "a mode");
    const bool is_dense = p_.has_w && !is_separable();
    require(options_.upsampling >= 0, "upsampling is ", options_.upsampling,
            "; it must be at least 1");
    require((stride.elements() == 1 && options_.upsampling <= 1) ||
                (options_.filter == PYCONV_FILTER_CORRELATE && axes_.rank == 1),
            "only a correlation along one axis takes a stride or upsampling");
    kernel.elements();  // fails if there are too many taps to count

    for (int axis = 0; axis < p_.rank; ++axis) {
      FilterAxis& a = p_.axes[axis];
      const int i = std::find(axes_.sizes, axes_.sizes + axes_.rank, axis) - axes_.sizes;
      a = {{.input = x_.shape[axis], .output = x_.shape[axis]}};
      if (i < axes_.rank) {
        require(modes[i] >= 0 && modes[i] <= PYCONV_MODE_SYMMETRIC, "padding_mode is ", modes[i],
                "; use a PYCONV_MODE_* constant");
        checked_mul(output[i], stride[i]);
        a = {{a.input, output[i], kernel[i], stride[i], 1, before[i]},
             PaddingMode(modes[i]),
             std::max(options_.upsampling, 1)};
        if (p_.has_w) a.w_stride = w_.strides[is_dense ? axis : 1];
        if (has(PYCONV_FILTER_FLIP)) flip(a, i);
      } else if (is_dense && w_.shape[axis] != 1) {
        require(a.input == 1 || a.input == w_.shape[axis], "w has shape ", w_.shape,
                ", which does not broadcast with x's ", x_.shape, " along axis ", axis);
        a.input = a.output = w_.shape[axis];
        a.w_step = w_.strides[axis];
      }
    }
  }

  void flip(FilterAxis& axis, int pass) {
    const int64_t last = (axis.kernel - 1) * axis.w_stride;
    if (is_separable()) {
      p_.passes[pass].first_weight += last;
    } else {
      w_.offset += last * size_of(w_.dtype);
    }
    axis.w_stride = -axis.w_stride;
  }

  void set_output() {
    Shape shape;
    for (int axis = 0; axis < p_.rank; ++axis) shape.push_back(p_.axes[axis].output);
    const bool is_given = plan_.wants(0) && plan_.given_output(0).has_values();
    const DType dtype = is_given                    ? plan_.given_output(0).dtype
                        : options_.result_type.bits ? from_public(options_.result_type, "out")
                                                    : x_.dtype;
    y_ = plan_.output(0, Layout::dense_like(dtype, shape, x_), "direct");

    const bool has_complex = is_complex(x_.dtype) || is_complex(w_.dtype);
    const bool compares = p_.op >= FilterOp::kMax && axes_.rank > 0;
    const char* const fault =
        has_complex && compares                       ? "complex numbers have no order"
        : has_complex && has(PYCONV_FILTER_MAGNITUDE) ? "a magnitude takes no complex numbers"
        : is_complex(w_.dtype) && p_.pass_count > 1   ? "a separable filter's w must be real"
        : has_complex && !is_complex(dtype)           ? "out must be complex, as an input is"
                                                      : nullptr;
    if (fault) fail(PYCONV_ERROR_TYPE, fault);
  }

  // The operands are real.
  void add_terms(const Tensor& x, const Tensor& w, const Tensor& y, double padding,
                 FilterEpilogue epilogue) {
    FilterProblem p = p_;
    p.x_type = x.dtype, p.w_type = w.dtype, p.y_type = y.dtype;
    p.padding_value = padding;
    const int w_scale = is_complex(w_.dtype) ? 2 : 1;  // its strides were in whole elements
    for (int i = 0; i < p.pass_count; ++i) p.passes[i].first_weight *= w_scale;
    for (int i = 0; i < p.rank; ++i) {
      FilterAxis& axis = p.axes[i];
      axis.x_stride = x.shape[i] > 1 ? x.strides[i] : 0;
      axis.y_stride = y.strides[i];
      axis.w_stride *= w_scale, axis.w_step *= w_scale;
    }

    const int64_t terms = is_separable() ? w.shape[0] : 1;
    for (int64_t term = 0; term < terms; ++term) {
      p.epilogue = epilogue;
      p.epilogue.adds |= term > 0;
      if (has(PYCONV_FILTER_MAGNITUDE)) {
        // Between terms an integer y holds the sum of squares, and any other its root.
        p.epilogue.squares = true;
        p.epilogue.squares_y = !is_integer(y.dtype);
        p.epilogue.roots = !is_integer(y.dtype) || term == terms - 1;
      }
      p.wide = arithmetic_for(p);
      add_filter_steps(plan_, p, {x, is_separable() ? w.slice(0, term, 1) : w, y},
                       options_.algorithm);
    }
  }

  static DType arithmetic_for(const FilterProblem& p) {
    const double padding = std::abs(p.padding_value);
    const auto count = [](DType type) { return std::ldexp(1, 8 * size_of(type)); };
    const bool are_whole = is_integer(p.x_type) && is_integer(p.y_type);
    if (p.op == FilterOp::kCorrelate && are_whole && is_integer(p.w_type)) {
      const bool may_round = count(p.x_type) * count(p.w_type) * p.taps() > 0x1p53;
      const bool can_wrap =
          p.epilogue.is_plain() && padding == std::trunc(padding) && padding < 0x1p63;
      return may_round && can_wrap ? DType::kInt64 : DType::kFloat64;
    }
    const bool copies = !p.has_w && p.pass_count == 0 && p.epilogue.is_plain();
    if (copies && are_whole && size_of(p.x_type) == 8) return DType::kInt64;
    bool is_narrow = fits_float32(p.x_type) && fits_float32(p.y_type) &&
                     !(padding > FLT_MAX && std::isfinite(padding)) &&
                     !(is_integer(p.y_type) && (p.x_type == DType::kFloat32 || padding > 0x1p16));
    if (p.op == FilterOp::kCorrelate) is_narrow &= fits_float32(p.w_type);
    if (p.op == FilterOp::kMean && is_integer(p.y_type)) {
      // Or else a sum could be inexact, or a quotient round up to a whole number.
      for (int i = 0; i < p.rank; ++i) is_narrow &= count(p.x_type) * p.axes[i].kernel <= 0x1p23;
    }
    return is_narrow ? DType::kFloat32 : DType::kFloat64;
  }

  Plan& plan_;
  const pyconv_options& options_;
  const Tensor x_;
  const Shape axes_;
  Tensor w_, y_;
  FilterProblem p_{};  // with the caller's axes, and no strides of x or y
};

}  // namespace

void plan_filter(Plan& plan, const pyconv_options& options) { Planner(plan, options).add_steps(); }

}  // namespace pyconv
