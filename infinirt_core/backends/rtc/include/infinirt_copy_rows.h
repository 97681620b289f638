// The kernel of fused copies and fills, for every backend that compiles CUDA C.
typedef unsigned long long u64;

#ifndef __NVCC_DIAG_PRAGMA_SUPPORT__  // Only NVIDIA's compilers have this hint.
#define __cvta_global_to_generic(address) (address)
#endif

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 4;

struct __align__(16) Row {
    u64 dst, src, size, byte;
};

// Sixteen bytes from an address of any alignment, through aligned words that each hold some of them.
__device__ uint4 load_unaligned(const unsigned char* from) {
    const unsigned shift = 8 * ((u64)from & 3);
    const unsigned* word = (const unsigned*)((u64)from & ~3ull);
    const unsigned a = word[0], b = word[1], c = word[2], d = word[3], e = shift ? word[4] : 0;
    return make_uint4(__funnelshift_r(a, b, shift), __funnelshift_r(b, c, shift),
                      __funnelshift_r(c, d, shift), __funnelshift_r(d, e, shift));
}

template <bool ALIGNED>
__device__ void copy_vectors(uint4* dst, const unsigned char* src, u64 count) {
    for (u64 first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
        uint4 values[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (const u64 i = first + k * THREADS; i < count)
                values[k] = ALIGNED ? ((const uint4*)src)[i] : load_unaligned(src + 16 * i);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; ++k)
            if (const u64 i = first + k * THREADS; i < count) dst[i] = values[k];
    }
}

__device__ void copy_row(const Row row) {
    unsigned char* dst = (unsigned char*)__cvta_global_to_generic(row.dst);
    const unsigned char* src = (const unsigned char*)__cvta_global_to_generic(row.src);
    const u64 head = min(row.size, -row.dst & 15), vectors = (row.size - head) / 16;
    const u64 edge = threadIdx.x < head ? threadIdx.x : 16 * vectors + threadIdx.x;
    if (edge < row.size) dst[edge] = row.src ? src[edge] : row.byte;
    uint4* body = (uint4*)(dst + head);
    if (!row.src) {
        const unsigned word = row.byte * 0x01010101u;
        for (u64 i = threadIdx.x; i < vectors; i += THREADS) body[i] = make_uint4(word, word, word, word);
    } else if ((row.dst ^ row.src) & 15) {
        copy_vectors<false>(body, src + head, vectors);
    } else {
        copy_vectors<true>(body, src + head, vectors);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) copy_rows(const Row* rows) { copy_row(rows[blockIdx.x]); }
