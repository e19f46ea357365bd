// The cards that this build has code for.
#pragma once

namespace pyconv::cuda {

// The architecture to plan for on a card: its own, or an earlier one if the code that it runs lacks
// what the planner would use. Zero if it can run none of the code.
int usable_architecture(int architecture);

// Such as "sm_86,sm_90".
extern const char kGpuCode[];

}  // namespace pyconv::cuda
