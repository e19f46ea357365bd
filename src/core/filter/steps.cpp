// Chooses between running a filter whole and a few passes at a time, and each step's algorithm.
#include "core/filter/steps.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/plan/table.h"

namespace pyconv {
namespace {

// With the axes in y's order, and those that are not filtered merged where their strides allow.
FilterProblem simplified(const FilterProblem& given) {
  FilterProblem p = given;
  if (p.pass_count == 1 && p.op == FilterOp::kCorrelate && !p.is_in_place) p.pass_count = 0;
  int order[kMaxRank];
  std::iota(order, order + given.rank, 0);
  std::stable_sort(order, order + given.rank, [&](int a, int b) {
    const auto distance = [&](const FilterAxis& axis) {
      return axis.output > 1 ? std::abs(axis.y_stride) : INT64_MAX;
    };
    return distance(given.axes[a]) > distance(given.axes[b]);
  });

  p.rank = 0;
  bool can_merge = false;  // with the axis before
  for (const int index : std::span(order, given.rank)) {
    const FilterAxis& axis = given.axes[index];
    bool is_plain = axis.is_identity() && axis.upsampling == 1;
    for (int i = 0; i < p.pass_count; ++i) {
      if (given.passes[i].axis == index) p.passes[i].axis = p.rank, is_plain = false;
    }
    if (is_plain && axis.output == 1) continue;
    FilterAxis& outer = p.axes[std::max(p.rank - 1, 0)];
    const auto continues = [&](int64_t FilterAxis::* stride) {
      return outer.*stride == axis.*stride * axis.output;
    };
    if (is_plain && can_merge && continues(&FilterAxis::x_stride) &&
        continues(&FilterAxis::y_stride) && continues(&FilterAxis::w_step)) {
      const int64_t length = outer.output * axis.output;
      outer = axis;
      outer.input = outer.output = length;
    } else {
      p.axes[p.rank++] = axis;
    }
    can_merge = is_plain;
  }
  if (p.rank == 0) p.axes[p.rank++] = {};
  return p;
}

struct Step {
  FilterPlaces places;
  size_t scratch_offset;
  const FilterAlgorithm* algorithm = nullptr;  // if every one refuses, `reasons` says why
  PreparedFilter prepared{.cost = INFINITY};
  std::string reasons;
};

// The algorithm's own scratch starts at `scratch_offset`.
Step choose(const Plan& plan, const FilterProblem& problem, FilterPlaces places,
            size_t scratch_offset, const char* name) {
  Step step{places, scratch_offset};
  FilterProblem p = simplified(problem);
  p.scratch_limit = plan.scratch_limit() - scratch_offset;
  if (problem.pass_count > p.pass_count) {
    step.places.w.offset += problem.passes[0].first_weight * size_of(p.w_type);
  }
  const Table<FilterAlgorithm> table = plan.backend().filter_algorithms;
  const FilterAlgorithm* const named = name ? &algorithm_named(table, name) : nullptr;
  for (const FilterAlgorithm* algorithm : named ? Table<FilterAlgorithm>(&named, 1) : table) {
    if (p.is_in_place && !algorithm->can_work_in_place) continue;
    const char* refusal = algorithm->refusal(p);
    const PreparedFilter prepared = refusal ? PreparedFilter{} : algorithm->prepare(p);
    if (prepared.scratch_size > p.scratch_limit) refusal = "it needs more scratch than the limit";
    if (refusal) {
      step.reasons += named ? refusal : concat(algorithm->name, ": ", refusal, "\n");
    } else if (prepared.cost < step.prepared.cost) {
      step.algorithm = algorithm, step.prepared = prepared;
    }
  }
  return step;
}

DType type_between_steps(const FilterProblem& p) {
  return is_integer(p.y_type) ? p.y_type : p.wide;
}

// Whether y can hold what one step leaves for the next.
bool can_go_through_y(const FilterProblem& p) {
  return type_between_steps(p) == p.y_type && !p.epilogue.adds &&
         std::all_of(p.axes, p.axes + p.rank, [](auto& axis) { return axis.input == axis.output; });
}

// On a GPU, several steps must be worth their memory or their traffic, by saving a fifth of the
// time.
constexpr double kGpuStepsPenalty = 1.25;

double cost_of(std::span<const Step> steps) {
  double cost = steps.empty() ? INFINITY : 0;
  for (const Step& step : steps) cost += step.prepared.cost;
  return cost;
}

// A step ends after pass i if bit i of `breaks` is set. The steps all write y, or else take turns
// to write two arrays in the scratch. Empty if those do not fit. All but the first are as in
// `like`, if that is given.
std::vector<Step> in_steps(const Plan& plan, const FilterProblem& whole, unsigned breaks,
                           bool through_y, FilterPlaces places, const char* name,
                           std::span<const Step> like = {}) {
  const DType between = type_between_steps(whole);
  int64_t bytes = size_of(between);
  for (const FilterAxis& axis : std::span(whole.axes, whole.rank)) {
    const bool is_first = &axis == &whole.axes[whole.passes[0].axis];
    bytes = checked_mul(bytes, is_first ? axis.output : std::max(axis.input, axis.output));
  }
  bytes = round_up(bytes, kWorkspaceAlignment);
  const size_t reserved = through_y ? 0 : bytes * std::min(std::popcount(breaks), 2);
  if (reserved > plan.scratch_limit()) return {};

  std::vector<Step> steps;
  FilterProblem p = whole;
  p.pass_count = 0;
  for (FilterAxis& axis : std::span(p.axes, p.rank)) {
    axis.output = axis.input, axis.kernel = 1, axis.before = 0;
  }
  for (int i = 0; i < whole.pass_count; ++i) {
    const bool is_last = i == whole.pass_count - 1;
    const int along = whole.passes[i].axis;
    p.passes[p.pass_count++] = whole.passes[i];
    static_cast<Axis&>(p.axes[along]) = whole.axes[along];
    if (!is_last && !(breaks >> i & 1)) continue;

    p.y_type = is_last ? whole.y_type : between;
    p.epilogue = is_last ? whole.epilogue : FilterEpilogue{};
    p.is_in_place = through_y && !steps.empty();
    const bool writes_y = is_last || through_y;
    for (int64_t axis = p.rank - 1, dense = 1; axis >= 0; dense *= p.axes[axis--].output) {
      p.axes[axis].y_stride = writes_y ? whole.axes[axis].y_stride : dense;
    }
    const Place target = writes_y ? places.y : Place{kScratchSlot, std::ssize(steps) % 2 * bytes};
    steps.push_back(like.empty() || steps.empty()
                        ? choose(plan, p, {places.x, places.w, target}, reserved, name)
                        : like[steps.size()]);
    steps.back().places.y = target;

    places.x = target, p.x_type = between, p.pass_count = 0;
    for (FilterAxis& axis : std::span(p.axes, p.rank)) {
      axis.input = axis.output, axis.kernel = 1, axis.before = 0, axis.x_stride = axis.y_stride;
    }
  }
  return steps;
}

// The steps run on one slab of y after another, so that the arrays between them are small. Only
// the first step has a halo on the axis that is cut.
class Slabs {
 public:
  Slabs(const Plan& plan, const FilterProblem& whole, const FilterPlaces& places, const char* name)
      : plan_(plan),
        whole_(whole),
        cut_(whole_.axes[whole.passes[0].axis]),
        places_(places),
        name_(name) {
    // A GPU needs millions of elements to be busy. So few stay in its L2 cache.
    const int64_t elements = whole.device.type == PYCONV_CPU
                                 ? 1 << 20
                                 : std::clamp<int64_t>(whole.outputs() / 4, 1 << 21, 1 << 23);
    const int64_t fitting = elements / (whole.outputs() / cut_.output);
    const int64_t least =
        std::max({fitting, std::min(cut_.kernel, cut_.output / 4), cut_.output / 64, int64_t{1}});
    thickness_ = ceil_div(cut_.output, std::max<int64_t>(cut_.output / least, 1));
  }

  // Judging by the first slab. On a CPU the arrays between steps count too, as their pages are new,
  // and all threads share the bandwidth.
  double cost(unsigned breaks) const {
    const std::vector<Step> steps = slab(0, breaks, {});
    const double cost = cost_of(steps) * cut_.output / thickness_;
    if (whole_.device.type != PYCONV_CPU || steps.empty()) return kGpuStepsPenalty * cost;
    return cost + 0.4 * steps[0].scratch_offset;
  }

  std::vector<Step> steps(unsigned breaks) const {
    std::vector<Step> all, own;
    for (int64_t first = 0; first < cut_.output; first += thickness_) {
      if (first + thickness_ > cut_.output) own.clear();
      own = slab(first, breaks, own);
      all.insert(all.end(), own.begin(), own.end());
    }
    return all;
  }

 private:
  std::vector<Step> slab(int64_t first, unsigned breaks, std::span<const Step> like) const {
    FilterProblem p = whole_;
    FilterAxis& axis = p.axes[p.passes[0].axis];
    axis.output = std::min(thickness_, cut_.output - first), axis.before = cut_.before - first;
    FilterPlaces places = places_;
    places.y.offset += first * cut_.y_stride * int64_t(size_of(p.y_type));
    return in_steps(plan_, p, breaks, false, places, name_, like);
  }

  const Plan& plan_;
  const FilterProblem whole_;
  const FilterAxis& cut_;
  const FilterPlaces places_;
  const char* name_;
  int64_t thickness_;
};

// The cheapest steps that need no array between them, because the later ones work in place. Those
// must hold whole lines, so the first pass may do better as the last.
std::vector<Step> steps_through_y(const Plan& plan, FilterProblem p, const FilterPlaces& places,
                                  const char* name) {
  std::vector<Step> best;
  if (!can_go_through_y(p) ||
      std::ranges::none_of(plan.backend().filter_algorithms, &FilterAlgorithm::can_work_in_place))
    return best;
  const auto consider = [&](unsigned breaks) {
    std::vector<Step> steps = in_steps(plan, p, breaks, true, places, name);
    if (cost_of(steps) < cost_of(best)) best = std::move(steps);
  };
  for (unsigned breaks = 1; 2 * breaks < 1u << p.pass_count; ++breaks) consider(breaks);
  if (!can_reorder_passes(p)) return best;
  std::rotate(p.passes, p.passes + 1, p.passes + p.pass_count);
  consider(1u << (p.pass_count - 2));
  return best;
}

}  // namespace

void add_filter_steps(Plan& plan, const FilterProblem& problem, const FilterPlaces& places,
                      const char* name) {
  const Step whole = choose(plan, problem, places, 0, name);
  std::vector steps{whole};
  double least = whole.prepared.cost;
  if (problem.pass_count > 1) {
    const std::vector<Step> through_y = steps_through_y(plan, simplified(problem), places, name);
    // A volume's single step is mostly halo, so any saving will do there.
    const double penalty = problem.pass_count == 2 ? kGpuStepsPenalty : 1.03;
    if (const double cost = penalty * cost_of(through_y); cost < least)
      least = cost, steps = through_y;
    const Slabs slabs(plan, simplified(problem), places, name);
    unsigned best = 0;
    for (unsigned breaks = 1; 2 * breaks < 1u << problem.pass_count; ++breaks) {
      if (const double cost = slabs.cost(breaks); cost < least) least = cost, best = breaks;
    }
    // The last slab is thinner, and could be refused.
    const std::vector<Step> all = best ? slabs.steps(best) : steps;
    if (std::ranges::all_of(all, &Step::algorithm)) steps = all;
  }
  if (!steps[0].algorithm && name) refuse(name, whole.reasons.c_str());
  if (!steps[0].algorithm && problem.pass_count <= 1) {
    fail(PYCONV_ERROR_UNSUPPORTED, "w is in host memory, and needs more scratch than the limit of ",
         plan.scratch_limit(), " bytes; move it to the GPU");
  }
  if (!steps[0].algorithm) {
    fail(PYCONV_ERROR_UNSUPPORTED, "this filter must run a pass at a time, and the arrays between ",
         "the passes need more scratch than the limit of ", plan.scratch_limit(), " bytes");
  }
  plan.set_choice(0, steps.back().algorithm->name, whole.reasons);
  for (const Step& step : steps) {
    const size_t scratch_size = step.scratch_offset + step.prepared.scratch_size;
    plan.add_step(scratch_size, [step](Addresses at, Context context) {
      context.scratch += step.scratch_offset;
      const auto [x, w, y] = step.places;
      step.prepared.run({at[x], at[w], at[y]}, context);
    });
  }
}

}  // namespace pyconv
