// Comes before every source that hiprtc compiles, and gives it what CUDA C expects.
#pragma once
#define INFINIRT_INT64 long long
#define __grid_constant__
#define register
#ifndef offsetof
#define offsetof __builtin_offsetof
#endif
#include <infinirt_hip_assert.h>
#if INFINIRT_LIBCUDACXX
#include <infinirt_hip_libcudacxx.h>
#endif
#define __trap __builtin_trap
// A hint for the cache.
#define __ldcs(address) (*(address))

// CUDA compares an int with an unsigned as unsigned, where HIP makes doubles of both. As templates, these yield
// to a HIP that has its own.
template <class = void> __device__ unsigned min(unsigned a, int b) { return min(a, unsigned(b)); }
template <class = void> __device__ unsigned min(int a, unsigned b) { return min(unsigned(a), b); }
template <class = void> __device__ unsigned max(unsigned a, int b) { return max(a, unsigned(b)); }
template <class = void> __device__ unsigned max(int a, unsigned b) { return max(unsigned(a), b); }

// HIP has no atomicAdd for 16-bit floats and their pairs. A Word has their size.
#define INFINIRT_ATOMIC_ADD(Type, Word)                                                                          \
    template <class = void> __device__ Type atomicAdd(Type* address, Type value) {                               \
        Word seen = __hip_atomic_load((Word*)address, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT), wanted;       \
        Type old;                                                                                                \
        do {                                                                                                     \
            __builtin_memcpy(&old, &seen, sizeof seen);                                                          \
            const Type sum = old + value;                                                                        \
            __builtin_memcpy(&wanted, &sum, sizeof wanted);                                                      \
        } while (!__hip_atomic_compare_exchange_strong((Word*)address, &seen, wanted, __ATOMIC_RELAXED,          \
                                                       __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT));             \
        return old;                                                                                              \
    }
INFINIRT_ATOMIC_ADD(__half, unsigned short) INFINIRT_ATOMIC_ADD(__half2, unsigned)

#if INFINIRT_CUDA_WARPS
// A wavefront may have 64 lanes. Each half then acts as a warp of its own.
namespace infinirt {
__device__ inline unsigned warp_bits(unsigned long long wavefront) { return wavefront >> (__lane_id() & 32); }
__device__ inline unsigned ballot(unsigned mask, int predicate) { return warp_bits(__ballot(predicate)) & mask; }
__device__ inline int any(unsigned mask, int predicate) { return ballot(mask, predicate) != 0; }
__device__ inline int all(unsigned mask, int predicate) { return ballot(mask, !predicate) == 0; }
__device__ inline void sync_warp(unsigned = ~0u) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
// A value moves as its words, since HIP has no overloads for some of the types that CUDA does.
#define INFINIRT_SHUFFLE(name)                                                             \
    template <class T> __device__ T name(unsigned, T value, int lane, int width = 32) {    \
        int words[(sizeof(T) + 3) / 4] = {};                                               \
        __builtin_memcpy(words, &value, sizeof(T));                                        \
        for (int& word : words) word = __##name(word, lane, width);                        \
        __builtin_memcpy(&value, words, sizeof(T));                                        \
        return value;                                                                      \
    }
INFINIRT_SHUFFLE(shfl) INFINIRT_SHUFFLE(shfl_up) INFINIRT_SHUFFLE(shfl_down) INFINIRT_SHUFFLE(shfl_xor)
}  // namespace infinirt

#define warpSize 32
#define __shfl_sync infinirt::shfl
#define __shfl_up_sync infinirt::shfl_up
#define __shfl_down_sync infinirt::shfl_down
#define __shfl_xor_sync infinirt::shfl_xor
#define __ballot_sync infinirt::ballot
#define __any_sync infinirt::any
#define __all_sync infinirt::all
#define __activemask() infinirt::ballot(~0u, 1)
#define __syncwarp infinirt::sync_warp

// These span the whole wavefront, so they would disagree with warpSize.
#define INFINIRT_WAVEFRONT include_hip_runtime_h_to_use_whole_wavefronts
#define __shfl INFINIRT_WAVEFRONT
#define __shfl_up INFINIRT_WAVEFRONT
#define __shfl_down INFINIRT_WAVEFRONT
#define __shfl_xor INFINIRT_WAVEFRONT
#define __ballot INFINIRT_WAVEFRONT
#define __any INFINIRT_WAVEFRONT
#define __all INFINIRT_WAVEFRONT
#define __lane_id INFINIRT_WAVEFRONT
#endif

#if INFINIRT_IMPLICIT_HEADERS
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
// A function with no `__device__` is compiled as if it had one.
#pragma clang force_cuda_host_device begin
#endif
