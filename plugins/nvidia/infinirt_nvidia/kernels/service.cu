// The plugin's own kernels. They ship as service.ptx, so that they need no NVRTC:
// after a change here, run `python -m infinirt_nvidia.kernels`.
#include <infinirt_copy_rows.h>

constexpr int MAX_RANK = 16;
constexpr int GATHER_ROWS = 8;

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
    u64 dst, src, filler, item_size, count, rank;
    u64 shape[MAX_RANK];
    long long dst_strides[MAX_RANK], src_strides[MAX_RANK];
};

template <class Item>
__device__ void move(u64 dst, u64 src, const Layout& layout, u64 word) {
    *(Item*)dst = layout.src ? *(const Item*)src : Item(word);
}

// With no source, each element gets the low bytes of `word`.
__device__ __forceinline__ void walk(const Layout& layout, u64 word) {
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
        if (layout.item_size == 1) move<unsigned char>(dst, src, layout, word);
        else if (layout.item_size == 2) move<unsigned short>(dst, src, layout, word);
        else if (layout.item_size == 4) move<unsigned>(dst, src, layout, word);
        else move<u64>(dst, src, layout, word);
    }
}

extern "C" __global__ void copy_strided(const __grid_constant__ Layout layout) {
    walk(layout, layout.filler * 0x0101010101010101ull);
}

extern "C" __global__ void fill_strided(const __grid_constant__ Layout layout) { walk(layout, layout.filler); }
