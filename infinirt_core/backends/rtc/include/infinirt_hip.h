// Comes before every source that hiprtc compiles, and gives it what CUDA C expects.
#pragma once
#define INFINIRT_INT64 long long
#define __grid_constant__
#ifndef offsetof
#define offsetof __builtin_offsetof
#endif
// A hint for the cache.
#define __ldcs(address) (*(address))

// CUDA compares an int with an unsigned as unsigned, where HIP makes doubles of both. As templates, these yield
// to a HIP that has its own.
template <class = void> __device__ unsigned min(unsigned a, int b) { return min(a, unsigned(b)); }
template <class = void> __device__ unsigned min(int a, unsigned b) { return min(unsigned(a), b); }
template <class = void> __device__ unsigned max(unsigned a, int b) { return max(a, unsigned(b)); }
template <class = void> __device__ unsigned max(int a, unsigned b) { return max(unsigned(a), b); }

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
#define INFINIRT_SHUFFLE(name)                                                             \
    template <class T> __device__ T name(unsigned, T value, int lane, int width = 32) {    \
        return __##name(value, lane, width);                                               \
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
#endif
