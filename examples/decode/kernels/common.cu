// The model's sizes come before this as macros, and one backend's file comes after it.
// blockIdx.x is always the row of the batch. `slots` says which sequence each row works on.

#if WEIGHT_FLOAT32
using Weight = float;
#elif WEIGHT_FLOAT16
#include <cuda_fp16.h>
using Weight = __half;
#else
struct Weight {
    unsigned short bits;
    __device__ operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
#endif

constexpr int HALF = HEAD_DIM / 2;
constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
constexpr float LOWEST = -1e30f;

__device__ inline float warp_sum(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// What becomes of a product: it is stored, added to the output, or gated by its neighbour.
enum Ending { STORE, ADD, GATE };

// Multiplies a ROWS x COLUMNS matrix by each row of x, which is RMS-normalised first unless it ends in ADD.
template <int ROWS, int COLUMNS, Ending ENDING>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out);

// The index of the first largest logit, for thread 0.
__device__ int best_token(const float* logits) {
    __shared__ unsigned long long best;
    if (threadIdx.x == 0) best = 0;
    __syncthreads();
    float peak = -__int_as_float(0x7f800000);
    unsigned at = 0;
    constexpr int IN_FLIGHT = 25;
    for (unsigned first = threadIdx.x; first < VOCABULARY; first += IN_FLIGHT * blockDim.x) {
        float loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) loaded[i] = logits[min(first + i * blockDim.x, VOCABULARY - 1)];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (loaded[i] > peak) peak = loaded[i], at = min(first + i * blockDim.x, VOCABULARY - 1);
    }
    // Keys that sort as the logits do, with the lower index ahead in a tie.
    const unsigned bits = __float_as_uint(peak + 0.0f);
    unsigned long long key = (unsigned long long)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~at;
    for (int distance = 16; distance; distance /= 2) key = max(key, __shfl_xor_sync(~0u, key, distance));
    if (threadIdx.x % 32 == 0) atomicMax(&best, key);
    __syncthreads();
    return ~unsigned(best);
}

template <int ROWS, Ending ENDING>
__device__ float2 start_pair(const float* out, int pair) {
    return ENDING == ADD && 2 * pair < ROWS ? ((const float2*)out)[blockIdx.x * (ROWS / 2) + pair] : float2{};
}

template <int ROWS, Ending ENDING>
__device__ void finish_pair(float* out, int pair, float even, float odd) {
    if (ENDING == GATE) {
        out[blockIdx.x * (ROWS / 2) + pair] = even / (1.0f + expf(-even)) * odd;
        return;
    }
    float* place = out + (size_t)blockIdx.x * ROWS + 2 * pair;
    place[0] = even;
    if (ROWS % 2 == 0 || 2 * pair + 1 < ROWS) place[1] = odd;
}

// Element d of a head after its gain and the rotary embedding. `angles` holds cosines, then sines.
__device__ inline float rotated(const float* head, const float* gain, const float* angles, int d) {
    const int pair = d % HALF, partner = d < HALF ? d + HALF : pair;
    const float turned = head[partner] * gain[partner] * angles[HALF + pair];
    return head[d] * gain[d] * angles[pair] + (d < HALF ? -turned : turned);
}

__device__ inline float head_scale(float sum_of_squares) {
    return HEAD_NORM ? rsqrtf(sum_of_squares / HEAD_DIM + EPSILON) : 1.0f;
}

// A head, spread over a warp.
struct Head {
    static constexpr int EACH = (HEAD_DIM + 31) / 32;
    float part[EACH];

    template <class Element>
    __device__ static Head of(Element element) {
        Head head;
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            const int d = threadIdx.x % 32 + 32 * i;
            head.part[i] = HEAD_DIM % 32 == 0 || d < HEAD_DIM ? element(d) : 0.0f;
        }
        return head;
    }
    __device__ static Head load(const float* from) { return of([=](int d) { return from[d]; }); }
    __device__ static Head prepare(const float* head, const float* gain, const float* angles, float factor) {
        const Head plain = load(head);
        Head turned = of([=](int d) { return rotated(head, gain, angles, d); });
        factor *= head_scale(plain.dot(plain));
        for (float& element : turned.part) element *= factor;
        return turned;
    }
    __device__ void store(float* to) const {
        for (int i = 0; i < EACH; ++i)
            if (const int d = threadIdx.x % 32 + 32 * i; d < HEAD_DIM) to[d] = part[i];
    }
    __device__ float dot(const Head& other) const {
        float sum = 0;
        for (int i = 0; i < EACH; ++i) sum += part[i] * other.part[i];
        return warp_sum(sum);
    }
};

// Where a head's keys start in a layer's cache. Its values follow them.
__device__ inline size_t cache_start(int slot, int head) {
    return ((size_t)slot * KV_HEADS + head / GROUP) * 2 * CAPACITY * HEAD_DIM;
}

extern "C" __global__ void embed(const Weight* table, const float* rotary, const int* slots, const int* tokens,
                                 const int* positions, float* x, float* angles, int* row_positions) {
    const int slot = slots[blockIdx.x], position = positions[slot];
    const Weight* row = table + (size_t)tokens[slot * CAPACITY + position] * HIDDEN;
    for (int i = threadIdx.x; i < HIDDEN; i += blockDim.x) x[blockIdx.x * HIDDEN + i] = row[i];
    for (int i = threadIdx.x; i < HEAD_DIM; i += blockDim.x)
        angles[blockIdx.x * HEAD_DIM + i] = rotary[(size_t)position * HEAD_DIM + i];
    if (threadIdx.x == 0) row_positions[blockIdx.x] = position;
}

extern "C" __global__ void project_qkv(const Weight* matrix, const float* gain, const float* x, float* qkv) {
    project<QKV, HIDDEN, STORE>(matrix, gain, x, qkv);
}

extern "C" __global__ void project_attended(const Weight* matrix, const float* attended, float* x) {
    project<HIDDEN, HEADS * HEAD_DIM, ADD>(matrix, nullptr, attended, x);
}

extern "C" __global__ void project_gated(const Weight* matrix, const float* gain, const float* x, float* gated) {
    project<2 * INNER, HIDDEN, GATE>(matrix, gain, x, gated);
}

extern "C" __global__ void project_down(const Weight* matrix, const float* gated, float* x) {
    project<HIDDEN, INNER, ADD>(matrix, nullptr, gated, x);
}

extern "C" __global__ void project_logits(const Weight* matrix, const float* gain, const float* x, float* logits) {
    project<VOCABULARY, HIDDEN, STORE>(matrix, gain, x, logits);
}

// Moves each sequence on by one position. Past its prompt, the next token is the model's, and the host sees it.
extern "C" __global__ void advance(const float* logits, const int* prompt_lengths, const int* row_positions,
                                   const int* slots, int* tokens, int* positions, int* emitted) {
    const int slot = slots[blockIdx.x], next = row_positions[blockIdx.x] + 1;
    const bool choose = next >= prompt_lengths[slot];
    const int token = choose ? best_token(logits + (size_t)blockIdx.x * VOCABULARY) : 0;
    if (threadIdx.x || next == CAPACITY) return;
    positions[slot] = next;
    if (choose) tokens[slot * CAPACITY + next] = emitted[slot * CAPACITY + next] = token;
}
