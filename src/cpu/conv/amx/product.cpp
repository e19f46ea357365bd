#include "cpu/conv/amx/product.h"

#include "cpu/conv/amx/instructions.h"

namespace pyconv::cpu::PYCONV_ISA::amx {
namespace {

// Registers 0 to 3 hold a square of sums.
constexpr int kLeft = 4, kRight = 6;

Shapes shapes_for(int64_t depth) {
  Shapes shapes;
  for (int tile = 0; tile < kRight + 2; ++tile) {
    shapes.rows[tile] = tile < kRight ? kSide : depth / 2;
    shapes.row_bytes[tile] = tile >= kLeft && tile < kRight ? depth * sizeof(BFloat16) : 64;
  }
  return shapes;
}

// Left tiles from i on, times right tiles from j on.
template <int kRows, int kColumns>
[[gnu::flatten]] void multiply_block(const Product& p, size_t i, size_t j) {
  const auto for_each_sum = [&](auto visit) {
    [&]<int... kTile>(std::integer_sequence<int, kTile...>) {
      (visit.template operator()<kTile / kColumns, kTile % kColumns, kTile>(), ...);
    }(std::make_integer_sequence<int, kRows * kColumns>());
  };
  const auto sums = [&](int row, int column) {
    return p.sums + p.sum_tiles[i + row] + (j + column) * kSide;
  };
  const int64_t sum_pitch = p.sum_pitch * sizeof(float);
  for_each_sum([&]<int kRow, int kColumn, int kTile>() {
    p.overwrite ? zero_tile<kTile>() : load_tile<kTile>(sums(kRow, kColumn), sum_pitch);
  });

  const BFloat16* left[kRows];
  const Pair* right[kColumns];
  for (int row = 0; row < kRows; ++row) left[row] = p.left.data + p.left.tiles[i + row];
  for (int at = 0; at < kColumns; ++at) right[at] = p.right.data + p.right.tiles[j + at];
  const int64_t left_pitch = p.left.pitch * sizeof(BFloat16);
  const int64_t right_pitch = p.right.pitch * sizeof(Pair);
  const Offsets left_steps = p.left.steps, right_steps = p.right.steps;
  for (size_t k = 0; k < left_steps.size(); ++k) {
    const int32_t left_step = left_steps[k], right_step = right_steps[k];
    // Registers are not renamed, so a load waits for the last use of the old tile. Each comes as
    // late as it can.
    for_each_sum([&]<int kRow, int kColumn, int kTile>() {
      if (kColumn == 0) load_tile<kLeft + kRow>(left[kRow] + left_step, left_pitch);
      if (kRow == 0) load_tile<kRight + kColumn>(right[kColumn] + right_step, right_pitch);
      multiply_tiles<kTile, kLeft + kRow, kRight + kColumn>();
    });
  }
  for_each_sum([&]<int kRow, int kColumn, int kTile>() {
    store_tile<kTile>(sums(kRow, kColumn), sum_pitch);
  });
}

template <int kRows>
void multiply_rows(const Product& p, size_t i) {
  size_t j = 0;
  for (; j + 2 <= p.right.tiles.size(); j += 2) multiply_block<kRows, 2>(p, i, j);
  if (j < p.right.tiles.size()) multiply_block<kRows, 1>(p, i, j);
}

}  // namespace

void multiply(const Product& p) {
  configure(shapes_for(p.depth));
  size_t i = 0;
  for (; i + 2 <= p.left.tiles.size(); i += 2) multiply_rows<2>(p, i);
  if (i < p.left.tiles.size()) multiply_rows<1>(p, i);
  release();
}

Offsets cover(const Box& cells, const Index& row_stride, int64_t length, int64_t granule,
              int32_t* memory) {
  size_t count = 0;
  int64_t row = 0;
  const int64_t corner = dot(with(cells.begin, kChannel, 0), row_stride);
  for_each_index(with(with(cells.size, kChannel, 1), kWidth, 1), [&](const Index& line) {
    const int64_t first = corner + dot(line, row_stride);
    for (row = std::max(row, first & -granule); row < first + cells.size[kWidth]; row += length) {
      memory[count++] = row;
    }
  });
  return {memory, count};
}

double runs_to_cover(const Index& cells, const Index& row_stride, int64_t length) {
  int64_t rows = 1, runs = 1;
  for (int axis : {kWidth, kHeight, kDepth, kOuter}) {
    rows += (cells[axis] - 1) * row_stride[axis];
    runs = std::min(runs * cells[axis], ceil_div(rows, length));
  }
  return runs;
}

}  // namespace pyconv::cpu::PYCONV_ISA::amx
