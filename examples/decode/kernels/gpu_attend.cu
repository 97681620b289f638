// A block takes the query heads that share one key and value head, and a window of positions at a time.
// For the scores, eight lanes share a position. For the sum of values, a warp takes 16 of each value's elements.

static_assert(PANEL == 1 && THREADS == 256);
constexpr int WINDOW = 32, QUADS = HEAD_DIM / 4;
constexpr int KEY_QUADS = (QUADS + 7) / 8, VALUE_QUADS = (QUADS + 31) / 32;

// Attention over some positions: the weighted sum of their values, the highest score, and the total weight.
struct Partial {
    float4 sum[QUADS];
    float peak, total;
};

// The row's own heads, after their norm and rotation.
struct alignas(16) Own {
    float queries[GROUP][HEAD_DIM], key[HEAD_DIM], value[HEAD_DIM];
};

__device__ inline float4 quad(const float* head, int number) { return ((const float4*)head)[number]; }

// A thread's share of the keys and values at positions `first`, `first` + STRIDE, and so on.
template <int STRIDE>
struct Window {
    float4 keys[KEY_QUADS], values[WINDOW / 8][VALUE_QUADS];

    __device__ static int key_place() { return threadIdx.x / 8; }
    __device__ static int key_quad(int j) { return 8 * j + threadIdx.x % 8; }
    __device__ static int value_place(int i) { return 8 * i + threadIdx.x % 32 / 4; }
    __device__ static int value_quad(int j) { return 32 * j + threadIdx.x / 32 * 4 + threadIdx.x % 4; }

    // Calls `visit` with each quad, its position, its number in the head, and whether it is a value's.
    template <class Visit>
    __device__ void each(int first, Visit visit) {
#pragma unroll
        for (int j = 0; j < KEY_QUADS; ++j) visit(keys[j], first + key_place() * STRIDE, key_quad(j), false);
#pragma unroll
        for (int i = 0; i < WINDOW / 8; ++i)
            for (int j = 0; j < VALUE_QUADS; ++j) visit(values[i][j], first + value_place(i) * STRIDE, value_quad(j), true);
    }
    __device__ void load(const float* cache, int first, int end) {
        each(first, [&](float4& to, int position, int number, bool is_value) {
            const float* head = cache + ((size_t)is_value * CAPACITY + position) * HEAD_DIM;
            to = position < end && (QUADS % 32 == 0 || number < QUADS) ? quad(head, number) : float4{};
        });
    }
    __device__ void insert(const Own& own, int first, int own_position) {
        each(first, [&](float4& to, int position, int number, bool is_value) {
            if (position == own_position && number < QUADS) to = quad(is_value ? own.value : own.key, number);
        });
    }
};

// Combines a value from the lanes that are NEAREST, 2 * NEAREST and 4 * NEAREST apart.
template <int NEAREST, class Combine>
__device__ float across_eight(float value, Combine combine) {
    for (int distance = NEAREST; distance < 8 * NEAREST; distance *= 2)
        value = combine(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <int NEAREST>
__device__ float sum_of_eight(float value) {
    return across_eight<NEAREST>(value, [](float a, float b) { return a + b; });
}

// A thread's share of the group's attention so far.
template <int STRIDE>
struct Attention {
    using Held = Window<STRIDE>;
    float4 sums[GROUP][VALUE_QUADS] = {};
    float peaks[GROUP], totals[GROUP] = {};
    int turn = 0;

    __device__ Attention() {
        for (float& peak : peaks) peak = LOWEST;
    }
    // The whole block calls this, for a window that ends before position `end`.
    __device__ void add(const Held& window, const Own& own, int first, int end) {
        // Two sets take turns, so that one barrier serves for each window.
        __shared__ float both[2][GROUP][WINDOW];
        auto& scores = both[turn ^= 1];
#pragma unroll
        for (int head = 0; head < GROUP; ++head) {
            float even = 0, odd = 0;
            for (int j = 0; j < KEY_QUADS; ++j) {
                const float4 q = quad(own.queries[head], min(Held::key_quad(j), QUADS - 1)), k = window.keys[j];
                even += q.x * k.x, odd += q.y * k.y, even += q.z * k.z, odd += q.w * k.w;
            }
            const float score = sum_of_eight<1>(even + odd);
            const int place = Held::key_place();
            if (threadIdx.x % 8 == 0) scores[head][place] = first + place * STRIDE < end ? score : 2 * LOWEST;
        }
        __syncthreads();
#pragma unroll
        for (int head = 0; head < GROUP; ++head) {
            float peak = peaks[head];
            for (int i = 0; i < WINDOW / 8; ++i) peak = fmaxf(peak, scores[head][Held::value_place(i)]);
            peak = across_eight<4>(peak, [](float a, float b) { return fmaxf(a, b); });
            const float fade = __expf(peaks[head] - peak);
            peaks[head] = peak, totals[head] *= fade;
            for (float4& sum : sums[head]) sum = {sum.x * fade, sum.y * fade, sum.z * fade, sum.w * fade};
#pragma unroll
            for (int i = 0; i < WINDOW / 8; ++i) {
                const float weight = __expf(scores[head][Held::value_place(i)] - peak);
                totals[head] += weight;
                for (int j = 0; j < VALUE_QUADS; ++j) {
                    const float4 v = window.values[i][j];
                    float4& sum = sums[head][j];
                    sum.x += weight * v.x, sum.y += weight * v.y, sum.z += weight * v.z, sum.w += weight * v.w;
                }
            }
        }
    }
    template <int SHARES>
    __device__ void store(Partial (&partials)[GROUP][SHARES], int share) const {
#pragma unroll
        for (int head = 0; head < GROUP; ++head) {
            Partial& partial = partials[head][share];
            const float total = sum_of_eight<4>(totals[head]);
            for (int j = 0; j < VALUE_QUADS; ++j) {
                const float4 s = sums[head][j];
                const float4 sum{sum_of_eight<4>(s.x), sum_of_eight<4>(s.y), sum_of_eight<4>(s.z), sum_of_eight<4>(s.w)};
                if (threadIdx.x % 32 < 4 && Held::value_quad(j) < QUADS) partial.sum[Held::value_quad(j)] = sum;
            }
            if (threadIdx.x == 0) partial.peak = peaks[head], partial.total = total;
        }
    }
};

// The first warp prepares the key, and the others the queries.
__device__ inline Rotation rotation_for_warp(const float* gains, const float* rotary, int position) {
    return Rotation(gains + (threadIdx.x < 32 ? HEAD_DIM : 0), rotary + (size_t)position * HEAD_DIM);
}

__device__ inline void prepare(Own& own, const Rotation& rotation, const float* qkv, bool with_key) {
    qkv += (size_t)blockIdx.x * QKV;
    if (threadIdx.x >= 32) {
        for (int head = threadIdx.x / 32 - 1; head < GROUP; head += THREADS / 32 - 1)
            rotation.apply(qkv + (blockIdx.y * GROUP + head) * HEAD_DIM, rsqrtf(float(HEAD_DIM))).store(own.queries[head]);
    } else if (with_key) {
        const Head value = Head::load(qkv + (HEADS + KV_HEADS + blockIdx.y) * HEAD_DIM);
        rotation.apply(qkv + (HEADS + blockIdx.y) * HEAD_DIM, 1.0f).store(own.key);
        value.store(own.value);
    }
    __syncthreads();
}

template <class Element>
__device__ void write_group(float* attended, Element element) {
    attended += (size_t)blockIdx.x * HEADS * HEAD_DIM;
    for (int i = threadIdx.x; i < GROUP * HEAD_DIM; i += THREADS)
        Inputs::store(attended, blockIdx.y * GROUP * HEAD_DIM + i, element(i / HEAD_DIM, i % HEAD_DIM));
}

template <int SHARES>
__device__ void combine(const Partial (&partials)[GROUP][SHARES], float* attended) {
    write_group(attended, [&](int head, int d) {
        float peak = LOWEST, sum = 0, total = 0;
#pragma unroll
        for (const Partial& partial : partials[head]) peak = fmaxf(peak, partial.peak);
#pragma unroll
        for (const Partial& partial : partials[head]) {
            const float fade = __expf(partial.peak - peak);
            sum += fade * ((const float*)partial.sum)[d], total += fade * partial.total;
        }
        return __fdividef(sum, total);
    });
}

// For rows whose own keys and values `remember` has stored.
extern "C" __global__ void __launch_bounds__(THREADS)
    attend_cached(const float* gains, const float* rotary, const int* slots, const int* positions, const float* qkv,
                  const float* cache, float* attended, int is_chunk) {
    __shared__ Own own;
    __shared__ Partial whole[GROUP][1];
    const Row row(slots, positions, is_chunk);
    if (row.slot < 0) return write_group(attended, [](int, int) { return 0.0f; });
    prepare(own, rotation_for_warp(gains, rotary, row.position), qkv, false);
    Attention<1> attention;
    for (int first = 0; first <= row.position; first += WINDOW) {
        Window<1> window;
        window.load(cache + row.cache_start(blockIdx.y), first, row.position + 1);
        attention.add(window, own, first, row.position + 1);
    }
    attention.store(whole, 0);
    __syncthreads();
    combine(whole, attended);
}

struct Scratch {
    Partial partials[GROUP][SPLITS];
    unsigned finished;
};

// The splits' shares meet in global memory, and the last block to end combines them.
template <class Meanwhile>
__device__ void combine_splits(const Attention<SPLITS>& attention, Scratch* scratch, float* attended, Meanwhile meanwhile) {
    scratch += blockIdx.x * KV_HEADS + blockIdx.y;
    attention.store(scratch->partials, blockIdx.z);
    meanwhile();
    __syncthreads();
    unsigned before = 0;
    if (threadIdx.x == 0)
        asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;"
                     : "=r"(before) : "l"(&scratch->finished), "r"(SPLITS - 1) : "memory");
    if (__syncthreads_or(threadIdx.x == 0 && before == SPLITS - 1)) combine(scratch->partials, attended);
}

// For rows of different sequences: it stores the new key and value too. SPLITS blocks take a group's positions in
// turn. The first window is fetched while earlier kernels run.
extern "C" __global__ void REGISTERS(GROUP * HEAD_DIM <= 256 ? 64 : 128)
    attend_new(const float* gains, const float* rotary, const int* slots, const int* positions, const float* qkv,
               float* cache, float* attended, Scratch* scratch) {
    __shared__ Own own;
    const Row row(slots, positions, false);
    if (row.slot < 0) {
        INFINIRT_WAIT();
        if (blockIdx.z == 0) write_group(attended, [](int, int) { return 0.0f; });
        return;
    }
    const Rotation rotation = rotation_for_warp(gains, rotary, row.position);
    cache += row.cache_start(blockIdx.y);
    Window<SPLITS> window;
    window.load(cache, blockIdx.z, row.position);
#if ON_GPU && __CUDA_ARCH__ >= 900
    if (const int later = blockIdx.z + (WINDOW + threadIdx.x / 2) * SPLITS; later < row.position) {
        const float* head = cache + ((size_t)(threadIdx.x % 2) * CAPACITY + later) * HEAD_DIM;
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(head), "n"(HEAD_DIM * 4));
    }
#endif
    INFINIRT_WAIT();

    const bool is_owner = row.position % SPLITS == blockIdx.z;
    prepare(own, rotation, qkv, is_owner);
    Attention<SPLITS> attention;
    for (int first = blockIdx.z; first <= row.position; first += WINDOW * SPLITS) {
        if (first != blockIdx.z) window.load(cache, first, row.position);
        if (is_owner) window.insert(own, first, row.position);
        attention.add(window, own, first, row.position + 1);
    }
    combine_splits(attention, scratch, attended, [&] {
        if (!is_owner || threadIdx.x >= 32) return;
        Head::load(own.key).store(cache + (size_t)row.position * HEAD_DIM);
        Head::load(own.value).store(cache + ((size_t)CAPACITY + row.position) * HEAD_DIM);
    });
}
