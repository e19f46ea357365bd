"""Which build of the core is running."""

from pyconv._bindings cimport c


def version():
    return c.pyconv_version().decode()


def instruction_set():
    return c.pyconv_internal_instruction_set().decode()
