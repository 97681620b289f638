// A block is one thread, whose loops the compiler turns into vector instructions.

template <int COUNT, class T>
inline float dot(const T* a, const float* b) {
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
    for (int i = 0; i < COUNT; ++i) sum += float(a[i]) * b[i];
    return sum;
}

template <int ROWS, int COLUMNS, Ending ENDING>
void project(const Weight* matrix, const float* gain, const float* x, float* out) {
    x += blockIdx.x * COLUMNS;
    float normalised[COLUMNS];
    if (ENDING != ADD) {
        const float scale = rsqrtf(dot<COLUMNS>(x, x) / COLUMNS + EPSILON);
        for (int i = 0; i < COLUMNS; ++i) normalised[i] = x[i] * scale * gain[i];
        x = normalised;
    }
    const int first = blockIdx.y * PAIRS_PER_BLOCK, end = min(first + PAIRS_PER_BLOCK, (ROWS + 1) / 2);
    for (int pair = first; pair < end; ++pair) {
        const float even = dot<COLUMNS>(matrix + (size_t)2 * pair * COLUMNS, x);
        const float odd = dot<COLUMNS>(matrix + (size_t)min(2 * pair + 1, ROWS - 1) * COLUMNS, x);
        const float2 start = start_pair<ROWS, ENDING>(out, pair);
        finish_pair<ROWS, ENDING>(out, pair, start.x + even, start.y + odd);
    }
}

int best_token(const float* logits) {
    int best = 0;
    for (int i = 1; i < VOCABULARY; ++i)
        if (logits[i] > logits[best]) best = i;
    return best;
}

inline void prepare_head(float* to, const float* head, const float* gain, const float* angles, float factor) {
    factor *= head_scale(dot<HEAD_DIM>(head, head));
    for (int d = 0; d < HEAD_DIM; ++d) to[d] = factor * rotated(head, gain, angles, d);
}

extern "C" __global__ void attend(const float* gains, const int* slots, const int* row_positions,
                                  const float* angles, const float* qkv, float* cache, float*, float* attended) {
    const int head = blockIdx.y, position = row_positions[blockIdx.x];
    qkv += blockIdx.x * QKV;
    angles += blockIdx.x * HEAD_DIM;
    float query[HEAD_DIM], new_key[HEAD_DIM], sum[HEAD_DIM] = {};
    prepare_head(query, qkv + head * HEAD_DIM, gains, angles, rsqrtf(float(HEAD_DIM)));
    prepare_head(new_key, qkv + (HEADS + head / GROUP) * HEAD_DIM, gains + HEAD_DIM, angles, 1.0f);
    const float* new_value = qkv + (HEADS + KV_HEADS + head / GROUP) * HEAD_DIM;
    float* keys = cache + cache_start(slots[blockIdx.x], head);
    float* values = keys + (size_t)CAPACITY * HEAD_DIM;
    if (head % GROUP == 0) {
        memcpy(keys + (size_t)position * HEAD_DIM, new_key, sizeof new_key);
        memcpy(values + (size_t)position * HEAD_DIM, new_value, sizeof new_key);
    }
    float peak = -INFINITY, total = 0;
    for (size_t t = 0; t <= size_t(position); ++t) {
        const bool is_new = t == size_t(position);
        const float* value = is_new ? new_value : values + t * HEAD_DIM;
        const float score = dot<HEAD_DIM>(is_new ? new_key : keys + t * HEAD_DIM, query);
        const float fade = score > peak ? expf(peak - score) : 1.0f;
        peak = max(peak, score);
        const float weight = expf(score - peak);
        total = total * fade + weight;
        for (int d = 0; d < HEAD_DIM; ++d) sum[d] = sum[d] * fade + weight * value[d];
    }
    for (int d = 0; d < HEAD_DIM; ++d) attended[(blockIdx.x * HEADS + head) * HEAD_DIM + d] = sum[d] / total;
}
