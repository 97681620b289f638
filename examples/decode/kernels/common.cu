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

// What becomes of a product: it is stored, added to the output, or gated by its neighbour.
enum Ending { STORE, ADD, GATE };

// Multiplies a ROWS x COLUMNS matrix by each row of x, which is RMS-normalised first unless it ends in ADD.
template <int ROWS, int COLUMNS, Ending ENDING>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out);

// The index of the first largest logit, for thread 0.
__device__ int best_token(const float* logits);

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
