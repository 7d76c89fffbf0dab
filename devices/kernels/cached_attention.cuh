// Attention for the newest token of each of several texts, over a cache of keys and values.
//
// A block has one head of one token. Each run of `lanes` lanes takes one key at a time, with a running
// softmax of its own. The runs are then merged in a fixed order.

constexpr int WIDEST_CACHED_HEAD = 512;
constexpr int CACHED_CHUNKS = WIDEST_CACHED_HEAD / (WARP * CHUNK);
constexpr int CACHED_WARPS = ELEMENTWISE_THREADS / WARP;
// Finite, so that a run with no key yet can be faded.
constexpr float NO_SCORE = -1e30f;

// Scores are in units of log2. A lane has every `lanes`-th chunk of the weighted values.
struct WeightedValues {
    float peak, total;
    Chunk sums[CACHED_CHUNKS];

    // Brings it under a peak that is no lower.
    DEVICE void fade_to(float higher) {
        const float fade = fast_exp2(peak - higher);
        peak = higher;
        total *= fade;
        UNROLL
        for (int c = 0; c < CACHED_CHUNKS; c++) {
            UNROLL
            for (int i = 0; i < CHUNK; i++) sums[c][i] *= fade;
        }
    }

    // Every lane then has the figures of all the warp's runs.
    DEVICE void merge_runs(int lanes) {
        for (int mask = lanes; mask < WARP; mask *= 2) {
            fade_to(fmaxf(peak, exchange(peak, mask)));
            total += exchange(total, mask);
            UNROLL
            for (int c = 0; c < CACHED_CHUNKS; c++) {
                UNROLL
                for (int i = 0; i < CHUNK; i++) sums[c][i] += exchange(sums[c][i], mask);
            }
        }
    }
};

REAL_KERNEL(ELEMENTWISE_THREADS, cached_attention, View<Real> out, View<float> lse, View<Real> q,
            View<Real> k, View<Real> v, View<u32> bounds, i64 cache_rows, i64 width, i64 group,
            i64 run_lanes, i64 window, float scale) {
    // For each warp: its sums, its peak and its total.
    constexpr int FIGURES = WIDEST_CACHED_HEAD + 2;
    const u32 of_warps = shared_memory<CACHED_WARPS * FIGURES * sizeof(float)>();
    const auto place = [&](int warp, int index) -> u32 {
        return of_warps + (warp * FIGURES + index) * sizeof(float);
    };
    const i64 token = blockIdx.x, head = blockIdx.y;
    const i64 kv_start = (u32)head / (u32)group * width;
    const int lanes = run_lanes, runs = WARP / lanes;
    const int warp = threadIdx.x / WARP, run = threadIdx.x % WARP / lanes;
    const auto column = [&](int c) -> int { return (c * lanes + threadIdx.x % lanes) * CHUNK; };
    const i64 start = load(bounds.at(token, 0)), end = load(bounds.at(token, 1));
    if (start >= end || end > cache_rows) return trap();

    Chunk query[CACHED_CHUNKS];
    UNROLL
    for (int c = 0; c < CACHED_CHUNKS; c++)
        query[c] = load_chunk(q.at(token, head * width + column(c)), width - column(c));
    WeightedValues own = {NO_SCORE, 0.0f, {}};
    const i64 first = end - start > window ? end - window : start;
    for (i64 turn = first + warp * runs; turn < end; turn += CACHED_WARPS * runs) {
        const i64 key = turn + run;
        float dot = 0.0f;
        Chunk values[CACHED_CHUNKS];
        UNROLL
        for (int c = 0; c < CACHED_CHUNKS; c++) {
            const i64 left = key < end ? width - column(c) : 0;
            const Chunk keys = load_chunk(k.at(key, kv_start + column(c)), left);
            values[c] = load_chunk(v.at(key, kv_start + column(c)), left);
            UNROLL
            for (int i = 0; i < CHUNK; i++) dot += query[c][i] * keys[i];
        }
        dot = lane_sum(dot, lanes);
        const float score = key < end ? dot * scale * LOG2_E : minus_infinity();
        own.fade_to(fmaxf(own.peak, score));
        const float weight = fast_exp2(score - own.peak);
        own.total += weight;
        UNROLL
        for (int c = 0; c < CACHED_CHUNKS; c++) {
            UNROLL
            for (int i = 0; i < CHUNK; i++) own.sums[c][i] += weight * values[c][i];
        }
    }
    own.merge_runs(lanes);
    if (run == 0) {
        UNROLL
        for (int c = 0; c < CACHED_CHUNKS; c++) {
            UNROLL
            for (int i = 0; i < CHUNK; i++)
                store_shared(place(warp, column(c) + i), own.sums[c][i]);
        }
    }
    if (threadIdx.x % WARP == 0) {
        store_shared(place(warp, WIDEST_CACHED_HEAD), own.peak);
        store_shared(place(warp, WIDEST_CACHED_HEAD + 1), own.total);
    }
    barrier();

    const int col = threadIdx.x * CHUNK;
    if (col >= width) return;
    float peak = NO_SCORE, total = 0.0f;
    for (int other = 0; other < CACHED_WARPS; other++)
        peak = fmaxf(peak, load_shared<float>(place(other, WIDEST_CACHED_HEAD)));
    Chunk sums = {};
    for (int other = 0; other < CACHED_WARPS; other++) {
        const float fade = fast_exp2(load_shared<float>(place(other, WIDEST_CACHED_HEAD)) - peak);
        total += fade * load_shared<float>(place(other, WIDEST_CACHED_HEAD + 1));
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += fade * load_shared<float>(place(other, col + i));
    }
    const float inverse = fast_inverse(total);
    UNROLL
    for (int i = 0; i < CHUNK; i++) sums[i] *= inverse;
    store_chunk(out.at(token, head * width + col), width - col, sums);
    if (col == 0) store(lse.at(head, token), peak * (1.0f / LOG2_E) + logf(total));
}
