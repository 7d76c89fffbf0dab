//! Qwen3.5, 3.6 and 3.8: layers of Gated DeltaNet between layers of gated attention, with centred norms.
//! The mixtures add a shared expert.

use rpipe_devices::{CONV_TAPS, DeltaHeadSizes, GateActivation};

use super::common::{Common, Defaults};
use super::config::Config;
use super::names::{LLAMA, TEXT_ONLY, WRAPPED};
use super::rope::RopeKeys;
use crate::arch::names::TensorNames;
use crate::arch::{Architecture, Attention, DeltaNet, FeedForward, Layer, Mixer, Mixture, QkNorm};
use crate::error::Result;

pub(super) const DEFAULTS: Defaults =
    Defaults { kv_heads: Some(4), head_dim: Some(256), context: 32_768, ..Defaults::LLAMA };

const ROTARY_SHARE: f64 = 0.25;

/// The vision tower, and the layer that predicts further tokens.
pub(super) const CARRIED: &[&str] = &["visual", "mtp"];

/// The text-only class also reads the files of the multimodal one.
const NAMES: TensorNames =
    TensorNames { prefixes: &[TEXT_ONLY, WRAPPED], carried: CARRIED, ..LLAMA };

pub(super) fn dense(config: Config) -> Result<Architecture> {
    let common = Common::read(config, DEFAULTS)?;
    decoder(config, &common, FeedForward::Dense(common.mlp()?), ROTARY_SHARE)
}

pub(super) fn mixture(config: Config) -> Result<Architecture> {
    let common = Common::read(config, Defaults { kv_heads: Some(2), ..DEFAULTS })?;
    decoder(config, &common, FeedForward::Experts(experts(&common)?), ROTARY_SHARE)
}

pub(super) fn experts(common: &Common) -> Result<Mixture> {
    let shared = Some(common.mlp_of("shared_expert_intermediate_size")?);
    Ok(Mixture { shared, ..common.mixture("moe_intermediate_size")? })
}

/// `rotary_share` is the default of `partial_rotary_factor`.
pub(super) fn decoder(
    config: Config,
    common: &Common,
    feed_forward: FeedForward,
    rotary_share: f64,
) -> Result<Architecture> {
    let rope = RopeKeys { partial_share: Some(rotary_share), ..common.rope_keys()? };
    let attention = common.with_bias_key(common.attention_with(rope)?)?;
    let attention = Attention { qk_norm: QkNorm::EachHead, has_gate: true, ..attention };
    let delta_net = delta_net(config)?;
    let period = config.size("full_attention_interval")?.unwrap_or(4);
    let layer = |is_linear: bool| {
        let mixer = match is_linear {
            true => Mixer::DeltaNet(delta_net),
            false => Mixer::Attention(attention.clone()),
        };
        Layer::with_mixer(mixer, feed_forward)
    };
    let linear =
        common.layers_of_type("linear_attention", |at| !(at + 1).is_multiple_of(period))?;
    let architecture = common.decoder(linear.into_iter().map(layer))?;
    Ok(Architecture { names: NAMES, norm_offset: 1.0, ..architecture })
}

fn delta_net(config: Config) -> Result<DeltaNet> {
    let size = |key, default| config.size(key).map(|size| size.unwrap_or(default));
    let taps = size("linear_conv_kernel_dim", CONV_TAPS)?;
    if taps != CONV_TAPS {
        return Err(config.unsupported(format!("a linear_conv_kernel_dim of {taps}")));
    }
    let key_heads = size("linear_num_key_heads", 16)?;
    let value_heads = size("linear_num_value_heads", 32)?;
    let key_dim = size("linear_key_head_dim", 128)?;
    let value_dim = size("linear_value_head_dim", 128)?;
    if !value_heads.is_multiple_of(key_heads) || value_heads * key_dim.max(value_dim) > 1 << 20 {
        let problem = format!(
            "{value_heads} value heads of {value_dim} cannot share {key_heads} key heads of {key_dim}"
        );
        return Err(config.invalid(problem));
    }
    let sizes = DeltaHeadSizes { key_dim, value_dim };
    Ok(DeltaNet { key_heads, value_heads, sizes, activation: GateActivation::Silu })
}
