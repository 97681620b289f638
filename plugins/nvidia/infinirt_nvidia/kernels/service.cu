// The plugin's own kernels. They ship as service.ptx, so that they need no NVRTC:
// after a change here, run `python -m infinirt_nvidia.kernels`.
typedef unsigned long long u64;

constexpr int THREADS = 256;
constexpr int IN_FLIGHT = 4;
constexpr int MAX_RANK = 16;
constexpr int GATHER_ROWS = 8;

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

struct Few {
    u64 chunk;
    struct { u64 dst, src, size; } rows[GATHER_ROWS];
};

extern "C" __global__ void __launch_bounds__(THREADS) copy_few(const __grid_constant__ Few few) {
    const auto row = few.rows[blockIdx.y];
    const u64 start = blockIdx.x * few.chunk;
    if (start < row.size) copy_row({row.dst + start, row.src + start, min(few.chunk, row.size - start), 0});
}

struct Layout {
    u64 dst, src, byte, item_size, count, rank;
    u64 shape[MAX_RANK];
    long long dst_strides[MAX_RANK], src_strides[MAX_RANK];
};

template <class Item>
__device__ void move(u64 dst, u64 src, const Layout& layout) {
    *(Item*)dst = layout.src ? *(const Item*)src : Item(layout.byte * 0x0101010101010101ull);
}

extern "C" __global__ void copy_strided(const __grid_constant__ Layout layout) {
    const u64 step = (u64)gridDim.x * blockDim.x;
    for (u64 element = (u64)blockIdx.x * blockDim.x + threadIdx.x; element < layout.count; element += step) {
        u64 dst = layout.dst, src = layout.src, rest = element;
        for (int axis = layout.rank - 1; axis >= 0; --axis) {
            const u64 outer = axis ? rest / layout.shape[axis] : 0;
            const long long position = rest - outer * layout.shape[axis];
            rest = outer;
            dst += position * layout.dst_strides[axis];
            src += position * layout.src_strides[axis];
        }
        if (layout.item_size == 1) move<unsigned char>(dst, src, layout);
        else if (layout.item_size == 2) move<unsigned short>(dst, src, layout);
        else if (layout.item_size == 4) move<unsigned>(dst, src, layout);
        else move<u64>(dst, src, layout);
    }
}
