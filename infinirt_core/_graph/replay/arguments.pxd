cimport cython
from infinirt_core._engine.abi cimport WordFn
from infinirt_core._engine.queue cimport Queue
from infinirt_core._engine.work cimport GRID_X, ByteAccess, access_address
from infinirt_core._graph.footprint cimport Footprint
from infinirt_core._graph.replay.program cimport Program
from infinirt_core._kernels.launch cimport Launcher
from infinirt_core._memory.allocation cimport Allocation

# A slot of a native node that takes one of the values.
cdef struct Use:
    unsigned long long* slot
    Py_ssize_t value, node

cdef struct Update:
    WordFn function, enable
    size_t a, b, c
    bint is_due, is_disabled
    # The node's grid, and for each length the place of its value, or -1.
    unsigned int* grid
    Py_ssize_t lengths[3]


@cython.final
cdef class Arguments:
    # Whether a tensor parameter overlaps other memory of the graph, or could. The optimiser took it not to.
    cdef readonly bint is_aliased
    # The place in `bits` of each name and way to take it, and for each a name, a launch, its position and the place.
    cdef dict places
    cdef list examples
    cdef unsigned long long* bits
    # For each tensor parameter, whether a kernel may write it.
    cdef dict writes
    cdef Footprint footprint

    cdef list bind(self, Queue queue, dict values)


cdef class PatchedProgram(Program):
    cdef Arguments arguments
    cdef Use* uses
    cdef Update* updates
    cdef Py_ssize_t use_count, node_count

    cpdef int run(self, Queue queue) except -1
