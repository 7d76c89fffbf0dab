//! All of a model's tensors, as llama.cpp has them.

use std::collections::{BTreeMap, BTreeSet};

use super::mapper::TensorMapper;
use super::rope::GgufRope;
use super::target::{GgufTarget, refusal};
use super::{feed_forward, mixers, streams};
use crate::arch::names::{PerLayerNames, weight_of};
use crate::arch::{Architecture, Layer, Norms};
use crate::error::Result;
use crate::gguf::tensor::GgufTensor;

/// `shapes` are those of the merged model, and `ngram_shards` the tensors of any n-gram table.
pub(crate) fn tensors(
    arch: &Architecture,
    shapes: &BTreeMap<String, Vec<usize>>,
    ngram_shards: &[&str],
) -> Result<Vec<GgufTensor>> {
    let target = GgufTarget::of(arch)?;
    let tensors = GgufRope::of(arch, target)?.tensors;
    let mut map =
        TensorMapper { arch, target, shapes, layer: None, used: BTreeSet::new(), tensors };
    decoder(&mut map)?;
    streams::ngram_table(&mut map, ngram_shards)?;
    for (index, shape) in arch.layers.iter().enumerate() {
        map.layer = Some(index);
        layer(&mut map, shape)?;
    }
    match shapes.keys().find(|name| !map.used.contains(*name) && !arch.is_unread(name)) {
        Some(name) => Err(refusal(arch, name)),
        None => Ok(map.tensors),
    }
}

fn decoder(map: &mut TensorMapper) -> Result<()> {
    let arch = map.arch;
    let names = &arch.names;
    map.copy("token_embd.weight", names.embedding)?;
    if map.has(names.head) {
        map.copy("output.weight", names.head)?;
    } else if matches!(map.target, GgufTarget::Olmo2 | GgufTarget::GptOss) {
        map.copy("output.weight", names.embedding)?;
    }
    if arch.per_layer_width.is_some() {
        let PerLayerNames { table, model_projection, projection_norm, .. } = names.per_layer;
        map.module("per_layer_token_embd", &names.in_decoder(table))?;
        map.module("per_layer_model_proj", &names.in_decoder(model_projection))?;
        map.norm("per_layer_proj_norm", &names.in_decoder(projection_norm))?;
    }
    match arch.streams {
        Some(_) => streams::mix(map, "output_hc", &names.in_decoder(names.streams.before_head)),
        None => map.norm("output_norm", names.final_norm),
    }
}

fn layer(map: &mut TensorMapper, layer: &Layer) -> Result<()> {
    let arch = map.arch;
    let names = &arch.names;
    if matches!(layer.norms, Norms::Before | Norms::Both) {
        let is_renamed =
            matches!(map.target, GgufTarget::GptOss | GgufTarget::Qwen35 | GgufTarget::Qwen35Moe);
        map.norm("attn_norm", names.mixer_norms.before)?;
        map.norm(
            if is_renamed { "post_attention_norm" } else { "ffn_norm" },
            names.feed_forward_norms.before,
        )?;
    }
    if matches!(layer.norms, Norms::After | Norms::Both) {
        map.norm("post_attention_norm", names.mixer_norms.after)?;
        map.norm("post_ffw_norm", names.feed_forward_norms.after)?;
    }
    if layer.norms == Norms::InStreams {
        streams::mix(map, "hc_attn", names.streams.before_mixer)?;
        streams::mix(map, "hc_ffn", names.streams.before_feed_forward)?;
    }
    if layer.has_ngrams {
        streams::ngram_embedding(map)?;
    }
    mixers::mixer(map, &layer.mixer)?;
    feed_forward::feed_forward(map, &layer.feed_forward)?;
    if arch.per_layer_width.is_some() {
        map.module("inp_gate", names.per_layer.gate)?;
        map.module("proj", names.per_layer.output)?;
        map.norm("post_norm", names.per_layer.output_norm)?;
    }
    if layer.has_scalar {
        map.copy(&weight_of("layer_output_scale"), names.layer_scalar)?;
    }
    Ok(())
}
