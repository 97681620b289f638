# POSIX threads, Linux's futexes and the compiler's atomics, as the CPU's workers use them.
ctypedef void* (*ThreadBody)(void*) noexcept nogil

cdef extern from "pthread.h" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t*, void*, ThreadBody, void*)
    ctypedef unsigned int pthread_key_t
    int pthread_key_create(pthread_key_t*, void*)
    void* pthread_getspecific(pthread_key_t)
    int pthread_setspecific(pthread_key_t, void*)
    int pthread_detach(pthread_t)

cdef extern from "sched.h" nogil:
    ctypedef struct cpu_set_t:
        pass
    int sched_yield()
    int sched_getcpu()
    int sched_getaffinity(int, size_t, cpu_set_t*)
    int sched_setaffinity(int, size_t, cpu_set_t*)
    void CPU_CLR(int, cpu_set_t*)

cdef extern from "linux/futex.h":
    enum:
        FUTEX_WAIT_PRIVATE
        FUTEX_WAKE_PRIVATE

cdef extern from "sys/syscall.h":
    enum:
        SYS_futex

cdef extern from "unistd.h" nogil:
    long syscall(long, ...)

cdef extern from * nogil:
    enum:
        IN_ORDER "__ATOMIC_SEQ_CST"
    const size_t FOREVER "((size_t)1 << 62)"
    size_t atomic_load "__atomic_load_n"(size_t*, int)
    size_t atomic_add "__atomic_add_fetch"(size_t*, size_t, int)
    size_t atomic_swap "__atomic_exchange_n"(size_t*, size_t, int)
    bint atomic_replace "__sync_bool_compare_and_swap"(size_t*, size_t, size_t)
