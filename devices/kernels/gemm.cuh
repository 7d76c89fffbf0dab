// A pipelined tensor-core matmul, for 16-bit and INT8 factors, in groups of rows whose borders only the
// device knows.
//
// A block makes 128 × 128 of the output, a quarter to each warp. It steps along the inner dimension 64
// bytes at a time, with the next two steps on their way into shared memory. That takes 48 KiB, so two
// blocks fit an SM. An INT8 factor is moved as 16-bit pairs of codes, whose fragments lie alike.

constexpr int GEMM_THREADS = ATTENTION_THREADS;
constexpr int GEMM_SIDE = 128;
constexpr int GEMM_DEPTH = 32;
constexpr int GEMM_STAGES = 3;
constexpr int WARP_SIDE = 64;
// The side of a fragment, and how many of them a warp has along each side.
constexpr int FRAGMENT = 16;
constexpr int FRAGMENTS = WARP_SIDE / FRAGMENT;
constexpr int SLICES = GEMM_DEPTH / FRAGMENT;
// Blocks that run together take this many tiles down the output, so that both factors stay in L2.
constexpr int BAND = 16;

// A block's part of one factor. `outer` is the rows of the left one, or the columns of the right.
template <bool IS_DEPTH_DOWN>
struct GemmFactor {
    using Step = Tile<IS_DEPTH_DOWN ? GEMM_DEPTH : GEMM_SIDE, IS_DEPTH_DOWN ? GEMM_SIDE : GEMM_DEPTH>;

    View<Real> corner;
    int outer, depth;

    DEVICE GemmFactor(View<Real> matrix, int first_outer, int outer_end, RowRange inner)
        : corner{IS_DEPTH_DOWN ? matrix.at(inner.start, first_outer)
                               : matrix.at(first_outer, inner.start),
                 matrix.stride},
          outer(min(outer_end - first_outer, GEMM_SIDE)),
          depth(inner.count()) {}

    // Starts to load a step. What lies outside the factor becomes zeros.
    DEVICE void fetch(Step tile, int step) const {
        const int first_row = IS_DEPTH_DOWN ? step * GEMM_DEPTH : 0;
        const int first_col = IS_DEPTH_DOWN ? 0 : step * GEMM_DEPTH;
        const int rows = IS_DEPTH_DOWN ? depth : outer;
        const int cols = (IS_DEPTH_DOWN ? outer : depth) - first_col;
        if ((u64)corner.start % sizeof(Packed) == 0 && (corner.stride | cols) % CHUNK == 0)
            return tile.fetch(corner, first_col, first_row, rows, cols);
        NO_UNROLL
        for (u32 at = threadIdx.x; at < Step::BYTES / sizeof(Packed); at += GEMM_THREADS) {
            const int row = at / Step::CHUNKS;
            const int col = at % Step::CHUNKS * CHUNK;
            const int left = first_row + row < rows ? cols - col : 0;
            store_shared(tile.at(row, col / CHUNK),
                         load_packed(corner.at(first_row + row, first_col + col), left));
        }
    }

    // A fragment's registers are its 8 × 8 quarters: both halves of `outer`, and then again deeper.
    static DEVICE void load(u32 (&to)[4], Step tile, int first_outer, int slice) {
        if constexpr (IS_DEPTH_DOWN) {
            tile.transposed_left_factor(to, first_outer, slice);
        } else {
            load_matrices(to, tile.at(first_outer + lane() % 16, 2 * slice + lane() / 16));
        }
    }
};

// A row's columns in one warp's part of the output, as its lane has them: a chunk of each half.
struct RowChunks {
    static constexpr int HALF = WARP_SIDE / 2;

    Chunk half[2];
};

// A warp's part of the output. `Sum` is float, or int for INT8 factors.
template <typename Sum>
struct WarpProduct {
    // [fragment down][eight columns][as `Sums` has them]
    Sum sums[FRAGMENTS][2 * FRAGMENTS][4] = {};
    // Where it starts in the block's tile, and how much of it is inside the output.
    int first_row, first_col, rows, cols;

    template <bool A_DOWN, bool B_DOWN>
    DEVICE WarpProduct(const GemmFactor<A_DOWN>& a, const GemmFactor<B_DOWN>& b)
        : first_row(threadIdx.x / WARP % 2 * WARP_SIDE),
          first_col(threadIdx.x / WARP / 2 * WARP_SIDE),
          rows(a.outer - first_row),
          cols(b.outer - first_col) {
        using A = typename GemmFactor<A_DOWN>::Step;
        using B = typename GemmFactor<B_DOWN>::Step;
        constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
        const u32 memory = shared_memory<GEMM_STAGES * STAGE_BYTES>();
        const auto a_in = [&](int stage) { return A{memory + stage * STAGE_BYTES}; };
        const auto b_in = [&](int stage) { return B{a_in(stage).start + A::BYTES}; };
        const int steps = (a.depth + GEMM_DEPTH - 1) / GEMM_DEPTH;
        const auto fetch = [&](int stage, int step) {
            if (step < steps) {
                a.fetch(a_in(stage), step);
                b.fetch(b_in(stage), step);
            }
            commit_copies();
        };
        NO_UNROLL
        for (int step = 0; step < GEMM_STAGES - 1; step++) fetch(step, step);
        int stage = 0;
        int spare = GEMM_STAGES - 1;
        NO_UNROLL
        for (int step = 0; step < steps; step++) {
            await_copies_but_last<GEMM_STAGES - 2>();
            barrier();
            fetch(spare, step + GEMM_STAGES - 1);
            if (min(rows, cols) >= WARP_SIDE) {
                multiply<true, A_DOWN, B_DOWN>(a_in(stage), b_in(stage));
            } else if (min(rows, cols) > 0) {
                multiply<false, A_DOWN, B_DOWN>(a_in(stage), b_in(stage));
            }
            spare = stage;
            stage = stage + 1 == GEMM_STAGES ? 0 : stage + 1;
        }
    }

    // Calls visit(row, col, chunks) for this lane's rows, counted in the block's tile. `col` is that of
    // the first chunk. All lanes of a quad have one row, and the whole warp calls it together, so some
    // rows and columns lie outside the output.
    template <typename Visit>
    DEVICE void each_row(Visit visit) const {
        UNROLL
        for (int eight = 0; eight < 2 * FRAGMENTS; eight++) {
            if (8 * eight >= rows || cols <= 0) break;
            RowChunks chunks;
            UNROLL
            for (int half = 0; half < 2; half++) {
                UNROLL
                for (int i = 0; i < CHUNK; i++)
                    chunks.half[half][i] = sums[eight / 2][QUAD * half + i / 2][eight % 2 * 2 + i % 2];
                if (half * RowChunks::HALF < cols) gather_in_quad(chunks.half[half]);
            }
            visit(first_row + 8 * eight + lane() / QUAD, first_col + lane() % QUAD * CHUNK, chunks);
        }
    }

  private:
    // A ragged edge skips the fragments that lie outside.
    template <bool IS_WHOLE, bool A_DOWN, bool B_DOWN>
    DEVICE void multiply(typename GemmFactor<A_DOWN>::Step a, typename GemmFactor<B_DOWN>::Step b) {
        UNROLL
        for (int slice = 0; slice < SLICES; slice++) {
            u32 left[FRAGMENTS][4], right[FRAGMENTS][4];
            UNROLL
            for (int i = 0; i < FRAGMENTS; i++) {
                if (IS_WHOLE || i * FRAGMENT < rows)
                    GemmFactor<A_DOWN>::load(left[i], a, first_row + i * FRAGMENT, slice);
                if (IS_WHOLE || i * FRAGMENT < cols)
                    GemmFactor<B_DOWN>::load(right[i], b, first_col + i * FRAGMENT, slice);
            }
            UNROLL
            for (int i = 0; i < FRAGMENTS; i++) {
                UNROLL
                for (int j = 0; j < FRAGMENTS; j++) {
                    if (!IS_WHOLE && (i * FRAGMENT >= rows || j * FRAGMENT >= cols)) break;
                    mma<Real>(sums[i][2 * j], left[i], right[j][0], right[j][2]);
                    mma<Real>(sums[i][2 * j + 1], left[i], right[j][1], right[j][3]);
                }
            }
        }
    }

    // From a pair of columns in each of four chunks, to the chunk whose number is the lane's in its quad.
    static DEVICE void gather_in_quad(Chunk& values) {
        UNROLL
        for (int mask = 1; mask < QUAD; mask *= 2) {
            const bool is_upper = lane() & mask;
            UNROLL
            for (int low = 0; low < CHUNK; low++) {
                if (low & 2 * mask) continue;
                const int high = low + 2 * mask;
                const float given = exchange(is_upper ? values[low] : values[high], mask);
                values[low] = is_upper ? given : values[low];
                values[high] = is_upper ? values[high] : given;
            }
        }
    }
};

// A block's tile of a grouped matmul. Grid: (tiles across × tiles down), where a group's tiles start at
// its first row over GEMM_SIDE, plus its number. So no sum over the groups is needed, and a few tiles
// have no rows.
struct GroupTile {
    int group, first_col;
    RowRange rows;

    DEVICE GroupTile(const RowGroups& groups, int cols) {
        const int across = (cols + GEMM_SIDE - 1) / GEMM_SIDE;
        const int first_down = blockIdx.x / (BAND * across) * BAND;
        const int height = min(BAND, (int)gridDim.x / across - first_down);
        const int in_band = blockIdx.x - first_down * across;
        const int down = first_down + in_band % height;
        const auto first_tile = [&](int of) { return groups.border(of) / GEMM_SIDE + of; };
        group = groups.last_where([&](int of) { return first_tile(of) <= down; });
        first_col = in_band / height * GEMM_SIDE;
        rows = groups.rows_of(group);
        const int skipped = down - first_tile(group);
        rows.start = skipped < 0 ? rows.end : rows.start + skipped * GEMM_SIDE;
    }
};

// As `write_chunk`, where two lanes have neighbouring chunks of f32. They trade halves, so that each
// access fills whole sectors. The whole warp calls it together.
DEVICE void write_in_pairs(float* to, int left, const Chunk& chunk, bool adds) {
    constexpr int FOUR = CHUNK / 2;
    const bool is_odd = lane() % 2;
    // This lane's part of the even lane's chunk, and of the odd lane's.
    float parts[2][FOUR];
    UNROLL
    for (int i = 0; i < FOUR; i++) {
        const float given = exchange(is_odd ? chunk[i] : chunk[FOUR + i], 1);
        parts[0][i] = is_odd ? given : chunk[i];
        parts[1][i] = is_odd ? chunk[FOUR + i] : given;
    }
    UNROLL
    for (int part = 0; part < 2; part++) {
        const int at = part * CHUNK - (is_odd ? FOUR : 0);
        Packed four = adds ? load_four(to + at, left - at) : Packed{};
        UNROLL
        for (int i = 0; i < FOUR; i++)
            four.word[i] = to_bits(adds ? parts[part][i] + from_bits(four.word[i]) : parts[part][i]);
        store_four(to + at, left - at, four);
    }
}

// Where a matmul's results go, in a block's tile.
template <typename T>
struct GemmOutput {
    View<T> corner;
    const Real* bias;  // at the tile's first column, or null
    int rows, cols;
    bool adds;

    DEVICE void write(int row, int first_col, RowChunks& chunks) const {
        // With f32, lanes outside the output take part in the trade.
        constexpr bool IS_F32 = sizeof(T) == sizeof(float);
        if (!IS_F32 && row >= rows) return;
        UNROLL
        for (int half = 0; half < 2; half++) {
            const int col = first_col + half * RowChunks::HALF;
            Chunk& values = chunks.half[half];
            if (!IS_F32 && col >= cols) break;
            if (bias) {
                const Chunk biases = load_chunk(bias + col, cols - col);
                UNROLL
                for (int i = 0; i < CHUNK; i++) values[i] += biases[i];
            }
            if constexpr (IS_F32) {
                write_in_pairs(corner.at(row, col), row < rows ? cols - col : -CHUNK, values, adds);
            } else {
                write_chunk(corner.at(row, col), cols - col, values, adds);
            }
        }
    }
};

template <typename T>
DEVICE GemmOutput<T> output_of(const GroupTile& tile, View<T> out, Stack<Real> bias, int cols,
                               bool adds) {
    return {{out.at(tile.rows.start, tile.first_col), out.stride},
            bias.exists() ? bias[tile.group].at(0, tile.first_col) : nullptr,
            tile.rows.count(),
            cols - tile.first_col,
            adds};
}

template <typename T>
DEVICE void write_scaled(const WarpProduct<float>& product, float scale, const GemmOutput<T>& out) {
    product.each_row([&](int row, int col, RowChunks& chunks) {
        UNROLL
        for (int i = 0; i < 2 * CHUNK; i++) chunks.half[i / CHUNK][i % CHUNK] *= scale;
        out.write(row, col, chunks);
    });
}

// Mirrored by `GroupedMatMulArgs` in the Rust code.
struct GroupedMatMul {
    View<Real> out, a;
    Stack<Real> b, bias;
    RowGroups groups;
    int cols, depth, adds;
    float scale;
};

template <bool B_DOWN>
DEVICE void multiply_groups(const GroupedMatMul& op) {
    const GroupTile tile(op.groups, op.cols);
    if (tile.rows.count() <= 0) return;
    const RowRange inner = {0, op.depth};
    const GemmFactor<false> a(op.a, tile.rows.start, tile.rows.end, inner);
    const GemmFactor<B_DOWN> b(op.b[tile.group], tile.first_col, op.cols, inner);
    const WarpProduct<float> product(a, b);
    write_scaled(product, op.scale, output_of(tile, op.out, op.bias, op.cols, op.adds));
}

REAL_KERNEL(GEMM_THREADS, grouped_mat_mul, GroupedMatMul op) { multiply_groups<true>(op); }

REAL_KERNEL(GEMM_THREADS, grouped_mat_mul_transposed, GroupedMatMul op) {
    multiply_groups<false>(op);
}

// Grid: (tiles of one output, groups).
REAL_KERNEL(GEMM_THREADS, grouped_gradient, Stack<float> out, View<Real> left, View<Real> right,
            RowGroups groups, float scale, i64 rows, i64 cols) {
    const RowRange tokens = groups.rows_of(blockIdx.y);
    if (tokens.count() <= 0) return;
    const int across = (cols + GEMM_SIDE - 1) / GEMM_SIDE;
    const int first_row = blockIdx.x / across * GEMM_SIDE;
    const int first_col = blockIdx.x % across * GEMM_SIDE;
    const GemmFactor<true> a(left, first_row, rows, tokens);
    const GemmFactor<true> b(right, first_col, cols, tokens);
    const WarpProduct<float> product(a, b);
    const View<float> corner = {out[blockIdx.y].at(first_row, first_col), out.first.stride};
    write_scaled(product, scale, GemmOutput<float>{corner, nullptr, a.outer, b.outer, true});
}
