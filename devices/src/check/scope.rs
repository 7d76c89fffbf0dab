//! Which operations a check covers.

use super::cases::HEAD_DIMS;
use crate::{AttentionOperands, ExpertActivation, GateActivation, GroupOp, Needs, Op, Precision};

/// The operations to check.
#[derive(Clone, Copy, Debug)]
pub enum Scope {
    /// All that the device has in this precision.
    All(Precision),
    /// Those that one job runs.
    Job(Needs),
}

impl From<Precision> for Scope {
    fn from(precision: Precision) -> Self {
        Self::All(precision)
    }
}

impl From<Needs> for Scope {
    fn from(needs: Needs) -> Self {
        Self::Job(needs)
    }
}

impl Scope {
    pub(crate) fn precision(self) -> Precision {
        match self {
            Self::All(precision) | Self::Job(Needs { precision, .. }) => precision,
        }
    }

    /// An operation that is not named here is checked for every job.
    pub(super) fn covers(self, op: &Op) -> bool {
        let Self::Job(job) = self else { return true };
        // A head size that has no case of its own gets all the others, up to the next larger.
        let next =
            HEAD_DIMS.into_iter().find(|&size| size >= job.head_dim.max(128)).unwrap_or(usize::MAX);
        let suits = |head_dim| {
            // Beside the widest heads, a model has narrower ones.
            let takes_others = job.head_dim > 256 || !HEAD_DIMS.contains(&job.head_dim);
            head_dim == job.head_dim || takes_others && head_dim <= next
        };
        let attends = |forward: &AttentionOperands| match forward.chosen {
            Some(_) => job.has_sparse_attention,
            None => suits(forward.head_dim),
        };
        match op {
            Op::Attention(forward) => attends(forward),
            Op::AttentionBackward { forward, .. } => job.has_backward && attends(forward),
            Op::CachedAttention(forward) => job.decodes && attends(forward),
            Op::ChooseBlocks(_) => job.has_sparse_attention,
            Op::Groups(GroupOp::Multiply { .. } | GroupOp::Dots { .. })
            | Op::Curve { .. }
            | Op::Scale { .. }
            | Op::SumRows { .. }
                if job.has_dora =>
            {
                true
            }
            Op::Groups(GroupOp::Multiply { .. }) => job.has_streams || job.has_stored_scales,
            Op::Groups(_) | Op::Curve { .. } | Op::CurveBackward { .. } => job.has_streams,
            Op::CrossEntropy { cap: Some(_), .. } => job.has_backward && job.has_logit_cap,
            Op::RmsNormBackward { .. } | Op::CrossEntropy { .. } => job.has_backward,
            Op::Glu { activation, .. } => activates(&job, *activation),
            Op::GluBackward { activation, .. } => job.has_backward && activates(&job, *activation),
            Op::DeltaRule(_) | Op::CausalConv { .. } => job.delta_heads.is_some(),
            Op::DeltaRuleBackward { .. } | Op::CausalConvBackward { .. } => {
                job.has_backward && job.delta_heads.is_some()
            }
            Op::CopyHeads { .. } => job.has_attention_gate,
            Op::RowGate { .. } => job.has_shared_expert,
            Op::RowGateBackward { .. } => job.has_backward && job.has_shared_expert,
            Op::SoftmaxTile { .. } | Op::SoftmaxTileBackward { .. } => {
                job.has_backward && job.has_head_tiles
            }
            Op::Narrow { .. } | Op::RmsNormWeightGradient { .. } => job.has_backward && job.is_full,
            Op::LoraBackward(_) => job.has_backward && !job.is_full,
            Op::Scale { .. } => job.has_scaled_outputs,
            Op::Dropout { .. } => job.has_dropout,
            Op::Dequantize { .. } => {
                job.is_quantized || job.has_experts && job.precision == Precision::Fp8
            }
            Op::AddBias { .. } => job.has_biases,
            Op::SumRows { .. } => {
                job.has_backward
                    && job.is_full
                    && (job.has_biases || job.delta_heads.is_some() || job.has_stored_scales)
            }
            Op::Sink { .. } => job.has_sinks,
            Op::SinkBackward { .. } => job.has_backward && job.is_full && job.has_sinks,
            Op::Route { .. } | Op::SortChoices(_) | Op::GroupedMatMul(_) | Op::Collect { .. } => {
                job.has_experts
            }
            Op::RouteBackward { .. } | Op::GroupedGradient { .. } => {
                job.has_backward && job.has_experts
            }
            Op::GroupedSumRows { .. } => {
                job.has_backward && job.is_full && job.has_experts && job.has_biases
            }
            Op::ExpertGlu { glu, .. } => has_experts_of(&job, glu.activation),
            Op::ExpertGluBackward { glu, .. } => {
                job.has_backward && has_experts_of(&job, glu.activation)
            }
            Op::Int8Columns { .. } => job.has_backward && job.is_full,
            _ => true,
        }
    }
}

fn has_experts_of(job: &Needs, activation: ExpertActivation) -> bool {
    job.has_experts
        && activation.clamp().is_some() == job.has_clamp
        && activates(job, activation.of_gate())
}

fn activates(job: &Needs, activation: GateActivation) -> bool {
    match activation {
        GateActivation::Silu => !job.has_gelu,
        GateActivation::GeluTanh => job.has_gelu,
        GateActivation::Sigmoid => job.has_attention_gate,
    }
}
