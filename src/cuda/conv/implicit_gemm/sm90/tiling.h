// Chooses the tiles of Hopper's kernels, from a model of what bounds a step: the tensor cores,
// shared memory, or the link to L2. Times are in cycles.
#pragma once

#include <array>

#include "cuda/conv/implicit_gemm/sm90/arguments.h"

namespace pyconv::cuda::implicit {

// The kernels' arguments explain the fields.
struct ImageTiling {
  int pixels, row_bytes, weight_row_bytes;
  bool cooperative;
  LineReuse reuse;
  bool spans_line;  // with its stages of weights
  int64_t line;     // pixels along the width, with the extra ones
  int64_t row_tiles, column_tiles;
  int splits, split_channels;
  std::array<int, kMaxAxes> tap_splits;
  Pipeline pixel_pipeline, weight_pipeline;
  double time;
};

ImageTiling tile_image(const Product&, int64_t most_splits);

// Whether the extra pixels leave the chunks of a result whole.
inline bool keeps_chunks(const Product& p, const ImageTiling& t) {
  return p.channels_last || !t.reuse.extra ||
         (t.line | p.pixels(p.window.width())) % p.chunk() == 0;
}

struct WeightTiling {
  int filters, row_bytes;
  LineReuse reuse;
  bool repeats_panel;
  int uses, fetched_rows, panel_bytes, tap_panels, tile_panels;
  int64_t panels, row_tiles, column_tiles, steps, splits;
  Pipeline pipeline;
  double time;
};

WeightTiling tile_weights(const Product&, int64_t most_splits);

}  // namespace pyconv::cuda::implicit
