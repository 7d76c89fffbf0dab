// Sums down the columns, into an f32 row: the gradients of biases and of norm weights.
//
// A block owns one chunk of the output, and its threads share the rows out in a fixed order.

constexpr int COLUMN_THREADS = 256;
constexpr int COLUMN_WARPS = COLUMN_THREADS / WARP;

// Adds every thread's `sums` to the block's chunk of `out`.
DEVICE void add_over_block(View<float> out, i64 cols, Chunk sums) {
    const u32 partial = shared_memory<COLUMN_WARPS * CHUNK * sizeof(float)>();
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        const float of_warp = lane_sum(sums[i], WARP);
        const u32 slot = threadIdx.x / WARP * CHUNK + i;
        if (threadIdx.x % WARP == 0) store_shared(partial + slot * sizeof(float), of_warp);
    }
    barrier();
    const i64 col = (i64)blockIdx.x * CHUNK + threadIdx.x;
    if (threadIdx.x >= CHUNK || col >= cols) return;
    float total = 0.0f;
    for (int warp = 0; warp < COLUMN_WARPS; warp++)
        total += load_shared<float>(partial + (warp * CHUNK + threadIdx.x) * sizeof(float));
    store(out.at(0, col), load(out.at(0, col)) + total);
}

REAL_KERNEL(COLUMN_THREADS, sum_rows, View<float> out, View<Real> x, i64 rows, i64 cols) {
    const i64 col = (i64)blockIdx.x * CHUNK;
    Chunk sums = {};
    for (i64 row = threadIdx.x; row < rows; row += COLUMN_THREADS) {
        const Chunk xs = load_chunk(x.at(row, col), cols - col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += xs[i];
    }
    add_over_block(out, cols, sums);
}

// `inverses` is what inverse_rms wrote.
REAL_KERNEL(COLUMN_THREADS, rms_norm_weight_gradient, View<float> out, View<Real> dy, View<Real> x,
            View<float> inverses, i64 rows, i64 per_row, i64 width) {
    const i64 col = (i64)blockIdx.x * CHUNK;
    Chunk sums = {};
    for (i64 index = threadIdx.x; index < rows * per_row; index += COLUMN_THREADS) {
        const i64 row = index / per_row, group = index - row * per_row;
        const Chunk dys = load_chunk(dy.at(row, group * width + col), width - col);
        const Chunk xs = load_chunk(x.at(row, group * width + col), width - col);
        const float inverse = load(inverses.at(row, group));
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += dys[i] * (xs[i] * inverse);
    }
    add_over_block(out, width, sums);
}
