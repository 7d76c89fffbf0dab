//! `[dpo]`, `[kto]` and `[grpo]`.

use crate::Result;
use crate::recipe::key::{COUNT, JobKind, Key, not_negative, number, positive, set, text, whole};
use crate::recipe::values::DpoLoss;
use crate::toml_file::Setting;

/// The `[dpo]` section.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DpoSection {
    /// What log-ratios to the reference are multiplied by.
    pub beta: f64,
    /// The function of a pair's margin.
    pub loss: DpoLoss,
}

/// The `[kto]` section.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KtoSection {
    /// As in DPO.
    pub beta: f64,
    /// Of a good answer's loss.
    pub desirable_weight: f64,
    /// Of a bad one's.
    pub undesirable_weight: f64,
}

/// The `[grpo]` section.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GrpoSection {
    /// The answers to each prompt.
    pub generations: usize,
    /// The most tokens of each.
    pub max_tokens: usize,
    /// Of the draws, and of the log-probabilities.
    pub temperature: f64,
    /// The weight of the KL divergence from the reference.
    pub beta: f64,
}

impl Default for DpoSection {
    fn default() -> Self {
        Self { beta: 0.1, loss: DpoLoss::Sigmoid }
    }
}

impl Default for KtoSection {
    fn default() -> Self {
        Self { beta: 0.1, desirable_weight: 1.0, undesirable_weight: 1.0 }
    }
}

impl Default for GrpoSection {
    fn default() -> Self {
        Self { generations: 8, max_tokens: 512, temperature: 1.0, beta: 0.0 }
    }
}

pub(super) const DPO_KEYS: &[Key<DpoSection>] = &[
    Key {
        name: "beta",
        other_names: &["pref_beta", "rl_beta"],
        read: |dpo, setting| set(&mut dpo.beta, positive(setting)),
        write: |dpo| number(dpo.beta),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "loss",
        other_names: &["loss_type", "pref_loss"],
        read: |dpo, setting| set(&mut dpo.loss, setting.choice()),
        write: |dpo| text(dpo.loss),
        check: needs_its_objective,
        ..Key::PLAIN
    },
];

pub(super) const KTO_KEYS: &[Key<KtoSection>] = &[
    Key {
        name: "beta",
        read: |kto, setting| set(&mut kto.beta, positive(setting)),
        write: |kto| number(kto.beta),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "desirable_weight",
        other_names: &["kto_chosen_weight", "kto_desirable_weight"],
        read: |kto, setting| set(&mut kto.desirable_weight, not_negative(setting)),
        write: |kto| number(kto.desirable_weight),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "undesirable_weight",
        other_names: &["kto_rejected_weight", "kto_undesirable_weight"],
        read: |kto, setting| set(&mut kto.undesirable_weight, not_negative(setting)),
        write: |kto| number(kto.undesirable_weight),
        check: needs_its_objective,
        ..Key::PLAIN
    },
];

pub(super) const GRPO_KEYS: &[Key<GrpoSection>] = &[
    Key {
        name: "generations",
        other_names: &["num_generations"],
        // One answer has nothing to be compared with.
        read: |grpo, setting| set(&mut grpo.generations, setting.whole(2..=4096)),
        write: |grpo| whole(grpo.generations),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "max_tokens",
        other_names: &["max_completion_length", "max_new_tokens"],
        read: |grpo, setting| set(&mut grpo.max_tokens, setting.whole(COUNT)),
        write: |grpo| whole(grpo.max_tokens),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "temperature",
        read: |grpo, setting| {
            let suits = |x| (0.01..=100.0).contains(&x);
            set(&mut grpo.temperature, setting.number("a number from 0.01 to 100", suits))
        },
        write: |grpo| number(grpo.temperature),
        check: needs_its_objective,
        ..Key::PLAIN
    },
    Key {
        name: "beta",
        read: |grpo, setting| set(&mut grpo.beta, not_negative(setting)),
        write: |grpo| number(grpo.beta),
        check: needs_its_objective,
        ..Key::PLAIN
    },
];

/// Each section has the name of its objective.
fn needs_its_objective<S>(_: &S, setting: &Setting, job: &JobKind) -> Result<()> {
    let section = setting.key.split('.').next().unwrap_or_default();
    if job.objective.to_string() == section {
        return Ok(());
    }
    let fault = format!("has no effect, as train.objective is \"{}\"", job.objective);
    Err(setting
        .error(&fault, format!("set train.objective = \"{section}\", or remove [{section}]")))
}
