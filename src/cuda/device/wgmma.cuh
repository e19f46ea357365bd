// Hopper's asynchronous matrix instructions: d (64 by N) += a (64 by 32 bytes) b (32 bytes by N),
// across a warpgroup. Only sources compiled for sm_90a may include this.
#pragma once

#include "cuda/device/matrix_descriptor.h"
#include "cuda/device/ptx.cuh"

namespace pyconv::cuda::ptx {

PYCONV_DEVICE uint64_t bits_of(MatrixDescriptor matrix) {
  uint64_t bits;
  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(matrix.low), "r"(matrix.high));
  return bits;
}

PYCONV_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
PYCONV_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
PYCONV_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving the use of a register across this point.
PYCONV_DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
PYCONV_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class Word, int kCount>
PYCONV_DEVICE void pin(Word (&words)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(words[i]);
}

// clang-format off
#define PYCONV_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define PYCONV_D16(i) PYCONV_D8(i), PYCONV_D8(i + 8)
#define PYCONV_OPERANDS_32 PYCONV_D16(0)
#define PYCONV_OPERANDS_64 PYCONV_OPERANDS_32, PYCONV_D16(16)
#define PYCONV_OPERANDS_96 PYCONV_OPERANDS_64, PYCONV_D16(32)
#define PYCONV_OPERANDS_128 PYCONV_OPERANDS_96, PYCONV_D16(48)
#define PYCONV_OPERANDS_192 PYCONV_OPERANDS_128, PYCONV_D16(64), PYCONV_D16(80)
#define PYCONV_OPERANDS_256 PYCONV_OPERANDS_192, PYCONV_D16(96), PYCONV_D16(112)
#define PYCONV_NAMES_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define PYCONV_NAMES_64 PYCONV_NAMES_32 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PYCONV_NAMES_96 PYCONV_NAMES_64 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define PYCONV_NAMES_128 PYCONV_NAMES_96 \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PYCONV_NAMES_192 PYCONV_NAMES_128 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PYCONV_NAMES_256 PYCONV_NAMES_192 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

// TF32, with `a` in registers as for mma, and the rows of `b` along K. The i are the numbers of the
// operands that follow the accumulators.
#define PYCONV_WGMMA_FROM_REGISTERS(N, i0, i1, i2, i3, i4, i5)                                     \
  PYCONV_DEVICE void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], MatrixDescriptor b,       \
                           bool add = true) {                                                      \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i5 ", 0;"                                 \
                 " wgmma.mma_async.sync.aligned.m64n" #N "k8.f32.tf32.tf32 {" PYCONV_NAMES_##N "}," \
                 " {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", add, 1, 1; }"               \
                 : PYCONV_OPERANDS_##N                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(bits_of(b)), "r"(int{add}));    \
  }

// Both come from shared memory, with rows that run along K or, if 16-bit and transposed, across it.
#define PYCONV_WGMMA_FROM_SHARED(N, T, k_and_types, tail, i0, i1, i2, ...)                         \
  template <bool kTransposedA = false, bool kTransposedB = false>                                  \
  PYCONV_DEVICE void wgmma(T, float (&d)[N / 2], MatrixDescriptor a, MatrixDescriptor b,           \
                           bool add = true) {                                                      \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i2 ", 0;"                                 \
                 " wgmma.mma_async.sync.aligned.m64n" #N k_and_types " {" PYCONV_NAMES_##N "},"    \
                 " %" #i0 ", %" #i1 ", add, 1, 1" tail "; }"                                       \
                 : PYCONV_OPERANDS_##N                                                             \
                 : "l"(bits_of(a)), "l"(bits_of(b)), "r"(int{add}), "n"(int{kTransposedA}),        \
                   "n"(int{kTransposedB}));                                                        \
  }

#define PYCONV_WGMMA(N, i0, i1, i2, i3, i4, i5)                                                    \
  PYCONV_WGMMA_FROM_REGISTERS(N, i0, i1, i2, i3, i4, i5)                                           \
  PYCONV_WGMMA_FROM_SHARED(N, float, "k8.f32.tf32.tf32", "", i0, i1, i2)                           \
  PYCONV_WGMMA_FROM_SHARED(N, Float16, "k16.f32.f16.f16", ", %" #i3 ", %" #i4, i0, i1, i2)         \
  PYCONV_WGMMA_FROM_SHARED(N, BFloat16, "k16.f32.bf16.bf16", ", %" #i3 ", %" #i4, i0, i1, i2)

PYCONV_WGMMA(32, 16, 17, 18, 19, 20, 21)
PYCONV_WGMMA(64, 32, 33, 34, 35, 36, 37)
PYCONV_WGMMA(96, 48, 49, 50, 51, 52, 53)
PYCONV_WGMMA(128, 64, 65, 66, 67, 68, 69)
PYCONV_WGMMA(192, 96, 97, 98, 99, 100, 101)
PYCONV_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace pyconv::cuda::ptx
