//! Gemma 3: centred norms on both sides of each sublayer, GELU, a scaled embedding, and sliding layers
//! with a RoPE of their own.

use rpipe_devices::GateActivation;
use serde_json::json;

use super::common::{Common, Defaults};
use super::config::Config;
use super::names::LLAMA;
use crate::arch::names::{NormNames, TensorNames};
use crate::arch::{Architecture, Attention, Layer, Norms, QkNorm};
use crate::error::Result;

pub(super) const DEFAULTS: Defaults = Defaults {
    kv_heads: Some(4),
    head_dim: Some(256),
    context: 131_072,
    rope_theta: 1e6,
    activation: GateActivation::GeluTanh,
    is_tied: true,
    pad_token: Some(0),
    ..Defaults::LLAMA
};

pub(super) const NAMES: TensorNames = TensorNames {
    feed_forward_norms: NormNames {
        before: "pre_feedforward_layernorm",
        ..LLAMA.feed_forward_norms
    },
    ..LLAMA
};

pub(super) fn architecture(config: Config) -> Result<Architecture> {
    // Published wrappers leave out every size that is the config class's own.
    let filled = config.over(json!({
        "vocab_size": 262_208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
    }));
    let config = Config { json: &filled, ..config };
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        if config.get::<f64>(key)?.is_some() {
            return Err(config.unsupported(key));
        }
    }
    let common = Common::read(config, DEFAULTS)?;
    let period = config.size("sliding_window_pattern")?.unwrap_or(6);
    let sliding_theta = config.positive("rope_local_base_freq")?.unwrap_or(1e4);
    let scale = config.positive("query_pre_attn_scalar")?.unwrap_or(256.0).powf(-0.5) as f32;
    let mlp = common.mlp()?;
    let layer = |attention| {
        let attention = Attention { scale, qk_norm: QkNorm::EachHead, ..attention };
        Layer { norms: Norms::Both, ..Layer::dense(attention, mlp) }
    };
    let attentions = common.attention_by_type(period, sliding_theta)?;
    let architecture = common.decoder(attentions.into_iter().map(layer))?;
    let embedding = architecture.embedding.times_root_of(architecture.hidden);
    Ok(Architecture { embedding, names: NAMES, norm_offset: 1.0, ..architecture })
}
