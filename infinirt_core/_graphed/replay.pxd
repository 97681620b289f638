cimport cython
from infinirt_core._api.stream cimport Stream
from infinirt_core._api.tensor cimport TensorView
from infinirt_core._engine.queue cimport Queue
from infinirt_core._graph.footprint cimport Footprint
from infinirt_core._graph.lock cimport enter_locks, leave_locks
from infinirt_core._graph.replay.executable cimport Executable
from infinirt_core._graphed.arguments.call cimport Call
from infinirt_core._graphed.arguments.pytree cimport rebuilt
from infinirt_core._graphed.arrays cimport Arrays, span_of
from infinirt_core._graphed.state.guards cimport Guard
from infinirt_core._graphed.state.kinds cimport id_of
from infinirt_core._memory.region cimport Region, byte_view, high_of, low_of


@cython.final
cdef class Transfer:
    # The fields of an `InputCopies` and of a `Recipe`.
    cdef list targets, as_spans, underlay, edges, copies, bases, picks
    # The dst and the src of each copy in: the padding's, and from `inputs_start` the inputs', whose src is None.
    cdef list before
    cdef Py_ssize_t inputs_start


@cython.final
cdef class Entry:
    cdef readonly object captured, graph, inputs, results, shapes
    cdef object device
    cdef Arrays family
    cdef Executable executable
    # The locks of all that it shares memory with, which are held from the copies in to the copies out.
    cdef tuple locks
    cdef Footprint footprint
    # The guard, if the function writes to containers. No argument may then be a container that the guard follows.
    cdef public Guard exclusive
    # The id of the only stream that the graph serves, if the function also finds that one in its state, or zero.
    cdef readonly size_t stream_id
    # For each input, whether the graph may write it, and whether it is known to.
    cdef list written, surely_written
    # The indices of the inputs that a kernel may reach past.
    cdef readonly list overrun
    cdef readonly bint has_data_guards, has_collectives
    cdef bint has_bare_result, has_breaks
    cdef readonly object condition
    # The graph's `EagerCalls` and `Race`, and the `Divergence` of its latest replay. Each may be None.
    cdef public object eager, race, divergence
    # Whether replays go through `replay_in_python`, and a score that falls with each that stops at a graph break.
    cdef public bint needs_python
    cdef public int score
    # Each `Transfer` so far, by a call's `plan_key`.
    cdef dict transfers

    cpdef bint is_aliased(self, Call call) except -1
    cpdef object run(self, Call call, Transfer transfer)
    cpdef object run_on(self, Call call, Transfer transfer, Stream stream)
    cdef object result_of(self, Call call, Transfer transfer, list made)


@cython.final
cdef class CachedGraph:
    # Both are None once the variant is released.
    cdef public Guard guard
    cdef public object entry
    # The entry's `Condition`, or None.
    cdef public object condition
    # The count of calls at its last use.
    cdef public unsigned long long last_use
    # The cache key; the size of each block that a release frees, by id; and the weak references that release it.
    cdef public object key, blocks, watches
    # The bytes that its capture was expected to need, and the thread that is queuing its replay, or zero.
    cdef public size_t need
    cdef readonly unsigned long replayer
    cdef object __weakref__
