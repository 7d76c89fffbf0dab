// RMS normalisation of groups of columns: whole rows, or single heads.
//
// A group belongs to `lanes` lanes of one warp, so its sums need no shared memory. The host picks
// fewer than 32 for a narrow group, which keeps every lane busy.

constexpr int NORM_THREADS = 128;

// This thread's share of its group: the chunks at first, first + step, and so on up to `end`.
struct Group {
    i64 row, col;
    int first, step, end;

    DEVICE Group(i64 rows, i64 per_row, int width, int lanes) {
        const i64 index = (i64)blockIdx.x * (NORM_THREADS / lanes) + threadIdx.x / lanes;
        row = index / per_row;
        col = (index - row * per_row) * width;
        first = threadIdx.x % lanes * CHUNK;
        step = lanes * CHUNK;
        // Lanes past the last group have no chunks, but stay for the warp's reductions.
        end = row < rows ? width : 0;
    }

    DEVICE Real* in(View<Real> matrix, int at) const { return matrix.at(row, col + at); }
    DEVICE Chunk read(View<Real> matrix, int at) const {
        return load_chunk(in(matrix, at), end - at);
    }
};

// 1 / √(mean(x²) + epsilon) over the group. The whole warp must call it.
DEVICE float inverse_root(const Group& group, View<Real> x, float epsilon, int width, int lanes) {
    float squares = 0.0f;
    for (int at = group.first; at < group.end; at += group.step) {
        const Chunk xs = group.read(x, at);
        UNROLL
        for (int i = 0; i < CHUNK; i++) squares += xs[i] * xs[i];
    }
    return 1.0f / sqrtf(lane_sum(squares, lanes) / width + epsilon);
}

REAL_KERNEL(NORM_THREADS, inverse_rms, View<Real> x, View<float> out, float epsilon, i64 rows,
            i64 per_row, i64 width, i64 lanes) {
    const Group group(rows, per_row, width, lanes);
    const float inverse = inverse_root(group, x, epsilon, width, lanes);
    if (group.first == 0 && group.end > 0) store(out.at(group.row, group.col / width), inverse);
}

REAL_KERNEL(NORM_THREADS, rms_norm, View<Real> x, View<Real> weight, View<Real> out, float epsilon,
            i64 rows, i64 per_row, i64 width, i64 lanes) {
    const Group group(rows, per_row, width, lanes);
    const float inverse = inverse_root(group, x, epsilon, width, lanes);
    for (int at = group.first; at < group.end; at += group.step) {
        const Chunk xs = group.read(x, at), weights = load_chunk(weight.at(0, at), width - at);
        Chunk result;
        UNROLL
        for (int i = 0; i < CHUNK; i++) result[i] = xs[i] * inverse * weights[i];
        store_chunk(group.in(out, at), width - at, result);
    }
}

// With g = dy · weight and r the inverse root: dx = r · (g − x · r² · mean(g · x)).
REAL_KERNEL(NORM_THREADS, rms_norm_backward, View<Real> x, View<Real> weight, View<Real> dx,
            View<Real> dy, float epsilon, i64 add, i64 rows, i64 per_row, i64 width, i64 lanes) {
    const Group group(rows, per_row, width, lanes);
    float squares = 0.0f, dot = 0.0f;
    for (int at = group.first; at < group.end; at += group.step) {
        const Chunk xs = group.read(x, at), dys = group.read(dy, at);
        const Chunk weights = load_chunk(weight.at(0, at), width - at);
        UNROLL
        for (int i = 0; i < CHUNK; i++) {
            squares += xs[i] * xs[i];
            dot += dys[i] * weights[i] * xs[i];
        }
    }
    const float inverse = 1.0f / sqrtf(lane_sum(squares, lanes) / width + epsilon);
    const float along_x = inverse * inverse * lane_sum(dot, lanes) / width;
    for (int at = group.first; at < group.end; at += group.step) {
        const Chunk xs = group.read(x, at), dys = group.read(dy, at);
        const Chunk weights = load_chunk(weight.at(0, at), width - at);
        Chunk result;
        UNROLL
        for (int i = 0; i < CHUNK; i++)
            result[i] = inverse * (dys[i] * weights[i] - xs[i] * along_x);
        write_chunk(group.in(dx, at), width - at, result, add);
    }
}
