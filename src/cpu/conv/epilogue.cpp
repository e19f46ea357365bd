#include "cpu/conv/epilogue.h"

#include <algorithm>

#include "cpu/activations.h"
#include "cpu/strided.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

constexpr int64_t kChannelsAtOnce = 256;

// The scale and the bias of some channels, widened, and filled up to whole vectors.
template <class W>
struct Affine {
  Affine(const View& all_scale, const View& all_bias, int64_t first, int64_t count) {
    const auto load_channels = [&](const View& view, W absent, W* values) {
      std::fill_n(values, round_up(count, kLanes<W>), absent);
      if (!view.data) return;
      with_float_type(view.dtype, [&]<class T>() {
        for (int64_t c = 0; c < count; ++c)
          values[c] = widen(static_cast<T*>(view.data)[first + c]);
      });
    };
    load_channels(all_scale, 1, scale);
    load_channels(all_bias, -0.0, bias);
  }

  alignas(64) W scale[kChannelsAtOnce], bias[kChannelsAtOnce];
};

// Rows of at least a vector each. They run along the channels, or else each lies within one.
template <class T>
struct Rows {
  const Wide<T>*sums, *scale, *bias;
  const T* residual;  // or null
  T* results;
  int64_t count, length, sum_pitch, pitch, channel_pitch;
};

template <bool kAlongChannels, class T, class Function>
[[gnu::noinline]] void finish_rows(Rows<T> rows, Function activate) {
  auto [sums, scale, bias, residual, results, count, length, sum_pitch, pitch, channel_pitch] =
      rows;
  const int64_t last = length - kLanes<T>;
  for (; count > 0; --count) {
    const Vector<T> factor = splat(*scale), term = splat(*bias);
    const auto affine = [&](int64_t i) {
      const Vector<T> value = kAlongChannels ? load(sums + i) * load(scale + i) + load(bias + i)
                                             : load(sums + i) * factor + term;
      return residual ? value + load(residual + i) : value;
    };
    // The last vector may overlap the one before, which may overwrite its operands.
    const Vector<T> end = affine(last);
    for (int64_t i = 0; i < last; i += kLanes<T>) store(results + i, activate(affine(i)));
    store(results + last, activate(end));
    sums += sum_pitch, results += pitch, scale += channel_pitch, bias += channel_pitch;
    if (residual) residual += pitch;
  }
}

template <class T>
void finish_rows(const Rows<T>& rows, bool along_channels, const Activation& activation) {
  with_activation(activation, [&]<class F>(F f) {
    const auto activate = [f](Vector<T> x) __attribute__((always_inline)) {
      if constexpr (sizeof(T) < 8 && std::is_same_v<F, activations::Silu>) return silu(x);
      if constexpr (sizeof(T) < 8 && std::is_same_v<F, activations::Gelu>) return gelu(x);
      return f(x);
    };
    along_channels ? finish_rows<true>(rows, activate) : finish_rows<false>(rows, activate);
  });
}

// The same for sums that are `step` apart along a row. They are transposed a strip at a time.
template <class T>
void transpose_and_finish(const Rows<T>& rows, int64_t step, bool along_channels,
                          const Activation& activation) {
  constexpr int64_t kCount = kLanes<T>, kLength = 8 * kCount, kPitch = kLength + kCount;
  alignas(64) Wide<T> strip[2 * kCount * kPitch];
  // The last strip in each direction also takes what would be too little for another.
  const auto share = [](int64_t left, int64_t usual) {
    return left < usual + kCount ? left : usual;
  };
  Rows<T> part = rows;
  part.sums = strip, part.sum_pitch = kPitch;
  for (int64_t row = 0; row < rows.count; row += part.count) {
    part.count = share(rows.count - row, kCount);
    for (int64_t i = 0; i < rows.length; i += part.length) {
      part.length = share(rows.length - i, kLength);
      copy_strided(rows.sums + row * rows.sum_pitch + i * step, strip,
                   {{part.count, rows.sum_pitch, kPitch}, {part.length, step, 1}});
      const int64_t channel = along_channels ? i : row, offset = row * rows.pitch + i;
      part.scale = rows.scale + channel, part.bias = rows.bias + channel;
      part.results = rows.results + offset;
      if (rows.residual) part.residual = rows.residual + offset;
      finish_rows(part, along_channels, activation);
    }
  }
}

// Folds into the width those axes that go on from it evenly in both of two views.
void join_rows(View& a, View& b) {
  for (int axis : {kHeight, kDepth, kOuter}) {
    const int64_t width = a.size[kWidth], count = a.size[axis];
    if (count == 1) continue;
    const auto continues = [&](const View& v) {
      return v.stride[axis] == width * v.stride[kWidth];
    };
    if (width > 1 && !(continues(a) && continues(b))) return;
    for (View* view : {&a, &b}) {
      if (width == 1) view->stride[kWidth] = view->stride[axis];
      view->size[kWidth] *= count, view->size[axis] = 1;
    }
  }
}

// One pass over the sums, whose arithmetic overlaps its waits for memory. The residual has the
// results' strides. False, with nothing done, if no vector fits the results.
template <class T>
bool finish(View sums, const Affine<Wide<T>>& affine, const void* residual,
            const Activation& activation, View results) {
  const bool along_channels = results.stride[kChannel] == 1 && results.size[kChannel] >= kLanes<T>;
  if (!along_channels && results.stride[kWidth] > 1) return false;
  join_rows(sums, results);
  const int along = along_channels ? kChannel : kWidth;
  if (results.stride[along] != 1 || results.size[along] < kLanes<T>) return false;
  const Index counts = with(results.size, along, 1);
  const int64_t step = sums.stride[along];
  int across = along_channels ? kWidth : kChannel;
  if (!along_channels && step == 1 && counts[kHeight] > 1) across = kHeight;
  for_each_index(with(counts, across, 1), [&](const Index& at) {
    const int64_t offset = dot(at, results.stride);
    const Rows<T> rows{.sums = static_cast<Wide<T>*>(sums.data) + dot(at, sums.stride),
                       .scale = affine.scale + at[kChannel],
                       .bias = affine.bias + at[kChannel],
                       .residual = residual ? static_cast<const T*>(residual) + offset : nullptr,
                       .results = static_cast<T*>(results.data) + offset,
                       .count = counts[across],
                       .length = results.size[along],
                       .sum_pitch = sums.stride[across],
                       .pitch = results.stride[across],
                       .channel_pitch = across == kChannel};
    step == 1 ? finish_rows(rows, along_channels, activation)
              : transpose_and_finish(rows, step, along_channels, activation);
  });
  return true;
}

// The same arithmetic for results that lie apart, or in short runs: on the sums, in whole vectors.
template <class W>
void finish_in_passes(const View& sums, const Affine<W>& affine, const View& residual,
                      const Activation& activation, const View& results) {
  View whole = sums;
  if (sums.stride[kChannel] == 1) {
    whole.size[kChannel] = round_up(sums.size[kChannel], kLanes<W>);
  } else {
    const int64_t span = dot(with(sums.size, kChannel, 1), sums.stride) - dot(kOnes, sums.stride);
    whole.size = {1, sums.size[kChannel], 1, 1, round_up(span + 1, kLanes<W>)};
    whole.stride[kWidth] = 1;
  }
  finish<W>(whole, affine, nullptr, residual.data ? Activation{} : activation, whole);
  if (residual.data) add(residual, sums);
  if (residual.data && activation) {
    finish<W>(whole, {{}, {}, 0, sums.size[kChannel]}, nullptr, activation, whole);
  }
  if (results.data != sums.data) copy(sums, results);
}

}  // namespace

Results::Results(const ConvProblem& p, const Operands& operands)
    : tensor_(p.pass == Pass::kBackwardWeight ? operands.w : operands.target()),
      activation_(p.epilogue.activation),
      group_axis_(p.pass == Pass::kBackwardWeight ? kOuter : kChannel),
      is_large_(is_large(tensor_)) {
  const auto like_tensor = [&](const void* data, const Index& stride) {
    return View{const_cast<void*>(data), tensor_.dtype, tensor_.size, stride};
  };
  const EpilogueData& data = operands.epilogue;
  scale_ = like_tensor(data.scale, with({}, kChannel, 1));
  bias_ = like_tensor(data.bias, with({}, kChannel, 1));
  residual_ = like_tensor(p.epilogue.accumulate ? tensor_.data : data.residual, tensor_.stride);
}

Results Results::part(int64_t group, int64_t groups) const {
  Results part = *this;
  for (View* view : {&part.tensor_, &part.scale_, &part.bias_, &part.residual_}) {
    if (view->data) *view = view->part(group_axis_, group, groups);
  }
  return part;
}

bool Results::can_hold_sums(int64_t channels) const {
  // `store` would run on over the neighbours of a last part with less than a vector of channels.
  const bool fills_vector =
      (channels - 1) % kChannelsAtOnce + 1 >= kVectorBytes / size_of(tensor_.dtype);
  return fills_vector && tensor_.stride[kChannel] == 1 && residual_.data != tensor_.data &&
         tensor_.dtype == wide_type(tensor_.dtype);
}

void Results::store(const Box& box, const View& all_sums) const {
  const Box kept = tensor_.inside(box), inside = box[kept];
  if (volume(kept.size) == 0) return;
  View sums = all_sums[kept];
  sums.stride[kChannel] = all_sums.stride[kChannel];  // which tells the layout, even of one channel
  const View results = tensor_[inside];
  const View residual = residual_.data ? residual_[inside] : View{};
  if (!scale_.data && !bias_.data && !activation_ && (!residual.data || group_axis_ == kOuter)) {
    if (residual.data) add(residual, sums);
    if (results.data != sums.data) copy(sums, results);
    return;
  }
  if (const int64_t channels = sums.size[kChannel]; channels > kChannelsAtOnce) {
    for (int64_t c = 0; c < channels; c += kChannelsAtOnce) {
      const Box part =
          Box{{}, sums.size}.along(kChannel, c, std::min(kChannelsAtOnce, channels - c));
      store(inside[part], {sums[part].data, sums.dtype, part.size, sums.stride});
    }
    return;
  }
  with_float_type(tensor_.dtype, [&]<class T>() {
    const Affine<Wide<T>> affine(scale_, bias_, inside.begin[kChannel], sums.size[kChannel]);
    if (!finish<T>(sums, affine, residual.data, activation_, results)) {
      finish_in_passes(sums, affine, residual, activation_, results);
    }
  });
}

void Results::list_lines(const Box& box, bool holds_sums, PrefetchQueue& queue) const {
  queue.clear();
  if (!is_large_) return;
  if (residual_.data) queue.append(residual_, box);
  if (!holds_sums && residual_.data != tensor_.data) queue.append(tensor_, box);
}

}  // namespace pyconv::cpu::PYCONV_ISA
