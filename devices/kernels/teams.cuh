// What the kernels of `team_attention.cuh` share.
//
// A block owns only 16 rows, and each of its four warps takes a quarter of their columns. So heads of
// 512 fit in registers, and the rows can be one token's heads, which alone have the same keys in sparse
// attention. The rows that they meet are gathered 32 at a time, and each lane knows the token of one.

constexpr int TEAM_WARPS = ATTENTION_THREADS / WARP;
// In place of a token.
constexpr int NO_TOKEN = -1;

// The value of lane `from`. The whole warp must call it.
template <typename T>
DEVICE T of_lane(T value, int from) {
    return exchange(value, lane() ^ from);
}

// A block's rows: successive tokens of one head, or successive heads of one token.
struct OwnRows {
    int first_token, first_head, count;
    bool are_heads;

    // A row past the last stands in for it, and is never stored.
    DEVICE int token(int row) const { return first_token + (are_heads ? 0 : min(row, count - 1)); }
    DEVICE int head(int row) const { return first_head + (are_heads ? min(row, count - 1) : 0); }
};

// Walks over the bits that are set in a run of words.
struct SetBits {
    int word, end;
    u32 bits = 0;

    DEVICE SetBits(int first, int end) : word(first - 1), end(end) {}

    // Deals the next COUNT out, each to as many successive lanes. A lane that gets none has NO_TOKEN.
    template <int COUNT, typename LoadWord>
    DEVICE int deal(LoadWord load_word) {
        int own = NO_TOKEN;
        NO_UNROLL
        for (int dealt = 0; dealt < COUNT; dealt++) {
            while (bits == 0 && word + 1 < end) bits = load_word(++word);
            if (bits == 0) break;
            if (lane() / (WARP / COUNT) == dealt) own = word * WARP + count_ones(~bits & (bits - 1));
            bits &= bits - 1;
        }
        return own;
    }
};

template <int DIM>
struct Team {
    static constexpr int PART = DIM / TEAM_WARPS;
    using Met = Tile<WARP, PART>;
    static constexpr int SHARES_BYTES = ATTENTION_THREADS * sizeof(Sums<WARP>);
    static constexpr int BYTES = 2 * TEAM_WARPS * Met::BYTES + 2 * SHARES_BYTES;

    u32 start;
    int head_dim;

    DEVICE explicit Team(const Attention& a) : start(shared_memory<BYTES>()), head_dim(a.head_dim) {}

    static DEVICE int first_col() { return threadIdx.x / WARP * PART; }

    // This warp's columns of the met rows of matrix 0 or 1.
    DEVICE Met met(int matrix) const {
        return {start + (matrix * TEAM_WARPS + threadIdx.x / WARP) * Met::BYTES};
    }

    // Starts to load each lane's `token`. Rows of no token, and columns past the head, become zeros.
    DEVICE void gather(int matrix, View<Real> from, int head, int token) const {
        constexpr int ROWS_PER_PASS = WARP / Met::CHUNKS;
        const u32 own = fresh_thread_index() % WARP;
        const int chunk = own % Met::CHUNKS, within = first_col() + chunk * CHUNK;
        const bool has_col = within < head_dim;
        const int col = has_col ? head * head_dim + within : 0;
        NO_UNROLL
        for (int row = own / Met::CHUNKS; row < WARP; row += ROWS_PER_PASS) {
            const int its = of_lane(token, row);
            copy_async(met(matrix).at(row, chunk), from.at(max(its, 0), col), has_col && its >= 0);
        }
    }

    // This warp's columns of the own rows, in registers.
    struct Held {
        u32 slices[PART / 16][4];

        DEVICE void left_factor(u32 (&to)[4], int slice) const {
            UNROLL
            for (int i = 0; i < 4; i++) to[i] = slices[slice][i];
        }
    };

    DEVICE Real* pair_at(View<Real> matrix, const OwnRows& own, int half, int group) const {
        const int row = Sums<PART>::row(half);
        return matrix.at(own.token(row), own.head(row) * head_dim + first_col() + Sums<PART>::col(group, 0));
    }

    DEVICE bool has_group(int group) const { return first_col() + CHUNK * group < head_dim; }

    DEVICE Held hold(View<Real> from, const OwnRows& own) const {
        Held held;
        UNROLL
        for (int i = 0; i < PART / 4; i++) {
            const bool is_there = has_group(i / 2);
            held.slices[i / 4][i % 4] = is_there ? load((const u32*)pair_at(from, own, i % 2, i / 2)) : 0;
        }
        return held;
    }

    DEVICE void write(View<Real> to, const OwnRows& own, const Sums<PART>& sums) const {
        UNROLL
        for (int i = 0; i < PART / 4; i++) {
            const int half = i % 2, group = i / 2;
            const float* pair = &sums.value[group][2 * half];
            if (has_group(group) && sums.row(half) < own.count)
                store((u32*)pair_at(to, own, half, group), round_pair<Real>(pair[0], pair[1]));
        }
    }

    DEVICE u32 share_at(int matrix, int warp, int group) const {
        const int slot = (warp * (WARP / 8) + group) * WARP + lane();
        return start + 2 * TEAM_WARPS * Met::BYTES + matrix * SHARES_BYTES + slot * sizeof(Packed);
    }

    // Leaves this warp's share of the dot products of the own rows with the met ones.
    DEVICE void share_dots(int matrix, const Held& own) const {
        const Sums<WARP> share = dot_rows(own, met(matrix));
        UNROLL
        for (int group = 0; group < WARP / 8; group++) {
            Packed four;
            UNROLL
            for (int i = 0; i < 4; i++) four.word[i] = to_bits(share.value[group][i]);
            store_shared(share_at(matrix, threadIdx.x / WARP, group), four);
        }
    }

    // After a barrier, every warp adds all shares in the same order.
    DEVICE Sums<WARP> dots(int matrix) const {
        Sums<WARP> sums;
        NO_UNROLL
        for (int warp = 0; warp < TEAM_WARPS; warp++) {
            UNROLL
            for (int group = 0; group < WARP / 8; group++) {
                const Packed four = load_shared<Packed>(share_at(matrix, warp, group));
                UNROLL
                for (int i = 0; i < 4; i++) sums.value[group][i] += from_bits(four.word[i]);
            }
        }
        return sums;
    }
};

// For the met row of each lane, a bit for each own row that it meets. Sets the other scores to −∞.
DEVICE void mask_unmet(Sums<WARP>& scores, u32 meets) {
    UNROLL
    for (int i = 0; i < WARP / 4; i++) {
        const u32 rows = of_lane(meets, scores.col(i / 2, i % 2));
        UNROLL
        for (int half = 0; half < 2; half++) {
            if (!(rows >> scores.row(half) & 1)) scores.value[i / 2][2 * half + i % 2] = minus_infinity();
        }
    }
}

// The bits of the own rows from `first` to `last`, which may lie outside them.
DEVICE u32 rows_between(int first, int last) {
    first = max(first, 0), last = min(last, WARP_ROWS - 1);
    return first > last ? 0 : (2u << last) - (1u << first);
}

// A block's queries, and the keys that they see.
// Grid: (runs of tokens, heads), or if sparse (tokens, runs of each key head's query heads).
struct KeyWalk {
    OwnRows own;
    int kv_head;
    // Of the keys that any own row sees. If dense, `first` is the next.
    Span keys;
    SetBits blocks = {0, 0};

    DEVICE explicit KeyWalk(const Attention& a) {
        // Late queries see the most keys, so they start first.
        const int index = gridDim.x - 1 - blockIdx.x;
        if (a.chosen.start) {
            const int runs = (a.group_heads + WARP_ROWS - 1) / WARP_ROWS;
            const int member = blockIdx.y % runs * WARP_ROWS;
            own = {index, (int)blockIdx.y / runs * a.group_heads + member,
                   min(a.group_heads - member, WARP_ROWS), true};
        } else {
            const int first = index * WARP_ROWS;
            own = {first, (int)blockIdx.y, min(a.tokens - first, WARP_ROWS), false};
        }
        kv_head = own.first_head / a.group_heads;
        keys = {keys_of(a, own.first_token).first, a.past + own.token(WARP_ROWS)};
        blocks.end = (keys.last - keys.first) / (KEY_BLOCK * WARP) + 1;
    }

    // This lane's next key. The walk has ended when the first lane has none.
    DEVICE int next(const Attention& a) {
        int key;
        if (own.are_heads) {
            const int block = blocks.deal<WARP / KEY_BLOCK>(
                [&](int word) { return load(a.chosen.at(own.first_token, word)); });
            if (block == NO_TOKEN) return NO_TOKEN;
            key = keys.first + block * KEY_BLOCK + lane() % KEY_BLOCK;
        } else {
            key = keys.first + lane();
            keys.first += WARP;
        }
        return key <= keys.last ? key : NO_TOKEN;
    }

    // See `mask_unmet`.
    DEVICE u32 rows_that_see(const Attention& a, int key) const {
        if (key == NO_TOKEN) return 0;
        if (own.are_heads) return ~0u;
        const int query = key - a.past;
        const int example_end = load(a.bounds.at(max(query, 0), 1));
        const int last = min(example_end, key + a.window) - 1 - a.past;
        return rows_between(query - own.first_token, last - own.first_token);
    }
};

// A block's keys, and the tokens that see them. Grid: (runs of keys, key heads).
struct QueryWalk {
    OwnRows own;
    // If dense, `first` is the next.
    Span queries;
    SetBits seeing = {0, 0};

    DEVICE explicit QueryWalk(const Attention& a) {
        const int first = blockIdx.x * WARP_ROWS;
        own = {first, (int)blockIdx.y, min(a.tokens - first, WARP_ROWS), false};
        queries = {first, queries_of(a, own.token(WARP_ROWS)).last};
        seeing = {first / WARP, queries.last / WARP + 1};
    }

    // This lane's next token, as in `KeyWalk`.
    DEVICE int next(const Attention& a) {
        if (a.chosen.start) {
            return seeing.deal<WARP>([&](int word) {
                const int query = word * WARP + lane();
                return lanes_where(queries.holds(query) && rows_seen_by(a, query) != 0);
            });
        }
        const int query = queries.first + lane();
        queries.first += WARP;
        return query <= queries.last ? query : NO_TOKEN;
    }

    // See `mask_unmet`.
    DEVICE u32 rows_seen_by(const Attention& a, int query) const {
        if (query == NO_TOKEN) return 0;
        const Span keys = keys_of(a, query);
        const int first = own.first_token;
        const u32 in_sight = rows_between(keys.first - first, keys.last - first);
        if (!a.chosen.start || in_sight == 0) return in_sight;
        const int last = min(keys.last, first + WARP_ROWS - 1);
        u32 chosen = 0;
        for (int block = max(first - keys.first, 0) / KEY_BLOCK; block <= (last - keys.first) / KEY_BLOCK; block++) {
            const int row = keys.first + block * KEY_BLOCK - first;
            if (load(a.chosen.at(query, block / WARP)) >> block % WARP & 1)
                chosen |= rows_between(row, row + KEY_BLOCK - 1);
        }
        return in_sight & chosen;
    }
};
