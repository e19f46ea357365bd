// AMX's instructions. They are written out because GCC's intrinsics take no template argument for a
// register, and do not tell the compiler which memory they read.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>

#include "cpu/types.h"

namespace pyconv::cpu::PYCONV_ISA::amx {

// Linux keeps the registers from a process until it asks for them.
inline bool is_usable() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = __builtin_cpu_supports("amx-bf16") &&
                              syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

struct alignas(64) Shapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

PYCONV_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
PYCONV_INLINE void release() { asm volatile("tilerelease"); }

template <int kTile>
PYCONV_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}

template <int kTile>
PYCONV_INLINE void load_tile(const void* data, int64_t pitch_bytes) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(data), "r"(pitch_bytes), "i"(kTile) : "memory");
}

template <int kTile>
PYCONV_INLINE void store_tile(void* data, int64_t pitch_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(data), "r"(pitch_bytes), "i"(kTile) : "memory");
}

template <int kSums, int kLeft, int kRight>
PYCONV_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kLeft), "i"(kRight));
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
