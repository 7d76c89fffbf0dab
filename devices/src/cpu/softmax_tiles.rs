//! The loss and its gradient, where the logits come a tile of the vocabulary at a time.

use super::rowwise::{rows, soft_cap, soft_cap_backward};
use super::simd;
use super::view::MatrixView;
use crate::{SoftmaxTile, Write};

/// A row of [`SoftmaxTile::running`].
struct RunningSoftmax {
    peak: f32,
    sum: f32,
    of_label: f32,
    before_label: f32,
}

impl RunningSoftmax {
    const EMPTY: Self =
        Self { peak: f32::NEG_INFINITY, sum: 0.0, of_label: 0.0, before_label: f32::NEG_INFINITY };

    #[inline(always)]
    fn load(running: MatrixView, row: usize) -> Self {
        let [peak, sum, of_label, before_label] = std::array::from_fn(|col| running.get(row, col));
        Self { peak, sum, of_label, before_label }
    }
}

pub(super) fn forward(tile: SoftmaxTile, losses: Option<MatrixView>) {
    let [logits, labels, running] = [tile.logits, tile.labels, tile.running].map(MatrixView::from);
    rows!(logits, |row, [values, slopes]| {
        logits.load(row, 0, values);
        soft_cap(values, tile.cap, slopes);
        let earlier = match tile.first {
            0 => RunningSoftmax::EMPTY,
            _ => RunningSoftmax::load(running, row),
        };
        let label = labels.index(row, 0).checked_sub(tile.first);
        let of_label = label.and_then(|at| values.get(at).copied()).unwrap_or(earlier.of_label);
        let (before, rest) = values.split_at(label.unwrap_or(0).min(values.len()));
        let before_label = earlier.before_label.max(simd::max(before));
        let peak = earlier.peak.max(before_label).max(simd::max(rest));
        let sum = earlier.sum * simd::exp(earlier.peak - peak) + simd::exp_and_sum(values, peak);
        running.store(row, 0, &[peak, sum, of_label, before_label], Write::Set);
        if let Some(losses) = losses {
            let hit = f32::from(of_label == peak && before_label < peak);
            losses.store(row, 0, &[sum.ln() + (peak - of_label), hit], Write::Set);
        }
    });
}

pub(super) fn backward(tile: SoftmaxTile, weights: MatrixView, scale: f32) {
    let [logits, labels, running] = [tile.logits, tile.labels, tile.running].map(MatrixView::from);
    rows!(logits, |row, [values, slopes]| {
        let RunningSoftmax { peak, sum, .. } = RunningSoftmax::load(running, row);
        let scale = scale * weights.get(row, 0);
        let values = logits.edit(row, values);
        soft_cap(values, tile.cap, slopes);
        values.iter_mut().for_each(|value| *value = simd::exp(*value - peak) * (scale / sum));
        let label = labels.index(row, 0).checked_sub(tile.first);
        if let Some(value) = label.and_then(|at| values.get_mut(at)) {
            *value -= scale;
        }
        soft_cap_backward(values, tile.cap, slopes);
        logits.save(row, values);
    });
}
