// A depthwise causal convolution with its SiLU. A thread has one chunk of channels of one token.

constexpr int TAPS = 4;

// The weights of a chunk of channels. Files have each channel's taps side by side.
struct Taps {
    Chunk pairs_of_channels[TAPS];

    DEVICE Taps(View<Real> weight, const Place& place) {
        UNROLL
        for (int part = 0; part < TAPS; part++) {
            pairs_of_channels[part] = load_chunk(weight.at(place.col, 0) + part * CHUNK,
                                                 place.left * TAPS - part * CHUNK);
        }
    }

    // sums += values · the weights of the token that is `lag` taps earlier.
    DEVICE void add(Chunk& sums, const Chunk& values, int lag) const {
        UNROLL
        for (int i = 0; i < CHUNK; i++)
            sums[i] += values[i] * pairs_of_channels[i / 2][i % 2 * TAPS + TAPS - 1 - lag];
    }
};

// Before the SiLU. `x` has `past` more rows, in front.
DEVICE Chunk convolve(const Place& place, View<Real> x, View<Real> weight, View<u32> bounds,
                      i64 dilation, i64 past) {
    const Taps taps(weight, place);
    const i64 start = load(bounds.at(place.row, 0));
    Chunk sums = {};
    UNROLL
    for (int lag = TAPS - 1; lag >= 0; lag--) {
        const i64 token = past + place.row - lag * dilation;
        if (token >= start) taps.add(sums, load_chunk(x.at(token, place.col), place.left), lag);
    }
    return sums;
}

REAL_KERNEL(ELEMENTWISE_THREADS, causal_conv, View<Real> out, View<Real> x, View<Real> weight,
            View<u32> bounds, i64 dilation, i64 past, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    Chunk sums = convolve(place, x, weight, bounds, dilation, past);
    UNROLL
    for (int i = 0; i < CHUNK; i++) sums[i] = Silu::value(sums[i]);
    store_chunk(place.in(out), place.left, sums);
}

// Takes `dy` back through the SiLU.
REAL_KERNEL(ELEMENTWISE_THREADS, causal_conv_slopes, View<Real> dy, View<Real> x, View<Real> weight,
            View<u32> bounds, i64 dilation, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const Chunk sums = convolve(place, x, weight, bounds, dilation, 0);
    Chunk dys = place.read(dy);
    UNROLL
    for (int i = 0; i < CHUNK; i++) dys[i] *= Silu::slope(sums[i]);
    store_chunk(place.in(dy), place.left, dys);
}

// `dy` is what `causal_conv_slopes` left, here and in the next.
REAL_KERNEL(ELEMENTWISE_THREADS, causal_conv_backward, View<Real> dx, View<Real> dy,
            View<Real> weight, View<u32> bounds, i64 dilation, Shape shape) {
    const Place place(shape);
    if (place.left == 0) return;
    const Taps taps(weight, place);
    const i64 stop = load(bounds.at(place.row, 1));
    Chunk sums = {};
    UNROLL
    for (int lag = 0; lag < TAPS; lag++) {
        const i64 token = place.row + lag * dilation;
        if (token < stop) taps.add(sums, load_chunk(dy.at(token, place.col), place.left), lag);
    }
    store_chunk(place.in(dx), place.left, sums);
}

// `out` is the weight as one row, so a thread's chunk of it is two channels.
REAL_KERNEL(COLUMN_THREADS, causal_conv_weight_gradient, View<float> out, View<Real> dy,
            View<Real> x, View<u32> bounds, i64 dilation, i64 rows, i64 cols) {
    const i64 channel = own_col() / TAPS;
    const i64 count = min((cols - own_col()) / TAPS, (i64)2);
    Chunk sums = {};
    for (i64 row = own_first_row(); row < rows; row += row_step()) {
        const i64 start = load(bounds.at(row, 0));
        const Chunk dys = load_chunk(dy.at(row, channel), count);
        UNROLL
        for (int lag = 0; lag < TAPS; lag++) {
            const i64 token = row - lag * dilation;
            if (token < start) break;
            const Chunk xs = load_chunk(x.at(token, channel), count);
            sums[TAPS - 1 - lag] += dys[0] * xs[0];
            sums[2 * TAPS - 1 - lag] += dys[1] * xs[1];
        }
    }
    add_over_block(out, cols, sums);
}
