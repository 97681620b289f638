// The limits of PyTorch's 16-bit floats. <limits> is slow to read, so only a source that asks for limits gets them.
#pragma once
#include <infinirt_torch.h>
#include <cuda/std/limits>
namespace std { using namespace ::cuda::std; }

#define INFINIRT_LIMIT(T, name, bits) __device__ static constexpr T name() { return T(bits, T::from_bits()); }
#define INFINIRT_LIMITS(T, MIN, MAX, EPSILON, INFINITE, QUIET_NAN)                                           \
    template <> class cuda::std::numeric_limits<T> {                                                         \
      public:                                                                                                \
        static constexpr bool is_specialized = true, is_signed = true, is_integer = false;                   \
        static constexpr bool has_infinity = true, has_quiet_NaN = true;                                     \
        INFINIRT_LIMIT(T, min, MIN) INFINIRT_LIMIT(T, max, MAX) INFINIRT_LIMIT(T, lowest, 0x8000 | MAX)      \
        INFINIRT_LIMIT(T, epsilon, EPSILON) INFINIRT_LIMIT(T, infinity, INFINITE)                            \
        INFINIRT_LIMIT(T, quiet_NaN, QUIET_NAN) INFINIRT_LIMIT(T, denorm_min, 1)                             \
    };
INFINIRT_LIMITS(c10::Half, 0x0400, 0x7bff, 0x1400, 0x7c00, 0x7e00)
INFINIRT_LIMITS(c10::BFloat16, 0x0080, 0x7f7f, 0x3c00, 0x7f80, 0x7fc0)

namespace at {
template <class T> struct numeric_limits : std::numeric_limits<T> {
    using Base = std::numeric_limits<T>;
    __device__ static T lower_bound() { return Base::has_infinity ? T(-Base::infinity()) : Base::lowest(); }
    __device__ static T upper_bound() { return Base::has_infinity ? Base::infinity() : Base::max(); }
};
}  // namespace at
