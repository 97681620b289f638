from infinirt_core.plugin._threads.structs cimport Counter, Crew, Piece, Task

cdef struct Section:
    Task* tasks
    size_t count
    bint can_share
    # It runs on one thread for as long as that takes less than this. Zero hands it to all.
    size_t alone_below_ns

cdef struct Plan:
    Crew* crew
    Task* tasks
    Section* sections
    size_t section_count
    Piece* pieces
    Task** edges
    unsigned long long* slots
    unsigned long long* staged
    size_t slot_count, launches
    Counter replays

cdef struct Command:
    Command* next
    Task task

cdef struct Stream:
    Crew* crew
    Command* head
    Command* tail
    Counter submitted
    char apart[64]
    Counter completed
    # The status of the first failure that no query has taken, and the number of its command.
    size_t fault, fault_ticket

cdef struct Event:
    Stream* stream
    size_t ticket
    bint timing
    size_t time
