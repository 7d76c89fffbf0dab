//! A model's shape, in llama.cpp's keys.

use rpipe_devices::{CONV_TAPS, KEY_BLOCK};

use super::rope;
use super::target::{GgufTarget, ShapeKeys, refusal};
use crate::arch::ngrams::NgramHash;
use crate::arch::{Architecture, Attention, FeedForward, Layer, Mixer};
use crate::error::Result;
use crate::gguf::format::{GgufMetadata, GgufValue};

impl Architecture {
    /// The metadata of its GGUF file, but for the tokenizer's. Refuses a model that llama.cpp does not run.
    pub fn gguf_metadata(&self) -> Result<GgufMetadata> {
        let target = GgufTarget::of(self)?;
        let mut keys = sizes(self, target);
        keys.extend(windows(self, target)?);
        keys.extend(rope::GgufRope::of(self, target)?.keys);
        keys.extend(experts(self));
        keys.extend(linear_attention(self)?);
        keys.extend(streams(self));
        keys.extend(own_keys(self, target));
        let name = ("general.architecture".into(), target.name().into());
        Ok([name].into_iter().chain(prefixed(target, keys)).collect())
    }
}

/// The keys of an n-gram table's hash, which only the model's files have.
pub(crate) fn hash_metadata(hash: &NgramHash) -> GgufMetadata {
    let list = |numbers: &[i64]| GgufValue::list(numbers, |it| GgufValue::U64(*it as u64));
    let keys = vec![
        ("ple.layer_multipliers", list(&hash.multipliers)),
        ("ple.head_offsets", list(&hash.offsets)),
        ("ple.head_vocab_sizes", list(&hash.sizes)),
    ];
    prefixed(GgufTarget::Qwen4, keys).collect()
}

fn prefixed(target: GgufTarget, keys: ShapeKeys) -> impl Iterator<Item = (String, GgufValue)> {
    keys.into_iter().map(move |(key, value)| (format!("{}.{key}", target.name()), value))
}

fn sizes(arch: &Architecture, target: GgufTarget) -> ShapeKeys {
    let full = rope::full_attention(arch);
    let windows = arch.attentions().filter_map(|it| it.window).filter(|_| !target.slides());
    let inner = |layer: &Layer| match layer.feed_forward {
        FeedForward::Dense(mlp) => mlp.inner,
        FeedForward::Experts(mixture) => mixture.beside.map_or(mixture.inner, |mlp| mlp.inner),
    };
    vec![
        ("block_count", arch.layers.len().into()),
        ("context_length", windows.fold(arch.context, usize::min).into()),
        ("vocab_size", arch.vocabulary.into()),
        ("embedding_length", arch.hidden.into()),
        ("feed_forward_length", one_or_each(arch.layers.iter().map(inner))),
        ("attention.head_count", full.heads.into()),
        ("attention.head_count_kv", one_or_each(arch.attentions().map(|it| it.kv_heads))),
        ("attention.key_length", full.head_dim.into()),
        ("attention.value_length", full.head_dim.into()),
        ("attention.layer_norm_rms_epsilon", arch.norm_epsilon.into()),
    ]
}

fn counts(all: impl IntoIterator<Item = usize>) -> GgufValue {
    GgufValue::list(all, |count| GgufValue::I32(count as i32))
}

/// One count if all layers have the same.
fn one_or_each(each: impl Iterator<Item = usize>) -> GgufValue {
    let each = Vec::from_iter(each);
    if each.iter().all(|it| *it == each[0]) { each[0].into() } else { counts(each) }
}

/// The `period` at which the last of every so many layers is of the rarer kind.
fn period(arch: &Architecture, is_rare: &[bool]) -> Result<usize> {
    let period = 1 + is_rare.iter().take_while(|it| !**it).count();
    let is_regular =
        is_rare.iter().zip(1..).all(|(is_rare, number)| *is_rare == (number % period == 0));
    is_regular.then_some(period).ok_or_else(|| refusal(arch, "layer_types that do not repeat"))
}

fn windows(arch: &Architecture, target: GgufTarget) -> Result<ShapeKeys> {
    let sliding = arch.attentions().find(|it| it.window.is_some()).filter(|_| target.slides());
    let Some(&Attention { window: Some(window), head_dim, .. }) = sliding else {
        return Ok(Vec::new());
    };
    let is_full = Vec::from_iter(arch.attentions().map(|it| it.window.is_none()));
    let mut keys = vec![("attention.sliding_window", window.into())];
    let pattern = if target == GgufTarget::Gemma4 {
        keys.push(("attention.key_length_swa", head_dim.into()));
        keys.push(("attention.value_length_swa", head_dim.into()));
        GgufValue::list(is_full, |is_full| GgufValue::Bool(!is_full))
    } else {
        period(arch, &is_full)?.into()
    };
    keys.push(("attention.sliding_window_pattern", pattern));
    Ok(keys)
}

fn experts(arch: &Architecture) -> ShapeKeys {
    let Some(mixture) = arch.mixture() else { return Vec::new() };
    let mut keys = vec![
        ("expert_count", mixture.experts.into()),
        ("expert_used_count", mixture.choice.count.into()),
        ("expert_feed_forward_length", mixture.inner.into()),
    ];
    keys.extend(mixture.shared.map(|mlp| ("expert_shared_feed_forward_length", mlp.inner.into())));
    keys
}

fn linear_attention(arch: &Architecture) -> Result<ShapeKeys> {
    let Some(shape) = arch.delta_net() else { return Ok(Vec::new()) };
    let is_full =
        Vec::from_iter(arch.layers.iter().map(|it| matches!(it.mixer, Mixer::Attention(_))));
    Ok(vec![
        ("full_attention_interval", period(arch, &is_full)?.into()),
        ("ssm.conv_kernel", CONV_TAPS.into()),
        ("ssm.state_size", shape.sizes.key_dim.into()),
        ("ssm.group_count", shape.key_heads.into()),
        ("ssm.time_step_rank", shape.value_heads.into()),
        ("ssm.inner_size", shape.value_width().into()),
    ])
}

/// Qwen4's gated streams, indexer and n-gram embedding.
fn streams(arch: &Architecture) -> ShapeKeys {
    let Some((streams, indexer)) = arch.streams.zip(rope::full_attention(arch).indexer) else {
        return Vec::new();
    };
    let ratio =
        |layer: &Layer| if matches!(layer.mixer, Mixer::Attention(_)) { KEY_BLOCK } else { 0 };
    let mut keys = vec![
        ("hyper_connection.count", streams.count.into()),
        ("hyper_connection.low_rank", streams.rank.into()),
        ("attention.indexer.head_count", indexer.heads.into()),
        ("attention.indexer.key_length", indexer.head_dim.into()),
        ("attention.indexer.top_k", indexer.budget.into()),
        ("attention.compress_ratios", counts(arch.layers.iter().map(ratio))),
    ];
    if let Some(ngrams) = arch.ngrams {
        keys.extend([
            ("ple.layers", counts(arch.layers.iter().position(|it| it.has_ngrams))),
            ("ple.ngram_size", ngrams.size.into()),
            ("ple.heads_per_ngram", ngrams.heads_per_ngram.into()),
            ("ple.conv_kernel", CONV_TAPS.into()),
            ("ple.eos_token_id", GgufValue::U32(ngrams.eos)),
            ("embedding_length_per_layer_input", ngrams.row_width().into()),
        ]);
    }
    keys
}

fn own_keys(arch: &Architecture, target: GgufTarget) -> ShapeKeys {
    match target {
        GgufTarget::Granite | GgufTarget::GraniteMoe => vec![
            ("attention.scale", rope::full_attention(arch).scale.into()),
            ("embedding_scale", arch.embedding.scale.into()),
            ("residual_scale", arch.layers[0].residual_scale.into()),
            ("logit_scale", arch.head.scale.recip().into()),
        ],
        GgufTarget::Gemma4 => vec![
            (
                "attention.shared_kv_layers",
                arch.attentions().filter(|it| it.reuses_kv()).count().into(),
            ),
            ("embedding_length_per_layer_input", arch.per_layer_width.unwrap_or(0).into()),
            ("final_logit_softcapping", arch.head.cap.unwrap_or(0.0).into()),
        ],
        _ => Vec::new(),
    }
}
