// The operands of attention, and which tokens see which.

// Mirrored by `AttentionArgs` in the Rust code.
struct Attention {
    View<Real> out, q, k, v;
    View<float> lse;
    View<u32> bounds;
    View<u32> chosen;  // null unless it is sparse
    int tokens;
    int past;         // keys before the first query: none in a backward pass
    int window;       // at most `past + tokens`, which stands for none
    int group_heads;  // query heads to one key and value head
    float scale;
    int head_dim;     // at most the kernel's DIM, whose other columns are zeros
};

// A run of tokens, both ends included.
struct Span {
    int first, last;

    DEVICE bool holds(int token) const { return first <= token && token <= last; }
    DEVICE bool meets(int start, int count) const { return start <= last && first < start + count; }
    DEVICE bool covers(int start, int count) const {
        return holds(start) && holds(start + count - 1);
    }
};

// The keys that a query sees. A row past the last token stands in for it, and is never stored.
DEVICE Span keys_of(const Attention& a, int query) {
    query = min(query, a.tokens - 1);
    const int own = a.past + query;
    return {max((int)load(a.bounds.at(query, 0)), own + 1 - a.window), own};
}

// The queries that see a key.
DEVICE Span queries_of(const Attention& a, int key) {
    key = min(key, a.tokens - 1);
    return {key, min((int)load(a.bounds.at(key, 1)), key + a.window) - 1};
}

// What the rows of a block meet. Both ends of a span rise with the row, so the first and the last
// row of a run speak for all between them.
struct Mask {
    Span of_block;     // met by some row of the block: other tiles are not loaded
    Span of_warp;      // met by some row of this warp: other tiles are not multiplied
    Span of_all_rows;  // met by every row of this warp: such tiles need no masking
    Span of_row[2];    // met by this lane's two rows

    template <typename SpanOf>
    DEVICE Mask(int block_first, SpanOf span_of) {
        const int warp_first = block_first + warp_row();
        const Span top = span_of(warp_first), bottom = span_of(warp_first + WARP_ROWS - 1);
        of_block = {span_of(block_first).first, span_of(block_first + BLOCK_ROWS - 1).last};
        of_warp = {top.first, bottom.last};
        of_all_rows = {bottom.first, top.last};
        UNROLL
        for (int half = 0; half < 2; half++)
            of_row[half] = span_of(warp_first + Sums<8>::row(half));
    }

    // Sets to −∞ the scores of the pairs that do not meet, in a tile that starts at token `start`.
    template <int COLS>
    DEVICE void apply(Sums<COLS>& scores, int start) const {
        if (of_all_rows.covers(start, COLS)) return;
        scores.each([&](float& score, int half, int group, int neighbour) {
            if (!of_row[half].holds(start + scores.col(group, neighbour))) score = minus_infinity();
        });
    }
};

// Late queries see the most keys. Their blocks start first, so that short ones fill the tail.
DEVICE int first_query_of_block() { return (gridDim.y - 1 - blockIdx.y) * BLOCK_ROWS; }
