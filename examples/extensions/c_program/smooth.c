/* A C program with no Python in it, which smooths a signal and prints the result.
 *
 *   cmake -B build -Dpyconv_DIR="$(python -c 'import pyconv; print(pyconv.get_cmake_dir())')"
 *   cmake --build build && build/smooth
 */
#include <pyconv/pyconv.h>
#include <stdio.h>
#include <stdlib.h>

static void check(pyconv_status status) {
  if (status == PYCONV_OK) return;
  fprintf(stderr, "%s\n", pyconv_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  float signal[] = {0, 0, 4, 8, 4, 0}, taps[] = {0.25f, 0.5f, 0.25f};
  const int64_t signal_shape[] = {1, 1, 6}, taps_shape[] = {1, 1, 3};
  const pyconv_tensor x = {signal, {PYCONV_CPU, 0}, 3, {PYCONV_FLOAT, 32, 1}, signal_shape};
  const pyconv_tensor w = {taps, {PYCONV_CPU, 0}, 3, {PYCONV_FLOAT, 32, 1}, taps_shape};
  const pyconv_options options = {sizeof options, .padding_rule = PYCONV_PADDING_FULL};

  /* An output that is all zeros is laid out by the plan. */
  pyconv_tensor y = {0};
  const pyconv_tensor *inputs[] = {&x, &w}, *outputs[] = {&y};
  pyconv_plan* plan;
  check(pyconv_plan_create(PYCONV_CONV, &options, inputs, 2, outputs, 1, &plan));
  check(pyconv_plan_output(plan, 0, &y));

  float* smooth = malloc(y.shape[2] * sizeof *smooth);
  check(pyconv_plan_run(plan, (const void*[]){signal, taps}, (void*[]){smooth}, NULL));
  for (int64_t i = 0; i < y.shape[2]; ++i) printf("%g\n", smooth[i]);

  free(smooth);
  pyconv_plan_destroy(plan);
  return EXIT_SUCCESS;
}
