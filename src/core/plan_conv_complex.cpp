// Complex convolution that no kernel takes as it is becomes real convolution, in one of two ways.
//
// Interleaved   In channels-last memory, and so with a single channel, a complex image already is a
//               real one with twice the channels. Each weight becomes the matrix (re, -im; im, re).
//               Four times the arithmetic, and no copy of an image.
// Planar        Each operand is mixed into three real planes, which go through the real type's own
//               kernels, and the three results are mixed back (Gauss's trick). Three times the
//               arithmetic, and copies half as large again as the operands.
//
// Both are real-linear maps, whose adjoints conjugate the other operand: just what gradients need.
// A transposed convolution is an adjoint that must not conjugate, so it is given conjugate weights.
#include "core/plan_conv.h"

namespace pyconv {
namespace {

double imaginary_sign(const Convolution& conv) { return conv.transposed ? -1 : 1; }

// ---- Interleaved ----

// Of a tensor that is dense, with `axis` innermost.
Tensor with_doubled_axis(const Tensor& tensor, int axis) {
  Tensor view = tensor.part(0);
  view.shape[axis] *= 2;
  view.strides[axis] = 1;
  return view;
}

Layout matrix_layout(Tensor w) {
  w.shape[0] *= 2;
  w.shape[1] *= 2;
  return Layout::dense(real_type(w.dtype), w.shape, Order::kChannelsLast);
}

// Calls visit(entry, column, part, sign) for the four entries of the matrices, a column at a time.
template <class Visit>
void for_each_entry(const Convolution& conv, const Tensor& matrices, Visit visit) {
  for (int column = 0; column < 2; ++column) {
    for (int row = 0; row < 2; ++row) {
      const Tensor entry =
          matrices.slice(0, row, conv.w.shape[0], 2).slice(1, column, conv.w.shape[1], 2);
      visit(entry, column, row != column,
            row == column ? 1 : (row - column) * imaginary_sign(conv));
    }
  }
}

bool interleaves(const Plan& plan, const Convolution& conv) {
  if (!conv.geometry.fits_window()) return false;  // its slices are copied anyway
  for (const auto& result : conv.results) {
    const Convolution single = conv.only(result);
    for (const Tensor* image : {&single.x, &single.y}) {
      if (!image->is_dense(Order::kChannelsLast)) return false;
    }
    if (conv.w.shape[1] > 1) continue;

    // Kernels for one channel a group are worth two copies, unless they would take two as well.
    if (conv.options.algorithm) return false;
    ConvProblem real = single.problem(plan, result.pass);
    real.dtype = real_type(real.dtype);
    ConvProblem doubled = real;
    doubled.channels *= 2;
    doubled.filters *= 2;
    doubled.x_order = doubled.y_order = doubled.w_order = Order::kChannelsLast;
    std::string reasons;
    if (choose_algorithm(plan.backend(), real, nullptr, reasons).algorithm !=
        choose_algorithm(plan.backend(), doubled, nullptr, reasons).algorithm) {
      return false;
    }
  }
  return true;
}

void add_interleaved(Plan& plan, const Convolution& conv) {
  Convolution real = conv;
  real.x = with_doubled_axis(conv.x, 1);
  real.y = with_doubled_axis(conv.y, 1);
  if (conv.bias.has_values()) real.bias = with_doubled_axis(conv.bias, 0);
  if (conv.reads(Pass::kBackwardWeight)) {
    real.w = plan.temporary(matrix_layout(conv.w));
    for_each_entry(conv, real.w, [&](const Tensor& entry, int, int part, double sign) {
      plan.add_sweep("scale", {conv.w.part(part), entry}, {sign});
    });
  }
  for (auto& [pass, output, tensor] : real.results) {
    tensor = pass == Pass::kBackwardWeight ? plan.temporary(matrix_layout(tensor))
                                           : with_doubled_axis(tensor, 1);
  }
  add_real_conv(plan, real);
  if (conv.results.back().pass != Pass::kBackwardWeight) return;
  for_each_entry(conv, real.results.back().tensor,
                 [&](const Tensor& entry, int column, int part, double sign) {
                   Tensor gradient = conv.results.back().tensor.part(part);
                   gradient.accumulate |= column > 0;
                   plan.add_sweep("scale", {entry, gradient}, {sign});
                 });
}

// ---- Planar ----

// How much of the real and of the imaginary part each plane takes. A result takes as much of each
// plane. With x = a + ib and w = c + id:
//
//   re y = (a + b) c - b (c + d)
//   im y = (a + b) c + a (d - c)
struct Mix {
  double re[3], im[3];
};

Mix mix_of(const Convolution& conv, Pass role) {
  if (role == Pass::kForward) return {{1, -1, 0}, {1, 0, 1}};
  if (role == Pass::kBackwardData) return {{1, 0, 1}, {1, 1, 0}};
  return {{1, 1, -1}, {0, imaginary_sign(conv), imaginary_sign(conv)}};
}

using Planes = std::array<Tensor, 3>;

Planes planes_like(Plan& plan, const Tensor& tensor) {
  const Layout layout = Layout::dense(real_type(tensor.dtype), tensor.shape, plan.order_of(tensor));
  return {plan.temporary(layout), plan.temporary(layout), plan.temporary(layout)};
}

// The planes may be longer than the tensor on their first axis, and are cut to fit.
void split(Plan& plan, const Tensor& tensor, const Mix& m, Planes& planes) {
  for (Tensor& plane : planes) plane.shape[0] = tensor.shape[0];
  plan.add_sweep("two_to_three", {tensor.part(0), tensor.part(1), planes[0], planes[1], planes[2]},
                 {m.re[0], m.im[0], m.re[1], m.im[1], m.re[2], m.im[2]});
}

void merge(Plan& plan, const Planes& planes, const Mix& m, const Tensor& tensor) {
  plan.add_sweep("three_to_two", {planes[0], planes[1], planes[2], tensor.part(0), tensor.part(1)},
                 {m.re[0], m.re[1], m.re[2], m.im[0], m.im[1], m.im[2]});
}

// Thin layers wait for memory, so a CPU takes as few samples at a time as stay in its cache.
int64_t samples_at_a_time(const Plan& plan, const Convolution& conv) {
  constexpr double kCacheBytes = 2 << 20, kMostPieces = 32;
  const int64_t batch = conv.x.shape[0];
  if (plan.device().type != PYCONV_CPU || conv.w.shape[1] > 4) return batch;
  const double elements = conv.x.shape.elements() + conv.y.shape.elements();
  return ceil_div(batch,
                  std::clamp(elements * size_of(plan.dtype()) / kCacheBytes, 1.0, kMostPieces));
}

void add_planar(Plan& plan, const Convolution& conv) {
  const int64_t batch = conv.x.shape[0], step = samples_at_a_time(plan, conv);
  const auto piece = [&](Pass role, const Tensor& tensor, int64_t first) {
    return role == Pass::kBackwardWeight ? tensor
                                         : tensor.slice(0, first, std::min(step, batch - first));
  };
  Planes operands[std::size(kPasses)], results[std::size(kPasses)], bias;
  for (Pass role : kPasses) {
    if (conv.reads(role)) operands[int(role)] = planes_like(plan, piece(role, conv.like(role), 0));
  }
  for (const auto& [pass, output, tensor] : conv.results) {
    results[int(pass)] = planes_like(plan, piece(pass, tensor, 0));
  }
  if (conv.bias.has_values()) {
    // The last two planes of an image each hold one part, and the first must not add to them.
    Mix mix = mix_of(conv, conv.results[0].pass);
    mix.re[0] = mix.im[0] = 0;
    split(plan, conv.bias, mix, bias = planes_like(plan, conv.bias));
  }

  for (int64_t first = 0; first < batch; first += step) {
    for (Pass role : kPasses) {
      if (!conv.reads(role) || (first > 0 && role == Pass::kBackwardWeight)) continue;
      split(plan, piece(role, conv.like(role), first), mix_of(conv, role), operands[int(role)]);
    }
    for (int i = 0; i < 3; ++i) {
      Convolution real = conv;
      real.bias = bias[i];
      for (Pass role : kPasses) real.like(role) = operands[int(role)][i];
      for (auto& [pass, output, tensor] : real.results) {
        results[int(pass)][i].shape = piece(pass, tensor, first).shape;
        tensor = results[int(pass)][i];
      }
      add_real_conv(plan, real);
    }
    for (const auto& [pass, output, tensor] : conv.results) {
      Tensor target = piece(pass, tensor, first);
      target.accumulate |= first > 0 && pass == Pass::kBackwardWeight;
      merge(plan, results[int(pass)], mix_of(conv, pass), target);
    }
  }
}

}  // namespace

void add_complex_conv(Plan& plan, const Convolution& conv) {
  const auto has_kernel = [&](const Convolution::Result& result) {
    return conv.geometry.fits_window() &&
           can_run(plan.backend(), conv.only(result).problem(plan, result.pass),
                   conv.options.algorithm);
  };
  if (!is_complex(plan.dtype()) || std::ranges::all_of(conv.results, has_kernel))
    return add_real_conv(plan, conv);
  interleaves(plan, conv) ? add_interleaved(plan, conv) : add_planar(plan, conv);
}

}  // namespace pyconv
