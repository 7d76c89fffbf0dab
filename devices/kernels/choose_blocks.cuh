// Choosing the blocks of keys that each query sees. `ChooseBlocks` in the Rust code has the rule.
#pragma once

#include "places.cuh"

constexpr int KEY_BLOCK = 4;

// A warp to a query. A lane has the same blocks throughout, and keeps their sums in the first head's row.
KERNEL(ELEMENTWISE_THREADS, choose_blocks, View<u32> chosen, View<float> scores, i64 heads,
       i64 first_position, i64 count, i64 queries, i64 words) {
    const i64 query = row_of_warp();
    if (query >= queries) return;
    const int lane = threadIdx.x % WARP;
    const int keys = first_position + query + 1, whole = keys / KEY_BLOCK;
    u32* const sums = (u32*)scores.at(query * heads, 0);
    for (int block = lane; block < whole; block += WARP) {
        float sum = 0.0f;
        for (i64 head = 0; head < heads; head++)
            sum += fmaxf(load(scores.at(query * heads + head, block)), 0.0f);
        store(sums + block, to_bits(sum));
    }

    // No sum is negative, so their bits are in their order.
    const auto count_from = [&](u32 least) {
        int own = 0;
        for (int block = lane; block < whole; block += WARP) own += load(sums + block) >= least;
        for (int mask = 1; mask < WARP; mask *= 2) own += exchange(own, mask);
        return own;
    };
    u32 least = 0;
    for (u32 bit = 1u << 30; bit != 0 && whole > count; bit /= 2) {
        if (count_from(least | bit) >= count) least |= bit;
    }

    int ties_left = count - count_from(least + 1);
    for (int word = 0; word < words; word++) {
        const int block = word * WARP + lane;
        const u32 sum = block < whole ? load(sums + block) : 0;
        const bool is_tie = block < whole && sum == least;
        const u32 ties = lanes_where(is_tie);
        const bool wins_tie = is_tie && count_ones(ties & ((1u << lane) - 1)) < ties_left;
        const bool is_unfinished = block == whole && keys % KEY_BLOCK != 0;
        const u32 bits = lanes_where(sum > least || wins_tie || is_unfinished);
        ties_left -= count_ones(ties);
        if (lane == 0) store(chosen.at(query, word), bits);
    }
}
