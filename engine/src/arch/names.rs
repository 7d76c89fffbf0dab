//! The roles that tensors have, for a family to name.

use super::prefixes::{Prefixes, Renaming};

/// What a family's checkpoints call things. Within a layer, a name follows the layer's prefix.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct TensorNames {
    /// The embedding's tensor.
    pub embedding: &'static str,
    /// What comes before a layer's number.
    pub layers: &'static str,
    pub final_norm: &'static str,
    /// The LM head's tensor.
    pub head: &'static str,
    pub mixer_norms: NormNames,
    pub feed_forward_norms: NormNames,
    pub delta_net: DeltaNetNames,
    pub attention: AttentionNames,
    pub mlp: MlpNames,
    pub experts: ExpertNames,
    pub beside: BesideNames,
    pub per_layer: PerLayerNames,
    pub streams: StreamNames,
    pub ngrams: NgramNames,
    /// A tensor: the factor at a layer's end.
    pub layer_scalar: &'static str,
    /// How the names end of tensors that follow from the config, and that are not read.
    pub derived: &'static [&'static str],
    /// If files have several generations of prefixes: those of the names above, and then the others.
    pub prefixes: &'static [Prefixes],
    /// The modules that the text model does not use, and whose tensors go unchanged into a saved model.
    /// Each is at the top level, or directly inside the outermost module of the decoder.
    pub carried: &'static [&'static str],
    /// The tensors that files may name otherwise.
    pub stored_ends: &'static [StoredEnd],
}

/// How a tensor's name ends in the model, and how in files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StoredEnd {
    pub own: &'static str,
    pub stored: &'static str,
}

/// The norms that a sublayer may have.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NormNames {
    pub before: &'static str,
    pub after: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DeltaNetNames {
    /// The modules of the queries, keys and values, and of the output's gate.
    pub qkv: &'static str,
    pub z: &'static str,
    /// Those of the rule's two gates.
    pub b: &'static str,
    pub a: &'static str,
    pub convolution: &'static str,
    pub norm: &'static str,
    pub output: &'static str,
    /// Two tensors.
    pub a_log: &'static str,
    pub dt_bias: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct AttentionNames {
    /// The modules of the queries, the keys and the values, or the one module of all three.
    pub qkv: &'static [&'static str],
    pub output: &'static str,
    pub q_norm: &'static str,
    pub k_norm: &'static str,
    /// A tensor.
    pub sinks: &'static str,
    /// The indexer's module, and within that its projection and its norms.
    pub indexer: &'static str,
    pub indexer_qk: &'static str,
    pub indexer_q_norm: &'static str,
    pub indexer_k_norm: &'static str,
}

/// What a layer has more if there is an MLP beside its experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BesideNames {
    pub expert_norms: NormNames,
    pub mlp_output_norm: &'static str,
    /// Two tensors: the weight of the router's norm, and each expert's factor.
    pub router_scale: &'static str,
    pub expert_scales: &'static str,
}

/// Per-layer embeddings. The first three are in the decoder, and the others in each layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct PerLayerNames {
    pub table: &'static str,
    pub model_projection: &'static str,
    pub projection_norm: &'static str,
    pub gate: &'static str,
    pub output: &'static str,
    pub output_norm: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct StreamNames {
    /// The modules that mix the streams for each sublayer, and the decoder's, for the head.
    pub before_mixer: &'static str,
    pub before_feed_forward: &'static str,
    pub before_head: &'static str,
    /// Within those.
    pub norm: &'static str,
    pub down: &'static str,
    pub up: &'static str,
    pub inject: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct NgramNames {
    pub key: &'static str,
    pub value: &'static str,
    pub key_norm: &'static str,
    pub query_norm: &'static str,
    pub convolution_norm: &'static str,
    pub convolution: &'static str,
    /// The table's module. Its weight may be cut into modules of `shard` and a number.
    pub table: &'static str,
    pub shard: &'static str,
    /// The three tensors of the hash.
    pub multipliers: &'static str,
    pub sizes: &'static str,
    pub offsets: &'static str,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct MlpNames {
    /// The modules of the gate and the up, or the one module of both.
    pub gate_up: &'static [&'static str],
    pub down: &'static str,
}

/// Files may stack a layer's experts, as transformers does in memory, or have each one apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct ExpertNames {
    pub router: &'static str,
    /// The router in files that have each expert apart, if it has another name there.
    pub router_apart: Option<&'static str>,
    /// The module that holds the stacked tensors.
    pub stacked: &'static str,
    pub stacked_gate_up: &'static str,
    pub stacked_down: &'static str,
    /// Whether those are `[experts, inputs, outputs]`.
    pub is_transposed: bool,
    /// Whether some files have them so, though transformers does not in memory.
    pub may_be_stored_transposed: bool,
    /// What comes before the number of an expert that is apart.
    pub apart: &'static str,
    /// The modules of such an expert.
    pub each: MlpNames,
    /// Those of a shared expert, and the module of its gate.
    pub shared: MlpNames,
    pub shared_gate: &'static str,
}

impl TensorNames {
    /// The prefix of a layer, with no dot at its end.
    pub fn layer(&self, index: usize) -> String {
        format!("{}.{index}", self.layers)
    }

    /// A module of the decoder that is in no layer.
    pub fn in_decoder(&self, module: &str) -> String {
        let (decoder, _) = self.layers.rsplit_once('.').unwrap_or_default();
        format!("{decoder}.{module}")
    }

    /// Whether `tensor` never gets a gradient, so that an optimizer leaves it as it is.
    pub fn is_constant(&self, tensor: &str) -> bool {
        tensor.ends_with(self.layer_scalar) || tensor.contains(self.attention.indexer)
    }

    /// Whether `tensor` is an n-gram table, a shard of one, or its scale.
    pub fn is_of_ngram_table(&self, tensor: &str) -> bool {
        tensor.contains(self.ngrams.table)
    }

    /// Whether it is one of the hash's.
    pub fn is_of_ngram_hash(&self, tensor: &str) -> bool {
        let NgramNames { multipliers, sizes, offsets, .. } = self.ngrams;
        [multipliers, sizes, offsets].iter().any(|end| tensor.ends_with(end))
    }

    /// The LM head's module.
    pub fn head_module(&self) -> &'static str {
        self.head.trim_end_matches(".weight")
    }

    /// Whether `tensor` is the embedding or the LM head.
    pub fn is_table(&self, tensor: &str) -> bool {
        [self.head, self.embedding].contains(&tensor)
    }

    pub fn is_derived(&self, tensor: &str) -> bool {
        self.derived.iter().any(|end| tensor.ends_with(end))
    }

    /// Whether a tensor or a module is of one of the [`Self::carried`] modules.
    pub fn is_carried(&self, name: &str) -> bool {
        let outermost = self.layers.split('.').next();
        let mut parts = name.split('.').skip_while(|part| Some(*part) == outermost);
        parts.next().is_some_and(|module| self.carried.contains(&module))
    }

    /// What turns `names` into the model's own, if they are of another generation. None may be carried.
    pub fn renaming<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<Renaming> {
        let own = *self.prefixes.first()?;
        let is_used = |prefix: &str| names.clone().any(|name| name.starts_with(prefix));
        // One generation's prefix may start another's.
        let by_decoder = self.prefixes.iter().filter(|it| is_used(it.decoder));
        let by_decoder = by_decoder.max_by_key(|it| it.decoder.len());
        let from = *by_decoder.or_else(|| self.prefixes.iter().find(|it| is_used(it.head)))?;
        (from != own).then_some(Renaming { from, to: own })
    }

    /// The model's own name for a tensor or a module of any generation.
    pub fn own(&self, name: &str) -> String {
        let dotted = format!("{name}.");
        let renaming = self.renaming([dotted.as_str()].into_iter());
        let renaming = renaming.filter(|_| !self.is_carried(name));
        renaming.map_or_else(|| name.into(), |renaming| renaming.apply(name))
    }

    /// The name whose draws round `tensor`. The two copies of a tied table must stay equal.
    pub fn rounded_as<'a>(&self, tensor: &'a str) -> &'a str {
        if tensor == self.head { self.embedding } else { tensor }
    }
}

/// The name of a module's weight.
pub(crate) fn weight_of(module: &str) -> String {
    format!("{module}.weight")
}
