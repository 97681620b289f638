// ROWS rows of DEPTH inputs, times matrices that share them. Each `Part` has MATRICES of those, and one result.
//
// A block takes 8 * GROUPS rows and a run of one part's columns, 8 * TILES of them in each of PASSES. Its warps divide the
// depth, 32 at a time. A step is one such chunk for each tile and matrix. Every thread copies the weights that it will itself
// multiply to its own slots of a ring in shared memory, from before the wait, so the ring needs no barrier.

constexpr int WARPS = 8, THREADS = 32 * WARPS;
constexpr int CHUNKS = (DEPTH + THREADS - 1) / THREADS, SWEEPS = (CHUNKS + SWEEP - 1) / SWEEP, STEPS = PASSES * CHUNKS;
constexpr int PAIRS = (GROUPS + 1) / 2, STEP_SLOTS = TILES * MATRICES;
// After the only pass, the ring's room takes the warps' sums.
constexpr int RING_SLOTS = PASSES == 1 ? SLOTS : SLOTS - STEP_SLOTS * PAIRS, SUMS_START = RING_SLOTS % SLOTS;
constexpr bool STREAMS = STEPS * STEP_SLOTS > RING_SLOTS;
constexpr int STAGES = STREAMS ? RING_SLOTS / STEP_SLOTS : STEPS;
static_assert(STAGES > 0 && STEP_SLOTS * PAIRS <= SLOTS);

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

// Calls `visit` with each of this thread's packs of a step: its slot, its address, and whether the matrix has it.
template <class Visit>
__device__ void each_pack(const Part& part, unsigned step, Visit visit) {
    const unsigned lane = threadIdx.x % 32, start = (step % CHUNKS * WARPS + threadIdx.x / 32) * 32;
    // In a matrix that lies depth by depth, a lane takes the depth that `ldmatrix` will put in its place.
    const unsigned depth = start + (IS_TRANSPOSED ? lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2 : lane % 4 * 8);
    const int column = part.first + step / CHUNKS * TILES * 8 + (IS_TRANSPOSED ? 0 : lane / 4);
    constexpr size_t ACROSS = IS_TRANSPOSED ? 1 : PITCH, ALONG = IS_TRANSPOSED ? PITCH : 1;
    const int columns_left = DEPTH % THREADS == 0 || depth < DEPTH ? part.end - column : 0;
    UNROLLED for (int place = 0; place < STEP_SLOTS; ++place) {
        const Half* first = part.matrices[place % MATRICES] + (column * ACROSS + depth * ALONG);
        visit(step % STAGES * STEP_SLOTS + place, first + place / MATRICES * 8 * ACROSS, place / MATRICES * 8 < columns_left);
    }
}

__device__ inline void fetch(const Part& part, unsigned step) {
    if (IS_TRANSPOSED) __syncwarp();
    if (step < STEPS)
        each_pack(part, step, [](int number, const Half* from, bool exists) {
            asm volatile("cp.async.cg.shared.global" COPY_HINT " [%0], [%1], 16, %2;"
                         ::"r"(unsigned(__cvta_generic_to_shared(slot(number) + threadIdx.x))),
                         "l"(__cvta_generic_to_global(from)), "r"(16 * exists) : "memory");
        });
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
    constexpr int PENDING = IN_FLIGHT > STEP_SLOTS ? IN_FLIGHT / STEP_SLOTS - 1 : 0;
#pragma unroll 1
    for (int step = 0; step < STAGES; ++step) {
        await_copies<PENDING>();
        fetch(part, step);
    }
#pragma unroll 1
    for (int step = STAGES; step < STEPS && step < STAGES + BEYOND / STEP_SLOTS; ++step)
        each_pack(part, step, [](int, const Half* from, bool exists) { if (exists) asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) linear(PARAMETERS) {
    let_next_kernel_start();
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, top = blockIdx.y * 8 * GROUPS + lane / 4;
    Part part;
    CHOOSE_PART
    PREFETCHES
    fill_ring(part);
    wait_for_earlier_kernels();

    // A load returns after the copies that were asked for before it, so each sweep's inputs are loaded during the last one.
    Pack inputs[GROUPS * SWEEP], next_inputs[GROUPS * SWEEP];
    auto load_inputs = [&](unsigned sweep) {
        constexpr int COUNT = 8 * GROUPS * SWEEP;
        auto any_row = [&](int i) { return top + i / 8 / SWEEP * 8; };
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
        EACH(8) if (any_row(i) < ROWS && exists(i) && i / 8 % gridDim.x == blockIdx.x) {
            float4* to = (float4*)(KEPT_INPUT + row(i) * DEPTH + 8 * pack(i));
            to[0] = {result[i], result[i + 1], result[i + 2], result[i + 3]};
            to[1] = {result[i + 4], result[i + 5], result[i + 6], result[i + 7]};
        }
#endif
    };

    if (PASSES > 1) load_inputs(0);
#pragma unroll 1
    for (unsigned pass = 0; pass < PASSES; ++pass) {
        // A warp finishes a tile at a time, for a pair of groups.
        constexpr int OWN = GROUPS == 1 ? 2 : 4, COUNT = (TILES * PAIRS + WARPS - 1) / WARPS * OWN;
        auto job = [&](int i) { return i / OWN * WARPS + warp; };
        auto any_row = [&](int i) { return top + warp % PAIRS * 16 + i % OWN / 2 * 8; };
        auto any_column = [&](int i) { return part.first + (pass * TILES + job(i) / PAIRS) * 8 + lane % 4 * 2 + i % 2; };
        auto row = [&](int i) { return min(any_row(i), ROWS - 1); };
        auto column = [&](int i) { return min(any_column(i), part.end - 1); };
        auto exists = [&](int i) { return job(i) < TILES * PAIRS && any_row(i) < ROWS && any_column(i) < part.end; };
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

        auto sums_of = [](int place, int pair) { return (float4*)slot(SUMS_START + place * PAIRS + pair); };
        if (pass) __syncthreads();
        if (IS_TRANSPOSED) __syncwarp();
        const bool has_row = ROWS >= 8 || top < ROWS;
        UNROLLED for (int place = 0; place < STEP_SLOTS; ++place)
            UNROLLED for (int pair = 0; pair < PAIRS; ++pair)
                if (has_row) sums_of(place, pair)[threadIdx.x] = sums[place][pair];
        __syncthreads();
        if (warp >= TILES * PAIRS || !has_row) continue;
        float products[MATRICES][COUNT] = {};
        EACH(OWN) UNROLLED for (int matrix = 0; matrix < MATRICES; ++matrix) {
            if (job(i) >= TILES * PAIRS) break;
            UNROLLED for (int other = 0; other < WARPS; ++other) {
                const float4 sum = sums_of(job(i) / PAIRS * MATRICES + matrix, job(i) % PAIRS)[32 * other + lane];
                float* to = products[matrix] + i;
                to[0] += sum.x, to[1] += sum.y;
                if (OWN == 4) to[2] += sum.z, to[3] += sum.w;
            }
        }
        ENDINGS
    }
}
