// All three passes by the fast Fourier transform (cpu/fft/problem.h). Each is a correlation:
// backward-data of y with the flipped w, and backward-weight of x with y, summed over the batch.
//
// Layout   any mixture of orders.
// Threads  share out (group, tile, image), or the steps of a large tile.
// Limits   stride and dilation are 1. The scratch holds the spectra of at least one filter; with
//          less room than all need, the filters go in chunks, which each transform the image.
// Wins     when kernels have a hundred taps or more, and images are large enough to pay for the
//          kernels' own transforms.
#include <atomic>
#include <cmath>

#include "cpu/conv/absent_terms.h"
#include "cpu/conv/costs.h"
#include "cpu/conv/epilogue.h"
#include "cpu/conv/load.h"
#include "cpu/conv/passes.h"
#include "cpu/fft/problem.h"
#include "cpu/kernels.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

// With no more than these it never wins, so its plan is not worth much thought.
constexpr int64_t kFewTaps = 32;
// The search for a divisor of the number of filters, which may be a huge prime, stops here.
constexpr int64_t kMostChunks = 1 << 16;

// A pass as a correlation. Its groups are chunks of the convolution's.
struct Correlation {
  explicit Correlation(const ConvProblem& conv) {
    const bool makes_w = conv.pass == Pass::kBackwardWeight;
    const bool makes_x = conv.pass == Pass::kBackwardData;
    p = {.element_bytes = int(size_of(wide_type(conv.dtype))),
         .groups = conv.groups,
         .images = makes_w ? conv.group_channels() : conv.batch,
         .channels = makes_w   ? conv.batch
                     : makes_x ? conv.group_filters()
                               : conv.group_channels(),
         .filters = makes_x ? conv.group_channels() : conv.group_filters(),
         .scratch_limit = conv.scratch_limit,
         .tile_size = size_t(tile_size(conv))};
    for (int i = 0; i < kMaxAxes; ++i) {
      Axis a = conv.window.axes[i];
      if (a.is_identity() && a.input == 1 && (p.rank > 0 || i < kMaxAxes - 1)) continue;
      if (makes_w) std::swap(a.kernel, a.output);
      if (makes_x) std::swap(a.input, a.output), a.before = a.kernel - 1 - a.before;
      p.pads_zeros[p.rank] = makes_x || conv.input.padding.is_zeros();
      spatial[p.rank] = kSpatial[i];
      p.axes[p.rank++] = a;
    }

    // Four channels or more are transposed by vectors, if they are read together.
    const Operands tensors(conv);
    const bool reads_alone = makes_w || p.channels < 4;
    p.x_spacing = reads_alone * tensors.source().stride[kWidth] * size_of(conv.dtype);
    p.y_spacing = (makes_w ? tensors.w : tensors.target()).stride[kWidth] * size_of(conv.dtype);
    p.w_spacing = (makes_w ? tensors.y.stride[kWidth] : 0) * size_of(conv.dtype);

    // Smaller chunks may fit, or fit better tiles, or give threads more to share.
    const fft::Problem whole = p;
    prepared = fft::prepare(whole);
    for (int64_t count = 2, tried = 1; count <= std::min(whole.filters, kMostChunks) && tried < 256;
         ++count) {
      const fft::Estimate& estimate = prepared.estimate;
      if (conv.window.taps() <= kFewTaps && std::isfinite(estimate.cost)) break;
      if (whole.filters % count != 0 || count < 2 * tried) continue;
      fft::Problem smaller = whole;
      smaller.groups *= count, smaller.filters /= count, tried = count;
      const fft::Prepared next = fft::prepare(smaller);
      if (std::isfinite(estimate.cost) && next.estimate.rank() >= estimate.rank()) break;
      p = smaller, prepared = next, chunks = count;
    }
  }

  fft::Problem p;
  int spatial[kMaxAxes];  // the tensors' axis for each of its own
  int64_t chunks = 1;
  fft::Prepared prepared;
};

class Tensors final : public fft::Operands {
 public:
  Tensors(const ConvProblem& conv, const Correlation& c, const ConvData& data)
      : conv_(conv), c_(c), operands_(conv, data), results_(conv, operands_) {}

  void load_input(int64_t group, int64_t image, const fft::Region& region, int64_t pitch,
                  void* tile) const override {
    const View source = part(operands_.source(), group);
    const Box box = box_of(region, image, 0).along(kChannel, 0, c_.p.channels);
    gather(source, box, stage(tile, box, region, pitch), operands_.source_padding);
  }

  void load_weights(int64_t group, int64_t filter, void* taps) const override {
    const View all =
        makes_w() ? part(operands_.y, group) : operands_.weights(group / c_.chunks, conv_.groups);
    const View own =
        all[Box{{}, all.size}.along(kOuter, group % c_.chunks * c_.p.filters + filter, 1)];
    const int64_t count = positions(own.size);
    with_wide_type(conv_.dtype, [&]<class W>() {
      W* const to = static_cast<W*>(taps);
      copy(own, view_of(to, own.size, planar_strides(own.size, count)));
      for (int64_t c = 0; operands_.backward_data && c < c_.p.channels; ++c) {
        std::reverse(to + c * count, to + (c + 1) * count);
      }
    });
  }

  void store(int64_t group, int64_t image, int64_t filter, const fft::Region& region,
             void* tile) const override {
    const int64_t made = group * c_.p.filters + filter;
    const Box box = makes_w() ? box_of(region, made, image) : box_of(region, image, made);
    results_.store(box, stage(tile, box, region, 0));
  }

 private:
  bool makes_w() const { return conv_.pass == Pass::kBackwardWeight; }

  // A group's channels of an image, with the axis that is summed over second.
  View part(const View& image, int64_t group) const {
    const View channels = image.part(kChannel, group / c_.chunks, conv_.groups);
    return makes_w() ? channels.transposed() : channels;
  }

  Box box_of(const fft::Region& region, int64_t outer, int64_t channel) const {
    Box box{{outer, channel}, kOnes};
    for (int i = 0; i < c_.p.rank; ++i) {
      box = box.along(c_.spatial[i], region.begin[i], region.size[i]);
    }
    return box;
  }

  View stage(void* tile, const Box& box, const fft::Region& region, int64_t pitch) const {
    Index stride{0, pitch};
    for (int i = 0; i < c_.p.rank; ++i) stride[c_.spatial[i]] = region.stride[i];
    return {tile, wide_type(conv_.dtype), box.size, stride};
  }

  const ConvProblem& conv_;
  const Correlation& c_;
  const PYCONV_ISA::Operands operands_;
  const Results results_;
};

const char* refusal(const ConvProblem& p) {
  for (const Axis& a : p.window.axes) {
    if (a.stride > 1 || a.dilation > 1) return "it takes no stride and no dilation";
  }
  return p.window.taps() < 4 ? "the kernel has fewer than 4 taps" : nullptr;
}

// Against the quickest of the others, on four threads.
const char* reluctance(const ConvProblem& p) {
  if (p.window.taps() <= kFewTaps) return "the kernel is small";
  const fft::Estimate estimate = Correlation(p).prepared.estimate;
  const bool wins = estimate.cost * std::max(4 / estimate.threads, 1.0) < least_cost(p);
  return wins ? nullptr : "the transforms would cost about as much as they save";
}

size_t scratch_size(const ConvProblem& p) {
  const fft::Estimate estimate = Correlation(p).prepared.estimate;
  return std::isfinite(estimate.cost) ? estimate.scratch_size : SIZE_MAX;
}

bool is_finite(const View& dense) {
  std::atomic<bool> all = true;
  const View line{dense.data, dense.dtype, with(kOnes, kWidth, volume(dense.size)), kOnes};
  parallel_for(line.size[kWidth], 0.1, [&](int64_t begin, int64_t end, std::byte*) {
    if (!all_finite(line[Box{{}, kOnes}.along(kWidth, begin, end - begin)])) all = false;
  });
  return all;
}

void run(const ConvProblem& p, const Correlation& correlation, const ConvData& data,
         const Context& context) {
  const Operands operands(p, data);
  if (is_finite(p.pass == Pass::kBackwardWeight ? operands.y : operands.w)) {
    return correlation.prepared.correlate(Tensors(p, correlation, data), context.scratch);
  }
  // Such a kernel spoils nearly every result, but must not meet the padding.
  ConvProblem again = p;
  again.scratch_limit = correlation.prepared.estimate.scratch_size;
  (kThin.reluctance(p) ? kImplicitGemm : kThin).run(again, data, context);
}

// The kernel must be dense.
bool takes_pitches(const ConvProblem& p) { return p.pass != Pass::kBackwardWeight || !p.y_pitch; }

ConvRun prepare(const ConvProblem& p) { return std::bind_front(run, p, Correlation(p)); }

}  // namespace

const ConvAlgorithm kFft{.name = "fft",
                         .refusal = refusal,
                         .reluctance = reluctance,
                         .scratch_size = scratch_size,
                         .mixes_orders = true,
                         .fuses_input = reads_x,
                         .fuses_epilogue = always,
                         .prepare = prepare,
                         .takes_pitches = takes_pitches};

}  // namespace pyconv::cpu::PYCONV_ISA
