//! The tensors of attention and of Gated DeltaNet, as llama.cpp has them.

use std::ops::Range;

use super::mapper::TensorMapper;
use super::ollama::amplitude_in_norm;
use super::target::GgufTarget;
use crate::arch::names::weight_of;
use crate::arch::{Attention, DeltaNet, Mixer, QkNorm};
use crate::error::Result;
use crate::gguf::tensor::{GgufTensor, SlabOrder};

/// llama.cpp tells Gemma-3-27B by this count of layers, and gives it a scale of its own.
const GEMMA_27B_LAYERS: usize = 62;

pub(super) fn mixer(map: &mut TensorMapper, mixer: &Mixer) -> Result<()> {
    match mixer {
        Mixer::Attention(shape) => attention(map, shape),
        Mixer::DeltaNet(shape) => delta_net(map, *shape),
    }
}

fn attention(map: &mut TensorMapper, shape: &Attention) -> Result<()> {
    let names = map.arch.names.attention;
    let theirs: &[&str] =
        if names.qkv.len() == 1 { &["attn_qkv"] } else { &["attn_q", "attn_k", "attn_v"] };
    for (at, (theirs, own)) in
        theirs.iter().zip(names.qkv).enumerate().take(shape.projected_widths().len())
    {
        if at < 2 && map.target.turns_neighbours() {
            with_neighbours_paired(map, theirs, own, shape.head_dim)?;
        } else {
            map.module(theirs, own)?;
        }
    }
    map.module("attn_output", names.output)?;
    if shape.qk_norm != QkNorm::None {
        map.scaled_norm("attn_q_norm", names.q_norm, query_factor(map, shape))?;
        if !shape.reuses_kv() {
            map.norm("attn_k_norm", names.k_norm)?;
        }
    }
    if shape.has_sinks {
        map.copy("attn_sinks.weight", names.sinks)?;
    }
    let Some(indexer) = shape.indexer else { return Ok(()) };
    let within = |module| format!("{}.{module}", names.indexer);
    let both = map.stored(&weight_of(&within(names.indexer_qk)))?;
    let border = indexer.heads * indexer.head_dim;
    for (theirs, rows) in
        [("indexer.q_proj.weight", 0..border), ("indexer.k_proj.weight", border..both.count())]
    {
        map.tensors.push(GgufTensor::new(
            map.name(theirs),
            vec![rows.len(), both.width],
            both.rows([rows]),
        ));
    }
    map.norm("indexer.q_norm", &within(names.indexer_q_norm))?;
    map.norm("indexer.k_norm", &within(names.indexer_k_norm))
}

/// The queries' norm makes up for what is not read from the metadata, such as Gemma 3's scale.
fn query_factor(map: &TensorMapper, shape: &Attention) -> f32 {
    if map.target != GgufTarget::Gemma3 {
        return shape.rope.as_ref().map_or(1.0, |it| amplitude_in_norm(it, map.target).powi(2));
    }
    let is_27b = map.arch.layers.len() == GEMMA_27B_LAYERS;
    let width = if is_27b { map.arch.hidden / shape.heads } else { shape.head_dim };
    shape.scale * (width as f32).sqrt()
}

/// A projection, with the rows of each head's two halves taking turns.
fn with_neighbours_paired(
    map: &mut TensorMapper,
    theirs: &str,
    own: &str,
    head_dim: usize,
) -> Result<()> {
    for part in map.parts(own) {
        let stored = map.stored(&format!("{own}.{part}"))?;
        let width = stored.width;
        let order = SlabOrder::new(head_dim * width, move |at| {
            let row = at / width;
            (row % 2 * (head_dim / 2) + row / 2) * width + at % width
        });
        let name = map.name(&format!("{theirs}.{part}"));
        map.tensors.push(GgufTensor::new(
            name,
            stored.shape.clone(),
            stored.groups(head_dim, &order),
        ));
    }
    Ok(())
}

/// transformers has the value heads of one key head together. In llama.cpp, the key heads take turns.
fn delta_net(map: &mut TensorMapper, shape: DeltaNet) -> Result<()> {
    let names = map.arch.names.delta_net;
    let DeltaNet { key_heads, value_heads, sizes, .. } = shape;
    let source_head =
        move |head: usize| head % key_heads * (value_heads / key_heads) + head / key_heads;
    // The first rows stay, and then come those of each value head.
    let runs = |first: usize, size: usize| -> Vec<Range<usize>> {
        let starts = (0..value_heads).map(|head| first + source_head(head) * size);
        std::iter::once(0..first).chain(starts.map(|start| start..start + size)).collect()
    };
    let of_channels = runs(2 * shape.key_width(), sizes.value_dim);
    let mut reordered = |theirs: &str, own: &str, runs: Vec<Range<usize>>| -> Result<GgufTensor> {
        let stored = map.stored(own)?;
        let shape = if stored.shape.len() > 1 {
            vec![stored.count(), stored.width]
        } else {
            stored.shape.clone()
        };
        Ok(GgufTensor::new(map.name(theirs), shape, stored.rows(runs)))
    };
    let tensors = [
        reordered("attn_qkv.weight", &weight_of(names.qkv), of_channels.clone())?,
        reordered("attn_gate.weight", &weight_of(names.z), runs(0, sizes.value_dim))?,
        reordered("ssm_beta.weight", &weight_of(names.b), runs(0, 1))?,
        reordered("ssm_alpha.weight", &weight_of(names.a), runs(0, 1))?,
        reordered("ssm_conv1d.weight", &weight_of(names.convolution), of_channels)?.exact(),
        reordered("ssm_dt.bias", names.dt_bias, runs(0, 1))?,
        reordered("ssm_a", names.a_log, runs(0, 1))?.mapped(|log| -log.exp()),
    ];
    map.tensors.extend(tensors);

    let output = map.stored(&weight_of(names.output))?;
    let size = sizes.value_dim;
    let order = SlabOrder::new(output.width, move |at| source_head(at / size) * size + at % size);
    map.tensors.push(GgufTensor::new(
        map.name("ssm_out.weight"),
        output.shape.clone(),
        output.groups(1, &order),
    ));
    map.module("ssm_norm", names.norm)
}
