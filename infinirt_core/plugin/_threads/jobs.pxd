from infinirt_core.plugin._threads.structs cimport Crew, Job, Piece, Task

cpdef size_t new_crew(size_t size) except 0
cdef size_t most_pieces(Crew* crew, Task* task) noexcept nogil
cdef size_t count_pieces(Crew* crew, Task* task) noexcept nogil
cdef Piece* cut(Task* task, Piece* pieces) noexcept nogil
cdef int run_alone(Task* tasks, size_t count) noexcept nogil
cdef void wake_crew(Crew* crew) noexcept nogil
cdef int run_shared(Crew* crew, Job* job) noexcept nogil
cdef int run_task(Crew* crew, Task* task) noexcept nogil
cdef size_t count_shares(Crew* crew, Task* task) noexcept nogil
