// CUDA C on the CPU: a block's threads run one after another, and blocks spread over the cores.
#pragma once
#include <assert.h>
#include <math.h>
#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <type_traits>
#include <utility>

#define __global__ INFINIRT_KERNEL
#define __device__
#define __host__
#define __constant__ const
#define __shared__ static thread_local
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(n) __attribute__((aligned(n)))
#define INFINIRT_WAIT() ((void)0)

#define INFINIRT_VECTORS(name, T)                                                        \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                   \
    struct name##3 { T x, y, z; };                                                       \
    struct alignas(sizeof(T) > 4 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; };        \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                           \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                   \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
INFINIRT_VECTORS(char, signed char)
INFINIRT_VECTORS(uchar, unsigned char)
INFINIRT_VECTORS(short, short)
INFINIRT_VECTORS(ushort, unsigned short)
INFINIRT_VECTORS(int, int)
INFINIRT_VECTORS(uint, unsigned)
INFINIRT_VECTORS(longlong, long long)
INFINIRT_VECTORS(ulonglong, unsigned long long)
INFINIRT_VECTORS(float, float)
INFINIRT_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};

namespace infinirt {
static thread_local uint3 thread, block, block_size, grid_size;
static thread_local jmp_buf* trap_exit;

template <class To, class From> inline To bits(From from) {
    To to;
    memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

template <class T, class Change> inline T atomically(T* address, Change change) {
    T old, next;
    __atomic_load(address, &old, __ATOMIC_RELAXED);
    do next = change(old);
    while (!__atomic_compare_exchange(address, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return old;
}

template <class T> using same = typename std::common_type<T>::type;
template <class A, class B> using wider = std::enable_if_t<
    std::is_arithmetic_v<A> && std::is_arithmetic_v<B>, std::common_type_t<A, B>>;
}  // namespace infinirt

#define threadIdx (static_cast<const uint3&>(::infinirt::thread))
#define blockIdx (static_cast<const uint3&>(::infinirt::block))
#define blockDim (static_cast<const uint3&>(::infinirt::block_size))
#define gridDim (static_cast<const uint3&>(::infinirt::grid_size))
constexpr int warpSize = 32;

[[noreturn]] inline void __trap() { _longjmp(*infinirt::trap_exit, 1); }
// A failed assert ends the kernel, not the process.
#define __assert_fail(...) __trap()
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() {}
inline void __threadfence_system() { __threadfence(); }
template <class T> inline T __ldg(const T* address) { return *address; }

#define INFINIRT_ATOMIC(name, result)                                          \
    template <class T> inline T name(T* address, infinirt::same<T> value) {    \
        return infinirt::atomically(address, [=](T old) { return T(result); }); \
    }
INFINIRT_ATOMIC(atomicAdd, old + value)
INFINIRT_ATOMIC(atomicSub, old - value)
INFINIRT_ATOMIC(atomicExch, value)
INFINIRT_ATOMIC(atomicMin, value < old ? value : old)
INFINIRT_ATOMIC(atomicMax, value > old ? value : old)
INFINIRT_ATOMIC(atomicAnd, old & value)
INFINIRT_ATOMIC(atomicOr, old | value)
INFINIRT_ATOMIC(atomicXor, old ^ value)
INFINIRT_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
INFINIRT_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)
template <class T> inline T atomicCAS(T* address, infinirt::same<T> expected, infinirt::same<T> value) {
    return infinirt::atomically(address, [=](T old) { return old == expected ? value : old; });
}

// As in CUDA, a NaN loses to a number.
template <class A, class B, class T = infinirt::wider<A, B>> inline T min(A a, B b) {
    return T(b) < T(a) || a != a ? T(b) : T(a);
}
template <class A, class B, class T = infinirt::wider<A, B>> inline T max(A a, B b) {
    return T(b) > T(a) || a != a ? T(b) : T(a);
}

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf
#define __fmaf_rn fmaf
#define __fsqrt_rn sqrtf
#define rsqrtf(x) (1.0f / sqrtf(x))
#define rsqrt(x) (1 / sqrt(x))
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.0f), 1.0f); }
inline int __float2int_rn(float x) { return (int)lrintf(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline float __int_as_float(int x) { return infinirt::bits<float>(x); }
inline float __uint_as_float(unsigned x) { return infinirt::bits<float>(x); }
inline int __float_as_int(float x) { return infinirt::bits<int>(x); }
inline unsigned __float_as_uint(float x) { return infinirt::bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return infinirt::bits<double>(x); }
inline long long __double_as_longlong(double x) { return infinirt::bits<long long>(x); }

namespace infinirt {
// A 16-bit float that computes through float. Format has encode and decode.
template <class Format> struct Narrow {
    uint16_t raw;
    Narrow() = default;
    Narrow(float value) : raw(Format::encode(value)) {}
    operator float() const { return Format::decode(raw); }
    Narrow& operator+=(float other) { return *this = *this + other; }
    Narrow& operator-=(float other) { return *this = *this - other; }
    Narrow& operator*=(float other) { return *this = *this * other; }
    Narrow& operator/=(float other) { return *this = *this / other; }
};

// A signature is each parameter's kind (pointer, float, integer or struct), then each one's size.
template <class T> constexpr char kind = std::is_pointer_v<T> ? 'p' : std::is_floating_point_v<T> ? 'f'
                                       : std::is_integral_v<T> || std::is_enum_v<T> ? 'i' : 's';
template <class Format> constexpr char kind<Narrow<Format>> = 'f';

template <class... Params> inline const char* signature(void (*)(Params...)) {
    static constexpr char text[] = {kind<Params>..., char('0' + (sizeof(Params) > 8 ? 9 : sizeof(Params)))..., 0};
    return text;
}

template <auto kernel, class... Params, size_t... I>
__attribute__((flatten, noinline)) static void run_blocks(
    const uint64_t* slots, const unsigned* geometry, size_t first, size_t end, std::index_sequence<I...>) {
    const uint3 grid = {geometry[0], geometry[1], geometry[2]}, size = {geometry[3], geometry[4], geometry[5]};
    const uint64_t values[] = {slots[I]..., 0};
    grid_size = grid;
    block_size = size;
    uint3 at = {0, 0, 0};
    if (first) at = {unsigned(first % grid.x), unsigned(first / grid.x % grid.y), unsigned(first / grid.x / grid.y)};
    for (; first < end; ++first) {
        block = at;
        for (unsigned z = 0; z < size.z; ++z)
            for (unsigned y = 0; y < size.y; ++y)
                for (unsigned x = 0; x < size.x; ++x) {
                    thread = {x, y, z};
                    kernel(bits<Params>(values[I])...);
                }
        if (++at.x == grid.x && (at.x = 0, ++at.y == grid.y)) at.y = 0, ++at.z;
    }
}

template <auto kernel, class... Params>
static int run(void (*)(Params...), const uint64_t* slots, const unsigned* geometry, size_t first, size_t end) {
    if constexpr (((sizeof(Params) <= 8) && ...)) {
#ifdef INFINIRT_MAY_TRAP
        jmp_buf exit;
        trap_exit = &exit;
        if (_setjmp(exit)) return 719;
#endif
        run_blocks<kernel, Params...>(slots, geometry, first, end, std::index_sequence_for<Params...>());
    }
    return 0;
}
}  // namespace infinirt

#define INFINIRT_PUBLIC extern "C" __attribute__((visibility("default")))
#define INFINIRT_EXPORT(number, kernel)                                                                   \
    INFINIRT_PUBLIC const char* infinirt_signature_##number() { return infinirt::signature(&kernel); }    \
    INFINIRT_PUBLIC int infinirt_body_##number(const uint64_t* s, const unsigned* g, size_t f, size_t e) { \
        return infinirt::run<&kernel>(&kernel, s, g, f, e);                                               \
    }
