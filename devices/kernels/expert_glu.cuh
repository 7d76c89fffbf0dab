// An expert's gated activation, times its routing weight.

// Mirrored in the Rust code. Both functions keep a NaN.
struct Clamp {
    float limit, slope;

    DEVICE float gate(float x) const { return x > limit ? limit : x; }
    DEVICE float up(float x) const { return x < -limit ? -limit : gate(x); }
};

// An activation's value, and its derivatives.
struct Gated {
    float value, d_gate, d_up;
};

struct GateUp {
    Chunk gate, up;
};

// Mirrored by `ExpertGluArgs` in the Rust code.
struct ExpertGlu {
    View<Real> gate_up, weights;
    View<u32> pairs;
    i64 tokens, experts, inner;
    int is_clamped;  // and then gates and ups take turns
    int is_gelu;
    Clamp clamp;
    float scale;

    // The place of a row's routing weight in `matrix`, or null if the row has no pair.
    DEVICE Real* weight_of(i64 row, View<Real> matrix) const {
        const u32 token = load(pairs.at(row, 0));
        if (token == NO_INDEX) return nullptr;
        const u32 expert = load(pairs.at(row, 1));
        if (token >= tokens || expert >= experts) trap();
        return matrix.at(token, expert);
    }

    DEVICE GateUp read(i64 row, i64 col) const {
        const i64 left = inner - col;
        if (!is_clamped) {
            return {load_chunk(gate_up.at(row, col), left),
                    load_chunk(gate_up.at(row, inner + col), left)};
        }
        GateUp both;
        UNROLL
        for (int start = 0; start < 2 * CHUNK; start += CHUNK) {
            const Chunk mixed = load_chunk(gate_up.at(row, 2 * col + start), 2 * left - start);
            UNROLL
            for (int i = 0; i < CHUNK; i += 2) {
                both.gate[(start + i) / 2] = mixed[i];
                both.up[(start + i) / 2] = mixed[i + 1];
            }
        }
        return both;
    }

    DEVICE void write(i64 row, i64 col, const GateUp& both) const {
        const i64 left = inner - col;
        if (!is_clamped) {
            store_chunk(gate_up.at(row, col), left, both.gate);
            store_chunk(gate_up.at(row, inner + col), left, both.up);
            return;
        }
        UNROLL
        for (int start = 0; start < 2 * CHUNK; start += CHUNK) {
            Chunk mixed;
            UNROLL
            for (int i = 0; i < CHUNK; i += 2) {
                mixed[i] = both.gate[(start + i) / 2];
                mixed[i + 1] = both.up[(start + i) / 2];
            }
            store_chunk(gate_up.at(row, 2 * col + start), 2 * left - start, mixed);
        }
    }

    DEVICE Gated activate(float gate, float up) const {
        if (is_gelu)
            return {GeluTanh::value(gate) * up, GeluTanh::slope(gate) * up, GeluTanh::value(gate)};
        if (!is_clamped) return {Silu::value(gate) * up, Silu::slope(gate) * up, Silu::value(gate)};
        const float g = clamp.gate(gate);
        const float u = clamp.up(up) + 1.0f;
        const float passed = g * sigmoid(clamp.slope * g);
        return {passed * u, gate > clamp.limit ? 0.0f : u * Silu::slope(clamp.slope * g),
                fabsf(up) > clamp.limit ? 0.0f : passed};
    }
};

REAL_KERNEL(ELEMENTWISE_THREADS, expert_glu, View<Real> out, ExpertGlu glu, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const Real* const routed = glu.weight_of(place.row, glu.weights);
    if (!routed) return;
    const float weight = glu.scale * load_one(routed);
    const GateUp both = glu.read(place.row, place.col);
    Chunk result;
    UNROLL
    for (int i = 0; i < CHUNK; i++) result[i] = glu.activate(both.gate[i], both.up[i]).value * weight;
    store_chunk(place.in(out), place.left, result);
}

// A warp for each row.
REAL_KERNEL(ELEMENTWISE_THREADS, expert_glu_backward, View<Real> dy, ExpertGlu glu,
            View<Real> d_weights, i64 rows, i64 cols) {
    const i64 row = row_of_warp();
    const int lane = threadIdx.x % WARP;
    if (row >= rows) return;
    const Real* const routed = glu.weight_of(row, glu.weights);
    if (!routed) return;
    const float weight = glu.scale * load_one(routed);
    float sum = 0.0f;
    for (i64 col = lane * CHUNK; col < cols; col += WARP * CHUNK) {
        const Chunk dys = load_chunk(dy.at(row, col), cols - col);
        GateUp both = glu.read(row, col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            const Gated gated = glu.activate(both.gate[i], both.up[i]);
            sum += dys[i] * gated.value;
            both.gate[i] = dys[i] * weight * gated.d_gate;
            both.up[i] = dys[i] * weight * gated.d_up;
        }
        glu.write(row, col, both);
    }
    sum = lane_sum(sum, WARP);
    if (lane == 0) store_one(glu.weight_of(row, d_weights), glu.scale * sum);
}
