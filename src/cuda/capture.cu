// target[i] = source[i], with the bytes passed as a kernel's argument, which a graph keeps a copy
// of. One block writes up to a kilobyte, a byte a thread: it is for scalars and short lists.
#include <algorithm>
#include <cstring>

#include "cuda/capture.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

constexpr size_t kPieceBytes = 1024;

struct Piece {
  unsigned char* target;
  unsigned char bytes[kPieceBytes];
};

__global__ void write_piece(const __grid_constant__ Piece piece) {
  piece.target[threadIdx.x] = piece.bytes[threadIdx.x];
}

}  // namespace

void write_bytes(void* target, const void* source, size_t size, const Context& context) {
  for (size_t done = 0; done < size; done += kPieceBytes) {
    const size_t count = std::min(size - done, kPieceBytes);
    Piece piece{static_cast<unsigned char*>(target) + done};
    std::memcpy(piece.bytes, static_cast<const unsigned char*>(source) + done, count);
    launch(write_piece, {.blocks = 1, .threads = int(count)}, context, piece);
  }
}

}  // namespace pyconv::cuda
