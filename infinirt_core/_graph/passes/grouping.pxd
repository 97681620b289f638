from infinirt_core._graph.passes.plan cimport Plan, PlannedStep


cdef class Combiner:
    cdef Plan plan
    # How many nodes it has combined, and into how many steps.
    cdef Py_ssize_t node_count, step_count
    # The fewest steps that are worth replacing.
    cdef Py_ssize_t smallest_group

    cdef object key(self, PlannedStep step)
    cdef list divide(self, list group)
    cdef PlannedStep combine(self, list group)
    cdef int run(self) except -1
