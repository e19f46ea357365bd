// Threads, and the tiles in which they work (core/plan/tiles.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "core/plan/tiles.h"

namespace pyconv::cpu {

// The bytes in each thread's tile, for any kernel's problem.
inline int64_t tile_size(const auto& problem) { return problem.device.shared_bytes; }

inline constexpr char kTileIsTooSmall[] = "it needs a larger tile than workspace_mb allows";

// Calls body(begin, end, tile) on ranges that together cover [0, count) once. `tile` is the calling
// thread's own, and aligned like a workspace. `cost` is about how many nanoseconds an item
// takes; small jobs stay on one thread. How the ranges fall depends on the thread count, so no
// result may depend on it. The body must not throw. Fails if the run is interrupted.
using RangeBody = std::function<void(int64_t begin, int64_t end, std::byte* tile)>;
void run_in_parallel(int64_t count, double cost, const RangeBody& body);

template <class Body>
void parallel_for(int64_t count, double cost, const Body& body) {
  run_in_parallel(count, cost, std::cref(body));
}

// Whether the run has been interrupted, as by Ctrl-C. An item that can take over 50 ms should ask
// every millisecond or so, which costs about 10 ns, and then return with its work undone.
bool should_stop();

// Backend::enter for the CPU.
void enter(const Device&, void* stream, std::byte* workspace, size_t size,
           const std::function<void(std::byte*)>& body);

}  // namespace pyconv::cpu
