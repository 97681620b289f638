// Chooses each row's next token. A block takes a row, and a thread owns every ROW_THREADS-th logit.

#include <float.h>
#include <math.h>

struct Sampling {
    unsigned long long seed;
    float temperature, top_p;
};

// Visits the thread's next COUNT logits, which are all loaded first. Any past the end count as impossible.
template <int COUNT, bool MAY_END, class Visit>
__device__ void visit_logits(const float* logits, int first, Visit visit) {
    float loaded[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
        loaded[i] = MAY_END ? logits[min(first + i * ROW_THREADS, VOCABULARY - 1)] : (logits + first)[i * ROW_THREADS];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        const int token = first + i * ROW_THREADS;
        visit(MAY_END && token >= VOCABULARY ? -INFINITY : loaded[i], token);
    }
}

template <class Visit>
__device__ void each_own_logit(const float* logits, Visit visit) {
    constexpr int IN_FLIGHT = 24, RUN = IN_FLIGHT * ROW_THREADS, WHOLE = VOCABULARY / RUN * RUN;
#pragma unroll 1
    for (int start = 0; start < WHOLE; start += RUN) visit_logits<IN_FLIGHT, false>(logits, start + threadIdx.x, visit);
    visit_logits<(VOCABULARY - WHOLE) / ROW_THREADS + 1, true>(logits, WHOLE + threadIdx.x, visit);
}

// Combines a value from each thread, in a fixed order, and gives the result to all. Zero must be neutral.
template <class Value, class Combine>
__device__ Value across_block(Value value, Combine combine) {
    __shared__ Value of_warp[32];
    for (int level = 0; level < 2; ++level) {
        for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
        if (level == 1) break;
        if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
        __syncthreads();
        value = threadIdx.x % 32 < ROW_THREADS / 32 ? of_warp[threadIdx.x % 32] : Value();
        __syncthreads();
    }
    return value;
}

// The first of the highest scores that the block's threads offer.
struct Contest {
    float score = -INFINITY;
    unsigned index = 0;

    __device__ void offer(float offered, unsigned at) {
        if (offered > score) score = offered, index = at;
    }
    __device__ int winner() const {
        // Keys that sort as the scores do, with the lower index ahead in a tie.
        using Key = unsigned long long;
        const unsigned bits = __float_as_uint(score + 0.0f);
        const Key key = Key(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
        return ~unsigned(across_block(key, [](Key a, Key b) { return a > b ? a : b; }));
    }
};

// SplitMix64's step, as a hash of a stream's key and a counter.
__device__ inline unsigned long long mix(unsigned long long key, unsigned counter) {
    key += 0x9E3779B97F4A7C15ull * (counter + 1ull);
    key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9ull;
    key = (key ^ key >> 27) * 0x94D049BB133111EBull;
    return key ^ key >> 31;
}

// Of weights that are each divided by exponential noise, one is highest in proportion to its weight.
__device__ inline float with_noise(float weight, unsigned long long key, unsigned counter) {
    return weight / -log1pf(-((mix(key, counter) >> 41) + 0.5f) / (1 << 23));
}

// Top-p needs no sort: draw a token, and keep it if the likelier ones weigh less than top_p of all. If not,
// draw again among those. Each round discards half of what is left, on average.
__device__ int choose_token(const float* logits, Sampling sampling, int position) {
    Contest likeliest;
    each_own_logit(logits, [&](float logit, int token) { likeliest.offer(logit, token); });
    int token = likeliest.winner();
    if (sampling.temperature < FLT_MIN) return token;

    const float peak = logits[token], sharpness = 1 / sampling.temperature;
    float rejected = -INFINITY, limit = 0;
    auto weight = [&](float logit) { return logit > rejected ? __expf((logit - peak) * sharpness) : 0.0f; };
    for (int round = 0;; ++round) {
        float own = 0;
        each_own_logit(logits, [&](float logit, int) { own += weight(logit); });
        const float left = across_block(own, [](float a, float b) { return a + b; });
        if (round == 0) limit = sampling.top_p * left;
        if (!(left > 0 && left >= limit)) return token;

        // A thread is drawn, and then one of its tokens.
        const unsigned long long key = mix(mix(sampling.seed, position), round);
        Contest threads, tokens;
        threads.offer(with_noise(own, key, VOCABULARY + threadIdx.x), threadIdx.x);
        for (int each = threads.winner() + threadIdx.x * ROW_THREADS; each < VOCABULARY; each += ROW_THREADS * ROW_THREADS)
            tokens.offer(with_noise(weight(logits[each]), key, each), each);
        token = tokens.winner();
        if (sampling.top_p >= 1) return token;
        rejected = logits[token];
    }
}

// Moves each sequence on by one position. Past its prompt, the next token is the model's, and the host sees it.
extern "C" __global__ void __launch_bounds__(ROW_THREADS, 1)
    advance(const Sampling* samplings, const int* prompt_lengths, const int* slots, const float* logits,
            int* positions, int* tokens, int* emitted) {
    const Row row(slots, positions, false);
    const int next = row.position + 1;
    if (row.slot < 0 || next == CAPACITY) return;
    const Sampling sampling = samplings[row.slot];
    const bool is_prompt = next < prompt_lengths[row.slot];
    INFINIRT_WAIT();

    const int token = is_prompt ? 0 : choose_token(logits + (size_t)blockIdx.x * VOCABULARY, sampling, next);
    __syncthreads();
    if (threadIdx.x) return;
    positions[row.slot] = next;
    if (!is_prompt) tokens[row.slot * CAPACITY + next] = emitted[row.slot * CAPACITY + next] = token;
}
