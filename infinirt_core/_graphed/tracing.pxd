cimport cython
from infinirt_core._graphed.state.observe cimport Observation
from libc.string cimport strncpy

cdef extern from "pythread.h":
    unsigned long PyThread_get_thread_ident() nogil

cdef enum:
    MOST_NUMBERS = 2048
    MOST_SEEN = 65536
    SYMBOL_BYTES = 64

# The start of what the driver gives its callback, as `Tracing` describes it.
cdef struct Report:
    int is_exit
    const char* name
    size_t* words
    void* result
    const char* symbol

# The fields of a `TracedCall`. `role` is zero for a call that is not traced.
cdef struct Form:
    int role, stream
    bint is_indirect

cdef struct Seen:
    unsigned number
    # Whether the program made the call, and not infinirt or a watched library.
    bint is_programs
    # How many calls of extensions had begun.
    Py_ssize_t turn
    size_t stream, event
    char symbol[SYMBOL_BYTES]

cdef struct Log:
    # The thread that is traced, or zero, and the address of its observation's `paused_in`.
    unsigned long thread
    void** pause
    Py_ssize_t turn, count
    Form forms[MOST_NUMBERS]
    Seen seen[MOST_SEEN]

cdef Log _log
