// Making the factors of INT8 matmuls, with the very codes and scales of `int8/mod.rs`.
#pragma once

#include "places.cuh"
#include "quantize.cuh"
#include "row_groups.cuh"

constexpr int INT8_GROUP = 64;
// The lanes that have a group between them, a chunk each.
constexpr int GROUP_LANES = INT8_GROUP / CHUNK;
constexpr float NORMALIZER = 0.125f;

DEVICE void butterfly(float& low, float& high) {
    const float sum = low + high;
    high = low - high;
    low = sum;
}

// The Hadamard transform, not normalised, over the chunks of each run of `LANES` lanes. The whole warp
// must call it.
template <int LANES>
DEVICE void mix_chunks(Chunk& values) {
    UNROLL
    for (int distance = 1; distance < CHUNK; distance *= 2) {
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            if (!(i & distance)) butterfly(values[i], values[i + distance]);
        }
    }
    UNROLL
    for (int mask = 1; mask < LANES; mask *= 2) {
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            const float other = exchange(values[i], mask);
            values[i] = threadIdx.x & mask ? other - values[i] : values[i] + other;
        }
    }
}

DEVICE void rotate(Chunk& values) {
    mix_chunks<GROUP_LANES>(values);
    UNROLL
    for (int i = 0; i < CHUNK; i++) values[i] *= NORMALIZER;
}

DEVICE float int8_scale(u32 peak) {
    if (peak >= 0x7f800000u) return from_bits(0x7fc00000u);
    return fmaxf(from_bits(peak) / 127.0f, from_bits(67 << 23));
}

DEVICE HalfPacked int8_codes(const Chunk& values, float inverse) {
    HalfPacked codes = {};
    UNROLL
    for (int i = 0; i < CHUNK; i++)
        codes.word[i / 4] |= (u32)(round_to_int(values[i] * inverse) & 0xff) << i % 4 * 8;
    return codes;
}

// A warp for each row, which it reads twice: the second time from the cache.
KERNEL(ELEMENTWISE_THREADS, int8_rows, View<bf16> x, View<u8> codes, View<float> scales,
       Stack<float> column_scales, RowGroups groups, i64 rows, i64 cols) {
    const i64 row = row_of_warp();
    if (row >= rows || row < groups.border(0) || row >= groups.border(groups.count)) return;
    const float* factors = nullptr;
    if (column_scales.exists())
        factors = column_scales[groups.last_where([&](int of) { return groups.border(of) <= row; })].start;
    const int own_col = threadIdx.x % WARP * CHUNK;
    const auto prepared = [&](i64 col) {
        Chunk values = load_chunk(x.at(row, col), cols - col);
        if (factors) {
            const Chunk own = load_chunk(factors + col, cols - col);
            UNROLL
            for (int i = 0; i < CHUNK; i++) values[i] *= own[i];
        } else {
            rotate(values);
        }
        return values;
    };
    u32 peak = 0;
    for (i64 first = 0; first < cols; first += WARP * CHUNK)
        peak = max(peak, peak_of(prepared(first + own_col)));
    const float scale = int8_scale(lane_peak(peak, WARP));
    const float inverse = 1.0f / scale;
    if (own_col == 0) store(scales.at(0, row), scale);
    for (i64 first = 0; first < cols; first += WARP * CHUNK) {
        const i64 col = first + own_col;
        const HalfPacked own = int8_codes(prepared(col), inverse);
        if (col < cols) store((HalfPacked*)codes.at(row, col), own);
    }
}

// A block for each strip of 32 columns, which it reads twice. A warp takes a group of tokens at a time,
// and a lane eight of them in eight columns.
KERNEL(ELEMENTWISE_THREADS, int8_columns, View<bf16> x, View<u8> codes, View<float> scales, i64 tokens) {
    constexpr int WARPS = ELEMENTWISE_THREADS / WARP;
    const u32 partial = shared_memory<WARPS * WARP * sizeof(u32)>();
    const int warp = threadIdx.x / WARP;
    const int own_token = threadIdx.x % GROUP_LANES * CHUNK;
    const int own_col = threadIdx.x % WARP / GROUP_LANES * CHUNK;
    const i64 first_col = (i64)blockIdx.x * WARP + own_col;
    // Calls visit(token, col, values) with the rotated values of each of this lane's columns.
    const auto each_column = [&](auto visit) {
        for (i64 first = warp * INT8_GROUP; first < tokens; first += WARPS * INT8_GROUP) {
            const i64 token = first + own_token;
            Chunk rows[CHUNK];
            UNROLL
            for (int i = 0; i < CHUNK; i++)
                rows[i] = load_chunk(x.at(token + i, first_col), token + i < tokens ? CHUNK : 0);
            UNROLL
            for (int col = 0; col < CHUNK; col++) {
                Chunk column;
                UNROLL
                for (int i = 0; i < CHUNK; i++) column[i] = rows[i][col];
                rotate(column);
                visit(token, col, column);
            }
        }
    };
    const auto partial_of = [&](int of_warp, int col) {
        return partial + (of_warp * WARP + own_col + col) * (u32)sizeof(u32);
    };

    u32 peaks[CHUNK] = {};
    each_column([&](i64, int col, const Chunk& values) { peaks[col] = max(peaks[col], peak_of(values)); });
    UNROLL
    for (int col = 0; col < CHUNK; col++) {
        const u32 peak = lane_peak(peaks[col], GROUP_LANES);
        if (own_token == 0) store_shared(partial_of(warp, col), peak);
    }
    barrier();
    Chunk inverses;
    UNROLL
    for (int col = 0; col < CHUNK; col++) {
        u32 peak = 0;
        for (int other = 0; other < WARPS; other++)
            peak = max(peak, load_shared<u32>(partial_of(other, col)));
        const float scale = int8_scale(peak);
        inverses[col] = 1.0f / scale;
        if (warp == 0 && own_token == 0) store(scales.at(0, first_col + col), scale);
    }
    each_column([&](i64 token, int col, const Chunk& values) {
        store((HalfPacked*)codes.at(first_col + col, token), int8_codes(values, inverses[col]));
    });
}

// The bits of the scale of the packed weight that has this number.
DEVICE u32 group_scale(View<u8> runs, u64 index) {
    return (u32)load((const u16*)runs.at(index / RUN, RUN) + index % RUN / INT8_GROUP) << 16;
}

// Grid: (a warp for each row, matrices).
KERNEL(ELEMENTWISE_THREADS, int8_weight_scales, Stack<float> scales, Stack<u8> runs, RowGroups groups,
       i64 rows, i64 cols) {
    const i64 row = row_of_warp();
    const int lane = threadIdx.x % WARP;
    if (row >= rows || groups.is_idle(blockIdx.y)) return;
    u32 largest = 0;
    for (i64 col = lane * INT8_GROUP; col < cols; col += WARP * INT8_GROUP)
        largest = max(largest, group_scale(runs[blockIdx.y], row * cols + col));
    largest = lane_peak(largest, WARP);
    if (lane == 0) store(scales[blockIdx.y].at(0, row), from_bits(largest));
}

// Grid: (tiles of one matrix, matrices).
KERNEL(CODE_THREADS, int8_weights, Stack<u8> plain, Stack<u8> transposed, Stack<float> scales,
       Stack<u8> all_runs, RowGroups groups, i64 rows, i64 cols) {
    using Spot = CodeTile::Spot<CODES>;
    const int matrix = blockIdx.y;
    if (groups.is_idle(matrix)) return;
    const int across = (cols + CodeTile::SIDE - 1) / CodeTile::SIDE;
    const CodeTile tile = {shared_memory<CodeTile::BYTES>(), blockIdx.x / across * CodeTile::SIDE,
                           blockIdx.x % across * CodeTile::SIDE};
    const Quantized out = {plain[matrix], transposed[matrix], nullptr, rows, cols};
    const View<u8> runs = all_runs[matrix];
    UNROLL
    for (int pass = 0; pass < Spot::PASSES; pass++) {
        const Spot spot(tile, pass);
        Packed codes = {};
        if (spot.is_in(out)) {
            const u64 index = spot.matrix_row * cols + spot.matrix_col;
            const Packed stored = load((const Packed*)runs.at(index / RUN, index % RUN));
            const float inverse = 1.0f / load(scales[matrix].at(0, spot.matrix_row));
            const float ratio = from_bits(group_scale(runs, index)) * inverse;
            UNROLL
            for (int i = 0; i < CODES; i++) {
                const float old = (signed char)(stored.word[i / 4] >> i % 4 * 8);
                codes.word[i / 4] |= (u32)(round_to_int(old * ratio) & 0xff) << i % 4 * 8;
            }
        }
        store_shared(tile.at(spot.row, spot.col), codes);
    }
    tile.write(out);
}
