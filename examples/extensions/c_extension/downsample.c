/* A C extension that calls pyconv through its capsule.
 *
 *   pip install --no-build-isolation .
 *   downsample.halve(x, y)  # float32 (N, C, *spatial) into half the size on each spatial axis
 */
#include <pyconv/capi.h>
#include <string.h>

static const pyconv_capi* pyconv;

static int describe(PyObject* array, int flags, Py_buffer* buffer, pyconv_tensor* tensor) {
  if (PyObject_GetBuffer(array, buffer, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return 0;
  if (strcmp(buffer->format, "f") != 0) {
    PyErr_SetString(PyExc_TypeError, "halve: give float32 arrays");
    return 0;
  }
  *tensor = (pyconv_tensor){.data = buffer->buf,
                            .device = {PYCONV_CPU, 0},
                            .ndim = buffer->ndim,
                            .dtype = {PYCONV_FLOAT, 32, 1},
                            .shape = (const int64_t*)buffer->shape};
  return 1;
}

static pyconv_status average(const pyconv_tensor* x, const pyconv_tensor* y) {
  const pyconv_options options = {sizeof options, .kernel_size = {PYCONV_EVERY_AXIS, {2}}};
  const void* input = x->data;
  pyconv_plan* plan;
  pyconv_status status = pyconv->plan_create(PYCONV_AVG_POOL, &options, &x, 1, &y, 1, &plan);
  if (status != PYCONV_OK) return status;
  status = pyconv->plan_run(plan, &input, &y->data, NULL);
  pyconv->plan_destroy(plan);
  return status;
}

static PyObject* halve(PyObject* module, PyObject* arguments) {
  PyObject *source, *target;
  Py_buffer buffers[2] = {{0}};
  pyconv_tensor x, y;
  if (PyArg_ParseTuple(arguments, "OO", &source, &target) && describe(source, 0, &buffers[0], &x) &&
      describe(target, PyBUF_WRITABLE, &buffers[1], &y)) {
    PyThreadState* thread = PyEval_SaveThread();
    const pyconv_status status = average(&x, &y);
    PyEval_RestoreThread(thread);
    pyconv->check(status);
  }
  PyBuffer_Release(&buffers[0]);
  PyBuffer_Release(&buffers[1]);
  return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"halve", halve, METH_VARARGS, "Averages blocks of x into y."},
                                {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "downsample", .m_methods = methods};

PyMODINIT_FUNC PyInit_downsample(void) {
  pyconv = pyconv_import();
  return pyconv ? PyModule_Create(&definition) : NULL;
}
