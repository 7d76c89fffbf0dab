// A learnt score for each attention head, which takes a share of the softmax and has no value.

// A thread has one head of one token, as it must be alone in changing that log-sum-exp.
REAL_KERNEL(ELEMENTWISE_THREADS, sink, View<Real> out, View<float> lse, View<Real> sinks,
            Divisor heads, i64 rows, i64 width) {
    const auto [row, head] = heads.divide((u64)blockIdx.x * ELEMENTWISE_THREADS + threadIdx.x);
    if (row >= rows) return;
    const float before = load(lse.at(head, row)), own = load_one(sinks.at(0, head));
    const float after = fmaxf(before, own) + logf(1.0f + fast_exp2(-fabsf(before - own) * LOG2_E));
    const float kept = fast_exp2((before - after) * LOG2_E);
    store(lse.at(head, row), after);
    for (i64 col = 0; col < width; col += CHUNK) {
        Chunk values = load_chunk(out.at(row, head * width + col), width - col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) values[i] *= kept;
        store_chunk(out.at(row, head * width + col), width - col, values);
    }
}

// A block has one head, and its threads share the tokens out in a fixed order.
REAL_KERNEL(ELEMENTWISE_THREADS, sink_backward, View<float> d_sinks, View<Real> d_out,
            View<Real> out, View<float> lse, View<Real> sinks, i64 rows, i64 width) {
    constexpr int WARPS = ELEMENTWISE_THREADS / WARP;
    const u32 partial = shared_memory<WARPS * sizeof(float)>();
    const i64 head = blockIdx.x;
    const float own = load_one(sinks.at(0, head));
    float sum = 0.0f;
    for (i64 row = threadIdx.x; row < rows; row += ELEMENTWISE_THREADS) {
        float along = 0.0f;
        for (i64 col = 0; col < width; col += CHUNK) {
            const Chunk ds = load_chunk(d_out.at(row, head * width + col), width - col);
            const Chunk values = load_chunk(out.at(row, head * width + col), width - col);
            UNROLL
            for (int i = 0; i < CHUNK; i++) along += ds[i] * values[i];
        }
        sum -= along * fast_exp2((own - load(lse.at(head, row))) * LOG2_E);
    }
    sum = lane_sum(sum, WARP);
    if (threadIdx.x % WARP == 0) store_shared(partial + threadIdx.x / WARP * sizeof(float), sum);
    barrier();
    if (threadIdx.x > 0) return;
    float total = load(d_sinks.at(0, head));
    for (int warp = 0; warp < WARPS; warp++)
        total += load_shared<float>(partial + warp * sizeof(float));
    store(d_sinks.at(0, head), total);
}
