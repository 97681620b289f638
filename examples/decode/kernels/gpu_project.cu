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

// Weights are read once a token, so they should not push anything out of the cache.
__device__ inline Pack streamed(const Pack* from) {
    uint4 quads[sizeof(Pack) / sizeof(uint4)];
    for (int i = 0; i < sizeof(Pack) / sizeof(uint4); ++i) quads[i] = __ldcs((const uint4*)from + i);
    Pack loaded;
    memcpy(&loaded, quads, sizeof loaded);
    return loaded;
}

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

template <int ROWS, int COLUMNS, Ending ENDING, int BLOCK_ROWS>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out, int count) {
    // A warp takes 32 columns in a round, and loads the inputs of several rounds in a sweep.
    constexpr int TILES = BLOCK_ROWS / 8, PACKS = COLUMNS / 8, ROUNDS = (PACKS + 4 * WARPS - 1) / (4 * WARPS);
    constexpr int ROUNDS_IN_FLIGHT = (ENDING == ADD && TILES == 1 ? 8 : TILES <= 4 ? 4 : 2) / (sizeof(Weight) / 2);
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

    auto pack_of = [=](int sweep, int round) { return 4 * ((sweep * WARPS + warp) * IN_FLIGHT + round) + lane % 4; };
    auto place_of = [=](int sweep, int round) { return IS_EVEN ? pack_of(sweep, round) : min(pack_of(sweep, round), PACKS - 1); };
    auto each_pack = [=](int sweep, auto visit) {
#pragma unroll
        for (int round = 0; round < IN_FLIGHT; ++round)
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                const size_t own_row = min(int(blockIdx.x) * BLOCK_ROWS + 8 * tile + lane / 4, ROWS - 1);
                visit(round, tile, (const Pack*)(matrix + own_row * COLUMNS) + place_of(sweep, round));
            }
    };
    Pack packs[IN_FLIGHT][TILES];
    auto load = [&](int round, int tile, const Pack* from) { packs[round][tile] = streamed(from); };
    // While earlier kernels run, the first sweep's weights come to registers, and the second's to the cache.
    each_pack(0, load);
    if (SWEEPS > 1) each_pack(1, [](int, int, const Pack* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); });
    if (ENDING != ADD && 8 * threadIdx.x < COLUMNS) asm volatile("prefetch.global.L2 [%0];" ::"l"(gain + 8 * threadIdx.x));
    INFINIRT_WAIT();

    for (int first = 0; first < count; first += 8) {
        const size_t token = first + lane / 4;
        const bool is_token = token < size_t(count), finishes = is_token && warp < TILES && row < ROWS;
        const float2 residual = ENDING == ADD && finishes ? *(const float2*)(out + token * ROWS + row) : float2{};
        const Inputs* own = (const Inputs*)(x + token * COLUMNS);
        float4 sums[TILES][CHAINS] = {};
        float square = 0;
#pragma unroll 1
        for (int sweep = 0; sweep < SWEEPS; ++sweep) {
            if (first || sweep) each_pack(sweep, load);
            Inputs given[IN_FLIGHT] = {};
#pragma unroll
            for (int round = 0; round < IN_FLIGHT; ++round)
                if (is_token && (IS_EVEN || pack_of(sweep, round) < PACKS)) given[round] = own[pack_of(sweep, round)];
#pragma unroll
            for (int round = 0; round < IN_FLIGHT; ++round) {
                const Inputs inputs = ENDING == ADD ? given[round] : normalised(given[round], gain + 8 * place_of(sweep, round), square);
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
