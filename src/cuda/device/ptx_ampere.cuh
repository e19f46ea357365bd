// The part of ptx.cuh that needs sm_80 or later.
#pragma once

namespace pyconv::cuda::ptx {

// Opens a kernel that the planner never chooses for Turing, so that it has no code there.
PYCONV_DEVICE void assume_ampere() {}

// ---- Numbers ----

// Two floats rounded to nearest, `low` in the low half.
PYCONV_DEVICE uint32_t to_pair(Float16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

PYCONV_DEVICE uint32_t to_pair(BFloat16, float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Rounds to nearest with 10 mantissa bits. Tensor cores would truncate.
PYCONV_DEVICE float to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return __uint_as_float(bits);
}

// The larger, or NaN if either is.
PYCONV_DEVICE float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

PYCONV_DEVICE uint32_t max_nan(Float16, uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

PYCONV_DEVICE uint32_t max_nan(BFloat16, uint32_t a, uint32_t b) {
  uint32_t pair;
  asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

// ---- Shared memory ----

// Starts copying 16 bytes from global to shared memory; or writing zeros, unless `valid`.
PYCONV_DEVICE void copy_async(uint32_t target, const void* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(valid ? 16 : 0));
}

PYCONV_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's `kPending` latest groups of copies.
template <int kPending>
PYCONV_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// ---- Tensor cores: d (16 by 8) += a (16 by 32 bytes) b (32 bytes by 8), across a warp ----

#define PYCONV_MMA(T, shape_and_types)                                                    \
  PYCONV_DEVICE void mma(T, float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) { \
    asm("mma.sync.aligned." shape_and_types                                               \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                \
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                  \
  }
PYCONV_MMA(Float16, "m16n8k16.row.col.f32.f16.f16.f32")
PYCONV_MMA(BFloat16, "m16n8k16.row.col.f32.bf16.bf16.f32")
PYCONV_MMA(float, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef PYCONV_MMA

// The same with a depth of 8 doubles, which Hopper does in one instruction at twice the rate.
PYCONV_DEVICE void mma(double* d, const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[i % 2 * 2]), "+d"(d[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(i < 2 ? b0 : b1));
  }
#endif
}

}  // namespace pyconv::cuda::ptx
