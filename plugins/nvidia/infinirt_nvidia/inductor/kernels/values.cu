// What generated statements are made of. A thread has COUNT elements of each value, and `i` numbers them.
// HALF names the type that tensor cores multiply.

#define UNROLLED _Pragma("unroll")
#define EACH(step) UNROLLED for (int i = 0; i < COUNT; i += step)
#define VALUE(Type, name, formula) Type name[COUNT]; EACH(1) name[i] = formula;
#define ROW_SUM(name, terms, number) float name[COUNT]; sum_rows(terms, name, number);
#define GATHER(name, tensor, offset, is_wanted) \
    auto name = gathered<COUNT>(tensor);        \
    EACH(1) if (is_wanted) name.elements[i] = tensor[offset];
// Each run of eight elements lies side by side, and is aligned.
#define LOAD(name, tensor, offset)     \
    auto name = packed<COUNT>(tensor); \
    EACH(8) name.load(i, tensor + (offset));

struct BFloat16 {
    unsigned short bits;

    __device__ static float widen(unsigned pair, int which) { return __uint_as_float(which ? pair & 0xffff0000 : pair << 16); }
    __device__ static unsigned narrow(float even, float odd) {
        unsigned pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(odd), "f"(even));
        return pair;
    }
    __device__ static void multiply(float4& sums, uint4 left, unsigned low, unsigned high) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
            : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(low), "r"(high));
    }
};

struct Float16 {
    unsigned short bits;

    __device__ static float widen(unsigned pair, int which) {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(pair >> 16 * which)));
        return value;
    }
    __device__ static unsigned narrow(float even, float odd) {
        unsigned pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(odd), "f"(even));
        return pair;
    }
    __device__ static void multiply(float4& sums, uint4 left, unsigned low, unsigned high) {
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
            : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(low), "r"(high));
    }
};

using Half = HALF;
using Bool = unsigned char;
// Eight numbers of the type `Half`.
using Pack = uint4;

template <class Element>
__device__ Element widen(Element element) { return element; }
__device__ inline bool widen(Bool element) { return element; }
__device__ inline float widen(BFloat16 element) { return BFloat16::widen(element.bits, 0); }
__device__ inline float widen(Float16 element) { return Float16::widen(element.bits, 0); }

__device__ inline void store(float& to, float value) { to = value; }
__device__ inline void store(Half& to, float value) { to.bits = Half::narrow(value, 0.0f); }
__device__ inline void store(float* to, float even, float odd) { *(float2*)to = {even, odd}; }
__device__ inline void store(Half* to, float even, float odd) { *(unsigned*)to = Half::narrow(even, odd); }

// Loaded elements stay as they came until they are used, so that no load waits for the one before it.
template <class Element, int COUNT>
struct Gathered {
    Element elements[COUNT] = {};

    __device__ auto operator[](int i) const { return widen(elements[i]); }
};

template <class Element, int COUNT>
struct Packed {
    unsigned words[COUNT * sizeof(Element) / 4];

    __device__ void load(int first, const Element* from) {
        UNROLLED for (int part = 0; part < sizeof(Element) / 2; ++part) {
            const uint4 quad = ((const uint4*)from)[part];
            unsigned* to = words + first * sizeof(Element) / 4 + 4 * part;
            to[0] = quad.x, to[1] = quad.y, to[2] = quad.z, to[3] = quad.w;
        }
    }
    __device__ float operator[](int i) const {
        if constexpr (sizeof(Element) == 4) return __uint_as_float(words[i]);
        else return Element::widen(words[i / 2], i % 2);
    }
};

template <int COUNT, class Element>
__device__ Gathered<Element, COUNT> gathered(const Element*) { return {}; }
template <int COUNT, class Element>
__device__ Packed<Element, COUNT> packed(const Element*) { return {}; }

// The eight values from the i-th on.
template <class Values>
__device__ Pack pack_of(const Values& values, int i) {
    return {Half::narrow(values[i], values[i + 1]), Half::narrow(values[i + 2], values[i + 3]),
            Half::narrow(values[i + 4], values[i + 5]), Half::narrow(values[i + 6], values[i + 7])};
}
template <int COUNT>
__device__ Pack pack_of(const Packed<Half, COUNT>& values, int i) {
    return {values.words[i / 2], values.words[i / 2 + 1], values.words[i / 2 + 2], values.words[i / 2 + 3]};
}

// Lane l gives eight columns of rows l / 4 and l / 4 + 8 on the left, and the same ones of row l / 4 on the right.
// It gets those two rows' products with the right's rows 2 * (l % 4) and 2 * (l % 4) + 1.
__device__ inline void multiply(float4& sums, Pack upper, Pack lower, Pack right) {
    Half::multiply(sums, {upper.x, lower.x, upper.y, lower.y}, right.x, right.y);
    Half::multiply(sums, {upper.z, lower.z, upper.w, lower.w}, right.z, right.w);
}

// The sum over each run of LANES lanes.
template <int LANES>
__device__ float sum_across(float value) {
    UNROLLED for (int distance = LANES / 2; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

__device__ inline float divide(float dividend, float divisor) {
    float quotient;
    asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(dividend), "f"(divisor));
    return quotient;
}

// As in PyTorch, a NaN wins.
template <class Number>
__device__ Number maximum(Number a, Number b) { return a > b || a != a ? a : b; }
template <class Number>
__device__ Number minimum(Number a, Number b) { return a < b || a != a ? a : b; }

__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Brings a small tensor to L2. That reads no value, so it is safe while others write it.
__device__ inline void prefetch(const void* tensor, unsigned nbytes) {
    const unsigned offset = 32 * (threadIdx.x * gridDim.x + blockIdx.x);
    if (offset < nbytes) asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)tensor + offset));
}
