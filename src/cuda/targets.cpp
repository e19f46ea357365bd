#include "cuda/targets.h"

#include <algorithm>
#include <initializer_list>

namespace pyconv::cuda {

const char kGpuCode[] = PYCONV_GPU_CODE;

// The driver takes the latest machine code of the card's generation, or else the latest PTX.
int usable_architecture(int architecture) {
  int code = 0, ptx = 0;
  for (const int own : std::initializer_list<int>{PYCONV_MACHINE_CODE}) {
    if (own <= architecture && own / 10 == architecture / 10) code = std::max(code, own);
  }
  for (const int own : std::initializer_list<int>{PYCONV_PTX}) {
    if (own <= architecture) ptx = std::max(ptx, own);
  }
  if (code) return architecture;
  return ptx < 80 || architecture == 90 ? ptx : architecture;
}

}  // namespace pyconv::cuda
