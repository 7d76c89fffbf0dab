//! gpt-oss: attention with sinks, a window in every other layer, and clamped experts with biases.

use rpipe_devices::{Clamp, ExpertActivation};

use super::common::{Common, Defaults};
use super::config::Config;
use super::names::LLAMA;
use super::rope;
use crate::arch::names::{ExpertNames, MlpNames, TensorNames};
use crate::arch::{Architecture, Attention, FeedForward, Layer, Mixture};
use crate::error::Result;

const DEFAULTS: Defaults = Defaults {
    kv_heads: Some(8),
    head_dim: Some(64),
    context: 131_072,
    norm_epsilon: 1e-5,
    rope_theta: 150_000.0,
    ..Defaults::LLAMA
};

const NAMES: TensorNames = TensorNames {
    experts: ExpertNames {
        router: "mlp.router",
        is_transposed: true,
        each: MlpNames { gate_up: &["gate_up_proj"], down: "down_proj" },
        ..LLAMA.experts
    },
    ..LLAMA
};

pub(super) fn architecture(config: Config) -> Result<Architecture> {
    let common = Common::read(config, DEFAULTS)?;
    if rope::parameters(config)?.json.is_null() {
        return Err(config.invalid("rope_parameters is missing"));
    }
    let has_biases = config.get("attention_bias")?.unwrap_or(true);
    let attention = Attention {
        has_qkv_bias: has_biases,
        has_output_bias: has_biases,
        has_sinks: true,
        ..common.attention()?
    };
    let attentions = common.windowed(attention, Some(128), |layer| layer.is_multiple_of(2))?;
    let clamp = Clamp {
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
        slope: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
    };
    let mixture = Mixture {
        activation: ExpertActivation::Clamped(clamp),
        has_biases: true,
        ..common.mixture("intermediate_size")?
    };
    let layers = attentions.into_iter().map(|it| Layer::of(it, FeedForward::Experts(mixture)));
    Ok(Architecture { names: NAMES, ..common.decoder(layers)? })
}
