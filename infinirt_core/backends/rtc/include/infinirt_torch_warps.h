// PyTorch's spellings of the warp's functions. Many sources define these themselves, so few headers bring them.
#pragma once
#include <infinirt_torch.h>

__device__ inline unsigned ACTIVE_MASK() { return __activemask(); }
__device__ inline void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }
__device__ inline unsigned WARP_BALLOT(int predicate, unsigned mask = ~0u) { return __ballot_sync(mask, predicate); }
#define INFINIRT_SHUFFLE(name, shuffle)                                                                \
    template <class T> __device__ T name(T value, int lane, int width = 32, unsigned mask = ~0u) {     \
        return shuffle(mask, value, lane, width);                                                     \
    }                                                                                                  \
    __device__ inline at::Half name(at::Half value, int lane, int width = 32, unsigned mask = ~0u) {   \
        return shuffle(mask, float(value), lane, width);                                               \
    }
INFINIRT_SHUFFLE(WARP_SHFL, __shfl_sync)
INFINIRT_SHUFFLE(WARP_SHFL_UP, __shfl_up_sync)
INFINIRT_SHUFFLE(WARP_SHFL_DOWN, __shfl_down_sync)
INFINIRT_SHUFFLE(WARP_SHFL_XOR, __shfl_xor_sync)
