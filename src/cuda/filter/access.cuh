// How the filters' kernels reach x, w and y, which have any strides and types.
#pragma once

#include "core/filter/epilogue.h"
#include "cuda/device/hints.cuh"
#include "cuda/device/machine.cuh"

namespace pyconv::cuda::filter {

template <class Body>
PYCONV_DEVICE decltype(auto) with_type(DType dtype, Body body) {
  return with_filter_type<Float16, BFloat16>(dtype, body);
}

// Whether the planner ever takes an array of T through arithmetic in W.
template <class W, class T>
inline constexpr bool kHolds = sizeof(W) == 8 || sizeof(T) <= 2 || std::is_same_v<T, W>;

template <class W>
PYCONV_DEVICE W read(DType dtype, const void* data, int64_t offset) {
  return with_type(dtype,
                   [&]<class T>() { return value_of<W>(static_cast<const T*>(data)[offset]); });
}

// Out of line, as only the edges of an array need it.
static __device__ __noinline__ int64_t index_outside(PaddingMode mode, int64_t i, int64_t length) {
  // Most padding lies within one length of an end, where it takes no division.
  const int64_t past = i < 0 ? -i : i - (length - 1);
  if (past >= length || mode == PaddingMode::kReplicate) return padded_index(mode, i, length);
  const int64_t inward = past - (mode != PaddingMode::kReflect);
  return (i < 0) == (mode != PaddingMode::kCircular) ? inward : length - 1 - inward;
}

// -1 if the element holds the constant.
PYCONV_DEVICE int64_t index_in_x(const FilterAxis& axis, int64_t i) {
  if (uint64_t(i) >= uint64_t(axis.input)) [[unlikely]]
    return axis.mode == PaddingMode::kConstant ? -1 : index_outside(axis.mode, i, axis.input);
  return i;
}

// An element of the padded x, or of y.
struct Cell {
  int64_t offset;
  bool is_outside;  // it holds the constant; or it is past the end of y

  PYCONV_DEVICE void move_in_x(const FilterAxis& axis, int64_t i) {
    if (uint64_t(i) >= uint64_t(axis.input)) [[unlikely]] {
      i = axis.mode == PaddingMode::kConstant ? -1 : index_outside(axis.mode, i, axis.input);
      is_outside |= i < 0;
    }
    offset += i * axis.x_stride;
  }
  PYCONV_DEVICE void move_in_y(const FilterAxis& axis, int64_t o) {
    is_outside |= o >= axis.output;
    offset += o * axis.y_stride;
  }
};

// Reads several elements of the padded x, with all the loads in flight at once.
template <class W, int kCount>
PYCONV_DEVICE void gather(const FilterProblem& p, const void* x, const Cell (&cells)[kCount],
                          W (&values)[kCount]) {
  with_type(p.x_type, [&]<class T>() {
    T stored[kCount] = {};
#pragma unroll
    for (int i = 0; kHolds<W, T> && i < kCount; ++i) {
      if (!cells[i].is_outside) stored[i] = static_cast<const T*>(x)[cells[i].offset];
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = cells[i].is_outside ? W(p.padding_value) : value_of<W>(stored[i]);
    }
  });
}

// Out of line, for the types and epilogues that have no faster way.
static __device__ __noinline__ void store_any(const FilterProblem& p, void* y, int64_t offset,
                                              double result) {
  store_result<Machine>(p, y, offset, result);
}

// Calls body.operator()<T>(put), where put(y, result) stores a W in an element of y. T is that
// element's type or, as integers wrap, the unsigned one of its size. It is std::byte if there is an
// epilogue, or if the type is rare in this arithmetic.
template <class W>
PYCONV_DEVICE void with_store(const FilterProblem& p, auto body) {
  const auto store_as = [&]<class T>(T) {
    const W nudge = nudge_of(p);
    body.template operator()<T>([&](T* y, W result) {
      if constexpr (Whole<T>) {
        *y = truncated<T>(result * nudge);
      } else {
        *y = narrow<T>(result);
      }
    });
  };
  const auto is = [&](auto... types) {
    return p.epilogue.is_plain() && ((p.y_type == types) || ...);
  };
  if (is(p.wide)) return store_as(W{});
  if (is(DType::kUInt8, DType::kInt8)) return store_as(uint8_t{});
  if (is(DType::kUInt16, DType::kInt16)) return store_as(uint16_t{});
  if constexpr (sizeof(W) == 4) {
    if (is(DType::kFloat16)) return store_as(Float16{});
    if (is(DType::kBFloat16)) return store_as(BFloat16{});
    if (is(DType::kBool)) return store_as(Bool{});
  } else {
    if (is(DType::kUInt32, DType::kInt32)) return store_as(uint32_t{});
    if (is(DType::kInt64)) return store_as(int64_t{});
    if (is(DType::kFloat32)) return store_as(float{});
  }
  body.template operator()<std::byte>([&](void* y, W result) { store_any(p, y, 0, result); });
}

// Stores the results whose cells are not outside.
template <int kCount>
PYCONV_DEVICE void scatter(const FilterProblem& p, void* y, const Cell (&cells)[kCount],
                           const double (&results)[kCount]) {
  const auto for_each = [&](auto store) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (!cells[i].is_outside) store(cells[i].offset, results[i]);
    }
  };
  if (p.y_type == DType::kFloat32 && p.epilogue.is_plain()) {
    for_each([&](int64_t offset, double result) { static_cast<float*>(y)[offset] = result; });
  } else if (p.y_type == DType::kFloat64 && p.epilogue.is_plain()) {
    for_each([&](int64_t offset, double result) { static_cast<double*>(y)[offset] = result; });
  } else {
    for_each([&](int64_t offset, double result) { store_any(p, y, offset, result); });
  }
}

}  // namespace pyconv::cuda::filter
