// Gated units: `activation(gate) · up`, and a gate that is one value for a whole row.

struct Sigmoid {
    static DEVICE float value(float x) { return sigmoid(x); }
    static DEVICE float slope(float x) { return sigmoid(x) * (1.0f - sigmoid(x)); }
};

struct Silu {
    static DEVICE float value(float x) { return x * sigmoid(x); }
    static DEVICE float slope(float x) { return sigmoid(x) * (1.0f + x * (1.0f - sigmoid(x))); }
};

// (1 + tanh(z)) / 2 is sigmoid(2z).
struct GeluTanh {
    static constexpr float LINEAR = 1.5957691216057308f;
    static constexpr float CUBIC = 0.044715f * LINEAR;

    static DEVICE float open(float x) { return sigmoid(x * (LINEAR + CUBIC * x * x)); }
    static DEVICE float value(float x) { return x * open(x); }
    static DEVICE float slope(float x) {
        return open(x) * (1.0f + x * (1.0f - open(x)) * (LINEAR + 3.0f * CUBIC * x * x));
    }
};

// This and the next give the peak of what they write, before it is rounded.
template <typename Activation>
DEVICE u32 glu_at(const Place& place, View<Real> out, View<Real> gate, View<Real> up) {
    if (place.left == 0) return 0;
    const Chunk gates = place.read(gate), ups = place.read(up);
    Chunk result;
    UNROLL
    for (int i = 0; i < CHUNK; i++) result[i] = Activation::value(gates[i]) * ups[i];
    store_chunk(place.in(out), place.left, result);
    return peak_of(result);
}

template <typename Activation>
DEVICE u32 glu_backward_at(const Place& place, View<Real> gate, View<Real> up, View<Real> dy) {
    if (place.left == 0) return 0;
    const Chunk gates = place.read(gate), ups = place.read(up), dys = place.read(dy);
    Chunk d_gate, d_up;
    UNROLL
    for (int i = 0; i < CHUNK; i++) {
        d_gate[i] = dys[i] * ups[i] * Activation::slope(gates[i]);
        d_up[i] = dys[i] * Activation::value(gates[i]);
    }
    store_chunk(place.in(gate), place.left, d_gate);
    store_chunk(place.in(up), place.left, d_up);
    return max(peak_of(d_gate), peak_of(d_up));
}

REAL_KERNEL(ELEMENTWISE_THREADS, swiglu, View<Real> out, View<Real> gate, View<Real> up,
            Shape shape) {
    glu_at<Silu>(Place(shape), out, gate, up);
}

REAL_KERNEL(ELEMENTWISE_THREADS, swiglu_backward, View<Real> gate, View<Real> up,
            View<Real> dy, Shape shape) {
    glu_backward_at<Silu>(Place(shape), gate, up, dy);
}

REAL_KERNEL(ELEMENTWISE_THREADS, geglu, View<Real> out, View<Real> gate, View<Real> up,
            Shape shape) {
    glu_at<GeluTanh>(Place(shape), out, gate, up);
}

REAL_KERNEL(ELEMENTWISE_THREADS, geglu_backward, View<Real> gate, View<Real> up,
            View<Real> dy, Shape shape) {
    glu_backward_at<GeluTanh>(Place(shape), gate, up, dy);
}

REAL_KERNEL(ELEMENTWISE_THREADS, sigmoid_glu, View<Real> out, View<Real> gate, View<Real> up,
            Shape shape) {
    glu_at<Sigmoid>(Place(shape), out, gate, up);
}

REAL_KERNEL(ELEMENTWISE_THREADS, sigmoid_glu_backward, View<Real> gate, View<Real> up,
            View<Real> dy, Shape shape) {
    glu_backward_at<Sigmoid>(Place(shape), gate, up, dy);
}

REAL_KERNEL(ELEMENTWISE_THREADS, row_gate, View<Real> out, View<Real> gate, View<Real> x,
            Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const float open = sigmoid(load_one(gate.at(place.row, 0)));
    Chunk values = place.read(x);
    UNROLL
    for (int i = 0; i < CHUNK; i++) values[i] *= open;
    store_chunk(place.in(out), place.left, values);
}

// A warp to a row.
REAL_KERNEL(ELEMENTWISE_THREADS, row_gate_backward, View<Real> dy, View<Real> gate, View<Real> x,
            i64 rows, i64 cols) {
    const i64 row = ((i64)blockIdx.x * ELEMENTWISE_THREADS + threadIdx.x) / WARP;
    if (row >= rows) return;
    const float logit = load_one(gate.at(row, 0));
    float dot = 0.0f;
    for (i64 col = threadIdx.x % WARP * CHUNK; col < cols; col += WARP * CHUNK) {
        const Chunk xs = load_chunk(x.at(row, col), cols - col);
        Chunk dys = load_chunk(dy.at(row, col), cols - col);
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            dot += dys[i] * xs[i];
            dys[i] *= Sigmoid::value(logit);
        }
        store_chunk(dy.at(row, col), cols - col, dys);
    }
    dot = lane_sum(dot, WARP);
    if (threadIdx.x % WARP == 0) store_one(gate.at(row, 0), dot * Sigmoid::slope(logit));
}

// Mirrored in the Rust code, which has the formulas.
struct GateCurve {
    enum Function : u32 { SILU, SIGMOID, SIGMOID_OF_ROOT, INVERSE_ROOT };
    static constexpr float LEAST_UNDER_ROOT = 1e-6f;

    Function function;
    float inner, outer;

    static DEVICE float signed_root(float x) {
        const float root = sqrtf(fmaxf(fabsf(x), LEAST_UNDER_ROOT));
        return x > 0.0f ? root : x < 0.0f ? -root : x;
    }

    DEVICE float value(float x) const {
        x *= inner;
        if (function == SILU) return outer * Silu::value(x);
        if (function == INVERSE_ROOT) return x <= 0.0f ? 0.0f : outer * fast_inverse(sqrtf(x));
        return outer * sigmoid(function == SIGMOID ? x : signed_root(x));
    }

    DEVICE float slope(float x) const {
        x *= inner;
        if (function == SILU) return outer * inner * Silu::slope(x);
        if (function == SIGMOID) return outer * inner * Sigmoid::slope(x);
        if (function == INVERSE_ROOT || fabsf(x) < LEAST_UNDER_ROOT) return 0.0f;
        const float root = signed_root(x);
        return outer * inner * Sigmoid::slope(root) * 0.5f * fast_inverse(fabsf(root));
    }
};

REAL_KERNEL(ELEMENTWISE_THREADS, curve, View<Real> out, View<Real> x, GateCurve of, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    Chunk values = place.read(x);
    UNROLL
    for (int i = 0; i < CHUNK; i++) values[i] = of.value(values[i]);
    store_chunk(place.in(out), place.left, values);
}

REAL_KERNEL(ELEMENTWISE_THREADS, curve_backward, View<Real> x, View<Real> dy, GateCurve of,
            Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const Chunk dys = place.read(dy);
    Chunk values = place.read(x);
    UNROLL
    for (int i = 0; i < CHUNK; i++) values[i] = dys[i] * of.slope(values[i]);
    store_chunk(place.in(x), place.left, values);
}
