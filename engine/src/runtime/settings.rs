//! What a run is given, beside its plan.

use std::time::Duration;

use rpipe_offload::AdamW;
use rpipe_schedules::Prefetch;

use super::resume::Resume;
use crate::adapters::files::Adapter;
use crate::weights::source::Weights;

/// How the weights are trained.
#[derive(Clone, Copy, Debug)]
pub struct TrainerSettings {
    /// The optimizer.
    pub adam: AdamW,
    /// The most that the whole gradient's norm may be, if it is clipped.
    pub max_grad_norm: Option<f64>,
    /// For a new adapter's values, and for dropout.
    pub seed: u64,
    /// Whether weights are sent ahead.
    pub prefetch: Prefetch,
    /// No task is overdue sooner than this, and workers are timed this often.
    pub patience: Duration,
}

impl TrainerSettings {
    /// For a model that takes no step.
    pub(crate) const IDLE: Self = Self {
        adam: AdamW { betas: [0.0; 2], epsilon: 1.0, weight_decay: 0.0 },
        max_grad_norm: None,
        seed: 0,
        prefetch: Prefetch::On,
        patience: Duration::MAX,
    };
}

/// What a run starts from.
#[derive(Clone, Copy)]
pub struct Start<'a> {
    /// The model's own weights.
    pub weights: &'a Weights,
    /// An adapter to continue.
    pub adapter: Option<&'a Adapter>,
    /// A checkpoint of this same run, which replaces all that is trained.
    pub resume: Option<&'a Resume>,
}
