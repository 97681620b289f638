cimport cython
from infinirt_core._engine.context cimport Context
from infinirt_core._engine.lifetimes cimport Resource
from infinirt_core._memory.ranges cimport FreeRanges

cdef enum:
    SMALL_CLASSES = 129
    SMALLEST_STEP = 512


@cython.final
cdef class Shelf:
    # The first `count` are free blocks. There is room for all `blocks` that have this size now.
    cdef size_t* addresses
    cdef size_t size, count, blocks
    # The blocks that only one queue's unfinished work holds, as C pointers, by their addresses.
    cdef dict abandoned

    cdef int make_room(self) except -1
    cdef void put(self, size_t address) noexcept
    cdef size_t pop(self) noexcept


@cython.final
cdef class Block(Resource):
    # Its allocator and shelf live for ever. These are C pointers, which the garbage collector cannot clear.
    cdef void* allocator
    cdef void* shelf
    cdef readonly size_t address, size
    # Whether only queued work holds it.
    cdef bint is_abandoned
    # Whether another library's streams may use it.
    cdef bint is_exported
    # How many graphs hold it.
    cdef Py_ssize_t graphs

    cdef int abandon(self, bint may_lend) except -1
    cdef void count_graphs(self, Py_ssize_t change) noexcept


@cython.final
cdef class Allocator:
    cdef readonly Context context
    cdef readonly bint is_host
    # Bytes of blocks that something holds, of free ones, the most ever in use, and those that graphs hold.
    cdef readonly size_t in_use, cached, peak, in_graphs
    # The part of `in_use` that only queued work holds, and the part of `cached` that is in quarantine.
    cdef size_t draining, quarantined
    # The most that `cached` and `draining` may each reach.
    cdef public size_t budget
    # The most that `in_use` and `cached` may reach together, or None.
    cdef public object limit
    # Whether the cache outgrew its need while the device was too busy to take memory back.
    cdef readonly bint owes_trim
    cdef dict shelves
    cdef void* small_shelves[SMALL_CLASSES]
    # Small blocks have segments of their own, so that none keeps a large segment from being freed.
    cdef FreeRanges small_ranges, large_ranges
    # The start and size of every segment, sorted when first needed after a change.
    cdef list segments_in_order
    # The address and size of each exported block that was freed, oldest first.
    cdef list quarantine
    # The open allocations whose addresses the program has seen, as C pointers, and those addresses in order.
    cdef dict escaped
    cdef list escaped_in_order

    cpdef Block take(self, size_t nbytes)
    cdef Block take_or_borrow(self, size_t nbytes, bint may_borrow)
    cdef Block borrow(self, Shelf shelf, long long holder)
    cdef Shelf shelf(self, size_t size)
    cdef FreeRanges ranges_for(self, size_t size)
    cdef Block restock(self, Shelf shelf, bint may_borrow)
    cdef bint carve(self, Shelf shelf) except -1


cdef bint await_other_libraries(Context context, tuple allocators) except -1
