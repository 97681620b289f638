// A block is one warp, which the CPU runs as one vector. So neighbouring lanes read neighbouring elements.

// Visits a lane's share of a row. All lanes go round the loop together, but for the end of the row.
template <int COUNT, class Visit>
__device__ void each_column(Visit visit) {
#pragma unroll 6
    for (int start = 0; start + 32 <= COUNT; start += 32) visit(start + threadIdx.x);
    if (threadIdx.x < COUNT % 32) visit(COUNT - COUNT % 32 + threadIdx.x);
}

// What is computed from this is computed once, and not in each lane.
__device__ inline float first_lanes(float value) { return __shfl_sync(~0u, value, 0); }

// One row at a time, since the processor fetches ahead best in one stream of addresses.
template <int COUNT>
__device__ float dot(const Weight* row, const float* x) {
    float sum = 0;
    each_column<COUNT>([&](int i) { sum += float(row[i]) * x[i]; });
    return first_lanes(warp_sum(sum));
}

template <int ROWS, int COLUMNS, Ending ENDING>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out) {
    __shared__ float inputs[COLUMNS];
    x += blockIdx.x * COLUMNS;
    float scale = 1;
    if (ENDING != ADD) {
        float square = 0;
        each_column<COLUMNS>([&](int i) { square += x[i] * x[i], inputs[i] = x[i] * gain[i]; });
        scale = rsqrtf(first_lanes(warp_sum(square)) / COLUMNS + EPSILON);
        x = inputs;
    }
    const int first = blockIdx.y * PAIRS_PER_BLOCK, end = min(first + PAIRS_PER_BLOCK, (ROWS + 1) / 2);
    for (int pair = first; pair < end; ++pair) {
        const float even = scale * dot<COLUMNS>(matrix + (size_t)2 * pair * COLUMNS, x);
        const float odd = scale * dot<COLUMNS>(matrix + (size_t)min(2 * pair + 1, ROWS - 1) * COLUMNS, x);
        const float2 start = start_pair<ROWS, ENDING>(out, pair);
        if (threadIdx.x == 0) finish_pair<ROWS, ENDING>(out, pair, start.x + even, start.y + odd);
    }
}

extern "C" __global__ void attend(const float* gains, const int* slots, const int* row_positions,
                                  const float* angles, const float* qkv, float* cache, float*, float* attended) {
    const int head = blockIdx.y, position = row_positions[blockIdx.x];
    qkv += blockIdx.x * QKV;
    angles += blockIdx.x * HEAD_DIM;
    const Head query = Head::prepare(qkv + head * HEAD_DIM, gains, angles, rsqrtf(float(HEAD_DIM)));
    const Head new_key = Head::prepare(qkv + (HEADS + head / GROUP) * HEAD_DIM, gains + HEAD_DIM, angles, 1.0f);
    Head sum = Head::load(qkv + (HEADS + KV_HEADS + head / GROUP) * HEAD_DIM);
    float* keys = cache + cache_start(slots[blockIdx.x], head);
    float* values = keys + (size_t)CAPACITY * HEAD_DIM;
    if (head % GROUP == 0) {
        new_key.store(keys + (size_t)position * HEAD_DIM);
        sum.store(values + (size_t)position * HEAD_DIM);
    }
    float peak = first_lanes(query.dot(new_key)), total = 1;
    for (size_t t = 0; t < size_t(position); ++t) {
        const float score = first_lanes(query.dot(Head::load(keys + t * HEAD_DIM)));
        const float fade = score > peak ? __expf(peak - score) : 1.0f;
        peak = fmaxf(peak, score);
        const float weight = __expf(score - peak);
        const Head value = Head::load(values + t * HEAD_DIM);
        total = total * fade + weight;
        for (int i = 0; i < Head::EACH; ++i) sum.part[i] = sum.part[i] * fade + weight * value.part[i];
    }
    for (float& element : sum.part) element /= total;
    sum.store(attended + (blockIdx.x * HEADS + head) * HEAD_DIM);
}
