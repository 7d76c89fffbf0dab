//! The tensors of gated streams and of n-gram embeddings, as llama.cpp has them.

use super::mapper::TensorMapper;
use crate::arch::names::weight_of;
use crate::error::Result;
use crate::gguf::tensor::GgufTensor;

/// The mix in `module`. Only a layer's have gates for the sublayer's output.
pub(super) fn mix(map: &mut TensorMapper, theirs: &str, module: &str) -> Result<()> {
    let names = map.arch.names.streams;
    map.norm(&format!("{theirs}_norm"), &format!("{module}.{}", names.norm))?;
    let inject = map.layer.map(|_| ("inject", names.inject));
    let mut all = [("down", names.down), ("up", names.up)].into_iter().chain(inject);
    all.try_for_each(|(end, own)| {
        map.module(&format!("{theirs}_{end}"), &format!("{module}.{own}"))
    })
}

/// All of it but its table.
pub(super) fn ngram_embedding(map: &mut TensorMapper) -> Result<()> {
    let names = map.arch.names.ngrams;
    map.module("ple_key", names.key)?;
    map.module("ple_value", names.value)?;
    map.norm("ple_norm_key", names.key_norm)?;
    map.norm("ple_norm_query", names.query_norm)?;
    map.norm("ple_norm_conv", names.convolution_norm)?;
    let mut taps = map.whole("ple_conv1d.weight", &weight_of(names.convolution))?.exact();
    taps.shape.remove(1);
    map.tensors.push(taps);
    Ok(())
}

/// Its `shards` as one tensor, if there are any.
pub(super) fn ngram_table(map: &mut TensorMapper, shards: &[&str]) -> Result<()> {
    let mut each = shards.iter().map(|shard| map.whole("per_layer_token_embd.weight", shard));
    let Some(first) = each.next() else { return Ok(()) };
    let table = each.try_fold(first?, |mut table: GgufTensor, shard| {
        shard.map(|shard| {
            table.shape[0] += shard.shape[0];
            table.slabs.extend(shard.slabs);
            table
        })
    })?;
    map.tensors.push(table);
    Ok(())
}
