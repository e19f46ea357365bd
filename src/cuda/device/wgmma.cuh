// Hopper's asynchronous matrix instructions: d (64 by N) += a (64 by 32 bytes) b (32 bytes by N),
// across a warpgroup. Only sources compiled for sm_90a may include this.
#pragma once

#include "cuda/device/ptx.cuh"

namespace pyconv::cuda::ptx {

// Describes a tile of 128-byte rows with the 128-byte swizzle. If its rows run along M or N, not
// along K, a wider tile continues in another panel `panel_bytes` further on.
PYCONV_DEVICE uint64_t matrix_descriptor(uint32_t address, uint32_t panel_bytes) {
  constexpr uint64_t kEightRows = 1024, kSwizzle128 = 1;
  return (address >> 4 & 0x3fff) | panel_bytes >> 4 << 16 | kEightRows >> 4 << 32 |
         kSwizzle128 << 62;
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

// clang-format off
#define PYCONV_D8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                     "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define PYCONV_OPERANDS_16 PYCONV_D8(0)
#define PYCONV_OPERANDS_32 PYCONV_OPERANDS_16, PYCONV_D8(8)
#define PYCONV_OPERANDS_64 PYCONV_OPERANDS_32, PYCONV_D8(16), PYCONV_D8(24)
#define PYCONV_OPERANDS_128 PYCONV_OPERANDS_64, PYCONV_D8(32), PYCONV_D8(40), PYCONV_D8(48), PYCONV_D8(56)
#define PYCONV_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PYCONV_NAMES_32 PYCONV_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PYCONV_NAMES_64 PYCONV_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23" \
                                        ", %24, %25, %26, %27, %28, %29, %30, %31"
#define PYCONV_NAMES_128 PYCONV_NAMES_64 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// `a` comes from registers, laid out as for mma, and the rows of `b` run along K. The i are the
// numbers of the operands that follow the accumulators.
#define PYCONV_WGMMA_FROM_REGISTERS(N, T, k_and_types, tail, i0, i1, i2, i3, i4, i5)               \
  PYCONV_DEVICE void wgmma(T, float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b, bool add) {   \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %" #i5 ", 0;"                                 \
                 " wgmma.mma_async.sync.aligned.m64n" #N k_and_types " {" PYCONV_NAMES_##N "},"    \
                 " {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", add, 1, 1" tail "; }"       \
                 : PYCONV_OPERANDS_##N                                                             \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{add}));             \
  }

// Both come from shared memory, with rows that run along K or, if transposed, across it.
#define PYCONV_WGMMA_FROM_SHARED(N, T, k_and_types, i0, i1, i2, ...)                               \
  template <bool kTransposed>                                                                      \
  PYCONV_DEVICE void wgmma(T, float (&d)[N / 2], uint64_t a, uint64_t b) {                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N k_and_types " {" PYCONV_NAMES_##N "},"     \
                 " %" #i0 ", %" #i1 ", 1, 1, 1, %" #i2 ", %" #i2 ";"                               \
                 : PYCONV_OPERANDS_##N : "l"(a), "l"(b), "n"(int{kTransposed}));                   \
  }

#define PYCONV_WGMMA(N, ...)                                                                       \
  PYCONV_WGMMA_FROM_REGISTERS(N, float, "k8.f32.tf32.tf32", "", __VA_ARGS__)                       \
  PYCONV_WGMMA_FROM_REGISTERS(N, Float16, "k16.f32.f16.f16", ", 0", __VA_ARGS__)                   \
  PYCONV_WGMMA_FROM_REGISTERS(N, BFloat16, "k16.f32.bf16.bf16", ", 0", __VA_ARGS__)                \
  PYCONV_WGMMA_FROM_SHARED(N, Float16, "k16.f32.f16.f16", __VA_ARGS__)                             \
  PYCONV_WGMMA_FROM_SHARED(N, BFloat16, "k16.f32.bf16.bf16", __VA_ARGS__)

PYCONV_WGMMA(16, 8, 9, 10, 11, 12, 13)
PYCONV_WGMMA(32, 16, 17, 18, 19, 20, 21)
PYCONV_WGMMA(64, 32, 33, 34, 35, 36, 37)
PYCONV_WGMMA(128, 64, 65, 66, 67, 68, 69)
// clang-format on

}  // namespace pyconv::cuda::ptx
