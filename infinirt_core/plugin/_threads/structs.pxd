from infinirt_core.plugin._threads.posix cimport pthread_cond_t, pthread_mutex_t

cdef struct Counter:
    size_t value
    size_t wake_at
    pthread_mutex_t mutex
    pthread_cond_t changed

ctypedef unsigned int Geometry[7]

# Runs the units (blocks, or chunks of bytes) from `first` up to `end`. `geometry` is the grid, the block, and
# the bytes of dynamic shared memory.
ctypedef int (*Body)(
    unsigned long long* slots, unsigned int* geometry, size_t first, size_t end) noexcept nogil
ctypedef void (*HostFunction)(void*) noexcept nogil

cdef struct Function:
    Body body
    size_t slot_count
    size_t picoseconds_per_thread
    # Whether all its blocks must run in one call, since they wait for each other.
    bint is_cooperative

cdef struct Task:
    Function* function
    unsigned long long* slots
    unsigned int geometry[7]
    size_t units
    size_t pieces
    # How many of its pieces have not ended.
    size_t unfinished
    # How long all of it would take on one thread, by the last timing of its first piece.
    size_t nanoseconds
    size_t dependency_count
    Task** dependencies

cdef struct Piece:
    Task* task
    size_t first, end

cdef struct Job:
    Piece* pieces
    size_t piece_count
    size_t cursor
    size_t status

cdef struct Crew:
    size_t size
    size_t started
    size_t job
    size_t visitors
    Counter offers

cdef enum:
    MAX_PIECES = 512
    # In Crew.job: the job is over, and its last visitors are leaving.
    CLOSING = 1
