//! Gemma 4: Gemma 3 with plain norms, normed values, wider heads in its full layers, and capped logits.
//! Some sizes add per-layer embeddings and shared keys and values, and some have experts beside the MLP.

use serde_json::{Map, Value, json};

use super::common::{Common, Defaults, share_keys_and_values};
use super::config::Config;
use super::gemma3;
use super::names::{LINEAR_ROUTER, TEXT_ONLY, WRAPPED};
use super::rope::RopeKeys;
use crate::arch::names::{ExpertNames, TensorNames};
use crate::arch::{
    Architecture, Attention, AttentionValues, FeedForward, Head, Layer, Mixture, Mlp, Norms, QkNorm,
};
use crate::error::Result;

/// The towers for images and sound, and what brings their outputs to the text model's width.
pub(super) const CARRIED: &[&str] =
    &["vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder"];

const NAMES: TensorNames = TensorNames {
    experts: ExpertNames {
        router: LINEAR_ROUTER,
        stacked: "experts",
        apart: "experts",
        ..gemma3::NAMES.experts
    },
    prefixes: &[TEXT_ONLY, WRAPPED],
    carried: CARRIED,
    ..gemma3::NAMES
};

/// The keys in which a layer may differ from the rest of the config.
const PER_LAYER_KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];

pub(super) fn architecture(config: Config) -> Result<Architecture> {
    let config = Config { json: &filled(config, 512), ..config };
    let common = Common::read(config, gemma3::DEFAULTS)?;
    let mixture = (config.flag("enable_moe_block")?)
        .then(|| common.mixture_of("moe_intermediate_size", "top_k_experts"));
    let arch = decoder(config, &common, mixture.transpose()?)?;
    let key = "hidden_size_per_layer_input";
    if config.json[key] == 0 || config.json[key].is_null() {
        return Ok(arch);
    }
    let vocabulary = config.required("vocab_size_per_layer_input", Config::size)?;
    if vocabulary != arch.vocabulary {
        let problem = format!(
            "vocab_size is {}, and the per-layer embeddings are for {vocabulary} tokens",
            arch.vocabulary
        );
        return Err(
            config.refuse(problem, "resize both tables, or use the model as it was published")
        );
    }
    Ok(Architecture { per_layer_width: config.size(key)?, ..arch })
}

/// `gemma4_unified` has neither per-layer embeddings nor experts.
pub(super) fn unified(config: Config) -> Result<Architecture> {
    let config = Config { json: &filled(config, 1024), ..config };
    let common = Common::read(config, Defaults { context: 262_144, ..gemma3::DEFAULTS })?;
    decoder(config, &common, None)
}

/// The config with its class's defaults.
fn filled(config: Config, window: usize) -> Value {
    let mut filled = config.over(json!({
        "vocab_size": 262_144,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 30,
        "num_attention_heads": 8,
        "global_head_dim": 512,
        "sliding_window": window,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262_144,
    }));
    if filled["rope_parameters"].is_null() {
        filled["rope_parameters"] = json!({
            "sliding_attention": { "rope_theta": 1e4 },
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": 0.25,
                "rope_theta": 1e6,
            },
        });
    }
    filled
}

fn decoder(config: Config, common: &Common, mixture: Option<Mixture>) -> Result<Architecture> {
    let mut slides = common.sliding(|layer| !(layer + 1).is_multiple_of(6))?;
    slides[common.layers - 1] = false;
    let each = slides.iter().enumerate().map(|(layer, slides)| attention(config, layer, *slides));
    let mut attentions = each.collect::<Result<Vec<_>>>()?;
    share_keys_and_values(config, &mut attentions)?;
    let mlp = common.mlp()?;
    let is_double_wide = config.flag("use_double_wide_mlp")?;
    let layer = |attention: Attention| {
        let times = if is_double_wide && attention.reuses_kv() { 2 } else { 1 };
        let mlp = Mlp { inner: times * mlp.inner, ..mlp };
        let feed_forward = match mixture {
            Some(mixture) => FeedForward::Experts(Mixture { beside: Some(mlp), ..mixture }),
            None => FeedForward::Dense(mlp),
        };
        Layer { norms: Norms::Both, has_scalar: true, ..Layer::of(attention, feed_forward) }
    };
    let arch = common.decoder(attentions.into_iter().map(layer))?;
    let cap = config.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    let embedding = arch.embedding.times_root_of(arch.hidden);
    Ok(Architecture { embedding, head: Head { cap, ..arch.head }, names: NAMES, ..arch })
}

fn attention(config: Config, layer: usize, slides: bool) -> Result<Attention> {
    let own = Value::Object(own_keys(config, layer, slides)?);
    let config =
        Config { json: &Config { json: &own, ..config }.over(config.json.clone()), ..config };
    let common = Common::read(config, gemma3::DEFAULTS)?;
    let kind = if slides { "sliding_attention" } else { "full_attention" };
    let by_kind = config.inside("rope_parameters");
    by_kind.required::<Map<_, _>>(kind, Config::get)?;
    let rope = RopeKeys { parameters: by_kind.inside(kind), ..common.rope_keys()? };
    let window = config.required("sliding_window", Config::size)?;
    let are_keys_values = config.flag("attention_k_eq_v")? && !slides;
    Ok(Attention {
        window: slides.then_some(window),
        scale: 1.0,
        qk_norm: QkNorm::EachHead,
        values: if are_keys_values { AttentionValues::NormedKeys } else { AttentionValues::Normed },
        ..common.with_bias_key(common.attention_with(rope)?)?
    })
}

/// What a layer has otherwise than the config says: by `per_layer_config`, or by the keys for full layers.
fn own_keys(config: Config, layer: usize, slides: bool) -> Result<Map<String, Value>> {
    if let Some(own) = config.of_layer(layer, &PER_LAYER_KEYS)? {
        return Ok(own);
    }
    let mut own = Map::new();
    if !slides {
        own.insert("head_dim".into(), config.required("global_head_dim", Config::size)?.into());
        let kv_heads = config.size("num_global_key_value_heads")?;
        if let Some(count) = kv_heads.filter(|_| config.json["attention_k_eq_v"] == true) {
            own.insert("num_key_value_heads".into(), count.into());
        }
    }
    Ok(own)
}
