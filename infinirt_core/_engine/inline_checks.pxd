# The checks of `checks.py`, with their common case compiled into the caller.
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.limits cimport LLONG_MAX

from infinirt_core._engine.checks cimport as_int as any_as_int


cdef inline long long as_int(value, str what, long long lowest, long long highest) except? -1:
    cdef int overflow
    cdef long long number
    if type(value) is int:
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        if lowest <= number <= highest and not overflow:
            return number
    return any_as_int(value, what, lowest, highest)


cdef inline long long as_size(value, str what) except -1:
    return as_int(value, what, 0, LLONG_MAX)
