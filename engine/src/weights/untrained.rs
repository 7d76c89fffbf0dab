//! Tokens that a model has never been trained on, told from their rows in its two tables.
//!
//! Such a row has either decayed to nothing, or been pushed the same way as every other unused row.

use super::checkpoint::Checkpoint;
use crate::arch::Architecture;

/// Reserved tokens lie together, beside the one in question or at the table's end.
const NEIGHBOURS: usize = 16;
/// How many rows stand for the whole table.
const SAMPLES: usize = 63;
/// Of the median row's norm.
const VANISHED: f64 = 1e-3;
/// A cosine. SmolLM2-135M's chat tokens reach 0.9998, and those of its Instruct model at most 0.993.
const ALIKE: f64 = 0.999;

/// Whether the token `id` seems so. `weights` must have passed [`crate::Model::check`].
pub fn is_untrained(arch: &Architecture, weights: &Checkpoint, id: u32) -> bool {
    let id = id as usize;
    let count = arch.stored_vocabulary();
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    let norm = |row: &[f32]| dot(row, row).sqrt();
    [arch.names.head, arch.names.embedding]
        .into_iter()
        .filter(|table| id < count && weights.holds_plain(table))
        .any(|table| {
            let row = |id: usize| {
                let mut values = vec![0.0; arch.hidden];
                weights.read(table, id * arch.hidden, &mut values);
                values
            };
            let mut norms: [f64; SAMPLES] =
                std::array::from_fn(|at| norm(&row(at * count / SAMPLES)));
            norms.sort_by(f64::total_cmp);
            let own = row(id);
            let beside = id.saturating_sub(NEIGHBOURS)..count.min(id + NEIGHBOURS + 1);
            let others =
                beside.chain(count.saturating_sub(NEIGHBOURS)..count).filter(|at| *at != id);
            norm(&own) < VANISHED * norms[SAMPLES / 2]
                || others
                    .map(row)
                    .any(|other| dot(&own, &other) > ALIKE * norm(&own) * norm(&other))
        })
}
