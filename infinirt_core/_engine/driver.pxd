cimport cython
from infinirt_core._engine.abi cimport ExchangeModeFn, GetCurrentFn, Launch, LaunchFn, SetCurrentFn, Word, WordFn


@cython.final
cdef class Driver:
    cdef readonly str name
    cdef readonly dict hooks
    cdef readonly object calls
    # The error that ended the device. Once it is set, every call raises.
    cdef public object lost
    # Set only while some stream's calls are held back. All calls on streams then go through it.
    cdef public object backlog
    # The threads that are in a host function now, and so must not use the device.
    cdef readonly set host_threads
    # How many host functions are queued and have not returned.
    cdef readonly Py_ssize_t host_functions
    # Set by a queue for the one call that follows: its stream is too short to block that call.
    cdef bint has_room
    cdef int not_ready
    cdef bint never_blocks, copy_takes_kind, stays, on_failure
    cdef size_t token
    cdef dict destroyers
    cdef GetCurrentFn get_current
    cdef SetCurrentFn set_current
    cdef ExchangeModeFn exchange_mode
    cdef LaunchFn launch_fn
    cdef WordFn copy_fn[4]
    cdef WordFn fill_fn, record_fn, event_query_fn, event_wait_fn, wait_event_fn
    cdef WordFn stream_query_fn, graph_launch_fn, host_call_fn, is_capturing_fn
    cdef WordFn capture_begin_fn, capture_end_fn, instantiate_fn, launch_ex_fn
    cdef WordFn synchronize_fn, mem_info_fn, elapsed_fn

    cdef size_t enter(self) noexcept nogil
    cdef void leave(self, size_t previous) noexcept nogil
    cdef int swap_capture_mode(self, int mode) noexcept nogil
    cdef int call_in_context(self, WordFn function, Word a, Word b, Word c, Word d, Word e) noexcept
    cdef int call_or_retry(self, WordFn function, Word a, Word b, Word c, Word d, Word e) noexcept
    cdef int call_relaxed(self, WordFn function, str call, Word a, Word b, Word c) except -1
    cdef bint keeps_gil(self) noexcept
    cdef int spin(self, WordFn query, size_t handle, double seconds) noexcept nogil
    cdef bint is_done(self, WordFn query, size_t handle) except -1
    cdef bint is_capturing(self, size_t stream) noexcept
    cdef bint stream_done_soon(self, size_t stream) except -1
    cdef bint means_done(self, int status) except -1
    cdef int check(self, int status, str call) except -1
    cpdef int usable(self) except -1
    cdef int launch(self, Launch* launch, size_t stream) except -1
    cdef int launch_ex(self, Launch* launch, size_t params, size_t stream) except -1
    cdef int copy(self, size_t dst, size_t src, size_t nbytes, int kind, size_t stream) except -1
    cdef int fill(self, size_t dst, int byte, size_t nbytes, size_t stream) except -1
    cdef int host_call(self, size_t function, size_t argument, size_t stream) except -1
    cpdef int graph_launch(self, size_t executable, size_t stream) except -1
    cpdef int record(self, size_t event, size_t stream) except -1
    cpdef int wait_event(self, size_t stream, size_t event) except -1
    cpdef bint event_done(self, size_t event) except -1
    cpdef bint stream_done(self, size_t stream) except -1
    cdef bint event_done_soon(self, size_t event, double waited, double left) except -1
    cpdef int await_event(self, size_t event, double deadline) except -1
    cpdef int begin_capture(self, size_t stream) except -1
    cpdef size_t end_capture(self, size_t stream) except? 0
    cpdef size_t instantiate(self, size_t graph) except? 0
    cpdef int destroy(self, str hook, handle) except -1
    cdef bint can_synchronize(self) except -1
    cpdef int synchronize(self) except -1
    cpdef tuple mem_info(self)
    cpdef double elapsed(self, size_t start, size_t end) except? -1


cdef object pack(Launch* launch)
cdef bint is_only_thread() noexcept
