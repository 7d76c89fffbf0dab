// Attention with a running softmax, as in FlashAttention-2. Grid: (heads, blocks of queries).

// Each row's highest score so far, and this lane's share of the sum of weights under it.
struct RunningSoftmax {
    float peak[2] = {minus_infinity(), minus_infinity()}, total[2] = {};

    // Turns more scores into weights under the new peaks, and brings `out` under those too.
    template <int STEP, int DIM>
    DEVICE void weigh(Sums<STEP>& weights, Sums<DIM>& out, float scale) {
        const float to_power = scale * LOG2_E;
        float highest[2] = {peak[0], peak[1]}, offset[2], shrink[2];
        weights.each([&](float score, int half, int, int) {
            highest[half] = fmaxf(highest[half], score);
        });
        UNROLL
        for (int half = 0; half < 2; half++) {
            const float new_peak = lane_max(highest[half], QUAD);
            // A row that has seen no key yet would get −∞ − −∞.
            const float level = new_peak == minus_infinity() ? 0.0f : new_peak;
            offset[half] = level * to_power;
            shrink[half] = fast_exp2((peak[half] - level) * to_power);
            peak[half] = new_peak;
            total[half] *= shrink[half];
        }
        weights.each([&](float& weight, int half, int, int) {
            weight = fast_exp2(weight * to_power - offset[half]);
            total[half] += weight;
        });
        out.each([&](float& sum, int half, int, int) { sum *= shrink[half]; });
    }

    // Divides `out` by the sums of the weights, and gives the log-sum-exps.
    template <int DIM>
    DEVICE RowPair finish(Sums<DIM>& out, float scale) const {
        RowPair lse;
        float inverse[2];
        UNROLL
        for (int half = 0; half < 2; half++) {
            const float sum = lane_sum(total[half], QUAD);
            inverse[half] = 1.0f / sum;
            lse.value[half] = peak[half] * scale + logf(sum);
        }
        out.each([&](float& sum, int half, int, int) { sum *= inverse[half]; });
        return lse;
    }
};

template <int DIM>
DEVICE void attend(const Attention& a) {
    constexpr int STEP = DIM <= WIDEST_HELD ? 64 : 32;
    using Own = Tile<BLOCK_ROWS, DIM>;
    using Met = Tile<STEP, DIM>;
    const Own own = {shared_memory<Own::BYTES + 2 * Met::BYTES>()};
    const Met keys = {own.start + Own::BYTES}, values = {keys.start + Met::BYTES};

    const int head = blockIdx.x, kv_head = head / a.group_heads, first = first_query_of_block();
    const Mask mask(first, [&](int query) { return keys_of(a, query); });
    const int first_key = mask.of_block.first / STEP * STEP, all_keys = a.past + a.tokens;
    own.fetch_head(a.q, head, first, a.tokens, a.head_dim);
    keys.fetch_head(a.k, kv_head, first_key, all_keys, a.head_dim);
    await_copies();
    barrier();
    const auto queries = held_if_narrow(own);

    RunningSoftmax softmax;
    Sums<DIM> out;
    // The values load during the product with the keys, and the next keys during that with the
    // values: the copies overlap the arithmetic with no second buffer.
    for (int key = first_key; key <= mask.of_block.last; key += STEP) {
        values.fetch_head(a.v, kv_head, key, all_keys, a.head_dim);
        const bool in_sight = mask.of_warp.meets(key, STEP);
        Sums<STEP> weights;
        if (in_sight) weights = dot_rows(queries, keys);
        await_copies();
        barrier();
        if (key + STEP <= mask.of_block.last)
            keys.fetch_head(a.k, kv_head, key + STEP, all_keys, a.head_dim);

        if (in_sight) {
            mask.apply(weights, key);
            softmax.weigh(weights, out, a.scale);
            add_weighted_rows(out, weights, values);
        }
        await_copies();
        barrier();
    }

    const RowPair lse = softmax.finish(out, a.scale);
    UNROLL
    for (int half = 0; half < 2; half++) {
        const int query = first + warp_row() + out.row(half);
        if (lane() % QUAD == 0 && query < a.tokens) store(a.lse.at(head, query), lse.value[half]);
    }
    own.put(out);
    barrier();
    own.write_head(a.out, head, first, a.tokens, a.head_dim);
}

REAL_KERNEL(ATTENTION_THREADS, attention_64, Attention a) { attend<64>(a); }
REAL_KERNEL(ATTENTION_THREADS, attention_128, Attention a) { attend<128>(a); }
REAL_KERNEL(ATTENTION_THREADS, attention_256, Attention a) { attend<256>(a); }
