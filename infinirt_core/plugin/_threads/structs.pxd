cdef struct Counter:
    size_t value
    # The lowest value that a sleeper waits for.
    size_t wake_at
    # How often the sleepers have been woken. They sleep on its low half.
    size_t wakings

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
    # For a copy or fill, how many units are worth a thread. Zero if its units must start in order.
    size_t grain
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

# The units of a copy or fill that one thread starts on, on a cache line of their own.
cdef struct Share:
    size_t cursor, end
    char apart[48]

# Either `pieces`, or one `move` in `shares`.
cdef struct Job:
    Piece* pieces
    size_t piece_count
    size_t cursor
    size_t status
    Task* move
    Share* shares
    size_t share_count

cdef struct Crew:
    size_t size
    size_t started
    # How many helpers have taken a number.
    size_t numbered
    size_t job
    # The core of the thread that offered the latest job.
    size_t leaders_core
    Counter offers
    # Each helper writes `visitors` twice a job, while the others read the fields above.
    char apart[64]
    size_t visitors

cdef enum:
    MAX_PIECES = 512
    MAX_SHARES = 64
    # In Crew.job: the job is over, and its last visitors are leaving.
    CLOSING = 1
