// ROWS rows of DEPTH inputs, times matrices that share them. Each `Part` has MATRICES of those, and one result.
//
// A block takes 8 * GROUPS rows and a run of one part's columns, 8 * TILES of them in each of PASSES. Its warps divide the
// depth, 32 at a time. A step is one such chunk for each tile and matrix. Every thread copies the weights that it will itself
// multiply to its own slots of a ring in shared memory, from before the wait, so the ring needs no barrier.

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int CHUNKS = (DEPTH + THREADS - 1) / THREADS, SWEEPS = (CHUNKS + SWEEP - 1) / SWEEP, STEPS = PASSES * CHUNKS;
constexpr int PAIRS = (GROUPS + 1) / 2, STEP_SLOTS = TILES * MATRICES;
constexpr int BLOCK_ROWS = ROWS < 8 * GROUPS ? ROWS : 8 * GROUPS, ROW_BLOCKS = (ROWS + BLOCK_ROWS - 1) / BLOCK_ROWS;
// Each warp's sums, in pairs. An odd number of tiles to a row keeps rows in different banks.
using Sums = float2[WARPS][MATRICES][BLOCK_ROWS][4 * (TILES | 1)];
// After the only pass, they take the ring's room.
constexpr int SUMS_SLOTS = (sizeof(Sums) + 16 * THREADS - 1) / (16 * THREADS);
constexpr int RING_SLOTS = PASSES == 1 ? SLOTS : SLOTS - SUMS_SLOTS;
constexpr bool STREAMS = STEPS * STEP_SLOTS > RING_SLOTS;
constexpr int STAGES = STREAMS ? RING_SLOTS / STEP_SLOTS : STEPS;
static_assert(STAGES > 0 && SUMS_SLOTS <= SLOTS);

// A block's columns, and the matrices that have them.
struct Part {
    int number, first, end;
    const Half* matrices[MATRICES];
};

__device__ inline uint4* slot(int number) {
    extern __shared__ uint4 slots[];
    return slots + number * THREADS;
}

template <int PENDING>
__device__ void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
    if (IS_TRANSPOSED) __syncwarp();
}

// A pack that the matrix does not have is filled with zeros. Past the last step, the group of copies is empty.
__device__ inline void fetch(const Part& part, unsigned step) {
    constexpr size_t ACROSS = IS_TRANSPOSED ? 1 : PITCH, ALONG = IS_TRANSPOSED ? PITCH : 1;
    const unsigned lane = threadIdx.x % 32, start = (step % CHUNKS * WARPS + threadIdx.x / 32) * 32;
    // In a matrix that lies depth by depth, a lane takes the depth that `ldmatrix` will put in its place.
    const unsigned depth = start + (IS_TRANSPOSED ? lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2 : lane % 4 * 8);
    const int column = part.first + step / CHUNKS * TILES * 8 + (IS_TRANSPOSED ? 0 : lane / 4);
    const int columns_left = DEPTH % THREADS == 0 || depth < DEPTH ? part.end - column : 0;
    if (IS_TRANSPOSED) __syncwarp();
    UNROLLED for (int place = 0; place < STEP_SLOTS; ++place) {
        if (step >= STEPS) break;
        const Half* from = part.matrices[place % MATRICES] + (column * ACROSS + depth * ALONG) + place / MATRICES * 8 * ACROSS;
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                     ::"r"(unsigned(__cvta_generic_to_shared(slot(step % STAGES * STEP_SLOTS + place) + threadIdx.x))),
                     "l"(__cvta_generic_to_global(from)), "r"(place / MATRICES * 8 < columns_left ? 16 : 0) : "memory");
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
}

__device__ inline Pack fetched(unsigned step, int place) {
    const uint4* own = slot(step % STAGES * STEP_SLOTS + place) + threadIdx.x;
    if (!IS_TRANSPOSED) return *own;
    Pack pack;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
                 : "r"(unsigned(__cvta_generic_to_shared(own))) : "memory");
    return pack;
}

// Only a few steps are asked for at a time. With the whole ring, the running kernel's own loads would wait behind them.
__device__ inline void fill_ring(const Part& part) {
    constexpr int IN_FLIGHT = 4, PENDING = IN_FLIGHT > STEP_SLOTS ? IN_FLIGHT / STEP_SLOTS - 1 : 0;
#pragma unroll 1
    for (int step = 0; step < STAGES; ++step) {
        await_copies<PENDING>();
        fetch(part, step);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) linear(PARAMETERS) {
    let_next_kernel_start();
    // A spare block keeps a multiprocessor from getting two of the next kernel's, which would take twice as long.
    if (blockIdx.x >= ROW_BLOCKS * COLUMN_BLOCKS) return wait_for_earlier_kernels();
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const unsigned block = blockIdx.x % COLUMN_BLOCKS, top = blockIdx.x / COLUMN_BLOCKS * 8 * GROUPS;
    Part part;
    CHOOSE_PART
    PREFETCHES
    fill_ring(part);
    wait_for_earlier_kernels();

    // A load returns after the copies that were asked for before it, so each sweep's inputs are loaded during the last one.
    Pack inputs[GROUPS * SWEEP], next_inputs[GROUPS * SWEEP];
    auto load_inputs = [&](unsigned sweep) {
        constexpr int COUNT = 8 * GROUPS * SWEEP;
        auto any_row = [&](int i) { return top + i / 8 / SWEEP * 8 + lane / 4; };
        auto any_pack = [&](int i) { return ((sweep * SWEEP + i / 8 % SWEEP) * WARPS + warp) * 4 + lane % 4; };
        auto row = [&](int i) { return ROWS % (8 * GROUPS) ? min(any_row(i), ROWS - 1) : any_row(i); };
        auto exists = [&](int i) { return SWEEPS * SWEEP * THREADS == DEPTH || any_pack(i) < DEPTH / 8; };
        auto pack = [&](int i) { return exists(i) ? any_pack(i) : 0; };
        auto sum_rows = [&](const auto& terms, float* sums, int number) {
            __shared__ __align__(16) float of_warps[SUMS + 1][8 * GROUPS][WARPS];
            UNROLLED for (int group = 0; group < GROUPS; ++group) {
                float partial[4] = {};
                EACH(1) if (i / 8 / SWEEP == group && exists(i)) partial[i % 4] += terms[i];
                const float sum = sum_across<4>(partial[0] + partial[1] + (partial[2] + partial[3]));
                if (lane % 4 == 0) of_warps[number][8 * group + lane / 4][warp] = sum;
            }
            __syncthreads();
            EACH(1) {
                const float* all = of_warps[number][i / 8 / SWEEP * 8 + lane / 4];
                sums[i] = all[0] + all[1] + (all[2] + all[3]) + (all[4] + all[5] + (all[6] + all[7]));
            }
        };
        INPUT
        EACH(8) next_inputs[i / 8] = exists(i) ? pack_of(result, i) : Pack{};
#ifdef KEPT_INPUT
        EACH(8) if (any_row(i) < ROWS && exists(i) && i / 8 % COLUMN_BLOCKS == block) {
            float4* to = (float4*)(KEPT_INPUT + row(i) * DEPTH + 8 * pack(i));
            to[0] = {result[i], result[i + 1], result[i + 2], result[i + 3]};
            to[1] = {result[i + 4], result[i + 5], result[i + 6], result[i + 7]};
        }
#endif
    };

    if (PASSES > 1) load_inputs(0);
#pragma unroll 1
    for (unsigned pass = 0; pass < PASSES; ++pass) {
        // Neighbouring threads finish neighbouring pairs of columns, so that they write whole sectors.
        constexpr int COUNT = 2 * ((BLOCK_ROWS * 4 * TILES + THREADS - 1) / THREADS);
        auto own_row = [&](int i) { return (i / 2 * THREADS + threadIdx.x) / (4 * TILES); };
        auto own_pair = [&](int i) { return (i / 2 * THREADS + threadIdx.x) % (4 * TILES); };
        auto any_row = [&](int i) { return top + own_row(i); };
        auto any_column = [&](int i) { return part.first + pass * TILES * 8 + 2 * own_pair(i) + i % 2; };
        auto row = [&](int i) { return min(any_row(i), ROWS - 1); };
        auto column = [&](int i) { return min(any_column(i), part.end - 1); };
        auto exists = [&](int i) { return own_row(i) < BLOCK_ROWS && any_row(i) < ROWS && any_column(i) < part.end; };
        ENDING_LOADS

        if (PASSES == 1) load_inputs(0);
        float4 sums[STEP_SLOTS][PAIRS] = {};
#pragma unroll 1
        for (unsigned sweep = 0; sweep < SWEEPS; ++sweep) {
            UNROLLED for (int number = 0; number < GROUPS * SWEEP; ++number) inputs[number] = next_inputs[number];
            if (SWEEPS > 1 && (sweep + 1 < SWEEPS || pass + 1 < PASSES)) load_inputs((sweep + 1) % SWEEPS);
            if (!STREAMS) await_copies<0>();
            UNROLLED for (int chunk = 0; chunk < SWEEP; ++chunk) {
                if (CHUNKS % SWEEP && sweep * SWEEP + chunk >= CHUNKS) break;
                const unsigned step = pass * CHUNKS + sweep * SWEEP + chunk;
                if (STREAMS) await_copies<STAGES - 1>();
                UNROLLED for (int place = 0; place < STEP_SLOTS; ++place) {
                    const Pack weights = fetched(step, place);
                    UNROLLED for (int pair = 0; pair < PAIRS; ++pair) {
                        const Pack* upper = inputs + 2 * pair * SWEEP + chunk;
                        multiply(sums[place][pair], upper[0], GROUPS > 1 ? upper[SWEEP] : Pack{}, weights);
                    }
                }
                if (STREAMS) fetch(part, step + STAGES);
            }
        }

        Sums& of_warps = *(Sums*)slot(RING_SLOTS % SLOTS);
        __syncthreads();
        UNROLLED for (int place = 0; place < STEP_SLOTS; ++place)
            UNROLLED for (int group = 0; group < GROUPS; ++group) {
                const float4 both = sums[place][group / 2];
                if (8 * group + lane / 4 < BLOCK_ROWS)
                    of_warps[warp][place % MATRICES][8 * group + lane / 4][place / MATRICES * 4 + lane % 4] =
                        group % 2 ? float2{both.z, both.w} : float2{both.x, both.y};
            }
        __syncthreads();
        if (own_row(0) >= BLOCK_ROWS) continue;
        float products[MATRICES][COUNT] = {};
        EACH(2) UNROLLED for (int matrix = 0; matrix < MATRICES; ++matrix)
            UNROLLED for (int other = 0; other < WARPS; ++other) {
                const float2 pair = of_warps[other][matrix][min(own_row(i), BLOCK_ROWS - 1)][own_pair(i)];
                products[matrix][i] += pair.x, products[matrix][i + 1] += pair.y;
            }
        auto finish = [&](auto* matrix, size_t width, const auto& values) {
            EACH(2) {
                auto* to = matrix + (any_row(i) * width + any_column(i));
                if (width % 2 == 0 && exists(i)) store(to, values[i], values[i + 1]);
                if (width % 2 && exists(i)) store(to[0], values[i]);
                if (width % 2 && exists(i + 1)) store(to[1], values[i + 1]);
            }
        };
        ENDINGS
    }
}
