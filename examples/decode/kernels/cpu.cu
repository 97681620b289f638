// A block is one warp, which the CPU runs as one vector. Weights and keys lie in panels of 32, a line for
// each lane, so a product needs no sum across lanes and memory is read in one stream.

static_assert(PANEL == 32 && THREADS == 32);
constexpr int TOKENS_AT_ONCE = 8;

// Visits a lane's share of a row. All lanes go round the loop together, but for the end of the row.
template <int COUNT, class Visit>
__device__ void each_column(Visit visit) {
#pragma unroll 6
    for (int start = 0; start + 32 <= COUNT; start += 32) visit(start + threadIdx.x);
    if (threadIdx.x < COUNT % 32) visit(COUNT - COUNT % 32 + threadIdx.x);
}

// What is computed from this is computed once, and not in each lane.
__device__ inline float first_lanes(float value) { return __shfl_sync(~0u, value, 0); }

// One panel's products with up to TOKENS rows of x, of which `count` are left.
template <int ROWS, int COLUMNS, Ending ENDING, int TOKENS>
__device__ void project_panel(const Weight* panel, const float* gain, const float* x, float* out, int count,
                              float* inputs) {
    float scales[TOKENS], sums[TOKENS] = {};
    const float* rows[TOKENS];
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
        const float* given = rows[token] = x + (size_t)min(token, count - 1) * COLUMNS;
        scales[token] = 1;
        if (ENDING == ADD) continue;
        float square = 0, *gained = inputs + token * COLUMNS;
        each_column<COLUMNS>([&](int i) { square += given[i] * given[i], gained[i] = given[i] * gain[i]; });
        scales[token] = rsqrtf(first_lanes(warp_sum(square)) / COLUMNS + EPSILON);
        rows[token] = gained;
    }
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < COLUMNS; ++i) {
        const float weight = panel[i * 32 + threadIdx.x];
#pragma unroll
        for (int token = 0; token < TOKENS; ++token) sums[token] += weight * rows[token][i];
    }
    __syncwarp();
    const int row = blockIdx.x * 32 + threadIdx.x;
#pragma unroll
    for (int token = 0; token < TOKENS; ++token) {
        const float sum = sums[token] * scales[token], neighbour = __shfl_xor_sync(~0u, sum, 1);
        if (token >= count || (ROWS % 32 && row >= ROWS)) continue;
        if (ENDING == STORE) out[(size_t)token * ROWS + row] = sum;
        if (ENDING == ADD) out[(size_t)token * ROWS + row] += sum;
        if (ENDING == GATE && row % 2 == 0) out[(size_t)token * (ROWS / 2) + row / 2] = gate(sum, neighbour);
    }
}

template <int ROWS, int COLUMNS, Ending ENDING, int BLOCK_ROWS>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out, int count) {
    static_assert(BLOCK_ROWS == PANEL);
    extern __shared__ float inputs[];
    matrix += (size_t)blockIdx.x * 32 * COLUMNS;
    if (count == 1) return project_panel<ROWS, COLUMNS, ENDING, 1>(matrix, gain, x, out, 1, inputs);
    for (size_t first = 0; first < size_t(count); first += TOKENS_AT_ONCE)
        project_panel<ROWS, COLUMNS, ENDING, TOKENS_AT_ONCE>(
            matrix, gain, x + first * COLUMNS, out + first * (ENDING == GATE ? ROWS / 2 : ROWS), count - first, inputs);
}

// A block takes COUNT heads of one row, which share keys and values. `remember` has stored the row's own.
template <int COUNT>
__device__ void attend(const Row& row, const Rotation& rotation, const float* qkv, const float* cache, float* attended) {
    // Each addition must wait for the one before it, so a single head keeps two sums.
    constexpr int CHAINS = COUNT == 1 ? 2 : 1;
    __shared__ float queries[COUNT][HEAD_DIM], weights[COUNT][32];
    Head sums[COUNT][CHAINS] = {};
    float peaks[COUNT], totals[COUNT] = {};
    for (int head = 0; head < COUNT; ++head) {
        rotation.apply(qkv + head * HEAD_DIM, rsqrtf(float(HEAD_DIM))).store(queries[head]);
        peaks[head] = LOWEST;
    }
    __syncwarp();

    const float* keys = cache + row.cache_start(blockIdx.y * COUNT / GROUP);
    const float* values = keys + (size_t)CAPACITY * HEAD_DIM;
    for (int first = 0; first <= row.position; first += 32, keys += 32 * HEAD_DIM, values += 32 * HEAD_DIM) {
        float parts[COUNT][2 * CHAINS] = {};
#pragma unroll 2
        for (int d = 0; d < HEAD_DIM; d += 2 * CHAINS)
            for (int i = 0; i < 2 * CHAINS; ++i)
                for (int head = 0; head < COUNT; ++head)
                    parts[head][i] += queries[head][d + i] * keys[(d + i) * 32 + threadIdx.x];
#pragma unroll
        for (int head = 0; head < COUNT; ++head) {
            float score = 0;
            for (const float part : parts[head]) score += part;
            score = first + threadIdx.x <= row.position ? score : LOWEST;
            if (__any_sync(~0u, score > peaks[head])) {
                float highest = score;
                for (int distance = 16; distance; distance /= 2)
                    highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
                const float fade = __expf(peaks[head] - first_lanes(highest));
                peaks[head] = first_lanes(highest), totals[head] *= fade;
                for (Head& sum : sums[head])
                    for (float& element : sum.part) element *= fade;
            }
            totals[head] += weights[head][threadIdx.x] = __expf(score - peaks[head]);
        }
        __syncwarp();
        // A later position's value may be stale, and even a NaN.
        const int count = min(32, row.position + 1 - first);
        auto add = [&](int chain, int t) {
            const Head value = Head::load(values + t * HEAD_DIM);
            for (int head = 0; head < COUNT; ++head)
                for (int i = 0; i < Head::EACH; ++i) sums[head][chain].part[i] += weights[head][t] * value.part[i];
        };
#pragma unroll 2
        for (int t = 0; t + 1 < count; t += 2) add(0, t), add(CHAINS - 1, t + 1);
        if (count % 2) add(0, count - 1);
        __syncwarp();
    }
#pragma unroll
    for (int head = 0; head < COUNT; ++head) {
        const float total = warp_sum(totals[head]);
        Head whole = {};
        for (const Head& sum : sums[head])
            for (int i = 0; i < Head::EACH; ++i) whole.part[i] += sum.part[i] / total;
        whole.store(attended + head * HEAD_DIM);
    }
}

// A chunk has a block for each group of heads. A step has too few rows to keep the cores busy so, and has one
// for each head.
extern "C" __global__ void attend_cached(const float* gains, const float* rotary, const int* slots,
                                         const int* positions, const float* qkv, const float* cache, float* attended,
                                         int is_chunk) {
    const int count = is_chunk ? GROUP : 1;
    const Row row(slots, positions, is_chunk);
    qkv += (size_t)blockIdx.x * QKV + blockIdx.y * count * HEAD_DIM;
    attended += ((size_t)blockIdx.x * HEADS + blockIdx.y * count) * HEAD_DIM;
    if (row.slot < 0) {
        for (int head = 0; head < count; ++head) Head().store(attended + head * HEAD_DIM);
        return;
    }
    const Rotation rotation(gains, rotary + (size_t)row.position * HEAD_DIM);
    if (is_chunk) return attend<GROUP>(row, rotation, qkv, cache, attended);
    attend<1>(row, rotation, qkv, cache, attended);
}
