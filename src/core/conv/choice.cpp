#include "core/conv/choice.h"

#include <algorithm>

#include "core/plan/table.h"

namespace pyconv {
namespace {

bool can_share_scratch(const ConvChoice& first, const ConvChoice& second) {
  const ConvProblem &a = first.problem, &b = second.problem;
  return first.algorithm == second.algorithm && second.is_complete() && a.x_order == b.x_order &&
         a.y_order == b.y_order && a.w_order == b.w_order && a.aligned == b.aligned &&
         a.window.outputs() > 1;
}

// Moves the idle axes to the front, so that the width is one that has work in it.
void squeeze(Window& window) {
  Window squeezed{window.rank};
  for (int i = kMaxAxes, free = kMaxAxes; i-- > 0;) {
    if (!is_idle(window.axes[i])) squeezed.axes[--free] = window.axes[i];
  }
  window = squeezed;
}

}  // namespace

ConvChoice consider(const ConvAlgorithm& algorithm, const ConvProblem& problem) {
  ConvChoice choice{&algorithm, problem};
  ConvProblem& p = choice.problem;
  if (p.device.type != PYCONV_CPU) squeeze(p.window);
  // Padding that no window reads may have gone with an idle axis.
  if (std::ranges::none_of(p.window.axes, [](const Axis& a) { return a.before || a.after; }))
    p.input = {};
  if (p.pass == Pass::kBackwardData && p.window.outputs() == 1) {
    // A lone window is the same at any stride. At this one each input has a single tap to sum.
    for (Axis& axis : p.window.axes) {
      if (axis.dilation == 1) axis.stride = axis.kernel;
    }
  }
  if ((choice.leaves_order = p.x_order != p.y_order && !algorithm.mixes_orders)) {
    p.x_order = p.y_order = p.pass == Pass::kForward ? p.y_order : p.x_order;
  }
  if (is_complex(p.dtype) && !algorithm.takes_complex) {
    choice.refusal = "it takes no complex numbers";
    return choice;
  }

  // An algorithm is asked what it fuses only of a problem that it can run without.
  ConvProblem plain = p;
  plain.input = {};
  plain.epilogue = {.has_bias = p.epilogue.has_bias, .accumulate = p.epilogue.accumulate};
  plain.x_pitch = plain.y_pitch = 0;
  if ((choice.refusal = algorithm.refusal(plain))) return choice;
  const auto leaves = [&](bool is_plain, bool (*fuses)(const ConvProblem&)) {
    return !is_plain && !(fuses && fuses(p));
  };
  const bool has_pitches = p.x_pitch || p.y_pitch;
  if ((choice.leaves_pitches = leaves(!has_pitches, algorithm.takes_pitches))) {
    p.x_pitch = p.y_pitch = 0;
  }
  if ((choice.leaves_input = leaves(p.input.is_plain(), algorithm.fuses_input))) p.input = {};
  if ((choice.leaves_epilogue = leaves(p.epilogue.is_plain(), algorithm.fuses_epilogue))) {
    p.epilogue = {};
  }
  if (!p.input.is_plain() || !p.epilogue.is_plain() || has_pitches)
    choice.refusal = algorithm.refusal(p);
  if (choice.refusal) return choice;

  if (p.moment_samples && choice.is_complete() && algorithm.moment_parts) {
    choice.moment_parts = algorithm.moment_parts(p);
  }
  if (!choice.moment_parts) p.moment_samples = 0;
  choice.scratch_size = algorithm.scratch_size ? algorithm.scratch_size(p) : 0;
  if (choice.scratch_size > p.scratch_limit) {
    choice.refusal = "it needs more scratch than workspace_mb allows";
  }
  return choice;
}

bool can_run(const Backend& backend, const ConvProblem& problem, const char* name) {
  if (name) return !consider(algorithm_named(backend.conv_algorithms, name), problem).refusal;
  return std::ranges::any_of(backend.conv_algorithms, [&](const ConvAlgorithm* algorithm) {
    return !consider(*algorithm, problem).refusal;
  });
}

ConvChoice choose_algorithm(const Backend& backend, ConvProblem problem, const char* name,
                            std::string& reasons, const ConvChoice* previous) {
  ConvChoice choice{};
  const auto objections = [&](const ConvAlgorithm& row) -> Objections {
    choice = consider(row, problem);
    const bool may_hesitate = !name && !choice.refusal && row.reluctance;
    return {choice.refusal, may_hesitate ? row.reluctance(choice.problem) : nullptr};
  };
  const ConvAlgorithm& algorithm = choose_from(backend.conv_algorithms, name, objections, reasons);
  if (choice.algorithm != &algorithm) choice = consider(algorithm, problem);
  if (previous && can_share_scratch(*previous, choice)) {
    problem.preceded_by = previous->problem.pass;  // which may change how much scratch it takes
    const ConvChoice sharing = consider(algorithm, problem);
    if (!sharing.refusal) choice = sharing;
  }
  if (algorithm.prepare && choice.is_complete())
    choice.prepared = algorithm.prepare(choice.problem);
  return choice;
}

void offer_dbias(ConvChoice& choice) {
  const ConvAlgorithm& algorithm = *choice.algorithm;
  ConvProblem problem = choice.problem;
  problem.makes_dbias = true;
  if (!algorithm.fuses_dbias || !algorithm.fuses_dbias(problem)) return;
  const ConvChoice both = consider(algorithm, problem);
  if (both.refusal || !both.is_complete()) return;
  choice = both;
  if (algorithm.prepare) choice.prepared = algorithm.prepare(choice.problem);
}

}  // namespace pyconv
