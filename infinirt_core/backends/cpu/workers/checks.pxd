from infinirt_core.backends.cpu.workers.services cimport MESSAGE_BYTES, Barriers, Message, fail
from infinirt_core.plugin._threads.posix cimport SYS_futex, syscall

cdef extern from "linux/futex.h":
    enum:
        FUTEX_CMP_REQUEUE_PRIVATE
        FUTEX_WAKE_OP_PRIVATE
        FUTEX_OP_ADD

cdef enum:
    # No system has smaller pages.
    PAGE_BYTES = 4096
    KNOWN_PAGES = 64

cpdef enum:
    # The kinds of an access.
    WRITES = 1
    ATOMIC = 2
    VOLATILE = 4
    IN_SHARED = 8
    # The code of a fault that checking mode finds.
    CHECK_FAILED = -1

# A row of `kernel_specialize`'s table.
cdef struct Range:
    size_t low, high, may_write, param

# An access to a byte of shared memory. An epoch of zero is none.
cdef struct Visit:
    const char* site
    unsigned int epoch, warp_epoch
    unsigned short thread
    unsigned char kind, value

# The last write, the last read, and a read by another warp than that one's, or else by another thread.
cdef struct Shadow:
    Visit write, read, other_read

# What is known of one block. A `Shadow` for each byte of its shared memory follows.
cdef struct Checker:
    unsigned int* geometry
    size_t block
    Barriers* barriers
    size_t shared, shared_bytes, frames, frame_bytes, slots, slot_bytes, variable_count
    size_t* variables
    long long* ranges
    # Some pages that have proved readable, and some that have proved writable.
    size_t known_pages[2][KNOWN_PAGES]
    # Epochs count the points at which threads have met, or may have: the block's, and each warp's.
    unsigned int fences
    unsigned int warp_epochs[32]
    # How many barriers each thread has reached, and the foremost. Once one has left all behind, `finished` is its
    # count plus one.
    unsigned int counts[1024]
    unsigned int foremost, finished
    const char* foremost_site
