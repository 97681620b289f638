// What GCC and its libraries add under nvcc. Only a source that does not compile without it gets this.
#pragma once
#include <float.h>

#define __asm asm
#define __volatile volatile
#define __builtin_clz(x) __clz(x)
#define __builtin_clzll(x) __clzll(x)
#define __builtin_popcount(x) __popc(x)
#define __builtin_popcountll(x) __popcll(x)
#define __builtin_inff() INFINITY
#define __builtin_huge_valf() INFINITY

typedef uint8_t u_char, u_int8_t, __uint8_t;
typedef uint16_t u_short, u_int16_t, __uint16_t;
typedef uint32_t u_int, u_int32_t, __uint32_t;
typedef uint64_t u_int64_t, __uint64_t;
typedef unsigned long u_long;
typedef int32_t __int32_t;
typedef int64_t __int64_t;
typedef long off_t;
typedef float float_t;
typedef double double_t;

#define CLOCKS_PER_SEC 1000000L
#define MAXFLOAT FLT_MAX
#define FLT_MAX_10_EXP 38
#define FLT_MIN_10_EXP (-37)
#define DBL_MAX_10_EXP 308
#define DBL_MIN_10_EXP (-307)
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define PTRDIFF_MAX INT64_MAX
#define INT8_C(value) value
#define UINT8_C(value) value
#define INT16_C(value) value
#define UINT16_C(value) value
#define PRId32 "d"
#define PRIu32 "u"
#define PRIx32 "x"
#define PRId64 "lld"
#define PRIu64 "llu"
#define PRIx64 "llx"

// C++ computes with doubles where an argument is an integer, or where the arguments' types differ.
namespace infinirt {
template <class A, class B, bool = __is_class(A) || __is_class(B)> struct promoted {};
template <class A, class B> struct promoted<A, B, false> { using type = decltype(double(A() + B())); };
template <> struct promoted<float, float> {};
template <> struct promoted<double, double> {};
}  // namespace infinirt

#define INFINIRT_OF_INTEGER(Result, name)                                                          \
    template <class T, class = typename infinirt::promoted<T, T>::type>                            \
    __device__ Result name(T x) { return name(double(x)); }                                        \
    namespace std { using ::name; }
#define INFINIRT_UNARY(name) INFINIRT_OF_INTEGER(double, name)
#define INFINIRT_BINARY(name)                                                                      \
    template <class A, class B, class = typename infinirt::promoted<A, B>::type>                   \
    __device__ double name(A a, B b) { return name(double(a), double(b)); }                        \
    namespace std { using ::name; }
INFINIRT_UNARY(acos) INFINIRT_UNARY(asin) INFINIRT_UNARY(atan) INFINIRT_UNARY(cbrt) INFINIRT_UNARY(ceil)
INFINIRT_UNARY(cos) INFINIRT_UNARY(cosh) INFINIRT_UNARY(erf) INFINIRT_UNARY(exp) INFINIRT_UNARY(exp2)
INFINIRT_UNARY(fabs) INFINIRT_UNARY(floor) INFINIRT_UNARY(lgamma) INFINIRT_UNARY(log) INFINIRT_UNARY(log10)
INFINIRT_UNARY(log1p) INFINIRT_UNARY(log2) INFINIRT_UNARY(rint) INFINIRT_UNARY(round) INFINIRT_UNARY(sin)
INFINIRT_UNARY(sinh) INFINIRT_UNARY(sqrt) INFINIRT_UNARY(tan) INFINIRT_UNARY(tanh) INFINIRT_UNARY(tgamma)
INFINIRT_UNARY(trunc)
INFINIRT_OF_INTEGER(bool, isfinite) INFINIRT_OF_INTEGER(bool, isinf) INFINIRT_OF_INTEGER(bool, isnan)
INFINIRT_BINARY(atan2) INFINIRT_BINARY(copysign) INFINIRT_BINARY(fmax) INFINIRT_BINARY(fmin) INFINIRT_BINARY(fmod)
INFINIRT_BINARY(hypot) INFINIRT_BINARY(pow)

// Where libcu++ makes int64_t a long long, it meets the host's other name for that width.
#define INFINIRT_WIDE(name, A, B) template <class = void> __device__ A name(A a, B b) { return name(a, A(b)); }
#define INFINIRT_WIDE_PAIRS(name)                                                                  \
    INFINIRT_WIDE(name, long long, long) INFINIRT_WIDE(name, long, long long)                      \
    INFINIRT_WIDE(name, unsigned long long, unsigned long) INFINIRT_WIDE(name, unsigned long, unsigned long long)
INFINIRT_WIDE_PAIRS(min) INFINIRT_WIDE_PAIRS(max)

namespace std {
using ::ilogb; using ::labs; using ::llabs; using ::logb; using ::printf; using ::remquo;
using ::intmax_t; using ::uintmax_t; using ::int_fast32_t; using ::uint_fast32_t; using ::uint_fast64_t;
}  // namespace std
