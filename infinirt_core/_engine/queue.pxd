cimport cython
from infinirt_core._engine.captures cimport _captures, admit_outside_captures
from infinirt_core._engine.checks cimport wrong_type
from infinirt_core._engine.driver cimport Driver
from infinirt_core._engine.handles cimport Handles
from infinirt_core._engine.lifetimes cimport SEVERAL_QUEUES, Handle, Owner, Resource
from infinirt_core._engine.lock cimport Lock
from infinirt_core._engine.work cimport WRITE, ByteAccess, Work


@cython.final
cdef class Queue:
    cdef readonly Driver driver
    cdef readonly Handles handles
    cdef readonly size_t handle
    cdef public str name
    # Unique in the process, and never zero.
    cdef readonly long long number
    # The capture that takes its work, if there is one.
    cdef readonly object recorder
    # Whether another library has its handle, and so may queue work that we do not count.
    cdef public bint is_shared
    # While another library captures it: what our work there uses, which stays until that library's graph is gone.
    cdef readonly dict loan
    # What keeps the native stream alive.
    cdef object native
    # How many calls have been queued. settled <= fenced <= submissions.
    cdef readonly unsigned long long submissions
    # How many of them the newest fence covers.
    cdef unsigned long long fenced
    # How many of them are known to have finished.
    cdef readonly unsigned long long settled
    # Names the open batch. A resource that bears it is in `held` already.
    cdef unsigned long long epoch
    # Calls between `begin_call` and `end_call`. While there is one, no hold is let go.
    cdef Py_ssize_t calls_under_way
    # How many of its calls lead up to a replay's end that no event marks. Another queue may come to wait for that.
    cdef unsigned long long unmarked
    # What the open batch holds.
    cdef list held
    # The closed batches, oldest first: each is a fence, the calls that it covers, and their holds.
    # It is an empty tuple until the first fence, since a deque is a sixth of the cost of making a stream.
    cdef object batches
    # Keeps other threads' fences and queries out of a capture that is beginning.
    cdef Lock lock
    # The `Failure` that its next wait raises.
    cdef public object failure
    # For each queue that it has waited for since its last wait, how many of that one's calls.
    cdef readonly dict upstream

    cdef list take_held(self)
    cpdef int hold(self, Resource resource) except -1
    cpdef int begin_call(self, Resource resource) except -1
    cpdef int end_call(self) except -1
    cpdef int admit(self, str action) except -1
    cdef int join_foreign_capture(self, str action) except -1
    cdef int lend_to_foreign_graph(self, Work work) except -1
    cpdef int admit_wait(self, str action) except -1
    cdef bint is_diverted(self) noexcept
    cdef bint is_in_any_capture(self) noexcept
    cpdef int submit(self, Work work) except -1
    cpdef int run(self, Work work) except -1
    cdef int copy(self, Resource target, size_t dst, Resource source, size_t src, size_t nbytes, int kind) except -1
    cdef int fill(self, Resource target, size_t dst, int byte, size_t nbytes) except -1
    cpdef int follow(self, Handle event) except -1
    cpdef int mark(self, Handle event) except -1
    cdef int depend_on(self, Queue other, unsigned long long point) except -1
    cdef int attach(self, recorder) except -1
    cpdef Handle fence(self)
    cdef Handle fence_after(self, unsigned long long point)
    cdef int prepare_to_block(self) except -1
    cpdef bint has_reached(self, Handle event) except -1
    cpdef bint retire(self) except -1
    cpdef bint poll(self) except -1
    cpdef bint is_idle(self) except -1
    cdef bint settle(self, bint patiently) except -1
    cpdef await_fence(self, Handle fence, double deadline)
    cpdef int drain(self, double deadline) except -1
    cpdef int wait(self, double deadline) except -1
    cpdef int waited(self) except -1


cdef class WorkSink:
    cdef int add(self, Queue queue, Work work) except -1


cdef class QueueOwner:
    cdef Queue _queue
    # Dropping it tells the context that the queue is closed. None once that has happened.
    cdef Handle _claim

    cpdef Queue _use(self)


cdef dict _loans
cdef object _observers
cdef int end_loans() except -1
cdef Queue queue_of(stream)
cpdef current_observers()
