// Attention of a few queries. QUERIES of them share each key head: they are its group's heads, for every token.
//
// A block takes BLOCK_QUERIES of those. The LENGTH keys go in tiles of 16 to its warps, and to those of the SPLITS blocks in
// its cluster, and a tile that the mask hides is skipped. With a static cache, it also stores NEW keys and values there.

constexpr int WARPS = 4, THREADS = 32 * WARPS;
constexpr int PACKS = WIDTH / 8, KEY_PACKS = (PACKS + 3) / 4, VALUE_PACKS = (PACKS + 7) / 8;
constexpr int STEPS = (LENGTH + 16 * WARPS * SPLITS - 1) / (16 * WARPS * SPLITS);
constexpr int QUERY_TILES = (QUERIES + BLOCK_QUERIES - 1) / BLOCK_QUERIES;
#define HIDDEN __int_as_float(0xff800000)

// Attention over some keys: the weighted sum of their values, the highest score, and the total weight.
struct alignas(16) Share {
    float sum, peak, total;
};

// With no key to see, all weights are zero, and so is the result.
__device__ inline float finite(float peak) { return peak == HIDDEN ? 0.0f : peak; }

template <int COUNT, class Get>
__device__ Share combined(Get get) {
    Share whole{0.0f, HIDDEN, 0.0f};
    EACH(1) whole.peak = fmaxf(whole.peak, get(i).peak);
    EACH(1) {
        const Share share = get(i);
        const float fade = __expf(share.peak - finite(whole.peak));
        whole.sum += fade * share.sum, whole.total += fade * share.total;
    }
    return whole;
}

__device__ inline unsigned word_of(Pack pack, int number) {
    return number == 0 ? pack.x : number == 1 ? pack.y : number == 2 ? pack.z : pack.w;
}

#if SPLITS > 1
#define CLUSTERED __cluster_dims__(SPLITS, 1, 1)
#else
#define CLUSTERED
#endif

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) CLUSTERED attention(PARAMETERS) {
    let_next_kernel_start();
    const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, split = blockIdx.x % SPLITS;
    const unsigned top = blockIdx.x / SPLITS % QUERY_TILES * BLOCK_QUERIES;
    const unsigned head = blockIdx.x / (SPLITS * QUERY_TILES) % HEADS, batch = blockIdx.x / (SPLITS * QUERY_TILES * HEADS);
    auto query_at = [&](unsigned place) { return min(top + min(place, BLOCK_QUERIES - 1), QUERIES - 1); };
    auto start_of = [&](unsigned step) { return 16 * ((step * SPLITS + split) * WARPS + warp); };
    // A lane gets the scores of four keys of a tile, and so gives those keys' values.
    auto own_key = [&](unsigned start, int number) { return start + number / 2 * 8 + lane % 4 * 2 + number % 2; };

    Pack keys[2 * KEY_PACKS], values[4 * VALUE_PACKS];
    auto key_of_key = [&](unsigned start, int number) { return start + number / KEY_PACKS * 8 + lane / 4; };
    auto pack_of_key = [&](int number) { return min(number % KEY_PACKS * 4 + lane % 4, PACKS - 1); };
    auto pack_of_value = [&](int number) { return min(number % VALUE_PACKS * 8 + lane / 4, PACKS - 1); };
    auto load_tile = [&](unsigned start) {
        {
            constexpr int COUNT = 16 * KEY_PACKS;
            auto key = [&](int i) { return min(key_of_key(start, i / 8), LENGTH - 1); };
            auto pack = [&](int i) { return pack_of_key(i / 8); };
            KEY
            EACH(8) keys[i / 8] = pack_of(result, i);
        }
        constexpr int COUNT = 32 * VALUE_PACKS;
        auto key = [&](int i) { return min(own_key(start, i / 8 / VALUE_PACKS), LENGTH - 1); };
        auto pack = [&](int i) { return pack_of_value(i / 8); };
        VALUE_OF_KEY
        EACH(8) values[i / 8] = pack_of(result, i);
    };

    PREFETCHES
    if (LOADS_EARLY) load_tile(start_of(0));
#if SPLITS > 1
    // A block's shared memory can be written only once that block has started.
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#endif
    wait_for_earlier_kernels();
    if (!LOADS_EARLY) load_tile(start_of(0));

    // Four spare packs put neighbouring rows in different banks.
    using Row = Pack[PACKS + 4];
    __shared__ Row queries[BLOCK_QUERIES], news[2][NEW + !NEW];
    long long positions[NEW + !NEW];
    // Half of a warp computes a row: a query, a new key or a new value.
    auto prepare = [&] {
        constexpr int COUNT = 8 * ((PACKS + 15) / 16), QUERY_JOBS = (BLOCK_QUERIES + 1) / 2, NEW_JOBS = (NEW + 1) / 2;
        auto any_pack = [&](int i) { return i / 8 * 16 + lane % 16; };
        auto pack = [&](int i) { return min(any_pack(i), PACKS - 1); };
        auto sum_rows = [&](const auto& terms, float* sums, int) {
            float sum = 0;
            EACH(1) if (any_pack(i) < PACKS) sum += terms[i];
            sum = sum_across<16>(sum);
            EACH(1) sums[i] = sum;
        };
        auto keep = [&](const auto& row, Row* rows, unsigned place, unsigned count) {
            EACH(8) if (place < count && any_pack(i) < PACKS) rows[place][pack(i)] = pack_of(row, i);
        };
#pragma unroll 1
        for (unsigned job = warp; job < QUERY_JOBS + 2 * NEW_JOBS; job += WARPS) {
            if (job < QUERY_JOBS) {
                const unsigned place = 2 * job + lane / 16;
                auto query = [&](int) { return query_at(place); };
                QUERY
                keep(result, queries, place, BLOCK_QUERIES);
                continue;
            }
#if NEW
            const unsigned place = (job - QUERY_JOBS) / 2 * 2 + lane / 16, token = min(place, NEW - 1);
            if ((job - QUERY_JOBS) % 2 == 0) {
                NEW_KEY
                keep(result, news[0], place, NEW);
            } else {
                NEW_VALUE
                keep(result, news[1], place, NEW);
            }
#endif
        }
    };
    // Which of SCAN steps have a key that a query sees. `meanwhile` runs while the mask is on its way.
    constexpr int STEP_ENTRIES = (BLOCK_QUERIES + 1) / 2, SCAN = STEPS < 12 / STEP_ENTRIES ? STEPS : 12 / STEP_ENTRIES;
    auto scan = [&](unsigned first, auto meanwhile) {
        constexpr int COUNT = SCAN * STEP_ENTRIES;
        auto any_key = [&](int i) { return start_of(first + i / STEP_ENTRIES) + lane % 16; };
        auto key = [&](int i) { return min(any_key(i), LENGTH - 1); };
        auto query = [&](int i) { return query_at(i % STEP_ENTRIES * 2 + lane / 16); };
        MASK_LOADS
        meanwhile();
        MASK
        unsigned seen = 0;
        EACH(1) seen |= (any_key(i) < LENGTH && result[i] != HIDDEN) << i / STEP_ENTRIES;
        return __reduce_or_sync(~0u, seen);
    };
    unsigned wanted = scan(0, [&] {
#if NEW
        constexpr int COUNT = NEW;
        POSITION_LOADS
        prepare();
        POSITION
        EACH(1) positions[i] = result[i] + (result[i] < 0 ? LENGTH : 0);
#else
        prepare();
#endif
        __syncthreads();
    });

    // Lane l has query l / 4. Of each 64 columns, it sums the 16 from 16 * (l % 4) on.
    float2 sums[VALUE_PACKS][8] = {};
    float peak = HIDDEN, total = 0;
    auto attend = [&](unsigned start) {
        constexpr int COUNT = 4;
        auto key = [&](int i) { return min(own_key(start, i), LENGTH - 1); };
        auto query = [&](int) { return query_at(lane / 4); };
        MASK_LOADS
        if (start != start_of(0)) load_tile(start);
        UNROLLED for (int token = 0; token < NEW; ++token) {
            const unsigned position = positions[token];
            if (position / 16 != start / 16) continue;
            UNROLLED for (int number = 0; number < 2 * KEY_PACKS; ++number)
                if (key_of_key(start, number) == position) keys[number] = news[0][token][pack_of_key(number)];
            UNROLLED for (int number = 0; number < 4 * VALUE_PACKS; ++number)
                if (key(number / VALUE_PACKS) == position) values[number] = news[1][token][pack_of_value(number)];
        }
        float4 products[2][2] = {};
        UNROLLED for (int number = 0; number < KEY_PACKS; ++number) {
            const bool exists = PACKS % 4 == 0 || 4 * number + lane % 4 < PACKS;
            const Pack own = exists ? queries[min(lane / 4, BLOCK_QUERIES - 1)][pack_of_key(number)] : Pack{};
            UNROLLED for (int half = 0; half < 2; ++half) multiply(products[half][number % 2], own, {}, keys[half * KEY_PACKS + number]);
        }
        MASK
        float scores[COUNT], highest = peak;
        EACH(1) {
            const float4* both = products[i / 2];
            const float product = i % 2 ? both[0].y + both[1].y : both[0].x + both[1].x;
            scores[i] = own_key(start, i) < LENGTH && result[i] != HIDDEN ? product * SCALE + result[i] : HIDDEN;
            highest = fmaxf(highest, scores[i]);
        }
        UNROLLED for (int distance = 1; distance < 4; distance *= 2) highest = fmaxf(highest, __shfl_xor_sync(~0u, highest, distance));
        const float fade = __expf(peak - finite(highest));
        peak = highest, total *= fade;
        EACH(1) total += scores[i] = __expf(scores[i] - finite(peak));
        const uint4 weights{Half::narrow(scores[0], scores[1]), 0, Half::narrow(scores[2], scores[3]), 0};
        UNROLLED for (int number = 0; number < VALUE_PACKS; ++number)
            UNROLLED for (int element = 0; element < 8; ++element) {
                auto of_two_keys = [&](int first) {
                    const Pack* both = values + first * VALUE_PACKS + number;
                    return __byte_perm(word_of(both[0], element / 2), word_of(both[VALUE_PACKS], element / 2), element % 2 ? 0x7632 : 0x5410);
                };
                float2& kept = sums[number][element];
                float4 sum{kept.x * fade, kept.y * fade};
                Half::multiply(sum, weights, of_two_keys(0), of_two_keys(2));
                kept = {sum.x, sum.y};
            }
    };
#pragma unroll 1
    for (unsigned first = 0; first < STEPS; first += SCAN) {
        if (first) wanted = scan(first, [] {});
#pragma unroll 1
        for (; wanted; wanted &= wanted - 1) attend(start_of(first + __ffs(wanted) - 1));
    }

    __shared__ __align__(16) float of_warps[WARPS][BLOCK_QUERIES][WIDTH + 4];
    total = sum_across<4>(total);
    if (lane / 4 < BLOCK_QUERIES) {
        float* row = of_warps[warp][lane / 4];
        UNROLLED for (int quad = 0; quad < 4 * VALUE_PACKS; ++quad) {
            const unsigned column = quad / 4 * 64 + lane % 4 * 16 + quad % 4 * 4;
            const float2* from = sums[quad / 4] + quad % 2 * 4;
            const float4 even{from[0].x, from[1].x, from[2].x, from[3].x}, odd{from[0].y, from[1].y, from[2].y, from[3].y};
            if (column < WIDTH) *(float4*)(row + column) = quad % 4 < 2 ? even : odd;
        }
        if (lane % 4 == 0) row[WIDTH] = peak, row[WIDTH + 1] = total;
    }
    __syncthreads();

    constexpr int RESULTS = BLOCK_QUERIES * WIDTH;
    auto finish = [&](unsigned number, Share whole) {
        const unsigned column = number % WIDTH;
        auto query = [&](int) { return top + number / WIDTH; };
        constexpr int i = 0;
        if (query(i) < QUERIES) store(RESULT, whole.total == 0 ? 0.0f : divide(whole.sum, whole.total));
    };
#if SPLITS > 1
    // Each block gathers every split's share of some results.
    constexpr int OWNED = (RESULTS + SPLITS - 1) / SPLITS;
    __shared__ Share of_splits[SPLITS][OWNED];
#endif
    UNROLLED for (unsigned base = 0; base < RESULTS; base += THREADS) {
        const unsigned number = base + threadIdx.x;
        if (number >= RESULTS) break;
        const Share share = combined<WARPS>([&](int other) {
            const float* row = of_warps[other][number / WIDTH];
            return Share{row[number % WIDTH], row[WIDTH], row[WIDTH + 1]};
        });
#if SPLITS > 1
        *(Share*)__cluster_map_shared_rank(&of_splits[split][number % OWNED], number / OWNED) = share;
#else
        finish(number, share);
#endif
    }
#if SPLITS > 1
    asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
#if NEW
    UNROLLED for (int token = 0; token < NEW; ++token) {
        assert(0 <= positions[token] && positions[token] < LENGTH && "index out of bounds");
        const unsigned position = positions[token], pack = threadIdx.x;
        if (split == 0 && top == 0 && pack < PACKS)
            *(Pack*)&CACHED_KEY = news[0][token][pack], *(Pack*)&CACHED_VALUE = news[1][token][pack];
    }
#endif
#if SPLITS > 1
    asm volatile("barrier.cluster.wait;" ::: "memory");
    for (unsigned place = threadIdx.x; place < OWNED && split * OWNED + place < RESULTS; place += THREADS)
        finish(split * OWNED + place, combined<SPLITS>([&](int other) { return of_splits[other][place]; }));
#endif
}
