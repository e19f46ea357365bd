#include "cuda/conv/implicit_gemm/sm90/tiling.h"

#include <algorithm>
#include <cmath>

#include "cuda/conv/implicit_gemm/sm90/tensor_map.h"

namespace pyconv::cuda::implicit {
namespace {

// Bytes that a multiprocessor moves in a cycle, when all of them do. Fetching is slower if no other
// one wants the same bytes.
constexpr double kSharedRate = 145, kLoneFetchRate = 26, kStoreRate = 20;
// The least that the loops take over a stage of weights, and over one of pixels.
constexpr double kCyclesPerStage = 280, kCyclesPerFetch = 140;
constexpr double kPartialRate = 28, kSecondKernelCycles = 8700;  // of split-K
constexpr int kSwizzleAlignment = 1024;

int products(Math math) { return math == Math::k3xTf32 ? 3 : 1; }

// The TMA takes as long over a narrow row as over a full one, and longer if it lies across two.
double cycles_per_row(int64_t bytes_apart, int row_bytes) {
  return bytes_apart % row_bytes == 0 ? 2.1 : 3.8;
}

LineReuse no_reuse(const Axis& w) { return {int(w.kernel), int(w.kernel), 0, 0}; }

// Its `extra` is 0 if there is nothing to reuse.
LineReuse most_reuse(const Product& p) {
  const Axis& w = p.window.width();
  const TapAxis taps(w);
  const int period = p.by_phases() ? 1 : int{taps.period()};
  const int64_t extra = (ceil_div(p.most_taps(w), period) - 1) * taps.spacing();
  return {period, period, taps.spacing(), extra > kMostExtraPixels ? 0 : int(extra)};
}

// ---- Forward and backward-data ----

// Deals the shared memory out to the two pipelines, a stage at a time to the one that looks less
// far ahead. Fails unless each gets two.
bool lay_out_pipelines(ImageTiling& t, Math math, double uses) {
  const int first = kBarrierBytes + 2 * ImageArguments::kEpilogueBytes;
  const int pixel_bytes = round_up((t.pixels + t.reuse.extra) * t.row_bytes, kSwizzleAlignment);
  Pipeline &pixels = t.pixel_pipeline, &weights = t.weight_pipeline;
  pixels = {first, 2, pixel_bytes * parts(math)};
  weights = {0, 2, (t.cooperative ? 2 : 1) * kWgmmaM * t.weight_row_bytes * parts(math)};
  int room = kSharedBytes - first - 2 * (pixels.stage_bytes + weights.stage_bytes);
  const auto grow = [&](Pipeline& pipeline) {
    if (pipeline.stage_bytes > room || pipeline.stages == kMostStages) return false;
    room -= pipeline.stage_bytes;
    ++pipeline.stages;
    return true;
  };
  while ((pixels.stages - 1) * uses <= weights.stages - 1 ? grow(pixels) || grow(weights)
                                                          : grow(weights) || grow(pixels)) {
    continue;
  }
  weights.offset = first + pixels.stages * pixels.stage_bytes;
  return room >= 0;
}

// Cuts the sum into at most `count` splits: along the channels and then the taps, or the reverse.
// Returns the largest one's share.
double cut_sum(const Product& p, ImageTiling& t, int count, bool channels_first) {
  double share = 1;
  t.splits = 1;
  // Returns the length of a part, and takes no more parts than that needs.
  const auto cut = [&](int64_t length) {
    const int64_t part = ceil_div(length, count / t.splits);
    t.splits *= ceil_div(length, part);
    return part;
  };
  const auto cut_channels = [&] {
    const int row = t.row_bytes / element_size(p.math);
    t.split_channels = cut(ceil_div(p.channels, row)) * row;
    share *= std::min(1.0 * t.split_channels / p.channels, 1.0);
  };
  if (channels_first) cut_channels();
  for (int i = 0; i < kMaxAxes; ++i) {
    const int64_t taps = i == kMaxAxes - 1 && t.spans_line ? 1 : p.most_taps(p.window.axes[i]);
    const int64_t part = cut(taps);
    t.tap_splits[i] = ceil_div(taps, part);
    share *= 1.0 * part / taps;
  }
  if (!channels_first) cut_channels();
  return share;
}

// `share` is that of the largest split. `uses` is how many stages of weights go with one of pixels.
double image_time(const Product& p, const ImageTiling& t, double share, double uses) {
  const bool is_3xtf32 = p.math == Math::k3xTf32;
  const int size = element_size(p.math), phases = p.phases().volume();
  const double run = t.spans_line ? p.window.width().kernel : 1;
  const double runs = p.window.taps() / run / phases, run_bytes = run * p.channels * size;
  const double stages = runs * std::ceil(run_bytes / t.weight_row_bytes);
  const double consumers =
      t.cooperative ? 1 + 0.5 * ceil_div(p.columns, kWgmmaM) / t.column_tiles : 1;
  const double steps = runs * std::ceil(run_bytes / kStepBytes) * consumers * products(p.math);

  const double pixel_rows = stages / uses * t.pixels, pixel_bytes = pixel_rows * t.row_bytes;
  const double weight_bytes = stages * t.weight_pipeline.stage_bytes;
  const double shared =
      steps * (kWgmmaM + t.pixels) * kStepBytes + pixel_bytes * (is_3xtf32 ? 3 : 1) + weight_bytes;
  const double fetching =
      pixel_rows * cycles_per_row(p.stored_channels * size, t.row_bytes) +
      weight_bytes / t.weight_row_bytes * cycles_per_row(run_bytes, t.weight_row_bytes);
  // A warpgroup on its own leaves the tensor cores idle between stages; in 3xTF32, while it adds.
  const double idling = t.cooperative ? 0 : stages * (is_3xtf32 ? 600 : 30);
  double multiplying =
      std::max({steps * t.pixels / 2 + idling, shared / kSharedRate,
                stages * (kCyclesPerStage + kCyclesPerFetch / uses), fetching,
                pixel_bytes / kLoneFetchRate / std::min<int64_t>(t.column_tiles * phases, 2)});
  multiplying += fetching / 20;
  if (is_3xtf32) {  // the next pixels must be both fetched and transformed in time
    const bool is_tight = (t.pixel_pipeline.stages - 1) * uses < 2;
    multiplying *= 1 + (t.cooperative ? 0.12 : 0.3) / uses + (is_tight ? 0.15 : 0);
  }
  const bool in_chunks = keeps_chunks(p, t) && !p.is_ragged;
  const double awkwardness = p.scatters() ? 2.5 : in_chunks ? 1 : size == 2 ? 1.8 : 1.2;
  const double epilogue = 1200 + consumers * kWgmmaM * t.pixels * size / kStoreRate * awkwardness;

  const double tiles = 1.0 * phases * t.row_tiles * t.column_tiles * p.groups;
  // `multiplying` is for the mean tile, and this for one of the phase with the most taps.
  const double longest = multiplying * phases * p.most_taps() / p.window.taps();
  if (t.splits > 1) {
    const double stored = consumers * kWgmmaM * t.pixels * 4;
    const double read = t.splits * std::max(tiles * stored / p.device.multiprocessors,
                                            4.0 * kWgmmaM * kStripPixels);
    return longest * share + (stored + read) / kPartialRate + kSecondKernelCycles;
  }
  const double waves = std::ceil(tiles / p.device.multiprocessors);
  const double turn = std::max(multiplying + epilogue / 3, (multiplying + epilogue) / 2);
  return std::max(t.cooperative ? waves * (multiplying + epilogue) : waves * turn + epilogue,
                  longest + epilogue);
}

// Tries each size of tile, and each way for the warpgroups to work, on the lines that `t` has.
void try_tiles(const Product& p, ImageTiling t, double uses, int64_t most_splits,
               ImageTiling& best) {
  for (const bool cooperative : {true, false}) {
    for (const int pixels : kPixelTiles) {
      t.cooperative = cooperative;
      t.pixels = pixels;
      if (!has_pixel_tile(p.math, pixels) || (cooperative && p.columns <= kWgmmaM)) continue;
      if (p.padding != PaddingMode::kConstant && pixels + t.reuse.extra > kMostGatheredRows)
        continue;
      // Over very many ragged columns, these take up to 1.25 times as long as smaller tiles.
      if (p.is_ragged && p.columns > 1024 && pixels == 256 && !cooperative) continue;
      if (!lay_out_pipelines(t, p.math, uses)) continue;
      t.row_tiles = ceil_div(p.rows() / p.pixels(p.window.width()) * t.line, pixels);
      t.column_tiles = ceil_div(p.columns, cooperative ? 2 * kWgmmaM : kWgmmaM);
      const int64_t tiles = t.row_tiles * t.column_tiles * p.groups * p.phases().volume();
      const int64_t most = std::clamp<int64_t>(p.device.multiprocessors / tiles, 1, most_splits);
      for (int splits = 1, tried = 0; tried < most; splits = std::min<int64_t>(2 * splits, most)) {
        tried = splits;
        for (const bool channels_first : {true, false}) {
          const double share = cut_sum(p, t, splits, channels_first);
          t.time = image_time(p, t, share, uses);
          if (t.time < best.time) best = t;
        }
      }
    }
  }
}

// ---- Backward-weight ----

// Lays out the pipeline, chooses the splits, and works out the time.
void choose_splits(const Product& p, WeightTiling& t, int fragments, int64_t most_splits) {
  constexpr double kStartAndFinish = 6000;
  const int size = element_size(p.math), depth = 128 / size;
  const int x_bytes = t.tile_panels * t.panel_bytes, y_bytes = round_up(t.filters, depth) * 128;
  const int stage_bytes = round_up(x_bytes, kSwizzleAlignment) + y_bytes * parts(p.math);
  t.pipeline = {kBarrierBytes, std::min((kSharedBytes - kBarrierBytes) / stage_bytes, kMostStages),
                stage_bytes};

  const double shared = fragments * 128 * (kWgmmaM + products(p.math) * t.filters) + x_bytes +
                        y_bytes * (size == 2 ? 1 : 3);
  const double fetching =
      t.tile_panels * t.fetched_rows * cycles_per_row(p.stored_channels * size, t.row_bytes) +
      y_bytes / 128 * cycles_per_row(p.columns * size, 128);
  double step =
      std::max({2.0 * fragments * t.filters * products(p.math), shared / kSharedRate, fetching}) +
      shared / kSharedRate / 10 + (p.math == Math::k3xTf32 ? 100 : 80);
  // Larger tiles leave room for fewer stages, so they must win clearly.
  if (fragments > most_consumers(p.math, t.filters)) step *= 1.05;
  const int multiprocessors = p.device.multiprocessors;
  const int64_t tiles = t.row_tiles * t.column_tiles * p.groups;
  t.time = INFINITY;
  for (int waves = 1; waves <= 3; ++waves) {
    const int64_t splits =
        std::max<int64_t>(std::min({waves * multiprocessors / tiles, t.steps / 4, most_splits}), 1);
    // A sum is written as a weight, or else each split's is written and read as a float.
    const double moved = splits == 1 && size == 2 && p.keeps_weights ? size : 8.0 * splits;
    const double time = ceil_div(tiles * splits, multiprocessors) *
                            (ceil_div(t.steps, splits) * step + kStartAndFinish) +
                        moved * p.groups * p.columns * p.patch() / multiprocessors / kStoreRate;
    if (time < t.time) t.time = time, t.splits = splits;
  }
}

}  // namespace

ImageTiling tile_image(const Product& p, int64_t most_splits) {
  const Axis& w = p.window.width();
  const unsigned bytes = p.channels * element_size(p.math);
  const int row_bytes = p.planar ? 128 : std::clamp<int>(std::bit_ceil(bytes), 32, 128);
  ImageTiling best{.time = INFINITY};
  for (const bool reuses : {false, true}) {
    ImageTiling t{.row_bytes = row_bytes,
                  .weight_row_bytes = row_bytes,
                  .reuse = reuses ? most_reuse(p) : no_reuse(w)};
    if (reuses && t.reuse.extra == 0) break;
    double uses = reuses ? 1.0 * w.kernel / TapAxis(w).period() : 1;
    // 3xTF32 is bound by its products, so its steps have no table of their pixels.
    const bool is_even = w.stride == 1 && (w.dilation == 1 || p.math != Math::k3xTf32);
    if (reuses && (bytes == 32 || bytes == 64) && !p.by_phases() && is_even) {
      t.spans_line = true;
      t.weight_row_bytes = 128;
      t.reuse.period = 128 / bytes;
      t.reuse.shift *= t.reuse.period;
      uses = ceil_div(w.kernel, t.reuse.period);
    }
    t.line = p.pixels(w) + t.reuse.extra;
    if (p.planar) t.line = round_up(t.line, kPlanarPixels);
    try_tiles(p, t, uses, most_splits, best);
    if (keeps_chunks(p, t) || room_to_spare(p.window, w) < p.chunk() * w.stride) continue;
    t.line = round_up(t.line, p.chunk());
    try_tiles(p, t, uses, most_splits, best);
  }
  return best;
}

WeightTiling tile_weights(const Product& p, int64_t most_splits) {
  const Axis& w = p.window.width();
  const int size = element_size(p.math), depth = 128 / size;
  WeightTiling best{.time = INFINITY}, t{.steps = ceil_div(p.rows(), depth)};
  for (const bool reuses : {false, true}) {
    const LineReuse reuse = reuses ? most_reuse(p) : no_reuse(w);
    // Every fetch must have as many uses, and no product may straddle two lines.
    if (reuses && (!reuse.extra || w.kernel % reuse.period || w.output * size % kStepBytes)) break;
    const int uses = w.kernel / reuse.fetches;
    const int lines = ceil_div(depth - std::gcd(depth, w.output), w.output) + 1;
    t.fetched_rows = depth + lines * reuse.extra;
    for (t.row_bytes = 128; t.row_bytes >= 32; t.row_bytes /= 2) {
      const int fragment_panels = kWgmmaM * size / t.row_bytes;
      t.tap_panels = ceil_div(p.channels * size, t.row_bytes);
      t.panels = p.window.taps() / uses * t.tap_panels;
      t.repeats_panel = reuses && size == 2 && t.panels == 1 && fragment_panels > 1;
      const int repeats = t.repeats_panel ? fragment_panels : 1;
      t.reuse = {reuse.fetches, reuse.period * repeats, reuse.shift * repeats, reuse.extra};
      t.uses = ceil_div(uses, repeats);
      // The last fragment may read on, for taps that do not exist.
      const int unfetched_rows = (t.uses * repeats - uses) * reuse.shift;
      t.panel_bytes = round_up(t.fetched_rows + unfetched_rows, 8) * t.row_bytes;
      for (const int filters : kFilterTiles) {
        t.filters = filters;
        t.column_tiles = ceil_div(p.columns, filters);
        const int fragments = most_consumers(p.math, filters) * most_fragments(p.math, filters);
        // Each panel has a lane of the producer warp.
        const int most_sets = std::min<int64_t>(
            {fragments / t.uses, ceil_div(t.panels, fragment_panels), 32 / fragment_panels});
        for (int sets = most_sets; sets > 0; --sets) {
          t.tile_panels = sets * fragment_panels / repeats;
          t.row_tiles = ceil_div(t.panels, t.tile_panels);
          choose_splits(p, t, sets * t.uses, most_splits);
          if (t.time < best.time && t.pipeline.stages > 2) best = t;
        }
      }
    }
  }
  return best;
}

}  // namespace pyconv::cuda::implicit
