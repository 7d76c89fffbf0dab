//! Attention, forward and backward.

use rpipe_devices::{AttentionOperands, DType, Op};

use crate::bench::{Bench, Filled, assert_close};

/// With one thread, also checks it.
fn attention(
    threads: usize,
    dtype: DType,
    [heads, kv_heads, dim]: [usize; 3],
    longest: usize,
    window: Option<usize>,
) -> Vec<Vec<f32>> {
    let tokens = longest + 34;
    let examples = [0..1, 1..longest + 1, longest + 1..longest + 34];
    let wide = heads * dim;
    let narrow = kv_heads * dim;
    let mut bench = Bench::new(threads);
    let bounds = examples.iter().flat_map(|e| [e.start as f32, e.end as f32].repeat(e.len()));
    let bounds = bench.filled(2, DType::U32, &bounds.collect::<Vec<_>>());
    let [q, d_out, k, v] = [wide, wide, narrow, narrow].map(|c| bench.random(tokens, c, dtype));
    let results = [wide, wide, narrow, narrow]
        .map(|cols| bench.filled(cols, dtype, &vec![f32::NAN; tokens * cols]));
    let [out, dq, dk, dv] = results.each_ref().map(|filled| filled.matrix);
    let [lse, delta] = [(); 2].map(|()| bench.nan(heads, tokens).matrix);
    let [qm, km, vm, bounds] = [&q, &k, &v, &bounds].map(|filled| filled.matrix);
    let forward = AttentionOperands {
        out,
        lse,
        q: qm,
        k: km,
        v: vm,
        bounds,
        head_dim: dim,
        scale: AttentionOperands::usual_scale(dim),
        window,
        chosen: None,
    };
    bench.stream.run(Op::Attention(forward)).unwrap();
    let backward = Op::AttentionBackward { forward, d_out: d_out.matrix, dq, dk, dv, delta };
    bench.stream.run(backward).unwrap();
    let found: Vec<_> = results.iter().map(|filled| bench.read(filled)).collect();
    if threads > 1 {
        return found;
    }

    let mut expected = [wide, wide, narrow, narrow].map(|cols| vec![0.0; tokens * cols]);
    let [out, dq, dk, dv] = &mut expected;
    let scale = 1.0 / (dim as f64).sqrt();
    for (i, head) in (0..tokens).flat_map(|i| (0..heads).map(move |head| (i, head))) {
        let own = head * dim;
        let shared = head / (heads / kv_heads) * dim;
        let start = examples.iter().find(|example| example.contains(&i)).unwrap().start;
        let seen = start.max((i + 1).saturating_sub(window.unwrap_or(tokens)))..=i;
        let dot = |a: &Filled, b: &Filled, j| -> f64 {
            (0..dim).map(|d| a.at(i, own + d) * b.at(j, shared + d)).sum()
        };
        let total: f64 = seen.clone().map(|j| (scale * dot(&q, &k, j)).exp()).sum();
        let weight = |j| (scale * dot(&q, &k, j)).exp() / total;
        let mean: f64 = seen.clone().map(|j| weight(j) * dot(&d_out, &v, j)).sum();
        for j in seen {
            let weight = weight(j);
            let d_score = scale * weight * (dot(&d_out, &v, j) - mean);
            for d in 0..dim {
                out[i * wide + own + d] += weight * v.at(j, shared + d);
                dq[i * wide + own + d] += d_score * k.at(j, shared + d);
                dk[j * narrow + shared + d] += d_score * q.at(i, own + d);
                dv[j * narrow + shared + d] += weight * d_out.at(i, own + d);
            }
        }
    }
    let limit = if dtype == DType::F32 { 1e-5 } else { 1e-2 };
    for ((name, found), expected) in ["out", "dq", "dk", "dv"].iter().zip(&found).zip(&expected) {
        assert_close(&format!("{name}, window {window:?}"), found, expected, limit);
    }
    found
}

/// One thread takes the backward pass of each head whole, and many cut the long example's up.
#[test]
fn attention_is_right_and_ignores_the_thread_count() {
    let cases =
        [([6, 2, 10], None), ([2, 2, 10], Some(140)), ([5, 1, 10], Some(7)), ([1, 1, 48], None)];
    for (shape, window) in cases {
        for dtype in [DType::F32, DType::Bf16] {
            let [alone, few, many] =
                [1, 3, 7].map(|threads| attention(threads, dtype, shape, 300, window));
            assert!(alone == few && alone == many);
        }
    }
}

#[test]
fn attention_is_right_with_more_keys_than_a_thread_holds() {
    for dtype in [DType::F32, DType::Bf16] {
        let [alone, shared] =
            [1, 3].map(|threads| attention(threads, dtype, [1, 1, 512], 330, None));
        assert!(alone == shared);
    }
}

#[test]
fn queries_after_cached_keys_give_their_rows_of_the_whole() {
    let mut bench = Bench::new(2);
    let tokens = 240;
    let examples = [0..230, 230..240];
    let bounds = examples.iter().flat_map(|e| [e.start as f32, e.end as f32].repeat(e.len()));
    let bounds = bench.filled(2, DType::U32, &bounds.collect::<Vec<_>>()).matrix;
    let [q, k, v] = [60, 20, 20].map(|cols| bench.random(tokens, cols, DType::F32).matrix);
    for window in [None, Some(1), Some(50)] {
        let mut after = |past: usize| {
            let result = bench.nan(tokens - past, 60);
            let lse = bench.nan(6, tokens - past).matrix;
            let [q, bounds] = [q, bounds].map(|m| m.row_range(past..tokens));
            let out = result.matrix;
            let forward = AttentionOperands {
                out,
                lse,
                q,
                k,
                v,
                bounds,
                head_dim: 10,
                scale: AttentionOperands::usual_scale(10),
                window,
                chosen: None,
            };
            bench.run(Op::Attention(forward));
            let back = Op::AttentionBackward { forward, d_out: q, dq: q, dk: k, dv: v, delta: lse };
            assert!(past == 0 || bench.stream.run(back).is_err(), "a cache has no gradient");
            bench.read(&result)
        };
        let whole: Vec<_> = after(0).into_iter().map(f64::from).collect();
        for past in [1, 97, 229] {
            let what = format!("{past} cached, window {window:?}");
            assert_close(&what, &after(past), &whole[past * 60..], 1e-6);
        }
    }
}
