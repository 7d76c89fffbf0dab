// Attention and its gradients for heads wider than 256, and for sparse attention: the sums of
// `attention_forward.cuh` and `attention_backward.cuh`, by the teams of `teams.cuh`.

template <int DIM>
DEVICE void team_attend(const Attention& a) {
    const Team<DIM> team(a);
    KeyWalk walk(a);
    const auto queries = team.hold(a.q, walk.own);
    RunningSoftmax softmax;
    Sums<Team<DIM>::PART> out;
    int key = walk.next(a);
    team.gather(0, a.k, walk.kv_head, key);
    while (of_lane(key, 0) != NO_TOKEN) {
        await_copies();
        barrier();
        team.gather(1, a.v, walk.kv_head, key);
        team.share_dots(0, queries);
        const u32 meets = walk.rows_that_see(a, key);
        key = walk.next(a);
        await_copies();
        barrier();
        team.gather(0, a.k, walk.kv_head, key);

        Sums<WARP> weights = team.dots(0);
        mask_unmet(weights, meets);
        softmax.weigh(weights, out, a.scale);
        add_weighted_rows(out, weights, team.met(1));
    }
    await_copies();

    const RowPair lse = softmax.finish(out, a.scale);
    UNROLL
    for (int half = 0; half < 2; half++) {
        const int row = out.row(half);
        if (threadIdx.x < WARP && lane() % QUAD == 0 && row < walk.own.count)
            store(a.lse.at(walk.own.head(row), walk.own.token(row)), lse.value[half]);
    }
    team.write(a.out, walk.own, out);
}

template <int DIM>
DEVICE void team_query_gradients(const Attention& a, View<Real> d_out, View<Real> dq,
                                 View<float> deltas) {
    const Team<DIM> team(a);
    KeyWalk walk(a);
    float offset[2], delta[2];
    UNROLL
    for (int half = 0; half < 2; half++) {
        const int row = Sums<WARP>::row(half);
        const int head = walk.own.head(row), query = walk.own.token(row);
        offset[half] = load(a.lse.at(head, query)) * LOG2_E;
        delta[half] = delta_of<DIM>(a, d_out, head, query);
        if (threadIdx.x < WARP && lane() % QUAD == 0 && row < walk.own.count)
            store(deltas.at(head, query), delta[half]);
    }
    const auto queries = team.hold(a.q, walk.own);
    const auto d_outs = team.hold(d_out, walk.own);
    const float to_power = a.scale * LOG2_E;
    Sums<Team<DIM>::PART> d_queries;
    for (int key = walk.next(a); of_lane(key, 0) != NO_TOKEN; key = walk.next(a)) {
        barrier();
        team.gather(0, a.k, walk.kv_head, key);
        team.gather(1, a.v, walk.kv_head, key);
        const u32 meets = walk.rows_that_see(a, key);
        await_copies();
        barrier();
        team.share_dots(0, queries);
        team.share_dots(1, d_outs);
        barrier();

        Sums<WARP> scores = team.dots(0), d_scores = team.dots(1);
        mask_unmet(scores, meets);
        d_scores.each([&](float& d_score, int half, int group, int neighbour) {
            const float score = scores.value[group][2 * half + neighbour];
            d_score = fast_exp2(score * to_power - offset[half]) * (d_score - delta[half]);
        });
        add_weighted_rows(d_queries, d_scores, team.met(0));
    }
    d_queries.multiply(a.scale);
    team.write(dq, walk.own, d_queries);
}

// Rows are keys here, and columns are queries. The widest heads have registers for only one of the sums.
template <int DIM, bool FOR_KEYS, bool FOR_VALUES>
DEVICE void team_key_value_gradients(const Attention& a, View<Real> d_out, View<Real> dk,
                                     View<Real> dv, View<float> deltas) {
    const Team<DIM> team(a);
    QueryWalk walk(a);
    const auto keys = team.hold(a.k, walk.own);
    const auto values = FOR_KEYS ? team.hold(a.v, walk.own) : keys;
    const float to_power = a.scale * LOG2_E;
    const int first_head = walk.own.first_head * a.group_heads;
    Sums<Team<DIM>::PART> d_keys, d_values;
    for (int query = walk.next(a); of_lane(query, 0) != NO_TOKEN; query = walk.next(a)) {
        const u32 meets = walk.rows_seen_by(a, query);
        for (int head = first_head; head < first_head + a.group_heads; head++) {
            barrier();
            team.gather(0, a.q, head, query);
            team.gather(1, d_out, head, query);
            const float own_offset = load(a.lse.at(head, max(query, 0))) * LOG2_E;
            const float own_delta = load(deltas.at(head, max(query, 0)));
            await_copies();
            barrier();
            team.share_dots(0, keys);
            if (FOR_KEYS) team.share_dots(1, values);
            barrier();

            Sums<WARP> weights = team.dots(0), d_scores;
            if (FOR_KEYS) d_scores = team.dots(1);
            mask_unmet(weights, meets);
            UNROLL
            for (int i = 0; i < WARP / 4; i++) {
                const float offset = of_lane(own_offset, weights.col(i / 2, i % 2));
                const float delta = of_lane(own_delta, weights.col(i / 2, i % 2));
                UNROLL
                for (int half = 0; half < 2; half++) {
                    float& weight = weights.value[i / 2][2 * half + i % 2];
                    float& d_score = d_scores.value[i / 2][2 * half + i % 2];
                    weight = fast_exp2(weight * to_power - offset);
                    d_score = weight * (d_score - delta);
                }
            }
            if (FOR_VALUES) add_weighted_rows(d_values, weights, team.met(1));
            if (FOR_KEYS) add_weighted_rows(d_keys, d_scores, team.met(0));
        }
    }
    d_keys.multiply(a.scale);
    if (FOR_KEYS) team.write(dk, walk.own, d_keys);
    if (FOR_VALUES) team.write(dv, walk.own, d_values);
}

REAL_KERNEL(ATTENTION_THREADS, team_256_attention, Attention a) { team_attend<256>(a); }
REAL_KERNEL(ATTENTION_THREADS, team_512_attention, Attention a) { team_attend<512>(a); }

REAL_KERNEL(ATTENTION_THREADS, team_256_dq, Attention a, View<Real> d_out, View<Real> dq,
            View<float> deltas) {
    team_query_gradients<256>(a, d_out, dq, deltas);
}

REAL_KERNEL(ATTENTION_THREADS, team_512_dq, Attention a, View<Real> d_out, View<Real> dq,
            View<float> deltas) {
    team_query_gradients<512>(a, d_out, dq, deltas);
}

REAL_KERNEL(ATTENTION_THREADS, team_256_dkv, Attention a, View<Real> d_out, View<Real> dk,
            View<Real> dv, View<float> deltas) {
    team_key_value_gradients<256, true, true>(a, d_out, dk, dv, deltas);
}

REAL_KERNEL(ATTENTION_THREADS, team_512_dk, Attention a, View<Real> d_out, View<Real> dk,
            View<Real> dv, View<float> deltas) {
    team_key_value_gradients<512, true, false>(a, d_out, dk, dv, deltas);
}

REAL_KERNEL(ATTENTION_THREADS, team_512_dv, Attention a, View<Real> d_out, View<Real> dk,
            View<Real> dv, View<float> deltas) {
    team_key_value_gradients<512, false, true>(a, d_out, dk, dv, deltas);
}
