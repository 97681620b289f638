// A block multiplies a few rows of the matrix by eight tokens at a time, and its warps divide the columns.
// Lane l holds eight columns of matrix row l / 4, and the same columns of token l / 4.

constexpr int WARPS = THREADS / 32;

// Eight weights, as they were loaded.
struct alignas(16) Pack {
    unsigned words[2 * sizeof(Weight)];
};

#if ON_GPU && __CUDA_ARCH__ >= 800 && !WEIGHT_FLOAT32
#if WEIGHT_FLOAT16
#define NARROW "f16"
#else
#define NARROW "bf16"
#endif

// Eight inputs. Each is the sum of two numbers of the weights' type, so that little of its precision is lost.
// Those are rows of one matrix product, whose upper half takes the high parts.
struct alignas(16) Inputs {
    struct {
        unsigned high, low;
    } pairs[4];

    __device__ static unsigned narrow(float even, float odd) {
        unsigned both;
        asm("cvt.rn." NARROW "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(odd), "f"(even));
        return both;
    }
    __device__ void set(int pair, float even, float odd) {
        Weight rounded[2];
        pairs[pair].high = narrow(even, odd);
        memcpy(rounded, &pairs[pair].high, sizeof rounded);
        pairs[pair].low = narrow(even - float(rounded[0]), odd - float(rounded[1]));
    }
    // Writes one input of a row that a later kernel loads as it is.
    __device__ static void store(float* row, int column, float value) {
        Inputs split;
        split.set(0, value, 0.0f);
        unsigned short* high = (unsigned short*)(row + column / 2 * 2) + column % 2;
        high[0] = split.pairs[0].high, high[2] = split.pairs[0].low;
    }
    __device__ void multiply(const Pack& pack, float4& sums) const {
        for (int i = 0; i < 4; i += 2)
            asm("mma.sync.aligned.m16n8k16.row.col.f32." NARROW "." NARROW ".f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)
                : "r"(pairs[i].high), "r"(pairs[i].low), "r"(pairs[i + 1].high), "r"(pairs[i + 1].low),
                  "r"(pack.words[i]), "r"(pack.words[i + 1]));
    }
};
#else
// The same product without tensor cores.
struct alignas(16) Inputs {
    float x[8];

    __device__ void set(int pair, float even, float odd) { x[2 * pair] = even, x[2 * pair + 1] = odd; }
    __device__ static void store(float* row, int column, float value) { row[column] = value; }
    __device__ void multiply(const Pack& pack, float4& sums) const {
        Weight weights[8];
        memcpy(weights, pack.words, sizeof weights);
        const int lane = threadIdx.x % 32;
#pragma unroll 1
        for (int quarter = 0; quarter < 4; ++quarter)
            for (int i = 0; i < 8; ++i) {
                const float input = __shfl_sync(~0u, x[i], lane / 4 * 4 + quarter);
                sums.x += input * __shfl_sync(~0u, float(weights[i]), lane % 4 * 8 + quarter);
                sums.y += input * __shfl_sync(~0u, float(weights[i]), lane % 4 * 8 + 4 + quarter);
            }
    }
};
#endif

// A block's rows of the matrix, and the norm's gain, where they lie.
template <int ROWS, int COLUMNS, int BLOCK_ROWS>
struct Slab {
    const Weight* matrix;
    const float* gain;

    __device__ const Pack* row(int number) const {
        return (const Pack*)(matrix + (size_t)min(int(blockIdx.x) * BLOCK_ROWS + number, ROWS - 1) * COLUMNS);
    }
    __device__ const float* gains() const { return gain; }
    // Weights are read once a token, so they should not push anything out of the cache.
    __device__ Pack pack(int number, int place) const {
        uint4 quads[sizeof(Pack) / sizeof(uint4)];
        for (int i = 0; i < sizeof(Pack) / sizeof(uint4); ++i) quads[i] = __ldcs((const uint4*)(row(number) + place) + i);
        Pack loaded;
        memcpy(&loaded, quads, sizeof loaded);
        return loaded;
    }
};

// A slab that the copy engine has brought to shared memory, while earlier kernels ran.
template <int COLUMNS, int BLOCK_ROWS, int LOADERS>
struct StagedSlab {
    static constexpr int ROW_BYTES = COLUMNS * sizeof(Weight), PITCH = (ROW_BYTES + 127) / 128 * 128;

    __device__ static char* start() {
        extern __shared__ __align__(128) char bytes[];
        return bytes;
    }
    // Odd rows follow the even ones, in the other half of the banks.
    __device__ const Pack* row(int number) const {
        return (const Pack*)(start() + number / 2 * PITCH + number % 2 * (BLOCK_ROWS / 2 * PITCH + 64));
    }
    __device__ const float* gains() const { return (const float*)(start() + BLOCK_ROWS * PITCH + 128); }
    __device__ Pack pack(int number, int place) const { return row(number)[place]; }

    // A few threads each fetch a piece at a time. With all of it asked for at once, the running kernel's own
    // loads would wait behind it.
    template <class Source>
    __device__ StagedSlab(Source source, bool has_gain) {
        constexpr int PIECE = 2048, PIECES = (ROW_BYTES + PIECE - 1) / PIECE, GAIN_BYTES = COLUMNS * sizeof(float);
        constexpr int OF_ROWS = BLOCK_ROWS * PIECES;
        __shared__ unsigned long long arrivals[32];
        const int loader = threadIdx.x % 32 * WARPS + threadIdx.x / 32;
        const unsigned barrier = __cvta_generic_to_shared(arrivals + loader % 32);
        if (loader < LOADERS)
            asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(barrier) : "memory");
        __syncwarp();
        if (loader < LOADERS) {
            const int end = OF_ROWS + has_gain * ((GAIN_BYTES + PIECE - 1) / PIECE);
            for (int piece = loader, phase = 0; piece < end; piece += LOADERS, phase ^= 1) {
                const bool is_gain = piece >= OF_ROWS;
                const int offset = (is_gain ? piece - OF_ROWS : piece % PIECES) * PIECE;
                const char* from = is_gain ? (const char*)source.gains() : (const char*)source.row(piece / PIECES);
                const char* to = is_gain ? (const char*)gains() : (const char*)row(piece / PIECES);
                copy(to + offset, from + offset, min(PIECE, (is_gain ? GAIN_BYTES : ROW_BYTES) - offset), barrier, phase);
            }
        }
        __syncthreads();
    }
    __device__ static void copy(const char* to, const char* from, int size, unsigned barrier, int phase) {
        unsigned long long policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1], %2, [%3], %4;" ::"r"(unsigned(__cvta_generic_to_shared(to))),
                     "l"(__cvta_generic_to_global(from)), "r"(size), "r"(barrier), "l"(policy) : "memory");
        for (unsigned has_arrived = 0; !has_arrived;)
            asm volatile("{.reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                         : "=r"(has_arrived) : "r"(barrier), "r"(phase) : "memory");
    }
};

// Applies the gain to eight floats that were loaded in place of inputs, and adds up their squares.
__device__ inline Inputs normalised(const Inputs& loaded, const float* gain, float& square) {
    const float4 halves[2] = {((const float4*)gain)[0], ((const float4*)gain)[1]};
    float x[8], gains[8];
    memcpy(x, &loaded, sizeof x), memcpy(gains, halves, sizeof gains);
    Inputs inputs;
    for (int i = 0; i < 8; i += 2) {
        square += x[i] * x[i] + x[i + 1] * x[i + 1];
        inputs.set(i / 2, x[i] * gains[i], x[i + 1] * gains[i + 1]);
    }
    return inputs;
}

template <int ROWS, int COLUMNS, Ending ENDING, int BLOCK_ROWS, bool IS_STAGED, class Rows>
__device__ void multiply(const Rows& slab, const float* x, float* out, int count) {
    // A warp takes 32 columns in a round, and loads the inputs of several rounds in a sweep.
    constexpr int TILES = BLOCK_ROWS / 8, PACKS = COLUMNS / 8, ROUNDS = (PACKS + 4 * WARPS - 1) / (4 * WARPS);
    constexpr int ROUNDS_IN_FLIGHT = (ENDING == ADD && TILES == 1 ? 8 : 4) / (IS_STAGED ? 1 : sizeof(Weight) / 2);
    constexpr int SWEEPS = (ROUNDS + ROUNDS_IN_FLIGHT - 1) / ROUNDS_IN_FLIGHT, IN_FLIGHT = (ROUNDS + SWEEPS - 1) / SWEEPS;
    constexpr bool IS_EVEN = SWEEPS * IN_FLIGHT * 4 * WARPS == PACKS;
    // Each product must wait for the last one of its chain.
    constexpr int CHAINS = TILES == 1 ? 2 : 1;
    static_assert(TILES <= WARPS, "a warp finishes one tile");
    // With many tiles, half of the warps add to the other half's sums, to save shared memory.
    constexpr int PARTIALS = 24, KEPT = TILES * WARPS <= PARTIALS ? WARPS : WARPS / 2;
    static_assert(TILES * KEPT <= PARTIALS);
    __shared__ struct {
        float2 partials[PARTIALS][32];
        float squares[WARPS][8];
    } of_warps;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const int row = blockIdx.x * BLOCK_ROWS + warp * 8 + lane % 4 * 2;

    for (int first = 0; first < count; first += 8) {
        const size_t token = first + lane / 4;
        const bool is_token = token < size_t(count), finishes = is_token && warp < TILES && row < ROWS;
        const float2 residual = ENDING == ADD && finishes ? *(const float2*)(out + token * ROWS + row) : float2{};
        const Inputs* own = (const Inputs*)(x + token * COLUMNS);
        float4 sums[TILES][CHAINS] = {};
        float square = 0;
#pragma unroll 1
        for (int sweep = 0; sweep < SWEEPS; ++sweep) {
            // From global memory, a warp's rounds lie side by side.
            auto pack_of = [=](int round) {
                return 4 * (sweep * IN_FLIGHT * WARPS + (IS_STAGED ? round * WARPS + warp : warp * IN_FLIGHT + round)) + lane % 4;
            };
            auto place_of = [=](int round) { return IS_EVEN ? pack_of(round) : min(pack_of(round), PACKS - 1); };
            Pack packs[IN_FLIGHT][TILES];
            auto load = [&](int round) {
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) packs[round][tile] = slab.pack(8 * tile + lane / 4, place_of(round));
            };
#pragma unroll
            for (int round = 0; round < IN_FLIGHT * !IS_STAGED; ++round) load(round);
            Inputs given[IN_FLIGHT] = {};
#pragma unroll
            for (int round = 0; round < IN_FLIGHT; ++round)
                if (is_token && (IS_EVEN || pack_of(round) < PACKS)) given[round] = own[pack_of(round)];
#pragma unroll
            for (int round = 0; round < IN_FLIGHT; ++round) {
                const float* gain = slab.gains() + 8 * place_of(round);
                const Inputs inputs = ENDING == ADD ? given[round] : normalised(given[round], gain, square);
                if (IS_STAGED) load(round);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) inputs.multiply(packs[round][tile], sums[tile][round % CHAINS]);
            }
        }
        if (first) __syncthreads();
        for (int half = 0; half < WARPS / KEPT; ++half) {
            if (half) __syncthreads();
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                if (warp / KEPT != half) continue;
                float2& kept = of_warps.partials[tile * KEPT + warp % KEPT][lane];
                float2 pair = half ? kept : float2{};
                for (const float4 sum : sums[tile]) pair.x += sum.x + sum.z, pair.y += sum.y + sum.w;
                kept = pair;
            }
        }
        if (ENDING != ADD) {
            for (int distance = 2; distance; distance /= 2) square += __shfl_xor_sync(~0u, square, distance);
            if (lane % 4 == 0) of_warps.squares[warp][lane / 4] = square;
        }
        __syncthreads();
        if (!finishes) continue;

        float even = residual.x, odd = residual.y;
        square = 0;
        for (int each = 0; each < KEPT; ++each) {
            const float2 pair = of_warps.partials[warp * KEPT + each][lane];
            even += pair.x, odd += pair.y;
        }
        for (int each = 0; ENDING != ADD && each < WARPS; ++each) square += of_warps.squares[each][lane / 4];
        const float scale = ENDING == ADD ? 1.0f : rsqrtf(square / COLUMNS + EPSILON);
        if (ENDING == GATE) {
            Inputs::store(out + token * (ROWS / 2), row / 2, gate(even * scale, odd * scale));
        } else {
            out[token * ROWS + row] = even * scale;
            if (ROWS % 2 == 0 || row + 1 < ROWS) out[token * ROWS + row + 1] = odd * scale;
        }
    }
}

template <int ROWS, int COLUMNS, Ending ENDING, int BLOCK_ROWS, bool HAS_SHARED>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out, int count) {
    if (blockIdx.x * BLOCK_ROWS >= ROWS) return;
    const Slab<ROWS, COLUMNS, BLOCK_ROWS> slab{matrix, gain};
    if constexpr (HAS_SHARED) {
        // A kernel of many waves has the memory to itself.
        constexpr int LOADERS = WARPS * (ROWS > 256 * BLOCK_ROWS ? 3 : (BLOCK_ROWS + 15) / 16);
        const StagedSlab<COLUMNS, BLOCK_ROWS, LOADERS> staged(slab, ENDING != ADD);
        INFINIRT_WAIT();
        multiply<ROWS, COLUMNS, ENDING, BLOCK_ROWS, true>(staged, x, out, count);
    } else {
        // The start of each row is on its way while earlier kernels run.
        if (threadIdx.x < 16 * BLOCK_ROWS) {
            const Pack* early = slab.row(threadIdx.x / 16) + min(threadIdx.x % 16 * 4, COLUMNS / 8 - 1);
            asm volatile("prefetch.global.L2 [%0];" ::"l"(early));
        }
        INFINIRT_WAIT();
        multiply<ROWS, COLUMNS, ENDING, BLOCK_ROWS, false>(slab, x, out, count);
    }
}
