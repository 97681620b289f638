# Stores that pass the caches by, where the processor has them.
cdef extern from * nogil:
    """
    #ifdef __SSE2__
    #include <emmintrin.h>
    #define store_uncached(to, from) _mm_stream_si128((__m128i*)(to), _mm_loadu_si128((__m128i*)(from)))
    #define finish_uncached _mm_sfence
    #else
    #define store_uncached(to, from) memcpy(to, from, 16)
    #define finish_uncached __sync_synchronize
    #endif
    """
    const size_t UNCACHED_BYTES "16"
    void store_uncached(void* aligned_dst, void* src)
    void finish_uncached()
