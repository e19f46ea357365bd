// How the CPU's threads share a call's memory cap with its scratch. Each thread works in a tile of
// its own. The size of that depends on the cap alone, so no result depends on the number of
// threads, and only as many of them take part as the cap has tiles for.
#pragma once

#include <algorithm>

#include "core/plan/device.h"

namespace pyconv {

inline constexpr size_t kTileBytes = 4 << 20;  // unless the cap is small
// Every kernel can make do with this, which is a frame of the thread's stack and not an allocation.
inline constexpr size_t kStackTileBytes = 32 << 10;

inline constexpr size_t kFirstForScratch = 256 << 10, kLargestShare = 16 * kTileBytes;

// What a cap sets aside for tiles. They also get what the scratch leaves of the rest.
inline size_t share_for_tiles(size_t cap) {
  return std::min({cap - std::min(cap, kFirstForScratch), cap / 2, kLargestShare});
}

// The least cap that leaves so much for the scratch.
inline size_t cap_for_scratch(const Device& device, size_t scratch) {
  const bool shares = device.type == PYCONV_CPU && scratch > kFirstForScratch;
  return scratch + (shares ? std::min(scratch, kLargestShare) : 0);
}

// The size of a tile, such that the share holds four or more.
inline size_t tile_size_for(size_t share) {
  constexpr size_t kGranule = 16 << 10;
  return std::clamp(share / 4 / kGranule * kGranule, kStackTileBytes, kTileBytes);
}

// The CPU, as a device whose tiles have this size, and so much room in all.
inline Device cpu_with_tiles(size_t size, size_t room) {
  constexpr size_t kAnyNumber = 1 << 20;
  Device cpu = kCpu;
  cpu.shared_bytes = size;
  cpu.multiprocessors = size > kStackTileBytes ? std::min(room / size, kAnyNumber) : kAnyNumber;
  return cpu;
}

// The most that the tiles of a run take from the cap.
inline size_t bytes_of_tiles(const Device& device, int threads) {
  const size_t size = device.type == PYCONV_CPU ? device.shared_bytes : 0;
  return size > kStackTileBytes ? size * std::min(threads, device.multiprocessors) : 0;
}

}  // namespace pyconv
