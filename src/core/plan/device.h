// A device, as a value. Planners read nothing else about the machine, so they can plan for a card
// that is not there.
#pragma once

#include "pyconv/pyconv.h"

namespace pyconv {

// On the CPU, a multiprocessor is a thread that may run, and shared memory is its tile (tiles.h).
struct Device : pyconv_device {
  int architecture;  // 90 for sm_90
  int multiprocessors;
  int shared_bytes;  // the most that one block can have
  // There is no such card. A run checks each launch against the description, and makes none.
  bool is_described;
};

inline constexpr Device kCpu{{PYCONV_CPU, 0}};

}  // namespace pyconv
