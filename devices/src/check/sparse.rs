//! The cases of block-sparse attention.

use super::cases::{PackedRows, attention_backward_of, attention_of, attention_operands};
use super::scene::{Case, RowLayout, Scene};
use crate::{AttentionOperands, ChooseBlocks, DType, KEY_BLOCK, Matrix, Op, random};

pub(super) fn all() -> Vec<Case> {
    // A row of two words, which starts off a block's border; and more heads than a card's block owns.
    let packed = PackedRows { lengths: &[3, 134], window: None, heads: 2, kv_heads: 1 };
    let grouped = PackedRows { lengths: &[19], window: None, heads: 36, kv_heads: 2 };
    let mut cases: Vec<Case> = Vec::new();
    for (rows, head_dim, past) in [(packed, 256, 0), (grouped, 48, 0), (grouped, 48, 17)] {
        for goes_back in [false, true].into_iter().filter(|goes_back| past == 0 || !goes_back) {
            cases.push(Box::new(move |scene| {
                scene.layout = RowLayout::Padded;
                let (mut ops, forward) = operands(scene, rows, head_dim, past);
                match goes_back {
                    true => ops.extend(attention_backward_of(scene, forward)),
                    false => ops.push(attention_of(scene, forward)),
                }
                ops
            }));
        }
    }
    for (first_position, count) in [(0, 3), (250, 40)] {
        cases.push(Box::new(move |scene| {
            let chosen = scene.blank(21, 3, DType::U32);
            let chosen = scene.output_within(chosen, 0.0);
            vec![choose(scene, chosen, first_position, count)]
        }));
    }
    cases
}

/// From scores that are small whole numbers, so that their sums are exact and many are equal.
fn choose(scene: &mut Scene, chosen: Matrix, first_position: usize, count: usize) -> Op {
    const HEADS: usize = 3;
    let blocks = (first_position + chosen.rows) / KEY_BLOCK;
    let score = |row: usize, col: usize| (3.0 * random::signed(row as u64, col as u64)).round();
    let scores = scene.table((chosen.rows * HEADS, blocks), DType::F32, score);
    Op::ChooseBlocks(ChooseBlocks { chosen, scores: scene.scratch(scores), first_position, count })
}

/// The operations that choose each example's blocks, and attention's operands.
fn operands(
    scene: &mut Scene,
    rows: PackedRows,
    head_dim: usize,
    past: usize,
) -> (Vec<Op>, AttentionOperands) {
    let dense = attention_operands(scene, rows, head_dim, past);
    let chosen =
        scene.blank(dense.q.rows, dense.k.rows.div_ceil(ChooseBlocks::KEYS_IN_WORD), DType::U32);
    let chosen = scene.scratch(chosen);
    let mut ops = Vec::new();
    let mut start = 0;
    for &length in rows.lengths {
        let first_position = if start == 0 { past } else { 0 };
        let end = start + length - first_position;
        ops.push(choose(scene, chosen.row_range(start..end), first_position, length / 14 + 1));
        start = end;
    }
    (ops, AttentionOperands { chosen: Some(chosen), ..dense })
}
