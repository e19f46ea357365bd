// target[i] = source[i], with the bytes passed as a kernel's argument, which a graph keeps a copy
// of. It is for scalars, short lists and filters' kernels.
#include <algorithm>
#include <cstring>

#include "cuda/capture.h"
#include "cuda/launch.cuh"

namespace pyconv::cuda {
namespace {

// A launch takes longer with more arguments, and takes at most 32,764 bytes of them.
constexpr int kShortPiece = 1024, kLongPiece = 31 * 1024, kThreads = 256;

template <int kBytes>
struct Piece {
  unsigned char* target;
  int count;
  unsigned char bytes[kBytes];
};

template <int kBytes>
__global__ void write_piece(const __grid_constant__ Piece<kBytes> piece) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < piece.count) piece.target[i] = piece.bytes[i];
}

template <int kBytes>
void write_in_pieces(void* target, const void* source, size_t size, const Context& context) {
  for (size_t done = 0; done < size; done += kBytes) {
    Piece<kBytes> piece{static_cast<unsigned char*>(target) + done,
                        int(std::min<size_t>(size - done, kBytes))};
    std::memcpy(piece.bytes, static_cast<const unsigned char*>(source) + done, piece.count);
    launch(write_piece<kBytes>, {ceil_div(piece.count, kThreads), kThreads}, context, piece);
  }
}

}  // namespace

void write_bytes(void* target, const void* source, size_t size, const Context& context) {
  (size <= 2 * kShortPiece ? write_in_pieces<kShortPiece>
                           : write_in_pieces<kLongPiece>)(target, source, size, context);
}

}  // namespace pyconv::cuda
