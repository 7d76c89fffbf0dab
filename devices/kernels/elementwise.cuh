// Operations in which each thread has one chunk to itself. `Op` in the Rust code has the formulas.

REAL_KERNEL(ELEMENTWISE_THREADS, add_bias, View<Real> x, View<Real> bias, i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    write_chunk(place.in(x), place.left, load_chunk(bias.at(0, place.col), place.left), true);
}

// A thread turns one chunk in the first half of a head, and its partner in the second.
REAL_KERNEL(ELEMENTWISE_THREADS, rope, View<Real> x, View<float> angles, float sine_sign, i64 rows,
            i64 heads, i64 half) {
    const Place place(half);
    if (place.row >= rows * heads) return;
    const i64 row = place.row / heads, head = place.row - row * heads;
    Real* const low = x.at(row, head * 2 * half + place.col);
    const Chunk first = load_chunk(low, place.left), second = load_chunk(low + half, place.left);
    const Chunk cosines = load_floats(angles.at(row, place.col), place.left);
    const Chunk sines = load_floats(angles.at(row, half + place.col), place.left);
    Chunk new_first, new_second;
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        const float sine = sine_sign * sines[i];
        new_first[i] = first[i] * cosines[i] - second[i] * sine;
        new_second[i] = second[i] * cosines[i] + first[i] * sine;
    }
    store_chunk(low, place.left, new_first);
    store_chunk(low + half, place.left, new_second);
}

DEVICE float sigmoid(float x) { return 1.0f / (1.0f + fast_exp2(-x * LOG2_E)); }

REAL_KERNEL(ELEMENTWISE_THREADS, swiglu, View<Real> out, View<Real> gate, View<Real> up, i64 rows,
            i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    const Chunk gates = place.read(gate), ups = place.read(up);
    Chunk result;
    UNROLL
    for (int i = 0; i < CHUNK; i++) result[i] = gates[i] * sigmoid(gates[i]) * ups[i];
    store_chunk(place.in(out), place.left, result);
}

REAL_KERNEL(ELEMENTWISE_THREADS, swiglu_backward, View<Real> gate, View<Real> up, View<Real> dy,
            i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    const Chunk gates = place.read(gate), ups = place.read(up), dys = place.read(dy);
    Chunk d_gate, d_up;
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        const float open = sigmoid(gates[i]);
        d_gate[i] = dys[i] * ups[i] * open * (1.0f + gates[i] * (1.0f - open));
        d_up[i] = dys[i] * gates[i] * open;
    }
    store_chunk(place.in(gate), place.left, d_gate);
    store_chunk(place.in(up), place.left, d_up);
}

// The twin of `random::unit` in the Rust code: all back ends drop the same elements.
DEVICE float random_unit(u64 key, u64 position) {
    u64 z = key + (position + 1) * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    return (float)(u32)((z ^ (z >> 31)) >> 40) / (float)(1 << 24);
}

REAL_KERNEL(ELEMENTWISE_THREADS, dropout, View<Real> out, View<Real> x, float probability, u64 key,
            u64 first_row, i64 add, i64 rows, i64 cols) {
    const Place place(cols);
    if (place.row >= rows) return;
    const u64 position = (first_row + place.row) * cols + place.col;
    const float boost = 1.0f / (1.0f - probability);
    Chunk kept = place.read(x);
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        kept[i] = random_unit(key, position + i) >= probability ? kept[i] * boost : 0.0f;
    }
    write_chunk(place.in(out), place.left, kept, add);
}
