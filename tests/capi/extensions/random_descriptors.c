/* Gives the C interface random descriptors, in which any number may be negative, zero or huge and
 * any pointer null. Each call must return a status, and a message if it fails. A plan whose
 * operands are small is also run, in memory of just their size.
 *
 *   random_descriptors FIRST_SEED COUNT [described]    for a described H100, plans are not run
 */
#define _POSIX_C_SOURCE 200809L
#include <math.h>
#include <pyconv/pyconv.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MOST_AXES = 12, MOST_BYTES = 1 << 16, INPUTS = 8, OUTPUTS = 4, SECONDS_FOR_A_SEED = 10 };
#define LENGTH(array) (sizeof(array) / sizeof *(array))

typedef struct {
  pyconv_tensor tensor;
  int64_t shape[MOST_AXES], strides[MOST_AXES];
} Operand;

static uint64_t state;
static int64_t last_huge; /* often repeated, so that a huge padding meets as huge a stride */
static int32_t device = PYCONV_CPU, device_id;
static char last_words[64];
static long refused, planned, ran;
static double slowest_plan;

/* ---- Random numbers ---- */

static int below(int limit) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (int)(((state ^ state >> 29) * 0xBF58476D1CE4E5B9u >> 33) % (unsigned)limit);
}

static int64_t hostile(void) {
  const int64_t edges[] = {0, -1, -2, INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX};
  if (below(3) == 0) return last_huge = ((int64_t)1 << below(63)) + below(3) - 1;
  return below(4) ? last_huge : edges[below(LENGTH(edges))];
}

static int64_t number(int64_t usual, int one_in) { return below(one_in) ? usual : hostile(); }

static int64_t times(int64_t a, int64_t b) { return (int64_t)((uint64_t)a * (uint64_t)b); }

/* ---- Descriptors ---- */

static pyconv_axes axes(int count, int least, int choices, int one_in) {
  pyconv_axes result = {below(4) ? count : PYCONV_EVERY_AXIS, {0}};
  for (int i = 0; i < 4; ++i) result.values[i] = number(least + below(choices), one_in);
  result.count = number(result.count, 200);
  return result;
}

static pyconv_options random_options(pyconv_op op, int count, int one_in) {
  pyconv_options o = {.struct_size = (size_t)number(sizeof o, 200)};
  o.kernel_size = axes(count, 1, 3, one_in);
  o.stride = axes(count, 1, 3, one_in);
  o.dilation = axes(count, 1, 2, one_in);
  o.padding_before = axes(count, 0, 3, one_in);
  o.padding_after = below(2) ? o.padding_before : axes(count, 0, 3, one_in);
  o.output_padding = axes(count, 0, 1, 4 * one_in);
  if (below(20) == 0) o.output_size = axes(count, 1, 9, one_in);
  o.padding_rule = (int32_t)number(below(3) ? 0 : below(3), 100);
  o.channels_last = (int32_t)number(0, 100);
  o.groups = number(below(2) ? 1 : 1 + below(9), 4 * one_in);
  o.precision = (int32_t)number(below(2), 100);
  o.has_workspace_limit = below(2);
  o.workspace_limit = (uint64_t)number(below(1 << 16), 4);
  o.algorithm = pyconv_algorithm_name(op, device, (int32_t)number(below(10), 100));
  o.ceil_mode = below(2), o.exclude_padding = below(2), o.divisor_override = number(0, 10);
  o.has_axis = below(4) == 0, o.axis = (int32_t)number(below(3), 10);
  o.accumulate = (uint64_t)number(0, 4);
  if (below(8) == 0) o.input_storage[below(3)] = (uint8_t)(PYCONV_STORED_NEGATED * below(5));
  o.padding_mode =
      (int32_t)number(op != PYCONV_CONV_TRANSPOSE && below(3) == 0 ? below(5) : 0, 100);
  o.has_padding_value = !o.padding_mode && op != PYCONV_CONV_TRANSPOSE && below(6) == 0;
  o.padding_value = below(8) ? (double)number(below(3), 10) : below(2) ? NAN : -INFINITY;
  o.exclude_padding &= !(o.padding_mode || o.has_padding_value) || below(10) == 0;
  o.activation = (int32_t)number(below(2) ? below(9) : 0, 100);
  o.activation_slope = below(20) ? 0.25 * number(1, 10) : NAN;
  o.norm = (int32_t)number(below(5), 100), o.frozen = below(o.norm ? 100 : 3) == 0;
  o.eps = below(50) ? 1e-5 * number(1, 10) : NAN, o.momentum = 0.1 * number(1, 100);
  o.axis_count = number(below(3), 20);
  return o;
}

static void describe(Operand* operand, pyconv_dtype dtype, int rank, const int64_t* shape) {
  memcpy(operand->shape, shape, rank * sizeof *shape);
  operand->tensor =
      (pyconv_tensor){NULL, {device, device_id}, rank, dtype, operand->shape, NULL, 0};
}

/* Now and then, gives an operand odd strides, or spoils it. */
static const pyconv_tensor* spoiled(Operand* copy, const Operand* operand) {
  pyconv_tensor* t = &copy->tensor;
  *copy = *operand;
  t->shape = copy->shape;
  for (int i = 0; i < MOST_AXES; ++i) copy->strides[i] = number(below(40) - 8, 10);
  if (below(10) == 0) t->strides = copy->strides;
  switch (below(200)) {
    case 0:
      return NULL;
    case 1:
      t->shape = NULL;
      break;
    case 2:
      t->ndim = below(2) ? below(MOST_AXES) : (int32_t)hostile();
      break;
    case 3:
      copy->shape[below(MOST_AXES / 2)] = hostile();
      break;
    case 4:
      t->dtype = (pyconv_dtype){below(8), 8 << below(5), below(3)};
      break;
    case 5:
      t->dtype = (pyconv_dtype){0, 0, 0};
      break;
    case 6:
      t->device = (pyconv_device){below(4), (int32_t)hostile()};
      break;
    case 7:
      t->byte_offset = (uint64_t)hostile();
      break;
  }
  return t;
}

/* ---- Calls ---- */

static void stop(int signal_number) {
  _exit(write(STDERR_FILENO, last_words, strlen(last_words)) ? 128 + signal_number : 1);
}

static pyconv_status checked(pyconv_status status) {
  const int is_explained = status < PYCONV_ERROR_INTERNAL && strchr(pyconv_last_error(), ':');
  if (status == PYCONV_OK || (status > 0 && is_explained)) return status;
  fprintf(stderr, "status %d: %s\n", (int)status, pyconv_last_error());
  abort();
}

/* Zeroed memory for a tensor, and its first element; or NULL if it would be large. */
static void* allocate(const pyconv_tensor* t, void** first) {
  double low = 0, high = 0, count = 1, size = t->dtype.bits / 8;
  for (int i = t->ndim - 1; i >= 0; count *= t->shape[i--]) {
    const double stride = t->strides ? t->strides[i] : count;
    *(stride < 0 ? &low : &high) += t->shape[i] ? stride * (t->shape[i] - 1) : 0;
  }
  void* memory;
  const size_t before = ((size_t)(low < -MOST_BYTES ? 0 : -low * size) + 15) / 16 * 16;
  if ((high - low + count) * size > MOST_BYTES) return NULL;
  if (posix_memalign(&memory, 16, before + (high + 1) * size)) return NULL;
  *first = (char*)memset(memory, 0, before + (high + 1) * size) + before;
  return memory;
}

static void run(const pyconv_plan* plan, const pyconv_tensor* const* inputs) {
  void *memory[INPUTS + OUTPUTS] = {0}, *first[INPUTS + OUTPUTS] = {0}, *workspace = NULL;
  const size_t size = pyconv_plan_workspace_size(plan);
  int is_small = size < 1 << 24;
  for (int i = 0; i < INPUTS + OUTPUTS; ++i) {
    pyconv_tensor t = {0};
    if (i < INPUTS && inputs[i]) t = *inputs[i];
    if (i >= INPUTS) checked(pyconv_plan_output(plan, i - INPUTS, &t));
    if (t.dtype.bits) is_small &= (memory[i] = allocate(&t, &first[i])) != NULL;
    if (below(100) == 0) first[i] = NULL;
  }
  const size_t given = below(10) ? size : size - size / (1 + below(300));
  if (is_small && (below(2) || posix_memalign(&workspace, 256, given) == 0)) {
    const pyconv_execution execution = {number(sizeof execution, 100), NULL, workspace, given};
    ran += !checked(pyconv_plan_run(plan, (const void**)first, first + INPUTS, &execution));
  }
  for (int i = 0; i < INPUTS + OUTPUTS; ++i) free(memory[i]);
  free(workspace);
}

/* Whether a small image may take long, because huge windows pool its padding. */
static int is_long(pyconv_op op, const pyconv_options* o) {
  int is_huge = 0;
  for (int i = 0; i < 4; ++i) is_huge |= o->kernel_size.values[i] > 16;
  return is_huge && (op == PYCONV_FILTER || o->padding_mode || o->has_padding_value);
}

/* Whether the call was planned; `result` then describes its first output. */
static int attempt(pyconv_op op, const pyconv_options* options, const Operand* const* operands,
                   int output_count, Operand* result) {
  static const pyconv_tensor undecided;
  const pyconv_tensor *inputs[INPUTS] = {0}, *outputs[OUTPUTS];
  Operand copies[INPUTS];
  int count = 0;
  for (; count < INPUTS && operands[count]; ++count) {
    inputs[count] = spoiled(&copies[count], operands[count]);
  }
  for (int i = 0; i < OUTPUTS; ++i) outputs[i] = below(10) ? &undecided : NULL;
  if (below(100) == 0) op = (pyconv_op)number(below(19), 2);
  if (below(100) == 0) output_count = below(OUTPUTS + 2) - 1;

  pyconv_plan* plan;
  const clock_t start = clock();
  const pyconv_status status = checked(pyconv_plan_create(op, below(100) ? options : NULL, inputs,
                                                          count, outputs, output_count, &plan));
  const double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
  if (seconds > slowest_plan && planned > 100) slowest_plan = seconds;
  ++*(status ? &refused : &planned);
  if (status) return 0;

  pyconv_tensor output;
  const int has_result = !checked(pyconv_plan_output(plan, 0, &output));
  if (has_result && result) describe(result, output.dtype, output.ndim, output.shape);
  if (device == PYCONV_CPU && !is_long(op, options)) run(plan, inputs);
  pyconv_plan_destroy(plan);
  return has_result;
}

/* A forward call; and if it is planned, its backward calls. */
static void forward_and_back(void) {
  const pyconv_op ops[] = {PYCONV_CONV,     PYCONV_CONV,     PYCONV_CONV_TRANSPOSE, PYCONV_IM2COL,
                           PYCONV_MAX_POOL, PYCONV_AVG_POOL, PYCONV_MULTIPLY,       PYCONV_NORM};
  const pyconv_dtype types[] = {
      {PYCONV_FLOAT, 32, 1},  {PYCONV_FLOAT, 32, 1}, {PYCONV_FLOAT, 64, 1},   {PYCONV_FLOAT, 16, 1},
      {PYCONV_BFLOAT, 16, 1}, {PYCONV_INT, 32, 1},   {PYCONV_COMPLEX, 64, 1}, {PYCONV_UINT, 8, 1}};
  const pyconv_op op = ops[below(LENGTH(ops))];
  const pyconv_dtype dtype = types[below(LENGTH(types))];
  const int spatial = 1 + below(below(2) ? 2 : 4), one_in = 3 << below(4);
  pyconv_options options = random_options(op, spatial, one_in);

  int64_t x_shape[MOST_AXES], w_shape[MOST_AXES];
  for (int i = 0; i < MOST_AXES; ++i) {
    x_shape[i] = number(1 + below(i ? 9 : 2), one_in);
    w_shape[i] = number(i < 2 && below(4) == 0 ? 16 << below(2) : 1 + below(3), one_in);
    if (op == PYCONV_MULTIPLY) w_shape[i] = below(2) ? 1 : x_shape[i];
  }
  if (op <= PYCONV_CONV_TRANSPOSE) {
    w_shape[0] = times(w_shape[0], options.groups);
    x_shape[1] = op == PYCONV_CONV ? times(w_shape[1], options.groups) : w_shape[0];
  }
  Operand x = {0}, w = {0}, y = {0}, indices = {0};
  describe(&x, dtype, 2 + spatial, x_shape);
  describe(&w, dtype.code <= PYCONV_UINT && op != PYCONV_MULTIPLY ? types[below(5)] : dtype,
           2 + spatial, w_shape);
#define ATTEMPT(op, outputs, result, ...) \
  attempt(op, &options, (const Operand* [INPUTS]){__VA_ARGS__}, outputs, result)

  if (op == PYCONV_NORM) {
    const int is_per_pixel = options.norm == PYCONV_NORM_LAYER || options.norm == PYCONV_NORM_RMS;
    const int axis = !is_per_pixel ? 1 : options.has_axis ? options.axis & 3 : spatial + 1;
    int64_t sets = 1;
    for (int i = 0; i < 2 + spatial; ++i) sets = i == axis ? sets : times(sets, x_shape[i]);
    if (options.norm == PYCONV_NORM_GROUP) sets = times(x_shape[0], options.groups);
    if (options.norm == PYCONV_NORM_INSTANCE) sets = times(x_shape[0], x_shape[1]);
    if (options.norm == PYCONV_NORM_BATCH) sets = x_shape[1];
    Operand mean = {0};
    describe(&mean, types[dtype.bits == 64 ? 2 : 0], 1, &sets);
    describe(&w, dtype, 1, x_shape + axis);
    const Operand* running = options.frozen ? &w : NULL;
    ATTEMPT(op, 3, NULL, &x, &w, &w, &x, running, running);
    ATTEMPT(PYCONV_NORM_BACKWARD, 4, NULL, &x, &x, &mean, &mean, &w, &w, &x, below(4) ? NULL : &x);
    return;
  }
  const Operand* second = op <= PYCONV_CONV_TRANSPOSE || op == PYCONV_MULTIPLY ? &w : NULL;
  if (!ATTEMPT(op, op == PYCONV_MAX_POOL ? 1 + below(2) : 1, &y, &x, second)) return;
  if (op <= PYCONV_CONV_TRANSPOSE) {
    Operand vector = {0};
    describe(&vector, y.tensor.dtype, 1, y.shape + 1);
    ATTEMPT(op, 1, NULL, &x, &w, &vector, &vector, below(2) ? &y : NULL);
  }
  if (op == PYCONV_IM2COL) {
    options.output_size = (pyconv_axes){spatial, {x_shape[2], x_shape[3], x_shape[4], x_shape[5]}};
    ATTEMPT(PYCONV_COL2IM, 1, NULL, &y);
  } else if (op == PYCONV_MULTIPLY) {
    ATTEMPT(PYCONV_ADD, 1, NULL, &w, &x);
    ATTEMPT(PYCONV_MULTIPLY_BACKWARD, 2, NULL, &y, &x, &w);
    ATTEMPT(PYCONV_MULTIPLY_DOUBLE_BACKWARD, 3, NULL, &y, &x, &w, &x, &w);
  } else {
    describe(&indices, (pyconv_dtype){PYCONV_INT, 64, 1}, y.tensor.ndim, y.shape);
    if (op == PYCONV_MAX_POOL && below(2)) second = &indices;
    ATTEMPT(op + 1, second == &w ? 3 : 1, NULL, &y, &x, second);
  }
}

static pyconv_dtype any_type(void) {
  const int code = below(2) ? PYCONV_FLOAT : below(PYCONV_BOOL + 1);
  const int least = code == PYCONV_COMPLEX                          ? 64
                    : code == PYCONV_FLOAT || code == PYCONV_BFLOAT ? 16
                                                                    : 8;
  const int doublings = code == PYCONV_COMPLEX ? 2
                        : code <= PYCONV_UINT  ? 4
                        : code == PYCONV_FLOAT ? 3
                                               : 1;
  return (pyconv_dtype){code, least << below(doublings), 1};
}

static void filter(void) {
  const int rank = below(7), count = below(1 + (rank < 4 ? rank : 4)), one_in = 3 << below(5);
  pyconv_options options = random_options(PYCONV_FILTER, count, one_in);
  options.filter = (int32_t)number(below(5), 100);
  options.filter_flags = (uint32_t)number(below(options.filter == 1 ? 16 : 8), 100);
  options.filter_axes.count = number(count, 100);
  options.padding_modes = axes(count, 0, 5, 100);
  options.padding_value_imag = below(50) == 0;
  options.result_type = any_type();
  options.accumulate = (uint64_t)number(0, 100);
  if (below(2)) options.output_size = axes(count, 0, 20, one_in);
  if (below(4) == 0) options.padding_before = axes(count, -9, 18, one_in);
  if (options.filter == PYCONV_FILTER_CORRELATE && count == 1) {
    options.upsampling = (int32_t)number(below(4), one_in);
  } else if (below(50)) {
    options.stride.count = 0;
  }

  int64_t x_shape[MOST_AXES], w_shape[MOST_AXES], row[2] = {number(1 + below(2), one_in), 0};
  for (int i = 0; i < rank; ++i) {
    x_shape[i] = number(1 + below(rank < 3 ? 40 : 5), 2 * one_in);
    w_shape[i] = below(4) ? 1 : x_shape[i];
  }
  for (int i = 0, first = below(12); i < count; ++i) {
    const int64_t size = options.kernel_size.values[options.kernel_size.count < 0 ? 0 : i];
    options.filter_axes.values[i] = number((first + i) % rank, 100);
    w_shape[(first + i) % rank] = size;
    row[1] = (int64_t)((uint64_t)row[1] + (uint64_t)size);
  }
  Operand x = {0}, w = {0};
  const int is_separable = options.filter == PYCONV_FILTER_SEPARABLE;
  const int has_w = options.filter < PYCONV_FILTER_MEAN || below(4) == 0;
  describe(&x, any_type(), rank, x_shape);
  describe(&w, any_type(), is_separable ? 2 : rank, is_separable ? row : w_shape);
  ATTEMPT(PYCONV_FILTER, 1, NULL, &x, has_w ? &w : NULL);
}

pyconv_status pyconv_internal_gpu_pretend(int32_t, int32_t, int32_t, int32_t*);

int main(int argc, char** argv) {
  if (argc < 3) return puts("usage: random_descriptors FIRST_SEED COUNT [described]");
  if (argc > 3 && strcmp(argv[3], "described") == 0) {
    device = PYCONV_CUDA;
    if (pyconv_internal_gpu_pretend(90, 132, 227 << 10, &device_id)) {
      return puts(pyconv_last_error()) < 0;
    }
  }
  const int fatal[] = {SIGALRM, SIGABRT, SIGSEGV, SIGFPE};
  for (size_t i = 0; i < LENGTH(fatal); ++i) signal(fatal[i], stop);
  for (long seed = atol(argv[1]), end = seed + atol(argv[2]); seed < end; ++seed) {
    snprintf(last_words, sizeof last_words, "crashed or hung at seed %ld\n", seed);
    alarm(SECONDS_FOR_A_SEED);
    state = (uint64_t)seed * 0x9E3779B97F4A7C15u;
    last_huge = (int64_t)1 << below(63);
    forward_and_back();
    filter();
  }
  printf("%ld refused, %ld planned, %ld run; the slowest plan took %.1f ms\n", refused, planned,
         ran, 1e3 * slowest_plan);
  return 0;
}
