// Sums down the columns, into an f32 row: the gradients of biases and of norm weights.
//
// A block owns one strip of the output, and its threads share the rows out in a fixed order. A
// strip is one 32-byte sector of each row: any wider, and a narrow output would have too few
// blocks.

constexpr int COLUMN_THREADS = 512;
constexpr int COLUMN_WARPS = COLUMN_THREADS / WARP;
constexpr int STRIP_LANES = 2;
constexpr int STRIP = STRIP_LANES * CHUNK;
constexpr int ROWS_AT_ONCE = COLUMN_THREADS / STRIP_LANES;

DEVICE i64 own_col() { return (i64)blockIdx.x * STRIP + threadIdx.x % STRIP_LANES * CHUNK; }
DEVICE i64 own_first_row() { return threadIdx.x / STRIP_LANES; }

// Adds every thread's `sums` to the block's strip of `out`.
DEVICE void add_over_block(View<float> out, i64 cols, Chunk sums) {
    const u32 partial = shared_memory<COLUMN_WARPS * STRIP * sizeof(float)>();
    const u32 lane = threadIdx.x % WARP, slot = threadIdx.x / WARP * STRIP + lane * CHUNK;
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        for (int mask = STRIP_LANES; mask < WARP; mask *= 2) sums[i] += exchange(sums[i], mask);
        if (lane < STRIP_LANES) store_shared(partial + (slot + i) * sizeof(float), sums[i]);
    }
    barrier();
    const i64 col = (i64)blockIdx.x * STRIP + threadIdx.x;
    if (threadIdx.x >= STRIP || col >= cols) return;
    float total = 0.0f;
    for (int warp = 0; warp < COLUMN_WARPS; warp++)
        total += load_shared<float>(partial + (warp * STRIP + threadIdx.x) * sizeof(float));
    store(out.at(0, col), load(out.at(0, col)) + total);
}

REAL_KERNEL(COLUMN_THREADS, sum_rows, View<float> out, View<Real> x, i64 rows, i64 cols) {
    const i64 col = own_col();
    Chunk sums = {};
    for (i64 row = own_first_row(); row < rows; row += ROWS_AT_ONCE) {
        const Chunk xs = load_chunk(x.at(row, col), cols - col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += xs[i];
    }
    add_over_block(out, cols, sums);
}

// `inverses` is what inverse_rms wrote.
REAL_KERNEL(COLUMN_THREADS, rms_norm_weight_gradient, View<float> out, View<Real> dy, View<Real> x,
            View<float> inverses, i64 rows, Divisor per_row, i64 width) {
    const i64 col = own_col(), count = rows * per_row.value;
    Chunk sums = {};
    for (i64 index = own_first_row(); index < count; index += ROWS_AT_ONCE) {
        const auto [row, group] = per_row.divide(index);
        const Chunk dys = load_chunk(dy.at(row, group * width + col), width - col);
        const Chunk xs = load_chunk(x.at(row, group * width + col), width - col);
        const float inverse = load(inverses.at(row, group));
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += dys[i] * (xs[i] * inverse);
    }
    add_over_block(out, width, sums);
}
