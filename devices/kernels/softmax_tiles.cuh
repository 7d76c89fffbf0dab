// The loss and its gradient, where the logits come a tile of the vocabulary at a time. The columns
// of `running` are those of `Op::SoftmaxTile`.

enum Running { PEAK, SUM, OF_LABEL, BEFORE_LABEL };

// A block to a row. `losses` is null until the last tile.
REAL_KERNEL(LOSS_THREADS, softmax_tile, View<Real> logits, View<u32> labels, View<float> running,
            View<float> losses, SoftCap cap, i64 first, i64 cols) {
    const i64 row = blockIdx.x;
    const i64 label = (i64)load(labels.at(row, 0)) - first;
    const ExpSum total = over_block(sum_of_exponentials(logits, cap, row, cols));
    barrier();
    const ExpSum own = sum_of_exponentials(logits, cap, row, min(label, cols));
    const float before_label = over_block(own).peak;
    if (threadIdx.x != 0) return;

    const auto so_far = [&](Running column, float at_first) {
        return first == 0 ? at_first : load(running.at(row, column));
    };
    const ExpSum earlier = {so_far(PEAK, minus_infinity()), so_far(SUM, 0.0f)};
    const float peak = fmaxf(earlier.peak, total.peak);
    const float sum = earlier.under(peak) + total.under(peak);
    const bool is_here = label >= 0 && label < cols;
    const float of_label = is_here ? cap.value(load_one(logits.at(row, label))) : so_far(OF_LABEL, 0.0f);
    const float before = fmaxf(so_far(BEFORE_LABEL, minus_infinity()), before_label);
    store(running.at(row, PEAK), peak);
    store(running.at(row, SUM), sum);
    store(running.at(row, OF_LABEL), of_label);
    store(running.at(row, BEFORE_LABEL), before);
    if (!losses.start) return;
    store(losses.at(row, 0), logf(sum) + (peak - of_label));
    store(losses.at(row, 1), of_label == peak && before < peak ? 1.0f : 0.0f);
}

REAL_KERNEL(ELEMENTWISE_THREADS, softmax_tile_backward, View<Real> logits, View<u32> labels,
            View<float> running, View<float> weights, float common, SoftCap cap, i64 first, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const i64 label = (i64)load(labels.at(place.row, 0)) - first - place.col;
    const float peak = load(running.at(place.row, PEAK));
    const float inverse = 1.0f / load(running.at(place.row, SUM));
    const float scale = common * load(weights.at(place.row, 0));
    Chunk chunk = cap.values(place.read(logits));
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        const float probability = fast_exp2((chunk[i] - peak) * LOG2_E) * inverse;
        chunk[i] = scale * (probability - (i == label ? 1.0f : 0.0f)) * cap.slope(chunk[i]);
    }
    store_chunk(place.in(logits), place.left, chunk);
}
