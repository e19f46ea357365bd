// Dense correlation by the fast Fourier transform, always in float64.
//
// Layout   overlap-save. A tile of any rank is transformed as one long signal, in which each tap is
//          a fixed offset, so only its volume is padded to a power of two. Two tiles make a pair:
//          the real and imaginary parts of one signal.
// Threads  a block takes 4,096 points through up to 12 levels of a transform (transform.cuh). The
//          first launch reads x, the middle one multiplies the spectra, and the last writes y.
// Limits   no resampling, and no 64-bit integer arithmetic. The scratch must hold one pair, and a
//          window must span fewer than 2^31 elements of x.
// Wins     from a few hundred taps. Unlike other FFTs it keeps each result's error within the bound
//          of its own window (guard.cuh).
#pragma once

#include "cuda/filter/tile_grid.h"

namespace pyconv::cuda::filter::fft {

inline constexpr int kThreads = 256, kPoints = 16;  // to a thread
inline constexpr int kBlockLevels = 12, kMostColumnLevels = 10;

struct alignas(16) Complex {
  double re, im;
};

// Most transform a function of x with a function of w (guard.cuh). Only the first always runs.
enum Round : uint8_t {
  kValues,
  kSample,
  kSurvey,
  kOutliers,
  kPlus,
  kMinus,
  kCensus,
  kMagnitudes,
  kLowW,
  kLowX,
  kHigh,
  kFaint,
  kPatches,
  kSettle,
  kRounds
};

PYCONV_INLINE bool transforms_plain_w(Round round) {
  return round == kValues || round == kOutliers || round == kFaint || round == kLowX;
}

PYCONV_INLINE bool counts_signs(Round round) { return round == kPlus || round == kMinus; }
PYCONV_INLINE bool is_low_or_high(Round round) { return round >= kLowW && round <= kHigh; }

// Whether the peaks of the spectra and of y may be measured, for the estimate of the error. Float32
// can spare the digits that their upper bounds cost.
PYCONV_INLINE bool measures_peaks(const FilterProblem& p, Round round) {
  return p.wide == DType::kFloat64 && (transforms_plain_w(round) || round == kLowW);
}

// Bits for the kinds of number in a pair or a kernel.
enum Kind : uint32_t {
  kNaN = 1,
  kPlusInfinity = 2,
  kMinusInfinity = 4,
  kFraction = 8,
  kPositive = 16,
  kNegative = 32,
  kZero = 64,
  kNotFinite = kNaN | kPlusInfinity | kMinusInfinity,
};

// What is known of a kernel, or of a share of its taps.
struct Weights {
  double sum, squares;  // of the magnitudes
  uint64_t largest;     // a float's bits, and then the tap's number
  uint32_t kinds;
  unsigned long long peak;  // in the spectrum, as in Pair
};

// The survey counts a pair's values by their exponents, in bins from the peak's downwards. The
// sample counts those of one block, which lie all over the tiles.
inline constexpr int kBins = 64, kBinBits = 2;

// It starts as zeros. Blocks change it by integer atomics, or all write the same, so their order
// does not matter.
struct Pair {
  struct {
    // The bits of doubles: the greatest magnitudes in x, in its spectrum and in y.
    unsigned long long x, spectrum, y;
    uint32_t doubts, grave_doubts;  // that it left, and that another round could settle
    bool is_wanted;
  } rounds[kRounds];
  uint32_t sample[kBins], bins[kBins];
  unsigned long long sky;  // the bits of a magnitude that only a few values of x far exceed
  int stars;               // about how many do
  double least_outlier, least_bright;
  uint32_t kinds;
  int marks, outliers;                        // how many
  bool has_no_results;                        // from the first round
  bool has_faint_windows, has_blank_windows;  // the latter hold nothing, or nothing bright
};

struct Outlier {
  double value;
  int key;          // twice its position, plus 1 in the imaginary part
  int padding = 0;  // so that a copy reads no unwritten bytes
};

// What the blocks do between two points where all must meet.
struct Step {
  enum Kind : uint8_t {
    kForward,
    kMultiply,
    kMeasure,
    kInverse,
    kSort,
    kSpread,
    kOther,
    kCopy,
    kClassify,
    kWiden,  // these two take a census with no transform (classes.cuh)
    kLookUp
  } kind;
  Round round;
  bool is_kernel;                // it transforms w, and not x
  uint8_t low_level, top_level;  // the bits of a point's number that it transforms
  uint8_t widenings;             // of the classes, before this step
};

// Each point takes the greatest class of `count`, which lie 0, spacing, ... and `last` after it.
struct Widening {
  int count, spacing, last;
};

inline constexpr int kWideningFactor = 16, kMostWidenings = 12;
inline constexpr int kMostSteps = 75 + kMostWidenings, kMostPairs = kThreads;

// A signal is cut into rows, which lie along the kernel's outermost axis, and those into patches
// of 32 by kPatchRows results (patches.cuh). The kernel is cut into rows of the same pitch.
inline constexpr int kPatchRows = 8;
struct PatchGrid {
  int pitch;
  Divisor<int> strips, count;  // the patches across a row, and in all
  Divisor<int> row_taps;
  int columns;      // of kPatchRows taps each
  Widening column;  // over the points that one of those meets
};

// The same as Pair, for the pairs that are transformed at once.
struct Batch {
  unsigned long long kernel_peak;  // in the spectrum of w's low part
  bool has_stars, has_marks, is_spoilt;
  int patches;                              // that have been taken
  int taken[kMostSteps], done[kMostSteps];  // counts of each step's items
};

// For each result of a thread of the last launch, a bit that says it has not been stored, and one
// that says its window holds only faint values.
struct Marks {
  uint32_t doubtful, faint;
};

// The classes (guard.cuh) of 32 consecutive points, as their low bits and their high bits.
struct alignas(8) Classes {
  uint32_t low, high;
};

struct alignas(16) PairClasses {
  Classes parts[2];
};

struct Memory {
  Complex* roots;       // four for each kPoints points
  Complex* spectra[2];  // of w, and of a function of it
  Complex* signals[2];  // the first round's, which then keep doubtful results; and the others'
  double* taps;         // dense, and then a zero
  int* tap_places;      // in a signal
  Weights *shares, *weights;
  Marks* marks;
  PairClasses* classes;  // for each pair those of its points, and of its columns
  Outlier* outliers;     // two lists for each pair
  Pair* pairs;
  Batch* batch;
};

struct Arguments {
  TileGrid grid;
  FilterData data;
  const void* bias;  // null, or one number of y's type
  Memory memory;
  int levels;                                       // a signal has 2^levels points
  Divisor<int> held[kTileRank], kernel[kTileRank];  // the digits of a point's number, and a tap's
  Divisor<int> segments;                            // of up to 32 taps, in a row of the kernel
  int volume, taps, tiles;
  int first_pair, pairs;  // of the batch
  int step_count;
  Step steps[kMostSteps];  // of the launch
  Widening widenings[kMostWidenings];
  PatchGrid patches;

  PYCONV_INLINE int blocks_to_a_pair() const { return 1 << (levels - kBlockLevels); }
  PYCONV_INLINE int most_outliers() const { return levels < 17 ? 1 << (levels - 5) : 4096; }
};

// The first launch of a batch has at least so many blocks, each warp of which surveys some taps.
inline constexpr int kWeightBlocks = 32, kWeightShares = kWeightBlocks * kThreads / 32;

// The kernels. The first clears a batch's records, the second makes one step of the first round,
// and the third all steps after that round.
void launch_start(const Arguments&, const Context&);
void launch_step(const Arguments&, const Context&);
void launch_doubts(const Arguments&, const Context&);

}  // namespace pyconv::cuda::filter::fft
