// Choosing the algorithm of a convolution pass from a back end's table.
#pragma once

#include <string>

#include "core/conv/problem.h"
#include "core/plan/backend.h"

namespace pyconv {

// Whether the axis has a single pixel and a single tap, and so could be left out.
inline bool is_idle(const Axis& a) {
  return a.input == 1 && a.output == 1 && a.kernel == 1 && a.before == 0;
}

// An algorithm, with the problem as it will see it.
struct ConvChoice {
  const ConvAlgorithm* algorithm;
  ConvProblem problem;
  // What it leaves to the planner, and `problem` therefore lacks.
  bool leaves_input = false, leaves_epilogue = false, leaves_order = false, leaves_pitches = false;
  size_t scratch_size = 0;
  int64_t moment_parts = 0;
  const char* refusal = nullptr;
  ConvRun prepared;

  bool is_complete() const {
    return !leaves_input && !leaves_epilogue && !leaves_order && !leaves_pitches;
  }
  void run(const ConvData& data, const Context& context) const {
    prepared ? prepared(data, context) : algorithm->run(problem, data, context);
  }
};

// What the algorithm makes of the problem. It is not prepared to run.
ConvChoice consider(const ConvAlgorithm&, const ConvProblem&);

// Whether the algorithm called `name` or, if that is null, any one does not refuse.
bool can_run(const Backend&, const ConvProblem&, const char* name);

// The algorithm called `name` or, if that is null, the first willing one. `reasons` gains a line
// for each that is passed over. If `previous` runs just before, the two may share what they pack.
ConvChoice choose_algorithm(const Backend&, ConvProblem, const char* name, std::string& reasons,
                            const ConvChoice* previous = nullptr);

// Has a complete choice for a weight gradient make the bias gradient too, if its algorithm can.
void offer_dbias(ConvChoice&);

}  // namespace pyconv
