// The functions of ptx_ampere.cuh, from the instructions of sm_75.
#pragma once

namespace pyconv::cuda::ptx {

PYCONV_DEVICE void assume_ampere() {
  __trap();
  __builtin_unreachable();
}

// ---- Numbers ----

PYCONV_DEVICE uint32_t to_pair(Float16, float low, float high) {
  uint32_t pair;
  asm("{ .reg .f16 low, high;"
      "  cvt.rn.f16.f32 low, %1;"
      "  cvt.rn.f16.f32 high, %2;"
      "  mov.b32 %0, {low, high}; }"
      : "=r"(pair)
      : "f"(low), "f"(high));
  return pair;
}

PYCONV_DEVICE uint32_t to_pair(BFloat16, float low, float high) {
  const auto round = [](float value) {  // ties go to even
    const uint32_t bits = __float_as_uint(value);
    return isnan(value) ? 0x7fff0000 : bits + 0x7fff + (bits >> 16 & 1);
  };
  return __byte_perm(round(low), round(high), 0x7632);
}

PYCONV_DEVICE float2 from_pair(Float16, uint32_t pair) {
  return {to_float({uint16_t(pair)}), to_float({uint16_t(pair >> 16)})};
}

PYCONV_DEVICE float2 from_pair(BFloat16, uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

PYCONV_DEVICE float max_nan(float a, float b) {
  return isnan(a) || isnan(b) ? __uint_as_float(0x7fffffff) : fmaxf(a, b);
}

template <class T>
PYCONV_DEVICE uint32_t max_nan(T, uint32_t a, uint32_t b) {
  const float2 p = from_pair(T{}, a), q = from_pair(T{}, b);
  return to_pair(T{}, max_nan(p.x, q.x), max_nan(p.y, q.y));
}

// ---- Shared memory: a copy passes through registers, and leaves nothing to wait for ----

PYCONV_DEVICE void copy_async(uint32_t target, const void* source, bool valid) {
  uint4 chunk{};
  asm volatile(
      "{ .reg .pred valid;"
      "  setp.ne.b32 valid, %6, 0;"
      "  @valid ld.global.nc.L2::128B.v4.b32 {%0, %1, %2, %3}, [%5];"
      "  st.shared.v4.b32 [%4], {%0, %1, %2, %3}; }"
      : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
      : "r"(target), "l"(source), "r"(int{valid}));
}

PYCONV_DEVICE void commit_copies() { asm volatile("" ::: "memory"); }

template <int kPending>
PYCONV_DEVICE void wait_for_copies() {}

// ---- Tensor cores, which take only float16, at half the depth ----

PYCONV_DEVICE void mma(Float16, float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
  }
}

// Lane 4 r + i holds part i of the depth, of rows r and r + 8 of a and of column r of b. Its sums
// are those rows' columns 2 i and 2 i + 1. add(sum, a, b) adds the products of two registers.
template <class Real, class Word, class Add>
PYCONV_DEVICE void mma_by_shuffles(Real* d, const Word (&a)[4], Word b0, Word b1, Add add) {
#pragma unroll 1
  for (int part = 0; part < 4; ++part) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Word rows[2], columns[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        rows[i] = __shfl_sync(~0u, a[2 * half + i], part, 4);
        columns[i] = __shfl_sync(~0u, half ? b1 : b0, 4 * (threadIdx.x % 4 * 2 + i) + part);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) add(d[i], rows[i / 2], columns[i % 2]);
    }
  }
}

PYCONV_DEVICE void mma(BFloat16, float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  mma_by_shuffles(d, a, b0, b1, [](float& sum, uint32_t row, uint32_t column) {
    const float2 p = from_pair(BFloat16{}, row), q = from_pair(BFloat16{}, column);
    sum = fmaf(p.y, q.y, fmaf(p.x, q.x, sum));
  });
}

PYCONV_DEVICE void mma(double* d, const double (&a)[4], double b0, double b1) {
  mma_by_shuffles(d, a, b0, b1, [](double& sum, double p, double q) { sum = fma(p, q, sum); });
}

// ---- TF32, which the planner never chooses for this card ----

PYCONV_DEVICE float to_tf32(float value) { return assume_ampere(), value; }

PYCONV_DEVICE void mma(float, float*, const uint32_t (&)[4], uint32_t, uint32_t) {
  assume_ampere();
}

}  // namespace pyconv::cuda::ptx
