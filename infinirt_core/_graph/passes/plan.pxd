cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.work cimport KernelWork, Work
from infinirt_core._graph.recording cimport Recording


@cython.final
cdef class PlannedStep:
    # The index of the first node that it stands for, and all of them if it is not just that one.
    cdef readonly Py_ssize_t first
    cdef list nodes
    cdef readonly tuple after
    # What a pass has put in place of its node's own operation.
    cdef object op
    # The kernel that it runs, or zero if it runs none whose accesses we know, and the variant used for it.
    cdef size_t kernel, variant
    # How many merged launches each of its blocks runs, or zero if it is no merged launch.
    cdef int rows
    # Which half of a large group of launches it went into: 1, 2, or zero for neither.
    cdef int half
    cdef readonly bint early
    # Whether no pass may change it.
    cdef bint is_fixed
    # Its index among the plan's steps, and the longest path to it. `Plan.renumber` sets both.
    cdef Py_ssize_t place
    cdef readonly Py_ssize_t depth
    # For whichever pass is running.
    cdef Py_ssize_t scratch


@cython.final
cdef class Plan:
    cdef readonly Recording recording
    cdef readonly Context context
    cdef readonly list works, steps
    # The number of steps on the longest path.
    cdef readonly Py_ssize_t height
    # For each pass, by name: what it did, some nodes that held it back, and how many more did.
    cdef readonly dict notes
    # Device memory that the steps use, each with the bytes still to be uploaded to it.
    cdef list tables
    # For each native conditional, by its node's index: its operation, and its body's plan.
    cdef readonly dict conditionals
    cdef dict variants
    cdef object can_load_code

    cdef int renumber(self) except -1
    cdef int note(self, str name, str text) except -1
    cdef int blocked(self, str name, Py_ssize_t index, reason) except -1
    cdef object variant(self, PlannedStep step, int rows, wait, bint signals)
    cdef bytes add_table(self, rows)
    cpdef list to_steps(self)


cdef PlannedStep new_step(Py_ssize_t index, Work work, tuple after)
