// Each kernel fetches its weights before INFINIRT_WAIT(), so in a graph that overlaps the kernels before it.

constexpr int WARPS = THREADS / 32;
static_assert(PAIRS_PER_BLOCK == WARPS, "a warp takes one pair of rows");

// Eight weights, as they were loaded.
struct Pack {
    static constexpr int WORDS = sizeof(Weight) / 2;
    uint4 words[WORDS];

    __device__ void load(const Weight* from) {
        for (int i = 0; i < WORDS; ++i) words[i] = __ldcs((const uint4*)from + i);
    }
    __device__ float dot(float4 a, float4 b) const {
        Weight w[8];
        memcpy(w, words, sizeof w);
        return float(w[0]) * a.x + float(w[1]) * a.y + float(w[2]) * a.z + float(w[3]) * a.w +
               (float(w[4]) * b.x + float(w[5]) * b.y + float(w[6]) * b.z + float(w[7]) * b.w);
    }
};

template <int ROWS, int COLUMNS, Ending ENDING>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out) {
    constexpr int PACKS = COLUMNS / 8, ROUNDS = (PACKS + 31) / 32, STAGES = (2 * PACKS + THREADS - 1) / THREADS;
    constexpr int EARLY = ROUNDS < 12 / Pack::WORDS ? ROUNDS : 12 / Pack::WORDS;
    // Each pack's first four inputs, then each pack's last four, so that a warp's reads never share a bank.
    extern __shared__ float4 staged[];
    __shared__ float squares[WARPS];
    const int lane = threadIdx.x % 32, pair = blockIdx.y * WARPS + threadIdx.x / 32;
    const Weight* rows[2] = {matrix + (size_t)min(2 * pair, ROWS - 1) * COLUMNS,
                             matrix + (size_t)min(2 * pair + 1, ROWS - 1) * COLUMNS};
    Pack early[EARLY][2];
    float4 gains[STAGES];
#pragma unroll
    for (int round = 0; round < EARLY; ++round)
        for (int row = 0; row < 2; ++row) early[round][row].load(rows[row] + 8 * min(lane + 32 * round, PACKS - 1));
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
        if (ENDING != ADD) gains[stage] = __ldcg((const float4*)gain + min(threadIdx.x + stage * THREADS, 2 * PACKS - 1));
    INFINIRT_WAIT();

    const float2 start = start_pair<ROWS, ENDING>(out, pair);
    float square = 0;
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage)
        if (const int i = threadIdx.x + stage * THREADS; (stage + 1) * THREADS <= 2 * PACKS || i < 2 * PACKS) {
            float4 v = ((const float4*)x)[blockIdx.x * 2 * PACKS + i];
            if (ENDING != ADD) {
                square += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
                v = {v.x * gains[stage].x, v.y * gains[stage].y, v.z * gains[stage].z, v.w * gains[stage].w};
            }
            staged[i % 2 * PACKS + i / 2] = v;
        }
    if (ENDING != ADD && (square = warp_sum(square), lane == 0)) squares[threadIdx.x / 32] = square;
    __syncthreads();

    float sums[2] = {};
#pragma unroll
    for (int round = 0; round < EARLY; ++round)
        if (const int i = lane + 32 * round; 32 * (round + 1) <= PACKS || i < PACKS)
            for (int row = 0; row < 2; ++row) sums[row] += early[round][row].dot(staged[i], staged[PACKS + i]);
#pragma unroll 4
    for (int i = lane + 32 * EARLY; i < PACKS; i += 32)
        for (int row = 0; row < 2; ++row) {
            Pack late;
            late.load(rows[row] + 8 * i);
            sums[row] += late.dot(staged[i], staged[PACKS + i]);
        }
    float scale = 1;
    if (ENDING != ADD) {
        square = 0;
        for (int warp = 0; warp < WARPS; ++warp) square += squares[warp];
        scale = rsqrtf(square / COLUMNS + EPSILON);
    }
    const float even = warp_sum(sums[0]) * scale, odd = warp_sum(sums[1]) * scale;
    if (lane == 0 && 2 * pair < ROWS) finish_pair<ROWS, ENDING>(out, pair, start.x + even, start.y + odd);
}

// Attention over some positions: the weighted sum of their values, the highest score, and the total weight.
struct Partial {
    float sum[HEAD_DIM], peak, total;
};

struct Scratch {
    Partial splits[SPLITS];
    unsigned finished;
};

// Element d of several partials' sum, with their peak and total.
template <int COUNT>
__device__ float3 combine(const Partial* partials, int d) {
    float peak = LOWEST, sum = 0, total = 0;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) peak = fmaxf(peak, partials[i].peak);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const float fade = __expf(partials[i].peak - peak);
        sum += fade * partials[i].sum[d], total += fade * partials[i].total;
    }
    return {sum, peak, total};
}

// The warps of a head's SPLITS blocks take the positions in turn, and the last block to end combines them.
extern "C" __global__ void attend(const float* gains, const int* slots, const int* row_positions,
                                  const float* angles, const float* qkv, float* cache, Scratch* scratch,
                                  float* attended) {
    constexpr int STRIDE = SPLITS * WARPS, IN_FLIGHT = 5;
    const int head = blockIdx.y, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int first = blockIdx.z * WARPS + warp;
    float* keys = cache + cache_start(slots[blockIdx.x], head);
    float* values = keys + (size_t)CAPACITY * HEAD_DIM;
    if (head % GROUP == 0 && lane * 8 < 2 * HEAD_DIM)
        for (int t = first; t < min(CAPACITY, PREFETCHED); t += STRIDE)
            asm volatile("prefetch.global.L2 [%0];" ::"l"((lane % 2 ? keys : values) + t * HEAD_DIM + lane / 2 * 8));
    if (threadIdx.x * 8 < 2 * HEAD_DIM) asm volatile("prefetch.global.L2 [%0];" ::"l"(gains + threadIdx.x * 8));
    INFINIRT_WAIT();

    const int position = row_positions[blockIdx.x];
    qkv += blockIdx.x * QKV;
    angles += blockIdx.x * HEAD_DIM;
    const Head query = Head::prepare(qkv + head * HEAD_DIM, gains, angles, rsqrtf(float(HEAD_DIM)));
    const Head new_key = Head::prepare(qkv + (HEADS + head / GROUP) * HEAD_DIM, gains + HEAD_DIM, angles, 1.0f);
    const Head new_value = Head::load(qkv + (HEADS + KV_HEADS + head / GROUP) * HEAD_DIM);
    Head sum = {};
    float peak = LOWEST, total = 0;
    if (position % STRIDE == first) {
        sum = new_value, peak = query.dot(new_key), total = 1;
        if (head % GROUP == 0) {
            new_key.store(keys + (size_t)position * HEAD_DIM);
            new_value.store(values + (size_t)position * HEAD_DIM);
        }
    }
    for (int start = first; start < position; start += IN_FLIGHT * STRIDE) {
        Head key[IN_FLIGHT], value[IN_FLIGHT];
        float scores[IN_FLIGHT], new_peak = peak;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const size_t t = start + i * STRIDE < position ? start + i * STRIDE : start;
            key[i] = Head::load(keys + t * HEAD_DIM), value[i] = Head::load(values + t * HEAD_DIM);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) new_peak = fmaxf(new_peak, scores[i] = query.dot(key[i]));
        const float fade = __expf(peak - new_peak);
        peak = new_peak, total *= fade;
        for (float& element : sum.part) element *= fade;
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) {
            const float weight = start + i * STRIDE < position ? __expf(scores[i] - peak) : 0.0f;
            total += weight;
            for (int j = 0; j < Head::EACH; ++j) sum.part[j] += weight * value[i].part[j];
        }
    }

    __shared__ Partial partials[WARPS];
    sum.store(partials[warp].sum);
    if (lane == 0) partials[warp].peak = peak, partials[warp].total = total;
    __syncthreads();
    scratch += blockIdx.x * HEADS + head;
    for (int d = threadIdx.x; d < HEAD_DIM; d += THREADS) {
        const float3 block = combine<WARPS>(partials, d);
        scratch->splits[blockIdx.z].sum[d] = block.x;
        if (d == 0) scratch->splits[blockIdx.z].peak = block.y, scratch->splits[blockIdx.z].total = block.z;
    }
    __syncthreads();
    unsigned before = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(before) : "l"(&scratch->finished), "r"(SPLITS - 1) : "memory");
    if (!__syncthreads_or(threadIdx.x == 0 && before == SPLITS - 1)) return;
    for (int d = threadIdx.x; d < HEAD_DIM; d += THREADS) {
        const float3 whole = combine<SPLITS>(scratch->splits, d);
        attended[(blockIdx.x * HEADS + head) * HEAD_DIM + d] = whole.x / whole.z;
    }
}
