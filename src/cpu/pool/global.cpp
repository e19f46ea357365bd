// Average pooling whose one window is the whole plane, in channels-first memory:
//
//   y[plane] = sum(x[plane]) / divisor        dx[plane, i] = dy[plane] / divisor
//
// Planes are contiguous, so lanes run along them and nothing is transposed. A task is a plane, of
// at least a vector's length.
#include "cpu/pool/pool.h"
#include "cpu/simd.h"
#include "cpu/threads.h"

namespace pyconv::cpu::PYCONV_ISA {
namespace {

template <class T>
double sum(const T* x, int64_t length) {
  constexpr int64_t kCount = kLanes<T>, kBlock = 256 * kCount;
  Vector<T> lane;
  for (int i = 0; i < kCount; ++i) lane[i] = i;
  // The elements beyond a whole number of vectors are taken first.
  int64_t i = length % kCount;
  Vector<T> even = lane < Wide<T>(int(i)) ? load(x) : Vector<T>{};
  double total = 0;
  for (; i < length; even = Vector<T>{}) {
    const int64_t end = std::min(i + kBlock, length);
    Vector<T> odd{};
    for (; i + kCount < end; i += 2 * kCount) {
      even += load(x + i);
      odd += load(x + i + kCount);
    }
    for (; i < end; i += kCount) even += load(x + i);
    total += sum_of_lanes(even + odd);
  }
  return total;
}

}  // namespace

bool is_global_average(const PoolProblem& p) {
  const auto covers = [](const Axis& axis) {
    return axis.output == 1 && axis.taps_inside(0).size() == axis.input;
  };
  return (p.op == PoolOp::kAverage || p.op == PoolOp::kAverageBackward) &&
         p.order == Order::kChannelsFirst &&
         p.window.inputs() * size_of(wide_type(p.dtype)) >= kVectorBytes &&
         std::ranges::all_of(p.window.axes, covers);
}

void average_globally(const PoolProblem& p, const PoolData& data) {
  const int64_t length = p.window.inputs();
  const double divisor = divisor_of(p, {});
  with_float_type(p.dtype, [&]<class T>() {
    parallel_for(
        p.batch * p.channels, 0.05 * sizeof(T) * length,
        [&](int64_t begin, int64_t end, std::byte*) {
          if (p.op == PoolOp::kAverage) {
            for (int64_t plane = begin; plane < end; ++plane) {
              static_cast<T*>(data.y)[plane] =
                  narrow<T>(sum(static_cast<const T*>(data.x) + plane * length, length) / divisor);
            }
            return;
          }
          Wide<T> shares[256];
          for (int64_t first = begin; first < end; first += std::ssize(shares)) {
            const int64_t planes = std::min(std::ssize(shares), end - first);
            for (int64_t i = 0; i < planes; ++i)
              shares[i] = widen(static_cast<const T*>(data.dy)[first + i]) / Wide<T>(divisor);
            copy_strided(shares, static_cast<T*>(data.dx) + first * length,
                         {{planes, 1, length}, {length, 0, 1}}, p.accumulate);
          }
        });
  });
}

}  // namespace pyconv::cpu::PYCONV_ISA
