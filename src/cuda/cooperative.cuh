// Launching a kernel whose blocks wait for one another, and so must all run at once.
#pragma once

#include "cuda/launch.cuh"

namespace pyconv::cuda {

bool launch_entry_cooperatively(const void* entry, Grid, const Context&, const void* arguments);

// Returns false, having launched nothing, if this process has too little of the card for the grid.
template <class Arguments>
[[nodiscard]] bool launch_cooperatively(void (*kernel)(Arguments), Grid grid,
                                        const Context& context,
                                        const std::type_identity_t<Arguments>& arguments) {
  return launch_entry_cooperatively(reinterpret_cast<const void*>(kernel), grid, context,
                                    &arguments);
}

}  // namespace pyconv::cuda
