// CUDA's bfloat16 for hiprtc. ROCm 7 has HIP's own built in, and earlier releases get this one.
#pragma once
#ifdef _HIP_INCLUDE_HIP_AMD_DETAIL_HIP_BF16_H_
using __nv_bfloat16 = __hip_bfloat16;
using __nv_bfloat162 = __hip_bfloat162;
#else
#define INFINIRT_INLINE __device__ inline constexpr

namespace infinirt {
// Rounds to nearest, and ties to even.
INFINIRT_INLINE unsigned short bfloat16_bits(float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// An inexact result gets an odd last bit, so that rounding it again equals rounding the double once.
INFINIRT_INLINE float rounded_to_odd(double value) {
    const float near = value;
    if (near == value || value != value) return near;
    const bool went_outwards = (near > value) == (value > 0);
    return __builtin_bit_cast(float, (__builtin_bit_cast(unsigned, near) - went_outwards) | 1);
}
}  // namespace infinirt

struct __nv_bfloat16 {
    unsigned short __x;
    __nv_bfloat16() = default;
    INFINIRT_INLINE __nv_bfloat16(float value) : __x(infinirt::bfloat16_bits(value)) {}
    INFINIRT_INLINE __nv_bfloat16(double value) : __nv_bfloat16(infinirt::rounded_to_odd(value)) {}
    template <class Integer, class = decltype(Integer() % 2)>
    INFINIRT_INLINE __nv_bfloat16(Integer value) : __nv_bfloat16(double(value)) {}
    INFINIRT_INLINE operator float() const { return __builtin_bit_cast(float, unsigned(__x) << 16); }
};
struct alignas(4) __nv_bfloat162 { __nv_bfloat16 x, y; };
using __hip_bfloat16 = __nv_bfloat16;
using __hip_bfloat162 = __nv_bfloat162;

#pragma push_macro("BF")
#pragma push_macro("BF2")
#define BF __nv_bfloat16
#define BF2 __nv_bfloat162
#define INFINIRT_FUNCTION(result, name, parameters, ...) \
    __device__ inline result name parameters { return __VA_ARGS__; }
// An operation of two numbers, and the same for each half of two pairs.
#define INFINIRT_BINARY(name, expression)                    \
    INFINIRT_FUNCTION(BF, name, (BF a, BF b), expression)    \
    INFINIRT_FUNCTION(BF2, name##2, (BF2 a, BF2 b), {name(a.x, b.x), name(a.y, b.y)})
#define INFINIRT_ARITHMETIC(sign, name)                                    \
    INFINIRT_BINARY(name, float(a) sign float(b))                          \
    INFINIRT_FUNCTION(BF, operator sign, (BF a, BF b), name(a, b))         \
    INFINIRT_FUNCTION(BF2, operator sign, (BF2 a, BF2 b), name##2(a, b))   \
    INFINIRT_FUNCTION(BF&, operator sign##=, (BF& a, BF b), a = a sign b)  \
    INFINIRT_FUNCTION(BF2&, operator sign##=, (BF2& a, BF2 b), a = a sign b)
#define INFINIRT_COMPARISON(sign, name) INFINIRT_FUNCTION(bool, name, (BF a, BF b), float(a) sign float(b))
#define INFINIRT_UNARY(name)                                       \
    INFINIRT_FUNCTION(BF, h##name, (BF a), name##f(float(a)))      \
    INFINIRT_FUNCTION(BF2, h2##name, (BF2 a), {h##name(a.x), h##name(a.y)})

INFINIRT_ARITHMETIC(+, __hadd) INFINIRT_ARITHMETIC(-, __hsub) INFINIRT_ARITHMETIC(*, __hmul) INFINIRT_ARITHMETIC(/, __hdiv)
INFINIRT_BINARY(__hmax, fmaxf(a, b)) INFINIRT_BINARY(__hmin, fminf(a, b))
INFINIRT_COMPARISON(==, __heq) INFINIRT_COMPARISON(<, __hlt) INFINIRT_COMPARISON(<=, __hle)
INFINIRT_COMPARISON(>, __hgt) INFINIRT_COMPARISON(>=, __hge)
INFINIRT_UNARY(ceil) INFINIRT_UNARY(cos) INFINIRT_UNARY(exp) INFINIRT_UNARY(exp2) INFINIRT_UNARY(floor) INFINIRT_UNARY(log)
INFINIRT_UNARY(log2) INFINIRT_UNARY(rint) INFINIRT_UNARY(rsqrt) INFINIRT_UNARY(sin) INFINIRT_UNARY(sqrt) INFINIRT_UNARY(trunc)
INFINIRT_FUNCTION(bool, __hne, (BF a, BF b), __hlt(a, b) || __hgt(a, b))
INFINIRT_FUNCTION(bool, __hisnan, (BF a), !__heq(a, a))
INFINIRT_FUNCTION(BF, operator-, (BF a), -float(a))
INFINIRT_FUNCTION(BF, __hneg, (BF a), -a)
INFINIRT_FUNCTION(BF, __habs, (BF a), fabsf(a))
INFINIRT_FUNCTION(BF, __hfma, (BF a, BF b, BF c), fma(double(a), double(b), double(c)))
INFINIRT_FUNCTION(BF2, __hfma2, (BF2 a, BF2 b, BF2 c), {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)})

INFINIRT_FUNCTION(BF, __float2bfloat16, (float a), a)
INFINIRT_FUNCTION(BF, __float2bfloat16_rn, (float a), a)
INFINIRT_FUNCTION(BF, __double2bfloat16, (double a), a)
INFINIRT_FUNCTION(BF, __int2bfloat16_rn, (int a), a)
INFINIRT_FUNCTION(BF, __ushort_as_bfloat16, (unsigned short a), __builtin_bit_cast(BF, a))
INFINIRT_FUNCTION(BF, __low2bfloat16, (BF2 a), a.x)
INFINIRT_FUNCTION(BF, __high2bfloat16, (BF2 a), a.y)
INFINIRT_FUNCTION(BF, __ldg, (const BF* address), *address)
INFINIRT_FUNCTION(BF2, __ldg, (const BF2* address), *address)
INFINIRT_FUNCTION(BF2, make_bfloat162, (BF a, BF b), {a, b})
INFINIRT_FUNCTION(BF2, __halves2bfloat162, (BF a, BF b), {a, b})
INFINIRT_FUNCTION(BF2, __bfloat162bfloat162, (BF a), {a, a})
INFINIRT_FUNCTION(BF2, __float2bfloat162_rn, (float a), {a, a})
INFINIRT_FUNCTION(BF2, __floats2bfloat162_rn, (float a, float b), {a, b})
INFINIRT_FUNCTION(BF2, __float22bfloat162_rn, (float2 a), {a.x, a.y})
INFINIRT_FUNCTION(unsigned short, __bfloat16_as_ushort, (BF a), a.__x)
INFINIRT_FUNCTION(float, __bfloat162float, (BF a), a)
INFINIRT_FUNCTION(float, __low2float, (BF2 a), a.x)
INFINIRT_FUNCTION(float, __high2float, (BF2 a), a.y)
INFINIRT_FUNCTION(float2, __bfloat1622float2, (BF2 a), make_float2(a.x, a.y))
#pragma pop_macro("BF")
#pragma pop_macro("BF2")
#endif

INFINIRT_ATOMIC_ADD(__nv_bfloat16, unsigned short) INFINIRT_ATOMIC_ADD(__nv_bfloat162, unsigned)
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;
