#include "cuda/norm/strips.h"

#include <algorithm>
#include <numeric>

#include "cuda/card.h"

namespace pyconv::cuda::norm {
namespace {

// A block's steps in an x that is small, and in one that shared memory and L2 hold between them.
constexpr int kFewSteps = 13, kCachedSteps = 20;

size_t sum_size(const NormProblem& p) { return 2 * wide_size(p.dtype); }

// For sum_terms.
int shift_for(int results, int terms) {
  const unsigned room = std::min(32, kThreads / results);
  return std::min<int>(std::bit_width(room) - 1, std::bit_width(unsigned(terms - 1)));
}

}  // namespace

StripTiling::StripTiling(const NormProblem& p, size_t limit, bool may_wait)
    : p_(p), limit_(limit), may_wait_(may_wait) {
  if (p.batch * p.channels * p.pixels >= kIntLimit || !find_matrices()) return;
  if (stages_that_fit(p.backward ? 3 : 1) < 1) blocks_each_ = 1;
  choose_lanes();
  choose_teams();
}

bool StripTiling::find_matrices() {
  const bool is_batch = p_.kind == NormKind::kBatch;
  const int64_t samples = is_batch ? 1 : p_.batch, whole = 16 / size_of(p_.dtype);
  const int64_t set_units = p_.kind == NormKind::kGroup ? p_.channels / p_.groups : 1;
  int64_t rows = p_.pixels * (p_.batch / samples), columns = p_.channels, units = p_.channels;
  int64_t repeats = 1;
  const bool is_ragged = p_.pixels % whole != 0 || p_.pixels < 8 * whole;
  if (p_.is_per_pixel()) {
    rows = p_.channels, columns = units = p_.pixels;
  } else if (p_.order == Order::kChannelsFirst) {
    const int size = norm::pack_size(p_, p_.channels * p_.pixels);
    s_.is_planar = !is_batch || !is_ragged || std::lcm(p_.pixels, size) > kQuarter * size;
    repeats = s_.is_planar ? norm::pack_size(p_, p_.pixels) : p_.pixels;
    rows /= repeats, columns = s_.is_planar ? repeats : p_.channels * p_.pixels;
  }
  pack_size_ = norm::pack_size(p_, columns);
  const int64_t least = std::lcm(repeats * set_units, pack_size_) / pack_size_;
  most_lanes_ =
      s_.is_planar ? kThreads : std::min<int64_t>(kQuarter, kThreads * repeats / pack_size_);
  if (least > most_lanes_) return false;
  least_lanes_ = least;

  s_.packs = samples * units * repeats / pack_size_, s_.row_packs = columns / pack_size_;
  s_.rows = rows, s_.matrix_size = s_.is_planar ? p_.pixels : rows * columns;
  s_.sample_rows = s_.is_planar ? p_.pixels / pack_size_ : rows;
  s_.sample_gap = (p_.channels - 1) * p_.pixels;
  s_.repeats = repeats, s_.set_units = set_units, s_.set_columns = repeats * set_units;
  s_.channels = p_.channels;
  return true;
}

// Rows of a strip are whole cache lines. Beyond that, each strip costs microseconds of waiting, so
// strips widen until there is one for each block, or a block cannot hold one.
void StripTiling::choose_lanes() {
  const int pack_bytes = pack_size_ * size_of(p_.dtype);
  const int blocks = blocks_each_ * p_.device.multiprocessors;
  const int held = kMostStages * stage_rows(pack_size_, p_.backward) * kThreads;
  int& lanes = s_.lanes = least_lanes_;
  const auto widen_while = [&](auto is_narrow) {
    while (2 * lanes <= most_lanes_ && lanes < s_.packs && is_narrow()) lanes *= 2;
  };
  if (!s_.is_planar) {
    widen_while([&] { return lanes * pack_bytes < (pack_size_ == 1 ? 32 : 128); });
    if (!p_.is_per_pixel() && s_.row_packs % lanes != 0 &&
        s_.row_packs <= std::min(2 * lanes, most_lanes_))
      lanes = s_.row_packs;
  }
  const auto packs = [&] { return int64_t{s_.rows} * lanes; };
  widen_while([&] { return packs() <= 2 * kThreads; });
  widen_while([&] {
    return 2 * packs() <= 3 * held && ceil_div(s_.packs, lanes) > blocks && 4 * lanes <= kThreads;
  });
  // Each 8 lanes of a layer norm have their own row of the parameters' gradients.
  if (p_.is_per_pixel() && p_.wants_parameter_gradients) {
    const size_t room = std::min<size_t>(limit_, 64 << 10) / (p_.channels * sum_size(p_));
    lanes = std::clamp<size_t>(8 * std::bit_floor(room), 8, std::max(lanes, 8));
  }

  s_.row_lanes = s_.is_planar ? kThreads / lanes : kQuarter / lanes * 4;
  if (s_.row_lanes > 1) s_.row_lanes &= ~1;  // for whole 32-byte sectors of a plane
  s_.inner = s_.is_planar ? s_.row_lanes : lanes;
  s_.count = ceil_div(s_.packs, lanes);
  s_.sets = lanes * pack_size_ / s_.set_columns;
}

int StripTiling::steps_with(int team) const {
  return ceil_div(ceil_div(s_.rows, team), stage_rows(pack_size_, p_.backward) * s_.row_lanes);
}

int StripTiling::fastest_team() const {
  const int whole = steps_with(1), blocks = blocks_each_ * p_.device.multiprocessors;
  const auto filling = [&](int blocks, int strips) {
    return std::clamp(blocks / strips, 1, whole);
  };
  if (!may_wait_ || whole <= 2) return 1;
  // While x is small, a shorter wait for the team is worth more than a second block.
  int best = filling(p_.device.multiprocessors, s_.count);
  if (steps_with(best) <= kFewSteps) return best;
  best = filling(blocks, s_.count);
  if (steps_with(best) <= kCachedSteps) return best;

  // In several rounds, teams are larger and read less of x twice, but wait more often. The costs
  // are in steps.
  const bool has_costly_slope = p_.backward && p_.activation.kind > Activation::kLeakyRelu;
  const double wait =
      (p_.backward ? 4 : 2.5) * (s_.is_planar ? 1 : 1.6) * (has_costly_slope ? 3 : 1);
  double least = INFINITY;
  for (int rounds = 1; rounds <= 16 && (rounds == 1 || 2 * rounds <= s_.count); ++rounds) {
    const int team = filling(blocks, ceil_div(s_.count, rounds)), steps = steps_with(team);
    const double again = (p_.backward ? 0.67 : 0.5) * std::max(0, steps - kMostStages * 3 / 2);
    const double cost = ceil_div(s_.count, blocks / team) * (steps + again + wait);
    if (cost < least) least = cost, best = team;
  }
  return best;
}

void StripTiling::choose_teams() {
  const int blocks = blocks_each_ * p_.device.multiprocessors;
  for (int team = fastest_team();; team /= 2) {
    s_.share = round_up(ceil_div(s_.rows, team), s_.row_lanes), s_.steps = steps_with(team);
    s_.team = ceil_div(int64_t{s_.rows}, s_.share);
    s_.teams = ceil_div(int64_t{s_.count}, ceil_div(s_.count, blocks / s_.team));
    if (team == 1 || scratch_size() <= limit_) break;
  }
  if (p_.is_per_pixel() && p_.wants_parameter_gradients) {
    const size_t each = s_.lanes / 8 * p_.channels * sum_size(p_);
    s_.teams = std::clamp<size_t>(limit_ / each, 1, s_.teams);
  } else if (!is_cooperative()) {
    s_.teams = s_.count;
  }
  s_.merged_sets = s_.sets * s_.team <= 8 * kThreads ? s_.sets : ceil_div(s_.sets, s_.team);
  const auto terms = [&](int columns) {
    return columns * s_.row_lanes / (s_.is_planar ? pack_size_ : 4);
  };
  s_.set_shift = shift_for(s_.sets, std::max<int>(terms(s_.set_columns), s_.team));
  s_.unit_shift = shift_for(s_.sets * s_.set_units, terms(s_.repeats));
  s_.merge_shift = shift_for(s_.merged_sets, s_.team);
  s_.mailbox_words = mailbox_bytes() / 8;
  s_.evicts_first = all_steps() <= kCachedSteps;
}

int64_t StripTiling::all_steps() const {
  const int blocks = blocks_each_ * p_.device.multiprocessors;
  return int64_t{s_.steps} * ceil_div(s_.count, blocks / s_.team);
}

// Of a large channels-last x and dy, little can be held, and whole rows are read more quickly.
bool StripTiling::is_faster_than_two_reads() const {
  if (all_steps() <= kFewSteps) return true;
  if (p_.backward && p_.order == Order::kChannelsLast && all_steps() > 2 * kCachedSteps)
    return false;
  return pack_size_ > 1 && 2 * s_.teams * s_.team >= p_.device.multiprocessors;
}

int StripTiling::stage_bytes(int tensors) const {
  const int entry = std::max<int>(4, pack_size_ * size_of(p_.dtype));
  return tensors * stage_rows(pack_size_, p_.backward) * kThreads * entry;
}

// The size of StripWalk's Tables.
int StripTiling::table_bytes() const {
  const int sums = table_size(pack_size_) + kThreads;
  return round_up(sums * sum_size(p_) + kThreads * 4 * wide_size(p_.dtype), 128);
}

int StripTiling::stages_that_fit(int tensors) const {
  int stages = kMostStages;
  while (stages > 0 &&
         blocks_that_fit(p_.device, table_bytes() + stages * stage_bytes(tensors)) < blocks_each_)
    --stages;
  return stages;
}

// Forward may have to take its sums a second time.
size_t StripTiling::mailbox_bytes() const {
  return s_.team == 1 ? 0
                      : round_up(size_t(p_.backward ? 1 : 2) * s_.count * (s_.team + 1) * s_.sets *
                                     sum_size(p_),
                                 16);
}

int64_t StripTiling::parameter_row_count() const {
  if (!p_.wants_parameter_gradients || p_.kind == NormKind::kBatch) return 0;
  if (p_.is_per_pixel()) return s_.teams * (s_.lanes / 8);
  return p_.batch * s_.team > 1 ? p_.batch * s_.team : 0;
}

size_t StripTiling::scratch_size() const {
  return mailbox_bytes() + parameter_row_count() * p_.channels * sum_size(p_);
}

Strips StripTiling::strips(int tensors) const {
  Strips s = s_;
  s.stages = std::min(s.steps, stages_that_fit(tensors)), s.stage_bytes = stage_bytes(tensors);
  return s;
}

Grid StripTiling::grid(const Strips& s) const {
  return {s.teams * s.team, kThreads, table_bytes() + s.stages * s.stage_bytes};
}

ParameterRows StripTiling::parameter_rows(std::byte* scratch) const {
  const int rows = parameter_row_count();
  return {rows ? scratch + mailbox_bytes() : nullptr, rows, int(p_.channels)};
}

}  // namespace pyconv::cuda::norm
