//! Qwen4: Qwen3.5's layers between gated residual streams, with block-sparse attention. The mixtures add
//! n-gram embeddings.

use rpipe_devices::{CONV_TAPS, GateActivation, KEY_BLOCK};
use serde_json::{Value, json};

use super::common::{Common, Defaults};
use super::config::Config;
use super::qwen3_5;
use crate::arch::ngrams::Ngrams;
use crate::arch::{Architecture, FeedForward, GatedStreams, IndexerShape, Mixer, Norms};
use crate::error::Result;

const DEFAULTS: Defaults = Defaults { kv_heads: Some(2), ..qwen3_5::DEFAULTS };

pub(super) fn dense(config: Config) -> Result<Architecture> {
    let config = Config { json: &filled(config, 16), ..config };
    let common = Common::read(config, DEFAULTS)?;
    decoder(config, &common, FeedForward::Dense(common.mlp()?))
}

pub(super) fn mixture(config: Config) -> Result<Architecture> {
    let config = Config { json: &filled(config, 4), ..config };
    let common = Common::read(config, DEFAULTS)?;
    let mut mixture = qwen3_5::experts(&common)?;
    mixture.choice.is_normalized = config.get("norm_topk_prob")?.unwrap_or(true);
    with_ngrams(config, decoder(config, &common, FeedForward::Experts(mixture))?)
}

/// `qwen4_exp` is the same mixture, but its indexer has no defaults.
pub(super) fn experimental(config: Config) -> Result<Architecture> {
    for key in ["n_heads", "kv_heads", "head_dim", "budget", "compress_ratio"] {
        config.required(&format!("indexer_{key}"), Config::size)?;
    }
    mixture(config)
}

/// The config with its class's defaults, and with Qwen3.5's name for the layers that have attention.
fn filled(config: Config, indexer_heads: usize) -> Value {
    let mut filled = config.over(json!({
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": indexer_heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": KEY_BLOCK,
        "ple_conv_kernel_size": CONV_TAPS,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "ngram_vocab_size_base": 20_000_000,
    }));
    let types = filled["layer_types"].as_array_mut().into_iter().flatten();
    types.filter(|it| *it == "indexed_attention").for_each(|it| *it = "full_attention".into());
    filled
}

/// Refuses a key with another value than the one that the kernels are written for.
fn expect(config: Config, key: &str, supported: usize) -> Result<()> {
    match config.required(key, Config::size)? {
        value if value == supported => Ok(()),
        value => Err(config.unsupported(format!("{key} = {value}"))),
    }
}

fn decoder(config: Config, common: &Common, feed_forward: FeedForward) -> Result<Architecture> {
    let size = |key| config.required(key, Config::size);
    let mut arch = qwen3_5::decoder(config, common, feed_forward, 1.0)?;
    let streams = GatedStreams { count: size("hc_count")?, rank: size("hc_lowrank")? };
    if !(2..=64).contains(&streams.count) {
        return Err(config.invalid(format!("hc_count cannot be {}", streams.count)));
    }
    let activation = match config.get::<String>("output_gate_type")?.as_deref() {
        None | Some("silu") => GateActivation::Silu,
        Some("sigmoid") => GateActivation::Sigmoid,
        Some(other) => return Err(config.unsupported(format!("output_gate_type {other:?}"))),
    };
    let indexer = indexer(config, &arch)?;
    for layer in &mut arch.layers {
        layer.norms = Norms::InStreams;
        match &mut layer.mixer {
            Mixer::Attention(attention) => attention.indexer = Some(indexer),
            Mixer::DeltaNet(delta_net) => delta_net.activation = activation,
        }
    }
    Ok(Architecture { streams: Some(streams), ..arch })
}

fn indexer(config: Config, arch: &Architecture) -> Result<IndexerShape> {
    let size = |key| config.required(key, Config::size);
    expect(config, "indexer_kv_heads", 1)?;
    expect(config, "indexer_compress_ratio", KEY_BLOCK)?;
    let heads = size("indexer_n_heads")?;
    let head_dim = size("indexer_head_dim")?;
    let budget = size("indexer_budget")?;
    if !budget.is_multiple_of(KEY_BLOCK) {
        return Err(config.invalid(format!("indexer_budget must be a multiple of {KEY_BLOCK}")));
    }
    let turned = arch.ropes().width();
    if head_dim < turned || head_dim % 2 == 1 || heads * head_dim > 1 << 20 {
        let problem = format!(
            "the indexer's {heads} heads cannot be of size {head_dim}, with RoPE on {turned}"
        );
        return Err(config.invalid(problem));
    }
    Ok(IndexerShape { heads, head_dim, budget })
}

fn with_ngrams(config: Config, mut arch: Architecture) -> Result<Architecture> {
    let numbers: Vec<usize> = config.get("ple_layer_ids")?.unwrap_or_default();
    if numbers.is_empty() {
        return Ok(arch);
    }
    for number in numbers {
        let layer = number.checked_sub(1).and_then(|index| arch.layers.get_mut(index));
        let problem = || format!("ple_layer_ids has {number}, and there is no such layer");
        layer.ok_or_else(|| config.invalid(problem()))?.has_ngrams = true;
    }
    expect(config, "ple_conv_kernel_size", CONV_TAPS)?;
    let eos = &config.json["eos_token_id"];
    let eos = eos.as_u64().or(eos[0].as_u64()).and_then(|id| u32::try_from(id).ok());
    let ngrams = Ngrams {
        size: config.required("ngram_size", Config::size)?,
        heads_per_ngram: config.required("heads_per_ngram", Config::size)?,
        width: config.size("ple_embed_dim")?.unwrap_or(arch.hidden),
        rows_per_head: config.required::<u32>("ngram_vocab_size_base", Config::get)?.max(1)
            as usize,
        eos: eos.ok_or_else(|| config.invalid("n-gram embeddings need an eos_token_id"))?,
    };
    if !ngrams.width.is_multiple_of(ngrams.heads()) {
        let problem =
            format!("{} n-gram heads cannot share {} values", ngrams.heads(), ngrams.width);
        return Err(config.invalid(problem));
    }
    Ok(Architecture { ngrams: Some(ngrams), ..arch })
}
