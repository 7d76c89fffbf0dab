//! The cases of the loss over tiles of the vocabulary, and of capped logits.

use super::cases::{Scored, scored};
use super::scene::{Case, RowLayout, Scene};
use crate::cpu::pieces;
use crate::{DType, Op, SoftmaxTile};

/// Half of the largest logit. Far beyond the cap, `1 − tanh²` has few digits left, in PyTorch too.
const CAP: f32 = 60.0;

pub(super) fn all() -> Vec<Case> {
    let mut cases: Vec<Case> = Vec::new();
    for (layout, vocabulary, width) in [(RowLayout::Padded, 9008, 4104), (RowLayout::Skewed, 7, 3)]
    {
        for (goes_back, cap) in [(false, None), (true, None), (true, Some(CAP))] {
            cases.push(Box::new(move |scene| {
                scene.layout = layout;
                softmax_tiles(scene, vocabulary, width, goes_back, cap)
            }));
        }
        cases.push(Box::new(move |scene| {
            scene.layout = layout;
            let Scored { logits, labels, weights, losses } = scored(scene, width);
            vec![Op::CrossEntropy { logits, labels, weights, losses, scale: 0.3, cap: Some(CAP) }]
        }));
    }
    cases
}

fn softmax_tiles(
    scene: &mut Scene,
    vocabulary: usize,
    width: usize,
    goes_back: bool,
    cap: Option<f32>,
) -> Vec<Op> {
    let Scored { logits, labels, weights, losses } = scored(scene, vocabulary);
    let running = scene.blank(logits.rows, SoftmaxTile::FIGURES, DType::F32);
    let running = scene.scratch(running);
    let tiles = pieces(vocabulary, width).map(|cols| SoftmaxTile {
        first: cols.start,
        logits: logits.col_range(cols),
        labels,
        running,
        cap,
    });
    let forward = tiles.clone().map(|tile| {
        let is_last = tile.first + tile.logits.cols == vocabulary;
        Op::SoftmaxTile { tile, losses: is_last.then_some(losses) }
    });
    let backward = tiles.map(|tile| Op::SoftmaxTileBackward { tile, weights, scale: 0.3 });
    forward.chain(backward.filter(|_| goes_back)).collect()
}
