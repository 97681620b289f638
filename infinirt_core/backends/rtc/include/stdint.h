#pragma once
#include <limits.h>
// INFINIRT_INT64 is `long`, as on the host, unless libcu++ is included, which makes it `long long`.
#define INFINIRT_INTEGERS(bits, type)                                                \
    typedef signed type int##bits##_t, int_least##bits##_t, int_fast##bits##_t;      \
    typedef unsigned type uint##bits##_t, uint_least##bits##_t, uint_fast##bits##_t; \
    namespace std { using ::int##bits##_t; using ::uint##bits##_t; }
INFINIRT_INTEGERS(8, char)
INFINIRT_INTEGERS(16, short)
INFINIRT_INTEGERS(32, int)
INFINIRT_INTEGERS(64, INFINIRT_INT64)
typedef int64_t intptr_t, intmax_t;
typedef uint64_t uintptr_t, uintmax_t;
namespace std { using ::intptr_t; using ::uintptr_t; }

#define INT8_MIN SCHAR_MIN
#define INT16_MIN SHRT_MIN
#define INT32_MIN INT_MIN
#define INT64_MIN LLONG_MIN
#define INT8_MAX SCHAR_MAX
#define INT16_MAX SHRT_MAX
#define INT32_MAX INT_MAX
#define INT64_MAX LLONG_MAX
#define UINT8_MAX UCHAR_MAX
#define UINT16_MAX USHRT_MAX
#define UINT32_MAX UINT_MAX
#define UINT64_MAX ULLONG_MAX
#define SIZE_MAX UINT64_MAX
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
