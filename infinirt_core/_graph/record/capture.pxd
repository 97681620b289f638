cimport cython
from infinirt_core._engine.captures cimport _captures
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.lifetimes cimport Handle, Owner
from infinirt_core._engine.queue cimport Queue, WorkSink
from infinirt_core._engine.work cimport ByteAccess, Work
from infinirt_core._graph.lock cimport ReplayLock
from infinirt_core._graph.record.lines cimport locate_caller
from infinirt_core._graph.recording cimport Recording
from infinirt_core._transfer.route cimport Transfers


@cython.final
cdef class Mark:
    cdef readonly object recorder
    # Its index among the orderings.
    cdef Py_ssize_t number
    # The stream's `tail` and `seen` at the time, with the stream's own calls.
    cdef tuple tail
    cdef dict seen


@cython.final
cdef class _CapturedStream:
    cdef str file
    cdef int line
    # The nodes that its next node follows.
    cdef tuple tail
    # One for joining the capture, and one for each node.
    cdef Py_ssize_t calls
    # For each other stream, how many of its calls this one is ordered after.
    cdef dict seen


cdef class Capture(WorkSink):
    cdef readonly Queue origin
    cdef readonly object mode
    cdef readonly bint expects_foreign_work
    # Set while a conditional's body is recorded, on a stream of its own.
    cdef public bint is_in_a_body
    # Whether its thread has viewed pinned memory in place meanwhile.
    cdef public bint has_host_views
    # Whether a second stream has joined it.
    cdef readonly bint has_forks
    # Set for a graphed function's, whose results are copied out, and which can run as a plain call instead.
    cdef public bint is_graphed
    # How many libraries' plugins were loaded when it began.
    cdef Py_ssize_t _library_count
    # Other libraries' `Watcher`s. Unless they are given beforehand, each loaded library has its usual one.
    cdef public list watchers
    cdef readonly Transfers _transfers
    cdef readonly object _pool
    cdef object _stream
    cdef bint _was_begun, _is_active, _is_exposed
    cdef unsigned long _thread
    cdef str _began
    # The first error in it, which its end raises.
    cdef object _failure
    cdef dict _streams
    cdef _CapturedStream _origins_stream
    cdef Py_ssize_t _max_nodes
    # For each node: its work, the nodes that it follows, and its queue.
    cdef list _works, _after, _queues
    # Each record of an event and each wait, as `NativeCapture.catch_up` takes them.
    cdef list _orderings
    # The fields of each `EventRecord`, with a weak reference for the event. None until there is one.
    cdef list _records
    # If it is graphed, each event that it waited for before any record, weakly, and the words for that wait.
    cdef list _empty_waits
    # The labels that are open in it, and each change of them, as `labels_of_nodes` takes those.
    cdef readonly tuple labels
    cdef list _label_changes
    # What each owner that a node uses held then, and what else the nodes need.
    cdef dict _resources
    cdef list _kept
    cdef set _fixed
    # For each lock of a graph that it includes, the queue and the mark of the end of its latest replay.
    cdef dict _turns
    # The mark that every stream must follow, because `zeros` or `asarray` set a tensor before it.
    cdef object _common
    cdef object _temporaries, _native, _uploads

    cdef int add(self, Queue queue, Work work) except -1
    cdef int _begin(self) except -1
    cdef Recording _end(self)
    cdef Recording _recording(self)
    cdef int _annotate(self, Recording recording) except -1
    cdef int _abort(self) except -1
    cpdef Mark mark(self, Queue queue, Handle event)
    cpdef int follow(self, Queue queue, Mark mark) except -1
    cdef int _order(self, Queue queue, Py_ssize_t mark, Handle event) except -1
    cdef int _admit(self, Queue queue) except -1
