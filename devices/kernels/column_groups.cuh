// Operations on rows that are cut into equal groups of columns. `GroupOp` in the Rust code has the formulas.

// `shape` has a row for each group. An operand that serves all rows or groups has a stride or a step of 0.
REAL_KERNEL(ELEMENTWISE_THREADS, multiply_groups, View<Real> out, View<Real> x, View<Real> factors,
            i64 x_step, i64 add, Divisor groups, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const auto [row, group] = groups.divide(place.row);
    const float factor = load_one(factors.at(row, group));
    Chunk values = load_chunk(x.at(row, group * x_step + place.col), place.left);
    UNROLL
    for (int i = 0; i < CHUNK; i++) values[i] *= factor;
    write_chunk(out.at(row, group * shape.cols + place.col), place.left, values, add);
}

// A warp to a group.
REAL_KERNEL(ELEMENTWISE_THREADS, group_dots, View<Real> out, View<Real> a, View<Real> b, i64 b_step,
            Divisor groups, i64 rows, i64 width) {
    const auto [row, group] = groups.divide(row_of_warp());
    if (row >= rows) return;
    float dot = 0.0f;
    for (i64 col = threadIdx.x % WARP * CHUNK; col < width; col += WARP * CHUNK) {
        const Chunk left = load_chunk(a.at(row, group * width + col), width - col);
        const Chunk right = load_chunk(b.at(row, group * b_step + col), width - col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) dot += left[i] * right[i];
    }
    dot = lane_sum(dot, WARP);
    if (threadIdx.x % WARP == 0) store_one(out.at(row, group), dot);
}

REAL_KERNEL(ELEMENTWISE_THREADS, sum_groups, View<Real> out, View<Real> x, View<Real> factors,
            i64 groups, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    Chunk sums = {};
    for (i64 group = 0; group < groups; group++) {
        const float factor = factors.start ? load_one(factors.at(place.row, group)) : 1.0f;
        const Chunk xs = load_chunk(place.in(x) + group * shape.cols, place.left);
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += factor * xs[i];
    }
    store_chunk(place.in(out), place.left, sums);
}

REAL_KERNEL(ELEMENTWISE_THREADS, gated_mean, View<Real> out, View<Real> x, View<Real> gates,
            i64 groups, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    Chunk sums = {};
    for (i64 col = 0; col < groups * shape.cols; col += shape.cols) {
        const Chunk xs = load_chunk(place.in(x) + col, place.left);
        const Chunk logits = load_chunk(place.in(gates) + col, place.left);
        UNROLL
        for (int i = 0; i < CHUNK; i++) sums[i] += sigmoid(logits[i]) * xs[i];
    }
    const float share = 1.0f / groups;
    UNROLL
    for (int i = 0; i < CHUNK; i++) sums[i] *= share;
    store_chunk(place.in(out), place.left, sums);
}

REAL_KERNEL(ELEMENTWISE_THREADS, gated_mean_backward, View<Real> dy, View<Real> dx, View<Real> x,
            View<Real> gates, i64 groups, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const Chunk dys = place.read(dy);
    const float share = 1.0f / groups;
    for (i64 col = 0; col < groups * shape.cols; col += shape.cols) {
        Chunk xs = load_chunk(place.in(x) + col, place.left);
        Chunk logits = load_chunk(place.in(gates) + col, place.left);
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            const float logit = logits[i];
            logits[i] = share * dys[i] * xs[i] * Sigmoid::slope(logit);
            xs[i] = share * dys[i] * Sigmoid::value(logit);
        }
        store_chunk(place.in(dx) + col, place.left, xs);
        store_chunk(place.in(gates) + col, place.left, logits);
    }
}
