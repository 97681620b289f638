// Under hiprtc, libcu++ does not know the 16-bit floats, and would give zero for each of their limits.
#pragma once
#include <cuda_bf16.h>

#define INFINIRT_LIMIT(name, bits) \
    __device__ static Type name() { return __builtin_bit_cast(Type, (unsigned short)(bits)); }
#define INFINIRT_LIMITS(Float, DIGITS, ONE, INFINITE)                                                             \
    template <> class cuda::std::numeric_limits<Float> {                                                          \
        using Type = Float;                                                                                       \
        static constexpr int DOUBLING = 1 << (DIGITS - 1); /* What doubling a number adds to its bits. */         \
                                                                                                                  \
    public:                                                                                                       \
        static constexpr bool is_specialized = true, is_signed = true, is_integer = false, has_infinity = true;   \
        static constexpr int digits = DIGITS;                                                                     \
        INFINIRT_LIMIT(min, DOUBLING) INFINIRT_LIMIT(max, INFINITE - 1) INFINIRT_LIMIT(infinity, INFINITE)        \
        INFINIRT_LIMIT(lowest, 0x8000 + INFINITE - 1) INFINIRT_LIMIT(epsilon, ONE - (DIGITS - 1) * DOUBLING)      \
        INFINIRT_LIMIT(quiet_NaN, 0x7fff) INFINIRT_LIMIT(denorm_min, 1)                                           \
    };
INFINIRT_LIMITS(__half, 11, 0x3c00, 0x7c00)
INFINIRT_LIMITS(__nv_bfloat16, 8, 0x3f80, 0x7f80)
