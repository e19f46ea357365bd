// Dense correlation by the fast Fourier transform (cpu/fft/problem.h).
//
// Layout   any strides and types. A tile spans the filtered axes, and the innermost axis if that is
//          long. Any other axis counts images or, if the kernel differs along it, groups.
// Threads  share out tiles, or the steps of a large one.
// Limits   no resampling, and no 64-bit integer arithmetic. The scratch holds the kernel's spectra.
// Wins     from one or two hundred taps.
#include <cmath>
#include <vector>

#include "cpu/fft/problem.h"
#include "cpu/filter/load.h"
#include "cpu/filter/spoilt_weights.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

class Filter final : public fft::Operands {
 public:
  explicit Filter(const FilterProblem& p, const FilterData& data = {}) : tiled_(p), data_(data) {
    tiled_.rank = 0;
    for (int i = 0; i < p.rank; ++i) {
      const FilterAxis& axis = p.axes[i];
      const bool fills_rows = i == p.rank - 1 && axis.w_step == 0 && axis.output >= 12;
      if (!axis.is_identity() || fills_rows) {
        tiled_.axes[tiled_.rank++] = axis;
      } else {
        (axis.w_step ? groups_ : images_).push_back(axis);
      }
    }
    if (tiled_.rank == 0) tiled_.axes[tiled_.rank++] = {};
  }

  fft::Problem problem() const {
    fft::Problem p{.element_bytes = int(size_of(tiled_.wide)),
                   .rank = tiled_.rank,
                   .groups = 1,
                   .images = 1,
                   .channels = 1,
                   .filters = 1,
                   .skips_zeros = tiled_.skips_zeros,
                   .truncates = is_integer(tiled_.y_type),
                   .scratch_limit = tiled_.scratch_limit,
                   .tile_size = size_t(tile_size(tiled_))};
    for (int i = 0; i < p.rank; ++i) {
      p.axes[i] = tiled_.axes[i];
      p.pads_zeros[i] = Padding{tiled_.axes[i].mode, tiled_.padding_value}.is_zeros();
    }
    p.x_spacing = std::abs(tiled_.axes[p.rank - 1].x_stride) * size_of(tiled_.x_type);
    p.y_spacing = std::abs(tiled_.axes[p.rank - 1].y_stride) * size_of(tiled_.y_type);
    for (const FilterAxis& axis : groups_) p.groups *= axis.output;
    for (const FilterAxis& axis : images_) p.images *= axis.output;
    return p;
  }

  void load_input(int64_t group, int64_t image, const fft::Region& region, int64_t,
                  void* tile) const override {
    const void* x = at(data_.x, tiled_.x_type, &FilterAxis::x_stride, group, image);
    as_wide(tile, [&](auto* to) { filter::load_input(tiled_, x, converted(region), to); });
  }

  void load_weights(int64_t group, int64_t, void* taps) const override {
    filter::Region all{};
    for (int64_t i = tiled_.rank - 1, stride = 1; i >= 0; stride *= all.size[i--]) {
      all.size[i] = tiled_.axes[i].kernel, all.stride[i] = stride;
    }
    const void* w = at(data_.w, tiled_.w_type, &FilterAxis::w_step, group, 0);
    as_wide(taps, [&](auto* to) { filter::load_weights(tiled_, w, {}, all, to); });
  }

  void store(int64_t group, int64_t image, int64_t, const fft::Region& region,
             void* tile) const override {
    void* y = at(data_.y, tiled_.y_type, &FilterAxis::y_stride, group, image);
    as_wide(tile, [&](auto* from) { filter::store_results(tiled_, y, converted(region), from); });
  }

 private:
  void as_wide(void* buffer, auto body) const {
    if (tiled_.wide == DType::kFloat32) return body(static_cast<float*>(buffer));
    body(static_cast<double*>(buffer));
  }

  void* at(const void* data, DType type, int64_t FilterAxis::* stride, int64_t group,
           int64_t image) const {
    const auto offset = [&](const std::vector<FilterAxis>& axes, int64_t index) {
      int64_t sum = 0;
      for (auto axis = axes.rbegin(); axis != axes.rend(); index /= axis++->output) {
        sum += index % axis->output * ((*axis).*stride);
      }
      return sum * int64_t(size_of(type));
    };
    return static_cast<std::byte*>(const_cast<void*>(data)) + offset(groups_, group) +
           offset(images_, image);
  }

  static filter::Region converted(const fft::Region& from) {
    filter::Region to{};
    for (int i = 0; i < fft::kMaxTileRank; ++i) {
      to.begin[i] = from.begin[i], to.size[i] = from.size[i], to.stride[i] = from.stride[i];
    }
    return to;
  }

  FilterProblem tiled_;  // with only the axes that a tile spans
  std::vector<FilterAxis> groups_, images_;
  FilterData data_;
};

PreparedFilter prepare(const FilterProblem& p) {
  const fft::Prepared prepared = fft::prepare(Filter(p).problem());
  const fft::Estimate& estimate = prepared.estimate;
  const size_t scratch_size = std::isinf(estimate.cost) ? SIZE_MAX : estimate.scratch_size;
  const auto run = [=](const FilterData& data, const Context& context) {
    prepared.correlate(Filter(p, data), context.scratch);
  };
  return filter::sparing_padding(p, {estimate.cost, scratch_size, run});
}

}  // namespace

const FilterAlgorithm kFftFilter{"fft", fft_filter_refusal, prepare};

}  // namespace pyconv::cpu::PYCONV_ISA
