// One element of any windowed operation, straight from its definition. Each back end's generic
// kernel is a loop over these. Every element is gathered, so no two threads write to one place.
//
// `Machine` gives the back end's types Float16 and BFloat16, and:
//   rounded<T>(double)   a floating-point element
//   lane(), kLanes       which of the threads that share a weight's sum this is
//   sum_over_lanes(sum)  their total, in lane 0
//   should_stop()        whether to give up a long sum, as the run has been interrupted
#pragma once

#include "core/conv/element.h"
#include "core/elementwise/activation_functions.h"
#include "core/elementwise/conversion.h"
#include "core/generic/problem.h"

namespace pyconv {

// A place in the result, which moves through it in the order of its memory.
struct GenericCursor {
  int64_t at[GenericProblem::kRank];

  PYCONV_INLINE GenericCursor(const GenericProblem& p, int64_t index) {
    for (int axis : p.nesting) {
      at[axis] = index ? index % p.sizes[axis] : 0;
      if (index) index /= p.sizes[axis];
    }
  }
  PYCONV_INLINE void advance(const GenericProblem& p) {
    for (int axis : p.nesting) {
      if (++at[axis] < p.sizes[axis]) return;
      at[axis] = 0;
    }
  }
};

// The taps that may read element i of an axis: one of each window that covers it, and then, if the
// padding might repeat it, every tap of the windows that reach into the padding.
class Readers {
 public:
  Readers() = default;
  PYCONV_INLINE Readers(const Axis& axis, PaddingMode mode, int64_t i)
      : covering_(axis.outputs_covering(i)), count_(covering_.size()) {
    const int64_t widest = axis.before > axis.after ? axis.before : axis.after;
    if (mode == PaddingMode::kConstant || !widest || (i > widest && i < axis.input - 1 - widest)) {
      return;
    }
    inner_ = {axis.outputs_inside(0).begin, axis.outputs_inside(axis.kernel - 1).end};
    count_ += (axis.output - inner_.size()) * axis.kernel;
  }

  PYCONV_INLINE int64_t count() const { return count_; }
  // Sets the output and the tap of candidate k, and says whether it does read the element.
  PYCONV_INLINE bool find(const Axis& axis, PaddingMode mode, int64_t i, int64_t k, int64_t& o,
                          int64_t& t) const {
    if (k < covering_.size()) {
      o = covering_.begin + k;
      t = i - axis.source(o, 0);
      if (axis.dilation == 1) return true;
      return t % axis.dilation == 0 && (t /= axis.dilation, true);
    }
    o = (k - covering_.size()) / axis.kernel;
    t = (k - covering_.size()) % axis.kernel;
    if (o >= inner_.begin) o += inner_.size();
    const int64_t place = axis.source(o, t);
    return place != i && place < axis.input + axis.after &&
           padded_index(mode, place, axis.input) == i;
  }

 private:
  Range<int64_t> covering_, inner_;
  int64_t count_;
};

template <class Machine>
class GenericElement {
 public:
  PYCONV_INLINE GenericElement(const GenericProblem& p, const GenericCursor& cursor)
      : p_(p),
        outer_(cursor.at[0]),
        channel_(cursor.at[1]),
        place_{cursor.at[2], cursor.at[3], cursor.at[4], cursor.at[5]},
        tap_{cursor.at[6], cursor.at[7], cursor.at[8], cursor.at[9]} {}

  // `op` is the problem's, perhaps as a constant. False on finding a pooling index that lies
  // outside its window.
  PYCONV_INLINE bool make(GenericOp op) const {
    using enum GenericOp;
    if (op == kCheckIndices) return holds(index_at(place_));
    if (op == kForward || op == kBackwardData || op == kBackwardWeight) {
      convolve();
    } else if (op == kMax) {
      make_maximum();
    } else if (op == kAverage) {
      put(p_.y, own(p_.y, place_), average());
    } else if (op == kToColumns) {
      make_column();
    } else {
      collect(op);
    }
    return true;
  }

 private:
  using Operand = GenericProblem::Operand;
  struct Index {
    int64_t on[4];
  };

  // ---- Memory ----

  template <class Body>
  PYCONV_INLINE static auto with_type_of(const Operand& a, Body body) {
    return with_storage_type<typename Machine::Float16, typename Machine::BFloat16>(a.dtype, body);
  }
  template <class T>
  PYCONV_INLINE static T read(const Operand& a, int64_t offset) {
    return a.storage.read<T>(a.data, offset);
  }
  template <class T>
  PYCONV_INLINE static void write(const Operand& a, int64_t offset, T value) {
    a.storage.write(a.data, offset, value);
  }
  PYCONV_INLINE static double get(const Operand& a, int64_t offset) {
    const double stored =
        a.dtype == DType::kFloat32
            ? read<float>(a, offset)
            : with_type_of(a, [&]<class T>() { return to_double(read<T>(a, offset)); });
    return a.storage.negates(offset) ? -stored : stored;
  }
  PYCONV_INLINE void put(const Operand& a, int64_t offset, double value) const {
    if (p_.accumulate) value += get(a, offset);
    with_type_of(a, [&]<class T>() {
      if constexpr (std::is_integral_v<T>) {
        write(a, offset, saturated<T>(value));
      } else {
        write<T>(a, offset, Machine::template rounded<T>(value));
      }
    });
  }

  PYCONV_INLINE static int64_t dot(const int64_t* strides, const Index& i) {
    return strides[0] * i.on[0] + strides[1] * i.on[1] + strides[2] * i.on[2] +
           strides[3] * i.on[3];
  }
  PYCONV_INLINE static int64_t at(const Operand& a, int64_t outer, int64_t channel,
                                  const Index& i) {
    return outer * a.strides[0] + channel * a.strides[1] + dot(a.strides + 2, i);
  }
  // In this element's own plane.
  PYCONV_INLINE int64_t own(const Operand& a, const Index& i) const {
    return at(a, outer_, channel_, i);
  }
  PYCONV_INLINE int64_t index_at(const Index& output) const {
    return read<int64_t>(p_.indices, own(p_.indices, output));
  }

  // ---- Windows ----

  PYCONV_INLINE int64_t source(int a, int64_t output, int64_t tap) const {
    return padded_index(p_.padding.mode, p_.axes[a].source(output, tap), p_.axes[a].input);
  }
  // False if the tap holds the constant.
  PYCONV_INLINE bool find_source(const Index& output, const Index& tap, Index& input) const {
    for (int a = 0; a < 4; ++a) input.on[a] = source(a, output.on[a], tap.on[a]);
    return (input.on[0] | input.on[1] | input.on[2] | input.on[3]) >= 0;
  }
  PYCONV_INLINE Range<int64_t> taps_of(const Axis& axis, int64_t output) const {
    return p_.is_padded ? axis.taps_inside_padding(output) : axis.taps_inside(output);
  }
  PYCONV_INLINE int64_t flat(const Index& input) const {
    int64_t index = 0;
    for (int a = 0; a < 4; ++a) index = index * p_.axes[a].input + input.on[a];
    return index;
  }

  // Calls visit(is_inside, input, tap) for the taps of a window that count.
  template <class Visit>
  PYCONV_INLINE void for_each_tap(const Index& output, Visit visit) const {
    Range<int64_t> r[4];
    for (int a = 0; a < 4; ++a) r[a] = taps_of(p_.axes[a], output.on[a]);
    uint16_t visits = 0;
    PYCONV_ROLLED for (int64_t i = r[0].begin; i < r[0].end; ++i) {
      const int64_t layer = source(0, output.on[0], i);
      PYCONV_ROLLED for (int64_t j = r[1].begin; j < r[1].end; ++j) {
        const int64_t d = source(1, output.on[1], j);
        PYCONV_ROLLED for (int64_t k = r[2].begin; k < r[2].end; ++k) {
          const int64_t h = source(2, output.on[2], k);
          PYCONV_ROLLED for (int64_t l = r[3].begin; l < r[3].end; ++l) {
            if (++visits == 0 && Machine::should_stop()) return;
            const int64_t w = source(3, output.on[3], l);
            visit((layer | d | h | w) >= 0, Index{layer, d, h, w}, Index{i, j, k, l});
          }
        }
      }
    }
  }
  // Calls visit(output, tap) for the taps that read this element.
  template <class Visit>
  PYCONV_INLINE void for_each_reader(Visit visit) const {
    Readers readers[4];
    for (int a = 0; a < 4; ++a) readers[a] = Readers(p_.axes[a], p_.padding.mode, place_.on[a]);
    Index output, tap;
    uint16_t visits = 0;
    const auto reads = [&](int a, int64_t k) {
      return readers[a].find(p_.axes[a], p_.padding.mode, place_.on[a], k, output.on[a], tap.on[a]);
    };
    PYCONV_ROLLED for (int64_t i = 0; i < readers[0].count(); ++i) {
      if (!reads(0, i)) continue;
      PYCONV_ROLLED for (int64_t j = 0; j < readers[1].count(); ++j) {
        if (!reads(1, j)) continue;
        PYCONV_ROLLED for (int64_t k = 0; k < readers[2].count(); ++k) {
          if (!reads(2, k)) continue;
          PYCONV_ROLLED for (int64_t l = 0; l < readers[3].count(); ++l) {
            if (++visits == 0 && Machine::should_stop()) return;
            if (reads(3, l)) visit(output, tap);
          }
        }
      }
    }
  }

  // ---- Convolution. Each sum takes one part of each factor. ----

  PYCONV_INLINE double forward(int x_part, int w_part) const {
    const int64_t first = channel_ / p_.group_filters * p_.group_channels;
    const double constant = x_part ? 0 : p_.padding.value;
    BlockedSum<double> sum;
    for_each_tap(place_, [&](bool is_inside, const Index& input, const Index& tap) {
      const int64_t x = at(p_.x, outer_, first, input) + x_part * p_.x.part,
                    w = at(p_.w, channel_, 0, tap) + w_part * p_.w.part;
      PYCONV_ROLLED for (int64_t c = 0; c < p_.group_channels; ++c) {
        sum.add((is_inside ? get(p_.x, x + c * p_.x.strides[1]) : constant) *
                get(p_.w, w + c * p_.w.strides[1]));
      }
    });
    return sum.total();
  }

  PYCONV_INLINE double backward_data(int y_part, int w_part) const {
    const int64_t first = channel_ / p_.group_channels * p_.group_filters,
                  c = channel_ % p_.group_channels;
    BlockedSum<double> sum;
    for_each_reader([&](const Index& output, const Index& tap) {
      const int64_t y = at(p_.y, outer_, first, output) + y_part * p_.y.part,
                    w = at(p_.w, first, c, tap) + w_part * p_.w.part;
      PYCONV_ROLLED for (int64_t f = 0; f < p_.group_filters; ++f) {
        sum.add(get(p_.y, y + f * p_.y.strides[1]) * get(p_.w, w + f * p_.w.strides[0]));
      }
    });
    return sum.total();
  }

  PYCONV_INLINE double backward_weight(int y_part, int x_part) const {
    const int64_t c = outer_ / p_.group_filters * p_.group_channels + channel_;
    const double constant = x_part ? 0 : p_.padding.value;
    Range<int64_t> r[4];
    for (int a = 0; a < 4; ++a) {
      const Axis& axis = p_.axes[a];
      r[a] = p_.is_padded ? Range<int64_t>{0, axis.output} : axis.outputs_inside(place_.on[a]);
    }
    BlockedSum<double> sum;
    uint16_t visits = 0;
    PYCONV_ROLLED for (int64_t row = 0; row < p_.batch * r[0].size() * r[1].size() * r[2].size();
                       ++row) {
      if (sum.total() != sum.total()) break;  // a NaN is final
      const auto [outer, d, h] = unflatten(row, r[1].size(), r[2].size());
      const int64_t n = outer / r[0].size();
      Index output{r[0].begin + outer % r[0].size(), r[1].begin + d, r[2].begin + h}, input;
      PYCONV_ROLLED for (int64_t w = r[3].begin + Machine::lane(); w < r[3].end;
                         w += Machine::kLanes) {
        if (++visits == 0 && Machine::should_stop()) return 0;
        output.on[3] = w;
        const bool is_inside = find_source(output, place_, input);
        sum.add((is_inside ? get(p_.x, at(p_.x, n, c, input) + x_part * p_.x.part) : constant) *
                get(p_.y, at(p_.y, n, outer_, output) + y_part * p_.y.part));
      }
    }
    return Machine::sum_over_lanes(sum.total());
  }

  PYCONV_INLINE void convolve() const {
    const bool makes_y = p_.op == GenericOp::kForward,
               makes_w = p_.op == GenericOp::kBackwardWeight;
    const int parts = p_.is_complex ? 2 : 1;
    const Operand& result = makes_y ? p_.y : makes_w ? p_.w : p_.x;
    const double sign =
        makes_w || p_.conjugates_w ? -1 : 1;  // of the second factor's imaginary part
    double re = 0, im = 0;
    PYCONV_ROLLED for (int i = 0; i < parts * parts; ++i) {
      const int a = i % 2, b = i / 2;
      const double sum = makes_y   ? forward(a, b)
                         : makes_w ? backward_weight(a, b)
                                   : backward_data(a, b);
      if (a == b) re += b ? -sign * sum : sum;
      if (a != b) im += b ? sign * sum : sum;
    }
    if (makes_w && Machine::lane() != 0) return;
    if (makes_w && p_.conjugates_w) im = -im;

    if (p_.scale.data) {
      const int64_t offset = channel_ * p_.scale.strides[0];
      const double c = get(p_.scale, offset),
                   d = p_.is_complex ? get(p_.scale, offset + p_.scale.part) : 0;
      const double scaled = re * c - im * d;
      im = im * c + re * d;
      re = scaled;
    }
    PYCONV_ROLLED for (int part = 0; part < parts; ++part) {
      double value = part ? im : re;
      if (p_.bias.data) value += get(p_.bias, channel_ * p_.bias.strides[0] + part * p_.bias.part);
      if (p_.residual.data)
        value += get(p_.residual, own(p_.residual, place_) + part * p_.residual.part);
      put(result, own(result, place_) + part * result.part, activate(p_.activation, value));
    }
  }

  // ---- Pooling ----

  // The first of equal maxima, or the last NaN. The constant has the index -1.
  PYCONV_INLINE double maximum(const Operand& image, const Index& output, int64_t& index) const {
    double most = 0;
    bool is_first = true;
    for_each_tap(output, [&](bool is_inside, const Index& input, const Index&) {
      const double value = is_inside ? get(image, own(image, input)) : p_.padding.value;
      if (value > most || value != value || is_first) {
        most = value;
        index = is_inside ? flat(input) : -1;
      }
      is_first = false;
    });
    return most;
  }

  PYCONV_INLINE void make_maximum() const {
    int64_t index = -1;
    const double most = maximum(p_.x, place_, index);
    if (p_.indices.data) write(p_.indices, own(p_.indices, place_), index);
    if (p_.y.data) put(p_.y, own(p_.y, place_), most);
  }

  // The first of the window's taps on an axis that reads input i, or -1.
  PYCONV_INLINE int64_t first_tap(int a, int64_t output, int64_t i) const {
    const Range<int64_t> taps = taps_of(p_.axes[a], output);
    PYCONV_ROLLED for (int64_t t = taps.begin; t < taps.end; ++t) {
      if (source(a, output, t) == i) return t;
    }
    return -1;
  }

  // Whether a tap of this element's window has that index.
  PYCONV_INLINE bool holds(int64_t index) const {
    bool has_constant = false, has_pixel = index >= 0;
    uint64_t rest = index;
    PYCONV_ROLLED for (int a = 3; a >= 0; --a) {
      const int64_t input = index == -1 ? -1 : int64_t(rest % p_.axes[a].input);
      const bool is_read = first_tap(a, place_.on[a], input) >= 0;
      has_constant |= is_read;
      has_pixel &= is_read;
      rest /= p_.axes[a].input;
    }
    return index == -1 ? has_constant : has_pixel && rest == 0;
  }

  // Whether this element wins the window, and `tap` is the first that reads it.
  PYCONV_INLINE bool wins(const Index& output, const Index& tap) const {
    int64_t winner = -1;
    p_.indices.data ? void(winner = index_at(output)) : void(maximum(p_.w, output, winner));
    if (winner != flat(place_)) return false;
    PYCONV_ROLLED for (int a = 0; a < 4 && p_.is_padded; ++a) {
      if (first_tap(a, output.on[a], place_.on[a]) != tap.on[a]) return false;
    }
    return true;
  }

  PYCONV_INLINE double divisor(const Index& output) const {
    if (p_.divisor) return p_.divisor;
    int64_t count = 1;
    for (int a = 0; a < 4; ++a) {
      const Axis& axis = p_.axes[a];
      count *= (p_.exclude_padding ? axis.taps_inside(output.on[a])
                                   : axis.taps_inside_padding(output.on[a]))
                   .size();
    }
    return count;
  }

  PYCONV_INLINE double average() const {
    BlockedSum<double> sum;
    for_each_tap(place_, [&](bool is_inside, const Index& input, const Index&) {
      sum.add(is_inside ? get(p_.x, own(p_.x, input)) : p_.padding.value);
    });
    return sum.total() / divisor(place_);
  }

  // ---- Patches, and the gradients of pooling ----

  PYCONV_INLINE void make_column() const {
    const int64_t offset = own(p_.y, place_) + dot(p_.y.strides + 6, tap_);
    Index input;
    const bool is_inside = find_source(place_, tap_, input);
    if (!is_inside || p_.x.storage.has_signs()) {
      return put(p_.y, offset, is_inside ? get(p_.x, own(p_.x, input)) : p_.padding.value);
    }
    with_type_of(p_.y, [&]<class T>() { write(p_.y, offset, read<T>(p_.x, own(p_.x, input))); });
  }

  // Adds up what the windows that read this element give to it. Integers wrap.
  PYCONV_INLINE void collect(GenericOp op) const {
    const DType dtype = p_.x.dtype;
    BlockedSum<double> sum;
    uint64_t whole = 0;
    for_each_reader([&](const Index& output, const Index& tap) {
      int64_t offset = own(p_.y, output);
      if (op == GenericOp::kFromColumns) offset += dot(p_.y.strides + 6, tap);
      if (dtype == DType::kInt64) return void(whole += read<uint64_t>(p_.y, offset));
      if (dtype == DType::kInt32) return void(whole += read<uint32_t>(p_.y, offset));
      if (op == GenericOp::kMaxBackward && !wins(output, tap)) return;
      const double value = get(p_.y, offset);
      sum.add(op == GenericOp::kAverageBackward ? value / divisor(output) : value);
    });
    const int64_t offset = own(p_.x, place_);
    if (dtype == DType::kInt64) {
      write(p_.x, offset, whole);
    } else if (dtype == DType::kInt32) {
      write(p_.x, offset, uint32_t(whole));
    } else {
      put(p_.x, offset, sum.total());
    }
  }

  const GenericProblem& p_;
  int64_t outer_, channel_;
  Index place_, tap_;
};

}  // namespace pyconv
