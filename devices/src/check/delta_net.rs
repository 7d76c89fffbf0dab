//! The cases of Gated DeltaNet's operations, and of the gated attention that goes with it.

use super::cases::{attention_output, before, bounds, destination};
use super::scene::{Case, RowLayout, Scene};
use crate::{
    CONV_TAPS, DELTA_CHUNK, DType, DeltaHeadSizes, DeltaRuleGradients, DeltaRuleOperands, Matrix,
    Op, Write, random,
};

/// Those of published models.
pub(super) const HEADS: DeltaHeadSizes = DeltaHeadSizes { key_dim: 128, value_dim: 128 };

/// Examples laid end to end, and the heads that run over them.
#[derive(Clone, Copy)]
struct DeltaShape {
    lengths: &'static [usize],
    key_heads: usize,
    heads: usize,
    sizes: DeltaHeadSizes,
}

pub(super) fn all() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    let mut add = |layout: RowLayout, make: Case| {
        cases.push(Box::new(move |scene| {
            scene.layout = layout;
            make(scene)
        }));
    };
    // Three chunks that begin off a border; and heads that a card pads, with a ragged second slice.
    let published = DeltaShape { lengths: &[3, 140], key_heads: 1, heads: 1, sizes: HEADS };
    let sizes = DeltaHeadSizes { key_dim: 16, value_dim: 80 };
    let grouped = DeltaShape { lengths: &[66, 1], key_heads: 1, heads: 3, sizes };
    for (layout, shape) in [(RowLayout::Padded, published), (RowLayout::Dense, grouped)] {
        add(layout, Box::new(move |scene| vec![delta_rule(scene, shape, false)]));
        add(layout, Box::new(move |scene| delta_rule_backward(scene, shape)));
    }
    let decoded = DeltaShape { lengths: &[65], heads: 1, ..grouped };
    add(RowLayout::Padded, Box::new(move |scene| vec![delta_rule(scene, decoded, true)]));
    for (layout, lengths, cols) in
        [(RowLayout::Padded, &[5, 1, 2, 520][..], 16), (RowLayout::Skewed, &[7, 3], 11)]
    {
        for (past, dilation) in [(0, 1), (3, 1), (0, 3)] {
            add(
                layout,
                Box::new(move |scene| vec![convolution(scene, lengths, cols, past, dilation)]),
            );
        }
        for dilation in [1, 3] {
            add(
                layout,
                Box::new(move |scene| vec![convolution_backward(scene, lengths, cols, dilation)]),
            );
        }
        add(layout, Box::new(move |scene| vec![copy_heads(scene, cols, cols, 2 * cols)]));
        add(layout, Box::new(move |scene| vec![copy_heads(scene, cols, 2 * cols, cols)]));
    }
    cases
}

fn operands(scene: &mut Scene, shape: DeltaShape) -> DeltaRuleOperands {
    let DeltaShape { lengths, key_heads, heads, sizes: DeltaHeadSizes { key_dim, value_dim } } =
        shape;
    let bounds = bounds(scene, lengths, 0);
    let tokens = bounds.rows;
    let dtype = scene.dtype;
    // Keys that have a part in common, so that tokens correct each other.
    let key = |row: usize, col: usize| {
        let own = random::signed(row as u64, col as u64);
        (own + 0.5 * random::signed(u64::MAX, col as u64)) / (key_dim as f32).sqrt()
    };
    let values = heads * value_dim;
    DeltaRuleOperands {
        out: scene.blank(tokens, values, dtype),
        q: scene.random(tokens, key_heads * key_dim, 1.0),
        k: scene.table((tokens, key_heads * key_dim), dtype, key),
        v: scene.random(tokens, values, 1.0),
        a: scene.random(tokens, heads, 2.0),
        b: scene.random(tokens, heads, 2.0),
        // From a state that lasts for chunks to one that lasts for a few tokens.
        a_log: scene.table((1, heads), dtype, |_, head| -4.5 + 1.5 * head as f32),
        dt_bias: scene.random(1, heads, 1.0),
        inverses: scene.blank(tokens, heads * DELTA_CHUNK, dtype),
        updates: scene.blank(tokens, values, dtype),
        states: scene.blank(DeltaRuleOperands::state_slots(tokens) * values, key_dim, dtype),
        carried: None,
        bounds,
        scale: 0.7,
    }
}

fn mark_scratch(scene: &mut Scene, all: &[Matrix]) {
    for &matrix in all {
        scene.scratch(matrix);
    }
}

fn delta_rule(scene: &mut Scene, shape: DeltaShape, is_carried: bool) -> Op {
    let mut rule = operands(scene, shape);
    mark_scratch(scene, &[rule.inverses, rule.updates, rule.states]);
    attention_output(scene, rule.out);
    if is_carried {
        let value = |row, col| random::signed(row as u64, col as u64);
        let state = scene.table((rule.v.cols, shape.sizes.key_dim), DType::F32, value);
        rule.carried = Some(attention_output(scene, state));
    }
    Op::DeltaRule(rule)
}

fn delta_rule_backward(scene: &mut Scene, shape: DeltaShape) -> Vec<Op> {
    let forward = operands(scene, shape);
    let DeltaRuleOperands { out, q, a, b, inverses, updates, states, .. } = forward;
    let mut like = |matrix: Matrix| scene.blank(matrix.rows, matrix.cols, matrix.dtype);
    let gradients = DeltaRuleGradients {
        dq: like(q),
        dk: like(q),
        dv: like(out),
        d_a_log: like(a),
        d_states: like(states),
        shares: scene.blank(q.rows, 2 * (forward.group_heads() - 1) * q.cols, q.dtype),
        d_out: scene.random(out.rows, out.cols, 1.0),
    };
    mark_scratch(scene, &[out, inverses, updates, states, gradients.d_states, gradients.shares]);
    for matrix in [gradients.dq, gradients.dk, gradients.dv, gradients.d_a_log, a, b] {
        attention_output(scene, matrix);
    }
    vec![Op::DeltaRule(forward), Op::DeltaRuleBackward { forward, gradients }]
}

/// The operands that follow are dense.
fn taps(scene: &mut Scene, channels: usize) -> Matrix {
    scene.layout = RowLayout::Dense;
    scene.random(channels, CONV_TAPS, 1.5)
}

fn convolution(
    scene: &mut Scene,
    lengths: &[usize],
    cols: usize,
    past: usize,
    dilation: usize,
) -> Op {
    let bounds = bounds(scene, lengths, past);
    let x = scene.random(past + bounds.rows, cols, 2.0);
    let out = destination(scene, bounds.rows, cols, Write::Set);
    Op::CausalConv { out, x, weight: taps(scene, cols), bounds, dilation }
}

fn convolution_backward(scene: &mut Scene, lengths: &[usize], cols: usize, dilation: usize) -> Op {
    let bounds = bounds(scene, lengths, 0);
    let x = destination(scene, bounds.rows, cols, Write::Add);
    let dy = scene.random(bounds.rows, cols, 1.0);
    let weight = taps(scene, cols);
    let d_weight = scene.table((cols, CONV_TAPS), DType::F32, |row, col| (row + col) as f32 / 8.0);
    let d_weight = Some(attention_output(scene, d_weight));
    Op::CausalConvBackward { x, dy: scene.scratch(dy), weight, bounds, dilation, d_weight }
}

fn copy_heads(scene: &mut Scene, head_dim: usize, out_step: usize, x_step: usize) -> Op {
    const ROWS: usize = 37;
    let out = before(scene, ROWS, 2 * out_step + head_dim, Write::Add);
    let x = scene.random(ROWS, 2 * x_step + head_dim, 1.0);
    Op::CopyHeads { out: scene.output_within(out, 0.0), x, head_dim, out_step, x_step }
}
