//! From logits to a token, by transformers' rules and in its order: the repetition penalty, the
//! temperature, top-k, and then top-p.

use std::collections::BTreeSet;
use std::sync::Arc;

use rpipe_devices::cpu::{self, SOFTMAX_RUN};
use rpipe_devices::random;

use crate::error::{Error, Result};

/// How a token is picked.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// What the logits are divided by. At 0, the likeliest token is taken.
    pub temperature: f64,
    /// Only this many of the likeliest tokens are drawn from; all, if it is 0.
    pub top_k: usize,
    /// And of those, the fewest that have this share of their probability.
    pub top_p: f64,
    /// A token that the text already has is made less likely by this factor on its logit.
    pub repetition_penalty: f64,
    /// With a token's position, it decides the draw.
    pub seed: u64,
}

impl Sampling {
    /// The likeliest token, every time.
    pub const GREEDY: Self =
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, repetition_penalty: 1.0, seed: 0 };
}

/// Chooses each next token of one text.
pub trait Picker: Send {
    /// It may spoil the `logits`.
    fn pick(&mut self, logits: &mut [f32]) -> Result<Pick>;
}

/// A [`Picker`]'s choice.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// The token.
    pub id: u32,
    /// Whether the text ends with it.
    pub is_last: bool,
}

/// Where an answer ends.
#[derive(Clone, Debug)]
pub struct Stopping {
    /// With any of these tokens.
    pub ends: Arc<[u32]>,
    /// Or else with so many.
    pub most_tokens: usize,
}

/// The [`Picker`] that follows a [`Sampling`].
pub struct Sampler {
    sampling: Sampling,
    stopping: Stopping,
    seen: BTreeSet<u32>,
    picked: u64,
}

impl Picker for Sampler {
    /// Refuses logits that are not finite.
    fn pick(&mut self, logits: &mut [f32]) -> Result<Pick> {
        let penalty = self.sampling.repetition_penalty as f32;
        for &id in self.seen.iter().filter(|_| penalty != 1.0) {
            let logit = &mut logits[id as usize];
            *logit = if *logit < 0.0 { *logit * penalty } else { *logit / penalty };
        }
        let peak = cpu::largest(logits).ok_or_else(|| {
            Error::Fault(
                "the model's logits are not finite: its run diverged, or it overflows in f16; try an \
                 earlier checkpoint, or --precision bf16"
                    .into(),
            )
        })?;
        let id = match self.sampling.temperature {
            // Of equals, the first.
            0.0 => logits.iter().position(|&logit| logit == peak).unwrap_or(0),
            _ => self.draw(logits, peak),
        } as u32;
        self.seen.insert(id);
        self.picked += 1;
        let Stopping { ends, most_tokens } = &self.stopping;
        Ok(Pick { id, is_last: ends.contains(&id) || self.picked >= *most_tokens as u64 })
    }
}

impl Sampler {
    /// For the text that starts with `prompt`. Its `index` among others gives it draws of its own.
    pub fn new(sampling: Sampling, stopping: Stopping, index: usize, prompt: &[u32]) -> Self {
        let seed =
            if index == 0 { sampling.seed } else { random::bits(!sampling.seed, index as u64) };
        let seen = prompt.iter().copied().collect();
        Self { sampling: Sampling { seed, ..sampling }, stopping, seen, picked: 0 }
    }

    fn draw(&self, logits: &mut [f32], peak: f32) -> usize {
        let Sampling { temperature, top_k, top_p, seed, .. } = self.sampling;
        let factor = (temperature.recip() as f32).min(f32::MAX);
        let runs = cpu::to_weights(logits, peak, factor);
        let weights = &*logits;
        let total = sum(runs.iter().copied());
        let share = (random::bits(seed, self.picked) >> 11) as f64 / (1u64 << 53) as f64;
        let has_top_k = (1..weights.len()).contains(&top_k);
        if !has_top_k && top_p >= 1.0 {
            let (run, left) = find(runs.into_iter(), share * total);
            let first = run * SOFTMAX_RUN;
            return first + find(weights[first..].iter().copied().take(SOFTMAX_RUN), left).0;
        }
        // Those below this have too little weight together to be within top-p.
        let floor =
            if has_top_k { 0.0 } else { (1.0 - top_p) * total / weights.len() as f64 / 2.0 };
        let all = weights.iter().copied().enumerate();
        let mut choices = Vec::from_iter(all.filter(|(_, weight)| f64::from(*weight) >= floor));
        let likelier = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if has_top_k {
            choices.select_nth_unstable_by(top_k, likelier);
            choices.truncate(top_k);
        }
        choices.sort_unstable_by(likelier);
        let sorted = || choices.iter().map(|(_, weight)| *weight);
        let wanted = top_p * if has_top_k { sum(sorted()) } else { total };
        let kept = 1 + find(sorted(), wanted.next_down()).0;
        choices[find(sorted().take(kept), share * sum(sorted().take(kept))).0].0
    }
}

fn sum(weights: impl Iterator<Item = f32>) -> f64 {
    weights.map(f64::from).sum()
}

/// The weight that covers `point` when all are laid end to end, or else the last that is not zero; and how
/// far into it the point is.
fn find(weights: impl Iterator<Item = f32>, point: f64) -> (usize, f64) {
    let mut found = (0, point);
    let mut left = point;
    for (index, weight) in weights.enumerate().filter(|(_, weight)| *weight > 0.0) {
        found = (index, left);
        left -= f64::from(weight);
        if left < 0.0 {
            break;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: Sampling =
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, repetition_penalty: 1.0, seed: 5 };

    fn sampler(sampling: Sampling, prompt: &[u32]) -> Sampler {
        Sampler::new(sampling, Stopping { ends: [].into(), most_tokens: usize::MAX }, 0, prompt)
    }

    /// Expects 10,000 draws from probabilities of 0.1, 0.4, 0.2 and 0.3 to follow `weights`.
    fn assert_draws(sampling: Sampling, weights: [f64; 4]) {
        let mut sampler = sampler(sampling, &[]);
        let mut shares = [0.0; 4];
        for _ in 0..10_000 {
            // Far apart, so that they are in different runs.
            let mut logits = [-1e4; 4 * 300];
            (0..4).for_each(|at| logits[300 * at] = [0.1f32, 0.4, 0.2, 0.3][at].ln());
            let id = sampler.pick(&mut logits).unwrap().id as usize;
            assert_eq!(id % 300, 0);
            shares[id / 300] += 1e-4;
        }
        for (share, weight) in shares.into_iter().zip(weights) {
            let expected = weight / weights.iter().sum::<f64>();
            let limit = if weight == 0.0 { 0.0 } else { 0.015 };
            assert!((share - expected).abs() <= limit, "{sampling:?} gives {shares:?}");
        }
    }

    #[test]
    fn draws_follow_the_temperature_and_then_both_cuts() {
        assert_draws(PLAIN, [1.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { temperature: 0.5, ..PLAIN }, [1.0, 16.0, 4.0, 9.0]);
        assert_draws(Sampling { temperature: 1e-300, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
        assert_draws(Sampling { top_k: 2, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { top_k: 9, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { top_p: 0.75, ..PLAIN }, [0.0, 4.0, 2.0, 3.0]);
        assert_draws(Sampling { top_k: 3, top_p: 0.75, ..PLAIN }, [0.0, 4.0, 0.0, 3.0]);
        assert_draws(Sampling { top_p: 1e-9, ..PLAIN }, [0.0, 1.0, 0.0, 0.0]);
    }

    #[test]
    fn the_penalty_lowers_prompt_and_answer_tokens_of_either_sign() {
        let greedy = Sampling { temperature: 0.0, repetition_penalty: 2.0, ..PLAIN };
        for logits in [[5.0, 4.0, 3.0], [-3.0, -4.0, -5.0]] {
            let mut sampler = sampler(greedy, &[0]);
            assert_eq!([(); 3].map(|()| sampler.pick(&mut { logits }).unwrap().id), [1, 2, 0]);
        }
        assert!(sampler(greedy, &[]).pick(&mut [0.0, f32::NAN]).is_err());
    }
}
