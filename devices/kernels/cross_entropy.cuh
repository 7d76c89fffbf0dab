// The loss and its gradient, one block to a row of logits, in two passes over the row.

constexpr int LOSS_THREADS = 512;
constexpr int LOSS_WARPS = LOSS_THREADS / WARP;

// `limit · tanh(logit / limit)`, or with a limit of 0 the logit itself.
struct SoftCap {
    float limit;

    DEVICE float value(float logit) const {
        if (limit == 0.0f) return logit;
        // An fma cannot be fused with what follows, so a logit has the same value wherever it is read.
        return fmaf(2.0f * limit, sigmoid(2.0f * fast_inverse(limit) * logit), -limit);
    }

    DEVICE Chunk values(Chunk logits) const {
        UNROLL
        for (int i = 0; i < CHUNK; i++) logits[i] = value(logits[i]);
        return logits;
    }

    // The derivative, where it has this value.
    DEVICE float slope(float capped) const {
        const float tanh = limit == 0.0f ? 0.0f : capped * fast_inverse(limit);
        return 1.0f - tanh * tanh;
    }
};

// A sum of exponentials, kept as sum · e^peak so that it cannot overflow.
struct ExpSum {
    float peak, sum;

    // `sum` as it would be under a peak at least as high. An empty sum has a peak of −∞.
    DEVICE float under(float higher) const {
        return peak == higher ? sum : sum * fast_exp2((peak - higher) * LOG2_E);
    }

    DEVICE ExpSum over_lanes(int lanes) const {
        const float highest = lane_max(peak, lanes);
        return {highest, lane_sum(under(highest), lanes)};
    }
};

DEVICE ExpSum over_block(ExpSum own) {
    const u32 peaks = shared_memory<2 * LOSS_WARPS * sizeof(float)>();
    const u32 sums = peaks + LOSS_WARPS * sizeof(float);
    const ExpSum of_warp = own.over_lanes(WARP);
    if (threadIdx.x % WARP == 0) {
        const u32 slot = threadIdx.x / WARP * sizeof(float);
        store_shared(peaks + slot, of_warp.peak);
        store_shared(sums + slot, of_warp.sum);
    }
    barrier();
    const u32 slot = threadIdx.x % LOSS_WARPS * sizeof(float);
    const ExpSum other = {load_shared<float>(peaks + slot), load_shared<float>(sums + slot)};
    return other.over_lanes(LOSS_WARPS);
}

// This thread's share of the sum over the first `cols` logits of a row.
DEVICE ExpSum sum_of_exponentials(View<Real> logits, SoftCap cap, i64 row, i64 cols) {
    ExpSum total = {minus_infinity(), 0.0f};
    for (i64 col = threadIdx.x * CHUNK; col < cols; col += LOSS_THREADS * CHUNK) {
        const Chunk chunk = cap.values(load_chunk(logits.at(row, col), cols - col));
        const int count = cols - col < CHUNK ? cols - col : CHUNK;
        float peak = total.peak;
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            if (i < count) peak = fmaxf(peak, chunk[i]);
        }
        total = {peak, total.under(peak)};
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            if (i < count) total.sum += ExpSum{chunk[i], 1.0f}.under(peak);
        }
    }
    return total;
}

REAL_KERNEL(LOSS_THREADS, cross_entropy, View<Real> logits, View<u32> labels, View<float> weights,
            View<float> losses, float common, SoftCap cap, i64 cols) {
    const i64 row = blockIdx.x, first = threadIdx.x * CHUNK, step = LOSS_THREADS * CHUNK;
    const i64 label = load(labels.at(row, 0));
    if (label >= cols) return trap();

    const ExpSum total = over_block(sum_of_exponentials(logits, cap, row, cols));

    const float inverse = 1.0f / total.sum, scale = common * load(weights.at(row, 0));
    // As with argmax, the first of several highest logits is the prediction.
    float label_is_highest = 0.0f, earlier_highest = 0.0f;
    for (i64 col = first; col < cols; col += step) {
        Chunk chunk = cap.values(load_chunk(logits.at(row, col), cols - col));
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            const float lowered = chunk[i] - total.peak;
            const bool is_label = col + i == label;
            if (is_label) {
                store(losses.at(row, 0), logf(total.sum) - lowered);
                label_is_highest = lowered == 0.0f ? 1.0f : 0.0f;
            }
            if (col + i < label && lowered == 0.0f) earlier_highest = 1.0f;
            const float error = fast_exp2(lowered * LOG2_E) * inverse - (is_label ? 1.0f : 0.0f);
            chunk[i] = scale * error * cap.slope(chunk[i]);
        }
        store_chunk(logits.at(row, col), cols - col, chunk);
    }
    // The first sum's slots are used again.
    barrier();
    const float votes = over_block({0.0f, label_is_highest - earlier_highest}).sum;
    if (threadIdx.x == 0) store(losses.at(row, 1), votes > 0.0f ? 1.0f : 0.0f);
}
