from pyconv._bindings.arrays cimport Operand
from pyconv._bindings.c cimport pyconv_options, pyconv_plan


cdef object perform_filter(const pyconv_options* options, x, w, out, stream)
cdef object run_filter(pyconv_plan* plan, Operand x, Operand w)
