// The model's sizes come before this as macros, and one backend's files come after it.
// A row of the batch is one token. `slots` says which sequence each row belongs to, and is negative for padding.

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

// The token that row blockIdx.x stands for. A chunk's rows are one sequence's next tokens, in order.
struct Row {
    int slot, position;

    __device__ Row(const int* slots, const int* positions, bool is_chunk) : slot(slots[blockIdx.x]), position(0) {
        if (slot >= 0) position = positions[slot] + (is_chunk ? blockIdx.x : 0);
    }
    // Where a head's keys start in a layer's cache. Its values follow them.
    __device__ size_t cache_start(int kv_head) const {
        return ((size_t)slot * KV_HEADS + kv_head) * 2 * CAPACITY * HEAD_DIM;
    }
};

// Where element `column` of a line lies, when each run of `panel` lines is stored column by column.
__device__ inline size_t in_panels(size_t line, int column, int columns, int panel) {
    return (line / panel * columns + column) * panel + line % panel;
}

// What becomes of a product: it is stored, added to the output, or gated by its neighbour.
enum Ending { STORE, ADD, GATE };

__device__ inline float gate(float even, float odd) { return __fdividef(even, 1.0f + __expf(-even)) * odd; }

// Multiplies a ROWS x COLUMNS matrix by `count` rows of x, which are RMS-normalised first unless it ends in ADD.
// A block takes BLOCK_ROWS of the matrix.
template <int ROWS, int COLUMNS, Ending ENDING, int BLOCK_ROWS>
__device__ void project(const Weight* matrix, const float* gain, const float* x, float* out, int count);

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
    __device__ void store(float* to, int stride = 1) const {
        for (int i = 0; i < EACH; ++i)
            if (const int d = threadIdx.x % 32 + 32 * i; HEAD_DIM % 32 == 0 || d < HEAD_DIM) to[d * stride] = part[i];
    }
    __device__ float dot(const Head& other) const {
        float sum = 0;
        for (int i = 0; i < EACH; ++i) sum += part[i] * other.part[i];
        return warp_sum(sum);
    }
};

// A head's norm and rotary embedding at one position. `angles` holds cosines, then sines.
struct Rotation {
    Head own, opposite;

    __device__ static int partner(int d) { return d < HALF ? d + HALF : d - HALF; }
    __device__ Rotation(const float* gain, const float* angles)
        : own(Head::of([=](int d) { return gain[d] * angles[d % HALF]; })),
          opposite(Head::of([=](int d) { return gain[partner(d)] * angles[HALF + d % HALF] * (d < HALF ? -1 : 1); })) {}
    __device__ Head apply(const float* head, float factor) const {
        const Head plain = Head::load(head);
        Head turned = Head::of([=](int d) { return head[partner(d)]; });
        if (HEAD_NORM) factor *= rsqrtf(plain.dot(plain) / HEAD_DIM + EPSILON);
        for (int i = 0; i < Head::EACH; ++i)
            turned.part[i] = (plain.part[i] * own.part[i] + turned.part[i] * opposite.part[i]) * factor;
        return turned;
    }
};

extern "C" __global__ void embed(const Weight* table, const int* slots, const int* positions, const int* tokens,
                                 float* x, int is_chunk) {
    const Row row(slots, positions, is_chunk);
    const int token = row.slot < 0 ? 0 : tokens[row.slot * CAPACITY + row.position];
    for (int i = threadIdx.x; i < HIDDEN; i += blockDim.x)
        x[blockIdx.x * HIDDEN + i] = table[in_panels(token, i, HIDDEN, PANEL)];
}

// Puts each row's keys and values in the cache. A block is one warp, and takes one head.
extern "C" __global__ void remember(const float* gains, const float* rotary, const int* slots, const int* positions,
                                    const float* qkv, float* cache, int is_chunk) {
    const Row row(slots, positions, is_chunk);
    if (row.slot < 0) return;
    const Rotation rotation(gains + HEAD_DIM, rotary + (size_t)row.position * HEAD_DIM);
    const float* key = qkv + (size_t)blockIdx.x * QKV + (HEADS + blockIdx.y) * HEAD_DIM;
    cache += row.cache_start(blockIdx.y);
    rotation.apply(key, 1.0f).store(cache + in_panels(row.position, 0, HEAD_DIM, PANEL), PANEL);
    Head::load(key + KV_HEADS * HEAD_DIM).store(cache + ((size_t)CAPACITY + row.position) * HEAD_DIM);
}

// Moves a sequence past a chunk of `count` rows. One warp runs it.
extern "C" __global__ void pass_chunk(const int* slots, int* positions, int count) {
    float tokens = 0;
    for (int i = threadIdx.x; i < count; i += 32) tokens += slots[i] >= 0;
    tokens = warp_sum(tokens);
    if (threadIdx.x == 0 && tokens > 0) positions[slots[0]] += int(tokens);
}

// Before CUDA 12.4, the compiler alone chooses how many registers a kernel has.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 4
#define __maxnreg__(count)
#endif

#define PROJECTION(name, NAME, ROWS, COLUMNS, ENDING)                                      \
    extern "C" __global__ void REGISTERS(128)                                              \
        name(const Weight* matrix, const float* gain, const float* x, float* out, int count) { \
        project<ROWS, COLUMNS, ENDING, NAME##_BLOCK>(matrix, gain, x, out, count);         \
    }

PROJECTION(project_qkv, QKV, QKV, HIDDEN, STORE)
PROJECTION(project_attended, ATTENDED, HIDDEN, HEADS * HEAD_DIM, ADD)
PROJECTION(project_gated, GATED, 2 * INNER, HIDDEN, GATE)
PROJECTION(project_down, DOWN, HIDDEN, INNER, ADD)
PROJECTION(project_logits, LOGITS, VOCABULARY, HIDDEN, STORE)
